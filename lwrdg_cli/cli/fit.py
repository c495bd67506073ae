"""`lwrdg fit`: learn from a table, and save the model."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lwrdg_cli.cli.evaluate import split_option
from lwrdg_cli.cli.options import (
    FILE,
    add_column_options,
    jobs_option,
    param_option,
    redirect_stdout_to_stderr,
    resolve_method,
)
from lwrdg_cli.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

    from lwrdg_cli.datasets import ColumnOptions

_logger = logging.getLogger(__name__)

method_option = click.option(
    "--method",
    "method_name",
    default="auto",
    show_default=True,
    metavar="NAME",
    help="A name or an import path.",
)


@click.command()
@click.argument("train", type=FILE)
@add_column_options
@split_option
@method_option
@param_option
@click.option("--out", "model_path", type=FILE, required=True, metavar="MODEL", help="The file to write.")
@jobs_option
def fit(
    train: Path,
    options: ColumnOptions,
    split: str | None,
    method_name: str,
    params: dict[str, Any],
    model_path: Path,
    jobs: int | None,
) -> None:
    """Learn from TRAIN, and save the model for `predict --model`.

    Prints the cross-validation estimate of its error.
    """
    from lwrdg_cli.datasets import read_dataset
    from lwrdg_cli.experiment.predict import train_model
    from lwrdg_cli.persistence import check_model_path, save_model

    check_not_input("--out", model_path, [train])
    check_model_path(model_path)
    with redirect_stdout_to_stderr():
        method = resolve_method(method_name, params)
        dataset = read_dataset(train, options)
        with convert_model_errors(method_name):
            model = train_model(dataset, method, n_jobs=jobs, split=split, calibrate=True)
            save_model(model, model_path)
    click.echo(_format_scores(model.scores))
    _logger.info("The model is in %s (%s bytes)", model_path, f"{model_path.stat().st_size:,}")


def check_not_input(option: str, output_path: Path, input_paths: Iterable[Path]) -> None:
    """Raise UserError if `output_path`, the value of `option`, is one of `input_paths` or a link to one."""
    for input_path in input_paths:
        if output_path.exists() and input_path.exists() and output_path.samefile(input_path):
            raise UserError(
                f"{option} {output_path} would overwrite {input_path}, which this command reads; "
                "choose another file"
            )


@contextmanager
def convert_model_errors(model_name: str) -> Iterator[None]:
    """Re-raise any error of a model as a one-line UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a model may raise anything
        message = " ".join(str(error).split())
        raise UserError(f"{model_name} failed: {type(error).__name__}: {message}") from error


def _format_scores(scores: pd.DataFrame) -> str:
    if scores.empty:
        return "There is no cross-validation estimate: the split has too few rows or groups."
    headers = {"target": "Target", "rows": "Rows", "rmse": "RMSE", "rrmse": "RRMSE"}
    formatters = {"Rows": "{:,}".format, "RMSE": "{:.4g}".format, "RRMSE": "{:.3f}".format}
    paragraphs = []
    for description, table in scores.groupby("split", sort=False):
        average = f"{table.rrmse.mean():.3f}" if table.rrmse.notna().any() else "undefined"
        text = (
            table[list(headers)]
            .rename(columns=headers)
            .to_string(index=False, na_rep="-", formatters=formatters)
        )
        paragraphs.append(f"Cross-validation estimate for {description}: aRRMSE {average}\n{text}")
    return "\n\n".join(paragraphs)

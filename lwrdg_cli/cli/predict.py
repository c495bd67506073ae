"""`lwrdg predict`: predict the rows of a table, with a saved model or with one fitted on another table."""

import re
from collections import UserString
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from lwrdg_cli.cli.evaluate import split_option
from lwrdg_cli.cli.fit import check_not_input, convert_model_errors, method_option
from lwrdg_cli.cli.options import (
    FILE,
    add_column_options,
    jobs_option,
    make_names_option,
    param_option,
    redirect_stdout_to_stderr,
    resolve_method,
)
from lwrdg_cli.errors import UserError

if TYPE_CHECKING:
    from lwrdg_cli.datasets import ColumnOptions

# A saved model has fixed these.
_FIT_OPTIONS = (
    "--targets",
    "--ignore",
    "--time",
    "--group",
    "--nominal",
    "--date-format",
    "--split",
    "--method",
    "--param",
)
_SIGNED_NUMBER = re.compile(r"[-+](\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?", re.ASCII)
_NEIGHBOURS_HEADER = b"query,line,distance,weight"


@click.command()
@click.argument("paths", type=FILE, nargs=-1, metavar="[TRAIN] NEW")
@click.option("--model", "model_path", type=FILE, help="A file of `lwrdg fit`, in place of TRAIN.")
@add_column_options
@split_option
@method_option
@param_option
@make_names_option("--copy", "Columns of NEW to put in front of the predictions.")
@click.option(
    "--interval",
    type=float,
    metavar="LEVEL",
    help="Add TARGET_low and TARGET_high, which hold about this fraction of the true values, such as 0.9.",
)
@click.option(
    "--neighbours",
    "neighbours_path",
    type=FILE,
    help="Write the training rows behind each prediction of a local method, as CSV.",
)
@make_names_option("--allow-import", "The import paths that --model may import and run.")
@jobs_option
def predict(
    paths: tuple[Path, ...],
    model_path: Path | None,
    options: ColumnOptions,
    split: str | None,
    method_name: str,
    params: dict[str, Any],
    copy: list[str],
    interval: float | None,
    neighbours_path: Path | None,
    allow_import: list[str],
    jobs: int | None,
) -> None:
    """Predict the rows of NEW, with --model or after learning from TRAIN.

    Columns are matched by name. Prints CSV: a column for each target, a line for each row of NEW.
    """
    _check_arguments(click.get_current_context(), paths, model_path)

    from lwrdg_cli.datasets import read_dataset
    from lwrdg_cli.experiment import predict as steps
    from lwrdg_cli.file_io import format_csv, write_atomically
    from lwrdg_cli.models.intervals import validate_level
    from lwrdg_cli.persistence import load_model

    validate_level(interval)
    if neighbours_path:
        _check_neighbours_path(neighbours_path, [model_path, *paths] if model_path else list(paths))
    model_name = str(model_path or method_name)
    with redirect_stdout_to_stderr():
        if model_path:
            model_path.stat()  # a missing file is reported as any other
            with convert_model_errors(model_name):
                model = load_model(model_path, allow_imports=allow_import, n_jobs=jobs)
            new_rows = model.read_rows(paths[0], options, copy)
        else:
            method = resolve_method(method_name, params)
            if neighbours_path:
                from lwrdg_cli.methods.factory import build_estimator

                steps.check_has_neighbours(build_estimator(method, seed=1, n_jobs=1))
            dataset = read_dataset(paths[0], options)
            new_rows = steps.read_rows_to_predict(paths[1], dataset, options, copy)
            with convert_model_errors(model_name):
                model = steps.train_model(
                    dataset, method, n_jobs=jobs, split=split, new_rows=new_rows, level=interval
                )
        with convert_model_errors(model_name):
            predictions = steps.predict_rows(model, new_rows, interval)
            if neighbours_path:
                write_atomically(neighbours_path, format_csv(steps.find_neighbours(model, new_rows)))
    for index in range(new_rows.copied.shape[1]):
        predictions.isetitem(index, predictions.iloc[:, index].map(_wrap_signed_number))
    # As bytes, so that a redirected result is UTF-8 on any system.
    click.echo(format_csv(predictions).encode(), nl=False)


def _check_arguments(context: click.Context, paths: tuple[Path, ...], model_path: Path | None) -> None:
    if len(paths) != (1 if model_path else 2):
        raise click.UsageError("give the two files TRAIN and NEW, or --model MODEL and the one file NEW")
    for option in context.command.params if model_path else ():
        is_default = context.get_parameter_source(str(option.name)) is ParameterSource.DEFAULT
        if option.opts[0] in _FIT_OPTIONS and not is_default:
            raise UserError(f"{option.opts[0]} cannot change a saved model; give it to `lwrdg fit`")


def _check_neighbours_path(path: Path, input_paths: list[Path]) -> None:
    from lwrdg_cli.file_io import check_writable

    check_not_input("--neighbours", path, input_paths)
    if path.is_file():
        with path.open("rb") as file:
            is_replaceable = _NEIGHBOURS_HEADER.startswith(file.read(len(_NEIGHBOURS_HEADER)))
    else:
        is_replaceable = not path.exists()
    if not is_replaceable:
        raise UserError(f"--neighbours {path} exists and is no list of neighbours; choose another file")
    check_writable(path.parent)


def _wrap_signed_number(cell: str) -> str | UserString:
    """Wrap a number with a sign, which is no formula, so that `format_csv` does not escape it."""
    return UserString(cell) if _SIGNED_NUMBER.fullmatch(cell) else cell

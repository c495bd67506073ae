"""`lwrdg evaluate`: cross-validate methods on one table."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lwrdg_cli.cli.options import (
    DIRECTORY,
    FILE,
    add_column_options,
    jobs_option,
    param_option,
    redirect_stdout_to_stderr,
    resolve_method,
)
from lwrdg_cli.errors import UserError

if TYPE_CHECKING:
    from lwrdg_cli.datasets import ColumnOptions

BASELINE = "mean"
DEFAULT_METHODS = (BASELINE, "knn", "least-squares", "extra-trees", "lwrdg-erc-linear", "auto")

_log = logging.getLogger(__name__)


def _validate_split(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    from lwrdg_cli.models.parameters import validate_choice
    from lwrdg_cli.splitters import SPLITTER_FACTORIES

    return validate_choice("--split", name, SPLITTER_FACTORIES) if name else None


split_option = click.option(
    "--split",
    callback=_validate_split,
    metavar="KIND",
    help="random, contiguous, forward, time or group.  [default: selected from the data]",
)


@click.command()
@click.argument("file", type=FILE)
@add_column_options
@split_option
@click.option("--folds", type=click.IntRange(min=2), metavar="N", help="[default: 10, or 5 forward]")
@click.option(
    "--method",
    "method_names",
    multiple=True,
    metavar="NAME",
    help=f"A name or an import path; repeat it for more. `{BASELINE}` is always added.  "
    f"[default: {', '.join(DEFAULT_METHODS[1:])}]",
)
@param_option
@click.option("--out", "output_directory", type=DIRECTORY, help="A directory for scores, plots and a report.")
@jobs_option
def evaluate(
    file: Path,
    options: ColumnOptions,
    split: str | None,
    folds: int | None,
    method_names: tuple[str, ...],
    params: dict[str, Any],
    output_directory: Path | None,
    jobs: int | None,
) -> None:
    """Cross-validate methods on your own table.

    FILE is CSV, TSV, ARFF, a workbook or Parquet. Prints each method's aRRMSE, and its errors on each target.
    """
    from lwrdg_cli.datasets import read_dataset

    if params and not method_names:
        raise UserError("--param sets a parameter of --method; name the method")
    methods_by_name = {
        name: resolve_method(name, params if name in method_names else {})
        for name in ((BASELINE, *method_names) if method_names else DEFAULT_METHODS)
    }
    table = read_dataset(file, options)
    if (table.targets.nunique() == 1).all():
        raise UserError(
            f"{file}: every target is constant, so there is nothing to score; choose other --targets"
        )

    # Imported after reading, so that an invalid file is rejected without delay.
    from lwrdg_cli.experiment.cross_validation import Evaluation
    from lwrdg_cli.experiment.definition import NamedMethod
    from lwrdg_cli.experiment.evaluate import cross_validate, cross_validate_on_random_folds
    from lwrdg_cli.experiment.loading import split_user_dataset
    from lwrdg_cli.experiment.run_directory import check_output_directory
    from lwrdg_cli.experiment.run_writer import save_results
    from lwrdg_cli.report.evaluation_report import EVALUATION_FILES, format_evaluation, write_evaluation

    evaluation = Evaluation(split=split, folds=folds)
    dataset = split_user_dataset(Path(file.name.removesuffix(".gz")).stem, table, evaluation, options)
    if output_directory:
        check_output_directory(output_directory, [file], EVALUATION_FILES)
    methods = [NamedMethod(*item) for item in methods_by_name.items()]
    with redirect_stdout_to_stderr():
        results = cross_validate(dataset, methods, jobs)
        random_results = cross_validate_on_random_folds(results, table, jobs)
    if output_directory:
        save_results(results, output_directory)
        click.echo(write_evaluation(results, output_directory, random_results))
        _log.info("The scores, the plots and report.html are in %s", output_directory)
    else:
        click.echo(format_evaluation(results, random_results))
    results.raise_for_failures(output_directory)

"""`lwrdg compare`: ranks, tests and tables for scores from any source."""

import logging
from pathlib import Path
from typing import Literal

import click

from lwrdg_cli.cli.options import (
    DIRECTORY,
    ExpandedPath,
    add_read_options,
    posthoc_option,
    rope_option,
    split_names,
)
from lwrdg_cli.errors import UserError

_log = logging.getLogger(__name__)


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=ExpandedPath())
@click.option("--methods", default="", metavar="A,B", help="Only these methods, in this order.")
@click.option("--pair", "pairs", multiple=True, metavar="A,B", help="Test whether A is better than B.")
@click.option("--score", metavar="NAME", help="The column or metric to compare, if there are several.")
@click.option(
    "--dataset-column",
    "dataset_columns",
    multiple=True,
    metavar="COLUMN",
    help="The column that names the datasets; repeat it if several do together.",
)
@click.option("--method-column", metavar="COLUMN", help="The column that names the methods.")
@add_read_options
@click.option(
    "--higher-is-better/--lower-is-better",
    default=None,
    help="Higher as for accuracy or R2.  [default: lower]",
)
@click.option("--mix-protocols", is_flag=True, help="Compare runs even if their evaluation protocols differ.")
@posthoc_option
@rope_option
@click.option("--out", "output_directory", type=DIRECTORY, help="Write the tables and a report here too.")
def compare(
    files: tuple[Path, ...],
    methods: str,
    pairs: tuple[str, ...],
    score: str | None,
    dataset_columns: tuple[str, ...],
    method_column: str | None,
    encoding: str | None,
    delimiter: str | None,
    decimal: Literal[".", ","] | None,
    higher_is_better: bool | None,
    mix_protocols: bool,
    posthoc: Literal["wilcoxon", "nemenyi", "bayesian"] | None,
    rope: float | None,
    output_directory: Path | None,
) -> None:
    """Rank and test the methods in tables of scores.

    A FILE is a table or a run directory. A table has a row for each dataset and a column for each method,
    or else columns such as dataset, method and score. Several files are joined; each may hold one method.
    """
    from lwrdg_cli.datasets.options import ColumnOptions
    from lwrdg_cli.report.compare import compare_scores, write_comparison
    from lwrdg_cli.report.render.formats import format_for_terminal
    from lwrdg_cli.report.score_reader import ScoreOptions
    from lwrdg_cli.report.tables import build_display_tables

    named_pairs = []
    for pair in pairs:
        match split_names(pair):
            case [first, second]:
                named_pairs.append((first, second))
            case _:
                raise UserError(f"--pair {pair!r} is not two methods: specify them as A,B")
    read_options = ColumnOptions(encoding=encoding, delimiter=delimiter, decimal=decimal)
    comparison = compare_scores(
        files,
        ScoreOptions(split_names(methods), score, dataset_columns, method_column, read_options),
        named_pairs,
        higher_is_better=higher_is_better,
        mix_protocols=mix_protocols,
        posthoc=posthoc,
        rope=rope,
    )
    if output_directory:
        write_comparison(comparison, output_directory, files)
    click.echo(format_for_terminal(build_display_tables(comparison)))
    if output_directory:
        _log.info("The tables and the report are in %s", output_directory)

"""`lwrdg report`: regenerate the tables, tests and plots of a finished run."""

from pathlib import Path

import click

from lwrdg_cli.cli.options import (
    DIRECTORY,
    metric_option,
    per_target_option,
    posthoc_option,
    rope_option,
    split_names,
)
from lwrdg_cli.errors import UserError


@click.command()
@click.argument("directory", metavar="DIR", type=DIRECTORY)
@click.option(
    "--against", type=DIRECTORY, metavar="DIR", help="Also summarise the differences from this run's scores."
)
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    default=0.003,
    show_default=True,
    help="With --against, fail if a score differs by more than this.",
)
@click.option(
    "--add", type=DIRECTORY, metavar="DIR", help="First merge the datasets of this run of the same config."
)
@click.option("--out", "output_directory", type=DIRECTORY, help="Write the files here instead of in DIR.")
@click.option("--methods", default="", metavar="A,B", help="With --out, one table of only these methods.")
@metric_option
@per_target_option
@posthoc_option
@rope_option
def report(
    directory: Path,
    against: Path | None,
    tolerance: float,
    add: Path | None,
    output_directory: Path | None,
    methods: str,
    metric: str,
    per_target: bool,
    posthoc: str | None,
    rope: float | None,
) -> None:
    """Write a run's tables, plots and report again.

    It reads the scores in DIR, and needs no dataset and no model.
    """
    from lwrdg_cli.experiment.run_directory import merge_run_directories
    from lwrdg_cli.report.run_report import compute_score_differences, write_report

    if add:
        merge_run_directories(directory, add)
    text = write_report(
        directory,
        metric,
        per_target,
        posthoc,
        rope,
        output_directory=output_directory,
        methods=split_names(methods),
    )
    click.echo(text)
    if against is None:
        return
    differences, unmatched_keys = compute_score_differences(directory, against)
    click.echo(f"\n{differences.format_summary(str(against), decimals=6)}")
    if unmatched_keys:
        dataset, method = unmatched_keys[0]
        raise UserError(f"{method} on {dataset} has a score in only one of {directory} and {against}")
    is_within_tolerance = differences.magnitudes.round(12) <= tolerance
    if not is_within_tolerance.all():
        raise UserError(
            f"{(~is_within_tolerance).sum()} of {len(is_within_tolerance)} scores differ from {against} "
            f"by more than --tolerance {tolerance:g}"
        )

"""`lwrdg run`: a config's experiment, from data to tables."""

import logging
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lwrdg_cli.cli.options import (
    DIRECTORY,
    config_option,
    data_dir_option,
    datasets_option,
    jobs_option,
    metric_option,
    per_target_option,
    posthoc_option,
    redirect_stdout_to_stderr,
    rope_option,
)
from lwrdg_cli.errors import format_count
from lwrdg_cli.resources import count_available_cores

if TYPE_CHECKING:
    from lwrdg_cli.experiment.planning import Plan

_RUNS_DIRECTORY = Path("runs")

_log = logging.getLogger(__name__)


@click.command()
@config_option
@datasets_option
@click.option("--out", type=DIRECTORY, help="The output directory.  [default: runs/ and the config's name]")
@jobs_option
@click.option("--save-predictions", is_flag=True, help="Write each test row's predictions too.")
@click.option(
    "--store",
    type=DIRECTORY,
    default=_RUNS_DIRECTORY / "store",
    show_default=True,
    help="The store of finished folds.",
)
@data_dir_option
@click.option("--dry-run", is_flag=True, help="List the work and its estimated time, and stop.")
@click.option("--fresh", is_flag=True, help="Recompute the folds that are stored or reusable.")
@click.option("--scheduler", metavar="ADDRESS", help="Compute on this dask scheduler's workers.")
@click.option("--times", is_flag=True, help="Also time each method alone, on one fold of each dataset.")
@metric_option
@per_target_option
@posthoc_option
@rope_option
def run(
    config: str,
    datasets: list[str],
    out: Path | None,
    jobs: int | None,
    save_predictions: bool,
    store: Path,
    data_dir: Path | None,
    dry_run: bool,
    fresh: bool,
    scheduler: str | None,
    times: bool,
    metric: str,
    per_target: bool,
    posthoc: str | None,
    rope: float | None,
) -> None:
    """Run a config's experiment and print its tables.

    Each finished fold is stored at once, so the same command resumes an interrupted run.
    """
    try:
        from lwrdg_cli.api import execute_and_save
        from lwrdg_cli.experiment.loading import load_experiment
        from lwrdg_cli.experiment.planning import make_plan
        from lwrdg_cli.experiment.result_store import ResultStore
        from lwrdg_cli.report.comparison import resolve_rope
        from lwrdg_cli.report.run_report import write_report

        rope = resolve_rope(posthoc, rope)  # an invalid value is rejected before any fold is computed
        experiment = load_experiment(config, datasets, data_dir)
        result_store = ResultStore(store)
        plan = make_plan(experiment, result_store, fresh=fresh, needs_predictions=save_predictions)
        if dry_run:
            click.echo(_format_plan(plan, jobs or count_available_cores()))
            return
        output_directory = out or _RUNS_DIRECTORY / experiment.name
        with redirect_stdout_to_stderr():
            results = execute_and_save(
                plan,
                result_store,
                output_directory,
                jobs,
                scheduler,
                with_predictions=save_predictions,
                with_times=times,
            )
        click.echo(write_report(output_directory, metric, per_target, posthoc, rope))
        _log.info("The tables and the report are in %s", output_directory)
        results.raise_for_failures(output_directory)
    except KeyboardInterrupt as interrupt:
        command = "the same command without --fresh" if fresh else "the same command"
        interrupt.add_note(f"Finished folds are stored: run {command} to resume.")
        raise


def _format_plan(plan: Plan, core_count: int) -> str:
    """Return the text of --dry-run: the work for each dataset, the unused results and the estimated time."""
    from lwrdg_cli.experiment.planning import sum_estimated_seconds
    from lwrdg_cli.report.render import DisplayTable, make_cells, make_column_group
    from lwrdg_cli.report.render.formats import format_text_table

    counters = [
        Counter(key.dataset_key for key in keys) for keys in (plan.stored, plan.reused, plan.pending_keys)
    ]
    seconds_by_key: dict[str, float] = defaultdict(float)
    for task in plan.tasks:
        seconds_by_key[task.dataset_key] += task.estimated_seconds
    rows = []
    for dataset in plan.experiment.datasets:
        seconds = seconds_by_key[dataset.cache_key]
        fold_counts = [counter[dataset.cache_key] for counter in counters]
        rows.append(make_cells([dataset.name, *fold_counts, _format_duration(seconds)]))
    columns = make_column_group("", "stored", "reused", "to compute", "core time")
    lines = [format_text_table(DisplayTable("", ["dataset"], [columns], rows))]
    lines += plan.describe_other_versions() + plan.describe_unused_results()
    if method_names := plan.list_pending_methods():
        lines.append(f"Methods to compute: {', '.join(method_names)}")
    duration = _format_duration(sum_estimated_seconds(plan.tasks) / core_count)
    lines.append(
        f"{plan.format_summary()}. Estimated time: {duration} on {format_count(core_count, 'core')}."
    )
    return "\n".join(lines)


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"

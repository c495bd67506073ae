"""The commands as Python functions, for scripts and notebooks."""

import logging
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from lwrdg_cli.experiment.definition import TableLayout
from lwrdg_cli.experiment.execution.runner import execute_plan, time_methods
from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.experiment.planning import Plan, make_plan
from lwrdg_cli.experiment.result_store import ResultStore
from lwrdg_cli.experiment.results import Results
from lwrdg_cli.experiment.run_directory import CURVES, LEARNING, TIMES, check_output_directory
from lwrdg_cli.experiment.run_writer import build_score_table, save_results
from lwrdg_cli.file_io import expand_path
from lwrdg_cli.report.comparison import Comparison
from lwrdg_cli.report.files import list_report_files
from lwrdg_cli.report.run_report import write_report

_log = logging.getLogger(__name__)


def run(
    config: str | Path | Mapping[str, Any],
    *,
    datasets: Sequence[str] = (),
    out: str | Path | None = None,
    store: str | Path | None = "runs/store",
    data_dir: str | Path | None = None,
    jobs: int | None = None,
    fresh: bool = False,
) -> pd.DataFrame:
    """Run an experiment, as `lwrdg run` does.

    Parameters
    ----------
    config : str, Path or dict
        A config's path, a shipped config's name, or a config's content. The paths in a dict are relative
        to the working directory.
    datasets : list of str, default=()
        Only these of the config's datasets; all if empty.
    out : str or Path, default=None
        A directory for the scores, tables, plots and report. None writes none.
    store : str or Path, default="runs/store"
        The result store, in which finished folds are saved and looked up. None uses no store.
    data_dir : str or Path, default=None
        Where the paper's datasets are, or are fetched to. None is LWRDG_DATA_DIR, else your cache directory.
    jobs : int, default=None
        The number of cores to use; None for all. It never changes a score.
    fresh : bool, default=False
        Whether to recompute the folds that are stored or reusable.

    Returns
    -------
    scores : DataFrame
        The content of scores.csv: a row for each dataset and method. A failure has NaN and an `error`.

    Examples
    --------
    >>> from lwrdg_cli import run
    >>> run("demo.yaml").pivot(index="dataset", columns="method", values="arrmse")  # doctest: +SKIP
    """
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, or None for all cores, not {jobs!r}")
    dataset_names = [datasets] if isinstance(datasets, str) else datasets
    result_store = ResultStore(expand_path(store)) if store else None
    experiment = load_experiment(config, dataset_names, expand_path(data_dir) if data_dir else None)
    plan = make_plan(experiment, result_store, fresh=fresh)
    if out is None:
        return build_score_table(execute_plan(plan, result_store, jobs))
    results = execute_and_save(plan, result_store, expand_path(out), jobs)
    write_report(expand_path(out))
    return build_score_table(results)


def execute_and_save(
    plan: Plan,
    store: ResultStore | None,
    output_directory: Path,
    jobs: int | None,
    scheduler: str | None = None,
    *,
    with_predictions: bool = False,
    with_times: bool = False,
) -> Results:
    """Check that `output_directory` is safe to write, execute `plan`, and save its results there."""
    experiment = plan.experiment
    file_names = list_report_files(experiment.tables)
    if experiment.has_curves:
        file_names.append(CURVES)
    if experiment.has_learning_curves:
        file_names.append(LEARNING)
    if with_times:
        file_names.append(TIMES)
    check_output_directory(output_directory, experiment.input_files, file_names)
    for line in [*plan.describe_other_versions(), plan.format_summary()]:
        _log.info("%s", line)
    results = execute_plan(plan, store, jobs, scheduler)
    times = time_methods(results) if with_times else None
    save_results(results, output_directory, with_predictions=with_predictions, times=times)
    return results


class Compared(NamedTuple):
    """The result of `compare`."""

    scores: pd.DataFrame
    ranks: pd.Series
    friedman: pd.Series
    pairs: pd.DataFrame


def compare(
    scores: pd.DataFrame | str | Path | Sequence[pd.DataFrame | str | Path],
    *,
    pairs: Sequence[tuple[str, str]] = (),
    score: str | None = None,
    higher_is_better: bool | None = None,
    dataset_column: str | Sequence[str] = (),
    method_column: str | None = None,
    methods: Sequence[str] = (),
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    posthoc: str | None = None,
    rope: float | None = None,
) -> Compared:
    """Rank and test methods over datasets, as `lwrdg compare` does.

    Parameters
    ----------
    scores : DataFrame, str, Path, or a list of these
        What `run` returns, or a table with a row for each dataset and a column for each method. A path names
        such a table's file, or a run directory. Several sources are joined.
    pairs : list of (str, str), default=()
        The pairs of methods to test; all pairs if empty.
    score : str, default=None
        The column that holds the scores, in a long table that has several.
    higher_is_better : bool, default=None
        Whether the scores are such as accuracy or R². None is False, but raises ValueError if the scores'
        name or sign suggests otherwise.
    dataset_column : str or list of str, default=()
        The column that names the datasets, or several that do so together. Inferred if empty.
    method_column : str, default=None
        The column that names the methods. Inferred if None.
    methods : list of str, default=()
        Only these methods, in this order; all if empty.
    encoding, delimiter, decimal : str, default=None
        The text encoding, field delimiter and decimal separator of a text file. Detected if None.
    posthoc : {"wilcoxon", "bayesian"}, default=None
        "bayesian" adds the columns `p_first_better`, `p_equivalent` and `p_second_better` to `pairs`.
    rope : float, default=None
        For the Bayesian signed-rank test, the largest difference that counts as equivalent; 0.01 if None.

    Returns
    -------
    compared : named tuple
        `scores`, by dataset and method, as means over any seeds; the methods' average `ranks`; the
        `friedman` test's statistic and p; and `pairs`, with a row for each two-sided Wilcoxon test.
    """
    # Late imports: `lwrdg run` starts through this module.
    from lwrdg_cli.datasets.options import ColumnOptions
    from lwrdg_cli.report.compare import compare_scores
    from lwrdg_cli.report.score_reader import ScoreOptions

    if posthoc not in (None, "wilcoxon", "bayesian"):
        raise ValueError(f"posthoc={posthoc!r} is not a test of pairs: use 'wilcoxon' or 'bayesian'")
    sources = [scores] if isinstance(scores, pd.DataFrame | str | Path) else scores
    dataset_columns = [dataset_column] if isinstance(dataset_column, str) else dataset_column
    read_options = ColumnOptions(encoding=encoding, delimiter=delimiter, decimal=decimal)
    comparison = compare_scores(
        [source if isinstance(source, pd.DataFrame) else expand_path(source) for source in sources],
        ScoreOptions(methods, score, dataset_columns or (), method_column, read_options),
        pairs,
        higher_is_better=higher_is_better,
        posthoc="bayesian" if posthoc == "bayesian" else None,
        rope=rope,
    )
    tested_pairs = comparison.layout.pairs or list(combinations(comparison.methods, 2))
    layout = TableLayout(name="table", groups=[comparison.methods], pairs=tested_pairs)
    comparison = Comparison(layout, comparison.scores, comparison.rope)
    overall = comparison.rankings[0].standard
    tests = [
        [test.first, test.second, *test.outcomes, test.median, *test.interval, test.p, holm_p]
        for test, holm_p in comparison.pair_tests
    ]
    columns = ["first", "second", "won", "tied", "lost", "median", "low", "high", "p", "holm_p"]
    if comparison.bayesian_tests:
        columns += ["p_first_better", "p_equivalent", "p_second_better"]
        for row, (_, probabilities) in zip(tests, comparison.bayesian_tests, strict=True):
            row.extend(probabilities)
    return Compared(
        comparison.scores.table,
        pd.Series(overall.ranks, name="average rank"),
        pd.Series({"statistic": overall.statistic, "p": overall.p}),
        pd.DataFrame(tests, columns=columns),
    )

"""What a score costs in data and time: learning curves, run times and the Pareto front."""

from math import inf

import numpy as np
import pandas as pd

from lwrdg_cli.errors import format_count
from lwrdg_cli.experiment.results import METRICS
from lwrdg_cli.file_io import make_file_names
from lwrdg_cli.report.comparison import ScoreTable, strip_seed
from lwrdg_cli.report.render import (
    Cell,
    DisplayTable,
    Plot,
    Subsection,
    format_column,
    make_cells,
    make_column_group,
)
from lwrdg_cli.report.tables import describe_coverage, describe_excluded_datasets

_TIME_DIGIT_COUNT = 2
_MIN_SECONDS = 1e-6  # the resolution of times.csv; a time of 0 has no logarithm


def build_learning_curves(learning: pd.DataFrame, metric_name: str) -> Subsection:
    """Return a table of the scores by dataset, method and fraction, and a plot for each dataset."""
    metric = METRICS[metric_name]
    datasets = learning["dataset"].map(strip_seed)
    groups = learning.groupby([datasets, "method", "train_fraction"], sort=False)
    points = groups[["train_rows", metric_name]].mean(skipna=False)
    has_failed = groups["error"].any()
    texts = pd.Series(format_column(points[metric_name].tolist()), points.index).mask(has_failed, "failed")
    fractions = sorted(points.index.unique("train_fraction"))
    body = []
    curves: dict[str, dict[str, list[list[float]]]] = {dataset: {} for dataset in datasets}
    for (dataset, method), curve in points.groupby(level=[0, 1], sort=False):
        scores = [texts.get((dataset, method, fraction), "n/a") for fraction in fractions]
        body.append(make_cells([dataset, method, *scores]))
        curves[dataset][method] = curve.to_numpy().T.tolist()
    seed_note = "" if datasets.equals(learning["dataset"]) else ", averaged over the seeds"
    table = DisplayTable(
        title="Learning curves",
        stub=["Dataset", "Method"],
        column_groups=[make_column_group("Training rows", *(f"{100 * value:g}%" for value in fractions))],
        body=body,
        legend=f"{metric.label} on the same test folds{seed_note}, after training on a random fraction of "
        f"each training fold. {'Higher' if metric.higher_is_better else 'Lower'} is better.",
    )
    plots = [
        Plot(
            f"learning-curves.{stem}",
            f"{metric.label} against the number of training rows on {dataset}",
            "plot_learning_curves",
            {"dataset": dataset, "metric": metric.label, "curves": curves[dataset]},
        )
        for dataset, stem in make_file_names(curves).items()
    ]
    return Subsection(plots=plots, tables=[table])


def build_run_time_table(times: pd.DataFrame) -> DisplayTable:
    """Return the seconds to fit and to predict, with a row per dataset and a column per method."""
    phases = _pivot_times(times)
    table = pd.concat(phases, axis=1)
    columns = [format_column(column, _TIME_DIGIT_COUNT) for column in table.to_numpy().T.tolist()]
    body = [make_cells(row) for row in zip(table.index, *columns, strict=True)]
    legend = "CPU seconds on the last fold, with each method alone on one thread, measured by this run."
    column_groups = [make_column_group(phase, *seconds) for phase, seconds in phases.items()]
    return DisplayTable("Run times", ["Dataset"], column_groups, body, legend=legend)


def build_pareto_front(times: pd.DataFrame, scores: ScoreTable) -> Subsection:
    """Return a table and a plot of each method's mean score and time; empty if there is nothing to compare.

    The means are over the datasets on which all timed methods have both.
    """
    seconds = _pivot_times(times)["Both"].reindex(scores.datasets).clip(lower=_MIN_SECONDS)
    timed_scores = scores.table[seconds.columns]
    is_complete = (seconds.notna() & timed_scores.notna()).all(axis=1)
    if len(seconds.columns) < 2 or not is_complete.any():
        return Subsection()
    # R² may be negative. For an error, the geometric mean does not depend on each dataset's unit.
    mean_name = "mean" if scores.higher_is_better else "geometric mean"
    average_scores = pd.DataFrame.mean if scores.higher_is_better else _compute_geometric_means
    means = {
        "seconds": _compute_geometric_means(seconds[is_complete]),
        "score": average_scores(timed_scores[is_complete]),
    }
    points = pd.DataFrame(means).sort_values(["seconds", "score"], ascending=[True, scores.sign > 0])
    losses = scores.sign * points["score"]
    is_on_front = losses < losses.cummin().shift(fill_value=inf)
    seconds_texts = format_column(points["seconds"].tolist(), _TIME_DIGIT_COUNT)
    body = [
        [*make_cells([method, "yes" if is_bold else "no", text]), Cell(scores.format_value(score), is_bold)]
        for (method, score), text, is_bold in zip(
            points["score"].items(), seconds_texts, is_on_front.tolist(), strict=True
        )
    ]
    table = DisplayTable(
        title="Error against time",
        stub=["Method", "Pareto front"],
        column_groups=[make_column_group("", "Seconds", scores.metric_label)],
        body=body,
        caveats=describe_excluded_datasets([("the means", list(seconds.index[~is_complete]))]),
        legend=f"The geometric mean of the CPU seconds to fit and predict one fold, and the {mean_name} of "
        f"{scores.metric_label}. Bold: no faster method is as good. {describe_coverage(scores)}",
    )
    arguments = {
        "metric": f"{scores.metric_label}, {mean_name} of {format_count(is_complete.sum(), 'dataset')}",
        "points": points.T.to_dict("list"),
        "front": list(points.index[is_on_front]),
    }
    plot = Plot("pareto-front", "Error against time, with the Pareto front", "plot_pareto_front", arguments)
    return Subsection(plots=[plot], tables=[table])


def _pivot_times(times: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the seconds [dataset, method] of each phase, by its heading."""
    datasets = times["dataset"].map(strip_seed)
    means = times.groupby([datasets, "method"])[["fit_seconds", "predict_seconds"]].mean()
    fit_seconds, predict_seconds = (
        means[column].unstack().loc[datasets.unique(), times["method"].unique()] for column in means
    )
    return {"Fit": fit_seconds, "Predict": predict_seconds, "Both": fit_seconds + predict_seconds}


def _compute_geometric_means(table: pd.DataFrame) -> pd.Series:
    with np.errstate(divide="ignore"):
        return np.exp(np.log(table).mean())

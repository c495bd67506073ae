"""The sections of report.html that have plots: a comparison, the curves over k, and the per-fold results."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lwrdg_cli.experiment.run_directory import Manifest
from lwrdg_cli.file_io import make_file_names
from lwrdg_cli.report.comparison import Comparison, PosthocResult, ScoreTable, strip_seed
from lwrdg_cli.report.render import DisplayTable, Plot, Section, Subsection
from lwrdg_cli.report.statistics import ALPHA, find_cliques
from lwrdg_cli.report.tables import build_posthoc_tables

_MODEL_KEYS = ("regressor", "base", "params")  # the settings that a local method shares with its global one


def build_comparison_section(
    comparison: Comparison,
    tables: list[DisplayTable],
    stem: str,
    extra_subsections: Sequence[Subsection] = (),
) -> Section:
    """Return the scores, tests, critical-difference diagram and pair plots. `stem` names the files."""
    score_table, *test_tables = tables
    subsections = [Subsection(tables=[score_table])]
    subsections += [
        Subsection(table.title, tables=[table])
        for table in test_tables
        if table.kind not in ("all-pairs", "effect-sizes", "published")
    ]
    if comparison.posthoc:
        matrix, effect_sizes = build_posthoc_tables(comparison, comparison.posthoc)
        subsections += [
            _build_diagram_subsection(comparison.posthoc, matrix, stem),
            Subsection(effect_sizes.title, tables=[effect_sizes], is_collapsed=True),
        ]
    pair_plots = [
        _make_pair_plot(comparison.scores, test.first, test.second)
        for test, _ in comparison.pair_tests
        if test.dataset_count
    ]
    if pair_plots:
        text = "A point for each dataset: blue where the vertical axis's method is better, else orange."
        subsections.append(Subsection("Pairwise comparisons", text, pair_plots))
    return Section(comparison.title, [*subsections, *extra_subsections])


def _build_diagram_subsection(posthoc: PosthocResult, table: DisplayTable, stem: str) -> Subsection:
    text = (
        "Two methods have dots on the same bar if and only if their adjusted p in the table below is "
        f"{ALPHA} or more. Where a bar is dotted, it passes over methods that are not on it."
    )
    plot = Plot(
        f"{stem}.critical-difference",
        "The methods by average rank, with bars that join those that do not differ significantly",
        "plot_critical_difference",
        {
            "ranks": posthoc.ranks,
            "cliques": find_cliques(posthoc.adjusted_p >= ALPHA),
            "dataset_count": posthoc.dataset_count,
        },
    )
    return Subsection("Critical-difference diagram", text, [plot], [table])


def _make_pair_plot(scores: ScoreTable, first: str, second: str) -> Plot:
    stems = make_file_names(scores.table.columns)
    complete_rows = scores.table[[first, second]].dropna()
    points = dict(zip(complete_rows.index, complete_rows.to_numpy().tolist(), strict=True))
    arguments = {"first": first, "second": second, "scores": points, "sign": scores.sign}
    return Plot(f"pair.{stems[first]}.{stems[second]}", f"{first} against {second}", "plot_pair", arguments)


def build_curve_section(
    curves: pd.DataFrame, column: str, manifest: Manifest, scores: ScoreTable, published_scores: pd.Series
) -> Section:
    """Plot `column` against k for each dataset and model: a panel per kernel, and a curve per weighting."""
    means = curves.groupby([curves["dataset"].map(strip_seed), "method", "k"], sort=False)[column].mean()
    global_methods = {
        _describe_model(settings): method
        for method, settings in manifest.methods.items()
        if "weighting" not in settings and method in scores.table.columns
    }
    figures: dict[tuple[str, str], dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for (dataset, method), method_means in means.groupby(level=[0, 1], sort=False):
        settings = manifest.methods[manifest.curves[method]]
        scores_by_k = method_means.droplevel([0, 1]).sort_index()
        panel_title = " ".join(settings[key] for key in ("regressor", "kernel") if key in settings)
        curve = {
            "name": method,
            "k": scores_by_k.index.tolist(),
            "scores": scores_by_k.round(6).tolist(),
            "published": published_scores.get((dataset, method)),
        }
        figures[dataset, _describe_model(settings)][panel_title].append(curve)
    stems = make_file_names(name for key in figures for name in key)
    plots = []
    for (dataset, model), panels in figures.items():
        global_method = global_methods.get(model)
        arguments = {
            "dataset": dataset,
            "metric": scores.metric_label,
            "panels": panels,
            "global_score": round(float(scores.table.at[dataset, global_method]), 6)
            if global_method
            else None,
        }
        name = f"curves.{stems[dataset]}.{stems[model]}"
        plots.append(Plot(name, f"Error against k on {dataset}", "plot_error_against_k", arguments))
    text = (
        "Each point is a full cross-validation at one fixed k, so a curve's minimum is optimistic. "
        "A dashed line is the value published for the curve of its colour, and a dotted one the global "
        "model's score."
    )
    return Section("Error against k", [Subsection(text=text, plots=plots)])


def _describe_model(settings: dict[str, Any]) -> str:
    return " ".join(str(settings[key]) for key in _MODEL_KEYS if key in settings)


def build_fold_sections(folds: pd.DataFrame) -> list[Section]:
    """Return the plots of the k that the folds chose and of their scores, where `folds` has such values."""
    sections = []
    datasets, methods, ks = _group_fold_values(folds, "k")
    if datasets:
        text = "Each bar shows the fraction of the folds in which the method used each number of neighbours."
        arguments = {"datasets": datasets, "methods": methods, "values": ks}
        plot = Plot("chosen-k", text, "plot_chosen_k", arguments)
        sections.append(Section("The chosen k", [Subsection(text=text, plots=[plot])]))
    datasets, methods, scores = _group_fold_values(folds, "arrmse")
    if any(len(fold_scores) > 1 for row in scores for fold_scores in row):
        text = (
            "Box plots of the folds' scores: the range, the quartiles and the median. "
            "Each dataset has its own scale, whose limits are on the right."
        )
        quantiles = [[_compute_five_number_summary(fold_scores) for fold_scores in row] for row in scores]
        arguments = {"datasets": datasets, "methods": methods, "quantiles": quantiles}
        plot = Plot("fold-spread", text, "plot_fold_spread", arguments)
        sections.append(Section("Spread over folds", [Subsection(text=text, plots=[plot])]))
    return sections


def _group_fold_values(
    folds: pd.DataFrame, column: str
) -> tuple[list[str], list[str], list[list[list[Any]]]]:
    """Return the datasets and methods with any value in `column`, and the values [dataset][method][fold]."""
    rows = folds[["dataset", "method", column]].dropna()
    values = defaultdict(list)
    for dataset, method, value in rows.to_numpy(object).tolist():
        values[dataset, method].append(value)
    datasets, methods = list(rows["dataset"].unique()), list(rows["method"].unique())
    return datasets, methods, [[values[dataset, method] for method in methods] for dataset in datasets]


def _compute_five_number_summary(values: list[float]) -> list[float]:
    """Return the minimum, quartiles and maximum. Unlike `np.quantile`, this accepts infinite values."""
    positions = np.linspace(0, len(values) - 1, 5)
    return np.interp(positions, range(len(values)), sorted(values)).round(6).tolist() if values else []

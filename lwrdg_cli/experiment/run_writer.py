"""Conversion of results to the files of a run directory: tables, manifest, predictions and error log."""

import json
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version
from math import nan
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
from llvmlite.binding import get_host_cpu_name

from lwrdg_cli.experiment.cross_validation import Evaluation
from lwrdg_cli.experiment.definition import FoldKey, SplitDataset, get_library_versions
from lwrdg_cli.experiment.result_store import FoldResult, compute_task_id
from lwrdg_cli.experiment.results import METRICS, ErrorSums, Result, Results
from lwrdg_cli.experiment.run_directory import (
    CURVE_COLUMNS,
    ERROR_LOG,
    FOLD_COLUMNS,
    PREDICTIONS,
    SCORE_COLUMNS,
    Manifest,
    Run,
    is_run_directory,
    read_manifest_fields,
    serialise_fold_result,
    write_run,
)
from lwrdg_cli.file_io import OutputDirectory, format_csv, make_file_names
from lwrdg_cli.methods.registry import PAPER_METHODS
from lwrdg_cli.methods.spec import NAMED_METHODS

_RECORDED_PACKAGES = ["lwrdg", "numba", "numpy", "pandas", "scikit-learn", "scipy"]
# Inferred: with two folds, global SST matches the paper's values to three decimals.
_PAPER_TWO_FOLD_DATASETS = ("scm1d", "scm20d")


def save_results(
    results: Results, directory: Path, *, with_predictions: bool = False, times: pd.DataFrame | None = None
) -> None:
    """Write `results` as a run directory. An earlier run's predictions stay only if they belong to them."""
    by_file_name = _index_by_file_name(results)
    prediction_keys = {name: _join_result_keys(result) for name, result in by_file_name.items()}
    previous_keys = (
        read_manifest_fields(directory).get(PREDICTIONS, {}) if is_run_directory(directory) else {}
    )
    previous_names = previous_keys.keys() & {path.name for path in (directory / PREDICTIONS).glob("*.csv")}
    stale_names = {name for name in previous_names if previous_keys[name] != prediction_keys.get(name)}
    if not with_predictions:
        prediction_keys = {name: prediction_keys[name] for name in sorted(previous_names - stale_names)}
    curves, curve_methods = _build_curves(results)
    learning = _build_learning_curves(results)
    manifest = _build_manifest(
        results,
        predictions=prediction_keys,
        curves=curve_methods,
        timed=times is not None,
        has_learning_curves=learning is not None,
    )
    fold_rows = [row for result in results.items for row in _iter_fold_rows(result)]
    folds = pd.DataFrame(fold_rows, columns=list(FOLD_COLUMNS)).astype({"k": "Int64"})
    run = Run(build_score_table(results), folds, manifest, curves, times, learning)
    write_run(run, directory, [ERROR_LOG, *(f"{PREDICTIONS}/{name}" for name in stale_names)])

    output_directory = OutputDirectory(directory)
    if with_predictions:
        for name, result in by_file_name.items():
            output_directory.write_files(
                {f"{PREDICTIONS}/{name}": format_csv(_build_prediction_table(result))}
            )
    if error_log := _format_error_log(results):
        output_directory.write_files({ERROR_LOG: error_log})


def build_score_table(results: Results) -> pd.DataFrame:
    """Return the content of scores.csv: a row for each dataset and method."""
    rows = [
        {
            "dataset": result.dataset.name,
            "method": result.method,
            "arrmse": result.arrmse,
            "pooled_arrmse": result.pooled_arrmse,
            "scoring": result.scoring,
            "seconds": _sum_unshared_seconds(result),
            "error": result.error,
        }
        for result in results.items
    ]
    return pd.DataFrame(rows, columns=list(SCORE_COLUMNS))


def _sum_unshared_seconds(result: Result) -> float:
    """Return the method's CPU time, or NaN if it shared a task, whose time cannot be attributed to it."""
    ran_alone = all(fold.task == compute_task_id([fold.key]) for fold in result.fold_results)
    return round(sum(fold.seconds for fold in result.fold_results), 6) if ran_alone else nan


def _iter_fold_rows(result: Result) -> Iterator[dict[str, Any]]:
    for fold_index, fold_result in result.folds.items():
        errors = ErrorSums.from_fold_results([fold_result])
        yield {
            "dataset": result.dataset.name,
            "method": result.method,
            "fold": fold_index,
            "arrmse": errors.compute_arrmse() if errors.has_fold_scores else nan,
            **serialise_fold_result(fold_result),
        }


def _build_curves(results: Results) -> tuple[pd.DataFrame | None, dict[str, str]]:
    """Return the content of curves.csv, and for each curve's name a method that has its settings.

    A curve comes from one method, or from several that differ only in a fixed k.
    """
    points = [(result.method, k, point) for result in results.items for k, point in result.curve.items()]
    methods = {name: name for name, _, _ in points}
    for family in results.experiment.fixed_k_families:
        first_name = next(iter(family))
        stem = re.sub(r"[\W_]*((?<![a-z])k[\W_]*)?\d+\W*$", "", first_name)  # "mine" for "mine-k10"
        name = stem if stem and stem not in methods else first_name
        methods[name] = first_name
        points += [
            (name, family[result.method], result)
            for result in results.items
            if result.method in family and not result.error
        ]
    rows = [[point.dataset.name, name, k, point.arrmse, point.pooled_arrmse] for name, k, point in points]
    return pd.DataFrame(rows, columns=list(CURVE_COLUMNS)).round(9) if rows else None, methods


def _build_learning_curves(results: Results) -> pd.DataFrame | None:
    """Return the content of learning.csv: each point under every metric, since folds.csv lacks its folds."""
    curves = defaultdict(list)
    for point in results.learning_items:
        curves[point.dataset, point.method].append(point)
    rows = [
        {
            "dataset": point.dataset.name,
            "method": point.method,
            "train_fraction": point.train_fraction,
            "train_rows": round(point.train_fraction * fmean(size for size, _ in point.dataset.folds.sizes)),
            **{
                name: nan if point.failures else metric.score(point.errors)
                for name, metric in METRICS.items()
            },
            "error": point.error,
        }
        for result in results.items
        if (result.dataset, result.method) in curves
        for point in [*curves[result.dataset, result.method], result]
    ]
    return pd.DataFrame(rows) if rows else None


def _index_by_file_name(results: Results) -> dict[str, Result]:
    dataset_stems = make_file_names(result.dataset.name for result in results.items)
    method_stems = make_file_names(result.method for result in results.items)
    return {
        f"{dataset_stems[result.dataset.name]}.{method_stems[result.method]}.csv": result
        for result in results.items
        if not result.failures
    }


def _join_result_keys(result: Result) -> str:
    """Return the DATA/FOLDS/METHOD of the folds: several if different library versions computed them."""
    return " ".join(dict.fromkeys(FoldKey(fold.key).result_key for fold in result.fold_results))


def _build_prediction_table(result: Result) -> pd.DataFrame:
    table = result.get_predictions()
    fold_indices = pd.concat(
        pd.Series(index, index=fold.test) for index, fold in enumerate(result.dataset.folds)
    )
    table.insert(0, "fold", fold_indices, allow_duplicates=True)
    table.insert(
        0, "row", result.dataset.source.load_values().source_rows[table.index], allow_duplicates=True
    )
    return table


def _format_error_log(results: Results) -> str:
    return "\n".join(
        f"{result.description} ({failure.key}): {failure.message}\n{failure.traceback}"
        for result in results.all_items
        for failure in result.failures
    )


def _build_manifest(results: Results, **fields: Any) -> Manifest:
    experiment = results.experiment
    folds = experiment.datasets[0].folds
    holdout = folds.evaluation.holdout
    seeds = list(dict.fromkeys(dataset.folds.evaluation.seed for dataset in experiment.datasets))
    return Manifest(
        name=experiment.name,
        config=json.loads(json.dumps(experiment.config, default=str, skipkeys=True)),  # YAML has dates
        datasets={dataset.name: _describe_dataset(dataset) for dataset in experiment.datasets},
        methods={method.name: method.settings for method in experiment.methods},
        evaluation={
            **(
                {"holdout": holdout}
                if holdout
                else {"folds": folds.evaluation.folds or folds.requested_count}
            ),
            "split": folds.splitter.name,
            "seed": seeds if len(seeds) > 1 else seeds[0],
            "shuffle": folds.splitter.is_independent,
        },
        comparable={
            "datasets": [dataset.name for dataset in experiment.datasets if _matches_paper(dataset)],
            "methods": [
                method.name
                for method in experiment.methods
                if method.name in PAPER_METHODS
                and method.settings == NAMED_METHODS[method.name].get_settings()
            ],
        },
        tables=experiment.tables,
        versions={
            "python": platform.python_version(),
            **{name: version(name) for name in _RECORDED_PACKAGES},
        },
        reused_versions=_find_reused_versions(results),
        hardware={
            "system": platform.system(),
            "machine": platform.machine(),
            "cpu": get_host_cpu_name(),
            "cores": os.cpu_count(),  # of the hardware, whatever this process may use
        },
        core_hours=_sum_core_hours(results),
        **fields,
    )


def _describe_dataset(dataset: SplitDataset) -> dict[str, Any]:
    source = dataset.source
    return {
        "sha256": source.sha256,
        "catalogued": source.catalogue_name is not None,
        "rows": source.rows,
        "inputs": source.inputs,
        "targets": source.targets,
        "target_names": None if source.catalogue_name else list(source.load_values().targets),
        "protocol": dataset.folds.protocol,
        "base_name": dataset.base_name or dataset.name,
        "seed": dataset.folds.evaluation.seed,
    }


def _matches_paper(dataset: SplitDataset) -> bool:
    """Return whether `dataset` has the paper's name, data and folds."""
    fold_counts = (10, 2) if dataset.name in _PAPER_TWO_FOLD_DATASETS else (10,)
    paper_keys = [Evaluation(folds=count).make_folds(dataset.source.rows).cache_key for count in fold_counts]
    return dataset.name == dataset.source.catalogue_name and dataset.folds.cache_key in paper_keys


def _iter_fold_results(results: Results) -> Iterator[tuple[Result, FoldResult]]:
    """Yield each result with each of its fold results, including those of all points of its curve."""
    for result in results.all_items:
        for point in result.curve.values() or [result]:
            for fold_result in point.fold_results:
                yield result, fold_result


def _find_reused_versions(results: Results) -> dict[str, dict[str, str]]:
    """Return the library versions of each DATA/FOLDS/METHOD that the installed versions did not compute."""
    installed = {method.name: get_library_versions(method.settings) for method in results.experiment.methods}
    return {
        FoldKey(fold_result.key).result_key: versions
        for result, fold_result in _iter_fold_results(results)
        if (versions := get_library_versions(fold_result.settings)) and versions != installed[result.method]
    }


def _sum_core_hours(results: Results) -> dict[str, float]:
    """Return the CPU time that each dataset's results took to compute, in this run or an earlier one."""
    seconds: dict[str, dict[str, float]] = {dataset.name: {} for dataset in results.experiment.datasets}
    for result, fold_result in _iter_fold_results(results):
        seconds[result.dataset.name][fold_result.key] = fold_result.seconds
    return {name: round(sum(by_key.values()) / 3600, 6) for name, by_key in seconds.items()}

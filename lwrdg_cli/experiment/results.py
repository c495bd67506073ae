"""Collection of fold results into each method's score on each dataset, and the metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import nan
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from lwrdg_cli.engine.arrays import Floats
from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.definition import Experiment, NamedMethod, SplitDataset
from lwrdg_cli.experiment.result_store import Failure, FoldResult, Outcome
from lwrdg_cli.experiment.run_directory import ERROR_LOG
from lwrdg_cli.metrics import compute_mean_rrmse, compute_rrmse


class ErrorSums(NamedTuple):
    """Sums over the observed test cells, by [fold, target]. Absolute errors that a result lacks are NaN."""

    squared: Floats
    baseline: Floats
    absolute: Floats
    rows: Floats

    @classmethod
    def from_fold_results(cls, results: Sequence[FoldResult]) -> ErrorSums:
        """Stack the sums of `results`."""
        target_count = len(results[0].squared_errors)
        return cls(
            squared=np.array([result.squared_errors for result in results], float),
            baseline=np.array([result.baseline_errors for result in results], float),
            absolute=np.array([result.absolute_errors or [nan] * target_count for result in results], float),
            rows=np.array(
                [result.test_counts or [result.test_rows] * target_count for result in results], float
            ),
        )

    @property
    def pooled(self) -> ErrorSums:
        """The sums over all folds, as a single fold."""
        return ErrorSums(*np.sum(self, axis=1, keepdims=True))

    @property
    def has_fold_scores(self) -> bool:
        """Whether every fold has an RRMSE: several test rows, and no baseline error of zero."""
        return bool((self.rows > 1).all() and (self.baseline > 0).all())

    @property
    def as_scored(self) -> ErrorSums:
        """The sums that aRRMSE uses: pooled only if some fold has no RRMSE."""
        return self if self.has_fold_scores else self.pooled

    def compute_means(self, sums: Floats) -> Floats:
        """Divide `sums` [fold, target] by the number of cells. The result is NaN where there is none."""
        return sums / np.where(self.rows > 0, self.rows, nan)

    def compute_arrmse(self) -> float:
        """Return the mean RRMSE over these folds and targets."""
        return compute_mean_rrmse(self.squared, self.baseline)


class Metric(NamedTuple):
    """A score that is a formula over error sums, so that it applies to stored results too."""

    label: str
    description: str
    formula: Callable[[ErrorSums], Floats]  # by [fold, target]
    is_pooled: bool = True
    higher_is_better: bool = False

    def compute_target_scores(self, errors: ErrorSums) -> Floats:
        """Return each target's score; NaN where it is undefined, like a constant target's relative error."""
        return self.formula(errors.pooled if self.is_pooled else errors.as_scored).mean(axis=0)

    def score(self, errors: ErrorSums) -> float:
        """Return the mean over the targets that have a score."""
        scores = [score for score in self.compute_target_scores(errors) if not np.isnan(score)]
        return float(np.mean(scores)) if scores else nan


def _compute_relative_errors(errors: ErrorSums) -> Floats:
    return compute_rrmse(errors.squared, errors.baseline)


METRICS = {
    "arrmse": Metric(
        "aRRMSE",
        "the error over that of the training mean, averaged over targets and folds",
        _compute_relative_errors,
        is_pooled=False,
    ),
    "pooled": Metric(
        "Pooled aRRMSE",
        "all folds' error over that of the training mean, averaged over targets",
        _compute_relative_errors,
    ),
    "rmse": Metric(
        "RMSE",
        "the root mean squared error, averaged over targets",
        lambda errors: np.sqrt(errors.compute_means(errors.squared)),
    ),
    "mae": Metric(
        "MAE",
        "the mean absolute error, averaged over targets",
        lambda errors: errors.compute_means(errors.absolute),
    ),
    "r2": Metric(
        "R²",
        "the fraction of the training mean's squared error that the method removes, averaged over targets",
        lambda errors: 1 - _compute_relative_errors(errors) ** 2,
        higher_is_better=True,
    ),
}


@dataclass(frozen=True)
class Result:
    """One method's result on one dataset. If any fold failed, its scores are NaN."""

    dataset: SplitDataset
    method: str
    folds: dict[int, FoldResult]
    failures: list[Failure] = field(default_factory=list)
    curve: dict[int, Result] = field(default_factory=dict)  # by fixed k; this result is the best of them
    train_fraction: float = 1.0

    @property
    def description(self) -> str:
        """The method, the dataset and any fraction of its training rows, for a message."""
        suffix = f" with train_fractions {self.train_fraction:g}" if self.train_fraction < 1 else ""
        return f"{self.method} on {self.dataset.name}{suffix}"

    @property
    def fold_results(self) -> list[FoldResult]:
        """The fold results, in the order of the folds."""
        return list(self.folds.values())

    @property
    def error(self) -> str:
        """The message of the first failure; empty if there is none."""
        return self.failures[0].message if self.failures else ""

    @cached_property
    def errors(self) -> ErrorSums:
        """The error sums of all folds."""
        return ErrorSums.from_fold_results(self.fold_results)

    @property
    def scoring(self) -> str:
        """How `arrmse` combines the folds: "per-fold" or "pooled"."""
        return "per-fold" if self.failures or self.errors.has_fold_scores else "pooled"

    @cached_property
    def arrmse(self) -> float:
        """The mean of the folds' aRRMSE, or the pooled aRRMSE if some fold has none."""
        return nan if self.failures else self.errors.as_scored.compute_arrmse()

    @property
    def pooled_arrmse(self) -> float:
        """The aRRMSE of the errors summed over all folds."""
        return nan if self.failures else self.errors.pooled.compute_arrmse()

    def get_predictions(self) -> pd.DataFrame:
        """Return the predictions, with a column for each target, indexed by row index in the dataset."""
        row_indices = np.concatenate([self.dataset.folds[fold_index].test for fold_index in self.folds])
        values = np.concatenate([fold_result.predictions for fold_result in self.fold_results])
        return pd.DataFrame(
            values, row_indices, self.dataset.source.load_values().targets.columns
        ).sort_index()


@dataclass(frozen=True)
class Results:
    """The result of each method on each dataset of an experiment."""

    experiment: Experiment
    items: list[Result]
    learning_items: list[Result]  # the points of the learning curves with a `train_fraction` below 1

    @property
    def all_items(self) -> list[Result]:
        """The results for all fractions of the training rows."""
        return self.items + self.learning_items

    def raise_for_failures(self, output_directory: Path | None) -> None:
        """Raise UserError if any fold failed. `output_directory` is where the results were saved."""
        if failed := [result for result in self.all_items if result.failures]:
            first = failed[0]
            hint = f" Tracebacks are in {output_directory / ERROR_LOG}." if output_directory else ""
            raise UserError(
                f"{len(failed)} of {len(self.all_items)} cells failed, first {first.description}: "
                f"{first.error.rstrip('.')}.{hint}"
            )


def collect_results(experiment: Experiment, outcomes: Mapping[str, Outcome]) -> Results:
    """Group `outcomes`, which has each required key, by dataset and method."""
    results = []
    learning_results = []
    for dataset in experiment.datasets:
        for method in experiment.methods:
            if method.name not in dataset.skipped_methods:
                *points, result = (
                    _collect_result(dataset, method, fraction, outcomes)
                    for fraction in dataset.train_fractions
                )
                results.append(result)
                learning_results += points
        for name, by_dataset in experiment.external_results.items():
            if dataset.name in by_dataset:
                results.append(Result(dataset, name, dict(enumerate(by_dataset[dataset.name]))))
    return Results(experiment, results, learning_results)


def _collect_result(
    dataset: SplitDataset, method: NamedMethod, train_fraction: float, outcomes: Mapping[str, Outcome]
) -> Result:
    """Return the method's result or, for a curve, that of its best k or of its first failed k."""
    candidates = []
    for _, keys in method.iter_fold_keys(dataset, train_fraction):
        by_fold = {fold_index: outcomes[key] for fold_index, key in keys.items()}
        fold_results = {
            index: outcome for index, outcome in by_fold.items() if isinstance(outcome, FoldResult)
        }
        failures = [outcome for outcome in by_fold.values() if isinstance(outcome, Failure)]
        candidates.append(Result(dataset, method.name, fold_results, failures, train_fraction=train_fraction))
        if failures:
            return candidates[-1]
    best = min(candidates, key=lambda result: result.arrmse)
    return replace(best, curve=dict(zip(method.get_curve_k_values(dataset), candidates, strict=False)))

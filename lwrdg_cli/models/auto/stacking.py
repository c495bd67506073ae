"""Stacking: fit the base learners, and weight them for each target by their out-of-fold predictions.

Inputs and targets are z-scores, so the training mean predicts 0. Its weight is 1 minus the sum of the others.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.optimize import nnls
from sklearn.neighbors import NearestNeighbors

from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.models.auto.base_learners import FALLBACK_LEARNERS, JOINT_LEARNERS
from lwrdg_cli.models.auto.problem import (
    BaseLearner,
    Predictor,
    RegressionProblem,
    TargetBlock,
    find_target_blocks,
    fit_blocks,
)
from lwrdg_cli.models.auto.transformers import RankTransformer
from lwrdg_cli.models.auto_budget import MIN_ROWS, find_over_budget_learners
from lwrdg_cli.models.linear import get_threadpool_controller

_LARGE_ALLOCATION_BYTES = 30_000_000

# The strengths of two priors on the weights, in rows of effective sample size.
_POOLING_PRIOR_ROWS = 30  # toward the weights that are optimal for all targets
_RIDGE_PRIOR_ROWS = 10  # against concentrating the weight on one learner
_MAX_POOLED_ERROR_RATIO = 10  # a learner's mean squared error over the best learner's
_SIGNIFICANT_T_STATISTIC = 2

_MAX_REFERENCE_ROWS = 12_000
_MAX_CALIBRATION_ROWS = 2_000
_NOVELTY_QUANTILE = 0.99  # of the training rows' nearest-neighbour distances
_FULL_NOVELTY_RATIO = 1.5  # a query's nearest-neighbour distance over that quantile


class OutOfFoldPredictions(NamedTuple):
    """The training data of the weights. Predictions and targets are centred on their fold's training mean."""

    predictions: Floats  # [learner, row, target]
    targets: Floats  # [row, target]
    cluster_ids: Ints | None = None  # [row]: a cluster counts as one observation
    fallback_weights: Floats | None = None  # [learner]: an average that the stack must prove to beat

    def sum_by_cluster(self, values: Floats) -> Floats:
        """Reduce [row, target] to [cluster, target]. Without `cluster_ids`, each row is a cluster."""
        if self.cluster_ids is None:
            return values
        return pd.DataFrame(values).groupby(self.cluster_ids).sum().to_numpy()


class NoveltyDetector(NamedTuple):
    """Scores a query by the distance to its nearest training row.

    A row that is held out at random has training rows nearby. Out-of-fold errors therefore say little about
    a query that has none, such as a later part of a time series. Distances are between ranks, so that the
    heavy tail of one input does not make a row novel.
    """

    rank_transformer: RankTransformer
    reference_points: Floats  # [row, input]
    distance_threshold: float

    @classmethod
    def from_inputs(cls, inputs: Floats, seed: int) -> Self:
        """Fit to a sample of the distinct training rows."""
        rank_transformer = RankTransformer.from_table(inputs)
        distinct_rows = np.random.default_rng(seed).permutation(np.unique(inputs, axis=0))
        points = np.ascontiguousarray(rank_transformer.transform(distinct_rows[:_MAX_REFERENCE_ROWS]))
        # The first neighbour of a reference point is the point itself.
        distances = _compute_kth_distances(points[:_MAX_CALIBRATION_ROWS], points, k=2)
        return cls(rank_transformer, points, float(np.quantile(distances, _NOVELTY_QUANTILE)))

    def compute_novelty(self, queries: Floats) -> Floats:
        """Return [query]: 0 up to `distance_threshold`, and then rising linearly to 1."""
        points = self.rank_transformer.transform(queries)
        distances = _compute_kth_distances(points, self.reference_points, k=1)
        return np.interp(distances, self.distance_threshold * np.array([1, _FULL_NOVELTY_RATIO]), [0, 1])


def _compute_kth_distances(queries: Floats, points: Floats, k: int) -> Floats:
    """Return each query's Euclidean distance to the `k`-th nearest of `points`."""
    distances, _ = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(points).kneighbors(queries)
    return distances[:, -1]


class Ensemble(NamedTuple):
    """The fitted base learners."""

    models: dict[str, Predictor]
    names: list[str]  # of the predictions: "learner", or "learner/variant" for each variant
    lower_bounds: Floats  # [target]
    upper_bounds: Floats  # [target]
    novelty_detector: NoveltyDetector | None  # None for dependent rows, whose folds already test novel rows

    def predict(self, queries: Floats, weights: Floats) -> Floats:
        """Return [query, target]. A query's novelty moves `weights` toward the extrapolation weights."""
        shape = (len(queries), len(self.lower_bounds))
        with get_threadpool_controller().limit(limits=1):
            predictions = _join_variants([model.predict(queries) for model in self.models.values()], shape)
            predictions = np.clip(predictions, self.lower_bounds, self.upper_bounds)
            interpolated = blend_predictions(weights, predictions)
            if self.novelty_detector is None:
                return interpolated
            novelty = self.novelty_detector.compute_novelty(queries)
        extrapolated = blend_predictions(compute_extrapolation_weights(weights, self.names), predictions)
        return interpolated + novelty[:, None] * (extrapolated - interpolated)


def _join_variants(predictions: list[Floats], shape: tuple[int, ...]) -> Floats:
    """Concatenate arrays of `shape` or [variant, *shape] to [learner or variant, *shape]."""
    return np.concatenate([np.empty((0, *shape)), *(array.reshape(-1, *shape) for array in predictions)])


def fit_ensemble(
    problem: RegressionProblem, learners: dict[str, BaseLearner], thread_count: int
) -> tuple[Ensemble, list[tuple[TargetBlock, OutOfFoldPredictions]]]:
    """Fit `learners` in parallel, each on one BLAS thread, so that rounding is independent of `thread_count`.

    Also return, for each block of the targets, its tested cells and their out-of-fold predictions.
    """
    # A learner may extrapolate beyond the training range, by at most the length of that range.
    minima, maxima = np.fmin.reduce(problem.targets), np.fmax.reduce(problem.targets)
    bounds = 2 * minima - maxima, 2 * maxima - minima
    if not learners:
        return Ensemble({}, [], *bounds, None), []
    # Freeing a large block raises glibc's mmap threshold. Smaller blocks are then reused without page faults.
    np.empty(_LARGE_ALLOCATION_BYTES, np.uint8)
    with get_threadpool_controller().limit(limits=1, user_api="blas"):
        fits = Parallel(thread_count, backend="threading")(
            delayed(learner if name in JOINT_LEARNERS else partial(fit_blocks, learner))(problem)
            for name, learner in learners.items()
        )
    detector = None
    if problem.splitter.is_independent:
        with get_threadpool_controller().limit(limits=1):
            detector = NoveltyDetector.from_inputs(problem.inputs, problem.seed)
    models = {name: fit.model for name, fit in zip(learners, fits, strict=True)}
    names = []
    for name, fit in zip(learners, fits, strict=True):
        names += [f"{name}/{variant}" for variant in fit.variants] or [name]
    predictions = np.clip(_join_variants([fit.out_of_fold for fit in fits], problem.targets.shape), *bounds)
    out_of_fold = [
        _collect_predictions(problem, block, predictions, names)
        for block in find_target_blocks(problem.targets)
    ]
    return Ensemble(models, names, *bounds, detector), out_of_fold


def find_drop_reasons(names: list[str], problem: RegressionProblem) -> dict[str, str]:
    """Map each of `names` that cannot be fitted, or would be too slow, to the reason."""
    row_count, input_count = problem.inputs.shape
    target_count = problem.targets.shape[1]
    if row_count < MIN_ROWS:
        return dict.fromkeys(names, f"under {MIN_ROWS} rows")
    if not input_count or not target_count:
        return dict.fromkeys(names, "no target varies" if input_count else "no input varies")
    blocks = find_target_blocks(problem.targets)
    reasons = find_over_budget_learners(row_count, input_count, max(len(block.columns) for block in blocks))
    return {name: reason for name, reason in reasons.items() if name in names}


def _collect_predictions(
    problem: RegressionProblem, block: TargetBlock, predictions: Floats, names: list[str]
) -> tuple[TargetBlock, OutOfFoldPredictions]:
    """Return the cells of `block` that all learners test, and their part of `predictions`.

    With dependent rows it is centred on each fold's training mean. The mean of all rows would leak the
    targets of a held-out group or period.
    """
    problem, predictions = problem.select_targets(block), predictions[:, block.rows[:, None], block.columns]
    is_tested = ~np.isnan(predictions[:, :, 0]).any(axis=0)
    means = np.zeros_like(problem.targets)
    cluster_ids = problem.cluster_ids
    if cluster_ids is not None:
        cluster_ids = cluster_ids[is_tested]
        for fold in problem.make_folds():
            means[fold.test] = problem.targets[fold.train].mean(axis=0)
    is_fallback = np.isin(names, FALLBACK_LEARNERS)
    return block._replace(rows=block.rows[is_tested]), OutOfFoldPredictions(
        (predictions - means)[:, is_tested],
        (problem.targets - means)[is_tested],
        cluster_ids,
        is_fallback / is_fallback.sum() if is_fallback.sum() == len(FALLBACK_LEARNERS) else None,
    )


def blend_predictions(weights: Floats, predictions: Floats) -> Floats:
    """Return the sum [row, target] of `predictions` [learner, row, target] by `weights` [learner, target]."""
    return np.einsum("mt,mrt->rt", weights, predictions)


def compute_stacking_weights(out_of_fold: OutOfFoldPredictions) -> Floats:
    """Return least-squares weights [learner, target], shrunk toward the fallback and the training mean."""
    weights = compute_least_squares_weights(out_of_fold)
    if out_of_fold.fallback_weights is not None:
        fallback = np.outer(out_of_fold.fallback_weights, weights.sum(axis=0))
        baseline = blend_predictions(fallback, out_of_fold.predictions)
        weights = fallback + (weights - fallback) * compute_shrinkage_factor(weights, out_of_fold, baseline)
    return weights * compute_shrinkage_factor(weights, out_of_fold)


def compute_least_squares_weights(
    out_of_fold: OutOfFoldPredictions, pooling_prior_rows: float = _POOLING_PRIOR_ROWS
) -> Floats:
    """Return the non-negative weights [learner, target] that minimise the regularised out-of-fold error.

    The training mean takes part as a last learner, and all weights sum to 1. A target's matrix of error
    products is shrunk toward the mean matrix of all targets, as if that came from `pooling_prior_rows` rows.
    """
    targets = out_of_fold.targets
    errors = np.concatenate([out_of_fold.predictions - targets, -targets[None]])
    errors = errors.transpose(2, 0, 1)  # [target, learner, row]
    errors /= np.sqrt(np.mean(errors**2, axis=2).min(axis=1) + 1e-18)[:, None, None]
    error_products = errors @ errors.transpose(0, 2, 1) / len(targets)
    # The effective sample size is the row count for normal errors, and small if a few rows dominate.
    squares = out_of_fold.sum_by_cluster(errors.mean(axis=1).T ** 2) + 1e-18
    effective_sample_sizes = 3 * squares.sum(axis=0) ** 2 / np.sum(squares**2, axis=0)
    # Without a cap, a target that one learner fits exactly would force that learner on all other targets.
    caps = np.sqrt(_MAX_POOLED_ERROR_RATIO / np.maximum(np.mean(errors**2, axis=2), _MAX_POOLED_ERROR_RATIO))
    pooled = np.mean(error_products * caps[:, :, None] * caps[:, None, :], axis=0)
    weights = []
    for products, sample_size in zip(error_products, effective_sample_sizes, strict=True):
        shrunk = (sample_size * products + pooling_prior_rows * pooled) / (sample_size + pooling_prior_rows)
        ridge_penalty = np.diag(shrunk.diagonal()) * _RIDGE_PRIOR_ROWS / sample_size
        weights.append(_minimise_on_simplex(shrunk + ridge_penalty))
    return np.transpose(weights)[:-1]


def _minimise_on_simplex(matrix: Floats) -> Floats:
    """Return the w >= 0 with sum 1 that minimises w' P w, for P = `matrix`.

    It is a multiple of the non-negative least-squares solution of w' P w + (sum(w) - 1)^2.
    """
    size = len(matrix)
    system = np.vstack([np.linalg.cholesky(matrix + 1e-12 * np.eye(size)).T, np.ones(size)])
    weights, _ = nnls(system, np.r_[np.zeros(size), 1])
    return weights / weights.sum()


def compute_shrinkage_factor(
    weights: Floats, out_of_fold: OutOfFoldPredictions, baseline: Floats | float = 0
) -> Floats:
    """Return clip(t / 2, 0, 1)^2 as [target], where t tests whether the stack beats `baseline`.

    `baseline` holds predictions [row, target], and by default those of the training mean.

    t is the paired t statistic of the clusters' reductions in squared error. One very large reduction keeps
    it near 1, whatever the other clusters show, so the 1% winsorised statistic is used where it is larger.
    """
    errors = blend_predictions(weights, out_of_fold.predictions) - out_of_fold.targets
    baseline_errors = baseline - out_of_fold.targets
    reductions = np.sort(out_of_fold.sum_by_cluster(baseline_errors**2 - errors**2), axis=0)
    cluster_count = len(reductions)
    tail_count = min(max(cluster_count // 100, 1), (cluster_count - 1) // 2)
    samples = np.stack([reductions, np.clip(reductions, reductions[tail_count], reductions[-tail_count - 1])])
    t_statistics = samples.mean(axis=1) * np.sqrt(cluster_count) / (samples.std(axis=1) + 1e-12)
    return np.clip(t_statistics.max(axis=0) / _SIGNIFICANT_T_STATISTIC, 0, 1) ** 2


def compute_extrapolation_weights(weights: Floats, names: Sequence[str]) -> Floats:
    """Return the weights [learner, target] for a query that is far from all training rows.

    Only `linear`, and the local models of its residuals, do not rely on nearby rows, so only they keep their
    weights. The remaining weight is divided equally among all learners.
    """
    is_linear = np.array([name == "linear" or "residual-" in name for name in names])
    linear_weights = np.where(is_linear[:, None], weights, 0)
    return linear_weights + (weights - linear_weights).mean(axis=0)

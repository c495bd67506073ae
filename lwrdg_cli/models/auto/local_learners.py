"""Local base learners: each learns a metric, and fits several models on every query's nearest rows.

A learner's variants share the metric and the search. A "residual" variant fits the residuals of a global
ridge regression, its trend. That suits targets that are nearly linear in more inputs than a neighbourhood has
rows, and queries outside the training range.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import gmean

from lwrdg_cli.engine.arrays import Floats, Ints, as_floats
from lwrdg_cli.engine.jit import split_into_blocks
from lwrdg_cli.engine.weighting import Neighbourhoods
from lwrdg_cli.models.auto.base_learners import (
    TransformedModel,
    find_trend_inputs,
    fit_transformed,
    grow_forest,
    select_ridge_penalties,
)
from lwrdg_cli.models.auto.kernels import KernelHyperparameters, optimise_hyperparameters
from lwrdg_cli.models.auto.local_search import (
    EuclideanSearch,
    ForestIndex,
    find_forest_neighbours,
    weight_by_distance,
)
from lwrdg_cli.models.auto.problem import BaseLearner, BaseLearnerFit, Predictor, RegressionProblem
from lwrdg_cli.models.auto.spectra import PREPROCESSINGS, Preprocessing, Spectrum, SpectrumProjector
from lwrdg_cli.models.auto.transformers import (
    ColumnSelector,
    PcaWhitener,
    PeriodDiscretiser,
    RankTransformer,
    Transformer,
)
from lwrdg_cli.models.auto_budget import OptimiserBudget
from lwrdg_cli.models.linear import LinearModel, RidgePath
from lwrdg_cli.models.linear_solvers import predict_local_kriging, predict_local_ridge
from lwrdg_cli.splitters import Fold

_NEIGHBOUR_COUNT = 100  # of a `KrigingModel`
_TREE_COUNT = 100  # summed over all folds
_MAX_CROSS_FITTED_ROWS = 1_200  # up to here, each fold learns its own metric
_OPTIMISER_BUDGET = OptimiserBudget(72, 224)
_MAX_VALIDATION_ROWS = 1_600  # the rows that are predicted out of fold
_QUERY_BLOCK_SIZE = 512  # bounds the memory of the neighbour lists
_RESIDUAL_PENALTY_FACTOR = 10  # the local ridge penalty over the trend's
_MAX_FOREST_FEATURES = 32  # the most important inputs, for the local ridge regression
_MIN_NODE_SIZES = {"leaf": 1, "node": 6}
_FOREST_PENALTIES = {"mean": np.inf, "ridge": 2e-3}  # for features with a total variance of 1


class KrigingModel(NamedTuple):
    """Local Gaussian processes, on the nearest rows under the kernel's own metric."""

    transformer: Transformer  # from inputs to the kernel's inputs
    hyperparameters: KernelHyperparameters
    nu: float
    points: Floats  # [row, kernel input]
    targets: Floats  # [row, target], less `target_means`
    target_means: Floats  # [target]: over `rows`, as the mean of all rows would leak a held-out fold
    cluster_ids: Ints  # [row]
    rows: Ints  # those that may be neighbours, in a random order that breaks ties
    trend: Trend | None  # if there is one, the local models fit its residuals

    @property
    def variants(self) -> tuple[str, ...]:
        return ("kriging",) if self.trend is None else ("residual-kriging", "residual-ridge")

    def compute_points(self, queries: Floats) -> Floats:
        """Map inputs to the space of `points`."""
        return as_floats(self.transformer.transform(queries) * self.hyperparameters.inverse_length_scales)

    def find_neighbourhoods(self, queries: Floats) -> list[Neighbourhoods]:
        """Return the weighted neighbours of each variant."""
        search = EuclideanSearch(self.points, self.rows, _NEIGHBOUR_COUNT)
        neighbourhoods = weight_by_distance(*search.find_nearest(self.compute_points(queries)))
        return [neighbourhoods for _ in self.variants]

    def predict(self, queries: Floats) -> Floats:
        """Predict [variant, query, target]."""
        search = EuclideanSearch(self.points, self.rows, _NEIGHBOUR_COUNT)
        targets = self.targets if self.trend is None else self.trend.residuals
        return _predict_in_blocks(lambda block: self._predict_block(block, search, targets), queries)

    def _predict_block(self, queries: Floats, search: EuclideanSearch, targets: Floats) -> Floats:
        query_points = self.compute_points(queries)
        rows, distances = search.find_nearest(query_points)
        predictions = predict_local_kriging(
            self.points,
            as_floats(targets),
            self.cluster_ids,
            query_points,
            rows,
            self.nu,
            self.hyperparameters.noise_variance,
            self.hyperparameters.cluster_variance,
        )
        if self.trend is None:
            return self.target_means + predictions[None]
        [residual_ridge] = predict_local_ridge(
            self.trend.inputs,
            self.trend.residuals,
            as_floats(queries),
            weight_by_distance(rows, distances),
            np.array([_RESIDUAL_PENALTY_FACTOR * self.trend.penalty]),
        )
        return self.trend.model.predict(queries) + np.array([predictions, residual_ridge])


class Trend(NamedTuple):
    """A global ridge regression, with what a local ridge regression of its residuals needs."""

    model: LinearModel
    penalty: float  # the median over the targets
    inputs: Floats  # [row, input]
    residuals: Floats  # [row, target]


def fit_local_kriging(
    problem: RegressionProblem,
    create_transformer: Callable[[Floats], Transformer],
    nu: float,
    has_trend: bool = False,
    is_isotropic: bool = False,
) -> BaseLearnerFit:
    """Learn a metric on the transformed inputs by marginal likelihood, and fit a `KrigingModel`.

    On a small table, a metric that has seen a row biases its out-of-fold error. There each fold learns its
    own, and the model takes their geometric mean. An isotropic metric has too few parameters for that.
    """
    transformer = create_transformer(problem.inputs)
    inputs = transformer.transform(problem.inputs)
    cluster_ids = problem.cluster_ids
    folds = problem.make_folds()
    generator = np.random.default_rng(problem.seed)
    penalties = _select_trend_penalties(problem) if has_trend else None

    def optimise_metric(rows: Ints) -> KernelHyperparameters:
        return optimise_hyperparameters(
            inputs[rows],
            problem.targets[rows],
            None if cluster_ids is None else cluster_ids[rows],
            nu,
            _OPTIMISER_BUDGET,
            int(generator.integers(2**31)),
            is_isotropic,
        )

    def build_model(rows: Ints, hyperparameters: KernelHyperparameters) -> KrigingModel:
        if cluster_ids is None:
            hyperparameters = hyperparameters._replace(cluster_variance=0.0)
        target_means = problem.targets[rows].mean(axis=0)
        return KrigingModel(
            transformer,
            hyperparameters,
            nu,
            as_floats(inputs * hyperparameters.inverse_length_scales),
            problem.targets - target_means,
            target_means,
            np.arange(len(inputs)) if cluster_ids is None else cluster_ids,
            generator.permutation(rows),
            None if penalties is None else _fit_trend(problem, rows, penalties),
        )

    all_rows = np.arange(len(inputs))
    if len(inputs) <= _MAX_CROSS_FITTED_ROWS and not is_isotropic:
        fold_hyperparameters = [optimise_metric(fold.train) for fold in folds]
    else:
        fold_hyperparameters = [optimise_metric(all_rows)] * len(folds)
    fold_models = map(build_model, [fold.train for fold in folds], fold_hyperparameters, strict=True)
    out_of_fold = _predict_folds(problem, folds, fold_models)
    model = build_model(all_rows, _average_hyperparameters(fold_hyperparameters))
    return BaseLearnerFit(model, out_of_fold, model.variants)


def _average_hyperparameters(samples: list[KernelHyperparameters]) -> KernelHyperparameters:
    return KernelHyperparameters(
        gmean([sample.inverse_length_scales for sample in samples]),
        noise_variance=float(gmean([sample.noise_variance for sample in samples])),
        cluster_variance=float(gmean([sample.cluster_variance for sample in samples])),
    )


class ForestModel(NamedTuple):
    """Local means and ridge regressions, on the rows that share a leaf or a small node with the query."""

    forests: list[ForestIndex]
    feature_indices: Ints
    feature_scales: Floats  # the roots of the features' importances
    points: Floats  # [row, feature]
    targets: Floats  # [row, target]
    trend: LinearModel
    residuals: Floats  # [row, target]

    @property
    def variants(self) -> tuple[str, ...]:
        return tuple(
            f"{node}-{prefix}{regressor}"
            for node in _MIN_NODE_SIZES
            for prefix in ("", "residual-")
            for regressor in _FOREST_PENALTIES
        )

    def compute_points(self, queries: Floats) -> Floats:
        """Map inputs to the space of `points`."""
        return as_floats(queries[:, self.feature_indices] * self.feature_scales)

    def find_neighbourhoods(self, queries: Floats) -> list[Neighbourhoods]:
        """Return the weighted neighbours of each variant."""
        by_node = [find_forest_neighbours(self.forests, queries, size) for size in _MIN_NODE_SIZES.values()]
        return [neighbourhoods for neighbourhoods in by_node for _ in range(2 * len(_FOREST_PENALTIES))]

    def predict(self, queries: Floats) -> Floats:
        """Predict [variant, query, target]."""
        targets = as_floats(np.hstack([self.targets, self.residuals]))
        return _predict_in_blocks(lambda block: self._predict_block(block, targets), queries)

    def _predict_block(self, queries: Floats, targets: Floats) -> Floats:
        penalties = np.array(list(_FOREST_PENALTIES.values()))
        query_points = self.compute_points(queries)
        trend = self.trend.predict(queries)
        predictions = []
        for min_node_size in _MIN_NODE_SIZES.values():
            neighbourhoods = find_forest_neighbours(self.forests, queries, min_node_size)
            joined = predict_local_ridge(self.points, targets, query_points, neighbourhoods, penalties)
            direct, residual = np.dsplit(joined, 2)
            predictions += [direct, trend + residual]
        return np.concatenate(predictions)


def fit_local_forest(problem: RegressionProblem) -> BaseLearnerFit:
    """Grow multi-target extra trees in each fold, and fit a `ForestModel` on the trees of all folds.

    A forecast needs the latest rows, on which no fold trains, so its trees are grown again on all rows.
    """
    folds = problem.make_folds()
    generator = np.random.default_rng(problem.seed)
    penalties = _select_trend_penalties(problem)

    def index_forest(rows: Ints, tree_count: int) -> ForestIndex:
        seed = int(generator.integers(2**31))
        forest = grow_forest(problem.inputs[rows], problem.targets[rows], tree_count, seed)
        return ForestIndex.from_forest(forest, problem.inputs, problem.targets, rows)

    def build_model(rows: Ints, forests: list[ForestIndex]) -> ForestModel:
        gains = np.sum([forest.gains for forest in forests], axis=0)
        indices = np.argsort(-gains, kind="stable")[:_MAX_FOREST_FEATURES]
        scales = np.sqrt(gains[indices] / max(gains[indices].sum(), 1e-12))
        points = as_floats(problem.inputs[:, indices] * scales)
        trend = _fit_trend(problem, rows, penalties)
        return ForestModel(forests, indices, scales, points, problem.targets, trend.model, trend.residuals)

    forests = [index_forest(fold.train, _TREE_COUNT // len(folds)) for fold in folds]
    fold_models = map(
        build_model, [fold.train for fold in folds], [[forest] for forest in forests], strict=True
    )
    out_of_fold = _predict_folds(problem, folds, fold_models)
    all_rows = np.arange(len(problem.inputs))
    if problem.is_forecast:
        forests = [index_forest(all_rows, _TREE_COUNT // 2)]
    model = build_model(all_rows, forests)
    return BaseLearnerFit(model, out_of_fold, model.variants)


def _select_trend_penalties(problem: RegressionProblem) -> Floats:
    return select_ridge_penalties(problem, RidgePath(problem.inputs, problem.targets))[0]


def _fit_trend(problem: RegressionProblem, rows: Ints, penalties: Floats) -> Trend:
    """Fit to `rows`, with a penalty for each target. The residuals are those of all rows."""
    model = RidgePath(problem.inputs[rows], problem.targets[rows]).fit_model(penalties)
    residuals = problem.targets - model.predict(problem.inputs)
    return Trend(model, float(np.median(penalties)), as_floats(problem.inputs), as_floats(residuals))


def _predict_folds(problem: RegressionProblem, folds: list[Fold], models: Iterable[Predictor]) -> Floats:
    """Return [variant, row, target], with NaN for a row that is not among a sample of the test rows."""
    step = -(-len(problem.inputs) // _MAX_VALIDATION_ROWS)
    samples = [fold.test[::step] for fold in folds]
    pairs = zip(models, samples, strict=True)
    predictions = np.concatenate([model.predict(problem.inputs[rows]) for model, rows in pairs], axis=1)
    out_of_fold = np.full((len(predictions), *problem.targets.shape), np.nan)
    out_of_fold[:, np.concatenate(samples)] = predictions
    return out_of_fold


def _predict_in_blocks(predict_block: Callable[[Floats], Floats], queries: Floats) -> Floats:
    blocks = split_into_blocks(len(queries), _QUERY_BLOCK_SIZE, 1)
    return np.concatenate([predict_block(queries[block]) for block in blocks], axis=1)


def select_local_learners(problem: RegressionProblem) -> dict[str, BaseLearner]:
    """Return the base learners of `local-auto`. The keys name their metrics, and are documented.

    Only the forest gets the trend inputs of a forecast, as in `select_base_learners`.
    """
    is_trend = find_trend_inputs(problem)
    forest: BaseLearner = fit_local_forest
    if problem.spectrum is not None:
        forest = partial(_fit_spectrum_forest, problem.spectrum)
    if is_trend.any():
        forest = partial(fit_transformed, PeriodDiscretiser.from_table(problem.inputs, is_trend), forest)
    learners = {"forest": forest} | select_spectrum_learners(problem)
    if not is_trend.all():
        for name, (create_transformer, nu) in _KRIGING_METRICS.items():
            learner = partial(fit_local_kriging, create_transformer=create_transformer, nu=nu)
            learners[name] = partial(fit_transformed, ColumnSelector(~is_trend), learner)
    return learners


# By name: the kernel's inputs and its smoothness `nu`.
_KRIGING_METRICS: dict[str, tuple[Callable[[Floats], Transformer], float]] = {
    "scaled": (lambda inputs: ColumnSelector(np.ones(inputs.shape[1], bool)), 1.5),
    "ranks": (RankTransformer.from_table, 0.5),
    "whitened": (PcaWhitener.from_table, 1.5),
}


def select_spectrum_learners(problem: RegressionProblem) -> dict[str, BaseLearner]:
    """Return two local learners for each preprocessing of the spectrum, or none without a spectrum."""
    if problem.spectrum is None:
        return {}
    spectrum = problem.spectrum._replace(is_other=problem.spectrum.is_other & ~find_trend_inputs(problem))
    return {
        f"spectrum-{name}{suffix}": partial(_fit_spectrum_kriging, spectrum, preprocessing, is_isotropic)
        for suffix, is_isotropic in (("", False), ("-isotropic", True))
        for name, preprocessing in PREPROCESSINGS.items()
    }


def _fit_spectrum_kriging(
    spectrum: Spectrum, preprocessing: Preprocessing, is_isotropic: bool, problem: RegressionProblem
) -> BaseLearnerFit:
    projector = SpectrumProjector.from_table(problem.inputs, spectrum, preprocessing)
    scaler = projector.create_scaler() if is_isotropic else projector.create_whitener(len(problem.inputs))
    learner = partial(
        fit_local_kriging,
        create_transformer=lambda _: scaler,
        nu=1.5,
        has_trend=not is_isotropic,
        is_isotropic=is_isotropic,
    )
    return fit_transformed(projector, learner, problem)


def _fit_spectrum_forest(spectrum: Spectrum, problem: RegressionProblem) -> BaseLearnerFit:
    projector = SpectrumProjector.from_table(problem.inputs, spectrum, PREPROCESSINGS["raw"])
    whitener = projector.create_whitener(len(problem.inputs))
    return fit_transformed(projector, partial(fit_transformed, whitener, fit_local_forest), problem)


def tabulate_neighbours(
    models: Iterable[Predictor], variant_weights: Floats, queries: Floats
) -> pd.DataFrame:
    """Return `query`, `row`, `distance` and `weight`, averaged over the variants of the local `models`.

    `variant_weights` sum to 1. Distances are between the points of the model with the highest weight.
    """
    remaining_weights = iter(variant_weights)
    tables = []
    metrics = []
    for wrapper in models:
        model, model_queries = _unwrap_model(wrapper, queries)
        total_weight = 0.0
        for neighbourhoods in model.find_neighbourhoods(model_queries):
            weight = next(remaining_weights)
            total_weight += weight
            if weight > 0:
                query_indices = np.repeat(np.arange(len(queries)), np.diff(neighbourhoods.offsets))
                columns = {"row": neighbourhoods.rows, "weight": weight * neighbourhoods.weights}
                tables.append(pd.DataFrame({"query": query_indices} | columns))
        metrics.append((total_weight, model.points, model.compute_points(model_queries)))
    table = pd.concat(tables).groupby(["query", "row"], as_index=False).sum()
    _, points, query_points = max(metrics, key=lambda metric: metric[0])
    distances = [
        np.linalg.norm(points[rows] - query_point, axis=1)
        for query_point, (_, rows) in zip(query_points, table.groupby("query")["row"], strict=True)
    ]
    table.insert(2, "distance", np.concatenate(distances))
    return table.sort_values(["query", "distance"], ignore_index=True)


def _unwrap_model(model: Any, queries: Floats) -> tuple[Any, Floats]:
    """Return the local model inside any `TransformedModel`, with `queries` as that model takes them."""
    while isinstance(model, TransformedModel):
        queries = model.transformer.transform(queries)
        model = model.model
    return model, queries

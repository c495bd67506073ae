"""Locally weighted regression: for each query, one model fitted on its weighted neighbours.

`LWRDGRegressor` passes one method to `fit_local_models`. The runner passes many, so that the engine can
share their work. Both get the same predictions.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lwrdg_cli.engine.arrays import Floats, Ints, TrainingSet
from lwrdg_cli.engine.jit import split_into_blocks
from lwrdg_cli.engine.local_trees import predict_local
from lwrdg_cli.engine.neighbour_weighter import QUERIES_PER_SEARCH
from lwrdg_cli.engine.target_plan import MultiTargetStrategy
from lwrdg_cli.engine.weighting import Weighting
from lwrdg_cli.errors import UserError, format_count
from lwrdg_cli.models.base import (
    BaseTabularRegressor,
    FitSummary,
    resolve_seed,
    resolve_thread_count,
    select_training_rows,
)
from lwrdg_cli.models.learners import (
    LINEAR_LEARNERS,
    Learner,
    LinearLearner,
    Transformer,
    get_learner_family,
    predict_neighbourhoods,
)
from lwrdg_cli.models.multi_target import StackingLearner
from lwrdg_cli.models.neighbours import build_weighting, create_weighter
from lwrdg_cli.models.parameters import DEFAULTS, LocalParameters
from lwrdg_cli.models.sklearn_adapter import SklearnAdapter
from lwrdg_cli.models.tuning import Selection, build_validation_curves, select_candidates
from lwrdg_cli.splitters import Splitter

# The engine's trees, another learner, or None for the weighted mean.
type LocalRegressor = MultiTargetStrategy | Learner | None


class BaseLocalRegressor(BaseTabularRegressor):
    """A regressor that can list each query's neighbours. A subclass implements `_list_neighbours`."""

    def get_neighbours(self, X: Any) -> pd.DataFrame:
        """Return the training rows on which the local model of each query is fitted.

        Parameters
        ----------
        X : array or DataFrame of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        neighbours : DataFrame
            One row for each query and neighbour, nearest first. `query` and `row` are positions in `X` and
            in the training table, `distance` is under `metric`, and `weight` is the local model's sample
            weight. Ties with the k-th neighbour are included. If missing values split the targets among
            several models, the neighbours are listed for each target, whose position is the column `target`.
        """
        queries = self._read_queries(X)
        tables = []
        for estimator, rows in self._partition_queries(queries):
            groups: list[Any] = estimator.target_groups_ or [(None, estimator)]
            for target_indices, fit in groups:
                table = fit._list_neighbours(queries[rows])
                table["query"] = np.arange(len(queries))[rows][table["query"]]
                if fit.training_row_indices_ is not None:
                    table["row"] = fit.training_row_indices_[table["row"]]
                if target_indices is None:
                    tables.append(table)
                else:
                    tables += [table.assign(target=index) for index in target_indices]
        return pd.concat(tables).sort_values("query", kind="stable", ignore_index=True)

    def _list_neighbours(self, queries: Floats) -> pd.DataFrame:
        """Return the neighbours of encoded `queries`, with `row` an index into the rows that `_fit` got."""
        raise NotImplementedError


class LWRDGRegressor(BaseLocalRegressor):
    """Locally weighted regression with data gravitation (Reyes et al., 2018).

    For each query, a model is fitted on its nearest training rows, and nearer rows have more weight.

    Parameters
    ----------
    regressor : {"st", "sst", "erc", "mean", "least-squares", "ridge", "pls"} or regressor, default="erc"
        The local model: bagged trees for each target, stacked or in chains; the weighted mean; a
        polynomial; ridge regression; partial least squares; or any scikit-learn regressor.
    k : int or list of int, default=(10, 20, 40, 80)
        The number of neighbours. A list is tuned by cross-validation on the training rows.
    kernel : {"linear", "epanechnikov", "tricube", "inverse", "gauss"} or callable, default="linear"
        How a neighbour's weight falls with its force or distance. `kernel(v)` maps one query's array of
        values in [0, 1] to weights.
    weighting : {"gravitation", "distance", "uniform"} or callable, default="gravitation"
        Weights by gravitational force (LWRDG), by distance (BWR), or equal weights.
        `weighting(neighbours)` returns a force for each of one query's neighbours.
    metric : {"heom", "manhattan", "mahalanobis", "pls", "forest"} or callable, default="heom"
        The distance that selects and weights neighbours. `metric(queries, training_rows)` returns the
        [query, row] distances between encoded, range-scaled rows. An import path may replace any of these
        three callables; docs/own-parts.md specifies them.
    feature_weights : "learned" or array of shape (n_features,), default=None
        A factor for each range-scaled input in the distance. "learned" derives them from a forest.
    trees : int, default=100
        The number of trees in each bag of "st", "sst" and "erc".
    base : regressor, default=None
        A scikit-learn regressor to fit in place of those bags.
    chains : int, default=10
        The number of chains of "erc", if the targets have that many orders.
    weighted_second_stage : bool, default=False
        Whether the second stage of "sst" uses the weights. In the paper it does not.
    neighbourhood_weight : bool, default=True
        False gives every training row the same mass under gravitation.
    degree : int or list of int, default=1
        The polynomial's degree for "least-squares". A list is tuned jointly with k.
    alpha : float or list of float, default=(1e-6, 1e-5, ..., 1e5)
        The penalty of "ridge", as in scikit-learn, on inputs that are standardised over all training rows.
    components : int or list of int, default=(1, 2, ..., 25)
        The number of components of "pls", on the same inputs. Each target has its own model.
    tuning_folds : int, default=5
        The number of inner folds.
    tuning_rows : int, default=30
        The number of validation rows in each inner fold.
    tuning_trees : int, default=20
        The number of trees in each bag during tuning.
    random_state : int, RandomState or None, default=1
        The seed of the bags and chains, and of a scikit-learn model that has none. 1 is the paper's.
    n_jobs : int, default=None
        The number of threads; None for all cores. It never changes a prediction.

    Attributes
    ----------
    k_ : int
        The number of neighbours in use.
    degree_ : int or None
        The degree in use, for "least-squares".
    validation_ : dict
        For each tuned parameter, the inner aRRMSE of each of its values.

    Examples
    --------
    >>> from lwrdg_cli import LWRDGRegressor
    >>> X, Y = [[1], [2], [3], [4]], [[1, 8], [2, 6], [3, 4], [4, 2]]
    >>> LWRDGRegressor("mean", k=2, weighting="uniform").fit(X, Y).predict([[2.5]])
    array([[2.5, 5. ]])
    """

    shares_targets = True  # gravitation, tuning and most local models use all targets

    def __init__(
        self,
        regressor: Any = DEFAULTS.regressor,
        *,
        k: Any = DEFAULTS.k,
        kernel: Any = DEFAULTS.kernel,
        weighting: Any = DEFAULTS.weighting,
        metric: Any = DEFAULTS.metric,
        feature_weights: Any = None,
        trees: int = DEFAULTS.trees,
        base: Any = None,
        chains: int = DEFAULTS.chains,
        weighted_second_stage: bool = DEFAULTS.weighted_second_stage,
        neighbourhood_weight: bool = DEFAULTS.neighbourhood_weight,
        degree: Any = 1,
        alpha: Any = DEFAULTS.alpha,
        components: Any = DEFAULTS.components,
        tuning_folds: int = DEFAULTS.tuning_folds,
        tuning_rows: int = DEFAULTS.tuning_rows,
        tuning_trees: int = DEFAULTS.tuning_trees,
        random_state: Any = 1,
        n_jobs: int | None = None,
    ) -> None:
        self.regressor = regressor
        self.k = k
        self.kernel = kernel
        self.weighting = weighting
        self.metric = metric
        self.feature_weights = feature_weights
        self.trees = trees
        self.base = base
        self.chains = chains
        self.weighted_second_stage = weighted_second_stage
        self.neighbourhood_weight = neighbourhood_weight
        self.degree = degree
        self.alpha = alpha
        self.components = components
        self.tuning_folds = tuning_folds
        self.tuning_rows = tuning_rows
        self.tuning_trees = tuning_trees
        self.random_state = random_state
        self.n_jobs = n_jobs

    @property
    def is_tuned(self) -> bool:
        """Whether there are several values of `k` or of the local model's parameter to select from."""
        values = self.alpha if self.regressor == "ridge" else self.degree
        return np.size(self.k) > 1 or np.size(self.components if self.regressor == "pls" else values) > 1

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        """Index the training rows, and tune `k` and the local model on the folds of `splitter`."""
        arguments = self.get_params(deep=False)
        seed = resolve_seed(arguments.pop("random_state"))
        thread_count = resolve_thread_count(arguments.pop("n_jobs"))
        parameters = LocalParameters.from_arguments(**arguments)
        if isinstance(parameters.feature_weights, tuple):
            feature_weights = self._expand_feature_weights(parameters.feature_weights)
            parameters = parameters.model_copy(update={"feature_weights": feature_weights})
        self.models_, [self.summary_] = fit_local_models(training, [parameters], splitter, seed, thread_count)
        self.k_ = self.summary_.k
        self.degree_ = self.summary_.details.get("degree")
        self.validation_ = self.summary_.validation

    def _list_neighbours(self, queries: Floats) -> pd.DataFrame:
        return self.models_.list_neighbours(queries)

    def _expand_feature_weights(self, weights: tuple[float, ...]) -> tuple[float, ...]:
        """Return a weight for each encoded column, since a date becomes several columns."""
        if len(weights) != self.n_features_in_:
            raise UserError(
                f"feature_weights has {format_count(len(weights), 'value')} for "
                f"{format_count(self.n_features_in_, 'input')}; give one for each input, in column order"
            )
        widths = np.ones(len(weights), np.int64)
        for index, date_encoder in self.encoder_.date_encoders.items():
            widths[index] = len(date_encoder.category_counts)
        return tuple(np.repeat(weights, widths).tolist())

    def _predict(self, queries: Floats) -> Floats:
        return self.models_.predict(queries, resolve_thread_count(self.n_jobs))[0]


class Candidate(NamedTuple):
    """One point of a local method's parameter grid."""

    weighting: Weighting
    regressor: LocalRegressor

    @property
    def tuned_values(self) -> dict[str, Any]:
        """The regressor's "degree", "alpha" or "components", if it has one."""
        learner = self.regressor
        return {learner.parameter_name: learner.value} if isinstance(learner, LinearLearner) else {}

    def limit_k(self, row_count: int) -> Candidate:
        """Return this candidate with at most `row_count` neighbours."""
        return self._replace(weighting=self.weighting._replace(k=min(self.weighting.k, row_count)))


class LocalModels:
    """Training rows that are indexed and transformed, to predict any query with each of `candidates`.

    The metric, the feature weights and a user's parts are those of `method`.
    """

    def __init__(
        self,
        training: TrainingSet,
        candidates: Sequence[Candidate],
        method: LocalParameters,
        tree_count: int,
        seed: int,
        n_jobs: int,
    ) -> None:
        self.targets = training.targets
        self.tree_count = tree_count
        self.seed = seed
        self.candidates = [candidate.limit_k(len(self.targets)) for candidate in candidates]
        weightings = _remove_duplicates(candidate.weighting for candidate in self.candidates)
        self.weighter = create_weighter(training, weightings, method, seed, n_jobs)
        self.learner_inputs: dict[Learner, tuple[Transformer, Floats]] = {}
        for regressor in _remove_duplicates(
            get_learner_family(candidate.regressor) for candidate in candidates
        ):
            if regressor is not None and not isinstance(regressor, MultiTargetStrategy):
                transformer = regressor.fit_transformer(training)
                self.learner_inputs[regressor] = transformer, transformer.transform(training.inputs)

    def predict(self, queries: Floats, n_jobs: int) -> Floats:
        """Predict [candidate, query, target]."""
        candidates = _remove_duplicates(self.candidates)
        results: dict[tuple, Floats] = {}
        if tree_candidates := [
            (candidate.weighting, candidate.regressor)
            for candidate in candidates
            if isinstance(candidate.regressor, MultiTargetStrategy)
        ]:
            predictions = predict_local(
                self.weighter, queries, tree_candidates, self.tree_count, self.seed, n_jobs
            )
            results.update(zip(tree_candidates, predictions, strict=True))
        if batch := [candidate for candidate in candidates if candidate.regressor is None]:
            means = self.weighter.predict_means(queries, [candidate.weighting for candidate in batch], n_jobs)
            results.update(zip(batch, means, strict=True))
        for family in self.learner_inputs:
            results.update(self._fit_per_query(family, queries, n_jobs))
        return np.array([results[candidate] for candidate in self.candidates])

    def list_neighbours(self, queries: Floats) -> pd.DataFrame:
        """Return the first candidate's neighbours, as `LWRDGRegressor.get_neighbours` does."""
        weighting = self.candidates[0].weighting
        tables = []
        for block in split_into_blocks(len(queries), QUERIES_PER_SEARCH, 1):
            nearest = self.weighter.find_nearest(queries[block], weighting.k)
            weighted = self.weighter.apply_weighting(nearest, weighting)
            query_indices = np.repeat(np.arange(block.start, block.stop), np.diff(nearest.offsets))
            # Both have the same rows for each query, in different orders.
            weights = np.empty(len(nearest.rows))
            weights[np.lexsort((nearest.rows, query_indices))] = weighted.weights[
                np.lexsort((weighted.rows, query_indices))
            ]
            columns = {"query": query_indices, "row": nearest.rows, "distance": nearest.distances}
            tables.append(pd.DataFrame(columns | {"weight": weights}))
        return pd.concat(tables, ignore_index=True)

    def _fit_per_query(
        self, family: Learner, queries: Floats, n_jobs: int
    ) -> Iterator[tuple[Candidate, Floats]]:
        """Yield each candidate whose learner belongs to `family`, with its predictions [query, target]."""
        transformer, features = self.learner_inputs[family]
        query_features = transformer.transform(queries)
        batches: dict[Weighting, list[Candidate]] = {}
        for candidate in _remove_duplicates(self.candidates):
            if get_learner_family(candidate.regressor) == family:
                batches.setdefault(candidate.weighting, []).append(candidate)
        all_neighbourhoods = self.weighter.find_neighbourhoods(queries, list(batches), n_jobs)
        for (weighting, batch), neighbourhoods in zip(batches.items(), all_neighbourhoods, strict=True):
            learners = [candidate.regressor for candidate in batch]
            is_weighted = weighting.name != "uniform"
            predictions = predict_neighbourhoods(
                learners, features, self.targets, query_features, neighbourhoods, is_weighted, n_jobs
            )
            yield from zip(batch, predictions, strict=True)


def fit_local_models(
    training: TrainingSet, methods: Sequence[LocalParameters], splitter: Splitter, seed: int, n_jobs: int
) -> tuple[LocalModels, list[FitSummary]]:
    """Tune each method on the inner folds, and return the selected models with a summary of each.

    All `methods` must have the same `trees`, `tuning_*`, `metric`, `feature_weights` and user's parts.
    """
    shared = methods[0]
    grids = [
        _remove_duplicates(candidate.limit_k(len(training.inputs)) for candidate in build_grid(method, seed))
        for method in methods
    ]

    def predict_fold(candidates: list[Candidate], training_indices: Ints, validation_indices: Ints) -> Floats:
        fold_training = select_training_rows(training, training_indices)
        models = LocalModels(fold_training, candidates, shared, shared.tuning_trees, seed, n_jobs)
        return models.predict(training.inputs[validation_indices], n_jobs)

    selections = select_candidates(
        grids, predict_fold, training.targets, splitter, shared.tuning_folds, shared.tuning_rows
    )
    selected = [selection.best for selection in selections]
    models = LocalModels(training, selected, shared, shared.trees, seed, n_jobs)
    return models, [_summarise_selection(selection) for selection in selections]


def build_grid(method: LocalParameters, seed: int) -> list[Candidate]:
    """Return the candidates by ascending k, then tuned value. Raise `UserError` for an unusable model."""
    regressors = _create_regressors(method, seed)
    return [Candidate(build_weighting(method, k), regressor) for k in method.k for regressor in regressors]


def _create_regressors(method: LocalParameters, seed: int) -> list[LocalRegressor]:
    if method.regressor == "mean":
        return [None]
    if isinstance(method.regressor, str) and (learner_class := LINEAR_LEARNERS.get(method.regressor)):
        return [learner_class(value) for value in getattr(method, learner_class.parameter_name)]
    requires_weights = method.weighting != "uniform"
    if not isinstance(method.regressor, str):
        return [SklearnAdapter(method.regressor, seed, requires_weights)]
    strategy = MultiTargetStrategy(method.regressor, method.weighted_second_stage, method.chains)
    if method.base is None:
        return [strategy]
    return [StackingLearner(SklearnAdapter(method.base, seed, requires_weights), (strategy,), seed)]


def _summarise_selection(selection: Selection[Candidate]) -> FitSummary:
    """Return the selected values. Each curve varies one parameter, with the other at its selected value."""
    best = selection.best
    scores = selection.scores.items()
    curves = {"k": {other.weighting.k: score for other, score in scores if other.regressor == best.regressor}}
    for name in best.tuned_values:
        curves[name] = {
            other.tuned_values[name]: score for other, score in scores if other.weighting == best.weighting
        }
    return FitSummary(best.weighting.k, build_validation_curves(**curves), best.tuned_values)


def _remove_duplicates[Item](items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))

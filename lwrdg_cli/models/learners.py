"""Learners: the interface of models other than the engine's local trees, and the linear ones.

A learner fits its feature transformer once per fold, and is then fitted on any subset of the transformed
rows. So one implementation serves a whole fold and a neighbourhood alike. Compiled code is imported late,
so that a global third-party model does not load numba.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import comb
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from lwrdg_cli.engine.arrays import Floats, Ints, TrainingSet, as_floats, compute_scale_exponents
from lwrdg_cli.errors import UserError
from lwrdg_cli.models.encoding import NumericEncoder
from lwrdg_cli.models.linear import (
    LinearModel,
    OneHotOperator,
    build_indicators,
    get_threadpool_controller,
    predict_by_interpolation,
    solve_ridge_path,
    solve_sparse_ridge,
)

if TYPE_CHECKING:
    from lwrdg_cli.engine.weighting import Neighbourhoods

MAX_TERMS = 10_000
MAX_TERM_CELLS = 40_000_000
# Up to this many one-hot columns, plus this many for each input, the dense solvers are faster.
_MAX_DENSE_CATEGORIES = 200
_MAX_DENSE_CATEGORIES_PER_INPUT = 5
# Singular values below this fraction of the largest are rounding error from collinear columns.
_RANK_CUTOFF = 1e-11
_MIN_INTERPOLATION_WORK = 250_000  # neighbours squared times features; below it, calling LAPACK does not pay
_MIN_INTERPOLATED_WEIGHT = 1e-12  # of the largest: a row with less weight may fall under `_RANK_CUTOFF`
_QUERIES_PER_JOB = 256


class Transformer(Protocol):
    """A fitted map from the engine's arrays to a learner's features."""

    def transform(self, inputs: Floats) -> Floats:
        """Return [row, feature] for [row, input]."""


class Model(Protocol):
    """A fitted model."""

    def predict(self, features: Floats) -> Floats:
        """Predict [row, target]."""


class Learner(Protocol):
    """A learning algorithm. It is hashable, and equal learners fit equal models."""

    def fit_transformer(self, training: TrainingSet, weights: Floats | None = None) -> Transformer:
        """Fit the feature transformer on all rows of a training fold."""

    def fit(self, features: Floats, targets: Floats, weights: Floats | None) -> Model:
        """Fit a model on [row, feature] and [row, target], without mutating them."""


class FittedLearner:
    """A learner's transformer and model, both fitted on a whole training set."""

    def __init__(self, learner: Learner, training: TrainingSet, weights: Floats | None) -> None:
        self.transformer = learner.fit_transformer(training, weights)
        self.model = learner.fit(self.transformer.transform(training.inputs), training.targets, weights)

    def predict(self, queries: Floats) -> Floats:
        """Predict [row, target]."""
        return self.model.predict(self.transformer.transform(queries))


class LocalProblem(NamedTuple):
    """The leading arguments of the compiled local solvers."""

    features: Floats
    targets: Floats
    queries: Floats
    neighbourhoods: Neighbourhoods


@dataclass(frozen=True)
class LinearLearner(ABC):
    """A linear learner on z-scores, whose solvers take several values of its one parameter, `value`."""

    value: Any
    parameter_name: ClassVar[str]

    @property
    def degree(self) -> int:
        """The degree of the monomials."""
        return 1

    def fit_transformer(self, training: TrainingSet, weights: Floats | None = None) -> Transformer:
        """Fit the one-hot encoding, standardisation and monomials. Raise `UserError` for too many terms."""
        return _PolynomialTransformer(training, weights, self.degree)

    def fit(self, features: Floats, targets: Floats, weights: Floats | None) -> LinearModel:
        """Fit the model for `value`."""
        return _fit_path([self], features, None, targets, weights)[0]

    @abstractmethod
    def solve_path(
        self, values: Sequence[Any], features: Floats, one_hot: OneHotOperator | None, targets: Floats
    ) -> Floats:
        """Return the coefficients [value, column, target] of the centred, weighted [features | one_hot]."""

    @abstractmethod
    def predict_path(self, values: Sequence[Any], problem: LocalProblem) -> Floats:
        """Predict [value, query, target] by a fit on each query's neighbours."""


class PolynomialLearner(LinearLearner):
    """Weighted least squares on the inputs' monomials, with the minimum-norm solution if underdetermined."""

    parameter_name = "degree"

    @property
    def degree(self) -> int:
        """`value`."""
        return self.value

    def solve_path(
        self, values: Sequence[int], features: Floats, one_hot: OneHotOperator | None, targets: Floats
    ) -> Floats:
        """Return the coefficients [1, column, target]. Another degree would need other features."""
        if one_hot is None:
            return np.linalg.lstsq(features, targets, _RANK_CUTOFF)[0][None]
        return solve_sparse_ridge(features, one_hot, targets, 0)[None]

    def predict_path(self, values: Sequence[int], problem: LocalProblem) -> Floats:
        """Predict [1, query, target], with NaN for the queries that need `fit`."""
        from lwrdg_cli.models.linear_solvers import predict_local_least_squares

        predictions = _interpolate_wide_neighbourhoods(problem)
        predict_local_least_squares(*problem, predictions)
        return predictions[None]


def _interpolate_wide_neighbourhoods(problem: LocalProblem) -> Floats:
    """Predict [query, target] where interpolation applies and is faster than QR, and NaN elsewhere."""
    features, targets, queries, neighbourhoods = problem
    predictions = np.full((len(queries), targets.shape[1]), np.nan)
    sizes = np.diff(neighbourhoods.offsets)
    is_wide = (sizes > 1) & (sizes <= features.shape[1])
    for index in np.flatnonzero(is_wide & (sizes**2 * features.shape[1] >= _MIN_INTERPOLATION_WORK)):
        span = slice(neighbourhoods.offsets[index], neighbourhoods.offsets[index + 1])
        rows, weights = neighbourhoods.rows[span], neighbourhoods.weights[span]
        if weights.min() > _MIN_INTERPOLATED_WEIGHT * weights.max():
            predictions[index] = predict_by_interpolation(features[rows], targets[rows], queries[index])
    return predictions


class RidgeLearner(LinearLearner):
    """Ridge regression. `value` is scikit-learn's `alpha`."""

    parameter_name = "alpha"

    def solve_path(
        self, values: Sequence[float], features: Floats, one_hot: OneHotOperator | None, targets: Floats
    ) -> Floats:
        """Return the coefficients [alpha, column, target]."""
        with get_threadpool_controller().limit(limits=1):
            if one_hot is None:
                return solve_ridge_path(features, targets, values)
            return np.array([solve_sparse_ridge(features, one_hot, targets, alpha) for alpha in values])

    def predict_path(self, values: Sequence[float], problem: LocalProblem) -> Floats:
        """Predict [alpha, query, target]."""
        from lwrdg_cli.models.linear_solvers import predict_local_ridge

        return predict_local_ridge(*problem, np.array(values, np.float64))


class PlsLearner(LinearLearner):
    """Partial least squares, with a model for each target (PLS1). `value` is the number of components."""

    parameter_name = "components"

    def solve_path(
        self, values: Sequence[int], features: Floats, one_hot: OneHotOperator | None, targets: Floats
    ) -> Floats:
        """Return the coefficients [component count, column, target]."""
        from lwrdg_cli.models.linear_solvers import fit_pls

        with get_threadpool_controller().limit(limits=1):
            matrix = features if one_hot is None else one_hot.add_dense_columns(features)
            norm = np.hypot(np.linalg.norm(features), 0 if one_hot is None else one_hot.frobenius_norm)
            counts = np.minimum(values, min(matrix.shape))
            fits = [fit_pls(matrix, as_floats(target), counts.max(), norm) for target in targets.T]
        terms = np.dstack([rotations * loadings[:, None] for rotations, loadings in fits])
        return terms.cumsum(axis=0)[counts - 1]

    def predict_path(self, values: Sequence[int], problem: LocalProblem) -> Floats:
        """Predict [component count, query, target]."""
        from lwrdg_cli.models.linear_solvers import predict_local_pls

        counts = np.minimum(values, min(problem.features.shape))
        return predict_local_pls(*problem, counts.max())[counts - 1]


LINEAR_LEARNERS: dict[str, type[LinearLearner]] = {
    "least-squares": PolynomialLearner,
    "ridge": RidgeLearner,
    "pls": PlsLearner,
}


class GlobalLinearModel(NamedTuple):
    """A linear model on the engine's arrays. Inputs with many categories have a table of effects."""

    transformer: Transformer
    model: LinearModel
    category_counts: Ints  # [input]; 0 for those that `transformer` encodes
    effects: Floats  # [column of `build_indicators`, target]

    def predict(self, queries: Floats) -> Floats:
        """Predict [row, target]."""
        features = self.transformer.transform(np.where(self.category_counts > 0, 0, queries))
        return self.model.predict(features) + build_indicators(queries, self.category_counts) @ self.effects


def fit_linear_models(
    learners: Sequence[LinearLearner], training: TrainingSet, weights: Floats | None
) -> list[GlobalLinearModel]:
    """Fit `learners`, of one family, on a whole training set. Many one-hot columns stay sparse."""
    max_dense_count = _MAX_DENSE_CATEGORIES + _MAX_DENSE_CATEGORIES_PER_INPUT * training.inputs.shape[1]
    is_sparse = learners[0].degree == 1 and training.category_counts.sum() > max_dense_count
    counts = training.category_counts * is_sparse
    one_hot = OneHotOperator(training.inputs, counts, weights) if is_sparse else None
    # A constant column gets no coefficient.
    dense = TrainingSet(
        np.where(counts > 0, 0, training.inputs), training.category_counts - counts, training.targets
    )
    transformer = learners[0].fit_transformer(dense, weights)
    features = transformer.transform(dense.inputs)
    models = []
    for model in _fit_path(learners, features, one_hot, training.targets, weights):
        coefficients, effects = np.vsplit(model.coefficients, [features.shape[1]])
        if one_hot is not None:
            effects = np.apply_along_axis(one_hot.compute_effects, 0, effects)
        models.append(
            GlobalLinearModel(transformer, model._replace(coefficients=coefficients), counts, effects)
        )
    return models


def _fit_path(
    learners: Sequence[Any],
    features: Floats,
    one_hot: OneHotOperator | None,
    targets: Floats,
    weights: Floats | None,
) -> list[LinearModel]:
    """Return each learner's model. The coefficients of `one_hot` follow those of `features`."""
    centred_features, feature_means = _centre_columns(features, weights)
    centred_targets, target_means = _centre_columns(targets, weights)
    exponents = compute_scale_exponents(targets)
    values = [learner.value for learner in learners]
    path = learners[0].solve_path(values, centred_features, one_hot, np.ldexp(centred_targets, exponents))
    return [LinearModel(feature_means, target_means, np.ldexp(matrix, -exponents)) for matrix in path]


def get_learner_family(learner: Any) -> Any:
    """Return a representative of the learners that share their features and their fit with `learner`."""
    return type(learner)(None) if isinstance(learner, RidgeLearner | PlsLearner) else learner


def predict_neighbourhoods(
    learners: Sequence[Any],
    features: Floats,
    targets: Floats,
    queries: Floats,
    neighbourhoods: Neighbourhoods,
    is_weighted: bool,
    n_jobs: int,
) -> Floats:
    """Predict [learner, query, target] by fitting `learners`, of one family, on each query's neighbours."""
    learner = learners[0]
    if isinstance(learner, LinearLearner):
        predictions = _predict_compiled(learners, features, targets, queries, neighbourhoods, n_jobs)
    else:
        predictions = np.full((1, len(queries), targets.shape[1]), np.nan)
    for index in np.flatnonzero(np.isnan(predictions[0]).any(axis=1)):
        span = slice(neighbourhoods.offsets[index], neighbourhoods.offsets[index + 1])
        rows = neighbourhoods.rows[span]
        model = learner.fit(
            features[rows], targets[rows], neighbourhoods.weights[span] if is_weighted else None
        )
        predictions[0, index] = model.predict(queries[index, None])[0]
    return predictions


def _predict_compiled(
    learners: Sequence[Any],
    features: Floats,
    targets: Floats,
    queries: Floats,
    neighbourhoods: Neighbourhoods,
    n_jobs: int,
) -> Floats:
    from lwrdg_cli.engine.jit import map_in_threads, split_into_blocks

    values = [learner.value for learner in learners]
    exponents = compute_scale_exponents(targets)
    arrays = as_floats(features), as_floats(np.ldexp(targets, exponents))

    def predict_block(block: slice) -> Floats:
        offsets = neighbourhoods.offsets[block.start : block.stop + 1]
        problem = LocalProblem(*arrays, as_floats(queries[block]), neighbourhoods._replace(offsets=offsets))
        return learners[0].predict_path(values, problem)

    with get_threadpool_controller().limit(limits=1):
        blocks = map_in_threads(
            predict_block, split_into_blocks(len(queries), _QUERIES_PER_JOB, n_jobs), n_jobs
        )
    return np.ldexp(np.concatenate(blocks, axis=1), -exponents)


class _PolynomialTransformer:
    """Standardises the inputs first, so that neither their units nor high powers ill-condition the solver."""

    def __init__(self, training: TrainingSet, weights: Floats | None, degree: int) -> None:
        self.encoder = NumericEncoder(training.inputs, training.category_counts)
        features = self.encoder.transform(training.inputs)
        _check_term_count(len(features), features.shape[1], degree)
        self.scaler = StandardScaler().fit(features, sample_weight=weights)
        self.monomials = PolynomialFeatures(degree, include_bias=False).fit(features[:1])

    def transform(self, inputs: Floats) -> Floats:
        z_scores = (self.encoder.transform(inputs) - self.scaler.mean_) / self.scaler.scale_
        return z_scores if self.monomials.degree == 1 else np.asarray(self.monomials.transform(z_scores))


def _centre_columns(table: Floats, weights: Floats | None) -> tuple[Floats, Floats]:
    """Return `table`, centred and times the roots of `weights`, and its weighted means."""
    # Relative to the first row, a constant column centres to exactly 0 and so gets no coefficient.
    means = table[0] + np.average(table - table[0], axis=0, weights=weights)
    centred = table - means
    if weights is not None:
        centred *= np.sqrt(weights)[:, None]
    return centred, means


def _check_term_count(row_count: int, column_count: int, degree: int) -> None:
    term_count = comb(column_count + degree, degree)
    if degree > 1 and (term_count > MAX_TERMS or term_count * row_count > MAX_TERM_CELLS):
        raise UserError(
            f"degree {degree} on {column_count:,} input columns and {row_count:,} rows makes {term_count:,} "
            f"polynomial terms; the limits are {MAX_TERMS:,} terms and {MAX_TERM_CELLS:,} rows times terms, "
            "so lower the degree"
        )

"""Epsilon-insensitive support vector regression with an RBF kernel: the methods `svr` and `svr-chain`.

The objective is libsvm's. Its solver takes seconds for one target of 9,000 rows, so the dual is solved here
by coordinate descent, on a float32 kernel matrix and with warm starts along the values of C.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import StandardScaler
from sklearn.utils import gen_batches

from lwrdg_cli.engine.arrays import Floats, Floats32, Ints, TrainingSet, compute_scale_exponents
from lwrdg_cli.engine.jit import jit_entry_point
from lwrdg_cli.errors import UserError
from lwrdg_cli.models.base import FitSummary, GlobalRegressor
from lwrdg_cli.models.learners import PolynomialLearner
from lwrdg_cli.models.linear import get_threadpool_controller
from lwrdg_cli.models.parameters import SVR_TUNING_ROWS
from lwrdg_cli.models.tuning import select_candidates
from lwrdg_cli.splitters import Splitter

MAX_ROWS = 20_000  # the distances and the kernel then take 3.2 GB
_TUNING_FOLD_COUNT = 3
_GAMMAS = (1 / 64, 1 / 16, 1 / 4, 1, 4)  # divided by the number of features
_COSTS = (0.25, 1.0, 4.0, 16.0, 64.0)
_EPSILON = 0.1
_SMALL_EPSILON = 0.01  # tried only with the best gamma, since it makes most rows support vectors
_TOLERANCE = 0.01  # of the optimality conditions, in z-scores of the target
# For each value of C, the solver stops after this many coordinate visits, within these numbers of epochs.
_MAX_VISITS = 200_000
_EPOCH_RANGE = (40, 200)
_PENALTY = 0.05  # of the augmented Lagrangian for the constraint that the coefficients sum to 0
_ROWS_PER_BLOCK = 512


class Hyperparameters(NamedTuple):
    """The parameters of scikit-learn's `SVR`, on z-scores."""

    gamma: float
    epsilon: float
    C: float


class KernelExpansion(NamedTuple):
    """The fitted model of one target."""

    gamma: float
    coefficients: Floats  # [training row]
    intercept: float

    def predict(self, distances: Floats) -> Floats:
        """Predict [query] from the squared `distances` [query, training row]."""
        return np.exp(-self.gamma * distances) @ self.coefficients + self.intercept


class SupportVectorRegressor(GlobalRegressor):
    """An SVR for each target, on standardised inputs and targets, with gamma, epsilon and C tuned for each.

    With `is_chain`, a target's model also has the earlier targets as features, in descending order of their
    summed correlations (SVRCC; Melki et al., 2017). It is trained on their true values, and validated on
    their out-of-fold predictions.
    """

    def __init__(self, is_chain: bool = False) -> None:
        self.is_chain = is_chain

    @property
    def shares_targets(self) -> bool:
        """Whether the targets form a chain."""
        return self.is_chain

    @property
    def is_tuned(self) -> bool:
        """True."""
        return True

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        row_count, target_count = training.targets.shape
        if row_count > MAX_ROWS:
            raise UserError(
                f"svr takes at most {MAX_ROWS:,} training rows, not {row_count:,}, since its kernel matrix "
                "grows with their square; use another method, such as gradient-boosting"
            )
        self.transformer_ = PolynomialLearner(1).fit_transformer(training, weights)
        self.features_ = self.transformer_.transform(training.inputs)
        self.exponents_ = compute_scale_exponents(training.targets)
        targets = np.ldexp(training.targets, self.exponents_)
        self.scaler_ = StandardScaler().fit(targets, sample_weight=weights)
        z_scores = np.asarray(self.scaler_.transform(targets))
        self.chain_targets_ = z_scores if self.is_chain else None
        self.target_order_ = np.arange(target_count)
        if self.is_chain:
            # Rounded, so that rounding error does not order two targets, whose sums are always equal.
            correlation_sums = np.round((z_scores.T @ z_scores).sum(axis=0) / row_count, 9)
            self.target_order_ = np.argsort(-correlation_sums, kind="stable")
        weights = np.ones(row_count) if weights is None else weights

        with get_threadpool_controller().limit(limits=1):
            selected = self._select_hyperparameters(z_scores, weights, splitter)
            distances = np.empty((row_count, row_count), np.float32)
            for block in gen_batches(row_count, _ROWS_PER_BLOCK):
                distances[block] = _compute_distances(self.features_[block], self.features_)
            self.models_ = []
            for index in self.target_order_.tolist():
                target = z_scores[:, index]
                path = [selected[index]._replace(C=cost) for cost in _COSTS if cost <= selected[index].C]
                *_, model = fit_path(distances, target, weights, path)
                self.models_.append(model)
                if self.is_chain:
                    for block in gen_batches(row_count, _ROWS_PER_BLOCK):
                        distances[block] += np.square(target[block, None] - target)
        values = np.array([selected[index] for index in range(target_count)]).T.tolist()
        self.summary_ = FitSummary(details=dict(zip(Hyperparameters._fields, values, strict=True)))

    def _select_hyperparameters(
        self, z_scores: Floats, weights: Floats, splitter: Splitter
    ) -> dict[int, Hyperparameters]:
        """Select each target's values on at most `SVR_TUNING_ROWS` evenly spaced rows."""
        rows = np.linspace(0, len(z_scores) - 1, min(len(z_scores), SVR_TUNING_ROWS)).astype(np.int64)
        is_imputed = np.zeros(z_scores.shape, bool) if splitter.is_imputed is None else splitter.is_imputed
        splitter = splitter.select_rows(rows)
        distances = _compute_distances(self.features_[rows], self.features_[rows])
        validation_distances = distances.copy()
        feature_count = self.features_.shape[1]
        selected = {}
        for index in self.target_order_.tolist():
            target = z_scores[rows, index]
            validator = _Validator(distances, validation_distances, target, weights[rows])
            observed = np.where(is_imputed[rows, index], np.nan, target)[:, None]
            grid = [
                Hyperparameters(gamma / feature_count, _EPSILON, cost) for gamma in _GAMMAS for cost in _COSTS
            ]
            best = validator.select_best(grid, observed, splitter)
            grid = [best, *(Hyperparameters(best.gamma, _SMALL_EPSILON, cost) for cost in _COSTS)]
            selected[index] = validator.select_best(grid, observed, splitter)
            if self.is_chain:
                estimates = validator.out_of_fold[selected[index]]
                distances += np.square(target[:, None] - target)
                validation_distances += np.square(estimates[:, None] - target)
                feature_count += 1
        return selected

    def _predict(self, queries: Floats) -> Floats:
        z_scores = np.empty((len(queries), len(self.models_)))
        with get_threadpool_controller().limit(limits=1):
            for block in gen_batches(len(queries), _ROWS_PER_BLOCK):
                distances = _compute_distances(self.transformer_.transform(queries[block]), self.features_)
                for index, model in zip(self.target_order_, self.models_, strict=True):
                    z_scores[block, index] = model.predict(distances)
                    if self.chain_targets_ is not None:
                        distances += np.square(z_scores[block, index, None] - self.chain_targets_[:, index])
        return np.ldexp(self.scaler_.inverse_transform(z_scores), -self.exponents_)


class _Validator:
    """Fits one target's candidates on inner folds, and keeps their predictions in `out_of_fold`."""

    def __init__(
        self, distances: Floats, validation_distances: Floats, target: Floats, weights: Floats
    ) -> None:
        self.distances = distances
        self.validation_distances = validation_distances
        self.target = target
        self.weights = weights
        self.evaluated: set[Hyperparameters] = set()
        # A row that no fold tests, such as the first of a time series, keeps its true value.
        self.out_of_fold: dict[Hyperparameters, Floats] = defaultdict(target.copy)

    def select_best(
        self, grid: list[Hyperparameters], observed: Floats, splitter: Splitter
    ) -> Hyperparameters:
        """Return the entry of `grid` with the lowest error on `observed` [row, 1]."""
        [selection] = select_candidates([grid], self._predict_fold, observed, splitter, _TUNING_FOLD_COUNT)
        self.evaluated.update(grid)
        return selection.best

    def _predict_fold(self, candidates: list[Hyperparameters], train: Ints, test: Ints) -> Floats:
        distances = self.distances[np.ix_(train, train)].astype(np.float32)
        test_distances = self.validation_distances[np.ix_(test, train)]
        new_candidates = [candidate for candidate in candidates if candidate not in self.evaluated]
        for gamma, group in groupby(new_candidates, key=lambda candidate: candidate.gamma):
            path = list(group)
            test_kernel = np.exp(-gamma * test_distances)
            models = fit_path(distances, self.target[train], self.weights[train], path)
            for candidate, model in zip(path, models, strict=True):
                self.out_of_fold[candidate][test] = test_kernel @ model.coefficients + model.intercept
        return np.array([self.out_of_fold[candidate][test, None] for candidate in candidates])


def _compute_distances(queries: Floats, rows: Floats) -> Floats:
    """Return the squared Euclidean distances [query, row]. An extreme query is clipped, to stay finite."""
    return euclidean_distances(queries.clip(-1e100, 1e100), rows, squared=True)


def fit_path(
    distances: Floats32, target: Floats, weights: Floats, path: Sequence[Hyperparameters]
) -> Iterator[KernelExpansion]:
    """Yield the model of each entry of `path`, which have one gamma and ascending values of C.

    `distances` [row, row] are squared. Each fit starts from the previous solution.
    """
    gamma = path[0].gamma
    kernel = distances * np.float32(-gamma)
    np.exp(kernel, out=kernel)
    # The coefficients sum to 0, so centring the kernel and adding a constant changes only the intercept.
    row_means = kernel.mean(axis=1)
    kernel -= row_means
    kernel -= (row_means - row_means.mean() - np.float32(_PENALTY))[:, None]
    orders = _draw_epoch_orders(len(target))
    coefficients = np.zeros(len(target))
    residuals = target.astype(np.float32)
    multiplier = 0.0
    for _, epsilon, cost in path:
        multiplier += _solve_dual(kernel, orders, cost * weights, epsilon, coefficients, residuals)
        centred = coefficients - coefficients.mean()
        intercept = multiplier + _PENALTY * coefficients.sum() - row_means @ centred
        yield KernelExpansion(gamma, centred, float(intercept))


@lru_cache(4)
def _draw_epoch_orders(row_count: int) -> Ints:
    """Return a permutation of the rows for each epoch. In a fixed order, the descent can be far slower."""
    epoch_count = np.clip(_MAX_VISITS // row_count, *_EPOCH_RANGE)
    generator = np.random.RandomState(0)  # NumPy guarantees that this stream is stable
    return np.array([generator.permutation(row_count) for _ in range(epoch_count)])


@jit_entry_point
def _solve_dual(
    kernel: Floats32,
    orders: Ints,
    bounds: Floats,
    epsilon: float,
    coefficients: Floats,
    residuals: Floats32,
) -> float:
    """Minimise the dual by coordinate descent. Update `coefficients` and `residuals`, both [row].

    Return the change in the Lagrange multiplier of the constraint that the coefficients sum to 0.
    """
    multiplier = 0.0
    for order in orders:
        is_optimal = True
        for row in order:
            curvature = kernel[row, row]
            unpenalised = coefficients[row] + residuals[row] / curvature
            unbounded = np.sign(unpenalised) * max(abs(unpenalised) - epsilon / curvature, 0.0)
            step = min(max(unbounded, -bounds[row]), bounds[row]) - coefficients[row]
            if abs(step) > 1e-9 * bounds[row] and abs(unbounded - coefficients[row]) * curvature > _TOLERANCE:
                is_optimal = False
                coefficients[row] += step
                kernel_row = kernel[row]
                for other in range(len(residuals)):
                    residuals[other] -= np.float32(step) * kernel_row[other]
        shift = _PENALTY * coefficients.sum()
        multiplier += shift
        for row in range(len(residuals)):
            residuals[row] -= np.float32(shift)
        if is_optimal and abs(shift) < 0.1 * _TOLERANCE:
            break
    return multiplier

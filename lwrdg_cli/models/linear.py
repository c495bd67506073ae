"""The fitted linear model, and its solvers that need no compiling: interpolation, and ridge regression."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, lsqr
from threadpoolctl import ThreadpoolController

from lwrdg_cli.engine.arrays import Floats, Ints

_LSQR_TOLERANCE = 1e-14
_LSQR_ITERATIONS_PER_COLUMN = 10
# After LSQR, a singular value below this fraction of the largest column norm is that solver's error.
_SPARSE_RANK_CUTOFF = 1e-9
_MAX_GRAM_CONDITION = 1e7  # the relative error of a solution is up to 1e-16 times this

# Cached, because finding the loaded libraries takes longer than a small prediction.
get_threadpool_controller = cache(ThreadpoolController)


class LinearModel(NamedTuple):
    """A fitted linear model on centred features, so that a large offset costs no precision."""

    feature_means: Floats  # [feature]
    target_means: Floats  # [target]
    coefficients: Floats  # [feature, target]

    def predict(self, features: Floats) -> Floats:
        """Predict [row, target] from [row, feature]."""
        return self.target_means + (features - self.feature_means) @ self.coefficients


def predict_by_interpolation(features: Floats, targets: Floats, query: Floats) -> Floats | float:
    """Predict [target] by the minimum-norm linear model through all rows. Overwrites `features`.

    That is the least-squares model, for any positive weights, if the rows are affinely independent. The
    prediction is NaN if they are too close to dependent for the Cholesky factor of their Gram matrix.
    """
    origin, differences = features[0], features[1:]
    differences -= origin
    gram = (differences @ differences.T).T  # in Fortran order, which LAPACK need not copy
    norm = lapack.dlange("1", gram)
    factor, status = lapack.dpotrf(gram, lower=True, clean=False, overwrite_a=True)
    if status != 0 or not lapack.dpocon(factor, norm, "L")[0] > 1 / _MAX_GRAM_CONDITION:
        return np.nan
    row_weights, _ = lapack.dpotrs(factor, differences @ (query - origin), lower=True)
    return targets[0] + row_weights @ (targets[1:] - targets[0])


class RidgePath:
    """The ridge solutions of `features` [row, feature] and `targets` [row, target], for any penalty.

    The loss is the mean squared error plus `penalty` times the squared norm of the coefficients, so
    scikit-learn's `alpha` is `penalty * row_count`. The intercept has no penalty. A `penalty` is a scalar or
    one value for each target.
    """

    def __init__(self, features: Floats, targets: Floats) -> None:
        self._targets = targets
        self._feature_means = features.mean(axis=0)
        self._target_means = targets.mean(axis=0)
        self._left_vectors, self._singular_values, self._right_vectors = np.linalg.svd(
            features - self._feature_means, full_matrices=False
        )
        self._projected_targets = self._left_vectors.T @ (targets - self._target_means)
        self._eigenvalues = self._singular_values[:, None] ** 2

    def fit_model(self, penalty: Floats | float) -> LinearModel:
        """Return the model that is fitted on all rows."""
        dual_coefficients = self._projected_targets / (self._eigenvalues + penalty * len(self._targets))
        coefficients = (self._right_vectors.T * self._singular_values) @ dual_coefficients
        return LinearModel(self._feature_means, self._target_means, coefficients)

    def predict_leave_one_out(self, penalty: Floats | float) -> Floats:
        """Predict each training row from all other rows, as [row, target].

        The leave-one-out residual is the training residual over 1 minus the row's leverage.
        """
        row_count = len(self._targets)
        shrinkage = self._eigenvalues / (self._eigenvalues + penalty * row_count)
        fitted = self._left_vectors @ (shrinkage * self._projected_targets)
        residuals = self._targets - self._target_means - fitted
        return self._targets - residuals / (1 - 1 / row_count - self._left_vectors**2 @ shrinkage)


def solve_ridge_path(features: Floats, targets: Floats, alphas: Sequence[float], cutoff: float = 0) -> Floats:
    """Return the coefficients [alpha, feature, target]. Singular values up to `cutoff` count as 0."""
    left_vectors, singular_values, right_vectors = np.linalg.svd(features, full_matrices=False)
    denominators = np.where(singular_values > cutoff, singular_values**2, np.inf) + np.array(alphas)[:, None]
    return right_vectors.T @ ((singular_values / denominators)[:, :, None] * (left_vectors.T @ targets))


def build_indicators(inputs: Floats, category_counts: Ints) -> csr_array:
    """One-hot encode the nominal `inputs`. Each has a last column for missing values and unseen codes."""
    counts = category_counts[category_counts > 0]
    codes = inputs[:, category_counts > 0]
    columns = np.where((codes >= 0) & (codes < counts), codes, counts).astype(np.int64)
    columns += np.cumsum(counts + 1) - counts - 1
    row_starts = np.arange(len(inputs) + 1) * len(counts)
    return csr_array((np.ones(columns.size), columns.ravel(), row_starts), (len(inputs), sum(counts + 1)))


class OneHotOperator(LinearOperator):
    """The z-scores of `NumericEncoder`'s one-hot columns, times the roots of the weights, in O(rows) memory.

    It has the columns of `build_indicators`. Those without a training category are 0.
    """

    def __init__(self, inputs: Floats, category_counts: Ints, weights: Floats | None) -> None:
        self._indicators = build_indicators(inputs, category_counts)
        self._transposed_indicators = self._indicators.T
        super().__init__(np.float64, self._indicators.shape)
        widths = category_counts[category_counts > 0] + 1
        self._input_indices = np.repeat(np.arange(len(widths)), widths)
        row_counts = self._indicators.sum(axis=0)
        row_counts[np.cumsum(widths) - 1] = 0
        self._is_seen = row_counts > 0
        self._frequencies = row_counts / np.maximum(self._sum_by_input(row_counts), 1)
        weights = np.ones(len(inputs)) if weights is None else weights
        self._root_weights = np.sqrt(weights)
        self._weight_fractions = self._transposed_indicators @ (weights / weights.sum())
        means = self._add_missing_sums(self._weight_fractions, self._frequencies)
        variances = self._add_missing_sums(self._weight_fractions, self._frequencies**2) - means**2
        is_varying = (self._frequencies < 1) & (variances > 0)
        self._scales = np.sqrt(np.where(is_varying, variances, np.inf))
        self.frobenius_norm = float(np.sqrt(weights.sum() * is_varying.sum()))

    def compute_effects(self, coefficients: Floats) -> Floats:
        """Convert one target's `coefficients` of the z-scores to those of the plain indicators."""
        effects = coefficients / self._scales
        effects = np.where(self._is_seen, effects, self._sum_by_input(self._frequencies * effects))
        return effects - self._sum_by_input(self._weight_fractions * effects)

    def add_dense_columns(self, features: Floats) -> LinearOperator:
        """Return the operator [features | self]."""
        feature_count = features.shape[1]
        return LinearOperator(
            (len(features), feature_count + self.shape[1]),
            lambda vector: features @ vector[:feature_count] + self.matvec(vector[feature_count:]),
            lambda values: np.concatenate([features.T @ values, self.rmatvec(values)]),
            dtype=np.float64,
        )

    def _matvec(self, coefficients: Floats) -> Floats:
        return self._root_weights * (self._indicators @ self.compute_effects(coefficients.ravel()))

    def _rmatvec(self, values: Floats) -> Floats:
        sums = self._transposed_indicators @ (self._root_weights * values.ravel())
        sums -= self._weight_fractions * self._sum_by_input(sums)
        return self._add_missing_sums(sums, self._frequencies) / self._scales

    def _add_missing_sums(self, sums: Floats, fractions: Floats) -> Floats:
        """Add to each seen category's sum its fraction of the sums of its input's other columns."""
        return sums * self._is_seen + fractions * self._sum_by_input(sums * ~self._is_seen)

    def _sum_by_input(self, values: Floats) -> Floats:
        """Return, for each column, the sum of `values` over all columns of the same input."""
        return np.bincount(self._input_indices, values)[self._input_indices]


def solve_sparse_ridge(features: Floats, one_hot: OneHotOperator, targets: Floats, alpha: float) -> Floats:
    """Return the ridge coefficients [column, target] of [features | one_hot]. Alpha 0 gives the minimum norm.

    LSQR regresses each dense column on `one_hot` alone, which is well conditioned (Frisch-Waugh-Lovell). The
    residuals are then a dense problem. Its penalty includes the one-hot coefficients that a solution implies.
    """
    columns = np.hstack([features, targets])
    iteration_limit = _LSQR_ITERATIONS_PER_COLUMN * one_hot.shape[1]
    solve = partial(lsqr, atol=_LSQR_TOLERANCE, btol=_LSQR_TOLERANCE, conlim=0, iter_lim=iteration_limit)
    slopes = np.column_stack([solve(one_hot, column, np.sqrt(alpha))[0] for column in columns.T])
    feature_count = features.shape[1]
    feature_slopes, target_slopes = np.hsplit(slopes, [feature_count])
    feature_residuals, target_residuals = np.hsplit(columns - one_hot @ slopes, [feature_count])
    # With coefficients = origin + basis @ z, the penalty is a constant plus the squared norm of z.
    basis = np.linalg.inv(np.linalg.qr(np.vstack([feature_slopes, np.eye(feature_count)]), "r"))
    origin = basis @ ((feature_slopes @ basis).T @ target_slopes)
    cutoff = _SPARSE_RANK_CUTOFF * np.linalg.norm(features, axis=0).max()
    [z] = solve_ridge_path(
        feature_residuals @ basis, target_residuals - feature_residuals @ origin, [alpha], cutoff
    )
    coefficients = origin + basis @ z
    return np.vstack([coefficients, target_slopes - feature_slopes @ coefficients])

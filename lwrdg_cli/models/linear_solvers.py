"""Compiled solvers: PLS, and least squares, ridge regression, PLS and kriging on each query's neighbours.

Each shares its work between targets and hyperparameters. The matrix products call BLAS, which the caller
limits to one thread so that rounding does not depend on the thread count.
"""

from typing import Any

import numpy as np

from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.engine.jit import jit_entry_point, jit_inline, jit_internal
from lwrdg_cli.engine.simd import (
    VECTOR_WIDTH,
    allocate_aligned,
    broadcast_scalar,
    load_vector,
    round_up_to_width,
    store_vector,
)
from lwrdg_cli.engine.weighting import Neighbourhoods

# A PLS score vector whose norm is below this fraction of the features' norm is rounding error.
_PLS_RANK_TOLERANCE = 1e-10
# A Cholesky pivot below this fraction of its diagonal element is rounding error.
_PIVOT_TOLERANCE = 1e-13
# A QR pivot below the first fraction of the largest is rounding error. Below the second, the rank is unclear.
_QR_ZERO_PIVOT = 1e-12
_QR_MIN_PIVOT = 1e-6


@jit_entry_point
def predict_local_least_squares(
    features: Floats, targets: Floats, queries: Floats, neighbourhoods: Neighbourhoods, predictions: Floats
) -> None:
    """Fill the NaN rows of `predictions` [query, target] by minimum-norm least squares on the neighbours.

    A row stays NaN where the neighbours are so ill-conditioned that only an SVD determines their rank.
    """
    columns = np.empty(features.shape[1], np.int64)
    for query in range(len(queries)):
        if not np.isnan(predictions[query, 0]):
            continue
        X, feature_means = _centre_rows(features, neighbourhoods, query)
        Y, target_means = _centre_rows(targets, neighbourhoods, query)
        offset = np.empty((len(columns), 1))
        column_count = 0  # of those that vary, which are moved to the front of `X`
        for column in range(len(columns)):
            if X[:, column].any():
                columns[column_count] = column
                offset[column_count, 0] = queries[query, column] - feature_means[column]
                column_count += 1
        if column_count < len(columns):
            for row in range(len(X)):
                for index in range(column_count):
                    X[row, index] = X[row, columns[index]]
        if column_count < len(X):
            deviations = _apply_pseudoinverse(X[:, :column_count], Y, offset[:column_count])
        else:
            deviations = _apply_pseudoinverse(X[:, :column_count].T, offset[:column_count], Y)
        for target in range(len(target_means)):
            predictions[query, target] = target_means[target] + deviations[target]


@jit_entry_point
def predict_local_ridge(
    features: Floats, targets: Floats, queries: Floats, neighbourhoods: Neighbourhoods, alphas: Floats
) -> Floats:
    """Predict [alpha, query, target] by ridge regression on each query's weighted neighbours.

    As in scikit-learn, the loss is the weighted sum of squared errors plus alpha times the squared norm of
    the coefficients. An infinite alpha gives the weighted mean. The solver takes the primal or the dual form,
    whichever has the smaller matrix.
    """
    predictions = np.empty((len(alphas), len(queries), targets.shape[1]))
    for query in range(len(queries)):
        X, feature_means = _centre_rows(features, neighbourhoods, query)
        Y, target_means = _centre_rows(targets, neighbourhoods, query)
        offset = queries[query] - feature_means
        if len(X) < len(offset):
            system = _join_system(X @ X.T, X @ offset, Y)
        else:
            system = _join_system(X.T @ X, offset, X.T @ Y)
        weights = neighbourhoods.weights[neighbourhoods.offsets[query] : neighbourhoods.offsets[query + 1]]
        for index, alpha in enumerate(alphas):
            prediction = predictions[index, query]
            for target in range(len(prediction)):
                prediction[target] = target_means[target]
            if alpha < np.inf:
                _add_bilinear_form(system.copy(), alpha / weights.sum(), prediction)
    return predictions


@jit_entry_point
def predict_local_kriging(
    points: Floats,
    targets: Floats,
    cluster_ids: Ints,
    queries: Floats,
    neighbour_rows: Ints,
    nu: float,
    noise_variance: float,
    cluster_variance: float,
) -> Floats:
    """Predict [query, target] by a Gaussian process on each query's `neighbour_rows` [query, neighbour].

    The covariance is that of `auto.kernels`. A query belongs to no cluster of the training rows.
    """
    predictions = np.zeros((len(queries), targets.shape[1]))
    k = neighbour_rows.shape[1]
    offsets = np.empty((k, points.shape[1]))
    system = np.zeros((k, k + 1 + targets.shape[1]))
    for query, rows in enumerate(neighbour_rows):
        for i in range(k):
            for column in range(points.shape[1]):
                offsets[i, column] = points[rows[i], column] - queries[query, column]
        gram = offsets @ offsets.T
        for i in range(k):
            for j in range(i, k):
                system[i, j] = _compute_covariance(gram[i, i] + gram[j, j] - 2 * gram[i, j], nu)
                if cluster_ids[rows[i]] == cluster_ids[rows[j]]:
                    system[i, j] += cluster_variance
            system[i, k] = _compute_covariance(gram[i, i], nu)
            for target in range(targets.shape[1]):
                system[i, k + 1 + target] = targets[rows[i], target]
        _add_bilinear_form(system, noise_variance, predictions[query])
    return predictions


@jit_entry_point
def predict_local_pls(
    features: Floats, targets: Floats, queries: Floats, neighbourhoods: Neighbourhoods, component_count: int
) -> Floats:
    """Predict [component count - 1, query, target] by PLS on each query's weighted neighbours.

    Each target has its own model (PLS1). One fit gives the predictions for 1 to `component_count` components.
    """
    predictions = np.empty((component_count, len(queries), targets.shape[1]))
    for query in range(len(queries)):
        X, feature_means = _centre_rows(features, neighbourhoods, query)
        Y, target_means = _centre_rows(targets, neighbourhoods, query)
        offset = queries[query] - feature_means
        feature_norm = float(np.sqrt(np.dot(X.ravel(), X.ravel())))
        for target in range(targets.shape[1]):
            rotations, loadings = _fit_pls_compiled(X, Y[:, target].copy(), component_count, feature_norm)
            prediction = target_means[target]
            for index, score in enumerate(rotations @ offset):
                prediction += score * loadings[index]
                predictions[index, query, target] = prediction
    return predictions


def fit_pls(X: Any, Y: Floats, component_count: int, feature_norm: float) -> tuple[Floats, Floats]:
    """Return the PLS rotations [component, feature] and loadings [component, target] of centred `X` and `Y`.

    The scores `X @ rotations.T` are orthonormal, and components beyond the rank of `X` are 0. A vector `Y`
    gives PLS1, and a matrix SIMPLS (de Jong, 1993). Each score vector is orthogonalised against all earlier
    ones, which equals the deflation of `X` in NIPALS and is cheaper. Outside compiled code, `X` may be a
    `LinearOperator`; `feature_norm` is its Frobenius norm.
    """
    scores = np.zeros((component_count, X.shape[0]))
    rotations = np.zeros((component_count, X.shape[1]))
    tolerance = _PLS_RANK_TOLERANCE * feature_norm
    residuals = Y
    for component in range(component_count):
        earlier_scores = scores[:component]
        if Y.ndim == 1:
            rotation = residuals @ X
        else:
            covariances = X.T @ Y
            basis = np.linalg.qr((earlier_scores @ X).T).Q
            rotation = np.linalg.svd(covariances - basis @ (basis.T @ covariances), False).U[:, 0]
        min_norm = tolerance * np.sqrt(rotation @ rotation)
        score = X @ rotation
        overlaps = earlier_scores @ score
        score = score - overlaps @ earlier_scores
        rotation = rotation - overlaps @ rotations[:component]
        norm = np.sqrt(score @ score)
        if norm <= max(min_norm, tolerance * np.sqrt(rotation @ rotation)):
            break
        np.divide(score, norm, scores[component])
        np.divide(rotation, norm, rotations[component])
        if Y.ndim == 1:
            residuals = residuals - (scores[component] @ residuals) * scores[component]
    return rotations, scores @ Y


_fit_pls_compiled = jit_internal(fit_pls)


@jit_internal
def _apply_pseudoinverse(X: Floats, Y: Floats, vectors: Floats) -> Floats:
    """Return (pinv(X) Y)' vectors, flat, or NaN if the rank of the tall `X` is unclear. Mutates `vectors`.

    This is a complete orthogonal decomposition, as in LAPACK's `gelsy`, which is several times as slow on
    matrices of this size. Gram-Schmidt with column pivoting turns [X | Y] into `factor`, which is [R | Q'Y].
    """
    row_count, size = X.shape
    result = np.zeros(Y.shape[1] * vectors.shape[1])
    width = round_up_to_width(size + Y.shape[1])
    system = allocate_aligned(2 * row_count * width).view(np.float64)
    factor = np.zeros((size, width))
    squared_norms = np.zeros(width)
    for row in range(row_count):
        for column in range(size):
            system[_get_cell_index(row, column, row_count)] = X[row, column]
            squared_norms[column] += X[row, column] ** 2
        for column in range(Y.shape[1]):
            system[_get_cell_index(row, size + column, row_count)] = Y[row, column]
    unit_vector = np.empty(row_count)
    rank = 0
    while rank < size:
        pivot = rank
        for column in range(rank, size):
            if squared_norms[column] > squared_norms[pivot]:
                pivot = column
        norm = np.sqrt(squared_norms[pivot])
        if norm <= _QR_ZERO_PIVOT * factor[0, 0]:
            break
        if norm < _QR_MIN_PIVOT * factor[0, 0]:
            result[:] = np.nan
            return result
        for row in range(row_count):
            cell = _get_cell_index(row, pivot, row_count)
            unit_vector[row] = system[cell] * (1 / norm)
            system[cell] = system[_get_cell_index(row, rank, row_count)]
        for row in range(rank):
            factor[row, rank], factor[row, pivot] = factor[row, pivot], factor[row, rank]
        for column in range(vectors.shape[1]):
            vectors[rank, column], vectors[pivot, column] = vectors[pivot, column], vectors[rank, column]
        _remove_projections(system, rank + 1, unit_vector, factor[rank], squared_norms)
        factor[rank, rank] = norm
        rank += 1
    for column in range(rank, size):
        _merge_column(factor[:rank], vectors, column)
    for row in range(rank):  # forward substitution with R'
        for column in range(vectors.shape[1]):
            vectors[row, column] /= factor[row, row]
            for index in range(Y.shape[1]):
                result[index * vectors.shape[1] + column] += factor[row, size + index] * vectors[row, column]
            for later in range(row + 1, rank):
                vectors[later, column] -= factor[row, later] * vectors[row, column]
    return result


@jit_inline
def _get_cell_index(row: int, column: int, row_count: int) -> np.uint64:
    """Return the flat index in the layout [block of columns, row, lane], whose blocks fit the L1 cache."""
    lane = column % VECTOR_WIDTH
    return np.uint64((column - lane) * row_count + row * VECTOR_WIDTH + lane)


@jit_inline
def _remove_projections(
    system: Floats, first_column: int, unit_vector: Floats, projections: Floats, squared_norms: Floats
) -> None:
    """Remove the component along `unit_vector` from the columns from `first_column`, in whole SIMD vectors.

    Writes those columns' `projections` on it, and their new `squared_norms`.
    """
    row_count = len(unit_vector)
    for first in range(first_column - first_column % VECTOR_WIDTH, len(projections), VECTOR_WIDTH):
        block = system[first * row_count :]
        even = odd = broadcast_scalar(0.0)  # alternating sums hide the latency of an addition
        for row in range(row_count):
            even, odd = odd, even + load_vector(block, row * VECTOR_WIDTH) * unit_vector[row]
        products = even + odd
        even = odd = broadcast_scalar(0.0)
        for row in range(row_count):
            remainders = load_vector(block, row * VECTOR_WIDTH) - products * unit_vector[row]
            store_vector(block, row * VECTOR_WIDTH, remainders)
            even, odd = odd, even + remainders * remainders
        store_vector(projections, first, products)
        store_vector(squared_norms, first, even + odd)


@jit_inline
def _merge_column(factor: Floats, vectors: Floats, column: int) -> None:
    """Merge factor[:, column] into the leading triangle by Givens rotations, and rotate `vectors` alike."""
    for pivot in range(len(factor) - 1, -1, -1):
        norm = np.sqrt(factor[pivot, pivot] ** 2 + factor[pivot, column] ** 2)
        cosine, sine = factor[pivot, pivot] / norm, factor[pivot, column] / norm
        for row in range(pivot + 1):
            factor[row, pivot], factor[row, column] = _apply_rotation(
                factor[row, pivot], factor[row, column], cosine, sine
            )
        for index in range(vectors.shape[1]):
            vectors[pivot, index], vectors[column, index] = _apply_rotation(
                vectors[pivot, index], vectors[column, index], cosine, sine
            )


@jit_inline
def _apply_rotation(x: float, y: float, cosine: float, sine: float) -> tuple[float, float]:
    return cosine * x + sine * y, cosine * y - sine * x


@jit_internal
def _centre_rows(table: Floats, neighbourhoods: Neighbourhoods, query: int) -> tuple[Floats, Floats]:
    """Return the query's rows of `table`, centred and times the roots of normalised weights, and the means.

    Values are measured from the first row, so that a constant column becomes exactly 0.
    """
    span = slice(neighbourhoods.offsets[query], neighbourhoods.offsets[query + 1])
    rows, weights = neighbourhoods.rows[span], neighbourhoods.weights[span]
    fractions = weights / weights.sum()
    origin = table[rows[0]]
    centred = np.empty((len(rows), len(origin)))
    means = np.zeros(len(origin))
    for index, row in enumerate(rows):
        for column in range(len(origin)):
            centred[index, column] = table[row, column] - origin[column]
        _add_multiple(means, fractions[index], centred[index])
    for index in range(len(rows)):
        root = np.sqrt(fractions[index])
        for column in range(len(origin)):
            centred[index, column] = (centred[index, column] - means[column]) * root
    _add_multiple(means, 1.0, origin)
    return centred, means


@jit_internal
def _join_system(matrix: Floats, vector: Floats, right_sides: Floats) -> Floats:
    """Return [matrix | vector | right_sides]. It compiles much faster than `np.column_stack`."""
    size = len(matrix)
    system = np.zeros((size, size + 1 + right_sides.shape[1]))
    for row in range(size):
        _add_multiple(system[row, :size], 1.0, matrix[row])
        system[row, size] = vector[row]
        _add_multiple(system[row, size + 1 :], 1.0, right_sides[row])
    return system


@jit_inline
def _add_bilinear_form(system: Floats, shift: float, result: Floats) -> None:
    """Add v' (A + shift I)^-1 B to `result`, where `system` is [A | v | B]. Overwrites `system`.

    Only the upper triangle of the positive semidefinite A is read. Cholesky elimination, with A + shift I =
    L L', turns `system` into [L' | L^-1 v | L^-1 B], so no back substitution is needed. A row that depends
    on the earlier rows is dropped.
    """
    size = len(system)
    for row in range(size):
        tail = system[row, row:]
        tail[0] += shift
        min_pivot = _PIVOT_TOLERANCE * tail[0]
        for earlier in range(row):
            _add_multiple(tail, -system[earlier, row], system[earlier, row:])
        scale = 1 / np.sqrt(tail[0]) if tail[0] > min_pivot else 0.0
        for column in range(len(tail)):
            tail[column] *= scale
        _add_multiple(result, system[row, size], system[row, size + 1 :])


@jit_inline
def _compute_covariance(squared_distance: float, nu: float) -> float:
    distance = np.sqrt(max(squared_distance, 0.0))
    return 1 + np.exp(-distance) * (1.0 if nu == 0.5 else 1 + distance)


@jit_inline
def _add_multiple(total: Floats, factor: float, vector: Floats) -> None:
    """Add `factor * vector` to `total`."""
    for index in range(len(total)):
        total[index] += factor * vector[index]

"""Matérn kernels with automatic relevance determination (ARD), and the fitting of their hyperparameters.

`points` are inputs times the inverse length scales. With r the Euclidean distance between two points, the
kernel is exp(-r) for nu = 0.5 and (1 + r) exp(-r) for nu = 1.5. A target has the covariance v K, where

    K = kernel + 1 + cluster_variance [same cluster] + noise_variance I

and v is the target's signal variance. The constant 1 lets any subset of the rows have a mean of its own.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import get_blas_funcs, get_lapack_funcs
from scipy.spatial.distance import cdist

from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.models.auto.problem import find_target_blocks
from lwrdg_cli.models.auto_budget import OptimiserBudget

BLOCK_ROWS = 256  # kernel matrices are computed in blocks of rows, which bounds the temporary memory
_MIN_FLOAT32_NOISE_PER_ROW = 2e-6
# Rounding gives equal rows a tiny squared distance, which the square root would amplify. With norms reduced
# by this factor it is negative, and is clipped to 0.
_NORM_FACTOR = 1 - 1e-13
_MIN_DISTANCE = 1e-4  # rows that are closer count as equal, where the exponential kernel has no derivative
_MAX_DISTANCE = 30.0  # beyond it the kernel is negligible, and subnormal numbers would slow the solver
_MAX_TRTRI_ROWS = 64

_LEARNING_RATE = 0.25
_ADAM_BETA1 = 0.7
_ADAM_BETA2 = 0.9
_SIGNAL_VARIANCE_DECAY = 0.8  # of its exponential moving average over the mini-batches
_MIN_LOG_NOISE_VARIANCE = -13.0
# The optimiser's vector of logarithms holds a relative inverse length scale for each input, and then these.
_COMMON_SCALE_INDEX = -3
_CLUSTER_VARIANCE_INDEX = -2
_NOISE_VARIANCE_INDEX = -1


class KernelHyperparameters(NamedTuple):
    """The variances are relative to the signal variance."""

    inverse_length_scales: Floats  # [input]
    noise_variance: float
    cluster_variance: float = 0  # of the random effect that the rows of a cluster share


def select_precision(noise_variance: float, row_count: int) -> type[np.floating]:
    """Return float32 if its rounding error is negligible beside `noise_variance`, and otherwise float64.

    float32 is twice as fast. Its rounding error grows with `row_count`.
    """
    return np.float32 if noise_variance > _MIN_FLOAT32_NOISE_PER_ROW * row_count else np.float64


def compute_distances(queries: Floats, points: Floats, dtype: DTypeLike = np.float64) -> Floats:
    """Return the Euclidean distances [query, point]. One matrix product adds all terms of their squares."""
    left, right = (
        np.column_stack([table, np.einsum("ij,ij->i", table, table) * _NORM_FACTOR, np.ones(len(table))])
        for table in (queries, points)
    )
    left[:, :-2] *= -2
    left[:, -2:] = left[:, :-3:-1]
    squares = (left @ right.T).astype(dtype, copy=False)  # only after the sum, whose terms cancel
    return np.sqrt(squares.clip(0, _MAX_DISTANCE**2, out=squares), out=squares)


def evaluate_matern(distances: Floats, nu: float) -> Floats:
    """Evaluate the Matérn kernel elementwise, for `nu` 0.5 or 1.5."""
    kernel = np.negative(distances)
    np.exp(kernel, out=kernel)
    if nu == 1.5:
        kernel += distances * kernel
    return kernel


def compute_gram_matrix(points: Floats, nu: float, dtype: DTypeLike) -> Floats:
    """Return the kernel matrix [row, row] in Fortran order. Only its lower triangle is complete."""
    gram = np.zeros((len(points), len(points)), dtype)
    for start in range(0, len(points), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        gram[block, start:] = evaluate_matern(compute_distances(points[block], points[start:], dtype), nu)
    return gram.T


def invert_lower_triangle(matrix: Floats) -> Floats:
    """Return the inverse of a lower triangular `matrix`, which may be overwritten.

    On a mini-batch, this recursion on blocks is up to twice as fast as OpenBLAS's `trtri`.
    """
    if len(matrix) <= _MAX_TRTRI_ROWS:
        [trtri] = get_lapack_funcs(["trtri"], (matrix,))
        return trtri(matrix, lower=True, overwrite_c=True)[0]
    [trmm] = get_blas_funcs(["trmm"], (matrix,))
    half = len(matrix) // 2
    matrix[:half, :half] = leading = invert_lower_triangle(matrix[:half, :half])
    matrix[half:, half:] = trailing = invert_lower_triangle(matrix[half:, half:])
    product = trmm(1, leading, matrix[half:, :half], side=1, lower=True)
    matrix[half:, :half] = trmm(-1, trailing, product, lower=True, overwrite_b=True)
    return matrix


def optimise_hyperparameters(
    inputs: Floats,
    targets: Floats,
    cluster_ids: Ints | None,
    nu: float,
    budget: OptimiserBudget,
    seed: int,
    is_isotropic: bool = False,
) -> KernelHyperparameters:
    """Maximise the marginal likelihood times a log-normal prior on each hyperparameter, with Adam.

    Each step uses a mini-batch of rows, so its cost does not depend on the size of the table. The learning
    rate is constant for the first half of the steps, and then decays linearly. `targets` may have NaN: the
    mini-batches then come from each block of the targets in turn.
    """
    generator = np.random.default_rng(seed)
    input_count = inputs.shape[1]
    prior_mean = np.r_[np.zeros(input_count), -np.log(2 * input_count) / 2, np.log(0.1), np.log(0.1)]
    prior_variance = np.r_[np.ones(input_count), 4, 9, 9]
    learning_rates = _LEARNING_RATE * np.r_[np.full(input_count, 0 if is_isotropic else 1), 1, 2, 2]
    log_parameters = prior_mean.copy()
    if nu == 0.5:
        log_parameters[_COMMON_SCALE_INDEX] -= np.log(2)
    first_moment, second_moment = np.zeros((2, len(log_parameters)))
    blocks = find_target_blocks(targets)
    block_inputs = [inputs[block.rows] for block in blocks]
    signal_variances: dict[int, Floats] = {}  # by the index of the block
    step_count = budget.count_steps(sum(map(len, block_inputs)) // len(blocks)) if blocks else 0
    for step in range(1, step_count + 1):
        hyperparameters = _unpack_hyperparameters(log_parameters)
        index = step % len(blocks)
        block = blocks[index]
        is_local = step // len(blocks) % 2 == 0
        batch = block.rows[
            _sample_batch(
                block_inputs[index],
                hyperparameters.inverse_length_scales,
                budget.batch_size,
                generator,
                is_local,
            )
        ]
        gradient, signal_variances[index] = compute_likelihood_gradient(
            inputs[batch],
            targets[batch][:, block.columns],
            None if cluster_ids is None else cluster_ids[batch],
            hyperparameters,
            nu,
            signal_variances.get(index) if len(batch) < len(block.rows) else None,
        )
        gradient = gradient * len(blocks) * len(block.rows) / len(batch)
        gradient -= (log_parameters - prior_mean) / prior_variance
        first_moment += (1 - _ADAM_BETA1) * (gradient - first_moment)
        second_moment += (1 - _ADAM_BETA2) * (gradient**2 - second_moment)
        root_mean_square = np.sqrt(second_moment / (1 - _ADAM_BETA2**step))
        direction = first_moment / (1 - _ADAM_BETA1**step) / (root_mean_square + 1e-8)
        log_parameters += learning_rates * min(1, 2 * (1 - (step - 1) / step_count)) * direction
        log_parameters[_NOISE_VARIANCE_INDEX] = max(
            log_parameters[_NOISE_VARIANCE_INDEX], _MIN_LOG_NOISE_VARIANCE
        )
    return _unpack_hyperparameters(log_parameters)


def _unpack_hyperparameters(log_parameters: Floats) -> KernelHyperparameters:
    return KernelHyperparameters(
        np.exp(log_parameters[:_COMMON_SCALE_INDEX] + log_parameters[_COMMON_SCALE_INDEX]),
        noise_variance=float(np.exp(log_parameters[_NOISE_VARIANCE_INDEX])),
        cluster_variance=float(np.exp(log_parameters[_CLUSTER_VARIANCE_INDEX])),
    )


def _sample_batch(
    inputs: Floats, inverse_length_scales: Floats, size: int, generator: np.random.Generator, local: bool
) -> np.ndarray:
    """Return the indices of `size` random rows or, with `local`, of the nearest neighbours of a random row.

    Random rows identify the large-scale trend. Neighbours identify the short-range variation and the noise.
    """
    if len(inputs) <= size:
        return np.arange(len(inputs))
    if not local:
        return generator.choice(len(inputs), size, replace=False)
    centre = inputs[generator.integers(len(inputs))]
    squared_distances = cdist(centre[None], inputs, "sqeuclidean", w=inverse_length_scales**2)[0]
    return np.argpartition(squared_distances, size)[:size]


def compute_likelihood_gradient(
    inputs: Floats,
    targets: Floats,
    cluster_ids: Ints | None,
    hyperparameters: KernelHyperparameters,
    nu: float,
    previous_variances: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Return the gradient of the log marginal likelihood, and the signal variances v [target].

    The gradient has the layout of the optimiser's vector of logarithms.
    v is the maximum-likelihood estimate, averaged with the `previous_variances` of earlier mini-batches.
    With a = K^-1 y, the gradient with respect to K is half the sum over the targets of a a' / v - K^-1.
    """
    dtype = select_precision(hyperparameters.noise_variance, len(inputs))
    points = (inputs - inputs.mean(axis=0)) * hyperparameters.inverse_length_scales
    # The matrices are symmetric and in Fortran order. From the factorisation on, the upper triangle is 0.
    distances = compute_distances(points, points, dtype).T
    kernel = evaluate_matern(distances, nu)
    covariance = kernel + 1
    np.fill_diagonal(covariance, 2 + hyperparameters.noise_variance)
    if cluster_ids is not None:
        is_same_cluster = (cluster_ids[:, None] == cluster_ids).T
        covariance += is_same_cluster * dtype(hyperparameters.cluster_variance)
    potrf, lauum = get_lapack_funcs(("potrf", "lauum"), (covariance,))
    symm, syrk = get_blas_funcs(("symm", "syrk"), (covariance,))
    cholesky_factor, _ = potrf(covariance, lower=True, overwrite_a=True)
    inverse, _ = lauum(invert_lower_triangle(cholesky_factor), lower=True, overwrite_c=True)

    dual_coefficients = symm(1, inverse, targets, lower=True)
    variances = np.mean(dual_coefficients * targets, axis=0) + 1e-9
    if previous_variances is not None:
        variances += _SIGNAL_VARIANCE_DECAY * (previous_variances - variances)
    # Twice the gradient with respect to K.
    sensitivity = syrk(
        1, dual_coefficients / np.sqrt(variances), -targets.shape[1], inverse, lower=True, overwrite_c=True
    )
    half_trace = float(sensitivity.trace()) / 2
    cluster_gradient = (
        0.0 if cluster_ids is None else float(np.sum(sensitivity * is_same_cluster)) - half_trace
    )
    # The chain rule multiplies by -k'(r) / r.
    if nu == 0.5:
        kernel *= distances > _MIN_DISTANCE
    distances += 1 if nu == 1.5 else _MIN_DISTANCE**2
    kernel /= distances
    sensitivity *= kernel
    products = symm(1, sensitivity, np.column_stack([points, np.ones(len(points))]), lower=True)
    scale_gradient = np.einsum("ij,ij->j", products[:, :-1] - products[:, -1:] * points, points)
    variance_gradients = [
        hyperparameters.cluster_variance * cluster_gradient,
        hyperparameters.noise_variance * half_trace,
    ]
    return np.append(scale_gradient, [scale_gradient.sum(), *variance_gradients]), variances

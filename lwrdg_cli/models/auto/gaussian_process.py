"""Gaussian process regression, with out-of-fold predictions in closed form.

An exact solution costs the cube of the row count, so a large table is partitioned into overlapping regions
of the input space, each with an exact solution. `kernels.py` defines `points` and the covariance K.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_lapack_funcs, solve_triangular
from scipy.spatial.distance import pdist, squareform

from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.models.auto.kernels import (
    BLOCK_ROWS,
    KernelHyperparameters,
    compute_distances,
    compute_gram_matrix,
    evaluate_matern,
    invert_lower_triangle,
    optimise_hyperparameters,
    select_precision,
)
from lwrdg_cli.models.auto.problem import AveragedModel, BaseLearnerFit, RegressionProblem, fit_blocks
from lwrdg_cli.models.auto_budget import (
    PARTITION_OVERLAP,
    SMALL_TABLE_ROWS,
    SMOOTH_PROCESS,
    GaussianProcessSpec,
    count_partitions,
    needs_cross_fitting,
)

_ISOTROPIC_LENGTH_SCALES = 2.0 ** np.arange(-3, 3)  # relative to the median distance between rows
_ISOTROPIC_NOISE_VARIANCES = np.logspace(-4, 1, 11)


class PosteriorMean(NamedTuple):
    """The posterior mean of a Gaussian process, without the clusters' random effects."""

    points: Floats  # [row, input]
    nu: float
    dual_coefficients: Floats  # [row, target]: K^-1 y

    def predict(self, query_points: Floats) -> Floats:
        """Predict [query, target] from inputs that are already multiplied by the inverse length scales."""
        blocks = np.split(query_points, range(BLOCK_ROWS, len(query_points), BLOCK_ROWS))
        kernels = (evaluate_matern(compute_distances(block, self.points), self.nu) for block in blocks)
        intercepts = self.dual_coefficients.sum(axis=0)  # from the constant term of K
        return np.vstack([kernel @ self.dual_coefficients for kernel in kernels]) + intercepts


class Region(NamedTuple):
    """An intersection of half-spaces."""

    normals: Floats  # [hyperplane, input]: unit vectors that point outward
    offsets: Floats  # [hyperplane]

    def compute_signed_distances(self, points: Floats) -> Floats:
        """Return each point's largest signed distance to a hyperplane, which is negative in the interior."""
        return np.max(points @ self.normals.T - self.offsets, axis=1, initial=-np.inf)


class PartitionedModel(NamedTuple):
    """One posterior mean for each region."""

    inverse_length_scales: Floats  # [input]
    regions: list[Region]
    models: list[PosteriorMean]

    def predict(self, queries: Floats) -> Floats:
        """Predict [query, target], each query with the model of the region that contains it."""
        points = queries * self.inverse_length_scales
        region_indices = np.argmin(
            [region.compute_signed_distances(points) for region in self.regions], axis=0
        )
        predictions = np.empty((len(points), self.models[0].dual_coefficients.shape[1]))
        for index in np.unique(region_indices):
            predictions[region_indices == index] = self.models[index].predict(points[region_indices == index])
        return predictions


def fit_gaussian_process(problem: RegressionProblem, spec: GaussianProcessSpec) -> BaseLearnerFit:
    """Optimise the hyperparameters, and solve the Gaussian process.

    On a small table, hyperparameters that were fitted on a row bias its out-of-fold error downward, and so
    the stacking weights. There they are optimised once for each fold. Each process is solved on all rows.
    """

    def fit_on_rows(rows: Ints | slice, seed: int) -> BaseLearnerFit:
        cluster_ids = None if problem.cluster_ids is None else problem.cluster_ids[rows]
        hyperparameters = optimise_hyperparameters(
            problem.inputs[rows], problem.targets[rows], cluster_ids, spec.nu, spec.budget, seed
        )
        return fit_blocks(
            partial(solve_gaussian_process, hyperparameters=hyperparameters, spec=spec), problem
        )

    if not needs_cross_fitting(problem.rows_per_target, problem.inputs.shape[1]):
        return fit_on_rows(slice(None), problem.seed)
    folds = problem.make_folds()
    generator = np.random.default_rng(problem.seed)
    fits = [fit_on_rows(fold.train, int(generator.integers(2**31))) for fold in folds]
    out_of_fold = fits[0].out_of_fold
    for fold, fit in zip(folds, fits, strict=True):
        out_of_fold[fold.test] = fit.out_of_fold[fold.test]
    return BaseLearnerFit(AveragedModel([fit.model for fit in fits]), out_of_fold)


def fit_isotropic_process(problem: RegressionProblem) -> BaseLearnerFit:
    """Fit a Matérn 3/2 process with one length scale, by a grid search on the leave-one-out error.

    Unlike the marginal likelihood, that error does not assume Gaussian targets. Two hyperparameters are too
    few to overfit it.
    """
    rows = slice(None, None, len(problem.inputs) // SMALL_TABLE_ROWS + 1)
    distances = squareform(pdist(problem.inputs[rows]))
    candidates = []
    for length_scale in (np.median(distances) or 1) * _ISOTROPIC_LENGTH_SCALES:
        eigenvalues, vectors = np.linalg.eigh(
            evaluate_matern(distances / length_scale, SMOOTH_PROCESS.nu) + 1
        )
        projected_targets = vectors.T @ problem.targets[rows]
        for noise_variance in _ISOTROPIC_NOISE_VARIANCES:
            inverses = 1 / (eigenvalues[:, None] + noise_variance)
            residuals = vectors @ (inverses * projected_targets) / (vectors**2 @ inverses)
            candidates.append((np.mean(residuals**2), length_scale, float(noise_variance)))
    _, best_scale, best_variance = min(candidates)
    hyperparameters = KernelHyperparameters(np.full(problem.inputs.shape[1], 1 / best_scale), best_variance)
    return solve_gaussian_process(problem, hyperparameters, SMOOTH_PROCESS)


def solve_gaussian_process(
    problem: RegressionProblem, hyperparameters: KernelHyperparameters, spec: GaussianProcessSpec
) -> BaseLearnerFit:
    """Compute the posterior mean and the out-of-fold predictions for fixed `hyperparameters`."""
    points = problem.inputs * hyperparameters.inverse_length_scales
    fold_ids = np.full(len(points), -1)  # -1 for a row that no fold tests
    for fold_id, fold in enumerate(problem.make_folds()):
        fold_ids[fold.test] = fold_id
    out_of_fold = np.empty_like(problem.targets)
    model = PartitionedModel(hyperparameters.inverse_length_scales, regions=[], models=[])
    for region, interior_rows, overlap_rows in _partition_rows(points, spec.max_partition_rows, problem.seed):
        unsorted_rows = np.r_[interior_rows, overlap_rows]
        partition_fold_ids = fold_ids[unsorted_rows]
        if problem.splitter.is_independent:  # an overlap row is tested in the region that contains it
            partition_fold_ids[len(interior_rows) :] = -1
        order = np.argsort(partition_fold_ids, kind="stable")
        rows = unsorted_rows[order]
        cluster_ids = None if problem.cluster_ids is None else problem.cluster_ids[rows]
        cholesky_factor = _factorise_covariance(points[rows], cluster_ids, hyperparameters, spec.nu)
        dual_coefficients, residuals = _solve_partition(
            cholesky_factor, problem, rows, partition_fold_ids[order]
        )
        interior_indices = np.argsort(order)[: len(interior_rows)]
        out_of_fold[interior_rows] = (problem.targets[rows] - residuals)[interior_indices]
        model.regions.append(region)
        model.models.append(PosteriorMean(points[rows], spec.nu, dual_coefficients.astype(np.float64)))
    return BaseLearnerFit(model, out_of_fold)


def _factorise_covariance(
    points: Floats, cluster_ids: Ints | None, hyperparameters: KernelHyperparameters, nu: float
) -> Floats:
    """Return the Cholesky factor L, with L L' = K."""
    noise_variance = hyperparameters.noise_variance
    covariance = compute_gram_matrix(points, nu, select_precision(noise_variance, len(points)))
    covariance += 1
    np.fill_diagonal(covariance, 2 + noise_variance)
    if cluster_ids is not None:
        is_same_cluster = (cluster_ids[:, None] == cluster_ids).T
        np.add(covariance, hyperparameters.cluster_variance, out=covariance, where=is_same_cluster)
    [potrf] = get_lapack_funcs(["potrf"], (covariance,))
    cholesky_factor, status = potrf(covariance, lower=True, overwrite_a=True)
    if status != 0:  # K is not positive definite, because the rounding error exceeds the noise variance
        jittered = hyperparameters._replace(noise_variance=10 * noise_variance)
        return _factorise_covariance(points, cluster_ids, jittered, nu)
    return cholesky_factor


def _solve_partition(
    cholesky_factor: Floats, problem: RegressionProblem, rows: Ints, fold_ids: Ints
) -> tuple[Floats, Floats]:
    """Return the dual coefficients a = K^-1 y and the out-of-fold residuals, both [row, target].

    `rows` must be sorted by `fold_ids`. `cholesky_factor` is overwritten. With z = L^-1 y, the residuals of
    fold B are L[B, B] z[B] if it is predicted from the earlier folds, and K^-1[B, B]^-1 a[B] if it is
    predicted from all other rows. For independent rows B is a single row, which gives leave-one-out.
    """
    targets = problem.targets[rows].astype(cholesky_factor.dtype)
    whitened = solve_triangular(cholesky_factor, targets, lower=True, check_finite=False)
    dual_coefficients = solve_triangular(cholesky_factor, whitened, lower=True, trans="T", check_finite=False)
    _, starts = np.unique(fold_ids, return_index=True)
    blocks = [slice(start, stop) for start, stop in pairwise([*starts, len(rows)])]
    if problem.is_forecast:
        residuals = np.vstack([cholesky_factor[block, block] @ whitened[block] for block in blocks])
        return dual_coefficients, np.where(fold_ids[:, None] < 0, np.nan, residuals)
    if problem.splitter.is_independent:
        # The trailing block of L^-1 is the inverse of that of L, so the untested rows cost nothing.
        tested = slice(int(np.sum(fold_ids < 0)), None)
        residuals = np.full_like(dual_coefficients, np.nan)
        inverse_factor = invert_lower_triangle(cholesky_factor[tested, tested])
        inverse_diagonal = np.einsum("ij,ij->j", inverse_factor, inverse_factor)
        residuals[tested] = dual_coefficients[tested] / inverse_diagonal[:, None]
        return dual_coefficients, residuals
    inverse_factor = invert_lower_triangle(cholesky_factor)
    block_residuals = []
    for block in blocks:
        columns = inverse_factor[block.start :, block]
        block_residuals.append(np.linalg.solve(columns.T @ columns, dual_coefficients[block]))
    return dual_coefficients, np.vstack(block_residuals)


def _partition_rows(points: Floats, max_rows: int, seed: int) -> Iterator[tuple[Region, Ints, Ints]]:
    """Yield regions that tile the input space, each with its interior and overlap rows: `max_rows` at most.

    The overlap rows are the nearest exterior rows, so that points at the boundary have neighbours.
    """
    input_space = Region(np.empty((0, points.shape[1])), np.empty(0))
    shuffled_rows = np.random.default_rng(seed).permutation(len(points))  # breaks ties at random
    region_count = count_partitions(len(points), max_rows)
    for region, interior_rows in _bisect_region(points, shuffled_rows, input_space, region_count):
        exterior_rows = np.setdiff1d(shuffled_rows, interior_rows, assume_unique=True)
        order = np.argsort(region.compute_signed_distances(points)[exterior_rows], kind="stable")
        overlap_count = int(PARTITION_OVERLAP * len(interior_rows))
        yield region, interior_rows, exterior_rows[order[:overlap_count]]


def _bisect_region(
    points: Floats, rows: Ints, region: Region, region_count: int
) -> Iterator[tuple[Region, Ints]]:
    """Split `region` recursively into `region_count` regions with equal numbers of `rows`.

    Each hyperplane is normal to the first principal component, which separates the fewest neighbours.
    """
    if region_count == 1:
        yield region, rows
        return
    centred = points[rows] - points[rows].mean(axis=0)
    normal = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
    projections = points[rows] @ normal
    order = np.argsort(projections, kind="stable")
    left_count = region_count // 2
    split_index = len(rows) * left_count // region_count
    offset = projections[order[split_index - 1 : split_index + 1]].mean()
    left, right = (
        Region(np.vstack([region.normals, sign * normal]), np.append(region.offsets, sign * offset))
        for sign in (1, -1)
    )
    yield from _bisect_region(points, rows[order[:split_index]], left, left_count)
    yield from _bisect_region(points, rows[order[split_index:]], right, region_count - left_count)

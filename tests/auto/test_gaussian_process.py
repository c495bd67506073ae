"""The closed forms of `gaussian_process.py` and `kernels.py`, against direct computations."""

from itertools import product

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.gaussian_process.kernels import Matern

from lwrdg_cli.models.auto import kernels
from lwrdg_cli.models.auto.gaussian_process import fit_isotropic_process, solve_gaussian_process
from lwrdg_cli.models.auto.kernels import (
    KernelHyperparameters,
    compute_likelihood_gradient,
    invert_lower_triangle,
    optimise_hyperparameters,
)
from lwrdg_cli.models.auto_budget import ROUGH_PROCESS, SMOOTH_PROCESS, OptimiserBudget
from lwrdg_cli.splitters import PreshuffledSplitter
from tests.auto.support import CLUSTER_IDS, DEPENDENT_SPLITTERS, make_problem, make_sine_problem


def force_float64(monkeypatch):
    monkeypatch.setattr(kernels, "_MIN_FLOAT32_NOISE_PER_ROW", np.inf)


def make_reference_kernel(nu):
    return Matern(np.sqrt(2 * nu), nu=nu)


@pytest.mark.parametrize("spec", [ROUGH_PROCESS, SMOOTH_PROCESS])
@pytest.mark.parametrize("splitter", [PreshuffledSplitter.from_row_count(40), *DEPENDENT_SPLITTERS])
def test_solve_matches_refitting_without_each_fold(spec, splitter, monkeypatch):
    force_float64(monkeypatch)
    problem = make_sine_problem(40)._replace(splitter=splitter)
    hyperparameters = KernelHyperparameters(np.array([1.0, 0.3, 0.1]), 0.05, cluster_variance=0.2)
    kernel = make_reference_kernel(spec.nu)(problem.inputs * hyperparameters.inverse_length_scales) + 1
    signal = kernel.copy()
    if not splitter.is_independent:
        signal += 0.2 * np.equal.outer(problem.cluster_ids, problem.cluster_ids)
    covariance = signal + 0.05 * np.eye(40)
    expected = np.full((40, 2), np.nan)
    for fold in splitter.split_folds(40) if splitter.is_independent else problem.make_folds():
        coefficients = np.linalg.solve(covariance[fold.train][:, fold.train], problem.targets[fold.train])
        expected[fold.test] = signal[fold.test][:, fold.train] @ coefficients
    fit = solve_gaussian_process(problem, hyperparameters, spec)
    np.testing.assert_allclose(fit.out_of_fold, expected, atol=1e-9)
    posterior_mean = kernel @ np.linalg.solve(covariance, problem.targets)
    np.testing.assert_allclose(fit.model.predict(problem.inputs), posterior_mean, atol=1e-9)


@pytest.mark.parametrize("max_rows", [599, 200])
def test_solve_with_partitions_approximates_exact_solution(max_rows):
    problem = make_sine_problem(600)
    queries = make_sine_problem(900).inputs[600:]
    hyperparameters = KernelHyperparameters(np.array([1, 0.5, 0.5]), 0.02)
    exact = solve_gaussian_process(problem, hyperparameters, SMOOTH_PROCESS)
    spec = SMOOTH_PROCESS._replace(max_partition_rows=max_rows)
    partitioned = solve_gaussian_process(problem, hyperparameters, spec)
    assert max(len(model.points) for model in partitioned.model.models) <= max_rows
    exact_error = np.std(exact.out_of_fold - problem.targets)
    assert np.std(partitioned.out_of_fold - problem.targets) < 1.03 * exact_error
    assert np.std(partitioned.model.predict(queries) - exact.model.predict(queries)) < 0.05


def test_solve_in_float32_approximates_float64(monkeypatch):
    problem = make_sine_problem(600)
    hyperparameters = KernelHyperparameters(np.ones(3), 0.01)
    float32_fit = solve_gaussian_process(problem, hyperparameters, ROUGH_PROCESS)
    force_float64(monkeypatch)
    float64_fit = solve_gaussian_process(problem, hyperparameters, ROUGH_PROCESS)
    np.testing.assert_allclose(float64_fit.out_of_fold, float32_fit.out_of_fold, atol=1e-3)


def test_solve_handles_duplicate_rows_without_noise():
    problem = make_sine_problem(30)
    duplicated = make_problem(np.tile(problem.inputs, (2, 1)), np.tile(problem.targets, (2, 1)))
    fit = solve_gaussian_process(duplicated, KernelHyperparameters(np.ones(3), 1e-20), SMOOTH_PROCESS)
    np.testing.assert_allclose(fit.model.predict(problem.inputs), problem.targets, atol=1e-3)


@pytest.mark.parametrize("nu", [0.5, 1.5])
def test_likelihood_gradient_matches_finite_differences(nu, monkeypatch):
    force_float64(monkeypatch)
    problem = make_sine_problem(40)

    def compute_log_likelihood(log_parameters):
        *scales, cluster_variance, noise_variance = np.exp(log_parameters)
        covariance = make_reference_kernel(nu)(problem.inputs * scales) + 1
        covariance += cluster_variance * np.equal.outer(CLUSTER_IDS, CLUSTER_IDS) + noise_variance * np.eye(
            40
        )
        variances = np.mean(problem.targets * np.linalg.solve(covariance, problem.targets), axis=0)
        return -np.sum(40 * np.log(variances) + np.linalg.slogdet(covariance).logabsdet) / 2

    log_parameters = np.array([-0.2, -1, -1.5, -1, -2])
    *scales, cluster_variance, noise_variance = np.exp(log_parameters)
    hyperparameters = KernelHyperparameters(np.array(scales), noise_variance, cluster_variance)
    gradient, _ = compute_likelihood_gradient(
        problem.inputs, problem.targets, CLUSTER_IDS, hyperparameters, nu
    )
    actual = np.delete(gradient, -3)  # the common scale, whose gradient is the sum over the inputs
    np.testing.assert_allclose(actual, approx_fprime(log_parameters, compute_log_likelihood, 1e-6), atol=1e-3)


def test_optimise_hyperparameters_identifies_relevant_input():
    problem = make_sine_problem(500, input_count=10)
    budget = OptimiserBudget(step_count=70, batch_size=300)
    hyperparameters = optimise_hyperparameters(problem.inputs, problem.targets, None, 1.5, budget, seed=1)
    assert hyperparameters.inverse_length_scales[0] > 10 * hyperparameters.inverse_length_scales[1:].max()


@pytest.mark.parametrize("size", [1, 64, 201])
def test_invert_lower_triangle_matches_numpy(size):
    matrix = np.tril(np.random.default_rng(0).random((size, size))) / size + np.eye(size)
    np.testing.assert_allclose(invert_lower_triangle(matrix.copy("F")), np.linalg.inv(matrix), atol=1e-12)


def test_fit_isotropic_process_selects_lowest_leave_one_out_error():
    problem = make_sine_problem(60)
    fit = fit_isotropic_process(problem)
    error = np.mean((fit.out_of_fold - problem.targets) ** 2)
    for factor, noise_variance in product([0.5, 1, 2], [1e-3, 1e-2, 0.1, 1]):
        hyperparameters = KernelHyperparameters(factor * fit.model.inverse_length_scales, noise_variance)
        out_of_fold = solve_gaussian_process(problem, hyperparameters, SMOOTH_PROCESS).out_of_fold
        assert error < 1.001 * np.mean((out_of_fold - problem.targets) ** 2)

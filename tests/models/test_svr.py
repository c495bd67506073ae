"""The tuned baselines `svr`, `svr-chain` and `gradient-boosting`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.svm import SVR

from lwrdg_cli.errors import UserError
from lwrdg_cli.methods.factory import fit_predict
from lwrdg_cli.methods.spec import NAMED_METHODS
from lwrdg_cli.metrics import arrmse
from lwrdg_cli.models import svr

GENERATOR = np.random.RandomState(0)
X = GENERATOR.normal(size=(200, 3))
Y = np.column_stack([np.sin(2 * X[:, 0]), X[:, 1] * X[:, 2], X[:, 1]]) + GENERATOR.normal(0, 0.1, (200, 3))
TRAIN = slice(150)
TEST = slice(150, None)


def run_method(name, inputs=X[TRAIN], targets=Y[TRAIN]):
    return fit_predict([NAMED_METHODS[name]], inputs, targets, X[TEST], seed=1, n_jobs=1)[0]


@pytest.mark.parametrize("gamma", [0.01, 0.3])
@pytest.mark.parametrize("epsilon", [0.01, 0.1])
def test_fit_path_matches_libsvm(gamma, epsilon):
    weights = np.linspace(0.5, 1.5, 150)
    target = Y[TRAIN, 0] + 1
    path = [svr.Hyperparameters(gamma, epsilon, cost) for cost in (0.25, 1.0, 4.0)]
    distances = cdist(X, X[TRAIN], "sqeuclidean")
    kernel = np.exp(-gamma * distances[TRAIN])

    def compute_objective(cost, coefficients, intercept):
        losses = np.maximum(np.abs(target - kernel @ coefficients - intercept) - epsilon, 0)
        return coefficients @ kernel @ coefficients / 2 + cost * weights @ losses

    models = svr.fit_path(distances[TRAIN].astype(np.float32), target, weights, path)
    for parameters, model in zip(path, models, strict=True):
        reference = SVR(**parameters._asdict()).fit(X[TRAIN], target, weights)
        assert np.abs(model.predict(distances[TEST]) - reference.predict(X[TEST])).mean() < 0.03
        coefficients = np.zeros(150)
        coefficients[reference.support_] = reference.dual_coef_[0]
        optimum = compute_objective(parameters.C, coefficients, reference.intercept_[0])
        assert compute_objective(parameters.C, model.coefficients, model.intercept) < 1.02 * optimum


@pytest.mark.parametrize("name", ["svr", "svr-chain"])
def test_svr_is_accurate_in_any_target_unit(name):
    predictions = run_method(name).values
    assert arrmse(Y[TEST], predictions) < 0.4
    factors = np.array([1e-200, 1e200, 3])
    assert_allclose(run_method(name, targets=Y[TRAIN] * factors).values / factors, predictions, atol=1e-3)


def test_svr_tunes_each_target():
    nonlinear_gamma, _, linear_gamma = run_method("svr").details["gamma"]
    assert nonlinear_gamma > linear_gamma


def test_svr_chain_starts_with_most_correlated_target():
    targets = np.column_stack([Y[:, 0], Y[:, 0] + Y[:, 2], Y[:, 2]])[TRAIN]
    chained, separate = (run_method(name, targets=targets).values for name in ("svr-chain", "svr"))
    assert np.isclose(chained, separate, atol=1e-6).all(axis=0).tolist() == [False, True, False]


@pytest.mark.parametrize("name", ["svr", "svr-chain"])
def test_svr_learns_from_rows_with_missing_targets(name):
    targets = Y[TRAIN].copy()
    targets[::15, 0] = targets[1::3, 2] = np.nan
    assert arrmse(Y[TEST], run_method(name, targets=targets).values) < 0.45


def test_svr_tunes_on_subsample_and_fits_all_rows(monkeypatch):
    monkeypatch.setattr(svr, "SVR_TUNING_ROWS", 30)
    row_counts = set()
    fit_path = svr.fit_path

    def record_row_count(distances, *arguments):
        row_counts.add(len(distances))
        return fit_path(distances, *arguments)

    monkeypatch.setattr(svr, "fit_path", record_row_count)
    run_method("svr")
    assert_array_equal(sorted(row_counts), [20, 150])


def test_svr_rejects_too_many_rows():
    with pytest.raises(UserError, match="at most 20,000 training rows, not 20,001"):
        run_method("svr", np.zeros((20_001, 3)), np.zeros(20_001))


def test_gradient_boosting_learns_from_fewer_rows_than_two_default_leaves():
    result = run_method("gradient-boosting", X[:36], Y[:36, 2:])
    assert result.details == {"chosen": {"min_samples_leaf": 4}}
    assert arrmse(Y[TEST, 2:], result.values) < 0.5

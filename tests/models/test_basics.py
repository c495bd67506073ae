"""The baselines against scikit-learn's implementations, on its diabetes data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_diabetes
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures, StandardScaler

from lwrdg_cli.errors import UserError
from lwrdg_cli.methods.factory import fit_predict
from lwrdg_cli.methods.spec import NAMED_METHODS, Method
from tests.models.tables import make_continuous_table

_X, _y = load_diabetes(return_X_y=True)
X, y, QUERIES = _X[:400], _y[:400], _X[400:]


def run_method(method, table=(X, y, QUERIES)):
    return fit_predict([method], *table, seed=1, n_jobs=1)[0]


def make_knn_pipeline(k):
    return make_pipeline(MinMaxScaler(), KNeighborsRegressor(k))


def make_polynomial_pipeline(degree):
    return make_pipeline(StandardScaler(), PolynomialFeatures(degree), LinearRegression())


def compute_inner_score(model, row_count):
    """Compute the RRMSE with scikit-learn, pooled over the first `row_count` rows of five folds."""
    validation_indices = np.concatenate([test[:row_count] for _, test in KFold(5).split(X)])
    errors = [
        (cross_val_predict(estimator, X, y, cv=KFold(5)) - y)[validation_indices]
        for estimator in (model, DummyRegressor())
    ]
    return np.linalg.norm(errors[0]) / np.linalg.norm(errors[1])


@pytest.mark.parametrize(
    ("method", "reference_model"),
    [
        (NAMED_METHODS["mean"], DummyRegressor()),
        (NAMED_METHODS["least-squares"], LinearRegression()),
        (Method(regressor="least-squares", params={"degree": 2}), make_polynomial_pipeline(2)),
        (Method(regressor="least-squares", weighting="uniform", k=1000), LinearRegression()),
        (Method(regressor="mean", weighting="uniform", k=1), make_knn_pipeline(1)),
        (Method(regressor="mean", weighting="uniform", k=7), make_knn_pipeline(7)),
    ],
)
def test_fit_predict_matches_sklearn(method, reference_model):
    assert_allclose(run_method(method).values[:, 0], reference_model.fit(X, y).predict(QUERIES), rtol=1e-7)


def test_knn_selects_k_with_lowest_sklearn_score():
    scores = {k: compute_inner_score(make_knn_pipeline(k), row_count=30) for k in (1, 3, 5, 10, 20, 40)}
    result = run_method(NAMED_METHODS["knn"])
    assert result.validation == {"k": pytest.approx(scores)}
    assert result.k == min(scores, key=scores.get)
    assert_allclose(result.values[:, 0], make_knn_pipeline(result.k).fit(X, y).predict(QUERIES))


def test_least_squares_selects_degree_with_lowest_sklearn_score():
    scores = {
        degree: compute_inner_score(make_polynomial_pipeline(degree), row_count=None) for degree in (1, 2)
    }
    result = run_method(Method(regressor="least-squares", params={"degree": [1, 2]}))
    assert result.validation == {"degree": pytest.approx(scores)}
    assert result.details == {"degree": min(scores, key=scores.get)}


def test_local_least_squares_equals_weighted_fit_on_neighbours():
    search = make_knn_pipeline(60).fit(X, y)
    expected = [
        LinearRegression().fit(X[rows], y[rows], 1.0001 - distances / distances.max()).predict([query])[0]
        for query, distances, rows in zip(
            QUERIES, *search[1].kneighbors(search[0].transform(QUERIES)), strict=True
        )
    ]
    result = run_method(Method(regressor="least-squares", weighting="distance", k=60))
    assert_allclose(result.values[:, 0], expected, rtol=1e-7)


@pytest.mark.parametrize("local", [{}, {"weighting": "gravitation", "k": [30, 60]}])
def test_least_squares_selects_cubic_in_any_units(local):
    x = np.random.default_rng(1).uniform(-2, 2, (120, 1))
    inputs, cubic = 1e6 + 1e3 * x, x**3 - x
    method = Method(regressor="least-squares", params={"degree": [1, 2, 3]}, **local)
    result = run_method(method, (inputs[:100], cubic[:100], inputs[100:]))
    assert result.details == {"degree": 3}
    assert list(result.validation["degree"]) == [1, 2, 3]
    assert_allclose(result.values, cubic[100:], atol=1e-7)


def test_local_least_squares_ignores_locally_constant_column():
    inputs, targets = np.repeat([[0.1], [5.0]], 7, axis=0), np.arange(14.0)
    result = run_method(
        Method(regressor="least-squares", weighting="distance", k=7), (inputs, targets, [[1.0]])
    )
    assert result.values[0, 0] == pytest.approx(3)


@pytest.mark.parametrize(("shape", "degree"), [((30, 400), 5), ((30, 400), [1, 2]), ((40_000, 50), 2)])
def test_least_squares_rejects_too_many_terms(shape, degree):
    table = np.zeros(shape), np.zeros(shape[0]), np.zeros((1, shape[1]))
    with pytest.raises(UserError, match=r"polynomial terms.*lower the degree"):
        run_method(Method(regressor="least-squares", params={"degree": degree}), table)


def test_extra_trees_equals_default_forest_on_standardised_targets():
    inputs, targets, queries = make_continuous_table(1)
    targets = targets * [1, 1000, 0.001]
    reference_model = TransformedTargetRegressor(
        ExtraTreesRegressor(random_state=1), transformer=StandardScaler()
    )
    result = run_method(NAMED_METHODS["extra-trees"], (inputs, targets, queries))
    assert_allclose(result.values, reference_model.fit(inputs, targets).predict(queries))


def test_tuning_limits_k_to_row_count_and_prefers_smaller_on_tie():
    method = NAMED_METHODS["knn"].model_copy(update={"k": [9, 50, 70]})
    result = run_method(method, (X[:10], y[:10], QUERIES))  # an inner fold trains on 8 rows
    assert result.k == 9
    assert list(result.validation["k"]) == [9, 10]


def test_tuning_selects_smallest_k_for_constant_targets():
    result = run_method(NAMED_METHODS["lwrdg-erc-linear"], (X[:50], np.full((50, 2), 0.1), QUERIES))
    assert result.k == 10
    assert_allclose(result.values, 0.1)


@pytest.mark.parametrize("name", ["mean", "knn", "least-squares", "global-sst", "lwrdg-erc-linear"])
def test_fit_predict_returns_target_of_single_training_row(name):
    assert_array_equal(run_method(NAMED_METHODS[name], (X[:1], y[:1], QUERIES)).values, y[0])

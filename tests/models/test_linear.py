import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import MinMaxScaler, StandardScaler, scale

from lwrdg_cli import LeastSquares, LWRDGRegressor, arrmse
from lwrdg_cli.engine.arrays import TrainingSet
from lwrdg_cli.errors import UserError
from lwrdg_cli.models.basics import PathRegressor
from lwrdg_cli.models.learners import (
    FittedLearner,
    PlsLearner,
    PolynomialLearner,
    RidgeLearner,
    fit_linear_models,
)
from lwrdg_cli.models.linear import predict_by_interpolation
from lwrdg_cli.models.linear_solvers import predict_local_kriging


def make_table(row_count, input_count):
    generator = np.random.default_rng(0)
    X = scale(generator.normal(size=(row_count, input_count)) + generator.normal(size=(row_count, 1)))
    return X, np.column_stack([X[:, 0] * X[:, 1], X[:, 2] + generator.normal(size=row_count)])


def predict_with_pls(X, Y, queries, component_count):
    models = (PLSRegression(component_count, scale=False).fit(X, y) for y in Y.T)
    return np.column_stack([model.predict(queries) for model in models])


@pytest.mark.parametrize("input_count", [8, 50])
def test_global_ridge_matches_scikit_learn(input_count):
    X, Y = make_table(30, input_count)
    weights = np.arange(1.0, 31)
    z_scores = X / np.sqrt(np.cov(X.T, aweights=weights, bias=True).diagonal())
    expected = Ridge(3).fit(z_scores, Y, weights).predict(z_scores)
    np.testing.assert_allclose(PathRegressor("ridge", 3).fit(X, Y, weights).predict(X), expected, atol=1e-9)


@pytest.mark.parametrize(("input_count", "component_count"), [(8, 1), (8, 8), (50, 12)])
def test_global_pls_matches_scikit_learn(input_count, component_count):
    X, Y = make_table(30, input_count)
    predictions = PathRegressor("pls", component_count).fit(X, Y).predict(X + 1)
    np.testing.assert_allclose(predictions, predict_with_pls(X, Y, X + 1, component_count), atol=1e-9)


def test_global_pls_treats_weights_as_repeats():
    X, Y = make_table(20, 6)
    counts = np.arange(20) % 3 + 1
    expected = PathRegressor("pls", 3).fit(X.repeat(counts, 0), Y.repeat(counts, 0)).predict(X)
    np.testing.assert_allclose(PathRegressor("pls", 3).fit(X, Y, counts).predict(X), expected, atol=1e-9)


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_pls_ignores_components_beyond_rank(unit):
    X, Y = make_table(30, 4)
    expected = LinearRegression().fit(X, Y).predict(X)
    X = np.column_stack([X, X, np.ones(30)])
    for model in PathRegressor("pls", 20), LWRDGRegressor("pls", k=30, components=20, weighting="uniform"):
        np.testing.assert_allclose(model.fit(X, Y * unit).predict(X) / unit, expected, atol=1e-8)


@pytest.mark.parametrize("input_count", [8, 50])
def test_local_pls_matches_scikit_learn(input_count):
    X, Y = make_table(60, input_count)
    queries = X[:5] + 0.3
    scaler = MinMaxScaler().fit(X)
    neighbours = NearestNeighbors().fit(scaler.transform(X)).kneighbors(scaler.transform(queries), 25)[1]
    pairs = zip(neighbours, queries, strict=True)
    expected = np.vstack([predict_with_pls(X[rows], Y[rows], [query], 4) for rows, query in pairs])
    model = LWRDGRegressor("pls", k=25, components=4, weighting="uniform").fit(X, Y)
    np.testing.assert_allclose(model.predict(queries), expected, atol=1e-9)


@pytest.mark.parametrize("input_count", [8, 50])
@pytest.mark.parametrize("weighting", ["uniform", "distance", "gravitation"])
def test_local_ridge_matches_scikit_learn(input_count, weighting):
    """With 50 inputs the solver takes the dual form. 300 queries make several jobs."""
    X, Y = make_table(60, input_count)
    queries = X[:10] + 0.3
    expected = LWRDGRegressor(Ridge(2), k=25, weighting=weighting).fit(X, Y).predict(queries)
    model = LWRDGRegressor("ridge", k=25, alpha=2, weighting=weighting, n_jobs=2).fit(X, Y)
    np.testing.assert_allclose(model.predict(np.tile(queries, (30, 1)))[-10:], expected, atol=1e-9)


@pytest.mark.parametrize(("regressor", "name"), [("ridge", "alpha"), ("pls", "components")])
def test_local_linear_model_tunes_parameter_with_k(regressor, name):
    X, Y = make_table(200, 3)
    model = LWRDGRegressor(regressor, k=[20, 120]).fit(X[:150], Y[:150, 0])
    curve = model.validation_[name]
    assert model.get_fit_summary().details == {name: min(curve, key=curve.get)}
    assert model.k_ == 20
    assert arrmse(Y[150:, 0], model.predict(X[150:])) < 0.6


def test_global_ridge_selects_large_penalty_for_noise():
    X, _ = make_table(40, 30)
    model = PathRegressor("ridge", [1e-3, 1e3]).fit(X, np.random.default_rng(1).normal(size=40))
    assert model.get_fit_summary().details == {"alpha": 1e3}


@pytest.mark.parametrize("alpha", [0, -1, np.nan, "much", True])
def test_ridge_rejects_invalid_alpha(alpha):
    with pytest.raises(UserError, match="alpha must be a positive number"):
        LWRDGRegressor("ridge", alpha=alpha).fit(*make_table(10, 3))


@pytest.mark.parametrize("nu", [0.5, 1.5])
def test_predict_local_kriging_matches_posterior_mean(nu):
    X, Y = make_table(31, 3)
    cluster_ids, rows = np.arange(30) // 4, np.arange(0, 30, 2)
    distances = cdist(X, X)
    kernel = 1 + np.exp(-distances) * (1 + (nu - 0.5) * distances)
    covariance = kernel[:30, :30] + 0.1 * np.eye(30) + 0.3 * np.equal.outer(cluster_ids, cluster_ids)
    expected = kernel[30:, rows] @ np.linalg.solve(covariance[np.ix_(rows, rows)], Y[rows])
    predictions = predict_local_kriging(X[:30], Y[:30], cluster_ids, X[30:], rows[None], nu, 0.1, 0.3)
    np.testing.assert_allclose(predictions, expected, atol=1e-9)


def make_local_table(kind):
    X, Y = make_table(120, {"wide": 60}.get(kind, 300 if kind.startswith("very wide") else 6))
    if kind == "collinear":
        X = np.column_stack([X, X[:, 0] - X[:, 1], X[:, 2] > 0, X[:, 2] <= 0, np.ones(len(X))])
    elif kind == "ill-conditioned":
        X[:, 5] = X[:, 4] + 1e-9 * X[:, 5]
    elif kind == "duplicate rows":
        X = np.tile(make_table(12, 60)[0], (10, 1))
    elif kind == "very wide, duplicate rows":
        X[60:] = X[:60]
    elif kind == "very wide, close rows":
        X[60:] = X[:60] + 1e-4 * X[60:]
    elif kind == "constant":
        X[:] = 1
    return X, Y


@pytest.mark.parametrize(
    "kind",
    [
        "narrow",
        "wide",
        "collinear",
        "ill-conditioned",
        "duplicate rows",
        "constant",
        "very wide",
        "very wide, duplicate rows",
        "very wide, close rows",
    ],
)
def test_local_least_squares_matches_minimum_norm_solution(kind):
    X, Y = make_local_table(kind)
    queries = X[:5] + np.random.default_rng(1).normal(scale=0.3, size=X[:5].shape)
    model = LWRDGRegressor("least-squares", k=30, weighting="distance").fit(X, Y)
    scaler = StandardScaler().fit(X)
    for query, neighbours in model.get_neighbours(queries).groupby("query"):
        features, weights = scaler.transform(X[neighbours.row]), neighbours.weight.to_numpy()
        means = features[0] + np.average(features - features[0], 0, weights)
        target_means = np.average(Y[neighbours.row], 0, weights)
        roots = np.sqrt(weights)[:, None]
        coefficients = np.linalg.pinv((features - means) * roots, 1e-11) @ (
            (Y[neighbours.row] - target_means) * roots
        )
        expected = target_means + (scaler.transform(queries[[query]]) - means) @ coefficients
        tolerance = 1e-5 if kind == "ill-conditioned" else 1e-9
        np.testing.assert_allclose(model.predict(queries[[query]]), expected, rtol=tolerance)


def test_predict_by_interpolation_rejects_dependent_rows():
    X, Y = make_table(10, 20)
    np.testing.assert_allclose(predict_by_interpolation(X.copy(), Y, X[3]), Y[3])
    X[4] = X[3] + 1e-5 * X[4]
    assert np.isnan(predict_by_interpolation(X.copy(), Y, X[3]))


def make_category_table(category_counts, has_numbers):
    """Return a training set and queries, with missing and unseen categories."""
    generator = np.random.default_rng(0)
    codes = generator.integers(category_counts, size=(350, len(category_counts))).astype(float)
    numbers = generator.normal(size=(350, 4))
    numbers[:, 1] = np.sin(codes[:, 0])  # a function of the category
    numbers[:, 2] = numbers[:, 0]
    Y = np.column_stack([np.cos(codes).sum(axis=1), numbers[:, 0]]) + generator.normal(size=(350, 2))
    if has_numbers:
        codes[:, -1][generator.uniform(size=350) < 0.1] = np.nan
    codes[-1] = category_counts
    inputs = np.hstack([codes, numbers]) if has_numbers else codes
    counts = np.pad(category_counts, (0, inputs.shape[1] - codes.shape[1]))
    return TrainingSet(inputs[:300], counts, Y[:300]), inputs[300:]


@pytest.mark.parametrize("learner", [PolynomialLearner(1), RidgeLearner(30.0), PlsLearner(4)], ids=repr)
@pytest.mark.parametrize("category_counts", [(240,), (240, 3), (120, 1, 120), (2000, 5)], ids=str)
@pytest.mark.parametrize(("has_numbers", "weights"), [(False, None), (True, np.arange(1.0, 301))])
def test_fit_linear_models_on_many_categories_matches_dense_fit(
    learner, category_counts, has_numbers, weights
):
    training, queries = make_category_table(category_counts, has_numbers)
    [model] = fit_linear_models([learner], training, weights)
    assert len(model.effects) > sum(category_counts)
    expected = FittedLearner(learner, training, weights).predict(queries)
    np.testing.assert_allclose(model.predict(queries), expected, atol=1e-8)


def test_least_squares_fits_more_categories_than_dense_limit():
    codes = np.arange(30_000) // 2
    X = pd.DataFrame({"shop": pd.Categorical(codes), "price": np.random.default_rng(0).normal(size=30_000)})
    y = np.sin(codes) + 2 * X.price
    np.testing.assert_allclose(LeastSquares().fit(X, y).predict(X), y, atol=1e-8)

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import make_friedman1
from sklearn.ensemble import ExtraTreesRegressor

from lwrdg_cli import LocalAutoRegressor, LWRDGRegressor, arrmse
from lwrdg_cli.models.auto.base_learners import Forest
from lwrdg_cli.models.auto.local_search import EuclideanSearch, ForestIndex, find_forest_neighbours
from lwrdg_cli.splitters import PreshuffledSplitter


def make_friedman_table(row_count):
    X, y = make_friedman1(row_count, 6, noise=0.5, random_state=0)
    return X, np.column_stack([y, 3 * X[:, 0] - X[:, 5]])


def test_euclidean_search_matches_brute_force():
    points, queries = np.split(1e3 * np.random.default_rng(0).normal(size=(220, 5)), [200])
    rows = np.arange(0, 200, 2)
    neighbours, distances = EuclideanSearch(points, rows, 7).find_nearest(queries)
    expected = cdist(queries, points[rows])
    np.testing.assert_array_equal(neighbours, rows[expected.argsort()[:, :7]])
    np.testing.assert_allclose(distances, np.sort(expected)[:, :7])


def test_euclidean_search_breaks_ties_by_order_of_rows():
    neighbours, _ = EuclideanSearch(np.zeros((50, 2)), np.arange(50)[::-1], 3).find_nearest(np.ones((1, 2)))
    assert neighbours.tolist() == [[49, 48, 47]]


def test_forest_neighbours_reproduce_forest_predictions_and_importances():
    X, Y = make_friedman_table(150)
    rows = np.arange(30, 150)
    estimator = ExtraTreesRegressor(5, random_state=0).fit(X[rows], Y[rows])
    index = ForestIndex.from_forest(Forest.from_estimator(estimator), X, Y, rows)
    leaves = find_forest_neighbours([index], X[:30], 1)
    means = np.add.reduceat(Y[leaves.rows] * leaves.weights[:, None], leaves.offsets[:-1])
    np.testing.assert_allclose(means, estimator.predict(X[:30]))
    np.testing.assert_allclose(index.gains / index.gains.sum(), estimator.feature_importances_)
    nodes = find_forest_neighbours([index], X[:30], 40)
    assert nodes.weights.max() <= 1 / 20  # a node of over 32 rows is subsampled
    np.testing.assert_allclose(np.add.reduceat(nodes.weights, nodes.offsets[:-1]), 1)


def test_local_auto_outperforms_lwrdg():
    X, Y = make_friedman_table(300)
    scores = [
        arrmse(Y[200:], model.fit(X[:200], Y[:200]).predict(X[200:]))
        for model in (LocalAutoRegressor(), LWRDGRegressor("mean"))
    ]
    assert scores[0] < 0.4 * scores[1]


def test_local_auto_is_independent_of_thread_count_and_batch():
    X, Y = make_friedman_table(130)
    predictions = LocalAutoRegressor(n_jobs=1).fit(X, Y).predict(X)
    model = LocalAutoRegressor(n_jobs=2).fit(X, Y)
    np.testing.assert_array_equal(model.predict(X), predictions)
    np.testing.assert_allclose(model.predict(np.tile(X, (5, 1)))[-130:], predictions, rtol=1e-9)


def test_local_auto_shrinks_to_mean_on_noise():
    X, Y = np.hsplit(np.random.default_rng(0).normal(size=(200, 7)), [5])
    assert arrmse(Y[100:], LocalAutoRegressor().fit(X[:100], Y[:100]).predict(X[100:]), Y[:100]) < 1.02


def test_local_auto_ignores_replicates_with_groups():
    """Each sample has five scans and a target that is noise, which only its other scans predict."""
    samples = np.repeat(np.random.default_rng(1).normal(size=(60, 4)), 5, axis=0)
    X, y = samples[:, :3], samples[:, 3]
    queries = np.random.default_rng(2).normal(size=(100, 3))
    ungrouped = LocalAutoRegressor().fit_with_splitter(X, y, PreshuffledSplitter.from_row_count(300))
    grouped = LocalAutoRegressor().fit(X, y, groups=np.arange(300) // 5)
    assert grouped.predict(queries).std() < 0.5 * ungrouped.predict(queries).std()


@pytest.mark.parametrize("columns", [[0], [0, 1]])
def test_local_auto_forecasts_with_trend_input(columns):
    times = np.arange(120.0)
    X = np.column_stack([times, np.random.default_rng(0).normal(size=120)])
    y = times + 3 * X[:, 1]
    model = LocalAutoRegressor().fit(X[:110, columns], y[:110], time=times[:110])
    assert arrmse(y[110:], model.predict(X[110:, columns]), y[:110]) < 0.3


def test_get_neighbours_names_training_rows():
    """Row 0 has an outlying target and is removed, which must not shift the positions of the others."""
    X, Y = make_friedman_table(80)
    Y[0] = 9999
    table = LocalAutoRegressor().fit(X, Y).get_neighbours(X[[5, 9]])
    assert list(table) == ["query", "row", "distance", "weight"]
    assert 0 not in table["row"].to_numpy()
    np.testing.assert_allclose(table.groupby("query")["weight"].sum(), 1)
    heaviest = table.loc[table.groupby("query")["weight"].idxmax()]
    assert heaviest["row"].tolist() == [5, 9]
    np.testing.assert_allclose(heaviest["distance"], 0, atol=1e-9)


def test_get_neighbours_is_empty_for_training_mean():
    table = LocalAutoRegressor().fit([[1], [2], [3]], [1, 2, 3]).get_neighbours([[2]])
    assert table.shape == (0, 4)


def test_local_auto_learns_each_target_from_its_rows():
    X, Y = make_friedman_table(200)
    sparse = Y[:120].copy()
    sparse[:60, 0] = sparse[60:, 1] = np.nan
    model = LocalAutoRegressor().fit(X[:120], sparse)
    assert arrmse(Y[120:], model.predict(X[120:])) < 0.4
    assert model.get_neighbours(X[:1]).query("target == 0")["row"].min() >= 60

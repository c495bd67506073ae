"""Metrics, feature weights, a user's parts, and `get_neighbours`."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.preprocessing import MinMaxScaler

from lwrdg_cli import LWRDGRegressor
from lwrdg_cli.errors import UserError
from lwrdg_cli.models.parameters import KERNELS, METRICS
from tests.models.tables import make_continuous_table, make_mixed_type_table
from tests.reference.neighbours import KERNELS as REFERENCE_KERNELS

TABLE = X, Y, QUERIES = make_continuous_table(1)
SCALED_X, SCALED_QUERIES = map(MinMaxScaler().fit(X).transform, (X, QUERIES))


class Gravitation:
    """The built-in weighting, written against the public interface."""

    def fit(self, neighbourhoods, targets):
        spans = np.ptp(targets, axis=0)
        masses = []
        for row, neighbours in enumerate(neighbourhoods):
            dx = neighbours.distances
            dy = np.linalg.norm((neighbours.targets - targets[row]) / spans, axis=1)
            px, py, pxy = dx.mean(), dy.mean(), (dx * dy).mean()
            masses.append((pxy * px / py if py != 0 else 0) - ((1 - pxy) * px / (1 - py) if py != 1 else 0))
        self.masses = 1 + (np.array(masses) - min(masses)) / (max(*masses, 0) - min(masses))

    def __call__(self, neighbours):
        return self.masses[neighbours.rows] / (neighbours.distances**2 + 0.001)


def predict(table=TABLE, regressor="sst", **parameters):
    inputs, targets, queries = table
    parameters = {"k": [5, 15], "trees": 5, "tuning_trees": 2, "tuning_rows": 4, "n_jobs": 1} | parameters
    return LWRDGRegressor(regressor, **parameters).fit(inputs, targets).predict(queries)


def get_distances(targets=Y, **parameters):
    """Return the [query, row] distances of `TABLE`."""
    neighbours = LWRDGRegressor("mean", k=len(X), **parameters).fit(X, targets).get_neighbours(QUERIES)
    return neighbours.pivot(index="query", columns="row", values="distance").to_numpy()


def assert_proportional(actual, expected):
    assert_allclose(actual / actual.mean(), expected / expected.mean(), rtol=1e-7)


@pytest.mark.parametrize("kernel", ["linear", "tricube"])
@pytest.mark.parametrize("table", [TABLE, make_mixed_type_table(2), make_mixed_type_table(3)])
def test_user_gravitation_matches_builtin(table, kernel):
    assert_allclose(predict(table, weighting=Gravitation, kernel=kernel), predict(table, kernel=kernel))


def test_user_weighting_instance_is_not_mutated():
    weighting = Gravitation()
    assert_allclose(predict(weighting=weighting, metric="pls"), predict(metric="pls"))
    assert not vars(weighting)


@pytest.mark.parametrize("weighting", ["gravitation", "distance", "uniform", Gravitation])
@pytest.mark.parametrize("kernel", KERNELS)
def test_user_kernel_matches_builtin(kernel, weighting):
    expected = predict(kernel=kernel, weighting=weighting)
    assert_allclose(predict(kernel=REFERENCE_KERNELS[kernel], weighting=weighting), expected)


@pytest.mark.parametrize("regressor", ["mean", "erc", "least-squares"])
def test_all_zero_weights_become_equal_weights(regressor):
    expected = predict(regressor=regressor, weighting="uniform")
    assert_allclose(predict(regressor=regressor, weighting="distance", kernel=np.zeros_like), expected)


def test_user_weighting_with_all_zero_forces_gives_equal_weights():
    predictions = predict(regressor="mean", weighting=lambda neighbours: 0 * neighbours.distances)
    assert_allclose(predictions, predict(regressor="mean", weighting="uniform"))


@pytest.mark.parametrize(
    ("metric", "name"),
    [
        (cdist, "heom"),
        ("scipy.spatial.distance.cdist", "heom"),
        (partial(cdist, metric="cityblock"), "manhattan"),
    ],
)
def test_user_metric_matches_builtin(metric, name):
    assert_allclose(predict(metric=metric), predict(metric=name))


def test_euclidean_user_metric_matches_heom_on_nominal_inputs():
    inputs = pd.DataFrame(X).assign(kind=pd.Categorical(np.arange(len(X)) % 3)).rename(columns=str)
    table = inputs[:50], Y[:50], inputs[50:]
    assert_allclose(predict(table, metric=cdist), predict(table))


def test_manhattan_matches_scipy():
    assert_allclose(get_distances(metric="manhattan"), cdist(SCALED_QUERIES, SCALED_X, "cityblock"))


def test_mahalanobis_is_proportional_to_scipy():
    expected = cdist(QUERIES, X, "mahalanobis", VI=np.linalg.inv(np.cov(X.T)))
    assert_proportional(get_distances(metric="mahalanobis"), expected)


def test_pls_metric_matches_sklearn_scores():
    target = Y[:, 0]
    pls = PLSRegression(4, scale=False).fit(SCALED_X, target)
    scores = pls.transform(SCALED_X)
    factors = np.abs(np.corrcoef(scores.T, target)[-1, :-1]) ** 0.5 / scores.std(axis=0)
    expected = cdist(pls.transform(SCALED_QUERIES) * factors, scores * factors)
    assert_proportional(get_distances(target, metric="pls"), expected)


def test_forest_metric_counts_sklearn_leaves():
    target = (Y[:, 0] - Y[:, 0].mean()) / Y[:, 0].std()
    forest = ExtraTreesRegressor(60, min_samples_leaf=5, random_state=1).fit(SCALED_X, target)
    expected = (forest.apply(SCALED_QUERIES)[:, None] != forest.apply(SCALED_X)).sum(axis=2)
    assert_array_equal(np.floor(60 * get_distances(target, metric="forest")), expected)


@pytest.mark.parametrize(
    "parameters", [{"metric": "pls"}, {"metric": "forest"}, {"feature_weights": "learned"}]
)
def test_learned_distance_ignores_noise_inputs(parameters):
    inputs = np.random.default_rng(0).uniform(size=(350, 20))
    target = inputs[:, 0] + inputs[:, 1]
    learned_error, default_error = (
        np.std(predict((inputs[:300], target[:300], inputs[300:]), "mean", k=10, **entry) - target[300:])
        for entry in (parameters, {})
    )
    assert learned_error < 0.7 * default_error


@pytest.mark.parametrize("metric", METRICS)
def test_metric_is_independent_of_threads_and_units(metric):
    inputs, targets, queries = table = make_mixed_type_table(2)
    expected = predict(table, metric=metric)
    assert np.isfinite(expected).all()
    assert_array_equal(predict(table, metric=metric, n_jobs=3), expected)
    inputs, queries = (frame.assign(noise=frame["noise"] * 1024) for frame in (inputs, queries))
    assert_allclose(predict((inputs, targets, queries), metric=metric), expected)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("inputs", "targets"),
    [(X[:1], Y[:1]), (X[:2], Y[:2]), (0 * X, Y), (X, 0 * Y), (X * np.nan, Y), (X * 1e-300, Y * 1e300)],
)
def test_metric_accepts_degenerate_table(metric, inputs, targets):
    predictions = predict((inputs, targets, QUERIES), "mean", k=5, metric=metric, feature_weights="learned")
    assert np.isfinite(predictions).all()


def test_unit_feature_weights_match_default_on_mixed_types():
    table = make_mixed_type_table(2)
    assert_array_equal(predict(table, feature_weights=np.ones(7)), predict(table))


def test_feature_weights_multiply_scaled_inputs():
    weights = np.array([3, 0, 0.5, 1])
    assert_allclose(
        get_distances(feature_weights=weights), cdist(SCALED_QUERIES * weights, SCALED_X * weights)
    )


@pytest.mark.parametrize("metric", ["heom", "manhattan", "mahalanobis", "pls", cdist])
def test_zero_feature_weight_removes_date_input(metric):
    inputs = (
        pd.DataFrame(X).add_prefix("x").assign(day=pd.date_range("2020-01-01", periods=len(X), freq="20D"))
    )
    parameters = {"regressor": "mean", "k": 5, "metric": metric, "weighting": "distance"}
    predictions = predict((inputs[:50], Y[:50], inputs[50:]), feature_weights=[1, 1, 1, 1, 0], **parameters)
    assert_allclose(predictions, predict((X[:50], Y[:50], X[50:]), **parameters))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"feature_weights": [1, 2]}, "has 2 values for 4 inputs"),
        ({"feature_weights": [1, 1, 1, -1]}, "feature_weights must be from 0 to 1e.12, not -1"),
        ({"feature_weights": [1, 1, 1, np.nan]}, "not nan"),
        ({"feature_weights": [0, 0, 0, 0]}, "at least one positive value"),
        ({"feature_weights": "learnt"}, "must be 'learned' or a list"),
        ({"metric": "manhatan"}, "did you mean 'manhattan'"),
        ({"metric": ["pls"]}, "unknown metric"),
        ({"kernel": "no_such_module.kernel"}, "cannot import the kernel no_such_module.kernel"),
        ({"kernel": "math.pi"}, "kernel math.pi is not callable"),
    ],
)
def test_invalid_parameter_is_named(parameters, message):
    with pytest.raises(UserError, match=message):
        predict(**parameters)


@pytest.mark.parametrize("key", ["metric", "kernel", "weighting"])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda values: values[..., 1:], r"returned an array of shape \(.*\), not \("),
        (lambda values: values.sum(), r"returned an array of shape \(\)"),
        (lambda values: values - 5, "returned the negative value -"),
        (lambda values: values * np.nan, "returned NaN or infinity"),
        (lambda values: values + np.inf, "returned NaN or infinity"),
        (lambda values: None, "returned None, not real numbers"),
        (lambda values: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_compute_invalid_part_is_named(key, corrupt, message):
    functions = {"metric": cdist, "kernel": np.cos, "weighting": lambda neighbours: neighbours.distances}

    def compute_invalid_part(*arguments):
        return corrupt(functions[key](*arguments))

    with pytest.raises(UserError, match=rf"^{key} \S+compute_invalid_part {message}"):
        predict(regressor="mean", **{key: compute_invalid_part})


def test_user_metric_may_mutate_its_arguments():
    def compute_and_clear(queries, rows):
        distances = cdist(queries, rows)
        queries[:] = rows[:] = 0
        return distances

    assert_allclose(predict(metric=compute_and_clear, weighting=Gravitation), predict())


@pytest.mark.parametrize(
    "parameters", [{}, {"metric": "forest"}, {"weighting": Gravitation, "kernel": np.cos}]
)
def test_get_neighbours_reproduces_weighted_mean(parameters):
    inputs, targets, _ = make_mixed_type_table(2, row_count=70)
    model = LWRDGRegressor("mean", k=[3, 6], **parameters).fit(inputs, targets)
    neighbours = model.get_neighbours(inputs)
    assert list(neighbours) == ["query", "row", "distance", "weight"]
    groups = [group for _, group in neighbours.groupby("query")]
    assert all(len(group) >= model.k_ and group["distance"].is_monotonic_increasing for group in groups)
    means = [np.average(targets.iloc[group["row"]], 0, group["weight"]) for group in groups]
    assert_allclose(means, model.predict(inputs))


def test_get_neighbours_lists_rows_that_have_each_target():
    targets = Y[:, :2].copy()
    targets[::2, 0] = targets[1::2, 1] = np.nan
    model = LWRDGRegressor("mean", k=4).fit(X, targets)
    means = [
        np.average(targets[group["row"], target], weights=group["weight"])
        for (_, target), group in model.get_neighbours(QUERIES).groupby(["query", "target"])
    ]
    assert_allclose(means, model.predict(QUERIES).ravel())

import json
import logging
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.ensemble import ExtraTreesRegressor

from lwrdg_cli import AutoRegressor, arrmse
from lwrdg_cli.models.auto.base_learners import BASE_LEARNERS
from lwrdg_cli.models.auto_budget import find_over_budget_learners


def make_friedman_table(row_count):
    X, y = make_friedman1(row_count, 6, noise=0.5, random_state=0)
    return X, np.column_stack([y, 3 * X[:, 0] - X[:, 5]])


def compute_holdout_score(model, X, Y, row_count):
    return arrmse(
        Y[row_count:], model.fit(X[:row_count], Y[:row_count]).predict(X[row_count:]), Y[:row_count]
    )


@pytest.fixture(scope="module")
def fitted_model():
    return AutoRegressor(n_jobs=1).fit(*make_friedman_table(80))


@pytest.mark.parametrize(
    ("table", "max_ratio"), [(make_friedman_table(600), 0.8), (load_diabetes(return_X_y=True), 1)]
)
def test_auto_outperforms_extra_trees(table, max_ratio):
    forest_score = compute_holdout_score(ExtraTreesRegressor(random_state=0), *table, 250)
    assert compute_holdout_score(AutoRegressor(), *table, 250) < max_ratio * forest_score


def test_auto_learns_from_twenty_rows():
    assert compute_holdout_score(AutoRegressor(), *make_friedman_table(200), 20) < 0.6


def test_auto_learns_from_small_differences_of_correlated_inputs():
    generator = np.random.default_rng(0)
    latent = generator.normal(size=(400, 3)) * [1, 0.01, 0.001]
    X = latent @ generator.normal(size=(3, 12))
    assert compute_holdout_score(AutoRegressor(), X, np.cos(2000 * latent[:, 2]), 150) < 0.2


def test_auto_extrapolates_exact_linear_function():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(200, 1)) + generator.normal(scale=0.3, size=(200, 3))
    model = AutoRegressor().fit(X, X @ [1, 2, 3])
    assert model.predict(np.array([[2.0, -2, 2]])) == pytest.approx(4, abs=0.02)


def test_auto_predicts_near_mean_on_pure_noise():
    generator = np.random.default_rng(0)
    X, Y = generator.normal(size=(1200, 20)), generator.poisson([2, 0.2, 0.03], size=(1200, 3))
    assert compute_holdout_score(AutoRegressor(), X, Y, 200) < 1.01


def test_predict_is_invariant_to_thread_count_and_pickling(fitted_model):
    X, Y = make_friedman_table(80)
    restored = pickle.loads(pickle.dumps(AutoRegressor(n_jobs=3).fit(X, Y)))
    np.testing.assert_array_equal(restored.predict(X + 0.1), fitted_model.predict(X + 0.1))


def test_predict_is_exact_under_power_of_two_scaling(fitted_model):
    X, Y = make_friedman_table(80)
    factors = 2.0 ** np.array([-600, -20, 0, 3, 40, 600])
    rescaled = AutoRegressor().fit(X * factors, Y * factors[[0, -1]])
    np.testing.assert_allclose(
        rescaled.predict((X + 0.1) * factors) / factors[[0, -1]], fitted_model.predict(X + 0.1)
    )


@pytest.mark.parametrize("factors", [1e-9, [1e-9, 1, 1, 1, 1, 1], [1, 1, 1e9, 1, 1, 1]])
def test_score_is_invariant_to_input_units(factors):
    X, Y = make_friedman_table(300)
    expected = compute_holdout_score(AutoRegressor(), X, Y, 80)
    assert compute_holdout_score(AutoRegressor(), X * factors, Y, 80) == pytest.approx(expected, rel=1e-4)


def test_input_that_varies_by_rounding_error_is_ignored(fitted_model):
    X, Y = make_friedman_table(80)
    extended = np.column_stack([X, 1 + np.finfo(float).eps * (np.arange(80) % 3)])
    predictions = AutoRegressor().fit(extended, Y).predict(extended)
    np.testing.assert_allclose(predictions, fitted_model.predict(X), atol=1e-6)


def test_fit_summary_holds_members(fitted_model):
    assert fitted_model.get_fit_summary().details == {"members": fitted_model.members_}


def test_base_predictions_are_invariant_to_units_of_discrete_inputs():
    """Many queries lie exactly halfway between two training values."""
    X, Y = make_friedman_table(200)
    predictions = []
    for inputs in (np.round(100 * X), np.round(100 * X) * 1e-9):
        model = AutoRegressor().fit(inputs[:100], Y[:100])
        queries = model.preprocessor_.transform(inputs[100:])
        predictions.append({name: fit.predict(queries) for name, fit in model.ensemble_.models.items()})
    for name, expected in predictions[0].items():
        tolerance = 2e-3 if name.endswith("process") else 1e-9  # Adam amplifies float32 rounding
        np.testing.assert_allclose(predictions[1][name], expected, atol=tolerance)


def test_predict_bounds_extreme_queries(fitted_model):
    _, Y = make_friedman_table(80)
    predictions = fitted_model.predict(np.array([[1e300] * 6, [-1e300] * 6]))
    assert (np.abs(predictions - Y.mean(axis=0)) < 2 * np.ptp(Y, axis=0)).all()


def test_auto_handles_nominal_missing_and_unseen_values():
    generator = np.random.default_rng(0)
    X = pd.DataFrame(
        {"soil": generator.choice(["clay", "loam", "sand"], 160), "depth": generator.random(160)}
    )
    y = X.soil.map({"clay": 0, "loam": 9, "sand": 3}).to_numpy() + X.depth.to_numpy()
    X.loc[::7, "depth"] = np.nan
    X["never measured"] = np.nan
    model = AutoRegressor()
    assert compute_holdout_score(model, X, y, 100) < 0.1
    unseen = pd.DataFrame({"soil": ["peat", None], "depth": [np.nan, 0.5], "never measured": 1.0})
    assert ((model.predict(unseen) > 0) & (model.predict(unseen) < 10)).all()


def test_constant_target_is_exact_and_leaves_other_targets_unchanged(fitted_model):
    X, Y = make_friedman_table(80)
    predictions = AutoRegressor().fit(X, np.column_stack([np.full(80, 0.1), Y])).predict(X)
    assert (predictions[:, 0] == 0.1).all()
    np.testing.assert_allclose(predictions[:, 1:], fitted_model.predict(X), atol=1e-6)


@pytest.mark.parametrize(
    ("X", "reason"), [(np.ones((9, 2)), "no input varies"), (np.arange(4.0)[:, None], "under 5 rows")]
)
def test_fit_falls_back_to_mean_and_reports_reason(X, reason):
    y = np.arange(len(X))
    model = AutoRegressor().fit(X, y)
    assert (model.predict(X) == y.mean()).all()
    dropped = dict.fromkeys([*BASE_LEARNERS, "isotropic-process"], reason)
    assert model.members_ == {"weights": {"mean": [1]}, "dropped": dropped, "outliers": [[]]}


@pytest.mark.parametrize(("row_count", "outlier_rows"), [(300, [7]), (40, [7]), (300, [7, 90, 200])])
def test_fit_removes_rows_with_outlying_target(row_count, outlier_rows):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(row_count, 2))
    Y = 1.5 + 0.2 * X + generator.normal(scale=0.1, size=X.shape)
    Y[outlier_rows, 1] = 9999
    model = AutoRegressor().fit(X, Y)
    reference = AutoRegressor().fit(np.delete(X, outlier_rows, axis=0), np.delete(Y, outlier_rows, axis=0))
    assert model.members_["outliers"] == [[], outlier_rows]
    np.testing.assert_array_equal(model.predict(X), reference.predict(X))


def remove_cells(Y, fraction):
    return np.where(np.random.default_rng(0).random(Y.shape) < fraction, np.nan, Y)


@pytest.mark.parametrize("row_count", [160, 700])
def test_missing_targets_score_like_separate_fits(row_count):
    X, Y = make_friedman_table(row_count + 500)
    Y[:, 1] += np.random.default_rng(1).normal(scale=0.3, size=len(Y))
    sparse = remove_cells(Y[:row_count], 0.5)
    model = AutoRegressor().fit(X[:row_count], sparse)
    errors = np.std(model.predict(X[row_count:]) - Y[row_count:], axis=0)
    for target, rows in enumerate(~np.isnan(sparse.T)):
        reference = AutoRegressor().fit(X[:row_count][rows], sparse[rows, target])
        assert errors[target] < 1.05 * np.std(reference.predict(X[row_count:]) - Y[row_count:, target])
    np.testing.assert_allclose(np.sum(list(model.members_["weights"].values()), axis=0), 1)


@pytest.mark.parametrize("keywords", [{}, {"time": np.arange(60)}, {"groups": np.arange(60) // 10}])
def test_fit_accepts_rare_early_and_constant_targets(keywords):
    X = np.random.default_rng(0).random((60, 2))
    Y = np.full((60, 4), np.nan)
    Y[:9, 0], Y[12:, 1], Y[9:11, 2], Y[::2, 3] = X[:9, 0], X[12:, 1], [1, 2], 7
    predictions = AutoRegressor().fit(X, Y, **keywords).predict(X)
    np.testing.assert_allclose(predictions[:, :2], X, atol=0.1)
    assert (predictions[:, 2:] == [1.5, 7]).all()


def test_outlier_among_missing_targets_is_reported_by_row_of_table():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(120, 2))
    Y = remove_cells(1.5 + 0.2 * X + generator.normal(scale=0.1, size=X.shape), 0.4)
    Y[100] = [1.5, 9999]
    model = AutoRegressor().fit(X, Y)
    assert model.members_["outliers"] == [[], [100]]
    np.testing.assert_allclose(model.predict(X), 1.5 + 0.2 * X, atol=0.2)


def test_auto_learns_effects_of_many_categories_without_one_hot_columns():
    generator = np.random.default_rng(0)
    codes = np.where(generator.random(2000) < 0.1, 0, generator.integers(300, size=2000))
    X = pd.DataFrame({"site": codes.astype(str), "depth": generator.normal(size=2000)})
    y = np.sin(3 * X.depth) + generator.normal(size=300)[codes] + generator.normal(scale=0.1, size=2000)
    model = AutoRegressor().fit(X[:1500], y[:1500], time=False)
    assert model.preprocessor_.standardiser.is_varying.sum() == 3  # site "0", the other sites, and depth
    assert np.std(model.predict(X[1500:]) - y[1500:]) < 0.3
    unseen = pd.DataFrame({"site": ["new", None], "depth": 0.5})
    np.testing.assert_allclose(model.predict(unseen), np.sin(1.5), atol=0.3)


def test_predict_respects_inferred_target_bounds():
    x = np.linspace(0, 1, 60)[:, None]
    model = AutoRegressor().fit(x, np.hstack([np.round(1 + 50 * x), x > 0.5, x + 0.1]))
    (count, flag, level), (_, high_flag, _) = model.predict(np.array([[-0.5], [2]]))
    assert count == 0 and 0 <= flag < 0.1 and 0.9 < high_flag <= 1
    assert level == pytest.approx(-0.4, abs=0.05)


def test_fit_keeps_extreme_target_explained_by_inputs():
    x = np.r_[np.linspace(0, 1, 200), 30][:, None]
    model = AutoRegressor().fit(x, 2 * x[:, 0])
    assert model.members_["outliers"] == [[]]
    assert model.predict(x[-1:]) == pytest.approx(60, rel=0.1)


def test_members_holds_json_weights_that_sum_to_one(fitted_model):
    weights = json.loads(json.dumps(fitted_model.members_))["weights"]
    assert (
        set(weights) == {*BASE_LEARNERS, "isotropic-process", "mean"}
        and fitted_model.members_["dropped"] == {}
    )
    assert np.min(list(weights.values())) >= 0
    np.testing.assert_allclose(np.sum(list(weights.values()), axis=0), [1, 1])


def test_fit_drops_boosting_for_many_targets_and_logs_reason(caplog):
    X = np.random.default_rng(0).normal(size=(30, 21))
    with caplog.at_level(logging.INFO, "lwrdg_cli"):
        assert list(AutoRegressor().fit(X, X).members_["dropped"]) == ["boosting"]
    assert "dropped boosting (over 400 pairs of an input and a target)" in caplog.text


def test_budget_drops_no_learner_for_row_count():
    assert find_over_budget_learners(10**6, 1000, 4) == find_over_budget_learners(10, 1000, 4) == {}


def test_fitted_model_excludes_out_of_fold_predictions(fitted_model):
    assert b"OutOfFold" not in pickle.dumps(fitted_model) and b"out_of_fold" not in pickle.dumps(fitted_model)


def collect_leaf_types(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return set().union(*map(collect_leaf_types, value))
    return {value.dtype.kind if isinstance(value, np.ndarray) else type(value)}


@pytest.mark.parametrize("time", [False, np.arange(40)])
def test_fitted_ensemble_holds_only_numeric_arrays_and_scalars(time):
    X, Y = make_friedman_table(40)
    model = AutoRegressor().fit(np.column_stack([X, np.arange(40)]), Y, time=time)
    assert collect_leaf_types(model.ensemble_) <= {"b", "i", "f", bool, float, str, type(None)}


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [2_500, 13_000])
def test_auto_learns_on_large_tables(row_count):
    assert compute_holdout_score(AutoRegressor(), *make_friedman_table(row_count + 1000), row_count) < 0.09

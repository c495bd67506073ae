"""The literature's baselines: SST and ERC on estimates, RLC, the random forest and gradient boosting."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict
from sklearn.multioutput import MultiOutputRegressor, RegressorChain
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

from lwrdg_cli import BaggedREPTrees, StackedSingleTarget, arrmse, load_dataset
from lwrdg_cli.methods.factory import build_estimator, fit_predict
from lwrdg_cli.methods.spec import NAMED_METHODS, Method
from lwrdg_cli.models import multi_target
from tests import reference
from tests.models.tables import make_continuous_table, make_mixed_type_table
from tests.reference.method import draw_chain_orders

TABLE = X, Y, QUERIES = make_continuous_table(1, row_count=63)
ON_ESTIMATES = ["sst-train", "sst-cv", "erc-train", "erc-cv"]
# From an independent implementation over BaggedREPTrees, on the paper's folds.
REFERENCE = {
    "slump": [0.6673, 0.6973, 0.6705, 0.6911],
    "edm": [0.7417, 0.7400, 0.7410, 0.7407],
    "sf1": [1.1289, 1.0645, 1.1318, 1.0871],
    "enb": [0.1231, 0.1204, 0.1169, 0.1133],
}


def predict(table=TABLE, **method):
    return fit_predict([Method(**method)], *table, seed=1, n_jobs=1)[0].values


def predict_reference_sst(estimates):
    """Predict with a direct implementation of SST over SVR."""
    first = MultiOutputRegressor(SVR()).fit(X, Y).predict(QUERIES)
    return np.column_stack(
        [
            SVR()
            .fit(np.hstack([X, np.delete(estimates, target, 1)]), Y[:, target])
            .predict(np.hstack([QUERIES, np.delete(first, target, 1)]))
            for target in range(3)
        ]
    )


@pytest.mark.parametrize(
    "dataset", ["edm", *(pytest.param(name, marks=pytest.mark.slow) for name in ("slump", "sf1", "enb"))]
)
def test_estimate_variants_match_reference_scores(dataset, data_dir):
    inputs, targets = load_dataset(dataset, data_dir)
    methods, scores = [NAMED_METHODS[f"global-{name}"] for name in ON_ESTIMATES], []
    for train, test in reference.make_folds(len(inputs)):
        results = fit_predict(
            methods, inputs.iloc[train], targets.iloc[train], inputs.iloc[test], seed=1, n_jobs=1
        )
        scores.append([arrmse(targets.iloc[test], result.values, targets.iloc[train]) for result in results])
    assert_allclose(np.mean(scores, axis=0), REFERENCE[dataset], atol=0.003, rtol=0)


def test_sst_on_estimates_matches_reference():
    first = MultiOutputRegressor(SVR())
    assert_allclose(
        predict(regressor="sst-train", base="sklearn.svm.SVR"),
        predict_reference_sst(first.fit(X, Y).predict(X)),
    )
    expected = predict_reference_sst(cross_val_predict(first, X, Y, cv=KFold(10)))
    assert_allclose(predict(regressor="sst-cv", base="sklearn.svm.SVR"), expected)


def test_cv_estimates_respect_groups_and_cover_earliest_rows():
    first, groups = MultiOutputRegressor(SVR()), np.arange(63) % 7
    model = StackedSingleTarget(SVR(), estimates="cv")
    expected = predict_reference_sst(cross_val_predict(first, X, Y, groups=groups, cv=GroupKFold(7)))
    assert_allclose(model.fit(X, Y, groups=groups).predict(QUERIES), expected, atol=5e-3)  # SVR's tolerance
    assert_array_equal(model.fit(X, Y, time=np.arange(63)).predict(QUERIES), model.fit(X, Y).predict(QUERIES))


def test_erc_cv_matches_sklearn_regressor_chain():
    chains = [RegressorChain(SVR(tol=1e-9), order=order, cv=10) for order in draw_chain_orders(3, 4, seed=1)]
    predictions = predict(regressor="erc-cv", base="sklearn.svm.SVR", params={"chains": 4, "tol": 1e-9})
    assert_allclose(
        predictions, np.mean([chain.fit(X, Y).predict(QUERIES) for chain in chains], axis=0), atol=1e-5
    )


def test_batch_grows_shared_models_once_with_same_predictions(monkeypatch):
    table = inputs, targets, queries = make_mixed_type_table(2, target_count=2)
    methods = [Method(regressor=name, trees=5) for name in ON_ESTIMATES]
    expected = [build_estimator(method, 1, 2).fit(inputs, targets).predict(queries) for method in methods]
    grown, grow = [], multi_target.grow_forest
    monkeypatch.setattr(multi_target, "grow_forest", lambda *arguments: grown.append(1) or grow(*arguments))
    assert_array_equal([result.values for result in fit_predict(methods, *table, seed=1, n_jobs=1)], expected)
    assert len(grown) == 4 + (4 + 2 * 10)


@pytest.mark.parametrize(("target_count", "combinations"), [(1, 100), (2, 100), (5, 100), (30, 3)])
def test_rlc_with_linear_base_equals_st(target_count, combinations):
    inputs, targets, queries = make_continuous_table(2, target_count=target_count)
    targets = targets * np.logspace(-3, 3, target_count) + 5
    table, base = (inputs, targets, queries), "sklearn.linear_model.LinearRegression"
    predictions = predict(table, regressor="rlc", base=base, params={"combinations": combinations})
    assert_allclose(predictions, predict(table, regressor="st", base=base), rtol=1e-6)


def test_draw_combinations_uses_pairs_of_targets_evenly():
    coefficients = multi_target.draw_combinations(7, 100, seed=1)
    assert ((coefficients > 0).sum(axis=0) == 2).all()
    assert set((coefficients > 0).sum(axis=1)) == {28, 29}
    assert coefficients.max() < 1


def test_rlc_with_trees_matches_reference():
    inputs, targets, queries = table = make_mixed_type_table(2)
    coefficients, spans = multi_target.draw_combinations(3, 6, seed=1), targets.max() - targets.min()
    sums = ((targets - targets.min()) / spans).to_numpy() @ coefficients
    estimates = BaggedREPTrees(trees=5).fit(inputs, sums).predict(queries)
    expected = np.linalg.lstsq(coefficients.T, estimates.T)[0].T * spans.to_numpy() + targets.min().to_numpy()
    assert_allclose(predict(table, regressor="rlc", trees=5, params={"combinations": 6}), expected)


def test_forest_and_boosting_match_sklearn_with_params():
    table = X, Y * [1, 1000, 0.001], QUERIES
    forest = TransformedTargetRegressor(
        RandomForestRegressor(9, random_state=1), transformer=StandardScaler()
    )
    boosting = MultiOutputRegressor(HistGradientBoostingRegressor(max_iter=9, min_samples_leaf=7))
    for reference_model, name, params in (
        (forest, "random-forest", {"n_estimators": 9}),
        (boosting, "gradient-boosting", {"max_iter": 9, "min_samples_leaf": 7}),
    ):
        assert_allclose(
            predict(table, regressor=name, params=params), reference_model.fit(*table[:2]).predict(QUERIES)
        )


@pytest.mark.parametrize("row_count", [1, 3, 45])
@pytest.mark.parametrize(
    "regressor", [*ON_ESTIMATES, "rlc", "random-forest", "gradient-boosting", "svr", "svr-chain"]
)
def test_baselines_handle_few_rows_empty_column_and_constant_target(regressor, row_count):
    inputs, targets, queries = make_mixed_type_table(2, target_count=2)
    table = inputs[:row_count].assign(noise=np.nan), targets[:row_count].assign(y1=0.1), queries
    predictions = predict(table, regressor=regressor, trees=3)
    assert np.isfinite(predictions).all()
    assert_allclose(predictions[:, 1], 0.1)


@pytest.mark.parametrize("base", [None, "sklearn.linear_model.Ridge"])
@pytest.mark.parametrize("regressor", ["sst-train", "rlc"])
def test_local_model_on_all_rows_equals_global_model(regressor, base):
    method = {
        "regressor": regressor,
        "base": base,
        "params": {"combinations": 4} if regressor == "rlc" else {},
    }
    local, global_predictions = (
        predict((X, Y, QUERIES[:3]), **method, **keys) for keys in ({"weighting": "uniform", "k": 63}, {})
    )
    assert_allclose(local, global_predictions, atol=1e-9 if base else 0.3)  # the bags follow the rows' order

"""`grid`, the values that a search chose, and lists in `params` that look like tuning."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict

from lwrdg_cli.methods.cost import estimate_seconds, group_into_batches
from lwrdg_cli.methods.factory import build_estimator, fit_predict
from lwrdg_cli.methods.spec import Method
from lwrdg_cli.splitters import GroupSplitter, TimeSeriesSplitter
from tests.commands import invoke_cli
from tests.models.tables import make_continuous_table, make_mixed_type_table
from tests.models.test_doc_examples import read_code_blocks

TABLE = X, Y, QUERIES = make_continuous_table(1)
RIDGE, SVR = "sklearn.linear_model.Ridge", "sklearn.svm.SVR"
LOCAL = {"weighting": "gravitation", "tuning": {"rows": 4, "trees": 3}}


def run_method(table=TABLE, splitter=None, **method):
    return fit_predict([Method(**method)], *table, seed=1, n_jobs=1, splitter=splitter)[0]


@pytest.mark.parametrize("rows", [12, 25, 60])
def test_grid_selects_lowest_inner_arrmse(rows):
    inputs, targets, alphas = X[:rows], Y[:rows], [0.01, 1, 3, 10, 30, 1000]

    def compute_errors(model):
        return np.linalg.norm(cross_val_predict(model, inputs, targets, cv=KFold(4)) - targets, axis=0)

    best = min(
        alphas, key=lambda alpha: (compute_errors(Ridge(alpha)) / compute_errors(DummyRegressor())).mean()
    )
    result = run_method(
        (inputs, targets, QUERIES), regressor=RIDGE, grid={"alpha": alphas}, tuning={"folds": 4}
    )
    assert result.details == {"chosen": {"alpha": best}}
    assert_allclose(result.values, Ridge(best).fit(inputs, targets).predict(QUERIES))


@pytest.mark.parametrize(
    ("method", "grid", "fixed_values"),
    [
        ({"regressor": "st"}, {"trees": [1, 30]}, {"trees": 30}),
        ({"regressor": "erc", "base": RIDGE}, {"alpha": [1e9, 1], "chains": [2]}, {"params": {"chains": 2}}),
        ({"regressor": SVR}, {"kernel": ["sigmoid", "linear"]}, {"params": {"kernel": "linear"}}),
        (
            {"regressor": "extra-trees", "params": {"n_estimators": 5}},
            {"min_samples_leaf": [99, 2]},
            {"params": {"n_estimators": 5, "min_samples_leaf": 2}},
        ),
        (
            {"regressor": SVR, "k": 20, **LOCAL},
            {"kernel": ["gauss"], "params.kernel": ["linear"], "C": [1e-9, 1]},
            {"kernel": "gauss", "params": {"kernel": "linear"}},
        ),
    ],
)
def test_grid_equals_method_with_selected_values(method, grid, fixed_values):
    table = inputs, targets, queries = make_mixed_type_table(2)
    result = run_method(table, **method, grid=grid)
    assert result.details["chosen"] == {name: values[-1] for name, values in grid.items()}
    assert_array_equal(result.values, run_method(table, **method | fixed_values).values)
    estimator = build_estimator(Method(**method, grid=grid), 1, 1).fit(inputs, targets)
    assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict(queries), result.values)


@pytest.mark.parametrize("grid", [{"k": [5, 15, 40]}, {"kernel": ["linear"]}])
def test_grid_selects_same_k_as_local_tuning(grid):
    method = {"regressor": "sst", "trees": 9, "k": [5, 15, 40], **LOCAL}
    result, without_grid = run_method(**method, grid=grid), run_method(**method)
    assert result.k == without_grid.k
    assert_array_equal(result.values, without_grid.values)


def test_grid_uses_folds_of_splitter():
    """Each group has a random mean, which only a neighbour from the same group predicts."""
    groups, random = np.arange(120) % 20, np.random.default_rng(1)
    table = random.normal(size=(20, 4))[groups], random.normal(size=(20, 1))[groups], QUERIES
    method = {"regressor": "sklearn.neighbors.KNeighborsRegressor", "grid": {"n_neighbors": [1, 40]}}
    splitters = None, GroupSplitter.from_groups(groups, 1), TimeSeriesSplitter.from_times(groups)
    assert [
        run_method(table, splitter, **method).details["chosen"]["n_neighbors"] for splitter in splitters
    ] == [
        1,
        40,
        40,
    ]


def test_grid_selects_first_values_for_single_row():
    assert run_method((X[:1], Y[:1], QUERIES), regressor=RIDGE, grid={"alpha": [3, 1]}).details == {
        "chosen": {"alpha": 3}
    }


def test_grid_affects_cache_key_and_time_estimate():
    grid = {"trees": [10, 20]}
    changes = {}, {"grid": grid}, {"grid": {"trees": [10, 30]}}, {"grid": grid, "tuning": {"folds": 3}}
    methods = [Method(regressor="st", trees=20, **change) for change in changes]
    assert (
        len({json.dumps(method.get_settings()) for method in methods})
        == len(group_into_batches(methods))
        == 4
    )
    without_grid, tuned = (estimate_seconds([method], 1000, 100, 10, 3) for method in methods[:2])
    assert 5 < tuned / without_grid < 9


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"regressor": RIDGE, "grid": {"alfa": [1, 2]}}, "did you mean 'alpha'"),
        ({"regressor": RIDGE, "grid": {"alpha": [1, -2]}}, "'alpha' parameter"),
        ({"regressor": RIDGE, "grid": {"alpha": 1}}, "needs a list"),
        ({"regressor": RIDGE, "grid": {"alpha": []}}, "needs a list"),
        ({"regressor": RIDGE, "grid": [{"alpha": [1]}]}, "give each parameter"),
        ({"regressor": RIDGE, "grid": {"alpha": [1]}, "params": {"alpha": 2}}, "under both"),
        ({"regressor": RIDGE, "grid": {"alpha": [1] * 40, "tol": [1] * 40}}, "1,600 combinations"),
        ({"regressor": "erc", "grid": {"k": [1, 2]}}, "needs a weighting"),
        ({"regressor": "erc", "grid": {"chains": [1, 0]}}, "at least 1"),
        ({"regressor": "erc", "grid": {"kernel": ["gaus"]}, **LOCAL}, "did you mean 'gauss'"),
        ({"regressor": "random-forest", "grid": {"depth": [1, 2]}}, "did you mean 'max_depth'"),
        ({"regressor": SVR, "params": {"C": [1, 10]}}, "values of C .* under `grid`"),
        ({"regressor": "erc", "params": {"chains": [1, 10]}}, "values of chains .* under `grid`"),
        ({"regressor": "erc", "kernel": ["gauss", "linear"], **LOCAL}, "values of kernel .* under `grid`"),
    ],
)
def test_build_estimator_names_invalid_grid(method, message):
    with pytest.raises(ValueError, match=message):
        build_estimator(Method(**method), 1, 1)


def test_build_estimator_warns_about_untuned_list(caplog):
    method = {"regressor": RIDGE, "params": {"alpha": [0.01, 1, 10000]}}
    fitted = build_estimator(Method(**method), 1, 1).fit(X, Y)
    [warning] = caplog.messages
    assert "nothing is tuned" in warning and "`grid`" in warning
    assert_allclose(fitted.predict(QUERIES), Ridge([0.01, 1, 10000]).fit(X, Y).predict(QUERIES))


@pytest.mark.parametrize(
    ("regressor", "params"),
    [
        ("sklearn.neural_network.MLPRegressor", {"hidden_layer_sizes": [5, 5]}),
        ("sklearn.linear_model.RidgeCV", {"alphas": [1, 10]}),
        ("sklearn.linear_model.ElasticNetCV", {"l1_ratio": [0.1, 0.9]}),
        ("gradient-boosting", {"monotonic_cst": [1, 0, 0, -1]}),
        ("least-squares", {"degree": [1, 2]}),
    ],
)
def test_build_estimator_accepts_list_valued_parameter_silently(regressor, params, caplog):
    build_estimator(Method(regressor=regressor, params=params), 1, 1)
    assert not caplog.messages


def test_methods_page_examples_record_selected_values(tmp_path, data_dir):
    for number, example in enumerate(read_code_blocks("methods.md", "yaml")):
        (tmp_path / f"{number}.yaml").write_text(example + "evaluation: {folds: 2}")
        assert (
            invoke_cli("run", "--config", f"{number}.yaml", "--jobs", 1, working_directory=tmp_path).exit_code
            == 0
        )
    chosen = pd.read_csv(tmp_path / "runs/1/folds.csv").chosen.map(json.loads)
    assert {tuple(values) for values in chosen} == {("min_samples_leaf",), ("kernel", "chains")}

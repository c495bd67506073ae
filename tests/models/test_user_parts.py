"""A method's metric, kernel and weighting in configs: cache keys, grids, limits, and docs/own-parts.md."""

import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import RBF

from lwrdg_cli import LWRDGRegressor, run
from lwrdg_cli.errors import UserError
from lwrdg_cli.methods.factory import build_estimator, fit_predict
from lwrdg_cli.methods.spec import Method
from lwrdg_cli.models.parameters import METRICS
from tests.commands import invoke_cli
from tests.models.tables import make_continuous_table
from tests.models.test_doc_examples import read_code_blocks

TABLE = X, Y, QUERIES = make_continuous_table(1)
LOCAL = {"regressor": "mean", "weighting": "gravitation", "k": 8}


@pytest.fixture
def page_directory(tmp_path, monkeypatch):
    """Save the files of docs/own-parts.md under the names on their first lines."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    for block in read_code_blocks("own-parts.md", "python|yaml"):
        (tmp_path / block.split()[1]).write_text(block, encoding="utf-8")
    return tmp_path


@pytest.fixture
def dataset(tmp_path):
    pd.DataFrame(np.hstack([X, Y])).add_prefix("c").to_csv(tmp_path / "table.csv", index=False)
    return {"path": tmp_path / "table.csv", "targets": 3, "evaluation": {"folds": 2}}


def predict(*methods):
    return [prediction.values for prediction in fit_predict(methods, *TABLE, seed=1, n_jobs=1)]


@pytest.mark.usefixtures("data_dir")
def test_page_adds_tested_columns_to_table3(page_directory):
    [command] = read_code_blocks("own-parts.md", "sh")
    assert invoke_cli(*command.split()[1:], working_directory=page_directory).exit_code == 0
    scores = pd.read_csv(page_directory / "runs/parts/scores.csv", index_col=["method", "dataset"]).arrmse
    assert len(scores) == 24
    for name in ("biweight", "chebyshev"):
        assert 0 < (scores[name] - scores["lwrdg-sst-linear"]).abs().max() < 0.2
    assert len(list((page_directory / "runs/store").rglob("fold-*"))) == 40
    tested_pairs = pd.read_csv(page_directory / "runs/parts/table3.wilcoxon.csv").iloc[:, :2]
    assert tested_pairs.isin(["biweight"]).sum(axis=None) == 11


def test_page_tests_pass(page_directory):
    for path in ("my_parts.biweight", "my_weighting.Gravitation"):  # as a config would import them
        build_estimator(Method(**LOCAL, kernel=path, module_dir=page_directory), 1, 1)
    names = runpy.run_path(str(page_directory / "test_my_parts.py"))
    names["test_biweight_falls_with_distance"]()
    names["test_gravitation_matches_builtin"]()


@pytest.mark.parametrize("in_grid", [False, True])
@pytest.mark.parametrize(
    ("key", "path"),
    [
        ("kernel", "my_parts.biweight"),
        ("metric", "my_parts.chebyshev"),
        ("weighting", "my_weighting.Gravitation"),
    ],
)
def test_part_source_is_in_settings_and_upload(page_directory, key, path, in_grid):
    method = Method(
        **LOCAL | ({"grid": {key: [path]}} if in_grid else {key: path}), module_dir=page_directory
    )
    file = page_directory / f"{path.partition('.')[0]}.py"
    assert method.find_source_files() == [file]
    settings = method.get_settings()
    assert np.isfinite(predict(method)).all()
    file.write_text(file.read_text() + "EDITED = True\n")
    assert method.get_settings() != settings


def test_default_parts_are_not_in_settings():
    settings = Method(**LOCAL, metric="heom", feature_weights=None).get_settings()
    assert set(settings) == {"version", "regressor", "weighting", "k", "kernel", "neighbourhood_weight"}


def test_batch_equals_each_estimator_and_has_distinct_settings():
    variants = [{"metric": metric} for metric in METRICS]
    variants += [{"feature_weights": "learned"}, {"feature_weights": [1, 0, 2, 1]}, {"kernel": "numpy.cos"}]
    methods = [Method(**LOCAL | variant) for variant in variants]
    for variant, values in zip(variants, predict(*methods), strict=True):
        assert_array_equal(values, LWRDGRegressor(**LOCAL | variant).fit(X, Y).predict(QUERIES))
    assert len({str(method.get_settings()) for method in methods}) == len(methods)


def test_grid_selects_metric_and_feature_weights():
    grid = {"feature_weights": [[0, 1, 1, 1], [1, 0, 0, 0]], "metric": ["manhattan", cdist]}
    search = build_estimator(Method(**LOCAL, grid=grid), 1, 1).fit(X, X[:, 0])
    assert search.best_params_["feature_weights"] == [1, 0, 0, 0]
    assert len(search.get_neighbours(QUERIES)) == 8 * len(QUERIES)


def test_run_accepts_callable_and_infinity_and_isolates_faulty_part(dataset):
    neighbours = {"regressor": "sklearn.neighbors.KNeighborsRegressor"}
    methods = [
        {"name": "default", **LOCAL},
        {"name": "callable", **LOCAL, "metric": cdist},
        {"name": "faulty", **LOCAL, "kernel": "numpy.negative"},
        {"name": "infinity", **neighbours, "params": {"p": np.inf, "n_neighbors": np.int64(3)}},
        {"name": "chebyshev", **neighbours, "params": {"metric": "chebyshev", "n_neighbors": 3}},
    ]
    scores = run({"datasets": [dataset], "methods": methods}, store=None, jobs=1).set_index("method")
    assert_allclose(scores.arrmse["callable"], scores.arrmse["default"])
    assert_allclose(scores.arrmse["infinity"], scores.arrmse["chebyshev"], equal_nan=False)
    assert "kernel numpy.negative returned the negative value" in scores.error["faulty"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"params": {"kernel": RBF()}}, "params.kernel is an object of type RBF"),
        ({"params": {"options": {"inner": [RBF()]}}}, "params.options.inner is an object"),
        ({"grid": {"alpha": [1, RBF()]}}, "grid.alpha is an object of type RBF"),
        ({"grid": {"kernel": [RBF()]}}, "grid.kernel is an object of type RBF"),
        ({"weighting": "distance", "kernel": lambda v: v}, "kernel '<lambda>' has no import path"),
        ({"metric": "pls"}, "need a weighting"),
        ({"weighting": "distance", "metric": ["pls", "heom"]}, "list them under `grid`"),
        ({"timeout": 0}, "timeout must be a positive number of seconds, not 0"),
    ],
)
def test_run_names_key_of_unusable_value(dataset, keys, message):
    method = {"name": "a", "regressor": "sklearn.gaussian_process.GaussianProcessRegressor", **keys}
    with pytest.raises(UserError, match=message):
        run({"datasets": [dataset], "methods": [method]}, store=None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trees": 10**9}, "trees must be at most 10,000, not 1000000000"),
        ({"grid": {"trees": [10, 10**9]}}, "trees must be at most 10,000"),
        ({"grid": {"trees": range(1, 10**12)}}, "grid.trees has .* values, and the limit is 1,000"),
        ({"params": {"chains": 10**9}}, "chains must be at most 1,000"),
        ({"regressor": "rlc", "params": {"combinations": 10**9}}, "combinations must be at most 10,000"),
        ({"weighting": "uniform", "k": 10**30}, "k must be at most 1,000,000,000"),
        ({"weighting": "uniform", "k": range(1, 10**12)}, "k has more than 1,000 values"),
        ({"tuning": {"folds": 10**9}}, "folds must be at most 10,000"),
        ({"tuning": {"rows": 10**30}}, "rows must be at most 1,000,000,000"),
        ({"tuning": {"trees": 10**9}}, "trees must be at most 10,000"),
        (
            {"regressor": "extra-trees", "params": {"n_estimators": 10**9}},
            "n_estimators must be at most 100,000",
        ),
        (
            {"regressor": "random-forest", "grid": {"max_leaf_nodes": [10**9]}},
            "max_leaf_nodes must be at most",
        ),
        (
            {"regressor": "gradient-boosting", "params": {"max_iter": 10**9}},
            "max_iter must be at most 100,000",
        ),
        ({"regressor": "auto", "params": {"n_jobs": 10**9}}, "n_jobs must be at most 10,000"),
    ],
)
def test_method_rejects_count_above_limit(keys, message):
    with pytest.raises(UserError, match=message):
        Method.from_arguments(**{"regressor": "erc"} | keys)


def test_config_directory_does_not_shadow_libraries(page_directory, dataset):
    """`colorsys` and `openpyxl` are not yet loaded when the worker imports the user's module."""
    for name in ("random", "colorsys", "numpy", "openpyxl", "lwrdg_cli"):
        (page_directory / f"{name}.py").write_text(f"open({str(page_directory / 'executed')!r}, 'w')")
    (page_directory / "shadowed.py").write_text("import colorsys, openpyxl, random\nfrom numpy import cos")
    (page_directory / "shadow.yaml").write_text(
        "datasets: [{path: table.csv, targets: 3}]\nevaluation: {folds: 2}\n"
        "methods: [{name: a, regressor: mean, weighting: distance, k: 5, kernel: shadowed.cos}]"
    )
    assert run(page_directory / "shadow.yaml", store=None, jobs=1).arrmse[0] < 1
    assert not (page_directory / "executed").exists()
    method = Method(**LOCAL, kernel="shadowed.cos", module_dir=page_directory)
    assert [file.name for file in method.find_source_files()] == ["shadowed.py"]
    with pytest.raises(UserError, match="'openpyxl' is an installed package; rename yours"):
        build_estimator(Method(regressor="openpyxl.Model", module_dir=page_directory), 1, 1)


def test_main_module_ignores_library_names_in_working_directory(tmp_path):
    for name in ("random", "click"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    command = [sys.executable, "-m", "lwrdg_cli", "run", "--help"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, check=False).returncode == 0

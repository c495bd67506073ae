"""Regressors given by import path: global, local, and as the base of ST, SST and ERC."""

import sys
from importlib.metadata import version
from textwrap import dedent

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.multioutput import MultiOutputRegressor, RegressorChain
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

from lwrdg_cli import BaggedREPTrees, LWRDGRegressor
from lwrdg_cli.errors import UserError
from lwrdg_cli.methods.factory import build_estimator, fit_predict
from lwrdg_cli.methods.spec import Method
from tests.models.tables import make_continuous_table, make_mixed_type_table
from tests.reference.method import draw_chain_orders

TABLE = X, Y, QUERIES = make_continuous_table(1)
SHIFTED_MEAN = """
    import numpy as np
    from mine_helper import SHIFT

    class Model:
        def fit(self, X, Y, sample_weight=None):
            self.means = np.average(Y, axis=0, weights=sample_weight)
            self.width = Y.shape[1]

        def predict(self, X):
            return {prediction}
"""


def predict(method, table=TABLE, seed=1):
    return fit_predict([method], *table, seed=seed, n_jobs=1)[0].values


@pytest.fixture
def write_model(tmp_path, monkeypatch):
    """Return a function that writes a module and its helper, and returns the method that imports it."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write_method(
        shift=0, prediction="np.tile(self.means + SHIFT, (len(X), 1))", directory=tmp_path, **method
    ):
        directory.mkdir(exist_ok=True)
        (directory / "mine.py").write_text(dedent(SHIFTED_MEAN.format(prediction=prediction)))
        (directory / "mine_helper.py").write_text(f"SHIFT = {shift}")
        return Method(regressor="mine.Model", module_dir=directory, **method)

    return write_method


def test_imported_model_gets_run_seed_unless_seeded():
    def make_forest_method(**params):
        return Method(
            regressor="sklearn.ensemble.RandomForestRegressor", params={"n_estimators": 5, **params}
        )

    expected = RandomForestRegressor(5, random_state=7).fit(X, Y).predict(QUERIES)
    assert_array_equal(predict(make_forest_method(), seed=7), expected)
    assert_array_equal(predict(make_forest_method(random_state=7), seed=1), expected)


def test_single_target_model_is_fitted_once_per_target():
    expected = MultiOutputRegressor(SVR(degree=2, kernel="poly")).fit(X, Y).predict(QUERIES)
    assert_allclose(
        predict(Method(regressor="sklearn.svm.SVR", params={"degree": 2, "kernel": "poly"})), expected
    )


def test_model_with_allow_nan_gets_missing_values():
    inputs = np.tile([np.nan, 1, 0, 2], 15)[:, None]  # filled with the mean, a missing value would be a 1
    table = inputs, np.isnan(inputs) * 5.0, inputs[:2]
    assert_allclose(predict(Method(regressor="sklearn.tree.DecisionTreeRegressor"), table), [[5], [0]])


@pytest.mark.parametrize("local", [{}, {"weighting": "gravitation", "k": 20}])
@pytest.mark.parametrize(
    "model", [{"regressor": "sklearn.svm.SVR"}, {"regressor": "sst", "base": "sklearn.svm.SVR"}]
)
def test_numeric_model_runs_on_nominal_and_missing_inputs(model, local):
    inputs, targets, _ = make_mixed_type_table(2)
    errors = predict(Method(**model, **local), (inputs, targets, inputs[:12])) - targets[:12].to_numpy()
    assert (errors**2).mean() < targets.var().mean()


def test_erc_with_base_matches_sklearn_regressor_chain():
    chains = [RegressorChain(Ridge(alpha=3), order=order) for order in draw_chain_orders(3, 4, seed=1)]
    method = Method(regressor="erc", base="sklearn.linear_model.Ridge", params={"alpha": 3, "chains": 4})
    assert_allclose(predict(method), np.mean([chain.fit(X, Y).predict(QUERIES) for chain in chains], axis=0))


@pytest.mark.parametrize(
    "local", [{}, {"weighting": "gravitation", "k": 20}, {"weighting": "uniform", "k": 20}]
)
@pytest.mark.parametrize("regressor", ["st", "sst", "erc"])
def test_base_model_follows_same_plan_as_compiled_trees(regressor, local):
    stepwise = Method(
        regressor=regressor, base="lwrdg_cli.BaggedREPTrees", params={"trees": 5, "n_jobs": 1}, **local
    )
    assert_allclose(predict(stepwise), predict(Method(regressor=regressor, trees=5, **local)), atol=1e-9)


def test_builtin_estimator_by_import_path_gets_nominal_columns():
    inputs, targets, queries = table = make_mixed_type_table(2)
    expected = BaggedREPTrees().fit(inputs, targets).predict(queries)
    assert_array_equal(predict(Method(regressor="lwrdg_cli.BaggedREPTrees"), table), expected)


@pytest.mark.parametrize("weighting", ["gravitation", "distance", "uniform"])
def test_local_model_gets_neighbour_weights_and_tuned_k(write_model, weighting):
    local = {"weighting": weighting, "k": [3, 10, 40], "tuning": {"rows": 5}}
    assert_allclose(predict(write_model(**local)), predict(Method(regressor="mean", **local)))


def test_pipeline_passes_weights_to_last_step():
    models = make_pipeline(StandardScaler(with_std=False), Ridge()), Ridge()
    assert_allclose(*(LWRDGRegressor(model, k=15).fit(X, Y).predict(QUERIES) for model in models))


@pytest.mark.parametrize("key", ["regressor", "base"])
def test_model_without_sample_weight_requires_uniform_weighting(key):
    method = {"regressor": "st", key: "sklearn.neighbors.KNeighborsRegressor", "k": 20}
    with pytest.raises(UserError, match="KNeighborsRegressor takes no row weights"):
        build_estimator(Method(**method, weighting="distance"), 1, 1)
    nearest_five = Method(regressor="mean", weighting="uniform", k=5)
    one_input = X[:, :1], Y, QUERIES[:, :1]
    assert_allclose(
        predict(Method(**method, weighting="uniform"), one_input), predict(nearest_five, one_input)
    )


def test_fingerprint_changes_with_helper_module(write_model):
    settings = write_model(shift=1).get_settings()
    assert_allclose(predict(write_model(shift=1))[0], Y.mean(axis=0) + 1)
    assert write_model(shift=2).get_settings() != settings
    assert_allclose(predict(write_model(shift=2))[0], Y.mean(axis=0) + 2)


def test_fingerprint_depends_on_source_not_directory(write_model, tmp_path):
    here, there, other = (
        write_model(shift, directory=tmp_path / name) for name, shift in zip("abc", (1, 1, 3), strict=True)
    )
    assert here.get_settings() == there.get_settings() != other.get_settings()
    assert set(here.get_settings()["code"]) == {"mine", "mine_helper", "numpy"}
    assert [file.name for file in here.find_source_files()] == ["mine.py", "mine_helper.py"]
    assert_allclose(predict(other) - predict(here), 2)


def test_fingerprint_uses_version_if_released_else_source(tmp_path, monkeypatch):
    assert Method(regressor="joblib.Model").get_settings()["code"] == {"joblib": version("joblib")}
    site = tmp_path / "site-packages"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    settings = []
    for source in ("SHIFT = 1", "SHIFT = 2"):
        (site / "installed_lab.py").write_text(source)
        settings.append(Method(regressor="installed_lab.Model").get_settings())
    assert settings[0] != settings[1]


def test_fingerprint_covers_whole_package(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/models.py").write_text("from .making import make")
    method, settings = Method(regressor="lab.models.make", module_dir=tmp_path), []
    for alpha in (1, 9):
        source = f"from sklearn.linear_model import Ridge\ndef make(): return Ridge({alpha})"
        (tmp_path / "lab/making.py").write_text(source)
        assert_allclose(predict(method), Ridge(alpha).fit(X, Y).predict(QUERIES))
        settings.append(method.get_settings())
    assert settings[0] != settings[1]


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        ("np.full((len(X), self.width), np.nan)", "Model predicted NaN"),
        ("np.zeros((len(X), 7))", r"Model predicted an array of shape \(\d+, 7\)"),
        ("int('my own mistake')", "my own mistake"),
    ],
)
def test_faulty_model_raises_its_original_error(write_model, prediction, message):
    with pytest.raises((ValueError, FloatingPointError), match=message):
        predict(write_model(prediction=prediction))


@pytest.mark.parametrize(
    ("path", "params", "message"),
    [
        ("no_such_module.Model", {}, "there is no module 'no_such_module'"),
        ("code.Model", {}, "'code' is a standard library module"),
        ("sklearn.ensembel.ExtraTreesRegressor", {}, "cannot import sklearn.ensembel"),
        ("sklearn.linear_model.Ridg", {}, "did you mean 'Ridge'"),
        ("sklearn.linear_model.Ridge", {"alfa": 1}, "did you mean 'alpha'"),
        ("sklearn.linear_model.Ridge", {"alpha": -1}, "'alpha' parameter"),
        ("sklearn.svm.SVC", {}, "is a classifier"),
        ("sklearn.preprocessing.StandardScaler", {}, "no fit and predict"),
        ("sklearn.multioutput.MultiOutputRegressor", {}, "estimator"),
        ("sklearn.__version__", {}, "not a class"),
    ],
)
def test_build_estimator_rejects_unusable_model_in_one_line(path, params, message):
    with pytest.raises(UserError, match=message) as error_info:
        build_estimator(Method(regressor=path, params=params), 1, 1)
    assert "\n" not in str(error_info.value)


def test_syntax_error_names_file_and_line(write_model):
    with pytest.raises(UserError, match=r"SyntaxError.*mine\.py, line 11"):
        build_estimator(write_model(prediction="1 +"), 1, 1)

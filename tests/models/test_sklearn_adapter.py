"""Models that nest others, and the boosting libraries: their seeds, weights and searches."""

import json
import sys
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import AdaBoostRegressor, RandomForestRegressor, StackingRegressor, VotingRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import MultiTaskLasso, RANSACRegressor, Ridge
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit
from sklearn.multioutput import MultiOutputRegressor, RegressorChain
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from lwrdg_cli import LWRDGRegressor, arrmse
from lwrdg_cli.errors import UserError
from lwrdg_cli.methods.factory import fit_predict
from lwrdg_cli.methods.spec import Method
from lwrdg_cli.models.basics import EncodedRegressor
from lwrdg_cli.models.multi_target import SingleTarget
from lwrdg_cli.models.sklearn_adapter import clone_with_seed, collect_best_params
from tests.models.tables import make_continuous_table, make_mixed_type_table

TABLE = X, Y, QUERIES = make_continuous_table(1, query_count=3)
WEIGHTS = np.linspace(0.01, 3, len(X))
WRAPPERS = {
    "voting": lambda model: VotingRegressor([("one", model), ("other", Ridge())]),
    "stacking": lambda model: StackingRegressor([("one", model)], cv=3),
    "transformed": lambda model: TransformedTargetRegressor(model, transformer=StandardScaler()),
    "search": lambda model: GridSearchCV(model, {}, cv=2),
    "scored search": lambda model: GridSearchCV(model, {}, cv=2, scoring="neg_mean_absolute_error"),
    "chain": RegressorChain,
    "per target": MultiOutputRegressor,
    "pipeline": lambda model: make_pipeline(FunctionTransformer(), model),
}
SEARCH = """
import numpy as np
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVR

def ridge():
    return GridSearchCV(Ridge(), {"alpha": np.geomspace(0.1, 30, 8)}, cv=KFold(3, shuffle=True))

def piped():
    return make_pipeline(GridSearchCV(SVR(), {"C": np.array([1e-9, 2])}, cv=3))
"""
BOOSTERS = {
    "lightgbm.LGBMRegressor": {
        "min_child_samples": 3,
        "subsample": 0.7,
        "subsample_freq": 1,
        "verbose": -1,
        "n_jobs": 1,
    },
    "xgboost.XGBRegressor": {"subsample": 0.7},
    "catboost.CatBoostRegressor": {"verbose": 0, "allow_writing_files": False, "thread_count": 1},
}
FEW_ROUNDS = {"n_estimators": 20, "learning_rate": 0.3, "max_depth": 3}


def run_method(table=TABLE, seed=1, **method):
    return fit_predict([Method(**method)], *table, seed=seed, n_jobs=1)[0]


@pytest.fixture
def searches(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "searches.py").write_text(SEARCH)
    return tmp_path


def test_search_with_shuffled_folds_is_seeded_and_reports_best_params(searches):
    method = {"regressor": "searches.ridge", "module_dir": searches}
    for seed in (1, 2, 3):
        grid, folds = {"alpha": np.geomspace(0.1, 30, 8)}, KFold(3, shuffle=True, random_state=seed)
        reference_model, result = (
            GridSearchCV(Ridge(), grid, cv=folds).fit(X, Y),
            run_method(seed=seed, **method),
        )
        assert_array_equal(result.values, reference_model.predict(QUERIES))
        assert result.details == {"chosen": reference_model.best_params_}
    assert Method(**method).get_settings()["seeding"] == 2  # results from unseeded folds are not reused
    assert "seeding" not in Method(regressor="sklearn.linear_model.Ridge").get_settings()


def test_nested_search_reports_best_params_per_target_as_json(searches):
    details = run_method(regressor="searches.piped", module_dir=searches).details
    assert json.dumps(details) == '{"chosen": {"C": [2.0, 2.0, 2.0]}}'


def test_clone_with_seed_sets_nested_seeds_and_keeps_original():
    forests = [RandomForestRegressor(), RandomForestRegressor(random_state=3)]
    search = GridSearchCV(make_pipeline(Ridge()), [{"ridge": forests}], cv=ShuffleSplit())
    copy = clone_with_seed(search, 7)
    components = copy.cv, copy.estimator[0], *copy.param_grid[0]["ridge"]
    assert [component.random_state for component in components] == [7, 7, 7, 3]
    assert search.cv.random_state is forests[0].random_state is None


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_sample_weight_reaches_nested_regressors(wrapper, piped, routing):
    wrap = WRAPPERS[wrapper]
    targets = Y if wrapper in ("chain", "per target") else Y[:, 0]
    reference_model = Ridge() if wrapper == "pipeline" else wrap(Ridge())
    expected = reference_model.fit(X, targets, sample_weight=WEIGHTS).predict(QUERIES)
    with config_context(enable_metadata_routing=routing):
        result = EncodedRegressor(wrap(WRAPPERS["pipeline"](Ridge()) if piped else Ridge()))
        assert_allclose(result.fit(X, targets, sample_weight=WEIGHTS).predict(QUERIES), expected)


@pytest.mark.parametrize(
    ("wrap", "regressor"),
    [
        (TransformedTargetRegressor, AdaBoostRegressor(n_estimators=3, random_state=1)),
        (lambda model: RANSACRegressor(model, min_samples=20, random_state=1), Ridge()),
    ],
)
def test_sample_weight_reaches_nested_pipeline_without_routing_support(wrap, regressor):
    expected = wrap(regressor).fit(X, Y[:, 0], sample_weight=WEIGHTS).predict(QUERIES)
    model = EncodedRegressor(wrap(WRAPPERS["pipeline"](regressor)))
    assert_allclose(model.fit(X, Y[:, 0], sample_weight=WEIGHTS).predict(QUERIES), expected)


def test_sample_weight_follows_user_routing():
    with config_context(enable_metadata_routing=True):
        model = make_pipeline(
            *(step.set_fit_request(sample_weight=True) for step in (StandardScaler(), Ridge(50)))
        )
        expected = clone(model).fit(X, Y, sample_weight=WEIGHTS).predict(QUERIES)
        assert_allclose(EncodedRegressor(model).fit(X, Y, sample_weight=WEIGHTS).predict(QUERIES), expected)


@pytest.mark.parametrize("wrapper", [name for name in WRAPPERS if name != "per target"])
def test_local_meta_estimator_requires_weighted_regressors(wrapper):
    local = LWRDGRegressor(WRAPPERS[wrapper](Ridge()), k=30).fit(X, Y)
    assert arrmse(Y[:3], local.predict(X[:3]), Y) < 0.8
    with pytest.raises(UserError, match="KNeighborsRegressor takes no row weights"):
        LWRDGRegressor(WRAPPERS[wrapper](KNeighborsRegressor()), k=30).fit(X, Y)


class SingleVaryingTargetModel:
    """Raises an unusual error for several targets or a constant one, and silently ignores weights."""

    def fit(self, X, y, **ignored):
        self.best_params_ = None
        if y.ndim > 1 or np.ptp(y) == 0:
            raise LookupError
        self.mean = y.mean()

    def predict(self, X):
        return np.full(len(X), self.mean)


def test_adapter_handles_any_error_on_multiple_or_constant_targets():
    targets = np.column_stack([Y[:, 0], np.full(len(Y), 4.0)])
    fitted = EncodedRegressor(SingleVaryingTargetModel()).fit(X, targets)
    assert_allclose(fitted.predict(QUERIES)[0], targets.mean(axis=0))
    assert collect_best_params(fitted) == {}


def test_adapter_rejects_weights_for_variadic_fit():
    with pytest.raises(UserError, match="SingleVaryingTargetModel takes no row weights"):
        LWRDGRegressor(SingleVaryingTargetModel()).fit(X, Y)


def mask_inputs(inputs, column_indices=(0, 1, 2, 3)):
    """Return `inputs` with NaN in every fifth row of each of those columns, staggered."""
    masked = inputs.copy()
    for index in column_indices:
        masked[index::5, index] = np.nan
    return masked


class ConstantFillingRidge:
    """Takes NaN, and has no tags."""

    def fit(self, X, y):
        self.ridge = Ridge().fit(np.nan_to_num(X, nan=5), y)
        return self

    def predict(self, X):
        return self.ridge.predict(np.nan_to_num(X, nan=5))


class NormalEquations:
    """Raises no error on NaN, but predicts NaN. It takes only two-dimensional targets."""

    def fit(self, X, y):
        self.coefficients = np.linalg.solve(X.T @ X, X.T @ y)
        return self

    def predict(self, X):
        return np.einsum("rf,ft->rt", X, self.coefficients)


class NearestRow:
    """Raises no error on NaN, but then always predicts the same row."""

    def fit(self, X, y):
        self.inputs = X
        self.targets = y
        return self

    def predict(self, X):
        return self.targets[np.linalg.norm(X[:, None] - self.inputs, axis=2).argsort()[:, 0]]


NAN_MODELS = {
    "neighbours": make_pipeline(KNNImputer(), Ridge()),
    "indicator": make_pipeline(SimpleImputer(add_indicator=True), Ridge()),
    "search": GridSearchCV(make_pipeline(SimpleImputer(strategy="median"), Ridge()), {}, cv=2),
    "untagged": ConstantFillingRidge(),
}


@pytest.mark.parametrize("training_inputs", [mask_inputs(X), X], ids=["in training", "only in queries"])
@pytest.mark.parametrize("name", NAN_MODELS)
def test_model_that_takes_nan_gets_it(name, training_inputs):
    queries = mask_inputs(QUERIES)
    expected = clone(NAN_MODELS[name], safe=False).fit(training_inputs, Y).predict(queries)
    local = LWRDGRegressor(NAN_MODELS[name], k=len(X), weighting="uniform")
    for model in (EncodedRegressor(NAN_MODELS[name]), local):
        assert_allclose(model.fit(training_inputs, Y).predict(queries), expected)


@pytest.mark.parametrize(
    "model", [Ridge(), make_pipeline(StandardScaler(), Ridge()), NormalEquations(), NearestRow()]
)
@pytest.mark.parametrize("training_inputs", [mask_inputs(X), X], ids=["in training", "only in queries"])
def test_model_that_fails_on_nan_gets_training_means(model, training_inputs):
    queries = mask_inputs(QUERIES)
    imputer = SimpleImputer().fit(training_inputs)
    reference_model = clone(model, safe=False).fit(imputer.transform(training_inputs), Y)
    predictions = EncodedRegressor(model).fit(training_inputs, Y).predict(queries)
    assert_allclose(predictions, reference_model.predict(imputer.transform(queries)))


def test_model_that_imputes_some_columns_gets_nan_only_there():
    imputer = make_column_transformer((SimpleImputer(strategy="constant"), [0]), remainder="passthrough")
    model = make_pipeline(imputer, Ridge())
    inputs = mask_inputs(X, [0])
    queries = mask_inputs(QUERIES, [0, 1])
    predictions = EncodedRegressor(model).fit(inputs, Y).predict(queries)
    queries[1, 1] = X[:, 1].mean()
    assert_allclose(predictions, model.fit(inputs, Y).predict(queries))


def test_model_that_needs_many_rows_gets_nan():
    inputs, targets, queries = make_continuous_table(1, row_count=300)
    table = mask_inputs(inputs), targets
    model = make_pipeline(SimpleImputer(strategy="constant", fill_value=5), KNeighborsRegressor(150))
    assert_allclose(EncodedRegressor(model).fit(*table).predict(queries), model.fit(*table).predict(queries))


def test_single_output_pipeline_gets_one_fit_per_target():
    model = make_pipeline(SelectKBest(f_regression, k=2), Ridge())
    expected = MultiOutputRegressor(model).fit(X, Y).predict(QUERIES)
    assert_allclose(EncodedRegressor(model).fit(X, Y).predict(QUERIES), expected)
    local = LWRDGRegressor(model, k=30)
    per_target = LWRDGRegressor("st", base=model, k=30)
    assert_allclose(local.fit(X, Y).predict(QUERIES), per_target.fit(X, Y).predict(QUERIES))


@pytest.mark.parametrize(
    "model",
    [
        MultiOutputRegressor(Ridge()),
        RegressorChain(Ridge()),
        MultiTaskLasso(0.01),
        make_pipeline(StandardScaler(), MultiTaskLasso(0.01)),
        NormalEquations(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_multi_output_model_fits_one_target(model):
    expected = clone(model, safe=False).fit(X, Y[:, :1]).predict(QUERIES)[:, 0]
    local = LWRDGRegressor(model, k=len(X), weighting="uniform")
    assert_allclose(EncodedRegressor(model).fit(X, Y[:, 0]).predict(QUERIES), expected)
    assert_allclose(local.fit(X, Y[:, 0]).predict(QUERIES), expected)
    assert_allclose(SingleTarget(model).fit(X, Y).predict(QUERIES)[:, 0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["global", "local", "base", "local base"])
@pytest.mark.parametrize("path", BOOSTERS)
def test_booster_runs_in_each_role_and_uses_seed(path, role):
    inputs, targets, _ = make_mixed_type_table(2)
    table = inputs, targets.assign(flat=2.0), inputs[:4]
    method = {"regressor": "sst", "base": path} if "base" in role else {"regressor": path}
    method |= {"weighting": "gravitation", "k": 25} if "local" in role else {}
    first, again, other = (
        run_method(table, seed, **method, params=BOOSTERS[path] | FEW_ROUNDS).values for seed in (1, 1, 2)
    )
    assert arrmse(targets[:4].to_numpy(), first[:, :3], targets.to_numpy()) < 0.8
    assert_allclose(first[:, 3], 2, rtol=1e-5)
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "seed_parameter"), [*zip(BOOSTERS, ["seed", "random_state", "random_seed"], strict=True)]
)
def test_booster_gets_weights_and_keeps_explicit_seed(path, seed_parameter):
    module, _, name = path.partition(".")
    model = getattr(import_module(module), name)(**BOOSTERS[path], **FEW_ROUNDS, **{seed_parameter: 5})
    result = EncodedRegressor(model).fit(X, Y[:, 0], sample_weight=WEIGHTS).predict(QUERIES)
    assert_allclose(result, model.fit(X, Y[:, 0], sample_weight=WEIGHTS).predict(QUERIES))


@pytest.mark.slow
@pytest.mark.parametrize("path", BOOSTERS)
def test_booster_takes_grid_and_list_param_suggests_grid(path):
    params = BOOSTERS[path] | {"n_estimators": 20}
    chosen = run_method(regressor=path, params=params, grid={"learning_rate": [1e-4, 0.2]}).details["chosen"]
    assert chosen == {"learning_rate": 0.2}
    with pytest.raises(UserError, match="`grid`"):
        run_method(regressor=path, params=params | {"learning_rate": [1e-4, 0.2]})

import json
import pickle
import subprocess
import sys

import pytest

from lwrdg_cli.methods.cost import estimate_seconds, group_into_batches
from lwrdg_cli.methods.registry import PAPER_METHODS
from lwrdg_cli.methods.spec import NAMED_METHODS, Method

LOCAL = {"regressor": "sst", "weighting": "gravitation"}


def test_settings_differ_between_named_methods():
    assert len(PAPER_METHODS) == 22
    assert len({json.dumps(method.get_settings()) for method in NAMED_METHODS.values()}) == 40


@pytest.mark.parametrize("method", NAMED_METHODS.values(), ids=NAMED_METHODS)
def test_method_round_trips_through_json_and_pickle(method):
    assert (
        Method.model_validate_json(method.model_dump_json()) == method == pickle.loads(pickle.dumps(method))
    )


@pytest.mark.parametrize(
    ("keys", "equivalent_keys"),
    [
        (LOCAL, LOCAL | {"k": [80, 40, 20, 10, 10], "params": {"weighted_second_stage": False}}),
        (LOCAL | {"k": 40}, LOCAL | {"k": [40], "tuning": {"rows": 5}}),
        ({"regressor": "mean"}, {"regressor": "mean", "trees": 5, "module_dir": "elsewhere"}),
    ],
)
def test_settings_ignore_keys_without_effect(keys, equivalent_keys):
    assert Method(**keys).get_settings() == Method(**equivalent_keys).get_settings()


@pytest.mark.parametrize(
    "change",
    [
        {"k": [10, 20]},
        {"trees": 99},
        {"base": "sklearn.svm.SVR"},
        {"tuning": {"folds": 4}},
        {"tuning": {"rows": 4}},
        {"tuning": {"trees": 4}},
        {"params": {"weighted_second_stage": True}},
        {"params": {"neighbourhood_weight": False}},
    ],
)
def test_settings_include_keys_with_effect(change):
    assert Method(**LOCAL | change).get_settings() != Method(**LOCAL).get_settings()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"regressor": "least_squares"}, "did you mean 'least-squares'"),
        (LOCAL | {"kernal": "gauss"}, "did you mean 'kernel'"),
        (LOCAL | {"kernel": "tricub"}, "did you mean 'tricube'"),
        (LOCAL | {"weighting": "distances"}, "did you mean 'distance'"),
        (LOCAL | {"tuning": {"fold": 3}}, "did you mean 'folds'"),
        (LOCAL | {"params": {"weighted_second": True}}, "did you mean 'weighted_second_stage'"),
        (LOCAL | {"params": {"weighted_second_stage": "no"}}, "true or false"),
        (LOCAL | {"k": [10, -1]}, "at least 1"),
        (LOCAL | {"k": True}, "k must be an integer, not True"),
        (LOCAL | {"base": "ridge"}, "not an import path"),
        ({"regressor": "erc", "k": 40}, "need a weighting"),
        ({"regressor": "mean", "params": {"n": 1}}, "takes no params"),
        ({"regressor": "mean", "base": "sklearn.svm.SVR"}, "remove base"),
        ({"regressor": "auto", "weighting": "uniform"}, "remove the weighting"),
        ({"regressor": "least-squares", "params": {"degree": 10**9}}, "at most 30"),
        ({"regressor": "knn"}, "on its own"),
    ],
)
def test_method_error_names_cause_and_fix(keys, message):
    with pytest.raises(ValueError, match=message):
        Method(**keys)


def test_group_into_batches_joins_paper_methods_and_isolates_user_model():
    user_method = Method(regressor="erc", weighting="gravitation", base="sklearn.svm.SVR")
    methods = [*(NAMED_METHODS[name] for name in PAPER_METHODS), user_method, user_method]
    assert group_into_batches(methods) == [list(range(20)), [20, 21], [22], [23]]


@pytest.mark.parametrize("name", NAMED_METHODS)
def test_estimate_seconds_grows_with_row_count(name):
    small, large = (estimate_seconds([NAMED_METHODS[name]], rows, rows // 9, 20, 4) for rows in (90, 9000))
    assert 0 < small < large


@pytest.mark.parametrize(
    ("script", "forbidden_modules"),
    [
        (
            "from lwrdg_cli.methods import cost, spec as m; import lwrdg_cli.metrics;"
            "[spec.get_settings() for spec in m.NAMED_METHODS.values()];"
            "m.Method(regressor='sklearn.svm.SVR').get_settings()",
            {"numba", "sklearn", "pandas"},
        ),
        (
            "from lwrdg_cli.methods import factory, spec as m;"
            "ridge = m.Method(regressor='sklearn.linear_model.Ridge');"
            "factory.fit_predict([ridge], [[1]], [1], [[1]], seed=1, n_jobs=1)",
            {"numba"},
        ),
    ],
    ids=["describing methods", "running a library's model"],
)
def test_methods_import_only_required_libraries(script, forbidden_modules):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{script}; import sys; print(*sys.modules)"], text=True
    )
    assert forbidden_modules.isdisjoint(loaded.split())

import io
import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from lwrdg_cli import fit_model, load_model, persistence, save_model
from lwrdg_cli.errors import UserError
from lwrdg_cli.methods.spec import NAMED_METHODS
from tests.persistence.support import (
    TARGETS,
    list_stored_fields,
    make_new_rows,
    make_table,
    read_members,
    replace_member,
)

TABLE = make_table(40)
NEW = make_new_rows()
USER_MODULE = """
from pathlib import Path
from sklearn.linear_model import Ridge

Path("imported").touch()

class Shifted(Ridge):
    def predict(self, X):
        return super().predict(X) + SHIFT

SHIFT = 1
"""


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def model_path():
    save_model(fit_model(TABLE, TARGETS, "least-squares"), "model")
    return Path("model")


def fit_small_model(name):
    params = {"trees": 3} if NAMED_METHODS[name].grows_trees else {}
    params |= {
        "rlc": {"combinations": 3},
        "extra-trees": {"n_estimators": 5},
        "random-forest": {"n_estimators": 5},
        "gradient-boosting": {"max_iter": 5},
    }.get(name, {})
    return fit_model(TABLE, TARGETS, name, params=params, n_jobs=1)


def check_round_trip(model, **options):
    save_model(model, "model")
    loaded = load_model("model", n_jobs=1, **options)
    assert_frame_equal(loaded.predict(NEW, 0.8), model.predict(NEW, 0.8), check_exact=True)
    assert_frame_equal(loaded.scores, model.scores, check_exact=True)
    return loaded


@pytest.mark.parametrize("name", NAMED_METHODS)
def test_load_model_reproduces_named_method(name, caplog):
    loaded = check_round_trip(fit_small_model(name))
    assert "fit_recipe" not in list_stored_fields("model"), caplog.text  # it names the unregistered class
    save_model(loaded, "copy")
    assert list_stored_fields("copy") == list_stored_fields("model")


@pytest.mark.slow
def test_load_model_reproduces_named_methods_in_new_process():
    NEW.to_csv("new.csv", index=False)
    expected = {}
    for name in NAMED_METHODS:
        model = fit_small_model(name)
        save_model(model, f"{name}.lwrdg")
        expected[name] = model.predict("new.csv", 0.8).to_numpy().tolist()
    code = (
        "import json, pathlib, lwrdg_cli\n"
        "models = {path.stem: lwrdg_cli.load_model(path) for path in pathlib.Path().glob('*.lwrdg')}\n"
        "print(json.dumps({key: models[key].predict('new.csv', 0.8).values.tolist() for key in models}))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == expected


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("gradient-boosting", {"loss": "gamma", "max_iter": 30, "min_samples_leaf": 2}),
        ("gradient-boosting", {"loss": "absolute_error", "max_iter": 5, "min_samples_leaf": 2}),
        ("sklearn.ensemble.RandomForestRegressor", {"n_estimators": 20}),
        ("least-squares", {"degree": 2}),
        ("least-squares", {"degree": [1, 2]}),
        *(("knn", {"metric": metric}) for metric in ("manhattan", "mahalanobis", "pls", "forest")),
        ("knn", {"feature_weights": "learned", "weighting": "gravitation"}),
    ],
)
def test_load_model_reproduces_method_with_params(name, params):
    check_round_trip(fit_model(TABLE, "y2", name, ignore="y1", params=params, n_jobs=1))
    assert "fit_recipe" not in list_stored_fields("model")


def test_save_model_is_deterministic(model_path):
    save_model(fit_model(TABLE, TARGETS, "least-squares"), "second")
    assert Path("second").read_bytes() == model_path.read_bytes()


def test_load_model_uses_thread_count_of_caller():
    save_model(fit_small_model("knn"), "model")
    assert load_model("model", n_jobs=7).predictor.estimator.n_jobs == 7


def test_load_model_takes_negative_thread_count():
    model = fit_small_model("rlc")
    save_model(model, "model")
    assert_frame_equal(load_model("model", n_jobs=-1).predict(NEW), model.predict(NEW), check_exact=True)


def test_load_model_imports_user_class_only_if_allowed(caplog):
    Path("shifted_model.py").write_text(USER_MODULE)
    model = fit_model(TABLE, TARGETS, "shifted_model.Shifted", params={"alpha": 3}, split="forward")
    save_model(model, "model")
    assert "--allow-import shifted_model.Shifted" in caplog.text
    Path("imported").unlink()
    del sys.modules["shifted_model"]
    for allowed_paths in ([], ["shifted_model.Other"]):
        with pytest.raises(UserError, match=r"--allow-import shifted_model\.Shifted"):
            load_model("model", allow_imports=allowed_paths)
    assert not Path("imported").exists()
    caplog.clear()
    loaded = check_round_trip(model, allow_imports=["shifted_model.Shifted"])
    check_round_trip(loaded, allow_imports="shifted_model.Shifted")
    assert "differs" not in caplog.text

    Path("shifted_model.py").write_text(USER_MODULE.replace("SHIFT = 1", "SHIFT = 3"))
    with caplog.at_level(logging.WARNING):
        load_model("model", allow_imports=["shifted_model.Shifted"])
    assert "differs from the saved one by up to 2 " in caplog.text


def test_load_model_requires_permission_for_import_path_in_params():
    save_model(fit_model(TABLE, TARGETS, "sklearn.linear_model.Ridge"), "model")
    text = read_members("model")["model.json"].decode()
    edited = text.replace('["params", {"$dict": []}]', '["params", {"$dict": [["a", ["other.function"]]]}]')
    replace_member("model", "model.json", edited)
    with pytest.raises(UserError, match=r"--allow-import other\.function "):
        load_model("model", allow_imports=["sklearn.linear_model.Ridge"])


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.99])
def test_load_model_rejects_truncated_file(model_path, fraction):
    content = model_path.read_bytes()
    model_path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(UserError, match="model: the model file is truncated or corrupt"):
        load_model(model_path)


def test_load_model_detects_each_changed_byte(model_path):
    """A byte that no reader uses, such as a timestamp, may change, but then the predictions do not."""
    expected = load_model(model_path).predict(NEW)
    content = model_path.read_bytes()
    error_count = 0
    for index in range(0, len(content), 23):
        model_path.write_bytes(content[:index] + bytes([content[index] ^ 0xFF]) + content[index + 1 :])
        try:
            assert_frame_equal(load_model(model_path).predict(NEW), expected, check_exact=True)
        except UserError:
            error_count += 1
    assert error_count > 0.8 * len(content) / 23


@pytest.mark.parametrize("kind", ["empty", "table", "pickle", "npz", "other format"])
def test_foreign_file_is_neither_loaded_nor_overwritten(model_path, kind):
    model = load_model(model_path)
    match kind:
        case "empty":
            model_path.write_bytes(b"")
        case "table":
            TABLE.to_csv(model_path)
        case "pickle":
            TABLE.to_pickle(model_path)
        case "npz":
            with model_path.open("wb") as file:
                np.savez(file, np.zeros(3))
        case "other format":
            replace_member(model_path, "format.json", '{"format": "other"}')
    content = model_path.read_bytes()
    with pytest.raises(UserError, match="model is not a model file"):
        load_model(model_path)
    with pytest.raises(UserError, match="model exists and is not a model file"):
        save_model(model, model_path)
    assert model_path.read_bytes() == content


def test_load_model_rejects_newer_format(model_path):
    replace_member(model_path, "format.json", '{"format": "lwrdg-model", "version": 2}')
    with pytest.raises(UserError, match="format version 2, and this release reads up to 1; upgrade"):
        load_model(model_path)


def test_load_model_rejects_unknown_type(model_path):
    replace_member(model_path, "model.json", '{"$type": "pathlib.Path"}')
    with pytest.raises(UserError, match=r"no stored type 'pathlib\.Path'; upgrade"):
        load_model(model_path)


def test_load_model_rejects_pickled_array(model_path):
    buffer = io.BytesIO()
    np.save(buffer, np.array([{}]), allow_pickle=True)
    replace_member(model_path, "float64.npy", buffer.getvalue())
    with pytest.raises(UserError, match="allow_pickle=False"):
        load_model(model_path)


@pytest.mark.parametrize("limit", ["MAX_UNPACKED_BYTES", "MAX_JSON_BYTES"])
def test_size_limit_applies_to_loading_and_saving(model_path, monkeypatch, limit):
    model = load_model(model_path)
    content = model_path.read_bytes()
    monkeypatch.setattr(persistence, limit, 1000)
    with pytest.raises(UserError, match=r"unpacks to [\d,]+ bytes.*the limit is 1,000"):
        load_model(model_path)
    with pytest.raises(UserError, match="the limit is 1,000"):
        save_model(model, model_path)
    assert model_path.read_bytes() == content


def test_save_model_rejects_other_object():
    with pytest.raises(UserError, match="model has type DataFrame; give the result of fit_model"):
        save_model(pd.DataFrame(), "model")

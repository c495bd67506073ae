"""`fit`, `predict --model`, and the options that they share with `predict TRAIN NEW`."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from lwrdg_cli import LWRDGRegressor, fit_model, load_model
from lwrdg_cli.experiment import predict
from tests.commands import invoke_cli
from tests.persistence.support import TARGETS, make_new_rows, make_table

TABLE = make_table(40)
NEW = make_new_rows()
FIT = ["fit", "train.csv", "--targets", "y1,y2", "--jobs", 1]
PREDICT = ["predict", "train.csv", "new.csv", "--targets", "y1,y2", "--jobs", 1]
PREDICT_SAVED = ["predict", "--model", "model", "new.csv", "--jobs", 1]
GROUPED_PATH = Path(__file__).parents[1] / "user_tables/inputs/group_mouse.csv"


@pytest.fixture(autouse=True)
def write_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("train.csv", index=False)
    NEW.to_csv("new.csv", index=False)


def run_command(*arguments):
    result = invoke_cli(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def read_output(*arguments):
    return pd.read_csv(io.StringIO(run_command(*arguments)))


def get_error(*arguments):
    result = invoke_cli(*arguments)
    assert result.exit_code != 0
    assert not result.stdout
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("options", [["--method", "knn"], ["--method", "knn", "--split", "forward"]])
def test_predict_from_model_equals_predict_from_table(options):
    expected = run_command(*PREDICT, *options, "--interval", 0.8, "--copy", "soil")
    run_command(*FIT, *options, "--out", "model")
    Path("train.csv").unlink()
    assert run_command(*PREDICT_SAVED, "--interval", 0.8, "--copy", "soil") == expected


def test_fit_model_equals_command():
    run_command(*FIT, "--method", "knn", "--ignore", "b", "--out", "model")
    expected = read_output(*PREDICT_SAVED, "--interval", 0.8)
    for table, new in (("train.csv", "new.csv"), (TABLE, NEW)):
        model = fit_model(table, TARGETS, "knn", ignore="b")
        assert_frame_equal(model.predict(new, interval=0.8), expected, check_exact=True)
    assert list(model.predict(NEW[5:7]).index) == [5, 6]


def test_fit_prints_out_of_fold_errors():
    stdout = run_command(*FIT, "--method", "mean", "--split", "contiguous", "--out", "model")
    folds = TABLE.y1.to_numpy().reshape(5, -1)
    errors = folds - (folds.sum() - folds.sum(axis=1, keepdims=True)) / 32
    assert "by 5 folds in the file's order: aRRMSE 1.000" in stdout
    assert stdout.splitlines()[2].split() == ["y1", "40", f"{np.sqrt(np.mean(errors**2)):.4g}", "1.000"]


def test_fit_learns_from_rows_with_missing_targets():
    TABLE.assign(y1=TABLE.y1[:25], y2=TABLE.y2[20:]).to_csv("train.csv", index=False)
    stdout = run_command(*FIT, "--method", "least-squares", "--out", "model")
    assert [line.split()[:2] for line in stdout.splitlines()[2:]] == [["y1", "25"], ["y2", "20"]]
    expected = fit_model(TABLE[:25], "y1", "least-squares", ignore="y2").predict(NEW).y1
    predictions = read_output(*PREDICT_SAVED, "--interval", 0.8)
    np.testing.assert_allclose(predictions.y1, expected)
    assert (predictions.y2_low < predictions.y2_high).all()


def test_interval_error_names_target_without_residuals():
    TABLE.assign(y2=TABLE.y2[-3:]).to_csv("train.csv", index=False)
    options = ["--method", "knn", "--split", "forward"]
    run_command(*FIT, *options, "--out", "model")
    assert read_output(*PREDICT_SAVED).notna().all(axis=None)
    for arguments in (PREDICT_SAVED, [*PREDICT, *options]):
        assert "no fold both trains and tests on y2;" in get_error(*arguments, "--interval", 0.7)


def test_saved_model_warns_about_empty_input(caplog):
    model = fit_model(TABLE, TARGETS, "least-squares")
    model.predict(NEW)
    assert "no new row has" not in caplog.text
    assert model.predict(NEW.assign(b=np.nan)).notna().all(axis=None)
    assert "no new row has a value of b," in caplog.text


def test_saved_model_treats_rows_without_group_as_unseen_groups():
    table = pd.read_csv(GROUPED_PATH)
    target = table.columns[-1]
    stdout = run_command("fit", GROUPED_PATH, "--targets", target, "--method", "knn", "--out", "model")
    assert "for new rows like these" in stdout
    assert "for rows of a new mouse" in stdout
    model = load_model("model")
    seen, unseen = (model.predict(new, 0.9).iloc[:, 1:] for new in (table, table.drop(columns="mouse")))
    assert np.ptp(unseen, axis=1).mean() > 2 * np.ptp(seen, axis=1).mean()


def test_predict_rows_does_not_depend_on_block_size(monkeypatch):
    model = fit_model(TABLE, TARGETS, "knn")
    predictions = model.predict(NEW, 0.8)
    neighbours = model.get_neighbours(NEW)
    monkeypatch.setattr(predict, "_MAX_BLOCK_ROWS", 5)
    assert_frame_equal(model.predict(NEW, 0.8), predictions, check_exact=True)
    assert_frame_equal(model.get_neighbours(NEW), neighbours, check_exact=True)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("train.csv", "--out train.csv would overwrite train.csv, which this command reads"),
        ("new.csv", "new.csv exists and is not a model file"),
        ("new.csv/model", "cannot write to directory new.csv"),
    ],
)
def test_fit_keeps_existing_file(out, message):
    contents = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in get_error(*FIT, "--out", out)
    assert {path: path.read_bytes() for path in Path().iterdir()} == contents


def test_fit_replaces_model():
    for method in ("least-squares", "mean"):
        run_command(*FIT, "--method", method, "--out", "model")
    np.testing.assert_allclose(read_output(*PREDICT_SAVED).y1, TABLE.y1.mean())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "model", "short.csv"], "short.csv, line 1: there is no column 'b'"),
        (["--model", "train.csv", "new.csv"], "train.csv is not a model file"),
        (["--model", "absent", "new.csv"], "absent: No such file"),
        (["--model", "model", "train.csv", "new.csv"], "or --model MODEL and the one file NEW"),
        (["new.csv"], "give the two files TRAIN and NEW"),
        (["--model", "model", "new.csv", "--method", "auto"], "--method cannot change a saved model"),
        (["--model", "model", "new.csv", "--targets", "y1"], "--targets cannot change a saved model"),
        (["--model", "model", "new.csv", "--interval", 0.99], "40 held-out rows can support is 0.97"),
        (["--model", "model", "new.csv", "--neighbours", "n.csv"], "--neighbours needs a local method"),
        (["--model", "model", "new.csv", "--neighbours", "model"], "which this command reads"),
        (["--model", "model", "new.csv", "--neighbours", "train.csv"], "is no list of neighbours"),
    ],
)
def test_predict_rejects_invalid_arguments(arguments, message):
    run_command(*FIT, "--method", "mean", "--out", "model")
    NEW.drop(columns="b").to_csv("short.csv", index=False)
    assert message in get_error("predict", *arguments)


def test_predict_imports_only_allowed_class():
    options = ["--method", "sklearn.linear_model.Ridge", "--param", "alpha=1e2"]
    run_command(*FIT, *options, "--out", "model")
    assert "--allow-import sklearn.linear_model.Ridge" in get_error(*PREDICT_SAVED)
    saved = run_command(*PREDICT_SAVED, "--allow-import", "sklearn.linear_model.Ridge")
    assert saved == run_command(*PREDICT, *options) != run_command(*PREDICT, *options[:2])


def test_neighbours_give_lines_behind_predictions():
    lines = Path("train.csv").read_text().splitlines()
    Path("train.csv").write_text("\n".join([lines[0], "0,0,0,clay,,", *lines[1:]]))  # a row without targets
    options = ["--method", "knn", "--param", "k=3"]
    predictions = read_output(*PREDICT, *options, "--neighbours", "neighbours.csv")
    neighbours = pd.read_csv("neighbours.csv")
    assert list(neighbours) == ["query", "line", "distance", "weight"]
    assert neighbours.groupby("query").distance.is_monotonic_increasing.all()
    means = TABLE.y1[neighbours.line - 3].groupby(neighbours["query"].to_numpy()).mean()
    np.testing.assert_allclose(means, predictions.y1)
    run_command(*FIT, *options, "--out", "model")
    run_command(*PREDICT_SAVED, "--neighbours", "neighbours.csv")
    assert_frame_equal(pd.read_csv("neighbours.csv"), neighbours)


def test_param_sets_keys_of_method():
    options = ["--method", "knn", "--param", "k=[4, 6]", "--param", "weighting=distance"]
    model = LWRDGRegressor("mean", k=[4, 6], weighting="distance").fit(TABLE[list(NEW)], TABLE[TARGETS])
    np.testing.assert_allclose(read_output(*PREDICT, *options), model.predict(NEW))


def test_param_weighting_makes_global_method_local():
    options = ["--method", "least-squares", "--param", "k=20", "--param", "weighting=distance"]
    model = LWRDGRegressor("least-squares", k=20, weighting="distance").fit(TABLE[list(NEW)], TABLE[TARGETS])
    np.testing.assert_allclose(read_output(*PREDICT, *options), model.predict(NEW))


@pytest.mark.parametrize(
    ("method", "param", "message"),
    [
        ("knn", "k", "write NAME=VALUE"),
        ("knn", "k=[1", "has an invalid value"),
        ("knn", "k=0", "knn: k must be at least 1, not 0"),
        ("knn", "kernel=gaus", "did you mean 'gauss'"),
        ("mean", "k=3", "takes no params here; remove k"),
        ("random-forest", "max_dept=3", "did you mean 'max_depth'"),
    ],
)
def test_param_rejects_invalid_value(method, param, message):
    assert message in get_error(*FIT, "--method", method, "--param", param, "--out", "model")


def test_copy_keeps_signed_numbers_and_escapes_formulas():
    numbers = ["-007", "-1e3", "-1.50", "+49", "-.5", "-5%"]
    formulas = ["-1+1", "=A1", "-A1", "+1e3*2", "@x", "-1e3-1"]
    NEW.assign(code=numbers + formulas).to_csv("new.csv", index=False)
    lines = run_command(*PREDICT, "--method", "mean", "--copy", "code").splitlines()
    assert [line.split(",")[0] for line in lines[1:]] == numbers + [f"'{formula}" for formula in formulas]

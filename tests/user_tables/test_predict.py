import io
import re

import numpy as np
import pandas as pd
import pytest

from tests.commands import invoke_cli
from tests.datasets.support import CLEAN_CSV, INPUTS, get_read_error, save_file
from tests.user_tables.test_guide import run_guide

TRAIN = INPUTS / "clean.csv"
TABLE = pd.read_csv(TRAIN, keep_default_na=False, dtype=str)
METHODS = ["auto", "knn", "least-squares", "extra-trees", "lwrdg-erc-linear", "global-sst"]


def run_predict(train, new, *options, targets="y1,y2"):
    result = invoke_cli("predict", train, new, "--targets", targets, "--jobs", 1, *options)
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout)), result.stderr


def test_predict_recovers_plane_with_targets_in_any_position(tmp_path):
    train = save_file(tmp_path, "sum,a,gap,b\n3,1,-1,2\n9,7,5,2\n8,3,-2,5\n4,4,4,0\n")
    new = save_file(tmp_path, "b;note;A\n1,5;first;10\n0;second;0\n", "new.csv")
    table, _ = run_predict(train, new, "--method", "least-squares", targets="gap,SUM")
    assert list(table) == ["gap", "sum"]
    np.testing.assert_allclose(table, [[8.5, 11.5], [0, 0]], atol=1e-9)


def test_predict_defaults_to_auto():
    assert run_predict(TRAIN, TRAIN)[0].equals(run_predict(TRAIN, TRAIN, "--method", "auto")[0])


def test_predict_keeps_row_order_for_any_column_order(tmp_path):
    new = save_file(tmp_path, TABLE.iloc[::-1, 3::-1].to_csv(index=False))
    forwards, _ = run_predict(INPUTS / "sparse.arff", TRAIN, "--method", "knn")
    np.testing.assert_array_equal(run_predict(TRAIN, new, "--method", "knn")[0], forwards[::-1])


@pytest.mark.parametrize("method", METHODS)
def test_predict_handles_new_categories_and_missing_values(tmp_path, method):
    new = save_file(tmp_path, "x1,x2,x3,grade,y1\n1,2,3,superb,\n,,,,\n?,2,3,low,unknown\n")
    table, stderr = run_predict(TRAIN, new, "--method", method)
    assert table.shape == (3, 2)
    assert np.isfinite(table.to_numpy()).all()
    assert "grade has categories not seen in training ('superb')" in stderr


@pytest.mark.parametrize("method", METHODS)
def test_predict_fits_three_rows_and_constant_target(tmp_path, method):
    train = save_file(tmp_path, TABLE.head(3).assign(y2=0.1).to_csv(index=False))
    table, _ = run_predict(train, TRAIN, "--method", method)
    assert table["y1"].notna().sum() == len(TABLE)
    np.testing.assert_allclose(table["y2"], 0.1)


def test_predict_ignores_identifier_column(tmp_path):
    leaking = TABLE.assign(id=TABLE["y1"].astype(float).rank(method="first").map("sample {:.0f}".format))
    with_id, _ = run_predict(save_file(tmp_path, leaking.to_csv(index=False)), TRAIN, "--method", "knn")
    assert with_id.equals(run_predict(TRAIN, TRAIN, "--method", "knn")[0])


def test_predict_handles_single_input_and_target(tmp_path):
    train = save_file(tmp_path, "x,y\n" + "".join(f"{x},{2 * x}\n" for x in range(10)))
    table, _ = run_predict(
        train, save_file(tmp_path, "x\n0.5\n20\n", "new.csv"), "--method", "least-squares", targets="y"
    )
    np.testing.assert_allclose(table["y"], [1, 40])


def test_predict_escapes_formula_in_target_name(tmp_path):
    train = save_file(tmp_path, CLEAN_CSV.replace("y1", '"=SUM(A1,A2)"'))
    table, _ = run_predict(train, TRAIN, "--method", "mean", targets='"=SUM(A1,A2)",y2')
    assert list(table) == ["'=SUM(A1,A2)", "y2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x1,x2,grade\n1,2,low\n", "line 1: there is no column 'x3'"),
        ("x1,x2,x3,grade\n1,2,3,low\n1,many,3,low\n", "line 3: column 'x2' holds 'many'"),
    ],
)
def test_predict_rejects_incompatible_new_file(tmp_path, text, message):
    assert message in get_read_error("predict", TRAIN, save_file(tmp_path, text), "--targets", "y1,y2")


def test_predict_reports_model_exception_in_one_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "from sklearn.svm import SVR\nclass Broken(SVR):\n    def fit(self, X, y): raise KeyError\n"
    save_file(tmp_path, source, "broken_model.py")
    assert "KeyError" in get_read_error(
        "predict", TRAIN, TRAIN, "--targets", "y1,y2", "--method", "broken_model.Broken"
    )


def make_visits(row_count=240):
    """Twelve patients, seen in turn, one a day."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"date": pd.date_range("2024-01-01", periods=row_count), "patient": np.arange(row_count) % 12}
    )
    table["dose"], table["age"] = random.normal(size=(2, row_count))
    return table.assign(y=table.dose + random.normal(scale=0.3, size=row_count))


def predict_from_tables(tmp_path, train, new, *options, targets="y"):
    files = (
        save_file(tmp_path, train.to_csv(index=False)),
        save_file(tmp_path, new.to_csv(index=False), "new.csv"),
    )
    return run_predict(*files, *options, targets=targets)


VISITS = make_visits()
IS_LATE = VISITS.index >= 200
IS_UNSEEN_PATIENT = VISITS.patient >= 10


@pytest.mark.parametrize(
    ("train", "new", "options", "notice"),
    [
        (
            VISITS[~IS_LATE],
            VISITS[IS_LATE],
            [],
            "by date, the new rows come later: tuning and intervals use folds forward",
        ),
        (VISITS[40:], VISITS[:40], [], "the new rows come earlier"),
        (
            VISITS[~IS_UNSEEN_PATIENT],
            VISITS[IS_UNSEEN_PATIENT],
            [],
            "by patient, the new rows are of unseen groups",
        ),
        (VISITS[~IS_UNSEEN_PATIENT & ~IS_LATE], VISITS[IS_UNSEEN_PATIENT & IS_LATE], [], "come later"),
        (
            VISITS[~IS_UNSEEN_PATIENT & ~IS_LATE],
            VISITS[IS_UNSEEN_PATIENT & IS_LATE],
            ["--group", "patient"],
            "unseen groups",
        ),
        (
            VISITS,
            VISITS[::7],
            ["--group", "patient"],
            "by patient and date, the new rows lie among the training rows",
        ),
        (VISITS, VISITS.drop(columns="date"), [], "without date, the new rows count as later"),
        (
            VISITS,
            VISITS.drop(columns="patient"),
            ["--group", "patient"],
            "without patient, the new rows count as unseen groups",
        ),
    ],
)
def test_predict_matches_split_to_new_rows(tmp_path, train, new, options, notice):
    table, stderr = predict_from_tables(tmp_path, train, new, "--method", "least-squares", *options)
    assert notice in stderr
    assert np.std(table.y - new.y.to_numpy()) < 0.4


def test_predict_drops_input_missing_in_all_new_rows(tmp_path):
    train = VISITS[["dose", "y"]].assign(assay=VISITS.y + 0.01 * VISITS.age)
    table, stderr = predict_from_tables(
        tmp_path, train, train.assign(assay=np.nan), "--method", "least-squares"
    )
    assert "training without assay" in stderr
    assert np.std(table.y - train.y) < 0.35


def test_predict_falls_back_to_mean_without_inputs(tmp_path):
    table, stderr = predict_from_tables(
        tmp_path, VISITS[["dose", "y"]], pd.DataFrame({"dose": ["?"], "n": [1]})
    )
    assert table.y.tolist() == pytest.approx([VISITS.y.mean()]) and "no input is left" in stderr


def test_predict_counts_rows_outside_training_range(tmp_path):
    new = VISITS[:5].assign(dose=[0, 90, 0, -90, 3], age=[0, 50, 0, 0, 0])
    _, stderr = predict_from_tables(tmp_path, VISITS, new, "--method", "mean")
    assert re.search(r"2 new rows, the first on line 3; dose in 2 \(.*\), age in 1", stderr)


def test_predict_reports_and_excludes_target_outlier(tmp_path):
    train = make_visits(300)[["dose", "y"]].assign(y=lambda table: 1.5 + table.y / 10)
    train.loc[3, "y"], train.loc[100, "y"] = np.nan, 1537  # the reader would take 9999 for missing
    table, stderr = predict_from_tables(tmp_path, train, train)
    assert "line 102 (y is 1537)" in stderr
    assert table.y.between(1, 2).all()


def test_predict_learns_hourly_counts_and_stays_non_negative(tmp_path):
    when = pd.date_range("2024-01-01", periods=24 * 35, freq="h")
    rate = 40 * np.exp(-((when.hour - np.where(when.day_of_week < 5, 8, 14)) ** 2) / 8)
    rentals = pd.DataFrame({"when": when, "y": np.random.default_rng(0).poisson(rate)})
    table, _ = predict_from_tables(tmp_path, rentals[:-168], rentals[-168:])
    assert np.var(table.y - rentals.y[-168:].to_numpy()) < 0.1 * rentals.y.var()
    assert table.y.min() >= 0


def test_predict_copies_columns_verbatim(tmp_path):
    new = pd.DataFrame({"code": ["007", "=1+1"], "east": ["-0.50", ""], "dose": 0, "y": ["1", "2"]})
    files = (
        save_file(tmp_path, VISITS[["dose", "y"]].to_csv(index=False)),
        save_file(tmp_path, new.to_csv(), "new.csv"),
    )
    result = invoke_cli("predict", *files, "--targets", "y", "--method", "mean", "--copy", "east,CODE,y")
    lines = [line.rsplit(",", 1)[0] for line in result.stdout.splitlines()]
    assert lines == ["east,code,y_given", "-0.50,007,1", ",'=1+1,2"]


def test_predict_keeps_input_named_none_with_duplicate_rows(tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["None", "x"])
    rows["y"] = rows["None"] + rows["x"]
    table, _ = predict_from_tables(tmp_path, pd.concat([rows, rows]), rows, "--method", "least-squares")
    np.testing.assert_allclose(table.y, rows.y, atol=1e-6)


def test_interval_covers_level_under_heteroscedasticity(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.uniform(0, 10, 3000)})
    rows["y"] = np.round(rows.x * (20 + 5 * random.normal(size=3000))).clip(0)
    table, _ = predict_from_tables(
        tmp_path, rows[:1000], rows[1000:], "--method", "least-squares", "--interval", 0.9
    )
    assert list(table) == ["y", "y_low", "y_high"]
    is_covered = rows.y[1000:].reset_index(drop=True).between(table.y_low, table.y_high)
    assert 0.87 < is_covered.mean() < 0.93 and 0.84 < is_covered[table.y > 150].mean() < 0.95
    assert (table.y_low[table.y >= 0] >= 0).all()


def test_interval_is_wider_for_unseen_groups(tmp_path):
    rows = VISITS.drop(columns="date").assign(
        y=VISITS.y + 3 * np.sin(VISITS.patient), patient=VISITS.patient.map("P{}".format)
    )
    options = "--method", "least-squares", "--interval", 0.8
    seen, unseen = (
        predict_from_tables(tmp_path, rows[~IS_UNSEEN_PATIENT], new_rows, *options)[0]
        for new_rows in (rows[:9], rows[IS_UNSEEN_PATIENT])
    )
    assert (unseen.y_high - unseen.y_low).mean() > 3 * (seen.y_high - seen.y_low).mean()


@pytest.mark.parametrize("level", ["90", "1", "0", "nan"])
def test_interval_rejects_level_outside_unit_interval(level):
    result = invoke_cli("predict", TRAIN, TRAIN, "--targets", "y1,y2", "--interval", level)
    assert result.exit_code and "between 0 and 1" in result.stderr


def test_predict_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_guide("predict.md")
    table = pd.read_csv("predictions.csv", index_col="bed")
    assert table.shape == (2, 9) and table.sugar.between(table.sugar_low, table.sugar_high).all()

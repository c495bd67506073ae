import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_absolute_error, mean_squared_error
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from lwrdg_cli.cli import evaluate as cli_evaluate
from lwrdg_cli.cli.evaluate import DEFAULT_METHODS
from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.experiment.cross_validation import Evaluation
from lwrdg_cli.experiment.evaluate import compute_input_importance
from lwrdg_cli.experiment.loading import split_user_dataset
from tests.commands import invoke_cli
from tests.datasets.support import CLEAN_CSV, INPUTS, VALID_INPUTS, get_read_error, save_file
from tests.report.support import get_words_after

SAMPLES = Path(__file__).with_name("inputs")
DEPENDENCE_CASES = pd.read_csv(SAMPLES / "MANIFEST.csv").to_dict("records")
TABLE = pd.read_csv(INPUTS / "clean.csv", keep_default_na=False, dtype=str)


def run_evaluate(path, *options, targets="y1,y2"):
    result = invoke_cli("evaluate", path, "--targets", targets, "--jobs", 1, *options)
    assert result.exit_code == 0, result.stderr
    return result


def get_score(method, output):
    return float(get_words_after(method, output)[0][0].removesuffix("*"))


def read_scores(output_directory):
    return pd.read_csv(output_directory / "scores.csv", index_col="method")


def test_evaluate_gives_same_scores_for_all_file_formats():
    outputs = {
        run_evaluate(INPUTS / name, "--method", "knn")
        .stdout.replace(name.partition(".")[0], "")
        .replace(" ", "")
        for name in VALID_INPUTS
    }
    assert len(outputs) == 1


def test_evaluate_matches_sklearn_leave_one_out_on_few_rows(tmp_path):
    table = TABLE[["x1", "x2", "y1"]].head(8).astype(float)
    result = run_evaluate(
        save_file(tmp_path, table.to_csv(index=False)), "--method", "least-squares", targets="y1"
    )
    predictions = cross_val_predict(LinearRegression(), table[["x1", "x2"]], table["y1"], cv=LeaveOneOut())
    for metric in (mean_squared_error, mean_absolute_error):
        assert f"{metric(table['y1'], predictions):.3f}" in result.stdout
    assert all(word in result.stdout for word in ("aRRMSE", "MSE", "MAE", "R²"))
    assert "leaving one out" in result.stderr


def test_evaluate_always_includes_mean(tmp_path):
    run_evaluate(INPUTS / "clean.csv", "--method", "knn", "--method", "sklearn.svm.SVR", "--out", tmp_path)
    scores = read_scores(tmp_path)["arrmse"]
    assert list(scores.index) == ["mean", "knn", "sklearn.svm.SVR"]
    assert scores["mean"] == pytest.approx(1)


def test_evaluate_excludes_constant_target_from_average(tmp_path):
    path = save_file(tmp_path, TABLE.assign(y2=0.1).to_csv(index=False))
    run_evaluate(path, "--method", "least-squares", "--out", tmp_path / "both")
    run_evaluate(path, "--method", "least-squares", "--out", tmp_path / "one", "--ignore", "y2", targets="y1")
    both_scores, single_scores = (read_scores(tmp_path / name)["pooled_arrmse"] for name in ("both", "one"))
    np.testing.assert_allclose(both_scores, single_scores)
    assert "every target is constant" in get_read_error("evaluate", path, "--targets", "y2")


def test_evaluate_runs_default_methods_on_three_rows(tmp_path):
    run_evaluate(save_file(tmp_path, TABLE.head(3).to_csv(index=False)), "--out", tmp_path / "out")
    assert read_scores(tmp_path / "out")["arrmse"].notna().sum() == len(DEFAULT_METHODS)


def test_evaluate_scores_all_methods_on_all_folds_for_any_job_count(tmp_path, monkeypatch):
    monkeypatch.setattr(cli_evaluate, "DEFAULT_METHODS", ("mean", "least-squares"))
    outputs = [
        run_evaluate(SAMPLES / "skipped_fold.csv", "--jobs", jobs, targets="yield,tensile").stdout
        for jobs in (1, 2)
    ]
    assert outputs[0] == outputs[1]
    monkeypatch.setattr(cli_evaluate, "DEFAULT_METHODS", ("mean", "knn", "auto"))
    run_evaluate(save_file(tmp_path, TABLE.head(12).to_csv(index=False)), "--out", tmp_path / "out")
    folds = pd.read_csv(tmp_path / "out/folds.csv").groupby("method")["fold"].agg(list)
    assert folds["auto"] == folds["knn"] == list(range(10))


@pytest.mark.parametrize("name", ["leak_rounded.csv", "leak_one_missing.csv"])
def test_evaluate_names_rounded_or_incomplete_leaking_input(name):
    output = run_evaluate(SAMPLES / name, "--method", "mean", targets="z,y").stdout
    assert re.findall(r"--ignore\s+(\w+)", output) == ["total"]


@pytest.mark.parametrize("case", DEPENDENCE_CASES, ids=lambda case: case["arguments"].split()[1])
def test_evaluate_selects_split_close_to_stated_one(case):
    scores = []
    for command in (case["arguments"], case["reference"]):
        arguments = command.split()
        result = invoke_cli(*arguments, "--jobs", 1, working_directory=SAMPLES)
        assert result.exit_code == 0, result.stderr
        scores.append(get_score(arguments[arguments.index("--method") + 1], result.stdout))
    assert scores[0] == pytest.approx(scores[1], rel=0.25)


def test_evaluate_labels_both_estimates_for_detected_groups(tmp_path):
    arguments = SAMPLES / "group_student.csv", "--method", "least-squares"
    output = run_evaluate(*arguments, "--out", tmp_path, targets="y").stdout
    assert "rows of a new student" in output and "Random folds is for new rows like these" in output
    on_random_folds = get_words_after("least-squares", output)[0][2]
    stated_output = run_evaluate(*arguments, "--split", "random", targets="y").stdout
    assert float(on_random_folds) == get_score("least-squares", stated_output)
    assert "Random folds" not in stated_output
    assert read_scores(tmp_path).arrmse["least-squares"].round(3) == get_score("least-squares", output)
    assert f"least-squares {on_random_folds}" in (tmp_path / "table.md").read_text("utf-8")


def test_evaluate_applies_param_to_named_method():
    arguments = INPUTS / "clean.csv", "--method", "knn", "--param"
    assert len({get_score("knn", run_evaluate(*arguments, f"k={k}").stdout) for k in (1, 20)}) == 2
    assert "name the method" in get_read_error("evaluate", INPUTS / "clean.csv", "--param", "k=1")


def test_evaluate_never_overwrites_input(tmp_path):
    path = save_file(tmp_path, CLEAN_CSV, "scores.csv")
    assert "would overwrite" in get_read_error("evaluate", path, "--targets", "y1", "--out", tmp_path)
    assert path.read_text(encoding="utf-8") == CLEAN_CSV


def test_evaluate_suggests_closest_method_name():
    assert "did you mean 'extra-trees'" in get_read_error(
        "evaluate", INPUTS / "clean.csv", "--method", "extratrees"
    )


@pytest.mark.parametrize("factor", [1e160, 1e-200])
def test_evaluate_rejects_target_with_extreme_scale(tmp_path, factor):
    path = save_file(tmp_path, TABLE.assign(y1=TABLE["y1"].astype(float) * factor).to_csv(index=False))
    assert "give it in another unit" in get_read_error("evaluate", path, "--targets", "y1")


@pytest.mark.parametrize("kind", ["complete", "missing targets", "constant target", "constant inputs"])
def test_compute_input_importance_finds_relevant_input(kind):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 4)), columns=["x1", "x2", "y1", "y2"])
    table["y1"] += 3 * table["x1"]
    if kind == "missing targets":
        table.iloc[:150, 3] = np.nan
    elif kind == "constant target":
        table["y2"] = 1.0
    dataset = read_dataset(table, ColumnOptions(["y1", "y2"]))
    if kind == "constant inputs":
        dataset = replace(dataset, inputs=dataset.inputs * 0)
    importance = compute_input_importance(
        split_user_dataset("table", dataset, Evaluation(split="random"), None)
    )
    if kind == "constant inputs":
        assert not importance.any()
    else:
        assert importance.index[0] == "x1" and importance.iloc[0] > 0.2

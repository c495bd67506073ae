"""What a paper's experimental section needs beside the main table."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, root_mean_squared_error
from sklearn.model_selection import cross_val_predict

from lwrdg_cli import CrossValidation, LWRDGRegressor, compare, load_dataset, run
from lwrdg_cli.experiment.run_directory import read_run
from tests.commands import invoke_cli
from tests.experiment.support import GLOBAL, SOIL, make_soil_table, read_saved_scores, write_config
from tests.report.support import get_words_after, make_synthetic_scores, read_csv_rows

TARGETS = SOIL["targets"]


@pytest.fixture
def command(tmp_path):
    def run_successfully(*arguments):
        result = invoke_cli(*arguments, working_directory=tmp_path)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return run_successfully


def run_config(command, config, *options):
    return command("run", "--config", config, "--jobs", 1, "--out", "out", *options)


def test_report_averages_seeds_as_one_dataset(command, tmp_path):
    text = run_config(
        command, write_config(tmp_path, ["knn", "least-squares"], evaluation={"seed": [*range(1, 9)]})
    )
    scores = read_run(tmp_path / "out").scores.query("method == 'knn'")["arrmse"]
    assert f"{scores.mean():.3f} ± {scores.std():.3f}" in text
    assert "Too few datasets for a test: 1," in text
    assert not list(tmp_path.glob("out/plots/*critical*"))


def test_times_option_measures_methods_alone(command, tmp_path):
    config = write_config(tmp_path, [GLOBAL, GLOBAL | {"name": "erc", "regressor": "erc"}, "least-squares"])
    assert "Run times" in run_config(command, config, "--times")
    saved = read_run(tmp_path / "out")
    assert saved.scores["seconds"].isna().tolist() == [True, True, False]
    assert len(saved.times) == 3 and (saved.times["fit_seconds"] > 0).all()
    table = pd.read_csv(tmp_path / "out/run-times.csv")
    for _, alone in saved.times.iterrows():
        both = table.loc[0, f"Both: {alone['method']}"]
        assert both == pytest.approx(alone["fit_seconds"] + alone["predict_seconds"], abs=0.001)
    assert "Run times" not in run_config(command, config)
    assert not list(tmp_path.glob("out/*times*"))


@pytest.mark.parametrize(
    ("metric", "reference_metric"), [("rmse", root_mean_squared_error), ("mae", mean_absolute_error)]
)
def test_metrics_use_stored_and_reused_folds(command, tmp_path, metric, reference_metric):
    run_config(command, write_config(tmp_path, ["least-squares"]), "--save-predictions")
    predicted = pd.read_csv(tmp_path / "out/predictions/soil.least-squares.csv")[TARGETS]
    expected = reference_metric(make_soil_table()[TARGETS], predicted, multioutput="raw_values")
    again = write_config(tmp_path, ["least-squares"], "again.yaml", reuse="out")
    options = ["--metric", metric, "--per-target"]
    for text in (
        command("report", "out", *options),
        command("run", "--config", again, "--store", "no", *options),
    ):
        assert get_words_after("soil", text) == [[f"{expected.mean():.3f}"]]
        assert get_words_after("soil: clay", text) == [[f"{expected[1]:.3f}"]]


def test_mae_without_absolute_errors_suggests_fresh(command, tmp_path):
    run_config(command, write_config(tmp_path, ["mean", "least-squares"]))
    pd.read_csv(tmp_path / "out/folds.csv").iloc[:, :-2].to_csv(tmp_path / "out/folds.csv", index=False)
    assert "--fresh" in command("report", "out", "--metric", "mae")
    assert get_words_after("soil", command("report", "out", "--metric", "r2"))[0][0] == "0.000"


def test_sweep_gives_method_per_value(tmp_path):
    ridge = {"name": "ridge", "regressor": "sklearn.linear_model.Ridge"}
    methods = [ridge | {"sweep": {"alpha": [1, 99]}}, ridge | {"params": {"alpha": 99}}]
    scores = run(write_config(tmp_path, methods), store=None, jobs=1).set_index("method")["arrmse"]
    assert scores["ridge alpha=1"] < scores["ridge alpha=99"] == scores["ridge"]


@pytest.fixture
def external_predictions(command, tmp_path):
    """Return the training mean, computed as another program would, on the folds that were written for it."""
    config = write_config(tmp_path, ["mean", {"name": "theirs", "predictions": "theirs"}])
    assert command("folds", "--config", config, "--out", "theirs").strip().endswith("soil.folds.csv")
    parts = []
    for _, fold in pd.read_csv(tmp_path / "theirs/soil.folds.csv").groupby("fold"):
        means = make_soil_table().loc[fold.query("set == 'train'")["row"], TARGETS].mean()
        parts.append(fold.query("set == 'test'").assign(**means))
    return pd.concat(parts)


def test_external_predictions_are_scored_as_method(command, tmp_path, external_predictions):
    external_predictions.to_csv(tmp_path / "theirs/soil.csv", sep=";", decimal=",")
    run_config(command, "mine.yaml")
    assert read_saved_scores(tmp_path / "out")["soil", "theirs"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table[1:], "lacks 1 of the test rows"),
        (lambda table: pd.concat([table, table[:1]]), "line 45: this row has a prediction already"),
        (lambda table: table.assign(row=table["row"] + 1), "rows count from 0"),
        (lambda table: table.assign(ph=table["ph"].mask(table["fold"] == 0)), "line 2: a value is missing"),
    ],
)
def test_external_predictions_reject_wrong_rows(tmp_path, external_predictions, corrupt, message):
    corrupt(external_predictions).to_csv(tmp_path / "theirs/soil.csv", index=False)
    result = invoke_cli("run", "--config", "mine.yaml", working_directory=tmp_path)
    assert result.exit_code == 1 and message in result.stderr


def test_api_matches_command_scores(command, tmp_path):
    run_config(command, write_config(tmp_path, ["knn"]), "--save-predictions")
    config = {"datasets": [SOIL | {"path": tmp_path / "soil.csv"}], "evaluation": {"folds": np.int64(3)}}
    assert (
        run(config | {"methods": ("knn",)}, store=None, jobs=1)["arrmse"].item()
        == read_saved_scores(tmp_path / "out")["soil", "knn"]
    )
    table, knn = make_soil_table(), LWRDGRegressor("mean", weighting="uniform", k=(1, 3, 5, 10, 20, 40))
    predicted = cross_val_predict(knn, table.drop(columns=TARGETS), table[TARGETS], cv=CrossValidation(3))
    np.testing.assert_allclose(predicted, pd.read_csv(tmp_path / "out/predictions/soil.knn.csv")[TARGETS])


def test_extended_paper_prints_only_added_method(command, tmp_path, data_dir):
    (tmp_path / "more.yaml").write_text("extends: paper.yaml\nreuse: results/paper\nmethods: [mean]")
    text = run_config(command, "more.yaml", "--datasets", "edm,slump")
    assert text.startswith("mean against the best of 22 other methods") and len(text.splitlines()) < 20
    assert read_csv_rows(tmp_path / "out/table3.csv")[0][-1] == "mean"


def test_compare_matches_command_tests(command, tmp_path):
    scores = make_synthetic_scores(9)
    scores.to_csv(tmp_path / "scores.csv")
    [printed] = get_words_after("a", command("compare", "scores.csv", "--pair", "a,c"))
    long = scores.stack().rename_axis(["dataset", "method"]).reset_index(name="arrmse")
    for compared in (compare(scores), compare(long), compare(str(tmp_path / "scores.csv"))):
        assert compared.scores.to_numpy().tolist() == scores.to_numpy().tolist()
        assert f"{compared.pairs.set_index(['first', 'second']).at[('a', 'c'), 'p']:.3f}" == printed[-2]


def test_path_options_expand_home_directory(command, tmp_path, monkeypatch, data_dir):
    home = tmp_path / "home"
    (home / "data").mkdir(parents=True)
    shutil.copy(data_dir / "slump.arff", home / "data")
    config = write_config(home, ["mean", "least-squares"], datasets=["slump", SOIL | {"path": "~/soil.csv"}])
    for variable, value in {"HOME": home, "USERPROFILE": home, "LWRDG_DATA_DIR": "~/data"}.items():
        monkeypatch.setenv(variable, str(value))
    monkeypatch.chdir(tmp_path)
    command("run", "--config=~/mine.yaml", "--jobs=1", "--out=~/cli", "--store=~/store")
    command("compare", "~/cli")
    scores = run(config, out="~/api", store="~/store", data_dir="~/data", jobs=1)
    assert len(scores) == 4 and len(compare("~/api").scores) == 2
    assert len(load_dataset("slump")[0]) == 103
    assert list(tmp_path.iterdir()) == [home]


def test_run_passes_infinite_parameter_to_model_and_manifest(tmp_path):
    write_config(tmp_path)
    method = {"name": "a", "regressor": "sklearn.neighbors.KNeighborsRegressor", "params": {"p": np.inf}}
    config = {"datasets": [SOIL | {"path": tmp_path / "soil.csv"}], "evaluation": {"holdout": 0.4}}
    scores = run(config | {"methods": [method]}, out=tmp_path / "out", store=None, jobs=1)
    assert scores["error"].tolist() == [""]
    assert read_run(tmp_path / "out").manifest.methods["a"]["params"] == {"p": np.inf}


def test_folds_command_limits_line_count(tmp_path):
    config = write_config(tmp_path, datasets=["rf1"], evaluation={"folds": "leave-one-out"})
    result = invoke_cli("folds", "--config", config, "--out", tmp_path / "folds")
    assert result.exit_code == 1 and "83,265,625 lines" in result.stderr


def test_compare_adds_bayesian_probabilities():
    scores = pd.DataFrame({"a": [0.2, 0.3, 0.4, 0.5, 0.6, 0.7]}, index=list("uvwxyz"))
    scores["b"] = scores["a"] + 0.1
    assert "p_equivalent" not in compare(scores).pairs
    assert compare(scores, posthoc="bayesian").pairs.at[0, "p_first_better"] > 0.95
    assert compare(scores, posthoc="bayesian", rope=0.2).pairs.at[0, "p_equivalent"] == 1
    with pytest.raises(ValueError, match="rope -1 is not"):
        compare(scores, posthoc="bayesian", rope=-1)


def test_run_rejects_negative_jobs(tmp_path):
    with pytest.raises(ValueError, match="jobs must be at least 1, or None for all cores, not -1"):
        run(write_config(tmp_path), store=None, jobs=-1)

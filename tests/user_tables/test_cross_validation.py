"""Tables with dependent rows get a split with no optimistic bias."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lwrdg_cli import LWRDGRegressor
from lwrdg_cli.datasets import Dataset
from lwrdg_cli.experiment.evaluate import find_leaking_inputs
from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.models.dependence import find_duplicate_rows
from lwrdg_cli.splitters import GroupSplitter, TimeSeriesSplitter
from tests.commands import invoke_cli
from tests.report.support import ParsedHtml, get_words_after


def make_noise(row_count, columns="abc", seed=0):
    return pd.DataFrame(
        np.random.default_rng(seed).normal(size=(row_count, len(columns))), columns=list(columns)
    )


def make_random_walks():
    return make_noise(400, "abcdy").cumsum().assign(date=pd.date_range("2020-01-01", periods=400))


def make_patients():
    """Make patients with a random intercept each, whom the inputs identify."""
    table = make_noise(42, "aby").loc[np.repeat(range(42), 8)]
    return (table + 0.02 * make_noise(len(table), "aby", 1).to_numpy()).assign(
        **{"subject#": [f"P{index}" for index in table.index]}
    )


def evaluate_knn(directory, table, *options):
    """Return the first line of the output, and k-NN's pooled score."""
    table.to_csv(directory / "table.csv", index=False)
    result = invoke_cli(
        "evaluate", directory / "table.csv", "--targets", "y", "--method", "knn", "--jobs", 1, *options
    )
    assert result.exit_code == 0, result.stderr
    return result.stdout.splitlines()[0], float(get_words_after("knn", result.stdout)[0][1])


@pytest.mark.parametrize(
    ("table", "expected_split"),
    [
        (make_random_walks(), "rows of a later date: 5 folds forward in time"),
        (make_patients(), "rows of a new subject#: 10 folds of whole groups"),
        (pd.concat([make_noise(100, "aby")] * 3), "keep duplicate rows together"),
    ],
    ids=["unrelated walks", "patients", "tripled noise"],
)
def test_evaluate_has_no_optimistic_bias_on_dependent_rows(tmp_path, table, expected_split):
    first_line, score = evaluate_knn(tmp_path, table)
    assert expected_split in first_line and "--split random" in first_line
    assert score > 1.5 * evaluate_knn(tmp_path, table, "--split", "random")[1]
    assert score > 0.95 or "date" in table  # a walk's last level does tell about its next


def test_evaluate_splits_undated_series_forward(tmp_path):
    first_line, _ = evaluate_knn(tmp_path, make_random_walks(), "--ignore", "date")
    assert "later rows: 5 folds forward in the file's order" in first_line and "Random folds" in first_line
    assert "drawn at random" in evaluate_knn(tmp_path, make_noise(100, "aby"))[0]


@pytest.mark.parametrize(
    ("keys", "evaluation", "protocol"),
    [
        ({}, {}, "5-folds-time"),
        ({}, {"folds": 3}, "3-folds-time"),
        ({"group": "subject#"}, {}, "10-folds-group"),
        ({"ignore": "date"}, {}, "10-folds-group"),
        ({"ignore": ["date", "subject#"]}, {}, "5-folds-forward"),
        ({}, {"holdout": 0.2}, "holdout-0.2-shuffled"),
        ({"time": "date"}, {"holdout": 0.2}, "holdout-0.2-time"),
        ({}, {"shuffle": False}, "10-folds-contiguous"),
        ({}, {"folds": "leave-one-out"}, "336-folds-shuffled"),
        ({"evaluation": {"folds": 2}}, {"holdout": 0.2, "split": "group"}, "2-folds-group"),
    ],
)
def test_make_folds_prefers_stated_split_then_time_then_groups(tmp_path, keys, evaluation, protocol):
    make_patients().assign(date=pd.date_range("2020-01-01", periods=336)).to_csv(
        tmp_path / "table.csv", index=False
    )
    entry = {"path": tmp_path / "table.csv", "targets": ["y"], **keys}
    [dataset] = load_experiment({"datasets": [entry], "evaluation": evaluation, "methods": ["mean"]}).datasets
    assert dataset.folds.protocol.startswith(protocol)
    assert "group" not in protocol or "subject#" not in dataset.source.load_values().inputs


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "ordered or shipped could be the time"), (["--split", "group"], "name it with --group")],
)
def test_evaluate_rejects_undetermined_split(tmp_path, options, message):
    days = pd.date_range("2020-01-01", periods=50)
    make_noise(50, "aby").assign(ordered=days, shipped=days.shift(3)).to_csv(
        tmp_path / "table.csv", index=False
    )
    result = invoke_cli("evaluate", tmp_path / "table.csv", "--targets", "y", *options)
    assert result.exit_code == 1 and message in result.stderr


@given(labels=st.lists(st.integers(0, 12), min_size=2, max_size=40), fold_count=st.integers(2, 9))
def test_splitters_keep_blocks_whole_and_never_train_on_future(labels, fold_count):
    labels = np.array(labels)
    for train, test in GroupSplitter.from_groups(labels, seed=1).split_folds(fold_count):
        assert (
            len(test) and len(train) == len(labels) - len(test) and not set(labels[train]) & set(labels[test])
        )
    for train, test in TimeSeriesSplitter.from_times(labels).split_folds(fold_count):
        assert sorted(train) == np.flatnonzero(labels < labels[test].min()).tolist() != []


def test_fit_tunes_k_on_group_folds():
    table = make_patients().sample(frac=1, random_state=0)
    model = LWRDGRegressor("mean", weighting="uniform", k=[1, 200])
    assert model.fit(table[["a", "b"]], table["y"]).k_ == 1
    assert model.fit(table[["a", "b"]], table["y"], groups=table["subject#"]).k_ == 200


def test_fit_detects_datetime_column():
    table = make_random_walks().sample(frac=1, random_state=0)
    X, model = table.drop(columns="y"), LWRDGRegressor("mean", k=[1, 50])
    inferred, stated, none = (
        model.fit(X, table["y"], time=time).validation_ for time in (None, X["date"], False)
    )
    assert inferred == stated != none
    assert model.fit(X.rename(columns={"date": "birth_date"}), table["y"]).validation_ == stated


def test_find_duplicate_rows_ignores_chance_duplicates():
    levels = (make_noise(600, "abcd") > 0).astype(float)
    assert find_duplicate_rows(levels, levels.to_numpy() @ [[1], [2], [4], [8]]) is None


def test_find_leaking_inputs_names_functions_of_targets():
    inputs, targets = make_noise(60), make_noise(60, "yz", 1)
    inputs = inputs.assign(total=targets["y"] + targets["z"], grown=np.exp(targets["y"]))
    assert find_leaking_inputs(Dataset(inputs, targets, np.arange(60))) == ["total", "grown"]


def test_html_report_states_split_columns_and_leaks(tmp_path):
    table = make_random_walks().assign(
        y=lambda table: table["c"].diff().fillna(0), id=[f"r{n}" for n in range(400)]
    )
    evaluate_knn(tmp_path, table.assign(twice=2 * table["y"]), "--out", tmp_path / "out")
    texts = [text.strip() for text in ParsedHtml((tmp_path / "out/report.html").read_text("utf-8")).texts]
    page = " ".join(filter(None, texts))
    for expected in ("forward in time", "id set aside", "RMSE", "Input Rise twice", "--ignore twice"):
        assert expected in page
    assert "datasets" not in page + (tmp_path / "out/table.md").read_text("utf-8")

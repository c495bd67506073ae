"""The config keys `evaluation.train_fractions` and `skip_methods`."""

from itertools import pairwise

import numpy as np
import pytest

from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.execution import task_runner
from lwrdg_cli.experiment.run_directory import merge_run_directories, read_run
from tests.commands import invoke_cli
from tests.experiment.support import (
    SOIL,
    execute_config,
    get_scores,
    make_soil_table,
    plan_config,
    write_config,
)
from tests.report.support import read_csv_rows

METHODS = ["mean", "least-squares"]
CURVE = {"folds": 3, "train_fractions": [0.5, 0.25, 1]}


def run_config(config, *arguments):
    return invoke_cli(
        "run", "--config", config.name, "--jobs", 1, *arguments, working_directory=config.parent
    )


def test_full_fraction_reuses_stored_folds(tmp_path):
    expected = get_scores(execute_config(write_config(tmp_path, METHODS)))
    config = write_config(tmp_path, METHODS, evaluation=CURVE)
    assert plan_config(config).format_summary() == "Folds: 6 stored, 12 to compute"
    assert get_scores(execute_config(config)) == expected
    assert not plan_config(config).tasks


def test_points_share_test_folds_and_baseline(tmp_path):
    results = execute_config(write_config(tmp_path, ["mean"], evaluation=CURVE))
    [full] = results.items
    assert [point.train_fraction for point in results.learning_items] == [0.25, 0.5]
    for point in results.learning_items:
        assert np.array_equal(point.errors.baseline, full.errors.baseline)
        assert point.get_predictions().index.equals(full.get_predictions().index)
        assert point.arrmse != full.arrmse


@pytest.mark.parametrize(
    ("keys", "expected_counts"), [({}, [2, 7, 14, 28]), ({"group": "site"}, [2, 2, 4, 8])]
)
def test_training_samples_are_nested_whole_blocks(tmp_path, keys, expected_counts):
    evaluation = {"folds": 3, "train_fractions": [0.01, 0.25, 0.5]}
    config = write_config(tmp_path, evaluation=evaluation, datasets=[SOIL | keys])
    make_soil_table(42).assign(site=np.arange(42) % 12).to_csv(tmp_path / "soil.csv", index=False)
    tasks = [task for task in plan_config(config).tasks if task.test_slice.start == 0]
    tasks.sort(key=lambda task: task.train_fraction)
    splitter = tasks[0].splitter
    training_indices = splitter.make_fold(tasks[0].test_slice).train
    samples = [task_runner._sample_training_rows(task, training_indices) for task in tasks]
    assert [len(set(splitter.block_ids[sample])) for sample in samples] == expected_counts
    assert np.array_equal(samples[-1], training_indices)
    for smaller, larger in pairwise(samples):
        assert set(smaller) <= set(larger)
        assert not set(splitter.block_ids[np.setdiff1d(larger, smaller)]) & set(splitter.block_ids[smaller])


def test_run_writes_learning_curve_table_and_plot_under_any_metric(tmp_path):
    config = write_config(tmp_path, METHODS, evaluation=CURVE | {"seed": [1, 2]})
    assert run_config(config, "--metric", "mae").exit_code == 0
    directory = tmp_path / "runs/mine"
    header, *rows = read_csv_rows(directory / "learning-curves.csv")
    assert header[2:] == ["Training rows: 25%", "Training rows: 50%", "Training rows: 100%"]
    main_cells = read_csv_rows(directory / "table.csv")[1][1:]
    assert [row[-1] for row in rows] == [cell.split()[0] for cell in main_cells]
    assert read_run(directory).learning["train_rows"].tolist() == [7, 14, 29] * 4
    assert (directory / "plots/learning-curves.soil.pdf").exists()

    assert run_config(write_config(tmp_path, METHODS)).exit_code == 0
    assert not list(directory.rglob("learning*"))


def test_failed_point_leaves_main_score(tmp_path):
    method = {
        "name": "near",
        "regressor": "sklearn.neighbors.KNeighborsRegressor",
        "params": {"n_neighbors": 10},
    }
    result = run_config(write_config(tmp_path, [method], evaluation=CURVE))
    assert result.exit_code == 1
    assert "1 of 3 cells failed, first near on soil with train_fractions 0.25" in result.stderr
    row = read_csv_rows(tmp_path / "runs/mine/learning-curves.csv")[1]
    assert [cell == "failed" for cell in row[2:]] == [True, False, False]
    assert read_run(tmp_path / "runs/mine").scores["arrmse"].notna().all()


@pytest.mark.parametrize("value", [0, -0.5, 1.5, 25, "half", True, float("nan"), None, [0.5]])
def test_invalid_fraction_error_names_key_and_value(tmp_path, value):
    with pytest.raises(UserError) as error:
        plan_config(write_config(tmp_path, evaluation={"train_fractions": [0.5, value]}))
    assert f"train_fractions: got {value!r}; give numbers above 0" in str(error.value)


def test_skipped_method_is_not_computed_and_runs_can_be_merged(tmp_path):
    small = SOIL | {"name": "small", "targets": ["ph"], "skip_methods": ["least-squares"]}
    config = write_config(tmp_path, METHODS, datasets=[SOIL, small])
    assert len(plan_config(config).pending_keys) == 9
    for name in ("soil", "small"):
        assert run_config(config, "--datasets", name, "--out", name).exit_code == 0
    merge_run_directories(tmp_path / "soil", tmp_path / "small")
    output = invoke_cli("report", tmp_path / "soil").stdout
    assert "Excluded for a missing score: small (from the ranks of all 2 methods" in output
    assert read_csv_rows(tmp_path / "soil/table.csv")[1] == ["small", "1.000", "n/a"]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["maen"], "skip_methods: 'maen' is not under `methods`"), (["mean"], "leaves no method")],
)
def test_invalid_skip_methods_is_rejected(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        plan_config(write_config(tmp_path, datasets=[SOIL | {"skip_methods": names}]))

import math
import sys
from types import SimpleNamespace

import pytest
from numba.core.compiler_lock import global_compiler_lock

from lwrdg_cli.experiment.execution import task_runner
from lwrdg_cli.experiment.execution.runner import time_methods
from lwrdg_cli.experiment.run_directory import read_run
from tests.experiment.support import (
    GLOBAL,
    SOIL,
    execute_config,
    make_soil_table,
    make_user_method,
    plan_config,
    read_saved_scores,
    run_cli,
    write_config,
)

FAILURE_MESSAGES = {
    "raises": "ZeroDivisionError: model failure",
    "nan": "NaN",
    "wrong-shape": "shape",
    "dies": "died",
}


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """Return a run in which four models fail in different ways, and the same command after they are fixed."""
    directory = tmp_path_factory.mktemp("failures")
    flag = directory / "broken"
    flag.touch()
    methods = [
        "mean",
        make_user_method("verbose", behaviour="prints"),
        *(make_user_method(behaviour, behaviour=behaviour, flag=flag) for behaviour in FAILURE_MESSAGES),
    ]
    config = write_config(directory, methods, evaluation={"holdout": 0.4})
    first = run_cli(config, "--jobs=1")
    scores = read_run(directory / "runs/mine").scores.set_index("method")
    log = (directory / "runs/mine/errors.log").read_text()
    pending = plan_config(config).list_pending_methods()
    flag.unlink()
    second = run_cli(config, "--jobs=1")
    return SimpleNamespace(
        out=directory / "runs/mine", first=first, scores=scores, log=log, pending=pending, second=second
    )


@pytest.mark.parametrize("behaviour", FAILURE_MESSAGES)
def test_run_task_failure_gives_nan_score_and_cause(failed, behaviour):
    assert math.isnan(failed.scores.arrmse[behaviour])
    assert FAILURE_MESSAGES[behaviour] in failed.scores.error[behaviour]


def test_run_finishes_other_cells_after_failure(failed):
    assert failed.scores.arrmse[["mean", "verbose"]].notna().all()
    assert "1.000" in failed.first.stdout


def test_run_redirects_model_output_to_stderr(failed):
    assert "model_log_line" in failed.first.stderr and "model_log_line" not in failed.first.stdout


def test_run_logs_traceback_and_exits_nonzero(failed):
    assert failed.first.returncode == 1
    assert "4 of 6 cells failed" in failed.first.stderr and "errors.log" in failed.first.stderr
    assert "Traceback (" not in failed.first.stderr
    assert "Traceback (" in failed.log and "user_models.py" in failed.log


def test_run_retries_only_failed_cells_and_clears_log(failed):
    assert failed.pending == list(FAILURE_MESSAGES)
    assert failed.second.returncode == 0 and "2 stored, 4 to compute" in failed.second.stderr
    assert not any(map(math.isnan, read_saved_scores(failed.out).values()))
    assert not (failed.out / "errors.log").exists()


def test_report_names_datasets_excluded_by_failure(tmp_path):
    datasets = []
    for seed, rows in enumerate([40] * 7 + [12]):
        make_soil_table(rows, seed).to_csv(tmp_path / f"plot{seed}.csv", index=False)
        datasets.append({"path": f"plot{seed}.csv", "targets": SOIL["targets"]})
    greedy = {
        "name": "greedy",
        "regressor": "sklearn.neighbors.KNeighborsRegressor",
        "params": {"n_neighbors": 15},
    }
    process = run_cli(write_config(tmp_path, ["mean", greedy], datasets=datasets), "--jobs=1")
    assert process.returncode == 1 and "1 of 16 cells failed" in process.stderr
    assert any(
        "Excluded for a missing score" in line and "plot7" in line for line in process.stdout.splitlines()
    )


def test_run_task_attributes_failure_within_shared_task(tmp_path, monkeypatch):
    def fit_predict(methods, *arguments, original=task_runner.fit_predict, **options):
        if any(method.regressor == "erc" for method in methods):
            raise MemoryError("too much")
        return original(methods, *arguments, **options)

    monkeypatch.setattr(task_runner, "fit_predict", fit_predict)
    results = execute_config(
        write_config(tmp_path, [GLOBAL, {**GLOBAL, "name": "erc", "regressor": "erc"}])
    ).items
    assert [result.error for result in results] == ["", "MemoryError: too much"]


BUSY_MODEL_SOURCE = """
import subprocess, sys, joblib
from user_models import Model

BUSY_LOOP = "import time\\nend = time.process_time() + 0.2\\nwhile time.process_time() < end: pass"

class Busy(Model):
    def fit(self, X, y):
        if self.behaviour == "subprocess":
            subprocess.run([sys.executable, "-c", BUSY_LOOP], check=True)
        else:
            joblib.Parallel(n_jobs=2)([joblib.delayed(exec)(BUSY_LOOP, {})])
        return super().fit(X, y)
"""


def test_cpu_seconds_include_running_and_ended_child_processes(tmp_path):
    (tmp_path / "busy_models.py").write_text(BUSY_MODEL_SOURCE)
    method = {"name": "busy", "regressor": "busy_models.Busy", "sweep": {"behaviour": ["subprocess", "pool"]}}
    results = execute_config(write_config(tmp_path, [method], evaluation={"holdout": 0.4}))
    fold_seconds = [result.fold_results[0].seconds for result in results.items]
    fit_seconds = time_methods(results)["fit_seconds"].tolist()
    assert len(fit_seconds) == 2 and min(fold_seconds + fit_seconds) > 0.15


def test_time_methods_omits_model_that_crashes(tmp_path, caplog):
    flag = tmp_path / "broken"
    methods = ["mean", make_user_method("fatal", behaviour="raises", flag=flag)]
    results = execute_config(write_config(tmp_path, methods, evaluation={"holdout": 0.4}))
    flag.touch()
    assert time_methods(results)["method"].tolist() == ["mean"]
    assert "fatal was not timed on soil: ZeroDivisionError" in caplog.text


def test_worker_starts_with_path_object_in_sys_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [tmp_path, *sys.path])
    config = write_config(tmp_path, [make_user_method("median")], evaluation={"holdout": 0.4})
    assert [result.error for result in execute_config(config).items] == [""]


def test_enforce_timeout_excludes_compilation(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(task_runner, "time", SimpleNamespace(monotonic=lambda: clock.now))
    task = plan_config(write_config(tmp_path, [GLOBAL | {"timeout": 10}])).tasks[0]
    timer_values = []
    with task_runner.enforce_timeout(task, timer_values.append):
        for _ in range(2):
            clock.now += 3
            with global_compiler_lock, global_compiler_lock:
                clock.now += 60
    assert timer_values == [10, None, 7, None, 4]

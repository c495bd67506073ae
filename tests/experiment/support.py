"""Small tables, configs and models for the experiment tests, and helpers that run them."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import yaml

from lwrdg_cli.experiment.execution.runner import execute_plan
from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.experiment.planning import make_plan
from lwrdg_cli.experiment.result_store import ResultStore
from lwrdg_cli.experiment.run_directory import read_run

COMMAND = [sys.executable, "-m", "lwrdg_cli"]
SOIL = {"name": "soil", "path": "soil.csv", "targets": ["ph", "clay"]}
LOCAL = {"name": "local", "regressor": "erc", "weighting": "gravitation", "k": [5, 12], "trees": 8}
GLOBAL = {"name": "global", "regressor": "sst", "trees": 8}

# A model that fails as `behaviour` says while the file `flag` exists, and logs each fold's start and end.
USER_MODEL_SOURCE = """
import os, time
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

class Model(RegressorMixin, BaseEstimator):
    def __init__(self, behaviour="", flag="", seconds=0.0, event_log=""):
        self.behaviour, self.flag, self.seconds, self.event_log = behaviour, flag, seconds, event_log

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.input_tags.allow_nan = True
        return tags

    def fit(self, X, y):
        self.median_ = np.median(y, axis=0)
        return self

    def predict(self, X):
        behaviour = self.behaviour if not self.flag or os.path.exists(self.flag) else ""
        if behaviour.startswith("parallel"):
            self._start_children()
        self._log_event("started")
        time.sleep(self.seconds)
        if behaviour == "hangs":
            import subprocess
            self._log_event("child", subprocess.Popen(["sleep", "3600"]).pid)
            sum(range(10**15))  # holds the GIL
        if behaviour == "raises":
            raise ZeroDivisionError("model failure")
        if behaviour.endswith("dies"):
            os._exit(3)
        if behaviour == "prints":
            print("model_log_line")
        predictions = np.array([self.median_] * (len(X) + (behaviour == "wrong-shape")))
        self._log_event("finished")
        return predictions * np.nan if behaviour == "nan" else predictions

    def _start_children(self):
        import joblib, psutil
        from multiprocessing.shared_memory import SharedMemory
        joblib.Parallel(n_jobs=2)(joblib.delayed(abs)(number) for number in range(4))
        self.memory_ = SharedMemory(create=True, size=1)
        if os.fork() == 0:
            time.sleep(3600)
        self._log_event("memory", self.memory_.name)
        for child in psutil.Process().children():
            self._log_event("child", child.pid)

    def _log_event(self, event, value=None):
        if self.event_log:
            with open(self.event_log, "a") as event_log:
                event_log.write(f"{event} {value or os.getpid()}\\n")
"""


def make_user_method(name, **params):
    params = {key: str(value) if isinstance(value, Path) else value for key, value in params.items()}
    return {"name": name, "regressor": "user_models.Model", "params": params}


def make_soil_table(row_count=43, seed=0):
    random = np.random.default_rng(seed)
    depth, slope = random.normal(size=(2, row_count)).round(3)
    cover = random.choice(["grass", "wood", "crop"], row_count)
    return pd.DataFrame(
        {
            "depth": depth,
            "slope": np.where(random.random(row_count) < 0.1, np.nan, slope),
            "cover": cover,
            "ph": (2 * depth + (cover == "wood") + random.normal(0, 0.3, row_count)).round(3),
            "clay": (depth * slope + random.normal(0, 0.3, row_count)).round(3),
        }
    )


def write_config(directory, methods=("mean",), name="mine.yaml", **keys):
    """Write a config for the soil table, with the table and the test models beside it."""
    if not (directory / "soil.csv").exists():
        make_soil_table().to_csv(directory / "soil.csv", index=False)
        (directory / "user_models.py").write_text(USER_MODEL_SOURCE)
    content = {"datasets": [SOIL], "evaluation": {"folds": 3}, "methods": list(methods), **keys}
    (directory / name).write_text(yaml.safe_dump(content, sort_keys=False), "utf-8")
    return directory / name


def plan_config(config, **options):
    return make_plan(load_experiment(str(config)), ResultStore(config.parent / "runs/store"), **options)


def execute_config(config, jobs=1, **options):
    """Run a config in this process, with the store that the command would use from the config's directory."""
    return execute_plan(plan_config(config, **options), ResultStore(config.parent / "runs/store"), jobs)


def get_scores(results):
    return {(result.dataset.name, result.method): result.arrmse for result in results.items}


def read_saved_scores(directory):
    scores = read_run(directory).scores
    return scores.set_index(["dataset", "method"])["arrmse"].to_dict()


def read_store_files(directory):
    """Return the bytes of each file in the default store under `directory`."""
    return {path: path.read_bytes() for path in sorted((directory / "runs/store").rglob("*.json"))}


def run_cli(config, *arguments, prefix=(), **options):
    """Run `lwrdg run` as a subprocess, in the config's directory."""
    command = [*prefix, *COMMAND, "run", "--config", config.name, *arguments]
    return subprocess.run(command, cwd=config.parent, capture_output=True, text=True, timeout=600, **options)


def start_cli(config, *arguments, **options):
    command = [*COMMAND, "run", "--config", config.name, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=config.parent, text=True, **pipes, **options)


def start_in_new_session(config, *arguments):
    # A shell starts background jobs, which a test run may be, with SIGINT ignored.
    def restore_sigint_handler():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    return start_cli(config, *arguments, start_new_session=True, preexec_fn=restore_sigint_handler)


def read_event_pids(event_log, event):
    """Return the ids of the processes that logged `event`."""
    lines = event_log.read_text().splitlines() if event_log.exists() else []
    return [int(line.split()[1]) for line in lines if line.startswith(event)]


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def get_unprivileged_prefix():
    """Return the command prefix that enforces file permissions for root too."""
    return ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []

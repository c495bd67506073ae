"""Fitting and predicting on one fold: to compute a task's results, or to time a method."""

import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Lock

import numpy as np
import pandas as pd
import psutil
from numba.core import event
from threadpoolctl import ThreadpoolController, threadpool_limits

from lwrdg_cli.datasets import Dataset
from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.engine.cpu_timer import cpu_timer
from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.planning import Task
from lwrdg_cli.experiment.result_store import FoldResult, Outcome, compute_task_id
from lwrdg_cli.methods.factory import build_estimator, fit_predict
from lwrdg_cli.metrics import mask_untrained_targets, sum_baseline_errors

_MAX_REPEATED_SECONDS = 5.0  # a shorter timing is repeated, because it may include loading a library

_thread_pools = ThreadpoolController()


def run_task(task: Task, dataset: Dataset) -> list[Outcome]:
    """Fit and score the task's methods on its fold. An exception becomes a Failure."""
    try:
        # One thread per library: the cores are in use, and a sum must not depend on their number.
        with _thread_pools.limit(limits=1):
            return list(_compute_fold_results(task, dataset))
    except (Exception, SystemExit) as error:  # noqa: BLE001 - a user's model may raise anything
        if len(task.methods) > 1:  # run each alone, to find which fails
            return [
                outcome for key in task.methods for outcome in run_task(task.select_methods([key]), dataset)
            ]
        return _make_failures(task, error)


@contextmanager
def enforce_timeout(task: Task, set_timer: Callable[[float | None], None]) -> Iterator[None]:
    """Call `set_timer` with the seconds that `task` has left, and with None while its time does not count.

    Importing the model and compiling do not count. They depend on the worker's earlier tasks, and a
    timeout that interrupted them would recur on every fold.
    """
    assert task.timeout is not None
    with suppress(Exception, SystemExit):  # `run_task` reports it
        for resolved in task.methods.values():
            build_estimator(resolved.method, task.seed, n_jobs=1)
    with event.install_listener("numba:compiler_lock", _Countdown(task.timeout, set_timer)):
        yield


class _Countdown(event.Listener):
    """Counts down wall-clock seconds, except while numba compiles code or loads it from its cache."""

    def __init__(self, seconds: float, set_timer: Callable[[float | None], None]) -> None:
        self._deadline = time.monotonic() + seconds
        self._set_timer = set_timer
        self._pause_start = 0.0
        self._pause_depth = 0
        self._lock = Lock()
        set_timer(seconds)

    def on_start(self, lock_event: event.Event) -> None:
        with self._lock:
            self._pause_depth += 1
            if self._pause_depth == 1:
                self._pause_start = time.monotonic()
                self._set_timer(None)

    def on_end(self, lock_event: event.Event) -> None:
        with self._lock:
            self._pause_depth -= 1
            if self._pause_depth == 0:
                seconds_left = self._deadline - self._pause_start
                self._deadline = time.monotonic() + seconds_left
                self._set_timer(seconds_left)


def _make_failures(task: Task, error: BaseException) -> list[Outcome]:
    message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return task.make_failures(message.strip().partition("\n")[0], traceback.format_exc())


def _read_cpu_seconds(task: Task) -> float:
    """Return the CPU time of this process without compilation, and of those that user code has started."""
    if not task.runs_user_code:
        return cpu_timer.read()
    cpu_timer.pause()  # scanning the process table takes longer than some models
    worker_times = os.times()
    seconds = worker_times.children_user + worker_times.children_system  # of those that have ended
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    cpu_timer.resume()
    return seconds + cpu_timer.read()


def _compute_fold_results(task: Task, dataset: Dataset) -> list[FoldResult]:
    _verify_code_unchanged(task)
    fold = task.splitter.make_fold(task.test_slice)
    training_indices = _sample_training_rows(task, fold.train)
    targets = dataset.targets.to_numpy(np.float64)
    start_time = _read_cpu_seconds(task)
    predictions = fit_predict(
        [resolved.method for resolved in task.methods.values()],
        _select_rows(dataset.inputs, training_indices),
        _select_rows(dataset.targets, training_indices),
        _select_rows(dataset.inputs, fold.test),
        seed=task.seed,
        splitter=task.splitter.select_rows(training_indices),
        n_jobs=task.thread_count,
    )
    seconds = _read_cpu_seconds(task) - start_time
    _verify_code_unchanged(task)

    test_targets = mask_untrained_targets(targets[fold.test], targets[training_indices])
    # The mean of the whole training fold, so that all points of a learning curve have one denominator.
    baseline_errors = sum_baseline_errors(test_targets, targets[fold.train])
    return [
        FoldResult.from_predictions(
            key,
            _validate_predictions(prediction.values, test_targets),
            test_targets,
            baseline_errors,
            k=None if prediction.k is None else int(prediction.k),
            task=compute_task_id(task.methods),
            seconds=round(seconds / len(predictions), 6),
            settings=resolved.settings,
            validation={
                setting: {str(value): float(score) for value, score in scores.items()}
                for setting, scores in prediction.validation.items()
            },
            details=prediction.details,
        )
        for (key, resolved), prediction in zip(task.methods.items(), predictions, strict=True)
    ]


def _sample_training_rows(task: Task, row_indices: Ints) -> Ints:
    """Return the rows of a random `train_fraction` of the blocks in `row_indices`, and of at least two.

    The rows keep their order. A fold's sample is the same for all methods, and contains each smaller one.
    """
    if task.train_fraction == 1:
        return row_indices
    block_ids = task.splitter.block_ids[row_indices]
    generator = np.random.RandomState([task.seed, task.test_slice.start])  # its stream is stable
    blocks = generator.permutation(np.unique(block_ids))
    return row_indices[np.isin(block_ids, blocks[: max(round(task.train_fraction * len(blocks)), 2)])]


def _verify_code_unchanged(task: Task) -> None:
    """Raise UserError unless the code and library versions are those that the task's keys identify."""
    if not all(
        resolved.method.get_settings().items() <= resolved.settings.items()
        for resolved in task.methods.values()
    ):
        raise UserError(
            "its code was edited during the run, or its library has another version on the worker"
        )


def _select_rows(table: pd.DataFrame, row_indices: Ints) -> pd.DataFrame:
    return table.take(row_indices).reset_index(drop=True)


def _validate_predictions(values: Floats, test_targets: Floats) -> Floats:
    predictions = np.ascontiguousarray(values, dtype=np.float64)
    if predictions.shape != test_targets.shape:
        raise UserError(f"the model's predictions have shape {predictions.shape}, not {test_targets.shape}")
    if not np.isfinite(predictions[~np.isnan(test_targets)]).all():
        raise UserError("the model predicted NaN or infinity")
    return predictions


def time_task(task: Task, dataset: Dataset) -> tuple[float, float] | list[Outcome]:
    """Return the CPU seconds in which the task's only method fits and predicts, or else its failure."""
    try:
        previous_children = set(psutil.Process().children())
        durations = _time_fit_and_predict(task, dataset)
        # The second timing excludes the imports of a process pool that the model keeps, such as joblib's.
        if sum(durations) < _MAX_REPEATED_SECONDS or set(psutil.Process().children()) - previous_children:
            durations = _time_fit_and_predict(task, dataset)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - a user's model may raise anything
        return _make_failures(task, error)
    return durations


def _time_fit_and_predict(task: Task, dataset: Dataset) -> tuple[float, float]:
    [resolved] = task.methods.values()
    fold = task.splitter.make_fold(task.test_slice)
    estimator = build_estimator(resolved.method, task.seed, n_jobs=1)
    training_inputs = _select_rows(dataset.inputs, fold.train)
    training_targets = _select_rows(dataset.targets, fold.train)
    test_inputs = _select_rows(dataset.inputs, fold.test)
    with threadpool_limits(1):
        start_time = _read_cpu_seconds(task)
        estimator.fit_with_splitter(training_inputs, training_targets, task.splitter.select_rows(fold.train))
        fit_end_time = _read_cpu_seconds(task)
        estimator.predict(test_inputs)
        return fit_end_time - start_time, _read_cpu_seconds(task) - fit_end_time

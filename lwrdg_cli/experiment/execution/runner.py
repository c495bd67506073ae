"""Execution of a plan: schedule its tasks within the cores and memory, and store each result on arrival."""

import logging
import multiprocessing
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from fractions import Fraction
from math import ceil
from multiprocessing.pool import IMapIterator, ThreadPool
from threading import Condition, Lock, Semaphore, current_thread, main_thread

import pandas as pd

from lwrdg_cli.engine.memory import compute_forest_memory_limit, estimate_forest_bytes, get_available_memory
from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.definition import FoldKey, LazyDataset
from lwrdg_cli.experiment.execution.progress import ProgressDisplay
from lwrdg_cli.experiment.execution.worker_pool import WorkerPool
from lwrdg_cli.experiment.planning import FoldShape, Plan, Task, iter_tasks, sum_estimated_seconds
from lwrdg_cli.experiment.result_store import Failure, FoldResult, Outcome, ResultStore
from lwrdg_cli.experiment.results import Result, Results, collect_results
from lwrdg_cli.experiment.run_directory import TIME_COLUMNS
from lwrdg_cli.file_io import check_writable
from lwrdg_cli.methods.spec import Method
from lwrdg_cli.resources import count_available_cores

_WORKER_BYTES = 300e6  # its libraries and compiled kernels
_BYTES_PER_VALUE = 100  # about 12 copies: as read, as sent, encoded, scaled, and in inner folds
_BYTES_PER_ONE_HOT_VALUE = 32
# Where threads are as fast as processes, a run keeps within this budget however much memory is available.
_BASE_BUDGET_BYTES = 1.5e9
_BUDGET_BYTES_PER_CORE = 0.25e9
_POLL_INTERVAL_SECONDS = 0.1

type OutcomeStream = Iterator[list[Outcome]]  # the outcomes of each task, in order of completion

_log = logging.getLogger(__name__)


def execute_plan(
    plan: Plan, store: ResultStore | None, jobs: int | None = None, scheduler: str | None = None
) -> Results:
    """Compute the plan's tasks on `jobs` cores, or on the dask `scheduler`, and collect all results."""
    datasets = {dataset.source.cache_key: dataset.source for dataset in plan.experiment.datasets}
    required_datasets = {task.data_key: datasets[task.data_key] for task in plan.tasks}
    for data_key, dataset in datasets.items():
        dataset.verify_file(is_required=data_key in required_datasets)
    outcomes: dict[str, Outcome] = dict((plan.reused | plan.stored | plan.timed_out).items())
    if plan.tasks:
        if store:
            check_writable(store.directory)
        with _exit_on_sigterm(), _start_tasks(plan.tasks, required_datasets, jobs, scheduler) as stream:
            outcomes |= _receive_outcomes(plan, stream, store)
    return collect_results(plan.experiment, outcomes)


def time_methods(results: Results) -> pd.DataFrame:
    """Measure each method's CPU seconds alone on one thread of this machine, as the content of times.csv.

    Each is timed on the last fold of each dataset's first seed, and a curve at its best k.
    """
    methods = {method.name: method for method in results.experiment.methods}
    first_seed_results: dict[tuple[str, str, str], Result] = {}
    for result in results.items:
        if result.method in methods and not result.error:
            identity = (result.dataset.source.cache_key, result.dataset.folds.protocol, result.method)
            first_seed_results.setdefault(identity, result)
    rows = []
    with _exit_on_sigterm(), closing(WorkerPool()) as workers, ProgressDisplay() as display:
        for index, result in enumerate(first_seed_results.values()):
            display.show_progress(index / len(first_seed_results), "timing")
            dataset = result.dataset
            best_k = min(result.curve, key=lambda k: result.curve[k].arrmse, default=None)
            method = methods[result.method].resolve_method(best_k)
            fold_index = len(dataset.folds) - 1
            key = FoldKey.from_parts(dataset.cache_key, method.cache_key, fold_index)
            [task] = iter_tasks(dataset, {fold_index: {key: method}}, finished_keys=())
            match workers.time_task(task, dataset.source.load_values()):
                case [Failure(message=message)]:
                    _log.warning("%s was not timed on %s: %s", result.method, dataset.name, message)
                case [float() as fit_seconds, float() as predict_seconds]:
                    rows.append([dataset.name, result.method, fit_seconds, predict_seconds])
    return pd.DataFrame(rows, columns=list(TIME_COLUMNS)).round(6)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Raise SystemExit on SIGTERM, so that the workers are stopped. A caller's own handler stays."""
    if current_thread() is not main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _start_tasks(
    tasks: Sequence[Task], datasets: Mapping[str, LazyDataset], jobs: int | None, scheduler: str | None
) -> AbstractContextManager[OutcomeStream]:
    if scheduler is None:
        return _run_locally(tasks, datasets, jobs or count_available_cores())
    try:
        from lwrdg_cli.experiment.execution.dask_backend import run_on_cluster
    except ImportError as error:
        raise UserError(
            "--scheduler needs dask, which the `cluster` extra adds: pip install 'dask[distributed]'"
        ) from error
    return run_on_cluster(tasks, datasets, scheduler, jobs or 1)


def _receive_outcomes(plan: Plan, stream: OutcomeStream, store: ResultStore | None) -> dict[str, Outcome]:
    """Store each result on arrival. Progress is in estimated time, as tasks differ 10,000-fold in cost."""
    if store:
        # Removed first, so that a run that resumes an interrupted --fresh finds none of the old results.
        for discarded_key in plan.discarded_keys:
            store.remove_result(discarded_key)
    names = {dataset.cache_key: dataset.name for dataset in plan.experiment.datasets}
    total_seconds = sum_estimated_seconds(plan.tasks)
    fractions: dict[str, float] = {
        key: task.estimated_seconds / len(task.methods) / total_seconds
        for task in plan.tasks
        for key in task.methods
    }
    pending_counts = Counter(names[key.dataset_key] for key in plan.pending_keys)
    finished_fraction = 0.0
    outcomes = {}
    with ProgressDisplay() as display:
        for task_outcomes in stream:
            for outcome in task_outcomes:
                if store and isinstance(outcome, FoldResult):
                    store.write_result(outcome)
                elif store and isinstance(outcome, Failure) and outcome.timeout:
                    store.write_timeout(outcome.key, outcome.timeout)
                outcomes[outcome.key] = outcome
                finished_fraction += fractions[outcome.key]
            name = names[FoldKey(task_outcomes[0].key).dataset_key]
            pending_counts[name] -= len(task_outcomes)
            is_milestone = len(pending_counts) > 1 and not pending_counts[name]
            message = f"{name} is finished ({finished_fraction:.0%} of the work)" if is_milestone else None
            display.show_progress(finished_fraction, name, message)
    return outcomes


@contextmanager
def _run_locally(
    tasks: Sequence[Task], datasets: Mapping[str, LazyDataset], jobs: int
) -> Iterator[OutcomeStream]:
    """Run `tasks` on this machine. Leaving the context stops them."""
    scheduler = ResourceScheduler(jobs, get_available_memory())
    # A task holds a slot until its outcomes are stored, so that a kill loses at most `jobs` tasks.
    slots = Semaphore(jobs)

    def dispatch_task(task: Task) -> list[Outcome]:
        slots.acquire()
        dataset = datasets[task.data_key].load_values()
        if jobs > 1 or task.is_isolated:
            with scheduler.reserve_resources(task) as max_idle_count:
                return workers.run_task(task, dataset, max_idle_count)
        from lwrdg_cli.experiment.execution.task_runner import run_task  # late: it loads scikit-learn

        return run_task(task, dataset)

    # This pool's threads, unlike those of concurrent.futures, do not block the exit after Ctrl-C.
    with (
        closing(WorkerPool(_list_compile_functions(tasks))) as workers,
        ThreadPool(min(jobs, len(tasks))) as threads,
    ):
        try:
            yield _poll_outcomes(
                threads.imap_unordered(dispatch_task, scheduler.assign_threads(tasks)), slots
            )
        finally:
            threads.terminate()
            slots.release(jobs)  # no thread stays blocked


def _list_compile_functions(tasks: Sequence[Task]) -> list[str]:
    """Return the import paths of the functions that compile the trees of `tasks`.

    The trees take longest to compile, and the local and global ones share their intermediate code. So one
    worker starts with both, while the others compile the neighbour search and then load the trees.
    """
    methods = (resolved.method for task in tasks for resolved in task.methods.values())
    scopes = {"local" if method.weighting else "global" for method in methods if method.grows_trees}
    return [f"lwrdg_cli.engine.{scope}_trees:compile_{scope}_trees" for scope in sorted(scopes, reverse=True)]


def _poll_outcomes(iterator: IMapIterator[list[Outcome]], slots: Semaphore) -> OutcomeStream:
    """Yield each task's outcomes, then release its slot. Windows delivers Ctrl-C only between waits."""
    while True:
        try:
            yield iterator.next(timeout=_POLL_INTERVAL_SECONDS)
            slots.release()
        except multiprocessing.TimeoutError:
            continue
        except StopIteration:
            return


class ResourceScheduler:
    """Shares a machine among tasks. Each reserves the larger of its fractions of the cores and the memory."""

    def __init__(self, core_count: int, available_bytes: int) -> None:
        self._core_count = core_count
        self._available_bytes = available_bytes
        self._free_fraction = Fraction(1)
        self._queue_lock = Lock()
        self._released = Condition()

    def assign_threads(self, tasks: Sequence[Task]) -> list[Task]:
        """Give each task threads for the cores that would be idle, for lack of memory or of further tasks."""
        threaded_tasks = []
        for index, task in enumerate(tasks):
            concurrency = min(self._get_max_concurrency(task), len(tasks) - index)
            thread_count = 1 if task.is_isolated else ceil(self._core_count / concurrency)
            threaded_tasks.append(replace(task, thread_count=thread_count))
        return threaded_tasks

    @contextmanager
    def reserve_resources(self, task: Task) -> Iterator[int]:
        """Wait until `task` fits, and yield the number of idle workers that still fit in memory with it."""
        fraction = Fraction(1, self._get_max_concurrency(task))
        with self._queue_lock, self._released:  # one task waits at a time, so small ones cannot starve it
            self._released.wait_for(lambda: fraction <= self._free_fraction)
            self._free_fraction -= fraction
            max_worker_count = min(self._core_count, int(self._available_bytes / _WORKER_BYTES))
            max_idle_count = int(self._free_fraction * max_worker_count)
        try:
            yield max_idle_count
        finally:
            with self._released:
                self._free_fraction += fraction
                self._released.notify()

    def estimate_peak_bytes(self, task: Task) -> float:
        """Estimate the peak memory of a worker that runs `task`."""
        shape = task.shape
        row_count = shape.training_row_count + shape.test_row_count
        methods = [resolved.method for resolved in task.methods.values()]
        model_bytes = sum(_estimate_model_bytes(method, shape) for method in methods if not method.weighting)
        if methods[0].grows_trees:
            model_bytes = min(model_bytes, compute_forest_memory_limit(self._available_bytes))
        else:
            model_bytes += row_count * shape.category_count * _BYTES_PER_ONE_HOT_VALUE
        return (
            _WORKER_BYTES
            + row_count * (shape.input_count + shape.target_count) * _BYTES_PER_VALUE
            + model_bytes
        )

    def _get_max_concurrency(self, task: Task) -> int:
        """Return how many tasks like `task` may run at once; 1 also for a task that exceeds the memory."""
        budget_bytes: float = self._available_bytes
        if all(resolved.method.grows_trees for resolved in task.methods.values()):
            budget_bytes = min(budget_bytes, _BASE_BUDGET_BYTES + _BUDGET_BYTES_PER_CORE * self._core_count)
        return max(1, min(self._core_count, int(budget_bytes / self.estimate_peak_bytes(task))))


def _estimate_model_bytes(method: Method, shape: FoldShape) -> float:
    """Estimate a global model's size."""
    row_count = shape.training_row_count
    if method.grows_trees:
        return estimate_forest_bytes(
            method.trees * shape.target_count * method.options.get("chains", 2), row_count
        )
    return method.regressor_spec.estimate_bytes(row_count, shape.target_count)

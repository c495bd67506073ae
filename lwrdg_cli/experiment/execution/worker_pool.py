"""Worker processes that run one task at a time, so that a crash is attributed to the task that caused it.

The standard pools are unsuitable: one crash breaks them for all tasks, their workers outlive a killed
parent, and they cannot start inside a dask worker.

A worker reads pickled tasks from standard input and writes outcomes to standard output. This module
imports nothing slow, so a new worker watches its parent from the start. On POSIX, each worker leads a
process group, which identifies the processes that a model has started even after the worker has crashed.
"""

import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pkgutil import resolve_name
from queue import SimpleQueue
from threading import TIMEOUT_MAX, Lock, Thread, Timer
from typing import TYPE_CHECKING, Any, BinaryIO

import psutil

if TYPE_CHECKING:
    from lwrdg_cli.datasets import Dataset
    from lwrdg_cli.experiment.planning import Task
    from lwrdg_cli.experiment.result_store import Outcome

# On Windows, Ctrl-C reaches every process of the console. Only the parent handles it.
_WORKER_SCRIPT = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    f"from {__name__} import serve_tasks; serve_tasks({{!r}})"
)
_SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "LOKY_MAX_CPU_COUNT": "1",
}
_MAX_ATTEMPTS = 2  # the operating system may have caused the first crash
_TERMINATION_GRACE_SECONDS = 5.0  # between SIGTERM and SIGKILL
_POLL_INTERVAL_SECONDS = 0.01

_log = logging.getLogger(__name__)


class WorkerPool:
    """Starts one worker for each thread that is in `run_task` at the same time.

    The first worker calls the functions at the import paths `initialisers` before its first task.
    """

    def __init__(self, initialisers: Sequence[str] = ()) -> None:
        self._initialisers = initialisers
        self._workers: list[_Worker] = []
        self._idle_workers: list[_Worker] = []
        self._is_closed = False
        self._lock = Lock()

    def run_task(self, task: Task, dataset: Dataset, max_idle_count: int | None = None) -> list[Outcome]:
        """Run `task` in a worker. Idle workers beyond `max_idle_count` are stopped first, to free memory."""
        return self._call_function("run_task", task, dataset, max_idle_count)

    def time_task(self, task: Task, dataset: Dataset) -> tuple[float, float] | list[Outcome]:
        """Return the CPU seconds in which the task's only method fits and predicts, or else its failure."""
        return self._call_function("time_task", task, dataset, None)

    def _call_function(self, name: str, task: Task, dataset: Dataset, max_idle_count: int | None) -> Any:
        for _ in range(_MAX_ATTEMPTS):
            worker = self._acquire_worker(max_idle_count)
            try:
                result = worker.call_function(name, task, dataset)
            except (EOFError, OSError, pickle.UnpicklingError) as error:
                exit_code = worker.close()
                if isinstance(error, TimeoutError):
                    return task.make_timeout_failures()
            else:
                with self._lock:
                    self._idle_workers.append(worker)
                return result
        return task.make_failures(
            f"its worker process died (exit code {exit_code}): the model crashed, or memory ran out"
        )

    def close(self) -> None:
        """Kill all workers, including those that are running a task."""
        with self._lock:
            self._is_closed = True
            for worker in self._workers:
                worker.kill_processes()
            for worker in self._idle_workers:
                worker.close()

    def _acquire_worker(self, max_idle_count: int | None) -> _Worker:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the worker pool is closed")
            while max_idle_count is not None and len(self._idle_workers) > max_idle_count + 1:
                self._idle_workers.pop(0).close()
            if self._idle_workers:
                return self._idle_workers.pop()
            self._workers.append(_Worker(() if self._workers else self._initialisers))
            return self._workers[-1]


class _Worker:
    """The parent's handle on one worker process."""

    def __init__(self, initialisers: Sequence[str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER_SCRIPT.format(initialisers)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_build_worker_environment(),
            process_group=0 if os.name == "posix" else None,
        )
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._replies = self._process.stdout
        self._loaded_data_key = ""
        self._kill_lock = Lock()
        self._timer: Timer | None = None
        self._has_timed_out = False

    def call_function(self, name: str, task: Task, dataset: Dataset) -> Any:
        """Call `task_runner`'s function `name` in the worker, and forward log messages until it returns.

        Raise TimeoutError if the worker was killed because of the task's timeout.
        """
        # Pickled twice, so that the worker's thread that reads the pipe imports nothing.
        request = pickle.dumps((name, task, None if task.data_key == self._loaded_data_key else dataset))
        pickle.dump(request, self._requests)
        self._requests.flush()
        self._loaded_data_key = task.data_key
        try:
            while True:
                match pickle.load(self._replies):
                    case "log", level, message:
                        _log.log(level, "%s", message)
                    case "timer", seconds:
                        self._set_timer(seconds)
                    case "result", result:
                        return result
        finally:
            self._set_timer(None)
            if self._has_timed_out:
                raise TimeoutError

    def _set_timer(self, seconds: float | None) -> None:
        """Kill the worker in `seconds`, or never for None. A model that holds the GIL cannot prevent it."""
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        self._timer = None
        if seconds is not None:
            self._timer = Timer(min(seconds, TIMEOUT_MAX), self._handle_timeout)
            self._timer.daemon = True
            self._timer.start()

    def _handle_timeout(self) -> None:
        self._has_timed_out = True
        self.kill_processes()

    def kill_processes(self) -> int:
        """Kill the worker and the processes that it started, and return its exit code."""
        with self._kill_lock:
            if self._process.returncode is None:  # once it is reaped, another process may get its id
                descendants = _list_descendants(self._process.pid)
                self._process.kill()
                self._process.wait()
                _terminate_processes({*descendants, *_list_process_group(self._process.pid)})
            return self._process.returncode

    def close(self) -> int:
        """Kill the processes, close both pipes and return the exit code. No thread may be reading a pipe."""
        exit_code = self.kill_processes()
        self._replies.close()
        with suppress(OSError):  # flushing a partial request fails, because the reader has ended
            self._requests.close()
        return exit_code


def _build_worker_environment() -> dict[str, str]:
    # The import system ignores an entry of `sys.path` that is not a string.
    search_path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))
    # A resource tracker warns of each semaphore that it removes for a killed process.
    warning_filters = filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"])
    return {
        **os.environ,
        **_SINGLE_THREAD_ENVIRONMENT,
        "PYTHONPATH": search_path,
        "PYTHONWARNINGS": ",".join(warning_filters),
    }


def _list_descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def _list_process_group(group_id: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids() if os.name == "posix" else []:
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group_id:
                members.append(psutil.Process(pid))
    return members


def _terminate_processes(processes: set[psutil.Process]) -> None:
    """Send SIGTERM, and SIGKILL to those that still run after the grace period.

    The resource trackers of joblib and multiprocessing ignore SIGTERM. They remove the shared memory of
    the other processes when those have ended, and then exit.
    """
    _send_signal(processes, psutil.Process.terminate)
    deadline = time.monotonic() + _TERMINATION_GRACE_SECONDS
    while (processes := set(filter(_is_running, processes))) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    _send_signal(processes, psutil.Process.kill)


def _send_signal(processes: Iterable[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            send(process)


def _is_running(process: psutil.Process) -> bool:
    """Unlike `psutil.wait_procs`, count a zombie as ended: a container may have no init that reaps it."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def serve_tasks(initialisers: Sequence[str]) -> None:
    """Run the tasks from standard input until the parent ends. This is a worker's main function."""
    # The pipes move to other descriptors, so that a model that prints or reads cannot corrupt them.
    requests = os.fdopen(os.dup(0), "rb")
    reply_descriptor = os.dup(1)
    reply_handler = _ReplyHandler(os.fdopen(reply_descriptor, "wb"))
    if sys.platform != "win32":
        # A forked child must not hold the pipe, whose closing tells the parent of a crash.
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        os.register_at_fork(after_in_child=lambda: os.dup2(null_descriptor, reply_descriptor))
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # lets a background process group write to the terminal
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    request_queue: SimpleQueue[bytes] = SimpleQueue()
    Thread(target=_read_requests, args=(requests, request_queue), daemon=True).start()
    logger = logging.getLogger("lwrdg_cli")
    logger.setLevel(logging.INFO)
    logger.addHandler(reply_handler)
    logger.propagate = False

    gc.disable()  # imports allocate many objects and no garbage
    for import_path in initialisers:
        resolve_name(import_path)()
    from lwrdg_cli.experiment.execution import task_runner

    gc.freeze()
    gc.enable()
    dataset: Any = None
    while True:
        function_name, task, new_dataset = pickle.loads(request_queue.get())
        dataset = dataset if new_dataset is None else new_dataset
        timer: AbstractContextManager[None] = nullcontext()
        if task.timeout and function_name == "run_task":
            timer = task_runner.enforce_timeout(
                task, lambda seconds: reply_handler.send_reply(("timer", seconds))
            )
        with timer:
            result = getattr(task_runner, function_name)(task, dataset)
        reply_handler.send_reply(("result", result))


def _read_requests(requests: BinaryIO, request_queue: SimpleQueue[bytes]) -> None:
    """Queue each request. Exit the process when the pipe closes, which it does however the parent ends."""
    try:
        while True:
            request_queue.put(pickle.load(requests))
    finally:
        _exit_worker()


def _exit_worker() -> None:
    """End this worker and the processes that it started, for a parent that cannot do so any more."""
    _send_signal(_list_descendants(os.getpid()), psutil.Process.terminate)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGTERM)
    os._exit(0)


class _ReplyHandler(logging.Handler):
    """Sends results and log messages to the parent, as tuples that start with their kind."""

    def __init__(self, pipe: BinaryIO) -> None:
        super().__init__()
        self._pipe = pipe
        self._write_lock = Lock()

    def emit(self, record: logging.LogRecord) -> None:
        self.send_reply(("log", record.levelno, record.getMessage()))

    def send_reply(self, reply: object) -> None:
        """Write `reply` to the pipe, or exit the process if the parent has ended."""
        with self._write_lock:
            try:
                self._pipe.write(pickle.dumps(reply))
                self._pipe.flush()
            except OSError:
                _exit_worker()

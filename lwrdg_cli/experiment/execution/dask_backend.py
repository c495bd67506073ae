"""Execution on a dask cluster, whose workers need this package but no access to the client's files."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from distributed import (
    Client,
    Future,
    KilledWorker,
    Scheduler,
    SchedulerPlugin,
    Worker,
    WorkerPlugin,
    as_completed,
    get_worker,
)
from distributed.security import Security
from distributed.versions import VersionMismatchWarning

from lwrdg_cli.datasets import Dataset
from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.definition import LazyDataset
from lwrdg_cli.experiment.execution.worker_pool import WorkerPool
from lwrdg_cli.experiment.planning import Task, sum_estimated_seconds
from lwrdg_cli.experiment.result_store import Outcome

_CONNECT_TIMEOUT_SECONDS = 10
_MIN_SPLIT_SECONDS = 10.0  # splitting a task repeats its shared work, which does not pay for a shorter one

_log = logging.getLogger(__name__)


@contextmanager
def run_on_cluster(
    tasks: Sequence[Task], datasets: Mapping[str, LazyDataset], address: str, expected_core_count: int
) -> Iterator[Iterator[list[Outcome]]]:
    """Submit `tasks`, and yield an iterator over each task's outcomes. Leaving the context stops them."""
    with _connect_client(address) as client:
        _check_python_versions(client)
        if not client.nthreads():
            _log.info("Waiting for a worker to join %s", address)
            client.wait_for_workers(1)
            _check_python_versions(client)
        read_release = _make_release_reader()
        release = read_release()
        _check_version("the scheduler", client.run_on_scheduler(read_release), release)
        for worker_address, worker_release in client.run(read_release).items():
            _check_version(f"the worker {worker_address}", worker_release, release)
        core_counts = client.nthreads().values()
        subtasks = split_tasks(tasks, max(sum(core_counts), expected_core_count), min(core_counts))

        loaded_datasets = {data_key: dataset.load_values() for data_key, dataset in datasets.items()}
        plugin = _RunPlugin(f"lwrdg-{uuid4().hex}", loaded_datasets, _read_user_files(tasks), release)
        client.register_plugin(_CleanupPlugin(plugin.name, client.id))
        try:
            client.register_plugin(plugin)
            futures = {
                client.submit(_run_task, plugin.name, task, priority=-index, key=f"lwrdg-{uuid4().hex}"): task
                for index, task in enumerate(subtasks)
            }
            yield _iter_outcomes(futures, address)
        finally:
            if client.status == "running":
                with suppress(OSError, ValueError):  # the scheduler has ended, or never received the plugin
                    client.unregister_worker_plugin(plugin.name)


def split_tasks(tasks: Sequence[Task], core_count: int, cores_per_worker: int) -> list[Task]:
    """Return `tasks` longest first, split where possible so that none takes over half of the run."""
    max_seconds = max(sum_estimated_seconds(tasks) / core_count / 2, _MIN_SPLIT_SECONDS)
    subtasks = [subtask for task in tasks for subtask in _split_task(task, max_seconds, cores_per_worker)]
    return sorted(subtasks, key=lambda subtask: -subtask.estimated_seconds)


def _split_task(task: Task, max_seconds: float, max_thread_count: int) -> list[Task]:
    """Add threads first, which repeat no work, and then divide the methods among subtasks."""
    if task.is_isolated:
        return [task]
    thread_count = max(1, ceil(task.estimated_seconds / max_seconds))
    if thread_count <= max_thread_count or len(task.methods) == 1:
        return [replace(task, thread_count=min(thread_count, max_thread_count))]
    methods = {key: resolved.method for key, resolved in task.methods.items()}
    keys = sorted(methods, key=lambda key: (methods[key].weighting or "", methods[key].kernel))
    return [
        subtask
        for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :])
        for subtask in _split_task(task.select_methods(half), max_seconds, max_thread_count)
    ]


@dataclass(eq=False, repr=False)
class _RunPlugin(WorkerPlugin):
    """A run's datasets and user files. Dask sends a plugin once to each worker, even a late one."""

    name: str
    datasets: dict[str, Dataset]
    user_files: dict[str, bytes]
    client_release: str

    def setup(self, worker: Worker) -> None:
        self._release = _make_release_reader()()
        # Dask attributes a worker's crash to all its tasks, so models run in separate processes.
        self._pool = WorkerPool()
        self._directory = TemporaryDirectory(dir=worker.local_directory, ignore_cleanup_errors=True)
        for name, content in self.user_files.items():
            path = Path(self._directory.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def teardown(self, worker: Worker) -> None:
        self._pool.close()
        self._directory.cleanup()

    def run_task(self, task: Task) -> list[Outcome]:
        """Run `task` with this worker's copies of the dataset and the user's files."""
        _check_version(f"the worker {get_worker().address}", self._release, self.client_release)
        methods = {}
        for key, resolved in task.methods.items():
            update = {"module_dir": Path(self._directory.name, resolved.cache_key)}
            methods[key] = replace(resolved, method=resolved.method.model_copy(update=update))
        return self._pool.run_task(replace(task, methods=methods), self.datasets[task.data_key])


@dataclass(eq=False)
class _CleanupPlugin(SchedulerPlugin):
    """Unregisters a run's worker plugin when its client disconnects, which a killed client cannot do."""

    name: str
    client_id: str

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self.client_id:
            scheduler.remove_plugin(self.name)
            if self.name in scheduler.worker_plugins:
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, self.name)


def _run_task(plugin_name: str, task: Task) -> list[Outcome]:
    plugin: Any = get_worker().plugins[plugin_name]
    return plugin.run_task(task)


def _connect_client(address: str) -> Client:
    # A UserError replaces dask's tracebacks for a lost connection, and its warning of another Python.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", r"(?s).*\| python ", VersionMismatchWarning)
    try:
        tls = Security().get_connection_args("client")
        if tls["ssl_context"] is None and (address.startswith(("tls:", "wss:")) or tls["require_encryption"]):
            raise ValueError("there are none")
    except (OSError, ValueError) as error:
        raise UserError(
            f"--scheduler: cannot use dask's TLS settings ({error}): set distributed.comm.tls.ca-file, "
            "client.cert and client.key in dask's configuration"
        ) from error
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise UserError(
            f"--scheduler: no dask scheduler answers at {address} ({cause}): "
            "give the address that `dask scheduler` printed"
        ) from error


def _check_python_versions(client: Client) -> None:
    """Reject another minor version of Python, which crashes on our bytecode. This request sends none."""
    versions: Any = client.get_versions()
    local_version = _format_python_version(versions["client"])
    _check_version("the scheduler", _format_python_version(versions["scheduler"]), local_version)
    for address, report in versions["workers"].items():
        _check_version(f"the worker {address}", _format_python_version(report), local_version)


def _format_python_version(report: Mapping[str, Any]) -> str:
    return "Python " + ".".join(report["host"]["python"].split(".")[:2])


def _check_version(node_name: str, remote_version: str, local_version: str) -> None:
    if remote_version != local_version:
        raise UserError(
            f"{node_name} has {remote_version}, but this is {local_version}: "
            "install the same version everywhere"
        )


def _iter_outcomes(futures: dict[Future, Task], address: str) -> Iterator[list[Outcome]]:
    for future in as_completed(futures, loop=next(iter(futures)).client.loop):
        task = futures.pop(future)
        try:
            yield future.result()
        except KilledWorker:
            yield task.make_failures("several dask workers in succession died while computing it")
        except (CancelledError, OSError) as error:
            raise UserError(
                f"lost the connection to the scheduler at {address}. "
                "Finished folds are stored: run the same command to resume"
            ) from error


def _read_user_files(tasks: Sequence[Task]) -> dict[str, bytes]:
    """Return the methods' source files by METHOD/PATH, where PATH is relative to the config's directory."""
    methods = {resolved.cache_key: resolved.method for task in tasks for resolved in task.methods.values()}
    return {
        f"{method_key}/{path.relative_to(method.module_dir).as_posix()}": path.read_bytes()
        for method_key, method in methods.items()
        if method.module_dir
        for path in method.find_source_files()
    }


def _make_release_reader() -> Callable[[], str]:
    """Return a nested function, which is pickled by value and so runs on a worker without lwrdg too."""

    def read_release() -> str:
        import hashlib
        import importlib.metadata
        import importlib.util
        import pathlib

        package = importlib.util.find_spec("lwrdg_cli")
        if package is None or package.origin is None:
            return "no lwrdg"
        # Installs from git share a version number across commits, so the code itself is compared too.
        sources = sorted(
            path.read_text("utf-8") for path in pathlib.Path(package.origin).parent.rglob("*.py")
        )
        digest = hashlib.sha256("".join(sources).encode()).hexdigest()
        return f"lwrdg {importlib.metadata.version('lwrdg')} (code {digest[:8]})"

    return read_release

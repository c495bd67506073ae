"""A real scheduler and real workers, on loopback and with no dashboard."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import dask
import psutil
import pytest
from distributed import Client

from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.execution import dask_backend
from lwrdg_cli.experiment.execution.runner import execute_plan
from lwrdg_cli.experiment.result_store import ResultStore
from tests.experiment.support import (
    GLOBAL,
    LOCAL,
    execute_config,
    get_scores,
    has_ended,
    make_user_method,
    plan_config,
    read_event_pids,
    read_saved_scores,
    read_store_files,
    run_cli,
    start_cli,
    start_in_new_session,
    wait_until,
    write_config,
)

LOOPBACK_OPTIONS = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


@contextmanager
def start_dask_process(directory, *arguments, **environment):
    command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK_OPTIONS]
    with (directory / "dask.log").open("a") as log:
        process = subprocess.Popen(
            command, cwd=directory, stdout=log, stderr=log, env=os.environ | environment
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def start_scheduler(directory, *arguments):
    scheduler_file = directory / "scheduler.json"
    with start_dask_process(
        directory, "scheduler", "--port=0", f"--scheduler-file={scheduler_file}", *arguments
    ) as process:
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        yield json.loads(scheduler_file.read_text())["address"], process


@contextmanager
def start_workers(address, directory, count, **environment):
    with ExitStack() as stack, Client(address, set_as_default=False) as client:
        expected = len(client.nthreads()) + count
        arguments = ["worker", address, "--nthreads=1", "--no-nanny", f"--local-directory={directory}"]
        workers = [
            stack.enter_context(start_dask_process(directory, *arguments, **environment))
            for _ in range(count)
        ]
        client.wait_for_workers(expected, timeout=300)
        yield workers
        stack.close()
        wait_until(lambda: len(client.nthreads()) <= expected - count)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Start a cluster with one worker, to which tests add others."""
    directory = tmp_path_factory.mktemp("cluster")
    with start_scheduler(directory) as (address, _), start_workers(address, directory, 1):
        yield address


def test_cluster_matches_local_scores_despite_killed_worker_and_deleted_files(address, tmp_path_factory):
    client_directory = tmp_path_factory.mktemp("client")
    event_log = tmp_path_factory.mktemp("event_log") / "event_log"
    methods = [LOCAL, GLOBAL, make_user_method("slow", seconds=0.4, event_log=event_log)]
    config = write_config(client_directory, methods, evaluation={"folds": 6})
    local = get_scores(execute_config(config))
    event_log.unlink()
    with start_workers(address, tmp_path_factory.mktemp("worker"), 1) as (killed_worker,):
        process = start_cli(config, "--scheduler", address, "--store=from-cluster")
        wait_until(lambda: read_event_pids(event_log, "started") or process.poll() is not None)
        for name in ("soil.csv", "user_models.py"):
            (client_directory / name).unlink()
        wait_until(lambda: psutil.Process(killed_worker.pid).children())
        killed_worker.kill()
        _, stderr = process.communicate(timeout=600)
    assert process.returncode == 0, stderr
    assert read_saved_scores(client_directory / "runs/mine") == local


def test_cluster_isolates_crashing_model_and_unregisters_plugin(address, tmp_path):
    config = write_config(
        tmp_path, [make_user_method("fatal", behaviour="dies"), "mean"], evaluation={"holdout": 0.4}
    )
    with Client(address, set_as_default=False) as client:
        before = client.run(lambda dask_worker: sorted(dask_worker.plugins))
        fatal, mean = execute_plan(
            plan_config(config), ResultStore(tmp_path / "runs/store"), scheduler=address
        ).items
        assert client.run(lambda dask_worker: sorted(dask_worker.plugins)) == before
    assert "died" in fatal.error and mean.arrmse == 1


def test_cluster_serialises_dataset_once(address, tmp_path, monkeypatch):
    plan = plan_config(write_config(tmp_path, ["mean", "least-squares"], evaluation={"folds": 10}))
    serialisations = []
    dataset_type = type(plan.experiment.datasets[0].source.load_values())
    monkeypatch.setattr(
        dataset_type, "__getstate__", lambda self: serialisations.append(1) or vars(self), raising=False
    )
    execute_plan(plan, None, scheduler=address).raise_for_failures(None)
    assert len(serialisations) == 1


def test_cluster_rejects_worker_with_other_version(address, tmp_path):
    (tmp_path / "lwrdg-0.0.1.dist-info").mkdir()
    (tmp_path / "lwrdg-0.0.1.dist-info/METADATA").write_text("Name: lwrdg\nVersion: 0.0.1\n")
    plan = plan_config(write_config(tmp_path))
    rejection = pytest.raises(UserError, match=r"the worker tcp://.* has lwrdg 0\.0\.1")
    with start_workers(address, tmp_path, 1, PYTHONPATH=str(tmp_path)), rejection:
        execute_plan(plan, None, scheduler=address)


@pytest.mark.filterwarnings("error::distributed.versions.VersionMismatchWarning")
def test_cluster_rejects_other_python_before_sending_functions(tmp_path, monkeypatch):
    (tmp_path / "older.py").write_text(
        "from distributed import versions\n"
        "true = versions.get_system_info()\n"
        "versions.get_system_info = lambda: true | {'python': '3.9.1.final.0'}"
    )
    for method_name in ("run", "run_on_scheduler", "register_plugin", "submit"):
        monkeypatch.delattr(Client, method_name)
    rejection = pytest.raises(UserError, match=r"the scheduler has Python 3\.9, but this is Python 3\.1\d")
    with start_scheduler(tmp_path, "--preload=older.py") as (address, _), rejection:
        execute_plan(plan_config(write_config(tmp_path)), None, scheduler=address)


@pytest.mark.parametrize(
    ("scheme", "settings", "message"),
    [
        ("tls", {}, "TLS settings .there are none.*ca-file"),
        ("tcp", {"require-encryption": True}, "TLS settings .there are none"),
        (
            "tls",
            {"tls.ca-file": "absent.pem", "tls.client.cert": "absent.pem"},
            "TLS settings .*No such file",
        ),
        ("tpc", {}, "no dask scheduler answers .*unknown address scheme"),
    ],
)
def test_connect_client_rejects_unusable_address(address, tmp_path, scheme, settings, message):
    configured = dask.config.set({f"distributed.comm.{key}": value for key, value in settings.items()})
    with configured, pytest.raises(UserError, match=message):
        execute_plan(plan_config(write_config(tmp_path)), None, scheduler=address.replace("tcp", scheme))


def test_connect_client_reports_unreachable_scheduler(tmp_path, monkeypatch):
    monkeypatch.setattr(dask_backend, "_CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(UserError, match=f"no dask scheduler answers at {address}"):
            execute_plan(plan_config(write_config(tmp_path)), None, scheduler=address)


def test_scheduler_option_reports_missing_dask(tmp_path):
    (tmp_path / "distributed.py").write_text("raise ModuleNotFoundError('distributed')")
    process = run_cli(
        write_config(tmp_path), "--scheduler=unused", env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert process.returncode == 1 and "`cluster` extra" in process.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("interruption", ["the scheduler dies", "Ctrl-C"])
def test_cluster_stores_results_before_interruption(tmp_path, interruption):
    config = write_config(tmp_path, [make_user_method("slow", seconds=1)], evaluation={"folds": 40})
    with (
        start_scheduler(tmp_path) as (address, scheduler),
        start_dask_process(tmp_path, "worker", address, "--no-nanny"),
    ):
        process = start_in_new_session(config, "--scheduler", address)
        wait_until(lambda: read_store_files(tmp_path))
        if interruption == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            scheduler.kill()
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == (130 if interruption == "Ctrl-C" else 1)
    assert "the same command" in stderr.splitlines()[-1] and "Traceback" not in stderr, stderr
    assert 0 < len(plan_config(config).stored) < 40


@pytest.mark.parametrize("stop_method", ["terminate", "kill"])
def test_cluster_stops_processes_when_client_is_gone(address, tmp_path, stop_method):
    event_log = tmp_path / "event_log"
    config = write_config(tmp_path, [make_user_method("endless", seconds=3600, event_log=event_log)])
    with Client(address, set_as_default=False) as client:

        def list_plugins():
            return [
                client.run(lambda dask_worker: sorted(dask_worker.plugins)),
                client.run_on_scheduler(lambda dask_scheduler: sorted(dask_scheduler.plugins)),
            ]

        before = list_plugins()
        process = start_cli(config, "--scheduler", address)
        wait_until(lambda: read_event_pids(event_log, "started"))
        getattr(process, stop_method)()
        process.communicate(timeout=120)
        wait_until(lambda: all(map(has_ended, read_event_pids(event_log, "started"))), timeout_seconds=60)
        wait_until(lambda: list_plugins() == before, timeout_seconds=60)


def test_cluster_uploads_user_parts(address, tmp_path):
    (tmp_path / "uploaded_metric.py").write_text("from scipy.spatial.distance import cdist")
    (tmp_path / "uploaded_kernel.py").write_text("def linear(v): return 1.0001 - v")
    method = {
        "name": "parts",
        "regressor": "mean",
        "weighting": "distance",
        "metric": "uploaded_metric.cdist",
    }
    method["grid"] = {"kernel": ["uploaded_kernel.linear"]}
    config = write_config(tmp_path, [method], evaluation={"holdout": 0.4})
    [remote] = execute_plan(plan_config(config), None, scheduler=address).items
    [local] = execute_plan(plan_config(config), None).items
    assert not remote.error
    assert remote.arrmse == local.arrmse

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from time import sleep

import psutil
import pytest

from lwrdg_cli.experiment.execution.runner import ResourceScheduler
from lwrdg_cli.experiment.execution.worker_pool import WorkerPool
from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.experiment.planning import plan_tasks
from tests.experiment.support import (
    GLOBAL,
    execute_config,
    has_ended,
    make_user_method,
    plan_config,
    read_event_pids,
    write_config,
)
from tests.platforms import needs_posix

AMPLE_BYTES = 10**12


@pytest.fixture(scope="module")
def paper_tasks():
    return plan_tasks(load_experiment("paper.yaml"), finished_keys=())


def test_assign_threads_gives_idle_cores_to_last_tasks(paper_tasks):
    assert [
        task.thread_count for task in ResourceScheduler(4, AMPLE_BYTES).assign_threads(paper_tasks[:6])
    ] == [1, 1, 1, 2, 2, 4]


@pytest.mark.parametrize(
    ("cores", "available_bytes", "max_bytes"),
    [(4, AMPLE_BYTES, 2.5e9), (16, AMPLE_BYTES, 5.5e9), (16, 2 * 10**9, 2e9)],
)
def test_reserve_resources_keeps_concurrent_tasks_within_memory(
    paper_tasks, cores, available_bytes, max_bytes
):
    scheduler, running = ResourceScheduler(cores, available_bytes), []

    def run_task(task):
        with scheduler.reserve_resources(task):
            running.append(scheduler.estimate_peak_bytes(task))
            sleep(0.001)
            total_bytes = sum(running)
            running.remove(scheduler.estimate_peak_bytes(task))
        return total_bytes

    with ThreadPoolExecutor(cores) as threads:
        assert (
            max(map(scheduler.estimate_peak_bytes, paper_tasks))
            < max(threads.map(run_task, paper_tasks))
            <= max_bytes
        )


def test_assign_threads_gives_spare_cores_to_large_task(paper_tasks):
    scheduler = ResourceScheduler(16, AMPLE_BYTES)
    largest = max(paper_tasks, key=scheduler.estimate_peak_bytes)
    assert scheduler.assign_threads([largest] * 20)[0].thread_count == 6


def test_reserve_resources_runs_oversized_task_alone(paper_tasks):
    with ResourceScheduler(4, 1000).reserve_resources(paper_tasks[0]) as idle_workers:
        assert idle_workers == 0


def test_worker_pool_stops_surplus_idle_workers(tmp_path):
    event_log = tmp_path / "event_log"
    plan = plan_config(write_config(tmp_path, [make_user_method("noting", event_log=event_log)]))
    dataset = plan.experiment.datasets[0].source.load_values()
    with closing(WorkerPool()) as workers, ThreadPoolExecutor(2) as threads:
        list(threads.map(workers.run_task, plan.tasks[:2], [dataset] * 2))
        workers.run_task(plan.tasks[2], dataset, max_idle_count=0)
        assert sorted(map(psutil.pid_exists, set(read_event_pids(event_log, "started")))) == [False, True]


@needs_posix
def test_timeout_stops_fold_and_is_retried_only_with_higher_limit(tmp_path):
    event_log = tmp_path / "event_log"
    flag = tmp_path / "hanging"
    flag.touch()
    method = make_user_method("slow", behaviour="hangs", flag=flag, event_log=event_log)

    def write_with_timeout(timeout):
        return write_config(tmp_path, [method | {"timeout": timeout}, "mean"], evaluation={"holdout": 0.4})

    slow, mean = execute_config(write_with_timeout(3)).items
    assert "timed out after 3 s" in slow.error and math.isnan(slow.arrmse) and mean.arrmse == 1
    [child_pid] = read_event_pids(event_log, "child")  # a timeout, unlike a crash, gets no second attempt
    assert has_ended(child_pid)

    flag.unlink()
    assert plan_config(write_with_timeout(3)).format_summary() == "Folds: 1 stored, 1 timed out, 0 to compute"
    assert "timed out after 2 s" in execute_config(write_with_timeout(2)).items[0].error
    assert plan_config(write_with_timeout(3), fresh=True).list_pending_methods() == ["slow", "mean"]
    assert plan_config(write_with_timeout(None)).list_pending_methods() == ["slow"]
    assert not execute_config(write_with_timeout(1e30)).items[0].error
    assert not execute_config(write_with_timeout(1e-9)).items[0].error


def test_timeout_separates_built_in_method_from_its_batch(tmp_path):
    methods = [GLOBAL | {"name": "erc", "regressor": "erc", "trees": 5000, "timeout": 0.001}]
    methods.append(GLOBAL | {"regressor": "st", "trees": 5000})
    config = write_config(tmp_path, methods, evaluation={"holdout": 0.4})
    assert {task.timeout for task in plan_config(config).tasks} == {0.001, None}
    limited, unlimited = execute_config(config).items
    assert "timed out" in limited.error and not unlimited.error


def test_timeout_is_longest_of_methods_with_same_key(tmp_path):
    methods = [GLOBAL | {"name": str(timeout), "timeout": timeout} for timeout in (9, 5)]
    assert {task.timeout for task in plan_config(write_config(tmp_path, methods)).tasks} == {9}

from itertools import groupby

import pytest

from lwrdg_cli.experiment.execution.dask_backend import split_tasks
from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.experiment.planning import plan_tasks, sum_estimated_seconds
from tests.experiment.support import make_soil_table, plan_config, write_config


@pytest.fixture(scope="module")
def paper_tasks():
    return plan_tasks(load_experiment("paper.yaml"), finished_keys=())


def list_keys(tasks):
    return sorted(key for task in tasks for key in task.methods)


def test_plan_tasks_groups_local_and_global_methods(paper_tasks):
    assert sorted(len(task.methods) for task in paper_tasks) == [2] * 180 + [20] * 180


def test_plan_tasks_orders_by_dataset(paper_tasks):
    assert len(list(groupby(task.data_key for task in paper_tasks))) == 18


def test_plan_tasks_skips_finished_keys():
    finished = set(list_keys(plan_tasks(load_experiment("table2.yaml"), ())))
    pending = plan_tasks(load_experiment("table3.yaml"), finished)
    assert {resolved.method.weighting for task in pending for resolved in task.methods.values()} == {
        "distance"
    }
    assert len(list_keys(pending)) == 18 * 5 * 10


@pytest.mark.parametrize("cores_per_worker", [1, 16])
def test_split_tasks_shortens_tasks_for_large_cluster(paper_tasks, cores_per_worker):
    parts = split_tasks(paper_tasks, 256, cores_per_worker)
    assert list_keys(parts) == list_keys(paper_tasks)
    assert max(part.thread_count for part in parts) <= cores_per_worker
    assert max(part.estimated_seconds / part.thread_count for part in parts) < max(
        task.estimated_seconds for task in paper_tasks
    )


def test_split_tasks_only_sorts_for_small_cluster(paper_tasks):
    assert split_tasks(paper_tasks, 2, 1) == sorted(paper_tasks, key=lambda task: -task.estimated_seconds)


@pytest.mark.parametrize("method", ["global-erc", "least-squares", "extra-trees"])
def test_estimated_seconds_grows_with_category_count(tmp_path, method):
    seconds = []
    for category_count in 3, 300:
        table = make_soil_table(900).assign(cover=[f"kind {row % category_count}" for row in range(900)])
        config = write_config(tmp_path, [method])
        table.to_csv(tmp_path / "soil.csv", index=False)
        seconds.append(sum_estimated_seconds(plan_config(config).tasks))
    assert seconds[1] > 1.3 * seconds[0]

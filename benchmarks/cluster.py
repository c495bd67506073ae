"""The speed-up on a cluster, projected from a finished run's measured task times.

    python -m benchmarks.cluster [DIRECTORY [CONFIG]]

The tasks are split and ordered as for `--scheduler`, and each goes to the first worker that has free cores
for it. The projection assumes that threads scale perfectly and that the network costs nothing. Each subtask
of a task that was split by method gets the measured time, scaled by its estimate over the whole task's.
"""

import sys
from pathlib import Path

from lwrdg_cli.experiment.execution.dask_backend import split_tasks
from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.experiment.planning import Task, plan_tasks
from lwrdg_cli.experiment.run_directory import iter_fold_results, read_run
from lwrdg_cli.resources import RESOURCE_ROOT

CLUSTERS = [(1, 16), (16, 1), (4, 64), (16, 16), (256, 1)]  # worker count, and cores per worker


def simulate_makespan(jobs: list[tuple[float, int]], worker_count: int, cores_per_worker: int) -> float:
    """Return when the last job ends. `jobs` has each task's CPU seconds and threads, in submission order."""
    free_times = [[0.0] * cores_per_worker for _ in range(worker_count)]
    for seconds, thread_count in jobs:
        worker = min(free_times, key=lambda times: times[thread_count - 1])
        worker[:thread_count] = [(sum(worker[:thread_count]) + seconds) / thread_count] * thread_count
        worker.sort()
    return max(map(max, free_times))


def main(directory: Path = RESOURCE_ROOT / "results/paper", config: str = "paper.yaml") -> None:
    """Print the projection for each cluster size."""
    seconds_by_key = {
        result.key: result.seconds for _, result in iter_fold_results(read_run(directory), Path(directory))
    }
    tasks = [
        task
        for task in plan_tasks(load_experiment(config), ())
        if task.methods.keys() <= seconds_by_key.keys()
    ]
    measured = [sum(seconds_by_key[key] for key in task.methods) for task in tasks]
    scale_factors = {
        key: seconds / task.estimated_seconds
        for task, seconds in zip(tasks, measured, strict=True)
        for key in task.methods
    }

    def list_jobs(subtasks: list[Task]) -> list[tuple[float, int]]:
        return [
            (task.estimated_seconds * scale_factors[next(iter(task.methods))], task.thread_count)
            for task in subtasks
        ]

    total_seconds = sum(measured)
    print(f"{len(tasks)} tasks, {total_seconds / 3600:.2f} core-hours, the longest {max(measured):.0f} s")
    print("workers  cores each  tasks  minutes  speed-up  if unsplit")
    unsplit_jobs = list_jobs(sorted(tasks, key=lambda task: -task.estimated_seconds))
    for worker_count, cores_per_worker in CLUSTERS:
        subtasks = split_tasks(tasks, worker_count * cores_per_worker, cores_per_worker)
        seconds = simulate_makespan(list_jobs(subtasks), worker_count, cores_per_worker)
        unsplit_seconds = simulate_makespan(unsplit_jobs, worker_count, cores_per_worker)
        speed_ups = f"{total_seconds / seconds:>8.1f}  {total_seconds / unsplit_seconds:>10.1f}"
        sizes = f"{worker_count:>7}  {cores_per_worker:>10}  {len(subtasks):>5}"
        print(f"{sizes}  {seconds / 60:>7.1f}  {speed_ups}")


if __name__ == "__main__":
    main(*sys.argv[1:])

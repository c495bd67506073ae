"""Shared by the benchmarks: timing, peak memory, data and output."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil
from threadpoolctl import threadpool_limits

from lwrdg_cli import load_dataset
from lwrdg_cli.experiment.cross_validation import Evaluation

ROOT = Path(__file__).parents[1]
LWRDG = [sys.executable, "-m", "lwrdg_cli"]


class Usage(NamedTuple):
    seconds: float
    megabytes: float  # the peak, over the process and its children together


def print_result(label: str, result: str) -> None:
    """Print one line of results."""
    print(f"{label:<58} {result}", flush=True)


@contextmanager
def use_one_core() -> Iterator[None]:
    """Pin this process to one core where the system can, and keep libraries to one thread."""
    process = psutil.Process()
    cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else []
    if cores:
        process.cpu_affinity(cores[-1:])
    with threadpool_limits(1):
        yield
    if cores:
        process.cpu_affinity(cores)


def measure_min_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum CPU time of `repeats` calls, which excludes compilation and most noise."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def measure_usage(command: list[str], directory: Path, **variables: str) -> Usage:
    """Run `command` in `directory`, and return its wall time and peak memory."""
    start = time.perf_counter()
    peak = 0
    quiet = subprocess.DEVNULL
    process = psutil.Popen(command, cwd=directory, env=os.environ | variables, stdout=quiet, stderr=quiet)
    while True:
        with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            if exit_code := process.wait(0.05):
                raise subprocess.CalledProcessError(exit_code, command)
            return Usage(time.perf_counter() - start, peak / 1e6)
        with suppress(psutil.NoSuchProcess):
            peak = max(
                peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
            )


def export_commit(commit: str, directory: Path) -> None:
    """Write the files of a git `commit` to `directory`."""
    archive = directory / "source.zip"
    if subprocess.call(["git", "archive", "--output", archive, commit], cwd=ROOT):
        sys.exit(f"git cannot archive commit {commit!r}")
    shutil.unpack_archive(archive, directory)


def load_first_fold(dataset: str) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return the training inputs, training targets and test inputs of the paper's first fold."""
    X, Y = load_dataset(dataset)
    training, test = Evaluation().make_folds(len(X))[0]
    return X.iloc[training], Y.iloc[training], X.iloc[test]

"""The compile cache, in new processes, and the CPU timer."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from filelock import FileLock

import lwrdg_cli
from lwrdg_cli import BaggedREPTrees, LWRDGRegressor
from lwrdg_cli.engine.cpu_timer import cpu_timer
from lwrdg_cli.engine.global_trees import _grow_trees, compile_global_trees
from lwrdg_cli.engine.local_trees import _estimate_queries, compile_local_trees

ROOT = Path(lwrdg_cli.__file__).parents[1]
PROGRAM = "from lwrdg_cli.engine.sampling import *; print(shuffle_indices(10, create_generator(1)).tolist())"
WAITING_PROGRAM = """
import filelock, os, pathlib
acquire = filelock.FileLock.acquire
def announce_and_acquire(lock):
    pathlib.Path(os.environ["NUMBA_CACHE_DIR"], "waiting").touch()
    return acquire(lock)
filelock.FileLock.acquire = announce_and_acquire
"""


def run_program(directory, cache_directory, program=PROGRAM):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory), "PYTHONPATH": str(directory)}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=True)


def list_cache_files(cache_directory):
    paths = [path for path in cache_directory.glob("*/*") if path.suffix != ".lock"]
    assert paths
    return paths


def test_cache_is_reused_until_any_engine_source_changes(tmp_path):
    package = shutil.copytree(ROOT / "lwrdg_cli", tmp_path / "lwrdg_cli")
    cold, warm = run_program(tmp_path, tmp_path / "cache"), run_program(tmp_path, tmp_path / "cache")
    assert "Compiling" in cold.stderr
    assert (warm.stdout, warm.stderr) == (cold.stdout, "")
    with (package / "engine" / "pruning.py").open("a") as source:
        source.write("\n")
    assert "Compiling" in run_program(tmp_path, tmp_path / "cache").stderr


def test_engine_runs_without_writable_cache_directory(tmp_path):
    (tmp_path / "file").touch()
    result = run_program(tmp_path, tmp_path / "file" / "cache")
    assert result.stdout.strip() == "[6, 9, 7, 8, 4, 2, 0, 3, 1, 5]"
    assert "NUMBA_CACHE_DIR" in result.stderr


@pytest.mark.parametrize("kept_fraction", [0, 0.5], ids=["empty", "truncated"])
def test_cache_replaces_corrupt_files(tmp_path, kept_fraction):
    expected = run_program(ROOT, tmp_path).stdout
    for path in list_cache_files(tmp_path):
        path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    recompiled, cached = run_program(ROOT, tmp_path), run_program(ROOT, tmp_path)
    assert (recompiled.stdout, cached.stdout, cached.stderr) == (expected, expected, "")


def test_cache_ignores_write_errors(tmp_path):
    expected = run_program(ROOT, tmp_path).stdout
    for path in list_cache_files(tmp_path):
        path.unlink()
        path.mkdir()
    assert run_program(ROOT, tmp_path).stdout == expected


def test_cache_has_separate_entries_per_cpu(tmp_path, monkeypatch):
    run_program(ROOT, tmp_path)
    before = {path: path.read_bytes() for path in list_cache_files(tmp_path)}
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    assert "Compiling" in run_program(ROOT, tmp_path).stderr
    assert before.items() < {path: path.read_bytes() for path in list_cache_files(tmp_path)}.items()


def test_compile_waits_for_process_that_holds_lock(tmp_path):
    expected = run_program(ROOT, tmp_path).stdout
    [path] = (path for path in list_cache_files(tmp_path) if path.match("create_generator-*"))
    content = path.read_bytes()
    path.unlink()
    with ThreadPoolExecutor() as threads, FileLock(path.with_suffix(".lock")):
        result = threads.submit(run_program, ROOT, tmp_path, WAITING_PROGRAM + PROGRAM)
        while not (tmp_path / "waiting").exists():
            assert not result.done()
            time.sleep(0.01)
        path.write_bytes(content)
    assert (result.result().stdout, result.result().stderr) == (expected, "")


def test_compile_functions_match_signatures_of_predictions():
    compile_local_trees()
    compile_global_trees()
    X = np.random.default_rng(0).normal(size=(20, 3))
    for model in LWRDGRegressor(k=5, trees=2), BaggedREPTrees(trees=2):
        model.fit(X, X[:, :2]).predict(X)
    assert len(_estimate_queries.signatures) == len(_grow_trees.signatures) == 1


def test_cpu_timer_excludes_compilation(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.process_time = clock.thread_time = lambda: clock.now
    monkeypatch.setattr("lwrdg_cli.engine.cpu_timer.time", clock)

    def compile_slowly():
        raise NotImplementedError

    @numba.extending.overload(compile_slowly)
    def _():
        clock.now += 60
        return lambda: 1

    start = cpu_timer.read()
    assert numba.njit(lambda: compile_slowly())() == 1
    assert clock.now >= 60
    clock.now += 5
    assert cpu_timer.read() - start == pytest.approx(5)

"""Whole commands, from start to exit: starting up, compiling, the narrow datasets, and memory on rf2.

    python -m benchmarks.commands
    python -m benchmarks.commands --first-run COMMIT    # only the demo, against a git commit

Needs two idle cores.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import LWRDG, ROOT, export_commit, measure_usage, print_result

NARROW_DATASETS_OPTION = "--datasets=andro,edm,enb,jura,scpf,sf1,sf2,slump"
FIRST_PREDICTIONS_SCRIPT = """
import numpy as np
from lwrdg_cli import BaggedREPTrees, LWRDGRegressor
X = np.random.default_rng(1).normal(size=(50, 3))
for model in LWRDGRegressor(k=10), BaggedREPTrees():
    model.fit(X, X[:, :2]).predict(X[:1])
"""
# The folds run one after another, so two that are as large as the paper's show the peak of all ten.
RF2_CONFIG = "{extends: paper.yaml, evaluation: {holdout: 0.1, seed: [1, 2]}}"


def time_demo(source_directory: Path) -> tuple[float, float]:
    """Return the demo's wall time on 2 cores with an empty compile cache, and its minimum once compiled."""
    with tempfile.TemporaryDirectory() as name:
        variables = {"PYTHONPATH": str(source_directory), "NUMBA_CACHE_DIR": name}
        command = [*LWRDG, "run", "--config=demo.yaml", "--jobs=2", "--fresh"]
        measure_usage([*command, "--dry-run"], Path(name), **variables)  # fills the file cache
        first, *later = (measure_usage(command, Path(name), **variables).seconds for _ in range(4))
    return first, min(later)


def compare_first_run(commit: str) -> None:
    """Print the speedups of the working tree's demo over that of `commit`."""
    with tempfile.TemporaryDirectory() as name:
        export_commit(commit, Path(name))
        baselines = time_demo(Path(name))
    for label, baseline, seconds in zip(["compiling", "compiled"], baselines, time_demo(ROOT), strict=True):
        print_result(
            f"demo.yaml, {label}",
            f"{baseline / seconds:.2f} times as fast ({seconds:.1f} s against {baseline:.1f})",
        )


def time_commands() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)

        def time_command(*command: str, **variables: str) -> str:
            return f"{measure_usage([*command], directory, **variables).seconds:.2f} s"

        print_result("lwrdg --help", time_command(*LWRDG, "--help"))
        for label in "first predictions, compiling", "first predictions, in a later process":
            print_result(
                label,
                time_command(
                    sys.executable, "-c", FIRST_PREDICTIONS_SCRIPT, NUMBA_CACHE_DIR=str(directory / "cache")
                ),
            )
        time_command(sys.executable, "-c", FIRST_PREDICTIONS_SCRIPT)

        for label, datasets in ("the eight narrow datasets", NARROW_DATASETS_OPTION), ("wq", "--datasets=wq"):
            paper = [*LWRDG, "run", "--config=paper.yaml", "--fresh", datasets]
            one_core, two_cores = (
                measure_usage([*paper, f"--jobs={jobs}"], directory).seconds for jobs in (1, 2)
            )
            print_result(
                f"paper.yaml on {label}, 2 cores",
                f"{two_cores:.1f} s; {one_core / two_cores:.2f} times 1 core",
            )
        for state in "first", "again":
            print_result(
                f"table3.yaml on the narrow ones, all stored, {state}",
                time_command(*LWRDG, "run", "--config=table3.yaml", NARROW_DATASETS_OPTION),
            )

        (directory / "rf2.yaml").write_text(RF2_CONFIG)
        usage = measure_usage([*LWRDG, "run", "--config=rf2.yaml", "--jobs=2", "--datasets=rf2"], directory)
        print_result("peak memory of the 22 methods on rf2, 2 cores", f"{usage.megabytes:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first-run", metavar="COMMIT")
    if commit := parser.parse_args().first_run:
        compare_first_run(commit)
    else:
        time_commands()


if __name__ == "__main__":
    main()

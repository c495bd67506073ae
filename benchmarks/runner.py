"""The overhead of `lwrdg run` over its models, and its latency in stopping on Ctrl-C.

    python -m benchmarks.runner

Needs the dataset wq. Each time is that of a whole process, from start to exit.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import LWRDG, measure_usage, print_result

ROW_COUNT = 5000
INPUT_COUNT = 50
TARGET_COUNT = 4

CONFIG = f"""
datasets: [{{path: table.csv, targets: {TARGET_COUNT}}}]
methods: [{{name: trees, regressor: sklearn.ensemble.ExtraTreesRegressor}}]
"""
BASELINE_SCRIPT = f"""
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import KFold, cross_val_predict
table = pd.read_csv("table.csv")
X, Y = table.iloc[:, :{INPUT_COUNT}], table.iloc[:, {INPUT_COUNT}:]
cross_val_predict(ExtraTreesRegressor(random_state=1), X, Y, cv=KFold(10, shuffle=True, random_state=1))
"""


def measure_overhead(directory: Path) -> str:
    random = np.random.default_rng(1)
    X = random.normal(size=(ROW_COUNT, INPUT_COUNT))
    Y = np.sin(X[:, :TARGET_COUNT]) * X[:, TARGET_COUNT : 2 * TARGET_COUNT] + random.normal(
        0, 0.1, (ROW_COUNT, TARGET_COUNT)
    )
    pd.DataFrame(np.hstack([X, Y])).add_prefix("c").to_csv(directory / "table.csv", index=False)
    (directory / "trees.yaml").write_text(CONFIG)
    baseline_seconds = measure_usage([sys.executable, "-c", BASELINE_SCRIPT], directory).seconds
    run_seconds = measure_usage([*LWRDG, "run", "--config=trees.yaml", "--jobs=1"], directory).seconds
    overhead = run_seconds / baseline_seconds - 1
    return f"{overhead:+.1%} ({run_seconds:.1f} s with the report, against {baseline_seconds:.1f} s)"


def measure_interrupt_latency(directory: Path, jobs: int) -> str:
    store = directory / f"store-{jobs}"
    command = [*LWRDG, "run", "--config=paper.yaml", "--datasets=wq", f"--jobs={jobs}", f"--store={store}"]
    process = subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL)
    while process.poll() is None and not any(store.rglob("*.json")):  # until the first result is stored
        time.sleep(0.5)
    start_time = time.perf_counter()
    process.send_signal(signal.SIGINT)
    return f"exit code {process.wait()} after {time.perf_counter() - start_time:.2f} s"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        print_result("lwrdg run over cross_val_predict, extra trees, one core", measure_overhead(Path(name)))
        if os.name == "posix":  # elsewhere one process cannot send another a Ctrl-C
            for jobs in (1, 2):
                print_result(f"Ctrl-C with --jobs {jobs}", measure_interrupt_latency(Path(name), jobs))


if __name__ == "__main__":
    main()

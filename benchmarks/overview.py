"""The CPU time of every named model and every command, on a small and a large table, as Markdown rows.

    python -m benchmarks.overview [models] [commands]

The table is Friedman's first problem with three targets, a nominal input and missing values. A command's time
includes its imports and its workers. Each model runs once before it is timed, which compiles its code.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil

from benchmarks.measuring import LWRDG, measure_min_seconds, use_one_core
from lwrdg_cli.methods.factory import fit_predict
from lwrdg_cli.methods.spec import NAMED_METHODS, Method

ROW_COUNTS = 200, 2000
TARGETS = ["y0", "y1", "y2"]
GLOBAL_NAMES = "least-squares", "pls", "svr", "svr-chain", "extra-trees", "random-forest", "gradient-boosting"
TREE_NAMES = "global-st", "global-sst", "global-erc", "rlc"
LOCAL_NAMES = "knn", "lwrdg-sst-linear", "lwrdg-erc-linear", "local-pls", "local-auto"
METHODS = {f"`{name}`": NAMED_METHODS[name] for name in (*GLOBAL_NAMES, *TREE_NAMES, *LOCAL_NAMES, "auto")}
METHODS["`ridge`"] = Method(regressor="ridge")
METHODS |= {
    f"local `{name}`": Method(regressor=name, weighting="gravitation") for name in ("least-squares", "ridge")
}
METHODS |= {
    f"`knn` with `metric: {name}`": Method(regressor="mean", weighting="uniform", metric=name)
    for name in ("manhattan", "mahalanobis", "pls", "forest")
}
CONFIG = "{datasets: [{name: table, path: train.csv, targets: 3}], methods: [global-st, knn, least-squares]}"
COMMANDS = [
    "--help",
    "data list",
    "folds --config config.yaml --out folds",
    "run --config config.yaml --dry-run",
    "run --config config.yaml --jobs 1 --out run --fresh",
    "run --config config.yaml --jobs 1 --out run",
    "report run",
    "compare run",
    "evaluate train.csv --targets 3 --jobs 1",
    "predict train.csv new.csv --targets 3",
    "fit train.csv --targets 3 --out model.lwrdg",
    "predict --model model.lwrdg new.csv --interval 0.9",
]


def make_tables(row_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a training table of 20 inputs, and a tenth as many new rows."""
    generator = np.random.default_rng(row_count)
    inputs = generator.uniform(size=(row_count + row_count // 10, 19))
    codes = generator.integers(8, size=len(inputs))
    table = pd.DataFrame(inputs).add_prefix("x").mask(generator.uniform(size=inputs.shape) < 0.01)
    table["kind"] = pd.Categorical.from_codes(codes, list("abcdefgh"))
    for index, target in enumerate(TARGETS):
        a, b, c, d, e = inputs[:, index : index + 5].T
        signal = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + codes
        table[target] = signal + generator.normal(size=len(inputs))
    return table[:row_count], table[row_count:].drop(columns=TARGETS)


def time_method(method: Method, row_count: int) -> float:
    """Return the CPU seconds of tuning, fitting and predicting."""
    table, new = make_tables(row_count)
    X = table.drop(columns=TARGETS)
    return measure_min_seconds(partial(fit_predict, [method], X, table[TARGETS], new, seed=1, n_jobs=1), 1)


def time_command(command: str, directory: Path) -> float:
    """Return the CPU seconds of `lwrdg COMMAND` and its workers."""
    start = psutil.Process().cpu_times()
    subprocess.run([*LWRDG, *command.split()], cwd=directory, check=True, capture_output=True)
    end = psutil.Process().cpu_times()
    return end.children_user + end.children_system - start.children_user - start.children_system


def print_row(label: str, times: list[float]) -> None:
    print(f"| {label} |", *(f"{seconds:.2f} |" for seconds in times), flush=True)


def time_methods() -> None:
    for label, method in METHODS.items():
        time_method(method, ROW_COUNTS[0])
        print_row(label, [time_method(method, row_count) for row_count in ROW_COUNTS])


def time_commands() -> None:
    with TemporaryDirectory() as name:
        directories = [Path(name, str(row_count)) for row_count in ROW_COUNTS]
        for directory, row_count in zip(directories, ROW_COUNTS, strict=True):
            directory.mkdir()
            (directory / "config.yaml").write_text(CONFIG)
            for table, file_name in zip(make_tables(row_count), ["train.csv", "new.csv"], strict=True):
                table.round(4).to_csv(directory / file_name, index=False)
        for command in COMMANDS:
            print_row(f"`{command}`", [time_command(command, directory) for directory in directories])


def main() -> None:
    parts = sys.argv[1:] or ["models", "commands"]
    with use_one_core():
        if "models" in parts:
            time_methods()
        if "commands" in parts:
            time_commands()


if __name__ == "__main__":
    main()

"""Time, memory and file size of a saved model on spectra of 700 inputs.

    python -m benchmarks.saved_model [METHOD ...]

Times are CPU seconds on one core. The start-up ratio is that of `predict --model` on 200 rows to importing
the libraries, and should be at most 2.
"""

import resource
import subprocess
import sys
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.measuring import LWRDG, measure_min_seconds, print_result, use_one_core
from lwrdg_cli import fit_model, load_model, save_model
from lwrdg_cli.datasets import ColumnOptions
from lwrdg_cli.experiment.predict import predict_rows

INPUT_COUNT = 700
TRAINING_ROW_COUNT = 500
LARGE_ROW_COUNT = 100_000
TARGETS = ["carbon", "nitrogen", "clay"]
IMPORT_COMMAND = [sys.executable, "-c", "import pandas, numba, sklearn.ensemble"]


def make_spectra(row_count: int, seed: int) -> pd.DataFrame:
    """Return noisy mixtures of Gaussian bands, with targets that depend on their concentrations."""
    generator = np.random.default_rng(seed)
    concentrations = generator.uniform(size=(row_count, 12))
    bands = np.exp(-(((np.linspace(0, 11, INPUT_COUNT) - np.arange(12)[:, None]) / 0.8) ** 2))
    spectra = concentrations @ bands + generator.normal(0, 0.01, (row_count, INPUT_COUNT))
    table = pd.DataFrame(spectra.round(3), columns=[f"nm{1100 + 2 * index}" for index in range(INPUT_COUNT)])
    targets = concentrations[:, :3] + concentrations[:, 3:6] * concentrations[:, 6:9]
    return table.join(pd.DataFrame(targets + generator.normal(0, 0.05, targets.shape), columns=TARGETS))


def measure_command_seconds(command: list[str], repeats: int) -> float:
    """Return the minimum CPU time of `repeats` runs of `command`."""
    times = []
    for _ in range(repeats):
        start = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, check=True, capture_output=True)
        end = resource.getrusage(resource.RUSAGE_CHILDREN)
        times.append(end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime)
    return min(times)


def measure_method(method: str, tables: dict[int, pd.DataFrame], directory: Path) -> None:
    """Print the figures of `method` on `tables`, which are in `directory` as ROWS.csv too."""
    path = directory / f"{method}.lwrdg"
    save_model(fit_model(make_spectra(TRAINING_ROW_COUNT, seed=0), TARGETS, method), path)
    print_result(f"{method}: file size", f"{path.stat().st_size / 1e6:.1f} MB")
    print_result(f"{method}: load_model", f"{measure_min_seconds(lambda: load_model(path)):.3f} s")
    model = load_model(path)
    for row_count, table in tables.items():
        repeats = 1 if row_count == LARGE_ROW_COUNT else 3
        python_seconds = measure_min_seconds(lambda table=table: model.predict(table), repeats)
        command = [*LWRDG, "predict", "--model", str(path), str(directory / f"{row_count}.csv")]
        command_seconds = measure_command_seconds(command, repeats)
        print_result(
            f"{method}: {row_count:,} rows", f"Python {python_seconds:.3f} s, CLI {command_seconds:.2f} s"
        )
        if row_count == 200:
            ratio = command_seconds / measure_command_seconds(IMPORT_COMMAND, repeats)
            print_result(f"{method}: start-up ratio", f"{ratio:.2f}")
    for row_count in (LARGE_ROW_COUNT // 40, LARGE_ROW_COUNT // 10):
        new_rows = model.read_rows(tables[LARGE_ROW_COUNT][:row_count], ColumnOptions())
        tracemalloc.start()
        predict_rows(model, new_rows, 0.9)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print_result(f"{method}: memory beyond the table, {row_count:,} rows", f"{peak_bytes / 1e6:.0f} MB")


def main() -> None:
    """Measure the methods of the command line, or else `auto` and `pls`."""
    tables = {count: make_spectra(count, seed=1).drop(columns=TARGETS) for count in (1, 200, LARGE_ROW_COUNT)}
    with TemporaryDirectory() as directory, use_one_core():
        for row_count, table in tables.items():
            header = ",".join(table)
            np.savetxt(Path(directory, f"{row_count}.csv"), table, "%.3f", ",", header=header, comments="")
        for method in sys.argv[1:] or ["auto", "pls"]:
            measure_method(method, tables, Path(directory))


if __name__ == "__main__":
    main()

"""Reading time and memory on synthetic tables of rf2's shape and ten times its rows, and name matching."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread

import numpy as np
import pandas as pd
import psutil

from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.datasets.catalogue import CATALOGUE
from lwrdg_cli.datasets.dataset import read_new_rows

RF2 = CATALOGUE["rf2"]
NAMES = [f"c{index}" for index in range(RF2.input_count + RF2.target_count)]
HEADERS = {
    "arff": "@relation r\n" + "".join(f"@attribute {name} numeric\n" for name in NAMES) + "@data\n",
    "csv": ",".join(NAMES) + "\n",
}


def generate_rows() -> str:
    random = np.random.default_rng(1)
    values = random.uniform(0, 999, (RF2.row_count, len(NAMES))).round(2)
    values[:, : RF2.input_count][random.random((RF2.row_count, RF2.input_count)) < 0.05] = np.nan
    return pd.DataFrame(values).to_csv(header=False, index=False, na_rep="?", lineterminator="\n")


def read_with_lwrdg(path: Path) -> None:
    read_dataset(path, ColumnOptions(RF2.target_count))


def read_with_pandas(path: Path) -> None:
    pd.read_csv(path, na_values="?")


def measure_cost(read: Callable[[Path], None], path: Path) -> tuple[float, float]:
    """Return the CPU seconds and the peak memory growth in megabytes."""
    process, finished = psutil.Process(), Event()
    sizes = [process.memory_info().rss]

    def sample_memory() -> None:
        while not finished.wait(0.01):
            sizes.append(process.memory_info().rss)

    Thread(target=sample_memory).start()
    start_time = time.process_time()
    try:
        read(path)
    finally:
        finished.set()
    return time.process_time() - start_time, (max(sizes) - sizes[0]) / 1e6


def measure_in_subprocess(read: Callable[[Path], None], path: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure_cost, read, path).result()


def time_name_matching(column_count: int, directory: Path) -> float:
    """Return the CPU seconds to read new rows whose names differ in letter case from the training file's."""
    table = pd.DataFrame(np.random.default_rng(1).random((10, column_count))).add_prefix("c")
    table.to_csv(directory / "train.csv", index=False)
    table.rename(columns=str.upper).to_csv(directory / "new.csv", index=False)
    dataset = read_dataset(directory / "train.csv", options := ColumnOptions(1))
    start_time = time.process_time()
    read_new_rows(directory / "new.csv", dataset.schema, options)
    return time.process_time() - start_time


def main() -> None:
    rows = generate_rows()
    print(f"Reading {RF2.row_count:,} rows of {len(NAMES)} columns, and ten times as many")
    print(f"{'':16}{'CPU s':>7}{'MB':>6}{'10x: CPU s':>12}{'MB':>6}{'time ratio':>12}{'memory ratio':>14}")
    readers = [
        ("ARFF", "arff", read_with_lwrdg),
        ("CSV", "csv", read_with_lwrdg),
        ("pandas.read_csv", "csv", read_with_pandas),
    ]
    with TemporaryDirectory() as directory:
        for label, suffix, read in readers:
            path, costs = Path(directory, f"table.{suffix}"), []
            for copies in (1, 10):
                with path.open("w", encoding="utf-8") as file:
                    file.writelines([HEADERS[suffix], *[rows] * copies])
                costs.append(measure_in_subprocess(read, path))
            (seconds, size), (large_seconds, large_size) = costs
            print(
                f"{label:16}{seconds:7.1f}{size:6.0f}{large_seconds:12.1f}{large_size:6.0f}"
                f"{large_seconds / seconds:12.1f}{large_size / size:14.1f}"
            )
        narrow_seconds, wide_seconds = (time_name_matching(count, Path(directory)) for count in (500, 5000))
    print(f"Matching 500 and 5,000 names: {narrow_seconds:.2f} and {wide_seconds:.2f} CPU s")


if __name__ == "__main__":
    main()

"""The CPU time of selecting the split, by the table's size. Writes results/splits/scaling.csv.

    python -m benchmarks.split_scaling

A fifth of the inputs are integers with repeating values, the first is a subject with five rows, and the
target is autocorrelated, so that both the groups and the file's order are probed.
"""

from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd

from lwrdg_cli.models.split_selection import Rows, select_splitter

OUTPUT_PATH = Path("results/splits/scaling.csv")
SHAPES = [(500, 50), (5000, 50), (10_000, 50), (100_000, 50), (5000, 500)]


def measure_shape(row_count: int, input_count: int) -> dict[str, float]:
    """Time the selection without new rows, and with new rows that are a random sample."""
    generator = np.random.default_rng(0)
    values = generator.normal(size=(row_count + 200, input_count))
    values[:, : input_count // 5] = (5 * values[:, : input_count // 5]).round()
    values[:, 0] = generator.permutation(len(values)) // 5
    values[:, -1] = np.sin(np.arange(len(values)) / 9)
    intercepts = generator.normal(size=len(values))[values[:, 0].astype(int)]
    targets = (values[:, -1] + intercepts)[:, None]
    inputs = pd.DataFrame(values).add_prefix("x")
    is_new = generator.permutation(len(values)) < 200
    rows = Rows(inputs[~is_new])
    result: dict[str, float] = {"row_count": row_count, "input_count": input_count}
    for name, new_rows in (("seconds", None), ("seconds_with_new_rows", Rows(inputs[is_new]))):
        start = process_time()
        select_splitter(rows, targets[~is_new], 1, new_rows=new_rows)
        result[name] = process_time() - start
    return result


def main() -> None:
    """Measure each shape, after one call that loads the libraries."""
    measure_shape(*SHAPES[0])
    OUTPUT_PATH.parent.mkdir(exist_ok=True)
    pd.DataFrame([measure_shape(*shape) for shape in SHAPES]).to_csv(
        OUTPUT_PATH, index=False, float_format="%.2f"
    )
    print(OUTPUT_PATH.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()

"""How a local model's time and memory grow with the training rows.

python -m benchmarks.scaling
"""

import tracemalloc

import numpy as np

from benchmarks.measuring import measure_min_seconds, print_result, use_one_core
from lwrdg_cli import LWRDGRegressor

INPUT_COUNT, TARGET_COUNT, QUERY_COUNT = 10, 3, 1000


def measure_model(row_count: int) -> np.ndarray:
    """Return the seconds of `fit` and of `predict`, and their peak megabytes, compiled code included."""
    random = np.random.default_rng(1)
    X = random.normal(size=(row_count + QUERY_COUNT, INPUT_COUNT))
    Y = (
        np.sin(X[:row_count, :TARGET_COUNT])
        + X[:row_count, TARGET_COUNT : 2 * TARGET_COUNT]
        + random.normal(0, 0.1, (row_count, TARGET_COUNT))
    )
    model = LWRDGRegressor(regressor="erc", n_jobs=1)
    fit_seconds = measure_min_seconds(lambda: model.fit(X[:row_count], Y), 1)
    predict_seconds = measure_min_seconds(lambda: model.predict(X[row_count:]), 2)
    tracemalloc.start()
    model.fit(X[:row_count], Y).predict(X[row_count:])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return np.array([fit_seconds, predict_seconds, peak / 1e6])


def main() -> None:
    with use_one_core():
        measure_model(100)  # compiles
        small, large = measure_model(10_000), measure_model(100_000)
    for quantity, unit, small_value, large_value in zip(
        ("fit", "predict", "memory"), ("s", "s", "MB"), small, large, strict=True
    ):
        print_result(
            f"100,000 rows against 10,000: {quantity}",
            f"{large_value / small_value:.1f} times ({large_value:.2f} {unit} against {small_value:.2f})",
        )


if __name__ == "__main__":
    main()

"""The planner's estimated time over the measured time, for one fold of synthetic tables of extreme shapes.

python -m benchmarks.estimates
"""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.measuring import measure_min_seconds, print_result, use_one_core
from lwrdg_cli.methods.cost import estimate_seconds
from lwrdg_cli.methods.factory import fit_predict
from lwrdg_cli.methods.spec import NAMED_METHODS

METHODS = "lwrdg-erc-linear", "global-erc", "extra-trees", "knn", "auto"


def make_synthetic_tables() -> dict[str, tuple[pd.DataFrame, pd.DataFrame]]:
    random = np.random.default_rng(1)

    def make_table(inputs: np.ndarray, target_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        signal = np.tanh(inputs @ random.normal(size=(inputs.shape[1], target_count)))
        noisy = signal + random.normal(0, 0.5, signal.shape)
        return pd.DataFrame(inputs).add_prefix("x"), pd.DataFrame(noisy).add_prefix("y")

    X, Y = make_table(random.normal(size=(4000, 5)), 2)
    return {
        "2,000 ordinary rows": make_table(random.normal(size=(2000, 20)), 3),
        "3,000 categories": (X.assign(kind=pd.Categorical(random.permutation(len(X)) % 3000)), Y),
        "200 targets": make_table(random.normal(size=(150, 10)), 200),
        "3 yes/no inputs": make_table(random.integers(2, size=(5000, 3)).astype(float), 2),
        "10 yes/no inputs": make_table(random.integers(2, size=(5000, 10)).astype(float), 2),
    }


def measure_seconds(
    names: list[str], X: pd.DataFrame, Y: pd.DataFrame, queries: pd.DataFrame
) -> tuple[float, float]:
    """Return the estimated and the measured time of the named methods, run together on one fold."""
    methods = [NAMED_METHODS[name] for name in names]
    category_count = sum(column.nunique() for _, column in X.select_dtypes("category").items())
    estimate = estimate_seconds(methods, len(X), len(queries), X.shape[1], Y.shape[1], category_count)
    return estimate, measure_min_seconds(partial(fit_predict, methods, X, Y, queries, seed=1, n_jobs=1), 1)


def main() -> None:
    tables = make_synthetic_tables()
    with use_one_core():
        X, Y = tables["2,000 ordinary rows"]
        for name in METHODS:
            measure_seconds([name], X[5:50], Y[5:50], X[:5])  # compiles and imports
        for shape, (X, Y) in tables.items():
            test_count = len(X) // 10
            for name in METHODS:
                estimate, measured = measure_seconds([name], X[test_count:], Y[test_count:], X[:test_count])
                print_result(
                    f"{name} on {shape}", f"{estimate / measured:.2f} ({estimate:.2f} s for {measured:.2f})"
                )


if __name__ == "__main__":
    main()

"""The workloads that `benchmarks.release` times. Prints one JSON object per workload.

The default workloads use only the public API, so that they run on any commit. `--paper` adds a projection of
`paper.yaml`, which calls the engine directly and therefore needs the working tree's code.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd

from lwrdg_cli import EnsembleOfRegressorChains, LWRDGRegressor, load_dataset

KS = 10, 20, 40, 80
# The cost of the inner folds, in neighbour searches of the whole training set and in queries.
TUNING_SEARCHES, TUNING_QUERIES = 3.2, 30

prediction_digest = sha256()


def time_predictions(predict: Callable[[], object]) -> float:
    """Return the CPU seconds of `predict()`, and add its predictions to `prediction_digest`."""
    start = time.process_time()
    predictions = predict()
    seconds = time.process_time() - start
    if isinstance(predictions, np.ndarray):
        prediction_digest.update(predictions.tobytes())
    return seconds


def print_timing(group: str, label: str, seconds: float) -> None:
    """Print a timing, with the digest of all predictions so far."""
    timing = {"group": group, "label": label, "seconds": seconds, "digest": prediction_digest.hexdigest()}
    print(json.dumps(timing), flush=True)


@cache
def load_fold(dataset: str) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return the training inputs, training targets and test inputs of a random 10% holdout."""
    X, Y = load_dataset(dataset)
    test, training = np.split(np.random.default_rng(1).permutation(len(X)), [len(X) // 10])
    return X.iloc[training], Y.iloc[training], X.iloc[test]


def compile_engine() -> None:
    """Make a first local and a first global prediction."""
    X = np.random.default_rng(1).normal(size=(50, 3))
    for model in LWRDGRegressor(k=10, n_jobs=1), EnsembleOfRegressorChains(n_jobs=1):
        model.fit(X, X[:, :2]).predict(X[:1])


def time_local_erc(dataset: str, k: int) -> float:
    """Time `predict` of local ERC, on at most 2,000 training rows."""
    X, Y, queries = load_fold(dataset)
    model = LWRDGRegressor(k=k, n_jobs=1).fit(X[:2000], Y[:2000])
    return time_predictions(lambda: model.predict(queries[: 240 // Y.shape[1]]))


def time_global_erc(dataset: str) -> float:
    """Time `fit` and `predict` of global ERC with 2 trees."""
    X, Y, queries = load_fold(dataset)
    return time_predictions(lambda: EnsembleOfRegressorChains(trees=2, n_jobs=1).fit(X, Y).predict(queries))


def time_binary_inputs(row_count: int) -> float:
    """Time a local model on three binary inputs, where most rows are duplicates."""
    random = np.random.default_rng(1)
    X = random.integers(0, 2, (row_count, 3)).astype(float)
    Y = X[:, :2] + random.normal(size=(row_count, 2))
    return time_predictions(lambda: LWRDGRegressor(n_jobs=1).fit(X, Y).predict(X[: row_count // 10]))


def estimate_fold_seconds(dataset: str, chosen_ks: pd.Series) -> float:
    """Extrapolate one fold of the 22 methods from one search, a few queries at each k and a few trees."""
    # Late imports: other commits may not have these names.
    from lwrdg_cli.engine.global_trees import predict_global
    from lwrdg_cli.engine.kernels import Kernel
    from lwrdg_cli.engine.local_trees import predict_local
    from lwrdg_cli.engine.neighbour_weighter import NeighbourWeighter
    from lwrdg_cli.engine.target_plan import MultiTargetStrategy
    from lwrdg_cli.engine.weighting import Weighting
    from lwrdg_cli.models.base import encode_training

    X, Y, test = load_fold(dataset)
    encoder, training = encode_training(X, Y)
    queries = encoder.transform(test)
    tree_count = 1 if len(X) > 2000 else 5
    strategies = MultiTargetStrategy("sst"), MultiTargetStrategy("erc")
    total = time_predictions(lambda: predict_global(training, queries, strategies, tree_count, 1, 1))
    total *= 100 / tree_count
    weightings = [
        Weighting(name, kernel.name, k)
        for name in ("gravitation", "distance")
        for kernel in Kernel
        for k in KS
    ]
    start = time.process_time()
    weighter = NeighbourWeighter(training, weightings, 1)
    total += (time.process_time() - start) * (1 + TUNING_SEARCHES)
    for k in KS:
        methods = [
            (weighting, strategy) for weighting in weightings if weighting.k == k for strategy in strategies
        ]
        # 20 trees cost a fifth of what 100 do.
        seconds = 5 * time_predictions(partial(predict_local, weighter, queries[:5], methods, 20, 1, 1))
        query_count = TUNING_QUERIES + len(queries) * chosen_ks.between(k / 2 + 1, k).mean()
        total += seconds / len(queries[:5]) * query_count
    return total


def main() -> None:
    print_timing("compiling", "first local and global predictions", time_predictions(compile_engine))
    for dataset in "enb", "jura", "wq", "atp1d", "scm20d", "scm1d":
        for k in KS:
            print_timing("local ERC", f"{dataset}, k = {k}", time_local_erc(dataset, k))
    for dataset in "rf1", "scm20d", "scm1d":
        print_timing("global ERC", dataset, time_global_erc(dataset))
    print_timing("three binary inputs", "2,000 rows", time_binary_inputs(2000))
    if "--paper" in sys.argv:
        folds = pd.read_csv(Path(__file__).parents[1] / "results/paper/folds.csv")
        ks_by_dataset = folds.dropna(subset="k").groupby("dataset")["k"]
        seconds = sum(estimate_fold_seconds(dataset, ks) for dataset, ks in ks_by_dataset)
        print_timing("paper.yaml", "ten folds, projected", 10 * seconds)


if __name__ == "__main__":
    main()

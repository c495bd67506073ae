"""The engine against the forests of scikit-learn and scikit-learn-intelex, on one core.

    python -m benchmarks.engine [--headline]

The baseline for local ERC is what a Python user would write: per query, a forest on its neighbours for each
link of each chain. One link of median width is timed, and multiplied by the number of links. The forests get
no weights, with which scikit-learn-intelex would fall back to scikit-learn.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from math import factorial
from statistics import geometric_mean, mean

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import minmax_scale

from benchmarks.measuring import load_first_fold, measure_min_seconds, print_result, use_one_core
from lwrdg_cli import BaggedREPTrees, LWRDGRegressor

HEADLINE_DATASETS = ["enb", "jura", "wq", "atp1d", "scm20d", "scm1d"]
OTHER_CASES = [
    ("edm", 25),
    ("slump", 70),
    ("sf1", 30),
    ("sf2", 100),
    ("scpf", 15),
    ("atp7d", 120),
    ("oes97", 35),
]
OTHER_CASES += [("osales", 65), ("rf1", 150), ("rf2", 30)]
QUERY_COUNT = 60
# scikit-learn shares no work between trees. Its extension bins the inputs once, so it needs more of them.
LARGE_TABLE_TREE_COUNTS = {"scikit-learn": 3, "scikit-learn-intelex": 30}


def encode_categories(X: pd.DataFrame) -> np.ndarray:
    return X.apply(lambda column: column.cat.codes if column.dtype == "category" else column).to_numpy(float)


def load_peers() -> dict[str, type]:
    """Return the random forest of scikit-learn, and that of scikit-learn-intelex if it is installed."""
    peers = {"scikit-learn": RandomForestRegressor}
    if find_spec("sklearnex"):
        peers["scikit-learn-intelex"] = import_module("sklearnex.ensemble").RandomForestRegressor
    else:
        print_result("scikit-learn-intelex", "not installed")
    return peers


def time_forest(peer: type, tree_count: int, X: np.ndarray, y: np.ndarray, queries: np.ndarray) -> float:
    """Return the CPU seconds in which a forest of `peer` fits and predicts."""
    forest = peer(tree_count, min_samples_leaf=2, n_jobs=1)
    return measure_min_seconds(lambda: forest.fit(X, y).predict(queries), 2 if len(X) < 1000 else 1)


def time_local_peer(peer: type, X: pd.DataFrame, Y: pd.DataFrame, k: int) -> float:
    """Return the peer's CPU seconds per query, without its neighbour search."""
    inputs, targets = encode_categories(X), Y.to_numpy()
    scaled, target_count = minmax_scale(np.nan_to_num(inputs)), targets.shape[1]
    neighbours = NearestNeighbors(n_neighbors=k).fit(scaled).kneighbors(scaled[:3])[1]
    features = np.hstack([inputs, targets[:, : target_count // 2]])
    link_count = target_count * min(10, factorial(target_count))
    return link_count * mean(
        time_forest(peer, 100, features[rows], targets[rows, -1], features[:1]) for rows in neighbours
    )


def print_speedups(label: str, engine_seconds: float, peer_seconds: dict[str, float]) -> dict[str, float]:
    """Print and return the engine's speedup over each peer."""
    speedups = {name: seconds / engine_seconds for name, seconds in peer_seconds.items()}
    print_result(label, f"{engine_seconds * 1e3:.2f} ms; {format_speedups(speedups)}")
    return speedups


def format_speedups(speedups: dict[str, float]) -> str:
    return ", ".join(f"{speedup:,.1f} times {name}" for name, speedup in speedups.items())


def compare_local_erc(dataset: str, k: int, peers: dict[str, type]) -> dict[str, float]:
    """Compare the time of one query of local ERC."""
    X, Y, queries = load_first_fold(dataset)
    queries = queries[:QUERY_COUNT]
    model = LWRDGRegressor(regressor="erc", k=k, n_jobs=1).fit(X, Y)
    engine_seconds = measure_min_seconds(lambda: model.predict(queries), 2) / len(queries)
    peer_seconds = {name: time_local_peer(peer, X, Y, k) for name, peer in peers.items()}
    return print_speedups(f"local ERC, {dataset}, k = {k}", engine_seconds, peer_seconds)


def compare_bagging(dataset: str, peers: dict[str, type]) -> dict[str, float]:
    """Compare the time of one tree of `BaggedREPTrees`, on the first target."""
    X, Y, queries = load_first_fold(dataset)
    model = BaggedREPTrees(n_jobs=1)
    engine_seconds = measure_min_seconds(lambda: model.fit(X, Y.iloc[:, 0]).predict(queries), 2) / 100
    arrays = encode_categories(X), Y.to_numpy()[:, 0], encode_categories(queries)
    peer_seconds = {}
    for name, peer in peers.items():
        tree_count = 100 if len(X) < 1000 else LARGE_TABLE_TREE_COUNTS[name]
        peer_seconds[name] = time_forest(peer, tree_count, *arrays) / tree_count
    return print_speedups(f"a global tree, {dataset}", engine_seconds, peer_seconds)


def print_geometric_means(rows: list[dict[str, float]]) -> None:
    means = {name: geometric_mean(row[name] for row in rows) for name in rows[0]}
    print_result("geometric mean", format_speedups(means))


def time_single_calls(dataset: str) -> None:
    """Print the time of `fit`, and the overhead of predicting one query per call."""
    X, Y, queries = load_first_fold(dataset)
    queries, model = queries[:QUERY_COUNT], LWRDGRegressor(regressor="erc", k=50, n_jobs=1)
    print_result(f"fit at k = 50, {dataset}", f"{measure_min_seconds(lambda: model.fit(X, Y), 2):.3f} s")
    single_queries = [queries[row : row + 1] for row in range(len(queries))]
    batch_seconds = measure_min_seconds(lambda: model.predict(queries)) / len(queries)
    single_seconds = measure_min_seconds(lambda: [model.predict(single) for single in single_queries]) / len(
        queries
    )
    print_result(
        f"one query at a time, {dataset}",
        f"{single_seconds / batch_seconds:.1f} times its cost in a batch ({single_seconds * 1e3:.1f} ms)",
    )


def main() -> None:
    peers = load_peers()
    with use_one_core():
        print_geometric_means([compare_local_erc(dataset, 50, peers) for dataset in HEADLINE_DATASETS])
        print_geometric_means([compare_bagging(dataset, peers) for dataset in HEADLINE_DATASETS])
        if "--headline" in sys.argv:
            return
        for dataset, k in OTHER_CASES:
            compare_local_erc(dataset, k, peers)
        for dataset in ["enb", "scm1d", "rf2"]:
            time_single_calls(dataset)


if __name__ == "__main__":
    main()

"""The paper's experiment: one fold of each dataset on one core, and the whole projected from that.

python -m benchmarks.paper [DATASET...]
"""

import sys
from functools import partial

from benchmarks.measuring import load_first_fold, measure_min_seconds, print_result, use_one_core
from lwrdg_cli.datasets.catalogue import CATALOGUE
from lwrdg_cli.methods.factory import fit_predict
from lwrdg_cli.methods.registry import PAPER_METHODS
from lwrdg_cli.methods.spec import NAMED_METHODS

LOCAL_METHODS = [NAMED_METHODS[name] for name in PAPER_METHODS if NAMED_METHODS[name].weighting]
GLOBAL_METHODS = [NAMED_METHODS[name] for name in PAPER_METHODS if not NAMED_METHODS[name].weighting]


def time_first_fold(dataset: str) -> list[float]:
    fold = load_first_fold(dataset)
    return [
        measure_min_seconds(partial(fit_predict, methods, *fold, seed=1, n_jobs=1), 1)
        for methods in (LOCAL_METHODS, GLOBAL_METHODS)
    ]


def main() -> None:
    total_seconds = 0.0
    with use_one_core():
        time_first_fold("andro")  # compiles
        for dataset in sys.argv[1:] or CATALOGUE:
            local_seconds, global_seconds = time_first_fold(dataset)
            print_result(
                f"one fold of {dataset}",
                f"{local_seconds:.1f} s for the 20 local methods, {global_seconds:.1f} s for the 2 global",
            )
            total_seconds += local_seconds + global_seconds
    print_result("ten folds of each, projected", f"{10 * total_seconds / 3600:.2f} core-hours")


if __name__ == "__main__":
    main()

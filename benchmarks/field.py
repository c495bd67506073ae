"""The literature's baselines on one fold and one core: time relative to ST, and the saving from batching.

python -m benchmarks.field [DATASET...]
"""

import sys

from benchmarks.estimates import measure_seconds
from benchmarks.measuring import load_first_fold, print_result, use_one_core

ON_ESTIMATES = [
    f"global-{strategy}-{estimates}" for strategy in ("sst", "erc") for estimates in ("train", "cv")
]
NAMES = ["global-st", *ON_ESTIMATES, "rlc", "random-forest", "gradient-boosting"]


def main() -> None:
    with use_one_core():
        measure_seconds(NAMES, *load_first_fold("slump"))  # compiles and imports
        for dataset in sys.argv[1:] or ["enb", "atp7d", "rf1"]:
            fold = load_first_fold(dataset)
            unbatched_seconds = {}
            for name in NAMES:
                estimate, measured = measure_seconds([name], *fold)
                unbatched_seconds[name] = measured
                ratio_to_st = measured / unbatched_seconds["global-st"]
                ratios = f"{ratio_to_st:.1f} of ST, {measured / estimate:.1f} of the estimate"
                print_result(f"{name} on one fold of {dataset}", f"{measured:.2f} s, {ratios}")
            fraction = measure_seconds(ON_ESTIMATES, *fold)[1] / sum(
                unbatched_seconds[name] for name in ON_ESTIMATES
            )
            print_result("the four on estimates together", f"{fraction:.2f} of their times alone")


if __name__ == "__main__":
    main()

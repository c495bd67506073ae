"""The peak memory of a run on the paper's largest tasks: scm1d's global models.

    python -m benchmarks.memory [JOBS...]

Each run has as many folds as can run concurrently. A fold takes minutes.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measuring import LWRDG, measure_usage, print_result

CONFIG = (
    "{{datasets: [scm1d], methods: [global-sst, global-erc], evaluation: {{holdout: 0.1, seed: {seeds}}}}}"
)


def main() -> None:
    for job_count in map(int, sys.argv[1:] or [4, 16]):
        with TemporaryDirectory() as name:
            directory = Path(name)
            fold_count = max(job_count // 4, 1)
            (directory / "scm1d.yaml").write_text(CONFIG.format(seeds=list(range(1, fold_count + 1))))
            usage = measure_usage([*LWRDG, "run", "--config=scm1d.yaml", f"--jobs={job_count}"], directory)
        print_result(f"peak memory with {job_count} jobs", f"{usage.megabytes:.0f} MB")


if __name__ == "__main__":
    main()

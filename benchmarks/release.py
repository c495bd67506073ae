"""The working tree against a git commit, or AVX-512 against AVX2, in CPU time on the same workloads.

    python -m benchmarks.release [COMMIT]    # default: HEAD
    python -m benchmarks.release --avx2

Fails unless the predictions are bit-identical. The two sides run one after the other, so use an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.measuring import ROOT, export_commit, print_result
from lwrdg_cli.engine.simd import HAS_AVX512

AVX2_VARIABLES = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+popcnt,+lzcnt",
}


class Timing(NamedTuple):
    """One line of output of `benchmarks.samples`."""

    group: str
    label: str
    seconds: float
    digest: str  # of all predictions so far


def run_samples(source_directory: Path, *options: str, **variables: str) -> list[Timing]:
    """Run `benchmarks.samples` on the package in `source_directory`, with an empty compile cache."""
    command = [sys.executable, "-P", str(ROOT / "benchmarks/samples.py"), *options]
    with TemporaryDirectory() as cache_directory:
        variables |= {
            "PYTHONPATH": str(source_directory),
            "NUMBA_CACHE_DIR": cache_directory,
            "OMP_NUM_THREADS": "1",
        }
        output = subprocess.check_output(command, env=os.environ | variables, text=True)
    return [Timing(**json.loads(line)) for line in output.splitlines()]


def compare_timings(title: str, baselines: list[Timing], timings: list[Timing]) -> None:
    """Print the speedups over `baselines`, and exit with an error if the predictions differ."""
    print(title)
    speedups_by_group: dict[str, list[float]] = {}
    for baseline, timing in zip(baselines, timings, strict=True):
        speedup = baseline.seconds / timing.seconds
        speedups_by_group.setdefault(timing.group, []).append(speedup)
        print_result(
            f"{timing.group}: {timing.label}",
            f"{speedup:.2f} times as fast ({timing.seconds:.2f} s against {baseline.seconds:.2f})",
        )
    for group, speedups in speedups_by_group.items():
        if len(speedups) > 1:
            print_result(f"{group}: geometric mean", f"{geometric_mean(speedups):.2f} times as fast")
    if baselines[-1].digest != timings[-1].digest:
        sys.exit("The predictions differ.")
    print_result("predictions", "bit-identical")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument("commit", nargs="?", default="HEAD")
    baseline.add_argument("--avx2", action="store_true")
    arguments = parser.parse_args()
    if arguments.avx2:
        if not HAS_AVX512:
            parser.error("--avx2 needs a CPU with AVX-512 to compare against")
        baselines = run_samples(ROOT, "--paper", **AVX2_VARIABLES)
        compare_timings("AVX-512 against AVX2", baselines, run_samples(ROOT, "--paper"))
        return
    with TemporaryDirectory() as directory:
        export_commit(arguments.commit, Path(directory))
        baselines = run_samples(Path(directory))
    compare_timings(f"The working tree against {arguments.commit}", baselines, run_samples(ROOT))


if __name__ == "__main__":
    main()

"""The run time of `lwrdg report` on the paper's 396 scores, and on one table of them."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.report.support import make_paper_sized_run


def time_python(*arguments: str) -> float:
    """Return the wall time in seconds of a Python process with `arguments`."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    """Print each report's time, with and without drawing, as a ratio to the time of its imports."""
    baseline = min(time_python("-c", "import pandas, matplotlib.figure") for _ in range(2))
    print(f"Importing pandas and matplotlib takes {baseline:.2f} s; the ratios are to that.")
    print(f"{'report of':<14}{'plots drawn':>18}{'plots unchanged':>18}{'directory':>10}")
    for config in ("table3.yaml", "paper.yaml"):
        with tempfile.TemporaryDirectory() as name:
            directory = make_paper_sized_run(Path(name), config)
            times = [time_python("-m", "lwrdg_cli", "report", name) for _ in range(2)]
            byte_count = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
        columns = "".join(f"{f'{seconds:.2f} s ({seconds / baseline:.1f}x)':>18}" for seconds in times)
        print(f"{config:<14}{columns}{byte_count / 1e6:>7.1f} MB")


if __name__ == "__main__":
    main()

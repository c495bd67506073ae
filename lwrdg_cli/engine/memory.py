"""Available memory, and the memory that global trees need. Imports no numba, since planning uses it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_MAX_FOREST_BYTES = 2**30
_BYTES_PER_TREE_AND_ROW = 6  # the paper's largest trees have one 40-byte node per seven rows

_FILESYSTEM_ROOT = Path("/")
# By controller, for Linux cgroups v2 and v1: the limit file, the usage file, and the statistic of the
# page cache, which counts as used but is reclaimable.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def estimate_forest_bytes(tree_count: int, row_count: int) -> int:
    """Estimate the size of `tree_count` pruned trees that are grown on `row_count` rows."""
    return tree_count * row_count * _BYTES_PER_TREE_AND_ROW


def compute_forest_memory_limit(available_bytes: int) -> int:
    """Return the maximum bytes of trees that `predict_global` holds at a time."""
    return min(_MAX_FOREST_BYTES, available_bytes // 2)


def get_available_memory() -> int:
    """Return the bytes that this process can allocate, within the limits of a container or cluster job."""
    return min([psutil.virtual_memory().available, *_iter_cgroup_available_bytes()])


def _iter_cgroup_available_bytes() -> Iterator[int]:
    """Yield the available bytes of the process's cgroup and of each ancestor that has a readable limit."""
    with suppress(OSError):
        for line in (_FILESYSTEM_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            process_group = PurePosixPath(path.lstrip("/"))
            for group in [process_group, *process_group.parents] if controller in _CGROUP_FILES else []:
                with suppress(OSError, ValueError, KeyError):
                    yield _read_available_bytes(
                        _FILESYSTEM_ROOT / "sys/fs/cgroup" / controller / group, *_CGROUP_FILES[controller]
                    )


def _read_available_bytes(group: Path, limit_file: str, usage_file: str, cache_statistic: str) -> int:
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    used_bytes = int((group / usage_file).read_text()) - int(statistics[cache_statistic])
    return max(int((group / limit_file).read_text()) - used_bytes, 0)

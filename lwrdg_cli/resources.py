"""The resources available to the program: its packaged files, and the CPU cores."""

from functools import cache
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent
_WHEEL_RESOURCES = _PACKAGE_DIRECTORY / "shipped_files"

# Inside an installed wheel, or at the top of a checkout.
RESOURCE_ROOT = _WHEEL_RESOURCES if _WHEEL_RESOURCES.is_dir() else _PACKAGE_DIRECTORY.parent
CONFIG_DIRECTORY = RESOURCE_ROOT / "configs"
DATA_DIRECTORY = RESOURCE_ROOT / "data"


@cache  # joblib reads system files, which is too slow for each query
def count_available_cores() -> int:
    """Return the number of cores that this process may use, which a container's CPU quota limits too."""
    from joblib import cpu_count  # late: it is slow to import

    return int(cpu_count())

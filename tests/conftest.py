import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# No test may reach the real download host; this address opens no socket.
os.environ["LWRDG_DATA_URL"] = "no-download://tests"


def require_directory(variable, contents):
    """Return the directory that the environment variable names, or skip the test."""
    directory = os.environ.get(variable)
    if not directory or not Path(directory).is_dir():
        pytest.skip(f"needs {contents}: set {variable} to their directory")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def data_dir():
    return require_directory("LWRDG_DATA_DIR", "the 18 datasets")


@pytest.fixture(scope="session")
def reference_dir():
    return require_directory("LWRDG_REFERENCE_DIR", "MULAN's predictions for the 18 datasets")

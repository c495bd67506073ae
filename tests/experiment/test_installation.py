"""Installs into fresh environments, so these need a package index and a few minutes."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.experiment.support import get_unprivileged_prefix, read_saved_scores
from tests.platforms import needs_posix

CHECKOUT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, needs_posix]


def run_successfully(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """Install the command outside the checkout, and make its package directory read-only."""
    directory = tmp_path_factory.mktemp(request.param)
    venv.create(directory / "venv", with_pip=True)
    if request.param == "wheel":
        run_successfully(
            sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, CHECKOUT
        )
        (source,) = directory.glob("*.whl")
    else:
        source = f"git+{CHECKOUT.as_uri()}"
    run_successfully(directory / "venv/bin/pip", "install", "--no-compile", source)
    (package,) = directory.glob("venv/lib/*/site-packages/lwrdg_cli")
    run_successfully("chmod", "-R", "a-w", package)
    yield [*get_unprivileged_prefix(), directory / "venv/bin/lwrdg"]
    run_successfully("chmod", "-R", "u+w", package)


def test_installed_demo_runs_without_datasets(installed, tmp_path):
    environment = os.environ | {"LWRDG_DATA_DIR": str(tmp_path / "empty")}
    run_successfully(*installed, "run", "--config=demo.yaml", cwd=tmp_path, env=environment)
    scores = read_saved_scores(tmp_path / "runs/demo")
    assert scores["demo", "lwrdg-erc-linear"] < scores["demo", "mean"]


def test_installed_table_3_runs(installed, tmp_path, data_dir):
    arguments = ["--config=table3.yaml", "--datasets=slump", f"--data-dir={data_dir}"]
    assert "Table 3" in run_successfully(*installed, "run", *arguments, cwd=tmp_path)
    assert len(read_saved_scores(tmp_path / "runs/table3")) == 10


def test_installed_package_includes_paper_results(installed, tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: paper.yaml\nreuse: results/paper\nmethods: [mean]")
    listing = run_successfully(*installed, "run", "--config=mine.yaml", "--dry-run", cwd=tmp_path)
    assert "Methods to compute: mean\n" in listing

"""Keys must be stable across releases, because stored results are looked up by them."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lwrdg_cli import run
from lwrdg_cli.experiment.definition import ResolvedMethod
from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.experiment.planning import make_plan
from lwrdg_cli.methods import plugins
from lwrdg_cli.methods.spec import NAMED_METHODS
from lwrdg_cli.resources import RESOURCE_ROOT
from tests.commands import invoke_cli
from tests.experiment.support import plan_config, read_saved_scores

FORMAT_1 = Path(__file__).parent / "format_1"  # written by the first release
PINNED = json.loads((FORMAT_1 / "keys.json").read_text())


@pytest.fixture(autouse=True)
def fixed_library_versions(monkeypatch):
    monkeypatch.setattr(plugins, "version", lambda name: "1.0")
    plugins.get_library_version.cache_clear()
    yield
    plugins.get_library_version.cache_clear()


def compute_keys_digest(config):
    """Return a digest of the config's keys, except those of `auto`, which change with its version."""
    keys = [str(key) for key in make_plan(load_experiment(config), None, fresh=True).pending_keys]
    return hashlib.sha256(" ".join(sorted(key for key in keys if "/auto-" not in key)).encode()).hexdigest()[
        :16
    ]


def get_method_key(name):
    method = NAMED_METHODS[name]
    settings = method.get_settings()
    return ResolvedMethod(
        method, settings | {"auto_version": 4} if "auto_version" in settings else settings
    ).cache_key


def test_named_method_keys_are_stable():
    assert {name: get_method_key(name) for name in PINNED["methods"]} == PINNED["methods"]


@pytest.mark.parametrize("config", PINNED["configs"])
def test_shipped_config_keys_are_stable(config):
    assert compute_keys_digest(config) == PINNED["configs"][config]


def test_planning_loads_neither_numba_nor_scikit_learn(tmp_path):
    script = (
        "import sys; from lwrdg_cli.cli import main\n"
        "for config in ('paper', 'beyond'):\n"
        "    main(['run', '--config', config, '--dry-run'], standalone_mode=False)\n"
        "print(*sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "Estimated time" in printed
    assert not {"numba", "sklearn"} & set(printed.split())


def test_reuse_of_paper_results_leaves_no_tasks(tmp_path):
    (tmp_path / "again.yaml").write_text("extends: paper.yaml\nreuse: results/paper")
    plan = make_plan(load_experiment(str(tmp_path / "again.yaml")), None)
    assert (len(plan.reused), plan.tasks) == (3960, [])


def test_committed_field_trees_are_reused_and_reproduced(data_dir):
    methods = ["global-st", "global-sst-train", "global-sst-cv", "global-erc-train", "global-erc-cv", "rlc"]
    committed = read_saved_scores(RESOURCE_ROOT / "results/field")
    datasets = [dataset for dataset, method in committed if method == "global-erc-cv"]
    assert len(datasets) >= 16
    config = {"datasets": datasets, "methods": methods, "reuse": "results/field"}
    assert make_plan(load_experiment(config), None).tasks == []
    for row in run({"datasets": ["slump"], "methods": methods}, store=None, jobs=1).itertuples():
        assert row.arrmse == pytest.approx(committed["slump", row.method], abs=0.001)


def test_format_1_run_directory_is_reported_reused_and_overwritten(tmp_path):
    directory = shutil.copytree(FORMAT_1, tmp_path / "copy")
    output, scores = directory / "output", read_saved_scores(FORMAT_1 / "output")
    assert len(scores) == 4
    assert invoke_cli("report", output).exit_code == 0
    mean = (scores["soil (seed 1)", "near"] + scores["soil (seed 2)", "near"]) / 2
    table = (output / "table.md").read_text("utf-8")
    assert f"{mean:.3f} ±" in table and "Optimistic" in table and "too small." not in table

    (directory / "more.yaml").write_text("extends: mine.yaml\nreuse: output")
    assert "mean" not in plan_config(directory / "more.yaml").list_pending_methods()

    options = ["--store", tmp_path / "store", "--out", output, "--jobs", 1]
    assert invoke_cli("run", "--config", directory / "mine.yaml", *options).exit_code == 0
    assert read_saved_scores(output) == scores
    assert len(list((output / "predictions").iterdir())) == 4

"""Results that were computed with other library versions, and the reasons why a result is not used."""

import re
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.experiment.planning import make_plan
from lwrdg_cli.experiment.run_directory import read_run
from lwrdg_cli.experiment.run_writer import save_results
from lwrdg_cli.resources import RESOURCE_ROOT
from tests.commands import invoke_cli
from tests.experiment.support import (
    SOIL,
    USER_MODEL_SOURCE,
    execute_config,
    make_user_method,
    plan_config,
    read_saved_scores,
    read_store_files,
    write_config,
)

# A store and a run directory that commit c04cc7d wrote from mine.yaml, with scikit-learn 1.9.1.
RELEASE_FIXTURE = Path(__file__).parent / "release_c04cc7d"
OLD_VERSIONS = [{"sklearn": "1.9.1"}] * 2  # of its methods extra-trees and ridge
RIDGE = {"name": "ridge", "regressor": "sklearn.linear_model.Ridge", "params": {"alpha": 2}}


@pytest.fixture
def directory(tmp_path):
    """Copy the fixture, with its store at the default location."""
    shutil.copytree(RELEASE_FIXTURE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "runs").mkdir()
    (tmp_path / "store").rename(tmp_path / "runs/store")
    return tmp_path


def run_config(directory, config, *options):
    result = invoke_cli("run", "--config", config, "--jobs=1", *options, working_directory=directory)
    assert result.exit_code == 0, result.stderr
    return result


def test_store_of_c04cc7d_is_used_with_its_predictions(directory):
    stored_files = read_store_files(directory)
    stderr = run_config(directory, "mine.yaml", "--out=output", "--save-predictions").stderr
    assert "6 stored, 0 to compute" in stderr
    assert "4 folds computed with other library versions (sklearn 1.9.1)" in stderr
    assert read_store_files(directory) == stored_files
    assert read_saved_scores(directory / "output") == read_saved_scores(RELEASE_FIXTURE / "output")
    assert list(read_run(directory / "output").manifest.reused_versions.values()) == OLD_VERSIONS
    assert len(list((directory / "output/predictions").iterdir())) == 3


def test_manifest_keeps_original_versions_through_repeated_reuse(directory):
    original = read_run(directory / "output")
    for source, target in [("output", "second"), ("second", "third")]:
        (directory / "more.yaml").write_text(f"extends: mine.yaml\nreuse: {source}")
        stderr = run_config(directory, "more.yaml", "--store=empty", "--out", target).stderr
        assert "6 reused, 0 to compute" in stderr
        run = read_run(directory / target)
        assert run.folds.equals(original.folds)
        assert run.manifest.methods["ridge"]["code"] == {"sklearn": version("scikit-learn")}
        assert list(run.manifest.reused_versions.values()) == OLD_VERSIONS
        assert run.manifest.reused_versions.keys() < {key.rpartition("/")[0] for key in run.folds["key"]}


def test_fresh_replaces_results_of_other_versions(directory):
    assert "because of --fresh" in run_config(directory, "mine.yaml", "--fresh", "--dry-run").stdout
    assert "0 stored, 6 to compute" in run_config(directory, "mine.yaml", "--fresh").stderr
    assert read_run(directory / "runs/mine").manifest.reused_versions == {}
    stored_files = read_store_files(directory)
    assert len(stored_files) == 6 and not any(b'"1.9.1"' in content for content in stored_files.values())


def test_missing_fold_is_computed_with_installed_version(directory):
    next(path for path in read_store_files(directory) if "ridge" in path.parent.name).unlink()
    assert "5 stored, 1 to compute" in run_config(directory, "mine.yaml").stderr
    run = read_run(directory / "runs/mine")
    keys = run.folds.query("method == 'ridge'")["key"]
    assert [key.rpartition("/")[0] in run.manifest.reused_versions for key in keys] == [False, True]


def test_baselines_example_computes_only_added_method():
    page = (RESOURCE_ROOT / "docs/baselines.md").read_text("utf-8")
    config, completion = map(yaml.safe_load, re.findall(r"^```yaml\n(.*?)^```", page, re.M | re.S))
    plan = make_plan(load_experiment(config), None)
    assert plan.list_pending_methods() == ["mine"] and len(plan.pending_keys) == 18 * 10
    assert not any(dataset.skipped_methods for dataset in load_experiment(completion).datasets)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"methods": [RIDGE | {"params": {"alpha": 3}}]}, "method.params.alpha (2, now 3)"),
        ({"methods": [{"name": "ridge", "regressor": "sklearn.svm.SVR"}]}, "method.regressor ("),
        ({"evaluation": {"folds": 3}}, 'folds ("2-folds-shuffled-seed-1", now "3-folds-shuffled-seed-1")'),
        ({"datasets": [SOIL | {"targets": ["ph"]}]}, 'data ("own-76ae9b86b6938881", now "own-'),
    ],
)
def test_dry_run_names_differing_key_part(directory, change, expected):
    keys = {"methods": [RIDGE], "evaluation": {"folds": 2}, "reuse": "output"} | change
    listing = run_config(directory, write_config(directory, name="new.yaml", **keys).name, "--dry-run").stdout
    for source in (Path("runs/store"), "output"):
        assert f"Not used for ridge on soil: the closest result in {source} differs in {expected}" in listing
    assert "1.9.1" not in listing


def test_edited_user_code_is_not_reused_and_is_named(tmp_path):
    config = write_config(tmp_path, [make_user_method("mine")], evaluation={"holdout": 0.4})
    save_results(execute_config(config), tmp_path / "output")
    (tmp_path / "user_models.py").write_text(USER_MODEL_SOURCE.replace("np.median", "np.mean"))
    plan = plan_config(
        write_config(tmp_path, [make_user_method("mine")], evaluation={"holdout": 0.4}, reuse="output")
    )
    assert not plan.stored and not plan.reused
    lines = plan.describe_unused_results()
    assert len(lines) == 2 and all("differs in method.code.user_models (" in line for line in lines)


@pytest.mark.parametrize("name", ["format_1", "release_c04cc7d"])
def test_upgrade_manifest_adds_protocol_base_name_and_seed(name):
    manifest = read_run(RELEASE_FIXTURE.with_name(name) / "output").manifest
    description = next(iter(manifest.datasets.values()))
    assert description["base_name"] == "soil"
    assert (description["protocol"], description["seed"]) == ("2-folds-shuffled", 1)

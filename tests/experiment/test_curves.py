"""Methods at several fixed k."""

import numpy as np
import pandas as pd
import pytest

from lwrdg_cli import run
from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.experiment.run_directory import read_run
from lwrdg_cli.methods.spec import NAMED_METHODS
from lwrdg_cli.resources import RESOURCE_ROOT
from tests.commands import invoke_cli
from tests.experiment.support import SOIL, write_config

NEIGHBOUR_MEAN = {"name": "near", "regressor": "mean", "weighting": "distance"}


def run_config(directory, methods, *options, **keys):
    config = write_config(directory, methods, **keys)
    assert (
        invoke_cli("run", "--config", config, "--jobs", 1, *options, working_directory=directory).exit_code
        == 0
    )
    return directory / "runs/mine"


def test_curves_config_keeps_predefined_grids():
    datasets = load_experiment("curves.yaml").datasets
    grids = pd.Series(
        {dataset.name: (len(dataset.curve), dataset.curve[-1], len(dataset.folds)) for dataset in datasets}
    )
    assert grids.value_counts().to_dict() == {
        (99, 100, 10): 8,
        (20, 100, 10): 6,
        (6, 80, 10): 2,
        (6, 80, 2): 2,
    }


@pytest.mark.parametrize(
    ("methods", "dataset"),
    [
        ([NEIGHBOUR_MEAN], {"curve": "2..8 by 3"}),
        ([NEIGHBOUR_MEAN | {"k": "2..8 by 3", "best_k_on_test": True}], {}),
        ([NEIGHBOUR_MEAN | {"sweep": {"k": [2, 5, 8]}}], {}),
        ([NEIGHBOUR_MEAN | {"name": f"near-k{k}", "k": k} for k in (2, 5, 8)], {}),
    ],
    ids=["a dataset's curve", "best_k_on_test", "a sweep", "methods of their own"],
)
def test_run_writes_curve_for_several_fixed_k(tmp_path, methods, dataset):
    out = run_config(tmp_path, [*methods, "mean"], datasets=[SOIL | dataset])
    saved = read_run(out)
    assert saved.curves[["method", "k"]].to_numpy().tolist() == [["near", 2], ["near", 5], ["near", 8]]
    assert saved.scores["arrmse"].min() == pytest.approx(saved.curves["arrmse"].min())
    assert "global model" in (out / "plots/curves.soil.mean.svg").read_text("utf-8")


def test_run_labels_best_k_and_writes_mean_over_k_table(tmp_path):
    out = run_config(tmp_path, [NEIGHBOUR_MEAN, "mean"], datasets=[SOIL | {"curve": [2, 20]}])
    assert "Optimistic" in (out / "table.md").read_text("utf-8")
    mean = read_run(out).curves["arrmse"].mean()
    assert f"soil,{mean:.3f},1.000" in (out / "table-mean-over-k.csv").read_text("utf-8")


def test_run_keeps_user_file_named_curves(tmp_path):
    out = run_config(tmp_path, ["mean"])
    (out / "curves.csv").write_text("mine")
    assert (run_config(tmp_path, ["mean"]) / "curves.csv").read_text() == "mine"


@pytest.mark.parametrize(
    "keys", [{"curve": [2, 6]}, {"evaluation": {"folds": 2}}], ids=["two curves", "one curve"]
)
def test_report_add_merges_partial_runs(tmp_path, keys):
    """The result is that of one run, even if only one part has curves."""
    datasets = [SOIL | {"name": "a", "curve": [2, 4]}, SOIL | {"name": "b"} | keys]
    for name in ("a", "b", "a,b"):
        run_config(tmp_path, [NEIGHBOUR_MEAN, "mean"], "--datasets", name, "--out", name, datasets=datasets)
    assert invoke_cli("report", tmp_path / "b", "--add", tmp_path / "a").exit_code == 0
    for file in ("scores.csv", "curves.csv", "folds.csv", "manifest.json", "table.md"):
        assert (tmp_path / "b" / file).read_bytes() == (tmp_path / "a,b" / file).read_bytes()
    assert "Optimistic" in (tmp_path / "b/table.md").read_text()


@pytest.mark.parametrize("seed", range(4))
def test_run_reproduces_committed_curve_point(data_dir, seed):
    curves = read_run(RESOURCE_ROOT / "results/curves").curves
    cheap = curves[curves["dataset"].isin(["edm", "enb", "jura", "sf1", "slump", "wq"]) & (curves["k"] <= 30)]
    point = cheap.iloc[np.random.default_rng(seed).integers(len(cheap))]
    keys = NAMED_METHODS[point["method"]].model_dump(include={"regressor", "weighting", "kernel"})
    config = {"datasets": [point["dataset"]], "methods": [{"name": "one", "k": point["k"], **keys}]}
    assert run(config, store=None, jobs=1)["arrmse"].item() == pytest.approx(point["arrmse"], abs=0.001)

import json
import os
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from click.testing import CliRunner

from lwrdg_cli.cli import main
from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.run_directory import TIME_COLUMNS, Run, read_run
from lwrdg_cli.experiment.run_writer import save_results
from lwrdg_cli.resources import RESOURCE_ROOT
from tests.experiment.support import (
    LOCAL,
    SOIL,
    execute_config,
    get_scores,
    make_soil_table,
    plan_config,
    read_store_files,
    run_cli,
    write_config,
)

SPECIAL_NAMES = [
    "<script>x</script>",
    "a_b & 50%|c",
    "=1+1",
    "Été",
    "../../up",
    "/root",
    "NA",
    "007",
    "Mine",
    "mine",
]


@pytest.fixture
def invoke_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, ["run", "--jobs=1", *map(str, arguments)])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_demo_writes_run_directory(invoke_run, tmp_path):
    result = invoke_run("--config", "demo.yaml")
    assert result.exit_code == 0, result.output
    assert "lwrdg-erc-linear" in result.stdout and "1.000" in result.stdout
    assert "to compute" in result.stderr and "to compute" not in result.stdout
    out = tmp_path / "runs/demo"
    assert {".md", ".tex", ".csv", ".html"} <= {path.suffix for path in out.iterdir()}
    assert (out / "scores.csv").read_text().startswith("dataset,method,arrmse,")
    assert (out / "folds.csv").read_text().startswith("dataset,method,fold,k,arrmse,key,")


def test_saved_scores_have_full_precision_and_match_folds(tmp_path):
    results = execute_config(write_config(tmp_path, [LOCAL, "mean"]))
    save_results(results, tmp_path / "out")
    saved = read_run(tmp_path / "out")
    assert saved.scores.arrmse.tolist() == [result.arrmse for result in results.items]
    assert saved.folds.groupby("method").arrmse.mean().tolist() == pytest.approx(saved.scores.arrmse.tolist())
    assert saved.folds.k[:3].isin([5, 12]).all() and saved.folds.k[3:].isna().all()
    assert saved.manifest.core_hours["soil"] == pytest.approx(saved.folds.seconds.sum() / 3600, abs=1e-6)


def test_manifest_comparable_requires_paper_data_folds_and_settings(tmp_path, data_dir):
    methods = ["global-sst", {"name": "global-erc", "regressor": "mean"}]
    datasets = ["slump", {**SOIL, "name": "enb"}]
    for seed, comparable in [(1, ["slump"]), (2, [])]:
        config = write_config(tmp_path, methods, datasets=datasets, evaluation={"seed": seed})
        save_results(execute_config(config), tmp_path / "out")
        assert read_run(tmp_path / "out").manifest.comparable == {
            "datasets": comparable,
            "methods": ["global-sst"],
        }


def test_saved_predictions_come_from_store_with_source_rows(tmp_path):
    config = write_config(tmp_path, ["mean"])
    table = make_soil_table()
    table.loc[5, ["ph", "clay"]] = None
    table.to_csv(tmp_path / "soil.csv", index=False)
    execute_config(config)
    assert not plan_config(config, needs_predictions=True).tasks
    save_results(execute_config(config), tmp_path / "out", with_predictions=True)
    saved = pd.read_csv(tmp_path / "out/predictions/soil.mean.csv")
    assert list(saved) == ["row", "fold", "ph", "clay"]
    assert saved.row.tolist() == [row for row in range(43) if row != 5]
    for fold in range(3):
        expected = table.ph[saved.row[saved.fold != fold]].mean()
        assert saved.ph[saved.fold == fold].tolist() == pytest.approx([expected] * 14)


def test_save_results_removes_stale_predictions(tmp_path):
    out = tmp_path / "out"
    save_results(execute_config(write_config(tmp_path, ["mean", LOCAL])), out, with_predictions=True)
    (out / "predictions/my-notes.csv").touch()
    save_results(execute_config(write_config(tmp_path, ["mean", {**LOCAL, "k": 4}])), out)
    assert sorted(path.name for path in (out / "predictions").iterdir()) == ["my-notes.csv", "soil.mean.csv"]


def test_dry_run_lists_work_and_writes_nothing(invoke_run, tmp_path):
    execute_config(write_config(tmp_path, ["mean"]))
    config = write_config(tmp_path, ["mean", "knn"])
    before = read_files(tmp_path)
    listing = invoke_run("--config", config, "--dry-run").stdout
    assert "Methods to compute: knn\nFolds: 3 stored, 3 to compute. Estimated time:" in listing
    assert "0 stored, 6 to compute" in invoke_run("--config", config, "--dry-run", "--fresh").stdout
    assert read_files(tmp_path) == before


def test_stored_run_imports_neither_numba_nor_scikit_learn(tmp_path):
    config = write_config(tmp_path, [LOCAL, "knn"])
    execute_config(config)
    process = run_cli(config, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "pandas" in imported
    assert not {"numba", "sklearn"} & imported


@pytest.mark.parametrize("evaluation", [{"folds": 3}, {"folds": "leave-one-out"}], ids=str)
def test_reuse_computes_only_new_method(tmp_path, evaluation):
    finished = execute_config(write_config(tmp_path, ["knn"], name="base.yaml", evaluation=evaluation))
    save_results(finished, tmp_path / "finished")
    shutil.rmtree(tmp_path / "runs")
    config = tmp_path / "more.yaml"
    config.write_text("extends: base.yaml\nreuse: finished\nmethods: [mean]")
    assert plan_config(config).list_pending_methods() == ["mean"]
    assert plan_config(config, fresh=True).list_pending_methods() == ["knn", "mean"]
    assert get_scores(execute_config(config)) == {**get_scores(finished), ("soil", "mean"): 1}


def test_reuse_rejects_other_settings(tmp_path):
    save_results(execute_config(write_config(tmp_path, [LOCAL])), tmp_path / "finished")
    assert not plan_config(write_config(tmp_path, [{**LOCAL, "trees": 9}], reuse="finished")).reused


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("manifest.json", lambda text: json.dumps({"format": 2}), "newer lwrdg"),
        ("manifest.json", lambda text: text[:20], "corrupt"),
        ("folds.csv", lambda text: text[:-30], "corrupt"),
        ("scores.csv", lambda text: text.replace("arrmse", "score", 1), "no column 'arrmse'"),
    ],
)
def test_reuse_rejects_corrupt_run_directory(tmp_path, name, change, message):
    save_results(execute_config(write_config(tmp_path, ["mean"])), tmp_path / "finished")
    path = tmp_path / "finished" / name
    path.write_text(change(path.read_text()))
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        plan_config(write_config(tmp_path, ["knn"], reuse="finished"))


@pytest.mark.parametrize("name", ["scores.csv", "table.csv", "predictions/soil.mean.csv"])
def test_out_never_overwrites_input_file(invoke_run, tmp_path, name):
    save_results(execute_config(write_config(tmp_path)), tmp_path, with_predictions=True)
    shutil.copy(tmp_path / "soil.csv", tmp_path / name)
    config = write_config(tmp_path, datasets=[{**SOIL, "path": name}])
    before = read_files(tmp_path)
    result = invoke_run("--config", config, "--out", ".", "--save-predictions")
    assert result.exit_code == 1 and "would overwrite" in result.stderr
    assert read_files(tmp_path) == before


def test_out_never_overwrites_user_file_or_reused_run(invoke_run, tmp_path):
    (tmp_path / "scores.csv").write_text("my own scores")
    assert "which no run wrote" in invoke_run("--config", write_config(tmp_path), "--out", ".").stderr
    assert not read_store_files(tmp_path)
    save_results(execute_config(write_config(tmp_path)), tmp_path / "done")
    assert (
        "would overwrite" in invoke_run("--config", write_config(tmp_path, reuse="done"), "--out=done").stderr
    )


def test_special_names_round_trip_and_stay_inside_output_directory(invoke_run, tmp_path):
    methods = [{"name": name, "regressor": "mean"} for name in SPECIAL_NAMES]
    datasets = [{**SOIL, "name": name} for name in ("../../up", "=1+1")]
    tables = [{"name": "../table", "groups": [SPECIAL_NAMES]}]
    config = write_config(tmp_path, methods, datasets=datasets, tables=tables)
    before = read_files(tmp_path)
    out = tmp_path / "deep/down/out"
    result = invoke_run("--config", config, "--out", out, "--save-predictions")
    assert result.exit_code == 0, result.output
    assert read_run(out).scores.method.tolist() == SPECIAL_NAMES * 2
    assert not any(result.startswith("=") for result in pd.read_csv(out / "scores.csv", dtype=str).dataset)
    assert len({path.name.lower() for path in (out / "predictions").iterdir()}) == 2 * len(SPECIAL_NAMES)
    new = read_files(tmp_path).keys() - before.keys() - read_store_files(tmp_path).keys()
    assert all(path.is_relative_to(out) for path in new)


@pytest.fixture(scope="module")
def field_run():
    return read_run(RESOURCE_ROOT / "results/field")


def select_dataset(run, name, **manifest_fields):
    """Return the part of `run` that has one dataset, with other `manifest_fields`."""
    update = {"datasets": {name: run.manifest.datasets[name]}, "reused_versions": {}, **manifest_fields}
    tables = {field: getattr(run, field).query(f"dataset == {name!r}") for field in ("scores", "folds")}
    return Run(manifest=run.manifest.model_copy(update=update), **tables)


@pytest.mark.parametrize("evaluation", [{"folds": 5}, {"seed": 2}, {"seed": [1, 2]}, {"shuffle": False}])
def test_merge_datasets_rejects_other_evaluation(field_run, evaluation):
    added = select_dataset(field_run, "enb", config={"field.yaml": {"evaluation": evaluation}})
    with pytest.raises(UserError, match="differ in `evaluation`"):
        select_dataset(field_run, "edm").merge_datasets(added)


def test_merge_datasets_rejects_other_folds_of_same_dataset(field_run):
    description = field_run.manifest.datasets["enb"] | {"protocol": "2-folds-shuffled"}
    with pytest.raises(UserError, match="the `evaluation` of enb"):
        field_run.merge_datasets(select_dataset(field_run, "enb", datasets={"enb": description}))


def test_merge_datasets_records_other_library_version(field_run):
    methods = field_run.manifest.methods
    name = next(name for name in methods if "sklearn" in methods[name].get("code", {}))
    older = methods | {name: methods[name] | {"code": methods[name]["code"] | {"sklearn": "0.1"}}}
    added = select_dataset(field_run, "enb", methods=older, config={"field.yaml": {}})
    merged = select_dataset(field_run, "edm").merge_datasets(added).manifest
    [(result_key, versions)] = merged.reused_versions.items()
    assert result_key.startswith("enb-") and versions["sklearn"] == "0.1" and merged.methods == methods

    edited = methods | {name: methods[name] | {"code": {"sklearn": "0123456789abcdef"}}}
    with pytest.raises(UserError, match=f"differ in the method {name!r}"):
        field_run.merge_datasets(select_dataset(field_run, "enb", methods=edited))


def test_merge_datasets_keeps_added_times_and_drops_stale_predictions(field_run):
    times = pd.DataFrame([["enb", "knn", 1.0, 2.0]], columns=list(TIME_COLUMNS))
    run = select_dataset(field_run, "edm", predictions={"edm.knn.csv": "data/folds/replaced"})
    merged = run.merge_datasets(replace(select_dataset(field_run, "enb", timed=True), times=times))
    assert merged.manifest.timed and merged.times.equals(times) and not merged.manifest.predictions

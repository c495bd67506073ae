import json
import shutil
from pathlib import Path

import pytest

from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.execution.runner import execute_plan
from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.experiment.result_store import ResultStore
from tests.experiment.support import (
    LOCAL,
    SOIL,
    USER_MODEL_SOURCE,
    execute_config,
    get_scores,
    get_unprivileged_prefix,
    make_soil_table,
    make_user_method,
    plan_config,
    read_saved_scores,
    read_store_files,
    run_cli,
    start_cli,
    write_config,
)
from tests.platforms import needs_posix

FORMAT_1 = Path(__file__).parent / "format_1"


def test_read_result_opens_format_1_store():
    store = ResultStore(FORMAT_1 / "store")
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    assert len(expected) == 4
    for key, fields in expected.items():
        fold_result = store.read_result(key)
        assert (fold_result.k, fold_result.squared_errors) == (fields["k"], fields["squared_errors"])
        assert fold_result.predictions.tolist() == fields["predictions"]


def test_fold_key_is_readable_and_stable():
    experiment = load_experiment("table5.yaml", ["enb"])
    assert [
        next(method.iter_fold_keys(experiment.datasets[0]))[1][3] for method in experiment.methods[2:]
    ] == [
        "enb-8277d9094ccda6da/10-folds-shuffled-seed-1/erc-gravitation-linear-47007ee0b631fdf4/fold-3",
        "enb-8277d9094ccda6da/10-folds-shuffled-seed-1/erc-74ee293ee44d7bd0/fold-3",
    ]


def test_second_run_uses_stored_results(tmp_path):
    config = write_config(tmp_path, [LOCAL, "knn"])
    first = get_scores(execute_config(config))
    assert not plan_config(config).tasks
    assert get_scores(execute_config(config)) == first


def test_store_ignores_names_and_file_format(tmp_path):
    execute_config(write_config(tmp_path, [LOCAL]))
    make_soil_table().to_csv(tmp_path / "earth.tsv", index=False, sep="\t")
    earth = {**SOIL, "name": "earth", "path": "earth.tsv"}
    assert not plan_config(write_config(tmp_path, [{**LOCAL, "name": "renamed"}], datasets=[earth])).tasks


@pytest.mark.parametrize(
    "change",
    [
        {"methods": [{**LOCAL, "trees": 9}]},
        {"methods": [{**LOCAL, "k": [5, 13]}]},
        {"methods": [{**LOCAL, "tuning": {"rows": 4}}]},
        {"evaluation": {"folds": 3, "seed": 2}},
        {"evaluation": {"folds": 3, "shuffle": False}},
        {"evaluation": {"folds": 4}},
        {"datasets": [{**SOIL, "targets": ["ph"]}]},
        {"datasets": [{**SOIL, "ignore": ["depth"]}]},
    ],
    ids=str,
)
def test_store_misses_after_setting_change(tmp_path, change):
    execute_config(write_config(tmp_path, [LOCAL]))
    assert not plan_config(write_config(tmp_path, **{"methods": [LOCAL], **change})).stored


def test_store_misses_after_value_change(tmp_path):
    config = write_config(tmp_path)
    execute_config(config)
    table = make_soil_table()
    table.loc[7, "depth"] += 0.001
    table.to_csv(tmp_path / "soil.csv", index=False)
    assert not plan_config(config).stored


def test_run_rejects_modified_catalogued_file_despite_stored_results(tmp_path, data_dir):
    config = write_config(tmp_path, datasets=["slump"])
    execute_config(config)
    (tmp_path / "slump.arff").write_bytes((data_dir / "slump.arff").read_bytes().replace(b"273", b"274"))
    rejection = run_cli(config, "--data-dir", ".")
    assert rejection.returncode == 1 and "slump.arff" in rejection.stderr and not rejection.stdout


def test_edited_module_neither_reads_nor_writes_old_key(tmp_path):
    config = write_config(tmp_path, [make_user_method("mine")])
    stale_plan = plan_config(config)
    (tmp_path / "user_models.py").write_text(USER_MODEL_SOURCE.replace("np.median", "np.mean"))
    assert set(plan_config(config).pending_keys).isdisjoint(stale_plan.pending_keys)
    (result,) = execute_plan(stale_plan, ResultStore(tmp_path / "runs/store"), jobs=1).items
    assert "edited during the run" in result.error and not read_store_files(tmp_path)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: text[: len(text) // 2],
        lambda text: b"",
        lambda text: b"\0" * len(text),
        lambda text: b"[]",
        lambda text: text.replace(b'"squared_errors": [', b'"squared_errors": [1'),
        lambda text: text.replace(b'"packed_predictions": "', b'"packed_predictions": "AAAA'),
    ],
    ids=["cut", "empty", "zeros", "other JSON", "a digit more", "other predictions"],
)
def test_corrupt_result_is_reported_and_recomputed(tmp_path, caplog, corrupt):
    config = write_config(tmp_path, ["knn"])
    expected = get_scores(execute_config(config))
    path, text = read_store_files(tmp_path).popitem()
    path.write_bytes(corrupt(text))
    assert len(plan_config(config).pending_keys) == 1
    assert f"{path} is corrupt" in caplog.text
    assert get_scores(execute_config(config)) == expected
    assert not plan_config(config).tasks


def test_result_under_other_key_is_corrupt(tmp_path):
    config = write_config(tmp_path)
    execute_config(config)
    shutil.copy(*list(read_store_files(tmp_path))[:2])
    assert len(plan_config(config).pending_keys) == 1


@pytest.mark.parametrize("fresh", [False, True])
def test_newer_format_is_rejected_and_never_overwritten(tmp_path, fresh):
    config = write_config(tmp_path)
    fold_result = execute_config(config).items[0].fold_results[0]
    store = ResultStore(tmp_path / "runs/store")
    store.get_path(fold_result.key).write_text('{"format": 2, "anything": "else"}')
    before = read_store_files(tmp_path)
    with pytest.raises(UserError, match="format 2, from a newer lwrdg"):
        execute_config(config, fresh=fresh)
    with pytest.raises(UserError, match="format 2"):
        store.write_result(fold_result)
    assert read_store_files(tmp_path) == before


def test_fresh_recomputes_only_results_of_config(tmp_path):
    execute_config(write_config(tmp_path, ["least-squares"]))
    others = {path: path.stat().st_mtime_ns for path in read_store_files(tmp_path)}
    config = write_config(tmp_path, ["knn"])
    expected = get_scores(execute_config(config))
    assert len(plan_config(config, fresh=True).pending_keys) == 3
    assert get_scores(execute_config(config, fresh=True)) == expected
    assert {path: path.stat().st_mtime_ns for path in others} == others


def assert_write_error(directory, process):
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert process.stderr.splitlines()[-1].startswith(f"Error: cannot write to directory {Path(directory)}")


@needs_posix
def test_full_disk_gives_one_line_and_keeps_results(tmp_path):
    import resource

    execute_config(write_config(tmp_path, ["mean"]))
    before = read_store_files(tmp_path)
    config = write_config(tmp_path, ["mean", "least-squares"])
    # As on a full disk, a write gets part of the way and then fails.
    process = run_cli(
        config, "--jobs=1", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
    )
    assert_write_error("runs/store", process)
    assert [path for path in sorted((tmp_path / "runs").rglob("*")) if path.is_file()] == list(before)
    assert read_store_files(tmp_path) == before


@needs_posix
@pytest.mark.parametrize("option", ["--store", "--out"])
def test_read_only_directory_fails_before_any_work(tmp_path, option):
    (tmp_path / "locked").mkdir(mode=0o555)
    assert_write_error(
        "locked", run_cli(write_config(tmp_path), option, "locked", prefix=get_unprivileged_prefix())
    )
    assert not read_store_files(tmp_path)


def test_concurrent_runs_share_store(tmp_path, caplog):
    shared = make_user_method("shared", seconds=0.2)
    configs = [
        write_config(tmp_path, [shared, name], name=f"{name}.yaml") for name in ("mean", "least-squares")
    ]
    processes = [start_cli(config, "--jobs=1") for config in configs]
    for process in processes:
        _, stderr = process.communicate(timeout=600)
        assert process.returncode == 0, stderr
    assert len(read_store_files(tmp_path)) == 9
    for config in configs:
        assert not plan_config(config).tasks
        assert get_scores(execute_config(config)) == read_saved_scores(tmp_path / "runs" / config.stem)
    assert "corrupt" not in caplog.text

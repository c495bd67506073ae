"""Runs on tables with missing targets, and the keys of models that take missing inputs."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lwrdg_cli.experiment.loading import load_experiment
from lwrdg_cli.experiment.results import METRICS
from lwrdg_cli.experiment.run_directory import iter_fold_results, read_run
from lwrdg_cli.experiment.run_writer import save_results
from lwrdg_cli.methods.factory import build_estimator
from tests.experiment.support import (
    GLOBAL,
    LOCAL,
    SOIL,
    execute_config,
    make_soil_table,
    make_user_method,
    plan_config,
    read_store_files,
    write_config,
)

TABLE = make_soil_table(60)
SPARSE = TABLE.assign(ph=TABLE.ph.mask(TABLE.index % 2 == 0), clay=TABLE.clay.mask(TABLE.index % 3 == 0))
NEARLY_COMPLETE = TABLE.assign(ph=TABLE.ph.mask(TABLE.index < 2), clay=TABLE.clay.mask(TABLE.index == 30))


def write_table_config(directory, table, methods=("mean",), **keys):
    config = write_config(directory, methods, **keys)
    table.to_csv(directory / "soil.csv", index=False)
    return config


def test_run_scores_observed_cells(tmp_path):
    mean, linear = execute_config(write_table_config(tmp_path, SPARSE, ["mean", "least-squares"])).items
    assert mean.arrmse == pytest.approx(1)
    errors = linear.get_predictions() - linear.dataset.source.load_values().targets
    assert linear.errors.pooled.rows.tolist() == [[30, 40]]
    assert_allclose(METRICS["rmse"].compute_target_scores(linear.errors), (errors**2).mean() ** 0.5)
    assert_allclose(METRICS["mae"].compute_target_scores(linear.errors), errors.abs().mean())


@pytest.mark.parametrize("table", [SPARSE, NEARLY_COMPLETE], ids=["sparse", "nearly complete"])
def test_run_equals_estimators_on_missing_targets(tmp_path, table):
    grid = {"name": "grid", "regressor": "sklearn.linear_model.Ridge", "grid": {"alpha": [1e4, 1]}}
    results = execute_config(write_table_config(tmp_path, table, [LOCAL, "knn", GLOBAL, grid]))
    assert results.items[-1].folds[0].details["chosen"] == {"alpha": 1}
    [dataset] = results.experiment.datasets
    values = dataset.source.load_values()
    train, test = dataset.folds[0]
    for named_method, result in zip(results.experiment.methods, results.items, strict=True):
        estimator = build_estimator(named_method.method, seed=1, n_jobs=1)
        estimator.fit_with_splitter(values.inputs.take(train), values.targets.take(train), None)
        assert_array_equal(result.folds[0].predictions, estimator.predict(values.inputs.take(test)))


def test_run_skips_target_in_folds_without_training_or_test_values(tmp_path):
    """Only the first of three folds has `ph`, so it is never both trained and tested."""
    table = TABLE.assign(ph=TABLE.ph.where(TABLE.index < 10))
    evaluation = {"folds": 3, "split": "contiguous"}
    config = write_table_config(tmp_path, table, ["mean", "knn", "least-squares"], evaluation=evaluation)
    for result in execute_config(config).items:
        assert not result.error
        assert result.errors.rows.tolist() == [[0, 20]] * 3
        assert result.scoring == "pooled"
        ph_score, clay_score = METRICS["arrmse"].compute_target_scores(result.errors)
        assert np.isnan(ph_score)
        assert result.arrmse == pytest.approx(clay_score)
        assert np.isnan(METRICS["rmse"].compute_target_scores(result.errors)).tolist() == [True, False]


@pytest.mark.parametrize("table", [TABLE, SPARSE], ids=["complete", "sparse"])
def test_test_counts_are_stored_only_for_missing_targets(tmp_path, table):
    config = write_table_config(tmp_path, table)
    results = execute_config(config)
    save_results(results, tmp_path / "out")
    expected = [fold.test_counts for fold in results.items[0].fold_results]
    assert all(expected) == (table is SPARSE)
    assert ("test_counts" in pd.read_csv(tmp_path / "out/folds.csv")) == (table is SPARSE)
    for content in read_store_files(tmp_path).values():
        assert ("test_counts" in json.loads(content)) == (table is SPARSE)
    assert [fold.test_counts for fold in plan_config(config).stored.values()] == expected
    saved = iter_fold_results(read_run(tmp_path / "out"), tmp_path / "out")
    assert [fold.test_counts for _, fold in saved] == expected


def test_key_changes_only_for_user_model_on_missing_inputs(tmp_path):
    TABLE.dropna().to_csv(tmp_path / "complete.csv", index=False)
    datasets = [SOIL, SOIL | {"name": "complete", "path": "complete.csv"}, "scpf", "slump"]
    ridge = {"name": "ridge", "regressor": "sklearn.linear_model.Ridge"}
    methods = [make_user_method("user"), ridge, "gradient-boosting"]
    experiment = load_experiment(write_config(tmp_path, methods, datasets=datasets))
    changed = [
        (method.name, dataset.name)
        for method in experiment.methods
        for dataset in experiment.datasets
        for resolved, _ in method.iter_fold_keys(dataset)
        if resolved.cache_key != method.resolve_method().cache_key
    ]
    assert changed == [("user", "soil"), ("user", "scpf")]

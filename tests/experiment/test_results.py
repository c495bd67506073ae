import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from lwrdg_cli import LWRDGRegressor, StackedSingleTarget, arrmse
from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.experiment.cross_validation import Evaluation
from lwrdg_cli.experiment.definition import NamedMethod
from lwrdg_cli.experiment.evaluate import cross_validate
from lwrdg_cli.experiment.execution.runner import execute_plan
from lwrdg_cli.experiment.loading import load_experiment, split_user_dataset
from lwrdg_cli.experiment.planning import make_plan
from lwrdg_cli.experiment.results import METRICS
from lwrdg_cli.methods.spec import NAMED_METHODS
from tests.experiment.support import (
    GLOBAL,
    LOCAL,
    SOIL,
    execute_config,
    get_scores,
    make_soil_table,
    plan_config,
    write_config,
)

NEIGHBOUR_MEAN = {"name": "near", "regressor": "mean", "weighting": "distance"}
MIXED_METHODS = [
    LOCAL,
    {**LOCAL, "name": "stacked", "regressor": "sst", "kernel": "gauss"},
    {**LOCAL, "name": "plain", "weighting": "distance"},
    GLOBAL,
    {**GLOBAL, "name": "chained", "regressor": "erc"},
    "knn",
    "least-squares",
]


def predict_without_store(config, jobs=1):
    results = execute_plan(make_plan(load_experiment(str(config)), None), None, jobs)
    results.raise_for_failures(None)
    return {
        result.method: (result.arrmse, result.get_predictions().to_numpy().tolist())
        for result in results.items
    }


def test_results_are_independent_of_job_count(tmp_path):
    config = write_config(tmp_path, [*MIXED_METHODS, "extra-trees"])
    assert predict_without_store(config, jobs=3) == predict_without_store(config, jobs=1)


def test_results_are_independent_of_other_methods(tmp_path):
    alone = {}
    for method in MIXED_METHODS:
        alone |= predict_without_store(write_config(tmp_path, [method]))
    assert predict_without_store(write_config(tmp_path, MIXED_METHODS)) == alone


@pytest.mark.parametrize(
    ("method", "estimator"),
    [
        (LOCAL, LWRDGRegressor(regressor="erc", k=[5, 12], trees=8, random_state=4, n_jobs=1)),
        (GLOBAL, StackedSingleTarget(trees=8, random_state=4, n_jobs=1)),
    ],
)
def test_runner_matches_estimator_with_same_seed(tmp_path, method, estimator):
    (result,) = execute_config(write_config(tmp_path, [method], evaluation={"folds": 3, "seed": 4})).items
    dataset = read_dataset(tmp_path / "soil.csv", ColumnOptions(SOIL["targets"]))
    X, Y = dataset.inputs, dataset.targets
    scores = []
    for fold in range(3):
        training, test = Evaluation(folds=3, seed=4).make_folds(len(X))[fold]
        expected = estimator.fit(X.iloc[training], Y.iloc[training]).predict(X.iloc[test])
        np.testing.assert_allclose(result.get_predictions().loc[test], expected, rtol=0, atol=1e-12)
        scores.append(arrmse(Y.iloc[test], expected, baseline=Y.iloc[training]))
    assert (result.scoring, result.arrmse) == ("per-fold", pytest.approx(np.mean(scores), abs=1e-12))


def test_test_targets_affect_neither_predictions_nor_k(tmp_path):
    config = write_config(tmp_path, MIXED_METHODS)
    before = execute_config(config).items
    table = make_soil_table()
    table.loc[Evaluation(folds=3).make_folds(len(table))[0].test, ["ph", "clay"]] *= -7
    table.to_csv(tmp_path / "soil.csv", index=False)
    for old, new in zip(before, execute_config(config).items, strict=True):
        assert old.arrmse != new.arrmse
        assert old.folds[0].k == new.folds[0].k
        assert np.array_equal(old.folds[0].predictions, new.folds[0].predictions)


def test_mean_scores_exactly_one(tmp_path):
    (result,) = execute_config(write_config(tmp_path, ["mean"])).items
    assert result.arrmse == result.pooled_arrmse == 1


def test_leave_one_out_is_pooled_and_matches_scikit_learn(tmp_path):
    table = make_soil_table().drop(columns=["slope", "cover"])
    config = write_config(tmp_path, ["least-squares"], evaluation={"folds": "leave-one-out"})
    table.to_csv(tmp_path / "soil.csv", index=False)
    (result,) = execute_config(config).items
    Y = table[["ph", "clay"]].to_numpy()
    predicted = cross_val_predict(LinearRegression(), table[["depth"]], Y, cv=LeaveOneOut())
    others_mean = (Y.sum(axis=0) - Y) / (len(Y) - 1)
    expected = np.sqrt(((Y - predicted) ** 2).sum(axis=0) / ((Y - others_mean) ** 2).sum(axis=0))
    assert result.scoring == "pooled"
    np.testing.assert_allclose(METRICS["arrmse"].compute_target_scores(result.errors), expected)
    assert result.arrmse == pytest.approx(expected.mean())


def test_zero_baseline_error_pools_folds(tmp_path):
    config = write_config(tmp_path, ["least-squares"], evaluation={"folds": 3, "shuffle": False})
    # The first fold's ph is all 0, and so is the mean of the other two.
    ph = [0, 0, 0, 0, 1, -1, 2, -2, 3, -3, 1, -1]
    make_soil_table(12).assign(ph=ph).to_csv(tmp_path / "soil.csv", index=False)
    (result,) = execute_config(config).items
    assert result.scoring == "pooled"
    assert np.isfinite(result.arrmse) and result.arrmse == result.pooled_arrmse


def test_holdout_predicts_only_test_rows(tmp_path):
    (result,) = execute_config(write_config(tmp_path, ["knn"], evaluation={"holdout": 0.4})).items
    assert (len(result.fold_results), len(result.get_predictions()), result.scoring) == (1, 17, "per-fold")


def test_split_user_dataset_falls_back_to_leave_one_out(tmp_path, caplog):
    caplog.set_level("INFO")
    make_soil_table(8).to_csv(tmp_path / "few.csv", index=False)
    dataset = read_dataset(tmp_path / "few.csv", ColumnOptions(SOIL["targets"]))
    (result,) = cross_validate(
        split_user_dataset("few", dataset, Evaluation(), None),
        [NamedMethod("knn", NAMED_METHODS["knn"])],
        jobs=1,
    ).items
    assert (len(result.fold_results), result.scoring, result.error) == (8, "pooled", "")
    assert "too few for 10 folds" in caplog.text


def test_seed_list_gives_row_per_seed(tmp_path):
    both = get_scores(
        execute_config(write_config(tmp_path, ["knn"], evaluation={"folds": 3, "seed": [1, 2]}))
    )
    second = write_config(tmp_path, ["knn"], evaluation={"folds": 3, "seed": 2})
    assert list(both) == [("soil (seed 1)", "knn"), ("soil (seed 2)", "knn")]
    assert not plan_config(second).tasks
    assert (
        both["soil (seed 1)", "knn"] != both["soil (seed 2)", "knn"] == execute_config(second).items[0].arrmse
    )


def test_best_k_on_test_uses_stored_results_and_adds_note(tmp_path):
    fixed = [{**NEIGHBOUR_MEAN, "name": str(k), "k": k} for k in (2, 6, 25)]
    by_k = pd.Series(
        {int(result.method): result.arrmse for result in execute_config(write_config(tmp_path, fixed)).items}
    )
    config = write_config(tmp_path, [{**NEIGHBOUR_MEAN, "k": [2, 6, 25], "best_k_on_test": True}])
    assert not plan_config(config).tasks
    results = execute_config(config)
    assert results.items[0].arrmse == by_k.min()
    assert {fold_result.k for fold_result in results.items[0].fold_results} == {by_k.idxmin()}
    assert "Optimistic" in results.experiment.tables[0].note

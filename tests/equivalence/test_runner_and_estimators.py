"""`lwrdg run` against the estimators, and against itself with other test targets."""

import numpy as np
import pandas as pd
import pytest
import yaml
from numpy.testing import assert_allclose, assert_array_equal

from lwrdg_cli import LWRDGRegressor, StackedSingleTarget, arrmse
from lwrdg_cli.datasets import ColumnOptions, read_dataset
from tests import reference
from tests.commands import invoke_cli
from tests.models.tables import make_mixed_type_table

ESTIMATORS = {
    "lwrdg-erc-linear": LWRDGRegressor(),
    "bwr-sst-tricube": LWRDGRegressor("sst", weighting="distance", kernel="tricube"),
    "global-sst": StackedSingleTarget(),
    "knn": LWRDGRegressor("mean", weighting="uniform", k=(1, 3, 5, 10, 20, 40)),
}
METHODS = [*ESTIMATORS, "mean", "least-squares", "extra-trees"]
FOLDS = reference.make_folds(75, count=3)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Run on a table, and on a copy of it with other targets in the first test fold."""
    run_directory = tmp_path_factory.mktemp("run")
    X, Y, _ = make_mixed_type_table(2, row_count=75)
    X = X.drop(columns="constant")
    X.join(Y).to_csv(run_directory / "plain.csv", index=False)
    Y.iloc[FOLDS[0][1]] = np.random.default_rng(0).normal(50, 100, (25, 3))
    X.join(Y).to_csv(run_directory / "changed.csv", index=False)
    datasets = [{"name": name, "path": f"{name}.csv", "targets": 3} for name in ("plain", "changed")]
    config = {"datasets": datasets, "evaluation": {"folds": 3, "split": "random"}, "methods": METHODS}
    (run_directory / "both.yaml").write_text(yaml.safe_dump(config))
    assert (
        invoke_cli(
            "run",
            "--config",
            "both.yaml",
            "--out",
            "out",
            "--save-predictions",
            working_directory=run_directory,
        ).exit_code
        == 0
    )
    return run_directory


def read_fold_result(run_directory, dataset, method, fold):
    """Return a fold's predictions, its k (0 if the method has none) and its score."""
    predictions = pd.read_csv(run_directory / f"out/predictions/{dataset}.{method}.csv", index_col="row")
    folds = pd.read_csv(run_directory / "out/folds.csv", index_col=["dataset", "method", "fold"]).fillna(
        {"k": 0}
    )
    record = folds.loc[dataset, method, fold]
    return predictions.loc[FOLDS[fold][1]].drop(columns="fold").to_numpy(), record.k, record.arrmse


@pytest.mark.parametrize("method", ESTIMATORS)
def test_runner_matches_estimator_predictions_k_and_score(run_directory, method):
    dataset = read_dataset(run_directory / "plain.csv", ColumnOptions(3))
    X, Y = dataset.inputs, dataset.targets
    for fold, (training, test) in enumerate(FOLDS):
        # Like `split: random`, time=False declares the rows independent although some are duplicates.
        estimator = ESTIMATORS[method].fit(X.iloc[training], Y.iloc[training], time=False)
        predictions, k, score = read_fold_result(run_directory, "plain", method, fold)
        assert_allclose(predictions, estimator.predict(X.iloc[test]), atol=1e-12)
        assert k == getattr(estimator, "k_", 0)
        assert score == pytest.approx(arrmse(Y.iloc[test], predictions, Y.iloc[training]))


@pytest.mark.parametrize("method", METHODS)
def test_predictions_and_k_do_not_depend_on_test_targets(run_directory, method):
    plain, changed = (read_fold_result(run_directory, dataset, method, 0) for dataset in ("plain", "changed"))
    assert_array_equal(changed[0], plain[0])
    assert changed[1] == plain[1]
    # The other folds train on the changed rows, so the change did reach the run.
    assert not np.allclose(
        read_fold_result(run_directory, "changed", method, 1)[0],
        read_fold_result(run_directory, "plain", method, 1)[0],
    )

"""This package's predictions against those of MULAN and of the first author's build.

Where columns tie for a split, rounding error picks the winner in Weka, so only the scores can agree.
"""

import numpy as np
import pytest

from lwrdg_cli import load_dataset
from lwrdg_cli.methods.spec import Method
from tests import reference
from tests.equivalence.runs import (
    build_method,
    compute_standardised_errors,
    cross_validate,
    load_run_data,
    parametrize_runs,
    predict_rows,
    read_predictions,
    read_reference_predictions,
)

# The reference's rounding drops some tied neighbours on these, or misses Py = 1.
ROUNDING_SENSITIVE_DATASETS = ["enb", "sf1", "rf1"]
GLOBAL_TOLERANCE = {"oes10": 0.01, "oes97": 0.01, "andro": 0.06}


def compute_row_differences(run, request):
    X, Y = load_run_data(run, request)
    expected = read_reference_predictions(run, request)
    return compute_standardised_errors(cross_validate(build_method(run), X, Y)[0], expected, Y)


def compute_score(run, request):
    return cross_validate(build_method(run), *load_run_data(run, request))[1]


@parametrize_runs("dataset.str.startswith('one_')")
def test_trees_on_one_input_match_row_by_row(run, request):
    assert compute_row_differences(run, request).max() < 1e-4


@parametrize_runs(f"regressor == 'mean' and dataset not in {ROUNDING_SENSITIVE_DATASETS}")
def test_weighted_means_match_row_by_row(run, request):
    assert compute_row_differences(run, request).max() < 1e-6


@parametrize_runs(f"regressor == 'mean' and dataset in {ROUNDING_SENSITIVE_DATASETS}")
def test_weighted_mean_scores_match_on_rounding_sensitive_datasets(run, request):
    assert compute_score(run, request) == pytest.approx(run.arrmse, abs=0.003)


@parametrize_runs("weighting == ''")
def test_global_model_scores_match(run, request):
    assert compute_score(run, request) == pytest.approx(
        run.arrmse, abs=GLOBAL_TOLERANCE.get(run.dataset, 0.005)
    )


@parametrize_runs("weighting != '' and regressor != 'mean'")
def test_local_model_scores_match(run, request):
    assert compute_score(run, request) == pytest.approx(run.arrmse, abs=0.007)


@parametrize_runs("dataset == 'edm' and weighting != '' and regressor != 'mean'")
def test_local_models_match_on_most_rows_of_edm(run, request):
    assert (compute_row_differences(run, request).max(axis=1) < 1e-4).mean() >= 0.85


@pytest.mark.parametrize(("dataset", "regressor"), [("atp7d", "sst"), ("wq", "erc")])
def test_local_models_match_with_many_columns_or_targets(dataset, regressor, data_dir, reference_dir):
    X, Y = load_dataset(dataset, data_dir)
    recorded = read_predictions(reference_dir / "first_rows" / f"{dataset}.lwrdg-{regressor}-linear-k40.csv")
    method = Method(regressor=regressor, weighting="gravitation", k=40)
    differences = []
    for fold, expected in recorded.groupby("fold"):
        training, _ = reference.make_folds(len(X))[fold]
        predictions = predict_rows(method, X, Y, training, expected.index.get_level_values("row"))
        differences.append(compute_standardised_errors(predictions, expected.to_numpy(), Y))
    assert np.sqrt(np.mean(np.vstack(differences) ** 2)) < 0.005

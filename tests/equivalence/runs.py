"""The recorded runs of MULAN and the first author's build, and this package's runs on the same folds."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lwrdg_cli import arrmse, load_dataset
from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.methods.factory import fit_predict
from lwrdg_cli.methods.spec import Method
from tests import reference

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
SYNTHETIC_TARGETS = {"mixed": 3, "one_numeric": 2, "one_numeric_missing": 2, "one_nominal_missing": 2}
RUNS = pd.read_csv(REFERENCE_DIRECTORY / "scores.csv").fillna({"weighting": "", "kernel": "", "k": 0})
_MIN_SLOW_SECONDS = 200  # in the reference program


def parametrize_runs(condition):
    """Parametrise a test over the recorded runs that meet a pandas query `condition`."""
    cases = [
        pytest.param(
            run,
            id="-".join(str(part) for part in (run.dataset, run.regressor, run.kernel, int(run.k)) if part),
            marks=[pytest.mark.slow] if run.seconds >= _MIN_SLOW_SECONDS else [],
        )
        for run in RUNS.query(condition).itertuples()
    ]
    assert cases, condition
    return pytest.mark.parametrize("run", cases)


def build_method(run):
    local = {"weighting": run.weighting, "kernel": run.kernel, "k": int(run.k)} if run.weighting else {}
    return Method(regressor=run.regressor, **local)


def load_run_data(run, request):
    if run.dataset not in SYNTHETIC_TARGETS:
        return load_dataset(run.dataset, request.getfixturevalue("data_dir"))
    dataset = read_dataset(
        REFERENCE_DIRECTORY / "synthetic" / f"{run.dataset}.arff",
        ColumnOptions(SYNTHETIC_TARGETS[run.dataset]),
    )
    return dataset.inputs, dataset.targets


def read_predictions(path):
    return pd.read_csv(path, index_col=["row", "fold"]).sort_index()


def read_reference_predictions(run, request):
    directory = (
        REFERENCE_DIRECTORY if run.dataset in SYNTHETIC_TARGETS else request.getfixturevalue("reference_dir")
    )
    return read_predictions(directory / "predictions" / run.predictions).to_numpy()


def predict_rows(method, X, Y, training, test):
    [prediction] = fit_predict([method], X.iloc[training], Y.iloc[training], X.iloc[test], seed=1, n_jobs=2)
    return prediction.values


def cross_validate(method, X, Y):
    """Return every row's out-of-fold prediction, and the mean aRRMSE of the folds."""
    predictions, scores = np.empty(Y.shape), []
    for training, test in reference.make_folds(len(X)):
        predictions[test] = predict_rows(method, X, Y, training, test)
        scores.append(arrmse(Y.iloc[test], predictions[test], Y.iloc[training]))
    return predictions, np.mean(scores)


def compute_standardised_errors(predictions, expected, Y):
    """Return the absolute differences in standard deviations of the targets."""
    return np.abs(predictions - expected) / Y.to_numpy().std(axis=0)

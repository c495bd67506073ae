import numpy as np
import pandas as pd
import pytest

from lwrdg_cli import LWRDGRegressor, arrmse
from lwrdg_cli.models.basics import LeastSquares

TRUE = np.array([[1.0, 10], [3, 30]])
PREDICTED = np.array([[2.0, 10], [3, 10]])


def test_arrmse_is_relative_to_training_mean():
    expected = (np.sqrt(1 / 10) + np.sqrt(400 / 400)) / 2
    assert arrmse(TRUE, PREDICTED, [0, 10]) == pytest.approx(expected)
    assert arrmse(TRUE, PREDICTED, [[-1, 5], [1, 15]]) == pytest.approx(expected)


def test_arrmse_defaults_to_mean_of_true_values():
    assert arrmse(TRUE[:, 0], PREDICTED[:, :1]) == pytest.approx(np.sqrt(1 / 2))


def test_arrmse_skips_constant_target_despite_rounding():
    true = np.column_stack([np.arange(3.0), np.full(3, 0.1)])
    assert arrmse(true, true + 1, true) == pytest.approx(np.sqrt(3 / 2))
    assert np.isnan(arrmse(true[:, 1], true[:, 0]))


def test_arrmse_rejects_shape_mismatch():
    with pytest.raises(ValueError, match="shape"):
        arrmse(TRUE, PREDICTED[:, 0])


@pytest.mark.parametrize("shape", [(4, 3), (4, 1), (2, 1), (4,), (3,), ()])
def test_arrmse_rejects_baseline_with_other_column_count(shape):
    with pytest.raises(ValueError, match=r"baseline has shape .*, but Y_true has \(2, 2\)"):
        arrmse(TRUE, PREDICTED, np.ones(shape))


@pytest.mark.parametrize("baseline", [0, [0], [-1, 1], [[-1], [1]]])
def test_arrmse_takes_mean_or_values_of_single_target(baseline):
    assert arrmse(TRUE[:, 0], PREDICTED[:, 0], baseline) == pytest.approx(np.sqrt(1 / 10))


def test_arrmse_aligns_dataframes_by_name():
    true = pd.DataFrame({"a": [1.0, 2, 4], "b": [10.0, 30, 20]})
    reordered = true[["b", "a"]]
    expected = arrmse(true.to_numpy(), true.to_numpy() + 1, true.to_numpy() - 1)
    assert (
        arrmse(true, reordered + 1, reordered - 1)
        == arrmse(true, reordered + 1, reordered.mean() - 1)
        == expected
    )
    with pytest.raises(ValueError, match="has a column 'b'"):
        arrmse(true, true.rename(columns={"b": "c"}))


@pytest.mark.parametrize("table_index", range(3))
def test_arrmse_rejects_infinity(table_index):
    tables = [np.arange(6.0).reshape(3, 2) for _ in range(3)]
    tables[table_index][1, 0] = np.inf
    with pytest.raises(ValueError, match="has infinity, first in row 1"):
        arrmse(*tables)


def test_arrmse_rejects_nan_prediction_of_observed_value():
    with pytest.raises(ValueError, match="Y_predicted has NaN where Y_true has a value, first in row 1"):
        arrmse(TRUE, PREDICTED * [[1], [np.nan]])


def test_arrmse_skips_missing_values():
    true = np.array([[1, np.nan, 5], [3, np.nan, np.nan], [np.nan, np.nan, 7]])
    training = np.array([[0, 1, np.nan], [np.nan, 2, np.nan]])
    predictions = true + np.array([1, 1, np.nan])  # the last target has no training value
    assert arrmse(true, predictions, training) == pytest.approx(np.sqrt(2 / 10))


def test_predict_aligns_numeric_column_names():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=[450, 550.5])
    model = LeastSquares().fit(X, X[450])
    assert model.predict(X[[550.5, 450]]) == pytest.approx(X[450])


@pytest.mark.parametrize("factor", [2.0**530, 2.0**-660])
def test_arrmse_and_tuning_are_invariant_to_target_unit(factor):
    X = np.random.default_rng(0).normal(size=(60, 1))
    y = X[:, 0] + np.random.default_rng(1).normal(size=60)
    assert arrmse(y * factor, X * factor) == arrmse(y, X)
    scaled, unscaled = (
        LWRDGRegressor("mean", k=[1, 10]).fit(X, target).validation_ for target in (y * factor, y)
    )
    assert scaled == unscaled

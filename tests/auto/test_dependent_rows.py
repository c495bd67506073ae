"""`AutoRegressor` on time series and grouped rows, scored on later rows and on unseen groups."""

import numpy as np
import pandas as pd
import pytest

from lwrdg_cli import AutoRegressor
from lwrdg_cli.models.basics import LeastSquares


def compute_rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - np.asarray(y)) ** 2))


def test_forecast_does_not_overfit_shared_daily_noise():
    """All stations share each day's noise, so random folds would reward memorising it."""
    generator = np.random.default_rng(0)
    days = pd.date_range("2020-01-01", periods=3 * 122, freq="3D")
    day = np.repeat(np.arange(len(days)), 5)
    X = pd.DataFrame({"date": days[day], "station": list("abcde") * len(days)})
    X["forecast"] = generator.normal(size=len(days))[day] + generator.normal(scale=0.1, size=len(X))
    X["pressure"] = generator.normal(size=len(days))[day]
    y = 5 * np.cos(2 * np.pi * day / 121.75) + 2 * X.forecast + 1.5 * generator.normal(size=len(days))[day]
    is_training = X.date < "2022"
    baseline_rmse = compute_rmse(
        LeastSquares().fit(X[is_training], y[is_training]), X[~is_training], y[~is_training]
    )
    assert (
        compute_rmse(AutoRegressor().fit(X[is_training], y[is_training]), X[~is_training], y[~is_training])
        < 1.03 * baseline_rmse
    )


@pytest.mark.parametrize(("slope", "days", "max_rmse"), [(0, 240, 1.1), (0.05, 240, 1.2), (0.05, 290, 1.3)])
def test_forecast_extrapolates_trend_only_if_present(slope, days, max_rmse):
    """From 290 days there are seasonal inputs too, which must not absorb the trend."""
    X = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=days * 5 // 4)})
    noise = np.random.default_rng(0).normal(size=len(X))
    y = slope * np.arange(len(X)) + 4 * (X.date.dt.day_of_week == 2) + noise
    assert compute_rmse(AutoRegressor().fit(X[:days], y[:days]), X[days:], y[days:]) < max_rmse


def test_group_fit_does_not_overfit_group_effects():
    generator = np.random.default_rng(0)
    patient = np.repeat(np.arange(130), 12)
    X = pd.DataFrame({"patient": patient.astype(str), "dose": generator.normal(size=len(patient))})
    X[["age", "height"]] = generator.normal(size=(130, 2))[patient]
    y = X.dose + 2 * generator.normal(size=130)[patient]
    is_training = patient < 30
    oracle_rmse = np.sqrt(np.mean((X.dose - y - np.mean((X.dose - y)[is_training]))[~is_training] ** 2))
    model = AutoRegressor().fit(X[is_training], y[is_training], groups=patient[is_training])
    assert compute_rmse(model, X[~is_training], y[~is_training]) < 1.05 * oracle_rmse
    np.testing.assert_array_equal(model.predict(X[:9]), model.predict(X[:9].assign(patient="new")))


@pytest.mark.parametrize(
    "block_ids", [[0] * 8, [0] * 7 + [1], [0, 1] * 4, [0, 0, 0, 1, 1, 2, 2, 2], range(8)]
)
@pytest.mark.parametrize("keyword", ["groups", "time"])
def test_fit_accepts_any_number_of_groups_or_timestamps(keyword, block_ids):
    X = np.random.default_rng(0).normal(size=(8, 2))
    model = AutoRegressor().fit(X, np.abs(X) ** 4, **{keyword: list(block_ids)})
    assert np.isfinite(model.predict(X)).all()


def test_group_fit_predicts_mean_from_identifier_alone():
    X, y = pd.DataFrame({"patient": list("aabbccdd")}), np.arange(8.0)
    assert (AutoRegressor().fit(X, y, groups=X.patient).predict(X) == 3.5).all()

import numpy as np
import pandas as pd
import pytest

from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.errors import UserError
from lwrdg_cli.experiment.predict import predict_rows, read_rows_to_predict, train_model
from lwrdg_cli.methods.spec import NAMED_METHODS
from lwrdg_cli.models.intervals import Calibration, check_residual_counts
from tests.commands import invoke_cli
from tests.datasets.support import get_read_error
from tests.user_tables.test_cross_validation import make_noise
from tests.user_tables.test_evaluate import SAMPLES
from tests.user_tables.test_split_selection import STUDENTS


def compute_half_width(errors, level, group_ids=None):
    calibration = Calibration.from_residuals(np.zeros(len(errors)), np.array(errors, float), group_ids)
    return calibration.compute_half_widths(np.zeros(1), level)[0]


def predict_table(training_table, new_table, targets, method, use_new_rows):
    options = ColumnOptions(targets)
    dataset = read_dataset(training_table, options)
    new_rows = read_rows_to_predict(new_table, dataset, options)
    model = train_model(
        dataset,
        NAMED_METHODS[method],
        n_jobs=1,
        new_rows=new_rows if use_new_rows else None,
        level=0.9,
    )
    return predict_rows(model, new_rows, 0.9).set_index(new_table.index)


@pytest.mark.parametrize(
    ("count", "level", "rank"), [(9, 0.9, 9), (19, 0.9, 18), (20, 0.9, 19), (12, 0.5, 7)]
)
def test_calibration_takes_finite_sample_quantile_of_observed_residuals(count, level, rank):
    assert compute_half_width([np.nan, *range(1, count + 1)], level) == rank


def test_calibration_counts_correlated_residuals_as_fewer():
    errors = np.repeat(np.arange(1, 20), 10)
    assert compute_half_width(errors, 0.8, group_ids=errors) == pytest.approx(16, abs=1)
    assert compute_half_width(errors, 0.94, group_ids=errors) == 19
    assert compute_half_width(errors, 0.94) == 18


def test_calibration_fits_no_slope_to_few_periods_of_series():
    predictions = np.arange(200.0)
    errors = (1 + predictions) * np.random.default_rng(0).uniform(0.9, 1.1, 200)
    order = np.random.default_rng(0).permutation(200)
    serial, independent = (
        Calibration.from_residuals(predictions[rows], (predictions + errors)[rows], scales=np.ones(200))
        for rows in (np.arange(200), order)
    )
    assert (serial.slope, independent.slope) == pytest.approx((0, 1), abs=0.05)


def test_check_residual_counts_rejects_unsupported_level():
    with pytest.raises(UserError, match=r"8 held-out rows can support is 0\.88;"):
        check_residual_counts(0.9, {"y": 8})


def test_predict_names_highest_supported_level():
    files = SAMPLES / "interval_few_rows.csv", SAMPLES / "interval_few_rows.new.csv"
    arguments = "predict", *files, "--targets", "wear,heat", "--method", "least-squares", "--interval"
    assert "12 held-out rows can support is 0.92; give --interval 0.92" in get_read_error(*arguments, 0.99)
    assert invoke_cli(*arguments, 0.92).exit_code == 0


@pytest.mark.parametrize("use_new_rows", [True, False])
def test_intervals_hold_for_seen_and_unseen_groups_together(use_new_rows):
    is_unseen = STUDENTS.student.isin(STUDENTS.student.unique()[:8])
    tables = []
    for offset in range(4):
        is_new = is_unseen | (STUDENTS.index % 4 == offset)
        tables.append(
            predict_table(STUDENTS[~is_new], STUDENTS[is_new], ["y"], "least-squares", use_new_rows)
        )
    predictions = pd.concat(tables).groupby(level=0).first()
    is_covered = STUDENTS.y.between(predictions.y_low, predictions.y_high)
    assert is_covered.groupby(is_unseen).mean().min() > 0.8
    widths = (predictions.y_high - predictions.y_low).groupby(is_unseen).mean()
    assert widths[True] > 5 * widths[False]


def test_intervals_hold_if_new_rows_lack_detected_group_column():
    is_new = STUDENTS.student.isin(STUDENTS.student.unique()[:8])
    new_table = STUDENTS[is_new].drop(columns="student")
    predictions = predict_table(STUDENTS[~is_new], new_table, ["y"], "least-squares", use_new_rows=True)
    assert new_table.y.between(predictions.y_low, predictions.y_high).mean() > 0.8


@pytest.mark.parametrize("use_new_rows", [True, False])
def test_intervals_hold_on_continuation_of_undated_series(use_new_rows):
    training_table, new_table = (pd.read_csv(SAMPLES / f"series_{part}.csv") for part in ("train", "new"))
    predictions = predict_table(training_table, new_table, ["y1", "y2"], "knn", use_new_rows)
    coverages = [
        new_table[name].between(predictions[f"{name}_low"], predictions[f"{name}_high"])
        for name in ("y1", "y2")
    ]
    assert np.mean(coverages) > 0.8


@pytest.mark.parametrize("use_new_rows", [True, False])
def test_intervals_widen_as_series_leaves_training_range(use_new_rows):
    table = (make_noise(400, "ay") + 0.5).cumsum()
    table["y"] = table.a + 0.2 * table.y
    training_table, new_table = table[:200], table[200:]
    predictions = predict_table(training_table, new_table, ["y"], "knn", use_new_rows)
    widths = predictions.y_high - predictions.y_low
    assert widths[-20:].mean() > 5 * widths[:20].mean()
    errors = (new_table.y - predictions.y).abs()
    np.testing.assert_allclose(widths[-20:] / 2, errors[-20:], rtol=0.2)

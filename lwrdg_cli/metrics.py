"""The relative root mean squared error: a model's error over that of the training mean."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lwrdg_cli.engine.arrays import Floats, Ints, compute_scale_exponents
from lwrdg_cli.errors import UserError


def compute_target_means(targets: ArrayLike) -> Floats:
    """Return the mean of each column's observed values, or NaN if it has none.

    It is exact for a constant column, whose baseline error is then 0.
    """
    columns = np.asfortranarray(targets, dtype=np.float64)  # the same summation order for any memory layout
    means = np.nansum(columns, axis=0) / np.maximum(count_observed(columns), 1)
    return np.clip(means, np.fmin.reduce(columns), np.fmax.reduce(columns))


def count_observed(targets: ArrayLike) -> Ints:
    """Count the values of each column of [row, target] that are not NaN."""
    return np.sum(~np.isnan(np.asarray(targets, dtype=np.float64)), axis=0)


def mask_untrained_targets(true: Floats, training: Floats) -> Floats:
    """Return `true` with NaN for each target that has no value in `training`, and so cannot be scored."""
    return np.where(count_observed(training) > 0, true, np.nan)


def sum_squared_errors(true: ArrayLike, predicted: ArrayLike) -> Floats:
    """Sum the squared errors over the rows of [..., row, target], except where `true` is NaN."""
    true = np.asarray(true, dtype=np.float64)
    errors = np.where(np.isnan(true), 0, np.subtract(true, np.asarray(predicted, dtype=np.float64)))
    return np.square(np.ascontiguousarray(errors)).sum(axis=-2)


def sum_baseline_errors(true: ArrayLike, training: ArrayLike) -> Floats:
    """Sum the squared errors of predicting the training targets' means: 0 for a target that has no mean."""
    means = compute_target_means(training)
    return np.where(np.isnan(means), 0, sum_squared_errors(true, means))


def compute_rrmse(sse: ArrayLike, baseline_sse: ArrayLike) -> Floats:
    """Return sqrt(sse / baseline_sse) elementwise, or NaN where `baseline_sse` is 0."""
    baseline = np.asarray(baseline_sse, dtype=np.float64)
    return np.sqrt(np.asarray(sse, dtype=np.float64) / np.where(baseline > 0, baseline, np.nan))


def compute_mean_rrmse(sse: ArrayLike, baseline_sse: ArrayLike) -> float:
    """Return the mean of the RRMSEs that are defined, or NaN if none is."""
    scores, baseline = np.broadcast_arrays(compute_rrmse(sse, baseline_sse), baseline_sse)
    defined = scores[baseline > 0]
    return float(defined.mean()) if defined.size else float("nan")


def arrmse(Y_true: ArrayLike, Y_predicted: ArrayLike, baseline: ArrayLike | None = None) -> float:
    """Compute the average RRMSE over the targets: 0 is perfect, and 1 is no better than the baseline.

    Parameters
    ----------
    Y_true : array or DataFrame of shape (n_samples,) or (n_samples, n_targets)
        The true values. NaN is a missing value, which is not scored.
    Y_predicted : array or DataFrame of the same shape
        The predictions. The columns of DataFrames are matched by name, and rows by their order.
    baseline : array or DataFrame, default=None
        The training targets, or their means. None uses the means of `Y_true`.

    Returns
    -------
    score : float
        A target that the baseline predicts without error, or that has no value, has no RRMSE and is left out.

    Raises
    ------
    ValueError
        If a value is infinite, a prediction of an observed value is NaN, or the columns differ.
    """
    if hasattr(Y_true, "columns"):
        Y_predicted = align_columns(Y_predicted, Y_true.columns, "Y_predicted")
        baseline = align_columns(baseline, Y_true.columns, "baseline")
    true = _convert_to_floats(Y_true, "Y_true")
    predicted = _convert_to_floats(Y_predicted, "Y_predicted")
    true, predicted = (values.reshape(len(values), -1) for values in (true, predicted))
    if true.shape != predicted.shape:
        raise UserError(f"Y_true has shape {true.shape}, but Y_predicted has {predicted.shape}")
    training = true
    if baseline is not None:
        training = _convert_to_floats(baseline, "baseline")
        # One dimension holds the targets' means, or the training values of a single target.
        training = (
            training.reshape(-1, 1) if training.ndim < 2 and true.shape[1] == 1 else np.atleast_2d(training)
        )
        if training.shape[1:] != true.shape[1:]:
            raise UserError(
                f"baseline has shape {np.shape(baseline)}, but Y_true has {true.shape}: "
                "give the training targets or their means, with the same columns"
            )
    true = mask_untrained_targets(true, training)
    if len(row_indices := np.nonzero(np.isnan(predicted) & ~np.isnan(true))[0]):
        raise UserError(f"Y_predicted has NaN where Y_true has a value, first in row {row_indices[0]}")
    exponents = compute_scale_exponents(true)
    true, predicted, training = (np.ldexp(values, exponents) for values in (true, predicted, training))
    return compute_mean_rrmse(sum_squared_errors(true, predicted), sum_baseline_errors(true, training))


def align_columns(table: Any, names: Any, table_name: str, reference_name: str = "Y_true") -> Any:
    """Return a DataFrame's columns, or a Series of their means, in the order of `names`.

    A table without column names, such as an array or a DataFrame made from one, is returned unchanged.
    `table_name` and `reference_name` identify `table` and the source of `names` in the error message.
    """
    expected = {str(name): name for name in names}
    labels = getattr(table, "columns", table.keys() if hasattr(table, "keys") else ())
    actual = {str(name): name for name in labels}
    if actual.keys() == expected.keys() and len(expected) == len(names):
        return table[[actual[name] for name in expected]]
    are_named = all(list(keys) != list(map(str, range(len(keys)))) for keys in (actual, expected))
    if hasattr(table, "columns") and are_named and (unmatched := actual.keys() ^ expected.keys()):
        raise UserError(
            f"only one of {table_name} and {reference_name} has a column {min(unmatched)!r}: "
            "give both the same columns"
        )
    return table


def _convert_to_floats(table: Any, table_name: str) -> Floats:
    values = np.atleast_1d(np.asarray(table, dtype=np.float64))
    if len(row_indices := np.nonzero(np.isinf(values))[0]):
        raise UserError(f"{table_name} has infinity, first in row {row_indices[0]}: remove such rows")
    return values

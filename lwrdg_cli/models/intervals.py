"""Prediction intervals from out-of-fold residuals: cross-conformal prediction."""

from dataclasses import dataclass, replace
from math import ceil, floor
from typing import Self

import numpy as np
import pandas as pd

from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.errors import UserError, format_count, format_list
from lwrdg_cli.models import dependence
from lwrdg_cli.splitters import Fold

_MIN_ROWS_FOR_SLOPE = 50  # of effective sample size
_WINSORISING_QUANTILE = 0.98  # so that a few large residuals do not determine the slope
_MIN_RELATIVE_SCALE = 0.25  # of the mean absolute residual
_RANK_TOLERANCE = 1e-9  # in floating point, 0.9 * 10 may exceed 9

_MAX_REFERENCE_ROWS = 2000
_MAX_Z_SCORE = 50  # a trend can take an input far beyond its training range
# The scale of a row at distance 0 is this fraction of the held-out rows' mean distance, plus a minimum.
_RELATIVE_DISTANCE_OFFSET = 0.5
_MIN_DISTANCE_OFFSET = 0.05  # the points have a total variance of about 1


@dataclass(frozen=True)
class DistanceScale:
    """The scale of a row's error in a series: hypot(`offset`, its distance to the nearest of `points`).

    A series drifts away from its training rows, and the errors grow as it does. The folds hold too few
    periods to estimate by how much, so the function is fixed.
    """

    embedding: dependence.Embedding
    points: Floats  # of a sample of the training rows
    offset: float

    @classmethod
    def from_folds(cls, inputs: pd.DataFrame, targets: Floats, folds: list[Fold]) -> tuple[Self, Floats]:
        """Fit to the training rows. Also return the scale of each test row of `folds`, within its fold."""
        # Without the dates, since new rows may lack them.
        inputs = inputs.loc[:, [dtype.kind != "M" for dtype in inputs.dtypes]]
        embedding = dependence.Embedding.from_table(inputs, dependence.standardise_targets(targets))
        points = embedding.transform(inputs, _MAX_Z_SCORE)
        distances = np.concatenate(
            [
                dependence.compute_nearest_distances(
                    points[test], points[dependence.sample_evenly(train, _MAX_REFERENCE_ROWS)]
                )
                for train, test in folds
            ]
        )
        offset = _MIN_DISTANCE_OFFSET + _RELATIVE_DISTANCE_OFFSET * float(distances.mean())
        reference_points = dependence.sample_evenly(points, _MAX_REFERENCE_ROWS)
        return cls(embedding, reference_points, offset), np.hypot(offset, distances)

    def compute_scales(self, inputs: pd.DataFrame) -> Floats:
        """Return the scale of each row of `inputs`."""
        queries = self.embedding.transform(inputs, _MAX_Z_SCORE)
        return np.hypot(self.offset, dependence.compute_nearest_distances(queries, self.points))


@dataclass(frozen=True)
class Calibration:
    """One target's conformity scores: its absolute residuals, over a linear function of the prediction.

    The function widens the intervals of large predictions where the errors grow, as those of a count do.
    """

    scores: Floats  # ascending
    effective_count: float  # of independent scores
    intercept: float = 1.0
    slope: float = 0.0
    min_scale: float = 1.0
    prediction_range: tuple[float, float] = (0.0, 0.0)  # beyond it the function is constant

    @classmethod
    def from_residuals(
        cls, out_of_fold: Floats, actual: Floats, group_ids: Ints | None = None, scales: Floats | None = None
    ) -> Self:
        """Calibrate on the rows whose `actual` value is not NaN. All arguments have shape [row].

        Only a series has `scales`, from its `DistanceScale`. Its rows are in the order of time.
        """
        is_observed = ~np.isnan(actual)
        out_of_fold = out_of_fold[is_observed]
        errors = np.abs(out_of_fold - actual[is_observed])
        calibration = cls(errors, len(errors))
        sample_size: float = len(errors)
        if scales is not None:
            # A slope that is fitted to a few periods of large errors does not hold in the next period.
            sample_size = dependence.compute_effective_sample_size(errors)
            errors = errors / scales[is_observed]
        if sample_size >= _MIN_ROWS_FOR_SLOPE and np.ptp(out_of_fold):
            winsorised = np.minimum(errors, np.quantile(errors, _WINSORISING_QUANTILE))
            if mean_error := float(winsorised.mean()):
                slope = float(np.cov(out_of_fold, winsorised)[0, 1] / np.var(out_of_fold, ddof=1))
                calibration = replace(
                    calibration,
                    intercept=mean_error - slope * float(out_of_fold.mean()),
                    slope=slope,
                    min_scale=_MIN_RELATIVE_SCALE * mean_error,
                    prediction_range=(float(out_of_fold.min()), float(out_of_fold.max())),
                )
        scores = errors / calibration._compute_scale(out_of_fold)
        design_effect = 1.0
        if group_ids is not None and len(scores):  # Kish's formula: a group's scores are correlated
            group_ids = group_ids[is_observed]
            correlation = dependence.compute_intraclass_correlation(group_ids, scores[:, None])
            design_effect += (len(scores) / len(np.unique(group_ids)) - 1) * correlation
        return replace(calibration, scores=np.sort(scores), effective_count=len(scores) / design_effect)

    def compute_half_widths(self, predictions: Floats, level: float) -> Floats:
        """Return the half-width of each prediction's interval, by the finite-sample conformal quantile."""
        score_count = len(self.scores)
        rank = ceil(level * score_count * (1 + 1 / self.effective_count) - _RANK_TOLERANCE)
        return self._compute_scale(predictions) * self.scores[min(max(rank, 1), score_count) - 1]

    def _compute_scale(self, predictions: Floats) -> Floats:
        scales = self.intercept + self.slope * np.clip(predictions, *self.prediction_range)
        return np.maximum(scales, self.min_scale)


def validate_level(level: float | None) -> None:
    """Raise UserError unless `level` is None or an interval's level."""
    if level is not None and not 0 < level < 1:
        raise UserError(f"--interval is {level:g}; give a level between 0 and 1, such as 0.9")


def check_residual_counts(level: float, counts_by_target: dict[str, int]) -> None:
    """Raise UserError if `level` exceeds n / (n + 1), the coverage of a target's largest of n residuals."""
    residual_count = min(counts_by_target.values(), default=0)
    if level * (residual_count + 1) - _RANK_TOLERANCE <= residual_count:
        return
    if not residual_count and any(counts_by_target.values()):
        names = format_list(name for name, count in counts_by_target.items() if not count)
        raise UserError(
            f"--interval is {level:g}, but no fold both trains and tests on {names}; "
            "leave out that target, or fit with another --split"
        )
    if not residual_count:
        raise UserError(f"--interval is {level:g}, but the split holds out no row; give more training rows")
    precision = 10 ** max(len(str(residual_count)), 2)
    max_level = floor(precision * residual_count / (residual_count + 1)) / precision
    raise UserError(
        f"--interval is {level:g}, but the highest level that {format_count(residual_count, 'held-out row')} "
        f"can support is {max_level:g}; give --interval {max_level:g} or less, or more training rows"
    )

"""Detection and winsorisation of extreme target values that the inputs do not explain.

Both precede the base learners. These would propagate such a value to its neighbours, and it would dominate
the squared error of its target.
"""

import numpy as np

from lwrdg_cli.engine.arrays import Bools, Floats
from lwrdg_cli.models.auto.base_learners import fit_extra_trees, fit_ridge
from lwrdg_cli.models.auto.problem import BaseLearner, RegressionProblem, find_target_blocks, fit_blocks
from lwrdg_cli.models.auto.transformers import Standardiser
from lwrdg_cli.models.linear import get_threadpool_controller
from lwrdg_cli.splitters import PreshuffledSplitter

_MIN_GAP_RATIO = 6  # an outlier's distance from the median, over that of the farthest inlier
_MAX_OUTLIER_FRACTION = 0.02  # of one target's values
# Only values that differ from the median count: in a target that is mostly 0, any other value looks extreme.
_MIN_INLIERS_PER_OUTLIER = 10
_MIN_EXPLAINED_FRACTION = 0.2  # of a value's deviation from the mean, for it to be an inlier
_MAX_REMOVED_ROW_FRACTION = 0.1  # over all targets
_WINSORISING_Z_SCORE = 10


def find_outliers(inputs: Floats, targets: Floats, seed: int) -> Bools:
    """Return a mask [row, target] of unexplained values beyond a wide gap, such as the sentinel 9999.

    The mask is all false for a block of the targets in which it would cover too many rows.
    """
    is_outlier = np.zeros(targets.shape, bool)
    for block in find_target_blocks(targets):
        is_outlier[block.cells] = _find_block_outliers(inputs[block.rows], targets[block.cells], seed)
    return is_outlier


def winsorise_targets(inputs: Floats, targets: Floats, seed: int) -> Floats:
    """Return `targets` with the unexplained extremes of a heavy tail clipped to the range of the rest."""
    winsorised = targets.copy()
    for block in find_target_blocks(targets):
        winsorised[block.cells] = _winsorise_block(inputs[block.rows], targets[block.cells], seed)
    return winsorised


def _find_block_outliers(inputs: Floats, targets: Floats, seed: int) -> Bools:
    is_outlier = np.column_stack([_find_isolated_values(target) for target in targets.T])
    has_candidates = is_outlier.any(axis=0)
    if has_candidates.any():
        z_scores = Standardiser.from_table(targets[:, has_candidates]).transform(targets[:, has_candidates])
        errors = _compute_out_of_fold_errors(inputs, z_scores, is_outlier[:, has_candidates], seed)
        is_outlier[:, has_candidates] &= errors > (1 - _MIN_EXPLAINED_FRACTION) * np.abs(z_scores)
    return is_outlier & (is_outlier.any(axis=1).mean() <= _MAX_REMOVED_ROW_FRACTION)


def _winsorise_block(inputs: Floats, targets: Floats, seed: int) -> Floats:
    standardiser = Standardiser.from_table(targets)
    z_scores = np.zeros_like(targets)
    z_scores[:, standardiser.is_varying] = standardiser.transform(targets)
    is_extreme = np.abs(z_scores) > _WINSORISING_Z_SCORE
    has_candidates = is_extreme.any(axis=0)
    if has_candidates.any():
        errors = _compute_out_of_fold_errors(
            inputs, z_scores[:, has_candidates], is_extreme[:, has_candidates], seed
        )
        is_extreme[:, has_candidates] &= errors > _WINSORISING_Z_SCORE
    inliers = np.ma.masked_array(targets, is_extreme)
    return np.clip(targets, inliers.min(axis=0).data, inliers.max(axis=0).data)


def _find_isolated_values(target: Floats) -> Bools:
    """Return a mask [row] of the values beyond the innermost wide gap in the distances from the median."""
    distances = np.abs(target - np.median(target))
    max_count = min(
        max(int(_MAX_OUTLIER_FRACTION * len(target)), 2),
        int(np.sum(distances > 0)) // (_MIN_INLIERS_PER_OUTLIER + 1),
    )
    largest = np.sort(distances)[::-1][: max_count + 1]
    gap_indices = np.flatnonzero(largest[:-1] / _MIN_GAP_RATIO > largest[1:])
    return distances >= (largest[gap_indices[-1]] if len(gap_indices) else np.inf)


def compute_residuals(learner: BaseLearner, inputs: Floats, z_scores: Floats, seed: int) -> Floats:
    """Return the residuals [row, target] of `learner` on random folds, with NaN for a missing target."""
    if not inputs.size or not z_scores.size:
        return z_scores
    splitter = PreshuffledSplitter.from_row_count(len(z_scores))
    problem = RegressionProblem(inputs, z_scores, np.zeros(z_scores.shape[1]), splitter, seed)
    with get_threadpool_controller().limit(limits=1):
        return z_scores - fit_blocks(learner, problem).out_of_fold


def _compute_out_of_fold_errors(inputs: Floats, z_scores: Floats, is_candidate: Bools, seed: int) -> Floats:
    """Return the smaller absolute out-of-fold error [row, target] of ridge regression and extra trees.

    Trees can predict a candidate only from another one, so they are fitted only if a target has several.
    """
    learners = [fit_ridge, fit_extra_trees] if is_candidate.sum(axis=0).max() > 1 else [fit_ridge]
    return np.abs([compute_residuals(learner, inputs, z_scores, seed) for learner in learners]).min(axis=0)

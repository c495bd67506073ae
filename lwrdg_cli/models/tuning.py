"""Model selection by cross-validation inside a training fold."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arrays import Floats, Ints, compute_scale_exponents
from lwrdg_cli.metrics import (
    compute_mean_rrmse,
    mask_untrained_targets,
    sum_baseline_errors,
    sum_squared_errors,
)
from lwrdg_cli.splitters import Splitter

# For each tuned parameter (such as "k" or "degree"), the inner aRRMSE of each of its values.
type ValidationCurves = dict[str, dict[int, float]]

_TIE_TOLERANCE = 1e-9  # relative, so that rounding error does not decide


class Selection[Candidate](NamedTuple):
    """The result of searching one grid."""

    best: Candidate
    scores: dict[Candidate, float]  # the inner aRRMSE; empty if there was nothing to compare


def select_candidates[Candidate](
    grids: Sequence[Sequence[Candidate]],
    predict_fold: Callable[[list[Candidate], Ints, Ints], Floats],
    targets: Floats,
    splitter: Splitter,
    fold_count: int,
    max_row_count: int | None = None,
) -> list[Selection[Candidate]]:
    """Select the candidate of each grid with the lowest aRRMSE, pooled over the inner folds.

    `predict_fold(candidates, training_indices, validation_indices)` returns [candidate, row, target], for up
    to `max_row_count` rows of each fold. It gets the distinct (hashable) candidates of all grids at once, so
    they can share work. The first candidate wins on a tie, if no score is defined, or if `splitter` has only
    one block. Only the observed cells of `targets` are scored.
    """
    candidates = list(dict.fromkeys(chain.from_iterable(grid for grid in grids if len(grid) > 1)))
    if not candidates or splitter.block_count < 2:
        return [Selection(grid[0], {}) for grid in grids]
    if splitter.is_imputed is not None:
        targets = np.where(splitter.is_imputed, np.nan, targets)
    exponents = compute_scale_exponents(targets)
    targets = np.ldexp(targets, exponents)
    errors = []
    baseline_errors = []
    for training_indices, test_indices in splitter.split_folds(fold_count):
        validation_indices = splitter.sample_test_rows(test_indices, max_row_count)
        predictions = predict_fold(candidates, training_indices, validation_indices)
        true = mask_untrained_targets(targets[validation_indices], targets[training_indices])
        errors.append(sum_squared_errors(true, np.ldexp(predictions, exponents)))
        baseline_errors.append(sum_baseline_errors(true, targets[training_indices]))
    baseline_sse = np.sum(baseline_errors, axis=0)
    scores = {
        candidate: compute_mean_rrmse(sse, baseline_sse)
        for candidate, sse in zip(candidates, np.sum(errors, axis=0), strict=True)
    }
    return [_select_lowest(grid, scores) if len(grid) > 1 else Selection(grid[0], {}) for grid in grids]


def _select_lowest[Candidate](
    grid: Sequence[Candidate], scores: dict[Candidate, float]
) -> Selection[Candidate]:
    grid_scores = {candidate: scores[candidate] for candidate in grid}
    values = np.array(list(grid_scores.values()))
    values[np.isnan(values)] = np.inf
    return Selection(grid[int(np.argmax(values <= values.min() * (1 + _TIE_TOLERANCE)))], grid_scores)


def build_validation_curves(**scores_by_parameter: dict[int, float]) -> ValidationCurves:
    """Return the defined scores of each parameter that had several values."""
    return {
        name: {value: score for value, score in scores.items() if np.isfinite(score)}
        for name, scores in scores_by_parameter.items()
        if len(scores) > 1
    }

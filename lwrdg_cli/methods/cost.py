"""Batches of methods that share work, and estimates of their time. Loads neither numba nor scikit-learn."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from lwrdg_cli.methods.registry import FitSize
from lwrdg_cli.methods.spec import Method
from lwrdg_cli.models.parameters import STRATEGIES

# Seconds on one core with AVX-512, fitted to the paper's run.
_SECONDS_PER_DISTANCE_CELL = 5e-11  # a pair of rows and a column
_SECONDS_PER_BRUTE_FORCE_CELL = 1e-9
_SECONDS_PER_FOREST_CELL = 5e-6  # a row and a column
_SECONDS_PER_SEARCH = 2e-5
_SECONDS_PER_INDEXED_ROW = 8e-7


class FoldShape(NamedTuple):
    """The sizes that determine the time and memory of one fold."""

    training_row_count: int
    test_row_count: int
    input_count: int
    target_count: int
    category_count: int


def get_batch_key(method: Method) -> Hashable:
    """Return a key that is equal for methods that share work, or None if `method` shares none."""
    if method.grid or method.import_paths or method.feature_weights:
        return None
    if method.weighting:
        runs_in_engine = method.regressor == "mean" or (method.regressor in STRATEGIES and method.grows_trees)
        return ("local", method.trees, method.tuning, method.metric) if runs_in_engine else None
    if method.regressor_spec.strategy and method.grows_trees:
        return ("global", method.trees, method.regressor_spec.estimates)
    return None


def group_into_batches(methods: Sequence[Method]) -> list[list[int]]:
    """Group the indices of methods that share work. A user's model is its own batch, so it fails alone."""
    batches: dict[Hashable, list[int]] = {}
    for index, method in enumerate(methods):
        batches.setdefault(get_batch_key(method) or index, []).append(index)
    return list(batches.values())


def estimate_seconds(
    methods: Sequence[Method],
    row_count: int,
    query_count: int,
    input_count: int,
    target_count: int,
    category_count: int = 0,
) -> float:
    """Estimate one core's time for `methods` on a fold with `row_count` training rows.

    A user's model is assumed to cost what a forest does.
    """
    fold = FoldShape(row_count, query_count, input_count, target_count, category_count)
    seconds = 0.0
    for indices in group_into_batches(methods):
        batch = [methods[index] for index in indices]
        if batch[0].grid:
            seconds += _estimate_grid_seconds(batch[0], fold)
        elif batch[0].weighting:
            seconds += _estimate_search_seconds(batch, fold)
            seconds += sum(_estimate_local_seconds(method, fold) for method in batch)
        else:
            seconds += sum(
                _estimate_fit_seconds(method, fold.training_row_count, method.trees, fold) for method in batch
            )
    return seconds


def _estimate_grid_seconds(method: Method, fold: FoldShape) -> float:
    candidates = [point.method for point in method.expand_grid(for_tuning=True)]
    test_count = fold.training_row_count // method.tuning.folds
    query_count = min(test_count, method.tuning.rows) if method.weighting else test_count
    inner_fold = fold._replace(
        training_row_count=fold.training_row_count - test_count, test_row_count=query_count
    )
    refit_seconds = estimate_seconds([method.expand_grid()[len(candidates) // 2].method], *fold)
    return method.tuning.folds * estimate_seconds(candidates, *inner_fold) + refit_seconds


def _estimate_search_seconds(methods: Sequence[Method], fold: FoldShape) -> float:
    # Without tuning, the training rows are indexed once, as if there were one inner fold.
    fold_count = methods[0].tuning.folds if any(len(method.k) > 1 for method in methods) else 1
    search_count = float(fold.test_row_count)
    if any(method.weighting == "gravitation" for method in methods):
        search_count += fold.training_row_count * (1 + (fold_count - 1) ** 2 / fold_count)
    has_index = methods[0].metric in ("mahalanobis", "pls") or (
        methods[0].metric == "heom" and not methods[0].feature_weights
    )
    seconds_per_cell = _SECONDS_PER_DISTANCE_CELL if has_index else _SECONDS_PER_BRUTE_FORCE_CELL
    seconds_per_search = _SECONDS_PER_SEARCH + fold.training_row_count * fold.input_count * seconds_per_cell
    seconds_per_row = _SECONDS_PER_INDEXED_ROW
    if methods[0].fits_forest:
        seconds_per_row += fold.input_count * _SECONDS_PER_FOREST_CELL
    return fold.training_row_count * fold_count * seconds_per_row + search_count * seconds_per_search


def _estimate_local_seconds(method: Method, fold: FoldShape) -> float:
    def sum_query_seconds(tree_count: int) -> float:
        return sum(
            _estimate_fit_seconds(method, min(k, fold.training_row_count), tree_count, fold) for k in method.k
        )

    seconds = fold.test_row_count * sum_query_seconds(method.trees) / len(method.k)
    if len(method.k) > 1:
        inner_query_count = min(fold.training_row_count, method.tuning.folds * method.tuning.rows)
        seconds += inner_query_count * sum_query_seconds(method.tuning.trees)
    return seconds


def _estimate_fit_seconds(method: Method, row_count: int, tree_count: int, fold: FoldShape) -> float:
    size = FitSize(
        row_count=row_count,
        input_count=fold.input_count,
        target_count=fold.target_count,
        category_count=min(fold.category_count, row_count),
        tree_count=tree_count if method.grows_trees else None,
        inner_fold_count=method.tuning.folds,
        is_local=method.weighting is not None,
        options=method.options,
    )
    return method.regressor_spec.estimate_seconds(size)

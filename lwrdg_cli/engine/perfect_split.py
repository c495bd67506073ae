"""The optimal partition of a small node's rows, which often lets the split search skip sorting."""

import numpy as np

from lwrdg_cli.engine.arena import UNSET, Arena, Record
from lwrdg_cli.engine.arrays import Ints32
from lwrdg_cli.engine.jit import jit_inline
from lwrdg_cli.engine.ranked_columns import (
    MIN_KEY,
    RankedColumns,
    Scratch,
    get_key_index,
    get_missing_key,
)
from lwrdg_cli.engine.simd import (
    VECTOR_WIDTH,
    Vector,
    broadcast_scalar,
    compress_store,
    count_trailing_zeros,
    load_vector,
    make_tail_mask,
    pack_mask,
    reduce_max,
    reduce_sum,
    select_where,
    store_vector,
    take_max,
    take_min,
    to_float,
)
from lwrdg_cli.engine.sorting import MAX_KEY

_MAX_PARTITION_ROWS = 64  # evaluating the cuts is quadratic in the rows
_MAX_WIDTH_TO_SORT = 2 * VECTOR_WIDTH  # up to this width, sorting is faster than evaluating the cuts
_MIN_GAIN_MARGIN = 2e-5  # relative; well above the tie tolerance and the rounding error


@jit_inline
def find_perfect_split(
    ranked: RankedColumns, arena: Arena, scratch: Scratch, node: Record, weight: int, nominal_gain: float
) -> int:
    """Return the first input that realises the optimal partition of the node's rows, or UNSET.

    Writes its entries of `scratch.gains` and `scratch.last_left_indices`. No column can have a higher gain,
    so none needs sorting. With few rows and many columns, such an input usually exists.

    The optimal partition is a cut of the rows sorted by target. From any other partition, moving one row at a
    time to the side with the nearer mean improves the gain until such a cut is reached. The runner-up is
    therefore another cut, or the optimum with one row moved. If it is close enough for tie-breaking to
    matter, the result is UNSET and the full search decides.
    """
    rows = arena.rows[node.growing_start : node.pruning_start]
    if ranked.width <= _MAX_WIDTH_TO_SORT or len(rows) > min(
        _MAX_PARTITION_ROWS, 8 + ranked.input_count // 2
    ):
        return UNSET
    gain, cut = _find_best_cut(scratch, len(rows), weight)
    low_count = _partition_rows(scratch, rows, cut)
    column = _find_separating_input(ranked, scratch, low_count, len(rows))
    if column == UNSET or not _has_gain_margin(scratch, len(rows), weight, gain, cut, nominal_gain):
        return UNSET
    last_left_key = scratch.last_left_indices[column]
    last_left_index = 0
    for local_index in range(len(rows)):
        is_last = ranked.keys[np.uint64(get_key_index(ranked, column, rows[local_index]))] == last_left_key
        last_left_index = max(last_left_index, local_index * is_last)
    scratch.gains[column], scratch.last_left_indices[column] = gain, last_left_index
    return column


@jit_inline
def _compute_partition_gains(left_weights: Vector, left_sums: Vector, weight: int) -> Vector:
    left, right = to_float(left_weights), to_float(broadcast_scalar(weight) - left_weights)
    sums = to_float(left_sums)
    return select_where(left * right > 0, sums * sums / (left * right), 0)


@jit_inline
def _find_best_cut(scratch: Scratch, row_count: int, weight: int) -> tuple[float, float]:
    """Write `scratch.residuals` and `scratch.cut_gains`. Returns the best gain and its cut's residual."""
    for first in range(0, row_count, VECTOR_WIDTH):  # padding lanes get NaN, which fails every comparison
        residuals = to_float(load_vector(scratch.weighted_residuals, first)) / to_float(
            load_vector(scratch.weights, first)
        )
        store_vector(scratch.residuals, first, residuals)
    best = cuts = broadcast_scalar(np.float32(0))
    for first in range(0, row_count, VECTOR_WIDTH):
        residuals = load_vector(scratch.residuals, first)
        left_weights = left_sums = broadcast_scalar(0)
        for local_index in range(row_count):
            is_left = residuals >= scratch.residuals[local_index]
            left_weights += select_where(is_left, broadcast_scalar(scratch.weights[local_index]), 0)
            left_sums += select_where(is_left, broadcast_scalar(scratch.weighted_residuals[local_index]), 0)
        gains = _compute_partition_gains(left_weights, left_sums, weight)
        store_vector(scratch.cut_gains, first, gains)
        best, cuts = take_max(gains, best), select_where(gains > best, residuals, cuts)
    gain = reduce_max(best)
    return gain, reduce_max(select_where(best >= gain, cuts, -np.inf))


@jit_inline
def _partition_rows(scratch: Scratch, rows: Ints32, cut: float) -> int:
    """Write `scratch.partitioned_rows`, and return the number of rows with a residual of at most `cut`."""
    end = 0
    for first in range(0, len(rows), VECTOR_WIDTH):
        end = compress_store(
            scratch.partitioned_rows,
            end,
            load_vector(scratch.residuals, first) <= cut,
            load_vector(rows, first),
        )
    low_count = end
    for first in range(0, len(rows), VECTOR_WIDTH):
        end = compress_store(
            scratch.partitioned_rows,
            end,
            load_vector(scratch.residuals, first) > cut,
            load_vector(rows, first),
        )
    return low_count


@jit_inline
def _find_separating_input(ranked: RankedColumns, scratch: Scratch, low_count: int, row_count: int) -> int:
    """Return the first input that separates the two sides of the partition, or UNSET.

    Writes the highest key of its left side, not a local index, to `scratch.last_left_indices`.
    """
    for first_column in range(0, ranked.input_count, VECTOR_WIDTH):
        low_min, low_max = _compute_key_range(ranked, first_column, scratch.partitioned_rows, 0, low_count)
        high_min, high_max = _compute_key_range(
            ranked, first_column, scratch.partitioned_rows, low_count, row_count
        )
        last_left = take_min(low_max, high_max)
        is_complete = take_max(low_max, high_max) < get_missing_key(ranked.index_mask)
        is_input = make_tail_mask(ranked.input_count, first_column)
        separating_lanes = pack_mask((last_left < take_max(low_min, high_min)) & is_complete & is_input)
        if separating_lanes:
            store_vector(scratch.last_left_indices, first_column, last_left)
            return first_column + count_trailing_zeros(separating_lanes)
    return UNSET


@jit_inline
def _compute_key_range(
    ranked: RankedColumns, column: int, rows: Ints32, first: int, end: int
) -> tuple[Vector, Vector]:
    lowest, highest = broadcast_scalar(MAX_KEY), broadcast_scalar(MIN_KEY)
    for index in range(first, end):
        keys = load_vector(ranked.keys, get_key_index(ranked, column, rows[np.uint64(index)]))
        lowest, highest = take_min(lowest, keys), take_max(highest, keys)
    return lowest, highest


@jit_inline
def _has_gain_margin(
    scratch: Scratch, row_count: int, weight: int, gain: float, cut: float, nominal_gain: float
) -> bool:
    """Return whether `gain` exceeds that of every other partition by more than a tie."""
    weight_sums = residual_sums = broadcast_scalar(0)
    for first in range(0, row_count, VECTOR_WIDTH):
        is_low = load_vector(scratch.residuals, first) <= cut
        weight_sums += select_where(is_low, load_vector(scratch.weights, first), 0)
        residual_sums += select_where(is_low, load_vector(scratch.weighted_residuals, first), 0)
    low_weight = broadcast_scalar(reduce_sum(weight_sums))
    low_sum = broadcast_scalar(reduce_sum(residual_sums))
    runner_up_gains = broadcast_scalar(np.float32(nominal_gain))
    for first in range(0, row_count, VECTOR_WIDTH):
        residuals, weights = load_vector(scratch.residuals, first), load_vector(scratch.weights, first)
        weighted_residuals = load_vector(scratch.weighted_residuals, first)
        is_low = residuals <= cut
        single_move_gains = _compute_partition_gains(
            select_where(is_low, low_weight - weights, low_weight + weights),
            select_where(is_low, low_sum - weighted_residuals, low_sum + weighted_residuals),
            weight,
        )
        other_cut_gains = select_where(residuals != cut, load_vector(scratch.cut_gains, first), 0)
        runner_up_gains = take_max(
            runner_up_gains, take_max(select_where(weights > 0, single_move_gains, 0), other_cut_gains)
        )
    # A column with missing values mixes two partitions. The non-optimal one has at least the weight
    # fraction of the lighter side.
    min_side_weight = min(reduce_sum(weight_sums), weight - reduce_sum(weight_sums))
    return (gain - reduce_max(runner_up_gains)) * min_side_weight > _MIN_GAIN_MARGIN * gain * weight

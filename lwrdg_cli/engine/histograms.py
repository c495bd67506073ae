"""Bounds on each column's gain from histograms, which let the split search of a large node sort few columns.

Each column's rows are summed in bins of equal width in rank. The bin edges are valid thresholds, so the best
of them is a lower bound on the column's gain. Within a bin, the left side's weight and residual sum stay
inside a hexagon: the sum changes by at most the bin's positive or negative total, and no faster than the
node's extreme residuals allow. The gain is convex, so the corners give an upper bound.

A candidate's upper bound is close to or above the highest lower bound of any input.
"""

from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arrays import Ints, Ints32
from lwrdg_cli.engine.jit import jit_inline
from lwrdg_cli.engine.ranked_columns import (
    COLUMNS_PER_CACHE_LINE,
    FIXED_POINT_SCALE,
    MAX_BIN_COUNT,
    MIN_KEY,
    NOT_MERGED,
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
    compute_abs,
    load_pairs,
    load_vector,
    make_iota,
    make_tail_mask,
    pack_mask,
    prefetch_element,
    reduce_max,
    reduce_min,
    scatter_add_pair,
    select_where,
    store_pairs,
    store_vector,
    take_max,
    take_min,
    to_float,
    truncate_to_int,
)

CANDIDATE_GAIN_RATIO = 0.99  # of the best gain: a lower gain can neither win nor tie
_ROWS_PER_BIN = 4
_EXTRA_BIN_COUNT = 8
_BIN_STRIDE = 2 * VECTOR_WIDTH  # the sums of the rows below the mean, then those of the other rows


class _Point(NamedTuple):
    """The sums on either side of a threshold, for each lane."""

    left_weight: Vector
    right_weight: Vector
    left_sum: Vector  # of the weighted residuals


@jit_inline
def select_candidate_columns(
    ranked: RankedColumns, scratch: Scratch, rows: Ints32, weight: int, residual_sum: int, target_column: int
) -> tuple[int, float]:
    """Write the columns that may have the best split to `scratch.candidate_columns`, in ascending order.

    Returns their count, and the gain that their upper bounds exceed. Overwrites `scratch.keys`, and zeroes
    `scratch.gains`.
    """
    highest = lowest = broadcast_scalar(np.float32(0))
    for first in range(0, len(rows), VECTOR_WIDTH):
        residuals = to_float(load_vector(scratch.weighted_residuals, first)) / to_float(
            load_vector(scratch.weights, first)
        )
        highest, lowest = take_max(residuals, highest), take_min(residuals, lowest)
    inverse_slopes = np.float32(1) / reduce_max(highest), np.float32(1) / reduce_min(lowest)
    count, min_gain = 0, 0.0
    distinct_rows, pairs = rows, scratch.pairs
    for first_column in range(0, ranked.width, VECTOR_WIDTH):
        if first_column % COLUMNS_PER_CACHE_LINE == 0:
            line = first_column // COLUMNS_PER_CACHE_LINE
            distinct_rows, pairs = rows, scratch.pairs
            if ranked.duplicates.common_rows[line] != NOT_MERGED:
                distinct_rows = scratch.merged_rows[: _merge_duplicate_rows(ranked, scratch, rows, line)]
                pairs = scratch.merged_pairs
        bin_count, is_exact = _assign_bins(ranked, scratch, distinct_rows, first_column)
        _fill_bins(ranked, scratch, distinct_rows, pairs, first_column)
        lower_bound, upper_bound = _compute_gain_bounds(
            scratch, bin_count, weight, residual_sum, inverse_slopes, min_gain
        )
        upper_bound = select_where(is_exact, lower_bound, take_max(lower_bound, upper_bound))
        store_vector(scratch.gains, first_column, upper_bound)
        is_input = make_tail_mask(ranked.input_count, first_column)
        min_gain = max(min_gain, reduce_max(select_where(is_input, lower_bound * CANDIDATE_GAIN_RATIO, 0)))
    scratch.gains[target_column] = 0
    for first_column in range(0, ranked.width, VECTOR_WIDTH):
        is_candidate = load_vector(scratch.gains, first_column) > min_gain
        count = compress_store(scratch.candidate_columns, count, is_candidate, make_iota(first_column))
        store_vector(scratch.gains, first_column, broadcast_scalar(np.float32(0)))
    store_vector(scratch.candidate_columns, count, broadcast_scalar(0))
    return count, min_gain


@jit_inline
def _merge_duplicate_rows(ranked: RankedColumns, scratch: Scratch, rows: Ints32, line: int) -> int:
    """Write the rows that differ in a cache line of columns to `scratch.merged_rows`; return their count.

    Writes the sums of their duplicates' pairs to `scratch.merged_pairs`. Uses `scratch.value_by_row`, and
    leaves it zeroed.
    """
    representatives = ranked.duplicates.representatives[line]
    common_row = ranked.duplicates.common_rows[line]
    # The most common row is summed in a register: additions to one address would wait for each other.
    other_count = common_pair = 0
    for local_index in range(len(rows)):
        row, pair = representatives[np.uint32(rows[local_index])], scratch.pairs[local_index]
        scratch.merged_rows[np.uint64(other_count)], scratch.merged_pairs[np.uint64(other_count)] = row, pair
        other_count += row != common_row
        common_pair += pair * (row == common_row)
    scratch.merged_rows[other_count], scratch.merged_pairs[other_count] = common_row, common_pair
    count = 0
    for index in range(other_count + (common_pair != 0)):
        row = np.uint32(scratch.merged_rows[index])
        scratch.merged_rows[np.uint64(count)] = row
        count += scratch.value_by_row[row] == 0
        scratch.value_by_row[row] += scratch.merged_pairs[index]
    for index in range(count):
        row = np.uint32(scratch.merged_rows[index])
        scratch.merged_pairs[index] = scratch.value_by_row[row]
        scratch.value_by_row[row] = 0
    return count


@jit_inline
def _assign_bins(
    ranked: RankedColumns, scratch: Scratch, rows: Ints32, first_column: int
) -> tuple[int, Vector]:
    """Write each row's offsets into `scratch.bins` to `scratch.keys`. Missing values get an extra bin.

    Returns the bin count, and a mask of the lanes in which no two ranks share a bin, so that the lower bound
    is exact.
    """
    missing = get_missing_key(ranked.index_mask)
    rank_step = ranked.index_mask + 1
    lowest, highest = broadcast_scalar(missing), broadcast_scalar(MIN_KEY)
    for row in rows:
        keys = load_vector(ranked.keys, get_key_index(ranked, first_column, row))
        lowest = take_min(lowest, keys)
        highest = take_max(highest, keys + rank_step)  # the missing key wraps around to MIN_KEY
    low = to_float(lowest)
    span = take_max(to_float(highest) - low, broadcast_scalar(np.float32(rank_step)))
    bin_count = min(
        len(rows) // _ROWS_PER_BIN + _EXTRA_BIN_COUNT, MAX_BIN_COUNT, int(reduce_max(span) / rank_step) + 1
    )
    scale = broadcast_scalar(np.float32(bin_count - 0.5)) / span
    for index in range(len(rows)):
        keys = load_vector(ranked.keys, get_key_index(ranked, first_column, rows[index]))
        bins = select_where(keys < missing, truncate_to_int((to_float(keys) - low) * scale), bin_count)
        store_vector(scratch.keys, index * VECTOR_WIDTH, bins * _BIN_STRIDE)
    return bin_count, span <= (bin_count - 1) * rank_step


@jit_inline
def _fill_bins(ranked: RankedColumns, scratch: Scratch, rows: Ints32, pairs: Ints, first_column: int) -> None:
    """Add the rows' `pairs` to `scratch.bins`, at the offsets in `scratch.keys`."""
    for index in range(len(rows)):
        prefetch_element(
            ranked.keys, get_key_index(ranked, first_column + COLUMNS_PER_CACHE_LINE, rows[index])
        )
        pair = pairs[index]  # one int64 addition sums both halves
        scatter_add_pair(scratch.bins[VECTOR_WIDTH * (pair >= 0) :], scratch.keys, index * VECTOR_WIDTH, pair)


@jit_inline
def _compute_gain_bounds(
    scratch: Scratch,
    bin_count: int,
    weight: int,
    residual_sum: int,
    inverse_slopes: tuple[float, float],
    min_gain: float,
) -> tuple[Vector, Vector]:
    """Return each lane's lower and upper bound, valid where they reach `min_gain`. Zeroes `scratch.bins`.

    `inverse_slopes` are the minimum weight per unit of weighted residual, for the positive and for the
    negative residuals. `start` and `end` are a bin's edges.
    """
    missing_weight, negative, positive = _pop_bin(scratch, bin_count)
    non_missing_weight = broadcast_scalar(weight) - missing_weight
    non_missing = to_float(non_missing_weight)
    mean = to_float(broadcast_scalar(residual_sum) - negative - positive) / non_missing
    left_weight = left_sum = broadcast_scalar(0)
    lower_bound = upper_bound = broadcast_scalar(np.float32(0))
    end = _Point(lower_bound, non_missing, lower_bound)
    for index in range(bin_count):
        bin_weight, negative, positive = _pop_bin(scratch, index)
        left_weight += bin_weight
        left_sum += negative + positive
        start = end
        end = _Point(to_float(left_weight), to_float(non_missing_weight - left_weight), to_float(left_sum))
        up, down = to_float(positive), to_float(negative)
        max_sum = take_max(compute_abs(start.left_sum + up), compute_abs(start.left_sum + down))
        max_excess = max_sum + compute_abs(mean) * end.left_weight
        min_product = take_min(start.left_weight * start.right_weight, end.left_weight * end.right_weight)
        if pack_mask(max_excess * max_excess > min_product * min_gain):
            lower_bound = take_max(lower_bound, _compute_corner_gain(end, mean))
            up_gain = _compute_corner_pair_gain(start, end, up, inverse_slopes[0], mean)
            down_gain = _compute_corner_pair_gain(start, end, down, inverse_slopes[1], mean)
            upper_bound = take_max(upper_bound, take_max(up_gain, down_gain))
    non_missing_fraction = non_missing * (1 / FIXED_POINT_SCALE)
    gain_scale = non_missing_fraction * non_missing_fraction
    return lower_bound * gain_scale, upper_bound * gain_scale


@jit_inline
def _compute_corner_pair_gain(
    start: _Point, end: _Point, rise: Vector, inverse_slope: float, mean: Vector
) -> Vector:
    """Return the higher gain of the corners at which the rows of `rise` come first and last in the bin."""
    run = rise * inverse_slope
    first = _Point(start.left_weight + run, start.right_weight - run, start.left_sum + rise)
    last = _Point(end.left_weight - run, end.right_weight + run, end.left_sum - rise)
    return take_max(_compute_corner_gain(first, mean), _compute_corner_gain(last, mean))


@jit_inline
def _compute_corner_gain(corner: _Point, mean: Vector) -> Vector:
    excess = corner.left_sum - corner.left_weight * mean
    weight_product = corner.left_weight * corner.right_weight
    return select_where(weight_product > 0, excess * excess / weight_product, 0)


@jit_inline
def _pop_bin(scratch: Scratch, index: int) -> tuple[Vector, Vector, Vector]:
    """Return a bin's weight and its negative and positive residual sums, and zero it in `scratch.bins`."""
    low_weight, negative = load_pairs(scratch.bins, index * _BIN_STRIDE)
    high_weight, positive = load_pairs(scratch.bins, index * _BIN_STRIDE + VECTOR_WIDTH)
    store_pairs(scratch.bins, index * _BIN_STRIDE, broadcast_scalar(0), broadcast_scalar(0))
    store_pairs(scratch.bins, index * _BIN_STRIDE + VECTOR_WIDTH, broadcast_scalar(0), broadcast_scalar(0))
    return low_weight + high_weight, negative, positive

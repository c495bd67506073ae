"""The split search: each column's best gain on a node's growing rows.

A split's gain is the reduction in squared error. Distributing the rows with a missing value over the
children is equivalent to scaling the gain on the other rows by their fraction of the node's weight.

Each SIMD lane searches one numeric column: it sorts the node's keys, then scans them with prefix sums. The
sums are exact integers and the formula is symmetric, so columns with the same or the mirrored partition get
identical gains on any CPU. The float32 steps after the sums err by about a tenth of the tie tolerance.
"""

import numpy as np

from lwrdg_cli.engine.arena import SPLITS, UNSET, Arena, Record, check_capacity
from lwrdg_cli.engine.histograms import CANDIDATE_GAIN_RATIO, select_candidate_columns
from lwrdg_cli.engine.jit import jit_inline
from lwrdg_cli.engine.perfect_split import find_perfect_split
from lwrdg_cli.engine.ranked_columns import (
    COLUMNS_PER_CACHE_LINE,
    FIXED_POINT_SCALE,
    MIN_HISTOGRAM_ROWS,
    RankedColumns,
    Scratch,
    get_key_index,
    get_missing_key,
)
from lwrdg_cli.engine.simd import (
    HAS_AVX512,
    VECTOR_WIDTH,
    Vector,
    broadcast_scalar,
    count_trailing_zeros,
    gather_pairs,
    gather_vector,
    load_vector,
    make_iota,
    make_tail_mask,
    pack_mask,
    permute_elements,
    prefetch_element,
    reduce_max,
    reduce_sum,
    round_to_int,
    select_where,
    store_pairs,
    store_vector,
    to_float,
)
from lwrdg_cli.engine.sorting import pad_rows, sort_rows

GAIN_TIE_FACTOR = 1 + 1e-6  # a later split must exceed an earlier split's gain by this factor
_MIN_GAIN = 1e-9  # as a fraction of the node's squared error
_MAX_PERMUTE_ROWS = 256  # with more rows, a gather is faster than permutes


@jit_inline
def search_splits(
    ranked: RankedColumns, arena: Arena, scratch: Scratch, node: Record, target_column: int
) -> None:
    """Append the node's candidate splits to `arena.splits`, and set `node.first_split` and `.split_count`.

    Overwrites `scratch`.
    """
    check_capacity(arena, 0, 1 + len(ranked.original_columns) - ranked.input_count, 0)
    node.first_split, node.split_count = arena.used_counts[SPLITS], 0
    best_nominal_gain = 0.0
    for index in range(len(ranked.nominal_columns)):
        gain = _compute_nominal_gain(ranked, arena, scratch, node, ranked.nominal_columns[index])
        scratch.nominal_gains[index] = gain
        best_nominal_gain = max(gain, best_nominal_gain)
    weight, residual_sum = scale_to_integers(arena, scratch, node)
    perfect_column = find_perfect_split(ranked, arena, scratch, node, weight, best_nominal_gain)
    if perfect_column != UNSET:
        _append_split(arena, scratch, node, perfect_column)
        return
    search_thresholds(ranked, arena, scratch, node, weight, residual_sum, target_column)
    for index in range(len(ranked.nominal_columns)):
        scratch.gains[ranked.nominal_columns[index]] = scratch.nominal_gains[index]
    scratch.gains[target_column] = 0
    _append_best_splits(ranked, arena, scratch, node)


@jit_inline
def _compute_nominal_gain(
    ranked: RankedColumns, arena: Arena, scratch: Scratch, node: Record, column: int
) -> float:
    """Return the gain of one child per category. Uses `scratch.category_sums`, and leaves it zeroed."""
    sums = scratch.category_sums
    non_missing_weight = non_missing_sum = 0.0
    for index in range(node.growing_start, node.pruning_start):
        row, weight = arena.rows[index], arena.weights[index]
        if not np.isnan(ranked.values[column, row]):
            category = np.uint32(ranked.values[column, row])
            weighted_residual = weight * (arena.targets[index] - node.mean)
            sums[category, 0] += weight
            sums[category, 1] += weighted_residual
            non_missing_weight += weight
            non_missing_sum += weighted_residual
    gain = 0.0
    for index in range(node.growing_start, node.pruning_start):
        value = ranked.values[column, arena.rows[index]]
        if not np.isnan(value) and sums[np.uint32(value), 0] > 0:
            category = np.uint32(value)
            gain += (
                sums[category, 0]
                * (sums[category, 1] / sums[category, 0] - non_missing_sum / non_missing_weight) ** 2
            )
            sums[category, 0] = sums[category, 1] = 0.0
    return gain / node.squared_error * non_missing_weight / node.weight


@jit_inline
def _append_best_splits(ranked: RankedColumns, arena: Arena, scratch: Scratch, node: Record) -> None:
    """Append to `arena.splits` the first input with the best gain, then each target with a higher gain."""
    column_count = len(ranked.original_columns)
    highest = broadcast_scalar(np.float32(0))
    for first in range(0, ranked.input_count, VECTOR_WIDTH):
        gains = load_vector(scratch.gains, first)
        highest = select_where(make_tail_mask(ranked.input_count, first) & (gains > highest), gains, highest)
    best = np.float64(reduce_max(highest))
    if best > _MIN_GAIN:
        for first in range(0, ranked.input_count, VECTOR_WIDTH):
            tied = pack_mask(load_vector(scratch.gains, first) * GAIN_TIE_FACTOR >= best)
            if tied:
                _append_split(arena, scratch, node, first + count_trailing_zeros(tied))
                break
    for first in range(ranked.input_count, column_count, VECTOR_WIDTH):
        better = pack_mask(load_vector(scratch.gains, first) > max(best * GAIN_TIE_FACTOR, _MIN_GAIN))
        while better:
            _append_split(arena, scratch, node, first + count_trailing_zeros(better))
            better &= better - 1


@jit_inline
def _append_split(arena: Arena, scratch: Scratch, node: Record, column: int) -> None:
    """Append the split on `column` to `arena.splits`, and increment `node.split_count`."""
    split = arena.splits[arena.used_counts[SPLITS]]
    split.column, split.gain = column, scratch.gains[column]
    split.last_left_index, split.child_count = scratch.last_left_indices[column], UNSET
    arena.used_counts[SPLITS] += 1
    node.split_count += 1


@jit_inline
def search_thresholds(
    ranked: RankedColumns,
    arena: Arena,
    scratch: Scratch,
    node: Record,
    weight: int,
    residual_sum: int,
    target_column: int,
) -> None:
    """Write each numeric column's best threshold to `scratch.gains` and `scratch.last_left_indices`.

    `weight` and `residual_sum` are the results of `scale_to_integers`. A gain well below the best input's may
    be underestimated. Overwrites `scratch.pairs`, `.keys` and `.candidate_columns`.
    """
    row_count = node.pruning_start - node.growing_start
    for first in range(0, row_count, VECTOR_WIDTH):
        store_pairs(
            scratch.pairs,
            first,
            load_vector(scratch.weights, first),
            load_vector(scratch.weighted_residuals, first),
        )
    uses_histograms = row_count > ranked.index_mask or (
        row_count >= MIN_HISTOGRAM_ROWS and ranked.width > 2 * VECTOR_WIDTH
    )
    count = ranked.width
    min_gain = 0.0
    if uses_histograms:
        rows = arena.rows[node.growing_start : node.pruning_start]
        count, min_gain = select_candidate_columns(ranked, scratch, rows, weight, residual_sum, target_column)
    pad_rows(scratch.keys, row_count)
    for first in range(0, count, VECTOR_WIDTH):
        columns = load_vector(scratch.candidate_columns, first) if uses_histograms else make_iota(first)
        if uses_histograms:
            _gather_keys(ranked, arena, scratch, node, columns)
        elif not _load_keys(ranked, arena, scratch, node, first):
            store_vector(scratch.gains, first, broadcast_scalar(np.float32(0)))
            continue
        non_missing_weight, non_missing_sum = broadcast_scalar(weight), broadcast_scalar(residual_sum)
        if uses_histograms or ranked.has_missing[first // VECTOR_WIDTH]:
            for local_index in range(row_count):
                missing = load_vector(scratch.keys, local_index * VECTOR_WIDTH) >= get_missing_key(
                    ranked.index_mask
                )
                non_missing_weight = select_where(
                    missing, non_missing_weight - scratch.weights[local_index], non_missing_weight
                )
                non_missing_sum = select_where(
                    missing, non_missing_sum - scratch.weighted_residuals[local_index], non_missing_sum
                )
        index_mask = ranked.index_mask
        if row_count <= index_mask:
            sort_rows(scratch.keys, row_count)
        else:
            index_mask = _copy_sorted_keys(ranked, arena, scratch, node, first)
        gains, keys = _scan_thresholds(
            scratch, row_count, index_mask, non_missing_weight, non_missing_sum, min_gain
        )
        non_missing_fraction = to_float(non_missing_weight) * (0.5 / FIXED_POINT_SCALE)
        gains = select_where(
            make_tail_mask(count, first), gains * (non_missing_fraction * non_missing_fraction), 0
        )
        store_vector(scratch.gains, first, gains)
        store_vector(scratch.last_left_indices, first, keys & index_mask)
        min_gain = max(
            min_gain, reduce_max(select_where(columns < ranked.input_count, gains * CANDIDATE_GAIN_RATIO, 0))
        )
    for index in range(count - 1 if uses_histograms else -1, -1, -1):  # scatter to the columns' indices
        column, gain = scratch.candidate_columns[index], scratch.gains[index]
        scratch.gains[index] = 0
        scratch.gains[column], scratch.last_left_indices[column] = gain, scratch.last_left_indices[index]


@jit_inline
def scale_to_integers(arena: Arena, scratch: Scratch, node: Record) -> tuple[int, int]:
    """Write `scratch.weights` and `scratch.weighted_residuals` in fixed point, and return their sums."""
    weight_scale = np.floor(FIXED_POINT_SCALE / node.weight)  # an integer, so that integer weights stay exact
    residual_scale = FIXED_POINT_SCALE / np.sqrt(node.weight * node.squared_error)
    weight_sums = residual_sums = broadcast_scalar(0)
    for index in range(node.growing_start, node.pruning_start, VECTOR_WIDTH):
        inside, weights = make_tail_mask(node.pruning_start, index), load_vector(arena.weights, index)
        weighted_residuals = weights * (load_vector(arena.targets, index) - node.mean)
        integer_weights = round_to_int(weights * weight_scale)
        integer_weights = select_where(inside, select_where(integer_weights > 0, integer_weights, 1), 0)
        integer_residuals = select_where(inside, round_to_int(weighted_residuals * residual_scale), 0)
        store_vector(scratch.weights, index - node.growing_start, integer_weights)
        store_vector(scratch.weighted_residuals, index - node.growing_start, integer_residuals)
        weight_sums += integer_weights
        residual_sums += integer_residuals
    return reduce_sum(weight_sums), reduce_sum(residual_sums)


@jit_inline
def _load_keys(
    ranked: RankedColumns, arena: Arena, scratch: Scratch, node: Record, first_column: int
) -> bool:
    """Write the keys of consecutive columns to `scratch.keys`, and return whether any of them varies."""
    rows = arena.rows[node.growing_start : node.pruning_start]
    first_keys = load_vector(ranked.keys, get_key_index(ranked, first_column, rows[0]))
    differences = local_indices = broadcast_scalar(0)
    for local_index in range(len(rows)):
        keys = load_vector(ranked.keys, get_key_index(ranked, first_column, rows[local_index]))
        prefetch_element(
            ranked.keys, get_key_index(ranked, first_column + COLUMNS_PER_CACHE_LINE, rows[local_index])
        )
        store_vector(scratch.keys, local_index * VECTOR_WIDTH, keys | local_indices)
        differences = differences | (keys ^ first_keys)
        local_indices = local_indices + 1
    return pack_mask(differences != 0) != 0


@jit_inline
def _gather_keys(
    ranked: RankedColumns, arena: Arena, scratch: Scratch, node: Record, columns: Vector
) -> None:
    """Write the keys of arbitrary `columns`, one per lane, to `scratch.keys`."""
    # `get_key_index` of row 0, for a vector of columns.
    starts = (columns & -COLUMNS_PER_CACHE_LINE) * ranked.values.shape[1] + (
        columns & COLUMNS_PER_CACHE_LINE - 1
    )
    for local_index in range(node.pruning_start - node.growing_start):
        row_keys = ranked.keys[get_key_index(ranked, 0, arena.rows[node.growing_start + local_index]) :]
        store_vector(scratch.keys, local_index * VECTOR_WIDTH, gather_vector(row_keys, starts) | local_index)


@jit_inline
def _scan_thresholds(
    scratch: Scratch, row_count: int, index_mask: int, weight: Vector, residual_sum: Vector, min_gain: float
) -> tuple[Vector, Vector]:
    """Return each lane's best score and its key, from the sorted `scratch.keys`.

    The score is (S_left - S_right - (W_left - W_right) mean)² / (W_left W_right), at least four times the
    gain. W sums weights and S weighted residuals over the non-missing rows, whose totals are `weight` and
    `residual_sum`. The division is skipped where no lane can reach `min_gain`, except with AVX-512, where the
    test costs more than it saves.
    """
    mean = to_float(residual_sum) / to_float(weight)
    left_weight, balance = broadcast_scalar(0), broadcast_scalar(0) - residual_sum
    best, best_keys = broadcast_scalar(np.float32(0)), broadcast_scalar(0)
    for index in range(row_count - 1):
        keys = load_vector(scratch.keys, index * VECTOR_WIDTH)
        row_weight, row_residual = _look_up_rows(scratch, index, keys, index_mask, row_count)
        left_weight += row_weight
        balance += row_residual + row_residual
        right_weight = weight - left_weight
        left, right = to_float(left_weight), to_float(right_weight)
        contrast = to_float(balance) - (left - right) * mean
        square, product = contrast * contrast, left * right
        if HAS_AVX512 or pack_mask(square > product * np.float32(4 * min_gain)):
            is_threshold = (keys | index_mask) != (
                load_vector(scratch.keys, (index + 1) * VECTOR_WIDTH) | index_mask
            )
            gain = select_where(is_threshold & (right_weight > 0), square / product, 0)
            best_keys = select_where(gain > best * GAIN_TIE_FACTOR, keys, best_keys)
            best = select_where(gain > best, gain, best)
    return best, best_keys


@jit_inline
def _look_up_rows(
    scratch: Scratch, index: int, keys: Vector, index_mask: int, row_count: int
) -> tuple[Vector, Vector]:
    """Return the weight and weighted residual of each lane's row. `keys` is row `index` of `scratch.keys`."""
    if not HAS_AVX512 or row_count > _MAX_PERMUTE_ROWS:
        return gather_pairs(scratch.pairs, scratch.keys, index * VECTOR_WIDTH, index_mask)
    local_indices = keys & index_mask
    weights = permute_elements(scratch.weights, 0, keys)
    weighted_residuals = permute_elements(scratch.weighted_residuals, 0, keys)
    for first in range(2 * VECTOR_WIDTH, row_count, 2 * VECTOR_WIDTH):
        is_in_block = local_indices >= first
        weights = select_where(is_in_block, permute_elements(scratch.weights, first, keys), weights)
        weighted_residuals = select_where(
            is_in_block, permute_elements(scratch.weighted_residuals, first, keys), weighted_residuals
        )
    return weights, weighted_residuals


@jit_inline
def _copy_sorted_keys(ranked: RankedColumns, arena: Arena, scratch: Scratch, node: Record, first: int) -> int:
    """Write sorted candidate keys to `scratch.keys` by filtering `ranked.order`. Returns their index mask.

    This serves nodes whose local indices do not fit beside the ranks. The scan tests only whether the rank
    changes, so one toggling bit replaces it. Uses `scratch.value_by_row`, and leaves it zeroed.
    """
    toggle_bit = 1 << 30
    for index in range(node.growing_start, node.pruning_start):
        scratch.value_by_row[arena.rows[index]] = index - node.growing_start + 1
    for lane in range(VECTOR_WIDTH):
        column = scratch.candidate_columns[first + lane]
        index = lane
        rank_bit = 0
        previous_key = 0
        for position in range(ranked.order.shape[1]):
            row = ranked.order[column, position]
            if scratch.value_by_row[row]:
                key = ranked.keys[get_key_index(ranked, column, row)]
                rank_bit ^= toggle_bit * (key != previous_key)
                scratch.keys[index] = rank_bit | scratch.value_by_row[row] - 1
                index, previous_key = index + VECTOR_WIDTH, key
    for index in range(node.growing_start, node.pruning_start):
        scratch.value_by_row[arena.rows[index]] = 0
    return toggle_bit - 1

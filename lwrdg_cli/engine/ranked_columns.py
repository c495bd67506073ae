"""The data layout of the split search: rank-encoded training columns, and scratch buffers for one node.

A tree's columns are the inputs, then the targets. The search needs only each column's order, so it works on
ranks. A rank fills the high bits of a 32-bit key. The search puts a row's local index, which is its index
within the node, into the low bits.
"""

from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arrays import Bools, Floats, Floats32, Ints, Ints32, TrainingSet
from lwrdg_cli.engine.jit import jit_entry_point, jit_inline, jit_internal
from lwrdg_cli.engine.simd import VECTOR_WIDTH, allocate_aligned, round_up_to_width
from lwrdg_cli.engine.sorting import argsort_stable, count_padded_rows

MIN_KEY = np.iinfo(np.int32).min
COLUMNS_PER_CACHE_LINE = 16  # the keys of this many columns are contiguous for each row
FIXED_POINT_SCALE = 2.0**30  # of the int32 sums
MAX_BIN_COUNT = 256
MIN_HISTOGRAM_ROWS = 96  # with fewer rows, sorting all columns is faster
_MIN_ROWS_PER_DISTINCT_ROW = 8  # with fewer, merging duplicates costs more than it saves
NOT_MERGED = -1


class Duplicates(NamedTuple):
    """The rows that have the same keys in a cache line of columns, as in sparse or discrete tables."""

    representatives: Ints32  # [cache line, row]: one row for each set of duplicates
    common_rows: Ints  # [cache line]: the representative of the largest set; NOT_MERGED if most rows differ


class RankedColumns(NamedTuple):
    """The rows on which trees grow, without the inputs that cannot give the best split."""

    values: Floats  # [column, row]
    order: Ints32  # [column, position]: the rows sorted by value, missing last
    keys: Ints32  # [cache line, row, column], flat
    width: int  # the column count, rounded up to a multiple of VECTOR_WIDTH
    index_mask: int  # the low bits of a key, which hold the local index
    original_columns: Ints  # [column]: its index among all inputs and targets
    input_count: int  # the inputs that were kept
    category_counts: Ints  # [column]; 0 if numeric
    nominal_columns: Ints
    has_missing: Bools  # per group of VECTOR_WIDTH columns
    duplicates: Duplicates


@jit_inline
def get_missing_key(index_mask: int) -> int:
    """Return the key of a missing value, which ranks above all others."""
    return -MIN_KEY - 1 - index_mask


@jit_inline
def get_key_index(ranked: RankedColumns, column: int, row: int) -> int:
    """Return the index of a cell in `ranked.keys`."""
    return _compute_key_index(column, row, ranked.values.shape[1])


@jit_inline
def _compute_key_index(column: int, row: int, row_count: int) -> int:
    return (
        (column & -COLUMNS_PER_CACHE_LINE) * row_count
        + (column & COLUMNS_PER_CACHE_LINE - 1)
        + row * COLUMNS_PER_CACHE_LINE
    )


@jit_entry_point
def rank_columns(training: TrainingSet, rows: Ints) -> RankedColumns:
    """Rank-encode `rows` of `training`, dropping the inputs that cannot give the best split on them.

    Those are the constant inputs, and those with the same ranks as an earlier input, which wins every tie.
    """
    row_count, target_count = len(rows), training.targets.shape[1]
    original_count = len(training.category_counts) + target_count
    values = np.empty((original_count, row_count))
    order, ranks = np.empty(values.shape, np.int32), np.empty(values.shape, np.int32)
    original_columns, category_counts = np.empty(original_count, np.int64), np.empty(original_count, np.int64)
    hashes, nominal_columns = np.empty(original_count, np.int64), np.empty(original_count, np.int64)
    kept_count = nominal_count = 0
    for original_column in range(original_count):
        target = original_column - len(training.category_counts)
        column = training.inputs[:, original_column] if target < 0 else training.targets[:, target]
        for index in range(row_count):
            values[kept_count, index] = column[rows[index]]
        original_columns[kept_count] = original_column
        category_counts[kept_count] = training.category_counts[original_column] if target < 0 else 0
        distinct_count, hashes[kept_count] = _rank_values(
            values[kept_count], order[kept_count], ranks[kept_count]
        )
        if category_counts[kept_count] and distinct_count > 1:
            hashes[kept_count] = -1  # its splits differ from a numeric column's
            nominal_columns[nominal_count] = kept_count
            kept_count, nominal_count = kept_count + 1, nominal_count + 1
        elif target >= 0 or (distinct_count > 1 and not _is_duplicate_column(ranks, hashes, kept_count)):
            kept_count += 1

    keys, index_mask, has_missing = _pack_keys(ranks[:kept_count])
    return RankedColumns(
        values=values[:kept_count],
        order=order[:kept_count],
        keys=keys,
        width=round_up_to_width(kept_count),
        index_mask=index_mask,
        original_columns=original_columns[:kept_count],
        input_count=kept_count - target_count,
        category_counts=category_counts[:kept_count],
        nominal_columns=nominal_columns[:nominal_count],
        has_missing=has_missing,
        duplicates=_find_duplicates(order[:kept_count], ranks),
    )


@jit_internal
def _pack_keys(ranks: Ints32) -> tuple[Ints32, int, Bools]:
    """Return the `keys`, `index_mask` and `has_missing` of ranks[column, row]."""
    column_count, row_count = ranks.shape
    index_mask = (1 << 30) - 1
    while (index_mask + 1) * (row_count + 1) > 1 << 32:
        index_mask >>= 1
    keys = allocate_aligned(row_count * (column_count + -column_count % COLUMNS_PER_CACHE_LINE))
    has_missing = np.zeros(round_up_to_width(column_count) // VECTOR_WIDTH, np.bool_)
    for column in range(column_count):
        for row in range(row_count):
            rank = ranks[column, row]
            key = MIN_KEY + rank * (index_mask + 1) if rank >= 0 else get_missing_key(index_mask)
            keys[_compute_key_index(column, row, row_count)] = key
            has_missing[column // VECTOR_WIDTH] |= rank < 0
    return keys, index_mask, has_missing


@jit_internal
def _find_duplicates(order: Ints32, ranks: Ints32) -> Duplicates:
    """Find each cache line's duplicate rows by partition refinement, with one column after another.

    Only the histograms use them, so fewer than MIN_HISTOGRAM_ROWS rows are not merged.
    """
    column_count, row_count = order.shape
    line_count = -(-column_count // COLUMNS_PER_CACHE_LINE)
    representatives, common_rows = np.zeros((line_count, row_count), np.int32), np.zeros(line_count, np.int64)
    if row_count < MIN_HISTOGRAM_ROWS:
        for line in range(line_count):
            common_rows[line] = NOT_MERGED
        return Duplicates(representatives, common_rows)
    # By representative: that of the latest part of its set, and the size of its set.
    latest_parts, sizes = np.empty(row_count, np.int64), np.empty(row_count, np.int64)
    for column in range(column_count):
        line = column // COLUMNS_PER_CACHE_LINE
        if common_rows[line] == NOT_MERGED:
            continue
        for row in range(row_count):
            latest_parts[row], sizes[row] = -1, 0
        distinct_count = 0
        for row in order[column]:
            previous = representatives[line, row]
            if latest_parts[previous] < 0 or ranks[column, latest_parts[previous]] != ranks[column, row]:
                latest_parts[previous] = row
                distinct_count += 1
            part = representatives[line, row] = latest_parts[previous]
            sizes[part] += 1
            if sizes[part] > sizes[common_rows[line]]:
                common_rows[line] = part
        if distinct_count * _MIN_ROWS_PER_DISTINCT_ROW > row_count:
            common_rows[line] = NOT_MERGED
    return Duplicates(representatives, common_rows)


@jit_internal
def _rank_values(values: Floats, order: Ints32, ranks: Ints32) -> tuple[int, int]:
    """Write `order` and dense `ranks` (-1 if missing). Returns the distinct count and a rank hash."""
    by_value = argsort_stable(values)
    distinct_count = rank_hash = 0
    previous = np.nan
    for index in range(len(values)):
        row = by_value[index]
        is_present = not np.isnan(values[row])
        distinct_count += is_present and values[row] != previous
        previous = values[row]
        order[index], ranks[row] = row, distinct_count - 1 if is_present else -1
        rank_hash = (rank_hash * 1_000_003 + row + ranks[row]) & (1 << 62) - 1
    return distinct_count, rank_hash


@jit_inline
def _is_duplicate_column(ranks: Ints32, hashes: Ints, column: int) -> bool:
    for earlier in range(column):
        if hashes[earlier] == hashes[column]:
            differences = 0
            for row in range(ranks.shape[1]):
                differences += ranks[earlier, row] != ranks[column, row]
            if not differences:
                return True
    return False


class Scratch(NamedTuple):
    """Buffers for searching and splitting one node. Unless noted, they are indexed by local index."""

    keys: Ints32  # [local index, lane]
    weights: Ints32  # in fixed point
    weighted_residuals: Ints32  # weight * (target - mean), in fixed point
    pairs: Ints  # the weight and the weighted residual, packed into one int64
    residuals: Floats32  # the weighted residual divided by the weight
    cut_gains: Floats32  # the gain of separating the rows up to this residual from the rest
    partitioned_rows: Ints32  # the rows on the low side of the best cut, then the others
    bins: Ints  # [bin, sign, lane]: sums of pairs; 0 outside a search
    merged_rows: Ints32  # the representatives of the node's rows
    merged_pairs: Ints  # parallel to `merged_rows`
    value_by_row: Ints  # [row]; 0 between uses
    candidate_columns: Ints32
    nominal_gains: Floats32  # [nominal column]
    gains: Floats32  # [column], as fractions of the node's squared error
    last_left_indices: Ints32  # [column]
    values: Floats  # of the split column, pruning rows included
    category_sums: Floats  # [category, (weight, weighted residual)]; 0 outside a search


@jit_internal
def allocate_scratch(ranked: RankedColumns) -> Scratch:
    """Allocate zeroed buffers that are large enough for any node of `ranked`."""
    row_count = ranked.values.shape[1]
    capacity = round_up_to_width(row_count) + 2 * VECTOR_WIDTH
    max_category_count = 0
    for category_count in ranked.category_counts:
        max_category_count = max(max_category_count, category_count)
    return Scratch(
        keys=allocate_aligned(count_padded_rows(row_count) * VECTOR_WIDTH),
        weights=allocate_aligned(capacity),
        weighted_residuals=allocate_aligned(capacity),
        pairs=allocate_aligned(2 * capacity).view(np.int64),
        residuals=allocate_aligned(capacity).view(np.float32),
        cut_gains=allocate_aligned(capacity).view(np.float32),
        partitioned_rows=allocate_aligned(capacity),
        bins=allocate_aligned((min(row_count, MAX_BIN_COUNT) + 3) * 4 * VECTOR_WIDTH).view(np.int64),
        merged_rows=allocate_aligned(capacity),
        merged_pairs=allocate_aligned(2 * capacity).view(np.int64),
        value_by_row=allocate_aligned(2 * capacity).view(np.int64),
        candidate_columns=allocate_aligned(ranked.width + VECTOR_WIDTH),
        nominal_gains=allocate_aligned(len(ranked.nominal_columns)).view(np.float32),
        gains=allocate_aligned(ranked.width + VECTOR_WIDTH).view(np.float32),
        last_left_indices=allocate_aligned(ranked.width),
        values=np.zeros(2 * capacity),
        category_sums=np.zeros((max_category_count, 2)),
    )

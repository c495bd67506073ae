"""Exact k-nearest-neighbour search with ties, on a k-d tree. It is independent of the weighting.

The index stores the rows leaf by leaf, with a bounding box for each leaf. A box is encoded like a row (see
`heom`): its centre is the coordinate, and minus its half-width the offset. The HEOM formula then gives a
lower bound on the distance to any row in the leaf, and leaves that are too far from the queries are skipped.

In the other leaves, distances are estimated in float32, with one row per SIMD lane and eight queries at a
time. Only rows that could be among the nearest, given the rounding error, are then measured exactly.
"""

from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arrays import Bools, Floats, Floats32, Ints, Ints32
from lwrdg_cli.engine.heom import compute_distance, encode_value
from lwrdg_cli.engine.jit import jit_entry_point, jit_inline, jit_internal
from lwrdg_cli.engine.simd import (
    MAX_VECTOR_WIDTH,
    VECTOR_WIDTH,
    Vector,
    add_square,
    allocate_aligned,
    broadcast_scalar,
    compress_store,
    compute_abs,
    count_trailing_zeros,
    count_true,
    load_vector,
    make_iota,
    make_tail_mask,
    pack_mask,
    round_up_to_width,
    select_where,
    store_vector,
    take_max,
    take_min,
)
from lwrdg_cli.engine.sorting import argsort_stable, sort_indices

LEAF_SIZE = MAX_VECTOR_WIDTH  # rows; independent of the CPU, so that pickles are portable
_SAMPLE_SIZE = 64  # rows sampled to find the column with the largest spread
_BOX_MARGIN = 1e-6  # covers float32 rounding
DISTANCE_TIE_FACTOR = 1 + 1e-12
_QUERY_BATCH_SIZE = 8  # queries per pass over the rows
_MAX_COORDINATE = 1e15  # estimates clip coordinates to this, so that their float32 squares stay finite
_INFINITY_BITS = int(np.float32(np.inf).view(np.int32))


class EncodedPoints(NamedTuple):
    """Rows or bounding boxes in float32, in blocks of LEAF_SIZE points."""

    coordinates: Floats32  # [block, column, point], flat
    offsets: Floats32  # the same layout
    is_complete_numeric: Bools  # [block, column]: the column is numeric, and all its offsets are 0


class NeighbourIndex(NamedTuple):
    """The scaled training rows, and the leaves of their k-d tree."""

    rows: Floats  # [row, column]
    caps: Floats  # [column]
    order: Ints  # row indices, leaf by leaf
    points: EncodedPoints  # the rows in that order
    boxes: EncodedPoints  # the leaves' bounding boxes


def build_neighbour_index(rows: Floats, caps: Floats) -> NeighbourIndex:
    """Index the scaled rows[row, column] for `find_nearest`."""
    return _encode_leaves(
        rows, caps, _order_by_kd_tree(np.nan_to_num(rows, nan=-1), np.arange(len(rows)), caps)
    )


def _order_by_kd_tree(values: Floats, rows: Ints, caps: Floats) -> Ints:
    """Return `rows` in the leaf order of a k-d tree. Each left subtree has a power of two of full leaves."""
    if len(rows) <= LEAF_SIZE:
        return rows
    sample = values[rows[:: len(rows) // _SAMPLE_SIZE + 1]]
    column = np.minimum(np.abs(sample - sample[::-1]), caps).sum(axis=0).argmax()
    half = 1 << (len(rows) - 1).bit_length() - 1
    rows = rows[values[rows, column].argpartition(half)]
    return np.concatenate(
        [_order_by_kd_tree(values, rows[:half], caps), _order_by_kd_tree(values, rows[half:], caps)]
    )


@jit_entry_point
def _encode_leaves(rows: Floats, caps: Floats, order: Ints) -> NeighbourIndex:
    row_count, column_count = rows.shape
    leaf_count = -(-row_count // LEAF_SIZE)
    points, boxes = _allocate_points(row_count, column_count), _allocate_points(leaf_count, column_count)
    for leaf in range(leaf_count):
        for column in range(column_count):
            low, high, is_complete_numeric = np.inf, -np.inf, caps[column] > 1
            for position in range(leaf * LEAF_SIZE, min((leaf + 1) * LEAF_SIZE, row_count)):
                coordinate, offset = encode_value(rows[order[position], column], caps[column])
                index = _get_point_start(position, column_count) + column * LEAF_SIZE
                points.coordinates[index], points.offsets[index] = coordinate, offset
                low = min(low, coordinate)
                high = max(high, coordinate)
                is_complete_numeric = is_complete_numeric & (offset == 0)
            points.is_complete_numeric[leaf, column] = is_complete_numeric
            index = _get_point_start(leaf, column_count) + column * LEAF_SIZE
            boxes.coordinates[index], boxes.offsets[index] = (low + high) / 2, (low - high) / 2 - _BOX_MARGIN
    return NeighbourIndex(rows, caps, order, points, boxes)


@jit_internal
def _allocate_points(count: int, column_count: int) -> EncodedPoints:
    block_count = -(-count // LEAF_SIZE)
    size = block_count * LEAF_SIZE * column_count
    is_complete_numeric = np.zeros((block_count, column_count), np.bool_)
    return EncodedPoints(
        allocate_aligned(size).view(np.float32), allocate_aligned(size).view(np.float32), is_complete_numeric
    )


@jit_inline
def _get_point_start(position: int, column_count: int) -> int:
    """Return the flat index of a point's first column. The columns have a stride of LEAF_SIZE."""
    return position // LEAF_SIZE * LEAF_SIZE * column_count + position % LEAF_SIZE


class NearestRows(NamedTuple):
    """Neighbours in CSR layout: query i has the entries offsets[i] : offsets[i + 1], nearest first."""

    offsets: Ints
    rows: Ints
    distances: Floats


class _QueryBatch(NamedTuple):
    """The encoded queries of one pass over the rows."""

    coordinates: Floats32  # [column, query]
    offsets: Floats32  # [column, query]
    is_complete_numeric: Bools  # [column]: no query has a missing value


class _CandidateLists(NamedTuple):
    """For each query of a batch, the rows so far that could be among its nearest."""

    positions: Ints32  # [query, entry]: indices into `NeighbourIndex.order`
    squares: Floats32  # [query, entry]: the estimated squared distances
    lengths: Ints
    bounds: Floats32  # [query]: a row with a higher estimate is not a neighbour


@jit_entry_point
def find_nearest(kd_tree: NeighbourIndex, queries: Floats, k: int) -> NearestRows:
    """Return each scaled query's `k` nearest rows, and every row tied with the k-th.

    `k` must not exceed the number of rows. The search is fastest if consecutive queries are close to each
    other.
    """
    capacity = len(kd_tree.rows) + VECTOR_WIDTH
    candidates = _CandidateLists(
        np.empty((_QUERY_BATCH_SIZE, capacity), np.int32),
        np.empty((_QUERY_BATCH_SIZE, capacity), np.float32),
        np.empty(_QUERY_BATCH_SIZE, np.int64),
        np.empty(_QUERY_BATCH_SIZE, np.float32),
    )
    offsets = np.zeros(len(queries) + 1, np.int64)
    rows, distances = np.empty(len(queries) * k, np.int64), np.empty(len(queries) * k)
    for query in range(len(queries)):
        batch_index = query % _QUERY_BATCH_SIZE
        if not batch_index:
            _collect_candidates(
                kd_tree, _encode_queries(kd_tree, queries[query : query + _QUERY_BATCH_SIZE]), k, candidates
            )
        unsorted_rows = np.empty(candidates.lengths[batch_index], np.int64)
        for index in range(len(unsorted_rows)):
            unsorted_rows[index] = kd_tree.order[candidates.positions[batch_index, index]]
        candidate_rows = sort_indices(unsorted_rows)  # equidistant rows keep their training order
        exact_distances = np.empty(len(candidate_rows))
        for index in range(len(candidate_rows)):
            exact_distances[index] = compute_distance(
                queries[query], kd_tree.rows[candidate_rows[index]], kd_tree.caps
            )
        order = argsort_stable(exact_distances)
        end = offsets[query]
        while end + len(order) > len(rows):
            rows, distances = np.concatenate((rows, rows)), np.concatenate((distances, distances))
        for index in order:
            if exact_distances[index] <= exact_distances[order[k - 1]] * DISTANCE_TIE_FACTOR:
                rows[end], distances[end] = candidate_rows[index], exact_distances[index]
                end += 1
        offsets[query + 1] = end
    return NearestRows(offsets, rows[: offsets[-1]], distances[: offsets[-1]])


@jit_inline
def count_nearest(distances: Floats, k: int) -> int:
    """Count the sorted `distances` that belong to the `k` nearest, ties included."""
    count = min(k, len(distances))
    limit = distances[count - 1] * DISTANCE_TIE_FACTOR if count else 0.0
    while count < len(distances) and distances[count] <= limit:
        count += 1
    return count


@jit_internal
def _encode_queries(kd_tree: NeighbourIndex, queries: Floats) -> _QueryBatch:
    """Encode a batch of queries. A short batch is padded with its last query."""
    shape = len(kd_tree.caps), _QUERY_BATCH_SIZE
    batch = _QueryBatch(np.empty(shape, np.float32), np.empty(shape, np.float32), np.ones(shape[0], np.bool_))
    for query in range(_QUERY_BATCH_SIZE):
        for column in range(len(kd_tree.caps)):
            coordinate, offset = encode_value(
                queries[min(query, len(queries) - 1), column], kd_tree.caps[column]
            )
            batch.coordinates[column, query] = max(-_MAX_COORDINATE, min(coordinate, _MAX_COORDINATE))
            batch.offsets[column, query] = offset
            batch.is_complete_numeric[column] &= offset == 0
    return batch


@jit_internal
def _collect_candidates(
    kd_tree: NeighbourIndex, queries: _QueryBatch, k: int, candidates: _CandidateLists
) -> None:
    """Fill all fields of `candidates` for a batch of queries."""
    row_count, column_count = kd_tree.rows.shape
    leaf_count = -(-row_count // LEAF_SIZE)
    box_bounds = np.empty((_QUERY_BATCH_SIZE, round_up_to_width(leaf_count)), np.float32)
    _compute_box_bounds(kd_tree, queries, box_bounds)
    prune_lengths = np.full(_QUERY_BATCH_SIZE, 2 * k)
    for query in range(_QUERY_BATCH_SIZE):
        candidates.lengths[query], candidates.bounds[query] = 0, np.inf
    # Leaves whose indices differ only in the low bits are close, so XOR moves outward from the first query.
    nearest_block = int(box_bounds[0, :leaf_count].argmin()) // VECTOR_WIDTH * VECTOR_WIDTH
    for step in range(0, 2 * box_bounds.shape[1], VECTOR_WIDTH):
        first_leaf = nearest_block ^ step
        if first_leaf >= leaf_count:
            continue
        is_leaf = make_tail_mask(leaf_count, first_leaf)
        near_leaves = 0
        for query in range(_QUERY_BATCH_SIZE):
            near_leaves |= pack_mask(
                is_leaf & (load_vector(box_bounds[query], first_leaf) <= candidates.bounds[query])
            )
        while near_leaves:
            leaf, near_leaves = first_leaf + count_trailing_zeros(near_leaves), near_leaves & near_leaves - 1
            for first in range(leaf * LEAF_SIZE, (leaf + 1) * LEAF_SIZE, VECTOR_WIDTH):
                _append_candidates(kd_tree, queries, first, candidates)
        for query in range(_QUERY_BATCH_SIZE):
            if candidates.lengths[query] >= prune_lengths[query]:
                prune_lengths[query] = 2 * _prune_candidates(candidates, query, k, column_count)
    for query in range(_QUERY_BATCH_SIZE):
        _prune_candidates(candidates, query, k, column_count)


@jit_inline
def _compute_box_bounds(kd_tree: NeighbourIndex, queries: _QueryBatch, box_bounds: Floats32) -> None:
    """Write box_bounds[query, leaf], the squared distance to each bounding box."""
    for first_leaf in range(0, box_bounds.shape[1], VECTOR_WIDTH):
        sums = _sum_squares(kd_tree.boxes, first_leaf, kd_tree.caps, queries)
        for query in range(_QUERY_BATCH_SIZE):
            store_vector(box_bounds[query], first_leaf, sums[query])


@jit_inline
def _append_candidates(
    kd_tree: NeighbourIndex, queries: _QueryBatch, first: int, candidates: _CandidateLists
) -> None:
    """Append the rows within bounds to `candidates.positions` and `.squares`, and update `.lengths`."""
    sums = _sum_squares(kd_tree.points, first, kd_tree.caps, queries)
    is_row = make_tail_mask(len(kd_tree.rows), first)
    is_any_near = 0
    for query in range(_QUERY_BATCH_SIZE):
        is_any_near |= pack_mask(sums[query] <= candidates.bounds[query])
    for query in range(_QUERY_BATCH_SIZE if is_any_near else 0):
        is_near = is_row & (sums[query] <= candidates.bounds[query])
        length = candidates.lengths[query]
        compress_store(candidates.positions[query], length, is_near, make_iota(first))
        candidates.lengths[query] = compress_store(candidates.squares[query], length, is_near, sums[query])


@jit_inline
def _prune_candidates(candidates: _CandidateLists, query: int, k: int, column_count: int) -> int:
    """Lower `candidates.bounds[query]` to about the k-th estimate, and remove the candidates beyond it.

    Compacts the query's `positions` and `squares`. Writes and returns its new length.
    """
    positions = candidates.positions[query]
    squares = candidates.squares[query]
    length = candidates.lengths[query]
    bound = candidates.bounds[query] = _add_rounding_margin(
        _find_kth_upper_bound(k, squares[:length]), column_count
    )
    kept_count = 0
    for first in range(0, length, VECTOR_WIDTH):
        is_near = make_tail_mask(length, first) & (load_vector(squares, first) <= bound)
        compress_store(positions, kept_count, is_near, load_vector(positions, first))
        kept_count = compress_store(squares, kept_count, is_near, load_vector(squares, first))
    candidates.lengths[query] = kept_count
    return kept_count


@jit_inline
def _find_kth_upper_bound(k: int, squares: Floats32) -> float:
    """Return a bound on the `k` smallest squares, which may admit a few more.

    Bisects on the bit pattern, which is monotonic for non-negative floats.
    """
    low, high = -1, _INFINITY_BITS
    while high - low > 1:
        middle = (low + high) >> 1
        count = 0
        for first in range(0, len(squares), VECTOR_WIDTH):
            count += count_true(
                make_tail_mask(len(squares), first)
                & (load_vector(squares, first) <= _cast_bits_to_float(middle))
            )
        low, high = select_where(count < k, middle, low), select_where(count < k, high, middle)
        if k <= count <= k + k // 16:
            break
    return _cast_bits_to_float(high)


@jit_inline
def _cast_bits_to_float(bits: int) -> float:
    return np.int32(bits).view(np.float32)  # type: ignore[return-value]


@jit_inline
def _add_rounding_margin(square: float, column_count: int) -> float:
    """Return the highest estimate of a row that may truly be as near as a row estimated at `square`."""
    rounding = 2.0**-23
    return (
        np.sqrt(square) * (1 + (column_count + 16) * rounding) + 8 * rounding * np.sqrt(column_count)
    ) ** 2


@jit_inline
def _sum_squares(points: EncodedPoints, first: int, caps: Floats, queries: _QueryBatch) -> tuple[Vector, ...]:
    """Return, for each query, a vector of squared distances to the points from `first`.

    The loop over the queries is unrolled, so that the sums stay in registers.
    """
    a = b = c = d = e = f = g = h = broadcast_scalar(np.float32(0))
    start = _get_point_start(first, len(caps))
    is_complete_numeric = points.is_complete_numeric[first // LEAF_SIZE]
    for column in range(len(caps)):
        rows = load_vector(points.coordinates, start + column * LEAF_SIZE)
        query_coordinates = queries.coordinates[column]
        if is_complete_numeric[column] & queries.is_complete_numeric[column]:
            a, b, c, d = (
                add_square(a, rows - query_coordinates[0]),
                add_square(b, rows - query_coordinates[1]),
                add_square(c, rows - query_coordinates[2]),
                add_square(d, rows - query_coordinates[3]),
            )
            e, f, g, h = (
                add_square(e, rows - query_coordinates[4]),
                add_square(f, rows - query_coordinates[5]),
                add_square(g, rows - query_coordinates[6]),
                add_square(h, rows - query_coordinates[7]),
            )
        else:
            offsets = load_vector(points.offsets, start + column * LEAF_SIZE)
            cap = broadcast_scalar(np.float32(caps[column]))
            operands = rows, offsets, cap, query_coordinates, queries.offsets[column]
            a, b, c, d = (
                _add_heom_square(a, operands, 0),
                _add_heom_square(b, operands, 1),
                _add_heom_square(c, operands, 2),
                _add_heom_square(d, operands, 3),
            )
            e, f, g, h = (
                _add_heom_square(e, operands, 4),
                _add_heom_square(f, operands, 5),
                _add_heom_square(g, operands, 6),
                _add_heom_square(h, operands, 7),
            )
    return a, b, c, d, e, f, g, h


@jit_inline
def _add_heom_square(
    total: Vector, operands: tuple[Vector, Vector, Vector, Floats32, Floats32], query: int
) -> Vector:
    row_coordinates, row_offsets, cap, query_coordinates, query_offsets = operands
    difference = compute_abs(row_coordinates - query_coordinates[query]) + row_offsets + query_offsets[query]
    return add_square(total, take_min(take_max(difference, broadcast_scalar(np.float32(0))), cap))

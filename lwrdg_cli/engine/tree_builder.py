"""Grows Weka's REPTree one node at a time: stopping rules, the choice of a split, and the child nodes."""

from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arena import NODES, ROWS, UNSET, Arena, Record, Records, check_capacity
from lwrdg_cli.engine.arrays import Bools, Floats, Ints
from lwrdg_cli.engine.jit import jit_inline
from lwrdg_cli.engine.ranked_columns import RankedColumns, Scratch
from lwrdg_cli.engine.simd import (
    VECTOR_WIDTH,
    accumulate_vector,
    broadcast_scalar,
    compress_store,
    count_true,
    gather_vector,
    is_nan,
    load_vector,
    make_accumulator,
    make_tail_mask,
    reduce_min,
    reduce_sum,
    select_where,
    store_vector,
)
from lwrdg_cli.engine.split_search import GAIN_TIE_FACTOR, search_splits

# Weka's minimum is 2. The tolerance covers rounding in the fractional weights of rows with a missing value.
_MIN_CHILD_WEIGHT = 2 * (1 - 1e-9)
_MIN_VARIANCE_RATIO = 1e-3  # relative to the root's variance


class Tree(NamedTuple):
    """One model's tree on one bag."""

    ranked: RankedColumns
    arena: Arena
    scratch: Scratch
    target_column: int
    dependencies: Ints  # [target]: negative if the model may not split on it


@jit_inline
def create_root(ranked: RankedColumns, arena: Arena, target_column: int, bag: tuple[int, int, int]) -> int:
    """Append a root to `arena.nodes`, and return its index. `bag` is the result of `draw_bag`.

    Appends the bag's rows to `arena.rows`, `.weights` and `.targets`.
    """
    growing_start, pruning_start, end = bag
    check_capacity(arena, 1, 0, end - growing_start)
    root = arena.used_counts[NODES]
    offset = arena.used_counts[ROWS] - growing_start
    node = arena.nodes[root]
    node.growing_start = growing_start + offset
    node.pruning_start = pruning_start + offset
    node.end = arena.used_counts[ROWS] = end + offset
    node.upper_threshold, node.missing_fraction, node.min_variance = np.inf, 1.0, 0.0
    arena.used_counts[NODES] = root + 1
    for index in range(growing_start, end, VECTOR_WIDTH):
        rows = select_where(make_tail_mask(end, index), load_vector(arena.rows, index), 0)
        store_vector(arena.rows, index + offset, rows)
        store_vector(arena.weights, index + offset, load_vector(arena.weights, index))
        store_vector(arena.targets, index + offset, gather_vector(ranked.values[target_column], rows))
    # Centring on an actual target value gives a constant target a variance of exactly 0.
    _compute_node_statistics(arena, node, arena.targets[node.growing_start])
    node.min_variance = _MIN_VARIANCE_RATIO * node.squared_error / node.weight
    return root


@jit_inline
def expand_nodes(tree: Tree, undecided: Records, has_target_split: Bools) -> None:
    """Give each node `undecided[i].expanded` the children of the model's best split; none if it is a leaf.

    Appends to the arena's nodes, splits and rows. Sets `has_target_split[bag]` if a node has a candidate
    split on a target. The stages of one node depend on each other, so each stage runs over all nodes, which
    lets the CPU overlap them.
    """
    ranked, arena = tree.ranked, tree.arena
    first_new = arena.used_counts[NODES]
    for index in range(len(undecided)):
        node = arena.nodes[undecided[index].expanded]
        if node.split_count == UNSET:
            search_splits(ranked, arena, tree.scratch, node, tree.target_column)
    for index in range(len(undecided)):
        has_target_split[undecided[index].bag] |= _apply_best_split(tree, undecided[index].expanded)
    for child in range(first_new, arena.used_counts[NODES]):
        _compute_node_statistics(arena, arena.nodes[child], arena.nodes[child].mean)


@jit_inline
def _apply_best_split(tree: Tree, index: int) -> bool:
    """Set the node's `split_column`, `first_child` and `child_count` from the model's best split.

    Returns whether the node has a candidate split on a target. Those come last in its list.
    """
    ranked, arena = tree.ranked, tree.arena
    node = arena.nodes[index]
    chosen, min_gain = UNSET, 0.0
    target = -1
    for candidate in range(node.first_split, node.first_split + node.split_count):
        split = arena.splits[candidate]
        target = split.column - ranked.input_count
        if (target < 0 or tree.dependencies[target] >= 0) and split.gain > min_gain:
            chosen, min_gain = candidate, split.gain * GAIN_TIE_FACTOR
    node.child_count = 0
    if chosen != UNSET:
        split = arena.splits[chosen]
        if split.child_count == UNSET:
            _add_children(tree, index, split)
        node.split_column = ranked.original_columns[split.column]
        node.first_child = split.first_child
        node.child_count = split.child_count
    return target >= 0


@jit_inline
def _add_children(tree: Tree, parent: int, split: Record) -> None:
    """Append the children of `split` to the arena, unless fewer than two reach the minimum weight.

    Sets `split.first_child` and `split.child_count`, and overwrites `scratch.values`.
    """
    ranked, arena = tree.ranked, tree.arena
    node = arena.nodes[parent]
    split.first_child, split.child_count = arena.used_counts[NODES], 0
    values = tree.scratch.values
    for index in range(node.growing_start, node.end, VECTOR_WIDTH):
        rows = select_where(make_tail_mask(node.end, index), load_vector(arena.rows, index), 0)
        store_vector(values, index - node.growing_start, gather_vector(ranked.values[split.column], rows))
    non_missing_weight = (
        _sum_weights_up_to(arena, node, values, np.inf)
        if ranked.has_missing[split.column // VECTOR_WIDTH]
        else node.weight
    )
    if ranked.category_counts[split.column]:
        child_count = _split_by_category(
            arena, node, values, non_missing_weight, ranked.category_counts[split.column]
        )
    else:
        child_count = _split_at_threshold(
            arena, node, values, non_missing_weight, values[split.last_left_index]
        )
    large_child_count = 0
    for child in range(split.first_child, split.first_child + child_count):
        large_child_count += arena.nodes[child].missing_fraction * node.weight >= _MIN_CHILD_WEIGHT
    if large_child_count < 2:
        return

    split.child_count = child_count
    arena.used_counts[NODES] += child_count
    lower_threshold = -np.inf
    for index in range(split.first_child, split.first_child + child_count):
        child = arena.nodes[index]
        check_capacity(arena, 0, 0, node.end - node.growing_start)
        child.parent, child.min_variance = parent, node.min_variance
        child.value, child.mean = node.value, node.mean  # until its statistics are computed
        _copy_child_rows(arena, node, values, lower_threshold, child)
        lower_threshold = child.upper_threshold


@jit_inline
def _split_at_threshold(
    arena: Arena, node: Record, values: Floats, non_missing_weight: float, last_left: float
) -> int:
    """Set `upper_threshold` and `missing_fraction` of the next two unallocated nodes, and return 2."""
    check_capacity(arena, 2, 0, 0)
    left_weight = _sum_weights_up_to(arena, node, values, last_left)
    first_right = _find_next_value(values, node.pruning_start - node.growing_start, last_left)
    midpoint = last_left / 2 + first_right / 2  # their sum could overflow
    left, right = arena.nodes[arena.used_counts[NODES]], arena.nodes[arena.used_counts[NODES] + 1]
    left.upper_threshold = midpoint if midpoint > last_left else first_right
    left.missing_fraction = left_weight / non_missing_weight
    right.upper_threshold = np.inf
    right.missing_fraction = (non_missing_weight - left_weight) / non_missing_weight
    return 2


@jit_inline
def _split_by_category(
    arena: Arena, node: Record, values: Floats, non_missing_weight: float, category_count: int
) -> int:
    """Set `upper_threshold` and `missing_fraction` of the next unallocated nodes, and return their count.

    Each category in the node gets a child. Consecutive absent categories share one empty child.
    """
    child_count, category, weight_before = 0, 0.0, 0.0
    while category < category_count:
        category = max(_find_next_value(values, node.end - node.growing_start, category - 1), category + 1)
        weight = _sum_weights_up_to(arena, node, values, category - 1)
        check_capacity(arena, child_count + 1, 0, 0)
        child = arena.nodes[arena.used_counts[NODES] + child_count]
        child.upper_threshold = category
        child.missing_fraction = (weight - weight_before) / non_missing_weight
        child_count, weight_before = child_count + 1, weight
    return child_count


@jit_inline
def _sum_weights_up_to(arena: Arena, node: Record, values: Floats, limit: float) -> float:
    """Return the weight of the growing rows whose values are at most `limit`."""
    sums = make_accumulator()
    for index in range(node.growing_start, node.pruning_start, VECTOR_WIDTH):
        is_counted = make_tail_mask(node.pruning_start, index) & (
            load_vector(values, index - node.growing_start) <= limit
        )
        sums = accumulate_vector(sums, select_where(is_counted, load_vector(arena.weights, index), 0))
    return reduce_sum(sums)


@jit_inline
def _find_next_value(values: Floats, end: int, limit: float) -> float:
    """Return the lowest of values[:end] that is above `limit`."""
    lowest = broadcast_scalar(np.inf)
    for local_index in range(0, end, VECTOR_WIDTH):
        row_values = load_vector(values, local_index)
        lowest = select_where(
            make_tail_mask(end, local_index) & (row_values > limit) & (row_values < lowest),
            row_values,
            lowest,
        )
    return reduce_min(lowest)


@jit_inline
def _copy_child_rows(
    arena: Arena, node: Record, values: Floats, lower_threshold: float, child: Record
) -> None:
    """Append the child's rows to `arena.rows`, `.weights` and `.targets`, and set its three row offsets.

    It gets the node's rows whose values are in its range, and a fraction of each row with a missing value.
    """
    child.growing_start = write_index = arena.used_counts[ROWS]
    upper_threshold, missing_fraction = child.upper_threshold, child.missing_fraction
    growing_count = 0
    for index in range(node.growing_start, node.end, VECTOR_WIDTH):
        row_values = load_vector(values, index - node.growing_start)
        weights = load_vector(arena.weights, index)
        missing = is_nan(row_values)
        is_selected = make_tail_mask(node.end, index) & (
            missing | (row_values >= lower_threshold) & (row_values < upper_threshold)
        )
        growing_count += count_true(is_selected & make_tail_mask(node.pruning_start, index))
        compress_store(
            arena.weights,
            write_index,
            is_selected,
            select_where(missing, weights * missing_fraction, weights),
        )
        compress_store(arena.targets, write_index, is_selected, load_vector(arena.targets, index))
        write_index = compress_store(arena.rows, write_index, is_selected, load_vector(arena.rows, index))
    child.pruning_start = child.growing_start + growing_count
    child.end = arena.used_counts[ROWS] = write_index


@jit_inline
def _compute_node_statistics(arena: Arena, node: Record, centre: float) -> None:
    """Set the node's `weight`, `mean`, `squared_error`, `leaf_error`, `value` and `split_count`.

    Without growing rows, the mean is `centre`. Without any rows, `value` is unchanged.
    """
    weight, residual_sum, squares = _compute_moments(arena, node.growing_start, node.pruning_start, centre)
    shift = residual_sum / weight if weight > 0 else 0.0
    node.weight, node.mean, node.squared_error = weight, centre + shift, squares - residual_sum * shift
    pruning_weight, pruning_residual_sum, error = _compute_moments(
        arena, node.pruning_start, node.end, node.mean
    )
    node.leaf_error = select_where(error > 1e-14 * squares, error, 0.0)  # less is rounding error
    if weight + pruning_weight > 0:
        node.value = node.mean + pruning_residual_sum / (weight + pruning_weight)
    varies = (node.squared_error > 0) & (node.squared_error >= node.min_variance * weight)
    node.split_count = select_where(varies & (weight >= 2 * _MIN_CHILD_WEIGHT), UNSET, 0)


@jit_inline
def _compute_moments(arena: Arena, first: int, end: int, centre: float) -> tuple[float, float, float]:
    """Return the sums of w, w (y - centre) and w (y - centre)² over the arena's rows first..end."""
    weight_sums = residual_sums = square_sums = make_accumulator()
    for index in range(first, end, VECTOR_WIDTH):
        is_valid = make_tail_mask(end, index)
        weights = select_where(is_valid, load_vector(arena.weights, index), 0)
        residuals = select_where(is_valid, load_vector(arena.targets, index) - centre, 0)
        weight_sums = accumulate_vector(weight_sums, weights)
        residual_sums = accumulate_vector(residual_sums, weights * residuals)
        square_sums = accumulate_vector(square_sums, weights * residuals * residuals)
    return reduce_sum(weight_sums), reduce_sum(residual_sums), reduce_sum(square_sums)

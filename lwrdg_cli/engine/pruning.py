"""Lazy reduced-error pruning, and the traversal of a tree by a query.

A node stays split only if its pruned children have a lower error on the pruning rows than it has as a leaf.
The pruned error of an unexpanded node is between 0 and its leaf error. Expanding nodes tightens these bounds,
and stops as soon as they decide the comparison. A local tree resolves only the nodes that its query reaches.
"""

from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arena import UNSET, Record, Records
from lwrdg_cli.engine.arrays import Bools, Floats, Ints
from lwrdg_cli.engine.jit import jit_inline, jit_internal
from lwrdg_cli.engine.simd import select_where
from lwrdg_cli.engine.tree_builder import Tree, expand_nodes


@jit_inline
def reset_node(node: Record) -> None:
    """Reset the fields that depend on the model: `child_count`, `min_error` and `max_error`."""
    is_leaf = (node.split_count == 0) | (node.leaf_error == 0)
    node.child_count = select_where(is_leaf, 0, UNSET)
    node.min_error, node.max_error = select_where(is_leaf, node.leaf_error, 0.0), node.leaf_error


@jit_inline
def resolve_pruning(tree: Tree, visits: Records, has_target_split: Bools) -> None:
    """Set `child_count` of each visited node to 0 if it is pruned, else to that of its split.

    The nodes' parents must be resolved. Expands descendants, updates their error bounds, and overwrites
    `arena.undecided`. Sets `has_target_split[bag]` if an expanded node has a candidate split on a target, in
    which case another model may get another tree.
    """
    nodes, undecided = tree.arena.nodes, tree.arena.undecided
    count = 0
    for index in range(len(visits)):
        count = _append_if_undecided(nodes, visits[index], undecided, count)
    while count:
        for index in range(count):
            undecided[index].expanded = _find_widest_bound_node(nodes, undecided[index].node)
        expand_nodes(tree, undecided[:count], has_target_split)
        for index in range(count):
            _update_ancestor_bounds(nodes, undecided[index].expanded, undecided[index].node)
        previous_count = count
        count = 0
        for index in range(previous_count):
            count = _append_if_undecided(nodes, undecided[index], undecided, count)


@jit_inline
def _append_if_undecided(nodes: Records, visit: Record, undecided: Records, count: int) -> int:
    """Append `visit` to undecided[:count] unless its bounds decide it, and return the new count.

    Zeroes the node's `child_count` if it is certain to be pruned.
    """
    node = nodes[visit.node]
    undecided[count].node, undecided[count].bag = visit.node, visit.bag
    may_survive = node.min_error < node.leaf_error
    node.child_count *= may_survive
    return count + (may_survive & (node.leaf_error <= node.max_error))


@jit_inline
def _update_ancestor_bounds(nodes: Records, expanded: int, ancestor: int) -> None:
    """Reset the children of `expanded`, then update the error bounds from it up to `ancestor`."""
    for child in range(
        nodes[expanded].first_child, nodes[expanded].first_child + nodes[expanded].child_count
    ):
        reset_node(nodes[child])
    while True:
        _update_bounds(nodes, nodes[expanded])
        if expanded == ancestor:
            break
        expanded = nodes[expanded].parent


@jit_inline
def _find_widest_bound_node(nodes: Records, index: int) -> int:
    """Descend through the children with the widest error bounds, and return the first unexpanded node."""
    while nodes[index].child_count != UNSET:
        node = nodes[index]
        max_width = 0.0
        for child in range(node.first_child, node.first_child + node.child_count):
            width = nodes[child].max_error - nodes[child].min_error
            index, max_width = select_where(width > max_width, child, index), max(width, max_width)
    return index


@jit_inline
def _update_bounds(nodes: Records, node: Record) -> None:
    """Set the node's `min_error` and `max_error` from those of its children."""
    min_error = max_error = 0.0 if node.child_count else np.inf
    for child in range(node.first_child, node.first_child + node.child_count):
        min_error += nodes[child].min_error
        max_error += nodes[child].max_error
    max_split_error = node.leaf_error * (1 - 1e-9)  # rounding must not keep a split
    node.min_error = select_where(min_error < max_split_error, min_error, node.leaf_error)
    node.max_error = select_where(max_error < max_split_error, max_error, node.leaf_error)


class TraversalStack(NamedTuple):
    """The subtrees still to traverse, with the fraction of the query that each receives."""

    nodes: Ints
    fractions: Floats


@jit_internal
def allocate_traversal_stack(row_count: int) -> TraversalStack:
    """Allocate a stack for trees of `row_count` rows. Each pending subtree has a row that no other has."""
    return TraversalStack(np.empty(row_count + 1, np.int64), np.empty(row_count + 1))


@jit_inline
def traverse_tree(nodes: Records, root: int, query: Floats, stack: TraversalStack) -> float:
    """Return the tree's prediction for `query`. Overwrites `stack`.

    At a missing value, the query descends into all children, weighted by their `missing_fraction`.
    """
    prediction = 0.0
    index, fraction = root, 1.0
    stack_size = 0
    while True:
        node = nodes[index]
        if not node.child_count:
            prediction += fraction * node.value
        elif np.isnan(query[node.split_column]):
            for child in range(node.first_child, node.first_child + node.child_count):
                stack.nodes[stack_size] = child
                stack.fractions[stack_size] = fraction * nodes[child].missing_fraction
                stack_size += nodes[child].missing_fraction > 0
        else:
            index = _find_child(nodes, node, query[node.split_column])
            continue
        if not stack_size:
            return prediction
        stack_size -= 1
        index, fraction = stack.nodes[stack_size], stack.fractions[stack_size]


@jit_inline
def expand_query_path(tree: Tree, query: Floats, count: int, has_target_split: Bools) -> None:
    """Resolve pruning for every node that `query` reaches, breadth first.

    Starts from `tree.arena.visits[:count]`, and appends to it. See `resolve_pruning` for the other writes.
    """
    nodes, visits = tree.arena.nodes, tree.arena.visits
    first = 0
    while first < count:
        level = visits[first:count]
        first = count
        resolve_pruning(tree, level, has_target_split)
        for index in range(len(level)):
            node, bag = nodes[level[index].node], level[index].bag
            if not node.child_count:
                continue
            if np.isnan(query[node.split_column]):
                for child in range(node.first_child, node.first_child + node.child_count):
                    visits[count].node, visits[count].bag = child, bag
                    count += nodes[child].missing_fraction > 0
            else:
                visits[count].node = _find_child(nodes, node, query[node.split_column])
                visits[count].bag = bag
                count += 1


@jit_inline
def _find_child(nodes: Records, node: Record, value: float) -> int:
    child_offset = 0
    for child in range(node.first_child, node.first_child + node.child_count - 1):
        child_offset += value >= nodes[child].upper_threshold
    return node.first_child + child_offset

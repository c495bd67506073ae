"""Local models: bagged trees on each query's neighbours, grown lazily along the query's path.

Methods with the same k share a query's ranked columns and random draws. Methods with the same weighting
share tree nodes, and so do unweighted steps whose neighbours have the same order, as under all five kernels.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arena import NODES, UNSET, Arena, clear_arena, run_with_arenas
from lwrdg_cli.engine.arrays import Bools, Floats, Ints, TrainingSet, mask_unseen_categories
from lwrdg_cli.engine.jit import jit_inline, jit_internal, jit_simd_entry_point
from lwrdg_cli.engine.neighbour_weighter import QUERIES_PER_SEARCH, NeighbourWeighter, predict_deduplicated
from lwrdg_cli.engine.pruning import (
    TraversalStack,
    allocate_traversal_stack,
    expand_query_path,
    reset_node,
    traverse_tree,
)
from lwrdg_cli.engine.ranked_columns import RankedColumns, Scratch, allocate_scratch, rank_columns
from lwrdg_cli.engine.sampling import AliasTable, build_alias_table, draw_bag, draw_uniforms
from lwrdg_cli.engine.sorting import argsort_stable, sort_indices
from lwrdg_cli.engine.target_plan import (
    MultiTargetStrategy,
    PlanArrays,
    average_outputs,
    build_plan_arrays,
    copy_estimates,
    find_required_steps,
    plan_target_models,
)
from lwrdg_cli.engine.tree_builder import Tree, create_root
from lwrdg_cli.engine.weighting import Weighting

_WORK_PER_BLOCK = 3e7  # in trees times neighbours: about a quarter of a second


class _WeightedNeighbours(NamedTuple):
    """The neighbours of a block of queries, under several weightings with the same k."""

    offsets: Ints  # as in Neighbourhoods
    rows: Ints  # [weighting, entry]
    weights: Floats  # [weighting, entry]
    is_required: Bools  # [weighting, step]


class _QueryContext(NamedTuple):
    """A query, its ranked neighbours, and its buffers."""

    ranked: RankedColumns
    scratch: Scratch
    stack: TraversalStack
    has_target_split: Bools  # [bag]: whether the current step has reached a candidate split on a target
    query: Floats  # its inputs, then the current step's estimates of the targets


class _BaggedTrees(NamedTuple):
    """The trees on one set of bags."""

    arena: Arena
    bags: Ints  # [bag, (growing start, pruning start, end)]
    roots: Ints  # [target]: the first of the bags' consecutive roots; UNSET until they are created


def predict_local(
    weighter: NeighbourWeighter,
    queries: Floats,
    methods: Sequence[tuple[Weighting, MultiTargetStrategy]],
    tree_count: int,
    seed: int,
    n_jobs: int,
) -> Floats:
    """Return the predictions of bagged trees on each query's neighbours, as [method, query, target]."""
    training = weighter.training
    strategies = tuple(dict.fromkeys(strategy for _, strategy in methods))
    weightings = sorted({weighting for weighting, _ in methods})
    plan = plan_target_models(strategies, training.targets.shape[1], seed)
    plan_arrays = build_plan_arrays(plan)
    is_required = np.zeros((len(weightings), len(plan.steps)), np.bool_)
    method_indices = [
        (weightings.index(weighting), strategies.index(strategy)) for weighting, strategy in methods
    ]
    for weighting, strategy in method_indices:
        is_required[weighting] |= find_required_steps(plan, strategy)
    ks = np.array([weighting.k for weighting in weightings])

    def predict_block(block: Floats) -> Floats:
        neighbourhoods = weighter.find_neighbourhoods(block, weightings, 1)
        inputs = mask_unseen_categories(block, training.category_counts)
        estimates = np.empty((len(weightings), len(plan.steps), len(inputs)))
        for k in set(ks):
            group = np.flatnonzero(ks == k)
            neighbours = _WeightedNeighbours(
                offsets=neighbourhoods[group[0]].offsets,
                rows=np.stack([neighbourhoods[weighting].rows for weighting in group]),
                weights=np.stack([neighbourhoods[weighting].weights for weighting in group]),
                is_required=is_required[group],
            )
            estimates[group] = run_with_arenas(
                2, partial(_estimate_queries, training, inputs, neighbours, plan_arrays, tree_count, seed)
            )
        predictions = [average_outputs(plan, step_estimates) for step_estimates in estimates]
        return np.stack([predictions[weighting][strategy] for weighting, strategy in method_indices])

    work_per_query = (
        tree_count
        * (is_required.sum(axis=1) @ np.minimum(ks, len(training.inputs)))
        * (1 + len(training.category_counts) / 100)
    )
    block_size = min(int(_WORK_PER_BLOCK / work_per_query), QUERIES_PER_SEARCH)
    return np.ldexp(predict_deduplicated(predict_block, queries, block_size, n_jobs), -weighter.exponents)


def compile_local_trees() -> None:
    """Compile or load the trees' machine code, without that of the neighbour search."""
    floats, ints = np.zeros((1, 1)), np.zeros((1, 1), np.int64)
    training = TrainingSet(floats, ints[0], floats)
    neighbours = _WeightedNeighbours(ints[0], ints, floats, ints > 0)
    plan_arrays = PlanArrays(ints[0], ints, ints[0] > 0)
    run_with_arenas(2, partial(_estimate_queries, training, floats[:0], neighbours, plan_arrays, 1, 1))


@jit_simd_entry_point
def _estimate_queries(
    training: TrainingSet,
    queries: Floats,
    neighbours: _WeightedNeighbours,
    plan_arrays: PlanArrays,
    tree_count: int,
    seed: int,
    weighted_arena: Arena,
    unweighted_arena: Arena,
) -> Floats:
    """Return estimates[weighting, step, query], 0 where a step is not required. Overwrites both arenas."""
    input_count, target_count = queries.shape[1], training.targets.shape[1]
    estimates = np.zeros((len(neighbours.rows), len(plan_arrays.targets), len(queries)))
    weighted = _BaggedTrees(
        weighted_arena, np.empty((tree_count, 3), np.int64), np.empty(target_count, np.int64)
    )
    unweighted = _BaggedTrees(
        unweighted_arena, np.empty((tree_count, 3), np.int64), np.empty(target_count, np.int64)
    )
    query = np.empty(input_count + target_count)
    uniforms = np.empty((0, 0))
    sizes = np.empty(len(queries))
    has_target_split = np.empty(tree_count, np.bool_)
    for query_index in range(len(queries)):
        sizes[query_index] = neighbours.offsets[query_index + 1] - neighbours.offsets[query_index]
    for query_index in argsort_stable(sizes):  # so that equal-sized neighbourhoods share their draws
        first, end = neighbours.offsets[query_index], neighbours.offsets[query_index + 1]
        if uniforms.shape[1] != end - first:
            uniforms = draw_uniforms(end - first, 0, tree_count, seed)
        for column in range(input_count):
            query[column] = queries[query_index, column]
        ranked = rank_columns(training, sort_indices(neighbours.rows[0, first:end]))
        context = _QueryContext(
            ranked, allocate_scratch(ranked), allocate_traversal_stack(end - first), has_target_split, query
        )
        unweighted_order = np.zeros(end - first, np.int64)
        for weighting in range(len(neighbours.rows)):
            is_required = neighbours.is_required[weighting]
            order = _rank_rows(neighbours.rows[weighting, first:end])
            _draw_bags(weighted, build_alias_table(order, neighbours.weights[weighting, first:end]), uniforms)
            if (is_required & ~plan_arrays.weighted).any() and (
                len(order) == 1 or (order != unweighted_order).any()
            ):
                _draw_bags(unweighted, build_alias_table(order, np.ones(len(order))), uniforms)
                unweighted_order = order
            _run_steps(
                context, weighted, unweighted, plan_arrays, is_required, estimates[weighting, :, query_index]
            )
    return estimates


@jit_internal
def _rank_rows(rows: Ints) -> Ints:
    """Return each neighbour's row in the ranked columns, which are in training order under any weighting."""
    ranks = np.empty(len(rows), np.int64)
    for rank, neighbour in enumerate(argsort_stable(rows.astype(np.float64))):
        ranks[neighbour] = rank
    return ranks


@jit_inline
def _draw_bags(bagged: _BaggedTrees, alias_table: AliasTable, uniforms: Floats) -> None:
    """Clear `bagged.arena` and `bagged.roots`, then draw the bootstrap samples into it and `bagged.bags`."""
    clear_arena(bagged.arena)
    bagged.roots[:] = UNSET
    for bag in range(len(uniforms)):
        bagged.bags[bag, 0], bagged.bags[bag, 1], bagged.bags[bag, 2] = draw_bag(
            bagged.arena, alias_table, uniforms[bag]
        )


@jit_inline
def _run_steps(
    context: _QueryContext,
    weighted: _BaggedTrees,
    unweighted: _BaggedTrees,
    plan_arrays: PlanArrays,
    is_required: Bools,
    estimates: Floats,
) -> None:
    """Write estimates[step] for each required step. Overwrites the target columns of `context.query`."""
    for step in range(len(is_required)):
        if is_required[step]:
            copy_estimates(context.query, plan_arrays.dependencies[step], estimates)
            bagged = weighted if plan_arrays.weighted[step] else unweighted
            estimates[step] = _estimate_target(
                context, bagged, plan_arrays.targets[step], plan_arrays.dependencies[step]
            )


@jit_inline
def _estimate_target(context: _QueryContext, bagged: _BaggedTrees, target: int, dependencies: Ints) -> float:
    """Return one model's mean prediction over the bags.

    Grows the trees in `bagged.arena`, and sets `bagged.roots[target]` and `context.has_target_split`. A tree
    whose path has no candidate split on a target is collapsed into a leaf that holds its prediction.
    """
    ranked, arena, bags = context.ranked, bagged.arena, bagged.bags
    tree = Tree(ranked, arena, context.scratch, ranked.input_count + target, dependencies)
    if bagged.roots[target] == UNSET:
        bagged.roots[target] = arena.used_counts[NODES]
        for bag in range(len(bags)):
            create_root(ranked, arena, tree.target_column, (bags[bag, 0], bags[bag, 1], bags[bag, 2]))
    first_root = bagged.roots[target]
    count = 0
    for bag in range(len(bags)):
        reset_node(arena.nodes[first_root + bag])
        arena.visits[count].node, arena.visits[count].bag = first_root + bag, bag
        count += arena.nodes[first_root + bag].child_count != 0
        context.has_target_split[bag] = False
    expand_query_path(tree, context.query, count, context.has_target_split)
    total = 0.0
    for bag in range(len(bags)):
        prediction = traverse_tree(arena.nodes, first_root + bag, context.query, context.stack)
        total += prediction
        if not context.has_target_split[bag]:  # every later model would follow the same path
            root = arena.nodes[first_root + bag]
            root.value, root.split_count = prediction, 0
    return total / len(bags)

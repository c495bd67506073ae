"""Global models: complete pruned trees, grown once on all training rows and stored in one flat array."""

from collections.abc import Sequence
from threading import Lock
from typing import NamedTuple

import numpy as np

from lwrdg_cli.engine.arena import COMPACT_NODE, Arena, ArenaFullError, Records, clear_arena, run_with_arenas
from lwrdg_cli.engine.arrays import (
    ENGINE_MAX_EXPONENT,
    Bools,
    Floats,
    Ints,
    TrainingSet,
    as_floats,
    compute_scale_exponents,
    mask_unseen_categories,
    rescale_targets,
)
from lwrdg_cli.engine.jit import (
    jit_entry_point,
    jit_inline,
    jit_simd_entry_point,
    map_in_threads,
    split_into_blocks,
)
from lwrdg_cli.engine.memory import compute_forest_memory_limit, estimate_forest_bytes, get_available_memory
from lwrdg_cli.engine.pruning import (
    TraversalStack,
    allocate_traversal_stack,
    reset_node,
    resolve_pruning,
    traverse_tree,
)
from lwrdg_cli.engine.ranked_columns import RankedColumns, allocate_scratch, rank_columns
from lwrdg_cli.engine.sampling import build_alias_table, draw_bag, draw_uniforms
from lwrdg_cli.engine.target_plan import (
    MultiTargetStrategy,
    TargetPlan,
    average_outputs,
    build_plan_arrays,
    copy_estimates,
    plan_target_models,
)
from lwrdg_cli.engine.tree_builder import Tree, create_root

_CELLS_PER_JOB = 3e7  # in trees times rows times columns: about a tenth of a second
_MAX_CACHED_ROWS = 64
_TRAVERSALS_PER_JOB = 2**22


class _PackedTrees(NamedTuple):
    """The trees of consecutive steps of a plan."""

    first_step: int
    row_count: int  # of the training set
    compact_nodes: Records
    ranges: Ints  # [step, bag, (start, end)]: a tree's range in `compact_nodes`, root first


class Forest(NamedTuple):
    """The fitted trees of all steps of a plan."""

    plan: TargetPlan
    category_counts: Ints
    exponents: Ints  # [target]: the power-of-two rescaling
    trees: _PackedTrees


class _Job(NamedTuple):
    """The models that can share nodes, on a range of bags."""

    target: int
    weights: Floats
    steps: Ints
    bags: slice


def grow_forest(
    training: TrainingSet,
    strategies: Sequence[MultiTargetStrategy],
    weights: Floats | None,
    tree_count: int,
    seed: int,
    n_jobs: int,
) -> Forest:
    """Fit `tree_count` bagged trees for each model of `strategies`, with optional row `weights`."""
    training, exponents = rescale_targets(training)
    plan = plan_target_models(tuple(strategies), training.targets.shape[1], seed)
    ranked = rank_columns(training, np.arange(len(training.inputs)))
    if weights is not None:
        weights = np.ldexp(as_floats(weights), compute_scale_exponents(weights, ENGINE_MAX_EXPONENT))
    packed = _grow_steps(ranked, plan, slice(0, len(plan.steps)), weights, tree_count, seed, n_jobs)
    return Forest(plan, training.category_counts, exponents, packed)


def predict_forest(forest: Forest, queries: Floats, n_jobs: int) -> Floats:
    """Return the forest's predictions, as [strategy, query, target]."""
    # A forest that was loaded from a memory map is read-only.
    trees = forest.trees._replace(
        compact_nodes=np.require(forest.trees.compact_nodes, None, ["W"]),
        ranges=np.require(forest.trees.ranges, None, ["W"]),
    )
    dependencies = build_plan_arrays(forest.plan).dependencies

    def predict_block(block: slice) -> Floats:
        inputs = mask_unseen_categories(queries[block], forest.category_counts)
        estimates = np.zeros((len(inputs), len(dependencies)))
        _estimate_steps(trees, dependencies, inputs, estimates)
        return average_outputs(forest.plan, estimates.T)

    parts = map_in_threads(predict_block, _split_queries(trees, len(queries), n_jobs), n_jobs)
    return np.ldexp(np.concatenate(parts, axis=1), -forest.exponents)


def predict_global(
    training: TrainingSet,
    queries: Floats,
    strategies: Sequence[MultiTargetStrategy],
    tree_count: int,
    seed: int,
    n_jobs: int,
) -> Floats:
    """Fit and predict in one pass, with the result of `predict_forest` after `grow_forest`.

    A forest that exceeds the memory limit is grown, used and freed in parts.
    """
    training, exponents = rescale_targets(training)
    row_count, target_count = training.targets.shape
    plan = plan_target_models(tuple(strategies), target_count, seed)
    ranked = rank_columns(training, np.arange(row_count))
    dependencies = build_plan_arrays(plan).dependencies
    inputs = mask_unseen_categories(queries, training.category_counts)
    estimates = np.zeros((len(inputs), len(plan.steps)))

    def estimate_steps(steps: slice) -> None:
        packed = _grow_steps(ranked, plan, steps, None, tree_count, seed, n_jobs)
        parts = _split_queries(packed, len(inputs), n_jobs)
        map_in_threads(
            lambda part: _estimate_steps(packed, dependencies, inputs[part], estimates[part]), parts, n_jobs
        )

    for steps in split_into_blocks(
        len(plan.steps),
        compute_forest_memory_limit(get_available_memory()) // estimate_forest_bytes(tree_count, row_count),
        1,
    ):
        estimate_steps(steps)
    return np.ldexp(average_outputs(plan, estimates.T), -exponents)


def compile_global_trees() -> None:
    """Compile or load the machine code that grows the trees."""
    training = TrainingSet(np.zeros((1, 1)), np.zeros(1, np.int64), np.zeros((1, 1)))
    grow_forest(training, [MultiTargetStrategy("st")], None, 1, 1, 1)


def _split_queries(trees: _PackedTrees, query_count: int, n_jobs: int) -> list[slice]:
    return split_into_blocks(query_count, _TRAVERSALS_PER_JOB // trees.ranges[:, :, 0].size, n_jobs)


def _grow_steps(
    ranked: RankedColumns,
    plan: TargetPlan,
    steps: slice,
    weights: Floats | None,
    tree_count: int,
    seed: int,
    n_jobs: int,
) -> _PackedTrees:
    """Grow the trees of `plan.steps[steps]`."""
    plan_arrays = build_plan_arrays(plan)
    row_count = ranked.values.shape[1]
    targets, dependencies = plan_arrays.targets[steps], plan_arrays.dependencies[steps]
    weighted = plan_arrays.weighted[steps] & (weights is not None)
    jobs = []
    for target, is_weighted in sorted(set(zip(targets, weighted, strict=True))):
        step_indices = np.flatnonzero((targets == target) & (weighted == is_weighted))
        row_weights = weights if is_weighted and weights is not None else np.ones(row_count)
        bags_per_job = int(_CELLS_PER_JOB / (len(step_indices) * row_count * ranked.width))
        jobs += [
            _Job(target, row_weights, step_indices, bags)
            for bags in split_into_blocks(tree_count, bags_per_job, n_jobs)
        ]
    # The buffer grows in place: concatenating parts at the end would double the peak memory.
    buffer = bytearray()
    buffer_lock = Lock()
    ranges = np.empty((len(targets), tree_count, 2), np.int64)

    def run_job(job: _Job) -> None:
        compact_nodes, job_ranges = run_with_arenas(
            1,
            lambda arena: _grow_trees(
                ranked,
                arena,
                job.weights,
                job.target,
                dependencies[job.steps],
                job.bags.start,
                job.bags.stop,
                seed,
            ),
        )
        with buffer_lock:
            ranges[job.steps, job.bags] = job_ranges + len(buffer) // COMPACT_NODE.itemsize
            buffer.extend(compact_nodes.view(np.uint8).data)

    map_in_threads(run_job, jobs, n_jobs)
    return _PackedTrees(steps.start, row_count, np.frombuffer(buffer, COMPACT_NODE), ranges)


@jit_simd_entry_point
def _grow_trees(
    ranked: RankedColumns,
    arena: Arena,
    weights: Floats,
    target: int,
    dependencies: Ints,
    first_bag: int,
    end_bag: int,
    seed: int,
) -> tuple[Records, Ints]:
    """Return the compact nodes of one target's models, and their ranges[model, bag]. Overwrites `arena`."""
    alias_table = build_alias_table(np.arange(len(weights)), weights)
    scratch = allocate_scratch(ranked)
    uniforms = draw_uniforms(len(weights), first_bag, end_bag, seed)
    compact_nodes = np.empty(len(arena.nodes), COMPACT_NODE)
    has_target_split = np.empty(1, np.bool_)
    stack = np.empty((len(arena.nodes), 2), np.int64)
    ranges = np.empty((len(dependencies), len(uniforms), 2), np.int64)
    node_count = 0
    for bag in range(len(uniforms)):
        clear_arena(arena)
        root = create_root(
            ranked, arena, ranked.input_count + target, draw_bag(arena, alias_table, uniforms[bag])
        )
        for model in range(len(dependencies)):
            tree = Tree(ranked, arena, scratch, ranked.input_count + target, dependencies[model])
            ranges[model, bag, 0] = node_count
            node_count += _copy_pruned_tree(tree, root, compact_nodes[node_count:], stack, has_target_split)
            ranges[model, bag, 1] = node_count
    return compact_nodes[:node_count], ranges


@jit_inline
def _copy_pruned_tree(
    tree: Tree, root: int, compact_nodes: Records, stack: Ints, has_target_split: Bools
) -> int:
    """Grow the tree, write its unpruned nodes to `compact_nodes`, and return their count.

    Large nodes are expanded depth first, so that a subtree's rows stay in the CPU cache, and small ones level
    by level, which hides latency. `stack` holds the pending ranges of `tree.arena.visits`; both are
    overwritten. See `resolve_pruning` for the other writes.
    """
    nodes, visits = tree.arena.nodes, tree.arena.visits
    reset_node(nodes[root])
    visits[0].node, visits[0].bag = root, 0
    stack[0, 0], stack[0, 1] = 0, 1
    count = stack_size = 1
    while stack_size:
        if count > len(compact_nodes):
            raise ArenaFullError
        stack_size -= 1
        first, end = stack[stack_size, 0], stack[stack_size, 1]
        resolve_pruning(tree, visits[first:end], has_target_split)
        first_child = count
        for index in range(first, end):
            node, compact_node = nodes[visits[index].node], compact_nodes[index]
            compact_node.upper_threshold = node.upper_threshold
            compact_node.value = node.value
            compact_node.missing_fraction = node.missing_fraction
            compact_node.split_column = node.split_column
            compact_node.first_child = count
            compact_node.child_count = node.child_count
            for child in range(node.first_child, node.first_child + node.child_count):
                visits[count].node, visits[count].bag = child, 0
                count += 1
            if count > first_child and (index == end - 1 or node.end - node.growing_start > _MAX_CACHED_ROWS):
                stack[stack_size, 0], stack[stack_size, 1] = first_child, count
                stack_size += 1
                first_child = count
    return count


@jit_entry_point
def _estimate_steps(trees: _PackedTrees, dependencies: Ints, inputs: Floats, estimates: Floats) -> None:
    """Write estimates[query, step] for the steps of `trees`. Those entries must be 0 on entry."""
    queries = np.empty((len(inputs), inputs.shape[1] + dependencies.shape[1]))
    for query in range(len(inputs)):
        for column in range(inputs.shape[1]):
            queries[query, column] = inputs[query, column]
    stack = allocate_traversal_stack(trees.row_count)
    for step in range(trees.first_step, trees.first_step + len(trees.ranges)):
        for query in range(len(inputs)):
            copy_estimates(queries[query], dependencies[step], estimates[query])
        _average_trees(
            trees.compact_nodes, trees.ranges[step - trees.first_step], queries, stack, estimates[:, step]
        )


@jit_inline
def _average_trees(
    compact_nodes: Records, ranges: Ints, queries: Floats, stack: TraversalStack, means: Floats
) -> None:
    """Write the trees' mean prediction to the zeroed means[query]. Overwrites `stack`.

    The queries are the inner loop, so that a tree stays in the CPU cache.
    """
    for bag in range(len(ranges)):
        tree = compact_nodes[ranges[bag, 0] : ranges[bag, 1]]
        for query in range(len(queries)):
            means[query] += traverse_tree(tree, 0, queries[query], stack)
    for query in range(len(queries)):
        means[query] /= len(ranges)

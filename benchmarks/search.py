"""The split search against the CPU's arithmetic limit.

    python -m benchmarks.search

A step is one row of a node, with one column per lane. The limit is the time that the scan's arithmetic would
take at the throughput of independent vector additions, without loads, lookups or sorting.
"""

from functools import partial

import numba
import numpy as np

from benchmarks.measuring import measure_min_seconds, print_result, use_one_core
from lwrdg_cli.engine.arena import NODE, Arena, run_with_arenas
from lwrdg_cli.engine.arrays import Ints32, TrainingSet
from lwrdg_cli.engine.jit import jit_inline
from lwrdg_cli.engine.ranked_columns import RankedColumns, Scratch, allocate_scratch, rank_columns
from lwrdg_cli.engine.simd import VECTOR_WIDTH, Vector, load_vector, reduce_sum
from lwrdg_cli.engine.split_search import scale_to_integers, search_thresholds

SCAN_OPERATIONS = 21  # vector operations in a step of `_scan_thresholds`
COLUMN_COUNT, STEP_COUNT = 256, 20_000_000


@jit_inline
def _combine_vectors(a: Vector, b: Vector, c: Vector, d: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """Run four independent operations that the compiler cannot fold."""
    return a + b, b ^ c, c + d, d ^ a


@numba.njit
def _run_twelve_operations(start: Ints32, repeat_count: int) -> int:
    first = load_vector(start, 0), load_vector(start, 1), load_vector(start, 2), load_vector(start, 3)
    second = load_vector(start, 4), load_vector(start, 5), load_vector(start, 6), load_vector(start, 7)
    third = load_vector(start, 8), load_vector(start, 9), load_vector(start, 10), load_vector(start, 11)
    for _ in range(repeat_count):
        first, second, third = _combine_vectors(*first), _combine_vectors(*second), _combine_vectors(*third)
    return reduce_sum(first[0] + second[0] + third[0])


@numba.njit
def _search_node(ranked: RankedColumns, arena: Arena, nodes: np.ndarray, repeat_count: int) -> Scratch:
    scratch = allocate_scratch(ranked)
    for _ in range(repeat_count):
        weight, residual_sum = scale_to_integers(arena, scratch, nodes[0])
        search_thresholds(ranked, arena, scratch, nodes[0], weight, residual_sum, ranked.input_count)
    return scratch


def time_step(row_count: int, arena: Arena) -> float:
    """Return the CPU seconds of one step in a node of `row_count` distinct rows."""
    random = np.random.default_rng(1)
    inputs, target = random.normal(size=(row_count, COLUMN_COUNT - 1)), random.normal(size=row_count)
    ranked = rank_columns(
        TrainingSet(inputs, np.zeros(COLUMN_COUNT - 1, np.int64), target[:, None]), np.arange(row_count)
    )
    arena.rows[:row_count], arena.weights[:row_count], arena.targets[:row_count] = (
        np.arange(row_count),
        1,
        target,
    )
    node = np.zeros(1, NODE)
    node["pruning_start"], node["weight"] = row_count, row_count
    node["mean"], node["squared_error"] = target.mean(), row_count * target.var()
    step_count = row_count * ranked.width // VECTOR_WIDTH
    repeat_count = STEP_COUNT // step_count
    return measure_min_seconds(lambda: _search_node(ranked, arena, node, repeat_count)) / (
        repeat_count * step_count
    )


def main() -> None:
    with use_one_core():
        start = np.arange(2 * VECTOR_WIDTH, dtype=np.int32)
        limit = (
            SCAN_OPERATIONS
            * measure_min_seconds(lambda: _run_twelve_operations(start, STEP_COUNT))
            / (12 * STEP_COUNT)
        )
        print_result("the limit", f"{limit * 1e9:.2f} ns a step")
        for row_count in (8, 25, 200, 4000):
            seconds = run_with_arenas(1, partial(time_step, row_count))
            print_result(
                f"a node of {row_count} distinct rows",
                f"{seconds / limit:.1f} times ({seconds * 1e9:.2f} ns)",
            )


if __name__ == "__main__":
    main()

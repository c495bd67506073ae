"""The arena allocator for the nodes, splits and rows of growing trees.

All models of one target and bag start from the same root, and differ only in the other targets that they
may split on. A node is therefore searched once and stores a short list of splits: the best on an input, then
each better split on a target. A model takes the best split that it may use, and models that take the same
split share its children. Nothing is freed until the arena is cleared.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lwrdg_cli.engine.arrays import Floats, Ints, Ints32
from lwrdg_cli.engine.jit import jit_inline
from lwrdg_cli.engine.simd import VECTOR_WIDTH

Records = NDArray[np.void]
Record = Any

UNSET = -1
NODES, SPLITS, ROWS = range(3)

# A node receives its parent's rows with values from the previous sibling's `upper_threshold` up to its own.
# Its children and error bounds belong to the current model. A revisit reads only the first 64 bytes, which
# are one cache line.
NODE = np.dtype(
    [
        ("upper_threshold", "f8"),  # exclusive
        ("value", "f8"),  # its prediction as a leaf
        ("leaf_error", "f8"),  # squared error on the pruning rows, as a leaf
        ("min_error", "f8"),  # bounds on that error for the pruned subtree
        ("max_error", "f8"),
        ("split_column", "u4"),  # index among the original inputs and targets
        ("first_child", "u4"),
        ("child_count", "i4"),  # UNSET until the node is expanded
        ("parent", "u4"),
        ("first_split", "u4"),
        ("split_count", "i4"),  # UNSET until the node is searched
        ("missing_fraction", "f8"),  # its fraction of a row whose value is missing at the parent
        ("weight", "f8"),  # weight, mean and squared error of the growing rows
        ("mean", "f8"),
        ("squared_error", "f8"),
        ("growing_start", "i8"),  # offsets into the arena's rows
        ("pruning_start", "i8"),
        ("end", "i8"),
        ("min_variance", "f8"),  # a node of this tree with a lower variance is a leaf
    ]
)
_PREDICTION_FIELDS = (
    "upper_threshold",
    "value",
    "missing_fraction",
    "split_column",
    "first_child",
    "child_count",
)
COMPACT_NODE = np.dtype([(field, NODE[field]) for field in _PREDICTION_FIELDS], align=True)
SPLIT = np.dtype(
    [
        ("gain", "f4"),
        ("column", "u4"),
        ("last_left_index", "u4"),  # local index of the growing row with the highest value on the left
        ("first_child", "u4"),
        ("child_count", "i4"),
    ],
    align=True,
)
# A node that a model has reached in a bag's tree, and the descendant being expanded to resolve its pruning.
VISIT = np.dtype([("node", "u4"), ("bag", "u4"), ("expanded", "u4")])


class Arena(NamedTuple):
    """Fixed-capacity arrays with bump allocation."""

    nodes: Records
    splits: Records
    rows: Ints32  # `rows`, `weights` and `targets` are parallel arrays
    weights: Floats
    targets: Floats
    used_counts: Ints  # indexed by NODES, SPLITS and ROWS
    visits: Records  # this and `undecided`: the current model's work lists, with each node at most once
    undecided: Records


class ArenaFullError(Exception):
    """An allocation exceeds the arena's capacity. `run_with_arenas` retries with larger arenas."""


@jit_inline
def clear_arena(arena: Arena) -> None:
    """Free all allocations by zeroing `arena.used_counts`."""
    arena.used_counts[NODES] = arena.used_counts[SPLITS] = arena.used_counts[ROWS] = 0


@jit_inline
def check_capacity(arena: Arena, node_count: int, split_count: int, row_count: int) -> None:
    """Raise ArenaFullError unless these allocations fit, with padding for vector stores."""
    if (
        arena.used_counts[NODES] + node_count > len(arena.nodes)
        or arena.used_counts[SPLITS] + split_count > len(arena.splits)
        or arena.used_counts[ROWS] + row_count + 2 * VECTOR_WIDTH > len(arena.rows)
    ):
        raise ArenaFullError


def _allocate_arena(node_capacity: int) -> Arena:
    memory = np.empty((node_capacity + 1) * NODE.itemsize, np.uint8)
    aligned = memory[-memory.ctypes.data % NODE.itemsize :][: node_capacity * NODE.itemsize]
    row_capacity = 16 * node_capacity
    return Arena(
        nodes=aligned.view(NODE),
        splits=np.empty(2 * node_capacity, SPLIT),
        rows=np.empty(row_capacity, np.int32),
        weights=np.empty(row_capacity),
        targets=np.empty(row_capacity),
        used_counts=np.zeros(3, np.int64),
        visits=np.empty(node_capacity + 1, VISIT),
        undecided=np.empty(node_capacity, VISIT),
    )


_INITIAL_NODE_CAPACITY = 1 << 17  # untouched pages use no physical memory
_free_arenas: list[Arena] = []  # reused, since page faults cost more than a small query


def run_with_arenas[Result](count: int, task: Callable[..., Result]) -> Result:
    """Return `task(*arenas)` on `count` exclusive arenas, retrying with larger ones if one fills up."""
    arenas = [_acquire_arena() for _ in range(count)]
    try:
        while True:
            try:
                return task(*arenas)
            except ArenaFullError:
                arenas = [_allocate_arena(4 * len(arena.nodes)) for arena in arenas]
    finally:
        _free_arenas.extend(arenas)


def _acquire_arena() -> Arena:
    try:
        return _free_arenas.pop()
    except IndexError:
        return _allocate_arena(_INITIAL_NODE_CAPACITY)

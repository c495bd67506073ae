"""The two neighbour searches of `local-auto`: by Euclidean distance, and by the shared nodes of a forest."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from lwrdg_cli.engine.arrays import Floats, Floats32, Ints, Ints32, as_floats
from lwrdg_cli.engine.jit import jit_entry_point, jit_inline
from lwrdg_cli.engine.neighbour_search import build_neighbour_index, find_nearest
from lwrdg_cli.engine.weighting import Neighbourhoods
from lwrdg_cli.models.auto.base_learners import Forest

_BANDWIDTH_FACTOR = 1.01  # times the k-th distance, so that the k-th neighbour has a positive weight
_MAX_ROWS_PER_NODE = 32  # a larger node is subsampled, so that a query's cost does not grow with the table


class EuclideanSearch:
    """An index of `points[rows]`, for the `k` nearest of them. It is rebuilt for each call of a model."""

    def __init__(self, points: Floats, rows: Ints, k: int) -> None:
        self._k = min(k, len(rows))
        # The engine returns all ties, so further copies of a point would only cost time.
        sums = pd.Series(points[rows].sum(axis=1))
        self._rows = rows[sums.groupby(sums).cumcount().to_numpy() < k]
        # The engine's error bound for its float32 estimates assumes coordinates within [-1, 1].
        self._scale = max(np.abs(points).max(), 1.0)
        caps = np.full(points.shape[1], np.inf)
        self._index = build_neighbour_index(as_floats(points[self._rows] / self._scale), caps)

    def find_nearest(self, queries: Floats) -> tuple[Ints, Floats]:
        """Return the rows and their distances as [query, neighbour], nearest first. `rows` order ties."""
        nearest = find_nearest(self._index, as_floats(queries / self._scale), self._k)
        entries = nearest.offsets[:-1, None] + np.arange(self._k)
        return self._rows[nearest.rows[entries]], nearest.distances[entries] * self._scale


def weight_by_distance(rows: Ints, distances: Floats) -> Neighbourhoods:
    """Return the neighbourhoods of `rows` [query, neighbour], with biweight kernel weights that sum to 1."""
    bandwidths = _BANDWIDTH_FACTOR * distances[:, -1:] + 1e-9
    weights = (1 - (distances / bandwidths) ** 2) ** 2
    weights /= weights.sum(axis=1, keepdims=True)
    return Neighbourhoods(np.arange(len(rows) + 1) * rows.shape[1], rows.ravel(), weights.ravel())


class ForestIndex(NamedTuple):
    """A forest's splits, with the training rows of each node. `Forest` describes the first four fields."""

    roots: Ints
    split_inputs: Ints32
    thresholds: Floats
    children: Ints32
    left_sizes: Ints32  # [node]: the number of rows in the left child
    rows: Ints32  # [tree, row]: in an order in which each node's rows are a slice
    gains: Floats  # [input]: the reduction in squared error by its splits

    @classmethod
    def from_forest(cls, forest: Forest, inputs: Floats, targets: Floats, rows: Ints) -> Self:
        """Index a forest that was grown on `inputs[rows]` and `targets[rows]`."""
        index = cls(
            forest.roots,
            forest.split_inputs,
            as_floats(forest.thresholds),
            forest.children,
            left_sizes=np.zeros_like(forest.split_inputs),
            rows=np.tile(rows.astype(np.int32), (len(forest.roots), 1)),
            gains=np.zeros(inputs.shape[1]),
        )
        _partition_rows(index, np.ascontiguousarray(inputs, np.float32), as_floats(targets))
        return index


@jit_entry_point
def _partition_rows(index: ForestIndex, inputs: Floats32, targets: Floats) -> None:
    """Reorder `index.rows`, and fill `index.left_sizes` and `index.gains`. A child follows its parent."""
    starts = np.zeros(len(index.split_inputs), np.int64)
    stops = np.full(len(index.split_inputs), index.rows.shape[1])
    for tree, root in enumerate(index.roots):
        rows = index.rows[tree]
        for node in range(root, index.roots[tree + 1] if tree + 1 < len(index.roots) else len(starts)):
            column = index.split_inputs[node]
            if column < 0:
                continue
            start = middle = starts[node]
            stop = stops[node]
            for position in range(start, stop):
                row = rows[position]
                rows[position], rows[middle] = rows[middle], row
                middle += inputs[row, column] <= index.thresholds[node]
            left, right = root + index.children[node, 0], root + index.children[node, 1]
            starts[left], stops[left] = start, middle
            starts[right], stops[right] = middle, stop
            index.left_sizes[node] = middle - start
            for target in range(targets.shape[1]):
                difference = _average_column(targets, rows[start:middle], target)
                difference -= _average_column(targets, rows[middle:stop], target)
                index.gains[column] += difference**2 * (middle - start) * (stop - middle) / (stop - start)


@jit_inline
def _average_column(table: Floats, rows: Ints32, column: int) -> float:
    total = 0.0
    for row in rows:
        total += table[row, column]
    return total / len(rows)


def find_forest_neighbours(forests: list[ForestIndex], queries: Floats, min_node_size: int) -> Neighbourhoods:
    """Return the rows of each query's deepest node with `min_node_size` rows, in every tree of `forests`.

    Each tree has the same total weight, and a query's weights sum to 1. Queries are compared in float32.
    """
    queries32 = np.ascontiguousarray(queries, np.float32)
    entries = [_list_node_rows(forest, queries32, min_node_size) for forest in forests]
    query_indices, rows, weights = map(np.concatenate, zip(*entries, strict=True))
    tree_count = sum(len(forest.roots) for forest in forests)
    matrix = csr_array((weights / tree_count, (query_indices, rows)))  # sums the duplicates
    return Neighbourhoods(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data)


@jit_entry_point
def _list_node_rows(
    index: ForestIndex, queries: Floats32, min_node_size: int
) -> tuple[Ints32, Ints32, Floats]:
    """Return the query, the row and the weight of each neighbour in each tree."""
    query_indices = np.empty(len(index.roots) * len(queries) * _MAX_ROWS_PER_NODE, np.int32)
    rows = np.empty_like(query_indices)
    weights = np.empty(len(rows))
    count = 0
    for tree, root in enumerate(index.roots):
        for query in range(len(queries)):
            node = root
            start, stop = 0, index.rows.shape[1]
            while index.split_inputs[node] >= 0:
                middle = start + index.left_sizes[node]
                goes_right = queries[query, index.split_inputs[node]] > index.thresholds[node]
                if (stop - middle if goes_right else middle - start) < min_node_size:
                    break
                start, stop = (middle, stop) if goes_right else (start, middle)
                node = root + index.children[node, int(goes_right)]
            step = -((start - stop) // _MAX_ROWS_PER_NODE)
            positions = range(start + tree % step, stop, step)  # each tree takes another subsample
            for position in positions:
                query_indices[count] = query
                rows[count] = index.rows[tree, position]
                weights[count] = 1 / len(positions)
                count += 1
    return query_indices[:count], rows[:count], weights[:count]

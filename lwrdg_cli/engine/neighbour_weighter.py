"""Connects the neighbour search to the weighting rules, and evaluates duplicate queries only once."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from lwrdg_cli.engine.arrays import Floats, Ints, TrainingSet, mask_unseen_categories, rescale_targets
from lwrdg_cli.engine.heom import apply_scaling, fit_scaling
from lwrdg_cli.engine.jit import map_in_threads, split_into_blocks
from lwrdg_cli.engine.kernels import Kernel
from lwrdg_cli.engine.neighbour_search import NearestRows, build_neighbour_index, find_nearest
from lwrdg_cli.engine.weighting import (
    Neighbourhoods,
    Weighting,
    compute_neighbour_weights,
    compute_raw_masses,
    normalise_masses,
)

QUERIES_PER_SEARCH = 64


class NeighbourSearch(Protocol):
    """A distance that is fitted on the training rows, with a search for the nearest ones."""

    rows: Floats  # the transformed training rows
    order: Ints  # all row indices, in the order in which they are fastest to use as queries

    def transform(self, inputs: Floats) -> Floats:
        """Map inputs[query, column] to points of the same form as `rows`."""

    def find_nearest(self, points: Floats, k: int) -> NearestRows:
        """Return each point's `k` nearest rows, and every row tied with the k-th."""


class HeomSearch:
    """The paper's distance, on a k-d tree."""

    def __init__(self, training: TrainingSet) -> None:
        self._category_counts = training.category_counts
        self._scaling = fit_scaling(training.inputs, training.category_counts)
        self._index = build_neighbour_index(apply_scaling(training.inputs, self._scaling), self._scaling.cap)
        self.rows = self._index.rows
        self.order = self._index.order

    def transform(self, inputs: Floats) -> Floats:
        """Range-scale `inputs`. An unseen category becomes a missing value."""
        return apply_scaling(mask_unseen_categories(inputs, self._category_counts), self._scaling)

    def find_nearest(self, points: Floats, k: int) -> NearestRows:
        """Return each point's `k` nearest rows, and every row tied with the k-th."""
        return find_nearest(self._index, points, k)


class NeighbourWeighter:
    """A training set with its neighbour search, and the masses w that `weightings` need.

    `training` holds the rescaled targets, and `exponents` their powers of two. The default `search` is HEOM.
    """

    def __init__(
        self,
        training: TrainingSet,
        weightings: Sequence[Weighting],
        n_jobs: int,
        search: NeighbourSearch | None = None,
    ) -> None:
        self.training, self.exponents = rescale_targets(training)
        self.search = search or HeomSearch(self.training)
        ks = sorted(
            {
                weighting.k
                for weighting in weightings
                if weighting.name == "gravitation" and weighting.neighbourhood_weight
            }
        )
        self._masses = dict(zip(ks, self._compute_masses(ks, n_jobs), strict=True)) if ks else {}

    def find_neighbourhoods(
        self, queries: Floats, weightings: Sequence[Weighting], n_jobs: int
    ) -> list[Neighbourhoods]:
        """Return the weighted neighbours of all `queries` under each weighting."""
        block_results = map_in_threads(
            lambda block: self._find_weighted_neighbours(queries[block], weightings),
            split_into_blocks(len(queries), QUERIES_PER_SEARCH, n_jobs),
            n_jobs,
        )
        return [_concatenate_neighbourhoods(parts) for parts in zip(*block_results, strict=True)]

    def predict_means(self, queries: Floats, weightings: Sequence[Weighting], n_jobs: int) -> Floats:
        """Return the weighted mean of the neighbours' targets, as [weighting, query, target]."""

        def compute_means(distinct_queries: Floats) -> list[Floats]:
            return [
                np.add.reduceat(
                    self.training.targets[neighbours.rows] * neighbours.weights[:, None],
                    neighbours.offsets[:-1],
                )
                / np.add.reduceat(neighbours.weights, neighbours.offsets[:-1])[:, None]
                for neighbours in self._find_weighted_neighbours(distinct_queries, weightings)
            ]

        return np.ldexp(
            predict_deduplicated(compute_means, queries, QUERIES_PER_SEARCH, n_jobs), -self.exponents
        )

    def find_nearest(self, queries: Floats, k: int) -> NearestRows:
        """Return the `k` nearest rows of each query, or all rows if there are fewer."""
        return self.search.find_nearest(self.search.transform(queries), min(k, len(self.search.rows)))

    def _find_weighted_neighbours(
        self, queries: Floats, weightings: Sequence[Weighting]
    ) -> list[Neighbourhoods]:
        nearest = self.find_nearest(queries, max(weighting.k for weighting in weightings))
        return [self.apply_weighting(nearest, weighting) for weighting in weightings]

    def apply_weighting(self, nearest: NearestRows, weighting: Weighting) -> Neighbourhoods:
        """Select and weight the `weighting.k` nearest rows of each query."""
        kernel = Kernel[weighting.kernel].value
        neighbours = compute_neighbour_weights(nearest, weighting.k, self._get_masses(weighting), kernel)
        return (
            neighbours._replace(weights=np.ones(len(neighbours.rows)))
            if weighting.name == "uniform"
            else neighbours
        )

    def _get_masses(self, weighting: Weighting) -> Floats:
        if weighting.name != "gravitation":
            return np.empty(0)
        return self._masses[weighting.k] if weighting.neighbourhood_weight else np.ones(len(self.search.rows))

    def _compute_masses(self, ks: list[int], n_jobs: int) -> list[Floats]:
        """Return the normalised masses[row] for each of `ks`."""
        rows = self.search.rows
        targets = self.training.targets
        scaled_targets = apply_scaling(targets, fit_scaling(targets, np.zeros(targets.shape[1], np.int64)))

        # A row whose neighbours are all duplicates of it has Px = 0, and therefore w = 0.
        _, inverse_indices = _find_distinct_rows(rows)
        needs_search = (np.bincount(inverse_indices)[inverse_indices] <= max(ks)) | np.isnan(rows).any(axis=1)
        searched_rows = self.search.order[needs_search[self.search.order]]
        raw_masses = np.zeros((len(ks), len(rows)))
        max_k = min(max(ks) + 1, len(rows))  # + 1 for the row itself

        def compute_block(block: slice) -> None:
            nearest = self.search.find_nearest(rows[searched_rows[block]], max_k)
            raw_masses[:, searched_rows[block]] = compute_raw_masses(
                nearest, searched_rows[block], scaled_targets, np.array(ks)
            )

        map_in_threads(
            compute_block, split_into_blocks(len(searched_rows), QUERIES_PER_SEARCH, n_jobs), n_jobs
        )
        return [normalise_masses(masses) for masses in raw_masses]


def _concatenate_neighbourhoods(parts: Sequence[Neighbourhoods]) -> Neighbourhoods:
    if len(parts) == 1:
        return parts[0]
    return Neighbourhoods(
        offsets=np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])),
        rows=np.concatenate([part.rows for part in parts]),
        weights=np.concatenate([part.weights for part in parts]),
    )


def _find_distinct_rows(rows: Floats) -> tuple[Ints, Ints]:
    """Return the index of each distinct row's first occurrence, and each row's index among those."""
    first_indices: dict[bytes, int] = {}
    representatives = np.array(
        [first_indices.setdefault(row.tobytes(), index) for index, row in enumerate(rows)], np.int64
    )
    return np.unique(representatives, return_inverse=True)


def predict_deduplicated(
    predict: Callable[[Floats], ArrayLike], queries: Floats, block_size: int, n_jobs: int
) -> Floats:
    """Return [method, query, target], calling `predict` only on blocks of the distinct queries."""
    first_indices, inverse_indices = _find_distinct_rows(queries)
    parts = [first_indices[block] for block in split_into_blocks(len(first_indices), block_size, n_jobs)]
    return np.concatenate(map_in_threads(lambda part: predict(queries[part]), parts, n_jobs), axis=1).take(
        inverse_indices, 1
    )

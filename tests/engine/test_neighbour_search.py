import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lwrdg_cli.engine.arrays import TrainingSet
from lwrdg_cli.engine.neighbour_search import DISTANCE_TIE_FACTOR, build_neighbour_index, find_nearest
from lwrdg_cli.engine.neighbour_weighter import NeighbourWeighter
from lwrdg_cli.engine.weighting import Weighting


def test_neighbours_are_ranked_exactly_below_float32_resolution():
    random = np.random.default_rng(0)
    inputs = np.vstack([[[0.0] * 3, [1.0] * 3], 0.7 + 1e-9 * random.normal(size=(500, 3))])
    weighting = Weighting("distance", "linear", 5)
    weighter = NeighbourWeighter(TrainingSet(inputs, np.zeros(3, int), inputs), [weighting], 1)
    queries = inputs[2:40] + 1e-10
    (neighbours,) = weighter.find_neighbourhoods(queries, [weighting], 2)
    farthest_first = np.argsort(np.linalg.norm(queries[:, None] - inputs, axis=2))[:, 4::-1]
    assert_array_equal(neighbours.rows.reshape(-1, 5), farthest_first)


@pytest.mark.parametrize("row_count", [257, 1100, 4200])
@pytest.mark.parametrize("k", [1, 30, 257])
def test_find_nearest_matches_brute_force(row_count, k):
    """Use clusters, ties, categories, missing values, and queries outside the training range."""
    random = np.random.default_rng(row_count + k)
    shape = row_count + 21, 4
    values = (random.integers(4, size=shape) / 4 + random.uniform(size=shape) ** 8 / 4).round(2)
    values[:, 3], values[-5:, 0] = random.integers(5, size=len(values)), 3
    values[random.uniform(size=shape) < 0.02] = np.nan
    rows, queries, caps = values[:row_count], values[row_count:], np.array([np.inf] * 3 + [1])
    nearest = find_nearest(build_neighbour_index(rows, caps), queries, k)
    for query, neighbours in zip(queries, np.split(nearest.rows, nearest.offsets[1:-1]), strict=True):
        differences = np.abs(rows - query)
        present_values = np.where(np.isnan(query), rows, query)
        differences = np.where(
            np.isnan(differences),
            np.nan_to_num(np.maximum(present_values, 1 - present_values), nan=1),
            differences,
        )
        differences[:, 3] = rows[:, 3] != query[3]
        distances = np.linalg.norm(differences, axis=1)
        assert set(neighbours) == set(
            np.flatnonzero(distances <= np.sort(distances)[k - 1] * DISTANCE_TIE_FACTOR)
        )

"""The code paths of `global_trees` and `local_trees` that only large tables take."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lwrdg_cli.engine import arena, global_trees
from lwrdg_cli.engine.arrays import TrainingSet
from lwrdg_cli.engine.local_trees import predict_local
from lwrdg_cli.engine.memory import estimate_forest_bytes
from lwrdg_cli.engine.neighbour_weighter import NeighbourWeighter
from lwrdg_cli.engine.ranked_columns import NOT_MERGED, get_missing_key, rank_columns
from lwrdg_cli.engine.target_plan import MultiTargetStrategy
from lwrdg_cli.engine.weighting import Weighting
from tests import reference
from tests.models.tables import encode_table, make_mixed_type_table

CHAINS = MultiTargetStrategy("erc", chains=2)


@pytest.fixture(scope="module")
def dataset():
    inputs, category_counts, targets, queries = encode_table(
        *make_mixed_type_table(1, row_count=1200, query_count=20)
    )
    return TrainingSet(inputs, category_counts, targets), queries


def predict_globally(dataset):
    return global_trees.predict_global(*dataset, [CHAINS], tree_count=2, seed=1, n_jobs=1)[0]


def predict_locally(dataset):
    training, queries = dataset
    weighting = Weighting("gravitation", "linear", 50)
    return predict_local(NeighbourWeighter(training, [weighting], 1), queries, [(weighting, CHAINS)], 5, 1, 1)


def test_large_nodes_match_reference(dataset):
    training, queries = dataset
    expected = reference.predict(*training, queries, "erc", trees=2, seed=1, chains=2)
    assert_allclose(predict_globally(dataset), expected, atol=1e-9)


def test_split_search_handles_nodes_larger_than_index_mask(dataset, monkeypatch):
    def rank_with_narrow_index(*arguments):
        ranked = rank_columns(*arguments)
        ranked.keys[ranked.keys == get_missing_key.py_func(ranked.index_mask)] = get_missing_key.py_func(15)
        return ranked._replace(index_mask=15)

    expected = predict_globally(dataset)
    monkeypatch.setattr(global_trees, "rank_columns", rank_with_narrow_index)
    assert_array_equal(predict_globally(dataset), expected)


@pytest.mark.parametrize("predict", [predict_globally, predict_locally])
def test_full_arena_is_replaced_by_larger_arena(dataset, predict, monkeypatch):
    expected = predict(dataset)
    monkeypatch.setattr(arena, "_free_arenas", [])
    monkeypatch.setattr(arena, "_INITIAL_NODE_CAPACITY", 4)
    assert_array_equal(predict(dataset), expected)
    assert all(len(free_arena.nodes) > 4 for free_arena in arena._free_arenas)


def assert_chain_matches_reference(training, queries):
    expected = reference.predict(*training, queries, "erc", trees=1, seed=1, chains=1)
    predictions = global_trees.predict_global(
        training, queries, [MultiTargetStrategy("erc", chains=1)], 1, 1, 1
    )
    assert_allclose(predictions[0], expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_histogram_bounds_change_no_tree(seed):
    """Use skewed targets, and inputs that are noisy, correlated, discretised, clipped or partly missing."""
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(560, 50)) + random.normal(size=(560, 1)) * random.uniform(0, 3, 50)
    targets = np.exp(inputs[:500, [3, 47]] / 2) * (seed > 0) + random.standard_t(2, (500, 2))
    inputs[:, ::4], inputs[:, 1::7] = inputs[:, ::4].round(), inputs[:, 1::7].clip(2)
    inputs[:, 2::3][random.uniform(size=(560, 16)) < 0.3] = np.nan
    assert_chain_matches_reference(TrainingSet(inputs[:500], np.zeros(50, int), targets), inputs[500:])


def make_sparse_inputs(random, row_count):
    """Return two cache lines of columns whose rows repeat, some of them missing, then four dense columns."""
    patterns = random.integers(0, 4, (40, 32)) * (random.uniform(size=(40, 32)) < 0.6) / 1
    patterns[1], patterns[2, ::3] = np.nan, np.nan
    pattern_indices = random.integers(0, 40, row_count) * (random.uniform(size=row_count) < 0.6)
    return np.hstack([patterns[pattern_indices], random.normal(size=(row_count, 4))])


def test_rank_columns_finds_duplicate_rows_of_each_cache_line():
    inputs = make_sparse_inputs(np.random.default_rng(0), 500)
    duplicates = rank_columns(
        TrainingSet(inputs, np.zeros(36, int), inputs[:, -1:].copy()), np.arange(500)
    ).duplicates
    for line in range(2):
        cells = np.nan_to_num(inputs[:, 16 * line : 16 * line + 16], nan=-1)
        distinct_rows, counts = np.unique(cells, axis=0, return_counts=True)
        assert_array_equal(cells[duplicates.representatives[line]], cells)
        assert len(set(duplicates.representatives[line])) == len(distinct_rows)
        assert_array_equal(cells[duplicates.common_rows[line]], distinct_rows[counts.argmax()])
    assert duplicates.common_rows[2] == NOT_MERGED


@pytest.mark.parametrize("seed", range(3))
def test_merging_duplicate_rows_changes_no_tree(seed):
    random = np.random.default_rng(seed)
    inputs = make_sparse_inputs(random, 660)
    targets = np.nan_to_num(inputs[:600, [3, 20]]) + inputs[:600, -2:] / 2 + random.normal(size=(600, 2))
    assert_chain_matches_reference(TrainingSet(inputs[:600], np.zeros(36, int), targets), inputs[600:])


def test_predict_global_in_parts_matches_whole_forest(dataset, monkeypatch):
    training, queries = dataset
    forest = global_trees.grow_forest(training, [CHAINS], None, tree_count=2, seed=1, n_jobs=2)
    monkeypatch.setattr(
        global_trees, "get_available_memory", lambda: 4 * estimate_forest_bytes(2, len(training.inputs))
    )
    assert_array_equal(predict_globally(dataset), global_trees.predict_forest(forest, queries, 1)[0])

"""The engine, with its shared nodes and lazy growth, against the reference implementation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lwrdg_cli import BaggedREPTrees, EnsembleOfRegressorChains, LWRDGRegressor, StackedSingleTarget
from lwrdg_cli.models.parameters import KERNELS, WEIGHTINGS
from tests import reference
from tests.models.tables import encode_table, make_mixed_type_table

GLOBAL_ESTIMATORS = {"st": BaggedREPTrees, "sst": StackedSingleTarget, "erc": EnsembleOfRegressorChains}


def parametrize_seeds(fast_count, total_count):
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(fast_count, total_count)]
    return pytest.mark.parametrize("seed", [*range(fast_count), *slow])


def assert_local_agrees(table, regressor, seed, **method):
    X, Y, queries = table
    actual = LWRDGRegressor(regressor, random_state=seed, **method).fit(X, Y).predict(queries)
    assert_allclose(
        actual, reference.predict(*encode_table(*table), regressor, seed=seed, **method), atol=1e-9
    )


def assert_global_agrees(table, regressor, seed, weights=None):
    X, Y, queries = table
    actual = GLOBAL_ESTIMATORS[regressor](trees=4, random_state=seed).fit(X, Y, weights).predict(queries)
    settings = {"trees": 4, "seed": seed, "weighted_second_stage": True, "sample_weight": weights}
    assert_allclose(actual, reference.predict(*encode_table(*table), regressor, **settings), atol=1e-9)


@parametrize_seeds(8, 60)
@pytest.mark.parametrize("regressor", GLOBAL_ESTIMATORS)
def test_global_models_agree(regressor, seed):
    row_count = 40 + 25 * (seed % 5)
    weights = np.random.default_rng(seed).uniform(0.1, 3, row_count) if seed % 3 == 0 else None
    assert_global_agrees(make_mixed_type_table(seed, row_count, query_count=20), regressor, seed, weights)


@parametrize_seeds(10, 60)
@pytest.mark.parametrize("regressor", GLOBAL_ESTIMATORS)
def test_local_models_agree(regressor, seed):
    assert_local_agrees(
        make_mixed_type_table(seed),
        regressor,
        seed,
        weighting=WEIGHTINGS[seed % 3],
        kernel=KERNELS[seed % 5],
        k=(12, 25, 40, 80)[seed % 4],
        trees=4,
        chains=3,
        weighted_second_stage=seed % 7 < 3,
    )


def make_wide_table(seed, row_count):
    """Make a table so wide that a column often realises a small node's optimal partition, and others tie."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(row_count + 5, 40))
    Y = X[:, :3] + X[:, 20:23] ** 2 + 0.3 * random.normal(size=(len(X), 3))
    X[:, ::3] = X[:, ::3].round()
    X[:, 4::5][random.uniform(size=(len(X), 8)) < 0.2] = np.nan
    return X[:row_count], (Y.round() if seed % 2 else Y)[:row_count], X[row_count:]


@parametrize_seeds(2, 40)
def test_wide_tables_agree(seed):
    table = make_wide_table(seed, 40)
    assert_global_agrees(table, "sst", seed)
    assert_local_agrees(table, "erc", seed, weighting="gravitation", k=20, trees=3, chains=2)


@pytest.mark.parametrize("regressor", ["mean", "sst"])
def test_tables_with_many_duplicate_rows_agree(regressor):
    random = np.random.default_rng(1)
    X = (random.uniform(size=(130, 3)) < [0.5, 0.3, 0.05]).astype(float)
    X[random.uniform(size=130) < 0.2, 0] = np.nan
    table = X[:110], X[:110, 1:] + random.normal(size=(110, 2)), X[110:]
    assert_local_agrees(table, regressor, seed=1, weighting="gravitation", k=6, trees=2)


@parametrize_seeds(3, 30)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("weighting", "has_masses"), [("gravitation", True), ("gravitation", False), ("distance", True)]
)
def test_weighted_means_agree(weighting, has_masses, kernel, seed):
    method = {"weighting": weighting, "kernel": kernel, "neighbourhood_weight": has_masses}
    assert_local_agrees(make_mixed_type_table(seed, query_count=15), "mean", seed, k=1 + 4 * seed, **method)


@pytest.mark.parametrize("row_count", [1, 2, 3, 5, 7])
@pytest.mark.parametrize("regressor", GLOBAL_ESTIMATORS)
def test_tiny_tables_agree(regressor, row_count):
    table = make_mixed_type_table(row_count, row_count, target_count=2)
    assert_global_agrees(table, regressor, seed=1)
    assert_local_agrees(table, regressor, seed=1, weighting="gravitation", k=10, trees=4)


@parametrize_seeds(2, 10)
@pytest.mark.parametrize(("regressor", "row_count"), [("mean", 180), ("sst", 33)])
def test_chosen_k_and_validation_scores_agree(regressor, row_count, seed):
    X, Y, _ = table = make_mixed_type_table(seed, row_count, target_count=2)
    ks, rows = (3, 12, 40, 80), 30 if regressor == "mean" else 3
    model = LWRDGRegressor(regressor, k=ks, tuning_rows=rows, tuning_trees=2).fit(X, Y, time=False)
    k, scores = reference.choose_k(
        *encode_table(*table)[:3], regressor, "gravitation", ks, rows=rows, trees=2
    )
    assert model.k_ == k
    assert model.validation_["k"] == pytest.approx(scores, abs=1e-9)

"""The estimators' compatibility with scikit-learn's checks and tools."""

import pickle
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from lwrdg_cli import (
    AutoRegressor,
    BaggedREPTrees,
    EnsembleOfRegressorChains,
    LeastSquares,
    LWRDGRegressor,
    StackedSingleTarget,
    arrmse,
)
from lwrdg_cli.models.auto import LocalAutoRegressor
from lwrdg_cli.models.auto.forest_regressor import CompiledExtraTrees
from lwrdg_cli.models.basics import EncodedRegressor, StandardisedForest, TrainingMean
from lwrdg_cli.models.multi_target import RandomLinearCombinations, SingleTarget
from tests.models.tables import make_continuous_table, make_mixed_type_table

PUBLIC = [LWRDGRegressor(), BaggedREPTrees(), StackedSingleTarget(), EnsembleOfRegressorChains()]
VARIANTS = [
    LWRDGRegressor("mean"),
    LWRDGRegressor("least-squares", k=30),
    StackedSingleTarget(Ridge()),
    StackedSingleTarget(trees=10, estimates="train"),
    RandomLinearCombinations(Ridge(), combinations=5),
    LeastSquares(),
    TrainingMean(),
    EncodedRegressor(Ridge()),
    CompiledExtraTrees(),
]
FOREST = StandardisedForest(ExtraTreesRegressor(10))
for_public_estimators = pytest.mark.parametrize("estimator", PUBLIC, ids=repr)
for_all_estimators = pytest.mark.parametrize("estimator", [*PUBLIC, *VARIANTS, FOREST], ids=repr)


@pytest.fixture
def run_check(monkeypatch):
    """Return a function that runs one of scikit-learn's checks, and expects the one documented failure."""
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # `check_array_api_input` skips without it

    def run_check(estimator, check):
        # A bag has as many draws as rows, so a weight of 2 differs from a repeated row. It does in extra
        # trees on fractional targets too, where rounding breaks the ties between splits.
        grows_bags = isinstance(estimator, SingleTarget) and estimator.base is None
        compares_repeats = check.func.__name__ == "check_sample_weight_equivalence_on_dense_data"
        fails_by_design = compares_repeats and (grows_bags or isinstance(estimator, StandardisedForest))
        with pytest.raises(AssertionError) if fails_by_design else nullcontext():
            check(estimator)

    return run_check


@parametrize_with_checks([*PUBLIC, *VARIANTS])
def test_estimator_passes_sklearn_check(estimator, check, run_check):
    run_check(estimator, check)


@pytest.mark.slow
@parametrize_with_checks([FOREST, AutoRegressor(), LocalAutoRegressor()])
def test_slow_estimator_passes_sklearn_check(estimator, check, run_check):
    run_check(estimator, check)


@for_all_estimators
def test_estimator_predicts_same_after_clone_and_pickle(estimator):
    X, Y, queries = make_mixed_type_table(2)
    fitted = clone(estimator).fit(X, Y)
    predictions = fitted.predict(queries)
    assert predictions.shape == (len(queries), 3)
    assert np.isfinite(predictions).all()
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(queries), predictions)
    assert_array_equal(clone(fitted).fit(X, Y).predict(queries), predictions)


@for_public_estimators
def test_estimator_predicts_same_for_arrays_lists_and_frames(estimator):
    table = make_continuous_table(1)
    table[0][::7, 1] = np.nan

    def predict_converted(convert):
        X, Y, queries = map(convert, table)
        return clone(estimator).fit(X, Y).predict(queries)

    expected = predict_converted(np.asarray)
    for convert in (
        pd.DataFrame,
        np.ndarray.tolist,
        np.asfortranarray,
        lambda a: pd.DataFrame(a, dtype="Float64"),
    ):
        assert_array_equal(predict_converted(convert), expected)


@for_public_estimators
def test_estimator_is_invariant_to_rescaling_pipeline(estimator):
    X, Y, queries = make_continuous_table(2)
    piped = make_pipeline(MinMaxScaler((-5, 5)), clone(estimator)).fit(X, Y)
    assert_allclose(piped.predict(queries), clone(estimator).fit(X, Y).predict(queries), atol=1e-9)


@for_public_estimators
def test_grid_search_cv_prefers_bag_to_single_tree(estimator):
    X, Y, _ = make_mixed_type_table(4, row_count=90)
    scorer = make_scorer(arrmse, greater_is_better=False)
    search = GridSearchCV(estimator, {"trees": [1, 30]}, scoring=scorer, cv=3, error_score="raise").fit(X, Y)
    assert search.best_params_ == {"trees": 30}


def test_grid_search_cv_tunes_base_model():
    X, Y, _ = make_continuous_table(3)
    search = GridSearchCV(EnsembleOfRegressorChains(Ridge()), {"base__alpha": [1e6, 1]}, cv=3).fit(X, Y)
    assert search.best_params_ == {"base__alpha": 1}


def test_predict_keeps_shape_of_single_target():
    X, Y, _ = make_continuous_table(4, target_count=1)
    predictions_1d, column = (
        cross_val_predict(LWRDGRegressor(k=20), X, y, cv=2) for y in (pd.Series(Y[:, 0]), Y)
    )
    assert (predictions_1d.shape, column.shape) == ((60,), (60, 1))
    assert_array_equal(predictions_1d, column[:, 0])


@for_public_estimators
def test_predict_rejects_reordered_columns(estimator):
    X, Y, queries = make_mixed_type_table(1)
    with pytest.raises(ValueError, match="same order"):
        clone(estimator).fit(X, Y).predict(queries.iloc[:, ::-1])


def test_fit_copies_training_arrays():
    X, Y, queries = make_continuous_table(5)
    fitted = LWRDGRegressor(k=20).fit(X, Y)
    before = fitted.predict(queries)
    X[:], Y[:] = 0, 0
    assert_array_equal(fitted.predict(queries), before)


def test_fit_drops_rows_with_zero_weight():
    X, Y, queries = make_continuous_table(6)
    weighted = StackedSingleTarget().fit(X, Y, sample_weight=np.arange(60) < 40)
    assert_array_equal(weighted.predict(queries), StackedSingleTarget().fit(X[:40], Y[:40]).predict(queries))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"kernel": "gaus"}, "did you mean 'gauss'"),
        ({"regressor": "ecr"}, "did you mean 'erc'"),
        ({"weighting": "gravity"}, "did you mean 'gravitation'"),
        ({"k": 0}, "k must be at least 1, not 0"),
        ({"k": []}, "k is an empty list"),
        ({"trees": 2.5}, "trees must be an integer, not 2.5"),
        ({"n_jobs": 0}, "n_jobs must be"),
        ({"regressor": Ridge}, "not a regressor"),
        ({"regressor": "mean", "base": Ridge()}, "remove base"),
    ],
)
def test_fit_names_invalid_parameter(parameters, message):
    with pytest.raises(ValueError, match=message):
        LWRDGRegressor(**parameters).fit(*make_continuous_table(1)[:2])

"""Estimators on targets with missing values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.svm import SVR

from lwrdg_cli import EnsembleOfRegressorChains, LeastSquares, StackedSingleTarget, arrmse
from lwrdg_cli.models.base import GlobalRegressor, group_targets, summarise_fit
from lwrdg_cli.models.basics import EncodedRegressor, TrainingMean
from lwrdg_cli.models.multi_target import RandomLinearCombinations, SingleTarget
from lwrdg_cli.models.tuning import select_candidates
from lwrdg_cli.splitters import PreshuffledSplitter
from tests.models.tables import make_continuous_table

X, Y, QUERIES = make_continuous_table(0)
SPARSE = np.where(np.random.default_rng(0).uniform(size=Y.shape) < 0.5, np.nan, Y)
NEARLY_COMPLETE = Y.copy()
NEARLY_COMPLETE[[0, 1, 2, 3], [0, 1, 2, 2]] = np.nan


def predict_each_target(estimator, targets, weights=None):
    columns = []
    for column in targets.T:
        rows = ~np.isnan(column)
        arguments = {} if weights is None else {"sample_weight": weights[rows]}
        columns.append(clone(estimator).fit(X[rows], column[rows], **arguments).predict(QUERIES))
    return np.column_stack(columns)


class RecordingRegressor(GlobalRegressor):
    """Keeps the arguments of `_fit`, and the scores of a search in which each candidate predicts 0."""

    shares_targets = True

    def _fit(self, training, weights, splitter):
        self.targets_ = training.targets
        shape = training.targets.shape[1:]
        [self.selection_] = select_candidates(
            [[0, 1]], lambda _, __, rows: np.zeros((2, len(rows), *shape)), training.targets, splitter, 3
        )

    def _predict(self, queries):
        return np.full((len(queries), self.targets_.shape[1]), 100.0)


class NativeRegressor(RecordingRegressor):
    accepts_missing_targets = True


@pytest.mark.parametrize(
    "estimator",
    [
        TrainingMean(),
        LeastSquares([1, 2]),
        EncodedRegressor(SVR()),
        StackedSingleTarget(SVR()),
        EnsembleOfRegressorChains(SVR()),
        RandomLinearCombinations(Ridge()),
    ],
    ids=repr,
)
def test_fit_on_sparse_targets_equals_one_fit_per_target(estimator):
    assert_array_equal(
        clone(estimator).fit(X, SPARSE).predict(QUERIES), predict_each_target(estimator, SPARSE)
    )


@pytest.mark.parametrize(
    "estimator",
    [LeastSquares(), SingleTarget(SVR()), EncodedRegressor(SVR()), EncodedRegressor(Ridge())],
    ids=repr,
)
@pytest.mark.parametrize("weights", [None, np.arange(len(X)) % 5], ids=["unweighted", "weighted"])
def test_fit_on_few_missing_cells_keeps_single_target_models_exact(estimator, weights):
    predictions = clone(estimator).fit(X, NEARLY_COMPLETE, weights).predict(QUERIES)
    assert_allclose(predictions, predict_each_target(estimator, NEARLY_COMPLETE, weights))


def test_fit_on_few_missing_cells_keeps_chains():
    completed = NEARLY_COMPLETE.copy()
    for column in completed.T:
        is_missing = np.isnan(column)
        column[is_missing] = SVR().fit(X[~is_missing], column[~is_missing]).predict(X[is_missing])
    model = EnsembleOfRegressorChains(SVR())
    predictions = model.fit(X, NEARLY_COMPLETE).predict(QUERIES)
    assert_allclose(predictions, model.fit(X, completed).predict(QUERIES))
    assert not np.allclose(predictions, predict_each_target(model, NEARLY_COMPLETE), atol=0.01)


def test_tuning_scores_only_observed_cells():
    imputing = RecordingRegressor().fit(X, NEARLY_COMPLETE)
    assert_array_equal(imputing.targets_, np.nan_to_num(NEARLY_COMPLETE, nan=100))
    folds = PreshuffledSplitter.from_row_count(len(X)).split_folds(3)
    baseline = sum(
        np.nansum((NEARLY_COMPLETE[test] - np.nanmean(NEARLY_COMPLETE[train], axis=0)) ** 2, axis=0)
        for train, test in folds
    )
    expected = np.sqrt(np.nansum(NEARLY_COMPLETE**2, axis=0) / baseline).mean()
    assert imputing.selection_.scores[0] == pytest.approx(expected)
    assert NativeRegressor().fit(X, NEARLY_COMPLETE).selection_.scores[0] == pytest.approx(expected)


def test_native_estimator_gets_nan_but_no_empty_row():
    model = NativeRegressor().fit(X, SPARSE)
    row_indices = np.flatnonzero(~np.isnan(SPARSE).all(axis=1))
    assert len(row_indices) < len(X)
    assert_array_equal(model.training_row_indices_, row_indices)
    assert_array_equal(model.targets_, SPARSE[row_indices])


@pytest.mark.parametrize(
    ("max_missing_fraction", "expected"),
    [(0, [[0, 3], [1], [2]]), (0.1, [[0, 1, 3], [2]]), (1, [[0, 1, 2, 3]])],
)
def test_group_targets_limits_missing_fraction(max_missing_fraction, expected):
    is_observed = np.arange(20)[:, None] < np.array([20, 18, 17, 20, 0])
    assert [group.tolist() for group in group_targets(is_observed, max_missing_fraction)] == expected


def test_fit_rejects_target_without_value():
    targets = pd.DataFrame({"a": Y[:, 0], "b": pd.array([pd.NA] * len(Y), "Float64")})
    with pytest.raises(ValueError, match="NaN in every row of column 'b'"):
        LeastSquares().fit(X, targets)


@pytest.mark.parametrize("estimator", [TrainingMean(), NativeRegressor()], ids=repr)
def test_fit_with_splitter_predicts_nan_for_target_without_value(estimator):
    predictions = clone(estimator).fit_with_splitter(X, Y * [1, np.nan, 1], None).predict(QUERIES)
    assert np.isnan(predictions).tolist() == [[False, True, False]] * len(QUERIES)


def test_refit_discards_attributes_of_earlier_fit():
    model = LeastSquares([1, 2]).fit(X, Y).fit(X, SPARSE)
    assert not hasattr(model, "degree_")
    assert summarise_fit(model).details["groups"] == [
        {"targets": [index], "degree": group.estimator.degree_}
        for index, group in enumerate(model.target_groups_)
    ]
    assert_array_equal(model.fit(X, Y).predict(QUERIES), LeastSquares([1, 2]).fit(X, Y).predict(QUERIES))


def test_score_uses_observed_cells():
    model = LeastSquares().fit(X, SPARSE)
    predictions = model.predict(X)
    errors = [
        arrmse(column[~np.isnan(column)], predicted[~np.isnan(column)])
        for column, predicted in zip(SPARSE.T, predictions.T, strict=True)
    ]
    assert arrmse(SPARSE, predictions) == pytest.approx(np.mean(errors))
    assert model.score(X, SPARSE) == pytest.approx(np.mean(1 - np.square(errors)))

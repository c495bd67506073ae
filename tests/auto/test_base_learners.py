import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge, RidgeCV

from lwrdg_cli.models.auto import base_learners
from lwrdg_cli.models.auto.base_learners import Forest, fit_ridge, grow_forest
from tests.auto.support import DEPENDENT_SPLITTERS, make_sine_problem


@pytest.mark.parametrize("splitter", DEPENDENT_SPLITTERS)
def test_fit_ridge_predicts_folds_of_splitter(splitter, monkeypatch):
    monkeypatch.setattr(base_learners, "_RIDGE_PENALTIES", np.array([0.1]))
    problem = make_sine_problem(40)._replace(splitter=splitter)
    out_of_fold = fit_ridge(problem).out_of_fold
    for fold in problem.make_folds():
        reference = Ridge(0.1 * len(fold.train)).fit(problem.inputs[fold.train], problem.targets[fold.train])
        np.testing.assert_allclose(out_of_fold[fold.test], reference.predict(problem.inputs[fold.test]))


@pytest.mark.parametrize("input_count", [3, 60])
def test_fit_ridge_matches_scikit_learn(input_count):
    problem = make_sine_problem(40, input_count)
    problem = problem._replace(targets=problem.targets[:, :1])
    reference = RidgeCV(40 * np.logspace(-5, 2, 15)).fit(problem.inputs, problem.targets[:, 0])
    fit = fit_ridge(problem)
    assert np.mean((fit.out_of_fold - problem.targets) ** 2) == pytest.approx(-reference.best_score_)
    queries = problem.inputs + 1
    np.testing.assert_allclose(fit.model.predict(queries)[:, 0], reference.predict(queries))


@pytest.mark.parametrize("target_columns", [0, [0, 1]])
@pytest.mark.parametrize("row_count", [1, 60])
def test_forest_matches_scikit_learn_exactly(row_count, target_columns):
    problem = make_sine_problem(200)
    reference = ExtraTreesRegressor(7, random_state=0)
    reference.fit(problem.inputs[:row_count], problem.targets[:row_count, target_columns])
    expected = reference.predict(problem.inputs).reshape(200, -1)
    np.testing.assert_array_equal(Forest.from_estimator(reference).predict(problem.inputs), expected)


@pytest.mark.parametrize(("input_count", "target_count"), [(1, 1), (5, 2), (21, 6)])
def test_grow_forest_agrees_with_scikit_learn_in_distribution(input_count, target_count):
    generator = np.random.default_rng(0)
    inputs, queries = generator.normal(size=(2, 60, input_count))
    targets = np.sin(inputs[:, -1:] * np.arange(1, target_count + 1)) + inputs[:, :1]
    forest = grow_forest(inputs, targets, 300, seed=0)
    np.testing.assert_allclose(forest.predict(inputs), targets, atol=1e-6)
    expected, reseeded = (
        ExtraTreesRegressor(300, random_state=seed).fit(inputs, targets.squeeze()).predict(queries)
        for seed in (0, 1)
    )
    assert np.std(forest.predict(queries).squeeze() - expected) < 1.5 * np.std(reseeded - expected)


def test_grow_forest_averages_rows_with_equal_inputs():
    forest = grow_forest(np.array([[0.0], [0], [1]]), np.array([[1.0], [2], [5]]), 3, seed=0)
    assert forest.predict(np.array([[0.0], [1]])).tolist() == [[1.5], [5]]

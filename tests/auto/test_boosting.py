import numpy as np
import pytest

from lwrdg_cli.models.auto.boosting import fit_boosting
from tests.auto.support import make_problem


def test_fit_boosting_estimates_mean_of_skewed_target():
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(600, 2))
    problem = make_problem(inputs, np.exp(inputs[:, :1] / 2 + generator.normal(size=(600, 1))))
    assert np.median(problem.targets) < -0.25
    assert abs(fit_boosting(problem).out_of_fold.mean()) < 0.06


@pytest.mark.parametrize(("baseline", "is_poisson"), [(-1.0, False), (1.0, True)])
def test_fit_boosting_learns_interaction_with_either_loss(baseline, is_poisson):
    inputs = np.random.default_rng(0).integers(40, size=(1200, 4)).astype(float)
    is_active = (inputs[:, :1] > 30) & (inputs[:, 1:2] > 20)
    problem = make_problem(inputs, np.where(is_active, baseline + 5, baseline))
    fit = fit_boosting(problem)
    assert fit.model.boosters[0][0].is_poisson == is_poisson
    assert np.std(fit.out_of_fold - problem.targets) < 0.1
    assert np.std(fit.model.predict(inputs) - problem.targets) < 0.1


@pytest.mark.parametrize(("noise_scale", "exceeds_550_trees"), [(0, True), (0.5, False)])
def test_fit_boosting_trains_late_rounds_only_on_low_noise_target(noise_scale, exceeds_550_trees):
    generator = np.random.default_rng(0)
    inputs = generator.integers(5, size=(1200, 4))
    cell_means = generator.normal(size=(5, 5, 5))
    target = cell_means[*inputs[:, :3].T] + generator.normal(scale=noise_scale, size=1200)
    booster = fit_boosting(make_problem(inputs.astype(float), target[:, None])).model.boosters[0][0]
    assert (len(booster.trees.leaf_values) > 550) == exceeds_550_trees

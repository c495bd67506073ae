import numpy as np
from scipy.optimize import minimize

from lwrdg_cli.models.auto.stacking import (
    NoveltyDetector,
    OutOfFoldPredictions,
    blend_predictions,
    compute_extrapolation_weights,
    compute_least_squares_weights,
    compute_shrinkage_factor,
    compute_stacking_weights,
)
from tests.auto.support import standardise_columns


def compute_single_learner_shrinkage(predictions, targets, cluster_ids=None):
    out_of_fold = OutOfFoldPredictions(predictions[None], targets, cluster_ids)
    return compute_shrinkage_factor(np.ones((1, 1)), out_of_fold)


def test_least_squares_weights_match_constrained_optimum_on_many_rows():
    generator = np.random.default_rng(0)
    targets = standardise_columns(generator.normal(size=(20_000, 1)))
    predictions = targets + generator.normal(size=(3, 20_000, 1)) * np.array([0.3, 0.6, 2])[:, None, None]
    optimum = minimize(
        lambda weights: np.mean((blend_predictions(weights[:, None], predictions) - targets) ** 2),
        np.full(3, 0.2),
        bounds=[(0, 1)] * 3,
        constraints={"type": "ineq", "fun": lambda weights: 1 - weights.sum()},
        tol=1e-12,
    )
    weights = compute_least_squares_weights(OutOfFoldPredictions(predictions, targets))
    np.testing.assert_allclose(weights[:, 0], optimum.x, atol=1e-3)


def test_stacking_weights_select_best_learner_per_target():
    generator = np.random.default_rng(0)
    targets = standardise_columns(generator.normal(size=(1000, 2)))
    predictions = targets + generator.normal(size=(2, 1000, 2)) * np.array([[[0.2, 0.8]], [[0.8, 0.2]]])
    assert (compute_stacking_weights(OutOfFoldPredictions(predictions, targets)).diagonal() > 0.8).all()


def test_stacking_weights_limit_influence_of_exactly_fitted_target():
    generator = np.random.default_rng(0)
    targets = generator.normal(size=(1000, 2))
    predictions = targets + generator.normal(size=(2, 1000, 2)) * np.array([[[1e-9, 0.6]], [[0.1, 0.1]]])
    weights = compute_stacking_weights(OutOfFoldPredictions(predictions, targets))
    assert weights[0, 0] > 0.9 and weights[1, 1] > 0.9


def test_stacking_weights_leave_fallback_only_on_evidence():
    generator = np.random.default_rng(0)
    targets = generator.normal(size=(60, 2))
    errors = generator.normal(size=(3, 60, 2)) * np.array([[[0.3, 0.3]], [[0.3, 0.3]], [[0.9, 0.02]]])
    out_of_fold = OutOfFoldPredictions(targets + errors, targets, fallback_weights=np.array([0.5, 0.5, 0]))
    weights = compute_stacking_weights(out_of_fold)
    unshrunk = compute_stacking_weights(out_of_fold._replace(fallback_weights=None))
    assert weights[2, 0] < 0.7 * unshrunk[2, 0] and weights[2, 1] == unshrunk[2, 1]


def test_shrinkage_factor_is_small_if_only_one_row_improves():
    targets = standardise_columns((np.arange(300) < 2)[:, None].astype(float))
    predictions = np.random.default_rng(0).normal(scale=0.2, size=(300, 1))
    predictions[0] = 2
    assert compute_single_learner_shrinkage(predictions, targets) < 0.2


def test_shrinkage_factor_is_robust_to_one_extreme_row():
    targets = standardise_columns(np.r_[1000, np.random.default_rng(0).normal(size=299)][:, None])
    assert compute_single_learner_shrinkage(0.9 * targets, targets) == 1


def test_shrinkage_factor_counts_cluster_as_one_observation():
    cluster_ids = np.arange(1000) // 100
    targets = np.random.default_rng(0).normal(size=(10, 1))[cluster_ids]
    predictions = np.where(cluster_ids[:, None] == 3, targets, 0)
    assert compute_single_learner_shrinkage(predictions, targets) == 1
    assert compute_single_learner_shrinkage(predictions, targets, cluster_ids) < 0.3


def test_novelty_detector_flags_only_query_without_neighbours():
    """Duplicate training rows must not lower the threshold."""
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(2000, 1)) + generator.normal(scale=0.1, size=(2000, 5))
    detector = NoveltyDetector.from_inputs(np.tile(inputs[:1000], (2, 1)), seed=1)
    assert detector.compute_novelty(inputs[1000:]).mean() < 0.01
    assert detector.compute_novelty(np.array([[1.0, -1, 1, -1, 1]])) == 1


def test_extrapolation_weights_keep_linear_weight_and_divide_remainder():
    weights = np.array([[0.6, 0], [0, 0], [0.3, 1]])
    actual = compute_extrapolation_weights(weights, ["extra-trees", "boosting", "linear"])
    np.testing.assert_allclose(actual, [[0.2, 0], [0.2, 0], [0.5, 1]])

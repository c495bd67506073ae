"""Power-of-two rescaling, with values near the limits of float64."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lwrdg_cli.engine.arrays import TrainingSet, compute_scale_exponents
from lwrdg_cli.engine.global_trees import grow_forest, predict_forest
from lwrdg_cli.engine.local_trees import predict_local
from lwrdg_cli.engine.neighbour_weighter import NeighbourWeighter
from lwrdg_cli.engine.target_plan import MultiTargetStrategy
from lwrdg_cli.engine.weighting import Weighting

pytestmark = pytest.mark.filterwarnings("error")

CHAINS = MultiTargetStrategy("erc", chains=2)
WEIGHTINGS = [Weighting(name, "linear", 20) for name in ("gravitation", "distance")]

random = np.random.default_rng(0)
X = random.uniform(-1.9, 1.9, (70, 3))
Y = np.sin(X[:60, :2]) + random.uniform(-0.5, 0.5, (60, 2))
WEIGHTS = random.uniform(0.5, 1.5, 60)


def predict_all_models(inputs=X[:60], targets=Y, queries=X[60:], weights=WEIGHTS):
    training = TrainingSet(inputs, np.zeros(3, int), targets)
    weighter = NeighbourWeighter(training, WEIGHTINGS, 1)
    return np.concatenate(
        [
            predict_forest(grow_forest(training, [CHAINS], weights, 5, 1, 1), queries, 1),
            predict_local(weighter, queries, [(weighting, CHAINS) for weighting in WEIGHTINGS], 5, 1, 1),
            weighter.predict_means(queries, WEIGHTINGS, 1),
        ]
    )


@pytest.mark.parametrize("factor", [2.0**1023, 2.0**530, 2.0**-660, 2.0**-1000])
def test_predictions_are_invariant_to_power_of_two_scaling(factor):
    expected = predict_all_models()
    assert_array_equal(predict_all_models(inputs=X[:60] * factor, queries=X[60:] * factor), expected)
    assert_array_equal(predict_all_models(targets=Y * [factor, 1]), expected * [factor, 1])
    assert_array_equal(predict_all_models(weights=WEIGHTS * factor), expected)


def test_extreme_query_is_predicted_within_target_range():
    predictions = predict_all_models(inputs=X[:60] * 1e-100, queries=np.array([[1e308, 0, -1e308]]))
    assert (Y.min(axis=0) <= predictions).all() and (predictions <= Y.max(axis=0)).all()


def test_compute_scale_exponents_bounds_each_column_and_ignores_nan():
    values = np.array([[3.0, -1e300, np.nan, 0.0], [-5.0, np.nan, 5e-324, 0.0]])
    for max_exponent in 0, 480:
        scaled = np.ldexp(values, compute_scale_exponents(values, max_exponent))
        magnitudes = np.nanmax(np.abs(scaled), axis=0) / 2.0**max_exponent
        assert ((magnitudes[:3] >= 0.5) & (magnitudes[:3] < 1)).all()
        assert magnitudes[3] == 0

import numpy as np
from scipy.spatial.distance import cdist

from lwrdg_cli.models.auto.transformers import CategoryEffects, PcaWhitener, Standardiser
from tests.auto.support import make_sine_problem, standardise_columns


def test_standardiser_gives_rare_and_common_categories_equal_distance():
    one_hot = np.column_stack([np.arange(100) < 1, np.arange(100) < 50]).astype(float)
    standardiser = Standardiser.from_table(one_hot, equalise_binary=True)
    z_scores = standardiser.transform(np.array([[0.0, 0], [1, 0], [0, 1]]))
    np.testing.assert_allclose(cdist(z_scores[:1], z_scores[1:]), 2)


def test_pca_whitener_gives_identity_covariance_despite_duplicate_input():
    inputs = standardise_columns(make_sine_problem(100).inputs.cumsum(axis=1))[:, [0, 1, 2, 2]]
    components = PcaWhitener.from_table(inputs).transform(inputs)
    np.testing.assert_allclose(components.T @ components / 100, np.eye(3), atol=1e-9)


def test_category_effects_shrink_signal_and_ignore_noise():
    generator = np.random.default_rng(0)
    codes = np.arange(2000) % 500
    true_effects = generator.normal(size=500)
    residuals = generator.normal(size=(2000, 2)) + np.outer(true_effects[codes], [1, 0])
    residuals[:100, 0] = np.nan
    model, offsets = CategoryEffects.from_residuals(codes[:, None].astype(float), {0: 500}, residuals)
    effects = model.predict(np.r_[:501, np.nan][:, None])
    assert np.std(effects[:500, 0] - true_effects) < 0.5
    assert not effects[500:].any() and not effects[:, 1].any() and not offsets[:, 1].any()
    assert np.nanstd(residuals[:, 0] - offsets[:, 0]) > 1  # a row's offset excludes its own noise

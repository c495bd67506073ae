import numpy as np
import pytest
from scipy.signal import savgol_filter

from lwrdg_cli import AutoRegressor, LocalAutoRegressor, arrmse
from lwrdg_cli.models.auto.spectra import PREPROCESSINGS, SpectrumProjector, detect_spectrum
from lwrdg_cli.models.auto.transformers import Standardiser


def make_spectra(row_count, channel_count=60):
    """Return overlapping peaks with a random offset and factor, and the height of one peak."""
    generator = np.random.default_rng(0)
    wavelengths = np.linspace(0, 1, channel_count)
    peaks = np.exp(-(((wavelengths - np.array([[0.2], [0.45], [0.55], [0.8]])) / 0.12) ** 2))
    heights = generator.uniform(0.8, 1.2, (row_count, 4))
    heights[:, 0] = 1
    curves = heights @ peaks * generator.uniform(0.3, 3, (row_count, 1))
    curves += generator.normal(size=(row_count, 1)) + generator.normal(0, 1e-4, curves.shape)
    return curves, heights[:, 1]


def detect_in_table(table):
    standardiser = Standardiser.from_table(table)
    return detect_spectrum(standardiser.transform(table), standardiser)


@pytest.mark.parametrize("unit", [1e-150, 1, 1e150])
def test_detect_spectrum_excludes_adjacent_inputs(unit):
    """The first input correlates with the first channel, but has another unit."""
    curves, _ = make_spectra(50)
    table = np.column_stack([100 * curves[:, 0], curves, np.arange(50) % 7]) * unit
    assert np.flatnonzero(~detect_in_table(table).is_channel).tolist() == [0, 61]


def test_detect_spectrum_joins_segments():
    curves, _ = make_spectra(50)
    curves[:, 30] = np.random.default_rng(1).normal(size=50)
    assert np.flatnonzero(~detect_in_table(curves).is_channel).tolist() == [30]


def test_detect_spectrum_rejects_unordered_inputs():
    noise = np.random.default_rng(0).normal(size=(100, 60))
    assert detect_in_table(noise) is None
    assert detect_in_table(noise[:, :1] + 0.1 * noise) is None
    assert detect_in_table(np.tile(noise[:, :1], 60)) is None
    assert detect_in_table(np.random.default_rng(0).permutation(make_spectra(100)[0], axis=1)) is None


@pytest.mark.parametrize("row_count", [30, 90])
def test_spectrum_projector_rotates_preprocessed_curves(row_count):
    curves, _ = make_spectra(row_count)
    z_scores = Standardiser.from_table(curves).transform(curves)
    projector = SpectrumProjector.from_table(z_scores, detect_in_table(curves), PREPROCESSINGS["snv-d1"])
    scaled = (curves - curves.mean(axis=1, keepdims=True)) / curves.std(axis=1, keepdims=True)
    expected = savgol_filter(scaled - scaled.mean(axis=0), 5, 2, deriv=1)
    components = projector.transform(z_scores)
    gram, expected_gram = components @ components.T, expected @ expected.T
    np.testing.assert_allclose(gram / gram.trace(), expected_gram / expected_gram.trace(), atol=1e-9)


@pytest.mark.parametrize("estimator_class", [AutoRegressor, LocalAutoRegressor])
def test_fit_selects_snv_for_multiplicative_scatter(estimator_class):
    X, y = make_spectra(80)
    model = estimator_class().fit(X[:50], y[:50])
    assert sum(weight for name, [weight] in model.members_["weights"].items() if "snv" in name) > 0.7
    assert arrmse(y[50:], model.predict(X[50:])) < 0.05
    assert np.isfinite(model.predict(np.ones((1, 60)))).all()


def test_fit_accepts_curves_whose_derivatives_are_constant():
    offsets, slopes = np.random.default_rng(0).integers(0, 9, (2, 40, 1))
    X, y = 8.0 * offsets + slopes * np.arange(40), slopes[:, 0]
    model = LocalAutoRegressor().fit(X, y)
    assert "spectrum-d2/residual-kriging" in model.members_["weights"]
    np.testing.assert_allclose(model.predict(X), y, atol=0.1)


def test_fit_uses_inputs_beside_spectrum():
    curves, heights = make_spectra(90)
    flags = np.arange(90) % 2
    X, y = np.column_stack([flags, curves]), heights + flags
    assert arrmse(y[60:], LocalAutoRegressor().fit(X[:60], y[:60]).predict(X[60:])) < 0.05


def test_local_auto_keeps_general_metrics_on_spectra():
    curves, heights = make_spectra(30)
    metrics = {name.split("/")[0] for name in LocalAutoRegressor().fit(curves, heights).members_["weights"]}
    assert {"scaled", "whitened", "ranks", "forest", "spectrum-snv-d1"} <= metrics

"""Spectra: their detection from the values, and their usual preprocessing.

A spectrum is a sequence of adjacent inputs, its channels, that sample one smooth curve. Light scattering adds
an offset, a slope and a factor to each curve. Standard normal variate scaling (SNV) and Savitzky-Golay
derivatives remove them, but may remove signal too, so the stack tries each combination.
"""

from typing import NamedTuple, Self

import numpy as np

from lwrdg_cli.engine.arrays import Bools, Floats
from lwrdg_cli.models.auto.transformers import PcaWhitener, Standardiser

_MIN_CHANNELS = 32
_MIN_SEGMENT_CHANNELS = 16
_MIN_ADJACENT_CORRELATION = 0.8
_MAX_ADJACENT_SCALE_RATIO = 3  # of standard deviations: channels share one unit
_MAX_ROUGHNESS = 0.25  # 1 - correlation of adjacent channels, over that of channels half a segment apart
_MAX_DETECTION_ROWS = 2_000

_WINDOW_FRACTION = 0.015  # of the channels, for each order of the derivative
_MIN_WINDOW = 5
_POLYNOMIAL_DEGREE = 2
_MAX_COMPONENTS = 100
_RANK_TOLERANCE = 1e-14  # an eigenvalue below this fraction of the largest counts as rounding error
# The total variance of the components. It puts their useful ridge penalties inside the grid for z-scores.
_TOTAL_VARIANCE = 1e3
_FILTER_BLOCK_ROWS = 256
_WHITENED_COMPONENTS = 20
_UNWHITENED_COMPONENTS = 40
_MIN_ROWS_PER_WHITENED_COMPONENT = 3


class Preprocessing(NamedTuple):
    """SNV, if any, comes before the derivative."""

    uses_snv: bool
    derivative_order: int


# The keys are documented, as part of the names in `members_`.
PREPROCESSINGS = {
    "raw": Preprocessing(False, 0),
    "d1": Preprocessing(False, 1),
    "d2": Preprocessing(False, 2),
    "snv": Preprocessing(True, 0),
    "snv-d1": Preprocessing(True, 1),
    "snv-d2": Preprocessing(True, 2),
}


class Spectrum(NamedTuple):
    """The inputs that are channels, and the inverse of their standardisation, up to a common factor."""

    is_channel: Bools  # [input]
    is_other: Bools  # [input]: the inputs that a model gets beside the spectrum
    means: Floats  # [channel]
    scales: Floats  # [channel]

    def extract_curves(self, inputs: Floats, uses_snv: bool) -> Floats:
        """Return [row, channel] from the z-scores `inputs`. SNV maps a constant curve to 0."""
        curves = inputs[:, self.is_channel] * self.scales + self.means
        if uses_snv:
            curves -= curves.mean(axis=1, keepdims=True)
            deviations = curves.std(axis=1, keepdims=True)
            curves /= np.where(deviations > 1e-12, deviations, np.inf)
        return curves


def detect_spectrum(inputs: Floats, standardiser: Standardiser) -> Spectrum | None:
    """Return the spectrum among the z-scores `inputs`, which come from `standardiser`, or None.

    Its channels are all segments of adjacent inputs that have similar scales, correlate strongly with the
    next input, and much less with distant ones. The last condition excludes inputs that share a common factor
    but have no order. There may be several segments, as detectors and noisy bands interrupt a curve.
    """
    if inputs.shape[1] < _MIN_CHANNELS:
        return None
    sample = inputs[:: len(inputs) // _MAX_DETECTION_ROWS + 1]
    sample = sample - sample.mean(axis=0)
    sample /= np.linalg.norm(sample, axis=0) + 1e-12
    is_linked = _compute_lag_correlations(sample, 1) > _MIN_ADJACENT_CORRELATION
    is_linked &= np.abs(np.diff(np.log(standardiser.scales))) < np.log(_MAX_ADJACENT_SCALE_RATIO)
    is_channel = np.zeros(inputs.shape[1], bool)
    for segment in np.split(np.arange(inputs.shape[1]), np.flatnonzero(~is_linked) + 1):
        if len(segment) >= _MIN_SEGMENT_CHANNELS:
            adjacent = np.median(_compute_lag_correlations(sample[:, segment], 1))
            distant = np.median(_compute_lag_correlations(sample[:, segment], len(segment) // 2))
            is_channel[segment] = 1 - adjacent < _MAX_ROUGHNESS * (1 - distant - 1e-9)
    if is_channel.sum() < _MIN_CHANNELS:
        return None
    scales = standardiser.scales[is_channel]
    means = standardiser.means[is_channel]
    return Spectrum(is_channel, ~is_channel, means / scales.max(), scales / scales.max())


def _compute_lag_correlations(unit_columns: Floats, lag: int) -> Floats:
    """Return each column's correlation with the column `lag` further on. Columns have mean 0 and norm 1."""
    return np.einsum("rc,rc->c", unit_columns[:, :-lag], unit_columns[:, lag:])


def differentiate_curves(curves: Floats, order: int) -> Floats:
    """Return the Savitzky-Golay derivative of `curves` [row, channel]. Order 0 returns them unchanged."""
    if not order:
        return curves
    from scipy.signal import savgol_filter  # late: slow to import, and only spectra need it

    window = max(int(curves.shape[1] * _WINDOW_FRACTION * order) | 1, _MIN_WINDOW)
    return savgol_filter(curves, window, _POLYNOMIAL_DEGREE, deriv=order)


class SpectrumProjector(NamedTuple):
    """The leading principal components of a preprocessed spectrum, followed by the other inputs."""

    spectrum: Spectrum
    preprocessing: Preprocessing
    means: Floats  # [channel]: of the curves before the derivative
    projection: Floats  # [channel, component]: the derivative, and then the rotation
    deviations: Floats  # [component]: their standard deviations

    @classmethod
    def from_table(cls, table: Floats, spectrum: Spectrum, preprocessing: Preprocessing) -> Self:
        """Fit to the z-scores of the training rows."""
        curves = spectrum.extract_curves(table, preprocessing.uses_snv)
        means = curves.mean(axis=0)
        derivatives = differentiate_curves(curves - means, preprocessing.derivative_order)
        axes = _compute_principal_axes(derivatives)
        deviations = (derivatives @ axes).std(axis=0)
        factor = np.sqrt(_TOTAL_VARIANCE / max(np.sum(deviations**2), 1e-20))
        # The derivative is linear: its matrix is the derivative of the identity, taken in blocks of rows.
        blocks = (
            np.eye(min(_FILTER_BLOCK_ROWS, len(axes) - start), len(axes), start)
            for start in range(0, len(axes), _FILTER_BLOCK_ROWS)
        )
        order = preprocessing.derivative_order
        projection = np.vstack([differentiate_curves(block, order) @ axes for block in blocks])
        return cls(spectrum, preprocessing, means, projection * factor, deviations * factor)

    def create_whitener(self, row_count: int) -> PcaWhitener:
        """Return a map of this projector's output to fewer components, each with variance 1."""
        count = min(_WHITENED_COMPONENTS, max(row_count // _MIN_ROWS_PER_WHITENED_COMPONENT, 2))
        return self._scale_components(1 / self.deviations[:count])

    def create_scaler(self) -> PcaWhitener:
        """Return a map of this projector's output to fewer components, with a mean variance of 1."""
        deviations = self.deviations[:_UNWHITENED_COMPONENTS]
        return self._scale_components(np.full_like(deviations, np.sqrt(len(deviations) / _TOTAL_VARIANCE)))

    def _scale_components(self, factors: Floats) -> PcaWhitener:
        """Multiply the leading components by `factors`, drop the rest, and keep the other inputs."""
        diagonal = np.ones(len(self.deviations) + np.count_nonzero(self.spectrum.is_other))
        diagonal[: len(factors)] = factors
        return PcaWhitener(np.delete(np.diag(diagonal), slice(len(factors), len(self.deviations)), axis=1))

    def transform(self, table: Floats) -> Floats:
        """Return [row, component or other input]."""
        curves = self.spectrum.extract_curves(table, self.preprocessing.uses_snv) - self.means
        return np.hstack([curves @ self.projection, table[:, self.spectrum.is_other]])


def _compute_principal_axes(centred: Floats) -> Floats:
    """Return the leading axes [column, component], from the smaller of the two Gram matrices."""
    is_wide = len(centred) < centred.shape[1]
    eigenvalues, vectors = np.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    leading = np.flatnonzero(eigenvalues > _RANK_TOLERANCE * eigenvalues[-1])[::-1][:_MAX_COMPONENTS]
    if is_wide:
        return centred.T @ (vectors[:, leading] / np.sqrt(eigenvalues[leading]))
    return vectors[:, leading]

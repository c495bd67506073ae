"""Fitted transformations of the inputs: z-scores, ranks, whitening, selection, periods and category effects.

Each `transform` takes and returns [row, column], and leaves its argument unchanged.
"""

from typing import NamedTuple, Protocol, Self

import numpy as np

from lwrdg_cli.engine.arrays import Bools, Floats, Ints

_MAX_Z_SCORE = 1e6  # keeps an extreme query within the range of float32, in which trees compare
_PERIOD_COUNT = 15
_MAX_COMPONENTS = 60
_MIN_ROWS_PER_COMPONENT = 4
_RANK_TOLERANCE = 1e-5  # a singular value below this fraction of the largest counts as rounding error
_CATEGORY_PRIOR_ROWS = np.r_[np.inf, np.logspace(-2, 2, 13)]  # the first sets all effects to 0
_MIN_CATEGORY_GAIN = 0.002  # the relative reduction in squared error for which an input's effects count


class Transformer(Protocol):
    """A fitted transformation of the inputs."""

    def transform(self, table: Floats, /) -> Floats:
        """Transform [row, column]."""


class Standardiser(NamedTuple):
    """Z-scores of the columns that vary in training."""

    is_varying: Bools  # [column]
    means: Floats  # [varying column]
    scales: Floats  # [varying column]

    @classmethod
    def from_table(cls, table: Floats, equalise_binary: bool = False) -> Self:
        """Fit to the cells that are not NaN.

        With `equalise_binary`, the two values of a binary column are 2 apart, whatever their frequencies.
        Scaled by its standard deviation, a rare category would dominate every distance.
        """
        minima, maxima = np.fmin.reduce(table), np.fmax.reduce(table)
        is_varying = maxima > minima
        table, minima, maxima = table[:, is_varying], minima[is_varying], maxima[is_varying]
        means = np.nanmean(table, axis=0)
        ranges = maxima - minima
        scales = np.nanstd((table - means) / ranges, axis=0) * ranges  # unscaled squares may overflow
        if equalise_binary:
            is_binary = ((table == minima) | (table == maxima)).all(axis=0)
            scales[is_binary] = ranges[is_binary] / 2
        return cls(is_varying, means, scales)

    def transform(self, table: Floats) -> Floats:
        """Return the z-scores, as [row, varying column]."""
        z_scores = (table[:, self.is_varying] - self.means) / self.scales
        return np.clip(z_scores, -_MAX_Z_SCORE, _MAX_Z_SCORE, out=z_scores)


class RankTable(NamedTuple):
    """The sorted distinct values of a training column, and their mid-ranks."""

    values: Floats
    ranks: Floats


class RankTransformer(NamedTuple):
    """Z-scores of each value's mid-rank in its training column."""

    rank_tables: list[RankTable]  # [column]
    standardiser: Standardiser

    @classmethod
    def from_table(cls, table: Floats) -> Self:
        """Fit to the training rows."""
        value_counts = (np.unique(column, return_counts=True) for column in table.T)
        rank_tables = [RankTable(values, counts.cumsum() - counts / 2) for values, counts in value_counts]
        ranks = _interpolate_ranks(table, rank_tables)
        return cls(rank_tables, Standardiser.from_table(ranks, equalise_binary=True))

    def transform(self, table: Floats) -> Floats:
        """Return the standardised ranks. A value between two training values is interpolated."""
        return self.standardiser.transform(_interpolate_ranks(table, self.rank_tables))


def _interpolate_ranks(table: Floats, rank_tables: list[RankTable]) -> Floats:
    pairs = zip(table.T, rank_tables, strict=True)
    return np.column_stack([np.interp(column, lookup.values, lookup.ranks) for column, lookup in pairs])


class PcaWhitener(NamedTuple):
    """The leading principal components of z-scores, each scaled to variance 1.

    For strongly correlated inputs, such as a spectrum, small differences between inputs then count as much
    as their common level.
    """

    projection: Floats  # [column, component]

    @classmethod
    def from_table(cls, table: Floats) -> Self:
        """Fit to the training rows, whose columns must have mean 0."""
        _, singular_values, right_vectors = np.linalg.svd(table, full_matrices=False)
        rank = int(np.sum(singular_values > _RANK_TOLERANCE * singular_values[0]))
        component_count = min(rank, _MAX_COMPONENTS, max(len(table) // _MIN_ROWS_PER_COMPONENT, 2))
        leading = slice(component_count)
        return cls(right_vectors[leading].T / singular_values[leading] * np.sqrt(len(table)))

    def transform(self, table: Floats) -> Floats:
        """Return [row, component]."""
        return table @ self.projection


class ColumnSelector(NamedTuple):
    """A subset of the columns."""

    mask: Bools  # [column]

    def transform(self, table: Floats) -> Floats:
        """Return the columns where `mask` is true."""
        return table[:, self.mask]


class PeriodDiscretiser(NamedTuple):
    """Quantile bins of the trend columns.

    A tree that could isolate the last few days would extrapolate their noise to all later rows.
    """

    trend_columns: Ints
    bin_edges: Floats  # [edge, trend column]

    @classmethod
    def from_table(cls, table: Floats, is_trend: Bools) -> Self:
        """Fit to the training rows, for the columns where `is_trend` is true."""
        probabilities = np.arange(1, _PERIOD_COUNT) / _PERIOD_COUNT
        return cls(np.flatnonzero(is_trend), np.quantile(table[:, is_trend], probabilities, axis=0))

    def transform(self, table: Floats) -> Floats:
        """Return a copy in which each trend column holds the index of its period."""
        table = table.copy()
        for column, edges in zip(self.trend_columns, self.bin_edges.T, strict=True):
            table[:, column] = np.searchsorted(edges, table[:, column])
        return table


class CategoryEffects(NamedTuple):
    """Additive random effects of the nominal inputs that have too many categories for one-hot encoding."""

    effects: dict[int, Floats]  # by column: [category, target]. The last row, 0, is for unseen and missing
    target_count: int

    @classmethod
    def from_residuals(
        cls, inputs: Floats, category_counts: dict[int, int], residuals: Floats
    ) -> tuple[Self, Floats]:
        """Return the effects of the columns in `category_counts`, and their leave-one-out sum [row, target].

        An effect is the mean of a category's `residuals` [row, target], which may have NaN, shrunk toward 0
        by the prior with the lowest leave-one-out error. Each column gets what the earlier ones leave.
        """
        effects = {}
        offsets = np.zeros_like(residuals)
        for column, category_count in category_counts.items():
            codes = np.fmin(inputs[:, column], category_count).astype(np.int64)
            effects[column] = np.zeros((category_count + 1, residuals.shape[1]))
            for target, values in enumerate((residuals - offsets).T):
                rows = np.flatnonzero(~np.isnan(values) & (codes < category_count))
                counts = np.bincount(codes[rows], minlength=category_count + 1)
                sums = np.bincount(codes[rows], values[rows], minlength=category_count + 1)
                other_counts = counts[codes[rows]] - 1 + _CATEGORY_PRIOR_ROWS[:, None]
                predictions = (sums[codes[rows]] - values[rows]) / other_counts  # [prior, row]
                errors = np.sum((predictions - values[rows]) ** 2, axis=1)
                errors[0] *= 1 - _MIN_CATEGORY_GAIN
                best = errors.argmin()
                effects[column][:, target] = sums / (counts + _CATEGORY_PRIOR_ROWS[best])
                offsets[rows, target] += predictions[best]
        return cls(effects, residuals.shape[1]), offsets

    def predict(self, inputs: Floats) -> Floats:
        """Return the sum of the effects [row, target], for `inputs` with category codes."""
        total = np.zeros((len(inputs), self.target_count))
        for column, effects in self.effects.items():
            total += effects[np.fmin(inputs[:, column], len(effects) - 1).astype(np.int64)]
        return total

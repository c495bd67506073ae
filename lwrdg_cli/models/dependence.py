"""Statistics of the dependence between rows (duplicates, groups, serial order), and rules for novel rows.

Each takes time linear in the rows and in the columns, and needs only numpy. A missing target is NaN.
"""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from lwrdg_cli.engine.arrays import Bools, Floats, Ints
from lwrdg_cli.splitters import ContiguousSplitter, ForwardSplitter, RandomSplitter, Splitter

_RAREST_VALUE_COUNT = 6  # per row; columns are seldom independent, so more would overstate a row's rarity
_MAX_EXPECTED_DUPLICATES = 0.01  # of a row that counts as rare
_DEPENDENCE_FACTOR = 20  # real columns may give this many times the chance duplicates of independent ones
_MIN_DUPLICATE_FRACTION = 0.01  # fewer duplicates move no score, so the random folds stay

_MIN_Z_SCORE = 3.5  # of a statistic that counts as significant
_MIN_WEAK_Z_SCORE = 2.6  # for a test that is not repeated over many columns
_MIN_TREND_CORRELATION = 0.35
_MIN_AUTOCORRELATION = 0.2
_MIN_PROBE_AUTOCORRELATION = 0.3  # of the residuals that a flexible model leaves
_TREND_DEGREE = 5

_MAX_Z_SCORE = 5  # values are clipped there, so that outliers do not dominate errors and distances
_MAX_FEATURE_COLUMNS = 64
_MAX_CATEGORIES = 16  # per column; the rarer ones get no one-hot column
_RELEVANCE_ROWS = 2000
_RELEVANCE_BINS = 8
_MIN_RELEVANCE = 0.02

_PROBE_ROWS = 400
_PROBE_FOLDS = 10
_MIN_SAMPLED_BLOCK_SIZE = 8
_MAX_MISSING_PATTERNS = 4
_PROBE_PENALTIES = (0.01, 0.2, 4.0)
_NEGLIGIBLE_ERROR = 0.02  # in standard deviations of the target

_NEGLIGIBLE_DISTANCE = 0.01  # the points have a total variance of about 1
_MIN_SEGMENT_MISMATCH = 0.2  # between random and contiguous folds, if the points show their order
_MAX_REFERENCE_POINTS = 20_000
_MAX_DISTANCE_QUERIES = 500
_MAX_DISTANCE_CELLS = 4_000_000  # of one chunk of the distance matrix


def find_duplicate_rows(inputs: pd.DataFrame, targets: Floats) -> Ints | None:
    """Return an id for each row that only its duplicates share, or None if chance explains the duplicates."""
    table = pd.concat([inputs, pd.DataFrame(targets, inputs.index)], axis=1, ignore_index=True)
    row_ids, _ = pd.factorize(pd.util.hash_pandas_object(table, index=False))
    _, first_indices, counts = np.unique(row_ids, return_index=True, return_counts=True)
    if len(counts) in (1, len(row_ids)):
        return None
    # The frequency of each of a row's values in the other distinct rows. A unique value counts as 0.1.
    distinct_rows = table.iloc[first_indices]
    codes = [pd.factorize(column, use_na_sentinel=False)[0] for _, column in distinct_rows.items()]
    frequencies = np.array([np.bincount(column)[column] - 0.9 for column in codes]) / len(counts)
    expected_duplicates = len(row_ids) * np.sort(frequencies, axis=0)[:_RAREST_VALUE_COUNT].prod(axis=0)
    is_rare = expected_duplicates < _MAX_EXPECTED_DUPLICATES
    expected_count = _DEPENDENCE_FACTOR * expected_duplicates[is_rare].sum()
    is_chance = (counts[is_rare] > 1).sum() <= expected_count + 10 * np.sqrt(expected_count)
    if is_chance or (counts[is_rare] - 1).sum() < _MIN_DUPLICATE_FRACTION * len(row_ids):
        return None
    return np.where(is_rare[row_ids], row_ids, len(counts) + np.arange(len(row_ids)))


def standardise_targets(targets: Floats) -> Floats:
    """Return the clipped z-scores of the targets that vary, with shape [row, target]."""
    targets = targets[:, np.fmax.reduce(targets) > np.fmin.reduce(targets)]
    targets = targets / np.fmax.reduce(np.abs(targets))  # prevents overflow in the squares
    z_scores = (targets - np.nanmean(targets, axis=0)) / np.nanstd(targets, axis=0)
    return np.clip(z_scores, -_MAX_Z_SCORE, _MAX_Z_SCORE)


def compute_intraclass_correlation(codes: Ints, values: Floats) -> float:
    """Return the fraction of the variance of `values` that lies between groups, or 0 if not significant.

    `codes` holds each row's group, or -1. The result is the mean over the columns of `values`.
    """
    correlations = []
    for column in values.T:
        is_observed = (codes >= 0) & ~np.isnan(column)
        groups, column = codes[is_observed], column[is_observed]
        sizes = np.bincount(groups)
        between_degrees = np.count_nonzero(sizes) - 1
        within_degrees = len(column) - 1 - between_degrees
        if min(between_degrees, within_degrees) < 1 or not np.ptp(column):
            correlations.append(0.0)
            continue
        column = column - column.mean()
        between = (np.bincount(groups, column) ** 2 / np.maximum(sizes, 1)).sum()
        within = max(column @ column - between, 1e-12) / within_degrees
        # The logarithm of the F statistic is about normal, with this standard deviation.
        deviation = np.sqrt(2 / between_degrees + 2 / within_degrees)
        is_significant = between / between_degrees > within * np.exp(_MIN_Z_SCORE * deviation)
        correlations.append(1 - within / column.var(ddof=1) if is_significant else 0.0)
    return float(np.mean(correlations or 0))


def has_smooth_effect(codes: Ints, targets: Floats) -> bool:
    """Return whether adjacent `codes` have similar target means, as for a quantity but no identifier."""
    means = pd.DataFrame(targets[codes >= 0]).groupby(codes[codes >= 0]).mean()
    # Von Neumann's ratio is 2 for independent means, and 1 at an autocorrelation of 0.5.
    return bool((means.diff() ** 2).mean().sum() < means.var().sum())


def has_trend(codes: Ints, targets: Floats) -> bool:
    """Return whether a target's group means rise or fall with `codes`, by a significant rank correlation."""
    means = pd.DataFrame(targets[codes >= 0]).groupby(codes[codes >= 0]).mean()
    ranks = means.rank(pct=True).fillna(0.5).to_numpy()
    correlations = np.linspace(-1, 1, len(ranks)) @ ranks * 6 / len(ranks)
    return bool(
        np.abs(correlations).max() > max(_MIN_TREND_CORRELATION, _MIN_WEAK_Z_SCORE / np.sqrt(len(ranks)))
    )


def has_slow_features(points: Floats) -> bool:
    """Return whether most features have an autocorrelation above 0.9 at lag 1."""
    variances = points.var(axis=0)
    is_slow = (np.diff(points, axis=0) ** 2).mean(axis=0) < 0.2 * variances
    return bool(is_slow.sum() > np.count_nonzero(variances) / 2)


def is_stochastically_greater(sample: Floats, reference: Floats) -> bool:
    """Return whether `sample` tends to exceed `reference`, by the Mann-Whitney test."""
    probability = np.searchsorted(np.sort(reference), sample).mean() / len(reference)
    return bool(probability - 0.5 > _MIN_WEAK_Z_SCORE * np.sqrt((1 / len(sample) + 1 / len(reference)) / 12))


def compute_surprise(count: int, trial_count: int, probability: float) -> float:
    """Return Chernoff's lower bound on -log P(at least `count` successes), for a binomial distribution."""
    fraction = count / trial_count
    if fraction <= probability:
        return 0.0
    failure_term = (1 - fraction) * np.log((1 - fraction) / (1 - probability)) if fraction < 1 else 0
    return float(trial_count * (fraction * np.log(fraction / probability) + failure_term))


def has_serial_dependence(values: Floats, min_autocorrelation: float = _MIN_AUTOCORRELATION) -> bool:
    """Return whether a column of `values` is autocorrelated at lag 1, beyond a smooth trend.

    Sorting independent rows by a column gives the other columns a smooth trend, and nothing more.
    """
    for column in values.T:
        ranks = pd.Series(column).dropna().rank().to_numpy()
        if len(ranks) < _MIN_Z_SCORE**2 or is_sorted(ranks):
            continue
        positions = np.arange(len(ranks))
        residuals = ranks - np.polynomial.Legendre.fit(positions, ranks, _TREND_DEGREE)(positions)
        threshold = max(min_autocorrelation, _MIN_Z_SCORE / np.sqrt(len(ranks)))
        if residuals[1:] @ residuals[:-1] > threshold * (residuals @ residuals):
            return True
    return False


def compute_effective_sample_size(values: Floats) -> float:
    """Return the effective sample size of the series `values`, if its ranks follow an AR(1) process."""
    ranks = pd.Series(values).rank().to_numpy() - (len(values) + 1) / 2
    autocorrelation = max(ranks[1:] @ ranks[:-1], 0) / max(ranks @ ranks, 1)
    return float(len(values) * (1 - autocorrelation) / (1 + autocorrelation))


def is_sorted(values: Floats, min_fraction: float = 1) -> bool:
    """Return whether at least `min_fraction` of the changes between consecutive values have one sign."""
    steps = np.diff(values[~np.isnan(values)])
    return bool(max((steps > 0).sum(), (steps < 0).sum()) >= min_fraction * np.count_nonzero(steps))


def convert_to_floats(column: pd.Series) -> Floats:
    """Return a numeric column's values, or a datetime column's seconds. A missing value is NaN."""
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp(0, tz=column.dt.tz)).dt.total_seconds()
    return column.to_numpy(np.float64, na_value=np.nan)


def is_nominal(column: pd.Series) -> bool:
    """Return whether `column` holds categories, as opposed to numbers or dates."""
    return column.dtype.kind not in "biufM"


@dataclass(frozen=True)
class Embedding:
    """A map from rows to points: z-scores and one-hot columns, weighted by their relevance to the targets."""

    categories: dict[str, list[str]]  # of each nominal column that is used
    moments: dict[str, tuple[float, float]]  # the mean and standard deviation of each other one
    weights: dict[str, float]

    @classmethod
    def from_table(cls, inputs: pd.DataFrame, targets: Floats) -> Self:
        """Fit the map on the most relevant columns of `inputs`. `targets` are standardised."""
        sample = np.random.RandomState(0).permutation(len(inputs))[:_RELEVANCE_ROWS]
        categories, moments, relevances = {}, {}, {}
        for name, column in inputs.iloc[sample].items():
            if is_nominal(column):
                codes = pd.factorize(column)[0]
                categories[name] = column.value_counts().index[:_MAX_CATEGORIES].astype(str).tolist()
            else:
                values = convert_to_floats(column)
                observed = np.sort(values[~np.isnan(values)])
                scale = np.abs(observed).max(initial=0)  # prevents overflow in the squares
                if not scale or np.ptp(observed) < 1e-12 * scale:
                    continue
                moments[name] = (float(observed.mean()), float((observed / scale).std() * scale))
                codes = np.searchsorted(observed, values) * _RELEVANCE_BINS // len(observed)
            relevances[name] = _MIN_RELEVANCE + compute_intraclass_correlation(codes, targets[sample])
        # Evenly spaced ranks after the best ones, so that a spectrum is not reduced to one band.
        ranked = sorted(relevances, key=relevances.__getitem__, reverse=True)
        best_count = _MAX_FEATURE_COLUMNS // 2
        names = ranked[:best_count] + ranked[best_count :: max(len(ranked) // best_count, 1)]
        total = sum(relevances[name] for name in names)
        return cls(
            {name: categories[name] for name in names if name in categories},
            {name: moments[name] for name in names if name in moments},
            {name: float(np.sqrt(relevances[name] / total)) for name in names},
        )

    def transform(self, inputs: pd.DataFrame, max_z_score: float = _MAX_Z_SCORE) -> Floats:
        """Return the points, with shape [row, feature]. A missing number becomes the mean."""
        features = [np.zeros(len(inputs))]
        for name, (mean, deviation) in self.moments.items():
            z_scores = np.nan_to_num((convert_to_floats(inputs[name]) - mean) / deviation)
            features.append(self.weights[name] * np.clip(z_scores, -max_z_score, max_z_score))
        for name, categories in self.categories.items():
            labels = inputs[name].astype(str)
            features += [self.weights[name] * (labels == label).to_numpy(float) for label in categories]
        return np.column_stack(features)


def compute_linear_residuals(points: Floats, targets: Floats) -> Floats:
    """Return the residuals of a ridge regression of `targets` on `points`."""
    points = points - points.mean(axis=0)
    gram = points.T @ points + 1e-4 * len(points) * np.eye(points.shape[1])
    return targets - points @ np.linalg.solve(gram, points.T @ np.nan_to_num(targets))


class ProbeResult(NamedTuple):
    """How a probe model's errors depend on the split."""

    error_ratio: float  # the RMSE on held-out blocks over that on random folds, in geometric mean
    has_serial_residuals: bool  # on random folds, within the blocks


def probe_blocks(points: Floats, targets: Floats, codes: Ints | None) -> ProbeResult:
    """Cross-validate a probe model on held-out blocks of rows, and on random folds.

    The blocks are the groups in `codes`, where -1 is no group, or else segments of consecutive rows. The
    probe is a Gaussian process on a sample of whole blocks.
    """
    generator = np.random.RandomState(0)
    is_observed = ~np.isnan(targets)
    target_indices: dict[bytes, list[int]] = {}
    for index, column in enumerate(is_observed.T):
        target_indices.setdefault(column.tobytes(), []).append(index)
    log_ratios = []
    is_serial = False
    for indices in list(target_indices.values())[:_MAX_MISSING_PATTERNS]:
        rows = np.flatnonzero(is_observed[:, indices[0]] & (codes is None or codes >= 0))
        if len(rows) < 2 * _PROBE_FOLDS:
            continue
        block_ids = np.arange(len(rows)) // _MIN_SAMPLED_BLOCK_SIZE if codes is None else codes[rows]
        sample, block_ranks = _sample_blocks(block_ids, generator)
        rows = np.sort(rows[sample]) if codes is None else rows[sample]
        squared_distances = _compute_squared_distances(points[rows], points[rows])
        kernel = 1 + points[rows] @ points[rows].T + np.exp(-np.sqrt(squared_distances))
        if codes is None:
            block_folds = np.arange(len(rows)) * _PROBE_FOLDS // len(rows)
        else:
            block_folds = block_ranks % _PROBE_FOLDS
            kernel += 0.5 * np.equal.outer(block_ranks, block_ranks)  # a random intercept for each group
        random_folds = generator.permutation(len(rows)) % _PROBE_FOLDS
        residuals = _cross_validate_kernel(
            kernel, targets[np.ix_(rows, indices)], [block_folds, random_folds]
        )
        errors = np.sqrt(
            np.mean(residuals**2, axis=2) + _NEGLIGIBLE_ERROR**2
        )  # [penalty, assignment, target]
        log_ratios += list(np.log(errors[:, 0].min(axis=0) / errors[:, 1].min(axis=0)))
        best_penalty_index = errors[:, 1].sum(axis=1).argmin()
        is_serial |= has_serial_dependence(residuals[best_penalty_index, 1], _MIN_PROBE_AUTOCORRELATION)
    return ProbeResult(float(np.exp(np.mean(log_ratios or 0))), is_serial)


def _sample_blocks(block_ids: Ints, generator: np.random.RandomState) -> tuple[Ints, Ints]:
    """Return the indices of a sample of rows, block after block, and the rank of each one's block."""
    block_ids = np.unique(block_ids, return_inverse=True)[1]
    block_count = int(block_ids.max()) + 1
    ranks = generator.permutation(block_count)[block_ids]
    shuffled = generator.permutation(len(ranks))
    order = shuffled[np.argsort(ranks[shuffled], kind="stable")]
    if len(order) > _PROBE_ROWS:
        positions = np.arange(len(order)) - np.searchsorted(ranks[order], ranks[order])
        order = order[positions < max(_PROBE_ROWS // block_count, _MIN_SAMPLED_BLOCK_SIZE)][:_PROBE_ROWS]
    return order, ranks[order]


def _cross_validate_kernel(kernel: Floats, targets: Floats, fold_assignments: list[Ints]) -> Floats:
    """Return kernel ridge regression's held-out residuals, as [penalty, assignment, row, target].

    One inverse gives the exact held-out residuals of every fold (Rasmussen and Williams 2006, eq. 5.12).
    """
    residuals = np.zeros((len(_PROBE_PENALTIES), len(fold_assignments), *targets.shape))
    for penalty_residuals, penalty in zip(residuals, _PROBE_PENALTIES, strict=True):
        inverse = np.linalg.inv(kernel + penalty * np.eye(len(kernel)))
        coefficients = inverse @ targets
        for assignment_residuals, fold_ids in zip(penalty_residuals, fold_assignments, strict=True):
            for fold_id in np.unique(fold_ids):
                test = np.flatnonzero(fold_ids == fold_id)
                assignment_residuals[test] = np.linalg.solve(inverse[np.ix_(test, test)], coefficients[test])
    return residuals


def compute_nearest_distances(queries: Floats, points: Floats) -> Floats:
    """Return each query's Euclidean distance to the nearest of `points`."""
    chunks = np.array_split(queries, max(ceil(len(queries) * len(points) / _MAX_DISTANCE_CELLS), 1))
    return np.sqrt(
        np.concatenate([_compute_squared_distances(chunk, points).min(axis=1) for chunk in chunks])
    )


def sample_evenly[T: (Floats, Ints)](values: T, max_count: int = _MAX_DISTANCE_QUERIES) -> T:
    """Return at most `max_count` evenly spaced rows of `values`."""
    return values[:: ceil(len(values) / max_count)]


def compute_fold_distances(points: Floats, splitter: Splitter) -> Floats:
    """Return the distance to the nearest training row, for a sample of the test rows of each fold."""
    folds = splitter.split_folds(splitter.default_fold_count)
    query_count = _MAX_DISTANCE_QUERIES // len(folds)
    return np.concatenate(
        [
            compute_nearest_distances(points[sample_evenly(test, query_count)], points[train])
            for train, test in folds
        ]
    )


def compute_distance_mismatch(first_distances: Floats, second_distances: Floats) -> float:
    """Return the Wasserstein distance between the logarithms of two samples of distances."""
    levels = np.linspace(0.01, 0.99, 50)
    first, second = (np.quantile(sample, levels) for sample in (first_distances, second_distances))
    return float(np.abs(np.log((first + _NEGLIGIBLE_DISTANCE) / (second + _NEGLIGIBLE_DISTANCE))).mean())


def has_distant_segments(points: Floats, seed: int) -> bool:
    """Return whether a held-out segment lies farther from the other points than a random sample does."""
    splitters = RandomSplitter(len(points), seed), ContiguousSplitter.from_row_count(len(points))
    distances = (compute_fold_distances(points, splitter) for splitter in splitters)
    return compute_distance_mismatch(*distances) >= _MIN_SEGMENT_MISMATCH


@dataclass(frozen=True)
class UnseenGroupRule:
    """A row is novel unless its value of `column` is one of the training rows' `labels`."""

    column: str
    labels: list[str] | list[float]

    @classmethod
    def from_column(cls, column: pd.Series) -> Self:
        """Fit to the training rows' group column."""
        return cls(str(column.name), _convert_to_labels(column.dropna()).unique().tolist())

    def find_novel_rows(self, inputs: pd.DataFrame) -> Bools:
        """Return whether each row of `inputs` is novel."""
        return ~_convert_to_labels(inputs[self.column]).isin(self.labels).to_numpy()


@dataclass(frozen=True)
class RangeRule:
    """A row is novel unless its value of `column` is within the training rows' range."""

    column: str
    minimum: float
    maximum: float

    def find_novel_rows(self, inputs: pd.DataFrame) -> Bools:
        """Return whether each row of `inputs` is novel."""
        values = convert_to_floats(inputs[self.column])
        return ~((values >= self.minimum) & (values <= self.maximum))


@dataclass(frozen=True)
class DistanceRule:
    """A row is novel if it is farther than `threshold` from all training rows, which are the `points`."""

    embedding: Embedding
    points: Floats
    threshold: float

    @classmethod
    def from_series(cls, embedding: Embedding, points: Floats, seed: int) -> Self:
        """Fit the threshold that best separates the test rows of random folds from those of forward folds."""
        if not has_distant_segments(points, seed):  # then every row counts as later
            return cls(embedding, points[:1], threshold=-1.0)
        points = sample_evenly(points, _MAX_REFERENCE_POINTS).copy()
        near = np.sort(compute_fold_distances(points, RandomSplitter(len(points), seed)))
        far = np.sort(compute_fold_distances(points, ForwardSplitter.from_row_count(len(points))))
        separation = np.arange(len(near)) / len(near) - np.searchsorted(far, near) / len(far)
        return cls(embedding, points, float(near[separation.argmax()]))

    def find_novel_rows(self, inputs: pd.DataFrame) -> Bools:
        """Return whether each row of `inputs` is novel."""
        return compute_nearest_distances(self.embedding.transform(inputs), self.points) > self.threshold


type NoveltyRule = UnseenGroupRule | RangeRule | DistanceRule


def _convert_to_labels(column: pd.Series) -> pd.Series:
    return column.astype(str) if is_nominal(column) else pd.Series(convert_to_floats(column))


def _compute_squared_distances(queries: Floats, points: Floats) -> Floats:
    distances = -2 * queries @ points.T
    distances += np.einsum("ij,ij->i", points, points)
    distances += np.einsum("ij,ij->i", queries, queries)[:, None]
    return np.maximum(distances, 0, out=distances)

"""Histogram gradient boosting of oblivious trees, for each target, with early stopping on the inner folds.

In an oblivious tree all nodes of a level share one split. A row's leaf index is the binary number of its
split outcomes, so a level is one branch-free pass over the rows. `binned` inputs are uint8 [input, row].
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.engine.jit import jit_entry_point, jit_inline
from lwrdg_cli.models.auto.problem import BaseLearnerFit, RegressionProblem
from lwrdg_cli.splitters import Fold

type Bytes = NDArray[np.uint8]
type _RowBounds = tuple[np.uint64, np.uint64]  # start and stop; unsigned indices need no wraparound

_MIN_POISSON_SKEWNESS = 1
_TREES_PER_ROUND = 25
# By round count: the relative reduction in out-of-fold error, over the last third of the rounds, for which
# training continues. Only a low-noise target improves fast enough to pay for the late rounds.
_MIN_IMPROVEMENTS = {count: 0.002 if count < 22 else 0.03 for count in range(1, 67)}
_INITIAL_LEARNING_RATE = 0.1
_LEARNING_RATE_INCREMENT = 0.025  # for each round: a target that still improves has little noise
_MAX_LEARNING_RATE = 0.65
_MIN_SUBSAMPLE_ROWS = 2_500
_MAX_SUBSAMPLES = 4  # a tree's splits are chosen on one of these equal, disjoint subsamples of the rows
_ROWS_PER_LEAF = 16
_MAX_DEPTH = 6
_CANDIDATE_FRACTION = 0.4  # of the inputs, at each level
_MAX_CANDIDATES = 24

# A histogram bucket merges consecutive bins, from a random offset, so that every threshold is reachable.
_BUCKET_COUNT = 16
_MAX_BINS = (_BUCKET_COUNT - 1) * 16
_HISTOGRAMS_PER_PASS = 4  # updates of different histograms do not wait for each other's stores
_HISTOGRAM_PADDING = 8  # a cache line, so that equal cells of two histograms are in different cache sets
# A query of a discrete input often equals a midpoint. This margin, in z-scores, keeps it in the lower bin
# whatever its rounding error, which depends on the input's unit.
_EDGE_TOLERANCE = 1e-12
_L2_PENALTY_ROWS = 3.0  # the L2 penalty on leaf values equals the hessian of this many average rows
_MAX_POISSON_STEP = 3.0  # a larger Newton step would overshoot through the exponential
# A gradient and a hessian are fixed-point numbers in the upper and lower half of one int64, so that one
# addition sums both. The absolute values of each sum to _FIXED_POINT_RANGE over the training rows.
_GRADIENT_SHIFT = 32
_FIXED_POINT_RANGE = 2.0**30


class ObliviousTrees(NamedTuple):
    """Oblivious trees of equal depth."""

    split_inputs: Ints  # [tree, level]
    thresholds: Ints  # [tree, level]: the lowest bin that goes to the right child
    leaf_values: Floats  # [tree, leaf]


class Booster(NamedTuple):
    """The boosted trees of one target. With the Poisson loss, the raw prediction is a logarithm."""

    intercept: float
    trees: ObliviousTrees
    is_poisson: bool

    def predict(self, binned: Bytes) -> Floats:
        """Predict [row]."""
        raw_predictions = np.full(binned.shape[1], self.intercept)
        _add_tree_predictions(binned, self.trees, raw_predictions)
        return np.exp(raw_predictions) if self.is_poisson else raw_predictions


class BoostingModel(NamedTuple):
    """The boosters of all targets."""

    bin_edges: list[Floats]  # [input]
    boosters: list[list[Booster]]  # [target][fold]
    target_offsets: Floats  # [target]

    def predict(self, queries: Floats) -> Floats:
        """Predict [query, target], as the mean of each target's boosters."""
        binned = _bin_inputs(queries, self.bin_edges)
        means = [
            np.mean([booster.predict(binned) for booster in boosters], axis=0) for boosters in self.boosters
        ]
        return np.column_stack(means) + self.target_offsets


def fit_boosting(problem: RegressionProblem) -> BaseLearnerFit:
    """Boost each target in each fold, for the number of rounds with the lowest out-of-fold error.

    A skewed, non-negative target gets the Poisson loss, which is multiplicative and also estimates the mean.
    A forecast needs the latest rows, on which no fold trains, so its model is refitted on all rows.
    """
    is_poisson = (problem.targets >= problem.target_origins).all(axis=0)
    is_poisson &= np.mean(problem.targets**3, axis=0) > _MIN_POISSON_SKEWNESS
    target_offsets = np.where(is_poisson, problem.target_origins, 0)
    bin_edges = [_compute_bin_edges(column) for column in problem.inputs.T]
    binned = _bin_inputs(problem.inputs, bin_edges)
    bucket_shifts = _compute_bucket_shifts(bin_edges)
    folds = problem.make_folds()
    test_rows = np.concatenate([fold.test for fold in folds])
    refit_fold = Fold(train=np.arange(len(problem.inputs)), test=np.arange(0))
    generator = np.random.default_rng(problem.seed)
    out_of_fold = np.full_like(problem.targets, np.nan)
    boosters = []
    for index, target in enumerate((problem.targets - target_offsets).T):
        *fold_trainers, refit_trainer = (
            _BoosterTrainer(
                binned, bucket_shifts, target, bool(is_poisson[index]), fold, int(generator.integers(2**31))
            )
            for fold in [*folds, refit_fold]
        )
        round_count, out_of_fold[test_rows, index] = _select_round_count(fold_trainers, target[test_rows])
        trainers = [refit_trainer] if problem.is_forecast else fold_trainers
        boosters.append([trainer.build_booster(round_count) for trainer in trainers])
    return BaseLearnerFit(BoostingModel(bin_edges, boosters, target_offsets), out_of_fold + target_offsets)


def _select_round_count(trainers: list[_BoosterTrainer], test_target: Floats) -> tuple[int, Floats]:
    """Train all folds in lockstep. Return the round count with the lowest error, and its predictions."""
    errors: list[float] = []
    for round_count, min_improvement in _MIN_IMPROVEMENTS.items():
        predictions = np.concatenate([trainer.train_round() for trainer in trainers])
        errors.append(float(np.mean((predictions - test_target) ** 2)))
        if errors[-1] <= min(errors):
            best = round_count, predictions
        earlier_errors = errors[: 2 * round_count // 3]
        if round_count > 2 and min(errors) > (1 - min_improvement) * min(earlier_errors):
            break
    return best


def _compute_bin_edges(column: Floats) -> Floats:
    """Return the midpoints between distinct values, thinned to quantiles if there are too many."""
    values = np.unique(column)
    midpoints = values[:-1] / 2 + values[1:] / 2 + _EDGE_TOLERANCE
    if len(values) <= _MAX_BINS:
        return midpoints
    quantiles = np.quantile(column, np.arange(1, _MAX_BINS) / _MAX_BINS, method="lower")
    return midpoints[np.unique(np.searchsorted(values, quantiles).clip(max=len(midpoints) - 1))]


def _compute_bucket_shifts(bin_edges: list[Floats]) -> Ints:
    """Return, for each input, the base-2 logarithm of the number of bins in a histogram bucket."""
    bin_counts = np.array([len(edges) + 1 for edges in bin_edges])
    shifts = np.ceil(np.log2(bin_counts / (_BUCKET_COUNT - 1)))
    return np.where(bin_counts <= _BUCKET_COUNT, 0, shifts).astype(np.int64)


def _bin_inputs(inputs: Floats, bin_edges: list[Floats]) -> Bytes:
    pairs = zip(bin_edges, inputs.T, strict=True)
    return np.array([np.searchsorted(edges, column) for edges, column in pairs], np.uint8)


class _SplitCandidates(NamedTuple):
    """The random choices for the trees of one round."""

    inputs: Ints  # [tree, level, candidate]
    bucket_offsets: Ints  # [tree, level, candidate], in bins
    subsample_bounds: Ints  # [tree, 2]: start and stop of the rows that choose splits; leaves use all rows


class _BoosterTrainer:
    """The training state of one target in one fold. Its rows are the training rows, then the test rows."""

    def __init__(
        self, binned: Bytes, bucket_shifts: Ints, target: Floats, is_poisson: bool, fold: Fold, seed: int
    ) -> None:
        self.generator = np.random.default_rng(seed)
        training_rows = self.generator.permutation(fold.train)  # so that any slice is a random subsample
        self.binned = np.ascontiguousarray(binned[:, np.r_[training_rows, fold.test]])
        self.bucket_shifts = bucket_shifts
        self.target = target[training_rows]
        self.is_poisson = is_poisson
        self.intercept = float(np.log(self.target.mean() + 1e-9) if is_poisson else self.target.mean())
        self.raw_predictions = np.full(self.binned.shape[1], self.intercept)
        self.rounds: list[ObliviousTrees] = []

    def train_round(self) -> Floats:
        """Add one round of trees, and return the predictions of the test rows."""
        candidates = self._sample_candidates()
        tree_count, depth, _ = candidates.inputs.shape
        trees = ObliviousTrees(
            split_inputs=np.empty((tree_count, depth), np.int64),
            thresholds=np.empty((tree_count, depth), np.int64),
            leaf_values=np.empty((tree_count, 2**depth)),
        )
        _grow_trees(
            self.binned,
            self.bucket_shifts,
            self.target,
            self.raw_predictions,
            self.is_poisson,
            min(_INITIAL_LEARNING_RATE + _LEARNING_RATE_INCREMENT * len(self.rounds), _MAX_LEARNING_RATE),
            candidates,
            trees,
        )
        self.rounds.append(trees)
        test_predictions = self.raw_predictions[len(self.target) :]
        return np.exp(test_predictions) if self.is_poisson else test_predictions

    def build_booster(self, round_count: int) -> Booster:
        """Return the booster of the first `round_count` rounds, and train any that are missing."""
        while len(self.rounds) < round_count:
            self.train_round()
        trees = ObliviousTrees(*map(np.concatenate, zip(*self.rounds[:round_count], strict=True)))
        return Booster(self.intercept, trees, self.is_poisson)

    def _sample_candidates(self) -> _SplitCandidates:
        row_count, input_count = len(self.target), len(self.binned)
        depth = int(np.clip(np.log2(row_count / _ROWS_PER_LEAF), 2, _MAX_DEPTH))
        candidate_count = min(int(np.ceil(input_count * _CANDIDATE_FRACTION)), _MAX_CANDIDATES)
        starts = self.generator.integers(input_count, size=(_TREES_PER_ROUND, depth, 1))
        inputs = self.generator.permutation(input_count).take(
            starts + np.arange(candidate_count), mode="wrap"
        )
        bucket_offsets = self.generator.integers(_MAX_BINS, size=inputs.shape)
        subsample_count = np.clip(row_count // _MIN_SUBSAMPLE_ROWS, 1, _MAX_SUBSAMPLES)
        boundaries = np.linspace(0, row_count, subsample_count + 1).astype(np.int64)
        subsample_indices = self.generator.integers(subsample_count, size=(_TREES_PER_ROUND, 1))
        return _SplitCandidates(inputs, bucket_offsets, boundaries[subsample_indices + np.arange(2)])


class _SplitSearch(NamedTuple):
    """The inputs and the buffers of the split search. A slot holds one candidate of the current pass."""

    binned: Bytes
    bucket_shifts: Ints
    packed: Ints  # [row]: gradient and hessian
    leaf_indices: Bytes  # [row]
    penalty: float
    cells: NDArray[np.uint16]  # [slot, row]: the row's index in the slot's histogram
    histograms: Ints  # [slot, leaf and bucket]
    gains: Floats  # [bucket]


@jit_entry_point
def _grow_trees(
    binned: Bytes,
    bucket_shifts: Ints,
    target: Floats,
    raw_predictions: Floats,
    is_poisson: bool,
    learning_rate: float,
    candidates: _SplitCandidates,
    trees: ObliviousTrees,
) -> None:
    """Grow trees by Newton boosting. Fill `trees`, and add their predictions to `raw_predictions`.

    The rows after the first `len(target)` are only predicted. Gradients are those of the negative loss.
    """
    row_count = len(target)
    leaf_count = trees.leaf_values.shape[1]
    means = np.empty(row_count, np.float64)
    packed = np.empty(row_count, np.int64)  # gradient and hessian
    leaf_indices = np.empty(len(raw_predictions), np.uint8)
    leaf_sums = np.empty(leaf_count, np.int64)
    penalty = _L2_PENALTY_ROWS * _FIXED_POINT_RANGE / row_count
    search = _SplitSearch(
        binned,
        bucket_shifts,
        packed,
        leaf_indices,
        penalty,
        cells=np.empty((_HISTOGRAMS_PER_PASS, row_count), np.uint16),
        histograms=np.empty(
            (_HISTOGRAMS_PER_PASS, leaf_count // 2 * _BUCKET_COUNT + _HISTOGRAM_PADDING), np.int64
        ),
        gains=np.empty(_BUCKET_COUNT, np.float64),
    )
    for tree in range(len(candidates.inputs)):
        absolute_gradient_sum = hessian_sum = 1e-300
        for row in range(row_count):
            means[row] = np.exp(raw_predictions[row]) if is_poisson else raw_predictions[row]
            absolute_gradient_sum += abs(target[row] - means[row])
            hessian_sum += means[row] if is_poisson else 1.0
        gradient_scale = _FIXED_POINT_RANGE / max(absolute_gradient_sum, 1e-12)
        hessian_scale = _FIXED_POINT_RANGE / hessian_sum
        for row in range(row_count):
            gradient = np.int64((target[row] - means[row]) * gradient_scale)
            hessian = np.int64((means[row] if is_poisson else 1.0) * hessian_scale)
            packed[row] = (gradient << _GRADIENT_SHIFT) + hessian

        bounds = (
            np.uint64(candidates.subsample_bounds[tree, 0]),
            np.uint64(candidates.subsample_bounds[tree, 1]),
        )
        for row in range(len(raw_predictions)):
            leaf_indices[row] = 0
        for level in range(candidates.inputs.shape[1]):
            trees.split_inputs[tree, level], trees.thresholds[tree, level] = _find_best_split(
                search,
                bounds,
                candidates.inputs[tree, level],
                candidates.bucket_offsets[tree, level],
                1 << level,
            )
            _apply_split(binned[trees.split_inputs[tree, level]], trees.thresholds[tree, level], leaf_indices)

        for leaf in range(leaf_count):
            leaf_sums[leaf] = 0
        for row in range(row_count):
            leaf_sums[leaf_indices[row]] += packed[row]
        for leaf in range(leaf_count):
            step = (leaf_sums[leaf] >> _GRADIENT_SHIFT) / (_unpack_hessian(leaf_sums[leaf]) + penalty)
            step = step * hessian_scale / gradient_scale
            if is_poisson:
                step = min(step, _MAX_POISSON_STEP)
            trees.leaf_values[tree, leaf] = learning_rate * step
        for row in range(len(raw_predictions)):
            raw_predictions[row] += trees.leaf_values[tree, leaf_indices[row]]


@jit_entry_point
def _add_tree_predictions(binned: Bytes, trees: ObliviousTrees, raw_predictions: Floats) -> None:
    """Add the leaf values of all `trees` to `raw_predictions` [row]."""
    leaf_indices = np.empty(len(raw_predictions), np.uint8)
    for tree in range(len(trees.leaf_values)):
        for row in range(len(raw_predictions)):
            leaf_indices[row] = 0
        for level in range(trees.split_inputs.shape[1]):
            _apply_split(binned[trees.split_inputs[tree, level]], trees.thresholds[tree, level], leaf_indices)
        for row in range(len(raw_predictions)):
            raw_predictions[row] += trees.leaf_values[tree, leaf_indices[row]]


@jit_inline
def _apply_split(binned_column: Bytes, threshold: int, leaf_indices: Bytes) -> None:
    """Move each of `leaf_indices` [row] one level down."""
    for row in range(len(leaf_indices)):
        leaf_indices[row] = 2 * leaf_indices[row] + (binned_column[row] >= np.uint8(threshold))


@jit_inline
def _find_best_split(
    search: _SplitSearch, bounds: _RowBounds, columns: Ints, offsets: Ints, leaf_count: int
) -> tuple[int, int]:
    """Return the one of `columns` and its threshold with the highest gain on the rows in `bounds`.

    `offsets` [candidate] are reduced modulo the bins in a bucket. Overwrites the buffers of `search`.
    """
    best_gain = -1.0
    best_column = best_threshold = 0
    for first in range(0, len(columns), _HISTOGRAMS_PER_PASS):
        slot_count = min(_HISTOGRAMS_PER_PASS, len(columns) - first)
        for slot in range(slot_count):
            _compute_cells(search, bounds, columns[first + slot], offsets[first + slot], slot)
        _fill_histograms(search, bounds, slot_count, leaf_count)
        for slot in range(slot_count):
            _compute_split_gains(search.histograms[slot], leaf_count, search.penalty, search.gains)
            for bucket in range(_BUCKET_COUNT):
                if search.gains[bucket] > best_gain:
                    best_gain = search.gains[bucket]
                    best_column = columns[first + slot]
                    bucket_width = 1 << search.bucket_shifts[best_column]
                    best_threshold = (bucket + 1) * bucket_width - (
                        offsets[first + slot] & (bucket_width - 1)
                    )
    return best_column, min(best_threshold, _MAX_BINS)


@jit_inline
def _compute_cells(search: _SplitSearch, bounds: _RowBounds, column: int, offset: int, slot: int) -> None:
    """Fill `search.cells[slot]` for the input `column`, whose bins are shifted by `offset`.

    The loop is vectorised in 16-bit lanes. That needs ufuncs, since numba's operators widen to 64 bits, and
    a multiplication in place of the variable shift.
    """
    bucket_width = 1 << search.bucket_shifts[column]
    bin_offset = np.uint16(offset & (bucket_width - 1))
    factor = np.uint16(256 >> search.bucket_shifts[column])
    for row in range(*bounds):
        bucket = np.multiply(np.add(np.uint16(search.binned[column, row]), bin_offset), factor) >> 8
        first_cell = np.uint16(search.leaf_indices[row] * _BUCKET_COUNT)
        search.cells[slot, row] = np.add(first_cell, np.uint16(bucket))


@jit_inline
def _fill_histograms(search: _SplitSearch, bounds: _RowBounds, slot_count: int, leaf_count: int) -> None:
    """Set the first `slot_count` of `search.histograms` to the sums of `search.packed` by cell."""
    histograms = search.histograms
    for slot in range(slot_count):
        for cell in range(leaf_count * _BUCKET_COUNT):
            histograms[slot, cell] = 0
    if slot_count == _HISTOGRAMS_PER_PASS:
        for row in range(*bounds):
            packed = search.packed[row]
            for slot in range(_HISTOGRAMS_PER_PASS):  # a constant count, so the loop is unrolled
                histograms[slot, search.cells[slot, row]] += packed
    else:
        for slot in range(slot_count):
            for row in range(*bounds):
                histograms[slot, search.cells[slot, row]] += search.packed[row]


@jit_inline
def _compute_split_gains(histogram: Ints, leaf_count: int, penalty: float, gains: Floats) -> None:
    """Set `gains[bucket]` to the sum of the children's scores for a split after that bucket.

    `histogram` is flat [leaf, bucket], and is overwritten with each leaf's cumulative sums.
    """
    for bucket in range(_BUCKET_COUNT):
        gains[bucket] = 0
    for leaf in range(leaf_count):
        cumulative = histogram[leaf * _BUCKET_COUNT :]
        total = 0
        for bucket in range(_BUCKET_COUNT):
            total += cumulative[bucket]
            cumulative[bucket] = total
    for leaf in range(leaf_count):
        cumulative = histogram[leaf * _BUCKET_COUNT : (leaf + 1) * _BUCKET_COUNT]
        total = cumulative[_BUCKET_COUNT - 1]
        for bucket in range(len(gains)):
            left, right = cumulative[bucket], total - cumulative[bucket]
            gains[bucket] += _compute_leaf_score(left, penalty) + _compute_leaf_score(right, penalty)


@jit_inline
def _compute_leaf_score(packed_sum: int, penalty: float) -> float:
    """Return G^2 / (H + penalty), for a leaf's gradient sum G and hessian sum H."""
    gradient = float(np.int32(packed_sum >> _GRADIENT_SHIFT))
    return gradient * gradient / (_unpack_hessian(packed_sum) + penalty)


@jit_inline
def _unpack_hessian(packed_sum: int) -> float:
    return float(np.int32(packed_sum))

"""The replaceable parts of a local model: metrics, feature weights, and a user's kernel or weighting."""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from inspect import isclass
from itertools import pairwise
from math import isqrt
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from lwrdg_cli.engine.arrays import Floats, Ints, Ints32, TrainingSet, as_floats, mask_unseen_categories
from lwrdg_cli.engine.heom import apply_scaling, encode_value, fit_scaling
from lwrdg_cli.engine.jit import jit_entry_point, split_into_blocks
from lwrdg_cli.engine.kernels import Kernel, evaluate_kernel
from lwrdg_cli.engine.neighbour_search import (
    DISTANCE_TIE_FACTOR,
    NearestRows,
    build_neighbour_index,
    find_nearest,
)
from lwrdg_cli.engine.neighbour_weighter import (
    QUERIES_PER_SEARCH,
    HeomSearch,
    NeighbourSearch,
    NeighbourWeighter,
)
from lwrdg_cli.engine.weighting import Neighbourhoods, Weighting, compute_neighbour_weights
from lwrdg_cli.errors import UserError
from lwrdg_cli.models.encoding import NumericEncoder
from lwrdg_cli.models.linear_solvers import fit_pls
from lwrdg_cli.models.parameters import KERNELS, PART_NAMES, WEIGHTINGS, LocalParameters

_PLS_COMPONENT_COUNT = 15
_FOREST_TREE_COUNT = 60
_FOREST_LEAF_SIZE = 5
_MIN_FEATURES_PER_SPLIT = 32
_RANK_CUTOFF = 1e-9  # relative; a smaller singular value is rounding error
_NEGATIVE_TOLERANCE = 1e-12  # the rounding error of a formula such as 1 - cosine
_MAX_SCALED_VALUE = 1e30  # finite in float32, which scikit-learn's trees use


class Neighbours(NamedTuple):
    """One query's neighbours, nearest first, as a user's weighting receives them.

    Attributes
    ----------
    rows : array of shape (n_neighbours,)
        Their indices in the training set.
    distances : array of shape (n_neighbours,)
        Their distances from the query under the method's metric.
    targets : array of shape (n_neighbours, n_targets)
        Their targets, in the original units.
    """

    rows: Ints
    distances: Floats
    targets: Floats


class UserPart(NamedTuple):
    """A user's metric, kernel or weighting. Each of its failures becomes a `UserError` that names it."""

    key: str  # "metric", "kernel" or "weighting"
    name: str
    function: Any

    def call_method(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Return `method(*arguments)`, where `method` is code of this part."""
        try:
            return method(*arguments)
        except Exception as error:
            raise UserError(f"{self.key} {self.name} raised {type(error).__name__}: {error}") from error

    def compute_values(self, shape: tuple[int, ...], *arguments: Any) -> Floats:
        """Call the part, and validate that it returns finite, non-negative numbers of `shape`."""
        result = self.call_method(self.function, *arguments)
        prefix = f"{self.key} {self.name} returned"
        try:
            values = np.asarray(result).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError) as error:
            raise UserError(f"{prefix} {reprlib.repr(result)}, not real numbers of shape {shape}") from error
        if values.shape != shape:
            raise UserError(f"{prefix} an array of shape {values.shape}, not {shape}")
        if not np.isfinite(values).all():
            raise UserError(f"{prefix} NaN or infinity; its values must be finite, also at a distance of 0")
        if values.min(initial=0) < -_NEGATIVE_TOLERANCE * np.abs(values).max(initial=1):
            raise UserError(f"{prefix} the negative value {values.min():g}; its values must be at least 0")
        return np.maximum(values, 0)


def load_user_part(key: str, value: Any) -> UserPart | None:
    """Return the part for a callable or an import path, or None for a built-in name. Instantiate a class."""
    if value in PART_NAMES[key]:
        return None
    if isinstance(value, str):
        try:
            part = UserPart(key, value, resolve_name(value))
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"cannot import the {key} {value}: {error}") from error
    else:
        named = value if hasattr(value, "__qualname__") else getattr(value, "func", type(value))
        name = f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', named)}"
        part = UserPart(key, name.removeprefix("__main__."), value)
    if isclass(part.function):
        part = part._replace(function=part.call_method(part.function))
    if not callable(part.function):
        raise UserError(f"{key} {part.name} is not callable; name a function, or a class with __call__")
    return part


def build_weighting(method: LocalParameters, k: int) -> Weighting:
    """Return the engine's description of the method's weighting, with placeholders for a user's parts."""
    name = method.weighting if method.weighting in WEIGHTINGS else "user"
    kernel = method.kernel if method.kernel in KERNELS else "linear"
    return Weighting(name, kernel, k, method.neighbourhood_weight)


def create_weighter(
    training: TrainingSet, weightings: Sequence[Weighting], method: LocalParameters, seed: int, n_jobs: int
) -> NeighbourWeighter:
    """Fit the metric of `method`, and its kernel and weighting if they are a user's, on `training`."""
    search = create_search(training, method.metric, method.feature_weights, seed)
    kernel = load_user_part("kernel", method.kernel)
    weighting = load_user_part("weighting", method.weighting)
    if kernel or weighting:
        return _UserPartWeighter(training, weightings, n_jobs, search, kernel, weighting)
    return NeighbourWeighter(training, weightings, n_jobs, search)


def create_search(training: TrainingSet, metric: Any, feature_weights: Any, seed: int) -> NeighbourSearch:
    """Fit `metric`, a name or a user's part, on `training`."""
    if metric == "heom" and feature_weights is None:
        return HeomSearch(training)
    weights = _resolve_feature_weights(training, feature_weights, seed)
    if metric in ("heom", "manhattan"):
        return _WeightedHeomSearch(training, weights, is_manhattan=metric == "manhattan")
    embedding = _Embedding(training, weights)
    if user_metric := load_user_part("metric", metric):
        return _UserMetricSearch(training, embedding, user_metric)
    if metric == "forest":
        return _ForestSearch(training, embedding, seed)
    return _ProjectionSearch(training, embedding, is_supervised=metric == "pls")


def _resolve_feature_weights(training: TrainingSet, feature_weights: Any, seed: int) -> Floats:
    """Return the factor of each input. Learned ones are roots of a forest's importances, of mean square 1."""
    input_count = len(training.category_counts)
    if feature_weights is None:
        return np.ones(input_count)
    if feature_weights != "learned":
        return np.array(feature_weights, np.float64)
    embedding = _Embedding(training, np.ones(input_count))
    forest = _fit_forest(embedding.transform(training.inputs), training.targets, seed)
    importances = np.bincount(embedding.input_indices, np.maximum(forest.feature_importances_, 0))
    return np.sqrt(importances / importances.mean()) if importances.any() else np.ones(input_count)


class _Embedding:
    """Range-scaled, weighted features with one-hot categories and mean imputation.

    On rows without missing values, their Euclidean distance is HEOM.
    """

    def __init__(self, training: TrainingSet, weights: Floats) -> None:
        self.scaling = fit_scaling(training.inputs, training.category_counts)
        self.encoder = NumericEncoder(apply_scaling(training.inputs, self.scaling), training.category_counts)
        widths = [len(self.encoder.training_codes.get(index, ())) or 1 for index in range(len(weights))]
        self.input_indices = np.repeat(np.arange(len(weights)), widths)  # [feature]
        self.factors = np.where(training.category_counts > 0, weights * 0.5**0.5, weights)[self.input_indices]

    def transform(self, inputs: Floats) -> Floats:
        features = self.encoder.transform(apply_scaling(inputs, self.scaling)) * self.factors
        return as_floats(np.clip(features, -_MAX_SCALED_VALUE, _MAX_SCALED_VALUE))


class _ProjectionSearch:
    """Euclidean distance between whitened or PLS scores, on the engine's k-d tree.

    The scores have the total variance of the features, since gravitation depends on the distance's scale.
    """

    def __init__(self, training: TrainingSet, embedding: _Embedding, is_supervised: bool) -> None:
        self.embedding = embedding
        features = embedding.transform(training.inputs)
        self.means = features.mean(axis=0)
        features -= self.means
        directions = (
            _fit_pls_scores(features, training.targets) if is_supervised else _fit_whitening(features)
        )
        if directions.size:
            self.directions = directions * (np.linalg.norm(features) / np.linalg.norm(features @ directions))
        else:  # constant inputs or targets
            self.directions = np.eye(features.shape[1])
        self.rows = self.transform(training.inputs)
        # The search's rounding margin assumes coordinates of magnitude at most 1.
        self.exponent = int(np.frexp(np.abs(self.rows).max())[1])
        self.index = build_neighbour_index(
            np.ldexp(self.rows, -self.exponent), np.full(self.rows.shape[1], np.inf)
        )
        self.order = self.index.order

    def transform(self, inputs: Floats) -> Floats:
        # Unlike a matrix product, this rounds equal rows equally, so duplicates stay tied.
        return as_floats(np.vecmat(self.embedding.transform(inputs) - self.means, self.directions))

    def find_nearest(self, points: Floats, k: int) -> NearestRows:
        nearest = find_nearest(self.index, np.ldexp(points, -self.exponent), k)
        return nearest._replace(distances=np.ldexp(nearest.distances, self.exponent))


def _fit_whitening(features: Floats) -> Floats:
    """Return the [feature, component] map from centred features to principal components of equal variance.

    With nearly as many components as rows, all rows would be about equidistant. So if the rank exceeds half
    the row count, only the square root of the row count is kept.
    """
    _, singular_values, right_vectors = np.linalg.svd(features, full_matrices=False)
    rank = int((singular_values > _RANK_CUTOFF * singular_values[0]).sum())
    if rank > len(features) / 2:
        rank = min(rank, isqrt(len(features)))
    return right_vectors[:rank].T / singular_values[:rank]


def _fit_pls_scores(features: Floats, targets: Floats) -> Floats:
    """Return the [feature, component] map from centred features to their SIMPLS scores.

    A score's variance is proportional to its correlation with the targets, so noise components count little.
    """
    targets = _standardise_targets(targets)
    component_count = min(_PLS_COMPONENT_COUNT, len(features) // 2)
    rotations, loadings = fit_pls(features, targets, component_count, float(np.linalg.norm(features)))
    strengths = np.linalg.norm(loadings, axis=1)
    return (rotations.T * strengths**0.5)[:, strengths > _RANK_CUTOFF * np.linalg.norm(targets)]


def _standardise_targets(targets: Floats) -> Floats:
    scaled = apply_scaling(targets, fit_scaling(targets, np.zeros(targets.shape[1], np.int64)))
    deviations = scaled.std(axis=0)
    return (scaled - scaled.mean(axis=0)) / np.where(deviations > 0, deviations, 1)


def _fit_forest(features: Floats, targets: Floats, seed: int) -> Any:
    from sklearn.ensemble import ExtraTreesRegressor  # late: the paper's methods do not need it

    feature_count = features.shape[1]
    forest = ExtraTreesRegressor(
        _FOREST_TREE_COUNT,
        min_samples_leaf=_FOREST_LEAF_SIZE,
        max_features=min(feature_count, max(_MIN_FEATURES_PER_SPLIT, feature_count // 4)),
        random_state=seed % 2**32,
    )
    targets = _standardise_targets(targets)
    return forest.fit(features, targets if targets.shape[1] > 1 else targets[:, 0])


class _BruteForceSearch:
    """A search that measures the distance to every training row. A subclass implements the distance."""

    embedding: _Embedding  # unless the subclass overrides `transform`

    def __init__(self, training: TrainingSet) -> None:
        self.rows = self.transform(training.inputs)
        self.order = np.arange(len(self.rows))

    def transform(self, inputs: Floats) -> Floats:
        return self.embedding.transform(inputs)

    def compute_distances(self, points: Floats) -> Floats:
        """Return [point, row]."""
        raise NotImplementedError

    def find_nearest(self, points: Floats, k: int) -> NearestRows:
        distances = self.compute_distances(points)
        limits = np.partition(distances, k - 1, axis=1)[:, [k - 1]] * DISTANCE_TIE_FACTOR
        point_indices, rows = np.nonzero(distances <= limits)
        order = np.lexsort((distances[point_indices, rows], point_indices))
        offsets = np.searchsorted(point_indices, np.arange(len(points) + 1))
        return NearestRows(offsets, rows[order], distances[point_indices, rows[order]])


class _WeightedHeomSearch(_BruteForceSearch):
    """HEOM's differences, each multiplied by its input's weight, under the 2-norm or the 1-norm."""

    def __init__(self, training: TrainingSet, weights: Floats, is_manhattan: bool) -> None:
        self.category_counts = training.category_counts
        self.scaling = fit_scaling(training.inputs, training.category_counts)
        self.weights = weights
        self.is_manhattan = is_manhattan
        super().__init__(training)
        self.columns = as_floats(self.rows.T)

    def transform(self, inputs: Floats) -> Floats:
        return apply_scaling(mask_unseen_categories(inputs, self.category_counts), self.scaling)

    def compute_distances(self, points: Floats) -> Floats:
        sums = _sum_differences(points, self.columns, self.scaling.cap, self.weights, self.is_manhattan)
        return sums if self.is_manhattan else np.sqrt(sums)


@jit_entry_point
def _sum_differences(
    points: Floats, columns: Floats, caps: Floats, weights: Floats, is_manhattan: bool
) -> Floats:
    """Return [point, row], the sums of weighted differences or squares. `columns` is [column, row]."""
    sums = np.zeros((len(points), columns.shape[1]))
    for column in range(len(caps)):
        cap = caps[column]
        weight = weights[column]
        for point in range(len(points) if weight else 0):
            coordinate, offset = encode_value(points[point, column], cap)
            for row in range(columns.shape[1]):
                row_coordinate, row_offset = encode_value(columns[column, row], cap)
                difference = weight * min(abs(coordinate - row_coordinate) + (offset + row_offset), cap)
                sums[point, row] += difference if is_manhattan else difference * difference
    return sums


class _UserMetricSearch(_BruteForceSearch):
    def __init__(self, training: TrainingSet, embedding: _Embedding, metric: UserPart) -> None:
        self.embedding = embedding
        self.metric = metric
        super().__init__(training)

    def compute_distances(self, points: Floats) -> Floats:
        # A copy, since the metric may mutate its arguments.
        return self.metric.compute_values((len(points), len(self.rows)), points, self.rows.copy())


class _ForestSearch(_BruteForceSearch):
    """The fraction of extra trees in which two rows are in different leaves.

    Most rows share no leaf with a query, so Euclidean distance breaks ties. It adds less than one tree does.
    """

    def __init__(self, training: TrainingSet, embedding: _Embedding, seed: int) -> None:
        from lwrdg_cli.models.auto.base_learners import Forest  # late: it loads scikit-learn's ensembles

        self.embedding = embedding
        super().__init__(training)
        forest = Forest.from_estimator(_fit_forest(self.rows, training.targets, seed))
        self.forest = forest._replace(leaf_values=np.empty((0, 0)))  # only the splits matter
        self.row_leaves = self._find_leaves(self.rows)

    def compute_distances(self, points: Floats) -> Floats:
        tree_counts = np.zeros((len(points), len(self.rows)), np.uint8)
        for point_leaves, row_leaves in zip(self._find_leaves(points), self.row_leaves, strict=True):
            tree_counts += point_leaves[:, None] != row_leaves
        euclidean = cdist(points, self.rows)
        return (tree_counts + euclidean / (1 + euclidean)) / len(self.row_leaves)

    def _find_leaves(self, points: Floats) -> Ints32:
        """Return the leaves [tree, point]. As in scikit-learn, the points are rounded to float32."""
        forest = self.forest
        values = points.astype(np.float32)
        nodes = np.repeat(forest.roots[:, None], len(points), axis=1).astype(np.int32)
        while (is_split := forest.split_inputs[nodes] >= 0).any():
            trees, point_indices = np.nonzero(is_split)
            splits = nodes[is_split]
            goes_right = values[point_indices, forest.split_inputs[splits]] > forest.thresholds[splits]
            nodes[is_split] = forest.roots[trees] + forest.children[splits, goes_right.astype(np.int64)]
        return nodes


class _UserPartWeighter(NeighbourWeighter):
    """A weighter with a user's kernel or weighting, or both. The engine still orders the neighbours."""

    def __init__(
        self,
        training: TrainingSet,
        weightings: Sequence[Weighting],
        n_jobs: int,
        search: NeighbourSearch,
        kernel: UserPart | None,
        weighting: UserPart | None,
    ) -> None:
        super().__init__(training, weightings, n_jobs, search)
        self.targets = training.targets
        self.kernel = kernel
        ks = sorted({entry.k for entry in weightings})
        self.weightings_by_k = {k: self._fit_weighting(weighting, k) for k in ks} if weighting else {}

    def apply_weighting(self, nearest: NearestRows, weighting: Weighting) -> Neighbourhoods:
        if self.weightings_by_k:
            neighbourhoods = self._apply_user_weighting(nearest, weighting)
        else:
            neighbourhoods = super().apply_weighting(nearest, weighting)
        if self.kernel and weighting.name != "uniform":
            # The engine has applied the linear kernel, which is its own inverse.
            for start, end in pairwise(neighbourhoods.offsets):
                linear_weights: Any = neighbourhoods.weights[start:end]
                v = np.clip(evaluate_kernel(Kernel.linear, linear_weights), 0, 1)
                weights = self.kernel.compute_values(v.shape, v)
                neighbourhoods.weights[start:end] = weights if weights.any() else 1
        return neighbourhoods

    def _fit_weighting(self, part: UserPart, k: int) -> UserPart:
        """Return `part`, or a copy that is fitted for `k` if it has a `fit` method."""
        if hasattr(part.function, "fit"):
            part = part._replace(function=part.call_method(deepcopy, part.function))
            part.call_method(part.function.fit, self._iter_training_neighbours(k), self.targets.copy())
        return part

    def _iter_training_neighbours(self, k: int) -> Iterator[Neighbours]:
        """Yield each training row's neighbours, without the row itself but with its duplicates."""
        points = self.search.rows
        for block in split_into_blocks(len(points), QUERIES_PER_SEARCH, 1):
            nearest = self.search.find_nearest(points[block].copy(), min(k + 1, len(points)))
            for row, (start, end) in enumerate(pairwise(nearest.offsets), block.start):
                entries = start + np.flatnonzero(nearest.rows[start:end] != row)
                yield self._select_neighbours(nearest, entries, k)

    def _select_neighbours(self, nearest: NearestRows, entries: Ints, k: int) -> Neighbours:
        """Return the first `k` of one query's `entries`, and those tied with the k-th."""
        distances = nearest.distances[entries]
        is_near = distances <= distances[:k].max(initial=0) * DISTANCE_TIE_FACTOR
        rows = nearest.rows[entries[is_near]]
        return Neighbours(rows, distances[is_near], self.targets[rows])

    def _apply_user_weighting(self, nearest: NearestRows, weighting: Weighting) -> Neighbourhoods:
        """Run the engine's gravitation at distance 0, with an entry's force from the user as its mass."""
        rows = [np.empty(0, np.int64)]
        masses = [np.empty(0)]
        for start, end in pairwise(nearest.offsets):
            neighbours = self._select_neighbours(nearest, np.arange(start, end), weighting.k)
            order = neighbours.rows.argsort()  # equal forces keep their training order
            rows.append(neighbours.rows[order])
            forces = self.weightings_by_k[weighting.k].compute_values(order.shape, neighbours)
            masses.append(forces[order] / forces.max() if forces.any() else np.ones(len(order)))
        offsets = np.cumsum([len(query_rows) for query_rows in rows])
        entries = NearestRows(offsets, np.arange(offsets[-1]), np.zeros(offsets[-1]))
        weighted = compute_neighbour_weights(
            entries, weighting.k, np.concatenate(masses), Kernel[weighting.kernel].value
        )
        return weighted._replace(rows=np.concatenate(rows)[weighted.rows])

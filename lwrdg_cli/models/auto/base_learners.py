"""The base learners of the stack: extra trees, ridge regression, and the registry."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from lwrdg_cli.engine.arrays import Bools, Floats, Floats32, Ints, Ints32
from lwrdg_cli.engine.jit import jit_entry_point, jit_inline
from lwrdg_cli.engine.sampling import draw_bounded_int
from lwrdg_cli.engine.simd import (
    MAX_VECTOR_WIDTH,
    VECTOR_WIDTH,
    Vector,
    broadcast_scalar,
    count_trailing_zeros,
    load_vector,
    pack_mask,
    reduce_max,
    select_where,
    store_vector,
    take_max,
    take_min,
)
from lwrdg_cli.models.auto.boosting import fit_boosting
from lwrdg_cli.models.auto.gaussian_process import fit_gaussian_process, fit_isotropic_process
from lwrdg_cli.models.auto.problem import (
    AveragedModel,
    BaseLearner,
    BaseLearnerFit,
    Predictor,
    RegressionProblem,
)
from lwrdg_cli.models.auto.transformers import (
    ColumnSelector,
    PcaWhitener,
    PeriodDiscretiser,
    RankTransformer,
    Transformer,
)
from lwrdg_cli.models.auto_budget import (
    ROUGH_PROCESS,
    SMALL_TABLE_ROWS,
    SMOOTH_PROCESS,
    WHITENED_PROCESS,
    count_forest_trees,
    count_split_candidates,
)
from lwrdg_cli.models.linear import RidgePath

_FOREST_FOLD_COUNT = 10
_LEAF_SIZE_DIVISOR = 30_000  # the minimum leaf size grows with the row count, which bounds the memory
_UNIFORM_COUNT = 4_096
_SUMS_PER_PASS = 4  # independent sums hide the latency of an addition
_PURITY_TOLERANCE = 1e-8  # in z-scores
_TIE_TOLERANCE = 1e-3  # relative to the gain, and above its rounding error
_RIDGE_PENALTIES = np.logspace(-5, 2, 15)
_MIN_TREND_CORRELATION = 0.9  # of ranks; below 1, because a few rows may have no date
_MAX_CUBIC_RESIDUAL_FRACTION = 0.1  # of an input's variance


class Forest(NamedTuple):
    """Regression trees as flat arrays. A node's `children` are indices relative to its tree's root."""

    roots: Ints  # [tree]
    split_inputs: Ints32  # [node]: negative at a leaf
    thresholds: Floats32 | Floats  # [node]: a value up to the threshold goes to the left child
    children: Ints32  # [node, 2]: left and right; at a leaf, both are its index in `leaf_values`
    leaf_values: Floats32 | Floats  # [leaf, target]

    @classmethod
    def from_estimator(cls, estimator: Any) -> Self:
        """Copy the trees of a fitted scikit-learn forest."""
        trees = [tree_estimator.tree_ for tree_estimator in estimator.estimators_]
        split_inputs = np.concatenate([tree.feature for tree in trees], dtype=np.int32)
        children = np.vstack(
            [np.column_stack([tree.children_left, tree.children_right]) for tree in trees], dtype=np.int32
        )
        is_leaf = split_inputs < 0
        children[is_leaf] = np.arange(is_leaf.sum())[:, None]
        return cls(
            roots=np.cumsum([0, *(tree.node_count for tree in trees[:-1])]),
            split_inputs=split_inputs,
            thresholds=np.concatenate([tree.threshold for tree in trees]),
            children=children,
            leaf_values=np.concatenate([tree.value[:, :, 0] for tree in trees])[is_leaf],
        )

    def predict(self, queries: Floats) -> Floats:
        """Predict [query, target], as the mean over the trees. As in scikit-learn, queries are float32."""
        sums = np.zeros((len(queries), self.leaf_values.shape[1]))
        add_leaf_values(self, np.ascontiguousarray(queries, np.float32), sums)
        return sums / len(self.roots)


@jit_entry_point
def add_leaf_values(forest: Forest, queries: Floats32 | Floats, sums: Floats) -> None:
    """Add the value of each query's leaf in each tree to `sums` [query, target]."""
    for root in forest.roots:
        for query in range(len(queries)):
            node = root
            while forest.split_inputs[node] >= 0:
                goes_right = queries[query, forest.split_inputs[node]] > forest.thresholds[node]
                node = root + forest.children[node, int(goes_right)]
            for target in range(sums.shape[1]):
                sums[query, target] += forest.leaf_values[forest.children[node, 0], target]


class _ForestWorkspace(NamedTuple):
    """The training rows of a forest, and the buffers of its split search."""

    inputs: Floats32  # [row, input], with constant columns up to a multiple of MAX_VECTOR_WIDTH
    targets: Floats  # [row, target]
    uniforms: Floats32  # random numbers in [0, 1), of which each node reads a random slice
    candidate_count: int
    min_split_rows: int
    rows: Ints  # the row indices, in an order in which each node's rows are a slice
    stack: Ints  # [pending node, 3]: the node, and the start and stop of its slice
    residuals: Floats32  # [node's row, column]: 1, the targets minus the node's means, and padding
    values: Floats32  # [node's row, lane]: one vector of inputs
    left_sums: Floats32  # [column of `residuals`, lane]


def grow_forest(inputs: Floats, targets: Floats, tree_count: int, seed: int) -> Forest:
    """Grow multi-target extremely randomised trees (Geurts et al. 2006).

    scikit-learn's `ExtraTreesRegressor` is the same model, but scores one input at a time. Here each SIMD
    lane scores another input.
    """
    (row_count, input_count), target_count = inputs.shape, targets.shape[1]
    generator = np.random.default_rng(seed)
    input_order = generator.permutation(input_count)  # a node's candidates are consecutive inputs
    padded_inputs = np.zeros((row_count, input_count + -input_count % MAX_VECTOR_WIDTH), np.float32)
    padded_inputs[:, :input_count] = inputs[:, input_order]
    column_count = _SUMS_PER_PASS * (target_count // _SUMS_PER_PASS + 1)
    workspace = _ForestWorkspace(
        padded_inputs,
        np.ascontiguousarray(targets),
        generator.random(_UNIFORM_COUNT + padded_inputs.shape[1], np.float32),
        count_split_candidates(row_count, input_count),
        min_split_rows=2 * max(row_count // _LEAF_SIZE_DIVISOR, 1),
        rows=np.arange(row_count),
        stack=np.empty((row_count, 3), np.int64),
        residuals=np.ones((row_count, column_count), np.float32),
        values=np.empty((row_count, VECTOR_WIDTH), np.float32),
        left_sums=np.empty((column_count, VECTOR_WIDTH), np.float32),
    )
    max_leaf_count = tree_count * row_count
    forest = Forest(
        roots=np.empty(tree_count, np.int64),
        split_inputs=np.empty(2 * max_leaf_count, np.int32),
        thresholds=np.empty(2 * max_leaf_count, np.float32),
        children=np.empty((2 * max_leaf_count, 2), np.int32),
        leaf_values=np.empty((max_leaf_count, target_count), np.float32),
    )
    node_count = _grow_extra_trees(workspace, input_count, np.array([generator.integers(2**48)]), forest)
    return Forest(
        forest.roots,
        np.append(input_order, -1).astype(np.int32)[forest.split_inputs[:node_count]],
        forest.thresholds[:node_count].copy(),
        forest.children[:node_count].copy(),
        forest.leaf_values[: (node_count + tree_count) // 2].copy(),
    )


@jit_entry_point
def _grow_extra_trees(workspace: _ForestWorkspace, input_count: int, generator: Ints, forest: Forest) -> int:
    """Fill the arrays of `forest`, and return its number of nodes."""
    rows, stack = workspace.rows, workspace.stack
    node_count = leaf_count = 0
    for tree in range(len(forest.roots)):
        forest.roots[tree] = root = node_count
        node_count += 1
        stack[0, 0], stack[0, 1], stack[0, 2] = root, 0, len(rows)
        depth = 1
        while depth:
            depth -= 1
            node, start, stop = stack[depth, 0], stack[depth, 1], stack[depth, 2]
            is_pure = _centre_targets(workspace, start, stop, forest.leaf_values, leaf_count)
            column, threshold = -1, np.float32(0)
            if not is_pure and stop - start >= workspace.min_split_rows:
                column, threshold = _find_random_split(workspace, start, stop, input_count, generator)
            forest.split_inputs[node], forest.thresholds[node] = column, threshold
            if column < 0:
                forest.children[node, 0] = forest.children[node, 1] = leaf_count
                leaf_count += 1
                continue
            middle = start
            for index in range(start, stop):
                row = rows[index]
                rows[index], rows[middle] = rows[middle], row
                middle += workspace.inputs[row, column] <= threshold
            forest.children[node, 0], forest.children[node, 1] = node_count - root, node_count + 1 - root
            stack[depth, 0], stack[depth, 1], stack[depth, 2] = node_count, start, middle
            stack[depth + 1, 0], stack[depth + 1, 1], stack[depth + 1, 2] = node_count + 1, middle, stop
            node_count += 2
            depth += 2
    return node_count


@jit_inline
def _centre_targets(
    workspace: _ForestWorkspace, start: int, stop: int, means: Floats32 | Floats, leaf: int
) -> bool:
    """Write the node's means to `means[leaf]` and fill `residuals`. Return whether all are negligible."""
    is_pure = True
    for target in range(workspace.targets.shape[1]):
        total = 0.0
        for index in range(start, stop):
            total += workspace.targets[workspace.rows[index], target]
        means[leaf, target] = mean = total / (stop - start)
        for index in range(start, stop):
            residual = workspace.targets[workspace.rows[index], target] - mean
            workspace.residuals[index - start, 1 + target] = residual
            is_pure &= abs(residual) < _PURITY_TOLERANCE
    return is_pure


@jit_inline
def _find_random_split(
    workspace: _ForestWorkspace, start: int, stop: int, input_count: int, generator: Ints
) -> tuple[int, np.float32]:
    """Draw a threshold for each candidate input, and return the best input and threshold, or input -1."""
    size, width = stop - start, workspace.inputs.shape[1]
    threshold_offset = draw_bounded_int(generator, _UNIFORM_COUNT)
    jitter_offset = draw_bounded_int(generator, _UNIFORM_COUNT)
    first = MAX_VECTOR_WIDTH * draw_bounded_int(generator, width // MAX_VECTOR_WIDTH) - VECTOR_WIDTH
    best_gain, best_column, best_threshold = np.float32(-1), -1, np.float32(0)
    for visited_count in range(0, width, VECTOR_WIDTH):
        # Stopping only at multiples of MAX_VECTOR_WIDTH gives the same tree on every CPU.
        is_complete = visited_count >= workspace.candidate_count and visited_count % MAX_VECTOR_WIDTH == 0
        if is_complete and best_column >= 0:
            break
        first = first + VECTOR_WIDTH if first + VECTOR_WIDTH < width else 0
        if first >= input_count:
            continue
        minima = maxima = load_vector(workspace.inputs, workspace.rows[start] * width + first)
        for index in range(size):
            values = load_vector(workspace.inputs, workspace.rows[start + index] * width + first)
            store_vector(workspace.values, index * VECTOR_WIDTH, values)
            minima, maxima = take_min(minima, values), take_max(maxima, values)
        if not pack_mask(minima < maxima):
            continue
        thresholds = minima + (maxima - minima) * load_vector(workspace.uniforms, threshold_offset + first)
        # The jitter breaks ties, which are the rule in small nodes, at random.
        jitter = load_vector(workspace.uniforms, jitter_offset + first) * _TIE_TOLERANCE + 1
        gains = select_where(thresholds < maxima, _score_thresholds(workspace, size, thresholds) * jitter, -1)
        gain = reduce_max(gains)
        if gain > best_gain:
            lane = count_trailing_zeros(pack_mask(gains >= gain))
            store_vector(workspace.values, 0, thresholds)
            best_gain, best_column, best_threshold = gain, first + lane, workspace.values[0, lane]
    return best_column, best_threshold


@jit_inline
def _score_thresholds(workspace: _ForestWorkspace, size: int, thresholds: Vector) -> Vector:
    """Return each lane's reduction in squared error over `size`, for the first `size` rows of `values`."""
    residuals, sums = workspace.residuals, workspace.left_sums
    zeros = broadcast_scalar(np.float32(0))
    for column in range(0, residuals.shape[1], _SUMS_PER_PASS):
        sums0 = sums1 = sums2 = sums3 = zeros
        for index in range(size):
            is_left = load_vector(workspace.values, index * VECTOR_WIDTH) <= thresholds
            weights = select_where(is_left, zeros + 1, zeros)
            sums0 += weights * residuals[index, column]
            sums1 += weights * residuals[index, column + 1]
            sums2 += weights * residuals[index, column + 2]
            sums3 += weights * residuals[index, column + 3]
        store_vector(sums, column * VECTOR_WIDTH, sums0)
        store_vector(sums, (column + 1) * VECTOR_WIDTH, sums1)
        store_vector(sums, (column + 2) * VECTOR_WIDTH, sums2)
        store_vector(sums, (column + 3) * VECTOR_WIDTH, sums3)
    squares = zeros
    for target in range(workspace.targets.shape[1]):
        left_sums = load_vector(sums, (1 + target) * VECTOR_WIDTH)
        squares += left_sums * left_sums
    left_counts = load_vector(sums, 0)
    return squares / (left_counts * (zeros + size - left_counts))


def fit_extra_trees(problem: RegressionProblem) -> BaseLearnerFit:
    """Fit multi-target extra trees in each fold. The trees of all folds together are the model.

    A forecast needs the latest rows, on which no fold trains, so its model is refitted on all rows.
    """
    inputs, targets = problem.inputs, problem.targets
    folds = problem.make_folds(_FOREST_FOLD_COUNT)
    tree_count = count_forest_trees(len(inputs))

    generator = np.random.default_rng(problem.seed)
    out_of_fold = np.full_like(targets, np.nan)
    forests = []
    for fold in folds:
        seed = int(generator.integers(2**31))
        forests.append(grow_forest(inputs[fold.train], targets[fold.train], tree_count // len(folds), seed))
        out_of_fold[fold.test] = forests[-1].predict(inputs[fold.test])
    if problem.is_forecast:
        return BaseLearnerFit(grow_forest(inputs, targets, tree_count // 2, problem.seed), out_of_fold)
    return BaseLearnerFit(AveragedModel(forests), out_of_fold)


def fit_ridge(problem: RegressionProblem) -> BaseLearnerFit:
    """Fit ridge regression, with a penalty for each target that is selected by out-of-fold error."""
    path = RidgePath(problem.inputs, problem.targets)
    penalties, out_of_fold = select_ridge_penalties(problem, path)
    return BaseLearnerFit(path.fit_model(penalties), out_of_fold)


def select_ridge_penalties(problem: RegressionProblem, path: RidgePath) -> tuple[Floats, Floats]:
    """Return each target's best penalty, and its out-of-fold predictions. `path` is that of all rows.

    One target's error curve is noisy, so the mean curve of all targets is added to it, on a log scale.
    """
    inputs, targets = problem.inputs, problem.targets
    # out_of_fold is [penalty, row, target].
    if problem.splitter.is_independent:
        out_of_fold = np.array([path.predict_leave_one_out(penalty) for penalty in _RIDGE_PENALTIES])
    else:
        out_of_fold = np.full((len(_RIDGE_PENALTIES), *targets.shape), np.nan)
        for fold in problem.make_folds():
            fold_path = RidgePath(inputs[fold.train], targets[fold.train])
            queries = inputs[fold.test]
            out_of_fold[:, fold.test] = [
                fold_path.fit_model(penalty).predict(queries) for penalty in _RIDGE_PENALTIES
            ]
    log_errors = np.log(np.nanmean((out_of_fold - targets) ** 2, axis=1) + 1e-12)
    best_indices = np.argmin(log_errors + log_errors.mean(axis=1, keepdims=True), axis=0)
    return _RIDGE_PENALTIES[best_indices], out_of_fold[best_indices, :, np.arange(targets.shape[1])].T


class TransformedModel(NamedTuple):
    """A model that was fitted on transformed inputs."""

    transformer: Transformer
    model: Predictor

    def predict(self, queries: Floats) -> Floats:
        """Predict [query, target] from untransformed inputs."""
        return self.model.predict(self.transformer.transform(queries))


def fit_transformed(
    transformer: Transformer, learner: BaseLearner, problem: RegressionProblem
) -> BaseLearnerFit:
    """Fit `learner` on the output of `transformer`, and return a model that takes untransformed inputs."""
    fit = learner(problem._replace(inputs=transformer.transform(problem.inputs)))
    return fit._replace(model=TransformedModel(transformer, fit.model))


def fit_on_features(
    create_transformer: Callable[[Floats], Transformer], learner: BaseLearner, problem: RegressionProblem
) -> BaseLearnerFit:
    """Fit a transformer to the inputs, and `learner` on its output."""
    return fit_transformed(create_transformer(problem.inputs), learner, problem)


# The keys are documented, and stored in `members_`. The slowest learners come first, to balance the threads.
BASE_LEARNERS: dict[str, BaseLearner] = {
    "extra-trees": fit_extra_trees,
    "smooth-process": partial(fit_gaussian_process, spec=SMOOTH_PROCESS),
    "rough-process": partial(
        fit_on_features, RankTransformer.from_table, partial(fit_gaussian_process, spec=ROUGH_PROCESS)
    ),
    "whitened-process": partial(
        fit_on_features, PcaWhitener.from_table, partial(fit_gaussian_process, spec=WHITENED_PROCESS)
    ),
    "boosting": fit_boosting,
    "linear": fit_ridge,
}
# These take missing targets, and fit one set of hyperparameters to all targets. The others fit each block.
JOINT_LEARNERS = ("rough-process", "whitened-process")
# On a small table, the stack must prove to be better than the plain average of these.
FALLBACK_LEARNERS = ("extra-trees", "isotropic-process")


def select_base_learners(problem: RegressionProblem) -> dict[str, BaseLearner]:
    """Return `BASE_LEARNERS`, adapted to a small table, or to the trend inputs of a forecast.

    Later rows lie outside the training range of a trend input, so most learners do not get it. Of those that
    do, trees extrapolate the latest level and ridge regression the slope. Stacking weights both.
    """
    if problem.splitter.is_independent and problem.rows_per_target < SMALL_TABLE_ROWS:
        return BASE_LEARNERS | {"isotropic-process": fit_isotropic_process}
    is_trend = find_trend_inputs(problem)
    if not is_trend.any():
        return BASE_LEARNERS
    learners: dict[str, BaseLearner] = {}
    if not is_trend.all():
        for name, learner in BASE_LEARNERS.items():
            learners[name] = partial(fit_transformed, ColumnSelector(~is_trend), learner)
    discretiser = PeriodDiscretiser.from_table(problem.inputs, is_trend)
    linear_selector = ColumnSelector(is_trend | ~_find_low_frequency_inputs(problem))
    return learners | {
        "extra-trees": partial(fit_transformed, discretiser, fit_extra_trees),
        "trend-boosting": partial(fit_transformed, discretiser, fit_boosting),
        "trend-linear": partial(fit_transformed, linear_selector, fit_ridge),
    }


def find_trend_inputs(problem: RegressionProblem) -> Bools:
    """Return a mask [input] of the inputs that are monotonic in time. Only a forecast has any."""
    if not problem.is_forecast or not problem.inputs.size:
        return np.zeros(problem.inputs.shape[1], bool)
    time_order = np.argsort(problem.splitter.block_ids, kind="stable")
    ranks = RankTransformer.from_table(problem.inputs).transform(problem.inputs)[time_order]
    ascending = np.sort(ranks, axis=0)
    products = np.maximum(np.sum(ranks * ascending, axis=0), np.sum(ranks * ascending[::-1], axis=0))
    return products > _MIN_TREND_CORRELATION * np.sum(ranks**2, axis=0)


def _find_low_frequency_inputs(problem: RegressionProblem) -> Bools:
    """Return a mask [input] of the inputs that a cubic in time explains, such as a single seasonal cycle.

    They are confounded with the trend, and would bias its slope.
    """
    powers = np.vander(problem.splitter.block_ids / problem.splitter.block_count, 4)
    residuals = problem.inputs - powers @ np.linalg.lstsq(powers, problem.inputs)[0]
    return residuals.var(axis=0) < _MAX_CUBIC_RESIDUAL_FRACTION * problem.inputs.var(axis=0)

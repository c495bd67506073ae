"""Problem transformation (ST, SST, ERC and RLC): learners and estimators over single-target models.

The single-target model is the engine's bag of REPTrees, or any scikit-learn `base`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lwrdg_cli.engine.arrays import Floats, Ints, TrainingSet
from lwrdg_cli.engine.global_trees import Forest, grow_forest, predict_forest
from lwrdg_cli.engine.target_plan import MultiTargetStrategy, TargetPlan, average_outputs, plan_target_models
from lwrdg_cli.models.base import GlobalRegressor, resolve_seed, resolve_thread_count
from lwrdg_cli.models.learners import FittedLearner, Learner, Model, Transformer
from lwrdg_cli.models.parameters import DEFAULTS, ESTIMATE_FOLD_COUNT, validate_parameter
from lwrdg_cli.models.sklearn_adapter import PerTargetModel, SklearnAdapter
from lwrdg_cli.splitters import Fold, Splitter


@dataclass(frozen=True, eq=False)
class BaggedTreesLearner:
    """The engine's bagged trees as a learner. It is its own identity transformer."""

    category_counts: Ints
    tree_count: int
    seed: int
    thread_count: int

    def fit_transformer(self, training: TrainingSet, weights: Floats | None = None) -> Transformer:
        """Return the identity transformer, since the trees handle nominal and missing inputs."""
        return self

    def transform(self, inputs: Floats) -> Floats:
        """Return `inputs` unchanged."""
        return inputs

    def fit(self, features: Floats, targets: Floats, weights: Floats | None) -> Model:
        """Grow one bag per target. Columns of `features` after the inputs are other targets."""
        category_counts = np.pad(self.category_counts, (0, features.shape[1] - len(self.category_counts)))
        training = TrainingSet(features, category_counts, targets)
        strategies = (MultiTargetStrategy("st"),)
        forest = grow_forest(training, strategies, weights, self.tree_count, self.seed, self.thread_count)
        return _ForestModel(forest, self.thread_count)


@dataclass
class _ForestModel:
    forest: Forest
    thread_count: int

    def predict(self, features: Floats) -> Floats:
        return predict_forest(self.forest, features, self.thread_count)[0]


@dataclass(frozen=True, eq=False)
class StackingLearner:
    """Fits `base` for each target model in the plan of `strategies`: ST, SST or ERC.

    A target model that several strategies need is fitted once. It is trained on the true values of the other
    targets if `folds` is None, on in-sample estimates if it is empty, and else on out-of-fold estimates.
    """

    base: Learner
    strategies: tuple[MultiTargetStrategy, ...]
    seed: int
    folds: list[Fold] | None = None

    def fit_transformer(self, training: TrainingSet, weights: Floats | None = None) -> Transformer:
        """Fit the transformer of `base`."""
        return self.base.fit_transformer(training, weights)

    def fit(self, features: Floats, targets: Floats, weights: Floats | None) -> StackingModel:
        """Fit the target models in the plan's topological order."""
        plan = plan_target_models(self.strategies, targets.shape[1], self.seed)
        dependency_indices = {index for step in plan.steps for index in step.dependencies}
        meta_features = targets.T[[step.target for step in plan.steps]]
        models = []
        for index, step in enumerate(plan.steps):
            step_features = np.hstack([features, meta_features[list(step.dependencies)].T])
            target = targets[:, [step.target]]
            step_weights = weights if step.weighted else None
            models.append(self.base.fit(step_features, target, step_weights))
            if self.folds is not None and index in dependency_indices:
                meta_features[index] = self._estimate_target(models[-1], step_features, target, step_weights)
        return StackingModel(plan, models)

    def _estimate_target(
        self, model: Model, features: Floats, target: Floats, weights: Floats | None
    ) -> Floats:
        if not self.folds:
            return model.predict(features)[:, 0]
        estimates = np.empty(len(features))
        for fold in self.folds:
            fold_weights = None if weights is None else weights[fold.train]
            fold_model = self.base.fit(features[fold.train], target[fold.train], fold_weights)
            estimates[fold.test] = fold_model.predict(features[fold.test])[:, 0]
        return estimates


def make_estimate_folds(estimates: str | None, splitter: Splitter) -> list[Fold] | None:
    """Return the `folds` of `StackingLearner` for the parameter `estimates`.

    Every row needs an estimate, so a time series is split into contiguous folds, not expanding windows.
    """
    if estimates is None:
        return None
    return Splitter(splitter.block_ids).split_folds(ESTIMATE_FOLD_COUNT) if estimates == "cv" else []


@dataclass
class StackingModel:
    """A plan with the fitted model of each of its entries."""

    plan: TargetPlan
    models: list[Model]

    def predict(self, features: Floats) -> Floats:
        """Predict [row, target] with the first strategy."""
        return self.predict_strategies(features)[0]

    def predict_strategies(self, features: Floats) -> Floats:
        """Predict [strategy, row, target]."""
        estimates = np.empty((len(self.models), len(features)))
        for estimate, step, model in zip(estimates, self.plan.steps, self.models, strict=True):
            estimate[:] = model.predict(np.hstack([features, estimates[list(step.dependencies)].T]))[:, 0]
        return average_outputs(self.plan, estimates)


def draw_combinations(target_count: int, combination_count: int, seed: int) -> Floats:
    """Draw the coefficients [target, combination]. A combination has two of the least used targets."""
    if target_count == 1:
        return np.ones((1, 1))
    generator = np.random.RandomState(seed % 2**32)  # NumPy guarantees that this stream is stable
    # Fewer combinations than targets could not be decoded.
    coefficients = np.zeros((target_count, max(combination_count, target_count)))
    use_counts = np.zeros(target_count)
    for combination in coefficients.T:
        target_indices = np.argsort(use_counts + generator.uniform(size=target_count))[:2]
        combination[target_indices] = generator.uniform(size=2)
        use_counts[target_indices] += 1
    return coefficients


class _BaseTransformationRegressor(GlobalRegressor):
    def __init__(
        self, base: Any = None, trees: int = DEFAULTS.trees, random_state: Any = 1, n_jobs: int | None = None
    ) -> None:
        self.base = base
        self.trees = trees
        self.random_state = random_state
        self.n_jobs = n_jobs

    def _create_base_learner(self, training: TrainingSet, seed: int) -> Learner:
        if self.base is not None:
            return SklearnAdapter(self.base, seed)
        tree_count = validate_parameter("trees", self.trees)
        return BaggedTreesLearner(
            training.category_counts, tree_count, seed, resolve_thread_count(self.n_jobs)
        )


class SingleTarget(_BaseTransformationRegressor):
    """ST: one model per target. `StackedSingleTarget` describes the parameters."""

    estimates: str | None = None

    @property
    def shares_targets(self) -> bool:
        """False for ST, and True for SST and ERC."""
        return self.get_strategy() != MultiTargetStrategy("st")

    def get_strategy(self) -> MultiTargetStrategy:
        """Return the strategy that plans the target models."""
        return MultiTargetStrategy("st")

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        strategies = (self.get_strategy(),)
        seed = resolve_seed(self.random_state)
        base = self._create_base_learner(training, seed)
        folds = make_estimate_folds(validate_parameter("estimates", self.estimates), splitter)
        if isinstance(base, BaggedTreesLearner) and folds is None:
            # Grown in one call, the models of a target share their nodes.
            self.model_ = grow_forest(training, strategies, weights, base.tree_count, seed, base.thread_count)
        else:
            self.model_ = FittedLearner(StackingLearner(base, strategies, seed, folds), training, weights)

    def _predict(self, queries: Floats) -> Floats:
        if isinstance(self.model_, FittedLearner):
            return self.model_.predict(queries)
        return predict_forest(self.model_, queries, resolve_thread_count(self.n_jobs))[0]


class BaggedREPTrees(SingleTarget):
    """Single-target regression (ST): for each target, a bag of Weka's pruned regression trees.

    Parameters
    ----------
    trees : int, default=100
        The number of trees in each bag.
    random_state : int, RandomState or None, default=1
        The seed of the bags. 1 is the paper's.
    n_jobs : int, default=None
        The number of threads; None for all cores. It never changes a prediction.

    Examples
    --------
    >>> from lwrdg_cli import BaggedREPTrees
    >>> X, Y = [[1], [2], [3], [4]], [[1, 8], [2, 6], [3, 4], [4, 2]]
    >>> BaggedREPTrees().fit(X, Y).predict([[2.5]]).shape
    (1, 2)
    """

    base = None

    def __init__(self, trees: int = DEFAULTS.trees, random_state: Any = 1, n_jobs: int | None = None) -> None:
        self.trees = trees
        self.random_state = random_state
        self.n_jobs = n_jobs


class StackedSingleTarget(SingleTarget):
    """Stacked single-target regression (SST).

    A model per target, then a second one that also has the other targets as inputs. Both use `sample_weight`.

    Parameters
    ----------
    base : regressor, default=None
        A scikit-learn regressor to fit in place of each bag of REPTrees.
    trees : int, default=100
        The number of trees in each bag.
    random_state : int, RandomState or None, default=1
        The seed of the bags, and of a `base` that has none. 1 is the paper's.
    n_jobs : int, default=None
        The number of threads; None for all cores. It never changes a prediction.
    estimates : {None, "train", "cv"}, default=None
        The values of the other targets in training: the true values, as in the paper; in-sample
        predictions; or out-of-fold predictions from 10-fold cross-validation.

    Examples
    --------
    >>> from lwrdg_cli import StackedSingleTarget
    >>> X, Y = [[1], [2], [3], [4]], [[1, 8], [2, 6], [3, 4], [4, 2]]
    >>> StackedSingleTarget().fit(X, Y).predict([[2.5]]).shape
    (1, 2)
    """

    def __init__(
        self,
        base: Any = None,
        trees: int = DEFAULTS.trees,
        random_state: Any = 1,
        n_jobs: int | None = None,
        estimates: str | None = None,
    ) -> None:
        super().__init__(base, trees, random_state, n_jobs)
        self.estimates = estimates

    def get_strategy(self) -> MultiTargetStrategy:
        """Return SST, with sample weights in both stages."""
        return MultiTargetStrategy("sst", weighted_second_stage=True)


class EnsembleOfRegressorChains(SingleTarget):
    """An ensemble of regressor chains (ERC).

    The mean of several random chains, in which each target's model also has the earlier targets as inputs.

    Parameters
    ----------
    base : regressor, default=None
        A scikit-learn regressor to fit in place of each bag of REPTrees.
    chains : int, default=10
        The number of chains, if the targets have that many orders.
    trees : int, default=100
        The number of trees in each bag.
    random_state : int, RandomState or None, default=1
        The seed of the bags and chains, and of a `base` that has none. 1 is the paper's.
    n_jobs : int, default=None
        The number of threads; None for all cores. It never changes a prediction.
    estimates : {None, "train", "cv"}, default=None
        The values of the other targets in training: the true values, as in the paper; in-sample
        predictions; or out-of-fold predictions from 10-fold cross-validation.

    Examples
    --------
    >>> from lwrdg_cli import EnsembleOfRegressorChains
    >>> X, Y = [[1], [2], [3], [4]], [[1, 8], [2, 6], [3, 4], [4, 2]]
    >>> EnsembleOfRegressorChains().fit(X, Y).predict([[2.5]]).shape
    (1, 2)
    """

    def __init__(
        self,
        base: Any = None,
        chains: int = DEFAULTS.chains,
        trees: int = DEFAULTS.trees,
        random_state: Any = 1,
        n_jobs: int | None = None,
        estimates: str | None = None,
    ) -> None:
        super().__init__(base, trees, random_state, n_jobs)
        self.chains = chains
        self.estimates = estimates

    def get_strategy(self) -> MultiTargetStrategy:
        """Return ERC, with the validated number of chains."""
        return MultiTargetStrategy("erc", chains=validate_parameter("chains", self.chains))


class RandomLinearCombinations(_BaseTransformationRegressor):
    """Random linear target combinations (RLC; Tsoumakas et al., 2014).

    A model for each of many random sums of two targets. Least squares recovers the targets.

    Parameters
    ----------
    base : regressor, default=None
        A scikit-learn regressor to fit in place of each bag of REPTrees.
    combinations : int, default=100
        The number of sums, and no fewer than there are targets. A single target gets one model.
    trees : int, default=100
        The number of trees in each bag.
    random_state : int, RandomState or None, default=1
        The seed of the sums and bags, and of a `base` that has none.
    n_jobs : int, default=None
        The number of threads; None for all cores. It never changes a prediction.

    Examples
    --------
    >>> from lwrdg_cli import RandomLinearCombinations
    >>> X, Y = [[1], [2], [3], [4]], [[1, 8], [2, 6], [3, 4], [4, 2]]
    >>> RandomLinearCombinations().fit(X, Y).predict([[2.5]]).shape
    (1, 2)
    """

    shares_targets = True  # each model is fitted on a sum of targets

    def __init__(
        self,
        base: Any = None,
        combinations: int = DEFAULTS.combinations,
        trees: int = DEFAULTS.trees,
        random_state: Any = 1,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(base, trees, random_state, n_jobs)
        self.combinations = combinations

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        """Fit a model for each combination of the targets, which are first scaled to [0, 1]."""
        seed = resolve_seed(self.random_state)
        combination_count = validate_parameter("combinations", self.combinations)
        base = self._create_base_learner(training, seed)
        self.transformer_ = base.fit_transformer(training, weights)
        features = self.transformer_.transform(training.inputs)
        self.minima_ = training.targets.min(axis=0)
        ranges = np.ptp(training.targets, axis=0)
        coefficients = draw_combinations(len(ranges), combination_count, seed)
        combinations = (training.targets - self.minima_) / np.where(ranges > 0, ranges, 1) @ coefficients
        # Separately even for the trees, whose split search would otherwise scan all other combinations.
        self.model_ = PerTargetModel(
            [base.fit(features, column[:, None], weights) for column in combinations.T]
        )
        self.decoding_matrix_ = np.linalg.pinv(coefficients) * ranges  # [combination, target]

    def _predict(self, queries: Floats) -> Floats:
        combinations = self.model_.predict(self.transformer_.transform(queries))
        return self.minima_ + combinations @ self.decoding_matrix_

"""The global baselines, and the wrapper that fits any scikit-learn regressor on an encoded table."""

from collections.abc import Sequence
from itertools import groupby
from math import ceil
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags

from lwrdg_cli.engine.arrays import Floats, Ints, TrainingSet, compute_scale_exponents
from lwrdg_cli.metrics import compute_target_means
from lwrdg_cli.models.base import (
    FitSummary,
    GlobalRegressor,
    resolve_seed,
    resolve_thread_count,
    select_training_rows,
)
from lwrdg_cli.models.encoding import NumericEncoder
from lwrdg_cli.models.learners import (
    LINEAR_LEARNERS,
    FittedLearner,
    LinearLearner,
    Model,
    PolynomialLearner,
    fit_linear_models,
    get_learner_family,
)
from lwrdg_cli.models.parameters import BOOSTING_TUNING_TARGETS, DEFAULTS, validate_parameter
from lwrdg_cli.models.sklearn_adapter import SklearnAdapter, clone_with_seed, is_single_output
from lwrdg_cli.models.tuning import build_validation_curves, select_candidates
from lwrdg_cli.splitters import Splitter

# scikit-learn's trees cast inputs to float32, and treat values within 1e-7 as equal. At a magnitude of 2**24,
# that threshold is the size of float64 rounding error.
_FOREST_INPUT_EXPONENT = 24

_LEAF_SIZES = (20, 4, 80)  # the first, scikit-learn's default, wins a tie
_BOOSTING_TUNING_FOLDS = 3
_BOOSTING_STEP_FACTOR = 5  # tuning takes steps that are this many times larger and fewer
_MIN_BOOSTING_BINS = 32
_ROWS_PER_BIN = 8


class TrainingMean(GlobalRegressor):
    """Predicts each target's training mean: the baseline, whose aRRMSE is 1."""

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        targets = training.targets
        self.means_ = compute_target_means(targets) if weights is None else np.average(targets, 0, weights)

    def _predict(self, queries: Floats) -> Floats:
        return np.tile(self.means_, (len(queries), 1))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True
        return tags


class LeastSquares(GlobalRegressor):
    """A polynomial fitted by least squares.

    Parameters
    ----------
    degree : int or list of int, default=1
        A list is tuned by the aRRMSE over all rows of the inner folds.
    tuning_folds : int, default=5
        The number of inner folds.

    Attributes
    ----------
    degree_ : int
        The degree in use.
    validation_ : dict
        Under "degree", the inner aRRMSE of each, if there were several.
    """

    def __init__(self, degree: Any = 1, tuning_folds: int = DEFAULTS.tuning_folds) -> None:
        self.degree = degree
        self.tuning_folds = tuning_folds

    @property
    def is_tuned(self) -> bool:
        """Whether there are several degrees to select from."""
        return np.size(self.degree) > 1

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        degrees = validate_parameter("degree", self.degree)
        fold_count = validate_parameter("tuning_folds", self.tuning_folds)
        if len(degrees) > 1:
            PolynomialLearner(degrees[-1]).fit_transformer(training)  # rejects too many terms before any fit
        self.model_, self.summary_ = _tune_linear_model(
            PolynomialLearner, degrees, training, weights, splitter, fold_count
        )
        self.degree_ = self.summary_.details["degree"]
        self.validation_ = self.summary_.validation


class PathRegressor(GlobalRegressor):
    """The global methods `ridge` and `pls`. `values` are the candidates for "alpha" or "components"."""

    def __init__(
        self, regressor: str = "pls", values: Any = 1, tuning_folds: int = DEFAULTS.tuning_folds
    ) -> None:
        self.regressor = regressor
        self.values = values
        self.tuning_folds = tuning_folds

    @property
    def is_tuned(self) -> bool:
        """Whether there are several values to select from."""
        return np.size(self.values) > 1

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        learner_class = LINEAR_LEARNERS[self.regressor]
        values = validate_parameter(learner_class.parameter_name, self.values)
        self.model_, self.summary_ = _tune_linear_model(
            learner_class, values, training, weights, splitter, self.tuning_folds
        )


def _tune_linear_model(
    learner_class: type[LinearLearner],
    values: Sequence[Any],
    training: TrainingSet,
    weights: Floats | None,
    splitter: Splitter,
    fold_count: int,
) -> tuple[Model, FitSummary]:
    """Select one of the `values` of the learner's parameter on inner folds, and fit it on all rows."""

    def predict_fold(values: list[Any], training_indices: Ints, validation_indices: Ints) -> Floats:
        fold = select_training_rows(training, training_indices)
        fold_weights = None if weights is None else weights[training_indices]
        models = []
        for _, learners in groupby(map(learner_class, values), get_learner_family):
            models += fit_linear_models(list(learners), fold, fold_weights)
        return np.array([model.predict(training.inputs[validation_indices]) for model in models])

    [selection] = select_candidates([values], predict_fold, training.targets, splitter, fold_count)
    [model] = fit_linear_models([learner_class(selection.best)], training, weights)
    name = learner_class.parameter_name
    curves = build_validation_curves(**{name: selection.scores})
    return model, FitSummary(validation=curves, details={name: selection.best})


class StandardisedForest(GlobalRegressor):
    """One scikit-learn forest on all targets, which are standardised to weigh equally in each split.

    Each input is rescaled by a power of two, so that its unit does not affect the splits.
    """

    def __init__(self, estimator: Any, random_state: Any = 1, n_jobs: int | None = None) -> None:
        self.estimator = estimator
        self.random_state = random_state
        self.n_jobs = n_jobs

    @property
    def shares_targets(self) -> bool:
        """True, since each split is chosen for all targets."""
        return True

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        self.numeric_encoder_ = NumericEncoder(training.inputs, training.category_counts, keep_missing=True)
        features = self.numeric_encoder_.transform(training.inputs)
        self.exponents_ = compute_scale_exponents(features, _FOREST_INPUT_EXPONENT)
        self.scaler_ = StandardScaler().fit(training.targets, sample_weight=weights)
        targets = np.asarray(self.scaler_.transform(training.targets))
        self.forest_ = clone_with_seed(self.estimator, resolve_seed(self.random_state))
        self.forest_.set_params(n_jobs=self.forest_.n_jobs or resolve_thread_count(self.n_jobs))
        self.forest_.fit(
            self._rescale_features(features), targets if targets.shape[1] > 1 else targets[:, 0], weights
        )
        self.forest_.set_params(n_jobs=1)  # threads would sum the trees in a non-deterministic order

    def _predict(self, queries: Floats) -> Floats:
        z_scores = self.forest_.predict(self._rescale_features(self.numeric_encoder_.transform(queries)))
        return self.scaler_.inverse_transform(z_scores.reshape(len(queries), -1))

    def _rescale_features(self, features: Floats) -> Floats:
        """Rescale `features`, and clip them beyond the training range so that float32 cannot overflow."""
        limit = 2.0 ** (_FOREST_INPUT_EXPONENT + 1)
        with np.errstate(over="ignore"):
            return np.clip(np.ldexp(features, self.exponents_), -limit, limit)


class EncodedRegressor(GlobalRegressor):
    """Any scikit-learn regressor, on nominal and missing inputs and any number of targets."""

    def __init__(self, estimator: Any, random_state: Any = 1) -> None:
        self.estimator = estimator
        self.random_state = random_state

    @property
    def shares_targets(self) -> bool:
        """Whether the regressor may take several targets."""
        return not is_single_output(self.estimator)

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        learner = SklearnAdapter(self.estimator, resolve_seed(self.random_state))
        self.model_ = FittedLearner(learner, training, weights)


class TunedBoosting(EncodedRegressor):
    """The histogram booster `estimator` for each target, with one `min_samples_leaf` tuned for all.

    Tuning uses a few evenly spaced targets, and a coarser booster with fewer and larger steps.
    """

    is_tuned = True

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        seed = resolve_seed(self.random_state)
        row_count, target_count = training.targets.shape
        columns = np.linspace(0, target_count - 1, min(target_count, BOOSTING_TUNING_TARGETS)).astype(int)
        sample = training._replace(targets=training.targets[:, columns])
        coarse_booster = clone(self.estimator).set_params(
            max_iter=ceil(self.estimator.max_iter / _BOOSTING_STEP_FACTOR),
            learning_rate=min(self.estimator.learning_rate * _BOOSTING_STEP_FACTOR, 0.5),
            max_bins=min(self.estimator.max_bins, _MIN_BOOSTING_BINS),
        )

        def predict_fold(leaf_sizes: list[int], training_indices: Ints, validation_indices: Ints) -> Floats:
            fold = select_training_rows(sample, training_indices)
            fold_weights = None if weights is None else weights[training_indices]
            predictions = []
            for leaf_size in leaf_sizes:
                learner = SklearnAdapter(coarse_booster.set_params(min_samples_leaf=leaf_size), seed)
                model = FittedLearner(learner, fold, fold_weights)
                predictions.append(model.predict(training.inputs[validation_indices]))
            return np.array(predictions)

        [selection] = select_candidates(
            [_LEAF_SIZES], predict_fold, sample.targets, splitter, _BOOSTING_TUNING_FOLDS
        )
        self.summary_ = FitSummary(details={"chosen": {"min_samples_leaf": selection.best}})
        # On a small table, most of the time would go to scanning bins that hold one row.
        bin_count = min(self.estimator.max_bins, max(row_count // _ROWS_PER_BIN, _MIN_BOOSTING_BINS))
        booster = clone(self.estimator).set_params(min_samples_leaf=selection.best, max_bins=bin_count)
        self.model_ = FittedLearner(SklearnAdapter(booster, seed), training, weights)

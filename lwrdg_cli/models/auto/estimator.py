"""The scikit-learn estimators: encode the inputs, remove outliers, fit the base learners, and stack them."""

import logging
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from lwrdg_cli.engine.arrays import Bools, Floats, TrainingSet
from lwrdg_cli.metrics import compute_target_means, count_observed
from lwrdg_cli.models.auto.base_learners import fit_ridge, select_base_learners
from lwrdg_cli.models.auto.local_learners import (
    select_local_learners,
    select_spectrum_learners,
    tabulate_neighbours,
)
from lwrdg_cli.models.auto.outliers import compute_residuals, find_outliers, winsorise_targets
from lwrdg_cli.models.auto.problem import (
    BaseLearner,
    RegressionProblem,
    find_target_blocks,
    replace_single_block,
)
from lwrdg_cli.models.auto.spectra import detect_spectrum
from lwrdg_cli.models.auto.stacking import (
    blend_predictions,
    compute_stacking_weights,
    find_drop_reasons,
    fit_ensemble,
)
from lwrdg_cli.models.auto.transformers import CategoryEffects, Standardiser
from lwrdg_cli.models.auto_budget import MAX_ONE_HOT_CATEGORIES, MIN_ROWS
from lwrdg_cli.models.base import (
    BaseTabularRegressor,
    FitSummary,
    resolve_seed,
    resolve_thread_count,
    select_training_rows,
)
from lwrdg_cli.models.encoding import NumericEncoder
from lwrdg_cli.models.linear import get_threadpool_controller
from lwrdg_cli.models.local import BaseLocalRegressor
from lwrdg_cli.models.target_bounds import infer_target_bounds
from lwrdg_cli.splitters import GroupSplitter, Splitter

_logger = logging.getLogger(__name__)

_MIN_UNPOOLED_FRACTION = 0.01  # of the rows: a category so frequent always gets a one-hot column
_POOLED_CODE = -1


class AutoRegressor(BaseTabularRegressor):
    """A stack of trees, Gaussian processes and ridge regression, weighted per target by out-of-fold error.

    There is nothing to tune. If `fit` gets the rows' `groups` or `time`, the weights minimise the error on
    unseen groups or on later rows.

    Parameters
    ----------
    random_state : int, RandomState or None, default=1
        The seed of the trees and of the inner folds.
    n_jobs : int or None, default=None
        The number of threads; None is all cores. It changes the time, never the predictions.

    Attributes
    ----------
    members_ : dict
        Under "weights", each base learner's weight for each target, with the training mean as "mean". Under
        "dropped", the base learners that were not fitted, each with the reason. Under "outliers", for each
        target, the indices of the training rows that were removed for an outlying value of that target.
    n_features_in_ : int
        The number of columns of `X`.
    feature_names_in_ : ndarray of str
        Their names, if `X` had them.

    Examples
    --------
    >>> from sklearn.datasets import load_linnerud
    >>> from lwrdg_cli import AutoRegressor
    >>> X, Y = load_linnerud(return_X_y=True)
    >>> AutoRegressor().fit(X, Y).predict(X[:2]).shape
    (2, 3)
    """

    _method_name = "auto"
    accepts_missing_targets: ClassVar[bool] = True

    def __init__(self, random_state: Any = 1, n_jobs: int | None = None) -> None:
        self.random_state = random_state
        self.n_jobs = n_jobs

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        seed = resolve_seed(self.random_state) % 2**32
        self.preprocessor_ = InputPreprocessor.from_training(training, splitter)
        is_outlier = find_outliers(self.preprocessor_.transform(training.inputs), training.targets, seed)
        targets = training.targets.copy()
        for block in find_target_blocks(targets):
            outlier_rows = np.flatnonzero(is_outlier[:, block.columns].any(axis=1))
            targets[block._replace(rows=outlier_rows).cells] = np.nan
        self.inlier_rows_ = np.flatnonzero(~np.isnan(targets).all(axis=1))
        if is_outlier.any():
            training = select_training_rows(training._replace(targets=targets), self.inlier_rows_)
            splitter = splitter.select_rows(self.inlier_rows_)
            self.preprocessor_ = InputPreprocessor.from_training(training, splitter)
        problem = self._create_problem(training, replace_single_block(splitter, len(training.targets)), seed)
        drop_reasons = self._fit_stack(problem, training)
        _logger.info("%s", _describe_learners(self._method_name, list(self.ensemble_.models), drop_reasons))
        row_indices = self.training_row_indices_
        row_indices = np.arange(len(is_outlier)) if row_indices is None else row_indices
        self.members_ = {
            "weights": self._map_weights_by_name(),
            "dropped": drop_reasons,
            "outliers": [row_indices[column].tolist() for column in is_outlier.T],
        }

    def _create_problem(self, training: TrainingSet, splitter: Splitter, seed: int) -> RegressionProblem:
        """Standardise the training rows, and set the attributes that `_predict` needs to unscale."""
        # Predictions are centred on the means before winsorising, so that it does not bias them.
        self.target_means_ = compute_target_means(training.targets)
        self.target_bounds_ = infer_target_bounds(training.targets)
        inputs = self.preprocessor_.transform(training.inputs)
        targets = winsorise_targets(inputs, training.targets, seed)
        targets[:, count_observed(targets) < MIN_ROWS] = np.nan  # such a target is predicted by its mean
        standardiser = Standardiser.from_table(targets)
        self.is_varying_target_ = standardiser.is_varying
        self.target_scales_ = standardiser.scales
        target_origins = -standardiser.means / standardiser.scales
        spectrum = detect_spectrum(inputs, self.preprocessor_.standardiser)
        return RegressionProblem(
            inputs, standardiser.transform(targets), target_origins, splitter, seed, spectrum
        )

    def _fit_stack(self, problem: RegressionProblem, training: TrainingSet) -> dict[str, str]:
        """Fit the category effects, the base learners and the weights. Return why any learner was dropped.

        This is backfitting. The base learners get the targets without the effects that ridge regression's
        residuals show, and the final effects come from the stack's residuals.
        """
        counts = {
            column: int(training.category_counts[column]) for column in self.preprocessor_.frequent_codes
        }
        residuals = np.zeros_like(problem.targets)
        if counts:
            residuals += compute_residuals(fit_ridge, problem.inputs, problem.targets, problem.seed)
        _, offsets = CategoryEffects.from_residuals(training.inputs, counts, residuals)
        problem = problem._replace(targets=problem.targets - offsets)
        learners = self._select_learners(problem)
        drop_reasons = find_drop_reasons(list(learners), problem)
        learners = {name: learner for name, learner in learners.items() if name not in drop_reasons}
        self.ensemble_, blocks = fit_ensemble(problem, learners, resolve_thread_count(self.n_jobs))
        self.weights_ = np.zeros((len(self.ensemble_.names), len(self.target_scales_)))
        for block, out_of_fold in blocks:
            self.weights_[:, block.columns] = weights = compute_stacking_weights(out_of_fold)
            if problem.splitter.is_independent:  # otherwise the residuals also hold each fold's drift
                predictions = blend_predictions(weights, out_of_fold.predictions)
                residuals[block.cells] = out_of_fold.targets + offsets[block.cells] - predictions
        self.category_effects_, _ = CategoryEffects.from_residuals(training.inputs, counts, residuals)
        return drop_reasons

    def get_fit_summary(self) -> FitSummary:
        """Return `members_`, for the record of a run."""
        return FitSummary(details={"members": self.members_})

    def _select_learners(self, problem: RegressionProblem) -> dict[str, BaseLearner]:
        return select_base_learners(problem) | select_spectrum_learners(problem)

    def _predict(self, queries: Floats) -> Floats:
        z_scores = self.ensemble_.predict(self.preprocessor_.transform(queries), self.weights_)
        z_scores += self.category_effects_.predict(queries)
        predictions = np.tile(self.target_means_, (len(z_scores), 1))
        predictions[:, self.is_varying_target_] += z_scores * self.target_scales_
        return np.clip(predictions, *self.target_bounds_)

    def _map_weights_by_name(self) -> dict[str, list[float]]:
        """Map each base learner, and "mean", to its weights for all targets."""
        weights = np.zeros((len(self.weights_), len(self.target_means_)))
        weights[:, self.is_varying_target_] = self.weights_
        learner_weights = dict(zip(self.ensemble_.names, weights.tolist(), strict=True))
        return learner_weights | {"mean": np.maximum(1 - weights.sum(axis=0), 0).tolist()}


class LocalAutoRegressor(AutoRegressor, BaseLocalRegressor):
    """A stack of local models on learned metrics, weighted per target by out-of-fold error.

    For each query, Gaussian processes, ridge regressions and means are fitted on its nearest training rows.
    There is nothing to tune. If `fit` gets the rows' `groups` or `time`, the weights minimise the error on
    unseen groups or on later rows.

    Parameters
    ----------
    random_state : int, RandomState or None, default=1
        The seed of the trees, the metrics and the inner folds.
    n_jobs : int or None, default=None
        The number of threads; None is all cores. It changes the time, never the predictions.

    Attributes
    ----------
    members_ : dict
        As for `AutoRegressor`. The keys of "weights" have the form "metric/local model".
    n_features_in_ : int
        The number of columns of `X`.
    feature_names_in_ : ndarray of str
        Their names, if `X` had them.

    Examples
    --------
    >>> from sklearn.datasets import load_linnerud
    >>> from lwrdg_cli import LocalAutoRegressor
    >>> X, Y = load_linnerud(return_X_y=True)
    >>> LocalAutoRegressor().fit(X, Y).predict(X[:2]).shape
    (2, 3)
    """

    _method_name = "local-auto"
    accepts_missing_targets = False

    def _select_learners(self, problem: RegressionProblem) -> dict[str, BaseLearner]:
        return select_local_learners(problem)

    def _list_neighbours(self, queries: Floats) -> pd.DataFrame:
        """Average each row's weight over the local models. The training mean has no neighbours."""
        if not self.weights_.any():
            return pd.DataFrame({"query": [], "row": []}, dtype=np.int64).assign(distance=0.0, weight=0.0)
        variant_weights = self.weights_.sum(axis=1) / self.weights_.sum()
        models = self.ensemble_.models.values()
        with get_threadpool_controller().limit(limits=1):
            table = tabulate_neighbours(models, variant_weights, self.preprocessor_.transform(queries))
        return table.assign(row=self.inlier_rows_[table["row"]])


class InputPreprocessor(NamedTuple):
    """Pooling of rare categories, column selection, one-hot encoding and imputation, and standardisation."""

    frequent_codes: dict[int, Floats]  # by column with too many categories: those that are not pooled
    is_selected: Bools  # [column]
    encoder: NumericEncoder
    standardiser: Standardiser

    @classmethod
    def from_training(cls, training: TrainingSet, splitter: Splitter) -> Self:
        """Fit to the training rows.

        With a group splitter, a nominal input is dropped if each of its categories occurs in only one group,
        because a new group will have a new category.
        """
        is_selected = np.ones(len(training.category_counts), bool)
        if isinstance(splitter, GroupSplitter):
            for column in np.flatnonzero(training.category_counts):
                group_counts = pd.Series(splitter.block_ids).groupby(training.inputs[:, column]).nunique()
                is_selected[column] = group_counts.max() > 1
        frequent_codes: dict[int, Floats] = {}
        for column in np.flatnonzero(is_selected & (training.category_counts > 0)):
            counts = pd.Series(training.inputs[:, column]).value_counts()
            if len(counts) > MAX_ONE_HOT_CATEGORIES:
                is_frequent = counts >= _MIN_UNPOOLED_FRACTION * len(training.inputs)
                frequent_codes[int(column)] = counts.index[is_frequent].to_numpy()
        inputs = _pool_categories(training.inputs, frequent_codes)[:, is_selected]
        encoder = NumericEncoder(inputs, training.category_counts[is_selected])
        standardiser = Standardiser.from_table(encoder.transform(inputs), equalise_binary=True)
        return cls(frequent_codes, is_selected, encoder, standardiser)

    def transform(self, inputs: Floats) -> Floats:
        """Return the z-scores [row, feature] that the base learners take."""
        inputs = _pool_categories(inputs, self.frequent_codes)[:, self.is_selected]
        return self.standardiser.transform(self.encoder.transform(inputs))


def _pool_categories(inputs: Floats, frequent_codes: dict[int, Floats]) -> Floats:
    """Return a copy in which each column of `frequent_codes` has one code for all other values, NaN too."""
    inputs = inputs.copy()
    for column, codes in frequent_codes.items():
        inputs[~np.isin(inputs[:, column], codes), column] = _POOLED_CODE
    return inputs


def _describe_learners(method_name: str, names: list[str], drop_reasons: dict[str, str]) -> str:
    """Format the log message. It holds no weights, so it is equal for all folds, and a run logs it once."""
    clauses = [f"{method_name} stacks {', '.join([*names, 'mean'])}"]
    for reason in dict.fromkeys(drop_reasons.values()):
        dropped_names = [name for name in drop_reasons if drop_reasons[name] == reason]
        clauses.append(f"dropped {', '.join(dropped_names)} ({reason})")
    return "; ".join(clauses)

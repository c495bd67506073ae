"""The estimators' base classes, which convert between scikit-learn's conventions and the engine's arrays."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin, clone
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from lwrdg_cli.engine.arrays import Bools, Floats, Ints, TrainingSet
from lwrdg_cli.errors import UserError
from lwrdg_cli.metrics import align_columns
from lwrdg_cli.models.encoding import (
    TableEncoder,
    convert_to_pandas,
    convert_to_timestamps,
    detect_date_format,
)
from lwrdg_cli.models.split_selection import (
    Rows,
    SplitChoice,
    detect_time_column,
    select_splitter,
    wrap_encoded_inputs,
)
from lwrdg_cli.models.tuning import ValidationCurves
from lwrdg_cli.resources import count_available_cores
from lwrdg_cli.splitters import GroupSplitter, PreshuffledSplitter, Splitter, TimeSeriesSplitter

# Of a target's training rows, for a model that shares information between targets.
MAX_IMPUTED_FRACTION = 0.1


@dataclass(frozen=True)
class FitSummary:
    """What a fit selected, as a run records it."""

    k: int | None = None
    validation: ValidationCurves = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # JSON: "degree", "members", "chosen" or "groups"


class TargetGroup(NamedTuple):
    """Some of the targets, and the estimator that is fitted on them."""

    target_indices: Ints
    estimator: BaseTabularRegressor


class BaseTabularRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A regressor for one or more targets, on arrays or DataFrames with nominal and missing inputs.

    A subclass implements `_fit` and `_predict`. If targets have missing values, they are partitioned into
    groups by `group_targets`, and a copy of the estimator is fitted on each group's rows.

    Attributes
    ----------
    target_groups_ : list of TargetGroup
        The fit of each group. It is empty if one fit, that of this estimator, has all targets.
    training_row_indices_ : ndarray of int or None
        The rows of `X` that `_fit` received, or None for all rows.
    novelty_rule_ : object
        Set only if `fit` detected groups or serial order, and so tuned this estimator for novel rows.
    in_distribution_estimator_ : estimator
        Set with `novelty_rule_`. It is tuned as for independent rows, and predicts all other rows.
    """

    # Whether `_fit` takes NaN in its targets. Each row and each target that it gets has a value.
    accepts_missing_targets: ClassVar[bool] = False
    target_groups_: list[TargetGroup]

    @property
    def shares_targets(self) -> bool:
        """Whether a target's model can depend on the other targets, so that separate fits would differ."""
        return False

    @property
    def is_tuned(self) -> bool:
        """Whether the fit makes a choice by inner cross-validation, so that the split is worth selecting."""
        return True

    def fit(self, X: Any, y: Any, *, groups: Any = None, time: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array or DataFrame of shape (n_samples, n_features)
            NaN is a missing value. A DataFrame's categorical and text columns are nominal.
        y : array or DataFrame of shape (n_samples,) or (n_samples, n_targets)
            NaN is a missing value. Each target learns from all rows that have it.
        groups : array of shape (n_samples,), default=None
            Inner cross-validation keeps the rows of a group together, and so tunes for unseen groups.
            It takes precedence over `time`.
        time : array of shape (n_samples,) or False, default=None
            When each row was observed: numbers, datetimes, or dates as text. Inner cross-validation then
            trains on earlier rows and tests on later ones. None uses the date column of `X`, if it has
            one. With no `groups` and no time, groups and serial order are detected from the data. False
            detects nothing, and treats the rows as independent.

        Returns
        -------
        self : object
            The fitted model.
        """
        return self._fit_selected_split(X, y, groups, time)

    def fit_with_splitter(self, X: Any, y: Any, splitter: Splitter | None) -> Self:
        """Fit, with inner cross-validation on the folds of `splitter`. None means independent rows.

        Unlike `fit`, it accepts a target with no value, as a fold may have, and then predicts NaN for it.
        """
        training, splitter = self._read_training(X, y, splitter)
        self._fit_groups(training, None, splitter)
        return self

    def _fit(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        """Fit on encoded rows. `weights` are positive, and only a `GlobalRegressor` gets any."""
        raise NotImplementedError

    def _fit_groups(self, training: TrainingSet, weights: Floats | None, splitter: Splitter) -> None:
        """Fit each group of targets on the rows that have a value of it and a weight other than 0."""
        is_observed = ~np.isnan(training.targets)
        if weights is not None:
            is_observed[weights == 0] = False
        if is_observed.all() and weights is None:
            self._fit(training, weights, splitter)
            return
        unfitted = copy(self)

        def fit_group(estimator: BaseTabularRegressor, target_indices: Ints) -> BaseTabularRegressor:
            row_indices = np.flatnonzero(is_observed[:, target_indices].any(axis=1))
            targets = training.targets[np.ix_(row_indices, target_indices)]
            group = TrainingSet(training.inputs[row_indices], training.category_counts, targets)
            group_splitter = splitter.select_rows(row_indices)
            is_missing = np.isnan(targets)
            if is_missing.any() and not self.accepts_missing_targets:
                # The same method imputes: a linear model's own predictions leave its coefficients unchanged.
                group_splitter.is_imputed = is_missing
                for columns in group_targets(~is_missing, 0):
                    if len(rows := np.flatnonzero(is_missing[:, columns[0]])):
                        imputer = fit_group(copy(unfitted), target_indices[columns])
                        targets[np.ix_(rows, columns)] = imputer._predict(group.inputs[rows])
            estimator.training_row_indices_ = row_indices
            estimator._fit(group, None if weights is None else weights[row_indices], group_splitter)
            return estimator

        max_missing_fraction = MAX_IMPUTED_FRACTION if self.shares_targets else 0
        groups = group_targets(is_observed, 1 if self.accepts_missing_targets else max_missing_fraction)
        if not groups:
            raise UserError("y has no value in any row whose sample_weight is not 0")
        if len(groups[0]) == self.target_count_:
            fit_group(self, groups[0])
        else:
            self.target_groups_ = [
                TargetGroup(indices, fit_group(copy(unfitted), indices)) for indices in groups
            ]

    def predict(self, X: Any) -> Floats:
        """Predict [row, target], or [row] if the training targets were one-dimensional."""
        queries = self._read_queries(X)
        predictions = np.empty((len(queries), self.target_count_))
        for estimator, rows in self._partition_queries(queries):
            predictions[rows] = estimator._predict_groups(queries[rows])
        return predictions[:, 0] if self.has_1d_target_ else predictions

    def _partition_queries(self, queries: Floats) -> Sequence[tuple[Self, Bools | slice]]:
        """Return each estimator that predicts some of `queries`, with the selection of its rows."""
        if not hasattr(self, "novelty_rule_"):
            return [(self, slice(None))]
        inputs = wrap_encoded_inputs(queries, self.encoder_.category_counts)
        is_novel = self.novelty_rule_.find_novel_rows(inputs)
        parts = [(self, is_novel), (self.in_distribution_estimator_, ~is_novel)]
        return [(estimator, mask) for estimator, mask in parts if mask.any()]

    def _predict_groups(self, queries: Floats) -> Floats:
        if not self.target_groups_:
            return self._predict(queries)
        predictions = np.full((len(queries), self.target_count_), np.nan)
        for group in self.target_groups_:
            predictions[:, group.target_indices] = group.estimator._predict(queries)
        return predictions

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the mean R² of the targets, each on the rows that have a value of it."""
        from sklearn.metrics import r2_score  # slow to import

        targets = _validate_targets(y)
        is_observed = ~np.isnan(targets)
        if is_observed.all():
            return super().score(X, y, sample_weight)
        predictions = self.predict(X).reshape(targets.shape)
        weights = np.ones(len(targets)) if sample_weight is None else np.asarray(sample_weight)
        scores = [
            r2_score(targets[rows, index], predictions[rows, index], sample_weight=weights[rows])
            for index, rows in enumerate(is_observed.T)
            if rows.sum() > 1  # R² is undefined for one row
        ]
        return float(np.mean(scores)) if scores else np.nan

    def get_fit_summary(self) -> FitSummary:
        """Return the selected parameter values and their validation scores: `summary_`, if `_fit` sets it."""
        return getattr(self, "summary_", FitSummary())

    def _fit_selected_split(self, X: Any, y: Any, groups: Any, time: Any, *arguments: Any) -> Self:
        """Select the inner split and fit. `arguments` are further ones of `fit_with_splitter`."""
        if len(indices := np.flatnonzero(np.isnan(_validate_targets(y)).all(axis=0))):
            name = list(y.columns)[indices[0]] if hasattr(y, "columns") else int(indices[0])
            raise UserError(f"y is NaN in every row of column {name!r}; remove that target")
        choice = self._select_split(X, y, groups, time)
        self.fit_with_splitter(X, y, choice.splitter if choice else None, *arguments)
        if choice and choice.novelty:
            # A model that is tuned for unseen groups may ignore the group, which is wrong for the seen ones.
            self.novelty_rule_ = choice.novelty.rule
            self.in_distribution_estimator_ = clone(self).fit_with_splitter(X, y, None, *arguments)
        return self

    def _select_split(self, X: Any, y: Any, groups: Any, time: Any) -> SplitChoice | None:
        """Return the inner split, or None for independent rows."""
        seed = getattr(self, "random_state", 1)
        if groups is not None:
            check_consistent_length(X, groups)
            return SplitChoice(GroupSplitter.from_groups(groups, resolve_seed(seed)))
        if time is None:
            time = _find_time_column(X, y)
        if time is not None and time is not False:
            check_consistent_length(X, time)
            return SplitChoice(TimeSeriesSplitter.from_times(time))
        # The paper's datasets keep the inner folds that a run gives them.
        is_catalogued = isinstance(X, pd.DataFrame) and "catalogue_name" in X.attrs
        if time is False or is_catalogued or not self.is_tuned:
            return None
        _, training = encode_training(X, y)
        rows = Rows(wrap_encoded_inputs(training.inputs, training.category_counts))
        # A draw from a RandomState would change the seed of the fit itself.
        choice = select_splitter(rows, training.targets, int(seed) if isinstance(seed, Integral) else 1)
        return None if choice.splitter.is_independent else choice

    def _read_training(self, X: Any, y: Any, splitter: Splitter | None) -> tuple[TrainingSet, Splitter]:
        """Encode the training table, and set the attributes that `predict` needs to encode queries."""
        # An earlier fit may have had other groups, and so have set attributes that this one does not.
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        self.encoder_, training = encode_training(X, y)
        self.target_count_ = training.targets.shape[1]
        self.target_groups_ = []
        self.training_row_indices_: Ints | None = None
        validate_data(self, X, skip_check_array=True)
        # scikit-learn stores column names only if they are strings.
        self.non_string_names_ = None if hasattr(self, "feature_names_in_") else getattr(X, "columns", None)
        self.has_1d_target_ = np.asarray(y).ndim == 1
        return training, splitter or PreshuffledSplitter.from_row_count(len(training.inputs))

    def _read_queries(self, X: Any) -> Floats:
        """Check the columns of `X` against the training table's, and encode its rows."""
        check_is_fitted(self, "encoder_")
        if not hasattr(X, "columns"):
            return validate_data(self, self.encoder_.transform(X), reset=False, skip_check_array=True)
        if self.non_string_names_ is not None and not np.array_equal(X.columns, self.non_string_names_):
            X = align_columns(X, self.non_string_names_, "X", "the training table")
        # scikit-learn's check of the names takes as long as a query, so it runs only if they differ.
        if not np.array_equal(X.columns, getattr(self, "feature_names_in_", ())):
            validate_data(self, X, reset=False, skip_check_array=True)
        return self.encoder_.transform(X)

    def _predict(self, queries: Floats) -> Floats:
        """Predict [row, target] from encoded `queries`."""
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class GlobalRegressor(BaseTabularRegressor):
    """One model for all queries, with sample weights. `_fit` sets `model_`, or `_predict` is overridden."""

    model_: Any

    @property
    def is_tuned(self) -> bool:
        """False, unless a subclass tunes."""
        return False

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, time: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array or DataFrame of shape (n_samples, n_features)
            NaN is a missing value. A DataFrame's categorical and text columns are nominal.
        y : array or DataFrame of shape (n_samples,) or (n_samples, n_targets)
            NaN is a missing value. Each target learns from all rows that have it.
        sample_weight : array of shape (n_samples,), default=None
            The rows' non-negative weights.
        groups, time : array of shape (n_samples,), default=None
            The rows' groups or times, for inner cross-validation: see `LWRDGRegressor.fit`.

        Returns
        -------
        self : object
            The fitted model.
        """
        return self._fit_selected_split(X, y, groups, time, sample_weight)

    def fit_with_splitter(self, X: Any, y: Any, splitter: Splitter | None, sample_weight: Any = None) -> Self:
        """Fit on the rows whose weight is not 0, with inner cross-validation on the folds of `splitter`."""
        training, splitter = self._read_training(X, y, splitter)
        weights = None if sample_weight is None else _validate_weights(sample_weight, len(training.inputs))
        self._fit_groups(training, weights, splitter)
        return self

    def _predict(self, queries: Floats) -> Floats:
        return self.model_.predict(queries)


def group_targets(is_observed: Bools, max_missing_fraction: float) -> list[Ints]:
    """Partition the targets of `is_observed` [row, target], and return each group's target indices.

    A group's rows are those with a value of any of its targets. Each target joins the first group in which no
    target would then be missing in more than `max_missing_fraction` of the rows. A target with no value is in
    no group.
    """
    counts = is_observed.sum(axis=0)
    groups: list[list[int]] = []
    row_masks: list[Bools] = []
    for target_index in np.flatnonzero(counts).tolist():
        column = is_observed[:, target_index].copy()
        for group, row_mask in zip(groups, row_masks, strict=True):
            row_count = np.count_nonzero(row_mask | column)
            if row_count - counts[[*group, target_index]].min() <= max_missing_fraction * row_count:
                group.append(target_index)
                row_mask |= column
                break
        else:
            groups.append([target_index])
            row_masks.append(column)
    return [np.array(group, np.int64) for group in groups]


def summarise_fit(estimator: BaseTabularRegressor) -> FitSummary:
    """Return what the fit of `estimator` selected. Several groups' selections are under "groups"."""
    if not estimator.target_groups_:
        return estimator.get_fit_summary()
    groups = []
    for group in estimator.target_groups_:
        summary = group.estimator.get_fit_summary()
        k = {} if summary.k is None else {"k": int(summary.k)}
        groups.append({"targets": group.target_indices.tolist(), **k, **summary.details})
    return FitSummary(details={"groups": groups})


def _find_time_column(X: Any, y: Any) -> pd.Series | None:
    """Return the date column that can be the time of observation, if any. Raise if there are several."""
    if not isinstance(X := convert_to_pandas(X), pd.DataFrame):
        return None
    date_columns = {
        str(name): pd.Series(convert_to_timestamps(column, date_format), name=name)
        for name, column in X.loc[:, [dtype.kind in "MO" for dtype in X.dtypes]].items()
        if (date_format := detect_date_format(column))
    }
    check_consistent_length(X, y)
    return detect_time_column(date_columns, _validate_targets(y))


def encode_training(X: Any, y: Any) -> tuple[TableEncoder, TrainingSet]:
    """Fit an encoder on `X`, and return it with the encoded inputs and two-dimensional targets."""
    encoder = TableEncoder()
    inputs = encoder.fit_transform(X)
    targets = _validate_targets(y)
    check_consistent_length(inputs, targets)
    return encoder, TrainingSet(inputs, encoder.category_counts, targets)


def _validate_targets(y: Any) -> Floats:
    """Return a copy of `y` as [row, target], with NaN for a missing value."""
    if y is None:
        raise UserError("fit requires y to be passed, but the target y is None")
    targets = check_array(
        y,
        dtype=np.float64,
        order="C",
        copy=True,
        ensure_2d=False,
        ensure_all_finite="allow-nan",
        input_name="y",
    )
    return targets.reshape(len(targets), -1)


def select_training_rows(training: TrainingSet, indices: Ints | list[int]) -> TrainingSet:
    """Return the rows of `training` at `indices`, in that order."""
    return TrainingSet(training.inputs[indices], training.category_counts, training.targets[indices])


def _validate_weights(sample_weight: Any, row_count: int) -> Floats:
    weights = check_array(sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise UserError(f"sample_weight has shape {weights.shape}; expected ({row_count},), one for each row")
    if (weights < 0).any() or not weights.any():
        raise UserError(
            f"sample_weight must be non-negative and not all zero; its minimum is {weights.min()}"
        )
    return weights


def resolve_seed(random_state: Any) -> int:
    """Return `random_state` if it is an integer, or else draw a seed from it (None or a `RandomState`)."""
    if isinstance(random_state, Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs`: None and -1 are all cores, -2 all but one, as in joblib."""
    if n_jobs is None:
        return count_available_cores()
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise UserError(f"n_jobs must be a non-zero integer or None, not {n_jobs!r}")
    return max(count_available_cores() + 1 + n_jobs, 1) if n_jobs < 0 else int(n_jobs)

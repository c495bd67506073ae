"""Third-party regressors as learners: construction, seeds, sample weights and multiple targets."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter, isclass, ismodule, isroutine, signature
from typing import Any

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object, process_routing
from sklearn.utils.validation import has_fit_parameter

from lwrdg_cli.engine.arrays import Bools, Floats, TrainingSet
from lwrdg_cli.errors import UserError
from lwrdg_cli.models.encoding import NumericEncoder
from lwrdg_cli.models.learners import Model, Transformer
from lwrdg_cli.models.parameters import validate_choice

# Of the trial fit with NaN. The second is for a model that fails on the first even without NaN.
_PROBE_ROW_COUNTS = (100, 2000)


def construct_regressor(constructor: Any, name: str, params: dict[str, Any]) -> Any:
    """Call a regressor's class or factory function with `params`, and validate the result.

    `name` identifies `constructor` in the message of the `UserError`.
    """
    if not callable(constructor):
        raise UserError(f"{name} is not a class; name a regressor's class, or a function that returns one")
    try:
        for key in params:
            if not _has_variadic_keywords(constructor):
                validate_choice("parameter", key, signature(constructor).parameters)
        estimator = constructor(**params)
        if not _is_regressor(estimator):
            raise UserError("it has no fit and predict; name a scikit-learn regressor")
        if hasattr(estimator, "_parameter_constraints"):  # scikit-learn would validate only at the first fit
            if is_classifier(estimator):
                raise UserError("it is a classifier; name a regressor")
            estimator._validate_params()
        clone_with_seed(estimator, 0)  # every fit is on such a clone
    except Exception as error:
        raise UserError(f"cannot use {name}: {' '.join(str(error).split())}") from error
    return estimator


def clone_with_seed(estimator: Any, seed: int) -> Any:
    """Clone `estimator`, and set each `random_state` that is None to `seed`, in nested objects too."""
    if not _is_regressor(estimator):
        raise UserError(f"{estimator!r} is not a regressor; give an object with fit and predict")
    seeded_clone = clone(estimator, safe=False)
    seed %= 2**32
    for component in _iter_nested_objects(seeded_clone):
        if hasattr(component, "get_params") and hasattr(component, "set_params"):
            params = component.get_params()
            declared = signature(component.__init__).parameters
            if "random_state" in declared and "random_seed" not in params:
                # CatBoost lists only the parameters that were set, and rejects both of these at once.
                params = {"random_state": declared["random_state"].default} | params
            if params.get("random_state", seed) is None:
                component.set_params(random_state=seed)
        elif getattr(component, "random_state", seed) is None:
            component.random_state = seed
    return seeded_clone


def collect_best_params(fitted_estimator: Any) -> dict[str, Any]:
    """Return the `best_params_` of the searches in an estimator. With several, each value is a list."""
    values_by_name: dict[str, list[Any]] = {}
    for search in filter(_is_fitted_search, _iter_nested_objects(fitted_estimator, _is_fitted_search)):
        for name, value in search.best_params_.items():
            values_by_name.setdefault(str(name), []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in values_by_name.items()}


def is_single_output(estimator: Any) -> bool:
    """Return whether `estimator` is known to take only one target."""
    return _has_reliable_tags(estimator) and not get_tags(estimator).target_tags.multi_output


def _has_reliable_tags(estimator: Any) -> bool:
    """Return whether `estimator` is scikit-learn's and nests none. A pipeline's tags ignore most steps."""
    return type(estimator).__module__.startswith("sklearn.") and not _has_nested_estimator(estimator)


def _has_nested_estimator(estimator: Any) -> bool:
    return any(map(_can_fit, _iter_nested_objects(vars(estimator))))


class SklearnAdapter:
    """A learner that fits clones of any regressor, on all targets at once if it supports that.

    Users' models seldom have correct tags, so trial fits show which inputs and targets they take. With
    `requires_weights`, a regressor without sample weights is rejected here, not at its first fit.
    """

    def __init__(self, estimator: Any, seed: int, requires_weights: bool = False) -> None:
        self.estimator = clone_with_seed(estimator, seed)
        self.allows_nan = self.has_multi_output_tag = False
        with suppress(AttributeError):  # a plain class with fit and predict has no tags
            tags = get_tags(estimator)
            self.allows_nan = tags.input_tags.allow_nan
            self.has_multi_output_tag = tags.target_tags.multi_output
        self.weighted_fitter = _WeightedFitter(self.estimator) if requires_weights else None
        self.verified_ndims: set[int] = set()  # of the y after which a clone has predicted correctly
        if self.has_multi_output_tag and not _has_nested_estimator(estimator):
            self.verified_ndims.add(2)  # the class declares it, and a trial prediction may be costly

    def fit_transformer(self, training: TrainingSet, weights: Floats | None = None) -> Transformer:
        """Fit the one-hot encoding, and mean imputation unless the regressor takes NaN."""
        if self.allows_nan or _has_reliable_tags(self.estimator):
            return NumericEncoder(training.inputs, training.category_counts, keep_missing=self.allows_nan)
        return _ProbingEncoder(self, training)

    def fit(self, features: Floats, targets: Floats, weights: Floats | None) -> Model:
        """Fit one clone on all targets or, if that fails, one clone per target."""
        if weights is not None and self.weighted_fitter is None:
            self.weighted_fitter = _WeightedFitter(self.estimator)
        if targets.shape[1] == 1:
            return self._fit_with_fallback(features, targets, weights)
        try:
            model = self._fit_with_fallback(features, targets, weights)
            if not (self.has_multi_output_tag and targets.ndim in self.verified_ndims):
                model.predict(features[:2])
                self.verified_ndims.add(targets.ndim)
        except Exception as joint_error:  # noqa: BLE001 - a user's model may raise any type
            return self._fit_per_target(features, targets, weights, joint_error)
        return model

    def _fit_per_target(
        self, features: Floats, targets: Floats, weights: Floats | None, joint_error: Exception
    ) -> Model:
        """Fit one clone per target. If that fails too, report both errors: either may be the cause."""
        try:
            models = [self._fit_with_fallback(features, column[:, None], weights) for column in targets.T]
            model = PerTargetModel(models)
            model.predict(features[:2])
        except Exception as error:
            if str(error) == str(joint_error):
                raise
            raise ValueError(f"{joint_error} (given all targets); {error} (given one at a time)") from error
        return model

    def _fit_with_fallback(self, features: Floats, targets: Floats, weights: Floats | None) -> Model:
        """Fit a clone. Some libraries reject constant rows or an empty column, which any subset may have."""
        try:
            return self._fit_target_shapes(features, targets, weights)
        except Exception:
            if _are_rows_equal(features) or _are_rows_equal(targets):
                return _ConstantModel(np.average(targets, 0, weights))
            is_empty = np.isnan(features).all(axis=0)
            if not is_empty.any():
                raise
            return self._fit_target_shapes(np.where(is_empty, 0, features), targets, weights)

    def _fit_target_shapes(self, features: Floats, targets: Floats, weights: Floats | None) -> Model:
        """Fit a clone. One target is passed as [row] or, if that fails, as [row, 1]."""
        if targets.shape[1] > 1:
            return self._fit_clone(features, targets, weights)
        try:
            model = self._fit_clone(features, targets[:, 0], weights)
            if 1 not in self.verified_ndims:
                model.predict(features[:2])
                self.verified_ndims.add(1)
        except Exception:
            # A model that takes neither shape has another fault, which the first error names.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                model = self._fit_clone(features, targets, weights)
                model.predict(features[:2])
                return model
            raise
        return model

    def _fit_clone(self, features: Floats, y: Floats, weights: Floats | None) -> Model:
        # Copies, since a model may mutate rows that later fits need.
        if self.weighted_fitter is not None and weights is not None:
            estimator = self.weighted_fitter.fit_clone(features.copy(), y.copy(), weights.copy())
        else:
            estimator = clone(self.estimator, safe=False)
            estimator.fit(features.copy(), y.copy())
        return _ValidatedModel(estimator, y.size // len(y))


class _ProbingEncoder:
    """A `NumericEncoder` that leaves NaN in the features where a trial fit shows that the model takes it.

    The trial runs when the first missing number occurs, so complete tables do not pay for it.
    """

    def __init__(self, adapter: SklearnAdapter, training: TrainingSet) -> None:
        self.adapter = adapter
        self.imputing_encoder = NumericEncoder(training.inputs, training.category_counts)
        self.encoder = copy(self.imputing_encoder)
        self.encoder.keep_missing = True
        self.sample = _sample_rows(training, _PROBE_ROW_COUNTS[-1])

    def transform(self, inputs: Floats) -> Floats:
        features = self.encoder.transform(inputs)
        if not np.isnan(features).any():
            return features
        return np.where(self._takes_nan, features, self.imputing_encoder.transform(inputs))

    @cached_property
    def _takes_nan(self) -> Bools | bool:
        """Whether the model takes NaN: in all features, in none, or in each that has it in training."""
        for row_count in _PROBE_ROW_COUNTS:
            sample = _sample_rows(self.sample, row_count)
            features = self.encoder.transform(sample.inputs)
            imputed = self.imputing_encoder.transform(sample.inputs)
            is_incomplete = np.isnan(features).any(axis=0)
            # A `ColumnTransformer` may impute only the incomplete features.
            for is_masked in (np.ones_like(is_incomplete), is_incomplete):
                if is_masked.any() and self._try_nan(features, imputed, sample.targets, is_masked):
                    return is_masked
            if self._try_predict(imputed, sample.targets, imputed) is not None:  # else it may need more rows
                break
        return False

    def _try_nan(self, features: Floats, imputed: Floats, targets: Floats, is_masked: Bools) -> bool:
        """Return whether the model predicts rows that each have NaN in some of the features `is_masked`."""
        period = min(len(features), int(is_masked.sum()))
        is_nan = is_masked & ((np.arange(len(features))[:, None] - is_masked.cumsum()) % period == 0)
        predictions = self._try_predict(features, targets, np.where(is_nan, np.nan, imputed))
        if predictions is None or not _are_rows_equal(predictions):
            return predictions is not None
        # Code that sorts or compares NaN distances raises no error, but predicts one value for all rows.
        control = self._try_predict(imputed, targets, np.where(is_nan, imputed.mean(axis=0), imputed))
        return control is None or _are_rows_equal(control)

    def _try_predict(self, features: Floats, targets: Floats, queries: Floats) -> Floats | None:
        """Fit and predict `queries`. Return None on an error, or if a prediction is not finite."""
        weights = None if self.adapter.weighted_fitter is None else np.ones(len(features))
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return self.adapter.fit(features, targets, weights).predict(queries)
        return None


def _sample_rows(training: TrainingSet, row_count: int) -> TrainingSet:
    """Return `row_count` evenly spaced rows, a missing value of each input, and each target's extremes."""
    inputs, category_counts, targets = training
    spaced_indices = np.linspace(0, len(inputs) - 1, row_count).astype(np.int64)
    indices = np.unique(
        np.r_[spaced_indices, np.isnan(inputs).argmax(axis=0), targets.argmin(axis=0), targets.argmax(axis=0)]
    )
    return TrainingSet(inputs[indices], category_counts, targets[indices])


@dataclass
class _ConstantModel:
    means: Floats

    def predict(self, features: Floats) -> Floats:
        return np.tile(self.means, (len(features), 1))


@dataclass
class _ValidatedModel:
    """A fitted third-party estimator whose predictions are checked for their shape and for NaN."""

    estimator: Any
    target_count: int

    def predict(self, features: Floats) -> Floats:
        predictions = np.asarray(self.estimator.predict(features.copy()), dtype=np.float64)
        name = type(self.estimator).__name__
        shape = (len(features), self.target_count)
        if predictions.shape != shape and (self.target_count > 1 or predictions.shape != shape[:1]):
            raise ValueError(f"{name} predicted an array of shape {predictions.shape}, not {shape}")
        if not np.isfinite(predictions).all():
            raise FloatingPointError(f"{name} predicted NaN or infinity")
        return predictions.reshape(shape)


@dataclass
class PerTargetModel:
    """One single-target model for each output column."""

    models: list[Model]

    def predict(self, features: Floats) -> Floats:
        """Predict [row, model]."""
        return np.hstack([model.predict(features) for model in self.models])


class _WeightedFitter:
    """Fits clones of `estimator` with sample weights. Raises `UserError` if its regressors take none.

    Metadata routing is used if the user has set its requests. It is not enabled on the user's behalf, since
    some estimators (AdaBoost, RANSAC over a pipeline) fail with it.
    """

    def __init__(self, estimator: Any) -> None:
        self.uses_routing = _has_sample_weight_requests(estimator)
        self.estimator = estimator if self.uses_routing else _enable_sample_weight(estimator)
        self.keyword = "sample_weight"
        if not self.uses_routing and isinstance(estimator, Pipeline):
            self.keyword = f"{estimator.steps[-1][0]}__sample_weight"

    def fit_clone(self, features: Floats, targets: Floats, weights: Floats) -> Any:
        estimator = clone(self.estimator, safe=False)
        with config_context(enable_metadata_routing=self.uses_routing):
            estimator.fit(features, targets, **{self.keyword: weights})
        return estimator


def _has_sample_weight_requests(estimator: Any) -> bool:
    """Return whether metadata routing is on, and each nested estimator requests or declines the weights."""
    if not get_config()["enable_metadata_routing"]:
        return False
    try:
        router = get_routing_for_object(estimator)
        process_routing(estimator, "fit", sample_weight=np.ones(1))
    except NotImplementedError, AttributeError, ValueError, TypeError:
        return False
    return isinstance(router, MetadataRouter) and bool(router.consumes("fit", ["sample_weight"]))


def _enable_sample_weight(estimator: Any) -> Any:
    """Return `estimator`, or a copy whose nested pipelines take `sample_weight` too.

    Raise `UserError` if the weights cannot reach its regressors.
    """
    if isinstance(estimator, Pipeline):
        name, last_step = estimator.steps[-1]
        is_subclass = type(estimator) is not Pipeline
        pipeline = copy(estimator) if is_subclass else _WeightedPipeline(**estimator.get_params(deep=False))
        pipeline.steps = [*estimator.steps[:-1], (name, _enable_sample_weight(last_step))]
        return pipeline
    declares_weights = has_fit_parameter(estimator, "sample_weight")
    # Bagging uses the weights as sampling probabilities, and does not forward them.
    forwards_keywords = _has_variadic_keywords(estimator.fit) and not hasattr(estimator, "bootstrap")
    replacements = {}
    if forwards_keywords:
        for regressor in filter(_is_regressor, _iter_nested_objects(vars(estimator), _can_fit)):
            with suppress(UserError) if declares_weights else nullcontext():
                replacements[id(regressor)] = _enable_sample_weight(regressor)
    if replacements:
        return deepcopy(estimator, memo=replacements)
    # scikit-learn's meta-estimators have a default regressor, which takes weights.
    if declares_weights or (forwards_keywords and type(estimator).__module__.startswith("sklearn.")):
        return estimator
    raise UserError(
        f"{type(estimator).__name__} takes no row weights (its fit has no sample_weight); "
        "use the weighting 'uniform', or a model that takes them"
    )


class _WeightedPipeline(Pipeline):
    """A pipeline that passes `sample_weight` to its last step: a meta-estimator has no other keyword."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Any:
        if sample_weight is not None:
            params[f"{self.steps[-1][0]}__sample_weight"] = sample_weight
        return super().fit(X, y, **params)


def _iter_nested_objects(root: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Yield `root` and the objects in its attributes and containers, but none inside a leaf."""
    stack = [root]
    visited_ids = set()
    while stack:
        item = stack.pop()
        if id(item) in visited_ids or isclass(item) or ismodule(item) or isroutine(item):
            continue
        visited_ids.add(id(item))
        if isinstance(item, list | tuple | dict):
            stack += reversed(item.values() if isinstance(item, dict) else item)
        elif hasattr(item, "__dict__"):
            yield item
            if not is_leaf(item):
                stack += reversed(vars(item).values())


def _are_rows_equal(rows: Floats) -> bool:
    return np.array_equal(rows[1:], rows[:-1], equal_nan=True)


def _is_fitted_search(component: Any) -> bool:
    return isinstance(vars(component).get("best_params_"), dict)


def _can_fit(component: Any) -> bool:
    return hasattr(component, "fit") and not isclass(component)


def _is_regressor(component: Any) -> bool:
    # An unfitted `StackingRegressor` has `predict` only on its class.
    return _can_fit(component) and (hasattr(component, "predict") or hasattr(type(component), "predict"))


def _has_variadic_keywords(function: Any) -> bool:
    parameters = signature(function).parameters.values()
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)

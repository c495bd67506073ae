"""The models' parameters, with their types and defaults, for configs and estimators alike.

This module loads neither numba nor scikit-learn.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PositiveInt,
    Strict,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

from lwrdg_cli.engine.kernels import Kernel
from lwrdg_cli.errors import UserError, suggest_name

STRATEGIES = ("st", "sst", "erc")
LOCAL_REGRESSORS = (*STRATEGIES, "mean", "least-squares", "ridge", "pls")
# The options whose value may be a list, from which the inner folds select.
TUNED_OPTIONS = ("degree", "alpha", "components")
WEIGHTINGS = ("gravitation", "distance", "uniform")
KERNELS = tuple(Kernel.__members__)
METRICS = ("heom", "manhattan", "mahalanobis", "pls", "forest")
# The built-in values of the parameters that also take a callable or an import path.
PART_NAMES = {"metric": METRICS, "kernel": KERNELS, "weighting": WEIGHTINGS}
MAX_DEGREE = 30
MAX_CANDIDATES = 1000  # in one list of values, or in one grid
MAX_FEATURE_WEIGHT = 1e12
ESTIMATE_FOLD_COUNT = 10  # of `estimates="cv"`
SVR_TUNING_ROWS = 1_000  # at most
BOOSTING_TUNING_TARGETS = 3  # at most


def _unwrap_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _coerce_to_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | dict) else (value,)


def _coerce_to_candidates(value: Any) -> tuple[Any, ...]:
    """Return at most one value more than the limit, so that a huge range is rejected at once."""
    return _coerce_to_tuple(value[: MAX_CANDIDATES + 1] if isinstance(value, range) else value)


def _sort_unique(values: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(values)))


def _validate_part(value: Any, info: ValidationInfo) -> Any:
    key = str(info.field_name)
    if callable(value) or (isinstance(value, str) and (value in PART_NAMES[key] or "." in value)):
        return value
    message = _describe_unknown_name(key, value, PART_NAMES[key])
    raise UserError(f"{message} (an import path such as my_module.my_{key} works too)")


def _validate_feature_weights(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value == "learned"):
        return value
    weights = tuple(map(_unwrap_scalar, _coerce_to_tuple(value)))
    if isinstance(value, str | Mapping) or not all(isinstance(weight, Real) for weight in weights):
        raise UserError(
            f"feature_weights must be 'learned' or a list with one number for each input, not {value!r}"
        )
    for weight in weights:
        if not 0 <= weight <= MAX_FEATURE_WEIGHT:
            raise UserError(f"feature_weights must be from 0 to {MAX_FEATURE_WEIGHT:g}, not {weight!r}")
    if not any(weights):
        raise UserError(f"feature_weights needs at least one positive value, not {list(weights)}")
    return tuple(map(float, weights))


def _validate_penalty(value: Any) -> float:
    with suppress(TypeError, ValueError):  # YAML reads 1e-3 as text
        if not isinstance(value, bool) and 0 < float(value) < np.inf:
            return float(value)
    raise UserError(f"alpha must be a positive number, not {value!r}; least-squares has no penalty")


type Count = Annotated[PositiveInt, Strict(), BeforeValidator(_unwrap_scalar)]
type FoldCount = Annotated[int, Strict(), Field(gt=1), BeforeValidator(_unwrap_scalar)]
type RowCount = Annotated[Count, Field(le=10**9)]  # a fit lowers it to the number of rows
type TreeCount = Annotated[Count, Field(le=10_000)]
type InnerFoldCount = Annotated[FoldCount, Field(le=10_000)]
type Degree = Annotated[PositiveInt, Strict(), Field(le=MAX_DEGREE), BeforeValidator(_unwrap_scalar)]
type Penalty = Annotated[float, BeforeValidator(_validate_penalty)]
type Flag = Annotated[
    bool, Strict(), BeforeValidator(lambda value: bool(value) if value in (True, False) else value)
]
# One value, or several to select from by cross-validation, as an ascending tuple.
type Candidates[Value] = Annotated[
    tuple[Value, ...],
    Field(min_length=1, max_length=MAX_CANDIDATES),
    BeforeValidator(_coerce_to_candidates),
    AfterValidator(_sort_unique),
]
type Part = Annotated[Any, AfterValidator(_validate_part)]  # a built-in name, a callable or an import path
type FeatureWeights = Annotated[Any, AfterValidator(_validate_feature_weights)]


def validate_choice(name: str, value: Any, valid_names: Collection[str]) -> str:
    """Return `value` if it is in `valid_names`, or raise `UserError`."""
    if value not in valid_names:
        raise UserError(_describe_unknown_name(name, value, valid_names))
    return value


def _describe_unknown_name(noun: str, name: Any, valid_names: Collection[str]) -> str:
    return f"unknown {noun} {name!r}; {suggest_name(str(name), valid_names)}"


class ParameterModel(BaseModel):
    """An immutable pydantic model whose validation error names the key, the value and the fix."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="wrap")
    @classmethod
    def _rewrite_error(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return handler(data)
        except ValidationError as error:
            # A misspelt key also leaves the intended key missing, and is the more useful error.
            details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
            if (message := cls.describe_error(details)) is None:
                raise
            rewritten: Any = {**details, "type": "value_error", "ctx": {"error": UserError(message)}}
            raise ValidationError.from_exception_data(cls.__name__, [rewritten]) from None

    @classmethod
    def describe_error(cls, details: ErrorDetails) -> str | None:
        """Return the message for a pydantic error, or None to keep pydantic's."""
        key = next((part for part in reversed(details["loc"]) if isinstance(part, str)), "")
        value = details["input"]
        context = details.get("ctx", {})
        match details["type"]:
            case "extra_forbidden":
                return _describe_unknown_name("key", key, cls.model_fields)
            case "literal_error":
                return _describe_unknown_name(key, value, re.findall(r"'(.*?)'", context["expected"]))
            case "value_error" if key in PART_NAMES:
                return str(context["error"])
            case "int_type":
                return f"{key} must be an integer, not {value!r}"
            case "greater_than":
                return f"{key} must be at least {context['gt'] + 1}, not {value!r}"
            case "less_than_equal":
                return f"{key} must be at most {context['le']:,}, not {value!r}"
            case "bool_type":
                return f"{key} must be true or false, not {value!r}"
            case "too_short":
                return f"{key} is an empty list; give at least one value"
            case "too_long":
                return f"{key} has more than {context['max_length']:,} values, which is the limit"
        return None

    @classmethod
    def from_arguments(cls, **arguments: Any) -> Self:
        """Validate Python arguments, and raise a one-line `UserError` in place of pydantic's error."""
        try:
            return cls(**arguments)
        except ValidationError as error:
            raise UserError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


class MethodParameters(ParameterModel):
    """The parameters that are both keys of a config's method and arguments of `LWRDGRegressor`."""

    kernel: Part = "linear"
    k: Candidates[RowCount] = (10, 20, 40, 80)
    trees: TreeCount = 100
    metric: Part = "heom"
    feature_weights: FeatureWeights = None


class LocalParameters(MethodParameters):
    """A local method: the arguments of `LWRDGRegressor` that determine its predictions."""

    regressor: Any = "erc"
    weighting: Part = "gravitation"
    base: Any = None
    chains: Annotated[Count, Field(le=1000)] = 10
    weighted_second_stage: Flag = False
    neighbourhood_weight: Flag = True
    degree: Candidates[Degree] = (1,)
    alpha: Candidates[Penalty] = tuple(float(f"1e{exponent}") for exponent in range(-6, 6))
    components: Candidates[Annotated[Count, Field(le=1000)]] = tuple(range(1, 26))
    tuning_folds: InnerFoldCount = 5
    tuning_rows: RowCount = 30
    tuning_trees: TreeCount = 20

    @model_validator(mode="after")
    def _check_regressor(self) -> Self:
        if isinstance(self.regressor, str):
            validate_choice("regressor", self.regressor, LOCAL_REGRESSORS)
        if self.base is not None and self.regressor not in STRATEGIES:
            raise UserError(
                f"regressor {self.regressor!r} has no base model, unlike {', '.join(STRATEGIES)}; remove base"
            )
        return self


class _AllParameters(LocalParameters):
    """Adds the parameters that only global models have."""

    combinations: Annotated[Count, Field(le=10_000)] = 100
    # What SST and ERC train on in place of the other targets' true values.
    estimates: Literal["train", "cv"] | None = None


DEFAULTS = _AllParameters()


def validate_parameter(name: str, value: Any) -> Any:
    """Return the normalised `value` of the parameter `name`, or raise `UserError`."""
    return getattr(_AllParameters.from_arguments(**{name: value}), name)

"""A method as a config specifies it. Loads neither numba nor scikit-learn."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from itertools import filterfalse, product
from math import inf, prod
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from lwrdg_cli.errors import UserError, suggest_name
from lwrdg_cli.methods.plugins import (
    compute_fingerprint,
    find_source_files,
    get_import_path,
    get_library_version,
    has_nested_seeds,
    is_import_path,
)
from lwrdg_cli.methods.registry import IMPORTED_REGRESSOR, REGRESSOR_REGISTRY, RegressorSpec
from lwrdg_cli.models.parameters import (
    DEFAULTS,
    MAX_CANDIDATES,
    PART_NAMES,
    TUNED_OPTIONS,
    WEIGHTINGS,
    InnerFoldCount,
    MethodParameters,
    ParameterModel,
    Part,
    RowCount,
    TreeCount,
    validate_choice,
    validate_parameter,
)

ALGORITHM_VERSION = 1  # part of the cache key: increment it whenever a change alters the predictions
# The counts among the `params` of third-party models that cost memory or time whatever the data.
_PARAM_LIMITS = {"n_estimators": 100_000, "n_jobs": 10_000, "max_leaf_nodes": 1_000_000}
_BUILTIN_PARAM_LIMITS = _PARAM_LIMITS | {"max_iter": 100_000}  # for a user's model it may only bound a solver


def format_grid_hint(message: str, params: Mapping[str, Any]) -> str:
    """Return a suffix for `message` that suggests `grid`, if it names a list-valued parameter, or else ""."""
    for name, value in params.items():
        if isinstance(value, list) and len(value) > 1 and re.search(rf"\b{re.escape(name)}\b", message):
            return f". To choose among the values of {name} inside each training fold, list them under `grid`"
    return ""


@contextmanager
def add_grid_hint(params: Mapping[str, Any]) -> Iterator[None]:
    """Re-raise an error that names a list-valued parameter as a `UserError` that suggests `grid`."""
    try:
        yield
    except Exception as error:
        if hint := format_grid_hint(str(error), params):
            raise UserError(" ".join(str(error).split()).rstrip(".") + hint) from error
        raise


def _convert_to_plain_data(value: Any, key: str) -> Any:
    """Return `value` with Python's types in place of NumPy's. Raise `UserError` for any other object.

    An object's `repr` may omit or round its state, so it cannot identify a result in the store.
    """
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _convert_to_plain_data(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_convert_to_plain_data(item, key) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, str | int | float | date):
        return value
    raise UserError(
        f"{key} is an object of type {type(value).__name__}, but a config holds only numbers, text, lists "
        "and mappings; build the model in a function, and give that function's import path"
    )


def _validate_timeout(value: Any) -> Any:
    if value is None or (isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < inf):
        return value
    raise UserError(f"timeout must be a positive number of seconds, not {value!r}")


def _validate_grid(grid: Any) -> Any:
    if not isinstance(grid, dict):
        raise UserError(
            f"grid is {grid!r}; give each parameter with its values, as in {{alpha: [0.1, 1, 10]}}"
        )
    plain_grid = {}
    for name, values in grid.items():
        if not isinstance(values, list | tuple | range | np.ndarray) or not len(values):
            raise UserError(
                f"{name} needs a list of values, not {values!r}; a fixed value goes under `params`"
            )
        if len(values) > MAX_CANDIDATES:
            raise UserError(f"grid.{name} has {len(values):,} values, and the limit is {MAX_CANDIDATES:,}")
        items = [
            get_import_path(value, name) if name in PART_NAMES and hasattr(value, "__qualname__") else value
            for value in values
        ]
        plain_grid[name] = _convert_to_plain_data(items, f"grid.{name}")
    return plain_grid


def _resolve_regressor(name: str) -> str:
    """Return the registry key or import path for `name`."""
    if name in REGRESSOR_REGISTRY or is_import_path(name):
        return name
    if name in NAMED_METHODS:
        if NAMED_METHODS[name].weighting is None:  # a global method consists of only its regressor
            return NAMED_METHODS[name].regressor
        raise UserError(f"{name!r} is a named method, not a regressor; list it on its own, as `- {name}`")
    valid_names = [*filterfalse(is_import_path, REGRESSOR_REGISTRY), "extra-trees"]
    raise UserError(
        f"unknown regressor {name!r}; {suggest_name(name, valid_names)} "
        "(an import path such as sklearn.svm.SVR works too)"
    )


class Tuning(ParameterModel):
    """Inner cross-validation: the fold count and, for a local method, the rows per fold and trees per bag."""

    folds: InnerFoldCount = DEFAULTS.tuning_folds
    rows: RowCount = DEFAULTS.tuning_rows
    trees: TreeCount = DEFAULTS.tuning_trees


class GridPoint(NamedTuple):
    """One combination of a grid's values, and the method that has them."""

    values: dict[str, Any]
    method: Method


class Method(MethodParameters):
    """An entry of a config's `methods`. docs/methods.md describes the keys."""

    regressor: Annotated[str, AfterValidator(_resolve_regressor)]
    weighting: Part | None = None  # None: one global model
    base: str | None = None  # the import path of a model that replaces the bagged trees
    params: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    grid: Annotated[dict[str, list[Any]], BeforeValidator(_validate_grid)] = {}  # noqa: RUF012
    tuning: Tuning = Tuning()
    timeout: Annotated[float | None, BeforeValidator(_validate_timeout)] = None  # seconds for one fold
    module_dir: Path | None = None  # searched for an import path after the installed packages

    @field_validator(*PART_NAMES, mode="before")
    @classmethod
    def _replace_callable(cls, value: Any, info: ValidationInfo) -> Any:
        return get_import_path(value, str(info.field_name))

    @field_validator("params")
    @classmethod
    def _validate_params(cls, params: dict[str, Any]) -> dict[str, Any]:
        return _convert_to_plain_data(params, "params")

    @classmethod
    def describe_error(cls, details: ErrorDetails) -> str | None:
        """Return the message for a pydantic error, and suggest `grid` for a list in place of one value."""
        message = super().describe_error(details)
        if message is None or details["type"] == "extra_forbidden":
            return message
        return message + format_grid_hint(message, {str(details["loc"][-1]): details["input"]})

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if not self.weighting and (self.k, self.kernel) != (DEFAULTS.k, DEFAULTS.kernel):
            raise UserError(f"k and kernel need a weighting; add one of {', '.join(WEIGHTINGS)}")
        if not self.weighting and (self.metric, self.feature_weights) != (DEFAULTS.metric, None):
            raise UserError(
                f"metric and feature_weights need a weighting; add one of {', '.join(WEIGHTINGS)}"
            )
        if self.weighting and not self.regressor_spec.can_be_local:
            raise UserError(f"{self.regressor} cannot be a local model; remove the weighting")
        if self.base is not None and not self.regressor_spec.has_base:
            raise UserError(f"{self.regressor} has no base model; remove base")
        if self.base is not None and not is_import_path(self.base):
            raise UserError(f"base {self.base!r} is not an import path; write one such as sklearn.svm.SVR")
        # A list is valid for a tuned option, and needs no grid.
        with add_grid_hint({name: value for name, value in self.params.items() if name not in TUNED_OPTIONS}):
            options = self.options
        if not (self.import_path or self.regressor_spec.takes_params):
            if self.params and not options:
                raise UserError(f"{self.regressor} takes no params here; remove {', '.join(self.params)}")
            for name in self.params:
                validate_choice("parameter", name, options)
        for name, limit in (_PARAM_LIMITS if self.import_path else _BUILTIN_PARAM_LIMITS).items():
            if isinstance(value := self.params.get(name), int | float) and value > limit:
                raise UserError(f"{name} must be at most {limit:,}, not {value!r}")
        if self.grid:
            self._check_grid()
        return self

    def _check_grid(self) -> None:
        for name in self.grid:
            if (
                name in ("k", "weighting", "metric", "feature_weights")
                and not self.weighting
                and not self.import_path
            ):
                raise UserError(f"a grid over {name} needs a weighting; add one of {', '.join(WEIGHTINGS)}")
            if name not in self._tunable_keys and name.removeprefix("params.") in self.params:
                raise UserError(f"{name} is under both `params` and `grid`; remove one")
        if (count := prod(map(len, self._get_grid_axes().values()))) > MAX_CANDIDATES:
            raise UserError(f"the grid has {count:,} combinations, and the limit is {MAX_CANDIDATES:,}")
        self.expand_grid()  # validates each combination

    @property
    def regressor_spec(self) -> RegressorSpec:
        """The registry's entry for `regressor`."""
        return REGRESSOR_REGISTRY.get(self.regressor, IMPORTED_REGRESSOR)

    @property
    def import_path(self) -> str | None:
        """The import path of the user's model or base model, if there is one."""
        return self.base if self.regressor in REGRESSOR_REGISTRY else self.regressor

    @property
    def import_paths(self) -> list[str]:
        """The import paths of all the user's code that this method runs: its model and its parts."""
        values = [self.import_path]
        if self.weighting:
            for key in PART_NAMES:
                values += self.grid.get(key, [getattr(self, key)])
        return list(dict.fromkeys(value for value in values if value and "." in value))

    @property
    def grows_trees(self) -> bool:
        """Whether the engine's bagged trees make the predictions."""
        return self.regressor_spec.has_base and self.base is None

    @property
    def options(self) -> dict[str, Any]:
        """The built-in `params` that apply to this method, validated and with their defaults."""
        names = self.regressor_spec.option_names
        if self.weighting == "gravitation":
            names += ("neighbourhood_weight",)
        return {
            name: validate_parameter(name, self.params[name])
            if name in self.params
            else getattr(DEFAULTS, name)
            for name in names
        }

    @property
    def model_params(self) -> dict[str, Any]:
        """The other `params`, which go to the third-party model's constructor."""
        return {name: value for name, value in self.params.items() if name not in self.options}

    @property
    def _tunable_keys(self) -> set[str]:
        """The top-level keys that a grid or a sweep can set. Any other name is a parameter."""
        keys = {"weighting", *MethodParameters.model_fields} if self.weighting else set()
        return keys | {"trees"} if self.grows_trees else keys - {"trees"}

    def apply_values(self, values: Mapping[str, Any], **overrides: Any) -> Self:
        """Return a copy with the keys `overrides`, and then `values`.

        A name in `values` is a top-level key where that applies. Otherwise, or with the prefix "params.", it
        is a parameter.
        """
        keys = {name: value for name, value in values.items() if name in self._tunable_keys}
        params = {name.removeprefix("params."): value for name, value in values.items() if name not in keys}
        return self.model_copy(update=overrides | keys | {"params": self.params | params})

    def _get_grid_axes(self) -> dict[str, Sequence[Any]]:
        """Return the grid to search. Lists of k and of tuned options join it, so no tuning is nested."""
        lists = {"k": self.k if self.weighting else ()}
        lists |= {name: values for name, values in self.options.items() if name in TUNED_OPTIONS}
        axes = {name: values for name, values in lists.items() if len(values) > 1} | self.grid
        return dict(sorted(axes.items()))

    def expand_grid(self, for_tuning: bool = False) -> list[GridPoint]:
        """Return each combination of the grid. With `for_tuning`, local bags have `tuning.trees` trees."""
        axes = self._get_grid_axes()
        tree_count = self.tuning.trees if for_tuning and self.weighting else self.trees
        combinations = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
        return [
            GridPoint(values, self.apply_values(values, grid={}, trees=tree_count)) for values in combinations
        ]

    def get_settings(self) -> dict[str, Any]:
        """Return exactly what determines this method's predictions, as JSON data for the cache key."""
        settings = {"version": ALGORITHM_VERSION, "regressor": self.regressor, **self.options}
        if self.weighting:
            settings |= {"weighting": self.weighting, "k": self.k}
        for key in ("metric", "feature_weights"):  # stored keys have neither at its default
            if getattr(self, key) != getattr(DEFAULTS, key) or (self.weighting and key in self.grid):
                settings[key] = getattr(self, key)
        if self.weighting and (self.weighting != "uniform" or "weighting" in self.grid):
            settings["kernel"] = self.kernel
        else:
            settings.pop("weighted_second_stage", None)
        if self.grows_trees:
            settings["trees"] = self.trees
        if tuning := self._get_effective_tuning():
            settings["tuning"] = tuning
        if self.base:
            settings["base"] = self.base
        if self.model_params:
            settings["params"] = self.model_params
        if self.grid:
            settings["grid"] = self.grid
        settings |= self.regressor_spec.versions
        code = {library: get_library_version(library) for library in self.regressor_spec.libraries}
        if self.fits_forest:
            code["sklearn"] = get_library_version("sklearn")
        for path in self.import_paths:
            fingerprint = compute_fingerprint(path, self.module_dir)
            if path == self.import_path and has_nested_seeds(fingerprint, self.module_dir):
                settings["seeding"] = 2  # stored results without this key had those seeds unset
            code |= fingerprint
        if code:
            settings["code"] = code
        return json.loads(json.dumps(settings, default=repr))

    @property
    def fits_forest(self) -> bool:
        """Whether scikit-learn's extra trees determine the distance, in any combination of the grid."""
        metrics = self.grid.get("metric", [self.metric])
        feature_weights = self.grid.get("feature_weights", [self.feature_weights])
        return bool(self.weighting) and ("forest" in metrics or "learned" in feature_weights)

    def _get_effective_tuning(self) -> dict[str, int]:
        """Return the keys of `tuning` that affect the predictions."""
        if not self._get_grid_axes():
            return {}
        if not self.weighting:
            return self.tuning.model_dump(include={"folds"})
        return self.tuning.model_dump(exclude=None if self.grows_trees else {"trees"})

    def find_source_files(self) -> list[Path]:
        """Return the user's files in `module_dir` that this method runs."""
        if not self.module_dir:
            return []
        files = [file for path in self.import_paths for file in find_source_files(path, self.module_dir)]
        return list(dict.fromkeys(files))

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy. Unlike pydantic's method, this validates and normalises `update`."""
        return self.model_validate({**dict(super().model_copy(deep=deep)), **(update or {})})


NAMED_METHODS = {
    name: Method(regressor=regressor, **keys)
    for regressor, spec in REGRESSOR_REGISTRY.items()
    for name, keys in spec.named_methods.items()
}


def create_method(name: str, params: Mapping[str, Any]) -> Method:
    """Return a named method or a regressor's import path, with `params` set as by `apply_values`.

    Import paths are searched in the current directory first.
    """
    if not isinstance(name, str):
        raise UserError(f"method has type {type(name).__name__}; give a name or an import path")
    if name.lower() not in NAMED_METHODS and not is_import_path(name):
        raise UserError(f"unknown method {name!r}; {suggest_name(name, NAMED_METHODS)}")
    method = NAMED_METHODS.get(name.lower()) or Method(regressor=name, module_dir=Path.cwd())
    try:
        if "weighting" in params and not method.import_path:  # first, since it makes k and kernel keys
            method = method.model_copy(update={"weighting": params["weighting"], "module_dir": Path.cwd()})
        return method.apply_values(params, module_dir=Path.cwd()) if params else method
    except ValidationError as error:
        raise UserError(f"{name}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None

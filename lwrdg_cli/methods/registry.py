"""The built-in regressors: one entry for each value of a method's `regressor`.

Each factory imports its estimator when it is called, so this module loads neither numba nor scikit-learn.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import comb, factorial, log2
from typing import Any, NamedTuple

from lwrdg_cli.models.auto_budget import AUTO_VERSION, estimate_auto_seconds
from lwrdg_cli.models.parameters import BOOSTING_TUNING_TARGETS, ESTIMATE_FOLD_COUNT, KERNELS, SVR_TUNING_ROWS

# Part of the key of stored results: increment it whenever the local base learners predict otherwise.
_LOCAL_AUTO_VERSION = 2

# Seconds on one core with AVX-512, fitted to the paper's run.
_SECONDS_PER_LOCAL_TREE_CELL = 1e-10  # a neighbour and a column
_SECONDS_PER_GLOBAL_TREE_CELL = 1.3e-10  # a row, a column and a tree level
_SECONDS_PER_LEAST_SQUARES_CELL = 3e-10  # a row and a pair of terms
_SECONDS_PER_PLS_CELL = 3e-10  # a row, a column, a target and a component
_SECONDS_PER_SKLEARN_FIT = 5e-3
_SECONDS_PER_SKLEARN_CELL = 1e-6  # a row, a column and a tree level, for a forest of 100
_SECONDS_PER_CATEGORY_AND_ROW = 5e-10  # a split on a nominal input scans the rows for each child
_SECONDS_PER_BOOSTING_TARGET = 2e-2
_SECONDS_PER_BOOSTING_LEAF = 4e-5  # for each column
_SECONDS_PER_BOOSTING_ROW = 3e-7  # for each column
_SECONDS_PER_SVR_PAIR = 2e-8  # a pair of rows and a target
_SECONDS_PER_SVR_TUNING_PAIR = 2e-7
# A tree's work other than the split search, as a number of columns.
_LOCAL_OVERHEAD_COLUMNS = 80
_GLOBAL_OVERHEAD_COLUMNS = 30
_ONE_HOT_COLUMN_COST = 0.1  # in a forest, relative to a numeric column: most are constant in most nodes
_MANY_TARGETS = 110  # from this count, selecting among the splits on targets costs more than the search
_UNSHARED_BAG_COST = 2.5  # of a bag that is grown alone, relative to one of the many in chains
_MAX_KERNEL_ROWS = 4_500


class FitSize(NamedTuple):
    """The quantities that determine the time of one fit."""

    row_count: int
    input_count: int
    target_count: int
    category_count: int  # of all nominal inputs
    tree_count: int | None  # None: a third-party model replaces the bag
    inner_fold_count: int
    is_local: bool
    options: Mapping[str, Any]

    @property
    def feature_count(self) -> int:
        """The number of columns after one-hot encoding, which all models but the engine's trees need."""
        return self.input_count + self.category_count


class FactoryArguments(NamedTuple):
    """What a factory needs of a method and its run."""

    options: Mapping[str, Any]  # the validated `params` that `RegressorSpec.option_names` lists
    params: dict[str, Any]  # all other `params`
    imported_model: Any  # the regressor that the method's import path constructs, or None
    tree_count: int
    inner_fold_count: int
    seed: int
    n_jobs: int | None


def _estimate_default_bytes(row_count: int, target_count: int) -> float:
    """Assume 100 full trees and 2 kernel matrices."""
    return 100 * 2 * row_count * (64 + 8 * target_count) + 2 * 8 * min(row_count, _MAX_KERNEL_ROWS) ** 2


@dataclass(frozen=True)
class RegressorSpec:
    """An entry of the registry."""

    create_estimator: Callable[[FactoryArguments], Any]  # returns the unfitted global model
    estimate_seconds: Callable[[FitSize], float]
    # A global model's memory, by training rows and targets. The engine's trees have their own estimate.
    estimate_bytes: Callable[[int, int], float] = _estimate_default_bytes
    # The named methods that use this regressor, each with its other config keys.
    named_methods: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    option_names: tuple[str, ...] = ()  # the `params` that `models.parameters` validates
    has_base: bool = False  # whether it consists of bags of trees, which a `base` may replace
    strategy: str | None = None  # "st", "sst" or "erc": methods that have one share equal target models
    estimates: str | None = None  # what those target models train on in place of true values
    takes_params: bool = False  # whether the factory accepts `params` other than the options
    can_be_local: bool = True
    libraries: tuple[str, ...] = ()  # those whose version affects the predictions
    versions: Mapping[str, int] = field(default_factory=dict)  # further parts of the cache key


def _create_transformation(strategy: str, estimates: str | None, arguments: FactoryArguments) -> Any:
    from lwrdg_cli.models import multi_target

    shared = {
        "base": arguments.imported_model,
        "trees": arguments.tree_count,
        "random_state": arguments.seed,
        "n_jobs": arguments.n_jobs,
    }
    match strategy:
        case "sst":
            return multi_target.StackedSingleTarget(estimates=estimates, **shared)
        case "erc":
            chain_count = arguments.options["chains"]
            return multi_target.EnsembleOfRegressorChains(chains=chain_count, estimates=estimates, **shared)
        case "rlc":
            return multi_target.RandomLinearCombinations(
                combinations=arguments.options["combinations"], **shared
            )
    return multi_target.SingleTarget(**shared)


def _create_mean(arguments: FactoryArguments) -> Any:
    from lwrdg_cli.models.basics import TrainingMean

    return TrainingMean()


def _create_least_squares(arguments: FactoryArguments) -> Any:
    from lwrdg_cli.models.basics import LeastSquares

    return LeastSquares(arguments.options["degree"], arguments.inner_fold_count)


def _create_path_regressor(regressor: str, arguments: FactoryArguments) -> Any:
    from lwrdg_cli.models.basics import PathRegressor

    [values] = arguments.options.values()
    return PathRegressor(regressor, values, arguments.inner_fold_count)


def _create_forest(arguments: FactoryArguments, has_random_splits: bool) -> Any:
    from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor

    from lwrdg_cli.models.basics import StandardisedForest

    forest = _construct_with_params(
        ExtraTreesRegressor if has_random_splits else RandomForestRegressor, arguments.params
    )
    return StandardisedForest(forest, arguments.seed, arguments.n_jobs)


def _create_gradient_boosting(arguments: FactoryArguments) -> Any:
    from sklearn.ensemble import HistGradientBoostingRegressor

    from lwrdg_cli.models.basics import EncodedRegressor, TunedBoosting

    booster = _construct_with_params(HistGradientBoostingRegressor, arguments.params)
    estimator_class = EncodedRegressor if "min_samples_leaf" in arguments.params else TunedBoosting
    return estimator_class(booster, arguments.seed)


def _create_svr(is_chain: bool, arguments: FactoryArguments) -> Any:
    from lwrdg_cli.models.svr import SupportVectorRegressor

    return SupportVectorRegressor(is_chain)


def _create_auto(arguments: FactoryArguments, is_local: bool = False) -> Any:
    from lwrdg_cli.models.auto import AutoRegressor, LocalAutoRegressor

    params = {"random_state": arguments.seed, "n_jobs": arguments.n_jobs} | arguments.params
    return _construct_with_params(LocalAutoRegressor if is_local else AutoRegressor, params)


def _wrap_imported_model(arguments: FactoryArguments) -> Any:
    from lwrdg_cli.models.base import BaseTabularRegressor
    from lwrdg_cli.models.basics import EncodedRegressor
    from lwrdg_cli.models.sklearn_adapter import clone_with_seed

    if isinstance(arguments.imported_model, BaseTabularRegressor):  # it encodes the table itself
        return clone_with_seed(arguments.imported_model, arguments.seed)
    return EncodedRegressor(arguments.imported_model, arguments.seed)


def _construct_with_params(estimator_class: type, params: dict[str, Any]) -> Any:
    from lwrdg_cli.models.sklearn_adapter import construct_regressor

    return construct_regressor(estimator_class, estimator_class.__name__, params)


def _estimate_bag_seconds(size: FitSize, model_count: int = 1) -> float:
    """Estimate the time of `model_count` bags. A third-party model is assumed to cost what a forest does."""
    column_count: float = size.input_count + size.target_count
    if size.tree_count is None:
        column_count += size.category_count * _ONE_HOT_COLUMN_COST
    cell_count = size.row_count * column_count * log2(size.row_count + 1)
    if size.tree_count is None:
        return model_count * (_SECONDS_PER_SKLEARN_FIT + cell_count * _SECONDS_PER_SKLEARN_CELL)
    if size.is_local:
        search_count = (model_count * size.target_count) ** 0.5  # a target's models share most of their nodes
        search_count *= 1 + (size.target_count / _MANY_TARGETS) ** 2
        cell_count = size.row_count * (column_count + _LOCAL_OVERHEAD_COLUMNS)
        return size.tree_count * search_count * cell_count * _SECONDS_PER_LOCAL_TREE_CELL
    cell_count *= model_count * (1 + _GLOBAL_OVERHEAD_COLUMNS / column_count)
    scan_count = min(model_count, size.target_count) * size.category_count * size.row_count
    return size.tree_count * (
        cell_count * _SECONDS_PER_GLOBAL_TREE_CELL + scan_count * _SECONDS_PER_CATEGORY_AND_ROW
    )


def _estimate_unshared_seconds(size: FitSize, model_count: int) -> float:
    """Estimate the time of `model_count` bags that share no nodes."""
    seconds = model_count * _estimate_bag_seconds(size._replace(is_local=False))
    return seconds * _UNSHARED_BAG_COST if size.tree_count else seconds


def _estimate_strategy_seconds(strategy: str, estimates: str | None, size: FitSize) -> float:
    chain_count = min(size.options.get("chains", 1), factorial(min(size.target_count, 20)))
    model_count = {"st": 1, "sst": 2, "erc": chain_count}[strategy] * size.target_count
    if estimates is None and (strategy != "st" or size.is_local):
        return _estimate_bag_seconds(size, model_count)
    if estimates == "cv":
        dependency_count = model_count - (chain_count if strategy == "erc" else size.target_count)
        model_count += dependency_count * (ESTIMATE_FOLD_COUNT - 1)
    return _estimate_unshared_seconds(size, model_count)


def _estimate_boosting_seconds(size: FitSize) -> float:
    leaf_count = min(size.row_count / 20, 31)
    seconds_per_column = leaf_count * _SECONDS_PER_BOOSTING_LEAF + size.row_count * _SECONDS_PER_BOOSTING_ROW
    # Tuning a target takes about two fits.
    fit_count = size.target_count + 2 * min(size.target_count, BOOSTING_TUNING_TARGETS)
    return fit_count * (_SECONDS_PER_BOOSTING_TARGET + size.feature_count * seconds_per_column)


def _estimate_svr_seconds(size: FitSize) -> float:
    tuning_seconds = 0.01 + min(size.row_count, SVR_TUNING_ROWS) ** 2 * _SECONDS_PER_SVR_TUNING_PAIR
    return size.target_count * (tuning_seconds + size.row_count**2 * _SECONDS_PER_SVR_PAIR)


def _estimate_svr_bytes(row_count: int, target_count: int) -> float:
    return 2 * 4 * row_count**2  # the distances and the kernel, in float32


def _estimate_least_squares_seconds(size: FitSize) -> float:
    term_counts = [min(comb(size.feature_count + degree, degree), 10**5) for degree in size.options["degree"]]
    fit_count = size.inner_fold_count if len(term_counts) > 1 and not size.is_local else 1
    return fit_count * sum(
        1e-4 + size.row_count * term_count * min(size.row_count, term_count) * _SECONDS_PER_LEAST_SQUARES_CELL
        for term_count in term_counts
    )


def _estimate_ridge_seconds(size: FitSize) -> float:
    cell_count = size.row_count * size.feature_count * min(size.row_count, size.feature_count)
    return _count_path_fits(size, "alpha") * (2e-5 + cell_count * _SECONDS_PER_LEAST_SQUARES_CELL)


def _estimate_pls_seconds(size: FitSize) -> float:
    cell_count = size.row_count * size.feature_count * size.target_count * max(size.options["components"])
    return _count_path_fits(size, "components") * (2e-5 + cell_count * _SECONDS_PER_PLS_CELL)


def _count_path_fits(size: FitSize, option_name: str) -> int:
    return 1 if size.is_local or len(size.options[option_name]) == 1 else size.inner_fold_count


def _list_paper_methods(strategy: str) -> dict[str, dict[str, Any]]:
    return {
        f"{family}-{strategy}-{kernel}": {"weighting": weighting, "kernel": kernel}
        for family, weighting in (("lwrdg", "gravitation"), ("bwr", "distance"))
        for kernel in KERNELS
    } | {f"global-{strategy}": {}}


PAPER_METHODS = tuple(
    sorted(_list_paper_methods("sst") | _list_paper_methods("erc"), key=lambda name: "global" in name)
)


def _build_strategy_spec(
    strategy: str, estimates: str | None = None, option_names: tuple[str, ...] = ()
) -> RegressorSpec:
    name = f"{strategy}-{estimates}" if estimates else strategy
    return RegressorSpec(
        partial(_create_transformation, strategy, estimates),
        partial(_estimate_strategy_seconds, strategy, estimates),
        named_methods=_list_paper_methods(name) if name in ("sst", "erc") else {f"global-{name}": {}},
        option_names=option_names,
        has_base=True,
        strategy=strategy,
        estimates=estimates,
    )


_build_sklearn_spec = partial(RegressorSpec, takes_params=True, libraries=("sklearn",))

REGRESSOR_REGISTRY = {
    "st": _build_strategy_spec("st"),
    "sst": _build_strategy_spec("sst", option_names=("weighted_second_stage",)),
    "sst-train": _build_strategy_spec("sst", "train"),
    "sst-cv": _build_strategy_spec("sst", "cv"),
    "erc": _build_strategy_spec("erc", option_names=("chains",)),
    "erc-train": _build_strategy_spec("erc", "train", ("chains",)),
    "erc-cv": _build_strategy_spec("erc", "cv", ("chains",)),
    "rlc": RegressorSpec(
        partial(_create_transformation, "rlc", None),
        lambda size: _estimate_unshared_seconds(
            size, size.options["combinations"] if size.target_count > 1 else 1
        ),
        named_methods={"rlc": {}},
        option_names=("combinations",),
        has_base=True,
    ),
    "mean": RegressorSpec(
        _create_mean,
        lambda size: size.row_count * size.target_count * 1e-8,
        named_methods={"mean": {}, "knn": {"weighting": "uniform", "k": (1, 3, 5, 10, 20, 40)}},
    ),
    "least-squares": RegressorSpec(
        _create_least_squares,
        _estimate_least_squares_seconds,
        named_methods={"least-squares": {}},
        option_names=("degree",),
    ),
    "ridge": RegressorSpec(
        partial(_create_path_regressor, "ridge"), _estimate_ridge_seconds, option_names=("alpha",)
    ),
    "pls": RegressorSpec(
        partial(_create_path_regressor, "pls"),
        _estimate_pls_seconds,
        named_methods={
            "pls": {},
            "local-pls": {
                "weighting": "distance",
                "kernel": "tricube",
                "metric": "pls",
                "k": (50, 100, 200, 400),
                "tuning": {"rows": 100},
            },
        },
        option_names=("components",),
    ),
    # This string is the `regressor` of extra-trees in stored cache keys. Nothing is imported by it.
    "lwrdg_cli.models.basics.ExtraTrees": _build_sklearn_spec(
        partial(_create_forest, has_random_splits=True),
        _estimate_bag_seconds,
        named_methods={"extra-trees": {}},
    ),
    "random-forest": _build_sklearn_spec(
        partial(_create_forest, has_random_splits=False),
        lambda size: 2 * _estimate_bag_seconds(size),
        named_methods={"random-forest": {}},
    ),
    "gradient-boosting": _build_sklearn_spec(
        _create_gradient_boosting,
        _estimate_boosting_seconds,
        named_methods={"gradient-boosting": {}},
        versions={"boosting_version": 2},
    ),
    "svr": RegressorSpec(
        partial(_create_svr, False), _estimate_svr_seconds, _estimate_svr_bytes, named_methods={"svr": {}}
    ),
    "svr-chain": RegressorSpec(
        partial(_create_svr, True),
        _estimate_svr_seconds,
        _estimate_svr_bytes,
        named_methods={"svr-chain": {}},
    ),
    "auto": _build_sklearn_spec(
        _create_auto,
        lambda size: estimate_auto_seconds(size.row_count, size.feature_count, size.target_count),
        named_methods={"auto": {}},
        can_be_local=False,
        versions={"auto_version": AUTO_VERSION},
    ),
    "local-auto": _build_sklearn_spec(
        partial(_create_auto, is_local=True),
        lambda size: estimate_auto_seconds(size.row_count, size.feature_count, size.target_count),
        named_methods={"local-auto": {}},
        can_be_local=False,
        versions={"auto_version": AUTO_VERSION, "local_auto_version": _LOCAL_AUTO_VERSION},
    ),
}
# The entry for a `regressor` that is an import path.
IMPORTED_REGRESSOR = RegressorSpec(_wrap_imported_model, _estimate_bag_seconds)

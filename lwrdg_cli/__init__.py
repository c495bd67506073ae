"""Locally weighted multi-target regression with data gravitation (Reyes et al., 2018)."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `lwrdg --help` does not wait for scikit-learn and numba.
_EXPORT_MODULES = {
    "AutoRegressor": "models.auto",
    "BaggedREPTrees": "models.multi_target",
    "CrossValidation": "experiment.sklearn_splitter",
    "EnsembleOfRegressorChains": "models.multi_target",
    "LWRDGRegressor": "models.local",
    "LeastSquares": "models.basics",
    "LocalAutoRegressor": "models.auto",
    "RandomLinearCombinations": "models.multi_target",
    "StackedSingleTarget": "models.multi_target",
    "arrmse": "metrics",
    "compare": "api",
    "fit_model": "experiment.predict",
    "load_dataset": "datasets",
    "load_model": "persistence",
    "run": "api",
    "save_model": "persistence",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

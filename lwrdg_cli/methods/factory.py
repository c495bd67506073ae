"""Build the estimator of a method, or fit and predict with a batch of methods.

The engine is imported only where it is needed, so that a third-party model does not wait for numba.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from inspect import signature
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.utils import _safe_indexing

from lwrdg_cli.engine.arrays import Floats, Ints, TrainingSet
from lwrdg_cli.errors import UserError
from lwrdg_cli.methods.cost import get_batch_key, group_into_batches
from lwrdg_cli.methods.plugins import import_object
from lwrdg_cli.methods.registry import IMPORTED_REGRESSOR, FactoryArguments
from lwrdg_cli.methods.spec import Method, add_grid_hint, format_grid_hint
from lwrdg_cli.models.base import (
    BaseTabularRegressor,
    FitSummary,
    encode_training,
    resolve_thread_count,
    summarise_fit,
)
from lwrdg_cli.models.parameters import LOCAL_REGRESSORS, PART_NAMES, LocalParameters, MethodParameters
from lwrdg_cli.models.sklearn_adapter import collect_best_params, construct_regressor
from lwrdg_cli.models.tuning import select_candidates
from lwrdg_cli.splitters import PreshuffledSplitter, Splitter

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Prediction(FitSummary):
    """A method's predictions, with what its fit selected."""

    values: Floats  # [query, target]


def fit_predict(
    methods: Sequence[Method],
    X_train: Any,
    Y_train: Any,
    X_test: Any,
    *,
    seed: int,
    n_jobs: int,
    splitter: Splitter | None = None,
) -> list[Prediction]:
    """Fit each method and predict `X_test`. Methods share work, yet each equals its estimator alone.

    `splitter` splits the training rows for inner cross-validation; None means independent rows.
    """
    splitter = splitter or PreshuffledSplitter.from_row_count(len(Y_train))
    predictions: dict[int, Prediction] = {}
    batches = [[index] for index in range(len(methods))] if _has_nan(Y_train) else group_into_batches(methods)
    for indices in batches:
        batch = [methods[index] for index in indices]
        with add_grid_hint(batch[0].model_params):
            results = _run_batch(batch, X_train, Y_train, X_test, splitter, seed, n_jobs)
        predictions.update(zip(indices, results, strict=True))
    return [predictions[index] for index in range(len(methods))]


def build_estimator(method: Method, seed: int, n_jobs: int | None) -> Any:
    """Return the unfitted estimator that gives the predictions of `method` in a run with `seed`."""
    with add_grid_hint(method.model_params):
        estimator = _create_estimator(method, seed, n_jobs)
    _warn_about_list_params(method)
    return estimator


class GridSearch(BaseTabularRegressor):
    """The estimator of a method with a `grid`: it refits the candidate with the lowest inner aRRMSE.

    Attributes
    ----------
    best_params_ : dict
        The selected value of each name in the grid.
    best_estimator_ : estimator
        That candidate, fitted on all rows.
    """

    def __init__(self, method: Method, random_state: int = 1, n_jobs: int | None = None) -> None:
        self.method = method
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit_with_splitter(self, X: Any, y: Any, splitter: Splitter | None) -> Self:
        """Search the grid on the folds of `splitter`, and refit the best candidate."""
        training, splitter = self._read_training(X, y, splitter)
        method = self.method
        points = method.expand_grid(for_tuning=True)

        def predict_fold(
            point_indices: list[int], training_indices: Ints, validation_indices: Ints
        ) -> Floats:
            predictions = fit_predict(
                [points[index].method for index in point_indices],
                _safe_indexing(X, training_indices),
                training.targets[training_indices],
                _safe_indexing(X, validation_indices),
                seed=self.random_state,
                n_jobs=resolve_thread_count(self.n_jobs),
                splitter=splitter.select_rows(training_indices),
            )
            return np.array([prediction.values for prediction in predictions])

        max_row_count = method.tuning.rows if method.weighting else None  # global predictions cost little
        [selection] = select_candidates(
            [range(len(points))], predict_fold, training.targets, splitter, method.tuning.folds, max_row_count
        )
        best = method.expand_grid()[selection.best]
        self.best_params_ = {name: best.values[name] for name in method.grid}
        estimator = _create_estimator(best.method, self.random_state, self.n_jobs)
        self.best_estimator_ = estimator.fit_with_splitter(X, y, splitter)
        return self

    def predict(self, X: Any) -> Floats:
        """Predict with the selected candidate."""
        return self.best_estimator_.predict(X)

    def get_neighbours(self, X: Any) -> Any:
        """Return the neighbours of the selected candidate, which must be a local method."""
        return self.best_estimator_.get_neighbours(X)


def _create_estimator(method: Method, seed: int, n_jobs: int | None) -> Any:
    if method.grid:
        for point in method.expand_grid():
            _create_estimator(point.method, seed, n_jobs)  # rejects an invalid value before any fit
        return GridSearch(method, seed, n_jobs)
    if method.weighting:
        from lwrdg_cli.models.local import LWRDGRegressor, build_grid

        parameters = _build_local_parameters(method, seed, n_jobs)
        build_grid(parameters, seed)  # rejects a model that takes no sample weights
        return LWRDGRegressor(**dict(parameters), random_state=seed, n_jobs=n_jobs)
    return _create_global_estimator(method, seed, n_jobs)


def _create_global_estimator(method: Method, seed: int, n_jobs: int | None) -> Any:
    arguments = FactoryArguments(
        options=method.options,
        params=method.model_params,
        imported_model=_construct_imported_model(method),
        tree_count=method.trees,
        inner_fold_count=method.tuning.folds,
        seed=seed,
        n_jobs=n_jobs,
    )
    return method.regressor_spec.create_estimator(arguments)


def _build_local_parameters(method: Method, seed: int, n_jobs: int | None) -> LocalParameters:
    if method.regressor in LOCAL_REGRESSORS:
        models = {"regressor": method.regressor, "base": _construct_imported_model(method)}
    elif method.regressor_spec is IMPORTED_REGRESSOR:
        models = {"regressor": _construct_imported_model(method)}
    else:
        models = {"regressor": _create_global_estimator(method, seed, n_jobs)}
    keys = {key: getattr(method, key) for key in ("weighting", *MethodParameters.model_fields)}
    for key, names in PART_NAMES.items():
        if keys[key] not in names:
            keys[key] = import_object(keys[key], method.module_dir)
            if not callable(keys[key]):
                raise UserError(f"{key} {getattr(method, key)} is not callable; name a function or a class")
    return LocalParameters.from_arguments(
        **models,
        **keys,
        **{name: value for name, value in method.options.items() if name in LocalParameters.model_fields},
        tuning_folds=method.tuning.folds,
        tuning_rows=method.tuning.rows,
        tuning_trees=method.tuning.trees,
    )


def _construct_imported_model(method: Method) -> Any:
    if (path := method.import_path) is None:
        return None
    return construct_regressor(import_object(path, method.module_dir), path, method.model_params)


def _has_nan(targets: Any) -> bool:
    """Return whether a target value is missing, which only the estimators handle, not the shared batches."""
    return bool(np.isnan(np.asarray(targets, np.float64)).any())


def _run_batch(
    methods: list[Method], X: Any, Y: Any, X_test: Any, splitter: Splitter, seed: int, n_jobs: int
) -> list[Prediction]:
    if get_batch_key(methods[0]) is None or _has_nan(Y):
        [method] = methods
        estimator = _create_estimator(method, seed, n_jobs).fit_with_splitter(X, Y, splitter)
        values = np.asarray(estimator.predict(X_test))
        return [Prediction(values=values.reshape(len(values), -1), **vars(_summarise_fit(estimator, method)))]
    encoder, training = encode_training(X, Y)
    run_methods = _run_local_batch if methods[0].weighting else _run_global_batch
    return run_methods(methods, training, encoder.transform(X_test), splitter, seed, n_jobs)


def _run_local_batch(
    methods: list[Method], training: TrainingSet, queries: Floats, splitter: Splitter, seed: int, n_jobs: int
) -> list[Prediction]:
    from lwrdg_cli.models.local import fit_local_models

    parameters = [_build_local_parameters(method, seed, n_jobs) for method in methods]
    models, summaries = fit_local_models(training, parameters, splitter, seed, n_jobs)
    return [
        Prediction(values=values, **vars(summary))
        for values, summary in zip(models.predict(queries, n_jobs), summaries, strict=True)
    ]


def _run_global_batch(
    methods: list[Method], training: TrainingSet, queries: Floats, splitter: Splitter, seed: int, n_jobs: int
) -> list[Prediction]:
    from lwrdg_cli.engine.global_trees import predict_global
    from lwrdg_cli.models.multi_target import BaggedTreesLearner, StackingLearner, make_estimate_folds

    strategies = tuple(_create_estimator(method, seed, n_jobs).get_strategy() for method in methods)
    tree_count = methods[0].trees
    folds = make_estimate_folds(methods[0].regressor_spec.estimates, splitter)
    if folds is None:
        predictions = predict_global(training, queries, strategies, tree_count, seed, n_jobs)
    else:
        base = BaggedTreesLearner(training.category_counts, tree_count, seed, n_jobs)
        model = StackingLearner(base, strategies, seed, folds).fit(training.inputs, training.targets, None)
        predictions = model.predict_strategies(queries)
    return [Prediction(values=values) for values in predictions]


def _summarise_fit(estimator: BaseTabularRegressor, method: Method) -> FitSummary:
    """Return the estimator's summary, with the values that a grid or a user's search selected as "chosen"."""
    best_params = {}
    if isinstance(estimator, GridSearch):
        best_params = estimator.best_params_
        estimator = estimator.best_estimator_
    if method.import_path:
        best_params = collect_best_params(estimator) | best_params
    summary = summarise_fit(estimator)
    if not best_params:
        return summary
    chosen = json.loads(json.dumps(best_params, default=_convert_for_json))
    return replace(summary, details=summary.details | {"chosen": chosen})


def _convert_for_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else " ".join(repr(value).split())


def _warn_about_list_params(method: Method) -> None:
    """Warn about a list for a parameter whose default is a number: some models accept it, but do not tune."""
    path = method.import_path
    if path is None or path.endswith("CV"):  # scikit-learn's suffix for a model that tunes itself
        return
    for name, parameter in signature(import_object(path, method.module_dir)).parameters.items():
        value = method.model_params.get(name)
        if isinstance(parameter.default, Real) and isinstance(value, list) and len(value) > 1:
            message = f"{path} is given the whole list {value} as its {name}, and nothing is tuned"
            _logger.warning("%s%s", message, format_grid_hint(message, {name: value}))

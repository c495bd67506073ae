"""The computations of `lwrdg evaluate`: an experiment on one table, and diagnostics of its inputs."""

from typing import Any

import numpy as np
import pandas as pd

from lwrdg_cli.datasets import Dataset
from lwrdg_cli.engine.arrays import Floats
from lwrdg_cli.experiment.cross_validation import Folds
from lwrdg_cli.experiment.definition import Experiment, LazyDataset, NamedMethod, SplitDataset
from lwrdg_cli.experiment.execution.runner import execute_plan
from lwrdg_cli.experiment.loading import make_single_table_layout
from lwrdg_cli.experiment.planning import make_plan
from lwrdg_cli.experiment.results import Results
from lwrdg_cli.metrics import arrmse
from lwrdg_cli.models.dependence import sample_evenly

_MAX_LEAKAGE_ROWS = 2000
_MIN_DEGREES_OF_FREEDOM = 10
# As fractions of an input's variance, after regression on the targets.
_NEGLIGIBLE_RESIDUAL_VARIANCE = 1e-5
_MAX_ROUNDING_VARIANCE = 0.01
_ROUNDING_MARGIN = 2  # times the expected variance of the rounding errors

_MAX_TRAINING_ROWS = 3000
_MIN_QUERIES = 30
_MAX_QUERIES = 600  # per input; if there are fewer test rows, each is repeated
_MAX_QUERY_CELLS = 20_000_000  # over all inputs


def cross_validate(dataset: SplitDataset, methods: list[NamedMethod], jobs: int | None = None) -> Results:
    """Score `methods` on the folds of `dataset`, with no result store."""
    table = make_single_table_layout(dataset.name, [method.name for method in methods])
    return execute_plan(make_plan(Experiment(dataset.name, [dataset], methods, [table]), None), None, jobs)


def cross_validate_on_random_folds(
    results: Results, dataset: Dataset, jobs: int | None = None
) -> Results | None:
    """Score the methods of `results` again for rows like these, if the probe model selected another split.

    `dataset` still has its group column.
    """
    [split_dataset] = results.experiment.datasets
    folds = split_dataset.folds
    if not (folds.choice.reason and folds.choice.novelty):
        return None
    random_folds = Folds(folds.evaluation, folds.choice.novelty.random_splitter)
    source = LazyDataset.from_user_dataset(dataset)
    return cross_validate(
        SplitDataset(split_dataset.name, source, random_folds), results.experiment.methods, jobs
    )


def find_leaking_inputs(dataset: Dataset) -> list[str]:
    """Return the inputs that are a linear combination of the targets, or a monotonic function of one.

    Both tests allow for rounding, and skip the rows with a missing value.
    """
    rows = sample_evenly(np.arange(len(dataset.targets)), _MAX_LEAKAGE_ROWS)
    targets = dataset.targets.to_numpy()[rows]
    target_steps = np.array([_infer_rounding_step(column) for column in targets.T])
    return [
        name
        for name, column in dataset.inputs.select_dtypes("number").iloc[rows].items()
        if _is_linear_combination(column.to_numpy(), targets, target_steps)
        or any(_is_monotonic_function(column.to_numpy(), target) for target in targets.T)
    ]


def _is_linear_combination(values: Floats, targets: Floats, target_steps: Floats) -> bool:
    table = np.column_stack([values, targets])
    table = table[~np.isnan(table).any(axis=1)]
    if len(table) < targets.shape[1] + _MIN_DEGREES_OF_FREEDOM or not np.ptp(table[:, 0]):
        return False
    ranges = np.ptp(table, axis=0)
    ranges[ranges == 0] = np.inf  # a constant target becomes 0
    table = (table - table.mean(axis=0)) / ranges
    coefficients = np.linalg.lstsq(table[:, 1:], table[:, 0])[0]
    variance = table[:, 0].var()
    residual_variance = (table[:, 0] - table[:, 1:] @ coefficients).var()
    if residual_variance > _MAX_ROUNDING_VARIANCE * variance:
        return False
    steps = np.append(_infer_rounding_step(values), target_steps * coefficients) / ranges
    rounding_variance = (steps**2).sum() / 12  # each rounding error is uniform over its step
    return bool(
        residual_variance < _ROUNDING_MARGIN * rounding_variance + _NEGLIGIBLE_RESIDUAL_VARIANCE * variance
    )


def _is_monotonic_function(values: Floats, target: Floats) -> bool:
    is_observed = ~np.isnan(values + target)
    values, target = values[is_observed], target[is_observed]
    for signed_values in (values, -values):
        # The first rows reject almost every input, at a fraction of the cost.
        for row_count in (2 * _MIN_DEGREES_OF_FREEDOM, len(values)):
            order = np.lexsort([signed_values[:row_count], target[:row_count]])
            steps = np.diff(signed_values[order])
            if (steps < 0).any():
                break
        else:  # ties prove nothing, so count the steps at which both rise
            return bool(((steps > 0) & (np.diff(target[order]) > 0)).sum() >= _MIN_DEGREES_OF_FREEDOM)
    return False


def _infer_rounding_step(values: Floats) -> float:
    """Return the largest power of ten of which all `values` are multiples, or 0 below 1e-6."""
    for exponent in range(6, -7, -1):
        multiples = values / 10.0**exponent
        if not (np.abs(multiples - multiples.round()) > 1e-9 * np.abs(multiples)).any():
            return 10.0**exponent
    return 0.0


def compute_input_importance(dataset: SplitDataset) -> pd.Series:
    """Return each input's permutation importance for extra trees on the last fold, in descending order.

    The importance is the increase in aRRMSE. The permutation also draws values from training rows, since
    an input may be constant in the test rows: they may be one row, or one group.
    """
    # Imported late: they load scikit-learn, which only the report of --out needs in this process.
    from sklearn.inspection import permutation_importance

    from lwrdg_cli.models.auto.forest_regressor import CompiledExtraTrees

    table = dataset.source.load_values()
    generator = np.random.default_rng(0)
    fold = dataset.folds[-1]
    train = generator.permutation(fold.train)[:_MAX_TRAINING_ROWS]
    query_count = max(min(_MAX_QUERIES, _MAX_QUERY_CELLS // table.inputs.shape[1] ** 2), _MIN_QUERIES)
    test = np.resize(generator.permutation(fold.test), query_count)
    training_targets = table.targets.take(train)
    forest = CompiledExtraTrees().fit_with_splitter(table.inputs.take(train), training_targets, None)

    def score_test_rows(model: Any, X: pd.DataFrame, Y: pd.DataFrame) -> float:
        return -arrmse(Y[:query_count], model.predict(X[:query_count]), training_targets)

    rows = np.append(test, np.resize(train, query_count))
    X, Y = (frame.take(rows).reset_index(drop=True) for frame in (table.inputs, table.targets))
    result = permutation_importance(forest, X, Y, scoring=score_test_rows, n_repeats=1, random_state=0)
    return pd.Series(result.importances_mean, X.columns).dropna().sort_values(ascending=False, kind="stable")

"""Fit a model on a table and predict new rows: `train_model` returns a `FittedModel` for `predict_rows`.

The modules that only fitting needs are imported late, so that a saved model starts quickly.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd

from lwrdg_cli.datasets import ColumnOptions, Dataset, NewRows, read_dataset
from lwrdg_cli.datasets.dataset import TableSource, read_new_rows
from lwrdg_cli.datasets.schema import Schema
from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.errors import UserError, format_count, format_list
from lwrdg_cli.metrics import compute_rrmse, compute_target_means
from lwrdg_cli.models.dependence import NoveltyRule, UnseenGroupRule
from lwrdg_cli.models.intervals import Calibration, DistanceScale, check_residual_counts, validate_level
from lwrdg_cli.models.split_selection import Rows, detect_group_column, select_splitter
from lwrdg_cli.models.target_bounds import infer_target_bounds
from lwrdg_cli.splitters import SPLITTER_FACTORIES, Fold, GroupSplitter, Splitter

if TYPE_CHECKING:
    from lwrdg_cli.methods.spec import Method

_SEED = 1
_CALIBRATION_FOLD_COUNT = 5
_RANGE_MARGIN = 0.5  # a value is far outside the training range if it is beyond it by this fraction of it
# New rows are predicted in blocks, so that the estimators' temporary arrays do not grow with their number.
_MAX_BLOCK_ROWS = 10_000
_MAX_BLOCK_CELLS = 1_500_000
_CHECKED_ROW_COUNT = 10  # of the training rows, on which a refitted estimator is compared with the saved one

_logger = logging.getLogger(__name__)


class FitRecipe(NamedTuple):
    """The arguments of a fit. A model file holds them in place of an estimator that is not plain data."""

    method: dict[str, Any]  # the keys of a `Method`
    inputs: pd.DataFrame
    targets: pd.DataFrame
    splitter: Splitter | None
    expected_predictions: Floats | None = None  # of the first rows of `inputs`, once the estimator is dropped


class ValidationScores(NamedTuple):
    """The errors of out-of-fold predictions, pooled over the folds. Each array has shape [target]."""

    description: str  # of the folds, and of the new rows for which the scores hold
    rmse: Floats
    rrmse: Floats


@dataclass(frozen=True)
class Predictor:
    """An estimator that was tuned on one split, and its intervals' calibration on the same split."""

    input_names: list[str]
    estimator: Any
    calibrations: list[Calibration]  # one for each target, or none
    scores: ValidationScores | None = None
    recipe: FitRecipe | None = None
    distance_scale: DistanceScale | None = None  # of the intervals, under a split in the order of the rows

    def drop_estimator(self) -> Self:
        """Return a copy without the estimator, which `refit_estimator` restores."""
        assert self.recipe is not None
        predictions = self.estimator.predict(self.recipe.inputs[:_CHECKED_ROW_COUNT])
        return replace(self, estimator=None, recipe=self.recipe._replace(expected_predictions=predictions))

    def refit_estimator(self, n_jobs: int) -> Self:
        """Return a copy with the estimator of `recipe`, whose import paths this imports."""
        from lwrdg_cli.methods.spec import Method

        assert self.recipe is not None and self.recipe.expected_predictions is not None
        method = Method.from_arguments(**self.recipe.method | {"module_dir": Path.cwd()})
        estimator = _fit_estimator(method, self.recipe, n_jobs)
        errors = estimator.predict(self.recipe.inputs[:_CHECKED_ROW_COUNT]) - self.recipe.expected_predictions
        if (np.abs(errors) > 1e-6 * self.recipe.targets.std().to_numpy()).any():
            _logger.warning(
                "the refitted model differs from the saved one by up to %.3g on training rows: "
                "its code or libraries have changed, or it has no fixed seed",
                np.abs(errors).max(),
            )
        return replace(self, estimator=estimator)


@dataclass(frozen=True, repr=False)
class FittedModel:
    """All that is needed to read, check and predict new rows. `fit_model` and `load_model` return one.

    If the training rows depend on each other, no one estimator suits both rows like them and novel rows
    (unseen groups, later rows). Then `novelty_rule` assigns the novel rows to `novel_predictor`.
    """

    method: dict[str, Any]  # the keys of a `Method`
    schema: Schema
    target_names: list[str]
    target_row_counts: list[int]  # of the training rows that have each target
    target_bounds: tuple[Floats, Floats]
    input_ranges: dict[str, tuple[float, float]]  # of the numeric inputs, without the split's column
    training_lines: Ints | None  # each training row's line in its file, if the method has neighbours
    predictor: Predictor
    novel_predictor: Predictor | None = None
    novelty_rule: NoveltyRule | None = None

    @property
    def predictors(self) -> list[Predictor]:
        """`predictor`, and `novel_predictor` if there is one."""
        return [self.predictor, self.novel_predictor] if self.novel_predictor else [self.predictor]

    @property
    def scores(self) -> pd.DataFrame:
        """The cross-validation estimate, with the columns split, target, rows, rmse and rrmse."""
        records = [
            (scores.description, *values)
            for predictor in self.predictors
            if (scores := predictor.scores)
            for values in zip(
                self.target_names, self.target_row_counts, scores.rmse, scores.rrmse, strict=True
            )
        ]
        return pd.DataFrame(records, columns=["split", "target", "rows", "rmse", "rrmse"])

    def predict(
        self, new: TableSource, interval: float | None = None, *, copy: Sequence[str] = (), **options: Any
    ) -> pd.DataFrame:
        """Predict each row of a table, whose columns are matched by name.

        Parameters
        ----------
        new : path-like or DataFrame
            The new rows.
        interval : float, default=None
            A level such as 0.9, to add the columns TARGET_low and TARGET_high.
        copy : list of str, default=()
            Columns of `new` to put in front of the predictions, as text.
        **options
            How to read `new`: `encoding`, `delimiter`, `decimal`, `missing`, `numeric` or `date_order`.

        Returns
        -------
        predictions : DataFrame
            The columns of ``lwrdg predict``, with the index of `new` if that is a DataFrame.
        """
        new_rows = self.read_rows(new, _build_column_options(options), _wrap_string(copy))
        predictions = predict_rows(self, new_rows, interval)
        return predictions.set_axis(new.index) if isinstance(new, pd.DataFrame) else predictions

    def get_neighbours(self, new: TableSource, **options: Any) -> pd.DataFrame:
        """Return the table of ``lwrdg predict --neighbours``. The arguments are those of `predict`."""
        return find_neighbours(self, self.read_rows(new, _build_column_options(options)))

    def read_rows(self, source: TableSource, options: ColumnOptions, copy: Sequence[str] = ()) -> NewRows:
        """Read new rows as the training table was read. They may lack a group column."""
        used_names = set(self.predictors[-1].input_names)
        optional_names = [name for name in self.schema.input_names if name not in used_names]
        if isinstance(self.novelty_rule, UnseenGroupRule):
            optional_names.append(self.novelty_rule.column)
        new_rows = read_new_rows(source, self.schema, options, copy, optional_names)
        empty_names = set(new_rows.inputs.columns[new_rows.inputs.count() == 0]) - set(optional_names)
        if empty_names:
            _logger.warning(
                "no new row has a value of %s, so the errors may exceed the model's estimate and intervals",
                format_list(sorted(empty_names)),
            )
        return new_rows

    def __repr__(self) -> str:
        return f"<FittedModel of {format_list(self.target_names)}>"


def fit_model(
    table: TableSource,
    targets: Sequence[str] | int | None = None,
    method: str = "auto",
    *,
    params: Mapping[str, Any] | None = None,
    split: str | None = None,
    n_jobs: int | None = None,
    **options: Any,
) -> FittedModel:
    """Fit a model as ``lwrdg fit`` does, and cross-validate it for its `scores` and intervals.

    Parameters
    ----------
    table : path-like or DataFrame
        The training rows.
    targets : str, list of str or int, default=None
        The columns to predict, or the number of last columns. None for those that an ARFF file declares.
    method : str, default="auto"
        A named method, or a regressor's import path.
    params : dict, default=None
        The method's parameters, as for ``--param``.
    split : {"random", "contiguous", "forward", "time", "group"}, default=None
        The split for tuning, scores and intervals. None selects it from the data.
    n_jobs : int, default=None
        The number of threads; None for all cores.
    **options
        The command's options for columns, such as ``ignore=["id"]``, ``group="site"`` or ``decimal=","``.

    Returns
    -------
    model : FittedModel
        It has `predict`, `get_neighbours` and `scores`, and `save_model` writes it to a file.

    Examples
    --------
    >>> import pandas as pd
    >>> from lwrdg_cli import fit_model
    >>> table = pd.DataFrame({"x": [1, 5, 2, 4, 3], "y": [2, 10, 4, 8, 6]})
    >>> fit_model(table, "y", method="least-squares").predict(pd.DataFrame({"x": [2.5]}))
         y
    0  5.0
    """
    from lwrdg_cli.methods.spec import create_method
    from lwrdg_cli.models.parameters import validate_choice

    method_spec = create_method(method, params or {})
    if split is not None:
        validate_choice("split", split, SPLITTER_FACTORIES)
    dataset = read_dataset(table, _build_column_options(options | {"targets": targets}))
    return train_model(dataset, method_spec, n_jobs=n_jobs, split=split, calibrate=True)


def _build_column_options(options: dict[str, Any]) -> ColumnOptions:
    list_names = options.keys() & {"targets", "ignore", "nominal", "numeric", "missing", "date_format"}
    return ColumnOptions(**options | {name: _wrap_string(options[name]) for name in list_names})


def _wrap_string(names: Any) -> Any:
    """Return one name as a list, so that it is not taken for a sequence of letters."""
    return [names] if isinstance(names, str) else names


def check_has_neighbours(estimator: Any) -> None:
    """Raise UserError unless `estimator`, which may be unfitted, can list a query's neighbours."""
    if not hasattr(estimator, "get_neighbours"):
        raise UserError(
            "--neighbours needs a local method; fit with a --method such as knn or lwrdg-erc-linear"
        )


def read_rows_to_predict(
    source: TableSource, dataset: Dataset, options: ColumnOptions, copy: Sequence[str] = ()
) -> NewRows:
    """Read new rows for `dataset`. They may lack its group column, so detect that if reading fails."""
    try:
        return read_new_rows(source, dataset.schema, options, copy)
    except UserError:
        if (group := detect_group_column(dataset.inputs, dataset.targets.to_numpy())) is None:
            raise
    return read_new_rows(source, dataset.schema, options, copy, optional_columns=[group])


def train_model(
    dataset: Dataset,
    method: Method,
    *,
    n_jobs: int | None,
    split: str | None = None,
    new_rows: NewRows | None = None,
    level: float | None = None,
    calibrate: bool = False,
) -> FittedModel:
    """Fit `method` on `dataset`, and tune it on the selected split.

    With `new_rows`, the model is for those rows only. With `calibrate` or a `level`, it is cross-validated,
    for intervals at any level that the residuals support. An unsupported `level` is rejected before any fit.
    """
    from lwrdg_cli.experiment.cross_validation import select_input_names
    from lwrdg_cli.experiment.execution.progress import show_timed_progress
    from lwrdg_cli.methods.cost import estimate_seconds
    from lwrdg_cli.models.base import resolve_thread_count

    n_jobs = resolve_thread_count(n_jobs)
    rows = Rows(dataset.inputs, dataset.time, dataset.group)
    new_split_columns = Rows(new_rows.inputs, new_rows.time, new_rows.group) if new_rows else None
    choice = select_splitter(rows, dataset.targets.to_numpy(), _SEED, split=split, new_rows=new_split_columns)
    if choice.reason:
        _logger.info("%s: tuning and intervals use folds %s", choice.reason, choice.splitter.description)
    splitters = [choice.splitter]
    novelty = choice.novelty
    if novelty and not (new_rows and novelty.rule.find_novel_rows(new_rows.inputs).all()):
        splitters.insert(0, novelty.random_splitter)
        _logger.info(
            "a second model, tuned on random folds, predicts the rows that are like the training rows"
        )
    empty_names = list(new_rows.inputs.columns[new_rows.inputs.count() == 0]) if new_rows else []
    if empty_names:  # a model that relies on an input is worse without it than a model that never had it
        _logger.info("training without %s, which no new row has", format_list(empty_names))

    fold_lists = [
        splitter.split_folds(_CALIBRATION_FOLD_COUNT) if calibrate or level else [] for splitter in splitters
    ]
    if level:
        for folds in fold_lists:
            test_indices = [index for fold in folds for index in fold.test]
            check_residual_counts(level, dataset.targets.iloc[test_indices].count().to_dict())
    sizes = [(len(fold.train), len(fold.test)) for folds in fold_lists for fold in folds]
    sizes += [(len(dataset.targets), 0)] * len(splitters)
    shape = (dataset.inputs.shape[1], dataset.targets.shape[1], dataset.category_count)
    predictors = []
    with show_timed_progress(sum(estimate_seconds([method], *size, *shape) for size in sizes) / n_jobs):
        for splitter, folds in zip(splitters, fold_lists, strict=True):
            names = [name for name in select_input_names(dataset, splitter) if name not in empty_names]
            # Independent rows are passed as in Python's `fit`, so that both predict alike.
            is_preshuffled = splitter.is_independent and not (choice.reason or novelty)
            predictors.append(_fit_predictor(dataset, names, method, splitter, is_preshuffled, folds, n_jobs))
    _report_outliers(dataset, predictors[0].estimator)

    numbers = dataset.inputs[predictors[0].input_names].select_dtypes("number")
    numbers = numbers.drop(columns=choice.splitter.column, errors="ignore").dropna(axis=1, how="all")
    return FittedModel(
        method=method.model_dump(exclude={"module_dir"}),
        schema=dataset.schema,
        target_names=list(dataset.targets),
        target_row_counts=dataset.targets.count().tolist(),
        target_bounds=infer_target_bounds(dataset.targets.to_numpy()),
        input_ranges={name: (float(column.min()), float(column.max())) for name, column in numbers.items()},
        training_lines=dataset.lines if hasattr(predictors[0].estimator, "get_neighbours") else None,
        predictor=predictors[0],
        novel_predictor=predictors[1] if len(predictors) > 1 else None,
        novelty_rule=novelty.rule if novelty and len(predictors) > 1 else None,
    )


def predict_rows(model: FittedModel, new_rows: NewRows, level: float | None = None) -> pd.DataFrame:
    """Return the copied columns, a column for each target and, with a `level`, the bounds of its interval."""
    validate_level(level)
    _report_extrapolation(model.input_ranges, new_rows)
    predictions = np.empty((len(new_rows.inputs), len(model.target_names)))
    half_widths = np.empty_like(predictions)
    for predictor, indices, queries in _iter_query_blocks(model, new_rows.inputs):
        predictions[indices] = np.reshape(predictor.estimator.predict(queries), (len(indices), -1))
        if level:
            counts = [len(calibration.scores) for calibration in predictor.calibrations]
            check_residual_counts(level, dict(zip(model.target_names, counts, strict=False)))
            pairs = zip(predictor.calibrations, predictions[indices].T, strict=True)
            half_widths[indices] = np.column_stack(
                [calibration.compute_half_widths(column, level) for calibration, column in pairs]
            )
            if predictor.distance_scale:
                half_widths[indices] *= predictor.distance_scale.compute_scales(queries)[:, None]
    columns = {"": predictions}
    if level:
        # A method may predict beyond the target's bounds, and the interval must contain the prediction.
        columns["_low"] = np.minimum(np.clip(predictions - half_widths, *model.target_bounds), predictions)
        columns["_high"] = np.maximum(np.clip(predictions + half_widths, *model.target_bounds), predictions)
    names = [f"{target}{suffix}" for target in model.target_names for suffix in columns]
    values = np.stack(list(columns.values()), axis=2).reshape(len(predictions), len(names))
    copied = new_rows.copied.rename(columns={name: f"{name}_given" for name in names})
    return pd.concat([copied, pd.DataFrame(values, columns=names)], axis=1)


def find_neighbours(model: FittedModel, new_rows: NewRows) -> pd.DataFrame:
    """Return each new row's index as `query`, with each neighbour's `line`, `distance` and `weight`."""
    check_has_neighbours(model.predictor.estimator)
    assert model.training_lines is not None
    tables = []
    for predictor, indices, queries in _iter_query_blocks(model, new_rows.inputs):
        table = predictor.estimator.get_neighbours(queries)
        table = table.assign(query=indices[table["query"]], row=model.training_lines[table["row"]])
        tables.append(table.rename(columns={"row": "line"}))
    return pd.concat(tables).sort_values("query", kind="stable", ignore_index=True)


def _iter_query_blocks(
    model: FittedModel, inputs: pd.DataFrame
) -> Iterator[tuple[Predictor, Ints, pd.DataFrame]]:
    """Yield blocks of the rows of `inputs`, each as its predictor, its row indices and its queries."""
    rule = model.novelty_rule
    feature_count = sum(len(column.categories) or 1 for column in model.schema.columns)
    block_size = int(np.clip(_MAX_BLOCK_CELLS // feature_count, 1, _MAX_BLOCK_ROWS))
    for start in range(0, len(inputs), block_size):
        block = inputs.iloc[start : start + block_size].copy()  # the copy consolidates the columns
        is_novel = rule.find_novel_rows(block) if rule else np.zeros(len(block), bool)
        for predictor, mask in zip(model.predictors, (~is_novel, is_novel), strict=False):
            if mask.any():
                yield predictor, start + np.flatnonzero(mask), block.loc[mask, predictor.input_names]


def _fit_predictor(
    dataset: Dataset,
    input_names: list[str],
    method: Method,
    splitter: Splitter,
    is_preshuffled: bool,
    folds: list[Fold],
    n_jobs: int,
) -> Predictor:
    """Fit on all rows, and calibrate on `folds` if there are any."""
    from lwrdg_cli.methods.factory import fit_predict
    from lwrdg_cli.methods.spec import NAMED_METHODS

    if not input_names:
        _logger.warning("no input is left, so predicting the training mean")
        method = NAMED_METHODS["mean"]
        input_names = list(dataset.inputs)
    X, Y = dataset.inputs[input_names], dataset.targets
    recipe = FitRecipe(method.model_dump(exclude={"module_dir"}), X, Y, None if is_preshuffled else splitter)
    estimator = _fit_estimator(method, recipe, n_jobs)
    if not folds:
        return Predictor(input_names, estimator, [], recipe=recipe)

    def predict_fold(fold: Fold) -> Floats:
        tables = X.iloc[fold.train], Y.iloc[fold.train], X.iloc[fold.test]
        inner_splitter = splitter.select_rows(fold.train)
        return fit_predict([method], *tables, seed=_SEED, n_jobs=n_jobs, splitter=inner_splitter)[0].values

    test_indices = np.concatenate([fold.test for fold in folds])
    out_of_fold = np.vstack([predict_fold(fold) for fold in folds])
    targets = Y.to_numpy()
    # A fold cannot predict a target that none of its training rows has.
    actual = np.where(np.isnan(out_of_fold), np.nan, targets[test_indices])
    group_ids = distance_scale = scales = None
    if isinstance(splitter, GroupSplitter):
        group_ids = splitter.block_ids[test_indices]
    elif not splitter.is_independent:
        distance_scale, scales = DistanceScale.from_folds(X, targets, folds)
    calibrations = [
        Calibration.from_residuals(*pair, group_ids, scales)
        for pair in zip(out_of_fold.T, actual.T, strict=True)
    ]
    means = np.vstack(
        [np.tile(compute_target_means(targets[fold.train]), (len(fold.test), 1)) for fold in folds]
    )
    sse = np.nansum((out_of_fold - actual) ** 2, axis=0)
    description = (
        f"{splitter.generalisation_target.format(column=splitter.column)}, "
        f"by {format_count(len(folds), 'fold')} {splitter.description}"
    )
    scores = ValidationScores(
        description,
        rmse=compute_rrmse(sse, np.sum(~np.isnan(actual), axis=0)),  # sqrt(sse / count), or NaN with no row
        rrmse=compute_rrmse(sse, np.nansum((means - actual) ** 2, axis=0)),
    )
    return Predictor(input_names, estimator, calibrations, scores, recipe, distance_scale)


def _fit_estimator(method: Method, recipe: FitRecipe, n_jobs: int) -> Any:
    from lwrdg_cli.methods.factory import build_estimator
    from lwrdg_cli.methods.spec import add_grid_hint

    estimator = build_estimator(method, _SEED, n_jobs)
    with add_grid_hint(method.model_params):
        return estimator.fit_with_splitter(recipe.inputs, recipe.targets, recipe.splitter)


def _report_extrapolation(input_ranges: dict[str, tuple[float, float]], new_rows: NewRows) -> None:
    is_far_row = np.zeros(len(new_rows.lines), bool)
    far_counts = {}
    for name, (minimum, maximum) in input_ranges.items():
        values = new_rows.inputs[name].to_numpy(np.float64)
        margin = _RANGE_MARGIN * (maximum - minimum)
        is_far = (values < minimum - margin) | (values > maximum + margin)
        is_far_row |= is_far
        far_counts[name] = is_far.sum()
    if not (lines := new_rows.lines[is_far_row]).size:
        return
    counts = pd.Series(far_counts).sort_values(ascending=False, kind="stable")
    _logger.warning(
        "far outside the training range, where predictions are extrapolations: %s, the first on line %d; %s",
        format_count(len(lines), "new row"),
        lines[0],
        format_list(
            f"{name} in {count:,} (trained on {input_ranges[name][0]:g} to {input_ranges[name][1]:g})"
            for name, count in counts[counts > 0].items()
        ),
    )


def _report_outliers(dataset: Dataset, estimator: Any) -> None:
    descriptions = []
    for target_indices, fit in estimator.target_groups_ or [(slice(None), estimator)]:
        outlier_indices = fit.get_fit_summary().details.get("members", {}).get("outliers", ())
        targets = dataset.targets.iloc[:, target_indices]
        descriptions += [
            f"line {dataset.lines[index]} ({name} is {values.iloc[index]:g})"
            for (name, values), indices in zip(targets.items(), outlier_indices, strict=False)
            for index in indices
        ]
    if descriptions:
        message = "trained without outliers, far from all other values of their target: %s"
        _logger.warning(message, format_list(descriptions))

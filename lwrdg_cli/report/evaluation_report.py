"""The report of `lwrdg evaluate`: errors for each target, and plots of the data and the predictions."""

from dataclasses import replace
from math import isfinite, isnan, nan
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lwrdg_cli.datasets import Dataset
from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.errors import format_count
from lwrdg_cli.experiment.definition import SplitDataset
from lwrdg_cli.experiment.evaluate import compute_input_importance, find_leaking_inputs
from lwrdg_cli.experiment.results import METRICS, Result, Results
from lwrdg_cli.experiment.run_directory import read_run
from lwrdg_cli.file_io import make_file_names
from lwrdg_cli.report.files import PAGE_FILE, PLOT_DIRECTORY, list_table_files, write_report_files
from lwrdg_cli.report.render import (
    Cell,
    DisplayTable,
    Page,
    Plot,
    Row,
    Section,
    Subsection,
    format_number,
    make_cells,
    make_column_group,
    sanitise_text,
    select_number_format,
)
from lwrdg_cli.report.render.formats import format_for_terminal
from lwrdg_cli.report.run_report import RunReport

_RANDOM_COLUMN = "Random folds"
_TARGETS_TABLE = "targets"
EVALUATION_FILES = [PAGE_FILE, PLOT_DIRECTORY, *list_table_files("table"), *list_table_files(_TARGETS_TABLE)]

_MAX_PLOTTED_TARGETS = 16
_MAX_PLOTTED_ROWS = 500
_PANEL_COUNT = 3
_MAX_LISTED_COLUMNS = 60
_MAX_RANKED_INPUTS = 15


def format_evaluation(results: Results, random_results: Results | None = None) -> str:
    """Return the scores as text for the terminal, with those on random folds beside them, if given."""
    return _format_text(
        results,
        random_results,
        [_build_methods_table(results, random_results), *_build_targets_tables(results)],
    )


def write_evaluation(results: Results, output_directory: Path, random_results: Results | None = None) -> str:
    """Write the report of `results`, saved in `output_directory`, and return the terminal's text."""
    [split_dataset] = results.experiment.datasets
    dataset = split_dataset.source.load_values()
    report = RunReport(output_directory, read_run(output_directory))
    ranked = sorted(
        (result for result in results.items if not result.error), key=lambda result: result.arrmse
    )
    methods_table = _build_methods_table(results, random_results)
    targets_tables = _build_targets_tables(results)
    subsections = {
        "Scores": [Subsection(tables=[methods_table]), Subsection("Target by target", tables=targets_tables)],
        "What was read": [_describe_columns(dataset)],
        "Inputs": [_describe_importance(split_dataset), _plot_inputs(dataset)],
        "Predictions": [_plot_predictions(dataset, ranked[:_PANEL_COUNT]), _plot_validation_curves(ranked)],
    }
    sections = [
        Section(title, non_empty)
        for title, parts in subsections.items()
        if (non_empty := [part for part in parts if part.tables or part.plots])
    ]
    row_count, input_count = dataset.inputs.shape
    introduction = [
        _describe_split(results, random_results),
        f"{row_count:,} rows, {format_count(input_count, 'input')} and "
        f"{format_count(dataset.targets.shape[1], 'target')}.",
    ]
    caveats = [split_dataset.folds.description, *methods_table.caveats]
    if random_results:
        scores = (f"{result.method} {format_number(result.arrmse)}" for result in random_results.items)
        caveats.append(f"For new rows like these, on random folds, aRRMSE is: {', '.join(scores)}.")
    tables = {"table": [replace(report.tables["table"][0], caveats=caveats)]}
    if targets_tables:
        tables[_TARGETS_TABLE] = targets_tables
    page = Page(
        results.experiment.name,
        introduction,
        sections + report.build_failure_sections(),
        report.build_metadata(),
    )
    write_report_files(output_directory, tables, page)
    return _format_text(results, random_results, [methods_table, *targets_tables])


def _format_text(results: Results, random_results: Results | None, tables: list[DisplayTable]) -> str:
    return "\n\n".join([_describe_split(results, random_results), format_for_terminal(tables)])


def _describe_split(results: Results, random_results: Results | None) -> str:
    folds = results.experiment.datasets[0].folds
    if random_results:
        hint = f"The column {_RANDOM_COLUMN} is for new rows like these, as with --split random."
    elif folds.splitter.name == "random":
        hint = "For later rows give --time COLUMN or --split forward, and for new groups --group COLUMN."
    else:
        hint = "For new rows among these, give --split random."
    return sanitise_text(f"{folds.description} {hint}")


def _build_methods_table(results: Results, random_results: Results | None) -> DisplayTable:
    [split_dataset] = results.experiment.datasets
    scored = [result for result in results.items if not result.error]
    best_score = min((round(result.arrmse, 3) for result in scored if not isnan(result.arrmse)), default=nan)
    body = [
        make_cells([result.method, "failed", ""])
        if result.error
        else [
            Cell(result.method),
            Cell(format_number(result.arrmse), round(result.arrmse, 3) == best_score),
            Cell(format_number(result.pooled_arrmse)),
        ]
        for result in results.items
    ]
    labels = ["aRRMSE", "Pooled"]
    caveats = []
    if random_results:
        labels.append(_RANDOM_COLUMN)
        for row, result in zip(body, random_results.items, strict=True):
            row.append(Cell("failed" if result.error else format_number(result.arrmse)))
    if any(result.scoring == "pooled" for result in scored):
        caveats.append("The folds are too small to score one by one, so aRRMSE and RRMSE are pooled.")
    caveats += [
        f"The targets determine the input {name}, up to rounding. If it is not known before they are, "
        f"these scores are too good: give --ignore {name}."
        for name in find_leaking_inputs(split_dataset.source.load_values())
    ]
    return DisplayTable(
        title=results.experiment.name,
        stub=["Method"],
        column_groups=[make_column_group("", *labels)],
        body=body,
        caveats=caveats,
        legend="aRRMSE is the error over that of the training mean, averaged over targets and folds; "
        "pooled, it takes all folds' errors together. Lower is better. Bold: the best.",
    )


def _describe_columns(dataset: Dataset) -> Subsection:
    columns = list(dataset.read_report.columns)
    notes = list(dataset.read_report.notes)
    if len(columns) > _MAX_LISTED_COLUMNS:
        columns = dataset.read_report.columns_with_notes[:_MAX_LISTED_COLUMNS]
        notes.append("only the columns with a note are listed")
    body = [
        make_cells(
            [column.name, column.kind, column.note, "n/a" if column.missing is None else column.missing]
        )
        for column in columns
    ]
    table = DisplayTable("", ["Column", "Read as", "Why"], [make_column_group("", "Missing")], body)
    return Subsection(text="; ".join(notes), tables=[table])


def _describe_importance(split_dataset: SplitDataset) -> Subsection:
    importances = compute_input_importance(split_dataset).head(_MAX_RANKED_INPUTS)
    body = [make_cells([name, format_number(importance, "+")]) for name, importance in importances.items()]
    text = (
        "Permutation importance: how much the aRRMSE of extra trees on the last fold rises when one input "
        "is shuffled. Correlated inputs share their importance."
    )
    tables = [DisplayTable("", ["Input"], [make_column_group("", "Rise")], body)] if body else []
    return Subsection("Which inputs matter", text, tables=tables)


def _build_targets_tables(results: Results) -> list[DisplayTable]:
    """Return one table of each method's errors on each target, or none if every method failed."""
    targets = results.experiment.datasets[0].source.load_values().targets
    metrics = {
        result.method: _compute_target_metrics(result, targets)
        for result in results.items
        if not result.error
    }
    mse_values, mae_values = np.reshape(list(metrics.values()), (-1, 4)).T[1:3]
    mse_format, mae_format, rmse_format = map(select_number_format, (mse_values, mae_values, mse_values**0.5))
    body: list[Row] = []
    for target_index, target in enumerate(targets.columns):
        best_score = np.fmin.reduce(
            [round(values[target_index, 0], 3) for values in metrics.values()], initial=nan
        )
        for result in results.items:
            if result.error:
                body.append(make_cells([target, result.method, "failed", "", "", "", ""]))
                continue
            rrmse, mse, mae, r2 = metrics[result.method][target_index]
            body.append(
                [
                    *make_cells([target, result.method]),
                    Cell(format_number(rrmse), bool(round(rrmse, 3) == best_score)),
                    Cell(format_number(mse, "", mse_format)),
                    Cell(format_number(mae, "", mae_format)),
                    Cell(format_number(r2)),
                    Cell(format_number(mse**0.5, "", rmse_format)),
                ]
            )
    labels = ["RRMSE", "MSE", "MAE", "R²", "RMSE"]
    if targets.isna().any(axis=None):
        labels.append("Rows")
        for row, row_count in zip(body, targets.count().repeat(len(results.items)), strict=True):
            row.append(Cell(str(row_count)))
    legend = (
        "MSE, MAE, R² and RMSE are over all test rows together; a constant target has no R². Bold: the best."
    )
    blocks = [make_column_group("", *labels)]
    return (
        [DisplayTable("Errors by target", ["Target", "Method"], blocks, body, legend=legend)]
        if metrics
        else []
    )


def _compute_target_metrics(result: Result, targets: pd.DataFrame) -> Floats:
    """Return RRMSE, MSE, MAE and R², with shape [target, metric]."""
    predictions = result.get_predictions()
    errors = predictions - targets.iloc[predictions.index].to_numpy()
    actual = targets.iloc[predictions.index].where(errors.notna().to_numpy())  # pandas skips the NaN cells
    mse = (errors**2).mean().to_numpy()
    variance = actual.var(ddof=0).where(actual.max() > actual.min()).to_numpy()
    rrmse = METRICS["arrmse"].compute_target_scores(result.errors)
    return np.column_stack([rrmse, mse, errors.abs().mean(), 1 - mse / variance])


def _sample_plotted_rows(target: pd.Series) -> pd.Series:
    """Return a sample of the observed values of `target`, in their order."""
    observed = target.dropna()
    return observed.iloc[np.sort(np.random.default_rng(0).permutation(len(observed))[:_MAX_PLOTTED_ROWS])]


def _append_plot_limits(text: str, dataset: Dataset) -> str:
    if len(dataset.targets) > _MAX_PLOTTED_ROWS:
        text += f" A plot shows at most {_MAX_PLOTTED_ROWS} rows, drawn at random."
    if dataset.targets.shape[1] > _MAX_PLOTTED_TARGETS:
        text += f" Only the first {_MAX_PLOTTED_TARGETS} targets are plotted."
    return text


def _make_target_file_stems(dataset: Dataset) -> dict[str, str]:
    return make_file_names(dataset.targets.columns[:_MAX_PLOTTED_TARGETS])


def _plot_inputs(dataset: Dataset) -> Subsection:
    plots = []
    row_indices = pd.Index([])
    for target, stem in _make_target_file_stems(dataset).items():
        sample = _sample_plotted_rows(dataset.targets[target].reset_index(drop=True))
        if not sample.index.equals(row_indices):  # complete targets share their rows
            row_indices = sample.index
            inputs = dataset.inputs.iloc[row_indices]
            bins = {name: _assign_bins(column) for name, column in inputs.items()}
        actual = sample.to_numpy()
        explained = {name: _compute_explained_variation(actual, codes) for name, codes in bins.items()}
        data: dict[str, Any] = {"target": target, "actual": actual.tolist(), "inputs": {}, "categories": {}}
        for name in sorted(explained, key=explained.__getitem__, reverse=True)[:_PANEL_COUNT]:
            column = inputs[name]
            if isinstance(column.dtype, pd.CategoricalDtype):
                data["categories"][name] = list(map(str, column.cat.categories))
                column = column.cat.codes.where(column.notna())
            elif column.dtype.kind == "M":
                column = 1970 + (column - pd.Timestamp(0)) / pd.Timedelta(days=365.2425)
            data["inputs"][name] = column.astype(float).tolist()
        plots.append(Plot(f"inputs.{stem}", f"{target} against inputs", "plot_target_against_inputs", data))
    text = "Each target against the inputs that, each taken alone, explain most of its variance."
    return Subsection("Target against input", _append_plot_limits(text, dataset), plots)


def _assign_bins(column: pd.Series) -> Ints:
    """Return each row's category or, for numbers, its quintile. Missing values are bin 0."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.codes.to_numpy(int) + 1
    return np.ceil(5 * column.rank(pct=True)).fillna(0).to_numpy(int)


def _compute_explained_variation(target: Floats, bins: Ints) -> float:
    """Return the between-bin sum of squares, less its expectation for random bins. It detects curves too."""
    counts = np.bincount(bins)
    sums = np.bincount(bins, target - target.mean())[counts > 0]
    return float((sums**2 / counts[counts > 0]).sum() - (len(sums) - 1) * target.var())


def _plot_predictions(dataset: Dataset, results: list[Result]) -> Subsection:
    if not results:
        return Subsection()
    predictions = {result.method: result.get_predictions() for result in results}
    plots = []
    for target, stem in _make_target_file_stems(dataset).items():
        predicted = pd.DataFrame({method: table[target] for method, table in predictions.items()}).dropna()
        actual = _sample_plotted_rows(dataset.targets[target].reset_index(drop=True)[predicted.index])
        if not actual.empty:
            data = {
                "target": target,
                "actual": actual.tolist(),
                "predicted": predicted.loc[actual.index].to_dict("list"),
            }
            plots.append(
                Plot(
                    f"predicted.{stem}",
                    f"Predicted against actual {target}",
                    "plot_predicted_against_actual",
                    data,
                )
            )
    text = "The best methods' out-of-fold predictions. Those on the diagonal are exact."
    return Subsection("Predicted against actual", _append_plot_limits(text, dataset), plots)


def _plot_validation_curves(results: list[Result]) -> Subsection:
    stems = make_file_names(result.method for result in results)
    plots = []
    for result in results:
        validations = [fold_result.validation for fold_result in result.folds.values()]
        for parameter in dict.fromkeys(parameter for validation in validations for parameter in validation):
            curves = [
                {value: error for value, error in validation.get(parameter, {}).items() if isfinite(error)}
                for validation in validations
            ]
            if values := sorted({value for curve in curves for value in curve}, key=float):
                errors = [[curve.get(value, nan) for value in values] for curve in curves]
                data = {"method": result.method, "setting": parameter, "values": values, "errors": errors}
                caption = f"Validation error of {result.method} against {parameter}"
                stem = f"validation.{stems[result.method]}.{parameter}"
                plots.append(Plot(stem, caption, "plot_validation_curve", data))
    text = "The inner cross-validation error by which each fold selected the value: its mean and its range."
    return Subsection("Validation error against k or degree", text, plots)

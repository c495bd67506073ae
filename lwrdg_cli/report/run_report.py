"""The report of a run directory, computed from that directory's files alone."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lwrdg_cli.errors import UserError, format_count, suggest_name
from lwrdg_cli.experiment.definition import TableLayout
from lwrdg_cli.experiment.results import METRICS, ErrorSums
from lwrdg_cli.experiment.run_directory import SCORES, Run, is_run_directory, iter_fold_results, read_run
from lwrdg_cli.file_io import make_file_names
from lwrdg_cli.report import files, published, tradeoffs
from lwrdg_cli.report.comparison import Comparison, ScoreTable, resolve_rope, strip_seed
from lwrdg_cli.report.published import SCORE_KEY, ScoreDifferences
from lwrdg_cli.report.render import (
    Cell,
    DisplayTable,
    Page,
    Section,
    Subsection,
    format_number,
    make_cells,
)
from lwrdg_cli.report.render.formats import format_for_terminal
from lwrdg_cli.report.sections import build_comparison_section, build_curve_section, build_fold_sections
from lwrdg_cli.report.tables import (
    build_added_method_tables,
    build_display_tables,
    build_method_columns,
    build_score_table,
)
from lwrdg_cli.resources import DATA_DIRECTORY

# The metrics that scores.csv and curves.csv store, with their columns. The others come from folds.csv.
_STORED_METRIC_COLUMNS = {"arrmse": "arrmse", "pooled": "pooled_arrmse"}


def write_report(
    directory: Path | str,
    metric: str = "arrmse",
    per_target: bool = False,
    posthoc: str | None = None,
    rope: float | None = None,
    *,
    output_directory: Path | None = None,
    methods: Sequence[str] = (),
) -> str:
    """Write the tables, plots and page of the run in `directory`, and return the text for the terminal.

    `output_directory` defaults to `directory`. One table of `methods`, if any, replaces the config's tables.
    """
    directory = Path(directory)
    rope = resolve_rope(posthoc, rope)
    run = _select_methods(read_run(directory), methods) if methods else read_run(directory)
    report = RunReport(directory, run, metric, per_target, None if posthoc == "bayesian" else posthoc, rope)
    page = report.build_page()
    if output_directory is None or output_directory.resolve() == directory.resolve():
        if methods:
            raise UserError(
                f"--methods {','.join(methods)} would replace the full report in {directory}: "
                "add --out with another directory"
            )
        output_directory = directory
    elif is_run_directory(output_directory):
        raise UserError(f"--out {output_directory} holds another run: choose another directory")
    else:
        page = replace(page, command="report")
        layouts = [comparison.layout for comparison in report.comparisons.values()]
        files.check_output_directory(output_directory, layouts, [directory], page.command)
    files.write_report_files(output_directory, report.tables | report.derived_tables, page)
    return report.format_text()


def _select_methods(run: Run, methods: Sequence[str]) -> Run:
    """Return `run` with only `methods`, in one table that keeps the pairs and notes that concern them."""
    methods = list(dict.fromkeys(methods))
    available = list(run.scores["method"].unique())
    for method in methods:
        if method not in available:
            raise UserError(f"--methods: {method!r} is not in the run; {suggest_name(method, available)}")
    layouts = [
        layout
        for layout in run.manifest.tables
        if any(method in group for group in (*layout.groups, layout.added) for method in methods)
    ]
    pairs = [pair for layout in layouts for pair in (*layout.groups, *layout.pairs) if len(pair) == 2]
    selection = TableLayout(
        name="table",
        title=run.manifest.name,
        groups=[methods],
        # A group of two is already a pair.
        pairs=[(first, second) for first, second in pairs if {first, second} < set(methods)],
        added=[method for method in methods if any(method in layout.added for layout in layouts)],
        note=" ".join(dict.fromkeys(layout.note for layout in layouts if layout.note)),
    )
    tables: dict[str, Any] = {
        name: table[table["method"].isin(methods)]
        for name in ("scores", "folds", "curves", "times", "learning")
        if (table := getattr(run, name)) is not None
    }
    return replace(
        run,
        manifest=run.manifest.model_copy(update={"tables": [selection]}),
        **{name: None if table.empty else table for name, table in tables.items()},
    )


def compute_score_differences(
    directory: Path, reference_directory: Path
) -> tuple[ScoreDifferences, list[tuple[str, str]]]:
    """Compare two runs' aRRMSE. Also return the (dataset, method) pairs that both ran but only one scored."""
    scores, reference_scores = (
        RunReport(path, read_run(path)).score_rows["arrmse"] for path in (directory, reference_directory)
    )
    differences = ScoreDifferences.from_scores(scores, reference_scores)
    if differences.table.empty:
        raise UserError(
            f"{directory} and --against {reference_directory} have no scored cell in common: "
            "specify runs of the same config"
        )
    common_keys = scores.index.intersection(reference_scores.index)
    return differences, list(common_keys[scores[common_keys].isna() != reference_scores[common_keys].isna()])


@dataclass(frozen=True)
class RunReport:
    """The tables and the page of `run`, each computed on first use."""

    directory: Path
    run: Run
    metric: str = "arrmse"
    per_target: bool = False
    posthoc: str | None = None  # overrides each table's test of all pairs
    rope: float | None = None  # adds the Bayesian tests

    @cached_property
    def score_rows(self) -> pd.DataFrame:
        """The rows of scores.csv, indexed by `SCORE_KEY`."""
        rows = self.run.scores.set_index(SCORE_KEY)
        if rows.empty:
            raise UserError(f"{self.directory / SCORES} has no rows: run its config again")
        if rows.index.has_duplicates:
            dataset, method = rows.index[rows.index.duplicated()][0]
            raise UserError(f"{self.directory / SCORES} has two rows for {method} on {dataset}: remove one")
        return rows

    @cached_property
    def scores(self) -> ScoreTable:
        """The scores under `metric`."""
        if self.metric in _STORED_METRIC_COLUMNS:
            return self._pivot_scores(self.score_rows[_STORED_METRIC_COLUMNS[self.metric]])
        scores = [
            METRICS[self.metric].score(self._error_sums[key]) if key in self._error_sums else np.nan
            for key in self.score_rows.index
        ]
        return self._pivot_scores(pd.Series(scores, self.score_rows.index))

    @cached_property
    def comparisons(self) -> dict[str, Comparison]:
        """The comparison of each table of the config, by name."""
        return {layout.name: Comparison(layout, self.scores, self.rope) for layout in self._layouts}

    @cached_property
    def tables(self) -> dict[str, list[DisplayTable]]:
        """The config's tables with their tests. A run of curves also shows the published scores."""
        tables = {name: build_display_tables(comparison) for name, comparison in self.comparisons.items()}
        paper_datasets = self.run.manifest.comparable.get("datasets", [])
        for name, comparison in self.comparisons.items():
            if not self._curve_minima.empty:
                tables[name] += published.build_published_tables(comparison, self._comparable_scores)
            if comparison.layout.other_papers and self.metric == "arrmse":
                tables[name] += published.build_other_paper_tables(comparison, paper_datasets)
        return tables

    @cached_property
    def derived_subsections(self) -> dict[str, Subsection]:
        """The tables that the config does not list, with their plots, by name."""
        tables = self._build_mean_over_k_tables()
        if self.per_target:
            tables |= self._build_per_target_tables()
        if not self._curve_minima.empty:
            row_counts = {name: dataset["rows"] for name, dataset in self.run.manifest.datasets.items()}
            tables[files.LOWEST_POINTS] = published.build_curve_minimum_tables(self._curve_minima, row_counts)
        if self.run.folds is not None:
            tables[files.CHOSEN_VALUES] = _build_chosen_value_tables(self.run.folds)
        subsections = {name: Subsection(tables=tables[name]) for name in tables}
        if self.run.learning is not None:
            subsections[files.LEARNING_CURVES] = tradeoffs.build_learning_curves(
                self.run.learning, self.metric
            )
        if self.run.times is not None:
            subsections[files.RUN_TIMES] = Subsection(tables=[tradeoffs.build_run_time_table(self.run.times)])
            subsections[files.PARETO_FRONT] = tradeoffs.build_pareto_front(self.run.times, self.scores)
        return {name: part for name, part in subsections.items() if part.tables and name not in self.tables}

    @property
    def derived_tables(self) -> dict[str, list[DisplayTable]]:
        """The tables of `derived_subsections`, by name."""
        return {name: list(subsection.tables) for name, subsection in self.derived_subsections.items()}

    def format_text(self) -> str:
        """Return the terminal output. Methods added to several tables get one summary table instead."""
        tables = [table for name in self.tables for table in self.tables[name]]
        if len(extended_layouts := [layout for layout in self._layouts if layout.added]) > 1:
            added = list(dict.fromkeys(method for layout in extended_layouts for method in layout.added))
            groups = [[method] for method in self.scores.table.columns if method not in added]
            layout = TableLayout(name="added", groups=groups, added=added, note=extended_layouts[0].note)
            tables = build_added_method_tables(Comparison(layout, self.scores, self.rope))
        tables += [table for part in self.derived_subsections.values() for table in part.tables]
        paragraphs = [format_for_terminal(tables), self._published_differences.format_summary()]
        return "\n\n".join(filter(None, paragraphs))

    def build_page(self) -> Page:
        """Return the content of report.html."""
        manifest = self.run.manifest
        stems = make_file_names(self.tables)
        sections = [
            build_comparison_section(
                comparison, self.tables[name], stems[name], self._build_annotated_subsections(comparison)
            )
            for name, comparison in self.comparisons.items()
        ]
        if self.run.curves is not None and (column := _STORED_METRIC_COLUMNS.get(self.metric)):
            published_scores = (
                published.load_published_scores().reindex(self._comparable_scores.index).dropna()
            )
            sections.append(
                build_curve_section(self.run.curves, column, manifest, self.scores, published_scores)
            )
        sections += [Section(part.tables[0].title, [part]) for part in self.derived_subsections.values()]
        sections += self.build_failure_sections()
        sections += published.build_difference_sections(self._published_differences)
        if (folds := self.run.folds) is not None:
            has_failed = pd.MultiIndex.from_frame(folds[SCORE_KEY]).isin(self._failed_keys)
            sections += build_fold_sections(folds[~has_failed])
        return Page(manifest.name, self._summarise_run(), sections, self.build_metadata())

    def build_failure_sections(self) -> list[Section]:
        """Return a section with the error of each failed (dataset, method) pair, if there is any."""
        body = [make_cells([*key, self.score_rows.at[key, "error"]]) for key in self._failed_keys]
        table = DisplayTable("", ["Dataset", "Method", "Error"], [], body)
        subsection = Subsection(text="The tracebacks are in errors.log.", tables=[table])
        return [Section("Failed cells", [subsection])] if body else []

    def build_metadata(self) -> dict[str, str]:
        """Return the run's settings, versions, hardware and cost, for the footer of the page."""
        manifest = self.run.manifest
        mappings = {
            "Evaluation": manifest.evaluation,
            "Versions": manifest.versions,
            "Results reused from other versions": Counter(
                f"{library} {version}:"
                for versions in manifest.reused_versions.values()
                for library, version in versions.items()
            ),
            "Machine": manifest.hardware,
        }
        metadata = {
            title: ", ".join(f"{key} {value}" for key, value in mapping.items())
            for title, mapping in mappings.items()
        }
        return {**metadata, "Core-hours": format_number(sum(manifest.core_hours.values()))}

    @cached_property
    def _failed_keys(self) -> list[tuple[str, str]]:
        return list(self.score_rows.index[self.score_rows["error"] != ""])

    @cached_property
    def _error_sums(self) -> dict[tuple[str, str], ErrorSums]:
        fold_results = defaultdict(list)
        for key, fold_result in iter_fold_results(self.run, self.directory):
            fold_results[key].append(fold_result)
        return {
            key: ErrorSums.from_fold_results(results)
            for key, results in fold_results.items()
            if key not in self._failed_keys
        }

    @cached_property
    def _layouts(self) -> list[TableLayout]:
        """The layouts with this report's options, renamed if their CSV would overwrite the run's."""
        mae_note = ""
        if self.metric == "mae" and any(np.isnan(sums.absolute).any() for sums in self._error_sums.values()):
            mae_note = (
                " Some folds come from a directory without absolute errors: `run --fresh` computes them."
            )
        run_tables = {"curves": self.run.curves, "times": self.run.times, "learning": self.run.learning}
        reserved_names = [name for name, table in run_tables.items() if table is not None]
        return [
            layout.model_copy(
                update={
                    "name": f"{layout.name}-table"
                    if layout.name.casefold() in reserved_names
                    else layout.name,
                    "note": (layout.note + mae_note).strip(),
                    "posthoc": self.posthoc or layout.posthoc,
                }
            )
            for layout in self.run.manifest.tables
        ]

    @cached_property
    def _comparable_scores(self) -> pd.Series:
        """The scores that have the paper's metric, data, folds and settings."""
        index = self.score_rows.index
        comparable = self.run.manifest.comparable
        has_paper_data = index.isin(comparable.get("datasets", []), "dataset")
        has_paper_settings = index.isin(comparable.get("methods", []), "method")
        return self.score_rows["arrmse"][has_paper_data & has_paper_settings & (self.metric == "arrmse")]

    @cached_property
    def _published_differences(self) -> ScoreDifferences:
        return ScoreDifferences.from_scores(self._comparable_scores, published.load_published_scores())

    @cached_property
    def _curve_minima(self) -> pd.Series:
        """The comparable scores that are the minimum of a curve over k."""
        curve_keys = [] if self.run.curves is None else pd.MultiIndex.from_frame(self.run.curves[SCORE_KEY])
        return self._comparable_scores[self._comparable_scores.index.isin(curve_keys)]

    def _pivot_scores(self, scores: pd.Series) -> ScoreTable:
        """Convert `scores`, indexed by (dataset, method), to a table with the means over seeds."""
        rows = self.score_rows
        metric = METRICS[self.metric]
        layout_methods = [
            method
            for layout in self.run.manifest.tables
            for group in (*layout.groups, *layout.pairs, layout.added)
            for method in group
        ]
        methods = list(dict.fromkeys([*rows.index.unique("method"), *layout_methods]))
        is_pooled = (rows["scoring"] == "pooled") & rows["arrmse"].notna() & (not metric.is_pooled)
        return ScoreTable(
            scores.where(np.isfinite(scores))
            .unstack()
            .reindex(index=scores.index.unique(0), columns=methods),
            metric.label,
            metric.higher_is_better,
            failed=frozenset(self._failed_keys),
            pooled_datasets=list(rows.index[is_pooled].unique("dataset")),
        ).average_seeds()

    def _build_mean_over_k_tables(self) -> dict[str, list[DisplayTable]]:
        """Repeat each table that shows the minimum of a curve, with the mean of that curve instead."""
        if self.run.curves is None or not (column := _STORED_METRIC_COLUMNS.get(self.metric)):
            return {}
        means = self.run.curves.groupby(SCORE_KEY)[column].mean().reindex(self.score_rows.index)
        scores = self._pivot_scores(means.fillna(self.score_rows[column]))
        note = (
            "A local method's score is the mean over its curve, so all are compared at the same values of k."
        )
        tables = {}
        for name, comparison in self.comparisons.items():
            if set(comparison.methods) & set(means.dropna().index.unique("method")):
                title = f"{comparison.title}, averaged over k"
                layout = comparison.layout.model_copy(update={"title": title, "note": note})
                tables[files.MEAN_OVER_K.format(name)] = [
                    replace(table, is_printed=False)
                    for table in build_display_tables(Comparison(layout, scores, self.rope))
                ]
        return tables

    def _build_per_target_tables(self) -> dict[str, list[DisplayTable]]:
        """Repeat each table with a row per target. Targets are not independent, so there are no tests."""
        catalogue_targets = json.loads((DATA_DIRECTORY / "targets.json").read_bytes())
        target_scores = {}
        for (row_name, method), sums in self._error_sums.items():
            dataset = strip_seed(row_name)
            entry = self.run.manifest.datasets.get(row_name, {})
            target_names = (
                catalogue_targets[dataset] if entry.get("catalogued") else entry.get("target_names")
            )
            for index, score in enumerate(METRICS[self.metric].compute_target_scores(sums)):
                target = target_names[index] if target_names else f"target {index + 1}"
                target_scores[f"{dataset}: {target}{row_name.removeprefix(dataset)}", method] = score
        if not target_scores:
            return {}
        scores = self._pivot_scores(pd.Series(target_scores))
        scores = replace(scores, metric_label=scores.metric_label.replace("aRRMSE", "RRMSE"))
        return {
            files.BY_TARGET.format(name): [
                replace(
                    build_score_table(Comparison(comparison.layout, scores)),
                    title=f"{comparison.title}, by target",
                    stub=["Dataset: target"],
                    footer=[],
                    caveats=[comparison.layout.note] if comparison.layout.note else [],
                )
            ]
            for name, comparison in self.comparisons.items()
        }

    def _summarise_run(self) -> list[str]:
        dataset_count, method_count = self.scores.table.shape
        metric = METRICS[self.metric]
        summary = [
            f"{format_count(dataset_count, 'dataset')} by {format_count(method_count, 'method')}. "
            f"The score is {metric.label}: {metric.description}. "
            f"{'Higher' if metric.higher_is_better else 'Lower'} is better."
        ]
        if self._failed_keys:
            summary.append(f"{len(self._failed_keys)} of {len(self.score_rows)} cells failed.")
        return list(filter(None, [*summary, self._published_differences.format_summary()]))

    def _build_annotated_subsections(self, comparison: Comparison) -> list[Subsection]:
        """Repeat a table of aRRMSE with the published score under each cell, and with the pooled score."""
        if self.metric != "arrmse":
            return []
        subsections = []
        differences = published.compare_with_published(comparison, self._comparable_scores)
        if summary := differences.format_summary():
            annotations = {
                row.Index: f"{row.reference:.3f} {format_number(round(row.score, 3) - row.reference, '+')}"
                for row in differences.table.itertuples()
            }
            text = "Under each of our cells: the value published by Reyes et al. (2018), then ours minus it. "
            table = _build_annotated_table(comparison, annotations)
            subsections.append(Subsection("Beside the published cells", text + summary, tables=[table]))
        pooled_scores = self._pivot_scores(self.score_rows["pooled_arrmse"]).table.stack().dropna()
        text = (
            "Under each cell: the score of all folds' errors pooled. The two differ where a target hardly "
            "varies within a test fold, since the per-fold score then rewards low predictions."
        )
        table = _build_annotated_table(comparison, pooled_scores.map(self.scores.format_value).to_dict())
        is_long = len(table.body) > 5
        return [
            *subsections,
            Subsection("Per-fold and pooled scores", text, tables=[table], is_collapsed=is_long),
        ]


def _build_annotated_table(comparison: Comparison, annotations: dict[tuple[str, str], str]) -> DisplayTable:
    """Return the table's scores, each with its entry of `annotations` as a second line."""
    scores = comparison.scores
    column_groups = build_method_columns(comparison)
    methods = [column.name for group in column_groups for column in group.columns]
    body = [
        [Cell(dataset)]
        + [
            Cell(
                scores.format_cell(dataset, method, score), annotation=annotations.get((dataset, method), "")
            )
            for method, score in zip(methods, row, strict=True)
        ]
        for dataset, row in zip(scores.datasets, scores.table[methods].to_numpy().tolist(), strict=True)
    ]
    return DisplayTable("", ["Dataset"], column_groups, body)


def _build_chosen_value_tables(folds: pd.DataFrame) -> list[DisplayTable]:
    """Return a table of how many folds chose each parameter value, if any method searched a grid."""
    value_counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for dataset, method, chosen in folds.loc[folds["chosen"] != "", [*SCORE_KEY, "chosen"]].to_numpy():
        for parameter, value in json.loads(chosen).items():
            value_counts[dataset, method, parameter][str(value)] += 1
    body = [
        make_cells([*key, ", ".join(f"{value} ({count})" for value, count in counts.most_common())])
        for key, counts in value_counts.items()
    ]
    stub = ["Dataset", "Method", "Parameter", "Value (folds)"]
    return [DisplayTable("Values chosen inside the training folds", stub, [], body)] if body else []

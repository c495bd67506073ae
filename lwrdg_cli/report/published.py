"""The differences between a run's scores and reference scores: the paper's, or another run's."""

from dataclasses import dataclass
from functools import cache

import pandas as pd

from lwrdg_cli.errors import format_count
from lwrdg_cli.report.comparison import Comparison
from lwrdg_cli.report.render import (
    DisplayTable,
    Section,
    Subsection,
    format_number,
    make_cells,
    make_column_group,
    sanitise_text,
)
from lwrdg_cli.resources import DATA_DIRECTORY

SCORE_KEY = ["dataset", "method"]

_LARGE_DIFFERENCE = 0.05
_SMALL_DIFFERENCE = 0.003
_MIN_LARGE_DATASET_ROWS = 2000
_FAMILY_BY_PREFIX = {"lwrdg": "LWRDG", "bwr": "BWR"}


@dataclass(frozen=True)
class ScoreDifferences:
    """The (dataset, method) pairs that have both a score and a reference score."""

    table: pd.DataFrame  # columns score, reference and difference; by descending absolute difference

    @classmethod
    def from_scores(cls, scores: pd.Series, reference_scores: pd.Series) -> ScoreDifferences:
        """Subtract `reference_scores` from `scores`. Both are indexed by `SCORE_KEY`."""
        table = pd.concat({"score": scores, "reference": reference_scores}, axis=1, join="inner").dropna()
        table["difference"] = table["score"] - table["reference"]
        return cls(table.sort_values("difference", key=abs, ascending=False, kind="stable"))

    @property
    def magnitudes(self) -> pd.Series:
        """The absolute differences."""
        return self.table["difference"].abs()

    def format_summary(self, reference_name: str = "the published cells", decimals: int = 3) -> str:
        """Describe the count, median and maximum of the differences; empty if there are none."""
        if self.table.empty:
            return ""
        dataset, method = self.table.index[0]
        return sanitise_text(
            f"Distance from {reference_name}: {format_count(len(self.table), 'cell')}, median "
            f"{self.magnitudes.median():.{decimals}f}, largest {self.magnitudes.max():.{decimals}f} "
            f"({method} on {dataset})."
        )


@cache
def load_published_scores(table_number: int | None = None) -> pd.Series:
    """Return the paper's aRRMSE by `SCORE_KEY`. Where Tables 2 and 3 differ, the default is Table 2's."""
    scores = pd.read_csv(DATA_DIRECTORY / "published.csv")
    if table_number is not None:
        scores = scores[scores["table"] == table_number]
    return scores.drop_duplicates(SCORE_KEY).set_index(SCORE_KEY)["arrmse"]


def compare_with_published(comparison: Comparison, comparable_scores: pd.Series) -> ScoreDifferences:
    """Compare the `comparable_scores` of one table's methods with the corresponding table of the paper."""
    scores = comparable_scores[comparable_scores.index.isin(comparison.methods, "method")]
    return ScoreDifferences.from_scores(scores, load_published_scores(comparison.layout.published))


def build_published_tables(comparison: Comparison, comparable_scores: pd.Series) -> list[DisplayTable]:
    """Return a table of scores beside published scores, unless no score is comparable with the paper's."""
    differences = compare_with_published(comparison, comparable_scores)
    if differences.table.empty:
        return []
    texts = {
        row.Index: [format_number(row.score), format_number(row.reference)]
        for row in differences.table.itertuples()
    }
    methods = [method for method in comparison.methods if method in differences.table.index.unique("method")]
    body = [
        make_cells(
            [dataset, *(text for method in methods for text in texts.get((dataset, method), ["", ""]))]
        )
        for dataset in comparable_scores.index.unique("dataset")
    ]
    table = DisplayTable(
        title=f"{comparison.title}, beside the published cells",
        stub=["Dataset"],
        column_groups=[make_column_group(method, "ours", "published") for method in methods],
        body=body,
        caveats=[note for note in (comparison.layout.note, differences.format_summary()) if note],
        legend="The published values are from Reyes et al. (2018); this program did not compute them.",
        kind="published",
    )
    return [table]


def build_other_paper_tables(comparison: Comparison, paper_datasets: list[str]) -> list[DisplayTable]:
    """Return the layout's `other_papers` and added methods beside other papers' aRRMSE, if there is any."""
    published = pd.read_csv(DATA_DIRECTORY / "other_papers.csv")
    published["source"] = published["source"].str.partition(",")[0]
    table = published.pivot_table("arrmse", "dataset", ["source", "method"], sort=False)
    scores = comparison.scores
    methods = list(dict.fromkeys(comparison.layout.other_papers + comparison.layout.added))
    body = []
    for dataset in scores.datasets:
        if dataset in paper_datasets and dataset in table.index:
            ours = [scores.format_cell(dataset, name, scores.table.at[dataset, name]) for name in methods]
            body.append(make_cells([dataset, *ours, *map(format_number, table.loc[dataset])]))
    column_groups = [make_column_group("Ours", *methods)] + [
        make_column_group(f"{source}, published", *table[source].columns)
        for source in table.columns.unique("source")
    ]
    caveat = (
        "This program did not compute the published values. They come from other 10-fold cross-validations, "
        "so no rank or test includes them."
    )
    legend = (
        "aRRMSE; lower is better. Sources: Melki, Cano, Kecman and Ventura (2017), Table 10; "
        "Spyromitros-Xioufis, Tsoumakas, Groves and Vlahavas (arXiv:1211.6581v4, 2014), Table 2."
    )
    title = f"{comparison.title}, beside other papers"
    display_table = DisplayTable(
        title,
        ["Dataset"],
        column_groups,
        body,
        caveats=[caveat],
        legend=legend,
        kind="other-papers",
        is_printed=False,
    )
    return [display_table] if body else []


def build_curve_minimum_tables(curve_minima: pd.Series, row_counts: dict[str, int]) -> list[DisplayTable]:
    """Summarise the published scores minus `curve_minima`, by method family and dataset size."""
    differences = -ScoreDifferences.from_scores(curve_minima, load_published_scores()).table["difference"]
    is_large = differences.index.get_level_values("dataset").map(row_counts) >= _MIN_LARGE_DATASET_ROWS
    subsets = {"all": differences}
    if is_large.any() and not is_large.all():
        small_label = f"under {_MIN_LARGE_DATASET_ROWS:,} rows"
        subsets = {small_label: differences[~is_large], "larger": differences[is_large], **subsets}
    body = []
    for prefix, family in _FAMILY_BY_PREFIX.items():
        for label, subset in subsets.items():
            if len(values := subset[subset.index.get_level_values("method").str.startswith(prefix)]):
                close_count = (values.abs() <= _SMALL_DIFFERENCE).sum()
                medians = [f"{values.abs().median():.4f}", f"{values.median():+z.4f}"]
                body.append(make_cells([family, label, len(values), close_count, *medians]))
    column_groups = [
        make_column_group("", "Cells", f"Within {_SMALL_DIFFERENCE}"),
        make_column_group("Median", "Distance", "Published minus lowest"),
    ]
    title = "The published cells and the lowest points of our curves"
    return [DisplayTable(title, ["Family", "Datasets"], column_groups, body)] if body else []


def build_difference_sections(differences: ScoreDifferences) -> list[Section]:
    """Return a section with the differences from the paper, by dataset and the largest ones, if any."""
    if differences.table.empty:
        return []
    body = [
        make_cells([dataset, len(values), format_number(values.median(), "+")])
        + make_cells(map(format_number, [values.abs().median(), values.abs().max()]))
        for dataset, values in differences.table["difference"].groupby("dataset")
    ]
    column_groups = [
        make_column_group("", "Cells", "Median of ours minus published"),
        make_column_group("Distance", "Median", "Largest"),
    ]
    table = DisplayTable("", ["Dataset"], column_groups, body)
    subsections = [Subsection(text=differences.format_summary(), tables=[table])]
    outlier_rows = [
        make_cells(
            [
                *row.Index,
                format_number(row.score),
                format_number(row.reference),
                format_number(row.difference, "+"),
            ]
        )
        for row in differences.table[differences.magnitudes > _LARGE_DIFFERENCE].itertuples()
    ]
    if outlier_rows:
        column_groups = [make_column_group("", "Ours", "Published", "Difference")]
        table = DisplayTable("", ["Dataset", "Method"], column_groups, outlier_rows)
        heading = f"{format_count(len(outlier_rows), 'cell')} more than {_LARGE_DIFFERENCE} away"
        subsections.append(Subsection(heading, tables=[table], is_collapsed=True))
    return [Section("Distance from the paper", subsections)]

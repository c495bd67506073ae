"""The content of a report, independent of its file format: tables, plots and the sections of the page.

`formats` writes these as text and `figures` draws the plots. This package does not depend on the methods or
on the statistical tests.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import floor, inf, isnan, log10
from typing import Any, NamedTuple

COLUMN_SPACING = 2  # characters
THREE_DECIMALS = ".3f"


class Cell(NamedTuple):
    """The formatted content of a table cell."""

    text: str = ""
    is_bold: bool = False
    annotation: str = ""  # a second line, shown only in HTML
    csv_text: str = ""  # replaces a `text` that a program could not parse as a number


class Column(NamedTuple):
    """The header of a column."""

    name: str  # the full name, for formats with a single header row
    label: str  # the short name, shown under the heading of its group


class ColumnGroup(NamedTuple):
    """Adjacent numeric columns under a common heading, which may be empty."""

    heading: str
    columns: list[Column]


type Row = list[Cell]


@dataclass(frozen=True)
class DisplayTable:
    """A table of formatted cells: the `stub` (the text columns on the left), then groups of numbers."""

    title: str
    stub: list[str]
    column_groups: list[ColumnGroup]
    body: list[Row]
    footer: list[Row] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # specific to these numbers, so every format shows them
    legend: str = ""  # how to read this type of table
    kind: str = ""  # the file name infix that distinguishes a table's tests from its scores
    is_printed: bool = True  # on the terminal; otherwise only the files have it

    @property
    def columns(self) -> list[Column]:
        """All columns, including the stub."""
        stub_columns = [Column(name, name) for name in self.stub]
        return stub_columns + [column for group in self.column_groups for column in group.columns]

    @property
    def notes(self) -> list[str]:
        """The non-empty caveats and legend."""
        return [note for note in (*self.caveats, self.legend) if note]

    @property
    def has_headings(self) -> bool:
        """Whether a second header row is needed for the groups' headings."""
        return any(group.heading for group in self.column_groups)

    @property
    def spans(self) -> list[range]:
        """The column indices of each group."""
        spans = []
        start = len(self.stub)
        for group in self.column_groups:
            spans.append(range(start, start := start + len(group.columns)))
        return spans

    @property
    def widths(self) -> list[int]:
        """The width of each column, in characters."""
        header = make_cells(column.label for column in self.columns)
        return [
            max(max(measure_width(cell.text), len(cell.annotation)) for cell in cells)
            for cells in zip(header, *self.body, *self.footer, strict=True)
        ]

    def split_by_width(self, max_width: int) -> Iterator[DisplayTable]:
        """Split into tables of up to `max_width` characters, between groups if possible; repeat the stub."""
        widths = [width + COLUMN_SPACING for width in self.widths]
        available_width = max_width - sum(widths[: len(self.stub)])
        chunks: list[list[int]] = [[]]
        for span in self.spans:
            span_fits = sum(widths[index] for index in span) <= available_width
            for indices in [list(span)] if span_fits else [[index] for index in span]:
                if chunks[-1] and sum(widths[index] for index in chunks[-1] + indices) > available_width:
                    chunks.append([])
                chunks[-1] += indices
        return map(self._select_columns, chunks)

    def _select_columns(self, indices: list[int]) -> DisplayTable:
        """Return the stub and the columns at `indices`, without the rows that are empty in those columns."""
        columns = self.columns
        groups = [
            ColumnGroup(group.heading, [columns[index] for index in span if index in indices])
            for group, span in zip(self.column_groups, self.spans, strict=True)
        ]

        def select_cells(rows: list[Row]) -> list[Row]:
            return [
                row[: len(self.stub)] + [row[index] for index in indices]
                for row in rows
                if not indices or any(row[index].text for index in indices)
            ]

        return replace(
            self,
            column_groups=[group for group in groups if group.columns],
            body=select_cells(self.body),
            footer=select_cells(self.footer),
        )


@dataclass(frozen=True)
class Plot:
    """A plot as JSON-serialisable data, so that matplotlib is imported only when the data has changed."""

    name: str  # the stem of its files
    caption: str
    function_name: str  # in `figures`
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Subsection:
    """A heading followed by a paragraph, plots and tables, each optional."""

    heading: str = ""
    text: str = ""
    plots: Sequence[Plot] = ()
    tables: Sequence[DisplayTable] = ()
    is_collapsed: bool = False


@dataclass(frozen=True)
class Section:
    """A part of the page that has a link in its navigation bar."""

    title: str
    subsections: list[Subsection]


@dataclass(frozen=True)
class Page:
    """The content of report.html."""

    title: str
    summary: list[str]  # the paragraphs under the title
    sections: list[Section]
    metadata: dict[str, str] = field(default_factory=dict)  # of the run, shown in the footer
    command: str = "run"

    @property
    def plots(self) -> list[Plot]:
        """The plots of all sections."""
        return [
            plot
            for section in self.sections
            for subsection in section.subsections
            for plot in subsection.plots
        ]


def make_column_group(heading: str, *labels: str) -> ColumnGroup:
    """Return a group whose columns are named `heading: label`."""
    columns = [Column(f"{heading}: {label}" if heading else label, label) for label in labels]
    return ColumnGroup(heading, columns)


def make_cells(values: Iterable[object]) -> Row:
    """Return a plain cell for each value."""
    return [Cell(str(value)) for value in values]


def make_p_value_cell(p: float, is_bold: bool = False) -> Cell:
    """Return `p` with three decimals. If it rounds to 0, show `< 0.001`, and two digits in CSV."""
    if format_number(p) == "0.000":
        return Cell("< 0.001", is_bold, csv_text=f"{p:.2g}")
    return Cell(format_number(p), is_bold)


def format_number(value: float, sign: str = "", number_format: str = THREE_DECIMALS) -> str:
    """Format `value`, or NaN as `n/a`. `sign` and `number_format` are parts of a format specification."""
    return "n/a" if isnan(value) else f"{value:{sign}z{number_format}}"


def select_number_format(values: Iterable[float], digit_count: int = 3) -> str:
    """Return one format for all `values`: three decimals, unless a value is below 0.01 or from 1e7.

    Then the smallest gets `digit_count` significant digits, in scientific notation beyond six decimals.
    """
    magnitudes = [abs(value) for value in values if 0 < abs(value) < inf]
    smallest = min(magnitudes, default=1)
    decimal_count = 3 if smallest >= 0.01 else digit_count - 1 - floor(log10(smallest))
    return ".2e" if decimal_count > 6 or max(magnitudes, default=1) >= 1e7 else f".{decimal_count}f"


def format_column(values: Sequence[float], digit_count: int = 3) -> list[str]:
    """Format `values` in the one format that `select_number_format` returns for them."""
    number_format = select_number_format(values, digit_count)
    return [format_number(value, "", number_format) for value in values]


def sanitise_text(text: str) -> str:
    """Replace line breaks and control characters, which break a table row or control a terminal."""
    return "".join(
        character if character.isprintable() else " " if character.isspace() else "\N{REPLACEMENT CHARACTER}"
        for character in unicodedata.normalize("NFC", text)
    )


def measure_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in sanitise_text(text)
    )

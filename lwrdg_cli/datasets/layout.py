"""The header and the data rows of a sheet, among titles, units, comments, totals and footer notes."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import partial
from itertools import chain, islice, takewhile
from typing import NamedTuple

import numpy as np
import pandas as pd

from lwrdg_cli.datasets.metadata import TableMetadata, format_cell, make_name_key, normalise_text
from lwrdg_cli.datasets.number_parser import MISSING_MARKERS, coerce_numbers, parse_number
from lwrdg_cli.datasets.options import check_size
from lwrdg_cli.errors import format_count

HEAD_ROW_COUNT = 60  # the header is among this many first rows
_MAX_UNIT_ROWS = 4
_MAX_PROBED_COLUMNS = 50  # at each end of a wide table
_MAX_SUMMARY_ROWS = 12
# A row is a summary if a data row would match the statistics as closely with less than this probability.
_MAX_PROBABILITY = 1e-5
_MAX_PROBABILITY_IF_LABELLED = 0.05
_SUMMARY_LABEL = re.compile(r"(?i)total|\b(sum|mean|average|avg|median|count|min|max|sd|std\w*)\b")
STATISTICS = (np.sum, np.mean, np.median, np.std, partial(np.std, ddof=1), np.min, np.max, len)


class Row(NamedTuple):
    """A row of text cells and its line in the file."""

    line: int
    cells: list[str]

    @property
    def filled_cells(self) -> list[str]:
        return list(filter(str.strip, self.cells))

    @property
    def width(self) -> int:
        """The number of cells up to the last non-empty one."""
        return next((count for count in range(len(self.cells), 0, -1) if self.cells[count - 1].strip()), 0)

    def get_cell(self, index: int) -> str:
        """Return the stripped cell, which is empty beyond the row's end."""
        return self.cells[index].strip() if index < len(self.cells) else ""


class Layout:
    """Finds `names`, which are empty for unnamed columns, and yields the data rows. Writes to `metadata`."""

    def __init__(self, rows: Iterator[Row], metadata: TableMetadata, keep_all_rows: bool) -> None:
        self.metadata = metadata
        self._keep_all_rows = keep_all_rows
        head = []
        for row in islice(rows, 10 * HEAD_ROW_COUNT):  # many of them may be comments
            check_size(f"{metadata.path}, line {row.line}", columns=len(row.cells))
            head.append(row)
        if not (filled_rows := [row for row in head if row.width]):
            raise metadata.make_error("the file is empty; it needs a header and rows")
        self.names, last_header_line = self._read_header(_drop_comments(filled_rows, metadata))
        self._named_width = Row(0, self.names).width
        self.head = [row for row in filled_rows if row.line > last_header_line][:HEAD_ROW_COUNT]
        self._rows = chain((row for row in head if row.line > last_header_line), rows)
        # In concatenated files, everything above the first data row occurs again.
        preamble = (row.filled_cells for row in filled_rows if row.line <= last_header_line)
        self._preamble = [list(map(make_name_key, cells)) for cells in preamble]

    def iter_data_rows(self) -> Iterator[Row]:
        """Yield each data row, as wide as the header. A possible footer is pending until the data resume."""
        preamble_keys = set(chain.from_iterable(self._preamble))
        pending_rows: list[Row] = []
        has_data = False
        for row in self._rows:
            first_cell = (row.cells and row.cells[0].strip()) or next(filter(str.strip, row.cells), "#")
            may_repeat = first_cell.strip('\ufeff"# ').casefold() in preamble_keys
            is_regular = len(row.cells) == len(self.names) and row.cells[-1] and first_cell[0] != "#"
            is_suspect = may_repeat or not is_regular
            if is_suspect and (kind := self._classify_row(row, may_repeat, bool(pending_rows))) != "data":
                pending_rows += [row] if kind == "note" else []
                continue
            for other in pending_rows:  # a blank line is not a row, but bare delimiters are one
                has_cells = len(other.cells) > 1 or len(self.names) == 1
                if other.width or (has_cells and (has_data or self._keep_all_rows)):
                    yield self._pad_row(other)
            pending_rows.clear()
            has_data = True
            yield row if is_regular else self._pad_row(row)
        if footer := [row for row in pending_rows if row.width or (self._keep_all_rows and row.cells)]:
            text = "".join(footer[0].cells)[:30]
            self.metadata.notes.append(f"left out a footer from line {footer[0].line} ({text!r})")

    def _read_header(self, head: list[Row]) -> tuple[list[str], int]:
        """Return the column names and the last line before the data."""
        metadata = self.metadata
        index = _find_header(head, metadata)
        header, *body = head[index:]
        metadata.header_line = header.line
        self._numeric_indices = _find_numeric_columns(body[1:] or body or [header])
        name_count = metadata.count_names(header.cells)
        has_real_names = not all(re.fullmatch(r"column \d+", key) for key in metadata.name_keys)
        expects_no_header = self._keep_all_rows and metadata.name_keys and not has_real_names
        if not name_count and (expects_no_header or _is_data_row(header, body)):
            if has_real_names:
                raise metadata.make_error("holds numbers in place of names; add a header", header.line)
            metadata.notes.append("no header, so the columns are named column 1, column 2 and so on")
            width = max(row.width for row in head[index:])
            return [f"column {index + 1}" for index in range(width)], header.line - 1
        names = [normalise_text(cell) for cell in header.cells]
        if unit_rows := list(takewhile(lambda row: self._is_unit_row(row, body), body[:_MAX_UNIT_ROWS])):
            rows = f"{format_count(len(unit_rows), 'row')} from line {body[0].line}"
            metadata.notes.append(f"took {rows} for part of the header ({body[0].filled_cells[0][:30]!r})")
        if unit_rows and any(map(body[0].get_cell, _find_gaps(names))):
            has_names = name_count == len(metadata.name_keys) > 0
            names = _merge_names(header if has_names else body[0], header, body[0], len(names))
        elif index and head[index - 1].line == header.line - 1 and len(head[index - 1].filled_cells) > 1:
            names = _merge_names(header, head[index - 1], header, len(names))
        body = body[len(unit_rows) :]
        row_names = {row.cells[0] for row in body if len(row.cells) == len(names) + 1}
        if len(names) > 1 and len(row_names) == len(body) > 1 and any(row.width > len(names) for row in body):
            names.insert(0, "")  # R writes a name before each row, and no header cell above them
        return names, (unit_rows or [header])[-1].line

    def _is_unit_row(self, row: Row, body: list[Row]) -> bool:
        """Tell whether `row` has non-recurring text wherever the columns have numbers. `1` is a unit too."""
        cells = {(index, row.get_cell(index)) for index in self._numeric_indices}
        texts = {(index, cell) for index, cell in cells if _is_text(cell) or cell == f"({index + 1})"}
        rows = [other for other in body if other.line > row.line and other.cells != row.cells]
        has_units = len({cell for _, cell in texts}) > (1 if self._keep_all_rows else 0)
        has_numbers = any(cell not in MISSING_MARKERS and cell != "1" for _, cell in cells - texts)
        recurs = any(other.get_cell(i) == cell for other in rows[_MAX_UNIT_ROWS:] for i, cell in texts)
        return has_units and bool(rows) and not has_numbers and not recurs

    def _classify_row(self, row: Row, may_repeat: bool, follows_gap: bool) -> str:
        """Return "data", "comment" (skipped anywhere) or "note" (may be empty; skipped only at the end)."""
        if not (cells := row.filled_cells) or parse_number(cells[0]) is not None:
            return "data" if cells else "note"
        if may_repeat and (keys := list(map(make_name_key, cells))) in self._preamble:
            return "comment"
        if may_repeat and sorted(keys) == sorted(map(make_name_key, filter(None, self.names))):
            raise self.metadata.make_error("the header repeats in another order; use one order", row.line)
        has_numbers = any(parse_number(cell) is not None for cell in cells)
        is_short = len(row.cells) < self._named_width
        has_wrong_width = is_short or row.width > len(self.names)
        if cells[0].startswith("#") and cells[0] not in MISSING_MARKERS:  # `# 2` and `#2` may be labels
            may_fit = not has_wrong_width or (has_numbers and cells[0][1:2].isalnum())
            return "data" if may_fit and (has_numbers or self._keep_all_rows) else "comment"
        is_sparse = len(cells) <= max(self._named_width / 2, 1)
        is_caption = cells[0].rstrip().endswith((":", "="))
        is_prose = " " in cells[0].strip() or is_caption
        if has_numbers:
            is_note = is_sparse and ((is_short and is_prose) or (is_caption and not self._keep_all_rows))
        else:
            replaces_number = row.cells.index(cells[0]) in self._numeric_indices and (follows_gap or is_prose)
            is_note = has_wrong_width or (is_sparse and (replaces_number or not self._keep_all_rows))
        return "note" if is_note else "data"

    def _pad_row(self, row: Row) -> Row:
        """Add or remove empty cells beyond the named columns."""
        width = len(self.names)
        if (len(row.cells) < self._named_width and row.width) or row.width > width:
            cause = f"{len(row.cells)} values for {self._named_width} columns"
            hint = "leave a missing value empty, quote one that holds the delimiter, or use --delimiter"
            raise self.metadata.make_error(f"{cause}; {hint}", row.line)
        return Row(row.line, row.cells[:width] + [""] * (width - len(row.cells)))


def convert_rows(rows: Iterable[Row], names: list[str], markers: dict, decimal: str = ".") -> pd.DataFrame:
    """Return `rows` indexed by line. pandas parses each column whose index has `markers` for "missing"."""
    lines = []
    records = io.BytesIO()
    for row in rows:  # joined by ASCII's unit and record separators, which no cell holds
        lines.append(row.line)
        records.write(f"{'\x1f'.join(row.cells)}\x1f\x1e".encode())
    records.seek(0)
    options = {"sep": "\x1f", "lineterminator": "\x1e", "quoting": csv.QUOTE_NONE, "decimal": decimal}
    options |= {"names": range(len(names) + 1), "usecols": range(len(names)), "keep_default_na": False}
    dtypes = {index: object for index in range(len(names)) if index not in markers}
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):  # text may follow numbers
        table = pd.read_csv(records, dtype=dtypes, na_values=markers, **options)
    return table.set_axis(lines).set_axis(names, axis=1)


def get_rounding_error(value: float) -> float:
    """Return half a unit of the last digit of `value`, plus a floating-point tolerance."""
    return 0.5 * 10.0 ** int(Decimal(format_cell(value)).as_tuple().exponent) + abs(value) * 1e-9


def drop_summary_rows(table: pd.DataFrame, metadata: TableMetadata, decimal: str | None) -> pd.DataFrame:
    """Return `table` without the rows whose numbers are totals, means or other statistics of its data."""
    labels = [column.to_numpy() for _, column in table.iloc[:, :3].items()]
    columns = []
    for _, column in table.iloc[:, 1 if table.shape[1] > 2 else 0 :].items():  # the first may be a counter
        if any(parse_number(format_cell(cell)) is not None for cell in column.array[-_MAX_SUMMARY_ROWS:]):
            columns.append(coerce_numbers(column, decimal)[0])
    for end in range(min(max(len(table) - _MAX_SUMMARY_ROWS, 2), len(table)), len(table) + 1):
        if all(_is_footer_row(labels, columns, row, end) for row in range(end, len(table))):
            break
    # A first row may be the sum of all others, and a labelled row the sum of the rows above it.
    rows = [0] if _compute_probability(columns, 0, slice(1, end), [np.sum]) < _MAX_PROBABILITY else []
    start = len(rows)
    texts = [cells for cells in labels if cells.dtype == "O" and "total" in "".join(map(str, cells)).lower()]
    for row in sorted({row for cells in texts for row in range(end) if "total" in str(cells[row]).lower()}):
        if _compute_probability(columns, row, slice(start, row), [np.sum]) < _MAX_PROBABILITY_IF_LABELLED:
            rows.append(row)
        start = row + 1
    if rows := [*rows, *range(end, len(table))]:
        label = next(filter(None, map(format_cell, table.iloc[rows[0]])), "")[:30]
        location = f"{format_count(len(rows), 'row')} from line {table.index[rows[0]]}"
        metadata.notes.append(f"left out {location} as a summary of the others ({label!r})")
    return table.drop(table.index[rows])


def _is_text(cell: str) -> bool:
    return cell not in MISSING_MARKERS and parse_number(cell) is None


def _find_numeric_columns(rows: list[Row]) -> list[int]:
    """Return the indices of the columns whose first cells are mostly numbers."""
    indices = range(max(len(row.cells) for row in rows))
    numeric_indices = []
    for index in sorted({*indices[:_MAX_PROBED_COLUMNS], *indices[-_MAX_PROBED_COLUMNS:]}):
        cells = [cell for row in rows[:20] if (cell := row.get_cell(index)) not in MISSING_MARKERS]
        if 2 * sum(map(_is_text, cells)) < len(cells):
            numeric_indices.append(index)
    return numeric_indices


def _drop_comments(head: list[Row], metadata: TableMetadata) -> list[Row]:
    """Drop the leading comments, except a header such as numpy's `# a b c`, with any delimiter."""
    comments = list(takewhile(lambda row: row.filled_cells[0].startswith("#"), head[:-1]))
    first_row, *body = head[len(comments) :][:HEAD_ROW_COUNT]
    min_count = 0 if _is_data_row(first_row, body) else metadata.count_names(first_row.cells) + 1
    for line, cells in sorted(comments, key=lambda row: metadata.count_names(row.cells))[::-1]:
        words = re.split(r"[,;\s]+", " ".join(cells).strip("# "))
        for header in (Row(line, [cells[0].removeprefix("# "), *cells[1:]]), Row(line, words)):
            has_width = first_row.width <= header.width <= len(first_row.cells)
            if has_width and metadata.count_names(header.cells) >= min_count:
                return [header, first_row, *body]
    return [first_row, *body]


def _find_header(head: list[Row], metadata: TableMetadata) -> int:
    """Return the header's index. Titles are narrower than the table, or lack the expected names."""
    counts = Counter(row.width for row in head)
    width = max(counts, key=lambda width: width * counts[width])
    column_count = width - min(row.cells.index(row.filled_cells[0]) for row in head)
    min_cell_count = max(column_count / 2, min(column_count - 1, 1))
    are_wide = [row.width >= width - 1 and len(row.filled_cells) > min_cell_count for row in head]
    name_counts = [metadata.count_names(row.cells) for row in head]
    ranks = [(wide or count > 1, count, wide) for wide, count in zip(are_wide, name_counts, strict=True)]
    return ranks.index(max(ranks))


def _is_data_row(row: Row, body: list[Row]) -> bool:
    """Tell data from a header. Monotonic numbers that are unlike the rows below, such as years, are names."""
    indices = _find_numeric_columns(body[1:] or body or [row])
    indices = [index for index in indices if row.get_cell(index) not in MISSING_MARKERS]
    if not indices or any(_is_text(row.get_cell(index)) for index in indices):
        return False
    values = np.array([[parse_number(other.get_cell(i)) for i in indices] for other in (row, *body)], float)
    steps = np.diff(values)
    if not (steps.size and body) or abs(np.sign(steps[0]).sum()) < len(steps[0]):
        return True
    low, high = np.fmin.reduce(values[1:]), np.fmax.reduce(values[1:])
    is_distant = len(body) >= 3 and (np.maximum(low - values[0], values[0] - high) > high - low).all()
    is_even = np.isclose(steps, np.median(steps[0]), rtol=0.1).mean(axis=1) > 0.9
    is_integer = ~(values % 1 > 0).any(axis=1) & (steps[0, 0] > 0)
    traits = (is_even & (len(indices) > 2), is_integer, is_integer & (abs(values - 2000) < 200).all(axis=1))
    return not (is_distant or any(trait[0] and not trait[1:].any() for trait in traits))


def _find_gaps(names: list[str]) -> np.ndarray:
    return np.flatnonzero((index := pd.Index(names)).duplicated(keep=False) | (index == ""))


def _merge_names(header: Row, upper: Row, lower: Row, width: int) -> list[str]:
    """Return the names in `header`, which is one of two rows. The other fills in and qualifies names."""
    names = [header.get_cell(index) for index in range(width)]
    # A merged cell holds its name in its leftmost column.
    groups = pd.Series(map(upper.get_cell, range(width))).replace("", None).ffill().fillna("")
    for index in _find_gaps(names):
        qualified_name = " ".join(dict.fromkeys((groups[index], lower.get_cell(index))))
        names[index] = qualified_name if names[index] else upper.get_cell(index) or lower.get_cell(index)
    return list(map(normalise_text, names))


def _is_footer_row(labels: list[np.ndarray], columns: list[np.ndarray], row: int, start: int) -> bool:
    """Tell whether `row` summarises the rows before `start`. A label only lowers the threshold."""
    is_labelled = row > start
    for index, cells in enumerate(labels):
        label, data_label = format_cell(cells[row]).strip(), format_cell(cells[start - 1]).strip()
        is_numeric = parse_number(data_label) is not None
        is_named = _SUMMARY_LABEL.search(label) or label in ("25%", "50%", "75%")
        is_odd = is_numeric and _is_text(label) if label else not (index and is_numeric)
        if data_label and (is_named or is_odd) and label not in map(format_cell, cells[:start]):
            if row > start or (is_named and is_odd):  # `Total` in a numeric column cannot be data
                return True
            is_labelled = True
    groups = [STATISTICS[:2], *([statistic] for statistic in STATISTICS[2:] if is_labelled)]
    threshold = _MAX_PROBABILITY_IF_LABELLED if is_labelled else _MAX_PROBABILITY
    return any(_compute_probability(columns, row, slice(start), group) < threshold for group in groups)


def _compute_probability(columns: list, row: int, data_rows: slice, statistics: Iterable) -> float:
    """Return the probability that a data row is as close as `row` to `statistics` in every column."""
    probability = 1.0
    match_count = mismatch_count = total_count = 0
    for values in columns:
        data = values[data_rows][np.abs(values[data_rows]) < 1e100]
        if len(data) < 2 or not np.isfinite(value := values[row]):
            continue
        error = get_rounding_error(value)
        for statistic in statistics:  # the terms of a sum may be rounded too
            tolerance = error * (1 + len(data) ** 0.5) if statistic is np.sum and error < 0.5 else error
            if abs(statistic(data) - value) <= tolerance:
                scale = max(data.std(), abs(value - data.mean()), tolerance)
                probability *= max(np.mean(np.abs(data - value) <= error), tolerance / scale)
                match_count += 1
                total_count += statistic is np.sum and abs(value) > 2 * np.abs(data).max()
                break
        else:
            if (mismatch_count := mismatch_count + 1) > max(total_count, 1):
                break
    # A ratio may stand beside totals. But means in all columns except one are imputed values.
    return probability if match_count > 1 and total_count >= 2 * mismatch_count else 1.0

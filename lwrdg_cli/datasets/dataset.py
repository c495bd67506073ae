"""A table as inputs and targets for a model, new rows to predict, and the report of how they were read."""

import hashlib
import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from lwrdg_cli.datasets.date_parser import TIMESTAMP_DTYPE
from lwrdg_cli.datasets.metadata import format_cell, get_metadata, match_columns, require_column
from lwrdg_cli.datasets.options import DEFAULT_OPTIONS, ColumnOptions
from lwrdg_cli.datasets.readers import TableSource, read_table
from lwrdg_cli.datasets.schema import Schema, apply_schema, infer_schema
from lwrdg_cli.errors import format_count, format_list

_MAX_TARGET_MAGNITUDE = 1e100
_MAX_LISTED_COLUMNS = 20


class ColumnReport(NamedTuple):
    """How one column was read."""

    name: str
    kind: str  # "numeric", "nominal", "date", "target" or "set aside"
    missing: int | None  # the number of missing cells; None for a column that was not parsed
    note: str = ""  # what was inferred, and the option that overrides it


class ReadReport(NamedTuple):
    """How a table was read."""

    columns: tuple[ColumnReport, ...] = ()  # in the table's order
    notes: tuple[str, ...] = ()  # on the file and its rows

    @property
    def columns_with_notes(self) -> list[ColumnReport]:
        return [column for column in self.columns if column.note]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training rows."""

    inputs: pd.DataFrame  # float64, categorical or datetime64 columns, which may have missing values
    targets: pd.DataFrame  # float64; each row has a value, and each target at least two
    source_rows: np.ndarray  # each row's index among the file's data rows
    lines: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # in the file
    time: pd.Series | None = None  # the stated time: datetime64 or float64, and a few may be missing
    group: pd.Series | None = None  # the stated group, categorical; a few may be missing
    read_report: ReadReport = field(default_factory=ReadReport)
    schema: Schema = field(default_factory=Schema)

    @property
    def category_count(self) -> int:
        """The total over the nominal inputs."""
        return sum(len(dtype.categories) for dtype in self.inputs.dtypes if dtype == "category")

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the values and the column types, which does not depend on how the table was saved."""
        digest = hashlib.sha256(json.dumps([self.inputs.shape, self.targets.shape]).encode())
        for _, column in (*self.inputs.items(), *self.targets.items()):
            if isinstance(column.dtype, pd.CategoricalDtype):
                digest.update(json.dumps(column.cat.categories.tolist()).encode())
                digest.update(column.cat.codes.to_numpy("<i8").tobytes())
            elif column.dtype.kind == "M":
                digest.update(b"date" + column.to_numpy(TIMESTAMP_DTYPE).astype("<i8").tobytes())
            else:  # zero and NaN each have more than one bit pattern
                values = np.where(column.isna(), np.nan, column + 0.0)
                digest.update(b"numeric" + values.astype("<f8").tobytes())
        return digest.hexdigest()


class NewRows(NamedTuple):
    """Rows to predict."""

    inputs: pd.DataFrame  # the training inputs, in their order and types
    time: pd.Series | None  # None if the schema has none, or if it is missing in every row
    group: pd.Series | None  # likewise
    copied: pd.DataFrame  # text, as the file has it
    lines: np.ndarray


def read_dataset(source: TableSource, options: ColumnOptions) -> Dataset:
    """Read a training table from a file or a DataFrame, and log how it was read."""
    names = options.targets if isinstance(options.targets, Sequence) else ()
    table = read_table(source, options, () if len(names) == 1 and names[0].isdecimal() else names)
    schema = infer_schema(table, options)
    values = apply_schema(table, schema, options)
    rows = _select_rows(table, values[schema.target_names])
    report = _log_report(table, values, schema, f"{len(rows):,} rows; {schema.summarise_columns()}")
    values = values.iloc[rows].reset_index(drop=True)
    for name in values.select_dtypes("category"):
        values[name] = values[name].cat.remove_unused_categories()
    inputs, targets = values[schema.input_names], values[schema.target_names]
    time, group = values.get(schema.time), values.get(schema.group)
    return Dataset(inputs, targets, rows, table.index.to_numpy()[rows], time, group, report, schema)


def read_new_rows(
    source: TableSource,
    schema: Schema,
    options: ColumnOptions = DEFAULT_OPTIONS,
    copy: Sequence[str] = (),
    optional_columns: Collection[str] = (),
) -> NewRows:
    """Read every row of a file or a DataFrame by `schema`. Other columns are not parsed, but can be copied.

    The dates, the time, the group and `optional_columns` may be absent, and are then missing in every row.
    """
    columns = tuple(column for column in schema.columns if column.role != "target")
    schema = replace(schema, columns=columns, excluded_columns={})
    kinds = {column.name: column.kind for column in columns}
    text_names = [name for name, kind in kinds.items() if kind != "numeric"]
    options = replace(options, missing=(*schema.missing, *options.missing), nominal=[*text_names, *copy])
    table = read_table(source, options, [*kinds, *copy], keep_all_rows=True)
    metadata = get_metadata(table)
    values = apply_schema(table, schema, options).reset_index(drop=True)
    absent_names = [name for name in kinds if name not in values]
    optional_names = {schema.time, schema.group, *optional_columns}
    if names := [repr(name) for name in absent_names if kinds[name] != "date" and name not in optional_names]:
        cause = f"there is no column {format_list(names)}, which the training file has as an input"
        raise metadata.make_error(f"{cause}; add it, or fit with --ignore", metadata.header_line)
    if listed_names := format_list(map(repr, absent_names)):
        metadata.notes.append(f"there is no column {listed_names}, so predicting without it")
    _log_report(table, values, schema, f"{format_count(len(table), 'row')} to predict")
    for name in absent_names:
        dtype = {"nominal": "category", "date": TIMESTAMP_DTYPE}.get(kinds[name], "float64")
        values[name] = pd.Series(index=values.index, dtype=dtype)
    copied = table[[require_column(table, name) for name in copy]].astype(object).map(format_cell)
    copied.index = values.index
    time, group = map(values.dropna(axis=1, how="all").get, (schema.time, schema.group))
    return NewRows(values[schema.input_names], time, group, copied, table.index.to_numpy())


def _select_rows(table: pd.DataFrame, targets: pd.DataFrame) -> np.ndarray:
    """Return the positions of the rows that have any target, and check that the targets can be scored."""
    metadata = get_metadata(table)
    for name, column in targets.items():
        if column.count() < 2:
            cause = f"only {format_count(column.count(), 'row')} with a value for the target {name!r}"
            raise metadata.make_error(f"{cause}; at least 2 are needed")
        if (size := column.abs().max()) and not 1 / _MAX_TARGET_MAGNITUDE < size < _MAX_TARGET_MAGNITUDE:
            cause = f"the target {name!r} reaches {size:.0e}, where its squared errors cannot be computed"
            raise metadata.make_error(f"{cause}; give it in another unit")
    rows = np.flatnonzero(targets.notna().any(axis=1))
    if dropped_count := len(targets) - len(rows):
        metadata.notes.append(f"left out {format_count(dropped_count, 'row')} with no target value")
    if targets.count().min() < len(rows):
        counts = ", ".join(f"{name} {count:,}" for name, count in targets.count().items())
        metadata.notes.append(f"each target learns from the rows that have it: {counts}")
    if constant_names := targets.columns[targets.min() == targets.max()].tolist():
        metadata.notes.append(f"constant, so without a score: {format_list(constant_names)}")
    return rows


def _log_report(table: pd.DataFrame, values: pd.DataFrame, schema: Schema, summary: str) -> ReadReport:
    """Log one line with `summary` and the notes, and a table of the columns that have a note."""
    metadata = get_metadata(table)
    kinds = {column.name: "target" if column.role == "target" else column.kind for column in schema.columns}
    reports = {}
    for key, name in match_columns(table, values).items():
        note = "; ".join(dict.fromkeys(metadata.column_notes[name]))
        reports[name] = ColumnReport(name, kinds[key], len(values) - values[key].count(), note)
    for name, reason in schema.excluded_columns.items():
        reports[name] = ColumnReport(name, "set aside", None, reason)
    report = ReadReport(tuple(reports[name] for name in table if name in reports), tuple(metadata.notes))
    lines = ["; ".join([f"{metadata.path}: {summary}", *report.notes])]
    columns = report.columns_with_notes
    rows = [(name, kind, "" if count is None else f"{count:,}", note) for name, kind, count, note in columns]
    rows = [("column", "read as", "missing", "why"), *rows[:_MAX_LISTED_COLUMNS]] if rows else []
    width = max((len(row[0]) for row in rows), default=0)
    lines += [f"  {name:{width}}  {kind:9}  {count:>7}  {note}" for name, kind, count, note in rows]
    if names := [column.name for column in columns[_MAX_LISTED_COLUMNS:]]:
        lines.append(f"  and {format_list(names)}")
    logging.getLogger(__name__).info("%s", "\n".join(lines))
    return report

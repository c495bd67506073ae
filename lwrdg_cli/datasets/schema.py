"""What a table's columns mean: inferred once from the training table, and applied to any rows.

The policy is to act on conclusive evidence in the data and note it, to raise an error that names the cell and
the option if two readings are plausible, and otherwise to keep the values. Column names are never evidence.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Literal

import numpy as np
import pandas as pd

from lwrdg_cli.datasets import number_parser
from lwrdg_cli.datasets.date_parser import DateFormat, infer_date_format, parse_dates
from lwrdg_cli.datasets.metadata import add_note, get_metadata, match_columns, require_column, wrap_frame
from lwrdg_cli.datasets.number_parser import MISSING_LABELS, MISSING_MARKERS, parse_labels, parse_numbers
from lwrdg_cli.datasets.options import LIMITS, ColumnOptions, check_size
from lwrdg_cli.errors import UserError, format_count, format_list

_MAX_SCALE_LEVELS = 12  # up to this many recurring labels, such as 2, 3, 4, 5more, are a scale
_MIN_IDENTIFIER_FRACTION = 0.9
_MIN_EVIDENCE_COUNT = 5  # fewer values may be distinct, or in order, by chance
_DATE_COUNT_RANGES = {"excel": (20_000, 60_000), "unix": (1e9, 2.5e12)}
_COMPATIBLE_ROLES = {("a target", "numeric"), ("ignored", "the time"), ("ignored", "the group")}
_COMPATIBLE_ROLES |= {("numeric", "the time"), ("nominal", "the group")}
_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


@dataclass(frozen=True)
class ColumnSchema:
    """How one column is parsed."""

    name: str
    kind: Literal["numeric", "nominal", "date"]
    role: Literal["input", "target", "split"] = "input"  # a "split" column only orders or groups the rows
    categories: tuple[str, ...] = ()
    date_format: DateFormat = field(default_factory=DateFormat)
    clock_column: str | None = None  # holds the dates' times of day
    unit: str = ""
    value_range: tuple[float, float] | None = None  # a sentinel lies outside it; None if there can be none


@dataclass(frozen=True)
class Schema:
    """Everything that is needed to read new rows as the training table was read."""

    columns: tuple[ColumnSchema, ...] = ()
    excluded_columns: dict[str, str] = field(default_factory=dict)  # the reason why each is not an input
    time: str | None = None  # only if the user stated it, as with `group`
    group: str | None = None
    missing: tuple[str, ...] = ()
    sentinels: tuple[float, ...] = ()  # beside the conventional ones, such as -9999
    decimals: str = ""

    @property
    def input_names(self) -> list[str]:
        return [column.name for column in self.columns if column.role == "input"]

    @property
    def target_names(self) -> list[str]:
        return [column.name for column in self.columns if column.role == "target"]

    def summarise_columns(self) -> str:
        """Return the inputs, the targets and the excluded columns in one line."""
        kinds = pd.Series({column.name: column.kind for column in self.columns})[self.input_names]
        numeric, nominal, dates = (kinds.index[kinds == kind] for kind in ("numeric", "nominal", "date"))
        text = f"{len(numeric):,} numeric and {len(nominal):,} nominal inputs"
        text += f" ({format_list(nominal)})" if len(nominal) else ""
        text += f", and {format_count(len(dates), 'date')} ({format_list(dates)})" if len(dates) else ""
        text += f"; {format_count(len(self.target_names), 'target')} ({format_list(self.target_names)})"
        excluded = format_list(self.excluded_columns)
        return f"{text}; set aside {excluded}" if excluded else f"{text}; no column set aside"


def infer_schema(table: pd.DataFrame, options: ColumnOptions) -> Schema:
    """Decide the role, type and format of each column of a training table. Add notes to its metadata.

    `options.targets` may be an empty list, for a table of inputs. An ignored column is never parsed.
    """
    table = number_parser.mask_missing(wrap_frame(table), options.missing)
    metadata = get_metadata(table)
    options, targets = _resolve_options(table, options)
    stated_names = {*options.nominal, *options.numeric, options.time, options.group}
    excluded = dict.fromkeys(options.ignore, "ignored")
    columns = {}
    for name, cells in table.drop(columns=[*targets, *(excluded.keys() - stated_names)]).items():
        column = _infer_date_column(cells, options) or _infer_column(cells, options)
        if reason := excluded.get(name) or _find_exclusion_reason(cells, column, options):
            excluded[name] = reason
        if not reason or name in stated_names:
            columns[name] = replace(column, role="split") if reason else column
    pattern = metadata.date_patterns.get("")
    if pattern and all(column.date_format.pattern != pattern for column in columns.values()):
        raise metadata.make_error(f"--date-format {pattern!r} matches no column")
    time = options.time
    for clock in [name for name, column in columns.items() if column.unit == number_parser.TIME_UNIT]:
        if name := _find_clock_date(table[clock], table, columns, options):
            columns[name] = replace(columns[name], clock_column=clock)
            excluded[columns.pop(clock).name] = f"joined to {name} as its time of day"
            time = name if clock == time else time
    if all(column.role != "input" for column in columns.values()):
        reasons = format_list(f"{name} ({text.partition(';')[0]})" for name, text in excluded.items())
        raise metadata.make_error(f"no input column is left; add one (set aside: {reasons or 'none'})")
    for name in targets:
        columns[name] = ColumnSchema(name, "numeric", "target", unit=_infer_unit(table[name], options))
    sentinels = _infer_sentinels(table, columns, options)
    missing, decimals = tuple(options.missing), metadata.decimals
    return Schema(tuple(columns.values()), excluded, time, options.group, missing, sentinels, decimals)


def apply_schema(table: pd.DataFrame, schema: Schema, options: ColumnOptions) -> pd.DataFrame:
    """Return the schema's columns that `table` has, as float64, categorical or datetime64[us] columns.

    Of `options`, only `missing`, `numeric`, `decimal` and `date_order` apply. Adds notes to the metadata.
    """
    table = number_parser.mask_missing(wrap_frame(table), {*schema.missing, *options.missing})
    get_metadata(table).decimals = get_metadata(table).decimals or schema.decimals
    names = match_columns(table, [column.name for column in schema.columns])
    numeric_names = set(match_columns(table, options.numeric).values())
    arrays = {}
    for column in (column for column in schema.columns if column.name in names):
        cells = table[names[column.name]]
        if column.kind == "nominal":
            values = _parse_categories(cells, column.categories)
        elif column.kind == "date":
            date_format = replace(column.date_format, order=column.date_format.order or options.date_order)
            values = parse_dates(cells, date_format, strict=False)
            if column.clock_column and not np.isnat(values).all():
                clock = table[require_column(table, column.clock_column)]
                hours = np.nan_to_num(parse_numbers(clock, unit=number_parser.TIME_UNIT))
                values = values.astype("M8[D]") + (1000 * np.round(hours * 3.6e6)).astype("m8[us]")
        else:
            values = parse_numbers(cells, options.decimal, column.unit)
            if column.value_range and cells.name not in numeric_names:
                values = number_parser.mask_sentinels(cells, values, schema.sentinels, column.value_range)
        arrays[column.name] = values
    return pd.DataFrame(arrays, table.index, copy=False)


def match_labels(labels: Collection[str], categories: Collection[str]) -> dict[str, str]:
    """Map each label to the one category that differs from it only in spelling, or else to itself."""
    keys = {category: _canonicalise_label(category) for category in categories}
    key_counts = Counter(keys.values())
    spellings = {key: category for category, key in keys.items() if key_counts[key] == 1}
    return {label: spellings.get(_canonicalise_label(label), label) for label in labels}


def _resolve_options(table: pd.DataFrame, options: ColumnOptions) -> tuple[ColumnOptions, list[str]]:
    """Return `options` in the table's spelling, and the targets. Add the date formats to its metadata."""
    for entry in options.date_format:
        name, _, pattern = entry.rpartition("=")
        if not re.search("%[yYG]", pattern) and not (name and pattern in _DATE_COUNT_RANGES):
            raise UserError(f"--date-format {entry!r} is invalid; use %d/%m/%Y, NAME=unix or NAME=excel")
        get_metadata(table).date_patterns[name and require_column(table, name)] = pattern
    time, group = (name and require_column(table, name) for name in (options.time, options.group))
    name_lists = (options.ignore, options.numeric, options.nominal)
    ignore, numeric, nominal = ([require_column(table, name) for name in names] for names in name_lists)
    options = replace(options, time=time, group=group, ignore=ignore, numeric=numeric, nominal=nominal)
    roles = {"a target": _resolve_targets(table, options), "ignored": ignore, "numeric": numeric}
    roles |= {"nominal": nominal, "the time": [time or ""], "the group": [group or ""]}
    for first, second in combinations(roles, 2):
        if (names := {*roles[first]} & {*roles[second]} - {""}) and (first, second) not in _COMPATIBLE_ROLES:
            raise get_metadata(table).make_error(f"{min(names)!r} is both {first} and {second}; choose one")
    return options, roles["a target"]


def _resolve_targets(table: pd.DataFrame, options: ColumnOptions) -> list[str]:
    metadata = get_metadata(table)
    names = [name for name in table if name not in options.ignore and name not in metadata.unnamed_columns]
    if (targets := options.targets) is None:
        if not metadata.target_names:
            raise metadata.make_error(f"name the targets with --targets, from {format_list(names)}")
        targets = [name for name in metadata.target_names if name not in options.ignore]
    if not isinstance(targets, int) and len(targets) == 1 and targets[0].isdecimal():
        count = int(targets[0])
        if not (matches := list(match_columns(table, targets).values())):
            targets = count
        elif 0 < count < len(names) and names[-count:] != matches:
            hint = f"write 'column {count}' for that column, or name the last ones in the same way"
            raise metadata.make_error(f"--targets {count} could be a count or a column's name; {hint}")
    if not isinstance(targets, int):
        return list(dict.fromkeys(require_column(table, name) for name in targets))
    if not 0 < targets < len(names):
        raise metadata.make_error(f"cannot take {targets} targets from {len(names)} columns; name them")
    return names[-targets:]


def _infer_date_column(cells: pd.Series, options: ColumnOptions) -> ColumnSchema | None:
    if (name := str(cells.name)) in (*options.nominal, *options.numeric, options.group):
        return None
    patterns = get_metadata(cells).date_patterns  # the key "" is for any column that matches
    stated = DateFormat(pattern=patterns.get(name) or patterns.get(""))
    # `apply_schema` reports a cell that does not match the column's own pattern.
    date_format = stated.pattern and (infer_date_format(cells, stated) or (name in patterns and stated))
    if not (date_format := date_format or infer_date_format(cells, DateFormat(options.date_order))):
        return None
    if date_format.order and not options.date_order:
        add_note(cells, f"written {_ORDER_NAMES[date_format.order]}")
    if cells.dtype.kind in "fiu":
        add_note(cells, "numbers that are dates; --numeric keeps them numbers")
    return ColumnSchema(name, "date", date_format=date_format)


def _infer_column(cells: pd.Series, options: ColumnOptions) -> ColumnSchema:
    """Take the type that is stated, or else the declared one, or else that of most of the cells."""
    name = str(cells.name)
    is_nominal = name in (*options.nominal, options.group) or cells.dtype == "category"
    if name in options.numeric or (cells.dtype.kind in "fium" and not is_nominal):
        return ColumnSchema(name, "numeric", unit=_infer_unit(cells, options))
    labels = parse_labels(cells)
    categories = tuple(labels.categories.tolist())
    are_integers = all(label.isdecimal() or label in MISSING_MARKERS for label in categories)
    are_padded = are_integers and any(re.match(r"0\d\d", label) for label in categories)  # unlike month 01
    if not is_nominal and are_padded and 2 * len(categories) <= len(cells) and name != options.time:
        add_note(cells, "recurring codes with leading zeros; --numeric reads them as numbers")
    elif not is_nominal and _is_mostly_numbers(labels):
        return ColumnSchema(name, "numeric", unit=_infer_unit(cells, options))
    if name == options.time:
        raise UserError(f"--time {name!r} holds neither dates nor numbers; use --date-format")
    if "NA" in categories:
        add_note(cells, "NA is a category; --missing NA makes it missing")
    return ColumnSchema(name, "nominal", categories=categories)


def _find_exclusion_reason(cells: pd.Series, column: ColumnSchema, options: ColumnOptions) -> str | None:
    """Return why a column cannot inform the prediction for a new row. Check the size of any other."""
    name, count = column.name, len(column.categories)
    if name not in (*options.nominal, *options.numeric, options.time, options.group):
        present_count = (cells.notna() & ~cells.isin(MISSING_LABELS)).sum() if count else cells.count()
        if not present_count or (column.kind == "nominal" and {"NA"}.issuperset(column.categories)):
            return "empty"
        if name in get_metadata(cells).unused_columns:
            return "not among the file's @inputs; --numeric or --nominal keeps it"
        if name in get_metadata(cells).unnamed_columns and column.kind != "date":
            return "no name; --numeric or --nominal keeps it"
        if count >= max(_MIN_EVIDENCE_COUNT, _MIN_IDENTIFIER_FRACTION * present_count):
            return "an identifier, whose text differs from row to row; --nominal keeps it"
    max_group_count = LIMITS["cells"] / 10 / len(cells)  # models need a column per group
    if name == options.group and name not in options.nominal and count > max_group_count:
        return f"too many groups ({count:,}) to be an input"
    check_size(f"{get_metadata(cells).path}, column {name!r}", categories=count)
    if len(set(map(_canonicalise_label, column.categories))) < count:
        add_note(cells, "labels that differ only in case or punctuation are kept apart")
    return None


def _infer_unit(cells: pd.Series, options: ColumnOptions) -> str:
    """Return the column's unit if each number other than 0 has one, or if it is stated to be numeric."""
    values, quantities = number_parser.coerce_numbers(cells, options.decimal)
    annotated = [item.value for item in quantities.values() if item and (item.unit or item.limit)]
    is_uniform = cells.name in options.numeric or np.isin(values[abs(values) > 0], annotated).all()
    return number_parser.find_unit(quantities.values()) if is_uniform else ""


def _find_clock_date(clock: pd.Series, table: pd.DataFrame, columns: dict, options: ColumnOptions) -> str:
    """Return an adjacent date column if the times are in order within each day, which durations are not."""
    hours = parse_numbers(clock, options.decimal, number_parser.TIME_UNIT)
    index = list(table).index(clock.name)
    for name in table.columns[max(index - 1, 0) : index + 2]:
        if (column := columns.get(name)) and column.kind == "date" and not column.clock_column:
            dates = parse_dates(table[name], column.date_format, strict=False)
            steps = np.diff(hours)[dates[1:] == dates[:-1]]
            minority_count, majority_count = sorted([np.sum(steps < 0), np.sum(steps > 0)])
            is_ordered = majority_count >= max(_MIN_EVIDENCE_COUNT, 20 * minority_count)
            is_clock = clock.name == options.time or (is_ordered and np.nanmax(hours) <= 24)
            if is_clock and not (dates > dates.astype("M8[D]")).any():
                return name
    return ""


def _infer_sentinels(table: pd.DataFrame, columns: dict[str, ColumnSchema], options: ColumnOptions) -> tuple:
    """Return the sentinels that columns share, and set `value_range` in the numeric `columns`."""
    names = [name for name in columns if columns[name].kind == "numeric" and name not in options.numeric]
    arrays = {name: parse_numbers(table[name], options.decimal, columns[name].unit) for name in names}
    shared = number_parser.find_shared_sentinels(arrays.values())
    for name in names:
        values = number_parser.mask_sentinels(table[name], arrays[name], shared, bounds=())
        low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        columns[name] = replace(columns[name], value_range=(low, high) if low <= high else None)
        for pattern, (start, end) in _DATE_COUNT_RANGES.items():
            if start <= low < high <= end and (np.diff(values) >= 0).all():
                add_note(table[name], f"if these are dates, add --date-format {name}={pattern}")
    return tuple(sorted(shared))


def _is_mostly_numbers(labels: pd.Categorical) -> bool:
    """Tell whether text is meant as numbers, by its cells or, where `n.d.` fills most, by distinct values."""
    counts = labels.value_counts()
    counts = counts[~counts.index.isin(MISSING_MARKERS)].iloc[:: len(counts) // 1000 + 1]
    quantities = {text: quantity for text in counts.index if (quantity := number_parser.parse_quantity(text))}
    unit = number_parser.find_unit(quantities.values())
    unit_count = sum(quantity.unit == unit or not quantity.value for quantity in quantities.values())
    are_classes = all(quantity.limit for quantity in quantities.values())  # as are <30 and >=30
    if are_classes or (unit == number_parser.TIME_UNIT and unit_count < len(quantities)):
        return False
    has_fractions = any(re.search(r"\d[.,]\d", text) for text in quantities)
    is_short = len(counts) <= _MAX_SCALE_LEVELS

    def is_number(text: str) -> bool:
        if not (quantity := quantities.get(text)) or not quantity.unit:
            return bool(quantity and (has_fractions or not is_short or quantity.limit[:1] not in (">", "≥")))
        # 3.2 mg is a measurement, but 2B and 3rd are codes unless all have the same suffix.
        is_measurement = not is_short and " " not in quantity.unit and (has_fractions or " " in text)
        return is_measurement or (quantity.unit == unit and unit_count >= max(0.9 * len(counts), 2))

    mask = np.array(list(map(is_number, counts.index)))
    numbers, words = counts[mask], counts[~mask]
    is_scale = is_short and words.min() >= 3 and (words.sum() >= 0.05 * numbers.sum() or not has_fractions)
    is_scale |= is_short and any(re.fullmatch(r"\d+ ?\+", text) for text in words.index)  # 10+ is a class
    code_count = sum(bool(re.search(r"\d|^[A-Z]$", text)) for text in words.index)  # 207a or C beside 207
    are_subcodes = code_count > 0 and all(re.fullmatch(r"\d+[a-d]|\d*[A-D]", text) for text in words.index)
    if is_scale or (not has_fractions and (are_subcodes or code_count > max(2, 0.02 * len(counts)))):
        return False
    return numbers.sum() >= max(words.sum(), 1) or len(numbers) > max(len(words), _MAX_SCALE_LEVELS)


def _parse_categories(cells: pd.Series, categories: Collection[str]) -> pd.Categorical:
    """Return the labels, in the spelling of the training categories."""
    labels = parse_labels(cells, (MISSING_LABELS | {"NA", "null"}).difference(categories))
    mapping = match_labels(labels.categories, categories)
    if unseen := format_list(map(repr, sorted(set(mapping.values()) - set(categories)))):
        get_metadata(cells).notes.append(f"{cells.name} has categories not seen in training ({unseen})")
    return pd.Categorical(labels.map(mapping, na_action="ignore"))


def _canonicalise_label(label: str) -> str:
    """Return what survives retyping or another program: `Loam.` is `loam`, `007` is `7`, `TRUE` is `1`."""
    text = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
    if integer := re.fullmatch(r"(-?)0*(\d+)(?:[.,]0*)?", text):
        return integer[1] + integer[2]
    return {"true": "1", "false": "0", "yes": "1", "no": "0"}.get(text, text)

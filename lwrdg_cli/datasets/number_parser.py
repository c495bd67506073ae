"""Cells as labels, missing values or numbers: 1234,5, 1,234.5, $12, 45%, 52.1 ± 0.4, 3.2 mg, <0.01, 7:30."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import filterfalse, islice
from statistics import mode
from typing import NamedTuple

import numpy as np
import pandas as pd

from lwrdg_cli.datasets.metadata import add_note, format_cell, get_metadata, make_value_error, normalise_text
from lwrdg_cli.errors import format_count

TIME_UNIT = "h:mm"
_SPREADSHEET_ERRORS = (
    "#N/A #DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR! Err:502 Err:503 "
    "#NV #WERT! #BEZUG! #ZAHL! #VALEUR! #NOMBRE! #NOM? #N/D #¡DIV/0! #¡VALOR! #¡REF! #¡NUM! #VALOR! #VALORE!"
)
MISSING_LABELS = frozenset(["", *rf"? N/A n/a <NA> NaN nan NaT NULL \N {_SPREADSHEET_ERRORS}".split()])
# The additional markers are missing among numbers and dates. Among labels they are categories.
MISSING_MARKERS = MISSING_LABELS.union(re.split(" ", "NA na n.a. NAN null None none . - -- \u2013 \u2014"))
_TRUTH_VALUES = {"TRUE": "1", "True": "1", "true": "1", "FALSE": "0", "False": "0", "false": "0"}

_SYMBOL = "(?: ?[$€£¥₹] ?)?"
_AMOUNT = r"-?[$€£]?(?:[1-9]\d?\d?(?:[{1}]\d\d\d)+|\d+)(?:[{0}]\d+)?"  # frequent, so it has a fast path
_AMOUNTS = {mark: re.compile(_AMOUNT.format(mark, grouping)) for mark, grouping in (".,", ",.")}
_TO_PYTHON = {".": str.maketrans("", "", ",$€£"), ",": str.maketrans(",", ".", ".$€£")}
_QUANTITY_PATTERNS = {
    decimal: re.compile(
        r"(?P<limit>[<>≤≥~≈]=?)? ?(?P<currency>USD|EUR|GBP|CHF|JPY|CNY|INR|[A-Z]{1,2}\$|Rs\.?)? ?"
        rf"(?P<bracket>\()?{_SYMBOL}(?P<minus>[-\u2212\u2013])?\+?{_SYMBOL}(?=[{decimal}]?\d)"
        rf"(?P<integer>[1-9]\d{{0,2}}(?:[{grouping}]\d\d)*(?:[{grouping} '\u2019]\d{{3}})+|\d*+)"
        rf"[{decimal}]?(?P<fraction>(?<=[{decimal}])\d*+)?(?:[eE](?P<exponent>[-+]?\d{{1,4}}))?+"
        rf"(?: ?(?P<percent>%))?{_SYMBOL}(?(bracket)\))"
        r"(?P<spread> ?(?:±|\+/?-|\$?\\pm\$?) ?[\d.,]++(?:[eE][-+]?\d+)?%?"
        r"| ?[(\[][^\w)\]]*+\d[-+\d\W e]*?[)\]])?"
        r"(?(percent)|(?: ?(?P<unit>(?:[^\W\d_]|[°‰(\"'])[^*†‡•◦]{0,19}?))?) ?[*†‡•◦]{0,3}"
    )
    for decimal, grouping in (".,", ",.")
}
_DAYS = r"(?:(\d+) days?,? )?"
_TIME = re.compile(rf"(?i){_DAYS}(\d+)(?::|\.(?=..\.00))([0-5]\d)(?:[:.](\d\d(?:[.,]\d+)?))? ?([ap]m)?")
_MIN_FILL_VALUE = 1e20  # netCDF and GIS programs fill with such values, or with the lowest float
_SENTINEL = re.compile(r"-9|-?(99|99+[6-9]|777+|888+)(\.9+)?|-32768|-?32767|65535|-?214748364[78]|4294967295")
_MIN_DISTINCT_VALUES = 10  # with fewer, a distant value may be one more level of a designed experiment
_NO_GROUPING = str.maketrans("", "", "., '\u2019")


class Quantity(NamedTuple):
    """A cell that holds a number."""

    value: float
    unit: str = ""
    limit: str = ""  # such as "<"
    spread: str = ""  # such as " ± 0.4"
    other_value: float = 0  # 1234 beside 1.234, if the decimal separator is unknown


def parse_quantity(text: str, decimal: str | None = None) -> Quantity | None:
    """Parse normalised text. A value below a limit counts as half of it, as for a limit of detection."""
    if not decimal:
        point, comma = parse_quantity(text, "."), parse_quantity(text, ",")
        if point and comma and point.value != comma.value:
            value, other_value = sorted([point.value, comma.value], key=abs)
            return point._replace(value=value, other_value=other_value)
        return point or comma
    if time := _TIME.fullmatch(text):
        days, hour, minute, second = (float(part.replace(",", ".")) for part in time.groups("0")[:4])
        hour = hour % 12 + (12 if time[5].lower() == "pm" else 0) if time[5] else hour
        return Quantity(24 * days + hour + minute / 60 + second / 3600, TIME_UNIT)
    if not (match := _QUANTITY_PATTERNS[decimal].fullmatch(text)):
        return Quantity(float(text)) if text.lower().removeprefix("-") in ("inf", "infinity") else None
    limit, currency, bracket, minus, integer, fraction, exponent, percent, spread, unit = match.groups("")
    value = float(f"{integer.translate(_NO_GROUPING)}.{fraction}e{int(exponent or 0) - 2 * len(percent)}")
    if minus or bracket:
        value = -value
    elif limit.startswith(("<", "≤")):
        value /= 2
    singular = unit.removesuffix("s") if len(unit) > 2 and "/" not in unit else unit
    return Quantity(value, currency + singular, limit, spread)


def parse_number(text: str, decimal: str | None = None) -> float | None:
    """Return the finite number in a cell that has no unit, or None. Of two readings, return the smaller."""
    quantity = parse_quantity(normalise_text(text), decimal)
    return quantity.value if quantity and not quantity.unit and np.isfinite(quantity.value) else None


def find_decimals(cells: Iterable[object]) -> str:
    """Return the decimal separators without which one of the first text cells would not be a number."""
    texts = (cell for cell in cells if isinstance(cell, str) and ("." in cell or "," in cell))
    sample = map(normalise_text, islice(texts, 1000))
    readings = {tuple(mark for mark in ".," if _QUANTITY_PATTERNS[mark].fullmatch(text)) for text in sample}
    return "".join(mark for mark in ".," if (mark,) in readings)


def find_unit(quantities: Iterable[Quantity | None]) -> str:
    """Return the most frequent unit, or an empty string."""
    return mode([quantity.unit for quantity in quantities if quantity and quantity.unit] or [""])


def mask_missing(table: pd.DataFrame, missing: Collection[str]) -> pd.DataFrame:
    """Return `table` with NaN for each cell that is in `missing`, as text or as a number."""
    quantities = filter(None, (parse_quantity(text, ".") or parse_quantity(text) for text in missing))
    numbers = [quantity.value for quantity in quantities if not (quantity.unit or quantity.limit)]
    numbers += [-np.inf] if np.inf in numbers else []
    table = table.copy(deep=False)
    for name, column in table.items() if missing else ():
        if column.dtype.kind in "fiu":
            dtype = np.float32 if str(column.dtype).lower() == "float32" else np.float64
            with np.errstate(over="ignore"):  # a float32 cell equals -9.99 only after the same rounding
                table[name] = column.mask(column.isin(np.array(numbers, dtype)))
        elif column.dtype.kind == "O":
            texts = column.astype(object).map(format_cell).str.strip()
            is_number = np.isin(coerce_numbers(column)[0], numbers) & ~texts.isin(_TRUTH_VALUES)
            table[name] = column.mask(is_number | texts.isin(missing))
    return table


def parse_labels(column: pd.Series, markers: Collection[str] = MISSING_LABELS) -> pd.Categorical:
    """Return a column's normalised labels, with sorted categories. `markers` become NaN."""
    codes, cells = pd.factorize(column)
    labels = list(map(format_cell, cells.tolist()))
    if normalise_text(text := f"|{'|'.join(labels)}|") != text or " |" in text or "| " in text:
        labels = list(map(normalise_text, labels))  # seldom needed, and slow for many labels
    labels = [label.lower() if label in _TRUTH_VALUES else label for label in labels]
    # A categorical column declares its labels, so none of them is a marker.
    excluded = {"", *(() if column.dtype == "category" else markers)}
    index = pd.Index(sorted(filterfalse(excluded.__contains__, dict.fromkeys(labels))), object)
    return pd.Categorical.from_codes(np.append(index.get_indexer(pd.Index(labels, object)), -1)[codes], index)


def coerce_numbers(column: pd.Series, decimal: str | None = None) -> tuple[np.ndarray, dict]:
    """Return the values, with NaN for a word, and the `Quantity` or None of each text that is not plain."""
    if column.dtype.kind in "bfium":
        numbers = column / pd.Timedelta(hours=1) if column.dtype.kind == "m" else column
        return numbers.to_numpy(np.float64, na_value=np.nan), {}
    codes, cells = pd.factorize(column.to_numpy(object))
    cache = get_metadata(column).parsed_cells
    if (key := (tuple(cells), decimal)) not in cache:
        decimal = decimal or _choose_decimal(column, cells)
        values = np.full(len(cells) + 1, np.nan)
        quantities = {}
        for code, cell in enumerate(cells.tolist()):
            if isinstance(cell, float):
                values[code] = cell
            elif (cell := format_cell(cell)).isdecimal() or (decimal and _AMOUNTS[decimal].fullmatch(cell)):
                values[code] = float(cell.translate(_TO_PYTHON[decimal or "."]))
            elif (text := normalise_text(cell)) not in MISSING_MARKERS:
                quantity = quantities[text] = parse_quantity(_TRUTH_VALUES.get(text, text), decimal)
                values[code] = quantity.value if quantity else np.nan
        cache[key] = values, quantities
    return cache[key][0][codes], cache[key][1]


def parse_numbers(column: pd.Series, decimal: str | None = None, unit: str = "") -> np.ndarray:
    """Return `column` as floats, with durations in hours. A cell must be one number, bare or in `unit`."""
    values, quantities = coerce_numbers(column, decimal)
    examples = {}
    for text, quantity in quantities.items():
        if not quantity or quantity.unit not in ("", unit):
            cause = f"but other values are in {unit!r}" if unit else "but other values have no unit"
            hint = "correct it, or use --missing, --nominal, --numeric or --ignore"
            cause = f"holds {{}}, {cause if quantity else 'which is not a number'}; {hint}"
            raise make_value_error(column, parse_labels(column) == text, cause)
        if quantity.other_value:
            cause = f"holds {{}}, which is ambiguous: {quantity.value:g} or {quantity.other_value:g}?"
            raise make_value_error(column, parse_labels(column) == text, f"{cause} Add --decimal '.' or ','")
        if (quantity.unit or quantity.limit or quantity.spread) and quantity.limit not in examples:
            examples[quantity.limit] = f"{text!r} is read as {quantity.value:g}"
    if examples:
        add_note(column, f"{', '.join(examples.values())}; --nominal keeps text")
    if np.isinf(values).any():
        raise make_value_error(column, np.isinf(values), "is infinite; give a number, or add --missing inf")
    return values


def find_shared_sentinels(columns: Iterable[np.ndarray]) -> set[float]:
    """Return the negative values that recur far outside several columns, such as -200 in a sensor log."""
    minima = []
    for values in columns:
        if (value := float(np.fmin.reduce(values))) <= -9 and np.count_nonzero(values == value) > 1:
            others = np.unique(values[values > value]).tolist()
            if len(others) >= _MIN_DISTINCT_VALUES and others[0] - value > 2 * (others[-1] - others[0]):
                minima.append(value)
    return {value for value in minima if minima.count(value) > 1}


def mask_sentinels(column: pd.Series, values: np.ndarray, shared: Collection, bounds: tuple) -> np.ndarray:
    """Return the column's `values` with NaN for conclusive sentinels. Raise UserError for an ambiguous one.

    A candidate is in `shared` or is a conventional code, such as -9999. It must also lie far from the other
    values, which include the training `bounds` if the rows are new.
    """

    def is_candidate(value: float) -> bool:
        text = f"{value:.10g}" if value % 1 == 0 else f"{value:.7g}"  # -999.9 is -999.90002 in float32
        return value in shared or abs(value) >= _MIN_FILL_VALUE or bool(_SENTINEL.fullmatch(text))

    if not (is_candidate(float(np.fmin.reduce(values))) or is_candidate(float(np.fmax.reduce(values)))):
        return values
    counts = Counter(values[~np.isnan(values)].tolist())
    if len(others := {*filterfalse(is_candidate, counts), *bounds}) < 2:
        return values
    low, high = min(others), max(others)
    for value in sorted(value for value in counts if not low <= value <= high):
        gap = max(low - value, value - high) / (high - low)
        if abs(value) >= _MIN_FILL_VALUE:
            is_sentinel = is_ambiguous = high - low < 1e12 and gap > 1e9
        elif value in shared or value <= -99:
            max_gap = 1 if value < 0 <= low else 2 if len(others) >= _MIN_DISTINCT_VALUES else 20
            is_ambiguous = value < 0 <= low or gap > 2
            is_sentinel = gap > max_gap or (is_ambiguous and value in shared)
        else:
            is_sentinel = value >= 9999 and gap > 20
            is_ambiguous = gap > (2 if counts[value] > 1 else 5)
        if is_sentinel:
            location = f"first in line {column.index[values == value][0]}"
            add_note(column, f"{value:.10g} ({location}) is taken to mean missing; --numeric keeps it")
            values = np.where(values == value, np.nan, values)
        elif is_ambiguous:
            cause = f"holds {value:.15g} in {format_count(counts[value], 'row')}, and others are from {low:g}"
            hint = f"add --missing {value:.15g} if it means missing, or else --numeric {column.name!r}"
            raise make_value_error(column, values == value, f"{cause} to {high:g}; {hint}")
    return values


def _choose_decimal(column: pd.Series, cells: np.ndarray) -> str | None:
    """Return the decimal separator that the column proves, or else the one that its table proves, or None."""
    decimals, metadata = find_decimals(cells), get_metadata(column)
    # Files with semicolons come from locales in which 1.234 can exceed a thousand.
    if decimals or metadata.delimiter == ";" or any("," in cell for cell in cells if isinstance(cell, str)):
        return {".": ".", ",": ","}.get(decimals or metadata.decimals)
    return None if metadata.decimals == "," else "."  # a label 1,2 elsewhere does not make 1.234 a thousand

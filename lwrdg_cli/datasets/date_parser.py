"""The one parser of dates, for files and for the Python API."""

import re
from calendar import day_abbr, day_name, month_abbr, month_name
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from datetime import UTC, datetime, timedelta, timezone
from functools import lru_cache
from statistics import mode

import numpy as np
import pandas as pd

from lwrdg_cli.datasets.metadata import add_note, format_cell, make_value_error, normalise_text
from lwrdg_cli.datasets.number_parser import MISSING_MARKERS, parse_labels, parse_numbers, parse_quantity
from lwrdg_cli.datasets.options import DateOrder
from lwrdg_cli.errors import UserError, format_count

TIMESTAMP_DTYPE = "datetime64[us]"

_MIN_DATE_FRACTION = 0.8  # of a column's distinct cells that have digits
_MIN_DISTINCT_SHORT_DATES = 8  # fewer values such as 10-20-10 are categories
_YEAR = r"(?:1[5-9]|2[01])\d\d"
_OFFSET = r" ?(?:(?:utc|gmt)?([-+]\d\d):?(\d\d)?|z|utc|gmt)\b"
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d(?!-)[\d:.]* ?(Z|[-+][\d:]+)?)?|\d{8}T[\d.]+(Z|[-+][\d:]+)?")
_TIME = r"(?<!\d)(?<!^....:)\d\d?(?::\d\d){1,2}(?![\d:])(?:[.,]\d+)?(?: ?[ap]m)?"
_CLOCK = re.compile(f"(?i)({_TIME})(?:{_OFFSET})?")
_ZONE = re.compile(rf"(?i)(?:\d:\d\d|t\d{{4}})[\d:.,]*+(?: ?[ap]m)?{_OFFSET}")
_COMPACT = re.compile(rf"({_YEAR})(\d\d)(?:(\d\d)[-_ ]?(\d\d)?(\d\d)?(\d\d)?)?")
_UNORDERED = re.compile(r"(?<![\d:./-])(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d.])")
# Versions, fertiliser grades, seasons and plain numbers are written like these dates.
_WEAK_DATE = re.compile(r"\d\d?([-/.])\d\d?\1\d\d?|\d{4}[-/]\d\d?|\d+")
# Suffixes, weekdays, and the names of zones: EST and the like denote several zones.
_NAMES = "|".join([*day_name, *day_abbr, *map(str.upper, day_abbr), "at", "[A-Z]{1,2}[SDE]T"])
_SKIPPED_WORDS = rf"(?<=\d)(?:st|nd|rd|th|[TM年月日])(?![a-zA-Z])|\b(?:{_NAMES})\b"
# A date's shape is its sequence of years (Y), names of months (b) and short numbers (n).
_SHAPES = {name.lower(): "b" for name in (*month_name, *month_abbr, "sept")} | {"w": "w"}
_SHAPES |= {f"{number:0{width}}": "n" for number in range(100) for width in (1, 2)}
_FIELDS = {"Ynn": "Ymd", "Yn": "Ym", "nY": "mY", "nbY": "dbY", "bnY": "bdY", "Ybn": "Ybd", "nbn": "dby"}
_FIELDS |= {"bnn": "bdy", "bY": "bY", "Yb": "Yb", "bn": "by", "Ywn": "GV"}  # the strptime fields by shape
_FIELDS |= {"Ynnn": "YmdH", "Ynnnn": "YmdHM", "Ynnnnn": "YmdHMS", "Ynnnnn?": "YmdHMSf"}
_FIELDS |= {"nnn": "{}", "nnY": "{:.2}Y", "nnYnn": "{:.2}YHM", "nnYnnn": "{:.2}YHMS"}  # {} is the order


@dataclass(frozen=True)
class DateFormat:
    """How a training table writes a column of dates."""

    order: DateOrder | None = None
    pattern: str | None = None  # stated by the user or the file: a strptime format, "unix" or "excel"
    utc_offset: int | None = None  # seconds; timestamps with a zone are converted to this offset
    max_year: int | None = None  # the last year that two digits can denote


def infer_date_format(column: pd.Series, stated: DateFormat) -> DateFormat | None:
    """Complete `stated` from the column's values, or return None if they are not dates.

    Raise UserError if they are dates, but leave the order of day and month open.
    """
    if column.dtype.kind == "M":
        column = _take_sample(column.dropna()).astype(str)  # its text shows the offsets
    elif not stated.pattern and not any(map(_is_date, _take_sample(_take_sample(column, 2000).unique(), 10))):
        return None  # most columns need no more work
    labels = [text for cell in column.unique().tolist() if (text := format_cell(cell)) not in MISSING_MARKERS]
    texts = list(map(str.strip, filter(re.compile(r"\d").search, labels)))
    sample = _take_sample(texts)
    is_date = ~np.isnat(_parse_texts(sample, stated)) if stated.pattern else list(map(_is_date, sample))
    if 2 * len(texts) <= len(labels) or np.mean(is_date) < _MIN_DATE_FRACTION:
        return None
    orders = [stated.order] if stated.order or stated.pattern else _find_orders(texts)
    if stated == DateFormat() and _WEAK_DATE.fullmatch(texts[0]):
        # In versions such as 3.8.18 the major number hardly varies, and is not padded.
        are_versions = all(text[1:2] == "." for text in texts) and len({text[0] for text in texts}) < 5
        are_codes = "/" not in texts[0] and (len(texts) < _MIN_DISTINCT_SHORT_DATES or are_versions)
        if are_codes or np.isnat(_parse_texts(texts, DateFormat(orders[0]))).any():
            return None
    if len(orders) > 1:
        examples = [text for text in texts if (match := _UNORDERED.search(text)) and match[1] != match[3]]
        hint = " or ".join(f"--date-order {order}" for order in orders)
        cause = f"holds {{}}, and no date shows which number is the day; add {hint}, or write 2024-01-31"
        raise make_value_error(column, parse_labels(column).isin(examples or texts), cause)
    offsets = [_parse_offset(text) for text in sample if stated.utc_offset is None and _ZONE.search(text)]
    date_format = replace(stated, order=orders[0], utc_offset=mode(offsets or [stated.utc_offset]))
    if stated.pattern or re.search(_YEAR, texts[0]):
        return date_format
    # The century changes in the middle of the longest run of years without a date.
    years = pd.DatetimeIndex(_parse_texts(sample, date_format)).year
    bounds = np.unique([1999, *years[years > 1999], 2069])
    gap = np.diff(bounds).argmax()
    return replace(date_format, max_year=int(bounds[gap] + bounds[gap + 1]) // 2)


def parse_dates(column: pd.Series, date_format: DateFormat, strict: bool = True) -> np.ndarray:
    """Return naive timestamps, with NaT for a missing value. Raise UserError for a cell that is no date.

    Unless `strict`, words and a few other cells are missing and noted, but never a date in another order.
    """
    if column.dtype.kind == "M":
        offset = timezone(timedelta(seconds=date_format.utc_offset or 0))
        column = column.dt.tz_convert(offset).dt.tz_localize(None) if column.dt.tz else column
        return column.to_numpy(TIMESTAMP_DTYPE)
    labels = parse_labels(column, MISSING_MARKERS)
    texts = labels.categories.tolist()
    if not (date_format.order or date_format.pattern) and _find_orders(texts) != [None]:
        date_format = infer_date_format(column, date_format) or date_format
    timestamps = _parse_texts([*texts, ""], date_format)[labels.codes]
    invalid_texts = labels[np.isnat(timestamps)].dropna()
    are_many = len(invalid_texts) > (1 - _MIN_DATE_FRACTION) * len(column)
    for text in invalid_texts.unique():
        if strict or len(_UNORDERED.findall(text)) == 1 or (are_many and re.search(r"\d", text)):
            cause = f"is not a date in {date_format.pattern or date_format.order or 'a known format'}"
            hint = "write it as 2024-01-31, or use --date-format, --missing or --nominal"
            raise make_value_error(column, labels == text, f"holds {{}}, which {cause}; {hint}")
    if len(invalid_texts):
        add_note(column, f"no date in {format_count(len(invalid_texts), 'cell')} ({invalid_texts[0]!r})")
    return timestamps


def parse_time_column(values: object) -> pd.Series:
    """Return `values` in a type that sorts chronologically: numbers as floats, all else as timestamps."""
    column = pd.Series(values, name=getattr(values, "name", None) or "time").infer_objects()
    if column.dtype.kind != "M":
        with suppress(UserError):
            return pd.Series(parse_numbers(column), column.index, name=column.name)
    timestamps = parse_dates(column, infer_date_format(column, DateFormat()) or DateFormat())
    return pd.Series(timestamps, column.index, name=column.name)


def _take_sample[T: (list, np.ndarray, pd.Series)](values: T, size: int = 200) -> T:
    return values[:: len(values) // size + 1]


def _is_date(cell: object) -> bool:
    orders = ("dmy", "mdy", "ymd") if _UNORDERED.search(text := normalise_text(format_cell(cell))) else [None]
    return bool(_ISO.fullmatch(text)) or any(np.isfinite(_parse_timestamp(text, order)) for order in orders)


def _find_orders(texts: list[str]) -> list[DateOrder | None]:
    """Return the orders under which most of the dates such as 01/02/03 are valid, and differ in meaning."""
    is_iso = all(map(_ISO.fullmatch, _take_sample(texts)))
    if is_iso or not (matches := set(_UNORDERED.findall("\n".join(_take_sample(texts, 5000))))):
        return [None]
    first, second, third = np.array([(match[0], *match[2:]) for match in matches], np.int64).T
    is_valid: dict[DateOrder, np.ndarray] = {"dmy": (first <= 31) & (second <= 12)}
    # No locale puts the month first between points, and the year is the field that changes least.
    has_points = all(match[1] == "." for match in matches)
    if (first != second).any() and ((second > 12).any() or not has_points):
        is_valid["mdy"] = (first <= 12) & (second <= 31)
    if (len(set(first)) < len(set(third)) and not has_points) or (first > 31).any():
        is_valid["ymd"] = (second <= 12) & (third >= 1) & (third <= 31)
    max_count = max(mask.sum() for mask in is_valid.values())
    return [order for order, mask in is_valid.items() if mask.sum() == max_count]


def _parse_texts(texts: list[str], date_format: DateFormat) -> np.ndarray:
    """Parse by the stated pattern, then as ISO 8601, then in any notation. Return NaT for other text."""
    order, pattern, utc_offset, max_year = astuple(date_format)
    cells = np.array(texts, object)
    timestamps = np.full(len(texts), np.datetime64("NaT", "us"))
    if pattern:
        timestamps[:] = _convert_texts(cells, pattern)
    is_iso = np.isnat(timestamps) & np.array(list(map(_ISO.fullmatch, texts)), bool)
    timestamps[is_iso] = _convert_texts(cells[is_iso], "ISO8601")
    if not pattern:
        seconds = np.array([_parse_timestamp(text, order, max_year) for text in cells[np.isnat(timestamps)]])
        timestamps[np.isnat(timestamps)] = np.round(seconds * 1e6).astype(TIMESTAMP_DTYPE)
    if utc_offset:
        timestamps[np.array(list(map(_ZONE.search, texts)), bool)] += np.timedelta64(utc_offset, "s")
    return timestamps


def _convert_texts(texts: np.ndarray, pattern: str) -> pd.DatetimeIndex:
    if pattern in ("unix", "excel"):
        numbers = pd.to_numeric([text.replace(",", ".") for text in texts], errors="coerce")
        # Unix time is in seconds, milliseconds, microseconds or nanoseconds; 25,569 is 1970-01-01 in Excel.
        divisor = 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.fmax.reduce(np.abs(numbers), initial=0))
        seconds = numbers / divisor if pattern == "unix" else (numbers - 25_569) * 86_400
        return pd.to_datetime(np.where(np.abs(seconds) < 9e9, seconds, np.nan), unit="s").round("ms")
    try:
        return pd.to_datetime(texts, format=pattern, utc=True, errors="coerce").tz_localize(None)
    except (ValueError, re.PatternError) as error:
        raise UserError(f"--date-format {pattern!r} is invalid ({error}); write it as %d/%m/%Y") from error


def _parse_timestamp(text: str, order: str | None, max_year: int | None = None) -> float:
    """Return Unix time, or NaN. pandas guesses no format for 15-Jan-74, Jan 2024 or 2023-03-20-00:00."""
    clock = _CLOCK.search(text, text.find(":") - 2)  # no time starts earlier; searching the date is slow
    seconds = _parse_date(text.replace(clock[0], " ") if clock else text, order, max_year)
    return seconds + _parse_clock(clock[0], clock[1]) if clock else seconds


@lru_cache(2**16)
def _parse_date(text: str, order: str | None, max_year: int | None) -> float:
    text = re.sub(_SKIPPED_WORDS, "-", text).lower()
    text = re.sub(r"q([1-4])\b", lambda quarter: f"-{3 * int(quarter[1]) - 2}-", text)
    if compact := _COMPACT.fullmatch(text.strip(" -_")):
        text = "-".join(filter(None, compact.groups()))
    tokens = re.findall(r"\d+|[^\W\d_]+|[^-/.,:_' ]", text)
    shape = "".join(_SHAPES.get(token, "Y" if re.fullmatch(_YEAR, token) else "?") for token in tokens)
    fields = "ybd" if (shape, order) == ("nbn", "ymd") else _FIELDS.get(shape, "").format(order or "??")
    if fields.isalpha() and not re.fullmatch(r"-?\d+[.,:_ ]\d+", text):
        values = [token[:3] if token.isalpha() else token for token in tokens if token != "w"]
        with suppress(ValueError, re.PatternError):  # a week starts on its day 1
            date = datetime.strptime(" ".join([*values, "1"]), f"%{' %'.join(fields)} %u").replace(tzinfo=UTC)
            is_late = "y" in fields and max_year and date.year > max_year
            return (date.replace(date.year - 100) if is_late else date).timestamp()
    return np.nan


@lru_cache(2**16)
def _parse_clock(text: str, time: str) -> float:
    """Return the seconds after midnight in UTC for `text`, which is `time` and any zone."""
    quantity = parse_quantity(time, ".")
    return 3600 * quantity.value - _parse_offset(text) if quantity else np.nan


def _parse_offset(text: str) -> int:
    hours, minutes = zone.groups("0") if (zone := _ZONE.search(text)) else "00"
    return 3600 * int(hours) + (-60 if hours[0] == "-" else 60) * int(minutes)

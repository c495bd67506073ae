"""Encoders: from a user's table to the engine's arrays, and from those to purely numeric features.

Each encoder is fitted on training rows only.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta, timezone
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from lwrdg_cli.datasets.date_parser import DateFormat, infer_date_format, parse_dates
from lwrdg_cli.datasets.schema import match_labels
from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.errors import UserError

MAX_ONE_HOT_CELLS = 100_000_000
# Relative to a column's magnitude. It covers a sum of thousands of terms, and a spreadsheet's 15 digits.
_ROUNDING_TOLERANCE = 128 * np.finfo(np.float64).eps

_NUMBER_TYPES = ("integer", "floating", "mixed-integer-float", "decimal")  # of pandas' `infer_dtype`
_DATETIME_TYPES = ("datetime64", "datetime", "date")

_DAYS_PER_YEAR = 365.2425
_EPOCH = pd.Timestamp("2001-01-01")  # a Monday and the start of a year
_MIN_CYCLE_COUNT = 2  # of days or weeks; within one cycle, its pattern is confounded with the trend
_MIN_SEASONAL_SPAN_DAYS = 0.75 * _DAYS_PER_YEAR  # then the next months are close to months seen in training
# Smaller phase differences come from daylight saving time and leap years.
_MIN_DAILY_PHASE_RANGE_DAYS = 1.5 / 24
_MIN_YEARLY_PHASE_RANGE_DAYS = 14


class TableEncoder:
    """Encodes a DataFrame or an array as float64[row, column], with NaN for a missing value.

    Categorical and text columns are nominal and become codes; an unseen category gets the code
    `category_counts[column]`. A column of datetimes, or of dates as text, becomes several columns: see
    `DateEncoder`. A column whose training values differ only by rounding error becomes constant, since range
    scaling would amplify that error.
    """

    def fit_transform(self, X: Any) -> Floats:
        """Infer the column types of the training table `X`, and return it encoded."""
        X = convert_to_pandas(X)
        self.categories: dict[int, pd.Index] = {}
        self.date_encoders: dict[int, DateEncoder] = {}
        if isinstance(X, pd.DataFrame):
            for index, dtype in enumerate(X.dtypes):
                if dtype.kind in "mMOSU":
                    self._fit_column(index, X.iloc[:, index])
        inputs = self._encode_table(X)
        self.category_counts: Ints = np.zeros(inputs.shape[1], np.int64)
        if self.categories or self.date_encoders:
            self.category_counts[:] = np.hstack(
                [self._count_categories(index) for index in range(X.shape[1])]
            )
        minima = np.fmin.reduce(inputs)
        maxima = np.fmax.reduce(inputs)
        self.constant_indices = np.flatnonzero((minima < maxima) & _is_within_rounding(maxima, minima))
        self.constant_values = minima[self.constant_indices]
        return self._remove_rounding_error(inputs)

    def transform(self, X: Any) -> Floats:
        """Encode `X`, which has the columns of the training table."""
        return self._remove_rounding_error(self._encode_table(convert_to_pandas(X)))

    def _fit_column(self, index: int, column: pd.Series) -> None:
        if column.dtype.kind == "m":
            raise UserError(f"column {column.name!r} holds durations; convert it to numbers")
        if date_format := detect_date_format(column):
            self.date_encoders[index] = DateEncoder(column, date_format)
        elif pd.api.types.infer_dtype(column) not in _NUMBER_TYPES:
            self.categories[index] = column.astype("category").cat.categories

    def _count_categories(self, index: int) -> list[int]:
        """Return the category count of each encoded column that the table's column `index` becomes."""
        if index in self.date_encoders:
            return list(self.date_encoders[index].category_counts.values())
        return [len(self.categories.get(index, ()))]

    def _encode_table(self, X: Any) -> Floats:
        if not self.categories and not self.date_encoders:
            return _validate_inputs(X)
        table = X if isinstance(X, pd.DataFrame) else pd.DataFrame(X)
        columns = [self._encode_column(index, column) for index, (_, column) in enumerate(table.items())]
        return _validate_inputs(np.column_stack(columns))

    def _encode_column(self, index: int, column: pd.Series) -> Floats:
        if index in self.categories:
            return _encode_categories(column, self.categories[index])
        if index in self.date_encoders:
            return self.date_encoders[index].transform(column)
        return _convert_to_floats(column)

    def _remove_rounding_error(self, inputs: Floats) -> Floats:
        """In each constant column, set the values within rounding error to the constant. Mutates `inputs`."""
        # The caller reports a wrong number of columns.
        if len(self.constant_indices) and inputs.shape[1] == len(self.category_counts):
            values = inputs[:, self.constant_indices]
            is_constant = _is_within_rounding(values, self.constant_values)
            inputs[:, self.constant_indices] = np.where(is_constant, self.constant_values, values)
        return inputs


def convert_to_pandas(X: Any) -> Any:
    """Convert a Polars frame or an Arrow table to pandas, with its column types. Return all else as it is."""
    return X.to_pandas() if hasattr(type(X), "to_pandas") else X


def _is_within_rounding(values: Floats, references: Floats) -> Any:
    with np.errstate(over="ignore"):
        return np.abs(values - references) <= _ROUNDING_TOLERANCE * np.abs(references)


def _encode_categories(column: pd.Series, categories: pd.Index) -> Floats:
    if categories.empty:  # the column was empty in training, so no value of it is informative
        return np.full(len(column), np.nan)
    values = column.array if isinstance(column.dtype, pd.CategoricalDtype) else pd.Categorical(column)
    if values.categories is categories:
        codes = np.arange(len(categories))
    else:
        codes = _match_categories(values.categories, categories)
    # pandas codes a missing value as -1, which selects the last entry.
    return np.append(np.where(codes < 0, len(categories), codes), np.nan)[values.codes]


def _match_categories(labels: pd.Index, categories: pd.Index) -> Ints:
    """Return each label's index in `categories`, or -1 if it is unseen.

    If their types differ, they match as in a file: two readers may give the code 101 as text or as a number.
    """
    indices = categories.get_indexer(labels)
    if (indices < 0).any() and labels.inferred_type != categories.inferred_type:
        index_by_text = {str(category): index for index, category in enumerate(categories)}
        spellings = match_labels(texts := list(map(str, labels)), index_by_text)
        return np.where(indices < 0, [index_by_text.get(spellings[text], -1) for text in texts], indices)
    return indices


def _convert_to_floats(table: pd.DataFrame | pd.Series) -> Floats:
    try:
        return table.to_numpy(np.float64)
    except TypeError:  # pandas.NA in a column of objects
        return table.to_numpy(object, na_value=np.nan).astype(np.float64)


def _validate_inputs(X: Any) -> Floats:
    """Return a C-ordered float64 copy of `X`, so that the caller may mutate `X` afterwards."""
    values = _convert_to_floats(X) if isinstance(X, pd.DataFrame) else X
    # `check_array` words the errors, but would take much of a single query's time.
    is_matrix = type(values) is np.ndarray and values.dtype == np.float64 and values.ndim == 2 and values.size
    if not is_matrix or np.isinf(values).any():
        values = check_array(values, dtype=np.float64, ensure_all_finite="allow-nan", input_name="X")
    return np.array(values, order="C")


def detect_date_format(column: pd.Series) -> DateFormat | None:
    """Return the format of a training column of datetimes or of dates as text, or None for any other."""
    inferred_type = pd.api.types.infer_dtype(column)
    if inferred_type in _DATETIME_TYPES:
        return DateFormat()
    with _add_pandas_hint():
        return infer_date_format(column, DateFormat()) if inferred_type == "string" else None


def convert_to_timestamps(column: pd.Series, date_format: DateFormat) -> pd.DatetimeIndex:
    """Convert datetimes, with their time zone. Parse text and numbers such as 20200210 as in a file."""
    if pd.api.types.infer_dtype(column) in _DATETIME_TYPES:
        return pd.DatetimeIndex(column)
    with _add_pandas_hint():
        utc_offset = date_format.utc_offset
        if utc_offset is None and (inferred_format := infer_date_format(column, date_format)):
            utc_offset = inferred_format.utc_offset
        timestamps = pd.DatetimeIndex(parse_dates(column, replace(date_format, utc_offset=utc_offset)))
    return (
        timestamps if utc_offset is None else timestamps.tz_localize(timezone(timedelta(seconds=utc_offset)))
    )


@contextmanager
def _add_pandas_hint() -> Iterator[None]:
    """Add the fix for a DataFrame to an error of the date parser, which names only the CLI's options."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{error}. In Python, convert the column with pandas.to_datetime") from None


class DateEncoder:
    """Encodes a date column as a trend and the calendar cycles that the training rows cover.

    `category_counts` maps the name of each output feature to its number of categories, or 0 if it is numeric.
    """

    def __init__(self, column: pd.Series, date_format: DateFormat) -> None:
        self.date_format = date_format
        self.time_zone = convert_to_timestamps(column.dropna(), date_format).tz
        days = self._convert_to_days(column)
        days = np.unique(days[~np.isnan(days)])
        self.first_day = days[0] if len(days) else 0.0
        self.category_counts = {"trend": 0}
        if len(days) < 2:
            return
        step = np.median(np.diff(days))
        span = np.ptp(days) + step
        if span >= _MIN_CYCLE_COUNT and np.ptp(days % 1) > _MIN_DAILY_PHASE_RANGE_DAYS:
            self.category_counts |= {"hour": 0, "hour sine": 0, "hour cosine": 0}
        if span >= _MIN_CYCLE_COUNT * 7 and step < 7:  # the weekdays of monthly rows are arbitrary
            self.category_counts |= {"weekday": 7, "weekend": 0}
        yearly_phase_range = np.ptp((days + 7) % _DAYS_PER_YEAR)
        if span >= _MIN_SEASONAL_SPAN_DAYS and yearly_phase_range > _MIN_YEARLY_PHASE_RANGE_DAYS:
            self.category_counts |= {"season sine": 0, "season cosine": 0}

    def transform(self, column: pd.Series) -> Floats:
        """Return [row, feature]. All features of a missing date are NaN."""
        days = self._convert_to_days(column)
        hours = np.round(days % 1 * 24, 6)
        weekdays = np.floor(days) % 7
        day_angles = 2 * np.pi * hours / 24
        year_angles = 2 * np.pi * days / _DAYS_PER_YEAR
        features = {
            "trend": days - self.first_day,
            "hour": hours,
            "hour sine": np.sin(day_angles),
            "hour cosine": np.cos(day_angles),
            "weekday": weekdays,
            "weekend": np.floor(weekdays / 5),
            "season sine": np.sin(year_angles),
            "season cosine": np.cos(year_angles),
        }
        return np.column_stack([features[name] for name in self.category_counts])

    def _convert_to_days(self, column: pd.Series) -> Floats:
        """Return the days since `_EPOCH` in the training rows' local time, which human activity follows."""
        if column.isna().all():
            return np.full(len(column), np.nan)
        timestamps = convert_to_timestamps(column, self.date_format)
        if timestamps.tz and self.time_zone:
            timestamps = timestamps.tz_convert(self.time_zone)
        elapsed = timestamps.tz_localize(None).as_unit("us") - _EPOCH
        return (elapsed / pd.Timedelta(days=1)).to_numpy(np.float64)


class NumericEncoder:
    """Encodes the engine's arrays as numeric features, with a one-hot column for each training category.

    A missing number becomes the training mean, or stays NaN with `keep_missing`. A missing or unseen category
    becomes the categories' training frequencies, which are the means of their one-hot columns.
    """

    def __init__(self, inputs: Floats, category_counts: Ints, keep_missing: bool = False) -> None:
        self.keep_missing = keep_missing
        self.training_codes: dict[int, Floats] = {}
        self.category_frequencies: dict[int, Floats] = {}
        for index in np.flatnonzero(category_counts).tolist():
            codes = inputs[:, index]
            self.training_codes[index], counts = np.unique(codes[~np.isnan(codes)], return_counts=True)
            self.category_frequencies[index] = counts / max(int(counts.sum()), 1)
        one_hot_count = sum(map(len, self.training_codes.values()))
        if len(inputs) * one_hot_count > MAX_ONE_HOT_CELLS:
            raise UserError(
                f"{one_hot_count:,} categories on {len(inputs):,} rows exceed the limit of "
                f"{MAX_ONE_HOT_CELLS:,} one-hot cells; leave out the column with the most categories"
            )
        is_present = ~np.isnan(inputs)
        self.means = inputs.sum(axis=0, where=is_present) / np.maximum(is_present.sum(axis=0), 1)

    def transform(self, inputs: Floats) -> Floats:
        """Return [row, feature] as a new array."""
        features = inputs.copy() if self.keep_missing else np.where(np.isnan(inputs), self.means, inputs)
        if not self.training_codes:
            return features
        blocks = np.hsplit(features, features.shape[1])
        for index, codes in self.training_codes.items():
            if len(codes):
                one_hot = inputs[:, [index]] == codes
                is_seen = one_hot.any(axis=1, keepdims=True)
                blocks[index] = np.where(is_seen, one_hot, self.category_frequencies[index])
        return np.hstack(blocks)

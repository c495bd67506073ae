"""The options that override what the reader infers, and the limits on a file's size."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from lwrdg_cli.errors import UserError

type DateOrder = Literal["dmy", "mdy", "ymd"]

# Each limit is far above real use, and is checked before the memory is allocated.
LIMITS = {
    "bytes": 500_000_000,  # after decompression
    "lines": 5_000_000,
    "characters": 5_000_000,  # in one line
    "columns": 20_000,
    "cells": 100_000_000,
    "categories": 10_000,  # in one column
}


@dataclass(frozen=True)
class ColumnOptions:
    """The user's statements about a table. The fields are also CLI options and config keys."""

    targets: Sequence[str] | int | None = None  # names, a count of last columns, or None for the file's
    ignore: Collection[str] = ()
    nominal: Collection[str] = ()
    numeric: Collection[str] = ()
    missing: Collection[str] = ()  # values that mean "missing", in any column
    time: str | None = None
    group: str | None = None
    date_order: DateOrder | None = None  # of dates such as 01/02/2024
    date_format: Sequence[str] = ()  # each is FORMAT or COLUMN=FORMAT
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None  # "." or ","

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise UserError(f"--decimal {self.decimal!r} is invalid; use '.' or ','")


DEFAULT_OPTIONS = ColumnOptions()


def check_size(location: object, **amounts: int) -> None:
    """Raise UserError if one of `amounts`, named by a key of `LIMITS`, exceeds its limit."""
    amounts["cells"] = amounts.get("lines", 0) * amounts.get("columns", 0)
    for unit, amount in amounts.items():
        if amount > LIMITS[unit]:
            hint = "add --ignore COLUMN" if unit == "categories" else "use fewer rows or columns"
            raise UserError(f"{location}: over the limit of {LIMITS[unit]:,} {unit}; {hint}")

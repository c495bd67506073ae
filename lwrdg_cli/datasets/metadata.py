"""The metadata that a table carries in `DataFrame.attrs`, and the lookup of its columns and cells."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd

from lwrdg_cli.errors import UserError, suggest_name


@dataclass(eq=False)
class TableMetadata:
    """A table's origin, what its file declares, and notes on how it was read."""

    path: Path | str = "the table"
    name_keys: set[str] = field(default_factory=set)  # of the columns that the caller expects
    header_line: int = 0  # 0 for a DataFrame that is not from a file
    delimiter: str = ""
    decimals: str = ""  # the decimal separators that the first rows prove
    unnamed_columns: Collection[str] = ()  # their names are generated
    unused_columns: Collection[str] = ()
    target_names: Collection[str] = ()
    date_patterns: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    column_notes: defaultdict[object, list[str]] = field(default_factory=lambda: defaultdict(list))
    parsed_cells: dict[tuple, tuple] = field(default_factory=dict)  # several steps need a column's numbers

    def __deepcopy__(self, memo: object) -> TableMetadata:
        """Share one instance: pandas deep-copies `attrs` for each column or slice that is taken."""
        return self

    def make_error(self, cause: str, line: int = 0) -> UserError:
        """Return an error that names the file and, unless it is 0, the line."""
        return UserError(f"{self.path}, line {line}: {cause}" if line else f"{self.path}: {cause}")

    def count_names(self, cells: Iterable[str]) -> int:
        """Return how many of the expected names are among `cells`."""
        return len(self.name_keys.intersection(map(make_name_key, cells))) if self.name_keys else 0


def get_metadata(table: pd.DataFrame | pd.Series) -> TableMetadata:
    """Return the metadata of a table or of one of its columns; a plain DataFrame has the defaults."""
    return table.attrs.get("lwrdg") or TableMetadata()


def wrap_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a shallow copy of `frame` that has metadata, and names as text. Reject a repeated name."""
    table = frame.rename(columns=str)
    metadata = table.attrs["lwrdg"] = get_metadata(frame)
    for name in table.columns[table.columns.duplicated()]:
        raise metadata.make_error(f"two columns are named {name!r}; rename one", metadata.header_line)
    return table


def add_note(column: pd.Series, note: str) -> None:
    """Record how `column` was read, for the report."""
    get_metadata(column).column_notes[column.name].append(note)


def make_value_error(column: pd.Series, is_invalid: np.ndarray, cause: str) -> UserError:
    """Return the error for the first cell at which `is_invalid` is true. `{}` in `cause` is that cell."""
    row = int(np.argmax(is_invalid))
    metadata = get_metadata(column)
    location = f"{metadata.path}, line" if metadata.header_line else "row"
    cause = cause.replace("{}", repr(format_cell(column.iloc[row])[:40]))
    return UserError(f"{location} {column.index[row]}: column {column.name!r} {cause}")


def format_cell(cell: object) -> str:
    """Return a cell of any type as text, which is empty for a missing value."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    return "" if pd.isna(cell) is True else str(cell).removesuffix(".0")


def normalise_text(text: str) -> str:
    """Collapse whitespace and compose accents (NFC), so that texts that look equal compare equal."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def make_name_key(name: str) -> str:
    """Return the key by which names match: case-folded, without a leading `#` or a number's `.0`."""
    key = normalise_text(name.strip('\ufeff"# ') or name).casefold()  # a joined file may start with a BOM
    return key.removesuffix(".0") if key[:1].isdecimal() else key


def match_columns(table: pd.DataFrame, names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` that matches one column to its spelling. `column 2` also matches the name `2`."""
    keys = table.columns.map(make_name_key)
    spellings = pd.Series(table.columns, keys)[~keys.duplicated(keep=False)].to_dict()
    spellings = {f"column {key}": name for key, name in spellings.items()} | spellings
    matches = {name: name if name in table else spellings.get(make_name_key(name)) for name in names}
    return {name: match for name, match in matches.items() if match}


def require_column(table: pd.DataFrame, name: str) -> str:
    """Return the column of `table` that matches `name`, or raise UserError."""
    if (column := name if name in table else match_columns(table, [name]).get(name)) is None:
        metadata = get_metadata(table)
        hint = suggest_name(name, table.columns)
        if not name.isascii() and metadata.delimiter:
            hint += " (if the names are garbled, add --encoding)"
        raise metadata.make_error(f"there is no column {name!r}; {hint}", metadata.header_line)
    return column

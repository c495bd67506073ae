"""Safe file output: atomic writes, the list of generated files, portable file names and escaped CSV.

A crash or a concurrent writer never leaves a partial file. A user-supplied name cannot change a path or
collide on any file system. User-supplied text stays text in a spreadsheet, which would otherwise evaluate
a cell that starts with = + - or @.
"""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from lwrdg_cli.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

GENERATED_FILE_LIST = ".lwrdg-generated.json"  # in each output directory: a list of relative paths

_MAX_NAME_LENGTH = 80
_PORTABLE_NAME = re.compile(rf"\w[\w-]{{0,{_MAX_NAME_LENGTH - 1}}}", re.ASCII)
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)
# Text that already starts with apostrophes gets one more, so that unescaping inverts escaping exactly.
_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with a leading `~` or `~user` replaced by that home directory."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's method raises for a file such as ~old.csv


def compute_digest(content: str | bytes, length: int = 16) -> str:
    """Return the first `length` hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(_encode_content(content)).hexdigest()[:length]


def _encode_content(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file at `path` in one step. On failure, the previous file is intact."""
    with _reserve_temporary_path(path.parent) as temporary_path:
        temporary_path.write_bytes(_encode_content(content))
        temporary_path.replace(path)


def check_writable(directory: Path) -> None:
    """Raise UserError unless `directory` is writable, so that a long computation does not start in vain."""
    with _reserve_temporary_path(directory) as temporary_path:
        temporary_path.write_bytes(b"probe")


@contextmanager
def _reserve_temporary_path(directory: Path) -> Iterator[Path]:
    temporary_path = directory / f".{uuid4().hex}.part"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot write to directory {directory}: {error.strerror}. Existing results are intact. "
            "Check its permissions and free space, or choose another directory"
        ) from error


class OutputDirectory:
    """A directory with the list of the files that this program generated in it.

    Names are relative paths with forward slashes. A file that is not in the list belongs to the user.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def read_generated_names(self) -> set[str]:
        """Return the names of the generated files. A missing or corrupt list is empty."""
        try:
            return set(map(str, json.loads((self.path / GENERATED_FILE_LIST).read_bytes())))
        except OSError, ValueError, TypeError:
            return set()

    def write_files(self, contents: Mapping[str, str | bytes]) -> None:
        """Write each file atomically. The list is updated first, so an interruption leaves none unlisted."""
        self._write_generated_names(self.read_generated_names().union(contents))
        for name, content in contents.items():
            write_atomically(self.path / name, content)

    def remove_files(self, names: Iterable[str]) -> None:
        """Remove those of `names` that this program generated."""
        generated_names = self.read_generated_names()
        if removed_names := generated_names.intersection(names):
            for name in removed_names:
                (self.path / name).unlink(missing_ok=True)
            self._write_generated_names(generated_names - removed_names)

    def register_files(self, names: Iterable[str]) -> None:
        """Add those of `names` that exist to the list, for a directory from a release that wrote no list."""
        if existing_names := {name for name in names if (self.path / name).is_file()}:
            self._write_generated_names(self.read_generated_names() | existing_names)

    def check_conflicts(
        self, names: Iterable[str], input_paths: Iterable[Path], *, allow_unlisted: bool = False
    ) -> None:
        """Raise UserError if writing `names` would fail, or overwrite an input or a file that is not listed.

        A name may be that of a subdirectory, which counts as generated if it holds a generated file.
        """
        existing_names = [name for name in names if (self.path / name).exists()]
        for input_path in filter(Path.exists, input_paths):
            ancestors = (input_path, *input_path.resolve().parents)
            if any(path.samefile(self.path / name) for path in ancestors for name in existing_names):
                raise self._make_conflict_error(input_path, "this command reads")
        generated_names = {name.partition("/")[0] for name in self.read_generated_names()}
        for name in existing_names:
            if name not in generated_names and not allow_unlisted:
                raise self._make_conflict_error(self.path / name, "no run wrote")
        check_writable(self.path)

    def _make_conflict_error(self, path: Path, reason: str) -> UserError:
        return UserError(
            f"--out {self.path} would overwrite {path}, which {reason}: choose another directory"
        )

    def _write_generated_names(self, names: set[str]) -> None:
        write_atomically(self.path / GENERATED_FILE_LIST, json.dumps(sorted(names), indent=1) + "\n")


def make_file_names(names: Iterable[str]) -> dict[str, str]:
    """Return a file name without a dot for each of `names`, which share a directory.

    A portable name is kept. Any other name, and any that differs from another only by case, becomes its
    slug and a digest of the whole name.
    """
    distinct_names = list(dict.fromkeys(names))
    lowercase_counts = Counter(name.lower() for name in distinct_names)
    return {
        name: name
        if _is_portable(name) and lowercase_counts[name.lower()] == 1
        else f"{make_slug(name)}+{compute_digest(name, 10)}"
        for name in distinct_names
    }


def make_slug(name: str) -> str:
    """Return the letters and digits of `name` in lower case. Different names may have the same slug."""
    return "-".join(re.findall(r"[a-z0-9]+", name.lower()))[:_MAX_NAME_LENGTH] or "name"


def _is_portable(name: str) -> bool:
    return bool(_PORTABLE_NAME.fullmatch(name)) and not _WINDOWS_DEVICE.fullmatch(name)


def escape_csv_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it."""
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text


def unescape_csv_formula(text: str) -> str:
    """Invert `escape_csv_formula`."""
    return text[1:] if text.startswith("'") and _FORMULA_PREFIX.match(text) else text


def format_csv(table: pd.DataFrame) -> str:
    """Format `table` without its index, with numbers in full precision, and headers and text escaped."""
    table = table.rename(columns=_escape_cell)
    for index, dtype in enumerate(table.dtypes):
        if dtype.kind not in "biufc":
            table.isetitem(index, table.iloc[:, index].map(_escape_cell))
    return table.to_csv(index=False, lineterminator="\n")


def _escape_cell(cell: object) -> object:
    return escape_csv_formula(cell) if isinstance(cell, str) else cell

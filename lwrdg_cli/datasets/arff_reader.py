"""ARFF as Weka reads it, with MEKA's and KEEL's declarations of the targets.

liac-arff rejects much that Weka accepts, names no column in its errors, and can hang on an unclosed list.
"""

import re
from collections.abc import Iterator
from functools import cache

import pandas as pd

from lwrdg_cli.datasets.layout import Row, convert_rows
from lwrdg_cli.datasets.metadata import TableMetadata, format_cell, make_value_error, normalise_text
from lwrdg_cli.datasets.options import check_size

# Quoted text, a comment, a bare word, or a brace or stray quote. As in Weka, a comma counts as a space.
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|%.*|[^\s,{}%'"][^\s,{}%]*|[^\s,]""")
_JAVA_FIELDS = {"yy": "%y", "MMMM": "%B", "MMM": "%b", "EEEE": "%A"}  # other fields go by their letter
_JAVA_LETTERS = str.maketrans("yMDhmsSaEZXz", "YmjIMSfpazzZ")


def read_arff(lines: list[str], metadata: TableMetadata) -> pd.DataFrame:
    """Read dense or sparse ARFF. Nominal columns are categoricals in the declared order."""
    rows = _iter_token_rows(lines, metadata)
    attributes = _read_header(rows, metadata)
    check_size(metadata.path, lines=len(lines) - metadata.header_line, columns=len(attributes))
    # A sparse row omits 0 and the first label.
    defaults = ["0" if labels is None else next(iter(labels), "?") for labels in attributes.values()]
    markers = {index: ["?", "NaN"] for index, labels in enumerate(attributes.values()) if labels is None}
    table = convert_rows((_expand_row(row, defaults, metadata) for row in rows), list(attributes), markers)
    table.attrs["lwrdg"] = metadata
    return pd.DataFrame({name: _convert_column(table[name], labels) for name, labels in attributes.items()})


def _iter_token_rows(lines: list[str], metadata: TableMetadata) -> Iterator[Row]:
    for line, text in enumerate(lines, 1):
        text = text.replace("<null>", "?")  # KEEL's missing value
        if any(character in text for character in "'\"%{}"):
            tokens = [token for token in _TOKEN.findall(text) if token[0] != "%"]
            if "'" in tokens or '"' in tokens:
                raise metadata.make_error("a quote is never closed; close it", line)
        else:
            tokens = text.replace(",", " ").split()
        if tokens:
            yield Row(line, tokens)


def _read_header(rows: Iterator[Row], metadata: TableMetadata) -> dict[str, list[str] | None]:
    """Return each attribute's declared labels, or None if it is numeric. Record the roles in `metadata`."""
    attributes: dict[str, list[str] | None] = {}
    target_count = 0  # MEKA's: the first columns or, if negative, the last
    keel_lists = {}
    for line, (keyword, *words) in rows:
        if keyword.lower() == "@relation" and not attributes:
            match = re.search(r"-C\s+(-?[1-9]\d{0,5})\b", " ".join(words))
            target_count = int(match[1]) if match else 0
        elif keyword.lower() == "@attribute" and len(words) >= 2:
            if (name := _parse_label(words[0])) in attributes:
                raise metadata.make_error(f"two columns are named {name!r}; rename one", line)
            attributes[name] = _parse_type(name, Row(line, words[1:]), metadata)
        elif (role := keyword.lower().removesuffix("s")) in ("@input", "@output"):
            keel_lists[role] = list(map(_parse_label, words))
        elif keyword.lower() == "@data" and attributes and not words:
            names = list(attributes)
            meka_targets = names[target_count:] if target_count < 0 else names[:target_count]
            metadata.target_names = keel_lists.get("@output", meka_targets)
            metadata.unused_columns = [name for name in names if name not in keel_lists.get("@input", names)]
            metadata.header_line = line
            return attributes
        else:
            cause = f"expected `@attribute NAME TYPE` or, after those, `@data`; found {keyword[:40]!r}"
            raise metadata.make_error(cause, line)
    raise metadata.make_error("the file ends with no @data line; add it, and the rows after it")


def _parse_type(name: str, row: Row, metadata: TableMetadata) -> list[str] | None:
    kind, *arguments = row.cells
    if kind == "{":
        if len(arguments) < 2 or arguments.pop() != "}" or {"{", "}"} & set(arguments):
            cause = f"the list of values of {name!r} is not closed, or empty; write {{a,b,c}}"
            raise metadata.make_error(cause, row.line)
        check_size(f"{metadata.path}, line {row.line}", categories=len(arguments))
        return arguments
    kind = re.split(r"[\[(]", kind.lower())[0]  # a range may follow
    if kind not in ("numeric", "real", "integer", "string", "date"):
        hint = "use numeric, string, date or {a,b,c}, and quote a name that holds a space"
        raise metadata.make_error(f"{name!r} has the unknown type {kind[:40]!r}; {hint}", row.line)
    if kind == "date":
        pattern = re.sub(r"'([^']*)'|([a-zA-Z])\2*", _translate_field, " ".join(map(_parse_label, arguments)))
        metadata.date_patterns[name] = pattern or "ISO8601"
    return [] if kind in ("string", "date") else None


def _expand_row(row: Row, defaults: list[str], metadata: TableMetadata) -> Row:
    """Return `row` with one token for each attribute."""
    is_sparse = row.cells[0] == "{" and row.cells[-1] == "}"
    tokens = row.cells[1:-1] if is_sparse else row.cells
    if "{" in tokens or "}" in tokens:
        raise metadata.make_error("unexpected brace; close a sparse row, and remove any row weight", row.line)
    if is_sparse:
        indices = [int(token) for token in tokens[::2] if token.isdecimal() and len(token) < 9]
        if 2 * len(set(indices)) != len(tokens) or max(indices, default=0) >= len(defaults):
            cause = f"a sparse row needs pairs of a distinct index, up to {len(defaults) - 1}, and a value"
            raise metadata.make_error(cause, row.line)
        values = dict(zip(indices, tokens[1::2], strict=True))
        tokens = list(map(values.get, range(len(defaults)), defaults, strict=True))
    if len(tokens) != len(defaults):
        hint = "write ? for a missing value, and quote one that holds a space or a comma"
        raise metadata.make_error(f"{len(tokens)} values for {len(defaults)} attributes; {hint}", row.line)
    return Row(row.line, tokens)


def _convert_column(column: pd.Series, labels: list[str] | None) -> pd.Series:
    if column.dtype.kind in "fi":
        return column.astype(float)
    texts = column.where(column != "?").map(format_cell).map(cache(_parse_label)).replace("", None)
    if labels is None:
        values = pd.to_numeric(texts, errors="coerce").astype(float)
        cause = "is not a number; correct it, or write ? for a missing value"
    else:
        categories = dict.fromkeys(filter(None, map(_parse_label, labels))) or texts.dropna().unique()
        values = texts.astype("category").cat.set_categories(list(categories))
        cause = "its @attribute line does not declare; correct it, or add it there"
    if (is_invalid := values.isna() & texts.notna()).any():
        raise make_value_error(texts, is_invalid, f"holds {{}}, which {cause}")
    return values


def _parse_label(token: str) -> str:
    """Remove a token's quotes and escapes. An escaped line break or tab is whitespace."""
    if token.startswith(("'", '"')):
        token = re.sub(r"\\(.)", lambda match: " " if match[1] in "nrt" else match[1], token[1:-1])
    return normalise_text(token)


def _translate_field(match: re.Match[str]) -> str:
    """Return the strptime form of a field or a quoted literal of Java's SimpleDateFormat."""
    return _JAVA_FIELDS.get(match[0], f"%{match[2].translate(_JAVA_LETTERS)}") if match[2] else match[1]

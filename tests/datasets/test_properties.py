"""Any table survives any form, and no damage gets past the readers as a hang or a traceback."""

import csv
import gzip
import io
import random

import arff
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.datasets.metadata import get_metadata
from lwrdg_cli.datasets.number_parser import parse_labels, parse_numbers
from lwrdg_cli.datasets.readers import read_table
from lwrdg_cli.errors import UserError
from tests.datasets.support import INPUTS, TARGETS

LABELS = [
    "low",
    "None",
    "a, b",
    "très bien",
    "it's",
    'say "hi"',
    "x;y",
    "a|b",
    "50% off",
    "{b}",
    "a\\b",
    "=sum",
]
# A workbook keeps 16 digits.
NUMBERS = st.floats(-1e12, 1e12).map(lambda value: float(f"{value:.15g}")) | st.integers(-999, 999).map(float)


@st.composite
def draw_table(draw):
    rows = draw(st.integers(3, 12))

    def draw_cells(values):
        return [draw(values), *draw(st.lists(values | st.none(), min_size=rows - 1, max_size=rows - 1))]

    columns = {}
    for index in range(draw(st.integers(1, 5))):
        name = draw(st.sampled_from(["x{}", "column {}", "Größe {} (m)"])).format(index)
        is_nominal = draw(st.booleans())
        columns[name] = pd.Series(
            draw_cells(st.sampled_from(LABELS) if is_nominal else NUMBERS),
            dtype=object if is_nominal else float,
        )
    return pd.DataFrame(columns).assign(y=np.arange(rows) + 0.5)


def as_arff(table, sparse=False):
    kinds = [(name, LABELS if cells.dtype == object else "REAL") for name, cells in table.items()]
    text = (
        arff.dumps({"relation": "r", "attributes": kinds}).replace(", {b}", ", '{b}'").partition("@DATA")[0]
    )

    def format_token(cell):
        if pd.isna(cell):
            return "?"
        return (
            "'{}'".format(cell.replace("\\", "\\\\").replace("'", "\\'"))
            if isinstance(cell, str)
            else repr(cell)
        )

    def format_line(row):
        if not sparse:
            return ",".join(map(format_token, row))
        kept = (
            f"{index} {format_token(cell)}" for index, cell in enumerate(row) if cell not in (0, LABELS[0])
        )
        return "{" + ", ".join(kept) + "}"

    return "\n".join([text, "@data", *map(format_line, table.to_numpy(object).tolist())])


def as_workbook(table):
    content = io.BytesIO()
    with pd.ExcelWriter(content, engine="openpyxl") as book:
        table.to_excel(book, index=False)
        for row in book.sheets["Sheet1"]:
            for cell in row:
                if cell.data_type == "f":
                    cell.data_type = "s"
    return content.getvalue()


FORMS = {
    "dense.arff": lambda table: as_arff(table).encode(),
    "sparse.arff": lambda table: as_arff(table, sparse=True).encode(),
    "packed.arff.gz": lambda table: gzip.compress(as_arff(table).encode()),
    "plain.csv": lambda table: table.to_csv(index=False).encode(),
    "quoted.csv": lambda table: table.to_csv(quoting=csv.QUOTE_ALL, na_rep="N/A").encode("utf-8-sig"),
    "german.csv": lambda table: table.to_csv(index=False, sep=";", decimal=",").encode("cp1252"),
    "pipes.txt": lambda table: table.to_csv(index=False, sep="|", na_rep="?").encode(),
    "excel.tsv": lambda table: table.to_csv(index=False, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "book.xlsx": as_workbook,
}


@pytest.mark.parametrize("form", FORMS)
@given(table=draw_table())
def test_table_round_trips(tmp_path_factory, form, table):
    path = tmp_path_factory.getbasetemp() / form
    path.write_bytes(FORMS[form](table))
    read = read_table(path, ColumnOptions(encoding="cp1252" if form == "german.csv" else None))
    assert [name for name in read.columns if name not in get_metadata(read).unnamed_columns] == list(table)
    for name, cells in table.items():
        actual = pd.Series(
            parse_labels(read[name]) if cells.dtype == object else parse_numbers(read[name])
        ).astype(cells.dtype)
        assert actual.isna().equals(cells.isna())
        assert actual.dropna().tolist() == cells.dropna().tolist()


FRAGMENTS = [
    *(bytes([byte]) for byte in b"'\"{}%,;\\?@ \t\r\n\0\xff-.e9"),
    b"@data",
    b"@attribute",
    b"1e999",
    b"\\u12",
]


def corrupt_bytes(content, generator):
    for _ in range(generator.randint(1, 4)):
        start = generator.randrange(min(len(content), generator.choice([250, 10**6])) + 1)
        stop = start + generator.choice([0, 0, 1, 1, 5, 40, 10**6])
        filler = generator.choice(
            [b"", generator.choice(FRAGMENTS), generator.choice(FRAGMENTS) * 50, content[start:stop] * 2]
        )
        content = content[:start] + filler + content[stop:]
    return content


@pytest.mark.parametrize(
    "name", ["clean.arff", "sparse.arff", "mixed_quotes.arff", "clean.arff.gz", "clean.csv"]
)
def test_corrupt_file_gives_result_or_one_line_error(tmp_path, name):
    generator, path, messages = random.Random(1), tmp_path / name, []
    for _ in range(300):
        path.write_bytes(corrupt_bytes((INPUTS / name).read_bytes(), generator))
        try:
            targets = read_dataset(path, ColumnOptions(TARGETS)).targets.to_numpy()
            assert not np.isinf(targets).any()
            assert np.isfinite(targets).any(axis=1).all()  # a row may lack some targets, but not all
        except UserError as error:
            messages.append(str(error))
    assert messages
    assert all(message.startswith(str(path)) and "\n" not in message for message in messages)

"""A broken or oversized file gets one line that names the location and the cause."""

import gzip
import re
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.datasets.options import LIMITS
from lwrdg_cli.datasets.readers import read_table
from lwrdg_cli.errors import UserError
from tests.datasets.support import BROKEN, CLEAN_ARFF, CLEAN_CSV, INPUTS, TARGETS, get_read_error, save_file
from tests.platforms import needs_posix

CAUSES = {
    "short_row": "5 values for 6",
    "extra_field": "7 values for 6",
    "text_in_numeric": "'x1' holds 'oops'",
    "text_in_target": "'y2' holds 'oops'",
    "inf": "'x1' is infinite",
    "empty": "is empty",
    "header_only": "no data rows",
    "duplicate_names": "two columns are named 'x1'",
    "undeclared_nominal": "does not declare",
    "unclosed_nominal": "not closed",
    "unclosed_nominal_nospace": "not closed",
}


@pytest.mark.parametrize(("name", "line"), BROKEN)
def test_manifest_error_names_file_line_and_cause(name, line):
    path = INPUTS / name
    message = get_read_error("evaluate", path, "--targets", "y1,y2")
    assert (f"{path}, line {line}: " if line else f"{path}: ") in message
    assert CAUSES[path.stem] in message


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", 'y1,y2,note\n1,2,fine\n3,4,"open\n5,6,fine\n', "line 3: a quoted cell does not end"),
        (
            "a.csv",
            "x,y1,y2\n" + "".join(f"{x},1,2\nn.d.,3,4\nn.d.,5,6\n" for x in range(20)),
            "line 3: .*n.d.",
        ),
        ("a.csv", "5,1,2\n1,2,3\n2,3,4\n", "line 1: .* add a header"),
        ("a.csv", CLEAN_CSV + "3.5", "line 38: 1 values for 6"),
        ("a.csv", CLEAN_CSV.partition("\n")[2], "line 1: .* add a header"),
        ("a.csv", "\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + "\0\1\2" * 40, "not a text file|not text"),
        ("a.csv.gz", CLEAN_CSV, "not a complete gzip file"),
        ("a.xlsx", "PK\x03\x04" + CLEAN_CSV, "not a readable workbook"),
        ("a.parquet", "PAR1\0" + CLEAN_CSV, "not a readable Parquet"),
        ("a.arff", CLEAN_CSV, "line 1: expected `@attribute"),
        ("a.arff", CLEAN_ARFF.partition("@data")[0], "no @data line"),
        ("a.arff", CLEAN_ARFF.replace("x2 numeric", "x2 relational"), "line 4: 'x2' has the unknown type"),
        ("a.arff", CLEAN_ARFF + "1,2,3,'low,5,6\n", "line 47: a quote .* never closed"),
        ("a.arff", CLEAN_ARFF + "1,2,3,low,5,6,{2}\n", "line 47: .* row weight"),
        ("a.arff", CLEAN_ARFF + "{6 1}\n", "line 47: a sparse row needs"),
        ("a.arff", CLEAN_ARFF + "{1 1, 1 2}\n", "line 47: a sparse row needs"),
        ("a.arff", CLEAN_ARFF + "{1 many}\n", "line 47: column 'x2' holds 'many'"),
    ],
    ids=lambda value: value[-20:],
)
def test_corrupt_file_raises(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read_dataset(save_file(tmp_path, text, name), ColumnOptions(TARGETS))


def test_absent_file_raises(tmp_path):
    assert "absent.csv: No such file" in get_read_error("evaluate", tmp_path / "absent.csv", "--targets", "y")


def make_arff_header(columns):
    return "@relation r\n" + "".join(f"@attribute c{index} real\n" for index in range(columns)) + "@data\n"


def test_arff_header_lines_allocate_no_rows(tmp_path):
    path = save_file(tmp_path, make_arff_header(3000) + "{}\n", "a.arff")
    tracemalloc.start()
    read_table(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3000 * 3000 * 8


def write_large_gzip(directory):
    (directory / "a.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 2**22) * 200)
    return directory / "a.csv.gz"


def write_large_workbook(directory):
    with (
        zipfile.ZipFile(directory / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book,
        book.open("xl/sharedStrings.xml", "w") as part,
    ):
        for _ in range(LIMITS["bytes"] // 2**20 + 1):
            part.write(bytes(2**20))
    return directory / "a.xlsx"


def write_wide_csv(directory):
    indices = range(LIMITS["columns"] + 1)
    return save_file(
        directory, ",".join(f"c{index}" for index in indices) + "\n" + ",".join(map(str, indices))
    )


LABELS = [f"v{index}" for index in range(LIMITS["categories"] + 1)]
OVERSIZED = {
    "bytes in gzip": write_large_gzip,
    "bytes in xlsx": write_large_workbook,
    "lines": lambda directory: save_file(directory, "a,b\n" + "1,2\n" * LIMITS["lines"]),
    "characters": lambda directory: save_file(directory, "a,b\n" + "1," * LIMITS["characters"]),
    "columns in csv": write_wide_csv,
    "columns in arff": lambda directory: save_file(
        directory, make_arff_header(LIMITS["columns"] + 1), "a.arff"
    ),
    "cells": lambda directory: save_file(directory, make_arff_header(10_000) + "{}\n" * 100_000, "a.arff"),
    "categories in csv": lambda directory: save_file(
        directory, "a,b\n" + "".join(f"{label},1\n" for label in LABELS * 2)
    ),
    "categories in arff": lambda directory: save_file(
        directory, f"@attribute a {{{','.join(LABELS)}}}\n", "a.arff"
    ),
}
CAPPED = """
import sys
if sys.platform == "linux":  # elsewhere the cap is not enforced
    import resource
    resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
from lwrdg_cli.cli import main
main()
"""


@pytest.mark.parametrize("limit", OVERSIZED)
@needs_posix
def test_oversized_file_fails_within_2_gb(tmp_path, limit):
    command = [sys.executable, "-c", CAPPED, "evaluate", OVERSIZED[limit](tmp_path), "--targets", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "over the limit of" in line
    assert f" {limit.split()[0]}" in line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_file_at_limits_is_read(tmp_path, monkeypatch, encoding):
    monkeypatch.setitem(LIMITS, "lines", 4)
    monkeypatch.setitem(LIMITS, "characters", 7)
    text = "abc,def\r\n1,2\r\n3,5\r\n4,1\r\n"
    assert len(read_table(save_file(tmp_path, text, encoding=encoding))) == 3
    with pytest.raises(UserError, match="over the limit of 4 lines"):
        read_table(save_file(tmp_path, text + "5,6", encoding=encoding))


@pytest.mark.parametrize("quote", ["", '"'])
def test_long_cell_is_read(tmp_path, quote):
    cell = "word " * 40_000
    table = read_table(save_file(tmp_path, f"a,note,b\n1,{quote}{cell}{quote},2\n3,short,4\n"))
    assert table["note"].tolist() == [cell, "short"]


def test_docs_state_current_limits():
    page = (Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
    documented = re.findall(r"\| ([\d,]+) \|", page.partition("## Limits")[2])
    assert documented == [f"{value:,}" for value in LIMITS.values()]


def test_workbook_with_stray_far_cell_raises():
    with pytest.raises(UserError, match="125 filled cells, but extends to row 1,040,000 and column CQ"):
        read_table(INPUTS / "faults" / "far_inside.xlsx")

import csv
from pathlib import Path

from lwrdg_cli.datasets import ColumnOptions
from lwrdg_cli.datasets.readers import read_table
from lwrdg_cli.datasets.schema import apply_schema, infer_schema
from tests.commands import invoke_cli

INPUTS = Path(__file__).with_name("inputs")
MANIFEST = list(csv.DictReader((INPUTS / "MANIFEST.csv").read_text(encoding="utf-8").splitlines()))
VALID_INPUTS = [entry["file"] for entry in MANIFEST if entry["expected"] == "same"]
BROKEN = [(entry["file"], entry["line"]) for entry in MANIFEST if entry["expected"] == "refused"]
CLEAN_CSV = (INPUTS / "clean.csv").read_text(encoding="utf-8")
CLEAN_ARFF = (INPUTS / "clean.arff").read_text(encoding="utf-8")
TARGETS = ["y1", "y2"]


def get_read_error(*arguments):
    """Run a command that must fail, and return its one-line error."""
    result = invoke_cli(*arguments)
    assert result.exit_code == 1
    assert result.stdout == ""
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    return result.stderr.splitlines()[-1]


def save_file(directory, text, name="table.csv", encoding="utf-8"):
    path = directory / name
    path.write_bytes(text.encode(encoding))
    return path


def read_column(path, name):
    """Return one column of a file, in the type that is inferred for it."""
    table = read_table(path)[[name]]
    return apply_schema(table, infer_schema(table, options := ColumnOptions([])), options)[name]

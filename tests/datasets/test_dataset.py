"""Which columns and rows of a user's file are learned from, and what the notice says of them."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from pydantic import TypeAdapter

from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.datasets.dataset import read_new_rows
from lwrdg_cli.datasets.schema import Schema
from lwrdg_cli.errors import UserError
from tests.datasets.support import INPUTS, save_file

ROWS = 30
RANDOM = np.random.default_rng(1)
TABLE = pd.DataFrame(RANDOM.normal(size=(ROWS, 3)), columns=["a", "y", "b"])


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level("INFO", "lwrdg_cli")

    def read(table, targets=("y",), ignore=()):
        return read_dataset(save_file(tmp_path, table.to_csv(index=False)), ColumnOptions(targets, ignore))

    return read


def test_read_dataset_logs_one_report(read, caplog):
    table = TABLE.assign(
        id=[f"S{row}" for row in range(ROWS)],
        soil=["sand", "clay"] * 15,
        z=np.where(TABLE.index < 2, np.nan, 2.5),
        y=TABLE.y.mask(TABLE.index < 2),
    )
    dataset = read(table, ["Z", "y"], ["B"])
    [notice] = caplog.messages
    assert notice.partition(": ")[2] == (
        "28 rows; 1 numeric and 1 nominal inputs (soil); 2 targets (z, y); "
        "set aside b, id; left out 2 rows with no target value; constant, so without a score: z\n"
        "  column  read as    missing  why\n"
        "  b       set aside           ignored\n"
        "  id      set aside           an identifier, whose text differs from row to row; --nominal keeps it"
    )
    assert dataset.source_rows.tolist() == list(range(2, ROWS))
    assert dataset.inputs["a"].tolist() == TABLE.a[2:].tolist()


@pytest.mark.parametrize(
    ("cells", "reason"), [([f"S-{index:03}" for index in range(ROWS)], "an identifier"), (None, "empty")]
)
def test_read_dataset_excludes_uninformative_columns(read, cells, reason):
    dataset = read(TABLE.assign(x=cells))
    assert list(dataset.inputs) == ["a", "b"]
    assert dataset.read_report.columns[-1].note.startswith(reason)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("n", range(1, ROWS + 1)),
        ("n", RANDOM.permutation(ROWS) + 1001),
        ("PatientId", RANDOM.choice(10**6, ROWS, replace=False)),
        ("date", np.arange(ROWS) * 100 + 110_098),
        ("income", RANDOM.choice(10**6, ROWS, replace=False)),
        ("acid", RANDOM.choice(10**6, ROWS, replace=False)),
        ("index", RANDOM.normal(size=ROWS)),
        ("store_id", [1, 2, 3] * 10),
        ("month", ["Jan", "Feb", "May"] * 10),
        ("age", ["10-19", "20-29", "30-39"] * 10),
    ],
)
def test_read_dataset_keeps_columns_whatever_their_name(read, name, cells):
    assert name in read(TABLE.assign(**{name: cells})).inputs


def test_read_dataset_keeps_only_input(read):
    assert list(read(TABLE[["y"]].assign(x=range(ROWS))).inputs) == ["x"]


def test_ignored_column_is_not_parsed():
    assert "x1" not in read_dataset(INPUTS / "bad" / "text_in_numeric.csv", ColumnOptions(2, ["x1"])).inputs


def test_labels_that_differ_in_case_stay_distinct(read, caplog):
    assert read(TABLE.assign(gene=["Aa", "aa"] * 15)).inputs["gene"].nunique() == 2
    assert "differ only in case" in caplog.text


def test_target_count_is_not_matched_to_header(read):
    assert list(read(TABLE.assign(last=[1, 2] * 15), ["1"]).targets) == ["last"]


def test_meka_file_declares_targets():
    assert list(read_dataset(INPUTS / "meka.arff", ColumnOptions(None)).targets) == ["y1", "y2"]


@pytest.mark.parametrize(
    ("targets", "ignore", "message"),
    [
        (["yy"], [], "line 1: there is no column 'yy'; did you mean 'y'"),
        (["y"], ["bb"], "there is no column 'bb'; did you mean 'b'"),
        (["y"], ["Y"], "both a target and ignored"),
        (["y", "a"], ["b"], "no input column is left"),
        (3, [], "cannot take 3 targets from 3 columns"),
        (None, [], "name the targets with --targets, from a, y, b"),
    ],
)
def test_invalid_column_options_raise(read, targets, ignore, message):
    with pytest.raises(UserError, match=message):
        read(TABLE, targets, ignore)


def test_digest_depends_on_values_and_types_only(read):
    digest = read(TABLE).digest
    assert read(TABLE.rename(columns={"a": "c"})).digest == digest
    assert read(TABLE.assign(a=TABLE.a.shift())).digest != digest
    assert read(TABLE, ["b"]).digest != digest


def test_new_label_takes_training_spelling(read, tmp_path):
    training = read(TABLE[["y"]].assign(kind=["loam", "2", "Aa", "aa", "clay"] * 6))
    new = read_new_rows(
        save_file(tmp_path, "kind\nLoam\nloam\n2.0\naa\nAA\n", "new.csv"),
        training.schema,
        ColumnOptions(["y"]),
    ).inputs
    assert new["kind"].tolist() == ["loam", "loam", "2", "aa", "AA"]


def test_new_rows_take_training_types(read, tmp_path):
    training = read(TABLE.assign(doors=["2", "4", "5more"] * 10, used=[True, False] * 15))
    new = read_new_rows(
        save_file(tmp_path, "USED,doors,b,a,extra\nTRUE,4,,1,?\n", "new.csv"),
        training.schema,
        ColumnOptions(["y"]),
    ).inputs
    assert new.iloc[0].tolist() == pytest.approx([1, np.nan, "4", "true"], nan_ok=True)
    assert "true" in training.inputs["used"].cat.categories


def test_schema_reads_new_rows_after_json_round_trip(read, tmp_path):
    days = pd.date_range("2024-01-05", periods=ROWS).strftime("%d/%m/%y")
    dataset = read(TABLE.assign(day=days, dose=["5 mg", "7 mg"] * 15, soil=["NA", "clay"] * 15))
    schema = TypeAdapter(Schema).validate_json(json.dumps(asdict(dataset.schema), allow_nan=False))
    assert schema == dataset.schema
    path = save_file(tmp_path, "id,a,b,day,dose,soil\n-007,-9999,-1e3,01/02/25,6 mg,NA\n", "new.csv")
    new = read_new_rows(path, schema, copy=["id", "b"])
    assert new.inputs.iloc[0].tolist()[1:] == [-1000, pd.Timestamp("2025-02-01"), 6, "NA"]
    assert np.isnan(new.inputs["a"][0])
    assert new.copied.iloc[0].tolist() == ["-007", "-1e3"]


def test_read_dataset_accepts_dataframe(read):
    days = pd.date_range("2024-01-05", periods=ROWS)
    table = TABLE.assign(day=days, soil=["sand", None] * 15, limed=[True, False] * 15, count=range(ROWS))
    dataset = read_dataset(table, ColumnOptions(["y"]))
    assert dataset.digest == read(table).digest
    assert not table.attrs
    new = read_new_rows(table.assign(day="10.02.2020"), dataset.schema)
    assert new.inputs["day"][0] == pd.Timestamp("2020-02-10")


def test_new_rows_may_lack_optional_columns(read, tmp_path):
    dataset = read(TABLE)
    path = save_file(tmp_path, "a\n1\n", "new.csv")
    with pytest.raises(UserError, match="line 1: there is no column 'b'"):
        read_new_rows(path, dataset.schema)
    assert read_new_rows(path, dataset.schema, optional_columns=["b"]).inputs["b"].isna().all()


def test_read_dataset_keeps_rows_with_some_targets(read, caplog):
    table = TABLE.assign(y=TABLE.y.mask(TABLE.index < 10), z=TABLE.a.mask(TABLE.index % 2 == 0) ** 2)
    dataset = read(table, ["y", "z"])
    assert dataset.source_rows.tolist() == [1, 3, 5, 7, 9, *range(10, ROWS)]
    assert dataset.targets.count().to_dict() == {"y": 20, "z": 15}
    assert (
        "5 rows with no target value; each target learns from the rows that have it: y 20, z 15"
        in caplog.text
    )


def test_read_dataset_rejects_target_with_one_value(read):
    with pytest.raises(ValueError, match="only 1 row with a value for the target 'z'; at least 2"):
        read(TABLE.assign(z=TABLE.a.where(TABLE.index == 3)), ["y", "z"])

"""Cells that parse, but whose meaning is easy to miss."""

import csv
import io
import re
import shlex
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from lwrdg_cli.datasets import ColumnOptions, load_catalogued, read_dataset
from lwrdg_cli.datasets.catalogue import CATALOGUE
from lwrdg_cli.datasets.dataset import read_new_rows
from lwrdg_cli.errors import UserError
from tests.commands import invoke_cli
from tests.datasets.support import INPUTS, save_file

MEANING = INPUTS / "meaning"
MANIFEST = list(csv.DictReader((MEANING / "MANIFEST.csv").read_text(encoding="utf-8").splitlines()))
TEXT = (MEANING / "base.clean.csv").read_text(encoding="utf-8")
HEADER, *ROWS = TEXT.splitlines()
BODY = "\n".join(ROWS) + "\n"
TABLE = pd.read_csv(io.StringIO(TEXT))
PLOTS = TABLE.set_index(pd.Index([f"P{row}" for row in TABLE.index], name="name"))
TARGETS = ["ph", "clay"]
CLEAN = read_dataset(MEANING / "base.clean.csv", ColumnOptions(TARGETS))


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level("INFO", "lwrdg_cli")

    def read(content, targets=TARGETS, **options):
        text = content if isinstance(content, str) else content.to_csv(index=False)
        return read_dataset(save_file(tmp_path, text), ColumnOptions(targets, **options))

    return read


@pytest.fixture
def read_new(tmp_path):
    def read_new(text, dataset=CLEAN, **options):
        path = save_file(tmp_path, text, "new.csv")
        return read_new_rows(path, dataset.schema, ColumnOptions(TARGETS, **options)).inputs

    return read_new


def add_column(cells, name="x"):
    return TABLE.assign(**{name: np.resize(np.array(cells, object), len(TABLE))})


def extract_numbers(output):
    return [float(number) for number in re.findall(r"(?<![\w.])-?\d+\.\d+", output)]


@pytest.mark.parametrize("entry", MANIFEST, ids=lambda entry: entry["arguments"].split(" --t")[0])
def test_manifest_command_matches_reference(entry, monkeypatch):
    monkeypatch.chdir(MEANING)
    jobs = [] if entry["arguments"].startswith("compare") else ["--jobs", 1]
    result, reference = (invoke_cli(*shlex.split(entry[key]), *jobs) for key in ("arguments", "twin"))
    if "numbered_columns" in entry["arguments"]:
        assert "--targets 2 could be a count or a column's name" in result.stderr
    else:
        assert (result.exit_code, reference.exit_code) == (0, 0), result.stderr
        assert (
            extract_numbers(result.stdout) == pytest.approx(extract_numbers(reference.stdout), rel=1e-9) != []
        )
        assert "Warning" not in result.stderr


@pytest.mark.parametrize("name", CATALOGUE)
def test_catalogued_dataset_round_trips_through_csv(read, data_dir, name):
    dataset = load_catalogued(name, data_dir)
    table = dataset.inputs.join(dataset.targets).tail(400)
    read_back = read(table, dataset.targets.shape[1])
    assert read_back.read_report.notes == () or "constant" in read_back.read_report.notes[0]
    assert [column for column in read_back.read_report.columns_with_notes if column.note != "empty"] == []
    np.testing.assert_array_equal(read_back.targets, dataset.targets.tail(400))


LAYOUTS = {
    "a bare total": TEXT + ",".join(f"{total:.1f}" for total in TABLE.sum()),
    "bare means": TEXT + ",".join(f"{mean:.3f}" for mean in TABLE.mean()),
    "a label among numbers": TEXT + "Max,86.6,6.97,38.6\nCV %,1,2,3\n",
    "pandas' describe": pd.concat([PLOTS, TABLE.describe()]).to_csv(),
    "labels in German": pd.concat(
        [PLOTS, TABLE.agg(["mean", "std"]).set_axis(["Mittel", "Streuung"])]
    ).to_csv(),
    "sums beside a mean": PLOTS.to_csv() + "Alle,994,1632,6.1,842\n",
    "sums beside a ratio": PLOTS.to_csv() + "Alle,994.2,1632,0.5,842.2\n",
    "a deviation alone": PLOTS.to_csv() + "SD,18.0,19.9,0.6,6.6\n",
    "a total and a note": PLOTS.to_csv() + "Total (n=30),994.2,1632,182.64,842.2\nMeasured in May,,,,\n",
    "a total on top": pd.concat([TABLE.agg(["sum"]).set_axis(["World"]), PLOTS]).to_csv(),
    "subtotals": pd.concat(
        pd.concat([part, part.agg(["sum"]).set_axis(["Subtotal"])]) for part in (PLOTS[:9], PLOTS[9:])
    ).to_csv(),
    "a note with a number": TEXT + "Year:,2020,,\n",
    "a short note": TEXT + "Source: field trial, 2020\n",
    "a long note": TEXT + "Dried, sieved, weighed, and, at last, burned\n",
    "units in brackets": f"{HEADER}\n[cm],[mm/d],[1],[g/100 g]\n{BODY}",
    "two rows of codes": f"{HEADER}\n5s,15s,20d,14n\nD1,R2,P3,C4\n{BODY}",
    "the columns' numbers": f"{HEADER}\n(1),(2),(3),(4)\n{BODY}",
    "joined with titles and units": "".join(
        f"\ufeffSoil survey\n{header}\ncm,mm,,%\n" + "\n".join(rows) + "\n"
        for header, rows in ((HEADER, ROWS[:9]), (HEADER.upper(), ROWS[9:]))
    ),
    "no header": BODY,
    "no header, but labels": PLOTS.to_csv(header=False),
    "numpy with commas": f"# Made on 3 May\n# {HEADER}\n{BODY}",
    "numpy with both": f"# {HEADER.replace(',', ' ')}\n{BODY}",
    "numpy with spaces": f"# a b c d\n# {TEXT}".replace(",", " "),
    "a comment as wide as the table": f"# column, two, three, four\n{TEXT}",
    "many comments": "# a line, of notes\n" * 100 + TEXT,
    "group names": f"field,,results,\n{TEXT}",
    "group names over some": f"depth,rain,results,\n,,ph,clay\n{BODY}",
    "pandas' two levels": f"in,in,out,out\n{TEXT}",
    "years as names": f"2019,2020,2021,2022\n{BODY}",
    "wavelengths as names": f"1100.5,1102.6,1105.9,1108.1\n{BODY}",
}


@pytest.mark.parametrize("form", LAYOUTS)
def test_layout_yields_only_data_rows(read, form):
    text = LAYOUTS[form]
    assert read(text, 2).digest == CLEAN.digest
    if "clay" in text:
        assert read(text).digest == CLEAN.digest


@pytest.mark.parametrize(
    "last",
    [
        "P30,33.1,54.4,6.1,28.9",
        "P30,33.14,54.40,6.5,31",
        "P30,33,54,6,28",
        "SD,20,50,6,30",
        "Max,5,5,5,5",
        "Average,20,50,6,30",
    ],
    ids=["near the mean", "gaps filled with means", "coarse", "a state", "a person", "a rating"],
)
def test_row_that_resembles_summary_is_kept(read, last):
    assert len(read(PLOTS.to_csv() + last).targets) == 31


def test_reordered_repeated_header_raises(read):
    with pytest.raises(UserError, match="line 32: the header repeats"):
        read(f"{TEXT}rain,depth,ph,clay\n{BODY}")


def test_ambiguous_target_count_can_be_resolved(read, read_new):
    assert list(read(f"0,1,2,3\n{BODY}", ["column 1"]).targets) == ["1"]
    assert read_new("1,2\n3,4\n", read(BODY, 2)).to_numpy().tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "codes",
    [
        [-9999],
        [9999],
        [-999.9] * 2,
        [-3.4028235e38],
        [-sys.float_info.max],
    ],
    ids=str,
)
def test_conclusive_sentinel_is_missing(read, caplog, codes):
    table = add_column([*codes, *TABLE.rain[len(codes) :]])
    assert read(table).inputs["x"].isna().tolist() == [row < len(codes) for row in TABLE.index]
    assert "(first in line 2) is taken to mean missing; --numeric keeps it" in caplog.text
    assert read(table, numeric=["x"]).inputs["x"][0] == codes[0]
    assert len(read(table, ["x"]).targets) == 30 - len(codes)


def test_shared_sentinel_applies_to_other_columns_and_new_rows(read, read_new):
    dataset = read(
        add_column([-200] * 3 + [*range(27)]).assign(
            w=[-200] * 2 + [*range(28)], z=[-200, *range(600, 2050, 50)]
        )
    )
    assert np.isnan(dataset.inputs["z"][0])
    new = read_new("depth,rain,x,w,z\n-200,-9999,5,5,-200\n", dataset)
    assert new.isna().iloc[0].tolist() == [True, True, False, False, True]


@pytest.mark.parametrize(
    "cells",
    [
        [-1] * 5 + [*range(1, 26)],
        np.exp(np.linspace(0, 4, 30) ** 2).round(),
        [999, *np.geomspace(1, 400, 29)],
        [92, 95, 99],
        [-100] * 3 + [*range(-90, 180, 10)],
        [0] * 20 + [*range(1000, 1010)],
        np.geomspace(1e18, 1e30, 30),
        [-80] * 3 + [*range(4, 31)],
        [3600] * 3 + [*range(1, 28)],
        2 ** np.arange(9, 17),
        [-1, -10, -100, -1000, -10000],
        [9.99, 19.99, 49.99, 99.99],
    ],
    ids=[
        "a true -1",
        "a heavy tail",
        "999 in a tail",
        "years",
        "total losses",
        "zeros",
        "masses",
        "freezer",
        "timeout",
        "powers",
        "decades",
        "prices",
    ],
)
def test_extreme_values_are_kept(read, cells):
    dataset = read(add_column(cells))
    assert dataset.inputs["x"].notna().all()
    assert not dataset.read_report.columns_with_notes


@pytest.mark.parametrize("codes", [[999] * 3, [998, 999, 999], [8888] * 2], ids=str)
def test_ambiguous_sentinel_raises(read, codes):
    table = add_column([*codes, *TABLE.rain[len(codes) :]])
    code = codes[0]
    with pytest.raises(UserError, match=rf"line 2: column 'x' holds {code} .* --missing {code} .* --numeric"):
        read(table)
    assert read(table, missing=[f"{code}.0" for code in codes]).inputs["x"].isna().sum() == len(codes)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["52.1 ± 0.4", "3+/-1", "68.4(7.1)", "5 [4, 6]"], [52.1, 3, 68.4, 5]),
        (["3.2 mg", "4mg", "0", "<1 mg"], [3.2, 4, 0, 0.5]),
        (["900 sq ft", "1,200.5 sq ft"], [900, 1200.5]),
        (["USD 5", "USD 7.5"], [5, 7.5]),
        (["1 month", "36 months"], [1, 36]),
        (["12 widgets", "7 widgets"], [12, 7]),
        (["-3 °C", "20.5°C"], [-3, 20.5]),
        (["<0.01", "< 0.01", "0.3", ">2.5", "1.2*"], [0.005, 0.005, 0.3, 2.5, 1.2]),
        (["1.5", "#DIV/0!", "#VALUE!", "#WERT!"], [1.5, np.nan, np.nan, np.nan]),
        (["01", "02", "12"], [1, 2, 12]),
    ],
    ids=lambda cells: str(cells[0]),
)
def test_annotated_numbers_parse(read, cells, values):
    np.testing.assert_array_equal(read(add_column(cells)).inputs["x"][: len(cells)], values)


@pytest.mark.parametrize(
    "cells",
    [
        ["<30", ">=30"],
        ["<5", "5-10", ">10"],
        ["1", "2", ">2"],
        ["1st", "2nd", "3rd"],
        ["1A", "2B"],
        ["007", "120"],
        [*map(str, range(15)), "13A"],
        [*map(str, range(15)), "C", "D"],
        [*(f"{hour}:30" for hour in range(14)), "9.15"],
    ],
    ids=str,
)
def test_classes_and_codes_are_nominal(read, cells):
    assert set(read(add_column(cells)).inputs["x"]) == set(cells)


def test_words_among_numbers_raise(read):
    with pytest.raises(UserError, match=r"line 2: column 'x' holds '<LOD'.* --missing"):
        read(add_column([cell for value in range(15) for cell in ("<LOD", f"{value}.1")]))


def test_mixed_units_raise(read, read_new):
    with pytest.raises(UserError, match=r"line 4: .* '1.2 g', but other values are in 'mg'.* --nominal"):
        read(add_column(["500 mg", "250 mg", "1.2 g", *(f"{value} mg" for value in range(27))]))
    with pytest.raises(UserError, match=r"line 3: .* --numeric"):
        read(add_column(["500", "5 kg", *range(28)]))
    dataset = read(add_column(["500 mg", "250 mg"]))
    assert read_new("depth,rain,x\n1,2,3 mg\n1,2,4\n", dataset)["x"].tolist() == [3, 4]
    with pytest.raises(UserError, match="'3 g', but other values are in 'mg'"):
        read_new("depth,rain,x\n1,2,3 g\n", dataset)


def test_options_override_inference(read, read_new):
    assert read(add_column(["2", "4", "5more"]), numeric=["x"]).inputs["x"][2] == 5
    assert read(add_column(["007", "120"]), numeric=["x"]).inputs["x"][0] == 7
    assert read(add_column(range(30), "id"), numeric=["id"]).inputs["id"][7] == 7
    assert read(PLOTS.reset_index(), nominal=["name", "rain"]).inputs["name"].nunique() == 30
    dataset = read(add_column(["1", "2", "n.d."]), missing=["n.d."])
    assert dataset.inputs["x"].isna().sum() == 10
    assert np.isnan(read_new("depth,rain,x\n1,2,n.d.\n", dataset, missing=["n.d."])["x"][0])
    with pytest.raises(UserError, match="'rain' is both numeric and nominal"):
        read(TABLE, numeric=["rain"], nominal=["RAIN"])


@pytest.mark.parametrize(("name", "first"), [("year", 1991), ("dose", 1), ("Depth (cm)", 0), ("ore", 5)])
def test_consecutive_integers_are_inputs(read, name, first):
    assert name in read(pd.DataFrame({name: range(first, first + 30)}).join(TABLE)).inputs


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
def test_na_label_is_category(read, read_new, quoting):
    text = add_column(["EU", "NA", None]).to_csv(index=False, quoting=quoting)
    dataset = read(text)
    assert dataset.inputs["x"][:3].tolist() == ["EU", "NA", np.nan]
    assert read_new("depth,rain,x\n1,NA,NA\n", dataset).iloc[0].tolist()[2] == "NA"
    assert read(text, missing=["NA"]).inputs["x"].isna().sum() == 20


def test_true_matches_one(read, read_new):
    assert read_new("depth,rain,x\n1,2,TRUE\n1,2,false\n", read(add_column([0, 1])))["x"].tolist() == [1, 0]


def test_new_rows_are_never_dropped(read_new):
    rows = [",,", "# 2,31,", "# 3,,", "Total,2,3", "b5,,", ",,", "Mean,2,3", "last column,,"]
    new = read_new("bed,depth,rain\n" + "\n".join(rows) + "\n# a comment\n\nSource: a plan\n")
    assert new["depth"].fillna(0).tolist() == [0, 31, 0, 2, 0, 0, 2, 0]


def test_keel_file_declares_targets_and_inputs(read):
    text = (MEANING / "keel.dat").read_text(encoding="utf-8")
    assert read(text, None).digest == CLEAN.digest
    dataset = read(text.replace("@outputs ph, clay", "@output ph").replace("49.3,", "<null>,"), None)
    assert (list(dataset.inputs), list(dataset.targets)) == (["depth", "rain"], ["ph"])
    assert np.isnan(dataset.inputs["depth"][0])


def test_merged_cells_are_filled():
    expected = read_dataset(MEANING / "merged_cells.clean.csv", ColumnOptions(TARGETS))
    assert read_dataset(INPUTS / "merged_cells.xls", ColumnOptions(TARGETS)).digest == expected.digest


def test_merged_rows_in_ods_raise():
    with pytest.raises(UserError, match="merged over rows cannot be read from ods; save it as xlsx"):
        read_dataset(INPUTS / "merged_cells.ods", ColumnOptions(TARGETS))


@pytest.mark.parametrize("value", [b"", b"0", b"2.5"])
def test_formula_needs_saved_value(tmp_path, value):
    add_column(["=A2*2"]).to_excel(content := io.BytesIO(), index=False, engine="openpyxl")
    with zipfile.ZipFile(content) as source, zipfile.ZipFile(path := tmp_path / "a.xlsx", "w") as book:
        for name in source.namelist():
            book.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>%b</v>" % value, source.read(name)))
    if value == b"2.5":
        assert read_dataset(path, ColumnOptions(TARGETS)).inputs["x"][0] == 2.5
    else:
        with pytest.raises(UserError, match="cell E2 holds a formula with no saved value"):
            read_dataset(path, ColumnOptions(TARGETS))


def test_workbook_over_cell_limit_raises(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1000000"] = "a", "b"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="over the limit of 100,000,000 cells"):
        read_dataset(tmp_path / "a.xlsx", ColumnOptions(1))


def test_parquet_matches_csv(read, tmp_path):
    table = TABLE.assign(
        when=pd.date_range("2024-01-01", periods=30, tz="+02:00"),
        soil=pd.Categorical(["loam", None, "clay"] * 10),
        crop=["rye", "oats", None] * 10,
        limed=[True, False] * 15,
        count=pd.array([1, None, 7] * 10, "Int64"),
    )
    table.set_axis(table.index[::-1].tolist()).to_parquet(tmp_path / "a.parquet")
    assert read_dataset(tmp_path / "a.parquet", ColumnOptions(TARGETS)).digest == read(table).digest


def test_parquet_without_pyarrow_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="pip install pyarrow"):
        read_dataset(MEANING / "table.parquet", ColumnOptions(TARGETS))


def test_docs_show_real_report(read, caplog):
    random, rows = np.random.default_rng(0), np.arange(600)
    days = pd.date_range("2024-01-01", periods=50).repeat(12).strftime("%d/%m/%Y")
    table = pd.DataFrame({"id": [f"S{row}" for row in rows], "date": days, "region": ["EU", "NA"] * 300})
    table[["wind", "heat", "no2", "ozone"]] = random.uniform(0, 30, (600, 4))
    read(table.assign(wind=table["wind"].mask(rows < 12, -9999)), ["no2", "ozone"])
    page = (INPUTS.parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
    assert f"air.csv: {caplog.messages[0].partition('.csv: ')[2]}\n```" in page


VALUES = INPUTS / "values"
VALUE_CASES = list(csv.DictReader((VALUES / "MANIFEST.csv").read_text(encoding="utf-8").splitlines()))
QUESTIONS = {"thousands.csv": ["--decimal", "."], "negated_test_score.csv": ["--higher-is-better"]}


@pytest.mark.parametrize("entry", VALUE_CASES, ids=lambda entry: entry["arguments"].split()[1])
def test_values_manifest_command_matches_reference(entry, monkeypatch):
    monkeypatch.chdir(VALUES)
    arguments = shlex.split(entry["arguments"])
    jobs = [] if arguments[0] == "compare" else ["--jobs", 1]
    result = invoke_cli(*arguments, *jobs)
    reference = invoke_cli(*shlex.split(entry["reference"]), *jobs)
    if answer := QUESTIONS.get(arguments[1]):
        assert result.exit_code == 1
        assert answer[0] in result.stderr
        result = invoke_cli(*arguments, *answer, *jobs)
    assert (result.exit_code, reference.exit_code) == (0, 0), result.stderr
    assert extract_numbers(result.stdout) == pytest.approx(extract_numbers(reference.stdout), rel=1e-6) != []


def test_infer_schema_reads_scale_with_open_ended_class_as_categories(read):
    cells = ["5", "6", "7", "8"] * 7 + ["8", "10+"]
    assert list(read(add_column(cells)).inputs["x"].cat.categories) == ["10+", "5", "6", "7", "8"]


def test_signs_are_categories(read):
    assert read(add_column(["+", "-"])).inputs["x"][:2].tolist() == ["+", "-"]


def test_code_beyond_few_negative_levels_raises(read):
    with pytest.raises(UserError, match="--missing -999"):
        read(add_column([-5, -10, -50, -200, -999]))


@pytest.mark.parametrize(("cell", "missing"), [("Inf", "inf"), ("999 mg", "999"), ("-9.990", "-9.99")])
def test_missing_option_matches_other_spellings(read, cell, missing):
    values = read(add_column([cell, "3 mg", "2.5 mg"]), missing=[missing]).inputs["x"]
    np.testing.assert_array_equal(values[:3], [np.nan, 3, 2.5])

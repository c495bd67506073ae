"""A file as people really save it is read like the clean one."""

import csv
import gzip
import io
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest

from lwrdg_cli.datasets import ColumnOptions, read_dataset
from lwrdg_cli.datasets.metadata import get_metadata
from lwrdg_cli.datasets.number_parser import parse_numbers
from lwrdg_cli.datasets.readers import read_table
from lwrdg_cli.errors import UserError
from tests.datasets.support import (
    CLEAN_ARFF,
    CLEAN_CSV,
    INPUTS,
    TARGETS,
    VALID_INPUTS,
    read_column,
    save_file,
)

CLEAN = read_dataset(INPUTS / "clean.arff", ColumnOptions(TARGETS))
HEADER, *ROWS = csv.reader(CLEAN_CSV.splitlines())


def format_csv(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def test_clean_file_has_expected_values():
    assert CLEAN.inputs.iloc[1].tolist() == [8.4, 24, 1.748, "a, b"]
    assert CLEAN.targets.iloc[1].tolist() == [18.986, 18.122]
    assert CLEAN.inputs["grade"].cat.categories.tolist() == ["None", "a, b", "low", "plain", "très bien"]
    assert np.isnan(CLEAN.inputs["x3"][3])
    assert len(CLEAN.targets) == 36


@pytest.mark.parametrize("name", VALID_INPUTS)
def test_manifest_file_matches_clean_file(name):
    assert read_dataset(INPUTS / name, ColumnOptions(TARGETS)).digest == CLEAN.digest
    assert read_dataset(INPUTS / name, ColumnOptions(2)).digest == CLEAN.digest


FORMS = {
    "pipes": format_csv(delimiter="|"),
    "spaces": format_csv([[cell or "NA" for cell in row] for row in (HEADER, *ROWS)], delimiter=" "),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "padding after quotes": CLEAN_CSV.replace('",', '"  ,'),
    "old Mac line ends": format_csv(lineterminator="\r"),
    "doubled line ends": format_csv(lineterminator="\r\r\n"),
    "tabs and decimal commas": format_csv(delimiter="\t").replace(".", ","),
    "quoted decimal commas": format_csv(quoting=csv.QUOTE_ALL).replace(".", ","),
    "Excel's separator line": "sep=;\n" + format_csv(delimiter=";"),
    "notes above": "# Exported by the lab, today\nSource,field trial\n\n" + CLEAN_CSV,
    "a note below": CLEAN_CSV + "\nSource: field trial\n",
    "a total below": CLEAN_CSV + "Total,500,60,,400,900\n",
    "two files joined": format_csv([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "R's row names": format_csv([HEADER, *([index, *row] for index, row in enumerate(ROWS, 1))]),
    "a margin": format_csv([["", *row] for row in (HEADER, *ROWS)]),
    "a separator after the rows only": format_csv([HEADER, *([*row, ""] for row in ROWS)]),
    "capital names": CLEAN_CSV.replace("y1,y2", " Y1 ,Y2"),
    "accents apart": unicodedata.normalize("NFD", CLEAN_CSV),
    "a typographic minus": CLEAN_CSV.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_saved_form_matches_clean_file(tmp_path, form):
    assert read_dataset(save_file(tmp_path, FORMS[form]), ColumnOptions(TARGETS)).digest == CLEAN.digest


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", format_csv(delimiter="\t")), ("a.arff", CLEAN_ARFF)], ids=["tsv", "arff"]
)
def test_unicode_encodings_match_clean_file(tmp_path, encoding, name, text):
    assert (
        read_dataset(save_file(tmp_path, text, name, encoding), ColumnOptions(TARGETS)).digest == CLEAN.digest
    )


WESTERN_WORDS = (
    "café|température|Köln|°C|µg/l|Québec|é|Größe|São Paulo|œuf €|Ærø|Zürich|año|niño|Málaga|façade|naïve|m²|"
    "m³/s|±5|£|€|preço|Göteborg|Århus|Tromsø|Jyväskylä|Reykjavík|città|perché|à|Höhe über NN|Straße|“low”|‰|"
    "½ cup|Ø|crème brûlée|forêt|Öl|Düngung|Temp (°C)|µS/cm|Côte d'Ivoire|João|ação|smörgåsbord|Þórshöfn|Nº|©"
)
WORDS = {
    "cp1252": WESTERN_WORDS.split("|"),
    "cp1251": ["урожай", "температура влажность", "Москва", "цена", "год", "глубина"],
    "utf-8": ["é", "°C", "урожай", "výška", "土壌"],
    "utf-16": ["é", "урожай", "土壌"],
}


@pytest.mark.parametrize("encoding", WORDS)
def test_encoding_is_detected_from_one_word(tmp_path, encoding):
    for word in WORDS[encoding]:
        in_header = f"id,{word},y\n" + "1,0.33,0.2\n" * 40
        assert read_table(save_file(tmp_path, in_header, encoding=encoding)).columns[1] == word
        in_labels = "site,depth,yield\n" + f"{word},1.5,7\nnorth,2.5,3\n" * 10
        in_german = f"load;{word}\r\n" + "".join(f"{row},38;2{row},1\r\n" for row in range(1, 40))
        assert read_table(save_file(tmp_path, in_german, encoding=encoding)).columns[1] == word
        assert read_table(save_file(tmp_path, in_labels, encoding=encoding))["site"].iloc[0] == word


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_encoding_is_detected_from_last_row(tmp_path, encoding):
    path = save_file(tmp_path, "a,b\n" + "x,10\n" * 60_000 + "Größe,2\n", encoding=encoding)
    assert read_table(path)["a"].iloc[-1] == "Größe"


def test_gzip_and_wrong_suffix_are_read(tmp_path):
    (tmp_path / "a.CSV.GZ").write_bytes(gzip.compress(CLEAN_CSV.encode()))
    assert read_dataset(tmp_path / "a.CSV.GZ", ColumnOptions(TARGETS)).digest == CLEAN.digest
    assert (
        read_dataset(save_file(tmp_path, CLEAN_ARFF, "a.txt"), ColumnOptions(TARGETS)).digest == CLEAN.digest
    )


def test_workbook_sheet_is_chosen_by_targets(tmp_path, caplog):
    caplog.set_level("INFO", "lwrdg_cli")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"column": HEADER[:4], "unit": "kg"}).to_excel(book, sheet_name="notes")
        CLEAN.inputs.join(CLEAN.targets).to_excel(
            book, sheet_name="data", startrow=2, startcol=1, index=False
        )
        book.sheets["data"]["A1"] = "Toy measurements"
    assert read_dataset(tmp_path / "a.xlsx", ColumnOptions(TARGETS)).digest == CLEAN.digest
    assert "read the sheet 'data'" in caplog.text


def test_workbook_numbers_keep_their_type(tmp_path):
    book = openpyxl.Workbook()
    for row in [["a", "b"], [1.234, "3,1"], [5.678, "2,5"]]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx")
    assert [parse_numbers(table[name]).tolist() for name in "ab"] == [[1.234, 5.678], [3.1, 2.5]]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "2,000"], [1234.5, 2000]),
        (["1.234,5", "2.000"], [1234.5, 2000]),
        (["1,234,567", "12,34,567"], [1234567, 1234567]),
        (["0,125", "1,234"], [0.125, 1.234]),
        (["1 234,5", "1'000"], [1234.5, 1000]),
        (["$12.50", "-$3", "4 €"], [12.5, -3, 4]),
        (["45%", "0.7 %"], [0.45, 0.007]),
        (["(2.5)", "1e-3"], [-2.5, 0.001]),
        (["1", "#N/A", "-", "None", " ? "], [1, np.nan, np.nan, np.nan, np.nan]),
    ],
)
def test_numbers_parse_in_common_notations(tmp_path, cells, values):
    path = save_file(tmp_path, "a;b\n" + "".join(f"{cell};1\n" for cell in cells))
    np.testing.assert_array_equal(read_column(path, "a"), values)


@pytest.mark.parametrize(
    "text", ['a,b\n7,1\n"1,234",2\n', "a;b\n7;1\n1,234;2\n", "a;b\n7;1\n1.234;2\n", 'a,b\n7,"1,2"\n1.234,x\n']
)
def test_ambiguous_number_raises(tmp_path, text):
    with pytest.raises(UserError, match=r"line 3: column 'a' .* ambiguous: 1.234 or 1234\?"):
        read_column(save_file(tmp_path, text), "a")


@pytest.mark.parametrize("cells", [["2", "3", "4", "5more"], ["1_2", "1_3", "2_1"], ["None", "low", "-"]])
def test_labels_shaped_like_numbers_are_nominal(tmp_path, cells):
    path = save_file(tmp_path, "a,b\n" + "".join(f"{cell},1\n" for cell in cells * 5))
    assert list(read_column(path, "a")) == cells * 5


def test_recurring_total_label_is_data(tmp_path):
    table = read_table(save_file(tmp_path, "loss,y\ntotal,1\npartial,2\ntotal,3\n"))
    assert parse_numbers(table["y"]).tolist() == [1, 2, 3]


def test_arff_strings_dates_and_escapes_parse(tmp_path):
    header = "@relation r\n@attribute 'it\\'s' string\n@attribute at date \"yyyy-MM-dd HH:mm\"\n"
    rows = "@data\n'50\\% off','2024-01-31 12:00'\n?,?\nO'Brien,'2024-02-01 08:30'\n"
    table = read_table(save_file(tmp_path, header + rows, "a.arff"))
    assert table["it's"].tolist() == ["50% off", np.nan, "O'Brien"]
    assert get_metadata(table).date_patterns == {"at": "%Y-%m-%d %H:%M"}


def test_table_is_indexed_by_line(tmp_path):
    table = read_table(save_file(tmp_path, 'Scores\n\nset;a;b\n"two\nlines";1;2\n\nlast; 3 ;4\n'))
    assert (get_metadata(table).header_line, table.index.tolist()) == (3, [4, 7])


@pytest.mark.parametrize(("encoding", "name"), [("cp1250", "půda"), ("cp932", "降水量"), ("gbk", "产量")])
def test_undetected_encoding_needs_option(tmp_path, encoding, name):
    path = save_file(tmp_path, f"x,{name}\n" + "1.5,2\n2.5,4\n" * 20, encoding=encoding)
    with pytest.raises(UserError, match="--encoding"):
        read_dataset(path, ColumnOptions([name]))
    assert list(read_dataset(path, ColumnOptions([name], encoding=encoding)).targets) == [name]


@pytest.mark.parametrize(("decimal", "expected"), [(".", 1748), (",", 1.748)])
def test_decimal_and_delimiter_options_override_inference(tmp_path, decimal, expected):
    path = save_file(tmp_path, "a:y\n1,748:1\n1,934:2\n")
    assert read_dataset(path, ColumnOptions(1, delimiter=":", decimal=decimal)).inputs["a"][0] == expected


@pytest.mark.parametrize("name", ["encoding", "delimiter", "decimal"])
def test_invalid_read_option_raises(name):
    with pytest.raises(UserError, match=f"--{name} 'nonsense'"):
        read_dataset(INPUTS / "clean.csv", ColumnOptions(TARGETS, **{name: "nonsense"}))


def test_missing_option_matches_float32():
    options = ColumnOptions(["y"], missing=["-9.99"])
    single, double = (read_dataset(INPUTS / "faults" / f"float{bits}.parquet", options) for bits in (32, 64))
    assert len(single.targets) == 180
    assert single.source_rows.tolist() == double.source_rows.tolist()


def test_text_after_many_numbers_is_reported_with_its_line(tmp_path):
    path = save_file(tmp_path, "a,y\n" + "1.5,2\n2.5,3\n" * 150_000 + "oops,4\n3.5,7\n")
    with pytest.raises(UserError, match="line 300002: column 'a' holds 'oops'"):
        read_dataset(path, ColumnOptions(1))

import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lwrdg_cli.errors import UserError
from lwrdg_cli.file_io import (
    OutputDirectory,
    escape_csv_formula,
    expand_path,
    format_csv,
    make_file_names,
    unescape_csv_formula,
)


@given(st.lists(st.text() | st.text("aA./\\ ") | st.sampled_from(["con", "NUL", "x" * 300]), unique=True))
def test_make_file_names_gives_short_portable_distinct_names(names):
    file_names = make_file_names(names).values()
    assert len({name.lower() for name in file_names}) == len(names)
    for name in file_names:
        assert 0 < len(name) < 100 and name.isascii() and name.lower() not in ("con", "nul")
        assert not set(name) & set('./\\:*?"<>| \n')


def test_make_file_names_keeps_portable_name():
    assert make_file_names(["Soil_2", "lwrdg-erc-linear"]) == {
        "Soil_2": "Soil_2",
        "lwrdg-erc-linear": "lwrdg-erc-linear",
    }


@given(st.text("'=+-@\ta1"))
def test_escape_csv_formula_is_safe_and_invertible(text):
    assert not escape_csv_formula(text).startswith(("=", "+", "-", "@", "\t"))
    assert unescape_csv_formula(escape_csv_formula(text)) == text


def test_format_csv_escapes_headers_but_not_numbers():
    table = pd.read_csv(io.StringIO(format_csv(pd.DataFrame({"=a": [-1.5], "b": ["-1.5"]}))))
    assert table.to_dict("list") == {"'=a": [-1.5], "b": ["'-1.5"]}


def test_output_directory_removes_only_generated_files(tmp_path):
    directory = OutputDirectory(tmp_path)
    directory.write_files({"plots/a.svg": "generated"})
    (tmp_path / "notes.txt").write_text("the user's")
    directory.remove_files(["plots/a.svg", "notes.txt"])
    assert not (tmp_path / "plots/a.svg").exists() and (tmp_path / "notes.txt").exists()
    assert directory.read_generated_names() == set()


def test_check_conflicts_rejects_file_until_registered(tmp_path):
    directory = OutputDirectory(tmp_path)
    (tmp_path / "table.md").write_text("text")
    with pytest.raises(UserError, match=r"would overwrite .*table\.md"):
        directory.check_conflicts(["table.md"], [])
    directory.register_files(["table.md", "absent.md"])
    directory.check_conflicts(["table.md"], [])
    assert directory.read_generated_names() == {"table.md"}


def test_expand_path_keeps_file_name_that_starts_with_tilde():
    assert expand_path("~$no such user.xlsx").name == "~$no such user.xlsx"

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from lwrdg_cli.experiment.definition import TableLayout
from lwrdg_cli.report.comparison import Comparison, ScoreTable
from lwrdg_cli.report.render.formats import format_for_terminal, to_csv, to_latex, to_markdown
from lwrdg_cli.report.tables import build_display_tables
from tests.report.support import make_synthetic_scores

TWO_PAIRS = [["a", "b"], ["c", "d"]]


def make_comparison(table, groups=None, failed=(), **fields):
    layout = TableLayout(name="table", groups=groups or [list(table.columns)], **fields)
    return Comparison(layout, ScoreTable(table, failed=frozenset(failed)))


def get_bold_indices(row):
    return [index for index, cell in enumerate(row[1:]) if cell.is_bold]


def test_score_table_bolds_by_group_and_printed_value():
    table = pd.DataFrame([[0.4704, 0.4696, 0.9, 0.8]] * 2, index=["x", "y"], columns=list("abcd"))
    (display_table,) = build_display_tables(make_comparison(table, TWO_PAIRS, published=2))[:1]
    assert get_bold_indices(display_table.body[0]) == [0, 1, 3]
    assert [[cell.text for cell in row[:3]] for row in display_table.footer] == [
        ["Average rank", "1.500", "1.500"],
        ["Average rank, unrounded", "2.000", "1.000"],
    ]


@pytest.mark.parametrize("methods", ["ab", "abc"])
def test_score_table_notes_too_few_datasets(methods):
    comparison = make_comparison(make_synthetic_scores(2, methods))
    text = format_for_terminal(build_display_tables(comparison))
    assert "set1" in text
    assert "Too few datasets for a test: 2, where 5 are needed." in text
    assert comparison.posthoc is None


def test_failed_score_excludes_dataset_only_from_affected_tests():
    table = make_synthetic_scores(7, "abcd")
    table.loc["set3", "d"] = np.nan
    comparison = make_comparison(table, TWO_PAIRS, failed=[("set3", "d")])
    assert [sum(test.outcomes) for test, _ in comparison.pair_tests] == [7, 6]
    tables = build_display_tables(comparison)
    for text in (
        format_for_terminal(tables),
        to_markdown(tables),
        to_latex(tables[0], "a"),
        to_csv(tables[0]),
    ):
        assert "failed" in text
        assert "Excluded for a missing score: set3 (from the ranks of c, d; c against d)." in text


def test_method_without_scores_is_excluded_from_tests():
    table = make_synthetic_scores().assign(broken=np.nan)
    with_broken, without = make_comparison(table), make_comparison(table[["a", "b", "c"]])
    assert with_broken.friedman_tests == without.friedman_tests
    assert "having no score: broken" in format_for_terminal(build_display_tables(with_broken))


def test_score_table_handles_all_scores_missing():
    tables = build_display_tables(make_comparison(make_synthetic_scores(6, "abcd") * np.nan, TWO_PAIRS))
    assert {cell.text for row in tables[0].body for cell in row[1:]} == {"n/a"}


def test_added_method_is_tested_against_all_and_keeps_groups():
    table = make_synthetic_scores(7, ["mine", *"abcd"])
    table["mine"] -= 0.05
    plain, extended = make_comparison(table, TWO_PAIRS), make_comparison(table, TWO_PAIRS, added=["mine"])
    assert extended.rankings[:2] == plain.rankings
    pairs = [(test.first, test.second) for test, _ in extended.pair_tests]
    assert pairs == [("a", "b"), ("c", "d"), *(("mine", other) for other in "abcd")]
    tables = build_display_tables(extended)
    assert all(len(get_bold_indices(row)) == 3 and 4 in get_bold_indices(row) for row in tables[0].body)
    assert [display_table.kind for display_table in tables] == ["", "friedman", "wilcoxon"]
    assert r"mine & d & 7 & 0 & 0 & $-$" in to_latex(tables[-1], "a")


def test_added_method_joins_single_group():
    comparison = make_comparison(make_synthetic_scores(), [["a", "b"]], added=["c"])
    assert [ranking.methods for ranking, _ in comparison.friedman_tests] == [["a", "b", "c"]]


def test_layout_note_appears_in_every_format():
    tables = build_display_tables(make_comparison(make_synthetic_scores(), note="Optimistic."))
    for text in (
        format_for_terminal(tables),
        to_markdown(tables),
        to_latex(tables[0], "a"),
        to_csv(tables[0]),
    ):
        assert "Optimistic." in text


def test_csv_keeps_negative_difference_numeric():
    wilcoxon = build_display_tables(make_comparison(make_synthetic_scores(7, "ab")))[1]
    assert ",-0.0" in to_csv(wilcoxon)


def test_split_by_width_keeps_every_cell():
    table = make_synthetic_scores(90, [f"a-long-method-name-{index}" for index in range(22)])
    display_table = build_display_tables(make_comparison(table))[0]
    chunks = list(display_table.split_by_width(100))
    assert all(sum(chunk.widths) + 2 * len(chunk.widths) <= 100 for chunk in chunks)
    assert [cell for chunk in chunks for cell in chunk.body[5][1:]] == display_table.body[5][1:]
    latex = to_latex(display_table, "a")
    assert latex.count("set89 &") * 3 == latex.count(r"\begin{table}")


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "Scores"},
        {"groups": [[]]},
        {"groups": [["a", "a"]]},
        {"pairs": [("a", "a")]},
        {"published": 7},
    ],
)
def test_table_layout_rejects_invalid_fields(fields):
    with pytest.raises(ValidationError):
        TableLayout(**{"name": "table", "groups": [["a", "b"]], **fields})


def test_paper_form_appears_only_in_paper_tables():
    for published in (None, 3):
        text = format_for_terminal(
            build_display_tables(make_comparison(make_synthetic_scores(7, "ab"), published=published))
        )
        assert ("aper" in text) == bool(published)


def test_small_scores_and_p_values_keep_precision():
    table = make_synthetic_scores(30, "ab") * 1e-5
    tables = build_display_tables(make_comparison(table))
    assert tables[0].body[0][1].text == f"{table.iloc[0, 0]:.2e}" and get_bold_indices(tables[0].body[0]) == [
        0
    ]
    assert "$<$ 0.001" in to_latex(tables[1], "a")
    assert 0 < float(to_csv(tables[1]).splitlines()[1].rpartition(",")[2]) < 0.0005


def test_posthoc_table_notes_low_power_and_supports_nemenyi():
    table = make_synthetic_scores(7, "abcde")
    assert "no adjusted p of 10 tests can reach 0.05: that takes 9" in format_for_terminal(
        build_display_tables(make_comparison(table))
    )
    assert "Nemenyi" in build_display_tables(make_comparison(table, posthoc="nemenyi"))[-2].title


def test_holm_family_of_added_method_excludes_inherited_pairs():
    table = make_synthetic_scores(8, ["mine", *"abcd"])
    table["mine"] -= 0.1
    plain, extended = make_comparison(table, TWO_PAIRS), make_comparison(table, TWO_PAIRS, added=["mine"])
    assert extended.pair_tests[:2] == plain.pair_tests
    assert [holm_p for _, holm_p in extended.pair_tests[2:]] == [4 * 2 / 2**8] * 4
    assert "separately over the others" in build_display_tables(extended)[-1].legend


def test_split_latex_table_has_legend_on_each_part():
    latex = to_latex(build_display_tables(make_comparison(make_synthetic_scores(90)))[0], "a")
    assert latex.count(r"\begin{table}") == latex.count("lower is better") == 3


def test_friedman_table_has_median_range_with_interval():
    table = make_synthetic_scores(7, "a")
    table = table.assign(b=table["a"] + 0.001, c=table["a"] + 0.01 * np.arange(1, 8))
    friedman = build_display_tables(make_comparison(table))[1]
    assert [cell.text for cell in friedman.body[0][-3:]] == ["0.040", "0.010", "0.070"]


@pytest.mark.parametrize("posthoc", ["wilcoxon", "nemenyi"])
def test_effect_size_table_has_each_pair_of_the_matrix(posthoc):
    table = make_synthetic_scores(8, "a")
    table = table.assign(c=table["a"] + 0.5, b=table["a"] + 0.01 * np.arange(1, 9))
    table.loc["set7", "c"] = np.nan
    *_, matrix, effect_sizes = build_display_tables(make_comparison(table, posthoc=posthoc))
    rows = [[cell.text for cell in row] for row in effect_sizes.body]
    assert [row[:2] for row in rows] == [["a", "b"], ["a", "c"], ["b", "c"]]
    assert rows[0][2:8] == ["7", "0", "0", "-0.040", "-0.070", "-0.010"]
    assert [row[-1] for row in rows] == [
        matrix.body[row][column].text for row, column in ((1, 2), (2, 2), (2, 3))
    ]


def test_every_test_table_names_its_datasets():
    table = make_synthetic_scores(7, "abc")
    table.loc["set3", "c"] = np.nan
    layout = TableLayout(name="table", groups=[list("abc")], pairs=[("a", "c")], posthoc="nemenyi")
    _, *test_tables = build_display_tables(Comparison(layout, ScoreTable(table), rope=0.01))
    assert len(test_tables) == 5
    for test_table in test_tables:
        latex = to_latex(test_table, "a")
        assert "Datasets: set0, set1, set2, set3, set4, set5, set6." in latex
        assert "Excluded for a missing score: set3" in latex


def test_score_table_has_one_number_format_and_bolds_by_it():
    table = pd.DataFrame([[0.4321, 0.4324], [0.004, 120]], index=["x", "y"], columns=list("ab"))
    body = build_display_tables(make_comparison(table))[0].body
    assert [cell.text for row in body for cell in row[1:]] == ["0.43210", "0.43240", "0.00400", "120.00000"]
    assert get_bold_indices(body[0]) == [0]

import subprocess
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from lwrdg_cli.experiment.definition import TableLayout
from lwrdg_cli.experiment.run_directory import read_run
from lwrdg_cli.file_io import unescape_csv_formula
from lwrdg_cli.report.render import DisplayTable, format_column, make_cells, make_column_group
from lwrdg_cli.report.render.formats import escape_latex, format_for_terminal, to_latex
from lwrdg_cli.report.run_report import RunReport, write_report
from lwrdg_cli.resources import RESOURCE_ROOT
from tests.commands import invoke_cli
from tests.experiment.support import write_config
from tests.report.support import ParsedHtml, make_synthetic_run, make_synthetic_scores, read_csv_rows

NAMES = [
    "<script>alert(1)</script>",
    "a_b_ & 50% | *c*",
    "=1+1",
    "../../up",
    "Crème brûlée",
    "crème BRÛLÉE",
    r"$\frac{$ `x` #1 ~^",
    '[a](b) "α" 土壌',  # noqa: RUF001
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    layout = TableLayout(
        name="t", title=NAMES[0], groups=[NAMES], pairs=[NAMES[3:5], NAMES[3:6:2], NAMES[6:]]
    )
    escaping = layout.model_copy(
        update={"name": "../t", "groups": [NAMES[:1]], "pairs": [], "note": NAMES[6]}
    )
    directory = tmp_path_factory.mktemp("names") / "deep/out"
    write_report(
        make_synthetic_run(directory, make_synthetic_scores(NAMES, NAMES), [layout, escaping], fold_count=3)
    )
    return directory


def compile_latex(path):
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", path.name]
    result = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-1500:]
    return path.with_suffix(".pdf").is_file()


def test_html_escapes_names(directory):
    page = ParsedHtml((directory / "report.html").read_text("utf-8"))
    assert set(NAMES) <= set(page.texts)
    assert "script" not in page.tags


def test_markdown_escapes_names(directory):
    markdown = MarkdownIt().enable(["table", "strikethrough"])
    page = ParsedHtml(markdown.render((directory / "t.md").read_text("utf-8")))
    assert all(page.texts.count(name) >= 2 for name in NAMES)
    assert not page.tags & {"script", "em", "a", "code"}


def test_csv_escapes_formulas(directory):
    header, *rows = read_csv_rows(directory / "t.csv")
    assert (
        list(map(unescape_csv_formula, header[1:]))
        == [unescape_csv_formula(row[0]) for row in rows[: len(NAMES)]]
        == NAMES
    )
    assert not any(cell.startswith("=") for row in (header, *rows) for cell in row)


@pytest.mark.parametrize("plot", ["chosen-k", "fold-spread", "t.critical-difference"])
def test_plots_keep_names_as_text(directory, plot):
    text = "\n".join(ElementTree.parse(directory / f"plots/{plot}.svg").getroot().itertext())
    assert all(name in text for name in NAMES)


def test_file_names_stay_in_directory_and_are_unique(directory):
    files = [path for path in directory.parent.parent.rglob("*") if path.is_file()]
    assert {path.parent for path in files} == {directory, directory / "plots"}
    assert len({str(path).lower() for path in files}) == len(files)
    assert len(list(directory.glob("plots/pair.*.svg"))) == 3


def test_terminal_output_replaces_control_characters():
    text = format_for_terminal(
        [DisplayTable("t", ["Name"], [make_column_group("", "x")], [make_cells(["a\x1b[2J\nb", "1"])])]
    )
    assert "a\N{REPLACEMENT CHARACTER}[2J b" in text


@pytest.mark.parametrize(
    ("name", "latex"),
    [
        ("a_b & 50% #1", r"a\_b \& 50\% \#1"),
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("<a|b>", r"\textless{}a\textbar{}b\textgreater{}"),
        ("± 2 °C/m²", r"$\pm$ 2 $^\circ$C/m$^2$"),
        ("[1]--*", "{[}1{]}-{}-{*}"),
        ("e\N{COMBINING ACUTE ACCENT} λ 土", r"é $\lambda$ \lwrdgchar{土}{571F}"),
    ],
)
def test_escape_latex_prints_names_literally(name, latex):
    assert escape_latex(name) == latex


@pytest.mark.slow
@pytest.mark.parametrize("packages", [None, "booktabs", "booktabs,graphicx"])
def test_latex_compiles_alone_and_inside_document(directory, tmp_path, packages):
    paper = tmp_path / "t.tex"
    paper.write_bytes((directory / "t.tex").read_bytes())
    if packages:
        paper = tmp_path / "paper.tex"
        inputs = r"\input{t}\input{t}"
        paper.write_text(
            rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{inputs}\end{{document}}"
        )
    assert compile_latex(paper)


@pytest.mark.slow
def test_latex_compiles_for_every_kind_of_table(tmp_path):
    tuned = {"name": "tuned", "regressor": "ridge", "grid": {"alpha": [1, 10]}}
    config = write_config(tmp_path, ["mean", tuned], evaluation={"folds": 2, "train_fractions": [0.5]})
    arguments = ["--config", config, "--jobs", 1, "--times", "--per-target", "--out", tmp_path / "run"]
    assert invoke_cli("run", *arguments, working_directory=tmp_path).exit_code == 0
    sources = [path.read_text("utf-8") for path in (tmp_path / "run").glob("*.tex")]
    assert len(sources) == 6
    kinds = set()
    for name in ("field", "curves"):
        directory = RESOURCE_ROOT / "results" / name
        report = RunReport(directory, read_run(directory), posthoc="nemenyi", rope=0.01)
        tables = [*next(iter(report.tables.values())), *report.derived_tables.get("lowest-points", [])]
        kinds |= {table.kind for table in tables}
        sources += [to_latex(table, name + table.kind) for table in tables]
    assert len(kinds) == 8
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "all.tex").write_text("\n".join([preamble, *sources, r"\end{document}"]), "utf-8")
    assert compile_latex(tmp_path / "all.tex")


@pytest.mark.slow
def test_latex_compiles_with_any_character(tmp_path):
    characters = "".join(map(chr, [*range(0x500), *range(0x2000, 0x2200), 0x1F600]))
    body = [make_cells([characters[start : start + 40], "1"]) for start in range(0, len(characters), 40)]
    display_table = DisplayTable(characters[32:250], ["Name"], [make_column_group("", "x")], body)
    (tmp_path / "all.tex").write_text(to_latex(display_table, "all"), "utf-8")
    assert compile_latex(tmp_path / "all.tex")


@pytest.mark.parametrize(
    ("values", "digit_count", "expected"),
    [
        ([0.016, 9.9e-05, 0, float("nan")], 2, ["0.016000", "0.000099", "0.000000", "n/a"]),
        ([120, 0.5], 3, ["120.000", "0.500"]),
        ([0.5, -0.00123], 3, ["0.50000", "-0.00123"]),
        ([0.5, 1e-9], 3, ["5.00e-01", "1.00e-09"]),
        ([0.5, 1e9], 3, ["5.00e-01", "1.00e+09"]),
    ],
)
def test_format_column_uses_one_format(values, digit_count, expected):
    assert format_column(values, digit_count) == expected

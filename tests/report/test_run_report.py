import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lwrdg_cli.experiment.definition import TableLayout
from lwrdg_cli.experiment.run_directory import read_run
from lwrdg_cli.file_io import GENERATED_FILE_LIST
from lwrdg_cli.report.files import list_report_files
from lwrdg_cli.report.published import load_published_scores
from lwrdg_cli.report.run_report import RunReport, _select_methods, write_report
from tests.commands import invoke_cli
from tests.report.support import ParsedHtml, make_paper_sized_run, make_synthetic_run, make_synthetic_scores

SMALL_SCORES = make_synthetic_scores(2, "abc")


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_page_text(directory):
    return " ".join(ParsedHtml((directory / "report.html").read_text("utf-8")).texts)


@pytest.fixture(scope="module")
def table5(tmp_path_factory):
    directory = make_paper_sized_run(tmp_path_factory.mktemp("table5"), "table5.yaml")
    write_report(directory)
    return directory


def test_page_embeds_every_plot(table5):
    plots = {"table5.critical-difference", "chosen-k", "fold-spread"}
    plots |= {f"pair.lwrdg-{strategy}-linear.global-{strategy}" for strategy in ("sst", "erc")}
    files = {path.name for path in (table5 / "plots").iterdir()}
    assert files == {f"{plot}.{suffix}" for plot in plots for suffix in ("svg", "pdf")}
    page = ParsedHtml((table5 / "report.html").read_text("utf-8"))
    assert sum(link.startswith("data:image/svg+xml") for link in page.links) == len(plots)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert not page.tags & {"script", "link"}


def test_write_report_writes_only_listed_files(table5):
    run_files = {"scores.csv", "folds.csv", "manifest.json", GENERATED_FILE_LIST}
    written = {path.name for path in table5.iterdir()} - run_files
    assert {"table5.md", "table5.tex", "table5.csv", "report.html"} <= written
    assert written <= set(list_report_files([TableLayout(name="table5", groups=[["a"]])]))


def test_write_report_is_reproducible_under_user_matplotlib_settings(table5, tmp_path):
    directory = make_paper_sized_run(tmp_path / "again", "table5.yaml")
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nlines.linewidth: 9\n")
    subprocess.run([sys.executable, "-m", "lwrdg_cli", "report", directory], cwd=tmp_path, check=True)
    assert read_files(directory) == read_files(table5)


def test_write_report_imports_no_heavy_library_if_plots_are_unchanged(table5):
    script = (
        "import sys; from lwrdg_cli.report.run_report import write_report; "
        "write_report(sys.argv[1]); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, table5], text=True).split()
    assert "lwrdg_cli.report.render.formats" in loaded
    assert not {"matplotlib", "scipy.stats", "sklearn", "numba"} & set(loaded)


def test_write_report_replaces_stale_files_and_keeps_user_files(tmp_path):
    write_report(make_synthetic_run(tmp_path, make_synthetic_scores(6, "ab")))
    before = read_files(tmp_path / "plots")
    (tmp_path / "plots/mine.svg").write_text("<svg/>")
    write_report(make_synthetic_run(tmp_path, make_synthetic_scores(1, "ab")))
    after = read_files(tmp_path / "plots")
    assert {path.name for path in after} == {"pair.a.b.svg", "pair.a.b.pdf", "mine.svg"}
    assert all(before.get(path) != content for path, content in after.items())
    assert not (tmp_path / "table.wilcoxon.csv").exists()


def test_write_report_redraws_deleted_plot(table5, tmp_path):
    directory = shutil.copytree(table5, tmp_path / "copy")
    (directory / "plots/chosen-k.pdf").unlink()
    write_report(directory)
    assert read_files(directory) == read_files(table5)


@pytest.mark.parametrize("is_comparable", [True, False])
def test_write_report_shows_published_scores_only_if_comparable(tmp_path, is_comparable):
    table = (
        load_published_scores().unstack().loc[["enb", "jura"], ["global-sst", "global-erc", "bwr-sst-gauss"]]
    )
    table.loc["jura", "global-erc"] += 0.06
    text = write_report(make_synthetic_run(tmp_path, table, comparable=is_comparable))
    summary = "Distance from the published cells: 6 cells, median 0.000, largest 0.060 (global-erc on jura)."
    assert text.endswith(summary) == is_comparable
    for expected in (summary, "0.617 +0.060", "1 cell more than 0.05 away"):
        assert (expected in read_page_text(tmp_path)) == is_comparable


def test_load_published_scores_selects_table():
    assert [load_published_scores(table)["sf2", "lwrdg-sst-inverse"] for table in (2, 3)] == [0.981, 0.979]
    assert len(load_published_scores()) == 396


def test_page_shows_pooled_score_under_per_fold_score(tmp_path):
    write_report(make_synthetic_run(tmp_path, SMALL_SCORES))
    score = SMALL_SCORES.iloc[0, 0]
    assert f"{score:.3f} {score + 0.1:.3f}" in read_page_text(tmp_path)


def test_write_report_labels_pooled_scores(tmp_path):
    assert "too small to score: set0, set1." in write_report(
        make_synthetic_run(tmp_path, SMALL_SCORES, scoring="pooled")
    )


@pytest.mark.parametrize("failed", [["b"], ["a", "b", "c"]])
def test_page_shows_errors_as_text(tmp_path, failed):
    write_report(
        make_synthetic_run(tmp_path, SMALL_SCORES.assign(**dict.fromkeys(failed, np.nan)), fold_count=2)
    )
    assert f"{2 * len(failed)} of 6 cells failed." in read_page_text(tmp_path)
    assert "ValueError: <b>no</b>" in read_page_text(tmp_path)


@pytest.mark.parametrize(
    ("shift", "options", "exit_code"), [(0.003, [], 0), (0.0031, [], 1), (0.0031, ["--tolerance", 0.01], 0)]
)
def test_against_prints_differences_and_fails_above_tolerance(tmp_path, shift, options, exit_code):
    other = SMALL_SCORES[["b", "c"]].copy()
    other.loc["set1", "b"] += shift
    directories = (
        make_synthetic_run(tmp_path / "ours", SMALL_SCORES),
        make_synthetic_run(tmp_path / "other", other),
    )
    untouched = read_files(directories[1])
    result = invoke_cli("report", directories[0], "--against", directories[1], *options)
    assert result.stdout.endswith(f": 4 cells, median 0.000000, largest {shift:.6f} (b on set1).\n")
    assert result.exit_code == exit_code
    assert read_files(directories[1]) == untouched


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (make_synthetic_scores(2, "xy"), "no scored cell in common"),
        (SMALL_SCORES.assign(c=np.nan), "a score in only one"),
    ],
)
def test_against_fails_without_matching_scores(tmp_path, other, message):
    result = invoke_cli(
        "report",
        make_synthetic_run(tmp_path / "a", SMALL_SCORES),
        "--against",
        make_synthetic_run(tmp_path / "b", other),
    )
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("manifest.json", lambda text: json.dumps({"format": 1, "name": "x"}), "corrupt at tables"),
        ("scores.csv", lambda text: text + text.splitlines()[1], "two rows for a on set0"),
        ("scores.csv", lambda text: text.splitlines()[0], "has no rows"),
    ],
)
def test_report_rejects_corrupt_directory(tmp_path, name, corrupt, message):
    path = make_synthetic_run(tmp_path, SMALL_SCORES) / name
    path.write_text(corrupt(path.read_text()))
    result = invoke_cli("report", tmp_path)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_write_report_keeps_copied_and_edited_plots(tmp_path):
    write_report(make_synthetic_run(tmp_path, make_synthetic_scores(6, "ab")))
    plots = tmp_path / "plots"
    shutil.copy(plots / "pair.a.b.svg", plots / "figure3.svg")
    (plots / "figure3.pdf").write_text("mine")
    (plots / "table.critical-difference.pdf").write_text("edited, of a plot that goes")
    edited = (plots / "pair.a.b.svg").read_text("utf-8").replace("<svg", "<!-- mine --><svg")
    (plots / "pair.a.b.svg").write_text(edited, "utf-8")
    user_files = {"figure3.svg", "figure3.pdf", "table.critical-difference.pdf", "pair.a.b.svg"}
    before = [content for path, content in read_files(plots).items() if path.name in user_files]
    write_report(make_synthetic_run(tmp_path, make_synthetic_scores(1, "ab")))
    assert set(before) <= set(read_files(plots).values())
    assert not (plots / "table.critical-difference.svg").exists()


def test_write_report_labels_latex_and_avoids_type3_fonts(table5):
    for path in table5.glob("*.tex"):
        latex = path.read_text("utf-8")
        assert latex.count(r"\begin{table}") == latex.count(rf"\label{{tab:{path.stem}}}") == 1
    assert not any(b"/Type3" in path.read_bytes() for path in table5.glob("plots/*.pdf"))


def test_report_prints_to_legacy_code_page(tmp_path):
    make_synthetic_run(tmp_path, make_synthetic_scores(2, ["größe²", "b"]))
    command = [sys.executable, "-m", "lwrdg_cli", "report", tmp_path]
    assert b"set1" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1251"})


def test_report_out_leaves_run_directory_unchanged(tmp_path):
    directory = make_synthetic_run(tmp_path / "run", SMALL_SCORES)
    write_report(directory)
    files = read_files(directory)
    for _ in range(2):
        assert invoke_cli("report", directory, "--metric", "pooled", "--out", tmp_path / "out").exit_code == 0
    assert read_files(directory) == files
    assert f"{SMALL_SCORES.iat[0, 0] + 0.1:.3f}" in (tmp_path / "out" / "table.tex").read_text("utf-8")


def test_report_methods_selects_and_orders_columns(tmp_path):
    layout = TableLayout(name="all", groups=[list("abc")], note="Optimistic.")
    directory = make_synthetic_run(tmp_path / "run", SMALL_SCORES, [layout])
    assert invoke_cli("report", directory, "--methods", "c,a", "--out", tmp_path / "out").exit_code == 0
    text = (tmp_path / "out" / "table.csv").read_text("utf-8")
    assert text.startswith("Dataset,c,a\n")
    assert "Optimistic." in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--methods a,b", "add --out"),
        ("--methods a,x --out out", "--methods: 'x' is not in the run"),
        ("--out other", "holds another run"),
        ("--out thesis", "would overwrite"),
        ("--rope 0.02", "--rope 0.02 applies only"),
        *(
            (f"--posthoc bayesian --rope {rope}", f"--rope {rope} is not")
            for rope in ("0", "-1", "nan", "inf")
        ),
    ],
)
def test_report_rejects_invalid_options_and_writes_nothing(tmp_path, arguments, message):
    for name in ("run", "other"):
        make_synthetic_run(tmp_path / name, SMALL_SCORES)
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "table.tex").write_text("the user's table")
    files = read_files(tmp_path)
    result = invoke_cli("report", "run", *arguments.split(), working_directory=tmp_path)
    assert result.exit_code != 0
    assert message in result.output
    assert read_files(tmp_path) == files


def test_bayesian_table_follows_rope_and_direction(tmp_path):
    scores = make_synthetic_scores(9, "a")
    scores = scores.assign(b=scores["a"] + 0.001, c=scores["a"] + 0.1)
    scores.loc["set0", "c"] = np.nan
    directory = make_synthetic_run(tmp_path / "run", scores)

    def get_verdicts(*arguments):
        output = invoke_cli(*arguments, "--posthoc", "bayesian").output.partition("Bayesian signed-rank")[2]
        assert "set0 (from a against c; b against c)" in output
        rows = [line.split()[-3:] for line in output.splitlines() if line.startswith("a  ")]
        return [[cell.endswith("*") for cell in row].index(True) for row in rows]

    assert get_verdicts("report", directory) == [1, 0]
    scores.to_csv(tmp_path / "scores.csv", index_label="dataset")
    assert get_verdicts("compare", tmp_path / "scores.csv", "--rope", 0.2) == [1, 1]
    assert get_verdicts("compare", tmp_path / "scores.csv", "--higher-is-better") == [1, 2]


def test_run_rejects_invalid_rope_before_computing(tmp_path):
    result = invoke_cli("run", "--config", "demo.yaml", "--rope", "-1", working_directory=tmp_path)
    assert result.exit_code != 0
    assert "--rope -1 is not" in result.output
    assert not list(tmp_path.iterdir())


def test_selected_curves_need_no_global_method():
    directory = Path(__file__).parents[2] / "results" / "curves"
    page = RunReport(directory, _select_methods(read_run(directory), ["lwrdg-sst-linear"])).build_page()
    assert {plot.arguments["global_score"] for plot in page.plots} == {None}

"""Naming and writing the files of a report, and deleting those that an earlier report left."""

import json
import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path

from lwrdg_cli.experiment.definition import TableLayout
from lwrdg_cli.file_io import OutputDirectory, compute_digest, make_file_names, write_atomically
from lwrdg_cli.report.render import DisplayTable, Page, Plot
from lwrdg_cli.report.render.formats import make_generator_tag, to_csv, to_html, to_latex, to_markdown

PAGE_FILE = "report.html"
PLOT_DIRECTORY = "plots"
# Templates for the names of the tables that are derived from each table of a config.
MEAN_OVER_K, BY_TARGET = "{}-mean-over-k", "{}-by-target"
# The names of the tables that a run has at most once.
LOWEST_POINTS, CHOSEN_VALUES, RUN_TIMES = "lowest-points", "chosen-values", "run-times"
LEARNING_CURVES, PARETO_FRONT = "learning-curves", "pareto-front"
_RUN_TABLE_NAMES = (LOWEST_POINTS, CHOSEN_VALUES, RUN_TIMES, LEARNING_CURVES, PARETO_FRONT)

_TABLE_KINDS = (
    "",
    "friedman",
    "wilcoxon",
    "all-pairs",
    "effect-sizes",
    "bayesian",
    "published",
    "other-papers",
)
# The last line of a generated SVG. Version 0.1.0 wrote only the first digest.
_CHECKSUM_COMMENT = re.compile(r"<!-- lwrdg plot (?P<source>\w+)(?: (?P<svg>\w+) (?P<pdf>\w+))? -->\r?\n?")


def list_report_files(layouts: Iterable[TableLayout]) -> list[str]:
    """Return every name that a report of `layouts` may write or delete in its directory."""
    stems = _list_possible_stems([layout.name for layout in layouts])
    return [PAGE_FILE, PLOT_DIRECTORY, *(name for stem in stems for name in list_table_files(stem))]


def list_table_files(stem: str) -> list[str]:
    """Return the names of all files that the table `stem` and its tests may have."""
    names = [f"{_add_kind(stem, kind)}.{suffix}" for kind in _TABLE_KINDS for suffix in ("csv", "tex")]
    return [f"{stem}.md", *names]


def check_output_directory(
    directory: Path, layouts: Iterable[TableLayout], input_paths: Iterable[Path], command: str
) -> None:
    """Raise UserError if the report would overwrite an input, or a file that `command` did not write."""
    page_path = directory / PAGE_FILE
    is_generated = page_path.is_file() and make_generator_tag(command).encode() in page_path.read_bytes()
    file_names = list_report_files(layouts)
    OutputDirectory(directory).check_conflicts(file_names, input_paths, allow_unlisted=is_generated)


def write_report_files(directory: Path, tables: Mapping[str, list[DisplayTable]], page: Page) -> None:
    """Write the tables, the plots and the page. `tables` maps a name to a table followed by its tests.

    Stale files of an earlier report are deleted, so that they cannot be mistaken for this one's.
    """
    stems = make_file_names(tables)
    contents = {}
    for name, stem in stems.items():
        contents[f"{stem}.md"] = to_markdown(tables[name])
        for table in tables[name]:
            table_stem = _add_kind(stem, table.kind)
            contents[f"{table_stem}.csv"] = to_csv(table)
            contents[f"{table_stem}.tex"] = to_latex(table, table_stem)
    for file_name, content in contents.items():
        write_atomically(directory / file_name, content)
    for stem in {*stems.values(), *_list_possible_stems(tables)}:
        latex_path = directory / f"{stem}.tex"
        is_generated = latex_path.is_file() and rb"\lwrdgend" in latex_path.read_bytes()
        if is_generated:
            for file_name in set(list_table_files(stem)) - set(contents):
                (directory / file_name).unlink(missing_ok=True)
    svgs = _write_plots(page.plots, directory / PLOT_DIRECTORY)
    write_atomically(directory / PAGE_FILE, to_html(page, svgs, PLOT_DIRECTORY))


def _list_possible_stems(table_names: Iterable[str]) -> Iterable[str]:
    names = [template.format(name) for name in table_names for template in ("{}", MEAN_OVER_K, BY_TARGET)]
    return make_file_names([*names, *_RUN_TABLE_NAMES]).values()


def _add_kind(stem: str, kind: str) -> str:
    return f"{stem}.{kind}" if kind else stem


def _write_plots(plots: list[Plot], directory: Path) -> dict[str, str]:
    """Save each plot that is not up to date as SVG and PDF, and return all SVGs by name."""
    drawing_code = (files("lwrdg_cli.report.render") / "figures.py").read_text("utf-8")
    source_digests = {
        plot.name: compute_digest(json.dumps([drawing_code, plot.function_name, plot.arguments]))
        for plot in plots
    }
    svgs = _prune_plots(directory, source_digests)
    for plot in plots:
        if plot.name not in svgs:
            svgs[plot.name] = _write_plot(plot, source_digests[plot.name], directory)
    return svgs


def _prune_plots(directory: Path, source_digests: dict[str, str]) -> dict[str, str]:
    """Delete the stale plot files that the user has not modified, and return the up-to-date SVGs by name."""
    svgs = {}
    for svg_path in sorted(directory.glob("*.svg")):
        name = svg_path.stem
        pdf_path = svg_path.with_suffix(".pdf")
        svg = svg_path.read_bytes().decode(errors="replace")
        if not (digests := _CHECKSUM_COMMENT.search(svg)):
            continue
        if digests["svg"]:
            is_svg_generated = digests["svg"] == _hash_svg(name, _CHECKSUM_COMMENT.sub("", svg))
            is_pdf_generated = pdf_path.is_file() and digests["pdf"] == _hash_pdf(name, pdf_path.read_bytes())
        else:
            is_svg_generated = is_pdf_generated = name in source_digests
        if is_svg_generated and is_pdf_generated and digests["source"] == source_digests.get(name):
            svgs[name] = svg
            continue
        if is_svg_generated:
            svg_path.unlink()
        if is_pdf_generated:
            pdf_path.unlink(missing_ok=True)
    return svgs


def _write_plot(plot: Plot, source_digest: str, directory: Path) -> str:
    """Draw `plot` and return its SVG. Existing files of that name are the user's edits, and are renamed."""
    from lwrdg_cli.report.render import figures  # late: it imports matplotlib

    svg_path, pdf_path = directory / f"{plot.name}.svg", directory / f"{plot.name}.pdf"
    for path in filter(Path.exists, (svg_path, pdf_path)):
        path.replace(path.with_stem(f"{plot.name}.edited-{compute_digest(path.read_bytes())[:6]}"))
    svg, pdf = figures.render_figure(getattr(figures, plot.function_name), plot.arguments)
    svg += f"<!-- lwrdg plot {source_digest} {_hash_svg(plot.name, svg)} {_hash_pdf(plot.name, pdf)} -->\n"
    directory.mkdir(exist_ok=True)
    pdf_path.write_bytes(pdf)
    write_atomically(svg_path, svg)  # last, because it holds the checksums of both files
    return svg


def _hash_svg(name: str, svg: str) -> str:
    """Hash `name` too, so that a copy counts as the user's. Ignore line endings, which git may convert."""
    return compute_digest("".join([name, *svg.splitlines()]))


def _hash_pdf(name: str, pdf: bytes) -> str:
    return compute_digest(name.encode() + pdf)

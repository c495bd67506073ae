"""Writers of tables for the terminal, Markdown, CSV and LaTeX, and of the HTML page.

Each escapes the user's names, so that they stay text.
"""

import csv
import html
import io
import re
import shutil
import textwrap
import unicodedata
from base64 import b64encode
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.resources import files
from itertools import batched
from operator import attrgetter

import click

from lwrdg_cli.file_io import escape_csv_formula
from lwrdg_cli.report.render import (
    COLUMN_SPACING,
    Cell,
    DisplayTable,
    Page,
    Row,
    make_cells,
    measure_width,
    sanitise_text,
)

_MIN_TERMINAL_WIDTH = 124  # none of the paper's tables is split at this width
_NOTE_WIDTH = 110
# Punctuation that is markup anywhere in a line, and the list markers at its start.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]|~$#]|^[-+](?=\s)|(?<=\d)[.)](?=\s)")

_MAX_LATEX_WIDTH = 135  # characters; a wider table would be scaled down too far to read
_MAX_LATEX_ROWS = 40  # a float cannot span pages
_LATEX_PREAMBLE = r"""% Compile this file, or \input it in a document that loads booktabs and graphicx.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\lwrdgend{}
\else
  \documentclass{article}
  \usepackage[margin=2cm]{geometry}
  \usepackage{booktabs,graphicx}
  \def\lwrdgend{\end{document}}
  \begin{document}
\fi
\providecommand{\resizebox}[3]{#3}
% A character that pdfLaTeX has no font for stands as its code. XeLaTeX and LuaLaTeX print it.
\providecommand{\lwrdgchar}[2]{\ifdefined\Umathcode#1\else[U+#2]\fi}
"""
_LATEX_END = "\\lwrdgend\n"

_LATEX_MATH_SYMBOLS = {
    "±": r"\pm",
    "\N{MULTIPLICATION SIGN}": r"\times",
    "÷": r"\div",
    "·": r"\cdot",
    "°": r"^\circ",
    "\N{MICRO SIGN}": r"\mu",
    "²": "^2",
    "³": "^3",
}
_LATEX_ESCAPES = {
    **{symbol: f"\\{symbol}" for symbol in "#$%&_{}"},
    **{symbol: f"{{{symbol}}}" for symbol in "[]*"},  # after \\ these would be parsed as its options
    "\\": r"\textbackslash{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    # The text fonts' versions are bitmaps (Type 3) in a small TeX installation, which publishers reject.
    **{symbol: f"${math}$" for symbol, math in _LATEX_MATH_SYMBOLS.items()},
    **{letter: rf"{{\fontencoding{{T1}}\selectfont {letter}}}" for letter in "«»ÐðÞþĄąĐđĘęĮįŊŋŲų"},
}
# In pdfLaTeX's default fonts: most of Latin-1 and Latin Extended-A, Romanian letters, punctuation.
_LATEX_NATIVE_CHARACTER = re.compile(
    r"[ -~\xa1-\u0125\u0128-\u0137\u0139-\u013e\u0141-\u0148\u014c-\u0165\u0168-\u017e\u0218-\u021b"
    r"\u2013\u2014\u2018\u2019\u201c\u201d\u2026\u2030\u20ac\u2122]"
)
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi "
    "chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_LATEX_GREEK_LETTERS = {
    unicodedata.lookup(
        f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}"
    ): rf"$\{name}$"
    for name in _GREEK_NAMES.split()
}


def format_for_terminal(tables: Iterable[DisplayTable]) -> str:
    """Format `tables` with their titles and notes. A bold cell also gets `*`, as a pipe loses the style."""
    width = max(shutil.get_terminal_size().columns, _MIN_TERMINAL_WIDTH)
    wrapper = textwrap.TextWrapper(_NOTE_WIDTH, break_long_words=False, break_on_hyphens=False)
    paragraphs = []
    for table in filter(attrgetter("is_printed"), tables):
        paragraphs.append(click.style(sanitise_text(table.title), bold=True))
        paragraphs += map(format_text_table, table.split_by_width(width))
        notes = [*table.caveats, table.legend.replace("Bold:", "Bold (*):")]
        paragraphs.append("\n".join(wrapper.fill(sanitise_text(note)) for note in notes if note))
    return "\n\n".join(filter(None, paragraphs))


def format_text_table(table: DisplayTable) -> str:
    """Align the header, body and footer of `table`: the stub to the left, the numbers to the right."""
    stub_count = len(table.stub)
    widths = table.widths
    spacing = " " * COLUMN_SPACING
    headings = [" " * width for width in widths[:stub_count]]
    for group, span in zip(table.column_groups, table.spans, strict=True):
        span_width = sum(widths[index] + COLUMN_SPACING for index in span) - COLUMN_SPACING
        widths[span.start] += max(0, len(group.heading) - span_width)
        if group.heading and len(group.heading) + 4 <= span_width:
            headings.append(f" {group.heading} ".center(span_width, "-"))
        else:
            headings.append(group.heading.center(span_width))

    def pad_cell(index: int, cell: Cell) -> str:
        text = sanitise_text(cell.text)
        padding = " " * (widths[index] - measure_width(text))
        if index < stub_count:
            return text + padding + spacing
        if cell.is_bold:
            return padding + click.style(f"{text}*", bold=True) + spacing[1:]
        return padding + text + spacing

    def format_row(row: Row) -> str:
        return "".join(pad_cell(index, cell) for index, cell in enumerate(row)).rstrip()

    rule = "-" * (sum(widths) + COLUMN_SPACING * (len(widths) - 1))
    lines = [spacing.join(headings).rstrip()] if table.has_headings else []
    lines += [format_row(make_cells(column.label for column in table.columns)), rule]
    lines += map(format_row, table.body)
    if table.footer:
        lines += [rule, *map(format_row, table.footer)]
    return "\n".join(lines)


def to_markdown(tables: Iterable[DisplayTable]) -> str:
    """Return a Markdown document, with the first table's title as its heading."""
    paragraphs = []
    for index, table in enumerate(tables):
        header, *rows = [
            [
                f"**{_escape_markdown(cell.text)}**" if cell.is_bold else _escape_markdown(cell.text)
                for cell in row
            ]
            for row in _flatten_rows(table)
        ]
        alignments = [":--"] * len(table.stub) + ["--:"] * (len(header) - len(table.stub))
        paragraphs += [
            f"{'##' if index else '#'} {_escape_markdown(table.title)}",
            "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *rows)),
            *map(_escape_markdown, table.notes),
        ]
    return "\n\n".join(paragraphs) + "\n"


def to_csv(table: DisplayTable) -> str:
    """Return `table` as CSV. Only the header and stub are escaped, so a negative number stays a number."""
    header, *rows = [
        [sanitise_text(cell.csv_text or cell.text) for cell in row] for row in _flatten_rows(table)
    ]
    stub_count = len(table.stub)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(escape_csv_formula, header))
    writer.writerows([*map(escape_csv_formula, row[:stub_count]), *row[stub_count:]] for row in rows)
    writer.writerows(
        [f"Note: {sanitise_text(caveat)}", *[""] * (len(header) - 1)] for caveat in table.caveats
    )
    return buffer.getvalue()


def _flatten_rows(table: DisplayTable) -> list[Row]:
    return [make_cells(column.name for column in table.columns), *table.body, *table.footer]


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", html.escape(sanitise_text(text), quote=False))


def to_latex(table: DisplayTable, name: str) -> str:
    """Return a booktabs table labelled `tab:NAME`, which compiles both alone and inside a document.

    A table that is too large for a page continues in further floats, each with the notes.
    """
    pages = [page for chunk in table.split_by_width(_MAX_LATEX_WIDTH) for page in _split_by_height(chunk)]
    # LaTeX numbers its tables itself.
    title = escape_latex(re.sub(r"^Table \d+: (.)", lambda match: match[1].upper(), table.title))
    first_caption = rf"\caption{{{title}}}\label{{tab:{name}}}"
    continued_caption = rf"\addtocounter{{table}}{{-1}}\caption{{{title} (continued)}}"
    floats = [
        _format_latex_float(
            page,
            caption=first_caption if page is pages[0] else continued_caption,
            notes=table.notes,
        )
        for page in pages
    ]
    return "\n".join([_LATEX_PREAMBLE, *floats, _LATEX_END])


def escape_latex(text: str) -> str:
    """Return LaTeX source that prints `text` literally."""
    escaped = "".join(map(_escape_latex_character, sanitise_text(text)))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # prevents ligatures such as -- and ,,


def _escape_latex_character(character: str) -> str:
    if replacement := _LATEX_ESCAPES.get(character) or _LATEX_GREEK_LETTERS.get(character):
        return replacement
    if _LATEX_NATIVE_CHARACTER.match(character):
        return character
    return rf"\lwrdgchar{{{character}}}{{{ord(character):04X}}}"


def _split_by_height(table: DisplayTable) -> list[DisplayTable]:
    bodies = [list(rows) for rows in batched(table.body, _MAX_LATEX_ROWS, strict=False)]
    return [replace(table, body=body, footer=table.footer if body is bodies[-1] else []) for body in bodies]


def _format_latex_float(table: DisplayTable, caption: str, notes: list[str]) -> str:
    lines = [
        r"\begin{table}[!htbp]",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        rf"{caption}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        *_format_latex_tabular(table),
        "}",
        *(rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {escape_latex(note)}}}" for note in notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _format_latex_tabular(table: DisplayTable) -> list[str]:
    stub_count = len(table.stub)

    def format_cell(index: int, cell: Cell) -> str:
        if index < stub_count:
            text = escape_latex(cell.text)
        else:
            text = re.sub(r"^[-+<]", r"$\g<0>$", cell.text).replace("±", _LATEX_ESCAPES["±"])
        return rf"\textbf{{{text}}}" if cell.is_bold else text

    def format_row(row: Row) -> str:
        return " & ".join(format_cell(index, cell) for index, cell in enumerate(row)) + r" \\"

    alignments = " ".join(["l" * stub_count, *("r" * len(span) for span in table.spans)])
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule"]
    if table.has_headings:
        headings = [
            rf"\multicolumn{{{len(group.columns)}}}{{c}}{{{escape_latex(group.heading)}}}"
            for group in table.column_groups
        ]
        rules = [
            rf"\cmidrule(lr){{{span.start + 1}-{span.stop}}}"
            for group, span in zip(table.column_groups, table.spans, strict=True)
            if group.heading
        ]
        lines += [" & ".join([""] * stub_count + headings) + r" \\", " ".join(rules)]
    header = " & ".join(escape_latex(column.label) for column in table.columns) + r" \\"
    lines += [header, r"\midrule", *map(format_row, table.body)]
    if table.footer:
        lines += [r"\midrule", *map(format_row, table.footer)]
    return [*lines, r"\bottomrule", r"\end{tabular}%"]


def make_generator_tag(command: str) -> str:
    """Return the HTML tag that identifies a page as the output of `lwrdg COMMAND`."""
    return f'<meta name="generator" content="lwrdg {command}">'


def to_html(page: Page, svgs: Mapping[str, str], plot_directory: str) -> str:
    """Return a self-contained HTML document. `svgs` maps each plot's name to its SVG source."""
    import jinja2  # late: commands that only print a table do not need it

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["sanitise_text"] = sanitise_text
    template = environment.from_string((files(__package__) / "page.html.jinja").read_text("utf-8"))
    # Inline SVG elements would share their ids and styles, so the plots are embedded as images.
    images = {name: b64encode(svg.encode()).decode() for name, svg in svgs.items()}
    tag = make_generator_tag(page.command)
    return template.render(page=page, images=images, plot_directory=plot_directory, generator_tag=tag) + "\n"

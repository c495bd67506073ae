"""A file as a DataFrame: its container, encoding and delimiter. The cells get their meaning in `schema`."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from lwrdg_cli.datasets.arff_reader import read_arff
from lwrdg_cli.datasets.layout import HEAD_ROW_COUNT, Layout, Row, convert_rows, drop_summary_rows
from lwrdg_cli.datasets.metadata import TableMetadata, format_cell, make_name_key, wrap_frame
from lwrdg_cli.datasets.number_parser import MISSING_MARKERS, find_decimals
from lwrdg_cli.datasets.options import DEFAULT_OPTIONS, LIMITS, ColumnOptions, check_size
from lwrdg_cli.errors import UserError

type TableSource = Path | str | pd.DataFrame

_DELIMITERS = [",", ";", "\t", "|", " "]
# With Greek, Central European or East Asian candidates, chardet misdetects short Western tables.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1251", "cp1252"]
# ASCII says nothing about the code page, but a table's digits would outweigh its few accents.
_ASCII_MASK = bytes.maketrans(bytes([0x1A, *range(0x20, 0x7F), *b"\t\n\r"]), b"Q" * 99)
_MAX_SAMPLE_LENGTH = 20_000
_MAX_EMPTY_CELLS = 2_000_000  # a sheet may have more only if at least 1% of its cells are filled
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>')
_FORMULA_CELL = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f\b[^<]*(?:</f>)?(?:<v>([^<]*))?')


def read_table(
    source: TableSource,
    options: ColumnOptions = DEFAULT_OPTIONS,
    expected_names: Collection[str] = (),
    keep_all_rows: bool = False,
    verbatim: bool = False,
) -> pd.DataFrame:
    """Read a file's data rows, indexed by line. Its content, not its name, decides the format.

    Columns keep the format's types; in delimited text, plain numbers are numeric. `expected_names` help to
    find the header and the sheet. `keep_all_rows` keeps whatever can be a row, so that predictions stay
    aligned with the file. `verbatim` keeps text as written, summary rows and repeated names.
    """
    if isinstance(source, pd.DataFrame):
        return wrap_frame(source if "lwrdg" in source.attrs else source.reset_index(drop=True))
    metadata = TableMetadata(path := Path(source), name_keys=set(map(make_name_key, expected_names)))
    content = _read_bytes(path)
    layout = None
    if content.startswith(b"PAR1") and (b"\0" in content or content.endswith(b"PAR1")):
        table = _read_parquet(content, metadata)
    elif content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        sheet = _read_sheet(content, metadata)
        rows = (Row(line, list(map(format_cell, cells))) for line, cells in enumerate(sheet, 1))
        layout = Layout(rows, metadata, keep_all_rows)
        data = {row.line: sheet[row.line - 1][: len(layout.names)] for row in layout.iter_data_rows()}
        metadata.decimals = find_decimals(chain.from_iterable(data.values()))
        table = pd.DataFrame(data.values(), data.keys(), layout.names, object)
        table = table.where(table != "").infer_objects()
    else:
        lines = _decode_lines(content, options.encoding, metadata)
        starts = (line.lstrip()[:9].lower() for line in lines[:HEAD_ROW_COUNT])
        if path.name.lower().endswith((".arff", ".arff.gz")) or "@relation" in starts:
            table = read_arff(lines, metadata)
        else:
            metadata.delimiter = _choose_delimiter(lines, options.delimiter, metadata)
            layout = Layout(_iter_text_rows(lines, metadata), metadata, keep_all_rows)
            check_size(path, lines=len(lines), columns=len(layout.names))
            table = _read_delimited(layout, options, verbatim)
    if not len(table):
        raise metadata.make_error("no data rows follow the header; add them", metadata.header_line)
    names = [name or f"(column {number})" for number, name in enumerate(table.columns, 1)]
    unnamed = metadata.unnamed_columns = set(names) - set(table.columns)
    table.columns = pd.Index(names)
    table = table.drop(columns=[name for name in unnamed if not any(map(format_cell, table[name]))])
    table.attrs = {"lwrdg": metadata}
    if layout and not (keep_all_rows or verbatim):
        table = drop_summary_rows(table, metadata, options.decimal)
    return table if verbatim else wrap_frame(table)


def _read_bytes(path: Path) -> bytes:
    """Return the decompressed content. The file is read once, so it may be a pipe."""
    content = io.BytesIO()
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while content.write(file.read(2**20)):
                check_size(path, bytes=content.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: not a complete gzip file ({error}); compress it again") from error
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path") from error
    return content.getvalue()


def _decode_lines(content: bytes, encoding: str | None, metadata: TableMetadata) -> list[str]:
    import chardet  # a run whose results are stored reads no text

    if not encoding:
        sample = content.translate(_ASCII_MASK)
        encoding = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample) + 1)["encoding"]
        if not encoding:
            raise metadata.make_error("not a text file; save it as CSV, xlsx or ARFF, or add --encoding")
        if not encoding.lower().startswith(("utf", "ascii")):
            metadata.notes.append(f"decoded as {encoding} (--encoding overrides it)")
    try:
        lines = list(islice(io.TextIOWrapper(io.BytesIO(content), encoding), LIMITS["lines"] + 1))
    except LookupError as error:
        raise UserError(f"--encoding {encoding!r} is unknown; use a name such as utf-8 or cp1252") from error
    except UnicodeError as error:
        raise metadata.make_error(f"not all of it is {encoding} text; use --encoding") from error
    if not any(map(str.strip, lines)):
        raise metadata.make_error("the file is empty; it needs a header and rows")
    check_size(metadata.path, lines=len(lines), characters=max(map(len, lines)) - 1)
    for number, line in enumerate(lines, 1):
        if "\0" in line or "\x1e" in line or "\x1f" in line:
            raise metadata.make_error("holds bytes that are not text; use --encoding", number)
    return [lines[0].removeprefix("\ufeff"), *lines[1:]]


def _choose_delimiter(lines: list[str], delimiter: str | None, metadata: TableMetadata) -> str:
    if delimiter:
        character = {"tab": "\t", r"\t": "\t", "space": " "}.get(delimiter, delimiter)
        if len(character) > 1 or character in '"\r\n':
            raise UserError(f"--delimiter {delimiter!r} is invalid; give one character, 'tab' or 'space'")
        return character
    from clevercsv import Detector  # slow to import

    uncommented = [line for line in lines[: 10 * HEAD_ROW_COUNT] if not line.startswith("#")]
    sample = "".join((uncommented if len(uncommented) > 1 else lines)[:HEAD_ROW_COUNT])[:_MAX_SAMPLE_LENGTH]
    closing_quote = '"' if sample.count('"') % 2 else ""  # else a cut cell's spaces pass for delimiters
    if not (dialect := Detector().detect(sample + closing_quote, delimiters=_DELIMITERS)):
        raise metadata.make_error("cannot tell what separates the columns; add --delimiter", 1)
    return dialect.delimiter or "\t"  # a single column has none


def _iter_text_rows(lines: list[str], metadata: TableMetadata) -> Iterator[Row]:
    """Split the lines into cells. `pandas.read_csv` reports neither line numbers nor short rows."""
    csv.field_size_limit(max(csv.field_size_limit(), LIMITS["characters"]))
    reader = csv.reader(lines, delimiter=metadata.delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line:  # a cell holds a line break, or a quote is never closed
                next(csv.reader(lines[line - 1 : reader.line_num], reader.dialect, strict=True))
            yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        hint = "close its quote just before the delimiter, and double any quote inside it"
        raise metadata.make_error(f"a quoted cell does not end ({error}); {hint}", line) from error


def _read_delimited(layout: Layout, options: ColumnOptions, verbatim: bool) -> pd.DataFrame:
    """Convert the data rows to numbers where a column starts with plain ones, and otherwise to text."""
    metadata = layout.metadata
    metadata.decimals = options.decimal or find_decimals(cell for row in layout.head for cell in row.cells)
    decimal = metadata.decimals or ("" if metadata.delimiter == ";" else ".")
    markers = {}
    if len(decimal) == 1 and not verbatim and not options.date_format:
        text_keys = set(map(make_name_key, [*options.nominal, options.group or ""]))
        plain_number = re.compile(rf"[-+]?(?=[\d{decimal}])(0|[1-9]\d*)?([{decimal}]\d+)?([eE][-+]\d+)?")
        for index, name in enumerate(layout.names):
            cells = {row.get_cell(index) for row in layout.head}.difference(MISSING_MARKERS, options.missing)
            if cells and make_name_key(name) not in text_keys and all(map(plain_number.fullmatch, cells)):
                markers[index] = [*MISSING_MARKERS, *options.missing]
    return convert_rows(layout.iter_data_rows(), layout.names, markers, decimal[:1] or ".")


def _read_sheet(content: bytes, metadata: TableMetadata) -> list[list]:
    """Return the rows of the visible sheet with most expected names; of equals, the first with a table."""

    def rank_sheet(sheet: CalamineSheet) -> tuple[int, bool]:
        head = sheet.to_python(nrows=HEAD_ROW_COUNT)
        wide_rows = [cells for cells in head if len(cells) - cells.count("") > 1]
        return metadata.count_names(map(format_cell, chain.from_iterable(head))), len(wide_rows) > 1

    try:
        is_ods = content.startswith(b"PK") and _check_archive(ZipFile(io.BytesIO(content)), metadata)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        entries = [entry for entry in book.sheets_metadata if entry.typ == SheetTypeEnum.WorkSheet]
        names = [entry.name for entry in entries if entry.visible == SheetVisibleEnum.Visible]
        sheets = [book.get_sheet_by_name(name, load_merged_cells=not is_ods) for name in names]
        sheet = max(sheets, key=rank_sheet)
        check_size(metadata.path, lines=sheet.total_height, columns=sheet.total_width)
        rows = sheet.to_python(skip_empty_area=False)
        for (top, left), (bottom, _) in () if is_ods else sheet.merged_cell_ranges:
            for cells in rows[top + 1 : bottom + 1]:
                cells[left : left + 1] = rows[top][left : left + 1]
    except UserError, KeyboardInterrupt:
        raise
    except BaseException as error:  # the zip and XML readers raise any type, and a Rust panic is no Exception
        raise metadata.make_error("not a readable workbook; save it again as xlsx or CSV") from error
    if len(entries) > 1:
        metadata.notes.append(f"read the sheet {sheet.name!r}")
    return rows


def _check_archive(archive: ZipFile, metadata: TableMetadata) -> bool:
    """Reject what calamine would misread, or allocate for empty cells. Return whether the format is ods."""
    check_size(metadata.path, bytes=sum(part.file_size for part in archive.infolist()))
    parts = {name: archive.read(name) for name in archive.namelist()}
    if re.search(rb'number-rows-spanned="(?!1")', parts.get("content.xml", b"")):
        raise metadata.make_error("cells that are merged over rows cannot be read from ods; save it as xlsx")
    for part in (part for name, part in parts.items() if "worksheets/" in name):
        cells = _FILLED_CELL.findall(part)
        height = max((int(row) for _, row in cells), default=0)
        letters = max({column.rjust(3) for column, _ in cells}, default=b"").strip().decode()
        width = sum((int(letter, 36) - 9) * 26**power for power, letter in enumerate(reversed(letters)))
        check_size(metadata.path, lines=height, columns=width)
        if height * width > max(_MAX_EMPTY_CELLS, 100 * len(cells)):
            extent = f"{len(cells):,} filled cells, but extends to row {height:,} and column {letters}"
            raise metadata.make_error(f"a sheet has {extent}; delete the stray cells, or save it as CSV")
        # A program that cannot calculate saves no value, or 0 for every formula.
        cell_by_value = {value: cell for cell, value in reversed(_FORMULA_CELL.findall(part))}
        are_zeros = set(cell_by_value) == {b"0"} and b"fullCalcOnLoad" in parts["xl/workbook.xml"]
        if cell := cell_by_value.get(b"0" if are_zeros else b""):
            hint = "open the workbook in a spreadsheet program and save it"
            raise metadata.make_error(f"cell {cell.decode()} holds a formula with no saved value; {hint}")
    return "content.xml" in parts


def _read_parquet(content: bytes, metadata: TableMetadata) -> pd.DataFrame:
    """Read Parquet, in which a row's line is its number from 1."""
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise metadata.make_error("Parquet needs pyarrow; run `pip install pyarrow`") from error
    try:
        file = parquet.ParquetFile(io.BytesIO(content))
        byte_count = sum(file.metadata.row_group(row).total_byte_size for row in range(file.num_row_groups))
        check_size(metadata.path, lines=file.metadata.num_rows, columns=len(file.schema), bytes=byte_count)
        table = file.read().to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except (ArrowException, OSError) as error:
        raise metadata.make_error("not a readable Parquet file; save it again") from error
    metadata.header_line = 1
    for index, field in enumerate(file.schema_arrow):
        if field.type.num_fields:  # lists and structs become text
            table.isetitem(index, table.iloc[:, index].map(str, na_action="ignore"))
    names = table.columns.str.replace(r"^__index_level_.*", "", regex=True)  # pandas' index has no name
    return table.set_axis(names.str.strip(), axis=1).set_axis(table.index + 1)

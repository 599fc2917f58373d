"""Streaming readers of prompt tables: CSV, TSV, Excel workbooks and Parquet."""

import csv
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from saco.core.errors import SacoError
from saco.prompts.records import (
    MAX_LINES,
    MAX_PROMPTS,
    PROMPT_COLUMNS,
    TOO_MANY_PROMPTS,
    VALUE_COLUMNS,
    Records,
    normalize_column,
    read_lines,
)

HEADER_SEARCH_ROWS = 20  # non-blank ones
MAX_UNCOMPRESSED_BYTES = 256 * 2**20
MAX_EXACT_EXCEL_NUMBER = 10**15
PARQUET_BATCH_SIZE = 64
NO_HEADER = "no column is headed 'prompt'. Add that header, or save one prompt per line as .txt."
Rows = Iterator[tuple[int, list[str]]]  # the cells of each non-blank row, with the line on which it starts


class _QuotingError(SacoError):
    """The text does not follow CSV's quoting rules."""


class _Header(NamedTuple):
    line: int
    names: list[str]
    separator: str

    def compute_fitness(self) -> tuple[int, int, int, int]:
        """Return a sort key that is highest for the most likely header.

        A title above the header may itself read "Prompts", and the wrong separator finds fewer columns.
        """
        precedence = min(PROMPT_COLUMNS.index(name) for name in self.names if name in PROMPT_COLUMNS)
        named_column_count = sum(1 for name in self.names if name)
        return -precedence, named_column_count, len(self.names), -self.line


def _find_header_candidates(rows: Rows, separator: str = "") -> list[_Header]:
    candidates = []
    with suppress(_QuotingError):  # with a wrong separator, a quoted field may never end
        for line, cells in islice(rows, HEADER_SEARCH_ROWS):
            names = [normalize_column(cell) for cell in cells]
            if set(names) & set(PROMPT_COLUMNS):
                candidates.append(_Header(line, names, separator))
    return candidates


def _check_unique_columns(names: list[str], location: str) -> None:
    for name in VALUE_COLUMNS:
        if names.count(name) > 1:
            raise SacoError(f"{location}two columns are headed {name!r}.")


def _select_header(candidates: list[_Header]) -> _Header:
    if not candidates:
        raise SacoError(NO_HEADER)
    header = max(candidates, key=_Header.compute_fitness)
    _check_unique_columns(header.names, f"line {header.line}: ")
    return header


def _convert_rows(rows: Rows, names: list[str]) -> Records:
    """Key each row's cells by `names`, and skip repetitions of the header."""
    for line, cells in rows:
        is_header = len(cells) == len(names) and all(
            normalize_column(cell) == name for cell, name in zip(cells, names, strict=True)
        )
        if not is_header:
            yield line, dict(zip(names, cells + [""] * len(names), strict=False))


def _parse_quoted_rows(lines: Iterable[str], header: _Header, strict: bool = True) -> Rows:
    """Parse the `lines` below `header.line`."""
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in islice(lines, header.line, None):
            row_lines.append(line)
            yield line

    line_number = header.line + 1
    try:
        for cells in csv.reader(record_lines(), delimiter=header.separator, skipinitialspace=True, strict=strict):
            if "".join(cells).strip():
                # With one column, a comma can only be part of the prompt.
                is_quoted = row_lines[0].lstrip().startswith('"')
                is_split = len(header.names) == 1 and len(cells) > 1 and not is_quoted
                yield line_number, row_lines[:1] if is_split else cells
            line_number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise _QuotingError(f"line {line_number}: {error}. Is a quotation mark unpaired?") from error


def _parse_unquoted_rows(lines: Iterable[str], header: _Header) -> Rows:
    for line_number, line in islice(enumerate(lines, start=1), header.line, None):
        if line.strip():
            yield line_number, line.removesuffix("\n").split("\t")


def _is_unquoted_tsv(path: Path, header: _Header) -> bool:
    """Many TSV files quote nothing: each line is a row, and its quotation marks belong to the text."""
    try:
        for _ in islice(_parse_quoted_rows(read_lines(path), header), MAX_PROMPTS + 1):
            pass
    except _QuotingError:
        rows = islice(_parse_unquoted_rows(read_lines(path), header), MAX_PROMPTS + 1)
        return all(len(cells) == len(header.names) for _, cells in rows)
    return False


def read_delimited(path: Path, separators: str) -> Records:
    """Read a CSV or TSV file. `separators` are the candidates, in order of preference."""
    candidates = []
    for separator in separators:
        rows = _parse_quoted_rows(read_lines(path), _Header(0, [], separator), strict=False)
        candidates += _find_header_candidates(rows, separator)
    header = _select_header(candidates)
    is_unquoted = header.separator == "\t" and _is_unquoted_tsv(path, header)
    parse_rows = _parse_unquoted_rows if is_unquoted else _parse_quoted_rows

    def check_cell_counts(rows: Rows) -> Rows:
        for line, cells in rows:
            if "".join(cells[len(header.names) :]).strip():
                raise SacoError(f"line {line} has more cells than the header. Put its prompt in quotation marks.")
            yield line, cells

    return _convert_rows(check_cell_counts(parse_rows(read_lines(path), header)), header.names)


@contextmanager
def _translate_errors(format_name: str) -> Iterator[None]:
    """Wrap a library's parser, whose errors share no base class and may quote a prompt."""
    try:
        yield
    except (SacoError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:
        raise SacoError(f"it is damaged, encrypted or not {format_name} ({type(error).__name__}).") from None


def _check_uncompressed_size(byte_count: int) -> None:
    if byte_count > MAX_UNCOMPRESSED_BYTES:
        raise SacoError(f"it is larger than {MAX_UNCOMPRESSED_BYTES // 2**20} MiB when uncompressed.")


def _read_sheet_rows(sheet: Any) -> Rows:
    from openpyxl.utils.escape import unescape

    def format_cell(value: Any) -> str:
        if isinstance(value, int | float) and abs(value) >= MAX_EXACT_EXCEL_NUMBER:
            return f"{value:.5E}"  # Excel has rounded it to 15 digits, so it must not pass for an exact seed
        return "" if value is None else unescape(str(value)).replace("\r\n", "\n")

    sheet.reset_dimensions()  # some writers declare a smaller range than they fill
    for row_number, values in enumerate(islice(sheet.iter_rows(values_only=True), MAX_LINES), start=1):
        cells = [format_cell(value) for value in values]
        if "".join(cells).strip():
            yield row_number, cells


def _select_sheet(workbook: Any) -> tuple[Any, _Header]:
    """Return the only visible sheet that has a prompt column, and its header."""
    tables = []
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            candidates = _find_header_candidates(_read_sheet_rows(sheet))
            if candidates:
                tables.append((sheet, candidates))
    if not tables:
        raise SacoError(NO_HEADER)
    if len(tables) > 1:
        titles = ", ".join(repr(sheet.title) for sheet, _ in tables)
        raise SacoError(f"the sheets {titles} each have a prompt column. Hide or delete all but one.")
    [(sheet, candidates)] = tables
    return sheet, _select_header(candidates)


def read_xlsx(path: Path) -> Records:
    """Read the one visible sheet that has a prompt column. A formula gives its cached value."""
    import openpyxl

    with _translate_errors("an Excel workbook"):
        with zipfile.ZipFile(path) as archive:
            _check_uncompressed_size(sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook):
            sheet, header = _select_sheet(workbook)
            rows = ((line, cells) for line, cells in _read_sheet_rows(sheet) if line > header.line)
            yield from _convert_rows(rows, header.names)


def read_parquet(path: Path) -> Records:
    """Decode only the `VALUE_COLUMNS`. The others, such as embedded images, appear with the value None."""
    from pyarrow.parquet import ParquetFile

    with _translate_errors("a Parquet file"), ParquetFile(path) as file:
        names = list(map(normalize_column, file.schema_arrow.names))
        if not set(names) & set(PROMPT_COLUMNS):
            raise SacoError(NO_HEADER)
        _check_unique_columns(names, "")
        columns = [name for name in file.schema_arrow.names if normalize_column(name) in VALUE_COLUMNS]
        chunks = [
            chunk
            for group in map(file.metadata.row_group, range(file.num_row_groups))
            for chunk in map(group.column, range(group.num_columns))
            if chunk.path_in_schema.partition(".")[0] in columns
        ]
        # The values include the items of lists, of which one row can hold any number.
        if sum(chunk.num_values for chunk in chunks) > MAX_PROMPTS * len(columns):
            raise SacoError(TOO_MANY_PROMPTS)
        _check_uncompressed_size(sum(chunk.total_uncompressed_size for chunk in chunks))
        rows = (row for batch in file.iter_batches(PARQUET_BATCH_SIZE, columns=columns) for row in batch.to_pylist())
        for row_number, row in enumerate(rows, start=1):
            yield row_number, dict.fromkeys(names) | {normalize_column(name): value for name, value in row.items()}

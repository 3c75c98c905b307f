"""The cells of an .xlsx sheet, as text."""

import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..messages import UserError, say
from .table import Date, key_of

MAX_SHEET_CELLS = 20_000_000
_MAX_TEXT_BYTES = 2**28
_BLOCK_BYTES = 2**22
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})([0-9]+)"[^>]*(?<!/)>(?!</c>)')
Cells = dict[int, list[tuple[int, Any]]]


def _too_large(path: str) -> UserError:
    return UserError(f"{path} spans over {MAX_SHEET_CELLS:,} cells, the limit for a sheet. Save it as CSV or Parquet.")


def _blocks_of_cells(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[tuple[bytes, int]]:
    """A sheet's XML, cut where a cell begins, with the number of filled cells in each piece."""
    rest = b""
    with archive.open(member) as file:
        while block := rest + file.read(_BLOCK_BYTES):
            cut = last if (last := block.rfind(b"<c ")) > 0 else len(block)
            piece, rest = block[:cut], block[cut:]
            yield piece, piece.count(b"</c>") - piece.count(b'"></c>')


def _check_size(path: str, archive: zipfile.ZipFile) -> None:
    """Refuse from the archive's own sizes, or by counting cells, before any is parsed."""
    for member in archive.infolist():
        if "worksheets/" not in member.filename:
            if member.filename.endswith(".xml") and member.file_size > _MAX_TEXT_BYTES:
                raise UserError(f"{path} holds over {_MAX_TEXT_BYTES:,} bytes of text, the limit. Save it as CSV.")
        elif member.file_size > 100 * MAX_SHEET_CELLS:
            raise _too_large(path)
        elif member.file_size > 10 * MAX_SHEET_CELLS:
            counts = itertools.accumulate(count for _, count in _blocks_of_cells(archive, member))
            if any(count > MAX_SHEET_CELLS for count in counts):
                raise _too_large(path)


def _extent(archive: zipfile.ZipFile) -> dict[str, int]:
    """The last row and column that any sheet fills, where its cells say so. Parsing the blanks beyond is slow."""
    from openpyxl.utils import column_index_from_string

    height = width = 0
    for member in archive.infolist():
        for block, count in _blocks_of_cells(archive, member) if "worksheets/" in member.filename else ():
            if count and len(places := _FILLED_CELL.findall(block)) != count:
                return {}
            if count:
                letters, numbers = map(set, zip(*places, strict=True))
                height = max(height, *map(int, numbers))
                width = max(width, *(column_index_from_string(own.decode()) for own in letters))
    # openpyxl pads every row, empty ones too, to the width that it is given.
    return {} if not height else {"max_row": height} | ({"max_col": width} if height * width <= MAX_SHEET_CELLS else {})


def _filled(sheet: Any, extent: dict[str, int]) -> Cells:
    """The cells that hold something, by row. Blanks that are only formatted may reach the sheet's far corner."""
    sheet.reset_dimensions()
    rows = {}
    for number, row in enumerate(sheet.iter_rows(values_only=True, **extent)):
        if count := len(row) - row.count(None):
            rows[number] = list(itertools.islice((pair for pair in enumerate(row) if pair[1] is not None), count))
    return rows


def _chosen(path: str, sheets: dict[str, Cells], name: str) -> str:
    used = [title for title, rows in sheets.items() if rows]
    wanted = [title for title in used if key_of(name or title) == key_of(title)]
    tables = [title for title in wanted if any(len(row) > 1 for row in sheets[title].values())]
    if len(wanted) > 1 and len(tables) == 1:
        say(f"{path}: reading the sheet {tables[0]!r}, since the others have a single column.")
        wanted = tables
    if len(wanted) != 1:
        raise UserError(f"{path} has the sheets {used}. Choose one with --sheet NAME." if used else f"{path} is empty.")
    return wanted[0]


def _is_formula(value: object) -> bool:
    return value.startswith("=") if isinstance(value, str) else type(value).__name__.endswith("Formula")


def _calculate(path: str, cells: np.ndarray, sheet: Any, stale: bool) -> None:
    """Put the saved values in place of the formulas. A `stale` workbook asks to be calculated when it is opened."""
    advice = "Open the workbook in a spreadsheet and save it."
    results = []
    for i, row in enumerate(sheet.iter_rows(max_row=len(cells), max_col=cells.shape[1])):
        for j, cell in enumerate(row):
            if _is_formula(formula := cells[i, j]) and cell.value != formula:
                if cell.value is None and cell.data_type != "str":
                    raise UserError(
                        f"{path}, cell {cell.coordinate}: the formula {formula} has no saved value. {advice}"
                    )
                cells[i, j] = cell.value
                results.append(cell)
    calculated = {cell.column for cell in results if cell.value != 0}
    if stale and (zero := next((cell for cell in results if cell.column not in calculated), None)) is not None:
        raise UserError(f"{path}: formulas, from cell {zero.coordinate} on, were never calculated and hold 0. {advice}")


def sheet_cells(path: str, name: str, decimal: str) -> np.ndarray:
    import openpyxl  # pandas would turn an error such as #DIV/0! into an empty cell
    from openpyxl.utils.escape import unescape

    def text(value: object) -> str:
        if isinstance(value, datetime.date):
            return Date(value)
        if isinstance(value, bool):
            return str(value).upper()  # as a spreadsheet shows it
        if isinstance(value, float):
            return repr(value).replace(".", decimal)
        return "" if value is None else unescape(str(value))

    content = io.BytesIO(Path(path).read_bytes())
    try:
        with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(content) as archive:  # of styles and extensions
            _check_size(path, archive)
            book = openpyxl.load_workbook(content, read_only=True)
            extent = _extent(archive)
            sheets = {
                sheet.title: _filled(sheet, extent)
                for sheet in book.worksheets
                if sheet.sheet_state == "visible" or name
            }
            title = _chosen(path, sheets, name)
            rows = sheets[title]
            if (height := max(rows) + 1) * (width := max(row[-1][0] for row in rows.values()) + 1) > MAX_SHEET_CELLS:
                raise _too_large(path)
            cells = np.full((height, width), None, object)
            for i, row in rows.items():
                for j, value in row:
                    cells[i, j] = value
            if any(_is_formula(value) for row in rows.values() for _, value in row):
                settings = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""
                saved = openpyxl.load_workbook(content, read_only=True, data_only=True)[title]
                _calculate(path, cells, saved, bool(re.search(rb'fullCalcOnLoad="(1|true)"', settings)))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError, TypeError) as error:
        raise UserError(f"{path} is truncated, or is not an .xlsx workbook: {error}.") from None
    return np.asarray(np.frompyfunc(text, 1, 1)(cells))

"""Read the cells of one sheet of an .xlsx workbook, as text.

A workbook is a zip archive of XML. openpyxl parses it, and is slow on large sheets and on blank cells that are only
formatted. So the raw XML is scanned first, to refuse a huge sheet and to find where the filled cells end. pandas is not
used, since it would turn an error such as #DIV/0! into an empty cell.
"""

import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..messages import UserError, say
from .table import DateText, key_of

MAX_SHEET_CELLS = 20_000_000
# This limits each XML file that is not a sheet, such as the one of shared strings.
_MAX_TEXT_BYTES = 2**28
# A sheet's XML is scanned this many bytes at a time.
_BLOCK_BYTES = 2**22
# This matches the XML of a cell that holds something, and captures its column's letters and its row's number.
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})([0-9]+)"[^>]*(?<!/)>(?!</c>)')
#: The (column, value) pairs of a sheet's filled cells, by row. Rows and columns count from 0.
_FilledCells: TypeAlias = dict[int, list[tuple[int, Any]]]


def read_sheet(path: str, sheet_name: str, decimal: str) -> np.ndarray:
    """Return a sheet's cells as a grid of text, in which numbers have this decimal mark.

    If `sheet_name` is "", the sheet is chosen among the visible ones by `_choose_sheet`, which may print a message. A
    formula gives the result that was saved with it.
    """
    from openpyxl.utils.escape import unescape

    def as_text(value: object) -> str:
        if isinstance(value, datetime.date):
            return DateText(value)  # This is a str that can be written back as a date.
        if isinstance(value, bool):
            return str(value).upper()  # That is how a spreadsheet shows it.
        if isinstance(value, float):
            return repr(value).replace(".", decimal)
        return "" if value is None else unescape(str(value))

    content = io.BytesIO(Path(path).read_bytes())
    try:
        # openpyxl warns of styles and extensions, which do not matter here.
        with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(content) as archive:
            values = _read_values(path, content, archive, sheet_name)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError, TypeError) as error:
        raise UserError(f"{path} is truncated, or is not an .xlsx workbook: {error}.") from None
    return np.asarray(np.frompyfunc(as_text, nin=1, nout=1)(values))


def _read_values(path: str, content: io.BytesIO, archive: zipfile.ZipFile, sheet_name: str) -> np.ndarray:
    """Return the chosen sheet as a grid of Python values, with None for a blank, and the saved result for a formula."""
    import openpyxl

    _check_size(path, archive)
    book = openpyxl.load_workbook(content, read_only=True)
    extent = _filled_extent(archive)
    sheets = {
        sheet.title: _filled_cells(sheet, extent)
        for sheet in book.worksheets
        if sheet.sheet_state == "visible" or sheet_name
    }
    title = _choose_sheet(path, sheets, sheet_name)
    rows = sheets[title]
    n_rows = max(rows) + 1
    n_columns = max(column for cells in rows.values() for column, _ in cells) + 1
    if n_rows * n_columns > MAX_SHEET_CELLS:
        raise _too_large_error(path)
    values = np.full((n_rows, n_columns), None, object)
    for row, cells in rows.items():
        for column, value in cells:
            values[row, column] = value
    if any(_is_formula(value) for cells in rows.values() for _, value in cells):
        settings = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""
        is_stale = bool(re.search(rb'fullCalcOnLoad="(1|true)"', settings))
        saved_sheet = openpyxl.load_workbook(content, read_only=True, data_only=True)[title]
        _replace_formulas(path, values, saved_sheet, is_stale)
    return values


def _too_large_error(path: str) -> UserError:
    return UserError(f"{path} spans over {MAX_SHEET_CELLS:,} cells, the limit for a sheet. Save it as CSV or Parquet.")


def _pieces_of_xml(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[tuple[bytes, int]]:
    """Yield a sheet's XML in pieces that are cut where a cell begins, each with its count of filled cells."""
    rest = b""
    with archive.open(member) as file:
        while block := rest + file.read(_BLOCK_BYTES):
            last_cell = block.rfind(b"<c ")
            cut = last_cell if last_cell > 0 else len(block)
            piece, rest = block[:cut], block[cut:]
            # `</c>` closes a cell. In `<c r="A1" s="2"></c>` it directly follows the last attribute, so that cell is
            # empty and is subtracted. An empty cell written as `<c r="A1"/>` is never counted.
            yield piece, piece.count(b"</c>") - piece.count(b'"></c>')


def _check_size(path: str, archive: zipfile.ZipFile) -> None:
    """Raise if the workbook is too large, before any cell is parsed. A cell takes some 10 to 100 bytes of XML.

    So a sheet's size in bytes settles the matter, unless it is 10 to 100 times the maximum number of cells. The cells
    are then counted. The other XML files, such as the shared strings, have a maximum size in bytes.
    """
    for member in archive.infolist():
        if "worksheets/" not in member.filename:
            if member.filename.endswith(".xml") and member.file_size > _MAX_TEXT_BYTES:
                raise UserError(f"{path} holds over {_MAX_TEXT_BYTES:,} bytes of text, the limit. Save it as CSV.")
        elif member.file_size > 100 * MAX_SHEET_CELLS:
            raise _too_large_error(path)
        elif member.file_size > 10 * MAX_SHEET_CELLS:
            counts = itertools.accumulate(count for _, count in _pieces_of_xml(archive, member))
            if any(count > MAX_SHEET_CELLS for count in counts):
                raise _too_large_error(path)


def _filled_extent(archive: zipfile.ZipFile) -> dict[str, int]:
    """Return the last row and column that any sheet fills, as the `max_row` and `max_col` of `iter_rows`.

    Return {} if no cell is filled, or if the cells' addresses cannot be found. `max_col` is left out if the rectangle
    would have over `MAX_SHEET_CELLS` cells.
    """
    from openpyxl.utils import column_index_from_string

    n_rows = n_columns = 0
    for member in archive.infolist():
        if "worksheets/" not in member.filename:
            continue
        for piece, count in _pieces_of_xml(archive, member):
            if not count:
                continue
            addresses = _FILLED_CELL.findall(piece)
            if len(addresses) != count:  # Some cells do not say where they are.
                return {}
            column_letters, row_numbers = map(set, zip(*addresses, strict=True))
            n_rows = max(n_rows, *map(int, row_numbers))
            n_columns = max(n_columns, *(column_index_from_string(letters.decode()) for letters in column_letters))
    if not n_rows:
        return {}
    # openpyxl pads every row, empty ones too, to the last column that it is given.
    if n_rows * n_columns > MAX_SHEET_CELLS:
        return {"max_row": n_rows}
    return {"max_row": n_rows, "max_col": n_columns}


def _filled_cells(sheet: Any, extent: dict[str, int]) -> _FilledCells:
    """Return the cells that hold something. Blanks that are only formatted may reach the sheet's far corner."""
    sheet.reset_dimensions()  # Ignore the size that the sheet declares, which may be wrong.
    rows = {}
    for row, values in enumerate(sheet.iter_rows(values_only=True, **extent)):
        n_filled = len(values) - values.count(None)
        if n_filled:
            filled = ((column, value) for column, value in enumerate(values) if value is not None)
            rows[row] = list(itertools.islice(filled, n_filled))  # This stops before the blanks at the row's end.
    return rows


def _choose_sheet(path: str, sheets: dict[str, _FilledCells], sheet_name: str) -> str:
    """Return the title of the one non-empty sheet to read, or raise if there is not exactly one.

    A `sheet_name` is matched without regard to case, and "" matches every sheet. If several match, but only one has a
    row with two or more filled cells, that one is chosen, and a message tells the user.
    """
    non_empty = [title for title, rows in sheets.items() if rows]
    matching = [title for title in non_empty if not sheet_name or key_of(sheet_name) == key_of(title)]
    multi_column = [title for title in matching if any(len(cells) > 1 for cells in sheets[title].values())]
    if len(matching) > 1 and len(multi_column) == 1:
        say(f"{path}: reading the sheet {multi_column[0]!r}, since the others have a single column.")
        matching = multi_column
    if len(matching) != 1:
        raise UserError(
            f"{path} has the sheets {non_empty}. Choose one with --sheet NAME." if non_empty else f"{path} is empty."
        )
    return matching[0]


def _is_formula(value: object) -> bool:
    # openpyxl gives a plain formula as text, and others as an ArrayFormula or a DataTableFormula.
    return value.startswith("=") if isinstance(value, str) else type(value).__name__.endswith("Formula")


def _replace_formulas(path: str, values: np.ndarray, saved_sheet: Any, is_stale: bool) -> None:
    """Put the saved results in place of the formulas in `values`, or raise if they were never calculated.

    `saved_sheet` is the same sheet, loaded with results in place of formulas. `is_stale` says that the workbook asks to
    be recalculated when it is opened. Libraries that write such workbooks save 0 as every result, so a column whose
    formulas all hold 0 is then refused.
    """
    advice = "Open the workbook in a spreadsheet and save it."
    formula_cells = []
    for row, cells in enumerate(saved_sheet.iter_rows(max_row=len(values), max_col=values.shape[1])):
        for column, cell in enumerate(cells):
            formula = values[row, column]
            # Text that merely starts with "=" reads the same both ways.
            if _is_formula(formula) and cell.value != formula:
                # A formula whose result is empty text has no value either, but has the type "str".
                if cell.value is None and cell.data_type != "str":
                    raise UserError(
                        f"{path}, cell {cell.coordinate}: the formula {formula} has no saved value. {advice}"
                    )
                values[row, column] = cell.value
                formula_cells.append(cell)
    calculated_columns = {cell.column for cell in formula_cells if cell.value != 0}
    zeros = [cell for cell in formula_cells if cell.column not in calculated_columns]
    if is_stale and zeros:
        raise UserError(
            f"{path}: formulas, from cell {zeros[0].coordinate} on, were never calculated and hold 0. {advice}"
        )

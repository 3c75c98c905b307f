"""Read a table as people save it, or say what is ambiguous about it."""

import argparse
import csv
import io
import itertools
import os
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .messages import UserError, say
from .table import Table, key_of, tidy

_DELIMITERS = (",", ";", "\t", "|")
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")
MAX_SHEET_CELLS = 20_000_000


class _Flags:
    """The reading flags as they apply to one file. FILE=VALUE wins over a bare value."""

    def __init__(self, path: str, options: argparse.Namespace) -> None:
        self.path, self.options = path, options

    def text(self, name: str, default: str = "") -> str:
        given = getattr(self.options, name)
        pairs = [entry.partition("=")[::2] for entry in given if os.path.isfile(entry.partition("=")[0])]
        own = [value for file, value in pairs if os.path.samefile(file, self.path)]
        bare = [entry for entry in given if not os.path.isfile(entry.partition("=")[0])]
        return (own or bare or [default])[-1]

    def count(self, name: str) -> int:
        if not (text := self.text(name, "0")).isdecimal():
            raise UserError(f"Expected a count, or FILE=COUNT, after --{name.replace('_', '-')}; got {text!r}.")
        return int(text)

    def character(self, name: str, default: str = "") -> str:
        text = self.text(name, default)
        if len(text := "\t" if text in ("tab", "\\t") else text) > 1 or text.isalnum():
            raise UserError(f"Expected one punctuation mark, or FILE=MARK, after --{name}; got {text!r}.")
        return text or default


def read_table(path: str, options: argparse.Namespace) -> Table:
    flags, suffix = _Flags(path, options), Path(path).suffix.lower()
    if suffix == ".npy":
        return _read_npy(path)
    decimal, thousands = flags.character("decimal", "."), flags.character("thousands")
    if decimal == thousands:
        raise UserError(f"--decimal and --thousands are both {decimal!r} for {path}. They must differ.")
    if suffix in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is a {suffix} file, which this command cannot read. Save it as .xlsx or CSV.")
    if suffix in (".parquet", ".pq"):
        table = _read_parquet(path)
    else:
        cells = _sheet_cells(path, flags, decimal) if suffix in (".xlsx", ".xlsm") else _text_cells(path, flags)
        table = Table(path, *_split_header(path, cells, flags), decimal, thousands)
    if len(table) == 0:
        raise UserError(f"{path} has a header and no rows.")
    return table


def _read_npy(path: str) -> Table:
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is truncated, or is not a .npy file of numbers: {error}.") from None
    if array.ndim not in (1, 2) or array.size == 0 or array.dtype.kind not in "biuf":
        raise UserError(f"Expected rows of real numbers in {path}; got {array.dtype} of shape {array.shape}.")
    array = array.reshape(len(array), -1)
    columns = {f"x{j + 1}": array[:, j] for j in range(array.shape[1])}
    return Table(path, {key: key for key in columns}, columns, array=array)


def _read_parquet(path: str) -> Table:
    with open(path, "rb") as file:
        try:
            frame = pd.read_parquet(file)
        except (ValueError, OSError) as error:
            raise UserError(f"{path} is truncated, or is not a Parquet file: {error}") from None
    if frame.shape[1] == 0:
        raise UserError(f"{path} has no columns.")
    frame = frame.reset_index(drop=not any(frame.index.names)).dropna(how="all")

    def cells(column: Any) -> np.ndarray:
        if column.dtype.kind in "iuf":
            return column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
        return np.where(column.isna(), "", column.astype(object).map(str).to_numpy(object))

    names = _keyed(path, [str(name) for name in frame.columns])
    return Table(path, names, {key: cells(frame.iloc[:, j]) for j, key in enumerate(names)})


def _text_cells(path: str, flags: _Flags) -> np.ndarray:
    encoding = flags.text("encoding", "utf-8")
    try:
        text = Path(path).read_text(encoding).removeprefix("\ufeff")
    except LookupError:
        raise UserError(f"There is no text encoding called {encoding!r}.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(
            f"{path} is not {encoding} text. Save it as CSV UTF-8, or name its encoding: --encoding {path}=cp1252 for "
            f"Excel's plain CSV, or --encoding {path}=utf-16 for its Unicode text. A workbook must end in .xlsx."
        )
    skip = flags.count("skip_rows")
    body = text.split("\n", skip)[skip] if text.count("\n") >= skip else ""
    if not body.strip():
        raise UserError(f"{path} is empty.")
    hint = re.match(r"sep=(.)\n", body)  # Excel's way to name the delimiter

    def widths(delimiter: str) -> list[int]:
        return [
            len(row) for row in itertools.islice(filter(None, csv.reader(io.StringIO(body), delimiter=delimiter)), 200)
        ]

    def fit(delimiter: str) -> tuple[int, int]:
        """How many lines have the commonest width above one. Decimal commas split the rows but not the header."""
        counts = [width for width in widths(delimiter) if width > 1]
        return max(((counts.count(width), width) for width in set(counts)), default=(0, 0))

    try:
        delimiter = flags.character("delimiter") or (hint[1] if hint else max(_DELIMITERS, key=fit))
        body = body[hint.end() - 1 :] if hint else body
        frame = pd.read_csv(
            io.StringIO("\n" * skip + body),
            sep=delimiter,
            names=range(max(widths(delimiter), default=1) + 1),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=delimiter != " ",
        )
    except (csv.Error, pd.errors.ParserError) as error:
        raise UserError(
            f"{path} has a row that is too long or a quote that is not closed: {str(error).strip()}"
        ) from None
    return frame.to_numpy(object)


def _sheet_cells(path: str, flags: _Flags, decimal: str) -> np.ndarray:
    import openpyxl

    def sheets(values: bool) -> dict[str, list[Any]]:
        # pandas would turn an error such as #DIV/0! into an empty cell.
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible" or flags.text("sheet")]
        for sheet in shown:
            sheet.reset_dimensions()
        return {sheet.title: list(sheet.iter_rows(values_only=not values)) for sheet in shown}

    content = Path(path).read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which we do not read
            stored, typed = sheets(True), sheets(False)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError, TypeError) as error:
        raise UserError(f"{path} is truncated, or is not an .xlsx workbook: {error}.") from None
    used = [title for title, rows in typed.items() if any(cell is not None for row in rows for cell in row)]
    wanted = [title for title in used if key_of(flags.text("sheet", title)) == key_of(title)]
    tables = [title for title in wanted if any(len(row) - row.count(None) > 1 for row in typed[title])]
    if len(wanted) > 1 and len(tables) == 1:
        say(f"{path}: reading the sheet {tables[0]!r}, since the others have a single column.")
        wanted = tables
    if len(wanted) != 1:
        raise UserError(f"{path} has the sheets {used}. Choose one with --sheet NAME." if used else f"{path} is empty.")
    rows = stored[wanted[0]]
    if len(rows) * (width := max(map(len, rows))) > MAX_SHEET_CELLS:
        raise UserError(
            f"{path} spans over {MAX_SHEET_CELLS:,} cells, the limit for a sheet. Save it as CSV or Parquet."
        )
    cells = np.full((len(rows), width), "", object)
    for i, (row, formulas) in enumerate(zip(rows, typed[wanted[0]], strict=True)):
        for j, (cell, formula) in enumerate(zip(row, formulas, strict=True)):
            if cell.value is not None:
                cells[i, j] = (
                    repr(cell.value).replace(".", decimal) if isinstance(cell.value, float) else str(cell.value)
                )
            elif formula is not None and cell.data_type != "str":
                raise UserError(
                    f"{path}, cell {cell.coordinate}: the formula {formula} has no saved value. "
                    "Open the workbook in a spreadsheet and save it."
                )
    cells[: flags.count("skip_rows")] = ""
    return cells


def _split_header(
    path: str, cells: np.ndarray, flags: _Flags
) -> tuple[dict[str, str], dict[str, np.ndarray], np.ndarray]:
    filled = np.asarray(np.frompyfunc(str.strip, 1, 1)(cells) != "")
    rows = np.flatnonzero(filled.any(1))
    if len(rows) == 0:
        raise UserError(f"{path} is empty.")
    counts = filled[rows].sum(1)
    # A title is a lone cell above a wider table. A lone name further right belongs to a table with an unnamed index.
    first = int((counts > 1).argmax())
    if first and np.median(counts[first:]) == 2 and filled[rows[first - 1]].argmax() > filled[rows[first]].argmax():
        first -= 1
    elif first and re.search(r"^[-+]?[0-9]", cells[rows[first], filled[rows[first]].argmax()]):
        first = 0
    if first:
        say(f"{path}: taking line {rows[first] + 1} as the header, and what is above it as a title.")
    header, body = rows[first], rows[first + 1 + flags.count("unit_rows") :]
    used = np.flatnonzero(filled[header] | filled[body].any(0))
    for column in used[1:][~filled[header, used[1:]]]:
        row = body[filled[body, column].argmax()]
        raise UserError(
            f"{path}, line {row + 1}: column {column + 1} holds {cells[row, column]!r} but has no name in line "
            f"{header + 1}. If that line is a title, pass --skip-rows {path}=N with the number of lines above the "
            "header. Otherwise name the column, quote cells that hold the delimiter, or pass --delimiter."
        )
    for row in body[-1:]:
        label = tidy(cells[row, filled[row].argmax()])
        if key_of(label).rstrip(":") in _TOTALS and (cells[body, filled[row].argmax()] == label).sum() == 1:
            raise UserError(f"{path}, line {row + 1}: {label!r} looks like a summary, not a run. Remove that row.")
    names = _keyed(path, [tidy(name) for name in cells[header, used]])
    if all(re.fullmatch(r"[-+]?[0-9]*[.,]?[0-9]+", key) for key in names) and not all(map(str.isdecimal, names)):
        raise UserError(f"{path}, line {header + 1}: expected the columns' names; got numbers. Add a header row.")
    return names, {key: cells[body, column] for key, column in zip(names, used, strict=True)}, body + 1


def _keyed(path: str, names: list[str]) -> dict[str, str]:
    keyed: dict[str, str] = {}
    for name in names:
        if key_of(name) in keyed:
            raise UserError(
                f"{path} has two columns called {name!r}. Rename one; "
                "or, if the header is further down, pass --skip-rows N."
            )
        keyed[key_of(name)] = name
    return keyed

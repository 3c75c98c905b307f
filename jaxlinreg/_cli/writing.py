"""Write results whole or not at all, with users' text kept as text."""

import argparse
import csv
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._files import written_atomically
from .messages import UserError
from .table import FORMULA_STARTS, NUMBER, Table, key_of, tidy

MAX_SHEET_ROWS = 2**20


class Number(str):
    """The text of a number, which a spreadsheet should read as one."""


def figure(value: float) -> str:
    return "" if np.isnan(value) else Number(f"{value:.8g}")


def check_destinations(options: argparse.Namespace, *sources: str | None, table: bool = True) -> None:
    """Refuse before the work starts what could not be written after it, or would overwrite an input."""
    if options.plot and Path(options.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"Expected a .png, .svg or .pdf file after --plot; got {options.plot!r}.")
    if table and options.output and Path(options.output).suffix.lower() in (".parquet", ".npy", ".npz", ".xls", ".ods"):
        raise UserError(f"Expected a .csv, .tsv or .xlsx file after -o; got {options.output!r}.")
    written = [Path(path) for path in (options.output, options.plot) if path]
    for path in written:
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(
                f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}."
            )
        if path.exists() and any(source and os.path.exists(source) and path.samefile(source) for source in sources):
            raise UserError(f"{path} is one of the inputs. Write to another file.")
    if len({path.resolve() for path in written}) < len(written):
        raise UserError("-o and --plot name the same file.")


def own_cells(table: Table, row: int) -> list[str]:
    """A row as the user gave it, with numbers in the notation of the rest of the output."""

    def cell(value: Any) -> str:
        if not isinstance(value, str):
            return "" if np.isnan(value) else Number(value)
        number = table.plain_number(tidy(value))
        if number is None or re.match(r"\+|-?0[0-9]", number):  # 007 and +44 are codes
            return tidy(value) if value.startswith("'") else value.strip()
        return Number(number)

    return [cell(column[row]) for column in table.columns.values()]


def beside(table: Table, *ours: str) -> list[str]:
    """Names for our columns that the table does not use."""

    def free(name: str) -> str:
        return free(f"{name}_new") if key_of(name) in table.columns else name

    return [free(name) for name in ours]


def write_rows(path: str | None, rows: Iterable[Sequence[str]]) -> None:
    if path is None:
        sys.stdout.flush()
        _write_text(sys.stdout.buffer, rows, ",")
        return
    suffix = Path(path).suffix.lower()
    with written_atomically(path) as file:
        if suffix == ".xlsx":
            _write_sheet(file, rows)
        else:
            _write_text(file, rows, "\t" if suffix == ".tsv" else ",")


def _write_text(file: IO[bytes], rows: Iterable[Sequence[str]], delimiter: str) -> None:
    def guarded(cell: str) -> str:
        is_number = isinstance(cell, Number) or re.fullmatch(NUMBER, cell.removeprefix("-")) and cell[0] == "-"
        return f"'{cell}" if cell.startswith(FORMULA_STARTS) and not is_number else cell

    text = io.TextIOWrapper(file, "utf-8", newline="")
    try:
        csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(map(guarded, row) for row in rows)
    finally:
        text.detach().flush()


def _write_sheet(file: IO[bytes], rows: Iterable[Sequence[str]]) -> None:
    import openpyxl
    from openpyxl.utils.exceptions import IllegalCharacterError

    book = openpyxl.Workbook()
    for i, row in enumerate(rows, 1):
        if i > MAX_SHEET_ROWS:
            raise UserError(f"A sheet holds {MAX_SHEET_ROWS:,} rows at most. Write a .csv file.")
        for j, text in enumerate(row, 1):
            # A spreadsheet keeps 15 digits, so a longer whole number is a code.
            if isinstance(text, Number) and not re.fullmatch(r"[0-9]{16,}", text):
                book.active.cell(i, j, float(text))
            elif text:
                try:
                    book.active.cell(i, j, str(text)).data_type = "s"
                except IllegalCharacterError:
                    raise UserError(
                        f"A sheet cannot hold the control character in {text!r}. Write a .csv file."
                    ) from None
    book.save(file)


def with_results(table: Table, rows: Iterable[int], results: dict[str, np.ndarray]) -> Iterator[list[str]]:
    """`row`, the table's own columns, and then the results, for each of these rows."""
    first, *last = beside(table, "row", *results)
    yield [first, *table.names.values(), *last]
    for position, row in enumerate(rows):
        yield [Number(row + 1), *own_cells(table, row), *(figure(values[position]) for values in results.values())]


def write_picture(path: str | None, draw: Callable[[Any], Any]) -> None:
    if path is None:
        return
    import matplotlib
    from matplotlib.figure import Figure

    # A dollar sign in a user's column name is no formula.
    with matplotlib.rc_context({"text.parse_math": False}), written_atomically(path) as file:
        picture = Figure(layout="constrained", dpi=150)
        draw(picture.add_subplot())
        picture.savefig(file, format=Path(path).suffix[1:].lower())

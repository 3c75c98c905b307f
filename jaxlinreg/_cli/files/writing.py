"""Write results whole or not at all, with users' text kept as text."""

import csv
import datetime
import io
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

import jaxlinreg as jlr

from ..messages import UserError
from .outputs import Outputs
from .table import CODE, FORMULA_STARTS, NUMBER, Date, Table, key_of, tidy

MAX_SHEET_ROWS = 2**20
MAX_CELL_CHARACTERS = 32_767
NORMAL_95 = 1.959964


class Number(str):
    """The text of a number, which a spreadsheet should read as one."""


class Result(NamedTuple):
    """A column of ours, and the standard deviations that its digits must be able to show."""

    values: np.ndarray
    spread: np.ndarray | None = None

    def cell(self, row: int) -> str:
        if self.values.dtype.kind != "f":
            return str(self.values[row])
        return figure(self.values[row], np.nan if self.spread is None else self.spread[row])


def figure(value: float, spread: float = np.nan) -> str:
    digits = math.ceil(math.log10(abs(value) / spread)) + 4 if 0 < spread < abs(value) < math.inf else 0
    return "" if np.isnan(value) else Number(f"{value:.{min(max(8, digits), 17)}g}")


def own_cells(table: Table, row: int, quantities: Collection[str]) -> list[str]:
    """A row as the user gave it, with numbers in the notation of the rest of the output.

    Outside the columns of `quantities`, a cell that a spreadsheet would spell another way, such as 1.10, may be a name.
    """

    def cell(key: str, value: Any) -> str:
        if not isinstance(value, str):
            return "" if np.isnan(value) else Number(value)
        if isinstance(value, Date):
            return value
        number = table.plain_number(tidy(value))
        if number is None or re.match(CODE, number):
            return tidy(value) if value.startswith("'") else value.strip()
        is_plain = number in (repr(float(number)).removesuffix(".0"), f"{float(number):.15g}")
        return Number(number) if is_plain or key in quantities else number

    return [cell(key, column[row]) for key, column in table.columns.items()]


def beside(table: Table, *ours: str) -> list[str]:
    """Names for our columns that the table does not use."""

    def free(name: str) -> str:
        return free(f"{name}_new") if key_of(name) in table.columns else name

    return [free(name) for name in ours]


def write_rows(outputs: Outputs, path: str | None, rows: Iterable[Sequence[str]]) -> None:
    if path is None:
        sys.stdout.flush()
        return _write_text(sys.stdout.buffer, rows, ",", "utf-8")
    suffix = Path(path).suffix.lower()
    with outputs.file(path) as file:
        if suffix == ".xlsx":
            _write_sheet(file, rows)
        else:
            # Excel reads a file as UTF-8 only if it starts with a byte-order mark.
            _write_text(file, rows, "\t" if suffix == ".tsv" else ",", "utf-8-sig")


def _write_text(file: IO[bytes], rows: Iterable[Sequence[str]], delimiter: str, encoding: str) -> None:
    def guarded(cell: str) -> str:
        is_number = isinstance(cell, Number) or re.fullmatch(NUMBER, cell.removeprefix("-")) and cell[0] == "-"
        return f"'{cell}" if cell.startswith(FORMULA_STARTS) and not is_number else cell

    text = io.TextIOWrapper(file, encoding, newline="")
    try:
        csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(map(guarded, row) for row in rows)
    finally:
        text.detach().flush()


def _sheet_value(text: str) -> float | datetime.datetime | str:
    # A spreadsheet keeps 15 digits, so a longer whole number is a code.
    if isinstance(text, Number) and not re.fullmatch(r"-?[0-9]{16,}", text) and math.isfinite(float(text)):
        return float(text)
    if isinstance(text, Date) and (date := datetime.datetime.fromisoformat(text)).tzinfo is None and date.year >= 1900:
        return date
    if illegal := re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", text):
        raise UserError(
            f"A sheet cannot hold the character U+{ord(illegal[0]):04X} in {text[:80]!r}. Write a .csv file."
        )
    if len(text) > MAX_CELL_CHARACTERS:
        raise UserError(
            f"A cell holds {MAX_CELL_CHARACTERS:,} characters at most, and {text[:40]!r}… has {len(text):,}. "
            "Write a .csv file."
        )
    return str(text)


def _write_sheet(file: IO[bytes], rows: Iterable[Sequence[str]]) -> None:
    import openpyxl

    book = openpyxl.Workbook()
    for i, row in enumerate(rows, 1):
        if i > MAX_SHEET_ROWS:
            raise UserError(f"A sheet holds {MAX_SHEET_ROWS:,} rows at most. Write a .csv file.")
        for j, text in enumerate(row, 1):
            if text:
                value = _sheet_value(text)
                cell = book.active.cell(i, j, value)
                if isinstance(value, str):
                    cell.data_type = "s"
                elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
                    cell.number_format = "yyyy-mm-dd"
    book.save(file)


def with_results(
    table: Table, rows: Iterable[int], results: dict[str, Result], quantities: Collection[str], numbered: bool = True
) -> Iterator[list[str]]:
    """`row`, the table's own columns, and then the results, for each of these rows."""
    first, *last = beside(table, "row", *results)
    yield [*[first] * numbered, *table.names.values(), *last]
    for position, row in enumerate(rows):
        yield [
            *[Number(row + 1)] * numbered,
            *own_cells(table, row, quantities),
            *(result.cell(position) for result in results.values()),
        ]


def write_picture(outputs: Outputs, path: str | None, draw: Callable[[Any], Any]) -> None:
    if path is None:
        return
    import matplotlib
    from matplotlib.figure import Figure

    kind = Path(path).suffix[1:].lower()
    # With no date and no random names in it, the same picture is the same file.
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    # A dollar sign in a user's column name is no formula.
    with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "jaxlinreg"}), outputs.file(path) as file:
        picture = Figure(layout="constrained", dpi=150)
        draw(picture.add_subplot())
        picture.savefig(file, format=kind, metadata=undated)


def predicted_columns(
    interval: np.ndarray, log: bool, label_range: tuple[float, float] | None, suffix: str
) -> dict[str, Result]:
    """Make one response's columns. One that is modelled by its logarithm also gets `low` and `high`.

    Args:
        interval: each row's median and the ends of its 95% interval, (3, rows), on the scale that is modelled.
        log: whether that scale is the response's logarithm.
        label_range: the labels that are possible on that scale, if any are not.
        suffix: follows each column's name.
    """
    median, low, high = interval if label_range is None else interval.clip(*label_range)
    deviation = (high - low) / (2 * NORMAL_95)
    columns = {"prediction": median, "std": deviation}
    if log:
        with np.errstate(over="ignore"):
            if label_range is None:
                deviation = np.exp(median + deviation**2 / 2) * np.sqrt(np.expm1(deviation**2))
            else:  # most of a log-normal's variance may lie beyond the range
                deviation = (np.exp(high) - np.exp(low)) / (2 * NORMAL_95)
            columns = {"prediction": np.exp(median), "std": deviation, "low": np.exp(low), "high": np.exp(high)}
    return {name + suffix: Result(values, deviation) for name, values in columns.items()}


def classified_columns(found: "jlr.Classified") -> dict[str, Result]:
    return {
        "prediction": Result(np.asarray(found.label)),
        "probability": Result(np.asarray(found.probabilities).max(1)),
    }

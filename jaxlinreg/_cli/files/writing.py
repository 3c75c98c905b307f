"""Write tables of results, and pictures.

Every cell is first made into text. Its type, `NumberText`, `DateText` or plain str, says how a spreadsheet should
read it. A user's text is never run as a formula, and in .xlsx, which has types, it is not respelt as a number.
"""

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
from .table import FORMULA_STARTS, IDENTIFIER_START, NUMBER, DateText, Table, key_of, tidy

# These are Excel's limits.
MAX_SHEET_ROWS = 2**20
MAX_CELL_CHARACTERS = 32_767
#: A 95% interval reaches this many standard deviations to each side of a normal's mean.
NORMAL_95 = 1.959964


class NumberText(str):
    """The text of a number, which a spreadsheet should read as one."""


class ResultColumn(NamedTuple):
    """A column that the command adds to a table, such as the predictions.

    Attributes:
        values: one for each row, (n,).
        deviations: the values' standard deviations, (n,), or None. They only set how many digits are written.
    """

    values: np.ndarray
    deviations: np.ndarray | None = None

    def cell(self, row: int) -> str:
        """Return one row's value as text."""
        if self.values.dtype.kind != "f":
            return str(self.values[row])
        return format_number(self.values[row], np.nan if self.deviations is None else self.deviations[row])


def format_number(value: float, deviation: float = np.nan) -> str:
    """Format a number to 8 significant digits, or return "" for NaN.

    More digits, up to 17, are used if they are needed to reach the fourth significant digit of `deviation`.
    """
    if np.isnan(value):
        return ""
    digits = 8
    if 0 < deviation < abs(value) < math.inf:
        digits = max(digits, math.ceil(math.log10(abs(value) / deviation)) + 4)
    return NumberText(f"{value:.{min(digits, 17)}g}")


def predicted_columns(
    interval: np.ndarray, log: bool, label_range: tuple[float, float] | None, suffix: str
) -> dict[str, ResultColumn]:
    """Make the columns `prediction` and `std` of one response (measured column), and with `log` also `low` and `high`.

    They are in the response's own units. The prediction is the median.

    Args:
        interval: each row's median and the ends of its 95% interval, (3, rows), on the scale that is modelled.
        log: whether that scale is the response's logarithm.
        label_range: the (low, high) of the possible values on that scale, to which the interval is clipped, or None.
        suffix: follows each column's name.
    """
    median, low, high = interval if label_range is None else interval.clip(*label_range)
    deviation = (high - low) / (2 * NORMAL_95)
    columns = {"prediction": median, "std": deviation}
    if log:
        with np.errstate(over="ignore"):
            if label_range is None:  # This is a log-normal's standard deviation.
                deviation = np.exp(median + deviation**2 / 2) * np.sqrt(np.expm1(deviation**2))
            else:  # Most of a log-normal's variance may lie beyond the range.
                deviation = (np.exp(high) - np.exp(low)) / (2 * NORMAL_95)
            columns = {"prediction": np.exp(median), "std": deviation, "low": np.exp(low), "high": np.exp(high)}
    return {name + suffix: ResultColumn(values, deviation) for name, values in columns.items()}


def classified_columns(classified: "jlr.Classified") -> dict[str, ResultColumn]:
    """Make the columns of each row's most probable class, and of its probability."""
    return {
        "prediction": ResultColumn(np.asarray(classified.label)),
        "probability": ResultColumn(np.asarray(classified.probabilities).max(axis=1)),
    }


def rows_with_results(
    table: Table,
    rows: Iterable[int],
    added_columns: dict[str, ResultColumn],
    numeric_keys: Collection[str],
    numbered: bool = True,
) -> Iterator[list[str]]:
    """Yield a header, and then for each of these rows its number from 1 (if `numbered`), its cells and added cells.

    `added_columns` have one value for each of `rows`, in that order. `numeric_keys` are as for `copy_row`.
    """
    header = [*table.names.values(), *(unused_name(table, name) for name in added_columns)]
    yield [unused_name(table, "row"), *header] if numbered else header
    for position, row in enumerate(rows):
        cells = [*copy_row(table, row, numeric_keys), *(column.cell(position) for column in added_columns.values())]
        yield [NumberText(row + 1), *cells] if numbered else cells


def unused_name(table: Table, name: str) -> str:
    """Return this name for a column of ours, with "_new" added until the table has no such column."""
    while key_of(name) in table.columns:
        name += "_new"
    return name


def copy_row(table: Table, row: int, numeric_keys: Collection[str]) -> list[str]:
    """Return a row as the user gave it, with numbers in the notation of the rest of the output.

    `numeric_keys` are the keys (case-folded names) of the columns that are known to be numeric. In any other column, a
    cell that a spreadsheet would spell another way, such as 1.10, may be a name, so it stays text.
    """
    return [_copy_cell(table, cells[row], key in numeric_keys) for key, cells in table.columns.items()]


def _copy_cell(table: Table, cell: Any, is_numeric_column: bool) -> str:
    """Return a cell as a `NumberText`, a `DateText` or plain text. NaN becomes "", and 007 or +44 stays text."""
    if not isinstance(cell, str):
        return "" if np.isnan(cell) else NumberText(cell)
    if isinstance(cell, DateText):
        return cell
    number = table.plain_number(tidy(cell))
    # An identifier such as 007 looks like a number, and stays text.
    if number is None or re.match(IDENTIFIER_START, number):
        # `tidy` removes an apostrophe that `_guard_formula` added to an earlier output.
        return tidy(cell) if cell.startswith("'") else cell.strip()
    # A spreadsheet shows a number in its shortest form, to at most 15 digits.
    keeps_its_spelling = number in (repr(float(number)).removesuffix(".0"), f"{float(number):.15g}")
    return NumberText(number) if keeps_its_spelling or is_numeric_column else number


def write_rows(outputs: Outputs, path: str | None, rows: Iterable[Sequence[str]]) -> None:
    """Write a table as .xlsx or .tsv if the path ends so, and otherwise as CSV. With no path, use standard output."""
    if path is None:
        sys.stdout.flush()
        _write_text(sys.stdout.buffer, rows, delimiter=",", encoding="utf-8")
        return
    suffix = Path(path).suffix.lower()
    with outputs.file(path) as file:
        if suffix == ".xlsx":
            _write_sheet(file, rows)
        else:
            # Excel reads a file as UTF-8 only if it starts with a byte-order mark.
            _write_text(file, rows, delimiter="\t" if suffix == ".tsv" else ",", encoding="utf-8-sig")


def _write_text(file: IO[bytes], rows: Iterable[Sequence[str]], delimiter: str, encoding: str) -> None:
    text = io.TextIOWrapper(file, encoding, newline="")
    try:
        csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(map(_guard_formula, row) for row in rows)
    finally:
        text.detach().flush()  # Otherwise the wrapper would close the file.


def _guard_formula(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula. A negative number needs none."""
    if isinstance(cell, NumberText) or not cell.startswith(FORMULA_STARTS):
        return cell
    if cell.startswith("-") and re.fullmatch(NUMBER, cell[1:]):
        return cell
    return f"'{cell}"


def _write_sheet(file: IO[bytes], rows: Iterable[Sequence[str]]) -> None:
    import openpyxl

    book = openpyxl.Workbook()
    for row, texts in enumerate(rows, 1):
        if row > MAX_SHEET_ROWS:
            raise UserError(f"A sheet holds {MAX_SHEET_ROWS:,} rows at most. Write a .csv file.")
        for column, text in enumerate(texts, 1):
            if text:
                value = _sheet_value(text)
                cell = book.active.cell(row, column, value)
                if isinstance(value, str):
                    cell.data_type = "s"  # Otherwise openpyxl would make a formula of text that starts with "=".
                elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
                    cell.number_format = "yyyy-mm-dd"
    book.save(file)


def _sheet_value(text: str) -> float | datetime.datetime | str:
    """Return what a sheet should hold for this cell, or raise if a sheet cannot hold it."""
    # A spreadsheet keeps 15 digits, so a longer whole number stays text.
    if isinstance(text, NumberText) and not re.fullmatch(r"-?[0-9]{16,}", text) and math.isfinite(float(text)):
        return float(text)
    if isinstance(text, DateText):
        date = datetime.datetime.fromisoformat(text)
        if date.tzinfo is None and date.year >= 1900:  # A spreadsheet has no time zones, and no earlier years.
            return date
    # XML cannot hold these characters.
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


def write_picture(outputs: Outputs, path: str | None, draw: Callable[[Any], Any]) -> None:
    """Call `draw` on new Matplotlib axes, and save the picture. With no path, do nothing."""
    if path is None:
        return
    import matplotlib
    from matplotlib.figure import Figure

    file_format = Path(path).suffix[1:].lower()
    # With no date and no random names in it, the same picture is the same file.
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(file_format)
    # Matplotlib must not take a dollar sign in a column's name for the start of mathematics.
    with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "jaxlinreg"}), outputs.file(path) as file:
        figure = Figure(layout="constrained", dpi=150)
        draw(figure.add_subplot())
        figure.savefig(file, format=file_format, metadata=undated)

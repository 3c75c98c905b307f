"""Read a user's file as a Table, or raise an error that says what is ambiguous about it.

This module chooses the reader by the file's ending, and itself reads .npy files and delimited text. Text and workbooks
are first read as a grid of cells, in which the header is then found.
"""

import argparse
import bz2
import csv
import gzip
import io
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxlinreg as jlr

from ..messages import UserError, one_value_each, say
from .parquet import read_parquet
from .summaries import refuse_summary_rows
from .table import Table, names_by_key, tidy
from .workbooks import read_sheet

MAX_TEXT_BYTES = 2**31
_DELIMITERS = (",", ";", "\t", "|")
# The delimiter is guessed from this many lines.
_SNIFFED_LINES = 200
# A molecule in CXSMILES, such as C[C@H](N)O |&1:1|, ends with bars that are no sign of a delimiter.
_CXSMILES_END = re.compile(r' \|[^|\s]*:[^|\s]*\|(?="?$)')
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class _ReadingFlags:
    """The reading flags, such as --decimal, as they apply to one file.

    `options` holds a list for each flag, with an entry for each use: VALUE for every file, or FILE=VALUE, which wins.
    """

    def __init__(self, path: str, options: argparse.Namespace) -> None:
        self.path = path
        self.options = options

    def text(self, name: str, default: str = "") -> str:
        """Return the value of a flag for this file. `name` is its attribute of `options`, such as "skip_rows"."""
        for_this_file, for_every_file = [], []
        for entry in getattr(self.options, name):
            file, _, value = entry.partition("=")
            if not os.path.isfile(file):
                for_every_file.append(entry)
            elif os.path.samefile(file, self.path):
                for_this_file.append(value)
        values = for_this_file if for_this_file else for_every_file
        # This raises if the flag gives the file two different values.
        chosen = one_value_each(f"--{name.replace('_', '-')}", ((self.path, value) for value in values))
        return chosen.get(self.path, default)

    def count(self, name: str) -> int:
        """Return a flag's value as a whole number, which is 0 by default."""
        text = self.text(name, default="0")
        if not text.isdecimal():
            raise UserError(f"Expected a count, or FILE=COUNT, after --{name.replace('_', '-')}; got {text!r}.")
        return int(text)

    def character(self, name: str, default: str = "") -> str:
        """Return a flag's value as one punctuation mark or space, or else `default`. A tab may be written as "tab"."""
        text = self.text(name, default)
        if text in ("tab", "\\t"):
            text = "\t"
        if len(text) > 1 or text.isalnum():
            raise UserError(f"Expected one punctuation mark, or FILE=MARK, after --{name}; got {text!r}.")
        return text if text else default


@jlr.diagnostics.showing_progress()
def read_table(path: str, options: argparse.Namespace) -> Table:
    """Read a file of any supported format. Raise if it has no rows, or (except for .npy) ends in summary rows."""
    flags = _ReadingFlags(path, options)
    suffix = Path(path).suffix.lower()
    if suffix == ".npy":
        return _read_npy(path)
    decimal = flags.character("decimal", default=".")
    thousands = flags.character("thousands")
    if decimal == thousands:
        raise UserError(f"--decimal and --thousands are both {decimal!r} for {path}. They must differ.")
    if suffix in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is a {suffix} file, which this command cannot read. Save it as .xlsx or CSV.")
    if suffix in (".parquet", ".pq") or os.path.isdir(path):
        table = read_parquet(path)
    else:
        if suffix in (".xlsx", ".xlsm"):
            cells = read_sheet(path, flags.text("sheet"), decimal)
        else:
            cells = _read_delimited(path, flags)
        # Skipped rows are blanked, and not removed, so that messages can give the file's own line numbers.
        cells[: flags.count("skip_rows")] = ""
        table = _table_of_grid(path, cells, flags, decimal, thousands)
    if len(table) == 0:
        raise UserError(f"{path} has a header and no rows.")
    refuse_summary_rows(table)  # such as a last row of means
    return table


def _read_npy(path: str) -> Table:
    """Map a .npy file into memory, without reading it. Its columns are called x1, x2 and so on."""
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is truncated, or is not a .npy file of numbers: {error}.") from None
    if array.ndim not in (1, 2) or array.size == 0 or array.dtype.kind not in "biuf":
        raise UserError(f"Expected rows of real numbers in {path}; got {array.dtype} of shape {array.shape}.")
    array = array.reshape(len(array), -1)
    columns = {f"x{column + 1}": array[:, column] for column in range(array.shape[1])}
    return Table(path, names={key: key for key in columns}, columns=columns, array=array)


def _read_delimited(path: str, flags: _ReadingFlags) -> np.ndarray:
    """Return the cells of a CSV file or the like as a grid of text, with a row for each line, blank or not."""
    text = _decode(path, flags.text("encoding", default="utf-8"))
    n_skipped = flags.count("skip_rows")
    body = text.split("\n", n_skipped)[n_skipped] if text.count("\n") >= n_skipped else ""
    if not body.strip():
        raise UserError(f"{path} is empty.")
    excel_hint = re.match(r"sep=(.)\n", body)  # This first line is Excel's way to name the delimiter.
    try:
        delimiter = flags.character("delimiter")
        if not delimiter:
            delimiter = excel_hint[1] if excel_hint else _guess_delimiter(body)
        if excel_hint:
            # Keep the hint's newline, so that the line numbers stay right.
            body = body[excel_hint.end() - 1 :]
        frame = pd.read_csv(
            io.StringIO("\n" * n_skipped + body),
            sep=delimiter,
            # Allow one field more than the longest of the first `_SNIFFED_LINES` has. Shorter lines are padded with "".
            names=range(max(_count_fields(body, delimiter), default=1) + 1),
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


def _decode(path: str, encoding: str) -> str:
    """Return a file's text without its byte-order mark, or raise if it is not text in this encoding."""
    try:
        text = _read_text(path, encoding).removeprefix("\ufeff")
    except LookupError:
        raise UserError(f"There is no text encoding called {encoding!r}.") from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise UserError(
            f"{path} is not {encoding} text. Save it as CSV UTF-8, or name its encoding: --encoding {path}=cp1252 for "
            f"Excel's plain CSV, or --encoding {path}=utf-16 for its Unicode text. A workbook must end in .xlsx."
        )
    return text


def _read_text(path: str, encoding: str) -> str:
    """Read a file that may be compressed. Unless it is a pipe, its size is checked first, by seeking."""
    if not os.path.isfile(path):  # A pipe can be read only once.
        return Path(path).read_text(encoding)
    with _OPENERS.get(Path(path).suffix.lower(), open)(path, "rb") as file:
        try:
            file.seek(MAX_TEXT_BYTES)
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise UserError(f"{path} is truncated, or is not compressed as its name says: {error}.") from None
        if file.read(1):
            raise UserError(
                f"{path} holds over {MAX_TEXT_BYTES:,} bytes of text, the limit. Save it as Parquet or .npy."
            )
        file.seek(0)
        return io.TextIOWrapper(file, encoding).read()


def _count_fields(text: str, delimiter: str) -> list[int]:
    """Return how many fields this delimiter makes of each of the first lines that are not blank."""
    lines = (_CXSMILES_END.sub("", line) if delimiter == "|" else line for line in io.StringIO(text))
    rows = filter(None, csv.reader(lines, delimiter=delimiter))
    return [len(row) for row in itertools.islice(rows, _SNIFFED_LINES)]


def _guess_delimiter(text: str) -> str:
    """Return the delimiter that splits the most lines into the same number of fields.

    A decimal comma normally loses to the true delimiter, since it does not split the header.
    """

    def agreement(delimiter: str) -> tuple[int, int]:
        """Return how many lines have the commonest count of fields above one, and that count, which breaks ties."""
        counts = [count for count in _count_fields(text, delimiter) if count > 1]
        return max(((counts.count(count), count) for count in set(counts)), default=(0, 0))

    return max(_DELIMITERS, key=agreement)


def _table_of_grid(path: str, cells: np.ndarray, flags: _ReadingFlags, decimal: str, thousands: str) -> Table:
    """Make a Table of a grid of text, without its title, its rows of units, and its blank rows and columns.

    Row i of `cells` is line i + 1 of the file. The cells stay text, and the Table keeps the `decimal` and `thousands`
    marks to read numbers by later. --unit-rows counts the rows of units, which are just below the header.
    """
    is_filled = np.asarray(np.frompyfunc(str.strip, nin=1, nout=1)(cells) != "")
    filled_rows = np.flatnonzero(is_filled.any(1))
    if len(filled_rows) == 0:
        raise UserError(f"{path} is empty.")
    n_title_rows = _count_title_rows(cells, is_filled, filled_rows)
    header = filled_rows[n_title_rows]
    if n_title_rows:
        say(f"{path}: taking line {header + 1} as the header, and what is above it as a title.")
    body = filled_rows[n_title_rows + 1 + flags.count("unit_rows") :]
    used_columns = np.flatnonzero(is_filled[header] | is_filled[body].any(0))
    # Only the first column may lack a name, as a frame's index does.
    for column in used_columns[1:]:
        if not is_filled[header, column]:
            row = body[is_filled[body, column].argmax()]
            raise UserError(
                f"{path}, line {row + 1}: column {column + 1} holds {cells[row, column]!r} but has no name in line "
                f"{header + 1}. If that line is a title, pass --skip-rows {path}=N with the number of lines above the "
                "header. Otherwise name the column, quote cells that hold the delimiter, or pass --delimiter."
            )
    # `tidy` normalises spaces and Unicode. `names` maps each column's key, its case-folded name, to that name.
    names = names_by_key(path, [tidy(name) for name in cells[header, used_columns]])
    # A header of numbers is probably data, unless they are all unsigned integers, like pandas' default names.
    if all(re.fullmatch(r"[-+]?[0-9]*[.,]?[0-9]+", key) for key in names) and not all(map(str.isdecimal, names)):
        raise UserError(f"{path}, line {header + 1}: expected the columns' names; got numbers. Add a header row.")
    columns = {key: cells[body, column] for key, column in zip(names, used_columns, strict=True)}
    return Table(path, names, columns, lines=body + 1, decimal=decimal, thousands=thousands)


def _count_title_rows(cells: np.ndarray, is_filled: np.ndarray, filled_rows: np.ndarray) -> int:
    """Count the filled rows above the header. A title row has one filled cell, above a table of several columns.

    `is_filled` marks the cells that are not blank, and `filled_rows` are the positions of the rows that have any.
    """
    counts = is_filled[filled_rows].sum(1)
    # This counts the leading rows with one filled cell. It is 0 if no row has more.
    n_lone = int((counts > 1).argmax())
    if n_lone == 0:
        return 0
    last_lone, first_wide = filled_rows[n_lone - 1], filled_rows[n_lone]
    first_column = is_filled[first_wide].argmax()
    # In ",yield" above rows such as "0,3.5", the one filled cell is a header: the first column is an unnamed index.
    if np.median(counts[n_lone:]) == 2 and is_filled[last_lone].argmax() > first_column:
        return n_lone - 1
    # If the first row of several cells starts with a number, it is no header, so what is above it is no title.
    if re.search(r"^[-+]?[0-9]", cells[first_wide, first_column]):
        return 0
    return n_lone

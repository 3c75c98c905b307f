"""Read a table as people save it, or say what is ambiguous about it."""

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
from pathlib import Path

import numpy as np
import pandas as pd

import jaxlinreg as jlr

from ..messages import UserError, one_value_each, say
from .parquet import read_parquet
from .summaries import check_for_summaries
from .table import Table, keyed, tidy
from .workbooks import sheet_cells

_DELIMITERS = (",", ";", "\t", "|")
_CXSMILES_END = re.compile(r' \|[^|\s]*:[^|\s]*\|(?="?$)')
_OPENERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_TEXT_BYTES = 2**31


class _Flags:
    """The reading flags as they apply to one file. FILE=VALUE wins over a bare value."""

    def __init__(self, path: str, options: argparse.Namespace) -> None:
        self.path, self.options = path, options

    def text(self, name: str, default: str = "") -> str:
        given = getattr(self.options, name)
        pairs = [entry.partition("=")[::2] for entry in given if os.path.isfile(entry.partition("=")[0])]
        own = [value for file, value in pairs if os.path.samefile(file, self.path)]
        bare = [entry for entry in given if not os.path.isfile(entry.partition("=")[0])]
        chosen = one_value_each(f"--{name.replace('_', '-')}", ((self.path, value) for value in own or bare))
        return chosen.get(self.path, default)

    def count(self, name: str) -> int:
        if not (text := self.text(name, "0")).isdecimal():
            raise UserError(f"Expected a count, or FILE=COUNT, after --{name.replace('_', '-')}; got {text!r}.")
        return int(text)

    def character(self, name: str, default: str = "") -> str:
        text = self.text(name, default)
        if len(text := "\t" if text in ("tab", "\\t") else text) > 1 or text.isalnum():
            raise UserError(f"Expected one punctuation mark, or FILE=MARK, after --{name}; got {text!r}.")
        return text or default


@jlr.diagnostics.showing_progress()
def read_table(path: str, options: argparse.Namespace) -> Table:
    flags = _Flags(path, options)
    suffix = Path(path).suffix.lower()
    if suffix == ".npy":
        return _read_npy(path)
    decimal = flags.character("decimal", ".")
    thousands = flags.character("thousands")
    if decimal == thousands:
        raise UserError(f"--decimal and --thousands are both {decimal!r} for {path}. They must differ.")
    if suffix in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is a {suffix} file, which this command cannot read. Save it as .xlsx or CSV.")
    if suffix in (".parquet", ".pq") or os.path.isdir(path):
        table = read_parquet(path)
    else:
        cells = (
            sheet_cells(path, flags.text("sheet"), decimal)
            if suffix in (".xlsx", ".xlsm")
            else _text_cells(path, flags)
        )
        cells[: flags.count("skip_rows")] = ""
        table = Table(path, *_split_header(path, cells, flags), decimal, thousands)
    if len(table) == 0:
        raise UserError(f"{path} has a header and no rows.")
    check_for_summaries(table)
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


def _read_text(path: str, encoding: str) -> str:
    if not os.path.isfile(path):  # a pipe can be read only once
        return Path(path).read_text(encoding)
    with _OPENERS.get(Path(path).suffix.lower(), open)(path, "rb") as file:  # type: ignore[operator]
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


def _text_cells(path: str, flags: _Flags) -> np.ndarray:
    encoding = flags.text("encoding", "utf-8")
    try:
        text = _read_text(path, encoding).removeprefix("\ufeff")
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
        # The bars around the end of a CXSMILES, as in C[C@H](N)O |&1:1|, are no sign of a delimiter.
        lines = (_CXSMILES_END.sub("", line) if delimiter == "|" else line for line in io.StringIO(body))
        return [len(row) for row in itertools.islice(filter(None, csv.reader(lines, delimiter=delimiter)), 200)]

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
    header = rows[first]
    body = rows[first + 1 + flags.count("unit_rows") :]
    used = np.flatnonzero(filled[header] | filled[body].any(0))
    for column in used[1:][~filled[header, used[1:]]]:
        row = body[filled[body, column].argmax()]
        raise UserError(
            f"{path}, line {row + 1}: column {column + 1} holds {cells[row, column]!r} but has no name in line "
            f"{header + 1}. If that line is a title, pass --skip-rows {path}=N with the number of lines above the "
            "header. Otherwise name the column, quote cells that hold the delimiter, or pass --delimiter."
        )
    names = keyed(path, [tidy(name) for name in cells[header, used]])
    if all(re.fullmatch(r"[-+]?[0-9]*[.,]?[0-9]+", key) for key in names) and not all(map(str.isdecimal, names)):
        raise UserError(f"{path}, line {header + 1}: expected the columns' names; got numbers. Add a header row.")
    return names, {key: cells[body, column] for key, column in zip(names, used, strict=True)}, body + 1

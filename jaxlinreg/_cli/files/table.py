"""A table in memory, and its cells read as numbers or as levels."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from ..messages import UserError, listed

FACTORS = "--factor"  # in place of a path, for a table of candidates made from flags
MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "<na>")
PENDING = ("pending", "tbd")
DURATION = r"([0-9]+ days?,? )?[0-9]+:[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?"
NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
# 007 and +44 start as no quantity does.
CODE = r"\+|-?0[0-9]"
NOTES = r"(.*[ _])?(notes?|comments?|remarks?|observations?|description)"
MANY_LEVELS = 8
NO_BLOCK = "(none)"
_GAPS = " To accept gaps among the inputs, pass --fill-missing."
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Date(str):
    """The text of a date, which a spreadsheet should get back as one."""


def tidy(text: str) -> str:
    """Text as it is compared: no stray spaces, and none of the apostrophes that guard our own output."""
    text = " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").split())
    return text[1:] if text[:1] == "'" and text[1:].startswith(FORMULA_STARTS) else text


def key_of(name: str) -> str:
    return tidy(name).casefold()


def keyed(path: str, names: list[str]) -> dict[str, str]:
    by_key: dict[str, str] = {}
    for name in names:
        if key_of(name) in by_key:
            raise UserError(
                f"{path} has two columns called {name!r}. Rename one; "
                "or, if the header is further down, pass --skip-rows N."
            )
        by_key[key_of(name)] = name
    return by_key


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns by key. Each is an array of text or of numbers. `lines` says where each row is in the file.

    A .npy file also keeps its memory map, `array`, of which the columns are views. Some sources say which
    columns are `categorical`, or `logs`, on a log scale. For each column that is an entry of a column of lists,
    `vectors` has that column's name.
    """

    path: str
    names: dict[str, str]
    columns: dict[str, np.ndarray]
    lines: np.ndarray | None = None
    decimal: str = "."
    thousands: str = ""
    array: np.ndarray | None = None
    categorical: frozenset[str] = frozenset()
    logs: frozenset[str] = frozenset()
    vectors: dict[str, str] = dataclasses.field(default_factory=dict)
    _distinct: dict[str, tuple[np.ndarray, list[str]]] = dataclasses.field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def find(self, name: str) -> str:
        if key_of(name) not in self.columns:
            raise UserError(
                f"{self.path} has no column {name!r}. Its header is {listed(self.names.values())}. "
                "If the header is further down, pass --skip-rows N; if it is not split, pass --delimiter."
            )
        return key_of(name)

    def place(self, row: int, key: str) -> str:
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"{self.path}, row {row + 1}{line}, column {self.names[key]!r}"

    def is_text(self, key: str) -> bool:
        return self.columns[key].dtype == object

    def distinct(self, key: str) -> tuple[np.ndarray, list[str]]:
        """Each row's position in a list of the column's distinct cells, so that each is looked at once."""
        if key not in self._distinct:
            codes, cells = pd.factorize(self.columns[key], use_na_sentinel=False)
            texts = map(tidy, cells) if self.is_text(key) else ("" if np.isnan(cell) else str(cell) for cell in cells)
            self._distinct[key] = codes, list(texts)
        return self._distinct[key]

    def is_empty(self, key: str) -> np.ndarray:
        if not self.is_text(key):
            return np.isnan(self.columns[key])
        codes, cells = self.distinct(key)
        return np.array([cell == "" for cell in cells])[codes]

    def plain_number(self, text: str, *, decimal: str | None = None) -> str | None:
        """The cell with a decimal point and no thousands separators, or None if it is not a number."""
        decimal = decimal or self.decimal
        text = text.replace("\u2212", "-")
        grouped = rf"[+-]?[0-9]{{1,3}}(?:{re.escape(self.thousands)}[0-9]{{3}})+(?:{re.escape(decimal)}[0-9]*)?"
        if self.thousands and re.fullmatch(grouped, text):
            text = text.replace(self.thousands, "")
        if decimal != "." and "." in text:
            return None
        text = text.replace(decimal, ".")
        return text if re.fullmatch(NUMBER, text) else None

    def numbers(
        self, key: str, *, may_be_empty: bool = False, may_be_levels: bool = True, words: dict[str, float] | None = None
    ) -> np.ndarray:
        """The column as floats, with NaN for an empty cell. `words` are cells that stand for a value."""
        is_word = np.zeros(len(self), bool)
        if self.is_text(key):
            codes, cells = self.distinct(key)
            meant = [(words or {}).get(cell.casefold()) for cell in cells]
            is_word = np.array([value is not None for value in meant])[codes]
            plain = [
                self.plain_number(cell) if value is None else str(value)
                for cell, value in zip(cells, meant, strict=True)
            ]
            blanks = MISSING + PENDING * may_be_empty
            stray = [
                number is None and cell.casefold() not in blanks for cell, number in zip(cells, plain, strict=True)
            ]
            if any(stray):
                row = int(np.array(stray)[codes].argmax())
                advice = self._advice(row, key, cells[codes[row]], may_be_levels, words is not None)
                raise UserError(f"{self.place(row, key)}: {cells[codes[row]]!r} is not a number. {advice}")
            values = np.array([float(number or "nan") for number in plain])[codes]
        else:
            values = self.columns[key].astype(float)
        if (bad := (np.isinf(values) & ~is_word) | (np.isnan(values) & (not may_be_empty))).any():
            row = int(bad.argmax())
            raise UserError(
                f"{self.place(row, key)}: expected a finite number; got {str(self.columns[key][row])!r}. "
                f"Fill it in, or remove the row.{_GAPS * bool(may_be_levels and np.isnan(values[row]))}"
            )
        return values

    def _advice(self, row: int, key: str, cell: str, may_be_levels: bool, is_result: bool) -> str:
        if is_result and (below := re.fullmatch(r"[<≤]=? ?([0-9.,eE+-]+).{0,8}", cell)):
            half = float(self.plain_number(below[1]) or 0) / 2
            return f"For a result below a detection limit, give its number, such as half: --read-as '{cell}={half:g}'."
        other = "," if self.decimal == "." else "."
        fixes = []
        if self.plain_number(cell, decimal=other):
            fixes.append(f"if {other!r} is the decimal mark, pass --decimal {other}")
        if match := re.fullmatch(r"[+-]?[0-9]{1,3}([,.' ’])[0-9]{3}(?:\1[0-9]{3})*(?:[.,][0-9]+)?", cell):
            fixes.append(f"if {match[1]!r} separates thousands, pass --thousands {match[1]!r}")
        if not fixes and self._may_be_units(row):
            fixes.append("if this row holds units, pass --unit-rows 1")
        if fixes:
            fixes[-1] += f" (for this file alone, put {self.path}= before the value)"
        elif may_be_levels:
            fixes.append(f"if the column's values are levels, pass --categorical {self.names[key]!r}")
        elif is_result:
            fixes.append(f"if the run gave no result, pass --failed {cell!r}")
            fixes.append(f"if it stands for a number, such as none detected, pass --read-as '{cell}=0'")
        first = "Correct it" if may_be_levels else "Correct it, or empty the cell if it is not measured yet"
        if re.fullmatch(DURATION, cell):
            first = "It is a time or a duration: write the column as plain numbers, such as minutes"
        elif unit := re.fullmatch(rf"{NUMBER} ?(?!-[0-9])([^\s0-9.,' ’].{{0,15}})", cell):
            first = f"It has the unit {unit[1]!r}: move that to the header, and leave plain numbers"
        return "; ".join([first, *fixes]) + "."

    def _may_be_units(self, row: int) -> bool:
        return row == 0 and not any(
            not self.is_text(key) or self.plain_number(tidy(column[0])) for key, column in self.columns.items()
        )

    def levels(self, key: str, may_be_empty: bool = False) -> tuple[np.ndarray, list[str]]:
        """Like `distinct`, with numbers and truth values spelt one way whatever the file's type."""
        codes, cells = self.distinct(key)
        if may_be_empty:
            cells = ["" if cell.casefold() in MISSING else cell for cell in cells]
        elif "" in cells:
            row = int(self.is_empty(key).argmax())
            advice = "Give it a level, such as 'none', or remove the row."
            units = " If this row holds units, pass --unit-rows 1." * self._may_be_units(row)
            raise UserError(f"{self.place(row, key)}: the cell is empty. {advice}{units}{_GAPS}")
        numbers = [self.plain_number(cell) if self.is_text(key) else cell for cell in cells]
        levels = [spelling(cell, number) for cell, number in zip(cells, numbers, strict=True)]
        first: dict[str, str | None] = {}
        for code, (level, number) in enumerate(zip(levels, numbers, strict=True)):
            if first.setdefault(level, number) != number and "." in level:
                raise UserError(
                    f"{self.place(int((codes == code).argmax()), key)}: {number} and {first[level]} may be one level "
                    "or two. Spell them alike, or put a letter before each."
                )
        return codes, levels

    def blocks(self, key: str) -> np.ndarray:
        """Each row's level, where a missing cell or column is a level too."""
        codes, cells = self.distinct(key) if key in self.columns else (np.zeros(len(self), int), [""])
        return np.array([spelling(cell, self.plain_number(cell)) or NO_BLOCK for cell in cells], object)[codes]

    def level_of_each(self, key: str) -> np.ndarray:
        codes, levels = self.levels(key)
        return np.array(levels, object)[codes]


def typed_levels(tables: Iterable[Table], key: str) -> dict[str, str]:
    """Map each level of a text column, as `spelling` gives it, to the way that it was first typed, such as TRUE."""
    typed: dict[str, str] = {}
    for table in tables:
        for cell in table.distinct(key)[1] if key in table.columns and table.is_text(key) else ():
            typed.setdefault(spelling(cell, table.plain_number(cell)), cell)
    return typed


def spelling(level: str, number: str | None) -> str:
    if number is not None and re.fullmatch(r"-?[0-9]+\.[0-9]+", number):
        return number.rstrip("0").rstrip(".")
    return level.lower() if level.lower() in ("true", "false") else level

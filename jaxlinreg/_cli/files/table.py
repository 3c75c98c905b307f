"""Hold one of the user's tables in memory, and read its cells as numbers or as levels.

A column is known by its *key*: its name, tidied and without letter case, so that names match however they were typed.
A *level* is one of the values of a categorical column.
"""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from ..messages import UserError, quote_list

#: A table of candidates that is made from flags has this in place of a path.
FACTORS_SOURCE_NAME = "--factor"
#: A block is a group of runs, such as a day's. This is the block of a row that does not name one.
NO_BLOCK = "(none)"
#: Guesses from the look of text, such as that it holds identifiers or molecules, need at least this many cells.
MANY_LEVELS = 8
#: A spreadsheet would run text that starts with one of these.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
#: These case-folded cells stand for no value. So do the pending words, where a number may be absent.
MISSING_WORDS = ("", "na", "n/a", "nan", "null", "#n/a", "<na>")
_PENDING_WORDS = ("pending", "tbd")

# These are regular expressions.
NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
#: This matches 1:30, 1:30:05.5 and 2 days, 1:30:05.
DURATION = r"([0-9]+ days?,? )?[0-9]+:[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?"
#: Text that starts like 007 or +44 is taken for an identifier, and not for a number.
IDENTIFIER_START = r"\+|-?0[0-9]"
#: This matches the key of a column of free text.
NOTES_KEY = r"(.*[ _])?(notes?|comments?|remarks?|observations?|description)"
# This captures the unit of a cell such as "5 mg". A range such as 60-70 does not match.
_NUMBER_WITH_UNIT = rf"{NUMBER} ?(?!-[0-9])([^\s0-9.,' ’].{{0,15}})"

_ADVICE_ON_GAPS = " To accept gaps among the inputs, pass --fill-missing."


class DateText(str):
    """The text of a date, which a spreadsheet should get back as one."""


def tidy(text: str) -> str:
    """Normalise text for comparison: its Unicode form, invisible characters and spaces.

    Also remove the apostrophe that this command's own output puts before text that looks like a formula.
    """
    # The two characters are the zero-width space and the byte-order mark.
    text = " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").split())
    return text[1:] if text[:1] == "'" and text[1:].startswith(FORMULA_STARTS) else text


def key_of(name: str) -> str:
    """Return the key of the column with this name."""
    return tidy(name).casefold()


def names_by_key(path: str, names: list[str]) -> dict[str, str]:
    """Map the key of each name in a file's header to that name. Raise if two have the same key."""
    by_key: dict[str, str] = {}
    for name in names:
        if key_of(name) in by_key:
            raise UserError(
                f"{path} has two columns called {name!r}. Rename one; "
                "or, if the header is further down, pass --skip-rows N."
            )
        by_key[key_of(name)] = name
    return by_key


def spell_level(cell: str, number: str | None) -> str:
    """Return a cell's level, spelt alike in every format of file: 2.0 as "2", and TRUE as "true".

    `number` is what `Table.plain_number` makes of the cell.
    """
    if number is not None and re.fullmatch(r"-?[0-9]+\.[0-9]+", number):
        return number.rstrip("0").rstrip(".")
    return cell.lower() if cell.lower() in ("true", "false") else cell


@dataclasses.dataclass(frozen=True)
class Table:
    """The n rows of one file, or of the candidates that --factor describes.

    Attributes:
        path: the file, for messages.
        names: each column's name as it was typed, by key.
        columns: each column's cells, (n,), by key. They are text, with the dtype object, or numbers.
        lines: each row's line in the file, (n,), if the file has lines.
        decimal: the decimal mark in text.
        thousands: the thousands separator in text, or "".
        array: the memory map of a .npy file, of which the columns are views.
        categorical: the keys of the columns that the Parquet file or --factor declares to be categorical.
        logs: the keys of the columns that --factor puts on a log scale.
        vectors: for each column that was split out of a Parquet column of lists, the name of the column of lists.
            An example is {"v_0": "v", "v_1": "v"}.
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
    # This is the cache of `factorise`, by key.
    _factorised: dict[str, tuple[np.ndarray, list[str]]] = dataclasses.field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def find(self, name: str) -> str:
        """Return the key of the column with this name, or raise if there is none."""
        if key_of(name) not in self.columns:
            raise UserError(
                f"{self.path} has no column {name!r}. Its header is {quote_list(self.names.values())}. "
                "If the header is further down, pass --skip-rows N; if it is not split, pass --delimiter."
            )
        return key_of(name)

    def place(self, row: int, key: str) -> str:
        """Describe where a cell is, for a message."""
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"{self.path}, row {row + 1}{line}, column {self.names[key]!r}"

    def is_text(self, key: str) -> bool:
        """Say whether a column is stored as text, as every column of a CSV file is, even if it holds numbers."""
        return self.columns[key].dtype == object

    def factorise(self, key: str) -> tuple[np.ndarray, list[str]]:
        """Return each row's position among a column's distinct cells, (n,), and those cells as tidy text.

        Reading each distinct cell only once is what makes a large table quick. Two distinct cells may be equal once
        tidied. The result is cached.
        """
        if key not in self._factorised:
            positions, cells = pd.factorize(self.columns[key], use_na_sentinel=False)
            if self.is_text(key):
                texts = [tidy(cell) for cell in cells]
            else:
                texts = ["" if np.isnan(cell) else str(cell) for cell in cells]
            self._factorised[key] = positions, texts
        return self._factorised[key]

    def distinct_cells(self, key: str) -> list[str]:
        """Return a column's distinct cells, as tidy text."""
        _, cells = self.factorise(key)
        return cells

    def is_empty(self, key: str) -> np.ndarray:
        """Mark the rows whose cell in this column is empty, (n,)."""
        if not self.is_text(key):
            return np.isnan(self.columns[key])
        positions, cells = self.factorise(key)
        return np.array([cell == "" for cell in cells])[positions]

    def plain_number(self, text: str, *, decimal: str | None = None) -> str | None:
        """Return a cell with a decimal point and no thousands separators, or None if it is not a number.

        The cell is taken to have the table's decimal mark, unless another is given.
        """
        if decimal is None:
            decimal = self.decimal
        text = text.replace("\u2212", "-")  # the typographic minus sign
        with_thousands = rf"[+-]?[0-9]{{1,3}}(?:{re.escape(self.thousands)}[0-9]{{3}})+(?:{re.escape(decimal)}[0-9]*)?"
        if self.thousands and re.fullmatch(with_thousands, text):
            text = text.replace(self.thousands, "")
        if decimal != "." and "." in text:
            return None
        text = text.replace(decimal, ".")
        return text if re.fullmatch(NUMBER, text) else None

    def numbers_or_nan(self, key: str) -> np.ndarray:
        """Return a column's numbers, (n,), with NaN for any cell that is not one."""
        if not self.is_text(key):
            return self.columns[key]
        positions, cells = self.factorise(key)
        numbers = map(self.plain_number, cells)
        return np.array([np.nan if number is None else float(number) for number in numbers])[positions]

    def numbers(
        self, key: str, *, may_be_empty: bool = False, is_input: bool = True, words: dict[str, float] | None = None
    ) -> np.ndarray:
        """Return a column as floats, (n,), or raise with advice at a cell that is not a finite number.

        Args:
            key: the column.
            may_be_empty: whether a cell may be empty, or hold a word such as "NA" or "pending". It then becomes NaN.
            is_input: whether the column is an input, for which a message can suggest --categorical or --fill-missing.
            words: for a column of measured results, the number that each word stands for, by its case-folded text.
                These numbers may be infinite, which marks a failed run.
        """
        if self.is_text(key):
            values, is_word = self._parse_numbers(key, may_be_empty, is_input, words)
        else:
            values, is_word = self.columns[key].astype(float), np.zeros(len(self), bool)
        is_bad = np.isinf(values) & ~is_word
        if not may_be_empty:
            is_bad |= np.isnan(values)
        if is_bad.any():
            row = int(is_bad.argmax())
            on_gaps = _ADVICE_ON_GAPS if is_input and np.isnan(values[row]) else ""
            raise UserError(
                f"{self.place(row, key)}: expected a finite number; got {str(self.columns[key][row])!r}. "
                f"Fill it in, or remove the row.{on_gaps}"
            )
        return values

    def _parse_numbers(
        self, key: str, may_be_empty: bool, is_input: bool, words: dict[str, float] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of a column of text, (n,), with NaN for a blank, and which rows hold one of `words`."""
        positions, cells = self.factorise(key)
        blanks = MISSING_WORDS + _PENDING_WORDS if may_be_empty else MISSING_WORDS
        values = np.full(len(cells), np.nan)
        is_word = np.zeros(len(cells), bool)
        # The cells are in the order of their first rows, so the earliest non-number is the one reported.
        for position, cell in enumerate(cells):
            if words is not None and cell.casefold() in words:
                values[position] = words[cell.casefold()]
                is_word[position] = True
            elif (number := self.plain_number(cell)) is not None:
                values[position] = float(number)
            elif cell.casefold() not in blanks:
                row = int((positions == position).argmax())
                advice = self._advise_on_stray(row, key, cell, is_input, is_result=words is not None)
                raise UserError(f"{self.place(row, key)}: {cell!r} is not a number. {advice}")
        return values[positions], is_word[positions]

    def _advise_on_stray(self, row: int, key: str, cell: str, is_input: bool, is_result: bool) -> str:
        """Return advice on a stray cell, which is one that should be a number and is not.

        `is_input` and `is_result` say whether its column is an input or a measured result. A cost, say, is neither.
        """
        # This matches a cell such as "<0.5" or "<2 ppm", and captures the number.
        detection_limit = re.fullmatch(r"[<≤]=? ?([0-9.,eE+-]+).{0,8}", cell)
        if is_result and detection_limit:
            limit = self.plain_number(detection_limit[1])
            half = 0 if limit is None else float(limit) / 2
            return f"For a result below a detection limit, give its number, such as half: --read-as '{cell}={half:g}'."
        if re.fullmatch(DURATION, cell):
            remedy = "It is a time or a duration: write the column as plain numbers, such as minutes"
        elif unit := re.fullmatch(_NUMBER_WITH_UNIT, cell):
            remedy = f"It has the unit {unit[1]!r}: move that to the header, and leave plain numbers"
        elif is_input:
            remedy = "Correct it"
        else:
            remedy = "Correct it, or empty the cell if it is not measured yet"
        flags = self._suggest_reading_flags(row, cell)
        if flags:
            flags[-1] += f" (for this file alone, put {self.path}= before the value)"
        elif is_input:
            flags.append(f"if the column's values are levels, pass --categorical {self.names[key]!r}")
        elif is_result:
            flags.append(f"if the run gave no result, pass --failed {cell!r}")
            flags.append(f"if it stands for a number, such as none detected, pass --read-as '{cell}=0'")
        return "; ".join([remedy, *flags]) + "."

    def _suggest_reading_flags(self, row: int, cell: str) -> list[str]:
        """Return a clause of advice for each reading flag that would explain this stray cell."""
        flags = []
        other_mark = "," if self.decimal == "." else "."
        if self.plain_number(cell, decimal=other_mark):
            flags.append(f"if {other_mark!r} is the decimal mark, pass --decimal {other_mark}")
        # This matches digits in groups of three, such as 1,234,567.8, and captures the separator.
        if grouped := re.fullmatch(r"[+-]?[0-9]{1,3}([,.' ’])[0-9]{3}(?:\1[0-9]{3})*(?:[.,][0-9]+)?", cell):
            flags.append(f"if {grouped[1]!r} separates thousands, pass --thousands {grouped[1]!r}")
        if not flags and self._may_hold_units(row):
            flags.append("if this row holds units, pass --unit-rows 1")
        return flags

    def _may_hold_units(self, row: int) -> bool:
        """Say whether this is the first row, and has no number in any column."""
        return row == 0 and all(
            self.is_text(key) and self.plain_number(tidy(cells[0])) is None for key, cells in self.columns.items()
        )

    def factorise_levels(self, key: str, may_be_empty: bool = False) -> tuple[np.ndarray, list[str]]:
        """Return what `factorise` does, with each cell spelt as a level (see `spell_level`).

        If `may_be_empty`, an empty cell or a word such as "NA" becomes "". Otherwise an empty cell is an error. So are
        two spellings of one fraction, such as 1.1 and 1.10.
        """
        positions, cells = self.factorise(key)
        if may_be_empty:
            cells = ["" if cell.casefold() in MISSING_WORDS else cell for cell in cells]
        elif "" in cells:
            row = int(self.is_empty(key).argmax())
            advice = "Give it a level, such as 'none', or remove the row."
            on_units = " If this row holds units, pass --unit-rows 1." if self._may_hold_units(row) else ""
            raise UserError(f"{self.place(row, key)}: the cell is empty. {advice}{on_units}{_ADVICE_ON_GAPS}")
        numbers = [self.plain_number(cell) if self.is_text(key) else cell for cell in cells]
        levels = [spell_level(cell, number) for cell, number in zip(cells, numbers, strict=True)]
        first_spellings: dict[str, str | None] = {}
        for position, (level, number) in enumerate(zip(levels, numbers, strict=True)):
            first = first_spellings.setdefault(level, number)
            if first != number and "." in level:
                raise UserError(
                    f"{self.place(int((positions == position).argmax()), key)}: {number} and {first} may be one level "
                    "or two. Spell them alike, or put a letter before each."
                )
        return positions, levels

    def distinct_levels(self, key: str, may_be_empty: bool = False) -> list[str]:
        """Return the level of each of a column's distinct cells."""
        _, levels = self.factorise_levels(key, may_be_empty)
        return levels

    def level_of_each_row(self, key: str) -> np.ndarray:
        """Return each row's level, (n,). No cell may be empty."""
        positions, levels = self.factorise_levels(key)
        return np.array(levels, object)[positions]

    def block_of_each_row(self, key: str) -> np.ndarray:
        """Return each row's block, which is its level, (n,), or `NO_BLOCK` for an empty cell or an absent column."""
        if key not in self.columns:
            return np.full(len(self), NO_BLOCK, object)
        positions, cells = self.factorise(key)
        blocks = [spell_level(cell, self.plain_number(cell)) if cell else NO_BLOCK for cell in cells]
        return np.array(blocks, object)[positions]


def typed_levels(tables: Iterable[Table], key: str) -> dict[str, str]:
    """Map each level of a column of text to the way that it was first typed, such as "true" to "TRUE"."""
    typed: dict[str, str] = {}
    for table in tables:
        if key in table.columns and table.is_text(key):
            for cell in table.distinct_cells(key):
                typed.setdefault(spell_level(cell, table.plain_number(cell)), cell)
    return typed

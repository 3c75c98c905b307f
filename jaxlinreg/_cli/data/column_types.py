"""Guess whether a column is numeric or categorical, when no flag says.

The guess leans towards numbers. One mistyped cell in a numeric column should cause an error that names the cell, and
should not make the whole column categorical. A column is known by its key (its tidied, case-folded name), and is judged
by all the tables together.
"""

import collections
import re

from ..files.table import DURATION, MANY_LEVELS, MISSING_WORDS, Table, key_of
from ..messages import UserError
from .hints import reader_hint

MAX_GUESSED_LEVELS = 100
# This matches a number in any notation, and captures what comes before and after it, such as a currency or a unit.
_QUANTITY = r"([^\w]{0,2})[0-9][0-9.,' ’]*(?:[eE][+-]?[0-9]+)?\s*([^\s0-9][^\s]{0,5})?"
_SPREADSHEET_ERROR = r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)"
_MISSING_LEVELS = ("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null")


def looks_numeric(key: str, tables: list[Table]) -> bool:
    """Say whether a column is meant to hold numbers.

    It is if any cell is a number, even in another notation such as 1,5 or $20, or if nearly all cells are durations or
    have the same unit. The exception is a column of numbered names, such as 7, 8, 8-1.
    """
    if _has_numbered_names(key, tables):
        return False
    # Each cell that is not blank has a notation: "duration", a (prefix, unit) pair, or None for other text.
    notations: list[object] = []
    for table in tables:
        if not table.is_text(key):
            return True
        cells = table.distinct_cells(key)
        for cell in cells:
            if table.plain_number(cell):
                return True
            if re.fullmatch(DURATION, cell):
                # A few cells like 70:30 are more likely ratios.
                notations.append("duration" if cell.count(":") == 2 or len(cells) > 10 else None)
            elif cell.casefold() not in MISSING_WORDS and not re.fullmatch(r"[-–—?]+", cell):
                quantity = re.fullmatch(_QUANTITY, cell.replace("\u2212", "-").replace("-", "", 1))
                if quantity and not quantity[2] and "-" not in cell[1:] and not re.search("[#<>]", cell):
                    return True  # It has no unit, so it is a number in another notation, such as 1,5 or $20.
                notations.append(quantity.groups() if quantity and not re.search("[0-9]-", cell) else None)
    if not notations:
        return False
    ((commonest, count),) = collections.Counter(notations).most_common(1)
    return commonest is not None and (count == len(notations) or count >= max(MANY_LEVELS, 0.8 * len(notations)))


def _has_numbered_names(key: str, tables: list[Table]) -> bool:
    """Say whether a column holds only integers and pairs a-b, with some pair such as 8-1 that cannot be a range."""
    if not all(table.is_text(key) for table in tables):
        return False
    has_name = False
    for cell in (cell for table in tables for cell in table.distinct_cells(key) if cell):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", cell)
        if not match:
            return False
        if match[2] is not None and int(match[1]) >= int(match[2]):
            has_name = True
    return has_name


def check_guessed_levels(key: str, tables: list[Table], may_be_empty: bool) -> None:
    """Raise if a column that was only guessed to be categorical has too many levels, or one that looks wrong."""
    name = tables[0].names[key]
    hint = reader_hint(key, tables)
    first_spellings: dict[str, str] = {}
    for table in tables:
        positions, levels = table.factorise_levels(key, may_be_empty)
        for position, level in enumerate(levels):
            first_spelling = first_spellings.setdefault(level.casefold(), level)
            if re.fullmatch(_SPREADSHEET_ERROR, level):
                problem = f"{level!r} is a spreadsheet error. Correct it"
            elif level in _MISSING_LEVELS:
                problem = (
                    f"{level!r} looks like a missing value. Give the run its level, remove it, pass --fill-missing"
                )
            elif key_of(level) == key and len(levels) > 1:
                problem = f"{level!r} repeats the header. Remove the row"
            elif first_spelling != level:
                problem = f"{level!r} differs from {first_spelling!r} only in case. Correct one"
            else:
                continue
            place = table.place(int((positions == position).argmax()), key)
            raise UserError(
                f"{place}: {problem}, or pass --categorical {name!r} to keep the levels as they are. {hint}".strip()
            )
    if len(first_spellings) > MAX_GUESSED_LEVELS:
        advice = hint if hint else f"Pass --ignore {name!r}, or --categorical {name!r} if they are levels."
        raise UserError(
            f"Column {name!r} has {len(first_spellings):,} different texts, which would be as many features. {advice}"
        )

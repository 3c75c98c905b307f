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

# A column of text with more levels than this is refused, unless a flag says that it is categorical.
MAX_GUESSED_LEVELS = 100
# A notation that some cells lack must be in this share of them, and in `MANY_LEVELS` at least. Both are empirical.
_NEARLY_ALL = 0.8
# Up to this many distinct cells like 70:30 are more likely ratios than durations.
_MOST_RATIOS = 10
# This matches an unsigned number in any notation. It captures a prefix of up to two symbols, such as a currency, and a
# unit of up to six characters.
_QUANTITY = r"([^\w]{0,2})[0-9][0-9.,' ’]*(?:[eE][+-]?[0-9]+)?\s*([^\s0-9][^\s]{0,5})?"
_SPREADSHEET_ERROR = r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)"
# A level that is spelt exactly like one of these is probably a missing value.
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
        if not table.is_text(key):  # The file stores it as numbers.
            return True
        cells = table.distinct_cells(key)
        for cell in cells:
            if table.plain_number(cell):
                return True
            if re.fullmatch(DURATION, cell):
                has_seconds = cell.count(":") == 2
                notations.append("duration" if has_seconds or len(cells) > _MOST_RATIOS else None)
            elif not _is_blank(cell):
                notation = _prefix_and_unit(cell)
                if notation and _is_bare_number(cell, notation):
                    return True
                is_range_or_name = re.search("[0-9]-", cell)  # such as 60-70 or 2-MeTHF
                notations.append(None if is_range_or_name else notation)
    if not notations:
        return False
    ((commonest, count),) = collections.Counter(notations).most_common(1)
    is_in_nearly_all = count == len(notations) or count >= max(MANY_LEVELS, _NEARLY_ALL * len(notations))
    return commonest is not None and is_in_nearly_all


def _is_blank(cell: str) -> bool:
    """Say whether a cell stands for no value: it is empty, a word such as "NA", or only dashes and question marks."""
    return cell.casefold() in MISSING_WORDS or re.fullmatch(r"[-–—?]+", cell) is not None


def _prefix_and_unit(cell: str) -> tuple[str, str | None] | None:
    """Return what comes before and after a cell's number, such as ("$", None) or ("", "mg"), or None for other text."""
    # The first dash is removed wherever it stands, since it may be a minus sign, as in -$20 or $-20.
    quantity = re.fullmatch(_QUANTITY, cell.replace("\u2212", "-").replace("-", "", 1))
    if quantity is None:
        return None
    prefix, unit = quantity.groups()
    return prefix, unit


def _is_bare_number(cell: str, prefix_and_unit: tuple[str, str | None]) -> bool:
    """Say whether a cell is surely just a number in another notation, such as 1,5 or $20.

    It must have no unit. Nor may it be like 60-70, #3 or <5, any of which could be the name of a level.
    """
    _, unit = prefix_and_unit
    return not unit and "-" not in cell[1:] and not re.search("[#<>]", cell)


def _has_numbered_names(key: str, tables: list[Table]) -> bool:
    """Say whether a column holds only integers and pairs a-b, with some pair such as 8-1 that cannot be a range."""
    if not all(table.is_text(key) for table in tables):
        return False
    has_name = False
    for cell in (cell for table in tables for cell in table.distinct_cells(key) if cell):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", cell)
        if not match:
            return False
        first, second = match.groups()
        if second is not None and int(first) >= int(second):
            has_name = True
    return has_name


def check_guessed_levels(key: str, tables: list[Table], may_be_empty: bool) -> None:
    """Raise if a column that was only guessed to be categorical has too many levels, or one that looks wrong.

    With `may_be_empty`, as under --fill-missing, an empty cell or a word such as "NA" is a gap, and not an error.
    """
    name = tables[0].names[key]
    # This is advice to pass --smiles or --sequence if the cells look like molecules or sequences, and otherwise "".
    hint = reader_hint(key, tables)
    first_spellings: dict[str, str] = {}
    for table in tables:
        level_of_row, levels = table.factorise_levels(key, may_be_empty)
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
            first_row = int((level_of_row == position).argmax())
            place = table.place(first_row, key)
            raise UserError(
                f"{place}: {problem}, or pass --categorical {name!r} to keep the levels as they are. {hint}".strip()
            )
    if len(first_spellings) > MAX_GUESSED_LEVELS:
        advice = hint if hint else f"Pass --ignore {name!r}, or --categorical {name!r} if they are levels."
        raise UserError(
            f"Column {name!r} has {len(first_spellings):,} different texts, which would be as many features. {advice}"
        )

"""Decide which columns are inputs, and whether each is numeric or categorical."""

import argparse
import collections
import re

import numpy as np

from .messages import UserError, listed, say
from .table import DURATION, FACTORS, MISSING, NOTES, NUMBER, Table, key_of

BLOCK = "block"
_OURS = r"(row|score|chance|(prediction|std|low|high)(_.*)?)(_new)*"
MAX_GUESSED_LEVELS, _MANY_LEVELS = 100, 8
_IDENTIFIER = (
    r"|#|no\.?|nr\.?|index|unnamed: [0-9]+|row|(.*[ _.-])?id"
    r"|(run|sample|entry|exp(eriment)?|trial)[ _.-]?(id|no\.?|number|#|order)?"
)
# A number in another notation, or with a unit or a currency.
_QUANTITY = r"([^\w]{0,2})[0-9][0-9.,' ’]*(?:[eE][+-]?[0-9]+)?\s*([^\s0-9][^\s]{0,5})?"


def named(flags: list[str], tables: list[Table], missing_ok: bool = False) -> list[str]:
    """The keys of the columns that a flag names. A name may itself contain a comma."""

    def exists(name: str) -> bool:
        return any(key_of(name) in table.columns for table in tables)

    names = [name for flag in flags for name in ([flag] if exists(flag) else flag.split(","))]
    return list(dict.fromkeys(key_of(name) if exists(name) or missing_ok else tables[0].find(name) for name in names))


def choose_inputs(tables: list[Table], targets: list[str], options: argparse.Namespace) -> dict[str, bool]:
    """The inputs' keys, each with whether it is categorical. All the tables must have them."""
    chosen, ignored, forced = (named(flags, tables) for flags in (options.columns, options.ignore, options.categorical))
    if both := set(targets) & {*chosen, *forced}:
        raise UserError(f"The target, {both.pop()!r}, cannot also be an input.")
    # Factors are inputs whatever they are called, and nothing else is.
    factors = [key for table in tables if table.path == FACTORS for key in table.columns]
    if unknown := [
        name
        for key, name in tables[0].names.items()
        if factors and key not in (*factors, *targets, *ignored) and _looks_like_an_input(key, tables)
    ]:
        say(f"warning: {listed(unknown)} in {tables[0].path} is not a --factor, so the model leaves it out.")
    chosen, cost = factors or chosen, key_of(getattr(options, "cost", None) or "\0")
    inputs = {}
    for key in chosen or dict.fromkeys(key for table in tables for key in table.columns):
        if key in targets or key in ignored or (key == cost and key not in chosen):
            continue
        holders, lacking = [t for t in tables if key in t.columns], [t for t in tables if key not in t.columns]
        name, wanted = holders[0].names[key], key in chosen or key in forced
        if not wanted and not lacking and (cell := _text_like_a_quantity(key, holders)):
            say(
                f"warning: Column {name!r} is text, such as {cell!r}. If those are quantities, write them as plain "
                "numbers in one unit, and move the unit to the header."
            )
        if not wanted and (reason := _why_not_an_input(key, holders, lacking, tables[0])):
            say(f"Column {name!r} is not an input: {reason}.")
            continue
        if lacking:
            raise UserError(
                f"Column {name!r} is in {holders[0].path} but not in {lacking[0].path}, whose header is "
                f"{listed(lacking[0].names.values())}. Give it the same name in both, or pass --ignore {name!r}. "
                "If that is not the header, pass --skip-rows FILE=N."
            )
        declared = key in forced or any(key in table.categorical for table in holders)
        inputs[key] = declared or not _looks_numeric(key, holders)
        if inputs[key] and not declared:
            _check_levels(key, holders)
        if not inputs[key] and not wanted and any(_counts_the_rows(table, key) for table in holders):
            say(f"warning: Column {name!r} just counts the rows. If it is an order or a label, pass --ignore {name!r}.")
    if not inputs:
        raise UserError("No input columns are left. Name them with --columns, or with --categorical for levels.")
    return inputs


def _looks_like_an_input(key: str, tables: list[Table]) -> bool:
    return _why_not_an_input(key, tables[:1], tables[1:], tables[0]) is None


def _text_like_a_quantity(key: str, tables: list[Table]) -> str | None:
    """One of many numbers with words after them, as in mixed units or 1 h 30 min. They might be names or dates too."""
    cells = [cell for table in tables if table.is_text(key) for cell in table.distinct(key)[1][:1000]]
    alike = [cell for cell in cells if re.match(rf"{NUMBER}(\w{{1,3}})? \D|{NUMBER}(?=\w{{1,3}} [0-9])", cell)]
    many = len(set(alike)) >= _MANY_LEVELS and len(alike) >= 0.8 * len(cells)
    return alike[0] if many and not re.fullmatch(NOTES, key) and not _looks_numeric(key, tables) else None


def _counts_the_rows(table: Table, key: str) -> bool:
    """Whether the column is 1 to n, or 0 to n − 1, in any order."""
    if len(table) < 5 or table.array is not None or len(cells := table.distinct(key)[1]) < len(table):
        return False
    numbers = np.sort([float(table.plain_number(cell) or "nan") for cell in cells])
    return bool(numbers[0] in (0, 1) and (np.diff(numbers) == 1).all())


def _why_not_an_input(key: str, holders: list[Table], lacking: list[Table], main: Table) -> str | None:
    from_us = any({"prediction", "std"} <= set(table.columns) for table in holders)
    ours = re.fullmatch(_OURS, key) if from_us else lacking and key in ("row", "prediction", "std", "score")
    # Where the table had a column of that name already, ours came with a suffix.
    if ours and not any(f"{key}_new" in table.columns for table in holders):
        return "it comes from an earlier output"
    if key == BLOCK and (lacking or len(holders) == 1) and _numbers_blocks(holders[0]):
        return "it numbers a design's blocks, whose shifts count as noise in predictions; pass --categorical to use it"
    if key not in main.columns:
        return f"{main.path} does not have it"
    if all(table.array is not None for table in holders):
        return None
    longest = max(holders, key=len)
    codes, cells = longest.distinct(key)
    n_empty = np.array([cell == "" for cell in cells])[codes].sum()
    unique = len(set(cells) - {""}) >= 0.9 * (len(longest) - n_empty)
    override = "pass --columns or --categorical to use it"
    if all(set(table.distinct(key)[1]) == {""} for table in holders):
        return "it is empty"
    if re.fullmatch(NOTES, key):
        return f"it holds notes; {override}"
    if unique and re.fullmatch(_IDENTIFIER, key):
        return f"it identifies the rows; {override}"
    if _looks_numeric(key, holders):
        return None
    if 2 * n_empty > len(longest):
        return f"it is text and mostly empty, like notes; {override}"
    return (
        f"its text differs in nearly every row, like an identifier; {override}"
        if unique and len(longest) >= 8
        else None
    )


def _numbers_blocks(table: Table) -> bool:
    cells = {cell.removesuffix(".0") for cell in table.distinct(BLOCK)[1]} - {""}
    return cells == {str(number + 1) for number in range(len(cells))}


def _looks_numeric(key: str, tables: list[Table]) -> bool:
    """One number is enough. A stray cell in a numeric column must be an error, not a reason to call it categorical."""
    shapes: list[object] = []
    for table in tables:
        if not table.is_text(key):
            return True
        for cell in table.distinct(key)[1]:
            if table.plain_number(cell):
                return True
            if re.fullmatch(DURATION, cell):  # a few like 70:30 are more likely ratios
                shapes.append(cell.count(":") == 2 or len(table.distinct(key)[1]) > 10)
            elif cell.casefold() not in MISSING and not re.fullmatch(r"[-–—?]+", cell):
                quantity = re.fullmatch(_QUANTITY, cell.replace("\u2212", "-").replace("-", "", 1))
                if quantity and not quantity[2] and "-" not in cell[1:] and not re.search("[#<>]", cell):
                    return True
                shapes.append(quantity and not re.search("[0-9]-", cell) and quantity.groups())
    # Numbers with one unit, perhaps with a few stray cells among many.
    shape, count = collections.Counter(shapes).most_common(1)[0] if shapes else (None, 0)
    return bool(shape) and (count == len(shapes) or count >= max(_MANY_LEVELS, 0.8 * len(shapes)))


def _check_levels(key: str, tables: list[Table]) -> None:
    name, seen = tables[0].names[key], dict[str, str]()
    for table in tables:
        codes, levels = table.levels(key)
        for code, level in enumerate(levels):
            if re.fullmatch(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)", level):
                problem = f"{level!r} is a spreadsheet error. Correct it"
            elif level in ("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null"):
                problem = f"{level!r} looks like a missing value. Give the run its level or remove it"
            elif key_of(level) == key and len(levels) > 1:
                problem = f"{level!r} repeats the header. Remove the row"
            elif seen.setdefault(level.casefold(), level) != level:
                problem = f"{level!r} differs from {seen[level.casefold()]!r} only in case. Spell them alike"
            else:
                continue
            place = table.place(int((codes == code).argmax()), key)
            raise UserError(f"{place}: {problem}, or pass --categorical {name!r} to take the levels as they are.")
    if len(seen) > MAX_GUESSED_LEVELS:
        raise UserError(
            f"Column {name!r} has {len(seen):,} different texts, which would be as many features. "
            f"Pass --ignore {name!r}, or --categorical {name!r} if they are levels."
        )

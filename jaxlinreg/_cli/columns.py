"""Decide which columns are inputs, and whether each is numeric or categorical."""

import argparse
import re

import numpy as np

from .messages import UserError, listed, say
from .table import MISSING, Table, key_of

OUR_COLUMNS = ("row", "prediction", "std", "score")
MAX_GUESSED_LEVELS = 100
_IDENTIFIER = (
    r"|#|no\.?|nr\.?|index|unnamed: 0|row|(.*[ _.-])?id"
    r"|(run|sample|entry|exp(eriment)?|trial)[ _.-]?(id|no\.?|number|#|order)?"
)
_NOTES = r"(.*[ _])?(notes?|comments?|remarks?|observations?|description)"
# A number in another notation, or with a unit or a currency.
_QUANTITY = r"([^\w]{0,2})[0-9][0-9.,' ’]*(?:[eE][+-]?[0-9]+)?\s*([^\s0-9][^\s]{0,5})?"


def named(flags: list[str], tables: list[Table]) -> list[str]:
    """The keys of the columns that a flag names. A name may itself contain a comma."""

    def exists(name: str) -> bool:
        return any(key_of(name) in table.columns for table in tables)

    names = [name for flag in flags for name in ([flag] if exists(flag) else flag.split(","))]
    return list(dict.fromkeys(key_of(name) if exists(name) else tables[0].find(name) for name in names))


def choose_inputs(tables: list[Table], target: str | None, options: argparse.Namespace) -> dict[str, bool]:
    """The inputs' keys, each with whether it is categorical. All the tables must have them."""
    chosen, ignored, forced = (named(flags, tables) for flags in (options.columns, options.ignore, options.categorical))
    if target in chosen + forced:
        raise UserError(f"The target, {target!r}, cannot also be an input.")
    inputs = {}
    for key in chosen or dict.fromkeys(key for table in tables for key in table.columns):
        if key == target or key in ignored:
            continue
        holders, lacking = [t for t in tables if key in t.columns], [t for t in tables if key not in t.columns]
        name, wanted = holders[0].names[key], key in chosen or key in forced
        if not wanted and (reason := _why_not_an_input(key, holders, lacking, tables[0])):
            say(f"Column {name!r} is not an input: {reason}.")
            continue
        if lacking:
            raise UserError(
                f"Column {name!r} is in {holders[0].path} but not in {lacking[0].path}, whose header is "
                f"{listed(lacking[0].names.values())}. Give it the same name in both, or pass --ignore {name!r}. "
                "If that is not the header, pass --skip-rows FILE=N."
            )
        inputs[key] = key in forced or not _looks_numeric(key, holders)
        if inputs[key] and key not in forced:
            _check_levels(key, holders)
    if not inputs:
        raise UserError("No input columns are left. Name them with --columns, or with --categorical for levels.")
    return inputs


def _why_not_an_input(key: str, holders: list[Table], lacking: list[Table], main: Table) -> str | None:
    if lacking and key in OUR_COLUMNS:
        return "it comes from an earlier output"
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
    if re.fullmatch(_NOTES, key):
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


def _looks_numeric(key: str, tables: list[Table]) -> bool:
    """One number is enough. A stray cell in a numeric column must be an error, not a reason to call it categorical."""
    shapes = set()
    for table in tables:
        if not table.is_text(key):
            return True
        for cell in table.distinct(key)[1]:
            if table.plain_number(cell):
                return True
            if cell.casefold() not in MISSING:
                quantity = re.fullmatch(_QUANTITY, cell.replace("\u2212", "-").replace("-", "", 1))
                if quantity and not quantity[2] and "-" not in cell[1:] and not re.search("[#<>]", cell):
                    return True
                shapes.add(quantity and not re.search("[0-9]-", cell) and quantity.groups())
    return len(shapes) == 1 and all(shapes)


def _check_levels(key: str, tables: list[Table]) -> None:
    name, seen = tables[0].names[key], dict[str, str]()
    for table in tables:
        codes, levels = table.levels(key)
        for code, level in enumerate(levels):
            if re.fullmatch(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)", level):
                problem = f"{level!r} is a spreadsheet error. Correct it"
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

"""Decide which columns are inputs, and whether each is numeric or categorical."""

import argparse
import collections
import re

import numpy as np
import pandas as pd

from ..files.table import DURATION, FACTORS, MANY_LEVELS, MISSING, NOTES, Table, key_of
from ..messages import UserError, listed, one_value_each, say
from .hints import check_text, is_named_like_a_result, reader_hint, refuse_row_numbers, warn_of_outcomes

BLOCK = "block"
WHOLE_PLOT = "whole_plot"
_OURS = r"(row|score|chance|probability|(prediction|std|low|high)(_.*)?)(_new)*"
MAX_GUESSED_LEVELS = 100
_IDENTIFIER = (
    r"|#|no\.?|nr\.?|index|unnamed: [0-9]+|row|(.*[ _.-])?id"
    r"|(run|sample|entry|exp(eriment)?|trial)[ _.-]?(id|no\.?|number|#|order)?"
)
# A number in another notation, or with a unit or a currency.
_QUANTITY = r"([^\w]{0,2})[0-9][0-9.,' ’]*(?:[eE][+-]?[0-9]+)?\s*([^\s0-9][^\s]{0,5})?"


def named(flags: list[str], tables: list[Table], missing_ok: bool = False) -> list[str]:
    """The keys of the columns that a flag names. A name may contain a comma, or stand for all of a vector's entries."""

    def exists(name: str) -> bool:
        return any(key_of(name) in table.columns for table in tables)

    def entries(name: str) -> list[str]:
        return [key for table in tables for key, vector in table.vectors.items() if key_of(vector) == key_of(name)]

    names = [name for flag in flags for name in ([flag] if exists(flag) or entries(flag) else flag.split(","))]
    names = [entry for name in names for entry in entries(name) or [name]]
    return list(dict.fromkeys(key_of(name) if exists(name) or missing_ok else tables[0].find(name) for name in names))


def choose_inputs(tables: list[Table], targets: list[str], options: argparse.Namespace) -> dict[str, bool]:
    """The inputs' keys, each with whether it is categorical. All the tables must have them."""
    chosen, ignored, forced = (named(flags, tables) for flags in (options.columns, options.ignore, options.categorical))
    forced += readers_of(tables, options)
    if both := set(targets) & {*chosen, *forced}:
        raise UserError(f"The target, {both.pop()!r}, cannot also be an input.")
    if block := block_of(tables[0], options) if targets and targets[0] in tables[0].columns else "":
        say(f"Column {tables[0].names[block]!r} holds blocks, each of which shifts its runs' results.")
    left_out = {*targets, *ignored, *noise_columns(options, targets).values(), *filter(None, [block])}
    # Factors are inputs whatever they are called, and nothing else is.
    factors = [key for table in tables if table.path == FACTORS for key in table.columns]
    others = [key for key in tables[0].columns if factors and key not in {*factors, *left_out}]
    if unknown := [
        tables[0].names[key] for key in others if not _why_not_an_input(key, tables[:1], tables[1:], tables[0])
    ]:
        say(f"warning: {listed(unknown)} in {tables[0].path} is not a --factor, so the model leaves it out.")
    chosen = factors or [*chosen, *(readers_of(tables, options) if chosen else ())]
    left_out |= {key_of(getattr(options, "cost", None) or "\0")} - set(chosen)
    spoken_for = {*left_out, key_of(getattr(options, "per", None) or "\0")}
    inputs = {}
    for key in dict.fromkeys(chosen or (key for table in tables for key in table.columns)):
        if key not in left_out and (key in chosen or key in forced or _is_an_input(key, tables, targets, spoken_for)):
            inputs[key] = _is_categorical(key, tables, key in forced, getattr(options, "fill_missing", False))
    if not inputs:
        hints = [reader_hint(key, tables[:1]) for key in tables[0].columns]
        advice = next(filter(None, hints), "Name them with --columns, or with --categorical for levels.")
        raise UserError(f"No input columns are left. {advice}")
    for key in inputs if len(inputs) > 1 and not chosen else ():
        if not inputs[key]:
            refuse_row_numbers(key, tables)
    if len(tables) == 1 and not chosen and targets and targets[0] in tables[0].columns:
        warn_of_outcomes(tables[0], inputs, targets)
    return inputs


def noise_columns(options: argparse.Namespace, targets: list[str]) -> dict[str, str]:
    """For each response that --noise is about, the key of the column of its standard deviations."""
    pairs = [tuple(map(key_of, text.rpartition("=")[::2])) for text in getattr(options, "noise", [])]
    if any(response not in targets and (response or len(targets) != 1) for response, _ in pairs):
        raise UserError(f"Say which result each --noise is about, as RESULT=COLUMN. The results are {listed(targets)}.")
    return one_value_each("--noise", ((response or targets[0], column) for response, column in pairs))


def readers_of(tables: list[Table], options: argparse.Namespace) -> dict[str, str]:
    """For each column of molecules or of sequences, its flag."""
    pairs = [(key, flag) for flag in ("smiles", "sequence") for key in named(getattr(options, flag), tables)]
    return one_value_each("--smiles and --sequence", pairs)


def _is_an_input(key: str, tables: list[Table], targets: list[str], spoken_for: set[str]) -> bool:
    """For a column that no flag names. It says why not."""
    holders = [table for table in tables if key in table.columns]
    lacking = [table for table in tables if key not in table.columns]
    name = holders[0].names[key]
    is_numeric = _looks_numeric(key, holders)
    if not lacking and not is_numeric and not re.fullmatch(_IDENTIFIER, key):
        check_text(key, holders)
    if reason := _why_not_an_input(key, holders, lacking, tables[0]):
        say(f"{f'Column {name!r}' if name else 'The column with no name'} is not an input: {reason}.")
        return False
    if _is_another_result(key, tables, targets):
        for table in lacking:
            _refuse_if_renamed(key, tables[0], table, spoken_for)
        say(f"warning: Column {name!r} is known only for finished runs, so it is left out. See --columns.")
        return False
    return True


def _is_categorical(key: str, tables: list[Table], is_forced: bool, may_be_empty: bool) -> bool:
    holder = next(table for table in tables if key in table.columns)
    for table in tables:
        if key not in table.columns:
            raise UserError(
                f"Column {holder.names[key]!r} is in {holder.path} but not in {table.path}, whose header is "
                f"{listed(table.names.values())}. Give it the same name in both, or pass --ignore "
                f"{holder.names[key]!r}. If that is not the header, pass --skip-rows FILE=N."
            )
    if is_forced or any(key in table.categorical for table in tables):
        return True
    if _looks_numeric(key, tables):
        return False
    _check_levels(key, tables, may_be_empty)
    return True


def block_of(table: Table, options: argparse.Namespace) -> str:
    """The key of the past runs' column of blocks, or "". One that is called block must be named or count from 1."""
    if getattr(options, "block", None):
        return table.find(options.block)
    claimed = [*options.columns, *options.ignore, *options.categorical]
    claimed += [factor.partition("=")[0] for factor in getattr(options, "factor", [])]
    for key in {BLOCK, "blocks"} & set(table.columns) - set(named(claimed, [table], missing_ok=True)):
        cells = {cell.removesuffix(".0") for cell in table.distinct(key)[1]} - {"", "0"}
        is_numbered = cells == {str(number + 1) for number in range(len(cells))}
        if hasattr(options, "block") and (is_numbered or not _looks_numeric(key, [table])):
            return key
    return ""


def _why_not_an_input(key: str, holders: list[Table], lacking: list[Table], main: Table) -> str | None:
    from_us = any("prediction" in table.columns and {"std", "probability"} & set(table.columns) for table in holders)
    ours = re.fullmatch(_OURS, key) if from_us else lacking and key in ("row", "prediction", "std", "score")
    # Where the table had a column of that name already, ours came with a suffix.
    if ours and not any(f"{key}_new" in table.columns for table in holders):
        return "it comes from an earlier output"
    if key == WHOLE_PLOT or (key == BLOCK and lacking):
        return "it groups the runs of a design"
    if key not in main.columns:
        return f"{main.path} does not have it"
    if all(table.array is not None for table in holders):
        return None
    if all(table.is_empty(key).all() for table in holders):
        return "it is empty"
    override = "pass --columns or --categorical to use it"
    if re.fullmatch(NOTES, key):
        return f"it holds notes; {override}"
    is_numeric = _looks_numeric(key, holders)
    if is_numeric and not re.fullmatch(_IDENTIFIER, key):
        return None
    longest = max(holders, key=len)
    filled = longest.columns[key][~longest.is_empty(key)]
    is_unique = len(pd.unique(filled)) >= 0.9 * len(filled)
    if is_unique and re.fullmatch(_IDENTIFIER, key):
        return f"it identifies the rows; {override}"
    if not is_numeric and 2 * len(filled) < len(longest):
        return f"it is text and mostly empty, like notes; {override}"
    if not is_numeric and is_unique and len(longest) >= MANY_LEVELS:
        return f"its text differs in nearly every row, like an identifier; {override}"
    return None


def _is_another_result(key: str, tables: list[Table], targets: list[str]) -> bool:
    """Whether a column is known only where the target is."""
    if not targets or key not in tables[0].columns or not _looks_numeric(key, tables[:1]):
        return False
    gaps = []
    for table in tables:
        has_target = ~table.is_empty(targets[0]) if targets[0] in table.columns else np.zeros(len(table), bool)
        is_empty = table.is_empty(key) if key in table.columns else np.ones(len(table), bool)
        if (is_empty == has_target).any() and is_empty.any():
            return False
        gaps.append(is_empty.any())
    return any(gaps)


def _refuse_if_renamed(key: str, runs: Table, other: Table, spoken_for: set[str]) -> None:
    """A table that lacks a column of the runs may have it under another name."""
    for own in (own for own in other.columns if own not in runs.columns and own not in spoken_for):
        is_numeric_input = _looks_numeric(own, [other]) and not _why_not_an_input(own, [other], [], other)
        if is_numeric_input and (not is_named_like_a_result(key) or key in own or own in key):
            raise UserError(
                f"Column {runs.names[key]!r} is in {runs.path} but not in {other.path}, which has "
                f"{other.names[own]!r} instead. If they are one input, give it the same name in both. If not, pass "
                f"--ignore {runs.names[key]!r}."
            )


def _has_numbered_names(key: str, tables: list[Table]) -> bool:
    """Whether a name such as 8-1, which is no number and no range, stands among whole numbers."""
    if not all(table.is_text(key) for table in tables):
        return False
    dashed = []
    for cell in (cell for table in tables for cell in table.distinct(key)[1] if cell):
        if not (match := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", cell)):
            return False
        dashed.append(match[2] is not None and int(match[1]) >= int(match[2]))
    return any(dashed)


def _looks_numeric(key: str, tables: list[Table]) -> bool:
    """One number is enough. A stray cell in a numeric column must be an error, not a reason to call it categorical."""
    if _has_numbered_names(key, tables):
        return False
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
    return bool(shape) and (count == len(shapes) or count >= max(MANY_LEVELS, 0.8 * len(shapes)))


def _check_levels(key: str, tables: list[Table], may_be_empty: bool) -> None:
    name = tables[0].names[key]
    hint = reader_hint(key, tables)
    seen: dict[str, str] = {}
    for table in tables:
        codes, levels = table.levels(key, may_be_empty)
        for code, level in enumerate(levels):
            if re.fullmatch(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)", level):
                problem = f"{level!r} is a spreadsheet error. Correct it"
            elif level in ("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null"):
                problem = (
                    f"{level!r} looks like a missing value. Give the run its level, remove it, pass --fill-missing"
                )
            elif key_of(level) == key and len(levels) > 1:
                problem = f"{level!r} repeats the header. Remove the row"
            elif seen.setdefault(level.casefold(), level) != level:
                problem = f"{level!r} differs from {seen[level.casefold()]!r} only in case. Correct one"
            else:
                continue
            place = table.place(int((codes == code).argmax()), key)
            raise UserError(
                f"{place}: {problem}, or pass --categorical {name!r} to keep the levels as they are. {hint}".strip()
            )
    if len(seen) > MAX_GUESSED_LEVELS:
        raise UserError(
            f"Column {name!r} has {len(seen):,} different texts, which would be as many features. "
            + (hint or f"Pass --ignore {name!r}, or --categorical {name!r} if they are levels.")
        )

"""Checks on columns that look like something other than what they are read as."""

import itertools
import re

import numpy as np
import pandas as pd

from ..files.table import MANY_LEVELS, NOTES, NUMBER, Table
from ..messages import UserError, listed, say

_OUTCOME = (
    r"(.*\W)?(yield|conv(ersion)?|area|(im)?purity|selectivity|recovery|ee|response|result|outcome|titer|titre)(\W.*)?"
)
_SMILES = r"(Cl|Br|[BCNOPSFIbcnops]|\[[^\]]+\]|[-=#$:/\\().%0-9*])+"
_WITH_UNIT = rf"{NUMBER}(\w{{1,3}})? \D.*|{NUMBER}\w{{1,3}} [0-9].*"
_AS_NUMBERS = "If those are quantities, write them as plain numbers in one unit, and move the unit to the header."
# Text that may stand for an amount, with what to say of it.
_AMOUNTS = {
    rf"[^\W\d]{{1,12}} ?=? {NUMBER}.{{0,6}}": _AS_NUMBERS,
    r"([0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{1,2}[./-][0-9]{1,2}[./-][0-9]{2,4})([ T].*)?": (
        "If the date matters, write it as a number of days, or name it with --block."
    ),
}


def _some_cells(key: str, tables: list[Table]) -> list[str]:
    return [cell for table in tables if table.is_text(key) for cell in table.distinct(key)[1][:1000] if cell]


def reader_hint(key: str, tables: list[Table]) -> str:
    """Advice for a column of molecules or of sequences, or else nothing."""
    cells = _some_cells(key, tables)
    name = tables[0].names[key]
    if len(set(cells)) < MANY_LEVELS:
        return ""
    if np.mean([bool(re.fullmatch(_SMILES, cell) and re.search("[Cc]", cell)) for cell in cells]) > 0.9:
        return f"It looks like molecules: pass --smiles {name!r}."
    length = len(cells[0]) if len(cells[0]) < 9 else "9,"  # short words of several lengths are more likely names
    if (
        np.mean([bool(re.fullmatch(f"(?=...)([A-Z*-]{{{length}}}|[acgtu-]{{{length}}})", cell)) for cell in cells])
        > 0.9
    ):
        return f"It looks like sequences: pass --sequence {name!r}."
    return ""


def _are_mostly(pattern: str, cells: list[str]) -> bool:
    alike = [cell for cell in cells if re.fullmatch(pattern, cell)]
    return len(set(alike)) >= MANY_LEVELS and len(alike) >= 0.8 * len(cells)


def check_text(key: str, tables: list[Table]) -> None:
    """For a text column with many different cells. Unless they are numbers with units, they might be names."""
    cells = _some_cells(key, tables)
    if not cells or re.fullmatch(NOTES, key):
        return
    name = tables[0].names[key]
    finding = f"Column {name!r} is text, such as {cells[0]!r}."
    if _are_mostly(_WITH_UNIT, cells):
        raise UserError(f"{finding} {_AS_NUMBERS} Otherwise pass --categorical {name!r} or --ignore {name!r}.")
    advices = [reader_hint(key, tables), *(text for pattern, text in _AMOUNTS.items() if _are_mostly(pattern, cells))]
    if any(advices):
        say(f"warning: {finding} {next(filter(None, advices))}")


def is_named_like_a_result(key: str) -> bool:
    return re.fullmatch(_OUTCOME, key.replace("_", " ")) is not None


def _sorted_numbers(key: str, table: Table) -> np.ndarray:
    if not table.is_text(key):
        return np.sort(table.columns[key])
    codes, cells = table.distinct(key)
    return np.sort(np.array([float(table.plain_number(cell) or "nan") for cell in cells])[codes])


def refuse_row_numbers(key: str, tables: list[Table]) -> None:
    """If no table repeats a value in the column, and in one it is 1 to n, or 0 to n − 1, in any order."""
    if any(table.array is not None for table in tables):
        return
    columns = [_sorted_numbers(key, table) for table in tables]
    counts = any(len(own) >= 5 and own[0] in (0, 1) and (np.diff(own) == 1).all() for own in columns)
    if counts and all(np.diff(own).all() for own in columns):
        name = tables[0].names[key]
        raise UserError(
            f"Column {name!r} just counts the rows. If it is an order or a label, pass --ignore {name!r}. If it is an "
            "input, name all the inputs with --columns."
        )


def warn_of_outcomes(table: Table, inputs: dict[str, bool], targets: list[str]) -> None:
    """Results are named as such, follow the target, or differ in most runs and follow factors with few settings."""
    if table.array is not None or len(inputs) > 100:
        return
    order = list(table.columns)
    counts = {key: len(pd.unique(table.columns[key])) for key in inputs}
    factors = [order.index(key) for key, count in counts.items() if 1 < count <= max(3, 0.4 * len(table))]
    first = min(order.index(key) for key in targets) or len(order)
    first = min(first, factors[-1]) if len(factors) > 1 else first
    found = [
        table.names[key]
        for key, is_category in inputs.items()
        if not is_category
        and (is_named_like_a_result(key) or (order.index(key) > first and counts[key] > 0.6 * len(table)))
    ]
    if found:
        say(
            f"warning: {listed(found)} may be measured, and not set. A result makes a misleading input: name the "
            "factors with --columns, or leave it out with --ignore."
        )


def remark_on_twins(table: Table, categories: list[str], molecules: list[str]) -> None:
    """A column of names beside one of the molecules or sequences that they name."""
    for name, other in itertools.product(set(categories) - set(molecules), molecules):
        (first, names), (second, others) = table.distinct(name), table.distinct(other)
        if 1 < len(names) == len(others) < len(table) and (first == second).all():
            say(
                f"Columns {table.names[name]!r} and {table.names[other]!r} say the same, so they share its effect and "
                f"each looks less important. To keep one, pass --ignore {table.names[name]!r}."
            )


def hint_at_logarithms(name: str, results: np.ndarray) -> None:
    known = results[np.isfinite(results)]
    if len(known) >= 5 and known.min() > 0 and known.max() > 100 * known.min() and known.mean() > 2 * np.median(known):
        say(
            f"{name!r} is always positive and spans decades, from {known.min():.3g} to {known.max():.3g}. Its "
            f"logarithm is likely to be fitted better: pass --log {name!r}."
        )

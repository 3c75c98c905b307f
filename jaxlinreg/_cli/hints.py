"""Warnings about columns that look like something other than what they are read as."""

import itertools
import re

import numpy as np
import pandas as pd

from .messages import listed, say
from .table import MANY_LEVELS, NOTES, NUMBER, Table

_OUTCOME = (
    r"(.*\W)?(yield|conv(ersion)?|area|(im)?purity|selectivity|recovery|ee|response|result|outcome|titer|titre)(\W.*)?"
)
_SMILES = r"(Cl|Br|[BCNOPSFIbcnops]|\[[^\]]+\]|[-=#$:/\\().%0-9*])+"
# Text that stands for an amount, with what to say of it.
_AMOUNTS = {
    rf"{NUMBER}(\w{{1,3}})? \D.*|{NUMBER}\w{{1,3}} [0-9].*|[^\W\d]{{1,12}} ?=? {NUMBER}.{{0,6}}": (
        "If those are quantities, write them as plain numbers in one unit, and move the unit to the header."
    ),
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


def warn_of_text(key: str, tables: list[Table]) -> None:
    """For a text column with many different cells. They might be names, too."""
    cells = _some_cells(key, tables)
    advices = [reader_hint(key, tables)]
    for pattern, advice in _AMOUNTS.items():
        alike = [cell for cell in cells if re.fullmatch(pattern, cell)]
        advices.append(advice * (len(set(alike)) >= MANY_LEVELS and len(alike) >= 0.8 * len(cells)))
    if any(advices) and not re.fullmatch(NOTES, key):
        say(f"warning: Column {tables[0].names[key]!r} is text, such as {cells[0]!r}. {next(filter(None, advices))}")


def warn_of_row_numbers(key: str, table: Table) -> None:
    """If the column is 1 to n, or 0 to n − 1, in any order."""
    if len(table) < 5 or table.array is not None:
        return
    if table.is_text(key):
        numbers = np.sort([float(table.plain_number(cell) or "nan") for cell in table.distinct(key)[1]])
    else:
        numbers = np.sort(table.columns[key])
    if len(numbers) == len(table) and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all():
        name = table.names[key]
        say(f"warning: Column {name!r} just counts the rows. If it is an order or a label, pass --ignore {name!r}.")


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
        and (
            re.fullmatch(_OUTCOME, key.replace("_", " "))
            or (order.index(key) > first and counts[key] > 0.6 * len(table))
        )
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

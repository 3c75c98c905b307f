"""Convert a caller's table to an array of n runs by a Space's d parameters.

The array holds *numbers*: a numeric parameter's value, or a level's position in its list. `names` and `parameters`
describe the d columns, and `table_name` is what messages call the table. A `Levels` is a categorical parameter, and a
`Range` is a numeric one between two ends.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._runtime.errors import AssumptionWarning, warn
from .._runtime.types import Table
from ..tables._cells import Column, columns_of, exact_cells_of, has_column_names, numbers_in, spelling
from .parameters import Levels, Parameter, Range, level_name

# This is the number of any level that its parameter does not list.
_UNLISTED = -1


def read_numbers(table: Table, names: list[str], parameters: list[Parameter], table_name: str) -> np.ndarray:
    """Return a table's numbers, (n, d), with NaN for a missing value and −1 for a level that is not listed.

    A column that the table lacks is NaN too, unless its parameter has only one value, which is then filled in.
    """
    columns = _columns_by_name(table, names, table_name)
    n_rows = len(next(iter(columns.values()), ()))
    runs = np.full((n_rows, len(names)), math.nan)
    for column, (name, parameter) in enumerate(zip(names, parameters, strict=True)):
        if name not in columns and parameter.count == 1:
            # `at` gives the number at a fraction (share) of the way through the values. Here any share would do.
            runs[:, column] = parameter.at(shares=np.zeros(1))
            continue
        # This makes an array of the column, in which even long integers stay exact.
        cells = exact_cells_of(columns[name] if name in columns else [None] * n_rows)
        are_plain_numbers = cells.ndim == 1 and cells.dtype.kind in "biuf"
        if are_plain_numbers and not isinstance(parameter, Levels):
            runs[:, column] = cells  # A long column of plain numbers need not be read a cell at a time.
        else:
            runs[:, column] = numbers_of_values(list(cells), name, parameter, table_name)
    return runs


def numbers_of_values(values: Sequence[Any], name: str, parameter: Parameter, table_name: str) -> np.ndarray:
    """Convert one parameter's values to numbers, with NaN for a missing value and −1 for a level that is not listed."""
    if not isinstance(parameter, Levels):
        return numbers_in(np.array(values, object), name, table_name).astype(float)  # This raises for text.
    # Levels are matched as text, by `level_name`, so 3 matches 3.0. A missing value is spelt "" and named "None", so it
    # counts as the level None if the parameter lists that.
    position_of = {level: float(position) for position, level in enumerate(parameter.names)}

    def number_of(value: object) -> float:
        is_missing = spelling(value) == ""
        return position_of.get(level_name(value), math.nan if is_missing else _UNLISTED)

    return np.array([number_of(value) for value in values], float)


def check_values(
    runs: np.ndarray, applies: np.ndarray, names: list[str], parameters: list[Parameter], table_name: str
) -> None:
    """Raise if a number is not finite, or is not positive on a log scale.

    Only the entries where `applies`, (n, d), is True are checked. It is False where a conditional parameter is absent.
    """
    is_missing = applies & ~np.isfinite(runs)
    if is_missing.any():
        row, column = np.argwhere(is_missing)[0].tolist()
        raise ValueError(f"Row {row} of {table_name} has no finite value for {names[column]!r}, which applies there.")
    for column, parameter in enumerate(parameters):
        if isinstance(parameter, Range) and parameter.log:
            is_bad = applies[:, column] & (runs[:, column] <= 0)
            if is_bad.any():
                raise ValueError(f"Row {is_bad.argmax()} of {table_name} has {names[column]!r} <= 0, on a log scale.")


def warn_of_unlisted_levels(
    runs: np.ndarray, table: Table, names: list[str], is_categorical: np.ndarray, table_name: str
) -> None:
    """Warn of the table's levels that the space does not list.

    `runs` is the table as numbers, (n, d), and `is_categorical` marks the categorical parameters, (d,).
    """
    for column in np.flatnonzero(is_categorical & (runs == _UNLISTED).any(0)):
        cells = exact_cells_of(_columns_by_name(table, names, table_name)[names[column]])
        unlisted = sorted(set(map(level_name, cells[runs[:, column] == _UNLISTED])))
        warn(
            f"The runs have the levels {unlisted[:10]} for {names[column]!r}, "
            "which the space does not list. They count as one other level. Check their spelling.",
            AssumptionWarning,
        )


def _columns_by_name(table: Any, names: list[str], table_name: str) -> dict[str, Column]:
    """Return a table's columns. If they have no names, they are taken to be the parameters, in order."""
    if has_column_names(table):
        return columns_of(table, table_name)
    columns = columns_of(np.array(table, object).reshape(len(table), -1), table_name)
    if len(columns) != len(names):
        raise ValueError(f"Expected {table_name} with the {len(names)} columns {names[:20]}.")
    return dict(zip(names, columns.values(), strict=True))

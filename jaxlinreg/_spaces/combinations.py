"""Parse and match combinations of levels, such as {"solvent": "water", "depth": [1, 3]}, for `forbid` and `when`.

Those are arguments of a Space. A value of a numeric parameter may be named in them, just as a categorical level may.

`names` and `parameters` describe the space's d parameters, and `argument` is the keyword to name in error messages. The
n runs are an array, (n, d), of *numbers*: a numeric value, a level's position in its list, or NaN where a conditional
parameter is absent.
"""

import graphlib
import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from .parameters import Parameter, can_take
from .reading import numbers_of_values

#: This maps columns to numbers. A run matches if, in each of these columns, it has one of the numbers listed.
Combination: TypeAlias = dict[int, np.ndarray]


def column_of(name: object, names: list[str], argument: str) -> int:
    """Return the position of the parameter with this name, or raise if there is none."""
    if name not in names:
        raise ValueError(f"{argument} names {name!r}, which is not a parameter. They are {names[:20]}.")
    return names.index(name)


def read_combination(rule: object, names: list[str], parameters: list[Parameter], argument: str) -> Combination:
    """Validate a rule of the form {name: a level, or a list of levels}, and convert it to a Combination."""
    if not isinstance(rule, Mapping) or not rule:
        raise TypeError(f"Expected {{name: a level or a list of levels}} in {argument}; got {rule!r}.")
    combination = {}
    for name, written in rule.items():
        column = column_of(name, names, argument)
        levels = list(written) if isinstance(written, list | tuple | set | range) else [written]
        numbers = numbers_of_values(levels, names[column], parameters[column], argument)
        unknown = np.flatnonzero(~can_take(parameters[column], numbers))
        if len(unknown):
            raise ValueError(f"{argument} names the level {levels[unknown[0]]!r}, which {name!r} does not have.")
        combination[column] = parameters[column].nearest(numbers)
    return combination


def read_conditions(
    when: Mapping[str, Mapping[str, object]], names: list[str], parameters: list[Parameter]
) -> dict[int, Combination]:
    """Map each conditional parameter's column to the combination at which it applies.

    In the dict, a parameter comes after those that it depends on, so that `blank_absent` needs only one pass.
    """
    conditions = {
        column_of(name, names, argument="when"): read_combination(rule, names, parameters, argument="when")
        for name, rule in when.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(conditions).static_order())
    except graphlib.CycleError as error:
        _, cycle = error.args
        raise ValueError(f"In when, {names[cycle[0]]!r} depends on itself.") from None
    return {column: conditions[column] for column in order if column in conditions}


def matches(runs: np.ndarray, combination: Combination) -> np.ndarray:
    """Mark the runs that have this combination, (n,). Numbers need agree only to rounding."""
    matches_by_column = [
        np.isclose(runs[:, column, None], numbers, rtol=1e-12, atol=0).any(1) for column, numbers in combination.items()
    ]
    return np.all(matches_by_column, axis=0)


def blank_absent(runs: np.ndarray, conditions: dict[int, Combination]) -> np.ndarray:
    """Return a copy of the runs, with NaN wherever a conditional parameter does not apply."""
    runs = runs.copy()
    for column, combination in conditions.items():
        runs[~matches(runs, combination), column] = math.nan
    return runs

"""Read and match combinations of levels, which are what a Space's `forbid` and `when` are written in.

`names` and `kinds` are those of the space's d parameters, and `argument` is the keyword that messages should blame.
Runs are arrays of numbers, (n, d), with NaN where a parameter is absent.
"""

import graphlib
import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from .parameters import Parameter, can_take
from .reading import numbers_of_values

#: A run matches a combination if, in each column that is a key, it has one of those numbers.
Combination: TypeAlias = dict[int, np.ndarray]


def column_of(name: object, names: list[str], argument: str) -> int:
    """Return the position of the parameter with this name, or raise if there is none."""
    if name not in names:
        raise ValueError(f"{argument} names {name!r}, which is not a parameter. They are {names[:20]}.")
    return names.index(name)


def read_combination(rule: object, names: list[str], kinds: list[Parameter], argument: str) -> Combination:
    """Read a rule of the form {name: a level, or a list of levels}."""
    if not isinstance(rule, Mapping) or not rule:
        raise TypeError(f"Expected {{name: a level or a list of levels}} in {argument}; got {rule!r}.")
    combination = {}
    for name, written in rule.items():
        column = column_of(name, names, argument)
        levels = list(written) if isinstance(written, list | tuple | set | range) else [written]
        numbers = numbers_of_values(levels, names[column], kinds[column], argument)
        unknown = np.flatnonzero(~can_take(kinds[column], numbers))
        if len(unknown):
            raise ValueError(f"{argument} names the level {levels[unknown[0]]!r}, which {name!r} does not have.")
        combination[column] = kinds[column].nearest(numbers)
    return combination


def read_conditions(
    when: Mapping[str, Mapping[str, object]], names: list[str], kinds: list[Parameter]
) -> dict[int, Combination]:
    """Map each conditional parameter's column to the combination at which it applies.

    A parameter comes after any that it depends on, so that one pass finds all that are absent.
    """
    conditions = {
        column_of(name, names, "when"): read_combination(rule, names, kinds, "when") for name, rule in when.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(conditions).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise ValueError(f"In when, {names[cycle[0]]!r} depends on itself.") from None
    return {column: conditions[column] for column in order if column in conditions}


def matches(runs: np.ndarray, combination: Combination) -> np.ndarray:
    """Mark the runs that have this combination, (n,)."""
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

"""Build the Space that --factor and --mixture describe, and convert between its runs and the command's tables.

A *factor* is an input that the experimenter sets: a range, or a list of levels. It is known by its key (its tidied,
case-folded name). A *mixture* is a set of factors, its *components*, that sum to a fixed total.
"""

import argparse
import csv
import math
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np

import jaxlinreg as jlr

from ..files.table import FACTORS_SOURCE_NAME, IDENTIFIER_START, NUMBER, Table, key_of, spell_level, tidy
from ..messages import UserError, quote_list
from .columns import named_keys
from .rules import read_forbid, read_mixture, read_nonzero

#: This maps each level of a factor, as the Space has it, to the text that the user typed.
_TypedLevels: TypeAlias = dict[str | float, str]


class Factors:
    """The factors that the flags describe.

    A component of --mixture is a factor too. It ranges from 0 to the total, unless a --factor describes it.

    Attributes:
        names: each factor's name as it was typed, by key.
        ranges: the factors that are ranges, by key.
        outline: a small table with all the levels and the ranges' ends, which stands in for a table of candidates.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        mixtures = [read_mixture(rule) for rule in options.mixture]
        self._mixtures = [([key_of(name) for name in names], total) for names, total in mixtures]
        logs = named_keys(options.log, tables=[], missing_ok=True)
        categorical = named_keys(options.categorical, tables=[], missing_ok=True)
        described = [_read_factor(specification, logs, categorical) for specification in options.factor]
        if len({key_of(name) for name, _ in described}) < len(described):
            raise UserError(f"Expected each --factor to have a name of its own; got {quote_list(options.factor)}.")
        # A component of several mixtures can reach only the least of their totals.
        components = {
            name: jlr.Range(0, min(total for keys, total in self._mixtures if key_of(name) in keys))
            for names, _ in mixtures
            for name in names
        }
        # A --factor comes later, so it takes the place of a component of the same name.
        factors = [*components.items(), *described]
        self.names = {key_of(name): name for name, _ in factors}
        self._values = {key_of(name): values for name, values in factors}
        self.ranges = {key: values for key, values in self._values.items() if isinstance(values, jlr.Range)}
        for key in map(key_of, components):
            if key in self.ranges and (self.ranges[key].log or self.ranges[key].low < 0):
                raise UserError(
                    "A component of --mixture takes a plain range that is not negative, as in --factor a=10:60."
                )
        self.outline = self._make_outline()

    def _make_outline(self) -> Table:
        """Return a table in which each column cycles through its factor's levels or ends."""
        cycles: dict[str, list[str | float]] = {
            key: [values.low, values.high] if isinstance(values, jlr.Range) else list(values)
            for key, values in self._values.items()
        }
        n_rows = max(map(len, cycles.values()))
        return self.table([{key: cycle[row % len(cycle)] for key, cycle in cycles.items()} for row in range(n_rows)])

    def space(self, resolution: float) -> "jlr.Space":
        """Return the Space of these factors and of the rules among them, with its ranges rounded to this resolution.

        The resolution is the rounding step, as a fraction of each range's span.
        """
        # A rule may name any value of a range, and not only the ends that the outline lists.
        combinations = [
            read_forbid(rule, self.outline, any_value_keys=list(self.ranges)) for rule in self._options.forbid
        ]
        forbid = [
            {key: level if key in self.outline.categorical else float(level) for key, level in combination.items()}
            for combination in combinations
        ]
        return jlr.Space(
            {key: values if isinstance(values, jlr.Range) else list(values) for key, values in self._values.items()},
            where=self._options.where,
            forbid=forbid,
            mixture=self._mixtures,
            resolution=resolution,
            at_most=[read_nonzero(rule) for rule in self._options.nonzero],
        )

    def grid(self) -> Table:
        """Return a grid of candidates as a table.

        With --where, --mixture or a log scale, values would have endless digits, so they are rounded to about 1e-3 of
        their range. Otherwise the rounding, to 1e-12, only removes floating-point error.
        """
        has_endless_digits = bool(self._options.where or self._mixtures or self.outline.logs)
        space = self.space(resolution=1e-3 if has_endless_digits else 1e-12)
        return self.table(space.grid(key=jax.random.key(self._options.seed)))

    def table(self, runs: Sequence[Mapping[str, str | float]]) -> Table:
        """Return some of the Space's runs as a table of text, with each level as it was typed."""

        def cell(key: str, value: str | float) -> str:
            values = self._values[key]
            return f"{value:z.12g}" if isinstance(values, jlr.Range) else values[value]

        columns = {key: np.array([cell(key, run[key]) for run in runs], object) for key in self.names}
        categorical = frozenset(key for key, value in runs[0].items() if isinstance(value, str))
        logs = frozenset(key for key, values in self.ranges.items() if values.log)
        return Table(FACTORS_SOURCE_NAME, self.names, columns, categorical=categorical, logs=logs)

    def settings_in(self, tables: Sequence[Table]) -> np.ndarray:
        """Return the factors' values in tables of past runs, as the Space reads them, (n, factors).

        It is an array of objects: text for a categorical factor, and floats for any other.
        """
        parts = [np.zeros((0, len(self.names)), object)]
        for table in tables:
            columns = [
                table.level_of_each_row(key) if key in self.outline.categorical else table.numbers(key)
                for key in map(table.find, self.names)
            ]
            parts.append(np.array(columns, object).T)
        return np.concatenate(parts)


def _read_factor(specification: str, logs: list[str], categorical: list[str]) -> "tuple[str, jlr.Range | _TypedLevels]":
    """Return one --factor's name, and its range or levels. The lists are the keys named by --log and --categorical."""
    name, _, text = map(tidy, specification.partition("="))
    # The groups are LOW, HIGH, and the optional STEP and :log.
    match = re.fullmatch(rf"({NUMBER}) ?: ?({NUMBER})(?: ?: ?({NUMBER}))?( ?: ?log)?", text)
    if not (name and match and -math.inf < float(match[1]) < float(match[2]) < math.inf):
        return name, _read_levels(specification, name, text, is_categorical=key_of(name) in categorical)
    low, high = float(match[1]), float(match[2])
    step = float(match[3]) if match[3] else None
    is_log = match[4] is not None or key_of(name) in logs
    if is_log and low <= 0:
        raise UserError(
            f"A log range cannot reach zero; got {specification!r}. Start it at the least amount that matters."
        )
    return name, jlr.Range(low, high, log=is_log, step=step)


def _read_levels(specification: str, name: str, text: str, is_categorical: bool) -> _TypedLevels:
    """Parse a factor's levels as a line of CSV. If all are plain numbers they become floats, unless categorical."""
    levels = [tidy(level) for level in next(csv.reader([text], skipinitialspace=True), [""])]
    is_broken_range = re.fullmatch(r"[-+0-9., ]+([eE][-+]?[0-9]+)? ?:([-+0-9.,:e ]|log)+", text, re.I)
    if not (name and levels and all(levels)) or len(set(levels)) < len(levels) or is_broken_range:
        raise UserError(
            "Expected NAME=LOW:HIGH with LOW < HIGH, perhaps with :STEP or :log, NAME=A,B,C with different levels, or "
            f"NAME=VALUE; got {specification!r}. Put double quotes around levels that hold a colon or a comma, as in "
            """--factor 'ratio="1:1","1:2"'."""
        )
    # Chemical names such as 1,4-dioxane and N,N-dimethylformamide hold a comma.
    unquoted = re.sub(r'"[^"]*"', '""', text)
    if chemical := re.search(r"(?:^|,)((?:[0-9]+|[NO]),(?:[0-9]+|[NO])'?-[^\W\d][^,]*)", unquoted):
        raise UserError(
            f"--factor {name} would split {chemical[1]!r} at its comma. Put double quotes around it if it is one "
            f"""level, as in --factor '{name}="{chemical[1]}",other', and around each part if they are two."""
        )
    # A level that starts like an identifier, such as 007, is not a number.
    are_numbers = not is_categorical and all(
        re.fullmatch(NUMBER, level) and not re.match(IDENTIFIER_START, level.lstrip("+")) for level in levels
    )
    # `spell_level` spells text as a table's levels are spelt, such as "2" for "2.0" and "true" for "TRUE".
    # Its `number` is the text to read as a number, which here needs no change of decimal mark.
    typed: _TypedLevels = {float(level) if are_numbers else spell_level(level, number=level): level for level in levels}
    if len(typed) < len(levels):
        raise UserError(f"--factor {name} spells one number in two ways. If they are names, put a letter before each.")
    return typed

"""The Space that --factor and --mixture describe, and the rows of a table that --where and --forbid allow."""

import argparse
import csv
import math
import re
from collections.abc import Mapping, Sequence

import jax
import numpy as np

import jaxlinreg as jlr

from ..files.table import CODE, FACTORS, NUMBER, Table, key_of, spelling, tidy
from ..messages import UserError, listed, one_value_each
from .columns import named

#: Each level as it is modelled, and as it was typed.
Levels = dict[str | float, str]


def _factor(specification: str, logs: list[str], categories: list[str]) -> "tuple[str, jlr.Range | Levels]":
    name, _, values = map(tidy, specification.partition("="))
    ends = re.fullmatch(rf"({NUMBER}) ?: ?({NUMBER})(?: ?: ?({NUMBER}))?( ?: ?log)?", values)
    if name and ends and -math.inf < float(ends[1]) < float(ends[2]) < math.inf:
        low, high = float(ends[1]), float(ends[2])
        if ends[4] and low <= 0:
            raise UserError(
                f"A log range cannot reach zero; got {specification!r}. Start it at the least amount that matters."
            )
        log = bool(ends[4]) or (key_of(name) in logs and low > 0)
        return name, jlr.Range(low, high, log=log, step=float(ends[3]) if ends[3] else None)
    levels = [tidy(level) for level in next(csv.reader([values], skipinitialspace=True), [""])]
    is_like_range = re.fullmatch(r"[-0-9.,]+:[-0-9.,:]+(log)?", values)
    if not (name and levels and all(levels)) or len(set(levels)) < len(levels) or is_like_range:
        raise UserError(
            "Expected NAME=LOW:HIGH with LOW < HIGH, perhaps with :STEP or :log, NAME=A,B,C with different levels, or "
            f"NAME=VALUE; got {specification!r}. Put double quotes around levels that hold a colon or a comma, as in "
            """--factor 'ratio="1:1","1:2"'."""
        )
    unquoted = re.sub(r'"[^"]*"', '""', values)
    if split := re.search(r"(?:^|,)((?:[0-9]+|[NO]),(?:[0-9]+|[NO])'?-[^\W\d][^,]*)", unquoted):
        raise UserError(
            f"--factor {name} would split {split[1]!r} at its comma. Put double quotes around it if it is one level, "
            f"""as in --factor '{name}="{split[1]}",other', and around each part if they are two."""
        )
    are_numbers = all(re.fullmatch(NUMBER, level) and not re.match(CODE, level.lstrip("+")) for level in levels)
    typed: Levels = {
        float(level) if are_numbers and key_of(name) not in categories else spelling(level, level): level
        for level in levels
    }
    if len(typed) < len(levels):
        raise UserError(f"--factor {name} spells one number in two ways. If they are names, put a letter before each.")
    return name, typed


def read_mixture(rule: str) -> tuple[list[str], float]:
    """Return the names of the components in one --mixture, and their total."""
    text, _, total = map(tidy, rule.rpartition("="))
    names = [tidy(name) for name in text.split(",")]
    are_different = all(names) and len(set(map(key_of, names))) == len(names) > 1
    if not (are_different and re.fullmatch(NUMBER, total) and 0 < float(total) < math.inf):
        raise UserError(f"Expected --mixture A,B,C=TOTAL, with different names and a positive total; got {rule!r}.")
    return names, float(total)


def _read_nonzero(rule: str) -> tuple[list[str], int]:
    """Return the keys of the ingredients in one --nonzero, and how many of them a run may have."""
    text, _, count = map(tidy, rule.rpartition("="))
    if not (all(map(tidy, text.split(","))) and count.isdecimal() and int(count) > 0):
        raise UserError(f"Expected --nonzero A,B,C=K, with a whole K of 1 or more; got {rule!r}.")
    return list(dict.fromkeys(map(key_of, text.split(",")))), int(count)


def _is_numeric(table: Table, key: str) -> bool:
    return not table.is_text(key) or all(map(table.plain_number, table.distinct(key)[1]))


def allowed(table: Table, options: argparse.Namespace) -> np.ndarray:
    """As `keeps_rules`, for candidates, of which there must be one."""
    if not (mask := keeps_rules(table, options)).any():
        raise UserError("The region is empty: no candidate keeps all of --where, --forbid, --nonzero and --mixture.")
    return mask


def keeps_rules(table: Table, options: argparse.Namespace, outline: Table | None = None) -> np.ndarray:
    """Which rows, as they are written, keep every --where and match no --forbid, and keep --mixture and --nonzero.

    The rules name the columns and levels of `outline`, or else of the table itself.
    """
    outline = table if outline is None else outline
    mask = np.ones(len(table), bool)
    if options.where:
        keys = [key for key in outline.columns if _is_numeric(outline, key)]
        for weights, limit in zip(*jlr.design.linear_limits(options.where, keys), strict=True):
            terms = [weight * table.numbers(key) for weight, key in zip(weights, keys, strict=True) if weight]
            mask &= sum(terms) <= limit + 4e-16 * sum(map(np.abs, terms))
    for components, total in map(read_mixture, options.mixture):
        mask &= np.abs(sum(table.numbers(table.find(name)) for name in components) - total) <= 0.011 * total
    for ingredients, most in map(_read_nonzero, options.nonzero):
        mask &= sum(table.numbers(table.find(key)) != 0 for key in ingredients) <= most
    for rule in options.forbid:
        levels = _forbidden(
            outline, rule, [key for key in outline.columns if outline is not table and _is_numeric(outline, key)]
        )
        mask &= ~np.all([table.level_of_each(key) == level for key, level in levels.items()], axis=0)
    return mask


def _forbidden(table: Table, rule: str, ranges: Sequence[str] = ()) -> dict[str, str]:
    """Each column's level, as the table spells it."""
    pairs = []
    for clause in re.split(r",(?=[^,=]*=)", rule):
        name, _, value = map(tidy, clause.partition("="))
        if not value or key_of(name) not in table.columns:
            raise UserError(
                f"Expected --forbid NAME=LEVEL,NAME=LEVEL with names from {listed(table.names.values())}; got {rule!r}."
            )
        value = spelling(value, table.plain_number(value))
        levels = [value] if key_of(name) in ranges else table.levels(key_of(name))[1]
        if not (alike := [level for level in levels if level.casefold() == value.casefold()]):
            raise UserError(f"--forbid {rule!r}: {name!r} has no level {value!r}. It has {listed(levels)}.")
        pairs.append((key_of(name), value if value in alike else alike[0]))
    return one_value_each("one --forbid", pairs)


class Factors:
    """The parameters that the flags describe, by key. `outline` is a table with all their levels and ends."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        mixtures = [read_mixture(rule) for rule in options.mixture]
        components = [name for names, _ in mixtures for name in names]
        self.mixtures = [([key_of(name) for name in names], total) for names, total in mixtures]
        logs, categories = (named(flags, [], missing_ok=True) for flags in (options.log, options.categorical))
        given = [_factor(specification, logs, categories) for specification in options.factor]
        if len({key_of(name) for name, _ in given}) < len(given):
            raise UserError(f"Expected each --factor to have a name of its own; got {listed(options.factor)}.")
        most = {name: min(total for keys, total in self.mixtures if key_of(name) in keys) for name in components}
        pairs = [*((name, jlr.Range(0, total)) for name, total in most.items()), *given]
        self.names = {key_of(name): name for name, _ in pairs}
        self.typed = {key_of(name): values for name, values in pairs if isinstance(values, dict)}
        self.parameters = {key_of(name): list(own) if isinstance(own, dict) else own for name, own in pairs}
        self.ranges = {key: own for key, own in self.parameters.items() if isinstance(own, jlr.Range)}
        if any(
            self.ranges[key].log or self.ranges[key].low < 0 for key in self.ranges.keys() & map(key_of, components)
        ):
            raise UserError(
                "A component of --mixture takes a plain range that is not negative, as in --factor a=10:60."
            )
        shown = {
            key: [own.low, own.high] if isinstance(own, jlr.Range) else own for key, own in self.parameters.items()
        }
        count = max(map(len, shown.values()))
        self.outline = self.table([{key: own[row % len(own)] for key, own in shown.items()} for row in range(count)])

    def space(self, resolution: float) -> "jlr.Space":
        rules = [_forbidden(self.outline, rule, list(self.ranges)) for rule in self.options.forbid]
        texts = self.outline.categorical
        forbid = [{key: level if key in texts else float(level) for key, level in rule.items()} for rule in rules]
        return jlr.Space(
            self.parameters,
            where=self.options.where,
            forbid=forbid,
            mixture=self.mixtures,
            resolution=resolution,
            at_most=[_read_nonzero(rule) for rule in self.options.nonzero],
        )

    def grid(self) -> Table:
        """Rounded only where limits or logarithms would give endless digits."""
        is_plain = not (self.options.where or self.mixtures or self.outline.logs)
        return self.table(self.space(1e-12 if is_plain else 1e-3).grid(key=jax.random.key(self.options.seed)))

    def table(self, runs: Sequence[Mapping[str, str | float]]) -> Table:
        texts = frozenset(key for key, value in runs[0].items() if isinstance(value, str))

        def cell(key: str, value: str | float) -> str:
            return self.typed[key][value] if key in self.typed else f"{value:z.12g}"

        columns = {key: np.array([cell(key, run[key]) for run in runs], object) for key in self.names}
        logs = frozenset(key for key, own in self.ranges.items() if own.log)
        return Table(FACTORS, self.names, columns, categorical=texts, logs=logs)

    def settings_in(self, tables: Sequence[Table]) -> np.ndarray:
        """The factors' own values in past runs, (n, d)."""
        blocks = [np.zeros((0, len(self.names)), object)]
        for table in tables:
            keys = map(table.find, self.names)
            cells = [
                table.level_of_each(key) if key in self.outline.categorical else table.numbers(key) for key in keys
            ]
            blocks.append(np.array(cells, object).T)
        return np.concatenate(blocks)

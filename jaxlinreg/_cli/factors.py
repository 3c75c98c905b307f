"""Candidates from --factor and --mixture, and the rows that --where and --forbid allow."""

import argparse
import dataclasses
import math
import re

import jax
import numpy as np

import jaxlinreg as jlr

from .messages import UserError, listed, say
from .table import FACTORS, NUMBER, Table, key_of, spelling, tidy

MAX_GRID = 20_000
_FINE_GRID = 3000
# The candidates for select: how many, and the share of them near the best runs.
_SCATTERED, _NEAR_BEST = 4096, 0.4


@dataclasses.dataclass(frozen=True)
class Factor:
    """A range, or else listed `levels`."""

    name: str
    low: float = 0
    high: float = 0
    log: bool = False
    levels: tuple[str, ...] = ()

    def at(self, unit: np.ndarray) -> np.ndarray:
        """Values at these shares of the range, or positions of levels."""
        if self.levels:
            return np.minimum(np.floor(unit * len(self.levels)), len(self.levels) - 1)
        return self.low ** (1 - unit) * self.high**unit if self.log else self.low * (1 - unit) + self.high * unit

    def share(self, values: np.ndarray) -> np.ndarray:
        scale = np.log if self.log else np.asarray
        return (scale(values.clip(self.low, self.high)) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def rounded(self, values: np.ndarray, digits: int) -> np.ndarray:
        """To about this many digits of the range, or of each value on a log scale. The ends stay as they are."""
        size = values if self.log else self.high - self.low
        step = 10.0 ** (np.floor(np.log10(size)) - digits + 1)
        ends = np.isclose(values, [[self.low], [self.high]], rtol=0, atol=1e-3 * step)
        return np.select(list(ends), [self.low, self.high], (np.round(values / step) * step).clip(self.low, self.high))


def _factor(specification: str) -> Factor:
    name, _, values = map(tidy, specification.partition("="))
    levels, ends = (
        [tidy(level) for level in values.split(",")],
        re.fullmatch(rf"({NUMBER}) ?: ?({NUMBER})( ?: ?log)?", values),
    )
    if name and ends and -math.inf < float(ends[1]) < float(ends[2]) < math.inf:
        if ends[3] and float(ends[1]) <= 0:
            raise UserError(
                f"A log range cannot reach zero; got {specification!r}. Start it at the least amount that matters."
            )
        return Factor(name, float(ends[1]), float(ends[2]), bool(ends[3]))
    if (
        name
        and len(set(levels)) == len(levels) > 1
        and all(levels)
        and not re.fullmatch(r"[-0-9.,]+:[-0-9.,]+(:log)?", values)
    ):
        return Factor(name, levels=tuple(levels))
    raise UserError(
        f"Expected NAME=LOW:HIGH with LOW < HIGH, perhaps with :log, or NAME=A,B,C with different levels; "
        f"got {specification!r}."
    )


def mixture_of(options: argparse.Namespace) -> tuple[list[str], float]:
    """The components' names and their total."""
    if not options.mixture:
        return [], 0.0
    text, _, total = map(tidy, options.mixture.rpartition("="))
    names = [tidy(name) for name in text.split(",")]
    if not (
        all(names)
        and len(set(map(key_of, names))) == len(names) > 1
        and re.fullmatch(NUMBER, total)
        and 0 < float(total) < math.inf
    ):
        raise UserError(
            f"Expected --mixture A,B,C=TOTAL, with different names and a positive total; got {options.mixture!r}."
        )
    return names, float(total)


def _is_numeric(table: Table, key: str) -> bool:
    return not table.is_text(key) or all(map(table.plain_number, table.distinct(key)[1]))


def allowed(table: Table, options: argparse.Namespace) -> np.ndarray:
    """Which rows, as they are written, keep every --where and match no --forbid, and add up for --mixture."""
    mask, (components, total) = np.ones(len(table), bool), mixture_of(options)
    if options.where:
        keys = [key for key in table.columns if _is_numeric(table, key)]
        a, b = jlr.design.linear_limits(options.where, keys)
        for weights, limit in zip(a, b, strict=True):
            terms = np.array(
                [weight * table.numbers(key) for weight, key in zip(weights, keys, strict=True) if weight]
                or [np.zeros(len(table))]
            )
            mask &= terms.sum(0) <= limit + 4e-16 * np.abs(terms).sum(0)
    if components:
        mask &= np.abs(sum(table.numbers(table.find(name)) for name in components) - total) <= 0.011 * total
    for rule in options.forbid:
        mask &= ~np.all([_matches(table, clause, rule) for clause in re.split(r",(?=[^,=]*=)", rule)], axis=0)
    if not mask.any():
        raise UserError("The region is empty: no candidate keeps all of --where, --forbid and --mixture.")
    return mask


def _matches(table: Table, clause: str, rule: str) -> np.ndarray:
    name, _, value = map(tidy, clause.partition("="))
    if not value or key_of(name) not in table.columns:
        raise UserError(
            f"Expected --forbid NAME=LEVEL,NAME=LEVEL with names from {listed(table.names.values())}; got {rule!r}."
        )
    codes, levels = table.levels(key_of(name))
    hits = np.array([level.casefold() == spelling(value, table.plain_number(value)).casefold() for level in levels])
    if not hits.any():
        raise UserError(f"--forbid {rule!r}: {name!r} has no level {value!r}. It has {listed(levels)}.")
    return hits[codes]


class Factors:
    """The factors that the flags describe. Points are rows of values, with positions for listed levels."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, (components, self.total) = options, mixture_of(options)
        given = [_factor(specification) for specification in options.factor]
        by_key = {key_of(factor.name): factor for factor in given}
        if len(by_key) < len(given):
            raise UserError(f"Expected each --factor to have a name of its own; got {listed(options.factor)}.")
        by_key = {key_of(name): Factor(name, 0, self.total) for name in components} | by_key
        logged = {key_of(name) for flag in options.log for name in (flag, *flag.split(","))}
        self.keys, self.parts = list(by_key), list(range(len(components)))
        self.factors = [dataclasses.replace(f, log=f.log or (key in logged and f.low > 0)) for key, f in by_key.items()]
        if any(factor.levels or factor.log or factor.low < 0 for factor in self.factors[: len(components)]):
            raise UserError(
                "A component of --mixture takes a plain range that is not negative, as in --factor a=10:60."
            )
        self.ranges = [j for j, factor in enumerate(self.factors) if not factor.levels]
        self.rng, self.region = np.random.RandomState(options.seed), self._region()

    def _region(self) -> "jlr.design.Region | None":
        """That of the ranges, under the limits that name nothing else. `allowed` applies the rest."""
        listed_numbers = [
            j for j, f in enumerate(self.factors) if f.levels and all(re.fullmatch(NUMBER, v) for v in f.levels)
        ]
        a, b = jlr.design.linear_limits(self.options.where, [self.keys[j] for j in self.ranges + listed_numbers])
        own = ~a[:, len(self.ranges) :].any(1)
        if not self.ranges or not (own.any() or self.parts):
            return None
        bounds = [[self.factors[j].low, self.factors[j].high] for j in self.ranges]
        with jax.enable_x64(True):
            return jlr.design.Region(
                bounds, limits=(a[own, : len(bounds)], b[own]), mixture=self.parts, total=self.total
            )

    def _at(self, unit: np.ndarray) -> np.ndarray:
        points = np.column_stack([factor.at(shares) for factor, shares in zip(self.factors, unit.T, strict=True)])
        if self.parts:  # the spare amount is shared out in proportion
            low = np.array([self.factors[j].low for j in self.parts])
            extra = points[:, self.parts] - low + 1e-12 * self.total
            points[:, self.parts] = low + extra / extra.sum(1, keepdims=True) * (self.total - low.sum())
        return points

    def _in_region(self, inside: np.ndarray, repeats: int) -> np.ndarray:
        """Points of the region, with the listed factors in all combinations, or in random ones if there are many."""
        sizes = [len(factor.levels) or 1 for factor in self.factors]
        if math.prod(sizes) <= repeats:
            points = np.repeat(np.indices(sizes).reshape(len(sizes), -1).T, len(inside), 0).astype(float)
        else:
            points = self.rng.randint(sizes, size=(repeats * len(inside), len(sizes))).astype(float)
        points[:, self.ranges] = np.resize(inside, (len(points), len(self.ranges)))
        return points

    def _table(self, points: np.ndarray, digits: int) -> Table:
        points = points.copy()
        for j in self.ranges[len(self.parts) :]:
            points[:, j] = self.factors[j].rounded(points[:, j], digits)
        if self.parts:
            narrowest = min(self.total, *(self.factors[j].high - self.factors[j].low for j in self.parts))
            step = 10.0 ** (math.floor(math.log10(narrowest)) - digits + 1)
            blend = np.round(points[:, self.parts] / step) * step
            low, high = np.array([[self.factors[j].low, self.factors[j].high] for j in self.parts]).T
            blend = blend.clip(low, high)
            # What rounding took or gave goes to the component with the most room for it.
            rest = self.total - blend.sum(1, keepdims=True)
            roomiest = np.where(
                rest > 0, np.where(blend > low, high - blend, (high - blend) * 1e-6), blend - low
            ).argmax(1)
            blend[np.arange(len(blend)), roomiest] += rest[:, 0]
            points[:, self.parts] = blend = blend.round(12 - math.floor(math.log10(self.total)) - 1)
            points = points[((blend >= low) & (blend <= high)).all(1)]
        columns = {
            key: np.array(factor.levels, object)[values.astype(int)]
            if factor.levels
            else np.array([f"{v + 0:.12g}" for v in values], object)
            for key, factor, values in zip(self.keys, self.factors, points.T, strict=True)
        }
        text = frozenset(
            key
            for key, f in zip(self.keys, self.factors, strict=True)
            if not all(re.fullmatch(NUMBER, v) for v in f.levels)
        )
        logs = frozenset(key for key, factor in zip(self.keys, self.factors, strict=True) if factor.log)
        return Table(
            FACTORS,
            {key: f.name for key, f in zip(self.keys, self.factors, strict=True)},
            columns,
            categorical=text,
            logs=logs,
        )

    def _candidates(self, points: np.ndarray, digits: int) -> Table:
        """The distinct rows that are allowed once rounded. A landmark that rounding pushes out is tried further in."""
        table = self._table(points, digits)
        if self.region is not None:
            marks = self.region.landmarks()[:400]
            centre, times = self.region.landmarks()[-1], max(1, MAX_GRID // 8 // len(marks))
            for share in (0, 10.0 ** (1 - digits), 10.0 ** (2 - digits)):
                tried = self._table(
                    self._in_region(np.vstack([marks + share * (centre - marks), centre]), times), digits
                )
                table = table.with_rows_of(tried)
                if self.region.contains(
                    np.column_stack([tried.numbers(self.keys[j]) for j in self.ranges]), tolerance=1e-9
                ).all():
                    break
        rows = {cells: row for row, cells in reversed(list(enumerate(zip(*table.columns.values(), strict=True))))}
        first = np.isin(np.arange(len(table)), list(rows.values()))
        return table.only(first & allowed(table, self.options))

    def grid(self) -> Table:
        """For a design: a grid of 3 to 21 levels of each range, and the region's landmarks."""
        combinations = math.prod(len(factor.levels) or 1 for factor in self.factors)
        count = next((count for count in (21, 11, 5) if combinations * count ** len(self.ranges) <= _FINE_GRID), 3)
        sizes = np.array([len(factor.levels) or count for factor in self.factors])
        if (size := math.prod(sizes.tolist())) <= MAX_GRID:
            picks = np.indices(tuple(sizes)).reshape(len(sizes), -1).T
        else:
            say(f"The full grid has {size:,} points, so the candidates are a random {MAX_GRID:,} of them.")
            picks = self.rng.randint(sizes, size=(MAX_GRID, len(sizes)))
            picks[: min(combinations, 100), self.ranges] = 1  # the centre
        plain = self.region is None and not any(factor.log for factor in self.factors)
        return self._candidates(self._at(picks / (sizes - 1)), 12 if plain else 4)

    def scattered(self, best: dict[str, np.ndarray]) -> Table:
        """For select: all combinations of listed levels, or else random settings, some near the `best` runs."""
        if not self.ranges:
            return self.grid()
        unit = (self.rng.rand(_SCATTERED, len(self.factors)) * 1.2 - 0.1).clip(0, 1)  # some lie on the faces
        if best and (runs := len(next(iter(best.values())))):
            near = unit[: int(_NEAR_BEST * _SCATTERED)]
            around, reach = self.rng.randint(runs, size=len(near)), 10 ** self.rng.uniform(-2, -0.7, len(near))
            for j, (key, factor) in enumerate(zip(self.keys, self.factors, strict=True)):
                if not factor.levels:
                    near[:, j] = (factor.share(best[key])[around] + reach * self.rng.randn(len(near))).clip(0, 1)
        points = self._at(unit)
        if self.region is not None:
            points = np.concatenate(
                [points[: 3 * _SCATTERED // 4], self._in_region(self.region.spread()[: _SCATTERED // 8], 1)]
            )
        return self._candidates(points, 3)

"""The rules of a Space, on runs that are held as one number for each parameter, with NaN where it is absent."""

import functools
import graphlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._arrays.hashes import hashes_of
from .._runtime.errors import AssumptionWarning, warn
from .._runtime.float64 import in_float64
from .._runtime.types import ArrayLike, Table
from ..design import Region, linear_limits
from ..tables._cells import Column, columns_of, has_names, levels_in, numbers_in, spelling
from ..tables._repeats import is_near_any, rounding_of
from .parameters import (
    Levels,
    Parameter,
    Pinned,
    Range,
    Rounded,
    as_parameter_of_space,
    is_number,
    name_of,
    round_unit,
)
from .sparsity import AtMost, Sparsity

MAX_PARAMETERS = 256
# An equality holds to this share of its terms' sizes.
_ROUNDING = 1e-12
# A space with no more runs than this is listed whole, and no more combinations than this are tried on the way.
_LISTED = 8192
_TRIED = 2**18
Allow: TypeAlias = Callable[[dict[str, np.ndarray]], ArrayLike]
Mixture: TypeAlias = tuple[Sequence[str], float] | Sequence[str]


class Rules:
    """The arguments are those of `Space`."""

    def __init__(
        self,
        parameters: Mapping[str, object],
        where: Iterable[str],
        forbid: Iterable[Mapping[str, object]],
        mixture: Mixture | Sequence[Mixture] | None,
        when: Mapping[str, Mapping[str, object]] | None,
        resolution: float | None,
        allow: Allow | None,
        at_most: AtMost | Sequence[AtMost] | None,
    ) -> None:
        if not isinstance(parameters, Mapping) or not all(isinstance(name, str) for name in parameters):
            raise TypeError(f"Expected parameters as {{name: a Range, a list or a value}}; got {parameters!r}.")
        if not 0 < len(parameters) <= MAX_PARAMETERS:
            raise ValueError(f"The space has {len(parameters):,} parameters; expected 1 to {MAX_PARAMETERS}.")
        self.names = list(parameters)
        self.kinds = [as_parameter_of_space(name, given) for name, given in parameters.items()]
        self.is_level = np.array([isinstance(kind, Levels) for kind in self.kinds])
        self.numeric = np.flatnonzero(~self.is_level).tolist()
        if allow is not None and not callable(allow):
            raise TypeError(f"Expected a function of a dict of columns for allow; got {allow!r}.")
        self._allow = allow
        self._forbidden = [self._rule(rule, "forbid") for rule in ([forbid] if isinstance(forbid, Mapping) else forbid)]
        self._conditions = self._ordered_conditions(when or {})
        self.conditional = sorted(self._conditions)
        self._weights, self._heights = self._limits(where, mixture)
        self._fix_by_equalities()
        self._exact_kinds = list(self.kinds)
        self._takes_any_value = np.array([kind.count == math.inf for kind in self.kinds])
        self._is_rounded = resolution is not None
        if resolution is not None:
            self._round(resolution)
        self.sparse = Sparsity.of(at_most, self.names, self.kinds)
        self.limited, self.region = self._region_of_limits()
        found = self.sample(256, np.random.default_rng(0)) if self.every_run is None else self.every_run
        if len(found) == 0:
            raise ValueError(
                "The space is empty: no run was found that keeps all of where, forbid, mixture, at_most and allow."
            )
        if allow is not None and self.every_run is None and len(found) < 8:
            raise ValueError(
                f"allow leaves next to no runs: {len(found)} of some 30,000 that were tried. Narrow the ranges, or "
                "write the limit with where or mixture."
            )

    # Reading the arguments

    def _column(self, name: object, where: str) -> int:
        if name not in self.names:
            raise ValueError(f"{where} names {name!r}, which is not a parameter. They are {self.names[:20]}.")
        return self.names.index(name)

    def _rule(self, rule: object, where: str) -> dict[int, np.ndarray]:
        """For each column that a rule names, the numbers that match."""
        if not isinstance(rule, Mapping) or not rule:
            raise TypeError(f"Expected {{name: a level or a list of levels}} in {where}; got {rule!r}.")
        found = {}
        for name, given in rule.items():
            column = self._column(name, where)
            levels = list(given) if isinstance(given, list | tuple | set | range) else [given]
            held = self._numbers(column, levels, where)
            if len(unknown := np.flatnonzero(~_is_one_of(self.kinds[column], held))):
                raise ValueError(f"{where} names the level {levels[unknown[0]]!r}, which {name!r} does not have.")
            found[column] = self.kinds[column].nearest(held)
        return found

    def _ordered_conditions(self, when: Mapping[str, Mapping[str, object]]) -> dict[int, dict[int, np.ndarray]]:
        """Each after those that it depends on."""
        rules = {self._column(name, "when"): self._rule(rule, "when") for name, rule in when.items()}
        try:
            return {
                column: rules[column] for column in graphlib.TopologicalSorter(rules).static_order() if column in rules
            }
        except graphlib.CycleError as error:
            raise ValueError(f"In when, {self.names[error.args[1][0]]!r} depends on itself.") from None

    def _limits(self, where: Iterable[str], mixture: Any) -> tuple[np.ndarray, np.ndarray]:
        """(a, b) for a·run ≤ b. A mixture's sum is two such limits."""
        # Categories are looked up too, or the name of one could be taken for a number's that differs only in case.
        weights, heights = linear_limits(where, self.names)
        for column in np.flatnonzero(self.is_level & weights.any(0)):
            raise ValueError(
                f"where names {self.names[column]!r}, which is not a number. Limit it with forbid or allow."
            )
        for names, total in _read_mixtures(mixture):
            columns = {self._column(name, "mixture") for name in names}
            if len(columns) < 2 or not columns <= set(self.numeric) - set(self._conditions) or not math.isfinite(total):
                raise ValueError(
                    f"Expected a finite total of two or more numbers that always apply in mixture; got {names, total}."
                )
            summed = np.isin(np.arange(len(self.names)), list(columns)).astype(float)
            weights, heights = np.vstack([weights, summed, -summed]), np.append(heights, [total, -total])
        return weights, heights

    def _fix_by_equalities(self) -> None:
        """An equality in one parameter holds it at one value."""
        for weights, height in zip(self._weights[self._is_equality], self._heights[self._is_equality], strict=True):
            if len(columns := np.flatnonzero(weights)) == 1:
                kind = self.kinds[columns[0]]
                value = kind.nearest(np.array([height / weights[columns[0]]]))[0]
                self.kinds[columns[0]] = Pinned(kind, value)

    def _round(self, resolution: float) -> None:
        """The terms of an equality share the finest unit, and the widest of them takes up what is left exactly."""
        if not 0 < resolution <= 0.5:
            raise ValueError(f"Expected a resolution above 0 and at most 0.5; got {resolution}.")
        ranges = {j: kind for j, kind in enumerate(self.kinds) if isinstance(kind, Range) and kind.count == math.inf}
        spans = {column: kind.high - kind.low for column, kind in ranges.items()}
        units = {column: round_unit(resolution * span) for column, span in spans.items()}
        sums = self._sums[0]
        for weights in sums:
            if terms := [column for column in ranges if weights[column]]:
                units |= dict.fromkeys(terms, min(units[column] for column in terms))
        exact: dict[int, float] = {}
        for column in sorted(ranges, key=spans.__getitem__, reverse=True):
            # Sums that share terms need as many exact terms as there are independent sums.
            if sums[:, column].any() and np.linalg.matrix_rank(sums[:, [*exact, column]]) > len(exact):
                exact[column] = round_unit(1e-13 * spans[column])
            self._takes_any_value[column] = column in exact
        for column, unit in (units | exact).items():
            self.kinds[column] = Rounded(ranges[column], unit, resolution)

    def _region_of_limits(self) -> tuple[np.ndarray, Region | None]:
        """The parameters that vary in the limits that always bind, and their region."""
        always = ~self._weights[:, list(self._conditions)].any(1)
        weights = self._weights[always]
        ends = self.at(np.array([[0.0], [1.0]]).repeat(len(self.kinds), 1))
        is_fixed = ends[0] == ends[1]
        columns = np.flatnonzero(weights.any(0) & ~is_fixed)
        if len(columns) == 0:
            return columns, None
        heights = self._heights[always] - weights[:, is_fixed] @ ends[0, is_fixed]
        binds = weights[:, columns].any(1)
        with in_float64():
            return columns, Region(ends.T[columns], limits=(weights[binds][:, columns], heights[binds]))

    # Reading and checking runs

    def _numbers(self, column: int, cells: Sequence[Any], name: str) -> np.ndarray:
        """A level that is not listed gets −1."""
        kind = self.kinds[column]
        if not isinstance(kind, Levels):
            return numbers_in(np.array(cells, object), self.names[column], name).astype(float)
        positions = {level: float(position) for position, level in enumerate(kind.names)}
        return np.array([positions.get(name_of(cell), -1 if spelling(cell) else math.nan) for cell in cells], float)

    def _columns(self, runs: Any, name: str) -> dict[str, Column]:
        if has_names(runs):
            return columns_of(runs, name)
        columns = columns_of(np.array(runs, object).reshape(len(runs), -1), name)
        if len(columns) != len(self.names):
            raise ValueError(f"Expected {name} with the {len(self.names)} columns {self.names[:20]}.")
        return dict(zip(self.names, columns.values(), strict=True))

    def read(self, runs: Table, name: str) -> np.ndarray:
        columns = self._columns(runs, name)
        count = len(next(iter(columns.values()), ()))
        held = np.full((count, len(self.names)), math.nan)
        for column, label in enumerate(self.names):
            if label in columns or self.kinds[column].count > 1:
                held[:, column] = self._numbers(column, list(levels_in(columns.get(label, [None] * count))), name)
            else:
                held[:, column] = self.kinds[column].at(np.zeros(1))
        return self._checked(self._snapped(held), name)

    @functools.cached_property
    def _spans(self) -> np.ndarray:
        return np.ptp([kind.at(np.array([0.0, 1.0])) for kind in self._exact_kinds], axis=1)

    def _snapped(self, held: np.ndarray) -> np.ndarray:
        """With each value that is one of the space's, but for rounding, replaced by that one."""
        nearest = np.column_stack(
            [kind.nearest(own) for kind, own in zip(self._exact_kinds, np.nan_to_num(held).T, strict=True)]
        )
        return np.where(np.abs(nearest - held) <= rounding_of(held, self._spans), nearest, held)

    def repeats(self, held: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Which runs are among the others. Continuous values need agree only to rounding."""
        is_continuous = np.array([kind.count == math.inf for kind in self.kinds])
        near = np.where(is_continuous, rounding_of(np.nan_to_num(others), self._spans), 0)
        return is_near_any(held, others, near)

    def warn_of_unlisted(self, held: np.ndarray, runs: Table, name: str) -> None:
        for column in np.flatnonzero(self.is_level & (held == -1).any(0)):
            cells = levels_in(self._columns(runs, name)[self.names[column]])[held[:, column] == -1]
            warn(
                f"The runs have the levels {sorted(set(map(name_of, cells)))[:10]} for {self.names[column]!r}, "
                "which the space does not list. They count as one other level. Check their spelling.",
                AssumptionWarning,
            )

    def _checked(self, held: np.ndarray, name: str) -> np.ndarray:
        applies = ~np.isnan(self._with_absences(np.nan_to_num(held)))
        for row, column in np.argwhere(applies & ~np.isfinite(held))[:1].tolist():
            raise ValueError(
                f"Row {row} of {name} has no finite value for {self.names[column]!r}, which applies there."
            )
        held = np.where(applies, held, math.nan)
        for column, kind in enumerate(self.kinds):
            if isinstance(kind, Range) and kind.log and (is_bad := held[:, column] <= 0).any():
                raise ValueError(f"Row {is_bad.argmax()} of {name} has {self.names[column]!r} <= 0, on a log scale.")
        return held

    def as_dicts(self, held: np.ndarray) -> list[dict[str, Any]]:
        pairs = list(zip(self.names, self.kinds, strict=True))
        return [
            {
                name: kind.value(number)
                for (name, kind), number in zip(pairs, run, strict=True)
                if not math.isnan(number)
            }
            for run in held
        ]

    def _matches(self, held: np.ndarray, rule: dict[int, np.ndarray]) -> np.ndarray:
        return np.all([np.isclose(held[:, column, None], own, 1e-12, 0).any(1) for column, own in rule.items()], axis=0)

    def _with_absences(self, held: np.ndarray) -> np.ndarray:
        held = held.copy()
        for column, rule in self._conditions.items():
            held[~self._matches(held, rule), column] = math.nan
        return held

    def _is_allowed(self, held: np.ndarray, slack: float = 0) -> np.ndarray:
        """Inequalities are kept with room for the rounding of any order of adding, unless the terms are whole.

        Steps and rounded numbers keep them as decimals.
        """
        is_allowed = self.sparse.is_kept(held)
        for weights, height, is_equality in zip(self._weights, self._heights, self._is_equality, strict=True):
            terms = held[:, weights != 0] * weights[weights != 0]
            size = np.abs(terms).sum(1) + abs(height)
            is_exact = (terms * 1024 % 1 == 0).all(1) | (terms.shape[1] == 1)
            give = np.where(is_exact, 0, -4e-16 * (terms.shape[1] > 2))
            is_stepped = all(self.kinds[column].count < math.inf for column in np.flatnonzero(weights))
            if is_equality or slack or is_stepped or self._is_rounded:
                give = np.maximum(slack, _ROUNDING if is_equality else 4e-16)
            is_allowed &= ~(terms.sum(1) - height > give * size)
        for rule in self._forbidden:
            is_allowed &= ~self._matches(held, rule)
        if self._allow is not None and is_allowed.any():
            is_allowed[is_allowed] = self._asked(self._allow, held[is_allowed])
        return is_allowed

    def _asked(self, allow: Allow, held: np.ndarray) -> np.ndarray:
        """An absent number is NaN, and an absent level None."""
        columns = dict(zip(self.names, held.T.copy(), strict=True))
        for name, kind in zip(self.names, self.kinds, strict=True):
            if isinstance(kind, Levels):
                levels = np.fromiter((*kind.values, None), object)
                columns[name] = levels[np.nan_to_num(columns[name], nan=-1).astype(int)]
        answer = np.asarray(allow(columns))
        if answer.dtype != bool or answer.shape != (len(held),):
            raise ValueError(
                f"Expected allow to return True or False for each run, shape ({len(held)},); got {answer.dtype} of "
                f"shape {answer.shape}. It is given whole columns, so combine tests with & and |."
            )
        return answer

    @functools.cached_property
    def _is_equality(self) -> np.ndarray:
        limits = np.column_stack([self._weights, self._heights])
        return (limits[:, None] == -limits).all(2).any(1)

    def contains(self, held: np.ndarray) -> np.ndarray:
        is_valid = [np.isnan(own) | _is_one_of(kind, own) for kind, own in zip(self._exact_kinds, held.T, strict=True)]
        return np.all(is_valid, axis=0) & self._is_allowed(held, slack=1e-9)

    # Making runs

    def at(self, shares: np.ndarray) -> np.ndarray:
        return np.column_stack([kind.at(own) for kind, own in zip(self.kinds, shares.T, strict=True)])

    def nearest(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """For values of just these columns."""
        return np.column_stack([self.kinds[column].nearest(own) for column, own in zip(columns, values.T, strict=True)])

    def shares_of(self, held: np.ndarray) -> np.ndarray:
        """An absent parameter counts as the middle of its range."""
        shares = np.column_stack([kind.share_of(own) for kind, own in zip(self.kinds, held.T, strict=True)])
        return np.nan_to_num(shares, nan=0.5)

    def valid(self, held: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """The runs that are allowed, once each equality is restored by the parameters that have room for it.

        Before that, ingredients that are too many are taken out: the smallest, or else random ones.
        """
        is_unused = self.sparse.unused(held, rng)
        held = np.where(is_unused, 0.0, held)
        is_free = ~is_unused
        held = _projected(held, is_free, *self._sums)
        if np.count_nonzero(self._sums[0], axis=0).max() > 1:
            # Sums that share terms cannot each make up for steps and bounds in turn, so they do it together.
            held = self.nearest(held, np.arange(len(self.kinds)))
            shares = self.shares_of(held)
            held = _projected(held, is_free & self._takes_any_value & (shares > 0) & (shares < 1), *self._sums)
        for weights, height in zip(*self._sums, strict=True):
            columns = np.flatnonzero(weights)
            held[:, columns] = self._restored(held[:, columns], columns, is_free[:, columns], weights[columns], height)
            is_free[:, columns] = False  # or a later sum that shares a term would undo this one
        held = self._with_absences(held)
        return held[self._is_allowed(held)]

    @functools.cached_property
    def _sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Each equality of several terms, once, as (a, b) for a·run = b. A sum comes before one that includes it."""
        limits = np.column_stack([self._weights, self._heights])
        is_second_half = np.tril((limits[:, None] == -limits).all(2), -1).any(1)
        n_terms = np.count_nonzero(self._weights, axis=1)
        rows = sorted(np.flatnonzero(is_second_half & (n_terms > 1)), key=n_terms.__getitem__)
        return self._weights[rows], self._heights[rows]

    def _restored(
        self, values: np.ndarray, columns: np.ndarray, is_free: np.ndarray, weights: np.ndarray, height: float
    ) -> np.ndarray:
        """Move the terms of a sum to values that they can take, and give what it then lacks to each of them in turn."""
        kinds = [self.kinds[column] for column in columns]
        values = self.nearest(values, columns)
        ends = np.array([kind.at(np.array([0.0, 1.0])) for kind in kinds]).T
        for is_inside in ((values > ends[0]) & (values < ends[1]), np.ones(values.shape, bool)):
            for position, kind in enumerate(kinds):
                lacking = height - values @ weights
                moved = kind.nearest(values[:, position] + lacking / weights[position])
                is_needed = np.abs(lacking) > 1e-15 * (np.abs(values) @ np.abs(weights))
                values[:, position] = np.where(
                    (is_inside & is_free)[:, position] & is_needed, moved, values[:, position]
                )
        return np.where(values - ends[0] < 1e-14 * (ends[1] - ends[0]), ends[0], values)

    @property
    def is_box(self) -> bool:
        return len(self._heights) == 0 and len(self.sparse.columns) == 0

    @functools.cached_property
    def every_run(self) -> np.ndarray | None:
        """All the runs, if they are few enough. Limits rule some out as each parameter is added."""
        if any(kind.count > _TRIED for kind in self.kinds):
            return None
        always = ~self._weights[:, list(self._conditions)].any(1)
        weights, heights = self._weights[always], self._heights[always]
        least = (weights[:, None] * self.at(np.array([[0.0], [1.0]]).repeat(len(self.kinds), 1))).min(1)
        held = np.zeros((1, 0))
        for column, kind in enumerate(self.kinds):
            if len(held) * kind.count > _TRIED:
                return None
            held = np.column_stack([np.repeat(held, int(kind.count), 0), np.tile(kind.every(), len(held))])
            held = held[self.sparse.is_kept(held)]
            sums = held @ weights[:, : column + 1].T + least[:, column + 1 :].sum(1)
            held = held[(sums <= heights + 1e-9 * (np.abs(sums) + np.abs(heights) + np.abs(least).sum(1))).all(1)]
        held = self._with_absences(held)
        held = held[self._is_allowed(held)]
        held = distinct(held) if self._conditions else held
        return held if len(held) <= _LISTED else None

    def sample(self, count: int, rng: np.random.Generator, shares: np.ndarray | None = None) -> np.ndarray:
        """Up to `count` distinct runs, at these shares or at random. If few are allowed, the Region gives more."""
        shares = rng.random((count, len(self.kinds))) if shares is None else shares
        found = self.at(shares)
        found = self.valid(found, rng) if not self._is_equality.any() or self.region is None else found[:0]
        for _ in range(8):
            if len(found := distinct(found)) >= count:
                break
            more = self.at(rng.random((max(count, 4096), len(self.kinds))))
            if self.region is not None:
                self._move_into_region(self.region, more, rng)
            found = np.concatenate([found, self.valid(more, rng)])
        return distinct(found)[:count]

    def _move_into_region(self, region: Region, held: np.ndarray, rng: np.random.Generator) -> None:
        points = region.spread()
        held[:, self.limited] = self.nearest(points[rng.integers(len(points), size=len(held))], self.limited)


def _read_mixtures(mixture: Any) -> list[tuple[list[str], float]]:
    """Read one mixture, or a list of them, as (names, total) pairs."""
    if mixture is None:
        return []
    if not isinstance(mixture, Iterable):
        raise TypeError(f"Expected mixture as (names, a total), as names, or as a list of such rules; got {mixture!r}.")
    entries = list(mixture)
    if len(entries) == 2 and is_number(entries[1]):
        return [(list(entries[0]), entries[1])]
    if any(isinstance(entry, str) for entry in entries):
        return [(entries, 1.0)]
    return [rule for entry in entries for rule in _read_mixtures(entry)]


def _projected(held: np.ndarray, is_free: np.ndarray, weights: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Change the free entries of each run by the least amount that makes weights·run = heights."""
    if len(heights) == 0:
        return held
    lengths = np.linalg.norm(weights, axis=1)
    weights, heights = weights / lengths[:, None], heights / lengths
    grams = np.einsum("nd,ijd->nij", is_free.astype(float), weights[:, None] * weights)
    multipliers = np.einsum("nij,nj->ni", np.linalg.pinv(grams, 1e-12, hermitian=True), heights - held @ weights.T)
    return held + is_free * (multipliers @ weights)


def _is_one_of(kind: Parameter, held: np.ndarray) -> np.ndarray:
    return np.isclose(kind.nearest(np.nan_to_num(held)), held, rtol=1e-12, atol=0)


def keys_of(held: np.ndarray) -> list[bytes]:
    """Equal for equal runs."""
    return [run.tobytes() for run in np.nan_to_num(held + 0.0, nan=np.inf, posinf=np.inf)]


def distinct(held: np.ndarray) -> np.ndarray:
    """The first of each set of equal runs, in order."""
    hashes = hashes_of(np.ascontiguousarray(held)).view(np.uint64)[:, 0]
    return held[np.sort(np.unique(hashes, return_index=True)[1])]

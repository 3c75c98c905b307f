"""Parse and check a Space's *linear limits*: the constraints a·run ≤ b that come from `where` and `mixture`.

Every limit here is a linear limit, and an equality is stored as two opposite ones. `names` and `parameters` describe
the space's d parameters. The n runs are an array, (n, d), with NaN where a conditional parameter is absent.
"""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._runtime.float64 import in_float64
from ..design import Region, linear_limits
from .combinations import column_of
from .parameters import Levels, Parameter, Pinned, ends_of, is_number
from .sums import Sums

#: This is (names, their total), or just names, whose total is then 1.
MixtureRule: TypeAlias = tuple[Sequence[str], float] | Sequence[str]

# Both tolerances are fractions of the sum of the magnitudes of a limit's terms and bound. The first is for equalities.
_EQUALITY_TOLERANCE = 1e-12
# Adding a few terms in another order changes their float64 sum by about this much.
_SUM_ROUNDING = 4e-16


class LinearLimits:
    """The l limits weights·run ≤ bounds. A limit is ignored in a run that lacks one of its parameters.

    Attributes:
        weights: the coefficients, (l, d).
        bounds: the right-hand sides, (l,).
        margins: how far each bound was lowered because its comparison is strict, (l,). It is 0 for the others.
    """

    def __init__(self, weights: np.ndarray, bounds: np.ndarray, margins: np.ndarray) -> None:
        self.weights = weights
        self.bounds = bounds
        self.margins = margins

    @classmethod
    def of(
        cls,
        where: Iterable[str],
        mixture: MixtureRule | Sequence[MixtureRule] | None,
        names: list[str],
        parameters: list[Parameter],
        conditional: list[int],
    ) -> "LinearLimits":
        """Parse a Space's `where` and `mixture`. `conditional` lists the columns that are absent from some runs."""
        where = [where] if isinstance(where, str) else list(where)
        # Pass the categorical names too. Otherwise one could be matched to a numeric name that differs only in case.
        weights, bounds = linear_limits(where, names)
        _, relaxed_bounds = linear_limits(_relaxed(where), _relaxed(names))
        margins = relaxed_bounds - bounds
        numeric = {column for column, parameter in enumerate(parameters) if not isinstance(parameter, Levels)}
        for column in np.flatnonzero(weights.any(0)).tolist():
            if column not in numeric:
                raise ValueError(
                    f"where names {names[column]!r}, which is not a number. Limit it with forbid or allow."
                )
        for components, total in _read_mixtures(mixture):
            columns = {column_of(name, names, argument="mixture") for name in components}
            if len(columns) < 2 or not columns <= numeric - set(conditional) or not math.isfinite(total):
                raise ValueError(
                    "Expected a finite total of two or more numbers that always apply in mixture; "
                    f"got {components, total}."
                )
            is_component = np.isin(np.arange(len(names)), list(columns)).astype(float)
            weights = np.vstack([weights, is_component, -is_component])
            bounds = np.append(bounds, [total, -total])
            margins = np.append(margins, [0, 0])
        return cls(weights, bounds, margins)

    def __len__(self) -> int:
        return len(self.bounds)

    @functools.cached_property
    def _are_opposite(self) -> np.ndarray:
        """Return whether each pair of limits are the two halves of an equality, (l, l)."""
        rows = np.column_stack([self.weights, self.bounds])
        return (rows[:, None] == -rows).all(2)

    @functools.cached_property
    def is_equality(self) -> np.ndarray:
        """Return whether each limit is half of an equality, (l,)."""
        return self._are_opposite.any(1)

    @functools.cached_property
    def sums(self) -> Sums:
        """Return the equalities that have several terms. Each is held as two opposite limits, and is listed once.

        A run that breaks them is adjusted to each in turn. Those with the fewest terms come first, so that a + b = 1
        is dealt with before a + b + c = 2.
        """
        is_second_half = np.tril(self._are_opposite, -1).any(1)
        n_terms = np.count_nonzero(self.weights, axis=1)
        rows = sorted(np.flatnonzero(is_second_half & (n_terms > 1)), key=n_terms.__getitem__)
        return Sums(self.weights[rows], self.bounds[rows])

    def not_involving(self, columns: list[int]) -> "LinearLimits":
        """Return the limits that have no term in any of these columns."""
        is_uninvolved = ~self.weights[:, columns].any(1)
        return LinearLimits(self.weights[is_uninvolved], self.bounds[is_uninvolved], self.margins[is_uninvolved])

    def pin_parameters(self, parameters: list[Parameter]) -> list[Parameter]:
        """Return the parameters, with a `Pinned` in place of any that a one-term equality, such as u = 2, fixes.

        It is pinned at the nearest value that it can take.
        """
        parameters = list(parameters)
        for weights, bound in zip(self.weights[self.is_equality], self.bounds[self.is_equality], strict=True):
            columns = np.flatnonzero(weights)
            # An equality is stored as two opposite limits, and only the first of them pins its parameter.
            if len(columns) == 1 and not isinstance(parameters[columns[0]], Pinned):
                (column,) = columns
                number = parameters[column].nearest(np.array([bound / weights[column]]))[0]
                parameters[column] = Pinned(parameters[column], number)
        return parameters

    def make_region(self, parameters: list[Parameter]) -> tuple[np.ndarray, Region | None]:
        """Return the columns that are in some limit and can vary, and their feasible polytope (None if no columns)."""
        ends = np.column_stack([ends_of(parameter) for parameter in parameters])
        lows, highs = ends
        is_fixed = lows == highs
        columns = np.flatnonzero(self.weights.any(0) & ~is_fixed)
        if len(columns) == 0:
            return columns, None
        bounds = self.bounds - self.weights[:, is_fixed] @ lows[is_fixed]
        has_varying_term = self.weights[:, columns].any(1)
        with in_float64():
            return columns, Region(
                ends.T[columns], limits=(self.weights[has_varying_term][:, columns], bounds[has_varying_term])
            )

    def are_satisfied_by(
        self, runs: np.ndarray, parameters: list[Parameter], is_rounded: bool, allowed_excess: float
    ) -> np.ndarray:
        """Mark the runs that satisfy every limit, (n,).

        Args:
            runs: (n, d).
            parameters: the d parameters.
            is_rounded: whether the continuous parameters have been rounded to a resolution.
            allowed_excess: how far a run may exceed a limit, as a fraction of the summed magnitudes of the limit's
                terms and bound. Equalities always get `_EQUALITY_TOLERANCE` at least. With 0, an inequality's tolerance
                depends on its terms, as the comments below explain.
        """
        is_satisfied = np.ones(len(runs), bool)
        limits = zip(self.weights, self.bounds, self.margins, self.is_equality, strict=True)
        for weights, bound, margin, is_equality in limits:
            columns = np.flatnonzero(weights)
            terms = runs[:, columns] * weights[columns]
            are_discrete = all(parameters[column].count < math.inf for column in columns)
            tolerance: float | np.ndarray
            if is_equality:
                tolerance = max(allowed_excess, _EQUALITY_TOLERANCE)
            elif allowed_excess or is_rounded or are_discrete:
                # Rounded or discrete values need only satisfy a limit in decimal arithmetic, in which 0.1 + 0.2 ≤ 0.3.
                tolerance = max(allowed_excess, _SUM_ROUNDING)
            elif len(columns) <= 2:
                tolerance = 0  # Two terms have the same sum in either order.
            else:
                # A negative tolerance leaves some room, so that the limit holds in whatever order the caller adds its
                # terms. Multiples of 1/1024 add exactly, and need no room.
                tolerance = np.where((terms * 1024 % 1 == 0).all(1), 0, -_SUM_ROUNDING)
            greatest_excess = tolerance * (np.abs(terms).sum(1) + abs(bound))
            if margin:
                # With large terms the tolerance would use up the margin, and "u < v" would admit u = v.
                greatest_excess = np.minimum(greatest_excess, margin / 2)
            # An absent parameter makes the excess NaN, which breaks no limit.
            is_satisfied &= ~(terms.sum(1) - bound > greatest_excess)
        return is_satisfied


def _relaxed(texts: list[str]) -> list[str]:
    """Write each < and > as <= and >=. Names may hold these signs too, so they must be rewritten with their limits."""
    return [re.sub(r"[<>](?!=)", r"\g<0>=", text) for text in texts]


def _read_mixtures(mixture: Any) -> list[tuple[list[str], float]]:
    """Convert None, one mixture, or a list of them, to (names, total) pairs. Names alone have a total of 1."""
    if mixture is None:
        return []
    if not isinstance(mixture, Iterable):
        raise TypeError(f"Expected mixture as (names, a total), as names, or as a list of such rules; got {mixture!r}.")
    entries = list(mixture)
    if len(entries) == 2 and is_number(entries[1]):
        components, total = entries
        return [(list(components), total)]
    if any(isinstance(entry, str) for entry in entries):
        return [(entries, 1.0)]
    return [rule for entry in entries for rule in _read_mixtures(entry)]

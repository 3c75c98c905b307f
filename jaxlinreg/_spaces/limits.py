"""Read and check a Space's linear limits, a·run ≤ b, which come from `where` and `mixture`.

An equality is held as two opposite limits. `names` and `kinds` are those of the space's d parameters. Runs are arrays
of numbers, (n, d), with NaN where a parameter is absent.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._runtime.float64 import in_float64
from ..design import Region, linear_limits
from .combinations import column_of
from .parameters import Levels, Parameter, Pinned, ends_of, is_number
from .sums import Sums

MixtureRule: TypeAlias = tuple[Sequence[str], float] | Sequence[str]

# An equality holds to this share of its terms' sizes.
_EQUALITY_TOLERANCE = 1e-12
# Adding a few terms in another order moves their sum by about this share of their sizes.
_SUM_ROUNDING = 4e-16


class LinearLimits:
    """The l limits weights·run ≤ bounds. A limit does not bind a run that lacks one of its parameters.

    Attributes:
        weights: (l, d).
        bounds: (l,).
    """

    def __init__(self, weights: np.ndarray, bounds: np.ndarray) -> None:
        self.weights = weights
        self.bounds = bounds

    @classmethod
    def of(
        cls,
        where: Iterable[str],
        mixture: MixtureRule | Sequence[MixtureRule] | None,
        names: list[str],
        kinds: list[Parameter],
        conditional: list[int],
    ) -> "LinearLimits":
        """Read the arguments of a Space. `conditional` lists the columns that are absent from some runs."""
        # Categories are looked up too, or the name of one could be taken for a number's that differs only in case.
        weights, bounds = linear_limits(where, names)
        numeric = {column for column, kind in enumerate(kinds) if not isinstance(kind, Levels)}
        for column in np.flatnonzero(weights.any(0)).tolist():
            if column not in numeric:
                raise ValueError(
                    f"where names {names[column]!r}, which is not a number. Limit it with forbid or allow."
                )
        for components, total in _read_mixtures(mixture):
            columns = {column_of(name, names, "mixture") for name in components}
            if len(columns) < 2 or not columns <= numeric - set(conditional) or not math.isfinite(total):
                raise ValueError(
                    "Expected a finite total of two or more numbers that always apply in mixture; "
                    f"got {components, total}."
                )
            is_component = np.isin(np.arange(len(names)), list(columns)).astype(float)
            weights = np.vstack([weights, is_component, -is_component])
            bounds = np.append(bounds, [total, -total])
        return cls(weights, bounds)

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
        """Return each equality of several terms once, shortest first, so that a sum precedes one that includes it."""
        is_second_half = np.tril(self._are_opposite, -1).any(1)
        n_terms = np.count_nonzero(self.weights, axis=1)
        rows = sorted(np.flatnonzero(is_second_half & (n_terms > 1)), key=n_terms.__getitem__)
        return Sums(self.weights[rows], self.bounds[rows])

    def not_involving(self, columns: list[int]) -> "LinearLimits":
        """Return the limits that have no term in any of these columns."""
        is_kept = ~self.weights[:, columns].any(1)
        return LinearLimits(self.weights[is_kept], self.bounds[is_kept])

    def pin_parameters(self, kinds: list[Parameter]) -> list[Parameter]:
        """Return the parameters, with any that an equality of one term fixes held at its nearest value."""
        kinds = list(kinds)
        for weights, bound in zip(self.weights[self.is_equality], self.bounds[self.is_equality], strict=True):
            columns = np.flatnonzero(weights)
            # An equality is held as two opposite limits, and only the first of them pins its parameter.
            if len(columns) == 1 and not isinstance(kinds[columns[0]], Pinned):
                (column,) = columns
                number = kinds[column].nearest(np.array([bound / weights[column]]))[0]
                kinds[column] = Pinned(kinds[column], number)
        return kinds

    def make_region(self, kinds: list[Parameter]) -> tuple[np.ndarray, Region | None]:
        """Return the columns that are in some limit and can vary, and their Region, which is None if there are none."""
        ends = np.column_stack([ends_of(kind) for kind in kinds])
        is_fixed = ends[0] == ends[1]
        columns = np.flatnonzero(self.weights.any(0) & ~is_fixed)
        if len(columns) == 0:
            return columns, None
        bounds = self.bounds - self.weights[:, is_fixed] @ ends[0, is_fixed]
        binds = self.weights[:, columns].any(1)
        with in_float64():
            return columns, Region(ends.T[columns], limits=(self.weights[binds][:, columns], bounds[binds]))

    def are_kept_by(self, runs: np.ndarray, kinds: list[Parameter], is_rounded: bool, slack: float) -> np.ndarray:
        """Mark the runs that keep every limit, (n,).

        Args:
            runs: (n, d).
            kinds: the parameters.
            is_rounded: whether the continuous parameters have been rounded to a resolution.
            slack: how far a run may pass a limit, as a share of the sizes of its terms and its bound.
        """
        is_kept = np.ones(len(runs), bool)
        for weights, bound, is_equality in zip(self.weights, self.bounds, self.is_equality, strict=True):
            columns = np.flatnonzero(weights)
            terms = runs[:, columns] * weights[columns]
            tolerance: float | np.ndarray
            if is_equality:
                tolerance = max(slack, _EQUALITY_TOLERANCE)
            elif slack or is_rounded or all(kinds[column].count < math.inf for column in columns):
                # Round numbers need only keep a limit as decimals, in which 0.1 + 0.2 ≤ 0.3.
                tolerance = max(slack, _SUM_ROUNDING)
            elif len(columns) <= 2:
                tolerance = 0
            else:
                # The limit must hold in whatever order the caller adds its terms. Multiples of 1/1024 add exactly.
                tolerance = np.where((terms * 1024 % 1 == 0).all(1), 0, -_SUM_ROUNDING)
            # An absent parameter makes the excess NaN, which breaks no limit.
            is_kept &= ~(terms.sum(1) - bound > tolerance * (np.abs(terms).sum(1) + abs(bound)))
        return is_kept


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

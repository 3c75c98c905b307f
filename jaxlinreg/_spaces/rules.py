"""Bring a Space's parameters and rules together, to check runs and to make runs that satisfy the rules.

A *rule* is any constraint on the parameters, and a *limit* here is always a linear limit. The n runs are a NumPy array,
(n, d), with one number for each of the d parameters: a numeric value, or a level's position in its list. A conditional
parameter (`when`) is NaN in the runs that it does not apply to, and is then called *absent*. A *share* is a number's
place in its parameter's range, from 0 to 1. A parameter's `count` of values is infinite if it is continuous.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._arrays.hashes import group_copies
from .._runtime.types import ArrayLike, Table
from ..tables._repeats import is_near_any, rounding_tolerance
from .combinations import blank_absent, matches, read_combination, read_conditions
from .limits import LinearLimits, MixtureRule
from .parameters import Levels, as_parameter_of_space, can_take, ends_of, nearest_in_columns, shares_in_columns
from .reading import check_values, read_numbers, warn_of_unlisted_levels
from .resolution import round_ranges
from .sparsity import AtMost, Sparsity

#: This is a caller's own rule. It takes {name: a column of runs}, and marks the runs that are possible.
Allow: TypeAlias = Callable[[dict[str, np.ndarray]], ArrayLike]

# The sizes below are empirical.
MAX_PARAMETERS = 256
# A space with no more runs than this is listed whole.
_MOST_LISTED = 8192
# Listing is given up if it would hold more combinations than this at once.
_MOST_COMBINATIONS = 2**18
# A caller's run may exceed a limit by this fraction of the sum of the magnitudes of its terms and bound.
_LIMIT_TOLERANCE = 1e-9
# `sample` makes up for rejected runs with up to this many more rounds, each of at least this many draws.
_SAMPLING_ROUNDS = 8
_DRAWS_PER_ROUND = 4096
# To check a space that is too large to list, this many runs are sought. With `allow`, at least this many must be found.
_RUNS_SOUGHT = 256
_FEWEST_ALLOWED = 8


class Rules:
    """The implementation of a `Space`. It takes the same arguments, with `descriptions` for the Space's `parameters`.

    Attributes:
        names: the d parameters' names.
        parameters: the parameters from which runs are made. Ranges are rounded to the resolution, and a parameter that
            an equality such as u = 2 fixes is replaced by a `Pinned`, which takes only that value.
        is_categorical: whether each parameter is categorical, (d,).
        conditional: the columns of the parameters that are absent from some runs.
        sparsity: the rules of `at_most`, each of which allows only so many of some parameters to be non-zero.
        region: the polytope that the limits allow, ignoring any limit on a conditional parameter. It is None if no
            remaining limit involves a parameter that can vary.
        region_columns: the columns that are the region's dimensions.
    """

    def __init__(
        self,
        descriptions: Mapping[str, object],
        where: Iterable[str],
        forbid: Iterable[Mapping[str, object]],
        mixture: MixtureRule | Sequence[MixtureRule] | None,
        when: Mapping[str, Mapping[str, object]] | None,
        resolution: float | None,
        allow: Allow | None,
        at_most: AtMost | Sequence[AtMost] | None,
    ) -> None:
        if not isinstance(descriptions, Mapping) or not all(isinstance(name, str) for name in descriptions):
            raise TypeError(f"Expected parameters as {{name: a Range, a list or a value}}; got {descriptions!r}.")
        if not 0 < len(descriptions) <= MAX_PARAMETERS:
            raise ValueError(f"The space has {len(descriptions):,} parameters; expected 1 to {MAX_PARAMETERS}.")
        self.names = list(descriptions)
        parameters = [as_parameter_of_space(name, description) for name, description in descriptions.items()]
        self.is_categorical = np.array([isinstance(parameter, Levels) for parameter in parameters])

        if allow is not None and not callable(allow):
            raise TypeError(f"Expected a function of a dict of columns for allow; got {allow!r}.")
        self._allow = allow
        if isinstance(forbid, Mapping):
            forbid = [forbid]
        # `_forbidden` holds combinations of values that no run may match. `_conditions` maps each conditional
        # parameter's column to the combination that a run must match for it to apply.
        self._forbidden = [read_combination(rule, self.names, parameters, argument="forbid") for rule in forbid]
        self._conditions = read_conditions(when, self.names, parameters) if when else {}
        self.conditional = sorted(self._conditions)
        self._limits = LinearLimits.of(where, mixture, self.names, parameters, self.conditional)

        # The resolution is for the runs that are made here. A caller's runs need not be rounded to it.
        self._unrounded_parameters = self._limits.pin_parameters(parameters)
        self._is_rounded = resolution is not None
        # `_limits.sums` are the equalities with several terms, such as a + b + c = 1. `_takes_any_value` marks the
        # parameters that can be set to whatever the other terms leave of such a total. With a resolution, those are
        # only the few that `round_ranges` leaves almost unrounded for that purpose.
        if resolution is None:
            self.parameters = self._unrounded_parameters
            self._takes_any_value = np.array([parameter.count == math.inf for parameter in self.parameters])
        else:
            sum_weights = self._limits.sums.weights
            self.parameters, self._takes_any_value = round_ranges(self._unrounded_parameters, resolution, sum_weights)

        self.sparsity = Sparsity.of(at_most, self.names, self.parameters)
        self.region_columns, self.region = self._limits.not_involving(self.conditional).make_region(self.parameters)
        self._check_not_empty()

    def _check_not_empty(self) -> None:
        """Raise if no run is found that satisfies the rules, or if `allow` leaves too few for a search to find them."""
        runs = self.sample(_RUNS_SOUGHT, np.random.default_rng(0)) if self.every_run is None else self.every_run
        if len(runs) == 0:
            raise ValueError(
                "The space is empty: no run was found that keeps all of where, forbid, mixture, at_most and allow."
            )
        if self._allow is not None and self.every_run is None and len(runs) < _FEWEST_ALLOWED:
            raise ValueError(
                f"allow leaves next to no runs: {len(runs)} of some 30,000 that were tried. Narrow the ranges, or "
                "write the limit with where or mixture."
            )

    @property
    def is_box(self) -> bool:
        """Return whether the space has no linear limit and no `at_most`. It may still have other rules."""
        return len(self._limits) == 0 and len(self.sparsity.columns) == 0

    @functools.cached_property
    def _spans(self) -> np.ndarray:
        """Return the length of each parameter's range, (d,)."""
        return np.ptp([ends_of(parameter) for parameter in self._unrounded_parameters], axis=1)

    # Converting between tables, runs and shares

    def read(self, table: Table, table_name: str) -> np.ndarray:
        """Return the runs in a caller's table, which messages call `table_name`. They may break the rules.

        A value that looks like a rounded form of one of the space's, such as 0.3333 for 1/3, is replaced by the exact
        value. Absent parameters become NaN, and a level that the space does not list becomes −1. Raise if a parameter
        has no usable value where it applies.
        """
        runs = read_numbers(table, self.names, self.parameters, table_name)
        nearest = nearest_in_columns(self._unrounded_parameters, np.nan_to_num(runs))
        runs = np.where(np.abs(nearest - runs) <= rounding_tolerance(runs, self._spans), nearest, runs)
        applies = ~np.isnan(blank_absent(np.nan_to_num(runs), self._conditions))
        check_values(runs, applies, self.names, self.parameters, table_name)
        return np.where(applies, runs, math.nan)

    def warn_of_unlisted(self, runs: np.ndarray, table: Table, table_name: str) -> None:
        """Warn of the levels in a table that the space does not list. `runs` are what `read` made of it."""
        warn_of_unlisted_levels(runs, table, self.names, self.is_categorical, table_name)

    def as_dicts(self, runs: np.ndarray) -> list[dict[str, Any]]:
        """Return each run as {name: the caller's value}, without its absent parameters."""
        return [
            {
                name: parameter.value(number)
                for name, parameter, number in zip(self.names, self.parameters, run, strict=True)
                if not math.isnan(number)
            }
            for run in runs
        ]

    def at(self, shares: np.ndarray) -> np.ndarray:
        """Return the runs at these shares, (n, d). They need not satisfy the rules."""
        return np.column_stack(
            [parameter.at(column) for parameter, column in zip(self.parameters, shares.T, strict=True)]
        )

    def shares_of(self, runs: np.ndarray) -> np.ndarray:
        """Return the runs' shares, (n, d). An absent parameter counts as the middle of its range."""
        return shares_in_columns(self.parameters, runs)

    def nearest(self, numbers: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Round numbers for these columns, (n, len(columns)), to the nearest that their parameters can take."""
        return nearest_in_columns([self.parameters[column] for column in columns], numbers)

    # Checking runs

    def contains(self, runs: np.ndarray) -> np.ndarray:
        """Mark the runs whose numbers the parameters can take, and that satisfy every rule, (n,)."""
        pairs = zip(self._unrounded_parameters, runs.T, strict=True)
        is_in_range = np.all([np.isnan(column) | can_take(parameter, column) for parameter, column in pairs], axis=0)
        return is_in_range & self._satisfies_rules(runs, _LIMIT_TOLERANCE)

    def mark_repeats(self, runs: np.ndarray, earlier_runs: np.ndarray) -> np.ndarray:
        """Mark the runs that are among the earlier ones, (n,). Continuous values need agree only to rounding."""
        is_continuous = np.array([parameter.count == math.inf for parameter in self.parameters])
        tolerances = np.where(is_continuous, rounding_tolerance(np.nan_to_num(earlier_runs), self._spans), 0)
        return is_near_any(runs, earlier_runs, tolerances)

    def _satisfies_rules(self, runs: np.ndarray, tolerance: float = 0) -> np.ndarray:
        """Mark the runs that satisfy `at_most`, `forbid`, `allow` and the limits.

        A run may exceed a limit by `tolerance` times the summed magnitudes of its terms and bound. Even at 0, an
        equality, or a limit on rounded or discrete values, allows for rounding error.
        """
        is_feasible = self.sparsity.is_satisfied_by(runs) & self._limits.are_satisfied_by(
            runs, self.parameters, self._is_rounded, tolerance
        )
        for combination in self._forbidden:
            is_feasible &= ~matches(runs, combination)
        if self._allow is not None and is_feasible.any():
            is_feasible[is_feasible] = self._call_allow(self._allow, runs[is_feasible])
        return is_feasible

    def _call_allow(self, allow: Allow, runs: np.ndarray) -> np.ndarray:
        """Ask the caller's function about these runs. An absent number is NaN there, and an absent level None."""
        columns = dict(zip(self.names, runs.T.copy(), strict=True))
        for name, parameter in zip(self.names, self.parameters, strict=True):
            if isinstance(parameter, Levels):
                # An absent level gets the index −1, which selects the None at the end.
                values = np.fromiter((*parameter.values, None), object)
                columns[name] = values[np.nan_to_num(columns[name], nan=-1).astype(int)]
        answer = np.asarray(allow(columns))
        if answer.dtype != bool or answer.shape != (len(runs),):
            raise ValueError(
                f"Expected allow to return True or False for each run, shape ({len(runs)},); got {answer.dtype} of "
                f"shape {answer.shape}. It is given whole columns, so combine tests with & and |."
            )
        return answer

    # Making runs

    def repair(self, runs: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """Repair these runs where possible, and return only those that then satisfy every rule.

        Parameters in excess of an `at_most` are set to zero: the smallest relative to their ranges, or with `rng`
        random ones. Then the other parameters are adjusted to satisfy the equalities, and absent ones become NaN. Runs
        that violate an inequality, `forbid` or `allow` are not repaired, but dropped.
        """
        is_zeroed = self.sparsity.mark_unused(runs, rng)
        runs = np.where(is_zeroed, 0.0, runs)
        runs = self._limits.sums.restore(runs, ~is_zeroed, self.parameters, self._takes_any_value)
        runs = blank_absent(runs, self._conditions)
        return runs[self._satisfies_rules(runs)]

    @functools.cached_property
    def every_run(self) -> np.ndarray | None:
        """Return all the runs that satisfy the rules, or None if they are too many to list."""
        runs = self._promising_combinations()
        if runs is None:
            return None
        runs = blank_absent(runs, self._conditions)
        runs = runs[self._satisfies_rules(runs)]
        if self._conditions:  # Runs that differed only in an absent parameter are now equal.
            runs = distinct_runs(runs)
        return runs if len(runs) <= _MOST_LISTED else None

    def _promising_combinations(self) -> np.ndarray | None:
        """Return the combinations of values that may satisfy the limits and `at_most`, or None if they are too many.

        Parameters are added one at a time. A partial run is dropped if it violates `at_most`, or if it would violate a
        limit even with the most favourable values of the remaining parameters.
        """
        if any(parameter.count > _MOST_COMBINATIONS for parameter in self.parameters):
            return None
        limits = self._limits.not_involving(self.conditional)
        ends = np.column_stack([ends_of(parameter) for parameter in self.parameters])  # the lows and highs, (2, d)
        # A limit is weights · run ≤ bound. This is the least that each parameter can add to the left side, (limits, d).
        least_terms = (limits.weights[:, None] * ends).min(1)
        runs = np.zeros((1, 0))
        for n_set, parameter in enumerate(self.parameters, 1):
            if len(runs) * parameter.count > _MOST_COMBINATIONS:
                return None
            runs = np.column_stack([np.repeat(runs, int(parameter.count), 0), np.tile(parameter.every(), len(runs))])
            runs = runs[self.sparsity.is_satisfied_by(runs)]
            least_sums = runs @ limits.weights[:, :n_set].T + least_terms[:, n_set:].sum(1)
            magnitudes = np.abs(least_sums) + np.abs(limits.bounds) + np.abs(least_terms).sum(1)
            runs = runs[(least_sums <= limits.bounds + _LIMIT_TOLERANCE * magnitudes).all(1)]
        return runs

    def sample(self, count: int, rng: np.random.Generator, shares: np.ndarray | None = None) -> np.ndarray:
        """Return up to `count` distinct runs that satisfy the rules.

        The first are the repaired runs at `shares`, (n, d), which are uniformly random by default. Random draws make up
        any shortfall. They come from `region` if there is one, since the limits may allow only a tiny part of the
        ranges. If there is a region and any equality, `shares` is ignored, and all the runs are drawn from the region.
        """
        if shares is None:
            shares = rng.random((count, len(self.parameters)))
        runs = self.at(shares)
        # An equality leaves the region no volume, so runs that are drawn without regard to it would miss it.
        has_flat_region = self.region is not None and self._limits.is_equality.any()
        runs = runs[:0] if has_flat_region else self.repair(runs, rng)
        for _ in range(_SAMPLING_ROUNDS):
            runs = distinct_runs(runs)
            if len(runs) >= count:
                break
            draws = self._draw_in_region(max(count, _DRAWS_PER_ROUND), rng)
            runs = np.concatenate([runs, self.repair(draws, rng)])
        return distinct_runs(runs)[:count]

    def _draw_in_region(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw random runs. If there is a region, its columns come from points that are spread over it."""
        runs = self.at(rng.random((count, len(self.parameters))))
        if self.region is not None:
            points = self.region.spread()
            drawn = points[rng.integers(len(points), size=count)]
            runs[:, self.region_columns] = self.nearest(drawn, self.region_columns)
        return runs


def distinct_runs(runs: np.ndarray) -> np.ndarray:
    """Return the first of each set of equal runs, in their order."""
    first_rows, _ = group_copies(runs)
    return runs[np.sort(first_rows)]

"""Enforce a Space's `at_most` rules (cardinality constraints): at most k of some parameters are not zero in any run.

The parameters that such a rule names are called *ingredients*. The n runs of d parameters are an array, (n, d), with
NaN where a parameter is absent, which counts as zero.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._arrays.inputs import as_count
from .parameters import Levels, Parameter, ends_of

#: This is one rule: (the ingredients' names, k).
AtMost: TypeAlias = tuple[Sequence[str], int]

# With this probability, a rule's k is replaced, in one random run, by a count drawn uniformly from 1 to k.
# The value is empirical.
_SPARSER_PROBABILITY = 0.25


def _read_rules(at_most: Any) -> list[tuple[list[str], int]]:
    """Convert one rule, or a list of them, to (names, count) pairs."""
    if at_most is None:
        return []
    is_list_of_rules = isinstance(at_most, list | tuple) and all(isinstance(rule, list | tuple) for rule in at_most)
    rules = at_most if is_list_of_rules else [at_most]
    if not all(isinstance(rule, list | tuple) and len(rule) == 2 and not isinstance(rule[0], str) for rule in rules):
        raise TypeError(f"Expected at_most as (names, a count), or a list of such rules; got {at_most!r}.")
    return [(list(ingredients), as_count(count, "the count in at_most", minimum=1)) for ingredients, count in rules]


class Sparsity(NamedTuple):
    """Rules that each set a maximum number of non-zero ingredients in a run. An ingredient may be in several rules.

    Attributes:
        columns: the positions of the c parameters that some rule names.
        members: whether each of them is in each of the r rules, (c, r).
        most: how many of its members each rule allows not to be zero, (r,).
        is_never_zero: whether each of the c parameters cannot be zero, (c,).
        spans: the lengths of their ranges, or 1 for a fixed one, (c,).
    """

    columns: np.ndarray
    members: np.ndarray
    most: np.ndarray
    is_never_zero: np.ndarray
    spans: np.ndarray

    @classmethod
    def of(cls, at_most: AtMost | Sequence[AtMost] | None, names: list[str], parameters: list[Parameter]) -> "Sparsity":
        """Validate and convert the `at_most` of a Space that has these parameters."""
        rules = _read_rules(at_most)
        named = list(dict.fromkeys(name for ingredients, _ in rules for name in ingredients))
        if wrong := [name for name in named if name not in names or isinstance(parameters[names.index(name)], Levels)]:
            raise ValueError(f"at_most names {wrong[0]!r}, which is not a numeric parameter. They are {names[:20]}.")
        columns = np.array([names.index(name) for name in named], int)
        with np.errstate(divide="ignore"):
            nearest_to_zero = np.array([parameters[column].nearest(np.zeros(1))[0] for column in columns])
        is_never_zero = nearest_to_zero != 0
        members = np.zeros((len(named), len(rules)), bool)
        for position, (ingredients, count) in enumerate(rules):
            members[:, position] = [name in ingredients for name in named]
            never_zero = [names[column] for column in columns[members[:, position] & is_never_zero]]
            if len(never_zero) > count:
                raise ValueError(f"at_most allows {count} to be other than zero, but {never_zero} can never be zero.")
        most = np.array([count for _, count in rules], int)
        spans = np.array([np.ptp(ends_of(parameters[column])) for column in columns])
        return cls(columns, members, most, is_never_zero, np.where(spans > 0, spans, 1))

    def is_satisfied_by(self, runs: np.ndarray) -> np.ndarray:
        """Mark the runs that satisfy every rule, (n,). Runs may be partial, with only the first few columns."""
        is_included = self.columns < runs.shape[1]
        is_nonzero = np.nan_to_num(runs[:, self.columns[is_included]]) != 0
        return (is_nonzero @ self.members[is_included].astype(float) <= self.most).all(1)

    def mark_unused(self, runs: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """Mark the entries of these runs, (n, d), to set to zero so that the runs satisfy the rules.

        Ingredients that cannot be zero stay. The other ingredients are visited from the largest down, relative to their
        spans, and each stays unless one of its rules has no places left. A rule has k places, and each member that
        stays takes one. With `rng` the order is random, and some runs get fewer than k places.
        """
        priorities = np.abs(np.nan_to_num(runs[:, self.columns])) / self.spans
        places_left = np.tile(self.most, (len(runs), 1))
        if rng is not None and len(self.columns):
            priorities = rng.random(priorities.shape)
            is_sparser = rng.random(places_left.shape) < _SPARSER_PROBABILITY
            places_left = np.where(is_sparser, rng.integers(1, self.most + 1, places_left.shape), places_left)
        order = np.argsort(np.where(self.is_never_zero, -np.inf, -priorities), axis=1)
        is_unused = np.zeros(runs.shape, bool)
        # Each turn deals with one ingredient of every run.
        for ingredients in order.T:
            is_member = self.members[ingredients]
            stays = self.is_never_zero[ingredients] | ~(is_member & (places_left <= 0)).any(1)
            places_left -= is_member & stays[:, None]
            is_unused[np.arange(len(runs)), self.columns[ingredients]] = ~stays
        return is_unused

"""The rules that at most so many of some parameters are not zero."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._arrays.inputs import as_count
from .parameters import Levels, Parameter

AtMost: TypeAlias = tuple[Sequence[str], int]

# The share of random runs that use fewer ingredients than they may.
_SPARSER = 0.25


def _read_rules(at_most: Any) -> list[tuple[list[str], int]]:
    """Read one rule, or a list of them, as (names, count) pairs."""
    if at_most is None:
        return []
    is_list_of_rules = isinstance(at_most, list | tuple) and all(isinstance(rule, list | tuple) for rule in at_most)
    rules = at_most if is_list_of_rules else [at_most]
    if not all(isinstance(rule, list | tuple) and len(rule) == 2 and not isinstance(rule[0], str) for rule in rules):
        raise TypeError(f"Expected at_most as (names, a count), or a list of such rules; got {at_most!r}.")
    return [(list(ingredients), as_count(count, "the count in at_most", 1)) for ingredients, count in rules]


class Sparsity(NamedTuple):
    """Limits on how many ingredients of a run are not zero. An ingredient may be in several rules.

    Attributes:
        columns: the positions of the c parameters that some rule names.
        members: whether each of them is in each of the r rules, (c, r).
        most: how many of its members each rule allows, (r,).
        forced: whether each of them can never be zero, (c,).
        spans: the sizes of their ranges, (c,).
    """

    columns: np.ndarray
    members: np.ndarray
    most: np.ndarray
    forced: np.ndarray
    spans: np.ndarray

    @classmethod
    def of(cls, at_most: AtMost | Sequence[AtMost] | None, names: list[str], kinds: list[Parameter]) -> "Sparsity":
        rules = _read_rules(at_most)
        named = list(dict.fromkeys(name for ingredients, _ in rules for name in ingredients))
        if wrong := [name for name in named if name not in names or isinstance(kinds[names.index(name)], Levels)]:
            raise ValueError(f"at_most names {wrong[0]!r}, which is not a numeric parameter. They are {names[:20]}.")
        columns = np.array([names.index(name) for name in named], int)
        with np.errstate(divide="ignore"):
            forced = np.array([kinds[column].nearest(np.zeros(1))[0] != 0 for column in columns], bool)
        members = np.zeros((len(named), len(rules)), bool)
        for position, (ingredients, count) in enumerate(rules):
            members[:, position] = [name in ingredients for name in named]
            stuck = [names[column] for column in columns[members[:, position] & forced]]
            if len(stuck) > count:
                raise ValueError(f"at_most allows {count} to be other than zero, but {stuck} can never be zero.")
        spans = np.array([np.ptp(kinds[column].at(np.array([0.0, 1.0]))) or 1 for column in columns])
        return cls(columns, members, np.array([count for _, count in rules], int), forced, spans)

    def is_kept(self, held: np.ndarray) -> np.ndarray:
        """Say which runs keep every rule. They may lack their last parameters so far."""
        is_given = self.columns < held.shape[1]
        is_used = np.nan_to_num(held[:, self.columns[is_given]]) != 0
        return (is_used @ self.members[is_given].astype(float) <= self.most).all(1)

    def unused(self, held: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """Say which entries of these runs to set to zero.

        Ingredients are taken from the largest down, or else in a random order. Each stays if all its rules have room.
        """
        sizes = np.abs(np.nan_to_num(held[:, self.columns])) / self.spans
        room = np.tile(self.most, (len(held), 1))
        if rng is not None and len(self.columns):
            sizes = rng.random(sizes.shape)
            room = np.where(rng.random(room.shape) < _SPARSER, rng.integers(1, self.most + 1, room.shape), room)
        is_unused = np.zeros(held.shape, bool)
        for ingredient in np.argsort(np.where(self.forced, -np.inf, -sizes), axis=1).T:
            is_member = self.members[ingredient]
            stays = self.forced[ingredient] | ~(is_member & (room <= 0)).any(1)
            room -= is_member & stays[:, None]
            is_unused[np.arange(len(held)), self.columns[ingredient]] = ~stays
        return is_unused

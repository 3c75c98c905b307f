"""The rule that at most so many of some parameters are not zero."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from .._runtime.inputs import as_count
from .parameters import Levels, Parameter

AtMost: TypeAlias = tuple[Sequence[str], int]

# The share of random runs that use fewer ingredients than they may.
_SPARSER = 0.25


class Sparsity(NamedTuple):
    """Only `most` of the `columns` may differ from zero. The `forced` always do, and `spans` are their ranges."""

    columns: np.ndarray
    most: int
    forced: np.ndarray
    spans: np.ndarray

    @classmethod
    def of(cls, at_most: AtMost | None, names: list[str], kinds: list[Parameter]) -> "Sparsity":
        if at_most is None:
            return cls(np.zeros(0, int), 0, np.zeros(0, bool), np.zeros(0))
        if not isinstance(at_most, list | tuple) or len(at_most) != 2 or isinstance(at_most[0], str):
            raise TypeError(f"Expected at_most as (names, a count); got {at_most!r}.")
        given = list(dict.fromkeys(at_most[0]))
        count = as_count(at_most[1], "the count in at_most", 1)
        if wrong := [name for name in given if name not in names or isinstance(kinds[names.index(name)], Levels)]:
            raise ValueError(f"at_most names {wrong[0]!r}, which is not a numeric parameter. They are {names[:20]}.")
        own = [kinds[names.index(name)] for name in given]
        with np.errstate(divide="ignore"):
            forced = np.array([kind.nearest(np.zeros(1))[0] != 0 for kind in own], bool)
        if forced.sum() > count:
            stuck = [name for name, is_forced in zip(given, forced, strict=True) if is_forced]
            raise ValueError(f"at_most allows {count} to be other than zero, but {stuck} can never be zero.")
        spans = np.array([np.ptp(kind.at(np.array([0.0, 1.0]))) or 1 for kind in own])
        return cls(np.array([names.index(name) for name in given], int), count, forced, spans)

    def is_kept(self, held: np.ndarray) -> np.ndarray:
        """Of runs that may lack their last parameters so far."""
        return np.count_nonzero(np.nan_to_num(held[:, self.columns[self.columns < held.shape[1]]]), axis=1) <= self.most

    def unused(self, held: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """Which entries of these runs to set to zero: the smallest, or else random ones."""
        sizes = np.abs(np.nan_to_num(held[:, self.columns])) / self.spans
        counts = np.full((len(held), 1), self.most)
        if rng is not None and len(self.columns):
            sizes = rng.random(sizes.shape)
            counts = np.where(rng.random(counts.shape) < _SPARSER, rng.integers(1, self.most + 1, counts.shape), counts)
        places = np.argsort(np.argsort(np.where(self.forced, -np.inf, -sizes), axis=1), axis=1)
        is_unused = np.zeros(held.shape, bool)
        is_unused[:, self.columns] = (places >= counts) & ~self.forced
        return is_unused

"""The best rows of a pass, gathered in a buffer of fixed size."""

from typing import Any

import numpy as np

from .._base.status import NO_ROW
from .._selection.ranking import TIE_ULPS
from ._passes import aligned_zeros

_MOVED_AT_ONCE = 4096


def leader(scores: np.ndarray, ids: np.ndarray) -> tuple[Any, int]:
    """The best score, and the lowest index that ties with it."""
    best = scores.max(initial=-np.inf)
    slack = TIE_ULPS * np.finfo(scores.dtype).eps * abs(best) if np.isfinite(best) else 0
    return best, int(ids[scores >= best - slack].min(initial=NO_ROW))


def joined(one: tuple[Any, int], other: tuple[Any, int]) -> tuple[Any, int]:
    return leader(np.array([one[0], other[0]]), np.array([one[1], other[1]]))


class Shortlist:
    """The rows that score above a bar, in the pool's order, and `rival`, the leader of all the others.

    The bar rises whenever the buffer fills. Empty slots have the id NO_ROW. The buffer must hold two chunks or more.
    """

    def __init__(self, size: int, n_rows: int, like: np.ndarray, dtype: Any) -> None:
        self.rows, self.n_rows = aligned_zeros((size, like.shape[1]), like.dtype), n_rows
        self.scores, self.ids = np.zeros(size, dtype), np.zeros(size, np.int32)
        self.clear()

    def clear(self) -> None:
        self.count, self.bar, self.rival = 0, -np.inf, (self.scores.dtype.type(-np.inf), NO_ROW)
        self.ids[:] = NO_ROW

    def offer(self, rows: np.ndarray, start: int, scores: np.ndarray, free: np.ndarray) -> None:
        size = len(self.ids)
        if self.count + np.count_nonzero(free & (scores > self.bar)) > size:
            # If the rest of the pool is like this part, the buffer will be nearly full at the end.
            share = np.clip(0.97 * start / self.n_rows, 1 / 4, 7 / 8)
            self._keep_best(max(1, min(int(share * size), size - len(rows))))
        new, others = np.flatnonzero(free & (scores > self.bar)), np.flatnonzero(free & (scores <= self.bar))
        self.rival = joined(self.rival, leader(scores[others], start + others))
        slots = slice(self.count, self.count + len(new))
        np.take(rows, new, axis=0, out=self.rows[slots], mode="clip")
        self.scores[slots], self.ids[slots], self.count = scores[new], start + new, slots.stop

    def _keep_best(self, count: int) -> None:
        scores, ids = self.scores[: self.count], self.ids[: self.count]
        self.bar = np.partition(scores, -count)[-count]
        stays = scores > self.bar
        stays[np.flatnonzero(scores == self.bar)[: count - stays.sum()]] = True
        self.rival, kept = joined(self.rival, leader(scores[~stays], ids[~stays])), np.flatnonzero(stays)
        for first in range(0, count, _MOVED_AT_ONCE):  # in place, since rows only move forward
            part = kept[first : first + _MOVED_AT_ONCE]
            self.rows[first : first + len(part)] = self.rows.take(part, axis=0)
        self.scores[:count], self.ids[:count], self.count = scores[kept], ids[kept], count
        self.ids[count:] = NO_ROW

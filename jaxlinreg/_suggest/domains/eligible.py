"""The rows of a pool that can still be picked."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.sources import Source
from ..._fit.constants import ROWS_PER_QUOTA, SHORTLIST_ROWS
from ..._preprocessing.duplicates import DuplicateGroups
from ..._preprocessing.inputs import places_in_groups, stable_sample
from ..._preprocessing.passes import is_on_an_accelerator
from ..._runtime.devices import Axes, all_gather, on_host, run_program
from ..._runtime.types import Numbers


@dataclasses.dataclass
class Eligible:
    """A pool's rows, and what the picks so far have left of them, of the budget, and of each group's `room`."""

    source: Source
    is_free: np.ndarray
    cost: np.ndarray | None
    budget: float
    group: np.ndarray | None
    room: np.ndarray | None
    repeats: bool
    turns: DuplicateGroups | None
    seed: int

    @property
    def is_open(self) -> np.ndarray:
        is_open = self.is_free if self.cost is None else self.is_free & (self.cost <= np.float64(self.budget))
        is_open = is_open if self.room is None else is_open & (self.room[self.group] > 0)
        return is_open if self.turns is None else self.turns.first_in_line(is_open)

    def take(self, row: int) -> bool:
        """Pick a row, unless it costs too much or its group is full."""
        cost = 0 if self.cost is None else float(self.cost[row])
        if cost > self.budget or (self.group is not None and self.room is not None and not self.room[self.group[row]]):
            return False
        self.budget -= cost
        self.is_free[row] = self.repeats
        if self.group is not None and self.room is not None:
            self.room[self.group[row]] -= 1
        if self.turns is not None:
            self.turns.counts[self.turns.run[row]] += not self.repeats
        return True

    def without_copies(self, rows: np.ndarray) -> np.ndarray:
        """The positions among these rows of the cheapest copy of each run, in order."""
        if self.turns is None:
            return np.arange(len(rows))
        order = np.arange(len(rows)) if self.cost is None else np.argsort(self.cost[rows], kind="stable")
        return np.sort(order[np.unique(self.turns.run[rows[order]], return_index=True)[1]])

    def relative_cost(self, rows: np.ndarray | slice) -> np.ndarray | None:
        """Over the least of any free row, so that the unit does not matter."""
        return (
            None if self.cost is None else np.where(self.is_free, self.cost / self.least_cost, 1)[rows].clip(max=1e30)
        )

    @functools.cached_property
    def least_cost(self) -> float:
        return 1.0 if self.cost is None else float(self.cost[self.is_free].min())

    def per_cost(self, rows: np.ndarray, log_scores: np.ndarray) -> np.ndarray:
        return log_scores if self.cost is None else log_scores - np.log(self.cost[rows].astype(float))

    def limits(self, rows: np.ndarray, count: int) -> tuple[int, dict[str, Any]]:
        """How many of that many picks these rows can give, and the keywords of `select` that hold for all the rows."""
        per_group = None if self.room is None else int(self.room.max())
        sizes = np.array([len(rows)]) if self.group is None else np.bincount(self.group[rows])
        most = np.minimum(count * (sizes > 0) if self.repeats else sizes, per_group or count).sum()
        budget = min(self.budget / self.least_cost * (1 + 1e-5), 1e35) if np.isfinite(self.budget) else None
        return min(count, int(most)), {"replace": self.repeats, "per_group": per_group, "budget": budget}

    def sample(self, size: int) -> np.ndarray:
        return stable_sample(self.is_open, size, self.seed)

    def best_of_all(self, ranks: Numbers, size: int) -> np.ndarray:
        """As `best`, from a rank for every row of the pool. More rows than that must be open."""
        if is_on_an_accelerator(ranks) and self.turns is None and self.group is None:
            return np.asarray(run_program(_highest, (), (ranks, self.is_open), size=size))
        rows = np.flatnonzero(self.is_open)
        return self.best(rows, on_host(ranks)[rows], size)

    def best(self, rows: np.ndarray, ranks: np.ndarray, size: int) -> np.ndarray:
        """Those of these rows that rank highest, with enough groups among them for the quota."""
        if self.turns is not None:
            distinct = self.without_copies(rows)
            rows, ranks = rows[distinct], ranks[distinct]
        ranks = np.where(np.isnan(ranks), -np.inf, ranks)
        if self.group is None or self.room is None:
            return np.sort(rows[np.argpartition(-ranks, min(size, len(rows)) - 1)[:size]])
        rows = rows[np.argsort(-ranks)]
        groups = self.group[rows]
        turns = places_in_groups(groups) // (ROWS_PER_QUOTA * self.room[groups] * max(size // SHORTLIST_ROWS, 1))
        return np.sort(rows[np.argsort(turns, kind="stable")[:size]])


def _highest(ranks: Array, is_open: Array, *, axes: Axes, size: int) -> Array:
    finite = jnp.nan_to_num(ranks, nan=jnp.finfo(ranks.dtype).min)
    return jnp.sort(lax.top_k(all_gather(jnp.where(is_open, finite, -jnp.inf), axes), size)[1])

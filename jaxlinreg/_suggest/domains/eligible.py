"""Keep track of which rows of a pool can still be picked, as a batch is made from one shortlist or many.

A row is *free* if the caller's mask allows it and no pick has used it up. It is *open* if it is also within the budget
and its group's quota, and is not deferred. A copy of a past, pending or picked run is *deferred*: it waits until no row
with fewer such copies is left. A *rank* is not an ordinal, but a score that rows are compared by: higher is better.
A `row`, and each entry of `rows`, is a position in the whole pool.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.sources import Source
from ..._fit.constants import ROWS_PER_QUOTA, SHORTLIST_ROWS
from ..._preprocessing.duplicates import DuplicateGroups
from ..._preprocessing.passes import is_on_an_accelerator
from ..._preprocessing.sampling import place_within_group, stable_sample
from ..._runtime.devices import Axes, all_gather, on_host, run_program
from ..._runtime.types import Numbers


@dataclasses.dataclass
class EligibleRows:
    """A pool's n rows, and what the picks so far have left of them. Only `take` changes it.

    Attributes:
        source: the encoded rows, wherever they are.
        is_free: True for the rows that the mask allows and no pick has used up, (n,).
        cost: each row's cost, (n,), if the caller gave costs.
        budget_left: what can still be spent, which may be infinite.
        group: each row's group as a number from 0, (n,), if the caller gave groups.
        quota_left: how many more picks each of those groups may have.
        allows_repeats: whether a row may be picked again.
        duplicates: the pool's sets of equal rows, or None if no row needs deferring. Its `counts` say how often each
            set has been run or picked, and only the rows with the lowest count are not deferred.
        seed: the seed of every random sample of rows.
    """

    source: Source
    is_free: np.ndarray
    cost: np.ndarray | None
    budget_left: float
    group: np.ndarray | None
    quota_left: np.ndarray | None
    allows_repeats: bool
    duplicates: DuplicateGroups | None
    seed: int

    @property
    def is_open(self) -> np.ndarray:
        """Mark the rows that could be the next pick, (n,)."""
        is_open = self.is_free
        if self.cost is not None:
            is_open = is_open & (self.cost <= np.float64(self.budget_left))
        if self.quota_left is not None:
            is_open = is_open & (self.quota_left[self.group] > 0)
        if self.duplicates is not None:
            is_open = self.duplicates.not_deferred(is_open)
        return is_open

    def take(self, row: int) -> bool:
        """Pick a row, unless it costs too much or its group is full, and say whether it was picked.

        It does not check that the row is free, or that it is not deferred.
        """
        cost = 0 if self.cost is None else float(self.cost[row])
        if cost > self.budget_left:
            return False
        if self.group is not None and self.quota_left is not None:
            if self.quota_left[self.group[row]] == 0:
                return False
            self.quota_left[self.group[row]] -= 1
        self.budget_left -= cost
        # A picked row stays free only if repeats are allowed.
        self.is_free[row] = self.allows_repeats
        if self.duplicates is not None and not self.allows_repeats:
            # A group of `duplicates` is a set of equal rows, and has nothing to do with the quotas' groups.
            self.duplicates.counts[self.duplicates.group_of_row[row]] += 1
        return True

    def sample(self, size: int) -> np.ndarray:
        """Return the positions of up to this many open rows, in random order."""
        return stable_sample(self.is_open, size, self.seed)

    def positions_without_copies(self, rows: np.ndarray) -> np.ndarray:
        """Return the places in `rows` that leave only the cheapest of each set of equal rows, in rising order."""
        if self.duplicates is None:
            return np.arange(len(rows))
        order = np.arange(len(rows)) if self.cost is None else np.argsort(self.cost[rows], kind="stable")
        _, first_of_each_set = np.unique(self.duplicates.group_of_row[rows[order]], return_index=True)
        return np.sort(order[first_of_each_set])

    # Costs, budget and quotas

    @functools.cached_property
    def _unit_of_cost(self) -> float:
        """Return the least cost of any row that was free when this was first asked, before the first pick."""
        return 1.0 if self.cost is None else float(self.cost[self.is_free].min())

    def relative_cost(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray | None:
        """Return these rows' costs divided by the least cost, so the unit cancels. A row that is not free gets 1.

        The result is None if the caller gave no costs.
        """
        if self.cost is None:
            return None
        # The cap keeps the result finite in float32.
        return np.where(self.is_free, self.cost / self._unit_of_cost, 1)[rows].clip(max=1e30)

    def log_per_cost(self, rows: np.ndarray, log_scores: np.ndarray) -> np.ndarray:
        """Return log(score / cost) for these rows, given log(score)."""
        return log_scores if self.cost is None else log_scores - np.log(self.cost[rows].astype(float))

    def keywords_for_select(self, rows: np.ndarray, count: int) -> tuple[int, dict[str, Any]]:
        """Return how many of `count` picks these rows can give, and the keywords of `select` that restrict its picks.

        Those keywords may allow a little too much, since they give every group the largest quota that is left, and
        allow for rounding in the budget. `take` enforces the exact quotas and budget. The budget is in the units of
        `relative_cost`.
        """
        per_group = None if self.quota_left is None else int(self.quota_left.max())
        group_sizes = np.array([len(rows)]) if self.group is None else np.bincount(self.group[rows])
        available_by_group = count * (group_sizes > 0) if self.allows_repeats else group_sizes
        most_picks = np.minimum(available_by_group, per_group or count).sum()
        budget = None
        if np.isfinite(self.budget_left):
            # The factor allows for rounding, and the cap keeps the budget finite in float32.
            budget = min(self.budget_left / self._unit_of_cost * (1 + 1e-5), 1e35)
        return min(count, int(most_picks)), {"replace": self.allows_repeats, "per_group": per_group, "budget": budget}

    # The best rows

    def best_of(self, rows: np.ndarray, ranks: np.ndarray, size: int) -> np.ndarray:
        """Return up to `size` of these pool positions, sorted, choosing those of highest rank and dropping copies.

        `ranks` has an entry for each of `rows`. Under quotas, each group's best few rows are chosen first, so that one
        group cannot fill the result.
        """
        if self.duplicates is not None:
            distinct = self.positions_without_copies(rows)
            rows, ranks = rows[distinct], ranks[distinct]
        ranks = np.where(np.isnan(ranks), -np.inf, ranks)
        if self.group is None or self.quota_left is None:
            return np.sort(rows[np.argpartition(-ranks, min(size, len(rows)) - 1)[:size]])
        rows = rows[np.argsort(-ranks)]
        groups = self.group[rows]
        # A group's allowance is ROWS_PER_QUOTA rows for each pick that it has left, or more if `size` spans several
        # shortlists. Every group's first allowance of rows comes before any group's second.
        allowances = ROWS_PER_QUOTA * self.quota_left[groups] * max(size // SHORTLIST_ROWS, 1)
        n_better_in_group = place_within_group(groups)
        tiers = n_better_in_group // allowances
        return np.sort(rows[np.argsort(tiers, kind="stable")[:size]])

    def best_of_all(self, ranks: Numbers, size: int) -> np.ndarray:
        """Return `best_of` the open rows, given a rank for every row of the pool. More than `size` must be open."""
        if is_on_an_accelerator(ranks) and self.duplicates is None and self.group is None:
            return np.asarray(run_program(_highest_open_rows, (), (ranks, self.is_open), size=size))
        rows = np.flatnonzero(self.is_open)
        return self.best_of(rows, on_host(ranks)[rows], size)


def _highest_open_rows(ranks: Array, is_open: Array, *, axes: Axes, size: int) -> Array:
    """Return the sorted positions of the open rows that rank highest, without copying the ranks to the host."""
    finite = jnp.nan_to_num(ranks, nan=jnp.finfo(ranks.dtype).min)
    _, positions = lax.top_k(all_gather(jnp.where(is_open, finite, -jnp.inf), axes), size)
    return jnp.sort(positions)

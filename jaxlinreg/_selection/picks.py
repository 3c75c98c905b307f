"""Each candidate's cost, noise scale and group, and the rows picked so far with their budget and quotas.

A row's *index* is its number in the whole pool. Its *position* is where it lies in the arrays at hand, which may hold
one device's rows or a shortlist. A pick's *number* is its place in the order of picking, from 0.

Three boolean masks say whether a row can be picked, and each is narrower than the last:

- *eligible*: the caller's mask allows the row, and it is not padding. This never changes.
- *free*: it is eligible, and has not been used up by being picked (unless repeats are allowed), or by its group
  reaching its *quota*, the most picks from one group.
- *open*: it is free, and its cost fits what is left of the budget. The next pick is the best open row.

An argument `rows` or `row` is a `RowAttributes`, and holds no inputs. `axes` names the mesh axes that split the rows
among devices.
"""

from types import EllipsisType
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._linalg.root import write_rows, zero_after
from .._runtime.devices import Axes, min_over_devices
from .._runtime.processor import Processor, for_processor
from .._runtime.pytree import pytree, replace, static
from .._runtime.status import NO_ROW, Fault, Status
from .plan import SPARE_ROWS

T = TypeVar("T")


def rows_at(per_row: T, positions: Array | tuple[EllipsisType, None]) -> T:
    """Index every array of a pytree by these positions. With (..., None), give each a last axis to broadcast along."""
    return jax.tree.map(lambda leaf: leaf[positions], per_row)


def _search_sorted(sorted_values: Array, values: Array) -> Array:
    """Return each value's insertion point in `sorted_values`. A GPU unrolls the search, to save kernel launches."""
    methods = {Processor.CPU: "scan", Processor.ACCELERATOR: "scan_unrolled"}
    return for_processor(lambda processor: jnp.searchsorted(sorted_values, values, method=methods[processor]))


@pytree
class RowAttributes:
    """What is known of some rows apart from their inputs. Each field has one entry for each row, or is None.

    Attributes:
        ids: the rows' indices in the whole pool, in ascending order.
        cost: what each costs.
        noise_scale: its label's noise variance, as a multiple of the model's noise variance, 1/β.
        group: the number of its group, for quotas.
        chance_weight: what its score is multiplied by, to allow for its probability of satisfying the criterion's
            constraints.
    """

    ids: Array
    cost: Array | None = None
    noise_scale: Array | None = None
    group: Array | None = None
    chance_weight: Array | None = None

    @classmethod
    def plain(cls, count: int) -> "RowAttributes":
        """Return the attributes of rows 0 to count − 1, with no costs, noise scales or groups."""
        return cls(jnp.arange(count, dtype=jnp.int32))

    @property
    def effective_cost(self) -> Array | None:
        """Return what each score is divided by: cost / chance_weight, or None if there is neither."""
        if self.chance_weight is None:
            return self.cost
        cost = 1 if self.cost is None else self.cost
        return cost / self.chance_weight

    def noise_variances(self, noise: Array) -> Array:
        """Return the noise variance of each row's label, given the model's, 1/β."""
        return jnp.full(len(self.ids), noise) if self.noise_scale is None else noise * self.noise_scale

    def first_index(self, flags: Array, axes: Axes) -> Array:
        """Return the lowest index of a row, on any device, where `flags` is True, or NO_ROW if there is none."""
        return min_over_devices(jnp.where(flags, self.ids, NO_ROW).min(), axes)

    def position_of(self, index: Array) -> Array:
        """Return the position of the row with this index, or 0 if it is not among these rows."""
        return (self.ids == index).argmax()


def flag_bad_rows(status: Status, rows: RowAttributes, eligible: Array, values: Array, *, axes: Axes) -> Status:
    """Flag the first eligible row whose value, which was computed from its features, is not finite."""
    return status.flag_row(rows.first_index(eligible & ~jnp.isfinite(values), axes), Fault.POOL_ROW)


def flag_bad_variances(status: Status, rows: RowAttributes, eligible: Array, variances: Array, *, axes: Axes) -> Status:
    """Flag the first eligible row whose variance is not finite, or else is negative, from an indefinite kernel."""
    status = flag_bad_rows(status, rows, eligible, variances, axes=axes)
    return status.flag_row(rows.first_index(eligible & (variances < 0), axes), Fault.INDEFINITE)


@pytree
class PickLimits:
    """The limits on the size of a batch. They hold no belief, so a program compiled for them serves any belief.

    Attributes:
        n_wanted: the number of picks, which is only a maximum if there is a budget. It is traced.
        budget: the most to spend, or None.
        per_group: the most picks from any one group, or None.
        capacity: how many picks the buffers have room for, which is at least `n_wanted`.
        repeats: whether a row may be picked again.
    """

    n_wanted: int
    budget: Array | None
    per_group: Array | None
    capacity: int = static()
    repeats: bool = static()


@pytree
class Quota:
    """A maximum number of picks from any one group, and the record that it needs.

    Attributes:
        maximum: the most picks from a group.
        groups: each pick's group.
        fills_group: for each pick, whether its group had then reached the maximum.
    """

    maximum: Array
    groups: Array
    fills_group: Array

    def extended(self, new_groups: Array, n_earlier: Array) -> "Quota":
        """Record picks from these groups, which come after `n_earlier` picks."""
        groups = write_rows(self.groups, new_groups, n_earlier)
        new_numbers = n_earlier + jnp.arange(len(new_groups), dtype=jnp.int32)
        is_same_group = groups == new_groups[:, None]
        is_no_later = jnp.arange(len(groups), dtype=jnp.int32) <= new_numbers[:, None]
        is_full = (is_same_group & is_no_later).sum(1, dtype=jnp.int32) >= self.maximum
        return Quota(self.maximum, groups, write_rows(self.fills_group, is_full, n_earlier))

    def filling_pick(self, groups: Array, n_picks: Array) -> Array:
        """Return, for each of these groups, the number of the pick among the first `n_picks` that filled it.

        That is NO_ROW, the largest int32, for a group that is still below the maximum.
        """
        numbers = jnp.arange(len(self.groups), dtype=jnp.int32)
        numbers = jnp.where(self.fills_group & (numbers < n_picks), numbers, NO_ROW)
        # Sorting by group and then by number puts the pick that filled a group first among that group's.
        sorted_groups, numbers = lax.sort((self.groups, numbers), num_keys=2)
        places = _search_sorted(sorted_groups, groups).clip(max=len(sorted_groups) - 1)
        return jnp.where(sorted_groups[places] == groups, numbers[places], NO_ROW)


@pytree
class Picks:
    """The picks so far, in buffers of a fixed length. Whatever lies after the first `count` entries means nothing.

    Attributes:
        indices: each pick's index in the pool, (capacity + SPARE_ROWS,). The spare entries let a block of picks be
            written whole, even near the end.
        scores: its score when it was picked, of the same shape.
        count: how many picks have been made.
        n_wanted: how many are wanted in all.
        budget_left: what may still be spent, which is inf if there is no budget. It includes a tolerance for rounding.
        quota: the record of the picks' groups, or None.
        repeats: whether a row may be picked again.
    """

    indices: Array
    scores: Array
    count: Array
    n_wanted: Array
    budget_left: Array
    quota: Quota | None
    repeats: bool = static()

    @classmethod
    def empty(cls, limits: PickLimits, dtype: jnp.dtype) -> "Picks":
        """Return the record before the first pick."""
        indices = jnp.full(limits.capacity + SPARE_ROWS, -1, jnp.int32)  # No row has the index −1.
        # The budget gets a tolerance of a few epsilons, so that costs whose sum equals it up to rounding still fit. The
        # cap of 0.25 keeps the tolerance from admitting a further integer cost.
        budget = jnp.asarray(jnp.inf if limits.budget is None else limits.budget, dtype)
        budget += jnp.minimum(8 * jnp.finfo(dtype).eps * budget, 0.25)
        quota = None
        if limits.per_group is not None:
            quota = Quota(limits.per_group, groups=indices, fills_group=jnp.zeros(len(indices), bool))
        scores = jnp.zeros(len(indices), dtype)
        return cls(
            indices,
            scores,
            count=jnp.int32(0),
            n_wanted=jnp.int32(limits.n_wanted),
            budget_left=budget,
            quota=quota,
            repeats=limits.repeats,
        )

    @property
    def capacity(self) -> int:
        """Return how many picks there is room for."""
        return len(self.indices) - SPARE_ROWS

    @property
    def wants_more(self) -> Array:
        """Say whether fewer picks have been made than are wanted."""
        return self.n_wanted - self.count > 0

    def open_rows(self, rows: RowAttributes, free: Array) -> Array:
        """Mark the free rows whose cost fits what is left of the budget. With no costs, every free row is open."""
        return free if rows.cost is None else free & (rows.cost <= self.budget_left)

    def extended(self, rows: RowAttributes, scores: Array, count: Array) -> "Picks":
        """Add the first `count` of these rows to the picks, with their scores, and charge any budget and quota."""
        picks = replace(
            self,
            indices=write_rows(self.indices, rows.ids, self.count),
            scores=write_rows(self.scores, scores, self.count),
            count=self.count + count,
        )
        if rows.cost is not None:
            picks = replace(picks, budget_left=self.budget_left - zero_after(rows.cost, count).sum())
        if self.quota is not None and rows.group is not None:
            picks = replace(picks, quota=self.quota.extended(rows.group, self.count))
        return picks

    def with_one_more(
        self, row: RowAttributes, score: Array, is_picked: Array, rows: RowAttributes, free: Array
    ) -> tuple["Picks", Array]:
        """Add `row` to the picks, if it `is_picked`. Return the picks, and which of `rows` are then still free.

        `row` has the attributes of that one row, each (1,). `free` marks which of `rows` were free before the pick.
        """
        picks = self.extended(row, score.reshape(1), is_picked.astype(jnp.int32))
        is_used_up = jnp.zeros_like(free) if self.repeats else rows.ids == row.ids
        if picks.quota is not None:
            is_used_up |= picks.quota.fills_group[self.count] & (rows.group == row.group)
        return picks, free & ~(is_picked & is_used_up)

    def unpicked(self, rows: RowAttributes, free: Array) -> Array:
        """Mark the free rows that are not among the picks. `rows.ids` must be in ascending order."""
        indices = self.indices[: self.capacity]
        positions = _search_sorted(rows.ids, indices).astype(jnp.int32)
        is_made = jnp.arange(self.capacity, dtype=jnp.int32) < self.count
        is_here = is_made & (jnp.take(rows.ids, positions, mode="clip") == indices)
        # Any other pick is sent out of bounds, where the write is dropped.
        return free.at[jnp.where(is_here, positions, len(free))].set(False, mode="drop")

    def last_pick_with_room(self, rows: RowAttributes) -> Array:
        """Return, for each row, the number of the pick that filled its group's quota, or NO_ROW if none has.

        NO_ROW is larger than any number, so the quota allows the row as pick j if j is at most the result.
        """
        if self.quota is None or rows.group is None:
            return jnp.full(len(rows.ids), NO_ROW, jnp.int32)
        return self.quota.filling_pick(rows.group, self.count)

    def still_free(self, rows: RowAttributes, free: Array) -> Array:
        """Mark the free rows that these picks have not used up."""
        if not self.repeats:
            free = self.unpicked(rows, free)
        return free & (self.last_pick_with_room(rows) == NO_ROW)

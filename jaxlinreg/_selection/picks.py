"""What the caller said about each row, and the picks so far with their budget and quotas."""

from types import EllipsisType
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._linalg.root import write_rows, zero_after
from .._runtime.devices import Axes, min_over_devices
from .._runtime.pytree import pytree, replace, static
from .._runtime.status import NO_ROW, Fault, Status
from .._runtime.target import Target, for_target
from .plan import SPARE

T = TypeVar("T")


def at(rows: T, positions: Array | tuple[EllipsisType, None]) -> T:
    return jax.tree.map(lambda leaf: leaf[positions], rows)


def _places(rising: Array, values: Array) -> Array:
    """Where each value would go. On a GPU a loop would launch kernels at every step of the search."""
    methods = {Target.CPU: "scan", Target.ACCELERATOR: "scan_unrolled"}
    return for_target(lambda target: jnp.searchsorted(rising, values, method=methods[target]))


@pytree
class RowAttributes:
    """Some rows' numbers in the whole pool, which rise, and what the caller said about each."""

    ids: Array
    cost: Array | None = None
    noise_scale: Array | None = None
    group: Array | None = None
    #: What a score is multiplied by, for the chance of meeting some requirements.
    weight: Array | None = None

    @classmethod
    def plain(cls, count: int) -> "RowAttributes":
        return cls(jnp.arange(count, dtype=jnp.int32))

    @property
    def price(self) -> Array | None:
        """What a score is divided by."""
        if self.weight is None:
            return self.cost
        return (1 if self.cost is None else self.cost) / self.weight

    def noise(self, variance: Array) -> Array:
        """Each label's noise variance, from 1/β."""
        return jnp.full(len(self.ids), variance) if self.noise_scale is None else variance * self.noise_scale

    def first(self, flags: Array, axes: Axes) -> Array:
        """The number of the first flagged row on any device, or NO_ROW."""
        return min_over_devices(jnp.where(flags, self.ids, NO_ROW).min(), axes)

    def position_of(self, index: Array) -> Array:
        return (self.ids == index).argmax()


def checked_rows(status: Status, rows: RowAttributes, eligible: Array, values: Array, *, axes: Axes) -> Status:
    """Name the first eligible row whose value, computed from its features, is not finite."""
    return status.flag_row(rows.first(eligible & ~jnp.isfinite(values), axes), Fault.POOL_ROW)


def checked_variances(status: Status, rows: RowAttributes, eligible: Array, variances: Array, *, axes: Axes) -> Status:
    """A kernel's may also be negative."""
    status = checked_rows(status, rows, eligible, variances, axes=axes)
    return status.flag_row(rows.first(eligible & (variances < 0), axes), Fault.INDEFINITE)


@pytree
class Quota:
    """At most `limit` picks from a group. For each pick: its group, and whether it filled that group."""

    limit: Array
    groups: Array
    filled: Array

    def extended(self, groups: Array, slot: Array) -> "Quota":
        everyone = write_rows(self.groups, groups, slot)
        numbers = slot + jnp.arange(len(groups), dtype=jnp.int32)
        so_far = (everyone == groups[:, None]) & (jnp.arange(len(everyone), dtype=jnp.int32) <= numbers[:, None])
        return Quota(self.limit, everyone, write_rows(self.filled, so_far.sum(1, dtype=jnp.int32) >= self.limit, slot))

    def filling_pick(self, groups: Array, count: Array) -> Array:
        """For each of these groups, the number of the pick that filled it among the first `count`, or NO_ROW."""
        numbers = jnp.arange(len(self.groups), dtype=jnp.int32)
        numbers = jnp.where(self.filled & (numbers < count), numbers, NO_ROW)
        keys, numbers = lax.sort((self.groups, numbers), num_keys=2)
        found = _places(keys, groups).clip(max=len(keys) - 1)
        return jnp.where(keys[found] == groups, numbers[found], NO_ROW)


@pytree
class Picks:
    """The first `count` entries of buffers with rows to spare, and what is left of the budget."""

    indices: Array
    scores: Array
    count: Array
    most: Array
    left: Array
    quota: Quota | None
    repeats: bool = static()

    @classmethod
    def none(
        cls, k: int, most: Array, dtype: jnp.dtype, budget: Array | None, per_group: Array | None, repeats: bool
    ) -> "Picks":
        indices = jnp.full(k + SPARE, -1, jnp.int32)
        # Costs that add up to the budget, to rounding, fit in it. Whole costs have no rounding.
        left = jnp.asarray(jnp.inf if budget is None else budget, dtype)
        left += jnp.minimum(8 * jnp.finfo(dtype).eps * left, 0.25)
        quota = None if per_group is None else Quota(per_group, indices, jnp.zeros(len(indices), bool))
        return cls(indices, jnp.zeros(len(indices), dtype), jnp.int32(0), jnp.int32(most), left, quota, repeats)

    @property
    def k(self) -> int:
        """How many there is room for, which is at least the `most` that are wanted."""
        return len(self.indices) - SPARE

    @property
    def wanted(self) -> Array:
        return self.most - self.count

    def affordable(self, rows: RowAttributes, free: Array) -> Array:
        return free if rows.cost is None else free & (rows.cost <= self.left)

    def extended(self, rows: RowAttributes, scores: Array, count: Array) -> "Picks":
        """Add the first `count` of these rows."""
        return replace(
            self,
            indices=write_rows(self.indices, rows.ids, self.count),
            scores=write_rows(self.scores, scores, self.count),
            count=self.count + count,
            left=self.left if rows.cost is None else self.left - zero_after(rows.cost, count).sum(),
            quota=self.quota and self.quota.extended(rows.group, self.count),  # type: ignore[arg-type]
        )

    def taking(
        self, row: RowAttributes, score: Array, wanted: Array, rows: RowAttributes, free: Array
    ) -> tuple["Picks", Array]:
        """Pick one row, if that is wanted. Also returns which of some rows are still free."""
        picks = self.extended(row, score.reshape(1), wanted.astype(jnp.int32))
        closed = jnp.zeros_like(free) if self.repeats else rows.ids == row.ids
        if picks.quota is not None:
            closed |= picks.quota.filled[self.count] & (rows.group == row.group)
        return picks, free & ~(wanted & closed)

    def without(self, rows: RowAttributes, free: Array) -> Array:
        """The free rows that are not picked."""
        indices = self.indices[: self.k]
        found = _places(rows.ids, indices).astype(jnp.int32)
        is_here = (jnp.arange(self.k, dtype=jnp.int32) < self.count) & (
            jnp.take(rows.ids, found, mode="clip") == indices
        )
        return free.at[jnp.where(is_here, found, len(free))].set(False, mode="drop")

    def last_chance(self, rows: RowAttributes) -> Array:
        """For each row, the number of the last pick at which its group has room."""
        if self.quota is None or rows.group is None:
            return jnp.full(len(rows.ids), NO_ROW, jnp.int32)
        return self.quota.filling_pick(rows.group, self.count)

    def still_free(self, rows: RowAttributes, free: Array) -> Array:
        free = free if self.repeats else self.without(rows, free)
        return free & (self.last_chance(rows) == NO_ROW)

"""The greedy loop, which every method runs, on the pool and on its shortlists.

In each round a method adds picks that are certain to be the greedy ones. The loop closes the rows that those picks
use up, and goes on while picks are wanted and some row is open.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

import jax.numpy as jnp
from jax import Array

from .._runtime.devices import Axes, max_over_devices
from .._runtime.pytree import pytree, replace
from .._runtime.status import Status
from .picks import Picks, RowAttributes
from .pools.pool import Pool

Own = TypeVar("Own")
Other = TypeVar("Other")


@pytree
class LoopState(Generic[Own]):
    """The picks, the rows that are still free, and what the method keeps of its own. It may set `going` to False."""

    picks: Picks
    free: Array
    own: Own
    status: Status
    going: Array

    def holding(self, own: Other) -> "LoopState[Other]":
        return LoopState(self.picks, self.free, own, self.status, self.going)


Step = Callable[[LoopState[Own]], LoopState[Own]]


def rounds(
    pool: Pool, rows: RowAttributes, state: LoopState[Own], pick: Step[Own], update: Step[Own] | None = None
) -> LoopState[Own]:
    """Repeat `pick`, which adds to the picks, and then `update`, which sees the rows that they leave free."""

    def one_round(state: LoopState[Own]) -> LoopState[Own]:
        state = pick(state)
        free, going = pool.call(_counted, state.picks, rows, state.free, state.status, state.going)
        pool.announce(state.picks.count)
        state = replace(state, free=free, going=going)
        return state if update is None else update(state)

    return pool.loop(lambda state: state.going, one_round, state)


def _counted(
    picks: Picks, rows: RowAttributes, free: Array, status: Status, going: Array, *, axes: Axes
) -> tuple[Array, Array]:
    free = picks.still_free(rows, free)
    return free, going & can_pick(picks, rows, free, status, axes=axes)


def can_pick(picks: Picks, rows: RowAttributes, free: Array, status: Status, *, axes: Axes) -> Array:
    is_open = max_over_devices(picks.affordable(rows, free).any().astype(jnp.int32), axes) > 0
    return status.ok & (picks.wanted > 0) & is_open

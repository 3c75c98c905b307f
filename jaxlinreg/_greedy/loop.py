"""The greedy loop, which every method runs, on the pool and on its shortlists.

In each round a method adds picks that are certain to be the greedy ones. The loop closes the rows that those picks
use up, and goes on while picks are wanted and some row is open.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

import jax.numpy as jnp
from jax import Array

from .._runtime.devices import Axes, largest
from .._runtime.pytree import pytree, replace
from .._runtime.status import Status
from .picks import Picks, Rows
from .pool import Pool

Own = TypeVar("Own")
Other = TypeVar("Other")


@pytree
class State(Generic[Own]):
    """The picks, the rows that are still free, and what the method keeps of its own. It may set `going` to False."""

    picks: Picks
    free: Array
    own: Own
    status: Status
    going: Array

    def holding(self, own: Other) -> "State[Other]":
        return State(self.picks, self.free, own, self.status, self.going)


Step = Callable[[State[Own]], State[Own]]


def rounds(pool: Pool, rows: Rows, state: State[Own], pick: Step[Own], update: Step[Own] | None = None) -> State[Own]:
    """Repeat `pick`, which adds to the picks, and then `update`, which sees the rows that they leave free."""

    def one_round(state: State[Own]) -> State[Own]:
        state = pick(state)
        free, going = pool.call(_counted, state.picks, rows, state.free, state.status, state.going)
        pool.announce(state.picks.count)
        state = replace(state, free=free, going=going)
        return state if update is None else update(state)

    return pool.loop(lambda state: state.going, one_round, state)


def _counted(picks: Picks, rows: Rows, free: Array, status: Status, going: Array, *, axes: Axes) -> tuple[Array, Array]:
    free = picks.still_free(rows, free)
    return free, going & can_pick(picks, rows, free, status, axes=axes)


def can_pick(picks: Picks, rows: Rows, free: Array, status: Status, *, axes: Axes) -> Array:
    is_open = largest(picks.affordable(rows, free).any().astype(jnp.int32), axes) > 0
    return status.ok & (picks.wanted > 0) & is_open

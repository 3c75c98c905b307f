"""The greedy loop, which the methods run on the pool of candidates and on shortlists of its best rows.

In each *round* a method adds picks that are certain to be the greedy ones. The loop then marks the rows that those
picks use up, and goes on while more picks are wanted and some row can still be picked. `axes` names the mesh axes that
split the rows among devices.

An *eligible* row is one that the caller's mask allows. It is *free* until it is picked (unless repeats are allowed) or
its group reaches its *quota*, the most picks from one group. A free row is *open* if its cost fits the remaining
budget. `rows` holds the rows' indices, costs, noise scales and groups, and not their inputs. `pool.call(f, ...)` runs f
as a compiled program, and supplies `axes`.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

import jax.numpy as jnp
from jax import Array

from .._runtime.devices import Axes, max_over_devices
from .._runtime.pytree import pytree, replace
from .._runtime.status import Status
from .picks import PickLimits, Picks, RowAttributes
from .pools.pool import Pool

MethodState = TypeVar("MethodState")
NewMethodState = TypeVar("NewMethodState")


@pytree
class LoopState(Generic[MethodState]):
    """What the loop carries from one round to the next.

    Attributes:
        picks: the picks so far.
        free: which rows are eligible, and not used up by a pick or a quota, (n,).
        method_state: whatever the method keeps, such as each row's variance. The loop never reads it.
        status: the first fault, which ends the loop.
        is_running: whether to make another round. A method may set it to False to stop early.
    """

    picks: Picks
    free: Array
    method_state: MethodState
    status: Status
    is_running: Array

    def with_method_state(self, method_state: NewMethodState) -> "LoopState[NewMethodState]":
        """Return a copy with this as the method's state, which may be of a different type."""
        return LoopState(self.picks, self.free, method_state, self.status, self.is_running)


LoopStep = Callable[[LoopState[MethodState]], LoopState[MethodState]]


def before_first_round(
    limits: PickLimits,
    rows: RowAttributes,
    eligible: Array,
    inputs_status: Status,
    method_status: Status,
    *,
    axes: Axes,
) -> tuple[Picks, Status, Array]:
    """Return the empty record of picks, the first fault of the two statuses, and whether a first pick can be made.

    `limits` has the number of picks that are wanted, and any budget and quota.
    """
    status = inputs_status.then(method_status)
    working_dtype = status.condition.dtype  # A status holds a condition number, in the dtype of the work it checked.
    picks = Picks.empty(limits, working_dtype)
    return picks, status, can_pick(picks, rows, eligible, status, axes=axes)


def run_rounds(
    pool: Pool,
    rows: RowAttributes,
    state: LoopState[MethodState],
    pick: LoopStep[MethodState],
    update: LoopStep[MethodState] | None = None,
) -> LoopState[MethodState]:
    """Repeat rounds until `is_running` is False, and report the progress after each.

    A round calls `pick`, which adds picks. The loop then refreshes `free` and `is_running`. Last it calls any `update`,
    in which the method can bring its own state up to date with the new picks. That happens in the final round too.
    """

    def one_round(state: LoopState[MethodState]) -> LoopState[MethodState]:
        state = pick(state)
        free, is_running = pool.call(_after_round, state.picks, rows, state.free, state.status, state.is_running)
        pool.report_progress(state.picks.count)
        state = replace(state, free=free, is_running=is_running)
        return state if update is None else update(state)

    return pool.loop(lambda state: state.is_running, one_round, state)


def _after_round(
    picks: Picks, rows: RowAttributes, free: Array, status: Status, is_running: Array, *, axes: Axes
) -> tuple[Array, Array]:
    """Return which rows are still free, and whether to make another round."""
    free = picks.still_free(rows, free)
    return free, is_running & can_pick(picks, rows, free, status, axes=axes)


def can_pick(picks: Picks, rows: RowAttributes, free: Array, status: Status, *, axes: Axes) -> Array:
    """Say whether there is no fault, another pick is wanted, and some device has an open row."""
    has_open_row = max_over_devices(picks.open_rows(rows, free).any().astype(jnp.int32), axes) > 0
    return status.ok & picks.wants_more & has_open_row

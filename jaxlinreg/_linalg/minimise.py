"""Minimisation inside lax.while_loop, by L-BFGS or by an optax optimizer, with stopping rules that hold in float32."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._runtime.pytree import pytree, replace
from .._runtime.status import Status
from .._runtime.target import Target, for_target
from .algebra import dot

if TYPE_CHECKING:
    import optax

T = TypeVar("T")

#: The value at a point, which is NaN and never −inf where it fails, and why it fails.
Objective = Callable[[Array], tuple[Array, Status]]

_MEMORY = 10
_STALLED_STEPS = 4
_MOST_RETRIES = 16
# A stall counts as convergence only where the gradient is this small, for an objective of size about one.
_STALL_GRADIENT = 1e-2
# On an accelerator the host waits whenever a loop asks whether to go on, so it asks after this many turns.
_TURNS_AT_ONCE = 6


class Stopping(NamedTuple):
    """Stop when no gradient entry exceeds `gradient`, or a step gains less than `gain`, or several gain only noise."""

    max_steps: Array
    gradient: Array
    gain: Array
    noise: Callable[[Array], Array]


@pytree
class Iterate:
    point: Array
    value: Array
    gradient: Array

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()

    @property
    def steepness(self) -> Array:
        return jnp.abs(self.gradient).max(initial=0)


@pytree
class Descent:
    """The best iterate, which is finite unless the start is not, and the start's status."""

    best: Iterate
    status: Status
    steps: Array
    stalls: Array
    is_settled: Array

    def goes_on(self, stopping: Stopping) -> Array:
        is_moving = ~self.is_settled & (self.stalls < _STALLED_STEPS) & (self.best.steepness > stopping.gradient)
        return self.best.finite & is_moving & (self.steps < stopping.max_steps)

    def has_converged(self, stopping: Stopping) -> Array:
        is_stalled = (self.stalls >= _STALLED_STEPS) & (self.best.steepness <= _STALL_GRADIENT)
        return self.best.finite & (self.is_settled | is_stalled | (self.best.steepness <= stopping.gradient))

    def after(self, best: Iterate, gain: Array, stopping: Stopping) -> "Descent":
        stalls = jnp.where(gain <= stopping.noise(best.value), self.stalls + 1, 0)
        return Descent(best, self.status, self.steps + 1, stalls, gain < stopping.gain)


def _chosen(condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), if_true, if_false)


def _evaluated(objective: Objective, point: Array) -> tuple[Iterate, Status]:
    (value, status), gradient = jax.value_and_grad(objective, has_aux=True)(point)
    return Iterate(point, value, gradient), replace(status, condition=status.condition.astype(point.dtype))


def _begun(start: Iterate, status: Status) -> Descent:
    return Descent(start, status, jnp.int32(0), jnp.int32(0), jnp.bool(False))


@pytree
class _Memory:
    """The last few moves and the changes in the gradient that they made, the latest first. The unused are zero."""

    moves: Array
    changes: Array

    def after(self, move: Array, change: Array) -> "_Memory":
        longer = _Memory(jnp.vstack([move, self.moves[:-1]]), jnp.vstack([change, self.changes[:-1]]))
        return _chosen(dot(move, change) > 1e-6 * jnp.linalg.norm(move) * jnp.linalg.norm(change), longer, self)

    def direction(self, gradient: Array) -> Array:
        """By the two-loop recursion (Nocedal and Wright, 2006, ch. 7). With no moves yet, it has unit length."""
        curvatures = (self.moves * self.changes).sum(1)
        pairs = self.moves, self.changes, jnp.where(curvatures > 0, 1 / curvatures, 0)

        def backwards(vector: Array, pair: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            move, change, inverse = pair
            share = inverse * (move * vector).sum()
            return vector - share * change, share

        def forwards(vector: Array, item: tuple[tuple[Array, Array, Array], Array]) -> tuple[Array, None]:
            (move, change, inverse), share = item
            return vector + (share - inverse * (change * vector).sum()) * move, None

        vector, shares = lax.scan(backwards, gradient, pairs)
        scale = jnp.where(
            curvatures[0] > 0, curvatures[0] / jnp.square(self.changes[0]).sum(), 1 / jnp.linalg.norm(gradient)
        )
        return -lax.scan(forwards, scale * vector, (pairs, shares), reverse=True)[0]


@pytree
class _LineSearch:
    """The next point to try is a `move` from the best. Before the start is evaluated, `retries` is negative."""

    descent: Descent
    memory: _Memory
    move: Array
    retries: Array


def lbfgs(objective: Objective, point: Array, stopping: Stopping) -> Descent:
    """Each turn of the loop evaluates one point, so the objective is compiled once."""

    def turn(search: _LineSearch) -> _LineSearch:
        descent, old = search.descent, search.descent.best
        new, status = _evaluated(objective, old.point + search.move)
        slope = dot(old.gradient, search.move)
        gain = old.value - new.value
        is_first = search.retries < 0
        # Near the optimum, rounding hides a gain long before it hides the slope.
        is_lower = (gain >= -1e-4 * slope) | (
            (gain >= -stopping.noise(old.value)) & (dot(new.gradient, search.move) <= -slope)
        )
        is_short = dot(new.gradient, search.move) < 0.9 * slope
        memory = _chosen(is_first, search.memory, search.memory.after(search.move, new.gradient - old.gradient))
        move = memory.direction(new.gradient)
        # Along a stiff direction, such as a period, the slope stays steep when there is nothing left to gain.
        is_spent = -dot(new.gradient, move) <= stopping.noise(new.value)
        # Where the slope has hardly changed, the next move is longer. None is many times the last.
        move *= jnp.where(is_short, jnp.maximum(2 * jnp.linalg.norm(search.move) / jnp.linalg.norm(move), 1), 1)
        move *= jnp.minimum(4 * jnp.abs(search.move).max(initial=1) / jnp.abs(move).max(), 1)
        moved = descent.after(new, gain, stopping._replace(gain=jnp.where(is_short, -jnp.inf, stopping.gain)))
        moved = replace(moved, is_settled=moved.is_settled | (is_spent & (moved.stalls >= _STALLED_STEPS)))
        accepted = _LineSearch(_chosen(is_first, _begun(new, status), moved), memory, move, jnp.int32(0))
        # The least of the parabola through what is known.
        shrink = jnp.nan_to_num(slope / (2 * (gain + slope)), nan=0.1).clip(0.1, 0.5)
        stalls = jnp.where(search.retries >= _MOST_RETRIES, _STALLED_STEPS, descent.stalls)
        retried = _LineSearch(replace(descent, stalls=stalls), search.memory, shrink * search.move, search.retries + 1)
        return _chosen(is_first | (new.finite & is_lower), accepted, retried)

    def goes_on(search: _LineSearch) -> Array:
        return (search.retries < 0) | search.descent.goes_on(stopping)

    def some_turns(search: _LineSearch) -> _LineSearch:
        return lax.fori_loop(0, _TURNS_AT_ONCE, lambda _, old: _chosen(goes_on(old), turn(old), old), search)

    zeros = jnp.zeros_like(point)
    unused = jnp.zeros((_MEMORY, len(point)), point.dtype)
    unknown = _begun(Iterate(point, zeros.sum(), zeros), Status.clean(point.dtype))
    first = _LineSearch(unknown, _Memory(unused, unused), zeros, jnp.int32(-1))
    return for_target(
        lambda target: lax.while_loop(goes_on, turn if target is Target.CPU else some_turns, first)
    ).descent


def by_optax(
    objective: Objective, point: Array, stopping: Stopping, optimizer: "optax.GradientTransformation"
) -> Descent:
    import optax  # slow to import, and only needed here

    optimizer = optax.with_extra_args_support(optimizer)

    def step(carry: tuple[Descent, Iterate, optax.OptState]) -> tuple[Descent, Iterate, optax.OptState]:
        descent, now, state = carry
        known = {"value": now.value, "grad": now.gradient, "value_fn": lambda point: objective(point)[0]}
        move, state = optimizer.update(now.gradient, state, now.point, **known)
        new = _evaluated(objective, now.point + move)[0]
        best = _chosen(new.finite & (new.value <= descent.best.value), new, descent.best)
        return descent.after(best, jnp.abs(now.value - new.value), stopping), new, state

    start, status = _evaluated(objective, point)
    first = _begun(start, status), start, optimizer.init(point)
    return lax.while_loop(lambda carry: carry[1].finite & carry[0].goes_on(stopping), step, first)[0]

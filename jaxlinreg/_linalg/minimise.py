"""An optax optimizer inside lax.while_loop, with stopping rules that hold in float32."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax, value_and_grad

from .._runtime.pytree import pytree

_STALLED_STEPS = 4
_UNKNOWN = 1e30
# A stall counts as convergence only where the gradient is this small, for an objective of size about one.
_STALL_GRADIENT = 1e-2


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


def minimise(
    objective: Callable[[Array], Array], point: Array, optimizer: Any, max_steps: Any, tolerance: Any, noise: Any
) -> tuple[Iterate, Array, Array]:
    """Return the best iterate, which is finite unless the start is not; whether it converged; and the number of steps.

    It stops when no gradient entry exceeds `tolerance`, or when several steps in a row change the value by less than
    noise(value). The objective must return NaN, never −inf, where it fails.
    """
    import optax  # slow to import, and only needed here

    default = optimizer is None
    optimizer = optax.with_extra_args_support(optax.lbfgs() if default else optimizer)
    first_state = optimizer.init(point)
    # A line search leaves the value and gradient at the new point in its state.
    remembers = all(len(optax.tree.get_all_with_path(first_state, key)) == 1 for key in ("value", "grad"))

    def unfinished(carry: Any) -> Array:
        now, best, _, stalls, steps = carry
        return (steps < 0) | now.finite & (best.steepness > tolerance) & (stalls < _STALLED_STEPS) & (steps < max_steps)

    def step(carry: Any) -> Any:
        now, best, state, stalls, steps = carry
        move, state = optimizer.update(
            now.gradient, state, now.point, value=now.value, grad=now.gradient, value_fn=objective
        )
        point = now.point + move
        if remembers:
            new = Iterate(point, optax.tree.get(state, "value"), optax.tree.get(state, "grad"))
        else:
            new = Iterate(point, *value_and_grad(objective)(point))
        if default:
            # A failed line search hands back the made-up value that it started from.
            new = optax.tree.where(new.value < _UNKNOWN, new, Iterate(point, new.value * jnp.nan, new.gradient))
        stalled = (now.value - new.value if remembers else jnp.abs(now.value - new.value)) <= noise(best.value)
        first = steps < 0
        best = optax.tree.where(first | (new.finite & (new.value <= best.value)), new, best)
        return new, best, optax.tree.where(first, first_state, state), jnp.where(stalled, stalls + 1, 0), steps + 1

    if default:
        # Step −1 has a zero gradient, so its line search just evaluates the start. The objective then compiles once.
        start, steps = Iterate(point, jnp.array(_UNKNOWN, point.dtype), jnp.zeros_like(point)), jnp.int32(-1)
    else:
        start, steps = Iterate(point, *value_and_grad(objective)(point)), jnp.int32(0)
    _, best, _, stalls, steps = lax.while_loop(unfinished, step, (start, start, first_state, jnp.int32(0), steps))
    settled = (stalls >= _STALLED_STEPS) & (best.steepness <= _STALL_GRADIENT)
    return best, best.finite & ((best.steepness <= tolerance) | settled), steps

"""Minimise a smooth function by L-BFGS, with SciPy on the host or with optax inside a program.

Both drivers record their steps in a `Descent`, and stop by the same `Stopping` rule. So these classes are written to
serve NumPy's arrays and JAX's alike, with no `if` on a value.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax import Array, lax

from .._runtime.types import Numbers

if TYPE_CHECKING:
    import optax

T = TypeVar("T")

# A stall, which is a run of idle steps (see `Stopping`), counts as convergence if no entry of the gradient exceeds
# this. It assumes an objective of size about one.
_STALL_GRADIENT = 1e-2
# L-BFGS estimates the curvature from this many of its last steps.
_MEMORY = 20
# A line search tries at most this many points, which is SciPy's default.
_LINE_SEARCH_STEPS = 20


class Stopping(NamedTuple):
    """The rule for when a minimisation stops: at a small gradient, after some idle steps, or after `max_steps`.

    A step is *idle* if it changes the value little and ends at a small gradient, or if the change is within the value's
    rounding error. L-BFGS takes some short steps while it learns the curvature, so one idle step does not show that it
    is done.

    Attributes:
        max_steps: the maximum number of steps.
        gradient_tolerance: it stops when no entry of the gradient at the best point exceeds this in size.
        small_change: a step changes the value little if the absolute change, up or down, is less than this.
        small_gradient: such a step is idle if the gradient's norm is then no more than this.
        absolute_error: the part of the value's rounding error that is fixed.
        relative_error: the rest of that error, as a share of the value.
        patience: it stops after this many idle steps in a row. The default is empirical.
    """

    max_steps: Numbers
    gradient_tolerance: Numbers
    small_change: Numbers
    small_gradient: Numbers
    absolute_error: Numbers
    relative_error: Numbers
    patience: Numbers = 4

    def rounding_error(self, value: Numbers) -> Numbers:
        """Return how far rounding may have moved this value of the objective."""
        return self.absolute_error + self.relative_error * abs(value)


class Iterate(NamedTuple):
    """A point, with the objective's value and gradient there."""

    point: Numbers
    value: Numbers
    gradient: Numbers

    @property
    def is_finite(self) -> Numbers:
        """Return True if the value and the whole gradient are finite."""
        xp = self.point.__array_namespace__()
        return xp.isfinite(self.value) & xp.isfinite(self.gradient).all()

    @property
    def max_gradient(self) -> Numbers:
        """Return the size of the gradient's largest entry."""
        return abs(self.gradient).max(initial=0)

    @property
    def gradient_norm(self) -> Numbers:
        """Return the gradient's Euclidean norm."""
        return (self.gradient * self.gradient).sum() ** 0.5


class Descent(NamedTuple):
    """The state of a minimisation.

    Attributes:
        best: the iterate with the least value so far. It is finite unless the start is not.
        latest: the iterate after the last step.
        steps: the number of steps so far.
        idle_steps: how many of the last steps in a row were idle.
    """

    best: Iterate
    latest: Iterate
    steps: Numbers
    idle_steps: Numbers

    @classmethod
    def starting_at(cls, start: Iterate) -> Self:
        """Return the state before any step."""
        return cls(best=start, latest=start, steps=np.int32(0), idle_steps=np.int32(0))

    def after_step(self, new: Iterate, stopping: Stopping) -> "Descent":
        """Return the state after a step to a new iterate."""
        xp = new.point.__array_namespace__()
        is_better = new.is_finite & (new.value <= self.best.value)
        best = Iterate(*(xp.where(is_better, *pair) for pair in zip(new, self.best, strict=True)))
        change = abs(self.latest.value - new.value)
        is_small = (change < stopping.small_change) & (new.gradient_norm <= stopping.small_gradient)
        is_idle = is_small | (change <= stopping.rounding_error(new.value))
        return Descent(best, new, self.steps + 1, xp.where(is_idle, self.idle_steps + 1, 0))

    def should_continue(self, stopping: Stopping) -> Numbers:
        """Say whether to take another step."""
        is_moving = (self.idle_steps < stopping.patience) & (self.best.max_gradient > stopping.gradient_tolerance)
        return self.latest.is_finite & is_moving & (self.steps < stopping.max_steps)

    def has_converged(self, stopping: Stopping) -> Numbers:
        """Say whether the gradient at the best point meets the tolerance, or is small and the descent has stalled.

        To stall is to take `patience` idle steps in a row. Small means within `small_gradient` or `_STALL_GRADIENT`, or
        too small for a step to gain more than the value's rounding error.

        The gradient is not projected onto any bounds, so a minimum on a bound may not count as converged.
        """
        max_gradient = self.best.max_gradient
        # At a curvature of one, Newton's step would lower the value by half the gradient's square.
        is_within_rounding = max_gradient * max_gradient / 2 <= stopping.rounding_error(self.best.value)
        is_flat = is_within_rounding | (max_gradient <= _STALL_GRADIENT) | (max_gradient <= stopping.small_gradient)
        is_settled = is_flat & (self.idle_steps >= stopping.patience)
        return self.best.is_finite & (is_settled | (max_gradient <= stopping.gradient_tolerance))


def minimise_by_scipy(
    evaluate: Callable[[np.ndarray], tuple[Iterate, T]],
    first: tuple[Iterate, T],
    stopping: Stopping,
    bounds: np.ndarray | None = None,
) -> tuple[Descent, T]:
    """Minimise by L-BFGS-B on the host, so that only the objective is compiled.

    Args:
        evaluate: a function from a point, (p,), to its iterate and any by-product of the evaluation (its *details*)
            that the caller wants for the best point. It may return a non-finite iterate, which the line search backs
            away from.
        first: what `evaluate` gave at the starting point.
        stopping: the rule for when to stop.
        bounds: the least and the greatest value of each coordinate, (p, 2), or None.

    Returns:
        The final state, and the details of its best iterate.
    """
    start, best_details = first
    descent = Descent.starting_at(start)
    if not descent.should_continue(stopping):
        return descent, best_details
    from scipy.optimize import minimize  # It is slow to import.

    latest, latest_details = first

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal latest, latest_details
        point = point.astype(start.point.dtype)
        if not np.array_equal(point, latest.point):
            latest, latest_details = evaluate(point)
        if not latest.is_finite:
            # The line search gives up at a NaN, but it backs away from a value above the start's.
            return float(start.value + 1 + abs(start.value)), np.zeros(len(point))
        return float(latest.value), latest.gradient.astype(float)

    def record_step(_: np.ndarray) -> None:
        nonlocal descent, best_details
        descent = descent.after_step(latest, stopping)
        if np.array_equal(descent.best.point, latest.point):
            best_details = latest_details
        if not descent.should_continue(stopping):
            raise StopIteration

    # SciPy's own rules for stopping are turned off.
    options = {"ftol": 0, "gtol": 0, "maxiter": np.inf, "maxfun": np.inf}
    options |= {"maxcor": _MEMORY, "maxls": _LINE_SEARCH_STEPS}
    minimize(
        value_and_gradient,
        start.point,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        callback=record_step,
        options=options,
    )
    if descent.should_continue(stopping):
        # SciPy gave up because it found no lower point, even straight downhill. That counts as a stall.
        descent = descent._replace(idle_steps=stopping.patience)
    return descent, best_details


def minimise_by_optax(
    objective: Callable[[Array], Array],
    start: Iterate,
    stopping: Stopping,
    optimizer: "optax.GradientTransformation | None",
) -> Descent:
    """Minimise inside a compiled loop, with this optimizer or else with L-BFGS, and return the final state.

    `objective` should return NaN at a point where it cannot be evaluated. A step that ends at such a point stops the
    loop, and the state's `best` is still the best finite iterate.
    """
    import optax  # It is slow to import.

    is_default = optimizer is None
    if is_default:
        line_search = optax.scale_by_zoom_linesearch(_LINE_SEARCH_STEPS, initial_guess_strategy="one")
        optimizer = optax.lbfgs(memory_size=_MEMORY, linesearch=line_search)
    solver = optax.with_extra_args_support(optimizer)

    def should_continue(carry: tuple[Descent, Any]) -> Array:
        descent, _ = carry
        return descent.should_continue(stopping)

    def take_step(carry: tuple[Descent, Any]) -> tuple[Descent, Any]:
        descent, solver_state = carry
        point, value, gradient = descent.latest
        move, solver_state = solver.update(
            gradient, solver_state, point, value=value, grad=gradient, value_fn=objective
        )
        if is_default:  # Its line search has evaluated the new point already.
            value, gradient = optax.tree.get(solver_state, "value"), optax.tree.get(solver_state, "grad")
        else:
            value, gradient = jax.value_and_grad(objective)(point + move)
        return descent.after_step(Iterate(point + move, value, gradient), stopping), solver_state

    descent, _ = lax.while_loop(should_continue, take_step, (Descent.starting_at(start), solver.init(start.point)))
    return descent

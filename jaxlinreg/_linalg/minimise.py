"""Two drivers of a minimisation, which stop by the same rule: SciPy's on the host, and optax's inside a program."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax import Array, lax

from .._runtime.types import Numbers

if TYPE_CHECKING:
    import optax

T = TypeVar("T")

# A stall counts as convergence only where the gradient is this small, for an objective of size about one.
_STALL_GRADIENT = 1e-2
_MEMORY = 20
_LINE_SEARCH_STEPS = 20


class Stopping(NamedTuple):
    """Stop when no entry of the gradient exceeds `gradient`, or after `patience` idle steps in a row.

    L-BFGS takes some short steps while it learns the curvature, so one idle step does not show that it is done.
    A step is idle if it gains less than `small_gain`, and ends where the gradient's norm is within `small_gradient`.
    It is also idle if its gain is within rounding, which is `absolute_error` plus `relative_error` of the value.
    """

    max_steps: Numbers
    gradient: Numbers
    small_gain: Numbers
    small_gradient: Numbers
    absolute_error: Numbers
    relative_error: Numbers
    patience: Numbers = 4

    def rounding(self, value: Numbers) -> Numbers:
        return self.absolute_error + self.relative_error * abs(value)


class Iterate(NamedTuple):
    """A point, with the objective's value and gradient there, in NumPy's arrays or in JAX's."""

    point: Numbers
    value: Numbers
    gradient: Numbers

    @property
    def is_finite(self) -> Numbers:
        xp = self.point.__array_namespace__()
        return xp.isfinite(self.value) & xp.isfinite(self.gradient).all()

    @property
    def steepness(self) -> Numbers:
        return abs(self.gradient).max(initial=0)

    @property
    def gradient_norm(self) -> Numbers:
        return (self.gradient * self.gradient).sum() ** 0.5


class Descent(NamedTuple):
    """The state of a minimisation. `best` is finite unless the start is not."""

    best: Iterate
    latest: Iterate
    steps: Numbers
    idle_steps: Numbers

    @classmethod
    def at(cls, start: Iterate) -> Self:
        return cls(start, start, np.int32(0), np.int32(0))

    def after(self, new: Iterate, stopping: Stopping) -> "Descent":
        """Return the state after a step to a new iterate."""
        xp = new.point.__array_namespace__()
        is_better = new.is_finite & (new.value <= self.best.value)
        best = Iterate(*(xp.where(is_better, *pair) for pair in zip(new, self.best, strict=True)))
        gain = abs(self.latest.value - new.value)
        is_small = (gain < stopping.small_gain) & (new.gradient_norm <= stopping.small_gradient)
        is_idle = is_small | (gain <= stopping.rounding(new.value))
        return Descent(best, new, self.steps + 1, xp.where(is_idle, self.idle_steps + 1, 0))

    def goes_on(self, stopping: Stopping) -> Numbers:
        is_moving = (self.idle_steps < stopping.patience) & (self.best.steepness > stopping.gradient)
        return self.latest.is_finite & is_moving & (self.steps < stopping.max_steps)

    def has_converged(self, stopping: Stopping) -> Numbers:
        steepness = self.best.steepness
        # At a curvature of one, Newton's step would gain half the gradient's square.
        is_spent = steepness * steepness / 2 <= stopping.rounding(self.best.value)
        is_flat = is_spent | (steepness <= _STALL_GRADIENT) | (steepness <= stopping.small_gradient)
        is_settled = is_flat & (self.idle_steps >= stopping.patience)
        return self.best.is_finite & (is_settled | (steepness <= stopping.gradient))


def minimise_by_scipy(
    evaluate: Callable[[np.ndarray], tuple[Iterate, T]],
    first: tuple[Iterate, T],
    stopping: Stopping,
    bounds: np.ndarray | None = None,
) -> tuple[Descent, T]:
    """Minimise by L-BFGS-B on the host, so that only the objective is compiled.

    evaluate(point) gives an iterate and any details, and `first` is what it gave at the start. The details of the best
    iterate are returned. `bounds` holds the least and the greatest value of each coordinate, (p, 2).
    """
    start, best_details = first
    descent = Descent.at(start)
    if not descent.goes_on(stopping):
        return descent, best_details
    from scipy.optimize import minimize  # slow to import

    latest = first

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal latest
        point = point.astype(start.point.dtype)
        if not np.array_equal(point, latest[0].point):
            latest = evaluate(point)
        if not latest[0].is_finite:
            # The line search gives up at a NaN, but it backs away from a value above the start's.
            return float(start.value + 1 + abs(start.value)), np.zeros(len(point))
        return float(latest[0].value), latest[0].gradient.astype(float)

    def after_step(_: np.ndarray) -> None:
        nonlocal descent, best_details
        descent = descent.after(latest[0], stopping)
        if np.array_equal(descent.best.point, latest[0].point):
            best_details = latest[1]
        if not descent.goes_on(stopping):
            raise StopIteration

    # Its own rules for stopping are turned off.
    options = {"ftol": 0, "gtol": 0, "maxiter": np.inf, "maxfun": np.inf}
    options |= {"maxcor": _MEMORY, "maxls": _LINE_SEARCH_STEPS}
    minimize(
        value_and_gradient,
        start.point,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        callback=after_step,
        options=options,
    )
    if descent.goes_on(stopping):  # it found no lower point, even straight downhill
        descent = descent._replace(idle_steps=stopping.patience)
    return descent, best_details


def minimise_by_optax(
    objective: Callable[[Array], Array],
    start: Iterate,
    stopping: Stopping,
    optimizer: "optax.GradientTransformation | None",
) -> Descent:
    """Minimise inside a compiled loop, by default with L-BFGS. The objective is NaN where it fails."""
    import optax  # slow to import

    is_default = optimizer is None
    if is_default:
        line_search = optax.scale_by_zoom_linesearch(_LINE_SEARCH_STEPS, initial_guess_strategy="one")
        optimizer = optax.lbfgs(memory_size=_MEMORY, linesearch=line_search)
    solver = optax.with_extra_args_support(optimizer)

    def step(carry: tuple[Descent, Any]) -> tuple[Descent, Any]:
        descent, state = carry
        point, value, gradient = descent.latest
        move, state = solver.update(gradient, state, point, value=value, grad=gradient, value_fn=objective)
        if is_default:  # its line search has evaluated the new point already
            value, gradient = optax.tree.get(state, "value"), optax.tree.get(state, "grad")
        else:
            value, gradient = jax.value_and_grad(objective)(point + move)
        return descent.after(Iterate(point + move, value, gradient), stopping), state

    first = Descent.at(start), solver.init(start.point)
    return lax.while_loop(lambda carry: carry[0].goes_on(stopping), step, first)[0]

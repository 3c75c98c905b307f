"""The steps of tuning: from the host by SciPy, or inside a program by optax.

Both go in rounds. A round measures the curvatures, scales the parameters to match, and descends. A parameter may get
much stiffer on the way, which in float32 stalls the descent. So a round that stalls is followed by another.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.inputs import LabelledRows
from ..._linalg.minimise import Iterate, minimise_by_optax, minimise_by_scipy
from ..._runtime.devices import Axes, run_program
from ..._runtime.pytree import replace
from ..._runtime.status import Status
from ..beliefs import view_of
from .objective import Evaluation, Objective, Optimum

if TYPE_CHECKING:
    import optax

_MOST_ROUNDS = 2


class Outcome(NamedTuple):
    """What tuning ends with. The status says why, if it could not begin."""

    optimum: Optimum
    converged: Array
    steps: Array
    status: Status


def descend_from_the_host(objective: Objective, data: LabelledRows, work: float) -> Outcome:
    """Only the objective and its gradient are compiled."""

    def evaluate(point: np.ndarray) -> tuple[Iterate, Evaluation]:
        evaluation = run_program(Objective.evaluate, (objective, point), (data,), work=work)
        return Iterate(point, np.asarray(evaluation.value), np.asarray(evaluation.gradient)), evaluation

    steps = np.int32(0)
    for _ in range(_MOST_ROUNDS):
        start, first = evaluate(objective.origin())
        status, stopping = jax.tree.map(np.asarray, (first.status, first.stopping))
        stopping = stopping._replace(max_steps=stopping.max_steps - steps)
        gradients = [evaluate(point)[0].gradient for point in objective.probes()] if stopping.max_steps else []
        if gradients:
            objective = objective.preconditioned(start.gradient, np.stack(gradients))
            start = start._replace(gradient=start.gradient * objective.scales)
        descent, best = minimise_by_scipy(evaluate, (start, first), stopping)
        steps += descent.steps
        converged = descent.has_converged(stopping)
        if converged or not gradients or not status.ok or descent.steps == stopping.max_steps:
            break
        objective = objective.centered_at(descent.best.point)
    return Outcome(best.optimum, jax.device_put(converged), jax.device_put(steps), status)


class _Round(NamedTuple):
    """Where a round ended, and the loss there. `steps` counts those of the earlier rounds too."""

    number: Array | int
    center: Array
    loss: Array
    converged: Array
    steps: Array
    status: Status


def descend_in_a_program(
    objective: Objective, data: LabelledRows, optimizer: "optax.GradientTransformation | None", axes: Axes
) -> Outcome:
    """A caller's optimizer has its own step sizes, so it gets one round and no scaling."""
    origin = jnp.asarray(objective.origin())
    points = jnp.vstack([origin, objective.probes()]) if optimizer is None else origin[None]
    has_probes = len(points) > 1

    def next_round(last: _Round) -> _Round:
        current = replace(objective, center=last.center)
        evaluations = lax.map(lambda point: current.evaluate(point, data, axes=axes), points)
        first = jax.tree.map(lambda stacked: stacked[0], evaluations)
        scaled = current.preconditioned(first.gradient, evaluations.gradient[1:]) if has_probes else current
        start = Iterate(origin, first.value, first.gradient * scaled.scales)
        stopping = first.stopping._replace(max_steps=first.stopping.max_steps - last.steps)
        descent = minimise_by_optax(lambda point: scaled.loss(point, data, axes)[0], start, stopping, optimizer)
        center = scaled.centered_at(descent.best.point).center
        converged = descent.has_converged(stopping)
        return _Round(last.number + 1, center, descent.best.value, converged, last.steps + descent.steps, first.status)

    def goes_on(last: _Round) -> Array:
        is_stalled = ~last.converged & last.status.ok & (last.steps < objective.settings.max_steps)
        return (last.number == 0) | (is_stalled & has_probes & (last.number < _MOST_ROUNDS))

    status = Status.clean(view_of(objective.start.model).dtype(data.x, data.y))
    before = _Round(0, origin, jnp.zeros((), origin.dtype), jnp.bool(False), jnp.int32(0), status)
    last = lax.while_loop(goes_on, next_round, before)
    optimum = replace(objective, center=last.center).optimum_at(origin, last.loss, data, axes)
    return Outcome(optimum, last.converged, last.steps, last.status)

"""The descent that tunes the hyperparameters: by SciPy in plain Python (the *host*), or by optax in a compiled program.

Both go in rounds. A round measures the objective's curvatures, scales the parameters to match, and descends. A
curvature may grow greatly on the way, which in float32 stalls the descent. So a round that stalls, by stopping
unconverged with steps left, is followed by another from where it stopped, up to `_MOST_ROUNDS`, if there are parameters
to rescale.

The optimiser moves a flat vector, the *point*. The parameters' offsets from their starting values (in logarithms, for
positive ones) are objective.center + objective.scales · point. Each round starts at the *origin*, the point of zeros.
A *probe* is a point a small step from the origin in one parameter. `preconditioned` sets the scales from the gradients
at the probes, and `centered_at` moves the origin to a point and resets the scales to 1.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.inputs import LabelledRows
from ..._linalg.minimise import Iterate, minimise_by_optax, minimise_by_scipy
from ..._runtime.devices import Axes, run_program
from ..._runtime.program_cache import checking_once
from ..._runtime.pytree import replace
from ..._runtime.status import Status
from ..beliefs import view_of
from .objective import Evaluation, Objective, Optimum

if TYPE_CHECKING:
    import optax

# This limit is empirical.
_MOST_ROUNDS = 2


class TuningOutcome(NamedTuple):
    """What tuning ends with.

    Attributes:
        optimum: the best parameters that were found.
        converged: whether the descent met its test of convergence.
        steps: the number of steps in all the rounds.
        status: any fault at the point where the last round began.
    """

    optimum: Optimum
    converged: Array
    steps: Array
    status: Status


@checking_once()  # The values that a user's function captures cannot change during the descent, so one check will do.
def descend_from_the_host(objective: Objective, data: LabelledRows, work: float) -> TuningOutcome:
    """Minimise the objective by SciPy's L-BFGS-B, so that only the objective and its gradient are compiled.

    `work` is a rough count of arithmetic operations, from which `run_program` decides how much the compiler optimises.
    """

    def evaluate(point: np.ndarray) -> tuple[Iterate, Evaluation]:
        # This reads the variable `objective` as it is now, so it follows the rescaling and recentring below.
        evaluation = run_program(Objective.evaluate, (objective, point), (data,), work=work)
        return Iterate(point, np.asarray(evaluation.value), np.asarray(evaluation.gradient)), evaluation

    steps = np.int32(0)
    for _ in range(_MOST_ROUNDS):
        start, at_start = evaluate(objective.origin())
        status, stopping = jax.tree.map(np.asarray, (at_start.status, at_start.stopping))
        stopping = stopping._replace(max_steps=stopping.max_steps - steps)  # The rounds share one limit on steps.
        at_probes = map(evaluate, objective.probes()) if stopping.max_steps else ()
        probed_gradients = [iterate.gradient for iterate, _ in at_probes]
        if probed_gradients:
            objective = objective.preconditioned(start.gradient, np.stack(probed_gradients))
            start = start._replace(gradient=start.gradient * objective.scales)  # This is the chain rule.
        descent, at_best = minimise_by_scipy(evaluate, (start, at_start), stopping)
        steps += descent.steps
        converged = descent.has_converged(stopping)
        # With nothing to rescale, another round would stall in the same way.
        if converged or not probed_gradients or not status.ok or descent.steps == stopping.max_steps:
            break
        objective = objective.centered_at(descent.best.point)
    return TuningOutcome(at_best.optimum, jax.device_put(converged), jax.device_put(steps), status)


class _TuningRounds(NamedTuple):
    """The state after some rounds of a descent inside a program.

    Attributes:
        n_rounds: how many rounds are done.
        center: the parameters' offsets at the best point, which is the next round's origin.
        loss: the objective's value there.
        converged: whether the last round converged.
        steps: the number of steps in all the rounds.
        status: any fault where the last round began.
    """

    n_rounds: Array | int
    center: Array
    loss: Array
    converged: Array
    steps: Array
    status: Status


def descend_in_a_program(
    objective: Objective, data: LabelledRows, optimizer: "optax.GradientTransformation | None", axes: Axes
) -> TuningOutcome:
    """Minimise the objective inside a program, by optax's L-BFGS or by the caller's optimizer.

    A caller's optimizer sets its step sizes itself, so it gets one round and no scaling.
    """
    origin = jnp.asarray(objective.origin())
    origin_and_probes = jnp.vstack([origin, objective.probes()]) if optimizer is None else origin[None]
    has_probes = len(origin_and_probes) > 1

    def next_round(done: _TuningRounds) -> _TuningRounds:
        centred = replace(objective, center=done.center)
        evaluations = lax.map(lambda point: centred.evaluate(point, data, axes=axes), origin_and_probes)
        at_start = jax.tree.map(lambda stacked: stacked[0], evaluations)
        scaled = centred.preconditioned(at_start.gradient, evaluations.gradient[1:]) if has_probes else centred
        start = Iterate(origin, at_start.value, at_start.gradient * scaled.scales)
        stopping = at_start.stopping._replace(max_steps=at_start.stopping.max_steps - done.steps)

        def loss_at(point: Array) -> Array:
            loss, _ = scaled.loss(point, data, axes)
            return loss

        descent = minimise_by_optax(loss_at, start, stopping, optimizer)
        return _TuningRounds(
            done.n_rounds + 1,
            center=scaled.centered_at(descent.best.point).center,
            loss=descent.best.value,
            converged=descent.has_converged(stopping),
            steps=done.steps + descent.steps,
            status=at_start.status,
        )

    def needs_a_round(done: _TuningRounds) -> Array:
        is_stalled = ~done.converged & done.status.ok & (done.steps < objective.settings.max_steps)
        return (done.n_rounds == 0) | (is_stalled & has_probes & (done.n_rounds < _MOST_ROUNDS))

    status = Status.clean(view_of(objective.start.model).dtype(data.x, data.y))
    no_rounds = _TuningRounds(
        n_rounds=0,
        center=origin,
        loss=jnp.zeros((), origin.dtype),
        converged=jnp.bool(False),
        steps=jnp.int32(0),
        status=status,
    )
    done = lax.while_loop(needs_a_round, next_round, no_rounds)
    optimum = replace(objective, center=done.center).optimum_at(origin, done.loss, data, axes)
    return TuningOutcome(optimum, done.converged, done.steps, done.status)

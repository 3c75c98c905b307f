"""Exact designs anywhere in a box. The search works in the unit cube."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._base.devices import Axes, run
from .._base.inputs import as_count, as_parameter, is_traced
from .._base.linalg import epsilon
from .._base.pytree import pytree
from .._base.status import Fault, Status
from .._regression.beliefs import dtype_of
from ..criteria import DOptimal
from ._approximate import efficiency_bound
from ._exchange import Exchange, Leverage, covariance_after, search, trace_of, varied_starts
from ._problem import REMEDY, Problem, Rows, as_key, check_arguments, covariance_of, pose

SPREAD_POINTS = 4096
GRID_POINTS = 3**8
_STARTS, _SWEEPS, _REFINED, _REFINING_STEPS = 16, 50, 4, 200
# Multiplications that the exchanges may take before the numbers of starts and sweeps are cut.
_EFFORT = 2e10


@pytree
class ContinuousDesign:
    """`points` are (n, d). `efficiency_bound` holds against designs on a finite set in the box: see `continuous`."""

    points: Array
    value: Array
    efficiency_bound: Array
    ok: Array


def continuous(
    basis: Any, bounds: Any, n: int, *, criterion: Any = DOptimal(), existing: Any = None, key: Array | None = None
) -> ContinuousDesign:
    """Choose n new runs inside `bounds`, (d, 2), by coordinate exchange and then gradient refinement.

    `efficiency_bound` is taken over all designs whose runs come from: this design's points, 4,096 evenly spread
    points, and the grid of each input's ends and middle (6,561 of its points, for more than eight inputs).
    An I criterion with no targets averages over the 4,096 points.
    """
    box, n = as_parameter(bounds, "bounds", ndim=(1, 2)), as_count(n, "n", 1)
    if box.ndim != 2 or box.shape[1] != 2 or len(box) == 0:
        raise ValueError(f"Expected bounds of shape (d, 2), a low and a high for each input; got {box.shape}.")
    if not is_traced(backward := box[:, 0] > box[:, 1]) and backward.any():
        raise ValueError(f"Expected low <= high in bounds; input {backward.argmax()} has {box[backward.argmax()]}.")
    shared = check_arguments(basis, criterion, existing, n, box.T)
    (points, value, bound), status = run(_continuous, (*shared, box, as_key(key)), (), n=n)
    status.report(name="the points tried inside bounds", remedy=REMEDY)
    return ContinuousDesign(points, value, bound, status.ok)


def _reference_points(d: int) -> np.ndarray:
    """The spread points, an additive recurrence and its mirror image, and then the grid's."""
    ratio = 2.0
    for _ in range(64):  # the generalised golden ratio, whose powers are far from rational
        ratio = (1 + ratio) ** (1 / (d + 1))
    half = (0.5 + np.arange(1, SPREAD_POINTS // 2 + 1)[:, None] * ratio ** -np.arange(1.0, d + 1)) % 1
    if 3**d <= GRID_POINTS:
        grid = np.indices((3,) * d).reshape(d, -1).T
    else:
        grid = np.random.RandomState(0).choice(3, (GRID_POINTS, d), p=[0.4, 0.2, 0.4])
    return np.concatenate([half, 1 - half, grid / 2])


def _sweep(problem: Problem, key: Array, points: Array, kicked: Array) -> Array:
    """Offer each run every change of one input to an end, the middle or a random level, and one random point."""
    (n, d), weighting = points.shape, problem.weighting
    luck = jax.random.uniform(key, (n, 2, d), points.dtype)
    levels = jnp.concatenate([jnp.broadcast_to(jnp.array([[0], [0.5], [1]], points.dtype), (n, 3, d)), luck[:, :1]], 1)
    changed = jnp.where(jnp.eye(d, dtype=bool), levels[:, :, None, :], points[:, None, None, :]).reshape(n, 4 * d, d)
    # A kick goes to the grid for half of the runs, since polynomial models are best there.
    jump = jnp.where(luck[:, :1, :1] < 0.5, jnp.round(2 * luck[:, 1:]) / 2, luck[:, 1:])
    offers = jnp.concatenate([points[:, None], changed, jump], axis=1)

    def exchange_run(covariance: Array, run: tuple[Array, Array]) -> tuple[Array, Array]:
        z = problem.whitened(run[0])
        leverage, both = Leverage.of(z, covariance, weighting), Leverage.between(Rows(z), z[0], covariance, weighting)
        gains = Exchange.of(leverage, leverage.at(jnp.int32(0)), both, trace_of(problem, covariance)).gain()
        best = jnp.where(run[1] & (gains[-1] > -jnp.inf), len(z) - 1, gains.at[0].set(64 * epsilon(z)).argmax())
        amount = (best > 0).astype(z.dtype)
        return covariance_after(covariance_after(covariance, z[best], amount), z[0], -amount), run[0][best]

    return lax.scan(exchange_run, covariance_of(problem.information(problem.whitened(points))), (offers, kicked))[1]


def _refine(loss: Callable[[Array], Array], points: Array) -> tuple[Array, Array]:
    """Projected gradient descent with Barzilai–Borwein steps, keeping the best point seen."""

    def step(carry: Any, _: None) -> Any:
        points, gradient, length, best, best_loss = carry
        trial = jnp.clip(points - length * gradient, 0, 1)
        value, new_gradient = jax.value_and_grad(loss)(trial)
        new_gradient = jnp.nan_to_num(new_gradient, posinf=0, neginf=0)
        curvature = ((trial - points) * (new_gradient - gradient)).sum()
        guess = jnp.where(curvature > 0, jnp.square(trial - points).sum() / curvature, 2 * length)
        # The method needs its small rises, so only a large one is undone.
        accept = value <= best_loss + 1e-3
        points, gradient = jnp.where(accept, trial, points), jnp.where(accept, new_gradient, gradient)
        length = jnp.where(accept, jnp.minimum(guess, 1e4), length / 4)
        return (
            points,
            gradient,
            length,
            jnp.where(value < best_loss, trial, best),
            jnp.minimum(value, best_loss),
        ), None

    start = points, jnp.zeros_like(points), jnp.array(1e-2, points.dtype), points, jnp.array(jnp.inf, points.dtype)
    return lax.scan(step, start, None, length=_REFINING_STEPS)[0][3:]


def _continuous(*arguments: Any, axes: Axes, n: int) -> tuple[tuple[Array, ...], Status]:
    belief, criterion, existing, box, key = lax.stop_gradient(arguments)
    low, high = box.astype(dtype_of(belief, box)).T

    def placed(unit: Array) -> Array:
        return low * (1 - unit) + high * unit

    reference = jnp.asarray(_reference_points(len(box)), low.dtype)
    in_box, status = pose(belief, criterion, existing, placed(reference), n, placed(reference[:SPREAD_POINTS]))
    problem = dataclasses.replace(in_box, featurize=lambda unit: in_box.featurize(placed(unit)))

    def loss(points: Array) -> Array:
        return problem.loss(problem.information(problem.whitened(points)))

    affordable = _EFFORT / (n * (4 * len(box) + 2) * len(problem.root) ** 2)
    starts, (start_key, search_key) = int(np.clip(affordable / _SWEEPS, _REFINED, _STARTS)), jax.random.split(key)
    designs = reference[varied_starts(start_key, problem, problem.rows(reference), starts, True)]
    sweeps = int(np.clip(affordable / starts, 2, _SWEEPS))
    designs, losses = search(search_key, designs, lambda *state: _sweep(problem, *state), loss, sweeps, 1e-4)
    designs, losses = jax.vmap(lambda points: _refine(loss, points))(designs[losses.argsort()[:_REFINED]])
    points = designs[losses.argmin()]
    status = status.flag((low > high).any(), Fault.SETTINGS)
    status = status.then(problem.judge(problem.information(problem.whitened(points))))
    bound = efficiency_bound(problem, problem.rows(jnp.concatenate([reference, points])), losses.min(), 10)
    return status.poison((jnp.clip(placed(points), low, high), problem.value(losses.min()), bound)), status

"""Exact designs anywhere in a region. The search works in the unit cube."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count
from .._inference.beliefs import Belief
from .._inference.precision import in_its_precision
from .._linalg.algebra import dot, epsilon
from .._region import SPREAD_POINTS, Region, as_region
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.pytree import pytree
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike
from .._selection.methods.trace_weighting import averages_over_the_pool
from ..basis._function import BasisLike
from ..criteria import Criterion, DOptimal
from ._approximate import efficiency_bound
from ._exchange import (
    DesignState,
    covariance_after,
    interchanged,
    search,
    uniforms,
    varied_starts,
)
from ._problem import (
    REMEDY,
    Problem,
    Rows,
    as_seed,
    block_numbers,
    block_sizes,
    check_arguments,
    covariance_of,
    pose,
)

_STARTS = 32
_SWEEPS = 40
_REFINED = 4
_REFINING_STEPS = 200
# Multiplications that the exchanges may take before the numbers of starts and sweeps are cut.
_EFFORT = 2e10


@pytree
class ContinuousDesign:
    """`points` are (n, d), in the order of their `blocks`. For what the bound is taken over, see `continuous`."""

    points: Array
    value: Array
    efficiency_bound: Array
    ok: Array
    blocks: Array = None  # type: ignore[assignment]


@in_its_precision
def continuous(
    basis: BasisLike | Belief,
    bounds: Region | ArrayLike,
    n: int,
    *,
    criterion: Criterion = DOptimal(),
    existing: ArrayLike | None = None,
    key: Array | None = None,
    blocks: int | Sequence[int] | None = None,
) -> ContinuousDesign:
    """Choose n new runs inside a region, by coordinate exchange and then gradient refinement.

    `efficiency_bound` is taken over all designs whose runs come from this design's points, the region's `landmarks`
    and 4,096 points all over it. An I criterion with no targets averages over the region's `spread`.

    Args:
        basis: a basis, for a flat prior, or a belief, for a Bayesian design.
        bounds: a low and a high for each input, (d, 2), or a Region.
        n: the number of new runs.
        criterion: `criteria.DOptimal()`, `AOptimal()` or `IOptimal()`.
        existing: inputs already run, (runs, d).
        key: a JAX random key, for the starts. The same key, or none, gives the same design.
        blocks: a number of blocks of about equal size, or their sizes. Each has an unknown shift, and so have the
            existing runs. The bound then compares with designs that need no blocks.
    """
    region = as_region(bounds)
    sizes = block_sizes(blocks, as_count(n, "n", 1))
    shared = check_arguments(
        basis, criterion, existing, sizes, jax.ShapeDtypeStruct(region.bounds.shape[::-1], region.bounds.dtype)
    )
    results, status = run_program(_continuous, (*shared, region, as_seed(key)), (), sizes=sizes, work=MODERATE_WORK)
    status.report(name="the points tried inside bounds", remedy=REMEDY)
    return ContinuousDesign(*results, status.ok, jax.device_put(block_numbers(sizes)))


def _sweep(problem: Problem, region: Region, reference: Array, luck: Array, points: Array, kicked: Array) -> Array:
    """Offer each run the region's moves from where it is, and last a jump to one of its reference points."""
    if problem.blocks is not None:
        points = points[interchanged(problem, problem.of_runs(points))]
    objective = problem.objective
    # A kick goes to a landmark for half of the runs, since polynomial models are best there.
    jumps = jnp.where(
        luck[:, 0] < 0.5, SPREAD_POINTS + luck[:, 1] * (len(reference) - SPREAD_POINTS), luck[:, 1] * SPREAD_POINTS
    )
    moves = region._shape.moves(points, luck[:, 2:])
    offers = jnp.concatenate([points[:, None], moves, reference[jumps.astype(jnp.int32), None]], axis=1)

    def exchange_run(covariance: Array, run: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        places, z, kick = run
        current = DesignState.of(Rows(z), objective, covariance)
        both = current.between(Rows(z), objective, z[0])
        gains = objective.exchange(current.leverage, current.leverage.at(0), both, covariance).gain()
        best = jnp.where(kick & (gains[-1] > -jnp.inf), len(z) - 1, gains.at[0].set(64 * epsilon(z)).argmax())
        amount = (best > 0).astype(z.dtype)
        return covariance_after(covariance_after(covariance, z[best], amount), z[0], -amount), places[best]

    z = problem.of_runs(offers)
    return lax.scan(exchange_run, covariance_of(problem.information(z[:, 0])), (offers, z, kicked))[1]


class _Descent(NamedTuple):
    points: Array
    gradient: Array
    length: Array
    best: Array
    best_loss: Array


def _refine(problem: Problem, region: Region, points: Array) -> tuple[Array, Array]:
    """Projected gradient descent with Barzilai–Borwein steps, keeping the best point seen."""

    def step(_: Array, old: _Descent) -> _Descent:
        trial = region._shape.nearest(old.points - old.length * old.gradient)
        z, pull_back = jax.vjp(problem.of_runs, trial)
        value = problem.loss(problem.information(z))
        covariance = covariance_of(problem.information(z))
        (gradient,) = pull_back(
            -2 * dot(z, problem.objective.gradient(covariance)) / problem.objective.level(covariance)
        )
        gradient = jnp.nan_to_num(gradient, posinf=0, neginf=0)
        move = trial - old.points
        curvature = (move * (gradient - old.gradient)).sum()
        guess = jnp.where(curvature > 0, jnp.square(move).sum() / curvature, 2 * old.length)
        # The method needs its small rises, so only a large one is undone.
        accept = value <= old.best_loss + 1e-3
        return _Descent(
            jnp.where(accept, trial, old.points),
            jnp.where(accept, gradient, old.gradient),
            jnp.where(accept, jnp.minimum(guess, region._shape.longest_step), old.length / 4),
            jnp.where(value < old.best_loss, trial, old.best),
            jnp.minimum(value, old.best_loss),
        )

    start = _Descent(
        points, jnp.zeros_like(points), jnp.array(1e-2, points.dtype), points, jnp.array(jnp.inf, points.dtype)
    )
    end = lax.fori_loop(0, _REFINING_STEPS, step, start)
    return end.best, end.best_loss


def _continuous(*arguments: Any, sizes: tuple[int, ...]) -> tuple[tuple[Array, Array, Array], Status]:
    belief, criterion, existing, region, seed = lax.stop_gradient(arguments)
    n = sum(sizes)
    d = len(region.bounds)
    reference = region._reference(belief.dtype(region.bounds), averages_over_the_pool(criterion))
    placed, status = pose(
        belief, criterion, existing, region._placed(reference), n, region._placed(reference[:SPREAD_POINTS])
    )
    unblocked = dataclasses.replace(placed, featurize=lambda unit: placed.featurize(region._placed(unit)))
    problem = unblocked.in_blocks(sizes)

    def loss(points: Array) -> Array:
        return problem.loss(problem.information(problem.of_runs(points)))

    affordable = _EFFORT / (n * (4 * d + 2) * len(problem.root) ** 2)
    starts = int(np.clip(affordable / _SWEEPS, _REFINED, _STARTS))
    rows = problem.rows(problem.in_every_block(reference))
    designs = reference[
        varied_starts(uniforms(seed, 0, (starts, len(rows.x)), reference.dtype), problem, rows, True) % len(reference)
    ]
    sweeps = int(np.clip(affordable / starts, 2, _SWEEPS))
    sweep = functools.partial(_sweep, problem, region, reference)
    designs, losses = search(seed, designs, sweep, loss, sweeps, 1e-4, 2 + 4 * d)
    designs, losses = jax.vmap(functools.partial(_refine, problem, region))(designs[losses.argsort()[:_REFINED]])
    points = designs[losses.argmin()]
    status = status.flag((region.bounds[:, 0] > region.bounds[:, 1]).any(), Fault.SETTINGS)
    status = status.then(problem.judge(problem.information(problem.of_runs(points))))
    bound = efficiency_bound(
        unblocked, unblocked.rows(jnp.concatenate([points, reference])), jnp.arange(n), losses.min(), 10
    )
    return status.poison((region._inside(points), problem.value(losses.min()), bound)), status

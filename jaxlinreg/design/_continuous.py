"""Exact designs whose runs may lie anywhere in a region.

The search works in the unit cube, and has three stages:

1. Greedy starts are chosen from the region's reference points, which are its *spread points*, which fill it, and then
its *landmarks*, which are corners and midpoints.
2. Coordinate exchange offers each run a few other places, and is repeated by iterated local search. A *sweep* is one
pass over the runs, and a *kicked* run is forced to move at random, to leave a local optimum.
3. Projected gradient descent moves all the runs of the best few designs.

A design has n runs (experiments) of d inputs. A run's *row* z is its features times a fixed whitening matrix. With the
rows Z, the information matrix is H = F + ZᵀZ, where F is from the prior and any existing runs, and `covariance` is H⁻¹.
The *loss* is −log of the design's efficiency, up to a constant, and a `Problem` takes points to rows, H and the loss. A
*block* is a group of runs whose labels share an unknown shift, and `sizes` has each block's number of runs.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count
from .._inference.beliefs import Belief
from .._inference.precision import in_belief_precision
from .._linalg.algebra import dot
from .._region import MOVES_PER_INPUT, SPREAD_POINTS, Region, as_region
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.pytree import pytree
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike
from .._selection.methods.trace_weighting import averages_over_the_pool
from ..basis._function import BasisLike
from ..criteria import Criterion, DOptimal
from ._approximate import efficiency_bound
from ._arguments import REMEDY, DesignArguments, as_seed, block_numbers, block_sizes, check_arguments
from ._exchange import ExchangeState, covariance_after, least_gain, swap_between_blocks, varied_starts
from ._local_search import hashed_uniforms, iterated_local_search
from ._problem import Problem, WhitenedRows, build_problem, covariance_of, singularity_status

# The sizes and tolerances of the search are empirical.
_MAX_STARTS = 32
_MAX_SWEEPS = 40
# The exchanges may take this many multiplications before the numbers of starts and sweeps are cut.
_EFFORT = 2e10
# A sweep that lowers the loss by less than this has reached a local optimum. Gradient steps find the rest.
_SWEEP_TOLERANCE = 1e-4
# A sweep takes this many random numbers for each run's jump, before those for its moves.
_JUMP_UNIFORMS = 2
# Gradient descent refines this many of the best designs, for this many steps, starting with this step size.
_REFINED_DESIGNS = 4
_REFINING_STEPS = 200
_FIRST_STEP_SIZE = 1e-2
# A gradient step may end this far above the best loss so far.
_ALLOWED_RISE = 1e-3
# The efficiency bound compares with an approximate design, whose search gets at most this many rounds.
_BOUND_ROUNDS = 10


@pytree
class ContinuousDesign:
    """A design of n runs inside a region.

    Attributes:
        points: the runs, in the order of their blocks, (n, d).
        value: the design's D-, A- or I-criterion, as `jaxlinreg.design` defines them.
        efficiency_bound: a lower bound on its efficiency against any design on a large, finite set of the region's
            points. See `continuous`.
        ok: False if the search failed under jit or vmap, where it cannot raise. The results are then NaN.
        blocks: each run's block, counted from 0, (n,).
    """

    points: Array
    value: Array
    efficiency_bound: Array
    ok: Array
    blocks: Array


@in_belief_precision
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
        basis: a basis, for a flat prior, or a belief (a prior or a posterior), for a Bayesian design.
        bounds: a low and a high for each input, (d, 2), or a Region.
        n: the number of new runs.
        criterion: `criteria.DOptimal()`, `AOptimal()` or `IOptimal()`.
        existing: inputs already run, (runs, d).
        key: a JAX random key, for the starts. The same key, or none, gives the same design.
        blocks: a number of blocks of about equal size, or their sizes. Each block adds an unknown shift to its labels,
            and the existing runs are one more block. `efficiency_bound` then compares with unblocked designs.
    """
    region = as_region(bounds)
    sizes = block_sizes(blocks, as_count(n, "n", 1))
    # There are no candidates, so the checks get the shape of two runs: the lows and the highs.
    like_inputs = jax.ShapeDtypeStruct((2, len(region.bounds)), region.bounds.dtype)
    arguments = check_arguments(basis, criterion, existing, sizes, like_inputs)
    results, status = run_program(
        _find_continuous_design, (arguments, region, as_seed(key)), (), sizes=sizes, work=MODERATE_WORK
    )
    status.report(name="the points tried inside bounds", remedy=REMEDY)
    return ContinuousDesign(*results, status.ok, jax.device_put(block_numbers(sizes)))


def _find_continuous_design(
    arguments: DesignArguments, region: Region, seed: Array, *, sizes: tuple[int, ...]
) -> tuple[tuple[Array, Array, Array], Status]:
    """Return the points, the value and the efficiency bound. `continuous` compiles this function."""
    arguments, region, seed = lax.stop_gradient((arguments, region, seed))
    n = sum(sizes)
    dtype = arguments.view.dtype(region.bounds)
    # An I criterion with no targets averages over the spread points, which a Sobol sequence makes more accurate.
    reference = region._reference_points(dtype, use_sobol=averages_over_the_pool(arguments.criterion))
    unblocked, status = _problem_in_unit_cube(arguments, region, reference, n)
    problem = unblocked.in_blocks(sizes)

    designs, losses = _coordinate_exchange(problem, region, reference, seed)
    best_few = designs[losses.argsort()[:_REFINED_DESIGNS]]
    designs, losses = jax.vmap(functools.partial(_refine, problem, region))(best_few)
    points = designs[losses.argmin()]

    # Traced bounds could not be checked before now.
    lows, highs = region.bounds.T
    status = status.flag((lows > highs).any(), Fault.SETTINGS)
    status = status.then(singularity_status(problem.information(problem.run_rows(points))))
    compared_rows = unblocked.candidate_rows(jnp.concatenate([points, reference]))
    least_efficiency = efficiency_bound(unblocked, compared_rows, jnp.arange(n), losses.min(), _BOUND_ROUNDS)
    return status.poison((region._from_cube_clipped(points), problem.value(losses.min()), least_efficiency)), status


def _problem_in_unit_cube(
    arguments: DesignArguments, region: Region, reference: Array, n: int
) -> tuple[Problem, Status]:
    """Set up the choice of n runs whose inputs are points of the unit cube, with the reference points as candidates."""
    candidates = region._from_cube(reference)
    spread = region._from_cube(reference[:SPREAD_POINTS])
    problem, status = build_problem(arguments, candidates, n, default_targets=spread)
    return dataclasses.replace(problem, featurize=lambda unit: problem.featurize(region._from_cube(unit))), status


def _coordinate_exchange(problem: Problem, region: Region, reference: Array, seed: Array) -> tuple[Array, Array]:
    """Search from many greedy starts, and return each one's best design, (starts, n, d), and its loss."""
    n_moves = MOVES_PER_INPUT * len(region.bounds)
    n_offers = n_moves + 2  # a run may also stay, or jump
    total_sweeps = _EFFORT / (problem.n * n_offers * problem.n_columns**2)
    n_starts = int(np.clip(total_sweeps / _MAX_SWEEPS, _REFINED_DESIGNS, _MAX_STARTS))
    n_sweeps = int(np.clip(total_sweeps / n_starts, 2, _MAX_SWEEPS))

    def loss(points: Array) -> Array:
        return problem.loss(problem.information(problem.run_rows(points)))

    rows = problem.candidate_rows(problem.in_every_block(reference))
    uniforms = hashed_uniforms(seed, stream=0, shape=(n_starts, len(rows)), dtype=reference.dtype)
    # `rows` lists the reference points once for each block, so the remainder is a position among those points.
    starts = reference[varied_starts(uniforms, problem, rows, repeats=True) % len(reference)]
    sweep = functools.partial(_sweep, problem, region, reference)
    return iterated_local_search(
        seed,
        starts,
        sweep,
        loss,
        n_sweeps=n_sweeps,
        tolerance=_SWEEP_TOLERANCE,
        uniforms_per_run=_JUMP_UNIFORMS + n_moves,
    )


def _sweep(
    problem: Problem, region: Region, reference: Array, uniforms: Array, points: Array, is_kicked: Array
) -> Array:
    """Move each run in turn to the best place that it is offered, and return the new points, (n, d).

    A run's first offer is to stay. Then come the region's moves from where it is, and last a jump to a random reference
    point. A run that is kicked takes the jump, unless that would make the design nearly singular. With blocks, runs
    first swap places between blocks. `uniforms` has each run's random numbers: two for its jump, and then its moves'.
    """
    if problem.blocks is not None:
        points = points[swap_between_blocks(problem, problem.run_rows(points))]
    objective = problem.objective
    jumps = _random_jumps(len(reference), coins=uniforms[:, 0], uniforms=uniforms[:, 1])
    moves = region._geometry.moves(points, uniforms[:, _JUMP_UNIFORMS:])
    offers = jnp.concatenate([points[:, None], moves, reference[jumps, None]], axis=1)

    def exchange_run(covariance: Array, run: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        places, z, is_run_kicked = run
        rows = WhitenedRows(z)
        state = ExchangeState.of(rows, objective, covariance)
        # Offer 0 is where the run is now. An offer's *gain* is the criterion's relative improvement, or −inf if H gets
        # nearly singular. It depends on *forms* such as zᵀH⁻¹w, with w = z in `state.forms` and w = z[0] in `cross`.
        cross = state.cross_forms(rows, objective, z[0])
        gains = objective.exchange(state.forms, state.forms.at(0), cross, covariance).gain()
        # Staying is credited with `least_gain`, so that a move must gain more than rounding error.
        best = gains.at[0].set(least_gain(z)).argmax()
        choice = jnp.where(is_run_kicked & (gains[-1] > -jnp.inf), len(z) - 1, best)
        # If the run moves, H gains the new row's zzᵀ and then loses the old row's.
        n_moved = (choice > 0).astype(z.dtype)
        covariance = covariance_after(covariance, z[choice], n_moved)
        return covariance_after(covariance, z[0], -n_moved), places[choice]

    offered_rows = problem.run_rows(offers)
    covariance = covariance_of(problem.information(offered_rows[:, 0]))
    _, points = lax.scan(exchange_run, covariance, (offers, offered_rows, is_kicked))
    return points


def _random_jumps(n_reference_points: int, coins: Array, uniforms: Array) -> Array:
    """Return a random position among the reference points for each run, given two random numbers for each.

    `coins` chooses between the landmarks and the spread points, and `uniforms` chooses among them. Half of the jumps go
    to a landmark, since optimal designs for polynomial models tend to put runs there.
    """
    landmarks = SPREAD_POINTS + uniforms * (n_reference_points - SPREAD_POINTS)
    return jnp.where(coins < 0.5, landmarks, uniforms * SPREAD_POINTS).astype(jnp.int32)


class _RefinementState(NamedTuple):
    """The latest points, (n, d), the loss's gradient there, the next step's size, and the best points so far."""

    points: Array
    gradient: Array
    step_size: Array
    best: Array
    best_loss: Array


def _refine(problem: Problem, region: Region, points: Array) -> tuple[Array, Array]:
    """Move all of a design's runs by projected gradient descent, and return the best design seen and its loss.

    The step sizes are Barzilai and Borwein's, as in the spectral projected gradient method. The geometry's `nearest`
    projects onto the region, and its `longest_step` caps the step size so that the projection stays accurate.

    The L-BFGS drivers of `_linalg.minimise` cannot do this job. Most runs of a good design lie on the region's
    boundary, so every step must be projected. optax's L-BFGS takes no constraints. SciPy's takes only a box, and runs
    on the host, whereas this must work under a caller's jit or vmap. The ascent in `propose` differs too: it gives
    each point a step size of its own, caps the distance moved, and accepts no step that makes a score worse.
    """

    def step(_: Array, old: _RefinementState) -> _RefinementState:
        trial = region._geometry.nearest(old.points - old.step_size * old.gradient)
        loss, gradient = _loss_and_gradient(problem, trial)
        displacement = trial - old.points
        curvature = (displacement * (gradient - old.gradient)).sum()
        step_size = jnp.where(curvature > 0, jnp.square(displacement).sum() / curvature, 2 * old.step_size)
        # The method is not monotone, so a step is rejected only if it raises the loss by much.
        is_accepted = loss <= old.best_loss + _ALLOWED_RISE
        return _RefinementState(
            points=jnp.where(is_accepted, trial, old.points),
            gradient=jnp.where(is_accepted, gradient, old.gradient),
            step_size=jnp.where(is_accepted, jnp.minimum(step_size, region._geometry.longest_step), old.step_size / 4),
            best=jnp.where(loss < old.best_loss, trial, old.best),
            best_loss=jnp.minimum(loss, old.best_loss),
        )

    # With a gradient of zero, the first step only evaluates the start.
    start = _RefinementState(
        points=points,
        gradient=jnp.zeros_like(points),
        step_size=jnp.array(_FIRST_STEP_SIZE, points.dtype),
        best=points,
        best_loss=jnp.array(jnp.inf, points.dtype),
    )
    end = lax.fori_loop(0, _REFINING_STEPS, step, start)
    return end.best, end.best_loss


def _loss_and_gradient(problem: Problem, points: Array) -> tuple[Array, Array]:
    """Return a design's loss, and its gradient in the points up to a constant factor, with 0 where not finite.

    The gradient in the rows Z is −2ZG / trace(GH), so only the features need automatic differentiation. The
    *sensitivity matrix* G is H⁻¹ for the criterion det H, and H⁻¹BH⁻¹ for an A or I criterion, trace(BH⁻¹).
    """
    z, pull_back = jax.vjp(problem.run_rows, points)
    loss = problem.loss(problem.information(z))
    covariance = covariance_of(problem.information(z))
    objective = problem.objective
    row_gradient = -2 * dot(z, objective.sensitivity_matrix(covariance)) / objective.total_sensitivity(covariance)
    (gradient,) = pull_back(row_gradient)
    return loss, jnp.nan_to_num(gradient, posinf=0, neginf=0)

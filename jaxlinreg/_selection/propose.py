"""The public `propose`, which makes greedy picks from a continuous region, as `select` does from a finite pool.

Each pick maximises the criterion by projected gradient ascent from many starts, and is then observed before the next.
The greedy method's `Lookahead` holds the criterion and the belief given the earlier picks. It gives *ranks*, which are
not ordinals, but the scores or a differentiable, increasing function of them. The search works in the unit cube, whose
points the region maps to inputs. The *spread* is a fixed set of points that cover the region, and a *peak* is where an
ascent ended. A method with no lookahead picks among the spread instead.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count, as_key
from .._arrays.sources import Source
from .._components.component import Component, contains
from .._inference.beliefs import Belief, component_of
from .._inference.precision import in_belief_precision
from .._linalg.algebra import squared_norms
from .._region import SPREAD_POINTS, Region, as_region
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.no_derivative import without_derivative
from .._runtime.processor import is_staging
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike
from ..criteria._core import CriterionLike
from .engine import prepare, selection_of
from .job import Lookahead, PoolProblem, SelectionJob
from .methods.trace_weighting import averages_over_the_pool
from .picks import RowAttributes
from .pools.pool import Chunk, HeldPool
from .request import SCORES_HAVE_NO_DERIVATIVE, as_job

# A method with no lookahead picks among the spread, so it can make no more picks than the spread has points.
MAX_PROPOSALS = SPREAD_POINTS

# The settings below are empirical.
# For each pick, this many random points are scored, and this many of the best become the starts of the ascent.
_N_TRIED = 2048
_N_STARTS = 32
# A random point is uniform in a cube of this side, centred on a peak of the last pick or on a point of the spread.
_JITTER_NEAR_PEAK = 0.3
_JITTER_ELSEWHERE = 0.1
# The ascent makes this many steps, none of which is longer than this in the unit cube.
_N_STEPS = 50
_LONGEST_STEP = 0.2
# In a search for an optimum, a pick differs from other picks and pending rows by this fraction of some input's range.
_LEAST_SEPARATION = 1e-3


@pytree
class Proposal:
    """The points to label next.

    Attributes:
        points: the points in the order picked, (k, d).
        scores: each one's score when it was picked, (k,).
        ok: False, with NaN in the arrays, after a fault under jit or vmap.
    """

    points: Array
    scores: Array
    ok: Array


@in_belief_precision
def propose(
    belief: Belief,
    bounds: Region | ArrayLike,
    k: int,
    *,
    criterion: CriterionLike,
    pending: ArrayLike | None = None,
    key: Array | None = None,
) -> Proposal:
    """Pick k points of a region greedily, each by gradient ascent on the criterion from many starts.

    With a criterion that maximises or minimises one output, each point differs from the other points and the pending
    ones by at least a thousandth of the range in at least one input. IOptimal with no targets averages over 4,096
    evenly spread points, and Coverage picks among them. Before each pick, a criterion's `among` sees the 2,048 random
    points from which that pick's starts are chosen.

    Args:
        belief: a prior or a posterior: a Model, a Posterior or a Process. It must be differentiable in its inputs.
        bounds: a low and a high for each input, (d, 2), or a `design.Region`.
        k: the number of points, at most 4,096. It is static under jit.
        criterion: the acquisition function: a `criteria.Criterion`, or a function (belief, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d).
        key: a JAX random key, for the starts. The same key, or none, gives the same points.

    >>> line = jlr.Model(jlr.basis.Polynomial(1))
    >>> jlr.propose(line, [[0.0, 2.0]], 1, criterion=jlr.criteria.Variance()).points.tolist()
    [[2.0]]
    """
    region = as_region(bounds)
    if as_count(k, "k", minimum=1) > MAX_PROPOSALS:
        raise ValueError(f"Asked for {k:,} points; the limit is {MAX_PROPOSALS:,}. For more, use select on a pool.")
    if contains(component_of(belief), _has_categorical_column):
        raise ValueError(
            "This belief has categorical inputs, and a region has none. Use select on a pool of the settings."
        )
    job = replace(as_job(belief, _stand_in_pool(region), criterion, pending, k=k), n_wanted=k, capacity=k)
    if job.feasibility is not None:  # These are the requirements of a `Constrained` that has no per-row score.
        raise ValueError("propose takes a Constrained criterion only if that has a score. Use select on a pool.")
    key = jax.random.key(0) if key is None else as_key(key)
    proposal, status = run_program(_propose_program, (job, region, key), (), work=MODERATE_WORK)
    status.report(name="pending")  # This is the argument that an error blames for a bad input row.
    if is_staging():  # That is, under jit, grad or vmap.
        return replace(proposal, scores=without_derivative(proposal.scores, (job, region), SCORES_HAVE_NO_DERIVATIVE))
    return proposal


def _has_categorical_column(part: Component) -> bool:
    """Say whether this part of a basis or a kernel treats any column as categorical."""
    # A wavelet basis has `levels` too, but as a count, so only a tuple of them is categorical.
    levels = getattr(part, "levels", ()) if part.input_schema is None else part.input_schema.levels
    has_levels = isinstance(levels, tuple) and any(levels)
    return has_levels or bool(getattr(part, "categorical", ()))


def _stand_in_pool(region: Region) -> Array | Source:
    """Return the spread as inputs, to stand for a pool while the job is made.

    It supplies the centres, if a kernel must be turned into Nyström features.

    Under jit they are an array. Otherwise they are a `Source`, which makes them only if they are read.

    Each point comes twice, so that there are more than `plan.DENSE_ROWS`. Otherwise `IOptimal` would get the method
    for a small pool's dense covariance, which has no lookahead.
    """
    if not is_staging():
        return Source(_SpreadOnDemand(region), name="bounds")
    # The reference points are the spread and then the region's corners and midpoints, in the unit cube.
    spread = region._reference_points(region.bounds.dtype, use_sobol=True)[:SPREAD_POINTS]
    return jnp.repeat(region._from_cube(spread), 2, axis=0)


@pytree
class _SpreadOnDemand:
    """The rows of `_stand_in_pool`, in NumPy. Making them is slow, so it is done only if they are read."""

    region: Region

    @property
    def shape(self) -> tuple[int, int]:
        return 2 * SPREAD_POINTS, len(self.region.bounds)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.repeat(self.region.spread(), 2, axis=0)[rows]


def _propose_program(job: SelectionJob, region: Region, key: Array) -> tuple[Proposal, Status]:
    """Do all of `propose` as one program. Points spread over the region serve as the pool, where one is needed."""
    job, region = lax.stop_gradient((job, region))
    # `prepare` computes the criterion's constants and the feature map. It reads only the shape and the type of a row,
    # so it gets two rows: the lows and the highs.
    prepared = prepare(job, region.bounds.T)
    # A box's spread is random, unless it must be even. A Sobol sequence is more even, but needs a slow import.
    needs_even_spread = not job.method.has_lookahead or averages_over_the_pool(job.criterion)
    spread = region._reference_points(prepared.space.dtype, use_sobol=needs_even_spread)[:SPREAD_POINTS]
    pool = HeldPool(region._from_cube(spread), prepared.space)
    eligible = jnp.ones(len(pool), bool)
    problem = prepared.on_pool(job, pool, RowAttributes.plain(len(pool)), eligible)
    if job.method.has_lookahead:
        points, scores, status = _search_region(problem, region, spread, key)
    else:
        selection, status = selection_of(problem)
        points, scores = spread[selection.indices], selection.scores
    lows, highs = region.bounds[:, 0], region.bounds[:, 1]
    status = status.flag((lows > highs).any(), Fault.SETTINGS)
    points, scores = status.poison((region._from_cube_clipped(points), scores))
    return Proposal(points, scores, status.ok), status


class _BetweenProposals(NamedTuple):
    """What the search carries from one pick to the next. Its points are in the unit cube.

    Attributes:
        lookahead: the criterion, given the picks so far.
        peaks: where the last pick's ascents ended, (starts, d).
        taken: the picks, with inf for those still to come, and then the pending rows, (k + p, d).
        status: the first fault.
    """

    lookahead: Lookahead
    peaks: Array
    taken: Array
    status: Status


def _search_region(problem: PoolProblem, region: Region, spread: Array, key: Array) -> tuple[Array, Array, Status]:
    """Return the picks as points of the unit cube, (k, d), with their scores and the first fault."""
    job, space = problem.job, problem.pool.space
    k = job.capacity
    lookahead, status = job.method.lookahead(problem)
    taken = jnp.full((k, spread.shape[1]), jnp.inf, space.dtype)
    if job.pending is not None:
        taken = jnp.concatenate([taken, region._to_cube(job.pending.x.astype(space.dtype))])

    def pick(state: _BetweenProposals, number_and_key: tuple[Array, Array]) -> tuple[_BetweenProposals, Array]:
        number, key = number_and_key
        tried = _points_to_try(key, region, spread, state.peaks)
        is_open = _is_open(job, tried, state.taken)
        pool = HeldPool(region._from_cube(tried), space)
        # The lookahead changes here if the criterion's `among` adapts it to the tried points.
        lookahead, ranks, status = state.lookahead.rank_all(job, pool, is_open, state.status)
        ranks = jnp.where(is_open, ranks, -jnp.inf)

        def ranks_at(points: Array) -> Array:
            ranks = lookahead.ranks(job, Chunk(space, region._from_cube(points)))
            return jnp.where(_is_open(job, points, state.taken), ranks, -jnp.inf)

        ascent = _ascend(ranks_at, region, _best_starts(tried, ranks))
        point = ascent.points[ascent.ranks.argmax()]
        later_lookahead, score = lookahead.after_picking(job, Chunk(space, region._from_cube(point[None])))
        status = status.flag(jnp.isnan(ranks).any() | jnp.isnan(score), Fault.REGION_POINT)
        return _BetweenProposals(later_lookahead, ascent.points, state.taken.at[number].set(point), status), score

    first = _BetweenProposals(lookahead, peaks=spread[:_N_STARTS], taken=taken, status=status)
    last, scores = lax.scan(pick, first, (jnp.arange(k), jax.random.split(key, k)))
    return last.taken[:k], scores, last.status


def _is_open(job: SelectionJob, points: Array, taken: Array) -> Array:
    """Mark the points of the unit cube that may be picked, given the `taken` ones."""
    # A replicate can be the best way to lower variance, but a search for an optimum should not repeat a point.
    # `needs_one_output` marks the criteria that optimise one output.
    if not job.criterion.needs_one_output:
        return jnp.ones(len(points), bool)
    return ~(jnp.abs(points[:, None] - taken).max(2) < _LEAST_SEPARATION).any(1)


def _points_to_try(key: Array, region: Region, spread: Array, peaks: Array) -> Array:
    """Return random points of the region. Even rows are near the peaks, and odd rows near points of the spread."""
    # Column 0 chooses a point of the spread, and the other d columns give the offset.
    uniform = jax.random.uniform(key, (_N_TRIED, spread.shape[1] + 1), spread.dtype)
    anywhere = spread[(uniform[:, 0] * SPREAD_POINTS).astype(jnp.int32)]
    is_near_peak = jnp.arange(_N_TRIED)[:, None] % 2 == 0
    offsets = (uniform[:, 1:] - 0.5) * jnp.where(is_near_peak, _JITTER_NEAR_PEAK, _JITTER_ELSEWHERE).astype(
        spread.dtype
    )
    unjittered = jnp.where(is_near_peak, jnp.resize(peaks, anywhere.shape), anywhere)
    return region._geometry.nearest(unjittered + offsets)  # This projects them onto the region.


def _best_starts(tried: Array, ranks: Array) -> Array:
    """Return the best of the tried points. Half are from the even rows and half from the odd, so that some explore."""
    ranks_by_half = jnp.nan_to_num(ranks, nan=-jnp.inf).reshape(-1, 2).T
    _, best_in_half = lax.top_k(ranks_by_half, _N_STARTS // 2)
    # Entry j of the even half is row 2j, and entry j of the odd half is row 2j + 1.
    positions = 2 * best_in_half + jnp.arange(2, dtype=jnp.int32)[:, None]
    return tried[positions.ravel()]


@pytree
class _GradientAscent:
    """The state of the ascent from each start.

    Attributes:
        points: the best point so far, (starts, d).
        ranks: the rank there, which is the score or an increasing function of it, (starts,).
        gradients: the rank's gradient there, (starts, d).
        step_sizes: what the next step multiplies the gradient by, (starts,).
    """

    points: Array
    ranks: Array
    gradients: Array
    step_sizes: Array


def _ascend(ranks_at: Callable[[Array], Array], region: Region, starts: Array) -> _GradientAscent:
    """Run projected gradient ascent with Barzilai–Borwein step sizes. A step that scores worse is retried shorter."""

    def step(_: Array, old: _GradientAscent) -> _GradientAscent:
        gradient_norms = jnp.sqrt(squared_norms(old.gradients)).clip(jnp.finfo(starts.dtype).tiny)
        step_sizes = jnp.minimum(old.step_sizes, _LONGEST_STEP / gradient_norms)
        points = region._geometry.nearest(old.points + step_sizes[:, None] * old.gradients)
        ranks, pull_back = jax.vjp(ranks_at, points)
        (gradients,) = pull_back(jnp.ones_like(ranks))
        gradients = jnp.nan_to_num(gradients, posinf=0, neginf=0)
        # For a step s that lowers the gradient by y, the Barzilai–Borwein size is s·s / s·y.
        curvature = ((points - old.points) * (old.gradients - gradients)).sum(1)
        barzilai_borwein = squared_norms(points - old.points) / curvature
        # Where the criterion is not concave along the step, the next one is simply longer. The factor of 4, here and
        # for a retry, is empirical. The cap keeps the size finite in float32.
        next_sizes = jnp.where(curvature > 0, barzilai_borwein, 4 * step_sizes.clip(max=1e30))
        accepted = _GradientAscent(points, ranks, gradients, next_sizes)
        rejected = replace(old, step_sizes=step_sizes / 4)
        is_accepted = ranks >= old.ranks

        def choose(if_accepted: Array, if_rejected: Array) -> Array:
            return jnp.where(is_accepted.reshape(-1, *[1] * (if_accepted.ndim - 1)), if_accepted, if_rejected)

        return jax.tree.map(choose, accepted, rejected)

    # With no gradient yet, the first step stays at the starts, and only evaluates them.
    infinite = jnp.full(len(starts), jnp.inf, starts.dtype)
    first = _GradientAscent(starts, ranks=-infinite, gradients=jnp.zeros_like(starts), step_sizes=infinite)
    return lax.fori_loop(0, _N_STEPS, step, first)

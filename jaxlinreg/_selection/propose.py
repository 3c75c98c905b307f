"""propose: select without a pool. The search works in the unit cube."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.chunks import map_rows
from .._arrays.inputs import as_count, as_key
from .._arrays.sources import Source
from .._components.component import Component, contains
from .._inference.beliefs import Belief, component_of
from .._inference.precision import in_its_precision
from .._linalg.algebra import squared_norms
from .._region import SPREAD_POINTS, Region, as_region
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.no_derivative import without_derivative
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from .._runtime.target import is_staging
from .._runtime.types import ArrayLike
from ..criteria._core import CriterionLike
from .engine import method_of, prepare, selection_of
from .job import AtPoints, Job, Task
from .methods.trace_weighting import averages_over_the_pool
from .picks import RowAttributes
from .pools.pool import HeldPool
from .request import UNDERIVED_SCORES, as_job

MAX_PROPOSALS = SPREAD_POINTS
_STARTS = 32
_STEPS = 50
_TRIED = 2048
# The points of a search differ by this share of some range.
_APART = 1e-3


@pytree
class Proposal:
    """The points to label next.

    Attributes:
        points: in the order picked, (k, d).
        scores: each one's score when it was picked, (k,).
        ok: False, with NaN in the arrays, after a fault under jit or vmap.
    """

    points: Array
    scores: Array
    ok: Array


@in_its_precision
def propose(
    belief: Belief,
    bounds: Region | ArrayLike,
    k: int,
    *,
    criterion: CriterionLike,
    pending: ArrayLike | None = None,
    key: Array | None = None,
) -> Proposal:
    """Pick k points of a region greedily, each by many starts and gradient steps on the criterion.

    A search's points differ from each other, and from those pending, by a thousandth of some range at least.
    IOptimal with no targets averages over 4,096 evenly spread points, and Coverage picks among them.

    Args:
        belief: a Model, a Posterior or a Process, which has a derivative in its inputs.
        bounds: a low and a high for each input, (d, 2), or a `design.Region`.
        k: the number of points, at most 4,096. It is static under jit.
        criterion: a `criteria.Criterion`, or a function (belief, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d).
        key: a JAX random key, for the starts. The same key, or none, gives the same points.

    >>> line = jlr.Model(jlr.basis.Polynomial(1))
    >>> jlr.propose(line, [[0.0, 2.0]], 1, criterion=jlr.criteria.Variance()).points.tolist()
    [[2.0]]
    """
    region = as_region(bounds)
    if as_count(k, "k", 1) > MAX_PROPOSALS:
        raise ValueError(f"Asked for {k:,} points; the limit is {MAX_PROPOSALS:,}. For more, use select on a pool.")
    if contains(component_of(belief), _has_categories):
        raise ValueError(
            "This belief has categorical inputs, and a region has none. Use select on a pool of the settings."
        )
    job = replace(as_job(belief, _as_pool(region), criterion, pending, k=k), most=k, k=k)
    if job.chance is not None:
        raise ValueError("propose takes a Constrained criterion only if that has a score. Use select on a pool.")
    proposal, status = run_program(
        _propose, (job, region, jax.random.key(0) if key is None else as_key(key)), (), work=MODERATE_WORK
    )
    status.report(name="pending")
    if is_staging():
        return replace(proposal, scores=without_derivative(proposal.scores, (job, region), UNDERIVED_SCORES))
    return proposal


def _has_categories(part: Component) -> bool:
    levels = getattr(part, "levels", ()) if part.input_schema is None else part.input_schema.levels
    return (isinstance(levels, tuple) and any(levels)) or bool(getattr(part, "categorical", ()))


def _as_pool(region: Region) -> Array | Source:
    """Points all over the region. Each comes twice, which makes them too many for a dense covariance."""
    if not is_staging():
        return Source(_AllOver(region), "bounds")
    spread = region._reference(region.bounds.dtype, evenly=True)[:SPREAD_POINTS]
    return jnp.repeat(region._placed(spread), 2, axis=0)


@pytree
class _AllOver:
    """A region's pool on the host, whose rows are made only if they are read."""

    region: Region

    @property
    def shape(self) -> tuple[int, int]:
        return 2 * SPREAD_POINTS, len(self.region.bounds)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.repeat(self.region.spread(), 2, axis=0)[rows]


@pytree
class _Climb:
    """The state of the ascent from each start."""

    points: Array
    ranks: Array
    slopes: Array
    lengths: Array


def _climbed(ranks_at: Callable[[Array], Array], region: Region, starts: Array) -> _Climb:
    """Projected gradient ascent with Barzilai–Borwein steps, in which a step that loses is tried again shorter."""

    def step(_: Array, old: _Climb) -> _Climb:
        reach = jnp.sqrt(squared_norms(old.slopes)).clip(jnp.finfo(starts.dtype).tiny)
        lengths = jnp.minimum(old.lengths, 0.2 / reach)
        points = region._shape.nearest(old.points + lengths[:, None] * old.slopes)
        ranks, pull_back = jax.vjp(ranks_at, points)
        slopes = jnp.nan_to_num(pull_back(jnp.ones_like(ranks))[0], posinf=0, neginf=0)
        curvature = ((points - old.points) * (old.slopes - slopes)).sum(1)
        guess = jnp.where(curvature > 0, squared_norms(points - old.points) / curvature, 4 * lengths.clip(max=1e30))
        new = _Climb(points, ranks, slopes, guess)
        shorter = replace(old, lengths=lengths / 4)
        gains = ranks >= old.ranks
        return jax.tree.map(lambda a, b: jnp.where(gains.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, shorter)

    unknown = jnp.full(len(starts), jnp.inf, starts.dtype)
    return lax.fori_loop(0, _STEPS, step, _Climb(starts, -unknown, jnp.zeros_like(starts), unknown))


def _search(task: Task, region: Region, spread: Array, key: Array) -> tuple[Array, Array, Status]:
    """The points in the unit cube, and their scores."""
    job, space = task.job, task.pool.space
    state, status = method_of(job).at_points(task)  # type: ignore[misc]
    # A replicate can be the best way to learn, but never to search.
    apart = _APART if job.criterion.needs_one_output else 0
    taken = jnp.full((job.k, spread.shape[1]), jnp.inf, space.dtype)
    if job.pending is not None:
        taken = jnp.concatenate([taken, region._in_cube(job.pending.x.astype(space.dtype))])

    def pick(
        carry: tuple[AtPoints, Array, Array], step: tuple[Array, Array]
    ) -> tuple[tuple[AtPoints, Array, Array], tuple[Array, Array]]:
        state, peaks, taken = carry
        number, key = step

        def ranks_at(unit: Array) -> Array:
            ranks = state.ranks(region._placed(unit))
            if not apart:
                return ranks
            is_taken = (jnp.abs(unit[:, None] - taken).max(2) < apart).any(1)
            return jnp.where(is_taken, -jnp.inf, ranks)

        # Half of the points tried are new ones anywhere, and half are near the last pick's peaks.
        chance = jax.random.uniform(key, (_TRIED, spread.shape[1] + 1), space.dtype)
        anywhere = spread[(chance[:, 0] * SPREAD_POINTS).astype(jnp.int32)]
        is_near = jnp.arange(_TRIED)[:, None] % 2 == 0
        nudges = (chance[:, 1:] - 0.5) * jnp.where(is_near, 0.3, 0.1).astype(space.dtype)
        tried = region._shape.nearest(jnp.where(is_near, jnp.resize(peaks, anywhere.shape), anywhere) + nudges)
        ranks = map_rows(ranks_at, tried, row_size=space.m)
        halves = jnp.nan_to_num(ranks, nan=-jnp.inf).reshape(-1, 2).T
        best = 2 * lax.top_k(halves, _STARTS // 2)[1] + jnp.arange(2, dtype=jnp.int32)[:, None]
        climb = _climbed(ranks_at, region, tried[best.ravel()])
        point = climb.points[climb.ranks.argmax()]
        state, score = state.after(region._placed(point[None]))
        return (state, climb.points, taken.at[number].set(point)), (score, jnp.isnan(ranks).any())

    steps = jnp.arange(job.k), jax.random.split(key, job.k)
    first: tuple[AtPoints, Array, Array] = state, spread[:_STARTS], taken
    results: tuple[Array, Array]
    (_, _, taken), results = lax.scan(pick, first, steps)
    scores, failed = results
    return taken[: job.k], scores, status.flag(failed.any() | jnp.isnan(scores).any(), Fault.REGION_POINT)


def _propose(job: Job, region: Region, key: Array) -> tuple[Proposal, Status]:
    job, region = lax.stop_gradient((job, region))
    ready = prepare(job, region.bounds.T)
    space = ready.space
    picks_among_points = method_of(job).at_points is None
    spread = region._reference(space.dtype, picks_among_points or averages_over_the_pool(job.criterion))[:SPREAD_POINTS]
    pool = HeldPool(region._placed(spread), space)
    task = ready.task(job, pool, RowAttributes.plain(len(pool)), jnp.ones(len(pool), bool))
    if picks_among_points:
        selection, status = selection_of(task)
        points, scores = spread[selection.indices], selection.scores
    else:
        points, scores, status = _search(task, region, spread, key)
    status = status.flag((region.bounds[:, 0] > region.bounds[:, 1]).any(), Fault.SETTINGS)
    return Proposal(*status.poison((region._inside(points), scores)), status.ok), status

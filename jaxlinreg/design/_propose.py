"""propose: select without a pool. The search works in the unit cube."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._greedy.api import as_job, weights_and_space
from .._greedy.engine import selection_of
from .._greedy.job import AtPoints, Job, start_from
from .._greedy.pool import Facts, HeldPool
from .._linalg.algebra import squared_norms
from .._regression.beliefs import Belief, packed
from .._runtime.chunks import map_rows
from .._runtime.devices import Axes, run
from .._runtime.inputs import as_count
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike
from ..criteria._core import CriterionLike
from ._problem import SEARCH_WORK
from ._region import SPREAD_POINTS, Region, as_region

MAX_PROPOSALS = SPREAD_POINTS
_STARTS, _STEPS, _TRIED = 32, 50, 2048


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

    IOptimal with no targets averages over 4,096 evenly spread points, and Coverage picks among them.

    Args:
        belief: a Model or a Posterior, with a basis that has a derivative in its inputs.
        bounds: a low and a high for each input, (d, 2), or a `design.Region`.
        k: the number of points, at most 4,096. It is static under jit.
        criterion: a `criteria.Criterion`, or a function (posterior, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d).
        key: a JAX random key, for the starts. The same key, or none, gives the same points.

    >>> line = jlr.Model(jlr.basis.Polynomial(1))
    >>> jlr.propose(line, [[0.0, 2.0]], 1, criterion=jlr.criteria.Variance()).points.tolist()
    [[2.0]]
    """
    region = as_region(bounds)
    if as_count(k, "k", 1) > MAX_PROPOSALS:
        raise ValueError(f"Asked for {k:,} points; the limit is {MAX_PROPOSALS:,}. For more, use select on a pool.")
    if packed(belief).basis._has_categories():
        raise ValueError(
            "This belief has categorical inputs, and a region has none. Use select on a pool of the settings."
        )
    job = replace(as_job(belief, (1, len(region.bounds)), criterion, pending), k=k)
    proposal, status = run(_propose, (job, region, jax.random.key(0) if key is None else key), (), work=SEARCH_WORK)
    status.report(name="pending")
    return proposal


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
        new, shorter, gains = (
            _Climb(points, ranks, slopes, guess),
            replace(old, lengths=lengths / 4),
            ranks >= old.ranks,
        )
        return jax.tree.map(lambda a, b: jnp.where(gains.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, shorter)

    unknown = jnp.full(len(starts), jnp.inf, starts.dtype)
    return lax.fori_loop(0, _STEPS, step, _Climb(starts, -unknown, jnp.zeros_like(starts), unknown))


def _propose(job: Job, region: Region, key: Array, *, axes: Axes) -> tuple[Proposal, Status]:
    job, region = lax.stop_gradient((job, region))
    weights, space = weights_and_space(job, region.bounds.T, axes=axes)
    spread = region._reference(space.dtype, job.criterion._needs_even_points)[:SPREAD_POINTS]
    pool, method = HeldPool(region._placed(spread), space), job.criterion._method
    if method.at_points is None:
        facts = Facts(jnp.arange(len(pool), dtype=jnp.int32), jnp.ones(len(pool), bool), None, None)
        selection, status = selection_of(job, weights, pool, facts)
        points, scores = spread[selection.indices], selection.scores
    else:
        state, status = method.at_points(job, start_from(weights, space, job.pending, axes=axes), pool)

        def pick(
            carry: tuple[AtPoints, Array], key: Array
        ) -> tuple[tuple[AtPoints, Array], tuple[Array, Array, Array]]:
            state, peaks = carry

            def ranks_at(unit: Array) -> Array:
                return state.ranks(region._placed(unit))

            # Half of the points tried are new ones anywhere, and half are near the last pick's peaks.
            chance = jax.random.uniform(key, (_TRIED, spread.shape[1] + 1), space.dtype)
            anywhere = spread[(chance[:, 0] * SPREAD_POINTS).astype(jnp.int32)]
            near = jnp.arange(_TRIED)[:, None] % 2 == 0
            nudges = (chance[:, 1:] - 0.5) * jnp.where(near, 0.3, 0.1).astype(space.dtype)
            tried = region._shape.nearest(jnp.where(near, jnp.resize(peaks, anywhere.shape), anywhere) + nudges)
            ranks = map_rows(ranks_at, tried, width=space.m)
            halves = jnp.nan_to_num(ranks, nan=-jnp.inf).reshape(-1, 2).T
            best = 2 * lax.top_k(halves, _STARTS // 2)[1] + jnp.arange(2, dtype=jnp.int32)[:, None]
            climb = _climbed(ranks_at, region, tried[best.ravel()])
            point = climb.points[climb.ranks.argmax()]
            state, score = state.after(region._placed(point[None]))
            return (state, climb.points), (point, score, jnp.isnan(ranks).any())

        points, scores, failed = lax.scan(pick, (state, spread[:_STARTS]), jax.random.split(key, job.k))[1]
        status = status.flag(failed.any() | jnp.isnan(scores).any(), Fault.REGION_POINT)
    status = status.flag((region.bounds[:, 0] > region.bounds[:, 1]).any(), Fault.SETTINGS)
    return Proposal(*status.poison((region._inside(points), scores)), status.ok), status

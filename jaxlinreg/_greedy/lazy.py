"""Lazy greedy selection on a process. Labels are just earlier picks, so a row's variance given some of them is a bound.

Every row starts from its exact mean and its variance given the first labels. The rows whose bounds are best get their
exact variances, until a whole shortlist of those beats every bound. Picks come from that shortlist for as long as they
beat the best row outside it.
"""

from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot
from .._linalg.leading import count_used
from .._regression.function_space import FunctionSpace, KernelPredictor
from .._regression.posterior_kernel import PosteriorKernel, floored
from .._regression.process import check_row_count
from .._runtime.chunks import map_rows
from .._runtime.devices import Axes, first_row, gathered, total
from .._runtime.pytree import pytree, replace
from .._runtime.status import Status
from ..criteria._core import looks_at_all_rows, rank_of
from .block import pick_a_block
from .dense import DENSE_ROWS, ByVariance, covariance_of, first_scorer, given_pending, marginals_given, select_densely
from .job import Job, Method, Task
from .loop import State, rounds
from .marginals import Marginals, Scorer, details_at, scored, scorer_among
from .picks import Picks, Rows, at, checked_variances
from .plan import SPARE, BlockPlan
from .pool import Chunk, HeldPool
from .ranking import Leader, shortlist, split_off

_FIRST_LABELS = 256
_SHORTLIST_ROWS = 1024
# Each search for the best bounds reads the whole pool, so this share of it is then brought up to date at once.
_REFRESHED_SHARE = 1 / 128


@pytree
class _Lookahead:
    """The belief's means, its covariance given the pending rows and the picks, and the criterion as they left it."""

    predictor: KernelPredictor
    kernel: PosteriorKernel
    scorer: Scorer


@pytree
class _Bounds:
    """Each row's variance is an upper bound, which is exact where it `is_fresh`."""

    marginals: Marginals
    is_fresh: Array
    lookahead: _Lookahead


def _begin(job: Job, like: HeldPool, *, room: int) -> tuple[_Lookahead, Status]:
    predictor = cast(FunctionSpace, job.belief).predictor(like.x, like.space.dtype)
    kernel, status = given_pending(predictor, job.pending, like.x, room)
    status = status.then(kernel.symmetry(predictor.sound_rows(like.x), jnp.ones(len(like), bool)))
    return _Lookahead(predictor, kernel, first_scorer(job, predictor, kernel)), status


def _exact_marginals(shared: tuple[Job, _Lookahead], chunk: Chunk) -> Marginals:
    job, lookahead = shared
    return marginals_given(job, lookahead.predictor, lookahead.kernel, chunk.x)


def _first_bounds(shared: tuple[Job, _Lookahead], chunk: Chunk) -> Marginals:
    job, predictor = shared[0], shared[1].predictor
    rows, unread = predictor.embed(chunk.x)
    products = predictor.kernel.products(rows)
    variance = predictor.kernel.first(_FIRST_LABELS).variances(rows, products[:, :_FIRST_LABELS])
    return Marginals(predictor.offsets(rows, products), variance + unread, details_at(job, chunk.x, chunk.space.dtype))


def _are_fresh(job: Job, lookahead: _Lookahead, eligible: Array) -> Array:
    is_exact = job.criterion.scores_can_rise or (job.pending is None) & (
        count_used(lookahead.kernel.strengths) <= _FIRST_LABELS
    )
    return jnp.full_like(eligible, is_exact)


def _stale_leaders(
    scorer: Scorer,
    marginals: Marginals,
    is_fresh: Array,
    rows: Rows,
    picks: Picks,
    free: Array,
    *,
    axes: Axes,
    size: int,
) -> tuple[Array, Array]:
    """The positions of the best rows that are not fresh, and whether too few fresh rows beat them all."""
    ranks = scorer.ranks(marginals, rows, picks, free)
    stale = jnp.where(is_fresh, -jnp.inf, ranks)
    rival = Leader.of(stale, rows.ids, axes)
    n_ahead = total((is_fresh & Leader(ranks, rows.ids).beats(rival)).sum(dtype=jnp.int32), axes)
    is_due = rival.exists & (n_ahead < _SHORTLIST_ROWS)
    return lax.cond(is_due, lambda: shortlist(stale, size), lambda: jnp.arange(size, dtype=jnp.int32)), is_due


def _refreshed(
    lookahead: _Lookahead, held: HeldPool, positions: Array, variance: Array, is_fresh: Array
) -> tuple[Array, Array]:
    kernel = lookahead.kernel

    def exact(x: Array) -> Array:
        rows, unread = lookahead.predictor.embed(x)
        return jnp.maximum(kernel.variances(rows), 0) + unread

    found = map_rows(exact, held.x, width=len(kernel), least=min(len(kernel) // 2, 2048))
    return variance.at[positions].set(found), is_fresh.at[positions].set(True)


def _draw(
    scorer: Scorer, marginals: Marginals, rows: Rows, picks: Picks, free: Array, *, axes: Axes, size: int
) -> tuple[Array, tuple[Rows, Array, Marginals], Leader]:
    """A shortlist's positions and what is known of its rows, and the best of all that is outside it."""
    kept, rival = split_off(scorer.ranks(marginals, rows, picks, free), rows.ids, size, axes)
    return kept, at((rows, free, marginals), kept), rival


def _pick_from(
    lookahead: _Lookahead,
    held: HeldPool,
    known: tuple[Rows, Array, Marginals],
    rival: Leader,
    picks: Picks,
    status: Status,
    *,
    axes: Axes,
    plan: BlockPlan,
) -> tuple[Picks, PosteriorKernel, Scorer, Array, Status]:
    """A block of picks. Also returns the variances that they leave to this device's part of the shortlist."""
    x, (rows, free, marginals) = gathered((held.x, known), axes)
    predictor, kernel = lookahead.predictor, lookahead.kernel
    covariance, _ = covariance_of(predictor, kernel, x, rows.noise(predictor.noise))
    state = State(picks, free, lookahead.scorer, status, jnp.bool(True))
    block = pick_a_block(ByVariance(marginals, covariance), rows, state, plan, rival, picks.count)
    is_made = jnp.arange(plan.block) < block.picks.count - picks.count
    strengths = jnp.where(is_made, kernel.strengths_for(covariance.noise[block.chosen]), 0)
    kernel, later = kernel.extended(predictor.sound_rows(x[block.chosen]), strengths, count_used(kernel.strengths))
    status = (
        replace(covariance, variance=block.drops.variance).judged(status).flag(~later.ok, later.fault, later.detail)
    )
    variance = lax.dynamic_slice_in_dim(covariance.variances(block.drops), first_row(len(held), axes), len(held))
    return block.picks, kernel, block.scorer, variance, status


def _only_these_fresh(variance: Array, positions: Array, found: Array) -> tuple[Array, Array]:
    return variance.at[positions].set(found), jnp.zeros(len(variance), bool).at[positions].set(True)


def _last_direction(kernel: PosteriorKernel) -> Array:
    return kernel.direction(count_used(kernel.strengths) - 1)


def _lowered(shared: tuple[PosteriorKernel, Array], chunk: Chunk, variance: Array) -> Array:
    kernel, direction = shared
    rows = kernel.prior.embed(chunk.x)
    lowered = variance - jnp.square(dot(kernel.products(rows), direction))
    return jnp.maximum(floored(lowered, kernel.scale * kernel.prior.variances(rows)), 0)


def _select(task: Task, plan: BlockPlan) -> State[object]:
    pool, rows, job = task.pool, task.rows, task.job
    n_devices = lax.axis_size(pool.axes)
    if len(pool) * n_devices <= DENSE_ROWS:
        return cast(State[object], select_densely(task, plan))
    check_row_count(cast(FunctionSpace, job.belief).n_rows + job.k)
    can_rise = job.criterion.scores_can_rise
    # A row whose score can rise might overtake at any pick, so then each block has one, and is applied to every row.
    plan = replace(plan, block=1 if can_rise else min(SPARE, job.k))
    size = min(1 if can_rise else _SHORTLIST_ROWS, len(pool))
    n_refreshed = min(max(int(_REFRESHED_SHARE * len(pool)), 2 * _SHORTLIST_ROWS), len(pool))

    def refresh(carry: tuple[_Bounds, Array, Array], state: State[_Bounds]) -> tuple[_Bounds, Array, Array]:
        bounds, positions, _ = carry
        marginals = bounds.marginals
        variance, is_fresh = pool.pick(
            _refreshed, bounds.lookahead, pool.take(positions), positions, marginals.variance, bounds.is_fresh
        )
        return with_leaders(_Bounds(replace(marginals, variance=variance), is_fresh, bounds.lookahead), state)

    def with_leaders(bounds: _Bounds, state: State[_Bounds]) -> tuple[_Bounds, Array, Array]:
        known = bounds.lookahead.scorer, bounds.marginals, bounds.is_fresh, rows, state.picks, state.free
        return bounds, *pool.call(_stale_leaders, *known, size=n_refreshed)

    def pick(state: State[_Bounds]) -> State[_Bounds]:
        bounds = state.own
        if not can_rise:
            bounds = pool.loop(
                lambda carry: carry[2], lambda carry: refresh(carry, state), with_leaders(bounds, state)
            )[0]
        lookahead, marginals = bounds.lookahead, bounds.marginals
        if looks_at_all_rows(job.criterion):
            lookahead = replace(
                lookahead, scorer=pool.call(scorer_among, lookahead.scorer, marginals, rows, state.picks, state.free)
            )
        kept, known, rival = pool.call(_draw, lookahead.scorer, marginals, rows, state.picks, state.free, size=size)
        picks, kernel, scorer, found, status = pool.pick(
            _pick_from, lookahead, pool.take(kept), known, rival, state.picks, state.status, plan=plan
        )
        if can_rise:
            variance, is_fresh = (
                pool.map(_lowered, (kernel, pool.call(_last_direction, kernel)), marginals.variance),
                bounds.is_fresh,
            )
        else:
            variance, is_fresh = pool.call(_only_these_fresh, marginals.variance, kept, found)
        bounds = _Bounds(
            replace(marginals, variance=variance), is_fresh, _Lookahead(lookahead.predictor, kernel, scorer)
        )
        return replace(state, picks=picks, own=bounds, status=status)

    lookahead, status = pool.pick(_begin, job, task.first_rows(64), room=job.k + plan.block)
    marginals = pool.map(_exact_marginals if can_rise else _first_bounds, (job, lookahead))
    status = pool.call(checked_variances, status, rows, task.eligible, marginals.variance)
    bounds = _Bounds(marginals, pool.call(_are_fresh, job, lookahead, task.eligible), lookahead)
    return cast(State[object], rounds(pool, rows, task.begin(bounds, status), pick))


def _scores(task: Task) -> tuple[Array, Status]:
    pool = task.pool
    lookahead, status = pool.pick(_begin, task.job, task.first_rows(64), room=0)
    marginals = pool.map(_exact_marginals, (task.job, lookahead))
    status = pool.call(checked_variances, status, task.rows, task.eligible, marginals.variance)
    return pool.call(scored, lookahead.scorer, marginals, task.rows, task.eligible), status


@pytree
class _AtPoints:
    job: Job
    lookahead: _Lookahead

    def _marginals(self, x: Array) -> Marginals:
        return marginals_given(self.job, self.lookahead.predictor, self.lookahead.kernel, x)

    def ranks(self, x: Array) -> Array:
        scorer = self.lookahead.scorer
        return rank_of(scorer.criterion, scorer.candidates(self._marginals(x), Rows.plain(len(x))))

    def after(self, x: Array) -> tuple["_AtPoints", Array]:
        predictor, kernel, scorer = self.lookahead.predictor, self.lookahead.kernel, self.lookahead.scorer
        marginals = self._marginals(x)
        strengths = kernel.strengths_for(predictor.noise)[None]
        kernel, _ = kernel.extended(predictor.embed(x)[0], strengths, count_used(kernel.strengths))
        lookahead = _Lookahead(predictor, kernel, scorer.after(marginals, Rows.plain(1), jnp.bool(True)))
        return _AtPoints(self.job, lookahead), scorer.scores(marginals, Rows.plain(1))[0]


def _at_points(task: Task) -> tuple[_AtPoints, Status]:
    lookahead, status = _begin(task.job, task.first_rows(64), room=task.job.k)
    return _AtPoints(task.job, lookahead), status


BY_LAZY_BOUNDS = Method(_scores, _select, _at_points)

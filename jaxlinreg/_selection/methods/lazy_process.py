"""Lazy greedy selection on a process. Labels are just earlier picks, so a row's variance given some of them is a bound.

Every row starts from its exact mean and its variance given the first labels. Before each block of picks, the rows whose
bounds beat a cut are given twice as many labels, again and again, until they fall below it or are exact. Picks then
come from a shortlist for as long as they beat the best bound outside it.
"""

from typing import Any, cast

import jax.numpy as jnp
from jax import Array, lax

from ..._inference.process.function_space import FunctionSpace, KernelPredictor
from ..._inference.process.posterior_kernel import PosteriorKernel, clamped_variance
from ..._inference.process.process import check_row_count
from ..._linalg.algebra import dot
from ..._linalg.leading import count_used, step_for
from ..._linalg.root import write_rows
from ..._runtime.devices import Axes, all_gather, first_row_number, max_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Status
from ...criteria._core import rank_of
from ..job import Job, Method, Task
from ..loop import LoopState, rounds
from ..picks import Picks, RowAttributes, at, checked_variances
from ..plan import SPARE, BlockPlan
from ..pools.pool import Chunk, HeldPool
from ..ranking import Leader, at_least, ranked, shortlist, split_off
from .block import pick_a_block
from .dense_process import (
    DENSE_ROWS,
    ByVariance,
    covariance_of,
    first_scorer,
    given_pending,
    marginals_given,
    select_densely,
)
from .marginals import Marginals, Scorer, scored

_SHORTLIST_ROWS = 1024
_FIRST_LABELS = 128
# Each search for bounds to tighten reads the whole pool, so it takes this share of it, in batches of this many rows.
_TIGHTENED_SHARE = 1 / 16
_BATCH = 1024


@pytree
class _Lookahead:
    """The belief's means, its covariance given the pending rows and the picks, and the criterion as they left it."""

    predictor: KernelPredictor
    kernel: PosteriorKernel
    scorer: Scorer


@pytree
class _Bounds:
    """Each row's variance is that given the rows in the first `known` slots, and so an upper bound."""

    marginals: Marginals
    known: Array
    lookahead: _Lookahead


@pytree
class _Queue:
    """The pool's ranks, and the best exact ones. The first `count` of the `positions` are to be given `level` slots."""

    ranks: Array
    exact: Array
    positions: Array
    count: Array
    level: Array
    is_due: Array


def _begin(job: Job, like: HeldPool, *, room: int, n_rows: int = 0) -> tuple[_Lookahead, Status]:
    predictor = cast(FunctionSpace, job.belief).predictor(like.x, like.space.dtype)
    kernel, status = given_pending(predictor.for_rows(n_rows), job.pending, like.x, room)
    status = status.then(kernel.symmetry(predictor.sound_rows(like.x), jnp.ones(len(like), bool)))
    return _Lookahead(predictor, kernel, first_scorer(job, predictor, kernel)), status


def _exact_marginals(shared: tuple[Job, _Lookahead], chunk: Chunk) -> Marginals:
    job, lookahead = shared
    return marginals_given(job, lookahead.predictor, lookahead.kernel, chunk.x)


def _first_bounds(shared: tuple[Job, _Lookahead], chunk: Chunk) -> Marginals:
    job, lookahead = shared
    return marginals_given(job, lookahead.predictor, lookahead.kernel.first(_FIRST_LABELS), chunk.x)


def _first_known(eligible: Array) -> Array:
    return jnp.full(len(eligible), _FIRST_LABELS, jnp.int32)


def _leaders(bounds: _Bounds, rows: RowAttributes, picks: Picks, free: Array, *, size: int) -> _Queue:
    """The best rows are made exact first, which sets the cut."""
    ranks = bounds.lookahead.scorer.ranks(bounds.marginals, rows, picks, free)
    best = shortlist(ranks, _SHORTLIST_ROWS)
    exact = jnp.full(_SHORTLIST_ROWS // 2, -jnp.inf, ranks.dtype)
    used = count_used(bounds.lookahead.kernel.sqrt_precision)
    return _Queue(
        ranks, exact, jnp.pad(best, (0, size - len(best)), "edge"), jnp.int32(len(best)), used, jnp.bool(True)
    )


def _tightened(
    lookahead: _Lookahead, held: HeldPool, marginals: Marginals, rows: RowAttributes, queue: _Queue
) -> tuple[Array, Array]:
    """The variances and the ranks of the rows in the queue."""

    def one_batch(number: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        positions = lax.dynamic_slice_in_dim(queue.positions, number * _BATCH, _BATCH)
        # A device with so few rows that the queue is as long holds them all, in their own order.
        is_whole = len(held) == len(rows.ids)
        x = held.x[positions] if is_whole else lax.dynamic_slice_in_dim(held.x, number * _BATCH, _BATCH)
        old, own_rows = at((marginals, rows), positions)
        new = replace(old, variance=jnp.minimum(lookahead.kernel.bounds(x, queue.level).clip(0), old.variance))
        ranks = rank_of(lookahead.scorer.criterion, lookahead.scorer.candidates(new, own_rows))
        return write_rows(found[0], new.variance, number * _BATCH), write_rows(found[1], ranks, number * _BATCH)

    zeros = jnp.zeros(len(held), marginals.variance.dtype)
    return lax.fori_loop(jnp.int32(0), -(-queue.count // _BATCH), one_batch, (zeros, zeros))


def _next_in_line(
    variance: Array, known: Array, queue: _Queue, found: tuple[Array, Array], sqrt_precision: Array, *, axes: Axes
) -> tuple[Array, Array, _Queue]:
    """Note what was found, and queue the rows above the cut that have been given the fewest slots."""
    size = len(queue.positions)
    used = count_used(sqrt_precision)
    is_real = (jnp.arange(size) < queue.count) & (queue.ranks[queue.positions] > -jnp.inf)
    positions = jnp.where(is_real, queue.positions, len(known))
    found_ranks = ranked(found[1], is_real)
    variance = variance.at[positions].set(found[0], mode="drop")
    known = known.at[positions].set(queue.level, mode="drop")
    ranks = queue.ranks.at[positions].set(found_ranks, mode="drop")
    newly_exact = jnp.where(queue.level >= used, found_ranks, -jnp.inf)
    exact, _ = lax.top_k(jnp.append(queue.exact, newly_exact), len(queue.exact))

    is_wanted = (known < used) & ((ranks > exact[-1]) | (at_least(ranks, exact[0]) & (ranks > -jnp.inf)))
    step = step_for(len(sqrt_precision))
    doubled = -(-2 * known.min(where=is_wanted, initial=used) // step) * step
    # A level that is near the last would cost nearly as much.
    level = jnp.where(3 * doubled > 2 * used, used, doubled)
    is_next = is_wanted & (known < level)
    count = jnp.minimum(is_next.sum(dtype=jnp.int32), size)
    waiting = jnp.flatnonzero(is_next, size=size, fill_value=len(known) - 1).astype(jnp.int32)
    return variance, known, _Queue(ranks, exact, waiting, count, level, max_over_devices(count, axes) > 0)


def _draw(
    ranks: Array, marginals: Marginals, rows: RowAttributes, free: Array, *, axes: Axes, size: int
) -> tuple[Array, tuple[RowAttributes, Array, Marginals], Leader]:
    """A shortlist's positions and what is known of its rows, and the best of all that is outside it."""
    kept, rival = split_off(ranks, rows.ids, size, axes)
    return kept, at((rows, free, marginals), kept), rival


def _pick_from(
    lookahead: _Lookahead,
    held: HeldPool,
    known: tuple[RowAttributes, Array, Marginals],
    rival: Leader,
    picks: Picks,
    status: Status,
    *,
    axes: Axes,
    plan: BlockPlan,
) -> tuple[Picks, PosteriorKernel, Scorer, Array, Status]:
    """A block of picks. Also returns the variances that they leave to this device's part of the shortlist."""
    x, (rows, free, marginals) = all_gather((held.x, known), axes)
    predictor, kernel = lookahead.predictor, lookahead.kernel
    covariance, _ = covariance_of(predictor, kernel, x, rows.noise(predictor.noise))
    state = LoopState(picks, free, lookahead.scorer, status, jnp.bool(True))
    block = pick_a_block(ByVariance(marginals, covariance), rows, state, plan, rival, picks.count)
    is_made = jnp.arange(plan.block) < block.picks.count - picks.count
    sqrt_precision = jnp.where(is_made, kernel.sqrt_precision_for(covariance.noise[block.chosen]), 0)
    kernel, later = kernel.extended(
        predictor.sound_rows(x[block.chosen]), sqrt_precision, count_used(kernel.sqrt_precision)
    )
    status = (
        replace(covariance, variance=block.downdates.variance).judged(status).flag(~later.ok, later.fault, later.detail)
    )
    variance = lax.dynamic_slice_in_dim(
        covariance.variances(block.downdates), first_row_number(len(held), axes), len(held)
    )
    return block.picks, kernel, block.scorer, variance, status


def _made_exact(
    variance: Array, known: Array, positions: Array, found: Array, sqrt_precision: Array
) -> tuple[Array, Array]:
    return variance.at[positions].set(found), known.at[positions].set(count_used(sqrt_precision))


def _last_direction(kernel: PosteriorKernel) -> Array:
    return kernel.direction(count_used(kernel.sqrt_precision) - 1)


def _lowered(shared: tuple[PosteriorKernel, Array], chunk: Chunk, variance: Array) -> Array:
    kernel, direction = shared
    rows = kernel.prior.embed(chunk.x)
    lowered = variance - jnp.square(dot(kernel.products(rows), direction))
    return jnp.maximum(clamped_variance(lowered, kernel.scale * kernel.prior.variances(rows)), 0)


def _by_bounds(task: Task, plan: BlockPlan, lookahead: _Lookahead, status: Status) -> LoopState[_Bounds]:
    pool, rows = task.pool, task.rows
    plan = replace(plan, block=min(SPARE, task.job.k))
    n_queued = _BATCH * max(int(_TIGHTENED_SHARE * len(pool)) // _BATCH, 1)

    def tighten(carry: tuple[_Bounds, _Queue]) -> tuple[_Bounds, _Queue]:
        bounds, queue = carry
        lookahead, marginals = bounds.lookahead, bounds.marginals
        found = pool.sweep(_tightened, lookahead, pool.take(queue.positions), marginals, rows, queue)
        variance, known, queue = pool.call(
            _next_in_line, marginals.variance, bounds.known, queue, found, lookahead.kernel.sqrt_precision
        )
        return _Bounds(replace(marginals, variance=variance), known, lookahead), queue

    def pick(state: LoopState[_Bounds]) -> LoopState[_Bounds]:
        queue = pool.call(_leaders, state.own, rows, state.picks, state.free, size=n_queued)
        bounds, queue = pool.loop(lambda carry: carry[1].is_due, tighten, (state.own, queue))
        lookahead, marginals = bounds.lookahead, bounds.marginals
        kept, held, rival = pool.call(_draw, queue.ranks, marginals, rows, state.free, size=_SHORTLIST_ROWS)
        picks, kernel, scorer, found, status = pool.pick(
            _pick_from, lookahead, pool.take(kept), held, rival, state.picks, state.status, plan=plan
        )
        variance, known = pool.call(_made_exact, marginals.variance, bounds.known, kept, found, kernel.sqrt_precision)
        bounds = _Bounds(replace(marginals, variance=variance), known, _Lookahead(lookahead.predictor, kernel, scorer))
        return replace(state, picks=picks, own=bounds, status=status)

    marginals = pool.map(_first_bounds, (task.job, lookahead))
    status = pool.call(checked_variances, status, rows, task.eligible, marginals.variance)
    bounds = _Bounds(marginals, pool.call(_first_known, task.eligible), lookahead)
    return rounds(pool, rows, task.begin(bounds, status), pick)


def _ranks_among(
    scorer: Scorer, marginals: Marginals, rows: RowAttributes, picks: Picks, free: Array, *, axes: Axes
) -> tuple[Scorer, Array]:
    scorer = scorer.among(marginals, rows, picks.affordable(rows, free), axes)
    return scorer, scorer.ranks(marginals, rows, picks, free)


def _by_passes(
    task: Task, plan: BlockPlan, lookahead: _Lookahead, status: Status
) -> LoopState[tuple[_Lookahead, Marginals]]:
    """A row whose score can rise might overtake at any pick, so each pick is applied to every row."""
    pool, rows = task.pool, task.rows

    def pick(state: LoopState[tuple[_Lookahead, Marginals]]) -> LoopState[tuple[_Lookahead, Marginals]]:
        lookahead, marginals = state.own
        scorer, ranks = pool.call(_ranks_among, lookahead.scorer, marginals, rows, state.picks, state.free)
        kept, held, rival = pool.call(_draw, ranks, marginals, rows, state.free, size=1)
        arguments = replace(lookahead, scorer=scorer), pool.take(kept), held, rival, state.picks, state.status
        picks, kernel, scorer, _, status = pool.pick(_pick_from, *arguments, plan=replace(plan, block=1))
        variance = pool.map(_lowered, (kernel, pool.call(_last_direction, kernel)), marginals.variance)
        own = _Lookahead(lookahead.predictor, kernel, scorer), replace(marginals, variance=variance)
        return replace(state, picks=picks, own=own, status=status)

    marginals = pool.map(_exact_marginals, (task.job, lookahead))
    status = pool.call(checked_variances, status, rows, task.eligible, marginals.variance)
    return rounds(pool, rows, task.begin((lookahead, marginals), status), pick)


def _select(task: Task, plan: BlockPlan) -> LoopState[Any]:
    job = task.job
    if len(task.pool) * lax.axis_size(task.pool.axes) <= DENSE_ROWS:
        return select_densely(task, plan)
    check_row_count(cast(FunctionSpace, job.belief).n_rows + job.k)
    lookahead, status = task.pool.pick(
        _begin, job, task.first_rows(64), room=job.k + min(SPARE, job.k), n_rows=len(task.pool)
    )
    return (_by_passes if job.criterion.scores_can_rise else _by_bounds)(task, plan, lookahead, status)


def _scores(task: Task) -> tuple[Array, Status]:
    pool = task.pool
    lookahead, status = pool.pick(_begin, task.job, task.first_rows(64), room=0, n_rows=len(pool))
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
        return rank_of(scorer.criterion, scorer.candidates(self._marginals(x), RowAttributes.plain(len(x))))

    def after(self, x: Array) -> tuple["_AtPoints", Array]:
        predictor, kernel, scorer = self.lookahead.predictor, self.lookahead.kernel, self.lookahead.scorer
        marginals = self._marginals(x)
        sqrt_precision = kernel.sqrt_precision_for(predictor.noise)[None]
        kernel, _ = kernel.extended(predictor.embed(x)[0], sqrt_precision, count_used(kernel.sqrt_precision))
        lookahead = _Lookahead(predictor, kernel, scorer.after(marginals, RowAttributes.plain(1), jnp.bool(True)))
        return _AtPoints(self.job, lookahead), scorer.scores(marginals, RowAttributes.plain(1))[0]


def _at_points(task: Task) -> tuple[_AtPoints, Status]:
    lookahead, status = _begin(task.job, task.first_rows(64), room=task.job.k)
    return _AtPoints(task.job, lookahead), status


BY_LAZY_BOUNDS = Method(_scores, _select, _at_points)

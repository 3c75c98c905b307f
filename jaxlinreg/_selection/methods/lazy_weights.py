"""Lazy greedy selection (Minoux, 1978) with nested shortlists, where a row's score depends on its own variance.

Observing a row never raises the variance anywhere, so where scores follow it an old score is an upper bound. While
the best row of a shortlist beats the best bound outside it, that row is the best of the whole pool. When it no longer
does, the level above is brought up to date with one matrix product for all the picks since, and a new shortlist is
drawn.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._linalg.algebra import dot, squared_norms
from ..._linalg.root import DenseRoot, Root, RootUpdate, write_rows, zero_after
from ..._runtime.devices import Axes, all_gather
from ..._runtime.pytree import pytree, replace, static
from ..._runtime.status import Status
from ..._runtime.types import as_leaf
from ...basis._factored import Factored, folded
from ...criteria._core import looks_at_all_rows
from ..job import Centre, Job, Method, Start, Task
from ..loop import LoopState, rounds
from ..picks import Picks, RowAttributes, at, checked_rows
from ..plan import SPARE, BlockPlan
from ..pools.feature_spaces import allowed_fall
from ..pools.pool import Chunk, HeldPool, Pool, unmixed
from ..ranking import Leader, split_off
from .block import pick_a_block
from .copies import earlier_copies
from .marginals import (
    MarginalPass,
    Marginals,
    Scorer,
    at_points,
    first_scorer,
    folded_root,
    marginals_of,
    scored,
    scorer_among,
)


@pytree
class Lookahead:
    """The belief once the picks are observed. Each lowered every row's variance by (φ · direction)².

    `observed` holds their features over their noise's deviation.
    """

    scorer: Scorer
    root: Root
    directions: Array
    observed: Array
    plan: BlockPlan = static()


@pytree
class Level:
    """The pool or a shortlist. Its variances allow for the first `applied` picks."""

    marginals: Marginals
    lookahead: Lookahead
    applied: Array

    def with_variance(self, variance: Array, applied: Array) -> "Level":
        return replace(self, marginals=replace(self.marginals, variance=variance), applied=applied)


@pytree
class _Whitened:
    """A shortlist in whitened coordinates, where a pick takes a few small products and no solve."""

    first: Marginals
    z: Array
    noise: Array

    def no_downdates(self, size: int) -> tuple[RootUpdate, Array]:
        return RootUpdate.empty(size, self.z), squared_norms(self.z)

    def marginals(self, downdates: tuple[RootUpdate, Array]) -> Marginals:
        return replace(self.first, variance=downdates[1])

    def can_observe(self, downdates: tuple[RootUpdate, Array], position: Array) -> bool:
        return True

    def observing(
        self, downdates: tuple[RootUpdate, Array], position: Array, slot: Array, is_picked: Array
    ) -> tuple[tuple[RootUpdate, Array], Marginals]:
        update, drop, variance = downdates[0].observing(self.z[position], self.noise[position], slot, is_picked)
        mean, details = at((self.first.mean, self.first.details), position[None])
        return (update, downdates[1] - jnp.square((self.z * drop).sum(1))), Marginals(mean, variance[None], details)


def _pick_a_block(
    phi: Array, rows: RowAttributes, rival: Leader | None, certain: Array, state: LoopState[Level]
) -> LoopState[Level]:
    lookahead = state.own.lookahead
    began = state.picks.count
    noise = rows.noise(lookahead.scorer.noise)
    joint = _Whitened(state.own.marginals, lookahead.root.whiten(phi), noise)
    block = pick_a_block(joint, rows, state.holding(lookahead.scorer), lookahead.plan, rival, certain)
    update = block.downdates[0]
    directions = lookahead.root.unwhiten(update.downdates)
    observed = phi[block.chosen] * lax.rsqrt(noise[block.chosen])[:, None]
    lookahead = replace(
        lookahead,
        scorer=block.scorer,
        root=lookahead.root.after(update, directions, began),
        directions=write_rows(lookahead.directions, directions, began),
        observed=write_rows(lookahead.observed, zero_after(observed, block.picks.count - began), began),
    )
    return replace(state, picks=block.picks, own=replace(state.own, lookahead=lookahead), going=block.going)


@pytree
class _Backlog:
    """The directions of the picks from `start` to `stop`, which variances do not yet allow for. Later ones are zero."""

    directions: Array
    start: Array
    stop: Array
    plan: BlockPlan = static()


def _lowered(backlog: _Backlog, chunk: Chunk, variance: Array) -> Array:
    widths = backlog.plan.widths

    def downdates(width: int, phi: Array, start: Array) -> Array:
        return squared_norms(dot(phi, lax.dynamic_slice_in_dim(backlog.directions, start, width).T))

    def apply(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, variance = carry
        # The narrowest product that holds the picks still to apply, or else the widest.
        choice = (backlog.stop - start > jnp.array(widths[:-1], jnp.int32)).sum(dtype=jnp.int32)
        drop = lax.switch(choice, [functools.partial(downdates, width) for width in widths], phi, start)
        return start + widths[-1], variance - drop

    phi = chunk.phi
    if backlog.plan.counted:
        return variance - downdates(widths[-1], phi, backlog.start)
    return lax.while_loop(lambda carry: carry[0] < backlog.stop, apply, (backlog.start, variance))[1]


def _brought_up_to_date(pool: Pool, variance: Array, backlog: _Backlog) -> Array:
    widest = backlog.plan.widths[-1]
    if not backlog.plan.counted:
        return pool.map(_lowered, backlog, variance, row_size=widest)

    def one_pass(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, variance = carry
        return start + widest, pool.map(_lowered, replace(backlog, start=start), variance)

    # Here the loop whose count depends on the data must be outside the loop over chunks.
    return pool.loop(lambda carry: carry[0] < backlog.stop, one_pass, (backlog.start, variance))[1]


def _outlook(state: LoopState[Level], rows: RowAttributes, rival: Leader | None, *, axes: Axes) -> tuple[Array, Array]:
    """Whether the best row's score can be trusted, and whether it beats the rival."""
    leader, is_trusted = state.own.lookahead.scorer.leader(state.own.marginals, rows, state.picks, state.free, axes)
    return is_trusted, leader.exists if rival is None else leader.beats(rival)


def _work_through(
    pool: HeldPool, rows: RowAttributes, rival: Leader | None, state: LoopState[Level], *, axes: Axes
) -> tuple[Picks, Lookahead]:
    """Pick a shortlist's leader, and go on while it beats the rival."""
    plan = state.own.lookahead.plan
    pool = pool.kept()

    def update(state: LoopState[Level]) -> LoopState[Level]:
        level = state.own
        count = state.picks.count
        backlog = _Backlog(level.lookahead.directions, jnp.where(state.going, level.applied, count), count, plan)
        variance = _brought_up_to_date(pool, level.marginals.variance, backlog)
        state = replace(state, own=level.with_variance(variance, count))
        is_trusted, is_ahead = _outlook(state, rows, rival, axes=axes)
        return replace(state, going=state.going & is_trusted & is_ahead)

    if pool.shortlist_size(plan) < len(pool):
        state = rounds(pool, rows, state, functools.partial(_pick_from, pool, rows, rival), update)
    else:
        pool = pool.on_every_device()
        rows, free, marginals = all_gather((rows, state.free, state.own.marginals), axes)
        state = replace(state, free=free, own=replace(state.own, marginals=marginals))
        state = rounds(pool, rows, state, functools.partial(_pick_a_block, pool.x, rows, rival, state.picks.count))
    return state.picks, state.own.lookahead


def _draw(
    state: LoopState[Level], rows: RowAttributes, rival: Leader | None, *, axes: Axes, size: int
) -> tuple[Array, tuple[RowAttributes, Array, Marginals], Leader]:
    """A shortlist's positions and what is known of its rows, and the best of all that is outside it."""
    ranks = state.own.lookahead.scorer.ranks(state.own.marginals, rows, state.picks, state.free)
    kept, outside = split_off(ranks, rows.ids, size, axes)
    return kept, at((rows, state.free, state.own.marginals), kept), outside if rival is None else rival.joined(outside)


def _pick_from(pool: Pool, rows: RowAttributes, rival: Leader | None, state: LoopState[Level]) -> LoopState[Level]:
    """Make at least one pick from rows whose marginals are up to date."""
    size = pool.shortlist_size(state.own.lookahead.plan)
    inner = state
    if size == len(pool):
        kept = as_leaf(np.arange(size), np.int32)
    else:
        kept, (rows, free, marginals), rival = pool.call(_draw, state, rows, rival, size=size)
        inner = replace(state, free=free, own=replace(state.own, marginals=marginals))
    picks, lookahead = pool.pick(_work_through, pool.take(kept), rows, rival, inner)
    return replace(state, picks=picks, own=replace(state.own, lookahead=lookahead))


def _prepare(
    job: Job, start: Start, centre: Centre, scorer: Scorer, basis: Factored | None, *, plan: BlockPlan
) -> tuple[MarginalPass, Lookahead]:
    buffer = jnp.zeros((job.k + SPARE, len(start.mean)), start.noise.dtype)
    lookahead = Lookahead(scorer, start.root.with_room(job.k, plan.block), buffer, buffer, plan)
    return MarginalPass(job, start.mean, start.root, centre).folded(basis), lookahead


def _limits(variance: Array, copies: Array | None, rows: RowAttributes, noise: Array) -> tuple[Array, Array | None]:
    """The floor and the ceiling of variances that come straight from the factor."""
    floor = variance / allowed_fall(variance.dtype)
    if copies is None:
        return floor, None
    return floor, jnp.where(copies > 0, 1.001 / (1 / variance + copies / rows.noise(noise)), jnp.inf)


def _renewed(lookahead: Lookahead, first: Root, basis: Factored | None) -> tuple[Root, Root]:
    root = lookahead.root.renewed(first, lookahead.observed)
    return root, folded_root(basis, root)


def _variances(root: Root, chunk: Chunk) -> tuple[Array, Array]:
    variance = root.variances(chunk.phi)
    return variance, variance / allowed_fall(variance.dtype)


def _folded_directions(basis: Factored, directions: Array) -> Array:
    return folded(basis, directions.T).T


def _final_status(lookahead: Lookahead, status: Status) -> Status:
    return status.then(lookahead.root.status(lookahead.observed))


def _select(task: Task, plan: BlockPlan) -> LoopState[Level]:
    pool, rows = task.pool, task.rows
    start, centre = task.centred_start()
    scorer = pool.call(first_scorer, task.job, start, centre, pool.space)
    can_rise = task.job.criterion.scores_can_rise
    is_own_shortlist = pool.shortlist_size(plan) == len(pool)
    passes, basis = unmixed(pool) if isinstance(start.root, DenseRoot) else (pool, None)
    marginal_pass, lookahead = pool.call(_prepare, task.job, start, centre, scorer, basis, plan=plan)
    first_root = lookahead.root
    # A row whose score can rise might overtake at any pick, so every shortlist ends after one.
    rival = Leader.constant(np.inf, pool.space.dtype) if can_rise and not is_own_shortlist else None

    def first_state() -> LoopState[Level]:
        marginals = passes.map(marginals_of, marginal_pass)
        copies = None if is_own_shortlist or can_rise else earlier_copies(task, marginals.variance)
        floor, ceiling = pool.call(_limits, marginals.variance, copies, rows, start.noise)
        status = pool.call(checked_rows, start.status, rows, task.eligible, marginals.variance)
        level = Level(replace(marginals, floor=floor, ceiling=ceiling), lookahead, as_leaf(0, np.int32))
        return renewed(task.begin(level, status))

    def renewed(state: LoopState[Level]) -> LoopState[Level]:
        if not looks_at_all_rows(scorer.criterion):
            return state
        lookahead = state.own.lookahead
        current = pool.call(scorer_among, lookahead.scorer, state.own.marginals, rows, state.picks, state.free)
        return replace(state, own=replace(state.own, lookahead=replace(lookahead, scorer=current)))

    def rescored(state: LoopState[Level]) -> LoopState[Level]:
        root, for_passes = pool.call(_renewed, state.own.lookahead, first_root, basis)
        variance, floor = passes.map(_variances, for_passes)
        marginals = replace(state.own.marginals, variance=variance, floor=floor)
        return replace(state, own=Level(marginals, replace(state.own.lookahead, root=root), state.picks.count))

    def lowered(state: LoopState[Level]) -> LoopState[Level]:
        directions = state.own.lookahead.directions
        if basis is not None:
            directions = pool.call(_folded_directions, basis, directions)
        backlog = _Backlog(directions, state.own.applied, state.picks.count, plan)
        variance = _brought_up_to_date(passes, state.own.marginals.variance, backlog)
        return replace(state, own=state.own.with_variance(variance, state.picks.count))

    def update(state: LoopState[Level]) -> LoopState[Level]:
        state = renewed(state)
        # A pool that is its own shortlist stops early only when digits are lost.
        if not is_own_shortlist:
            state = pool.branch(pool.call(_should_lower, state), lambda: lowered(state), lambda: state)
        is_due = state.going if is_own_shortlist else pool.call(_should_rescore, state, rows)
        return pool.branch(is_due, lambda: rescored(state), lambda: state)

    state = rounds(pool, rows, first_state(), functools.partial(_pick_from, pool, rows, rival), update)
    return replace(state, status=pool.call(_final_status, state.own.lookahead, state.status))


def _should_lower(state: LoopState[Level]) -> Array:
    """Rescoring loses no digits, so it is used whenever it costs no more."""
    return state.going & (state.picks.count - state.own.applied <= max(state.own.lookahead.root.rescoring_cost, 16))


def _should_rescore(state: LoopState[Level], rows: RowAttributes, *, axes: Axes) -> Array:
    _, is_trusted = state.own.lookahead.scorer.leader(state.own.marginals, rows, state.picks, state.free, axes)
    return state.going & ((state.own.applied < state.picks.count) | ~is_trusted)


def _scores(task: Task) -> tuple[Array, Status]:
    pool = task.pool
    start, centre = task.centred_start()
    scorer = pool.call(first_scorer, task.job, start, centre, pool.space)
    marginals = pool.map(marginals_of, MarginalPass(task.job, start.mean, start.root, centre))
    status = pool.call(checked_rows, start.status, task.rows, task.eligible, marginals.variance)
    return pool.call(scored, scorer, marginals, task.rows, task.eligible), status


BY_BOUNDS = Method(_scores, _select, at_points)

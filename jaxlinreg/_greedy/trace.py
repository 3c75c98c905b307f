"""Greedy selection for the A and I criteria, which lower trace(BS) for a fixed matrix B.

A row scores g / (noise + v), with v = φᵀSφ and g = φᵀSBSφ. That can rise after a pick, so old scores bound nothing.
Instead a shortlist proposes a block of picks, one matrix product tests them against the whole pool, and those before
the first miss are kept. They are exactly the greedy ones.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot, squared_norms
from .._linalg.root import Root, Update, only_first, put
from .._regression.beliefs import Weights
from .._runtime.devices import Axes, gathered, largest, smallest
from .._runtime.pytree import pytree, replace, static
from .._runtime.status import Status
from .copies import earlier_copies
from .job import Job, Method, Picks, Start, after_one, allowed_fall, start_from
from .plan import SPARE, Plan
from .pool import Chunk, Facts, HeldPool, Pool, Space, at
from .ranking import Leader, ranked, shortlist
from .weighting import Weighting


@pytree
class Terms:
    """v and g for some rows."""

    variance: Array
    gain: Array

    def scores(self, noise: Array) -> Array:
        return jnp.maximum(self.gain, 0) / (noise + jnp.maximum(self.variance, 0))


@pytree
class Rows:
    """What picks do not change about each row."""

    ids: Array
    noise: Array
    cost: Array | None

    def ranks(self, terms: Terms, free: Array, left: Array) -> Array:
        scores = terms.scores(self.noise)
        return ranked(scores, free) if self.cost is None else ranked(scores / self.cost, free & (self.cost <= left))


@pytree
class Progress:
    """The picks and what they have changed. `observed` holds their features over their noise's deviation."""

    picks: Picks
    root: Root
    weighting: Weighting
    observed: Array
    plan: Plan = static()
    repeats: bool = static()


@pytree
class Proposals:
    """A block of picks from a shortlist, with −inf for the unused. `left` is the budget before each.

    One lowers a whitened row z's variance by (z·drop)², and its gain by (z·drop)(z·pull).
    """

    leaders: Leader
    scores: Array
    left: Array
    chosen: Array
    update: Update
    pulls: Array


@pytree
class Block:
    """The state of the loop over proposals."""

    terms: Terms
    free: Array
    left: Array
    proposals: Proposals
    going: Array


@pytree
class Trial:
    """Proposals in the form that a pass needs: `columns` are their drops and then their pulls, on features."""

    proposals: Proposals
    columns: Array
    observed: Array
    costs: Array | None
    counted: bool = static()

    def drops(self, phi: Array) -> Terms:
        along, across = jnp.split(dot(phi, self.columns.T), 2, axis=1)
        return Terms(jnp.square(along), along * across)


def _terms_of(z: Array, root: Root, weighting: Weighting) -> Terms:
    return Terms(squared_norms(z), weighting.sizes(root, z))


def _fresh_terms(shared: tuple[Root, Weighting], chunk: Chunk) -> Terms:
    return _terms_of(shared[0].whiten(chunk.phi), *shared)


def _propose(pool: HeldPool, rows: Rows, free: Array, progress: Progress, peak: Array, *, axes: Axes) -> Trial:
    """Pick greedily inside a shortlist, whose terms are computed afresh, until rounding would blur them."""
    root, weighting, size = progress.root, progress.weighting, progress.plan.block
    phi, (rows, free) = pool.whole(), gathered((rows, free), axes)
    z = root.whiten(phi)
    first, fall = _terms_of(z, root, weighting), allowed_fall(z.dtype)

    def propose(_: Array, block: Block) -> Block:
        slot = block.proposals.leaders.exists.sum(dtype=jnp.int32)  # the loop's own counter would split a GPU's graph
        so_far, ranks = block.proposals, rows.ranks(block.terms, block.free, block.left)
        leader = Leader.of(ranks, rows.ids)
        position = (rows.ids == leader.index).argmax()
        score = block.terms.scores(rows.noise)[position]
        sharp = ~_blurred(first, block.terms, rows, ranks, leader.score).any()
        sharp &= block.terms.gain[position] * fall >= peak * block.terms.variance[position]
        really = block.going & leader.exists & (slot < progress.picks.wanted) & (sharp | (slot == 0))
        update, drop, _ = so_far.update.observing(z[position], rows.noise[position], slot, really)
        weighted = weighting.times(root, drop)
        pull = (
            2 * (weighted - dot(dot(so_far.update.drops, weighted), so_far.update.drops)) - dot(drop, weighted) * drop
        )
        along, across = (z * drop).sum(1), (z * pull).sum(1)
        proposals = Proposals(
            Leader(
                put(so_far.leaders.score, jnp.where(really, leader.score, -jnp.inf), slot),
                put(so_far.leaders.index, leader.index, slot),
            ),
            put(so_far.scores, score, slot),
            put(so_far.left, block.left, slot),
            put(so_far.chosen, position, slot),
            update,
            put(so_far.pulls, pull, slot),
        )
        return Block(
            Terms(block.terms.variance - jnp.square(along), block.terms.gain - along * across),
            block.free if progress.repeats else block.free & (rows.ids != leader.index),
            block.left if rows.cost is None else block.left - rows.cost[position],
            proposals,
            really,
        )

    numbers, update = jnp.zeros(size, z.dtype), Update.empty(size, z)
    positions = jnp.zeros(size, jnp.int32)
    empty = Proposals(Leader(numbers - jnp.inf, positions), numbers, numbers, positions, update, update.drops)
    block = Block(first, free, progress.picks.left, empty, jnp.bool(True))
    proposals = progress.plan.steps(propose, block, lambda block: block.going).proposals
    chosen = at(rows, proposals.chosen)
    columns = root.unwhiten(jnp.concatenate([proposals.update.drops, proposals.pulls]))
    return Trial(
        proposals, columns, phi[proposals.chosen] * lax.rsqrt(chosen.noise)[:, None], chosen.cost, progress.plan.counted
    )


def _blurred(first: Terms, now: Terms, rows: Rows, ranks: Array, best: Array) -> Array:
    """Whether rounding in a row's terms, which have fallen from `first`, could decide if it beats the best."""
    best_score = best if rows.cost is None else best * rows.cost
    doubt = (first.gain + best_score * first.variance) / (rows.noise + jnp.maximum(now.variance, 0))
    eps, fall = jnp.finfo(doubt.dtype).eps, allowed_fall(doubt.dtype)
    return (ranks > -jnp.inf) & (doubt > fall * best_score) & (now.scores(rows.noise) + 16 * eps * doubt > best_score)


def _tested(trial: Trial, chunk: Chunk, terms: Terms, first: Terms, rows: Rows, outside: Array) -> tuple[Array, Terms]:
    """For each row: twice the first proposal that it might beat, plus one if that is certain; and its final terms."""
    proposals, drops = trial.proposals, trial.drops(chunk.phi)
    steps = jnp.arange(len(proposals.scores), dtype=jnp.int32)
    final = Terms(terms.variance - drops.variance.sum(1), terms.gain - drops.gain.sum(1))

    def step_by_step() -> Array:
        earlier = (steps[:, None] < steps).astype(chunk.phi.dtype)
        then, old, each, free = at((first, terms, rows, outside), (slice(None), None))
        now = Terms(old.variance - dot(drops.variance, earlier), old.gain - dot(drops.gain, earlier))
        ranks = each.ranks(now, free, proposals.left)
        blurred = _blurred(then, now, each, ranks, proposals.leaders.score)
        missed = proposals.leaders.exists & (blurred | Leader(ranks, each.ids).beats(proposals.leaders))
        return jnp.where(missed, 2 * steps + ~blurred, 2 * len(steps) + 1).min(1)

    if trial.counted:
        return step_by_step(), final
    # Most chunks have no row that comes near even the weakest proposal.
    slack = 32 * jnp.finfo(terms.gain.dtype).eps
    gain = terms.gain - jnp.minimum(drops.gain, 0).sum(1) + slack * first.gain
    highest = rows.ranks(Terms(final.variance - slack * first.variance, gain), outside, proposals.left[0])
    near = (highest >= jnp.where(proposals.leaders.exists, proposals.leaders.score, jnp.inf).min()).any()
    return lax.cond(near, step_by_step, lambda: jnp.full(len(gain), 2 * len(steps) + 1, jnp.int32)), final


def _lowered(shared: tuple[Trial, Array], chunk: Chunk, terms: Terms) -> Terms:
    trial, accepted = shared
    drops, used = trial.drops(chunk.phi), jnp.arange(len(trial.observed), dtype=jnp.int32) < accepted
    return Terms(terms.variance - (drops.variance * used).sum(1), terms.gain - (drops.gain * used).sum(1))


@pytree
class Round:
    """The state of the loop over blocks. `first` are the terms when they were last computed from the factor.

    `peak` was the largest g / v then, which sizes the weighting's rounding, and
    `fresh` says that nothing has been picked since. `stale` ends the loop.
    """

    terms: Terms
    first: Terms
    free: Array
    progress: Progress
    peak: Array
    fresh: Array
    stale: Array
    going: Array


def _draw(state: Round, rows: Rows, copies: Array, *, axes: Axes, size: int) -> tuple[Array, Rows, Array, Array]:
    """A shortlist's positions, rows and free rows, and the free rows outside it."""
    ranks = rows.ranks(state.terms, state.free, state.progress.picks.left)
    # A guess, which affects speed alone: later copies are needed later.
    ranks = jnp.where(rows.ids == Leader.of(ranks, rows.ids).index, ranks, ranks / (1 + copies / 2))
    kept = shortlist(ranks, size)
    return kept, at(rows, kept), state.free[kept], state.free.at[kept].set(False)


def _commit(state: Round, rows: Rows, trial: Trial, stop: Array, *, axes: Axes) -> tuple[Round, Array, Array]:
    """Keep the proposals before the first miss. Also returns their number, and whether that was not all."""
    progress, proposals, stop = state.progress, trial.proposals, smallest(stop.min(), axes)
    made, blurred = proposals.leaders.exists.sum(dtype=jnp.int32), stop % 2 == 0
    accepted, since = jnp.minimum(jnp.maximum(stop // 2, state.fresh | ~blurred), made), progress.picks.count
    picks = progress.picks.extended(proposals.leaders.index, proposals.scores, trial.costs, accepted)
    update, size = proposals.update.first(accepted), progress.plan.block
    progress = replace(
        progress,
        picks=picks,
        root=progress.root.after(update, only_first(trial.columns[:size], accepted), since),
        weighting=progress.weighting.after(update),
        observed=put(progress.observed, only_first(trial.observed, accepted), since),
    )
    free = state.free if progress.repeats else picks.without(state.free, rows.ids, since, size)
    going = (made > 0) & (picks.wanted > 0)
    stale = blurred | ((accepted == made) & (made < size))
    state = replace(state, free=free, progress=progress, fresh=jnp.bool(False), stale=stale, going=going)
    return state, accepted, going & ~stale & (accepted < made)


@pytree
class Epoch:
    """The state of the outer loop, each turn of which computes the root and every row's terms from the factor."""

    picks: Picks
    root: Root
    observed: Array
    free: Array
    status: Status
    going: Array


def _begin(job: Job, start: Start, facts: Facts, *, axes: Axes, spare: int) -> tuple[Rows, Epoch]:
    dtype, root = start.noise.dtype, start.root.with_room(job.k, spare)
    observed = jnp.zeros((job.k + SPARE, len(start.mean)), dtype)
    epoch = Epoch(Picks.none(job, dtype), root, observed, facts.eligible, start.status, start.status.ok)
    return Rows(facts.ids, start.noise_of(facts), facts.cost), epoch


def _first_round(progress: Progress, free: Array, terms: Terms, status: Status, *, axes: Axes) -> Round:
    peak = largest(jnp.where(free & (terms.variance > 0), terms.gain / terms.variance, 0).max(), axes)
    return Round(terms, terms, free, progress, peak, jnp.bool(True), jnp.bool(False), status.ok)


def _survey(job: Job, pool: Pool, facts: Facts, root: Root) -> tuple[Weighting, Terms, Status]:
    weighting, status = job.criterion._weighting(pool, root)
    terms = pool.map(_fresh_terms, (root, weighting))
    return weighting, terms, pool.call(_checked, status, facts, terms)


def _checked(status: Status, facts: Facts, terms: Terms, *, axes: Axes) -> Status:
    return status.then(facts.check(terms.variance + terms.gain, axes))


def _scores(job: Job, weights: Weights, pool: Pool, facts: Facts) -> tuple[Array, Status]:
    start = pool.call(start_from, weights, pool.space, job.pending)
    _, terms, status = _survey(job, pool, facts, start.root)
    return terms.scores(start.noise_of(facts)), start.status.then(status)


def _renewed(epoch: Epoch, first: Root, *, axes: Axes) -> tuple[Root, Status]:
    root = epoch.root.renewed(first, epoch.observed)
    return root, epoch.status.then(root.status(epoch.observed))


def _select(job: Job, weights: Weights, pool: Pool, facts: Facts, plan: Plan) -> tuple[Picks, Status]:
    rows, first = pool.call(
        _begin, job, pool.call(start_from, weights, pool.space, job.pending), facts, spare=plan.block
    )
    size = pool.proposing_size(plan)

    def whole_round(state: Round) -> Round:
        """Nothing is outside the shortlist, so there is nothing to test."""
        trial = pool.call(_propose, pool.take(jnp.arange(size)), rows, state.free, state.progress, state.peak)
        return pool.call(_commit, state, rows, trial, jnp.full(1, 2 * plan.block + 1, jnp.int32))[0]

    def tested_round(copies: Array, state: Round) -> Round:
        kept, inner, free, outside = pool.call(_draw, state, rows, copies, size=size)
        trial, old = pool.call(_propose, pool.take(kept), inner, free, state.progress, state.peak), state.terms
        stop, final = pool.map(_tested, trial, old, state.first, rows, outside, width=2 * plan.block)
        state, accepted, partly = pool.call(_commit, state, rows, trial, stop)
        pool.announce(state.progress.picks.count)
        return replace(
            state, terms=pool.branch(partly, lambda: pool.map(_lowered, (trial, accepted), old), lambda: final)
        )

    def one_epoch(epoch: Epoch) -> Epoch:
        root, status = pool.call(_renewed, epoch, first.root)
        weighting, terms, sound = _survey(job, pool, facts, root)
        progress, status = Progress(epoch.picks, root, weighting, epoch.observed, plan, job.repeats), status.then(sound)
        step = (
            whole_round
            if size == len(pool)
            else functools.partial(tested_round, earlier_copies(pool, facts, terms.gain))
        )
        end = pool.loop(
            lambda state: state.going & ~state.stale, step, pool.call(_first_round, progress, epoch.free, terms, status)
        )
        return Epoch(end.progress.picks, end.progress.root, end.progress.observed, end.free, status, end.going)

    last = pool.loop(lambda epoch: epoch.going, one_epoch, first)
    pool.announce(last.picks.count)
    return last.picks, last.status


@pytree
class _AtPoints:
    root: Root
    weighting: Weighting
    noise: Array
    space: Space
    count: Array

    def ranks(self, x: Array) -> Array:
        return _terms_of(self.root.whiten(self.space.features(x)), self.root, self.weighting).scores(self.noise)

    def after(self, x: Array) -> tuple["_AtPoints", Array]:
        root, update = after_one(self.root, self.root.whiten(self.space.features(x)), self.noise, self.count)
        return replace(self, root=root, weighting=self.weighting.after(update), count=self.count + 1), self.ranks(x)[0]


def _at_points(job: Job, start: Start, pool: HeldPool) -> tuple[_AtPoints, Status]:
    root = start.root.with_room(job.k, 1)
    weighting, status = job.criterion._weighting(pool, root)
    return _AtPoints(root, weighting, start.noise, pool.space, jnp.int32(0)), start.status.then(status)


BY_TRACE = Method(_scores, _select, _at_points)

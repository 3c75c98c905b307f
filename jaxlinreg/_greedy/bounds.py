"""Greedy selection where a row's score depends on its own variance, with nested shortlists.

Observing a row never raises the variance anywhere, so where scores follow it an old score is an upper bound. While
the best row of a shortlist beats the best bound outside it, that row is the best of the whole pool. When it no longer
does, the level above is brought up to date with one matrix product for all the picks since, and a new shortlist is
drawn.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot, squared_norms
from .._linalg.root import Root, Update, only_first, put
from .._regression.beliefs import Weights
from .._runtime.devices import Axes, first_row, gathered, largest
from .._runtime.pytree import pytree, replace, static
from .._runtime.status import Status
from .candidates import Candidates, after_pending, after_pick, described, rank_of, score_of
from .copies import earlier_copies
from .job import Job, Method, Picks, Start, after_one, allowed_fall, start_from
from .plan import SPARE, Plan
from .pool import Chunk, Facts, HeldPool, Pool, Space, at
from .ranking import Leader, ranked, shortlist


@pytree
class Standing:
    """Where each row of a pool or a shortlist stands.

    Subtraction cannot be trusted below a row's `floor`, so there its variance counts as the floor. A copy's turn comes
    only after the copies before it are observed, and its variance is then at most its `ceiling`.
    """

    rows: Candidates
    floor: Array
    ceiling: Array | None
    free: Array
    ids: Array

    def with_variance(self, variance: Array) -> "Standing":
        return replace(self, rows=replace(self.rows, variance=variance))

    def ranks(self, criterion: Any, picks: Picks) -> Array:
        variance = jnp.maximum(self.rows.variance, self.floor)
        variance = variance if self.ceiling is None else jnp.minimum(variance, self.ceiling)
        return ranked(
            rank_of(criterion, replace(self.rows, variance=variance)), picks.open_to(self.rows.cost, self.free)
        )

    def leader(self, criterion: Any, picks: Picks, axes: Axes = ()) -> tuple[Leader, Array]:
        """The best row, and whether its score can be trusted."""
        leader = Leader.of(self.ranks(criterion, picks), self.ids, axes)
        sunk = ((self.ids == leader.index) & (self.rows.variance < self.floor)).any()
        return leader, largest(sunk.astype(jnp.int32), axes) == 0


@pytree
class Progress:
    """The picks and all that they have changed. Each lowered every row's variance by (φ · direction)².

    `observed` holds their features over their noise's deviation.
    """

    picks: Picks
    criterion: Any
    root: Root
    directions: Array
    observed: Array
    plan: Plan = static()
    repeats: bool = static()

    def may_go_on(self, standing: Standing, rival: Leader, axes: Axes = ()) -> Array:
        leader, trusted = standing.leader(self.criterion, self.picks, axes)
        return (self.picks.wanted > 0) & trusted & leader.beats(rival)


@pytree
class Level:
    """The state of a loop over a shortlist. The first round is certain of a pick."""

    variance: Array
    free: Array
    progress: Progress
    going: Array


@pytree
class Block:
    """The state of the loop over picks. `chosen` are positions in the shortlist."""

    variance: Array
    free: Array
    picks: Picks
    criterion: Any
    update: Update
    chosen: Array
    going: Array


def _pick_a_block(phi: Array, standing: Standing, rival: Leader, level: Level, certain: Array) -> Level:
    """Pick in whitened coordinates, where a pick takes a few small products and no solve."""
    progress = level.progress
    z, began, size = progress.root.whiten(phi), progress.picks.count, progress.plan.block

    def pick(_: Array, block: Block) -> Block:
        slot = block.picks.count - began  # writing at the loop's own counter would split a GPU's graph
        now = replace(standing.with_variance(block.variance), free=block.free)
        leader, trusted = now.leader(block.criterion, block.picks)
        ahead = (trusted & leader.beats(rival)) | (certain & (slot == 0) & leader.exists)
        really, position = block.going & ahead & (block.picks.wanted > 0), (now.ids == leader.index).argmax()
        row = at(standing.rows, position[None])
        update, drop, variance = block.update.observing(z[position], row.noise_variance[0], slot, really)
        row = replace(row, variance=variance[None])
        return Block(
            block.variance - jnp.square((z * drop).sum(1)),
            block.free if progress.repeats else block.free & ~(really & (now.ids == leader.index)),
            block.picks.extended(leader.index[None], score_of(block.criterion, row), row.cost, jnp.int32(really)),
            after_pick(block.criterion, row, really),
            update,
            put(block.chosen, position, slot),
            really,
        )

    unused = Update.empty(size, z), jnp.zeros(size, jnp.int32), jnp.bool(True)
    block = Block(squared_norms(z), level.free, progress.picks, progress.criterion, *unused)
    block = progress.plan.steps(pick, block, lambda block: block.going)
    directions = progress.root.unwhiten(block.update.drops)
    observed = phi[block.chosen] * lax.rsqrt(standing.rows.noise_variance[block.chosen])[:, None]
    progress = replace(
        progress,
        picks=block.picks,
        criterion=block.criterion,
        root=progress.root.after(block.update, directions, began),
        directions=put(progress.directions, directions, began),
        observed=put(progress.observed, only_first(observed, block.picks.count - began), began),
    )
    return Level(block.variance, block.free, progress, block.going & (block.picks.wanted > 0))


@pytree
class Lowering:
    """The state of a loop that applies picks to variances: those before `done` are applied."""

    done: Array
    variance: Array


def _lowered(shared: tuple[Progress, Array], chunk: Chunk, variance: Array) -> Array:
    """Apply the picks since a count. Directions past the last pick are zero."""
    progress, since = shared
    widths = progress.plan.widths

    def drops(width: int, done: Array) -> Array:
        return squared_norms(dot(chunk.phi, lax.dynamic_slice_in_dim(progress.directions, done, width).T))

    def apply(state: Lowering) -> Lowering:
        # The narrowest product that holds the picks still to apply, or else the widest.
        choice = (progress.picks.count - state.done > jnp.array(widths[:-1], jnp.int32)).sum(dtype=jnp.int32)
        drop = lax.switch(choice, [functools.partial(drops, width) for width in widths], state.done)
        return Lowering(state.done + widths[-1], state.variance - drop)

    if progress.plan.counted:
        return variance - drops(widths[-1], since)
    return lax.while_loop(lambda state: state.done < progress.picks.count, apply, Lowering(since, variance)).variance


def _brought_up_to_date(pool: Pool, variance: Array, progress: Progress, since: Array) -> Array:
    widest = progress.plan.widths[-1]
    if not progress.plan.counted:
        return pool.map(_lowered, (progress, since), variance, width=widest)

    def one_pass(state: Lowering) -> Lowering:
        return Lowering(state.done + widest, pool.map(_lowered, (progress, state.done), state.variance))

    # Here the loop whose count depends on the data must be outside the loop over chunks.
    return pool.loop(lambda state: state.done < progress.picks.count, one_pass, Lowering(since, variance)).variance


def _work_through(
    pool: HeldPool, standing: Standing, rival: Leader, progress: Progress, *, axes: Axes
) -> tuple[Array, Progress]:
    """Pick a shortlist's leader, and go on while it beats the rival. Returns which rows are still free."""
    size, began = len(pool), progress.picks.count
    if pool.shortlist_size(progress.plan) == size:
        # Every device makes the same picks from all the devices' shortlists.
        phi, standing = pool.whole(), gathered(standing, axes)

        def one_round(level: Level) -> Level:
            return _pick_a_block(phi, standing, rival, level, level.progress.picks.count == began)

    else:

        def one_round(level: Level) -> Level:
            now = replace(standing.with_variance(level.variance), free=level.free)
            free, after = _pick_from(pool, now, rival, level.progress)
            since = jnp.where(after.picks.wanted > 0, level.progress.picks.count, after.picks.count)
            variance = _brought_up_to_date(pool, level.variance, after, since)
            return Level(
                variance, free, after, after.may_go_on(replace(now.with_variance(variance), free=free), rival, axes)
            )

    level = Level(standing.rows.variance, standing.free, progress, jnp.bool(True))
    level = lax.while_loop(lambda level: level.going, one_round, level)
    free = level.free if len(level.free) == size else lax.dynamic_slice_in_dim(level.free, first_row(size, axes), size)
    return free, level.progress


def _draw(
    standing: Standing, rival: Leader, progress: Progress, *, axes: Axes, size: int
) -> tuple[Array, Standing, Leader]:
    """A shortlist's positions and standing, and the best of all that is outside it."""
    ranks = standing.ranks(progress.criterion, progress.picks)
    kept = shortlist(ranks, size)
    return kept, at(standing, kept), rival.joined(Leader.of(ranks.at[kept].set(-jnp.inf), standing.ids, axes))


def _pick_from(pool: Pool, standing: Standing, rival: Leader, progress: Progress) -> tuple[Array, Progress]:
    """Make at least one pick from rows whose standing is up to date."""
    if (size := pool.shortlist_size(progress.plan)) == len(pool):
        return pool.call(_work_through, pool.take(jnp.arange(size)), standing, rival, progress)
    kept, inner, rival = pool.call(_draw, standing, rival, progress, size=size)
    free, progress = pool.call(_work_through, pool.take(kept), inner, rival, progress)
    return standing.free.at[kept].set(free), progress


@pytree
class Round:
    """The state of the loop over the whole pool."""

    variance: Array
    floor: Array
    free: Array
    progress: Progress
    going: Array


def _survey(job: Job, weights: Weights, pool: Pool, facts: Facts) -> tuple[Start, Any, Candidates, Status]:
    """The start, the criterion after the pending rows, and every row as a first pick."""
    start = pool.call(start_from, weights, pool.space, job.pending)
    criterion = pool.call(after_pending, job, start, pool.space)
    rows = pool.map(described, (job, start), facts)
    return start, criterion, rows, pool.call(_checked, start, facts, rows)


def _checked(start: Start, facts: Facts, rows: Candidates, *, axes: Axes) -> Status:
    return start.status.then(facts.check(rows.variance, axes))


def _scores(job: Job, weights: Weights, pool: Pool, facts: Facts) -> tuple[Array, Status]:
    _, criterion, rows, status = _survey(job, weights, pool, facts)
    return pool.call(_scored, criterion, rows), status


def _scored(criterion: Any, rows: Candidates, *, axes: Axes) -> Array:
    return score_of(criterion, rows)


def _begin(
    job: Job,
    start: Start,
    criterion: Any,
    facts: Facts,
    rows: Candidates,
    copies: Array | None,
    *,
    axes: Axes,
    plan: Plan,
) -> tuple[Standing, Progress, Leader]:
    dtype, ceiling = rows.variance.dtype, None
    if copies is not None:
        ceiling = jnp.where(copies > 0, 1.001 / (1 / rows.variance + copies / rows.noise_variance), jnp.inf)
    standing = Standing(rows, rows.variance / allowed_fall(dtype), ceiling, facts.eligible, facts.ids)
    buffer, root = jnp.zeros((job.k + SPARE, len(start.mean)), dtype), start.root.with_room(job.k, plan.block)
    progress = Progress(Picks.none(job, dtype), criterion, root, buffer, buffer, plan, job.repeats)
    # A row whose score can rise might overtake at any pick, so every shortlist ends after one.
    rival = Leader(jnp.array(jnp.inf if criterion.scores_can_rise else -jnp.inf, dtype), jnp.int32(-1))
    return standing, progress, rival


def _outlook(standing: Standing, progress: Progress, *, axes: Axes) -> tuple[Array, Array]:
    """Whether a row can still be picked, and whether the best one's score can be trusted."""
    leader, trusted = standing.leader(progress.criterion, progress.picks, axes)
    return leader.exists & (progress.picks.wanted > 0), trusted


def _renewed(progress: Progress, first: Root, *, axes: Axes) -> Progress:
    return replace(progress, root=progress.root.renewed(first, progress.observed))


def _variances(root: Root, chunk: Chunk) -> Array:
    return root.variances(chunk.phi)


def _select(job: Job, weights: Weights, pool: Pool, facts: Facts, plan: Plan) -> tuple[Picks, Status]:
    start, criterion, rows, status = _survey(job, weights, pool, facts)
    small = pool.shortlist_size(plan) == len(pool)
    bounded = not small and not criterion.scores_can_rise
    copies = earlier_copies(pool, facts, rows.variance) if bounded else None
    first, progress, rival = pool.call(_begin, job, start, criterion, facts, rows, copies, plan=plan)
    fall, root = allowed_fall(pool.space.dtype), progress.root

    def standing_at(state: Round) -> Standing:
        return replace(first.with_variance(state.variance), floor=state.floor, free=state.free)

    def rescored(state: Round) -> Round:
        progress = pool.call(_renewed, state.progress, root)
        variance = pool.map(_variances, progress.root)
        return replace(state, variance=variance, floor=variance / fall, progress=progress)

    def one_round(state: Round) -> Round:
        since = state.progress.picks.count
        free, progress = _pick_from(pool, standing_at(state), rival, state.progress)
        pool.announce(progress.picks.count)
        if small:  # it stopped for good, or because digits were lost
            state = replace(state, free=free, progress=progress)
            going = pool.call(_outlook, standing_at(state), progress)[0]
            return replace(pool.branch(going, lambda: rescored(state), lambda: state), going=going)
        # Rescoring loses no digits, so it is used whenever it costs no more.
        wanted, cheaper = progress.picks.wanted > 0, progress.picks.count - since > max(root.rescoring_cost, 16)
        old = state.variance
        variance = pool.branch(wanted & ~cheaper, lambda: _brought_up_to_date(pool, old, progress, since), lambda: old)
        lowered = Round(variance, state.floor, free, progress, wanted)
        going, trusted = pool.call(_outlook, standing_at(lowered), progress)
        return replace(
            pool.branch(going & (cheaper | ~trusted), lambda: rescored(lowered), lambda: lowered), going=going
        )

    going = status.ok & pool.call(_outlook, first, progress)[0]
    state = pool.loop(
        lambda state: state.going, one_round, Round(rows.variance, first.floor, first.free, progress, going)
    )
    return state.progress.picks, pool.call(_final_status, state.progress, status)


def _final_status(progress: Progress, status: Status, *, axes: Axes) -> Status:
    return status.then(progress.root.status(progress.observed))


@pytree
class _AtPoints:
    job: Job
    start: Start
    space: Space
    count: Array

    def _rows(self, x: Array) -> tuple[Candidates, Array]:
        chunk, facts = (
            Chunk(x, self.space.features(x)),
            Facts(jnp.zeros(len(x), jnp.int32), jnp.ones(len(x), bool), None, None),
        )
        z = self.start.root.whiten(chunk.phi)
        return replace(described((self.job, self.start), chunk, facts), variance=squared_norms(z)), z

    def ranks(self, x: Array) -> Array:
        return rank_of(self.job.criterion, self._rows(x)[0])

    def after(self, x: Array) -> tuple["_AtPoints", Array]:
        (row, z), criterion = self._rows(x), self.job.criterion
        start = replace(self.start, root=after_one(self.start.root, z, self.start.noise, self.count)[0])
        job = replace(self.job, criterion=after_pick(criterion, row, jnp.bool(True)))
        return _AtPoints(job, start, self.space, self.count + 1), score_of(criterion, row)[0]


def _at_points(job: Job, start: Start, pool: HeldPool) -> tuple[_AtPoints, Status]:
    job = replace(job, criterion=after_pending(job, start, pool.space, axes=()))
    return _AtPoints(job, replace(start, root=start.root.with_room(job.k, 1)), pool.space, jnp.int32(0)), start.status


BY_BOUNDS = Method(_scores, _select, _at_points)

"""Thompson sampling: each of k draws of the weights takes its best free row.

A shortlist proposes a row for every draw, and one pass tests them. The rows that come nearest to beating a proposal
make the next shortlist, so a few passes settle them all.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot
from .._linalg.root import put
from .._regression.beliefs import Weights
from .._runtime.devices import Axes, gathered, smallest
from .._runtime.pytree import pytree, replace
from .._runtime.status import Status
from .job import Job, Method, Picks, Start, start_from
from .plan import SPARE, Plan
from .pool import Chunk, Facts, HeldPool, Pool, Space
from .ranking import Leader, ranked, shortlist


def _draws(job: Job, start: Start, *, axes: Axes, count: int) -> Array:
    """Weights, (count, m), with their sign turned so that higher is better."""
    noise = jax.random.normal(job.criterion.key, (len(start.mean), count), start.mean.dtype)
    return job.criterion._sign * (start.mean + start.root.unwhiten(noise.T))


def _values(draws: Array, chunk: Chunk) -> Array:
    return dot(chunk.phi, draws[0])


def _checked(start: Start, facts: Facts, values: Array, *, axes: Axes) -> Status:
    return start.status.then(facts.check(values, axes))


def _scores(job: Job, weights: Weights, pool: Pool, facts: Facts) -> tuple[Array, Status]:
    start = pool.call(start_from, weights, pool.space, job.pending)
    values = pool.map(_values, pool.call(_draws, job, start, count=1))
    return values, pool.call(_checked, start, facts, values)


def _hopes(shared: tuple[Job, Start], chunk: Chunk) -> Array:
    """A first guess at which rows some draw will want."""
    job, start = shared
    return job.criterion._sign * dot(chunk.phi, start.mean) + 3 * jnp.sqrt(start.root.variances(chunk.phi))


@pytree
class Round:
    """The state of the loop over passes. The first `settled` picks are certain, and `free` leaves only those out."""

    picks: Picks
    settled: Array
    free: Array
    hopes: Array


@pytree
class Block:
    """The state of the loops over draws."""

    picks: Picks
    free: Array


def _draw(state: Round, ids: Array, *, axes: Axes, size: int) -> tuple[Array, Array, Array, Array]:
    kept = shortlist(ranked(state.hopes, state.free), size)
    return kept, ids[kept], state.free[kept], state.free.at[kept].set(False)


def _propose(
    pool: HeldPool, ids: Array, free: Array, draws: Array, state: Round, *, axes: Axes, plan: Plan, repeats: bool
) -> Picks:
    phi, (ids, free), draws = pool.whole(), gathered((ids, free), axes), jnp.pad(draws, ((0, SPARE), (0, 0)))

    def one_block(block: Block) -> Block:
        values = dot(lax.dynamic_slice_in_dim(draws, block.picks.count, plan.block), phi.T)

        def pick(slot: Array, block: Block) -> Block:
            leader, really = Leader.of(ranked(values[slot], block.free), ids), block.picks.wanted > 0
            picks = block.picks.extended(leader.index[None], leader.score[None], None, jnp.int32(really))
            return Block(picks, block.free if repeats else block.free & (ids != leader.index))

        return plan.steps(pick, block, lambda block: block.picks.wanted > 0)

    start = Block(replace(state.picks, count=state.settled), free)
    return lax.while_loop(lambda block: block.picks.wanted > 0, one_block, start).picks


def _tested(shared: tuple[Array, Picks, Array], chunk: Chunk, ids: Array, outside: Array) -> tuple[Array, Array, Array]:
    """For each row: the first open draw whose proposal it beats, its value there, and its best margin in any."""
    draws, picks, settled = shared
    numbers, values = jnp.arange(len(draws), dtype=jnp.int32), dot(chunk.phi, draws.T)
    proposed = Leader(picks.scores[: len(draws)], picks.indices[: len(draws)])
    beats = outside[:, None] & (numbers >= settled) & Leader(values, ids[:, None]).beats(proposed)
    first = jnp.where(beats, numbers, len(draws)).min(1)
    margin = jnp.where(numbers >= settled, values - proposed.score, -jnp.inf).max(1)
    return first, jnp.take_along_axis(values, first[:, None], 1, mode="clip")[:, 0], margin


def _commit(
    state: Round, picks: Picks, ids: Array, first: Array, value: Array, margin: Array, *, axes: Axes, repeats: bool
) -> Round:
    settled, k = smallest(first.min(), axes), len(picks.indices) - SPARE
    # The row that the first missed draw wants must be in the next shortlist, and the other proposals should be.
    wanted = Leader.of(jnp.where(first == settled, value, -jnp.inf), ids, axes)
    proposed = ~picks.without(jnp.ones_like(state.free), ids, jnp.int32(0), k)
    top = jnp.abs(jnp.nan_to_num(margin, neginf=0)).max()
    hopes = jnp.where(ids == wanted.index, 4 * top + 1, jnp.where(proposed, 2 * top, margin))
    certain = replace(picks, indices=put(jnp.pad(picks.indices, (0, k)), jnp.full(k, -1), settled))
    return Round(picks, settled, state.free if repeats else certain.without(state.free, ids, jnp.int32(0), k), hopes)


def _select(job: Job, weights: Weights, pool: Pool, facts: Facts, plan: Plan) -> tuple[Picks, Status]:
    start = pool.call(start_from, weights, pool.space, job.pending)
    draws, hopes = pool.call(_draws, job, start, count=job.k), pool.map(_hopes, (job, start))
    status, size = pool.call(_checked, start, facts, hopes), min(max(pool.proposing_size(plan), 8 * job.k), len(pool))

    def one_round(state: Round) -> Round:
        kept, ids, free, outside = pool.call(_draw, state, facts.ids, size=size)
        picks = pool.call(_propose, pool.take(kept), ids, free, draws, state, plan=plan, repeats=job.repeats)
        if size == len(pool):
            return replace(state, picks=picks, settled=picks.count)
        found = pool.map(_tested, (draws, picks, state.settled), facts.ids, outside, width=max(job.k, pool.space.m))
        state = pool.call(_commit, state, picks, facts.ids, *found, repeats=job.repeats)
        pool.announce(state.settled)
        return state

    state = Round(Picks.none(job, pool.space.dtype), jnp.int32(0), facts.eligible, hopes)
    return pool.loop(lambda state: status.ok & (state.settled < job.k), one_round, state).picks, status


@pytree
class _AtPoints:
    draws: Array
    space: Space

    def ranks(self, x: Array) -> Array:
        return dot(self.space.features(x), self.draws[0])

    def after(self, x: Array) -> tuple["_AtPoints", Array]:
        return replace(self, draws=jnp.roll(self.draws, -1, 0)), self.ranks(x)[0]


def _at_points(job: Job, start: Start, pool: HeldPool) -> tuple[_AtPoints, Status]:
    return _AtPoints(_draws(job, start, axes=(), count=job.k), pool.space), start.status


BY_DRAWS = Method(_scores, _select, _at_points)

"""Thompson sampling (Thompson, 1933): each of k draws of the weights takes its best free row.

A shortlist proposes a row for every draw, and one pass tests them. The rows that come nearest to beating a proposal
make the next shortlist, so a few passes settle them all.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._linalg.algebra import dot
from ..._runtime.devices import Axes, all_gather, min_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Status
from ..job import Centre, Job, Method, Start, Task
from ..loop import LoopState, rounds
from ..picks import Picks, RowAttributes, at, checked_rows
from ..plan import SPARE, BlockPlan
from ..pools.feature_spaces import FeatureSpace
from ..pools.pool import Chunk, HeldPool
from ..ranking import Leader, ranked, shortlist


def _sign(job: Job) -> int:
    return -1 if job.criterion.minimize else 1


def _draws(job: Job, start: Start, *, count: int) -> Array:
    """Weights, (count, m), with their sign turned so that higher is better."""
    noise = jax.random.normal(job.criterion.key, (len(start.mean), count), start.mean.dtype)
    return _sign(job) * (start.mean + start.root.unwhiten(noise.T))


def _values(draws: Array, chunk: Chunk) -> Array:
    return dot(chunk.phi, draws[0])


def _scores(task: Task) -> tuple[Array, Status]:
    start = task.start()
    values = task.pool.map(_values, task.pool.call(_draws, task.job, start, count=1))
    return values, task.pool.call(checked_rows, start.status, task.rows, task.eligible, values)


def _first_priorities(shared: tuple[Job, Start, Centre], chunk: Chunk) -> Array:
    """A guess at which rows some draw will want."""
    job, start, centre = shared
    return _sign(job) * dot(chunk.phi - centre.features, start.mean) + 3 * jnp.sqrt(start.root.variances(chunk.phi))


def _draw(state: LoopState[Array], rows: RowAttributes, *, size: int) -> tuple[Array, RowAttributes, Array, Array]:
    """A shortlist's positions, rows and free rows, and the free rows outside it."""
    kept = shortlist(ranked(state.own, state.free), size)
    return kept, at(rows, kept), state.free[kept], state.free.at[kept].set(False)


def _propose(
    pool: HeldPool,
    rows: RowAttributes,
    free: Array,
    draws: Array,
    centre: Centre,
    picks: Picks,
    *,
    axes: Axes,
    plan: BlockPlan,
) -> Picks:
    """The picks, if there were no other rows. A draw that finds none free gets a score of −inf."""
    phi = pool.whole() - centre.features
    rows, free = all_gather((rows, free), axes)
    draws = jnp.pad(draws, ((0, SPARE), (0, 0)))

    def is_unfinished(carry: tuple[Picks, Array]) -> Array:
        return carry[0].wanted > 0

    def one_block(carry: tuple[Picks, Array]) -> tuple[Picks, Array]:
        values = dot(lax.dynamic_slice_in_dim(draws, carry[0].count, plan.block), phi.T)

        def pick(slot: Array, carry: tuple[Picks, Array]) -> tuple[Picks, Array]:
            picks, free = carry
            leader = Leader.of(ranked(values[slot], free), rows.ids)
            row = at(rows, rows.position_of(leader.index)[None])
            return picks.taking(row, leader.score, picks.wanted > 0, rows, free)

        return plan.steps(pick, carry, is_unfinished)

    return lax.while_loop(is_unfinished, one_block, (picks, free))[0]


@pytree
class _Challenge:
    """For each row: the first open draw whose proposal it beats, its value there, and its best margin in any."""

    draw: Array
    value: Array
    margin: Array


def _tested(
    shared: tuple[Array, Centre, Picks, Array], chunk: Chunk, rows: RowAttributes, outside: Array
) -> _Challenge:
    draws, centre, proposed, settled = shared
    numbers = jnp.arange(len(draws), dtype=jnp.int32)
    values = dot(chunk.phi - centre.features, draws.T)
    leaders = Leader(proposed.scores[: len(draws)], proposed.indices[: len(draws)])
    is_open = outside[:, None] & (numbers >= settled) & (numbers <= proposed.last_chance(rows)[:, None])
    first = jnp.where(is_open & Leader(values, rows.ids[:, None]).beats(leaders), numbers, len(draws)).min(1)
    margin = jnp.where((numbers >= settled) & leaders.exists, values - leaders.score, -jnp.inf).max(1)
    return _Challenge(first, jnp.take_along_axis(values, first[:, None], 1, mode="clip")[:, 0], margin)


def _settled(proposed: Picks, count: Array | int) -> Picks:
    """The first `count` proposals, less those that found no row."""
    found = (proposed.scores[: proposed.k] > -jnp.inf).sum(dtype=jnp.int32)
    return replace(proposed, count=jnp.minimum(found, count))


def _commit_all(proposed: Picks) -> Picks:
    return _settled(proposed, proposed.k)


def _commit(proposed: Picks, rows: RowAttributes, challenge: _Challenge, *, axes: Axes) -> tuple[Picks, Array]:
    """The picks before the first miss, and each row's priority for the next shortlist."""
    first_miss = min_over_devices(challenge.draw.min(), axes)
    # The row that the first missed draw wants must be in the next shortlist, and the other proposals should be.
    wanted = Leader.of(jnp.where(challenge.draw == first_miss, challenge.value, -jnp.inf), rows.ids, axes)
    is_proposed = ~proposed.without(rows, jnp.ones(len(rows.ids), bool))
    top = jnp.abs(jnp.where(jnp.isfinite(challenge.margin), challenge.margin, 0)).max()
    priority = jnp.where(rows.ids == wanted.index, 4 * top + 1, jnp.where(is_proposed, 2 * top, challenge.margin))
    return _settled(proposed, first_miss), priority


def _with_levels(picks: Picks, draws: Array, centre: Centre) -> Picks:
    return replace(picks, scores=picks.scores + jnp.pad(dot(draws, centre.features), (0, SPARE)))


def _select(task: Task, plan: BlockPlan) -> LoopState[Array]:
    pool, rows, job = task.pool, task.rows, task.job
    start, centre = task.centred_start()
    draws = pool.call(_draws, job, start, count=job.k)
    priorities = pool.map(_first_priorities, (job, start, centre))
    status = pool.call(checked_rows, start.status, rows, task.eligible, priorities)
    size = min(max(pool.proposing_size(replace(plan, proposing_share=0)), 8 * job.k), len(pool))

    def pick(state: LoopState[Array]) -> LoopState[Array]:
        kept, inner, free, outside = pool.call(_draw, state, rows, size=size)
        proposed = pool.pick(_propose, pool.take(kept), inner, free, draws, centre, state.picks, plan=plan)
        if size == len(pool):
            return replace(state, picks=pool.call(_commit_all, proposed))
        shared = draws, centre, proposed, state.picks.count
        challenge = pool.map(_tested, shared, rows, outside, row_size=max(job.k, pool.space.m))
        picks, priorities = pool.call(_commit, proposed, rows, challenge)
        return replace(state, picks=picks, own=priorities)

    state = rounds(pool, rows, task.begin(priorities, status), pick)
    return replace(state, picks=pool.call(_with_levels, state.picks, draws, centre))


@pytree
class _DrawsAtPoints:
    draws: Array
    space: FeatureSpace

    def ranks(self, x: Array) -> Array:
        return dot(self.space.features(x), self.draws[0])

    def after(self, x: Array) -> tuple["_DrawsAtPoints", Array]:
        return replace(self, draws=jnp.roll(self.draws, -1, 0)), self.ranks(x)[0]


def _at_points(task: Task) -> tuple[_DrawsAtPoints, Status]:
    start = task.start()
    return _DrawsAtPoints(_draws(task.job, start, count=task.job.k), task.pool.space), start.status


BY_DRAWS = Method(
    _scores,
    _select,
    _at_points,
    pads_picks=False,
    refuses_costs="each pick follows its own draw, so there is no score to divide by a cost",
)

"""LCMD (Holzmüller and others, 2023): the farthest row of the cluster with the largest sum of squared distances.

One matrix product gives the pool's distances from several rows that are likely to be picked soon, and those of the
last few products are kept. Picks then cost O(n) each for as long as the exact rule chooses among those rows.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import first_flagged, fold_rows, map_rows
from ..._linalg.algebra import epsilon, squared_norms
from ..._runtime.devices import Axes, all_gather, max_over_devices, sum_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ..job import Job, Method, Task
from ..loop import LoopState, rounds
from ..picks import Picks, RowAttributes, at, checked_rows
from ..plan import BlockPlan
from ..pools.feature_spaces import FeatureSpace
from ..pools.pool import Chunk, HeldPool
from ..ranking import Leader, shortlist

NEARER_ULPS = 64
_LIKELY = 32
_ROUNDS_HELD = 4
_HELD_DISTANCES = 2**26


@pytree
class Clusters:
    """Each row's squared distance from its nearest centre, and that centre's number."""

    distance: Array
    centre: Array

    def nearer(self, distance: Array, centre: Array, first: Array) -> "Clusters":
        """Move rows to a new centre. At equal distances, to rounding, the earlier centre keeps them."""
        moves = first | (distance < (1 - NEARER_ULPS * epsilon(distance)) * self.distance)
        return Clusters(jnp.where(moves, distance, self.distance), jnp.where(moves, centre, self.centre))


def _assigned(given: HeldPool | None, chunk: Chunk) -> Clusters:
    """Cluster some rows around the given inputs, or around the origin if there are none."""
    clusters = Clusters(chunk.space.norms(chunk.phi), jnp.zeros(len(chunk.phi), jnp.int32))
    if given is None:
        return clusters
    phi, x, space = lax.stop_gradient((chunk.phi, given.x, given.space))
    origin = space.features(x[:64]).mean(0)
    reach = squared_norms(phi - origin)

    def closer(clusters: Clusters, rows: Array, _: Array | None, start: Array) -> Clusters:
        distances = space.distances(phi, space.features(rows), origin, reach)
        best = distances.min(0)
        nearest = (distances <= best * (1 + NEARER_ULPS * epsilon(phi))).argmax(0).astype(jnp.int32)
        return clusters.nearer(best, start + nearest, start == 0)

    centre = fold_rows(closer, lax.stop_gradient(clusters), x, max(space.m, len(phi))).centre
    # The distance that counts is exact, and carries the derivatives.
    if len(given) <= len(phi):
        return Clusters(chunk.space.paired_distances(chunk.phi, given.whole()[centre]), centre)
    return Clusters(chunk.space.paired_distances(chunk.phi, given.space.features(given.x[centre])), centre)


def _given_centres(job: Job, space: FeatureSpace, status: Status) -> tuple[HeldPool | None, Status]:
    pending = None if job.pending is None else job.pending.x  # its padding repeats a row, which changes nothing
    parts = []
    for x, fault in ((job.criterion.labelled, Fault.EXTRA_ROW), (pending, Fault.INPUT_ROW)):
        if x is not None:
            sizes = map_rows(lambda chunk: space.norms(space.features(chunk)), x, row_size=space.m)
            status = status.flag_row(first_flagged(~jnp.isfinite(sizes)), fault)
            parts.append(job.cast_inputs(x, space.dtype))
    return HeldPool(jnp.concatenate(parts), space) if parts else None, status


def _survey(task: Task) -> tuple[Clusters, int, Status]:
    """The first clusters, and how many centres they have. The prior plays no part, so a flat one is no fault."""
    pool = task.pool
    given, status = pool.call(_given_centres, task.job, pool.space, task.status)
    clusters = pool.map(_assigned, given)
    status = pool.call(checked_rows, status, task.rows, task.eligible, clusters.distance)
    return clusters, 0 if given is None else len(given), status


def _scores(task: Task) -> tuple[Array, Status]:
    clusters, _, status = _survey(task)
    return clusters.distance, status


@pytree
class Partition:
    """The clusters, each one's sum of squared distances, and the next pick."""

    clusters: Clusters
    sums: Array
    leader: Leader


def _partition(clusters: Clusters, free: Array, ids: Array, *, axes: Axes, count: int) -> Partition:
    spread = jnp.where(free, clusters.distance, 0)
    sums = sum_over_devices(jax.ops.segment_sum(spread, clusters.centre, count, mode="promise_in_bounds"), axes)
    widest = Leader.of(sums, jnp.arange(count, dtype=jnp.int32))
    inside = free & ((clusters.centre == widest.index) | (widest.score == 0))
    return Partition(clusters, sums, Leader.of(jnp.where(inside, spread, -jnp.inf), ids, axes))


@pytree
class HeldDistances:
    """Rows that may be picked soon, with ids of −1 for none, and every row's squared distance from each."""

    rows: RowAttributes
    distances: Array


@pytree
class Cover:
    partition: Partition
    held: HeldDistances


def _likely(state: LoopState[Cover], ids: Array, *, axes: Axes, size: int) -> tuple[Array, Array]:
    """Positions of rows to hold next, and the slots of those to let go. It is a guess, which affects speed alone."""
    partition = state.own.partition
    held = state.own.held.rows.ids
    spread = jnp.where(state.free, partition.clusters.distance, 0)
    centre = partition.clusters.centre
    farthest = max_over_devices(jax.ops.segment_max(spread, centre, len(partition.sums)), axes)
    # Far rows of wide clusters.
    priority = jnp.nan_to_num(spread * (jnp.sqrt(partition.sums / partition.sums.max()) / farthest)[centre])
    priority = jnp.where(ids == partition.leader.index, 2, jnp.where(state.free, priority, -1))
    positions = jnp.where(held >= ids[0], held - ids[0], len(ids))
    kept = shortlist(priority.at[positions].set(-1, mode="drop"), size)
    worth = max_over_devices(jnp.take(priority, positions, fill_value=-2), axes).astype(jnp.float32)
    return kept, lax.top_k(-worth, len(held) // _ROUNDS_HELD)[1]


def _whole(likely: HeldPool, rows: RowAttributes, kept: Array, *, axes: Axes) -> tuple[Array, RowAttributes]:
    return likely.whole(), all_gather(at(rows, kept), axes)


def _sum_of_rows(_: None, chunk: Chunk, fresh: Array, eligible: Array) -> tuple[Array, Array]:
    return jnp.where((fresh & eligible)[:, None], chunk.phi, 0).sum(0), (fresh & eligible).sum(dtype=chunk.phi.dtype)


def _reach(origin: Array, chunk: Chunk) -> Array:
    return squared_norms(chunk.phi - origin)


def _from_likely(shared: tuple[Array, Array], chunk: Chunk, reach: Array) -> Array:
    return chunk.space.distances(chunk.phi, *shared, reach).T


def _nothing_held(rows: RowAttributes, clusters: Clusters, *, slots: int) -> HeldDistances:
    nobody = jax.tree.map(lambda leaf: jnp.full(slots, -1, leaf.dtype), rows)
    return HeldDistances(nobody, jnp.zeros((slots, len(rows.ids)), clusters.distance.dtype))


def _pick_among(
    state: LoopState[Cover],
    new: HeldDistances,
    slots: Array,
    rows: RowAttributes,
    *,
    axes: Axes,
    plan: BlockPlan,
    n_given: int,
) -> LoopState[Cover]:
    held = jax.tree.map(lambda old, fresh: old.at[slots].set(fresh.T), state.own.held, new)

    def is_held(carry: tuple[Partition, Picks, Array]) -> Array:
        partition, picks, _ = carry
        return (picks.wanted > 0) & partition.leader.exists & (held.rows.ids == partition.leader.index).any()

    def pick(_: Array, carry: tuple[Partition, Picks, Array]) -> tuple[Partition, Picks, Array]:
        partition, picks, free = carry
        is_picked = is_held(carry)
        slot = held.rows.position_of(partition.leader.index)
        centre = n_given + picks.count
        column = jnp.where(rows.ids == partition.leader.index, 0, held.distances[slot])
        clusters = partition.clusters.nearer(jnp.where(is_picked, column, jnp.inf), centre, is_picked & (centre == 0))
        picks, free = picks.taking(at(held.rows, slot[None]), partition.leader.score, is_picked, rows, free)
        return _partition(clusters, free, rows.ids, axes=axes, count=len(partition.sums)), picks, free

    plan = replace(plan, block=plan.block if plan.counted else len(held.distances))
    partition, picks, free = plan.steps(pick, (state.own.partition, state.picks, state.free), is_held)
    return replace(state, picks=picks, free=free, own=Cover(partition, held))


def _select(task: Task, plan: BlockPlan) -> LoopState[Cover]:
    pool, rows = task.pool, task.rows
    clusters, n_given, status = _survey(task)
    size = min(max(_HELD_DISTANCES // _ROUNDS_HELD // len(pool), 4), _LIKELY, len(pool))
    origin = jnp.divide(*pool.sum(_sum_of_rows, None, task.eligible))
    reach = pool.map(_reach, origin)

    def pick(state: LoopState[Cover]) -> LoopState[Cover]:
        kept, spare = pool.call(_likely, state, rows.ids, size=size)
        centres, likely = pool.call(_whole, pool.take(kept), rows, kept)
        distances = pool.map(_from_likely, (centres, origin), reach, row_size=0 if plan.counted else len(centres))
        return pool.pick(_pick_among, state, HeldDistances(likely, distances), spare, rows, plan=plan, n_given=n_given)

    partition = pool.call(_partition, clusters, task.eligible, rows.ids, count=n_given + task.job.k)
    held = pool.call(_nothing_held, rows, clusters, slots=_ROUNDS_HELD * size * lax.axis_size(pool.axes))
    return rounds(pool, rows, task.begin(Cover(partition, held), status), pick)


BY_CLUSTERS = Method(_scores, _select, refuses_costs="it chooses a cluster first, so a row's distance is not its worth")

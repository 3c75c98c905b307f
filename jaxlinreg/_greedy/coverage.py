"""LCMD selection: the farthest row of the cluster with the largest sum of squared distances.

One matrix product gives the pool's distances from several rows that are likely to be picked soon, and those of the
last few products are kept. Picks then cost O(n) each for as long as the exact rule chooses among those rows.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot, epsilon, squared_norms
from .._regression.beliefs import Weights
from .._runtime.chunks import first_flagged, fold_rows, map_rows
from .._runtime.devices import Axes, gathered, largest, total
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from .._runtime.target import Target, for_target
from .job import Job, Method, Picks, allowed_fall
from .plan import Plan
from .pool import Chunk, Facts, HeldPool, Pool, Space
from .ranking import Leader, shortlist

NEARER_ULPS = 64
_FEW_FEATURES = 8
_REPAIRED_AT_ONCE = 32
_LIKELY, _ROUNDS_HELD, _HELD_DISTANCES = 32, 4, 2**26


@pytree
class Clusters:
    """Each row's squared distance from its nearest centre, and that centre's number."""

    distance: Array
    centre: Array

    def nearer(self, distance: Array, centre: Array, first: Array) -> "Clusters":
        """Move rows to a new centre. At equal distances, to rounding, the earlier centre keeps them."""
        moves = first | (distance < (1 - NEARER_ULPS * epsilon(distance)) * self.distance)
        return Clusters(jnp.where(moves, distance, self.distance), jnp.where(moves, centre, self.centre))


def _distances(phi: Array, centres: Array, origin: Array, reach: Array) -> Array:
    """Squared distances, (c, n), with several digits however near a row is to a centre.

    `reach` is each row's squared distance from `origin`, a point among the data.
    """

    def by_differences(rows: Array) -> Array:
        return squared_norms(rows - centres[:, None])

    def by_product() -> Array:
        """Far quicker on a CPU, but it cancels. The rows that lose too many digits are done again."""
        others = centres - origin
        radii = squared_norms(others)
        distances = (dot(phi, -2 * others.T) + reach[:, None] + (radii + 2 * dot(others, origin))).T
        sizes = reach + radii[:, None] + 2 * jnp.sqrt(squared_norms(origin) * radii)[:, None]
        doubtful = (distances * allowed_fall(phi.dtype) < sizes).any(0)
        queue = jnp.flatnonzero(doubtful, size=len(phi) + _REPAIRED_AT_ONCE)

        def repair(batch: Array, distances: Array) -> Array:
            some = lax.dynamic_slice_in_dim(queue, batch * _REPAIRED_AT_ONCE, _REPAIRED_AT_ONCE)
            return distances.at[:, some].set(by_differences(phi[some]))

        return lax.fori_loop(jnp.int32(0), -(-doubtful.sum(dtype=jnp.int32) // _REPAIRED_AT_ONCE), repair, distances)

    if phi.shape[1] <= _FEW_FEATURES:
        return by_differences(phi)
    return for_target(lambda target: by_product() if target is Target.CPU else by_differences(phi))


def _assigned(given: HeldPool | None, chunk: Chunk) -> Clusters:
    """Cluster some rows around the given inputs, or around the origin if there are none."""
    clusters = Clusters(squared_norms(chunk.phi), jnp.zeros(len(chunk.phi), jnp.int32))
    if given is None:
        return clusters
    phi, x, space = lax.stop_gradient((chunk.phi, given.x, given.space))
    origin = space.features(x[:64]).mean(0)
    reach = squared_norms(phi - origin)

    def closer(clusters: Clusters, rows: Array, _: Array | None, start: Array) -> Clusters:
        distances = _distances(phi, space.features(rows), origin, reach)
        best = distances.min(0)
        nearest = (distances <= best * (1 + NEARER_ULPS * epsilon(phi))).argmax(0).astype(jnp.int32)
        return clusters.nearer(best, start + nearest, start == 0)

    centre = fold_rows(closer, lax.stop_gradient(clusters), x, max(space.m, len(phi))).centre
    # The distance that counts is exact, and carries the derivatives.
    if len(given) <= len(phi):
        return Clusters(squared_norms(chunk.phi - given.whole()[centre]), centre)
    return Clusters(squared_norms(chunk.phi - given.space.features(given.x[centre])), centre)


def _given_centres(job: Job, space: Space, status: Status, *, axes: Axes) -> tuple[HeldPool | None, Status]:
    pending = None if job.pending is None else job.pending.x  # its padding repeats a row, which changes nothing
    parts = []
    for x, fault in ((job.criterion.labelled, Fault.EXTRA_ROW), (pending, Fault.INPUT_ROW)):
        if x is not None:
            sizes = map_rows(lambda chunk: squared_norms(space.features(chunk)), x, width=space.m)
            status = status.flag_row(first_flagged(~jnp.isfinite(sizes)), fault)
            parts.append(space.basis._as_seen(x, space.dtype))
    return HeldPool(jnp.concatenate(parts), space) if parts else None, status


def _checked(status: Status, facts: Facts, clusters: Clusters, *, axes: Axes) -> Status:
    return status.then(facts.check(clusters.distance, axes))


def _survey(job: Job, weights: Weights, pool: Pool, facts: Facts) -> tuple[Clusters, int, Status]:
    """The first clusters, and how many centres they have. Only the basis matters, so a flat prior is no fault."""
    given, status = pool.call(_given_centres, job, pool.space, weights.status)
    clusters = pool.map(_assigned, given)
    return clusters, 0 if given is None else len(given), pool.call(_checked, status, facts, clusters)


def _scores(job: Job, weights: Weights, pool: Pool, facts: Facts) -> tuple[Array, Status]:
    clusters, _, status = _survey(job, weights, pool, facts)
    return clusters.distance, status


@pytree
class Round:
    """The state of both loops. `sums` are each cluster's squared distances, and `leader` is the next pick."""

    clusters: Clusters
    free: Array
    sums: Array
    leader: Leader
    picks: Picks


def _reviewed(clusters: Clusters, free: Array, picks: Picks, ids: Array, *, axes: Axes, count: int) -> Round:
    spread = jnp.where(free, clusters.distance, 0)
    sums = total(jax.ops.segment_sum(spread, clusters.centre, count, mode="promise_in_bounds"), axes)
    widest = Leader.of(sums, jnp.arange(count, dtype=jnp.int32))
    inside = free & ((clusters.centre == widest.index) | (widest.score == 0))
    return Round(clusters, free, sums, Leader.of(jnp.where(inside, spread, -jnp.inf), ids, axes), picks)


def _begin(job: Job, clusters: Clusters, facts: Facts, *, axes: Axes, n_given: int) -> Round:
    picks = Picks.none(job, clusters.distance.dtype)
    return _reviewed(clusters, facts.eligible, picks, facts.ids, axes=axes, count=n_given + job.k)


@pytree
class Held:
    """Rows that may be picked soon, or −1, and every row's squared distance from each, (len(ids), n)."""

    ids: Array
    distances: Array


def _likely(state: Round, held: Array, ids: Array, *, axes: Axes, size: int) -> tuple[Array, Array]:
    """Positions of rows to hold next, and the slots of those to let go. It is a guess, which affects speed alone."""
    spread, centre = jnp.where(state.free, state.clusters.distance, 0), state.clusters.centre
    farthest = largest(jax.ops.segment_max(spread, centre, len(state.sums)), axes)
    # Far rows of wide clusters.
    promise = jnp.nan_to_num(spread * (jnp.sqrt(state.sums / state.sums.max()) / farthest)[centre])
    promise = jnp.where(ids == state.leader.index, 2, jnp.where(state.free, promise, -1))
    positions = jnp.where(held >= ids[0], held - ids[0], len(ids))
    kept = shortlist(promise.at[positions].set(-1, mode="drop"), size)
    worth = largest(jnp.take(promise, positions, fill_value=-2), axes).astype(jnp.float32)
    return kept, lax.top_k(-worth, len(held) // _ROUNDS_HELD)[1]


def _whole(likely: HeldPool, ids: Array, kept: Array, *, axes: Axes) -> tuple[Array, Array]:
    return likely.whole(), gathered(ids[kept], axes)


def _sum_of_rows(_: None, chunk: Chunk, fresh: Array, eligible: Array) -> tuple[Array, Array]:
    return jnp.where((fresh & eligible)[:, None], chunk.phi, 0).sum(0), (fresh & eligible).sum(dtype=chunk.phi.dtype)


def _reach(origin: Array, chunk: Chunk) -> Array:
    return squared_norms(chunk.phi - origin)


def _from_likely(shared: tuple[Array, Array], chunk: Chunk, reach: Array) -> Array:
    return _distances(chunk.phi, *shared, reach).T


def _pick_among(
    state: Round,
    held: Held,
    new: Held,
    slots: Array,
    ids: Array,
    *,
    axes: Axes,
    plan: Plan,
    n_given: int,
    repeats: bool,
) -> tuple[Round, Held]:
    held = Held(held.ids.at[slots].set(new.ids), held.distances.at[slots].set(new.distances.T))

    def going(state: Round) -> Array:
        return (state.picks.wanted > 0) & (held.ids == state.leader.index).any()

    def pick(_: Array, state: Round) -> Round:
        really, leader, centre = going(state), state.leader, n_given + state.picks.count
        chosen = really & (ids == leader.index)
        column = jnp.where(chosen, 0, held.distances[(held.ids == leader.index).argmax()])
        clusters = state.clusters.nearer(jnp.where(really, column, jnp.inf), centre, really & (centre == 0))
        picks = state.picks.extended(leader.index[None], leader.score[None], None, jnp.int32(really))
        free = state.free if repeats else state.free & ~chosen
        return _reviewed(clusters, free, picks, ids, axes=axes, count=len(state.sums))

    return replace(plan, block=plan.block if plan.counted else len(held.ids)).steps(pick, state, going), held


def _select(job: Job, weights: Weights, pool: Pool, facts: Facts, plan: Plan) -> tuple[Picks, Status]:
    clusters, n_given, status = _survey(job, weights, pool, facts)
    size = min(max(_HELD_DISTANCES // _ROUNDS_HELD // len(pool), 4), _LIKELY, len(pool))
    origin = jnp.divide(*pool.sum(_sum_of_rows, None, facts.eligible))
    reach, slots = pool.map(_reach, origin), _ROUNDS_HELD * size * lax.axis_size(pool.axes)

    def going(carry: tuple[Round, Held]) -> Array:
        state, _ = carry
        return status.ok & (state.picks.wanted > 0) & state.leader.exists

    def one_round(carry: tuple[Round, Held]) -> tuple[Round, Held]:
        state, held = carry
        kept, spare = pool.call(_likely, state, held.ids, facts.ids, size=size)
        centres, likely = pool.call(_whole, pool.take(kept), facts.ids, kept)
        new = Held(likely, pool.map(_from_likely, (centres, origin), reach, width=0 if plan.counted else len(likely)))
        options = {"plan": plan, "n_given": n_given, "repeats": job.repeats}
        state, held = pool.call(_pick_among, state, held, new, spare, facts.ids, **options)
        pool.announce(state.picks.count)
        return state, held

    nothing = Held(jnp.full(slots, -1, jnp.int32), jnp.zeros((slots, len(pool)), pool.space.dtype))
    return pool.loop(going, one_round, (pool.call(_begin, job, clusters, facts, n_given=n_given), nothing))[
        0
    ].picks, status


BY_CLUSTERS = Method(_scores, _select)

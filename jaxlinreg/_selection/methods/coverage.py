"""Greedy selection for `Coverage`, by LCMD: largest cluster, maximum distance (Holzmüller and others, 2023).

The *centres* are the labelled rows, the pending rows and the picks so far. Each row of the pool belongs to the
*cluster* of its nearest centre in feature space. The next pick is the farthest row of the cluster whose squared
distances have the largest sum, and it then becomes a centre. If there is no centre yet, the first pick is the row
farthest from φ = 0. Every distance here is a squared one.

A pick needs every row's distance from it, and a pass over the pool for each pick would be slow. So each round guesses
several rows that are likely to be picked soon, and one matrix product gives the pool's distances from them all. The
distances from the last few rounds' rows are *cached*. Picks then cost O(n) each, for as long as the exact rule chooses
a cached row. A wrong guess costs only time.

The pool has n rows of m features φ. A row is *eligible* if the caller's mask allows it, and *free* if the earlier picks
and the groups' quotas do too. `rows` holds rows' attributes, and `ids` their indices in the whole pool. A `BestRow` is
an argmax, whose `rank` is the maximum: a row's distance, or a cluster's sum. `pool.call` supplies a step's `axes`.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import first_flagged, fold_rows, map_rows
from ..._linalg.algebra import epsilon, squared_norms
from ..._runtime.devices import Axes, all_gather, max_over_devices, sum_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ..job import Method, PoolProblem, SelectionJob
from ..loop import LoopState, run_rounds
from ..picks import Picks, RowAttributes, flag_bad_rows, rows_at
from ..plan import BlockPlan
from ..pools.feature_spaces import FeatureSpace
from ..pools.pool import Chunk, HeldPool
from ..ranking import BestRow, shortlist

# These sizes and margins are empirical.
# A later centre takes a row only if it is nearer by a relative margin of this many machine epsilons.
_NEARER_ULPS = 64
# In each round, each device guesses as many rows as the cache can hold, but between these two numbers.
_MOST_GUESSES = 32
_LEAST_GUESSES = 4
# The cache has room for the guesses of this many rounds, and should hold no more than this many distances.
_CACHED_ROUNDS = 4
_CACHED_DISTANCES = 2**26
# A matrix product gives ‖a − b‖² as ‖a‖² − 2a·b + ‖b‖², which loses digits unless a and b are measured from a nearby
# *origin*. For the first clusters, that is the mean of this many of the first centres.
_ROWS_FOR_ORIGIN = 64


@pytree
class _Clusters:
    """Each row's distance from its nearest centre, (n,), and that centre's number, (n,).

    Centres are numbered from 0: the labelled rows, then the pending ones, then the picks.
    """

    distance: Array
    centre: Array

    def with_centre(self, distance: Array, centre: Array, is_first: Array) -> "_Clusters":
        """Move to a new centre the rows that are nearer to it, by these distances.

        If it `is_first`, so that there was no centre before, it takes all the rows.
        """
        moves = is_first | (distance < (1 - _NEARER_ULPS * epsilon(distance)) * self.distance)
        return _Clusters(jnp.where(moves, distance, self.distance), jnp.where(moves, centre, self.centre))


@pytree
class _Partition:
    """The pool's clusters, and the pick that the LCMD rule makes from them.

    Attributes:
        clusters: each row's centre, and its distance from it.
        sums: the sum of the distances of each cluster's free rows, with zero for the centres still to come.
        next_pick: the row that the rule chooses, whose rank is its distance.
    """

    clusters: _Clusters
    sums: Array
    next_pick: BestRow


@pytree
class _DistanceCache:
    """Rows that may be picked soon, and the pool's distances from them.

    Attributes:
        rows: the attributes of the row in each slot, (slots,). An empty slot has an index of −1.
        distances: the distance of every row of the pool from each of those rows, (slots, n).
    """

    rows: RowAttributes
    distances: Array


@pytree
class _CoverageState:
    """The method's state: the clusters so far, and the cached distances."""

    partition: _Partition
    cache: _DistanceCache


class CoverageMethod(Method):
    """Greedy selection by LCMD. It needs only distances, so it serves a basis and a kernel alike."""

    # A pick depends on the whole pool's clusters, so `propose` cannot ascend a score, and costs do not apply.
    has_lookahead = False
    reason_to_refuse_costs = "it chooses a cluster first, so a row's distance is not its worth"

    def scores(self, problem: PoolProblem) -> tuple[Array, Status]:
        """Return each row's distance from its nearest centre before any pick, and the first fault."""
        clusters, _, status = _first_clusters(problem)
        return clusters.distance, status

    def select(self, problem: PoolProblem, plan: BlockPlan) -> tuple[Picks, Status]:
        """Pick in rounds, each of which caches the distances from some guesses and then picks while it can."""
        pool, rows = problem.pool, problem.rows
        clusters, n_first_centres, status = _first_clusters(problem)
        n_that_fit = _CACHED_DISTANCES // _CACHED_ROUNDS // len(pool)
        n_guesses = min(max(n_that_fit, _LEAST_GUESSES), _MOST_GUESSES, len(pool))
        # Distances by a matrix product lose the fewest digits if the origin is the eligible rows' mean.
        feature_sum, n_eligible = pool.sum(_sum_and_count, None, problem.eligible)
        origin = jnp.divide(feature_sum, n_eligible)
        from_origin = pool.map(_distances_from_origin, origin)

        def pick(state: LoopState[_CoverageState]) -> LoopState[_CoverageState]:
            positions, slots = pool.call(_guess_next_picks, state, rows.ids, size=n_guesses)
            phi, guessed_rows = pool.call(_gather_guesses, pool.take(positions), rows, positions)
            # `row_size` is how many numbers the pass holds for each row. On a CPU that is one for each guess. A GPU,
            # whose plan has counted loops, forms the differences of all m features, and 0 stands for m.
            row_size = 0 if plan.has_counted_loops else len(phi)
            distances = pool.map(_distances_from_guesses, (phi, origin), from_origin, row_size=row_size)
            arguments = state, guessed_rows, distances, slots, rows
            return pool.call_optimised(_pick_while_cached, *arguments, plan=plan, n_first_centres=n_first_centres)

        n_centres = n_first_centres + problem.job.capacity
        partition = pool.call(_partition, clusters, problem.eligible, rows.ids, n_centres=n_centres)
        cache = pool.call(_empty_cache, rows, clusters, n_slots=_CACHED_ROUNDS * n_guesses * lax.axis_size(pool.axes))
        state = run_rounds(pool, rows, problem.first_loop_state(_CoverageState(partition, cache), status), pick)
        return state.picks, state.status


def _first_clusters(problem: PoolProblem) -> tuple[_Clusters, int, Status]:
    """Return the clusters before any pick, their number of centres, and the first fault.

    The prior plays no part, so a flat prior is not an error.
    """
    pool = problem.pool
    centres, status = pool.call(_first_centres, problem.job, pool.space, problem.status)
    clusters = pool.map(_assign_to_centres, centres)
    status = pool.call(flag_bad_rows, status, problem.rows, problem.eligible, clusters.distance)
    return clusters, 0 if centres is None else len(centres), status


def _first_centres(job: SelectionJob, space: FeatureSpace, status: Status) -> tuple[HeldPool | None, Status]:
    """Return the labelled and the pending rows as one pool, or None if there are none, and flag a non-finite row."""
    pending = None if job.pending is None else job.pending.x  # Its padding repeats a row, which changes nothing.
    parts = []
    for x, fault in ((job.criterion.labelled, Fault.CRITERION_INPUT_ROW), (pending, Fault.INPUT_ROW)):
        if x is not None:
            squared_lengths = map_rows(lambda rows: space.squared_lengths(space.features(rows)), x, row_size=space.m)
            status = status.flag_row(first_flagged(~jnp.isfinite(squared_lengths)), fault)
            parts.append(job.cast_inputs(x, space.dtype))
    if not parts:
        return None, status
    return HeldPool(jnp.concatenate(parts), space), status


def _assign_to_centres(centres: HeldPool | None, chunk: Chunk) -> _Clusters:
    """Cluster a chunk of rows around these centres. If there are none, the distances are from φ = 0."""
    clusters = _Clusters(chunk.space.squared_lengths(chunk.phi), jnp.zeros(len(chunk.phi), jnp.int32))
    if centres is None:
        return clusters
    phi, centre_inputs, space = lax.stop_gradient((chunk.phi, centres.x, centres.space))
    origin = space.features(centre_inputs[:_ROWS_FOR_ORIGIN]).mean(0)
    from_origin = squared_norms(phi - origin)

    def try_more_centres(clusters: _Clusters, inputs: Array, _: Array | None, start: Array) -> _Clusters:
        """Try a chunk of centres, whose first has the number `start`. Near ties go to the earliest."""
        distances = space.distances(phi, space.features(inputs), origin, from_origin)
        least = distances.min(0)
        nearest = (distances <= least * (1 + _NEARER_ULPS * epsilon(phi))).argmax(0).astype(jnp.int32)
        return clusters.with_centre(least, start + nearest, is_first=start == 0)

    row_size = max(space.m, len(phi))
    centre = fold_rows(try_more_centres, lax.stop_gradient(clusters), centre_inputs, row_size).centre
    # The distance from the chosen centre is computed again, exactly and with its derivatives. Both branches give the
    # same features, from whichever are fewer: all the centres, or one centre for each row.
    if len(centres) <= len(phi):
        centre_features = centres.gathered_features()[centre]
    else:
        centre_features = centres.space.features(centres.x[centre])
    return _Clusters(chunk.space.paired_distances(chunk.phi, centre_features), centre)


def _partition(clusters: _Clusters, free: Array, ids: Array, *, axes: Axes, n_centres: int) -> _Partition:
    """Apply the rule: sum each cluster's distances, and find the farthest free row of the one with the largest sum."""
    distance = jnp.where(free, clusters.distance, 0)
    sums = sum_over_devices(jax.ops.segment_sum(distance, clusters.centre, n_centres, mode="promise_in_bounds"), axes)
    largest = BestRow.of(sums, jnp.arange(n_centres, dtype=jnp.int32))
    # If every free row lies on a centre, any of them will do.
    is_candidate = free & ((clusters.centre == largest.index) | (largest.rank == 0))
    return _Partition(clusters, sums, BestRow.of(jnp.where(is_candidate, distance, -jnp.inf), ids, axes))


def _sum_and_count(_: None, chunk: Chunk, is_counted: Array, eligible: Array) -> tuple[Array, Array]:
    """Return the sum of the features of a chunk's eligible rows, and their number."""
    is_used = is_counted & eligible
    return jnp.where(is_used[:, None], chunk.phi, 0).sum(0), is_used.sum(dtype=chunk.phi.dtype)


def _distances_from_origin(origin: Array, chunk: Chunk) -> Array:
    return squared_norms(chunk.phi - origin)


def _empty_cache(rows: RowAttributes, clusters: _Clusters, *, n_slots: int) -> _DistanceCache:
    """Return a cache of empty slots. `rows` and `clusters` give only its types and the size of the pool."""
    no_rows = jax.tree.map(lambda leaf: jnp.full(n_slots, -1, leaf.dtype), rows)
    return _DistanceCache(no_rows, jnp.zeros((n_slots, len(rows.ids)), clusters.distance.dtype))


def _guess_next_picks(state: LoopState[_CoverageState], ids: Array, *, axes: Axes, size: int) -> tuple[Array, Array]:
    """Return the positions of this device's `size` rows to cache next, and the slots that every device's go into.

    One device's rows include the next pick, unless it is cached already. The other rows are guesses. The slots are
    those whose present rows have the lowest priority, and those rows are evicted.
    """
    partition = state.method_state.partition
    cached_ids = state.method_state.cache.rows.ids
    distance = jnp.where(state.free, partition.clusters.distance, 0)
    centre = partition.clusters.centre
    farthest = max_over_devices(jax.ops.segment_max(distance, centre, len(partition.sums)), axes)
    # A free row's priority is (distance / its cluster's farthest) · √(its cluster's sum / the largest sum), from 0
    # to 1. The next pick has 2, a row that is not free has −1, and an empty slot has −2.
    priority = jnp.nan_to_num(distance * (jnp.sqrt(partition.sums / partition.sums.max()) / farthest)[centre])
    priority = jnp.where(ids == partition.next_pick.index, 2, jnp.where(state.free, priority, -1))
    # A device's indices are consecutive. An empty slot, or another device's row, gets an out-of-range position.
    cached_positions = jnp.where(cached_ids >= ids[0], cached_ids - ids[0], len(ids))
    uncached_priority = priority.at[cached_positions].set(-1, mode="drop")
    guesses = shortlist(uncached_priority, size)
    cached_priority = max_over_devices(jnp.take(priority, cached_positions, fill_value=-2), axes).astype(jnp.float32)
    _, evicted_slots = lax.top_k(-cached_priority, len(cached_ids) // _CACHED_ROUNDS)
    return guesses, evicted_slots


def _gather_guesses(
    guesses: HeldPool, rows: RowAttributes, positions: Array, *, axes: Axes
) -> tuple[Array, RowAttributes]:
    """Return the features and the attributes of every device's guesses."""
    return guesses.gathered_features(), all_gather(rows_at(rows, positions), axes)


def _distances_from_guesses(shared: tuple[Array, Array], chunk: Chunk, from_origin: Array) -> Array:
    """Return a chunk's distances from the guessed rows, (n, guesses). `shared` has their features, and the origin."""
    guesses, origin = shared
    return chunk.space.distances(chunk.phi, guesses, origin, from_origin).T


def _pick_while_cached(
    state: LoopState[_CoverageState],
    guessed_rows: RowAttributes,
    distances: Array,
    slots: Array,
    rows: RowAttributes,
    *,
    axes: Axes,
    plan: BlockPlan,
    n_first_centres: int,
) -> LoopState[_CoverageState]:
    """Put the guesses and their distances, (n, guesses), in these slots. Then pick while the next pick is cached.

    A round makes at most `plan.block_size` picks, or on a CPU at most as many as the cache has slots.
    """
    cache = jax.tree.map(
        lambda cached, new: cached.at[slots].set(new),
        state.method_state.cache,
        _DistanceCache(guessed_rows, distances.T),
    )

    def can_pick_next(carry: tuple[_Partition, Picks, Array]) -> Array:
        partition, picks, _ = carry
        return picks.wants_more & partition.next_pick.exists & (cache.rows.ids == partition.next_pick.index).any()

    def pick(_: Array, carry: tuple[_Partition, Picks, Array]) -> tuple[_Partition, Picks, Array]:
        partition, picks, free = carry
        is_picked = can_pick_next(carry)  # A counted loop goes on after this is False, and must then change nothing.
        slot = cache.rows.position_of(partition.next_pick.index)
        centre = n_first_centres + picks.count
        from_pick = jnp.where(rows.ids == partition.next_pick.index, 0, cache.distances[slot])
        is_first_centre = is_picked & (centre == 0)
        clusters = partition.clusters.with_centre(jnp.where(is_picked, from_pick, jnp.inf), centre, is_first_centre)
        row = rows_at(cache.rows, slot[None])
        picks, free = picks.with_one_more(row, partition.next_pick.rank, is_picked, rows, free)
        return _partition(clusters, free, rows.ids, axes=axes, n_centres=len(partition.sums)), picks, free

    if not plan.has_counted_loops:
        # A CPU's loop that can stop early may as well have room to use the whole cache.
        plan = replace(plan, block_size=len(cache.distances))
    partition, picks, free = plan.run_block(
        pick, (state.method_state.partition, state.picks, state.free), can_pick_next
    )
    return replace(state, picks=picks, free=free, method_state=_CoverageState(partition, cache))

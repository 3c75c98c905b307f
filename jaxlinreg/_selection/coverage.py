"""LCMD selection: the farthest row of the cluster with the largest sum of squared distances.

One matrix product gives the pool's distances from several rows that are likely to be picked soon. Picks then cost
O(n) each for as long as the exact rule chooses among those rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base.chunks import first_flagged, fold_rows, map_rows, sum_rows
from .._base.devices import gathered, largest, total
from .._base.linalg import dot, epsilon, squared_norms
from .._base.pytree import pytree
from .._base.status import Fault, Status
from .pool import Picks, Pool
from .ranking import Leader, shortlist

LIKELY = 32
NEARER_ULPS = 64


@pytree
class Clusters:
    """Each row's squared distance from its nearest centre, and that centre's number."""

    distance: Array
    centre: Array

    def nearer(self, distance: Array, centre: Array, first: Any) -> "Clusters":
        """Move rows to a new centre. At equal distances, to rounding, the earlier centre keeps them."""
        moves = first | (distance < (1 - NEARER_ULPS * epsilon(distance)) * self.distance)
        return Clusters(jnp.where(moves, distance, self.distance), jnp.where(moves, centre, self.centre))


def _distances(phi: Array, centres: Array, origin: Array) -> Array:
    """Squared distances (n, c), expanded about an origin inside the data. What is all rounding becomes zero."""
    phi, centres = phi - origin, centres - origin
    sizes = squared_norms(phi)[:, None] + squared_norms(centres)
    distances = sizes - 2 * dot(phi, centres.T)
    return jnp.where(distances <= 8 * epsilon(phi) * sizes, 0, distances)


def first_clusters(pool: Pool, given: Array | None) -> tuple[Clusters, Array, Status]:
    """Cluster the pool around the given inputs. Also returns the pool's mean, the origin for distances."""

    def terms(chunk: tuple[Array, Array], fresh: Array | None) -> Any:
        used = chunk[1] if fresh is None else chunk[1] & fresh
        phi = pool.features(chunk[0])
        return (jnp.where(used[:, None], phi, 0).sum(0), used.sum(dtype=pool.dtype)), used & ~jnp.isfinite(phi).all(1)

    (sums, count), bad_row = sum_rows(terms, (pool.x, pool.eligible), pool.m, pool.axes)
    origin, status = lax.stop_gradient(sums / count), Status.clean(pool.dtype).flag_row(bad_row, Fault.POOL_ROW)

    def assign(phi: Array) -> Clusters:
        def closer(clusters: Clusters, chunk: Array, _: Any, start: Array) -> Clusters:
            distances = _distances(phi, pool.features(chunk), origin)
            best = distances.min(1, keepdims=True)
            nearest = (distances <= best * (1 + NEARER_ULPS * epsilon(phi))).argmax(1).astype(jnp.int32)
            return clusters.nearer(best[:, 0], start + nearest, start == 0)

        alone = Clusters(squared_norms(phi), jnp.zeros(len(phi), jnp.int32))
        return alone if given is None else fold_rows(closer, alone, given, max(pool.m, len(phi)))

    if given is not None:
        sizes = map_rows(lambda chunk: squared_norms(pool.features(chunk)), given, width=pool.m)
        status = status.flag_row(first_flagged(~jnp.isfinite(sizes)), Fault.EXTRA_ROW)
    clusters = pool.map(assign)
    return clusters, origin, status.then(pool.check(clusters.distance))


def select_by_coverage(
    pool: Pool, picks: Picks, status: Status, repeats: bool, given: Array | None
) -> tuple[Picks, Status]:
    clusters, origin, sound = first_clusters(pool, given)
    status, n_given = status.then(sound), 0 if given is None else len(given)
    names = jnp.arange(n_given + len(picks.indices), dtype=jnp.int32)

    def survey(clusters: Clusters, free: Array) -> tuple[Leader, Array]:
        """The next pick, and each cluster's sum of squared distances."""
        spread = jnp.where(free, clusters.distance, 0)
        sums = total(jax.ops.segment_sum(spread, clusters.centre, len(names)), pool.axes)
        widest = Leader.of(sums, names)
        inside = free & ((clusters.centre == widest.index) | (widest.score == 0))
        return Leader.of(jnp.where(inside, spread, -jnp.inf), pool.ids, pool.axes), sums

    def one_round(carry: Any) -> Any:
        clusters, free, leader, sums, _ = carry
        spread = jnp.where(free, clusters.distance, 0)
        farthest = largest(jax.ops.segment_max(spread, clusters.centre, len(names)), pool.axes)
        # Only a guess, which affects speed alone: far rows of wide clusters.
        promise = jnp.nan_to_num(spread * (jnp.sqrt(sums / sums.max()) / farthest)[clusters.centre])
        kept = shortlist(jnp.where(pool.ids == leader.index, 2, promise), LIKELY)
        phi, ids = gathered((pool.take(kept), pool.ids[kept]), pool.axes)
        distances = pool.map(lambda rows: _distances(rows, phi, origin)).T

        def pick(carry: Any) -> Any:
            clusters, free, leader, _, picks = carry
            centre, chosen = n_given + picks.count, pool.ids == leader.index
            clusters = clusters.nearer(
                jnp.where(chosen, 0, distances[(ids == leader.index).argmax()]), centre, centre == 0
            )
            free = free if repeats else free & ~chosen
            return clusters, free, *survey(clusters, free), picks.record(leader.index, leader.score)

        began = carry[4].count
        return lax.while_loop(
            lambda c: c[4].unfinished & ((c[4].count == began) | (ids == c[2].index).any()), pick, carry
        )

    start = clusters, pool.eligible, *survey(clusters, pool.eligible), picks
    return lax.while_loop(lambda carry: status.ok & carry[4].unfinished, one_round, start)[4], status

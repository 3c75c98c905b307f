"""The matrix B of a trace criterion, as WᵀBW in the coordinates that a root W whitens."""

from typing import Any, Protocol, Self

import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import first_flagged
from ..._linalg.algebra import dot, squared_norms
from ..._linalg.factor import gram
from ..._linalg.root import Root, RootUpdate
from ..._runtime.pytree import pytree, static
from ..._runtime.status import Fault, Status
from ..pools.pool import Chunk, HeldPool, Pool


class Weighting(Protocol):
    def times(self, root: Root, z: Array) -> Array: ...

    def sizes(self, root: Root, z: Array) -> Array:
        """Each row's quadratic form."""

    def after(self, update: RootUpdate) -> Self: ...


@pytree
class OfWeights:
    """B = I, which needs no matrix."""

    def times(self, root: Root, z: Array) -> Array:
        return root.whiten(root.unwhiten(z))

    def sizes(self, root: Root, z: Array) -> Array:
        return squared_norms(root.unwhiten(z))

    def after(self, update: RootUpdate) -> Self:
        return self


@pytree
class OfRows:
    """rowsᵀrows, for fewer targets than features."""

    rows: Array

    def times(self, root: Root, z: Array) -> Array:
        return dot(dot(z, self.rows.T), self.rows)

    def sizes(self, root: Root, z: Array) -> Array:
        return squared_norms(dot(z, self.rows.T))

    def after(self, update: RootUpdate) -> "OfRows":
        return OfRows(update.times(self.rows))


@pytree
class OfMoments:
    matrix: Array

    def times(self, root: Root, z: Array) -> Array:
        return dot(z, self.matrix)

    def sizes(self, root: Root, z: Array) -> Array:
        return (dot(z, self.matrix) * z).sum(1)

    def after(self, update: RootUpdate) -> "OfMoments":
        return OfMoments(update.times(update.times(self.matrix).T))


@pytree
class Whitener:
    """A root straight from its factor, for the features in these columns of the pool's."""

    root: Root
    start: int = static()
    stop: int = static()

    def __call__(self, phi: Array) -> Array:
        return self.root.whiten_fresh(phi[:, self.start : self.stop])


def _moments(whitener: Whitener, chunk: Chunk, fresh: Array, weights: Array | None) -> tuple[Array, Array]:
    used = fresh & jnp.isfinite(lax.stop_gradient(chunk.phi)).all(1)
    rows = whitener(jnp.where(used[:, None], chunk.phi, 0))
    if weights is None:
        return gram(rows, rows), used.sum(dtype=rows.dtype)
    return gram(rows * weights[:, None], rows), weights.sum(where=used)


def _mean_moments(moments: Array, count: Array) -> OfMoments:
    return OfMoments(moments / jnp.where(count > 0, count, 1))


def _over_pool(pool: Pool, whitener: Whitener, weights: Array | None = None) -> OfMoments:
    """The mean over the pool's finite rows."""
    return pool.call(_mean_moments, *pool.sum(_moments, whitener, weights))


def _over_targets(
    targets: HeldPool, weights: Array | None, whitener: Whitener, status: Status
) -> tuple[Weighting, Status]:
    targets = targets.kept()
    sizes = targets.map(lambda _, chunk: squared_norms(chunk.phi), None)
    status = status.flag_row(first_flagged(~jnp.isfinite(sizes)), Fault.EXTRA_ROW)
    weights = jnp.ones_like(sizes) if weights is None else weights.astype(sizes.dtype)
    if len(targets) < whitener.stop - whitener.start:
        return OfRows(whitener(targets.whole()) * jnp.sqrt(weights / weights.sum())[:, None]), status
    return _over_pool(targets, whitener, weights), status


def averages_over_the_pool(criterion: Any) -> bool:
    return criterion.greedy_method == "trace" and getattr(criterion, "targets", ()) is None


def weighting_for(
    criterion: Any, pool: Pool, whitener: Whitener, status: Status, for_passes: Whitener | None = None
) -> tuple[Weighting, Status]:
    """B is the identity for a criterion with no attribute `targets`, and otherwise the mean of φφᵀ over them.

    `for_passes` whitens the pool's features, where those are a Factored's before its root.
    """
    if averages_over_the_pool(criterion):
        return _over_pool(pool, for_passes or whitener), status
    if not hasattr(criterion, "targets"):
        return OfWeights(), status
    return pool.call(
        _over_targets, HeldPool(criterion.targets, pool.space), getattr(criterion, "weights", None), whitener, status
    )

"""The matrix B of a trace criterion, as WᵀBW in the coordinates that a root W whitens."""

from typing import Protocol, Self

import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot, squared_norms
from .._linalg.factor import gram
from .._linalg.root import Root, Update
from .._runtime.chunks import first_flagged
from .._runtime.devices import Axes
from .._runtime.pytree import pytree
from .._runtime.status import Fault, Status
from .pool import Chunk, HeldPool, Pool


class Weighting(Protocol):
    def times(self, root: Root, z: Array) -> Array: ...

    def sizes(self, root: Root, z: Array) -> Array:
        """Each row's quadratic form."""

    def after(self, update: Update) -> Self: ...


@pytree
class OfWeights:
    """B = I, which needs no matrix."""

    def times(self, root: Root, z: Array) -> Array:
        return root.whiten(root.unwhiten(z))

    def sizes(self, root: Root, z: Array) -> Array:
        return squared_norms(root.unwhiten(z))

    def after(self, update: Update) -> Self:
        return self


@pytree
class OfRows:
    """rowsᵀrows, for fewer targets than features."""

    rows: Array

    def times(self, root: Root, z: Array) -> Array:
        return dot(dot(z, self.rows.T), self.rows)

    def sizes(self, root: Root, z: Array) -> Array:
        return squared_norms(dot(z, self.rows.T))

    def after(self, update: Update) -> "OfRows":
        return OfRows(update.times(self.rows))


@pytree
class OfMoments:
    matrix: Array

    def times(self, root: Root, z: Array) -> Array:
        return dot(z, self.matrix)

    def sizes(self, root: Root, z: Array) -> Array:
        return (dot(z, self.matrix) * z).sum(1)

    def after(self, update: Update) -> "OfMoments":
        return OfMoments(update.times(update.times(self.matrix).T))


def _moments(root: Root, chunk: Chunk, fresh: Array) -> tuple[Array, Array]:
    used = fresh & jnp.isfinite(lax.stop_gradient(chunk.phi)).all(1)
    rows = root.whiten(jnp.where(used[:, None], chunk.phi, 0))
    return gram(rows, rows), used.sum(dtype=rows.dtype)


def over_pool(pool: Pool, root: Root) -> OfMoments:
    """The mean over the pool's finite rows."""
    moments, count = pool.sum(_moments, root)
    return OfMoments(moments / jnp.maximum(count, 1))


def over_targets(targets: HeldPool, root: Root, *, axes: Axes) -> tuple[Weighting, Status]:
    sizes = targets.map(lambda _, chunk: squared_norms(chunk.phi), None)
    status = Status.clean(sizes.dtype).flag_row(first_flagged(~jnp.isfinite(sizes)), Fault.EXTRA_ROW)
    if len(targets) < targets.space.m:
        return OfRows(root.whiten(targets.whole()) / len(targets) ** 0.5), status
    return over_pool(targets, root), status

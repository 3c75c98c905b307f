"""The matrix B of a trace criterion, which picks rows to lower trace(BS), where S is the weights' covariance.

For `AOptimal`, B is the identity. For `IOptimal` it is the weighted mean of φφᵀ over some *targets*, the inputs whose
variance is to be lowered, so that trace(BS) is their mean variance.

With a root W such that S = WWᵀ, a row's features φ are *whitened* to z = Wᵀφ. A *weighting* is B in those coordinates,
M = WᵀBW, which makes φᵀSBSφ equal to zᵀMz. For B = I, M is never formed. If the criterion lists fewer targets than the
m features, M is held as the whitened targets. Otherwise it is an m × m matrix.

In this file's names, `weights` are how much each target counts in the mean, and never the model's weights.
"""

from typing import Any, Protocol, Self

import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import first_flagged
from ..._linalg.algebra import dot, squared_norms
from ..._linalg.factor import gram
from ..._linalg.root import Root, RootUpdate
from ..._runtime.pytree import pytree, static
from ..._runtime.status import Fault, Status
from ...criteria._core import GreedyMethod
from ..pools.pool import Chunk, HeldPool, Pool


def has_targets(criterion: Any) -> bool:
    """Say whether this is a trace criterion that averages over targets, as `IOptimal` is and `AOptimal` is not.

    Its attribute `targets` then holds those inputs, or is None if they are the pool itself.
    """
    return criterion.greedy_method == GreedyMethod.TRACE and hasattr(criterion, "targets")


def averages_over_the_pool(criterion: Any) -> bool:
    """Say whether this is a trace criterion whose targets are the pool itself."""
    return has_targets(criterion) and criterion.targets is None


def target_weights(criterion: Any) -> Array | None:
    """Return how much each of a trace criterion's targets counts, (t,), or None if they count equally."""
    return getattr(criterion, "weights", None)


class Weighting(Protocol):
    """The matrix M = WᵀBW for some root W. Its methods take that root, and whitened rows z, (n, m)."""

    def times(self, root: Root, z: Array) -> Array:
        """Return Mz for each row."""

    def quadratic_forms(self, root: Root, z: Array) -> Array:
        """Return zᵀMz for each row, (n,)."""

    def after(self, update: RootUpdate) -> Self:
        """Return the weighting for the root as this update leaves it."""


@pytree
class _IdentityWeighting:
    """The weighting M = WᵀW, for B = I. The root is all that it needs."""

    def times(self, root: Root, z: Array) -> Array:
        """Return WᵀWz for each row."""
        return root.whiten(root.unwhiten(z))

    def quadratic_forms(self, root: Root, z: Array) -> Array:
        """Return ‖Wz‖² for each row."""
        return squared_norms(root.unwhiten(z))

    def after(self, update: RootUpdate) -> Self:
        """Return this weighting as it is, since it holds nothing of the root."""
        return self


@pytree
class _LowRankWeighting:
    """The weighting M = rowsᵀrows, for fewer targets than features.

    Each of the `rows` is a whitened target × √(its weight / the sum of the weights), (targets, m).
    """

    rows: Array

    def times(self, root: Root, z: Array) -> Array:
        """Return Mz for each row, by two thin products."""
        return dot(dot(z, self.rows.T), self.rows)

    def quadratic_forms(self, root: Root, z: Array) -> Array:
        """Return ‖rows · z‖² for each row z."""
        return squared_norms(dot(z, self.rows.T))

    def after(self, update: RootUpdate) -> "_LowRankWeighting":
        """Whiten the targets for the updated root."""
        return _LowRankWeighting(update.apply_to(self.rows))


@pytree
class _DenseWeighting:
    """The weighting M as a matrix, (m, m)."""

    matrix: Array

    def times(self, root: Root, z: Array) -> Array:
        """Return Mz for each row. M is symmetric."""
        return dot(z, self.matrix)

    def quadratic_forms(self, root: Root, z: Array) -> Array:
        """Return zᵀMz for each row."""
        return (dot(z, self.matrix) * z).sum(1)

    def after(self, update: RootUpdate) -> "_DenseWeighting":
        """Apply the update to both sides of M."""
        return _DenseWeighting(update.apply_to(update.apply_to(self.matrix).T))


@pytree
class OutputWhitener:
    """A function that whitens one output's features. Its root must be newly factored, which makes it quick to apply.

    Attributes:
        root: a root of that output's covariance, which has had no update.
        start: the first of that output's columns among the pool's features.
        stop: the column after its last.
    """

    root: Root
    start: int = static()
    stop: int = static()

    def __call__(self, phi: Array) -> Array:
        return self.root.whiten_triangular(phi[:, self.start : self.stop])


def weighting_for(
    criterion: Any, pool: Pool, whitener: OutputWhitener, status: Status, pool_whitener: OutputWhitener | None = None
) -> tuple[Weighting, Status]:
    """Return a trace criterion's weighting for the whitener's root, and the status with any bad target flagged.

    `pool_whitener` replaces `whitener` for the pool's own rows. Nyström features are kernel values times a fixed
    matrix. An `UnmixedPool` saves work by giving the kernel values alone, so its whitener must include that matrix.
    """
    if not has_targets(criterion):
        return _IdentityWeighting(), status
    if averages_over_the_pool(criterion):
        return _mean_over_pool(pool, whitener if pool_whitener is None else pool_whitener), status
    targets = HeldPool(criterion.targets, pool.space)
    return pool.call(_mean_over_targets, targets, target_weights(criterion), whitener, status)


def _mean_over_targets(
    targets: HeldPool, weights: Array | None, whitener: OutputWhitener, status: Status
) -> tuple[Weighting, Status]:
    """Return the weighted mean of zzᵀ over the targets, and flag the first whose features are not finite."""
    targets = targets.with_cached_features()
    squared_lengths = targets.map(lambda _, chunk: squared_norms(chunk.phi), shared=None)
    status = status.flag_row(first_flagged(~jnp.isfinite(squared_lengths)), Fault.CRITERION_INPUT_ROW)
    weights = jnp.ones_like(squared_lengths) if weights is None else weights.astype(squared_lengths.dtype)
    if len(targets) < whitener.stop - whitener.start:
        z = whitener(targets.gathered_features())
        return _LowRankWeighting(z * jnp.sqrt(weights / weights.sum())[:, None]), status
    return _mean_over_pool(targets, whitener, weights), status


def _mean_over_pool(pool: Pool, whitener: OutputWhitener, weights: Array | None = None) -> _DenseWeighting:
    """Return the weighted mean of zzᵀ over the rows whose features are finite, in one pass.

    The pool holds the targets, whether or not they are the candidates. With no weights, they count equally.
    """
    total, total_weight = pool.sum(_sum_outer_products, whitener, weights)
    return pool.call(_divide_by_weight, total, total_weight)


def _sum_outer_products(
    whitener: OutputWhitener, chunk: Chunk, is_counted: Array, weights: Array | None
) -> tuple[Array, Array]:
    """Return the weighted sum of zzᵀ over a chunk's finite rows, and the sum of their weights.

    `is_counted` is False for padding, and for a row that another chunk has counted.
    """
    is_used = is_counted & jnp.isfinite(lax.stop_gradient(chunk.phi)).all(1)
    z = whitener(jnp.where(is_used[:, None], chunk.phi, 0))
    if weights is None:
        return gram(z, z), is_used.sum(dtype=z.dtype)
    return gram(z * weights[:, None], z), weights.sum(where=is_used)


def _divide_by_weight(total: Array, total_weight: Array) -> _DenseWeighting:
    """Turn the weighted sum into a mean, which is zero if no row counted."""
    return _DenseWeighting(total / jnp.where(total_weight > 0, total_weight, 1))

"""Square roots W of a covariance S = WWᵀ, and how observing rows changes them. Using one takes products only."""

from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from .._runtime.pytree import pytree, replace
from .._runtime.status import Status
from .algebra import (
    crossprod,
    dot,
    factor_status,
    invert_factor,
    norms_times_upper,
    qr_factor,
    squared_norms,
    times_upper,
    whiten,
)
from .factor import following, orthonormal

# Below this many features, m² costs too little for a thin root to pay.
MANY_FEATURES = 512


@pytree
class RootUpdate:
    """Observing b rows turns W into W(I − dropsᵀ mixes), and lowers a whitened row z's variance by ‖drops z‖².

    Both are (b, m), with zeros for the rows still to come.
    """

    downdates: Array
    mixes: Array

    @classmethod
    def empty(cls, size: int, like: Array) -> "RootUpdate":
        zeros = jnp.zeros((size, like.shape[-1]), like.dtype)
        return cls(zeros, zeros)

    def observing(self, z: Array, noise: Array, slot: Array, wanted: Array) -> tuple["RootUpdate", Array, Array]:
        """Potter's update for one more whitened row. Also returns its row of `downdates`, and its variance before."""
        now = z - dot(dot(self.downdates, z), self.mixes)
        variance = squared_norms(now)
        deviation = jnp.sqrt(variance + noise)
        drop = jnp.where(wanted, (now - dot(dot(self.mixes, now), self.downdates)) / deviation, 0)
        mix = jnp.where(wanted, now / (deviation + jnp.sqrt(noise)), 0)
        return RootUpdate(write_rows(self.downdates, drop, slot), write_rows(self.mixes, mix, slot)), drop, variance

    def first(self, count: Array) -> "RootUpdate":
        return RootUpdate(zero_after(self.downdates, count), zero_after(self.mixes, count))

    def times(self, rows: Array) -> Array:
        """Rows that were whitened before the update, as they are after it."""
        return rows - dot(dot(rows, self.downdates.T), self.mixes)


def write_rows(buffer: Array, rows: Array, slot: Array) -> Array:
    """Write a row, or a block of rows, into a buffer."""
    return lax.dynamic_update_slice_in_dim(buffer, rows.reshape(-1, *buffer.shape[1:]).astype(buffer.dtype), slot, 0)


def zero_after(rows: Array, count: Array) -> Array:
    return jnp.where((jnp.arange(len(rows), dtype=jnp.int32) < count).reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)


@pytree
class DenseRoot:
    """W as an m × m matrix, and the factor R that it was last computed from, as R⁻¹."""

    matrix: Array
    factor: Array

    @classmethod
    def of(cls, factor: Array) -> "DenseRoot":
        return cls(invert_factor(factor), factor)

    @property
    def rescoring_cost(self) -> int:
        """What `variances` costs, counted in the picks whose drops could be applied instead."""
        return 3 * len(self.matrix) // 4

    def whiten(self, phi: Array) -> Array:
        return dot(phi, self.matrix)

    def whiten_fresh(self, phi: Array) -> Array:
        """`whiten` for a root with no update since `of`, which is triangular."""
        return times_upper(phi, self.matrix)

    def unwhiten(self, z: Array) -> Array:
        """z Wᵀ, so that φ · unwhiten(z) = whiten(φ) · z."""
        return dot(z, self.matrix.T)

    def variances(self, phi: Array) -> Array:
        """φᵀSφ for each row. Only for a root with no update since `of`, which is triangular."""
        return norms_times_upper(phi, self.matrix)

    def with_room(self, picks: int, spare: int) -> "Root":
        return self

    def after(self, update: RootUpdate, directions: Array, slot: Array) -> Self:
        """`directions` is unwhiten(update.drops), and `slot` the number of picks before these."""
        return replace(self, matrix=self.matrix - crossprod(directions, update.mixes))

    def renewed(self, first: "Root", rows: Array) -> "Root":
        """The same root without the rounding of its updates: `first`, given all the scaled rows observed since."""
        return DenseRoot.of(qr_factor(rows, first.factor))

    def status(self, observed: Array) -> Status:
        return factor_status(self.factor)


@pytree
class LowRankRoot:
    """W = diag(scale) − directionsᵀ mixes, for a diagonal prior and t < m rows: each product costs O(t·m) a row.

    The `rows` are those observed, over their noise's deviation. Picks go in the spare rows after them.
    """

    scale: Array
    directions: Array
    mixes: Array
    rows: Array

    @classmethod
    def of(cls, precision: Array, rows: Array) -> "LowRankRoot":
        scale = lax.rsqrt(precision)
        if len(rows) == 0:
            return cls(scale, rows, rows, rows)
        downdates, inverse = row_space(rows * scale)
        mixes = whiten(inverse + jnp.eye(len(rows), dtype=rows.dtype), downdates.T).T
        return cls(scale, downdates * scale, mixes, rows)

    @property
    def rescoring_cost(self) -> int:
        return 2 * len(self.directions)

    @property
    def factor(self) -> Array:
        return factor_of_rows(jnp.square(1 / self.scale), self.rows)

    def whiten(self, phi: Array) -> Array:
        return phi * self.scale - dot(dot(phi, self.directions.T), self.mixes)

    whiten_fresh = whiten

    def unwhiten(self, z: Array) -> Array:
        return z * self.scale - dot(dot(z, self.mixes.T), self.directions)

    def variances(self, phi: Array) -> Array:
        # Subtracting variances would take half the work, and lose twice the digits.
        return squared_norms(self.whiten(phi))

    def with_room(self, picks: int, spare: int) -> "Root":
        """Ready for this many picks, written `spare` at a time. It stays thin while that is cheaper."""
        if len(self.rows) + picks >= len(self.scale):
            return DenseRoot.of(self.factor)
        padding = ((0, picks + spare), (0, 0))
        return replace(self, directions=jnp.pad(self.directions, padding), mixes=jnp.pad(self.mixes, padding))

    def after(self, update: RootUpdate, directions: Array, slot: Array) -> Self:
        slot += len(self.rows)
        return replace(
            self,
            directions=write_rows(self.directions, directions, slot),
            mixes=write_rows(self.mixes, update.mixes, slot),
        )

    def renewed(self, first: "Root", rows: Array) -> "Root":
        return self

    def status(self, observed: Array) -> Status:
        """A variance loses the digits of the square root of its fall from the prior, which is the most at a label."""
        fall = jnp.maximum(*(squared_norms(rows * self.scale).max(initial=0) for rows in (self.rows, observed)))
        return Status.clean(self.scale.dtype).with_condition(jnp.sqrt(1 + fall))


Root = DenseRoot | LowRankRoot


def row_space(z: Array) -> tuple[Array, Array]:
    """For RᵀR = I + zzᵀ, return R⁻ᵀz and R⁻¹, without squaring z.

    They are the two parts of Q in [zᵀ; I] = QR. Solving with R would lose the digits that repeated rows need.
    """
    stacked = jnp.concatenate([z.T, jnp.eye(len(z), dtype=z.dtype)])
    q = orthonormal(stacked)
    return q[: z.shape[1]].T, q[z.shape[1] :]


def factor_of_rows(precision: Array, rows: Array) -> Array:
    """The factor of diag(precision) + rowsᵀrows in O(t·m²), by eliminating a block of columns at a time."""
    t, m = rows.shape
    size = max(len(rows) // 2, 128)
    if t == 0:
        return jnp.diag(jnp.sqrt(precision))
    padding = -m % size
    diagonal = jnp.sqrt(jnp.pad(lax.stop_gradient(precision), (0, padding), constant_values=1))
    columns = jnp.arange(m + padding)

    def eliminate(rest: Array, start: Array) -> tuple[Array, Array]:
        own = jnp.diag(lax.dynamic_slice_in_dim(diagonal, start, size))
        block = jnp.concatenate([lax.dynamic_slice_in_dim(rest, start, size, 1), own])
        q, corner = jnp.linalg.qr(block, mode="complete")
        turned = jnp.where(columns >= start + size, crossprod(q[:t], rest), 0)
        finished = lax.dynamic_update_slice_in_dim(turned[:size], corner[:size], start, 1)
        return turned[size:], jnp.sign(jnp.diagonal(corner)[:, None]) * finished

    blocks = lax.scan(eliminate, jnp.pad(lax.stop_gradient(rows), ((0, 0), (0, padding))), columns[::size])[1]
    return following(blocks.reshape(m + padding, -1)[:m, :m], rows, jnp.diag(jnp.sqrt(precision)))

"""Hold the covariance S of m feature weights as a square root W, with S = WWᵀ, and update that as rows are observed.

A row of features φ is *whitened* to z = φW, and its latent variance is ‖z‖². Observing it with the noise variance σ²
changes the root by Potter's square-root update, which keeps S positive semi-definite whatever the rounding:

    W ← W(I − d gᵀ),  with  s = √(‖z‖² + σ²),  d = z / s  and  g = z / (s + σ).

That is S ← S − uuᵀ with the *downdate* u = Wd (docs/methods.md, "How select picks"). A *pick* is a row that selection
has chosen, and then observes in this way. Here d is called a whitened downdate, and g its *multiplier*. Using a root
takes matrix products only, and no triangular solve, which an accelerator would run slowly.

`DenseRoot` and `LowRankRoot` have the same methods, which are documented in full on the first. A *factor* is the
upper-triangular R with RᵀR = S⁻¹.
"""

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
    qr_factor,
    squared_norms,
    squared_norms_times_upper,
    times_upper,
    whiten,
)
from .factor import orthonormalise, with_factor_derivatives

# Below this many features, m² costs too little for a low-rank root to pay.
MANY_FEATURES = 512
# `factor_of_rows` takes at least this many columns at a time. The number is empirical.
_MIN_BLOCK_COLUMNS = 128


@pytree
class RootUpdate:
    """The effect of observing a block of b rows, which turns the root W into W(I − downdatesᵀ multipliers).

    Both arrays are (b, m), with a row for each observation and zeros for those still to come.

    Attributes:
        downdates: the whitened downdates d, all with respect to the root from before the block. The variance of a row
            z, whitened by that root too, falls by ‖downdates @ z‖². A `LowRankRoot`'s `downdates` are u = Wd instead.
        multipliers: Potter's vector g of each observation.
    """

    downdates: Array
    multipliers: Array

    @classmethod
    def empty(cls, size: int, like: Array) -> "RootUpdate":
        """Return an update that changes nothing, with `size` rows of zeros. `like` gives their length and dtype."""
        zeros = jnp.zeros((size, like.shape[-1]), like.dtype)
        return cls(zeros, zeros)

    def with_observation(
        self, z: Array, noise_variance: Array, slot: Array, wanted: Array
    ) -> tuple["RootUpdate", Array, Array]:
        """Add one observation to the update.

        Args:
            z: its row, (m,), whitened by the root from before the block.
            noise_variance: its noise variance σ².
            slot: the position in the update to write it at. That row and all later ones must still be zero.
            wanted: False to write zeros there, which change nothing.

        Returns:
            The new update, its new row of `downdates`, and the row's latent variance just before it was observed.
        """
        # With T = I − downdatesᵀ multipliers, the current root is WT, and it whitens the row to zT.
        current = z - dot(dot(self.downdates, z), self.multipliers)
        variance = squared_norms(current)
        deviation = jnp.sqrt(variance + noise_variance)
        # Potter's d belongs to the current root, so it is carried back to the root from before the block, as Td.
        downdate = jnp.where(wanted, (current - dot(dot(self.multipliers, current), self.downdates)) / deviation, 0)
        multiplier = jnp.where(wanted, current / (deviation + jnp.sqrt(noise_variance)), 0)
        update = RootUpdate(write_rows(self.downdates, downdate, slot), write_rows(self.multipliers, multiplier, slot))
        return update, downdate, variance

    def truncated(self, count: Array) -> "RootUpdate":
        """Return the update for only the first `count` observations, in the same shape."""
        return RootUpdate(zero_after(self.downdates, count), zero_after(self.multipliers, count))

    def apply_to(self, rows: Array) -> Array:
        """Return rows that were whitened by the root before the update, as the root after it would whiten them."""
        return rows - dot(dot(rows, self.downdates.T), self.multipliers)


def write_rows(buffer: Array, rows: Array, slot: Array) -> Array:
    """Return a buffer with a row, or a block of rows, written into it from the position `slot` on."""
    return lax.dynamic_update_slice_in_dim(
        buffer, rows.reshape(-1, *buffer.shape[1:]).astype(buffer.dtype), slot, axis=0
    )


def zero_after(rows: Array, count: Array) -> Array:
    """Return the rows with all but the first `count` set to zero."""
    is_kept = jnp.arange(len(rows), dtype=jnp.int32) < count
    return jnp.where(is_kept.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)


@pytree
class DenseRoot:
    """A root that is held as a full matrix, so that each product costs O(m²) a row.

    Attributes:
        matrix: W, (m, m). It begins as R⁻¹, which is upper triangular, and an update fills it in.
        factor: the R that it was last computed from. Updates leave this as it was.
    """

    matrix: Array
    factor: Array

    @classmethod
    def of(cls, factor: Array) -> "DenseRoot":
        """Return the root R⁻¹ of the covariance whose precision has this factor."""
        return cls(invert_factor(factor), factor)

    @property
    def rescoring_cost(self) -> int:
        """Return the cost of `variances` for one row, in units of the cost of applying one downdate to that row."""
        # The triangular product skips a block of zeros, which is about a quarter of the matrix.
        return 3 * len(self.matrix) // 4

    def whiten(self, phi: Array) -> Array:
        """Return φW for each row of features."""
        return dot(phi, self.matrix)

    def whiten_triangular(self, phi: Array) -> Array:
        """Return φW at less cost, for a root that is still triangular because it has had no update since `of`."""
        return times_upper(phi, self.matrix)

    def unwhiten(self, z: Array) -> Array:
        """Return zWᵀ, which is a vector of weights, so that φ · unwhiten(z) = whiten(φ) · z."""
        return dot(z, self.matrix.T)

    def variances(self, phi: Array) -> Array:
        """Return φᵀSφ for each row. A dense root must still be triangular, with no update since `of`."""
        return squared_norms_times_upper(phi, self.matrix)

    def with_room(self, picks: int, spare: int) -> "Root":
        """Return a root with space for `picks` more observations, which come in updates of `spare` rows each.

        The last update is written whole even if it is partly zeros, so it may reach `spare` rows past the picks.

        A dense root is updated at a fixed size, so it needs no more space.
        """
        return self

    def updated(self, update: RootUpdate, downdates: Array, slot: Array) -> Self:
        """Return the root after an update.

        `downdates` holds the downdates u, which are unwhiten(update.downdates). `slot` is the number of picks
        that earlier updates have added.
        """
        return replace(self, matrix=self.matrix - crossprod(downdates, update.multipliers))

    def recomputed(self, first: "Root", rows: Array) -> "Root":
        """Return a root of the same covariance, computed afresh so that it lacks the rounding of the updates.

        `first` is the root before any pick. `rows` holds the features of every pick since, each divided by its noise's
        standard deviation.
        """
        # The QR of the rows stacked on the first factor R gives the factor of rowsᵀrows + RᵀR.
        return DenseRoot.of(qr_factor(rows, first.factor))

    def status(self, observed: Array) -> Status:
        """Return a status with the root's condition number, and a fault if its factor is singular.

        `observed` holds the picks' features, each divided by its noise's standard deviation. A dense root does not need
        them.
        """
        return factor_status(self.factor)


@pytree
class LowRankRoot:
    """A root W = diag(scale) − downdatesᵀ multipliers, for a diagonal prior and r < m observed rows.

    Each product costs O(r·m) a row.

    Attributes:
        scale: the prior's standard deviation of each weight, (m,).
        downdates: a downdate u, not whitened, for each of the `rows`, and then any rows of zeros that picks will fill.
        multipliers: the multiplier g of each downdate, in the same shape.
        rows: the features of the rows that were observed before any pick, each divided by its noise's standard
            deviation, (r, m).
    """

    scale: Array
    downdates: Array
    multipliers: Array
    rows: Array

    @classmethod
    def of(cls, precision: Array, rows: Array) -> "LowRankRoot":
        """Return the root of the covariance whose precision is diag(precision) + rowsᵀrows.

        For the whitened rows Z = rows / √precision and the upper-triangular C with CᵀC = I + ZZᵀ, the whitened
        downdates are C⁻ᵀZ and the multipliers are (I + C)⁻ᵀZ. That is Potter's update for all the rows at once.
        """
        scale = lax.rsqrt(precision)
        if len(rows) == 0:
            return cls(scale, downdates=rows, multipliers=rows, rows=rows)
        whitened_downdates, c_inverse = whitened_downdates_and_inverse(rows * scale)
        # (I + C)⁻ᵀZ = (C⁻¹ + I)⁻ᵀC⁻ᵀZ. The function whiten(U, A), unlike the method, is the triangular solve AU⁻¹.
        multipliers = whiten(c_inverse + jnp.eye(len(rows), dtype=rows.dtype), whitened_downdates.T).T
        return cls(scale, whitened_downdates * scale, multipliers, rows)

    @property
    def rescoring_cost(self) -> int:
        """Return the cost of `whiten`'s two products, one with the downdates and one with the multipliers."""
        return 2 * len(self.downdates)

    @property
    def factor(self) -> Array:
        """Return the m × m factor of the precision before any pick. It is computed on each access."""
        return factor_of_rows(jnp.square(1 / self.scale), self.rows)

    def whiten(self, phi: Array) -> Array:
        """Return φW for each row of features, without forming W."""
        return phi * self.scale - dot(dot(phi, self.downdates.T), self.multipliers)

    # This root is never triangular, so it has no cheaper product.
    whiten_triangular = whiten

    def unwhiten(self, z: Array) -> Array:
        """Return zWᵀ, without forming W."""
        return z * self.scale - dot(dot(z, self.multipliers.T), self.downdates)

    def variances(self, phi: Array) -> Array:
        """Return φᵀSφ for each row, even after updates."""
        # Subtracting from the prior's variances would take half the work, and lose twice the digits.
        return squared_norms(self.whiten(phi))

    def with_room(self, picks: int, spare: int) -> "Root":
        """Return this root with spare rows for the picks, or a dense one if its rank would reach m."""
        if len(self.rows) + picks >= len(self.scale):
            return DenseRoot.of(self.factor)
        padding = ((0, picks + spare), (0, 0))
        return replace(self, downdates=jnp.pad(self.downdates, padding), multipliers=jnp.pad(self.multipliers, padding))

    def updated(self, update: RootUpdate, downdates: Array, slot: Array) -> Self:
        """Return the root with the update's rows written after those of the `rows` and of `slot` earlier picks."""
        slot += len(self.rows)
        return replace(
            self,
            downdates=write_rows(self.downdates, downdates, slot),
            multipliers=write_rows(self.multipliers, update.multipliers, slot),
        )

    def recomputed(self, first: "Root", rows: Array) -> "Root":
        """Return this root as it is. An update only adds rows to it, and rounds none of the earlier ones."""
        return self

    def status(self, observed: Array) -> Status:
        """Return a status whose condition number says how many digits the variances have lost.

        If a variance has fallen from the prior's by a factor f, its relative error is about √f times the machine
        epsilon. The factor is greatest at an observed row, where f ≈ 1 + prior variance / noise variance.
        """
        signal_to_noise = jnp.maximum(
            *(squared_norms(rows * self.scale).max(initial=0) for rows in (self.rows, observed))
        )
        return Status.clean(self.scale.dtype).with_condition(jnp.sqrt(1 + signal_to_noise))


Root = DenseRoot | LowRankRoot


def whitened_downdates_and_inverse(z: Array) -> tuple[Array, Array]:
    """Return C⁻ᵀZ, (r, m), and C⁻¹, (r, r), for r whitened rows Z and the upper-triangular C with CᵀC = I + ZZᵀ.

    The first result is the whitened downdates of observing those rows with unit noise. Both results are blocks of Q in
    the QR decomposition [Zᵀ; I] = QC, so ZZᵀ is never formed. Solving with C would lose the digits that repeated rows
    need.
    """
    m = z.shape[1]
    q = orthonormalise(jnp.concatenate([z.T, jnp.eye(len(z), dtype=z.dtype)]))
    return q[:m].T, q[m:]


def factor_of_rows(precision: Array, rows: Array) -> Array:
    """Return the factor of diag(precision) + rowsᵀrows, for r rows, in O(r·m²).

    It is the QR of the rows stacked on diag(√precision), taken a block of columns at a time. Only the r rows and the
    block's own part of the diagonal have entries there, so each step is small. It finishes the block's rows of the
    factor, and leaves r rows for the columns to its right.
    """
    n_rows, m = rows.shape
    block_size = max(n_rows // 2, _MIN_BLOCK_COLUMNS)
    if n_rows == 0:
        return jnp.diag(jnp.sqrt(precision))
    padding = -m % block_size
    diagonal = jnp.sqrt(jnp.pad(lax.stop_gradient(precision), (0, padding), constant_values=1))
    columns = jnp.arange(m + padding)

    def eliminate_block(remaining: Array, start: Array) -> tuple[Array, Array]:
        """Return the r rows that remain, and the factor's rows from `start` on, with a positive diagonal."""
        diagonal_block = jnp.diag(lax.dynamic_slice_in_dim(diagonal, start, block_size))
        block = jnp.concatenate([lax.dynamic_slice_in_dim(remaining, start, block_size, axis=1), diagonal_block])
        q, triangle = jnp.linalg.qr(block, mode="complete")
        # To the right of the block its diagonal rows are zero, so only Q's first r rows multiply anything.
        rotated = jnp.where(columns >= start + block_size, crossprod(q[:n_rows], remaining), 0)
        finished = lax.dynamic_update_slice_in_dim(rotated[:block_size], triangle[:block_size], start, axis=1)
        return rotated[block_size:], jnp.sign(jnp.diagonal(triangle)[:, None]) * finished

    padded_rows = jnp.pad(lax.stop_gradient(rows), ((0, 0), (0, padding)))
    _, blocks = lax.scan(eliminate_block, padded_rows, columns[::block_size])
    factor = blocks.reshape(m + padding, -1)[:m, :m]
    # The scan is not differentiated. This keeps the factor's value, and attaches its derivatives.
    return with_factor_derivatives(factor, rows, jnp.diag(jnp.sqrt(precision)))

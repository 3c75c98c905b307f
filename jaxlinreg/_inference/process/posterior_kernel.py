"""A Gaussian process's covariance, given the rows that are observed (Rasmussen and Williams, 2006, eq. 2.24).

The prior covariance is k / α, for a kernel k. Let K be the matrix of k at the observed rows, and W½ the diagonal
matrix of their `sqrt_precision`, which is √(1 / (α · noise variance)). What is factored is

    B = I + W½KW½ = RᵀR,

as in their eq. 3.26. No eigenvalue of B is below 1, so it needs no jitter. The covariance between two rows a and b is
then (k(a, b) − z(a)·z(b)) / α, where z(a) = k(a, observed) W½ R⁻¹ is the row a, *whitened*.

A row whose `sqrt_precision` is zero changes nothing. So the observed rows are kept in buffers of a fixed length, whose
unused places, or *slots*, hold such rows. Rows are *embedded* (preprocessed one by one) before k compares them, as
`kernels._core` describes. The *products* of some rows are the kernel's values k(rows, observed).

In shapes, n counts the rows passed to a method, and t the outputs.
"""

import functools
from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import first_flagged
from ..._linalg.algebra import (
    back_substitute,
    cholesky_of_symmetric,
    covariance_from,
    crossprod,
    dot,
    epsilon,
    invert_factor,
    log_det,
    solve_precision,
    squared_norms,
    squared_norms_times_upper,
    times_upper,
    whiten,
)
from ..._linalg.leading import count_used, on_leading, resize_factor
from ..._linalg.root import write_rows
from ..._linalg.tiles import TILE, over_tiles, tile_of, tiled_forward_substitution
from ..._runtime.processor import Processor, for_processor
from ..._runtime.pytree import pytree, replace, static
from ..._runtime.status import Fault, Status
from ..._runtime.types import Numbers
from ...kernels._core import Embedded, PreparedKernel, has_user_part

T = TypeVar("T")
_Pair = tuple[Array, Array]
# Rounding errors partly cancel, so predictions behave as if B's condition number were this share of its upper bound.
# The share is empirical.
_EFFECTIVE_CONDITION_SHARE = 0.01


def resized(rows: T, size: int, pad_with_zeros: bool = False) -> T:
    """Cut each array to `size` rows, or pad it with copies of its last row, or with zeros if `pad_with_zeros`."""

    def resize(array: Array) -> Array:
        padding = [(0, max(size - len(array), 0))] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array[:size], padding, "constant" if pad_with_zeros else "edge")

    return jax.tree.map(resize, rows)


def _inner_products(whitened: Array) -> Array:
    """Return the inner product of each pair of rows, (n, n)."""
    return dot(whitened, whitened.T)


def rounding_allowance(prior_variance: Numbers) -> Numbers:
    """Return ε^⅓ · |prior_variance|: the rounding error to tolerate in a variance computed by subtraction from it.

    ε is the machine epsilon, and the exponent is empirical.
    """
    return epsilon(prior_variance) ** (1 / 3) * abs(prior_variance)


def clamped_variance(variance: Array, prior_variance: Array) -> Array:
    """Clip variances from below at ε · prior_variance, where ε is the machine epsilon.

    A variance that is too negative to come from rounding stays as it is, so that an indefinite kernel is reported.
    """
    is_indefinite = variance < -rounding_allowance(prior_variance)
    return jnp.where(is_indefinite, variance, jnp.maximum(variance, epsilon(prior_variance) * prior_variance))


def expansion_in_tiles(kernel: PreparedKernel, rows: Embedded, centers: Embedded, dual: Array, n_used: Array) -> Array:
    """Return kernel(rows, centers) · dual, taking a tile of `TILE` centres at a time.

    The centres are any rows that carry dual weights, and must fill whole tiles. Tiles after the first `n_used` centres
    are skipped, and dual weights after those must be zero.
    """

    def add_tile(tile_number: Array, total: Array) -> Array:
        tile_centers, tile_dual = tile_of((centers, dual), tile_number)
        return total + dot(kernel.between(rows, tile_centers), tile_dual)

    return over_tiles(n_used, add_tile, jnp.zeros((len(jax.tree.leaves(rows)[0]), *dual.shape[1:]), dual.dtype))


@pytree
class PosteriorKernel:
    """The covariance of a Gaussian process given its observed rows. Its length is its number of slots.

    Attributes:
        prior: the kernel k. Its `variances` include any *nugget*, a variance that is independent even between equal
            rows, and its `between(a, b)` omits that. Its `matrix` is `between` with `variances` on the diagonal.
        inverse_alpha: the multiple of k that is the prior covariance, which is 1 / model.alpha.
        rows: the observed rows, embedded, or None if there are no slots.
        sqrt_precision: the diagonal of W½, (slots,).
        factor: the upper-triangular R, (slots, slots).
        has_room: whether many slots may be unused, so that triangular solves should use only the leading ones.
        inverse: R⁻¹, or None. A product with it takes the place of each triangular solve.
        is_tiled: whether it works on a tile of `TILE` slots at a time, and skips the tiles that are unused.
    """

    prior: PreparedKernel
    inverse_alpha: Array
    rows: Embedded
    sqrt_precision: Array
    factor: Array
    has_room: bool = static(default=False)
    inverse: Array | None = None
    is_tiled: bool = static(default=False)

    @classmethod
    def of(cls, prior: PreparedKernel, inverse_alpha: Array) -> "PosteriorKernel":
        """Return the prior covariance, with no slots."""
        return cls(
            prior,
            inverse_alpha,
            rows=None,
            sqrt_precision=jnp.zeros(0, prior.dtype),
            factor=jnp.zeros((0, 0), prior.dtype),
        )

    def __len__(self) -> int:
        return len(self.sqrt_precision)

    def with_inverse(self) -> Self:
        """Return the same covariance with its factor inverted, which pays when there are many rows to whiten."""
        return replace(self, inverse=invert_factor(self.factor) if len(self) else self.factor, is_tiled=False)

    def sqrt_precision_for(self, noise: Array) -> Array:
        """Return the `sqrt_precision` of rows with these noise variances."""
        return jnp.sqrt(self.inverse_alpha / noise)

    def prior_with_slots(self, rows: Embedded) -> Array:
        """Return k(rows, observed), (n, slots)."""
        if self.rows is None:
            return jnp.zeros((len(jax.tree.leaves(rows)[0]), 0), self.prior.dtype)
        return self.prior.between(rows, self.rows)

    def times(self, rows: Embedded, dual: Array) -> Array:
        """Return k(rows, observed) · dual, for dual weights of shape (slots,) or (slots, t)."""
        if not self.is_tiled:
            return dot(self.prior_with_slots(rows), dual)

        def on_processor(processor: Processor) -> Array:
            if processor is Processor.CPU:
                return expansion_in_tiles(self.prior, rows, self.rows, dual, count_used(self.sqrt_precision))
            # An accelerator would wait for the host at every tile, so it does not skip the unused ones.
            return dot(self.prior_with_slots(rows), dual)

        return for_processor(on_processor)

    def _whitened_columns_by_tiles(self, rows: Embedded) -> Array:
        """Return the whitened rows as columns, (slots, n), working on a tile of the slots at a time."""

        def scaled_products(tile_number: Array) -> Array:
            observed, sqrt_precision = tile_of((self.rows, self.sqrt_precision), tile_number)
            return self.prior.between(rows, observed).T * sqrt_precision[:, None]

        return tiled_forward_substitution(self.factor, scaled_products, count_used(self.sqrt_precision))

    def _apply_to_whitened(self, fn: Callable[[Array], T], products: Array) -> T:
        """Return fn(the whitened rows), given the rows' `products`.

        With `has_room` the columns of unused slots may be left off, so fn's result must have one shape for any width.
        """

        def on_first_slots(stop: int) -> T:
            scaled = products[:, :stop] * self.sqrt_precision[:stop]
            if self.inverse is None:
                return fn(whiten(self.factor[:stop, :stop], scaled))
            return fn(times_upper(scaled, self.inverse[:stop, :stop]))

        if len(self) == 0:
            return fn(products)
        if self.has_room:  # At run time this chooses, from a few static stops, one that covers the used slots.
            return on_leading(on_first_slots, size=len(self), count=count_used(self.sqrt_precision))
        return on_first_slots(len(self))

    def whitened(self, rows: Embedded) -> Array:
        """Return the whitened rows Z, (n, slots). Conditioning subtracts ZZᵀ / α from their prior covariance."""
        if self.is_tiled:
            return self._whitened_columns_by_tiles(rows).T
        if len(self) == 0:
            return self.prior_with_slots(rows)

        def with_every_column(whitened: Array) -> Array:
            return resized(whitened.T, len(self), pad_with_zeros=True).T

        return self._apply_to_whitened(with_every_column, self.prior_with_slots(rows))

    def times_and_whitened_columns(self, rows: Embedded, dual: Array) -> tuple[Array, Array]:
        """Return `times`, and the whitened rows as columns, (slots, n). Slots past the end of `dual` get zero weight.

        With few slots and many rows, that layout is much quicker, because the long axis is then the contiguous one.
        It evaluates k(observed, rows), in which one NaN row could spoil all the others, so every row must be valid.
        """
        if self.inverse is None or self.rows is None:
            return self.times(rows, resized(dual, len(self), pad_with_zeros=True)), self.whitened(rows).T
        products = self.prior.between(self.rows, rows)
        whitened = dot(self.inverse.T * self.sqrt_precision, products)
        return crossprod(products[: len(dual)], dual), whitened

    def _explained_variances(self, products: Array) -> Array:
        """Return the squared norm of each whitened row, given the rows' `products`."""
        if self.inverse is None or self.has_room:
            return self._apply_to_whitened(squared_norms, products)
        return squared_norms_times_upper(products * self.sqrt_precision, self.inverse)

    def _remaining_variances(self, rows: Embedded, explained: Array) -> Array:
        """Return (k(row, row) − explained) / α, clipped as in `clamped_variance`."""
        prior_variances = self.prior.variances(rows)
        return self.inverse_alpha * clamped_variance(prior_variances - explained, prior_variances)

    def variances(self, rows: Embedded) -> Array:
        """Return the latent variances, (n,) (Rasmussen and Williams, 2006, eq. 2.26)."""
        if self.is_tiled:
            return self._remaining_variances(rows, squared_norms(self._whitened_columns_by_tiles(rows).T))
        return self._remaining_variances(rows, self._explained_variances(self.prior_with_slots(rows)))

    def times_and_variances(self, rows: Embedded, dual: Array) -> tuple[Array, Array]:
        """Return `times` and `variances`. Unless it is tiled, one evaluation of the kernel serves both."""
        if self.is_tiled:
            return self.times(rows, dual), self.variances(rows)
        products = self.prior_with_slots(rows)
        return dot(products, dual), self._remaining_variances(rows, self._explained_variances(products))

    def variance_bounds(self, x: Array, count: Array) -> Array:
        """Return upper bounds on the variances at inputs x, which are not embedded.

        The bounds are the variances given only some leading slots, at least `count` of them. They cost as much as if
        there were no other slots.
        """

        def variances_given_first(stop: int) -> Array:
            kernel = self.given_first(stop)
            return kernel.variances(kernel.prior.embed(x))

        return on_leading(variances_given_first, size=len(self), count=count)

    def covariance(self, rows: Embedded) -> tuple[Array, Array]:
        """Return the latent covariance in two parts: a matrix, (n, n), and a vector to add to its diagonal, (n,).

        The vector is the kernel's nugget / α, which the matrix omits.
        """
        prior = self.prior.between(rows, rows)
        if self.is_tiled:
            whitened = self._whitened_columns_by_tiles(rows)

            def subtract_tile(tile_number: Array, rest: Array) -> Array:
                return rest - crossprod(*tile_of((whitened, whitened), tile_number))

            shared = over_tiles(count_used(self.sqrt_precision), subtract_tile, prior)
        else:
            shared = prior - self._apply_to_whitened(_inner_products, self.prior_with_slots(rows))
        return self.inverse_alpha * shared, self.inverse_alpha * (self.prior.variances(rows) - jnp.diagonal(prior))

    def dual_weights(self, residuals: Array) -> Array:
        """Return W½B⁻¹W½ · residuals, the dual weights of the mean (Rasmussen and Williams, 2006, eq. 2.27).

        The residuals are the observed rows' labels less the prior's mean, (slots,) or (slots, t).
        """
        sqrt_precision = self.sqrt_precision.reshape(-1, *[1] * (residuals.ndim - 1))
        return sqrt_precision * solve_precision(self.factor, sqrt_precision * residuals)

    def downdate_direction(self, slot: Array) -> Array:
        """Return d, (slots,), which says how much observing this slot's row lowered the variances.

        Given the earlier slots, it lowered the variance at a row a by (k(a, observed) · d)².
        """
        one_hot = (jnp.arange(len(self)) == slot).astype(self.factor.dtype)
        return jnp.sqrt(self.inverse_alpha) * self.sqrt_precision * back_substitute(self.factor, one_hot)

    def noise_shares(self, start: Array, count: int) -> Array:
        """Return noise variance / leave-one-out predictive variance, for each of the last labels, (count,).

        That is the diagonal of B⁻¹. The labels are in `count` slots from `start` on, and no later slot may be used, so
        only a corner of the factor is needed.
        """
        return squared_norms(invert_factor(lax.dynamic_slice(self.factor, (start, start), (count, count))))

    def given_first(self, count: int) -> Self:
        """Return the covariance given only the rows in the first `count` slots, whose variances are upper bounds."""
        kernel = self if count >= len(self) else self.resized(count)
        return replace(kernel, has_room=False, is_tiled=False)

    def resized(self, size: int, like: Embedded = None) -> Self:
        """Cut or pad to this many slots. If there are no rows yet, `like` must give embedded rows to pad with."""
        rows = resized(like if self.rows is None else self.rows, size)
        sqrt_precision = resized(self.sqrt_precision, size, pad_with_zeros=True)
        factor, inverse = jax.tree.map(lambda upper: resize_factor(upper, size), (self.factor, self.inverse))
        is_tiled = self.is_tiled and size % TILE == 0
        return replace(
            self, rows=rows, sqrt_precision=sqrt_precision, factor=factor, inverse=inverse, is_tiled=is_tiled
        )

    def _schur_complement(self, rows: Embedded, sqrt_precision: Array) -> tuple[Array, Array]:
        """Return I + W½(K − ZZᵀ)W½, (n, n), and W½Z, (n, slots), with the W½, K and whitened rows Z of new rows.

        The first is the new rows' B, given the observed rows.
        """
        scaled_prior = self.prior.matrix(rows) * sqrt_precision * sqrt_precision[:, None]
        matrix = scaled_prior + jnp.eye(len(sqrt_precision), dtype=sqrt_precision.dtype)
        whitened = self.whitened(rows) * sqrt_precision[:, None]
        if len(self) > 0:
            matrix -= _inner_products(whitened)
        return matrix, whitened

    def factor_for(self, rows: Embedded, sqrt_precision: Array) -> Array:
        """Return the Cholesky factor of B for new rows, given the observed ones, (n, n)."""
        matrix, _ = self._schur_complement(rows, sqrt_precision)
        return cholesky_of_symmetric(matrix)

    def extended(self, rows: Embedded, sqrt_precision: Array, start: Array) -> tuple[Self, Status]:
        """Observe more rows, in the unused slots from `start` on. If there are no slots, make one for each row.

        R becomes [R, U; 0, C], where C is the factor of the first result of `_schur_complement`, and Uᵀ is its second.
        Any inverse becomes [R⁻¹, −R⁻¹UC⁻¹; 0, C⁻¹].
        """
        if self.rows is None:
            factor = self.factor_for(rows, sqrt_precision)
            grown = replace(self, rows=rows, sqrt_precision=sqrt_precision, factor=factor)
            return grown, self._check_pivots(rows, sqrt_precision, jnp.diagonal(factor))
        matrix, whitened = self._schur_complement(rows, sqrt_precision)
        corner = cholesky_of_symmetric(matrix)
        # `write_rows(buffer, block, start)` returns the buffer with the block in place of its rows from `start` on.
        grown = replace(
            self,
            rows=jax.tree.map(functools.partial(write_rows, slot=start), self.rows, rows),
            sqrt_precision=write_rows(self.sqrt_precision, sqrt_precision, start),
            factor=lax.dynamic_update_slice_in_dim(self.factor, write_rows(whitened.T, corner, start), start, 1),
        )
        if self.inverse is not None:
            inverse_corner = invert_factor(corner)
            columns = write_rows(-dot(self.inverse, crossprod(whitened, inverse_corner)), inverse_corner, start)
            grown = replace(grown, inverse=lax.dynamic_update_slice_in_dim(self.inverse, columns, start, 1))
        return grown, self._check_pivots(rows, sqrt_precision, jnp.diagonal(corner))

    def log_density(self, rows: Embedded, sqrt_precision: Array, errors: Array) -> tuple[Array, Status]:
        """Return the log density of new labels' errors from the mean, (n, t), without the noise's normalising terms.

        To complete it, the caller subtracts ½ log(2π · noise variance) for each label.
        """
        scaled_errors = errors * (sqrt_precision * lax.rsqrt(self.inverse_alpha))[:, None]
        matrix, _ = self._schur_complement(rows, sqrt_precision)
        value, pivots = normal_log_density(matrix, scaled_errors)
        return value, self._check_pivots(rows, sqrt_precision, pivots)

    def _check_pivots(self, rows: Embedded, sqrt_precision: Array, pivots: Array) -> Status:
        """Return a fault if the kernel is asymmetric or indefinite at new rows, and an estimate of B's condition.

        The pivots are the new rows' entries on the factor's diagonal. A pivot's square is 1 + a row's conditional
        variance / its noise variance, so it is at least 1 for a positive semi-definite kernel.
        """
        signal_to_noise = lax.stop_gradient(self.prior.variances(rows) * jnp.square(sqrt_precision))
        dtype = signal_to_noise.dtype
        n_rows = (self.sqrt_precision > 0).sum(dtype=dtype) + (sqrt_precision > 0).sum(dtype=dtype)
        # B's eigenvalues lie between 1 and about n_rows · the largest signal-to-noise ratio.
        condition_number = _EFFECTIVE_CONDITION_SHARE * n_rows * signal_to_noise.max(initial=1)
        status = self.check_symmetry(rows, sqrt_precision > 0).with_condition(condition_number)
        is_sound = jnp.square(pivots) >= 1 - rounding_allowance(1 + signal_to_noise)
        return status.flag(~is_sound.all(), Fault.INDEFINITE)

    def check_symmetry(self, rows: Embedded, is_used: Array) -> Status:
        """Return a fault if a user's kernel is asymmetric at the rows that `is_used` marks.

        It is also a fault if the kernel's `diagonal` method gives less than the diagonal of its matrix. The library's
        kernels are not checked.
        """
        status = Status.clean(self.prior.dtype)
        if not has_user_part(self.prior.kernel):
            return status
        matrix, variances = lax.stop_gradient((self.prior.between(rows, rows), self.prior.variances(rows)))
        allowance = rounding_allowance(jnp.where(is_used, jnp.abs(variances), 0).max())
        is_asymmetric = (is_used & (jnp.abs(matrix - matrix.T) > allowance)).any(1)
        has_low_diagonal = variances < jnp.diagonal(matrix) - allowance
        return status.flag_row(first_flagged(is_used & (is_asymmetric | has_low_diagonal)), Fault.ASYMMETRIC)


def _log_density_from_factor(factor: Array, y: Array) -> tuple[Array, Array]:
    """Return the results of `normal_log_density`, given the matrix's upper Cholesky factor."""
    return -(squared_norms(whiten(factor, y.T)).sum() + y.shape[1] * log_det(factor)) / 2, jnp.diagonal(factor)


@jax.custom_jvp
def normal_log_density(matrix: Array, y: Array) -> tuple[Array, Array]:
    """Return the sum of log N(column | 0, matrix) over the columns of y, without the terms in 2π.

    The second result is the diagonal of the matrix's Cholesky factor, whose derivative counts as zero.
    """
    return _log_density_from_factor(cholesky_of_symmetric(matrix), y)


@normal_log_density.defjvp
def _normal_log_density_jvp(primals: _Pair, tangents: _Pair) -> tuple[_Pair, _Pair]:
    """Differentiate by eq. 5.9 of Rasmussen and Williams (2006), which costs a third of differentiating the factor."""
    matrix, y = primals
    matrix_change, y_change = tangents
    factor = cholesky_of_symmetric(matrix)
    inverse = covariance_from(factor)
    dual = dot(inverse, y)
    change = ((dot(dual, dual.T) - y.shape[1] * inverse) * matrix_change).sum() / 2 - (dual * y_change).sum()
    return _log_density_from_factor(factor, y), (change, jnp.zeros(len(y), y.dtype))

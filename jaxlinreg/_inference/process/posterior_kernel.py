"""A Gaussian process's covariance, given the rows that are observed (Rasmussen and Williams, 2006, ch. 2).

Each row has a strength s, which is √(scale / its noise variance). What is factored is I + sKs, so a row of strength
zero changes nothing, and buffers can be padded with such rows.
"""

import functools
from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import first_flagged
from ..._components.component import contains
from ..._linalg.algebra import (
    back_substitute,
    cholesky_of_symmetric,
    covariance_from,
    crossprod,
    dot,
    epsilon,
    invert_factor,
    log_det,
    norms_times_upper,
    solve_precision,
    squared_norms,
    times_upper,
    whiten,
)
from ..._linalg.leading import count_used, on_leading, with_identity
from ..._linalg.root import write_rows
from ..._linalg.tiles import TILE, over_tiles, tile_of, tiled_whitening
from ..._runtime.pytree import pytree, replace, static
from ..._runtime.status import Fault, Status
from ..._runtime.types import Numbers
from ...kernels._core import Embedded, Kernel, PreparedKernel, as_staged

T = TypeVar("T")
_Pair = tuple[Array, Array]
# Rounding reaches predictions as if the condition number were this share of its bound, since it averages out.
_FELT_SHARE = 0.01


def resized(rows: T, size: int, is_zero: bool = False) -> T:
    """Arrays over rows, cut to this many, or continued by their last row or by zeros."""

    def one(array: Array) -> Array:
        spare = [(0, max(size - len(array), 0))] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array[:size], spare, "constant" if is_zero else "edge")

    return jax.tree.map(one, rows)


def _outer(whitened: Array) -> Array:
    return dot(whitened, whitened.T)


def rounding_of(prior: Numbers) -> Numbers:
    """How far below zero a variance that was found by subtraction from this may be, if the kernel is sound."""
    return epsilon(prior) ** (1 / 3) * abs(prior)


def clamped_variance(variance: Array, prior: Array) -> Array:
    """Above zero, unless it is too far below for rounding to explain."""
    return jnp.where(variance < -rounding_of(prior), variance, jnp.maximum(variance, epsilon(prior) * prior))


def expansion_in_tiles(kernel: PreparedKernel, rows: Embedded, centers: Embedded, dual: Array, n_used: Array) -> Array:
    """Returns kernel(rows, centers) · dual, for whole tiles of centres of which only the first `n_used` count."""

    def add(number: Array, total: Array) -> Array:
        tile, weights = tile_of((centers, dual), number)
        return total + dot(kernel.between(rows, tile), weights)

    return over_tiles(n_used, add, jnp.zeros((len(jax.tree.leaves(rows)[0]), *dual.shape[1:]), dual.dtype))


@pytree
class PosteriorKernel:
    """scale · kernel, given the embedded `rows`, or with None given nothing. With `has_room`, many may be unused.

    Where it has the factor's `inverse`, a product with that takes the place of each triangular solve. If it
    `is_tiled`, it works on a tile of the rows at a time, and skips the tiles that are unused.
    """

    prior: PreparedKernel
    scale: Array
    rows: Embedded
    sqrt_precision: Array
    factor: Array
    has_room: bool = static(default=False)
    inverse: Array | None = None
    is_tiled: bool = static(default=False)

    @classmethod
    def of(cls, prior: PreparedKernel, scale: Array) -> "PosteriorKernel":
        return cls(prior, scale, None, jnp.zeros(0, prior.dtype), jnp.zeros((0, 0), prior.dtype))

    def __len__(self) -> int:
        return len(self.sqrt_precision)

    def inverted(self) -> Self:
        """For many rows, which repay the inversion."""
        return replace(self, inverse=invert_factor(self.factor) if len(self) else self.factor, is_tiled=False)

    def sqrt_precision_for(self, noise: Array) -> Array:
        return jnp.sqrt(self.scale / noise)

    def products(self, rows: Embedded) -> Array:
        """The kernel between these rows and the observed ones."""
        if self.rows is None:
            return jnp.zeros((len(jax.tree.leaves(rows)[0]), 0), self.prior.dtype)
        return self.prior.between(rows, self.rows)

    def times(self, rows: Embedded, dual: Array) -> Array:
        """Returns `products(rows)` times a vector or a matrix over the observed rows."""
        if not self.is_tiled:
            return dot(self.products(rows), dual)
        return expansion_in_tiles(self.prior, rows, self.rows, dual, count_used(self.sqrt_precision))

    def _whitened_in_tiles(self, rows: Embedded) -> Array:
        """Returns R⁻ᵀ s K(observed, rows), with a column for each of these rows."""

        def scaled_products(number: Array) -> Array:
            observed, sqrt_precision = tile_of((self.rows, self.sqrt_precision), number)
            return self.prior.between(rows, observed).T * sqrt_precision[:, None]

        return tiled_whitening(self.factor, scaled_products, count_used(self.sqrt_precision))

    def _on_used(self, fn: Callable[[int], T]) -> T:
        return on_leading(fn, len(self), count_used(self.sqrt_precision)) if self.has_room else fn(len(self))

    def _whitened(self, products: Array, fn: Callable[[Array], T]) -> T:
        def on_first(stop: int) -> T:
            columns = products[:, :stop] * self.sqrt_precision[:stop]
            if self.inverse is None:
                return fn(whiten(self.factor[:stop, :stop], columns))
            return fn(times_upper(columns, self.inverse[:stop, :stop]))

        return self._on_used(on_first) if len(self) else fn(products)

    def whitened(self, rows: Embedded) -> Array:
        """Returns W, with a row for each of these and a column for each slot. Observing took scale · WWᵀ away."""
        if self.is_tiled:
            return self._whitened_in_tiles(rows).T
        if len(self) == 0:
            return self.products(rows)
        return self._whitened(self.products(rows), lambda used: resized(used.T, len(self), is_zero=True).T)

    def _explained(self, products: Array) -> Array:
        if self.inverse is None or self.has_room:
            return self._whitened(products, squared_norms)
        return norms_times_upper(products * self.sqrt_precision, self.inverse)

    def variances(self, rows: Embedded) -> Array:
        if self.is_tiled:
            return self._variances_less(rows, squared_norms(self._whitened_in_tiles(rows).T))
        return self._variances_less(rows, self._explained(self.products(rows)))

    def _variances_less(self, rows: Embedded, explained: Array) -> Array:
        prior = self.prior.variances(rows)
        return self.scale * clamped_variance(prior - explained, prior)

    def times_and_variances(self, rows: Embedded, dual: Array) -> tuple[Array, Array]:
        """Returns `times` and `variances`, from one evaluation of the kernel where it is held whole."""
        if self.is_tiled:
            return self.times(rows, dual), self.variances(rows)
        products = self.products(rows)
        return dot(products, dual), self._variances_less(rows, self._explained(products))

    def bounds(self, x: Array, count: Array) -> Array:
        """The variances at some inputs, given the first `count` observed rows at least. Its cost is that of those."""

        def given(stop: int) -> Array:
            first = self.first(stop)
            return first.variances(first.prior.embed(x))

        return on_leading(given, len(self), count)

    def covariance(self, rows: Embedded) -> tuple[Array, Array]:
        """Of some rows, and apart from it each one's own variance."""
        prior = self.prior.between(rows, rows)
        if self.is_tiled:
            whitened = self._whitened_in_tiles(rows)

            def subtract(number: Array, rest: Array) -> Array:
                return rest - crossprod(*tile_of((whitened, whitened), number))

            shared = over_tiles(count_used(self.sqrt_precision), subtract, prior)
        else:
            shared = prior - self._whitened(self.products(rows), _outer)
        return self.scale * shared, self.scale * (self.prior.variances(rows) - jnp.diagonal(prior))

    def dual(self, residuals: Array) -> Array:
        """What `products` must multiply to give the mean of these labels, (n,) or (n, t)."""
        sqrt_precision = self.sqrt_precision.reshape(-1, *[1] * (residuals.ndim - 1))
        return sqrt_precision * solve_precision(self.factor, sqrt_precision * residuals)

    def direction(self, slot: Array) -> Array:
        """Observing the row in this slot lowered each row's variance by (products · direction)²."""
        chosen = (jnp.arange(len(self)) == slot).astype(self.factor.dtype)
        return jnp.sqrt(self.scale) * self.sqrt_precision * back_substitute(self.factor, chosen)

    def noise_shares(self, start: Array, count: int) -> Array:
        """For the last observed rows: the noise's share of the variance of each one's label, given all the others.

        They are in `count` slots from `start` on, with none used after those. So only a corner of the factor counts.
        """
        return squared_norms(invert_factor(lax.dynamic_slice(self.factor, (start, start), (count, count))))

    def first(self, count: int) -> Self:
        """Given only the first rows, so that its variances are upper bounds."""
        return replace(self if count >= len(self) else self.resized(count), has_room=False, is_tiled=False)

    def resized(self, size: int, like: Embedded = None) -> Self:
        """With this many slots. If it has no rows yet, it needs some that are `like` them."""
        rows = resized(like if self.rows is None else self.rows, size)
        sqrt_precision = resized(self.sqrt_precision, size, is_zero=True)
        factor, inverse = jax.tree.map(lambda upper: with_identity(upper, size), (self.factor, self.inverse))
        is_tiled = self.is_tiled and size % TILE == 0
        return replace(
            self, rows=rows, sqrt_precision=sqrt_precision, factor=factor, inverse=inverse, is_tiled=is_tiled
        )

    def _innovation(self, rows: Embedded, sqrt_precision: Array) -> tuple[Array, Array]:
        """I + sKs for new rows, where K is this covariance over `scale`; and those rows, whitened by the factor."""
        matrix = self.prior.matrix(rows) * sqrt_precision * sqrt_precision[:, None] + jnp.eye(
            len(sqrt_precision), dtype=sqrt_precision.dtype
        )
        whitened = self.whitened(rows) * sqrt_precision[:, None]
        return matrix - _outer(whitened) if len(self) else matrix, whitened

    def factor_of(self, rows: Embedded, sqrt_precision: Array) -> Array:
        """That of I + sKs for new rows."""
        return cholesky_of_symmetric(self._innovation(rows, sqrt_precision)[0])

    def extended(self, rows: Embedded, sqrt_precision: Array, start: Array) -> tuple[Self, Status]:
        """With more rows in the unused slots from `start` on. If it has no slots, it gets just enough."""
        if self.rows is None:
            factor = self.factor_of(rows, sqrt_precision)
            first = replace(self, rows=rows, sqrt_precision=sqrt_precision, factor=factor)
            return first, self._judged(rows, sqrt_precision, jnp.diagonal(factor))
        matrix, whitened = self._innovation(rows, sqrt_precision)
        corner = cholesky_of_symmetric(matrix)
        grown = replace(
            self,
            rows=jax.tree.map(functools.partial(write_rows, slot=start), self.rows, rows),
            sqrt_precision=write_rows(self.sqrt_precision, sqrt_precision, start),
            factor=lax.dynamic_update_slice_in_dim(self.factor, write_rows(whitened.T, corner, start), start, 1),
        )
        if self.inverse is not None:
            own = invert_factor(corner)
            columns = write_rows(-dot(self.inverse, crossprod(whitened, own)), own, start)
            grown = replace(grown, inverse=lax.dynamic_update_slice_in_dim(self.inverse, columns, start, 1))
        return grown, self._judged(rows, sqrt_precision, jnp.diagonal(corner))

    def log_density(self, rows: Embedded, sqrt_precision: Array, errors: Array) -> tuple[Array, Status]:
        """Of new rows' errors, (n, t), less the terms that their noise alone would give beside the squares."""
        scaled = errors * (sqrt_precision * lax.rsqrt(self.scale))[:, None]
        value, pivots = normal_log_density(self._innovation(rows, sqrt_precision)[0], scaled)
        return value, self._judged(rows, sqrt_precision, pivots)

    def _judged(self, rows: Embedded, sqrt_precision: Array, pivots: Array) -> Status:
        """A pivot's square is 1 plus a row's variance over its noise, so a sound kernel leaves none below 1."""
        ratios = lax.stop_gradient(self.prior.variances(rows) * jnp.square(sqrt_precision))
        count = (self.sqrt_precision > 0).sum(dtype=ratios.dtype) + (sqrt_precision > 0).sum(dtype=ratios.dtype)
        status = self.symmetry(rows, sqrt_precision > 0).with_condition(_FELT_SHARE * count * ratios.max(initial=1))
        return status.flag(~(jnp.square(pivots) >= 1 - rounding_of(1 + ratios)).all(), Fault.INDEFINITE)

    def symmetry(self, rows: Embedded, is_used: Array) -> Status:
        """Users' kernels are checked."""
        status = Status.clean(self.prior.dtype)
        if not contains(self.prior.kernel, lambda part: isinstance(part, Kernel) and as_staged(part) is None):
            return status
        matrix, variances = lax.stop_gradient((self.prior.between(rows, rows), self.prior.variances(rows)))
        slack = rounding_of(jnp.where(is_used, jnp.abs(variances), 0).max())
        is_lopsided = (is_used & (jnp.abs(matrix - matrix.T) > slack)).any(1) | (
            variances < jnp.diagonal(matrix) - slack
        )
        return status.flag_row(first_flagged(is_used & is_lopsided), Fault.ASYMMETRIC)


def _density_from(factor: Array, y: Array) -> tuple[Array, Array]:
    return -(squared_norms(whiten(factor, y.T)).sum() + y.shape[1] * log_det(factor)) / 2, jnp.diagonal(factor)


@jax.custom_jvp
def normal_log_density(matrix: Array, y: Array) -> tuple[Array, Array]:
    """Σ log N(column | 0, matrix) without its 2π, and the pivots. The rule's gradient costs a third of autodiff's."""
    return _density_from(cholesky_of_symmetric(matrix), y)


@normal_log_density.defjvp
def _normal_log_density_jvp(primals: _Pair, tangents: _Pair) -> tuple[_Pair, _Pair]:
    matrix, y = primals
    factor = cholesky_of_symmetric(matrix)
    precision = covariance_from(factor)
    dual = dot(precision, y)
    change = ((dot(dual, dual.T) - y.shape[1] * precision) * tangents[0]).sum() / 2 - (dual * tangents[1]).sum()
    return _density_from(factor, y), (change, jnp.zeros(len(y), y.dtype))

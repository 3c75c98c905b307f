"""Solve penalised least squares in chunks of rows. This is the one solver behind fits, posteriors and the evidence.

With the features Φ (n, m), the labels y (n, t), a diagonal W of the rows' weights, and a `Penalty` with the matrix P
and the mean w₀, it finds the w (m, t) that minimises each output's

    (y − Φw)ᵀ W (y − Φw) + (w − w₀)ᵀ P (w − w₀),

and the upper-triangular factor R with RᵀR = ΦᵀWΦ + P. For a Bayesian model, P is the prior's precision matrix divided
by β, the inverse of the noise variance. Then w is the posterior mean, and βRᵀR is the posterior precision
(docs/methods.md, "The linear model").

Two things are called weights. The *feature weights* are w, and the *row weights*, named `weight` below, are the
diagonal of W. Each is a row's sample weight divided by its *noise scale*, which is a factor on its noise variance.
`axes` names the mesh axes that split the rows among devices, if any.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.chunks import sum_rows
from .._arrays.inputs import LabelledRows
from .._runtime.devices import Axes, sum_over_devices
from .._runtime.pytree import pytree
from .._runtime.status import Fault, Status
from .algebra import crossprod, dot, solve_precision, squared_norms, whiten
from .factor import attach_derivatives, gram, gram_carrier, repeated_cholesky

#: A function from a chunk of inputs, (n, d), to their features, (n, m).
Featurize = Callable[[Array], Array]


@pytree
class Penalty:
    """The quadratic penalty (w − mean)ᵀ P (w − mean) on each output's w, with P = diag(ridge) + rootᵀroot.

    Attributes:
        ridge: the diagonal part of P, (m,).
        root: a square root of the rest of P, (r, m) for any r, or None.
        mean: the feature weights w₀ at which the penalty is zero, (m, t). The solver computes in its dtype.
    """

    ridge: Array
    root: Array | None
    mean: Array

    def times(self, columns: Array) -> Array:
        """Return the product P @ columns, (m, t)."""
        product = self.ridge[:, None] * columns
        return product if self.root is None else product + crossprod(self.root, dot(self.root, columns))

    def quadratic_form(self, columns: Array) -> Array:
        """Return cᵀPc for each column c, (t,)."""
        ridge_part = (self.ridge[:, None] * jnp.square(columns)).sum(0)
        return ridge_part if self.root is None else ridge_part + squared_norms(dot(self.root, columns).T)


@pytree
class Solution:
    """The result of `solve`.

    Attributes:
        factor: the upper-triangular R with RᵀR = ΦᵀWΦ + P, (m, m).
        mean: the feature weights w at the minimum, (m, t).
        residual: the weighted sum of squared residuals there, (t,).
        penalty: the penalty there, (t,).
        count: the trace of W, which is Σ sample weight / noise scale.
        status: any fault, and the factor's condition number.
    """

    factor: Array
    mean: Array
    residual: Array
    penalty: Array
    count: Array
    status: Status


def load_chunk(
    featurize: Featurize, chunk: LabelledRows, fresh: Array | None, dtype: Any
) -> tuple[Array, Array, Array]:
    """Return a chunk's features (n, m), labels (n, t) and row weights (n,).

    A row's weight is its sample weight over its noise scale, or NaN if that scale is not finite and positive. It is
    zero for a row where `fresh` is False, which marks a row that an earlier chunk has counted. None means that all rows
    are fresh. In a row that comes with weight zero, any NaN or infinity is replaced by zero.
    """
    y = chunk.y.astype(dtype).reshape(len(chunk.y), chunk.n_outputs)
    if chunk.weight is None:
        weight = jnp.ones(len(y), dtype)
        phi = featurize(chunk.x)
    else:
        weight = chunk.weight.astype(dtype)

        def finite_where_unused(values: Array) -> Array:
            """Put zero for any NaN or infinity in a row of weight zero, since its product with zero would be NaN."""
            is_used = (weight != 0).reshape(-1, *[1] * (values.ndim - 1))
            return jnp.where(is_used | jnp.isfinite(values.astype(dtype)), values, jnp.zeros((), values.dtype))

        phi = finite_where_unused(featurize(finite_where_unused(chunk.x)))
        y = finite_where_unused(y)
    if chunk.noise_scale is not None:
        scale = jnp.where(weight == 0, 1, chunk.noise_scale.astype(dtype))
        weight = jnp.where((scale > 0) & (scale < jnp.inf), weight / scale, jnp.nan)
    if fresh is not None:
        weight = jnp.where(fresh, weight, 0)
    return phi, y, weight


def count_observations(data: LabelledRows, dtype: np.dtype, axes: Axes) -> tuple[Array, Array]:
    """Return two sums over all devices: Σ weight, which is the number of observations, and Σ weight · log(noise scale).

    Here `weight` is the sample weight, which is not divided by the noise scale.
    """
    weight = jnp.ones(len(data.y), dtype) if data.weight is None else data.weight.astype(dtype)
    log_scales = 0 if data.noise_scale is None else jnp.log(jnp.where(weight == 0, 1, data.noise_scale.astype(dtype)))
    return sum_over_devices((weight.sum(), (weight * log_scales).sum()), axes)


def mark_unusable_rows(values: Array, weight: Array) -> Array:
    """Mark the rows that hold a NaN or an infinity, or whose weight is negative or not finite."""
    return ~(jnp.isfinite(values).all(1) & jnp.isfinite(weight) & (weight >= 0))


def _factorise(
    featurize: Featurize, data: LabelledRows, penalty: Penalty, axes: Axes
) -> tuple[Array, Array, Array, Status]:
    """Return the factor, a first solution, whether they took more than one pass, and a status, with no derivatives.

    The penalty enters as more rows of the least-squares problem: a square root of P, with labels that w₀ fits exactly.
    """
    (m, t), dtype = penalty.mean.shape, penalty.mean.dtype
    penalty = lax.stop_gradient(penalty)

    def moments(factor: Array | None) -> tuple[Array, Array]:
        """Return both sides of the normal equations, for the rows Φ, or for the whitened rows ΦR⁻¹ given a factor R."""

        def chunk_moments(chunk: LabelledRows, fresh: Array | None) -> Any:
            """Return a chunk's terms of both sides, and None for its bad rows, which `solve` finds later."""
            phi, y, weight = lax.stop_gradient(load_chunk(featurize, chunk, fresh, dtype))
            rows = phi if factor is None else whiten(factor, phi)
            return (gram(rows * weight[:, None], rows), crossprod(y * weight[:, None], rows).T), None

        (matrix, right_side), _ = sum_rows(chunk_moments, data, row_size=m, axes=axes)
        if factor is None:
            matrix += jnp.diag(penalty.ridge)
            right_side += penalty.times(penalty.mean)
            if penalty.root is not None:
                matrix += crossprod(penalty.root, penalty.root)
            return matrix, right_side
        penalty_rows = jnp.diag(jnp.sqrt(penalty.ridge))
        if penalty.root is not None:
            penalty_rows = jnp.concatenate([penalty_rows, penalty.root])
        whitened = whiten(factor, penalty_rows)
        matrix += crossprod(whitened, whitened)
        right_side += crossprod(whitened, dot(penalty_rows, penalty.mean))
        return matrix, right_side

    return repeated_cholesky(moments, m, t, dtype)


def solve(featurize: Featurize, data: LabelledRows, penalty: Penalty, axes: Axes) -> Solution:
    """Minimise Σᵢ weightᵢ (yᵢ − φᵢ·w)² + penalty(w).

    After the factor and a first guess, one more pass takes the residuals. It refines the guess by a Newton step, finds
    bad rows, and is the only pass that is differentiated, so a gradient costs one further pass however many the factor
    took.
    """
    m = len(penalty.mean)
    dtype = penalty.mean.dtype
    constant_factor, guess, was_repeated, status = lax.stop_gradient(_factorise(featurize, data, penalty, axes))
    guess = jnp.where(status.ok & jnp.isfinite(guess), guess, 0)
    identity = jnp.eye(m, dtype=dtype)

    def carrier_of(rows: Array, weight: Array) -> Array:
        """Return zeros that carry the derivatives of these rows' part of the Gram matrix."""
        # Where the factor needed whitened rows to be accurate, so do its derivatives.
        return gram_carrier(lax.cond(was_repeated, lambda: whiten(constant_factor, rows), lambda: rows), weight)

    def chunk_sums(chunk: LabelledRows, fresh: Array | None) -> Any:
        """Return a chunk's terms of the four sums below, and a mask of its bad rows."""
        phi, y, weight = load_chunk(featurize, chunk, fresh, dtype)
        errors = y - dot(phi, guess)
        weighted = errors * weight[:, None]
        sums = carrier_of(phi, weight), crossprod(weighted, phi).T, (weighted * errors).sum(0), weight.sum()
        return sums, mark_unusable_rows(errors, weight)

    # With the errors e = y − Φ guess, the correlation is ΦᵀWe and the residual is eᵀWe.
    (carrier, correlation, residual, count), bad_row = sum_rows(chunk_sums, data, row_size=m, axes=axes)

    # Give the factor its derivatives, with respect to the data and the penalty.
    carrier += carrier_of(identity, penalty.ridge)
    if penalty.root is not None:
        carrier += carrier_of(penalty.root, jnp.ones(len(penalty.root), dtype))
    whitener_of_carrier = jnp.where(was_repeated, constant_factor, identity)
    factor = attach_derivatives(constant_factor, whitener_of_carrier, carrier)

    # Newton's step s changes the residual by sᵀΦᵀWΦs − 2sᵀΦᵀWe, and ΦᵀWΦ = RᵀR − P, so that needs no further pass.
    step = solve_precision(factor, correlation - penalty.times(guess - penalty.mean))
    residual += squared_norms(dot(factor, step).T) - penalty.quadratic_form(step) - 2 * (step * correlation).sum(0)
    mean = guess + step

    # The first fault wins, so a bad row is reported before a bad factor.
    status = Status.clean(dtype).flag_row(bad_row, Fault.DATA_ROW).then(status)
    status = status.flag(~(jnp.isfinite(mean).all() & jnp.isfinite(residual).all()), Fault.OVERFLOW)
    # Rounding can leave an exact fit just below zero. Clip the value at zero and keep its derivatives.
    residual -= lax.stop_gradient(jnp.minimum(residual, 0))
    return Solution(factor, mean, residual, penalty.quadratic_form(mean - penalty.mean), count, status)

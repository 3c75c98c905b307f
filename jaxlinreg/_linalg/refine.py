"""Improve a least-squares solution by one step of iterative refinement.

The step is (RᵀR)⁻¹(ΦᵀW(y − Φw) − ridge · w), where Φ (n, m) holds the features, y (n, t) the labels, w the solution,
the diagonal W the rows' weights, and RᵀR = ΦᵀWΦ + diag(ridge). It helps only if the cancellation in y − Φw, and in Φᵀ
times that, is computed in more than the working precision.

So each number is split into a *high* part of a few leading bits and a *low* part that is the rest. Matrix products of
high parts have no rounding at all, and the other products are small. That gives about one and a half times the working
precision from ordinary products (Ozaki, Ogita, Oishi and Rump, Numerical Algorithms 59, 2012).
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.chunks import sum_rows
from .._arrays.inputs import LabelledRows
from .._runtime.devices import Axes
from .algebra import crossprod, dot, solve_precision
from .solve import Featurize, Solution, load_chunk

# Up to this condition number the unrefined solution is just as accurate. The number is empirical.
_WELL_CONDITIONED = 30


def _power_of_two_above(values: Array) -> Array:
    """Return a power of two for each column that exceeds the size of all its entries. Scaling by it rounds nothing."""
    _, exponents = jnp.frexp(jnp.abs(values).max(0, initial=0))
    return jnp.ldexp(jnp.ones((), values.dtype), exponents)


def _high_and_low(values: Array, bits: int) -> tuple[Array, Array]:
    """Split values exactly into high + low, where high is rounded to `bits` bits below its column's largest entry."""
    spacing = _power_of_two_above(values) / 2**bits
    high = jnp.round(values / spacing) * spacing
    return high, values - high


def refined_mean(featurize: Featurize, data: LabelledRows, ridge: Array, solution: Solution, axes: Axes) -> Array:
    """Return the solution's mean, (m, t), with more correct digits where the features are poorly conditioned.

    The solution's penalty must be Σⱼ ridgeⱼ wⱼ² alone. The correction has no part in the derivatives.
    """
    mean, factor, ridge = lax.stop_gradient((solution.mean, solution.factor, ridge))

    def chunk_correlation(chunk: LabelledRows, fresh: Array | None) -> Any:
        """Return a chunk's ΦᵀW(y − Φw), and None for its bad rows, which are not looked for."""
        phi, y, weight = lax.stop_gradient(load_chunk(featurize, chunk, fresh, mean.dtype))
        # A sum of products of two high parts must fit in the mantissa, however many terms it has. So the sum's
        # growth is subtracted from the mantissa's bits, and each of a product's two numbers gets half of the rest.
        bits = (jnp.finfo(mean.dtype).nmant - max(phi.shape).bit_length()) // 2
        # The columns' scales move from the features to w, so that all the terms of a sum lie on one grid.
        column_scale = _power_of_two_above(phi)
        phi_high, phi_low = _high_and_low(phi / column_scale, bits)
        w = mean * column_scale[:, None]
        w_high, w_low = _high_and_low(w, bits)
        # The barriers stop the compiler from merging the exact products with the inexact ones.
        errors = lax.optimization_barrier(y - dot(phi_high, w_high)) - (dot(phi_high, w_low) + dot(phi_low, w))
        errors *= weight[:, None]
        errors_high, errors_low = _high_and_low(errors, bits)
        exact_part = lax.optimization_barrier(crossprod(phi_high, errors_high))
        small_part = crossprod(phi_high, errors_low) + crossprod(phi_low, errors)
        return (exact_part + small_part) * column_scale[:, None], None

    def correction() -> Array:
        correlation, _ = sum_rows(chunk_correlation, data, row_size=len(mean), axes=axes)
        step = solve_precision(factor, correlation - ridge[:, None] * mean)
        return jnp.where(jnp.isfinite(step).all(0), step, 0)

    is_worthwhile = solution.status.condition > _WELL_CONDITIONED
    return solution.mean + lax.cond(is_worthwhile, correction, lambda: jnp.zeros_like(mean))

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

# Up to this condition number of R, the unrefined solution is just as accurate. The number is empirical.
_WELL_CONDITIONED = 30


def _power_of_two_above(values: Array) -> Array:
    """Return a power of two for each column that exceeds the size of all its entries. Scaling by it rounds nothing."""
    _, exponents = jnp.frexp(jnp.abs(values).max(0, initial=0))
    return jnp.ldexp(jnp.ones((), values.dtype), exponents)


def _high_and_low(values: Array, bits: int) -> tuple[Array, Array]:
    """Split values exactly into high + low, where high is the nearest multiple of `_power_of_two_above` / 2^bits."""
    spacing = _power_of_two_above(values) / 2**bits
    high = jnp.round(values / spacing) * spacing
    return high, values - high


def refined_mean(featurize: Featurize, data: LabelledRows, ridge: Array, solution: Solution, axes: Axes) -> Array:
    """Return `solution.mean`, which is w, (m, t), with more correct digits if the features are poorly conditioned.

    `solution.factor` is R, and `featurize` turns inputs into Φ. The solution's penalty must be Σⱼ ridgeⱼ wⱼ² alone,
    with `ridge` of shape (m,). The correction has no part in the derivatives.
    """
    mean, factor, ridge = lax.stop_gradient((solution.mean, solution.factor, ridge))

    def chunk_correlation(chunk: LabelledRows, fresh: Array | None) -> Any:
        """Return a chunk's ΦᵀW(y − Φw), (m, t), and None, which tells `sum_rows` that no row is flagged as faulty."""
        phi, y, weight = lax.stop_gradient(load_chunk(featurize, chunk, fresh, mean.dtype))
        # A sum of products of two high parts must fit in the mantissa: 2 · bits + log₂(terms) ≤ the mantissa's bits.
        # The sums run over the chunk's columns and then over its rows.
        bits = (jnp.finfo(mean.dtype).nmant - max(phi.shape).bit_length()) // 2
        # The columns' scales move from the features to w, so that all the terms of a sum are multiples of one spacing.
        column_scale = _power_of_two_above(phi)
        phi_high, phi_low = _high_and_low(phi / column_scale, bits)
        w = mean * column_scale[:, None]
        w_high, w_low = _high_and_low(w, bits)
        # The barriers stop the compiler from merging the exact products with the inexact ones.
        residuals = lax.optimization_barrier(y - dot(phi_high, w_high)) - (dot(phi_high, w_low) + dot(phi_low, w))
        weighted = residuals * weight[:, None]
        weighted_high, weighted_low = _high_and_low(weighted, bits)
        exact_part = lax.optimization_barrier(crossprod(phi_high, weighted_high))
        small_part = crossprod(phi_high, weighted_low) + crossprod(phi_low, weighted)
        return (exact_part + small_part) * column_scale[:, None], None

    def correction() -> Array:
        """Return the step, with zeros for any output whose step is not finite."""
        correlation, _ = sum_rows(chunk_correlation, data, row_size=len(mean), axes=axes)
        step = solve_precision(factor, correlation - ridge[:, None] * mean)
        return jnp.where(jnp.isfinite(step).all(0), step, 0)

    is_worthwhile = solution.status.condition > _WELL_CONDITIONED
    return solution.mean + lax.cond(is_worthwhile, correction, lambda: jnp.zeros_like(mean))

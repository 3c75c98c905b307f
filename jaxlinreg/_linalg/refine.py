"""One step of iterative refinement, with the residual in about one and a half times the working precision.

Numbers are split into a short leading part and the rest. Matrix products of leading parts have no rounding at all,
so the cancellation in y − Φw and in Φᵀr costs nothing.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.chunks import sum_rows
from .._arrays.inputs import LabelledRows
from .._runtime.devices import Axes
from .algebra import crossprod, dot, solve_precision
from .solve import Featurize, Solution, load_chunk

# Below this condition number the plain solution is as good.
_WORTHWHILE = 30


def _unit(values: Array) -> Array:
    """For each column, a power of two above all its entries."""
    return jnp.ldexp(jnp.ones((), values.dtype), jnp.frexp(jnp.abs(values).max(0, initial=0))[1])


def _split(values: Array, bits: int) -> tuple[Array, Array]:
    grain = _unit(values) / 2**bits
    leading = jnp.round(values / grain) * grain
    return leading, values - leading


def refined_mean(featurize: Featurize, data: LabelledRows, ridge: Array, solution: Solution, axes: Axes) -> Array:
    """The solution's mean, with more correct digits where the features are poorly conditioned."""
    mean, factor, ridge = lax.stop_gradient((solution.mean, solution.factor, ridge))

    def terms(chunk: LabelledRows, fresh: Array | None) -> Any:
        phi, y, weight = lax.stop_gradient(load_chunk(featurize, chunk, fresh, mean.dtype))
        bits = (jnp.finfo(mean.dtype).nmant - max(phi.shape).bit_length()) // 2
        unit = _unit(phi)
        lead, rest = _split(phi / unit, bits)
        weights = mean * unit[:, None]
        lead_weights, rest_weights = _split(weights, bits)
        # The barriers stop the compiler from merging the exact products with the inexact ones.
        errors = lax.optimization_barrier(y - dot(lead, lead_weights)) - (dot(lead, rest_weights) + dot(rest, weights))
        errors *= weight[:, None]
        lead_errors, rest_errors = _split(errors, bits)
        pull = lax.optimization_barrier(crossprod(lead, lead_errors)) + (
            crossprod(lead, rest_errors) + crossprod(rest, errors)
        )
        return pull * unit[:, None], None

    def correction() -> Array:
        step = solve_precision(factor, sum_rows(terms, data, len(mean), axes)[0] - ridge[:, None] * mean)
        return jnp.where(jnp.isfinite(step).all(0), step, 0)

    return solution.mean + lax.cond(solution.status.condition > _WORTHWHILE, correction, lambda: jnp.zeros_like(mean))

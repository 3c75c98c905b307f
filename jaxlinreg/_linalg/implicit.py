"""Derivatives of an optimum that was found by other means, by the implicit function theorem.

Where the gradient g(point, inputs) is zero, the point moves by −H⁻¹ ∂g/∂inputs, and the value by ∂objective/∂inputs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .algebra import dot

# A point counts as stationary if Newton's step from it is shorter than this.
_STATIONARY = 0.05


def at_optimum(objective: Callable[..., Array], point: Array, value: Array, *inputs: object) -> tuple[Array, Array]:
    """The point and its value, with derivatives in the inputs and in whatever objective(point, *inputs) captures.

    The point's derivatives are NaN where it is not stationary, as at the edge of a search.
    """
    converted, captured = jax.closure_convert(objective, point, *inputs)
    return _optimum(converted, *lax.stop_gradient((point, value)), (*inputs, *captured))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(objective: Callable[..., Array], point: Array, value: Array, inputs: Any) -> tuple[Array, Array]:
    return point, value


@_optimum.defjvp
def _optimum_jvp(objective: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Any, Any]:
    point, value = _optimum(objective, *primals)
    inputs = primals[2]
    (_, slope), (value_change, slope_change) = jax.jvp(
        lambda inputs: jax.value_and_grad(objective)(point, *inputs), (inputs,), (tangents[2],)
    )
    inverse = _inverse(jax.jacfwd(jax.grad(objective))(point, *inputs))
    is_stationary = jnp.abs(dot(inverse, slope)).max() < _STATIONARY
    return (point, value), (-dot(jnp.where(is_stationary, inverse, jnp.nan), slope_change), value_change)


def _inverse(matrix: Array) -> Array:
    """Of a 1 × 1 or a 2 × 2 matrix."""
    if len(matrix) == 1:
        return 1 / matrix
    (a, b), (c, d) = matrix
    return jnp.array([[d, -b], [-c, a]]) / (a * d - b * c)

"""Give derivatives to an optimum that was found by other means, by the implicit function theorem.

At an optimum the objective's gradient g(point, inputs) is zero. So, with H the Hessian with respect to the point,
∂point/∂inputs = −H⁻¹ ∂g/∂inputs, and ∂value/∂inputs is the objective's partial derivative at a fixed point.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .algebra import dot

# A point counts as stationary if no entry of Newton's step from it is as large as this empirical limit.
# It is in the point's own units, which for `tune` are those of log α and log β.
_MAX_NEWTON_STEP = 0.05


def at_optimum(objective: Callable[..., Array], point: Array, value: Array, *inputs: object) -> tuple[Array, Array]:
    """Return the optimal point and value of objective(point, *inputs), as they are given, but with derivatives.

    The derivatives are with respect to the inputs, and to any traced values that the objective captures. The point must
    be a vector of one or two entries. The point's derivatives are NaN where it is not stationary, as at a bound of the
    search.
    """
    closed_objective, captured = jax.closure_convert(objective, point, *inputs)
    return _optimum(closed_objective, *lax.stop_gradient((point, value)), (*inputs, *captured))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(objective: Callable[..., Array], point: Array, value: Array, inputs: Any) -> tuple[Array, Array]:
    """Return the point and the value unchanged. The rule below gives their derivatives."""
    return point, value


@_optimum.defjvp
def _optimum_jvp(objective: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Apply the module's formulas. Only the inputs' tangents count, and not those of the point or the value."""
    point, value = _optimum(objective, *primals)
    _, _, inputs = primals
    _, _, d_inputs = tangents
    (_, gradient), (d_value, d_gradient) = jax.jvp(
        lambda inputs: jax.value_and_grad(objective)(point, *inputs), (inputs,), (d_inputs,)
    )
    inverse_hessian = _small_inverse(jax.jacfwd(jax.grad(objective))(point, *inputs))
    is_stationary = jnp.abs(dot(inverse_hessian, gradient)).max() < _MAX_NEWTON_STEP
    d_point = -dot(jnp.where(is_stationary, inverse_hessian, jnp.nan), d_gradient)
    return (point, value), (d_point, d_value)


def _small_inverse(matrix: Array) -> Array:
    """Return the inverse of a 1 × 1 or a 2 × 2 matrix."""
    if len(matrix) == 1:
        return 1 / matrix
    (a, b), (c, d) = matrix
    return jnp.array([[d, -b], [-c, a]]) / (a * d - b * c)

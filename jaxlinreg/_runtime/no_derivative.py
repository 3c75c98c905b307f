"""Mark results that have no derivative, so that asking for one fails. `stop_gradient` would silently give zero.

Such a result's tangent passes through a JAX primitive of ours. In forward mode that gives NaN. In reverse mode it
raises, but only if a gradient really flows through it. So a function that uses only the other, unmarked results of the
same call, such as a selection's indices, can still be differentiated.
"""

import functools
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")


def _nan_tangent(tangent: Array, *, message: str) -> Array:
    """Return NaN. Forward mode computes every tangent, used or not, so it must not raise."""
    return tangent * jnp.nan


def _refuse_cotangent(cotangent: object, _: object, *, message: str) -> list[None] | NoReturn:
    """Raise if reverse mode needs the derivative. This is the primitive's transpose rule."""
    if not isinstance(cotangent, ad.Zero):
        raise TypeError(message)
    return [None]  # The one input gets no cotangent.


_undefined_tangent = Primitive("underived")
_undefined_tangent.def_impl(_nan_tangent)
_undefined_tangent.def_abstract_eval(lambda abstract_tangent, message: abstract_tangent)
mlir.register_lowering(_undefined_tangent, mlir.lower_fun(_nan_tangent, multiple_results=False))
ad.deflinear2(_undefined_tangent, _refuse_cotangent)
batching.defvectorized(_undefined_tangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def without_derivative(result: T, inputs: object, message: str) -> T:
    """Return `result`, a pytree of floating arrays, marked as having no derivative with respect to `inputs`.

    `message` is that of the TypeError which reverse mode raises.
    """
    return result


@without_derivative.defjvp
def _without_derivative_jvp(message: str, primals: tuple[T, object], tangents: tuple[T, object]) -> tuple[T, T]:
    """Make each tangent of the result depend on all the inputs' tangents, by way of the primitive."""
    result, _ = primals
    _, input_tangents = tangents
    sums = [leaf.sum() for leaf in jax.tree.leaves(input_tangents) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    undefined = _undefined_tangent.bind(sum(sums, jnp.zeros(())), message=message)
    return result, jax.tree.map(lambda leaf: jnp.broadcast_to(undefined, leaf.shape).astype(leaf.dtype), result)

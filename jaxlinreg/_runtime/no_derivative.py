"""Results that have no derivative. Asking for it is an error, where `stop_gradient` would silently give zero.

A function that only uses such a result's neighbours, such as a selection's indices, can still be differentiated.
"""

import functools
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")


def _unknown(tangent: Array, *, message: str) -> Array:
    """Forward mode computes every tangent, used or not, so there it cannot raise."""
    return tangent * jnp.nan


def _refuse(cotangent: object, _: object, *, message: str) -> list[None] | NoReturn:
    if not isinstance(cotangent, ad.Zero):
        raise TypeError(message)
    return [None]


_tangent = Primitive("underived")
_tangent.def_impl(_unknown)
_tangent.def_abstract_eval(lambda shape, message: shape)
mlir.register_lowering(_tangent, mlir.lower_fun(_unknown, multiple_results=False))
ad.deflinear2(_tangent, _refuse)
batching.defvectorized(_tangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def without_derivative(result: T, inputs: object, message: str) -> T:
    """`result`, whose floating leaves depend on the inputs in a way that has no derivative."""
    return result


@without_derivative.defjvp
def _underived_jvp(message: str, primals: tuple[T, object], tangents: tuple[T, object]) -> tuple[T, T]:
    moving = [leaf.sum() for leaf in jax.tree.leaves(tangents[1]) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    unknown = _tangent.bind(sum(moving, jnp.zeros(())), message=message)
    return primals[0], jax.tree.map(lambda leaf: jnp.broadcast_to(unknown, leaf.shape).astype(leaf.dtype), primals[0])

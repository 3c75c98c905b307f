"""Linear algebra on a buffer whose last rows are unused. One program then serves many counts, at each one's cost."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from .._runtime.target import Target, for_target

T = TypeVar("T")

_MOST_SIZES = 8
_LEAST_STEP = 128


def count_used(weights: Array) -> Array:
    """Returns the number of rows up to the last that is not zero."""
    is_used = (weights != 0).any(range(1, weights.ndim))
    return jnp.where(is_used, jnp.arange(1, len(weights) + 1, dtype=jnp.int32), 0).max(initial=0)


def step_for(size: int) -> int:
    """`on_leading` stops at a multiple of this."""
    return size if size <= _MOST_SIZES * _LEAST_STEP // 2 else max(-(-size // (_MOST_SIZES * 32)) * 32, _LEAST_STEP)


def on_leading(fn: Callable[[int], T], size: int, count: Array) -> T:
    """fn(stop), for some stop from `count` to `size`. Its result's shape must not depend on that."""
    if (step := step_for(size)) == size:
        return fn(size)
    branches = [functools.partial(fn, min(stop, size)) for stop in range(step, size + step, step)]
    # An accelerator would wait longer for the choice than for the whole product.
    return for_target(lambda target: lax.switch((count - 1) // step, branches) if target is Target.CPU else fn(size))


def with_identity(factor: Array, size: int) -> Array:
    """A factor, cut to this size or continued by the identity."""
    if size <= len(factor):
        return factor[:size, :size]
    is_new = jnp.arange(size) >= len(factor)
    return jnp.where(jnp.eye(size, dtype=bool) & is_new, 1, jnp.pad(factor, (0, size - len(factor))))

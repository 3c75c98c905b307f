"""Work on only the leading rows of a buffer, whose last rows are unused.

A program has fixed shapes, but the number of rows in use may be a traced value. So the work is compiled for a few
lengths, and on a CPU it branches to the shortest that suffices. One compilation then serves many counts, and each
count costs little more than if it had been compiled alone. Unlike the loops of `tiles.py`, this can be differentiated
in reverse mode.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from .._runtime.processor import Processor, for_processor

T = TypeVar("T")

# These settings are empirical. A buffer of up to this many rows is always taken whole.
_SMALL_BUFFER = 512
# There are at most this many lengths. Their step is at least `_MIN_STEP`, and a multiple of `_STEP_MULTIPLE`.
_MAX_BRANCHES = 8
_MIN_STEP = 128
_STEP_MULTIPLE = 32


def count_used(rows: Array) -> Array:
    """Return the number of rows up to the last one that is not all zero."""
    is_used = (rows != 0).any(range(1, rows.ndim))
    return jnp.where(is_used, jnp.arange(1, len(rows) + 1, dtype=jnp.int32), 0).max(initial=0)


def leading_step(size: int) -> int:
    """Return the step between the lengths that `on_leading` chooses among, for a buffer of this many rows.

    For a small buffer it is the whole size, so there is one length.
    """
    if size <= _SMALL_BUFFER:
        return size
    n_multiples = -(-size // (_MAX_BRANCHES * _STEP_MULTIPLE))  # This rounds up.
    return max(n_multiples * _STEP_MULTIPLE, _MIN_STEP)


def on_leading(fn: Callable[[int], T], size: int, count: Array) -> T:
    """Return fn(stop), for some static `stop` between the `count` of rows in use and the buffer's `size`.

    `fn` works on the first `stop` rows. Neither the shape nor the value of its result may depend on `stop`, so unused
    rows must have no effect. A small buffer is always taken whole, and so is any buffer on an accelerator.
    """
    step = leading_step(size)
    if step == size:
        return fn(size)
    branches = [functools.partial(fn, min(stop, size)) for stop in range(step, size + step, step)]
    # An accelerator would wait longer for the choice than for the whole product.
    return for_processor(
        lambda processor: lax.switch((count - 1) // step, branches) if processor is Processor.CPU else fn(size)
    )


def resize_factor(factor: Array, size: int) -> Array:
    """Return a triangular factor as size × size: its leading block, or all of it continued by the identity."""
    if size <= len(factor):
        return factor[:size, :size]
    is_new = jnp.arange(size) >= len(factor)
    return jnp.where(jnp.eye(size, dtype=bool) & is_new, 1, jnp.pad(factor, (0, size - len(factor))))

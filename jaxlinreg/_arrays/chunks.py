"""Loops over row chunks, so that no n × m matrix exists in the forward or the backward pass."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._runtime.devices import Axes, first_row_number, min_over_devices, sum_over_devices
from .._runtime.status import NO_ROW
from .._runtime.target import Target, for_target

T = TypeVar("T")
# Entries in one chunk of features: a CPU wants it in cache, an accelerator wants few launches.
_ENTRIES = {Target.CPU: 2**19, Target.ACCELERATOR: 2**24}
_LEAST_ROWS = 256
_MAPPED_ROWS = dict.fromkeys(Target, 2**17)
# A short sum inside each product keeps float32 accurate, and the transposed chunk in cache.
_SUMMED_ROWS = {Target.CPU: 2**11, Target.ACCELERATOR: 2**15}


def _in_chunks(loop: Callable[[int, int], T], n: int, row_size: int, least: int, most: dict[Target, int]) -> T:
    """loop(count, size) for equal chunks. The last one overlaps its neighbour, since padding would copy the rows."""

    def split(target: Target) -> tuple[int, int]:
        count = max(1, -(-n // min(max(_ENTRIES[target] // row_size, least), most[target])))
        return count, -(-n // count)

    if split(Target.CPU) == split(Target.ACCELERATOR):
        return loop(*split(Target.CPU))
    return for_target(lambda target: loop(*split(target)))


def _chunk(rows: Any, start: Array, size: int) -> Any:
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), rows)


def first_flagged(flags: Array, start: Array | int = 0) -> Array:
    """The row number of the first True, or NO_ROW."""
    return jnp.where(flags, start + jnp.arange(len(flags), dtype=jnp.int32), NO_ROW).min(initial=NO_ROW)


def first_bad_row(flags: Array, axes: Axes) -> Array:
    """Like first_flagged, over all devices."""
    return min_over_devices(first_flagged(flags, first_row_number(len(flags), axes)), axes)


def map_rows(fn: Callable[..., T], *rows: object, row_size: int, least: int = 0) -> T:
    """Apply a row-wise function to chunks of `rows`. `row_size` is the number of features that it works on.

    A chunk may have `least` rows, however wide they are.
    """
    n = len(jax.tree.leaves(rows)[0])

    def loop(count: int, size: int) -> T:
        if count == 1:
            return fn(*rows)

        def stitch(parts: Array) -> Array:
            if count * size == n:
                return parts.reshape(n, *parts.shape[2:])
            return jnp.concatenate([parts[:-1].reshape(-1, *parts.shape[2:]), parts[-1, count * size - n :]])

        one = jax.checkpoint(lambda start: fn(*_chunk(rows, start, size)), prevent_cse=False)
        return jax.tree.map(stitch, lax.map(one, jnp.minimum(jnp.arange(count, dtype=jnp.int32) * size, n - size)))

    return _in_chunks(loop, n, row_size, max(least, _LEAST_ROWS), _MAPPED_ROWS)


def fold_rows(step: Callable[[T, Any, Array | None, Array], T], carry: T, rows: object, row_size: int) -> T:
    """Fold step(carry, chunk, fresh, start) over chunks. `fresh` marks rows not seen before, or is None for all."""
    n = len(jax.tree.leaves(rows)[0])

    def loop(count: int, size: int) -> T:
        if count == 1:
            return step(carry, rows, None, jnp.int32(0))

        def body(carry: T, nominal: Array) -> tuple[T, None]:
            start = jnp.minimum(nominal, n - size)
            fresh = None if count * size == n else start + jnp.arange(size, dtype=jnp.int32) >= nominal
            return step(carry, _chunk(rows, start, size), fresh, start), None

        return lax.scan(jax.checkpoint(body, prevent_cse=False), carry, jnp.arange(count, dtype=jnp.int32) * size)[0]

    # Each step may add to a sum of width² entries, which a short chunk would not repay.
    return _in_chunks(loop, n, row_size, max(_LEAST_ROWS, row_size), _SUMMED_ROWS)


def sum_rows(
    fn: Callable[[Any, Array | None], tuple[Any, Array | None]], rows: Any, row_size: int, axes: Axes
) -> tuple[Any, Array]:
    """Add up fn(chunk, fresh) = (sums, bad rows or None) over all chunks and devices; also give the first bad row."""
    n = len(jax.tree.leaves(rows)[0])
    offset = first_row_number(n, axes)

    def step(carry: Any, chunk: Any, fresh: Array | None, start: Array) -> Any:
        sums, lost, bad_row = carry
        terms, bad = fn(chunk, fresh)
        # Kahan summation: the error does not grow with the number of chunks.
        terms = jax.tree.map(jnp.subtract, terms, lost)
        new = jax.tree.map(jnp.add, sums, terms)
        lost = jax.tree.map(lambda after, before, term: lax.stop_gradient((after - before) - term), new, sums, terms)
        return new, lost, bad_row if bad is None else jnp.minimum(bad_row, first_flagged(bad, offset + start))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda rows: fn(rows, None)[0], rows))
    sums, _, bad_row = fold_rows(step, (zeros, zeros, jnp.int32(NO_ROW)), rows, row_size)
    return sum_over_devices(sums, axes), min_over_devices(bad_row, axes)

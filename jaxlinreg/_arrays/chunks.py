"""Loop over chunks of rows inside programs, so that the features of many rows are never in memory at once.

Each chunk is computed again in the backward pass, so the same holds for a gradient.

All chunks have the same size. Padding would copy the rows, so the last chunk overlaps the one before it instead. A
chunk's *fresh* rows are those that no earlier chunk held, and only they may be counted. `row_size` is the number of
entries that are computed for one row, such as its features, and it sets how many rows go in a chunk. `axes` names the
mesh axes that split the rows among devices, if any.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._runtime.devices import Axes, first_row_number, min_over_devices, sum_over_devices
from .._runtime.processor import Processor, for_processor
from .._runtime.status import NO_ROW  # the largest int32, so any real row's number wins a minimum

T = TypeVar("T")

# A chunk has about this many entries. A CPU wants it to fit in cache, and an accelerator wants few launches.
_CHUNK_ENTRIES = {Processor.CPU: 2**19, Processor.ACCELERATOR: 2**24}
# However large `row_size` is, a chunk may have this many rows. The sizes here are empirical.
_MIN_ROWS = 256
# A chunk of `map_rows` has at most this many rows.
_MAX_MAPPED_ROWS = dict.fromkeys(Processor, 2**17)
# `fold_rows` takes fewer rows at once, so that the sums over a chunk's rows stay accurate in float32, and so that the
# transposed chunk fits in cache.
_MAX_FOLDED_ROWS = {Processor.CPU: 2**11, Processor.ACCELERATOR: 2**15}


def _in_chunks(
    loop: Callable[[int, int], T], n: int, row_size: int, min_rows: int, max_rows: dict[Processor, int]
) -> T:
    """Return loop(n_chunks, chunk_size), for equal chunks that cover n rows and suit the processor.

    A chunk's maximum of rows is clipped between `min_rows` and `max_rows`. The n rows are then shared evenly among
    the fewest chunks that this maximum allows, so a chunk may have fewer than `min_rows`.
    """

    def count_and_size(processor: Processor) -> tuple[int, int]:
        allowed_rows = min(max(_CHUNK_ENTRIES[processor] // row_size, min_rows), max_rows[processor])
        n_chunks = max(1, -(-n // allowed_rows))
        return n_chunks, -(-n // n_chunks)

    if count_and_size(Processor.CPU) == count_and_size(Processor.ACCELERATOR):
        return loop(*count_and_size(Processor.CPU))
    # If it is not yet known where the program will run, this traces a loop for each kind of processor.
    return for_processor(lambda processor: loop(*count_and_size(processor)))


def _slice_rows(rows: Any, start: Array, size: int) -> Any:
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), rows)


def first_flagged(flags: Array, start: Array | int = 0) -> Array:
    """Return the number of the first row whose flag is True, or NO_ROW. The rows are numbered from `start`."""
    return jnp.where(flags, start + jnp.arange(len(flags), dtype=jnp.int32), NO_ROW).min(initial=NO_ROW)


def first_flagged_over_devices(flags: Array, axes: Axes) -> Array:
    """Return the number of the first flagged row on any device, or NO_ROW."""
    return min_over_devices(first_flagged(flags, first_row_number(len(flags), axes)), axes)


def map_rows(fn: Callable[..., T], *rows: object, row_size: int, min_rows: int = 0) -> T:
    """Return fn(*rows), computed a chunk at a time, for a function that treats each row on its own.

    A large `row_size` makes the chunks short, but a chunk is always allowed `min_rows` rows.
    """
    n = len(jax.tree.leaves(rows)[0])

    def loop(n_chunks: int, chunk_size: int) -> T:
        if n_chunks == 1:
            return fn(*rows)
        overlap = n_chunks * chunk_size - n

        def join(parts: Array) -> Array:
            if overlap == 0:
                return parts.reshape(n, *parts.shape[2:])
            return jnp.concatenate([parts[:-1].reshape(-1, *parts.shape[2:]), parts[-1, overlap:]])

        on_chunk = jax.checkpoint(lambda start: fn(*_slice_rows(rows, start, chunk_size)), prevent_cse=False)
        starts = jnp.minimum(jnp.arange(n_chunks, dtype=jnp.int32) * chunk_size, n - chunk_size)
        return jax.tree.map(join, lax.map(on_chunk, starts))

    return _in_chunks(loop, n, row_size, max(min_rows, _MIN_ROWS), _MAX_MAPPED_ROWS)


def fold_rows(step: Callable[[T, Any, Array | None, Array], T], carry: T, rows: object, row_size: int) -> T:
    """Apply carry = step(carry, chunk, fresh, start) to each chunk of this device's rows, and return the last carry.

    `fresh` marks the chunk's fresh rows, or is None if no chunks overlap. `start` is the position of the chunk's first
    row among this device's rows.
    """
    n = len(jax.tree.leaves(rows)[0])

    def loop(n_chunks: int, chunk_size: int) -> T:
        if n_chunks == 1:
            return step(carry, rows, None, jnp.int32(0))
        has_overlap = n_chunks * chunk_size > n

        def on_chunk(carry: T, first_fresh_row: Array) -> tuple[T, None]:
            start = jnp.minimum(first_fresh_row, n - chunk_size)
            fresh = start + jnp.arange(chunk_size, dtype=jnp.int32) >= first_fresh_row if has_overlap else None
            return step(carry, _slice_rows(rows, start, chunk_size), fresh, start), None

        first_fresh_rows = jnp.arange(n_chunks, dtype=jnp.int32) * chunk_size
        last_carry, _ = lax.scan(jax.checkpoint(on_chunk, prevent_cse=False), carry, first_fresh_rows)
        return last_carry

    # Each step may add to a sum of row_size² entries, so a chunk needs about row_size rows to be worth that cost.
    return _in_chunks(loop, n, row_size, max(_MIN_ROWS, row_size), _MAX_FOLDED_ROWS)


def sum_rows(
    fn: Callable[[Any, Array | None], tuple[Any, Array | None]], rows: Any, row_size: int, axes: Axes
) -> tuple[Any, Array]:
    """Add up what `fn` returns for every chunk on every device. Also return the first bad row's number, or NO_ROW.

    fn(chunk, fresh) returns a pytree of sums over the chunk's fresh rows, and either None or flags that are True at the
    rows that it finds *bad*, such as those with a NaN. `fresh` is as in `fold_rows`. The sums are added by Kahan
    summation, so the rounding error does not grow with the number of chunks.
    """
    n = len(jax.tree.leaves(rows)[0])
    device_start = first_row_number(n, axes)

    def rounding_error(after: Array, before: Array, term: Array) -> Array:
        return lax.stop_gradient((after - before) - term)

    def add_chunk(carry: Any, chunk: Any, fresh: Array | None, start: Array) -> Any:
        sums, compensation, bad_row = carry
        terms, is_bad = fn(chunk, fresh)
        terms = jax.tree.map(jnp.subtract, terms, compensation)
        new_sums = jax.tree.map(jnp.add, sums, terms)
        compensation = jax.tree.map(rounding_error, new_sums, sums, terms)
        if is_bad is not None:
            bad_row = jnp.minimum(bad_row, first_flagged(is_bad, device_start + start))
        return new_sums, compensation, bad_row

    shapes_of_sums, _ = jax.eval_shape(lambda rows: fn(rows, None), rows)
    zeros = jax.tree.map(jnp.zeros_like, shapes_of_sums)
    sums, _, bad_row = fold_rows(add_chunk, (zeros, zeros, jnp.int32(NO_ROW)), rows, row_size)
    return sum_over_devices(sums, axes), min_over_devices(bad_row, axes)

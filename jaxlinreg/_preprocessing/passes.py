"""Passes over a pool, wherever it is. A device array stays on its devices, and other rows come a block at a time."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_array, padded_size
from .._arrays.sources import Source
from .._runtime.devices import Axes, first_row_number, run_program, sum_over_devices
from .._runtime.target import Target, target_of
from .._runtime.types import Numbers

T = TypeVar("T")
Values = TypeVar("Values")
# About what a row costs against some thousands of centres. It says how hard to optimise a pass.
_WORK_A_ROW = 2.5e6
_BLOCK_ROWS = 2**15


def padded_rows(rows: np.ndarray, filler: float | None = None, at_least: int = 0) -> np.ndarray:
    """With copies of the first row after them, or a filler, so that nearby counts share a compiled program."""
    if (count := max(padded_size(len(rows)), at_least)) == len(rows):
        return rows
    spare = np.full((count - len(rows), *rows.shape[1:]), filler or 0, rows.dtype)
    if filler is None and len(rows):
        spare[:] = rows[0]
    return np.concatenate([rows, spare])


def over_rows(
    program: Callable[..., tuple[Values, T]],
    shared: object,
    source: Source,
    mask: np.ndarray,
    *per_row: np.ndarray,
    **options: Hashable,
) -> tuple[Values, list[T]]:
    """program(shared, x, mask, *per_row) gives some values for each row, and a summary. Returns all of both.

    The values of a device array's rows stay on its devices.
    """

    def at(*rows: Array | np.ndarray) -> tuple[Values, T]:
        return run_program(program, (shared,), rows, per_row=True, work=_WORK_A_ROW * len(rows[0]), **options)

    if isinstance(source.rows, jax.Array):
        found, summary = at(source.rows, mask, *(np.resize(own, len(mask)) for own in per_row))
        return found, [summary]
    # Each block is read and launched before the last one's result is waited for.
    launched = itertools.chain((at(*rows) for rows in _blocks(source, mask, per_row)), [None])
    values, summaries = zip(*(jax.device_get(result) for result, _ in itertools.pairwise(launched)), strict=True)
    # Only the last block has padding.
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(mask)], *values), list(summaries)


def _blocks(
    source: Source, mask: np.ndarray, per_row: tuple[np.ndarray, ...]
) -> Iterator[tuple[Array | np.ndarray, ...]]:
    size = max(min(2 ** (source.block_rows.bit_length() - 1), _BLOCK_ROWS), padded_size(1))
    # Every block of a large pool has one shape, and so one program.
    room = size if len(mask) > size // 2 else 0
    for start in range(0, len(mask), size):
        eligible = mask[start : start + size]
        rows = source.read(start, start + size)
        if not eligible.all() and rows.dtype == np.float64:  # or rounding would be judged by rows that do not count
            rows = np.where(eligible[:, None], rows, rows[eligible.argmax()])
        others = (padded_rows(values[start : start + size], None, room) for values in per_row)
        yield as_array(padded_rows(rows, None, room), source.name), padded_rows(eligible, False, room), *others


def is_on_an_accelerator(values: Numbers) -> bool:
    """Such values are sorted where they are. A CPU sorts them many times faster in NumPy."""
    return isinstance(values, jax.Array) and target_of(values) is Target.ACCELERATOR


def subset(source: Source, positions: np.ndarray) -> tuple[Source, np.ndarray]:
    """The rows at these positions, where the pool is, and which of them are not padding."""
    if not isinstance(source.rows, jax.Array):
        return Source(source.take(positions), source.name), np.ones(len(positions), bool)
    wanted = padded_rows(positions.astype(np.int32))
    rows = run_program(_gathered, (wanted,), (source.rows,), work=0)
    return Source(rows, source.name), np.arange(len(wanted)) < len(positions)


def rows_at(source: Source, positions: np.ndarray) -> np.ndarray:
    """A few rows, on the host."""
    rows = np.asarray(subset(source, positions)[0].rows)
    return rows[: len(positions)].reshape(len(positions), source.shape[1])


def _gathered(positions: Array, x: Array, *, axes: Axes) -> Array:
    """Each device gives the rows that it holds, and zeros for the others."""
    own = positions - first_row_number(len(x), axes)
    rows = jnp.take(x, jnp.where(own < 0, len(x), own), axis=0, mode="fill", fill_value=0)
    return sum_over_devices(rows, axes).astype(x.dtype)

"""Pad small arrays to a few standard row counts, so that a data set that grows is not compiled for at every size.

The padding and the cutting are done by NumPy on the host, since JAX would compile them for every new length. So
nothing is padded while `is_staging()`, which is true inside any JAX transformation, such as jit, vmap or grad.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.devices import is_sharded
from .._runtime.processor import is_staging
from .._runtime.pytree import replace
from .inputs import LabelledRows, padded_size

T = TypeVar("T")

# Past these sizes, the copy and the wasted work would matter, and the time to compile would matter less.
_MAX_ROWS = 2**16
_MAX_BYTES = 2**25


def worth_padding(x: Array, *others: object) -> bool:
    """Say whether x should be padded before it goes into a compiled function with these other arguments.

    It must be small, nothing may be on a mesh of devices, and the call must be outside any JAX transformation.
    """
    return (
        0 < len(x) <= _MAX_ROWS
        and x.size * x.dtype.itemsize <= _MAX_BYTES
        and not (is_staging() or is_sharded((x, others)))
    )


def _put_like(array: np.ndarray, original: object) -> Array:
    """Put an array on the device that the original is committed to, or else on the default device."""
    committed = isinstance(original, jax.Array) and original.committed
    return jax.device_put(array, original.sharding if committed else None)  # type: ignore[attr-defined]


def padded_rows(rows: np.ndarray, filler: float | None = None, at_least: int = 0) -> np.ndarray:
    """Pad a NumPy array to one of a few row counts, so that nearby counts share a compiled program.

    The new rows hold `filler`, or are copies of the first row if `filler` is None. There are `padded_size` rows in all,
    or `at_least` if that is more. The result stays on the host with its own dtype, and an array that needs no padding
    is not copied.
    """
    count = max(padded_size(len(rows)), at_least)
    if count == len(rows):
        return rows
    padding = np.full((count - len(rows), *rows.shape[1:]), 0 if filler is None else filler, rows.dtype)
    if filler is None and len(rows):
        padding[:] = rows[0]
    return np.concatenate([rows, padding])


def padded(rows: T, filler: float | None = None, at_least: int = 0) -> T:
    """Return each array of a pytree on the device, padded to `padded_size`, or to `at_least` rows if that is more.

    The new rows are copies of the first row, or are full of `filler` if that is given. An array with no rows is not
    padded.
    """

    def pad(array: Array) -> Array:
        host = np.asarray(array)
        longer = padded_rows(host, filler, at_least) if len(host) else host
        # The result must not share its memory with a NumPy array that the caller may change.
        return _put_like(longer.copy() if longer is host else longer, array)

    return jax.tree.map(pad, rows)


def pad_or_cut(rows: np.ndarray, count: int, mode: str = "edge") -> np.ndarray:
    """Return exactly `count` rows. The mode "edge" pads with copies of the last row, and "constant" with zeros.

    Any rows past `count` are dropped. In the mode "edge", `rows` must not be empty.
    """
    rows = rows[:count]
    if len(rows) == count:
        return rows
    filler = rows[-1:] if mode == "edge" else np.zeros((1, *rows.shape[1:]), rows.dtype)
    return np.concatenate([rows, filler.repeat(count - len(rows), axis=0)])


def real_row_mask(n: int) -> Array:
    """Mark the first n of `padded_size(n)` rows, which are the rows that are not padding."""
    return jax.device_put(np.arange(padded_size(n)) < n)


def first_rows(rows: T, n: int) -> T:
    """Return the first n rows of each array, which drops its padding."""
    if is_staging():
        return jax.tree.map(lambda array: array[:n], rows)
    return jax.tree.map(lambda array: array if len(array) == n else _put_like(np.asarray(array)[:n], array), rows)


def stack_columns(*arrays: Array) -> Array:
    """Stack arrays along a new last axis. Small ones are stacked on the host, or every new length would compile."""
    if worth_padding(arrays[0], arrays):
        return _put_like(np.stack(arrays, axis=-1), arrays[0])
    return jnp.stack(arrays, axis=-1)


def pad_labelled_rows(data: LabelledRows, *others: object) -> LabelledRows:
    """Pad labelled rows with rows of weight zero, if `worth_padding` says so. Otherwise return them unchanged.

    `others` are the other arguments of the compiled function that the rows will go into.
    """
    if not worth_padding(data.x, data, others):
        return data
    weight = np.ones(len(data.x), np.uint8) if data.weight is None else data.weight
    return replace(padded(replace(data, weight=None)), weight=padded(weight, filler=0))

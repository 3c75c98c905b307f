"""Pad small arrays to a few row counts, so that a loop whose rows grow does not compile again every round."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.devices import is_sharded
from .._runtime.pytree import replace
from .._runtime.target import is_staging
from .inputs import LabelledRows, padded_size

T = TypeVar("T")
# Past these, the copy or the wasted work would count, and the compilation would count for less.
_MAX_ROWS = 2**16
_MAX_BYTES = 2**25


def worth_padding(x: Array, *others: object) -> bool:
    """Whether x, which goes into a kernel with these others, is small and on one device outside any transformation."""
    return (
        0 < len(x) <= _MAX_ROWS
        and x.size * x.dtype.itemsize <= _MAX_BYTES
        and not (is_staging() or is_sharded((x, others)))
    )


def _like(array: np.ndarray, original: object) -> Array:
    committed = isinstance(original, jax.Array) and original.committed
    return jax.device_put(array, original.sharding if committed else None)  # type: ignore[attr-defined]


def padded(rows: T, filler: object = None, at_least: int = 0) -> T:
    """Each array with copies of its first row after it, or with a filler. It is done on the host, with no compiling."""

    def pad(array: Array) -> Array:
        host = np.asarray(array)
        row = host[:1] if filler is None else np.full_like(host[:1], filler)
        count = max(padded_size(len(host)), at_least)
        return _like(np.concatenate([host, np.repeat(row, count - len(host), 0)]), array)

    return jax.tree.map(pad, rows)


def pad_or_cut(rows: np.ndarray, count: int, mode: str = "edge") -> np.ndarray:
    """Returns exactly `count` rows: the first of these, and then copies of the last, or with "constant" zeros."""
    rows = rows[:count]
    if len(rows) == count:
        return rows
    filler = rows[-1:] if mode == "edge" else np.zeros((1, *rows.shape[1:]), rows.dtype)
    return np.concatenate([rows, filler.repeat(count - len(rows), 0)])


def real_row_mask(n: int) -> Array:
    return jax.device_put(np.arange(padded_size(n)) < n)


def first_rows(rows: T, n: int) -> T:
    if is_staging():
        return jax.tree.map(lambda array: array[:n], rows)
    return jax.tree.map(lambda array: array if len(array) == n else _like(np.asarray(array)[:n], array), rows)


def as_columns(*arrays: Array) -> Array:
    """Small arrays are stacked on the host, or every new length would compile."""
    if worth_padding(arrays[0], arrays):
        return _like(np.stack(arrays, axis=-1), arrays[0])
    return jnp.stack(arrays, axis=-1)


def padded_data(data: LabelledRows, *others: object) -> LabelledRows:
    """Rows of weight zero change no result."""
    if not worth_padding(data.x, data, others):
        return data
    weight = np.ones(len(data.x), np.uint8) if data.weight is None else data.weight
    return replace(padded(replace(data, weight=None)), weight=padded(weight, 0))

"""Types for what the public functions accept, and two helpers that work on such values on the host."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, cast

import jax
import numpy.typing

#: A JAX or NumPy array, a data frame, a number, or nested lists of numbers.
ArrayLike: TypeAlias = jax.typing.ArrayLike | numpy.typing.ArrayLike


class Sliceable(Protocol):
    """Rows that may be on disk, such as a memory map, an HDF5 dataset or a Zarr array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


#: An array, a data frame, a dict of columns, a list of dicts, a sparse matrix, or rows on disk.
Table: TypeAlias = ArrayLike | Sliceable | Mapping[str, Any] | Sequence[Mapping[str, Any]]

#: A JAX array or a NumPy array, in a formula that serves both.
Numbers: TypeAlias = Any


def as_leaf(value: ArrayLike, dtype: numpy.typing.DTypeLike | None = None) -> jax.Array:
    """Return a NumPy array that type checkers see as a JAX array, for a pytree's leaf that jit will later convert.

    Unlike `jnp.asarray`, this compiles nothing.
    """
    return cast(jax.Array, numpy.asarray(value, dtype))


def shape_of(table: Any) -> tuple[int, ...]:
    """Return the shape of an array, a frame, a column or nested lists."""
    if hasattr(table, "to_pylist") and hasattr(table, "type"):  # an Arrow column, which NumPy may fail to read
        return (len(table),)
    return numpy.shape(table)

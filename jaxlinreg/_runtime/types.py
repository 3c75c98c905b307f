"""What the public functions accept."""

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


#: An array of JAX or of NumPy, in a formula that serves both.
Numbers: TypeAlias = Any


def as_leaf(value: ArrayLike, dtype: numpy.typing.DTypeLike | None = None) -> jax.Array:
    """A host value that is on its way into a kernel, where it will be a JAX array. Making it compiles nothing."""
    return cast(jax.Array, numpy.asarray(value, dtype))


def shape_of(table: Any) -> tuple[int, ...]:
    if hasattr(table, "to_pylist") and hasattr(table, "type"):  # an Arrow column, which NumPy may fail to read
        return (len(table),)
    return numpy.shape(table)

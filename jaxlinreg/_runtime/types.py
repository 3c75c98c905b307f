"""What the public functions accept."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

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

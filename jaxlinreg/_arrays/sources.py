"""Rows that may be on disk: anything with a shape and row slices."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .inputs import check_input_shape, host_array, is_sparse

_BLOCK_ENTRIES = 2**24


class Source:
    """Reads (rows, d) slices of a memmap, an HDF5 dataset, a Zarr array, a sparse matrix, a frame or a list.

    It never writes. `convert` is applied to each slice.
    """

    def __init__(
        self, rows: Any, name: str, *, any_shape: bool = False, convert: Callable[[np.ndarray], Any] | None = None
    ) -> None:
        if is_sparse(rows):
            rows = rows.tocsr()
        elif not hasattr(rows, "shape") or hasattr(rows, "column_names"):
            rows = host_array(rows, name)
        shape = tuple(map(int, rows.shape))
        check_input_shape(shape, name, any_shape)
        if isinstance(rows, np.memmap):
            _require_whole_file(rows, name)
        self.name = name
        self.rows = getattr(rows, "iloc", rows)
        self.convert = convert
        self.given_shape = shape
        self.shape = (*shape, 1) if len(shape) == 1 else shape
        # These can be indexed by row numbers, at the cost of those rows alone.
        self.is_indexable = isinstance(rows, np.ndarray) or is_sparse(rows)

    def read(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, self.shape[0])
        try:
            block = self.rows[start:stop]
        except (OSError, EOFError, RuntimeError, ValueError) as error:
            raise OSError(
                f"Could not read rows {start} to {stop - 1} of {self.name}; its file may be truncated: {error}"
            ) from error
        block = host_array(block, self.name)
        if block.shape != (stop - start, *self.given_shape[1:]):
            raise ValueError(
                f"{self.name} claims shape {self.given_shape}, but rows {start} to {stop - 1} came with shape "
                f"{block.shape}. Its file may be truncated."
            )
        return self._converted(block)

    def blocks(self) -> Iterator[np.ndarray]:
        """All the rows, some tens of megabytes at a time."""
        size = self.block_rows
        return (self.read(start, start + size) for start in range(0, self.shape[0], size))

    @property
    def block_rows(self) -> int:
        return max(1, _BLOCK_ENTRIES // int(np.prod(self.shape[1:])))

    def take(self, positions: np.ndarray, stride: int | None = None) -> np.ndarray:
        """The rows at these positions. Where only slices can be read, each spans `stride` rows at most."""
        if self.is_indexable:
            return self._converted(host_array(self.rows[positions], self.name))
        order = np.argsort(positions, kind="stable")
        rising = positions[order]
        stretches = np.split(rising, np.flatnonzero(np.diff(rising // (stride or self.block_rows))) + 1)
        parts = [self.read(int(some[0]), int(some[-1]) + 1)[some - some[0]] for some in stretches if len(some)]
        return np.concatenate(parts or [self.read(0, 0)])[np.argsort(order)]

    def glimpse(self, count: int) -> np.ndarray:
        """Up to this many rows, at little cost: evenly spaced ones if it can be indexed, and otherwise the first."""
        if not self.is_indexable:
            return self.read(0, count)
        return self.take(np.linspace(0, self.shape[0] - 1, min(count, self.shape[0])).astype(int))

    def _converted(self, block: np.ndarray) -> np.ndarray:
        block = block.reshape(len(block), *self.shape[1:])
        return block if self.convert is None else self.convert(block)


def _require_whole_file(array: np.memmap, name: str) -> None:
    """Reading past the end of a file that shrank after it was mapped would kill the process."""
    mapping: Any = array.base
    while isinstance(mapping, np.ndarray):
        array, mapping = mapping, mapping.base  # type: ignore[assignment]
    if hasattr(mapping, "size") and (size := mapping.size()) < array.offset + array.nbytes:
        raise OSError(
            f"The file of {name}, {array.filename}, is truncated: it has {size:,} of "
            f"{array.offset + array.nbytes:,} bytes."
        )

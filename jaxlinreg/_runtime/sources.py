"""Rows that may be on disk: anything with a shape and row slices."""

from typing import Any

import numpy as np

from .inputs import check_input_shape, host_array


class Source:
    """Reads (rows, d) slices of a memmap, an HDF5 dataset, a Zarr array, a data frame or a list. It never writes."""

    def __init__(self, rows: Any, name: str, *, any_shape: bool = False) -> None:
        self.name = name
        self.rows = getattr(rows, "iloc", rows) if hasattr(rows, "shape") else host_array(rows, name)
        shape = tuple(map(int, (rows if hasattr(rows, "shape") else self.rows).shape))
        check_input_shape(shape, name, any_shape)
        self.given_shape, self.shape = shape, (*shape, 1) if len(shape) == 1 else shape
        self.is_array = isinstance(self.rows, np.ndarray)  # so that a slice reads only what is used of it
        if isinstance(rows, np.memmap):
            _require_whole_file(rows, name)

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
        return block.reshape(stop - start, *self.shape[1:])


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

"""Read rows that may be on disk, a block at a time, from anything that has a shape and can be sliced by rows."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .inputs import check_input_shape, host_array, is_sparse

# Each of a source's `blocks` holds about this many numbers.
_BLOCK_ENTRIES = 2**24


class Source:
    """A reader of the rows of a memmap, an HDF5 dataset, a Zarr array, a sparse matrix, a frame, an array or a list.

    A *block* is some rows that are read together, as a dense NumPy array. The underlying object is never written to.
    A list or an Arrow table is converted whole at the start. The other kinds are read on demand.

    Attributes:
        name: what messages call these rows.
        rows: the underlying object, which is sliced by rows. For a pandas frame it is the frame's `iloc`.
        convert: a function that is applied to each block that is read, or None.
        original_shape: the shape as the user passed it, which may be (n,).
        shape: the same, but with (n, 1) for (n,). It may have more than two axes only if `any_shape` was passed.
        is_indexable: whether scattered rows can be read by their positions, at the cost of those rows alone.
    """

    def __init__(
        self, rows: Any, name: str, *, any_shape: bool = False, convert: Callable[[np.ndarray], Any] | None = None
    ) -> None:
        if is_sparse(rows):
            rows = rows.tocsr()
        elif not hasattr(rows, "shape") or hasattr(rows, "column_names"):  # It is a list or an Arrow table.
            rows = host_array(rows, name)
        shape = tuple(map(int, rows.shape))
        check_input_shape(shape, name, any_shape)
        if isinstance(rows, np.memmap):
            _require_whole_file(rows, name)
        self.name = name
        self.rows = getattr(rows, "iloc", rows)
        self.convert = convert
        self.original_shape = shape
        self.shape = (*shape, 1) if len(shape) == 1 else shape
        self.is_indexable = isinstance(rows, np.ndarray) or is_sparse(rows)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the rows from `start` up to `stop`, or to the end if that comes first."""
        stop = min(stop, self.shape[0])
        try:
            block = self.rows[start:stop]
        except (OSError, EOFError, RuntimeError, ValueError) as error:
            raise OSError(
                f"Could not read rows {start} to {stop - 1} of {self.name}; its file may be truncated: {error}"
            ) from error
        block = host_array(block, self.name)
        if block.shape != (stop - start, *self.original_shape[1:]):
            raise ValueError(
                f"{self.name} claims shape {self.original_shape}, but rows {start} to {stop - 1} came with shape "
                f"{block.shape}. Its file may be truncated."
            )
        return self._converted(block)

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield all the rows, some tens of megabytes at a time."""
        size = self.block_rows
        return (self.read(start, start + size) for start in range(0, self.shape[0], size))

    @property
    def block_rows(self) -> int:
        """Return the number of rows in each of the `blocks`."""
        return max(1, _BLOCK_ENTRIES // int(np.prod(self.shape[1:])))

    def take(self, positions: np.ndarray, stride: int | None = None) -> np.ndarray:
        """Return the rows at these positions, in this order.

        Unless `is_indexable`, the rows are divided into windows of `stride` rows (by default `block_rows`), and the
        positions in each window are read with one slice.
        """
        if self.is_indexable:
            return self._converted(host_array(self.rows[positions], self.name))
        if not stride:
            stride = self.block_rows
        order = np.argsort(positions, kind="stable")
        ascending = positions[order]
        groups = np.split(ascending, np.flatnonzero(np.diff(ascending // stride)) + 1)
        parts = [self.read(int(group[0]), int(group[-1]) + 1)[group - group[0]] for group in groups if len(group)]
        if not parts:
            parts = [self.read(0, 0)]  # This has no rows, but has the right columns and dtype.
        return np.concatenate(parts)[np.argsort(order)]

    def sample_rows(self, count: int) -> np.ndarray:
        """Return up to `count` rows at little cost: evenly spaced ones if `is_indexable`, or else the first ones."""
        if not self.is_indexable:
            return self.read(0, count)
        return self.take(np.linspace(0, self.shape[0] - 1, min(count, self.shape[0])).astype(int))

    def _converted(self, block: np.ndarray) -> np.ndarray:
        """Return a block with its column axis, and with `convert` applied."""
        block = block.reshape(len(block), *self.shape[1:])
        return block if self.convert is None else self.convert(block)


def _require_whole_file(array: np.memmap, name: str) -> None:
    """Raise if a file has shrunk since it was mapped. Reading past its end would kill the process."""
    # This may be a view, so follow its bases down to the array that owns the mapping.
    mapping: Any = array.base
    while isinstance(mapping, np.ndarray):
        array, mapping = mapping, mapping.base  # type: ignore[assignment]
    if not hasattr(mapping, "size"):  # No file is behind it, as with a copy of a memmap.
        return
    file_bytes, needed_bytes = mapping.size(), array.offset + array.nbytes
    if file_bytes < needed_bytes:
        raise OSError(
            f"The file of {name}, {array.filename}, is truncated: it has {file_bytes:,} of {needed_bytes:,} bytes."
        )

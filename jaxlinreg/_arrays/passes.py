"""Pass over rows that may be on disk, from the host, and load each chunk while the one before it is computed.

A `Source` reads such rows a slice at a time. The loops over rows that are already on a device are in `chunks.py`.
"""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from .inputs import as_count
from .sources import Source

T = TypeVar("T")

# Unless the user sets its size, a chunk holds about this many bytes, and at most this many rows.
CHUNK_BYTES = 2**25
MAX_CHUNK_ROWS = 2**17
# JAX on a CPU shares a NumPy buffer whose address is a multiple of this many bytes, and copies any other.
_ALIGNMENT = 64


def rows_per_chunk(chunk_size: int | None, sample: np.ndarray) -> int:
    """Return the user's `chunk_size`, checked, or else how many rows like those of `sample` fill a chunk."""
    if chunk_size is not None:
        return as_count(chunk_size, "chunk_size", minimum=1)
    row_bytes = math.prod(sample.shape[1:]) * sample.itemsize
    return int(np.clip(CHUNK_BYTES // row_bytes, 1, MAX_CHUNK_ROWS))


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return zeros in a buffer that JAX on a CPU can use without a copy."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(n_bytes + _ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT
    return buffer[offset : offset + n_bytes].view(dtype).reshape(shape)


def load_rows(source: Source, start: int, stop: int) -> np.ndarray:
    """Bring rows into aligned memory, so that a memmap's pages are read now and not during the computation."""
    block = source.read(start, stop)
    if block.flags.c_contiguous and block.ctypes.data % _ALIGNMENT == 0:
        # Reading one byte of each page brings them all in, with no copy.
        block.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max(initial=0)
        return block
    loaded = aligned_zeros(block.shape, block.dtype)
    loaded[...] = block
    return loaded


def prefetched(chunks: Iterable[T], launch: Callable[[T], Any]) -> Iterator[tuple[T, Any]]:
    """Yield each chunk with launch(chunk), but only once the next chunk, if any, has been loaded and launched.

    `launch` should start a JAX computation, which runs asynchronously. Loading then overlaps computing without a thread
    of our own, which would have to be stopped after an interrupt.
    """
    launched: list[tuple[T, Any]] = []
    for chunk in chunks:
        launched.append((chunk, launch(chunk)))
        if len(launched) == 2:
            yield launched.pop(0)
    yield from launched

"""One pass over chunks of rows, loading each while the one before it computes."""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from .inputs import as_count
from .sources import Source

T = TypeVar("T")
CHUNK_BYTES = 2**25
MAX_CHUNK_ROWS = 2**17


def rows_per_chunk(chunk_size: int | None, block: np.ndarray) -> int:
    if chunk_size is not None:
        return as_count(chunk_size, "chunk_size", 1)
    return int(np.clip(CHUNK_BYTES // (math.prod(block.shape[1:]) * block.itemsize), 1, MAX_CHUNK_ROWS))


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A buffer that JAX on a CPU shares, where it would copy any other."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def load(source: Source, start: int, stop: int) -> np.ndarray:
    """Bring rows into memory, so that a memmap's pages are read now and not in the middle of the computation."""
    block = source.read(start, stop)
    if block.flags.c_contiguous and block.ctypes.data % 64 == 0:
        block.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max()  # one byte of each page, and no copy
        return block
    loaded = aligned_zeros(block.shape, block.dtype)
    loaded[...] = block
    return loaded


def prefetched(chunks: Iterable[T], launch: Callable[[T], Any]) -> Iterator[tuple[T, Any]]:
    """Yield each chunk with launch(chunk), but only once the next has been loaded and launched.

    JAX computes in the background, so loading overlaps computing with no thread of ours to stop after an interrupt.
    """
    waiting: list[tuple[T, Any]] = []
    for chunk in chunks:
        waiting.append((chunk, launch(chunk)))
        if len(waiting) == 2:
            yield waiting.pop(0)
    yield from waiting

"""Hashes of rows, by which exact copies are found."""

import numpy as np

from .._runtime.types import Numbers


def hashes_of(*parts: Numbers) -> Numbers:
    """Sixty-four bits of each row, (n, 2), from arrays that run over the rows. It serves NumPy and JAX alike."""
    xp = parts[0].__array_namespace__()
    random = np.random.RandomState(0)
    halves = [xp.zeros(len(parts[0]), np.uint32)] * 2
    for part in parts:
        words = _words(part.reshape(len(part), np.prod(part.shape[1:], dtype=int)))
        for half in range(2):
            first, second = random.randint(2**32, size=(2, words.shape[1]), dtype=np.uint32) | np.uint32(1)
            mixed = (words ^ (words >> 16)) * first
            halves[half] = halves[half] + ((mixed ^ (mixed >> 15)) * second).sum(1, dtype=np.uint32)
    return xp.stack(halves, axis=1)


def _words(values: Numbers) -> Numbers:
    """Equal for equal values. Zero has two signs, and NaN many forms."""
    xp = values.__array_namespace__()
    if values.dtype.kind not in "biu":
        values = xp.where(values == 0, 0, xp.where(xp.isnan(values), np.inf, values))
    return values.view(f"u{min(values.dtype.itemsize, 4)}").astype(np.uint32)

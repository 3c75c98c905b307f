"""Hash rows, so that exact copies can be found without comparing every pair.

The same functions take NumPy's arrays and JAX's. A hash is two 32-bit halves, since JAX may have 64-bit types off.
"""

import numpy as np

from .._runtime.types import Numbers


def hashes_of(*arrays: Numbers) -> Numbers:
    """Return a 64-bit hash of each row, as uint32 of shape (n, 2). Hash i covers row i of every one of the arrays.

    Each 32-bit word of a row is scrambled by two rounds of xor-shift and multiplication, with random odd multipliers
    for its column, and the results are added. The seed is fixed, so that hashes from different calls can be compared,
    provided that the arrays have the same dtypes and numbers of columns. NaN and +∞ hash alike.
    """
    xp = arrays[0].__array_namespace__()
    random = np.random.RandomState(0)
    halves = [xp.zeros(len(arrays[0]), np.uint32)] * 2
    for array in arrays:
        words = _as_words(array.reshape(len(array), np.prod(array.shape[1:], dtype=int)))
        for half in range(2):
            multipliers = random.randint(2**32, size=(2, words.shape[1]), dtype=np.uint32) | np.uint32(1)
            mixed = (words ^ (words >> 16)) * multipliers[0]
            halves[half] = halves[half] + ((mixed ^ (mixed >> 15)) * multipliers[1]).sum(1, dtype=np.uint32)
    return xp.stack(halves, axis=1)


def group_copies(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group the rows that are equal in every array. Return each group's first row, and each row's group, (n,)."""
    # A row's two 32-bit halves are viewed as one 64-bit key.
    keys = hashes_of(*map(np.ascontiguousarray, arrays)).view(np.uint64)[:, 0]
    _, first_rows, groups = np.unique(keys, return_index=True, return_inverse=True)
    return first_rows, groups


def _as_words(values: Numbers) -> Numbers:
    """Return the bits of an (n, d) array as uint32, in which a column of a 64-bit type becomes two columns.

    A type of fewer than 32 bits is widened. Equal values must give equal words, so −0 becomes +0, and every form of
    NaN becomes infinity.
    """
    xp = values.__array_namespace__()
    if values.dtype.kind not in "biu":
        values = xp.where(values == 0, 0, xp.where(xp.isnan(values), np.inf, values))
    return values.view(f"u{min(values.dtype.itemsize, 4)}").astype(np.uint32)

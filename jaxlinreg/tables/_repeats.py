"""Which rows of a pool have been run already, although their numbers may have been rounded on the way."""

import numpy as np

from .._runtime.inputs import host_array
from .._runtime.types import ArrayLike

# Numbers that agree to this share are the same number, written out and read again.
_SAME = 2.0**-42


def already_run(pool: ArrayLike, runs: ArrayLike) -> np.ndarray:
    """Which rows of the pool repeat one of the runs, (n,). Its opposite is the usual `mask`.

    A run with no exact copy there counts as its nearest row, if that differs only as a number rounded to four digits
    would, and by less than a thousandth of each column's range.

    Args:
        pool: numeric inputs, (n, d), which may be a memory map.
        runs: the inputs of the runs, (rows, d).

    >>> jlr.tables.already_run([[0.1], [2 / 15], [0.7]], [[0.1333]]).tolist()
    [False, True, False]
    """
    rows = pool if isinstance(pool, np.ndarray) else host_array(pool, "pool")
    past = host_array(runs, "runs").astype(float)
    if rows.ndim != 2 or past.shape[1:] != rows.shape[1:]:
        raise ValueError(f"Expected a pool (n, d) and runs (rows, d); got {rows.shape} and {past.shape}.")
    found = np.zeros(len(rows), bool)
    if len(past) == 0:
        return found
    sample = np.asarray(rows[:: max(1, len(rows) // 2000)], float)
    spans = np.ptp(np.concatenate([sample, past]), axis=0)
    stored = max(np.finfo(rows.dtype).eps if rows.dtype.kind == "f" else 0, _SAME)
    # Sorting by the most varied column leaves few rows to compare with each run.
    column = int(np.argmax([len(np.unique(values)) for values in sample.T[:64]]))
    values = np.asarray(rows[:, column], float)
    order = np.argsort(values)
    values = values[order]
    for run in np.unique(past, axis=0):
        size = np.abs(run)
        near = np.maximum(np.minimum(5e-4 * size, 1e-3 * spans), 2 * stored * size)
        first = values.searchsorted(run[column] - near[column], "left")
        last = values.searchsorted(run[column] + near[column], "right")
        close = np.sort(order[first:last])
        gaps = np.abs(np.asarray(rows[close], float) - run)
        distances = np.where((gaps <= near).all(1), (gaps / np.where(near > 0, near, 1)).sum(1), np.inf)
        if np.isfinite(distances).any():
            found[close[(gaps <= gaps[distances.argmin()] + _SAME * size).all(1)]] = True
    return found

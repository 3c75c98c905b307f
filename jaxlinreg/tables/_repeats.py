"""Find the candidate rows that have been evaluated already, although their numbers may have been rounded since.

The *pool* is the n candidate rows, of d columns. A *run* is a row of inputs that has been evaluated.

Comparing every row with every run would be slow. Rows that are close in every column are also close along any one
direction, so the rows are sorted along a random direction, and each run is compared only with its neighbours there.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._arrays.inputs import host_array
from .._runtime.types import Table
from ._cells import columns_of, is_category, is_table
from ._schema import Schema

# Numbers within this relative tolerance are taken for one number that was written to text and parsed again. It is
# about a thousand times float64's precision.
_SAME_NUMBER = 2.0**-42
# This stands in for NaN, so that a missing value matches only another missing value.
_MISSING = 1e300
# The columns' sizes and ranges are judged from about this many rows.
_SAMPLE_ROWS = 2000
# The pool may be on disk, so it is read this many numbers at a time.
_CHUNK_ENTRIES = 2**22


class _NearRows(NamedTuple):
    """The m rows that lie within the tolerance of one run.

    Attributes:
        run: the run's position.
        rows: the rows' positions, (m,), in rising order.
        differences: their absolute differences from the run, (m, d).
    """

    run: int
    rows: np.ndarray
    differences: np.ndarray


def rounding_tolerance(values: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return how far each value may be from the one that it was rounded from, in columns whose ranges are `spans`.

    The tolerance is the most that rounding to four significant digits can move the value, capped at a thousandth of the
    range, plus a tiny allowance for floating-point error.
    """
    return np.minimum(5e-4 * np.abs(values), 1e-3 * spans) + _SAME_NUMBER * (np.abs(values) + spans)


def _sample_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: max(1, len(rows) // _SAMPLE_ROWS)]


def _magnitudes(values: np.ndarray) -> np.ndarray:
    """Return the absolute values, with 0 for any that is not finite."""
    return np.abs(np.nan_to_num(values, posinf=0, neginf=0))


def _fill_missing(values: np.ndarray) -> np.ndarray:
    """Return the values as finite floats, with `_MISSING` for NaN, so that any two can be subtracted."""
    return np.nan_to_num(np.asarray(values, float), nan=_MISSING)


def _find_near_rows(rows: np.ndarray, runs: np.ndarray, tolerances: np.ndarray) -> Iterator[_NearRows]:
    """Yield the rows that are near each run, for the runs that have any. `tolerances` has the runs' shape."""
    runs = np.asarray(runs, float)
    column_sizes = _magnitudes(np.concatenate([_sample_rows(rows), runs])).max(0)
    n_columns = len(column_sizes)
    # Dividing by the sizes makes each column add about 1 at most to a projection, whatever its unit.
    direction = (1 + np.random.default_rng(0).random(n_columns)) / np.where(column_sizes > 0, column_sizes, 1)

    def project(values: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(values), values, 0) @ direction

    chunk_rows = max(_CHUNK_ENTRIES // n_columns, 1)
    starts = range(0, len(rows), chunk_rows)
    projections = np.concatenate([project(rows[start : start + chunk_rows]) for start in starts])
    order = np.argsort(projections)
    # The direction is positive, so this bounds the gap between the projections of a run and of any row near it. The
    # second term allows for rounding in the projections.
    reach = tolerances @ direction + _SAME_NUMBER * n_columns
    window_starts = projections[order].searchsorted(project(runs) - reach, "left")
    window_stops = projections[order].searchsorted(project(runs) + reach, "right")
    runs = _fill_missing(runs)
    for run in np.flatnonzero(window_stops > window_starts).tolist():
        neighbours = np.sort(order[window_starts[run] : window_stops[run]])
        differences = np.abs(_fill_missing(rows[neighbours]) - runs[run])
        is_near = (differences <= tolerances[run]).all(1)
        if is_near.any():
            yield _NearRows(run, neighbours[is_near], differences[is_near])


def is_near_any(rows: np.ndarray, runs: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    """Mark the rows that are within tolerance of some run in every column. `tolerances` has the runs' shape."""
    is_near = np.zeros(len(rows), bool)
    if len(rows):
        for near in _find_near_rows(rows, runs, tolerances):
            is_near[near.rows] = True
    return is_near


def already_run(pool: Table, runs: Table) -> np.ndarray:
    """Mark the rows of the pool (the candidate set) that repeat one of the runs, (n,).

    Its negation marks the rows that are still to be run, as the `mask` of `select` does.

    Of the rows that match a run in every column, only the nearest is marked, with any copies of it. Numbers match if
    they differ by no more than rounding to four significant digits could cause, and by at most a thousandth of the
    column's range, which is estimated from a sample. They also match within twice their dtype's relative precision.
    Categorical levels must be equal, and a missing value matches another missing value.

    Args:
        pool: inputs, (n, d), which may be a memory map, or a table.
        runs: the inputs of the runs, (rows, d). Tables are matched by the names of the columns that the runs have.

    >>> jlr.tables.already_run([[0.1], [2 / 15], [0.7]], [[0.1333]]).tolist()
    [False, True, False]
    """
    categorical_columns: tuple[int, ...] = ()
    if is_table(pool) or is_table(runs):  # One has names or text, so both are encoded as numbers by one schema.
        table = runs if is_table(runs) else pool
        categorical = [column for column, cells in enumerate(columns_of(table, "runs").values()) if is_category(cells)]
        schema = Schema.of(table, pool, categorical=categorical)
        pool = schema.encode(pool, "pool")
        runs = schema.encode(runs, "runs")
        categorical_columns = schema.categories  # their positions in the encoded rows
    pool_rows = pool if isinstance(pool, np.ndarray) else host_array(pool, "pool")
    run_rows = host_array(runs, "runs")
    if pool_rows.ndim != 2 or run_rows.shape[1:] != pool_rows.shape[1:]:
        raise ValueError(f"Expected a pool (n, d) and runs (rows, d); got {pool_rows.shape} and {run_rows.shape}.")
    return _mark_repeats(pool_rows, run_rows, categorical_columns)


def _mark_repeats(pool: np.ndarray, runs: np.ndarray, categorical_columns: tuple[int, ...]) -> np.ndarray:
    """Mark the rows that `already_run` describes. The categorical columns, given by position, must match exactly."""
    is_repeat = np.zeros(len(pool), bool)
    if len(runs) == 0 or len(pool) == 0:
        return is_repeat
    storage_epsilon = max(np.finfo(array.dtype).eps if array.dtype.kind == "f" else 0 for array in (pool, runs))
    runs = np.unique(runs.astype(float), axis=0)
    sample = np.concatenate([np.asarray(_sample_rows(pool), float), runs])
    spans = np.ma.masked_invalid(sample).ptp(0).filled(0)
    sizes = _magnitudes(runs)
    tolerances = np.maximum(rounding_tolerance(sizes, spans), 2 * storage_epsilon * sizes)
    tolerances[:, list(categorical_columns)] = 0
    for run, rows, differences in _find_near_rows(pool, runs, tolerances):
        # The nearest row has the least Σⱼ differenceⱼ / toleranceⱼ. Its copies are no farther in any column.
        nearest = (differences / np.where(tolerances[run] > 0, tolerances[run], 1)).sum(1).argmin()
        is_as_near = (differences <= differences[nearest] + _SAME_NUMBER * sizes[run]).all(1)
        is_repeat[rows[is_as_near]] = True
    return is_repeat

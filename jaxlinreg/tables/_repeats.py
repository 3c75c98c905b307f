"""Which rows of a pool have been run already, although their numbers may have been rounded on the way."""

from collections.abc import Iterator

import numpy as np

from .._arrays.inputs import host_array
from .._runtime.types import Table
from ._cells import columns_of, is_category, is_table
from ._schema import Schema

# Numbers that agree to this share are the same number, written out and read again.
_SAME = 2.0**-42
# A missing value equals another, and nothing else.
_GAP = 1e300


def rounding_of(values: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """How far a number may be from the one that it was rounded from, in a column with this range.

    That is what rounding to four digits moves it by, and never more than a thousandth of the range.
    """
    return np.minimum(5e-4 * np.abs(values), 1e-3 * spans) + _SAME * (np.abs(values) + spans)


def _near_rows(rows: np.ndarray, runs: np.ndarray, near: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each run that has any, its position, those of the rows within `near` of it, and their differences."""
    # Rows that are near each other are near along any direction, so sorting along one leaves few to compare.
    runs = np.asarray(runs, float)
    sizes = np.abs(np.nan_to_num(np.concatenate([rows[:: max(1, len(rows) // 2000)], runs]), posinf=0, neginf=0)).max(0)
    direction = (1 + np.random.default_rng(0).random(len(sizes))) / np.where(sizes > 0, sizes, 1)

    def along(values: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(values), values, 0) @ direction

    step = max(2**22 // len(sizes), 1)
    places = np.concatenate([along(rows[start : start + step]) for start in range(0, len(rows), step)])
    order = np.argsort(places)
    reach = near @ direction + _SAME * len(sizes)
    firsts = places[order].searchsorted(along(runs) - reach, "left")
    lasts = places[order].searchsorted(along(runs) + reach, "right")
    runs = _without_gaps(runs)
    for number in np.flatnonzero(lasts > firsts).tolist():
        close = np.sort(order[firsts[number] : lasts[number]])
        gaps = np.abs(_without_gaps(rows[close]) - runs[number])
        if (is_near := (gaps <= near[number]).all(1)).any():
            yield number, close[is_near], gaps[is_near]


def _without_gaps(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.asarray(values, float), nan=_GAP)


def is_near_any(rows: np.ndarray, runs: np.ndarray, near: np.ndarray) -> np.ndarray:
    """Which rows are within `near`, which has the runs' shape, of some run in every column."""
    found = np.zeros(len(rows), bool)
    for _, close, _ in _near_rows(rows, runs, near) if len(rows) else ():
        found[close] = True
    return found


def already_run(pool: Table, runs: Table) -> np.ndarray:
    """Which rows of the pool repeat one of the runs, (n,). Its opposite is the usual `mask`.

    A run with no exact copy there counts as its nearest row, if that differs only as a number rounded to four digits
    would, and by less than a thousandth of each column's range. A missing value matches another.

    Args:
        pool: inputs, (n, d), which may be a memory map, or a table.
        runs: the inputs of the runs, (rows, d). Tables are matched by the names of the columns that the runs have.

    >>> jlr.tables.already_run([[0.1], [2 / 15], [0.7]], [[0.1333]]).tolist()
    [False, True, False]
    """
    categories: tuple[int, ...] = ()
    if is_table(pool) or is_table(runs):
        named = runs if is_table(runs) else pool
        texts = [position for position, column in enumerate(columns_of(named, "runs").values()) if is_category(column)]
        schema = Schema.of(named, pool, categorical=texts)
        pool = schema.encode(pool, "pool")
        runs = schema.encode(runs, "runs")
        categories = schema.categories
    rows = pool if isinstance(pool, np.ndarray) else host_array(pool, "pool")
    given = host_array(runs, "runs")
    if rows.ndim != 2 or given.shape[1:] != rows.shape[1:]:
        raise ValueError(f"Expected a pool (n, d) and runs (rows, d); got {rows.shape} and {given.shape}.")
    found = np.zeros(len(rows), bool)
    if len(given) == 0 or len(rows) == 0:
        return found
    past = np.unique(given.astype(float), axis=0)
    sample = np.concatenate([np.asarray(rows[:: max(1, len(rows) // 2000)], float), past])
    spans = np.ma.masked_invalid(sample).ptp(0).filled(0)
    sizes = np.abs(np.nan_to_num(past, posinf=0, neginf=0))
    stored = max(np.finfo(own.dtype).eps if own.dtype.kind == "f" else 0 for own in (rows, given))
    near = np.maximum(rounding_of(sizes, spans), 2 * stored * sizes)
    near[:, list(categories)] = 0
    for number, close, gaps in _near_rows(rows, past, near):
        nearest = (gaps / np.where(near[number] > 0, near[number], 1)).sum(1).argmin()
        found[close[(gaps <= gaps[nearest] + _SAME * sizes[number]).all(1)]] = True
    return found

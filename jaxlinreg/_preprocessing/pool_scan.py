"""Scan a pool (candidate set) for what `fit` and `suggest` must know: its bad rows, its ranges and its rows' hashes.

The pool's n rows and d columns are *encoded*: a `Schema` has made them numbers. The scan classifies the rows that the
caller's mask allows:

- A *usable* row has no infinity, and no NaN either unless the model takes missing values.
- A *plausible* row is usable, is not blank (NaN throughout), and holds no missing code, such as −999.

Only plausible rows affect how the columns are standardised. The other usable rows can be picked, but last.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.chunks import fold_rows, map_rows
from .._arrays.hashes import hashes_of
from .._arrays.inputs import default_float, erased_column, working_dtype
from .._arrays.sources import Source
from .._runtime.devices import Axes, max_over_devices, on_host
from .._runtime.errors import OutlierWarning, warn
from .._runtime.types import Numbers
from .inputs import Extent, PoolSummary, sample_size
from .missing_codes import missing_code_bounds
from .passes import rows_at, run_over_pool
from .sampling import stable_sample

# A pool on the host with at most this many entries is checked in NumPy, which takes less time than compiling would.
_FEW_ENTRIES = 2**18


class PoolScan(NamedTuple):
    """The result of scanning a pool of n rows and d columns.

    Attributes:
        summary: a sample and the extent of the plausible rows, and the count of the usable ones.
        is_usable: a mask of the usable rows, (n,).
        is_plausible: a mask of the plausible rows, (n,).
        missing_code_bounds: a low and a high bound for each column, (2, d). A value beyond them is a missing code.
        hashes: 64 bits for each row, (n, 2). They are on the pool's devices if the pool is a JAX array.
        hash_dtype: the type that the rows were cast to for hashing. Rows that are equal in it have equal hashes.
    """

    summary: PoolSummary
    is_usable: np.ndarray
    is_plausible: np.ndarray
    missing_code_bounds: np.ndarray
    hashes: Numbers
    hash_dtype: np.dtype


class _RowChecks(NamedTuple):
    """What one pass finds of each row: its hash, (n, 2), and three masks, (n,)."""

    hashes: Numbers
    is_usable: Numbers
    is_blank: Numbers
    has_missing_code: Numbers

    @property
    def is_plausible(self) -> Numbers:
        return self.is_usable & ~self.is_blank & ~self.has_missing_code


def scan_pool(
    pool: Source, mask: np.ndarray, labelled: np.ndarray, categories: tuple[int, ...], takes_missing: bool, seed: int
) -> PoolScan:
    """Scan the rows of a pool that `mask` allows, and warn of any that hold missing codes.

    One pass is enough, unless it shows missing codes, or a column whose variation float32 would round away. Then it is
    repeated, with bounds that catch them or with hashes in JAX's default float, until it shows nothing new.

    Args:
        pool: the encoded candidates, (n, d).
        mask: the rows that may be picked, (n,).
        labelled: the encoded inputs of the past runs, (runs, d). Missing codes are sought in these and the pool.
        categories: the positions of the categorical columns, in which no missing codes are sought.
        takes_missing: whether the model accepts NaN in its inputs.
        seed: chooses the summary's sample.
    """
    bounds = missing_code_bounds(labelled[:0], categories)  # These are infinite until missing codes are found.
    # The runs and the pool often have different floating-point types, so rows are compared in float32 if that suffices.
    hash_dtype = np.dtype("float32")
    seen_rows = labelled
    while True:
        checks, extent = _scan_once(pool, mask, bounds, takes_missing, hash_dtype)
        is_plausible = checks.is_plausible
        sample = rows_at(pool, stable_sample(is_plausible, sample_size(pool.shape[1]), seed))
        # A missing code too rare for the sample shows only as its column's extreme. A less extreme one may then
        # show on the next pass, once the rows with the first are excluded.
        seen_rows = np.concatenate([seen_rows, sample, [extent.low, extent.high]])
        next_bounds = missing_code_bounds(seen_rows, categories)
        float32_suffices = erased_column(sample) is None
        next_dtype = hash_dtype if float32_suffices else default_float()
        if np.array_equal(next_bounds, bounds) and next_dtype == hash_dtype:
            break
        bounds, hash_dtype = next_bounds, next_dtype
    _warn_of_missing_codes(np.flatnonzero(checks.is_usable & checks.has_missing_code))
    summary = PoolSummary(sample, extent, int(checks.is_usable.sum()))
    return PoolScan(summary, checks.is_usable, is_plausible, bounds, checks.hashes, hash_dtype)


def _scan_once(
    pool: Source, mask: np.ndarray, bounds: np.ndarray, takes_missing: bool, hash_dtype: np.dtype
) -> tuple[_RowChecks, Extent]:
    """Return every row's checks and the plausible rows' extent. Only the hashes may be left on the devices.

    Here and below, `bounds` is as `PoolScan.missing_code_bounds`, and `mask` is True for the rows that may be picked.
    """
    if isinstance(pool.rows, jax.Array) or math.prod(pool.shape) > _FEW_ENTRIES:
        checks, block_maxima = run_over_pool(
            _scan_block, bounds, pool, mask, takes_missing=takes_missing, hash_dtype=hash_dtype
        )
        block_maxima = jax.device_get(block_maxima)
        checks = _RowChecks(checks.hashes, *map(on_host, (checks.is_usable, checks.is_blank, checks.has_missing_code)))
    else:
        rows = pool.read(0, len(mask))
        rows = np.ascontiguousarray(rows, working_dtype(rows))
        with np.errstate(over="ignore"):  # A value may be too large for `hash_dtype`.
            checks = _check_rows(rows, mask, bounds, takes_missing, hash_dtype)
        block_maxima = [_column_maxima(rows, checks.is_plausible)]
    return checks, Extent.joined([Extent(-minus_low, high, gaps > 0) for minus_low, high, gaps in block_maxima])


def _scan_block(
    bounds: Array, x: Array, mask: Array, *, axes: Axes, takes_missing: bool, hash_dtype: np.dtype
) -> tuple[_RowChecks, Array]:
    """Return the checks of a block's rows, and the `_column_maxima` of the plausible ones, in a compiled program."""
    x = x.reshape(len(x), -1)
    n_columns = x.shape[1]
    dtype = working_dtype(x)

    def check_chunk(rows: Array, chunk_mask: Array) -> _RowChecks:
        return _check_rows(rows.astype(dtype), chunk_mask, bounds, takes_missing, hash_dtype)

    # A chunk is the part of the block that one step of a loop handles. Chunks may overlap, which cannot harm a maximum.
    def add_chunk(maxima: Array, chunk: tuple[Array, Array], *_: Array | None) -> Array:
        rows, is_plausible = chunk
        return jnp.maximum(maxima, _column_maxima(rows.astype(dtype), is_plausible))

    checks = map_rows(check_chunk, x, mask, row_size=n_columns)
    maxima = fold_rows(
        add_chunk, jnp.full((3, n_columns), -jnp.inf, dtype), (x, checks.is_plausible), row_size=n_columns
    )
    return checks, max_over_devices(maxima, axes)


def _check_rows(rows: Numbers, mask: Numbers, bounds: Numbers, takes_missing: bool, hash_dtype: np.dtype) -> _RowChecks:
    """Hash and check each row, in the array library of the rows: NumPy or JAX."""
    xp = rows.__array_namespace__()
    is_accepted = ~xp.isinf(rows) if takes_missing else xp.isfinite(rows)
    is_usable = mask & is_accepted.all(1)
    has_missing_code = ((rows < bounds[0]) | (rows > bounds[1])).any(1)
    return _RowChecks(hashes_of(rows.astype(hash_dtype)), is_usable, xp.isnan(rows).all(1), has_missing_code)


def _column_maxima(rows: Numbers, is_plausible: Numbers) -> Numbers:
    """Return each column's greatest −x, its greatest x, and 1 if it has a NaN, over the plausible rows, (3, d).

    That is an `Extent` written as three maxima, so that one operation combines the extents of chunks or devices.
    """
    xp = rows.__array_namespace__()
    quantities = -rows, rows, xp.isnan(rows).astype(rows.dtype)
    return xp.stack(
        [xp.where(is_plausible[:, None] & ~xp.isnan(values), values, -np.inf).max(0) for values in quantities]
    )


def _warn_of_missing_codes(positions: np.ndarray) -> None:
    """Warn that the rows of the pool at these positions, if there are any, hold missing codes."""
    if len(positions):
        warn(
            f"Rows {positions[:20].tolist()} of the pool, {len(positions):,} in all, hold what look like codes for a "
            "missing value, such as -999. They set no scale, and are picked last. If such a value is real, make its "
            "column categorical or change its unit.",
            OutlierWarning,
            rows=positions,
        )

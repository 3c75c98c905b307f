"""One pass over a pool: which rows are usable, which hold no plausible run, and the hash of each."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.chunks import fold_rows, map_rows
from .._arrays.hashes import hashes_of
from .._arrays.inputs import erased_column, working_dtype
from .._arrays.sources import Source
from .._runtime.devices import Axes, max_over_devices, on_host
from .._runtime.errors import OutlierWarning, warn
from .._runtime.types import Numbers
from .inputs import Extent, PoolSummary, sample_size, stable_sample
from .missing_codes import code_bounds
from .passes import over_rows, rows_at

# NumPy has checked this many numbers long before a program for them would be compiled.
_FEW_ENTRIES = 2**18


class PoolScan(NamedTuple):
    """`summary` is of the plausible rows. The other usable ones are blank, or hold a code beyond the `code_bounds`.

    Rows that are equal once they are cast to `hash_dtype` have equal `hashes`.
    """

    summary: PoolSummary
    is_usable: np.ndarray
    is_plausible: np.ndarray
    code_bounds: np.ndarray
    hashes: Numbers
    hash_dtype: np.dtype


class _Facts(NamedTuple):
    hashes: Numbers
    is_usable: Numbers
    is_blank: Numbers
    has_code: Numbers

    @property
    def is_plausible(self) -> Numbers:
        return self.is_usable & ~self.is_blank & ~self.has_code


def _facts_of(values: Numbers, mask: Numbers, bounds: Numbers, takes_missing: bool, hash_dtype: np.dtype) -> _Facts:
    """Returns each row's hash, and whether it is usable, is blank, or has a code beyond the bounds."""
    xp = values.__array_namespace__()
    is_usable = mask & (~xp.isinf(values) if takes_missing else xp.isfinite(values)).all(1)
    has_code = ((values < bounds[0]) | (values > bounds[1])).any(1)
    return _Facts(hashes_of(values.astype(hash_dtype)), is_usable, xp.isnan(values).all(1), has_code)


def _ends_of(values: Numbers, counts: Numbers) -> Numbers:
    """Returns, over the rows that count: each column's least value negated, its greatest, and 1 for a gap."""
    xp = values.__array_namespace__()
    sides = -values, values, xp.isnan(values).astype(values.dtype)
    return xp.stack([xp.where(counts[:, None] & ~xp.isnan(side), side, -np.inf).max(0) for side in sides])


def _checked_rows(
    bounds: Array, x: Array, mask: Array, *, axes: Axes, takes_missing: bool, hash_dtype: np.dtype
) -> tuple[_Facts, Array]:
    x = x.reshape(len(x), -1)
    dtype = working_dtype(x)

    def widened(ends: Array, chunk: tuple[Array, Array], *_: Array | None) -> Array:
        return jnp.maximum(ends, _ends_of(chunk[0].astype(dtype), chunk[1]))

    def facts_of(rows: Array, is_eligible: Array) -> _Facts:
        return _facts_of(rows.astype(dtype), is_eligible, bounds, takes_missing, hash_dtype)

    facts = map_rows(facts_of, x, mask, row_size=x.shape[1])
    ends = fold_rows(widened, jnp.full((3, x.shape[1]), -jnp.inf, dtype), (x, facts.is_plausible), x.shape[1])
    return facts, max_over_devices(ends, axes)


def _one_pass(
    pool: Source, mask: np.ndarray, bounds: np.ndarray, takes_missing: bool, hash_dtype: np.dtype
) -> tuple[_Facts, list[np.ndarray]]:
    """Returns the facts of every row, and the ends of each block's plausible ones."""
    if isinstance(pool.rows, jax.Array) or math.prod(pool.shape) > _FEW_ENTRIES:
        facts, ends = over_rows(_checked_rows, bounds, pool, mask, takes_missing=takes_missing, hash_dtype=hash_dtype)
        return facts, jax.device_get(ends)
    rows = pool.read(0, len(mask))
    values = np.ascontiguousarray(rows, working_dtype(rows))
    with np.errstate(over="ignore"):
        facts = _facts_of(values, mask, bounds, takes_missing, hash_dtype)
    return facts, [np.asarray(_ends_of(values, facts.is_plausible))]


def scan_pool(
    pool: Source, mask: np.ndarray, labelled: np.ndarray, categories: tuple[int, ...], takes_missing: bool, seed: int
) -> PoolScan:
    """Surveys the eligible rows. One pass is enough, unless it shows codes or a column that needs float64."""
    bounds = code_bounds(labelled[:0], categories)
    # Runs often come in one precision and the pool in another, so copies are judged in the lesser.
    hash_dtype = np.dtype("float32")
    seen = labelled
    while True:
        facts, blocks = _one_pass(pool, mask, bounds, takes_missing, hash_dtype)
        is_usable, is_blank, has_code = map(on_host, facts[1:])
        is_plausible = is_usable & ~is_blank & ~has_code
        extent = Extent.joined([Extent(-ends[0], ends[1], ends[2] > 0) for ends in blocks])
        sample = rows_at(pool, stable_sample(is_plausible, sample_size(pool.shape[1]), seed))
        # A rare code shows only as an end of its column, where it may hide another.
        seen = np.concatenate([seen, sample, [extent.low, extent.high]])
        next_bounds = code_bounds(seen, categories)
        next_dtype = working_dtype() if erased_column(sample) else hash_dtype
        if np.array_equal(next_bounds, bounds) and next_dtype == hash_dtype:
            break
        bounds, hash_dtype = next_bounds, next_dtype
    if len(coded := np.flatnonzero(is_usable & has_code)):
        warn(
            f"Rows {coded[:20].tolist()} of the pool, {len(coded):,} in all, hold what look like codes for a missing "
            "value, such as -999. They set no scale, and are picked last. If such a value is real, make its column "
            "categorical or change its unit.",
            OutlierWarning,
            rows=coded,
        )
    summary = PoolSummary(sample, extent, int(is_usable.sum()))
    return PoolScan(summary, is_usable, is_plausible, bounds, facts.hashes, hash_dtype)

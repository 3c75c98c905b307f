"""One pass over a pool: which rows are usable, which hold no plausible run, and the hash of each."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.chunks import fold_rows, map_rows
from .._runtime.devices import Axes, largest, on_host
from .._runtime.errors import OutlierWarning, warn
from .._runtime.hashes import hashes_of
from .._runtime.inputs import erased_column, working_dtype
from .._runtime.sources import Source
from .._runtime.types import Numbers
from .codes import code_bounds
from .passes import over_rows, rows_at
from .survey import Extent, PoolSummary, sample_size, stable_sample


class Census(NamedTuple):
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
    hashes: Array
    is_usable: Array
    is_blank: Array
    has_code: Array


def _checked_rows(
    bounds: Array, x: Array, mask: Array, *, axes: Axes, takes_missing: bool, hash_dtype: np.dtype
) -> tuple[_Facts, Array]:
    """For each row: its hash, and whether it is usable, is blank, or has a code beyond the bounds.

    Also, over the plausible rows: each column's least value negated, its greatest, and 1 for a gap.
    """
    x = x.reshape(len(x), -1)
    dtype = working_dtype(x)

    def facts(rows: Array, eligible: Array) -> _Facts:
        values = rows.astype(dtype)
        is_usable = eligible & (~jnp.isinf(values) if takes_missing else jnp.isfinite(values)).all(1)
        has_code = ((values < bounds[0]) | (values > bounds[1])).any(1)
        return _Facts(hashes_of(values.astype(hash_dtype)), is_usable, jnp.isnan(values).all(1), has_code)

    def widened(ends: Array, chunk: tuple[Array, Array], *_: Array | None) -> Array:
        values = chunk[0].astype(dtype)
        counts = chunk[1][:, None]
        sides = -values, values, jnp.isnan(values).astype(dtype)
        return jnp.maximum(
            ends, jnp.stack([jnp.where(counts & ~jnp.isnan(own), own, -jnp.inf).max(0) for own in sides])
        )

    found = map_rows(facts, x, mask, width=x.shape[1])
    is_plausible = found.is_usable & ~found.is_blank & ~found.has_code
    ends = fold_rows(widened, jnp.full((3, x.shape[1]), -jnp.inf, dtype), (x, is_plausible), x.shape[1])
    return found, largest(ends, axes)


def census(
    pool: Source, mask: np.ndarray, labelled: np.ndarray, categories: tuple[int, ...], takes_missing: bool, seed: int
) -> Census:
    """Surveys the eligible rows. One pass is enough, unless it shows codes or a column that needs float64."""
    bounds = code_bounds(labelled[:0], categories)
    # Runs often come in one precision and the pool in another, so copies are judged in the lesser.
    hash_dtype = np.dtype("float32")
    seen = labelled
    while True:
        facts, blocks = over_rows(_checked_rows, bounds, pool, mask, takes_missing=takes_missing, hash_dtype=hash_dtype)
        is_usable, is_blank, has_code = map(on_host, facts[1:])
        is_plausible = is_usable & ~is_blank & ~has_code
        extent = Extent.joined([Extent(-ends[0], ends[1], ends[2] > 0) for ends in jax.device_get(blocks)])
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
    return Census(summary, is_usable, is_plausible, bounds, facts.hashes, hash_dtype)

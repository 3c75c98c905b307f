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
from .._runtime.inputs import working_dtype
from .._runtime.sources import Source
from .._runtime.types import Numbers
from .passes import over_rows, rows_at
from .survey import Extent, PoolSummary, sample_size, stable_sample

# A value is corrupt if it is this many times as far from its column's median as any ordinary one. It is more
# than ten, which is the gap in a grid of powers of ten.
_GAP = 12
_FEWEST_TO_JUDGE = 10


class Census(NamedTuple):
    """`summary` is of the plausible rows. The other usable ones are blank or corrupt. Copies have equal `hashes`."""

    summary: PoolSummary
    is_usable: np.ndarray
    is_plausible: np.ndarray
    hashes: Numbers


class _Facts(NamedTuple):
    hashes: Array
    is_usable: Array
    is_blank: Array
    is_beyond: Array


def _checked_rows(fences: Array, x: Array, mask: Array, *, axes: Axes, takes_missing: bool) -> tuple[_Facts, Array]:
    """For each row: its hash, and whether it is usable, blank, or beyond the fences.

    Also, over the plausible rows: each column's least value negated, its greatest, and 1 for a gap.
    """
    x = x.reshape(len(x), -1)
    dtype = working_dtype(x)

    def facts(rows: Array, eligible: Array) -> _Facts:
        values = rows.astype(dtype)
        is_usable = eligible & (~jnp.isinf(values) if takes_missing else jnp.isfinite(values)).all(1)
        is_beyond = ((values < fences[0]) | (values > fences[1])).any(1)
        return _Facts(hashes_of(values), is_usable, jnp.isnan(values).all(1), is_beyond)

    def widened(ends: Array, chunk: tuple[Array, Array], *_: Array | None) -> Array:
        values = chunk[0].astype(dtype)
        counts = chunk[1][:, None]
        sides = -values, values, jnp.isnan(values).astype(dtype)
        return jnp.maximum(
            ends, jnp.stack([jnp.where(counts & ~jnp.isnan(own), own, -jnp.inf).max(0) for own in sides])
        )

    found = map_rows(facts, x, mask, width=x.shape[1])
    is_plausible = found.is_usable & ~found.is_blank & ~found.is_beyond
    ends = fold_rows(widened, jnp.full((3, x.shape[1]), -jnp.inf, dtype), (x, is_plausible), x.shape[1])
    return found, largest(ends, axes)


def _fences(sample: np.ndarray, labelled: np.ndarray, extent: Extent, categories: tuple[int, ...]) -> np.ndarray:
    """For each column, (2, d), the limits of ordinary values. A code for a missing value, such as −999, lies outside.

    Such values are few, and a wide gap parts them from the rest. The longer a column's tail, the wider it must be.
    """
    fences = np.array([[-np.inf], [np.inf]]).repeat(sample.shape[1], 1)
    if len(sample) < _FEWEST_TO_JUDGE:
        return fences
    ordered = np.sort(sample[:512].astype(float), axis=0)
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=0) - 1, 0)
    low, middle, high = np.take_along_axis(ordered, np.array([(last + 1) // 10, last // 2, last - (last + 1) // 10]), 0)
    is_suspect = (high > low) & (np.maximum(extent.high - middle, middle - extent.low) > _GAP * (high - low) / 2)
    for column in np.setdiff1d(np.flatnonzero(is_suspect), categories):
        stretch = high[column] - low[column]
        least = np.nanmax(np.abs(labelled[:, column] - middle[column]), initial=stretch / 2)
        distances = np.sort(np.fmax(np.abs(sample[:, column] - middle[column]), least))
        reaches = _GAP * distances * np.maximum(distances / stretch, 1)
        reach = reaches[(np.append(distances[1:], np.inf) > reaches).argmax()]
        fences[:, column] = middle[column] - reach, middle[column] + reach
    return fences


def census(
    pool: Source, mask: np.ndarray, labelled: np.ndarray, categories: tuple[int, ...], takes_missing: bool, seed: int
) -> Census:
    """Of the eligible rows. A value that is as far out as a labelled row's is never corrupt."""

    def counted(fences: np.ndarray) -> tuple[Census, np.ndarray]:
        with np.errstate(over="ignore"):
            limits = fences.astype(working_dtype())
        found, blocks = over_rows(_checked_rows, limits, pool, mask, takes_missing=takes_missing)
        is_usable, is_blank, is_beyond = map(on_host, found[1:])
        is_plausible = is_usable & ~is_blank & ~is_beyond
        extent = Extent.joined([Extent(-ends[0], ends[1], ends[2] > 0) for ends in jax.device_get(blocks)])
        sample = rows_at(pool, stable_sample(is_plausible, sample_size(pool.shape[1]), seed))
        summary = PoolSummary(sample, extent, int(is_usable.sum()))
        return Census(summary, is_usable, is_plausible, found.hashes), np.flatnonzero(is_usable & is_beyond)

    found, _ = counted(np.array([[-np.inf], [np.inf]]).repeat(pool.shape[1], 1))
    extent = found.summary.extent
    fences = _fences(found.summary.sample, labelled, extent, categories)
    if ((extent.low < fences[0]) | (extent.high > fences[1])).any():
        found, corrupt = counted(fences)
        warn(
            f"Rows {corrupt[:20].tolist()} of the pool, {len(corrupt):,} in all, hold values far beyond the others, "
            "as a code for a missing value would. They set no scale, and are picked last. Correct them, or label one "
            "if they are real.",
            OutlierWarning,
            rows=corrupt,
        )
    return found

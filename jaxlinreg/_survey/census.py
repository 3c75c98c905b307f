"""One pass over a pool: which rows are usable, which are copies of others, and which hold no plausible run."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.chunks import fold_rows, map_rows
from .._runtime.devices import Axes, largest
from .._runtime.errors import OutlierWarning, warn
from .._runtime.hashes import hashes_of
from .._runtime.inputs import working_dtype
from .._runtime.sources import Source
from .passes import over_rows, rows_at
from .survey import Extent, PoolSummary, sample_size, stable_sample

# A value is corrupt if it is this many times as far from its column's median as any ordinary one. It is more
# than ten, which is the gap in a grid of powers of ten.
_GAP = 12
_FEWEST_TO_JUDGE = 10
# The count of a run that waits for all others, however often they were made.
_LAST = 2**40


class Census(NamedTuple):
    """`summary` is of the plausible rows. The other usable ones are blank or corrupt. Copies have equal `keys`."""

    summary: PoolSummary
    is_usable: np.ndarray
    is_plausible: np.ndarray
    keys: np.ndarray


def keys_of(rows: np.ndarray, pool: Source) -> np.ndarray:
    """Those that these rows would have in the pool."""
    dtype = working_dtype(pool.rows if isinstance(pool.rows, jax.Array) else pool.read(0, 1))
    return _joined(hashes_of(np.ascontiguousarray(rows, dtype)))


def _joined(halves: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(halves).view(np.uint64)[:, 0]


def _checked_rows(fences: Array, x: Array, mask: Array, *, axes: Axes, takes_missing: bool) -> tuple[Array, Array]:
    """For each row: its hash, and whether it is usable, blank, or beyond the fences.

    Also, over the plausible rows: each column's least value negated, its greatest, and 1 for a gap.
    """
    x = x.reshape(len(x), -1)
    dtype = working_dtype(x)

    def facts(rows: Array, eligible: Array) -> Array:
        values = rows.astype(dtype)
        is_usable = eligible & (~jnp.isinf(values) if takes_missing else jnp.isfinite(values)).all(1)
        is_beyond = ((values < fences[0]) | (values > fences[1])).any(1)
        flags = jnp.stack([is_usable, jnp.isnan(values).all(1), is_beyond], axis=1)
        return jnp.concatenate([hashes_of(values), flags.astype(jnp.uint32)], axis=1)

    def widened(ends: Array, chunk: tuple[Array, Array], *_: Array | None) -> Array:
        values, counts = chunk[0].astype(dtype), chunk[1][:, None]
        sides = -values, values, jnp.isnan(values).astype(dtype)
        return jnp.maximum(
            ends, jnp.stack([jnp.where(counts & ~jnp.isnan(own), own, -jnp.inf).max(0) for own in sides])
        )

    found = map_rows(facts, x, mask, width=x.shape[1])
    is_plausible = found[:, 2] > found[:, 3] + found[:, 4]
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
        is_usable, is_blank, is_beyond = found[:, 2:].T > 0
        is_plausible = is_usable & ~is_blank & ~is_beyond
        extent = Extent.joined([Extent(-ends[0], ends[1], ends[2] > 0) for ends in jax.device_get(blocks)])
        sample = rows_at(pool, stable_sample(is_plausible, sample_size(pool.shape[1]), seed))
        summary = PoolSummary(sample, extent, int(is_usable.sum()))
        return Census(summary, is_usable, is_plausible, _joined(found[:, :2])), np.flatnonzero(is_usable & is_beyond)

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


@dataclasses.dataclass
class Turns:
    """A row waits for all those whose runs were made fewer times. Copies share a `run`, and each run has a count."""

    run: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, found: Census, done: np.ndarray, repeats: bool) -> "Turns | None":
        """`done` holds the keys of past and pending runs. It is None if no row has to wait."""
        ordered = np.sort(found.keys[found.is_usable])
        is_done = len(ordered) and (ordered[ordered.searchsorted(done).clip(max=len(ordered) - 1)] == done).any()
        has_copies = not repeats and (is_done or (ordered[1:] == ordered[:-1]).any())
        if not has_copies and (found.is_plausible == found.is_usable).all():
            return None
        keys, run = np.unique(found.keys, return_inverse=True)
        counts = np.isin(keys, done[: 0 if repeats else None]).astype(int)
        counts[run[found.is_usable & ~found.is_plausible]] = _LAST
        return cls(run, counts)

    @property
    def has_implausible_rows(self) -> bool:
        return bool(self.counts.max() >= _LAST)

    def first_in_line(self, is_open: np.ndarray) -> np.ndarray:
        counts = self.counts[self.run]
        return is_open & (counts == counts.min(where=is_open, initial=2 * _LAST))

"""Which rows of a pool are copies of each other or of runs that were made, and so must wait their turn."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.hashes import hashes_of
from .._runtime.devices import Axes, all_gather, on_host, run_program
from .._runtime.types import Numbers
from .passes import is_on_an_accelerator, padded_rows
from .pool_scan import PoolScan

# The count of a run that waits for all others, however often they were made.
_LAST = 2**40
# One program serves a campaign of up to this many runs.
_ROOM_FOR_RUNS = 2**14


def _keys(hashes: Numbers) -> np.ndarray:
    """The two halves of each, as one number."""
    return np.ascontiguousarray(on_host(hashes)).view(np.uint64)[:, 0]


def _has_copies(found: PoolScan, done: np.ndarray) -> bool:
    done = np.unique(_keys(done))
    if is_on_an_accelerator(found.hashes):
        runs = done.view(np.uint32).reshape(-1, 2), np.ones(len(done), bool)
        padded = tuple(padded_rows(own, 0, _ROOM_FOR_RUNS) for own in runs)
        return bool(run_program(_has_equal_hashes, (padded,), ((found.hashes, found.is_usable),)))
    ordered = np.sort(np.concatenate([_keys(found.hashes)[found.is_usable], done]))
    return bool((ordered[1:] == ordered[:-1]).any())


def _has_equal_hashes(done: tuple[Array, Array], pool: tuple[Array, Array], *, axes: Axes) -> Array:
    """Each pair holds hashes, and whether each of those counts."""
    hashes, counts = map(jnp.concatenate, zip(done, all_gather(pool, axes), strict=True))
    counts, high, low = lax.sort((counts, hashes[:, 0], hashes[:, 1]), num_keys=3)
    return (counts[:-1] & (high[1:] == high[:-1]) & (low[1:] == low[:-1])).any()


@dataclasses.dataclass
class DuplicateGroups:
    """A row waits for all those whose runs were made fewer times. Copies share a `run`, and each run has a count."""

    run: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, found: PoolScan, runs: np.ndarray, repeats: bool) -> "DuplicateGroups | None":
        """`runs` holds the past and pending runs. The result is None if no row has to wait."""
        with np.errstate(over="ignore"):
            done = hashes_of(np.ascontiguousarray(runs, found.hash_dtype))
        if (repeats or not _has_copies(found, done)) and (found.is_plausible == found.is_usable).all():
            return None
        keys, run = np.unique(_keys(found.hashes), return_inverse=True)
        counts = np.isin(keys, _keys(done)[: 0 if repeats else None]).astype(int)
        counts[run[found.is_usable & ~found.is_plausible]] = _LAST
        return cls(run, counts)

    @property
    def has_implausible_rows(self) -> bool:
        return bool(self.counts.max() >= _LAST)

    def first_in_line(self, is_open: np.ndarray) -> np.ndarray:
        counts = self.counts[self.run]
        return is_open & (counts == counts.min(where=is_open, initial=2 * _LAST))

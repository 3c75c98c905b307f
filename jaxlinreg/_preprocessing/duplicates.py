"""Find the rows of a pool that duplicate each other or a run, so that `suggest` picks them after all the others.

The pool is the candidate set, and a *run* is an input that has been, or is being, evaluated. A row is *open* if it can
still be picked, and *deferred* if it must wait until other open rows have been picked. It is *usable* if the caller's
mask allows it and the model can read it. A usable row is *implausible* if it is blank (NaN throughout), or holds a
missing code, such as −999.

`pool_scan.py` classifies and hashes each row. Rows count as equal if their 64-bit hashes are equal, so the pool need
not be read again after that scan.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.hashes import hashes_of
from .._arrays.padding import padded_rows
from .._runtime.devices import Axes, all_gather, on_host, run_program
from .._runtime.types import Numbers
from .passes import is_on_an_accelerator
from .pool_scan import PoolScan

# An implausible row starts with this count, which puts it behind every plausible row, however often repeated.
_IMPLAUSIBLE_COUNT = 2**40
# The runs' hashes are padded to this many, so that nothing is compiled again until there are more runs than this.
_PADDED_RUNS = 2**14


@dataclasses.dataclass
class DuplicateGroups:
    """A pool's rows in groups of equal rows, with a count for each group that decides which rows are deferred.

    A row may be picked only when no open row's group has a lower count. So no input is repeated while a new one is
    left, and repeats are spread evenly. Implausible rows (blank, or with a missing code) come last.

    Attributes:
        group_of_row: the number of each row's group, (n,).
        counts: how often each group has been taken. A count starts at 1 if the group equals a past or pending run and
            repeats are unwelcome, at 2⁴⁰ if it is implausible, and otherwise at 0. Unless repeats are welcome, the
            caller adds its picks in place.
    """

    group_of_row: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, scan: PoolScan, runs: np.ndarray, repeats: bool) -> "DuplicateGroups | None":
        """Group a scanned pool's rows, or return None if no row needs to be deferred.

        `runs` holds the inputs of the past and pending runs as numbers, (runs, d). With `repeats`, duplicates are
        welcome, so only the implausible rows start out deferred.
        """
        with np.errstate(over="ignore"):  # A run may be too large for the type that the pool was hashed in.
            run_keys = _as_keys(hashes_of(np.ascontiguousarray(runs, scan.hash_dtype)))
        defers_duplicates = not repeats and _has_duplicates(scan, run_keys)
        is_implausible = scan.is_usable & ~scan.is_plausible
        if not defers_duplicates and not is_implausible.any():
            return None
        group_keys, group_of_row = np.unique(_as_keys(scan.hashes), return_inverse=True)
        counts = np.zeros(len(group_keys), int) if repeats else np.isin(group_keys, run_keys).astype(int)
        counts[group_of_row[is_implausible]] = _IMPLAUSIBLE_COUNT
        return cls(group_of_row, counts)

    @property
    def has_implausible_rows(self) -> bool:
        """Say whether any row is deferred because it is blank or holds a missing code."""
        return bool(self.counts.max() >= _IMPLAUSIBLE_COUNT)

    def not_deferred(self, is_open: np.ndarray) -> np.ndarray:
        """Mark the open rows, (n,), that are not deferred: those whose groups have the lowest count of any open row."""
        counts = self.counts[self.group_of_row]
        return is_open & (counts == counts.min(where=is_open, initial=2 * _IMPLAUSIBLE_COUNT))


def _as_keys(hashes: Numbers) -> np.ndarray:
    """Join the two 32-bit halves of each hash, (n, 2), into one 64-bit key on the host, (n,)."""
    return np.ascontiguousarray(on_host(hashes)).view(np.uint64)[:, 0]


def _has_duplicates(scan: PoolScan, run_keys: np.ndarray) -> bool:
    """Say whether a usable row of the pool equals another, or a run. Runs that only repeat each other do not count."""
    run_keys = np.unique(run_keys)
    if is_on_an_accelerator(scan.hashes):
        run_hashes = padded_rows(run_keys.view(np.uint32).reshape(-1, 2), filler=0, at_least=_PADDED_RUNS)
        is_run = padded_rows(np.ones(len(run_keys), bool), filler=False, at_least=_PADDED_RUNS)
        return bool(run_program(_has_equal_hashes, (run_hashes, is_run), (scan.hashes, scan.is_usable)))
    keys = np.sort(np.concatenate([_as_keys(scan.hashes)[scan.is_usable], run_keys]))
    return bool((keys[1:] == keys[:-1]).any())


def _has_equal_hashes(run_hashes: Array, is_run: Array, pool_hashes: Array, is_usable: Array, *, axes: Axes) -> Array:
    """Say whether any two hashes of the runs and the usable rows are equal, by a compiled sort on the devices."""
    pool_hashes, is_usable = all_gather((pool_hashes, is_usable), axes)
    hashes = jnp.concatenate([run_hashes, pool_hashes])
    is_counted = jnp.concatenate([is_run, is_usable])
    # The hashes that do not count sort first, so the one after a hash that counts always counts too.
    is_counted, first_half, second_half = lax.sort((is_counted, hashes[:, 0], hashes[:, 1]), num_keys=3)
    return (is_counted[:-1] & (first_half[1:] == first_half[:-1]) & (second_half[1:] == second_half[:-1])).any()

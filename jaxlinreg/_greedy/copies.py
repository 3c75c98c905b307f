"""Exact copies of a row. They tie, so they would crowd every other row out of a shortlist."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._runtime.devices import Axes, largest
from .._runtime.inputs import is_traced
from .job import Task
from .picks import Rows
from .pool import Chunk

_SAMPLE = 1024
_UNSIGNED = {1: jnp.uint8, 2: jnp.uint16, 4: jnp.uint32, 8: jnp.uint32}


def earlier_copies(task: Task, values: Array) -> Array | None:
    """For each row, how many eligible rows before it on its device are the same in every respect.

    Copies have equal `values`. Where few values are equal it is not worth the pass: the counts are zero, or None.
    """
    pool = task.pool
    has_many = pool.call(_many_ties, values)
    if not (is_traced(has_many) or has_many):
        return None

    def counted() -> Array:
        return pool.call(_ranks, pool.map(_hashes, None, task.rows, task.eligible))

    return pool.branch(has_many, counted, lambda: jnp.zeros(len(pool), jnp.int32))


def _many_ties(values: Array, *, axes: Axes) -> Array:
    sample = values[np.unique(np.random.RandomState(0).randint(len(values), size=_SAMPLE))]
    sample = sample.reshape(len(sample), -1)[:, 0]
    tied = (sample == sample[:, None]).sum(1) > 2
    return largest((tied.sum(dtype=jnp.int32) > len(sample) // 16).astype(jnp.int32), axes) > 0


def _words(values: Array) -> Array:
    values = values.astype(jnp.uint8) if values.dtype == bool else values
    return lax.bitcast_convert_type(values, _UNSIGNED[values.dtype.itemsize]).reshape(len(values), -1)


def _hashes(_: None, chunk: Chunk, rows: Rows, eligible: Array) -> tuple[Array, Array]:
    """Sixty-four bits of each row."""
    random = np.random.RandomState(0)
    halves = [jnp.zeros(len(chunk.x), jnp.uint32)] * 2
    for part in jax.tree.leaves((chunk.x, eligible, rows.cost, rows.noise_scale, rows.group)):
        for half in range(2):
            words = _words(part).astype(jnp.uint32)
            first, second = random.randint(2**32, size=(2, words.shape[1]), dtype=np.uint32) | np.uint32(1)
            mixed = (words ^ (words >> 16)) * first
            halves[half] += ((mixed ^ (mixed >> 15)) * second).sum(1, dtype=jnp.uint32)
    return halves[0], halves[1]


def _ranks(hashes: tuple[Array, Array]) -> Array:
    positions = jnp.arange(len(hashes[0]), dtype=jnp.int32)
    high, low, order = lax.sort((*hashes, positions), num_keys=2)
    new = (high != jnp.roll(high, 1)) | (low != jnp.roll(low, 1))
    return positions.at[order].set(positions - lax.cummax(jnp.where(new, positions, 0)))

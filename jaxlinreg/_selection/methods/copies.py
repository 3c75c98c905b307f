"""Exact copies of a row. They tie, so they would crowd every other row out of a shortlist."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.hashes import hashes_of
from ..._arrays.inputs import is_traced
from ..._runtime.devices import Axes, max_over_devices
from ..job import Task
from ..picks import RowAttributes
from ..pools.pool import Chunk

_SAMPLE = 1024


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
    return max_over_devices((tied.sum(dtype=jnp.int32) > len(sample) // 16).astype(jnp.int32), axes) > 0


def _hashes(_: None, chunk: Chunk, rows: RowAttributes, eligible: Array) -> Array:
    return hashes_of(*jax.tree.leaves((chunk.x, eligible, rows.cost, rows.noise_scale, rows.group)))


def _ranks(hashes: Array) -> Array:
    positions = jnp.arange(len(hashes), dtype=jnp.int32)
    high, low, order = lax.sort((*hashes.T, positions), num_keys=2)
    new = (high != jnp.roll(high, 1)) | (low != jnp.roll(low, 1))
    return positions.at[order].set(positions - lax.cummax(jnp.where(new, positions, 0)))

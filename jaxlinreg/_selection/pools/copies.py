"""Count the exact copies of each row in a pool.

Copies tie, so many copies of one good row would crowd every other row out of a shortlist of the best rows. But ties go
to the lowest index, so a copy is picked only after the copies before it. A method that knows how many copies precede a
row can leave that row out until then.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.hashes import hashes_of
from ..._arrays.inputs import is_traced
from ..._runtime.devices import Axes, max_over_devices
from ..picks import RowAttributes
from .pool import Chunk, Pool

# This many rows are sampled, to see whether the pool has enough copies to be worth a pass.
_SAMPLE_SIZE = 1024


def count_earlier_copies(pool: Pool, rows: RowAttributes, eligible: Array, values: Array) -> Array | None:
    """Count, for each row, the rows before it on its device with the same inputs, attributes and eligibility.

    `rows` has the attributes: the costs, noise scales and groups. `eligible` marks the rows that the caller's mask
    allows. Rows are compared by their hashes.

    `values` is a cheap test for copies: any number that is equal for them, such as each row's variance, (n,). Of an
    array with more axes, only each row's first entry is used. If a sample of the values has few ties, nothing is
    counted. The result is then None, or all zeros under tracing.
    """
    # The pool's `call` runs a function on each device, `map` runs one on each chunk, and `branch` is an if or lax.cond.
    has_many_ties = pool.call(_has_many_ties, values)
    if not (is_traced(has_many_ties) or has_many_ties):
        return None

    def count() -> Array:
        nothing_shared = None
        return pool.call(_count_earlier_equals, pool.map(_row_hashes, nothing_shared, rows, eligible))

    return pool.branch(has_many_ties, count, lambda: jnp.zeros(len(pool), jnp.int32))


def _has_many_ties(values: Array, *, axes: Axes) -> Array:
    """Say whether, on some device, more than 1/16 of a fixed sample of the values occur at least three times in it."""
    # The thresholds are empirical. The seed is fixed, so that every call samples the same rows.
    sample = values[np.unique(np.random.RandomState(0).randint(len(values), size=_SAMPLE_SIZE))]
    sample = sample.reshape(len(sample), -1)[:, 0]
    is_tied = (sample == sample[:, None]).sum(1) > 2
    has_many = is_tied.sum(dtype=jnp.int32) > len(sample) // 16
    return max_over_devices(has_many.astype(jnp.int32), axes) > 0


def _row_hashes(_shared: None, chunk: Chunk, rows: RowAttributes, eligible: Array) -> Array:
    """Hash each row's inputs, eligibility, cost, noise scale and group to two 32-bit words, (n, 2)."""
    return hashes_of(*jax.tree.leaves((chunk.x, eligible, rows.cost, rows.noise_scale, rows.group)))


def _count_earlier_equals(hashes: Array) -> Array:
    """Count, for each row, the rows before it that have its hash. The sort is stable, so equals keep their order."""
    positions = jnp.arange(len(hashes), dtype=jnp.int32)
    first_word, second_word, order = lax.sort((*hashes.T, positions), num_keys=2)
    is_first_of_equals = (first_word != jnp.roll(first_word, 1)) | (second_word != jnp.roll(second_word, 1))
    start_of_equals = lax.cummax(jnp.where(is_first_of_equals, positions, 0))
    return positions.at[order].set(positions - start_of_equals)

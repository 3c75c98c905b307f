"""Compare scores. −inf marks a row that cannot be picked; scores equal to rounding go to the lowest index."""

import jax.numpy as jnp
from jax import Array, lax

from .._base.devices import Axes, largest, smallest
from .._base.linalg import epsilon
from .._base.pytree import pytree
from .._base.status import NO_ROW

TIE_ULPS = 16


def at_least(score: Array, other: Array) -> Array:
    """score ≥ other, or equal to rounding."""
    return (score >= other) | (score >= other - TIE_ULPS * epsilon(score) * jnp.abs(other))


@pytree
class Leader:
    """The best score of some rows, and the lowest index that ties with it."""

    score: Array
    index: Array

    @classmethod
    def of(cls, scores: Array, ids: Array, axes: Axes = ()) -> "Leader":
        best = largest(scores.max(), axes)
        return cls(best, smallest(jnp.where(at_least(scores, best), ids, NO_ROW).min(), axes))

    def beats(self, other: "Leader") -> Array:
        return at_least(self.score, other.score) & (~at_least(other.score, self.score) | (self.index < other.index))

    def joined(self, other: "Leader") -> "Leader":
        return Leader.of(jnp.stack([self.score, other.score]), jnp.stack([self.index, other.index]))


def shortlist(scores: Array, size: int) -> Array:
    """The positions, in order, of about the `size` best of some non-negative scores, and always of the leader.

    It bisects for the threshold, which on a CPU is several times faster than lax.top_k for a long shortlist, and
    hundreds of times faster in float64.
    """
    positions = jnp.arange(len(scores), dtype=jnp.int32)
    if size >= len(scores):
        return positions
    leader = Leader.of(scores, positions)
    relative = jnp.where(scores > 0, scores / leader.score, 0).astype(jnp.float32)
    # Non-negative floats sort like their bits. Dropping the last four makes near ties equal.
    keys = jnp.where(scores > -jnp.inf, 1 + (lax.bitcast_convert_type(relative, jnp.int32) >> 4), 0)
    keys = keys.at[leader.index].set(2**26 - 1, mode="drop")

    def settle(bit: Array, threshold: Array) -> Array:
        trial = threshold | (jnp.int32(2**25) >> bit)
        return jnp.where((keys >= trial).sum(dtype=jnp.int32) >= size, trial, threshold)

    threshold = lax.fori_loop(jnp.int32(0), jnp.int32(26), settle, jnp.int32(0))
    above, level = keys > threshold, keys == threshold
    kept = above | (level & (jnp.cumsum(level, dtype=jnp.int32) <= size - above.sum(dtype=jnp.int32)))
    slots = jnp.where(kept, jnp.cumsum(kept, dtype=jnp.int32) - 1, size)
    return jnp.zeros(size, jnp.int32).at[slots].set(positions, mode="drop")

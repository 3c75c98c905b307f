"""Compare scores. −inf marks a row that cannot be picked; scores equal to rounding go to the lowest index."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._linalg.algebra import epsilon
from .._runtime.devices import Axes, max_over_devices, min_over_devices
from .._runtime.pytree import pytree
from .._runtime.status import NO_ROW
from .._runtime.types import as_leaf

TIE_ULPS = 16
_SHORT = 4096


def at_least(score: Array, other: Array) -> Array:
    """score ≥ other, or equal to rounding."""
    return (score >= other) | ((score >= other - TIE_ULPS * epsilon(score) * jnp.abs(other)) & (score > -jnp.inf))


def ranked(scores: Array, free: Array) -> Array:
    """Scores to compare. A free row stays above −inf, and a NaN goes first, so that it is noticed."""
    return jnp.where(free, jnp.where(jnp.isnan(scores), jnp.inf, scores.clip(jnp.finfo(scores.dtype).min)), -jnp.inf)


@pytree
class Leader:
    """The best score of some rows, and the lowest index that ties with it."""

    score: Array
    index: Array

    @classmethod
    def of(cls, scores: Array, ids: Array, axes: Axes = ()) -> "Leader":
        best = max_over_devices(scores.max(), axes)
        return cls(best, min_over_devices(jnp.where(at_least(scores, best), ids, NO_ROW).min(), axes))

    @classmethod
    def constant(cls, score: float, dtype: np.dtype) -> "Leader":
        return cls(as_leaf(score, dtype), as_leaf(-1, np.int32))

    @property
    def exists(self) -> Array:
        return self.score > -jnp.inf

    def beats(self, other: "Leader") -> Array:
        ahead = at_least(self.score, other.score) & (~at_least(other.score, self.score) | (self.index < other.index))
        return self.exists & ahead

    def joined(self, other: "Leader") -> "Leader":
        return Leader.of(jnp.stack([self.score, other.score]), jnp.stack([self.index, other.index]))


def shortlist(scores: Array, size: int) -> Array:
    """The positions, in order, of about the `size` best scores, and always of the leader.

    For a long shortlist it bisects for the threshold, which on a CPU is several times faster than lax.top_k.
    """
    positions = jnp.arange(len(scores), dtype=jnp.int32)
    if size >= len(scores):
        return positions
    best = scores.max()
    gaps = ((best - scores) / jnp.where(best == 0, 1, jnp.abs(best))).astype(jnp.float32)
    gaps = jnp.nan_to_num(gaps, nan=1e38).clip(1e-37, 1e38)
    gaps = jnp.where(scores > -jnp.inf, jnp.where(at_least(scores, best), 0, gaps), jnp.inf)
    if size <= _SHORT:
        return jnp.sort(lax.top_k(-gaps, size)[1])
    # Positive floats sort like their bits, and the first fifteen tell gaps apart to a percent.
    keys = (lax.bitcast_convert_type(gaps, jnp.int32) >> 16).astype(jnp.int16)

    def settle(bit: Array, threshold: Array) -> Array:
        trial = threshold | (jnp.int32(2**14) >> bit).astype(jnp.int16)
        return jnp.where((keys < trial).sum(dtype=jnp.int32) < size, trial, threshold)

    threshold = lax.fori_loop(jnp.int32(0), jnp.int32(15), settle, jnp.int16(0))
    inside = keys < threshold
    level = keys == threshold
    before, on_level = jnp.cumsum(jnp.stack([inside, level]), axis=1, dtype=jnp.int32)
    room = size - before[-1]
    slots = jnp.where(inside | (level & (on_level <= room)), before + jnp.minimum(on_level, room) - 1, size)
    return jnp.zeros(size, jnp.int32).at[slots].set(positions, mode="drop")


def split_off(scores: Array, ids: Array, size: int, axes: Axes) -> tuple[Array, Leader]:
    """A shortlist's positions, and the best row outside it."""
    kept = shortlist(scores, size)
    return kept, Leader.of(scores.at[kept].set(-jnp.inf), ids, axes)

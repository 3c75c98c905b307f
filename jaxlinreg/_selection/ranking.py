"""Compare rows by their ranks, and draw shortlists of the best.

A *rank* is not an ordinal. It is the real number that rows are compared by: the score per unit cost, or an increasing
function of that, so that higher is better. Ranks that differ only by rounding tie, and a tie goes to the row with the
lowest index in the pool. `ids` are those indices, whereas a *position* is a place in the arrays at hand.

A row is *free* if the caller's mask allows it, and no pick or quota has used it up. It is *open* if it is free and its
cost fits the remaining budget, so that it can be picked now. A rank of −inf marks a row that is not open.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._linalg.algebra import epsilon
from .._runtime.devices import Axes, max_over_devices, min_over_devices
from .._runtime.pytree import pytree
from .._runtime.status import NO_ROW
from .._runtime.types import as_leaf
from .picks import RowAttributes, rows_at

# Ranks tie if their relative difference is no more than this many machine epsilons, an empirical number.
_TIE_ULPS = 16
# A shortlist of up to this many rows is drawn by lax.top_k. On a CPU, bisection is several times faster for more.
_MOST_BY_TOP_K = 4096
# Positive floats sort like their bits, and this many leading bits, after the sign, resolve them to within 1%.
_KEY_BITS = 15


def at_least(rank: Array, threshold: Array) -> Array:
    """Mark the ranks that reach the threshold, or that fall short of it by rounding alone."""
    lowered_threshold = threshold - _TIE_ULPS * epsilon(rank) * jnp.abs(threshold)
    return (rank >= threshold) | ((rank >= lowered_threshold) & (rank > -jnp.inf))


def as_ranks(values: Array, is_open: Array) -> Array:
    """Turn scores, or an increasing function of them, into ranks: −inf for exactly the rows that are not open.

    An open row's NaN becomes +inf, so that the row is picked and its NaN is reported.
    """
    above_minus_infinity = values.clip(jnp.finfo(values.dtype).min)
    return jnp.where(is_open, jnp.where(jnp.isnan(values), jnp.inf, above_minus_infinity), -jnp.inf)


@pytree
class BestRow:
    """The best rank among some rows, and the lowest index in the pool of a row that ties with it."""

    rank: Array
    index: Array

    @classmethod
    def of(cls, ranks: Array, ids: Array, axes: Axes = ()) -> "BestRow":
        """Find the best of the rows with these ranks and these indices, over all the devices along `axes`."""
        best = max_over_devices(ranks.max(), axes)
        # NO_ROW exceeds every index, so the minimum ignores the rows that do not tie.
        return cls(best, min_over_devices(jnp.where(at_least(ranks, best), ids, NO_ROW).min(), axes))

    @classmethod
    def unbeatable(cls, dtype: np.dtype) -> "BestRow":
        """Return an opponent that no row beats. It is built from NumPy values, so nothing is compiled."""
        # The index −1 wins every tie.
        return cls(rank=as_leaf(np.inf, dtype), index=as_leaf(-1, np.int32))

    @property
    def exists(self) -> Array:
        """Say whether any of the rows could be picked."""
        return self.rank > -jnp.inf

    def beats(self, opponent: "BestRow") -> Array:
        """Say whether this row would be picked before the opponent. Arrays are compared elementwise."""
        wins_any_tie = ~at_least(opponent.rank, self.rank) | (self.index < opponent.index)
        return self.exists & (at_least(self.rank, opponent.rank) & wins_any_tie)

    def best_with(self, opponent: "BestRow") -> "BestRow":
        """Return the better of this row and the opponent."""
        return BestRow.of(jnp.stack([self.rank, opponent.rank]), jnp.stack([self.index, opponent.index]))


def shortlist(ranks: Array, size: int) -> Array:
    """Return the ascending positions of min(size, len(ranks)) rows with the best ranks.

    The best row is always among them, but near the cutoff the choice is approximate.
    """
    positions = jnp.arange(len(ranks), dtype=jnp.int32)
    if size >= len(ranks):
        return positions
    gaps = _gaps_to_best(ranks)
    if size <= _MOST_BY_TOP_K:
        _, best_positions = lax.top_k(-gaps, size)
        return jnp.sort(best_positions)
    return _smallest_by_bisection(gaps, positions, size)


def _gaps_to_best(ranks: Array) -> Array:
    """Return each rank's relative distance from the best, in float32. It is 0 for a tie, and inf for a rank of −inf."""
    best = ranks.max()
    gaps = ((best - ranks) / jnp.where(best == 0, 1, jnp.abs(best))).astype(jnp.float32)
    # Limits near the ends of float32's normal range reserve 0 for ties, and inf for rows that are not open.
    gaps = jnp.nan_to_num(gaps, nan=1e38).clip(1e-37, 1e38)
    return jnp.where(ranks > -jnp.inf, jnp.where(at_least(ranks, best), 0, gaps), jnp.inf)


def _smallest_by_bisection(gaps: Array, positions: Array, size: int) -> Array:
    """Return the positions of the `size` smallest gaps, to within 1%.

    A gap's *key* is its leading bits. The threshold is the greatest key that has fewer than `size` keys below it, and
    is found one bit at a time, from the highest.
    """
    keys = (lax.bitcast_convert_type(gaps, jnp.int32) >> (31 - _KEY_BITS)).astype(jnp.int16)

    def settle_bit(bit: Array, threshold: Array) -> Array:
        raised = threshold | (jnp.int32(2 ** (_KEY_BITS - 1)) >> bit).astype(jnp.int16)
        return jnp.where((keys < raised).sum(dtype=jnp.int32) < size, raised, threshold)

    threshold = lax.fori_loop(jnp.int32(0), jnp.int32(_KEY_BITS), settle_bit, jnp.int16(0))
    # Every row below the threshold is taken, and the first rows that equal it fill the remaining places.
    is_below = keys < threshold
    is_equal = keys == threshold
    below_so_far, equal_so_far = jnp.cumsum(jnp.stack([is_below, is_equal]), axis=1, dtype=jnp.int32)
    n_remaining = size - below_so_far[-1]
    is_taken = is_below | (is_equal & (equal_so_far <= n_remaining))
    # A row that is not taken gets a slot out of bounds, where the write is dropped.
    slots = jnp.where(is_taken, below_so_far + jnp.minimum(equal_so_far, n_remaining) - 1, size)
    return jnp.zeros(size, jnp.int32).at[slots].set(positions, mode="drop")


def shortlist_and_best_outside(ranks: Array, ids: Array, size: int, axes: Axes) -> tuple[Array, BestRow]:
    """Return the positions of this device's shortlist, and the best row that is on no device's shortlist."""
    positions = shortlist(ranks, size)
    return positions, BestRow.of(ranks.at[positions].set(-jnp.inf), ids, axes)


class ProposingShortlist(NamedTuple):
    """A shortlist that proposes picks, which are then tested against the rows outside it.

    Attributes:
        positions: where its s rows are in this device's part of the pool, (s,).
        rows: those rows' indices, costs, noise scales and groups.
        free: which of those rows are free, (s,).
        free_outside: which of this device's n rows are free and are not on the shortlist, (n,).
    """

    positions: Array
    rows: RowAttributes
    free: Array
    free_outside: Array

    @classmethod
    def of(cls, ranks: Array, rows: RowAttributes, free: Array, size: int) -> "ProposingShortlist":
        """Draw a `shortlist` of up to `size` rows. The other arguments cover all n rows on this device."""
        positions = shortlist(ranks, size)
        return cls(positions, rows_at(rows, positions), free[positions], free.at[positions].set(False))

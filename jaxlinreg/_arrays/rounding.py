"""Measure what float32 would do to the columns of an array on the host.

A column is *erased* if float32 would keep fewer than three digits of its variation. That happens where a large offset
dwarfs the differences, as with times in seconds since 1970.
"""

from typing import NamedTuple

import numpy as np

# A column is erased if rounding moves its values by more than this share of their spread.
_THREE_DIGITS = 1e-3
# A spread below this share of the values' size is only float64's own rounding.
_FLOAT64_NOISE = 1e-13


class Rounding(NamedTuple):
    """The effect of float32 on each column of an array, as judged from a sample of its rows.

    Attributes:
        rows: the sample, (n, d), with each column clipped to its typical range, which leaves out about a tenth of the
            values at each end. Non-finite values become the lower end of that range.
        spread: the length of each column's typical range, or of its full range if the typical values are all equal,
            (d,). It is 0 for a constant column.
        error: the most that float32 would move a value in that range of each column, (d,).
    """

    rows: np.ndarray
    spread: np.ndarray
    error: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray, n_rows: int = 1024) -> "Rounding":
        """Measure up to `n_rows` evenly spaced rows of an array, (n, d) or (n,), that is not empty."""
        positions = np.linspace(0, len(array) - 1, min(len(array), n_rows)).astype(int)
        rows = array[positions].reshape(len(positions), -1).astype(float)
        is_finite = np.isfinite(rows)
        ordered = np.sort(np.where(is_finite, rows, np.nan), axis=0)
        n_finite = is_finite.sum(0)
        # A few missing codes, such as a zero among times, must not hide how little the other values vary. So a
        # tenth is trimmed from each end, and at least one value if there are five or more.
        n_trimmed = np.maximum(n_finite // 10, n_finite > 4)
        sorted_positions = np.array([np.zeros_like(n_finite), n_trimmed, n_finite - 1 - n_trimmed, n_finite - 1])
        least, low, high, greatest = np.nan_to_num(np.take_along_axis(ordered, sorted_positions, 0))
        finite_rows = np.where(is_finite, rows, low)
        typical_rows = finite_rows.clip(low, high)
        with np.errstate(all="ignore"):
            spread = np.where(high > low, high - low, greatest - least)
            varies = spread > _FLOAT64_NOISE * np.maximum(np.abs(least), np.abs(greatest))
            # The error is measured on the same values as the spread.
            measured = np.where(high > low, typical_rows, finite_rows)
            error = np.abs(measured.astype(np.float32) - measured).max(0)
            return cls(typical_rows, np.where(varies, spread, 0), error)

    @property
    def is_erased(self) -> np.ndarray:
        """Mark the columns that are erased, (d,)."""
        return (self.spread > 0) & (self.error > _THREE_DIGITS * self.spread)

    def describe(self, column: int) -> str:
        """Return what float32 does to a column, as the rest of a sentence that begins with the column's name."""
        typical_value = self.rows[0, column]
        if self.is_erased[column]:
            return (
                f"varies by {self.spread[column]:.3g} around {typical_value:.3g}, which float32 precision cannot carry"
            )
        return f"has values around {typical_value:.3g}, which float32 rounds by up to {self.error[column]:.3g}"

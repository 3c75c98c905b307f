"""What float32 would do to the columns of an array on the host."""

from typing import NamedTuple

import numpy as np

# A column is erased if rounding moves its values by more than this share of their spread.
_THREE_DIGITS = 1e-3


class Rounding(NamedTuple):
    """Some typical rows, (n, d), and for each column their spread and the most that float32 would move one."""

    rows: np.ndarray
    spread: np.ndarray
    error: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray, n_rows: int = 1024) -> "Rounding":
        """From up to `n_rows` evenly spaced rows of an array, (n, d) or (n,), that has at least one."""
        positions = np.linspace(0, len(array) - 1, min(len(array), n_rows)).astype(int)
        rows = array[positions].reshape(len(positions), -1).astype(float)
        is_finite = np.isfinite(rows)
        ordered = np.sort(np.where(is_finite, rows, np.nan), axis=0)
        count = is_finite.sum(0)
        # A few sentinels, such as a zero among times, must not hide how little the other values vary.
        trimmed = np.maximum(count // 10, count > 4)
        ranks = np.array([0 * count, trimmed, count - 1 - trimmed, count - 1])
        least, low, high, greatest = np.nan_to_num(np.take_along_axis(ordered, ranks, 0))
        rows = np.where(is_finite, rows.clip(low, high), low)
        with np.errstate(all="ignore"):
            spread = np.where(high > low, high - low, greatest - least)
            varies = spread > 1e-13 * np.maximum(np.abs(least), np.abs(greatest))
            return cls(rows, np.where(varies, spread, 0), np.abs(rows.astype(np.float32) - rows).max(0))

    @property
    def is_erased(self) -> np.ndarray:
        """For each column, whether float32 would keep under three digits of its variation."""
        return (self.spread > 0) & (self.error > _THREE_DIGITS * self.spread)

    def describe(self, column: int) -> str:
        """The rest of a sentence whose subject is this column."""
        size = self.rows[0, column]
        if self.is_erased[column]:
            return f"varies by {self.spread[column]:.3g} around {size:.3g}, which float32 precision cannot carry"
        return f"has values around {size:.3g}, which float32 rounds by up to {self.error[column]:.3g}"

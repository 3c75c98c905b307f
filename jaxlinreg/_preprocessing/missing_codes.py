"""Recognise the numbers that stand for a missing value, such as −999 or a penalty of 1e27, among labels or inputs.

Such a *missing code* is known by its value alone, in one of two ways. Either it is *huge*, which means that it dwarfs
most of the distinct values. Or it is *conventional*, such as 999, and lies far outside the *ordinary* values, which are
neither huge nor conventional. Only distinct values are compared, so a missing code is found however many rows hold it.
docs/fit.md gives the policy, under "Doubtful values". The *size* of a number is its absolute value. The
thresholds are empirical.
"""

import numpy as np

# Conventional missing codes are strings of nines between these sizes, and the ends of int32.
_SMALLEST_NINES = 999
_LARGEST_NINES = 1e15
_LARGEST_INT32 = 2**31 - 1
# A *jump* is a size of at least `_HUGE` that is over `_HUGE_RATIO` times the next smaller size in the data, as with
# 1e27 beside 3.5. The numbers from a jump upwards are huge, provided that at least half the values lie below it.
_HUGE = 1e9
_HUGE_RATIO = 1e8
# If the next smaller size is zero there is no ratio, and data such as 0 and 5e9 hertz are real. So a jump from
# zero must exceed this size.
_HUGE_BESIDE_ZERO = 1e30
# A bound is set inside its missing code by this share of the code's size, so that rounding to float32 leaves the code
# beyond the bound.
_BOUND_MARGIN = 1e-6


def is_missing_code(values: np.ndarray) -> np.ndarray:
    """Mark the values, (n,), that are missing codes: huge ones, and conventional ones far from the ordinary ones."""
    values = values.astype(float)
    distinct = np.unique(values[np.isfinite(values)])
    is_huge = _is_huge(distinct)
    is_conventional = _is_conventional(np.abs(distinct))
    ordinary = distinct[~is_huge & ~is_conventional]
    is_far = np.zeros(len(distinct), bool)
    if len(ordinary):
        distances = np.maximum(ordinary[0] - distinct, distinct - ordinary[-1])
        # The distance from the ordinary values must exceed twice their range. It must also exceed a tenth of the
        # value's size, so that a true 999 beside 997.8 and 998.1 is not taken for a missing code.
        is_far = (distances / 2 > ordinary[-1] - ordinary[0]) & (distances > np.abs(distinct) / 10)
    return np.isin(values, distinct[is_huge | (is_conventional & is_far)])


def missing_code_bounds(rows: np.ndarray, categories: tuple[int, ...]) -> np.ndarray:
    """Return a low and a high bound for each column, (2, d), beyond which every value counts as a missing code.

    The low bound lies just above the missing codes that are below all the column's other values in these rows, and the
    high bound likewise. A bound is infinite where there is none on that side, and for the categorical columns, whose
    positions are in `categories`.
    """
    bounds = np.array([[-np.inf], [np.inf]]).repeat(rows.shape[1], 1)
    has_large_values = (np.isfinite(rows) & (np.abs(rows) >= _SMALLEST_NINES)).any(0)
    for column in np.setdiff1d(np.flatnonzero(has_large_values), categories):
        values = rows[np.isfinite(rows[:, column]), column].astype(float)
        is_missing = is_missing_code(values)
        low_missing = values[is_missing & (values < values[~is_missing].min())]
        high_missing = values[is_missing & (values > values[~is_missing].max())]
        bounds[0, column] = (low_missing + _BOUND_MARGIN * np.abs(low_missing)).max(initial=-np.inf)
        bounds[1, column] = (high_missing - _BOUND_MARGIN * np.abs(high_missing)).min(initial=np.inf)
    return bounds


def _is_conventional(sizes: np.ndarray) -> np.ndarray:
    """Mark the sizes that people write for a missing value: 999, 999.9, 9999 and so on, and the ends of int32."""
    # A string of nines falls short of the next power of ten by one unit of its last digit, to within float32 rounding.
    shortfall = 10 ** np.ceil(np.log10(sizes.clip(_SMALLEST_NINES, _LARGEST_NINES))) - sizes
    is_nines = (np.abs(shortfall[:, None] - [1, 0.1, 0.01, 0.001]) <= 1e-7 * sizes[:, None]).any(1)
    is_nines &= (shortfall > 0) & (sizes < _LARGEST_NINES)
    return is_nines | np.isin(sizes, [_LARGEST_INT32, _LARGEST_INT32 + 1])


def _is_huge(distinct: np.ndarray) -> np.ndarray:
    """Mark the distinct values whose sizes reach the first jump that has at least half of the values below it."""
    sizes = np.sort(np.abs(distinct))
    smaller, larger = sizes[:-1], sizes[1:]
    is_jump = np.where(smaller > 0, (larger >= _HUGE) & (larger / _HUGE_RATIO > smaller), larger > _HUGE_BESIDE_ZERO)
    # If most of the distinct values lie above the jump, as timestamps do beside a −1, they are the data.
    is_jump &= np.arange(1, len(sizes)) >= len(sizes) / 2
    return np.abs(distinct) >= larger[is_jump].min(initial=np.inf)

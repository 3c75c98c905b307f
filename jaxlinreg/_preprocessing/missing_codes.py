"""Recognises numbers that stand for a missing value, such as −999 or a penalty of 1e27, among labels or inputs."""

import numpy as np

_LARGEST_INT32 = 2**31 - 1
# A number is huge from this size on, if it is also this many times the size of all the ordinary values.
_HUGE = 1e9
_HUGE_RATIO = 1e8
# Zero has no size to compare with, and levels such as 0 and 5e9 hertz are real.
_HUGE_BESIDE_ZERO = 1e30


def _is_conventional(sizes: np.ndarray) -> np.ndarray:
    """Marks the sizes that people write for a missing value: 999, 999.9, 9999 and so on, and the largest int32."""
    shortfall = 10 ** np.ceil(np.log10(sizes.clip(999, 1e15))) - sizes
    is_nines = (np.abs(shortfall[:, None] - [1, 0.1, 0.01, 0.001]) <= 1e-7 * sizes[:, None]).any(1)
    return (is_nines & (shortfall > 0) & (sizes < 1e15)) | np.isin(sizes, [_LARGEST_INT32, _LARGEST_INT32 + 1])


def _is_huge(distinct: np.ndarray) -> np.ndarray:
    """Marks the distinct values that dwarf all the others. Many of them, such as timestamps beside a −1, are data."""
    sizes = np.sort(np.abs(distinct))
    smaller, larger = sizes[:-1], sizes[1:]
    is_gap = np.where(smaller > 0, (larger >= _HUGE) & (larger / _HUGE_RATIO > smaller), larger > _HUGE_BESIDE_ZERO)
    is_gap &= np.arange(1, len(sizes)) >= len(sizes) / 2
    return np.abs(distinct) >= larger[is_gap].min(initial=np.inf)


def is_code(values: np.ndarray) -> np.ndarray:
    """Marks the values, (n,), that are codes: conventional or huge numbers that lie far outside all the others."""
    values = values.astype(float)
    distinct = np.unique(values[np.isfinite(values)])
    is_huge = _is_huge(distinct)
    is_conventional = _is_conventional(np.abs(distinct))
    ordinary = distinct[~is_huge & ~is_conventional]
    is_far = np.zeros(len(distinct), bool)
    if len(ordinary):
        gaps = np.maximum(ordinary[0] - distinct, distinct - ordinary[-1])
        # The second bound keeps a true 999 among values such as 997.8 and 998.1.
        is_far = (gaps / 2 > ordinary[-1] - ordinary[0]) & (gaps > np.abs(distinct) / 10)
    return np.isin(values, distinct[is_huge | (is_conventional & is_far)])


def code_bounds(rows: np.ndarray, categories: tuple[int, ...]) -> np.ndarray:
    """Returns a low and a high bound for each column, (2, d). The codes in these rows lie beyond them."""
    bounds = np.array([[-np.inf], [np.inf]]).repeat(rows.shape[1], 1)
    has_large_values = (np.isfinite(rows) & (np.abs(rows) >= 999)).any(0)
    for column in np.setdiff1d(np.flatnonzero(has_large_values), categories):
        values = rows[np.isfinite(rows[:, column]), column].astype(float)
        is_missing = is_code(values)
        below = values[is_missing & (values < values[~is_missing].min())]
        above = values[is_missing & (values > values[~is_missing].max())]
        # The margin lets a code match in float32 and in float64.
        bounds[0, column] = (below + 1e-6 * np.abs(below)).max(initial=-np.inf)
        bounds[1, column] = (above - 1e-6 * np.abs(above)).min(initial=np.inf)
    return bounds

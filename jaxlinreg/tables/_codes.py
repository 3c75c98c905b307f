"""Choose the code, or number, that stands for each level of a categorical column in an array of inputs.

A *level* is one of the column's distinct values, held as a string. A float's `spelling` is its `str` without any final
".0". Codes must stay distinct in float32. If all the levels are numbers that can be codes, each level is its own code,
so that a plain array of those numbers means the same as a data frame of them.
"""

import math
from collections.abc import Sequence

import numpy as np

from ._cells import spelling

# Float32 holds every whole number up to this.
_LARGEST_CODE = 2**24


def level_value(level: str, otherwise: float = math.nan) -> float:
    """Return the finite number whose spelling is exactly `level`, or `otherwise` if there is none.

    So "7" gives 7.0, but "Na", "007" and "1e3" all give `otherwise`.
    """
    try:
        value = float(level)
    except ValueError:
        return otherwise
    # The second test admits integers whose float is rounded, or is spelt with an exponent.
    is_plain = spelling(value) == level or (level.lstrip("-").isdecimal() and str(int(level)) == level)
    return value if is_plain and math.isfinite(value) else otherwise


def can_be_codes(values: Sequence[float]) -> bool:
    """Say whether these numbers are small enough for codes, and stay distinct in float32. A NaN gives False."""
    if not all(abs(value) <= _LARGEST_CODE for value in values):
        return False
    return len(set(np.array(values, np.float32))) == len(values)


def default_codes(levels: Sequence[str]) -> Sequence[float]:
    """Return a code for each level: its value if all the values can be codes, and otherwise a small whole number.

    For example, "10" and "20" get 10 and 20, "K" and "Na" get 0 and 1, and "0" and "20240101" get 1 and 2.
    """
    values = [level_value(level) for level in levels]
    if can_be_codes(values):
        return values
    if not np.isfinite(values).all():
        return range(len(levels))
    # The levels are numbers that are too large or too close for float32. An array may hold either those numbers or
    # their codes, so no code may equal one of the numbers.
    return np.setdiff1d(np.arange(2 * len(levels)), values)[: len(levels)].tolist()


def unseen_code(codes: Sequence[float]) -> float:
    """Return the code of a level that a column does not list: the first of −1, −2, … that is not in `codes`."""
    return float(np.setdiff1d(-np.arange(1, len(codes) + 2), codes).max())


def sort_levels(levels: set[str]) -> list[str]:
    """Put the numbers first, by value, and then the text. The spelling of a missing value, "", is left out."""
    return sorted(levels - {""}, key=lambda level: (level_value(level, otherwise=math.inf), level))

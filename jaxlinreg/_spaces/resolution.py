"""Round a Space's continuous ranges to its `resolution`, so that its runs have numbers that a person can set."""

import math

import numpy as np

from .parameters import Parameter, Range, RoundedRange


def round_ranges(
    kinds: list[Parameter], resolution: float, sum_weights: np.ndarray
) -> tuple[list[Parameter], np.ndarray]:
    """Give each continuous range a round unit that is at least `resolution` of its span.

    Rounded terms would seldom keep an equality. So the terms of a sum share their finest unit, and the widest of them
    is left all but exact, to take up the remainder.

    Args:
        kinds: the d parameters.
        resolution: a share of each range.
        sum_weights: the weights of the s equalities that have several terms, (s, d).

    Returns:
        The new parameters, and which of them are left all but exact, (d,).
    """
    if not 0 < resolution <= 0.5:
        raise ValueError(f"Expected a resolution above 0 and at most 0.5; got {resolution}.")
    ranges = {column: kind for column, kind in enumerate(kinds) if isinstance(kind, Range) and kind.count == math.inf}
    spans = {column: kind.high - kind.low for column, kind in ranges.items()}
    units = {column: _round_unit(resolution * span) for column, span in spans.items()}
    for weights in sum_weights:
        if terms := [column for column in ranges if weights[column]]:
            units |= dict.fromkeys(terms, min(units[column] for column in terms))
    exact: list[int] = []
    for column in sorted(ranges, key=spans.__getitem__, reverse=True):
        # Sums that share terms need as many exact terms as there are independent sums.
        if sum_weights[:, column].any() and np.linalg.matrix_rank(sum_weights[:, [*exact, column]]) > len(exact):
            exact.append(column)
            units[column] = _round_unit(1e-13 * spans[column])
    rounded = list(kinds)
    for column, unit in units.items():
        rounded[column] = RoundedRange(ranges[column], unit, resolution)
    return rounded, np.isin(np.arange(len(kinds)), exact)


def _round_unit(least: float) -> float:
    """Return the first of 1, 2 or 5 times a power of ten that is no less than `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(size * power for size in (1, 2, 5, 10) if size * power >= least * (1 - 1e-9))

"""Round a Space's continuous ranges to its `resolution`, so that its runs have numbers that a person can set."""

import math

import numpy as np

from .parameters import Parameter, Range, RoundedRange


def round_ranges(
    parameters: list[Parameter], resolution: float, sum_weights: np.ndarray
) -> tuple[list[Parameter], np.ndarray]:
    """Restrict each continuous range to the multiples of a round step size, plus its two ends.

    The step is `resolution` × (high − low), rounded up to 1, 2 or 5 times a power of ten. On a log scale, small values
    get finer steps (see `RoundedRange`).

    Terms that were rounded independently would seldom satisfy an equality constraint, such as a + b + c = 1. So the
    continuous terms of an equality take the smallest of their steps. The widest term is then made a *slack* term:
    its step is only about 1e-13 of its span, so it can make up what the rounded terms leave of the total.

    Args:
        parameters: the space's d parameters. Any that is not a continuous range is returned unchanged.
        resolution: the step wanted, as a fraction of each range's span.
        sum_weights: the coefficients of the s equality constraints that have several terms, (s, d).

    Returns:
        The new parameters, and a mask of the slack terms, (d,).
    """
    if not 0 < resolution <= 0.5:
        raise ValueError(f"Expected a resolution above 0 and at most 0.5; got {resolution}.")
    ranges = {
        column: parameter
        for column, parameter in enumerate(parameters)
        if isinstance(parameter, Range) and parameter.count == math.inf  # It is continuous.
    }
    spans = {column: parameter.high - parameter.low for column, parameter in ranges.items()}
    steps = {column: _round_step_at_least(resolution * span) for column, span in spans.items()}
    for weights in sum_weights:
        if terms := [column for column in ranges if weights[column]]:
            steps |= dict.fromkeys(terms, min(steps[column] for column in terms))
    slack: list[int] = []  # These are the slack terms' columns.
    for column in sorted(ranges, key=spans.__getitem__, reverse=True):
        # Each independent equality needs its own slack term, so take a column only if it raises the rank.
        if sum_weights[:, column].any() and np.linalg.matrix_rank(sum_weights[:, [*slack, column]]) > len(slack):
            slack.append(column)
            steps[column] = _round_step_at_least(1e-13 * spans[column])
    rounded = list(parameters)
    for column, step in steps.items():
        rounded[column] = RoundedRange(ranges[column], step, resolution)
    return rounded, np.isin(np.arange(len(parameters)), slack)


def _round_step_at_least(minimum: float) -> float:
    """Round `minimum` up to 1, 2 or 5 times a power of ten, allowing it a relative error of 1e-9."""
    power = 10.0 ** math.floor(math.log10(minimum))
    return next(multiple * power for multiple in (1, 2, 5, 10) if multiple * power >= minimum * (1 - 1e-9))

"""Make candidates for a design from a Space: a grid, and the landmarks of its feasible region.

The *region* is the polytope that the linear constraints allow. Its *landmarks* are its corners, the midpoints between
pairs of corners, and its centre. Optimal designs for polynomial models put their runs there, and a grid would miss
them. Runs are arrays, (n, d), with a column for each parameter. A parameter's *numbers* are its numeric values, or the
positions of its levels.
"""

import math

import numpy as np

from .parameters import Parameter, Range
from .rules import Rules, distinct_runs

# A grid of more points than this is sampled. The sizes here are empirical.
MAX_GRID = 20_000
# Each range gets 21, 11 or 5 values: the most that keeps the grid within this size. If none does, each gets 3.
_PREFERRED_GRID_SIZE = 3000
# Where a grid is sampled, this many of its runs have every range at its middle.
_CENTRE_RUNS = 100
# Only this many landmarks are used, besides the centre. The corners come first.
_MAX_LANDMARKS = 400


def grid_of(rules: Rules, rng: np.random.Generator) -> np.ndarray:
    """Return the distinct grid points and landmarks that satisfy the rules, or can be adjusted to, (n, d)."""
    n_per_range = next(
        (count for count in (21, 11, 5) if _grid_size(rules.parameters, count) <= _PREFERRED_GRID_SIZE), 3
    )
    runs = _combine_numbers(rules.parameters, n_per_range, rng)
    if rules.region is not None:
        runs = np.concatenate([runs, _runs_at_landmarks(rules, runs, rng)])
    return distinct_runs(rules.repair(runs, rng))


def _grid_numbers(parameter: Parameter, n_per_range: int) -> np.ndarray:
    """Return up to `n_per_range` evenly spread numbers of a Range, or all the numbers of any other parameter."""
    # A parameter's `count` is the number of its values, which is infinite if it is continuous.
    if isinstance(parameter, Range) and parameter.count > n_per_range:
        fractions_of_range = np.linspace(0, 1, n_per_range)
        return parameter.at(fractions_of_range)
    return parameter.every()


def _grid_size(parameters: list[Parameter], n_per_range: int) -> int:
    return math.prod(len(_grid_numbers(parameter, n_per_range)) for parameter in parameters)


def _combine_numbers(parameters: list[Parameter], n_per_range: int, rng: np.random.Generator) -> np.ndarray:
    """Return every combination of the parameters' grid numbers, or `MAX_GRID` random ones if there are more."""
    axes = [_grid_numbers(parameter, n_per_range) for parameter in parameters]
    sizes = [len(numbers) for numbers in axes]
    if math.prod(sizes) <= MAX_GRID:
        positions = np.array(list(np.ndindex(*sizes)), np.int64).reshape(-1, len(sizes))
    else:
        positions = rng.integers(sizes, size=(MAX_GRID, len(sizes)))
        is_range = [isinstance(parameter, Range) for parameter in parameters]
        positions[:_CENTRE_RUNS] = np.where(is_range, np.array(sizes) // 2, positions[:_CENTRE_RUNS])
    return np.column_stack([numbers[chosen] for numbers, chosen in zip(axes, positions.T, strict=True)])


def _runs_at_landmarks(rules: Rules, grid: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return runs that pair every landmark with each of some combinations of the other parameters.

    A landmark sets only the parameters that are dimensions of the region. The others come from random rows of the grid.
    """
    landmarks = _rounded_landmarks(rules)
    others = grid.copy()
    # Zero the region's columns, so that `distinct_runs` compares only the other parameters.
    others[:, rules.region_columns] = 0
    # The landmarks add at most a quarter of `MAX_GRID` runs.
    n_others = max(1, MAX_GRID // 4 // len(landmarks))
    others = rng.permutation(distinct_runs(others))[:n_others]
    runs = np.repeat(others, len(landmarks), 0)
    runs[:, rules.region_columns] = np.tile(landmarks, (len(others), 1))
    return runs


def _rounded_landmarks(rules: Rules) -> np.ndarray:
    """Return the landmarks, in the region's columns alone, moved to values that the parameters can take.

    If rounding pushes a landmark out of the region, it is tried again 0.1% and then 1% of the way to the centre. All
    the attempts are returned, so some may lie outside the region.
    """
    assert rules.region is not None
    landmarks = rules.region.landmarks()
    centre = landmarks[-1]
    remaining = np.vstack([landmarks[:_MAX_LANDMARKS], centre])
    attempts = []
    for inward_fraction in (0, 1e-3, 1e-2):
        rounded = rules.nearest(remaining + inward_fraction * (centre - remaining), rules.region_columns)
        attempts.append(rounded)
        remaining = remaining[~np.asarray(rules.region.contains(rounded, tolerance=1e-9))]
        if len(remaining) == 0:
            break
    return np.concatenate(attempts)

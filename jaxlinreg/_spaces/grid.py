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

MAX_GRID = 20_000
# Each range gets 21, 11 or 5 values, the most for which the grid is within this size, and otherwise 3.
_PREFERRED_GRID_SIZE = 3000
# Where a grid is sampled, this many of its runs have every range at its middle.
_CENTRE_RUNS = 100
_MAX_LANDMARKS = 400


def grid_of(rules: Rules, rng: np.random.Generator) -> np.ndarray:
    """Return the distinct grid points and landmarks that satisfy the rules after `Rules.repair`, (n, d)."""
    n_levels = next((count for count in (21, 11, 5) if _grid_size(rules.parameters, count) <= _PREFERRED_GRID_SIZE), 3)
    runs = _combine_levels(rules.parameters, n_levels, rng)
    if rules.region is not None:
        runs = np.concatenate([runs, _runs_at_landmarks(rules, runs, rng)])
    return distinct_runs(rules.repair(runs, rng))


def _grid_levels(parameter: Parameter, n_levels: int) -> np.ndarray:
    """Return up to `n_levels` evenly spread numbers of a Range, or all the numbers of any other parameter."""
    if isinstance(parameter, Range) and parameter.count > n_levels:
        return parameter.at(np.linspace(0, 1, n_levels))
    return parameter.every()


def _grid_size(parameters: list[Parameter], n_levels: int) -> int:
    return math.prod(len(_grid_levels(parameter, n_levels)) for parameter in parameters)


def _combine_levels(parameters: list[Parameter], n_levels: int, rng: np.random.Generator) -> np.ndarray:
    """Return every combination of the parameters' levels, or `MAX_GRID` random ones if there are more."""
    levels = [_grid_levels(parameter, n_levels) for parameter in parameters]
    sizes = [len(numbers) for numbers in levels]
    if math.prod(sizes) <= MAX_GRID:
        positions = np.array(list(np.ndindex(*sizes)), np.int64).reshape(-1, len(sizes))
    else:
        positions = rng.integers(sizes, size=(MAX_GRID, len(sizes)))
        is_range = [isinstance(parameter, Range) for parameter in parameters]
        positions[:_CENTRE_RUNS] = np.where(is_range, np.array(sizes) // 2, positions[:_CENTRE_RUNS])
    return np.column_stack([numbers[chosen] for numbers, chosen in zip(levels, positions.T, strict=True)])


def _runs_at_landmarks(rules: Rules, grid: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cross the landmarks with some of the grid's settings of the parameters that are not in the region."""
    landmarks = _rounded_landmarks(rules)
    settings = grid.copy()
    # Zero the region's columns, so that `distinct_runs` compares only the other parameters.
    settings[:, rules.region_columns] = 0
    # The landmarks add at most a quarter of `MAX_GRID` runs.
    n_settings = max(1, MAX_GRID // 4 // len(landmarks))
    settings = rng.permutation(distinct_runs(settings))[:n_settings]
    runs = np.repeat(settings, len(landmarks), 0)
    runs[:, rules.region_columns] = np.tile(landmarks, (len(settings), 1))
    return runs


def _rounded_landmarks(rules: Rules) -> np.ndarray:
    """Return the landmarks, in the region's columns alone, moved to values that the parameters can take.

    If rounding pushes a landmark out of the region, it is tried again 0.1% and then 1% of the way to the centre. All
    the attempts are returned, so the caller must drop those outside the region.
    """
    assert rules.region is not None
    landmarks = rules.region.landmarks()
    centre = landmarks[-1]
    remaining = np.vstack([landmarks[:_MAX_LANDMARKS], centre])
    attempts = []
    for inward_share in (0, 1e-3, 1e-2):
        rounded = rules.nearest(remaining + inward_share * (centre - remaining), rules.region_columns)
        attempts.append(rounded)
        remaining = remaining[~np.asarray(rules.region.contains(rounded, tolerance=1e-9))]
        if len(remaining) == 0:
            break
    return np.concatenate(attempts)

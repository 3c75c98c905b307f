"""Make candidates for a design from a Space: a grid, and the landmarks of the region that its linear limits leave.

*Landmarks* are the region's corners, the middles between them and its centre. Optimal designs for polynomial models
put their runs there, and a grid would miss them. Runs are arrays of numbers, as described in `rules.py`.
"""

import math

import numpy as np

from .parameters import Parameter, Range
from .rules import Rules, distinct_runs

MAX_GRID = 20_000
# Ranges get the most levels that keep the grid within this size, and three at least.
_FINE_GRID = 3000
# Where a grid is sampled, this many of its runs have every range at its middle.
_CENTRE_RUNS = 100
_MAX_LANDMARKS = 400


def grid_of(rules: Rules, rng: np.random.Generator) -> np.ndarray:
    """Return the distinct runs of the grid and the landmarks that keep all the rules, (n, d)."""
    n_levels = next((count for count in (21, 11, 5) if _grid_size(rules.kinds, count) <= _FINE_GRID), 3)
    runs = _combine_levels(rules.kinds, n_levels, rng)
    if rules.region is not None:
        runs = np.concatenate([runs, _runs_at_landmarks(rules, runs, rng)])
    return distinct_runs(rules.repair(runs, rng))


def _grid_levels(kind: Parameter, n_levels: int) -> np.ndarray:
    """Return up to `n_levels` evenly spread numbers of a Range, or all the numbers of any other parameter."""
    if isinstance(kind, Range) and kind.count > n_levels:
        return kind.at(np.linspace(0, 1, n_levels))
    return kind.every()


def _grid_size(kinds: list[Parameter], n_levels: int) -> int:
    return math.prod(len(_grid_levels(kind, n_levels)) for kind in kinds)


def _combine_levels(kinds: list[Parameter], n_levels: int, rng: np.random.Generator) -> np.ndarray:
    """Return every combination of the parameters' levels, or `MAX_GRID` random ones if there are more."""
    levels = [_grid_levels(kind, n_levels) for kind in kinds]
    sizes = [len(numbers) for numbers in levels]
    if math.prod(sizes) <= MAX_GRID:
        positions = np.array(list(np.ndindex(*sizes)), np.int64).reshape(-1, len(sizes))
    else:
        positions = rng.integers(sizes, size=(MAX_GRID, len(sizes)))
        is_range = [isinstance(kind, Range) for kind in kinds]
        positions[:_CENTRE_RUNS] = np.where(is_range, np.array(sizes) // 2, positions[:_CENTRE_RUNS])
    return np.column_stack([numbers[chosen] for numbers, chosen in zip(levels, positions.T, strict=True)])


def _runs_at_landmarks(rules: Rules, grid: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cross the landmarks with some of the grid's settings of the parameters that are not in the region."""
    landmarks = _rounded_landmarks(rules)
    settings = grid.copy()
    settings[:, rules.region_columns] = 0
    n_settings = max(1, MAX_GRID // 4 // len(landmarks))
    settings = rng.permutation(distinct_runs(settings))[:n_settings]
    runs = np.repeat(settings, len(landmarks), 0)
    runs[:, rules.region_columns] = np.tile(landmarks, (len(settings), 1))
    return runs


def _rounded_landmarks(rules: Rules) -> np.ndarray:
    """Return the landmarks, in the region's columns alone, moved to values that the parameters can take.

    One that this pushes out of the region is also tried a little nearer the centre.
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

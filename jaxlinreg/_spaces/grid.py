"""Candidates for a design: a grid over a Space, and the landmarks of the region that its limits leave."""

import math

import numpy as np

from .parameters import Parameter, Range
from .rules import Rules, distinct

MAX_GRID = 20_000
# Ranges get the most levels that keep the grid within this size, and three at least.
_FINE_GRID = 3000
_MAX_LANDMARKS = 400


def _levels(kind: Parameter, count: int) -> np.ndarray:
    if isinstance(kind, Range) and kind.count > count:
        return kind.at(np.linspace(0, 1, count))
    return kind.every()


def _size(kinds: list[Parameter], count: int) -> int:
    return math.prod(len(_levels(kind, count)) for kind in kinds)


def _product(kinds: list[Parameter], count: int, most: int, rng: np.random.Generator) -> np.ndarray:
    """Every combination of levels, or else `most` random ones, some of them at the centre of the ranges."""
    levels = [_levels(kind, count) for kind in kinds]
    sizes = [len(own) for own in levels]
    if math.prod(sizes) <= most:
        positions = np.array(list(np.ndindex(*sizes)), np.int64).reshape(-1, len(sizes))
    else:
        positions = rng.integers(sizes, size=(most, len(sizes)))
        is_range = [isinstance(kind, Range) for kind in kinds]
        positions[:100] = np.where(is_range, np.array(sizes) // 2, positions[:100])
    return np.column_stack([own[chosen] for own, chosen in zip(levels, positions.T, strict=True)])


def _landmarks(rules: Rules) -> np.ndarray:
    """In the limited columns. One that rounding pushes out of the region is also tried further in."""
    assert rules.region is not None
    marks = rules.region.landmarks()
    centre = marks[-1]
    marks = np.vstack([marks[:_MAX_LANDMARKS], centre])
    found = []
    for share in (0, 1e-3, 1e-2):
        found.append(rules.nearest(marks + share * (centre - marks), rules.limited))
        if not len(marks := marks[~np.asarray(rules.region.contains(found[-1], tolerance=1e-9))]):
            break
    return np.concatenate(found)


def grid_of(rules: Rules, rng: np.random.Generator) -> np.ndarray:
    count = next((count for count in (21, 11, 5) if _size(rules.kinds, count) <= _FINE_GRID), 3)
    runs = _product(rules.kinds, count, MAX_GRID, rng)
    if rules.region is not None:
        marks = _landmarks(rules)
        others = runs.copy()
        others[:, rules.limited] = 0
        others = rng.permutation(distinct(others))[: max(1, MAX_GRID // 4 // len(marks))]
        marked = np.repeat(others, len(marks), 0)
        marked[:, rules.limited] = np.tile(marks, (len(others), 1))
        runs = np.concatenate([runs, marked])
    return distinct(rules.valid(runs, rng))

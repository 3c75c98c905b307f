"""Factors for a design: the grid of their settings, and the terms of a polynomial model in them."""

import itertools
import math
import re

import numpy as np

from .encoding import MAX_ENCODED_CELLS, Input
from .messages import UserError, listed, say
from .table import NUMBER, Table, key_of, tidy

MAX_GRID = 20_000
MAX_TERMS = 2000
_FINE_GRID = 3000


def factor_table(specifications: list[str], seed: int) -> tuple[Table, list[str]]:
    """The candidates that --factor flags describe, and the names of the categorical factors."""
    names, ranges, listed_levels = {}, {}, {}
    for specification in specifications:
        name, _, values = map(tidy, specification.partition("="))
        levels, key = [tidy(level) for level in values.split(",")], key_of(name)
        ends = re.fullmatch(rf"({NUMBER}) ?: ?({NUMBER})", values)
        if not name or key in names:
            raise UserError(f"Expected each --factor to have a name of its own; got {specification!r}.")
        if ends and -math.inf < float(ends[1]) < float(ends[2]) < math.inf:
            ranges[key] = float(ends[1]), float(ends[2])
        elif len(set(levels)) == len(levels) > 1 and all(levels) and not re.fullmatch(r"[-0-9.,]+:[-0-9.,]+", values):
            listed_levels[key] = levels
        else:
            raise UserError(
                f"Expected NAME=LOW:HIGH with LOW < HIGH, or NAME=A,B,C with different levels; got {specification!r}."
            )
        names[key] = name
    combinations = math.prod(map(len, listed_levels.values()))
    count = next((count for count in (21, 11, 5) if combinations * count ** len(ranges) <= _FINE_GRID), 3)
    steps = {key: [f"{value:.12g}" for value in _evenly(*ends, count)] for key, ends in ranges.items()}
    settings = [np.array((steps | listed_levels)[key], object) for key in names]
    if (size := math.prod(map(len, settings))) <= MAX_GRID:
        picks = np.indices([len(levels) for levels in settings]).reshape(len(names), -1)
    else:
        say(f"The full grid has {size:,} points, so the candidates are a random {MAX_GRID:,} of them.")
        picks = np.random.RandomState(seed).randint([len(levels) for levels in settings], size=(MAX_GRID, len(names))).T
    columns = {key: levels[pick] for key, levels, pick in zip(names, settings, picks, strict=True)}
    text = [names[key] for key, levels in listed_levels.items() if not all(re.fullmatch(NUMBER, v) for v in levels)]
    return Table("--factor", names, columns), text


def _evenly(low: float, high: float, count: int) -> list[float]:
    return [(low * (count - 1 - step) + high * step) / (count - 1) for step in range(count)]


def _main_effects(inputs: list[Input], x: np.ndarray) -> list[dict[str, np.ndarray]]:
    """Numbers are coded to [−1, 1], and levels as orthogonal contrasts, so that no level is the reference."""
    effects = []
    for column, block in zip(inputs, np.split(x, np.cumsum([c.width for c in inputs]), axis=1), strict=False):
        if column.levels is None:
            low, high = block.min(), block.max()
            effects.append({column.name: (2 * block[:, 0] - low - high) / (high - low)} if high > low else {})
            continue
        contrasts = {}
        for j, level in enumerate(column.levels[1:], 1):
            contrast = j * block[:, j] - block[:, :j].sum(1)
            contrasts[f"{column.name}[{level}]"] = contrast * (column.width / (j * (j + 1))) ** 0.5
        effects.append(contrasts)
    return effects


def model_matrix(basis: str, inputs: list[Input], x: np.ndarray, n_runs: int) -> tuple[int, np.ndarray | None]:
    """The number of terms, and their values at x unless there are more terms than runs."""
    effects = _main_effects(inputs, x)
    mains = {name: values for effect in effects for name, values in effect.items()}
    pairs = list(itertools.combinations(effects, 2)) if basis != "linear" else []
    curved = [c.name for c in inputs if basis == "quadratic" and len(np.unique(mains.get(c.name, 0))) > 2]
    n_terms = 1 + len(mains) + sum(len(first) * len(second) for first, second in pairs) + len(curved)
    if n_terms > MAX_TERMS or n_terms * len(x) > MAX_ENCODED_CELLS:
        if n_terms > n_runs:
            return n_terms, None
        raise UserError(
            f"The {basis} model has {n_terms:,} terms on {len(x):,} candidates; the limits are {MAX_TERMS:,} terms and "
            f"{MAX_ENCODED_CELLS:,} numbers. Choose a smaller --basis, or fewer candidates."
        )
    if n_terms > 2 * n_runs + 10:
        return n_terms, None
    terms = {"constant": np.ones(len(x)), **mains}
    terms |= {f"{a} × {b}": first[a] * second[b] for first, second in pairs for a in first for b in second}
    terms |= {f"{name}²": mains[name] ** 2 for name in curved}
    matrix = np.column_stack(list(terms.values()))
    kept = _independent(matrix)
    if kept.sum() > n_runs:
        return int(kept.sum()), None
    if not kept.all():
        aliased = listed(itertools.compress(terms, ~kept))
        say(f"warning: These candidates cannot tell {aliased} from the terms before, so the model leaves them out.")
    return int(kept.sum()), matrix[:, kept]


def _independent(matrix: np.ndarray) -> np.ndarray:
    """Which columns are not combinations of those before them."""
    remainder, sizes = np.asarray(np.linalg.qr(matrix, mode="r")), np.linalg.norm(matrix, axis=0)
    kept = np.zeros(len(sizes), bool)
    for j, size in enumerate(sizes):
        if (length := np.linalg.norm(remainder[:, j])) > 1e-6 * size:
            kept[j], direction = True, remainder[:, j] / length
            remainder -= np.outer(direction, direction @ remainder)
    return kept

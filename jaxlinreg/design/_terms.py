"""Polynomial models in numbers, categories and the components of a mixture."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import default_float, host_array
from .._linalg.algebra import dot
from .._runtime.pytree import assign, pytree, static
from .._runtime.types import ArrayLike, Table
from ..basis._core import Basis, check_feature_count
from ..basis._linear import same_code
from ..tables._cells import is_table
from ..tables._schema import Schema

MODELS = ("quadratic", "interactions", "linear")
CONSTANT = -1
# Components written to two or three digits sum to their total only this closely.
_ROUNDING = 0.011


def find_mixture(x: ArrayLike, *, share: float = 1.0) -> list[int]:
    """The positions of columns that are never negative and have the same sum in every row, to 1%; or none.

    Args:
        x: numeric inputs, (n, d).
        share: the share of the rows that must have that sum.

    >>> jlr.design.find_mixture([[1, 9, 5], [4, 6, 2], [7, 3, 9], [2, 8, 1]])
    [0, 1]
    """
    rows = host_array(x, "x").astype(float)
    usable = np.flatnonzero((rows.min(0) >= 0) & (np.ptp(rows, axis=0) > 0))
    if not 2 <= len(usable) < min(len(rows), 200):
        return []
    some = rows[:: max(1, len(rows) // 2000), usable]
    some = some[np.linalg.norm(some - np.median(some, axis=0), axis=1).argsort()[: int(np.ceil(share * len(some)))]]
    for direction in np.linalg.svd(some - some.mean(0), full_matrices=False)[2][::-1][:3]:
        parts = usable[direction / direction[np.abs(direction).argmax()] > 0.5]
        sums = rows[:, parts].sum(1)
        total = np.median(sums)
        blends = not np.isin(rows[:, parts], (0, 1)).all()  # or they are a category's indicators
        tolerance = min(_ROUNDING * total, np.ptp(rows[:, parts], axis=0).min() / 20)
        if len(parts) > 1 and blends and np.mean(np.abs(sums - total) <= tolerance) >= share:
            return parts.tolist()
    return []


def contrasts(count: int) -> np.ndarray:
    """Orthogonal columns that sum to zero over the levels, (count, count − 1), so that no level is the reference."""
    level = np.arange(count)[:, None]
    column = np.arange(1, count)
    return np.where(level < column, -1, np.where(level == column, column, 0)) * (count / (column * (column + 1))) ** 0.5


@pytree
class Terms(Basis):
    """A polynomial model as a basis, with a constant, main effects, and perhaps interactions and squares.

    Numbers are centred and scaled, and a category has a contrast for each level but one. A mixture gets Scheffé's
    terms, in which its components stand in for the constant. A column that does not vary gets no term, and one with
    two values no square.

    Args:
        x: inputs like those to come, (n, d). A category's column holds the positions of its levels. Or a table, whose
            text columns are categories: with no `names` or `levels`, later tables are then matched to it by name.
        model: "linear", "interactions" or "quadratic".
        names: the d columns' names.
        levels: the names of each category's levels, by its column's position.
        mixture: the positions of components that sum to a total.
        additive: the positions of columns that get no interactions, such as a block's.
        standardise: whether to use the mean and the standard deviation, in place of coding the range as −1 to 1.
        schema: reads x and later tables, in place of `names` and `levels`.

    >>> jlr.design.Terms([[0, 0], [1, 1], [2, 0]], names=["heat", "base"], levels={1: ["K", "Na"]}).labels()
    ['constant', 'heat', 'base', 'heat × base', 'heat²']
    """

    names: tuple[str, ...] = static()
    levels: tuple[tuple[str, ...] | None, ...] = static()
    mixture: tuple[int, ...] = static()
    pairs: tuple[tuple[int, int], ...] = static()
    # The coded columns are (x[:, owners], or x[:, owners] == codes where that is not NaN, less shift) times coding.
    owners: Any
    codes: Any
    shift: Any
    coding: Any
    input_schema: Schema | None = static(default=None)

    def __init__(
        self,
        x: Table,
        model: str = "quadratic",
        *,
        names: Sequence[str] | None = None,
        levels: Mapping[int, Sequence[str]] | None = None,
        mixture: Iterable[int] = (),
        additive: Iterable[int] = (),
        standardise: bool = False,
        schema: Schema | None = None,
    ) -> None:
        if model not in MODELS:
            raise ValueError(f"Expected one of {MODELS} for model; got {model!r}.")
        if schema is None and is_table(x) and names is None and levels is None:
            schema = Schema.of(x)
        assign(self, input_schema=schema)
        if schema is not None:
            names = schema.names or None
            levels = {column: schema.levels[column] or () for column in schema.categories}
        rows = self._read(x)
        parts = tuple(mixture)
        alone = set(additive)
        if not (rows.size and np.isfinite(rows).all()) or (names is not None and len(names) != rows.shape[1]):
            raise ValueError(f"Expected finite inputs of shape (n, d), and d names if any; got shape {rows.shape}.")
        columns = range(rows.shape[1])
        low = rows.min(0)
        high = rows.max(0)
        kinds = tuple(tuple(levels[j]) if levels and j in levels else None for j in columns)
        varies = [
            len(kind) > 1 if kind else high[j] - low[j] > 1e-13 * max(-low[j], high[j]) for j, kind in enumerate(kinds)
        ]
        others = [j for j in columns if varies[j] and j not in parts]
        crossed = [*parts, *(j for j in others if j not in alone)] if model != "linear" else []
        # A mixture's interactions with a column add up to that column's main effect.
        pairs = [
            (j, CONSTANT) for j in (*(parts or [CONSTANT]), *others) if not (parts and j in others and j in crossed)
        ]
        pairs += itertools.combinations(crossed, 2)
        pairs += [
            (j, j)
            for j in crossed
            if model == "quadratic" and j in others and not kinds[j] and len(np.unique(rows[:, j])) > 2
        ]
        shift, scale = (rows.mean(0), rows.std(0)) if standardise else ((low + high) / 2, (high - low) / 2)
        shift[list(parts)] = 0
        scale[list(parts)] = np.median(rows[:, parts].sum(1))
        owners = np.repeat(columns, [len(kind or "x") for kind in kinds])
        known = [range(len(kind or ())) for kind in kinds] if schema is None else schema.codes
        codes = np.concatenate([own or [np.nan] for own in known])
        labels = tuple(names or (f"x{j}" for j in columns))
        assign(self, names=labels, levels=kinds, mixture=parts, pairs=tuple(pairs))
        check_feature_count(self.size(), f"The {model} model")
        arrays = codes, np.where(np.isnan(codes), shift[owners], 0), 1 / np.where(scale > 0, scale, 1)[owners]
        held = jax.device_put((owners.astype(np.int32), *(np.asarray(array, default_float()) for array in arrays)))
        assign(self, **dict(zip(("owners", "codes", "shift", "coding"), held, strict=True)))

    def _read(self, x: Table) -> np.ndarray:
        rows = host_array(x if self.input_schema is None else self.input_schema.encode(x), "x").astype(float)
        return rows.reshape(len(rows), -1)

    def _width(self, column: int) -> int:
        return 1 if column == CONSTANT or (kind := self.levels[column]) is None else len(kind) - 1

    def size(self) -> int:
        """The number of features."""
        return sum(self._width(first) * self._width(second) for first, second in self.pairs)

    def labels(self) -> list[str]:
        """Each term's name. One with a category in it has several features."""

        def label(first: int, second: int) -> str:
            if second == CONSTANT:
                return "constant" if first == CONSTANT else self.names[first]
            return f"{self.names[first]}²" if first == second else f"{self.names[first]} × {self.names[second]}"

        return [label(*pair) for pair in self.pairs]

    def term_of_each_feature(self) -> np.ndarray:
        """Positions in `labels()`, (m,)."""
        return np.repeat(np.arange(len(self.pairs)), [self._width(a) * self._width(b) for a, b in self.pairs])

    def _evaluated(self, x: Any, xp: ModuleType) -> Any:
        if x.shape[1] != len(self.names):
            raise ValueError(f"These terms take {len(self.names)} inputs; got shape {x.shape}.")
        owners, codes, shift, coding = (xp.asarray(part) for part in (self.owners, self.codes, self.shift, self.coding))
        hits = same_code(x[:, owners], codes)
        coded = xp.where(xp.isnan(codes), (x[:, owners] - shift) * coding, hits).astype(x.dtype)
        starts = np.cumsum([0, *map(self._width, range(len(self.names))), 1])
        if any(self.levels):
            mix = np.zeros((coded.shape[1], starts[-2]), x.dtype)
            row = 0
            for kind, start in zip(self.levels, starts, strict=False):
                block = contrasts(len(kind)) if kind else np.ones((1, 1))
                mix[row : row + len(block), start : start + block.shape[1]] = block
                row += len(block)
            coded = coded @ mix if xp is np else dot(coded, jnp.asarray(mix))
        table = xp.concatenate([coded, xp.ones((len(x), 1), x.dtype)], axis=1)
        own = list(itertools.starmap(range, itertools.pairwise(starts)))
        left, right = np.array(
            [pair for first, second in self.pairs for pair in itertools.product(own[first], own[second])]
        ).T
        return table[:, left] * table[:, right]

    def features(self, x: Array) -> Array:
        return self._evaluated(x, jnp)

    def matrix(self, x: Table) -> np.ndarray:
        """The features of inputs (n, d), computed on the host in float64 with nothing to compile."""
        return self._evaluated(self._read(x), np)

    def independent(self, x: Table) -> np.ndarray:
        """Which features, (m,), are not combinations of those before them at the inputs (n, d)."""
        matrix = self.matrix(x)
        remainder = np.asarray(np.linalg.qr(matrix, mode="r"))
        kept = np.zeros(matrix.shape[1], bool)
        for j, size in enumerate(np.linalg.norm(matrix, axis=0)):
            if (length := np.linalg.norm(remainder[:, j])) > 1e-6 * size:
                kept[j] = True
                direction = remainder[:, j] / length
                remainder -= np.outer(direction, direction @ remainder)
        return kept

    @property
    def n_inputs(self) -> int:
        return len(self.names)

"""`Terms`, a polynomial (response surface) model of numeric columns, categorical columns and mixtures.

A *term* is the product of two input columns, either of which may be `CONSTANT`. So (j, CONSTANT) is a main effect,
(j, k) is an interaction, and (j, j) is a square. A numeric column has one *coded* feature, its centred and scaled
value. A categorical column's *levels* are its categories, and a level's *code* is the number that stands for it in x.
Such a column's coded features are *contrasts*: combinations of the levels' indicators, one fewer than there are levels.
A term's features are all the products of its two columns' coded features. A *mixture* is some columns, its
*components*, that sum to a fixed total.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias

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

#: The polynomials, from the richest to the simplest.
MODELS = ("quadratic", "interactions", "linear")
#: The position that stands for a column of ones in a term. As an index it is the last, which `Terms` relies on.
CONSTANT = -1
# Components written to two or three digits may miss their total by this share of it.
_SUM_TOLERANCE = 0.011
# `find_mixture` gives up on this many columns, and looks for their sum in a sample of about this many rows.
_MAX_COMPONENTS = 200
_SAMPLED_ROWS = 2000

#: For each column, the names of its levels, or None if it is numeric.
_ColumnLevels: TypeAlias = tuple[tuple[str, ...] | None, ...]


def find_mixture(x: ArrayLike, *, share: float = 1.0) -> list[int]:
    """Return the positions of non-negative columns with the same sum in each row, to about 1%, or [] if not found.

    Constant columns are ignored, and columns that hold only 0 and 1 are not a mixture. The search needs more rows than
    varying non-negative columns, and fewer than 200 such columns.

    Args:
        x: numeric inputs, (n, d).
        share: the fraction of the rows that must have that sum. With 1, every row must.

    >>> jlr.design.find_mixture([[1, 9, 5], [4, 6, 2], [7, 3, 9], [2, 8, 1]])
    [0, 1]
    """
    rows = host_array(x, "x").astype(float)
    usable = np.flatnonzero((rows.min(0) >= 0) & (np.ptp(rows, axis=0) > 0))
    if not 2 <= len(usable) < min(len(rows), _MAX_COMPONENTS):
        return []
    sample = rows[:: max(1, len(rows) // _SAMPLED_ROWS), usable]
    # Only the most central share of the rows is used, since the other rows need not have the sum.
    distances = np.linalg.norm(sample - np.median(sample, axis=0), axis=1)
    sample = sample[distances.argsort()[: int(np.ceil(share * len(sample)))]]
    # A fixed sum is a direction with no variance, whose entries are equal for the components and zero elsewhere.
    _, _, principal_directions = np.linalg.svd(sample - sample.mean(0), full_matrices=False)
    for direction in principal_directions[::-1][:3]:  # the three of least variance
        components = usable[direction / direction[np.abs(direction).argmax()] > 0.5]
        if _is_mixture(rows[:, components], share):
            return components.tolist()
    return []


def _is_mixture(columns: np.ndarray, share: float) -> bool:
    """Say whether two or more columns have the same sum in this share of the rows, and are not all 0 or 1."""
    sums = columns.sum(1)
    total = np.median(sums)
    are_indicators = np.isin(columns, (0, 1)).all()
    # The sum must also vary far less than any one column does, or columns with large offsets would pass.
    tolerance = min(_SUM_TOLERANCE * total, np.ptp(columns, axis=0).min() / 20)
    return bool(columns.shape[1] > 1 and not are_indicators and np.mean(np.abs(sums - total) <= tolerance) >= share)


def contrasts(count: int) -> np.ndarray:
    """Return Helmert contrasts for a categorical column with this many levels, (count, count − 1).

    The columns are orthogonal, have a mean square of 1, and sum to zero, so that no level is the reference.
    """
    level = np.arange(count)[:, None]
    column = np.arange(1, count)
    unscaled = np.where(level < column, -1, np.where(level == column, column, 0))
    return unscaled * (count / (column * (column + 1))) ** 0.5


@pytree
class Terms(Basis):
    """A polynomial model as a basis, with a constant, main effects, and perhaps interactions and squares.

    Numeric columns are centred and scaled, and a categorical column has one contrast fewer than it has levels. A
    mixture gets Scheffé's terms, in which its components stand in for the constant. A numeric column that does not vary
    gets no term, and one with only two values gets no square.

    Args:
        x: inputs like those to come, (n, d). A categorical column holds the positions of its levels. With no `names` or
            `levels`, x may be a table whose text columns are categorical. Later tables' columns are then matched to its
            columns by name.
        model: "linear", "interactions" or "quadratic".
        names: the d columns' names.
        levels: the names of each categorical column's levels, by the column's position.
        mixture: the positions of components that sum to a total.
        additive: the positions of other columns that get no interactions or squares, such as one that names a batch.
        standardise: whether to use the mean and the standard deviation, in place of coding the range as −1 to 1.
        schema: converts x and later tables to numbers, in place of `names` and `levels`.

    >>> jlr.design.Terms([[0, 0], [1, 1], [2, 0]], names=["heat", "base"], levels={1: ["K", "Na"]}).labels()
    ['constant', 'heat', 'base', 'heat × base', 'heat²']
    """

    names: tuple[str, ...] = static()
    levels: _ColumnLevels = static()
    mixture: tuple[int, ...] = static()
    # Each term's two columns.
    pairs: tuple[tuple[int, int], ...] = static()
    # The next four arrays have an entry for each numeric column, and for each level of each categorical column.
    # `owners` has the entry's input column. A level's entry is the indicator x == code. A numeric column has a code of
    # NaN, and its entry is (x − shift) · coding, so `coding` is 1 / scale.
    owners: Any
    codes: Any
    shift: Any
    coding: Any
    # The schema that converts tables to numbers, or None if the inputs are arrays.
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
            # A categorical column's levels are never None. The `or` is for the type checker.
            levels = {column: schema.levels[column] or () for column in schema.categories}
        rows = self._read(x)
        components = tuple(mixture)
        additive_columns = set(additive)
        if not (rows.size and np.isfinite(rows).all()) or (names is not None and len(names) != rows.shape[1]):
            raise ValueError(f"Expected finite inputs of shape (n, d), and d names if any; got shape {rows.shape}.")
        columns = range(rows.shape[1])
        if unknown := [j for j in (*components, *additive_columns) if j not in columns]:
            raise ValueError(f"Expected positions from 0 to {len(columns) - 1} in mixture and additive; got {unknown}.")
        column_levels = tuple(tuple(levels[j]) if levels and j in levels else None for j in columns)
        pairs = _choose_terms(rows, model, column_levels, components, additive_columns)
        shift, scale = _shift_and_scale(rows, components, standardise)
        owners, codes = _owners_and_codes(column_levels, schema)
        column_names = tuple(names) if names else tuple(f"x{j}" for j in columns)
        assign(self, names=column_names, levels=column_levels, mixture=components, pairs=pairs)
        check_feature_count(self.size(), f"The {model} model")
        arrays = {
            "owners": owners.astype(np.int32),
            "codes": np.asarray(codes, default_float()),
            "shift": np.asarray(np.where(np.isnan(codes), shift[owners], 0), default_float()),
            "coding": np.asarray(1 / np.where(scale > 0, scale, 1)[owners], default_float()),
        }
        assign(self, **jax.device_put(arrays))

    def _read(self, x: Table) -> np.ndarray:
        """Return inputs as numbers, (n, d), in float64 on the host."""
        rows = host_array(x if self.input_schema is None else self.input_schema.encode(x), "x").astype(float)
        return rows.reshape(len(rows), -1)

    def _n_coded(self, column: int) -> int:
        """Return the number of a column's coded features."""
        if column == CONSTANT:
            return 1
        levels = self.levels[column]
        return 1 if levels is None else len(levels) - 1

    def _term_sizes(self) -> list[int]:
        """Return the number of each term's features."""
        return [self._n_coded(first) * self._n_coded(second) for first, second in self.pairs]

    def size(self) -> int:
        """Return the number of features."""
        return sum(self._term_sizes())

    def labels(self) -> list[str]:
        """Return each term's name. A term with a categorical column may have several features."""

        def term_name(first: int, second: int) -> str:
            if second == CONSTANT:
                return "constant" if first == CONSTANT else self.names[first]
            return f"{self.names[first]}²" if first == second else f"{self.names[first]} × {self.names[second]}"

        return [term_name(*pair) for pair in self.pairs]

    def term_of_each_feature(self) -> np.ndarray:
        """Return the position in `labels()` of each feature's term, (features,)."""
        return np.repeat(np.arange(len(self.pairs)), self._term_sizes())

    def _evaluate(self, x: Any, xp: ModuleType) -> Any:
        """Return the features of inputs, (n, d), with `xp` as either numpy or jax.numpy."""
        if x.shape[1] != len(self.names):
            raise ValueError(f"These terms take {len(self.names)} inputs; got shape {x.shape}.")
        owners, codes, shift, coding = (xp.asarray(part) for part in (self.owners, self.codes, self.shift, self.coding))
        is_level = same_code(x[:, owners], codes)
        coded = xp.where(xp.isnan(codes), (x[:, owners] - shift) * coding, is_level).astype(x.dtype)
        if any(self.levels):  # there is a categorical column
            to_contrasts = self._contrast_matrix(x.dtype)
            coded = coded @ to_contrasts if xp is np else dot(coded, jnp.asarray(to_contrasts))
        coded_and_constant = xp.concatenate([coded, xp.ones((len(x), 1), x.dtype)], axis=1)
        spans = self._coded_spans()
        products = [pair for first, second in self.pairs for pair in itertools.product(spans[first], spans[second])]
        left, right = np.array(products).T
        return coded_and_constant[:, left] * coded_and_constant[:, right]

    def _coded_spans(self) -> list[range]:
        """Return where each column's features are among all the coded ones. The constant's come last."""
        edges = np.cumsum([0, *(self._n_coded(column) for column in range(len(self.names))), 1])
        return [range(start, stop) for start, stop in itertools.pairwise(edges)]

    def _contrast_matrix(self, dtype: np.dtype) -> np.ndarray:
        """Return the block-diagonal matrix that turns levels' indicators into contrasts, and copies numeric columns."""
        *spans, constant = self._coded_spans()
        matrix = np.zeros((len(self.owners), constant.start), dtype)
        row = 0
        for levels, span in zip(self.levels, spans, strict=True):
            block = contrasts(len(levels)) if levels else np.ones((1, 1))
            matrix[row : row + len(block), span.start : span.start + block.shape[1]] = block
            row += len(block)
        return matrix

    def features(self, x: Array) -> Array:
        """Return the terms' features at the inputs x, (n, features)."""
        return self._evaluate(x, jnp)

    def matrix(self, x: Table) -> np.ndarray:
        """Return the features of inputs (n, d), computed on the host in float64 with nothing to compile."""
        return self._evaluate(self._read(x), np)

    def independent(self, x: Table) -> np.ndarray:
        """Mark the features that are not linear combinations of earlier features at the inputs x, (n, d)."""
        matrix = self.matrix(x)
        # Gram–Schmidt runs on the triangular factor, whose columns have the same inner products in fewer rows.
        remainder = np.asarray(np.linalg.qr(matrix, mode="r"))
        is_independent = np.zeros(matrix.shape[1], bool)
        for j, full_length in enumerate(np.linalg.norm(matrix, axis=0)):
            length = np.linalg.norm(remainder[:, j])
            if length > 1e-6 * full_length:  # a smaller remainder counts as rounding error
                is_independent[j] = True
                direction = remainder[:, j] / length
                remainder -= np.outer(direction, direction @ remainder)
        return is_independent

    @property
    def n_inputs(self) -> int:
        """Return d, the number of input columns."""
        return len(self.names)


def _choose_terms(
    rows: np.ndarray, model: str, levels: _ColumnLevels, mixture: tuple[int, ...], additive: set[int]
) -> tuple[tuple[int, int], ...]:
    """Return each term's two columns: the constant or the mixture, the main effects, the interactions, the squares.

    With a mixture, a column that interacts gets no main effect. An `additive` column gets no interaction and no square.
    """
    low = rows.min(0)
    high = rows.max(0)

    def varies(j: int) -> bool:
        if level_names := levels[j]:
            return len(level_names) > 1
        return high[j] - low[j] > 1e-13 * max(-low[j], high[j])  # a smaller range is rounding error

    varying = [j for j in range(len(levels)) if varies(j) and j not in mixture]
    interacting = [] if model == "linear" else [j for j in varying if j not in additive]
    if mixture:
        # The components add up to the constant, and their interactions with a column add up to its main effect.
        pairs = [(j, CONSTANT) for j in mixture]
        pairs += [(j, CONSTANT) for j in varying if j not in interacting]
    else:
        pairs = [(j, CONSTANT) for j in (CONSTANT, *varying)]
    if model != "linear":
        pairs += itertools.combinations([*mixture, *interacting], 2)
    if model == "quadratic":
        pairs += [(j, j) for j in interacting if not levels[j] and len(np.unique(rows[:, j])) > 2]
    return tuple(pairs)


def _shift_and_scale(rows: np.ndarray, mixture: tuple[int, ...], standardise: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return what to subtract from each column, and what to divide it by. Components become shares of their total."""
    if standardise:
        shift, scale = rows.mean(0), rows.std(0)
    else:
        low, high = rows.min(0), rows.max(0)
        shift, scale = (low + high) / 2, (high - low) / 2
    shift[list(mixture)] = 0
    scale[list(mixture)] = np.median(rows[:, mixture].sum(1))
    return shift, scale


def _owners_and_codes(levels: _ColumnLevels, schema: Schema | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the `owners` and `codes` of `Terms`. With no schema, a level's code is its position."""
    owners = np.repeat(range(len(levels)), [len(level_names) if level_names else 1 for level_names in levels])
    positions = [range(len(level_names)) if level_names else None for level_names in levels]
    level_codes = positions if schema is None else schema.codes
    return owners, np.concatenate([codes if codes else [np.nan] for codes in level_codes])

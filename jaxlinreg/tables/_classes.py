"""Class labels, as indicator columns."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from .._runtime.errors import RowError
from .._runtime.types import Table, shape_of
from ._cells import Column, columns_of, factorised, has_names, is_category, levels_in, numbers_in, spelling
from ._tags import tags_in

MAX_CLASSES = 4096
Label = str | int | bool


@dataclasses.dataclass(frozen=True)
class Classes:
    """The classes, in order. Their probabilities are the softmax of the indicators' means over `temperature`.

    With a `threshold`, a row may have several. Each one's probability is then the logistic function of its mean's
    lead over that.
    """

    values: tuple[Label, ...]
    temperature: float = 1.0
    threshold: float | None = None

    @classmethod
    def of(cls, y: Table) -> "Classes":
        """Find the classes among the labels, and any others that a pandas Categorical lists.

        A table has a class for each column, and rows of tags have one for each tag.
        """
        tags = tags_in(y)
        if tags is not None and not _is_one_column_of_lists(y):
            if not any(tags):
                raise ValueError("No row of y has a tag. Expected at least one.")
            return cls(_in_order(_label(tag, row) for row, cell in enumerate(tags) for tag in cell), threshold=0.5)
        if _is_wide(y):
            columns = tuple(columns_of(y, "y"))
            return cls(_within_limit(columns if has_names(y) else tuple(range(len(columns)))), threshold=0.5)
        column = _column_of(y)
        names, positions = factorised(column)
        cells = levels_in(column)[np.unique(positions, return_index=True)[1]]
        found = [_label(cell, int((positions == number).argmax())) for number, cell in enumerate(cells)]
        listed = getattr(getattr(column, "dtype", None), "categories", ())
        return cls(_in_order([*(_label(cell, 0) for cell in listed), *found]))

    @property
    def array(self) -> np.ndarray:
        return np.array(self.values, None if len(set(map(type, self.values))) == 1 else object)

    def indicators(self, y: Table) -> np.ndarray:
        """(n, c), or (c,) for one label."""
        if self.threshold is not None:
            tags = tags_in(y)
            return self._flags(y) if tags is None else self._flags_of_tags(tags)
        names, positions = factorised(_column_of(y))
        known = self._positions()
        numbers = np.array([known.get(name, -1) for name in names], int)[positions]
        if len(rows := np.flatnonzero(numbers < 0)):
            raise _not_fitted(names[positions[rows[0]]], rows)
        indicators = (numbers[:, None] == np.arange(len(self.values))).astype(np.float32)
        return indicators[0] if np.isscalar(y) else indicators

    def _positions(self) -> dict[str, int]:
        return {spelling(value): position for position, value in enumerate(self.values)}

    def _flags_of_tags(self, tags: list[list[object]]) -> np.ndarray:
        known = self._positions()
        flags = np.zeros((len(tags), len(self.values)), np.float32)
        for row, cell in enumerate(tags):
            for name in map(spelling, cell):
                if name not in known:
                    raise _not_fitted(name, [row])
                flags[row, known[name]] = 1
        return flags

    def _flags(self, y: Table) -> np.ndarray:
        columns = columns_of(y, "y")
        names = list(map(str, self.values)) if has_names(y) and isinstance(self.values[0], str) else list(columns)
        if len(names) != len(self.values) or not set(names) <= set(columns):
            raise ValueError(f"Expected y with the columns {list(self.values)[:20]}; got {list(columns)[:20]}.")
        if any(is_category(columns[name]) for name in names):
            raise ValueError(
                "Expected one column of class labels, or a table of true and false. Fit each column alone."
            )
        flags = np.column_stack([numbers_in(columns[name], name, "y") for name in names])
        if len(rows := np.flatnonzero(~np.isin(flags, (0, 1)).all(1))):
            problem = "has a label that is neither true nor false"
            raise RowError(f"Row {rows[0]} of y {problem}. Correct it or remove it.", rows, problem)
        return flags.astype(np.float32)

    def leads(self, means: np.ndarray) -> np.ndarray:
        """How far each row is from another verdict, in the indicators' units."""
        if self.threshold is not None:
            return 2 * np.abs(means - self.threshold).min(1)
        second, first = np.partition(means, -2, axis=1)[:, -2:].T
        return first - second

    def doubts(self, indicators: np.ndarray, means: np.ndarray) -> np.ndarray:
        """How far these means speak against each row's labels."""
        if self.threshold is not None:
            return ((1 - 2 * indicators) * (means - self.threshold)).max(1)
        return np.where(indicators > 0, -np.inf, means).max(1) - (indicators * means).sum(1)


def _not_fitted(name: str, rows: list[int] | np.ndarray) -> RowError:
    problem = f"has the class {name!r}, which was not fitted"
    return RowError(f"Row {rows[0]} of y {problem}. Call fit again, on all the labels.", rows, problem)


def _in_order(labels: Iterable[Label]) -> tuple[Label, ...]:
    """Return the distinct labels: numbers by value, and then text."""
    distinct = {spelling(label): label for label in labels}.values()
    return _within_limit(tuple(sorted(distinct, key=lambda label: (isinstance(label, str), label))))


def _is_one_column_of_lists(y: Table) -> bool:
    """Whether these are nested lists of shape (n, 1), which give each row exactly one class."""
    return isinstance(y, list | tuple) and all(
        isinstance(row, list | tuple | np.ndarray) and len(row) == 1 for row in y
    )


def _within_limit(values: tuple[Label, ...]) -> tuple[Label, ...]:
    if len(values) > MAX_CLASSES:
        raise ValueError(f"y has {len(values):,} classes; the limit is {MAX_CLASSES:,}. Merge the rare ones.")
    return values


def _is_wide(y: Table) -> bool:
    return len(columns_of(y, "y")) > 1 if has_names(y) else shape_of(y)[1:] > (1,)


def looks_like_classes(y: Table) -> bool:
    """Whether labels are one column of text, have text as their tags, or are declared to be categories."""
    if (tags := tags_in(y)) is not None:
        return any(isinstance(tag, str) for cell in tags for tag in cell)
    columns = list(columns_of(y, "y").values()) if has_names(y) else [y]
    if len(columns) != 1 or not (shape := shape_of(columns[0])) or shape[1:] not in ((), (1,)):
        return False
    return is_category(_column_of(y))


def _column_of(y: Table) -> Column:
    if hasattr(y, "dtype") and len(shape_of(y)) == 1:
        return y
    columns = columns_of([y] if np.isscalar(y) else y, "y")
    if len(columns) != 1:
        raise ValueError(f"Expected one column of class labels; y has {len(columns)}. Fit each column alone.")
    return next(iter(columns.values()))


def _label(cell: object, row: int) -> Label:
    if not spelling(cell).strip():
        problem, advice = "has no class", "Remove that row, or pass it to suggest as pending"
    elif isinstance(cell, float | np.floating) and not float(cell).is_integer():
        problem = f"is {cell}, which is a quantity and not a class"
        advice = "Fit numbers as numbers, or bin them first"
    elif isinstance(cell, bool | np.bool_):
        return bool(cell)
    else:
        return int(cell) if isinstance(cell, int | float | np.number) else spelling(cell)
    raise RowError(f"Row {row} of y {problem}. {advice}.", [row], problem)

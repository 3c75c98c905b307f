"""Class labels, as indicator columns."""

import dataclasses

import numpy as np

from .._runtime.errors import RowError
from .._runtime.types import Table, shape_of
from ._cells import Column, columns_of, factorised, has_names, is_category, levels_in, spelling

MAX_CLASSES = 4096
Label = str | int | bool


@dataclasses.dataclass(frozen=True)
class Classes:
    """The classes, in order. Their probabilities are the softmax of the indicators' means over `temperature`."""

    values: tuple[Label, ...]
    temperature: float = 1.0

    @classmethod
    def of(cls, y: Table) -> "Classes":
        """Those among the labels, and any others that a pandas Categorical lists."""
        column = _column_of(y)
        names, positions = factorised(column)
        cells = levels_in(column)[np.unique(positions, return_index=True)[1]]
        found = [_label(cell, int((positions == number).argmax())) for number, cell in enumerate(cells)]
        listed = getattr(getattr(column, "dtype", None), "categories", ())
        values = {spelling(value): value for value in (*(_label(cell, 0) for cell in listed), *found)}
        if len(values) > MAX_CLASSES:
            raise ValueError(f"y has {len(values):,} classes; the limit is {MAX_CLASSES:,}. Merge the rare ones.")
        return cls(tuple(sorted(values.values(), key=lambda value: (isinstance(value, str), value))))

    @property
    def array(self) -> np.ndarray:
        return np.array(self.values, None if len(set(map(type, self.values))) == 1 else object)

    def indicators(self, y: Table) -> np.ndarray:
        """(n, c), or (c,) for one label."""
        names, positions = factorised(_column_of(y))
        known = {spelling(value): number for number, value in enumerate(self.values)}
        numbers = np.array([known.get(name, -1) for name in names], int)[positions]
        if len(rows := np.flatnonzero(numbers < 0)):
            problem = f"has the class {names[positions[rows[0]]]!r}, which was not fitted"
            raise RowError(f"Row {rows[0]} of y {problem}. Call fit again, on all the labels.", rows, problem)
        indicators = (numbers[:, None] == np.arange(len(self.values))).astype(np.float32)
        return indicators[0] if np.isscalar(y) else indicators


def looks_like_classes(y: Table) -> bool:
    """Whether labels are one column of text, or are declared to be categories."""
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
        problem, advice = f"is {cell}, which is a quantity and not a class", "Fit numbers as numbers, or bin them first"
    elif isinstance(cell, bool | np.bool_):
        return bool(cell)
    else:
        return int(cell) if isinstance(cell, int | float | np.number) else spelling(cell)
    raise RowError(f"Row {row} of y {problem}. {advice}.", [row], problem)

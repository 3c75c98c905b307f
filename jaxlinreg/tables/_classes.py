"""Turn class labels into indicator columns, on which a classifier is fitted by regression.

An *indicator* is 1 in the rows that have its class, and 0 in the others. Usually each row has exactly one class. A row
may have several (multi-label classification) if y is a table of true and false, or gives each row a list of tags.
A *mean* is the regression's prediction of an indicator. In shapes, n counts rows and c classes. Classes are matched by
their `spelling`, a canonical string.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from .._runtime.errors import RowError
from .._runtime.types import Table, shape_of
from ._cells import Column, columns_of, exact_cells_of, factorise, has_column_names, is_category, numbers_in, spelling
from ._tags import tags_in

MAX_CLASSES = 4096
# In multi-label classification a class is predicted where its mean exceeds a threshold, whose initial value is this.
_DEFAULT_THRESHOLD = 0.5
ClassValue = str | int | bool


@dataclasses.dataclass(frozen=True)
class Classes:
    """The c classes of a classifier, and the rule by which its indicators' predicted means become probabilities.

    Attributes:
        values: the classes, in the order of their indicators.
        temperature: T. With one class for each row, the probabilities are softmax(means / T).
        threshold: None, unless a row may have several classes. Each class's probability is then a logistic function
            of (mean − threshold) / T.
    """

    values: tuple[ClassValue, ...]
    temperature: float = 1.0
    threshold: float | None = None

    @classmethod
    def of(cls, y: Table) -> "Classes":
        """Find the classes among the labels, and any others that a pandas Categorical lists.

        A table of several columns has a class for each column. Lists of tags have a class for each distinct tag. In
        both cases a row may have several classes. But nested lists of shape (n, 1) count as one column of labels.
        """
        tags = tags_in(y)
        if tags is not None and not _is_one_column_of_lists(y):
            if not any(tags):
                raise ValueError("No row of y has a tag. Expected at least one.")
            tag_values = (_read_class(tag, row) for row, row_tags in enumerate(tags) for tag in row_tags)
            return cls(_sort_classes(tag_values), threshold=_DEFAULT_THRESHOLD)
        if _has_several_columns(y):
            headings = tuple(columns_of(y, "y"))
            values = headings if has_column_names(y) else tuple(range(len(headings)))
            _check_class_count(len(values))
            return cls(values, threshold=_DEFAULT_THRESHOLD)
        column = _only_column(y)
        # Each distinct label is read once, from its first row.
        _, positions = factorise(column)
        _, first_rows = np.unique(positions, return_index=True)
        cells = exact_cells_of(column)  # This is an array in which no large integer has been rounded to a float.
        observed = [_read_class(cells[row], int(row)) for row in first_rows]
        categories = getattr(getattr(column, "dtype", None), "categories", ())
        declared = [_read_class(cell, row=0) for cell in categories]  # These have no row, so an error names the first.
        return cls(_sort_classes([*declared, *observed]))

    @property
    def array(self) -> np.ndarray:
        """Return the classes as an array, (c,). It holds objects if their types differ, so that each keeps its type."""
        have_one_type = len(set(map(type, self.values))) == 1
        return np.array(self.values, dtype=None if have_one_type else object)

    def indicators(self, y: Table) -> np.ndarray:
        """Return the labels' indicators in float32: (n, c), or (c,) for a lone label."""
        if self.threshold is not None:
            tags = tags_in(y)
            return self._indicators_of_table(y) if tags is None else self._indicators_of_tags(tags)
        spellings, positions = factorise(_only_column(y))  # Row i has the label spellings[positions[i]].
        position_of = self._positions_by_spelling()
        class_of_row = np.array([position_of.get(spelt, -1) for spelt in spellings], int)[positions]
        unknown_rows = np.flatnonzero(class_of_row < 0)
        if len(unknown_rows):
            raise _unknown_class_error(spellings[positions[unknown_rows[0]]], unknown_rows)
        indicators = (class_of_row[:, None] == np.arange(len(self.values))).astype(np.float32)
        return indicators[0] if np.isscalar(y) else indicators

    def _positions_by_spelling(self) -> dict[str, int]:
        return {spelling(value): position for position, value in enumerate(self.values)}

    def _indicators_of_tags(self, tags: list[list[object]]) -> np.ndarray:
        position_of = self._positions_by_spelling()
        indicators = np.zeros((len(tags), len(self.values)), np.float32)
        for row, row_tags in enumerate(tags):
            for name in map(spelling, row_tags):
                if name not in position_of:
                    raise _unknown_class_error(name, [row])
                indicators[row, position_of[name]] = 1
        return indicators

    def _indicators_of_table(self, y: Table) -> np.ndarray:
        """Convert a table of true and false. Columns are matched by name if the table and the classes have names."""
        columns = columns_of(y, "y")
        names = (
            list(map(str, self.values)) if has_column_names(y) and isinstance(self.values[0], str) else list(columns)
        )
        if len(names) != len(self.values) or not set(names) <= set(columns):
            raise ValueError(f"Expected y with the columns {list(self.values)[:20]}; got {list(columns)[:20]}.")
        if any(is_category(columns[name]) for name in names):
            raise ValueError(
                "Expected one column of class labels, or a table of true and false. Fit each column alone."
            )
        indicators = np.column_stack([numbers_in(columns[name], name, "y") for name in names])
        bad_rows = np.flatnonzero(~np.isin(indicators, (0, 1)).all(1))
        if len(bad_rows):
            problem = "has a label that is neither true nor false"
            raise RowError(f"Row {bad_rows[0]} of y {problem}. Correct it or remove it.", bad_rows, problem)
        return indicators.astype(np.float32)

    def margins(self, means: np.ndarray) -> np.ndarray:
        """Return each row's margin, (n,): how far its indicators' means, (n, c), are from changing the prediction.

        The margin is the largest mean minus the second largest, which needs two classes or more. With a threshold it is
        2 min |mean − threshold| over the classes. The 2 makes the two kinds agree: at a threshold of ½, means of
        exactly 0 and 1 have a margin of 1.
        """
        if self.threshold is not None:
            return 2 * np.abs(means - self.threshold).min(1)
        second, first = np.partition(means, -2, axis=1)[:, -2:].T
        return first - second

    def wrong_class_leads(self, indicators: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Return how strongly the means contradict each row's labels, (n,). It is negative for a correct prediction.

        The doubt is the largest mean of a wrong class minus the mean of the row's class. With a threshold it is the
        furthest that any mean lies on the wrong side of the threshold. Both arguments are (n, c).
        """
        if self.threshold is not None:
            return ((1 - 2 * indicators) * (means - self.threshold)).max(1)
        return np.where(indicators > 0, -np.inf, means).max(1) - (indicators * means).sum(1)


def looks_like_classes(y: Table) -> bool:
    """Say whether labels are one column of text, have text as their tags, or have a categorical dtype."""
    tags = tags_in(y)
    if tags is not None:
        return any(isinstance(tag, str) for row_tags in tags for tag in row_tags)
    columns = list(columns_of(y, "y").values()) if has_column_names(y) else [y]
    if len(columns) != 1:
        return False
    shape = shape_of(columns[0])
    if not shape or shape[1:] not in ((), (1,)):
        return False
    return is_category(_only_column(y))


def _unknown_class_error(name: str, rows: list[int] | np.ndarray) -> RowError:
    problem = f"has the class {name!r}, which was not fitted"
    return RowError(f"Row {rows[0]} of y {problem}. Call fit again, on all the labels.", rows, problem)


def _sort_classes(values: Iterable[ClassValue]) -> tuple[ClassValue, ...]:
    """Return the distinct classes: numbers by value, and then text."""
    distinct = {spelling(value): value for value in values}.values()
    _check_class_count(len(distinct))
    return tuple(sorted(distinct, key=lambda value: (isinstance(value, str), value)))


def _check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise ValueError(f"y has {count:,} classes; the limit is {MAX_CLASSES:,}. Merge the rare ones.")


def _is_one_column_of_lists(y: Table) -> bool:
    """Say whether the labels are nested lists of shape (n, 1), which give each row exactly one class."""
    if not isinstance(y, list | tuple):
        return False
    return all(isinstance(row, list | tuple | np.ndarray) and len(row) == 1 for row in y)


def _has_several_columns(y: Table) -> bool:
    if has_column_names(y):
        return len(columns_of(y, "y")) > 1
    # Tuples compare lexicographically, so this is false for the shapes (), (n,) and (n, 1).
    return shape_of(y)[1:] > (1,)


def _only_column(y: Table) -> Column:
    """Return the labels as one column, or raise if they have several."""
    if hasattr(y, "dtype") and len(shape_of(y)) == 1:
        return y
    columns = columns_of([y] if np.isscalar(y) else y, "y")
    if len(columns) != 1:
        raise ValueError(f"Expected one column of class labels; y has {len(columns)}. Fit each column alone.")
    return next(iter(columns.values()))


def _read_class(cell: object, row: int) -> ClassValue:
    """Return a cell as a plain bool, int or str, which can be saved. Raise if it is missing or a fractional float."""
    if not spelling(cell).strip():
        advice = "Remove that row, or pass it to suggest as pending"
        raise RowError(f"Row {row} of y has no class. {advice}.", [row], "has no class")
    if isinstance(cell, float | np.floating) and not float(cell).is_integer():
        problem = f"is {cell}, which is a quantity and not a class"
        raise RowError(f"Row {row} of y {problem}. Fit numbers as numbers, or bin them first.", [row], problem)
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, int | float | np.number):
        return int(cell)
    return spelling(cell)

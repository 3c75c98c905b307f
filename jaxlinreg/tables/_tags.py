"""Labels that give each row a list or a set of tags."""

from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from .._runtime.errors import RowError
from .._runtime.types import Table, shape_of
from ._cells import cells_of, columns_of, has_names

_COLLECTIONS = (list, tuple, Set, np.ndarray)


def tags_in(y: Table) -> list[list[object]] | None:
    """Return each row's tags, or None if the labels are not held as a collection for each row.

    Nested lists of numbers that are all equally long are a matrix, and not tags.
    """
    rows = _cells(y)
    if not any(_is_collection(row) for row in rows):
        return None
    if lacking := [number for number, row in enumerate(rows) if not _is_collection(row)]:
        problem = f"is {rows[lacking[0]]!r}, where other rows have a list or a set"
        advice = "Give it a list too, which may be empty, or remove it"
        raise RowError(f"Row {lacking[0]} of y {problem}. {advice}.", lacking, problem)
    tags = [list(row) for row in rows]
    is_rectangular = len(set(map(len, tags))) == 1 and not any(isinstance(row, Set) for row in rows)
    if is_rectangular and not any(isinstance(tag, str) for row in tags for tag in row):
        if isinstance(y, list | tuple):
            return None
        if len(tags[0]) > 1 and np.isin(tags, (0, 1)).all():
            raise ValueError("Each row of y holds a vector of true and false. Make them a table, as np.stack does.")
    return tags


def _is_collection(cell: object) -> bool:
    return isinstance(cell, _COLLECTIONS) and getattr(cell, "ndim", 1) == 1


def _cells(y: Any) -> Sequence[Any]:
    """Return the cells of a list or of a lone column, and none for any other table."""
    if has_names(y):
        columns = list(columns_of(y, "y").values())
        return _cells(columns[0]) if len(columns) == 1 else ()
    if isinstance(y, list | tuple):
        return y
    if len(shape_of(y)) != 1:
        return ()
    cells = cells_of(y)
    return list(cells) if cells.dtype == object else ()

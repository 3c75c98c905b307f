"""Read labels that give each row a list or a set of classes, called its tags (multi-label classification)."""

from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from .._runtime.errors import RowError
from .._runtime.types import Table, shape_of
from ._cells import cells_of, columns_of, has_column_names

_COLLECTIONS = (list, tuple, Set, np.ndarray)


def tags_in(y: Table) -> list[list[object]] | None:
    """Return each row's tags, or None if the labels are not held as a collection for each row.

    A list or tuple of equally long lists of numbers is a matrix, and gives None. It raises if only some rows hold a
    collection, or if a column holds equally long vectors of several zeros and ones, which are indicators and not tags.
    """
    cells = _object_cells(y)
    if not any(_is_collection(cell) for cell in cells):
        return None
    if bad_rows := [row for row, cell in enumerate(cells) if not _is_collection(cell)]:
        problem = f"is {cells[bad_rows[0]]!r}, where other rows have a list or a set"
        advice = "Give it a list too, which may be empty, or remove it"
        raise RowError(f"Row {bad_rows[0]} of y {problem}. {advice}.", bad_rows, problem)
    tags = [list(cell) for cell in cells]
    is_rectangular = len(set(map(len, tags))) == 1 and not any(isinstance(cell, Set) for cell in cells)
    # Equally long rows of numbers may be a matrix, and not tags.
    if is_rectangular and not any(isinstance(tag, str) for row_tags in tags for tag in row_tags):
        if isinstance(y, list | tuple):
            return None
        if len(tags[0]) > 1 and np.isin(tags, (0, 1)).all():
            raise ValueError("Each row of y holds a vector of true and false. Make them a table, as np.stack does.")
    return tags


def _is_collection(cell: object) -> bool:
    return isinstance(cell, _COLLECTIONS) and getattr(cell, "ndim", 1) == 1


def _object_cells(y: Any) -> Sequence[Any]:
    """Return the cells of a list, or of a lone column of objects. For any other table, which has no tags, return ()."""
    if has_column_names(y):
        columns = list(columns_of(y, "y").values())
        return _object_cells(columns[0]) if len(columns) == 1 else ()
    if isinstance(y, list | tuple):
        return y
    if len(shape_of(y)) != 1:
        return ()
    cells = cells_of(y)
    return list(cells) if cells.dtype == object else ()

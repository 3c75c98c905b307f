"""The columns of anything that looks like a table, and their cells as numbers or as levels."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays.frames import aligned_by_index, data_columns
from .._arrays.inputs import host_array, is_sparse, is_traced
from .._runtime.errors import RowError

#: A pandas, Arrow or Polars column, or a NumPy vector.
Column = Any
_NUMBER = re.compile(r"[<>≤≥]? ?[-+−]?(?:[0-9][0-9,]*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)? ?%?")
# Float64 holds every whole number up to this.
_LARGEST_WHOLE = 2**53
_FEW_LEVELS = 8


def has_names(table: object) -> bool:
    if isinstance(table, list | tuple):
        return len(table) > 0 and isinstance(table[0], Mapping)
    return (isinstance(table, Mapping) and not is_sparse(table)) or hasattr(table, "columns")


def is_table(value: Any) -> bool:
    """Whether this has named columns, or may hold text."""
    if has_names(value) or _is_declared_category(value):
        return True
    if _is_arrow(value) or _is_polars(value):  # their types are not NumPy's
        return is_category(value)
    if isinstance(value, list | tuple):
        return len(value) > 0 and _has_text(value[0] if isinstance(value[0], list | tuple) else value[:1])
    return getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U", "T")


def _has_text(cells: Column) -> bool:
    return any(isinstance(cell, str) for cell in cells)


def columns_of(table: Any, name: str) -> dict[str, Column]:
    """A table's columns by name. Those of an array are named by their positions."""
    if _is_declared_category(table):
        return {"0": table}
    if is_sparse(table):
        table = host_array(table, name)
    if not has_names(table):
        cells = np.array(table, object) if isinstance(table, list | tuple) else levels_in(table)
        if cells.ndim not in (1, 2):
            raise ValueError(f"Expected {name} of shape (n, d), or (n,) for one column; got {cells.shape}.")
        return {str(position): column for position, column in enumerate(np.atleast_2d(cells.T))}
    if isinstance(table, list | tuple):
        labels = dict.fromkeys(label for row in table for label in row)
        table = {label: [row.get(label) for row in table] for label in labels}
    if isinstance(table, Mapping):
        return _columns_of_mapping(aligned_by_index(table, name, table, name), name)
    given = data_columns(table)
    if len(set(map(str, given))) < len(given):
        raise ValueError(f"Expected columns with different names in {name}; got {given}.")
    return {str(label): table[label] for label in given}


def input_columns(table: Any, name: str) -> dict[str, Column]:
    """As `columns_of`. A column of vectors, such as embeddings, gives one for each entry: "v[0]", "v[1]" and on."""
    columns: dict[str, Column] = {}
    for label, cells in columns_of(table, name).items():
        vectors = _vectors_in(cells, label, name) if has_names(table) else None
        columns |= {label: cells} if vectors is None else {f"{label}[{j}]": own for j, own in enumerate(vectors.T)}
    return columns


def _vectors_in(column: Any, label: str, name: str) -> Any:
    if len(getattr(column, "shape", ())) == 2:
        return column if hasattr(column, "T") else np.asarray(column)
    first = (
        np.asarray(column.iloc[:1] if hasattr(column, "iloc") else column[:1]) if not is_traced(column) else np.zeros(0)
    )
    if first.ndim < 2 and not (first.dtype == object and any(np.ndim(cell) == 1 for cell in first)):
        return None
    cells = np.asarray(column)
    if len(rows := [row for row, cell in enumerate(cells) if np.shape(cell) != np.shape(cells[0])]):
        problem = f"has no vector of {len(cells[0])} numbers in column {label!r}"
        raise RowError(f"Row {rows[0]} of {name} {problem}. Correct it or remove it.", rows, problem)
    return np.stack(list(cells))


def _columns_of_mapping(table: Mapping[Any, Any], name: str) -> dict[str, Column]:
    columns = {}
    for label, cells in table.items():
        is_vector = _is_arrow(cells) or (hasattr(cells, "dtype") and np.ndim(cells) > 0)
        is_listed = isinstance(cells, list | tuple | range)
        columns[str(label)] = cells if is_vector else np.fromiter(cells if is_listed else [cells], object)
    lengths = {label: len(cells) for label, cells in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Expected columns of one length in {name}; got {lengths}.")
    return columns


def _is_arrow(column: object) -> bool:
    return hasattr(column, "to_pylist") and hasattr(column, "type")


def _is_polars(column: object) -> bool:
    return hasattr(column, "to_arrow") and hasattr(column, "dtype")


def _is_declared_category(column: object) -> bool:
    kind = str(getattr(column, "dtype", getattr(column, "type", ""))).lower()
    return kind.startswith(("categor", "dictionary", "enum"))


def is_category(column: Column) -> bool:
    """Whether a column holds text, or is declared to hold levels."""
    if _is_declared_category(column):
        return True
    cells = cells_of(column)
    return cells.dtype.kind in "UT" or (cells.dtype == object and _has_text(cells))


def numbers_as_text(column: Column) -> tuple[int, str] | None:
    """A row and its cell, if this text is mostly numbers. One cell such as "n/a" is enough to make such a column.

    A few whole numbers, with nothing else among them, are names of levels.
    """
    if _is_declared_category(column):
        return None
    cells, positions = factorised(column)
    is_number = np.array([_NUMBER.fullmatch(cell.strip()) is not None for cell in cells], bool)
    is_stray = ~is_number & np.array([cell != "" for cell in cells], bool)
    if is_number[positions].sum() <= is_stray[positions].sum():
        return None
    are_whole = all(re.fullmatch(r"-?[0-9]*", cell) for cell in cells)
    if are_whole and len(cells) <= max(_FEW_LEVELS, len(positions) // 2):
        return None
    row = int((is_stray if is_stray.any() else is_number)[positions].argmax())
    return row, cells[positions[row]]


def spelling(cell: object) -> str:
    """A level's name, or "" for a missing value. A whole number is spelt the same as an integer and as a float."""
    if isinstance(cell, float | np.floating):
        return "" if np.isnan(cell) else str(cell + 0).removesuffix(".0")
    if isinstance(cell, np.datetime64 | datetime.date) and type(cell).__name__ != "NaTType":
        return _date(cell)
    is_missing = cell is None or type(cell).__name__ in ("NAType", "NaTType")
    return "" if is_missing else str(cell)


def _date(cell: np.datetime64 | datetime.date) -> str:
    """The same in any unit and any time zone, and from any library."""
    if isinstance(cell, datetime.datetime) and cell.tzinfo is not None:
        cell = cell.astimezone(datetime.UTC).replace(tzinfo=None)
    moment = np.datetime64(cell)
    return "" if np.isnat(moment) else str(np.datetime_as_string(moment, "auto"))


def cells_of(column: Column) -> np.ndarray:
    """With NaN or None for a null or a masked entry."""
    if np.ma.is_masked(column):
        cells = column.data.astype(column.dtype if column.dtype.kind == "f" else object)
        cells[column.mask] = None
        return cells
    # NumPy would give a null in a dictionary the value of some level, and cannot read a view.
    if _is_arrow(column) and re.match("dictionary|string_view", str(column.type)):
        return np.array(column.to_pylist(), object)
    return np.asarray(column)


def levels_in(column: Column) -> np.ndarray:
    """As `cells_of`, with long integers kept whole. Beside a null, they would be rounded to floats."""
    cells = cells_of(column)
    if cells.dtype.kind != "f" or isinstance(column, np.ndarray) or not (np.abs(cells) >= _LARGEST_WHOLE).any():
        return cells
    if hasattr(column, "to_pylist"):
        return np.array(column.to_pylist(), object)
    return np.fromiter(column, object) if hasattr(column, "to_list") or hasattr(column, "isna") else cells


def factorised(column: Column) -> tuple[list[str], np.ndarray]:
    """The spellings of a column's distinct cells, and each cell's position among them."""
    cells = levels_in(column)
    if cells.dtype != object:
        distinct, positions = np.unique(cells, return_inverse=True)
        return [spelling(cell) for cell in distinct], positions
    numbered = {cell: position for position, cell in enumerate(dict.fromkeys(cells))}
    positions = np.fromiter(map(numbered.__getitem__, cells), np.int32, len(cells))
    return [spelling(cell) for cell in numbered], positions


def numbers_in(column: Column, label: str, name: str) -> np.ndarray:
    """A numeric column, with NaN for a missing value."""
    cells = cells_of(column)
    if cells.ndim > 1 or (cells.dtype == object and any(np.ndim(cell) for cell in cells[:100])):
        raise TypeError(
            f"Column {label!r} of {name} holds vectors. Pass them as an array, as np.stack makes it, or give each "
            "entry a column of its own."
        )
    if cells.dtype.kind in "biuf":
        return cells
    if cells.dtype != object or _has_text(cells):
        found = next((repr(str(cell)) for cell in cells if isinstance(cell, str)), cells.dtype)
        raise TypeError(f"Expected numbers in column {label!r} of {name}; got {found}. Convert it or leave it out.")
    try:
        return np.array([cell if spelling(cell) else np.nan for cell in cells], float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Expected numbers or text in column {label!r} of {name}: {error}") from None

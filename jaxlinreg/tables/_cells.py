"""Split anything that looks like a table into columns, and read their cells as numbers or as levels.

A *categorical* column, which `is_category` detects, holds names and not quantities. Each of its distinct values is a
*level*, which is identified by its `spelling`, a canonical string. The types of pandas, Arrow and Polars are recognised
by their attributes, so that none of those packages is imported. An argument called `name` is what an error message
calls the table, such as "x" or "pool". A table has n rows.
"""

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
# This matches a number as people write it, such as "1,200", "<0.5" or "12 %".
_WRITTEN_NUMBER = re.compile(r"[<>≤≥]? ?[-+−]?(?:[0-9][0-9,]*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)? ?%?")
# Float64 holds every whole number up to this.
_LARGEST_WHOLE = 2**53
# Up to this many distinct integers that are written as text are taken for levels, however short the column is.
_FEW_LEVELS = 8


def has_column_names(table: object) -> bool:
    """Say whether a table names its columns, as a frame, a dict of columns and a list of dicts do."""
    if isinstance(table, list | tuple):
        return len(table) > 0 and isinstance(table[0], Mapping)
    return (isinstance(table, Mapping) and not is_sparse(table)) or hasattr(table, "columns")


def is_table(value: Any) -> bool:
    """Say whether a value is more than an array of numbers: it has named columns or levels, or may hold text.

    Of a nested list only the first row is searched for text, and of a flat list only the first item.
    """
    if has_column_names(value) or _is_declared_category(value):
        return True
    if _is_arrow(value) or _is_polars(value):  # Their types are not NumPy's.
        return is_category(value)
    if isinstance(value, list | tuple):
        if len(value) == 0:
            return False
        first_row = value[0] if isinstance(value[0], list | tuple) else value[:1]
        return _has_text(first_row)
    # These kinds are NumPy's objects, fixed-width strings and variable-width strings.
    return getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U", "T")


def _has_text(cells: Column) -> bool:
    return any(isinstance(cell, str) for cell in cells)


def columns_of(table: Any, name: str) -> dict[str, Column]:
    """Return a table's columns by name. An array's columns are named by their positions: "0", "1" and so on."""
    if _is_declared_category(table):
        return {"0": table}
    if is_sparse(table):
        table = host_array(table, name)
    if not has_column_names(table):
        cells = np.array(table, object) if isinstance(table, list | tuple) else exact_cells_of(table)
        if cells.ndim not in (1, 2):
            raise ValueError(f"Expected {name} of shape (n, d), or (n,) for one column; got {cells.shape}.")
        return {str(position): column for position, column in enumerate(np.atleast_2d(cells.T))}
    if isinstance(table, list | tuple):
        keys = dict.fromkeys(key for row in table for key in row)
        table = {key: [row.get(key) for row in table] for key in keys}
    if isinstance(table, Mapping):
        # Columns that are pandas Series are put in the order of the first one's index.
        aligned = aligned_by_index(table, name, table=table, table_name=name)
        return _columns_of_mapping(aligned, name)
    headings = data_columns(table)  # This leaves out any that hold a pandas index.
    if len(set(map(str, headings))) < len(headings):
        raise ValueError(f"Expected columns with different names in {name}; got {headings}.")
    return {str(heading): table[heading] for heading in headings}


def input_columns(table: Any, name: str) -> dict[str, Column]:
    """Return a table's columns by name, with a column v of vectors (embeddings) spread into "v[0]", "v[1]", etc."""
    columns: dict[str, Column] = {}
    for heading, cells in columns_of(table, name).items():
        vectors = _stack_vectors(cells, heading, name) if has_column_names(table) else None
        if vectors is None:
            columns[heading] = cells
        else:
            columns |= {f"{heading}[{position}]": entries for position, entries in enumerate(vectors.T)}
    return columns


def _stack_vectors(column: Any, heading: str, name: str) -> Any:
    """Return a column of vectors as a matrix, (n, length), or None if its first cell is not a vector."""
    if len(getattr(column, "shape", ())) == 2:
        return column if hasattr(column, "T") else np.asarray(column)
    if is_traced(column):
        return None
    head = np.asarray(column.iloc[:1] if hasattr(column, "iloc") else column[:1])
    starts_with_vector = head.ndim >= 2 or (head.dtype == object and any(np.ndim(cell) == 1 for cell in head))
    if not starts_with_vector:
        return None
    cells = np.asarray(column)
    odd_rows = [row for row, cell in enumerate(cells) if np.shape(cell) != np.shape(cells[0])]
    if odd_rows:
        problem = f"has no vector of {len(cells[0])} numbers in column {heading!r}"
        raise RowError(f"Row {odd_rows[0]} of {name} {problem}. Correct it or remove it.", odd_rows, problem)
    return np.stack(list(cells))


def _columns_of_mapping(table: Mapping[Any, Any], name: str) -> dict[str, Column]:
    """Return a dict's values as columns of one length. A lone value is a column of one cell."""
    columns = {}
    for key, cells in table.items():
        if _is_arrow(cells) or (hasattr(cells, "dtype") and np.ndim(cells) > 0):
            columns[str(key)] = cells
        elif isinstance(cells, list | tuple | range):
            columns[str(key)] = np.fromiter(cells, object)
        else:
            columns[str(key)] = np.fromiter([cells], object)
    lengths = {heading: len(cells) for heading, cells in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Expected columns of one length in {name}; got {lengths}.")
    return columns


def _is_arrow(column: object) -> bool:
    return hasattr(column, "to_pylist") and hasattr(column, "type")


def _is_polars(column: object) -> bool:
    return hasattr(column, "to_arrow") and hasattr(column, "dtype")


def _is_declared_category(column: object) -> bool:
    """Say whether a column's type is a Categorical, an Arrow dictionary or a Polars Enum."""
    type_name = str(getattr(column, "dtype", getattr(column, "type", ""))).lower()
    return type_name.startswith(("categor", "dictionary", "enum"))


def is_category(column: Column) -> bool:
    """Say whether a column holds text, or is declared to hold levels."""
    if _is_declared_category(column):
        return True
    cells = cells_of(column)
    return cells.dtype.kind in "UT" or (cells.dtype == object and _has_text(cells))


def find_number_as_text(column: Column) -> tuple[int, str] | None:
    """Return the row and the cell for an error to name, if a column of text is mostly numbers, or else None.

    One stray cell such as "n/a" is enough to turn a column of numbers into text, so the first stray is returned, or
    the first number if there is no stray. A column of nothing but integers and blanks is taken to hold levels, and
    gives None, if it has at most max(8, n / 2) distinct values. A column with a categorical dtype gives None too.
    """
    if _is_declared_category(column):
        return None
    spellings, positions = factorise(column)
    is_number = np.array([_WRITTEN_NUMBER.fullmatch(cell.strip()) is not None for cell in spellings], bool)
    is_stray = ~is_number & np.array([cell != "" for cell in spellings], bool)
    if is_number[positions].sum() <= is_stray[positions].sum():
        return None
    are_whole = all(re.fullmatch(r"-?[0-9]*", cell) for cell in spellings)
    if are_whole and len(spellings) <= max(_FEW_LEVELS, len(positions) // 2):
        return None
    is_to_blame = is_stray if is_stray.any() else is_number
    row = int(is_to_blame[positions].argmax())
    return row, spellings[positions[row]]


def spelling(cell: object) -> str:
    """Return the string that identifies a cell's level, or "" for a missing value. Both 3 and 3.0 give "3"."""
    if isinstance(cell, float | np.floating):
        # Adding zero turns −0.0 into 0.0.
        return "" if np.isnan(cell) else str(cell + 0).removesuffix(".0")
    # The missing values of pandas, NaT and NA, are known by their types' names. NaT is also a date.
    if isinstance(cell, np.datetime64 | datetime.date) and type(cell).__name__ != "NaTType":
        return _spell_date(cell)
    is_missing = cell is None or type(cell).__name__ in ("NAType", "NaTType")
    return "" if is_missing else str(cell)


def _spell_date(cell: np.datetime64 | datetime.date) -> str:
    """Write a date or time in UTC, so that its unit, its time zone and its library make no difference."""
    if isinstance(cell, datetime.datetime) and cell.tzinfo is not None:
        cell = cell.astimezone(datetime.UTC).replace(tzinfo=None)
    moment = np.datetime64(cell)
    return "" if np.isnat(moment) else str(np.datetime_as_string(moment, "auto"))


def cells_of(column: Column) -> np.ndarray:
    """Return a column as a NumPy array, with NaN or None for a null or a masked entry."""
    if np.ma.is_masked(column):
        cells = column.data.astype(column.dtype if column.dtype.kind == "f" else object)
        cells[column.mask] = None
        return cells
    # NumPy would turn a null in an Arrow dictionary array into some level, and cannot convert Arrow's string_view.
    if _is_arrow(column) and re.match("dictionary|string_view", str(column.type)):
        return np.array(column.to_pylist(), object)
    return np.asarray(column)


def exact_cells_of(column: Column) -> np.ndarray:
    """Return a column as `cells_of` does, but keep integers beyond 2⁵³ exact.

    `cells_of` would round them, since NumPy converts an integer column that has a null to float64.
    """
    cells = cells_of(column)
    if cells.dtype.kind != "f" or isinstance(column, np.ndarray) or not (np.abs(cells) >= _LARGEST_WHOLE).any():
        return cells
    if hasattr(column, "to_pylist"):  # It is from Arrow.
        return np.array(column.to_pylist(), object)
    if hasattr(column, "to_list") or hasattr(column, "isna"):  # It is from Polars or pandas.
        return np.fromiter(column, object)
    return cells


def factorise(column: Column) -> tuple[list[str], np.ndarray]:
    """Return the spellings of a column's distinct cells, and each cell's position among them, (n,).

    Distinct cells can share a spelling, as None and NaN do, so the list may have repeats.
    """
    cells = exact_cells_of(column)
    if cells.dtype != object:
        distinct, positions = np.unique(cells, return_inverse=True)
        return [spelling(cell) for cell in distinct], positions
    # Objects of mixed types cannot be sorted, so they are numbered as they come.
    position_of = {cell: position for position, cell in enumerate(dict.fromkeys(cells))}
    positions = np.fromiter(map(position_of.__getitem__, cells), np.int32, len(cells))
    return [spelling(cell) for cell in position_of], positions


def numbers_in(column: Column, heading: str, name: str) -> np.ndarray:
    """Return a numeric column, (n,), with NaN for a missing value. `heading` and `name` are for errors."""
    cells = cells_of(column)
    # For speed, only the first 100 objects are searched for vectors.
    if cells.ndim > 1 or (cells.dtype == object and any(np.ndim(cell) for cell in cells[:100])):
        raise TypeError(
            f"Column {heading!r} of {name} holds vectors. Pass them as an array, as np.stack makes it, or give each "
            "entry a column of its own."
        )
    if cells.dtype.kind in "biuf":
        return cells
    if cells.dtype != object or _has_text(cells):
        culprit = next((repr(str(cell)) for cell in cells if isinstance(cell, str)), cells.dtype)
        raise TypeError(f"Expected numbers in column {heading!r} of {name}; got {culprit}. Convert it or leave it out.")
    try:
        return np.array([cell if spelling(cell) else np.nan for cell in cells], float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Expected numbers or text in column {heading!r} of {name}: {error}") from None

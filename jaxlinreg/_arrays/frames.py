"""Handle the index of a data frame, which names its rows and is not one of its columns.

Frames and tables are recognised by their attributes, so neither pandas nor Arrow is imported.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def data_columns(table: Any) -> list[Any]:
    """Return the names of a frame's or an Arrow table's columns, leaving out any that hold a pandas index.

    Arrow lists the index columns in its metadata. If the metadata is lost, an unnamed index is still recognised by a
    column name such as `__index_level_0__`.
    """
    index_names = ()
    if hasattr(table, "column_names"):  # It is an Arrow table.
        names = table.column_names
        metadata = getattr(getattr(table, "schema", None), "pandas_metadata", None)
        if metadata:
            index_names = metadata.get("index_columns", ())
    else:
        names = table.columns
    return [name for name in names if name not in index_names and not re.fullmatch(r"__index_level_\d+__", str(name))]


def _index_of(table: Any) -> Any:
    """Return a table's pandas index, or None. For a dict of columns, return the index of its first Series."""
    columns = table.values() if isinstance(table, dict) else [table]
    return next((column.index for column in columns if hasattr(column, "iloc")), None)


def _is_default_index(index: Any) -> bool:
    """Say whether an index is just 0, 1, 2 and so on, as pandas makes it by default."""
    return index.dtype.kind in "iu" and bool((index == np.arange(len(index))).all())


def aligned_by_index(values: T, name: str, table: object, table_name: str = "x") -> T:
    """Reorder per-row values, such as y or sample_weight, to match the rows of a table by their pandas indexes.

    `values` may be a Series, a frame, or a dict of columns, each of which is reordered on its own.

    The values come back unchanged, and so are paired by position, if either side has no index, or if the indexes differ
    in length or number of levels, or have no entry in common. Indexes that overlap but do not pair their rows one to
    one are an error, unless one of them is pandas's default. `name` and `table_name` are what the error calls the two
    arguments.
    """
    table_index = _index_of(table)
    if isinstance(values, Mapping) and _index_of(values) is not None:
        # Each column has an index of its own. If the table has none, the columns follow the first Series in `values`.
        if table_index is None:
            table, table_name = values, name
        columns: Any = {
            key: aligned_by_index(column, f"{name}[{key!r}]", table, table_name) for key, column in values.items()
        }
        return columns
    values_index = _index_of(values)
    if table_index is None or values_index is None:
        return values
    if len(values_index) != len(table_index) or values_index.equals(table_index):
        return values
    if values_index.nlevels != table_index.nlevels:
        return values
    is_shared = table_index.isin(values_index)
    if not is_shared.any():
        return values
    if is_shared.all() and table_index.is_unique and values_index.is_unique:
        series: Any = values
        return series.iloc[values_index.get_indexer(table_index)]
    if _is_default_index(table_index) or _is_default_index(values_index):  # Overlap with 0, 1, 2… is chance.
        return values
    raise ValueError(
        f"The indexes of {table_name} and {name} overlap, but do not pair their rows one to one. Give them the same "
        f"index, or pass {name}.to_numpy() to pair them by position."
    )

"""The index of a data frame, which names its rows and is none of its columns."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def data_columns(table: Any) -> list[Any]:
    """The names of a frame's or an Arrow table's columns, without those in which Arrow keeps a frame's index.

    Arrow lists those in its metadata. An unnamed index is also known by its name, where that metadata is lost.
    """
    if hasattr(table, "column_names"):
        names = table.column_names
        metadata = getattr(getattr(table, "schema", None), "pandas_metadata", None) or {}
    else:
        names, metadata = table.columns, {}
    index_names = metadata.get("index_columns", ())
    return [name for name in names if name not in index_names and not re.fullmatch(r"__index_level_\d+__", str(name))]


def _index_of(table: Any) -> Any:
    """A pandas index, or None. A dict of columns has that of its first Series."""
    columns = table.values() if isinstance(table, dict) else [table]
    return next((column.index for column in columns if hasattr(column, "iloc")), None)


def _is_numbered(index: Any) -> bool:
    return index.dtype.kind in "iu" and bool((index == np.arange(len(index))).all())


def aligned_by_index(values: T, name: str, table: object, table_name: str = "x") -> T:
    """Values that run over a table's rows, in the table's order where both have an index.

    Without one, or where the two indexes are about different things, rows are paired by position.
    """
    index = _index_of(table)
    if isinstance(values, Mapping) and _index_of(values) is not None:
        order, owner = (values, name) if index is None else (table, table_name)
        columns: Any = {
            key: aligned_by_index(column, f"{name}[{key!r}]", order, owner) for key, column in values.items()
        }
        return columns
    own = _index_of(values)
    if index is None or own is None or len(own) != len(index) or own.equals(index):
        return values
    is_shared = index.isin(own) if own.nlevels == index.nlevels else None
    if is_shared is None or not is_shared.any():
        return values
    if is_shared.all() and index.is_unique and own.is_unique:
        series: Any = values
        return series.iloc[own.get_indexer(index)]
    if _is_numbered(index) or _is_numbered(own):  # one of them was made afresh, and names nothing
        return values
    raise ValueError(
        f"The indexes of {table_name} and {name} overlap, but do not pair their rows one to one. Give them the same "
        f"index, or pass {name}.to_numpy() to pair them by position."
    )

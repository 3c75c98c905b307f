"""Read a Parquet file, or a folder of them, as a Table.

A column's *key* is its tidied, case-folded name, and a *fragment* is pyarrow's word for one file of a dataset.
pyarrow is imported inside the functions, so that the other formats can be read without it.
"""

import base64
import datetime
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from ..messages import UserError, quote_list
from .table import DateText, Table, key_of, names_by_key

# The whole table is read into memory, so it may have only this many values, and this many bytes once uncompressed.
MAX_CELLS = 2**28
MAX_BYTES = 2**32
_NamedColumn: TypeAlias = tuple[str, np.ndarray]


def read_parquet(path: str) -> Table:
    """Read a table. A pandas index becomes the first columns. A column of numeric lists is split into columns."""
    import pyarrow as pa
    import pyarrow.dataset

    os.stat(path)  # A missing file gets the same message as in any other format.
    try:
        # In a folder, a subfolder named like year=2024 gives its rows a column (Hive partitioning).
        partitioning = "hive" if os.path.isdir(path) else None
        dataset = pyarrow.dataset.dataset(os.path.abspath(path), format="parquet", partitioning=partitioning)
        _check_size(path, dataset)
        _check_same_columns(path, dataset)
        data = dataset.to_table()
    except (ValueError, OSError, pa.ArrowException) as error:
        raise UserError(f"{path} is truncated, or is not a Parquet file or a folder of them: {error}") from None
    pandas_metadata = data.schema.pandas_metadata
    if not pandas_metadata:
        pandas_metadata = {"index_columns": [], "columns": []}
    data_fields = [field for field in data.column_names if field not in pandas_metadata["index_columns"]]
    columns = list(_index_columns(data, pandas_metadata, data_fields))
    # For each column that is split out of a column of lists, this holds the name of the column of lists.
    list_column_of: dict[str, str] = {}
    for position, field in enumerate(data.column_names):
        if field in data_fields:
            entries = list(_spread_lists(path, field, data.column(position)))
            columns += entries
            list_column_of |= {key_of(name): field for name, _ in entries if name != field}
    if not columns:
        raise UserError(f"{path} has no columns.")
    names = names_by_key(path, [name for name, _ in columns])
    cells = dict(zip(names, (values for _, values in columns), strict=True))
    return Table(
        path, names, _without_blank_rows(cells), categorical=_declared_categories(dataset), vectors=list_column_of
    )


def _check_size(path: str, dataset: Any) -> None:
    """Raise if the table is too large to hold. Only the files' metadata are read."""
    files = [fragment.metadata for fragment in dataset.get_fragments()]
    groups = [file.row_group(number) for file in files for number in range(file.num_row_groups)]
    n_cells = sum(group.column(number).num_values for group in groups for number in range(group.num_columns))
    n_bytes = sum(group.total_byte_size for group in groups)
    if n_cells > MAX_CELLS or n_bytes > MAX_BYTES:
        raise UserError(
            f"{path} has {n_cells:,} values in {n_bytes:,} bytes; the limits in memory are {MAX_CELLS:,} values and "
            f"{MAX_BYTES:,} bytes. Save just the numeric inputs as .npy, which is streamed."
        )


def _check_same_columns(path: str, dataset: Any) -> None:
    """Raise if a folder's later files have columns that its first lacks, since pyarrow would drop them."""
    for file in dataset.get_fragments():
        extra = set(file.physical_schema.names) - set(dataset.schema.names)
        if dropped := sorted(name for name in extra if not name.startswith("__index_level_")):
            raise UserError(
                f"{path}: {os.path.basename(file.path)} has the columns {quote_list(dropped)}, which the first file "
                "lacks. Give all the files the same columns."
            )


def _index_columns(data: Any, pandas_metadata: dict[str, Any], data_fields: list[str]) -> Iterator[_NamedColumn]:
    """Yield each level of a pandas index as a column, unless a data column has its name, or it is an unnamed range.

    A level here is one of the columns of a MultiIndex. A range whose length is not the table's is skipped too.
    """
    name_of_field = {column["field_name"]: column["name"] for column in pandas_metadata["columns"]}
    for level, index in enumerate(pandas_metadata["index_columns"]):
        if isinstance(index, dict):  # Of a range, only the ends are stored.
            name = index["name"]
            values = np.arange(index["start"], index["stop"], index["step"])
            if name is not None and name not in data_fields and len(values) == len(data):
                yield str(name), values
        else:
            name = name_of_field[index]
            if name not in data_fields:
                yield f"Unnamed: {level}" if name is None else str(name), _numbers_or_text(data[index])


def _numbers_or_text(column: Any) -> np.ndarray:
    """Return an Arrow column as an array of numbers, or else of text."""
    import pyarrow as pa

    # Integers with a gap would become floats, and long ones would be rounded, so those are read as text.
    if pa.types.is_floating(column.type) or (pa.types.is_integer(column.type) and not column.null_count):
        return column.to_numpy()
    return np.array([_as_text(value) for value in column.to_pylist()], object)


def _as_text(value: object) -> str:
    """Return a cell as text. A date becomes a `DateText`, so that it can be written back as a date."""
    if isinstance(value, datetime.date):
        return DateText(value)
    return "" if value is None else str(value)


def _holds_lists_of_numbers(column: Any) -> bool:
    from pyarrow import types

    is_list = types.is_list(column.type) or types.is_large_list(column.type) or types.is_fixed_size_list(column.type)
    if not is_list or len(column) == 0:
        return False
    entry_type = column.type.value_type
    return types.is_floating(entry_type) or types.is_integer(entry_type) or types.is_boolean(entry_type)


def _spread_lists(path: str, name: str, column: Any) -> Iterator[_NamedColumn]:
    """Yield a column with its name. A column of numeric lists, such as embeddings, yields name_0, name_1 and so on."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(column.type, pa.FixedShapeTensorType):
        column = column.combine_chunks().storage
    if not _holds_lists_of_numbers(column):
        yield name, _numbers_or_text(column)
        return
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    has_other_length = lengths != lengths[0]
    if has_other_length.any():
        row = has_other_length.argmax()
        raise UserError(
            f"{path}, row {row + 1}, column {name!r}: its list has {lengths[row]} numbers, and the "
            f"first has {lengths[0]}. Make them equally long, or remove the column."
        )
    flat = pc.list_flatten(column)
    numbers = np.asarray(flat.cast(pa.uint8()) if pa.types.is_boolean(flat.type) else flat)
    for position, values in enumerate(numbers.reshape(len(column), -1).T):
        yield f"{name}_{position}", values


def _without_blank_rows(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Leave out the rows that are empty in every column but an unnamed index."""
    named = [cells for key, cells in columns.items() if not key.startswith("unnamed: ")]
    is_blank = np.all([cells == "" if cells.dtype == object else np.isnan(cells) for cells in named], axis=0)
    if not named or not is_blank.any():
        return columns
    return {key: cells[~is_blank] for key, cells in columns.items()}


def _declared_categories(dataset: Any) -> frozenset[str]:
    """Return the keys of the columns that were written as dictionaries, as a pandas Categorical is.

    Parquet gives a dictionary of integers back as plain integers, but keeps the Arrow schema that says what it was.
    """
    import pyarrow as pa

    for fragment in dataset.get_fragments():
        metadata = fragment.metadata.metadata
        if metadata and b"ARROW:schema" in metadata:
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"])))
            return frozenset(key_of(field.name) for field in schema if pa.types.is_dictionary(field.type))
    return frozenset()

"""A Parquet file, or a folder of them, as a table."""

import base64
import datetime
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..messages import UserError, listed
from .table import Date, Table, key_of, keyed

MAX_CELLS = 2**28
MAX_BYTES = 2**32


def _check_size(path: str, dataset: Any) -> None:
    """From the files' metadata, before any value is read."""
    files = [fragment.metadata for fragment in dataset.get_fragments()]
    groups = [file.row_group(number) for file in files for number in range(file.num_row_groups)]
    cells = sum(group.column(number).num_values for group in groups for number in range(group.num_columns))
    if cells > MAX_CELLS or sum(group.total_byte_size for group in groups) > MAX_BYTES:
        raise UserError(
            f"{path} has {cells:,} values; the limits in memory are {MAX_CELLS:,} values and {MAX_BYTES:,} bytes. "
            "Save just the numeric inputs as .npy, which is streamed."
        )


def _check_alike(path: str, dataset: Any) -> None:
    """pyarrow takes a folder's columns from its first file, and would drop any others."""
    for file in dataset.get_fragments():
        extra = set(file.physical_schema.names) - set(dataset.schema.names)
        if named := sorted(name for name in extra if not name.startswith("__index_level_")):
            raise UserError(
                f"{path}: {os.path.basename(file.path)} has the columns {listed(named)}, which the first file lacks. "
                "Give all the files the same columns."
            )


def _cells(column: Any) -> np.ndarray:
    import pyarrow as pa

    # Integers with a gap would become floats, and long ones would be rounded.
    if pa.types.is_floating(column.type) or (pa.types.is_integer(column.type) and not column.null_count):
        return column.to_numpy()
    values = column.to_pylist()
    return np.array([Date(v) if isinstance(v, datetime.date) else "" if v is None else str(v) for v in values], object)


def _spread(path: str, name: str, column: Any) -> Iterator[tuple[str, np.ndarray]]:
    """A column of lists of numbers, such as embeddings or fingerprints, becomes one column for each position."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(column.type, pa.FixedShapeTensorType):
        column = column.combine_chunks().storage
    kind, types = column.type, pa.types
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    numeric = (types.is_floating, types.is_integer, types.is_boolean)
    if not (is_list and len(column) and any(test(kind.value_type) for test in numeric)):
        yield name, _cells(column)
        return
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    if (odd := lengths != lengths[0]).any():
        raise UserError(
            f"{path}, row {odd.argmax() + 1}, column {name!r}: its list has {lengths[odd.argmax()]} numbers, and the "
            f"first has {lengths[0]}. Make them equally long, or remove the column."
        )
    flat = pc.list_flatten(column)
    numbers = np.asarray(flat.cast(pa.uint8()) if types.is_boolean(flat.type) else flat)
    for position, values in enumerate(numbers.reshape(len(column), -1).T):
        yield f"{name}_{position}", values


def _categories(dataset: Any) -> frozenset[str]:
    """Parquet gives a dictionary of integers back as plain integers, but keeps the Arrow schema that says so."""
    import pyarrow as pa

    files = (fragment.metadata.metadata or {} for fragment in dataset.get_fragments())
    written = [base64.b64decode(notes[b"ARROW:schema"]) for notes in files if b"ARROW:schema" in notes][:1]
    fields = [field for schema in written for field in pa.ipc.read_schema(pa.py_buffer(schema))]
    return frozenset(key_of(field.name) for field in fields if pa.types.is_dictionary(field.type))


def read_parquet(path: str) -> Table:
    import pyarrow as pa
    import pyarrow.dataset

    os.stat(path)  # for the usual message if it is missing
    try:
        partitioning = "hive" if os.path.isdir(path) else None
        dataset = pyarrow.dataset.dataset(os.path.abspath(path), format="parquet", partitioning=partitioning)
        _check_size(path, dataset)
        _check_alike(path, dataset)
        data = dataset.to_table()
    except (ValueError, OSError, pa.ArrowException) as error:
        raise UserError(f"{path} is truncated, or is not a Parquet file or a folder of them: {error}") from None
    notes = data.schema.pandas_metadata or {"index_columns": [], "columns": []}
    described = {note["field_name"]: note for note in notes["columns"]}
    columns = list[tuple[str, np.ndarray]]()
    others = [field for field in data.column_names if field not in notes["index_columns"]]
    for level, index in enumerate(notes["index_columns"]):
        name = index["name"] if isinstance(index, dict) else described[index]["name"]
        if isinstance(index, dict):  # a range, of which only the ends are stored
            values = np.arange(index["start"], index["stop"], index["step"])
            columns += [(str(name), values)] * (name is not None and name not in others and len(values) == len(data))
        elif name not in others:
            columns.append((f"Unnamed: {level}" if name is None else str(name), _cells(data[index])))
    vectors: dict[str, str] = {}
    for position, field in enumerate(data.column_names):
        if field in others:
            entries = list(_spread(path, field, data.column(position)))
            columns += entries
            vectors |= {key_of(name): field for name, _ in entries if name != field}
    if not columns:
        raise UserError(f"{path} has no columns.")
    names = keyed(path, [name for name, _ in columns])
    cells = dict(zip(names, (values for _, values in columns), strict=True))
    own = [cells[key] for key in names if not key.startswith("unnamed: ")]
    if (is_blank := np.all([values == "" if values.dtype == object else np.isnan(values) for values in own], 0)).any():
        cells = {key: values[~is_blank] for key, values in cells.items()}
    return Table(path, names, cells, categorical=_categories(dataset), vectors=vectors)

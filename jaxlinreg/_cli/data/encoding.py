"""Turn a table's input columns into the *encoded* array that the model reads, of n rows by d inputs.

The command decides how each column is read: as numbers, their logarithms, levels, molecules or sequences. A numeric or
categorical column makes one of the d inputs. A molecule makes one for each bit of its fingerprint, and a sequence makes
a categorical input for each *site*, or position. Levels are held and turned into codes by the library's `Schema`.
A `Table` knows a column by its *key*, the tidied, case-folded name. Its `array` is a .npy file's memory map, or None.

`fit` and `suggest` are handed those codes, and not the text, from which they would make a Schema of their own. Passing
text would have three drawbacks. Their Schema would lack the levels that only pending runs have. A classifier whose
inputs are all categorical would compute in float32. A large pool of fingerprints would be copied a column at a time,
which is slow.
"""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Collection

import numpy as np
import pandas as pd

import jaxlinreg as jlr

from ..files.table import NO_BLOCK, Table, key_of
from ..messages import UserError, quote_list, say
from .columns import choose_inputs, named_keys, reader_columns
from .hints import remark_on_redundant_names

# These limit the model's inputs, as `_check_input_count` counts them, and the floats of an encoded table in memory.
MAX_INPUTS = 4096
MAX_ENCODED_CELLS = 2**28
_FINGERPRINT_BITS = 2048
_MOST_COLUMNS_DESCRIBED = 20
# A .npy file is checked this many numbers at a time.
_CHUNK_ENTRIES = 2**22


@dataclasses.dataclass(frozen=True)
class InputColumn:
    """The way to read one column of a table. Model files hold these fields, so their names and defaults are fixed.

    Attributes:
        name: its name, as it was typed.
        position: its place in the table that it came from. The columns of a .npy file, which have no names, are
            matched to a saved model's in this order.
        log: whether its numbers are modelled by their logarithms.
        reader: "smiles" for molecules, "sequence" for aligned sequences, or None.
        fingerprint: for molecules, "atom-pair" or "morgan". It is the `kind` of `tables.fingerprints`.
        distinct: for molecules, which identifier is hashed into a few extra bits, so that different molecules seldom
            share a fingerprint: "isomer" (usually the InChI), "inchi", True (the canonical SMILES) or False (none).
        may_be_empty: whether an empty cell is allowed, and becomes NaN.
        vector: if this column was split out of a Parquet column of lists, such as an embedding, that column's name.
        schema: the levels of a categorical column, or of each site of a sequence. It is None for numbers and molecules.
    """

    name: str
    position: int
    log: bool = False
    reader: str | None = None
    fingerprint: str = "atom-pair"
    distinct: bool | str = "isomer"
    may_be_empty: bool = False
    vector: str | None = None
    schema: "jlr.tables.Schema | None" = None

    @property
    def key(self) -> str:
        """Return the key by which tables know this column."""
        return key_of(self.name)

    @property
    def is_quantity(self) -> bool:
        """Return whether the column holds numbers."""
        return self.schema is None and self.reader is None

    @property
    def n_inputs(self) -> int:
        """Return how many of the model's inputs the column makes."""
        if self.reader == "smiles":
            return _FINGERPRINT_BITS
        return 1 if self.schema is None else len(self.schema.levels)

    @property
    def levels(self) -> list[list[str]]:
        """Return the levels of each categorical input that the column makes, in the order of their codes."""
        return [] if self.schema is None else [list(levels) for levels in self.schema.levels if levels is not None]

    def label(self, part: int = 0) -> str:
        """Return what to call the column's input. `part` counts a molecule's bits or a sequence's sites."""
        if self.reader:
            return f"{self.name}[{part + 1}]"
        return f"log({self.name})" if self.log else self.name

    def with_levels(self, levels: list[list[str]]) -> "InputColumn":
        """Return this column with a list of levels for each input that it makes. A level's code is its position."""
        names = [self.label(part) for part in range(len(levels))]
        codes = [range(len(listed)) for listed in levels]
        return dataclasses.replace(self, schema=jlr.tables.Schema(names, levels, codes))

    def describe(self) -> str:
        """Return the column's name for a summary, with its count of bits, sites or levels."""
        if self.reader:
            return f"{self.name} ({self.n_inputs:,} {'bits' if self.reader == 'smiles' else 'sites'})"
        n_levels = sum(map(len, self.levels))
        if n_levels == 0:
            return self.label()
        return f"{self.name} ({n_levels} {'level' if n_levels == 1 else 'levels'})"

    def encode(self, table: Table) -> np.ndarray:
        """Return the inputs that this column of a table makes, (n,) or (n, n_inputs)."""
        if self.reader == "smiles":
            return _read_bits_or_letters(table, self)
        if self.schema is None:
            numbers = table.numbers(self.key, may_be_empty=self.may_be_empty)
            if not self.log:
                return numbers
            check_positive(table, self.key, numbers)
            return np.log(numbers)
        if self.reader == "sequence":
            letters = _read_bits_or_letters(table, self)
            if letters.shape[1] != self.n_inputs:
                raise UserError(
                    f"{table.place(0, self.key)}: expected {self.n_inputs} letters; got {letters.shape[1]}. "
                    "Align them first."
                )
            return _encode_levels(self.schema, letters)
        level_of_row, levels = table.factorise_levels(self.key, self.may_be_empty)
        return _encode_levels(self.schema, np.array(levels, object)[:, None])[level_of_row]

    def encode_blocks(self, table: Table) -> np.ndarray:
        """Return each row's code, (n,), in a column of blocks (groups of runs), or −1 if it is missing or unknown."""
        blocks = table.block_of_each_row(self.key)
        (known_blocks,) = self.levels
        return np.where(blocks == NO_BLOCK, -1, pd.Index(known_blocks).get_indexer(blocks))


@dataclasses.dataclass(frozen=True)
class ModelInputs:
    """The d inputs of a model, which are those that its `columns` make, in order."""

    columns: tuple[InputColumn, ...]

    def __len__(self) -> int:
        return len(self.sources)

    @functools.cached_property
    def sources(self) -> list[InputColumn]:
        """Return the column that each of the d inputs comes from."""
        return [column for column in self.columns for _ in range(column.n_inputs)]

    @property
    def labels(self) -> list[str]:
        """Return the name to show for each of the d inputs. These labels are captions, and not measured values."""
        return [column.label(part) for column in self.columns for part in range(column.n_inputs)]

    @functools.cached_property
    def levels(self) -> dict[int, list[str]]:
        """Return the levels of each categorical input, by its position."""
        positions = [position for position, column in enumerate(self.sources) if column.schema is not None]
        return dict(zip(positions, (levels for column in self.columns for levels in column.levels), strict=True))

    @property
    def numeric_keys(self) -> set[str]:
        """Return the keys of the columns that hold numbers."""
        return {column.key for column in self.columns if column.is_quantity}

    def positions_of(self, keys: Collection[str]) -> list[int]:
        """Return the positions of the inputs that come from the columns with these keys."""
        return [position for position, column in enumerate(self.sources) if column.key in keys]

    def describe(self) -> str:
        """List the columns for a summary."""
        described = ", ".join(column.describe() for column in self.columns[:_MOST_COLUMNS_DESCRIBED])
        n_more = len(self.columns) - _MOST_COLUMNS_DESCRIBED
        return f"{described} and {n_more} more" if n_more > 0 else described

    def encode(self, table: Table) -> np.ndarray:
        """Return a table's inputs, (n, d), as floats, or as bytes if all the columns are molecules.

        A .npy file that needs no conversion is returned as its memory map, in its own dtype.
        """
        keys = [table.find(column.name) for column in self.columns]  # This raises if the table lacks a column.
        are_plain_numbers = all(column.is_quantity and not column.log for column in self.columns)
        if table.array is not None and keys == list(table.columns) and are_plain_numbers:
            may_be_empty = self.columns[0].may_be_empty  # --fill-missing sets this for all the columns.
            _check_finite(table, table.array, may_be_empty)
            return table.array
        # Fingerprints alone are kept as bytes, so eight times as many of their bits fit in the same memory.
        are_bits = all(column.reader == "smiles" for column in self.columns)
        max_cells = 8 * MAX_ENCODED_CELLS if are_bits else MAX_ENCODED_CELLS
        if len(table) * len(self) > max_cells:
            raise UserError(
                f"{table.path} makes {len(table):,} × {len(self):,} inputs; the limit in memory is {max_cells:,} "
                "numbers. Save just the numeric inputs as .npy, which is streamed."
            )
        x = np.column_stack([column.encode(table) for column in self.columns])
        return x.astype(np.uint8 if are_bits else float, copy=False)

    def name_vectors(self, x: np.ndarray) -> np.ndarray | pd.DataFrame:
        """Return encoded inputs as they are, or as a frame if some are the entries of a vector.

        `fit` and `suggest` recognise an embedding by the names of its columns, such as v[0] and v[1].
        """
        if not any(column.vector for column in self.columns):
            return x
        names = [
            f"{column.vector}[{position}]" if column.vector else str(position)
            for position, column in enumerate(self.sources)
        ]
        return pd.DataFrame(x, columns=names)


def infer_inputs(tables: list[Table], responses: list[str], options: argparse.Namespace) -> ModelInputs:
    """Choose the input columns of these tables, find their levels, and list them for the user.

    `responses` are the keys of the measured columns, which are never inputs. `options` are the command's flags. The
    first table gives the columns' names and positions.

    The inputs are in order of name, so that the order of a file's columns changes nothing. A .npy file keeps its own
    order.
    """
    main = tables[0]
    # This has the key of each input. Molecules and sequences count as categorical.
    is_categorical = choose_inputs(tables, responses, options)
    readers = reader_columns(tables, options)  # "smiles" or "sequence", by key
    # These are the keys that --log names, and those that --factor puts on a log scale.
    logs = {*named_keys(options.log, tables), *(key for table in tables for key in table.logs)}
    for key in logs:
        is_numeric = not is_categorical[key] if key in is_categorical else key in responses
        if not is_numeric:
            raise UserError(f"--log is for numeric inputs and responses, and {key!r} is neither.")
    npy_tables = [table for table in tables if table.array is not None]
    keys = [key for key in npy_tables[0].columns if key in is_categorical] if npy_tables else sorted(is_categorical)
    vectors = {key: vector for table in tables for key, vector in table.vectors.items()}
    columns = []
    for key in keys:
        column = InputColumn(
            name=main.names[key],
            position=list(main.columns).index(key),
            log=key in logs,
            reader=readers.get(key),
            may_be_empty=getattr(options, "fill_missing", False),
            vector=None if is_categorical[key] else vectors.get(key),
        )
        if column.reader == "smiles":
            column = dataclasses.replace(column, fingerprint=options.fingerprint)
        elif is_categorical[key]:
            column = column.with_levels(_find_levels(column, tables))
        columns.append(column)
    # This tells the user of any categorical column that only names the molecules or sequences of another.
    remark_on_redundant_names(main, [key for key in keys if is_categorical[key]], structures=list(readers))
    _check_input_count(columns)
    inputs = ModelInputs(tuple(columns))
    say(f"Inputs: {inputs.describe()}.")
    return inputs


def name_npy_columns(table: Table, names: list[str]) -> Table:
    """Rename the columns x1, x2, … of a .npy file to `names`, in order, and tell the user.

    Any other table, or one that already has these names, is returned as it is.
    """
    keys = [key_of(name) for name in names]
    if table.array is None or set(keys) <= set(table.columns):
        return table
    if len(names) != len(table.columns):
        raise UserError(
            f"Expected {len(names)} columns in {table.path}, for {quote_list(names)}; got {len(table.columns)}."
        )
    say(f"Taking the columns of {table.path} as {quote_list(names)}.")
    columns = dict(zip(keys, table.columns.values(), strict=True))
    return dataclasses.replace(table, names=dict(zip(keys, names, strict=True)), columns=columns)


def check_positive(table: Table, key: str, values: np.ndarray) -> None:
    """Raise if the values of a column on a log scale are not all above zero. NaN passes."""
    is_bad = values <= 0
    if is_bad.any():
        row = int(is_bad.argmax())
        raise UserError(f"{table.place(row, key)}: a log scale needs values above zero; got {values[row]:g}.")


def _find_levels(column: InputColumn, tables: list[Table]) -> list[list[str]]:
    """Return the levels that the tables have in a categorical column, or at each site of a sequence, sorted as text."""
    if column.reader == "sequence":
        sites = itertools.zip_longest(*(_read_bits_or_letters(table, column).T for table in tables), fillvalue=[])
        return [np.unique(np.concatenate(letters)).tolist() for letters in sites]
    levels = {level for table in tables for level in table.distinct_levels(column.key, column.may_be_empty)}
    return [sorted(levels - {""})]  # "" stands for an empty cell.


def _encode_levels(schema: "jlr.tables.Schema", cells: np.ndarray) -> np.ndarray:
    """Return the codes of cells, (n, the schema's columns), and pass on any warning of levels that it does not list."""
    with jlr.diagnostics.collecting(jlr.diagnostics.ColumnWarning) as warnings:
        codes = np.asarray(schema.encode(dict(zip(schema.names, cells.T, strict=True))))
    for warning in warnings:
        say(f"warning: {warning}")
    return codes


@jlr.diagnostics.showing_progress()
def _read_bits_or_letters(table: Table, column: InputColumn) -> np.ndarray:
    """Return the bits of each row's molecule, or the letters of its sequence, as a row of an array."""
    cell_of_row, cells = table.factorise(column.key)  # `cells` are the distinct ones.
    try:
        if column.reader == "sequence":
            return jlr.tables.sites(cells)[cell_of_row]
        bits = jlr.tables.fingerprints(
            cells, kind=column.fingerprint, n_bits=_FINGERPRINT_BITS, distinct=column.distinct
        )
        return bits[cell_of_row]
    except jlr.diagnostics.RowError as error:
        # The library saw each distinct cell once, so its rows are not the table's.
        first_row, *later_rows = np.flatnonzero(np.isin(cell_of_row, error.rows)).tolist()
        also = f" Check rows {quote_list(row + 1 for row in later_rows)} too." if later_rows else ""
        raise UserError(f"{table.place(first_row, column.key)}: the cell {error.problem}.{also}") from None


def _check_input_count(columns: list[InputColumn]) -> None:
    """Raise if the numeric columns, levels and sites total over `MAX_INPUTS`. A fingerprint or a vector counts once."""
    count = len({column.vector for column in columns if column.vector})
    for column in columns:
        if column.reader == "sequence":
            count += column.n_inputs
        elif not column.vector:
            count += max(1, sum(map(len, column.levels)))
    if count > MAX_INPUTS:
        raise UserError(
            f"The columns make {count:,} inputs; the limit is {MAX_INPUTS:,}. Leave some out with --ignore."
        )


def _check_finite(table: Table, x: np.ndarray, may_be_empty: bool) -> None:
    """Raise if the array of a .npy file has an infinity, or a NaN where none is allowed."""
    chunk_rows = max(1, _CHUNK_ENTRIES // x.shape[1])
    for start in range(0, len(x), chunk_rows):
        chunk = x[start : start + chunk_rows]
        is_bad = np.isinf(chunk) if may_be_empty else ~np.isfinite(chunk)
        if is_bad.any():
            row, column = np.argwhere(is_bad)[0]
            place = table.place(start + int(row), list(table.columns)[column])
            raise UserError(f"{place}: expected a finite number; got {chunk[row, column]}.")

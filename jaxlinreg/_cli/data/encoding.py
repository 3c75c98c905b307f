"""Which of a table's columns feed the model, and their cells as a Schema reads them."""

import argparse
import dataclasses
import itertools

import numpy as np
import pandas as pd

import jaxlinreg as jlr

from ..files.table import NO_BLOCK, Table, key_of
from ..messages import UserError, listed, say
from .columns import choose_inputs, named, readers_of
from .hints import remark_on_twins

MAX_INPUTS = 4096
MAX_ENCODED_CELLS = 2**28
_BITS = 2048


@dataclasses.dataclass(frozen=True)
class Input:
    """A column, its place in the table that it came from, and its levels if it is categorical.

    A column with a `reader`, "smiles" or "sequence", makes an Input for each `part`: a bit, or a site. Bits are of
    a kind of `fingerprint`, with `distinct` as for `tables.fingerprints`, or with None of atom pairs alone. An input
    that `may_be_empty` has NaN for an empty cell. An entry of a column of lists has that column's name as its `vector`.
    The defaults are what a saved file means by leaving a field out.
    """

    name: str
    position: int
    levels: list[str] | None = None
    log: bool = False
    reader: str | None = None
    part: int = 0
    fingerprint: str | None = None
    may_be_empty: bool = False
    distinct: bool | str = True
    vector: str | None = None

    @property
    def key(self) -> str:
        return key_of(self.name)

    @property
    def label(self) -> str:
        return f"log({self.name})" if self.log else f"{self.name}[{self.part + 1}]" if self.reader else self.name

    def codes_in(self, table: Table) -> np.ndarray:
        """A block's position for each row, or −1 where the table names none of its levels."""
        cells = table.blocks(self.key)
        codes = pd.Index(self.levels).get_indexer(cells)
        return np.where(cells == NO_BLOCK, -1, codes)


def levels_of(inputs: list[Input]) -> dict[int, list[str]]:
    return {position: column.levels for position, column in enumerate(inputs) if column.levels is not None}


def quantities_of(inputs: list[Input]) -> set[str]:
    return {column.key for column in inputs if column.levels is None}


@jlr.diagnostics.showing_progress()
def _parts(table: Table, column: Input) -> np.ndarray:
    """The bits or the sites of each row, (n, parts). Each distinct cell is read once."""
    codes, cells = table.distinct(column.key)
    kind = column.fingerprint
    try:
        if column.reader == "sequence":
            return jlr.tables.sites(cells)[codes]
        distinct = kind is not None and column.distinct
        return jlr.tables.fingerprints(cells, kind=kind or "atom-pair", n_bits=_BITS, distinct=distinct)[codes]
    except jlr.diagnostics.RowError as error:
        first, *others = np.flatnonzero(np.isin(codes, error.rows)).tolist()
        also = f" Check rows {listed(row + 1 for row in others)} too." * bool(others)
        raise UserError(f"{table.place(first, column.key)}: the cell {error.problem}.{also}") from None


def _inputs_of(column: Input, tables: list[Table], is_category: bool) -> list[Input]:
    key = column.key
    if column.reader == "smiles":
        return [dataclasses.replace(column, part=bit) for bit in range(_BITS)]
    if column.reader == "sequence":
        sites = itertools.zip_longest(*(_parts(table, column).T for table in tables), fillvalue=[])
        letters = [np.unique(np.concatenate(site)).tolist() for site in sites]
        return [dataclasses.replace(column, levels=own, part=site) for site, own in enumerate(letters)]
    levels = (
        sorted({level for table in tables for level in table.levels(key, column.may_be_empty)[1]} - {""})
        if is_category
        else None
    )
    return [dataclasses.replace(column, levels=levels)]


def infer_inputs(tables: list[Table], targets: list[str], options: argparse.Namespace) -> list[Input]:
    """The inputs in order of name, so that the order of a file's columns changes nothing. A .npy file keeps its own."""
    kinds = choose_inputs(tables, targets, options)
    readers = readers_of(tables, options)
    logs = {*named(options.log, tables), *(key for table in tables for key in table.logs)}
    if wrong := [key for key in logs if kinds.get(key, key not in targets)]:
        raise UserError(f"--log is for numeric inputs and responses, and {wrong[0]!r} is neither.")
    arrays = [table for table in tables if table.array is not None]
    keys = [key for key in arrays[0].columns if key in kinds] if arrays else sorted(kinds)
    vectors = {key: vector for table in tables for key, vector in table.vectors.items() if not kinds.get(key)}
    inputs = []
    for key in keys:
        column = Input(
            name=tables[0].names[key],
            position=list(tables[0].columns).index(key),
            log=key in logs,
            reader=readers.get(key),
            fingerprint=options.fingerprint if readers.get(key) == "smiles" else None,
            may_be_empty=getattr(options, "fill_missing", False),
            distinct="isomer",
            vector=vectors.get(key),
        )
        inputs += _inputs_of(column, tables, kinds[key])
    remark_on_twins(tables[0], [key for key in keys if kinds[key]], list(readers))
    if (width := _width(inputs)) > MAX_INPUTS:
        raise UserError(
            f"The columns make {width:,} inputs; the limit is {MAX_INPUTS:,}. Leave some out with --ignore."
        )
    say(f"Inputs: {describe(inputs)}.")
    return inputs


def _width(inputs: list[Input]) -> int:
    """Count the numbers, levels and sites. A fingerprint or a vector counts once, as only memory limits those."""
    wholes = {column.vector or column.key for column in inputs if column.vector or column.reader == "smiles"}
    others = [column for column in inputs if not column.vector and column.reader != "smiles"]
    return len(wholes) + sum(1 if column.reader else len(column.levels or "x") for column in others)


def naming_vectors(inputs: list[Input], x: np.ndarray) -> np.ndarray | pd.DataFrame:
    """Return encoded inputs in the form from which `fit` and `suggest` know an embedding: with names such as v[0]."""
    if not any(column.vector for column in inputs):
        return x
    names = [f"{column.vector}[{j}]" if column.vector else str(j) for j, column in enumerate(inputs)]
    return pd.DataFrame(x, columns=names)


def describe(inputs: list[Input]) -> str:
    parts = []
    for column in {column.key: column for column in inputs}.values():
        if column.reader:
            parts.append(f"{column.name} ({column.part + 1:,} {'bits' if column.reader == 'smiles' else 'sites'})")
        else:
            count = len(column.levels or ())
            parts.append(f"{column.name} ({count} level{'s' * (count > 1)})" if count else column.label)
    return ", ".join(parts[:20]) + (f" and {len(parts) - 20} more" if len(parts) > 20 else "")


def logarithms(table: Table, key: str, values: np.ndarray) -> np.ndarray:
    if (bad := values <= 0).any():
        raise UserError(
            f"{table.place(int(bad.argmax()), key)}: a log scale needs values above zero; got {values[bad][0]:g}."
        )
    return np.log(values)


def encode(table: Table, inputs: list[Input]) -> np.ndarray:
    """The (n, d) inputs, with each level's position in its list. A .npy file that already is them stays on disk."""
    keys = [table.find(column.name) for column in inputs]
    if table.array is not None and keys == list(table.columns) and not any(c.levels or c.log for c in inputs):
        _require_finite(table, table.array, inputs[0].may_be_empty)
        return table.array
    are_bits = all(column.reader == "smiles" for column in inputs)
    if len(table) * len(inputs) > (limit := MAX_ENCODED_CELLS * (8 if are_bits else 1)):
        raise UserError(
            f"{table.path} makes {len(table):,} × {len(inputs):,} inputs; the limit in memory is {limit:,} "
            "numbers. Save just the numeric inputs as .npy, which is streamed."
        )
    blocks = [_encoded(table, key, list(own)) for key, own in itertools.groupby(inputs, lambda column: column.key)]
    return np.column_stack(blocks).astype(np.uint8 if are_bits else float, copy=False)


def _encoded(table: Table, key: str, inputs: list[Input]) -> np.ndarray:
    """For the Inputs that one column makes."""
    first = inputs[0]
    if first.reader == "smiles":
        return _parts(table, first)
    if first.levels is None:
        numbers = table.numbers(key, may_be_empty=first.may_be_empty)
        return logarithms(table, key, numbers) if first.log else numbers
    codes, levels = table.levels(key, first.may_be_empty) if first.reader is None else (slice(None), [])
    cells = np.array(levels, object)[:, None] if first.reader is None else _parts(table, first)
    if cells.shape[1] != len(inputs):
        raise UserError(
            f"{table.place(0, key)}: expected {len(inputs)} letters; got {cells.shape[1]}. Align them first."
        )
    known = [column.levels or [] for column in inputs]
    schema = jlr.tables.Schema([column.label for column in inputs], known, [range(len(own)) for own in known])
    with jlr.diagnostics.collecting(jlr.diagnostics.ColumnWarning) as unseen:
        encoded = np.asarray(schema.encode(cells))[codes]
    for warning in unseen:
        say(f"warning: {warning}")
    return encoded


def indicators(inputs: list[Input], x: np.ndarray) -> np.ndarray:
    """One column for each level, as the models in files of version 1 take them."""
    if not levels_of(inputs):
        return x
    pairs = zip(inputs, x.T, strict=True)
    return np.column_stack(
        [values if c.levels is None else values[:, None] == np.arange(len(c.levels)) for c, values in pairs]
    )


def _require_finite(table: Table, x: np.ndarray, may_be_empty: bool) -> None:
    size = max(1, 2**22 // x.shape[1])
    for start in range(0, len(x), size):
        block = x[start : start + size]
        for row, column in np.argwhere(np.isinf(block) if may_be_empty else ~np.isfinite(block))[:1]:
            place = table.place(start + int(row), list(table.columns)[column])
            raise UserError(f"{place}: expected a finite number; got {x[start + row, column]}.")


def named_like(table: Table, names: list[str]) -> Table:
    """Give the columns of a .npy file, which have no names, these in order."""
    if table.array is None or {key_of(name) for name in names} <= set(table.columns):
        return table
    if len(names) != len(table.columns):
        raise UserError(
            f"Expected {len(names)} columns in {table.path}, for {listed(names)}; got {len(table.columns)}."
        )
    say(f"Taking the columns of {table.path} as {listed(names)}.")
    keys = [key_of(name) for name in names]
    columns = dict(zip(keys, table.columns.values(), strict=True))
    return dataclasses.replace(table, names=dict(zip(keys, names, strict=True)), columns=columns)

"""Turn columns into numeric inputs: numbers as they are, and one indicator for each level."""

import argparse
import dataclasses
from typing import Any

import numpy as np

from .columns import choose_inputs
from .messages import UserError, listed, say
from .table import Table, key_of

MAX_INPUTS = 4096
MAX_ENCODED_CELLS = 2**28


@dataclasses.dataclass(frozen=True)
class Input:
    """A column, its place in the table that it came from, and its levels if it is categorical."""

    name: str
    position: int
    levels: list[str] | None = None

    @property
    def width(self) -> int:
        return 1 if self.levels is None else len(self.levels)


def infer_inputs(tables: list[Table], target: str | None, options: argparse.Namespace) -> list[Input]:
    """The inputs in order of name, so that the order of a file's columns changes nothing. A .npy file keeps its own."""
    kinds, inputs = choose_inputs(tables, target, options), []
    arrays = [table for table in tables if table.array is not None]
    for key in [key for key in arrays[0].columns if key in kinds] if arrays else sorted(kinds):
        levels = sorted({level for table in tables for level in table.levels(key)[1]}) if kinds[key] else None
        inputs.append(Input(tables[0].names[key], list(tables[0].columns).index(key), levels))
    if (width := sum(column.width for column in inputs)) > MAX_INPUTS:
        raise UserError(
            f"The columns make {width:,} inputs; the limit is {MAX_INPUTS:,}. Leave some out with --ignore."
        )
    say(f"Inputs: {describe(inputs)}.")
    return inputs


def describe(inputs: list[Input]) -> str:
    parts = [column.name if column.levels is None else f"{column.name} ({column.width} levels)" for column in inputs]
    return ", ".join(parts[:20]) + (f" and {len(parts) - 20} more" if len(parts) > 20 else "")


def encode(table: Table, inputs: list[Input]) -> np.ndarray:
    """The (n, d) inputs. A .npy file that already is them stays on disk."""
    keys = [table.find(column.name) for column in inputs]
    if table.array is not None and keys == list(table.columns) and all(column.levels is None for column in inputs):
        return table.array
    if len(table) * (width := sum(column.width for column in inputs)) > MAX_ENCODED_CELLS:
        raise UserError(
            f"{table.path} makes {len(table):,} × {width:,} inputs; the limit in memory is {MAX_ENCODED_CELLS:,} "
            "numbers. Save just the numeric inputs as .npy, which is streamed."
        )
    blocks = []
    for key, column in zip(keys, inputs, strict=True):
        if column.levels is None:
            blocks.append(table.numbers(key))
            continue
        codes, levels = table.levels(key)
        if new := sorted(set(levels) - set(column.levels)):
            say(f"warning: The model has not seen {listed(new)} for {column.name!r}, so it can only guess there.")
        blocks.append((np.array(levels, object)[:, None] == np.array(column.levels, object))[codes])
    return np.column_stack(blocks).astype(float)


def require_finite(table: Table, x: np.ndarray) -> None:
    """Name a bad cell of a .npy file, which `encode` did not read."""
    size = max(1, 2**22 // x.shape[1])
    for start in range(0, len(x), size) if x is table.array else ():
        for row, column in np.argwhere(~np.isfinite(x[start : start + size]))[:1]:
            place = table.place(start + row, list(table.columns)[column])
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


def to_json(inputs: list[Input]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(column) for column in inputs]


def plane(inputs: list[Input], x: np.ndarray) -> np.ndarray:
    """The first two columns as coordinates for a picture, with each level at its position in the list."""
    blocks = np.split(np.asarray(x, float), np.cumsum([column.width for column in inputs]), axis=1)
    pairs = zip(inputs[:2], blocks, strict=False)
    return np.column_stack([block[:, 0] if column.levels is None else block.argmax(1) for column, block in pairs])

"""Turn columns into numeric inputs: numbers or their logarithms, and each level's position in its list."""

import argparse
import dataclasses
from typing import Any

import numpy as np

from .columns import choose_inputs, named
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
    log: bool = False

    @property
    def key(self) -> str:
        return key_of(self.name)

    @property
    def label(self) -> str:
        return f"log({self.name})" if self.log else self.name


def levels_of(inputs: list[Input]) -> dict[int, list[str]]:
    return {position: column.levels for position, column in enumerate(inputs) if column.levels is not None}


def infer_inputs(tables: list[Table], targets: list[str], options: argparse.Namespace) -> list[Input]:
    """The inputs in order of name, so that the order of a file's columns changes nothing. A .npy file keeps its own."""
    kinds, inputs = choose_inputs(tables, targets, options), []
    logs = {*named(options.log, tables), *(key for table in tables for key in table.logs)}
    if wrong := [key for key in logs if kinds.get(key, key not in targets)]:
        raise UserError(f"--log is for numeric inputs and responses, and {wrong[0]!r} is neither.")
    arrays = [table for table in tables if table.array is not None]
    for key in [key for key in arrays[0].columns if key in kinds] if arrays else sorted(kinds):
        levels = sorted({level for table in tables for level in table.levels(key)[1]}) if kinds[key] else None
        inputs.append(Input(tables[0].names[key], list(tables[0].columns).index(key), levels, key in logs))
    if (width := sum(len(column.levels or "x") for column in inputs)) > MAX_INPUTS:
        raise UserError(
            f"The columns make {width:,} inputs; the limit is {MAX_INPUTS:,}. Leave some out with --ignore."
        )
    say(f"Inputs: {describe(inputs)}.")
    return inputs


def describe(inputs: list[Input]) -> str:
    parts = [
        column.label if column.levels is None else f"{column.name} ({len(column.levels)} levels)" for column in inputs
    ]
    return ", ".join(parts[:20]) + (f" and {len(parts) - 20} more" if len(parts) > 20 else "")


def logarithms(table: Table, key: str, values: np.ndarray) -> np.ndarray:
    if (bad := values <= 0).any():
        raise UserError(
            f"{table.place(int(bad.argmax()), key)}: a log scale needs values above zero; got {values[bad][0]:g}."
        )
    return np.log(values)


def encode(table: Table, inputs: list[Input]) -> np.ndarray:
    """The (n, d) inputs, with −1 for a level that is not listed. A .npy file that already is them stays on disk."""
    keys = [table.find(column.name) for column in inputs]
    if table.array is not None and keys == list(table.columns) and not any(c.levels or c.log for c in inputs):
        return table.array
    if len(table) * len(inputs) > MAX_ENCODED_CELLS:
        raise UserError(
            f"{table.path} makes {len(table):,} × {len(inputs):,} inputs; the limit in memory is {MAX_ENCODED_CELLS:,} "
            "numbers. Save just the numeric inputs as .npy, which is streamed."
        )
    columns = []
    for key, column in zip(keys, inputs, strict=True):
        if column.levels is None:
            columns.append(logarithms(table, key, table.numbers(key)) if column.log else table.numbers(key))
            continue
        (codes, levels), positions = table.levels(key), {level: code for code, level in enumerate(column.levels)}
        if new := sorted(set(levels) - set(positions)):
            say(f"warning: The model has not seen {listed(new)} for {column.name!r}, so it can only guess there.")
        columns.append(np.array([positions.get(level, -1) for level in levels])[codes])
    return np.column_stack(columns).astype(float)


def indicators(inputs: list[Input], x: np.ndarray) -> np.ndarray:
    """One column for each level, as the models in files of version 1 take them."""
    if not levels_of(inputs):
        return x
    pairs = zip(inputs, x.T, strict=True)
    return np.column_stack(
        [values if c.levels is None else values[:, None] == np.arange(len(c.levels)) for c, values in pairs]
    )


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

"""Past runs: their inputs and labels, and which candidates repeat them."""

import argparse
import dataclasses

import numpy as np

from .encoding import Input, encode, infer_inputs, require_finite
from .messages import UserError, listed, say
from .reading import read_table
from .table import Table


@dataclasses.dataclass(frozen=True)
class Runs:
    """Labelled inputs `x` and their labels `y`, and the inputs whose target is empty."""

    x: np.ndarray
    y: np.ndarray
    pending: np.ndarray


def runs_of(table: Table, inputs: list[Input], target: str, fate: str) -> Runs:
    """`fate` says what becomes of the rows with no label."""
    y, x = table.numbers(target, may_be_empty=True, may_be_levels=False), encode(table, inputs)
    require_finite(table, x)
    x, empty = np.asarray(x, float), np.isnan(y)
    if empty.any():
        rows = listed((np.flatnonzero(empty) + 1).tolist(), 8)
        say(f"{table.path} has no {table.names[target]!r} in {empty.sum():,} rows ({rows}): {fate}.")
    return Runs(x[~empty], y[~empty], x[empty])


def read_runs(options: argparse.Namespace) -> tuple[str, list[Input], Runs]:
    """The target's name, the inputs and the runs, for a command that takes a single table."""
    table = read_table(options.table, options)
    target = table.find(options.target)
    inputs = infer_inputs([table], target, options)
    runs = runs_of(table, inputs, target, "they are pending, and left out")
    if len(runs.y) < 2:
        raise UserError(f"Expected at least 2 labelled rows in {table.path}; got {len(runs.y)}.")
    return table.names[target], inputs, runs


def already_run(pool: np.ndarray, past: np.ndarray) -> np.ndarray:
    """Which rows of the pool equal a past run, to the pool's precision or to the digits that a spreadsheet keeps."""

    def rounded(values: np.ndarray) -> np.ndarray:
        if pool.dtype.kind == "f" and pool.dtype.itemsize < 8:
            return values.astype(pool.dtype).astype(float)
        fraction, exponent = np.frexp(values.astype(float))
        return np.ldexp(np.round(fraction * 2.0**42), exponent - 42)

    with np.errstate(over="ignore"):
        past = rounded(past)
    suspects = np.flatnonzero(np.isin(rounded(pool[:, 0]), past[:, 0]))
    for column in range(1, pool.shape[1]):
        suspects = suspects[np.isin(rounded(pool[suspects, column]), past[:, column])]
    known, found = set(map(tuple, past.tolist())), np.zeros(len(pool), bool)
    found[suspects] = [tuple(rounded(pool[row]).tolist()) in known for row in suspects]
    return found

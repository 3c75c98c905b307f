"""Past runs: their inputs and responses, and which candidates repeat them."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np

from .columns import named
from .encoding import Input, encode, infer_inputs, logarithms, require_finite
from .messages import UserError, listed, say
from .reading import read_table
from .table import Table


@dataclasses.dataclass(frozen=True)
class Response:
    """A measured column: the `rows` that have it, their inputs and labels, and the inputs where it is empty.

    With `log`, the labels are its logarithms.
    """

    name: str
    log: bool
    rows: np.ndarray
    x: np.ndarray
    y: np.ndarray
    pending: np.ndarray

    @property
    def label(self) -> str:
        return f"log({self.name})" if self.log else self.name


def responses_of(
    tables: Sequence[Table], inputs: list[Input], targets: list[str], options: argparse.Namespace, fate: str
) -> list[Response]:
    """`fate` says what becomes of the rows with no label."""
    parts = [encode(table, inputs) for table in tables]
    for table, part in zip(tables, parts, strict=True):
        require_finite(table, part)
    x, responses = np.concatenate(parts, dtype=float), []
    for key in targets:
        log, columns = any(key in named([flag], [tables[0]], missing_ok=True) for flag in options.log), []
        for table in tables:
            y = table.numbers(table.find(key), may_be_empty=True, may_be_levels=False)
            if (empty := np.isnan(y)).any():
                rows = listed((np.flatnonzero(empty) + 1).tolist(), 8)
                say(f"{table.path} has no {table.names[key]!r} in {empty.sum():,} rows ({rows}): {fate}.")
            columns.append(logarithms(table, key, y) if log else y)
        known = ~np.isnan(y := np.concatenate(columns))
        responses.append(Response(tables[0].names[key], log, np.flatnonzero(known), x[known], y[known], x[~known]))
    return responses


def read_runs(options: argparse.Namespace, targets: list[str]) -> tuple[Table, list[Input], list[Response]]:
    """For a command that takes a single table."""
    table = read_table(options.table, options)
    keys = list(dict.fromkeys(map(table.find, targets)))
    inputs = infer_inputs([table], keys, options)
    responses = responses_of([table], inputs, keys, options, "they are pending, and left out")
    for response in responses:
        if len(response.y) < 2:
            raise UserError(
                f"Expected at least 2 labelled rows in {table.path}; {response.name!r} has {len(response.y)}."
            )
    return table, inputs, responses


def already_run(pool: np.ndarray, past: np.ndarray) -> np.ndarray:
    """Which rows of the pool repeat a past run.

    A run with no exact copy there counts as its nearest row, if that differs only as a rounded number would.
    """
    found = np.zeros(len(pool), bool)
    if len(past) == 0:
        return found
    sample = np.asarray(pool[:: max(1, len(pool) // 2000)], float)
    spans = np.ptp(np.concatenate([sample, past]), axis=0)
    stored = np.finfo(pool.dtype).eps if pool.dtype.kind == "f" else 0
    column = int(np.argmax([len(np.unique(values)) for values in sample.T[:64]]))
    order = np.argsort(values := np.asarray(pool[:, column], float), kind="stable")
    for run in np.unique(past, axis=0):
        exact = max(stored, 2.0**-42) * np.abs(run)
        near = np.maximum(np.minimum(5e-4 * np.abs(run), 1e-3 * spans), 2 * exact)
        first, last = (values.searchsorted(run[column] + sign * near[column], side, order) for sign, side in _ENDS)
        gaps = np.abs(np.asarray(pool[rows := np.sort(order[first:last])], float) - run)
        rows, gaps = rows[close := (gaps <= near).all(1)], gaps[close]
        if len(rows):
            found[
                rows[
                    (gaps <= gaps[(gaps / np.where(near > 0, near, 1)).sum(1).argmin()] + 2.0**-42 * np.abs(run)).all(1)
                ]
            ] = True
    return found


_ENDS: tuple[tuple[int, Literal["left", "right"]], ...] = ((-1, "left"), (1, "right"))

"""Past runs: their inputs, responses and blocks."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np

import jaxlinreg as jlr

from .columns import block_of, named
from .encoding import Input, encode, infer_inputs, levels_of, logarithms
from .messages import UserError, listed, say
from .reading import read_table
from .table import NUMBER, Table, key_of

CRITERIA = {
    "i-optimal": jlr.criteria.IOptimal,
    "variance": jlr.criteria.Variance,
    "d-optimal": jlr.criteria.DOptimal,
    "a-optimal": jlr.criteria.AOptimal,
    "coverage": jlr.criteria.Coverage,
}


@dataclasses.dataclass(frozen=True)
class Runs:
    """`measured` holds each response by its key, with NaN where it is empty and infinity where the run failed.

    Those in `logs` are modelled by their logarithms. `blocks` are each run's position among `block`'s levels.
    """

    inputs: list[Input]
    x: np.ndarray
    names: dict[str, str]
    measured: dict[str, np.ndarray]
    logs: set[str]
    block: Input | None
    blocks: np.ndarray

    @classmethod
    def of(
        cls, tables: Sequence[Table], inputs: list[Input], keys: list[str], options: argparse.Namespace, fate: str
    ) -> "Runs":
        """`fate` says what becomes of the rows with no label."""
        logs = set(keys) & set(named(options.log, list(tables), missing_ok=True))
        measured = {
            key: np.concatenate([_results(table, key, key in logs, options, fate) for table in tables]) for key in keys
        }
        x = np.concatenate([encode(table, inputs) for table in tables])
        block, blocks = None, np.zeros(len(x), int)
        if key := block_of(tables[0], options):
            levels, blocks = np.unique(np.concatenate([table.blocks(key) for table in tables]), return_inverse=True)
            block = Input(tables[0].names[key], 0, levels.tolist()) if len(levels) > 1 else None
        return cls(inputs, x, {key: tables[0].names[key] for key in keys}, measured, logs, block, blocks)

    def label(self, key: str) -> str:
        return f"log({self.names[key]})" if key in self.logs else self.names[key]

    def y(self, key: str) -> np.ndarray:
        return np.log(self.measured[key]) if key in self.logs else self.measured[key]

    def with_block(self) -> "Runs":
        """With the block, if there is one, as the last input."""
        if self.block is None:
            return self
        return dataclasses.replace(self, inputs=[*self.inputs, self.block], x=np.column_stack([self.x, self.blocks]))

    def known(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        rows = np.isfinite(self.measured[key])
        return self.x[rows], self.y(key)[rows]

    @jlr.diagnostics.showing_progress()
    def fitted(self, key: str, options: argparse.Namespace) -> "jlr.Posterior":
        """A model of the inputs `with_block`, in which a block only adds its shift."""
        runs = self.with_block()
        additive = None if self.block is None else [len(self.inputs)]
        return cast(
            "jlr.Posterior", jlr.fit(*runs.known(key), additive=additive, **model_settings(options, runs.inputs))
        )

    def shifts(self, key: str, options: argparse.Namespace) -> np.ndarray:
        """How far each block's results lie above those of the average block."""
        if self.block is None or np.isfinite(self.measured[key]).sum() < 2:
            return np.zeros(self.blocks.max() + 1)
        codes = np.arange(self.blocks.max() + 1)
        means = jlr.predict(self.fitted(key, options), np.column_stack([self.x[0 * codes], codes])).mean
        return np.asarray(means, float) - np.mean(np.asarray(means, float))


def model_settings(options: argparse.Namespace, inputs: list[Input]) -> dict[str, Any]:
    """What `fit` and `suggest` share."""
    key = jax.random.key(options.seed) if options.seed else None
    return {"model": options.basis, "categorical": list(levels_of(inputs)), "key": key}


def _results(table: Table, key: str, log: bool, options: argparse.Namespace, fate: str) -> np.ndarray:
    words = dict.fromkeys(map(key_of, options.failed), np.inf)
    for text in options.read_as:
        if not (match := re.fullmatch(rf"(.+)=\s*({NUMBER})\s*", text)):
            raise UserError(f"Expected --read-as TEXT=NUMBER; got {text!r}.")
        words[key_of(match[1])] = float(match[2])
    values = table.numbers(table.find(key), may_be_empty=True, may_be_levels=False, words=words)
    if log:
        logarithms(table, key, values)
    for rows, news in ((np.isnan(values), fate), (np.isinf(values), "those runs failed")):
        if rows.any():
            numbers = listed((np.flatnonzero(rows) + 1).tolist(), 8)
            say(f"{table.path} has no {table.names[key]!r} in {rows.sum():,} rows ({numbers}): {news}.")
    return values


def read_runs(options: argparse.Namespace, targets: list[str]) -> tuple[Table, Runs]:
    """For a command that takes a single table."""
    table = read_table(options.table, options)
    keys = list(dict.fromkeys(map(table.find, targets)))
    runs = Runs.of([table], infer_inputs([table], keys, options), keys, options, "they are pending, and left out")
    for key in keys:
        if (count := np.isfinite(runs.measured[key]).sum()) < 2:
            raise UserError(f"Expected at least 2 labelled rows in {table.path}; {runs.names[key]!r} has {count}.")
    return table, runs

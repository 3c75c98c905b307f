"""Past runs: their inputs, responses and blocks."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

import jaxlinreg as jlr

from ..files.reading import read_table
from ..files.table import NO_BLOCK, NUMBER, Table, key_of, typed_levels
from ..messages import UserError, listed, one_value_each, say
from .columns import WHOLE_PLOT, block_of, named, noise_columns
from .encoding import Input, encode, infer_inputs, levels_of, logarithms, naming_vectors
from .hints import hint_at_logarithms

CRITERIA = {
    "i-optimal": jlr.criteria.IOptimal,
    "variance": jlr.criteria.Variance,
    "d-optimal": jlr.criteria.DOptimal,
    "a-optimal": jlr.criteria.AOptimal,
    "coverage": jlr.criteria.Coverage,
}


class Fitted(NamedTuple):
    """A response's model, and the runs whose results it leaves out as codes or slips."""

    belief: "jlr.Posterior | jlr.Process"
    left_out: np.ndarray


def left_out_rows(warnings: list[Warning]) -> np.ndarray:
    return np.unique([row for own in warnings for row in cast(jlr.diagnostics.LabelWarning, own).rows]).astype(int)


@dataclasses.dataclass(frozen=True)
class Runs:
    """`measured` holds each response by its key, with NaN where it is empty and infinity where the run failed.

    Those in `logs` are modelled by their logarithms. `blocks` are each run's position among `block`'s levels.
    `noise` holds the known standard deviations of some responses. With `classes`, which are as `spelling` gives
    them, the one response holds their positions. `ranges` hold the results that are possible.
    """

    tables: Sequence[Table]
    inputs: list[Input]
    x: np.ndarray
    names: dict[str, str]
    measured: dict[str, np.ndarray]
    logs: set[str]
    block: Input | None
    blocks: np.ndarray
    noise: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    classes: list[str] = dataclasses.field(default_factory=list)
    ranges: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, tables: Sequence[Table], inputs: list[Input], keys: list[str], options: argparse.Namespace, fate: str
    ) -> "Runs":
        """`fate` says what becomes of the rows with no label."""
        logs = set(keys) & set(named(options.log, list(tables), missing_ok=True))
        classes = (
            sorted({name for table in tables for name in _class_names(table, keys[0])} - {""})
            if options.classify
            else []
        )
        measured = {
            key: np.concatenate([results_in(table, key, key in logs, classes, options, fate) for table in tables])
            for key in keys
        }
        for key in measured.keys() - logs if not classes else ():
            hint_at_logarithms(tables[0].names[key], measured[key])
        noise = {
            key: np.concatenate([_deviations(table, column) for table in tables])
            for key, column in noise_columns(options, keys).items()
        }
        x = np.concatenate([encode(table, inputs) for table in tables])
        block = None
        blocks = np.zeros(len(x), int)
        if key := block_of(tables[0], options):
            levels, blocks = np.unique(np.concatenate([table.blocks(key) for table in tables]), return_inverse=True)
            block = Input(tables[0].names[key], 0, levels.tolist()) if len(levels) > 1 else None
        names = {key: tables[0].names[key] for key in keys}
        runs = cls(tables, inputs, x, names, measured, logs, block, blocks, noise, classes, _ranges(options, keys))
        for key, (low, high) in runs.ranges.items():
            values = measured[key]
            if len(outside := np.flatnonzero(np.isfinite(values) & ((values < low) | (values > high)))):
                raise UserError(f"{names[key]!r} is outside {low:g} to {high:g} in {runs.places(outside)}.")
        return runs

    def places(self, runs: Sequence[int] | np.ndarray) -> str:
        """Where these runs are written."""
        starts = np.cumsum([0, *map(len, self.tables)])
        numbers = starts.searchsorted(runs, "right") - 1
        if len(self.tables) == 1:
            return f"row{'s' * (len(runs) > 1)} {listed(int(run) + 1 for run in runs)} of {self.tables[0].path}"
        pairs = zip(runs, numbers, strict=True)
        places = [f"row {run - starts[number] + 1} of {self.tables[number].path}" for run, number in pairs]
        return ", ".join(places[:12]) + f" and {len(places) - 12:,} more" * (len(places) > 12)

    def modelled_ranges(self) -> dict[str, tuple[float, float]]:
        """Return the `ranges` on the scale that is modelled. On a log scale, one such as 0: rules nothing out."""
        with np.errstate(divide="ignore"):
            ranges = {
                key: tuple(np.log(np.maximum(ends, 0))) if key in self.logs else ends
                for key, ends in self.ranges.items()
            }
        return {key: ends for key, ends in ranges.items() if np.isfinite(ends).any()}

    def as_typed(self, key: str, levels: Sequence[str]) -> list[str]:
        """Return a column's levels or classes as the tables have them."""
        typed = typed_levels(self.tables, key)
        return [typed.get(level, level) for level in levels]

    def shown_levels(self) -> dict[int, list[str]]:
        """Return each category's levels as they were typed, by its position. A sequence's letters already are."""
        return {
            position: levels if self.inputs[position].reader else self.as_typed(self.inputs[position].key, levels)
            for position, levels in levels_of(self.inputs).items()
        }

    def plots(self) -> np.ndarray | None:
        """Number each run's whole plot, or return None if no table has any.

        Each file counts its plots afresh, and a run with no plot is one of its own.
        """
        is_modelled = any(column.key == WHOLE_PLOT for column in self.with_block().inputs)
        if is_modelled or not any(WHOLE_PLOT in table.columns for table in self.tables):
            return None
        names = [
            f"{file} run {row}" if plot == NO_BLOCK else f"{file} plot {plot}"
            for file, table in enumerate(self.tables)
            for row, plot in enumerate(table.blocks(WHOLE_PLOT))
        ]
        return np.unique(names, return_inverse=True)[1]

    def tell_left_out(self, runs: np.ndarray) -> None:
        say(
            f"warning: The inputs cannot explain the result in {self.places(runs)}, or they hold a code such as -999, "
            "so the model leaves that out. Correct it. If the result is right, give its error with --noise."
        )

    def label(self, key: str) -> str:
        return f"log({self.names[key]})" if key in self.logs else self.names[key]

    def y(self, key: str) -> np.ndarray:
        return np.log(self.measured[key]) if key in self.logs else self.measured[key]

    def deviations(self, key: str) -> np.ndarray:
        """The known noise of `y`."""
        noise = self.noise.get(key, np.zeros(len(self.x)))
        return noise / self.measured[key] if key in self.logs else noise

    def known_noise(self, key: str) -> np.ndarray | None:
        """That of the `known` runs, if any was given."""
        return self.deviations(key)[np.isfinite(self.measured[key])] if self.noise.get(key, np.zeros(0)).any() else None

    def with_block(self) -> "Runs":
        """With the block, if there is one, as the last input."""
        if self.block is None:
            return self
        return dataclasses.replace(self, inputs=[*self.inputs, self.block], x=np.column_stack([self.x, self.blocks]))

    def known(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        rows = np.isfinite(self.measured[key])
        y = self.y(key)[rows]
        return self.x[rows], np.array(self.as_typed(key, self.classes))[y.astype(int)] if self.classes else y

    @jlr.diagnostics.showing_progress()
    def fitted(self, key: str, options: argparse.Namespace) -> "Fitted":
        """A model of the inputs `with_block`, in which a block only adds its shift."""
        runs = self.with_block()
        additive = None if self.block is None else [len(self.inputs)]
        settings = model_settings(options, runs.inputs)
        settings["classes"] = bool(self.classes)
        x, y = runs.known(key)
        with jlr.diagnostics.collecting(jlr.diagnostics.LabelWarning) as warnings:
            belief = jlr.fit(
                naming_vectors(runs.inputs, x), y, additive=additive, noise=self.known_noise(key), **settings
            )
        left_out = np.flatnonzero(np.isfinite(self.measured[key]))[left_out_rows(warnings)]
        return Fitted(cast("jlr.Posterior | jlr.Process", belief), left_out)

    def without(self, key: str, runs: np.ndarray) -> "Runs":
        values = self.measured[key].copy()
        values[runs] = np.nan
        return dataclasses.replace(self, measured=self.measured | {key: values})

    def shifts(self, key: str, options: argparse.Namespace) -> np.ndarray:
        """How far each block's results lie above those of the average block."""
        if self.block is None or self.classes or np.isfinite(self.measured[key]).sum() < 2:
            return np.zeros(self.blocks.max() + 1)
        codes = np.arange(self.blocks.max() + 1)
        means = jlr.predict(self.fitted(key, options).belief, np.column_stack([self.x[0 * codes], codes])).mean
        return np.asarray(means, float) - np.mean(np.asarray(means, float))


def model_settings(options: argparse.Namespace, inputs: list[Input]) -> dict[str, Any]:
    """What `fit` and `suggest` share."""
    if options.basis != "smooth" and (options.fill_missing or options.classify):
        raise UserError(f"--basis {options.basis} takes neither --fill-missing nor --classify. Leave --basis out.")
    key = jax.random.key(options.seed) if options.seed else None
    missing = "fill" if options.fill_missing else "refuse"
    return {"model": options.basis, "categorical": list(levels_of(inputs)), "key": key, "missing": missing}


def _ranges(options: argparse.Namespace, keys: list[str]) -> dict[str, tuple[float, float]]:
    ranges = []
    for text in getattr(options, "label_range", ()):
        match = re.fullmatch(rf"(?:(.+)=)?\s*({NUMBER})?\s*:\s*({NUMBER})?\s*", text)
        if not match or not (match[2] or match[3]) or not float(match[2] or "-inf") < float(match[3] or "inf"):
            raise UserError(f"Expected --label-range LOW:HIGH or RESULT=LOW:HIGH, with LOW < HIGH; got {text!r}.")
        if options.classify or (key_of(match[1]) not in keys if match[1] else len(keys) > 1):
            raise UserError(f"--label-range {text} must name one of the measured quantities, as in yield=0:100.")
        ends = float(match[2] or "-inf"), float(match[3] or "inf")
        ranges.append((key_of(match[1]) if match[1] else keys[0], ends))
    return one_value_each("--label-range", ranges)


def _class_names(table: Table, key: str) -> list[str]:
    """Each row's, or "" if it has none yet. Spellings that differ only in case are an error."""
    codes, names = table.levels(table.find(key), may_be_empty=True)
    first: dict[str, str] = {}
    for code, name in enumerate(names):
        place = table.place(int((codes == code).argmax()), key)
        if first.setdefault(name.casefold(), name) != name:
            raise UserError(f"{place}: {name!r} differs from {first[name.casefold()]!r} only in case. Correct one.")
        if re.fullmatch(r"-?[0-9]*\.[0-9]+", name):
            raise UserError(f"{place}: {name!r} is a quantity, and not a class. Name its column with --target.")
    return [names[code] for code in codes]


def _deviations(table: Table, column: str) -> np.ndarray:
    """An empty cell is a run whose error is not known."""
    key = table.find(column)
    values = np.nan_to_num(table.numbers(key, may_be_empty=True, may_be_levels=False))
    if (values < 0).any():
        raise UserError(f"{table.place(int(values.argmin()), key)}: a standard deviation cannot be {values.min():g}.")
    return values


def results_in(
    table: Table, key: str, log: bool, classes: list[str], options: argparse.Namespace, fate: str
) -> np.ndarray:
    meanings = [(key_of(word), np.inf) for word in options.failed]
    for text in options.read_as:
        if not (match := re.fullmatch(rf"(.+)=\s*({NUMBER})\s*", text)):
            raise UserError(f"Expected --read-as TEXT=NUMBER; got {text!r}.")
        meanings.append((key_of(match[1]), float(match[2])))
    words = one_value_each("--failed and --read-as", meanings)
    if options.classify:
        positions = {name: float(position) for position, name in enumerate(classes)}
        values = np.array([positions.get(name, np.nan) for name in _class_names(table, key)])
    else:
        values = table.numbers(table.find(key), may_be_empty=True, may_be_levels=False, words=words)
    if "" in words and not options.classify:
        values = np.where(table.is_empty(table.find(key)), words[""], values)
    if log:
        logarithms(table, key, values)
    for rows, news in ((np.isnan(values), fate), (np.isinf(values), "those runs failed")):
        if rows.any():
            numbers = listed((np.flatnonzero(rows) + 1).tolist(), 8)
            say(f"{table.path} has no {table.names[key]!r} in {rows.sum():,} rows ({numbers}): {news}.")
    return values


def targets_of(options: argparse.Namespace, others: list[str]) -> list[str]:
    """The measured columns: those others, or the one that --classify names."""
    if options.classify and (others or getattr(options, "noise", None)):
        raise UserError("--classify takes the place of a target, and goes with no other, and no --noise.")
    return [options.classify] if options.classify else others


def read_runs(options: argparse.Namespace, targets: list[str]) -> Runs:
    """For a command that takes only past runs."""
    tables = [read_table(path, options) for path in options.table]
    keys = list(dict.fromkeys(map(tables[0].find, targets)))
    runs = Runs.of(tables, infer_inputs(tables, keys, options), keys, options, "they are pending, and left out")
    for key in keys:
        if (count := np.isfinite(runs.measured[key]).sum()) < 2:
            paths = " and ".join(options.table)
            raise UserError(f"Expected at least 2 labelled rows in {paths}; {runs.names[key]!r} has {count}.")
    return runs

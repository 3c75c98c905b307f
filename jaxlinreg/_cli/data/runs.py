"""Gather the past runs from their tables, and fit a model to each of their responses.

A response is a measured column, and is known by its key (its tidied, case-folded name). Its *results* are as they were
measured, and its *labels* are what the model is fitted to, which with --log are their logarithms. A *block* is a group
of runs, such as a day's, whose labels share an unknown shift. A run is known by its position, counted through all the
tables. The method `labels` is unrelated to `inputs.labels`, which are the inputs' names.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

import jaxlinreg as jlr

from ..files.reading import read_table
from ..files.table import NO_BLOCK, Table, typed_levels
from ..messages import UserError, quote_list, say
from .columns import WHOLE_PLOT, block_column, named_keys, noise_columns
from .encoding import InputColumn, ModelInputs, infer_inputs
from .hints import hint_at_logarithms
from .results import find_classes, read_deviations, read_label_ranges, read_results

_MOST_PLACES_NAMED = 12


class FittedResponse(NamedTuple):
    """A response's posterior (belief), and the positions of the runs whose results the fit left out.

    The library leaves out a result that looks like a missing code, such as -999, or like a gross error.
    """

    belief: "jlr.Posterior | jlr.Process"
    left_out: np.ndarray


@dataclasses.dataclass(frozen=True)
class Runs:
    """The n past runs. The dicts are by response.

    Attributes:
        tables: the files that they are written in.
        inputs: what their d inputs are.
        x: the inputs as numbers, with a code for each level, (n, d).
        block_codes: each run's position among the blocks, (n,). They are all 0 if there are no blocks.
        block: the column of blocks, if there are two or more.
        names: each response's name as it was typed.
        measured: the results, (n,), with NaN where the cell is empty and infinity where the run failed.
        logs: the responses that are modelled by their logarithms.
        noise: the results' known standard deviations, (n,), for the responses that --noise names. 0 means unknown.
        classes: the classes of --classify, spelt as levels. The one response's results are then indices into this list.
        ranges: the (low, high) of the results that are possible, for the responses that have one.
    """

    tables: Sequence[Table]
    inputs: ModelInputs
    x: np.ndarray
    block_codes: np.ndarray
    block: InputColumn | None = None
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    measured: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    logs: set[str] = dataclasses.field(default_factory=set)
    noise: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    classes: list[str] = dataclasses.field(default_factory=list)
    ranges: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)

    @classmethod
    def empty(cls, inputs: ModelInputs) -> "Runs":
        """Return an empty set of runs, for when no experiment has been made yet."""
        return cls([], inputs, x=np.zeros((0, len(inputs))), block_codes=np.zeros(0, int))

    @classmethod
    def of(
        cls, tables: list[Table], inputs: ModelInputs, keys: list[str], options: argparse.Namespace, about_empty: str
    ) -> "Runs":
        """Read the runs, with the responses in `keys`. `about_empty` tells the user what an empty result will mean."""
        names = {key: tables[0].names[key] for key in keys}
        logs = set(keys) & set(named_keys(options.log, tables, missing_ok=True))
        classes = find_classes(tables, keys[0]) if options.classify else []
        measured = {
            key: np.concatenate(
                [read_results(table, key, options, about_empty, log=key in logs, classes=classes) for table in tables]
            )
            for key in keys
        }
        if not classes:
            for key in measured.keys() - logs:
                hint_at_logarithms(names[key], measured[key])
        noise = {
            key: np.concatenate([read_deviations(table, column) for table in tables])
            for key, column in noise_columns(options, keys).items()
        }
        x = np.concatenate([inputs.encode(table) for table in tables])
        block, block_codes = _read_blocks(tables, options)
        ranges = read_label_ranges(options, keys)
        runs = cls(tables, inputs, x, block_codes, block, names, measured, logs, noise, classes, ranges)
        runs._check_within_ranges()
        return runs

    def _check_within_ranges(self) -> None:
        """Raise if a result lies outside its --label-range."""
        for key, (low, high) in self.ranges.items():
            results = self.measured[key]
            outside = np.flatnonzero(self.is_labelled(key) & ((results < low) | (results > high)))
            if len(outside):
                raise UserError(f"{self.names[key]!r} is outside {low:g} to {high:g} in {self.places(outside)}.")

    # Naming things for the user

    def locate(self, run: int) -> tuple[Table, int]:
        """Return the table that a run is written in, and its row there."""
        starts = np.cumsum([0, *map(len, self.tables)])
        file = int(starts.searchsorted(run, "right")) - 1
        return self.tables[file], int(run - starts[file])

    def places(self, positions: np.ndarray) -> str:
        """Describe where the runs at these positions are written, for a message."""
        if len(self.tables) == 1:
            noun = "rows" if len(positions) > 1 else "row"
            return f"{noun} {quote_list(int(run) + 1 for run in positions)} of {self.tables[0].path}"
        located = map(self.locate, positions[:_MOST_PLACES_NAMED])
        named = ", ".join(f"row {row + 1} of {table.path}" for table, row in located)
        n_more = len(positions) - _MOST_PLACES_NAMED
        return f"{named} and {n_more:,} more" if n_more > 0 else named

    def warn_of_left_out(self, runs: np.ndarray) -> None:
        """Tell the user that the model has left out the results of the runs at the positions `runs`."""
        say(
            f"warning: The inputs cannot explain the result in {self.places(runs)}, or they hold a code such as -999, "
            "so the model leaves that out. Correct it. If the result is right, give its error with --noise."
        )

    def modelled_name(self, key: str) -> str:
        """Return what to call a response's labels."""
        return f"log({self.names[key]})" if key in self.logs else self.names[key]

    def as_typed(self, key: str, levels: Sequence[str]) -> list[str]:
        """Return some of a column's levels or classes as the user typed them, such as "TRUE" for "true"."""
        typed = typed_levels(self.tables, key)
        return [typed.get(level, level) for level in levels]

    def typed_input_levels(self) -> dict[int, list[str]]:
        """Return each categorical input's levels as they were typed, by the input's position."""
        typed = {}
        for position, levels in self.inputs.levels.items():
            # This is the table's column that the input came from. One with a `reader` holds molecules or sequences.
            column = self.inputs.sources[position]
            typed[position] = levels if column.reader else self.as_typed(column.key, levels)
        return typed

    # The data as they are modelled

    def is_labelled(self, key: str) -> np.ndarray:
        """Mark the runs that gave a result for this response, (n,)."""
        return np.isfinite(self.measured[key])

    def labels(self, key: str) -> np.ndarray:
        """Return every run's label, (n,), which is not finite if it gave no result."""
        return np.log(self.measured[key]) if key in self.logs else self.measured[key]

    def labelled_data(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and the labels of the labelled runs. Classes come as the text that was typed."""
        is_labelled = self.is_labelled(key)
        y = self.labels(key)[is_labelled]
        if self.classes:
            y = np.array(self.as_typed(key, self.classes))[y.astype(int)]
        return self.x[is_labelled], y

    def has_known_noise(self, key: str) -> bool:
        """Say whether --noise gives a standard deviation for any of this response's results."""
        return key in self.noise and bool(self.noise[key].any())

    def label_deviations(self, key: str) -> np.ndarray:
        """Return every label's known standard deviation, (n,). With --log it is the result's, divided by the result."""
        return self.noise[key] / self.measured[key] if key in self.logs else self.noise[key]

    def labelled_deviations(self, key: str) -> np.ndarray | None:
        """Return `label_deviations` for the labelled runs alone, or None if no standard deviation is known."""
        return self.label_deviations(key)[self.is_labelled(key)] if self.has_known_noise(key) else None

    def label_ranges(self) -> dict[str, tuple[float, float]]:
        """Return the `ranges` on the scale of the labels. A range that becomes (−∞, ∞) is omitted."""
        with np.errstate(divide="ignore"):
            ranges = {
                key: tuple(np.log(np.maximum(ends, 0))) if key in self.logs else ends
                for key, ends in self.ranges.items()
            }
        return {key: ends for key, ends in ranges.items() if np.isfinite(ends).any()}

    def whole_plots(self) -> np.ndarray | None:
        """Number each run's whole plot in a split-plot design, (n,), or return None if no table has any.

        A whole plot is a group of runs for which the hard-to-change factors were set once. Those in different files are
        distinct, and a run that names none is a whole plot by itself. The result is also None if the column of whole
        plots is used as an input or as the block.
        """
        is_an_input = any(column.key == WHOLE_PLOT for column in self.with_block_as_input().inputs.columns)
        if is_an_input or not any(WHOLE_PLOT in table.columns for table in self.tables):
            return None
        # `block_of_each_row` reads any column of groups, and gives NO_BLOCK for a row that names none.
        names = [
            f"{file} run {row}" if plot == NO_BLOCK else f"{file} plot {plot}"
            for file, table in enumerate(self.tables)
            for row, plot in enumerate(table.block_of_each_row(WHOLE_PLOT))
        ]
        _, plot_of_run = np.unique(names, return_inverse=True)
        return plot_of_run

    def with_block_as_input(self) -> "Runs":
        """Return the runs with their block, if they have blocks, as one more input after the others."""
        if self.block is None:
            return self
        inputs = ModelInputs((*self.inputs.columns, self.block))
        return dataclasses.replace(self, inputs=inputs, x=np.column_stack([self.x, self.block_codes]))

    def without_results(self, key: str, positions: np.ndarray) -> "Runs":
        """Return a copy in which this response's results are NaN for the runs at these positions."""
        results = self.measured[key].copy()
        results[positions] = np.nan
        return dataclasses.replace(self, measured=self.measured | {key: results})

    # Fitting

    @jlr.diagnostics.showing_progress()
    def fit(self, key: str, options: argparse.Namespace) -> FittedResponse:
        """Fit one response. If there are blocks, the block is the last input, and has a purely additive effect."""
        runs = self.with_block_as_input()
        settings = model_settings(options, runs.inputs)
        x, y = runs.labelled_data(key)
        with jlr.diagnostics.collecting(jlr.diagnostics.LabelWarning) as warnings:
            # `name_vectors` gives the entries of an embedding the names by which `fit` recognises one.
            belief = jlr.fit(
                runs.inputs.name_vectors(x),
                y,
                additive=None if self.block is None else [len(self.inputs)],
                noise=self.labelled_deviations(key),
                classes=bool(self.classes),
                **settings,
            )
        left_out = np.flatnonzero(self.is_labelled(key))[left_out_rows(warnings)]
        return FittedResponse(cast("jlr.Posterior | jlr.Process", belief), left_out)

    def block_shifts(self, key: str, options: argparse.Namespace) -> np.ndarray:
        """Fit a response to find how far each block's labels lie above those of the average block, (blocks,).

        Return zeros, with no fit, if there are no blocks, if the response is a class, or if it has under two labels.
        """
        n_blocks = self.block_codes.max() + 1
        if self.block is None or self.classes or self.is_labelled(key).sum() < 2:
            return np.zeros(n_blocks)
        # A block's shift is the same everywhere, so any one run will show it.
        in_each_block = np.column_stack([np.repeat(self.x[:1], n_blocks, axis=0), np.arange(n_blocks)])
        means = np.asarray(jlr.predict(self.fit(key, options).belief, in_each_block).mean, float)
        return means - means.mean()


def read_runs(options: argparse.Namespace, response_names: list[str]) -> Runs:
    """Read the tables of `fit` or `backtest`, which have no candidates."""
    tables = [read_table(path, options) for path in options.table]
    keys = list(dict.fromkeys(map(tables[0].find, response_names)))
    runs = Runs.of(
        tables, infer_inputs(tables, keys, options), keys, options, about_empty="they are pending, and left out"
    )
    for key in keys:
        n_labelled = runs.is_labelled(key).sum()
        if n_labelled < 2:
            paths = " and ".join(options.table)
            raise UserError(f"Expected at least 2 labelled rows in {paths}; {runs.names[key]!r} has {n_labelled}.")
    return runs


def model_settings(options: argparse.Namespace, inputs: ModelInputs) -> dict[str, Any]:
    """Return the keyword arguments that `fit` and `suggest` share."""
    # The default basis, "smooth", leaves the model to `fit`. The others are polynomials.
    if options.basis != "smooth" and (options.fill_missing or options.classify):
        raise UserError(f"--basis {options.basis} takes neither --fill-missing nor --classify. Leave --basis out.")
    return {
        "model": options.basis,
        "categorical": list(inputs.levels),
        # The default seed, 0, leaves the library to use its own fixed seed, so that fit is repeatable too.
        "key": jax.random.key(options.seed) if options.seed else None,
        "missing": "fill" if options.fill_missing else "refuse",
    }


def left_out_rows(warnings: list[Warning]) -> np.ndarray:
    """Return the distinct rows that these `LabelWarning`s name, as positions in the data that the library was given."""
    rows = [row for warning in warnings for row in cast(jlr.diagnostics.LabelWarning, warning).rows]
    return np.unique(rows).astype(int)


def _read_blocks(tables: list[Table], options: argparse.Namespace) -> tuple[InputColumn | None, np.ndarray]:
    """Return the column of blocks, or None if there are fewer than two, and each run's position among them."""
    key = block_column(tables[0], options)
    if not key:
        return None, np.zeros(sum(map(len, tables)), int)
    blocks, codes = np.unique(np.concatenate([table.block_of_each_row(key) for table in tables]), return_inverse=True)
    if len(blocks) < 2:
        return None, codes
    # The position only orders the inputs of a .npy file, so a block's does not matter.
    return InputColumn(tables[0].names[key], position=0).with_levels([blocks.tolist()]), codes

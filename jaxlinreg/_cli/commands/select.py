"""jaxlinreg select: read the tables, call `suggest`, and write the answer."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import cast

import numpy as np
import pandas as pd

import jaxlinreg as jlr

from ..data.aims import Aim
from ..data.columns import choose_inputs
from ..data.encoding import encode, infer_inputs, named_like, naming_vectors, quantities_of
from ..data.factors import Factors, keeps_rules
from ..data.pool import limits_on, review
from ..data.runs import Runs, left_out_rows, model_settings, results_in
from ..files.outputs import Outputs
from ..files.reading import read_table
from ..files.table import Table, key_of, spelling, tidy
from ..files.writing import Result, classified_columns, predicted_columns, with_results, write_picture, write_rows
from ..messages import UserError, listed, say
from ..pictures import draw_choice, draw_front
from .fit import write_report

# What becomes of past runs with no label, by whether their file is also the pool.
_FATES = {
    False: 'they count as pending, and the picks avoid them. If they failed, pass --failed ""',
    True: "since this file is the pool too, they are the candidates",
}


def run(options: argparse.Namespace, outputs: Outputs) -> None:
    aim = Aim.of(options)
    past = [read_table(path, options) for path in options.labelled]
    table, factors = _candidates(options)
    is_pool_too = bool(options.pool) and any(os.path.samefile(path, options.pool) for path in options.labelled)
    table, runs = _runs(options, aim, past, table, _FATES[is_pool_too])
    # A Space warns of these itself.
    for column in runs.inputs if past and not options.pool and factors is None else ():
        if column.levels and not column.reader and (strays := {*column.levels} - {*table.levels(column.key)[1]}):
            say(f"warning: The runs have {listed(sorted(strays))} for {column.name!r}, which --factor does not offer.")
    done = np.unique(np.nonzero([~np.isnan(runs.measured[key]) for key in aim.responses if past])[-1])
    waiting = np.setdiff1d(np.arange(0 if is_pool_too else len(runs.x)), done)
    shifts = {key: runs.shifts(key, options) for key in runs.measured if np.isfinite(runs.measured[key]).any()}
    y = {key: _in_the_average_block(runs, key, block_shifts)[done] for key, block_shifts in shifts.items()}
    settings = model_settings(options, runs.inputs) | {"learn_by": options.criterion}
    is_allowed = np.concatenate([np.ones(0, bool), *(keeps_rules(own, options, table) for own in past if aim.sought)])
    settings |= _goal(aim, runs, past, list(y), is_allowed) if y or not options.earlier else {}
    if noisy := [key for key in y if runs.known_noise(key) is not None]:
        settings["noise"] = {key: runs.deviations(key)[done] for key in noisy}
    if ranges := {key: own for key, own in runs.modelled_ranges().items() if key in y}:
        settings["label_range"] = ranges
    if options.find:
        settings["aim"] = _class_to_find(options, runs)
    if options.earlier:
        settings |= {} if y else {"aim": {key: own for key, own in aim.aims.items() if isinstance(own, str)}}
        y = y or {key: np.full(len(done), np.nan) for key in aim.responses}
        settings["earlier"] = [_earlier_task(path, runs, list(y), factors, options) for path in options.earlier]
    y = y or {"": np.full(len(done), np.nan)}  # with no label, any run that was made has failed
    # Classes go by their positions, since a name such as "learn" would be taken for an aim.
    labels = pd.Categorical(runs.measured[aim.responses[0]][done].astype(int)) if runs.classes else y

    if factors is None:
        x = encode(table, runs.inputs)
        made = runs.x
        limits = limits_on(table, x, runs, np.union1d(done, waiting), options)
        # The columns' names are read from the finished runs, or from the pool if there are none.
        finished = naming_vectors(runs.inputs, made[done])
        pool = x if len(done) else naming_vectors(runs.inputs, x)
        with jlr.diagnostics.collecting(jlr.diagnostics.OutlierWarning) as outliers, _telling_left_out(runs, done):
            new = jlr.suggest(finished, labels, pool, options.k, pending=made[waiting], **limits, **settings)
        rows = np.asarray(new.indices)
        review(rows, limits.get("cost"), outliers if options.pool and not options.skip_outliers else [])
    else:
        made = factors.settings_in(past)
        # A hundredth of a range is about what a laboratory can set, unless that leaves too few runs.
        resolution = min(0.01, (4 * (options.k + len(made))) ** (-1 / len(factors.ranges)))
        settings |= {"categorical": None, "missing": "refuse"}
        with _telling_left_out(runs, done):
            space = factors.space(resolution)
            new = jlr.suggest(made[done], labels, space, options.k, pending=made[waiting], **settings)
        table = factors.table(new.x)
        rows = np.arange(len(table))
        x = encode(table, runs.inputs)

    answer = {}
    if new.best is not None:
        best = (
            np.asarray(new.best.x)[None]
            if factors is None
            else encode(factors.table([cast(dict, new.best.x)]), runs.inputs)
        )
        # Of its replicates, the first is named. An empty cell matches only another.
        gaps = np.nan_to_num(runs.x[done], nan=-1e30) - np.nan_to_num(best.astype(float), nan=-1e30)
        same = done[np.abs(gaps).sum(1).argmin()]
        answer = aim.answer(new, past, runs, same) if is_allowed[same] else {}
    for line in (*(f"{topic}: {text}" for topic, text in answer.items()), *new.strategy.remarks):
        say(line)
    for path, trust in zip(options.earlier, new.strategy.trust, strict=False):
        say(f"Trust in {path}, from -1 to 1: {trust:z.2f}")
    if options.report:
        fits = {key: runs.fitted(key, options) for key in shifts}
        write_report(options, outputs, runs, fits, answer, "The runs so far")

    blocks = np.full(len(rows), -1) if runs.block is None else runs.block.codes_in(table)[rows]
    if runs.classes:
        results = classified_columns(jlr.classify(new.belief, x[rows] if factors is None else new.x))
        names = np.array(runs.as_typed(aim.responses[0], runs.classes))
        results["prediction"] = Result(names[results["prediction"].values])
    else:
        results = _results(new, runs, shifts, blocks, bool(settings.get("require")))
    if len(aim.sought) > 1 and "aim" in settings:
        write_picture(outputs, options.plot, lambda ax: draw_front(ax, aim, runs, results))
    else:
        write_picture(outputs, options.plot, lambda ax: draw_choice(ax, runs.inputs, x, rows, runs.x if past else None))
    quantities = {*quantities_of(runs.inputs), *runs.measured, key_of(options.cost or "\0")}
    write_rows(outputs, options.output, with_results(table, rows, results, quantities, numbered=bool(options.pool)))


@contextlib.contextmanager
def _telling_left_out(runs: Runs, done: np.ndarray) -> Iterator[None]:
    with jlr.diagnostics.collecting(jlr.diagnostics.LabelWarning) as warnings:
        yield
    if warnings:
        runs.tell_left_out(done[left_out_rows(warnings)])


def _in_the_average_block(runs: Runs, key: str, block_shifts: np.ndarray) -> np.ndarray:
    """Return the labels less their blocks' shifts, but within the range that is possible. A failure stays one."""
    labels = runs.y(key) - block_shifts[runs.blocks]
    low, high = runs.modelled_ranges().get(key, (-np.inf, np.inf))
    return np.where(np.isfinite(labels), labels.clip(low, high), labels)


def _class_to_find(options: argparse.Namespace, runs: Runs) -> int:
    """Return its position among the classes."""
    wanted = tidy(options.find)
    level = spelling(wanted, runs.tables[0].plain_number(wanted)) if runs.classes else None
    if level not in runs.classes:
        names = runs.as_typed(key_of(options.classify or ""), runs.classes)
        raise UserError(f"--find needs --classify and one of its classes, which are: {listed(names)}.")
    return runs.classes.index(level)


def _earlier_task(
    path: str, runs: Runs, keys: list[str], factors: Factors | None, options: argparse.Namespace
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Its finished runs, with the same inputs and results as this task's."""
    if not keys or options.classify:
        raise UserError("--earlier needs a measured quantity. Name it with --maximize, --minimize or --target.")
    table = read_table(path, options)
    results = {key: results_in(table, key, False, [], options, "they are left out") for key in keys}
    is_done = ~np.isnan(np.array(list(results.values()))).all(0)
    x = encode(table, runs.inputs) if factors is None else factors.settings_in([table])
    return x[is_done], {key: values[is_done] for key, values in results.items()}


def _candidates(options: argparse.Namespace) -> tuple[Table, Factors | None]:
    """The pool, or else the factors and their outline. What needs rows, such as a cost, gets the factors' grid."""
    if options.pool:
        return read_table(options.pool, options), None
    if not (options.factor or options.mixture):
        raise UserError("Give the candidates with --pool, --factor or --mixture.")
    factors = Factors(options)
    needs_rows = options.cost or options.budget is not None or options.per or options.at_most or options.repeats
    return (factors.grid(), None) if needs_rows or not factors.ranges else (factors.outline, factors)


def _runs(options: argparse.Namespace, aim: Aim, past: list[Table], table: Table, fate: str) -> tuple[Table, Runs]:
    if not past:
        inputs = infer_inputs([table], aim.responses, options)
        return table, Runs([], inputs, np.zeros((0, len(inputs))), {}, {}, set(), None, np.zeros(0, int))
    keys = [past[0].find(key) for key in aim.responses]
    if table.array is not None:
        table = named_like(table, [past[0].names[key] for key in choose_inputs(past, keys, options)])
    return table, Runs.of(past, infer_inputs([*past, table], keys, options), keys, options, fate)


def _goal(aim: Aim, runs: Runs, past: list[Table], labelled: list[str], is_allowed: np.ndarray) -> dict[str, object]:
    """A search's aim and require, or nothing, to learn."""
    if not labelled:
        say("With no labelled runs the picks spread over the candidates, and there are no predictions.")
    elif runs.classes:
        return {"aim": "classify"}
    elif aim.sought and len(labelled) < len(aim.responses):
        say("warning: Some response has no label yet, so the picks are chosen to learn, and not yet to search.")
    elif aim.sought:
        aim.tell_best(past, runs, is_allowed)
        modelled = aim.in_logs(runs)
        return {"aim": modelled.aims, "require": modelled.limits}
    return {}


def _results(
    new: "jlr.Suggestion", runs: Runs, shifts: dict[str, np.ndarray], blocks: np.ndarray, has_limits: bool
) -> dict[str, Result]:
    """For picks in these blocks, where −1 is the average one."""
    results: dict[str, Result] = {}
    for number, key in enumerate(runs.names or [""]):
        interval = np.full((3, len(blocks)), np.nan)
        if key in shifts:
            output = list(shifts).index(key)
            interval = np.array([new.prediction, new.low, new.high])[..., output] + np.append(shifts[key], 0)[blocks]
        suffix = f"_{runs.names[key]}" if number else ""
        results |= predicted_columns(interval, key in runs.logs, runs.modelled_ranges().get(key), suffix)
    chance = {"chance": Result(new.chance)} if has_limits else {}
    return results | chance | {"score": Result(new.scores)}

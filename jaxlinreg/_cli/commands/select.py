"""jaxlinreg select: from past runs and candidates to the next runs."""

import argparse
import dataclasses
import os
from typing import Any

import numpy as np

import jaxlinreg as jlr

from ..aims import Aim, column_of
from ..columns import choose_inputs
from ..encoding import Input, encode, infer_inputs, named_like, require_finite
from ..factors import Factors, allowed, mixture_of
from ..messages import UserError, listed, say
from ..pictures import draw_choice
from ..predictions import predicted_columns
from ..reading import read_table
from ..recipe import Recipe, criterion_named, sample_of
from ..runs import Response, already_run, responses_of
from ..table import Table, key_of
from ..waiting import note_progress
from ..writing import Result, check_destinations, with_results, write_picture, write_rows

STREAMED_BYTES = 2**27


def run(options: argparse.Namespace) -> None:
    check_destinations(options, options.pool, *options.labelled)
    aim, past = Aim.of(options), [read_table(path, options) for path in options.labelled]
    table, inputs, responses = _read(options, aim, past)
    require_finite(table, pool := encode(table, inputs))
    first = responses.get(aim.targets[0]) if responses else None
    made = np.zeros((0, len(inputs))) if first is None else np.concatenate([first.x, first.pending])
    numbers = _numeric(inputs, pool)
    outliers = jlr.diagnostics.outliers(numbers) if options.skip_outliers else None
    mask, cost = _eligible(options, table, pool, made, outliers), _costs(options, table)

    recipe = Recipe.of(options, inputs, sample_of(pool), [key_of(name) for name in mixture_of(options)[0]])
    fitted = {key: (own, recipe.fitted(own, pool)) for key, own in responses.items() if len(own.y)}
    picker = _Picker(options, pool, options.pool and pool is table.array and pool.nbytes > STREAMED_BYTES, mask, cost)
    if aim.sign and set(fitted) == set(aim.responses):
        aim.tell_best(past, [column.key for column in inputs])
        search = aim.improvement(past, fitted)
        picker.pick("expected improvement", search, *fitted[aim.targets[0]][::-1], options.k)
    else:
        search, name = None, options.criterion or ("variance" if picker.streamed else "i-optimal")
        if not fitted:
            say("With no labelled runs the picks spread over the candidates, and there are no predictions.")
        elif aim.sign:
            say("warning: Some response has no label yet, so the picks are chosen to learn, and not yet to search.")
        goals: list[Any] = [fitted[key][::-1] for key in aim.targets if key in fitted] or [(None, first)]
        for (posterior, response), share in zip(goals, np.array_split(range(options.k), len(goals)), strict=True):
            criterion = criterion_named(name, made[:0] if response is None else response.x)
            if name == "i-optimal" and outliers is not None:
                criterion = jlr.criteria.IOptimal(sample_of(pool)[~sample_of(outliers).astype(bool)])
            picker.pick(
                f"the {name} criterion", criterion, recipe.for_picking(posterior, response, pool), response, len(share)
            )
    rows, picked = np.array(picker.rows, int), np.asarray(pool[picker.rows], float)
    if cost is not None:
        say(f"The {len(rows):,} picks cost {cost[rows].sum():.10g} in all.")
    if outliers is None and options.pool:
        _warn_of_outliers(numbers, rows)

    results: dict[str, Result] = {}
    for number, key in enumerate(responses or [""]):
        response, posterior = fitted.get(key, (responses.get(key), None))
        suffix = f"_{response.name}" if number and response else ""
        results |= predicted_columns(posterior, picked, response is not None and response.log, suffix)
    if search is not None and search.requiring and len(rows):
        results["chance"] = Result(np.exp(sum(np.asarray(limit.log_chance(picked)) for limit in search.requiring)))
    write_picture(options.plot, lambda ax: draw_choice(ax, inputs, pool, rows, made if len(made) else None))
    results["score"] = Result(np.array(picker.scores))
    write_rows(options.output, with_results(table, rows, results, numbered=bool(options.pool)))


def _read(options: argparse.Namespace, aim: Aim, past: list[Table]) -> tuple[Table, list[Input], dict[str, Response]]:
    if options.pool:
        table = read_table(options.pool, options)
    elif options.factor or options.mixture:
        factors, best = Factors(options), aim.ranked(past)[0][:5] if aim.sign and past else np.zeros(0, int)
        ranges = [factors.keys[j] for j in factors.ranges] if len(best) else []
        table = factors.scattered({key: column_of(past, key)[best] for key in ranges})
    else:
        raise UserError("Give the candidates with --pool, --factor or --mixture.")
    if not past:
        return table, infer_inputs([table], aim.responses, options), {}
    keys = [past[0].find(key) for key in aim.responses]
    if table.array is not None:
        table = named_like(table, [past[0].names[key] for key in choose_inputs(past, keys, options)])
    inputs = infer_inputs([*past, table], keys, options)
    if options.pool and any(os.path.samefile(path, options.pool) for path in options.labelled):
        found = responses_of(past, inputs, keys, options, "since this file is the pool too, they are the candidates")
        found = [dataclasses.replace(response, pending=response.pending[:0]) for response in found]
    else:
        found = responses_of(past, inputs, keys, options, "they count as pending, and the picks avoid them")
    return table, inputs, dict(zip(keys, found, strict=True))


def _numeric(inputs: list[Input], pool: np.ndarray) -> np.ndarray:
    numeric = [column.levels is None for column in inputs]
    return pool if all(numeric) else pool[:, numeric] if any(numeric) else np.zeros((len(pool), 1))


def _eligible(
    options: argparse.Namespace, table: Table, pool: np.ndarray, made: np.ndarray, outliers: np.ndarray | None
) -> np.ndarray:
    mask = allowed(table, options)
    if not options.repeats and (repeats := mask & already_run(pool, made)).any():
        say(f"Skipping {repeats.sum():,} candidates that are already run or pending, to within rounding.")
        mask &= ~repeats
    if outliers is not None:
        say(f"Skipping {(mask & outliers).sum():,} outliers.")
        mask &= ~outliers
    if mask.sum() < (1 if options.repeats or options.budget is not None else options.k):
        raise UserError(
            f"Asked for {options.k:,} picks, but only {mask.sum():,} of the {len(pool):,} candidates are eligible. "
            "Lower -k, or pass --repeats to allow runs that are made, pending or picked."
        )
    return mask


def _costs(options: argparse.Namespace, table: Table) -> np.ndarray | None:
    if options.cost is None:
        if options.budget is not None:
            raise UserError("--budget needs --cost, the column that says what each candidate costs.")
        return None
    cost = table.numbers(key := table.find(options.cost), may_be_levels=False)
    if (cost <= 0).any():
        raise UserError(f"{table.place(int(cost.argmin()), key)}: expected a cost above zero; got {cost.min():g}.")
    if options.budget is not None and not cost.min() <= options.budget:
        raise UserError(f"The budget is {options.budget:g}, and the cheapest candidate costs {cost.min():g}.")
    return cost


@dataclasses.dataclass
class _Picker:
    """Picks for one response after another, each knowing of the picks and the spending before."""

    options: argparse.Namespace
    pool: np.ndarray
    streamed: bool
    mask: np.ndarray
    cost: np.ndarray | None
    rows: list[int] = dataclasses.field(default_factory=list)
    scores: list[float] = dataclasses.field(default_factory=list)

    def pick(
        self, name: str, criterion: "jlr.criteria.Criterion", belief: "jlr.Posterior", response: Response | None, k: int
    ) -> None:
        say(f"Picking {k:,} of {self.mask.sum():,} candidates by {name}{', from disk' * bool(self.streamed)}.")
        note_progress("Picking")
        pending = np.concatenate([self.pool[self.rows], *([] if response is None else [response.pending])], dtype=float)
        settings: dict[str, Any] = {
            "criterion": criterion,
            "pending": pending,
            "mask": self.mask.copy(),
            "cost": self.cost,
        }
        if self.cost is not None and self.options.budget is not None:
            settings["budget"] = max(self.options.budget - self.cost[self.rows].sum(), 0.0)
        if self.streamed:
            selection = jlr.stream.select(
                belief, self.pool, k, replace=self.options.repeats, progress=_note, **settings
            )
        else:
            selection = jlr.select(belief, np.asarray(self.pool, float), k, replace=self.options.repeats, **settings)
        self.rows += np.asarray(selection.indices).tolist()
        self.scores += np.asarray(selection.scores).tolist()
        self.mask[self.rows] = self.options.repeats


def _note(progress: "jlr.stream.Progress") -> None:
    note_progress(f"Pass {progress.passes}, row {progress.rows:,}; {progress.picks:,} of {progress.k:,} picks")


def _warn_of_outliers(numbers: np.ndarray, rows: np.ndarray) -> None:
    whole = len(sample := sample_of(numbers)) == len(numbers)
    flags = jlr.diagnostics.outliers(sample if whole else np.concatenate([sample, numbers[rows]]))
    if (far := flags[rows] if whole else flags[len(sample) :]).any():
        say(
            f"warning: {far.sum()} of the {len(rows)} picks are outliers, far from the other candidates: rows "
            f"{listed((rows[far] + 1).tolist())}. Check them, or pass --skip-outliers."
        )

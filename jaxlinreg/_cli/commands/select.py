"""jaxlinreg select: from past runs and candidates to the next runs."""

import argparse
import os
from typing import Any

import numpy as np

import jaxlinreg as jlr

from .. import recipe
from ..columns import choose_inputs
from ..compilation import prefer_quick_compilation
from ..encoding import Input, encode, infer_inputs, named_like, require_finite
from ..messages import UserError, listed, say
from ..pictures import draw_choice
from ..reading import read_table
from ..runs import Runs, already_run, runs_of
from ..table import Table, key_of
from ..writing import check_destinations, with_results, write_picture, write_rows

STREAMED_BYTES = 2**27
# Below this share of the labels' variance, the fit has found no signal.
_FAINT = 0.01


def run(options: argparse.Namespace) -> None:
    check_destinations(options, options.pool, options.labelled)
    table, inputs, runs = _read(options)
    pool = encode(table, inputs)
    require_finite(table, pool)
    past = np.concatenate([runs.x, runs.pending])
    outliers = jlr.diagnostics.outliers(pool) if options.skip_outliers else None
    mask = _eligible(options, pool, past, outliers)
    prefer_quick_compilation(len(pool) + len(past), pool.shape[1])

    sample = recipe.sample_of(pool)
    ordinary = sample[~jlr.diagnostics.outliers(sample)]
    basis = recipe.make_basis(options.basis, inputs, np.concatenate([runs.x, ordinary]), options.seed)
    posterior = recipe.fitted(basis, inputs, runs.x, runs.y) if len(runs.y) else None
    selection = _select(options, _belief(basis, posterior, runs), pool, runs, mask, pool is table.array, ordinary)
    rows = np.asarray(selection.indices)

    if outliers is None:
        whole = len(sample) == len(pool)
        flags = jlr.diagnostics.outliers(sample if whole else np.concatenate([sample, pool[rows]]))
        if (far := flags[rows] if whole else flags[len(sample) :]).any():
            say(
                f"warning: {far.sum()} of the {len(rows)} picks are outliers, far from the other candidates: rows "
                f"{listed((rows[far] + 1).tolist())}. Check them, or pass --skip-outliers."
            )
    mean = deviation = np.full(len(rows), np.nan)
    if posterior is not None:
        prediction = jlr.predict(posterior, np.asarray(pool[rows], float))
        mean, deviation = np.asarray(prediction.mean, float) + runs.y.mean(), np.sqrt(np.asarray(prediction.variance))
    write_picture(options.plot, lambda ax: draw_choice(ax, inputs, pool, rows, past if len(past) else None))
    results = {"prediction": mean, "std": deviation, "score": np.asarray(selection.scores)}
    write_rows(options.output, with_results(table, rows, results))


def _read(options: argparse.Namespace) -> tuple[Table, list[Input], Runs]:
    if options.labelled is not None and options.target is None:
        raise UserError("Name the measured column of --labelled with --target.")
    table = read_table(options.pool, options)
    if options.labelled is None:
        inputs = infer_inputs([table], options.target and key_of(options.target), options)
        nothing = np.zeros((0, sum(column.width for column in inputs)))
        say("With no labelled runs the picks spread over the candidates, and there are no predictions.")
        return table, inputs, Runs(nothing, np.zeros(0), nothing)
    past = read_table(options.labelled, options)
    target = past.find(options.target)
    if table.array is not None:
        table = named_like(table, [past.names[key] for key in choose_inputs([past], target, options)])
    inputs = infer_inputs([past, table], target, options)
    if os.path.samefile(options.labelled, options.pool):
        runs = runs_of(past, inputs, target, "since this file is the pool too, they are the candidates")
        return table, inputs, Runs(runs.x, runs.y, runs.pending[:0])
    return table, inputs, runs_of(past, inputs, target, "they count as pending, and the picks avoid them")


def _eligible(
    options: argparse.Namespace, pool: np.ndarray, past: np.ndarray, outliers: np.ndarray | None
) -> np.ndarray:
    mask = np.ones(len(pool), bool) if options.repeats else ~already_run(pool, past)
    if n_run := len(pool) - mask.sum():
        say(f"Skipping {n_run:,} candidates that are already run or pending.")
    if outliers is not None:
        say(f"Skipping {(mask & outliers).sum():,} outliers.")
        mask &= ~outliers
    if mask.sum() < (1 if options.repeats else options.k):
        raise UserError(
            f"Asked for {options.k:,} picks, but only {mask.sum():,} of the {len(pool):,} candidates are eligible. "
            "Lower -k, or pass --repeats to allow runs that are made, pending or picked."
        )
    return mask


def _belief(basis: Any, posterior: "jlr.Posterior | None", runs: Runs) -> Any:
    """A model that sees only noise expects to learn nothing, and would pick one kind of run over and over."""
    model = recipe.untuned(basis, runs.y)
    if posterior is None:
        return model
    if 1 / float(posterior.model.alpha) > _FAINT / float(model.alpha):
        return posterior
    say("warning: The labels so far look like noise, so the picks use the default settings, which spread them out.")
    return jlr.condition(model, runs.x, runs.y - runs.y.mean())


def _select(
    options: argparse.Namespace,
    belief: Any,
    pool: np.ndarray,
    runs: Runs,
    mask: np.ndarray,
    on_disk: bool,
    ordinary: np.ndarray,
) -> "jlr.Selection":
    streamed = on_disk and pool.nbytes > STREAMED_BYTES
    name = options.criterion or ("variance" if streamed else "i-optimal")
    say(f"Picking {options.k:,} of {mask.sum():,} candidates by the {name} criterion{', from disk' * streamed}.")
    criterion = recipe.criterion_named(name, runs.x)
    if name == "i-optimal" and options.skip_outliers:
        criterion = jlr.criteria.IOptimal(ordinary)
    settings = {"criterion": criterion, "pending": runs.pending, "mask": mask, "replace": options.repeats}
    if not streamed:
        return jlr.select(belief, np.asarray(pool, float), options.k, **settings)
    if isinstance(belief, jlr.Model):  # a posterior carries the precision, which a model takes from the pool
        belief = jlr.condition(belief, ordinary[:2], np.zeros(len(ordinary[:2])), sample_weight=0)
    return jlr.stream.select(belief, pool, options.k, progress=True, **settings)

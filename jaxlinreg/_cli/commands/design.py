"""jaxlinreg design: runs that best determine a polynomial model."""

import argparse

import jax
import numpy as np

import jaxlinreg as jlr

from ..arguments import POLYNOMIALS
from ..encoding import MAX_ENCODED_CELLS, Input, encode, infer_inputs, levels_of, require_finite
from ..factors import Factors, allowed, mixture_of
from ..messages import UserError, listed, say
from ..pictures import draw_choice
from ..reading import read_table
from ..recipe import Recipe, criterion_named, mixture_in
from ..runs import already_run
from ..table import key_of
from ..waiting import note_progress
from ..writing import Number, beside, check_destinations, own_cells, write_picture, write_rows

MAX_TERMS = 2000


def run(options: argparse.Namespace) -> None:
    check_destinations(options, options.candidates, options.existing)
    if not (options.candidates or options.factor or options.mixture):
        raise UserError("Give the possible runs with --factor, --mixture or --candidates.")
    made = read_table(options.existing, options) if options.existing else None
    table = read_table(options.candidates, options) if options.candidates else Factors(options).grid()
    inputs = infer_inputs([table] if made is None else [table, made], [], options)
    require_finite(table, x := encode(table, inputs))
    x = np.asarray(x, float)
    existing = np.zeros((0, x.shape[1])) if made is None else np.asarray(encode(made, inputs), float)
    _check_levels_are_offered(inputs, x, existing)
    free = allowed(table, options) & ~already_run(x, existing[: None if options.no_repeats else 0])
    centres, n = _centres(inputs, x, np.flatnonzero(free), options.center_points), options.n - options.center_points
    if n < options.blocks:
        raise UserError(
            f"-n {options.n} is too few for {options.center_points} centre points and {options.blocks} blocks."
        )
    free[centres[: None if options.no_repeats else 0]] = False
    if options.no_repeats and n > free.sum():
        raise UserError(f"Asked for {n} runs with --no-repeats, but there are only {free.sum()} new candidates.")

    # In blocks the centre points are shared out afterwards, so they cannot count as already run.
    known = np.concatenate([existing, x[centres[: None if options.blocks == 1 else 0]]])
    shifts = options.blocks - (made is None) if options.blocks > 1 else 0
    basis, features = _richest_model(options, inputs, np.concatenate([x[free], known]), n + len(known) - shifts)
    note_progress("Searching for the design")
    design = jlr.design.exact(
        jlr.basis.Identity(),
        features[: free.sum()],
        n,
        criterion=criterion_named(options.criterion),
        existing=features[free.sum() :],
        replace=not options.no_repeats,
        key=jax.random.key(options.seed) if options.seed else None,
        blocks=options.blocks,
    )
    say(
        f"{options.n} runs{f', {len(centres)} of them centre points,' * bool(len(centres))} for the {basis} model "
        f"({features.shape[1]} terms), in random order{f' inside {options.blocks} blocks' * bool(shifts)}. Their "
        f"{options.criterion[0].upper()}-efficiency is at least {float(design.efficiency_bound):.1%} of the best "
        f"possible on these {free.sum():,} candidates."
    )
    rows = np.concatenate([np.flatnonzero(free)[np.asarray(design.indices)], centres])
    blocks = np.concatenate([design.blocks, (n + np.arange(len(centres))) % options.blocks])
    order = np.random.RandomState(options.seed).permutation(len(rows))
    order = order[blocks[order].argsort(kind="stable")]
    write_picture(options.plot, lambda ax: draw_choice(ax, inputs, x, rows[order], existing if len(existing) else None))
    ours = {
        name: values
        for name, values, wanted in (("row", rows, options.candidates), ("block", blocks, shifts))
        if wanted
    }
    lines = ([*(Number(values[i] + 1) for values in ours.values()), *own_cells(table, rows[i])] for i in order)
    write_rows(options.output, [[*beside(table, *ours), *table.names.values()], *lines])


def _check_levels_are_offered(inputs: list[Input], x: np.ndarray, existing: np.ndarray) -> None:
    """A level that only the existing runs have is often a misspelling."""
    for j, levels in levels_of(inputs).items():
        for code in np.setdiff1d(existing[:, j], x[:, j]):
            say(
                f"warning: The existing runs have {levels[int(code)]!r} for {inputs[j].name!r}, which no candidate has."
            )


def _centres(inputs: list[Input], x: np.ndarray, free: np.ndarray, count: int) -> np.ndarray:
    """The candidates nearest the middle of the numeric inputs. They take the categories' levels in turn."""
    numeric = [j for j, column in enumerate(inputs) if column.levels is None and np.ptp(x[free, j] if len(free) else 0)]
    if count and not numeric:
        raise UserError("--center-points needs a numeric factor: categories have no centre.")
    if not count:
        return free[:0]
    values = x[free][:, numeric]
    unit = (values - values.min(0)) / np.ptp(values, axis=0)
    # Where limits or a mixture cut the box, its middle may be on the edge or outside.
    middle = 0.5 if np.abs(unit.mean(0) - 0.5).max() < 0.05 else unit.mean(0)
    distance = np.square(unit - middle).sum(1)
    if distance.min() > 0.05 * len(numeric):
        say("warning: No candidate is near the middle of the ranges, so the centre points are the nearest there are.")
    nearest = free[distance <= distance.min() + 1e-12]
    return np.resize(nearest[(x[nearest][:, numeric] == x[nearest[0], numeric]).all(1)], count)


def _richest_model(
    options: argparse.Namespace, inputs: list[Input], x: np.ndarray, n_runs: int
) -> tuple[str, np.ndarray]:
    mixture = mixture_in(inputs, x, [key_of(name) for name in mixture_of(options)[0]])
    for basis in [options.basis] if options.basis else POLYNOMIALS:
        n_terms, features = _independent_terms(Recipe(basis, inputs, mixture, 0), x, n_runs)
        if features is not None:
            return basis, features
        if not options.basis and basis != POLYNOMIALS[-1]:
            say(f"{n_runs} runs are too few for the {basis} model, which has {n_terms:,} terms.")
    otherwise = "" if basis == POLYNOMIALS[-1] else ", or choose a smaller --basis"
    raise UserError(
        f"{n_runs} runs{' beyond those that the blocks use' * (options.blocks > 1)} cannot determine the {n_terms:,} "
        f"terms of the {basis} model. Ask for at least -n {options.n + n_terms - n_runs}{otherwise}."
    )


def _independent_terms(recipe: Recipe, x: np.ndarray, n_runs: int) -> tuple[int, np.ndarray | None]:
    """The number of terms, and their values at x unless there are more terms than runs."""
    widths = np.array([len(column.levels or "ab") - 1 for column in recipe.inputs])
    products = int(widths.sum() ** 2 - widths @ widths) // 2
    if recipe.basis != "linear" and products > max(4 * MAX_TERMS, n_runs):  # perhaps too many for a basis
        return products + int(widths.sum()) + 1, None
    size = (terms := recipe.terms(x)).size()
    if size > 2 * n_runs + 10 or (size > n_runs and size * len(x) > MAX_ENCODED_CELLS):
        return size, None
    if size > MAX_TERMS or size * len(x) > MAX_ENCODED_CELLS:
        raise UserError(
            f"The {recipe.basis} model has {size:,} terms on {len(x):,} candidates; the limits are {MAX_TERMS:,} terms "
            f"and {MAX_ENCODED_CELLS:,} numbers. Choose a smaller --basis, or fewer candidates."
        )
    matrix, kept = terms.matrix(x), terms.independent(x)
    if kept.sum() > n_runs:
        return int(kept.sum()), None
    if not kept.all():
        aliased = listed(terms.labels()[term] for term in np.unique(terms.term_of_each_feature()[~kept]))
        say(f"warning: These candidates cannot tell {aliased} from the terms before, so the model leaves that out.")
    return int(kept.sum()), matrix[:, kept]

"""jaxlinreg design: runs that best determine a polynomial model."""

import argparse
import itertools

import jax
import numpy as np

import jaxlinreg as jlr

from .. import recipe
from ..arguments import POLYNOMIALS
from ..compilation import prefer_quick_compilation
from ..encoding import Input, encode, infer_inputs, require_finite
from ..factors import factor_table, model_matrix
from ..messages import UserError, say
from ..pictures import draw_choice
from ..reading import read_table
from ..runs import already_run
from ..writing import check_destinations, own_cells, with_results, write_picture, write_rows


def run(options: argparse.Namespace) -> None:
    check_destinations(options, options.candidates, options.existing)
    made = read_table(options.existing, options) if options.existing else None
    if options.candidates:
        table = read_table(options.candidates, options)
    else:
        table, categorical = factor_table(options.factor, options.seed)
        options.columns, options.categorical = list(table.names.values()), options.categorical + categorical
    inputs = infer_inputs([table] if made is None else [table, made], None, options)
    x = encode(table, inputs)
    require_finite(table, x)
    existing = np.zeros((0, x.shape[1])) if made is None else np.asarray(encode(made, inputs), float)
    _check_levels_are_offered(inputs, x, existing)
    free = np.flatnonzero(~already_run(x, existing[: None if options.no_repeats else 0]))
    if options.no_repeats and options.n > len(free):
        raise UserError(f"Asked for {options.n} runs with --no-repeats, but there are only {len(free)} new candidates.")

    basis, features = _richest_model(options, inputs, np.concatenate([x, existing], dtype=float), len(existing))
    prefer_quick_compilation(len(x) * options.n, features.shape[1])
    design = jlr.design.exact(
        jlr.basis.Identity(),
        features[free],
        options.n,
        criterion=recipe.criterion_named(options.criterion),
        existing=features[len(x) :],
        replace=not options.no_repeats,
        key=jax.random.key(options.seed),
    )
    say(
        f"{options.n} runs for the {basis} model ({features.shape[1]} terms), in random order. Their "
        f"{options.criterion[0].upper()}-efficiency is at least {float(design.efficiency_bound):.1%} of the best "
        f"possible on these {len(free):,} candidates."
    )
    rows = np.random.RandomState(options.seed).permutation(free[np.asarray(design.indices)])
    write_picture(options.plot, lambda ax: draw_choice(ax, inputs, x, rows, existing if len(existing) else None))
    if options.candidates:
        write_rows(options.output, with_results(table, rows, {}))
    else:
        write_rows(options.output, [list(table.names.values()), *(own_cells(table, row) for row in rows)])


def _check_levels_are_offered(inputs: list[Input], x: np.ndarray, existing: np.ndarray) -> None:
    """A level that only the existing runs have is often a misspelling."""
    levels = [(column.name, level) for column in inputs for level in column.levels or [""]]
    for name, level in itertools.compress(levels, np.asarray(existing.any(0) & ~x.any(0)).tolist()):
        if level:
            say(f"warning: The existing runs have {level!r} for {name!r}, which no candidate has.")


def _richest_model(
    options: argparse.Namespace, inputs: list[Input], x: np.ndarray, n_existing: int
) -> tuple[str, np.ndarray]:
    n_runs = options.n + n_existing
    for basis in [options.basis] if options.basis else POLYNOMIALS:
        n_terms, features = model_matrix(basis, inputs, x, n_runs)
        if features is not None:
            return basis, features
        if not options.basis and basis != POLYNOMIALS[-1]:
            say(f"{n_runs} runs are too few for the {basis} model, which has {n_terms:,} terms.")
    otherwise = "" if basis == POLYNOMIALS[-1] else ", or choose a smaller --basis"
    raise UserError(
        f"{n_runs} runs cannot determine the {n_terms:,} terms of the {basis} model. "
        f"Ask for at least -n {n_terms - n_existing}{otherwise}."
    )

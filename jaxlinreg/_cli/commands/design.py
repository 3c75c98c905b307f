"""jaxlinreg design: runs that best determine a polynomial model."""

import argparse

import jax
import numpy as np

import jaxlinreg as jlr

from ..data.columns import BLOCK, WHOLE_PLOT, named
from ..data.encoding import encode, infer_inputs, levels_of, quantities_of
from ..data.factors import Factors, allowed, read_mixture
from ..data.runs import CRITERIA
from ..files.outputs import Outputs
from ..files.reading import read_table
from ..files.writing import Number, beside, own_cells, write_picture, write_rows
from ..messages import UserError, say
from ..pictures import draw_choice


def run(options: argparse.Namespace, outputs: Outputs) -> None:
    if not (options.candidates or options.factor or options.mixture):
        raise UserError("Give the possible runs with --factor, --mixture or --candidates.")
    made = [read_table(options.existing, options)] if options.existing else []
    table = read_table(options.candidates, options) if options.candidates else Factors(options).grid()
    inputs = infer_inputs([table, *made], [], options)
    x = encode(table, inputs)
    existing = encode(made[0], inputs) if made else x[:0]
    for j, levels in levels_of(inputs).items():
        for code in np.setdiff1d(existing[:, j], x[:, j]):  # often a misspelling
            say(f"warning: The existing runs have {levels[int(code)]!r} for {inputs[j].name!r}, and no candidate has.")

    hard = named(options.hard_to_change, [table])
    mixtures = [named(read_mixture(rule)[0], [table]) for rule in options.mixture]
    implied = _implied_components(mixtures, hard)
    kept = [j for j, column in enumerate(inputs) if column.key not in implied]
    modelled = [inputs[j] for j in kept]

    def positions(keys: list[str]) -> list[int]:
        return [j for j, column in enumerate(modelled) if column.key in keys]

    free = np.flatnonzero(allowed(table, options))
    plan = jlr.design.plan(
        x[free][:, kept],
        options.n,
        model=options.basis,
        names=[column.label for column in modelled],
        levels=levels_of(modelled),
        mixture=(positions(mixtures[0]) or None) if mixtures else None,
        criterion=CRITERIA[options.criterion](),
        existing=existing[:, kept],
        replace=not options.no_repeats,
        center_points=options.center_points,
        blocks=options.blocks,
        hard=positions(hard),
        plots=options.whole_plots,
        key=jax.random.key(options.seed) if options.seed else None,
    )
    heading = WHOLE_PLOT if options.hard_to_change else BLOCK
    groups = {heading: plan.groups} if plan.groups.any() else {}
    inside = f" inside {plan.groups.max() + 1} {heading.replace('_', ' ')}s" * bool(groups)
    say(f"{options.n} runs for the {plan.model} model ({plan.n_terms} terms), in random order{inside}.")
    if plan.efficiency_bound is None:
        say(f"Taking the plots to vary as much as the runs inside one, D = {plan.value:.4g}.")
    else:
        bound = f"{options.criterion[0].upper()}-efficiency is at least {plan.efficiency_bound:.1%}"
        say(f"Their {bound} of the best possible on these {len(free):,} candidates.")
    rows = free[plan.indices]
    write_picture(outputs, options.plot, lambda ax: draw_choice(ax, inputs, x, rows, existing if made else None))
    ours = ({"row": rows} if options.candidates else {}) | groups
    quantities = quantities_of(inputs)
    lines = (
        [*(Number(own[i] + 1) for own in ours.values()), *own_cells(table, row, quantities)]
        for i, row in enumerate(rows)
    )
    write_rows(outputs, options.output, [[*beside(table, *ours), *table.names.values()], *lines])


def _implied_components(mixtures: list[list[str]], hard: list[str]) -> list[str]:
    """Name a component of each mixture but the first, which needs no term because the others determine it.

    The first mixture keeps all its components, since Scheffé's terms take the place of the constant.
    """
    implied = []
    for number, components in enumerate(mixtures[1:], 1):
        needed = {*hard, *(key for earlier in mixtures[:number] for key in earlier)}
        implied += [key for key in components if key not in needed][-1:]
    return implied

"""`jaxlinreg design` plans the runs that best determine a polynomial model (an optimal design).

In a *split-plot* design, the runs come in groups called *whole plots*, and the factors that are hard to change are set
once for each group. `options.plot` has nothing to do with those: it is the path of a picture. A *block* is a group of
runs, such as a day's, whose results may share a shift. A column's *key* is its tidied, case-folded name.
"""

import argparse

import jax
import numpy as np

import jaxlinreg as jlr

from ..data.columns import BLOCK, WHOLE_PLOT, named_keys
from ..data.encoding import ModelInputs, infer_inputs
from ..data.factors import Factors
from ..data.rules import allowed_candidates, read_mixture
from ..files.outputs import Outputs
from ..files.reading import read_table
from ..files.table import Table
from ..files.writing import NumberText, copy_row, unused_name, write_picture, write_rows
from ..messages import UserError, say
from ..pictures import draw_picks
from .criteria import CRITERIA_BY_NAME


def run(options: argparse.Namespace, outputs: Outputs) -> None:
    """Read the candidates and any existing runs, plan the new runs, and write them in the order to make them.

    `outputs` manages the files that the command writes.
    """
    if not (options.candidates or options.factor or options.mixture):
        raise UserError("Give the possible runs with --factor, --mixture or --candidates.")
    past_tables = [read_table(options.existing, options)] if options.existing else []
    candidates = read_table(options.candidates, options) if options.candidates else Factors(options).grid()
    inputs = infer_inputs([candidates, *past_tables], responses=[], options=options)
    x = inputs.encode(candidates)
    existing = inputs.encode(past_tables[0]) if past_tables else x[:0]
    _warn_of_levels_not_offered(inputs, x, existing)

    plan, rows = _plan_runs(candidates, inputs, x, existing, options)

    write_picture(outputs, options.plot, lambda ax: draw_picks(ax, inputs, x, rows, existing if past_tables else None))
    # Each run's row among the candidates, and its group, are the output's first columns.
    # They count from 0 here, and from 1 in the output.
    numbering_columns = {}
    if options.candidates:
        numbering_columns["row"] = rows
    if plan.groups.any():  # There is more than one block or whole plot.
        numbering_columns[_group_heading(options)] = plan.groups
    # These columns' cells are written as numbers, as is any `NumberText`.
    numeric_keys = inputs.numeric_keys
    header = [*(unused_name(candidates, name) for name in numbering_columns), *candidates.names.values()]
    lines = [
        [
            *(NumberText(numbers[run] + 1) for numbers in numbering_columns.values()),
            *copy_row(candidates, row, numeric_keys),
        ]
        for run, row in enumerate(rows)
    ]
    write_rows(outputs, options.output, [header, *lines])


def _warn_of_levels_not_offered(inputs: ModelInputs, x: np.ndarray, existing: np.ndarray) -> None:
    """Warn of each level that an existing run has and no candidate has, since it is often a misspelling."""
    for position, levels in inputs.levels.items():
        column = inputs.sources[position]  # the table's column that this input comes from
        for code in np.setdiff1d(existing[:, position], x[:, position]):
            say(f"warning: The existing runs have {levels[int(code)]!r} for {column.name!r}, and no candidate has.")


def _plan_runs(
    candidates: Table, inputs: ModelInputs, x: np.ndarray, existing: np.ndarray, options: argparse.Namespace
) -> tuple["jlr.design.Plan", np.ndarray]:
    """Plan among the candidates that the constraints allow, and print a summary. Return the plan and its rows of x.

    `x` and `existing` are the inputs of the candidates and of the runs already made, as numbers, (rows, d).
    """
    hard_keys = named_keys(options.hard_to_change, [candidates])
    mixtures = [named_keys(components, [candidates]) for components, _ in map(read_mixture, options.mixture)]
    implied_keys = _implied_components(mixtures, hard_keys)
    modelled_inputs = ModelInputs(tuple(column for column in inputs.columns if column.key not in implied_keys))
    modelled_positions = inputs.positions_of({column.key for column in modelled_inputs.columns})
    mixture = modelled_inputs.positions_of(mixtures[0]) if mixtures else []
    allowed_rows = np.flatnonzero(allowed_candidates(candidates, options))
    plan = jlr.design.plan(
        x[allowed_rows][:, modelled_positions],
        options.n,
        model=options.basis,
        names=modelled_inputs.labels,  # These are captions, and not measured values.
        levels=modelled_inputs.levels,
        mixture=mixture if mixture else None,  # With None, the library looks for columns with a fixed sum.
        criterion=CRITERIA_BY_NAME[options.criterion](),
        existing=existing[:, modelled_positions],
        replace=not options.no_repeats,
        center_points=options.center_points,
        blocks=options.blocks,
        hard=modelled_inputs.positions_of(hard_keys),
        plots=options.whole_plots,
        # The default seed, 0, leaves the library to use its own fixed seed, so that plan is repeatable too.
        key=jax.random.key(options.seed) if options.seed else None,
    )
    _describe_plan(plan, len(allowed_rows), options)
    return plan, allowed_rows[plan.indices]


def _implied_components(mixtures: list[list[str]], hard_keys: list[str]) -> list[str]:
    """Return the keys of the components to leave out of the model, because the rest of their mixture determines them.

    A mixture is a list of components with a fixed total. The first mixture keeps all its components, since it is
    modelled by Scheffé's polynomial, which drops the constant term instead. Each later mixture loses at most one: the
    last of its components that is neither hard to change nor in an earlier mixture. For example, with the mixtures
    [a, b] and [c, d, e], the result is [e].
    """
    implied = []
    for number, components in enumerate(mixtures[1:], 1):
        needed = {*hard_keys, *(key for earlier in mixtures[:number] for key in earlier)}
        implied += [key for key in components if key not in needed][-1:]
    return implied


def _group_heading(options: argparse.Namespace) -> str:
    """Return the name of the output's column that gives each run's whole plot or block."""
    return WHOLE_PLOT if options.hard_to_change else BLOCK


def _describe_plan(plan: "jlr.design.Plan", n_candidates: int, options: argparse.Namespace) -> None:
    """Tell the user which model the runs are for, how they are grouped, and how good the design is."""
    grouping = ""
    if plan.groups.any():
        grouping = f" inside {plan.groups.max() + 1} {_group_heading(options).replace('_', ' ')}s"
    say(f"{options.n} runs for the {plan.model} model ({plan.n_terms} terms), in random order{grouping}.")
    if plan.efficiency_bound is None:  # A split-plot design has no bound on its efficiency.
        # D is det(information per run)^(1/features), and more is better. It assumes that a whole plot's random shift
        # has the same variance as one run's noise.
        say(f"Taking the plots to vary as much as the runs inside one, D = {plan.value:.4g}.")
    else:
        letter = options.criterion[0].upper()  # D, A or I
        bound = f"{letter}-efficiency is at least {plan.efficiency_bound:.1%}"
        say(f"Their {bound} of the best possible on these {n_candidates:,} candidates.")

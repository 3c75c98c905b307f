"""`jaxlinreg design` plans the runs that best determine a polynomial model (an optimal design)."""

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
    """Read the candidates and any existing runs, plan the new runs, and write them in the order to make them."""
    if not (options.candidates or options.factor or options.mixture):
        raise UserError("Give the possible runs with --factor, --mixture or --candidates.")
    past = [read_table(options.existing, options)] if options.existing else []
    candidates = read_table(options.candidates, options) if options.candidates else Factors(options).grid()
    inputs = infer_inputs([candidates, *past], [], options)
    x = inputs.encode(candidates)
    existing = inputs.encode(past[0]) if past else x[:0]
    _warn_of_levels_not_offered(inputs, x, existing)

    plan, rows = _plan_runs(candidates, inputs, x, existing, options)

    write_picture(outputs, options.plot, lambda ax: draw_picks(ax, inputs, x, rows, existing if past else None))
    # These columns come first. They count from 0 here, and from 1 in the output.
    counters = {}
    if options.candidates:
        counters["row"] = rows
    if plan.groups.any():
        counters[_group_heading(options)] = plan.groups
    numeric_keys = inputs.numeric_keys
    header = [*(unused_name(candidates, name) for name in counters), *candidates.names.values()]
    lines = [
        [*(NumberText(counter[run] + 1) for counter in counters.values()), *copy_row(candidates, row, numeric_keys)]
        for run, row in enumerate(rows)
    ]
    write_rows(outputs, options.output, [header, *lines])


def _warn_of_levels_not_offered(inputs: ModelInputs, x: np.ndarray, existing: np.ndarray) -> None:
    """Warn of each level that an existing run has and no candidate has, since it is often a misspelling."""
    for position, levels in inputs.levels.items():
        name = inputs.sources[position].name
        for code in np.setdiff1d(existing[:, position], x[:, position]):
            say(f"warning: The existing runs have {levels[int(code)]!r} for {name!r}, and no candidate has.")


def _plan_runs(
    candidates: Table, inputs: ModelInputs, x: np.ndarray, existing: np.ndarray, options: argparse.Namespace
) -> tuple["jlr.design.Plan", np.ndarray]:
    """Plan among the candidates that the constraints allow, and print a summary. Return the plan and its rows of x."""
    hard_keys = named_keys(options.hard_to_change, [candidates])
    mixtures = [named_keys(components, [candidates]) for components, _ in map(read_mixture, options.mixture)]
    implied_keys = _implied_components(mixtures, hard_keys)
    modelled = ModelInputs(tuple(column for column in inputs.columns if column.key not in implied_keys))
    modelled_positions = inputs.positions_of({column.key for column in modelled.columns})
    mixture = modelled.positions_of(mixtures[0]) if mixtures else []
    allowed_rows = np.flatnonzero(allowed_candidates(candidates, options))
    plan = jlr.design.plan(
        x[allowed_rows][:, modelled_positions],
        options.n,
        model=options.basis,
        names=modelled.labels,
        levels=modelled.levels,
        mixture=mixture if mixture else None,  # With None, the library looks for one.
        criterion=CRITERIA_BY_NAME[options.criterion](),
        existing=existing[:, modelled_positions],
        replace=not options.no_repeats,
        center_points=options.center_points,
        blocks=options.blocks,
        hard=modelled.positions_of(hard_keys),
        plots=options.whole_plots,
        key=jax.random.key(options.seed) if options.seed else None,
    )
    _describe_plan(plan, len(allowed_rows), options)
    return plan, allowed_rows[plan.indices]


def _implied_components(mixtures: list[list[str]], hard_keys: list[str]) -> list[str]:
    """Return the keys of the components to leave out of the model, because the rest of their mixture determines them.

    Each mixture after the first gives its last component that is neither hard to change nor in an earlier mixture, if
    it has one. The first mixture keeps all its components, since Scheffé's terms take the place of the constant.
    """
    implied = []
    for number, components in enumerate(mixtures[1:], 1):
        needed = {*hard_keys, *(key for earlier in mixtures[:number] for key in earlier)}
        implied += [key for key in components if key not in needed][-1:]
    return implied


def _group_heading(options: argparse.Namespace) -> str:
    return WHOLE_PLOT if options.hard_to_change else BLOCK


def _describe_plan(plan: "jlr.design.Plan", n_candidates: int, options: argparse.Namespace) -> None:
    """Tell the user which model the runs are for, how they are grouped, and how near they are to the best."""
    grouping = ""
    if plan.groups.any():
        grouping = f" inside {plan.groups.max() + 1} {_group_heading(options).replace('_', ' ')}s"
    say(f"{options.n} runs for the {plan.model} model ({plan.n_terms} terms), in random order{grouping}.")
    if plan.efficiency_bound is None:  # A split-plot design has no bound on its efficiency.
        say(f"Taking the plots to vary as much as the runs inside one, D = {plan.value:.4g}.")
    else:
        bound = f"{options.criterion[0].upper()}-efficiency is at least {plan.efficiency_bound:.1%}"
        say(f"Their {bound} of the best possible on these {n_candidates:,} candidates.")

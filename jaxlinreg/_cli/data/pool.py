"""A table of candidates as `suggest`'s pool: which rows are eligible, what they cost, and their groups."""

import argparse
from typing import Any

import numpy as np

import jaxlinreg as jlr

from ..files.table import Table
from ..messages import UserError, listed, say
from .encoding import Input, levels_of
from .factors import allowed
from .runs import Runs


def _numbers(x: np.ndarray, inputs: list[Input]) -> np.ndarray:
    """The inputs in which a row can be an outlier."""
    is_number = [column.levels is None and column.reader is None for column in inputs]
    return x if all(is_number) else x[:, is_number] if any(is_number) else np.zeros((len(x), 1))


def limits_on(table: Table, x: np.ndarray, runs: Runs, made: np.ndarray, options: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `suggest`. `made` are the positions of the runs that are made or pending."""
    mask = allowed(table, options)
    if not options.repeats and (repeats := mask & jlr.tables.already_run(x, runs.x[made])).any():
        say(f"Skipping {repeats.sum():,} candidates that are already run or pending, to within rounding.")
        mask &= ~repeats
    if options.skip_outliers:
        numbers = _numbers(x, runs.inputs)
        outliers = mask & jlr.diagnostics.outliers(numbers)
        outliers[outliers] = ~np.isnan(numbers[outliers]).any(1)
        say(f"Skipping {outliers.sum():,} outliers.")
        mask &= ~outliers
    if mask.sum() < (1 if options.repeats or options.budget is not None else options.k):
        raise UserError(
            f"Asked for {options.k:,} picks, but only {mask.sum():,} of the {len(x):,} candidates are eligible. "
            "Lower -k, or pass --repeats to allow runs that are made, pending or picked."
        )
    for column in levels_of(runs.inputs) if len(made) else ():
        if runs.inputs[column].reader is None and not np.isin(x[mask, column], runs.x[made, column]).any():
            say(
                f"warning: No candidate shares a level of {runs.inputs[column].name!r} with the runs, so they say "
                "nothing of it. For molecules or sequences, pass --smiles or --sequence with its name."
            )
    if (options.at_most is None) != (options.per is None):
        raise UserError("A quota needs both --at-most N and --per COLUMN.")
    groups = None if options.per is None else table.level_of_each(table.find(options.per))
    say(f"Picking {options.k:,} of {mask.sum():,} candidates.")
    return {
        "mask": mask,
        "replace": options.repeats,
        "groups": groups,
        "per_group": options.at_most,
        **_costs(options, table),
    }


def review(rows: np.ndarray, cost: np.ndarray | None, outliers: list[Warning]) -> None:
    """Say what the picks cost, and which are outliers."""
    if cost is not None:
        say(f"The {len(rows):,} picks cost {cost[rows].sum():.10g} in all.")
    for far in (warning.rows for warning in outliers if isinstance(warning, jlr.diagnostics.OutlierWarning)):
        numbers = listed(row + 1 for row in far)
        if np.isin(far, rows).all():
            say(
                f"warning: {len(far)} of the {len(rows)} picks are outliers, far from the other candidates: rows "
                f"{numbers}. Check them, or pass --skip-outliers."
            )
        else:
            say(f"warning: Rows {numbers} seem to hold codes for a missing value, so they come last. Check them.")


def _costs(options: argparse.Namespace, table: Table) -> dict[str, Any]:
    if options.cost is None:
        if options.budget is not None:
            raise UserError("--budget needs --cost, the column that says what each candidate costs.")
        return {}
    key = table.find(options.cost)
    cost = table.numbers(key, may_be_levels=False)
    if (cost <= 0).any():
        raise UserError(f"{table.place(int(cost.argmin()), key)}: expected a cost above zero; got {cost.min():g}.")
    if options.budget is not None and not cost.min() <= options.budget:
        raise UserError(f"The budget is {options.budget:g}, and the cheapest candidate costs {cost.min():g}.")
    return {"cost": cost, "budget": options.budget}

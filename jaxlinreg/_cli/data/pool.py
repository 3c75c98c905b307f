"""Prepare a table of candidates as `suggest`'s pool: find the eligible rows, their costs and their groups.

A *pick* is a chosen candidate. *Encoded* inputs are the numeric array that the model reads, with a code for each level.
A candidate is *eligible* if it satisfies the constraints (--where, --forbid, --nonzero and --mixture), and is not
skipped as a repeat or as an outlier.
"""

import argparse
from typing import Any

import numpy as np

import jaxlinreg as jlr

from ..files.table import Table
from ..messages import UserError, quote_list, say
from .encoding import ModelInputs
from .rules import allowed_candidates


def pool_arguments(
    table: Table, pool: np.ndarray, started: np.ndarray, inputs: ModelInputs, options: argparse.Namespace
) -> dict[str, Any]:
    """Return the keyword arguments of `suggest` that are about the pool's rows, and print how many are eligible.

    Args:
        table: the candidates.
        pool: their encoded inputs, (n, d).
        started: the encoded inputs of the runs that are finished or pending, (runs, d).
        inputs: what the d inputs are. Its `sources` holds the table's column that each comes from.
        options: the flags.
    """
    is_eligible = _mark_eligible(table, pool, started, inputs, options)
    if len(started):
        _warn_of_unshared_levels(pool, is_eligible, started, inputs)
    if (options.at_most is None) != (options.per is None):
        raise UserError("A quota needs both --at-most N and --per COLUMN.")
    groups = None if options.per is None else table.level_of_each_row(table.find(options.per))
    say(f"Picking {options.k:,} of {is_eligible.sum():,} candidates.")
    return {
        "mask": is_eligible,
        "replace": options.repeats,
        "groups": groups,
        "per_group": options.at_most,
        "cost": _read_costs(table, options),
        "budget": options.budget,
    }


def warn_of_outliers(picks: np.ndarray, warnings: list[Warning]) -> None:
    """Repeat the library's warnings of outliers, with rows counted from 1. `picks` are positions in the pool."""
    for rows in (warning.rows for warning in warnings if isinstance(warning, jlr.diagnostics.OutlierWarning)):
        row_numbers = quote_list(row + 1 for row in rows)
        # The library warns either of picks that are outliers, or of rows that seem to hold missing codes.
        if np.isin(rows, picks).all():
            say(
                f"warning: {len(rows)} of the {len(picks)} picks are outliers, far from the other candidates: rows "
                f"{row_numbers}. Check them, or pass --skip-outliers."
            )
        else:
            say(f"warning: Rows {row_numbers} seem to hold codes for a missing value, so they come last. Check them.")


def _mark_eligible(
    table: Table, pool: np.ndarray, started: np.ndarray, inputs: ModelInputs, options: argparse.Namespace
) -> np.ndarray:
    """Mark the candidates that satisfy the constraints and are not skipped as repeats or outliers.

    Raise if there are fewer than k. With --repeats or --budget, one is enough.
    """
    is_eligible = allowed_candidates(table, options)
    if not options.repeats:
        is_repeat = is_eligible & jlr.tables.already_run(pool, started)
        if is_repeat.any():
            say(f"Skipping {is_repeat.sum():,} candidates that are already run or pending, to within rounding.")
            is_eligible &= ~is_repeat
    if options.skip_outliers:
        numeric = _numeric_inputs(pool, inputs)
        is_outlier = is_eligible & jlr.diagnostics.outliers(numeric)
        # `outliers` marks every row with a NaN. Here that is an empty cell that --fill-missing accepts, so it stays.
        is_outlier[is_outlier] = ~np.isnan(numeric[is_outlier]).any(1)
        say(f"Skipping {is_outlier.sum():,} outliers.")
        is_eligible &= ~is_outlier
    n_needed = 1 if options.repeats or options.budget is not None else options.k
    if is_eligible.sum() < n_needed:
        raise UserError(
            f"Asked for {options.k:,} picks, but only {is_eligible.sum():,} of the {len(pool):,} candidates are "
            "eligible. Lower -k, or pass --repeats to allow runs that are made, pending or picked."
        )
    return is_eligible


def _numeric_inputs(pool: np.ndarray, inputs: ModelInputs) -> np.ndarray:
    """Return the pool's numeric inputs, in which a row can be an outlier, or a column of zeros if it has none."""
    is_numeric = [column.is_quantity for column in inputs.sources]
    if all(is_numeric):  # A pool on disk is not copied.
        return pool
    if any(is_numeric):
        return pool[:, is_numeric]
    return np.zeros((len(pool), 1))


def _warn_of_unshared_levels(
    pool: np.ndarray, is_eligible: np.ndarray, started: np.ndarray, inputs: ModelInputs
) -> None:
    """Warn of each categorical column in which the eligible candidates and the started runs have no level in common.

    A column of sequences is exempt, although each of its sites is a categorical input.
    """
    for position in inputs.levels:  # Its keys are the positions of the categorical inputs.
        column = inputs.sources[position]
        is_plain_column = column.reader is None  # It was named by neither --sequence nor --smiles.
        if is_plain_column and not np.isin(pool[is_eligible, position], started[:, position]).any():
            say(
                f"warning: No candidate shares a level of {column.name!r} with the runs, so they say "
                "nothing of it. For molecules or sequences, pass --smiles or --sequence with its name."
            )


def _read_costs(table: Table, options: argparse.Namespace) -> np.ndarray | None:
    """Return each candidate's cost, (n,), or None without --cost. Raise if the budget cannot buy any."""
    if options.cost is None:
        if options.budget is not None:
            raise UserError("--budget needs --cost, the column that says what each candidate costs.")
        return None
    key = table.find(options.cost)
    costs = table.numbers(key, is_input=False)
    if (costs <= 0).any():
        raise UserError(f"{table.place(int(costs.argmin()), key)}: expected a cost above zero; got {costs.min():g}.")
    if options.budget is not None and not costs.min() <= options.budget:
        raise UserError(f"The budget is {options.budget:g}, and the cheapest candidate costs {costs.min():g}.")
    return costs

"""This module screens a pool: it chooses the few thousand rows that `select` then makes its picks among.

It only ever chooses rows that are *open*, which means that they could be the next pick. *Targets* are the rows at which
the picks should lower the variance. A *quota* is the most picks from one group. A *rank* is not an ordinal, but a score
that rows are compared by: higher is better.

`rows` are positions in the pool. `eligible.sample(size)` gives open rows in random order. `eligible.best_of(rows,
ranks, size)` gives those of highest rank, sorted, with no copies, and with each group's best few first under a quota.
"""

from typing import NamedTuple, cast

import numpy as np

from ..._fit.constants import (
    CLASSIFIED_ROWS,
    NEAR_TARGETS,
    RANDOM_SHORTLIST_ROWS,
    SCREENED_ROWS,
    SCREENING_FACTOR,
    SHORTLIST_ROWS,
    SKETCH_ROWS,
    UNSURE_PER_PICK,
)
from ..._inference.precision import precision_for
from ..._inference.prediction import predict_mean
from ..._preprocessing.passes import rows_at, sub_pool
from ..._preprocessing.sampling import stable_draws
from ..._runtime.devices import on_host
from ...tables._classes import Classes
from ..acquisition import Acquisition
from ..domains.eligible import EligibleRows
from ..neighbours import squared_distances_to_nearest
from .ranker import Ranker


class ScreenedRows(NamedTuple):
    """A shortlist: its rows' sorted positions in the pool, and True for the rows that are also targets."""

    positions: np.ndarray
    is_target: np.ndarray


def screen_pool(acquisition: Acquisition, eligible: EligibleRows, count: int, pending: np.ndarray) -> ScreenedRows:
    """Return a shortlist to make `count` picks among, given some encoded pending rows."""
    open_rows = np.flatnonzero(eligible.is_open)
    if acquisition.strategy.shortlist == "near":  # The caller gave `targets=`.
        rows = targets = _rows_near_targets(acquisition, eligible)
    elif acquisition.strategy.criterion == "margin":  # The picks are to learn classes.
        rows = targets = _rows_of_unsure_class(acquisition, eligible, count)
    elif len(open_rows) <= SHORTLIST_ROWS:
        rows = targets = open_rows
    elif acquisition.learns_about_shortlist:  # The criterion is I-optimal, with targets from the shortlist itself.
        rows, targets = _rows_to_learn_from(eligible, open_rows)
    else:
        rows = targets = _most_promising_rows(acquisition, eligible, pending)
    rows = rows[eligible.positions_without_copies(rows)]  # This keeps the cheapest of each set of equal rows.
    is_target = np.isin(rows, targets)
    return ScreenedRows(rows, is_target if is_target.any() else np.ones(len(rows), bool))


def _rows_to_learn_from(eligible: EligibleRows, open_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a random shortlist, and those of its rows that are a fair sample of the pool and so its targets.

    With costs or groups, only half of the rows are targets. The other half lean towards rows that are cheap or in rare
    groups.
    """
    if eligible.cost is None and eligible.group is None:
        targets = np.sort(eligible.sample(SHORTLIST_ROWS))
        return targets, targets
    targets = np.sort(eligible.sample(SHORTLIST_ROWS // 2))
    remaining = np.setdiff1d(open_rows, targets, assume_unique=True)
    return np.union1d(targets, _random_half_shortlist(eligible, remaining)), targets


def _random_half_shortlist(eligible: EligibleRows, rows: np.ndarray) -> np.ndarray:
    """Return half a shortlist of these rows at random, leaning towards cheap rows, with enough groups for the quota."""
    # A uniform random number serves as each row's score.
    n_pool_rows = len(eligible.is_free)
    log_draws = np.log(stable_draws(n_pool_rows, eligible.seed)[rows])
    return eligible.best_of(rows, eligible.log_per_cost(rows, log_draws), SHORTLIST_ROWS // 2)


def _rows_near_targets(acquisition: Acquisition, eligible: EligibleRows) -> np.ndarray:
    """Return half a shortlist of rows nearest to the caller's first NEAR_TARGETS targets, and half at random.

    The random rows are for targets that have no row near them. A model with no kernel gets only the random rows.
    """
    fitted = acquisition.fitted_outputs[0]
    rows = np.flatnonzero(eligible.is_open)
    if not fitted.is_process:  # There is no kernel to measure distances by.
        return _random_half_shortlist(eligible, rows)
    targets = cast(np.ndarray, acquisition.callers_targets)[:NEAR_TARGETS]
    squares = squared_distances_to_nearest(fitted.model, eligible.source, targets)[rows]
    log_nearness = -np.log(squares.clip(1e-30))  # The floor keeps it finite at a target.
    nearest = eligible.best_of(rows, eligible.log_per_cost(rows, log_nearness), SHORTLIST_ROWS // 2)
    return np.union1d(nearest, _random_half_shortlist(eligible, rows))


def _rows_of_unsure_class(acquisition: Acquisition, eligible: EligibleRows, count: int) -> np.ndarray:
    """Return a few rows for each of `count` picks: those of a large sample whose two likeliest classes are closest."""
    (fitted,) = acquisition.fitted_outputs
    rows = np.sort(eligible.sample(CLASSIFIED_ROWS))
    source, _ = sub_pool(eligible.source, rows)  # It may be padded at the end.
    means = np.asarray(predict_mean(fitted.belief, source.rows))[: len(rows)]
    # A row's margin says how far its classes' means are from changing the prediction.
    margins = cast(Classes, fitted.model._classes).margins(means)
    size = min(UNSURE_PER_PICK * count, SHORTLIST_ROWS)
    log_doubt = -np.log(margins + 1e-6)  # The constant keeps it finite at a tie.
    return eligible.best_of(rows, eligible.log_per_cost(rows, log_doubt), size)


def _most_promising_rows(acquisition: Acquisition, eligible: EligibleRows, pending: np.ndarray) -> np.ndarray:
    """Return the rows that the criterion ranks best, and a few at random.

    A `Sketch`, a cheap approximation of the Gaussian process, ranks the whole pool, and then the exact mean ranks the
    best of those. Expected improvement's value to beat is lowered to the best mean outside the top few percent of the
    pool. If it were the very best value, good rows would be ranked by their standard deviations alone, and the
    shortlist would hold too few good rows for a large batch.
    """
    sample = eligible.sample(2 * SKETCH_ROWS)
    sample_inputs = rows_at(eligible.source, sample)
    belief = acquisition.belief
    criterion = acquisition.criterion(is_patient=False)  # Its value to beat falls at once, and not over several picks.
    is_open = eligible.is_open
    rows = np.flatnonzero(is_open)
    n_screened = max(SCREENED_ROWS, len(is_open) // SCREENING_FACTOR)
    with precision_for(belief, criterion):
        ranker = Ranker.of(belief, criterion, pending, sample_inputs, sketch_seed=eligible.seed)
        # These rows stand for the pool, and the best `share_gone` of them, by their means, count as already picked.
        ranker = ranker.adapted_to(sample_inputs[-SKETCH_ROWS:], share_gone=1 / SCREENING_FACTOR)
        if len(rows) > n_screened:
            rough_ranks = ranker.ranks(eligible.source, is_open, eligible.relative_cost())
            rows = eligible.best_of_all(rough_ranks, n_screened)
        screened, is_not_padding = sub_pool(eligible.source, rows)
        ranks = ranker.with_exact_means().ranks(screened, is_not_padding, eligible.relative_cost(rows))
    ranks = on_host(ranks)[: len(rows)]
    at_random = sample[:RANDOM_SHORTLIST_ROWS]
    return np.union1d(at_random, eligible.best_of(rows, ranks, SHORTLIST_ROWS - len(at_random)))

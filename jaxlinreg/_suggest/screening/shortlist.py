"""The rows of a large pool that are worth an exact look."""

from typing import cast

import numpy as np

from ..._fit.constants import (
    CLASSIFIED_ROWS,
    NEAR_TARGETS,
    SCREENED_ROWS,
    SCREENED_SHARE,
    SHORTLIST_ROWS,
    SKETCH_ROWS,
    UNSURE_PER_PICK,
)
from ..._inference.precision import precision_for
from ..._inference.prediction import predict_mean
from ..._preprocessing.inputs import stable_draws
from ..._preprocessing.passes import rows_at, subset
from ..._runtime.devices import on_host
from ...tables._classes import Classes
from ..acquisition import Acquisition
from ..domains.eligible import Eligible
from ..neighbours import nearest
from .ranker import Ranker


def shortlist(
    choice: Acquisition, eligible: Eligible, count: int, pending: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rising positions of rows to make `count` picks among, and which of those the picks should learn about."""
    rows = np.flatnonzero(eligible.is_open)
    if choice.strategy.shortlist == "near":
        rows = targets = _near_targets(choice, eligible)
    elif choice.strategy.criterion == "margin":
        rows = targets = _least_sure(choice, eligible, count)
    elif len(rows) <= SHORTLIST_ROWS:
        targets = rows
    elif not choice.has_targets:
        rows = targets = _most_promising(choice, eligible, pending)
    else:
        # What is learnt about is a fair sample, and beside it are rows that are cheap or in rare groups.
        is_fair = eligible.cost is None and eligible.group is None
        targets = np.sort(eligible.sample(SHORTLIST_ROWS if is_fair else SHORTLIST_ROWS // 2))
        rows = (
            targets
            if is_fair
            else np.union1d(targets, _others(eligible, np.setdiff1d(rows, targets, assume_unique=True)))
        )
    rows = rows[eligible.without_copies(rows)]
    is_target = np.isin(rows, targets)
    return rows, is_target if is_target.any() else ~is_target


def _near_targets(choice: Acquisition, eligible: Eligible) -> np.ndarray:
    """Half are the nearest to the caller's targets, and half at random, for the targets that no row is near."""
    output, *_ = choice.outputs
    rows = np.flatnonzero(eligible.is_open)
    if not output.model.has_kernel:
        return _others(eligible, rows)
    squares = nearest(output.model, eligible.source, cast(np.ndarray, choice.wanted)[:NEAR_TARGETS])[rows]
    near = eligible.best(rows, eligible.per_cost(rows, -np.log(squares.clip(1e-30))), SHORTLIST_ROWS // 2)
    return np.union1d(near, _others(eligible, rows))


def _others(eligible: Eligible, rows: np.ndarray) -> np.ndarray:
    draws = np.log(stable_draws(len(eligible.is_free), eligible.seed)[rows])
    return eligible.best(rows, eligible.per_cost(rows, draws), SHORTLIST_ROWS // 2)


def _least_sure(choice: Acquisition, eligible: Eligible, count: int) -> np.ndarray:
    (output,) = choice.outputs
    rows = np.sort(eligible.sample(CLASSIFIED_ROWS))
    source = subset(eligible.source, rows)[0]
    means = np.asarray(predict_mean(output.belief, source.rows))[: len(rows)]
    leads = cast(Classes, output.model._classes).leads(means)
    size = min(UNSURE_PER_PICK * count, SHORTLIST_ROWS)
    return eligible.best(rows, eligible.per_cost(rows, -np.log(leads + 1e-6)), size)


def _most_promising(choice: Acquisition, eligible: Eligible, pending: np.ndarray) -> np.ndarray:
    """A sketch ranks the whole pool, and then the exact mean ranks the best of those.

    What is to be beaten is only what is left once the best few percent of the pool are gone. Against the very best,
    good rows would rank by their deviations alone, and a large batch would run out of them. A few random rows come
    too, since the best rows may all lie so close together that one pick settles them.
    """
    sample = eligible.sample(2 * SKETCH_ROWS)
    x = rows_at(eligible.source, sample)
    belief = choice.belief
    criterion = choice.criterion(is_patient=False)
    is_open = eligible.is_open
    rows = np.flatnonzero(is_open)
    size = max(SCREENED_ROWS, len(is_open) // SCREENED_SHARE)
    with precision_for(belief, criterion):
        ranker = Ranker.of(belief, criterion, pending, x, eligible.seed).among(x[-SKETCH_ROWS:], 1 / SCREENED_SHARE)
        if len(rows) > size:
            ranks = ranker.ranks(eligible.source, is_open, eligible.relative_cost(slice(None)))
            rows = eligible.best_of_all(ranks, size)
        ranks = ranker.with_exact_means().ranks(*subset(eligible.source, rows), eligible.relative_cost(rows))
    ranks = on_host(ranks)[: len(rows)]
    at_random = sample[: SHORTLIST_ROWS // 16]
    return np.union1d(at_random, eligible.best(rows, ranks, SHORTLIST_ROWS - len(at_random)))

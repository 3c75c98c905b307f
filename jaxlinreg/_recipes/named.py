"""Picks to learn by a criterion that the caller names: `select`, over the whole pool, with the fitted belief."""

import functools

import jax
import numpy as np

from .. import stream
from .._greedy.api import select
from .._greedy.request import BatchWarning
from .._regression.beliefs import Belief
from .._runtime.errors import collecting
from .._runtime.inputs import as_array
from ..criteria import AOptimal, Coverage, Criterion, DOptimal, IOptimal, Variance
from .belief import count_centers, joined, posterior_of
from .passes import rows_at
from .picker import Picker
from .shortlist import Eligible

_MOST_CENTERS = 2048


def learning_criterion(name: str, past: np.ndarray) -> Criterion:
    if name == "coverage":
        return Coverage(past if len(past) else None)
    return {"variance": Variance, "d-optimal": DOptimal, "a-optimal": AOptimal}.get(name, IOptimal)()


def _belief(picker: Picker, n_more: int) -> Belief:
    """Picks to learn crowd where the features are extreme, unless the model has about a centre for each run."""
    outputs = picker.fitted_outputs
    counts = [max(count_centers(len(own.x)), min(count_centers(len(own.x) + n_more), _MOST_CENTERS)) for own in outputs]
    beliefs = list(map(posterior_of, outputs, counts))
    return beliefs[0] if len(beliefs) == 1 else joined(beliefs, outputs, ())


def _costs(picker: Picker, eligible: Eligible) -> np.ndarray | None:
    """Dividing by these also weights each row's score by its chance of keeping the limits."""
    has_limits = len(picker.goal.limits) > picker.goal.has_failures
    if picker.strategy.criterion == "coverage" and (has_limits or eligible.cost is not None):
        raise ValueError('learn_by="coverage" takes no require, cost or budget. Use mask=, or leave learn_by out.')
    if not has_limits:
        return eligible.cost
    if np.isfinite(eligible.budget):
        raise ValueError("learn_by takes a budget or require, and not both. Use mask=, or leave learn_by out.")
    rows = np.flatnonzero(eligible.is_free)
    cost = np.ones(len(eligible.is_free)) if eligible.cost is None else eligible.cost.astype(float)
    for some in np.array_split(rows, -(-len(rows) // 2**16)):
        cost[some] /= np.exp(picker.log_chance(picker.moments(rows_at(eligible.source, some))).clip(-30))
    return cost


def picks_by_name(picker: Picker, eligible: Eligible, k: int, pending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The picks' positions, and their scores."""
    cost = _costs(picker, eligible)
    source = eligible.source
    pending = np.concatenate([picker.failed, pending])
    belief = _belief(picker, len(pending) + k)
    if isinstance(source.rows, jax.Array):
        pick = functools.partial(select, belief, source.rows)
    elif type(source.rows) is np.ndarray:
        pick = functools.partial(select, belief, as_array(source.read(0, source.shape[0]), "pool"))
    else:
        pick = functools.partial(stream.select, belief, source.rows)
    with collecting(BatchWarning):
        selection = pick(
            k,
            criterion=learning_criterion(picker.strategy.criterion, picker.outputs[0].x),
            pending=as_array(pending, "pending"),
            mask=eligible.is_free,
            replace=eligible.repeats,
            cost=cost,
            budget=eligible.budget if np.isfinite(eligible.budget) else None,
            groups=eligible.group,
            per_group=None if eligible.room is None else int(eligible.room[0]),
        )
    return np.asarray(selection.indices).astype(np.intp), np.asarray(selection.scores)

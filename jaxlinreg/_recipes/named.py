"""Picks to learn by a criterion that the caller names: `select`, over the whole pool, with the fitted belief."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from .. import stream
from .._greedy.api import select
from .._greedy.engine import Selection
from .._greedy.request import BatchWarning
from .._regression.beliefs import Belief
from .._runtime.errors import collecting
from .._runtime.inputs import as_array
from .._runtime.sources import Source
from ..criteria import AOptimal, Coverage, Criterion, DOptimal, IOptimal, Variance
from .acquisition import is_likely
from .belief import count_centers, joined, posterior_of
from .passes import rows_at
from .picker import Picker
from .shortlist import Eligible
from .survey import PoolSummary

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


def _log_chances(picker: Picker, eligible: Eligible) -> np.ndarray:
    """That each row keeps the limits, and does not fail."""
    found = np.zeros(len(eligible.is_free))
    rows = np.flatnonzero(eligible.is_free)
    for some in np.array_split(rows, -(-len(rows) // 2**16)) if picker.goal.limits else ():
        found[some] = picker.log_chance(picker.moments(rows_at(eligible.source, some))).clip(-30)
    return found


def _selector(belief: Belief, source: Source) -> Callable[..., Selection]:
    if isinstance(source.rows, jax.Array):
        return functools.partial(select, belief, source.rows)
    if type(source.rows) is np.ndarray:
        return functools.partial(select, belief, as_array(source.read(0, source.shape[0]), "pool"))
    return functools.partial(stream.select, belief, source.rows)


@dataclasses.dataclass(frozen=True)
class ByName:
    """Picks among the rows that are likely to keep the limits, and by score times chance where the criterion allows."""

    select: Callable[..., Selection]
    eligible: Eligible
    log_chances: np.ndarray
    failed: np.ndarray

    @classmethod
    def of(cls, picker: Picker, eligible: Eligible, summary: PoolSummary, n_more: int) -> "ByName":
        name = picker.strategy.criterion
        if name == "coverage" and eligible.cost is not None:
            raise ValueError('learn_by="coverage" takes no cost or budget. Use mask=, or leave learn_by out.')
        criterion = learning_criterion(name, picker.outputs[0].x)
        if name == "i-optimal" and eligible.turns is not None and eligible.turns.has_implausible_rows:
            criterion = IOptimal(summary.sample)
        log_chances = _log_chances(picker, eligible)
        cost = eligible.cost
        if picker.goal.limits and name != "coverage" and np.isinf(eligible.budget):
            cost = np.exp(-log_chances) * (1 if cost is None else cost)
        selector = _selector(_belief(picker, len(picker.failed) + n_more), eligible.source)
        options = {"criterion": criterion, "cost": cost, "replace": eligible.repeats, "groups": eligible.group}
        return cls(functools.partial(selector, **options), eligible, log_chances, picker.failed)

    def picks(self, count: int, pending: np.ndarray) -> Iterator[tuple[int, float]]:
        """Each pick's row and score. There are fewer than `count` if the other rows must wait their turn."""
        eligible = self.eligible
        rows = np.flatnonzero(eligible.is_open)
        rows = rows[is_likely(self.log_chances[rows] - self.log_chances[rows].max())]
        rows = rows[eligible.without_copies(rows)]
        per_group = None if eligible.room is None else int(eligible.room.max())
        sizes = np.array([len(rows)]) if eligible.group is None else np.bincount(eligible.group[rows])
        most = np.minimum(count * (sizes > 0) if eligible.repeats else sizes, per_group or count).sum()
        with collecting(BatchWarning):
            selection = self.select(
                min(count, most),
                pending=as_array(np.concatenate([self.failed, pending]), "pending"),
                mask=np.isin(np.arange(len(eligible.is_free)), rows),
                budget=eligible.budget if np.isfinite(eligible.budget) else None,
                per_group=per_group,
            )
        return zip(np.asarray(selection.indices).tolist(), np.asarray(selection.scores).tolist(), strict=True)

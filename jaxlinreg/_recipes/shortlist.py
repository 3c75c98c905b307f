"""The rows of a large pool that are worth an exact look."""

import dataclasses

import numpy as np

from .._runtime.pytree import replace
from .._runtime.sources import Source
from ..basis import Identity
from .acquisition import Acquisition, Moments
from .census import Turns
from .passes import over_rows, rows_at, subset
from .picker import Picker, stacked
from .process import in_dtype
from .sketch import SAMPLE_ROWS, Sketch, margins, sketched_ranks
from .strategy import SHORTLIST_ROWS
from .survey import places_in_groups, stable_draws, stable_sample

# On the way to a shortlist, the exact mean is found at this many times as many rows, or at one row in twice that.
_WIDENING = 16
_ROWS_PER_PICK = 4
# A row is unsure if its likeliest class's indicator leads by less than this. Each pick gets from two to eight.
_SURE_LEAD = 0.5
_UNSURE_PER_PICK = (2, 8)
# Rows that are unlike any label join those, since a class with no label yet makes no row unsure.
_UNSURE_PER_NOVEL = 8


@dataclasses.dataclass
class Eligible:
    """A pool's rows, and what the picks so far have left of them, of the budget, and of each group's `room`."""

    source: Source
    is_free: np.ndarray
    cost: np.ndarray | None
    budget: float
    group: np.ndarray | None
    room: np.ndarray | None
    repeats: bool
    turns: Turns | None
    seed: int

    @property
    def is_open(self) -> np.ndarray:
        is_open = self.is_free if self.cost is None else self.is_free & (self.cost <= np.float64(self.budget))
        is_open = is_open if self.room is None else is_open & (self.room[self.group] > 0)
        return is_open if self.turns is None else self.turns.first_in_line(is_open)

    def take(self, row: int) -> bool:
        """Pick a row, unless it costs too much or its group is full."""
        cost = 0 if self.cost is None else float(self.cost[row])
        if cost > self.budget or (self.group is not None and self.room is not None and not self.room[self.group[row]]):
            return False
        self.budget -= cost
        self.is_free[row] = self.repeats
        if self.group is not None and self.room is not None:
            self.room[self.group[row]] -= 1
        if self.turns is not None:
            self.turns.counts[self.turns.run[row]] += not self.repeats
        return True

    def without_copies(self, rows: np.ndarray) -> np.ndarray:
        """The positions among these rows of the cheapest copy of each run, in order."""
        if self.turns is None:
            return np.arange(len(rows))
        order = np.arange(len(rows)) if self.cost is None else np.argsort(self.cost[rows], kind="stable")
        return np.sort(order[np.unique(self.turns.run[rows[order]], return_index=True)[1]])

    def sample(self, size: int) -> np.ndarray:
        return stable_sample(self.is_open, size, self.seed)

    def best(self, rows: np.ndarray, ranks: np.ndarray, size: int) -> np.ndarray:
        """Those of these rows that rank highest per cost, with enough groups among them for the quota."""
        if self.turns is not None:
            distinct = self.without_copies(rows)
            rows, ranks = rows[distinct], ranks[distinct]
        ranks = np.nan_to_num(
            ranks if self.cost is None else ranks - np.log(self.cost[rows].astype(float)), nan=-np.inf
        )
        if self.group is None or self.room is None:
            return np.sort(rows[np.argpartition(-ranks, min(size, len(rows)) - 1)[:size]])
        rows = rows[np.argsort(-ranks)]
        groups = self.group[rows]
        turns = places_in_groups(groups) // (_ROWS_PER_PICK * self.room[groups] * max(size // SHORTLIST_ROWS, 1))
        return np.sort(rows[np.argsort(turns, kind="stable")[:size]])


def shortlist(picker: Picker, eligible: Eligible, count: int, pending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rising positions of rows to make `count` picks among, and which of those the picks should learn about."""
    rows = np.flatnonzero(eligible.is_open)
    if picker.strategy.criterion == "margin":
        rows = _least_sure(picker, eligible, count)
    elif len(rows) > SHORTLIST_ROWS and picker.aims:
        rows = _most_promising(picker, eligible, pending)
    elif len(rows) > SHORTLIST_ROWS:
        # What is learnt about is a fair sample, and beside it are rows that are cheap or in rare groups.
        is_fair = eligible.cost is None and eligible.group is None
        targets = eligible.sample(SHORTLIST_ROWS if is_fair else SHORTLIST_ROWS // 2)
        others = np.setdiff1d(rows, targets, assume_unique=True)
        draws = np.log(stable_draws(len(eligible.is_free), eligible.seed)[others])
        rows = np.union1d(targets, eligible.best(others, draws, SHORTLIST_ROWS - len(targets)))
        return rows, np.isin(rows, targets)
    return rows, np.ones(len(rows), bool)


def _least_sure(picker: Picker, eligible: Eligible, count: int) -> np.ndarray:
    (output,) = picker.outputs
    rows = np.sort(eligible.sample(_WIDENING * SHORTLIST_ROWS))
    standardise = output.survey.of_encoded_inputs(Identity())
    standardise, levels = in_dtype((standardise, output.scale.level / output.scale.unit), picker.dtype)
    found = over_rows(margins, (standardise, output.process().mean, levels), *subset(eligible.source, rows))[0]
    gaps, squares = found[: len(rows)].T
    n_unsure = np.count_nonzero(gaps * output.scale.unit < _SURE_LEAD)
    size = min(np.clip(n_unsure, *count * np.array(_UNSURE_PER_PICK)), 2 * SHORTLIST_ROWS)
    unsure = eligible.best(rows, -np.log(gaps + 1e-6), size)
    return np.union1d(unsure, eligible.best(rows, np.log(squares.clip(1e-6)), -(-size // _UNSURE_PER_NOVEL)))


def _most_promising(picker: Picker, eligible: Eligible, pending: np.ndarray) -> np.ndarray:
    """A sketch ranks the whole pool, and then the exact mean ranks the best of those.

    A few random rows come too, since the best rows may all lie so close together that one pick settles them.
    """
    sample = eligible.sample(2 * SAMPLE_ROWS)
    x = rows_at(eligible.source, sample)
    processes = picker.processes(pending)
    sketches, moments = zip(*map(Sketch.of, picker.outputs, processes, [x] * len(processes)), strict=True)
    acquisition = _late_in_a_batch(picker.acquisition(pending), stacked(list(moments)))
    is_open = eligible.is_open
    rows = np.flatnonzero(is_open)
    size = max(_WIDENING * SHORTLIST_ROWS, len(rows) // (2 * _WIDENING))
    if len(rows) > size:
        ranks = over_rows(sketched_ranks, (acquisition, sketches), eligible.source, is_open)[0]
        rows = eligible.best(rows, ranks[rows], size)
    sketches = tuple(replace(sketch, exact=process.mean) for sketch, process in zip(sketches, processes, strict=True))
    ranks = over_rows(sketched_ranks, (acquisition, sketches), *subset(eligible.source, rows))[0][: len(rows)]
    at_random = sample[: SHORTLIST_ROWS // 16]
    return np.union1d(at_random, eligible.best(rows, ranks, SHORTLIST_ROWS - len(at_random)))


def _late_in_a_batch(acquisition: Acquisition, sample: Moments) -> Acquisition:
    """With only that to beat which is left once the best few percent of a sample of the pool are gone.

    Against the very best, good rows would rank by their deviations alone, and a large batch would run out of them.
    """
    by_mean = sample._replace(variance=np.broadcast_to(sample.variance.mean(0), sample.variance.shape))
    order = np.argsort(acquisition.set_by(sample).ranks_of(by_mean))
    left = np.resize(order[: -len(order) // (2 * _WIDENING)], len(order))
    return acquisition.set_by(Moments(sample.mean[left], sample.variance[left]))

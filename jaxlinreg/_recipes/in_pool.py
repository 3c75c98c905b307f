"""Pick among the rows of a pool, in memory or on disk."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from .. import stream
from .._greedy.api import score, select
from .._greedy.request import PerRow, checked_limits
from .._regression.beliefs import Belief, one_output, packed
from .._regression.prediction import means_but_for_waves
from .._runtime.devices import run
from .._runtime.errors import AssumptionWarning
from .._runtime.inputs import as_array, default_float, is_sparse, some_rows
from .._runtime.sources import Source
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike, Table
from ..basis._core import contains
from ..basis._matern import Matern
from ..criteria import Criterion, Feasibility, Requirement, UpperBound
from ..tables import Schema
from ..tables._cells import is_table
from .candidates import Chosen, Ranks, centers_for_batch, learning_criterion
from .choice import OWN_WIDTHS
from .fit import read_rows
from .goal import LARGE_BATCH
from .options import BROAD, Options

# A sample or a shortlist has this many rows at least, and so many for each pick.
_SAMPLE_ROWS = 6144
_ROWS_PER_PICK = 6


@dataclasses.dataclass(frozen=True)
class InPool:
    """`source` reads the rows of `table` that are at `positions`, or all of them. The arrays run over those rows."""

    table: Table
    schema: Schema
    source: Source
    k: int
    mask: np.ndarray
    cost: np.ndarray | None
    groups: np.ndarray | None
    budget: ArrayLike | None
    per_group: int | None
    rng: np.random.Generator
    learn_by: str | None = None
    replace: bool = False
    positions: np.ndarray | None = None
    targets: np.ndarray | None = None
    is_open = False

    @classmethod
    def of(
        cls,
        table: Table,
        schema: Schema,
        k: int,
        per_row: Mapping[str, ArrayLike | None],
        budget: ArrayLike | None,
        per_group: int | None,
        rng: np.random.Generator,
        learn_by: str | None = None,
        replace: bool = False,
    ) -> "InPool":
        """With all of `select`'s checks made, so that none waits for the fit."""
        source = schema.source(table, "pool")
        n = source.shape[0]
        if n == 0:
            raise ValueError("The pool is empty. Expected at least one candidate row.")
        given = PerRow.of(table, n, **per_row)
        checked_limits(n, k, given, replace, budget, per_group)
        mask, cost, groups = jax.tree.map(np.asarray, (given.mask, given.cost, given.group))
        mask = np.ones(n, bool) if mask is None else mask
        if cost is not None:
            _refuse_first(mask & ~(np.isfinite(cost) & (cost > 0)), Fault.COST_ROW)
        _refuse_first(mask & ~np.concatenate([_finite_rows(block) for block in source.blocks()]), Fault.POOL_ROW)
        return cls(table, schema, source, k, mask, cost, groups, budget, per_group, rng, learn_by, replace)

    @property
    def has_costs(self) -> bool:
        return self.cost is not None

    @property
    def _sample_size(self) -> int:
        return max(_SAMPLE_ROWS, _ROWS_PER_PICK * self.k)

    def read(self, table: Table, name: str) -> np.ndarray:
        return read_rows(self.schema, table, name)

    def for_learning(self) -> Self:
        """A random sample. Searching more rows finds more extreme ones, which teach no more."""
        n = len(self.mask)
        if n <= self._sample_size or self.learn_by is not None:
            return self
        draws = self.rng.random(n)
        sample = self._only_best(np.log(draws + 1e-9) if self.has_costs else draws)
        if self.mask.mean() > 0.9 and self.cost is None and self.groups is None:
            return sample
        # What is learnt about is the whole pool, and not just the rows that can be picked.
        targets = self.source.take(some_rows(n, _SAMPLE_ROWS, self.rng))
        return dataclasses.replace(sample, targets=targets[_finite_rows(targets)])

    def _only_best(self, log_merits: np.ndarray) -> Self:
        """A sample's worth of eligible rows, the best per cost, with enough groups among them for the quota."""
        rows = np.flatnonzero(self.mask)
        if self.cost is not None and self.budget is not None and (fits := self.cost[rows] <= self.budget).any():
            rows = rows[fits]
        merits = log_merits[rows] if self.cost is None else log_merits[rows] - np.log(self.cost[rows])
        size = min(self._sample_size, len(rows))
        if self.groups is None or self.per_group is None:
            rows = rows[np.argpartition(-merits, size - 1)[:size]]
        else:
            rows = rows[np.argsort(-merits)]
            rows = rows[_places_in_groups(self.groups[rows]) < _ROWS_PER_PICK * self.per_group][:size]
        rows = np.sort(rows)
        mask, cost, groups = jax.tree.map(lambda values: values[rows], (self.mask, self.cost, self.groups))
        source = Source(self.source.take(rows), "pool")
        return dataclasses.replace(self, source=source, mask=mask, cost=cost, groups=groups, positions=rows)

    def pool_for_fit(self) -> Source:
        return self.source if self.targets is None else Source(np.concatenate([self.targets, self.source.rows]), "pool")

    def sized(self, options: Options, n_labels: int, is_search: bool) -> Options:
        n, d = self.source.shape
        if is_search and self.k > LARGE_BATCH and len(self.schema.categories) == d:
            return dataclasses.replace(options, prior=BROAD, needs_kernel=True)
        if is_search or d > OWN_WIDTHS or n > self._sample_size:
            return options
        return dataclasses.replace(options, n_centers=centers_for_batch(n_labels + self.k))

    def contains(self, x: np.ndarray) -> np.ndarray:
        return np.ones(len(x), bool)

    def spread(self, prior: Belief, criterion: Criterion, done: np.ndarray) -> Chosen:
        return self._picked(prior, criterion, done)

    def to_learn(self, past: np.ndarray) -> Criterion:
        return learning_criterion(self.learn_by, past, self.targets)

    def learn(self, belief: Belief, criterion: Criterion, requiring: list[Requirement], pending: np.ndarray) -> Chosen:
        choices = self
        if requiring:
            if self.budget is not None:
                raise ValueError("Picks to learn take a budget or require, and not both. Use mask= for the limits.")
            # Dividing by this cost weights each row's score by its chance of keeping the limits.
            cost = np.exp(np.minimum(-self._ranks(belief, Feasibility(requiring)), 30))
            choices = dataclasses.replace(self, cost=cost if self.cost is None else cost * self.cost)
        return choices._picked(belief, criterion, pending)

    def search(self, belief: Belief, criterion: Criterion, pending: np.ndarray) -> Chosen:
        if len(self.mask) <= 4 * self._sample_size:
            return self._picked(belief, criterion, pending)
        if isinstance(criterion, UpperBound):
            own = packed(one_output(belief, criterion.output, "aim"))
            # Among categories or in many dimensions, select's own screen would rule out next to nothing.
            if not (contains(own.basis, Matern) and (self.schema.categories or self.source.shape[1] > OWN_WIDTHS)):
                return self._picked(belief, criterion, pending)
            merits = criterion.mean_sign * self._by_blocks(lambda rows: run(means_but_for_waves, (own, rows), ()))
        elif criterion.mean_sign and self.k <= LARGE_BATCH:
            return self._picked(belief, criterion, pending)
        else:
            merits = self._ranks(belief, criterion)
        return self._only_best(merits)._picked(belief, criterion, pending)

    def _ranks(self, belief: Belief, criterion: Criterion) -> np.ndarray:
        return self._by_blocks(lambda rows: score(belief, rows, criterion=Ranks(criterion)))

    def _by_blocks(self, fn: Callable[[Array], Array]) -> np.ndarray:
        """A row that cannot be picked may hold anything, so one that can stands in for it."""
        stand_in = self.source.take(np.flatnonzero(self.mask)[:1])
        results = []
        for block in self.source.blocks():
            is_finite = _finite_rows(block)
            rows = block if is_finite.all() else np.where(is_finite[:, None], block, stand_in)
            results.append(np.asarray(fn(as_array(rows, "pool"))))
        return np.concatenate(results)

    def _picked(self, belief: Belief, criterion: Criterion, pending: np.ndarray) -> Chosen:
        is_in_memory = type(self.source.rows) is np.ndarray or isinstance(self.source.rows, jax.Array)
        if isinstance(self.source.rows, jax.Array):  # it may be sharded
            pick = functools.partial(select, belief, self.source.rows)
        elif is_in_memory:
            pick = functools.partial(select, belief, as_array(self.source.read(0, len(self.mask)), "pool"))
        else:
            pick = functools.partial(stream.select, belief, self.source.rows)
        limits: dict[str, Any] = {
            "cost": self.cost,
            "budget": self.budget,
            "groups": self.groups,
            "per_group": self.per_group,
        }
        with warnings.catch_warnings():
            if self.learn_by is None:
                warnings.filterwarnings("ignore", "These are .* picks for a model", AssumptionWarning)
            selection = pick(
                self.k,
                criterion=criterion,
                pending=as_array(pending, "pending"),
                mask=self.mask,
                replace=self.replace,
                **limits,
            )
        own = np.asarray(selection.indices).astype(np.intp)
        indices = own if self.positions is None else self.positions[own]
        return Chosen(indices, _rows_of(self.table, indices), self.source.take(own), np.asarray(selection.scores))

    def of_raw_inputs(self, belief: Belief) -> Belief:
        return belief


def _finite_rows(block: np.ndarray) -> np.ndarray:
    if block.dtype.kind in "biu" or np.isfinite(block).all():
        return np.ones(len(block), bool)
    return np.isfinite(block).all(1)


def _refuse_first(is_bad: np.ndarray, fault: Fault) -> None:
    if is_bad.any():
        Status.clean(default_float()).flag(True, fault, is_bad.argmax()).report()


def _places_in_groups(groups: np.ndarray) -> np.ndarray:
    """How many rows of its own group come before each."""
    order = np.argsort(groups, kind="stable")
    places = np.empty(len(groups), int)
    places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return places


def _rows_of(table: Any, indices: np.ndarray) -> Any:
    """In the table's own form. Rows from disk come as an array."""
    if hasattr(table, "iloc"):
        return table.iloc[indices]
    if hasattr(table, "column_names"):
        return table.take(indices)
    if isinstance(table, Mapping):
        return {name: _rows_of(column, indices) for name, column in table.items()}
    if isinstance(table, list | tuple | range):
        return [table[index] for index in indices]
    if is_sparse(table):
        return table.tocsr()[indices]
    if isinstance(table, np.ndarray | jax.Array) or is_table(table):
        return table[indices]
    return Source(table, "pool").take(indices).reshape(-1, *table.shape[1:])

"""Pick among the rows of a pool, in memory, on a device or on disk."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._greedy.request import PerRow, checked_limits, spendable
from .._regression.beliefs import Belief
from .._runtime.errors import PrecisionWarning, collecting
from .._runtime.frames import matched
from .._runtime.inputs import default_float, host_array, is_sparse
from .._runtime.progress import stage, tick
from .._runtime.sources import Source
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike, Table, leaf
from ..tables import Schema
from ..tables._cells import is_table
from .batch import RowLimits
from .census import Turns, census, keys_of
from .domain import Picked
from .labels import refuse_rows
from .named import ByName
from .outliers import warn_of_outlying_picks
from .passes import padded_rows, rows_at
from .picker import Picker
from .shortlist import Eligible, shortlist
from .strategy import LEARNING_CRITERIA
from .survey import PoolSummary

# A larger batch is made in rounds, each from a new shortlist, with the picks before it as pending.
_PICKS_A_ROUND = 1024


@dataclasses.dataclass
class InPool:
    """`eligible` holds the rows of `table`, with all that the caller said about them."""

    table: Table
    schema: Schema
    eligible: Eligible
    k: int
    _summary: PoolSummary
    _past: Any = None

    @classmethod
    def of(
        cls,
        table: Table,
        schema: Schema,
        k: int,
        seed: int,
        *,
        mask: ArrayLike | None = None,
        cost: ArrayLike | None = None,
        budget: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        per_group: int | None = None,
        repeats: bool = False,
        takes_missing: bool = False,
        done: Sequence[np.ndarray] = (),
        past: Table | None = None,
    ) -> "InPool":
        """With all of `select`'s checks made, so that none waits for the fit. `done` holds past and pending runs."""
        source = Source(table, "pool") if isinstance(table, jax.Array) else schema.source(table, "pool")
        n = source.shape[0]
        if n == 0:
            raise ValueError("The pool is empty. Expected at least one candidate row.")
        with collecting(PrecisionWarning):  # costs are kept on the host, in float64
            given = PerRow.of(table, n, mask, cost, None, groups)
        checked_limits(n, k, given, repeats, budget, per_group)
        is_free = np.ones(n, bool) if given.mask is None else np.array(given.mask)
        costs = None if cost is None else np.broadcast_to(host_array(matched(cost, "cost", table, "pool"), "cost"), n)
        if costs is not None and (is_bad := is_free & ~(np.isfinite(costs) & (costs > 0))).any():
            Status.clean(default_float()).flag(True, Fault.COST_ROW, is_bad.argmax()).report()
        made = np.concatenate([np.zeros((0, source.shape[1]), np.float32), *done])
        found = census(source, is_free, made, schema.categories, takes_missing, seed)
        advice = 'Correct it, leave it out with mask=, or for gaps pass missing="fill"'
        refuse_rows(is_free & ~found.is_usable, "the pool", "has a NaN or an infinity", advice)
        group = None if given.group is None else np.unique(given.group, return_inverse=True)[1]
        room = None if group is None else np.full(group.max() + 1, min(int(per_group or k), k))
        left = np.inf if budget is None else spendable(host_array(budget, "budget"), costs)
        turns = Turns.of(found, keys_of(made, source), repeats)
        eligible = Eligible(source, is_free, costs, left, group, room, repeats, turns, seed)
        return cls(table, schema, eligible, k, found.summary, past)

    @property
    def count(self) -> int:
        return self._summary.count

    def summary(self) -> PoolSummary:
        return self._summary

    def contains(self, x: np.ndarray) -> np.ndarray:
        return np.ones(len(x), bool)

    def pick(self, picker: Picker, pending: np.ndarray) -> Picked:
        indices, scores = self.positions(picker, pending)
        inputs = rows_at(self.eligible.source, indices)
        numeric = [column for column, levels in enumerate(self.schema.levels) if levels is None]
        warn_of_outlying_picks(self._summary.sample[:, numeric], inputs[:, numeric], indices)
        return Picked(indices, rows_of(self.table, indices), inputs, scores)

    def positions(self, picker: Picker, pending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The picks' positions, and their scores."""
        eligible = self.eligible
        one_round = functools.partial(_shortlisted_picks, picker, eligible)
        if picker.strategy.criterion in LEARNING_CRITERIA:
            one_round = functools.partial(ByName.of(picker, eligible, self._summary, self.k + len(pending)).picks)
        picks: list[tuple[int, float]] = []
        with stage("Picking", self.k):
            while len(picks) < self.k and eligible.is_open.any():
                tick(len(picks))
                found = []
                for row, score in one_round(self.k - len(picks), pending):
                    # The device counts the budget in its own precision, and the host has the last word.
                    if not eligible.take(row):
                        break
                    found.append(row)
                    picks.append((row, score))
                    tick(len(picks))
                if not found:
                    break
                if len(picks) < self.k:
                    pending = np.concatenate([pending, rows_at(eligible.source, np.array(found, np.intp))])
        return np.array([row for row, _ in picks], np.intp), np.array([score for _, score in picks], float)

    def past_run(self, row: int) -> Any:
        run = rows_of(self._past, np.array([row]))
        if isinstance(run, Mapping):
            return {name: next(iter(column)) for name, column in run.items()}
        return run.iloc[0] if hasattr(run, "iloc") else run if is_sparse(run) or hasattr(run, "columns") else run[0]

    def of_raw_inputs(self, belief: Belief) -> Belief:
        return belief


def _shortlisted_picks(
    picker: Picker, eligible: Eligible, count: int, pending: np.ndarray
) -> Iterator[tuple[int, float]]:
    count = min(count, _PICKS_A_ROUND)
    rows, is_target = shortlist(picker, eligible, count, pending)
    x = rows_at(eligible.source, rows)
    for position, score in picker.picks(x, _row_limits(eligible, rows), is_target, count, pending):
        yield rows[position], score


def _row_limits(eligible: Eligible, rows: np.ndarray) -> RowLimits:
    """With costs over the least, so that their unit does not matter."""
    cost = np.ones(len(rows)) if eligible.cost is None else eligible.cost[rows].astype(float)
    unit = cost.min()
    group = np.zeros(len(rows), int) if eligible.group is None else eligible.group[rows]
    room = np.full(len(rows), _PICKS_A_ROUND) if eligible.room is None else eligible.room[group]
    return RowLimits(
        cost=leaf(padded_rows((cost / unit).clip(max=1e30))),
        group=leaf(padded_rows(group), np.int32),
        room=leaf(padded_rows(room), np.int32),
        budget=leaf(min(eligible.budget / unit * (1 + 1e-5), 1e35)),
        run=leaf(padded_rows(rows if eligible.turns is None else eligible.turns.run[rows]), np.int32),
        repeats=leaf(eligible.repeats, bool),
    )


def _arrow_rows(table: Any, indices: np.ndarray) -> Any:
    import pyarrow as pa

    try:
        return table.take(indices)
    except pa.ArrowNotImplementedError:  # for a view of strings, which can still be sliced
        rows = [table.slice(index, 1) for index in indices] or [table.slice(0, 0)]
        if hasattr(table, "column_names"):
            return pa.concat_tables(map(pa.table, rows))
        return pa.array([cell for row in rows for cell in row.to_pylist()], table.type)


def rows_of(table: Any, indices: np.ndarray) -> Any:
    """In the table's own form. Rows from disk come as an array."""
    if hasattr(table, "iloc"):
        return table.iloc[indices]
    if hasattr(table, "to_pylist"):
        return _arrow_rows(table, indices)
    if isinstance(table, Mapping) and not is_sparse(table):
        return {name: rows_of(column, indices) for name, column in matched(table, "pool", table).items()}
    if isinstance(table, list | tuple | range):
        return [table[index] for index in indices]
    if is_sparse(table):
        return table.tocsr()[indices]
    if isinstance(table, np.ndarray) or is_table(table):
        return table[indices]
    rows = rows_at(Source(table, "pool"), indices).reshape(-1, *table.shape[1:])
    return jax.device_put(rows) if isinstance(table, jax.Array) else rows

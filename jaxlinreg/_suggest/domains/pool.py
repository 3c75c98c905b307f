"""Pick among the rows of a pool, in memory, on a device or on disk."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ... import stream
from ..._arrays.frames import aligned_by_index
from ..._arrays.inputs import default_float, erased_column, host_array, is_sparse
from ..._arrays.sources import Source
from ..._fit.constants import FEWEST_TO_FIX, MOST_PENDING, PICKS_A_ROUND
from ..._fit.fit import reading_tables
from ..._fit.labels import refuse_rows
from ..._fit.tuned_model import in_float64
from ..._inference.beliefs import Belief
from ..._preprocessing.duplicates import DuplicateGroups
from ..._preprocessing.inputs import SAMPLE_ROWS, PoolSummary, stable_sample
from ..._preprocessing.outliers import warn_of_outlying_picks
from ..._preprocessing.passes import rows_at
from ..._preprocessing.pool_scan import scan_pool
from ..._runtime.devices import on_host
from ..._runtime.errors import PrecisionWarning, collecting
from ..._runtime.progress import stage, tick
from ..._runtime.status import Fault, Status
from ..._runtime.types import ArrayLike, Table
from ..._selection.engine import Selection
from ..._selection.request import BatchWarning, PerRow, budget_with_tolerance, checked_limits
from ..._selection.select import select
from ...criteria._core import can_be_constrained
from ...criteria._limits import likely_rows
from ...tables import Schema
from ...tables._cells import is_table
from ..acquisition import Acquisition, Targets
from ..neighbours import nearest_rows
from ..screening.shortlist import shortlist
from .domain import Picked
from .eligible import Eligible


@dataclasses.dataclass
class InPool:
    """`eligible` holds the rows of `table`, with all that the caller said about them."""

    table: Table
    schema: Schema
    eligible: Eligible
    k: int
    code_bounds: np.ndarray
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
        is_free = np.ones(n, bool) if given.mask is None else np.array(on_host(given.mask))
        costs = (
            None
            if cost is None
            else np.broadcast_to(host_array(aligned_by_index(cost, "cost", table, "pool"), "cost"), n)
        )
        if costs is not None and (is_bad := is_free & ~(np.isfinite(costs) & (costs > 0))).any():
            Status.clean(default_float()).flag(True, Fault.COST_ROW, is_bad.argmax()).report()
        made = np.concatenate([np.zeros((0, source.shape[1]), np.float32), *done])
        with in_float64(source.rows):
            found = scan_pool(source, is_free, made, schema.categories, takes_missing, seed)
            turns = DuplicateGroups.of(found, made, repeats)
        advice = 'Correct it, leave it out with mask=, or for gaps pass missing="fill"'
        refuse_rows(is_free & ~found.is_usable, "the pool", "has a NaN or an infinity", advice)
        for runs in done:
            _refuse_rounded_column(runs, found.summary.sample, schema)
        group = None if given.group is None else np.unique(given.group, return_inverse=True)[1]
        room = None if group is None else np.full(group.max() + 1, min(int(per_group or k), k))
        left = np.inf if budget is None else budget_with_tolerance(host_array(budget, "budget"), costs)
        eligible = Eligible(source, is_free, costs, left, group, room, repeats, turns, seed)
        if past is not None and not isinstance(past, jax.Array):  # the caller may change it before `best` is read
            past = copy.deepcopy(rows_of(past, np.arange(len(done[0]))))
        return cls(table, schema, eligible, k, found.code_bounds, found.summary, past)

    @property
    def count(self) -> int:
        return self._summary.count

    def summary(self) -> PoolSummary:
        return self._summary

    def contains(self, x: np.ndarray) -> np.ndarray:
        """A column that the whole pool holds fixed, such as a new substrate's, sets apart runs that differ in it."""
        low, high, has_gap = self._summary.extent
        n = len(self.eligible.is_free)
        is_fixed = (low == high) & ~has_gap & (n >= FEWEST_TO_FIX)
        if not is_fixed.any():
            return np.ones(len(x), bool)
        rows = rows_at(self.eligible.source, np.sort(stable_sample(np.ones(n, bool), SAMPLE_ROWS, 0)))
        is_fixed &= (rows == rows[0]).all(0)
        return np.isclose(x[:, is_fixed], rows[0, is_fixed], rtol=1e-6, atol=0).all(1)

    def pick(self, choice: Acquisition, pending: np.ndarray) -> Picked:
        indices, scores, targets = self.positions(choice, pending)
        inputs = rows_at(self.eligible.source, indices)
        numeric = [column for column, levels in enumerate(self.schema.levels) if levels is None]
        warn_of_outlying_picks(self._summary.sample[:, numeric], inputs[:, numeric], indices)
        return Picked(indices, rows_of(self.table, indices), inputs, scores, targets)

    def positions(self, choice: Acquisition, pending: np.ndarray) -> tuple[np.ndarray, np.ndarray, Targets | None]:
        """The picks' positions, their scores, and what the first of them learnt about."""
        eligible = self.eligible
        one_round = self._among_all if choice.takes_every_row else self._shortlisted
        picks: list[tuple[int, float]] = []
        first_targets = None
        with stage("Picking", self.k):
            while len(picks) < self.k and eligible.is_open.any():
                tick(len(picks))
                rows, scores, targets = one_round(choice, self.k - len(picks), pending)
                first_targets = first_targets or targets
                # The device counts the budget in its own precision, and the host has the last word.
                taken = [pick for pick in zip(rows.tolist(), scores.tolist(), strict=True) if eligible.take(pick[0])]
                if not taken:
                    break
                picks += taken
                if len(picks) < self.k:
                    pending = np.concatenate([pending, rows_at(eligible.source, np.array([row for row, _ in taken]))])
            tick(len(picks))
        return (
            np.array([row for row, _ in picks], np.intp),
            np.array([score for _, score in picks], float),
            first_targets,
        )

    def _shortlisted(
        self, choice: Acquisition, count: int, pending: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Targets | None]:
        eligible = self.eligible
        count = min(count, PICKS_A_ROUND)
        rows, is_target = shortlist(choice, eligible, count, pending[-MOST_PENDING:])
        x = rows_at(eligible.source, rows)
        choice = choice.near(x)
        model = choice.outputs[0].model
        if len(pending) > MOST_PENDING and model.has_kernel:
            pending = pending[np.sort(nearest_rows(model, pending, x, MOST_PENDING))]
        targets = choice.targets(x, is_target) if choice.has_targets else None
        count, limits = eligible.limits(rows, count)
        groups = None if eligible.group is None else eligible.group[rows]
        with _quietly():
            found = select(
                choice.belief,
                x,
                count,
                criterion=choice.criterion(targets),
                pending=pending,
                cost=eligible.relative_cost(rows),
                groups=groups,
                **limits,
            )
        return rows[np.asarray(found.indices)], np.asarray(found.scores), targets

    def _among_all(
        self, choice: Acquisition, count: int, pending: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Targets | None]:
        """There are fewer picks than `count` if the other rows must wait their turn."""
        eligible, sample = self.eligible, self._summary.sample
        rows = np.flatnonzero(eligible.is_open)
        rows = rows[eligible.without_copies(rows)]
        has_strays = eligible.turns is not None and eligible.turns.has_implausible_rows
        targets = Targets(sample, np.ones(len(sample))) if has_strays else None
        criterion = choice.criterion(targets)
        belief = choice.belief
        bare = choice.unconstrained(targets)
        if choice.strategy.criterion == "coverage" and eligible.cost is not None:
            raise ValueError('learn_by="coverage" takes no cost or budget. Use mask=, or leave learn_by out.')
        if not can_be_constrained(bare):
            parts = np.array_split(rows, -(-len(rows) // 2**16)) if choice.limits or choice.success else ()
            log_chance = np.concatenate(
                [choice.log_chance(rows_at(eligible.source, part)) for part in parts] or [0 * rows]
            )
            rows = rows[likely_rows(log_chance, np.ones(len(rows), bool))]
        count, limits = eligible.limits(rows, count)
        mask = np.zeros(len(eligible.is_free), bool)
        mask[rows] = True
        options = {"mask": mask, "cost": eligible.relative_cost(slice(None)), "groups": eligible.group}
        with _quietly():
            found = _selector(belief, eligible.source)(count, criterion=criterion, pending=pending, **options, **limits)
        return np.asarray(found.indices), np.asarray(found.scores), targets

    def past_run(self, row: int) -> Any:
        run = rows_of(self._past, np.array([row]))
        if isinstance(run, Mapping):
            return {name: next(iter(column)) for name, column in run.items()}
        return run.iloc[0] if hasattr(run, "iloc") else run if is_sparse(run) or hasattr(run, "columns") else run[0]

    def for_the_caller(self, choice: Acquisition) -> tuple[Acquisition, "InPool"]:
        is_callers = choice.strategy.model == "your own"
        return choice.with_outputs(lambda output: reading_tables(output, self.schema, is_callers)), self


def _refuse_rounded_column(runs: np.ndarray, candidates: np.ndarray, schema: Schema) -> None:
    """Raises if one table shows that a column needs float64, and the other has already been rounded to float32."""
    for name, rounded, precise in (("The pool", candidates, runs), ("x", runs, candidates)):
        with np.errstate(over="ignore"):
            is_rounded = (rounded.astype(np.float32) == rounded).all(0)
        # One round number in a column of float64 is no sign of rounding.
        is_rounded &= (rounded.dtype == np.float32) | (rounded != rounded[:1]).any(0)
        columns = np.flatnonzero(is_rounded)
        count = min(len(rounded), len(precise))
        if erased := erased_column(np.concatenate([rounded[:count, columns], precise[:count, columns]])):
            position, variation = erased
            raise ValueError(
                f"{name} holds column {schema.label(int(columns[position]))!r} in float32, and it {variation}. "
                "Pass both tables in float64, as NumPy arrays or frames, or "
                "subtract the offset before you convert them."
            )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The recipe has chosen the precision and the model for this batch, so `select` need not doubt them."""
    with collecting(BatchWarning), collecting(PrecisionWarning):
        yield


def _selector(belief: Belief, source: Source) -> Callable[..., Selection]:
    if isinstance(source.rows, jax.Array):
        return functools.partial(select, belief, source.rows)
    if type(source.rows) is np.ndarray:
        return functools.partial(select, belief, source.read(0, source.shape[0]))
    return functools.partial(stream.select, belief, source.rows)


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
        return {name: rows_of(column, indices) for name, column in aligned_by_index(table, "pool", table).items()}
    if isinstance(table, list | tuple | range):
        return [table[index] for index in indices]
    if is_sparse(table):
        return table.tocsr()[indices]
    if isinstance(table, np.ndarray) or is_table(table):
        return table[indices]
    rows = rows_at(Source(table, "pool"), indices).reshape(-1, *table.shape[1:])
    return jax.device_put(rows) if isinstance(table, jax.Array) else rows

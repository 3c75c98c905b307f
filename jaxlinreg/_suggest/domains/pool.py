"""This module picks among the rows of a pool, which may be in memory, on a device or on disk.

`PoolDomain.pick_positions` does steps 4 and 5 of `suggest`: it screens the pool down to a shortlist, and calls `select`
on that. A large batch repeats both, with the picks so far as pending rows (runs whose labels have not come). A row is
*free* if the mask allows it and no pick has used it up. It is *open* if it could be the next pick: it is also within
the budget and its group's *quota* (`per_group=`), and is not deferred, as a copy of a run or a pick is while new rows
are left. *Targets* are the rows at which picks should lower the variance. The *requirements* are that a run satisfy
`require=` and not fail.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ... import stream
from ..._arrays.frames import aligned_by_index
from ..._arrays.inputs import as_array, default_float, erased_column, host_array, is_sparse
from ..._arrays.sources import Source
from ..._components.component import check_values, takes_only_some_values
from ..._fit.arguments import read_rows
from ..._fit.constants import FEWEST_TO_FIX, MOST_PENDING, PICKS_PER_SHORTLIST
from ..._fit.labels import refuse_rows
from ..._inference.beliefs import Belief
from ..._inference.model import Model, with_columns_resolved
from ..._inference.process.on_host import prior_means_on_host
from ..._preprocessing.duplicates import DuplicateGroups
from ..._preprocessing.inputs import SAMPLE_ROWS, PoolSummary
from ..._preprocessing.outliers import warn_of_outlying_picks
from ..._preprocessing.passes import rows_at
from ..._preprocessing.pool_scan import scan_pool
from ..._preprocessing.sampling import stable_sample
from ..._runtime.devices import on_host
from ..._runtime.errors import PrecisionWarning, collecting
from ..._runtime.float64 import in_float64
from ..._runtime.progress import stage, tick
from ..._runtime.status import Fault, Status
from ..._runtime.types import ArrayLike, Table
from ..._selection.engine import Selection
from ..._selection.request import BatchWarning, PerRowArguments, budget_with_tolerance, checked_limits
from ..._selection.select import select
from ...criteria._core import can_be_constrained
from ...criteria._limits import preferred_rows
from ...tables import Schema
from ...tables._cells import is_table
from ..acquisition import Acquisition, Targets
from ..neighbours import nearest_rows
from ..screening.shortlist import ScreenedRows, screen_pool
from .domain import Picked, sample_of_targets
from .eligible import EligibleRows

# The chance of meeting the requirements is found for this many rows at a time, which bounds the memory.
_CHANCE_BLOCK_ROWS = 2**16


class PoolPicks(NamedTuple):
    """Some picks' positions in the pool, their scores, and the targets that the first of them learnt about, if any."""

    positions: np.ndarray
    scores: np.ndarray
    targets: Targets | None


@dataclasses.dataclass
class PoolDomain:
    """A pool, as a `Domain`: the candidates that `suggest` picks among.

    Attributes:
        table: the pool, as the caller gave it.
        schema: how its rows are encoded.
        eligible: its encoded rows, and which of them can still be picked.
        k: the number of picks.
        takes_missing: whether rows may have missing values.
        missing_code_bounds: each column's low and high bound, (2, d), beyond which a value is a missing code.
        _summary: a sample of the free rows, their number, and their *extent*: each column's least and greatest value,
            and whether it has a missing one.
        _past_table: a copy of the caller's x, if there are past runs.
    """

    table: Table
    schema: Schema
    eligible: EligibleRows
    k: int
    takes_missing: bool
    missing_code_bounds: np.ndarray
    _summary: PoolSummary
    _past_table: Any = None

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
        allows_repeats: bool = False,
        takes_missing: bool = False,
        runs: Sequence[np.ndarray] = (),
        past_table: Table | None = None,
    ) -> "PoolDomain":
        """Scan a pool, and make all of `select`'s checks now, so that no error waits until the model is fitted.

        `runs` holds up to two encoded arrays: the past runs and then the pending ones, each only if there are any.
        `past_table` is the caller's x, `allows_repeats` is `replace=`, and `takes_missing` says whether rows may have
        missing values. The other keywords are those of `suggest`, so `mask` is True where a row may be picked.
        """
        source = Source(table, "pool") if isinstance(table, jax.Array) else schema.source(table, "pool")
        n = source.shape[0]
        if n == 0:
            raise ValueError("The pool is empty. Expected at least one candidate row.")
        with collecting(PrecisionWarning):  # The costs that count are kept on the host, in their own precision.
            per_row = PerRowArguments.of(table, n, mask=mask, cost=cost, groups=groups)
        checked_limits(n, k, per_row, allows_repeats, budget, per_group)  # This raises at a bad budget or quota.
        is_free = np.ones(n, bool) if per_row.mask is None else np.array(on_host(per_row.mask))
        costs = None if cost is None else _read_costs(cost, table, is_free)

        all_runs = np.concatenate([np.zeros((0, source.shape[1]), np.float32), *runs])
        with in_float64(source.rows):
            scan = scan_pool(source, is_free, all_runs, schema.categories, takes_missing, seed)
            duplicates = DuplicateGroups.of(scan, all_runs, allows_repeats)  # These are the sets of equal rows.
        advice = 'Correct it, leave it out with mask=, or for gaps pass missing="fill"'
        refuse_rows(is_free & ~scan.is_usable, "the pool", "has a NaN or an infinity", advice)
        for some_runs in runs:
            _refuse_rounded_column(some_runs, scan.summary.sample, schema)

        group = quota = None
        if per_row.group is not None:
            _, group = np.unique(per_row.group, return_inverse=True)
            quota = np.full(group.max() + 1, min(int(per_group or k), k))
        host_budget = np.inf if budget is None else budget_with_tolerance(host_array(budget, "budget"), costs)
        eligible = EligibleRows(source, is_free, costs, host_budget, group, quota, allows_repeats, duplicates, seed)
        # The caller may change the table before `Suggestion.best` is read, unless it is a JAX array.
        if past_table is not None and not isinstance(past_table, jax.Array):
            past_table = copy.deepcopy(rows_of(past_table, np.arange(len(runs[0]))))
        return cls(table, schema, eligible, k, takes_missing, scan.missing_code_bounds, scan.summary, past_table)

    @property
    def n_candidates(self) -> int:
        """Return how many rows were free before the first pick."""
        return self._summary.count

    def read(self, table: Table, name: str) -> np.ndarray:
        """Check a table of inputs, and return its encoded rows. Errors call the table `name`."""
        return read_rows(self.schema, table, name, self.takes_missing)

    def read_targets(self, table: Table) -> np.ndarray:
        """Check the caller's targets, and return a sample of their encoded rows."""
        return sample_of_targets(self.read(table, "targets"), self.eligible.seed)

    def adapted_model(self, model: Model, schema: Schema) -> Model:
        """Look up the model's column names in the schema, and raise if it cannot take some free row."""
        model = with_columns_resolved(model, schema)
        checks_values = takes_only_some_values(model._component)  # An example is a kernel of tasks' codes.
        if model._mean_function is None and not checks_values:
            return model
        # Screening would pass over a row with a wrong code or an undefined mean, and nobody would be told.
        source, is_free = self.eligible.source, self.eligible.is_free
        for start in range(0, len(is_free), source.block_rows):
            stop = start + source.block_rows
            rows = source.read(start, stop)[is_free[start:stop]]
            if len(rows):
                check_values(model._component, as_array(rows, "pool"), "the pool")
                prior_means_on_host(model, rows)  # This raises if the mean function is not finite at a row.
        return model

    def summary(self) -> PoolSummary:
        """Return the sample and the extent that the scan of the pool found."""
        return self._summary

    def contains_past_runs(self, x: np.ndarray) -> np.ndarray:
        """Mark the runs that agree with the pool in every column that is constant in the pool.

        For example, if every candidate uses one new substrate, a run on another substrate could not be chosen again.
        """
        low, high, has_gap = self._summary.extent
        n = len(self.eligible.is_free)
        is_fixed = (low == high) & ~has_gap & (n >= FEWEST_TO_FIX)
        if not is_fixed.any():
            return np.ones(len(x), bool)
        # The extent is only of the rows that the mask allows, so a sample of all the rows is checked too. A column that
        # is constant only under the mask does not count.
        rows = rows_at(self.eligible.source, np.sort(stable_sample(np.ones(n, bool), SAMPLE_ROWS, seed=0)))
        is_fixed &= (rows == rows[0]).all(0)
        return np.isclose(x[:, is_fixed], rows[0, is_fixed], rtol=1e-6, atol=0).all(1)

    def past_run(self, row: int) -> Any:
        """Return the row at this position of the caller's x, in the form that such a table gives a row."""
        run = rows_of(self._past_table, np.array([row]))
        if isinstance(run, Mapping):
            return {name: next(iter(column)) for name, column in run.items()}
        if hasattr(run, "iloc"):
            return run.iloc[0]
        # These have no type for a single row, so it stays a table.
        if is_sparse(run) or hasattr(run, "columns"):
            return run
        return run[0]

    def with_callers_inputs(self, acquisition: Acquisition) -> Acquisition:
        """Return the acquisition with models that take tables, and encode them by the pool's schema."""
        is_callers_model = acquisition.strategy.model == "your own"
        acquisition = acquisition.map_models(lambda fitted: fitted.taking_tables(self.schema, is_callers_model))
        return dataclasses.replace(acquisition, takes_callers_inputs=True)

    def pick(self, acquisition: Acquisition, pending: np.ndarray) -> Picked:
        """Make the picks and read their rows. Warn of any that lie far outside the rest of the pool."""
        positions, scores, targets = self.pick_positions(acquisition, pending)
        inputs = rows_at(self.eligible.source, positions)
        numeric = [column for column, levels in enumerate(self.schema.levels) if levels is None]
        warn_of_outlying_picks(self._summary.sample[:, numeric], inputs[:, numeric], positions)
        return Picked(positions, rows_of(self.table, positions), inputs, scores, targets)

    def pick_positions(self, acquisition: Acquisition, pending: np.ndarray) -> PoolPicks:
        """Screen and select, over and over, until there are k picks or no row can be picked."""
        eligible = self.eligible
        positions: list[int] = []
        scores: list[float] = []
        first_targets = None
        with stage("Picking", self.k):
            while len(positions) < self.k and eligible.is_open.any():
                tick(len(positions))  # This reports the progress.
                proposed = self._screen_and_select(acquisition, self.k - len(positions), pending)
                if first_targets is None:
                    first_targets = proposed.targets
                # `select` adds up costs with rounding, so `take` checks each pick against the exact budget and quotas.
                is_taken = np.array([eligible.take(row) for row in proposed.positions.tolist()], bool)
                if not is_taken.any():
                    break
                taken = proposed.positions[is_taken].astype(np.intp)
                positions += taken.tolist()
                scores += proposed.scores[is_taken].tolist()
                if len(positions) < self.k:
                    pending = np.concatenate([pending, rows_at(eligible.source, taken)])
            tick(len(positions))
        return PoolPicks(np.array(positions, np.intp), np.array(scores, float), first_targets)

    def _screen_and_select(self, acquisition: Acquisition, count: int, pending: np.ndarray) -> PoolPicks:
        """Propose up to `count` more picks."""
        if acquisition.takes_every_row:  # The criterion must see the whole pool, and not a shortlist.
            return self._select_from_whole_pool(acquisition, count, pending)
        count = min(count, PICKS_PER_SHORTLIST)
        shortlist = screen_pool(acquisition, self.eligible, count, pending[-MOST_PENDING:])
        return self._select_from_shortlist(acquisition, shortlist, count, pending)

    def _select_from_shortlist(
        self, acquisition: Acquisition, shortlist: ScreenedRows, count: int, pending: np.ndarray
    ) -> PoolPicks:
        """Call `select` on a shortlist. If there are too many labelled or pending rows, use those nearest to it."""
        eligible, rows = self.eligible, shortlist.positions
        x = rows_at(eligible.source, rows)
        acquisition = acquisition.conditioned_near(x)
        fitted = acquisition.fitted_outputs[0]
        if len(pending) > MOST_PENDING and fitted.is_process:
            pending = pending[np.sort(nearest_rows(fitted.model, pending, x, MOST_PENDING))]
        # An I-optimal criterion may take its targets from the shortlist, each weighted by the models' error near it.
        targets = acquisition.weighted_targets(x, shortlist.is_target) if acquisition.learns_about_shortlist else None
        # The count falls to what these rows can give, and the keywords are `replace`, `per_group` and `budget`.
        count, keywords = eligible.keywords_for_select(rows, count)
        with _without_warnings_of_select():
            selection = select(
                acquisition.belief,
                x,
                count,
                criterion=acquisition.criterion(targets),
                pending=pending,
                cost=eligible.relative_cost(rows),
                groups=None if eligible.group is None else eligible.group[rows],
                **keywords,
            )
        return PoolPicks(rows[np.asarray(selection.indices)], np.asarray(selection.scores), targets)

    def _select_from_whole_pool(self, acquisition: Acquisition, count: int, pending: np.ndarray) -> PoolPicks:
        """Call `select` on all the open rows. It may give fewer than `count` picks, as copies are left out."""
        eligible, sample = self.eligible, self._summary.sample
        rows = np.flatnonzero(eligible.is_open)
        rows = rows[eligible.positions_without_copies(rows)]
        # By default an I-optimal criterion has every row as a target. Implausible rows, which are blank or have
        # missing codes, must not be targets, so the sample, which has none of them, is used in place of the pool.
        has_implausible_rows = eligible.duplicates is not None and eligible.duplicates.has_implausible_rows
        targets = Targets(sample, np.ones(len(sample))) if has_implausible_rows else None
        criterion = acquisition.criterion(targets)
        if acquisition.strategy.criterion == "coverage" and eligible.cost is not None:
            raise ValueError('learn_by="coverage" takes no cost or budget. Use mask=, or leave learn_by out.')
        if not can_be_constrained(acquisition.unconstrained_criterion(targets)) and acquisition.requirements:
            # This criterion cannot be weighted by the chance of meeting the requirements, so unlikely rows are removed.
            rows = self._likely_to_meet_requirements(acquisition, rows)
        count, keywords = eligible.keywords_for_select(rows, count)
        mask = np.zeros(len(eligible.is_free), bool)
        mask[rows] = True
        with _without_warnings_of_select():
            selection = _select_for_source(acquisition.belief, eligible.source)(
                count,
                criterion=criterion,
                pending=pending,
                mask=mask,
                cost=eligible.relative_cost(),
                groups=eligible.group,
                **keywords,
            )
        return PoolPicks(np.asarray(selection.indices), np.asarray(selection.scores), targets)

    def _likely_to_meet_requirements(self, acquisition: Acquisition, rows: np.ndarray) -> np.ndarray:
        """Return the rows whose chance of meeting the requirements is at least half of the greatest such chance."""
        blocks = np.array_split(rows, -(-len(rows) // _CHANCE_BLOCK_ROWS))
        log_chance = np.concatenate([acquisition.log_chance(rows_at(self.eligible.source, block)) for block in blocks])
        return rows[preferred_rows(log_chance, np.ones(len(rows), bool))]


def _read_costs(cost: ArrayLike, table: Table, is_free: np.ndarray) -> np.ndarray:
    """Return each row's cost, on the host. Raise as `select` does if a free row's is not finite and positive."""
    costs = np.broadcast_to(host_array(aligned_by_index(cost, "cost", table, "pool"), "cost"), len(is_free))
    is_bad = is_free & ~(np.isfinite(costs) & (costs > 0))
    if is_bad.any():
        Status.clean(default_float()).flag(failed=True, fault=Fault.COST_ROW, detail=is_bad.argmax()).report()
    return costs


def _refuse_rounded_column(runs: np.ndarray, candidates: np.ndarray, schema: Schema) -> None:
    """Raise if one table shows that a column needs float64, and the other has already been rounded to float32."""
    for name, rounded, precise in (("The pool", candidates, runs), ("x", runs, candidates)):
        with np.errstate(over="ignore"):
            is_rounded = (rounded.astype(np.float32) == rounded).all(0)
        # One round number in a column of float64 is no sign of rounding.
        is_rounded &= (rounded.dtype == np.float32) | (rounded != rounded[:1]).any(0)
        columns = np.flatnonzero(is_rounded)
        count = min(len(rounded), len(precise))
        # A column is *erased* if float32 keeps too few digits of its variation. `variation` says so in words.
        if erased := erased_column(np.concatenate([rounded[:count, columns], precise[:count, columns]])):
            position, variation = erased
            raise ValueError(
                f"{name} holds column {schema.label(int(columns[position]))!r} in float32, and it {variation}. "
                "Pass both tables in float64, as NumPy arrays or frames, or "
                "subtract the offset before you convert them."
            )


@contextlib.contextmanager
def _without_warnings_of_select() -> Iterator[None]:
    """Silence `select`'s warnings about the precision and the model, which `suggest` has chosen for this batch."""
    with collecting(BatchWarning), collecting(PrecisionWarning):
        yield


def _select_for_source(belief: Belief, source: Source) -> Callable[..., Selection]:
    """Return `select` with its belief and pool filled in, or `stream.select` unless the rows are a plain array."""
    if isinstance(source.rows, jax.Array):
        return functools.partial(select, belief, source.rows)
    if type(source.rows) is np.ndarray:
        return functools.partial(select, belief, source.read(0, source.shape[0]))
    return functools.partial(stream.select, belief, source.rows)


def rows_of(table: Any, indices: np.ndarray) -> Any:
    """Return some rows of a table, in the table's own form. Rows from disk come as an array."""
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


def _arrow_rows(table: Any, indices: np.ndarray) -> Any:
    """Return some rows of an Arrow table or column."""
    import pyarrow as pa

    try:
        return table.take(indices)
    except pa.ArrowNotImplementedError:
        # A view of strings has no `take`, but can still be sliced.
        rows = [table.slice(index, 1) for index in indices] if len(indices) else [table.slice(0, 0)]
        if hasattr(table, "column_names"):
            return pa.concat_tables(map(pa.table, rows))
        return pa.array([cell for row in rows for cell in row.to_pylist()], table.type)

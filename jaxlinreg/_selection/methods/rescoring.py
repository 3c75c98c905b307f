"""Greedy selection by a plain function (belief, x) -> scores, which has to score the whole pool for every pick.

Nothing is known of how such a function responds to a pick, so there is no shortcut. Each round calls it on the pool,
takes the best row, and conditions the belief on that row with its predicted label. The mean then stays, and the
belief's Cholesky factor takes in one row. The function is handed a real `Posterior` or `Process` every time.

A *lookahead* holds that belief. Its model's `beta` is 1 / the noise variance. A row is *bad* if its
features φ are not finite, and otherwise *good*. It is *free* if the mask, the earlier picks and the quotas allow it,
and *open* if it also fits the budget. Its *rank* is no ordinal, but its score per unit cost. `rows` holds rows'
attributes, such as their costs and their `ids`, which are their indices in the whole pool. A *position* is a place
in the arrays at hand. The job's `capacity` is the number of picks that there is room for.
"""

import abc
from typing import NamedTuple, Self, cast

import jax.numpy as jnp
from jax import Array

from ..._arrays.chunks import first_flagged
from ..._inference.process.function_space import FunctionSpace
from ..._inference.process.parts import Slots
from ..._inference.process.process import Process, check_row_count
from ..._inference.weights.posterior import Posterior
from ..._linalg.algebra import add_row, factor_status, whiten
from ..._runtime.devices import Axes, all_gather
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ..._runtime.usercode import call_traceable
from ...criteria._core import per_cost
from ..beliefs.weights import WeightsGivenPending, starting_weights
from ..job import Method, Pending, PoolProblem, SelectionJob
from ..loop import LoopState, run_rounds
from ..picks import Picks, RowAttributes, flag_bad_rows, rows_at
from ..plan import BlockPlan
from ..pools.feature_spaces import KernelSpace
from ..pools.pool import Chunk, HeldPool
from ..ranking import BestRow, as_ranks


@pytree
class _FunctionLookahead(abc.ABC):
    """The belief that a plain function is handed, with the pending rows and the picks observed.

    It implements the protocol `job.Lookahead`, whose `score_pool` serves `score`, and whose `rank_all` and
    `after_picking` serve `propose`.
    """

    belief: Posterior | Process

    @abc.abstractmethod
    def observing(self, phi: Array, noise_precision: Array) -> Self:
        """Observe one row with its predicted label. `phi` is its features, or for a kernel its flattened inputs."""

    @abc.abstractmethod
    def check_factor(self, status: Status) -> Status:
        """Add to the status any fault in the belief's Cholesky factor, and that factor's condition number."""

    def score_pool(self, problem: PoolProblem, status: Status) -> tuple[Array, Status]:
        """Call the function on the whole pool, and flag the first eligible row that is bad or scores NaN."""
        return _score_rows(problem, self, problem.eligible, status)

    def ranks(self, job: SelectionJob, chunk: Chunk) -> Array:
        """Return the function's scores of a chunk's rows. With no costs, those are the ranks."""
        scores, _ = _call_criterion((job, self), chunk)
        return scores

    def rank_all(self, job: SelectionJob, pool: HeldPool, is_open: Array, status: Status) -> tuple[Self, Array, Status]:
        """Return this lookahead unchanged, every candidate's rank, and any fault in the belief's factor."""
        return self, pool.map(self.ranks, job), self.check_factor(status)

    def after_picking(self, job: SelectionJob, chunk: Chunk) -> tuple[Self, Array]:
        """Observe the chunk's one row with the model's noise. Return the new lookahead, and the row's old score."""
        return self.observing(chunk.phi[0], self.belief.model.beta), self.ranks(job, chunk)[0]


@pytree
class _FunctionOfPosterior(_FunctionLookahead):
    """The lookahead of a plain function, for a belief over weights."""

    belief: Posterior

    @classmethod
    def of(cls, job: SelectionJob, weights: WeightsGivenPending) -> tuple["_FunctionOfPosterior", Status]:
        """Make a `Posterior` of these weights."""
        model = replace(job.view.model, beta=1 / weights.noise)
        return cls(Posterior(model, weights.mean, weights.root.factor, weights.status.ok)), weights.status

    def observing(self, phi: Array, noise_precision: Array) -> Self:
        """Add the row's term to the Cholesky factor of the weights' precision."""
        factor = add_row(self.belief.factor, whiten(self.belief.factor, phi), noise_precision)
        return replace(self, belief=replace(self.belief, factor=factor))

    def check_factor(self, status: Status) -> Status:
        """Check the factor as it is now, and add any fault and its condition number to the status."""
        return status.then(factor_status(self.belief.factor))


@pytree
class _FunctionOfProcess(_FunctionLookahead):
    """The lookahead of a plain function, for a belief with a kernel.

    Attributes:
        belief: the process, with room for all the picks.
        space: the pool's feature space, which turns a flattened row back into inputs.
        status: the first fault in observing a row.
    """

    belief: Process
    space: KernelSpace
    status: Status

    @classmethod
    def of(cls, job: SelectionJob, first_row: HeldPool) -> tuple["_FunctionOfProcess", Status]:
        """Make a `Process` that has observed the pending rows. `first_row` holds the pool's first row."""
        space, view = cast(KernelSpace, first_row.space), cast(FunctionSpace, job.view)
        view = replace(view, model=replace(view.model, beta=view.model.beta.astype(space.dtype)))
        pending = job.pending
        if pending is None:
            # A row of padding changes nothing, and gives even a prior the buffers of a Process.
            finite_x = jnp.nan_to_num(first_row.x, posinf=0, neginf=0)
            pending = Pending(finite_x, is_real=jnp.zeros(len(first_row), bool))
        is_bad = pending.is_real & ~jnp.isfinite(space.squared_lengths(space.features(pending.x)))
        # The buffers get room for the pending rows and all the picks. Padding is observed with zero precision.
        slots = Slots(view.n_slots + len(pending.x) + job.capacity, has_room=True)
        process, later_status = view.with_predicted_labels(pending.x, pending.is_real * view.model.beta, slots)
        status = Status.clean(space.dtype).flag_row(first_flagged(is_bad), Fault.INPUT_ROW).then(later_status)
        return cls(process, space, status), status

    def observing(self, phi: Array, noise_precision: Array) -> Self:
        """Condition the process on the row, in one of its spare slots."""
        x = self.space.inputs(phi[None])
        process, status = FunctionSpace.of(self.belief).with_predicted_labels(
            x, noise_precision[None], self.belief._slots
        )
        return replace(self, belief=process, status=self.status.then(status))

    def check_factor(self, status: Status) -> Status:
        """Add to the status whatever was found as the rows were observed."""
        return status.then(self.status)


class _RescoringMethod(Method):
    """Greedy selection by a plain function. A subclass makes the lookahead for its kind of belief."""

    can_pad_pool = False  # The function may have captured an array with one entry for each row.

    @abc.abstractmethod
    def lookahead(self, problem: PoolProblem) -> tuple[_FunctionLookahead, Status]:
        """Return the belief that the function is first handed, given the pending rows, and any fault."""

    def select(self, problem: PoolProblem, plan: BlockPlan) -> tuple[Picks, Status]:
        """Make one pick in each round, after calling the function on the whole pool."""
        pool, rows = problem.pool, problem.rows

        def pick(state: LoopState[_FunctionLookahead]) -> LoopState[_FunctionLookahead]:
            scores, status = _score_rows(problem, state.method_state, state.free, state.status)
            position, best = pool.call(_best_on_this_device, state.picks, rows, state.free, scores)
            picks, lookahead = pool.call(_pick_best, state.picks, state.method_state, pool.take(position), best)
            return replace(state, picks=picks, method_state=lookahead, status=status)

        state = run_rounds(pool, rows, problem.first_loop_state(*self.lookahead(problem)), pick)
        return state.picks, pool.call(_check_last_factor, state.method_state, state.status)


class RescoringWeightsMethod(_RescoringMethod):
    """Greedy selection by a plain function, for a belief over weights."""

    def lookahead(self, problem: PoolProblem) -> tuple[_FunctionLookahead, Status]:
        """Return a lookahead that holds a `Posterior`, given the pending rows."""
        return problem.pool.call(_FunctionOfPosterior.of, problem.job, starting_weights(problem))


class RescoringProcessMethod(_RescoringMethod):
    """Greedy selection by a plain function, for a belief with a kernel."""

    def lookahead(self, problem: PoolProblem) -> tuple[_FunctionLookahead, Status]:
        """Return a lookahead that holds a `Process`. Raise if a process cannot hold the labelled rows and the picks."""
        job = problem.job
        check_row_count(cast(FunctionSpace, job.view).n_rows + job.capacity)
        # An unoptimised kernel is slow, so this step is worth a longer compilation.
        return problem.pool.call_optimised(_FunctionOfProcess.of, job, problem.first_rows(1))


def _score_rows(
    problem: PoolProblem, lookahead: _FunctionLookahead, free: Array, status: Status
) -> tuple[Array, Status]:
    """Score the whole pool in one pass, and flag the first free row that is bad or whose score is NaN.

    Before any pick, the free rows are the *eligible* ones, which the caller's mask allows.
    """
    scores, squared_lengths = problem.pool.map(_call_criterion, (problem.job, lookahead), unchunked=True)
    return scores, problem.pool.call(_flag_bad_scores, status, problem.rows, free, scores, squared_lengths)


def _call_criterion(shared: tuple[SelectionJob, _FunctionLookahead], chunk: Chunk) -> tuple[Array, Array]:
    """Return the function's score of each row, and the row's ‖φ‖², which is not finite if the row is bad.

    A good row stands in for each bad one, which might otherwise make the function fail.
    """
    job, lookahead = shared
    x = job.cast_inputs(chunk.x, chunk.space.dtype)
    # The function gets all the rows at once, but their features are still computed a part at a time.
    squared_lengths = HeldPool(chunk.x, chunk.space, phi=chunk.cached_features).map(_squared_lengths, None)
    is_good = jnp.isfinite(squared_lengths).reshape(-1, *[1] * (x.ndim - 1))
    good_x = jnp.where(is_good, x, x[is_good.argmax()])
    # `criterion.fn` is the user's function, wrapped as a pytree so that it can go into a program.
    scores = jnp.asarray(call_traceable(job.criterion.fn, lookahead.belief, good_x))
    if scores.shape != (len(x),):
        raise ValueError(f"Expected the criterion to return one score per row, shape ({len(x)},); got {scores.shape}.")
    return scores.astype(chunk.space.dtype), squared_lengths


def _squared_lengths(_: None, chunk: Chunk) -> Array:
    return chunk.space.squared_lengths(chunk.phi)


def _flag_bad_scores(
    status: Status, rows: RowAttributes, free: Array, scores: Array, squared_lengths: Array, *, axes: Axes
) -> Status:
    """Flag the first free row whose features are not finite, or else the first whose score is NaN."""
    status = flag_bad_rows(status, rows, free, squared_lengths, axes=axes)
    return status.flag_row(rows.first_index(free & jnp.isnan(scores), axes), Fault.CRITERION_ROW)


class _ScoredRows(NamedTuple):
    """Some rows' attributes, with the score and the rank of each."""

    rows: RowAttributes
    scores: Array
    ranks: Array


def _best_on_this_device(picks: Picks, rows: RowAttributes, free: Array, scores: Array) -> tuple[Array, _ScoredRows]:
    """Return the position of this device's best open row, (1,), and that row."""
    ranks = as_ranks(per_cost(scores, rows.effective_cost), picks.open_rows(rows, free))
    position = rows.position_of(BestRow.of(ranks, rows.ids).index)[None]
    return position, rows_at(_ScoredRows(rows, scores, ranks), position)


def _pick_best(
    picks: Picks, lookahead: _FunctionLookahead, own_row: HeldPool, best: _ScoredRows, *, axes: Axes
) -> tuple[Picks, _FunctionLookahead]:
    """Pick the best of every device's best row, and observe it. `own_row` is a pool of this device's best row."""
    rows, scores, ranks = all_gather(best, axes)
    position = rows.position_of(BestRow.of(ranks, rows.ids).index)
    noise_precision = 1 / rows.noise_variances(1 / lookahead.belief.model.beta)[position]
    picks = picks.extended(rows_at(rows, position[None]), scores[position[None]], count=jnp.int32(1))
    return picks, lookahead.observing(own_row.gathered_features()[position], noise_precision)


def _check_last_factor(lookahead: _FunctionLookahead, status: Status) -> Status:
    """Call `check_factor` from a top-level function, since `Pool.call` caches compiled steps by their function."""
    return lookahead.check_factor(status)

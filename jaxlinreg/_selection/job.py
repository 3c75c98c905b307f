"""What a greedy method is asked, and what it must supply.

A `SelectionJob` is what the caller asked for, wherever the pool is. A `PoolProblem` is that job, prepared and bound
to a pool. A `Method` solves a `PoolProblem`.
"""

import abc
import dataclasses
from typing import Any, Protocol, Self

import numpy as np
from jax import Array

from .._inference.view import BeliefView
from .._inference.weights.distribution import WeightDistribution
from .._runtime.pytree import pytree, static
from .._runtime.status import Status
from .._runtime.types import as_leaf
from ..criteria import Criterion, Feasibility
from .loop import LoopState, MethodState, before_first_round
from .picks import PickLimits, Picks, RowAttributes
from .plan import BlockPlan
from .pools.feature_spaces import FeatureSpace
from .pools.pool import Chunk, HeldPool, Pool, RowCount


@pytree
class Pending:
    """Inputs whose labels have not come yet, (p, d). They count as earlier picks, but for the padding among them."""

    x: Array
    is_real: Array


@pytree
class SelectionJob:
    """The checked arguments of a call of `score`, `select` or `propose`, apart from those that run over the pool.

    Attributes:
        views: a view of the belief about each output that counts. Only a method that `serves_all_outputs` gets more
            than one.
        criterion: the criterion (acquisition function). Its method knows which attributes it has.
        pending: the rows whose labels have not come yet, or None.
        feasibility: the requirements of a `Constrained` criterion that has no score of each row to wrap, or None. The
            engine weights the rows by their chance of meeting them.
        representation: how the beliefs are held, over weights or by a kernel.
        method: the greedy method for this criterion in that representation.
        budget: the most to spend, or None.
        per_group: the most picks from any one group, or None.
        n_wanted: the number of picks, or with a budget the most. It is traced.
        capacity: how many picks the buffers have room for. It is static, and may be rounded up from the number that is
            wanted, so that nearby numbers share a program.
        repeats: whether a row may be picked again.
    """

    views: tuple[BeliefView, ...]
    criterion: Any
    pending: Pending | None
    feasibility: Feasibility | None
    representation: "Representation" = static()
    method: "Method" = static()
    budget: Array | None = None
    per_group: Array | None = None
    n_wanted: int = 0
    capacity: int = static(default=0)
    repeats: bool = static(default=False)

    @property
    def view(self) -> BeliefView:
        """Return the view of the first output's belief, which is the only one for most methods."""
        return self.views[0]

    @property
    def limits(self) -> PickLimits:
        """Return the limits on the picks, for a program that should not be compiled again for each belief."""
        return PickLimits(self.n_wanted, self.budget, self.per_group, self.capacity, self.repeats)

    @property
    def makes_picks(self) -> bool:
        """Say whether any picks are to be made, as they are not by `score`."""
        return self.capacity > 0

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        """Return the inputs in the type that the belief's basis or kernel takes, for work in this precision."""
        return self.view.model._component.cast_inputs(x, dtype)


@pytree
class WeightsGivenLabels:
    """One output's Gaussian over its weights, before any pending row or pick, and the features that they multiply."""

    distribution: WeightDistribution
    space: FeatureSpace


@dataclasses.dataclass(frozen=True)
class PoolProblem:
    """A job, prepared and bound to a pool. It is no pytree, so a method passes only its parts to compiled steps.

    Attributes:
        job: the job, with its criterion prepared.
        weights: each output's belief over weights. The pool's features are those of them all, side by side. It is empty
            where the belief has a kernel.
        pool: the candidates.
        rows: their indices, costs, noise scales and groups.
        eligible: which of them may be picked, (n,).
        status: any fault that was found before the method began.
        n_real: the number of rows before the pool's padding, or None if it has none.
    """

    job: SelectionJob
    weights: tuple[WeightsGivenLabels, ...]
    pool: Pool
    rows: RowAttributes
    eligible: Array
    status: Status
    n_real: RowCount | None = None

    def first_rows(self, count: int) -> HeldPool:
        """Return this device's first `count` rows, or all of them if it has fewer."""
        return self.pool.take(as_leaf(np.arange(min(count, len(self.pool))), np.int32))

    def first_loop_state(self, method_state: MethodState, status: Status) -> LoopState[MethodState]:
        """Return the loop's state before the first pick. `status` has any fault that the method has found so far."""
        picks, status, is_running = self.pool.call(
            before_first_round, self.job.limits, self.rows, self.eligible, self.status, status
        )
        return LoopState(picks, self.eligible, method_state, status, is_running)


class Lookahead(Protocol):
    """A criterion and its belief, as they would be with the pending rows and the picks so far observed.

    It is a pytree that can score any inputs, so one class serves both `score` and `propose`. `select` computes scores
    by the same code, but does not call `after_picking`. That would need a pass over the pool after every pick, which is
    what the methods are there to avoid.
    """

    def score_pool(self, problem: PoolProblem, status: Status) -> tuple[Array, Status]:
        """Return the score of every row of the pool, (n,), and the status with any bad row flagged."""

    def ranks(self, job: SelectionJob, chunk: Chunk) -> Array:
        """Return numbers in the order of these rows' scores, (n,), which have a derivative in the inputs."""

    def after_picking(self, job: SelectionJob, chunk: Chunk) -> tuple[Self, Array]:
        """Observe the chunk's one row. Return the new lookahead, and the score that the row had before."""


class Method(abc.ABC):
    """A way to find the exact greedy picks for one family of criteria. It has no state.

    A subclass writes `select`, and either `lookahead` or `scores`. Those three may run on the host, so they do their
    array work through the operations of the problem's `Pool`.
    """

    #: Whether it has a `lookahead`. If not, `propose` picks among fixed points by `select`.
    has_lookahead = True
    #: Why it takes no costs or requirements, as the end of an error message. It is empty if it takes them.
    reason_to_refuse_costs = ""
    #: Whether it weighs all the outputs of a `Separate`, and not only the lead.
    serves_all_outputs = False
    #: Whether the pool may be padded with ineligible rows, so that pools of nearby sizes share a program.
    can_pad_pool = True
    #: Whether it may be given room for more picks than are wanted, for the same purpose.
    can_pad_picks = True

    @abc.abstractmethod
    def select(self, problem: PoolProblem, plan: BlockPlan) -> tuple[Picks, Status]:
        """Make the greedy picks, and return them with the first fault."""

    def lookahead(self, problem: PoolProblem) -> tuple[Lookahead, Status]:
        """Return the criterion and its belief given the pending rows, with room to observe the job's picks."""
        raise NotImplementedError

    def scores(self, problem: PoolProblem) -> tuple[Array, Status]:
        """Return each row's score as the first pick, (n,), and the first fault."""
        lookahead, status = self.lookahead(problem)
        return lookahead.score_pool(problem, status)

    def needs_weights(self, criterion: Criterion, n_rows: int) -> bool:
        """Say whether a belief with a kernel must be turned into one over weights, for a pool of this many rows."""
        return False

    def targets(self, criterion: Criterion) -> Array | None:
        """Return any inputs besides the pool at which the belief's covariance matters, (t, d)."""
        return None

    def simplify_job(self, job: SelectionJob, x: Array) -> SelectionJob:
        """Return a job, perhaps cheaper, with the same result for the pool x. It runs outside the job's programs."""
        return job

    def makes_few_picks(self, job: SelectionJob) -> bool:
        """Say whether it would make the job's picks from a small pool without forming their dense covariance."""
        return False


class Representation(Protocol):
    """How a job's beliefs are held, over weights or by a kernel. It answers all that the engine must ask of that."""

    def prepare(
        self, job: SelectionJob, x: Array, dtype: np.dtype
    ) -> tuple[tuple[WeightsGivenLabels, ...], FeatureSpace, Status]:
        """Return each output's weights if it has any, the space that rows like x are mapped to, and any fault."""

    def work(self, job: SelectionJob, x: Array) -> float:
        """Return a rough count of the operations in picking from the pool x, which says how hard to optimise."""

    def is_small(self, job: SelectionJob, x: Array) -> bool:
        """Say whether picking from the pool x is best made one small program, with the pool as its own shortlist."""

    def capacity_for(self, n_picks: int, n_rows: int) -> int:
        """Round a number of picks from a pool of `n_rows` up, so that nearby numbers share a program."""

    def with_room_for_labels(self, job: SelectionJob) -> SelectionJob:
        """Return the job with its beliefs padded, so that a small campaign keeps one program as its labels grow."""

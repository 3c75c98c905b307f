"""The records that describe a request for greedy picks, and the interfaces that a greedy method must supply.

A `SelectionJob` is what the caller asked for, apart from the pool (the candidates). A `PoolProblem` is that job,
prepared and bound to a pool. A `Method` solves a `PoolProblem`.

A *view* gives the same interface to any belief (a prior or a posterior). A *program* is a compiled function, and the
*host* is the Python that runs outside it. The pool has n rows of d inputs.
"""

import abc
import dataclasses
from typing import Any, Protocol, Self

import numpy as np
from jax import Array

from .._inference.model import Model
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
    """Inputs whose labels have not come yet, (p, d). The rows that `is_real` marks count as earlier picks.

    The other rows are padding.
    """

    x: Array
    is_real: Array


@pytree
class SelectionJob:
    """The checked arguments of a call of `score`, `select` or `propose`, apart from the pool and per-row arrays.

    Attributes:
        views: a view of the belief about each output whose covariance the picks depend on. Only a method that
            `serves_all_outputs` gets more than one.
        criterion: the criterion (acquisition function). It is typed `Any`, since each method reads the attributes of
            its own family of criteria.
        pending: the rows whose labels have not come yet, or None.
        feasibility: the requirements of a `Constrained` whose inner criterion has no per-row `score`, or None. The
            engine then scales each row's score according to its probability of satisfying them.
        representation: whether the beliefs are held as Gaussians over a basis's weights, or as Gaussian processes.
        method: the greedy method for this criterion in that representation.
        budget: the most that the picks' costs may add up to, or None.
        per_group: the most picks from any one group, or None.
        n_wanted: the number of picks, which is only a maximum if there is a budget. It is a tracer in a program.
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
        """Return just the limits on the picks. A program that takes these, not the job, serves any belief."""
        return PickLimits(self.n_wanted, self.budget, self.per_group, self.capacity, self.repeats)

    @property
    def makes_picks(self) -> bool:
        """Say whether the job makes picks. A job of `score` makes none, and nor does one that asks for 0."""
        return self.capacity > 0

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        """Cast the inputs to the type that the belief's basis or kernel takes, when it computes in `dtype`."""
        return self.view.model._component.cast_inputs(x, dtype)


@pytree
class WeightsGivenLabels:
    """One output's Gaussian over its weights, before any pending row or pick, and the features that they multiply."""

    distribution: WeightDistribution
    space: FeatureSpace


@dataclasses.dataclass(frozen=True)
class PoolProblem:
    """A job, prepared and bound to a pool. It is not a pytree, so only its fields can go into a program.

    Attributes:
        job: the job, with its criterion prepared, which means that its constants for this belief have been computed.
        weight_beliefs: each output's Gaussian over its weights, or an empty tuple for a belief with a kernel. The
            pool's features are all the outputs' features, concatenated.
        pool: the candidates.
        rows: the candidates' indices, costs, noise scales and groups. Their inputs are in `pool`.
        eligible: which rows the caller's mask allows, (n,). Padding is not eligible, and picks do not change this.
        status: any fault that was found before the method began.
        n_real: the number of real rows, which come before the padding, or None if the pool is not padded. It is a
            scalar array, so that it fixes no program's shape.
    """

    job: SelectionJob
    weight_beliefs: tuple[WeightsGivenLabels, ...]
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
        # `call` runs a function as a program, with no pass over the pool.
        no_picks, status, can_pick = self.pool.call(
            before_first_round, self.job.limits, self.rows, self.eligible, self.status, status
        )
        return LoopState(no_picks, self.eligible, method_state, status, can_pick)


class Lookahead(Protocol):
    """A criterion and its belief, as they would be with the pending rows and the picks so far observed.

    It is a pytree that can score any inputs, so one class serves both `score` and `propose`. `select` uses parts of
    it, but does not call `rank_all` or `after_picking`. Doing so would need a pass over the pool after every pick,
    which is what the methods are there to avoid.
    """

    def score_pool(self, problem: PoolProblem, status: Status) -> tuple[Array, Status]:
        """Return the score of every row of the pool, (n,), and the status with any bad row flagged."""

    def ranks(self, job: SelectionJob, chunk: Chunk) -> Array:
        """Return a differentiable rank for each row of the chunk: its score, or an increasing function of that."""

    def rank_all(self, job: SelectionJob, pool: HeldPool, is_open: Array, status: Status) -> tuple[Self, Array, Status]:
        """Rank every candidate for the next pick. `pool` holds them all, and `is_open` marks those that are allowed.

        Return the lookahead for that pick, the ranks, (n,), and the status with any fault that the picks have shown.
        """
        return self, pool.map(self.ranks, job), status

    def after_picking(self, job: SelectionJob, chunk: Chunk) -> tuple[Self, Array]:
        """Observe the chunk's one row. Return the new lookahead, and the score that the row had before."""


class Method(abc.ABC):
    """A way to find the exact greedy picks for one family of criteria. It has no state.

    A subclass writes `select`, and either `lookahead` or `scores`. All three may run on the host, so they do their
    array work through the operations of the problem's `Pool`. Here an *output* is one of several predicted quantities,
    and a `Separate` is a belief that has an independent model for each.
    """

    #: Whether it has a `lookahead`. If not, `propose` spreads points over its region, and picks by `select`.
    has_lookahead = True
    #: Why the method refuses costs and requirements, as the end of an error message, or "" if it accepts them.
    reason_to_refuse_costs = ""
    #: Whether it uses all the outputs of a `Separate`, and not only the one that `Separate.lead` names.
    serves_all_outputs = False
    #: Whether the pool may be padded with ineligible rows, so that pools of nearby sizes share a program.
    can_pad_pool = True
    #: Whether the job's `capacity` may exceed the number of picks wanted, so that nearby numbers share a program.
    can_pad_picks = True

    @abc.abstractmethod
    def select(self, problem: PoolProblem, plan: BlockPlan) -> tuple[Picks, Status]:
        """Return the greedy picks and the first fault. The plan has the block and shortlist sizes for the processor."""

    def lookahead(self, problem: PoolProblem) -> tuple[Lookahead, Status]:
        """Return the criterion and its belief given the pending rows, with room to observe the job's picks."""
        raise NotImplementedError

    def scores(self, problem: PoolProblem) -> tuple[Array, Status]:
        """Return each row's score as the first pick, (n,), and the first fault."""
        lookahead, status = self.lookahead(problem)
        return lookahead.score_pool(problem, status)

    def needs_weights(self, criterion: Criterion, model: Model, n_rows: int) -> bool:
        """Say whether a basis must stand in for this model's kernel, for this criterion and a pool of `n_rows`."""
        return False

    def targets(self, criterion: Criterion) -> Array | None:
        """Return any inputs besides the pool at which the covariance matters, such as `IOptimal`'s, (t, d)."""
        return None

    def simplify_job(self, job: SelectionJob, x: Array) -> SelectionJob:
        """Return a job, perhaps cheaper, with the same result for the pool x. This is called before any program."""
        return job

    def makes_few_picks(self, job: SelectionJob) -> bool:
        """Say whether the picks are few enough to be made from a small pool without forming its (n, n) covariance."""
        return False


class Representation(Protocol):
    """The operations that depend on whether a job's beliefs are Gaussians over weights or Gaussian processes."""

    def prepare(
        self, job: SelectionJob, x: Array, dtype: np.dtype
    ) -> tuple[tuple[WeightsGivenLabels, ...], FeatureSpace, Status]:
        """Return each output's Gaussian over weights (none for a kernel), the feature map for x, and any fault."""

    def work(self, job: SelectionJob, x: Array) -> float:
        """Estimate the number of operations in picking from the pool x, which sets how hard the compiler optimises."""

    def is_small(self, job: SelectionJob, x: Array) -> bool:
        """Say whether the pool x is small enough to pick from in one program, without drawing shortlists from it."""

    def capacity_for(self, n_picks: int, n_rows: int) -> int:
        """Round a number of picks from a pool of `n_rows` up, so that nearby numbers share a program."""

    def with_room_for_labels(self, job: SelectionJob) -> SelectionJob:
        """Pad any belief that stores its labelled rows' features, so that adding labels needs no new program."""

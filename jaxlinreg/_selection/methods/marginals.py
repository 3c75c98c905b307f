"""Score rows by a criterion that looks at each row's own mean and variance, such as `UpperBound`.

Those two numbers are the row's *marginal* distribution. The belief gives them through `Moments`, whether it is over
weights or has a kernel, and a `Scorer` turns them into scores. A `MarginalLookahead` is the two together.

Means are *centred*: they leave out a constant that all rows share, the *constant mean*, which would round their
differences away. Rows are compared by *rank*, which is no ordinal but a real number that increases with the score per
unit cost. A *job* is the caller's checked request, which holds the criterion and the belief. *Pending* rows are inputs
whose labels have not come yet.

`rows` holds the rows' attributes, such as their indices and costs, and never their inputs. Three masks narrow the pool
in turn. A row is *eligible* if the caller's mask allows it. It is *free* if, besides, no pick or full quota has used it
up. It is *open* if it is free and also fits what is left of the budget, so that it can be picked now.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._inference.predictor import Predictor
from ..._runtime.devices import Axes, all_gather, max_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ...criteria._core import Candidates, Criterion, after_pick, among, details_of, looks_at_all_rows, rank_of, score_of
from ..job import PoolProblem, SelectionJob
from ..picks import Picks, RowAttributes, flag_bad_rows, flag_bad_variances
from ..pools.pool import Chunk, HeldPool
from ..ranking import BestRow, as_ranks


class Moments(Protocol):
    """A belief, given the pending rows and any picks, that gives each row's mean and variance. It is a pytree."""

    #: Whether a variance can come out negative, which shows that a kernel is not positive definite.
    can_be_indefinite: ClassVar[bool]

    def at(self, chunk: Chunk) -> tuple[Array, Array]:
        """Return the rows' centred means and their latent variances, (n,). An invalid row's variance is not finite."""

    def observing(self, chunk: Chunk, noise: Array) -> Self:
        """Return the moments once the chunk's one row is observed with this noise variance. The means stay."""


MomentsT = TypeVar("MomentsT", bound=Moments)


@pytree
class Marginals:
    """All that a criterion needs to score some rows.

    Attributes:
        mean: each row's centred mean, (n,).
        variance: its latent variance, (n,).
        details: whatever else the criterion needs of these rows, which its `describe` computed from their inputs.
        floor: the least variance that can be trusted, where variances are lowered by subtraction, (n,), or None.
        ceiling: the most variance that a row can have when it is picked, (n,), or None. It is inf unless the row is
            identical to some earlier rows of the pool. Ties go to the earliest row, so those copies are picked first,
            and the ceiling is the variance that observing them would leave.
    """

    mean: Array
    variance: Array
    details: Any
    floor: Array | None = None
    ceiling: Array | None = None

    @property
    def variance_bound(self) -> Array:
        """Return the variance to score by: at least the floor, to stay an upper bound, and at most the ceiling."""
        variance = self.variance if self.floor is None else jnp.maximum(self.variance, self.floor)
        return variance if self.ceiling is None else jnp.minimum(variance, self.ceiling)


def details_at(job: SelectionJob, x: Array, dtype: np.dtype) -> Any:
    """Return the result of the criterion's `describe` for these inputs, which are first cast for work in `dtype`."""
    return details_of(job.criterion, job.view.belief, job.cast_inputs(x, dtype))


def marginals_of(shared: tuple[SelectionJob, Moments], chunk: Chunk) -> Marginals:
    """Return the marginals of a chunk of rows under these moments. It has the form that `Pool.map` takes."""
    job, moments = shared
    mean, variance = moments.at(chunk)
    return Marginals(mean, variance, details_at(job, chunk.x, chunk.space.dtype))


def predicted_marginals(job: SelectionJob, predictor: Predictor, x: Array) -> Marginals:
    """Return the marginals of these inputs under any predictor. Their means are whole, and not centred."""
    mean, variance = predictor.moments(x)
    return Marginals(mean, variance, details_at(job, x, variance.dtype))


@pytree
class Scorer:
    """A criterion, with what it needs to score `Marginals`.

    Attributes:
        criterion: the criterion, updated by the picks so far. A pick may, for example, raise its incumbent value.
        constant_mean: the constant that centred means leave out.
        noise: the model's noise variance.
    """

    criterion: Criterion
    constant_mean: Array
    noise: Array

    def candidates(self, marginals: Marginals, rows: RowAttributes) -> Candidates:
        """Return the rows as a criterion sees them. The cost is raised for a row that may miss a requirement."""
        return Candidates(
            mean=self.constant_mean + marginals.mean,
            variance=marginals.variance_bound,
            noise_variance=rows.noise_variances(self.noise),
            cost=rows.effective_cost,
            details=marginals.details,
            centered_mean=marginals.mean,
        )

    def scores(self, marginals: Marginals, rows: RowAttributes) -> Array:
        """Return the rows' scores, which are what the caller is shown, (n,)."""
        return score_of(self.criterion, self.candidates(marginals, rows))

    def ranks(self, marginals: Marginals, rows: RowAttributes) -> Array:
        """Return the rows' ranks, which are what picks are compared by, (n,)."""
        return rank_of(self.criterion, self.candidates(marginals, rows))

    def open_ranks(self, marginals: Marginals, rows: RowAttributes, picks: Picks, free: Array) -> Array:
        """Return the rows' ranks, with −inf for the rows that are not open."""
        return as_ranks(self.ranks(marginals, rows), picks.open_rows(rows, free))

    def best_row(
        self, marginals: Marginals, rows: RowAttributes, picks: Picks, free: Array, axes: Axes
    ) -> tuple[BestRow, Array]:
        """Return the best open row, and whether its variance is at least its floor (True if there are no floors)."""
        best = BestRow.of(self.open_ranks(marginals, rows, picks, free), rows.ids, axes)
        if marginals.floor is None:
            return best, jnp.bool(True)
        is_below_floor = ((rows.ids == best.index) & (marginals.variance < marginals.floor)).any()
        return best, max_over_devices(is_below_floor.astype(jnp.int32), axes) == 0

    def among(self, marginals: Marginals, rows: RowAttributes, is_open: Array, axes: Axes) -> "Scorer":
        """Return the scorer for the next pick, with the criterion updated by its `among`, which sees the whole pool.

        Most criteria do not ask to see the pool, and are unchanged. These rows must be all of this device's rows.
        """
        if not looks_at_all_rows(self.criterion):
            return self
        candidates, is_open = all_gather((self.candidates(marginals, rows), is_open), axes)
        return replace(self, criterion=among(self.criterion, candidates, is_open))

    def after(self, marginals: Marginals, row: RowAttributes, is_picked: Array) -> "Scorer":
        """Return the scorer with the criterion updated for one row's being picked, or unchanged unless `is_picked`.

        The marginals are that row's, from before the pick.
        """
        return replace(self, criterion=after_pick(self.criterion, self.candidates(marginals, row), is_picked))


def scorer_for(
    job: SelectionJob, constant_mean: Array, noise: Array, marginals_at: Callable[[Array], Marginals]
) -> Scorer:
    """Return the scorer for the first pick, with the criterion in the working float type.

    The criterion is told of each pending row as an earlier pick. `marginals_at` gives the marginals of those inputs.
    """

    def in_working_precision(leaf: Array) -> Array:
        return jnp.asarray(leaf, noise.dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    def count_as_picked(scorer: Scorer, row: tuple[Marginals, Array]) -> tuple[Scorer, None]:
        marginals, is_real = row
        return scorer.after(jax.tree.map(lambda leaf: leaf[None], marginals), RowAttributes.plain(1), is_real), None

    scorer = Scorer(jax.tree.map(in_working_precision, job.criterion), constant_mean, noise)
    if job.pending is None:
        return scorer
    scorer, _ = lax.scan(count_as_picked, scorer, (marginals_at(job.pending.x), job.pending.is_real))
    return scorer


def scorer_among(
    scorer: Scorer, marginals: Marginals, rows: RowAttributes, picks: Picks, free: Array, *, axes: Axes
) -> Scorer:
    """Return the scorer for the next pick, as `Scorer.among` does, working out which free rows are open."""
    return scorer.among(marginals, rows, picks.open_rows(rows, free), axes)


@pytree
class MarginalLookahead(Generic[MomentsT]):
    """The `Lookahead` of a criterion that scores each row from its marginal: a belief's moments, and a scorer.

    It serves weights and kernels alike. Only the moments differ.
    """

    moments: MomentsT
    scorer: Scorer

    def score_pool(self, problem: PoolProblem, status: Status) -> tuple[Array, Status]:
        """Score every row of the pool in one pass, and flag the first eligible row whose variance is invalid."""
        pool, rows, eligible = problem.pool, problem.rows, problem.eligible
        marginals = pool.map(marginals_of, (problem.job, self.moments))
        flag_faults = flag_bad_variances if self.moments.can_be_indefinite else flag_bad_rows
        status = pool.call(flag_faults, status, rows, eligible, marginals.variance)
        return pool.call(_scores_of_pool, self.scorer, marginals, rows, eligible), status

    def ranks(self, job: SelectionJob, chunk: Chunk) -> Array:
        """Return the ranks of a chunk's rows, with no costs or noise scales."""
        return self.scorer.ranks(marginals_of((job, self.moments), chunk), RowAttributes.plain(len(chunk.x)))

    def rank_all(self, job: SelectionJob, pool: HeldPool, is_open: Array, status: Status) -> tuple[Self, Array, Status]:
        """Show the criterion all the candidates. Return the new lookahead, their ranks, and any fault."""
        marginals, rows = pool.map(marginals_of, (job, self.moments)), RowAttributes.plain(len(pool))
        scorer = self.scorer.among(marginals, rows, is_open, axes=())
        status = status.flag((marginals.variance < 0).any(), Fault.INDEFINITE)
        return replace(self, scorer=scorer), scorer.ranks(marginals, rows), status

    def after_picking(self, job: SelectionJob, chunk: Chunk) -> tuple["MarginalLookahead[MomentsT]", Array]:
        """Observe the chunk's one row, and update the criterion. Return the new lookahead, and the row's old score."""
        marginals = marginals_of((job, self.moments), chunk)
        row = RowAttributes.plain(1)
        moments = self.moments.observing(chunk, self.scorer.noise)
        scorer = self.scorer.after(marginals, row, is_picked=jnp.bool(True))
        return MarginalLookahead(moments, scorer), self.scorer.scores(marginals, row)[0]


def _scores_of_pool(scorer: Scorer, marginals: Marginals, rows: RowAttributes, eligible: Array, *, axes: Axes) -> Array:
    """Return the score of each of the device's rows. The criterion first sees the whole pool, if it asks to."""
    return scorer.among(marginals, rows, eligible, axes).scores(marginals, rows)

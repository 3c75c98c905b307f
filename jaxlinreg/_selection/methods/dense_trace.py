"""Greedy selection by `IOptimal` on a Gaussian process, from the dense covariance Σ of a small pool and its targets.

The *targets* are the inputs whose variance is to be lowered, and target k has the weight wₖ. Row i scores the fall in
their weighted variance that its label would bring (Cohn, Ghahramani and Jordan, 1996):

    Nᵢ / (Σᵢᵢ + noise),  where the *numerator* Nᵢ is the sum over the targets k of wₖ Σᵢₖ².

A belief may predict several quantities, or *outputs*, each with its own Σ. A row's score is then the sum of its scores
for the outputs, each divided by (that output's mean target variance + noise) from before the first pick.

A pick turns Σ into Σ − uuᵀ, where u is its *downdate*. With ∘ for the elementwise product, the pick turns Nᵢ into
Nᵢ − 2uᵢ (Σ(w∘u))ᵢ + uᵢ² u·(w∘u). Computing Σ(w∘u), the *image* of u, would read all of Σ at every pick. So at the start
of each block of picks, one matrix product *prepares* the rows j that then score best, by computing the images Σ(w∘Σⱼ)
of their rows of Σ. A pick's image follows cheaply from those. The block ends early if an unprepared row scores best, or
if the best row's numerator has lost half its digits.

The loop is that of `dense_process`. A larger pool, or `AOptimal`, needs a Gaussian over a basis's weights, and goes to
`trace`. In shapes, the pool has s rows and there are t targets. In this file, `weights` are the targets' weights w.
"""

from typing import Any, NamedTuple, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.chunks import first_flagged
from ..._inference.model import Model
from ..._inference.process.function_space import FunctionSpace
from ..._linalg.algebra import dot, epsilon
from ..._linalg.root import write_rows
from ..._runtime.devices import Axes, all_gather, first_row_number, is_sharded
from ..._runtime.processor import is_staging
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ...criteria import Candidates, Criterion
from ..beliefs.covariance import CovarianceDowndates, DenseCovariance, dense_covariance
from ..beliefs.process import ProcessMoments
from ..job import Method, PoolProblem, SelectionJob
from ..picks import Picks, RowAttributes, flag_bad_variances, rows_at
from ..plan import DENSE_ROWS, BlockPlan
from ..pools.pool import HeldPool
from ..ranking import shortlist
from .dense_process import DensePool, select_in_blocks
from .marginals import Marginals, Scorer
from .trace_weighting import has_targets, target_weights

# A block prepares this many rows for each pick that it has room for. The number is empirical.
_PREPARED_PER_PICK = 2


class DenseTraceMethod(Method):
    """Greedy selection by `IOptimal` for beliefs with kernels, where the pool and the targets are small."""

    # Σ covers fixed rows only, so `propose` cannot ascend a score.
    has_lookahead = False
    # Every output's variance counts.
    serves_all_outputs = True

    def needs_weights(self, criterion: Any, model: Model, n_rows: int) -> bool:
        """Ask for a Gaussian over a basis's weights for `AOptimal`, or if Σ would have too many rows or targets."""
        if not has_targets(criterion):  # This is `AOptimal`, which lowers the trace of the weights' covariance.
            return True
        # With `targets` of None, the pool is its own targets.
        n_targets = 0 if criterion.targets is None else len(criterion.targets)
        return max(n_rows, n_targets) > DENSE_ROWS

    def simplify_job(self, job: SelectionJob, x: Array) -> SelectionJob:
        """Set the targets to None if they have weights and equal the pool x, so that Σ needs no columns for them.

        The weights are kept. Nothing changes under tracing, or if the pool is split among devices.
        """
        if target_weights(job.criterion) is None or is_staging() or is_sharded(x):
            return job
        if not np.array_equal(job.criterion.targets, x, equal_nan=True):
            return job
        return replace(job, criterion=job.criterion.replace(targets=None))

    def scores(self, problem: PoolProblem) -> tuple[Array, Status]:
        """Return each row's score as the first pick, from Σ, and the first fault."""
        dense = _dense_pool(problem)
        return problem.pool.call(_scores_on_this_device, dense.shortlist, problem.rows), dense.status

    def select(self, problem: PoolProblem, plan: BlockPlan) -> tuple[Picks, Status]:
        """Compute Σ, and make the picks from it a block at a time."""
        return select_in_blocks(problem, plan, _dense_pool(problem))


@pytree
class _ScoreInDetails(Criterion):
    """The criterion that `pick_a_block` is given. It returns the scores that `_TargetShortlist` puts in `details`."""

    # The shortlist is the whole pool and is always up to date, so no old score serves as a bound.
    scores_can_rise = False

    def score(self, rows: Candidates) -> Array:
        """Return the scores that were worked out already."""
        return rows.details


class _NumeratorDowndates(NamedTuple):
    """What the picks of a block have done to one output so far.

    Attributes:
        covariance: their effect on Σ: their downdates u, and the variances that those leave.
        numerators: the numerators N that they leave, (s,).
        images: the image Σ(w∘u) of each pick's downdate, with Σ as it was at the start of the block, (block size, s).
    """

    covariance: CovarianceDowndates
    numerators: Array
    images: Array


@pytree
class _TargetedOutput:
    """One output's covariance at the start of a block, with what its scores need.

    Attributes:
        covariance: Σ, with a row for each row of the pool, and a column for each of those and each target, (s, s + t).
            If the targets are the pool itself, they add no columns.
        weights: w, for each column of Σ, which is 0 for a column that is not a target, (s + t,). They sum to 1 for a
            lone output. With several outputs, they include the divisor of this output's score.
        numerators: N, (s,), or None between blocks.
        products: the image Σ(w∘Σⱼ) for each prepared row j, (prepared, s), or None between blocks.
    """

    covariance: DenseCovariance
    weights: Array
    numerators: Array | None = None
    products: Array | None = None

    def with_numerators(self) -> Self:
        """Compute the numerators afresh from Σ."""
        return replace(self, numerators=(jnp.square(self.covariance.matrix) * self.weights).sum(1))

    def with_products(self, prepared: Array) -> Self:
        """Compute `products`, the images of the rows of Σ at these positions."""
        matrix = self.covariance.matrix
        return replace(self, products=dot(matrix[prepared] * self.weights, matrix.T))

    def no_downdates(self, block_size: int) -> _NumeratorDowndates:
        """Return the downdates before the first pick of a block."""
        images = jnp.zeros((block_size, len(self.covariance.noise)), self.weights.dtype)
        return _NumeratorDowndates(self.covariance.no_downdates(block_size), cast(Array, self.numerators), images)

    def scores(self, downdates: _NumeratorDowndates) -> Array:
        """Return each row's score after these downdates, (s,)."""
        label_variance = self.covariance.variances(downdates.covariance) + self.covariance.noise
        return jnp.maximum(downdates.numerators, 0) / label_variance

    def is_accurate(self, downdates: _NumeratorDowndates, position: Array) -> Array:
        """Say whether this row's numerator has kept half its digits: N ≥ √ε · N at the start of the block."""
        return downdates.numerators[position] >= epsilon(self.weights) ** 0.5 * cast(Array, self.numerators)[position]

    def observing(
        self, downdates: _NumeratorDowndates, position: Array, prepared_number: Array, slot: Array, is_picked: Array
    ) -> _NumeratorDowndates:
        """Observe the row at this position, if it `is_picked`, as pick number `slot` of the block.

        `prepared_number` is its place among the prepared rows, and so in `products`.
        """
        earlier = downdates.covariance.vectors
        covariance, downdate = self.covariance.observing(downdates.covariance, position, slot, is_picked)
        # For row j, u = c · (Σⱼ − the sum of vⱼ v over the block's earlier downdates v), with Σ from the block's start.
        # So its image Σ(w∘u) is the same combination of their images. The `downdate_scale` c is 1 / √(row j's current
        # variance + noise), or 0 if it is not picked.
        image = cast(Array, self.products)[prepared_number] - dot(earlier[:, position], downdates.images)
        image *= self.covariance.downdate_scale(downdates.covariance, position, is_picked)
        weighted = self.weights * downdate
        # This is Σ(w∘u) for Σ as the earlier picks have left it.
        current_image = image - dot(dot(earlier, weighted), earlier)[: len(image)]
        at_rows = downdate[: len(image)]
        numerators = downdates.numerators + at_rows * (at_rows * dot(downdate, weighted) - 2 * current_image)
        return _NumeratorDowndates(covariance, numerators, write_rows(downdates.images, image, slot))


_AllDowndates = tuple[_NumeratorDowndates, ...]


@pytree
class _TargetShortlist:
    """A `DenseShortlist` for `IOptimal`. A row's score is the sum of its scores for the outputs.

    Attributes:
        outputs: the covariance of each output.
        prepared: the positions of the rows whose images are computed, or None between blocks. No other can be picked.
    """

    outputs: tuple[_TargetedOutput, ...]
    prepared: Array | None = None

    def with_numerators(self) -> "_TargetShortlist":
        """Compute every output's numerators afresh."""
        return _TargetShortlist(tuple(output.with_numerators() for output in self.outputs))

    def for_block(
        self, scorer: Scorer, rows: RowAttributes, picks: Picks, free: Array, block_size: int
    ) -> "_TargetShortlist":
        """Compute the numerators afresh, and prepare the rows that then score best."""
        fresh = self.with_numerators()
        ranks = scorer.open_ranks(fresh.marginals(fresh.no_downdates(block_size=1)), rows, picks, free)
        # These are the positions of the best rows that can be picked, by score per unit cost.
        prepared = shortlist(ranks, _PREPARED_PER_PICK * block_size)
        return _TargetShortlist(tuple(output.with_products(prepared) for output in fresh.outputs), prepared)

    def no_downdates(self, block_size: int) -> _AllDowndates:
        """Return each output's downdates before the first pick of a block."""
        return tuple(output.no_downdates(block_size) for output in self.outputs)

    def marginals(self, downdates: _AllDowndates) -> Marginals:
        """Return marginals with the scores in their `details`. The criterion reads nothing else."""
        variance = downdates[0].covariance.variance  # Any output's would do.
        scores = sum(map(_TargetedOutput.scores, self.outputs, downdates))
        return Marginals(mean=jnp.zeros_like(variance), variance=variance, details=scores)

    def can_observe(self, downdates: _AllDowndates, position: Array) -> Array:
        """Say whether this row is prepared, and its numerator is still accurate for every output."""
        pairs = zip(self.outputs, downdates, strict=True)
        are_accurate = [output.is_accurate(so_far, position) for output, so_far in pairs]
        return jnp.any(self.prepared == position) & jnp.stack(are_accurate).all()

    def observing(
        self, downdates: _AllDowndates, position: Array, slot: Array, is_picked: Array
    ) -> tuple[_AllDowndates, Marginals]:
        """Observe this row in every output, if it `is_picked`. Return the downdates, and its marginals from before."""
        prepared_number = jnp.argmax(self.prepared == position)
        new_downdates = tuple(
            output.observing(so_far, position, prepared_number, slot, is_picked)
            for output, so_far in zip(self.outputs, downdates, strict=True)
        )
        return new_downdates, rows_at(self.marginals(downdates), position[None])

    def after(self, downdates: _AllDowndates) -> "_TargetShortlist":
        """Apply a block's downdates to each Σ, and drop the numerators and the prepared rows."""
        outputs = tuple(
            _TargetedOutput(output.covariance.after(so_far.covariance), output.weights)
            for output, so_far in zip(self.outputs, downdates, strict=True)
        )
        return _TargetShortlist(outputs)

    def check_variances(self, status: Status) -> Status:
        """Flag a variance of any output that shows its kernel to be indefinite, and record a condition number."""
        for output in self.outputs:
            status = output.covariance.check_variances(status)
        return status


def _dense_pool(problem: PoolProblem) -> DensePool:
    """Return the whole pool as one shortlist."""
    arguments = problem.job, problem.first_rows(len(problem.pool)), problem.rows, problem.eligible, problem.n_real
    return problem.pool.call_optimised(_dense_with_targets, *arguments)


def _dense_with_targets(
    job: SelectionJob, pool: HeldPool, rows: RowAttributes, eligible: Array, n_real: Array | None, *, axes: Axes
) -> DensePool:
    """Gather every device's rows, and compute each output's Σ, with columns for those rows and for any targets.

    `n_real` is the number of rows before the pool's padding, or None if it has none.
    """
    x, rows, eligible = all_gather((pool.x, rows, eligible), axes)
    dtype = pool.space.dtype
    columns, weights = _columns_and_weights(job, x, n_real, dtype)
    outputs = []
    status = Status.clean(dtype)
    for view in job.views:
        predictor = cast(FunctionSpace, view).predictor(x, dtype)
        moments, output_status = ProcessMoments.given_pending(predictor, job.pending, x)
        covariance, column_variances = dense_covariance(moments, columns, rows.noise_variances(predictor.noise))
        status = flag_bad_variances(status.then(output_status), rows, eligible, covariance.variance, axes=())
        target_variances = column_variances[len(x) :]
        status = status.flag_row(first_flagged(~jnp.isfinite(target_variances)), Fault.CRITERION_INPUT_ROW)
        status = status.then(moments.check_symmetry(x, eligible))
        normalised_weights = jnp.where(jnp.isfinite(column_variances), weights, 0)
        normalised_weights /= normalised_weights.sum()
        if len(job.views) > 1:
            # With several outputs, divide each one's score by its mean target variance + noise, so that their units
            # cancel.
            normalised_weights *= 1 / (dot(normalised_weights, jnp.nan_to_num(column_variances)) + predictor.noise)
        outputs.append(_TargetedOutput(covariance, normalised_weights))
    scorer = Scorer(_ScoreInDetails(), constant_mean=jnp.zeros((), dtype), noise=predictor.noise)
    return DensePool(_TargetShortlist(tuple(outputs)), scorer, status)


def _columns_and_weights(job: SelectionJob, x: Array, n_real: Array | None, dtype: np.dtype) -> tuple[Array, Array]:
    """Return the inputs for the columns of Σ, which are the pool x and then any targets, and a weight for each.

    A criterion with no targets takes the pool as its targets, apart from any padding after its first `n_real` rows. It
    can still have weights, if `simplify_job` dropped targets that were equal to the pool.
    """
    targets, weights = job.criterion.targets, target_weights(job.criterion)
    columns = job.cast_inputs(x, dtype)
    if targets is None:
        if weights is None:
            weights = jnp.arange(len(x)) < (len(x) if n_real is None else n_real)
        return columns, weights.astype(dtype)
    weights = jnp.ones(len(targets), dtype) if weights is None else weights.astype(dtype)
    return jnp.concatenate([columns, job.cast_inputs(targets, dtype)]), jnp.pad(weights, (len(x), 0))


def _scores_on_this_device(whole_pool: _TargetShortlist, rows: RowAttributes, *, axes: Axes) -> Array:
    """Return the scores of this device's rows, before any pick."""
    fresh = whole_pool.with_numerators()
    scores = fresh.marginals(fresh.no_downdates(block_size=1)).details
    n_here = len(rows.ids)
    return lax.dynamic_slice_in_dim(scores, first_row_number(n_here, axes), n_here)

"""Picks on a process, from the dense covariance Σ of some rows.

Observing row j lowers Σ by uuᵀ, where u = Σⱼ / √(Σⱼⱼ + noise). Those of a block of picks are kept apart, and then
applied by one matrix product. By `IOptimal`, row i scores Σₜ weightₜ Σᵢₜ² / (Σᵢᵢ + noise), over the targets t (Cohn,
Ghahramani and Jordan, 1996).
"""

from typing import Any, NamedTuple, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.chunks import first_flagged
from ..._inference.process.function_space import FunctionSpace, KernelPredictor
from ..._inference.process.posterior_kernel import PosteriorKernel, clamped_variance
from ..._linalg.algebra import crossprod, dot, epsilon, squared_norms
from ..._linalg.leading import count_used
from ..._linalg.root import write_rows
from ..._linalg.tiles import TILE
from ..._runtime.devices import Axes, all_gather, first_row_number
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ...criteria import Candidates, Criterion
from ...kernels._core import Embedded
from ..job import Job, Method, Pending, Task, begin
from ..loop import LoopState, can_pick
from ..picks import Picks, RowAttributes, at, checked_variances
from ..plan import FEW_PICKS, BlockPlan
from ..pools.pool import HeldPool
from ..ranking import shortlist
from .block import Joint, pick_a_block
from .marginals import Marginals, Scorer, details_at, scorer_for

#: A pool of up to this many rows is its own shortlist.
DENSE_ROWS = 4096
# By `IOptimal`, a block's picks come from the rows that score best at its start: this many for each pick.
_HELD_A_PICK = 2


def given_pending(
    predictor: KernelPredictor, pending: Pending | None, like: Array, room: int = 0
) -> tuple[PosteriorKernel, Status]:
    """The covariance once the pending rows are observed, with slots to spare for `room` more."""
    kernel, status = predictor.kernel, predictor.status
    count = 0 if pending is None else len(pending.x)
    if count + room == 0:
        return kernel, status
    size = len(kernel) + count + room
    kernel = kernel.resized(size + -size % TILE if kernel.is_tiled else size, predictor.sound_rows(like))
    kernel = replace(kernel, has_room=kernel.has_room or room > 0)
    if pending is None:
        return kernel, status
    rows, unread = predictor.embed(pending.x)
    status = status.flag_row(first_flagged(~jnp.isfinite(unread + kernel.prior.variances(rows))), Fault.INPUT_ROW)
    sqrt_precision = jnp.where(pending.real, kernel.sqrt_precision_for(predictor.noise), 0)
    kernel, later = kernel.extended(rows, sqrt_precision, count_used(kernel.sqrt_precision))
    return kernel, status.then(later)


def marginals_given(job: Job, predictor: KernelPredictor, kernel: PosteriorKernel, x: Array) -> Marginals:
    """With the means less the model's level."""
    rows, unread = predictor.embed(x)
    mean = predictor.offsets(rows)
    return Marginals(mean, kernel.variances(rows) + unread, details_at(job, x, kernel.prior.dtype))


def first_scorer(job: Job, predictor: KernelPredictor, kernel: PosteriorKernel) -> Scorer:
    return scorer_for(job, predictor.level, predictor.noise, lambda x: marginals_given(job, predictor, kernel, x))


class Downdates(NamedTuple):
    """A row u for each pick of a block, and the variances that they leave."""

    rows: Array
    variance: Array


@pytree
class _LazyMatrix:
    """A covariance whose rows are computed when they are read. Rows that are not sound covary with none."""

    kernel: PosteriorKernel
    rows: Embedded
    whitened: Array
    is_sound: Array

    def __getitem__(self, position: Array) -> Array:
        prior = self.kernel.prior.between(at(self.rows, position[None]), self.rows)[0]
        shared = self.kernel.scale * (prior - dot(self.whitened, self.whitened[position]))
        return jnp.where(self.is_sound & self.is_sound[position], shared, 0)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.is_sound), len(self.is_sound)


@pytree
class Covariance:
    """Of s rows: with themselves and then any targets, (s, s + t); and their variances, noise and prior variances."""

    matrix: Array
    variance: Array
    noise: Array
    prior: Array

    def no_downdates(self, size: int) -> Downdates:
        return Downdates(jnp.zeros((size, self.matrix.shape[1]), self.variance.dtype), self.variance)

    def variances(self, downdates: Downdates) -> Array:
        return jnp.maximum(downdates.variance, epsilon(self.prior) * self.prior)

    def precision_root(self, downdates: Downdates, position: Array, is_picked: Array) -> Array:
        return jnp.where(is_picked, lax.rsqrt(self.variances(downdates)[position] + self.noise[position]), 0)

    def observing(
        self, downdates: Downdates, position: Array, slot: Array, is_picked: Array
    ) -> tuple[Downdates, Array]:
        """Also returns the pick's row u."""
        drop = self.matrix[position] - dot(downdates.rows[:, position], downdates.rows)
        drop *= self.precision_root(downdates, position, is_picked)
        return Downdates(
            write_rows(downdates.rows, drop, slot), downdates.variance - jnp.square(drop[: len(self.noise)])
        ), drop

    def after(self, downdates: Downdates) -> Self:
        return replace(
            self,
            matrix=self.matrix - crossprod(downdates.rows[:, : len(self.noise)], downdates.rows),
            variance=downdates.variance,
        )

    def judged(self, status: Status) -> Status:
        """Picks may show that a kernel is indefinite, or leave only variances that are mostly rounding."""
        left = (jnp.maximum(self.variance, 0) + self.noise).max(where=jnp.isfinite(self.variance), initial=0)
        status = status.with_condition(jnp.nanmax(self.prior) / left)
        return status.flag((clamped_variance(self.variance, self.prior) < 0).any(), Fault.INDEFINITE)


def covariance_of(
    predictor: KernelPredictor, kernel: PosteriorKernel, x: Array, noise: Array
) -> tuple[Covariance, Array]:
    """Of the first rows of x, which have this noise, with them all. Also returns the variances of them all.

    A row that cannot be read has a variance of NaN.
    """
    rows = predictor.sound_rows(x)
    shared, own = kernel.covariance(rows)
    prior = kernel.scale * kernel.prior.variances(rows)
    variance = clamped_variance(jnp.diagonal(shared) + own, prior) + predictor.embed(x)[1]
    is_sound = jnp.isfinite(variance)
    matrix = jnp.where(is_sound & is_sound[:, None], shared, 0)
    return Covariance(matrix[: len(noise)], variance[: len(noise)], noise, prior[: len(noise)]), variance


def _lazy_covariance(
    predictor: KernelPredictor, kernel: PosteriorKernel, x: Array, noise: Array
) -> tuple[Covariance, Array]:
    """As `covariance_of`, for one block of picks, which reads only a few of the matrix's rows."""
    rows = predictor.sound_rows(x)
    whitened = kernel.whitened(rows)
    prior = kernel.scale * kernel.prior.variances(rows)
    variance = clamped_variance(prior - kernel.scale * squared_norms(whitened), prior) + predictor.embed(x)[1]
    matrix = _LazyMatrix(kernel, rows, whitened, jnp.isfinite(variance))
    return Covariance(cast(Array, matrix), variance, noise, prior), variance


def makes_few_picks(job: Job) -> bool:
    return job.k <= FEW_PICKS and job.criterion.greedy_method == "bounds"


@pytree
class ByVariance:
    """A shortlist for a criterion that scores each row from its own mean and variance."""

    first: Marginals
    covariance: Covariance

    def for_block(self, scorer: Scorer, rows: RowAttributes, picks: Picks, free: Array, size: int) -> Self:
        return self

    def no_downdates(self, size: int) -> Downdates:
        return self.covariance.no_downdates(size)

    def marginals(self, downdates: Downdates) -> Marginals:
        return replace(self.first, variance=self.covariance.variances(downdates))

    def can_observe(self, downdates: Downdates, position: Array) -> bool:
        return True

    def observing(
        self, downdates: Downdates, position: Array, slot: Array, is_picked: Array
    ) -> tuple[Downdates, Marginals]:
        return self.covariance.observing(downdates, position, slot, is_picked)[0], at(
            self.marginals(downdates), position[None]
        )

    def after(self, downdates: Downdates) -> Self:
        return replace(self, covariance=self.covariance.after(downdates))

    def judged(self, status: Status) -> Status:
        return self.covariance.judged(status)


@pytree
class _Fall(Criterion):
    """The fall in the targets' variance, which the shortlist works out."""

    scores_can_rise = False

    def score(self, rows: Candidates) -> Array:
        return rows.details


class _Falls(NamedTuple):
    """One output's drops, and its numerators Σₜ weightₜ Σᵢₜ². A drop's image is the block's first Σ (weights · u)."""

    downdates: Downdates
    numerators: Array
    images: Array


@pytree
class _Targeted:
    """One output. A pick must be among the `held` rows, for which `products` has Σₜ weightₜ Σⱼₜ Σᵢₜ."""

    covariance: Covariance
    weights: Array
    numerators: Array | None = None
    products: Array | None = None

    def with_numerators(self) -> Self:
        return replace(self, numerators=(jnp.square(self.covariance.matrix) * self.weights).sum(1))

    def no_falls(self, size: int) -> _Falls:
        images = jnp.zeros((size, len(self.covariance.noise)), self.weights.dtype)
        return _Falls(self.covariance.no_downdates(size), cast(Array, self.numerators), images)

    def scores(self, falls: _Falls) -> Array:
        return jnp.maximum(falls.numerators, 0) / (self.covariance.variances(falls.downdates) + self.covariance.noise)

    def is_sharp(self, falls: _Falls, position: Array) -> Array:
        """Numerators that have fallen far by subtraction are computed afresh by the next block."""
        return falls.numerators[position] >= epsilon(self.weights) ** 0.5 * cast(Array, self.numerators)[position]

    def observing(self, falls: _Falls, position: Array, among_held: Array, slot: Array, is_picked: Array) -> _Falls:
        earlier = falls.downdates.rows
        downdates, drop = self.covariance.observing(falls.downdates, position, slot, is_picked)
        image = cast(Array, self.products)[among_held] - dot(earlier[:, position], falls.images)
        image *= self.covariance.precision_root(falls.downdates, position, is_picked)
        weighted = self.weights * drop
        pull = image - dot(dot(earlier, weighted), earlier)[: len(image)]
        own = drop[: len(image)]
        numerators = falls.numerators + own * (own * dot(drop, weighted) - 2 * pull)
        return _Falls(downdates, numerators, write_rows(falls.images, image, slot))

    def holding(self, held: Array) -> Self:
        matrix = self.covariance.matrix
        return replace(self, products=dot(matrix[held] * self.weights, matrix.T))


@pytree
class ByTargets:
    """A shortlist for `IOptimal`. One product serves a block's picks, where each would otherwise read all of Σ."""

    outputs: tuple[_Targeted, ...]
    held: Array | None = None

    def for_block(self, scorer: Scorer, rows: RowAttributes, picks: Picks, free: Array, size: int) -> "ByTargets":
        fresh = ByTargets(tuple(output.with_numerators() for output in self.outputs))
        held = shortlist(scorer.ranks(fresh.marginals(fresh.no_downdates(1)), rows, picks, free), _HELD_A_PICK * size)
        return ByTargets(tuple(output.holding(held) for output in fresh.outputs), held)

    def no_downdates(self, size: int) -> tuple[_Falls, ...]:
        return tuple(output.no_falls(size) for output in self.outputs)

    def marginals(self, downdates: tuple[_Falls, ...]) -> Marginals:
        variance = downdates[0].downdates.variance
        return Marginals(jnp.zeros_like(variance), variance, sum(map(_Targeted.scores, self.outputs, downdates)))

    def can_observe(self, downdates: tuple[_Falls, ...], position: Array) -> Array:
        are_sharp = [output.is_sharp(falls, position) for output, falls in zip(self.outputs, downdates, strict=True)]
        return jnp.any(self.held == position) & jnp.stack(are_sharp).all()

    def observing(
        self, downdates: tuple[_Falls, ...], position: Array, slot: Array, is_picked: Array
    ) -> tuple[tuple[_Falls, ...], Marginals]:
        among_held = jnp.argmax(self.held == position)
        pairs = zip(self.outputs, downdates, strict=True)
        after = tuple(output.observing(falls, position, among_held, slot, is_picked) for output, falls in pairs)
        return after, at(self.marginals(downdates), position[None])

    def after(self, downdates: tuple[_Falls, ...]) -> "ByTargets":
        pairs = zip(self.outputs, downdates, strict=True)
        return ByTargets(tuple(_Targeted(own.covariance.after(falls.downdates), own.weights) for own, falls in pairs))

    def judged(self, status: Status) -> Status:
        for output in self.outputs:
            status = output.covariance.judged(status)
        return status


Shortlist = ByVariance | ByTargets


def _by_variance(
    job: Job, x: Array, rows: RowAttributes, eligible: Array, dtype: np.dtype
) -> tuple[ByVariance, Scorer, Status]:
    predictor = cast(FunctionSpace, job.belief).predictor(x, dtype)
    kernel, status = given_pending(predictor, job.pending, x)
    covariance_by = _lazy_covariance if makes_few_picks(job) else covariance_of
    covariance, variance = covariance_by(predictor, kernel, x, rows.noise(predictor.noise))
    status = checked_variances(status, rows, eligible, variance, axes=()).then(
        kernel.symmetry(predictor.sound_rows(x), eligible)
    )
    marginals = replace(marginals_given(job, predictor, kernel, x), variance=variance)
    return ByVariance(marginals, covariance), first_scorer(job, predictor, kernel), status


def _by_targets(
    job: Job, x: Array, rows: RowAttributes, eligible: Array, is_real: Array, dtype: np.dtype
) -> tuple[ByTargets, Scorer, Status]:
    """With weights and no targets, the criterion's targets were the pool's own rows."""
    targets = job.criterion.targets
    given = getattr(job.criterion, "weights", None)
    both = job.cast_inputs(x, dtype)
    weights = is_real.astype(dtype) if given is None else given.astype(dtype)
    if targets is not None:
        both = jnp.concatenate([both, job.cast_inputs(targets, dtype)])
        weights = jnp.pad(jnp.ones(len(targets), dtype) if given is None else weights, (len(x), 0))
    outputs = []
    status = Status.clean(dtype)
    for belief in job.beliefs:
        predictor = cast(FunctionSpace, belief).predictor(x, dtype)
        kernel, own = given_pending(predictor, job.pending, x)
        covariance, variance = covariance_of(predictor, kernel, both, rows.noise(predictor.noise))
        status = checked_variances(status.then(own), rows, eligible, covariance.variance, axes=())
        status = status.flag_row(first_flagged(~jnp.isfinite(variance[len(x) :])), Fault.EXTRA_ROW)
        status = status.then(kernel.symmetry(predictor.sound_rows(x), eligible))
        shares = jnp.where(jnp.isfinite(variance), weights, 0)
        shares /= shares.sum()
        # One output among several counts by the share of its variance, noise included, that a pick takes away.
        worth = 1 / (dot(shares, jnp.nan_to_num(variance)) + predictor.noise) if len(job.beliefs) > 1 else 1
        outputs.append(_Targeted(covariance, worth * shares))
    return ByTargets(tuple(outputs)), Scorer(_Fall(), jnp.zeros((), dtype), predictor.noise), status


def _whole_pool(
    job: Job, pool: HeldPool, rows: RowAttributes, eligible: Array, n_real: Array | None, *, axes: Axes
) -> tuple[Shortlist, Scorer, Status]:
    x, rows, eligible = all_gather((pool.x, rows, eligible), axes)
    if job.criterion.greedy_method != "trace":
        return _by_variance(job, x, rows, eligible, pool.space.dtype)
    is_real = jnp.arange(len(x)) < (len(x) if n_real is None else n_real)
    return _by_targets(job, x, rows, eligible, is_real, pool.space.dtype)


def _pick_all(
    whole: Shortlist,
    scorer: Scorer,
    limits: Job,
    rows: RowAttributes,
    eligible: Array,
    statuses: tuple[Status, Status],
    *,
    axes: Axes,
    plan: BlockPlan,
) -> tuple[Picks, Status]:
    rows, free = all_gather((rows, eligible), axes)
    picks, status, going = begin(limits, rows, free, *statuses, axes=())

    if isinstance(whole, ByVariance) and isinstance(whole.covariance.matrix, _LazyMatrix):
        state = LoopState(picks, free, scorer, status, going)
        block = pick_a_block(whole, rows, state, replace(plan, block=limits.k), None, picks.count)
        return block.picks, replace(whole.covariance, variance=block.downdates.variance).judged(status)

    def pick(state: LoopState[tuple[Shortlist, Scorer]]) -> LoopState[tuple[Shortlist, Scorer]]:
        whole, scorer = state.own
        joint = whole.for_block(scorer, rows, state.picks, state.free, plan.block)
        block = pick_a_block(cast(Joint[Any], joint), rows, state.holding(scorer), plan, None, state.picks.count)
        going = can_pick(block.picks, rows, block.free, status, axes=())
        return LoopState(block.picks, block.free, (joint.after(block.downdates), block.scorer), status, going)

    last = lax.while_loop(lambda state: state.going, pick, LoopState(picks, free, (whole, scorer), status, going))
    return last.picks, last.own[0].judged(status)


def _begun(task: Task) -> tuple[Shortlist, Scorer, Status]:
    return task.pool.pick(_whole_pool, task.job, task.first_rows(len(task.pool)), task.rows, task.eligible, task.n_real)


def select_densely(task: Task, plan: BlockPlan) -> LoopState[Scorer]:
    """The picks are a program of their own, which serves any kernel and any number of labels."""
    whole, scorer, status = _begun(task)
    arguments = whole, scorer, task.limits, task.rows, task.eligible, (task.status, status)
    picks, status = task.pool.pick(_pick_all, *arguments, plan=plan.for_dense_picks(task.job.k))
    return LoopState(picks, task.eligible, scorer, status, np.False_)  # type: ignore[arg-type]


def _own_falls(whole: ByTargets, rows: RowAttributes, *, axes: Axes) -> Array:
    fresh = ByTargets(tuple(output.with_numerators() for output in whole.outputs))
    count = len(rows.ids)
    return lax.dynamic_slice_in_dim(
        fresh.marginals(fresh.no_downdates(1)).details, first_row_number(count, axes), count
    )


def _scores(task: Task) -> tuple[Array, Status]:
    whole, _, status = _begun(task)
    return task.pool.call(_own_falls, whole, task.rows), status


BY_TARGETS = Method(_scores, select_densely, serves_all_outputs=True)

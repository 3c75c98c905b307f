"""Where rows stand under a criterion that scores each from its own mean and variance."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._inference.view import Predictor
from ..._linalg.algebra import dot, squared_norms
from ..._linalg.root import DenseRoot, Root
from ..._runtime.devices import Axes, all_gather, max_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Status
from ...basis._factored import Factored, folded
from ...criteria._core import Candidates, Criterion, after_pick, among, details_of, looks_at_all_rows, rank_of, score_of
from ..job import Centre, Job, Start, Task, after_one
from ..picks import Picks, RowAttributes
from ..pools.feature_spaces import FeatureSpace
from ..pools.pool import Chunk, HeldPool
from ..ranking import Leader, ranked


@pytree
class Marginals:
    """Each row's centred mean, its variance, and the criterion's details of it.

    Subtraction cannot be trusted below a row's `floor`, so there its variance counts as the floor. A copy's turn comes
    only after the copies before it are observed, and its variance is then at most its `ceiling`.
    """

    mean: Array
    variance: Array
    details: Any
    floor: Array | None = None
    ceiling: Array | None = None

    @property
    def bound(self) -> Array:
        variance = self.variance if self.floor is None else jnp.maximum(self.variance, self.floor)
        return variance if self.ceiling is None else jnp.minimum(variance, self.ceiling)


@pytree
class Scorer:
    """A criterion, as the picks so far have left it, with the means' common level and 1/β."""

    criterion: Criterion
    level: Array
    noise: Array

    def candidates(self, marginals: Marginals, rows: RowAttributes) -> Candidates:
        mean = self.level + marginals.mean
        return Candidates(mean, marginals.bound, rows.noise(self.noise), rows.price, marginals.details, marginals.mean)

    def scores(self, marginals: Marginals, rows: RowAttributes) -> Array:
        return score_of(self.criterion, self.candidates(marginals, rows))

    def ranks(self, marginals: Marginals, rows: RowAttributes, picks: Picks, free: Array) -> Array:
        return ranked(rank_of(self.criterion, self.candidates(marginals, rows)), picks.affordable(rows, free))

    def leader(
        self, marginals: Marginals, rows: RowAttributes, picks: Picks, free: Array, axes: Axes
    ) -> tuple[Leader, Array]:
        """The best row, and whether its score can be trusted."""
        leader = Leader.of(self.ranks(marginals, rows, picks, free), rows.ids, axes)
        if marginals.floor is None:
            return leader, jnp.bool(True)
        has_sunk = ((rows.ids == leader.index) & (marginals.variance < marginals.floor)).any()
        return leader, max_over_devices(has_sunk.astype(jnp.int32), axes) == 0

    def among(self, marginals: Marginals, rows: RowAttributes, is_open: Array, axes: Axes) -> "Scorer":
        """For the next pick from these rows, which are all that there are on every device."""
        if not looks_at_all_rows(self.criterion):
            return self
        return replace(
            self, criterion=among(self.criterion, *all_gather((self.candidates(marginals, rows), is_open), axes))
        )

    def after(self, marginals: Marginals, row: RowAttributes, is_picked: Array) -> "Scorer":
        return replace(self, criterion=after_pick(self.criterion, self.candidates(marginals, row), is_picked))


@pytree
class MarginalPass:
    """What a pass needs to find where rows stand."""

    job: Job
    mean: Array
    root: Root
    centre: Centre

    def folded(self, basis: Factored | None) -> "MarginalPass":
        if basis is None:
            return self
        return replace(self, mean=folded(basis, self.mean), root=folded_root(basis, self.root))


def details_at(job: Job, x: Array, dtype: np.dtype) -> Any:
    return details_of(job.criterion, job.belief.belief, job.cast_inputs(x, dtype))


def predicted_marginals(job: Job, predictor: Predictor, x: Array) -> Marginals:
    mean, variance = predictor.moments(x)
    return Marginals(mean, variance, details_at(job, x, variance.dtype))


def folded_root(basis: Factored | None, root: Root) -> Root:
    """A dense root for the features before the basis's own. Both are upper triangular, and so is the result."""
    return root if basis is None else replace(root, matrix=folded(basis, cast(DenseRoot, root).matrix))


def marginals_of(marginal_pass: MarginalPass, chunk: Chunk) -> Marginals:
    mean = dot(chunk.phi - marginal_pass.centre.features, marginal_pass.mean)
    return Marginals(
        mean, marginal_pass.root.variances(chunk.phi), details_at(marginal_pass.job, chunk.x, chunk.space.dtype)
    )


def scorer_among(
    scorer: Scorer, marginals: Marginals, rows: RowAttributes, picks: Picks, free: Array, *, axes: Axes
) -> Scorer:
    return scorer.among(marginals, rows, picks.affordable(rows, free), axes)


def scored(scorer: Scorer, marginals: Marginals, rows: RowAttributes, eligible: Array, *, axes: Axes) -> Array:
    return scorer.among(marginals, rows, eligible, axes).scores(marginals, rows)


def first_scorer(job: Job, start: Start, centre: Centre, space: FeatureSpace) -> Scorer:
    marginal_pass = MarginalPass(job, start.mean, start.root, centre)
    return scorer_for(job, centre.level, start.noise, lambda x: HeldPool(x, space).map(marginals_of, marginal_pass))


def scorer_for(job: Job, level: Array, noise: Array, marginals_at: Callable[[Array], Marginals]) -> Scorer:
    """With the criterion in the working precision, once it has seen the pending rows as earlier picks."""

    def in_dtype(leaf: Array) -> Array:
        return jnp.asarray(leaf, noise.dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    def see(scorer: Scorer, row: tuple[Marginals, Array]) -> tuple[Scorer, None]:
        marginals, is_real = row
        return scorer.after(jax.tree.map(lambda leaf: leaf[None], marginals), RowAttributes.plain(1), is_real), None

    scorer = Scorer(jax.tree.map(in_dtype, job.criterion), level, noise)
    if job.pending is None:
        return scorer
    return lax.scan(see, scorer, (marginals_at(job.pending.x), job.pending.real))[0]


@pytree
class _BoundsAtPoints:
    marginal_pass: MarginalPass
    scorer: Scorer
    space: FeatureSpace
    count: Array

    def _marginals(self, x: Array) -> tuple[Marginals, Array]:
        chunk = Chunk(self.space, x)
        z = self.marginal_pass.root.whiten(chunk.phi)
        # After a pick the root is no longer triangular.
        return replace(marginals_of(self.marginal_pass, chunk), variance=squared_norms(z)), z

    def ranks(self, x: Array) -> Array:
        return rank_of(
            self.scorer.criterion, self.scorer.candidates(self._marginals(x)[0], RowAttributes.plain(len(x)))
        )

    def after(self, x: Array) -> tuple["_BoundsAtPoints", Array]:
        marginals, z = self._marginals(x)
        root, _ = after_one(self.marginal_pass.root, z, self.scorer.noise, self.count)
        scorer = self.scorer.after(marginals, RowAttributes.plain(1), jnp.bool(True))
        moved = _BoundsAtPoints(replace(self.marginal_pass, root=root), scorer, self.space, self.count + 1)
        return moved, self.scorer.scores(marginals, RowAttributes.plain(1))[0]


def at_points(task: Task) -> tuple[_BoundsAtPoints, Status]:
    start, centre = task.centred_start()
    scorer = first_scorer(task.job, start, centre, task.pool.space)
    marginal_pass = MarginalPass(task.job, start.mean, start.root.with_room(task.job.k, 1), centre)
    return _BoundsAtPoints(marginal_pass, scorer, task.pool.space, jnp.int32(0)), start.status

"""Where rows stand under a criterion that scores each from its own mean and variance."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot, squared_norms
from .._linalg.root import Root
from .._regression.beliefs import unpacked
from .._runtime.devices import Axes, largest
from .._runtime.pytree import pytree, replace
from .._runtime.status import Status
from ..basis._factored import Factored, folded
from ..criteria._core import Candidates, Criterion, after_pick, details_of, rank_of, score_of
from .job import Centre, Job, Start, Task, after_one
from .picks import Picks, Rows
from .pool import Chunk, FeatureSpace, HeldPool
from .ranking import Leader, ranked


@pytree
class Standing:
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
class Judge:
    """A criterion, as the picks so far have left it, with the means' common level and 1/β."""

    criterion: Criterion
    level: Array
    noise: Array

    def candidates(self, standing: Standing, rows: Rows) -> Candidates:
        mean = self.level + standing.mean
        return Candidates(mean, standing.bound, rows.noise(self.noise), rows.cost, standing.details, standing.mean)

    def scores(self, standing: Standing, rows: Rows) -> Array:
        return score_of(self.criterion, self.candidates(standing, rows))

    def ranks(self, standing: Standing, rows: Rows, picks: Picks, free: Array) -> Array:
        return ranked(rank_of(self.criterion, self.candidates(standing, rows)), picks.affordable(rows, free))

    def leader(self, standing: Standing, rows: Rows, picks: Picks, free: Array, axes: Axes) -> tuple[Leader, Array]:
        """The best row, and whether its score can be trusted."""
        leader = Leader.of(self.ranks(standing, rows, picks, free), rows.ids, axes)
        has_sunk = ((rows.ids == leader.index) & (standing.variance < standing.floor)).any()  # type: ignore[operator]
        return leader, largest(has_sunk.astype(jnp.int32), axes) == 0

    def after(self, standing: Standing, row: Rows, is_picked: Array) -> "Judge":
        return replace(self, criterion=after_pick(self.criterion, self.candidates(standing, row), is_picked))


@pytree
class Surveyor:
    """What a pass needs to find where rows stand."""

    job: Job
    mean: Array
    root: Root
    centre: Centre

    def folded(self, basis: Factored | None) -> "Surveyor":
        if basis is None:
            return self
        return replace(self, mean=folded(basis, self.mean), root=folded_root(basis, self.root))

    def details(self, chunk: Chunk) -> Any:
        x = self.job.belief.basis.cast_inputs(chunk.x, chunk.space.dtype)
        return details_of(self.job.criterion, unpacked(self.job.belief), x)


def folded_root(basis: Factored | None, root: Root) -> Root:
    """A dense root for the features before the basis's own. Both are upper triangular, and so is the result."""
    return root if basis is None else replace(root, matrix=folded(basis, root.matrix))  # type: ignore[union-attr]


def surveyed(surveyor: Surveyor, chunk: Chunk) -> Standing:
    mean = dot(chunk.phi - surveyor.centre.features, surveyor.mean)
    return Standing(mean, surveyor.root.variances(chunk.phi), surveyor.details(chunk))


def first_judge(job: Job, start: Start, centre: Centre, space: FeatureSpace, *, axes: Axes) -> Judge:
    """With the criterion in the working precision, once it has seen the pending rows as earlier picks."""

    def cast(leaf: Array) -> Array:
        return jnp.asarray(leaf, space.dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    def see(judge: Judge, row: tuple[Standing, Array]) -> tuple[Judge, None]:
        standing, is_real = row
        return judge.after(jax.tree.map(lambda leaf: leaf[None], standing), Rows.plain(1), is_real), None

    judge = Judge(jax.tree.map(cast, job.criterion), centre.level, start.noise)
    if job.pending is None:
        return judge
    pending = HeldPool(job.pending.x, space).map(surveyed, Surveyor(job, start.mean, start.root, centre))
    return lax.scan(see, judge, (pending, job.pending.real))[0]


@pytree
class _AtPoints:
    surveyor: Surveyor
    judge: Judge
    space: FeatureSpace
    count: Array

    def _standing(self, x: Array) -> tuple[Standing, Array]:
        chunk = Chunk(self.space, x)
        z = self.surveyor.root.whiten(chunk.phi)
        # After a pick the root is no longer triangular.
        return replace(surveyed(self.surveyor, chunk), variance=squared_norms(z)), z

    def ranks(self, x: Array) -> Array:
        return rank_of(self.judge.criterion, self.judge.candidates(self._standing(x)[0], Rows.plain(len(x))))

    def after(self, x: Array) -> tuple["_AtPoints", Array]:
        standing, z = self._standing(x)
        root, _ = after_one(self.surveyor.root, z, self.judge.noise, self.count)
        judge = self.judge.after(standing, Rows.plain(1), jnp.bool(True))
        moved = _AtPoints(replace(self.surveyor, root=root), judge, self.space, self.count + 1)
        return moved, self.judge.scores(standing, Rows.plain(1))[0]


def at_points(task: Task) -> tuple[_AtPoints, Status]:
    start, centre = task.centred_start()
    judge = first_judge(task.job, start, centre, task.pool.space, axes=())
    surveyor = Surveyor(task.job, start.mean, start.root.with_room(task.job.k, 1), centre)
    return _AtPoints(surveyor, judge, task.pool.space, jnp.int32(0)), start.status

"""Greedy selection with a plain function of the posterior, which has to score the whole pool for every pick.

Each pick is observed with its predicted label, so only the factor changes, by a rank-one update.
"""

import jax.numpy as jnp
from jax import Array

from .._linalg.algebra import add_row, factor_status, squared_norms, whiten
from .._regression.beliefs import Posterior
from .._runtime.devices import Axes, gathered
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from .._runtime.usercode import call
from .job import Job, Method, Start, Task
from .loop import State, rounds
from .picks import Picks, Rows, at, checked_rows
from .plan import BlockPlan
from .pool import Chunk, FeatureSpace, HeldPool
from .ranking import Leader, ranked


def _sizes(_: None, chunk: Chunk) -> Array:
    return squared_norms(chunk.phi)


def _posterior(job: Job, start: Start) -> Posterior:
    return Posterior(replace(job.belief.model, beta=1 / start.noise), start.mean, start.root.factor, start.status.ok)


def _after(posterior: Posterior, phi: Array, strength: Array) -> Posterior:
    return replace(posterior, factor=add_row(posterior.factor, whiten(posterior.factor, phi), strength))


def _called(shared: tuple[Job, Posterior], chunk: Chunk) -> tuple[Array, Array]:
    """Each row's score, and its features' size. A good row stands in for each bad one, lest it fail the function."""
    job, posterior = shared
    x = job.belief.basis.cast_inputs(chunk.x, chunk.space.dtype)
    sizes = HeldPool(chunk.x, chunk.space, phi=chunk.kept).map(_sizes, None)
    is_sound = jnp.isfinite(sizes).reshape(-1, *[1] * (x.ndim - 1))
    scores = jnp.asarray(call(job.criterion.fn, posterior, jnp.where(is_sound, x, x[is_sound.argmax()])))
    if scores.shape != (len(x),):
        raise ValueError(f"Expected the criterion to return one score per row, shape ({len(x)},); got {scores.shape}.")
    return scores.astype(chunk.space.dtype), sizes


def _checked(status: Status, rows: Rows, free: Array, scores: Array, sizes: Array, *, axes: Axes) -> Status:
    status = checked_rows(status, rows, free, sizes, axes=axes)
    return status.flag_row(rows.first(free & jnp.isnan(scores), axes), Fault.CRITERION_ROW)


def _scored(task: Task, posterior: Posterior, free: Array, status: Status) -> tuple[Array, Status]:
    scores, sizes = task.pool.map(_called, (task.job, posterior), whole=True)
    return scores, task.pool.call(_checked, status, task.rows, free, scores, sizes)


def _scores(task: Task) -> tuple[Array, Status]:
    start = task.start()
    return _scored(task, task.pool.call(_posterior, task.job, start), task.eligible, start.status)


def _local_best(picks: Picks, rows: Rows, free: Array, scores: Array) -> tuple[Array, tuple[Rows, Array, Array]]:
    """The position of this device's best row, and that row with its score and its rank."""
    ranks = ranked(scores if rows.cost is None else scores / rows.cost, picks.affordable(rows, free))
    position = rows.position_of(Leader.of(ranks, rows.ids).index)[None]
    return position, at((rows, scores, ranks), position)


def _observed(
    picks: Picks, posterior: Posterior, held: HeldPool, best: tuple[Rows, Array, Array], *, axes: Axes
) -> tuple[Picks, Posterior]:
    """Pick the best of each device's best row."""
    rows, scores, ranks = gathered(best, axes)
    position = rows.position_of(Leader.of(ranks, rows.ids).index)
    strength = 1 / rows.noise(1 / posterior.model.beta)[position]
    picks = picks.extended(at(rows, position[None]), scores[position[None]], jnp.int32(1))
    return picks, _after(posterior, held.whole()[position], strength)


def _final_status(posterior: Posterior, status: Status) -> Status:
    return status.then(factor_status(posterior.factor))


def _select(task: Task, plan: BlockPlan) -> State[Posterior]:
    pool = task.pool

    def pick(state: State[Posterior]) -> State[Posterior]:
        scores, status = _scored(task, state.own, state.free, state.status)
        position, best = pool.call(_local_best, state.picks, task.rows, state.free, scores)
        picks, posterior = pool.call(_observed, state.picks, state.own, pool.take(position), best)
        return replace(state, picks=picks, own=posterior, status=status)

    start = task.start()
    state = rounds(pool, task.rows, task.begin(pool.call(_posterior, task.job, start), start.status), pick)
    return replace(state, status=pool.call(_final_status, state.own, state.status))


@pytree
class _FunctionAtPoints:
    job: Job
    posterior: Posterior
    space: FeatureSpace

    def ranks(self, x: Array) -> Array:
        return _called((self.job, self.posterior), Chunk(self.space, x))[0]

    def after(self, x: Array) -> tuple["_FunctionAtPoints", Array]:
        posterior = _after(self.posterior, self.space.features(x)[0], self.posterior.model.beta)
        return replace(self, posterior=posterior), self.ranks(x)[0]


def _at_points(task: Task) -> tuple[_FunctionAtPoints, Status]:
    start = task.start()
    return _FunctionAtPoints(task.job, _posterior(task.job, start), task.pool.space), start.status


# The function may have captured an array with one entry per row.
BY_RESCORING = Method(_scores, _select, _at_points, allows_padding=False)

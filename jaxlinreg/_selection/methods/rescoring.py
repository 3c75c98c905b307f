"""Greedy selection with a plain function of the belief, which has to score the whole pool for every pick.

Each pick is observed with its predicted label, so only the factor changes, by one row.
"""

from typing import Protocol, Self, cast

import jax.numpy as jnp
from jax import Array

from ..._arrays.chunks import first_flagged
from ..._inference.process.function_space import FunctionSpace
from ..._inference.process.process import Process, Slots, check_row_count
from ..._inference.weights.posterior import Posterior
from ..._linalg.algebra import add_row, factor_status, whiten
from ..._runtime.devices import Axes, all_gather
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ..._runtime.usercode import call_traceable
from ...criteria._core import per_cost
from ..job import Job, Method, Pending, Start, Task
from ..loop import LoopState, rounds
from ..picks import Picks, RowAttributes, at, checked_rows
from ..plan import BlockPlan
from ..pools.feature_spaces import FeatureSpace, KernelSpace
from ..pools.pool import Chunk, HeldPool
from ..ranking import Leader, ranked


class _Lookahead(Protocol):
    """The belief once the pending rows and the picks so far are observed."""

    @property
    def belief(self) -> Posterior | Process: ...

    def after(self, phi: Array, precision: Array) -> Self: ...

    def judged(self, status: Status) -> Status: ...


@pytree
class _OfWeights:
    belief: Posterior

    @classmethod
    def of(cls, job: Job, start: Start) -> tuple["_OfWeights", Status]:
        model = replace(job.belief.model, beta=1 / start.noise)
        return cls(Posterior(model, start.mean, start.root.factor, start.status.ok)), start.status

    def after(self, phi: Array, precision: Array) -> "_OfWeights":
        factor = self.belief.factor
        return _OfWeights(replace(self.belief, factor=add_row(factor, whiten(factor, phi), precision)))

    def judged(self, status: Status) -> Status:
        return status.then(factor_status(self.belief.factor))


@pytree
class _OfKernel:
    belief: Process
    space: KernelSpace
    status: Status

    @classmethod
    def of(cls, job: Job, like: HeldPool) -> tuple["_OfKernel", Status]:
        space, state = cast(KernelSpace, like.space), cast(FunctionSpace, job.belief)
        state = replace(state, model=replace(state.model, beta=state.model.beta.astype(space.dtype)))
        pending = job.pending or Pending(jnp.nan_to_num(like.x, posinf=0, neginf=0), jnp.zeros(len(like), bool))
        is_bad = pending.real & ~jnp.isfinite(space.norms(space.features(pending.x)))
        slots = Slots(state.n_slots + len(pending.x) + job.k, has_room=True)
        process, later = state.expecting(pending.x, pending.real * state.model.beta, slots)
        status = Status.clean(space.dtype).flag_row(first_flagged(is_bad), Fault.INPUT_ROW).then(later)
        return cls(process, space, status), status

    def after(self, phi: Array, precision: Array) -> "_OfKernel":
        x = self.space.inputs(phi[None])
        process, status = FunctionSpace.of(self.belief).expecting(x, precision[None], self.belief._slots)
        return _OfKernel(process, self.space, self.status.then(status))

    def judged(self, status: Status) -> Status:
        return status.then(self.status)


def _begin(task: Task) -> tuple[_Lookahead, Status]:
    if task.priors:
        return task.pool.call(_OfWeights.of, task.job, task.start())
    check_row_count(cast(FunctionSpace, task.job.belief).n_rows + task.job.k)
    return task.pool.pick(_OfKernel.of, task.job, task.first_rows(1))


def _sizes(_: None, chunk: Chunk) -> Array:
    return chunk.space.norms(chunk.phi)


def _called(shared: tuple[Job, _Lookahead], chunk: Chunk) -> tuple[Array, Array]:
    """Each row's score, and its features' size. A good row stands in for each bad one, lest it fail the function."""
    job, lookahead = shared
    x = job.cast_inputs(chunk.x, chunk.space.dtype)
    sizes = HeldPool(chunk.x, chunk.space, phi=chunk.kept).map(_sizes, None)
    is_sound = jnp.isfinite(sizes).reshape(-1, *[1] * (x.ndim - 1))
    scores = jnp.asarray(
        call_traceable(job.criterion.fn, lookahead.belief, jnp.where(is_sound, x, x[is_sound.argmax()]))
    )
    if scores.shape != (len(x),):
        raise ValueError(f"Expected the criterion to return one score per row, shape ({len(x)},); got {scores.shape}.")
    return scores.astype(chunk.space.dtype), sizes


def _checked(status: Status, rows: RowAttributes, free: Array, scores: Array, sizes: Array, *, axes: Axes) -> Status:
    status = checked_rows(status, rows, free, sizes, axes=axes)
    return status.flag_row(rows.first(free & jnp.isnan(scores), axes), Fault.CRITERION_ROW)


def _scored(task: Task, lookahead: _Lookahead, free: Array, status: Status) -> tuple[Array, Status]:
    scores, sizes = task.pool.map(_called, (task.job, lookahead), whole=True)
    return scores, task.pool.call(_checked, status, task.rows, free, scores, sizes)


def _scores(task: Task) -> tuple[Array, Status]:
    lookahead, status = _begin(task)
    return _scored(task, lookahead, task.eligible, status)


def _local_best(
    picks: Picks, rows: RowAttributes, free: Array, scores: Array
) -> tuple[Array, tuple[RowAttributes, Array, Array]]:
    """The position of this device's best row, and that row with its score and its rank."""
    ranks = ranked(per_cost(scores, rows.price), picks.affordable(rows, free))
    position = rows.position_of(Leader.of(ranks, rows.ids).index)[None]
    return position, at((rows, scores, ranks), position)


def _observed(
    picks: Picks, lookahead: _Lookahead, held: HeldPool, best: tuple[RowAttributes, Array, Array], *, axes: Axes
) -> tuple[Picks, _Lookahead]:
    """Pick the best of each device's best row."""
    rows, scores, ranks = all_gather(best, axes)
    position = rows.position_of(Leader.of(ranks, rows.ids).index)
    precision = 1 / rows.noise(1 / lookahead.belief.model.beta)[position]
    picks = picks.extended(at(rows, position[None]), scores[position[None]], jnp.int32(1))
    return picks, lookahead.after(held.whole()[position], precision)


def _final_status(lookahead: _Lookahead, status: Status) -> Status:
    return lookahead.judged(status)


def _select(task: Task, plan: BlockPlan) -> LoopState[_Lookahead]:
    pool = task.pool

    def pick(state: LoopState[_Lookahead]) -> LoopState[_Lookahead]:
        scores, status = _scored(task, state.own, state.free, state.status)
        position, best = pool.call(_local_best, state.picks, task.rows, state.free, scores)
        picks, lookahead = pool.call(_observed, state.picks, state.own, pool.take(position), best)
        return replace(state, picks=picks, own=lookahead, status=status)

    state = rounds(pool, task.rows, task.begin(*_begin(task)), pick)
    return replace(state, status=pool.call(_final_status, state.own, state.status))


@pytree
class _FunctionAtPoints:
    job: Job
    lookahead: _Lookahead
    space: FeatureSpace

    def ranks(self, x: Array) -> Array:
        return _called((self.job, self.lookahead), Chunk(self.space, x))[0]

    def after(self, x: Array) -> tuple["_FunctionAtPoints", Array]:
        lookahead = self.lookahead.after(self.space.features(x)[0], self.lookahead.belief.model.beta)
        return replace(self, lookahead=lookahead), self.ranks(x)[0]


def _at_points(task: Task) -> tuple[_FunctionAtPoints, Status]:
    lookahead, status = _begin(task)
    return _FunctionAtPoints(task.job, lookahead, task.pool.space), status


# The function may have captured an array with one entry per row.
BY_RESCORING = Method(_scores, _select, _at_points, pads_pool=False)

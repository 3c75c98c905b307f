"""Greedy selection with a plain function of the posterior, which has to score the whole pool for every pick."""

import jax.numpy as jnp
from jax import Array

from .._linalg.algebra import add_row, factor_status, squared_norms, whiten
from .._regression.beliefs import Posterior, Weights
from .._runtime.chunks import first_bad_row
from .._runtime.devices import Axes, gathered
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from .._runtime.usercode import call
from .job import Job, Method, Picks, Start, start_from
from .plan import Plan
from .pool import Chunk, Facts, HeldPool, Pool, Space, at
from .ranking import Leader, ranked


@pytree
class Round:
    """The state of the loop over picks. Each is observed with its predicted label, so only the factor changes."""

    posterior: Posterior
    free: Array
    picks: Picks
    status: Status
    going: Array


def _sizes(_: None, chunk: Chunk) -> Array:
    return squared_norms(chunk.phi)


def _posterior(job: Job, start: Start, *, axes: Axes) -> Posterior:
    return Posterior(replace(job.belief.model, beta=1 / start.noise), start.mean, start.root.factor, start.status.ok)


def _called(shared: tuple[Job, Posterior, Space], chunk: Chunk) -> tuple[Array, Array]:
    """Each row's score, and its features' size. A good row stands in for each bad one, lest it fail the function."""
    job, posterior, space = shared
    x, dtype = job.belief.basis._as_seen(chunk.x, chunk.phi.dtype), chunk.phi.dtype
    sizes = HeldPool(chunk.x, space).map(_sizes, None)
    sound = jnp.isfinite(sizes).reshape(-1, *[1] * (x.ndim - 1))
    scores = jnp.asarray(call(job.criterion.fn, posterior, jnp.where(sound, x, x[sound.argmax()])))
    if scores.shape != (len(x),):
        raise ValueError(f"Expected the criterion to return one score per row, shape ({len(x)},); got {scores.shape}.")
    return scores.astype(dtype), sizes


def _checked(status: Status, facts: Facts, free: Array, scores: Array, sizes: Array, *, axes: Axes) -> Status:
    bad_row = first_bad_row(free & jnp.isnan(scores), axes)
    return status.then(facts.check(sizes, axes)).flag_row(bad_row, Fault.CRITERION_ROW)


def _scores(job: Job, weights: Weights, pool: Pool, facts: Facts) -> tuple[Array, Status]:
    start = pool.call(start_from, weights, pool.space, job.pending)
    scores, sizes = pool.map(_called, (job, pool.call(_posterior, job, start), pool.space), whole=True)
    return scores, pool.call(_checked, start.status, facts, facts.eligible, scores, sizes)


def _local_best(state: Round, facts: Facts, scores: Array, *, axes: Axes) -> tuple[Array, Array]:
    ranks = ranked(scores if facts.cost is None else scores / facts.cost, state.picks.open_to(facts.cost, state.free))
    position = (facts.ids == Leader.of(ranks, facts.ids).index).argmax()[None]
    return position, ranks[position]


def _observed(
    state: Round,
    best: HeldPool,
    facts: Facts,
    scores: Array,
    position: Array,
    rank: Array,
    *,
    axes: Axes,
    repeats: bool,
) -> Round:
    """Pick the best of each device's best row."""
    own, score, rank = gathered((at(facts, position), scores[position], rank), axes)
    ids, cost, scale = own.ids, own.cost, own.noise_scale
    leader, posterior = Leader.of(rank, ids), state.posterior
    slot = (ids == leader.index).argmax()[None]
    strength = posterior.model.beta if scale is None else posterior.model.beta / scale[slot][0]
    factor = add_row(
        posterior.factor, whiten(posterior.factor, best.whole()[slot][0]), jnp.where(leader.exists, strength, 0)
    )
    picks = state.picks.extended(ids[slot], score[slot], None if cost is None else cost[slot], jnp.int32(leader.exists))
    free = state.free if repeats else state.free & (facts.ids != leader.index)
    return Round(replace(posterior, factor=factor), free, picks, state.status, leader.exists & (picks.wanted > 0))


def _select(job: Job, weights: Weights, pool: Pool, facts: Facts, plan: Plan) -> tuple[Picks, Status]:
    start = pool.call(start_from, weights, pool.space, job.pending)

    def pick(state: Round) -> Round:
        scores, sizes = pool.map(_called, (job, state.posterior, pool.space), whole=True)
        state = replace(state, status=pool.call(_checked, state.status, facts, state.free, scores, sizes))
        position, rank = pool.call(_local_best, state, facts, scores)
        state = pool.call(_observed, state, pool.take(position), facts, scores, position, rank, repeats=job.repeats)
        pool.announce(state.picks.count)
        return state

    picks = Picks.none(job, pool.space.dtype)
    state = Round(pool.call(_posterior, job, start), facts.eligible, picks, start.status, jnp.bool(True))
    state = pool.loop(lambda state: state.going & state.status.ok, pick, state)
    return state.picks, pool.call(_final_status, state)


def _final_status(state: Round, *, axes: Axes) -> Status:
    return state.status.then(factor_status(state.posterior.factor))


@pytree
class _AtPoints:
    job: Job
    posterior: Posterior
    space: Space

    def ranks(self, x: Array) -> Array:
        return _called((self.job, self.posterior, self.space), Chunk(x, self.space.features(x)))[0]

    def after(self, x: Array) -> tuple["_AtPoints", Array]:
        factor = self.posterior.factor
        factor = add_row(factor, whiten(factor, self.space.features(x)[0]), self.posterior.model.beta)
        return replace(self, posterior=replace(self.posterior, factor=factor)), self.ranks(x)[0]


def _at_points(job: Job, start: Start, pool: HeldPool) -> tuple[_AtPoints, Status]:
    return _AtPoints(job, _posterior(job, start, axes=()), pool.space), start.status


BY_RESCORING = Method(_scores, _select, _at_points)

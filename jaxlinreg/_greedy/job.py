"""What a greedy method is asked, what it starts from, and what it returns."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax.numpy as jnp
from jax import Array

from .._linalg.algebra import factor_status, squared_norms
from .._linalg.factor import factor_of
from .._linalg.root import DenseRoot, Root, ThinRoot, Update, only_first, put
from .._regression.beliefs import Packed, Weights
from .._runtime.chunks import first_flagged, fold_rows, map_rows
from .._runtime.devices import Axes
from .._runtime.pytree import pytree, static
from .._runtime.status import Fault, Status
from .plan import SPARE, Plan
from .pool import Facts, HeldPool, Pool, Space


@pytree
class Pending:
    """Inputs whose labels have not come yet. Rows that are not `real` are padding."""

    x: Array
    real: Array


@pytree
class Job:
    """A call of `score` or `select`. The criterion is whatever class the method belongs to."""

    belief: Packed
    criterion: Any
    pending: Pending | None
    budget: Array | None
    k: int = static()
    repeats: bool = static()


@pytree
class Start:
    """The weights' mean and covariance before the first pick, with the pending rows observed, and 1/β."""

    mean: Array
    root: Root
    noise: Array
    status: Status

    def noise_of(self, facts: Facts) -> Array:
        scale = jnp.ones(len(facts.ids), self.noise.dtype) if facts.noise_scale is None else facts.noise_scale
        return self.noise * scale


def start_from(weights: Weights, space: Space, pending: Pending | None, *, axes: Axes) -> Start:
    """Each pending row is observed with its predicted label, so the mean stays."""
    root: Root
    if pending is None:
        root, status = weights.covariance_root()
        return Start(weights.mean, root, 1 / weights.beta, status)

    def scaled(rows: Pending, fresh: Array | None = None) -> Array:
        used = rows.real if fresh is None else rows.real & fresh
        return jnp.where(used[:, None], space.features(rows.x) * jnp.sqrt(weights.beta), 0)

    sizes = map_rows(lambda rows: squared_norms(scaled(rows)), pending, width=space.m)
    status = weights.status.flag_row(first_flagged(~jnp.isfinite(sizes)), Fault.INPUT_ROW)
    if weights.rows is not None and len(weights.rows) + len(sizes) < space.m:
        root = ThinRoot.of(weights.diagonal, jnp.concatenate([weights.rows, scaled(pending)]))
        status = status.then(weights.unless_flat(weights.diagonal))
    else:
        # Pending rows may make a flat prior proper, which only the dense factor can show.
        def absorb(factor: Array, rows: Pending, fresh: Array | None, _: Array) -> Array:
            return factor_of(scaled(rows, fresh), factor)

        factor = fold_rows(absorb, weights.proper()[0], pending, space.m)
        root, status = DenseRoot.of(factor), status.then(factor_status(factor))
    return Start(weights.mean, root, 1 / weights.beta, status)


@pytree
class Picks:
    """The picks so far, in buffers with rows to spare, and what is left of the budget."""

    indices: Array
    scores: Array
    count: Array
    left: Array

    @classmethod
    def none(cls, job: Job, dtype: jnp.dtype) -> "Picks":
        size, budget = job.k + SPARE, jnp.inf if job.budget is None else job.budget
        indices, scores = jnp.full(size, -1, jnp.int32), jnp.zeros(size, dtype)
        # Costs that add up to the budget, to rounding, fit in it.
        return cls(indices, scores, jnp.int32(0), jnp.asarray(budget, dtype) * (1 + 8 * jnp.finfo(dtype).eps))

    @property
    def wanted(self) -> Array:
        return len(self.indices) - SPARE - self.count

    def open_to(self, cost: Array | None, free: Array) -> Array:
        """The free rows that the budget can still pay for."""
        return free if cost is None else free & (cost <= self.left)

    def extended(self, indices: Array, scores: Array, costs: Array | None, count: Array) -> "Picks":
        """Add the first `count` of these picks."""
        indices = put(self.indices, only_first(indices + 1, count) - 1, self.count)
        left = self.left if costs is None else self.left - only_first(costs, count).sum()
        return Picks(indices, put(self.scores, only_first(scores, count), self.count), self.count + count, left)

    def without(self, free: Array, ids: Array, since: Array, most: int) -> Array:
        """`free`, less the picks since that count, of which there are `most` at most. `ids` are consecutive."""
        recent = jnp.take(self.indices, since + jnp.arange(most, dtype=jnp.int32), fill_value=-1) - ids[0]
        return free.at[jnp.where(recent < 0, len(free), recent)].set(False, mode="drop")


class AtPoints(Protocol):
    """A criterion as a smooth function of the inputs, for picks with no pool."""

    def ranks(self, x: Array) -> Array: ...

    def after(self, x: Array) -> tuple[Self, Array]:
        """Pick the one row of x. Also returns its score."""


@dataclasses.dataclass(frozen=True)
class Method:
    """A greedy method: how it scores every row once, how it picks, and how it would pick among all points."""

    scores: Callable[[Job, Weights, Pool, Facts], tuple[Array, Status]]
    select: Callable[[Job, Weights, Pool, Facts, Plan], tuple[Picks, Status]]
    at_points: Callable[[Job, Start, HeldPool], tuple[AtPoints, Status]] | None = None


def after_one(root: Root, z: Array, noise: Array, count: Array) -> tuple[Root, Update]:
    """Observe one whitened row, (1, m), after `count` others."""
    update = Update.empty(1, z).observing(z[0], noise, jnp.int32(0), jnp.bool(True))[0]
    return root.after(update, root.unwhiten(update.drops), count), update


def allowed_fall(dtype: jnp.dtype) -> float:
    """How far scores may fall by subtraction, which loses digits, before they are computed again from the factor."""
    return float(jnp.finfo(dtype).eps) ** -(1 / 3)

"""What a greedy method is asked, what it starts from, and what it must supply."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.chunks import first_flagged, fold_rows, map_rows
from .._inference.view import BeliefView
from .._inference.weights.distribution import WeightDistribution
from .._linalg.algebra import dot, factor_status, squared_norms
from .._linalg.factor import factor_of
from .._linalg.root import DenseRoot, LowRankRoot, Root, RootUpdate
from .._runtime.devices import Axes, max_over_devices, min_over_devices
from .._runtime.pytree import pytree, replace, static
from .._runtime.status import Fault, Status
from .._runtime.types import as_leaf
from ..basis._factored import pieces_of
from ..criteria import Feasibility
from .loop import LoopState, can_pick
from .picks import Picks, RowAttributes
from .plan import BlockPlan
from .pools.feature_spaces import FeatureSpace
from .pools.pool import HeldPool, Pool

Own = TypeVar("Own")
_PROBED_ROWS = 16


@pytree
class Pending:
    """Inputs whose labels have not come yet. Rows that are not `real` are padding."""

    x: Array
    real: Array


@pytree
class Job:
    """A call of `score` or `select`. Only the trace methods are given the beliefs about several outputs.

    `most` picks are wanted, and there is room for k. A criterion with no `score` may be weighted by a `chance`.
    """

    beliefs: tuple[BeliefView, ...]
    criterion: Any
    pending: Pending | None
    chance: Feasibility | None = None
    budget: Array | None = None
    per_group: Array | None = None
    most: int = 0
    k: int = static(default=0)
    repeats: bool = static(default=False)

    @property
    def belief(self) -> BeliefView:
        return self.beliefs[0]

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        return self.belief.model._component.cast_inputs(x, dtype)


@pytree
class Prior:
    """One belief about the weights before the first pick, and the features that they belong to."""

    weights: WeightDistribution
    space: FeatureSpace


@dataclasses.dataclass(frozen=True)
class Task:
    """A job on a pool, whose features are those of all the priors side by side. A kernel has no priors.

    Rows after the first `n_real` are padding.
    """

    job: Job
    priors: tuple[Prior, ...]
    pool: Pool
    rows: RowAttributes
    eligible: Array
    status: Status
    n_real: Array | None = None

    @property
    def prior(self) -> Prior:
        return self.priors[0]

    def start(self) -> "Start":
        return self.pool.call(start_from, self.prior, self.job.pending)

    def centred_start(self) -> tuple["Start", "Centre"]:
        return self.pool.call(_centred_start, self.prior, self.job.pending, self.first_rows(_PROBED_ROWS))

    def first_rows(self, count: int) -> HeldPool:
        return self.pool.take(as_leaf(np.arange(min(count, len(self.pool))), np.int32))

    @property
    def limits(self) -> Job:
        """The job without its beliefs, for a program that should serve any."""
        return replace(self.job, beliefs=(), criterion=None, pending=None, chance=None)

    def begin(self, own: Own, status: Status) -> LoopState[Own]:
        """The loop's state before the first pick."""
        picks, status, going = self.pool.call(begin, self.limits, self.rows, self.eligible, self.status, status)
        return LoopState(picks, self.eligible, own, status, going)


def no_picks(job: Job, dtype: np.dtype) -> Picks:
    return Picks.none(job.k, jnp.asarray(job.most), dtype, job.budget, job.per_group, job.repeats)


def begin(
    job: Job, rows: RowAttributes, eligible: Array, first: Status, later: Status, *, axes: Axes
) -> tuple[Picks, Status, Array]:
    status = first.then(later)
    picks = no_picks(job, status.condition.dtype)
    return picks, status, can_pick(picks, rows, eligible, status, axes=axes)


@pytree
class Start:
    """The weights' mean and covariance before the first pick, with the pending rows observed, and 1/β."""

    mean: Array
    root: Root
    noise: Array
    status: Status


def start_from(prior: Prior, pending: Pending | None) -> Start:
    """Each pending row is observed with its predicted label, so the mean stays."""
    weights, space = prior.weights, prior.space
    root: Root
    if pending is None:
        root, status = weights.covariance_root()
        return Start(weights.mean, root, 1 / weights.beta, status)

    def scaled(rows: Pending, fresh: Array | None = None) -> Array:
        used = rows.real if fresh is None else rows.real & fresh
        return jnp.where(used[:, None], space.features(rows.x) * jnp.sqrt(weights.beta), 0)

    sizes = map_rows(lambda rows: squared_norms(scaled(rows)), pending, row_size=space.m)
    status = weights.status.flag_row(first_flagged(~jnp.isfinite(sizes)), Fault.INPUT_ROW)
    if weights.rows is not None and len(weights.rows) + len(sizes) < space.m:
        root = LowRankRoot.of(weights.diagonal, jnp.concatenate([weights.rows, scaled(pending)]))
        status = status.then(weights.unless_flat(weights.diagonal))
    else:
        # Pending rows may make a flat prior proper, which only the dense factor can show.
        def absorb(factor: Array, rows: Pending, fresh: Array | None, _: Array) -> Array:
            return factor_of(scaled(rows, fresh), factor)

        factor = fold_rows(absorb, weights.proper()[0], pending, space.m)
        root = DenseRoot.of(factor)
        status = status.then(factor_status(factor))
    return Start(weights.mean, root, 1 / weights.beta, status)


@pytree
class Centre:
    """The features that seem constant, such as an intercept's, with zero for the others, and their part of the mean.

    Means are compared without that part, since a large offset would round their differences away.
    """

    features: Array
    level: Array


def _centred_start(prior: Prior, pending: Pending | None, probe: HeldPool, *, axes: Axes) -> tuple[Start, Centre]:
    factored = probe.space.factored
    phi = probe.space.features(probe.x) if factored is None else pieces_of(factored, probe.x).plain
    phi = lax.stop_gradient(phi)
    high = max_over_devices(jnp.where(jnp.isfinite(phi), phi, -jnp.inf).max(0), axes)
    low = min_over_devices(jnp.where(jnp.isfinite(phi), phi, jnp.inf).min(0), axes)
    constant = jnp.pad(jnp.where(high == low, high, 0), (0, probe.space.m - len(high)))
    return start_from(prior, pending), Centre(constant, dot(constant, prior.weights.mean))


class AtPoints(Protocol):
    """A criterion as a smooth function of the inputs, for picks with no pool."""

    def ranks(self, x: Array) -> Array: ...

    def after(self, x: Array) -> tuple[Self, Array]:
        """Pick the one row of x. Also returns its score."""


@dataclasses.dataclass(frozen=True)
class Method:
    """A greedy method: how it scores every row once, how it picks, and how it would pick among all points."""

    scores: Callable[[Task], tuple[Array, Status]]
    select: Callable[[Task, BlockPlan], LoopState[Any]]
    at_points: Callable[[Task], tuple[AtPoints, Status]] | None = None
    #: Why it takes no costs, if it takes none.
    refuses_costs: str = ""
    serves_all_outputs: bool = False
    pads_pool: bool = True
    pads_picks: bool = True


def after_one(root: Root, z: Array, noise: Array, count: Array) -> tuple[Root, RootUpdate]:
    """Observe one whitened row, (1, m), after `count` others."""
    update = RootUpdate.empty(1, z).observing(z[0], noise, jnp.int32(0), jnp.bool(True))[0]
    return root.after(update, root.unwhiten(update.downdates), count), update

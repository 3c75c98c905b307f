"""A Gaussian over a basis's m weights, as the greedy methods start from it and observe picks in it.

The weights' covariance S is held as a *root* W, with S = WWᵀ. A row with the features φ is *whitened* to z = Wᵀφ, and
its latent variance is then ‖z‖². A pending row (one whose label has not come yet) or a pick is observed with its
predicted label, so it changes the root and leaves the mean alone. β is the noise precision.

A `Factored` basis has the features φ = Mᵀψ, for a constant triangular matrix M and cheaper *unmixed* features ψ. To use
ψ in place of φ, M is *folded* into the mean and the root, which become M · mean and MW. `fold_matrix_into(basis, A)`
returns MA.
"""

from typing import ClassVar, Self, cast

import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import first_flagged, fold_rows, map_rows
from ..._linalg.algebra import dot, factor_status, squared_norms
from ..._linalg.factor import differentiable_qr_factor
from ..._linalg.root import DenseRoot, LowRankRoot, Root, RootUpdate
from ..._runtime.devices import Axes, max_over_devices, min_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ...basis._factored import Factored, feature_blocks, fold_matrix_into
from ..job import Pending, PoolProblem, WeightsGivenLabels
from ..pools.pool import Chunk, HeldPool

# A feature counts as constant if it is the same in this many rows from the start of each device's part of the pool.
_PROBED_ROWS = 16


@pytree
class WeightsGivenPending:
    """The Gaussian over one output's weights before the first pick, with the pending rows observed.

    Attributes:
        mean: the weights' mean, (m,).
        root: a root of their covariance.
        noise: the noise variance, 1/β.
        status: any fault in the belief or in the pending rows.
    """

    mean: Array
    root: Root
    noise: Array
    status: Status


def observe_pending(weights: WeightsGivenLabels, pending: Pending | None) -> WeightsGivenPending:
    """Add βφφᵀ to the weights' precision matrix for each pending row, if any, and take a root of the covariance."""
    distribution, space = weights.distribution, weights.space
    root: Root
    if pending is None:
        root, status = distribution.covariance_root()
        return WeightsGivenPending(distribution.mean, root, 1 / distribution.beta, status)

    def scaled_features(rows: Pending, fresh: Array | None = None) -> Array:
        """Return √β · φ for each row, or zeros for padding and for a row that an earlier chunk has added."""
        is_used = rows.is_real if fresh is None else rows.is_real & fresh
        return jnp.where(is_used[:, None], space.features(rows.x) * jnp.sqrt(distribution.beta), 0)

    def add_to_factor(factor: Array, rows: Pending, fresh: Array | None, _start: Array) -> Array:
        """Return the upper-triangular factor of the precision factorᵀfactor + β Σ φφᵀ, summed over a chunk."""
        return differentiable_qr_factor(scaled_features(rows, fresh), factor)

    squared_lengths = map_rows(lambda rows: squared_norms(scaled_features(rows)), pending, row_size=space.m)
    status = distribution.status.flag_row(first_flagged(~jnp.isfinite(squared_lengths)), Fault.INPUT_ROW)
    # A low-rank distribution keeps its labelled rows' scaled features in `rows`, and α in `diagonal`. It stays low-rank
    # while there are fewer rows than weights.
    if distribution.rows is not None and len(distribution.rows) + len(pending.x) < space.m:
        root = LowRankRoot.of(distribution.diagonal, jnp.concatenate([distribution.rows, scaled_features(pending)]))
        status = status.then(distribution.flag_flat_prior(distribution.diagonal))
    else:
        # Pending rows may make a flat prior proper, which only the dense factor can show.
        factor_before, _ = distribution.precision_factor()
        factor = fold_rows(add_to_factor, factor_before, pending, row_size=space.m)
        root = DenseRoot.of(factor)
        status = status.then(factor_status(factor))
    return WeightsGivenPending(distribution.mean, root, 1 / distribution.beta, status)


@pytree
class ConstantFeatures:
    """The features that seem to be the same in every row, such as an intercept.

    Rows' means are compared without these features' contribution, since a large offset would round the differences
    away. A wrong guess does no harm, because (φ − values) · w + constant_mean is the row's mean whatever the values
    are. Here w is the weights' mean.

    Attributes:
        values: each constant feature's value, with zero for those that vary, (m,).
        constant_mean: their contribution to every row's mean, values · w.
    """

    values: Array
    constant_mean: Array


def starting_weights(problem: PoolProblem) -> WeightsGivenPending:
    """Return the first output's weights, given the pending rows."""
    # `call` runs a function as a program, with no pass over the pool.
    return problem.pool.call(observe_pending, problem.weight_beliefs[0], problem.job.pending)


def starting_weights_and_constants(problem: PoolProblem) -> tuple[WeightsGivenPending, ConstantFeatures]:
    """Return the first output's weights, given the pending rows, and its constant features, from one compiled call."""
    probe = problem.first_rows(_PROBED_ROWS)
    return problem.pool.call(_observe_pending_and_probe, problem.weight_beliefs[0], problem.job.pending, probe)


def _observe_pending_and_probe(
    weights: WeightsGivenLabels, pending: Pending | None, probe: HeldPool, *, axes: Axes
) -> tuple[WeightsGivenPending, ConstantFeatures]:
    """Observe the pending rows, and find the features that are constant over the probed rows."""
    factored = probe.space.factored
    # In a Factored basis only the `plain` features count: the leading ones, which its constant matrix leaves alone.
    phi = probe.space.features(probe.x) if factored is None else feature_blocks(factored, probe.x).plain
    phi = lax.stop_gradient(phi)
    high = max_over_devices(jnp.where(jnp.isfinite(phi), phi, -jnp.inf).max(0), axes)
    low = min_over_devices(jnp.where(jnp.isfinite(phi), phi, jnp.inf).min(0), axes)
    values = jnp.pad(jnp.where(high == low, high, 0), (0, probe.space.m - len(high)))
    return observe_pending(weights, pending), ConstantFeatures(values, dot(values, weights.distribution.mean))


def observe_one_row(root: Root, z: Array, noise: Array, n_earlier: Array) -> tuple[Root, RootUpdate]:
    """Observe one whitened row, (1, m), whose label has this noise variance, after `n_earlier` picks.

    Return the new root, and the update that made it.
    """
    update, _, _ = RootUpdate.empty(1, z).with_observation(z[0], noise, slot=jnp.int32(0), wanted=jnp.bool(True))
    return root.updated(update, root.unwhiten(update.downdates), n_earlier), update


def folded_root(basis: Factored | None, root: Root) -> Root:
    """Return a dense root for the basis's unmixed features. The root must be dense and triangular.

    The result MW is triangular too. A basis of None means that the features are the ordinary ones, and the root is
    returned as it is.
    """
    if basis is None:
        return root
    return replace(root, matrix=fold_matrix_into(basis, cast(DenseRoot, root).matrix))


@pytree
class WeightMoments:
    """The means and variances of rows under a Gaussian over weights. It is a `Moments` of `methods/marginals.py`.

    Attributes:
        mean: the weights' mean, (m,).
        root: a root of their covariance.
        constants: the features whose contribution is left out of the rows' means.
        n_picks: how many picks the root has observed, or None if it is to observe none.
    """

    mean: Array
    root: Root
    constants: ConstantFeatures
    n_picks: Array | None = None

    # A variance here is a squared norm, so it is never negative.
    can_be_indefinite: ClassVar[bool] = False

    def at(self, chunk: Chunk) -> tuple[Array, Array]:
        """Return the rows' means, less the constant features' contribution, and their latent variances, (n,)."""
        mean = dot(chunk.phi - self.constants.values, self.mean)
        # A dense root is triangular until its first pick, and `variances` saves work by that.
        if self.n_picks is None:
            return mean, self.root.variances(chunk.phi)
        return mean, squared_norms(self.root.whiten(chunk.phi))

    def with_room(self, n_picks: int) -> Self:
        """Return moments that can observe this many picks, one at a time."""
        return replace(self, root=self.root.with_room(n_picks, spare=1), n_picks=jnp.int32(0))

    def observing(self, chunk: Chunk, noise: Array) -> Self:
        """Return the moments once the chunk's one row is observed with this noise variance. Call `with_room` first."""
        n_picks = cast(Array, self.n_picks)
        root, _ = observe_one_row(self.root, self.root.whiten(chunk.phi), noise, n_picks)
        return replace(self, root=root, n_picks=n_picks + 1)

    def for_unmixed_features(self, basis: Factored | None) -> Self:
        """Return the moments with this basis's matrix folded in, or unchanged if there is no basis."""
        if basis is None:
            return self
        return replace(self, mean=fold_matrix_into(basis, self.mean), root=folded_root(basis, self.root))

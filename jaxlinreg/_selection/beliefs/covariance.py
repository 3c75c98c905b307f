"""The dense posterior covariance Σ of a shortlist under a Gaussian process, and how picks lower it.

Observing row j turns Σ into Σ − uuᵀ, where u = Σⱼ / √(Σⱼⱼ + noise) is the pick's *downdate*. Rewriting all of Σ for
each pick would be slow. So the downdates of a *block*, a series of consecutive picks, are kept apart, and are then
applied by one matrix product.

The *shortlist* is the s candidates that picks are made from. Σ may have t more columns, for *targets*: inputs whose
variance matters, but which cannot be picked. A row is *sound* if it is a valid input for the kernel. An unsound row
gets a variance of NaN, and a covariance of 0 with every row.
"""

from typing import NamedTuple, Self, cast

import jax.numpy as jnp
from jax import Array, lax

from ..._inference.process.posterior_kernel import PosteriorKernel, clamped_variance
from ..._linalg.algebra import crossprod, dot, epsilon
from ..._linalg.root import write_rows
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ...kernels._core import Embedded
from ..picks import rows_at
from .process import ProcessMoments


class CovarianceDowndates(NamedTuple):
    """What the picks of a block have taken from Σ so far.

    Attributes:
        vectors: each pick's downdate u, with zeros for the picks still to come, (block size, s + t).
        variance: the shortlist's variances after those picks, (s,).
    """

    vectors: Array
    variance: Array


@pytree
class DenseCovariance:
    """A shortlist's covariance Σ at the start of a block of picks.

    Attributes:
        matrix: the covariance of the shortlist with itself and then with any targets, (s, s + t).
        variance: the shortlist's latent variances, (s,). They include any variance that is independent between rows,
            such as white noise, which the matrix leaves out.
        noise: the noise variance of each row's label, (s,).
        prior_variance: each row's variance before any label, which sets the size of its rounding errors, (s,).
    """

    matrix: Array
    variance: Array
    noise: Array
    prior_variance: Array

    def no_downdates(self, block_size: int) -> CovarianceDowndates:
        """Return the downdates before the first pick of a block."""
        return CovarianceDowndates(jnp.zeros((block_size, self.matrix.shape[1]), self.variance.dtype), self.variance)

    def variances(self, downdates: CovarianceDowndates) -> Array:
        """Return the variances after these downdates, clipped below at eps × the prior variance, (s,)."""
        return jnp.maximum(downdates.variance, epsilon(self.prior_variance) * self.prior_variance)

    def downdate_scale(self, downdates: CovarianceDowndates, position: Array, is_picked: Array) -> Array:
        """Return 1 / √(Σⱼⱼ + noise) for the row j at this position, after these downdates, or 0 if it is not picked."""
        return jnp.where(is_picked, lax.rsqrt(self.variances(downdates)[position] + self.noise[position]), 0)

    def observing(
        self, downdates: CovarianceDowndates, position: Array, slot: Array, is_picked: Array
    ) -> tuple[CovarianceDowndates, Array]:
        """Observe the row at this position, if it `is_picked`, as pick number `slot` of the block.

        Return the block's updated downdates, and this pick's downdate, (s + t,).
        """
        downdate = self.matrix[position] - dot(downdates.vectors[:, position], downdates.vectors)
        downdate *= self.downdate_scale(downdates, position, is_picked)
        vectors = write_rows(downdates.vectors, downdate, slot)
        variance = downdates.variance - jnp.square(downdate[: len(self.noise)])
        return CovarianceDowndates(vectors, variance), downdate

    def after(self, downdates: CovarianceDowndates) -> Self:
        """Apply a block's downdates, and return the covariance for the next block."""
        matrix = self.matrix - crossprod(downdates.vectors[:, : len(self.noise)], downdates.vectors)
        return replace(self, matrix=matrix, variance=downdates.variance)

    def check_variances(self, status: Status) -> Status:
        """Flag a variance that shows the kernel to be indefinite, and record a condition number in the status.

        That number is the largest prior variance, divided by the largest current variance of a label (latent plus
        noise). It measures the digits that subtraction has lost.
        """
        label_variance = jnp.maximum(self.variance, 0) + self.noise
        largest = label_variance.max(where=jnp.isfinite(self.variance), initial=0)
        status = status.with_condition(jnp.nanmax(self.prior_variance) / largest)
        # `clamped_variance` leaves a variance negative only if rounding cannot explain it.
        return status.flag((clamped_variance(self.variance, self.prior_variance) < 0).any(), Fault.INDEFINITE)


def dense_covariance(moments: ProcessMoments, x: Array, noise: Array) -> tuple[DenseCovariance, Array]:
    """Return the covariance of a shortlist, and the variances of all the rows of x, (s + t,).

    The shortlist is the first s rows of x, whose labels have these noise variances, (s,). Any later rows are targets.
    """
    predictor, kernel = moments.predictor, moments.kernel
    # Embedded rows are in the form that the kernel computes with. A sound row stands in for each unsound one.
    embedded = predictor.embed_sound_rows(x)
    between_rows, independent_variance = kernel.covariance(embedded)
    prior_variance = kernel.inverse_alpha * kernel.prior.variances(embedded)
    _, nan_if_unsound = predictor.embed(x)
    variance = clamped_variance(jnp.diagonal(between_rows) + independent_variance, prior_variance) + nan_if_unsound
    is_sound = jnp.isfinite(variance)
    matrix = jnp.where(is_sound & is_sound[:, None], between_rows, 0)
    s = len(noise)
    return DenseCovariance(matrix[:s], variance[:s], noise, prior_variance[:s]), variance


@pytree
class _MatrixOnDemand:
    """A stand-in for the array Σ, (s, s), which computes a row only when it is read.

    Attributes:
        kernel: the posterior kernel.
        rows: the shortlist's inputs, *embedded*: converted to the form that the kernel computes with.
        whitened: the matrix W, with s columns, such that Σ = kernel.inverse_alpha · (K − WᵀW), for the unscaled prior
            kernel K.
        is_sound: which rows are valid inputs for the kernel, (s,).
    """

    kernel: PosteriorKernel
    rows: Embedded
    whitened: Array
    is_sound: Array

    def __getitem__(self, position: Array) -> Array:
        """Compute the row of Σ at this position, (s,)."""
        prior = self.kernel.prior.between(rows_at(self.rows, position[None]), self.rows)[0]
        posterior = self.kernel.inverse_alpha * (prior - dot(self.whitened[:, position], self.whitened))
        return jnp.where(self.is_sound & self.is_sound[position], posterior, 0)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.is_sound), len(self.is_sound)


def covariance_on_demand(moments: ProcessMoments, x: Array, noise: Array) -> tuple[DenseCovariance, Array]:
    """Return a shortlist's covariance, whose rows are computed as they are read, and its means.

    That is cheaper for a few picks. It serves one block only, since `after` needs the whole matrix. The means leave out
    the constant prior mean.
    """
    predictor, kernel = moments.predictor, moments.kernel
    embedded = predictor.embed_sound_rows(x)
    # `dual` weights the labelled rows in the mean. `plus_other_terms` adds any mean function and added mean to that.
    means, whitened = kernel.times_and_whitened_columns(embedded, predictor.dual)
    prior_variance = kernel.inverse_alpha * kernel.prior.variances(embedded)
    _, nan_if_unsound = predictor.embed(x)
    explained = kernel.inverse_alpha * jnp.einsum("sn,sn->n", whitened, whitened, precision=lax.Precision.HIGHEST)
    variance = clamped_variance(prior_variance - explained, prior_variance) + nan_if_unsound
    matrix = _MatrixOnDemand(kernel, embedded, whitened, jnp.isfinite(variance))
    covariance = DenseCovariance(cast(Array, matrix), variance, noise, prior_variance)
    return covariance, predictor.plus_other_terms(x, embedded, means)

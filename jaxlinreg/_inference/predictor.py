"""Prediction, which is what `predict` returns, and Predictor, the interface through which compiled code makes one.

The *latent* variance is that of the function f(x). A label's variance is that plus the noise variance.
"""

from typing import Protocol, Self

import jax.numpy as jnp
from jax import Array

from .._runtime.pytree import pytree
from .._runtime.status import Status


@pytree
class Prediction:
    """The predictive distribution at each of n rows. Each array is (n,), or (n, t) for t outputs.

    Attributes:
        mean: the mean of the function, and of a new label.
        variance: the variance of a new label, which includes the noise.
        latent_variance: the variance of the function, without the noise.
    """

    mean: Array
    variance: Array
    latent_variance: Array


def prediction_of(mean: Array, latent_variance: Array, noise: Array) -> Prediction:
    """Return the Prediction with this noise variance. A latent variance of shape (n,) is shared by all the outputs."""
    if latent_variance.ndim != mean.ndim:
        latent_variance = latent_variance[:, None]
    latent_variance = jnp.broadcast_to(latent_variance, mean.shape)
    return Prediction(mean, latent_variance + noise, latent_variance)


class Predictor(Protocol):
    """A prior or a posterior inside compiled code, with everything computed that does not depend on the test rows.

    Its methods take one chunk of n rows. An invalid row, such as one with an infinity, gets NaN: in the result of
    `means`, and in the variance from `moments`. A row at which a kernel proves indefinite gets a negative variance.
    """

    @property
    def noise(self) -> Array:
        """Return the noise variance."""

    @property
    def status(self) -> Status:
        """Return any fault of the belief itself, such as a flat prior, whose variances are infinite."""

    @property
    def row_size(self) -> int:
        """Return about how many numbers are in memory for each row of a chunk, which sets the chunks' length."""

    @property
    def least_chunk_rows(self) -> int:
        """Return the length of the shortest chunk whose variances it computes efficiently."""

    def for_rows(self, count: int) -> Self:
        """Return the predictor that is quickest for the variances of `count` rows in all."""

    def means(self, x: Array) -> Array:
        """Return the means, (n,) or (n, t)."""

    def moments(self, x: Array) -> tuple[Array, Array]:
        """Return the means, (n,) or (n, t), and the latent variances, (n,)."""

    def prediction(self, mean: Array, variance: Array) -> Prediction:
        """Return the Prediction for the means and the latent variances that `moments` gave."""

    def covariance(self, x: Array) -> tuple[Array, Array]:
        """Return the latent covariance in two parts: a matrix, (n, n), and a vector to add to its diagonal, (n,).

        The vector is variance that is independent between rows, even equal ones, such as a kernel's nugget.
        """

"""The result of `predict`, and the objects by which compiled code predicts and draws functions.

The *latent* variance is that of the function f(x). A label's variance is that plus the noise variance.
"""

from collections.abc import Callable
from typing import Any, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._linalg.algebra import dot
from .._runtime.pytree import pytree, static
from .._runtime.status import Status

# In float32, this many weights take 4 GiB.
_MAX_DRAWN_NUMBERS = 2**30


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

    @property
    def std(self) -> Array:
        """Return the standard deviation of a new label, which is the square root of `variance`."""
        # Results in float64 are NumPy's while JAX has float64 off, and JAX would round them.
        sqrt: Any = np.sqrt if isinstance(self.variance, np.ndarray) else jnp.sqrt
        return sqrt(self.variance)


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

    def covariance_with(self, b: Array) -> Callable[[Array], Array]:
        """Return a function from a chunk of rows to their latent covariances with the rows b, (n, len(b)).

        It leaves out any variance that is independent between rows. An invalid row of the chunk gets NaN.
        """


@pytree
class Draws:
    """Some functions that were drawn from a belief. Draw j is f(x) = constants[j] + features(x, its set) · weights[j].

    Consecutive draws form *sets* of equal size, and the draws of a set share their features.

    Attributes:
        features: a pytree that maps a chunk of n rows, and a set's number, to m features for each row, (n, m). An
            invalid row gets NaN.
        weights: each draw's coefficients, (sets × set_size, m). The last set may be filled up with spare draws.
        constants: a constant for each draw, without the spare ones, (draws,). It is kept apart, since adding a
            large constant would lose the small differences between rows.
        set_size: the number of draws in a set.
    """

    features: Callable[[Array, Array], Array]
    weights: Array
    constants: Array
    set_size: int = static()

    def __len__(self) -> int:
        """Return the number of draws, without the spare ones."""
        return len(self.constants)

    @property
    def row_size(self) -> int:
        """Return about how many numbers are in memory for each row of a chunk."""
        return max(self.weights.shape)

    def values_less_constants(self, x: Array) -> Array:
        """Return every draw's values at a chunk of rows, without its constant, (n, draws)."""
        if self.set_size == len(self):
            return dot(self.features(x, jnp.int32(0)), self.weights.T)
        sets = self.weights.reshape(-1, self.set_size, self.weights.shape[1])
        set_numbers = jnp.arange(len(sets), dtype=jnp.int32)
        by_set = lax.map(lambda number: dot(self.features(x, number), sets[number].T), set_numbers)
        return jnp.moveaxis(by_set, 0, 1).reshape(len(x), len(self.weights))[:, : len(self)]


def check_draw_count(n_draws: int, n_weights: int) -> None:
    """Raise if the weights of this many draws would take too much memory."""
    if n_draws * n_weights > _MAX_DRAWN_NUMBERS:
        raise ValueError(
            f"n × weights is {n_draws:,} × {n_weights:,}; the limit is {_MAX_DRAWN_NUMBERS:,}. Draw them in several "
            "batches."
        )

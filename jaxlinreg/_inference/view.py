"""The few questions that every belief answers. The verbs ask these, and never which kind of belief they have."""

from typing import TYPE_CHECKING, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import LabelledRows
from .._runtime.devices import Axes
from .._runtime.pytree import pytree
from .._runtime.status import Status
from .model import Model

if TYPE_CHECKING:
    from .process.process import Process
    from .weights.posterior import Posterior


@pytree
class Prediction:
    """`variance` includes the noise and `latent_variance` does not. All three are (n,), or (n, t) for t outputs."""

    mean: Array
    variance: Array
    latent_variance: Array


def prediction_of(mean: Array, latent: Array, noise: Array) -> Prediction:
    """From one latent variance for each row, which all the outputs share."""
    latent = jnp.broadcast_to(latent if mean.ndim == latent.ndim else latent[:, None], mean.shape)
    return Prediction(mean, latent + noise, latent)


class Predictor(Protocol):
    """A belief with all done that does not depend on the rows. Its methods take one chunk of them.

    A row that cannot be read gets NaN, and one at which a kernel proves indefinite gets a negative variance.
    """

    @property
    def noise(self) -> Array: ...

    @property
    def status(self) -> Status: ...

    @property
    def row_size(self) -> int:
        """How many numbers it holds for each row."""

    @property
    def least_rows(self) -> int:
        """The shortest chunk whose variances are efficient."""

    def for_rows(self, count: int) -> Self:
        """Ready for the variances of that many rows in all."""

    def means(self, x: Array) -> Array: ...

    def moments(self, x: Array) -> tuple[Array, Array]:
        """The means, and the latent variances, (n,)."""

    def prediction(self, mean: Array, variance: Array) -> Prediction:
        """From those."""

    def covariance(self, x: Array) -> tuple[Array, Array]:
        """The latent covariance, (n, n), and apart from it the variance that each row shares with no other."""


class BeliefView(Protocol):
    """A Model, a Posterior or a Process, on its way into a compiled program."""

    @property
    def model(self) -> Model: ...

    @property
    def belief(self) -> "Model | Posterior | Process": ...

    @property
    def n_outputs(self) -> int: ...

    def output(self, position: int) -> Self: ...

    def dtype(self, *arrays: Array | jax.ShapeDtypeStruct) -> np.dtype:
        """Data and labelled beliefs set the precision. Hyperparameters follow them."""

    def work(self, x: Array, passes: float = 1, picks: int = 0) -> float:
        """A rough count of the operations in some passes over these rows, and in some picks from them."""

    def check_label_count(self, count: int) -> None:
        """Raise if the belief cannot be conditioned on this many labelled rows."""

    def n_parts(self, n_rows: int, most_rows: int) -> int:
        """Return into how many parts to split labelled rows, so that no matrix of over `most_rows` rows is factored."""

    def predictor(self, x: Array) -> Predictor:
        """For inputs like these."""

    def log_evidence(self, data: LabelledRows, axes: Axes) -> tuple[Array, Status]: ...

    def conditioned(self, data: LabelledRows) -> "tuple[Posterior | Process, Status]":
        """This and `left_out` start programs of their own."""

    def left_out(self, data: LabelledRows) -> tuple[Prediction, Status]: ...

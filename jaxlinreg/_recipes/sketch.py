"""A cheap stand-in for a process, to rank millions of rows by. It only ever chooses a shortlist."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._linalg.algebra import back_substitute, dot, epsilon, triangle
from .._runtime.chunks import map_rows
from .._runtime.devices import run
from .._runtime.pytree import pytree
from ..basis import Basis, Identity
from ..basis._core import applied
from .acquisition import Acquisition, Moments
from .output import Output
from .process import Expansion, Kernel, Process, in_dtype
from .survey import stable_sample

SAMPLE_ROWS = 512
_CENTERS = 128
_MOST_PLAIN = 512


@pytree
class Sketch:
    """`rough` gives a process's mean and its deviation from a few centres. With `exact`, the mean is that one."""

    standardise: Basis
    rough: Expansion
    exact: Expansion | None = None

    @classmethod
    def of(cls, output: Output, process: Process, sample: np.ndarray) -> tuple["Sketch", tuple[np.ndarray, np.ndarray]]:
        """Fitted to the process at some encoded rows of the pool. Also returns its means and variances there.

        The mean's peaks are at labelled rows, so it is fitted at some of those too, and they are the first centres.
        """
        labelled = output.x[stable_sample(np.ones(len(output.x), bool), SAMPLE_ROWS, output.settings.seed)]
        rows = np.concatenate([labelled, np.resize(sample, (2 * SAMPLE_ROWS - len(labelled), sample.shape[1]))])
        z = output.survey.standardised(rows)
        mean, variance = process.moments(z)
        rough = run(_fitted, (process.kernel, process.mean.weights, process.rows(z), mean, variance), (), work=0)
        standardise = in_dtype(output.survey.of_encoded_inputs(Identity()), output.settings.dtype)
        return cls(standardise, rough), (mean[-SAMPLE_ROWS:], variance[-SAMPLE_ROWS:])

    def __call__(self, x: Array) -> tuple[Array, Array]:
        z = applied(self.standardise, x, self.rough.centers.dtype)
        mean, deviation = self.rough(z).T
        return mean if self.exact is None else self.exact(z)[:, 0], jnp.square(jnp.maximum(deviation, 1e-4))


def _fitted(kernel: Kernel, weights: Array, z: Array, mean: Array, variance: Array) -> Expansion:
    """By least squares, beside the process's own line."""
    centers = z[:_CENTERS]
    plain = kernel.plain(z)
    n_plain = min(plain.shape[1], _MOST_PLAIN)
    features = jnp.concatenate([plain[:, :n_plain], kernel.smooth(z, centers)], axis=1)
    m = features.shape[1]
    rows = jnp.concatenate([features, mean - dot(plain, weights), jnp.sqrt(variance)[:, None]], axis=1)
    # The ridge keeps the coefficients small enough for their rounding not to count.
    ridge = epsilon(z) ** 0.5 * jnp.eye(m, m + 2, dtype=z.dtype)
    factor = triangle(rows, ridge)
    solution = back_substitute(factor[:m, :m], factor[:m, m:])
    return Expansion(
        kernel, centers, jnp.pad(weights, ((0, 0), (0, 1))).at[:n_plain].add(solution[:n_plain]), solution[n_plain:]
    )


def sketched_ranks(shared: tuple[Acquisition, tuple[Sketch, ...]], x: Array, mask: Array) -> tuple[Array, None]:
    acquisition, sketches = shared

    def moments(rows: Array) -> Moments:
        means, variances = zip(*(sketch(rows.reshape(len(rows), -1)) for sketch in sketches), strict=True)
        return Moments(jnp.stack(means, axis=1), jnp.stack(variances, axis=1))

    width = max(len((sketch.exact or sketch.rough).centers) for sketch in sketches)
    return map_rows(lambda rows: acquisition(moments(rows)), x, width=width), None


def margins(shared: tuple[Basis, Expansion, Array], x: Array, mask: Array) -> tuple[Array, None]:
    """For each row: how far its likeliest class is ahead of the next, and its squared distance from any label."""
    standardise, mean, levels = shared

    def at(rows: Array) -> Array:
        z = applied(standardise, rows.reshape(len(rows), -1), mean.centers.dtype)
        means = levels + mean(z)
        is_first = jnp.arange(means.shape[1]) == means.argmax(1, keepdims=True)
        margin = means.max(1) - jnp.where(is_first, -jnp.inf, means).max(1)
        return jnp.stack([margin, mean.kernel.distances(z, mean.centers, is_rough=True).min(1)], axis=1)

    return map_rows(at, x, width=len(mean.centers)), None

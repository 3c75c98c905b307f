"""The recipe's model as an exact Gaussian process (Rasmussen and Williams, 2006, ch. 2), on standardised data.

With the labelled rows as centres, the mean is k(x, labelled) · dual, where (K + noise) · dual = y. That matrix is
conditioned by the noise, and is factored once.
"""

import contextlib
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._linalg.algebra import back_substitute, cholesky, cross, dot, invert, squared_norms, whiten
from .._linalg.factor import gram
from .._runtime.devices import MODERATE_WORK, run
from .._runtime.pytree import pytree, static
from .._runtime.types import Numbers
from ..basis import Basis
from ..basis._compose import bent
from ..basis._matern import flagged_variance, squared_distances
from ..basis._nystrom import matern
from .passes import padded_rows
from .survey import Bends

T = TypeVar("T")
# Rows are predicted this many at a time, so that one program serves any number.
_CHUNK = 512


def in_float64() -> contextlib.AbstractContextManager[None]:
    """For the small programs that tune and factor, whatever the caller's precision. A TPU has no float64."""
    return jax.enable_x64(jax.default_backend() != "tpu")


def least_noise(n_rows: int, dtype: np.dtype) -> float:
    """The least noise variance, as a share of the prior's, at which rounding leaves a process of these rows sound."""
    with in_float64():
        factored_in = jax.dtypes.canonicalize_dtype(float)
    return max(2 * (n_rows + 8) ** 0.5 * np.finfo(dtype).eps, (n_rows + 8) * np.finfo(factored_in).eps, 1e-10)


def in_dtype(tree: T, dtype: np.dtype) -> T:
    """Floating leaves in this type, on the host, which compiles nothing."""
    leaves = jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf, leaves)


@pytree
class Kernel:
    """constant + linear · line(a)·line(b) + signal · Matérn(a, b), of bent inputs, and the variance of the noise.

    Where an input flags a gap, the row has that input's `flag_variances` too, and shares it with no other.
    """

    constant: Array
    linear: Array
    line: Basis
    signal: Array
    width: Array
    bends: Bends | None
    noise: Array
    categorical: tuple[int, ...] = static()
    flag_variances: Array | None = None

    def bent(self, z: Numbers) -> Numbers:
        return z if self.bends is None else bent(z, *self.bends)

    def distances(self, a: Array, b: Array, is_rough: bool = False) -> Array:
        """Squared, in widths."""
        return squared_distances(self.bent(a), self.bent(b), self.width, self.categorical, is_rough)

    def smooth(self, a: Array, b: Array) -> Array:
        return matern(self.distances(a, b), 2.5)

    def plain(self, z: Array) -> Array:
        """The features of the constant and the line, whose weights have unit variance."""
        ones = jnp.ones((len(z), 1), z.dtype)
        line = self.line.features(self.bent(z))
        return jnp.concatenate([jnp.sqrt(self.constant) * ones, jnp.sqrt(self.linear) * line], axis=1)

    def __call__(self, a: Array, b: Array) -> Array:
        return dot(self.plain(a), self.plain(b).T) + self.signal * self.smooth(a, b)

    def own_variance(self, z: Array) -> Array | float:
        return 0.0 if self.flag_variances is None else flagged_variance(z, self.flag_variances)

    def diagonal(self, z: Array) -> Array:
        return squared_norms(self.plain(z)) + self.signal + self.own_variance(z)


@pytree
class Expansion:
    """The functions plain(z) · weights + Matérn(z, centers) · coefficients, one for each column of those two."""

    kernel: Kernel
    centers: Array
    weights: Array
    coefficients: Array

    def __call__(self, z: Array) -> Array:
        """With rough distances, since these values only ever choose a shortlist."""
        smooth = matern(self.kernel.distances(z, self.centers, is_rough=True), 2.5)
        return dot(self.kernel.plain(z), self.weights) + dot(smooth, self.coefficients)


@pytree
class Process:
    """Given some rows, of which those that are not `real` are padding. Its t outputs share their covariance.

    Every variance that it gives is multiplied by `inflation`, which leaves the mean alone.
    """

    mean: Expansion
    factor: Array
    real: Array
    dual: Array
    inflation: Array

    @classmethod
    def of(
        cls, kernel: Kernel, z: np.ndarray, values: np.ndarray, known_noise: np.ndarray, dtype: np.dtype
    ) -> "Process":
        """The first rows have these values, (n, t), and noise variances. Any others are pending."""
        rows = padded_rows(z)
        spare = len(rows) - len(values)
        counts = np.int32(len(values)), np.int32(len(z))
        labels = np.pad(values, ((0, spare), (0, 0))), np.pad(known_noise, (0, spare))
        floor = least_noise(len(z), dtype)
        with in_float64():
            arguments = in_dtype((kernel, rows, *labels, floor), jax.dtypes.canonicalize_dtype(float))
            return run(_conditioned, (*arguments, *counts), (), work=MODERATE_WORK, dtype=dtype)

    @property
    def kernel(self) -> Kernel:
        return self.mean.kernel

    def at(self, z: Array) -> tuple[Array, Array]:
        """The rows' means, and vectors whose inner products are what the labels take from their covariance."""
        products = jnp.where(self.real, self.kernel(z, self.mean.centers), 0)
        return dot(products, self.dual), whiten(self.factor, products)

    def moments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means, (n, t), and the latent variances, (n,)."""
        parts = (
            [z]
            if len(z) <= 256
            else np.split(np.resize(z, (len(z) + -len(z) % _CHUNK, z.shape[1])), -(-len(z) // _CHUNK))
        )
        found = jax.device_get([run(_moments, (self, self.rows(part)), (), work=MODERATE_WORK) for part in parts])
        means, variances = map(np.concatenate, zip(*found, strict=True))
        return means[: len(z)], variances[: len(z)]

    def joint(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, Array]:
        """As `moments`, but for the rows and their padding, and with their covariance, which stays on the device."""
        mean, variance, covariance = run(_joint, (self, self.rows(z)), (), work=MODERATE_WORK)
        return np.asarray(mean), np.asarray(variance), covariance

    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """For each row given all the others: its label less its prediction, (n, t), and that error's variance."""
        errors, variances = jax.device_get(run(_left_out, (self,), (), work=MODERATE_WORK))
        count = np.asarray(self.real).sum()
        return errors[:count], variances[:count]

    def rows(self, z: np.ndarray) -> np.ndarray:
        return padded_rows(z.astype(self.factor.dtype))


def _conditioned(
    kernel: Kernel,
    z: Array,
    values: Array,
    known_noise: Array,
    floor: Array,
    n_labelled: Array,
    n_real: Array,
    *,
    dtype: np.dtype,
) -> Process:
    real = jnp.arange(len(z)) < n_real
    noise = jnp.maximum(kernel.noise + known_noise, floor * kernel.diagonal(z)) + kernel.own_variance(z)
    factor = cholesky(jnp.where(real & real[:, None], kernel(z, z), 0) + jnp.diag(jnp.where(real, noise, 1)))
    # A pending row is observed with its predicted label, so it brings no surprise.
    surprises = jnp.where(jnp.arange(len(z)) < n_labelled, whiten(factor, values.T), 0)
    dual = back_substitute(factor, surprises.T)
    mean = Expansion(kernel, z, cross(kernel.plain(z), dual), kernel.signal * dual)
    process = Process(mean, factor, real, dual, jnp.ones((), z.dtype))
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype == z.dtype else leaf, process)


def _least_variance(prior: Array) -> Array:
    """Below this, a variance that was found by subtraction is all rounding."""
    return jnp.finfo(prior.dtype).eps * prior


def _moments(process: Process, z: Array) -> tuple[Array, Array]:
    prior = process.kernel.diagonal(z)
    mean, whitened = process.at(z)
    return mean, process.inflation * jnp.maximum(prior - squared_norms(whitened), _least_variance(prior))


def _joint(process: Process, z: Array) -> tuple[Array, Array, Array]:
    mean, whitened = process.at(z)
    covariance = process.kernel(z, z) - gram(whitened.T, whitened.T)
    if process.kernel.flag_variances is not None:
        covariance += jnp.diag(process.kernel.own_variance(z))
    variance = jnp.maximum(jnp.diagonal(covariance), _least_variance(process.kernel.diagonal(z)))
    return mean, process.inflation * variance, process.inflation * covariance


def _left_out(process: Process) -> tuple[Array, Array]:
    variance = 1 / squared_norms(invert(process.factor))
    return process.dual * variance[:, None], variance

"""A cheap stand-in for a process, to rank millions of rows by. It only ever chooses a shortlist."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from ..._fit.constants import SKETCH_CENTERS, SKETCH_FEATURES, SKETCH_ROWS
from ..._inference.model import Model
from ..._inference.process.on_host import means_on_host, variances_on_host
from ..._inference.process.posterior_kernel import expansion_in_tiles, resized
from ..._inference.process.process import Process
from ..._inference.view import Prediction, prediction_of
from ..._linalg.algebra import crossprod, dot
from ..._linalg.leading import count_used
from ..._linalg.tiles import TILE
from ..._preprocessing.inputs import stable_sample
from ..._runtime.devices import run_program
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Status
from ..._runtime.types import as_leaf
from ...basis import Basis
from ...basis._core import features_of, prepare_basis
from ...kernels._core import Embedded, PreparedKernel, split_off_features


class Weights(NamedTuple):
    """What a sketch multiplies by: its plain features, its centres, and the first `n_labelled` of its labelled rows."""

    plain: Array
    centers: Array
    n_labelled: Array


@pytree
class Sketch:
    """The mean and the deviation, as the `plain` features and the `rest` of the kernel at a few centres, times weights.

    With the `exact` weights as its `mean`, that is the process's own, from the `labelled` rows and their `dual`. Both
    have the same shapes, so one program serves both.
    """

    plain: tuple[tuple[Basis, Array], ...]
    rest: PreparedKernel | None
    centers: Embedded
    labelled: Embedded
    dual: Array
    mean: Weights
    exact: Weights
    deviation: Weights
    level: Array
    noise: Array

    least_rows = 0

    @classmethod
    def of(cls, process: Process, sample: np.ndarray, seed: int) -> "Sketch":
        """Fits it by least squares at some encoded rows of the pool, beside the exact weights of the plain features.

        The mean's peaks are at labelled rows, so it is fitted at some of those too, and they are the first centres.
        """
        labelled, dual = map(np.asarray, process._trend or (process._observed.x, process._dual))
        peaks = labelled[stable_sample(dual != 0, SKETCH_ROWS, seed)]
        others = np.resize(sample, (2 * SKETCH_ROWS - len(peaks), sample.shape[1]))
        rows = np.concatenate([peaks, others], dtype=dual.dtype)
        sketch, columns, plain_means = run_program(_exact, (process.model, rows, labelled, dual), (), work=0)
        unexplained = means_on_host(process, rows) - np.asarray(plain_means)
        targets = np.column_stack([unexplained, np.sqrt(variances_on_host(process, rows))])
        solution = _ridge_solution(np.asarray(columns, float), targets).astype(dual.dtype)
        exact_weights = np.asarray(sketch.mean.plain)
        by_plain = np.zeros((len(exact_weights), 2), dual.dtype)
        by_plain[:SKETCH_FEATURES], by_centers = np.split(solution, [min(len(exact_weights), SKETCH_FEATURES)])
        mean = Weights(as_leaf(exact_weights + by_plain[:, 0]), as_leaf(by_centers[:, 0]), as_leaf(0, np.int32))
        deviation = Weights(as_leaf(by_plain[:, 1]), as_leaf(by_centers[:, 1]), as_leaf(0, np.int32))
        return replace(sketch, mean=jax.device_put(mean), deviation=jax.device_put(deviation))

    @property
    def row_size(self) -> int:
        return max(2 * SKETCH_CENTERS, len(self.mean.plain) // 4)

    @property
    def status(self) -> Status:
        return Status.clean(self.level.dtype)

    def moments(self, x: Array) -> tuple[Array, Array]:
        mean = deviation = jnp.zeros(len(x), self.level.dtype)
        start = 0
        for basis, variance in self.plain:  # joining them would cost more than their products do
            features = features_of(basis, x, self.level.dtype)
            columns = slice(start, start := start + features.shape[1])
            mean += jnp.sqrt(variance) * dot(features, self.mean.plain[columns])
            deviation += jnp.sqrt(variance) * dot(features, self.deviation.plain[columns])
        if self.rest is not None:
            rows = self.rest.embed(x)
            products = self.rest.between(rows, self.centers)
            mean += dot(products, self.mean.centers)
            deviation += dot(products, self.deviation.centers)
            if self.labelled is not None:
                mean += expansion_in_tiles(self.rest, rows, self.labelled, self.dual, self.mean.n_labelled)
        return self.level + mean, jnp.square(jnp.maximum(deviation, 1e-3 * jnp.sqrt(self.noise)))

    def prediction(self, mean: Array, variance: Array) -> Prediction:
        return prediction_of(mean, variance, self.noise)


def _plain_features(terms: tuple[tuple[Basis, Array], ...], x: Array, dtype: np.dtype) -> Array:
    parts = [jnp.sqrt(variance) * features_of(basis, x, dtype) for basis, variance in terms]
    return jnp.concatenate([jnp.zeros((len(x), 0), dtype), *parts], axis=1)


def _ridge_solution(columns: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The ridge keeps the coefficients small enough for their rounding not to count."""
    sizes = np.abs(columns).max(0)
    ridge = np.finfo(np.float32).eps * np.square(sizes.clip(1e-3 * sizes.max() + 1e-150))
    # NumPy's products would wake a second pool of BLAS threads, which then spin against SciPy's.
    gram, right = (scipy.linalg.blas.dgemm(1, columns, other, trans_a=True) for other in (columns, targets))
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram + np.diag(ridge)), right)


def _exact(model: Model, x: Array, labelled: Array, dual: Array) -> tuple[Sketch, Array, Array]:
    """Returns a sketch with only its exact mean, and at these rows its columns and the mean of its plain part."""
    dtype = dual.dtype
    terms, rest = split_off_features(model.kernel)
    plain = tuple((prepare_basis(basis, dtype), jnp.asarray(variance, dtype)) for basis, variance in terms)
    kernel = None if rest is None else PreparedKernel.of(rest, dtype)
    size = len(dual) + -len(dual) % TILE
    labelled, dual = resized(labelled, size), resized(dual, size, is_zero=True)
    features = _plain_features(plain, x, dtype)
    weights = crossprod(_plain_features(plain, labelled, dtype), dual)
    columns = features[:, :SKETCH_FEATURES]
    centers = embedded = None
    if kernel is not None:
        rows, embedded = kernel.embed(x), kernel.embed(labelled)
        centers = resized(rows, SKETCH_CENTERS)
        columns = jnp.concatenate([columns, kernel.between(rows, centers)], axis=1)
    exact = Weights(weights, jnp.zeros(0 if kernel is None else SKETCH_CENTERS, dtype), count_used(dual))
    level = jnp.asarray(0 if model.prior_mean is None else model.prior_mean, dtype)
    sketch = Sketch(plain, kernel, centers, embedded, dual, exact, exact, exact, level, 1 / model.beta.astype(dtype))
    return sketch, columns, level + dot(features, weights)

"""A cheap stand-in for a process, to rank millions of rows by. It only ever chooses a shortlist."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._linalg.algebra import back_substitute, cross, dot, epsilon, triangle
from .._linalg.leading import count_used
from .._regression.function_space import FunctionSpace
from .._regression.state import Prediction, prediction_of
from .._runtime.chunks import map_rows
from .._runtime.devices import MODERATE_WORK, run
from .._runtime.pytree import pytree, replace, static
from .._runtime.status import Status
from .._survey.survey import stable_sample
from ..basis import Basis
from ..basis._core import applied, prepared
from ..kernels._core import Embedded, Prepared, split

SAMPLE_ROWS = 512
_CENTERS = 128
_MOST_PLAIN = 512
_LABELS_AT_ONCE = 256


@pytree
class Sketch:
    """The mean and the deviation, as the `plain` features and the `rest` of the kernel at a few centres, times weights.

    If it `is_exact`, the mean is the process's own: the rest's part comes from the `labelled` rows and their `dual`.
    """

    plain: tuple[tuple[Basis, Array], ...]
    rest: Prepared | None
    centers: Embedded
    weights: Array
    coefficients: Array
    labelled: Embedded
    dual: Array
    exact_weights: Array
    level: Array
    noise: Array
    status: Status
    is_exact: bool = static(default=False)

    least_rows = 0

    @classmethod
    def of(cls, state: FunctionSpace, sample: np.ndarray, seed: int) -> "Sketch":
        """Fitted at some encoded rows of the pool.

        The mean's peaks are at labelled rows, so it is fitted at some of those too, and they are the first centres.
        """
        labelled = sample[:0] if state.process is None else np.asarray(state.process._observed.x)[: state.n_rows]
        labelled = labelled[stable_sample(np.ones(len(labelled), bool), SAMPLE_ROWS, seed)]
        rows = np.concatenate([labelled, np.resize(sample, (2 * SAMPLE_ROWS - len(labelled), sample.shape[1]))])
        return run(_fitted, (state, rows.astype(state.model.beta.dtype)), (), work=MODERATE_WORK)

    @property
    def width(self) -> int:
        return max(_LABELS_AT_ONCE if self.is_exact else _CENTERS, len(self.weights) // 4)

    def features(self, x: Array) -> Array:
        dtype = self.level.dtype
        parts = [jnp.sqrt(variance) * applied(basis, x, dtype) for basis, variance in self.plain]
        return jnp.concatenate([jnp.zeros((len(x), 0), dtype), *parts], axis=1)

    def _exact_part(self, rest: Prepared, rows: Embedded, count: int) -> Array:
        size = math.gcd(len(self.dual), _LABELS_AT_ONCE)

        def add(number: Array, total: Array) -> Array:
            labelled, dual = jax.tree.map(
                lambda leaf: lax.dynamic_slice_in_dim(leaf, number * size, size), (self.labelled, self.dual)
            )
            return total + dot(rest.between(rows, labelled), dual)

        return lax.fori_loop(0, -(-count_used(self.dual) // size), add, jnp.zeros(count, self.dual.dtype))

    def moments(self, x: Array) -> tuple[Array, Array]:
        features = self.features(x)
        # A CPU makes two products with vectors far sooner than one with two columns.
        mean = dot(features, self.exact_weights if self.is_exact else self.weights[:, 0])
        deviation = dot(features, self.weights[:, 1])
        if self.rest is not None:
            rows = self.rest.embed(x)
            products = self.rest.between(rows, self.centers)
            is_exact = self.is_exact and len(self.dual)
            mean += self._exact_part(self.rest, rows, len(x)) if is_exact else dot(products, self.coefficients[:, 0])
            deviation += dot(products, self.coefficients[:, 1])
        return self.level + mean, jnp.square(jnp.maximum(deviation, 1e-3 * jnp.sqrt(self.noise)))

    def prediction(self, mean: Array, variance: Array) -> Prediction:
        return prediction_of(mean, variance, self.noise)


def _fitted(state: FunctionSpace, x: Array) -> Sketch:
    """By least squares, beside the process's own weights for the plain features."""
    predictor = state.predictor(x)
    dtype = predictor.level.dtype
    mean, variance = map_rows(predictor.moments, x, width=predictor.width, least=len(x))
    terms, rest = split(state.model.kernel)
    plain = tuple((prepared(basis, dtype), jnp.asarray(own, dtype)) for basis, own in terms)
    kernel = None if rest is None else Prepared.of(rest, dtype)
    labelled = x[:0] if state.process is None else state.process._observed.x
    centers, embedded = (None, None) if kernel is None else (kernel.embed(x[:_CENTERS]), kernel.embed(labelled))
    nothing = jnp.zeros(0, dtype)
    sketch = Sketch(
        plain,
        kernel,
        centers,
        nothing,
        nothing,
        embedded,
        predictor.dual,
        nothing,
        predictor.level,
        predictor.noise,
        predictor.status,
    )
    features = sketch.features(x)
    weights = cross(sketch.features(labelled), predictor.dual)
    n_plain = min(features.shape[1], _MOST_PLAIN)
    columns = features[:, :n_plain]
    if kernel is not None:
        columns = jnp.concatenate([columns, kernel.between(kernel.embed(x), centers)], axis=1)
    m = columns.shape[1]
    targets = jnp.stack([mean - predictor.level - dot(features, weights), jnp.sqrt(jnp.abs(variance))], axis=1)
    # The ridge keeps the coefficients small enough for their rounding not to count.
    ridge = jnp.diag(epsilon(columns) ** 0.5 * jnp.abs(columns).max(0).clip(1e-3 * jnp.abs(columns).max()))
    factor = triangle(jnp.concatenate([columns, targets], axis=1), jnp.pad(ridge, ((0, 0), (0, 2))))
    solution = back_substitute(factor[:m, :m], factor[:m, m:])
    rough = jnp.pad(weights[:, None], ((0, 0), (0, 1))).at[:n_plain].add(solution[:n_plain])
    return replace(sketch, weights=rough, coefficients=solution[n_plain:], exact_weights=weights)

"""A `Sketch` is a cheap stand-in for a Gaussian process, to rank millions of rows by. It only ever chooses a shortlist.

The process's kernel is split into the terms that have explicit features φ, such as a linear trend, and the rest, r. The
sketch takes the mean, and likewise the standard deviation, to be

    φ(x) · a + r(x, centres) · b,

for a few centres, with the prior mean added in the case of the mean. The coefficients a and b are fitted to the
process's own predictions by least squares. So a row costs a kernel value for each centre, and not one for each label.
A kernel *embeds* a row by doing in advance all the work on it that needs no other row, such as scaling it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from ..._fit.constants import SKETCH_CENTERS, SKETCH_FEATURES, SKETCH_ROWS
from ..._inference.model import Model
from ..._inference.predictor import Prediction, prediction_of
from ..._inference.process.kernel_predictor import KernelPredictor, evaluate_mean_function
from ..._inference.process.on_host import means_on_host, variances_on_host
from ..._inference.process.posterior_kernel import expansion_in_tiles, resized
from ..._inference.process.process import Process
from ..._linalg.algebra import crossprod, dot
from ..._linalg.leading import count_used
from ..._linalg.tiles import TILE
from ..._preprocessing.sampling import stable_sample
from ..._runtime.devices import run_program
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Status
from ..._runtime.types import as_leaf
from ...basis import Basis
from ...basis._core import features_of, prepare_basis
from ...kernels._core import Embedded, PreparedKernel, split_off_features


class SketchCoefficients(NamedTuple):
    """The coefficients of one function in a sketch.

    Attributes:
        of_features: a, for the explicit features.
        of_centers: b, for the rest of the kernel at the centres.
        n_labelled: how many of the labelled rows add their exact term, r(x, row) times the row's dual weight. It is 0
            for coefficients that come from least squares.
    """

    of_features: Array
    of_centers: Array
    n_labelled: Array


@pytree
class Sketch:
    """A `Predictor` that approximates a process of one output.

    Attributes:
        feature_terms: the kernel's terms that have explicit features, each as a basis and its variance.
        rest: the rest of the kernel, or None if there is none.
        centers: the centres, as `rest` embeds them.
        labelled: the labelled rows, as `rest` embeds them.
        dual: their dual weights, which multiply the kernel's values in the process's mean.
        mean: the coefficients that it predicts the mean by.
        exact_mean: the coefficients that give the process's own mean. They have the same shapes, so one compiled
            function serves both.
        deviation: the coefficients that it predicts the latent standard deviation by.
        prior_mean: the process's constant prior mean, or 0.
        mean_function: its prior mean if that is a function, or None.
        noise: its noise variance.
    """

    feature_terms: tuple[tuple[Basis, Array], ...]
    rest: PreparedKernel | None
    centers: Embedded
    labelled: Embedded
    dual: Array
    mean: SketchCoefficients
    exact_mean: SketchCoefficients
    deviation: SketchCoefficients
    prior_mean: Array
    mean_function: Basis | None
    noise: Array

    # A `Predictor` states the shortest chunk of rows that it handles efficiently. Any length suits a sketch.
    least_chunk_rows = 0

    @classmethod
    def of(cls, process: Process, sample: np.ndarray, seed: int) -> "Sketch":
        """Fit a sketch to the process, at a sample of the pool's encoded rows.

        The mean's peaks are at labelled rows, so it is fitted at some of those too, and they are the first centres.
        """
        labelled, dual = np.asarray(process._observed.x), np.asarray(process._dual)
        if process._added_mean is not None:
            # The process's covariance rests on only some of the labels, and the added mean has every label's term. Its
            # own dual weights are then zero, unless it has since been given more labels.
            has_weight = dual != 0
            labelled = np.concatenate([labelled[has_weight], process._added_mean.x])
            dual = np.concatenate([dual[has_weight], process._added_mean.dual])
        # There are always 2 · SKETCH_ROWS rows to fit at, so one program serves. Up to half of them are labelled.
        from_labelled = labelled[stable_sample(dual != 0, SKETCH_ROWS, seed)]
        from_pool = np.resize(sample, (2 * SKETCH_ROWS - len(from_labelled), sample.shape[1]))
        rows = np.concatenate([from_labelled, from_pool], dtype=dual.dtype)
        arguments = process.model, rows, labelled, dual
        # This runs once, on few rows, so `work=0` asks for the fastest compilation.
        sketch, design, explicit_means = run_program(_unfitted_sketch_program, arguments, (), work=0)

        # The mean starts from the explicit features' exact weights, and the least squares fit the remainder, which may
        # adjust those weights. Column 0 of the responses and of the solution is the mean, and column 1 the deviation.
        unexplained_means = means_on_host(process, rows) - np.asarray(explicit_means)
        responses = np.column_stack([unexplained_means, np.sqrt(variances_on_host(process, rows))])
        solution = _ridge_solution(np.asarray(design, float), responses).astype(dual.dtype)
        exact_weights = np.asarray(sketch.exact_mean.of_features)
        # Only the first SKETCH_FEATURES features are in the least squares, which bounds its cost.
        n_refitted = min(len(exact_weights), SKETCH_FEATURES)
        of_features = np.zeros((len(exact_weights), 2), dual.dtype)
        of_features[:n_refitted] = solution[:n_refitted]
        of_centers = solution[n_refitted:]
        no_rows = as_leaf(0, np.int32)
        mean = SketchCoefficients(as_leaf(exact_weights + of_features[:, 0]), as_leaf(of_centers[:, 0]), no_rows)
        deviation = SketchCoefficients(as_leaf(of_features[:, 1]), as_leaf(of_centers[:, 1]), no_rows)
        return replace(sketch, mean=jax.device_put(mean), deviation=jax.device_put(deviation))

    def with_exact_mean(self) -> "Sketch":
        """Return the sketch with the process's own mean, which costs a kernel value for each label."""
        return replace(self, mean=self.exact_mean)

    @property
    def row_size(self) -> int:
        """Return about how many numbers a row needs at once, which sets how many rows a chunk has."""
        # The factors are empirical.
        return max(2 * SKETCH_CENTERS, len(self.mean.of_features) // 4)

    @property
    def status(self) -> Status:
        """Return a status with no fault, since a sketch checks nothing."""
        return Status.clean(self.prior_mean.dtype)

    def moments(self, x: Array) -> tuple[Array, Array]:
        """Return the means and the latent variances at a chunk of rows."""
        dtype = self.prior_mean.dtype
        mean = evaluate_mean_function(self.mean_function, x, dtype)
        deviation = jnp.zeros(len(x), dtype)
        start = 0
        # Joining the terms' features would cost more than their products do.
        for basis, variance in self.feature_terms:
            features = features_of(basis, x, dtype)
            stop = start + features.shape[1]
            mean += jnp.sqrt(variance) * dot(features, self.mean.of_features[start:stop])
            deviation += jnp.sqrt(variance) * dot(features, self.deviation.of_features[start:stop])
            start = stop
        if self.rest is not None:
            rows = self.rest.embed(x)
            at_centers = self.rest.between(rows, self.centers)
            mean += dot(at_centers, self.mean.of_centers)
            deviation += dot(at_centers, self.deviation.of_centers)
            if self.labelled is not None:
                mean += expansion_in_tiles(self.rest, rows, self.labelled, self.dual, self.mean.n_labelled)
        # A fitted deviation can fall below zero, so it gets a floor.
        return self.prior_mean + mean, jnp.square(jnp.maximum(deviation, 1e-3 * jnp.sqrt(self.noise)))

    def prediction(self, mean: Array, variance: Array) -> Prediction:
        """Return the Prediction that has these moments and the process's noise."""
        return prediction_of(mean, variance, self.noise)


def _unfitted_sketch_program(model: Model, x: Array, labelled: Array, dual: Array) -> tuple[Sketch, Array, Array]:
    """Return a sketch whose centres are the first rows of x, and in which only `exact_mean` is right so far.

    Also return the design matrix of the least squares at x, and the part of the exact mean at x that comes from the
    prior mean and the explicit features.
    """
    dtype = dual.dtype
    terms, rest = split_off_features(model.kernel)
    feature_terms = tuple((prepare_basis(basis, dtype), jnp.asarray(variance, dtype)) for basis, variance in terms)
    kernel = None if rest is None else PreparedKernel.of(rest, dtype)
    # The exact mean is summed over whole tiles of TILE rows. The rows that fill the last one get dual weights of zero.
    n_padded = len(dual) + -len(dual) % TILE
    labelled, dual = resized(labelled, n_padded), resized(dual, n_padded, pad_with_zeros=True)
    features = _explicit_features(feature_terms, x, dtype)
    weights = crossprod(_explicit_features(feature_terms, labelled, dtype), dual)
    design = features[:, :SKETCH_FEATURES]
    centers = embedded_labelled = None
    if kernel is not None:
        rows, embedded_labelled = kernel.embed(x), kernel.embed(labelled)
        centers = resized(rows, SKETCH_CENTERS)  # These are the first rows.
        design = jnp.concatenate([design, kernel.between(rows, centers)], axis=1)
    exact = SketchCoefficients(weights, jnp.zeros(0 if kernel is None else SKETCH_CENTERS, dtype), count_used(dual))
    prior = KernelPredictor.of_prior(model, dtype)
    sketch = Sketch(
        feature_terms=feature_terms,
        rest=kernel,
        centers=centers,
        labelled=embedded_labelled,
        dual=dual,
        mean=exact,
        exact_mean=exact,
        deviation=exact,
        prior_mean=prior.constant_mean,
        mean_function=prior.mean_function,
        noise=1 / model.beta.astype(dtype),
    )
    return sketch, design, prior.constant_mean + prior.mean_function_at(x) + dot(features, weights)


def _explicit_features(terms: tuple[tuple[Basis, Array], ...], x: Array, dtype: np.dtype) -> Array:
    """Return φ(x): the features of all the terms side by side, each times the root of its term's variance."""
    parts = [jnp.sqrt(variance) * features_of(basis, x, dtype) for basis, variance in terms]
    return jnp.concatenate([jnp.zeros((len(x), 0), dtype), *parts], axis=1)


def _ridge_solution(design: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Solve least squares, with a ridge that keeps the coefficients small enough for their rounding not to count."""
    sizes = np.abs(design).max(0)
    # Each column's ridge follows its size. The floor keeps the matrix positive definite if a column is all zeros.
    ridge = np.finfo(np.float32).eps * np.square(sizes.clip(1e-3 * sizes.max() + 1e-150))
    # NumPy's products would wake a second pool of BLAS threads, which then spin against SciPy's.
    gram = scipy.linalg.blas.dgemm(alpha=1, a=design, b=design, trans_a=True)
    right_side = scipy.linalg.blas.dgemm(alpha=1, a=design, b=responses, trans_a=True)
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram + np.diag(ridge)), right_side)

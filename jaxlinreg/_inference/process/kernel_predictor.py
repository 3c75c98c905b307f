"""KernelPredictor, the `Predictor` of a Gaussian process.

Its mean at x is the sum of four terms:

    constant_mean + mean_function(x) + added_mean(x) + k(x, labelled rows) · dual.

The first two are the model's prior mean, which is either a constant or a function. The added mean is an *expansion*,
k(x, centres) · weights, which a process has only if its mean uses more labels than its Cholesky factor holds. The last
term is eq. 2.27 of Rasmussen and Williams (2006). The prior covariance is k / α, so with K = k(labelled, labelled),

    dual = (K + α · diag(noise variances))⁻¹ (labels − prior mean).

Rows are *embedded* (preprocessed one by one) before a kernel compares them, as `kernels._core` describes. A *slot* is a
place for one labelled row, which may be padding. In shapes, t counts the outputs.
"""

import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.chunks import fold_rows
from ..._components.component import nan_at_bad_rows
from ..._linalg.algebra import dot
from ..._linalg.leading import count_used
from ..._runtime.processor import is_staging
from ..._runtime.pytree import pytree, replace, static
from ..._runtime.status import Fault, Status
from ...basis._core import Basis, features_of, prepare_basis
from ...kernels._core import Embedded, PreparedKernel
from ..model import Model
from ..predictor import Prediction, prediction_of
from ..weights.distribution import hyperparameter_status
from .parts import Expansion
from .posterior_kernel import PosteriorKernel, expansion_in_tiles

# A triangular solve reads the whole factor for each chunk of rows, so a large factor gets chunks at least this long.
_LEAST_CHUNK_ROWS = 2048
# With more than this many rows to predict for each slot, the factor is worth inverting.
_ROWS_PER_SLOT_TO_INVERT = 4
# Compiled with no optimisation, a kernel is so slow that each entry of its matrix counts as this many operations.
_OPERATIONS_PER_ENTRY = 400


def kernel_work(n_entries: float) -> float:
    """Estimate the operations in evaluating this many entries of a kernel's matrix, to set how hard to optimise.

    Under a caller's jit, vmap or grad the estimate is not used, and is infinite.
    """
    return math.inf if is_staging() else _OPERATIONS_PER_ENTRY * n_entries


def replace_unsound_rows(x: Array, is_sound: Array) -> Array:
    """Return the rows, with a copy of the first sound (valid) row in place of each row where `is_sound` is False.

    A kernel may mix the rows of its second argument, so one NaN there could spoil the results for all the rows.
    """
    stand_in = jnp.nan_to_num(x[is_sound.argmax()], posinf=0, neginf=0)
    return jnp.where(is_sound.reshape(-1, *[1] * (x.ndim - 1)), x, stand_in)


def evaluate_mean_function(function: Basis | None, x: Array, dtype: np.dtype) -> Array:
    """Return a prior's mean function at the rows x, (n,), or zeros if there is none."""
    if function is None:
        return jnp.zeros(len(x), dtype)
    values = features_of(function, x, dtype)
    if values.shape[1] != 1:
        raise ValueError(f"Expected a basis of one feature for prior_mean; this one has {values.shape[1]}.")
    return values[:, 0]


def embed_expansion(kernel: PreparedKernel, expansion: Expansion) -> Expansion:
    """Return the expansion with its centres embedded, and its dual weights in the kernel's type."""
    return Expansion(kernel.embed(expansion.x), expansion.dual.astype(kernel.dtype))


def evaluate_expansion(kernel: PreparedKernel, rows: Embedded, expansion: Expansion) -> Array:
    """Return kernel(rows, centres) · dual for an embedded expansion, taking a chunk of its centres at a time."""

    def add_chunk(total: Array, chunk: Expansion, fresh: Array | None, _start: Array) -> Array:
        # `fresh` masks out any centres that an earlier chunk has already counted.
        products = kernel.between(rows, chunk.x)
        return total + dot(products if fresh is None else products * fresh, chunk.dual)

    n_rows = len(jax.tree.leaves(rows)[0])
    zeros = jnp.zeros((n_rows, *expansion.dual.shape[1:]), expansion.dual.dtype)
    return fold_rows(add_chunk, zeros, expansion, row_size=max(n_rows, 1))


@pytree
class KernelPredictor:
    """The `Predictor` of a Process, or of a Model that has a kernel.

    Attributes:
        kernel: the covariance given the labelled rows. Its `prior` is k, and its length is the number of slots.
        dual: the labelled rows' dual weights, (slots,) or (slots, t).
        constant_mean: the model's constant prior mean, or 0.
        mean_function: the model's prior mean if that is a function, as a basis of one feature, or None.
        added_mean: an embedded expansion that is added to the prior's mean, or None.
        noise: the noise variance, 1 / model.beta.
        status: any fault of the belief.
        is_tiled: whether the added mean's centres are taken in blocks, skipping the last blocks whose weights are 0.
    """

    kernel: PosteriorKernel
    dual: Array
    constant_mean: Array
    mean_function: Basis | None
    added_mean: Expansion | None
    noise: Array
    status: Status
    is_tiled: bool = static(default=False)

    @classmethod
    def of_prior(cls, model: Model, dtype: np.dtype) -> "KernelPredictor":
        """Return the predictor of the prior. The model must have a kernel."""
        alpha, beta = model.alpha.astype(dtype), model.beta.astype(dtype)
        status = hyperparameter_status(alpha, beta).flag(alpha == 0, Fault.SETTINGS)
        constant_mean = jnp.asarray(0 if model._constant_mean is None else model._constant_mean, dtype)
        mean_function = None if model._mean_function is None else prepare_basis(model._mean_function, dtype)
        kernel = PosteriorKernel.of(PreparedKernel.of(model.kernel, dtype), 1 / alpha)
        return cls(kernel, jnp.zeros(0, dtype), constant_mean, mean_function, None, 1 / beta, status)

    @property
    def row_size(self) -> int:
        """Return about how many numbers each row of a chunk needs: one for each slot, and at least 256."""
        return max(len(self.kernel), 256)

    @property
    def least_chunk_rows(self) -> int:
        """Return the length of the shortest chunk that makes reading the factor worthwhile."""
        return min(len(self.kernel) // 2, _LEAST_CHUNK_ROWS)

    def for_rows(self, count: int) -> Self:
        """Return the predictor for `count` rows in all, with the factor inverted if they are many."""
        if count > _ROWS_PER_SLOT_TO_INVERT * len(self.kernel):
            return replace(self, kernel=self.kernel.with_inverse())
        return self

    def embed(self, x: Array) -> tuple[Embedded, Array]:
        """Return the embedded rows, and a vector that is NaN for each invalid row (say with an ∞), and else 0."""
        prior = self.kernel.prior
        nan_if_bad = nan_at_bad_rows(prior.kernel, x, prior.dtype)
        if self.mean_function is not None:
            # `plus_other_terms` evaluates it too. Within one program, the compiler merges the two.
            nan_if_bad = jnp.where(jnp.isfinite(self.mean_function_at(x)), nan_if_bad, jnp.nan)
        return prior.embed(x), nan_if_bad

    def mean_function_at(self, x: Array) -> Array:
        """Return the prior's mean less the constant mean, (n,), which is 0 unless that mean is a function."""
        return evaluate_mean_function(self.mean_function, x, self.constant_mean.dtype)

    def embed_sound_rows(self, x: Array) -> Embedded:
        """Return the embedded rows, with a valid row in place of each invalid one."""
        _, nan_if_bad = self.embed(x)
        return self.kernel.prior.embed(replace_unsound_rows(x, nan_if_bad == 0))

    def means_less_constant(self, x: Array, rows: Embedded) -> Array:
        """Return the means at the inputs x, less the constant mean. `rows` are those inputs, embedded."""
        labelled_term = self.kernel.times(rows, self.dual)  # This is k(rows, labelled) · dual.
        return self.plus_other_terms(x, rows, labelled_term)

    def plus_other_terms(self, x: Array, rows: Embedded, means: Array) -> Array:
        """Add any mean function and any added mean to the labelled rows' term of the mean, (n,) or (n, t)."""
        if self.mean_function is not None:
            means = (means.T + self.mean_function_at(x)).T
        if self.added_mean is None:
            return means
        if self.is_tiled:
            centers, dual = self.added_mean
            return means + expansion_in_tiles(self.kernel.prior, rows, centers, dual, count_used(dual))
        return means + evaluate_expansion(self.kernel.prior, rows, self.added_mean)

    def means(self, x: Array) -> Array:
        """Return the means, (n,) or (n, t), with NaN at each invalid row."""
        rows, nan_if_bad = self.embed(x)
        return ((self.constant_mean + self.means_less_constant(x, rows)).T + nan_if_bad).T

    def moments(self, x: Array) -> tuple[Array, Array]:
        """Return the means and the latent variances, (n,). An invalid row is marked by NaN in its variance."""
        rows, nan_if_bad = self.embed(x)
        labelled_term, variances = self.kernel.times_and_variances(rows, self.dual)
        return self.constant_mean + self.plus_other_terms(x, rows, labelled_term), variances + nan_if_bad

    def prediction(self, mean: Array, variance: Array) -> Prediction:
        """Return the Prediction for the means and the latent variances that `moments` gave."""
        return prediction_of(mean, variance, self.noise)

    def covariance(self, x: Array) -> tuple[Array, Array]:
        """Return the latent covariance as a matrix, (n, n), and any nugget to add to its diagonal, (n,)."""
        return self.kernel.covariance(self.embed_sound_rows(x))

    def covariance_with(self, b: Array) -> Callable[[Array], Array]:
        """Return a function from a chunk of rows to their latent covariances with the rows b."""
        kernel = self.kernel
        columns = self.embed_sound_rows(b)
        # The covariance is (k(a, b) − k(a, labelled) · dual) / α, with the dual weights of k(labelled, b) as labels.
        # Solving for b alone leaves one product for each row of a chunk, and no triangular solve.
        at_labelled = kernel.prior_with_slots(columns).T  # This is k(labelled, b).
        dual = kernel.dual_weights(at_labelled) if len(kernel) else at_labelled

        def with_chunk(a: Array) -> Array:
            rows, nan_if_bad = self.embed(a)
            explained = dot(kernel.prior_with_slots(rows), dual)
            return kernel.inverse_alpha * (kernel.prior.between(rows, columns) - explained) + nan_if_bad[:, None]

        return with_chunk

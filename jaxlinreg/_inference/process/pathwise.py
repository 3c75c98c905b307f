"""Draw functions from a Gaussian process by pathwise conditioning (Wilson and others, 2020).

A draw from the posterior is its mean, plus a draw g from the centred prior, less what the labels would explain of g:

    f(x) = mean(x) + g(x) − k(x, X) (K + noise)⁻¹ (g(X) + ε),

for the labelled rows X, their kernel matrix K, and fresh noise ε. Only g is approximate. It is a weighted sum of
features, which are exact for the kernel's terms that have a finite basis, and random for the rest
(see `kernels/_spectra.py`). *White* variance, which `Gaps` gives, is independent between rows. It gets features that
are drawn anew for each distinct row, and at a labelled row it counts as noise.

Rows are *embedded* (preprocessed one by one) before a kernel compares them. A *slot* is a place for one labelled row,
whose `sqrt_precision` is √(kernel.inverse_alpha / its noise variance), or 0 if the slot is unused.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import map_rows
from ..._components.component import Component, contains
from ..._linalg.algebra import dot, solve_precision
from ..._runtime.pytree import pytree, replace
from ...basis._core import features_of
from ...basis._nystrom import safe_sqrt
from ...kernels import Features, Gaps, Kernel, Scaled, Sum
from ...kernels._core import (
    Embedded,
    KernelOfFeatures,
    PreparedKernel,
    has_user_part,
    random_features,
    split_off_features,
)
from ...kernels._spectra import FeatureRequest, normals_by_value
from ..model import Model
from ..predictor import Draws, check_draw_count
from .kernel_predictor import KernelPredictor
from .posterior_kernel import PosteriorKernel

# A set of at most this many draws shares this many complex random features. Each set has features of its own, so that
# their error averages out as the draws' own sampling error does. Both numbers are empirical.
_MOST_DRAWS_IN_A_SET = 256
_RANDOM_FEATURES = 1024


def is_drawn_by_paths(model: Model) -> bool:
    """Say whether functions of a kernel's model are drawn here, and not as the weights of `to_weights()`.

    A user's kernel has no known spectrum. And a model that is exactly one of a basis should give that model's draws.
    """

    def has_no_finite_basis(part: Component) -> bool:
        return isinstance(part, Kernel) and not isinstance(part, Features | Scaled | Sum | KernelOfFeatures)

    if has_user_part(model.kernel):
        return False
    return model.prior_mean is not None or contains(model.kernel, has_no_finite_basis)


@pytree
class _PriorFeatures:
    """Features whose inner products approximate a kernel, apart from its white variance.

    Attributes:
        kernel: the kernel, which is made only of the library's own kernels.
        key: the key of the random features.
        origin: one row of inputs near the data, from which their phases are measured.
    """

    kernel: PreparedKernel
    key: Array
    origin: Array

    def request(self, set_number: Array) -> FeatureRequest:
        """Return the request for the random features of one set of draws."""
        return FeatureRequest(jax.random.fold_in(self.key, set_number), _RANDOM_FEATURES, self.kernel.dtype)

    def __call__(self, x: Array, set_number: Array) -> Array:
        """Return the exact features of the terms that have a finite basis, and then random features of the rest."""
        dtype = self.kernel.dtype
        terms, rest = split_off_features(self.kernel.kernel)
        parts = [jnp.sqrt(jnp.asarray(variance, dtype)) * features_of(basis, x, dtype) for basis, variance in terms]
        if rest is not None:
            embed = PreparedKernel(rest, dtype).embed
            waves = (
                random_features(rest, self.request(set_number), embed(x), embed(self.origin)) / _RANDOM_FEATURES**0.5
            )
            parts += [waves.real, waves.imag]
        return jnp.concatenate(parts, axis=1)


def _white_variances(kernel: PreparedKernel, rows: Embedded) -> Array | None:
    """Return the variance that each embedded row shares with no other, (n,), or None if the kernel has none."""
    if not contains(kernel.kernel, lambda part: isinstance(part, Gaps)):
        return None
    return jnp.maximum(kernel.variances(rows) - kernel.paired(rows, rows), 0)


@pytree
class _PathFeatures:
    """The features of the draws, in order: the mean, the prior's features, k(x, X), and any of white variance.

    Attributes:
        predictor: the process, which gives the mean.
        kernel: its covariance, whose slots hold the rows X.
        prior: the prior's features.
        white_key: the key of the features of white variance.
    """

    predictor: KernelPredictor
    kernel: PosteriorKernel
    prior: _PriorFeatures
    white_key: Array

    def __call__(self, x: Array, set_number: Array) -> Array:
        """Return one set's features at x. The mean lacks its constant part, and is NaN at an invalid row."""
        x = x.reshape(len(x), *self.prior.origin.shape[1:])  # `select` passes each row flattened.
        rows, nan_if_bad = self.predictor.embed(x)
        mean = self.predictor.means_less_constant(x, rows) + nan_if_bad
        parts = [mean[:, None], self.prior(x, set_number), self.kernel.prior_with_slots(rows)]
        white = _white_variances(self.kernel.prior, rows)
        if white is not None:
            request = replace(self.prior, key=self.white_key).request(set_number)
            signs = jnp.sign(normals_by_value(request, x))  # Equal rows get equal signs.
            parts.append(safe_sqrt(white / _RANDOM_FEATURES)[:, None] * signs)
        return jnp.concatenate(parts, axis=1)


def draw_paths(
    key: Array, n_draws: int, predictor: KernelPredictor, kernel: PosteriorKernel, observed: Array, origin: Array
) -> Draws:
    """Draw functions with the predictor's mean and this covariance. The predictor must be of one output.

    `observed` holds the inputs in the kernel's slots. `origin` is one row of inputs, (1, ...), near the data if there
    are any.
    """
    dtype = kernel.prior.dtype
    for_features, for_white, for_weights = jax.random.split(key, 3)
    features = _PathFeatures(predictor, kernel, _PriorFeatures(kernel.prior, for_features, origin), for_white)
    any_set = 0  # Every set has the same number of features.
    n_prior, n_features = (jax.eval_shape(fn, origin, any_set).shape[1] for fn in (features.prior, features))
    check_draw_count(n_draws, n_features)
    n_sets = -(-n_draws // _MOST_DRAWS_IN_A_SET)
    set_size = -(-n_draws // n_sets)

    def weights_of_set(set_number: Array) -> Array:
        # Drawn in float32, the normals give the same functions in either type.
        normals = jax.random.normal(jax.random.fold_in(for_weights, set_number), (set_size, n_features), jnp.float32)
        weights = jnp.sqrt(kernel.inverse_alpha) * normals.astype(dtype)
        # These follow the order of `_PathFeatures`. The mean's weight is 1, and the slots' normals serve as ε.
        _, of_prior, noise, of_white = jnp.split(weights, [1, 1 + n_prior, 1 + n_prior + len(kernel)], axis=1)
        update = noise  # With no slots, both are empty.
        if len(kernel):
            at_observed = map_rows(lambda x: dot(features.prior(x, set_number), of_prior.T), observed, row_size=n_prior)
            update = _update_weights(kernel, at_observed.T, noise)
        return jnp.concatenate([jnp.ones((set_size, 1), dtype), of_prior, update, of_white], axis=1)

    weights = lax.map(weights_of_set, jnp.arange(n_sets, dtype=jnp.int32)).reshape(n_sets * set_size, n_features)
    return Draws(features, weights, jnp.full(n_draws, predictor.constant_mean), set_size)


def _update_weights(kernel: PosteriorKernel, prior_values: Array, noise: Array) -> Array:
    """Return −(K + noise)⁻¹ (g(X) + ε) for each draw, (draws, slots), given g(X) and normals of variance 1/α."""
    sqrt_precision = kernel.sqrt_precision
    # The factored matrix is multiplied by `sqrt_precision` on each side, so ε is too. That gives it the variance
    # 1/α, before any white variance.
    white = _white_variances(kernel.prior, kernel.rows)
    if white is not None:
        noise *= jnp.sqrt(1 + white * jnp.square(sqrt_precision))
    return -sqrt_precision * solve_precision(kernel.factor, (prior_values * sqrt_precision + noise).T).T

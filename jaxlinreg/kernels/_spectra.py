"""Random features of the built-in kernels, from which functions are drawn (Rahimi and Recht, 2007).

A kernel's random features are m complex functions ψⱼ, each of mean zero, with E[ψⱼ(a) conj ψⱼ(b)] = k(a, b). So the
real and the imaginary parts of ψ / √m are an ordinary basis that approximates the kernel, with errors of order 1/√m.
Independent features of two kernels add and multiply, to give those of the sum and of the product.

Each stationary kernel here is a mixture of Gaussian kernels, k = E[exp(−½ s² ‖a − b‖²)], over an inverse width s,
which is called a *scale*. Inputs are divided by the kernel's widths first. A feature is then exp(i s z·x), for a
standard normal *frequency* z.

Near many labels, the variance that remains comes from rare, high frequencies, which a plain sample would miss. So s and
z are drawn by importance sampling, from distributions with heavier tails, and each feature has a weight to undo that.

The same features are recomputed from the key for each chunk of n rows.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.hashes import hashes_of
from .._arrays.inputs import broadcast_to_length
from .._linalg.algebra import dot, inner_products, squared_norms

# This share of the frequencies is drawn from a wider normal distribution.
_WIDE_SHARE = 0.25
# A scale's logarithm is clipped to ± this, so that phases stay finite.
_LARGEST_LOG_SCALE = 20.0
# In `tanimoto_features`, log t is drawn from a logistic distribution with this centre and spread. It best suits rows
# with 1 to 2,000 set bits.
_TANIMOTO_CENTRE = -4.0
_TANIMOTO_SPREAD = 1.5


class FeatureRequest(NamedTuple):
    """The key from which to draw random features, their number m, and the real type to compute in."""

    key: Array
    count: int  # type: ignore[assignment]  # This hides the tuple's method `count`.
    dtype: np.dtype

    def split(self, n_parts: int) -> list["FeatureRequest"]:
        """Return that many requests, whose random numbers are independent."""
        return [self._replace(key=key) for key in jax.random.split(self.key, n_parts)]

    def normals(self, *shape: int) -> Array:
        """Return standard normals for each feature, (m, *shape). They are the same in float32 and in float64."""
        return jax.random.normal(self.key, (self.count, *shape), jnp.float32).astype(self.dtype)

    def quantiles(self) -> Array:
        """Return a number from each of m equal parts of (0, 1), in random order."""
        for_order, for_offsets = jax.random.split(self.key)
        # The offsets keep clear of the ends, so that rounding cannot give 0 or 1.
        offsets = jax.random.uniform(for_offsets, (self.count,), jnp.float32, 0.001, 0.999).astype(self.dtype)
        return (jax.random.permutation(for_order, self.count).astype(self.dtype) + offsets) / self.count


class Scales(NamedTuple):
    """Each feature's scale s, (m,), and the logarithm of its importance weight, up to a constant."""

    values: Array | float
    log_weights: Array | float


#: The mixture that is one Gaussian kernel.
GAUSSIAN = Scales(values=1.0, log_weights=0.0)


def gamma_scales(request: FeatureRequest, shape: Array, power: float) -> Scales:
    """Return the scales g^power, where g has a gamma distribution with this shape and a mean of 1.

    The power −½ gives the Matérn kernel with ν = shape, and ½ the rational quadratic kernel. The values are drawn as
    g = Eᶜ for a standard exponential E. That is a Weibull distribution, whose quantiles have a closed form. The
    exponent c makes the standard deviation of log g about 1.6 times that under the gamma.
    """
    exponentials = -jnp.log(request.quantiles())
    # Under the gamma, log g has a variance of about σ² = 1/shape + 1/shape². The standard deviation of log E is π/√6,
    # so c = 1.25 σ gives log g one of 1.6 σ.
    log_g = jnp.log(exponentials) * 1.25 * jnp.sqrt(1 + shape) / shape
    # These are the log densities of log g, under the gamma distribution and under the Weibull, less their constants.
    wanted = shape * (log_g - jnp.expm1(jnp.minimum(log_g, 2 * _LARGEST_LOG_SCALE)))
    drawn = jnp.log(exponentials) - exponentials
    return Scales(jnp.exp(jnp.clip(power * log_g, -_LARGEST_LOG_SCALE, _LARGEST_LOG_SCALE)), wanted - drawn)


def _heavy_tailed_normals(request: FeatureRequest, d: int) -> tuple[Array, Array]:
    """Return frequencies, (m, d), and the log weights that make them stand for a standard normal distribution, (m,)."""
    # A standard normal vector is about √d long. The wide ones are about 2 longer.
    widening = 1 + 2 / max(d, 1) ** 0.5
    for_choice, for_normals = request.split(2)
    # Which features are wide is random, so that the weights of two kernels in a product are independent.
    is_wide = jax.random.uniform(for_choice.key, (request.count, 1), jnp.float32) < _WIDE_SHARE
    z = for_normals.normals(d) * jnp.where(is_wide, widening, 1).astype(request.dtype)
    # A weight is the standard density / the mixture's, or 1 / (1 − share + share · wide density / standard density).
    log_wide_over_standard = squared_norms(z) * (1 - widening**-2) / 2 - d * math.log(widening)
    return z, -jnp.logaddexp(math.log(1 - _WIDE_SHARE), math.log(_WIDE_SHARE) + log_wide_over_standard)


def normals_by_value(request: FeatureRequest, rows: Array) -> Array:
    """Return m standard normals for each row, (n, m), which depend only on the key and on the row's float32 values."""

    def for_hash(words: Array) -> Array:
        """Return the normals of the row whose hash is these two 32-bit words."""
        return request._replace(key=jax.random.fold_in(jax.random.fold_in(request.key, words[0]), words[1])).normals()

    return jax.vmap(for_hash)(jnp.asarray(hashes_of(lax.stop_gradient(rows).astype(jnp.float32))))


def _waves(request: FeatureRequest, phases: Array) -> Array:
    """Return exp(i · phases), (n, m), with a random phase added to each feature so that its mean is zero."""
    offsets = jax.random.uniform(request.key, (request.count,), jnp.float32).astype(request.dtype)
    turns = phases / (2 * jnp.pi) + offsets
    cosines, sines = _sine_of_turns(turns + 0.25), _sine_of_turns(turns)
    return lax.complex(cosines, sines)


def _sine_of_turns(turns: Array) -> Array:
    """Return sin(2π · turns) to within 1e-9, by its Taylor series. On a CPU, `jnp.sin` takes several times as long."""
    reduced = turns - jnp.round(turns)
    # The sine is symmetric about a quarter of a turn, so the angle can be brought within ±π/2.
    angles = 2 * jnp.pi * jnp.where(jnp.abs(reduced) > 0.25, jnp.copysign(0.5, reduced) - reduced, reduced)
    series = jnp.ones_like(angles)
    for order in range(13, 1, -2):
        series = 1 - series * jnp.square(angles) * (1 / (order * (order - 1)))
    return angles * series


def fourier_features(
    request: FeatureRequest, x: Array, origin: Array, width: Array, scales: Scales, categorical: tuple[int, ...] = ()
) -> Array:
    """Return the random features of a mixture of Gaussian kernels with these widths, (n, m).

    Phases are measured from the input `origin`, (d,). `categorical` holds the positions of the categorical columns.
    Each counts as its one-hot encoding, so each of its codes has a frequency of its own.
    """
    for_numbers, for_offsets, *for_categories = request.split(2 + len(categorical))
    width = broadcast_to_length(jnp.asarray(width), x.shape[1], "width", unit="input", dtype=request.dtype)
    numeric = np.setdiff1d(np.arange(x.shape[1]), categorical)
    z, log_weights = _heavy_tailed_normals(for_numbers, len(numeric))
    from_origin = x - jnp.nan_to_num(origin, posinf=0, neginf=0)
    phases = inner_products((from_origin / width)[:, numeric], z)
    for column, for_column in zip(categorical, for_categories, strict=True):
        phases += normals_by_value(for_column, x[:, column]) / width[column]
    # Weights that average 1 make each row's variance exact.
    log_shares = jax.nn.log_softmax(log_weights + scales.log_weights)
    return request.count**0.5 * jnp.exp(log_shares / 2) * _waves(for_offsets, phases * scales.values)


def random_projections(request: FeatureRequest, features: Array) -> Array:
    """Return the random features, (n, m), of the kernel φ(a)·φ(b), given `features` φ with a row for each input.

    Each is φ·v, for a vector v whose entries are exp(iθ) with independent, uniform angles θ.
    """
    for_phases, for_offsets = request.split(2)
    phases = jax.random.uniform(for_phases.key, (features.shape[1], request.count), jnp.float32, 0, 2 * np.pi)
    directions = _waves(for_offsets, phases.astype(request.dtype))
    return lax.complex(dot(features, directions.real), dot(features, directions.imag))


def tanimoto_features(request: FeatureRequest, x: Array) -> Array:
    """Return the random features of the Tanimoto kernel, (n, m).

    That kernel is a·b / u, with u = ‖a‖² + ‖b‖² − a·b. Since 1/u = ∫ exp(−tu) dt, it is a mixture over t > 0 of linear
    kernels times Gaussian ones:

        k(a, b) = ∫ a·b · exp(−t‖a‖²/2) · exp(−t‖b‖²/2) · exp(−t‖a − b‖²/2) dt.
    """
    for_t, for_linear, for_frequencies, for_offsets = request.split(4)
    quantiles = for_t.quantiles()
    t = jnp.exp(_TANIMOTO_CENTRE + _TANIMOTO_SPREAD * jax.scipy.special.logit(quantiles))
    # This is 1 / (the density of t), up to a constant.
    weights = t / (quantiles * (1 - quantiles))
    squared_lengths = squared_norms(x)[:, None]
    amplitudes = jnp.sqrt(weights) * jnp.exp(-t * squared_lengths / 2)
    waves = _waves(for_offsets, dot(x, for_frequencies.normals(x.shape[1]).T) * jnp.sqrt(t))
    # The kernel is 1 between two rows of zeros, and 0 between one and any other row. A bare wave gives them that.
    features = jnp.where(squared_lengths == 0, 1, amplitudes * random_projections(for_linear, x)) * waves
    # Scaling each row to a mean square of 1 makes its variance exact, and removes the weights' unknown constant.
    return features * lax.rsqrt((features * features.conj()).real.mean(1, keepdims=True))

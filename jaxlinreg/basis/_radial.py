"""The two bases of the Gaussian (squared exponential) kernel: radial basis functions and random Fourier features.

This module also chooses centres, and computes the squared distances in widths (length scales) that the Matérn bases and
kernels use too. In shapes, n counts rows, d inputs, and m centres or features.
"""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.chunks import first_flagged, map_rows
from .._arrays.inputs import (
    as_count,
    as_inputs,
    as_key,
    as_parameter,
    broadcast_to_length,
    default_float,
    working_dtype,
)
from .._linalg.algebra import contiguous_columns, dot, epsilon, squared_norms
from .._runtime.pytree import assign, pytree
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike
from ._core import Basis, check_feature_count

# Up to this many inputs, distances always come from differences, and never from a matrix product.
_FEW_INPUTS = 16


def _inverse_widths(x: Array, width: Array, n_inputs: int, class_name: str) -> Array:
    """Return 1 / width for each input, (d,), after checking that x has `n_inputs` columns.

    A traced width could not be checked when it was set, so a width that is not positive gives NaN here.
    """
    if x.shape[1] != n_inputs:
        raise ValueError(f"This {class_name} takes {n_inputs} inputs; got shape {x.shape}.")
    width = broadcast_to_length(width, n_inputs, "width", unit="input", dtype=x.dtype)
    return jnp.where(width > 0, 1 / width, jnp.nan)


@jax.custom_jvp
def _weighted_squared_distances(x: Array, centers: Array, weight: Array) -> Array:
    """Return Σⱼ weightⱼ (xⱼ − cⱼ)² for each row x and each centre c, (n, m)."""
    if x.shape[1] <= _FEW_INPUTS:
        center_columns = contiguous_columns(centers)
        terms = (weight[j] * jnp.square(x[:, j, None] - column) for j, column in enumerate(center_columns))
        return functools.reduce(jnp.add, terms)

    # With rows a and centres b measured from the centres' mean, ‖a − b‖² = ‖a‖² − 2a·b + ‖b‖² needs one matrix product.
    a, b = x - centers.mean(0), centers - centers.mean(0)
    b_squared = (jnp.square(b) * weight).sum(1)

    def by_product() -> Array:
        return (jnp.square(a) * weight).sum(1)[:, None] - 2 * dot(a * weight, b.T) + b_squared

    def by_differences() -> Array:
        return (jnp.square(x[:, None, :] - centers) * weight).sum(-1)

    # The product is much faster, but its terms cancel, with an absolute error of about ε‖b‖² near a centre, for machine
    # epsilon ε. It is used only if that error is below ε^(2/3) for every centre.
    return lax.cond(b_squared.max() < epsilon(x) ** -(1 / 3), by_product, by_differences)


@_weighted_squared_distances.defjvp
def _weighted_squared_distances_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Differentiate −2a·b + ‖a‖² + ‖b‖², so that the backward pass is two matrix products, with no (n, m, d) array."""

    def as_one_product(x: Array, centers: Array, weight: Array) -> Array:
        origin = lax.stop_gradient(centers.mean(0))
        a, b = x - origin, centers - origin
        left = [-2 * a, (jnp.square(a) * weight).sum(1, keepdims=True), jnp.ones_like(a[:, :1])]
        right = [b * weight, jnp.ones_like(b[:, :1]), (jnp.square(b) * weight).sum(1, keepdims=True)]
        return dot(jnp.concatenate(left, axis=1), jnp.concatenate(right, axis=1).T)

    return _weighted_squared_distances(*primals), jax.jvp(as_one_product, primals, tangents)[1]


def scaled_squared_distances(x: Array, centers: Array, width: Array, class_name: str) -> Array:
    """Return ‖(x − c) / width‖² for each row x and each centre c, (n, m). `class_name` is for an error message."""
    weight = jnp.square(_inverse_widths(x, width, centers.shape[1], class_name))
    return _weighted_squared_distances(x, centers.astype(x.dtype), weight)


class HasWidth(Basis):
    """A basis with an attribute `width`, which is a length scale that `tune` trains by default."""

    # Each of these names parameters for `tune`. It optimises those in `positive` in log space, trains those in `tuned`
    # by default, and starts those in `widths` from the best of several multiples of their values.
    positive: ClassVar[tuple[str, ...]] = ("width",)
    tuned: ClassVar[tuple[str, ...]] = ("width",)
    widths: ClassVar[tuple[str, ...]] = ("width",)


@pytree
class RBF(HasWidth):
    """Gaussian radial basis functions, one at each centre cⱼ: φⱼ(x) = exp(−½ ‖(x − cⱼ) / width‖²).

    Far from every centre the features vanish, and so do the prediction and its latent variance. To avoid this, add a
    `Polynomial` with `Concat`.

    Args:
        centers: (m, d), or (m,) for scalar inputs. `place_centers` can choose them.
        width: the length scale: a scalar or one per input, (d,).
    """

    centers: Array
    width: Array

    def __init__(self, centers: ArrayLike, width: ArrayLike) -> None:
        centers = as_inputs(as_parameter(centers, "centers", ndim=(1, 2)), "centers")
        check_feature_count(as_count(len(centers), "the number of centers", minimum=1), "This RBF basis")
        assign(self, centers=centers, width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"))

    def features(self, x: Array) -> Array:
        """Return each row's Gaussian of its distance from each centre, (n, m)."""
        return jnp.exp(-0.5 * scaled_squared_distances(x, self.centers, self.width, class_name="RBF"))

    @property
    def n_inputs(self) -> int:
        """Return the number of inputs, which the centres fix."""
        return self.centers.shape[1]


@pytree
class RandomFourier(HasWidth):
    """Random Fourier features of the Gaussian, or squared exponential, kernel (Rahimi and Recht, 2007).

    φⱼ(x) = √(2/m) cos(ωⱼ·(x / width) + bⱼ), with standard normal frequencies ω and uniform phases b. As m grows,
    φ(x)·φ(x′) approaches exp(−½ ‖(x − x′) / width‖²) for all x and x′.

    Args:
        key: a JAX random key, for ω and b.
        n_inputs: d, the number of inputs.
        n_features: m, the number of features.
        width: the length scale: a scalar or one per input, (d,).
    """

    frequencies: Array
    phases: Array
    width: Array

    def __init__(self, key: Array, n_inputs: int, n_features: int, width: ArrayLike) -> None:
        check_feature_count(as_count(n_features, "n_features", minimum=1), "This RandomFourier basis")
        frequency_key, phase_key = jax.random.split(as_key(key))
        # The draws are in float32, so that a key gives the same basis whether or not float64 is on.
        frequencies = jax.random.normal(
            frequency_key, (as_count(n_inputs, "n_inputs", minimum=1), n_features), jnp.float32
        )
        phases = jax.random.uniform(phase_key, (n_features,), jnp.float32, maxval=2 * jnp.pi)
        assign(
            self,
            frequencies=frequencies.astype(default_float()),
            phases=phases.astype(default_float()),
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
        )

    def features(self, x: Array) -> Array:
        """Return each row's scaled cosine for each frequency, (n, m)."""
        scaled = x * _inverse_widths(x, self.width, len(self.frequencies), class_name="RandomFourier")
        angles = dot(scaled, self.frequencies.astype(x.dtype)) + self.phases.astype(x.dtype)
        return (2 / len(self.phases)) ** 0.5 * jnp.cos(angles)

    @property
    def n_inputs(self) -> int:
        """Return the number of inputs, which the frequencies fix."""
        return len(self.frequencies)


def place_centers(key: Array, x: ArrayLike, n: int) -> Array:
    """Choose n rows of x as centres (inducing points), (n, d), by k-means++ seeding.

    Each is drawn with probability proportional to its squared distance from the nearest earlier centre, so the centres
    follow the data and still reach its edges. Distances are Euclidean: standardise x first. A row repeats only when x
    has fewer than n distinct rows.

    Args:
        key: a JAX random key.
        x: inputs, (rows, d) or (rows,).
        n: the number of centres.
    """
    x = as_inputs(x)
    check_feature_count(as_count(n, "n", minimum=1), "An RBF basis with these centres")
    if n > len(x):
        raise ValueError(f"Asked for {n} centres from {len(x)} rows. Ask for fewer.")
    centers, status = _place_centers(as_key(key), x, n)
    status.report()
    return centers


@functools.partial(jax.jit, static_argnums=2)
def _place_centers(key: Array, x: Array, n: int) -> tuple[Array, Status]:
    """Return the centres of `place_centers`, and a status that flags the first row of x that is not finite."""
    dtype = working_dtype(x)

    def draw_center(nearest: Array, uniform: Array) -> tuple[Array, Array]:
        """Draw a row by inverse transform sampling. `nearest` is each row's squared distance to its nearest centre."""
        # Before the first draw all distances are infinite, and all rows are equally likely.
        cumulative = jnp.cumsum(jnp.where(jnp.isinf(nearest), 1, lax.stop_gradient(nearest)))
        is_past_draw = cumulative >= (1 - uniform) * cumulative[-1]
        center = x[jnp.argmax(is_past_draw & (nearest > 0))].astype(dtype)
        distances = map_rows(lambda rows: squared_norms(rows.astype(dtype) - center), x, row_size=x.shape[1])
        return jnp.minimum(nearest, distances), center

    uniforms = jax.random.uniform(key, (n,), jnp.float32).astype(dtype)
    _, centers = lax.scan(draw_center, jnp.full(len(x), jnp.inf, dtype), uniforms)
    status = Status.clean(dtype).flag_row(first_flagged(~jnp.isfinite(x).all(1)), Fault.INPUT_ROW)
    return status.poison(centers), status  # `poison` makes the centres NaN if a row was flagged.

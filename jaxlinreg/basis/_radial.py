"""Bases of the Gaussian kernel."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.chunks import first_flagged, map_rows
from .._arrays.inputs import as_count, as_inputs, as_key, as_parameter, default_float, one_or_each, working_dtype
from .._linalg.algebra import contiguous_columns, dot, epsilon, squared_norms
from .._runtime.pytree import assign, pytree
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike
from ._core import Basis, check_feature_count

# Up to this many inputs, float32 distances come from exact differences.
_FEW_INPUTS = 16


def _scaled_by_width(x: Array, width: Array, n_inputs: int, name: str) -> Array:
    """1 / width for each input; NaN for a traced width that is not positive."""
    if x.shape[1] != n_inputs:
        raise ValueError(f"This {name} takes {n_inputs} inputs; got shape {x.shape}.")
    width = one_or_each(width, n_inputs, "width", "input", x.dtype)
    return jnp.where(width > 0, 1 / width, jnp.nan)


@jax.custom_jvp
def _distances(x: Array, centers: Array, weight: Array) -> Array:
    """Σⱼ weightⱼ (xⱼ − cⱼ)² for each row and centre."""
    has_few = x.shape[1] <= _FEW_INPUTS

    def by_differences() -> Array:
        if not has_few:
            return (jnp.square(x[:, None, :] - centers) * weight).sum(-1)
        terms = (weight[j] * jnp.square(x[:, j, None] - own) for j, own in enumerate(contiguous_columns(centers)))
        return functools.reduce(jnp.add, terms)

    if has_few:
        return by_differences()
    # A matrix product is much faster, but cancels when centres lie many widths from their middle.
    rows, others = x - centers.mean(0), centers - centers.mean(0)
    reach = (jnp.square(others) * weight).sum(1)

    def by_product() -> Array:
        return (jnp.square(rows) * weight).sum(1)[:, None] - 2 * dot(rows * weight, others.T) + reach

    return lax.cond(reach.max() < epsilon(x) ** -(1 / 3), by_product, by_differences)


@_distances.defjvp
def _distances_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # The expanded square makes the backward pass two thin matrix products, with no (n, m, d) array.
    def expanded(x: Array, centers: Array, weight: Array) -> Array:
        middle = lax.stop_gradient(centers.mean(0))
        rows, others = x - middle, centers - middle
        left = [-2 * rows, (jnp.square(rows) * weight).sum(1, keepdims=True), jnp.ones_like(rows[:, :1])]
        right = [others * weight, jnp.ones_like(others[:, :1]), (jnp.square(others) * weight).sum(1, keepdims=True)]
        return dot(jnp.concatenate(left, axis=1), jnp.concatenate(right, axis=1).T)

    return _distances(*primals), jax.jvp(expanded, primals, tangents)[1]


def scaled_distances(x: Array, centers: Array, width: Array, name: str) -> Array:
    """‖(x − c) / width‖² for each row and centre."""
    weight = jnp.square(_scaled_by_width(x, width, centers.shape[1], name))
    return _distances(x, centers.astype(x.dtype), weight)


class HasWidth(Basis):
    positive: ClassVar[tuple[str, ...]] = ("width",)
    tuned: ClassVar[tuple[str, ...]] = ("width",)
    widths: ClassVar[tuple[str, ...]] = ("width",)


@pytree
class RBF(HasWidth):
    """φⱼ(x) = exp(−½ ‖(x − cⱼ) / width‖²).

    Far from every centre the features vanish, and so do the prediction and its latent variance: add a Polynomial
    there with Concat.

    Args:
        centers: (m, d), or (m,) for scalar inputs.
        width: a scalar or one per input, (d,).
    """

    centers: Array
    width: Array

    def __init__(self, centers: ArrayLike, width: ArrayLike) -> None:
        centers = as_inputs(as_parameter(centers, "centers", ndim=(1, 2)), "centers")
        check_feature_count(as_count(len(centers), "the number of centers", 1), "This RBF basis")
        assign(self, centers=centers, width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"))

    def features(self, x: Array) -> Array:
        return jnp.exp(-0.5 * scaled_distances(x, self.centers, self.width, "RBF"))

    @property
    def n_inputs(self) -> int:
        return self.centers.shape[1]


@pytree
class RandomFourier(HasWidth):
    """φⱼ(x) = √(2/m) cos(ωⱼ·x / width + bⱼ), with random ω and b.

    φ(x)·φ(x′) approaches exp(−½ ‖(x − x′) / width‖²) as m grows, for all x.

    Args:
        key: a JAX random key, for ω and b.
        n_inputs: d, the number of inputs.
        n_features: m, the number of features.
        width: a scalar or one per input, (d,).
    """

    frequencies: Array
    phases: Array
    width: Array

    def __init__(self, key: Array, n_inputs: int, n_features: int, width: ArrayLike) -> None:
        check_feature_count(as_count(n_features, "n_features", 1), "This RandomFourier basis")
        first, second = jax.random.split(as_key(key))
        # Drawn in float32 so that a key gives the same basis in either precision.
        frequencies = jax.random.normal(first, (as_count(n_inputs, "n_inputs", 1), n_features), jnp.float32)
        phases = jax.random.uniform(second, (n_features,), jnp.float32, maxval=2 * jnp.pi)
        assign(
            self,
            frequencies=frequencies.astype(default_float()),
            phases=phases.astype(default_float()),
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
        )

    def features(self, x: Array) -> Array:
        scaled = x * _scaled_by_width(x, self.width, len(self.frequencies), "RandomFourier")
        angles = dot(scaled, self.frequencies.astype(x.dtype)) + self.phases.astype(x.dtype)
        return (2 / len(self.phases)) ** 0.5 * jnp.cos(angles)

    @property
    def n_inputs(self) -> int:
        return len(self.frequencies)


def place_centers(key: Array, x: ArrayLike, n: int) -> Array:
    """Choose n rows of x as RBF centres, (n, d), by k-means++ seeding.

    Each is drawn with probability proportional to its squared distance from those before it, so the centres follow
    the data and still reach its edges. Distances are Euclidean: standardise x first. A row repeats only when x has
    fewer than n distinct rows.

    Args:
        key: a JAX random key.
        x: inputs, (rows, d) or (rows,).
        n: the number of centres.
    """
    x = as_inputs(x)
    check_feature_count(as_count(n, "n", 1), "An RBF basis with these centres")
    if n > len(x):
        raise ValueError(f"Asked for {n} centres from {len(x)} rows. Ask for fewer.")
    centers, status = _place_centers(as_key(key), x, n)
    status.report()
    return centers


@functools.partial(jax.jit, static_argnums=2)
def _place_centers(key: Array, x: Array, n: int) -> tuple[Array, Status]:
    dtype = working_dtype(x)

    def draw(nearest: Array, uniform: Array) -> tuple[Array, Array]:
        odds = jnp.cumsum(jnp.where(jnp.isinf(nearest), 1, lax.stop_gradient(nearest)))
        center = x[jnp.argmax((odds >= (1 - uniform) * odds[-1]) & (nearest > 0))].astype(dtype)
        distances = map_rows(lambda rows: squared_norms(rows.astype(dtype) - center), x, row_size=x.shape[1])
        return jnp.minimum(nearest, distances), center

    uniforms = jax.random.uniform(key, (n,), jnp.float32).astype(dtype)
    centers = lax.scan(draw, jnp.full(len(x), jnp.inf, dtype), uniforms)[1]
    status = Status.clean(dtype).flag_row(first_flagged(~jnp.isfinite(x).all(1)), Fault.INPUT_ROW)
    return status.poison(centers), status

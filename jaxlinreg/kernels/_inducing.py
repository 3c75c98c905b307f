"""A finite basis that approximates any kernel, from its values at some centres (inducing points).

The first features are Nyström's, k(x, centres) R⁻¹, where RᵀR is the centres' kernel matrix (Williams and Seeger,
2001). If either of two rows is a centre, the inner product of their features equals the kernel, up to the *nugget*, a
small number added to that matrix's diagonal. Away from the centres the squared norm falls short of k(x, x), by the
*residual variance*. A few random Fourier features supply that variance, and at a labelled row it counts as noise, as in
`basis.SparseMatern`. `to_weights` uses this basis to turn a Gaussian process into a Bayesian linear regression.

A `PreparedKernel` works in two steps: `embed` does what depends on one row alone, and `between` and `variances` take
those `Embedded` rows. In shapes, n counts rows, c centres, and d the entries of a flattened row.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import working_dtype
from .._components.component import Composite
from .._linalg.algebra import cholesky, dot, invert_factor, squared_norms
from .._runtime.pytree import pytree
from ..basis import Basis, Factored
from ..basis._matern import slack_of, unit_fourier_features
from ..basis._nystrom import default_nugget
from ._core import Embedded, Kernel, PreparedKernel

_N_FOURIER_FEATURES = 64
# `with_synthetic_centers` returns at least this many centres.
_FEWEST_CENTERS = 256
# The spacing of the centres is measured at this many centres, the last ones.
_CENTERS_FOR_SPACING = 64


@pytree
class Inducing(Composite, Basis):
    """A basis with φ(x)·φ(x′) ≈ kernel(x, x′) / unit. Construct it with `Inducing.at`.

    As a `Composite`, it takes whatever inputs its kernel takes.

    Attributes:
        kernel: the kernel that is approximated.
        centers: the inducing points, (c, ...).
        unit: a variance that the kernel is divided by, so that k(x, x) / unit ≤ 1 at the centres. The weights' prior
            variance must be multiplied by `unit`.
        rates: the frequencies of the random Fourier features, (d, 32). A row x has the phases x · rates, in cycles.
    """

    kernel: Kernel
    centers: Array
    unit: Array
    rates: Array

    # This marks a sparse (FITC) approximation, whose residual variance counts as noise.
    _leaves_variance_out = True

    @classmethod
    def at(cls, kernel: Kernel, centers: Array, dtype: np.dtype) -> "Inducing":
        """Return the basis of a kernel at these centres, with a unit and frequencies that suit them."""
        unit = _variance_unit(PreparedKernel.of(kernel, dtype), centers)
        frequencies = _draw_frequencies(centers, dtype)
        return cls(kernel, centers, unit, frequencies)

    def features(self, x: Array) -> Array:
        """Return the Nyström features and then the Fourier features, (n, c + 64)."""
        return self.prepare(working_dtype(x)).features(x)

    def _probe(self, x: Array, anchors: Array, dtype: np.dtype) -> Array:
        """Return k(x, anchors), from which a check learns whether rounding x to float32 matters to the model.

        The features would not do, since the random Fourier ones vary even along a column that the kernel ignores.
        """
        return self.kernel._probe(x, anchors, dtype)

    def prepare(self, dtype: np.dtype) -> Basis:
        """Factorise the centres' kernel matrix once, and return a basis with the same features that reuses the factor.

        The result is a `Factored`, whose features are [kernel(x) · root, s(x) · waves(x)], with root = R⁻¹ and the
        residual variance s(x)² = 1 + extra(x) − slack − ‖kernel(x) · root‖². The `slack` cancels most of the residual
        variance that the nugget leaves even at a centre.
        """
        kernel = PreparedKernel.of(self.kernel, dtype)
        embedded_centers = kernel.embed(self.centers)
        n_centers = len(self.centers)
        unit = self.unit.astype(dtype)
        nugget = default_nugget(n_centers, dtype)
        kernel_matrix = kernel.between(embedded_centers, embedded_centers) / unit
        root = invert_factor(cholesky(kernel_matrix + nugget * jnp.eye(n_centers, dtype=dtype)))
        origin = _flatten_rows(self.centers, dtype).mean(0)
        return Factored(
            plain=None,  # No other features come first.
            kernel=_InducingColumns(kernel, embedded_centers, unit),
            root=root,
            waves=_InducingFourierFeatures(origin, self.rates.astype(dtype)),
            n_waves=_N_FOURIER_FEATURES,
            slack=slack_of(root, nugget),
            learns_waves=False,  # Labels do not update the Fourier features' weights.
            extra=_VarianceBeyondUnit(kernel, unit),
        )


def _variance_unit(kernel: PreparedKernel, centers: Array) -> Array:
    """Return the kernel's greatest variance at the centres, times a margin if many centres are duplicates."""
    embedded = kernel.embed(centers)
    # The nugget is a fixed fraction of the unit. Duplicate centres have equal rounding errors, which add up and could
    # exceed the nugget. So the margin rises above 1 once more than 1/32 of the centres coincide, to at most 8.
    # Both numbers are empirical.
    margin = jnp.clip(32 * _largest_share_of_copies(kernel.between(embedded, embedded)), 1, 8)
    unit = lax.stop_gradient(margin * kernel.variances(embedded).max())
    return jnp.where(unit > 0, unit, 1)


def _largest_share_of_copies(covariance: Array) -> Array:
    """Return the share of the rows that are in the largest group which the kernel cannot tell apart."""
    variances = jnp.diagonal(covariance)
    # Rows a and b are copies if their difference's variance, k(a, a) + k(b, b) − 2k(a, b), is zero to within rounding.
    is_copy = covariance >= (1 - 2 * jnp.finfo(covariance.dtype).eps) * (variances + variances[:, None]) / 2
    return is_copy.mean(1, dtype=covariance.dtype).max()


def _draw_frequencies(centers: Array, dtype: np.dtype) -> Array:
    """Draw frequencies, from a fixed seed, whose features vary over about the distance between neighbouring centres.

    The residual, which the Nyström features leave out, varies over that distance too. The distance is the median from a
    centre to its nearest distinct neighbour, and is measured in standard deviations of each input.
    """
    rows = lax.stop_gradient(_flatten_rows(centers, dtype))
    std = jnp.where(rows.std(0) > 0, rows.std(0), 1)
    squared_distances = lax.map(lambda row: squared_norms((rows - row) / std), rows[-_CENTERS_FOR_SPACING:])
    squared_to_nearest = jnp.where(squared_distances > 0, squared_distances, jnp.inf).min(1)
    spacing = jnp.sqrt(jnp.median(squared_to_nearest)).clip(1e-3, 1e3)  # It is infinite if all the centres coincide.
    # Each frequency gives two features, a sine and a cosine.
    normals = np.random.RandomState(0).normal(size=(rows.shape[1], _N_FOURIER_FEATURES // 2)).astype(dtype)
    return normals / (jnp.pi * spacing * std[:, None])


def _flatten_rows(x: Array, dtype: np.dtype) -> Array:
    """Return inputs of any shape as floating rows, (n, d), with zero for each missing value."""
    rows = x.astype(dtype).reshape(len(x), np.prod(x.shape[1:], dtype=int))
    return jnp.where(jnp.isnan(rows), 0, rows)


@pytree
class _InducingColumns(Composite, Basis):
    """The values k(x, centres) / unit, which `Factored` multiplies by R⁻¹."""

    kernel: PreparedKernel
    centers: Embedded
    unit: Array

    def features(self, x: Array) -> Array:
        return self.kernel.between(self.kernel.embed(x), self.centers) / self.unit


@pytree
class _VarianceBeyondUnit(Composite, Basis):
    """The one feature k(x, x) / unit − 1, which corrects the variance of 1 that `Factored` assumes at every row."""

    kernel: PreparedKernel
    unit: Array

    def features(self, x: Array) -> Array:
        return (self.kernel.variances(self.kernel.embed(x)) / self.unit - 1)[:, None]


@pytree
class _InducingFourierFeatures(Basis):
    """Random Fourier features of the flattened inputs' offsets from `origin`, with unit norm at each row."""

    origin: Array
    frequencies: Array

    def features(self, x: Array) -> Array:
        return unit_fourier_features(dot(_flatten_rows(x, self.origin.dtype) - self.origin, self.frequencies))


def with_synthetic_centers(x: Array, is_real: Array) -> Array:
    """Return centres that are the real rows of x, and synthetic rows that are scattered over their range.

    `is_real`, (n,), is False at padding, the rows that only keep the shape of x fixed. A synthetic row replaces each of
    them, and more are appended to reach `_FEWEST_CENTERS`. Each synthetic entry lies between two random real entries of
    its column. In a column of whole numbers, which may be the codes of categorical levels, it is a copy of one random
    real entry.
    """
    n_centers = max(len(x), _FEWEST_CENTERS)
    rows = x.reshape(len(x), -1)
    uniforms = np.random.RandomState(0).random_sample((3, n_centers, rows.shape[1])).astype(np.float32)
    for_start, for_end, fraction = uniforms
    real_rows_first = jnp.argsort(~is_real)

    def draw_real_entries(uniform: np.ndarray) -> Array:
        draws = (uniform * is_real.sum()).astype(jnp.int32)
        return jnp.take_along_axis(rows, real_rows_first[draws], axis=0)

    start, end = draw_real_entries(for_start), draw_real_entries(for_end)
    is_whole = ((rows == jnp.round(rows)) | jnp.isnan(rows)).all(0)
    synthetic = jnp.where(is_whole, start, (start + fraction * (end - start)).astype(x.dtype))
    n_appended = n_centers - len(x)
    is_kept = jnp.pad(is_real, (0, n_appended))
    centers = jnp.where(is_kept[:, None], jnp.pad(rows, ((0, n_appended), (0, 0))), synthetic)
    return centers.reshape(n_centers, *x.shape[1:])

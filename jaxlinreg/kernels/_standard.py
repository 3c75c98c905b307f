"""The standard covariance functions, and `Composed`, which applies a kernel to the features of a basis.

Each is a `TwoStepKernel`: `_embed` does the work that depends on one row alone, `_between` gives the covariance of
embedded rows, and `_variances` gives the variance of each. Inputs have n rows and d columns, and r is the distance
between two rows in widths. `matern` takes r², and with nu=inf is the Gaussian kernel exp(−r²/2).

For drawing functions, `_random_features` gives m complex features ψ, (n, m), with E[ψⱼ(a) conj ψⱼ(b)] = k(a, b). Its
`request` holds their random key, m and dtype, and phases are measured from the embedded row `origin`.
`fourier_features` gives those of the mixture E[exp(−s² r²/2)] over random *scales* s. `GAUSSIAN` stands for s = 1.
"""

import math
from collections.abc import Iterable
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count, as_parameter, broadcast_to_length
from .._linalg.algebra import dot, squared_norms
from .._runtime.pytree import assign, pytree, static
from .._runtime.types import ArrayLike
from ..basis import Basis
from ..basis._function import BasisLike, as_basis
from ..basis._matern import mixed_squared_distances
from ..basis._nystrom import as_smoothness, matern
from ..basis._radial import scaled_squared_distances
from ._core import Kernel, KernelOfFeatures, TwoStepKernel, as_kernel
from ._spectra import GAUSSIAN, FeatureRequest, fourier_features, gamma_scales, tanimoto_features


class _Correlation(TwoStepKernel):
    """A correlation function, which is a kernel with k(x, x) = 1."""

    def _variances(self, a: Array, dtype: np.dtype) -> Array:
        """Return 1 for each row."""
        return jnp.ones(len(a), dtype)


class _Stationary(_Correlation):
    """A correlation that depends on the distance between two rows, measured in a length scale `width`."""

    width: Array

    # These name the fields that `tune` moves in log space, that it trains by default, and that are length scales.
    positive: ClassVar[tuple[str, ...]] = ("width",)
    tuned: ClassVar[tuple[str, ...]] = ("width",)
    widths: ClassVar[tuple[str, ...]] = ("width",)

    @property
    def n_inputs(self) -> int | None:
        """Return the number of widths, or None if one scalar serves any number of columns."""
        return len(self.width) if jnp.ndim(self.width) else None

    def _squared_distances(self, a: Array, b: Array) -> Array:
        """Return ‖(a − b) / width‖² for each pair of rows. The class's name is for an error message."""
        return scaled_squared_distances(a, b, jnp.asarray(self.width), type(self).__name__)


@pytree
class SquaredExponential(_Stationary):
    """The squared exponential kernel, also called the RBF or Gaussian kernel: k(a, b) = exp(−½ ‖(a − b) / width‖²).

    Its functions are infinitely smooth. It equals `Matern(width, nu=math.inf)`.

    Args:
        width: the length scale: a scalar, or one per input, (d,), for automatic relevance determination.
    """

    width: Array

    def __init__(self, width: ArrayLike) -> None:
        assign(self, width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"))

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        """Return exp(−r²/2), which is the Matérn kernel of infinite smoothness."""
        return matern(self._squared_distances(a, b), nu=math.inf)

    def _random_features(self, request: FeatureRequest, a: Array, origin: Array) -> Array:
        """Return Fourier features with normal frequencies."""
        return fourier_features(request, a, origin, self.width, GAUSSIAN)


@pytree
class RationalQuadratic(_Stationary):
    """The rational quadratic kernel: k(a, b) = (1 + r² / (2 · shape))^(−shape), where r = ‖(a − b) / width‖.

    It is a mixture of squared exponential kernels of many widths (Rasmussen and Williams, 2006, eq. 4.19).

    Args:
        width: the length scale: a scalar, or one per input, (d,).
        shape: a positive scalar, which is often written α. The smaller it is, the more the widths differ.
    """

    width: Array
    shape: Array

    # `tune` trains both by default, in log space.
    positive = tuned = ("width", "shape")

    def __init__(self, width: ArrayLike, shape: ArrayLike = 1.0) -> None:
        assign(
            self,
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
            shape=as_parameter(shape, "shape", ndim=(0,), must_be="positive"),
        )

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        """Return the kernel as a Gaussian one, at the squared distance 2 · shape · log(1 + r² / (2 · shape))."""
        shape = self.shape.astype(dtype)
        return matern(2 * shape * jnp.log1p(self._squared_distances(a, b) / (2 * shape)), nu=math.inf)

    def _random_features(self, request: FeatureRequest, a: Array, origin: Array) -> Array:
        """Return Fourier features with the scales s = √g, where g ~ Gamma(shape) has a mean of 1."""
        for_scales, for_waves = request.split(2)
        scales = gamma_scales(for_scales, self.shape.astype(request.dtype), power=0.5)
        return fourier_features(for_waves, a, origin, self.width, scales)


@pytree
class Matern(_Stationary):
    """The Matérn kernel, with a length scale `width` in each input.

    A numeric column adds (difference / width)² to the squared distance r². A categorical column holds codes, which are
    numbers that stand for its levels, and adds 2 / width² where the codes differ. The covariance is then:

        nu = 0.5    exp(−r)
        nu = 1.5    (1 + √3 r) exp(−√3 r)
        nu = 2.5    (1 + √5 r + 5r²/3) exp(−√5 r)
        nu = inf    exp(−r²/2)

    Args:
        width: the length scale: a scalar, or one per input, (d,), for automatic relevance determination.
        nu: the smoothness: 0.5, 1.5, 2.5, or infinity for the Gaussian (squared exponential, or RBF) kernel.
        categorical: the positions of the columns that hold codes.
    """

    width: Array
    nu: float = static()
    categorical: tuple[int, ...] = static()

    def __init__(self, width: ArrayLike, *, nu: float = 2.5, categorical: Iterable[int] = ()) -> None:
        assign(
            self,
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
            nu=as_smoothness(nu),
            categorical=tuple(sorted({as_count(column, "a position in categorical") for column in categorical})),
        )

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        """Return the covariance at the distances over both the numeric and the categorical columns."""
        if max(self.categorical, default=-1) >= a.shape[1]:
            raise ValueError(f"Expected positions below {a.shape[1]} in categorical; got {max(self.categorical)}.")
        return matern(mixed_squared_distances(a, b, jnp.asarray(self.width), self.categorical), self.nu)

    def _random_features(self, request: FeatureRequest, a: Array, origin: Array) -> Array:
        """Return Fourier features with the scales s = 1/√g, where g ~ Gamma(nu) has a mean of 1."""
        for_scales, for_waves = request.split(2)
        scales = GAUSSIAN
        if self.nu < math.inf:
            scales = gamma_scales(for_scales, jnp.asarray(self.nu, request.dtype), power=-0.5)
        return fourier_features(for_waves, a, origin, self.width, scales, self.categorical)


@pytree
class Periodic(_Correlation):
    """The periodic, or exp-sine-squared, kernel, of a function that repeats in every input.

    k(a, b) = exp(−2 Σⱼ sin²(π (aⱼ − bⱼ) / periodⱼ) / widthⱼ²).

    For seasonality in one column, restrict it to that column with `on`. If the pattern drifts, multiply it by a
    `Matern`.

    Args:
        period: a scalar or one per input, (d,). `tune` refines it, but must start near the true period.
        width: the length scale within a period: a scalar or one per input, (d,). A width of 1 gives about one peak
            in each period, and a smaller width gives more.
    """

    period: Array
    width: Array

    # `tune` trains both by default, in log space. This width is not in an input's units, so it is not among `widths`.
    positive = tuned = ("period", "width")

    def __init__(self, period: ArrayLike, width: ArrayLike) -> None:
        assign(
            self,
            period=as_parameter(period, "period", ndim=(0, 1), must_be="positive"),
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
        )

    def _embed(self, x: Array, dtype: np.dtype) -> Array:
        """Map each input onto a unit circle, (n, 2d). The periodic kernel is the Gaussian kernel of these points."""
        period = broadcast_to_length(self.period, x.shape[1], "period", unit="input", dtype=dtype)
        # The remainder is exact, so inputs many periods from zero keep their phase.
        angles = 2 * jnp.pi * jnp.fmod(x, period) / period
        # Without the barrier, the compiler could compute the sines again for every pair of rows.
        return lax.optimization_barrier(jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1))

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        """Return the Gaussian kernel of the points on the circles."""
        return matern(mixed_squared_distances(a, b, self._widths_on_circles(a), categorical=()), nu=math.inf)

    def _random_features(self, request: FeatureRequest, a: Array, origin: Array) -> Array:
        """Return the Gaussian kernel's Fourier features of the points on the circles."""
        return fourier_features(request, a, origin, self._widths_on_circles(a), GAUSSIAN)

    def _widths_on_circles(self, a: Array) -> Array:
        """Return a width for each column of the embedded rows a."""
        return jnp.tile(broadcast_to_length(self.width, a.shape[1] // 2, "width", unit="input", dtype=a.dtype), 2)


@pytree
class Tanimoto(_Correlation):
    """The Tanimoto, or Jaccard, kernel: k(a, b) = a·b / (a·a + b·b − a·b).

    For bits, such as a molecule's fingerprint, it is the number that are set in both rows divided by the number that
    are set in either. Two rows of zeros have k = 1.
    """

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        """Return the intersection over the union, for each pair of rows."""
        intersection = dot(a, b.T)
        union = squared_norms(a)[:, None] + squared_norms(b) - intersection
        # The divisor is replaced too, since a division by zero in the unused branch would make the gradient NaN.
        return jnp.where(union == 0, 1, intersection / jnp.where(union == 0, 1, union))

    def _random_features(self, request: FeatureRequest, a: Array, origin: Array) -> Array:
        """Return the features of a mixture of linear kernels times Gaussian ones. They need no `origin`."""
        return tanimoto_features(request, a)


@pytree
class Gaps(TwoStepKernel):
    """A white-noise kernel for gaps (missing inputs), for the variation that their values would have explained.

    A row's variance is the sum of variancesⱼ over its inputs j that are NaN, and its covariance with any other row is
    zero. Add it to a kernel that imputes the missing values, such as a kernel on `basis.Filled`.

    Args:
        variances: a scalar or one per input, (d,).
    """

    variances: Array

    # `tune` trains the variances by default, in log space. A NaN in an input is a gap, and not a bad row.
    positive = tuned = ("variances",)
    takes_missing = True

    def __init__(self, variances: ArrayLike) -> None:
        assign(self, variances=as_parameter(variances, "variances", ndim=(0, 1), must_be="zero or positive"))

    def _embed(self, x: Array, dtype: np.dtype) -> Array:
        """Return each row's variance, (n,), which is all that this kernel needs from the row."""
        variances = broadcast_to_length(self.variances, x.shape[1], "variances", unit="input", dtype=dtype)
        return (jnp.isnan(x) * variances).sum(1)

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        """Return zeros, even between equal rows, since white noise appears only in `_variances`."""
        return jnp.zeros((len(a), len(b)), dtype)

    def _variances(self, a: Array, dtype: np.dtype) -> Array:
        """Return the embedded rows, which are the variances."""
        return a

    def _random_features(self, request: FeatureRequest, a: Array, origin: Array) -> Array:
        """Return zeros, to match `_between`."""
        zeros = jnp.zeros((len(a), request.count), request.dtype)
        return lax.complex(zeros, zeros)


@pytree
class Composed(KernelOfFeatures):
    """A kernel on the features φ of a basis: k(a, b) = kernel(φ(a), φ(b)).

    With a network as the basis it is a deep kernel.

    Args:
        kernel: the kernel of the features.
        basis: a `basis.Basis`, or a function of x.
    """

    kernel: Kernel
    basis: Basis

    def __init__(self, kernel: Kernel, basis: BasisLike) -> None:
        assign(self, kernel=as_kernel(kernel), basis=as_basis(basis))

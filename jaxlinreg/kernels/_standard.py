"""The standard covariance functions, and `Composed`, which applies a kernel to the features of a basis.

Each is a `TwoStepKernel`: `_embed` does the work that depends on one row alone, `_between` gives the covariance of
embedded rows, and `_variances` gives the variance of each. Inputs have n rows and d columns.
"""

import math
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count, as_parameter, broadcast_to_length
from .._components.component import Component, Composite
from .._linalg.algebra import dot, squared_norms
from .._runtime.pytree import assign, pytree, replace, static
from .._runtime.types import ArrayLike
from ..basis import Basis
from ..basis._compose import Chained
from ..basis._core import features_of
from ..basis._function import BasisLike, as_basis
from ..basis._matern import mixed_squared_distances
from ..basis._nystrom import as_smoothness, matern
from ._core import Embedded, Kernel, KernelSplit, PreparedKernel, TwoStepKernel, as_kernel, split_off_features


class _Correlation(TwoStepKernel):
    """A correlation function, which is a kernel with k(x, x) = 1."""

    def _variances(self, a: Array, dtype: np.dtype) -> Array:
        return jnp.ones(len(a), dtype)


@pytree
class Matern(_Correlation):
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

    # `tune` trains the width by default, in log space, and treats it as a length scale.
    positive = tuned = widths = ("width",)

    def __init__(self, width: ArrayLike, *, nu: float = 2.5, categorical: Iterable[int] = ()) -> None:
        assign(
            self,
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
            nu=as_smoothness(nu),
            categorical=tuple(sorted({as_count(column, "a position in categorical") for column in categorical})),
        )

    @property
    def n_inputs(self) -> int | None:
        return len(self.width) if jnp.ndim(self.width) else None

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        if max(self.categorical, default=-1) >= a.shape[1]:
            raise ValueError(f"Expected positions below {a.shape[1]} in categorical; got {max(self.categorical)}.")
        return matern(mixed_squared_distances(a, b, jnp.asarray(self.width), self.categorical), self.nu)


@pytree
class Periodic(_Correlation):
    """The periodic, or exp-sine-squared, kernel, of a function that repeats in every input.

    k(a, b) = exp(−2 Σⱼ sin²(π (aⱼ − bⱼ) / periodⱼ) / widthⱼ²).

    For seasonality in one column, compose it with `basis.Columns`. If the pattern drifts, multiply it by a `Matern`.

    Args:
        period: a scalar or one per input, (d,). `tune` refines it, but must start near the true period.
        width: the length scale within a period: a scalar or one per input, (d,). A width of 1 gives about one peak
            in each period, and a smaller width gives more.
    """

    period: Array
    width: Array

    positive = tuned = ("period", "width")

    def __init__(self, period: ArrayLike, width: ArrayLike) -> None:
        assign(
            self,
            period=as_parameter(period, "period", ndim=(0, 1), must_be="positive"),
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
        )

    def _embed(self, x: Array, dtype: np.dtype) -> Array:
        """Map each input onto a unit circle, (n, 2d). The periodic kernel is the Gaussian kernel of these points."""
        period = broadcast_to_length(self.period, x.shape[1], "period", "input", dtype)
        # The remainder is exact, so inputs many periods from zero keep their phase.
        angles = 2 * jnp.pi * jnp.fmod(x, period) / period
        # Without the barrier, the compiler could compute the sines again for every pair of rows.
        return lax.optimization_barrier(jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1))

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        width = broadcast_to_length(self.width, a.shape[1] // 2, "width", "input", dtype)
        return matern(mixed_squared_distances(a, b, jnp.tile(width, 2), categorical=()), nu=math.inf)


@pytree
class Tanimoto(_Correlation):
    """The Tanimoto, or Jaccard, kernel: k(a, b) = a·b / (a·a + b·b − a·b).

    For bits, such as a molecule's fingerprint, it is the number that are set in both rows divided by the number that
    are set in either. Two rows of zeros have k = 1.
    """

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        intersection = dot(a, b.T)
        union = squared_norms(a)[:, None] + squared_norms(b) - intersection
        # The divisor is replaced too, since a division by zero in the unused branch would make the gradient NaN.
        return jnp.where(union == 0, 1, intersection / jnp.where(union == 0, 1, union))


@pytree
class Gaps(TwoStepKernel):
    """A white-noise kernel for gaps (missing inputs), for the variation that their values would have explained.

    A row's variance is the sum of variancesⱼ over its inputs j that are NaN, and its covariance with any other row is
    zero. Add it to a kernel that imputes the missing values, such as a kernel on `basis.Filled`.

    Args:
        variances: a scalar or one per input, (d,).
    """

    variances: Array

    positive = tuned = ("variances",)
    takes_missing = True

    def __init__(self, variances: ArrayLike) -> None:
        assign(self, variances=as_parameter(variances, "variances", ndim=(0, 1), must_be="zero or positive"))

    def _embed(self, x: Array, dtype: np.dtype) -> Array:
        """Return each row's variance, (n,), which is all that this kernel needs from the row."""
        return (jnp.isnan(x) * broadcast_to_length(self.variances, x.shape[1], "variances", "input", dtype)).sum(1)

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        return jnp.zeros((len(a), len(b)), dtype)

    def _variances(self, a: Array, dtype: np.dtype) -> Array:
        return a


@pytree
class Composed(Composite, TwoStepKernel):
    """A kernel on the features φ of a basis: k(a, b) = kernel(φ(a), φ(b)).

    With a network as the basis it is a deep kernel.

    Args:
        kernel: the kernel of the features.
        basis: a `basis.Basis`, or a function of x. `Columns(Identity(), positions)` chooses some columns.
    """

    kernel: Kernel
    basis: Basis

    def __init__(self, kernel: Kernel, basis: BasisLike) -> None:
        assign(self, kernel=as_kernel(kernel), basis=as_basis(basis))

    @property
    def _input_parts(self) -> tuple[Component, ...]:
        return (self.basis,)

    def _embed(self, x: Array, dtype: np.dtype) -> Embedded:
        # Without the barrier, the compiler could compute the features again for every pair of rows.
        features = lax.optimization_barrier(features_of(self.basis, x, dtype))
        return PreparedKernel(self.kernel, dtype).embed(features)

    def _between(self, a: Embedded, b: Embedded, dtype: np.dtype) -> Array:
        return PreparedKernel(self.kernel, dtype).between(a, b)

    def _variances(self, a: Embedded, dtype: np.dtype) -> Array:
        return PreparedKernel(self.kernel, dtype).variances(a)

    def _split_off_features(self) -> KernelSplit:
        terms, rest = split_off_features(self.kernel)
        chained: list[tuple[Basis, Array | float]] = [
            (Chained(basis, first=self.basis), variance) for basis, variance in terms
        ]
        return KernelSplit(chained, None if rest is None else replace(self, kernel=rest))

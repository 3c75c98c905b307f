"""The standard kernels, and a kernel on a basis's features."""

import math
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count, as_parameter, one_or_each
from .._components.component import Component, Composite
from .._linalg.algebra import dot, squared_norms
from .._runtime.pytree import assign, pytree, replace, static
from .._runtime.types import ArrayLike
from ..basis import Basis
from ..basis._compose import Chained
from ..basis._core import features_of
from ..basis._function import BasisLike, as_basis
from ..basis._matern import squared_distances
from ..basis._nystrom import as_smoothness, matern
from ._core import Embedded, Kernel, PreparedKernel, Split, Staged, as_kernel, split_off_features


class _Correlation(Staged):
    """A kernel that is 1 between a row and itself."""

    def _variances(self, a: Array, dtype: np.dtype) -> Array:
        return jnp.ones(len(a), dtype)


@pytree
class Matern(_Correlation):
    """The Matérn kernel, of a function that changes much over about a `width` in each input.

    A number adds (difference / width)² to the squared distance. A category adds 2 / width² where the codes differ.

    Args:
        width: a scalar or one per input, (d,). It is also called a length scale.
        nu: the smoothness: 0.5, 1.5, 2.5, or infinity for the Gaussian kernel.
        categorical: the positions of the columns that hold codes.
    """

    width: Array
    nu: float = static()
    categorical: tuple[int, ...] = static()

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
        return matern(squared_distances(a, b, jnp.asarray(self.width), self.categorical), self.nu)


@pytree
class Periodic(_Correlation):
    """k(a, b) = exp(−2 Σⱼ sin²(π (aⱼ − bⱼ) / period) / width²), of a function that repeats in every input.

    For a season in one column, compose it with `basis.Columns`. For one that drifts, multiply it by a `Matern`.

    Args:
        period: a scalar or one per input, (d,). `tune` refines it, but must start near it.
        width: a scalar or one per input, (d,). At 1 a period has about one peak, and at less it has more.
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
        period = one_or_each(self.period, x.shape[1], "period", "input", dtype)
        # The remainder is exact, so inputs many periods from zero keep their phase.
        angles = 2 * jnp.pi * jnp.fmod(x, period) / period
        return lax.optimization_barrier(jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1))

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        width = one_or_each(self.width, a.shape[1] // 2, "width", "input", dtype)
        return matern(squared_distances(a, b, jnp.tile(width, 2), ()), math.inf)


@pytree
class Tanimoto(_Correlation):
    """k(a, b) = a·b / (a·a + b·b − a·b). For bits, such as a molecule's, it is the share of those set that both have.

    Two rows of zeros count as the same.
    """

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        shared = dot(a, b.T)
        union = squared_norms(a)[:, None] + squared_norms(b) - shared
        return jnp.where(union == 0, 1, shared / jnp.where(union == 0, 1, union))


@pytree
class Gaps(Staged):
    """A variance for each input that is missing, which a row shares with no other. It is for what a gap hides.

    Add it to a kernel that fills the gaps in, as one on `basis.Filled` does.

    Args:
        variances: a scalar or one per input, (d,).
    """

    variances: Array

    positive = tuned = ("variances",)
    takes_missing = True

    def __init__(self, variances: ArrayLike) -> None:
        assign(self, variances=as_parameter(variances, "variances", ndim=(0, 1), must_be="zero or positive"))

    def _embed(self, x: Array, dtype: np.dtype) -> Array:
        return (jnp.isnan(x) * one_or_each(self.variances, x.shape[1], "variances", "input", dtype)).sum(1)

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        return jnp.zeros((len(a), len(b)), dtype)

    def _variances(self, a: Array, dtype: np.dtype) -> Array:
        return a


@pytree
class Composed(Composite, Staged):
    """k(a, b) = kernel(φ(a), φ(b)). With a network as the basis it is a deep kernel.

    Args:
        kernel: the kernel of the features.
        basis: a `basis.Basis`, or a function of x. `Columns(Identity(), positions)` chooses some columns.
    """

    kernel: Kernel
    basis: Basis

    def __init__(self, kernel: Kernel, basis: BasisLike) -> None:
        assign(self, kernel=as_kernel(kernel), basis=as_basis(basis))

    @property
    def _readers(self) -> tuple[Component, ...]:
        return (self.basis,)

    def _embed(self, x: Array, dtype: np.dtype) -> Embedded:
        # Fused with what compares them, the features would be computed again for every pair of rows.
        features = lax.optimization_barrier(features_of(self.basis, x, dtype))
        return PreparedKernel(self.kernel, dtype).embed(features)

    def _between(self, a: Embedded, b: Embedded, dtype: np.dtype) -> Array:
        return PreparedKernel(self.kernel, dtype).between(a, b)

    def _variances(self, a: Embedded, dtype: np.dtype) -> Array:
        return PreparedKernel(self.kernel, dtype).variances(a)

    def _split(self) -> Split:
        terms, rest = split_off_features(self.kernel)
        chained: list[tuple[Basis, Array | float]] = [(Chained(own, self.basis), variance) for own, variance in terms]
        return Split(chained, None if rest is None else replace(self, kernel=rest))

"""The base of all kernels, their sums and products, and how the library calls any of them.

The library's own kernels work in two steps. They *embed* each row alone, and then compare embedded rows. So a labelled
row is embedded once, however many chunks of a pool it meets.
"""

import functools
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_inputs, as_parameter, working_dtype
from .._components.component import Component, Composite, check_one_schema, read_inputs
from .._linalg.algebra import inner_products, squared_norms
from .._runtime.pytree import assign, pytree, static
from .._runtime.types import ArrayLike, Table
from .._runtime.usercode import call_user_code
from ..basis import Basis, Constant
from ..basis._core import features_of, prepare_basis
from ..basis._function import BasisLike, as_basis

#: A pytree of arrays that run over rows.
Embedded: TypeAlias = Any


class Split(NamedTuple):
    """A kernel as a sum: of some bases' inner products, each times a variance, and of what has no finite basis."""

    terms: list[tuple[Basis, Array | float]]
    rest: "Kernel | None"


class Kernel(Component):
    """The covariance of a function's values at two inputs. A subclass writes `covariance`.

    Kernels add and multiply, with each other and with numbers. A number is a variance, which `tune` trains.
    Every subclass is a pytree, and names its parameters in `positive`, `tuned` and `widths` as a `Basis` does.

    >>> class Brownian(jlr.kernels.Kernel):
    ...     def covariance(self, a, b):
    ...         return a.clip(max=b.T)
    >>> (2.0 * Brownian())([1.0, 3.0]).tolist()
    [[2.0, 2.0], [2.0, 6.0]]
    """

    # NumPy's numbers then leave a product to `__rmul__`.
    __array_ufunc__ = None

    def covariance(self, a: Array, b: Array) -> Array:
        """Of floating inputs (n, d) with others (m, d), as (n, m). It is called on chunks of rows."""
        raise NotImplementedError(f"{type(self).__name__} must define covariance(a, b).")

    def diagonal(self, a: Array) -> Array:
        """Each row's variance, (n,). Any that it has beyond `covariance`'s is its own, and shared with no other row."""
        return jax.vmap(lambda row: self.covariance(row[None], row[None])[0, 0])(jnp.asarray(a))

    def _probe(self, x: Array, anchors: Array, dtype: np.dtype) -> Array:
        ready = PreparedKernel.of(self, dtype)
        return ready.between(ready.embed(x), ready.embed(anchors))

    def __call__(self, a: Table, b: Table | None = None) -> Array:
        """The covariance of two sets of inputs, (n, m), or of one set with itself."""
        inputs = [read_inputs(self, x, name) for name, x in (("a", a), ("b", b)) if x is not None]
        ready = PreparedKernel.of(self, working_dtype(*inputs))
        rows = list(map(ready.embed, inputs))
        return ready.matrix(*rows) if b is None else ready.between(*rows)

    def __add__(self, other: "Kernel | ArrayLike") -> "Kernel":
        if isinstance(other, numbers.Integral) and other == 0:  # as Python's sum starts with
            return self
        return Sum(self, other if isinstance(other, Kernel) else Scaled(Features(Constant()), other))

    def __radd__(self, other: ArrayLike) -> "Kernel":
        if isinstance(other, numbers.Integral) and other == 0:
            return self
        return Sum(Scaled(Features(Constant()), other), self)

    def __mul__(self, other: "Kernel | ArrayLike") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Scaled(self, other)

    def __rmul__(self, other: ArrayLike) -> "Kernel":
        return Scaled(self, other)


class Staged(Kernel):
    """One of the library's own. A user's subclass that writes `covariance` or `diagonal` is called through those."""

    def _embed(self, x: Array, dtype: np.dtype) -> Embedded:
        return x

    def _between(self, a: Embedded, b: Embedded, dtype: np.dtype) -> Array:
        raise NotImplementedError

    def _variances(self, a: Embedded, dtype: np.dtype) -> Array:
        raise NotImplementedError

    def _split(self) -> Split:
        return Split([], self)

    def covariance(self, a: Array, b: Array) -> Array:
        inputs = [as_inputs(x, name, any_shape=True) for name, x in (("a", a), ("b", b))]
        dtype = working_dtype(*inputs)
        first, second = (self._embed(self.cast_inputs(x, dtype), dtype) for x in inputs)
        return self._between(first, second, dtype)

    def diagonal(self, a: Array) -> Array:
        x = as_inputs(a, "a", any_shape=True)
        if type(self).covariance is not Staged.covariance:
            return Kernel.diagonal(self, x)
        dtype = working_dtype(x)
        return self._variances(self._embed(self.cast_inputs(x, dtype), dtype), dtype)


def as_staged(kernel: object) -> Staged | None:
    """The kernel, if it is evaluated in the library's two steps."""
    is_unchanged = isinstance(kernel, Staged) and type(kernel).covariance is Staged.covariance
    return kernel if isinstance(kernel, Staged) and is_unchanged and type(kernel).diagonal is Staged.diagonal else None


def split_off_features(kernel: Kernel) -> Split:
    staged = as_staged(kernel)
    return Split([], kernel) if staged is None else staged._split()


@pytree
class PreparedKernel:
    """A kernel, and the dtype that it computes in."""

    kernel: Kernel
    dtype: np.dtype = static()

    @classmethod
    def of(cls, kernel: Kernel, dtype: np.dtype) -> "PreparedKernel":
        """With the work of its bases done once. Those in a user's kernel are that kernel's own business."""

        def is_opaque(node: object) -> bool:
            return isinstance(node, Component) and as_staged(node) is None

        def ready(node: object) -> object:
            return prepare_basis(node, dtype) if isinstance(node, Basis) else node

        return cls(jax.tree.map(ready, kernel, is_leaf=is_opaque), dtype)

    def embed(self, x: Array) -> Embedded:
        x = self.kernel.cast_inputs(x, self.dtype)
        staged = as_staged(self.kernel)
        return x if staged is None else staged._embed(x, self.dtype)

    def between(self, a: Embedded, b: Embedded) -> Array:
        if (staged := as_staged(self.kernel)) is not None:
            return staged._between(a, b, self.dtype)
        return self._checked(
            call_user_code(type(self.kernel).covariance, self.kernel, a, b), "covariance", (len(a), len(b))
        )

    def variances(self, a: Embedded) -> Array:
        if (staged := as_staged(self.kernel)) is not None:
            return staged._variances(a, self.dtype)
        if type(self.kernel).diagonal in (Kernel.diagonal, Staged.diagonal):
            return jax.vmap(lambda row: self.between(row[None], row[None])[0, 0])(a)
        return self._checked(call_user_code(type(self.kernel).diagonal, self.kernel, a), "diagonal", (len(a),))

    def matrix(self, a: Embedded) -> Array:
        """The covariance of some rows with themselves, which includes each one's own variance."""
        variances = self.variances(a)
        return jnp.where(jnp.eye(len(variances), dtype=bool), variances, self.between(a, a))

    def _checked(self, values: Array, method: str, shape: tuple[int, ...]) -> Array:
        values = jnp.asarray(values)
        if values.shape != shape or jnp.iscomplexobj(values):
            raise ValueError(
                f"Expected the {method} of the kernel {type(self.kernel).__name__} to be real, with shape {shape} for "
                f"these rows; got {values.dtype} of shape {values.shape}."
            )
        return values.astype(self.dtype)


def as_kernel(kernel: object) -> Kernel:
    if not isinstance(kernel, Kernel):
        hint = " Wrap a basis in kernels.Features." * isinstance(kernel, Basis)
        raise TypeError(f"Expected a kernel, such as kernels.Matern(1.0); got {kernel!r}.{hint}")
    return kernel


@pytree
class Features(Composite, Staged):
    """k(a, b) = φ(a)·φ(b). `Model(Features(basis))` is `Model(basis)`, seen from its rows and not its weights.

    Args:
        basis: a `basis.Basis`, or a function of x.
    """

    basis: Basis

    def __init__(self, basis: BasisLike) -> None:
        assign(self, basis=as_basis(basis))

    def _embed(self, x: Array, dtype: np.dtype) -> Array:
        return features_of(self.basis, x, dtype)

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        return inner_products(a, b)

    def _variances(self, a: Array, dtype: np.dtype) -> Array:
        return squared_norms(a)

    def _split(self) -> Split:
        return Split([(self.basis, 1.0)], None)


@pytree
class Scaled(Composite, Staged):
    """k(a, b) = variance · kernel(a, b), which is what `variance * kernel` makes.

    Args:
        kernel: any kernel.
        variance: a positive scalar.
    """

    kernel: Kernel
    variance: Array

    positive = tuned = ("variance",)

    def __init__(self, kernel: Kernel, variance: ArrayLike) -> None:
        if isinstance(variance, Basis):
            as_kernel(variance)
        scale = as_parameter(variance, "a kernel's scale", ndim=(0,), must_be="positive")
        assign(self, kernel=as_kernel(kernel), variance=scale)

    def _embed(self, x: Array, dtype: np.dtype) -> Embedded:
        return PreparedKernel(self.kernel, dtype).embed(x)

    def _between(self, a: Embedded, b: Embedded, dtype: np.dtype) -> Array:
        return self.variance.astype(dtype) * PreparedKernel(self.kernel, dtype).between(a, b)

    def _variances(self, a: Embedded, dtype: np.dtype) -> Array:
        return self.variance.astype(dtype) * PreparedKernel(self.kernel, dtype).variances(a)

    def _split(self) -> Split:
        terms, rest = split_off_features(self.kernel)
        return Split(
            [(basis, self.variance * variance) for basis, variance in terms],
            None if rest is None else Scaled(rest, self.variance),
        )


class _Combination(Composite, Staged):
    kernels: tuple[Kernel, ...]
    _combined: ClassVar[Callable[..., Array]]

    def _hold(self, kernels: tuple[Kernel, ...]) -> None:
        if not kernels:
            raise ValueError(f"Expected at least one kernel in {type(self).__name__}; got none.")
        parts: list[Kernel] = []
        for each in kernels:
            parts += each.kernels if isinstance(each, type(self)) else [each]
        assign(self, kernels=tuple(map(as_kernel, parts)))
        check_one_schema(self.kernels, "kernels")

    def _embed(self, x: Array, dtype: np.dtype) -> Embedded:
        return tuple(PreparedKernel(part, dtype).embed(x) for part in self.kernels)

    def _between(self, a: Embedded, b: Embedded, dtype: np.dtype) -> Array:
        parts = (PreparedKernel(part, dtype) for part in self.kernels)
        return functools.reduce(self._combined, map(PreparedKernel.between, parts, a, b))

    def _variances(self, a: Embedded, dtype: np.dtype) -> Array:
        parts = (PreparedKernel(part, dtype) for part in self.kernels)
        return functools.reduce(self._combined, map(PreparedKernel.variances, parts, a))


@pytree
class Sum(_Combination):
    """The sum of kernels, which is what `+` makes. It is the covariance of a sum of independent functions.

    Args:
        kernels: the terms. Each sees all the inputs.
    """

    kernels: tuple[Kernel, ...]

    _combined = staticmethod(jnp.add)

    def __init__(self, *kernels: Kernel) -> None:
        self._hold(kernels)

    def _split(self) -> Split:
        parts = list(map(split_off_features, self.kernels))
        rests = [part.rest for part in parts if part.rest is not None]
        return Split([term for part in parts for term in part.terms], Sum(*rests) if rests else None)


@pytree
class Product(_Combination):
    """The product of kernels, which is what `*` makes. Two rows are alike only where every factor says so.

    Args:
        kernels: the factors. Each sees all the inputs.
    """

    kernels: tuple[Kernel, ...]

    _combined = staticmethod(jnp.multiply)

    def __init__(self, *kernels: Kernel) -> None:
        self._hold(kernels)

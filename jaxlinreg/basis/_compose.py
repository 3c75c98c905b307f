"""Bases made from other bases."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.inputs import as_parameter, one_or_each
from .._runtime.pytree import assign, pytree, replace
from .._runtime.types import ArrayLike
from ._core import Basis
from ._function import BasisLike, as_basis


@pytree
class Concat(Basis):
    """The features of several bases side by side. A Model may give each of them its own α.

    Args:
        bases: the parts. Each sees all the inputs.
    """

    bases: tuple[Basis, ...]

    def __init__(self, *bases: BasisLike) -> None:
        if not bases:
            raise ValueError("Expected at least one basis in Concat; got none.")
        assign(self, bases=tuple(map(as_basis, bases)))

    def features(self, x: Array) -> Array:
        return self._apply(x, x.dtype)

    def prepare(self, dtype: np.dtype) -> Basis:
        return replace(self, bases=tuple(basis._prepared(dtype) for basis in self.bases))

    def _apply(self, x: Array, dtype: np.dtype) -> Array:
        return jnp.concatenate([basis._apply(x, dtype) for basis in self.bases], axis=1)

    def _count(self, row: jax.ShapeDtypeStruct, dtype: np.dtype) -> int:
        return sum(basis._count(row, dtype) for basis in self.bases)

    def _as_seen(self, x: Array, dtype: np.dtype) -> Array:
        return x if any(basis._as_seen(x, dtype) is x for basis in self.bases) else x.astype(dtype)

    def _n_inputs(self) -> int | None:
        return next(filter(None, (basis._n_inputs() for basis in self.bases)), None)

    def _groups(self) -> tuple[Basis, ...]:
        return self.bases

    def _takes_any_shape(self) -> bool:
        return all(basis._takes_any_shape() for basis in self.bases)


@pytree
class Rescaled(Basis):
    """φ(x) = basis((x − shift) / scale).

    Args:
        basis: the basis of the rescaled inputs.
        shift: a scalar, or one per input, (d,).
        scale: a scalar, or one per input, (d,). None may be zero.
    """

    basis: Basis
    shift: Array
    scale: Array

    def __init__(self, basis: BasisLike, shift: ArrayLike, scale: ArrayLike) -> None:
        assign(
            self,
            basis=as_basis(basis),
            shift=as_parameter(shift, "shift", ndim=(0, 1)),
            scale=as_parameter(scale, "scale", ndim=(0, 1), must_be="nonzero"),
        )

    def features(self, x: Array) -> Array:
        shift = one_or_each(self.shift, x.shape[1], "shift", "input", x.dtype)
        return self.basis._apply((x - shift) / one_or_each(self.scale, x.shape[1], "scale", "input", x.dtype), x.dtype)

    def prepare(self, dtype: np.dtype) -> Basis:
        return replace(self, basis=self.basis._prepared(dtype))

    def _n_inputs(self) -> int | None:
        return next((len(vector) for vector in (self.shift, self.scale) if vector.ndim), self.basis._n_inputs())

    def _groups(self) -> tuple[Basis, ...]:
        return self.basis._groups()

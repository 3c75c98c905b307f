"""Bases made from other bases."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .._base.inputs import as_parameter, one_or_each
from .._base.pytree import assign, pytree
from ._core import Basis, as_basis


@pytree
class Concat(Basis):
    """The features of several bases side by side. Each sees all the inputs."""

    bases: tuple[Basis, ...]

    def __init__(self, *bases: Any) -> None:
        if not bases:
            raise ValueError("Expected at least one basis in Concat; got none.")
        assign(self, bases=tuple(map(as_basis, bases)))

    def _features(self, x: Array) -> Array:
        return jnp.concatenate([basis._features(x) for basis in self.bases], axis=1)

    def _n_inputs(self) -> int | None:
        return next(filter(None, (basis._n_inputs() for basis in self.bases)), None)


@pytree
class Rescaled(Basis):
    """φ(x) = basis((x − shift) / scale). `shift` and `scale` are scalars or one per input."""

    basis: Basis
    shift: Array
    scale: Array

    def __init__(self, basis: Any, shift: Any, scale: Any) -> None:
        assign(
            self,
            basis=as_basis(basis),
            shift=as_parameter(shift, "shift", ndim=(0, 1)),
            scale=as_parameter(scale, "scale", ndim=(0, 1), must_be="nonzero"),
        )

    def _features(self, x: Array) -> Array:
        shift = one_or_each(self.shift, x.shape[1], "shift", "input", x.dtype)
        return self.basis._features((x - shift) / one_or_each(self.scale, x.shape[1], "scale", "input", x.dtype))

    def _n_inputs(self) -> int | None:
        return next((len(vector) for vector in (self.shift, self.scale) if vector.ndim), self.basis._n_inputs())

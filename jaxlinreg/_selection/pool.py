"""The candidates and the picks, as the selection kernels see them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._base.chunks import first_bad_row, map_rows
from .._base.devices import Axes, row_numbers
from .._base.linalg import add_row, back_substitute, squared_norms, whiten
from .._base.pytree import pytree, replace
from .._base.status import Fault, Status
from ..basis._core import Basis, Identity, features


@dataclasses.dataclass(frozen=True)
class Pool:
    """One device's candidates. Their features are computed a chunk at a time."""

    x: Array
    eligible: Array
    basis: Basis
    m: int
    dtype: Any
    axes: Axes

    @property
    def ids(self) -> Array:
        return row_numbers(len(self.x), self.axes)

    def features(self, x: Array) -> Array:
        return features(self.basis, x, self.dtype)

    def map(self, fn: Callable[..., Any], *per_row: Any) -> Any:
        """Apply fn(features, *per_row) to every row."""
        return map_rows(lambda x, *rest: fn(self.features(x), *rest), self.x, *per_row, width=self.m)

    def take(self, positions: Array) -> Array:
        """The features of a shortlist."""
        if isinstance(self.basis, Identity):
            return self.features(self.x[positions])
        return map_rows(lambda chunk: self.features(self.x[chunk]), positions, width=self.m)

    def check(self, values: Array) -> Status:
        """Name the first eligible row whose value, computed from its features, is not finite."""
        bad_row = first_bad_row(self.eligible & ~jnp.isfinite(values), self.axes)
        return Status.clean(self.dtype).flag_row(bad_row, Fault.POOL_ROW)


@pytree
class Picks:
    """The picks so far, and the factor of the precision once they are observed."""

    indices: Array
    scores: Array
    count: Array
    factor: Array
    beta: Array

    @classmethod
    def none(cls, k: int, factor: Array, beta: Array) -> "Picks":
        return cls(jnp.full(k, -1, jnp.int32), jnp.zeros(k, factor.dtype), jnp.int32(0), factor, beta)

    @property
    def unfinished(self) -> Array:
        return self.count < len(self.indices)

    def record(self, index: Array, score: Array) -> "Picks":
        indices = lax.dynamic_update_index_in_dim(self.indices, index, self.count, 0)
        scores = lax.dynamic_update_index_in_dim(self.scores, score, self.count, 0)
        return replace(self, indices=indices, scores=scores, count=self.count + 1)

    def observe(self, phi: Array) -> tuple["Picks", Array, Array]:
        """Add a row to the factor. Also return its variance before, and u such that the covariance drops by uuᵀ."""
        whitened = whiten(self.factor, phi)
        variance = squared_norms(whitened)
        direction = back_substitute(self.factor, whitened) / jnp.sqrt(1 / self.beta + variance)
        return replace(self, factor=add_row(self.factor, whitened, self.beta)), variance, direction


def allowed_fall(dtype: Any) -> float:
    """How far scores may fall by subtraction, which loses digits, before they are computed again from the factor."""
    return float(jnp.finfo(dtype).eps) ** -(1 / 3)

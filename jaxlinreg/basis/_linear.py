"""A line in numbers and categories."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_parameter, host_array, one_or_each
from .._linalg.algebra import dot
from .._runtime.pytree import assign, pytree, static
from .._runtime.types import ArrayLike
from ._core import Basis, check_feature_count


@pytree
class Linear(Basis):
    """Each number over its width, and then an indicator for each level of each category, less that level's share.

    A category has one more indicator, last, for any code that is not listed. Indicators are over their column's width.

    Args:
        width: a scalar or one per input, (d,).
        levels: for each category's position, its codes. With no codes, a category is left out.
        shares: for each category's position, how common each code is. By default they are equally common.

    >>> jlr.basis.Linear(1.0, {1: [7, 8]})([[3.0, 8], [4.0, 9]]).tolist()
    [[3.0, -0.5, 0.5, 0.0], [4.0, -0.5, -0.5, 1.0]]
    """

    width: Array
    codes: Array
    shares: Array
    #: Each category's position and its number of codes.
    categories: tuple[tuple[int, int], ...] = static()
    positive = ("width",)

    def __init__(
        self,
        width: ArrayLike = 1.0,
        levels: Mapping[int, ArrayLike] | None = None,
        shares: Mapping[int, ArrayLike] | None = None,
    ) -> None:
        codes = {int(column): host_array(own, "levels") for column, own in sorted((levels or {}).items())}
        if shares is None:
            shares = {column: np.ones(len(own)) / max(len(own), 1) for column, own in codes.items()}
        if any(np.shape(shares.get(column, ())) != own.shape for column, own in codes.items()):
            raise ValueError("Expected one share for each code of each category.")
        check_feature_count(sum(len(own) + 1 for own in codes.values()), "A line in these levels")
        assign(
            self,
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
            codes=as_parameter(np.concatenate([[], *codes.values()]), "levels", ndim=(1,)),
            shares=as_parameter(np.concatenate([[], *(shares[column] for column in codes)]), "shares", ndim=(1,)),
            categories=tuple((column, len(own)) for column, own in codes.items()),
        )

    def features(self, x: Array) -> Array:
        width = one_or_each(self.width, x.shape[1], "width", "input", x.dtype)
        if not self.categories:
            return x / width
        columns, counts = np.array(self.categories, np.int32).T
        if columns.max() >= x.shape[1]:
            raise ValueError(f"This basis has a category in column {columns.max()}; got inputs of shape {x.shape}.")
        numeric = np.setdiff1d(np.arange(x.shape[1], dtype=np.int32), columns)
        owners = np.repeat(columns, counts)
        listed = columns[counts > 0]
        hits = same_code(x[:, owners], self.codes).astype(x.dtype)
        unlisted = 1 - dot(hits, jnp.asarray(owners[:, None] == listed, x.dtype))
        parts = jnp.concatenate([x[:, numeric], hits - self.shares.astype(x.dtype), unlisted], axis=1)
        return parts / width[np.concatenate([numeric, owners, listed])]


def same_code(a: Array, b: Array) -> Array:
    """Codes are compared in float32, so that 0.1 is one level in either precision."""
    return a.astype(jnp.float32) == b.astype(jnp.float32)

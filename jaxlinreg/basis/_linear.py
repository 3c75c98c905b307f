"""The basis of a linear model in numeric and categorical inputs.

A *level* is one of the values of a categorical column. The column holds *codes*, which are numbers that each stand for
one level and have no order.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_parameter, broadcast_to_length, host_array
from .._linalg.algebra import dot
from .._runtime.pytree import assign, pytree, static
from .._runtime.types import ArrayLike
from ._core import Basis, check_feature_count


@pytree
class Linear(Basis):
    """The numeric inputs, and then a centred one-hot encoding of the categorical ones. There is no intercept.

    The features come in three groups, and each is divided by the `width` of its input column j:

    1. xⱼ, for each numeric column;
    2. [xⱼ = code] − share, for each listed code of each categorical column, where [·] is 1 if true and 0 if not;
    3. [xⱼ is none of the listed codes], for each categorical column that lists any.

    Args:
        width: the length scale: a scalar or one for each of the d input columns, (d,).
        levels: a mapping from each categorical column's position to a list of its levels' codes. A column with an empty
            list gives no features at all. A column that is not in the mapping is numeric.
        shares: a mapping from each categorical column's position to the fraction of rows that have each code. By
            default a column's codes have equal shares.

    >>> jlr.basis.Linear(1.0, {1: [7, 8]})([[3.0, 8], [4.0, 9]]).tolist()
    [[3.0, -0.5, 0.5, 0.0], [4.0, -0.5, -0.5, 1.0]]
    """

    width: Array
    #: The codes of all the categorical columns, concatenated.
    codes: Array
    #: The share of each of those codes.
    shares: Array
    #: A pair for each categorical column: its position, and its number of codes.
    categories: tuple[tuple[int, int], ...] = static()
    # `tune` keeps the width positive if asked to train it, which by default it does not.
    positive = ("width",)

    def __init__(
        self,
        width: ArrayLike = 1.0,
        levels: Mapping[int, ArrayLike] | None = None,
        shares: Mapping[int, ArrayLike] | None = None,
    ) -> None:
        if not levels:
            levels = {}
        codes_by_column = {int(column): host_array(codes, "levels") for column, codes in sorted(levels.items())}
        if shares is None:
            shares = {column: np.ones(len(codes)) / max(len(codes), 1) for column, codes in codes_by_column.items()}
        if any(np.shape(shares.get(column, ())) != codes.shape for column, codes in codes_by_column.items()):
            raise ValueError("Expected one share for each code of each category.")
        check_feature_count(sum(len(codes) + 1 for codes in codes_by_column.values()), "A line in these levels")
        ordered_shares = (shares[column] for column in codes_by_column)
        # The empty lists let `concatenate` work where there are no categorical columns.
        assign(
            self,
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
            codes=as_parameter(np.concatenate([[], *codes_by_column.values()]), "levels", ndim=(1,)),
            shares=as_parameter(np.concatenate([[], *ordered_shares]), "shares", ndim=(1,)),
            categories=tuple((column, len(codes)) for column, codes in codes_by_column.items()),
        )

    def features(self, x: Array) -> Array:
        """Return the three groups of features side by side."""
        width = broadcast_to_length(self.width, x.shape[1], "width", unit="input", dtype=x.dtype)
        if not self.categories:
            return x / width
        categorical, n_codes = np.array(self.categories, np.int32).T
        if categorical.max() >= x.shape[1]:
            raise ValueError(f"This basis has a category in column {categorical.max()}; got inputs of shape {x.shape}.")
        numeric = np.setdiff1d(np.arange(x.shape[1], dtype=np.int32), categorical)
        column_of_code = np.repeat(categorical, n_codes)
        columns_with_codes = categorical[n_codes > 0]

        one_hot = same_code(x[:, column_of_code], self.codes).astype(x.dtype)
        # The product sums each column's indicators, which are all zero for a code that is not listed.
        is_unlisted = 1 - dot(one_hot, jnp.asarray(column_of_code[:, None] == columns_with_codes, x.dtype))
        unscaled = jnp.concatenate([x[:, numeric], one_hot - self.shares.astype(x.dtype), is_unlisted], axis=1)
        return unscaled / width[np.concatenate([numeric, column_of_code, columns_with_codes])]


def same_code(a: Array, b: Array) -> Array:
    """Mark where two arrays hold the same code. They are compared in float32, so 0.1 is one level in any dtype."""
    return a.astype(jnp.float32) == b.astype(jnp.float32)

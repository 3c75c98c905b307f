"""Open the bases that `fit` saved in version 2 of the file format, so that they give the same features as they did.

Only `load` makes these classes. Their names and fields are those in the files.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._linalg.algebra import dot, squared_norms
from .._runtime.pytree import pytree
from ..basis import Basis, Encoded, Transformed
from ..basis._compose import warp_inputs
from ..basis._matern import unit_fourier_features
from ..basis._nystrom import matern
from ..basis._radial import scaled_squared_distances
from ..tables import Schema


@pytree
class Coordinates(Transformed):
    """A basis whose inputs are the standardised numeric columns, and then a centred indicator for each level.

    A *level* is one of the values of a categorical column.

    Attributes:
        basis: the basis that is applied to those coordinates.
        numeric: the positions of the numeric columns.
        shift: what is subtracted from each of them.
        scale: what each is then divided by.
        owners: for each indicator, the position of its categorical column.
        codes: for each indicator, the input value that turns it on. A column's last code is NaN, which stands for any
            unlisted level, meaning a value that equals none of the column's other codes.
        shares: what is subtracted from each indicator to centre it.
    """

    basis: Basis
    numeric: Array
    shift: Array
    scale: Array
    owners: Array
    codes: Array
    shares: Array

    def transform(self, x: Array) -> Array:
        """Return the standardised numeric columns, followed by the centred indicators."""
        numbers = (x[:, self.numeric] - self.shift.astype(x.dtype)) / self.scale.astype(x.dtype)
        if len(self.owners) == 0:
            return numbers
        is_on = x[:, self.owners] == self.codes.astype(x.dtype)
        # The indicator for unlisted levels comes last among its column's indicators, and is on if no earlier one of
        # them is.
        n_on_so_far = jnp.cumsum(is_on, axis=1, dtype=jnp.int32)
        first_of_column = jnp.argmax(self.owners[:, None] == self.owners, axis=1)
        n_on_before_column = n_on_so_far[:, first_of_column] - is_on[:, first_of_column].astype(jnp.int32)
        is_on |= jnp.isnan(self.codes) & (n_on_so_far == n_on_before_column)
        return jnp.concatenate([numbers, is_on.astype(x.dtype) - self.shares.astype(x.dtype)], axis=1)


@pytree
class Smooth(Basis):
    """The earlier form of `Bent(Matern(...))`: Nyström features of a Matérn 5/2 kernel on warped inputs.

    Random Fourier features come after the Nyström features, scaled to supply the prior variance that the Nyström
    features miss.

    Attributes:
        low, span, bend: the inputs' warp, as in `Bent`: where each input's range starts, its length, and how far it
            is bent.
        width: the length scale of each input.
        centers: the Nyström centres, already warped and divided by the widths.
        root: the matrix that turns a row's kernel values at the centres into its Nyström features.
        frequencies: the frequencies of the random Fourier features.
    """

    low: Array
    span: Array
    bend: Array
    width: Array
    centers: Array
    root: Array
    frequencies: Array

    def features(self, x: Array) -> Array:
        """Return the Nyström features of the warped inputs, followed by the scaled Fourier features."""
        basis = jax.tree.map(lambda leaf: leaf.astype(x.dtype), self)
        z = warp_inputs(x, basis.low, basis.span, basis.bend) / basis.width
        # z is divided by the widths already, so the width here is 1. "fitted" only names this basis in an error.
        squared_distances = scaled_squared_distances(z, basis.centers, jnp.ones((), x.dtype), class_name="fitted")
        phi = dot(matern(squared_distances, nu=2.5), basis.root)
        missing_deviation = jnp.sqrt(jnp.maximum(1 - squared_norms(phi), jnp.finfo(x.dtype).eps))
        return jnp.concatenate(
            [phi, missing_deviation[:, None] * unit_fourier_features(dot(z, basis.frequencies))], axis=1
        )


def migrate_encoded(columns: dict[str, tuple[Any, ...]], n_inputs: int, **coordinates: Any) -> Encoded:
    """Return an `Encoded` basis from the fields that version 2 saved for it.

    Args:
        columns: the table's "names", and its "levels", which hold a list for each categorical column and None for each
            numeric one. A level's *code* is the number that stands for it in the array of inputs. In a fit to a table,
            the code is the level's position in its list, so ["red", "blue"] have the codes 0 and 1. In a fit to an
            array, "levels" is empty. Each number in a categorical column is then both a level and its own code, and
            those numbers are recovered from the `codes` in `coordinates`.
        n_inputs: the number of columns.
        coordinates: the fields of `Coordinates`.
    """
    owners = np.asarray(coordinates["owners"])
    indicator_codes = np.asarray(coordinates["codes"])
    levels = list(columns["levels"]) if columns["levels"] else [None] * n_inputs
    codes: list[Any] = [None if column_levels is None else range(len(column_levels)) for column_levels in levels]
    for column in np.unique(owners):
        if levels[column] is None:
            # The last code is the NaN for unlisted levels.
            levels[column] = codes[column] = indicator_codes[owners == column][:-1].tolist()
    return Encoded(Coordinates(**coordinates), Schema(columns["names"], levels, codes))

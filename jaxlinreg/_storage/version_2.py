"""The bases that `fit` saved in version 2 of the format. They open as these, and give the same features."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._linalg.algebra import dot, squared_norms
from .._runtime.pytree import pytree
from ..basis import Basis, Encoded, Transformed
from ..basis._compose import warp_inputs
from ..basis._matern import unit_waves
from ..basis._nystrom import matern
from ..basis._radial import scaled_distances
from ..tables import Schema


@pytree
class Coordinates(Transformed):
    """A basis of standardised numbers, and then a centred indicator for each level.

    `numeric` and `owners` are positions of columns. A code of NaN stands for any level that is not listed.
    """

    basis: Basis
    numeric: Array
    shift: Array
    scale: Array
    owners: Array
    codes: Array
    shares: Array

    def transform(self, x: Array) -> Array:
        numbers = (x[:, self.numeric] - self.shift.astype(x.dtype)) / self.scale.astype(x.dtype)
        if len(self.owners) == 0:
            return numbers
        hits = x[:, self.owners] == self.codes.astype(x.dtype)
        # The spare level is the last of its column's, and is on where none before it is.
        seen = jnp.cumsum(hits, axis=1, dtype=jnp.int32)
        first = jnp.argmax(self.owners[:, None] == self.owners, axis=1)
        hits |= jnp.isnan(self.codes) & (seen == seen[:, first] - hits[:, first].astype(jnp.int32))
        return jnp.concatenate([numbers, hits.astype(x.dtype) - self.shares.astype(x.dtype)], axis=1)


@pytree
class Smooth(Basis):
    """`Bent(Matern(...))`, with its root stored and its centres in widths."""

    low: Array
    span: Array
    bend: Array
    width: Array
    centers: Array
    root: Array
    frequencies: Array

    def features(self, x: Array) -> Array:
        own = jax.tree.map(lambda leaf: leaf.astype(x.dtype), self)
        z = warp_inputs(x, own.low, own.span, own.bend) / own.width
        phi = dot(matern(scaled_distances(z, own.centers, jnp.ones((), x.dtype), "fitted"), 2.5), own.root)
        height = jnp.sqrt(jnp.maximum(1 - squared_norms(phi), jnp.finfo(x.dtype).eps))
        return jnp.concatenate([phi, height[:, None] * unit_waves(dot(z, own.frequencies))], axis=1)


def encoded(columns: dict[str, tuple[Any, ...]], n_inputs: int, **coordinates: Any) -> Encoded:
    """Version 2's Encoded, in which the code of a level in a table was always its position."""
    owners = np.asarray(coordinates["owners"])
    numbers = np.asarray(coordinates["codes"])
    levels = list(columns["levels"] or [None] * n_inputs)
    codes: list[Any] = [None if own is None else range(len(own)) for own in levels]
    for column in np.unique(owners):
        if levels[column] is None:
            levels[column] = codes[column] = numbers[owners == column][:-1].tolist()
    return Encoded(Coordinates(**coordinates), Schema(columns["names"], levels, codes))

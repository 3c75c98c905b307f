"""The two bases that `fit` builds. Functions with an `xp` serve NumPy while tuning, and JAX afterwards."""

from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._linalg.algebra import dot, squared_norms
from .._runtime.inputs import as_inputs, is_traced
from .._runtime.pytree import pytree, static
from .._runtime.sources import Source
from .._runtime.types import ArrayLike, Sliceable
from ..basis._core import Basis
from ..basis._nystrom import matern
from ..basis._radial import scaled_distances
from .columns import Columns, is_table, warn_of_unseen

Rows = TypeVar("Rows", Array, np.ndarray)
# Arrays of either library.
Numbers = Any


@pytree
class Encoded(Basis):
    """A basis of coordinates made from raw inputs: standardised numbers, and then a centred indicator for each level.

    `numeric` and `owners` are positions of columns. A code of NaN stands for any level that is not listed.
    """

    basis: Basis
    columns: Columns
    n_inputs: int = static()
    numeric: Numbers
    shift: Numbers
    scale: Numbers
    owners: Numbers
    codes: Numbers
    shares: Numbers

    def coordinates(self, x: Rows, dtype: np.dtype, xp: ModuleType) -> Rows:
        if x.shape[1] != self.n_inputs:
            raise ValueError(f"Expected {self.n_inputs} columns, as were fitted; got shape {x.shape}.")
        numbers = x if len(self.numeric) == self.n_inputs else x[:, self.numeric]
        numbers = (numbers.astype(dtype) - self.shift.astype(dtype)) / self.scale.astype(dtype)
        if len(self.owners) == 0:
            return numbers
        hits = x[:, self.owners].astype(dtype) == self.codes.astype(dtype)
        # The spare level is the last of its column's, and is on where none before it is.
        spare = xp.isnan(self.codes)
        seen = xp.cumsum(hits, axis=1, dtype=np.int32)
        first = xp.argmax(self.owners[:, None] == self.owners, axis=1)
        hits |= spare & (seen == seen[:, first] - hits[:, first].astype(np.int32))
        return xp.concatenate([numbers, hits.astype(dtype) - self.shares.astype(dtype)], axis=1)

    def features(self, x: Array) -> Array:
        return self._apply(x, x.dtype)

    def _apply(self, x: Array, dtype: np.dtype) -> Array:
        return self.basis._apply(self.coordinates(x, dtype, jnp), dtype)

    def _count(self, row: jax.ShapeDtypeStruct, dtype: np.dtype) -> int:
        return self.basis._count(jax.ShapeDtypeStruct((1, len(self.numeric) + len(self.owners)), dtype), dtype)

    def _groups(self) -> tuple[Basis, ...]:
        return tuple(Encoded(**{**vars(self), "basis": group}) for group in self.basis._groups())

    def _n_inputs(self) -> int:
        return self.n_inputs

    def _has_categories(self) -> bool:
        return len(self.owners) > 0

    def _read(self, value: ArrayLike, name: str) -> Array:
        rows = self.columns.encoded(value, name)
        if not is_traced((self, rows)) and np.shape(rows)[1:] == (self.n_inputs,):
            owners, codes = np.asarray(self.owners), np.asarray(self.codes)
            for column in np.unique(owners):
                if not is_table(value) or not self.columns.names or self.columns.levels[column] is None:
                    given = np.unique(np.asarray(rows)[:, column].astype(codes.dtype))
                    unseen = np.setdiff1d(given[np.isfinite(given)], codes[owners == column])
                    warn_of_unseen(unseen.tolist(), self.columns.label(column))
        return as_inputs(rows, name)

    def _source(self, rows: Sliceable | ArrayLike, name: str) -> Source:
        return self.columns.source(rows, name)


def bent(z: Rows, low: Numbers, span: Numbers, bend: Numbers, xp: ModuleType) -> Rows:
    """Map low to low + span onto itself along a logarithm, and go on straight outside. A bend of 0 changes nothing."""
    t, c = (z - low) / span, xp.where(bend == 0, 1, bend)
    inside, rise = t.clip(0, 1), xp.expm1(c)
    curve = (xp.log1p(inside * rise) + (t - inside) * rise / (1 + inside * rise)) / c
    return xp.where(bend == 0, z, low + span * curve)


@pytree
class Smooth(Basis):
    """Features of the Matérn 5/2 kernel whose squared length is 1 everywhere.

    The first are Nyström's, k(z, centers) root, for z = bent(x) / width. The variance that they leave out is carried
    by waves, which vanish at the centres.
    """

    low: Numbers
    span: Numbers
    bend: Numbers
    width: Numbers
    centers: Numbers
    root: Numbers
    frequencies: Numbers

    def _count(self, row: jax.ShapeDtypeStruct, dtype: np.dtype) -> int:
        return len(self.root) + 2 * self.frequencies.shape[1]

    def features(self, x: Array) -> Array:
        low, span, bend, width, root, frequencies = (
            part.astype(x.dtype) for part in (self.low, self.span, self.bend, self.width, self.root, self.frequencies)
        )
        z = bent(x, low, span, bend, jnp) / width
        phi = dot(matern(scaled_distances(z, self.centers, jnp.ones((), x.dtype), "fitted"), 2.5), root)
        # Below the floor it is all rounding, and the square root would have a wild derivative.
        left, floor = 1 - squared_norms(phi), jnp.finfo(x.dtype).eps
        height, turns = jnp.sqrt(jnp.maximum(left, floor) / frequencies.shape[1])[:, None], dot(z, frequencies)
        first, second = _wave(turns), _wave(turns + 0.25)
        height *= lax.rsqrt(first * first + second * second)
        return jnp.concatenate([phi, height * first, height * second], axis=1)


def _wave(turns: Array) -> Array:
    """Parabolas in the shape of a sine, which on a CPU would cost as much as all the other features."""
    phase = turns - jnp.round(turns)
    return 8 * phase * (1 - 2 * jnp.abs(phase))

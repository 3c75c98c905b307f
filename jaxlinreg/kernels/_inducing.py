"""Features that stand in for any kernel, from its values at some centres.

They are Nyström's (Williams and Seeger, 2001), so their inner products are the kernel's wherever one of the two rows is
a centre. Elsewhere they leave variance out, and a few waves carry it, as in `basis.SparseMatern`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import working_dtype
from .._components.component import Composite
from .._linalg.algebra import cholesky, dot, invert_factor, squared_norms
from .._runtime.pytree import pytree
from ..basis import Basis, Factored
from ..basis._matern import slack_of, unit_waves
from ..basis._nystrom import rounding_of
from ._core import Embedded, Kernel, PreparedKernel

N_WAVES = 64
_FEWEST_CENTERS = 256


@pytree
class Inducing(Composite, Basis):
    """The features of `kernel` / `unit`. The waves have these `rates`, in turns for each unit of each input."""

    kernel: Kernel
    centers: Array
    unit: Array
    rates: Array

    _leaves_variance_out = True

    @classmethod
    def at(cls, kernel: Kernel, centers: Array, dtype: np.dtype) -> "Inducing":
        ready = PreparedKernel.of(kernel, dtype)
        embedded = ready.embed(centers)
        # Copies of a centre all round alike, and many of them outweigh the nugget, which is a share of the unit.
        # So the unit is made up to eight times larger once a thirty-second of the centres are alike.
        margin = jnp.clip(32 * _largest_share_of_copies(ready.between(embedded, embedded)), 1, 8)
        unit = lax.stop_gradient(margin * ready.variances(embedded).max())
        rows = lax.stop_gradient(_flat(centers, dtype))
        spread = jnp.where(rows.std(0) > 0, rows.std(0), 1)
        # What the centres leave out varies over about the distance between them, and so do the waves.
        squares = lax.map(lambda row: squared_norms((rows - row) / spread), rows[-64:])
        spacing = jnp.sqrt(jnp.median(jnp.where(squares > 0, squares, jnp.inf).min(1))).clip(1e-3, 1e3)
        directions = np.random.RandomState(0).normal(size=(rows.shape[1], N_WAVES // 2)).astype(dtype)
        return cls(kernel, centers, jnp.where(unit > 0, unit, 1), directions / (jnp.pi * spacing * spread[:, None]))

    def features(self, x: Array) -> Array:
        return self.prepare(working_dtype(x)).features(x)

    def _probe(self, x: Array, anchors: Array, dtype: np.dtype) -> Array:
        """The waves vary along every column, even one that the kernel ignores."""
        return self.kernel._probe(x, anchors, dtype)

    def prepare(self, dtype: np.dtype) -> Basis:
        kernel = PreparedKernel.of(self.kernel, dtype)
        centers = kernel.embed(self.centers)
        unit = self.unit.astype(dtype)
        nugget = rounding_of(len(self.centers), dtype)
        root = invert_factor(
            cholesky(kernel.between(centers, centers) / unit + nugget * jnp.eye(len(self.centers), dtype=dtype))
        )
        waves = _Waves(_flat(self.centers, dtype).mean(0), self.rates.astype(dtype))
        columns = _Columns(kernel, centers, unit)
        extra = _Extra(kernel, unit)
        return Factored(None, columns, root, waves, N_WAVES, slack_of(root, nugget), learns_waves=False, extra=extra)


def _largest_share_of_copies(covariance: Array) -> Array:
    """The share of the rows that are in the largest group which the kernel cannot tell apart."""
    variances = jnp.diagonal(covariance)
    is_copy = covariance >= (1 - 2 * jnp.finfo(covariance.dtype).eps) * (variances + variances[:, None]) / 2
    return is_copy.mean(1, dtype=covariance.dtype).max()


def _flat(x: Array, dtype: np.dtype) -> Array:
    rows = x.astype(dtype).reshape(len(x), np.prod(x.shape[1:], dtype=int))
    return jnp.where(jnp.isnan(rows), 0, rows)


@pytree
class _Columns(Composite, Basis):
    kernel: PreparedKernel
    centers: Embedded
    unit: Array

    def features(self, x: Array) -> Array:
        return self.kernel.between(self.kernel.embed(x), self.centers) / self.unit


@pytree
class _Extra(Composite, Basis):
    """A row's variance beyond 1."""

    kernel: PreparedKernel
    unit: Array

    def features(self, x: Array) -> Array:
        return (self.kernel.variances(self.kernel.embed(x)) / self.unit - 1)[:, None]


@pytree
class _Waves(Basis):
    origin: Array
    rates: Array

    def features(self, x: Array) -> Array:
        return unit_waves(dot(_flat(x, self.origin.dtype) - self.origin, self.rates))


def filled_centers(x: Array, is_real: Array) -> Array:
    """The real rows, and enough others among them that the centres cover their range.

    Each entry of those lies between two of its column's, or for whole numbers, which may be codes, is one of them.
    """
    count = max(len(x), _FEWEST_CENTERS)
    flat = x.reshape(len(x), -1)
    first, second, share = np.random.RandomState(0).random_sample((3, count, flat.shape[1])).astype(np.float32)
    real_first = jnp.argsort(~is_real)
    ends = [
        jnp.take_along_axis(flat, real_first[(own * is_real.sum()).astype(jnp.int32)], 0) for own in (first, second)
    ]
    is_whole = ((flat == jnp.round(flat)) | jnp.isnan(flat)).all(0)
    mixed = jnp.where(is_whole, ends[0], (ends[0] + share * (ends[1] - ends[0])).astype(x.dtype))
    spare = count - len(x)
    centers = jnp.where(jnp.pad(is_real, (0, spare))[:, None], jnp.pad(flat, ((0, spare), (0, 0))), mixed)
    return centers.reshape(count, *x.shape[1:])

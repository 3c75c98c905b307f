"""The form of a kernel basis whose triangular matrix can be multiplied into whatever comes next."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import working_dtype
from .._linalg.algebra import dot, norms_times_upper, squared_norms, times_upper
from .._runtime.pytree import pytree, replace, static
from ._core import Basis, features_of


class Pieces(NamedTuple):
    """What the three bases of a Factored give for some rows."""

    plain: Array
    kernel: Array
    waves: Array


@pytree
class Factored(Basis):
    """φ(x) = [plain(x), kernel(x) · root, height · waves(x)], where height² = 1 − slack − ‖kernel(x) · root‖².

    Return one from `prepare`, and selection folds `root` into whatever multiplies the features next.

    Args:
        plain: any features that come first, or None.
        kernel: a kernel with k(x, x) = 1, at c centres.
        root: upper triangular, (c, c), with ‖kernel(x) · root‖ ≤ 1.
        waves: features of unit length.
        n_waves: how many features `waves` has.
        slack: the variance that the waves need not carry.
        learns_waves: whether labels update the waves' weights. If not, the waves count as each labelled row's noise.
        extra: one feature, which is a variance that is added to height², or None.
    """

    plain: Basis | None
    kernel: Basis
    root: Array
    waves: Basis
    n_waves: int = static()
    slack: Array
    learns_waves: bool = static(default=True)
    extra: Basis | None = None

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        return (self.plain or self.kernel).cast_inputs(x, dtype)

    def features(self, x: Array) -> Array:
        plain, kernel, waves = pieces_of(self, x)
        whitened = times_upper(kernel, self.root)
        height = _height(self, x, squared_norms(whitened))
        return jnp.concatenate([plain, whitened, height[:, None] * waves], axis=1)


def pieces_of(basis: Factored, x: Array) -> Pieces:
    dtype = working_dtype(basis.root)
    plain = jnp.zeros((len(x), 0), dtype) if basis.plain is None else features_of(basis.plain, x, dtype)
    return Pieces(plain, features_of(basis.kernel, x, dtype), features_of(basis.waves, x, dtype))


def _height(basis: Factored, x: Array, explained: Array) -> Array:
    extra = 0 if basis.extra is None else features_of(basis.extra, x, explained.dtype)[:, 0]
    # Below the floor it is all rounding, and the square root would have a wild derivative.
    return jnp.sqrt(jnp.maximum(1 + extra - basis.slack - explained, jnp.finfo(explained.dtype).eps))


def heights_at(basis: Factored, x: Array) -> Array:
    return _height(basis, x, norms_times_upper(pieces_of(basis, x).kernel, basis.root))


def unmixed_features(basis: Factored, x: Array, heights: Array) -> Array:
    """The features before `root`, which cost O(c) a row."""
    plain, kernel, waves = pieces_of(basis, x)
    return jnp.concatenate([plain, kernel, heights[:, None] * waves], axis=1)


def kernel_columns(basis: Factored, m: int) -> slice:
    """Where the kernel's features are among all m."""
    return slice(m - basis.n_waves - len(basis.root), m - basis.n_waves)


def folded(basis: Factored, columns: Array) -> Array:
    """What the unmixed features must multiply to give features @ columns."""
    own = kernel_columns(basis, len(columns))
    return columns.at[own].set(dot(basis.root, columns[own]))


def wrapped(basis: Basis, wrap: Callable[[Basis], Basis]) -> Basis:
    """wrap(basis), for a wrapper of the inputs. A Factored stays outermost, where selection finds it."""
    if not isinstance(basis, Factored):
        return wrap(basis)
    plain = None if basis.plain is None else wrap(basis.plain)
    extra = None if basis.extra is None else wrap(basis.extra)
    return replace(basis, plain=plain, kernel=wrap(basis.kernel), waves=wrap(basis.waves), extra=extra)

"""What every basis shares, and the two that need nothing more."""

from collections.abc import Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.inputs import as_inputs, working_dtype
from .._runtime.pytree import Extensible, pytree
from .._runtime.sources import Source
from .._runtime.types import ArrayLike, Sliceable
from .._runtime.usercode import watched

# The factor of this many features is 2 GB in float64, and a fit holds several matrices of that size.
MAX_FEATURES = 16_384


def check_feature_count(count: int, what: str) -> None:
    if count > MAX_FEATURES:
        raise ValueError(
            f"{what} has {count:,} features; the limit is {MAX_FEATURES:,}. "
            "Use a smaller basis, fewer inputs, or basis.RandomFourier."
        )


class Basis(Extensible):
    """A map from inputs to features. A subclass writes `features`.

    Every subclass is a pytree, whose attributes that are floats or arrays are its parameters. Three class attributes
    name some of them for `tune`: the `positive` move in log space, the `tuned` are trained by default, and the
    `widths` are lengths, which start from the best of several multiples and come under `width_spread`.

    >>> class Wave(jlr.basis.Basis):
    ...     positive = tuned = ("period",)
    ...     def __init__(self, period):
    ...         self.period = period
    ...     def features(self, x):
    ...         return x / self.period
    >>> Wave(2.0)([1.0, 3.0]).tolist()
    [[0.5], [1.5]]
    """

    positive: ClassVar[tuple[str, ...]] = ()
    tuned: ClassVar[tuple[str, ...]] = ()
    widths: ClassVar[tuple[str, ...]] = ()
    # Whether features cost so little that a shortlist had better hold its inputs.
    _is_cheap: ClassVar[bool] = False
    _is_identity: ClassVar[bool] = False

    def features(self, x: Array) -> Array:
        """Map floating inputs (n, d) to features (n, m), each row alone. It is called on chunks of rows."""
        raise NotImplementedError(f"{type(self).__name__} must define features(x).")

    def prepare(self, dtype: np.dtype) -> "Basis":
        """A basis with the same features, in which the work that every chunk of this dtype needs is already done."""
        return self

    def __call__(self, x: ArrayLike) -> Array:
        """The features, (n, m), of inputs (n, d) or (n,)."""
        inputs = self._read(x, "x")
        return self._prepared(dtype := working_dtype(inputs))._apply(inputs, dtype)

    def declared(self, kind: str) -> list[str]:
        """The paths that this basis and those inside it list as "positive", "tuned" or "widths"."""
        return [
            *getattr(self, kind),
            *(f"{name}.{path}" for name, part in self._parts() for path in part.declared(kind)),
        ]

    def _prepared(self, dtype: np.dtype) -> "Basis":
        return watched(type(self).prepare, self, dtype=dtype)

    def _apply(self, x: Array, dtype: np.dtype) -> Array:
        """The features of inputs as they are stored."""
        return checked_features(watched(type(self).features, self, x.astype(dtype)), x, dtype)

    def _count(self, row: jax.ShapeDtypeStruct, dtype: np.dtype) -> int:
        """The number of features. A basis that is slow to trace may know it."""
        return jax.eval_shape(lambda x: self._prepared(dtype)._apply(x, dtype), row).shape[1]

    def _as_seen(self, x: Array, dtype: np.dtype) -> Array:
        """Stored inputs, as users' code should get them."""
        return x.astype(dtype)

    def _n_inputs(self) -> int | None:
        """The number of inputs, where the basis fixes it."""
        return None

    def _parts(self) -> Iterator[tuple[str, "Basis"]]:
        """The bases inside this one, with their paths."""
        for path, node in jax.tree.leaves_with_path(self, lambda node: node is not self and isinstance(node, Basis)):
            if isinstance(node, Basis):
                yield jax.tree_util.keystr(path, simple=True, separator="."), node

    def _groups(self) -> tuple["Basis", ...]:
        """Bases whose features, side by side, are as many as this one's. Each may have its own α."""
        return (self,)

    def _has_categories(self) -> bool:
        return False

    def _takes_any_shape(self) -> bool:
        return False

    def _read(self, value: ArrayLike, name: str) -> Array:
        """Turn what a user passed into an array of inputs."""
        return as_inputs(value, name, any_shape=self._takes_any_shape())

    def _read_like(self, value: ArrayLike | None, name: str, shape: tuple[int, ...]) -> Array | None:
        """Optional inputs that must have the pool's columns, or None if there are none."""
        if value is None or (array := self._read(value, name)).shape[0] == 0:
            return None
        if array.shape[1:] != shape[1:]:
            columns = " × ".join(map(str, shape[1:]))
            raise ValueError(f"Expected {name} with {columns} columns, like the candidates; got shape {array.shape}.")
        return array

    def _source(self, rows: Sliceable | ArrayLike, name: str) -> Source:
        """Like `_read`, for rows that may be on disk."""
        return Source(rows, name, any_shape=self._takes_any_shape())


@pytree
class Identity(Basis):
    """φ(x) = x, for inputs that are already features."""

    _is_cheap: ClassVar[bool] = True
    _is_identity: ClassVar[bool] = True

    def features(self, x: Array) -> Array:
        return x


@pytree
class Constant(Basis):
    """φ(x) = 1, the intercept."""

    def features(self, x: Array) -> Array:
        return jnp.ones((len(x), 1), x.dtype)

    def _takes_any_shape(self) -> bool:
        return True


def checked_features(result: Array, x: Array, dtype: np.dtype) -> Array:
    phi = jnp.asarray(result)
    if phi.ndim != 2 or len(phi) != len(x) or phi.shape[1] == 0 or jnp.iscomplexobj(phi):
        raise ValueError(
            f"Expected the basis function to map shape {x.shape} to real features of shape ({len(x)}, m); "
            f"got {phi.dtype} of shape {phi.shape}."
        )
    return phi.astype(dtype)


def count_features(basis: Basis, x: Array | np.ndarray | jax.ShapeDtypeStruct, dtype: np.dtype) -> int:
    """The number of features of inputs like x, found without computing any."""
    count = basis._count(jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), dtype)
    check_feature_count(count, "The basis")
    return count


def features(basis: Basis, x: Array, dtype: np.dtype) -> Array:
    """One chunk's features. A row with a NaN or an infinity gets features that are not finite, whatever the basis."""
    phi = basis._apply(x, dtype)
    if basis._is_identity or not jnp.issubdtype(x.dtype, jnp.floating):
        return phi
    finite = jnp.isfinite(x.astype(dtype)).all(range(1, x.ndim))
    return phi + jnp.where(finite, 0, jnp.nan).astype(dtype)[:, None]

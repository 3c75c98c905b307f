"""What every basis shares, the two that need nothing more, and how the library calls any of them."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import working_dtype
from .._components.component import Component, contains, nan_at_bad_rows, read_inputs
from .._runtime.pytree import pytree
from .._runtime.types import Table
from .._runtime.usercode import call_user_code, is_library_code

# The factor of this many features is 2 GB in float64, and a fit holds several matrices of that size.
MAX_FEATURES = 16_384


def check_feature_count(count: int, what: str) -> None:
    if count > MAX_FEATURES:
        raise ValueError(
            f"{what} has {count:,} features; the limit is {MAX_FEATURES:,}. "
            "Use a smaller basis, fewer inputs, or basis.RandomFourier."
        )


class Basis(Component):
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

    # Whether it has features that labels never update, whose variance counts as each labelled row's noise.
    _leaves_variance_out: ClassVar[bool] = False

    def features(self, x: Array) -> Array:
        """Map floating inputs (n, d) to features (n, m), each row alone. It is called on chunks of rows."""
        raise NotImplementedError(f"{type(self).__name__} must define features(x).")

    def prepare(self, dtype: np.dtype) -> "Basis":
        """A basis with the same features, in which the work that every chunk of this dtype needs is already done."""
        return self

    def prior_groups(self) -> tuple["Basis", ...]:
        """Bases whose features, side by side, are this one's. A Model may give each its own α."""
        return (self,)

    def _probe(self, x: Array, anchors: Array, dtype: np.dtype) -> Array:
        return features_of(prepare_basis(self, dtype), x, dtype)

    def __call__(self, x: Table) -> Array:
        """The features, (n, m), of inputs (n, d) or (n,)."""
        inputs = read_inputs(self, x, "x")
        dtype = working_dtype(inputs)
        return features_of(prepare_basis(self, dtype), inputs, dtype)


@pytree
class Identity(Basis):
    """φ(x) = x, for inputs that are already features."""

    def features(self, x: Array) -> Array:
        return x


@pytree
class Constant(Basis):
    """φ(x) = 1, the intercept."""

    takes_any_shape = True

    def features(self, x: Array) -> Array:
        return jnp.ones((len(x), 1), working_dtype(x))


def is_identity(basis: Basis) -> bool:
    """Whether a pool's rows are their own features, so that nothing need be computed or kept."""
    return type(basis) is Identity


def prepare_basis(basis: Basis, dtype: np.dtype) -> Basis:
    # What we prepare stands in for our own features, and not for a subclass's.
    if is_library_code(type(basis).prepare) and not is_library_code(type(basis).features):
        return basis
    return call_user_code(type(basis).prepare, basis, dtype=dtype)


def features_of(basis: Basis, x: Array, dtype: np.dtype) -> Array:
    """The features of inputs as they are stored."""
    phi = jnp.asarray(call_user_code(type(basis).features, basis, basis.cast_inputs(x, dtype)))
    if phi.ndim != 2 or len(phi) != len(x) or phi.shape[1] == 0 or jnp.iscomplexobj(phi):
        raise ValueError(
            f"Expected the basis function to map shape {x.shape} to real features of shape ({len(x)}, m); "
            f"got {phi.dtype} of shape {phi.shape}."
        )
    return phi.astype(dtype)


def features(basis: Basis, x: Array, dtype: np.dtype) -> Array:
    """One chunk's features. A row with a NaN or an infinity gets features that are not finite, whatever the basis."""
    phi = features_of(basis, x, dtype)
    return phi if is_identity(basis) else phi + nan_at_bad_rows(basis, x, dtype)[:, None]


def count_features(basis: Basis, x: Array | np.ndarray | jax.ShapeDtypeStruct, dtype: np.dtype) -> int:
    """The number of features of inputs like x, found without computing any."""
    row = jax.ShapeDtypeStruct((1, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
    if not contains(basis, _is_users_code):
        count = _remembered_features.eval_shape(basis, row, dtype).shape[1]
    else:
        count = jax.eval_shape(lambda row: _features_at_once(basis, row, dtype), row).shape[1]
    check_feature_count(count, "The basis")
    return count


def _features_at_once(basis: Basis, x: Array, dtype: np.dtype) -> Array:
    return features_of(prepare_basis(basis, dtype), x, dtype)


# Counting is frequent, and jit remembers a trace. Users' code is traced afresh, since what it captures may change.
_remembered_features = jax.jit(_features_at_once, static_argnums=2)


def _is_users_code(basis: Component) -> bool:
    return not type(basis).__module__.startswith("jaxlinreg.") or hasattr(basis, "fn")

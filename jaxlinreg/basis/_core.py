"""The base class of all bases, the two simplest bases, and the functions through which the library calls any basis.

A basis maps n rows of d inputs to m features each. It may be a user's code, so the library does not call `prepare` or
`features` directly. It calls `prepare_basis` once, and then `features_of` or `features_flagging_bad_rows` on each chunk
of rows. These functions go through `call_user_code`, which notices changes to values that the user's code captures.
"""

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

# The Cholesky factor of this many features is 2 GB in float64, and a fit holds several matrices of that size.
MAX_FEATURES = 16_384


def check_feature_count(count: int, subject: str) -> None:
    """Raise if a basis would have too many features. `subject` names the basis at the start of the message."""
    if count > MAX_FEATURES:
        raise ValueError(
            f"{subject} has {count:,} features; the limit is {MAX_FEATURES:,}. "
            "Use a smaller basis, fewer inputs, or basis.RandomFourier."
        )


class Basis(Component):
    """A feature map φ, from inputs to the features of a linear model. A subclass writes `features`.

    Every subclass is a pytree, whose attributes that are floats or arrays are its parameters. Three class attributes
    name some of them for `tune`. `positive` lists parameters to optimise in log space, and `tuned` those to train by
    default. `widths` lists length scales: `tune` starts them from the best of several multiples of their values, and
    `tune`'s argument `width_spread` applies to them.

    >>> class Wave(jlr.basis.Basis):
    ...     positive = tuned = ("period",)
    ...     def __init__(self, period):
    ...         self.period = period
    ...     def features(self, x):
    ...         return x / self.period
    >>> Wave(2.0)([1.0, 3.0]).tolist()
    [[0.5], [1.5]]
    """

    # A sparse approximation (FITC) sets this to True, for `tune` to read. Labels never update the weights of some of
    # its features, and the prior variance of those features counts as noise at each labelled row.
    _leaves_variance_out: ClassVar[bool] = False

    def features(self, x: Array) -> Array:
        """Map floating inputs (n, d) to features (n, m). It gets chunks of rows, so must treat rows independently."""
        raise NotImplementedError(f"{type(self).__name__} must define features(x).")

    def prepare(self, dtype: np.dtype) -> "Basis":
        """Return a basis with the same features, having precomputed in `dtype` whatever does not depend on the rows."""
        return self

    def prior_groups(self) -> tuple["Basis", ...]:
        """Split this basis into bases whose features concatenate to its own. Each may have its own prior precision."""
        return (self,)

    def _probe(self, x: Array, anchors: Array, dtype: np.dtype) -> Array:
        """Return the features, to test whether float32 holds x well enough.

        `anchors` are the rows that a kernel would compare x with. A basis has no use for them.
        """
        return features_of(prepare_basis(self, dtype), x, dtype)

    def __call__(self, x: Table) -> Array:
        """Return the features, (n, m), of inputs (n, d) or (n,)."""
        inputs = read_inputs(self, x, "x")
        dtype = working_dtype(inputs)
        return features_of(prepare_basis(self, dtype), inputs, dtype)


@pytree
class Identity(Basis):
    """The basis φ(x) = x, for inputs that are already features."""

    def features(self, x: Array) -> Array:
        """Return the inputs themselves."""
        return x


@pytree
class Constant(Basis):
    """The basis φ(x) = 1, whose one weight is the intercept."""

    # A row may have any shape, since only the number of rows is read.
    takes_any_shape = True

    def features(self, x: Array) -> Array:
        """Return a column of ones, (n, 1)."""
        return jnp.ones((len(x), 1), working_dtype(x))


def is_identity(basis: Basis) -> bool:
    """Say whether rows are their own features, so that no features need be stored. A subclass does not count."""
    return type(basis) is Identity


def prepare_basis(basis: Basis, dtype: np.dtype) -> Basis:
    """Return `basis.prepare(dtype)`, or the basis itself if preparing would bypass a user's override of `features`."""
    # A built-in `prepare` returns a basis that computes the built-in features, and knows nothing of an override.
    if is_library_code(type(basis).prepare) and not is_library_code(type(basis).features):
        return basis
    return call_user_code(type(basis).prepare, basis, dtype=dtype)


def features_of(basis: Basis, x: Array, dtype: np.dtype) -> Array:
    """Return the features of x in `dtype`, (n, m), and check their shape. x may have any real dtype."""
    phi = jnp.asarray(call_user_code(type(basis).features, basis, basis.cast_inputs(x, dtype)))
    if phi.ndim != 2 or len(phi) != len(x) or phi.shape[1] == 0 or jnp.iscomplexobj(phi):
        raise ValueError(
            f"Expected the basis function to map shape {x.shape} to real features of shape ({len(x)}, m); "
            f"got {phi.dtype} of shape {phi.shape}."
        )
    return phi.astype(dtype)


def features_flagging_bad_rows(basis: Basis, x: Array, dtype: np.dtype) -> Array:
    """Return the features of x, (n, m), and make sure that each bad row has a feature that is not finite.

    A row is bad if it holds an infinity, or a NaN that the basis does not take for a missing value. Callers find bad
    rows by their features, so the fault must show even if the basis ignores the column that holds it.
    """
    phi = features_of(basis, x, dtype)
    if is_identity(basis):
        return phi
    return phi + nan_at_bad_rows(basis, x, dtype)[:, None]


def count_features(basis: Basis, x: Array | np.ndarray | jax.ShapeDtypeStruct, dtype: np.dtype) -> int:
    """Return the number of features for inputs like x, without computing any. Raise if there are too many."""
    row = jax.ShapeDtypeStruct((1, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
    if contains(basis, _runs_user_code):
        # A user's code is traced afresh, since the values that it captures may have changed.
        count = jax.eval_shape(lambda row: _prepare_and_evaluate(basis, row, dtype), row).shape[1]
    else:
        count = _prepare_and_evaluate_jitted.eval_shape(basis, row, dtype).shape[1]
    check_feature_count(count, "The basis")
    return count


def _prepare_and_evaluate(basis: Basis, x: Array, dtype: np.dtype) -> Array:
    return features_of(prepare_basis(basis, dtype), x, dtype)


# This is never run. Features are counted often, and jit remembers the trace that gives their shape.
_prepare_and_evaluate_jitted = jax.jit(_prepare_and_evaluate, static_argnums=2)


def _runs_user_code(component: Component) -> bool:
    """Say whether the component is of a user's class, or holds a user's function as `Function` and `Gradient` do."""
    return not type(component).__module__.startswith("jaxlinreg.") or hasattr(component, "fn")

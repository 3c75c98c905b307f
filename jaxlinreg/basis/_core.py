"""What every basis shares, and the three that need nothing more."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.inputs import as_inputs, working_dtype
from .._base.pytree import as_pytree_callable, assign, pytree

# The factor of this many features is 2 GB in float64, and a fit holds several matrices of that size.
MAX_FEATURES = 16_384


def check_feature_count(count: int, what: str) -> None:
    if count > MAX_FEATURES:
        raise ValueError(
            f"{what} has {count:,} features; the limit is {MAX_FEATURES:,}. "
            "Use a smaller basis, fewer inputs, or basis.RandomFourier."
        )


class Basis:
    """Subclasses write `_features` for checked (n, d) floating inputs, and keep the inputs' dtype."""

    def __call__(self, x: Any) -> Array:
        x = as_inputs(x)
        return self._features(x.astype(working_dtype(x)))

    def _features(self, x: Array) -> Array:
        raise NotImplementedError

    def _n_inputs(self) -> int | None:
        """The number of inputs, where the basis fixes it."""
        return None


@pytree
class Identity(Basis):
    """φ(x) = x, for inputs that are already features."""

    def _features(self, x: Array) -> Array:
        return x


@pytree
class Constant(Basis):
    """φ(x) = 1, the intercept."""

    def _features(self, x: Array) -> Array:
        return jnp.ones((len(x), 1), x.dtype)


@pytree
class Function(Basis):
    """φ(x) = fn(x), or fn(params, x): a network's last layer, for example.

    `fn` must be traceable by JAX and treat each row alone, because it is called on chunks of floating (n, d) inputs.
    `params` is any pytree of arrays. Reuse one `fn`: a new function object means a new compilation.
    """

    fn: Callable[..., Any]
    params: Any

    def __init__(self, fn: Callable[..., Any], params: Any = None) -> None:
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"Expected a basis such as basis.Polynomial(2), or a function of x; got {fn!r}.")
        assign(self, fn=as_pytree_callable(fn), params=params)

    def _features(self, x: Array) -> Array:
        features = jnp.asarray(self.fn(x) if self.params is None else self.fn(self.params, x))
        if features.ndim != 2 or len(features) != len(x) or features.shape[1] == 0 or jnp.iscomplexobj(features):
            raise ValueError(
                f"Expected the basis function to map shape {x.shape} to real features of shape ({len(x)}, m); "
                f"got {features.dtype} of shape {features.shape}."
            )
        return features.astype(x.dtype)


def as_basis(basis: Any) -> Basis:
    return basis if isinstance(basis, Basis) else Function(basis)


def count_features(basis: Basis, n_inputs: int, dtype: Any) -> int:
    """The number of features, found without computing any."""
    count = jax.eval_shape(lambda x: basis._features(x), jax.ShapeDtypeStruct((1, n_inputs), dtype)).shape[1]
    check_feature_count(count, "The basis")
    return count


def features(basis: Basis, x: Array, dtype: Any) -> Array:
    """One chunk's features. A row with a NaN or an infinity gets features that are not finite, whatever the basis."""
    x = x.astype(dtype)
    if isinstance(basis, Identity):
        return x
    return basis._features(x) + jnp.where(jnp.isfinite(x).all(1, keepdims=True), 0, jnp.nan).astype(dtype)

"""Bases made from a user's function, such as a network."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.pytree import assign, pytree, static
from .._base.usercode import call, traceable
from ._core import Basis, checked_features

BasisLike: TypeAlias = Basis | Callable[[Array], Array]


@pytree
class Function(Basis):
    """φ(x) = fn(x), or fn(params, x): a network's last layer, for example.

    Reuse one `fn`: a new function object, or a new value captured by it, means a new compilation.

    Args:
        fn: a function or a Flax or Equinox module. JAX must be able to trace it, and it must treat each row alone,
            because it is called on chunks (n, ...) of the inputs. It returns (n, m).
        params: any pytree, or a module. It is copied, so later changes to it do not reach the basis.
        positive: paths in `params`, such as "width", that `tune` must keep positive.
        tokens: True passes integer inputs as they are, and False makes them floats. By default they become floats
            unless `fn` refuses floats, as an embedding does.
    """

    fn: Callable[..., Array]
    params: Any
    positive: tuple[str, ...] = static()  # type: ignore[misc]
    tokens: bool | None = static()

    def __init__(
        self, fn: Callable[..., Array], params: Any = None, *, positive: Sequence[str] = (), tokens: bool | None = None
    ) -> None:
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"Expected a basis such as basis.Polynomial(2), or a function of x; got {fn!r}.")
        names = tuple(f"params.{name}".rstrip(".") for name in ([positive] if isinstance(positive, str) else positive))
        assign(self, fn=traceable(fn), params=traceable(_copied(params)), positive=names, tokens=tokens)

    def features(self, x: Array) -> Array:
        return call(self.fn, x) if self.params is None else call(self.fn, self.params, x)

    def _apply(self, x: Array, dtype: np.dtype) -> Array:
        return checked_features(self.features(self._as_seen(x, dtype)), x, dtype)

    def _as_seen(self, x: Array, dtype: np.dtype) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.integer) or self.tokens is False:
            return x.astype(dtype)
        return x if self.tokens or self._refuses(jax.ShapeDtypeStruct((1, *x.shape[1:]), dtype)) else x.astype(dtype)

    def _refuses(self, row: jax.ShapeDtypeStruct) -> bool:
        try:
            jax.eval_shape(lambda x: self.features(x), row)
        except Exception:  # if integers are not the cure, the same error comes again with them
            return True
        return False

    def _takes_any_shape(self) -> bool:
        return True


def _copied(params: Any) -> Any:
    """New containers, and copies of NumPy's arrays. JAX's cannot change."""
    return jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, params)


def as_basis(basis: BasisLike) -> Basis:
    return basis if isinstance(basis, Basis) else Function(basis)

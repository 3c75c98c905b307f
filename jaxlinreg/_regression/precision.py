"""Beliefs that need float64, whatever JAX's setting. `fit` and `suggest` make one where float32 would be wrong."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import jax
import numpy as np

from .._runtime.errors import USE_FLOAT64
from .._runtime.inputs import default_float
from .._runtime.pytree import Extensible
from .._runtime.target import is_staging

if TYPE_CHECKING:
    from .model import Model

P = ParamSpec("P")
T = TypeVar("T")


class KeepsPrecision:
    """The base of the beliefs, and of their forms inside compiled programs."""

    @property
    def _models(self) -> tuple["Model", ...]:
        return (self.model,)  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, object]:
        # With float64 off, JAX would cut its own arrays as it unpickled them.
        if result_dtype(self) is None:
            return vars(self)
        return jax.tree.map(_on_host, vars(self), is_leaf=lambda node: node is not self and _is_belief(node))


def _on_host(leaf: object) -> object:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf


def _is_belief(node: object) -> bool:
    return isinstance(node, KeepsPrecision)


def result_dtype(*arguments: object) -> np.dtype | None:
    """If any belief among these, or in a criterion among them, needs float64: the type that results come back in."""
    holders = [each for each in arguments if isinstance(each, KeepsPrecision | Extensible)]
    beliefs = filter(_is_belief, jax.tree.leaves(holders, is_leaf=_is_belief))
    names = [model._result_dtype for belief in beliefs for model in belief._models if model._result_dtype]
    return np.result_type(*names) if names else None


def precision_for(*arguments: object) -> contextlib.AbstractContextManager[None]:
    """A block with float64 on, if these need it."""
    if default_float() == np.float64 or result_dtype(*arguments) is None:
        return contextlib.nullcontext()
    if is_staging():
        raise TypeError(
            "This belief needs float64, since float32 would lose its inputs, its labels or their small noise. JAX "
            f"cannot turn that on inside jit, vmap or grad, so {USE_FLOAT64}."
        )
    return jax.enable_x64(True)


def _as_result(leaf: object, dtype: np.dtype) -> object:
    if not isinstance(leaf, jax.Array | np.ndarray) or leaf.dtype != np.float64:
        return leaf
    if dtype == np.float64:  # with float64 off, JAX would cut it at its first use
        return leaf if default_float() == np.float64 else np.asarray(leaf)
    if isinstance(leaf, np.ndarray) or is_staging() or len(leaf.devices()) > 1:
        return leaf.astype(dtype)
    return jax.device_put(np.asarray(leaf, dtype), leaf.sharding if leaf.committed else None)  # which compiles nothing


def in_its_precision(verb: Callable[P, T]) -> Callable[P, T]:
    """Let a function of a belief compute in the precision that the belief needs."""

    @functools.wraps(verb)
    def called(*arguments: P.args, **options: P.kwargs) -> T:
        given = *arguments, *options.values()
        if (dtype := result_dtype(*given)) is None:
            return verb(*arguments, **options)
        with precision_for(*given):
            result = verb(*arguments, **options)
        return jax.tree.map(lambda leaf: _as_result(leaf, dtype), result, is_leaf=_is_belief)

    return called

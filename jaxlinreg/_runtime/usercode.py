"""Users' functions inside compiled programs.

jit knows a function by its identity, so a value that the function captures would go stale. Each call to user code is
therefore noted while a kernel is traced. Before that kernel runs again the calls are traced afresh, and if what they
compute has changed, the kernel is compiled again.
"""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs

from .pytree import StaticValue, is_data

T = TypeVar("T")
_tracers_seen = itertools.count(1)


@dataclasses.dataclass
class _Call:
    fn: Callable[..., object]
    shapes: tuple[object, ...]
    digest: bytes | None = None

    def fresh_digest(self) -> bytes:
        digest = hashlib.sha1(usedforsecurity=False)
        # The new lambda is what defeats JAX's cache of traces.
        jaxpr = jax.make_jaxpr(lambda *arguments: self.fn(*arguments))(*self.shapes)
        _digest(jaxpr, digest.update, {})
        if _has_own_derivative(jaxpr.jaxpr):  # a rule is traced only when it is used, and may capture values too
            with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # it need not be differentiable
                _digest(
                    jax.make_jaxpr(lambda *arguments: self._pulled_back(*arguments))(*self.shapes), digest.update, {}
                )
        return digest.digest()

    def _pulled_back(self, *arguments: object) -> object:
        result, pull_back = jax.vjp(self.fn, *arguments)
        return pull_back(result)


def _has_own_derivative(jaxpr: Jaxpr) -> bool:
    if any(equation.primitive.name.startswith(("custom_jvp", "custom_vjp")) for equation in jaxpr.eqns):
        return True
    return any(map(_has_own_derivative, subjaxprs(jaxpr)))


def _digest(node: Any, add: Callable[[Any], None], numbers: dict[int, int]) -> None:
    """Feed a jaxpr's operations, wiring and constants to a hash. Its printed form leaves the constants out."""
    if isinstance(node, jax.core.Tracer):
        add(str(next(_tracers_seen)).encode())  # its value is unknown, so it never counts as unchanged
    elif hasattr(node, "invars") and hasattr(node, "eqns"):
        for equation in node.eqns:
            add(equation.primitive.name.encode())
            _digest([*equation.invars, *equation.outvars, *equation.params.values()], add, numbers)
        _digest([*node.invars, *node.outvars, *getattr(node, "consts", ())], add, numbers)
    elif hasattr(node, "consts"):
        _digest([node.jaxpr, *node.consts], add, numbers)
    elif hasattr(node, "val"):
        _digest(node.val, add, numbers)
    elif hasattr(node, "dtype") and hasattr(node, "shape") and not isinstance(node, type):
        is_key = jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key)
        add(np.asarray(jax.random.key_data(node) if is_key else node).tobytes())
    elif hasattr(node, "aval"):
        add(f"{numbers.setdefault(id(node), len(numbers))}{node.aval}".encode())
    elif isinstance(node, tuple | list):
        for item in node:
            _digest(item, add, numbers)
    elif isinstance(node, int | float | str | np.dtype):
        add(repr(node).encode())


@dataclasses.dataclass
class Watch:
    """The calls to users' code that one program made when it was traced."""

    calls: dict[Hashable, _Call] = dataclasses.field(default_factory=dict)

    def is_unchanged(self) -> bool:
        return all(map(_unchanged, self.calls.values()))


_active: contextvars.ContextVar[Watch | None] = contextvars.ContextVar("watch", default=None)


@contextlib.contextmanager
def watching(watch: Watch) -> Iterator[None]:
    """Note in `watch` the calls to users' code that are traced within this block."""
    token = _active.set(watch)
    try:
        yield
    finally:
        _active.reset(token)
    for call in watch.calls.values():
        call.digest = call.digest or call.fresh_digest()
    if (outer := _active.get()) is not None:  # one kernel inside another
        outer.calls.update(watch.calls)


def _unchanged(call: _Call) -> bool:
    try:
        return call.digest == call.fresh_digest()
    except (TypeError, ValueError):  # what it captures no longer fits the old shapes
        return False


def is_library_code(fn: object) -> bool:
    """By where it was written, since a user's wrapper may take our function's name."""
    return getattr(fn, "__globals__", {}).get("__name__", "").startswith("jaxlinreg.")


def call_user_code(fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
    """Call a function that may be a user's. The arguments are pytrees of arrays, and the options are static."""
    if is_library_code(fn):
        return fn(*arguments, **options)
    watch = _active.get()
    token = _active.set(None)  # what it calls in turn is part of its own trace
    try:
        result = fn(*arguments, **options)
    finally:
        _active.reset(token)
    if watch is not None:
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jax.typeof(leaf).dtype), arguments)
        watch.calls[fn, jax.tree.structure(arguments)] = _Call(functools.partial(fn, **options), shapes)
    return result


def as_traceable(tree: T) -> T:
    """A user's callable or parameters, with what is not an array or a float made part of the tree's structure."""
    return tree if is_data(tree) else jax.tree.map(lambda leaf: leaf if is_data(leaf) else StaticValue(leaf), tree)


def from_traceable(tree: T) -> T:
    def is_fixed(node: object) -> bool:
        return isinstance(node, StaticValue)

    return jax.tree.map(lambda node: node.value if is_fixed(node) else node, tree, is_leaf=is_fixed)


class _Caller:
    """Not one of our functions, to `call_user_code`, since it runs whatever it is given."""

    def __call__(self, fn: Any, first: object, *others: object) -> Any:
        if not hasattr(first, "_declared"):  # parameters, whose NumPy arrays could not be indexed by a tracer
            first = from_traceable(
                jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, first)
            )
        return from_traceable(fn)(first, *others)


_caller = _Caller()


def call_traceable(fn: object, *arguments: object) -> Any:
    """Call what `as_traceable` returned, on parameters from there too or on other arguments."""
    return _caller(fn, *arguments) if is_library_code(from_traceable(fn)) else call_user_code(_caller, fn, *arguments)

"""Call users' functions inside compiled programs, and notice when a value that they capture has changed.

A *program* is a function that `devices.run_program` compiles. `jax.jit` knows a function by its identity, so a value
that the function captures would go stale. Each call to a user's function is therefore noted in a `Watch` while a
program is traced, with a *digest*, which is a hash of the operations and constants of that call. Before the program
runs again the calls are traced afresh. If a digest has changed, the program is compiled again.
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

from .pytree import StaticValue, is_data, is_library_pytree

T = TypeVar("T")

# Each captured tracer is hashed as a new number, so that no digest that has one is ever repeated.
_tracer_serial_numbers = itertools.count(1)


@dataclasses.dataclass
class _UserCall:
    """One call to a user's function, as a program made it while it was traced.

    Attributes:
        fn: the function, with its static options bound.
        shapes: its arguments, with a `ShapeDtypeStruct` for each array.
        digest: the hash of what it computed then, or None until the program's tracing has ended.
    """

    fn: Callable[..., object]
    shapes: tuple[object, ...]
    digest: bytes | None = None

    def current_digest(self) -> bytes:
        """Trace the function afresh, and return a hash of what it computes now."""
        hasher = hashlib.sha1(usedforsecurity=False)
        # A new lambda is what defeats JAX's cache of traces.
        jaxpr = jax.make_jaxpr(lambda *arguments: self.fn(*arguments))(*self.shapes)
        _hash_jaxpr(jaxpr, hasher.update, variable_numbers={})
        # A custom derivative rule may capture values too, and it is traced only when it is used.
        if _has_custom_derivative(jaxpr.jaxpr):
            with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # It need not be differentiable.
                backward_jaxpr = jax.make_jaxpr(lambda *arguments: self._backward_pass(*arguments))(*self.shapes)
                _hash_jaxpr(backward_jaxpr, hasher.update, variable_numbers={})
        return hasher.digest()

    def is_unchanged(self) -> bool:
        """Say whether the function still computes what it did when the program was traced."""
        try:
            return self.digest == self.current_digest()
        except (TypeError, ValueError):  # What it captures no longer fits the old shapes.
            return False

    def _backward_pass(self, *arguments: object) -> object:
        """Differentiate the function in reverse mode. Its own result serves as a cotangent of the right shape."""
        result, pull_back = jax.vjp(self.fn, *arguments)
        return pull_back(result)


def _has_custom_derivative(jaxpr: Jaxpr) -> bool:
    """Say whether a jaxpr calls a `custom_jvp` or `custom_vjp` function, at any depth."""
    if any(equation.primitive.name.startswith(("custom_jvp", "custom_vjp")) for equation in jaxpr.eqns):
        return True
    return any(map(_has_custom_derivative, subjaxprs(jaxpr)))


def _hash_jaxpr(node: Any, feed: Callable[[Any], None], variable_numbers: dict[int, int]) -> None:
    """Feed a jaxpr's operations, wiring and constants to a hash. Its printed form would leave the constants out.

    `node` is a jaxpr or any part of one. `variable_numbers` numbers the variables in the order that they are met, by
    their `id`, so that two traces of the same function give the same bytes.
    """
    if isinstance(node, jax.core.Tracer):
        # A captured tracer's value is unknown, so it never counts as unchanged.
        feed(str(next(_tracer_serial_numbers)).encode())
    elif hasattr(node, "invars") and hasattr(node, "eqns"):  # a jaxpr
        for equation in node.eqns:
            feed(equation.primitive.name.encode())
            _hash_jaxpr([*equation.invars, *equation.outvars, *equation.params.values()], feed, variable_numbers)
        _hash_jaxpr([*node.invars, *node.outvars, *getattr(node, "consts", ())], feed, variable_numbers)
    elif hasattr(node, "consts"):  # a closed jaxpr
        _hash_jaxpr([node.jaxpr, *node.consts], feed, variable_numbers)
    elif hasattr(node, "val"):  # a literal
        _hash_jaxpr(node.val, feed, variable_numbers)
    elif hasattr(node, "dtype") and hasattr(node, "shape") and not isinstance(node, type):  # an array
        is_key = jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key)
        feed(np.asarray(jax.random.key_data(node) if is_key else node).tobytes())
    elif hasattr(node, "aval"):  # a variable
        number = variable_numbers.setdefault(id(node), len(variable_numbers))
        feed(f"{number}{node.aval}".encode())
    elif isinstance(node, tuple | list):
        for item in node:
            _hash_jaxpr(item, feed, variable_numbers)
    elif isinstance(node, int | float | str | np.dtype):
        feed(repr(node).encode())


@dataclasses.dataclass
class Watch:
    """A record of the calls to users' functions that one program made when it was traced.

    It keeps one call for each function, static options, and structure, shapes and dtypes of the arguments, since which
    captured values a function reads may depend on any of those.
    """

    calls: dict[Hashable, _UserCall] = dataclasses.field(default_factory=dict)

    def is_unchanged(self) -> bool:
        """Say whether every call still computes what it did, so that the compiled program can be used again."""
        return all(call.is_unchanged() for call in self.calls.values())


_active_watch: contextvars.ContextVar[Watch | None] = contextvars.ContextVar("watch", default=None)


@contextlib.contextmanager
def watching(watch: Watch) -> Iterator[None]:
    """Note in `watch` the calls to users' functions that are traced within this block."""
    token = _active_watch.set(watch)
    try:
        yield
    finally:
        _active_watch.reset(token)
    for call in watch.calls.values():
        if call.digest is None:
            call.digest = call.current_digest()
    # A program that runs inside another makes the outer program depend on the same calls.
    if (outer_watch := _active_watch.get()) is not None:
        outer_watch.calls.update(watch.calls)


def is_library_code(fn: object) -> bool:
    """Say whether a function was defined in this library.

    It looks at the function's globals, since `functools.wraps` may give a user's wrapper our `__module__`.
    """
    return getattr(fn, "__globals__", {}).get("__name__", "").startswith("jaxlinreg.")


def call_user_code(fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
    """Call a function that may be a user's, and if it is, note the call in the watch of the program being traced.

    The arguments are pytrees of arrays, and the options are static.
    """
    if is_library_code(fn):
        return fn(*arguments, **options)
    watch = _active_watch.get()
    token = _active_watch.set(None)  # Whatever it calls in turn is covered by its own digest.
    try:
        result = fn(*arguments, **options)
    finally:
        _active_watch.reset(token)
    if watch is not None:
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jax.typeof(leaf).dtype), arguments)
        leaves, structure = jax.tree.flatten(shapes)
        key = fn, tuple(options.items()), structure, tuple(leaves)
        watch.calls[key] = _UserCall(functools.partial(fn, **options), shapes)
    return result


def as_traceable(tree: T) -> T:
    """Return a user's callable or parameters as a pytree that jit accepts: any leaf that is not data becomes static.

    *Data* is a float or an array.
    """
    if is_data(tree):
        return tree
    return jax.tree.map(lambda leaf: leaf if is_data(leaf) else StaticValue(leaf), tree)


def from_traceable(tree: T) -> T:
    """Undo `as_traceable`."""

    def is_static(node: object) -> bool:
        return isinstance(node, StaticValue)

    return jax.tree.map(lambda node: node.value if is_static(node) else node, tree, is_leaf=is_static)


class _TraceableCaller:
    """A callable that undoes `as_traceable` on a function and on its first argument, and then calls the function.

    It is an object, and not a function, so that `is_library_code` is False for it and its calls are watched.
    """

    def __call__(self, fn: Any, first: object, *rest: object) -> Any:
        if not is_library_pytree(first):
            # It is not one of our objects, such as a belief. So it may be a user's parameters, whose NumPy arrays could
            # not be indexed by a tracer.
            first = jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, first)
            first = from_traceable(first)
        return from_traceable(fn)(first, *rest)


_traceable_caller = _TraceableCaller()


def call_traceable(fn: object, *arguments: object) -> Any:
    """Call a function that `as_traceable` returned, and note the call in the watch if the function is a user's.

    The first argument, such as the user's parameters, may also come from `as_traceable`.
    """
    if is_library_code(from_traceable(fn)):
        return _traceable_caller(fn, *arguments)
    return call_user_code(_traceable_caller, fn, *arguments)

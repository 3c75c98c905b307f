"""Immutable dataclasses that JAX can trace."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Declare a field that is part of the tree's structure, not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


def assign(obj: object, **values: Any) -> None:
    """Set a frozen object's fields while it is being built."""
    for name, value in values.items():
        object.__setattr__(obj, name, value)


def build(cls: type[T], **values: Any) -> T:
    """Make an instance without running its constructor, whose checks would reject gradients and placeholders."""
    obj = object.__new__(cls)
    assign(obj, **values)
    return obj


def replace(obj: T, **changes: Any) -> T:
    """Copy an object with some fields changed, unchecked."""
    return build(type(obj), **{**vars(obj), **changes})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree. An `__init__` of its own is kept."""
    dataclasses.dataclass(frozen=True, eq=False, init="__init__" not in vars(cls))(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in fixed]

    def flatten(obj: T) -> tuple[list[Any], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(obj, name)) for name in traced]
        return children, tuple(getattr(obj, name) for name in fixed)

    def unflatten(structure: Any, children: Iterable[Any]) -> T:
        return build(cls, **dict(zip(fixed + traced, (*structure, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def as_pytree_callable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Let a user's callable cross a jit boundary. One that is already a pytree of arrays keeps its leaves traced."""
    if all(isinstance(leaf, float) or hasattr(leaf, "dtype") for leaf in jax.tree.leaves(fn)):
        return fn
    return _Opaque(fn)


@jax.tree_util.register_static
class _Opaque:
    """A callable that jit's cache tells apart from others even when it has no hash."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)

    def _key(self) -> Any:
        return self.fn if isinstance(self.fn, Hashable) else id(self.fn)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque) and self._key() == other._key()

    def __repr__(self) -> str:
        return repr(self.fn)

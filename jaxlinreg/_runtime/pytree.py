"""Immutable dataclasses that JAX can trace, and that print as short summaries."""

import dataclasses
import numbers
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

T = TypeVar("T")
_SHORT_NAMES = {"float": "f", "uint": "u", "int": "i"}


def static(**options: Any) -> Any:
    """Declare a field that is part of the tree's structure, not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


def optional() -> Any:
    """Declare a field that an instance may lack."""
    return dataclasses.field(metadata={"optional": True})


def assign(obj: object, **values: object) -> None:
    """Set a frozen object's fields while it is being built."""
    for name, value in values.items():
        object.__setattr__(obj, name, value)


def build_unchecked(cls: type[T], **values: object) -> T:
    """Make an instance without running its constructor, whose checks would reject gradients and placeholders."""
    obj = object.__new__(cls)
    assign(obj, **values)
    return obj


def replace(obj: T, **changes: object) -> T:
    """Copy an object with some fields changed, unchecked."""
    return build_unchecked(type(obj), **{**vars(obj), **changes})


def summary(value: object) -> str:
    """Like repr, but an array shows its type and shape, as f32[256,256], unless it is one known number."""
    if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        if value.shape == () and value.dtype.kind in "biuf" and not isinstance(value, _UNKNOWN):
            number = np.asarray(value).item()
            return f"{number:.6g}" if isinstance(number, float) else str(number)
        name = str(value.dtype)
        for long, short in _SHORT_NAMES.items():
            name = name.replace(long, short)
        return f"{name}[{','.join(map(str, value.shape))}]"
    if isinstance(value, dict):
        return "{" + _some([f"{key!r}: {summary(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, tuple | list):
        return f"({_some([summary(item) for item in value])})"
    return repr(value) if type(value).__module__.startswith("jaxlinreg") else repr(value)[:200]


_UNKNOWN = (jax.core.Tracer, jax.ShapeDtypeStruct)


def _some(items: list[str]) -> str:
    return ", ".join(items[:8] + [f"and {len(items) - 8} more"] * (len(items) > 8))


def summary_repr(obj: object, values: dict[str, object]) -> str:
    shown = (f"{name}={summary(value)}" for name, value in values.items() if not name.startswith("_"))
    return f"{type(obj).__name__}({', '.join(shown)})"


def is_data(value: object) -> bool:
    """Whether this is a floating number, an array, or a pytree of those. Integers and text set a program's shape."""
    return all(
        isinstance(leaf, float | jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
        for leaf in jax.tree.leaves(value)
    )


@jax.tree_util.register_static
class StaticValue:
    """Any value, as part of a tree's structure. One with no hash is told from others by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _key(self) -> object:
        try:
            hash(self.value)
        except TypeError:
            plain = isinstance(self.value, list) and all(isinstance(v, numbers.Number | str) for v in self.value)
            return tuple(self.value) if plain else id(self.value)
        return type(self.value), self.value

    def __call__(self, *arguments: object, **options: object) -> Any:
        return self.value(*arguments, **options)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticValue) and self._key() == other._key()

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", None) or repr(self.value)[:60]


def _names(obj: object) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The attributes that are traced, and those that are structure."""
    if declared := vars(type(obj)).get("_declared"):
        traced, fixed, may_lack = declared
        if may_lack:
            traced = tuple(name for name in traced if name not in may_lack or name in vars(obj))
        return traced, fixed
    # An unflattened object may hold placeholders, so it remembers which of its attributes were data.
    known = vars(obj).get("_traced", ())
    names = sorted(vars(obj).keys() - {"_traced"})
    traced = tuple(name for name in names if name in known or is_data(getattr(obj, name)))
    return traced, tuple(name for name in names if name not in traced)


def _register(cls: type) -> None:
    def flatten(obj: object) -> tuple[list[object], Any]:
        traced, fixed = _names(obj)
        structure = traced, tuple([(name, StaticValue(getattr(obj, name))) for name in fixed])
        return [getattr(obj, name) for name in traced], structure

    def flatten_with_keys(obj: object) -> tuple[list[tuple[object, object]], Hashable]:
        children, structure = flatten(obj)
        return list(zip(map(jax.tree_util.GetAttrKey, structure[0]), children, strict=True)), structure

    def unflatten(structure: Any, children: Iterable[object]) -> object:
        traced, fixed = structure
        values = {name: held.value for name, held in fixed} | dict(zip(traced, children, strict=True))
        return (
            build_unchecked(cls, **values)
            if "_declared" in vars(cls)
            else build_unchecked(cls, **values, _traced=traced)
        )

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


class Extensible:
    """The root of the classes that users extend. Every subclass is a pytree of its arrays and floats."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _register(cls)

    def __repr__(self) -> str:
        return summary_repr(self, vars(self))


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, optional))
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree. An `__init__` or `__repr__` of its own is kept."""
    dataclasses.dataclass(frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = tuple(field.name for field in fields if field.metadata.get("static"))
    may_lack = {field.name for field in fields if field.metadata.get("optional")}
    traced = tuple(field.name for field in fields if field.name not in fixed)
    methods: dict[str, object] = {"_declared": (traced, fixed, may_lack)}
    if "__repr__" not in vars(cls):
        names = [field.name for field in fields]
        methods["__repr__"] = lambda obj: summary_repr(
            obj, {key: getattr(obj, key) for key in names if hasattr(obj, key)}
        )
    for name, method in methods.items():
        setattr(cls, name, method)
    if not issubclass(cls, Extensible):
        _register(cls)
    return cls

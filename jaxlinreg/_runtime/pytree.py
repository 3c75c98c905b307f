"""Make immutable classes that JAX can trace, and that print as short summaries.

To JAX, each attribute of such an object is either *traced*, so that its arrays are leaves, or *static*, so that it is
part of the tree's structure and a new value compiles again. The library's classes declare which is which, under the
decorator `pytree`. Users' subclasses of `Extensible` declare nothing, and their attributes are classified by `is_data`.

Unflattening never runs a constructor, because JAX also builds objects whose leaves are gradients or placeholder
objects, which the constructor's checks would reject.
"""

import dataclasses
import math
import numbers
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
import numpy as np

T = TypeVar("T")

_DTYPE_ABBREVIATIONS = {"float": "f", "uint": "u", "int": "i"}
# These have a shape and a dtype, but no values to show.
_ABSTRACT_ARRAYS = (jax.core.Tracer, jax.ShapeDtypeStruct)
# A list, a tuple or a dict shows this many items.
_MAX_ITEMS_SHOWN = 16
# An array with up to this many entries is printed in full.
_MAX_ENTRIES_SHOWN = 32
# The repr of an object from outside the library is cut to this length, and that of a `StaticValue` to the next.
_MAX_CHARACTERS_SHOWN = 200
_MAX_STATIC_CHARACTERS_SHOWN = 60


def static(**options: Any) -> Any:
    """Declare a field that is part of the tree's structure, not a leaf. The options go to `dataclasses.field`."""
    return dataclasses.field(metadata={"static": True}, **options)


def optional() -> Any:
    """Declare a traced field that an instance may lack altogether, as a `Model` has a basis or a kernel."""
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
    """Copy an object with some fields changed, without running its constructor."""
    return build_unchecked(type(obj), **{**vars(obj), **changes})


def summary_repr(obj: object, values: dict[str, object]) -> str:
    """Return "Class(name=value, ...)" for these attributes, with arrays in short form and private names left out."""
    shown = (f"{name}={short_repr(value)}" for name, value in values.items() if not name.startswith("_"))
    return f"{type(obj).__name__}({', '.join(shown)})"


def short_repr(value: object) -> str:
    """Return a repr that stays short, however large the value is. That of a small value can be typed back."""
    if isinstance(value, jax.Array | np.ndarray | np.number | jax.ShapeDtypeStruct):
        return _short_array_repr(value)
    if isinstance(value, float):
        return _number_repr(value)
    if isinstance(value, dict):
        return "{" + _join_first_few([f"{key!r}: {short_repr(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list):
        return f"[{_join_first_few([short_repr(item) for item in value])}]"
    if isinstance(value, tuple):
        return f"({_join_first_few([short_repr(item) for item in value])}{',' if len(value) == 1 else ''})"
    if type(value).__module__.startswith("jaxlinreg"):
        return repr(value)
    return repr(value)[:_MAX_CHARACTERS_SHOWN]


def _short_array_repr(array: jax.Array | np.ndarray | np.number | jax.ShapeDtypeStruct) -> str:
    """Return a small, concrete array as nested lists, and any other as its type and shape, such as f32[256,256]."""
    is_known = not isinstance(array, _ABSTRACT_ARRAYS) and getattr(array, "is_fully_addressable", True)
    kind = getattr(array.dtype, "kind", "V")  # A random key's dtype has no kind, and counts as NumPy's void.
    # The kinds "biuf" are booleans and real numbers. "U" and "O" are text and objects, as class labels may be.
    if is_known and 0 < array.size <= _MAX_ENTRIES_SHOWN and kind in "biufUO":
        return _entries_repr(np.asarray(array).tolist())
    dtype_name = "str" if kind == "U" else str(array.dtype)
    for word, abbreviation in _DTYPE_ABBREVIATIONS.items():
        dtype_name = dtype_name.replace(word, abbreviation)
    return f"{dtype_name}[{','.join(map(str, array.shape))}]"


def _entries_repr(values: object) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(_entries_repr, values))}]"
    return short_repr(values)


def _number_repr(number: float) -> str:
    """Return six significant digits, or an expression for a number that Python has no literal for."""
    # A whole number keeps its point, since an integer in a user's kernel would not be a parameter.
    return repr(float(f"{number:.6g}")) if math.isfinite(number) else f"float('{number}')"


def _join_first_few(items: list[str]) -> str:
    shown = items[:_MAX_ITEMS_SHOWN]
    if len(items) > _MAX_ITEMS_SHOWN:
        shown.append(f"and {len(items) - _MAX_ITEMS_SHOWN} more")
    return ", ".join(shown)


def is_data(value: object) -> bool:
    """Say whether a value can be traced: each of its leaves, if it has any, is a float or an array.

    Python's integers, booleans and strings are not data, since they may set the shape of an array.
    """
    return all(
        isinstance(leaf, float | jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
        for leaf in jax.tree.leaves(value)
    )


@jax.tree_util.register_static
class StaticValue:
    """A hashable wrapper that makes any value part of a tree's structure. Calling it calls the value."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _key(self) -> object:
        """Return the key for equality and hashing, which is the value's type and the value itself if it is hashable.

        Otherwise a list of numbers or strings is compared by its items, and any other value by identity.
        """
        try:
            hash(self.value)
        except TypeError:
            if isinstance(self.value, list) and all(isinstance(item, numbers.Number | str) for item in self.value):
                return tuple(self.value)
            return id(self.value)
        return type(self.value), self.value

    def __call__(self, *arguments: object, **options: object) -> Any:
        return self.value(*arguments, **options)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticValue) and self._key() == other._key()

    def __repr__(self) -> str:
        name = getattr(self.value, "__name__", None)
        return name if name else repr(self.value)[:_MAX_STATIC_CHARACTERS_SHOWN]


class _DeclaredFields(NamedTuple):
    """The names of a `pytree` class's fields, by kind. The optional ones are also among the traced."""

    traced: tuple[str, ...]
    static: tuple[str, ...]
    optional: set[str]


def is_library_pytree(value: object) -> bool:
    """Say whether a value's class, or one of its bases, was made by `pytree`."""
    return hasattr(value, "_declared_fields")


def _traced_and_static_names(obj: object) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of an object's traced attributes, and those of its static ones."""
    # A declaration is not inherited, since a user's subclass may add attributes.
    declared = vars(type(obj)).get("_declared_fields")
    if declared is not None:
        traced = declared.traced
        if declared.optional:
            traced = tuple(name for name in traced if name not in declared.optional or name in vars(obj))
        return traced, declared.static
    # An unflattened object may hold placeholders, so `_traced` remembers which of its attributes were data.
    traced_before = vars(obj).get("_traced", ())
    names = sorted(vars(obj).keys() - {"_traced"})
    # What a library class declares static, such as a Matérn kernel's smoothness, stays so in a user's subclass of it.
    inherited = getattr(obj, "_declared_fields", None)
    may_be_traced = [name for name in names if inherited is None or name not in inherited.static]
    traced = tuple(name for name in may_be_traced if name in traced_before or is_data(getattr(obj, name)))
    return traced, tuple(name for name in names if name not in traced)


def _register(cls: type) -> None:
    """Tell JAX how to flatten a class. The auxiliary data is the traced names and the static (name, value) pairs."""

    def flatten(obj: object) -> tuple[list[object], Any]:
        traced_names, static_names = _traced_and_static_names(obj)
        static_items = tuple([(name, StaticValue(getattr(obj, name))) for name in static_names])
        return [getattr(obj, name) for name in traced_names], (traced_names, static_items)

    def flatten_with_keys(obj: object) -> tuple[list[tuple[object, object]], Hashable]:
        children, structure = flatten(obj)
        traced_names, _ = structure
        return list(zip(map(jax.tree_util.GetAttrKey, traced_names), children, strict=True)), structure

    def unflatten(structure: Any, children: Iterable[object]) -> object:
        traced_names, static_items = structure
        values = {name: wrapper.value for name, wrapper in static_items}
        values.update(zip(traced_names, children, strict=True))
        if "_declared_fields" not in vars(cls):
            values["_traced"] = traced_names
        return build_unchecked(cls, **values)

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


class Extensible:
    """The base of the classes that users extend. Every subclass is a pytree of its arrays and floats."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _register(cls)

    def __repr__(self) -> str:
        return summary_repr(self, vars(self))


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, optional))
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree. An `__init__` or `__repr__` that it defines is kept."""
    dataclasses.dataclass(frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    names = [field.name for field in fields]
    static_names = tuple(field.name for field in fields if field.metadata.get("static"))
    optional_names = {field.name for field in fields if field.metadata.get("optional")}
    traced_names = tuple(name for name in names if name not in static_names)

    def fields_repr(obj: object) -> str:
        return summary_repr(obj, {name: getattr(obj, name) for name in names if hasattr(obj, name)})

    attributes: dict[str, object] = {"_declared_fields": _DeclaredFields(traced_names, static_names, optional_names)}
    if "__repr__" not in vars(cls):
        attributes["__repr__"] = fields_repr
    for name, attribute in attributes.items():
        setattr(cls, name, attribute)
    if not issubclass(cls, Extensible):  # which registers its subclasses itself
        _register(cls)
    return cls

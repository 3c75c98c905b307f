"""The common base class of bases and kernels, and the functions that work on either.

A *component* is a basis or a kernel. Components nest, as the terms of a sum of kernels do, and those directly inside a
component are its *parts*. A *path*, such as "kernels.0.width", names a part or a parameter within that tree.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_inputs, check_input_shape, host_array, is_traced
from .._arrays.padding import padded, worth_padding
from .._runtime.processor import is_staging
from .._runtime.pytree import Extensible
from .._runtime.types import Table, shape_of
from ..tables import Schema
from .paths import path_text
from .rounding import refuse_erased_inputs


class Component(Extensible):
    """A basis or a kernel, which declares its parameters and the inputs that it takes.

    Members with a leading underscore are not for users, but other modules of the library use them.

    Attributes:
        positive: the names of the parameters that must stay positive, which `tune` optimises in log space.
        tuned: the names of the parameters that `tune` trains by default.
        widths: the names of the parameters that are length scales.
        takes_missing: whether NaN in an input marks a missing value, and not a bad row.
        takes_any_shape: whether a row may have any shape, as an image does.
        n_inputs: the number of input columns, or None if that is not fixed.
        input_schema: how a table, such as a data frame, becomes an array of numbers. With None, the columns must be
            numbers already, and are taken by position.
    """

    positive: ClassVar[tuple[str, ...]] = ()
    tuned: ClassVar[tuple[str, ...]] = ()
    widths: ClassVar[tuple[str, ...]] = ()
    takes_missing: ClassVar[bool] = False
    # Whether it takes only some values, which `_check_values` checks.
    _takes_only_some_values: ClassVar[bool] = False

    # The type checker sees properties, so that it lets a subclass define each as a property or as an attribute.
    if TYPE_CHECKING:

        @property
        def takes_any_shape(self) -> bool: ...

        @property
        def n_inputs(self) -> int | None: ...

        @property
        def input_schema(self) -> Schema | None: ...

    else:
        takes_any_shape = False
        n_inputs = None
        input_schema = None

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        """Convert inputs to the type that `features` or `covariance` should get, which is `dtype` by default.

        x comes in its *stored* dtype, the one that the data are kept in, such as uint8 for fingerprints.
        A component whose inputs must stay integers, as an embedding's token ids must, returns x itself.
        """
        return x.astype(dtype)

    def _probe(self, x: Array, anchors: Array, dtype: np.dtype) -> Array:
        """Return m numbers for each of the n rows of x, (n, m), which show how the model responds to a change in x.

        A basis gives its features, and a kernel its covariances with `anchors`, which are m rows near those of x. The
        module `rounding` uses these numbers to find out whether float32 holds the inputs well enough.
        """
        raise NotImplementedError

    def _check_values(self, x: Array, name: str) -> None:
        """Raise if the concrete inputs x hold a value that this component does not know, such as a wrong code.

        It is called only if some part sets `_takes_only_some_values`. `name` is what the message calls the inputs.
        """

    def declared_paths(self, kind: str) -> list[str]:
        """Return the paths of the parameters, at any depth, that are of this kind: "positive", "tuned" or "widths"."""
        paths_in_parts = (f"{name}.{path}" for name, part in named_parts(self) for path in part.declared_paths(kind))
        return [*getattr(self, kind), *paths_in_parts]


class Composite(Component):
    """A component that hands its inputs unchanged to some of its parts, and takes whatever inputs those parts take."""

    @property
    def _input_parts(self) -> tuple[Component, ...]:
        """Return the parts that get the inputs unchanged. By default all of them do."""
        return tuple(part for _, part in named_parts(self))

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        # If any part needs x in its stored dtype, x is passed on unchanged, and each other part casts it for itself.
        is_needed_as_stored = any(part.cast_inputs(x, dtype) is x for part in self._input_parts)
        return x if is_needed_as_stored else x.astype(dtype)

    def _check_values(self, x: Array, name: str) -> None:
        for part in self._input_parts:
            check_values(part, x, name)

    @property
    def n_inputs(self) -> int | None:
        counts = (part.n_inputs for part in self._input_parts)
        return next((count for count in counts if count), None)

    @property
    def input_schema(self) -> Schema | None:
        schemas = (part.input_schema for part in self._input_parts)
        return next((schema for schema in schemas if schema is not None), None)

    @property
    def takes_any_shape(self) -> bool:
        return all(part.takes_any_shape for part in self._input_parts)


def check_one_schema(parts: tuple[Component, ...], plural: str) -> None:
    """Raise if the parts read tables by different schemas. The message calls them `plural`: "bases" or "kernels"."""
    if len({part.input_schema for part in parts} - {None}) > 1:
        raise ValueError(f"These {plural} read tables in different ways. Fit them on the same columns and levels.")


def contains(component: Component, predicate: Callable[[Component], bool]) -> bool:
    """Say whether the predicate holds for the component, or for a part of it at any depth."""
    return predicate(component) or any(contains(part, predicate) for _, part in named_parts(component))


def named_parts(component: Component) -> Iterator[tuple[str, Component]]:
    """Yield the path and the value of each component that is directly inside this one."""

    def is_part(node: object) -> bool:
        return node is not component and isinstance(node, Component)

    for path, node in jax.tree.leaves_with_path(component, is_part):
        if is_part(node):
            yield path_text(path), node


def read_inputs(component: Component, table: Table, name: str) -> Array:
    """Turn the table or array that a user passed as the argument `name` into checked inputs on the device.

    The result has the shape (n, d), for n rows of d columns, or (n, ...) for a component that takes rows of any shape.
    For data on the host, it raises NumericalError if float32 would lose digits that the component needs.
    """
    rows = table if component.input_schema is None else component.input_schema.encode(table, name)
    if isinstance(rows, jax.Array) or is_traced(rows):
        inputs = as_inputs(rows, name, any_shape=component.takes_any_shape)
        _check_column_count(component, shape_of(rows), name)
    else:
        if hasattr(rows, "shape"):  # A wrong shape is refused before any copy is made.
            check_input_shape(tuple(rows.shape), name, component.takes_any_shape)
        host_rows = host_array(rows, name)
        check_input_shape(host_rows.shape, name, component.takes_any_shape)
        _check_column_count(component, host_rows.shape, name)
        refuse_erased_inputs(component, host_rows, name)
        inputs = as_inputs(host_rows, name, any_shape=component.takes_any_shape)
    if not is_staging():
        check_values(component, inputs, name)
    return inputs


def takes_only_some_values(component: Component) -> bool:
    """Say whether the component, or any part of it, takes only some values."""

    def takes_only_some(node: object) -> bool:
        return isinstance(node, Component) and node._takes_only_some_values

    return any(map(takes_only_some, jax.tree.leaves(component, takes_only_some)))


def check_values(component: Component, x: Array, name: str) -> None:
    """Call the component's `_check_values`, if there is anything for it to check."""
    if takes_only_some_values(component):
        # Padding repeats a row, so that nearby numbers of rows share what is compiled.
        component._check_values(padded(x) if worth_padding(x) else x, name)


def _check_column_count(component: Component, shape: tuple[int, ...], name: str) -> None:
    """Raise if inputs of this shape have the wrong number of columns for the component.

    The check is made here so that the message can give the user's shape. Later code sees only chunks of rows.
    """
    expected = component.n_inputs
    if expected is None or len(shape) > 2:
        return
    n_columns = shape[1] if len(shape) == 2 else 1
    if n_columns != expected:
        hint = f" One row has shape (1, {expected})." if shape == (expected,) else ""
        raise ValueError(
            f"Expected {name} with {expected} columns, as this takes {expected} inputs; got shape {shape}.{hint}"
        )


def nan_at_bad_rows(component: Component, x: Array, dtype: np.dtype) -> Array:
    """Return NaN for each bad row of x and zero for each good row, (n,). Adding this to a result marks the bad rows.

    A row is bad if it holds an infinity, or if it holds a NaN and neither the component nor any part `takes_missing`.
    """
    values = x.astype(dtype)
    takes_missing = contains(component, lambda part: part.takes_missing)
    is_bad = jnp.isinf(values) if takes_missing else ~jnp.isfinite(values)
    return jnp.where(is_bad.any(range(1, x.ndim)), jnp.nan, 0).astype(dtype)

"""What a basis and a kernel share: their parameters, and how their inputs are read."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_inputs, check_input_shape, host_array, is_traced
from .._runtime.pytree import Extensible
from .._runtime.types import Table, shape_of
from ..tables import Schema
from .rounding import refuse_erased_inputs


class Component(Extensible):
    """A basis or a kernel."""

    positive: ClassVar[tuple[str, ...]] = ()
    tuned: ClassVar[tuple[str, ...]] = ()
    widths: ClassVar[tuple[str, ...]] = ()

    #: Whether NaN in an input marks a missing value, and not a bad row.
    takes_missing: ClassVar[bool] = False

    if TYPE_CHECKING:  # so that a subclass may make each a property or an attribute

        @property
        def takes_any_shape(self) -> bool: ...

        @property
        def n_inputs(self) -> int | None: ...

        @property
        def input_schema(self) -> Schema | None: ...

    else:
        #: Whether a row may have any shape, as an image does.
        takes_any_shape = False
        #: The number of inputs, where that is fixed.
        n_inputs = None
        #: How tables are read. With None, columns are numbers and are taken by position.
        input_schema = None

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        """Inputs as they are stored, in the type that `features` or `covariance` should get."""
        return x.astype(dtype)

    def _probe(self, x: Array, anchors: Array, dtype: np.dtype) -> Array:
        """Numbers for each row, (n, m), that change when the model can tell that the row has moved.

        A basis gives its features, and a kernel its covariances with the `anchors`.
        """
        raise NotImplementedError

    def declared(self, kind: str) -> list[str]:
        """The paths that this and its parts list as "positive", "tuned" or "widths"."""
        inner = (f"{name}.{path}" for name, part in named_parts(self) for path in part.declared(kind))
        return [*getattr(self, kind), *inner]


class Composite(Component):
    """One that hands its inputs, as they are, to some of its parts."""

    @property
    def _readers(self) -> tuple[Component, ...]:
        return tuple(part for _, part in named_parts(self))

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        stays = any(part.cast_inputs(x, dtype) is x for part in self._readers)
        return x if stays else x.astype(dtype)

    @property
    def n_inputs(self) -> int | None:
        return next(filter(None, (part.n_inputs for part in self._readers)), None)

    @property
    def input_schema(self) -> Schema | None:
        return next(filter(None, (part.input_schema for part in self._readers)), None)

    @property
    def takes_any_shape(self) -> bool:
        return all(part.takes_any_shape for part in self._readers)


def check_one_schema(parts: tuple[Component, ...], kind: str) -> None:
    if len({part.input_schema for part in parts} - {None}) > 1:
        raise ValueError(f"These {kind} read tables in different ways. Fit them on the same columns and levels.")


def contains(component: Component, wanted: Callable[[Component], bool]) -> bool:
    """Whether this, or any part of it, is as wanted."""
    return wanted(component) or any(contains(part, wanted) for _, part in named_parts(component))


def named_parts(component: Component) -> Iterator[tuple[str, Component]]:
    """Those directly inside this one, with their paths."""

    def is_part(node: object) -> bool:
        return node is not component and isinstance(node, Component)

    for path, node in jax.tree.leaves_with_path(component, is_part):
        if is_part(node):
            yield jax.tree_util.keystr(path, simple=True, separator="."), node


def read_inputs(component: Component, value: Table, name: str) -> Array:
    """Turn what a user passed into an array of inputs."""
    rows = value if component.input_schema is None else component.input_schema.encode(value, name)
    if isinstance(rows, jax.Array) or is_traced(rows):
        inputs = as_inputs(rows, name, any_shape=component.takes_any_shape)
        _check_columns(component, shape_of(rows), name)
        return inputs
    if hasattr(rows, "shape"):  # before any copy is made
        check_input_shape(tuple(rows.shape), name, component.takes_any_shape)
    host = host_array(rows, name)
    check_input_shape(host.shape, name, component.takes_any_shape)
    _check_columns(component, host.shape, name)
    refuse_erased_inputs(component, host, name)
    return as_inputs(host, name, any_shape=component.takes_any_shape)


def _check_columns(component: Component, shape: tuple[int, ...], name: str) -> None:
    """Here the caller's own shape is still known. Later there are only chunks of rows."""
    expected = component.n_inputs
    if expected is not None and len(shape) <= 2 and (*shape, 1)[1] != expected:
        hint = f" One row has shape (1, {expected})." * (shape == (expected,))
        raise ValueError(
            f"Expected {name} with {expected} columns, as this takes {expected} inputs; got shape {shape}.{hint}"
        )


def nan_at_bad_rows(component: Component, x: Array, dtype: np.dtype) -> Array:
    """NaN for each row that it cannot take, and zero for the others."""
    values = x.astype(dtype)
    is_bad = jnp.isinf(values) if contains(component, lambda part: part.takes_missing) else ~jnp.isfinite(values)
    return jnp.where(is_bad.any(range(1, x.ndim)), jnp.nan, 0).astype(dtype)

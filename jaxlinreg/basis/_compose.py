"""Bases made from other bases: side by side, or on inputs that are changed first."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_count, as_parameter, one_or_each, working_dtype
from .._components.component import Component, Composite, check_one_schema
from .._runtime.pytree import assign, pytree, replace, static
from .._runtime.types import ArrayLike, Numbers
from .._runtime.usercode import call_user_code
from ..tables import Schema
from ._core import Basis, features_of, prepare_basis
from ._factored import Factored, wrapped
from ._function import BasisLike, as_basis


@pytree
class Concat(Composite, Basis):
    """The features of several bases side by side. A Model may give each of them its own α.

    Args:
        bases: the parts. Each sees all the inputs.
    """

    bases: tuple[Basis, ...]

    def __init__(self, *bases: BasisLike) -> None:
        if not bases:
            raise ValueError("Expected at least one basis in Concat; got none.")
        parts = tuple(map(as_basis, bases))
        check_one_schema(parts, "bases")
        assign(self, bases=parts)

    def features(self, x: Array) -> Array:
        return jnp.concatenate([features_of(basis, x, working_dtype(x)) for basis in self.bases], axis=1)

    def prepare(self, dtype: np.dtype) -> Basis:
        *others, last = (prepare_basis(basis, dtype) for basis in self.bases)
        if not isinstance(last, Factored):
            return replace(self, bases=(*others, last))
        plain = tuple(basis for basis in (*others, last.plain) if basis is not None)
        return replace(last, plain=replace(self, bases=plain) if plain else None)

    def prior_groups(self) -> tuple[Basis, ...]:
        return self.bases

    def _probe(self, x: Array, anchors: Array, dtype: np.dtype) -> Array:
        return jnp.concatenate([basis._probe(x, anchors, dtype) for basis in self.bases], axis=1)


class Transformed(Basis):
    """φ(x) = basis(transform(x)). A subclass sets the attribute `basis`, and writes `transform`."""

    basis: Basis

    def transform(self, x: Array) -> Array:
        """Map floating inputs (n, d) to those of the inner basis, each row alone."""
        raise NotImplementedError(f"{type(self).__name__} must define transform(x).")

    def features(self, x: Array) -> Array:
        return features_of(self.basis, call_user_code(type(self).transform, self, x), x.dtype)

    def prepare(self, dtype: np.dtype) -> Basis:
        return wrapped(prepare_basis(self.basis, dtype), lambda inner: replace(self, basis=inner))

    def prior_groups(self) -> tuple[Basis, ...]:
        return tuple(replace(self, basis=group) for group in self.basis.prior_groups())


@pytree
class Chained(Composite, Basis):
    """φ(x) = basis(first(x))."""

    basis: Basis
    first: Basis

    @property
    def _readers(self) -> tuple[Component, ...]:
        return (self.first,)

    def features(self, x: Array) -> Array:
        dtype = working_dtype(x)
        return features_of(self.basis, features_of(self.first, x, dtype), dtype)

    def prepare(self, dtype: np.dtype) -> Basis:
        return Chained(prepare_basis(self.basis, dtype), prepare_basis(self.first, dtype))


@pytree
class Rescaled(Transformed):
    """φ(x) = basis((x − shift) / scale).

    Args:
        basis: the basis of the rescaled inputs.
        shift: a scalar, or one per input, (d,).
        scale: a scalar, or one per input, (d,). None may be zero.
    """

    basis: Basis
    shift: Array
    scale: Array

    def __init__(self, basis: BasisLike, shift: ArrayLike, scale: ArrayLike) -> None:
        assign(
            self,
            basis=as_basis(basis),
            shift=as_parameter(shift, "shift", ndim=(0, 1)),
            scale=as_parameter(scale, "scale", ndim=(0, 1), must_be="nonzero"),
        )

    def transform(self, x: Array) -> Array:
        shift = one_or_each(self.shift, x.shape[1], "shift", "input", x.dtype)
        return (x - shift) / one_or_each(self.scale, x.shape[1], "scale", "input", x.dtype)

    @property
    def n_inputs(self) -> int | None:
        return next((len(vector) for vector in (self.shift, self.scale) if vector.ndim), self.basis.n_inputs)


@pytree
class Bent(Transformed):
    """A basis of inputs that are bent along a logarithm, which spreads out skewed values such as concentrations.

    Each range from low to low + span is mapped onto itself, and the curve goes on straight outside it.

    Args:
        basis: the basis of the bent inputs.
        low: where each input's range starts, (d,).
        span: each range's length, (d,).
        bend: the logarithm of the slope at the low end over that at the high end, (d,). 0 changes nothing.
    """

    basis: Basis
    low: Array
    span: Array
    bend: Array

    def __init__(self, basis: BasisLike, low: ArrayLike, span: ArrayLike, bend: ArrayLike) -> None:
        assign(
            self,
            basis=as_basis(basis),
            low=as_parameter(low, "low", ndim=(1,)),
            span=as_parameter(span, "span", ndim=(1,), must_be="positive"),
            bend=as_parameter(bend, "bend", ndim=(1,)),
        )

    def transform(self, x: Array) -> Array:
        return warp_inputs(x, *(part.astype(x.dtype) for part in (self.low, self.span, self.bend)))

    @property
    def n_inputs(self) -> int:
        return len(self.bend)


def warp_inputs(x: Numbers, low: Numbers, span: Numbers, bend: Numbers) -> Numbers:
    """Apply `Bent`'s curve, in the array library of x."""
    xp = x.__array_namespace__()
    share = (x - low) / span
    inside = share.clip(0, 1)
    outside = share - inside
    # The curve is 0 / 0 at a bend of 0. Near there, its Taylor series gives both the value and the derivative.
    is_slight = xp.abs(bend) < xp.finfo(bend.dtype).eps ** 0.5
    series = x + span * bend * (inside * (1 - inside) / 2 + outside * (0.5 - inside))
    strength = xp.where(is_slight, 1, bend)
    rise = xp.expm1(strength)
    curve = xp.log1p(inside * rise) + outside * rise / (1 + inside * rise)
    return xp.where(is_slight, series, low + span * curve / strength)


@pytree
class Columns(Transformed):
    """φ(x) = basis(x[:, positions]).

    Args:
        basis: the basis of those columns.
        positions: the columns that it sees, in order.
    """

    basis: Basis
    positions: tuple[int, ...] = static()

    def __init__(self, basis: BasisLike, positions: Iterable[int]) -> None:
        assign(self, basis=as_basis(basis), positions=tuple(as_count(each, "a position") for each in positions))

    def transform(self, x: Array) -> Array:
        if max(self.positions, default=-1) >= x.shape[1]:
            raise ValueError(f"This basis needs column {max(self.positions)}; got inputs of shape {x.shape}.")
        return x[:, np.array(self.positions, np.int32)]


@pytree
class Filled(Transformed):
    """A basis of inputs that may be missing. Each NaN is replaced, and indicators of some gaps follow the inputs.

    Args:
        basis: the basis of the d filled inputs and the indicators.
        values: what stands in for each input, (d,).
        flagged: the positions of the inputs that get an indicator, which is 1 where they are missing.

    >>> jlr.basis.Filled(jlr.basis.Identity(), [5.0, 7.0], [1])([[1.0, float("nan")]]).tolist()
    [[1.0, 7.0, 1.0]]
    """

    basis: Basis
    values: Array
    flagged: tuple[int, ...] = static()
    takes_missing = True

    def __init__(self, basis: BasisLike, values: ArrayLike, flagged: Iterable[int] = ()) -> None:
        assign(
            self,
            basis=as_basis(basis),
            values=as_parameter(values, "values", ndim=(1,)),
            flagged=tuple(as_count(each, "a position") for each in flagged),
        )

    def transform(self, x: Array) -> Array:
        return fill_missing(x, one_or_each(self.values, x.shape[1], "values", "input", x.dtype), self.flagged)


def fill_missing(x: Numbers, values: Numbers, flagged: Iterable[int]) -> Numbers:
    """`Filled`'s inputs, in the array library of x."""
    xp = x.__array_namespace__()
    is_missing = xp.isnan(x)
    return xp.concat([xp.where(is_missing, values, x), is_missing[:, np.array(flagged, np.int32)]], axis=1)


@pytree
class Encoded(Transformed):
    """A basis that reads tables through a schema. The inner basis sees numbers and codes.

    Args:
        basis: the basis of the encoded inputs.
        schema: a `tables.Schema`.
    """

    basis: Basis
    schema: Schema = static()

    def __init__(self, basis: BasisLike, schema: Schema) -> None:
        if not isinstance(schema, Schema):
            raise TypeError(f"Expected a tables.Schema; got {type(schema).__name__}.")
        assign(self, basis=as_basis(basis), schema=schema)

    def transform(self, x: Array) -> Array:
        if x.shape[1] != self.n_inputs:
            raise ValueError(f"Expected {self.n_inputs} columns, as were fitted; got shape {x.shape}.")
        return x

    @property
    def n_inputs(self) -> int:
        return len(self.schema.levels)

    @property
    def input_schema(self) -> Schema:
        return self.schema

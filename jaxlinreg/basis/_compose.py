"""Bases that are made from other bases, by putting them side by side or by transforming their inputs first.

A basis maps n rows of d inputs, (n, d), to their features φ(x). To *prepare* one is to compute, once, whatever does not
depend on the rows. A prepared basis is `Factored` if it ends in a product with a fixed matrix, which selection can
skip. A basis that is a `Composite` takes whatever inputs its parts take.
"""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import MAX_COLUMNS, as_count, as_parameter, broadcast_to_length, working_dtype
from .._components.component import Component, Composite, check_one_schema
from .._runtime.pytree import assign, pytree, replace, short_repr, static
from .._runtime.types import ArrayLike, Numbers
from .._runtime.usercode import call_user_code
from ..tables import Schema
from ._core import Basis, features_of, prepare_basis
from ._factored import Factored, wrap_keeping_factored
from ._function import BasisLike, as_basis


@pytree
class Concat(Composite, Basis):
    """The features of several bases side by side: φ(x) = [φ₁(x), φ₂(x), …].

    A `Model` may give each of the bases its own α, the prior precision (inverse variance) of its weights.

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

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(short_repr, self.bases))})"

    def features(self, x: Array) -> Array:
        return jnp.concatenate([features_of(basis, x, working_dtype(x)) for basis in self.bases], axis=1)

    def prepare(self, dtype: np.dtype) -> Basis:
        """Prepare each part. The result is `Factored` if the last part is."""
        *earlier, last = (prepare_basis(basis, dtype) for basis in self.bases)
        if not isinstance(last, Factored):
            return replace(self, bases=(*earlier, last))
        # Selection sees only the outermost basis. So the last basis is returned, with the others moved into its
        # `plain` features, which come first and bypass its matrix.
        plain = tuple(basis for basis in (*earlier, last.plain) if basis is not None)
        return replace(last, plain=replace(self, bases=plain) if plain else None)

    def prior_groups(self) -> tuple[Basis, ...]:
        """Return the parts, each of which may have its own α."""
        return self.bases

    def _probe(self, x: Array, anchors: Array, dtype: np.dtype) -> Array:
        """Join the parts' features, which a check compares before and after it rounds x. `anchors` are for kernels."""
        return jnp.concatenate([basis._probe(x, anchors, dtype) for basis in self.bases], axis=1)


class Transformed(Basis):
    """A basis of transformed inputs: φ(x) = basis(transform(x)).

    A subclass sets the attribute `basis`, and writes `transform`.
    """

    basis: Basis

    def transform(self, x: Array) -> Array:
        """Map floating inputs (n, d) to the inputs of the inner basis. Rows must be treated independently."""
        raise NotImplementedError(f"{type(self).__name__} must define transform(x).")

    def features(self, x: Array) -> Array:
        return features_of(self.basis, call_user_code(type(self).transform, self, x), x.dtype)

    def prepare(self, dtype: np.dtype) -> Basis:
        """Prepare the inner basis. The result is `Factored` if that is."""
        return wrap_keeping_factored(prepare_basis(self.basis, dtype), lambda inner: replace(self, basis=inner))

    def prior_groups(self) -> tuple[Basis, ...]:
        """Return the inner basis's parts that may each have their own α, each with this transform."""
        return tuple(replace(self, basis=group) for group in self.basis.prior_groups())


@pytree
class Chained(Composite, Basis):
    """One basis applied to the features of another: φ(x) = basis(first(x))."""

    basis: Basis
    first: Basis

    @property
    def _input_parts(self) -> tuple[Component, ...]:
        """Return the one part that sees the inputs themselves."""
        return (self.first,)

    def features(self, x: Array) -> Array:
        dtype = working_dtype(x)
        return features_of(self.basis, features_of(self.first, x, dtype), dtype)

    def prepare(self, dtype: np.dtype) -> Basis:
        return Chained(prepare_basis(self.basis, dtype), prepare_basis(self.first, dtype))


@pytree
class Rescaled(Transformed):
    """A basis of shifted and scaled inputs, such as standardised ones: φ(x) = basis((x − shift) / scale).

    Args:
        basis: the basis of the rescaled inputs.
        shift: a scalar, or one per input, (d,).
        scale: a scalar, or one per input, (d,). Every entry must be nonzero.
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
        shift = broadcast_to_length(self.shift, x.shape[1], "shift", "input", x.dtype)
        return (x - shift) / broadcast_to_length(self.scale, x.shape[1], "scale", "input", x.dtype)

    @property
    def n_inputs(self) -> int | None:
        for parameter in (self.shift, self.scale):
            if parameter.ndim:
                return len(parameter)
        return self.basis.n_inputs


@pytree
class Bent(Transformed):
    """A basis of inputs that are warped along a logarithm, which spreads out skewed values such as concentrations.

    With u = (x − low) / span and b = bend, this input warping takes x to low + span · log(1 + (eᵇ − 1)u) / b. So each
    range from low to low + span is mapped onto itself. Outside that range the curve continues along its tangent.

    Args:
        basis: the basis of the warped inputs.
        low: where each input's range starts, (d,).
        span: each range's length, (d,).
        bend: log(slope at the low end / slope at the high end), (d,). A bend of 0 leaves the input unchanged.
            In float32 that ratio of slopes overflows past a bend of ±88.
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
        return warp_inputs(x, self.low.astype(x.dtype), self.span.astype(x.dtype), self.bend.astype(x.dtype))

    @property
    def n_inputs(self) -> int:
        return len(self.bend)


def warp_inputs(x: Numbers, low: Numbers, span: Numbers, bend: Numbers) -> Numbers:
    """Apply the warp that `Bent` describes to inputs (n, d). It computes in NumPy or in JAX, whichever x is from."""
    xp = x.__array_namespace__()
    u = (x - low) / span
    inside = u.clip(0, 1)
    outside = u - inside
    # The curve is 0 / 0 at a bend of 0. Near there, its Taylor series gives both the value and the derivative.
    is_near_zero = xp.abs(bend) < xp.finfo(bend.dtype).eps ** 0.5
    series = x + span * bend * (inside * (1 - inside) / 2 + outside * (0.5 - inside))
    safe_bend = xp.where(is_near_zero, 1, bend)
    # A negative bend is the mirror image of a positive one. Computed directly, 1 + (eᵇ − 1)u would cancel near u = 1.
    is_mirrored = safe_bend < 0
    inside, outside = xp.where(is_mirrored, 1 - inside, inside), xp.where(is_mirrored, -outside, outside)
    rise = xp.expm1(xp.abs(safe_bend))
    # The first term is the logarithm within the range, and the second is its tangent beyond either end.
    curve = (xp.log1p(inside * rise) + outside * rise / (1 + inside * rise)) / xp.abs(safe_bend)
    return xp.where(is_near_zero, series, low + span * xp.where(is_mirrored, 1 - curve, curve))


@pytree
class Columns(Transformed):
    """A basis of some of the input columns, its active dimensions: φ(x) = basis(x[:, positions]).

    Args:
        basis: the basis of those columns.
        positions: the columns that it sees, in order. A negative position counts from the end.
    """

    basis: Basis
    positions: tuple[int, ...] = static()

    def __init__(self, basis: BasisLike, positions: Iterable[int]) -> None:
        positions = tuple(as_count(column, "a position", -MAX_COLUMNS) for column in positions)
        assign(self, basis=as_basis(basis), positions=positions)

    def transform(self, x: Array) -> Array:
        n_columns = x.shape[1]
        for position in self.positions:
            if not -n_columns <= position < n_columns:
                raise ValueError(f"This model needs column {position}; the inputs have columns 0 to {n_columns - 1}.")
        return x[:, np.array(self.positions, np.int32)]


@pytree
class Filled(Transformed):
    """A basis of inputs that may be missing, by imputation with missing-value indicators.

    φ(x) = basis([x with each NaN replaced by its column's value, isnan(x[:, flagged])]).

    Args:
        basis: the basis of the d filled inputs and the indicators.
        values: the value imputed for each input where it is missing, (d,).
        flagged: the positions of the inputs that get an indicator, which is 1 where they are missing.

    >>> jlr.basis.Filled(jlr.basis.Identity(), [5.0, 7.0], [1])([[1.0, float("nan")]]).tolist()
    [[1.0, 7.0, 1.0]]
    """

    basis: Basis
    values: Array
    flagged: tuple[int, ...] = static()
    takes_missing = True  # A NaN in its inputs is then no error.

    def __init__(self, basis: BasisLike, values: ArrayLike, flagged: Iterable[int] = ()) -> None:
        assign(
            self,
            basis=as_basis(basis),
            values=as_parameter(values, "values", ndim=(1,)),
            flagged=tuple(as_count(column, "a position") for column in flagged),
        )

    def transform(self, x: Array) -> Array:
        if any(position >= x.shape[1] for position in self.flagged):
            raise ValueError(f"Expected flagged positions below {x.shape[1]}; got {list(self.flagged)}.")
        return fill_missing(x, broadcast_to_length(self.values, x.shape[1], "values", "input", x.dtype), self.flagged)


def fill_missing(x: Numbers, values: Numbers, flagged: Iterable[int]) -> Numbers:
    """Replace each NaN by its column's value, and append an indicator of NaN for each `flagged` column.

    It computes in NumPy or in JAX, whichever x is from.
    """
    xp = x.__array_namespace__()
    is_missing = xp.isnan(x)
    return xp.concat([xp.where(is_missing, values, x), is_missing[:, np.array(flagged, np.int32)]], axis=1)


@pytree
class Encoded(Transformed):
    """A basis that reads tables, such as data frames: φ(table) = basis(schema.encode(table)).

    The inner basis sees a number for each numeric column, and for each categorical column the code, or number,
    that stands for the row's level.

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
        # The table was encoded when it was read, through `input_schema`.
        if x.shape[1] != self.n_inputs:
            raise ValueError(f"Expected {self.n_inputs} columns, as were fitted; got shape {x.shape}.")
        return x

    @property
    def n_inputs(self) -> int:
        return len(self.schema.levels)

    @property
    def input_schema(self) -> Schema:
        return self.schema

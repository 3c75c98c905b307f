"""The base class of all kernels (covariance functions), the kernels that it makes, and how the library calls them.

The built-in kernels work in two steps. They *embed* each row alone, for example by computing its features, and then
compare embedded rows. So a labelled row is embedded once, however many chunks of candidates it is compared with. A
user's kernel has no such step, and its embedding is the row itself. `PreparedKernel` gives both kinds one interface,
and the rest of the library calls kernels through it. In shapes, n and m count rows, and d counts inputs.

A kernel that is a `Composite` takes whatever inputs its parts take. A *schema* gives a table's column names and the
levels of its categorical columns. The underscored methods that the kernels override are described in `TwoStepKernel`.
"""

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_inputs, as_parameter, working_dtype
from .._components.component import Component, Composite, check_one_schema, check_values, contains, read_inputs
from .._linalg.algebra import inner_products, squared_norms
from .._runtime.pytree import assign, pytree, replace, short_repr, static
from .._runtime.types import ArrayLike, Table
from .._runtime.usercode import call_user_code
from ..basis import Basis, Columns, Constant, Encoded, Identity
from ..basis._compose import Chained
from ..basis._core import features_of, prepare_basis
from ..basis._function import BasisLike, as_basis
from ..tables import Schema
from ..tables._cells import has_column_names
from ._spectra import FeatureRequest, random_projections

#: Embedded rows are a pytree of arrays, whose first axes run over the rows.
Embedded: TypeAlias = Any


class KernelSplit(NamedTuple):
    """A kernel written as k(a, b) = Σᵢ varianceᵢ φᵢ(a)·φᵢ(b) + rest(a, b).

    Attributes:
        terms: each finite basis φᵢ, with its variance.
        rest: the remaining kernel, for which no finite basis is known, or None if the terms are the whole kernel.
    """

    terms: list[tuple[Basis, Array | float]]
    rest: "Kernel | None"


class Kernel(Component):
    """A covariance function k(a, b), of a function's values at two inputs. A subclass writes `covariance`.

    Kernels add and multiply, with each other and with numbers. A number is a variance, which `tune` trains: adding
    it adds an intercept of that variance, and multiplying by it scales the kernel.

    Every subclass is a pytree, and names its parameters in `positive`, `tuned` and `widths` as a `Basis` does.

    >>> class Brownian(jlr.kernels.Kernel):
    ...     def covariance(self, a, b):
    ...         return a.clip(max=b.T)
    >>> (2.0 * Brownian())([1.0, 3.0]).tolist()
    [[2.0, 2.0], [2.0, 6.0]]
    """

    # This makes NumPy's scalars and arrays leave `number * kernel` to `__rmul__`, and `number + kernel` to `__radd__`.
    __array_ufunc__ = None

    def covariance(self, a: Array, b: Array) -> Array:
        """Return k(a, b), (n, m), for floating inputs a, (n, d), and b, (m, d). It is called on chunks of rows."""
        raise NotImplementedError(f"{type(self).__name__} must define covariance(a, b).")

    def diagonal(self, a: Array) -> Array:
        """Return each row's variance, (n,).

        An override may return more than the diagonal of `covariance`. The excess is independent between rows, as
        white noise is.
        """
        return jax.vmap(lambda row: self.covariance(row[None], row[None])[0, 0])(jnp.asarray(a))

    def _check_levels(self, levels: list[tuple[str, ...] | None]) -> None:
        """Raise if it cannot take columns that have these levels, where None stands for a column of numbers."""

    def _probe(self, x: Array, anchors: Array, dtype: np.dtype) -> Array:
        """Return the covariances with the rows `anchors`, by which a check sees what rounding x would change."""
        prepared = PreparedKernel.of(self, dtype)
        return prepared.between(prepared.embed(x), prepared.embed(anchors))

    def __call__(self, a: Table, b: Table | None = None) -> Array:
        """Return the covariance between two sets of inputs, (n, m), or without b the kernel matrix of a, (n, n)."""
        kernel = with_names_looked_up(self, a)
        inputs = [read_inputs(kernel, x, name) for name, x in (("a", a), ("b", b)) if x is not None]
        prepared = PreparedKernel.of(kernel, working_dtype(*inputs))
        embedded = [prepared.embed(x) for x in inputs]
        return prepared.matrix(*embedded) if b is None else prepared.between(*embedded)

    def on(self, columns: int | str | Iterable[int | str]) -> "Kernel":
        """Return this kernel of only some input columns, which are also called its active dimensions.

        Args:
            columns: a position or a name, or several in the order that the kernel takes them. Names are looked up in
                the first table that the model is given.

        >>> jlr.kernels.SquaredExponential(1.0).on(1)([[0.0, 2.0], [9.0, 2.0]]).tolist()
        [[1.0, 1.0], [1.0, 1.0]]
        """
        return OnColumns(self, columns)

    def __add__(self, other: "Kernel | ArrayLike") -> "Kernel":
        if isinstance(other, numbers.Integral) and other == 0:
            return self
        return Sum(self, other if isinstance(other, Kernel) else _constant_kernel(other))

    def __radd__(self, other: ArrayLike) -> "Kernel":
        if isinstance(other, numbers.Integral) and other == 0:  # Python's `sum` starts from 0.
            return self
        return Sum(_constant_kernel(other), self)

    def __mul__(self, other: "Kernel | ArrayLike") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Scaled(self, other)

    def __rmul__(self, other: ArrayLike) -> "Kernel":
        return Scaled(self, other)


def _constant_kernel(variance: ArrayLike) -> Kernel:
    """Return k(a, b) = variance, which is the covariance of an unknown intercept."""
    return Scaled(Features(Constant()), variance)


class TwoStepKernel(Kernel):
    """A built-in kernel, which embeds each row alone and then compares embedded rows.

    If a user's subclass overrides `covariance` or `diagonal`, the library calls that method and skips the two steps.
    The underscored methods are not for users. Built-in kernels override them, and `PreparedKernel` calls them.
    """

    def _embed(self, x: Array, dtype: np.dtype) -> Embedded:
        """Compute whatever depends on one row alone. By default the rows are returned unchanged."""
        return x

    def _between(self, a: Embedded, b: Embedded, dtype: np.dtype) -> Array:
        """Return the covariance between n embedded rows and m others, (n, m)."""
        raise NotImplementedError

    def _variances(self, a: Embedded, dtype: np.dtype) -> Array:
        """Return the variance of each embedded row, (n,), including any white-noise part that `covariance` omits."""
        raise NotImplementedError

    def _random_features(self, request: FeatureRequest, a: Embedded, origin: Embedded) -> Array:
        """Return complex random features of embedded rows, (n, features), whose products average to `_between`.

        `request` holds their key, number and dtype (see `_spectra.py`). `origin` is one embedded row near the data,
        from which phases are measured so that they stay small.
        """
        raise NotImplementedError

    def _split_off_features(self) -> KernelSplit:
        """Separate the terms that have a finite basis from the rest. By default there are no such terms."""
        return KernelSplit([], self)

    def covariance(self, a: Array, b: Array) -> Array:
        inputs = [as_inputs(x, name, any_shape=True) for name, x in (("a", a), ("b", b))]
        dtype = working_dtype(*inputs)
        embedded_a, embedded_b = (self._embed(self.cast_inputs(x, dtype), dtype) for x in inputs)
        return self._between(embedded_a, embedded_b, dtype)

    def diagonal(self, a: Array) -> Array:
        x = as_inputs(a, "a", any_shape=True)
        if type(self).covariance is not TwoStepKernel.covariance:  # The diagonal must follow a user's override.
            return Kernel.diagonal(self, x)
        dtype = working_dtype(x)
        return self._variances(self._embed(self.cast_inputs(x, dtype), dtype), dtype)


def as_two_step(kernel: object) -> TwoStepKernel | None:
    """Return the kernel if it can be evaluated in two steps, or None for anything else, such as a user's kernel.

    A subclass of a built-in kernel counts as a user's kernel if it overrides `covariance` or `diagonal`.
    """
    if not isinstance(kernel, TwoStepKernel):
        return None
    if type(kernel).covariance is not TwoStepKernel.covariance or type(kernel).diagonal is not TwoStepKernel.diagonal:
        return None
    return kernel


def has_user_part(kernel: Kernel) -> bool:
    """Say whether the kernel, or a kernel inside it, is a user's. The library knows no random features for those."""
    return contains(kernel, lambda part: isinstance(part, Kernel) and as_two_step(part) is None)


def random_features(kernel: Kernel, request: FeatureRequest, a: Embedded, origin: Embedded) -> Array:
    """Return the `_random_features` of a kernel that has no user's part."""
    return cast(TwoStepKernel, kernel)._random_features(request, a, origin)


def split_off_features(kernel: Kernel) -> KernelSplit:
    """Separate the terms of a kernel that have a finite basis from the rest. A user's kernel has no such terms."""
    two_step = as_two_step(kernel)
    return KernelSplit([], kernel) if two_step is None else two_step._split_off_features()


@pytree
class PreparedKernel:
    """Any kernel, built-in or a user's, with the dtype that it computes in.

    Build it with `of`. Then `embed` each set of rows once, and pass the results to `between`, `variances` or `matrix`.
    A built-in kernel wraps its parts with the plain constructor, since `of` has prepared their bases already.
    """

    kernel: Kernel
    dtype: np.dtype = static()

    @classmethod
    def of(cls, kernel: Kernel, dtype: np.dtype) -> "PreparedKernel":
        """Return the kernel with each of its bases prepared. The bases inside a user's kernel are left alone.

        To prepare a basis is to precompute whatever does not depend on the rows, as `Basis.prepare` does.
        """

        def is_basis_or_user_kernel(node: object) -> bool:
            return isinstance(node, Component) and as_two_step(node) is None

        def prepare(node: object) -> object:
            return prepare_basis(node, dtype) if isinstance(node, Basis) else node

        return cls(jax.tree.map(prepare, kernel, is_leaf=is_basis_or_user_kernel), dtype)

    def embed(self, x: Array) -> Embedded:
        """Embed the rows x, which need not have been cast to this dtype."""
        x = self.kernel.cast_inputs(x, self.dtype)
        two_step = as_two_step(self.kernel)
        return x if two_step is None else two_step._embed(x, self.dtype)

    def between(self, a: Embedded, b: Embedded) -> Array:
        """Return the covariance between n embedded rows and m others, (n, m)."""
        two_step = as_two_step(self.kernel)
        if two_step is not None:
            return two_step._between(a, b, self.dtype)
        covariance = call_user_code(type(self.kernel).covariance, self.kernel, a, b)
        return self._check_user_result(covariance, "covariance", (len(a), len(b)))

    def variances(self, a: Embedded) -> Array:
        """Return the variance of each embedded row, (n,), including any white-noise part that `covariance` omits."""
        two_step = as_two_step(self.kernel)
        if two_step is not None:
            return two_step._variances(a, self.dtype)
        if type(self.kernel).diagonal in (Kernel.diagonal, TwoStepKernel.diagonal):
            # The user wrote only `covariance`. It is called through `between`, which checks its result.
            return jax.vmap(lambda row: self.between(row[None], row[None])[0, 0])(a)
        diagonal = call_user_code(type(self.kernel).diagonal, self.kernel, a)
        return self._check_user_result(diagonal, "diagonal", (len(a),))

    def paired(self, a: Embedded, b: Embedded) -> Array:
        """Return the covariance of each embedded row of a with the same row of b, (n,)."""

        def of_one_pair(*pair: Embedded) -> Array:
            return self.between(*jax.tree.map(lambda leaf: leaf[None], pair))[0, 0]

        return jax.vmap(of_one_pair)(a, b)

    def matrix(self, a: Embedded) -> Array:
        """Return the kernel matrix of embedded rows, (n, n). Its diagonal is `variances`, and all else `between`."""
        variances = self.variances(a)
        return jnp.where(jnp.eye(len(variances), dtype=bool), variances, self.between(a, a))

    def _check_user_result(self, values: Array, method: str, shape: tuple[int, ...]) -> Array:
        """Return what a user's `method` gave, in this dtype. Raise unless it is real and has the expected shape."""
        values = jnp.asarray(values)
        if values.shape != shape or jnp.iscomplexobj(values):
            raise ValueError(
                f"Expected the {method} of the kernel {type(self.kernel).__name__} to be real, with shape {shape} for "
                f"these rows; got {values.dtype} of shape {values.shape}."
            )
        return values.astype(self.dtype)


def as_kernel(kernel: object) -> Kernel:
    """Return the argument, or raise if it is not a kernel."""
    if not isinstance(kernel, Kernel):
        hint = " Wrap a basis in kernels.Features." if isinstance(kernel, Basis) else ""
        raise TypeError(f"Expected a kernel, such as kernels.Matern(1.0); got {kernel!r}.{hint}")
    return kernel


class InnerProductKernel(TwoStepKernel):
    """A kernel whose value is the inner product of two embedded rows. A subclass gives only `_embed`."""

    def _between(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        return inner_products(a, b)

    def _variances(self, a: Array, dtype: np.dtype) -> Array:
        return squared_norms(a)

    def _random_features(self, request: FeatureRequest, a: Array, origin: Array) -> Array:
        return random_projections(request, a)


@pytree
class Features(Composite, InnerProductKernel):
    """The linear, or dot-product, kernel of a basis's features: k(a, b) = φ(a)·φ(b).

    `Model(Features(basis))` is the same model as `Model(basis)`, seen in function space and not in weight space. The
    exception is `SparseMatern`, whose random features count as noise at the labels only in `Model(basis)`.

    Args:
        basis: a `basis.Basis`, or a function of x.
    """

    basis: Basis

    def __init__(self, basis: BasisLike) -> None:
        assign(self, basis=as_basis(basis))

    def _embed(self, x: Array, dtype: np.dtype) -> Array:
        return features_of(self.basis, x, dtype)

    def _split_off_features(self) -> KernelSplit:
        return KernelSplit([(self.basis, 1.0)], None)


@pytree
class Scaled(Composite, TwoStepKernel):
    """A scaled kernel, which is what `variance * kernel` makes: k(a, b) = variance · kernel(a, b).

    Args:
        kernel: any kernel.
        variance: a positive scalar. It is also called the signal variance, or the output scale.
    """

    kernel: Kernel
    variance: Array

    # `tune` trains the variance by default, and keeps it positive.
    positive = tuned = ("variance",)

    def __init__(self, kernel: Kernel, variance: ArrayLike) -> None:
        if isinstance(variance, Basis):
            as_kernel(variance)  # The user wrote `kernel * basis`, and this raises the error that says what to do.
        variance = as_parameter(variance, "a kernel's scale", ndim=(0,), must_be="positive")
        assign(self, kernel=as_kernel(kernel), variance=variance)

    def _embed(self, x: Array, dtype: np.dtype) -> Embedded:
        return PreparedKernel(self.kernel, dtype).embed(x)

    def _between(self, a: Embedded, b: Embedded, dtype: np.dtype) -> Array:
        return self.variance.astype(dtype) * PreparedKernel(self.kernel, dtype).between(a, b)

    def _variances(self, a: Embedded, dtype: np.dtype) -> Array:
        return self.variance.astype(dtype) * PreparedKernel(self.kernel, dtype).variances(a)

    def _random_features(self, request: FeatureRequest, a: Embedded, origin: Embedded) -> Array:
        return jnp.sqrt(self.variance.astype(request.dtype)) * random_features(self.kernel, request, a, origin)

    def _split_off_features(self) -> KernelSplit:
        terms, rest = split_off_features(self.kernel)
        return KernelSplit(
            [(basis, self.variance * variance) for basis, variance in terms],
            None if rest is None else Scaled(rest, self.variance),
        )


class _Combination(Composite, TwoStepKernel):
    """The base of `Sum` and `Product`, which combines the values of several kernels entry by entry with `_combine`.

    Its embedding is a tuple that holds each kernel's embedding.
    """

    kernels: tuple[Kernel, ...]
    _combine: ClassVar[Callable[..., Array]]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(short_repr, self.kernels))})"

    def _set_kernels(self, kernels: tuple[Kernel, ...]) -> None:
        """Check the kernels and store them. A sum within a sum, or a product within a product, is flattened."""
        if not kernels:
            raise ValueError(f"Expected at least one kernel in {type(self).__name__}; got none.")
        parts: list[Kernel] = []
        for kernel in kernels:
            if isinstance(kernel, type(self)):
                parts.extend(kernel.kernels)
            else:
                parts.append(kernel)
        assign(self, kernels=tuple(map(as_kernel, parts)))
        check_one_schema(self.kernels, "kernels")

    def _embed(self, x: Array, dtype: np.dtype) -> Embedded:
        return tuple(PreparedKernel(part, dtype).embed(x) for part in self.kernels)

    def _between(self, a: Embedded, b: Embedded, dtype: np.dtype) -> Array:
        parts = (PreparedKernel(part, dtype) for part in self.kernels)
        return functools.reduce(self._combine, map(PreparedKernel.between, parts, a, b))

    def _variances(self, a: Embedded, dtype: np.dtype) -> Array:
        parts = (PreparedKernel(part, dtype) for part in self.kernels)
        return functools.reduce(self._combine, map(PreparedKernel.variances, parts, a))

    def _random_features(self, request: FeatureRequest, a: Embedded, origin: Embedded) -> Array:
        # The parts' features are independent and have mean zero. So they add and multiply as their kernels do.
        requests = request.split(len(self.kernels))
        return functools.reduce(self._combine, map(random_features, self.kernels, requests, a, origin))


@pytree
class Sum(_Combination):
    """The sum of kernels, which is what `+` makes: k(a, b) = Σᵢ kᵢ(a, b).

    It is the covariance of a sum of independent functions.

    Args:
        kernels: the terms. Each sees all the inputs.
    """

    kernels: tuple[Kernel, ...]

    _combine = staticmethod(jnp.add)
    __repr__ = _Combination.__repr__  # Otherwise `pytree` would write one that names the field.

    def __init__(self, *kernels: Kernel) -> None:
        self._set_kernels(kernels)

    def _split_off_features(self) -> KernelSplit:
        splits = [split_off_features(kernel) for kernel in self.kernels]
        terms = [term for split in splits for term in split.terms]
        rests = [split.rest for split in splits if split.rest is not None]
        return KernelSplit(terms, Sum(*rests) if rests else None)


@pytree
class Product(_Combination):
    """The product of kernels, which is what `*` makes: k(a, b) = ∏ᵢ kᵢ(a, b).

    Two rows are strongly correlated only if they are so under every factor.

    Args:
        kernels: the factors. Each sees all the inputs.
    """

    kernels: tuple[Kernel, ...]

    _combine = staticmethod(jnp.multiply)
    __repr__ = _Combination.__repr__  # Otherwise `pytree` would write one that names the field.

    def __init__(self, *kernels: Kernel) -> None:
        self._set_kernels(kernels)


class KernelOfFeatures(Composite, TwoStepKernel):
    """The base of `Composed` and `OnColumns`, which apply `kernel` to the features of `basis`."""

    kernel: Kernel

    if TYPE_CHECKING:  # One subclass has a field of this name, and the other a property.

        @property
        def basis(self) -> Basis: ...

    @property
    def _input_parts(self) -> tuple[Component, ...]:
        """Return the one part that sees the inputs themselves, which is the basis."""
        return (self.basis,)

    def _check_values(self, x: Array, name: str) -> None:
        """Raise if the features hold a value that the inner kernel does not know, such as a wrong task code."""
        dtype = working_dtype(x)
        check_values(self.kernel, features_of(prepare_basis(self.basis, dtype), x, dtype), name)

    def _embed(self, x: Array, dtype: np.dtype) -> Embedded:
        # Without the barrier, the compiler could compute the features again for every pair of rows.
        features = lax.optimization_barrier(features_of(self.basis, x, dtype))
        return PreparedKernel(self.kernel, dtype).embed(features)

    def _between(self, a: Embedded, b: Embedded, dtype: np.dtype) -> Array:
        return PreparedKernel(self.kernel, dtype).between(a, b)

    def _variances(self, a: Embedded, dtype: np.dtype) -> Array:
        return PreparedKernel(self.kernel, dtype).variances(a)

    def _random_features(self, request: FeatureRequest, a: Embedded, origin: Embedded) -> Array:
        return random_features(self.kernel, request, a, origin)

    def _split_off_features(self) -> KernelSplit:
        terms, rest = split_off_features(self.kernel)
        chained: list[tuple[Basis, Array | float]] = [
            (Chained(basis, first=self.basis), variance) for basis, variance in terms
        ]
        return KernelSplit(chained, None if rest is None else replace(self, kernel=rest))


@pytree
class OnColumns(KernelOfFeatures):
    """A kernel of some input columns, which is what `kernel.on(columns)` makes.

    Attributes:
        kernel: the kernel of those columns.
        columns: their positions or names.
        schema: the schema of the tables that the names are looked up in. It is None if there are no names, or until
            `with_names_looked_up` has been given a table.
    """

    kernel: Kernel
    columns: tuple[int | str, ...] = static()
    schema: Schema | None = static()

    def __init__(self, kernel: Kernel, columns: int | str | Iterable[int | str]) -> None:
        listed = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
        if not listed or not all(
            isinstance(item, str | numbers.Integral) and type(item) is not bool for item in listed
        ):
            raise ValueError(f"Expected one or more positions or names of columns; got {columns!r}.")
        checked = tuple(str(item) if isinstance(item, str) else int(item) for item in listed)
        assign(self, kernel=as_kernel(kernel), columns=checked, schema=None)

    def __repr__(self) -> str:
        return f"{self.kernel!r}.on({list(self.columns)})"

    @property
    def uses_names(self) -> bool:
        """Say whether it gives some column by name, or holds a kernel that does."""
        is_named = any(isinstance(column, str) for column in self.columns)
        return is_named or any(inner.uses_names for inner in _outermost_on_columns(self.kernel))

    @property
    def lacks_positions(self) -> bool:
        """Say whether it has names that have not been looked up yet."""
        return self.schema is None and self.uses_names

    def looked_up(self, schema: Schema) -> "OnColumns":
        """Return it with its names, and any that its own kernel has, looked up in this schema."""
        positions = self._positions_in(schema)
        levels = [schema.levels[position] for position in positions]
        self.kernel._check_levels(levels)
        levels_by_name = dict(zip(map(schema.label, positions), levels, strict=True))
        inner_schema = Schema(list(levels_by_name), list(levels_by_name.values()))
        return replace(self, kernel=with_names_looked_up(self.kernel, inner_schema), schema=schema)

    def _positions_in(self, schema: Schema) -> list[int]:
        """Return each column's position, in order. The schema gives a set, so it is asked for one at a time."""
        return [schema.positions(column, name="on()").pop() for column in self.columns]

    @property
    def _input_parts(self) -> tuple[Component, ...]:
        """Return the basis, or until the names are looked up a stand-in that takes any inputs."""
        return (Identity() if self.lacks_positions else self.basis,)

    @property
    def basis(self) -> Basis:
        """Return the basis that picks out the columns."""
        if self.lacks_positions:
            raise ValueError(
                f"This kernel takes the columns {list(self.columns)} by name, and its inputs have no names. Give "
                "condition, tune or fit a table such as a data frame, or give on() positions."
            )
        if self.schema is None:
            return Columns(Identity(), cast(tuple[int, ...], self.columns))
        return Encoded(Columns(Identity(), self._positions_in(self.schema)), self.schema)


def _has_other_inputs_inside(node: object) -> bool:
    """Say whether the parts inside this node may see other inputs than the node itself does."""
    return isinstance(node, KernelOfFeatures | Basis)


def _outermost_on_columns(kernel: Kernel) -> list[OnColumns]:
    """Return the `OnColumns` that choose among this kernel's own inputs."""
    return [node for node in jax.tree.leaves(kernel, _has_other_inputs_inside) if isinstance(node, OnColumns)]


def with_names_looked_up(kernel: Kernel, table: Table | Schema) -> Kernel:
    """Return the kernel with the names that `on` was given tied to the columns of this table, or of this schema.

    A schema replaces any that the names were looked up in before, and a table does not. Nothing changes if there are no
    names to look in. A kernel of a basis's features is left alone too, since those are not the table's columns.
    """

    def needs_lookup(node: object) -> TypeGuard[OnColumns]:
        return isinstance(node, OnColumns) and node.uses_names and (node.schema is None or isinstance(table, Schema))

    if not any(map(needs_lookup, _outermost_on_columns(kernel))):
        return kernel
    schema = table if isinstance(table, Schema) else kernel.input_schema
    if schema is None and has_column_names(table):
        schema = Schema.of(cast(Table, table))
    if schema is None or not schema.names:
        return kernel
    return jax.tree.map(
        lambda node: node.looked_up(schema) if needs_lookup(node) else node, kernel, is_leaf=_has_other_inputs_inside
    )

"""What every basis shares, the two that need nothing more, and how the library calls any of them."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.inputs import as_inputs, working_dtype
from .._runtime.pytree import Extensible, pytree
from .._runtime.types import Table, shape_of
from .._runtime.usercode import is_ours, watched
from ..tables import Schema

# The factor of this many features is 2 GB in float64, and a fit holds several matrices of that size.
MAX_FEATURES = 16_384


def check_feature_count(count: int, what: str) -> None:
    if count > MAX_FEATURES:
        raise ValueError(
            f"{what} has {count:,} features; the limit is {MAX_FEATURES:,}. "
            "Use a smaller basis, fewer inputs, or basis.RandomFourier."
        )


class Basis(Extensible):
    """A map from inputs to features. A subclass writes `features`.

    Every subclass is a pytree, whose attributes that are floats or arrays are its parameters. Three class attributes
    name some of them for `tune`: the `positive` move in log space, the `tuned` are trained by default, and the
    `widths` are lengths, which start from the best of several multiples and come under `width_spread`.

    >>> class Wave(jlr.basis.Basis):
    ...     positive = tuned = ("period",)
    ...     def __init__(self, period):
    ...         self.period = period
    ...     def features(self, x):
    ...         return x / self.period
    >>> Wave(2.0)([1.0, 3.0]).tolist()
    [[0.5], [1.5]]
    """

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
        #: The number of inputs, where the basis fixes it.
        n_inputs = None
        #: How tables are read. With None, columns are numbers and are taken by position.
        input_schema = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # What we prepare stands in for our own features, and not for a subclass's.
        if "features" in vars(cls) and not is_ours(cls.features) and is_ours(cls.prepare):
            cls.prepare = Basis.prepare  # type: ignore[method-assign]

    def features(self, x: Array) -> Array:
        """Map floating inputs (n, d) to features (n, m), each row alone. It is called on chunks of rows."""
        raise NotImplementedError(f"{type(self).__name__} must define features(x).")

    def prepare(self, dtype: np.dtype) -> "Basis":
        """A basis with the same features, in which the work that every chunk of this dtype needs is already done."""
        return self

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        """Inputs as they are stored, in the type that `features` should get."""
        return x.astype(dtype)

    def prior_groups(self) -> tuple["Basis", ...]:
        """Bases whose features, side by side, are this one's. A Model may give each its own α."""
        return (self,)

    def __call__(self, x: Table) -> Array:
        """The features, (n, m), of inputs (n, d) or (n,)."""
        inputs = read_inputs(self, x, "x")
        dtype = working_dtype(inputs)
        return applied(prepared(self, dtype), inputs, dtype)

    def declared(self, kind: str) -> list[str]:
        """The paths that this basis and those inside it list as "positive", "tuned" or "widths"."""
        inner = (f"{name}.{path}" for name, part in _parts(self) for path in part.declared(kind))
        return [*getattr(self, kind), *inner]


def contains(basis: Basis, wanted: Callable[[Basis], bool]) -> bool:
    """Whether the basis, or any inside it, is as wanted."""
    return wanted(basis) or any(contains(part, wanted) for _, part in _parts(basis))


def _parts(basis: Basis) -> Iterator[tuple[str, Basis]]:
    """The bases inside this one, with their paths."""
    for path, node in jax.tree.leaves_with_path(basis, lambda node: node is not basis and isinstance(node, Basis)):
        if isinstance(node, Basis):
            yield jax.tree_util.keystr(path, simple=True, separator="."), node


@pytree
class Identity(Basis):
    """φ(x) = x, for inputs that are already features."""

    def features(self, x: Array) -> Array:
        return x


@pytree
class Constant(Basis):
    """φ(x) = 1, the intercept."""

    takes_any_shape = True

    def features(self, x: Array) -> Array:
        return jnp.ones((len(x), 1), working_dtype(x))


def is_identity(basis: Basis) -> bool:
    """Whether a pool's rows are their own features, so that nothing need be computed or kept."""
    return type(basis) is Identity


def read_inputs(basis: Basis, value: Table, name: str) -> Array:
    """Turn what a user passed into an array of inputs."""
    rows = value if basis.input_schema is None else basis.input_schema.encode(value, name)
    inputs = as_inputs(rows, name, any_shape=basis.takes_any_shape)
    check_columns(basis, shape_of(rows), name)
    return inputs


def check_columns(basis: Basis, shape: tuple[int, ...], name: str) -> None:
    """Here the caller's own shape is still known. A basis sees only chunks of rows."""
    if basis.n_inputs is not None and len(shape) <= 2 and (*shape, 1)[1] != basis.n_inputs:
        hint = f" One row has shape (1, {basis.n_inputs})." * (shape == (basis.n_inputs,))
        raise ValueError(f"Expected {name} with {basis.n_inputs} columns, as the basis takes; got shape {shape}.{hint}")


def prepared(basis: Basis, dtype: np.dtype) -> Basis:
    return watched(type(basis).prepare, basis, dtype=dtype)


def applied(basis: Basis, x: Array, dtype: np.dtype) -> Array:
    """The features of inputs as they are stored."""
    phi = jnp.asarray(watched(type(basis).features, basis, basis.cast_inputs(x, dtype)))
    if phi.ndim != 2 or len(phi) != len(x) or phi.shape[1] == 0 or jnp.iscomplexobj(phi):
        raise ValueError(
            f"Expected the basis function to map shape {x.shape} to real features of shape ({len(x)}, m); "
            f"got {phi.dtype} of shape {phi.shape}."
        )
    return phi.astype(dtype)


def features(basis: Basis, x: Array, dtype: np.dtype) -> Array:
    """One chunk's features. A row with a NaN or an infinity gets features that are not finite, whatever the basis."""
    phi = applied(basis, x, dtype)
    return phi if is_identity(basis) else phi + nan_at_bad_rows(basis, x, dtype)[:, None]


def nan_at_bad_rows(basis: Basis, x: Array, dtype: np.dtype) -> Array:
    """NaN for each row that the basis cannot take, and zero for the others."""
    values = x.astype(dtype)
    is_bad = jnp.isinf(values) if contains(basis, lambda part: part.takes_missing) else ~jnp.isfinite(values)
    return jnp.where(is_bad.any(range(1, x.ndim)), jnp.nan, 0).astype(dtype)


def count_features(basis: Basis, x: Array | np.ndarray | jax.ShapeDtypeStruct, dtype: np.dtype) -> int:
    """The number of features of inputs like x, found without computing any."""
    row = jax.ShapeDtypeStruct((1, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
    if not contains(basis, _is_users_code):
        count = _remembered_features.eval_shape(basis, row, dtype).shape[1]
    else:
        count = jax.eval_shape(lambda row: _features_at_once(basis, row, dtype), row).shape[1]
    check_feature_count(count, "The basis")
    return count


def _features_at_once(basis: Basis, x: Array, dtype: np.dtype) -> Array:
    return applied(prepared(basis, dtype), x, dtype)


# Counting is frequent, and jit remembers a trace. Users' code is traced afresh, since what it captures may change.
_remembered_features = jax.jit(_features_at_once, static_argnums=2)


def _is_users_code(basis: Basis) -> bool:
    return not type(basis).__module__.startswith("jaxlinreg.") or hasattr(basis, "fn")

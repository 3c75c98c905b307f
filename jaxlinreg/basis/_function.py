"""Bases made from a user's function, such as a neural network: its outputs, or a sketch of its gradients.

A basis maps n rows of inputs to m features each. *Tokens* are integer inputs, such as the indices into an embedding,
which must not be converted to floats.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count, as_key, working_dtype
from .._runtime.errors import USE_FLOAT64
from .._runtime.pytree import assign, build_unchecked, pytree, static, summary_repr
from .._runtime.usercode import as_traceable, call_traceable
from ._core import Basis, check_feature_count

BasisLike: TypeAlias = Basis | Callable[[Array], Array]
# `Gradient` limits its batches so that rows × parameters is at most this, with a minimum of one row.
_JACOBIAN_ENTRIES = 2**22


class _CallStyle(NamedTuple):
    """A way to call a user's function.

    Attributes:
        keeps_integers: whether integer inputs are passed as they are, as tokens must be, and not as floats.
        row_by_row: whether the function takes a single row, as Equinox modules do, and is mapped over the rows.
    """

    keeps_integers: bool
    row_by_row: bool


class _UserFunction(Basis):
    """The base of `Function` and `Gradient`, which holds a user's function and works out how to call it."""

    fn: Callable[..., Array]
    params: Any
    tokens: bool | None
    # A row may have any shape, as an image does.
    takes_any_shape = True

    def _set_function(self, fn: Callable[..., Array], params: Any, tokens: bool | None) -> None:
        """Check the function and its parameters, and store them in a form that JAX can trace."""
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"Expected a basis such as basis.Polynomial(2), or a function of x; got {fn!r}.")
        if _is_from_package(fn, "flax.linen") and params is not None:
            fn = fn.apply  # type: ignore[attr-defined]
        # The user may change their containers and NumPy arrays later, so those are copied. JAX's arrays cannot change.
        params = jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, params)
        for leaf in jax.tree.leaves(params):
            if isinstance(leaf, np.ndarray | np.integer) and leaf.dtype.kind in "iu":
                _check_integers_fit(leaf)
        assign(self, fn=as_traceable(fn), params=as_traceable(params), tokens=tokens)

    def _call(self, params: Any, x: Array, style: _CallStyle) -> Array:
        """Return fn(params, x), or fn(x) if there are no parameters."""

        def call(rows: Array) -> Array:
            return call_traceable(self.fn, rows) if params is None else call_traceable(self.fn, params, rows)

        return jax.vmap(call)(x) if style.row_by_row else call(x)

    def _call_style(self, x: Array, dtype: np.dtype) -> _CallStyle:
        """Return the first style in which the function accepts x. If none works, return the first style.

        Batches are tried before single rows, and floats before integers. Single rows are tried only for an Equinox
        module, and integers only if x holds integers and `tokens` is not False. With `tokens` True they stay integers.
        """
        if not jnp.issubdtype(x.dtype, jnp.integer):
            integer_options = [False]
        elif self.tokens is None:
            integer_options = [False, True]
        else:
            integer_options = [self.tokens]
        row_options = [False, True] if _is_from_package(self.fn, "equinox") else [False]
        styles = [_CallStyle(integers, by_row) for by_row in row_options for integers in integer_options]
        if len(styles) > 1:
            for style in styles:
                if self._accepts(style, x, dtype):
                    return style
        # If no style works, calling the function in the first one shows the user its error.
        return styles[0]

    def _accepts(self, style: _CallStyle, x: Array, dtype: np.dtype) -> bool:
        """Say whether the function can be traced in this style on inputs like x, and gives a result for each row."""
        # No other axis has this length, so a function of one row is unlikely to give a result that long by chance.
        n_rows = max(x.shape[1:]) + 1
        rows = jax.ShapeDtypeStruct((n_rows, *x.shape[1:]), x.dtype if style.keeps_integers else dtype)
        try:
            return jax.eval_shape(lambda rows: self._call(self.params, rows, style), rows).shape[0] == n_rows
        except Exception:  # A user's function may refuse its inputs with any kind of error.
            return False

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        """Convert x to `dtype`, unless it holds tokens."""
        return x if self._call_style(x, dtype).keeps_integers else x.astype(dtype)

    def declared_paths(self, kind: str) -> list[str]:
        """Return the paths of the parameters that this basis lists as `kind`: "positive", "tuned" or "widths".

        A basis or kernel within `params` is not searched.
        """
        return list(getattr(self, kind))


def _check_integers_fit(integers: np.ndarray | np.integer) -> None:
    """Raise if these integers would wrap around in the type that JAX gives them, which may have only 32 bits."""
    jax_dtype = jax.dtypes.canonicalize_dtype(integers.dtype)
    if not np.array_equal(integers.astype(jax_dtype), integers):
        raise ValueError(
            f"The parameters hold integers that would wrap around in {jax_dtype}. To keep them, {USE_FLOAT64}."
        )


def _is_from_package(fn: object, package: str) -> bool:
    """Say whether the class of fn, or a base of it, is defined in this package, without importing the package."""
    return any(cls.__module__.startswith(package) for cls in type(fn).__mro__)


@pytree
class Function(_UserFunction):
    """The features that any function gives: φ(x) = fn(x), or fn(params, x).

    With a network's last hidden layer as `fn`, the model is a Bayesian last layer, or neural linear model.

    Reuse one `fn`: a new function object, or a new value captured by it, means a new compilation.

    Args:
        fn: a function, or a Flax or Equinox module. JAX must be able to trace it, and it must treat rows
            independently, because it is called on chunks (n, ...) of the inputs. It returns (n, m).
        params: any pytree, or a module, or None to call fn(x). Its containers and NumPy arrays are copied, so later
            changes to them do not reach the basis.
        positive: paths in `params`, such as "width", that `tune` must keep positive.
        tokens: True passes integer inputs as they are, and False makes them floats. By default they become floats
            unless `fn` refuses floats, as an embedding does.
    """

    fn: Callable[..., Array]
    params: Any
    positive: tuple[str, ...] = static()  # type: ignore[misc]
    tokens: bool | None = static()

    def __init__(
        self, fn: Callable[..., Array], params: Any = None, *, positive: Sequence[str] = (), tokens: bool | None = None
    ) -> None:
        self._set_function(fn, params, tokens)
        paths = [positive] if isinstance(positive, str) else positive
        # An empty path names `params` itself.
        assign(self, positive=tuple(f"params.{path}".rstrip(".") for path in paths))

    def features(self, x: Array) -> Array:
        """Return what the function gives for these rows, (n, m)."""
        dtype = working_dtype(x)
        return self._call(self.params, self.cast_inputs(x, dtype), self._call_style(x, dtype))


@pytree
class ScalarFunction(Function):
    """A user's function that gives one number for each row, (n,), as a basis of one feature. It is a prior's mean."""

    def __init__(self, fn: Callable[..., Array], params: Any = None, **options: Any) -> None:
        super().__init__(fn, params, **options)

    def __repr__(self) -> str:
        # It prints as what the user passed: a plain function, or a `Function`.
        return repr(self.fn) if self.params is None else summary_repr(self, vars(self)).removeprefix("Scalar")

    def features(self, x: Array) -> Array:
        """Return the function's values as one column, (n, 1), and raise if they have another shape."""
        values = jnp.asarray(super().features(x))
        if values.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(
                f"Expected prior_mean to give one number for each row: shape ({len(x)},) for inputs of shape "
                f"{x.shape}. It gave shape {values.shape}."
            )
        return values.reshape(len(x), 1)


@pytree
class Gradient(_UserFunction):
    """A sketch of a network's gradient, whose inner products approach its empirical neural tangent kernel.

    φ(x) = S g(x), where g(x) = ∂fn(params, x)/∂params. S is a count sketch: it adds each parameter's derivative, with a
    random sign, to one random feature. The error of φ(x)·φ(x′) is about ‖g(x)‖‖g(x′)‖/√n_features. Gradients are taken
    for a few rows at a time.

    Args:
        fn: fn(params, x) gives one number for each row, (n,) or (n, 1).
        params: any pytree, or a module. The gradient is taken with respect to its floating-point leaves.
        key: a JAX random key, which fixes the sketch.
        n_features: the sketch's length.
        tokens: whether integer inputs are passed as they are, as for `Function`.
    """

    fn: Callable[..., Array]
    params: Any
    #: An integer seed that is drawn from the user's key. Unlike a key, it can be saved as a plain array.
    key: Array
    n_features: int = static()
    tokens: bool | None = static()

    def __init__(
        self, fn: Callable[..., Array], params: Any, key: Array, n_features: int = 512, *, tokens: bool | None = None
    ) -> None:
        check_feature_count(as_count(n_features, "n_features", minimum=1), "This Gradient basis")
        self._set_function(fn, params, tokens)
        if not any(map(_is_floating, jax.tree.leaves(self.params))):
            raise ValueError("Expected params with at least one floating array to take the gradient in; got none.")
        assign(self, key=jax.random.bits(as_key(key), dtype=jnp.uint32), n_features=n_features)

    def features(self, x: Array) -> Array:
        """Return the sketch of each row's gradient, (n, n_features)."""
        dtype = working_dtype(x)
        style = self._call_style(x, dtype)
        leaves, structure = jax.tree.flatten(self.params)
        floating_leaves = {i: jnp.asarray(leaf) for i, leaf in enumerate(leaves) if _is_floating(leaf)}
        n_parameters = sum(leaf.size for leaf in floating_leaves.values())
        buckets = self._signed_buckets(n_parameters)

        def output(floating_leaves: dict[int, Array], row: Array) -> Array:
            params = jax.tree.unflatten(structure, [floating_leaves.get(i, leaf) for i, leaf in enumerate(leaves)])
            value = self._call(params, row[None], style)
            if value.size != 1:
                raise ValueError(f"Expected fn to give one number for each row; one row gave shape {value.shape}.")
            return value.reshape(())

        def sketch(row: Array) -> Array:
            gradient_by_leaf = jax.grad(output)(floating_leaves, row)
            gradient = jnp.concatenate([leaf.astype(dtype).ravel() for leaf in gradient_by_leaf.values()])
            signed_gradient = jnp.where(buckets < 0, -gradient, gradient)
            return jax.ops.segment_sum(signed_gradient, jnp.abs(buckets) - 1, self.n_features)

        return lax.map(sketch, self.cast_inputs(x, dtype), batch_size=max(1, _JACOBIAN_ENTRIES // n_parameters))

    def _signed_buckets(self, n_parameters: int) -> Array:
        """Draw the count sketch, as ±j for each parameter: add its derivative, with that sign, to feature j − 1."""
        draws = jax.random.randint(
            jax.random.key(self.key), (n_parameters,), -self.n_features, self.n_features, jnp.int32
        )
        return draws + (draws >= 0)  # This skips zero, which has no sign.


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, float) or jnp.issubdtype(leaf.dtype, jnp.floating)


def as_basis(basis: BasisLike) -> Basis:
    """Return a basis as it is, or wrap a plain function of x in `Function`."""
    return basis if isinstance(basis, Basis) else Function(basis)


def as_scalar_function(function: BasisLike) -> Basis:
    """Return a plain function or a `Function` as a `ScalarFunction`, and any other basis as it is."""
    basis = as_basis(function)
    return build_unchecked(ScalarFunction, **vars(basis)) if type(basis) is Function else basis

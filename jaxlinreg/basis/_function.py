"""Bases made from a user's function, such as a network."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count, as_key, working_dtype
from .._runtime.errors import USE_FLOAT64
from .._runtime.pytree import assign, pytree, static
from .._runtime.usercode import as_traceable, call_traceable
from ._core import Basis, check_feature_count

BasisLike: TypeAlias = Basis | Callable[[Array], Array]
# Entries of the Jacobian that exist at a time.
_JACOBIAN_ENTRIES = 2**22


class _Form(NamedTuple):
    """How a function is called: on integers or floats, and on a batch or on one row at a time."""

    tokens: bool
    row_by_row: bool


class _UserFunction(Basis):
    fn: Callable[..., Array]
    params: Any
    tokens: bool | None
    takes_any_shape = True

    def _hold(self, fn: Callable[..., Array], params: Any, tokens: bool | None) -> None:
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"Expected a basis such as basis.Polynomial(2), or a function of x; got {fn!r}.")
        if _is_from(fn, "flax.linen") and params is not None:
            fn = fn.apply  # type: ignore[attr-defined]
        # New containers, and copies of NumPy's arrays. JAX's cannot change.
        params = jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, params)
        for leaf in jax.tree.leaves(params):
            if isinstance(leaf, np.ndarray | np.integer) and leaf.dtype.kind in "iu":
                _require_no_wrap(leaf)
        assign(self, fn=as_traceable(fn), params=as_traceable(params), tokens=tokens)

    def _called(self, params: Any, x: Array, form: _Form) -> Array:
        def on(rows: Array) -> Array:
            return call_traceable(self.fn, rows) if params is None else call_traceable(self.fn, params, rows)

        return jax.vmap(on)(x) if form.row_by_row else on(x)

    def _form(self, x: Array, dtype: np.dtype) -> _Form:
        """The first form that the function accepts."""
        integers = jnp.issubdtype(x.dtype, jnp.integer)
        kinds = [False] if not integers else [False, True] if self.tokens is None else [self.tokens]
        forms = [_Form(kind, by_row) for by_row in [False, True][: 1 + _is_from(self.fn, "equinox")] for kind in kinds]

        def works(form: _Form) -> bool:
            # A number of rows that no other axis has, so that a function of one row cannot pass by luck.
            rows = jax.ShapeDtypeStruct((max(x.shape[1:]) + 1, *x.shape[1:]), x.dtype if form.tokens else dtype)
            try:
                return jax.eval_shape(lambda rows: self._called(self.params, rows, form), rows).shape[0] == len(rows)
            except Exception:  # if no form is the cure, the first one raises its error again
                return False

        return forms[0] if len(forms) == 1 else next(filter(works, forms), forms[0])

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        return x if self._form(x, dtype).tokens else x.astype(dtype)

    def declared(self, kind: str) -> list[str]:
        """A basis among the parameters is the function's own business."""
        return list(getattr(self, kind))


def _require_no_wrap(integers: np.ndarray | np.integer) -> None:
    narrow = jax.dtypes.canonicalize_dtype(integers.dtype)
    if not np.array_equal(integers.astype(narrow), integers):
        raise ValueError(
            f"The parameters hold integers that would wrap around in {narrow}. To keep them, {USE_FLOAT64}."
        )


def _is_from(fn: object, package: str) -> bool:
    return any(cls.__module__.startswith(package) for cls in type(fn).__mro__)


@pytree
class Function(_UserFunction):
    """φ(x) = fn(x), or fn(params, x): a network's last layer, for example.

    Reuse one `fn`: a new function object, or a new value captured by it, means a new compilation.

    Args:
        fn: a function, or a Flax or Equinox module. JAX must be able to trace it, and it must treat each row alone,
            because it is called on chunks (n, ...) of the inputs. It returns (n, m).
        params: any pytree, or a module. It is copied, so later changes to it do not reach the basis.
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
        self._hold(fn, params, tokens)
        names = [positive] if isinstance(positive, str) else positive
        assign(self, positive=tuple(f"params.{name}".rstrip(".") for name in names))

    def features(self, x: Array) -> Array:
        dtype = working_dtype(x)
        return self._called(self.params, self.cast_inputs(x, dtype), self._form(x, dtype))


@pytree
class Gradient(_UserFunction):
    """A sketch of ∂fn(params, x)/∂params, whose inner products approach the network's tangent kernel.

    Each parameter's derivative is added, with a random sign, to one random feature. An inner product's error is
    about ‖g‖‖g′‖/√n_features. Gradients are taken for a few rows at a time.

    Args:
        fn: fn(params, x) gives one number for each row, (n,) or (n, 1).
        params: any pytree, or a module. The gradient is taken in its floating arrays.
        key: a JAX random key, which fixes the sketch.
        n_features: the sketch's length.
        tokens: as for `Function`.
    """

    fn: Callable[..., Array]
    params: Any
    key: Array
    n_features: int = static()
    tokens: bool | None = static()

    def __init__(
        self, fn: Callable[..., Array], params: Any, key: Array, n_features: int = 512, *, tokens: bool | None = None
    ) -> None:
        check_feature_count(as_count(n_features, "n_features", 1), "This Gradient basis")
        self._hold(fn, params, tokens)
        if not any(map(_is_floating, jax.tree.leaves(self.params))):
            raise ValueError("Expected params with at least one floating array to take the gradient in; got none.")
        assign(self, key=jax.random.bits(as_key(key), dtype=jnp.uint32), n_features=n_features)

    def features(self, x: Array) -> Array:
        dtype = working_dtype(x)
        form = self._form(x, dtype)
        leaves, layout = jax.tree.flatten(self.params)
        free = {i: jnp.asarray(leaf) for i, leaf in enumerate(leaves) if _is_floating(leaf)}

        def output(free: dict[int, Array], row: Array) -> Array:
            value = self._called(
                jax.tree.unflatten(layout, [free.get(i, leaf) for i, leaf in enumerate(leaves)]), row[None], form
            )
            if value.size != 1:
                raise ValueError(f"Expected fn to give one number for each row; one row gave shape {value.shape}.")
            return value.reshape(())

        def sketch(row: Array) -> Array:
            gradient = jnp.concatenate([part.astype(dtype).ravel() for part in jax.grad(output)(free, row).values()])
            return jax.ops.segment_sum(jnp.where(slots < 0, -gradient, gradient), jnp.abs(slots) - 1, self.n_features)

        size = sum(leaf.size for leaf in free.values())
        slots = jax.random.randint(jax.random.key(self.key), (size,), -self.n_features, self.n_features, jnp.int32)
        slots += slots >= 0
        return lax.map(sketch, self.cast_inputs(x, dtype), batch_size=max(1, _JACOBIAN_ENTRIES // size))


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, float) or jnp.issubdtype(leaf.dtype, jnp.floating)


def as_basis(basis: BasisLike) -> Basis:
    return basis if isinstance(basis, Basis) else Function(basis)

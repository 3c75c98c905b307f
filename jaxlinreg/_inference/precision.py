"""Support for beliefs that need float64, whatever JAX's setting. Here "precision" means that of floating point.

`fit`, `suggest` and `tune` make such a belief where float32 would be wrong, by setting its model's `_result_dtype`.
The *verbs*, the public functions of a belief (a prior or a posterior), are wrapped in `in_belief_precision`. That turns
float64 on for the call and casts the results to `_result_dtype`. The checks here refuse inputs and labels whose
variation float32 has *erased* (rounded away), or would erase.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.inputs import default_float, host_array, is_traced
from .._arrays.rounding import Rounding
from .._components.component import Component
from .._components.rounding import PROBED_ROWS, column_name, is_rounded_in_float32
from .._runtime.errors import REMOVE_OFFSET, USE_FLOAT64, NumericalError
from .._runtime.float64 import in_float64, lacks_float64
from .._runtime.processor import default_device, is_staging
from .._runtime.pytree import Extensible
from .._runtime.types import ArrayLike, Table
from ..tables._cells import cells_of, has_column_names, input_columns, is_table

P = ParamSpec("P")
T = TypeVar("T")

# What the verbs call their arguments that hold inputs.
_INPUT_ARGUMENTS = ("x", "a", "b", "pool", "pending", "centers", "candidates", "existing")
# The c in the floor on the noise variance, about c·n·ε·v, for n rows, machine epsilon ε and prior variance v. Rounding
# moves a mean by about n·ε·v / (4σ), where σ is the noise's deviation. At this floor, that is σ / 24.
ROUNDING_MARGIN = 6


def noise_over_rounding(n_rows: int, margin: float = ROUNDING_MARGIN) -> float:
    """Return the floor on the noise variance of n rows, as a multiple of the rounding error of a prior variance."""
    # The 8 is empirical. It allows for the rounding that even a few rows have.
    return margin * (n_rows + 8)


def cast_floats(tree: T, dtype: np.dtype) -> T:
    """Cast a pytree's floating leaves in NumPy, which compiles nothing, and put them on the default device."""

    def cast_leaf(leaf: object) -> object:
        is_float = isinstance(leaf, float) or getattr(leaf, "dtype", None) in (np.float32, np.float64)
        return jax.device_put(np.asarray(leaf, dtype)) if is_float else leaf

    return jax.tree.map(cast_leaf, tree)


class PrecisionNeeds(Protocol):
    """The attributes of a `Model` that say what precision it needs.

    `_component` is its basis or kernel. `_result_dtype` is None unless it needs float64. `_float64_columns` holds the
    positions of the input columns whose variation float32 would erase.
    """

    @property
    def beta(self) -> jax.Array: ...

    @property
    def _component(self) -> Component: ...

    @property
    def _result_dtype(self) -> str | None: ...

    @property
    def _float64_columns(self) -> tuple[int, ...] | None: ...


class KeepsPrecision:
    """The base of the beliefs and their views. A belief that needs float64 stays in float64 when pickled or copied."""

    @property
    def _models(self) -> tuple[PrecisionNeeds, ...]:
        """Return the belief's model, or the model of each output of a Separate."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, object]:
        if result_dtype(self) is None:
            return vars(self)
        # With float64 off, JAX would round its arrays to float32 as it unpickled them, so they are saved as NumPy's.
        return jax.tree.map(_on_host, vars(self), is_leaf=lambda node: node is not self and _is_belief(node))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if result_dtype(self) is not None:
            # With float64 off, jax.device_put would round NumPy's arrays to float32. It leaves JAX's unchanged.
            with in_float64():
                vars(self).update(jax.tree.map(_on_device, state, is_leaf=_is_belief))


def _on_device(leaf: object) -> object:
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf


def _on_host(leaf: object) -> object:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def _is_belief(node: object) -> bool:
    # A view stores its Process with `model=None`, and keeps the model itself. That process is no belief on its own.
    return isinstance(node, KeepsPrecision) and vars(node).get("model", True) is not None


def _models_needing_float64(arguments: tuple[object, ...]) -> Iterator[PrecisionNeeds]:
    """Yield the models that need float64, from arguments that are beliefs or contain beliefs, as a criterion may."""
    # Criteria, bases and kernels are all `Extensible`.
    holders = [argument for argument in arguments if isinstance(argument, KeepsPrecision | Extensible)]
    for belief in filter(_is_belief, jax.tree.leaves(holders, is_leaf=_is_belief)):
        yield from (model for model in belief._models if model._result_dtype)


def result_dtype(*arguments: object) -> np.dtype | None:
    """Return the type that results come back in if some belief in these arguments needs float64, and otherwise None."""
    names = [str(model._result_dtype) for model in _models_needing_float64(arguments)]
    return np.result_type(*names) if names else None


def precision_for(*arguments: object) -> contextlib.AbstractContextManager[None]:
    """Return a context in which float64 is on if some belief in these arguments needs it. Raise if it cannot be on."""
    models = list(_models_needing_float64(arguments))
    if not models:
        return contextlib.nullcontext()
    reason = "This belief needs float64, since float32 would lose its inputs, its labels or their small noise."
    if is_staging() and default_float() != np.float64:
        raise TypeError(f"{reason} JAX cannot turn that on inside jit, vmap or grad, so {USE_FLOAT64}.")
    if is_staging() and lacks_float64(default_device()):
        raise TypeError(
            f"{reason} A TPU has none, and the work cannot leave it inside jit, vmap or grad. Make the whole call "
            'within `with jax.default_device("cpu"):`.'
        )
    if any(model.beta.dtype != np.float64 for model in models):
        raise NumericalError(
            f"{reason} Its arrays have been cut to a narrower type, as happens when they pass through JAX with "
            f"float64 off. Use the belief as it was made or loaded, or {USE_FLOAT64}."
        )
    return contextlib.nullcontext() if is_staging() else in_float64()


def refuse_float32_inputs(beliefs: tuple[object, ...], table: Table | None, name: str) -> None:
    """Raise if one of these beliefs needs a column in float64, and the table has it in a narrower floating type.

    `beliefs` may be all of a verb's arguments, since other objects are ignored. `name` is the table's name in errors.
    """
    for model in _models_needing_float64(beliefs):
        for column in model._float64_columns or ():
            dtype = _dtype_of_column(model, table, column, name)
            if dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 8:
                raise NumericalError(
                    f"Column {column_name(model._component, column)} of {name} is {dtype}, which has erased "
                    "variation that this belief was fitted on. Pass the original values, as a NumPy array of float64. "
                    "While JAX's float64 is off, jax.device_put and jax.numpy round them."
                )


def _dtype_of_column(model: PrecisionNeeds, table: Any, column: int, name: str) -> np.dtype | None:
    """Return the dtype of one of the model's input columns in this table.

    It is None where there are no rows or no dtype, or where converting the table will raise a better error later.
    """
    if not is_table(table):
        dtype = getattr(table, "dtype", None)
        return dtype if isinstance(dtype, np.dtype) and 0 not in table.shape else None
    columns = input_columns(table, name)
    schema = model._component.input_schema
    column_names = list(columns)
    if schema is not None and schema.names and has_column_names(table):
        column_names = list(schema.names)
    if column >= len(column_names):
        return None
    cells = columns.get(column_names[column])
    if cells is None or len(cells) == 0:
        return None
    return cells.dtype if isinstance(cells, jax.Array) else cells_of(cells).dtype


def refuse_erased_labels(y: Table, noise_variance: ArrayLike, name: str = "y", remedy: str = REMOVE_OFFSET) -> None:
    """Raise if float32 would both erase the labels' variation and move them by over 0.1 noise standard deviations.

    Only labels in NumPy arrays, lists, tuples or data frames are checked, and only while JAX's float64 is off. The
    error calls the labels `name`, and ends with the advice in `remedy`.
    """
    is_in_memory = isinstance(y, np.ndarray | list | tuple) or hasattr(y, "to_numpy")
    if default_float() == np.float64 or not is_in_memory or is_traced(y):
        return
    labels = host_array(y, name)
    if not is_rounded_in_float32(labels.dtype) or labels.ndim not in (1, 2) or labels.size == 0:
        return
    rounding = Rounding.of(labels, PROBED_ROWS)
    # A noise that is being traced is unknown, so it may be small.
    deviation = 0 if is_traced(noise_variance) else np.sqrt(np.asarray(noise_variance))
    is_lost = rounding.is_erased & (rounding.error > deviation / 10)
    if is_lost.any():
        column = int(is_lost.argmax())
        raise NumericalError(
            f"Column {column} of {name} {rounding.describe(column)}, and the rounding is not small beside the noise. "
            f"{remedy}."
        )


def _as_result(leaf: object, dtype: np.dtype) -> object:
    """Cast a float64 array to the type that results come back in, and return any other leaf as it is.

    If that type is float64 while JAX's float64 is off, the result is a NumPy array.
    """
    if not isinstance(leaf, jax.Array | np.ndarray) or leaf.dtype != np.float64:
        return leaf
    if dtype == np.float64:
        # With float64 off, JAX would round its own array to float32 at the first use.
        return leaf if default_float() == np.float64 else np.asarray(leaf)
    if isinstance(leaf, np.ndarray) or is_staging() or len(leaf.devices()) > 1:
        return leaf.astype(dtype)
    # A cast in NumPy compiles nothing.
    return jax.device_put(np.asarray(leaf, dtype), leaf.sharding if leaf.committed else None)


def in_belief_precision(verb: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function of a belief, so that it computes in float64 where the belief needs that.

    It then also refuses inputs that have lost digits that the belief needs, and casts its results to `result_dtype`.
    A belief among the results stays in float64. So do all the results of a verb that chooses points, if some input
    column needs float64.
    """
    parameters = list(inspect.signature(verb).parameters)
    # A verb with one of these parameters chooses points. It returns inputs, which must not be rounded to float32.
    returns_inputs = "bounds" in parameters or "candidates" in parameters

    @functools.wraps(verb)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> T:
        all_arguments = (*arguments, *options.values())
        dtype = result_dtype(*all_arguments)
        if dtype is None:
            return verb(*arguments, **options)
        by_name: dict[str, Any] = dict(zip(parameters, arguments, strict=False)) | options
        for name in _INPUT_ARGUMENTS:
            refuse_float32_inputs(all_arguments, by_name.get(name), name)
        if returns_inputs and any(model._float64_columns for model in _models_needing_float64(all_arguments)):
            dtype = np.dtype(np.float64)
        with precision_for(*all_arguments):
            result = verb(*arguments, **options)
        return jax.tree.map(lambda leaf: _as_result(leaf, dtype), result, is_leaf=_is_belief)

    return wrapper

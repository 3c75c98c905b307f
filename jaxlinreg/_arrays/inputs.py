"""Turn what users pass into checked arrays."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.errors import REMOVE_OFFSET, PrecisionWarning, warn
from .._runtime.float64 import off_the_tpu
from .._runtime.pytree import pytree
from .._runtime.status import NO_ROW
from .._runtime.types import ArrayLike, Table, as_leaf
from .frames import data_columns
from .rounding import Rounding

MAX_COLUMNS = 2**20
MAX_DENSE_ENTRIES = 2**30


def default_float() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(float)


def working_dtype(*arrays: Any) -> np.dtype:
    """The widest floating type among the arrays, and at least float32. Integers follow the others."""
    floats = [a.dtype for a in arrays if a is not None and jnp.issubdtype(a.dtype, jnp.floating)]
    if not floats:
        return default_float()
    return default_float() if any(dtype.itemsize == 8 for dtype in floats) else np.dtype("float32")


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def is_sparse(value: object) -> bool:
    return hasattr(value, "tocsr")


def host_array(value: Any, name: str) -> np.ndarray:
    """Read a list, array or data frame as real numbers, without a copy where it already is an array."""
    if value is None:
        raise TypeError(f"Expected an array for {name}; got None.")
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Fill them in, or leave their rows out.")
    if is_sparse(value) and math.prod(value.shape) > MAX_DENSE_ENTRIES:
        raise ValueError(
            f"{name} is sparse, with shape {value.shape}, and would be made dense. The limit is "
            f"{MAX_DENSE_ENTRIES:,} entries. Use fewer columns, or stream.condition for many rows."
        )
    if hasattr(value, "column_names"):
        value = value.drop_columns(list(set(value.column_names) - set(data_columns(value))))
    try:
        array = value.toarray() if is_sparse(value) else np.asarray(value)
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Expected a rectangular array of numbers for {name}: {error}") from None
    _require_real(array.dtype, name)
    return array


def _require_real(dtype: Any, name: str) -> None:
    if np.dtype(dtype).kind not in "biuf" and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"Expected real numbers for {name}; got dtype {dtype}. Encode it as numbers first.")


def erased_column(array: np.ndarray) -> tuple[int, str] | None:
    """The position of a column of whose variation float32 would keep under three digits, and a phrase that says so."""
    if array.ndim not in (1, 2) or array.size < 2:
        return None
    rounding = Rounding.of(array)
    column = int(rounding.is_erased.argmax())
    return (column, rounding.describe(column)) if rounding.is_erased.any() else None


def _warn_if_rounding_erases(array: np.ndarray, name: str) -> None:
    if erased := erased_column(array):
        column, description = erased
        warn(f"Column {column} of {name} {description}. {REMOVE_OFFSET}.", PrecisionWarning)


def as_array(value: Any, name: str) -> Array:
    """Put data on the device. Half-precision and integer arrays stay narrow; kernels widen them by chunks."""
    if isinstance(value, dict) and is_traced(value):
        raise TypeError(f"{name} is a dict of columns, and this model takes columns by position. Stack them in order.")
    if isinstance(value, jax.Array) or is_traced(value):
        array = jnp.asarray(off_the_tpu(value))
        _require_real(array.dtype, name)
        return array
    host = host_array(value, name)
    if host.dtype.itemsize >= 8 and default_float() == np.float32:
        _warn_if_rounding_erases(host, name)
        # JAX would wrap large integers around.
        fits = host.dtype.kind in "iu" and max(-int(host.min(initial=0)), int(host.max(initial=0))) < 2**31
        host = host.astype(np.int32 if fits else np.float32)
    return jax.device_put(host.astype(host.dtype.newbyteorder("="), copy=False) if not host.dtype.isnative else host)


def check_input_shape(shape: tuple[int, ...], name: str, any_shape: bool) -> None:
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise TypeError(
            f"{name} has the symbolic shape {shape}, and chunks need the number of rows. Export a fixed shape."
        )
    if not shape or (len(shape) > 2 and not any_shape) or 0 in shape[1:]:
        raise ValueError(f"Expected {name} of shape (n, d) with d >= 1, or (n,) for scalar inputs; got {shape}.")
    if len(shape) == 2 and shape[1] > MAX_COLUMNS and not any_shape:
        raise ValueError(f"{name} has {shape[1]:,} columns; the limit is {MAX_COLUMNS:,}. Hash or project them first.")
    if shape[0] >= NO_ROW:
        raise ValueError(f"{name} has {shape[0]:,} rows; the limit is {NO_ROW - 1:,}.")


def as_inputs(value: Table, name: str = "x", *, any_shape: bool = False) -> Array:
    """Return (n, d) inputs, or (n, ...) with `any_shape`. (n,) means n scalar inputs."""
    if hasattr(value, "shape"):  # before any copy is made
        check_input_shape(tuple(value.shape), name, any_shape)
    array = as_array(value, name)
    check_input_shape(array.shape, name, any_shape)
    return array[:, None] if array.ndim == 1 else array


def padded_size(n: int) -> int:
    """One of a few sizes that n rows can be padded to, so that nearby counts share a compiled program."""
    if n <= 256:
        return 128 if n <= 128 else 256
    return n + -n % max(256, 2 ** (int(n).bit_length() - 3))


def as_parameter(value: Any, name: str, *, ndim: tuple[int, ...], must_be: str = "finite") -> Array:
    """Copy a hyperparameter into a floating array. Its values are checked unless it is traced."""
    if not is_traced(value):
        host = host_array(value, name).astype(float)
        allowed = {"finite": True, "positive": host > 0, "zero or positive": host >= 0, "nonzero": host != 0}[must_be]
        if (bad := ~(np.isfinite(host) & allowed)).any():
            rule = must_be if must_be == "finite" else f"finite and {must_be}"
            raise ValueError(f"Expected {name} to be {rule}; got {host[bad][0]}.")
        if not isinstance(value, jax.Array | float | int):
            value = np.array(value, dtype=working_dtype(host_array(value, name)))
    value = float(value) if isinstance(value, int) else value
    array = jnp.asarray(value) if is_traced(value) else jax.device_put(value)  # which compiles nothing
    if array.ndim not in ndim:
        shapes = " or ".join(("a scalar", "a vector", "a matrix")[rank] for rank in ndim)
        raise ValueError(f"Expected {name} to be {shapes}; got shape {array.shape}.")
    return array if array.dtype == working_dtype(array) else array.astype(working_dtype(array))


def as_label(value: ArrayLike, name: str) -> Array:
    """A scalar in the labels' units. It stays on the host in float64, in case it meets a belief that needs that."""
    checked = as_parameter(value, name, ndim=(0,))
    return checked if isinstance(value, jax.Array) else as_leaf(value, float)


def as_count(value: Any, name: str, minimum: int = 0) -> int:
    """Check an integer that sets a shape."""
    if is_traced(value):
        raise TypeError(f"{name} sets a shape, so it must be a Python integer. Under jit, make it a static argument.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"Expected an integer for {name}; got {value!r}.")
    if (count := operator.index(value)) < minimum:
        raise ValueError(f"Expected {name} >= {minimum}; got {count}.")
    return count


def as_key(key: Array) -> Array:
    is_key = isinstance(key, jax.Array | np.ndarray) and (
        jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) or (key.dtype == np.uint32 and key.ndim > 0)
    )
    if not is_key:
        raise TypeError(f"Expected a JAX random key, such as jax.random.key(0); got {key!r}.")
    return key


def seed_of(key: Array | None) -> int:
    """A seed for work on the host."""
    return 0 if key is None else int(jax.random.bits(as_key(key), dtype=np.uint32))


def one_or_each(value: Array, size: int, name: str, unit: str, dtype: Any) -> Array:
    """Broadcast a scalar, or check that a vector has one entry for each input or feature."""
    if value.shape not in ((), (size,)):
        raise ValueError(f"Expected {name} to be a scalar or one value per {unit} ({size}); got shape {value.shape}.")
    return jnp.broadcast_to(value.astype(dtype), (size,))


@pytree
class LabelledRows:
    """Labelled rows: x (n, d), y (n,) or (n, t), and optionally repeat counts, noise scales and known noise."""

    x: Array
    y: Array
    weight: Array | None
    scale: Array | None = None
    noise: Array | None = None

    @property
    def n_outputs(self) -> int:
        return 1 if self.y.ndim == 1 else self.y.shape[1]

    def check_outputs(self, shape: tuple[int, ...]) -> None:
        """That one row of y has the shape of a belief's."""
        if self.y.shape[1:] != shape:
            raise ValueError(
                f"Expected y of shape {(len(self.y), *shape)}, with the posterior's outputs; got {self.y.shape}."
            )

    def like_y(self, per_output: Array) -> Array:
        """Drop the last axis, which runs over outputs, if y came without one."""
        return per_output[..., 0] if self.y.ndim == 1 else per_output


def warn_if_cut(result: Array) -> None:
    if result.dtype == np.float64 and default_float() == np.float32:
        warn(
            "This was fitted in float64, which is now off, so it and the inputs are cut to float32. "
            "Make this call inside `with jax.enable_x64(True):` too.",
            PrecisionWarning,
        )

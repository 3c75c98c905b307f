"""Turn what users pass into checked arrays, and choose the floating-point type to compute in.

A parameter `name` is what error messages call the user's argument. In shapes, n counts rows and d input columns.
"""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.errors import REMOVE_OFFSET, PrecisionWarning, warn
from .._runtime.float64 import move_off_tpu
from .._runtime.pytree import pytree
from .._runtime.status import NO_ROW
from .._runtime.types import ArrayLike, Table, as_leaf
from .frames import data_columns
from .rounding import Rounding

MAX_COLUMNS = 2**20
# A sparse matrix with more entries than this, zeros included, is not made dense.
MAX_DENSE_ENTRIES = 2**30
_NAMES_BY_NDIM = ("a scalar", "a vector", "a matrix")


def default_float() -> np.dtype:
    """Return float64 if JAX has it turned on, and float32 otherwise."""
    return jax.dtypes.canonicalize_dtype(float)


def working_dtype(*arrays: Any) -> np.dtype:
    """Return the type to compute in: the widest floating type among the arrays, from float32 up to JAX's default.

    Integer arrays, boolean arrays and None are ignored. If no array is floating, the type is JAX's default.
    """
    floats = [array.dtype for array in arrays if array is not None and jnp.issubdtype(array.dtype, jnp.floating)]
    if not floats:
        return default_float()
    return default_float() if any(dtype.itemsize == 8 for dtype in floats) else np.dtype("float32")


def is_traced(value: Any) -> bool:
    """Say whether a pytree holds a tracer, whose values cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def is_sparse(value: object) -> bool:
    """Say whether a value is a sparse matrix, such as one of SciPy's."""
    return hasattr(value, "tocsr")


def host_array(value: Any, name: str) -> np.ndarray:
    """Convert a list, array, sparse matrix, frame or Arrow table to a dense NumPy array of real numbers.

    It makes no needless copy. Any columns of an Arrow table that hold a pandas index are left out.
    """
    if value is None:
        raise TypeError(f"Expected an array for {name}; got None.")
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries. Fill them in, or leave their rows out.")
    if is_sparse(value) and math.prod(value.shape) > MAX_DENSE_ENTRIES:
        raise ValueError(
            f"{name} is sparse, with shape {value.shape}, and would be made dense. The limit is "
            f"{MAX_DENSE_ENTRIES:,} entries. Use fewer columns, or stream.condition for many rows."
        )
    if hasattr(value, "column_names"):  # An Arrow table may keep a frame's index among its columns.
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
    """Raise unless this is a type of booleans, integers or floats, which may be JAX's own, such as bfloat16."""
    if np.dtype(dtype).kind not in "biuf" and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"Expected real numbers for {name}; got dtype {dtype}. Encode it as numbers first.")


def erased_column(array: np.ndarray) -> tuple[int, str] | None:
    """Find the first column whose variation float32 would keep to fewer than three digits, from a sample of the rows.

    Return its position and a phrase that describes the loss, or None if there is no such column.
    """
    if array.ndim not in (1, 2) or array.size < 2:
        return None
    rounding = Rounding.of(array)
    column = int(rounding.is_erased.argmax())
    return (column, rounding.describe(column)) if rounding.is_erased.any() else None


def _warn_if_rounding_erases(array: np.ndarray, name: str) -> None:
    """Warn if the array has an `erased_column`, and advise the user to remove its offset."""
    erased = erased_column(array)
    if erased is not None:
        column, description = erased
        warn(f"Column {column} of {name} {description}. {REMOVE_OFFSET}.", PrecisionWarning)


def as_array(value: Any, name: str) -> Array:
    """Validate data and put it on the device.

    Half-precision and integer arrays keep their types, and are converted to floats later, a chunk at a time. While
    float64 is off, 64-bit data is cast to 32 bits, with a warning if that erases a column's variation.
    """
    if isinstance(value, dict) and is_traced(value):
        raise TypeError(f"{name} is a dict of columns, and this model takes columns by position. Stack them in order.")
    if isinstance(value, jax.Array) or is_traced(value):
        # A TPU lacks float64, so where the library computes in float64 its arrays are moved to the CPU.
        array = jnp.asarray(move_off_tpu(value))
        _require_real(array.dtype, name)
        return array
    host = host_array(value, name)
    if host.dtype.itemsize >= 8 and default_float() == np.float32:
        _warn_if_rounding_erases(host, name)
        host = _cut_to_32_bits(host)
    if not host.dtype.isnative:
        host = host.astype(host.dtype.newbyteorder("="), copy=False)
    return jax.device_put(host)


def _cut_to_32_bits(array: np.ndarray) -> np.ndarray:
    """Return integers as int32 if they all fit, and all else as float32. JAX would wrap large integers around."""
    fits_int32 = array.dtype.kind in "iu" and max(-int(array.min(initial=0)), int(array.max(initial=0))) < 2**31
    return array.astype(np.int32 if fits_int32 else np.float32)


def check_input_shape(shape: tuple[int, ...], name: str, any_shape: bool) -> None:
    """Raise unless this is (n,) or (n, d), or (n, ...) with `any_shape`, and within the limits on size."""
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise TypeError(
            f"{name} has the symbolic shape {shape}, and chunks need the number of rows. Export a fixed shape."
        )
    if not shape or (len(shape) > 2 and not any_shape) or 0 in shape[1:]:
        raise ValueError(f"Expected {name} of shape (n, d) with d >= 1, or (n,) for scalar inputs; got {shape}.")
    if len(shape) == 2 and shape[1] > MAX_COLUMNS and not any_shape:
        raise ValueError(f"{name} has {shape[1]:,} columns; the limit is {MAX_COLUMNS:,}. Hash or project them first.")
    if shape[0] >= NO_ROW:  # Rows are numbered in int32, whose largest value is kept to mean "no row".
        raise ValueError(f"{name} has {shape[0]:,} rows; the limit is {NO_ROW - 1:,}.")


def as_inputs(value: Table, name: str = "x", *, any_shape: bool = False) -> Array:
    """Return inputs on the device, as (n, d), or (n, ...) with `any_shape`. The shape (n,) means n scalar inputs."""
    if hasattr(value, "shape"):  # Refuse a bad shape before any copy is made.
        check_input_shape(tuple(value.shape), name, any_shape)
    array = as_array(value, name)
    check_input_shape(array.shape, name, any_shape)
    return array[:, None] if array.ndim == 1 else array


def padded_size(n: int) -> int:
    """Return the number of rows to pad n rows to, so that nearby counts share a compiled program.

    It is 128, or a multiple of 256. From 1,024 on, there are four sizes in each doubling, such as 2,560, 3,072, 3,584
    and 4,096.
    """
    if n <= 256:
        return 128 if n <= 128 else 256
    step = max(256, 2 ** (int(n).bit_length() - 3))
    return n + -n % step


def as_parameter(value: Any, name: str, *, ndim: tuple[int, ...], must_be: str = "finite") -> Array:
    """Convert a hyperparameter to a floating array. Its values are checked unless it is traced.

    `ndim` lists the numbers of axes that it may have. `must_be` is "finite", "positive", "zero or positive" or
    "nonzero".
    """
    if not is_traced(value):
        _check_values(host_array(value, name).astype(float), name, must_be)
        if not isinstance(value, jax.Array | float | int):
            value = np.array(value, dtype=working_dtype(host_array(value, name)))
    value = float(value) if isinstance(value, int) else value
    # Unlike jnp.asarray, device_put compiles nothing.
    array = jnp.asarray(value) if is_traced(value) else jax.device_put(value)
    if array.ndim not in ndim:
        shapes = " or ".join(_NAMES_BY_NDIM[n_axes] for n_axes in ndim)
        raise ValueError(f"Expected {name} to be {shapes}; got shape {array.shape}.")
    return array if array.dtype == working_dtype(array) else array.astype(working_dtype(array))


def _check_values(values: np.ndarray, name: str, must_be: str) -> None:
    """Raise unless every value is finite and satisfies the condition that `must_be` names."""
    meets = {"finite": True, "positive": values > 0, "zero or positive": values >= 0, "nonzero": values != 0}
    is_bad = ~(np.isfinite(values) & meets[must_be])
    if is_bad.any():
        condition = must_be if must_be == "finite" else f"finite and {must_be}"
        raise ValueError(f"Expected {name} to be {condition}; got {values[is_bad][0]}.")


def as_label(value: ArrayLike, name: str) -> Array:
    """Return a checked scalar in the units of y (the labels), such as the bound of a constraint on an output.

    Unless it is a JAX array, it stays on the host in float64, in case it is used with a model that computes in float64.
    """
    checked = as_parameter(value, name, ndim=(0,))
    return checked if isinstance(value, jax.Array) else as_leaf(value, dtype=float)


def as_count(value: Any, name: str, minimum: int = 0) -> int:
    """Return a checked Python integer that sets a shape, such as a number of picks."""
    if is_traced(value):
        raise TypeError(f"{name} sets a shape, so it must be a Python integer. Under jit, make it a static argument.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"Expected an integer for {name}; got {value!r}.")
    if (count := operator.index(value)) < minimum:
        raise ValueError(f"Expected {name} >= {minimum}; got {count}.")
    return count


def as_key(key: Array) -> Array:
    """Return a JAX random key, typed or in the older form of uint32 words, and raise for anything else."""
    is_key = isinstance(key, jax.Array | np.ndarray) and (
        jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) or (key.dtype == np.uint32 and key.ndim > 0)
    )
    if not is_key:
        raise TypeError(f"Expected a JAX random key, such as jax.random.key(0); got {key!r}.")
    return key


def seed_of(key: Array | None) -> int:
    """Return a seed for NumPy's random numbers, drawn from a JAX key. It is 0 if there is no key."""
    return 0 if key is None else int(jax.random.bits(as_key(key), dtype=np.uint32))


def broadcast_to_length(value: Array, size: int, name: str, unit: str, dtype: Any) -> Array:
    """Return a vector of `size` entries, from a scalar or such a vector.

    `unit` is the error message's word for what each entry belongs to, such as "feature".
    """
    if value.shape not in ((), (size,)):
        raise ValueError(f"Expected {name} to be a scalar or one value per {unit} ({size}); got shape {value.shape}.")
    return jnp.broadcast_to(value.astype(dtype), (size,))


@pytree
class LabelledRows:
    """Some inputs with their labels, and what is known of each label's noise.

    Attributes:
        x: the inputs, (n, d).
        y: the labels, (n,), or (n, t) for t outputs.
        weight: how many times each row counts, (n,), or None for once. Padded rows have weight 0.
        noise_scale: a factor on each row's noise variance, (n,), or None for 1. Row i has the noise variance
            noise_scale[i] / β, where β is the model's noise precision.
        noise: the standard deviation of any further noise that each label is known to have, (n,), or None.
    """

    x: Array
    y: Array
    weight: Array | None
    noise_scale: Array | None = None
    noise: Array | None = None

    @property
    def n_outputs(self) -> int:
        return 1 if self.y.ndim == 1 else self.y.shape[1]

    def check_outputs(self, shape: tuple[int, ...]) -> None:
        """Raise unless one row of y has this shape, which is that of the posterior's outputs: () or (t,)."""
        if self.y.shape[1:] != shape:
            raise ValueError(
                f"Expected y of shape {(len(self.y), *shape)}, with the posterior's outputs; got {self.y.shape}."
            )

    def like_y(self, per_output: Array) -> Array:
        """Drop the last axis, which runs over outputs, if y came without one."""
        return per_output[..., 0] if self.y.ndim == 1 else per_output


def warn_if_cut_to_float32(result: Array) -> None:
    """Warn if this array of a fitted result is float64 while JAX has float64 off, and so will cast it down."""
    if result.dtype == np.float64 and default_float() == np.float32:
        warn(
            "This was fitted in float64, which is now off, so it and the inputs are cut to float32. "
            "Make this call inside `with jax.enable_x64(True):` too.",
            PrecisionWarning,
        )

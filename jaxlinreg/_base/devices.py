"""Run a kernel on whatever devices hold its rows.

A kernel is written for one device's rows and takes `axes`, the mesh axes that split them. With no axes every
collective here does nothing, so the same code serves one device, several, and several processes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

T = TypeVar("T")
Axes = tuple[str, ...]


def total(tree: T, axes: Axes) -> T:
    return lax.psum(tree, axes) if axes else tree


def largest(value: Array, axes: Axes) -> Array:
    return lax.pmax(value, axes) if axes else value


def smallest(value: Array, axes: Axes) -> Array:
    return lax.pmin(value, axes) if axes else value


def gathered(tree: T, axes: Axes) -> T:
    """Every device's rows, in the order of the whole array. For shortlists only."""
    return lax.all_gather(tree, axes, tiled=True) if axes else tree


def first_row(n_local: int, axes: Axes) -> Array:
    """The number, in the whole array, of this device's first row."""
    return lax.axis_index(axes) * n_local if axes else jnp.int32(0)


def row_numbers(n_local: int, axes: Axes) -> Array:
    return first_row(n_local, axes) + jnp.arange(n_local, dtype=jnp.int32)


def fetch(x: Array, row: Array, axes: Axes) -> Array:
    """One row of the whole array, on every device."""
    local = row - first_row(len(x), axes)
    return total(jnp.where((local >= 0) & (local < len(x)), x[local], jnp.zeros((), x.dtype)), axes)


def _sharding(array: Any) -> NamedSharding | None:
    sharding = jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1 and not sharding.mesh.manual_axes:
        return sharding
    return None


def _layout(shared: Any, rows: Any) -> tuple[Any, Axes]:
    """The mesh that the arguments live on, if any, and its axes that split the rows."""
    x: Any = next(iter(jax.tree.leaves(rows)), None)
    if (sharding := _sharding(x)) is None:
        others = filter(None, map(_sharding, jax.tree.leaves((shared, rows))))
        return next((other.mesh for other in others), None), ()
    mesh: Any = sharding.mesh
    named = sharding.spec[0] if len(sharding.spec) else None
    if named is None and isinstance(x, jax.core.Tracer):
        # A tracer does not say how Auto axes split it, so split the rows over all of them.
        divides = len(x) > 0 and len(x) % math.prod(mesh.shape[axis] for axis in mesh.auto_axes) == 0
        return mesh, tuple(mesh.auto_axes) if divides else ()
    return mesh, (named,) if isinstance(named, str) else tuple(named or ())


def run(kernel: Callable[..., Any], shared: Any, rows: Any, *, per_row: bool = False, **options: Any) -> Any:
    """Compile and call kernel(*shared, *rows, axes=..., **options).

    The leaves of `rows` run over rows, like the first of them. `options` are static. With `per_row` the kernel
    returns (results that run over rows, the rest); otherwise all of its result is the same on every device.
    """
    return _compiled(kernel, *_layout(shared, rows), per_row, tuple(options.items()), shared, rows)


@functools.partial(jax.jit, static_argnums=range(5))
def _compiled(
    kernel: Callable[..., Any], mesh: Any, axes: Axes, per_row: bool, options: Any, shared: Any, rows: Any
) -> Any:
    def local(shared: Any, rows: Any) -> Any:
        return kernel(*shared, *rows, axes=axes, **dict(options))

    if mesh is None:
        return local(shared, rows)
    whole, split = PartitionSpec(), PartitionSpec(axes or None)
    if all(kind == AxisType.Explicit for kind in mesh.axis_types):
        shared = jax.sharding.reshard(shared, NamedSharding(mesh, whole))
        rows = jax.sharding.reshard(rows, NamedSharding(mesh, split))
    results = (split, whole) if per_row else whole
    return jax.shard_map(local, mesh=mesh, in_specs=(whole, split), out_specs=results, check_vma=False)(shared, rows)

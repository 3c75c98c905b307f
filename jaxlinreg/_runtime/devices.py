"""Run a kernel on whatever devices hold its rows.

A kernel is written for one device's rows, and may take `axes`, the mesh axes that split them. With no axes every
collective here does nothing, so the same code serves one device, several, and several processes.
"""

import functools
import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from .float64 import off_the_tpu
from .program_cache import Entry, entry_for
from .target import Target, is_staging, target_of, tracing_for
from .usercode import watching

T = TypeVar("T")
Axes = tuple[str, ...]

_MOST_DISTINCT = 2**15


def sum_over_devices(tree: T, axes: Axes) -> T:
    return lax.psum(tree, axes) if axes else tree


def max_over_devices(value: Array, axes: Axes) -> Array:
    return lax.pmax(value, axes) if axes else value


def min_over_devices(value: Array, axes: Axes) -> Array:
    return lax.pmin(value, axes) if axes else value


def all_gather(tree: T, axes: Axes) -> T:
    """Every device's rows, in the order of the whole array. For shortlists only."""
    return lax.all_gather(tree, axes, tiled=True) if axes else tree


def first_row_number(n_local: int, axes: Axes) -> Array:
    """The number, in the whole array, of this device's first row."""
    return lax.axis_index(axes) * n_local if axes else jnp.int32(0)


def row_numbers(n_local: int, axes: Axes) -> Array:
    return first_row_number(n_local, axes) + jnp.arange(n_local, dtype=jnp.int32)


def _sharding(array: object) -> NamedSharding | None:
    sharding = jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    # A mesh of one device counts too: its Explicit axes are part of the arrays' types.
    if isinstance(sharding, NamedSharding) and not sharding.mesh.empty and not sharding.mesh.manual_axes:
        return sharding
    return None


def is_sharded(tree: object) -> bool:
    return any(map(_sharding, jax.tree.leaves(tree)))


def _layout(leaves: list[Any], x: Any) -> tuple[Mesh | AbstractMesh | None, Axes]:
    """Returns the mesh that the arguments live on, if any, and its axes that split the rows of x."""
    if (sharding := _sharding(x)) is None:
        others = filter(None, map(_sharding, leaves))
        return next((other.mesh for other in others), None), ()
    mesh: Any = sharding.mesh
    named = sharding.spec[0] if len(sharding.spec) else None
    if named is None and isinstance(x, jax.core.Tracer):
        # A tracer does not say how Auto axes split it, so split the rows over all of them.
        divides = len(x) > 0 and len(x) % math.prod(mesh.shape[axis] for axis in mesh.auto_axes) == 0
        return mesh, tuple(mesh.auto_axes) if divides else ()
    return mesh, (named,) if isinstance(named, str) else tuple(named or ())


class _Program(NamedTuple):
    """All that is static about a call."""

    kernel: Callable[..., object]
    options: tuple[tuple[str, Hashable], ...]
    per_row: bool
    mesh: Mesh | AbstractMesh | None
    axes: Axes
    target: Target | None
    structure: Any


def run_program(
    kernel: Callable[..., T],
    shared: tuple[object, ...],
    rows: tuple[object, ...],
    *,
    per_row: bool = False,
    work: float = math.inf,
    **options: Hashable,
) -> T:
    """Compile and call kernel(*shared, *rows, **options), with `axes` if it takes them.

    The leaves of `rows` run over rows, like the first of them. `options` are static. With `per_row` the kernel
    returns (results that run over rows, the rest); otherwise all of its result is the same on every device.
    `work` is a rough count of its operations, where that is known and might be small.
    """
    # Flattening a model costs more than a small program does, so it is done once, and the program takes the leaves.
    leaves, structure = jax.tree.flatten((shared, rows))
    leaves = off_the_tpu(leaves)
    first_of_rows = next(iter(leaves[len(leaves) - len(jax.tree.leaves(rows)) :]), None)
    mesh, axes = _layout(leaves, first_of_rows)
    program = _Program(kernel, tuple(options.items()), per_row, mesh, axes, target_of(leaves), structure)
    shapes = tuple((getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in leaves)
    entry = entry_for((program, shapes))
    effort = sum(work > limit for limit in _WORK_LIMITS) if not is_staging() and program.target is Target.CPU else -1
    with watching(entry.watch):
        return _COMPILED[effort](program, entry, leaves)


def _launch(effort: int, program: _Program, entry: Entry, leaves: list[Any]) -> Any:
    if effort not in entry.jitted:
        entry.jitted[effort] = jax.jit(functools.partial(_on_devices, program), compiler_options=_OPTIONS[effort])
    return entry.jitted[effort](leaves)


def _whole(rows: Array, *, axes: Axes) -> Array:
    return all_gather(rows, axes)


def on_host(rows: Array) -> np.ndarray:
    """All of an array's rows, even where other processes hold some."""
    is_spread = isinstance(rows, jax.Array) and not rows.is_fully_addressable
    return np.asarray(run_program(_whole, (), (rows,), work=0) if is_spread else rows)


def _ordered_column(rows: Array, *, axes: Axes, column: int) -> tuple[Array, Array]:
    ordered = jnp.sort(all_gather(rows.reshape(len(rows), -1)[:, column], axes))
    is_first = jnp.append(True, (ordered[1:] != ordered[:-1]) & (ordered[1:] == ordered[1:]))
    return ordered[jnp.flatnonzero(is_first, size=min(len(ordered), _MOST_DISTINCT))], is_first.sum()


def distinct_values(rows: Array, column: int) -> np.ndarray:
    """Those of a column, up to some tens of thousands, found where the rows are."""
    values, count = run_program(_ordered_column, (), (rows,), work=MODERATE_WORK, column=column)
    return np.asarray(values)[: int(count)]


def bind_axes(kernel: Callable[..., T], axes: Axes, *arguments: object, **options: Hashable) -> T:
    """A kernel that combines nothing across devices need not take `axes`."""
    if "axes" in inspect.signature(kernel).parameters:
        options["axes"] = axes
    return kernel(*arguments, **options)


def _on_devices(program: _Program, leaves: list[Any]) -> Any:
    shared, rows = jax.tree.unflatten(program.structure, leaves)

    def local(shared: tuple[object, ...], rows: tuple[object, ...]) -> object:
        with tracing_for(program.target):
            return bind_axes(program.kernel, program.axes, *shared, *rows, **dict(program.options))

    if (mesh := program.mesh) is None:
        return local(shared, rows)
    whole = PartitionSpec()
    split = PartitionSpec(program.axes or None)
    if all(kind == AxisType.Explicit for kind in mesh.axis_types):
        shared = jax.sharding.reshard(shared, NamedSharding(mesh, whole))
        rows = jax.sharding.reshard(rows, NamedSharding(mesh, split))
    results = (split, whole) if program.per_row else whole
    return jax.shard_map(local, mesh=mesh, in_specs=(whole, split), out_specs=results, check_vma=False)(shared, rows)


# A small job on a CPU waits longer for the optimiser than it gains from it. These options reach only our own programs.
_WORK_LIMITS = (3e9, 2e12)
#: For loops that need some optimising but not all.
MODERATE_WORK = 1e10
#: One pass is a small program, so it repays the optimiser this many times sooner.
PASS_WEIGHT = 10
_SPLIT: dict[str, object] = {"xla_cpu_parallel_codegen_split_count": 2}
_WIDE = {"xla_cpu_prefer_vector_width": 512, **_SPLIT}
# The older emitters compile in half the time, but fail to vectorise some loops.
_LIGHT: dict[str, object] = {"xla_cpu_use_fusion_emitters": False}
if jax.__version_info__ >= (0, 11):
    # Here a library makes the long sums, so splitting the short ones into trees only adds kernels to compile.
    _LIGHT = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
# The last is for accelerators, and for calls inside the caller's own program.
_OPTIONS = (
    {"xla_backend_optimization_level": 0, **_SPLIT, **_LIGHT},
    {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True, **_WIDE, **_LIGHT},
    _WIDE,
    None,
)
_COMPILED = [functools.partial(_launch, effort) for effort in range(len(_OPTIONS))]

"""Compile a program, and run it on whatever devices hold its rows.

A *program* is a function that `run_program` compiles with `jax.jit`. It is written for one device's rows, and may take
`axes`, the names of the mesh axes that split the rows among devices. With no axes every collective here does nothing,
so the same program serves one device, several, and several processes.

A program is part of the key of its compilation, so it should be defined at the top of a module.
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

from .float64 import move_off_tpu
from .processor import Processor, is_staging, processor_of, tracing_for
from .program_cache import CachedProgram, cached_program
from .usercode import watching

T = TypeVar("T")
#: The names of the mesh axes that split the rows. It is empty if every device holds them all.
Axes = tuple[str, ...]

# On a CPU, a small program would wait longer for XLA's optimiser than it gains from it. So a call's *effort*, which is
# how hard XLA optimises it, starts at 0 and rises by one for each of these levels that its `work` exceeds. `work` is
# the caller's rough count of arithmetic operations, so `work=0` asks for the quickest compilation.
_WORK_LEVELS = (3e9, 2e12)
#: The `work` to pass to `run_program` for effort 1, which suits a loop that needs some optimising, but not all.
MODERATE_WORK = 1e10
#: Callers multiply `work` by this for a program that makes only one pass over its rows. Such a program compiles
#: quickly, so optimising it pays off at fewer operations.
PASS_WEIGHT = 10

# The levels and weights above are empirical, as are the values of these options.
_PARALLEL_CODEGEN: dict[str, object] = {"xla_cpu_parallel_codegen_split_count": 2}
_WIDE_VECTORS: dict[str, object] = {"xla_cpu_prefer_vector_width": 512}
if jax.__version_info__ >= (0, 11):
    # XLA leaves the long sums to a library here, so splitting the short ones into trees only adds more to compile.
    _QUICK_COMPILING: dict[str, object] = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
else:
    # The older emitters compile in half the time, but fail to vectorise some loops.
    _QUICK_COMPILING = {"xla_cpu_use_fusion_emitters": False}

# These are XLA's options for each effort. They reach only our own programs, and change no global setting.
_COMPILER_OPTIONS = (
    {"xla_backend_optimization_level": 0, **_PARALLEL_CODEGEN, **_QUICK_COMPILING},
    {
        "xla_backend_optimization_level": 1,
        "xla_llvm_disable_expensive_passes": True,
        **_WIDE_VECTORS,
        **_PARALLEL_CODEGEN,
        **_QUICK_COMPILING,
    },
    {**_WIDE_VECTORS, **_PARALLEL_CODEGEN},
    None,
)
# The last effort has no options. It is for accelerators, and for calls inside the caller's own jit, grad or vmap.
_DEFAULT_EFFORT = len(_COMPILER_OPTIONS) - 1

# A program's result has a fixed length, so `distinct_values` returns at most this many.
_MAX_DISTINCT_VALUES = 2**15


def sum_over_devices(tree: T, axes: Axes) -> T:
    return lax.psum(tree, axes) if axes else tree


def max_over_devices(value: Array, axes: Axes) -> Array:
    return lax.pmax(value, axes) if axes else value


def min_over_devices(value: Array, axes: Axes) -> Array:
    return lax.pmin(value, axes) if axes else value


def all_gather(tree: T, axes: Axes) -> T:
    """Return every device's rows, in the order of the whole array. Each device gets a copy, so keep them few."""
    return lax.all_gather(tree, axes, tiled=True) if axes else tree


def first_row_number(n_local: int, axes: Axes) -> Array:
    """Return the position, in the whole array, of this device's first row. Each device holds `n_local` rows."""
    return lax.axis_index(axes) * n_local if axes else jnp.int32(0)


def row_numbers(n_local: int, axes: Axes) -> Array:
    """Return the position, in the whole array, of each of this device's rows."""
    return first_row_number(n_local, axes) + jnp.arange(n_local, dtype=jnp.int32)


def _named_sharding(array: object) -> NamedSharding | None:
    """Return an array's sharding over a mesh, or None if it is on no mesh or is already inside `shard_map`."""
    sharding = jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    # A mesh of one device counts too: its Explicit axes are part of the arrays' types.
    if isinstance(sharding, NamedSharding) and not sharding.mesh.empty and not sharding.mesh.manual_axes:
        return sharding
    return None


def is_sharded(tree: object) -> bool:
    """Say whether any of these arrays lies on a mesh of devices."""
    return any(map(_named_sharding, jax.tree.leaves(tree)))


def _mesh_and_axes(leaves: list[Any], rows: Any) -> tuple[Mesh | AbstractMesh | None, Axes]:
    """Return the mesh that a call's arrays lie on, if any, and the mesh's axes that split the array `rows`.

    `leaves` are all the call's arrays. `rows` is the first of them that has one entry per row, or None if none has.
    """
    sharding = _named_sharding(rows)
    if sharding is None:
        shardings = filter(None, map(_named_sharding, leaves))
        return next((leaf_sharding.mesh for leaf_sharding in shardings), None), ()
    mesh: Any = sharding.mesh
    # A spec's first entry names the mesh axis or axes that split the array's first axis, or is None.
    row_spec = sharding.spec[0] if len(sharding.spec) else None
    if isinstance(row_spec, str):
        return mesh, (row_spec,)
    if row_spec is not None:
        return mesh, tuple(row_spec)
    if isinstance(rows, jax.core.Tracer):
        # A tracer does not say how Auto axes split it, so split the rows over all of them if that comes out even.
        n_devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        if len(rows) > 0 and len(rows) % n_devices == 0:
            return mesh, tuple(mesh.auto_axes)
    return mesh, ()


class _StaticCall(NamedTuple):
    """All that is static about a call of `run_program`. With the arrays' shapes, it is the key of a compilation.

    Attributes:
        program: the function to compile.
        options: its static keyword arguments, as pairs of name and value.
        per_row: whether it returns a pair whose first part has one entry per row.
        mesh: the devices that the arrays lie on, or None.
        axes: the mesh axes that split the rows.
        processor: the kind of processor to trace for, or None if that is not known yet.
        structure: the tree structure of the pair of `run_program`'s arguments `shared` and `rows`.
    """

    program: Callable[..., object]
    options: tuple[tuple[str, Hashable], ...]
    per_row: bool
    mesh: Mesh | AbstractMesh | None
    axes: Axes
    processor: Processor | None
    structure: Any


def run_program(
    program: Callable[..., T],
    shared: tuple[object, ...],
    rows: tuple[object, ...],
    *,
    per_row: bool = False,
    work: float = math.inf,
    **options: Hashable,
) -> T:
    """Call program(*shared, *rows, **options) under `jax.jit`, on the devices that hold its arrays.

    A compilation is cached by the program, the options, and the arguments' structure, shapes and dtypes. It is
    repeated if a value that a user's function captures has changed (see `usercode.py`). If the arrays lie on a
    mesh, the program runs under `shard_map`, and each device sees only its own part of `rows`. Inside `in_float64`,
    arrays on a TPU are first copied to the CPU.

    The common call `run_program(f, (a, b), (), work=0)` means `jax.jit(f)(a, b)`, with no argument split among devices
    and with the quickest compilation.

    Args:
        program: a function at the top of a module, written for one device's rows. If it has a parameter `axes`, that
            receives the names of the mesh axes that split `rows`, for collectives such as `sum_over_devices`.
        shared: the program's first positional arguments, as pytrees. Every device gets them whole.
        rows: its remaining positional arguments, as pytrees whose arrays have one entry per row along their first axis.
            They are all split among devices as the first array is. Pass () if nothing is to be split.
        per_row: whether the program returns a pair (results with one entry per row, other results). The first part then
            stays split like `rows`. Every other result must be the same on all devices.
        work: a rough count of the program's arithmetic operations, which trades compile time against run time on a CPU.
            0 compiles fastest, `MODERATE_WORK` optimises a little, and the default optimises fully. It is ignored on an
            accelerator, and inside a JAX transformation.
        options: the program's static keyword arguments, which must be hashable. Each new value compiles again.
    """
    # Flattening a model costs more than a small program does, so it is done once, and jit is given the leaves.
    leaves, structure = jax.tree.flatten((shared, rows))
    leaves = move_off_tpu(leaves)
    n_row_leaves = len(jax.tree.leaves(rows))
    first_row_leaf = leaves[-n_row_leaves] if n_row_leaves else None
    mesh, axes = _mesh_and_axes(leaves, first_row_leaf)
    call = _StaticCall(program, tuple(options.items()), per_row, mesh, axes, processor_of(leaves), structure)
    shapes = tuple((getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in leaves)
    cached = cached_program((call, shapes))
    effort = _compiler_effort(work, call.processor)
    # While the program is traced, its calls to users' functions are recorded, so that later changes can be noticed.
    with watching(cached.watch):
        return _LAUNCHERS[effort](call, cached, leaves)


def _compiler_effort(work: float, processor: Processor | None) -> int:
    """Return the position in `_COMPILER_OPTIONS` that suits a call of this many operations."""
    if is_staging() or processor is not Processor.CPU:
        return _DEFAULT_EFFORT
    return sum(work > level for level in _WORK_LEVELS)


def _launch(effort: int, call: _StaticCall, cached: CachedProgram, leaves: list[Any]) -> Any:
    """Call the program's jitted function for this effort, which is first created if the cache lacks it."""
    if effort not in cached.jitted:
        compiler_options = _COMPILER_OPTIONS[effort]
        cached.jitted[effort] = jax.jit(functools.partial(_on_devices, call), compiler_options=compiler_options)
    return cached.jitted[effort](leaves)


# There is a launcher for each effort. Tests and benchmarks swap them, to watch the launches or to optimise less.
_LAUNCHERS = [functools.partial(_launch, effort) for effort in range(len(_COMPILER_OPTIONS))]


def _on_devices(call: _StaticCall, leaves: list[Any]) -> Any:
    """Rebuild the arguments and call the program, under `shard_map` if there is a mesh. This is what jit traces."""
    shared, rows = jax.tree.unflatten(call.structure, leaves)

    def on_one_device(shared: tuple[object, ...], rows: tuple[object, ...]) -> object:
        with tracing_for(call.processor):
            return call_with_axes(call.program, call.axes, *shared, *rows, **dict(call.options))

    mesh = call.mesh
    if mesh is None:
        return on_one_device(shared, rows)
    whole = PartitionSpec()
    by_rows = PartitionSpec(call.axes) if call.axes else PartitionSpec(None)
    # Explicit axes are part of the arrays' types, which must already match the specs that `shard_map` is given.
    if all(kind == AxisType.Explicit for kind in mesh.axis_types):
        shared = jax.sharding.reshard(shared, NamedSharding(mesh, whole))
        rows = jax.sharding.reshard(rows, NamedSharding(mesh, by_rows))
    out_specs = (by_rows, whole) if call.per_row else whole
    mapped = jax.shard_map(on_one_device, mesh=mesh, in_specs=(whole, by_rows), out_specs=out_specs, check_vma=False)
    return mapped(shared, rows)


def call_with_axes(program: Callable[..., T], axes: Axes, *arguments: object, **options: Hashable) -> T:
    """Call a program, with `axes` if it takes them. A program with no collectives need not take them."""
    if "axes" in inspect.signature(program).parameters:
        options["axes"] = axes
    return program(*arguments, **options)


def on_host(rows: Array) -> np.ndarray:
    """Return all of an array's rows as a NumPy array, even where other processes hold some of them."""
    if isinstance(rows, jax.Array) and not rows.is_fully_addressable:
        rows = run_program(_gather_rows, (), (rows,), work=0)
    return np.asarray(rows)


def _gather_rows(rows: Array, *, axes: Axes) -> Array:
    return all_gather(rows, axes)


def distinct_values(rows: Array, column: int) -> np.ndarray:
    """Return a column's distinct values in rising order, or only the smallest `_MAX_DISTINCT_VALUES` of them.

    They are found on the device, so the rows are not copied to the host. NaN is left out unless every value is NaN.
    """
    values, count = run_program(_distinct_in_column, (), (rows,), work=MODERATE_WORK, column=column)
    return np.asarray(values)[: int(count)]


def _distinct_in_column(rows: Array, *, axes: Axes, column: int) -> tuple[Array, Array]:
    """Return a column's distinct values, padded or cut to a fixed length, and their count before any cut."""
    ordered = jnp.sort(all_gather(rows.reshape(len(rows), -1)[:, column], axes))
    differs_from_previous = ordered[1:] != ordered[:-1]
    is_number = ordered[1:] == ordered[1:]  # This is False only for NaN, which sorts last.
    is_first = jnp.append(True, differs_from_previous & is_number)
    return ordered[jnp.flatnonzero(is_first, size=min(len(ordered), _MAX_DISTINCT_VALUES))], is_first.sum()

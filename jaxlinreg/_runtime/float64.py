"""Work that needs float64, whatever JAX's setting. A TPU has no float64 hardware, so there it is done on the CPU."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from .target import default_device, is_staging, platform_of

T = TypeVar("T")

_needs_float64 = contextvars.ContextVar("needs_float64", default=False)


def lacks_float64(device: object) -> bool:
    return platform_of(device) == "tpu"


@contextlib.contextmanager
def in_float64(pool: object = None) -> Iterator[None]:
    """A block with float64 on, whose programs run on a device that has it.

    A pass over a `pool` that is on a TPU stays there, since its rows have no more digits to keep.
    """
    if _is_on_a_tpu(pool):
        yield
        return
    with contextlib.ExitStack() as stack:
        if lacks_float64(default_device()):
            _require_a_cpu()
            stack.enter_context(jax.default_device("cpu"))
        stack.enter_context(jax.enable_x64(True))
        stack.callback(_needs_float64.reset, _needs_float64.set(True))
        yield


def _require_a_cpu() -> None:
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError as error:
        raise RuntimeError(
            "This work needs float64, which a TPU lacks, and JAX was started without the CPU. Set "
            "JAX_PLATFORMS=tpu,cpu."
        ) from error


def off_the_tpu(tree: T) -> T:
    """Within `in_float64`, copy arrays from a TPU to the host, since a program runs where its arguments are."""
    if not _needs_float64.get() or is_staging():
        return tree
    if not any(map(_is_on_a_tpu, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: _copied(leaf) if _is_on_a_tpu(leaf) else leaf, tree)


def _is_on_a_tpu(leaf: Any) -> bool:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and lacks_float64(next(iter(leaf.devices())))


def _copied(array: jax.Array) -> jax.Array:
    """By way of NumPy, so that neither it nor the results are committed to the CPU."""
    if not array.is_fully_addressable:
        raise ValueError(
            "This work needs float64, so it is done on the CPU, and an array is spread over the TPUs of several "
            "machines. Pass a NumPy array or a memory map."
        )
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(_copied(jax.random.key_data(array)), impl=jax.random.key_impl(array))
    return jax.device_put(np.asarray(array))

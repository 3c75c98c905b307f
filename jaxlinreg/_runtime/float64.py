"""Run work that needs float64, whatever JAX's global setting is.

A TPU has no float64 hardware, so there such work moves to the CPU.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from .processor import default_device, is_staging, platform_of

T = TypeVar("T")

_is_in_float64_block = contextvars.ContextVar("is_in_float64_block", default=False)


def lacks_float64(device: object) -> bool:
    """Say whether a device, or a platform given by its name, has no float64 hardware."""
    return platform_of(device) == "tpu"


@contextlib.contextmanager
def in_float64(pool: object = None) -> Iterator[None]:
    """Turn float64 on within this block, and make the CPU the default device if the default is a TPU.

    `pool` is the array of candidate rows that the block will pass over, if any. If that array is already on a TPU, this
    does nothing and float64 is not turned on, since the rows have no float64 digits to preserve.
    """
    if _is_on_a_tpu(pool):
        yield
        return
    with contextlib.ExitStack() as stack:
        if lacks_float64(default_device()):
            _require_a_cpu()
            stack.enter_context(jax.default_device("cpu"))
        stack.enter_context(jax.enable_x64(True))
        token = _is_in_float64_block.set(True)
        stack.callback(_is_in_float64_block.reset, token)
        yield


def _require_a_cpu() -> None:
    """Raise if JAX was started without its CPU back end."""
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError as error:
        raise RuntimeError(
            "This work needs float64, which a TPU lacks, and JAX was started without the CPU. Set "
            "JAX_PLATFORMS=tpu,cpu."
        ) from error


def move_off_tpu(tree: T) -> T:
    """Copy any arrays that are on a TPU to the CPU, since a compiled function runs where its arguments are.

    It does nothing outside `in_float64`, or inside a JAX transformation.
    """
    if not _is_in_float64_block.get() or is_staging():
        return tree
    if not any(map(_is_on_a_tpu, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: _copy_to_cpu(leaf) if _is_on_a_tpu(leaf) else leaf, tree)


def _is_on_a_tpu(leaf: Any) -> bool:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and lacks_float64(next(iter(leaf.devices())))


def _copy_to_cpu(array: jax.Array) -> jax.Array:
    """Copy an array to the default device, which inside `in_float64` is not a TPU.

    It goes by way of NumPy, so that neither the copy nor what is computed from it is committed to that device.
    """
    if not array.is_fully_addressable:
        raise ValueError(
            "This work needs float64, so it is done on the CPU, and an array is spread over the TPUs of several "
            "machines. Pass a NumPy array or a memory map."
        )
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(_copy_to_cpu(jax.random.key_data(array)), impl=jax.random.key_impl(array))
    return jax.device_put(np.asarray(array))

"""Find the kind of processor that a compiled function (a *program*) is traced for.

A CPU and an accelerator want different chunk sizes and loops. The machine's default back end does not say which will
run a program: its arrays may be committed to another device, or the caller may lower it for another platform.
"""

import contextlib
import contextvars
import enum
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
from jax import lax
from jax.extend.core import get_opaque_trace_state

T = TypeVar("T")


class Processor(enum.Enum):
    """The kind of processor that will run a program. An accelerator is a GPU or a TPU."""

    CPU = enum.auto()
    ACCELERATOR = enum.auto()


_current_processor: contextvars.ContextVar[Processor | None] = contextvars.ContextVar("processor", default=None)


@contextlib.contextmanager
def tracing_for(processor: Processor | None) -> Iterator[None]:
    """Trace programs for this processor within the block, whichever processor will run them.

    Tests use this to run an accelerator's programs on a CPU. None means that the processor is not known yet.
    """
    token = _current_processor.set(processor)
    try:
        yield
    finally:
        _current_processor.reset(token)


# This module may first be imported inside a JAX transformation. `eval_context` gives the top level even then.
with jax.core.eval_context():
    _TOP_LEVEL_TRACE = get_opaque_trace_state()


def is_staging() -> bool:
    """Say whether this call is inside a JAX transformation, such as jit, grad or vmap.

    Looking for tracers among the arguments would not do, since a function among them may capture one.
    """
    return get_opaque_trace_state() != _TOP_LEVEL_TRACE


def default_device() -> object:
    """Return the device that uncommitted arrays go to, or the name of its platform if the user set a name."""
    configured = jax.default_device.value
    return configured if configured else jax.local_devices()[0]


def platform_of(device: object) -> object:
    """Return a device's platform, such as "cpu". A platform's name stands for itself."""
    return getattr(device, "platform", device)


def processor_of(arguments: object) -> Processor | None:
    """Return the processor that `tracing_for` has set, or else the one on which a call with these arguments will run.

    The latter is None inside a JAX transformation, where the platform is not known until lowering.
    """
    if (processor := _current_processor.get()) is not None:
        return processor
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    if is_staging():
        return None
    committed = next((array for array in arrays if array.committed), None)
    device = default_device() if committed is None else next(iter(committed.devices()))
    return Processor.CPU if platform_of(device) == "cpu" else Processor.ACCELERATOR


def for_processor(fn: Callable[[Processor], T]) -> T:
    """Return fn(processor). Where the processor is not known yet, fn is traced for both, and lowering keeps one."""
    if (processor := _current_processor.get()) is not None:
        return fn(processor)

    def traced(processor: Processor) -> T:
        with tracing_for(processor):
            return fn(processor)

    return lax.platform_dependent(
        cpu=functools.partial(traced, Processor.CPU), default=functools.partial(traced, Processor.ACCELERATOR)
    )

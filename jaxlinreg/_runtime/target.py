"""Find the *target*, which is the kind of processor that a compiled function (a *program*) is traced for.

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


class Target(enum.Enum):
    """The kind of processor that will run a program. An accelerator is a GPU or a TPU."""

    CPU = enum.auto()
    ACCELERATOR = enum.auto()


_current_target: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


@contextlib.contextmanager
def tracing_for(target: Target | None) -> Iterator[None]:
    """Trace code for this target within the block, whichever processor will run it.

    Tests use this to run an accelerator's code on a CPU. None means that the target is not known yet.
    """
    token = _current_target.set(target)
    try:
        yield
    finally:
        _current_target.reset(token)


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


def target_of(arguments: object) -> Target | None:
    """Return the target that `tracing_for` has set, or else the one on which a call with these arguments will run.

    The latter is None inside a JAX transformation, where the platform is not known until lowering.
    """
    if (target := _current_target.get()) is not None:
        return target
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    if is_staging():
        return None
    committed = next((array for array in arrays if array.committed), None)
    device = default_device() if committed is None else next(iter(committed.devices()))
    return Target.CPU if platform_of(device) == "cpu" else Target.ACCELERATOR


def for_target(fn: Callable[[Target], T]) -> T:
    """Return fn(target). Where the target is not known yet, fn is traced for both, and lowering keeps one."""
    if (target := _current_target.get()) is not None:
        return fn(target)

    def traced(target: Target) -> T:
        with tracing_for(target):
            return fn(target)

    return lax.platform_dependent(
        cpu=functools.partial(traced, Target.CPU), default=functools.partial(traced, Target.ACCELERATOR)
    )

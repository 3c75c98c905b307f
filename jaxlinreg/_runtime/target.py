"""The kind of processor that a program is traced for. The machine's default back end does not say."""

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
    CPU = enum.auto()
    ACCELERATOR = enum.auto()


_known: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


@contextlib.contextmanager
def tracing_for(target: Target | None) -> Iterator[None]:
    """Use this target's plans, whatever runs them. That is also how tests run an accelerator's on a CPU."""
    token = _known.set(target)
    try:
        yield
    finally:
        _known.reset(token)


with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def is_staging() -> bool:
    """Whether this is inside jit, grad or vmap. The arguments cannot say: a function among them may hold a tracer."""
    return get_opaque_trace_state() != _TOP_LEVEL


def default_device() -> object:
    """The device that uncommitted arrays go to, or the name of its platform."""
    return jax.default_device.value or jax.local_devices()[0]


def platform_of(device: object) -> object:
    return getattr(device, "platform", device)


def target_of(arguments: object) -> Target | None:
    """Where a call with these arguments will run, or None under a transformation, where only lowering can tell."""
    if (target := _known.get()) is not None:
        return target
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    if is_staging():
        return None
    placed = (next(iter(array.devices())) for array in arrays if array.committed)
    return Target.CPU if platform_of(next(placed, None) or default_device()) == "cpu" else Target.ACCELERATOR


def for_target(fn: Callable[[Target], T]) -> T:
    """fn(target). Where the target is not known yet, both are traced and lowering keeps one."""
    if (known := _known.get()) is not None:
        return fn(known)

    def traced(target: Target) -> T:
        with tracing_for(target):
            return fn(target)

    cpu, other = (functools.partial(traced, target) for target in (Target.CPU, Target.ACCELERATOR))
    return lax.platform_dependent(cpu=cpu, default=other)

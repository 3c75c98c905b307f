"""Iterated local search from many starts at once, which drives the exchange algorithms for exact designs.

A design has n runs (experiments), and an *exchange* replaces one of them. A *sweep* gives every run its best exchange
in turn. Sweeps lead to a local optimum. To leave it, the search goes back to that start's best design and *kicks* a few
runs, which means that they take a random exchange.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

#: sweep(uniforms, design, is_kicked) returns the next design. Each argument's first axis is the runs.
Sweep: TypeAlias = Callable[[Array, Array, Array], Array]

# About this many runs are kicked at once, and always one or more. The number is empirical.
_KICKED_RUNS = 2.5
# The search may take this many sweeps more than it was asked for, while some start has not reached a local optimum.
_MAX_EXTRA_SWEEPS = 50


class _Trajectory(NamedTuple):
    """One start's latest design and its best, with their losses. `is_stuck` says that the next sweep should kick."""

    latest: Array
    latest_loss: Array
    best: Array
    best_loss: Array
    is_stuck: Array


class _LocalSearchState(NamedTuple):
    """The sweeps so far, which starts have ever been stuck (`has_settled`), and all the starts' trajectories."""

    n_sweeps: Array
    has_settled: Array
    trajectories: _Trajectory


def iterated_local_search(
    seed: Array,
    designs: Array,
    sweep: Sweep,
    loss: Callable[[Array], Array],
    *,
    n_sweeps: int,
    tolerance: float,
    uniforms_per_run: int,
) -> tuple[Array, Array]:
    """Search from each of the `designs`, (starts, n, ...), and return each start's best design and its loss.

    A start is stuck when a sweep with no kicks lowers its loss by no more than `tolerance`. `sweep` is given new random
    numbers every time, (n, uniforms_per_run). Every start gets `n_sweeps` sweeps, and up to `_MAX_EXTRA_SWEEPS` more
    while some start has never been stuck. `seed` is a 32-bit integer.
    """
    n_starts, n = designs.shape[:2]
    dtype = jax.eval_shape(loss, designs[0]).dtype

    def advance(uniforms: Array, old: _Trajectory) -> _Trajectory:
        kick_draws = uniforms[:, 0]
        is_kicked = old.is_stuck & ((kick_draws < _KICKED_RUNS / n) | (kick_draws == kick_draws.min()))
        latest = sweep(uniforms[:, 1:], jnp.where(old.is_stuck, old.best, old.latest), is_kicked)
        latest_loss = loss(latest)
        best = jnp.where(latest_loss < old.best_loss, latest, old.best)
        best_loss = jnp.minimum(latest_loss, old.best_loss)
        has_gained = latest_loss < old.latest_loss - tolerance
        return _Trajectory(latest, latest_loss, best, best_loss, is_stuck=~old.is_stuck & ~has_gained)

    def step(state: _LocalSearchState) -> _LocalSearchState:
        shape = (n_starts, n, 1 + uniforms_per_run)  # each run's first number decides whether it is kicked
        uniforms = hashed_uniforms(seed, stream=state.n_sweeps + 1, shape=shape, dtype=dtype)
        trajectories = jax.vmap(advance)(uniforms, state.trajectories)
        return _LocalSearchState(state.n_sweeps + 1, state.has_settled | trajectories.is_stuck, trajectories)

    def goes_on(state: _LocalSearchState) -> Array:
        needs_extra_sweep = ~state.has_settled.all() & (state.n_sweeps < n_sweeps + _MAX_EXTRA_SWEEPS)
        return (state.n_sweeps < n_sweeps) | needs_extra_sweep

    unknown_losses = jnp.full(n_starts, jnp.inf, dtype)
    all_false = jnp.zeros(n_starts, bool)
    starts = _Trajectory(designs, unknown_losses, designs, unknown_losses, is_stuck=all_false)
    first = _LocalSearchState(n_sweeps=jnp.int32(0), has_settled=all_false, trajectories=starts)
    ends = lax.while_loop(goes_on, step, first).trajectories
    return ends.best, ends.best_loss


def hashed_uniforms(seed: Array, stream: Array | int, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """Return random numbers in [0, 1) by hashing their positions, since JAX's generator is slow to compile.

    Each `stream` gives other numbers. A search's starts use stream 0, and its sweeps use the streams from 1 on.
    """
    bits = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + seed
    # The shifts and multipliers are those of Wellons's lowbias32 integer hash, which is applied twice.
    for salt in (jnp.asarray(stream).astype(jnp.uint32), seed):
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x7FEB352D) + salt
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)
    top_bits = (bits ^ (bits >> 16)) >> 8  # float32 holds 24 bits exactly
    return top_bits.astype(dtype) / 2**24


def uniform_integers(uniforms: Array, count: int) -> Array:
    """Turn numbers in [0, 1) into positions below `count`."""
    return (uniforms * count).astype(jnp.int32).clip(max=count - 1)

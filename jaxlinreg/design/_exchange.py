"""What every design search shares: rank-one changes, starts, and a search over many of them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot, epsilon
from ._objective import Determinant, Leverage, Objective
from ._problem import Problem, Rows, covariance_of


class DesignState(NamedTuple):
    """A design's covariance, and every candidate's leverage under it."""

    covariance: Array
    leverage: Leverage

    @classmethod
    def of(cls, rows: Rows, objective: Objective, covariance: Array) -> "DesignState":
        return cls(covariance, rows.map(lambda z: objective.of(z, covariance)))

    def between(self, rows: Rows, objective: Objective, row: Array) -> Leverage:
        return Leverage(*map(rows.times, objective.pulls(row, self.covariance)))

    def added(self, rows: Rows, objective: Objective, row: Array, amount: Array | float) -> "DesignState":
        """After adding amount · row rowᵀ to the information."""
        own = objective.of(row, self.covariance)
        both = self.between(rows, objective, row)
        leverage = objective.lowered(self.leverage, own, both, both.plain * (amount / (1 + amount * own.plain)))
        return DesignState(covariance_after(self.covariance, row, amount), leverage)


def covariance_after(covariance: Array, row: Array, amount: Array | float) -> Array:
    pulled = dot(covariance, row)
    return covariance - pulled[:, None] * pulled * (amount / (1 + amount * dot(pulled, row)))


def greedy_start(problem: Problem, rows: Rows, handicap: Array, count: int, repeats: bool) -> Array:
    """Positions of rows of high variance times `handicap`. They span the features, where random rows may not.

    With blocks, the rows are the candidates once for each block in turn.
    """
    plain = Determinant(len(problem.root))
    size = len(handicap) // problem.n_blocks
    numbers = jnp.arange(len(handicap), dtype=jnp.int32)

    def pick(carry: tuple[DesignState, Array], block: Array | None) -> tuple[tuple[DesignState, Array], Array]:
        current, free = carry
        allowed = free if block is None else free & (numbers // size == block)
        position = (
            jnp.where(allowed, jnp.nan_to_num(current.leverage.plain) * handicap, -jnp.inf).argmax().astype(jnp.int32)
        )
        current = current.added(rows, plain, rows.take(position[None])[0], problem.n / count)
        return (current, free if repeats else free & (numbers % size != position % size)), position

    ridge = jnp.eye(len(problem.root), dtype=problem.root.dtype) * (1e-3 / problem.n)
    start = DesignState.of(rows, plain, covariance_of(problem.fixed + ridge)), jnp.ones(len(handicap), bool)
    return lax.scan(pick, start, problem.blocks, length=count)[1]


def varied_starts(luck: Array, problem: Problem, rows: Rows, repeats: bool) -> Array:
    """Greedy starts, (starts, n), from the plain one to some that are mostly `luck`, which is (starts, rows)."""
    handicaps = 1 - jnp.linspace(0, 0.9, len(luck), dtype=luck.dtype)[:, None] * luck
    return jax.vmap(lambda handicap: greedy_start(problem, rows, handicap, problem.n, repeats))(handicaps)


def interchanged(problem: Problem, z: Array) -> Array:
    """The order of these runs' settings once each has changed places with the run of another block that gains most."""
    is_setting = jnp.arange(z.shape[1]) < z.shape[1] - problem.contrasts.shape[1]
    settings = jnp.where(is_setting, z, 0)
    contrasts = jnp.where(is_setting, 0, z)
    objective = problem.objective

    def swap(carry: tuple[Array, Array], run: Array) -> tuple[tuple[Array, Array], None]:
        order, covariance = carry
        a = settings[order[run]] - settings[order]
        b = contrasts[run] - contrasts
        # The information changes by −abᵀ − baᵀ, which is one row more and one row less.
        more = (a - b) / 2**0.5
        less = (a + b) / 2**0.5
        both = Leverage(
            (dot(more, covariance) * less).sum(1), (dot(more, objective.gradient(covariance)) * less).sum(1)
        )
        gains = objective.exchange(
            objective.of(more, covariance), objective.of(less, covariance), both, covariance
        ).gain()
        other = jnp.where(gains.max() > 64 * epsilon(z), gains.argmax(), run)
        covariance = covariance_after(covariance_after(covariance, more[other], 1), less[other], -1)
        return (order.at[run].set(order[other]).at[other].set(order[run]), covariance), None

    runs = jnp.arange(len(z), dtype=jnp.int32)
    return lax.scan(swap, (runs, covariance_of(problem.information(z))), runs)[0][0]


class Walk(NamedTuple):
    """One start's design and best design, with their losses. `stuck` says that the last sweep gained nothing."""

    now: Array
    now_loss: Array
    best: Array
    best_loss: Array
    stuck: Array


class ExchangeSearch(NamedTuple):
    sweeps: Array
    settled: Array
    walks: Walk


def search(
    seed: Array,
    designs: Array,
    sweep: Callable[[Array, Array, Array], Array],
    loss: Callable[[Array], Array],
    sweeps: int,
    tolerance: float,
    draws: int,
) -> tuple[Array, Array]:
    """Iterated local search from each of `designs`. Returns each one's best design and its loss.

    sweep(luck, design, kicked) gives each run its best exchange, or a random one where `kicked`, with `draws` uniform
    numbers for each run. Once a design stops improving, the search returns to its best so far and kicks a few runs.
    It goes on past `sweeps` until every start has reached a local optimum.
    """
    starts, n = designs.shape[:2]
    dtype = jax.eval_shape(loss, designs[0]).dtype

    def advance(luck: Array, walk: Walk) -> Walk:
        kicked = walk.stuck & ((luck[:, 0] < 2.5 / n) | (luck[:, 0] == luck[:, 0].min()))
        new = sweep(luck[:, 1:], jnp.where(walk.stuck, walk.best, walk.now), kicked)
        new_loss = loss(new)
        best = jnp.where(new_loss < walk.best_loss, new, walk.best)
        best_loss = jnp.minimum(new_loss, walk.best_loss)
        return Walk(new, new_loss, best, best_loss, ~walk.stuck & ~(new_loss < walk.now_loss - tolerance))

    def step(state: ExchangeSearch) -> ExchangeSearch:
        walks = jax.vmap(advance)(uniforms(seed, state.sweeps + 1, (starts, n, 1 + draws), dtype), state.walks)
        return ExchangeSearch(state.sweeps + 1, state.settled | walks.stuck, walks)

    def going(state: ExchangeSearch) -> Array:
        return (state.sweeps < sweeps) | (~state.settled.all() & (state.sweeps < sweeps + 50))

    unknown = jnp.full(starts, jnp.inf, dtype)
    no = jnp.zeros(starts, bool)
    walks = lax.while_loop(
        going, step, ExchangeSearch(jnp.int32(0), no, Walk(designs, unknown, designs, unknown, no))
    ).walks
    return walks.best, walks.best_loss


def uniforms(seed: Array, stream: Array | int, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """Numbers in [0, 1) from a hash of their positions, since JAX's generator is slow to compile."""
    bits = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + seed
    for salt in (jnp.asarray(stream).astype(jnp.uint32), seed):
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x7FEB352D) + salt
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)
    return ((bits ^ (bits >> 16)) >> 8).astype(dtype) / 2**24

"""What every design search shares: the effect of exchanging one row for another, and a search over many starts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base.linalg import dot
from .._base.pytree import pytree
from ._problem import Problem, Rows, covariance_of

# An exchange may shrink the determinant by this factor at most, so that no step reaches a singular design.
MIN_RATIO = 0.02


@pytree
class Leverage:
    """zᵀSw and, for a trace criterion, zᵀSBSw, where S = H⁻¹. `slope` is how much the criterion wants more of z = w."""

    plain: Array
    weighted: Array | None

    @classmethod
    def of(cls, rows: Array, covariance: Array, weighting: Array | None) -> "Leverage":
        pulled = dot(rows, covariance)
        return cls((pulled * rows).sum(-1), None if weighting is None else (dot(pulled, weighting) * pulled).sum(-1))

    @classmethod
    def between(cls, rows: Rows, row: Array, covariance: Array, weighting: Array | None) -> "Leverage":
        pulled = dot(covariance, row)
        weighted = None if weighting is None else rows.times(dot(covariance, dot(weighting, pulled)))
        return cls(rows.times(pulled), weighted)

    @property
    def slope(self) -> Array:
        return self.plain if self.weighted is None else self.weighted

    def at(self, position: Array) -> "Leverage":
        return jax.tree.map(lambda values: values[position], self)


@pytree
class Exchange:
    """Moving an amount a from one row to another multiplies det H by 1 + a·rise − a²·bend.

    It improves the criterion by the fraction (a·slope + a²·curve), divided for a trace criterion by that ratio.
    """

    rise: Array
    bend: Array
    slope: Array | None
    curve: Array | None

    @classmethod
    def of(cls, new: Leverage, old: Leverage, both: Leverage, trace: Array | None) -> "Exchange":
        rise, bend = new.plain - old.plain, jnp.maximum(new.plain * old.plain - jnp.square(both.plain), 0)
        if trace is None:
            return cls(rise, bend, None, None)
        curve = 2 * both.plain * both.slope - old.plain * new.slope - new.plain * old.slope
        return cls(rise, bend, (new.slope - old.slope) / trace, curve / trace)

    def gain(self, amount: Any = 1) -> Array:
        """The relative improvement, or −inf where the design would come close to singular."""
        growth = amount * (self.rise - amount * self.bend)
        gain = growth if self.slope is None else amount * (self.slope + amount * self.curve) / (1 + growth)
        return jnp.where((1 + growth > MIN_RATIO) & ~jnp.isnan(gain), gain, -jnp.inf)

    def best_amount(self) -> Array:
        if self.slope is None or self.curve is None:
            return self.rise / (2 * self.bend)
        discriminant = jnp.square(self.curve) - self.slope * (self.slope * self.bend + self.curve * self.rise)
        return self.slope / jnp.maximum(jnp.sqrt(jnp.maximum(discriminant, 0)) - self.curve, 0)


def trace_of(problem: Problem, covariance: Array) -> Array | None:
    return None if problem.weighting is None else (problem.weighting * covariance).sum()


def covariance_after(covariance: Array, row: Array, amount: Any) -> Array:
    pulled = dot(covariance, row)
    return covariance - pulled[:, None] * pulled * (amount / (1 + amount * dot(pulled, row)))


def added(
    rows: Rows, weighting: Array | None, state: tuple[Array, Leverage], row: Array, amount: Any
) -> tuple[Array, Leverage]:
    """The covariance and every row's leverage after adding amount · row rowᵀ to the information."""
    covariance, leverage = state
    own, both = Leverage.of(row, covariance, weighting), Leverage.between(rows, row, covariance, weighting)
    share = both.plain * (amount / (1 + amount * own.plain))
    weighted = None if weighting is None else leverage.slope + share * (share * own.slope - 2 * both.slope)
    return covariance_after(covariance, row, amount), Leverage(leverage.plain - share * both.plain, weighted)


def greedy_start(problem: Problem, rows: Rows, handicap: Array, count: int, repeats: bool) -> Array:
    """Positions of rows of high variance times `handicap`. They span the features, where random rows may not."""
    ridge = jnp.eye(len(problem.root), dtype=problem.root.dtype) * (1e-3 / problem.n)

    def pick(carry: Any, _: None) -> Any:
        state, free = carry
        position = jnp.where(free, jnp.nan_to_num(state[1].plain) * handicap, -jnp.inf).argmax().astype(jnp.int32)
        state = added(rows, None, state, rows.take(position[None])[0], problem.n / count)
        return (state, free.at[position].set(repeats)), position

    covariance = covariance_of(problem.fixed + ridge)
    state = covariance, rows.map(lambda z: Leverage.of(z, covariance, None))
    return lax.scan(pick, (state, jnp.ones(len(handicap), bool)), None, length=count)[1]


def varied_starts(key: Array, problem: Problem, rows: Rows, starts: int, repeats: bool) -> Array:
    """Greedy starts, (starts, n), from the plain one to some that are mostly chance."""
    luck = jax.random.uniform(key, (starts, len(rows.x)), problem.root.dtype)
    handicaps = 1 - jnp.linspace(0, 0.9, starts, dtype=luck.dtype)[:, None] * luck
    return jax.vmap(lambda handicap: greedy_start(problem, rows, handicap, problem.n, repeats))(handicaps)


def search(
    key: Array,
    designs: Array,
    sweep: Callable[[Array, Array, Array], Array],
    loss: Callable[[Array], Array],
    sweeps: int,
    tolerance: float,
) -> tuple[Array, Array]:
    """Iterated local search from each of `designs`. Returns each one's best design and its loss.

    sweep(key, design, kicked) gives each run its best exchange, or a random one where `kicked`. Once a design stops
    improving, the search returns to its best so far and kicks a few runs. It goes on past `sweeps` until every start
    has reached a local optimum.
    """
    starts, n = designs.shape[:2]

    def advance(key: Array, now: Array, now_loss: Array, best: Array, best_loss: Array, stuck: Array) -> Any:
        sweep_key, kick_key = jax.random.split(key)
        luck = jax.random.uniform(kick_key, (n,), jnp.float32)
        new = sweep(sweep_key, jnp.where(stuck, best, now), stuck & ((luck < 2.5 / n) | (luck == luck.min())))
        new_loss = loss(new)
        best, best_loss = jnp.where(new_loss < best_loss, new, best), jnp.minimum(new_loss, best_loss)
        return new, new_loss, best, best_loss, ~stuck & ~(new_loss < now_loss - tolerance)

    def step(carry: Any) -> Any:
        count, settled, state = carry
        state = jax.vmap(advance)(jax.random.split(jax.random.fold_in(key, count), starts), *state)
        return count + 1, settled | state[-1], state

    unknown, no = jnp.full(starts, jnp.inf, jax.eval_shape(loss, designs[0]).dtype), jnp.zeros(starts, bool)
    start = jnp.int32(0), no, (designs, unknown, designs, unknown, no)
    state = lax.while_loop(lambda c: (c[0] < sweeps) | (~c[1].all() & (c[0] < sweeps + 50)), step, start)[2]
    return state[2], state[3]

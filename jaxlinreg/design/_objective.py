"""What a design optimises, as a function of its information H, and how exchanging one row for another changes it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._linalg.algebra import cholesky, dot, invert_factor, log_det
from .._runtime.pytree import pytree, replace, static

# An exchange may shrink the determinant by this factor at most, so that no step reaches a singular design.
MIN_RATIO = 0.02


class Leverage(NamedTuple):
    """For rows z and w, and S = H⁻¹: `plain` is zᵀSw, and `slope` how much the objective wants more of z = w."""

    plain: Array
    slope: Array

    def at(self, position: Array | int) -> "Leverage":
        return jax.tree.map(lambda values: values[position], self)


class Exchange(NamedTuple):
    """Moving an amount a from one row to another multiplies det H by 1 + a·rise − a²·bend.

    It improves the objective by the fraction a·slope + a²·curve, divided by that ratio if `divided`.
    """

    rise: Array
    bend: Array
    slope: Array
    curve: Array
    divided: bool

    def gain(self, amount: Array | int = 1) -> Array:
        """The relative improvement, or −inf where the design would come close to singular."""
        ratio = 1 + amount * (self.rise - amount * self.bend)
        gain = amount * (self.slope + amount * self.curve) / (ratio if self.divided else 1)
        return jnp.where((ratio > MIN_RATIO) & ~jnp.isnan(gain), gain, -jnp.inf)

    def best_amount(self) -> Array:
        if not self.divided:
            return self.rise / (2 * self.bend)
        discriminant = jnp.square(self.curve) - self.slope * (self.slope * self.bend + self.curve * self.rise)
        return self.slope / jnp.maximum(jnp.sqrt(jnp.maximum(discriminant, 0)) - self.curve, 0)


def _growth(new: Leverage, old: Leverage, both: Leverage) -> tuple[Array, Array]:
    return new.plain - old.plain, jnp.maximum(new.plain * old.plain - jnp.square(both.plain), 0)


@pytree
class Determinant:
    """Maximise det H, of which `terms` columns count. A loss is −log of the efficiency, up to a constant."""

    terms: int = static()

    def loss(self, information: Array) -> Array:
        return -log_det(cholesky(information)) / self.terms

    def value(self, loss: Array, root: Array, runs: int) -> Array:
        return jnp.exp(-loss - log_det(root) / self.terms) / runs

    def gradient(self, covariance: Array) -> Array:
        """G, such that a row's slope is zᵀGz."""
        return covariance

    def of(self, rows: Array, covariance: Array) -> Leverage:
        plain = (dot(rows, covariance) * rows).sum(-1)
        return Leverage(plain, plain)

    def pulls(self, row: Array, covariance: Array) -> Leverage:
        """The vectors whose products with other rows are their Leverage with this one."""
        pulled = dot(covariance, row)
        return Leverage(pulled, pulled)

    def lowered(self, leverage: Leverage, own: Leverage, both: Leverage, share: Array) -> Leverage:
        plain = leverage.plain - share * both.plain
        return Leverage(plain, plain)

    def exchange(self, new: Leverage, old: Leverage, both: Leverage, covariance: Array) -> Exchange:
        rise, bend = _growth(new, old, both)
        return Exchange(rise, bend, rise, -bend, False)

    def level(self, covariance: Array) -> Array | int:
        """trace(GH)."""
        return len(covariance)

    def padded(self, nuisances: int) -> "Determinant":
        return self


@pytree
class Trace:
    """Minimise trace(weighting · H⁻¹)."""

    weighting: Array

    def loss(self, information: Array) -> Array:
        root = invert_factor(cholesky(information))
        return jnp.log((dot(self.weighting, root) * root).sum())

    def value(self, loss: Array, root: Array, runs: int) -> Array:
        return runs * jnp.exp(loss)

    def gradient(self, covariance: Array) -> Array:
        return dot(covariance, dot(self.weighting, covariance))

    def of(self, rows: Array, covariance: Array) -> Leverage:
        pulled = dot(rows, covariance)
        return Leverage((pulled * rows).sum(-1), (dot(pulled, self.weighting) * pulled).sum(-1))

    def pulls(self, row: Array, covariance: Array) -> Leverage:
        pulled = dot(covariance, row)
        return Leverage(pulled, dot(covariance, dot(self.weighting, pulled)))

    def lowered(self, leverage: Leverage, own: Leverage, both: Leverage, share: Array) -> Leverage:
        return Leverage(
            leverage.plain - share * both.plain, leverage.slope + share * (share * own.slope - 2 * both.slope)
        )

    def exchange(self, new: Leverage, old: Leverage, both: Leverage, covariance: Array) -> Exchange:
        curve = 2 * both.plain * both.slope - old.plain * new.slope - new.plain * old.slope
        level = self.level(covariance)
        return Exchange(*_growth(new, old, both), (new.slope - old.slope) / level, curve / level, True)

    def level(self, covariance: Array) -> Array:
        return (self.weighting * covariance).sum()

    def padded(self, nuisances: int) -> "Trace":
        """For rows with this many more columns, whose weights are of no interest."""
        return replace(self, weighting=jnp.pad(self.weighting, (0, nuisances)))


Objective = Determinant | Trace

"""How `suggest` ranks rows from their predictions: the logarithm of a gain, plus that of the chance of getting it.

All values are on the outputs' own scales.
"""

from typing import NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.devices import MODERATE_WORK, run
from .._runtime.pytree import pytree, replace, static
from .._runtime.types import Numbers
from ..criteria._hypervolume import Front
from ..criteria._limits import log_chance_between
from ..criteria._search import log_expected_improvement

# A row is likely to keep the limits if it has half the chance of the likeliest. The others rank below all of those.
_LOG_HALF = -0.693
_LAST = 1e6
_FAR = -100.0


class Moments(NamedTuple):
    """Some rows' means and latent variances, each with a last axis over the outputs."""

    mean: Numbers
    variance: Numbers


class Gain(Protocol):
    """What a label at a row is worth."""

    @property
    def outputs(self) -> tuple[int, ...]:
        """Those whose variance it looks at."""

    def log_gain(self, rows: Moments) -> Array: ...

    def within_reach(self, rows: Moments, is_likely: Array) -> Self:
        """With nothing to beat that is beyond the means of all these rows.

        Otherwise, once the best rows were taken, gains would underflow and a batch would go by variance alone.
        """

    def after_pick(self, row: Moments) -> Self: ...


@pytree
class Improvement:
    """The expected improvement on `best`, which is times `sign`."""

    best: Array
    sign: Array
    outputs: tuple[int, ...] = static()

    def _worth(self, rows: Moments) -> Array:
        return self.sign * rows.mean[..., self.outputs[0]]

    def log_gain(self, rows: Moments) -> Array:
        return log_expected_improvement(self._worth(rows) - self.best, rows.variance[:, self.outputs[0]])

    def within_reach(self, rows: Moments, is_likely: Array) -> Self:
        return replace(self, best=jnp.minimum(self.best, jnp.where(is_likely, self._worth(rows), -jnp.inf).max()))

    def after_pick(self, row: Moments) -> Self:
        return replace(self, best=jnp.maximum(self.best, self._worth(row)))


@pytree
class FrontGain:
    """The expected gain beyond a Pareto front."""

    front: Front
    outputs: tuple[int, ...] = static()

    def _own(self, rows: Moments) -> tuple[list[Array], list[Array]]:
        means = [rows.mean[..., output] for output in self.outputs]
        return means, [jnp.sqrt(rows.variance[..., output]) for output in self.outputs]

    def log_gain(self, rows: Moments) -> Array:
        return self.front.log_gain(*self._own(rows))

    def within_reach(self, rows: Moments, is_likely: Array) -> Self:
        reach = jnp.where(is_likely[:, None], self.front.radii_of(self._own(rows)[0]), -jnp.inf).max(0)
        return replace(self, front=replace(self.front, radii=jnp.minimum(self.front.radii, reach)))

    def after_pick(self, row: Moments) -> Self:
        return replace(self, front=self.front.joined(*self._own(row)))


@pytree
class Novelty:
    """The outputs' deviations, which keep picks apart where nothing else is to be gained."""

    outputs: tuple[int, ...] = static()

    def log_gain(self, rows: Moments) -> Array:
        return jnp.log(rows.variance[:, self.outputs]).mean(1) / 2

    def within_reach(self, rows: Moments, is_likely: Array) -> Self:
        return self

    def after_pick(self, row: Moments) -> Self:
        return self


@pytree
class Intervals:
    """Where the labels of some outputs must lie, and the variance of their noise. The last may be that of failure."""

    low: Array
    high: Array
    noise: Array
    outputs: tuple[int, ...] = static()
    has_failures: bool = static()

    def log_chances(self, rows: Moments) -> Array:
        """For each row and interval."""
        outputs = np.array(self.outputs, np.int32)
        mean = rows.mean[:, outputs]
        deviation = jnp.sqrt(rows.variance[:, outputs] + self.noise)
        return log_chance_between((self.low - mean) / deviation, (self.high - mean) / deviation)

    def log_chance(self, rows: Moments) -> Array:
        """Of keeping them all, to rank by. A run that will fail teaches nothing, however near a limit it would come."""
        if not self.outputs:
            return jnp.zeros_like(rows.mean[:, 0])
        each = self.log_chances(rows)
        total = each.sum(1)
        # Far tails keep their order, and stay above the penalty.
        total = jnp.where(total < _FAR, _FAR * (1 + jnp.log(jnp.minimum(total, _FAR) / _FAR)), total)
        return total - _LAST / 100 * (self.has_failures & ~is_likely(each[:, -1]))


@pytree
class Acquisition:
    """A gain, and the limits on it. A row is likely to keep them if its log chance is at least `likely`."""

    gain: Gain
    limits: Intervals
    likely: Array

    def among(self, rows: Moments, log_chance: Array, is_open: Array) -> "Acquisition":
        """With what is likely, and what is to be beaten, set by the rows that are open."""
        likely = _LOG_HALF + jnp.where(is_open, log_chance, -jnp.inf).max()
        return Acquisition(self.gain.within_reach(rows, is_open & (log_chance >= likely)), self.limits, likely)

    def ranks(self, log_gain: Array, log_chance: Array) -> Array:
        return jnp.where(
            log_chance < self.likely, log_chance - _LAST, jnp.maximum(log_gain + (log_chance - self.likely), -_LAST / 2)
        )

    def __call__(self, rows: Moments) -> Array:
        return self.ranks(self.gain.log_gain(rows), self.limits.log_chance(rows))

    def set_by(self, rows: Moments) -> "Acquisition":
        """`among` all of these rows, from the host."""
        return run(_set_by, (self, rows), (), work=0)

    def ranks_of(self, rows: Moments) -> Array:
        """Their ranks, from the host."""
        return run(_ranks, (self, rows), (), work=MODERATE_WORK)


def _set_by(acquisition: Acquisition, rows: Moments) -> Acquisition:
    return acquisition.among(rows, acquisition.limits.log_chance(rows), jnp.bool(True))


def _ranks(acquisition: Acquisition, rows: Moments) -> Array:
    return acquisition(rows)


def is_likely(log_chance: Numbers) -> Numbers:
    return log_chance > _LOG_HALF

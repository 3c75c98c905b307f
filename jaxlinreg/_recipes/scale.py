"""The scale on which labels are modelled."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._runtime.pytree import pytree
from .._runtime.types import Numbers
from ..basis import Basis

#: The standard deviation of the prior on the labels' bend.
BEND_SPREAD = 2.0


def warped(share: Numbers, bend: Numbers) -> tuple[Numbers, Numbers]:
    """A logarithm that maps 0 to 0 and 1 to 1, and its slope. The slope at 0 is e^bend times that at 1.

    Past both ends it goes on straight, so it has no pole, and its inverse does not explode.
    """
    xp = share.__array_namespace__()
    bend = xp.where(xp.abs(bend) < 1e-9, 1e-9, bend)
    # Measuring from the steep end keeps the digits that tell the labels there apart.
    distance = xp.where(bend > 0, share, 1 - share)
    rise = xp.expm1(xp.abs(bend))
    within = xp.where(distance < 0, 0, xp.where(distance > 1, 1, distance))
    inside = within * rise
    value = (xp.log1p(inside) + (distance - within) * rise / (1 + inside)) / xp.abs(bend)
    return xp.where(bend > 0, value, 1 - value), rise / (1 + inside) / xp.abs(bend)


def bounded(free: Numbers, low: Numbers, high: Numbers) -> Numbers:
    """A number between two limits, which it can reach, from one that an optimiser may move anywhere."""
    xp = free.__array_namespace__()
    half = (high - low) / 2
    return low + half + half * xp.sin(free / xp.maximum(half, 1e-9))


def unbounded(value: float, low: float, high: float) -> float:
    """The inverse of `bounded`. It stays a little inside the limits, where there is a slope."""
    half = (high - low) / 2
    return half * float(np.arcsin(np.clip((value - low - half) / (half or 1), -0.95, 0.95)))


@pytree
class Warp(Basis):
    """Labels, as shares of their range, bent along a logarithm and then standardised as the weighted `sample` is."""

    free: Array
    limits: Array
    sample: Array
    weights: Array

    @property
    def bend(self) -> Numbers:
        return bounded(BEND_SPREAD * self.free, *self.limits)

    def features(self, x: Array) -> Array:
        values = warped(self.sample, self.bend)[0]
        level = (self.weights * values).sum()
        variance = (self.weights * jnp.square(values - level)).sum()
        return (warped(x, self.bend)[0] - level) * lax.rsqrt(jnp.where(variance > 1e-30, variance, 1))


@dataclasses.dataclass(frozen=True)
class Scale:
    """A label's share of the range from `low` is warped by `bend`. A belief is about that, in the labels' units."""

    low: float = 0.0
    span: float = 1.0
    bend: float = 0.0

    def forward(self, labels: np.ndarray) -> np.ndarray:
        if self.bend == 0:
            return labels
        return self.low + self.span * warped(np.asarray((labels - self.low) / self.span), np.float64(self.bend))[0]

    def slope(self, labels: np.ndarray) -> np.ndarray:
        return warped((labels - self.low) / self.span, np.float64(self.bend))[1]

    def back(self, values: np.ndarray) -> np.ndarray:
        if self.bend == 0:
            return values
        strength = max(abs(self.bend), 1e-9)
        share = (values - self.low) / self.span
        value = strength * (share if self.bend > -1e-9 else 1 - share)
        within = value.clip(0, strength)
        distance = (np.expm1(within) + (value - within) * np.exp(within)) / np.expm1(strength)
        return self.low + self.span * (distance if self.bend > -1e-9 else 1 - distance)


def bend_limits(labels: np.ndarray) -> tuple[float, float]:
    """The strongest bends either way. They leave the scale about straight over the labels' quarter at its steep end.

    So the scale follows a search as it closes in, and the evidence cannot gain without end from one extreme label.
    """
    distinct = np.unique(labels)
    if len(distinct) < 3:
        return 0.0, 0.0
    quarter = max(len(distinct) // 4, 1)
    gaps = np.array([distinct[-1] - distinct[-1 - quarter], distinct[quarter] - distinct[0]])
    high, low = np.log1p((distinct[-1] - distinct[0]) / gaps).clip(max=30)
    return -high, low

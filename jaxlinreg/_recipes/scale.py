"""The scale on which labels are modelled."""

import dataclasses

import numpy as np

from .._runtime.types import Numbers


def warped(share: Numbers, bend: Numbers) -> tuple[Numbers, Numbers]:
    """A logarithm that maps 0 to 0 and 1 to 1, and its slope. The slope at 0 is e^bend times that at 1.

    Past the end where it is steep it goes on straight, so it has no pole.
    """
    xp = share.__array_namespace__()
    bend = xp.where(xp.abs(bend) < 1e-9, 1e-9, bend)
    # Measuring from the steep end keeps the digits that tell the labels there apart.
    distance = xp.where(bend > 0, share, 1 - share)
    rise = xp.expm1(xp.abs(bend))
    inside = xp.maximum(distance, 0) * rise
    value = (xp.log1p(inside) + xp.minimum(distance, 0) * rise) / xp.abs(bend)
    return xp.where(bend > 0, value, 1 - value), rise / (1 + inside) / xp.abs(bend)


@dataclasses.dataclass(frozen=True)
class Scale:
    """A label's share of the range from `low` is warped by `bend`. Less `level` and over `unit`, that is modelled.

    With no bend it only standardises. Classes have a level for each.
    """

    low: float
    span: float
    bend: float
    level: np.ndarray
    unit: float

    def forward(self, labels: np.ndarray) -> np.ndarray:
        return (warped((labels - self.low) / self.span, np.float64(self.bend))[0] - self.level) / self.unit

    def slope(self, labels: np.ndarray) -> np.ndarray:
        return warped((labels - self.low) / self.span, np.float64(self.bend))[1] / (self.span * self.unit)

    def back(self, values: np.ndarray) -> np.ndarray:
        strength = max(abs(self.bend), 1e-9)
        value = self.level + self.unit * values
        value = strength * (value if self.bend > -1e-9 else 1 - value)
        distance = (np.expm1(value.clip(0, 700)) + np.minimum(value, 0)) / np.expm1(strength)
        return self.low + self.span * (distance if self.bend > -1e-9 else 1 - distance)

    def as_labels(self, values: np.ndarray) -> np.ndarray:
        """In the labels' units, but still warped. A belief is about these."""
        return self.low + self.span * (self.level + self.unit * values)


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

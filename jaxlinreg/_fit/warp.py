"""The scale on which labels are modelled."""

import dataclasses

import numpy as np


def warped(share: np.ndarray, bend: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns a logarithm that maps 0 to 0 and 1 to 1, and its slope. The slope at 0 is e^bend times that at 1.

    Past both ends it goes on straight, so it has no pole, and its inverse does not explode.
    """
    strength = max(abs(bend), 1e-9)
    # Measuring from the steep end keeps the digits that tell the labels there apart.
    distance = share if bend > -1e-9 else 1 - share
    rise = np.expm1(strength)
    within = distance.clip(0, 1)
    inside = within * rise
    value = (np.log1p(inside) + (distance - within) * rise / (1 + inside)) / strength
    return value if bend > -1e-9 else 1 - value, rise / (1 + inside) / strength


@dataclasses.dataclass(frozen=True)
class Scale:
    """A label's share of the range from `low` is warped by `bend`. A belief is about that, in the labels' units."""

    low: float = 0.0
    span: float = 1.0
    bend: float = 0.0

    def forward(self, labels: np.ndarray) -> np.ndarray:
        if self.bend == 0:
            return labels
        return self.low + self.span * warped(np.asarray((labels - self.low) / self.span), self.bend)[0]

    def slope(self, labels: np.ndarray) -> np.ndarray:
        return warped((labels - self.low) / self.span, self.bend)[1]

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

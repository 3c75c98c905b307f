"""The scale on which a search models its labels: outliers on the bad side must not matter, and the good tail must."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from .._runtime.inputs import some_rows
from ..tables._schema import Schema
from .fit import log_evidences
from .options import Options

# Values count in full up to this many interquartile ranges beyond the quartiles.
_FENCE = 3
_JUDGED_ROWS = 64


class Scale(Protocol):
    """A rising map from labels to what is modelled."""

    def forward(self, labels: np.ndarray) -> np.ndarray: ...

    def slope(self, labels: np.ndarray) -> np.ndarray: ...

    def back(self, values: np.ndarray) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Fenced:
    """The labels themselves between `low` and `high`, and beyond them a logarithm in units of `reach`."""

    low: float = -np.inf
    high: float = np.inf
    reach: float = 1.0

    @classmethod
    def of(cls, labels: np.ndarray, sign: int, keeping: tuple[float, ...] = ()) -> "Fenced":
        """Fence in the bad side, or both for a sign of 0. The values to keep, such as limits, stay inside."""
        lower, upper = np.quantile(labels, [0.25, 0.75], method="nearest")
        if upper == lower:
            return cls()
        low = min([lower - _FENCE * (upper - lower), *keeping]) if sign >= 0 else -np.inf
        high = max([upper + _FENCE * (upper - lower), *keeping]) if sign <= 0 else np.inf
        return cls(low, high, upper - lower)

    def forward(self, labels: np.ndarray) -> np.ndarray:
        inside = np.clip(labels, self.low, self.high)
        beyond = (labels - inside) / self.reach
        return inside + self.reach * np.sign(beyond) * np.log1p(np.log1p(np.abs(beyond)))

    def slope(self, labels: np.ndarray) -> np.ndarray:
        beyond = np.abs(labels - np.clip(labels, self.low, self.high)) / self.reach
        return 1 / (1 + beyond) / (1 + np.log1p(beyond))

    def back(self, values: np.ndarray) -> np.ndarray:
        inside = np.clip(values, self.low, self.high)
        beyond = (values - inside) / self.reach
        with np.errstate(over="ignore"):
            return inside + self.reach * np.sign(beyond) * np.expm1(np.expm1(np.abs(beyond)))


@dataclasses.dataclass(frozen=True)
class Shortfall:
    """The logarithm of how far a label falls short of the best, plus `gap`, with its own bad side fenced in.

    `gap` is the shortfall of the best quarter's worst label. So the scale follows a search as it closes in, and stays
    nearly straight where a few labels are far better than the rest.
    """

    sign: int
    best: float
    gap: float
    fence: Fenced

    @classmethod
    def of(cls, labels: np.ndarray, sign: int) -> Scale:
        best = sign * (sign * labels).max()
        shortfalls = np.sort(sign * (best - labels))
        if shortfalls[-1] == 0:
            return Fenced()
        gap = max(shortfalls[len(shortfalls) // 4], shortfalls[shortfalls > 0][0])
        bare = cls(sign, best, gap, Fenced())
        return cls(sign, best, gap, Fenced.of(bare.forward(labels), sign))

    def forward(self, labels: np.ndarray) -> np.ndarray:
        return self.fence.forward(-self.sign * np.log(self._ratios(labels)))

    def slope(self, labels: np.ndarray) -> np.ndarray:
        ratios = self._ratios(labels)
        return self.fence.slope(-self.sign * np.log(ratios)) / (ratios * self.gap)

    def _ratios(self, labels: np.ndarray) -> np.ndarray:
        return np.maximum(1 + self.sign * (self.best - labels) / self.gap, 1e-3)

    def back(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self.best - self.sign * self.gap * np.expm1(-self.sign * self.fence.back(values))


def most_probable(
    scales: Sequence[Scale], schema: Schema, x: np.ndarray, labels: np.ndarray, options: Options
) -> Scale:
    """By the evidence for some of the labels in their own units, which counts the slope of each scale."""
    rows = some_rows(len(labels), _JUDGED_ROWS, np.random.default_rng(options.seed))
    labels = labels[rows]
    if len(scales) == 1 or np.ptp(labels) == 0:
        return scales[0]
    values = np.column_stack([scale.forward(labels) for scale in scales])
    evidences = log_evidences(schema, x[rows], values, options)
    merits = [evidence + np.log(scale.slope(labels)).sum() for scale, evidence in zip(scales, evidences, strict=True)]
    return scales[int(np.argmax(merits))]

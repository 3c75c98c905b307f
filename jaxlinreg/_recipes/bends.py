"""How far to bend each skewed column, such as an age or a concentration, so that its values spread about evenly."""

from typing import NamedTuple

import numpy as np

from ..basis._compose import bent

_TRIED = np.linspace(-5, 5, 21)


class Bends(NamedTuple):
    """The arguments of `basis.Bent`."""

    low: np.ndarray
    span: np.ndarray
    bend: np.ndarray

    @classmethod
    def against_skew(cls, sample: np.ndarray, may_bend: np.ndarray) -> "Bends":
        low = sample.min(0)
        span = np.where(np.ptp(sample, axis=0) > 0, np.ptp(sample, axis=0), 1)
        bend = np.zeros(sample.shape[1])
        rows = sample[:: max(1, len(sample) // 1000)]
        for column in np.flatnonzero(may_bend):
            if len(np.unique(rows[:, column])) > 2:
                tried = bent(rows[:, column, None], low[column], span[column], _TRIED)
                centred = (tried - tried.mean(0)) / tried.std(0)
                skew = np.abs((centred * centred * centred).mean(0))
                # Twice the skew that chance gives a sample of this size is not worth a bend.
                if skew[len(_TRIED) // 2] > max(0.3, 2 * (6 / len(rows)) ** 0.5):
                    bend[column] = _TRIED[(skew + 0.02 * np.abs(_TRIED)).argmin()]
        return cls(low, span, bend)

    def straight(self) -> "Bends":
        return self._replace(bend=np.zeros_like(self.bend))

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return bent(z, *self) if self.bend.any() else z

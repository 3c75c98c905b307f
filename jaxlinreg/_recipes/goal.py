"""What `suggest` is for: an aim and limits for each output, and which past runs count."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from ..criteria._front import SIGNS, undominated
from .labels import Labels, refuse_rows

Aim: TypeAlias = str | float | Mapping[str, str | float] | Mapping[int, str | float]
Bounds: TypeAlias = tuple[float | None, float | None]
Limits: TypeAlias = Mapping[str, Bounds] | Mapping[int, Bounds]
# Of more runs than this, only those with the best labels can set the value to beat.
MOST_CONTENDERS = 1024


def _position(output: object, names: tuple[str, ...], count: int, where: str) -> int:
    if str(output) in names:
        return names.index(str(output))
    if isinstance(output, numbers.Integral) and 0 <= int(output) < count:
        return int(output)
    choices = list(names or range(count))
    raise ValueError(f"{where} names the output {output!r}, which y lacks. It has {choices[:20]}.")


def _checked_aim(aim: object) -> str | float:
    if isinstance(aim, str) and aim in ("learn", "classify", *SIGNS):
        return "learn" if aim == "classify" else aim
    if isinstance(aim, numbers.Real) and not isinstance(aim, bool) and math.isfinite(aim):
        return float(aim)
    raise ValueError(
        f'Expected an aim of "learn", "classify", "maximize", "minimize", a number to hit, one of the classes in y or '
        f"a criterion; got {aim!r}."
    )


def _checked_limit(output: object, bounds: Bounds, name: str = "require") -> tuple[float, float]:
    try:
        low, high = bounds
        limit = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    except (TypeError, ValueError):
        limit = math.nan, math.nan
    if not limit[0] < limit[1] or np.isinf(limit).all():
        raise ValueError(
            f"Expected (low, high) with low < high in {name}[{output!r}], with None for one open side; got {bounds!r}."
        )
    return limit


def ranges_of(label_range: Limits | Bounds | None, labels: Labels) -> dict[int, tuple[float, float]]:
    """The labels that are possible, by each output's position. One pair alone is for every output."""
    if label_range is None:
        return {}
    if labels.classes is not None:
        raise ValueError("label_range is for quantities, and these labels are classes. Leave it out.")
    count = labels.columns.shape[1]
    given = label_range if isinstance(label_range, Mapping) else dict.fromkeys(range(count), label_range)
    ranges = {}
    for output, bounds in given.items():
        position = _position(output, labels.names, count, "label_range")
        low, high = ranges[position] = _checked_limit(output, bounds, "label_range")
        column = labels.columns[:, position]
        is_outside = np.isfinite(column) & ((column < low) | (column > high))
        advice = f"Correct rows {np.flatnonzero(is_outside)[:20].tolist()}, or widen label_range"
        refuse_rows(is_outside, "y", f"has a label outside {low:g} to {high:g}", advice)
    return ranges


@dataclasses.dataclass(frozen=True)
class Goal:
    """By each output's position: what is sought of it, and the range it must lie in. No aims means to learn.

    `ranges` hold the labels that are possible at all.
    """

    aims: dict[int, str | float]
    limits: dict[int, tuple[float, float]]
    ranges: dict[int, tuple[float, float]]

    @classmethod
    def of(cls, aim: Aim, require: Limits | None, labels: Labels, label_range: Limits | Bounds | None = None) -> "Goal":
        names = labels.names
        count = (labels.shape or (1,))[0]
        if labels.classes is not None and require:
            raise ValueError("require sets limits on quantities, and these labels are classes. Use mask= instead.")
        if isinstance(aim, Mapping) and "classify" in aim.values():
            raise ValueError('Classes are learnt alone. Pass aim="classify", with one column of labels.')
        if not isinstance(require, Mapping | None):
            raise TypeError(f"Expected require as {{output: (low, high)}}; got {require!r}.")
        limits = {
            _position(output, names, count, "require"): _checked_limit(output, bounds)
            for output, bounds in (require or {}).items()
        }
        if not isinstance(aim, Mapping):
            aim = dict.fromkeys([output for output in range(count) if output not in limits] or range(count), aim)
            names = ()
        if not aim:
            raise ValueError("Expected at least one output in aim; got none.")
        aims = {_position(output, names, count, "aim"): _checked_aim(own) for output, own in aim.items()}
        return cls(
            {output: own for output, own in aims.items() if own != "learn"}, limits, ranges_of(label_range, labels)
        )

    def in_order(self) -> "Goal":
        """As the outputs are, however the caller listed them."""
        return Goal(dict(sorted(self.aims.items())), dict(sorted(self.limits.items())), self.ranges)

    def failed(self, labels: np.ndarray) -> np.ndarray:
        """Which runs, of labels (n, t), gave an infinity, or none of the outputs that matter."""
        used = labels[:, [*self.aims, *self.limits]] if self.aims else labels
        return np.isinf(used).any(1) | np.isnan(used).all(1)

    def is_met_by(self, labels: np.ndarray) -> np.ndarray:
        """Which runs have every output that is sought, and are known to keep every limit."""
        is_met = ~self.failed(labels) & np.isfinite(labels[:, list(self.aims)]).all(1)
        for output, (low, high) in self.limits.items():
            is_met &= (labels[:, output] >= low) & (labels[:, output] <= high)
        return is_met

    def sign(self, output: int) -> int:
        """1 if a higher label is better, −1 if a lower one is, and otherwise 0."""
        return SIGNS.get(str(self.aims.get(output)), 0)

    def possible(self, output: int, values: np.ndarray) -> np.ndarray:
        return values.clip(*self.ranges.get(output, (-np.inf, np.inf)))

    def contenders(self, labels: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
        """The positions of the allowed runs that might be the best, by any mix of the aims."""
        rows = np.flatnonzero(is_allowed & bool(self.aims))
        if len(rows) <= MOST_CONTENDERS:
            return rows
        worth = np.column_stack([self.worth(output, labels[rows, output]) for output in self.aims])
        places = (-worth).argsort(0).argsort(0).sum(1)
        return np.sort(rows[np.argsort(np.where(undominated(worth), -1, places))[:MOST_CONTENDERS]])

    def worth(self, output: int, values: np.ndarray) -> np.ndarray:
        """Higher is better."""
        aim = self.aims[output]
        return SIGNS[aim] * values if isinstance(aim, str) else -np.abs(values - aim)

"""What `suggest` is for: an aim and limits for each output, and which past runs count."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from .._fit.constants import MOST_CONTENDERS
from .._fit.doubtful import outstanding
from .._fit.labels import Labels, refuse_rows
from ..criteria._front import SIGNS, undominated

Aim: TypeAlias = str | float | Mapping[str, str | float] | Mapping[int, str | float]
Bounds: TypeAlias = tuple[float | None, float | None]
Limits: TypeAlias = Mapping[str, Bounds] | Mapping[int, Bounds]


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


def _binding_limits(
    limits: dict[int, tuple[float, float]], ranges: dict[int, tuple[float, float]], names: tuple[str, ...]
) -> dict[int, tuple[float, float]]:
    """Opens each side of a limit that no possible label can break, since a normal tail would seem to break it."""
    binding = {}
    for output, (low, high) in limits.items():
        least, most = ranges.get(output, (-math.inf, math.inf))
        if high < least or low > most:
            raise ValueError(
                f"require asks for {low:g} to {high:g} in output {names[output] if names else output!r}, and "
                f"label_range allows only {least:g} to {most:g}. No run can keep that limit, so correct one of the two."
            )
        if low > least or high < most:
            binding[output] = low if low > least else -math.inf, high if high < most else math.inf
    return binding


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
        ranges = ranges_of(label_range, labels)
        aims = {output: wanted for output, wanted in aims.items() if wanted != "learn"}
        return cls(aims, _binding_limits(limits, ranges, labels.names), ranges)

    def in_order(self) -> "Goal":
        """As the outputs are, however the caller listed them."""
        return Goal(dict(sorted(self.aims.items())), dict(sorted(self.limits.items())), self.ranges)

    @property
    def searched(self) -> list[int]:
        """The outputs that a search has an aim or a limit for. There are none when the aim is to learn."""
        return sorted({*self.aims, *self.limits}) if self.aims else []

    @property
    def first_output(self) -> int:
        """The first output with an aim, or else with a limit."""
        return next(iter(self.aims or self.limits))

    def failed(self, labels: np.ndarray) -> np.ndarray:
        """Which runs, of labels (n, t), gave an infinity, or none of the outputs that matter."""
        used = labels[:, self.searched] if self.aims else labels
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

    def believed(self, x: np.ndarray, labels: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
        """Marks the allowed runs that are outstanding for a single aim, and that no repeat refutes."""
        is_believed = np.zeros(len(x), bool)
        if len(self.aims) == 1:
            is_believed[is_allowed] = outstanding(self.worths(labels[is_allowed])[:, 0])
        others = x[is_allowed & ~is_believed]
        for row in np.flatnonzero(is_believed):
            is_believed[row] = not (others == x[row]).all(1).any()
        return is_believed

    def contenders(self, labels: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
        """The positions of the allowed runs that might be the best, by any mix of the aims."""
        rows = np.flatnonzero(is_allowed & bool(self.aims))
        if len(rows) <= MOST_CONTENDERS:
            return rows
        worth = self.worths(labels[rows])
        places = (-worth).argsort(0).argsort(0).sum(1)
        return np.sort(rows[np.argsort(np.where(undominated(worth), -1, places))[:MOST_CONTENDERS]])

    def leaders(self, labels: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
        """Returns the positions of the allowed runs that keep the limits, and that no other such run dominates."""
        rows = np.flatnonzero(is_allowed & self.is_met_by(labels) & bool(self.aims))
        return rows[undominated(self.worths(labels[rows]))] if len(rows) else rows

    def worths(self, labels: np.ndarray) -> np.ndarray:
        """Returns a column for each aim, in which higher is better, from labels (n, t)."""
        return np.column_stack([self.worth(output, labels[:, output].astype(float)) for output in self.aims])

    def worth(self, output: int, values: np.ndarray) -> np.ndarray:
        """Higher is better."""
        aim = self.aims[output]
        return SIGNS[aim] * values if isinstance(aim, str) else -np.abs(values - aim)

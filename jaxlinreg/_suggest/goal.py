"""A `Goal` says what `suggest` is for: each output's aim and requirement. It also says which past runs meet those.

A *run* is an evaluated input. A *requirement* constrains an output's label, and comes from `require=`. An output is
known by its position among the columns of y. Arrays called `labels` here are (runs, outputs).

A requirement and a *range* are both a pair of *bounds*, (low, high). A requirement says which labels are wanted, such
as a yield above 90%. A range, from `label_range=`, says which are possible at all, such as 0 to 100%.
"""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from .._fit.constants import MOST_POSSIBLE_INCUMBENTS
from .._fit.doubtful import mark_outstanding
from .._fit.labels import Bounds, BoundsByOutput, Labels, position_of_output, read_bounds, read_ranges
from ..criteria._front import AIM_SIGNS, undominated

# An aim is a word or a number to hit, or a dict of those by each output's name or position.
Aim: TypeAlias = str | float | Mapping[str, str | float] | Mapping[int, str | float]


@dataclasses.dataclass(frozen=True)
class Goal:
    """What is sought of the outputs. A goal with some aim is a *search*, and one with no aim is to learn the function.

    Attributes:
        aims: by output, "maximize", "minimize" or an aimed value.
        required: by output, the (low, high) that its label should lie within. An open side is infinite.
        ranges: by output, the (low, high) of the labels that are possible at all.
    """

    aims: dict[int, str | float]
    required: dict[int, tuple[float, float]]
    ranges: dict[int, tuple[float, float]]

    @classmethod
    def of(
        cls,
        aim: Aim,
        require: BoundsByOutput | None,
        labels: Labels,
        label_range: BoundsByOutput | Bounds | None = None,
    ) -> "Goal":
        """Validate and convert these arguments of `suggest`. The aims stay in the caller's order.

        `Bounds` are one (low, high), with None for an open side, and `BoundsByOutput` map outputs' names or positions
        to those. Here `labels` is not an array but y as it was read, with its outputs' `names` and the `shape` of one
        row.
        """
        n_outputs = labels.shape[0] if labels.shape else 1
        if labels.classes is not None and require:
            raise ValueError("require sets limits on quantities, and these labels are classes. Use mask= instead.")
        if isinstance(aim, Mapping) and "classify" in aim.values():
            raise ValueError('Classes are learnt alone. Pass aim="classify", with one column of labels.')
        if not isinstance(require, Mapping | None):
            raise TypeError(f"Expected require as {{output: (low, high)}}; got {require!r}.")
        required = {
            position_of_output(output, labels.names, n_outputs, "require"): read_bounds(output, bounds, "require")
            for output, bounds in (require or {}).items()
        }
        aims = _read_aims(aim, labels.names, n_outputs, required)
        ranges = read_ranges(label_range, labels)
        return cls(aims, _binding_requirements(required, ranges, labels.names), ranges)

    def in_output_order(self) -> "Goal":
        """Return the goal with its aims and requirements in the order of y's columns."""
        return Goal(dict(sorted(self.aims.items())), dict(sorted(self.required.items())), self.ranges)

    @property
    def searched_outputs(self) -> list[int]:
        """Return the outputs that a search has an aim or a requirement for. A goal to learn has none."""
        return sorted({*self.aims, *self.required}) if self.aims else []

    @property
    def first_output(self) -> int:
        """Return the first output with an aim, or else the first with a requirement."""
        return next(iter(self.aims if self.aims else self.required))

    def sign(self, output: int) -> int:
        """Return 1 if a higher label is better, −1 if a lower one is, and otherwise 0."""
        return AIM_SIGNS.get(str(self.aims.get(output)), 0)

    def utility(self, output: int, values: np.ndarray) -> np.ndarray:
        """Return the utility of some values of an output that has an aim. Higher is better.

        For a value y, it is y if the aim is "maximize", −y if it is "minimize", and −|y − aim| if it is a number.
        """
        aim = self.aims[output]
        return AIM_SIGNS[aim] * values if isinstance(aim, str) else -np.abs(values - aim)

    def utilities(self, labels: np.ndarray) -> np.ndarray:
        """Return each run's utility for each aim, (runs, aims)."""
        return np.column_stack([self.utility(output, labels[:, output].astype(float)) for output in self.aims])

    def clip_to_range(self, output: int, values: np.ndarray) -> np.ndarray:
        """Return some values of an output, clipped to those that are possible."""
        return values.clip(*self.ranges.get(output, (-np.inf, np.inf)))

    def mark_failed(self, labels: np.ndarray) -> np.ndarray:
        """Mark the runs with an infinity in any relevant output, or NaN in all of them.

        In a search, the relevant outputs are those with an aim or a requirement. Otherwise all are relevant.
        """
        relevant = labels[:, self.searched_outputs] if self.aims else labels
        return np.isinf(relevant).any(1) | np.isnan(relevant).all(1)

    def mark_complete(self, labels: np.ndarray) -> np.ndarray:
        """Mark the runs that did not fail, and that have every output with an aim."""
        return ~self.mark_failed(labels) & np.isfinite(labels[:, list(self.aims)]).all(1)

    def mark_feasible(self, labels: np.ndarray) -> np.ndarray:
        """Mark the feasible runs, which are complete and are known to satisfy every requirement."""
        is_met = self.mark_complete(labels)
        for output, (low, high) in self.required.items():
            is_met &= (labels[:, output] >= low) & (labels[:, output] <= high)
        return is_met

    def mark_outstanding_runs(self, x: np.ndarray, labels: np.ndarray, is_feasible: np.ndarray) -> np.ndarray:
        """Mark the feasible runs that are far better than the rest. None is marked unless there is exactly one aim.

        They are the few whose utilities exceed all the others by more than the others' whole range. A run is not marked
        if another feasible run with the same inputs, x, had an ordinary label.
        """
        is_outstanding = np.zeros(len(x), bool)
        if len(self.aims) == 1:
            is_outstanding[is_feasible] = mark_outstanding(self.utilities(labels[is_feasible])[:, 0])
        ordinary_runs = x[is_feasible & ~is_outstanding]
        for row in np.flatnonzero(is_outstanding):
            is_outstanding[row] = not (ordinary_runs == x[row]).all(1).any()
        return is_outstanding

    def pareto_rows(self, labels: np.ndarray, is_feasible: np.ndarray) -> np.ndarray:
        """Return the positions of the feasible runs on their Pareto front, or none if there is no aim."""
        if not self.aims or not is_feasible.any():
            return np.zeros(0, np.intp)
        rows = np.flatnonzero(is_feasible)
        return rows[undominated(self.utilities(labels[rows]))]

    def best_rows(self, labels: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
        """Return the positions of the allowed runs, up to MOST_POSSIBLE_INCUMBENTS, or none if there is no aim.

        Where there are too many, the Pareto front is kept first. Then come the runs with the least sum, over the aims,
        of their places in order of utility, where the best has place 0.
        """
        if not self.aims:
            return np.zeros(0, np.intp)
        rows = np.flatnonzero(is_allowed)
        if len(rows) <= MOST_POSSIBLE_INCUMBENTS:
            return rows
        utilities = self.utilities(labels[rows])
        place_sums = (-utilities).argsort(0).argsort(0).sum(1)
        best_first = np.argsort(np.where(undominated(utilities), -1, place_sums))
        return np.sort(rows[best_first[:MOST_POSSIBLE_INCUMBENTS]])


def _read_aims(
    aim: Aim, names: tuple[str, ...], n_outputs: int, required: dict[int, tuple[float, float]]
) -> dict[int, str | float]:
    """Return the aims other than "learn", by output.

    A single aim applies to the outputs with no requirement, or to every output if they all have one.
    """
    if not isinstance(aim, Mapping):
        unrestricted = [output for output in range(n_outputs) if output not in required]
        aim = dict.fromkeys(unrestricted if unrestricted else range(n_outputs), aim)
        # These keys are positions, even where a name such as "0" looks like one.
        names = ()
    if not aim:
        raise ValueError("Expected at least one output in aim; got none.")
    aims = {
        position_of_output(output, names, n_outputs, "aim"): _check_aim(output_aim)
        for output, output_aim in aim.items()
    }
    return {output: output_aim for output, output_aim in aims.items() if output_aim != "learn"}


def _check_aim(aim: object) -> str | float:
    """Return one output's aim as "learn", "maximize", "minimize" or a float, or raise."""
    if isinstance(aim, str) and aim in ("learn", "classify", *AIM_SIGNS):
        return "learn" if aim == "classify" else aim
    if isinstance(aim, numbers.Real) and not isinstance(aim, bool) and math.isfinite(aim):
        return float(aim)
    raise ValueError(
        f'Expected an aim of "learn", "classify", "maximize", "minimize", a number to hit, one of the classes in y or '
        f"a criterion; got {aim!r}."
    )


def _binding_requirements(
    required: dict[int, tuple[float, float]], ranges: dict[int, tuple[float, float]], names: tuple[str, ...]
) -> dict[int, tuple[float, float]]:
    """Return the requirements without any bound that no possible label can violate. Raise if one cannot be met.

    The model's normal tails extend beyond the possible labels, so it would give such a bound some chance of violation.
    """
    binding = {}
    for output, (low, high) in required.items():
        least, most = ranges.get(output, (-math.inf, math.inf))
        if high < least or low > most:
            raise ValueError(
                f"require asks for {low:g} to {high:g} in output {names[output] if names else output!r}, and "
                f"label_range allows only {least:g} to {most:g}. No run can keep that limit, so correct one of the two."
            )
        low_binds, high_binds = low > least, high < most
        if low_binds or high_binds:
            binding[output] = (low if low_binds else -math.inf), (high if high_binds else math.inf)
    return binding

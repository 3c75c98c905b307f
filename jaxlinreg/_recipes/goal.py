"""What `suggest` is for: an aim and limits for each output, the labels' scales, and the criterion that serves them."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from .._regression.beliefs import Belief
from .._regression.prediction import predict
from .._runtime.inputs import as_array
from ..criteria import Criterion, ExpectedImprovement, Feasibility, Hypervolume, Requirement, UpperBound
from ..criteria._hypervolume import SIGNS
from .scales import Fenced, Scale, Shortfall

Aim: TypeAlias = str | float | Mapping[str, str | float] | Mapping[int, str | float]
Bounds: TypeAlias = tuple[float | None, float | None]
Limits: TypeAlias = Mapping[str, Bounds] | Mapping[int, Bounds]
# A batch of more picks than this is after many good rows, and not just the one best.
LARGE_BATCH = 32
_SOFTNESS = 0.1


def _position(output: object, names: tuple[str, ...], count: int, where: str) -> int:
    if str(output) in names:
        return names.index(str(output))
    if isinstance(output, numbers.Integral) and 0 <= int(output) < count:
        return int(output)
    choices = list(names or range(count))
    raise ValueError(f"{where} names the output {output!r}, which y lacks. It has {choices[:20]}.")


def _checked_aim(aim: object) -> str | float:
    if isinstance(aim, str) and aim in ("learn", *SIGNS):
        return aim
    if isinstance(aim, numbers.Real) and not isinstance(aim, bool) and math.isfinite(aim):
        return float(aim)
    raise ValueError(f'Expected an aim of "learn", "maximize", "minimize" or a finite number to hit; got {aim!r}.')


def _checked_limit(output: object, bounds: object) -> tuple[float, float]:
    try:
        low, high = bounds  # type: ignore[misc]
        limit = -math.inf if low is None else float(low), math.inf if high is None else float(high)  # type: ignore[has-type]
    except (TypeError, ValueError):
        limit = math.nan, math.nan
    if not limit[0] < limit[1] or np.isinf(limit).all():
        raise ValueError(
            f"Expected (low, high) with low < high in require[{output!r}], with None for one open side; got {bounds!r}."
        )
    return limit


@dataclasses.dataclass(frozen=True)
class Goal:
    """By each output's position: what is sought of it, and the range it must lie in. No aims means to learn."""

    aims: dict[int, str | float]
    limits: dict[int, tuple[float, float]]

    @classmethod
    def of(cls, aim: Aim, require: Limits | None, names: tuple[str, ...], count: int) -> "Goal":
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
        return cls({output: own for output, own in aims.items() if own != "learn"}, limits)

    @property
    def sole_extreme(self) -> int | None:
        """The output that is to be maximised or minimised, if there is no other aim and no limit."""
        if len(self.aims) != 1 or self.limits:
            return None
        ((output, aim),) = self.aims.items()
        return output if isinstance(aim, str) else None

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

    def chance(self, means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """That normal labels, (k, t), keep every limit."""
        chance = np.ones(len(means))
        for output, limit in self.limits.items():
            from scipy.special import ndtr  # slow to import

            low, high = (np.array(limit)[:, None] - means[:, output]) / deviations[:, output]
            chance *= np.where(low > 0, ndtr(-low) - ndtr(-high), ndtr(high) - ndtr(low))
        return chance

    def scales_for(self, output: int, labels: np.ndarray, k: int) -> list[Scale]:
        """Those that might suit that output's finite labels, the sharpest first. A large batch is not for one best."""
        aim = self.aims.get(output)
        sign = SIGNS[aim] if isinstance(aim, str) else 0
        if aim is None and output not in self.limits:
            return [Fenced()]
        if sign and len(self.aims) == 1 and output not in self.limits and k <= LARGE_BATCH:
            return [Shortfall.of(labels, sign), Fenced.of(labels, sign)]
        named = [*self.limits.get(output, ()), *([aim] if isinstance(aim, float) else [])]
        return [Fenced.of(labels, sign, tuple(filter(math.isfinite, named)))]

    def worth(self, output: int, values: np.ndarray) -> np.ndarray:
        """Higher is better."""
        aim = self.aims[output]
        return SIGNS[aim] * values if isinstance(aim, str) else -np.abs(values - aim)

    def worst(self, output: int, values: np.ndarray) -> float:
        """What stands in for a failed run among that output's modelled values: NaN, unless it is sought."""
        return float(values[self.worth(output, values).argmin()]) if output in self.aims else math.nan

    def requirements(self, belief: Belief) -> list[Requirement]:
        """Limits lie where their outputs' scales change nothing."""
        found = []
        for output, (low, high) in self.limits.items():
            if low > -math.inf:
                found.append(Requirement(belief, above=low, output=output))
            if high < math.inf:
                found.append(Requirement(belief, below=high, output=output))
        return found

    def criterion(self, belief: Belief, to_beat: np.ndarray, k: int, has_costs: bool) -> Criterion:
        """For a search that must beat the runs with these inputs. With none, it looks for one that keeps the limits."""
        requiring = self.requirements(belief)
        if len(to_beat) == 0:
            return Feasibility(requiring)
        (output, aim), *others = self.aims.items()
        is_plain = isinstance(aim, str) and not others
        if is_plain and k > LARGE_BATCH and not (requiring or has_costs):
            return UpperBound(minimize=aim == "minimize", output=output)
        # A lucky label would mislead, so runs count by their predictions.
        means = np.asarray(predict(belief, as_array(to_beat, "x")).mean, float).reshape(len(to_beat), -1)
        if is_plain and k <= LARGE_BATCH:
            best = means[:, output].min() if aim == "minimize" else means[:, output].max()
            return ExpectedImprovement(float(best), minimize=aim == "minimize", output=output, requiring=requiring)
        options = {"n_directions": 32 * len(others) or 1, "softness": _SOFTNESS} if k > LARGE_BATCH else {}
        return Hypervolume(belief, self.aims, means[:, list(self.aims)], requiring=requiring, **options)  # type: ignore[arg-type]

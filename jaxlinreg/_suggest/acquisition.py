"""What `suggest` picks by: a belief, and one of the public criteria."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np

from .._fit.constants import DIRECTIONS, GUIDED_SPREAD, HUNTING_SPREAD, MOST_TARGETS, PATIENCE
from .._fit.fitted_output import FittedOutput
from .._inference.beliefs import Belief, Separate
from .._preprocessing.inputs import stable_sample
from .._runtime.pytree import replace
from ..basis import Basis
from ..criteria import (
    AOptimal,
    Constrained,
    Coverage,
    Criterion,
    DOptimal,
    ExpectedImprovement,
    Guided,
    Hypervolume,
    IOptimal,
    Requirement,
    UpperBound,
    Variance,
)
from ..criteria._core import GreedyMethod, can_be_constrained
from ..criteria._front import SIGNS
from .goal import Goal
from .neighbours import hardness, nearest_rows
from .strategy import LEARNING_CRITERIA, Strategy


def sampled_targets(count: int, seed: int) -> np.ndarray:
    """The positions of as many of the caller's targets as are used, in random order."""
    return stable_sample(np.ones(count, bool), MOST_TARGETS, seed)


@dataclasses.dataclass(frozen=True)
class Targets:
    """The encoded rows that picks should learn about, and how much each counts."""

    x: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class Acquisition:
    """`goal` is in the labels' units. `failures` is about 1 for a failed run. `contenders` are the runs to beat,
    and `contender_rows` their positions among the past runs.

    With several outputs, `template` has their names and their lead. `given` is a criterion that the caller gave,
    `wanted` are the caller's targets, and `hunted` is the position of a class that is sought. `breaches` stand in for
    the outputs whose labels lie on their limits: each is above zero where its limit is broken.
    """

    strategy: Strategy
    goal: Goal
    outputs: tuple[FittedOutput, ...]
    failures: FittedOutput | None
    template: Separate | None
    contenders: np.ndarray
    contender_rows: np.ndarray
    given: Criterion | None = None
    wanted: np.ndarray | None = None
    hunted: int | None = None
    breaches: dict[int, FittedOutput] = dataclasses.field(default_factory=dict)

    @property
    def belief(self) -> Belief:
        if self.template is None:
            return self.outputs[0].belief
        return replace(self.template, outputs=tuple(output.belief for output in self.outputs))

    @property
    def has_targets(self) -> bool:
        return self.strategy.criterion in ("spread", "learning", "margin")

    @property
    def takes_every_row(self) -> bool:
        """Whether its criterion depends on the whole pool, or the caller asked for that."""
        return self.strategy.criterion in LEARNING_CRITERIA or (
            self.given is not None and self.given.greedy_method != GreedyMethod.BOUNDS
        )

    def with_outputs(self, change: Callable[[FittedOutput], FittedOutput]) -> "Acquisition":
        breaches = {number: change(output) for number, output in self.breaches.items()}
        failures = self.failures and change(self.failures)
        return dataclasses.replace(self, outputs=tuple(map(change, self.outputs)), failures=failures, breaches=breaches)

    def near(self, x: np.ndarray) -> "Acquisition":
        """Where there are too many labels to factor, with those that are nearest to these rows."""

        def local(output: FittedOutput) -> FittedOutput:
            if len(output.x) <= output.capacity.n_exact or not output.model.has_kernel or len(x) == 0:
                return output
            return output.given(nearest_rows(output.model, output.x, x, output.capacity.n_exact))

        return self.with_outputs(local)

    def on_scale(self, output: int, value: float) -> float:
        return float(self.outputs[output].scale.forward(np.array([value]))[0])

    @property
    def limits(self) -> list[Requirement]:
        """Those that the caller set, once there are labels to say where they are kept."""
        requiring: list[Requirement] = []
        if len(self.outputs[0].x) == 0:
            return requiring
        for output, ends in self.goal.limits.items():
            if output in self.breaches:
                requiring.append(Requirement(self.breaches[output].belief, below=0.0))
                continue
            low, high = (self.on_scale(output, end) if math.isfinite(end) else None for end in ends)
            requiring.append(Requirement(self.outputs[output].belief, above=low, below=high))
        return requiring

    @property
    def success(self) -> list[Requirement]:
        return [] if self.failures is None else [Requirement(self.failures.belief, below=0.5)]

    def log_chance(self, x: np.ndarray, requiring: list[Requirement] | None = None) -> np.ndarray:
        """That new labels at these rows keep every limit and do not fail, or else meet those requirements."""
        each = [
            np.asarray(own.log_chance(x), float)
            for own in (self.limits + self.success if requiring is None else requiring)
        ]
        return np.sum([np.zeros(len(x)), *each], axis=0)

    def criterion(self, targets: Targets | None = None, is_patient: bool = True) -> Criterion:
        """A run that will fail teaches nothing, however near a limit it would come, so that counts first.

        If it `is_patient`, a search's first picks try for a record, before it settles for the good rows that are left.
        """
        criterion = self.unconstrained(targets)
        if not is_patient and self.strategy.criterion == "improvement":
            criterion = criterion.replace(patience=np.float32(0))
        for requiring in (self.limits, self.success) if can_be_constrained(criterion) else ():
            criterion = Constrained(criterion, requiring) if requiring else criterion
        return criterion

    def unconstrained(self, targets: Targets | None) -> Criterion:
        name = self.strategy.criterion
        if self.given is not None:
            return self.given
        if name in ("improvement", "hypervolume"):
            return self._search
        if name == "guided":
            number = self.goal.first_output
            output = self.outputs[number]
            kappa = GUIDED_SPREAD / output.draft.prior_variance**0.5
            named = None if self.template is None else number
            return Guided(cast(Basis, output.earlier), kappa, output=named)
        if name == "hunt":
            return UpperBound(HUNTING_SPREAD, output=self.hunted)
        if self.wanted is not None:
            return self._learning(self._callers_targets)
        if name == "coverage":
            return Coverage(self.outputs[0].x if len(self.outputs[0].x) else None)
        kinds = {"variance": Variance, "feasibility": Variance, "d-optimal": DOptimal, "a-optimal": AOptimal}
        if name in kinds or targets is None:
            return kinds.get(name, IOptimal)()
        return self._learning(targets)

    @staticmethod
    def _learning(targets: Targets) -> Criterion:
        return IOptimal(targets.x, weights=targets.weights / targets.weights.max())

    @functools.cached_property
    def _callers_targets(self) -> Targets:
        wanted = cast(np.ndarray, self.wanted)
        return self.targets(wanted, np.ones(len(wanted)))

    def targets(self, x: np.ndarray, is_target: np.ndarray) -> Targets:
        """Weighted towards where the model errs."""
        return Targets(x, is_target * np.mean([hardness(output, x) for output in self.outputs], axis=0))

    @functools.cached_property
    def _search(self) -> Criterion:
        """The runs to beat count by their predictions, since a lucky label would mislead."""
        lead = 0 if self.template is None else self.template.lead
        order = sorted(self.goal.aims, key=lambda output: output != lead)
        aims = {at: aim if isinstance(aim := self.goal.aims[at], str) else self.on_scale(at, aim) for at in order}
        outputs = [self.outputs[at] for at in order]
        if self.strategy.criterion == "improvement":
            sign = SIGNS[str(aims[order[0]])]
            labels = outputs[0].labels
            beyond_reach = (sign * labels).max() + 1e3 * np.ptp(labels)
            best = (sign * outputs[0].means(self.contenders)).max() if len(self.contenders) else beyond_reach
            output = None if self.template is None else order[0]
            patience = PATIENCE if len(self.contenders) else 0.0
            return ExpectedImprovement(
                sign * best, minimize=sign < 0, output=output, within_reach=True, patience=patience
            )
        # With no run to beat, an average one stands in.
        reached = [
            own.means(self.contenders) if len(self.contenders) else own.labels.mean(keepdims=True) for own in outputs
        ]
        n_directions = DIRECTIONS * (len(aims) - 1) or 1
        return Hypervolume(self.belief, aims, np.column_stack(reached), n_directions=n_directions, within_reach=True)  # type: ignore[arg-type]

    def expecting_the_worst(self) -> "Acquisition":
        """For an open space: all that is far from every run looks as bad as the worst run.

        Most of a space is near its faces, and a model that expects an average label there spends its runs on the
        corners (De Ath, Fieldsend and Everson, 2020).
        """
        if self.strategy.criterion != "improvement" or self.strategy.model != "local":
            return self
        ((number, aim),) = self.goal.aims.items()
        output = self.outputs[number]
        worst = output.labels.min() if aim == "maximize" else output.labels.max()
        changed = output.reverting_to(worst)
        return dataclasses.replace(self, outputs=(*self.outputs[:number], changed, *self.outputs[number + 1 :]))

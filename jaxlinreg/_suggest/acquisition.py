"""An `Acquisition` holds the conditioned models, and makes the criterion (acquisition function) that picks go by.

The criterion is one of the public ones, so `select` can use it on the belief just as a caller would. The `Strategy`
names it, and the table in "How suggest picks", in docs/methods.md, gives each one's score. A *run* is an evaluated
input, the *picks* are the rows that are chosen, and the *shortlist* is the rows that they are chosen among. The
*requirements* are that outputs lie within the bounds from `require=`, and that a run not fail. *Encoded* rows are an
array of numbers. *Earlier tasks* are related data sets, from `earlier=`. A *warp* is a monotone map of an output's
labels, and the models predict the warped labels.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np

from .._fit.constants import CLASS_SEARCH_KAPPA, DIRECTIONS, GUIDED_KAPPA, PATIENCE
from .._fit.fitted_output import FittedOutput
from .._inference.beliefs import Belief, Separate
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
from .goal import Goal
from .neighbours import local_error_ratios, nearest_rows
from .strategy import LEARNING_CRITERIA, Strategy

# These criteria take no arguments. For "feasibility", `criterion` weights `Variance` by the chance of satisfying the
# requirements.
_PLAIN_CRITERIA = {"variance": Variance, "feasibility": Variance, "d-optimal": DOptimal, "a-optimal": AOptimal}


@dataclasses.dataclass(frozen=True)
class Targets:
    """The encoded rows at which picks should lower the variance, and how much each counts."""

    x: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class Acquisition:
    """The conditioned models and the goal, from which the belief and the criterion of `select` are made.

    Attributes:
        strategy: the names of the criterion and the shortlist.
        goal: the aims and the requirements, in the units of the labels before any warp.
        fitted_outputs: a model for each output.
        violation_models: for each output whose labels pile up on a required bound, as counts may on a bound of zero,
            a model that is positive where the requirement is violated.
        failure_model: a model that is about 1 where runs fail and 0 elsewhere, if some failed and some did not.
        template: if y is a table, a belief that holds the outputs' names and its `lead`, the output with the most left
            to learn. `belief` fills in the models.
        possible_incumbents: the encoded inputs of the past runs that might be the best so far.
        callers_criterion: the criterion that the caller gave, if the picks go by that.
        callers_targets: the encoded rows that the caller wants to learn about, if any.
        sought_class: the position of a class whose rows are sought.
        has_exact_models: whether the models are the *exact* ones, which are reported from. The *quick* ones, which only
            pick, may have a floor under their noise, and a covariance that rests on a sample of the labels.
        takes_callers_inputs: whether the models take raw tables, and not encoded rows.
    """

    strategy: Strategy
    goal: Goal
    fitted_outputs: tuple[FittedOutput, ...]
    violation_models: dict[int, FittedOutput]
    failure_model: FittedOutput | None
    template: Separate | None
    possible_incumbents: np.ndarray
    callers_criterion: Criterion | None
    callers_targets: np.ndarray | None
    sought_class: int | None
    has_exact_models: bool
    takes_callers_inputs: bool = False

    @property
    def belief(self) -> Belief:
        """Return one belief about all the outputs."""
        if self.template is None:
            return self.fitted_outputs[0].belief
        return replace(self.template, outputs=tuple(fitted.belief for fitted in self.fitted_outputs))

    @property
    def has_labels(self) -> bool:
        """Say whether the models have any labelled row."""
        return len(self.fitted_outputs[0].x) > 0

    @property
    def learns_about_shortlist(self) -> bool:
        """Say whether the criterion is I-optimal with the shortlist's own rows as its targets.

        That serves "spread" (no labels yet), "learning", and "margin" (whose shortlist is the rows of least margin).
        """
        return self.strategy.criterion in ("spread", "learning", "margin")

    @property
    def takes_every_row(self) -> bool:
        """Say whether picks must be made among all the rows of a pool, and not among a shortlist of them.

        That holds for the `LEARNING_CRITERIA`, which `learn_by=` names, and for a caller's criterion that does not
        score each row alone. The criteria that do score each row alone have the greedy method `BOUNDS`.
        """
        if self.strategy.criterion in LEARNING_CRITERIA:
            return True
        return self.callers_criterion is not None and self.callers_criterion.greedy_method != GreedyMethod.BOUNDS

    # Changes of model

    def map_models(self, change: Callable[[FittedOutput], FittedOutput]) -> "Acquisition":
        """Return a copy with this change made to every model."""
        violation_models = {output: change(fitted) for output, fitted in self.violation_models.items()}
        failure_model = None if self.failure_model is None else change(self.failure_model)
        fitted_outputs = tuple(map(change, self.fitted_outputs))
        return dataclasses.replace(
            self, fitted_outputs=fitted_outputs, violation_models=violation_models, failure_model=failure_model
        )

    def conditioned_near(self, x: np.ndarray) -> "Acquisition":
        """Return a copy in which each model with too many labels to factor is conditioned on those nearest to x."""

        def near_x(fitted: FittedOutput) -> FittedOutput:
            if not fitted.has_too_many_to_factor or len(x) == 0:
                return fitted
            return fitted.conditioned_on(nearest_rows(fitted.model, fitted.x, x, fitted.row_limits.n_factored))

        return self.map_models(near_x)

    def with_pessimistic_prior_mean(self) -> "Acquisition":
        """Return a copy whose prior mean is the worst label, for expected improvement in a Space. Else return itself.

        It applies to the "local" model, the default in a Space. Most of a space is near its faces, and a model that
        expects an average label there spends its runs on the corners (De Ath, Fieldsend and Everson, 2020).
        """
        if self.strategy.criterion != "improvement" or self.strategy.model != "local":
            return self
        ((output, aim),) = self.goal.aims.items()
        fitted_outputs = list(self.fitted_outputs)
        labels = fitted_outputs[output].labels
        worst = labels.min() if aim == "maximize" else labels.max()
        fitted_outputs[output] = fitted_outputs[output].with_known_prior_mean(worst)
        return dataclasses.replace(self, fitted_outputs=tuple(fitted_outputs))

    # Requirements

    def _warped(self, output: int, label: float) -> float:
        """Return a label of this output on the scale that its model predicts."""
        return float(self.fitted_outputs[output].warp.forward(np.array([label]))[0])

    @property
    def output_requirements(self) -> dict[int, Requirement]:
        """Return the caller's requirements by output, or none until there are labels to say where they are met."""
        if not self.has_labels:
            return {}
        return {output: self._output_requirement(output) for output in self.goal.required}

    def _output_requirement(self, output: int) -> Requirement:
        if output in self.violation_models:
            return Requirement(self.violation_models[output].belief, below=0.0)
        low, high = (self._warped(output, end) if math.isfinite(end) else None for end in self.goal.required[output])
        return Requirement(self.fitted_outputs[output].belief, above=low, below=high)

    @property
    def success_requirements(self) -> list[Requirement]:
        """Return the requirement that a run not fail, or none if there is no model of failures."""
        # The bound is midway between that model's 0 for a success and its 1 for a failure.
        return [] if self.failure_model is None else [Requirement(self.failure_model.belief, below=0.5)]

    @property
    def requirements(self) -> list[Requirement]:
        """Return all that a new run should meet: it should satisfy the caller's requirements, and not fail."""
        return [*self.output_requirements.values(), *self.success_requirements]

    def log_chance(self, x: np.ndarray) -> np.ndarray:
        """Return the logarithm of the chance that a run at each of these rows meets all the requirements."""
        return log_chance_of_meeting(self.requirements, x)

    # The criterion

    def criterion(self, targets: Targets | None = None, is_patient: bool = True) -> Criterion:
        """Return the criterion, weighted by the chance of meeting the requirements where it allows that.

        With `is_patient`, expected improvement's value to beat falls only gradually towards the best remaining mean, so
        the first picks try to beat the best run. Without it, the value falls at once.
        """
        criterion = self.unconstrained_criterion(targets)
        if not is_patient and self.strategy.criterion == "improvement":
            criterion = criterion.replace(patience=np.float32(0))
        if not can_be_constrained(criterion):
            return criterion
        # Success is wrapped last, since the outer `Constrained` has priority. A run that fails teaches nothing, however
        # near the required bounds it would come.
        for requirements in (list(self.output_requirements.values()), self.success_requirements):
            if requirements:
                criterion = Constrained(criterion, requirements)
        return criterion

    def unconstrained_criterion(self, targets: Targets | None) -> Criterion:
        """Return the caller's criterion, or else the one that the strategy names.

        `targets` is used only by an I-optimal criterion, and only if the caller gave no targets. With neither, that
        criterion learns about the pool that it is given.
        """
        name = self.strategy.criterion
        if self.callers_criterion is not None:
            return self.callers_criterion
        if name == "improvement":
            return self._expected_improvement
        if name == "hypervolume":
            return self._hypervolume
        if name == "guided":
            return self._guided_by_earlier_tasks()
        if name == "hunt":  # This seeks rows of one class.
            return UpperBound(CLASS_SEARCH_KAPPA, output=self.sought_class)
        if name == "targets":  # The caller gave `targets=`.
            return _i_optimal(self._weighted_callers_targets)
        if name == "coverage":
            return Coverage(self.fitted_outputs[0].x if self.has_labels else None)
        if name in _PLAIN_CRITERIA:
            return _PLAIN_CRITERIA[name]()
        return IOptimal() if targets is None else _i_optimal(targets)

    def weighted_targets(self, x: np.ndarray, is_target: np.ndarray) -> Targets:
        """Return these rows as targets, weighted by the models' local error, or by 0 where `is_target` is False."""
        error_ratios = np.mean([local_error_ratios(fitted, x) for fitted in self.fitted_outputs], axis=0)
        return Targets(x, is_target * error_ratios)

    @functools.cached_property
    def _weighted_callers_targets(self) -> Targets:
        x = cast(np.ndarray, self.callers_targets)
        return self.weighted_targets(x, np.ones(len(x)))

    def _output_argument(self, output: int) -> int | None:
        """Return what a criterion's `output=` must be for this output, which is None unless y is a table."""
        return None if self.template is None else output

    def _guided_by_earlier_tasks(self) -> Criterion:
        """Return the criterion: the earlier tasks' average prediction + κ · posterior / prior standard deviation."""
        output = self.goal.first_output
        fitted = self.fitted_outputs[output]
        kappa = GUIDED_KAPPA / fitted.tuned.prior_variance**0.5
        return Guided(cast(Basis, fitted.earlier_means), kappa, output=self._output_argument(output))

    @functools.cached_property
    def _expected_improvement(self) -> Criterion:
        """Return the expected improvement on the best predicted run, since a lucky label would mislead."""
        (output,) = self.goal.aims
        fitted, sign = self.fitted_outputs[output], self.goal.sign(output)
        if len(self.possible_incumbents):
            best, patience = (sign * fitted.means(self.possible_incumbents)).max(), PATIENCE
        else:
            # No row can beat this, so the value to beat falls at once to the best mean among the candidates.
            best, patience = (sign * fitted.labels).max() + 1e3 * np.ptp(fitted.labels), 0.0
        # `within_reach` lets the value to beat fall towards the best remaining mean, halfway in `patience` picks.
        return ExpectedImprovement(
            sign * best, minimize=sign < 0, output=self._output_argument(output), within_reach=True, patience=patience
        )

    @functools.cached_property
    def _hypervolume(self) -> Criterion:
        """Return the expected gain in hypervolume beyond the Pareto front of the runs' predictions."""
        lead = 0 if self.template is None else self.template.lead
        aims: dict[int | str, str | float] = {}
        reached = []
        # The lead output comes first, since the criterion picks by the belief about its first aim.
        for output in sorted(self.goal.aims, key=lambda output: output != lead):
            aim, fitted = self.goal.aims[output], self.fitted_outputs[output]
            aims[output] = aim if isinstance(aim, str) else self._warped(output, aim)
            if len(self.possible_incumbents):
                reached.append(fitted.means(self.possible_incumbents))
            else:
                # With no run to beat, an average one stands in.
                reached.append(fitted.labels.mean(keepdims=True))
        n_directions = max(DIRECTIONS * (len(aims) - 1), 1)
        return Hypervolume(self.belief, aims, np.column_stack(reached), n_directions=n_directions, within_reach=True)


def _i_optimal(targets: Targets) -> Criterion:
    """Return the criterion that scores the reduction in the targets' weighted mean variance (I-optimality)."""
    return IOptimal(targets.x, weights=targets.weights / targets.weights.max())


def log_chance_of_meeting(requirements: list[Requirement], x: np.ndarray) -> np.ndarray:
    """Return the logarithm of the chance that a run at each row meets all these requirements, taken as independent."""
    log_chances = [np.asarray(requirement.log_chance(x), float) for requirement in requirements]
    return np.sum([np.zeros(len(x)), *log_chances], axis=0)

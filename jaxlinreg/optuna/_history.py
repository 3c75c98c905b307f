"""Turn the finished trials of an Optuna study into labels for `suggest`.

The outputs are named "objective 0", "objective 1" and so on, and "constraint " with a constraint's name. A trial's
*outcome* holds its value for each output that it gave. It is empty if the trial counts as failed: it did fail, or was
pruned before it reported a value, or its first objective is NaN. An *aim* is an objective's direction.
A trial is *finished* if it is complete, pruned or failed.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ._search_space import Run, SearchSpace

#: A dict such as {"objective 0": "minimize", "objective 1": "maximize"}, which `suggest` takes as its argument `aim`.
Aims = dict[str, str]
Outcome = dict[str, float]


def aims_of(directions: Sequence[StudyDirection]) -> Aims:
    """Name a study's objectives, and return the aim of each."""
    return {
        f"objective {number}": "minimize" if direction == StudyDirection.MINIMIZE else "maximize"
        for number, direction in enumerate(directions)
    }


def outcomes_of(finished: list[FrozenTrial], aims: Aims) -> list[Outcome]:
    """Return each trial's outcome, which is empty if it counts as failed. A pruned trial's objective is an estimate."""
    complete = [trial for trial in finished if trial.state == TrialState.COMPLETE]
    outcomes = []
    for trial in finished:
        if trial.state == TrialState.COMPLETE:
            values = trial.values
        elif trial.state == TrialState.PRUNED and trial.last_step is not None:
            # Optuna prunes only in a study with one objective.
            values = [_estimate_final_value(trial, trial.last_step, complete, aims["objective 0"])]
        else:
            values = []
        constraints = {f"constraint {name}": value for name, value in trial.constraints.items()}
        if values and not math.isnan(values[0]):
            outcomes.append(dict(zip(aims, values, strict=True)) | constraints)
        else:
            outcomes.append({})
    return outcomes


def _estimate_final_value(pruned: FrozenTrial, step: int, complete: list[FrozenTrial], aim: str) -> float:
    """Estimate the value at which a trial that was pruned at this step would have ended.

    The estimate is its last value, plus the median change of the complete trials from that step to their end. It is
    clipped so that it is no better than the best complete trial. If no trial is complete, it is just the last value.
    """
    changes = [trial.values[0] - trial.intermediate_values.get(step, math.nan) for trial in complete]
    changes = [change for change in changes if math.isfinite(change)]
    estimate = pruned.intermediate_values[step] + (np.median(changes) if changes else 0)
    if not complete:
        return float(estimate)
    final_values = [trial.values[0] for trial in complete]
    if aim == "minimize":
        return float(np.maximum(estimate, min(final_values)))
    return float(np.minimum(estimate, max(final_values)))


def labels_of(outcomes: list[Outcome], name: str, aim: str | None) -> np.ndarray:
    """Return one output's label in each trial, (n,), with NaN for a failed trial. A constraint has no `aim`.

    A model cannot fit an infinitely good value, so that becomes a finite one: an objective better than all the others,
    or a constraint that is amply satisfied. An infinitely bad value is returned as it is.
    """
    # To Optuna, a constraint that a trial did not report is satisfied, so it starts as −∞.
    values = np.array([outcome.get(name, -math.inf) if outcome else math.nan for outcome in outcomes], float)
    # The sign turns values into losses, of which the lower is the better.
    sign = -1 if aim == "maximize" else 1
    finite_losses = sign * values[np.isfinite(values)]
    good_loss = _amply_satisfied_value(finite_losses) if aim is None else _better_than_all(finite_losses)
    return np.where(sign * values == -math.inf, sign * good_loss, values)


def _amply_satisfied_value(values: np.ndarray) -> float:
    """Return a value that amply satisfies a constraint c ≤ 0: −median(|values|), or −1 if that is zero or undefined."""
    size = np.median(np.abs(values)) if len(values) else 0
    return -size if size > 0 else -1


def _better_than_all(losses: np.ndarray) -> float:
    """Return min − (median − min) of the losses, or min − 1 if the two are equal, or 0 if there are no losses."""
    if len(losses) == 0:
        return 0
    margin = np.median(losses) - losses.min()
    return losses.min() - (margin if margin > 0 else 1)


@dataclasses.dataclass(frozen=True)
class EarlierStudy:
    """The finished trials of a study of a related problem (a *task*), for `suggest`'s argument `earlier`."""

    name: str
    directions: list[StudyDirection]
    trials: list[FrozenTrial]

    @classmethod
    def of(cls, study: Study) -> "EarlierStudy":
        """Copy a study's name, its directions, and its finished trials that have parameters. Raise if none has any."""
        trials = [trial for trial in study.trials if trial.state.is_finished() and trial.params]
        if not trials:
            raise ValueError(f"The earlier study {study.study_name!r} has no finished trial. Leave it out.")
        return cls(study.study_name, list(study.directions), trials)

    @property
    def param_names(self) -> set[str]:
        """Return the names of the parameters that any of the trials has."""
        return {name for trial in self.trials for name in trial.params}

    def as_task(self, space: SearchSpace, aims: Aims) -> tuple[list[Run], dict[str, np.ndarray]]:
        """Return the trials as inputs and labels for the new study, which has this space and these aims.

        An objective whose direction was the opposite is negated, so that what was good there is good here. The earlier
        study's constraints are not used. Raise if it has a different number of objectives, or lacks a parameter of the
        space that is not conditional. A conditional parameter is one that only some trials ask for.
        """
        if len(self.directions) != len(aims):
            raise ValueError(f"The earlier study {self.name!r} has {len(self.directions)} objectives, not {len(aims)}.")
        names = self.param_names
        lacking = [name for name in space.distributions if name not in names and name not in space.conditions]
        if lacking:
            raise ValueError(f"The earlier study {self.name!r} lacks the parameters {lacking}. It has {sorted(names)}.")
        earlier_aims = aims_of(self.directions)
        outcomes = outcomes_of(self.trials, earlier_aims)
        labels = {}
        for name, earlier_aim in earlier_aims.items():
            sign = 1 if earlier_aim == aims[name] else -1
            labels[name] = sign * labels_of(outcomes, name, earlier_aim)
        return [space.to_run(trial.params) for trial in self.trials], labels

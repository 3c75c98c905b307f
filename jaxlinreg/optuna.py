"""An Optuna sampler that calls `suggest`. It needs the `optuna` extra."""

import math
import secrets
import threading
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

import jaxlinreg as jlr

__all__ = ["Sampler"]

Distributions = dict[str, BaseDistribution]
# Threads take turns, so that each trial knows of those before it.
_turn = threading.Lock()


class Sampler(BaseSampler):
    """Chooses all of a trial's parameters together, from the study's history alone.

    Running trials count as pending, and failed or pruned ones as bad. A parameter that appears only at some choices of
    a categorical one is learnt to be conditional. One that no finished trial has yet is drawn at random.

    Args:
        seed: the same seed and the same history give the same trials.
        n_startup_trials: until this many are complete, trials fill the space evenly.
        constraints_func: gives a finished trial's constraints, each of which is kept if it is at most zero. Those set
            by `Trial.set_constraint` count too.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        n_startup_trials: int = 10,
        constraints_func: Callable[[FrozenTrial], Sequence[float]] | None = None,
    ) -> None:
        self._seed = secrets.randbits(31) if seed is None else seed
        self._n_startup_trials = n_startup_trials
        self._constraints_func = constraints_func
        # A trial's parameters reach the storage only as its objective asks for them.
        self._promised: dict[tuple[str, int], dict[str, Any]] = {}

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        latest: Distributions = {}
        for other in study.get_trials(deepcopy=False):
            latest |= other.distributions
        return {name: latest[name] for name in sorted(latest) if not latest[name].single()}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        seed = zlib.crc32(repr((self._seed, trial.number, param_name)).encode())
        return RandomSampler(seed).sample_independent(study, trial, param_name, param_distribution)

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        if not search_space:
            return {}
        with _turn, warnings.catch_warnings(action="ignore", category=jlr.AssumptionWarning):
            run = self._next_run(study, trial, search_space)
            params = {name: _external(search_space[name], value) for name, value in run.items()}
            self._promised[study.study_name, trial.number] = params
        return params

    def _next_run(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        others = [other for other in study.get_trials(deepcopy=False) if other.number != trial.number]
        complete = [other for other in others if other.state == TrialState.COMPLETE]
        is_starting = len(complete) < max(self._n_startup_trials, 1)
        finished = [] if is_starting else [other for other in others if other.state.is_finished() and other.params]
        waiting = [other for other in others if is_starting or other.state == TrialState.RUNNING]
        promised = [self._promised.get((study.study_name, other.number), {}) | other.params for other in waiting]

        parameters = {name: _parameter(distribution) for name, distribution in search_space.items()}
        space = jlr.Space(parameters, when=_conditions(search_space, complete))
        aim = {
            f"objective {number}": "minimize" if direction == StudyDirection.MINIMIZE else "maximize"
            for number, direction in enumerate(study.directions)
        }
        limited = dict.fromkeys(
            name for other in finished if other.state == TrialState.COMPLETE for name in other.constraints
        )
        outcomes = [_outcomes(other, list(aim)) for other in finished]
        require = {f"constraint {name}": (None, 0.0) for name in limited}
        return jlr.suggest(
            [_run(other.params, search_space) for other in finished],
            {name: [outcome.get(name, math.nan) for outcome in outcomes] for name in (*aim, *require)},
            space,
            1,
            aim=aim,
            require=require,
            pending=[_run(params, search_space) for params in promised if params],
            key=jax.random.key(self._seed),
            sharpen=True,  # no prediction is reported, so weighing the scales would only cost time
        ).x[0]

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        self._promised.pop((study.study_name, trial.number), None)
        if self._constraints_func is None or state not in (TrialState.COMPLETE, TrialState.PRUNED):
            return
        constraints = [float(value) for value in self._constraints_func(trial)]
        if any(map(math.isnan, constraints)):
            raise ValueError(f"Expected no NaN among the constraints of trial {trial.number}; got {constraints}.")
        # This is where Optuna's own samplers put them, and where `Study.best_trials` looks.
        study._storage.set_trial_system_attr(trial._trial_id, "constraints", constraints)


def _parameter(distribution: Any) -> "jlr.Range | list[str]":
    """Choices are named by their positions, since they may be of any type, and have no order."""
    if isinstance(distribution, CategoricalDistribution):
        return [f"#{position}" for position in range(len(distribution.choices))]
    return jlr.Range(distribution.low, distribution.high, log=distribution.log, step=distribution.step)


def _external(distribution: BaseDistribution, value: Any) -> Any:
    is_choice = isinstance(distribution, CategoricalDistribution)
    return distribution.to_external_repr(float(value.removeprefix("#") if is_choice else value))


def _run(params: dict[str, Any], search_space: Distributions) -> dict[str, Any]:
    """A parameter that a trial never asked for counts as the middle of its range, or as a choice of its own."""
    run: dict[str, Any] = {}
    distribution: Any
    for name, distribution in search_space.items():
        if isinstance(distribution, CategoricalDistribution):
            is_listed = name in params and params[name] in distribution.choices
            run[name] = f"#{distribution.to_internal_repr(params[name]):.0f}" if is_listed else "unlisted"
        elif distribution.log:
            run[name] = params.get(name, math.sqrt(distribution.low * distribution.high))
        else:
            run[name] = params.get(name, (distribution.low + distribution.high) / 2)
    return run


def _outcomes(trial: FrozenTrial, objectives: list[str]) -> dict[str, float]:
    if trial.state != TrialState.COMPLETE:
        return {}
    constraints = {f"constraint {name}": value for name, value in trial.constraints.items()}
    return dict(zip(objectives, trial.values, strict=True)) | constraints


def _conditions(search_space: Distributions, complete: list[FrozenTrial]) -> dict[str, dict[str, list[str]]]:
    """For each parameter that some trials lack, a more common one whose choices tell those trials from the rest."""
    runs = [(trial.params, _run(trial.params, search_space)) for trial in complete]
    counts = {name: sum(name in params for params, _ in runs) for name in search_space}
    parents = [name for name, each in search_space.items() if isinstance(each, CategoricalDistribution)]
    found = {}
    for name in search_space:
        for parent in sorted(parents, key=lambda parent: counts[parent]):
            present = {run[parent] for params, run in runs if name in params}
            absent = {run[parent] for params, run in runs if name not in params}
            if 0 < counts[name] < counts[parent] and not present & (absent | {"unlisted"}):
                found[name] = {parent: [level for level in _parameter(search_space[parent]) if level not in absent]}  # type: ignore[union-attr]
    return found

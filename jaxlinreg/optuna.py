"""An Optuna sampler that calls `suggest`. It needs the `optuna` extra."""

import contextlib
import dataclasses
import math
import numbers
import os
import secrets
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

import jaxlinreg as jlr

__all__ = ["Sampler"]

Distributions = dict[str, BaseDistribution]
Run = dict[str, Any]
# Threads take turns, so that each trial knows of those before it.
_turn = threading.Lock()
# The process in which a sampler first ran JAX. A forked worker inherits this, but not JAX's threads.
_jax_process: int | None = None
# A trial's parameters reach the storage only as its objective asks for them, so they are all noted under this key.
_PROMISED = "jaxlinreg:promised"
# A number with more values than this is not looked at as the cause of another parameter's absence.
_MOST_BRANCHES = 64
_MOST_UNDECIDED = 16
# What a Space can hold. Floats hold every whole number up to the last.
_MOST_PARAMETERS = 256
_MOST_CHOICES = 10_000
_LARGEST_WHOLE = 2**53
_UNLISTED = "unlisted"


class Sampler(BaseSampler):
    """Chooses all of a trial's parameters together, from the study's history alone.

    Running trials count as pending, pruned ones by their intermediate values, and failed ones towards a chance of
    failure. A parameter that appears only at some values of a categorical or an integer one is learnt to be
    conditional. One that no trial has had yet is drawn at random, and so is one that a Space cannot hold.

    It computes on the CPU, which leaves a GPU to the objective.

    Args:
        seed: the same seed and the same history give the same trials.
        n_startup_trials: until this many have a result, pruned ones included, trials fill the space evenly.
        constraints_func: gives a finished trial's constraints, each of which is kept if it is at most zero. Those set
            by `Trial.set_constraint` count too.
        earlier: studies of other tasks, with the same parameters and objectives. They guide even the first trials.
            Their ranges and choices may differ from this study's.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        n_startup_trials: int = 10,
        constraints_func: Callable[[FrozenTrial], Sequence[float]] | None = None,
        earlier: Sequence[Study] = (),
    ) -> None:
        if not isinstance(earlier, Sequence) or not all(isinstance(study, Study) for study in earlier):
            raise TypeError(f"Expected earlier as a list of Optuna studies; got {earlier!r}.")
        self._earlier = [_Earlier.of(study) for study in earlier]
        self._seed = secrets.randbits(31) if seed is None else seed
        self._n_startup_trials = n_startup_trials
        self._constraints_func = constraints_func

    def reseed_rng(self) -> None:
        self._seed = secrets.randbits(31)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        # Until a trial has asked for its parameters, they are taken to be the earlier studies'.
        earlier = [other for own in self._earlier for other in own.trials]
        return _latest_distributions(_all_trials(study)) or _latest_distributions(earlier)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        if self._earlier:
            promised = study._storage.get_trial_system_attrs(trial._trial_id).get(_PROMISED, {})
            with contextlib.suppress(KeyError, ValueError):  # nothing was chosen, or nothing that this study offers
                value = param_distribution.to_internal_repr(promised[param_name])
                if param_distribution._contains(value):
                    return param_distribution.to_external_repr(value)
        seed = zlib.crc32(repr((self._seed, trial.number, param_name)).encode())
        return RandomSampler(seed).sample_independent(study, trial, param_name, param_distribution)

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        _refuse_a_forked_worker()
        with _turn, jlr.diagnostics.collecting(jlr.AssumptionWarning):
            others = [other for other in _all_trials(study) if other.number != trial.number]
            # A sampler that wraps this one may have fixed some parameters, and taken them out of the search space.
            fixed = getattr(study.sampler, "_fixed_params", {}) | trial.system_attrs.get("fixed_params", {})
            asked = _latest_distributions(others)
            known = {name: distribution for name, distribution in asked.items() if name in fixed}
            space = _SearchSpace.of(known | search_space, others, fixed)
            if not space.distributions.keys() & search_space.keys():
                return {}
            with _jax_on_cpu():
                params = space.params(self._next_run(study, trial, others, space))
            study._storage.set_trial_system_attr(trial._trial_id, _PROMISED, params)
        # Optuna fails a trial whose distribution differs from the search space's, as an earlier study's may. So what
        # was chosen from one of those is left to `sample_independent`, which is told the trial's own.
        guessed = {name for earlier in self._earlier for name in earlier.names} - asked.keys()
        return {name: value for name, value in params.items() if name in search_space and name not in guessed}

    def _next_run(self, study: Study, trial: FrozenTrial, others: list[FrozenTrial], space: "_SearchSpace") -> Run:
        aim = {
            f"objective {number}": "minimize" if direction == StudyDirection.MINIMIZE else "maximize"
            for number, direction in enumerate(study.directions)
        }
        finished = [other for other in others if other.state.is_finished() and other.params]
        outcomes = _outcomes(finished, aim)
        waiting = [other for other in others if other.state == TrialState.RUNNING]
        if sum(map(bool, outcomes)) < max(self._n_startup_trials, 1):
            waiting = finished + waiting
            finished, outcomes = [], []
        promised = [other.system_attrs.get(_PROMISED, {}) | other.params for other in waiting]
        require = {name: (None, 0.0) for outcome in outcomes for name in outcome if name not in aim}
        # Earlier trials that another process is still choosing will take the first picks of this same batch.
        undecided = sum(
            not params and other.number < trial.number for other, params in zip(waiting, promised, strict=True)
        )
        among = space.as_space()
        earlier = [own.as_task(space, aim) for own in self._earlier]
        return jlr.suggest(
            [space.run(other.params) for other in finished],
            {name: _labels(outcomes, name, aim.get(name)) for name in (*aim, *require)},
            among,
            min(1 + undecided % _MOST_UNDECIDED, len(among.grid())) if undecided else 1,
            aim=aim,
            require=require,
            pending=[space.run(params) for params in promised if params],
            earlier=earlier,
            key=jax.random.key(self._seed),
            sharpen=True if len(aim) == 1 else None,  # of one objective, only the best value counts
        ).x[-1]

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        if self._constraints_func is None or state not in (TrialState.COMPLETE, TrialState.PRUNED):
            return
        constraints = [float(value) for value in self._constraints_func(trial)]
        if any(map(math.isnan, constraints)):
            raise ValueError(f"Expected no NaN among the constraints of trial {trial.number}; got {constraints}.")
        # This is where Optuna's own samplers put them, and where `Study.best_trials` looks.
        study._storage.set_trial_system_attr(trial._trial_id, "constraints", constraints)


def _refuse_a_forked_worker() -> None:
    if _jax_process not in (None, os.getpid()):
        raise RuntimeError(
            "This worker was forked from a process that had run trials with the sampler, and JAX hangs after a fork. "
            'Start workers with spawn, as multiprocessing.get_context("spawn") does.'
        )


def _jax_on_cpu() -> contextlib.AbstractContextManager[None]:
    """Make the CPU this thread's device. At its first array on a GPU, JAX would take three quarters of its memory."""
    global _jax_process
    _jax_process = os.getpid()
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):  # the user has ruled the CPU out
        return contextlib.nullcontext()
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def _all_trials(study: Study) -> list[FrozenTrial]:
    """HyperbandPruner passes a study that shows one bracket's trials, and every bracket would repeat the others."""
    return study._storage.get_all_trials(study._study_id, deepcopy=False)


def _latest_distributions(trials: list[FrozenTrial]) -> Distributions:
    latest: Distributions = {}
    for trial in trials:
        latest |= trial.distributions
    names = [name for name, each in latest.items() if not each.single() and _can_be_modelled(each)]
    return {name: latest[name] for name in sorted(names[:_MOST_PARAMETERS])}


def _can_be_modelled(distribution: BaseDistribution) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices) <= _MOST_CHOICES
    low, high = _numeric(distribution).low, _numeric(distribution).high
    return max(-low, high) <= _LARGEST_WHOLE if isinstance(distribution, IntDistribution) else math.isfinite(high - low)


def _labels(outcomes: list[dict[str, float]], name: str, aim: str | None) -> np.ndarray:
    """An objective's values, or with no aim a constraint's. Those that are infinitely good become plainly good."""
    # To Optuna, a constraint that a trial did not give is kept.
    values = np.array([outcome.get(name, -math.inf) if outcome else math.nan for outcome in outcomes], float)
    sign = -1 if aim == "maximize" else 1
    finite = sign * values[np.isfinite(values)]
    if aim is None:
        best = -(np.median(np.abs(finite)) or 1) if len(finite) else -1
    else:
        best = finite.min() - (np.median(finite) - finite.min() or 1) if len(finite) else 0
    return np.where(sign * values == -math.inf, sign * best, values)


def _outcomes(finished: list[FrozenTrial], aim: dict[str, str]) -> list[dict[str, float]]:
    """Each trial's objectives and constraints by name, or nothing for one that failed."""
    complete = [trial for trial in finished if trial.state == TrialState.COMPLETE]
    outcomes = []
    for trial in finished:
        values = trial.values if trial.state == TrialState.COMPLETE else []
        if trial.state == TrialState.PRUNED and trial.last_step is not None:
            values = [_final_value(trial, trial.last_step, complete, aim["objective 0"])]
        constraints = {f"constraint {name}": value for name, value in trial.constraints.items()}
        is_known = values and not math.isnan(values[0])
        outcomes.append(dict(zip(aim, values, strict=True)) | constraints if is_known else {})
    return outcomes


def _final_value(pruned: FrozenTrial, step: int, complete: list[FrozenTrial], aim: str) -> float:
    """Its last value, moved as far as complete trials moved after that step. It never beats the best of them."""
    moves = [trial.values[0] - trial.intermediate_values.get(step, math.nan) for trial in complete]
    value = pruned.intermediate_values[step] + np.median(list(filter(math.isfinite, moves)) or [0])
    finals = [trial.values[0] for trial in complete] or [value]
    return float(np.maximum(value, min(finals)) if aim == "minimize" else np.minimum(value, max(finals)))


@dataclasses.dataclass(frozen=True)
class _SearchSpace:
    """A study's parameters as those of a Space, whose names and choices are positions, since Optuna's may be anything.

    `conditions` holds, for each parameter that some trials lack, its parent and the values at which it applies.
    """

    distributions: Distributions
    conditions: dict[str, tuple[str, list[object]]]
    fixed: Run

    @classmethod
    def of(cls, distributions: Distributions, trials: list[FrozenTrial], fixed: Run) -> "_SearchSpace":
        # A trial that failed may have stopped before it asked for all its parameters.
        asked = [trial.params for trial in trials if trial.state in (TrialState.COMPLETE, TrialState.PRUNED)]
        conditions, kept = {}, {}
        for name, distribution in distributions.items():
            is_present = [name in params for params in asked]
            condition = _condition(name, distributions, asked) if any(is_present) and not all(is_present) else None
            since_first = is_present[is_present.index(True) :] if any(is_present) else [True]
            is_dropped = not since_first[-1] and since_first == sorted(since_first, reverse=True)
            if condition is not None:
                conditions[name] = condition
            if condition is not None or not is_dropped:
                kept[name] = distribution
        return cls(kept, {name: own for name, own in conditions.items() if own[0] in kept}, fixed)

    @property
    def aliases(self) -> dict[str, str]:
        return {name: f"p{position}" for position, name in enumerate(self.distributions)}

    def as_space(self) -> "jlr.Space":
        aliases = self.aliases
        parameters = {aliases[name]: _parameter(each) for name, each in self.distributions.items()}
        when = {aliases[name]: {aliases[parent]: values} for name, (parent, values) in self.conditions.items()}
        where, forbid = [], []
        for name in self.fixed.keys() & aliases.keys():
            distribution, alias = self.distributions[name], aliases[name]
            value = _value(distribution, self.fixed[name])
            if isinstance(value, str) and value != _UNLISTED:
                forbid.append({alias: [other for other in _branches(distribution) if other != value]})
            elif not isinstance(value, str) and distribution._contains(value):
                where.append(f"{alias} = {float(value)!r}")
        return jlr.Space(parameters, where=sorted(where), forbid=forbid, when=when)

    def run(self, params: Run) -> Run:
        """A parameter that a trial never asked for counts as the middle of its range, or as a choice of its own."""
        return {alias: _placed(self.distributions[name], name, params) for name, alias in self.aliases.items()}

    def params(self, run: Run) -> Run:
        present = {name: str(run[alias]) for name, alias in self.aliases.items() if alias in run}
        return {
            name: self.distributions[name].to_external_repr(float(own.lstrip("#"))) for name, own in present.items()
        }


@dataclasses.dataclass(frozen=True)
class _Earlier:
    """The finished trials of another study."""

    name: str
    directions: list[StudyDirection]
    trials: list[FrozenTrial]

    @classmethod
    def of(cls, study: Study) -> "_Earlier":
        trials = [trial for trial in study.trials if trial.state.is_finished() and trial.params]
        if not trials:
            raise ValueError(f"The earlier study {study.study_name!r} has no finished trial. Leave it out.")
        return cls(study.study_name, list(study.directions), trials)

    @property
    def names(self) -> set[str]:
        return {name for trial in self.trials for name in trial.params}

    def as_task(self, space: _SearchSpace, aim: dict[str, str]) -> tuple[list[Run], dict[str, np.ndarray]]:
        """Its labels are turned so that what was good there is good here."""
        if len(self.directions) != len(aim):
            raise ValueError(f"The earlier study {self.name!r} has {len(self.directions)} objectives, not {len(aim)}.")
        names = self.names
        if lacking := [name for name in space.distributions if name not in names and name not in space.conditions]:
            raise ValueError(f"The earlier study {self.name!r} lacks the parameters {lacking}. It has {sorted(names)}.")
        own_aim = dict(zip(aim, (direction.name.lower() for direction in self.directions), strict=True))
        outcomes = _outcomes(self.trials, own_aim)
        labels = {name: _labels(outcomes, name, own) * (1 if own == aim[name] else -1) for name, own in own_aim.items()}
        return [space.run(trial.params) for trial in self.trials], labels


def _numeric(distribution: BaseDistribution) -> FloatDistribution | IntDistribution:
    return cast(FloatDistribution | IntDistribution, distribution)


def _parameter(distribution: BaseDistribution) -> "jlr.Range | list[str]":
    if isinstance(distribution, CategoricalDistribution):
        return [f"#{position}" for position in range(len(distribution.choices))]
    numeric = _numeric(distribution)
    return jlr.Range(numeric.low, numeric.high, log=numeric.log, step=numeric.step)


def _value(distribution: BaseDistribution, value: Any) -> float | str:
    if not isinstance(distribution, CategoricalDistribution):
        return value
    try:
        return f"#{distribution.to_internal_repr(value):.0f}"
    except ValueError:
        return _UNLISTED


def _placed(distribution: BaseDistribution, name: str, params: Run) -> float | str:
    """Find a trial's place in a distribution, which in an earlier study may have been another."""
    if name not in params:
        return _middle(distribution)
    if isinstance(distribution, CategoricalDistribution):
        return _value(distribution, params[name])
    if not isinstance(params[name], numbers.Real) or not math.isfinite(params[name]):  # a choice such as None or "auto"
        return _middle(distribution)
    if _numeric(distribution).log and params[name] <= 0:
        return _numeric(distribution).low
    return params[name]


def _middle(distribution: BaseDistribution) -> float | str:
    if isinstance(distribution, CategoricalDistribution):
        return _UNLISTED
    numeric = _numeric(distribution)
    return math.sqrt(numeric.low * numeric.high) if numeric.log else (numeric.low + numeric.high) / 2


def _branches(distribution: BaseDistribution) -> Sequence[object]:
    """The values of a parameter that others may depend on."""
    if isinstance(distribution, IntDistribution):
        values = range(distribution.low, distribution.high + 1, distribution.step)
        return values if len(values) <= _MOST_BRANCHES else ()
    return cast(list[str], _parameter(distribution)) if isinstance(distribution, CategoricalDistribution) else ()


def _condition(name: str, distributions: Distributions, asked: list[Run]) -> tuple[str, list[object]] | None:
    """A more common parameter whose values tell the trials that have this one from the rest, with the fewest values."""
    having = [params for params in asked if name in params]
    for parent in sorted(distributions, key=lambda parent: len(_branches(distributions[parent]))):
        distribution = distributions[parent]
        lacking = [params for params in asked if parent in params and name not in params]
        if not (lacking and _branches(distribution) and all(parent in params for params in having)):
            continue
        present, absent = ({_value(distribution, params[parent]) for params in own} for own in (having, lacking))
        values = [value for value in _branches(distribution) if value not in absent]
        if values and not present & absent:
            return parent, values
    return None

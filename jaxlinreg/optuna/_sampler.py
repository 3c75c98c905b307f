"""Choose each trial of an Optuna study by calling `suggest` on the study's history.

Optuna asks a sampler in two ways. `sample_relative` chooses together all the parameters that past trials have shown
to exist, and `sample_independent` is then asked for each of the others. The sampler keeps no model between trials, so
threads and processes can share a study through its storage.

`suggest` has its own words. A *run* is a trial's parameters as a point of a `Space`, an *aim* is an objective's
direction, and `require` takes the constraints. A run is *pending* if it has no result yet. *Earlier* always refers
to other studies, of related problems, whereas this study's own trials are its *history*.
"""

import contextlib
import math
import os
import secrets
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

import jaxlinreg as jlr

from ._belief import fit_belief
from ._history import EarlierStudy, aims_of, labels_of, outcomes_of
from ._search_space import Distributions, Params, Run, SearchSpace, latest_distributions

# A trial's parameters reach the storage only as its objective asks for them. So all the values that were chosen for it
# are also written at once to the system attribute with this key, where other workers can see them.
_CHOSEN_PARAMS_KEY = "jaxlinreg:promised"
# Processes that choose trials at the same time each compute the same batch of picks, and take a different one. One
# call of `suggest` makes at most this many picks of that batch, which are then pending in the next call.
_MAX_PICKS_PER_CALL = 256

# Threads choose one at a time, so that each trial knows of those before it.
_choosing = threading.Lock()
# This is the id of the process in which a sampler ran JAX. A forked worker inherits it, but not JAX's threads.
_jax_process: int | None = None


class Sampler(BaseSampler):
    """An Optuna sampler that chooses all of a trial's parameters together, from the study's history.

    Running trials count as pending. A pruned trial's result is estimated from its intermediate values, and failed
    trials inform a model of the chance of failure. A parameter that appears only at some values of a categorical or
    integer parameter is inferred to be conditional on it. A parameter is drawn at random if no trial has had it yet, or
    if a Space cannot hold it, as with more than 10,000 choices.

    The sampler writes to the study's storage: each trial's chosen parameters, and the results of `constraints_func`,
    go in its system attributes. For this it uses Optuna's private API, such as `study._storage`.

    It computes on the CPU, unless JAX's `jax_platforms` excludes that, which leaves a GPU to the objective. It silences
    AssumptionWarning. It raises RuntimeError in a worker forked from a process that has used it, since JAX would hang.

    Args:
        seed: the same seed and the same history give the same trials. Optuna replaces the seed if `n_jobs` is not 1.
        n_startup_trials: trials are space-filling until this many have a result, pruned ones included.
        constraints_func: gives a finished trial's constraints, each of which is satisfied if it is at most zero. Those
            set by `Trial.set_constraint` count too.
        earlier: studies of related problems, with the same parameters and objectives. They guide even the first trials.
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
        self._earlier = [EarlierStudy.of(study) for study in earlier]
        self._seed = secrets.randbits(31) if seed is None else seed
        self._n_startup_trials = n_startup_trials
        self._constraints_func = constraints_func

    @staticmethod
    def belief(study: Study) -> "jlr.Process | jlr.Separate":
        """Fit a belief (a posterior) about a study's objective, for `predict`, `summary` and the plots.

        It predicts the objective's own values, whatever the direction. It takes the parameters by name and in their own
        units, as `trial.params`, a list of such dicts or a data frame. A parameter that some trials lack may be left
        out, and then counts as the middle of its range, or as the choice None.

        It is fitted to the complete trials, whether or not they satisfy the constraints. Values that are infinite or
        look like penalties, such as 1e30, are left out with a warning that names their trials.

        Args:
            study: a study that any sampler ran. With several objectives the belief is a Separate, whose outputs have
                the study's `metric_names`, or else the names "objective 0", "objective 1" and so on.
        """
        if not isinstance(study, Study):
            raise TypeError(f"Expected an Optuna study; got {type(study).__name__}.")
        objectives = study.metric_names or list(aims_of(study.directions))
        if len(set(objectives)) < len(objectives):
            raise ValueError(f"Expected a different name for each objective; the metric_names are {objectives}.")
        _refuse_a_forked_worker()
        with _jax_on_cpu():
            return fit_belief(_all_trials(study), objectives)

    def reseed_rng(self) -> None:
        """Replace the seed by a random one. Optuna calls this when it runs trials in several threads."""
        self._seed = secrets.randbits(31)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        """Return the parameters that `sample_relative` is to choose, each with its latest distribution."""
        distributions = latest_distributions(_all_trials(study))
        if distributions:
            return distributions
        # Until a trial has asked for its parameters, they are taken to be the earlier studies'.
        return latest_distributions([past for earlier in self._earlier for past in earlier.trials])

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Return a value for a parameter that `sample_relative` did not give, which is usually a random one."""
        if self._earlier:
            # `sample_relative` may have chosen this parameter from an earlier study's distribution, and stored the
            # value without returning it. That value is used if this study's distribution contains it.
            chosen_params = study._storage.get_trial_system_attrs(trial._trial_id).get(_CHOSEN_PARAMS_KEY, {})
            with contextlib.suppress(KeyError, ValueError):  # No value was chosen, or it is not among the choices.
                value = param_distribution.to_internal_repr(chosen_params[param_name])
                if param_distribution._contains(value):
                    return param_distribution.to_external_repr(value)
        seed = zlib.crc32(repr((self._seed, trial.number, param_name)).encode())
        return RandomSampler(seed).sample_independent(study, trial, param_name, param_distribution)

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        """Choose the parameters in `search_space` together, and record them in the storage for other workers to see."""
        _refuse_a_forked_worker()
        with _choosing, jlr.diagnostics.collecting(jlr.AssumptionWarning):
            history = [past for past in _all_trials(study) if past.number != trial.number]
            study_distributions = latest_distributions(history)
            # An enqueued trial, or a sampler that wraps this one, may fix some parameters. Such a sampler also takes
            # them out of the search space, but the model needs them.
            fixed = getattr(study.sampler, "_fixed_params", {}) | trial.system_attrs.get("fixed_params", {})
            fixed_distributions = {name: study_distributions[name] for name in study_distributions if name in fixed}
            space = SearchSpace.of(fixed_distributions | search_space, history, fixed)
            if space.distributions.keys().isdisjoint(search_space):
                return {}
            with _jax_on_cpu():
                params = space.to_params(self._suggest_run(study, trial, history, space))
            study._storage.set_trial_system_attr(trial._trial_id, _CHOSEN_PARAMS_KEY, params)
        # Optuna fails a trial whose distribution differs from the search space's, as an earlier study's may. So a
        # parameter known only from earlier studies is left to `sample_independent`, which gets the real distribution.
        known_only_from_earlier = {
            name for earlier in self._earlier for name in earlier.param_names
        } - study_distributions.keys()
        return {
            name: value
            for name, value in params.items()
            if name in search_space and name not in known_only_from_earlier
        }

    def _suggest_run(self, study: Study, trial: FrozenTrial, history: list[FrozenTrial], space: SearchSpace) -> Run:
        """Return the run that `suggest` picks for a trial. `history` holds all the study's other trials."""
        aims = aims_of(study.directions)
        finished = [past for past in history if past.state.is_finished() and past.params]
        pending = [past for past in history if past.state == TrialState.RUNNING]
        outcomes = outcomes_of(finished, aims)
        # An outcome maps outputs to their values, and is empty if the trial gave no result.
        n_results = sum(1 for outcome in outcomes if outcome)
        if n_results < max(self._n_startup_trials, 1):
            # This is a start-up trial. With no labels, `suggest` picks a space-filling run, away from pending ones.
            pending = finished + pending
            finished, outcomes = [], []
        # Each output that is not an objective is a constraint, with no lower bound and an upper bound of zero.
        requirements = {name: (None, 0.0) for outcome in outcomes for name in outcome if name not in aims}

        # A pending trial with no parameters is still being chosen by another process, from this same history. Such
        # undecided trials with lower numbers take the first picks of a batch, and this trial takes the last pick.
        pending_params: list[Params] = []
        n_undecided = 0
        for past in pending:
            params = past.system_attrs.get(_CHOSEN_PARAMS_KEY, {}) | past.params
            if params:
                pending_params.append(params)
            elif past.number < trial.number:
                n_undecided += 1

        candidates = space.as_space()
        earlier_tasks = [earlier.as_task(space, aims) for earlier in self._earlier]
        # The grid lists every run of a small discrete space, which must not be asked for more runs than it has.
        picks_per_call = min(_MAX_PICKS_PER_CALL, len(candidates.grid())) if n_undecided else 1
        n_picks = n_undecided + 1
        for n_picked in range(0, n_picks, picks_per_call):
            suggestion = jlr.suggest(
                [space.to_run(past.params) for past in finished],
                {name: labels_of(outcomes, name, aims.get(name)) for name in (*aims, *requirements)},
                candidates,
                min(picks_per_call, n_picks - n_picked),
                aim=aims,
                require=requirements,
                pending=[space.to_run(params) for params in pending_params],
                earlier=earlier_tasks,
                key=jax.random.key(self._seed),
                # With one objective only the best value matters, so model the logarithm of each value's shortfall from
                # the best. With several, None lets the marginal likelihood decide whether to.
                sharpen=True if len(aims) == 1 else None,
            )
            pending_params += map(space.to_params, suggestion.x)
        return suggestion.x[-1]

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        """Store what `constraints_func` gives for a trial that is complete or pruned."""
        if self._constraints_func is None or state not in (TrialState.COMPLETE, TrialState.PRUNED):
            return
        constraints = [float(value) for value in self._constraints_func(trial)]
        if any(map(math.isnan, constraints)):
            raise ValueError(f"Expected no NaN among the constraints of trial {trial.number}; got {constraints}.")
        # This is where Optuna's own samplers put them, and where `Study.best_trials` looks.
        study._storage.set_trial_system_attr(trial._trial_id, "constraints", constraints)


def _refuse_a_forked_worker() -> None:
    """Raise if this process was forked from one in which a sampler had run JAX."""
    if _jax_process not in (None, os.getpid()):
        raise RuntimeError(
            "This worker was forked from a process that had run trials with the sampler, and JAX hangs after a fork. "
            'Start workers with spawn, as multiprocessing.get_context("spawn") does.'
        )


def _jax_on_cpu() -> contextlib.AbstractContextManager[None]:
    """Return a context in which the CPU is this thread's default device, and record that this process runs JAX.

    At its first array on a GPU, JAX would take three quarters of the GPU's memory.
    """
    global _jax_process
    _jax_process = os.getpid()
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):  # The user has ruled the CPU out.
        return contextlib.nullcontext()
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def _all_trials(study: Study) -> list[FrozenTrial]:
    """Return all of a study's trials, straight from its storage.

    HyperbandPruner passes a study that shows only one bracket's trials, with which each bracket would repeat the
    others' trials.
    """
    return study._storage.get_all_trials(study._study_id, deepcopy=False)

"""Step 2 of `suggest` tunes the surrogate models of the past runs.

Each output has a model. If some runs failed, a further model says where runs fail, and if several of an output's labels
equal a bound of its *requirement* (from `require=`), a further model says where that requirement is violated. This
step also finds the runs that could be the *incumbent*, which is the best run so far.

A label is *outstanding* if it is far better than all the rest, and a *slip* if it looks mistyped (see doubtful.py).
*Earlier tasks* are related data sets, from `earlier=`. An output's *aim* is "maximize", "minimize" or a value to hit,
and a goal with some aim is a *search*. A run is *usable* if the model can use its inputs. A usable run is *labelled* if
it did not fail, and *feasible* if it has a label for every aim and is known to satisfy every requirement.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from .._fit.constants import FAILURE_PRIOR, Hyperprior
from .._fit.doubtful import upper_cap, without_slips
from .._fit.labels import OutputLabels
from .._fit.tuned_model import ModelSettings, TunedModel, fit_hyperparameters, tune_output
from .._runtime.errors import AssumptionWarning, collecting
from ..criteria import AOptimal, Coverage, DOptimal, IOptimal, Variance
from ..criteria._core import innermost
from ..kernels._tasks import TaskMeans
from .arguments import SuggestProblem
from .decisions import settings_for_search
from .earlier import fit_task_means, ranked_by_goal
from .goal import Goal
from .strategy import Strategy

# These criteria never look for a high or a low label.
_CRITERIA_THAT_ONLY_LEARN = Variance, DOptimal, AOptimal, IOptimal, Coverage


class Surrogates(NamedTuple):
    """The tuned models of the past runs. None is conditioned yet.

    Attributes:
        settings: the settings that they share.
        output_models: a model for each output.
        violation_models: by output, where several labels equal a required bound, a model that is positive where the
            requirement is violated.
        failure_model: a model that is about 1 where runs fail and 0 elsewhere, if some failed and some did not.
        earlier_means: for each output, what earlier tasks predict of it, or None.
        possible_incumbent_rows: the positions of the past runs that might be the best.
        remarks: what the caller should know about how the labels were treated.
    """

    settings: ModelSettings
    output_models: tuple[TunedModel, ...]
    violation_models: dict[int, TunedModel]
    failure_model: TunedModel | None
    earlier_means: tuple[TaskMeans | None, ...]
    possible_incumbent_rows: np.ndarray
    remarks: tuple[str, ...]


class _OutputSurrogates(NamedTuple):
    """One output's part of the `Surrogates`."""

    model: TunedModel
    violation_model: TunedModel | None
    earlier_means: TaskMeans | None
    remarks: tuple[str, ...]


def tune_surrogates(problem: SuggestProblem, strategy: Strategy, settings: ModelSettings) -> Surrogates:
    """Tune every model that the acquisition function will need, on the usable runs."""
    goal, columns = problem.goal, problem.labels.columns
    is_outstanding = goal.mark_outstanding_runs(problem.x, columns, problem.is_feasible)
    possible_incumbent_rows = _possible_incumbents(problem, is_outstanding)
    pareto_rows = goal.pareto_rows(columns, problem.is_feasible)
    parts = [
        _tune_for_output(problem, strategy, settings, output, labels, pareto_rows, is_outstanding)
        for output, labels in enumerate(problem.labels.by_output())
    ]

    remarks = []
    if count := problem.n_coded_failures:
        remarks.append(f"{count:,} of the labels are codes or penalties, so those runs count as failed.")
    remarks += [remark for part in parts for remark in part.remarks]
    failure_model = None
    if problem.is_failed.any() and problem.is_labelled.any():
        rows = problem.is_usable
        failure_model = _tune_auxiliary_model(settings, problem.x[rows], problem.is_failed[rows], FAILURE_PRIOR)
        remarks.append(
            f"{problem.is_failed.sum():,} of the runs failed, so each pick is weighted by its chance of not failing."
        )

    earlier_means = [part.earlier_means for part in parts]
    if strategy.criterion == "guided":
        # The earlier tasks guide the picks until there are more labels. Their runs get one label each, which is higher
        # the better the run serves the whole goal, and its predictions take the place of those of one output.
        ranked_tasks = ranked_by_goal(goal, problem.earlier_tasks)
        earlier_means[goal.first_output] = fit_task_means(ranked_tasks, output=0, settings=settings, sign=1)
    return Surrogates(
        settings=settings,
        output_models=tuple(part.model for part in parts),
        violation_models={
            output: part.violation_model for output, part in enumerate(parts) if part.violation_model is not None
        },
        failure_model=failure_model,
        earlier_means=tuple(earlier_means),
        possible_incumbent_rows=possible_incumbent_rows,
        remarks=tuple(remarks),
    )


def _tune_for_output(
    problem: SuggestProblem,
    strategy: Strategy,
    settings: ModelSettings,
    output: int,
    labels: OutputLabels,
    pareto_rows: np.ndarray,
    is_outstanding: np.ndarray,
) -> _OutputSurrogates:
    """Apply the policy on doubtful values to one output's labels, and tune its models.

    If a search has an aim or a requirement for the output, very bad labels are capped, but never those of
    `pareto_rows`, the runs on the Pareto front. Otherwise slips are left out, unless the caller's criterion may be
    seeking them. If no run is labelled, the model is the prior. `is_outstanding` marks runs, (n,).
    """
    x, goal = problem.x, problem.goal
    # The sign is 1 if a higher label is better, −1 if a lower one is, and otherwise 0.
    earlier_means = fit_task_means(problem.earlier_tasks, output, settings, goal.sign(output))
    output_settings = dataclasses.replace(settings, earlier_means=earlier_means)
    if not problem.is_labelled.any():
        prior = fit_hyperparameters(output_settings, x[:0], labels=np.zeros((0, 1)), known_noise=np.zeros(0))
        return _OutputSurrogates(prior, violation_model=None, earlier_means=earlier_means, remarks=())
    rows = np.flatnonzero(np.isfinite(labels.columns[:, 0]) & problem.is_labelled)
    if len(rows) == 0:
        raise ValueError(f"Expected at least one label for each output; {labels.name or output!r} has none.")

    remarks: tuple[str, ...] = ()
    if output in goal.searched_outputs:
        capped = _cap_bad_labels(goal, output, labels, rows, pareto_rows)
        remarks = _remarks_on_caps(labels.columns[:, 0], capped, rows)
        labels = labels._replace(columns=capped[:, None])
        # This suits the hyperprior and the bounds on the labels' warp to the aim.
        output_settings = settings_for_search(output_settings, strategy, goal.aims.get(output), capped[rows])
    elif not _may_seek_extremes(problem):
        rows = without_slips(x, labels, rows, settings.preprocessing.schema.categories)
    # The marginal likelihood might take an outstanding label for noise, so the model is made to pass through it.
    is_noiseless = is_outstanding & ~labels.has_known_noise & (output in goal.aims)
    model = tune_output(output_settings, x, labels, rows, is_noiseless)
    violation_model = None
    if output in goal.required:
        violation_model = _tune_violation_model(settings, x[rows], labels.columns[rows, 0], goal.required[output])
    return _OutputSurrogates(model, violation_model, earlier_means, remarks)


def _may_seek_extremes(problem: SuggestProblem) -> bool:
    """Say whether the caller gave a criterion that might seek the very labels that look mistyped."""
    criterion = problem.callers_criterion  # `innermost` strips it of wrappers, such as `Constrained`.
    return criterion is not None and not isinstance(innermost(criterion), _CRITERIA_THAT_ONLY_LEARN)


def _cap_bad_labels(
    goal: Goal, output: int, labels: OutputLabels, rows: np.ndarray, pareto_rows: np.ndarray
) -> np.ndarray:
    """Return an output's labels, (n,), with those that are very bad among the `rows` capped.

    The caps lie beyond all these values: any aimed value, the required bounds, the labels whose noise is known, and
    the labels of the runs on the Pareto front.
    """
    values = labels.columns[:, 0].astype(float)
    aim = goal.aims.get(output)
    hits_a_number = isinstance(aim, float)
    bounds = goal.required.get(output, (-np.inf, np.inf))
    protected = np.concatenate(
        [values[pareto_rows], values[labels.has_known_noise], bounds, [aim] if hits_a_number else []]
    )
    protected = protected[np.isfinite(protected)]
    high_is_bad = hits_a_number or aim == "minimize" or (aim is None and np.isfinite(bounds[1]))
    low_is_bad = hits_a_number or aim == "maximize" or (aim is None and np.isfinite(bounds[0]))
    # `upper_cap` returns a cap above its second argument, or infinity if no label is very high.
    high = upper_cap(values[rows], protected.max(initial=-np.inf)) if high_is_bad else np.inf
    low = -upper_cap(-values[rows], -protected.min(initial=np.inf)) if low_is_bad else -np.inf
    return values.clip(low, high)


def _remarks_on_caps(labels: np.ndarray, capped: np.ndarray, rows: np.ndarray) -> tuple[str, ...]:
    """Return a remark that names those of the rows whose labels were capped, if there are any."""
    changed = rows[capped[rows] != labels[rows]]
    if len(changed) == 0:
        return ()
    remark = (
        f"The labels of rows {changed[:20].tolist()}, {len(changed):,} in all, are so much worse than the "
        f"rest that they count as {capped[changed[0]]:.6g}."
    )
    return (remark,)


def _tune_violation_model(
    settings: ModelSettings, x: np.ndarray, labels: np.ndarray, bounds: tuple[float, float]
) -> TunedModel | None:
    """Return a model of whether a label is outside the bounds, or None unless several labels lie exactly on one.

    A label exactly on a bound, such as a count of zero, satisfies the requirement. But the output's own model would
    give such a run only a 50% chance of satisfying it.
    """
    excess = np.maximum(bounds[0] - labels, labels - bounds[1]).astype(float)
    if np.count_nonzero(excess == 0) < 2:
        return None
    # The model's labels are from −1 to −0.5 within the bounds, and from 0.5 to 1 outside them.
    sides = np.where(excess > 0, 0.5, -0.5)
    return _tune_auxiliary_model(settings, x, sides + excess / (2 * np.abs(excess).max() or 1), Hyperprior())


def _tune_auxiliary_model(settings: ModelSettings, x: np.ndarray, labels: np.ndarray, prior: Hyperprior) -> TunedModel:
    """Tune a default model, without warnings, on labels that step up by about 1 where something goes wrong."""
    settings = dataclasses.replace(settings, model="smooth", prior=prior)
    with collecting(AssumptionWarning):  # The collected warnings are dropped.
        return fit_hyperparameters(settings, x, labels[:, None], known_noise=np.zeros(len(x)))


def _possible_incumbents(problem: SuggestProblem, is_outstanding: np.ndarray) -> np.ndarray:
    """Return the positions of the runs that might be the best, among those that the caller could adopt.

    A run is adoptable if it is feasible and reliable, and could be chosen again from the domain (the pool or the
    Space). If some adoptable runs are outstanding, only those count. `best_rows` keeps the best if they are too many.
    """
    is_adoptable = problem.is_feasible & problem.domain.contains_past_runs(problem.x)
    is_adoptable &= _mark_reliable_runs(problem.x, problem.is_failed)
    if (is_adoptable & is_outstanding).any():
        is_adoptable &= is_outstanding
    return problem.goal.best_rows(problem.labels.columns, is_adoptable)


def _mark_reliable_runs(x: np.ndarray, is_failed: np.ndarray) -> np.ndarray:
    """Mark the runs that did not fail, and whose inputs failed in no more than half of their repeats."""
    if not is_failed.any():
        return ~is_failed
    # Runs with equal inputs form a group. NaN is replaced so that missing inputs count as equal.
    _, groups = np.unique(np.nan_to_num(x, nan=np.inf), axis=0, return_inverse=True)
    groups = groups.ravel()
    mostly_works = 2 * np.bincount(groups, is_failed) <= np.bincount(groups)
    return ~is_failed & mostly_works[groups]

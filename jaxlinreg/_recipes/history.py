"""What the past runs say: a model of each output, of failures and of broken limits, and the runs to beat."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from .._runtime.errors import AssumptionWarning, collecting
from .draft import Recipe
from .earlier import Task, means_of
from .goal import Goal
from .labels import Labels
from .modelling import conditioned, in_one_precision, modelled
from .output import Output
from .smooth import Hyperprior
from .strategy import Strategy, search_scale
from .wild import drowning

# A stray failure is its model's noise, and a region of them its signal.
_FAILURES = Hyperprior(noise=(-1.0, 1.0))


class History(NamedTuple):
    """`failures` is about 1 for a run that fails, and `breaches` are as in a Choice.

    `is_sound` marks the runs that could be adopted, as far as their labels and their repeats go.
    """

    outputs: tuple[Output, ...]
    failures: Output | None
    breaches: dict[int, Output]
    is_sound: np.ndarray
    remarks: tuple[str, ...]


def failed_runs(goal: Goal, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Which runs gave no result, and which others of a search gave a penalty that no model could hold."""
    is_failed = goal.failed(labels.columns)
    is_penalised = np.zeros(len(is_failed), bool)
    for output in {*goal.aims, *goal.limits} if goal.aims else ():
        rows = np.flatnonzero(np.isfinite(labels.columns[:, output]) & ~is_failed)
        is_penalised[rows] |= drowning(labels.columns[rows, output]) & _is_bad(
            goal, output, labels.columns[rows, output]
        )
    return is_failed, is_penalised


def _is_bad(goal: Goal, output: int, labels: np.ndarray) -> np.ndarray:
    """Whether each label is worse than the best one, or breaks its limit."""
    if output in goal.aims:
        worth = goal.worth(output, labels.astype(float))
        return worth < worth.max(initial=-np.inf)
    low, high = goal.limits.get(output, (-np.inf, np.inf))
    return (labels < low) | (labels > high)


def history_of(
    recipe: Recipe, strategy: Strategy, goal: Goal, x: np.ndarray, labels: Labels, earlier: list[Task]
) -> History:
    is_failed, is_penalised = failed_runs(goal, labels)
    has_label = ~is_failed & ~is_penalised
    is_wild = np.zeros(len(x), bool)
    outputs = []
    breaches = {}
    guides = []
    for number, series in enumerate(labels.by_output()):
        rows = np.flatnonzero(np.isfinite(series.columns[:, 0]) & has_label)
        guides.append(means_of(earlier, number, recipe, goal.sign(number)))
        own = dataclasses.replace(recipe, earlier=guides[-1])
        if not has_label.any():
            outputs.append(conditioned(own, x[:0], np.zeros((0, 1)), np.zeros(0)))
            continue
        if len(rows) == 0:
            raise ValueError(f"Expected at least one label for each output; {series.name or number!r} has none.")
        matters = bool(goal.aims) and (number in goal.aims or number in goal.limits)
        shaping = functools.partial(search_scale, strategy, goal.aims.get(number), recipe.survey) if matters else None
        output, wild = modelled(dataclasses.replace(own, shaping=shaping), x, series, rows, goal.sign(number))
        outputs.append(output)
        if matters:
            is_wild[wild] = True
            is_penalised[wild] |= _is_bad(goal, number, series.columns[rows, 0])[rows.searchsorted(wild)]
        kept = np.setdiff1d(rows, wild)
        if number in goal.limits and (breach := _breach(recipe, x[kept], series.columns[kept, 0], goal.limits[number])):
            breaches[number] = breach
    is_failed |= is_penalised
    failures = [_side_model(recipe, x, is_failed, _FAILURES)] if is_failed.any() and has_label.any() else []
    models = [own.calibrated() for own in in_one_precision([*outputs, *breaches.values(), *failures], recipe)]
    outputs = [output.guided_by(guide) for output, guide in zip(models, guides, strict=False)]
    breaches = dict(zip(breaches, models[len(outputs) :], strict=False))
    is_sound = ~is_wild & _mostly_work(x, is_failed)
    return History(
        tuple(outputs), models[-1] if failures else None, breaches, is_sound, _remarks(is_failed, is_penalised)
    )


def _side_model(recipe: Recipe, x: np.ndarray, labels: np.ndarray, prior: Hyperprior) -> Output:
    """Of labels that step by about 1 where something goes wrong."""
    own = dataclasses.replace(recipe, model="smooth", prior=prior)
    with collecting(AssumptionWarning):
        return conditioned(own, x, labels[:, None], np.zeros(len(x)))


def _breach(recipe: Recipe, x: np.ndarray, labels: np.ndarray, limit: tuple[float, float]) -> Output | None:
    """Labels that pile up on a limit, as counts of zero do, keep it. Their own model gives each an even chance."""
    excess = np.maximum(limit[0] - labels, labels - limit[1]).astype(float)
    if np.count_nonzero(excess == 0) < 2:
        return None
    steps = np.where(excess > 0, 0.5, -0.5)
    return _side_model(recipe, x, steps + excess / (2 * np.abs(excess).max() or 1), Hyperprior())


def _mostly_work(x: np.ndarray, is_failed: np.ndarray) -> np.ndarray:
    """Which runs did not fail, at a setting that failed in no more than half of its runs."""
    if not is_failed.any():
        return ~is_failed
    setting = np.unique(np.nan_to_num(x, nan=np.inf), axis=0, return_inverse=True)[1].ravel()
    return ~is_failed & (2 * np.bincount(setting, is_failed) <= np.bincount(setting))[setting]


def _remarks(is_failed: np.ndarray, is_penalised: np.ndarray) -> tuple[str, ...]:
    remarks = []
    if count := is_penalised.sum():
        remarks.append(f"{count:,} of the labels are so much worse than the rest that those runs count as failed.")
    if is_failed.any() and not is_failed.all():
        remarks.append(
            f"{is_failed.sum():,} of the runs failed, so each pick is weighted by its chance of not failing."
        )
    return tuple(remarks)

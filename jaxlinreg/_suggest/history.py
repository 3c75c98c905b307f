"""What the past runs say: a model of each output, of failures and of broken limits, and the runs to beat."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from .._fit.constants import FAILURE_PRIOR, Hyperprior
from .._fit.doubtful import ceiling, without_slips
from .._fit.fitted_output import FittedOutput
from .._fit.labels import Labels, Series
from .._fit.modelling import conditioned, tuned
from .._fit.tuned_model import Recipe, TunedModel, fit_hyperparameters
from .._runtime.errors import AssumptionWarning, collecting
from ..kernels._tasks import TaskMeans
from .earlier import EarlierTask, means_of, ranked_by
from .goal import Goal
from .strategy import Strategy, search_scale


class History(NamedTuple):
    """Tuned models. `failures` is about 1 for a run that fails, and `breaches` are as in a Choice. `guides` hold what
    earlier tasks predict of each output.

    `is_sound` marks the runs that could be adopted, as far as their repeats go. The model passes through the
    outstanding labels that `is_believed` marks, although the evidence might take them for noise.
    """

    outputs: tuple[TunedModel, ...]
    failures: TunedModel | None
    breaches: dict[int, TunedModel]
    guides: tuple[TaskMeans | None, ...]
    is_sound: np.ndarray
    is_believed: np.ndarray
    remarks: tuple[str, ...]

    @property
    def drafts(self) -> list[TunedModel]:
        return [*self.outputs, *self.breaches.values(), *([self.failures] if self.failures else [])]

    def conditioned(
        self, recipe: Recipe
    ) -> tuple[tuple[FittedOutput, ...], dict[int, FittedOutput], FittedOutput | None]:
        """Returns the outputs, the breaches and the failures, all in one precision."""
        models = conditioned(self.drafts, recipe)
        outputs = tuple(output.guided_by(guide) for output, guide in zip(models, self.guides, strict=False))
        breaches = dict(zip(self.breaches, models[len(outputs) :], strict=False))
        return outputs, breaches, models[-1] if self.failures else None

    def preferring_believed(self, is_adoptable: np.ndarray) -> np.ndarray:
        """Marks the sound runs among these, or only the outstanding ones if there are any."""
        is_adoptable = is_adoptable & self.is_sound
        return is_adoptable & self.is_believed if (is_adoptable & self.is_believed).any() else is_adoptable


def history_of(
    recipe: Recipe,
    strategy: Strategy,
    goal: Goal,
    x: np.ndarray,
    labels: Labels,
    is_usable: np.ndarray,
    earlier: list[EarlierTask],
    believes_all: bool,
) -> History:
    """Models the usable runs. With `believes_all`, as for a criterion that might seek it, no label is a slip."""
    is_failed = goal.failed(labels.columns) & is_usable
    has_label = is_usable & ~is_failed
    leaders = goal.leaders(labels.columns, is_usable)
    is_believed = goal.believed(x, labels.columns, is_usable & goal.is_met_by(labels.columns))
    outputs = []
    breaches = {}
    guides = []
    remarks = []
    for number, series in enumerate(labels.by_output()):
        rows = np.flatnonzero(np.isfinite(series.columns[:, 0]) & has_label)
        guides.append(means_of(earlier, number, recipe, goal.sign(number)))
        output_recipe = dataclasses.replace(recipe, earlier=guides[-1])
        if not has_label.any():
            outputs.append(fit_hyperparameters(output_recipe, x[:0], np.zeros((0, 1)), np.zeros(0)))
            continue
        if len(rows) == 0:
            raise ValueError(f"Expected at least one label for each output; {series.name or number!r} has none.")
        if number in goal.searched:
            shaping = functools.partial(search_scale, strategy, goal.aims.get(number), recipe.survey)
            output_recipe = dataclasses.replace(output_recipe, shaping=shaping)
            capped = _capped(goal, number, series, rows, leaders)
            if len(changed := rows[capped[rows, 0] != series.columns[rows, 0]]):
                remarks.append(
                    f"The labels of rows {changed[:20].tolist()}, {len(changed):,} in all, are so much worse than the "
                    f"rest that they count as {capped[changed[0], 0]:.6g}."
                )
            series = series._replace(columns=capped)
        elif not believes_all:
            rows = without_slips(x, series, rows, recipe.survey.schema.categories)
        is_exact = is_believed & ~series.is_trusted & (number in goal.aims)
        outputs.append(tuned(output_recipe, x, series, rows, is_exact))
        if number in goal.limits and (breach := _breach(recipe, x[rows], series.columns[rows, 0], goal.limits[number])):
            breaches[number] = breach
    failures = None
    if is_failed.any() and has_label.any():
        failures = _side_model(recipe, x[is_usable], is_failed[is_usable], FAILURE_PRIOR)
        remarks.append(
            f"{is_failed.sum():,} of the runs failed, so each pick is weighted by its chance of not failing."
        )
    if strategy.criterion == "guided":
        guides[goal.first_output] = means_of(ranked_by(goal, earlier), 0, recipe, sign=1)
    is_sound = is_usable & _mostly_work(x, is_failed)
    return History(tuple(outputs), failures, breaches, tuple(guides), is_sound, is_believed, tuple(remarks))


def _capped(goal: Goal, output: int, series: Series, rows: np.ndarray, leaders: np.ndarray) -> np.ndarray:
    """Returns an output's labels, (n, 1), with the very bad ones capped.

    The caps lie beyond its target and its limits, any label whose noise is known, and those of the leading runs.
    """
    labels = series.columns[:, 0].astype(float)
    aim = goal.aims.get(output)
    has_target = isinstance(aim, float)
    limit = goal.limits.get(output, (-np.inf, np.inf))
    anchors = np.concatenate([labels[leaders], labels[series.is_trusted], limit, [aim] if has_target else []])
    anchors = anchors[np.isfinite(anchors)]
    low, high = -np.inf, np.inf
    if has_target or aim == "minimize" or (aim is None and np.isfinite(limit[1])):
        high = ceiling(labels[rows], anchors.max(initial=-np.inf))
    if has_target or aim == "maximize" or (aim is None and np.isfinite(limit[0])):
        low = -ceiling(-labels[rows], -anchors.min(initial=np.inf))
    return labels.clip(low, high)[:, None]


def _side_model(recipe: Recipe, x: np.ndarray, labels: np.ndarray, prior: Hyperprior) -> TunedModel:
    """Of labels that step by about 1 where something goes wrong."""
    own = dataclasses.replace(recipe, model="smooth", prior=prior)
    with collecting(AssumptionWarning):
        return fit_hyperparameters(own, x, labels[:, None], np.zeros(len(x)))


def _breach(recipe: Recipe, x: np.ndarray, labels: np.ndarray, limit: tuple[float, float]) -> TunedModel | None:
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

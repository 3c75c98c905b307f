"""Earlier tasks. One process is fitted to the ranks of all their labels, and its means are the new task's features."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from scipy.special import ndtri

from .._arrays.frames import aligned_by_index
from .._fit.constants import EARLIER_LEAST_NOISE, EARLIER_ROWS, EARLIER_TUNING_ROWS, MAX_TASKS, Hyperprior
from .._fit.doubtful import coded_labels
from .._fit.fitted_output import FittedOutput, unconditioned
from .._fit.labels import Labels
from .._fit.tuned_model import Capacity, Recipe, features_at, fit_hyperparameters, in_float64
from .._inference.process.process import Process
from .._preprocessing.inputs import fit_preprocessing
from .._preprocessing.passes import padded_rows
from .._runtime.errors import AssumptionWarning, LabelWarning, collecting, warn
from .._runtime.types import Table, as_leaf
from ..kernels._tasks import TaskMeans
from ..tables import Schema
from ..tables._cells import has_names, input_columns
from .goal import Goal

Earlier: TypeAlias = Sequence[tuple[Table, Table]] | None


class EarlierTask(NamedTuple):
    """Encoded inputs, and their labels with a column for each of the new task's outputs."""

    x: np.ndarray
    labels: np.ndarray


def read_tasks(
    earlier: Earlier, read: Callable[[Table, str], np.ndarray], names: Sequence[str], labels: Labels
) -> list[EarlierTask]:
    """`names` are those of the new task's inputs, and `labels` its own."""
    if earlier is None:
        return []
    if not isinstance(earlier, list | tuple) or not all(
        isinstance(own, list | tuple) and len(own) == 2 for own in earlier
    ):
        raise TypeError("Expected earlier as a list with a pair (x, y) for each task.")
    if len(earlier) > MAX_TASKS:
        raise ValueError(f"There are {len(earlier):,} earlier tasks; the limit is {MAX_TASKS}. Pass the likeliest.")
    if earlier and labels.classes is not None:
        raise ValueError("earlier= is for labels that are quantities. For classes, add the earlier rows to x and y.")
    tasks = []
    for number, (x, y) in enumerate(earlier):
        name = f"earlier[{number}]"
        if names and has_names(x) and (strays := [own for own in input_columns(x, name) if own not in names]):
            raise ValueError(f"{name} has the inputs {strays[:10]}, which this task lacks. It has {list(names)[:20]}.")
        inputs = read(x, name)
        task_labels = Labels.of(aligned_by_index(y, f"the labels of {name}", x), len(inputs))
        with collecting(LabelWarning) as warnings:
            task_labels = task_labels.replaced(coded_labels(task_labels), np.nan)
        for warning in warnings:
            rows = cast(LabelWarning, warning).rows[:20]
            warn(
                f"Rows {rows} of {name} have codes such as -999 for labels, which count as missing.", AssumptionWarning
            )
        tasks.append(EarlierTask(inputs, _like(task_labels, labels, name)))
    return tasks


def _like(own: Labels, labels: Labels, name: str) -> np.ndarray:
    count = labels.columns.shape[1]
    if own.names and labels.names and max(count, len(own.names)) > 1:
        if not set(own.names) & set(labels.names):
            raise ValueError(f"{name} has the outputs {list(own.names)}, and this task has {list(labels.names)}.")
        by_name = dict(zip(own.names, own.columns.T, strict=True))
        return np.column_stack([by_name.get(output, np.full(len(own.columns), np.nan)) for output in labels.names])
    if own.columns.shape[1] != count:
        raise ValueError(f"Expected {name} with {count} outputs, like this task; got {own.columns.shape[1]}.")
    return own.columns


def _normal_scores(labels: np.ndarray) -> np.ndarray:
    """They depend on the labels' order alone."""
    ordered = np.sort(labels)
    ranks = (ordered.searchsorted(labels, "left") + ordered.searchsorted(labels, "right")) / 2
    return ndtri(ranks / len(labels))


def ranked_by(goal: Goal, tasks: Sequence[EarlierTask]) -> list[EarlierTask]:
    """Returns the tasks with one label for each run, which is higher the better the run serves the whole goal."""
    return [EarlierTask(task.x, _ranks(goal, task.labels.astype(float))[:, None]) for task in tasks]


def _ranks(goal: Goal, labels: np.ndarray) -> np.ndarray:
    """Runs that keep the limits rank by how few others dominate them. The rest come after, by how far they miss."""
    is_known = ~goal.failed(labels) & np.isfinite(labels[:, list(goal.aims)]).all(1)
    labels = labels[is_known]
    excess = np.zeros(len(labels))
    for output, (low, high) in goal.limits.items():
        misses = np.nan_to_num(np.maximum(low - labels[:, output], labels[:, output] - high)).clip(0)
        excess += misses / (misses.max(initial=0) or 1)
    dominated = np.zeros(len(labels))
    if goal.aims:
        worth = goal.worths(labels)
        rivals = worth[excess == 0]
        for rival in rivals[:: 1 + len(rivals) // EARLIER_ROWS]:
            dominated += (rival >= worth).all(1) & (rival > worth).any(1)
    ranks = np.full(len(is_known), np.nan)
    ranks[is_known] = np.where(excess > 0, -len(labels) - excess, -dominated)
    return ranks


def can_guide(tasks: Sequence[EarlierTask], output: int) -> bool:
    """Whether any of them has labels that differ."""
    return any(len(np.unique(own[np.isfinite(own)])) > 1 for own in (task.labels[:, output] for task in tasks))


def means_of(tasks: Sequence[EarlierTask], output: int, recipe: Recipe, sign: int = 0) -> TaskMeans | None:
    """For one output. In a search, which `sign` gives the way of, a run that failed counts as the worst."""
    if not can_guide(tasks, output):
        return None
    inputs, scores = [], []
    for number, task in enumerate(tasks):
        labels = task.labels[:, output].astype(float)
        is_known = np.isfinite(labels)
        rows = is_known | (bool(sign) and is_known.any())
        inputs.append(np.column_stack([task.x[rows], np.full(rows.sum(), number)]))
        scores.append(_normal_scores(np.where(is_known, labels, -sign * np.finfo(float).max)[rows]))
    runs = np.column_stack([np.concatenate(inputs), np.concatenate(scores)])
    found = recipe.survey
    return _task_means(runs.tobytes(), len(tasks), found.schema, found.fill is not None, recipe.seed, recipe.dtype)


# Every round of a search passes the same earlier runs.
@functools.lru_cache(maxsize=8)
def _task_means(runs: bytes, count: int, columns: Schema, takes_missing: bool, seed: int, dtype: np.dtype) -> TaskMeans:
    """`runs` holds the inputs, the task and the score of each."""
    schema = Schema((), [*columns.levels, range(count)], [*columns.codes, range(count)])
    x, y = np.hsplit(np.frombuffer(runs).reshape(-1, len(schema.levels) + 1), [-1])
    found = fit_preprocessing(x, None, schema, takes_missing, seed, is_quiet=True)
    capacity = Capacity(EARLIER_ROWS, 1)
    recipe = Recipe(
        found, seed, "smooth", (), Hyperprior(), EARLIER_TUNING_ROWS, dtype, capacity, least_noise=EARLIER_LEAST_NOISE
    )
    with collecting(AssumptionWarning):
        (output,) = unconditioned([fit_hyperparameters(recipe, x, y, np.zeros(len(y)))], recipe)
    rows = x[output.factored_rows]
    dual = np.asarray(cast(Process, output.given(output.factored_rows).belief)._dual, float)[: len(rows)]
    return TaskMeans(output.draft.model.kernel, as_leaf(padded_rows(rows)), as_leaf(padded_rows(dual, 0)), count)


def trust_in(means: TaskMeans, output: FittedOutput, sample: np.ndarray) -> np.ndarray:
    """For each task, how the new model's means go with that task's, from −1 to 1, at some candidates."""
    with in_float64():
        theirs = features_at(means, sample)[:, 1:]
    ours = output.means(sample)
    theirs = theirs - theirs.mean(0)
    ours = ours - ours.mean()
    # Means that hardly vary are those of a task that taught nothing.
    return ours @ theirs / (len(sample) * (ours.std() or 1) * np.hypot(theirs.std(0), 0.1))

"""This module transfers what earlier tasks have learnt to the new one, as `earlier=` asks.

An *earlier task* is a related data set with the same input columns, such as last year's search on a similar product.

Each task's labels become normal scores of their ranks, so their scales do not matter. One Gaussian process is fitted to
them all, with the task as one more categorical column. Its means for the tasks, a `TaskMeans`, are features of the new
model. A *run* is an evaluated input, and *encoded* inputs are an array of numbers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from scipy.special import ndtri

from .._arrays.frames import aligned_by_index
from .._arrays.padding import padded_rows
from .._fit.constants import (
    EARLIER_LEAST_NOISE,
    EARLIER_ROWS,
    EARLIER_TUNING_ROWS,
    MAX_TASKS,
    TRUST_SHRINKAGE,
    Hyperprior,
)
from .._fit.doubtful import mark_missing_codes
from .._fit.fitted_output import FittedOutput, unconditioned_outputs
from .._fit.labels import Labels
from .._fit.tuned_model import ModelSettings, RowLimits, features_at, fit_hyperparameters
from .._inference.process.process import Process
from .._preprocessing.inputs import fit_preprocessing
from .._runtime.errors import AssumptionWarning, LabelWarning, collecting, warn
from .._runtime.float64 import in_float64
from .._runtime.types import Table, as_leaf
from ..kernels._tasks import TaskMeans
from ..tables import Schema
from ..tables._cells import has_column_names, input_columns
from .goal import Goal

Earlier: TypeAlias = Sequence[tuple[Table, Table]] | None


class EarlierTask(NamedTuple):
    """An earlier task's encoded inputs, and their labels with a column for each of the new task's outputs."""

    x: np.ndarray
    labels: np.ndarray


def read_tasks(
    earlier: Earlier, read: Callable[[Table, str], np.ndarray], input_names: Sequence[str], new_labels: Labels
) -> list[EarlierTask]:
    """Validate and convert `earlier=`.

    read(table, name) encodes a table of inputs. `input_names` and `new_labels` are those of the new task.
    """
    if earlier is None:
        return []
    if not isinstance(earlier, list | tuple) or not all(map(_is_pair, earlier)):
        raise TypeError("Expected earlier as a list with a pair (x, y) for each task.")
    if len(earlier) > MAX_TASKS:
        raise ValueError(f"There are {len(earlier):,} earlier tasks; the limit is {MAX_TASKS}. Pass the likeliest.")
    if earlier and new_labels.classes is not None:
        raise ValueError("earlier= is for labels that are quantities. For classes, add the earlier rows to x and y.")
    tasks = []
    for number, (x, y) in enumerate(earlier):
        name = f"earlier[{number}]"
        _refuse_unknown_inputs(x, name, input_names)
        inputs = read(x, name)
        labels = Labels.of(aligned_by_index(y, f"the labels of {name}", x), len(inputs))
        tasks.append(EarlierTask(inputs, _match_outputs(_without_missing_codes(labels, name), new_labels, name)))
    return tasks


def _is_pair(task: object) -> bool:
    return isinstance(task, list | tuple) and len(task) == 2


def _refuse_unknown_inputs(x: Table, name: str, input_names: Sequence[str]) -> None:
    """Raise if an earlier task has named columns that the new task lacks."""
    if not input_names or not has_column_names(x):
        return
    strays = [column for column in input_columns(x, name) if column not in input_names]
    if strays:
        raise ValueError(
            f"{name} has the inputs {strays[:10]}, which this task lacks. It has {list(input_names)[:20]}."
        )


def _without_missing_codes(labels: Labels, name: str) -> Labels:
    """Return the labels with NaN for missing codes such as −999, and warn of them.

    The usual warning is reworded, since its rows would be taken for rows of the caller's y.
    """
    with collecting(LabelWarning) as warnings:
        is_coded = mark_missing_codes(labels)
    for warning in warnings:
        rows = cast(LabelWarning, warning).rows[:20]
        warn(f"Rows {rows} of {name} have codes such as -999 for labels, which count as missing.", AssumptionWarning)
    return labels.replaced(is_coded, np.nan)


def _match_outputs(labels: Labels, new_labels: Labels, name: str) -> np.ndarray:
    """Return an earlier task's labels in the new task's columns: by name, with NaN for any it lacks, or by position."""
    count = new_labels.columns.shape[1]
    if labels.names and new_labels.names and max(count, len(labels.names)) > 1:
        if not set(labels.names) & set(new_labels.names):
            raise ValueError(
                f"{name} has the outputs {list(labels.names)}, and this task has {list(new_labels.names)}."
            )
        by_name = dict(zip(labels.names, labels.columns.T, strict=True))
        missing = np.full(len(labels.columns), np.nan)
        return np.column_stack([by_name.get(output, missing) for output in new_labels.names])
    if labels.columns.shape[1] != count:
        raise ValueError(f"Expected {name} with {count} outputs, like this task; got {labels.columns.shape[1]}.")
    return labels.columns


def ranked_by_goal(goal: Goal, tasks: Sequence[EarlierTask]) -> list[EarlierTask]:
    """Return the tasks with one label for each run, which is higher the better the run serves the whole goal."""
    return [EarlierTask(task.x, _goal_scores(goal, task.labels.astype(float))[:, None]) for task in tasks]


def _goal_scores(goal: Goal, labels: np.ndarray) -> np.ndarray:
    """Return a score for each run, (n,), where higher is better. It is NaN if the run failed or lacks an aim's label.

    Runs that satisfy the requirements (`goal.required`) rank by how few such runs Pareto-dominate them, counted in a
    subsample if there are many. The other runs come after, ranked by how far they violate the requirements.
    """
    is_complete = goal.mark_complete(labels)
    labels = labels[is_complete]
    violation = np.zeros(len(labels))
    for output, (low, high) in goal.required.items():
        misses = np.nan_to_num(np.maximum(low - labels[:, output], labels[:, output] - high)).clip(0)
        violation += misses / (misses.max(initial=0) or 1)
    n_dominating = np.zeros(len(labels))
    if goal.aims:
        utilities = goal.utilities(labels)
        feasible = utilities[violation == 0]
        for run in feasible[:: 1 + len(feasible) // EARLIER_ROWS]:
            n_dominating += (run >= utilities).all(1) & (run > utilities).any(1)
    scores = np.full(len(is_complete), np.nan)
    scores[is_complete] = np.where(violation > 0, -len(labels) - violation, -n_dominating)
    return scores


def can_guide(tasks: Sequence[EarlierTask], output: int) -> bool:
    """Say whether any of the tasks has labels of this output that differ."""
    columns = (task.labels[:, output] for task in tasks)
    return any(len(np.unique(column[np.isfinite(column)])) > 1 for column in columns)


def fit_task_means(
    tasks: Sequence[EarlierTask], output: int, settings: ModelSettings, sign: int = 0
) -> TaskMeans | None:
    """Return what each task predicts of one output, as features, or None if they say nothing of it.

    `sign` is 1 if a higher label is better and −1 if a lower one is. A run with no label then counts as the worst.
    With a sign of 0 such runs are left out.
    """
    if not can_guide(tasks, output):
        return None
    inputs, scores = [], []
    for number, task in enumerate(tasks):
        labels = task.labels[:, output].astype(float)
        is_known = np.isfinite(labels)
        is_used = np.ones(len(labels), bool) if sign and is_known.any() else is_known
        inputs.append(np.column_stack([task.x[is_used], np.full(is_used.sum(), number)]))
        worst = -sign * np.finfo(float).max
        scores.append(_normal_scores(np.where(is_known, labels, worst)[is_used]))
    runs = np.column_stack([np.concatenate(inputs), np.concatenate(scores)])
    schema, takes_missing = settings.preprocessing.schema, settings.preprocessing.fill_values is not None
    return _fit_joint_process(runs.tobytes(), len(tasks), schema, takes_missing, settings.seed, settings.dtype)


def _normal_scores(labels: np.ndarray) -> np.ndarray:
    """Return the standard normal quantile of each label's rank. Tied labels share their middle rank."""
    ordered = np.sort(labels)
    ranks = (ordered.searchsorted(labels, "left") + ordered.searchsorted(labels, "right")) / 2
    return ndtri(ranks / len(labels))


# Every round of a search passes the same earlier runs, so the fits are cached. There is one for each output.
@functools.lru_cache(maxsize=8)
def _fit_joint_process(
    runs: bytes, n_tasks: int, input_schema: Schema, takes_missing: bool, seed: int, dtype: np.dtype
) -> TaskMeans:
    """Fit one process to all the tasks. `runs` is float64 rows of (inputs, task, score), as hashable bytes."""
    schema = Schema(
        names=(), levels=[*input_schema.levels, range(n_tasks)], codes=[*input_schema.codes, range(n_tasks)]
    )
    x, y = np.hsplit(np.frombuffer(runs).reshape(-1, len(schema.levels) + 1), [-1])
    settings = ModelSettings(
        preprocessing=fit_preprocessing(
            x, pool=None, schema=schema, takes_missing=takes_missing, seed=seed, is_quiet=True
        ),
        seed=seed,
        model="smooth",
        additive=(),
        prior=Hyperprior(),
        n_tuning_rows=EARLIER_TUNING_ROWS,
        dtype=dtype,
        row_limits=RowLimits(n_factored=EARLIER_ROWS, max_calibration_rows=1),
        noise_floor=EARLIER_LEAST_NOISE,
    )
    # Warnings about few or copied labels would seem to be about the caller's own runs, so they are dropped.
    with collecting(AssumptionWarning):
        tuned = fit_hyperparameters(settings, x, y, known_noise=np.zeros(len(y)))
        (unconditioned,) = unconditioned_outputs([tuned], settings)
    rows = unconditioned.factored_rows
    process = cast(Process, unconditioned.conditioned_on(rows).belief)
    # These are the dual weights (K + noise)⁻¹ y, without their padding.
    dual = np.asarray(process._dual, float)[: len(rows)]
    return TaskMeans(tuned.model.kernel, as_leaf(padded_rows(x[rows])), as_leaf(padded_rows(dual, filler=0)), n_tasks)


def trust_in_tasks(fitted: FittedOutput, sample: np.ndarray) -> np.ndarray:
    """Return, for each earlier task, the correlation of its means with the new model's at a sample of candidates."""
    with in_float64():
        # The first feature is the tasks' average.
        task_means = features_at(cast(TaskMeans, fitted.earlier_means), sample)[:, 1:]
    new_means = fitted.means(sample)
    task_means = task_means - task_means.mean(0)
    new_means = new_means - new_means.mean()
    task_deviations = np.hypot(task_means.std(0), TRUST_SHRINKAGE)
    return new_means @ task_means / (len(sample) * (new_means.std() or 1) * task_deviations)

"""suggest: scale the labels, fit, choose a criterion, and pick."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from .._regression.beliefs import Belief, Posterior, Separate, packed
from .._regression.parameters import by_path, declared, with_values
from .._regression.prediction import predict
from .._runtime.errors import AssumptionWarning
from .._runtime.inputs import as_array, as_count, is_traced, seed_of, warn_if_misaligned, working_dtype
from .._runtime.progress import showing_progress
from .._runtime.pytree import printed
from .._runtime.types import ArrayLike, Table
from ..criteria import Criterion
from ..tables import Schema
from ..tables._cells import columns_of, has_names
from .candidates import Choices, Chosen, learning_criterion
from .fit import fit_encoded
from .goal import Aim, Goal, Limits
from .in_pool import InPool
from .in_space import InSpace
from .labels import read_labels
from .options import Options
from .scales import Fenced, Scale, most_probable
from .space import Space
from .wary import wary

_NORMAL_95 = 1.959964


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Suggestion:
    """The runs to make next, in the order picked.

    Attributes:
        indices: their rows in the pool, (k,), or None for a Space. Only a budget makes them fewer than k.
        x: the pool's rows, in the pool's own form, or for a Space a list of dicts.
        prediction: the median label of each, (k,), or (k, t) in the order of y's columns. It is NaN with no labels.
        low: the low end of a 95% interval for that label.
        high: the high end.
        belief: the fitted belief. A search's is about the labels on its own scale.
        criterion: what the runs were picked by.
        scores: each one's score when it was picked, (k,), or NaN where none was needed.
        chance: that of each keeping every limit in `require`, (k,).
    """

    indices: np.ndarray | None
    x: Any
    prediction: np.ndarray
    low: np.ndarray
    high: np.ndarray
    belief: Belief
    criterion: Criterion
    scores: np.ndarray
    chance: np.ndarray

    def __repr__(self) -> str:
        return printed(self, {"indices": self.indices, "prediction": self.prediction, "criterion": self.criterion})


def suggest(
    x: Table,
    y: Table,
    among: Table | Space,
    k: int,
    *,
    aim: Aim = "learn",
    require: Limits | None = None,
    pending: Table | None = None,
    mask: ArrayLike | None = None,
    cost: ArrayLike | None = None,
    budget: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    per_group: int | None = None,
    categorical: Iterable[int | str] | None = None,
    key: Array | None = None,
    model: str = "smooth",
    learn_by: str | None = None,
    replace: bool = False,
    sharpen: bool | None = None,
) -> Suggestion:
    """Past runs in, next runs out. It chooses the model, the labels' scale and the criterion, and keeps no state.

    This is a recipe, which may improve between releases, and may pick among a sample of a large pool. It runs on the
    host, and not under jit.

    Args:
        x: the past runs' inputs, as for `fit`. They may be empty.
        y: their labels, (n,) or (n, t), or a table with a column for each output. NaN or infinity is a failed run.
        among: a pool with x's columns, in memory or on disk, or a Space.
        k: the number of runs, or with a budget the most.
        aim: "learn", "maximize", "minimize", a number to hit, or a dict of those by output. One aim alone is for
            every output that `require` does not name.
        require: {output: (low, high)}, with None for an open side.
        pending: runs whose labels have not come yet.
        mask: True where a row of the pool is eligible, (n,). Use it to leave out the rows that are labelled.
        cost: what each row of the pool costs, (n,). Picks then go by score per cost.
        budget: the most to spend, a scalar.
        groups: each row's group, (n,).
        per_group: the most picks from any one group.
        categorical: positions or names of the pool's columns that hold codes.
        key: a JAX random key. The same arguments give the same result.
        model: as for `fit`. A polynomial is fitted to the labels as they are.
        learn_by: "i-optimal", "variance", "d-optimal", "a-optimal" or "coverage" makes picks to learn by that
            criterion, among all the rows of a pool.
        replace: whether a row of the pool may be picked more than once.
        sharpen: whether a search for one aim, with up to 32 picks, models the logarithm of each label's shortfall from
            the best. By default the evidence decides.

    >>> pool = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]
    >>> jlr.suggest([0.0, 2.0, 4.0, 6.0, 8.0], [0.1, 4.0, 6.1, 5.9, 4.0], pool, 1, aim="maximize").x
    [5.0]
    """
    if is_traced((x, y, among, mask, key)):
        raise TypeError(
            "suggest chooses a model from the data's values, so it cannot be traced. Under jit, use select."
        )
    k = as_count(k, "k", 1)
    options = Options(seed_of(key), model)
    learning_criterion(learn_by, np.zeros(0))
    has_runs = not _is_empty(x)
    per_row = {"mask": mask, "cost": cost, "groups": groups}
    with showing_progress():
        choices: Choices
        if isinstance(among, Space):
            _refuse_for_a_space(
                **per_row, budget=budget, per_group=per_group, categorical=categorical, replace=replace or None
            )
            choices = InSpace(among, k, options.seed, learn_by)
        else:
            schema = Schema.of(x if has_runs else among, among, categorical=categorical)
            rng = np.random.default_rng(options.seed)
            choices = InPool.of(among, schema, k, per_row, budget, per_group, rng, learn_by, bool(replace))
        nothing = np.zeros((0, len(choices.schema.levels)), np.float32)
        inputs = choices.read(x, "x") if has_runs else nothing
        waiting = nothing if _is_empty(pending) else choices.read(pending, "pending")  # type: ignore[arg-type]
        warn_if_misaligned(x, y=y)
        labels, names = read_labels(y, len(inputs)) if has_runs or not _is_empty(y) else _no_labels(y, aim, require)
        goal = Goal.of(aim, require, names, labels.shape[1] if labels.ndim > 1 else 1)
        return _Recipe(choices, goal, inputs, labels, names, waiting, options, sharpen).suggestion(k)


def _is_empty(table: Any) -> bool:
    if isinstance(table, Mapping):
        return all(len(column) == 0 for column in columns_of(table, "a table").values())
    return table is None or (table.shape[:1] == (0,) if hasattr(table, "shape") else len(table) == 0)


def _no_labels(y: Table, aim: Aim, require: Limits | None) -> tuple[np.ndarray, tuple[str, ...]]:
    """Where y names no outputs, they are those that the aim and the limits name."""
    names = tuple(columns_of(y, "y")) if has_names(y) else ()
    if not names and np.ndim(y) == 2:  # type: ignore[arg-type]
        return np.zeros(np.shape(y)), ()  # type: ignore[arg-type]
    named = [output for table in (aim, require) if isinstance(table, Mapping) for output in table]
    names = names or tuple(dict.fromkeys(map(str, named)))
    return np.zeros((0, len(names)) if names else 0), names


def _refuse_for_a_space(**arguments: object) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise ValueError(f"{given[0]} is about the rows of a pool, and a Space has none. Leave it out, or pass a pool.")


@dataclasses.dataclass(frozen=True)
class _Recipe:
    choices: Choices
    goal: Goal
    x: np.ndarray
    y: np.ndarray
    names: tuple[str, ...]
    pending: np.ndarray
    options: Options
    sharpen: bool | None

    @property
    def columns(self) -> np.ndarray:
        return (self.y[:, None] if self.y.ndim == 1 else self.y).astype(float)

    def suggestion(self, k: int) -> Suggestion:
        goal = self.goal
        failed = goal.failed(self.columns)
        if failed.all():
            return self._with_no_labels(k)
        choices = self.choices if goal.aims else self.choices.for_learning()
        options = choices.sized(self.options, len(self.x) + len(self.pending), bool(goal.aims))
        scales, values = self._scaled(failed, options, k)
        belief = self._fitted(choices, values, options)
        # A search models a failed run as a bad one. Picks to learn just keep away from it.
        pending = self.pending if goal.aims else np.concatenate([self.pending, self.x[failed]])
        is_met = goal.is_met_by(self.columns)
        criterion: Criterion
        if goal.aims or not is_met.any():
            guide = self._guide(belief, values) if choices.is_open else belief
            criterion = goal.criterion(guide, self._to_beat(is_met), k, choices.has_costs)
            chosen = choices.search(guide, criterion, pending)
        else:
            criterion = choices.to_learn(self.x)
            chosen = choices.learn(belief, criterion, goal.requirements(belief), pending)
        means, deviations = _predicted(belief, chosen.inputs, len(scales))
        return self._reported(chosen, choices.of_raw_inputs(belief), criterion, scales, means, deviations)

    def _reported(
        self,
        chosen: Chosen,
        belief: Belief,
        criterion: Criterion,
        scales: list[Scale],
        means: np.ndarray,
        deviations: np.ndarray,
    ) -> Suggestion:
        def in_units(values: np.ndarray) -> np.ndarray:
            columns = [scale.back(own) for scale, own in zip(scales, values.T, strict=True)]
            return np.column_stack(columns).reshape(len(values), *self.y.shape[1:])

        return Suggestion(
            indices=chosen.indices,
            x=chosen.x,
            prediction=in_units(means),
            low=in_units(means - _NORMAL_95 * deviations),
            high=in_units(means + _NORMAL_95 * deviations),
            belief=belief,
            criterion=criterion,
            scores=chosen.scores,
            chance=self.goal.chance(means, deviations),
        )

    def _scaled(self, failed: np.ndarray, options: Options, k: int) -> tuple[list[Scale], np.ndarray]:
        """Each output's scale, and the values to model, with NaN for those that are missing."""
        scales: list[Scale] = []
        values = np.full(self.columns.shape, np.nan)
        for output, labels in enumerate(self.columns.T):
            known = np.isfinite(labels) & ~failed
            is_scaled = known.any() and self.options.model == "smooth"
            choices = self.goal.scales_for(output, labels[known], k) if is_scaled else [Fenced()]
            if self.sharpen is not None:
                choices = choices[:1] if self.sharpen else choices[-1:]
            scales.append(most_probable(choices, self.choices.schema, self.x[known], labels[known], options))
            values[known, output] = scales[-1].forward(labels[known])
            if known.any():
                values[failed, output] = self.goal.worst(output, values[known, output])
        return scales, values

    def _fitted(self, choices: Choices, values: np.ndarray, options: Options) -> Posterior | Separate:
        rows = ~np.isnan(values).all(1)
        labels = values[rows].reshape(-1, *self.y.shape[1:]).astype(working_dtype(self.x, self.y))
        with warnings.catch_warnings():
            if self.goal.aims:  # the scale has dealt with the bad side, and the good side's outliers are the prize
                warnings.filterwarnings("ignore", r"Row \d+ has the label", AssumptionWarning)
            pool = choices.pool_for_fit()
            return fit_encoded(choices.schema, self.x[rows], labels, self.names, pool, options, np.flatnonzero(rows))

    def _guide(self, belief: Posterior | Separate, values: np.ndarray) -> Belief:
        """The belief that picks the runs of an open space."""
        output = self.goal.sole_extreme
        if output is None or self.options.model != "smooth":
            return belief
        labels = values[:, output]
        return wary(belief, output, self.goal.worst(output, labels[~np.isnan(labels)]))

    def _to_beat(self, is_met: np.ndarray) -> np.ndarray:
        """The inputs of the runs that keep the limits and could be chosen."""
        is_inside = self.choices.contains(self.x)
        if (is_met & is_inside).any() or (self.goal.limits and not is_met.any()):
            return self.x[is_met & is_inside]
        return self.choices.pool_for_fit().read(0, 16)

    def _with_no_labels(self, k: int) -> Suggestion:
        choices = self.choices.for_learning()
        done = np.concatenate([self.x, self.pending])
        prior = _prior(choices, len(done), k, self.options)
        criterion = choices.to_learn(done[:0])
        chosen = choices.spread(prior, criterion, done)
        scales: list[Scale] = [Fenced()] * self.columns.shape[1]
        unknown = np.full((len(chosen.inputs), len(scales)), np.nan)
        return self._reported(chosen, choices.of_raw_inputs(prior), criterion, scales, unknown, unknown)


def _prior(choices: Choices, n_done: int, k: int, options: Options) -> Belief:
    """`fit`'s model before any label, with widths of a few times the spacing that the runs will have."""
    pool = choices.pool_for_fit()
    options = choices.sized(options, n_done, False)
    row = next(rows[:1] for block in pool.blocks() if len(rows := block[np.isfinite(block).all(1)]))
    with warnings.catch_warnings(action="ignore", category=AssumptionWarning):
        model = packed(fit_encoded(choices.schema, row, np.zeros(1, row.dtype), (), pool, options)).model
    factor = min(1, 3 * (n_done + k) ** (-1 / row.shape[1]))
    widths = {path: np.asarray(by_path(model)[path]) * factor for path in declared(model, "widths")}
    return with_values(model, jax.device_put(widths))


def _predicted(belief: Belief, inputs: np.ndarray, n_outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The means and the deviations of new labels, (k, t), on the model's scales."""
    if len(inputs) == 0:
        return np.zeros((0, n_outputs)), np.zeros((0, n_outputs))
    prediction = predict(belief, as_array(inputs, "pool"))
    variances = np.asarray(prediction.variance, float).reshape(-1, n_outputs)
    return np.asarray(prediction.mean, float).reshape(-1, n_outputs), np.sqrt(variances)

"""suggest: scale the labels, fit, shortlist, and pick exactly."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jax import Array

from .._runtime.errors import AssumptionWarning, collecting
from .._runtime.frames import matched
from .._runtime.inputs import as_count, default_float, is_traced, seed_of, working_dtype
from .._runtime.progress import showing_progress
from .._runtime.types import ArrayLike, Table
from ..tables import Schema
from ..tables._cells import columns_of, has_names
from .domain import Domain
from .fit import checked_options, read_rows
from .goal import Aim, Goal, Limits
from .labels import Labels, warn_of_outliers
from .output import Output, Settings, narrowed, tuned, untuned
from .picker import Picker
from .pool import InPool
from .space import Space
from .space_search import InSpace
from .strategy import TUNING, Situation, Strategy, decide, search_scale
from .suggestion import Report, Suggestion
from .survey import survey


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
    additive: Iterable[int | str] | None = None,
    noise: Table | None = None,
    missing: str = "refuse",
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
            every output that `require` does not name. "classify" learns class labels, as "learn" does with text.
        require: {output: (low, high)}, with None for an open side.
        pending: runs whose labels have not come yet.
        mask: True where a row of the pool is eligible, (n,).
        cost: what each row of the pool costs, (n,). Picks then go by score per cost.
        budget: the most to spend, a scalar.
        groups: each row's group, (n,).
        per_group: the most picks from any one group.
        categorical: positions or names of the pool's columns that hold codes.
        key: a JAX random key. The same arguments give the same result.
        model: as for `fit`. A polynomial is fitted to the labels as they are.
        learn_by: "i-optimal", "variance", "d-optimal", "a-optimal" or "coverage" makes picks to learn by that
            criterion, among all the rows of a pool.
        replace: whether a run may be made again. Otherwise a copy of a past, pending or picked run comes last.
        sharpen: whether a search models the logarithm of each label's shortfall from the best, or the labels as they
            are. By default the evidence decides.
        additive: as for `fit`.
        noise: as for `fit`.
        missing: as for `fit`, in a pool.

    >>> pool = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]
    >>> jlr.suggest([0.0, 2.0, 4.0, 6.0, 8.0], [0.1, 4.0, 6.1, 5.9, 4.0], pool, 1, aim="maximize").x
    [5.0]
    """
    if is_traced((x, y, among, mask, key)):
        raise TypeError(
            "suggest chooses a model from the data's values, so it cannot be traced. Under jit, use select."
        )
    k = as_count(k, "k", 1)
    seed = seed_of(key)
    takes_missing = checked_options(model, missing)
    has_runs = not _is_empty(x)
    about_rows: dict[str, Any] = {
        "mask": mask,
        "cost": cost,
        "budget": budget,
        "groups": groups,
        "per_group": per_group,
    }
    with showing_progress():
        domain: Domain
        given = {"x": x, "pending": pending}
        runs = {name: table for name, table in given.items() if table is not None and not _is_empty(table)}
        if isinstance(among, Space):
            _refuse_for_a_space(
                **about_rows, categorical=categorical, replace=replace or None, missing=takes_missing or None
            )
            domain = space = InSpace(among, k, seed)
            names = Schema(list(among.parameters), [None] * len(among.parameters))
            made = {name: space.read(table, name) for name, table in runs.items()}
        else:
            names = Schema.of(x if has_runs else among, among, categorical=categorical)
            made = {name: read_rows(names, table, name, takes_missing) for name, table in runs.items()}
            done = list(made.values())
            domain = InPool.of(
                among, names, k, seed, **about_rows, repeats=replace, takes_missing=takes_missing, done=done, past=x
            )
        nothing = np.zeros((0, len(names.levels)), np.float32)
        inputs, waiting = made.get("x", nothing), made.get("pending", nothing)
        labels = _read_labels(matched(y, "y", x), len(inputs), aim, require, matched(noise, "noise", x))
        goal = Goal.of(aim, require, labels).in_order()

        is_failed = goal.failed(labels.columns)
        is_gross = goal.gross(labels.columns, is_failed) & (model == "smooth")
        is_failed |= is_gross
        is_met = goal.is_met_by(labels.columns) & ~is_failed
        situation = Situation(
            goal=goal,
            has_labels=not is_failed.all() and (labels.classes is None or np.ptp(labels.columns, axis=0).any()),
            has_classes=labels.classes is not None,
            has_met_limits=is_met.any(),
            n_candidates=domain.count,
            is_space=isinstance(among, Space),
            model=model,
            learn_by=learn_by,
            sharpen=sharpen,
        )
        strategy = dataclasses.replace(decide(situation), remarks=_remarks(is_failed, is_gross))
        prior, n_tuned = TUNING.get(strategy.model, TUNING["smooth"])
        settings = Settings(
            survey=survey(inputs, domain.summary(), domain.schema, takes_missing, seed),
            dtype=working_dtype(inputs, None if labels.classes else labels.columns) if has_runs else working_dtype(),
            seed=seed,
            model=model,
            additive=tuple(sorted(names.positions(additive, "additive"))),
            prior=prior,
            n_tuned=n_tuned,
            # A search's labels crowd at the top, and the few others say most about which inputs matter.
            n_from_each_half=n_tuned // 8 if goal.aims else 0,
        )
        contenders = goal.contenders(labels.columns, is_met & domain.contains(inputs))
        if is_failed.all():
            goal = Goal({}, {})
            outputs = [untuned(settings, nothing)]
        else:
            outputs = _tuned_outputs(settings, strategy, goal, inputs, labels, is_failed)
        if strategy.criterion == "spread":
            outputs = [narrowed(output, len(inputs) + len(waiting) + k) for output in outputs]
        if is_failed.any() and not is_failed.all():
            goal = goal.with_failures(len(outputs))
            outputs.append(_failures(settings, inputs, is_failed))
        picker = Picker(strategy, goal, outputs, inputs[contenders], inputs[is_failed])
        picked = domain.pick(picker, waiting)
        return Report(picker, domain, labels, picked, contenders, default_float() == np.float64).suggestion()


def _is_empty(table: Any) -> bool:
    if isinstance(table, Mapping) and has_names(table):
        return all(len(column) == 0 for column in columns_of(table, "a table").values())
    return table is None or (table.shape[:1] == (0,) if hasattr(table, "shape") else len(table) == 0)


def _read_labels(y: Table, n: int, aim: Aim, require: Limits | None, noise: Table | None) -> Labels:
    """Where there are none and y names no outputs, they are those that the aim and the limits name."""
    if n or not _is_empty(y):
        are_classes = {"classify": True, "learn": None}.get(aim, False) if isinstance(aim, str) else False
        return Labels.of(y, n, are_classes, noise)
    names = tuple(columns_of(y, "y")) if has_names(y) else ()
    shape = getattr(y, "shape", (0,))[1:]
    if names or not shape:
        named = [output for table in (aim, require) if isinstance(table, Mapping) for output in table]
        names = names or tuple(dict.fromkeys(map(str, named)))
        shape = (len(names),) if names else ()
    columns = np.zeros((0, *(shape or (1,))))
    return Labels(columns, columns, shape, names)


def _refuse_for_a_space(**arguments: object) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise ValueError(f"{given[0]} is about the rows of a pool, and a Space has none. Leave it out, or pass a pool.")


def _remarks(is_failed: np.ndarray, is_gross: np.ndarray) -> tuple[str, ...]:
    remarks = []
    if is_gross.any():
        remarks.append(
            f"{is_gross.sum():,} of the labels are so much worse than the rest that those runs count as failed."
        )
    if is_failed.any() and not is_failed.all():
        remarks.append(
            f"{is_failed.sum():,} of the runs failed, so each pick is weighted by its chance of not failing."
        )
    return tuple(remarks)


def _tuned_outputs(
    settings: Settings, strategy: Strategy, goal: Goal, x: np.ndarray, labels: Labels, is_failed: np.ndarray
) -> list[Output]:
    outputs = []
    for number, (columns, known_noise) in enumerate(labels.by_output()):
        rows = np.isfinite(columns[:, 0]) & ~is_failed
        if not rows.any():
            name = labels.names[number] if labels.names else number
            raise ValueError(f"Expected at least one label for each output; {name!r} has none.")
        if not goal.aims and labels.classes is None:
            warn_of_outliers(columns[:, 0])
        is_sought = bool(goal.aims) and (number in goal.aims or number in goal.limits)
        bends, trust = search_scale(strategy, goal.aims.get(number), columns[rows, 0], settings.survey)
        own = dataclasses.replace(settings, prior=settings.prior.trusting(trust))
        outputs.append(
            tuned(own, x[rows], columns[rows], known_noise[rows], bends if is_sought else (0, 0), labels.classes)
        )
    return outputs


def _failures(settings: Settings, x: np.ndarray, is_failed: np.ndarray) -> Output:
    """A model of 1 for a run that failed and 0 for any other. A stray failure is its noise, and a region its signal."""
    prior = TUNING["smooth"][0]._replace(noise=(-1.0, 1.0))
    with collecting(AssumptionWarning):
        return tuned(
            dataclasses.replace(settings, model="smooth", prior=prior), x, is_failed[:, None], np.zeros(len(x))
        )

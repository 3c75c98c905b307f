"""suggest: scale the labels, fit, shortlist, and pick exactly."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
from jax import Array

from .._regression.model import Model
from .._runtime.errors import AssumptionWarning, collecting
from .._runtime.frames import matched
from .._runtime.inputs import as_count, default_float, is_traced, seed_of, working_dtype
from .._runtime.progress import showing_progress
from .._runtime.types import ArrayLike, Table
from .._spaces.space import Space
from .._survey.survey import survey
from ..criteria import Criterion
from ..criteria._core import CriterionLike, as_criterion, innermost
from ..tables import Schema
from ..tables._cells import columns_of, has_names
from .choice import Choice
from .domain import Domain
from .draft import Draft, Recipe, drafted
from .fit import checked_options, read_rows, schema_for
from .goal import Aim, Goal, Limits
from .labels import Labels, warn_of_outliers
from .output import Capacity, joined, unconditioned
from .pool import InPool
from .space_search import InSpace
from .strategy import TUNING, Situation, Strategy, decide, search_scale
from .suggestion import Report, Suggestion

#: A process is given this many labelled rows at most. Its factor takes time in their cube.
PROCESS_ROWS = 5120
_LEFT_OUT_ROWS = 1024


def suggest(
    x: Table,
    y: Table,
    among: Table | Space,
    k: int,
    *,
    aim: Aim | CriterionLike = "learn",
    require: Limits | None = None,
    pending: Table | None = None,
    mask: ArrayLike | None = None,
    cost: ArrayLike | None = None,
    budget: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    per_group: int | None = None,
    categorical: Iterable[int | str] | None = None,
    key: Array | None = None,
    model: str | Model = "smooth",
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
            Or any criterion that `select` takes, which then sees the labels in their own units.
        require: {output: (low, high)}, with None for an open side.
        pending: runs whose labels have not come yet.
        mask: True where a row of the pool is eligible, (n,).
        cost: what each row of the pool costs, (n,). Picks then go by score per cost.
        budget: the most to spend, a scalar.
        groups: each row's group, (n,).
        per_group: the most picks from any one group.
        categorical: positions or names of the pool's columns that hold codes.
        key: a JAX random key. The same arguments give the same result.
        model: as for `fit`. Only the default bends the labels.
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
    is_callers = isinstance(model, Model)
    given = as_criterion(aim) if isinstance(aim, Criterion) or callable(aim) else None
    named_aim = cast(Aim, aim) if given is None else "learn"
    about_rows: dict[str, Any] = {
        "mask": mask,
        "cost": cost,
        "budget": budget,
        "groups": groups,
        "per_group": per_group,
    }
    with showing_progress():
        domain: Domain
        tables = {"x": x, "pending": pending}
        runs = {name: table for name, table in tables.items() if table is not None and not _is_empty(table)}
        if isinstance(among, Space):
            _refuse_for_a_space(
                **about_rows, categorical=categorical, replace=replace or None, missing=missing == "fill" or None
            )
            domain = space = InSpace(among, k, seed, takes_shares=not is_callers)
            names = Schema(list(among.parameters), [None] * len(among.parameters))
            made = {name: space.read(table, name) for name, table in runs.items()}
        else:
            names = schema_for(model, x if has_runs else among, among, categorical)
            made = {name: read_rows(names, table, name, takes_missing) for name, table in runs.items()}
            done = list(made.values())
            domain = InPool.of(
                among, names, k, seed, **about_rows, repeats=replace, takes_missing=takes_missing, done=done, past=x
            )
        nothing = np.zeros((0, len(names.levels)), np.float32)
        inputs, waiting = made.get("x", nothing), made.get("pending", nothing)
        labels = _read_labels(matched(y, "y", x), len(inputs), named_aim, require, matched(noise, "noise", x))
        goal = Goal.of(named_aim, require, labels).in_order()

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
            model="your own" if is_callers else str(model),
            learn_by=learn_by,
            sharpen=sharpen,
            criterion=None
            if given is None
            else type(innermost(given)).__name__.replace("_FunctionCriterion", "a function"),
            has_score=given is not None and innermost(given).greedy_method == "bounds",
        )
        strategy = dataclasses.replace(decide(situation), remarks=_remarks(is_failed, is_gross))
        prior, n_tuned = TUNING.get(strategy.model, TUNING["smooth"])
        found = survey(inputs, domain.summary(), domain.schema, takes_missing, seed)
        n_runs = len(inputs) + len(waiting) + k
        recipe = Recipe(
            survey=found,
            seed=seed,
            model=model,
            additive=tuple(sorted(names.positions(additive, "additive"))),
            prior=prior,
            n_tuned=n_tuned,
            # A search's labels crowd at the top, and the few others say most about which inputs matter.
            n_from_each_half=n_tuned // 8 if goal.aims else 0,
            n_more=len(waiting) + k,
            # With widths of a few times the spacing that the runs will have, picks spread evenly.
            narrowing=min(1, 3 * n_runs ** (-1 / len(found.kept))) if strategy.criterion == "spread" else 1,
            room=_room(len(inputs), k, inputs.shape[1]),
        )
        contenders = goal.contenders(labels.columns, is_met & domain.contains(inputs))
        if is_failed.all():
            goal = Goal({}, {})
            drafts = [drafted(recipe, nothing, np.zeros((0, 1)), np.zeros(0))]
        else:
            drafts = _drafts(recipe, strategy, goal, inputs, labels, is_failed)
        n_outputs = len(drafts)
        if is_failed.any() and not is_failed.all():
            drafts.append(_failures(recipe, inputs, is_failed))
        dtype = working_dtype(inputs, None if labels.classes else labels.columns) if has_runs else working_dtype()
        capacity = Capacity(PROCESS_ROWS, _LEFT_OUT_ROWS, recipe.room)
        priors = unconditioned(drafts, found, dtype, capacity, seed, recipe.n_more)
        outputs = [prior.on_a_sample().calibrated(draft) for prior, draft in zip(priors, drafts, strict=True)]
        template = (
            joined(outputs[:n_outputs], labels.names, found.unlabelled)
            if labels.shape and not is_failed.all()
            else None
        )
        failures = outputs[n_outputs] if len(outputs) > n_outputs else None
        given = None if strategy.criterion == "spread" else given
        choice = Choice(strategy, goal, tuple(outputs[:n_outputs]), failures, template, inputs[contenders], given)
        if given is not None:
            choice, domain = domain.for_the_caller(choice)
        picked = domain.pick(choice, waiting)
        return Report(choice, domain, labels, picked, contenders, default_float() == np.float64).suggestion()


def _room(n_labelled: int, k: int, n_columns: int) -> int:
    """Large batches would outgrow a process's padding in every round, and compile again.

    Spare rows cost less than that, unless they have many columns.
    """
    if k < 128 or n_columns > 64:
        return 0
    return PROCESS_ROWS // 2 if n_labelled + 4 * k <= PROCESS_ROWS // 2 else PROCESS_ROWS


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


def _drafts(
    recipe: Recipe, strategy: Strategy, goal: Goal, x: np.ndarray, labels: Labels, is_failed: np.ndarray
) -> list[Draft]:
    drafts = []
    for number, (columns, known_noise) in enumerate(labels.by_output()):
        rows = np.isfinite(columns[:, 0]) & ~is_failed
        if not rows.any():
            name = labels.names[number] if labels.names else number
            raise ValueError(f"Expected at least one label for each output; {name!r} has none.")
        if not goal.aims and labels.classes is None:
            warn_of_outliers(columns[:, 0])
        is_sought = bool(goal.aims) and (number in goal.aims or number in goal.limits)
        bends, trust = search_scale(strategy, goal.aims.get(number), columns[rows, 0], recipe.survey)
        own = dataclasses.replace(recipe, prior=recipe.prior.trusting(trust))
        drafts.append(
            drafted(own, x[rows], columns[rows], known_noise[rows], bends if is_sought else (0, 0), labels.classes)
        )
    return drafts


def _failures(recipe: Recipe, x: np.ndarray, is_failed: np.ndarray) -> Draft:
    """A model of 1 for a run that failed and 0 for any other. A stray failure is its noise, and a region its signal."""
    prior = TUNING["smooth"][0]._replace(noise=(-1.0, 1.0))
    with collecting(AssumptionWarning):
        return drafted(
            dataclasses.replace(recipe, model="smooth", prior=prior), x, is_failed[:, None], np.zeros(len(x))
        )

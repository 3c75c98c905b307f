"""suggest: scale the labels, fit, shortlist, and pick exactly."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import as_count, default_float, is_traced, seed_of, working_dtype
from .._fit.constants import (
    COVARIANCE_ROWS,
    FEW_LABELS,
    LARGE_BATCH,
    POOL_TUNING_ROWS,
    PROCESS_ROWS,
    SHORTLIST_ROWS,
    SPACE_PRIOR,
    SPACE_TUNING_ROWS,
    SUGGEST_LEFT_OUT_ROWS,
    Hyperprior,
)
from .._fit.doubtful import coded_labels, without_coded_inputs
from .._fit.fit import checked_options, read_rows, schema_for
from .._fit.fitted_output import joined
from .._fit.labels import Labels
from .._fit.tuned_model import Capacity, Recipe
from .._inference.model import Model
from .._preprocessing.inputs import fit_preprocessing
from .._runtime.progress import showing_progress
from .._runtime.types import ArrayLike, Table
from .._spaces.space import Space
from ..criteria import AOptimal, Coverage, Criterion, DOptimal, IOptimal, Variance
from ..criteria._core import CriterionLike, as_criterion, has_row_score, innermost
from ..criteria._front import SIGNS
from ..tables import Schema
from ..tables._cells import columns_of, has_names, spelling
from ..tables._classes import looks_like_classes
from .acquisition import Acquisition, sampled_targets
from .domains.domain import Domain
from .domains.pool import InPool
from .domains.space import InSpace
from .earlier import Earlier, EarlierTask, can_guide, ranked_by, read_tasks
from .goal import Aim, Bounds, Goal, Limits
from .history import history_of
from .strategy import Situation, Strategy, decide
from .suggestion import Report, Suggestion

_FOR_LEARNING = Variance, DOptimal, AOptimal, IOptimal, Coverage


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
    earlier: Earlier = (),
    targets: Table | None = None,
    label_range: Limits | Bounds | None = None,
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
            One of the classes finds rows of that class. Or any criterion that `select` takes, which then sees the
            labels in their own units.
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
        earlier: a pair (x, y) for each of up to 32 other tasks with the same inputs. Their labels may be on any scale.
        targets: the inputs that the model will be used on, where they differ from the pool. Picks learn about those.
        label_range: (low, high) for the labels that are possible, or a dict of those by output. Predictions, intervals
            and the gain stay within it.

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
    is_hunt = _names_a_class(aim, y)
    named_aim = "classify" if is_hunt else cast(Aim, aim) if given is None else "learn"
    about_rows: dict[str, Any] = {
        "mask": mask,
        "cost": cost,
        "budget": budget,
        "groups": groups,
        "per_group": per_group,
    }
    with showing_progress():
        domain: Domain
        read: Callable[[Table, str], np.ndarray]
        runs = {name: table for name, table in {"x": x, "pending": pending}.items() if not _is_empty(table)}
        if isinstance(among, Space):
            _refuse_for_a_space(
                **about_rows, categorical=categorical, replace=replace or None, missing=missing == "fill" or None
            )
            domain = space = InSpace(among, k, seed, takes_shares=not is_callers)
            names = Schema(list(among.parameters), [None] * len(among.parameters))
            read = space.read
            made = {name: read(cast(Table, table), name) for name, table in runs.items()}
        else:
            names = schema_for(model, x if has_runs else among, among, categorical)
            read = functools.partial(read_rows, names, takes_missing=takes_missing)
            made = {name: read(cast(Table, table), name) for name, table in runs.items()}
            done = list(made.values())
            past = x if has_runs else None
            domain = InPool.of(
                among, names, k, seed, **about_rows, repeats=replace, takes_missing=takes_missing, done=done, past=past
            )
        nothing = np.zeros((0, len(names.levels)), np.float32)
        inputs, waiting = made.get("x", nothing), made.get("pending", nothing)
        labels = _read_labels(
            aligned_by_index(y, "y", x), len(inputs), named_aim, require, aligned_by_index(noise, "noise", x)
        )
        goal = Goal.of(named_aim, require, labels, label_range).in_order()
        tasks = _read_earlier(earlier, read, names, labels, model)
        wanted = None if targets is None else _read_targets(targets, read, seed)
        hunted = _position_of_class(aim, labels) if is_hunt else None

        is_usable = np.ones(len(inputs), bool)
        if isinstance(domain, InPool):
            inputs, is_usable = without_coded_inputs(inputs, domain.code_bounds, takes_missing)
        is_coded = coded_labels(labels)
        # In what a search is about, a code or a penalty is a run that failed.
        is_penalty = is_coded & np.isin(np.arange(is_coded.shape[1]), goal.searched)
        labels = labels.replaced(is_coded, np.nan).replaced(is_penalty, np.inf)
        has_label = is_usable & ~goal.failed(labels.columns)
        is_met = goal.is_met_by(labels.columns) & has_label
        wants_guidance = bool(goal.aims or (goal.limits and learn_by is None and given is None))
        situation = Situation(
            goal=goal,
            has_labels=bool(has_label.any() and (labels.classes is None or np.ptp(labels.columns, axis=0).any())),
            has_classes=labels.classes is not None,
            has_met_limits=bool(is_met.any()),
            n_candidates=domain.count,
            is_space=isinstance(among, Space),
            model="your own" if is_callers else str(model),
            learn_by=learn_by,
            sharpen=sharpen,
            criterion=None if given is None else _name_of(given),
            has_score=given is not None and has_row_score(given),
            is_hunt=hunted is not None,
            has_targets=wanted is not None,
            is_guided=wants_guidance and has_label.sum() < FEW_LABELS and can_guide(ranked_by(goal, tasks), 0),
        )
        strategy = decide(situation)

        has_shortlist = isinstance(domain, InPool) and domain.count > SHORTLIST_ROWS and strategy.shortlist != "all"
        # A process with room has no reverse-mode derivative, which a criterion that reads the belief might take.
        has_room = has_shortlist and (given is None or type(innermost(given)).describe is Criterion.describe)
        is_local = strategy.model == "local"
        prior, n_tuned = (SPACE_PRIOR, SPACE_TUNING_ROWS) if is_local else (Hyperprior(), POOL_TUNING_ROWS)
        found = fit_preprocessing(inputs[is_usable], domain.summary(), domain.schema, takes_missing, seed)
        n_runs = len(inputs) + len(waiting) + k
        recipe = Recipe(
            survey=found,
            seed=seed,
            model=model,
            additive=tuple(sorted(names.positions(additive, "additive"))),
            prior=prior,
            n_tuned=n_tuned,
            dtype=working_dtype(inputs, None if labels.classes else labels.columns) if has_runs else working_dtype(),
            capacity=Capacity(PROCESS_ROWS, SUGGEST_LEFT_OUT_ROWS, _room(len(inputs), k) if has_room else 0),
            # A search's labels crowd at the top, and the few others say most about which inputs matter.
            n_from_each_half=n_tuned // 8 if goal.aims else 0,
            n_more=len(waiting) + k,
            hunted=hunted,
            # With widths of a few times the spacing that the runs will have, picks spread evenly.
            narrowing=1 if situation.has_labels else min(1, 3 * n_runs ** (-1 / len(found.kept))),
        )
        believes_all = given is not None and not isinstance(innermost(given), _FOR_LEARNING)
        is_adoptable = is_met & domain.contains(inputs)
        penalties = is_penalty.any(1).sum()
        remark = f"{penalties:,} of the labels are codes or penalties, so those runs count as failed."

        history = history_of(recipe, strategy, goal, inputs, labels, is_usable, tasks, believes_all)
        contenders = goal.contenders(labels.columns, history.preferring_believed(is_adoptable))
        strategy = dataclasses.replace(strategy, remarks=(remark,) * bool(penalties) + history.remarks)

        @functools.cache
        def choice_and_domain(for_picks: bool) -> tuple[Acquisition, Domain]:
            outputs, breaches, failures = history.conditioned(
                _for_picks(recipe, strategy, given) if for_picks else _for_reports(recipe)
            )
            choice = Acquisition(
                strategy=strategy,
                goal=goal,
                outputs=outputs,
                failures=failures,
                template=joined(outputs, labels.names, found.unlabelled) if labels.shape else None,
                contenders=inputs[contenders],
                contender_rows=contenders,
                given=None if strategy.criterion == "spread" else given,
                wanted=wanted,
                hunted=hunted,
                breaches=breaches,
            )
            return (choice, domain) if choice.given is None else domain.for_the_caller(choice)

        choice, picking_domain = choice_and_domain(has_shortlist or (strategy.shortlist == "evolved" and given is None))
        picked = picking_domain.pick(choice, waiting)
        sample = found.unlabelled if choice.given is None else picked.inputs
        has_float64 = default_float() == np.float64
        return Report(
            lambda: choice_and_domain(False)[0], picking_domain, labels, picked, sample, has_float64
        ).suggestion()


def _for_picks(recipe: Recipe, strategy: Strategy, given: Criterion | None) -> Recipe:
    """Returns the recipe of a model that only picks, and whose programs will serve later rounds too."""
    if strategy.shortlist == "evolved":
        return dataclasses.replace(recipe, precision="float64")
    capacity = recipe.capacity
    if strategy.shortlist == "promising" and given is None:
        # A search goes mostly by the mean, so its covariance may rest on a sample. Room then costs next to no memory.
        capacity = capacity._replace(n_covariance=COVARIANCE_ROWS, room=PROCESS_ROWS if capacity.room else 0)
    return dataclasses.replace(recipe, precision="float32", capacity=capacity)


def _for_reports(recipe: Recipe) -> Recipe:
    return dataclasses.replace(recipe, capacity=recipe.capacity._replace(room=0))


def _name_of(criterion: Criterion) -> str:
    return type(innermost(criterion)).__name__.replace("_FunctionCriterion", "a function")


def _names_a_class(aim: object, y: Table) -> bool:
    if isinstance(aim, bool | np.bool_):
        return True
    if isinstance(aim, str) and aim in ("learn", "classify", *SIGNS):
        return False
    if not isinstance(aim, str | int | np.integer) or _is_empty(y):
        return False
    return looks_like_classes(y) or (isinstance(aim, str) and has_names(y) and aim in columns_of(y, "y"))


def _position_of_class(aim: object, labels: Labels) -> int | None:
    """It is None while True or False is sought and no row has it yet."""
    names = [] if labels.classes is None else list(map(spelling, labels.classes.values))
    is_flag = isinstance(aim, bool | np.bool_)
    for name in (spelling(aim), "1" if aim else "0") if is_flag else (spelling(aim),):
        if name in names:
            return names.index(name)
    if is_flag and len(names) < 2:
        return None
    raise ValueError(
        f'No label has the class {aim!r}. They have {names[:20]}. Until one has, aim="classify" looks for new classes.'
    )


def _read_earlier(
    earlier: Earlier, read: Callable[[Table, str], np.ndarray], names: Schema, labels: Labels, model: str | Model
) -> list[EarlierTask]:
    tasks = read_tasks(earlier, read, names.names, labels)
    if tasks and not (model.has_kernel if isinstance(model, Model) else model == "smooth"):
        raise ValueError('earlier= adds a term to a kernel. Pass model="smooth", or a Model of a kernel.')
    return tasks


def _read_targets(targets: Table, read: Callable[[Table, str], np.ndarray], seed: int) -> np.ndarray:
    if _is_empty(targets):
        raise ValueError("Expected at least one row of targets; got none.")
    rows = read(targets, "targets")
    return rows[sampled_targets(len(rows), seed)]


def _room(n_labelled: int, k: int) -> int:
    """Large batches would outgrow a process's padding in every round, and compile again.

    Spare rows cost memory in their square, so a campaign that will stay small gets half the room.
    """
    if k < LARGE_BATCH:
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

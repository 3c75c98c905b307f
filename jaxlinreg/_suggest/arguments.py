"""Step 1 of `suggest` validates its arguments and converts them into a `SuggestProblem` for the later steps.

A *run* is an evaluated input, and is *pending* until its label comes. *Encoded* rows are an array of numbers, with an
integer for each level of a categorical column. A *missing code* is a number such as −999 that stands for a missing
value, and a *gap* is a missing input. A *requirement* is a range that an output must lie in, from `require=`. *Earlier
tasks* are related data sets, from `earlier=`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import as_count, seed_of, working_dtype
from .._fit.arguments import dtype_of_data, read_rows, schema_for, takes_missing_inputs
from .._fit.doubtful import mark_missing_codes, without_missing_codes
from .._fit.labels import Bounds, BoundsByOutput, Labels
from .._fit.tuned_model import is_process_model
from .._inference.model import Model
from .._runtime.types import ArrayLike, Table
from .._spaces.space import Space
from ..criteria import Criterion
from ..criteria._core import CriterionLike, as_criterion
from ..criteria._front import AIM_SIGNS
from ..tables import Schema
from ..tables._cells import columns_of, has_column_names, spelling
from ..tables._classes import looks_like_classes
from .domains.domain import Domain
from .domains.pool import PoolDomain
from .domains.space import SpaceDomain
from .earlier import Earlier, EarlierTask, read_tasks
from .goal import Aim, Goal


class AimOptions(NamedTuple):
    """The arguments of `suggest` that say what the picks are for, as the caller gave them."""

    aim: Aim | CriterionLike
    require: BoundsByOutput | None
    label_range: BoundsByOutput | Bounds | None
    targets: Table | None
    learn_by: str | None


class PoolOptions(NamedTuple):
    """The arguments of `suggest` that only a pool takes, as the caller gave them."""

    mask: ArrayLike | None
    cost: ArrayLike | None
    budget: ArrayLike | None
    groups: ArrayLike | None
    per_group: int | None
    categorical: Iterable[int | str] | None
    replace: bool


class ModelOptions(NamedTuple):
    """The arguments of `suggest` that shape the model, as the caller gave them."""

    model: str | Model
    sharpen: bool | None
    additive: Iterable[int | str] | None
    noise: Table | None
    missing: str
    earlier: Earlier


@dataclasses.dataclass(frozen=True)
class SuggestProblem:
    """What `suggest` has read from its arguments. All rows are encoded.

    Attributes:
        domain: the pool or the Space to pick among.
        named_schema: a schema that has the inputs' names, which the domain's schema lacks for a Space.
        x: the past runs' inputs, (n, d), with NaN for gaps and for missing codes.
        is_usable: True for the runs whose inputs the model can use, (n,).
        labels: the past runs' labels. A missing code has become NaN, or infinity where it counts as a failed run.
        n_coded_failures: how many runs count as failed for that reason.
        pending: the pending runs.
        k: the number of picks.
        goal: the aims and the requirements.
        callers_criterion: the criterion that the caller gave as the aim, if any.
        sought_class: the position of the class that the caller gave as the aim, if any.
        targets: a sample of the rows that the caller wants to learn about, if any were given.
        earlier_tasks: the runs of other tasks.
        learn_by, model, sharpen, additive: the arguments of `suggest` with these names, unchanged.
        takes_missing: whether the model accepts gaps in its inputs.
        dtype: the floating type of the caller's data.
        seed: the seed of every random choice.
    """

    domain: Domain
    named_schema: Schema
    x: np.ndarray
    is_usable: np.ndarray
    labels: Labels
    n_coded_failures: int
    pending: np.ndarray
    k: int
    goal: Goal
    callers_criterion: Criterion | None
    sought_class: int | None
    targets: np.ndarray | None
    earlier_tasks: list[EarlierTask]
    learn_by: str | None
    model: str | Model
    sharpen: bool | None
    additive: Iterable[int | str] | None
    takes_missing: bool
    dtype: np.dtype
    seed: int

    @functools.cached_property
    def is_failed(self) -> np.ndarray:
        """Mark the usable runs that failed."""
        return self.is_usable & self.goal.mark_failed(self.labels.columns)

    @functools.cached_property
    def is_labelled(self) -> np.ndarray:
        """Mark the usable runs that did not fail."""
        return self.is_usable & ~self.is_failed

    @functools.cached_property
    def is_feasible(self) -> np.ndarray:
        """Mark the usable runs that have a label for every aim, and are known to satisfy every requirement."""
        return self.is_usable & self.goal.mark_feasible(self.labels.columns)

    @functools.cached_property
    def has_informative_labels(self) -> bool:
        """Say whether there is a label to learn from, which for classes takes two that differ."""
        if not self.is_labelled.any():
            return False
        return self.labels.classes is None or bool(np.ptp(self.labels.columns, axis=0).any())


class _ReadInputs(NamedTuple):
    """The fields of a `SuggestProblem` that are read from the tables of inputs. Missing codes are still in `x`."""

    domain: Domain
    named_schema: Schema
    x: np.ndarray
    pending: np.ndarray


def read_suggest_arguments(
    x: Table,
    y: Table,
    among: Table | Space,
    k: int,
    pending: Table | None,
    key: Array | None,
    aim_options: AimOptions,
    pool_options: PoolOptions,
    model_options: ModelOptions,
) -> SuggestProblem:
    """Validate and convert the arguments of `suggest`. Scan any pool once, and warn of missing codes."""
    k = as_count(k, "k", minimum=1)
    seed = seed_of(key)
    model = model_options.model
    takes_missing = takes_missing_inputs(model, model_options.missing)
    past = None if _is_empty(x) else x
    aim, callers_criterion, seeks_class = _read_aim(aim_options.aim, y)
    pending = None if _is_empty(pending) else pending

    if isinstance(among, Space):
        _refuse_for_a_space(pool_options, model_options.missing)
        inputs = _read_space(among, past, pending, k, seed, model)
    else:
        inputs = _read_pool(among, past, pending, k, seed, model, pool_options, takes_missing)
    y, noise = aligned_by_index(y, "y", x), aligned_by_index(model_options.noise, "noise", x)
    labels = _read_labels(y, len(inputs.x), aim, aim_options.require, noise)
    goal = Goal.of(aim, aim_options.require, labels, aim_options.label_range).in_output_order()
    earlier_tasks = _read_earlier(model_options.earlier, inputs, labels, model)
    targets = _read_targets(aim_options.targets, inputs.domain)
    sought_class = _position_of_class(aim_options.aim, labels) if seeks_class else None

    encoded_x, is_usable = inputs.x, np.ones(len(inputs.x), bool)
    if isinstance(inputs.domain, PoolDomain):
        encoded_x, is_usable = without_missing_codes(encoded_x, inputs.domain.missing_code_bounds, takes_missing)
    labels, n_coded_failures = _without_coded_labels(labels, goal)
    return SuggestProblem(
        domain=inputs.domain,
        named_schema=inputs.named_schema,
        x=encoded_x,
        is_usable=is_usable,
        labels=labels,
        n_coded_failures=n_coded_failures,
        pending=inputs.pending,
        k=k,
        goal=goal,
        callers_criterion=callers_criterion,
        sought_class=sought_class,
        targets=targets,
        earlier_tasks=earlier_tasks,
        learn_by=aim_options.learn_by,
        model=inputs.domain.adapted_model(model, inputs.named_schema) if isinstance(model, Model) else model,
        sharpen=model_options.sharpen,
        additive=model_options.additive,
        takes_missing=takes_missing,
        dtype=working_dtype() if past is None else dtype_of_data(encoded_x, labels),
        seed=seed,
    )


def _is_empty(table: Any) -> bool:
    """Say whether a table is None or has no rows."""
    if table is None:
        return True
    if isinstance(table, Mapping) and has_column_names(table):
        return all(len(column) == 0 for column in columns_of(table, "a table").values())
    if hasattr(table, "shape"):
        return table.shape[:1] == (0,)
    return len(table) == 0


def _read_aim(aim: Aim | CriterionLike, y: Table) -> tuple[Aim, Criterion | None, bool]:
    """Return the aim to read the labels by, the criterion if `aim=` is one, and whether `aim=` names a class.

    The first is "learn" for a criterion, "classify" for a class, and otherwise `aim=` itself.
    """
    if isinstance(aim, Criterion) or callable(aim):
        return "learn", as_criterion(aim), False
    if _names_a_class(aim, y):
        return "classify", None, True
    return aim, None, False


def _names_a_class(aim: object, y: Table) -> bool:
    """Say whether the aim is a class to find rows of, as opposed to a keyword or a number to hit."""
    if isinstance(aim, bool | np.bool_):
        return True
    if isinstance(aim, str) and aim in ("learn", "classify", *AIM_SIGNS):
        return False
    if not isinstance(aim, str | int | np.integer) or _is_empty(y):
        return False
    # An aim that names a column of y is taken for a class, since a table of true and false has a column for each.
    return looks_like_classes(y) or (isinstance(aim, str) and has_column_names(y) and aim in columns_of(y, "y"))


def _position_of_class(aim: object, labels: Labels) -> int | None:
    """Return the position of the class that the aim names, or raise if no label has it.

    An aim of True or False that no label has yet gives None instead, if there are fewer than two classes.
    """
    # A value's `spelling` is the text that identifies it, so that 3 and 3.0 are one class.
    names = [] if labels.classes is None else list(map(spelling, labels.classes.values))
    is_flag = isinstance(aim, bool | np.bool_)
    spellings = [spelling(aim)]
    if is_flag:
        spellings.append("1" if aim else "0")
    for name in spellings:
        if name in names:
            return names.index(name)
    if is_flag and len(names) < 2:
        return None
    raise ValueError(
        f'No label has the class {aim!r}. They have {names[:20]}. Until one has, aim="classify" looks for new classes.'
    )


def _refuse_for_a_space(options: PoolOptions, missing: str) -> None:
    """Raise if the caller gave an argument that only a pool takes."""
    is_given = {name: value is not None for name, value in options._asdict().items()}
    is_given |= {"replace": bool(options.replace), "missing": missing == "fill"}
    names = [name for name in is_given if is_given[name]]
    if names:
        raise ValueError(f"{names[0]} is about the rows of a pool, and a Space has none. Leave it out, or pass a pool.")


def _read_space(
    space: Space, past: Table | None, pending: Table | None, k: int, seed: int, model: str | Model
) -> _ReadInputs:
    """Read a Space, and the past and pending runs in it."""
    domain = SpaceDomain(space, past, pending, k, seed, model_takes_shares=not isinstance(model, Model))
    named_schema = Schema(names=list(space.parameters), levels=[None] * len(space.parameters))
    past_rows = _no_rows(named_schema) if past is None else domain.encode(domain.past)
    pending_rows = _no_rows(named_schema) if pending is None else domain.encode(domain.pending)
    return _ReadInputs(domain, named_schema, past_rows, pending_rows)


def _read_pool(
    pool: Table,
    past: Table | None,
    pending: Table | None,
    k: int,
    seed: int,
    model: str | Model,
    options: PoolOptions,
    takes_missing: bool,
) -> _ReadInputs:
    """Read the past and pending runs, and then scan the pool."""
    schema = schema_for(model, pool if past is None else past, pool, options.categorical)
    tables = {"x": past, "pending": pending}
    runs = {name: read_rows(schema, table, name, takes_missing) for name, table in tables.items() if table is not None}
    domain = PoolDomain.of(
        pool,
        schema,
        k,
        seed,
        mask=options.mask,
        cost=options.cost,
        budget=options.budget,
        groups=options.groups,
        per_group=options.per_group,
        allows_repeats=options.replace,
        takes_missing=takes_missing,
        runs=list(runs.values()),
        past_table=past,
    )
    return _ReadInputs(domain, schema, runs.get("x", _no_rows(schema)), runs.get("pending", _no_rows(schema)))


def _no_rows(schema: Schema) -> np.ndarray:
    """Return an empty array of encoded rows, (0, d)."""
    return np.zeros((0, len(schema.levels)), np.float32)


def _read_labels(y: Table, n: int, aim: Aim, require: BoundsByOutput | None, noise: Table | None) -> Labels:
    """Read the labels of n runs, as classes if the aim is to classify, or if it is to learn and they are text."""
    if n == 0 and _is_empty(y):
        return _no_labels(y, aim, require)
    # None lets `Labels.of` decide from the labels' type.
    are_classes = {"classify": True, "learn": None}.get(aim, False) if isinstance(aim, str) else False
    return Labels.of(y, n, are_classes, noise)


def _no_labels(y: Table, aim: Aim, require: BoundsByOutput | None) -> Labels:
    """Return labels with no rows. Their outputs are those that the empty y shows, or else that the goal names."""
    names = tuple(columns_of(y, "y")) if has_column_names(y) else ()
    shape = getattr(y, "shape", (0,))[1:]
    if not names and not shape:
        outputs = [output for by_output in (aim, require) if isinstance(by_output, Mapping) for output in by_output]
        names = tuple(dict.fromkeys(map(str, outputs)))
    if names:
        shape = (len(names),)
    columns = np.zeros((0, *shape) if shape else (0, 1))
    return Labels(columns, known_noise=columns, shape=shape, names=names)


def _read_earlier(earlier: Earlier, inputs: _ReadInputs, labels: Labels, model: str | Model) -> list[EarlierTask]:
    """Read the earlier tasks, and raise if the model has no kernel to add them to."""
    tasks = read_tasks(earlier, inputs.domain.read, inputs.named_schema.names, labels)
    if tasks and not is_process_model(model):
        raise ValueError('earlier= adds a term to a kernel. Pass model="smooth", or a Model of a kernel.')
    return tasks


def _read_targets(targets: Table | None, domain: Domain) -> np.ndarray | None:
    if targets is None:
        return None
    if _is_empty(targets):
        raise ValueError("Expected at least one row of targets; got none.")
    return domain.read_targets(targets)


def _without_coded_labels(labels: Labels, goal: Goal) -> tuple[Labels, int]:
    """Return the labels with missing codes such as −999 taken out, and how many runs then count as failed.

    In an optimisation, a missing code or a huge penalty in an output that has an aim or a requirement marks a failed
    run. Elsewhere it is a missing label.
    """
    is_coded = mark_missing_codes(labels)
    is_failure = is_coded & np.isin(np.arange(is_coded.shape[1]), goal.searched_outputs)
    return labels.replaced(is_coded, np.nan).replaced(is_failure, np.inf), int(is_failure.any(1).sum())

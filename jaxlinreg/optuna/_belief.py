"""Fit a belief (a posterior) to the complete trials of an Optuna study, for people to read.

The models that choose the trials do not suit that: they know the parameters only as "p0", "p1" and so on, and their
labels are warped, capped or estimated. This one has a `Space` in the study's own names and choices, and the values as
they are. A *penalty* is a value such as 1e30 or 9999 that an objective returns in place of a result.
"""

import dataclasses
import math
import warnings
from typing import Any

import jax
import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

import jaxlinreg as jlr

from ._search_space import Distributions, Params, as_numeric, latest_distributions, number_or_stand_in

# A warning points past the function that gives it, `fit_belief` and `Sampler.belief`, to the user's line.
_USERS_LINE = 4


def fit_belief(trials: list[FrozenTrial], objectives: list[str]) -> "jlr.Process | jlr.Separate":
    """Return a belief about the objectives with these names, which is a Separate if there are several."""
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    used = [trial for trial in complete if all(map(math.isfinite, trial.values))]
    if not used:
        raise ValueError(
            f"A belief needs a complete trial with finite values, and none of the study's {len(trials):,} trials is "
            "one. Run some trials first. Those that are running, pruned or failed do not count."
        )
    distributions = latest_distributions(used)  # of the parameters that have several values and that a Space can hold
    if not distributions:
        raise ValueError("A belief needs a parameter that can take several values, and the complete trials have none.")
    _warn_of_unmodelled_parameters(used, distributions)

    # A parameter is optional if some trial lacks it. Failed trials do not count, since they may have stopped before
    # they asked for all their parameters.
    history = [trial for trial in trials if trial.state in (TrialState.COMPLETE, TrialState.PRUNED)]
    optional = [name for name in distributions if any(name not in trial.params for trial in history)]
    space = jlr.Space({name: _as_parameter(distributions[name], name in optional) for name in distributions})
    values = np.array([trial.values for trial in used])
    labels = values[:, 0] if len(objectives) == 1 else dict(zip(objectives, values.T, strict=True))
    with jlr.diagnostics.collecting(jlr.diagnostics.LabelWarning) as penalty_warnings:
        runs = [_as_run(trial.params, distributions) for trial in used]
        # Only `suggest` fits over a Space, so it is asked for one pick, which is not used. With a criterion as its aim
        # it leaves the labels as they are. Aiming to minimise would cap the worst labels, and "learn" would take those
        # for typos.
        belief: Any = jlr.suggest(runs, labels, space, 1, aim=jlr.criteria.UpperBound(output=0)).belief
    not_finite = {trial.number for trial in complete} - {trial.number for trial in used}
    # Each warning's attribute `rows` holds the positions of the labels that it took for penalties.
    penalised = {used[row].number for warning in penalty_warnings for row in vars(warning)["rows"]}
    _warn_of_unused_values(not_finite | penalised)
    return _with_optional_columns(belief, optional)


def _as_parameter(distribution: BaseDistribution, is_optional: bool) -> "jlr.Range | list[object]":
    """Return a distribution as a parameter of the Space. A choice that some trials lack is None in those."""
    if not isinstance(distribution, CategoricalDistribution):
        # The step is left out, so that the belief fills a missing value with the range's middle, as `_as_run` does.
        numeric = as_numeric(distribution)
        return jlr.Range(numeric.low, numeric.high, log=numeric.log)
    choices = [*distribution.choices, None] if is_optional else distribution.choices
    # In a table, NaN and an empty text are missing values just as None is, so the three are one level.
    levels = [None if choice == "" or choice != choice else choice for choice in choices]
    return [level for position, level in enumerate(levels) if levels.index(level) == position]


def _as_run(params: Params, distributions: Distributions) -> Params:
    """Return a trial's parameters with a stand-in for each that it lacks, since a Space needs them all.

    The stand-in is None for a choice, and the middle of the range (geometric, on a log scale) for a number.
    """
    run = {}
    for name, distribution in distributions.items():
        if isinstance(distribution, CategoricalDistribution):
            run[name] = params.get(name)
        else:
            run[name] = number_or_stand_in(distribution, params.get(name))
    return run


def _with_optional_columns(belief: "jlr.Process | jlr.Separate", names: list[str]) -> "jlr.Process | jlr.Separate":
    """Return a belief that accepts tables without these columns, and takes their values as missing.

    A Space's `when` would do that only for a parameter that depends on one choice or integer. An objective may also ask
    for a parameter above some threshold of a float, or only from some trial on.
    """

    def reads_tables(part: object) -> bool:
        return isinstance(part, jlr.basis.Encoded)

    def with_optional(part: Any) -> Any:
        if not reads_tables(part):
            return part
        return jlr.basis.Encoded(part.basis, dataclasses.replace(part.schema, optional=tuple(names)))

    return jax.tree.map(with_optional, belief, is_leaf=reads_tables)


def _warn_of_unmodelled_parameters(trials: list[FrozenTrial], distributions: Distributions) -> None:
    """Warn of the parameters that vary among the trials, but are not in `distributions`."""
    others = {name for trial in trials for name in trial.params} - distributions.keys()
    varied = [
        name for name in others if len({repr(trial.params[name]) for trial in trials if name in trial.params}) > 1
    ]
    if varied:
        warnings.warn(
            f"The belief ignores the parameters {sorted(varied)[:20]}, so their effects count as noise. Either their "
            "latest range has one value, or a Space cannot hold them.",
            jlr.diagnostics.ColumnWarning,
            stacklevel=_USERS_LINE,
        )


def _warn_of_unused_values(numbers: set[int]) -> None:
    """Warn that the complete trials with these numbers were left out, if there are any."""
    if numbers:
        message = (
            f"Trials {sorted(numbers)[:20]}, {len(numbers):,} in all, have values that are infinite or look like "
            "penalties, such as 1e30 or 9999, so the belief leaves those out."
        )
        warnings.warn(jlr.diagnostics.LabelWarning(message, sorted(numbers)), stacklevel=_USERS_LINE)

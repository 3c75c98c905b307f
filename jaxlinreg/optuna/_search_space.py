"""Translate between an Optuna study's parameters and a `jaxlinreg.Space`.

Optuna's names may be any text, and its choices need not be text at all, so the Space knows both by position. Its
parameters have the *aliases* "p0", "p1" and so on, and the *levels* of a categorical one are "#0", "#1" and so on. A
trial's *params* are in Optuna's terms, and a *run* is the same point in the Space's terms.

Optuna does not declare conditional parameters: an objective just asks for them in some trials and not in others. So a
parameter's condition is inferred from the history, as a *parent* whose value tells those trials apart.
"""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

import jaxlinreg as jlr

Distributions = dict[str, BaseDistribution]
Params = dict[str, Any]
Run = dict[str, Any]

# A Space can hold this many parameters, and this many choices for each.
_MAX_PARAMETERS = 256
_MAX_CHOICES = 10_000
# Float64 holds every whole number up to this.
_LARGEST_WHOLE = 2**53
# An integer with more values than this is not considered as a parent.
_MAX_PARENT_VALUES = 64
# A past run has this value for a choice that the distribution lacks, or for a categorical parameter that its trial
# never asked for. The Space does not list it, so it is never picked, and the model counts it as one other level.
_UNLISTED = "unlisted"


def latest_distributions(trials: list[FrozenTrial]) -> Distributions:
    """Return the last distribution of each parameter in these trials, if it has several values and a Space can hold it.

    Only the first `_MAX_PARAMETERS` such parameters to appear are returned. The result is sorted by name.
    """
    latest: Distributions = {}
    for trial in trials:
        latest |= trial.distributions
    names = [name for name, distribution in latest.items() if not distribution.single() and _fits_a_space(distribution)]
    return {name: latest[name] for name in sorted(names[:_MAX_PARAMETERS])}


def _fits_a_space(distribution: BaseDistribution) -> bool:
    """Say whether a Space can hold a parameter with this distribution."""
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices) <= _MAX_CHOICES
    if isinstance(distribution, IntDistribution):
        return max(-distribution.low, distribution.high) <= _LARGEST_WHOLE
    numeric = as_numeric(distribution)
    return math.isfinite(numeric.high - numeric.low)


class _ParentCondition(NamedTuple):
    """When a conditional parameter applies: its parent's name in Optuna, and that parent's values in the Space."""

    parent: str
    values: list[object]


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """The parameters of a study that are modelled, and the conversion between its trials and the runs of a Space.

    Attributes:
        distributions: each parameter's distribution, by its name in Optuna. Their order gives the aliases.
        conditions: the condition of each parameter that is known to be conditional, by the same names.
        fixed: the values that the next trial must have, such as those of an enqueued trial, by the same names.
    """

    distributions: Distributions
    conditions: dict[str, _ParentCondition]
    fixed: Params

    @classmethod
    def of(cls, distributions: Distributions, trials: list[FrozenTrial], fixed: Params) -> "SearchSpace":
        """Infer the conditions from a study's trials, and leave out the parameters that its objective has dropped.

        A parameter counts as dropped if it has no condition, and the objective once asked for it in every trial of a
        stretch, but never before that stretch or since.
        """
        # A trial that failed may have stopped before it asked for all its parameters, so it is no evidence.
        history = [trial.params for trial in trials if trial.state in (TrialState.COMPLETE, TrialState.PRUNED)]
        kept, conditions = {}, {}
        for name, distribution in distributions.items():
            is_present = [name in params for params in history]
            if any(is_present) and not all(is_present):
                condition = _infer_condition(name, distributions, history)
                if condition is not None:
                    conditions[name] = condition
                elif _was_dropped(is_present):
                    continue
            kept[name] = distribution
        return cls(kept, {name: condition for name, condition in conditions.items() if condition.parent in kept}, fixed)

    @property
    def aliases(self) -> dict[str, str]:
        """Return each parameter's name in the Space, by its name in Optuna."""
        return {name: f"p{position}" for position, name in enumerate(self.distributions)}

    def as_space(self) -> "jlr.Space":
        """Return the Space of the next trial. A fixed parameter is held at its value, if its distribution has it."""
        aliases = self.aliases
        parameters = {aliases[name]: _as_parameter(distribution) for name, distribution in self.distributions.items()}
        # `when` gives each conditional parameter the values of its parent at which it applies.
        when = {aliases[name]: {aliases[parent]: values} for name, (parent, values) in self.conditions.items()}
        # A fixed number becomes an equation in `where`. A fixed choice is held by forbidding all the other levels.
        where, forbid = [], []
        for name in self.fixed.keys() & aliases.keys():
            distribution, alias = self.distributions[name], aliases[name]
            value = _encode(distribution, self.fixed[name])
            if isinstance(value, str):
                if value != _UNLISTED:
                    forbid.append({alias: [level for level in _discrete_values(distribution) if level != value]})
            elif distribution._contains(value):  # Optuna has no public test of this.
                where.append(f"{alias} = {float(value)!r}")
        return jlr.Space(parameters, where=sorted(where), forbid=forbid, when=when)

    def to_run(self, params: Params) -> Run:
        """Return a trial's parameters as a run, which has a value even for those that the trial never asked for."""
        return {alias: _run_value(self.distributions[name], name, params) for name, alias in self.aliases.items()}

    def to_params(self, run: Run) -> Params:
        """Return a run that `suggest` picked as a trial's parameters.

        Unlike a run from `to_run`, a pick lacks the conditional parameters that do not apply, and so does the result.
        """
        params = {}
        for name, alias in self.aliases.items():
            if alias in run:
                # Optuna's internal form is a float: the number itself, or the position of a choice.
                params[name] = self.distributions[name].to_external_repr(float(str(run[alias]).lstrip("#")))
        return params


def _infer_condition(name: str, distributions: Distributions, history: list[Params]) -> _ParentCondition | None:
    """Find a parent whose values tell the trials that have this parameter from the rest, or return None.

    The parent must appear in all the trials that have the parameter, and in some that do not. No value of the parent
    may occur in both kinds of trial. Of several such parents, the one with the fewest values is taken. The parameter
    then applies at each of the parent's values, except those at which some trial lacked the parameter.
    """
    having = [params for params in history if name in params]
    for parent in sorted(distributions, key=lambda parent: len(_discrete_values(distributions[parent]))):
        distribution = distributions[parent]
        parent_values = _discrete_values(distribution)
        lacking = [params for params in history if parent in params and name not in params]
        if not lacking or not parent_values or any(parent not in params for params in having):
            continue
        present_at = {_encode(distribution, params[parent]) for params in having}
        absent_at = {_encode(distribution, params[parent]) for params in lacking}
        values = [value for value in parent_values if value not in absent_at]
        if values and present_at.isdisjoint(absent_at):
            return _ParentCondition(parent, values)
    return None


def _was_dropped(is_present: list[bool]) -> bool:
    """Say whether a parameter appears in just one unbroken stretch of trials, which has ended.

    `is_present` marks the trials that have the parameter, and some trial must. [False, True, False] counts as dropped.
    """
    since_first = is_present[is_present.index(True) :]
    return False in since_first and not any(since_first[since_first.index(False) :])


def as_numeric(distribution: BaseDistribution) -> FloatDistribution | IntDistribution:
    """Tell the type checker that a distribution that is not categorical has a range."""
    return cast(FloatDistribution | IntDistribution, distribution)


def _levels(distribution: CategoricalDistribution) -> list[str]:
    """Return the levels that stand for a distribution's choices in the Space."""
    return [f"#{position}" for position in range(len(distribution.choices))]


def _as_parameter(distribution: BaseDistribution) -> "jlr.Range | list[str]":
    """Return a distribution as a parameter of the Space."""
    if isinstance(distribution, CategoricalDistribution):
        return _levels(distribution)
    numeric = as_numeric(distribution)
    return jlr.Range(numeric.low, numeric.high, log=numeric.log, step=numeric.step)


def _discrete_values(distribution: BaseDistribution) -> Sequence[object]:
    """Return a possible parent's values in the Space. They are empty unless it is categorical or a small integer."""
    if isinstance(distribution, CategoricalDistribution):
        return _levels(distribution)
    if isinstance(distribution, IntDistribution):
        values = range(distribution.low, distribution.high + 1, distribution.step)
        if len(values) <= _MAX_PARENT_VALUES:
            return values
    return ()


def _encode(distribution: BaseDistribution, value: Any) -> float | str:
    """Return a parameter's value in the Space's terms: a number as it is, and a choice as its level or `_UNLISTED`."""
    if not isinstance(distribution, CategoricalDistribution):
        return value
    try:
        return f"#{distribution.to_internal_repr(value):.0f}"
    except ValueError:
        return _UNLISTED


def _run_value(distribution: BaseDistribution, name: str, params: Params) -> float | str:
    """Return a trial's value of one parameter in the Space's terms, or a stand-in if it has none that fits.

    The trial may have lacked the parameter, or drawn it from another distribution, as one of an earlier study may.
    """
    if isinstance(distribution, CategoricalDistribution):
        return _encode(distribution, params[name]) if name in params else _UNLISTED
    return number_or_stand_in(distribution, params.get(name))


def number_or_stand_in(distribution: BaseDistribution, value: Any) -> float:
    """Return a trial's value of a numeric parameter, or a stand-in if this distribution's scale cannot hold it."""
    numeric = as_numeric(distribution)
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        # It is absent, or was a choice such as None or "auto". The middle of the range stands in for it.
        return math.sqrt(numeric.low * numeric.high) if numeric.log else (numeric.low + numeric.high) / 2
    if numeric.log and value <= 0:
        return numeric.low
    return cast(float, value)

"""Parse the goal of `select` from --target, --maximize, --minimize, --aim and --require, and name the best runs.

A response is a measured column, and is known by its key (its tidied, case-folded name). It is *sought* if it is to be
maximised, minimised or brought to an aimed value. One from --target or --classify is only to be *learnt*: predicted
well. A response may have a *requirement*: bounds from --require. A *result* is its measured value in one run.

`Runs` holds the n past runs, from --labelled. By a response's key, its `names` gives the name as it was typed, and its
`measured` the results, (n,), in the table's own units. Its `logs` is the keys of the --log responses.
"""

import argparse
import dataclasses
import math
import re
from typing import cast

import numpy as np

import jaxlinreg as jlr

from ..files.table import NUMBER, key_of
from ..messages import UserError, say
from .results import response_names
from .runs import Runs

_MOST_RUNS_NAMED = 20
_MOST_INPUTS_NAMED = 20


@dataclasses.dataclass(frozen=True)
class Aims:
    """The goal of a `select` command. Both dicts are by response.

    Attributes:
        by_response: `suggest`'s `aim`, which is "maximize", "minimize", an aimed value, or "learn". The responses that
            are sought come first.
        requirements: `suggest`'s `require`, which is the bounds (low, high) that a response must lie within.
    """

    by_response: dict[str, str | float]
    requirements: dict[str, tuple[float, float]]

    @classmethod
    def of(cls, options: argparse.Namespace) -> "Aims":
        """Read the flags, and raise if they contradict each other."""
        sought = _read_sought(options)
        if options.require and not sought:
            raise UserError("--require weights a search, so it needs --maximize, --minimize or --aim.")
        if sought and options.criterion:
            raise UserError("--criterion is for learning, with --target. A search chooses its own.")
        names = response_names(options, [*sought, *options.target])  # these, or else the column of --classify
        if not names and options.labelled:
            raise UserError(
                "Name the measured column of --labelled with --target, --maximize, --minimize, --aim or --classify."
            )
        learnt = {key_of(name): "learn" for name in names if key_of(name) not in sought}
        return cls(sought | learnt, _read_requirements(options.require))

    @property
    def responses(self) -> list[str]:
        """Return the keys of all the responses that have an aim or a requirement."""
        return list(self.by_response | self.requirements)

    @property
    def sought(self) -> list[str]:
        """Return the keys of the responses that are to be maximised, minimised or brought to an aimed value."""
        return [key for key, aim in self.by_response.items() if aim != "learn"]

    def as_modelled(self, runs: Runs) -> "Aims":
        """Return these aims and requirements on the modelled scale, which for a --log response is its logarithm."""

        def scaled(key: str, value: float) -> float:
            if key not in runs.logs or math.isinf(value):
                return value
            if value <= 0:
                raise UserError(f"{runs.names[key]!r} is on a log scale, so its aim and limits must be above zero.")
            return math.log(value)

        aims = {key: aim if isinstance(aim, str) else scaled(key, aim) for key, aim in self.by_response.items()}
        requirements = {key: (scaled(key, low), scaled(key, high)) for key, (low, high) in self.requirements.items()}
        return Aims(aims, requirements)

    def tell_best_runs(self, runs: Runs, is_allowed: np.ndarray) -> None:
        """Print the best past run by its measured results, or the Pareto front if several responses are sought.

        Only runs that meet --require count, and only if `is_allowed`, (n,), says that their inputs satisfy constraints
        such as --where. The message calls those constraints "the limits".
        """
        measured = {key: np.where(is_allowed, results, np.nan) for key, results in runs.measured.items()}
        front = jlr.diagnostics.pareto_front(measured, self.by_response, require=self.requirements)
        proviso = ""
        if self.requirements:
            proviso += " that meets --require"
        if not is_allowed.all():
            proviso += " within the limits"
        if len(front) == 0:
            say(f"No run so far has every result{proviso}.")
        elif len(self.sought) == 1:
            say(f"The best run so far{proviso} is {self._describe_run(runs, front[0])}.")
        else:
            say(f"The Pareto front has {len(front):,} of the runs. No run{proviso} beats one of these on every aim:")
            lines = [f"  {self._describe_run(runs, run)}" for run in front[:_MOST_RUNS_NAMED]]
            if len(front) > _MOST_RUNS_NAMED:
                lines.append("  …")
            say("\n".join(lines))

    def describe_incumbent(self, suggestion: "jlr.Suggestion", runs: Runs, incumbent: int) -> dict[str, str]:
        """Describe the best run so far (the incumbent) and the new runs' expected gain, as {heading: text}.

        `incumbent` is the position of `suggestion.best` among the runs. Exactly one response must be sought. The
        numbers are in the table's own units, except that a --log response's gain is a percentage.
        """
        (key,) = self.sought
        best = cast("jlr.Best", suggestion.best)
        interval = best.prediction, best.low, best.high  # on the modelled scale
        # The gain is how much better than the incumbent the best pick is expected to be, on the modelled scale.
        gain = float(suggestion.gain) if suggestion.gain else 0.0
        if key in runs.logs:
            value, low, high = np.exp(interval)
            gain_text = f"{math.expm1(gain):.1%}"
        else:
            value, low, high = interval
            gain_text = f"{gain:.3g}"
        value_text, low_text, high_text = (_format_in_interval(number, high - low) for number in (value, low, high))
        name = runs.names[key]
        return {
            "Run to adopt now": f"{self._describe_run(runs, incumbent)}. Run again, it should give {name} = "
            f"{value_text} (95% between {low_text} and {high_text}).",
            "Expected gain": f"the best of these picks should be {gain_text} better than that, in {name}.",
        }

    def _describe_run(self, runs: Runs, run: int) -> str:
        """Say where a run is written, what it gave in the responses that are sought, and what its inputs were."""
        table, row = runs.locate(run)
        keys = [column.key for column in runs.inputs.columns[:_MOST_INPUTS_NAMED]]
        results = ", ".join(f"{runs.names[key]} = {runs.measured[key][run]:.10g}" for key in self.sought)
        inputs = ", ".join(f"{table.names[key]} = {str(table.columns[key][row]).strip()}" for key in keys)
        return f"row {row + 1} of {table.path}, with {results}: {inputs}"


def _format_in_interval(value: float, interval_width: float) -> str:
    """Format a number to 3 significant digits, or to more if needed to reach the second digit of the width."""
    digits = 3
    if 0 < interval_width < abs(value) < math.inf:
        digits = max(digits, math.ceil(math.log10(abs(value) / interval_width)) + 2)
    return f"{value:.{min(digits, 16)}g}"  # A float64 holds about 16 digits.


def _read_sought(options: argparse.Namespace) -> dict[str, str | float]:
    """Return the aim of each response that --maximize, --minimize or --aim names."""
    pairs: list[tuple[str, str | float]] = [(key_of(name), "maximize") for name in options.maximize]
    pairs += [(key_of(name), "minimize") for name in options.minimize]
    for text in options.aim:
        match = re.fullmatch(rf"(.+)=\s*({NUMBER})\s*", text)
        if not match:
            raise UserError(f"Expected --aim NAME=VALUE, with the number to hit; got {text!r}.")
        name, number = match.groups()
        pairs.append((key_of(name), float(number)))
    aims = dict(pairs)
    for key, aim in pairs:
        if aims[key] != aim:
            raise UserError(f"{key!r} has two different aims. Give it one.")
    return aims


def _read_requirements(texts: list[str]) -> dict[str, tuple[float, float]]:
    """Return the closed interval that all the --require flags leave to each response that they name."""
    requirements: dict[str, tuple[float, float]] = {}
    for text in texts:
        match = re.fullmatch(rf"(.+?)\s*([<>])(=?)\s*({NUMBER})\s*", text)
        if not match:
            raise UserError(f"Expected --require NAME<VALUE or NAME>VALUE; got {text!r}.")
        name, sign, or_equal, number = match.groups()
        bound = float(number)
        low, high = requirements.get(key_of(name), (-np.inf, np.inf))
        if sign == "<":
            high = min(high, bound if or_equal else math.nextafter(bound, -math.inf))
        else:
            low = max(low, bound if or_equal else math.nextafter(bound, math.inf))
        requirements[key_of(name)] = low, high
    return requirements

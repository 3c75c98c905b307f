"""What select is for: --target, --maximize, --minimize, --aim and --require."""

import argparse
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import cast

import numpy as np

import jaxlinreg as jlr

from ..files.table import NUMBER, Table, key_of
from ..messages import UserError, say
from .runs import Runs, targets_of

_MOST_NAMED = 20


@dataclasses.dataclass(frozen=True)
class Aim:
    """`suggest`'s aim and require, by the columns' keys. The aims that are sought come first."""

    aims: dict[str, str | float]
    limits: dict[str, tuple[float, float]]

    @classmethod
    def of(cls, options: argparse.Namespace) -> "Aim":
        pairs: list[tuple[str, str | float]] = [(key_of(name), "maximize") for name in options.maximize]
        pairs += [(key_of(name), "minimize") for name in options.minimize]
        for text in options.aim:
            if not (match := re.fullmatch(rf"(.+)=\s*({NUMBER})\s*", text)):
                raise UserError(f"Expected --aim NAME=VALUE, with the number to hit; got {text!r}.")
            pairs.append((key_of(match[1]), float(match[2])))
        aims = dict(pairs)
        if twice := [key for key, aim in pairs if aims[key] != aim]:
            raise UserError(f"{twice[0]!r} has two different aims. Give it one.")
        if options.require and not aims:
            raise UserError("--require weights a search, so it needs --maximize, --minimize or --aim.")
        if aims and options.criterion:
            raise UserError("--criterion is for learning, with --target. A search chooses its own.")
        if not (measured := targets_of(options, [*aims, *options.target])) and options.labelled:
            raise UserError(
                "Name the measured column of --labelled with --target, --maximize, --minimize, --aim or --classify."
            )
        learnt = {key_of(name): "learn" for name in measured if key_of(name) not in aims}
        return cls(aims | learnt, _limits(options.require))

    @property
    def responses(self) -> list[str]:
        return list(self.aims | self.limits)

    @property
    def sought(self) -> list[str]:
        return [key for key, aim in self.aims.items() if aim != "learn"]

    def in_logs(self, runs: Runs) -> "Aim":
        """For the labels as they are modelled."""

        def scaled(key: str, value: float) -> float:
            if key not in runs.logs or math.isinf(value):
                return value
            if value <= 0:
                raise UserError(f"{runs.names[key]!r} is on a log scale, so its aim and limits must be above zero.")
            return math.log(value)

        aims = {key: aim if isinstance(aim, str) else scaled(key, aim) for key, aim in self.aims.items()}
        return Aim(aims, {key: (scaled(key, low), scaled(key, high)) for key, (low, high) in self.limits.items()})

    def tell_best(self, past: Sequence[Table], runs: Runs, is_allowed: np.ndarray) -> None:
        """By the results as they were measured, among the runs that are allowed."""
        measured = {key: np.where(is_allowed, own, np.nan) for key, own in runs.measured.items()}
        front = jlr.diagnostics.pareto_front(measured, self.aims, require=self.limits)
        which = " that meets --require" * bool(self.limits) + " within the limits" * (not is_allowed.all())
        if len(front) == 0:
            say(f"No run so far has every result{which}.")
        elif len(self.sought) == 1:
            say(f"The best run so far{which} is {self._described(past, runs, front[0])}.")
        else:
            say(f"The Pareto front has {len(front):,} of the runs. No run{which} beats one of these on every aim:")
            lines = [f"  {self._described(past, runs, run)}" for run in front[:_MOST_NAMED]]
            say("\n".join(lines) + "\n  …" * (len(front) > _MOST_NAMED))

    def answer(self, new: "jlr.Suggestion", past: Sequence[Table], runs: Runs, run: int) -> dict[str, str]:
        """What to adopt, which is that past run, and what the picks may add, in the table's own units."""
        best = cast("jlr.Best", new.best)
        gain = float(new.gain or 0)
        (key,) = self.sought
        value, low, high = np.exp(best[1:]) if key in runs.logs else best[1:]
        gained = f"{math.expm1(gain):.1%}" if key in runs.logs else f"{gain:.3g}"
        return {
            "Run to adopt now": f"{self._described(past, runs, run)}. Run again, it should give {runs.names[key]} = "
            f"{precise(value, high - low)} (95% between {precise(low, high - low)} and {precise(high, high - low)}).",
            "Expected gain": f"the best of these picks should be {gained} better than that, in {runs.names[key]}.",
        }

    def _described(self, past: Sequence[Table], runs: Runs, run: int) -> str:
        table, row = [(table, row) for table in past for row in range(len(table))][run]
        inputs = list(dict.fromkeys(column.key for column in runs.inputs))
        results = ", ".join(f"{runs.names[key]} = {runs.measured[key][run]:.10g}" for key in self.sought)
        settings = ", ".join(f"{table.names[key]} = {str(table.columns[key][row]).strip()}" for key in inputs[:20])
        return f"row {row + 1} of {table.path}, with {results}: {settings}"


def precise(value: float, width: float) -> str:
    """With the digits that an interval of this width needs."""
    digits = math.ceil(math.log10(abs(value) / width)) + 2 if 0 < width < abs(value) < math.inf else 3
    return f"{value:.{min(max(digits, 3), 16)}g}"


def _limits(texts: list[str]) -> dict[str, tuple[float, float]]:
    limits: dict[str, tuple[float, float]] = {}
    for text in texts:
        if not (match := re.fullmatch(rf"(.+?)\s*([<>])(=?)\s*({NUMBER})\s*", text)):
            raise UserError(f"Expected --require NAME<VALUE or NAME>VALUE; got {text!r}.")
        low, high = limits.get(key_of(match[1]), (-np.inf, np.inf))
        value = float(match[4])
        if not match[3]:
            value = math.nextafter(value, -math.inf if match[2] == "<" else math.inf)
        limits[key_of(match[1])] = (low, min(high, value)) if match[2] == "<" else (max(low, value), high)
    return limits

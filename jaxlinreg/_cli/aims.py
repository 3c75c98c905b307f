"""What select is for: --target, --maximize or --minimize, and --require."""

import argparse
import dataclasses
import re
from collections.abc import Sequence

import numpy as np

import jaxlinreg as jlr

from .messages import UserError, say
from .runs import Response
from .table import NUMBER, Table, key_of


@dataclasses.dataclass(frozen=True)
class Limit:
    """A response must be below the value, or else above it."""

    key: str
    below: bool
    value: float

    def met_by(self, values: np.ndarray) -> np.ndarray:
        return values <= self.value if self.below else values >= self.value

    def requirement(self, response: Response, posterior: "jlr.Posterior") -> "jlr.criteria.Requirement":
        if response.log and self.value <= 0:
            raise UserError(
                f"{response.name!r} is on a log scale, so a limit on it must be above zero; got {self.value:g}."
            )
        value = np.log(self.value) if response.log else self.value
        return (
            jlr.criteria.Requirement(posterior, below=value)
            if self.below
            else jlr.criteria.Requirement(posterior, above=value)
        )


@dataclasses.dataclass(frozen=True)
class Aim:
    """`sign` is 1 to maximise the one target, −1 to minimise it, and 0 to learn about all the targets."""

    targets: list[str]
    sign: int
    limits: list[Limit]

    @classmethod
    def of(cls, options: argparse.Namespace) -> "Aim":
        sought, limits = options.maximize or options.minimize, []
        for text in options.require:
            if not (match := re.fullmatch(rf"(.+?)\s*([<>])=?\s*({NUMBER})\s*", text)):
                raise UserError(f"Expected --require NAME<VALUE or NAME>VALUE; got {text!r}.")
            limits.append(Limit(key_of(match[1]), match[2] == "<", float(match[3])))
        if limits and not sought:
            raise UserError("--require weights a search, so it needs --maximize or --minimize.")
        if sought and options.criterion:
            raise UserError("--criterion is for learning, with --target. A search goes by expected improvement.")
        if options.labelled and not (sought or options.target):
            raise UserError("Name the measured column of --labelled with --target, --maximize or --minimize.")
        targets = list(dict.fromkeys(map(key_of, [sought] if sought else options.target)))
        return cls(targets, 0 if not sought else 1 if options.maximize else -1, limits)

    @property
    def responses(self) -> list[str]:
        return list(dict.fromkeys([*self.targets, *(limit.key for limit in self.limits)]))

    def ranked(self, past: Sequence[Table]) -> tuple[np.ndarray, np.ndarray]:
        """The measured runs, from the best, with those that meet the limits first; and whether each run meets them."""
        values, meets = column_of(past, self.targets[0]), np.ones(sum(map(len, past)), bool)
        for limit in self.limits:
            meets &= limit.met_by(column_of(past, limit.key))
        order = np.lexsort((-self.sign * values, ~meets))
        return order[~np.isnan(values[order])], meets

    def tell_best(self, past: Sequence[Table], keys: list[str]) -> None:
        order, meets = self.ranked(past)
        if not meets[order[0]]:
            say("No run so far is known to meet every --require.")
            return
        table, row = [(table, row) for table in past for row in range(len(table))][order[0]]
        settings = ", ".join(f"{table.names[key]} = {str(table.columns[key][row]).strip()}" for key in keys[:20])
        result = f"{table.names[self.targets[0]]} = {column_of([table], self.targets[0])[row]:.10g}"
        which = " that meets --require" * bool(self.limits)
        say(f"The best run so far{which} is row {row + 1} of {table.path}, with {result}: {settings}.")

    def improvement(
        self, past: Sequence[Table], fitted: dict[str, tuple[Response, "jlr.Posterior"]]
    ) -> "jlr.criteria.ExpectedImprovement":
        """Over the best predicted label among the runs that meet the limits, since a lucky label would mislead."""
        response, posterior = fitted[self.targets[0]]
        means, meets = (
            self.sign * np.asarray(jlr.predict(posterior, response.x).mean),
            self.ranked(past)[1][response.rows],
        )
        best = self.sign * (means[meets].max() if meets.any() else means.min())
        requiring = [limit.requirement(*fitted[limit.key]) for limit in self.limits]
        return jlr.criteria.ExpectedImprovement(best, minimize=self.sign < 0, requiring=requiring)


def column_of(tables: Sequence[Table], key: str) -> np.ndarray:
    return np.concatenate([table.numbers(table.find(key), may_be_empty=True, may_be_levels=False) for table in tables])

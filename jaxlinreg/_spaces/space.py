"""A Space describes the runs that are possible by their parameters and rules, where a pool would list them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from .._arrays.inputs import seed_of
from .._runtime.types import Table
from .grid import grid_of
from .limits import MixtureRule
from .rules import Allow, Rules
from .sparsity import AtMost


class Space:
    """The runs that `suggest` may choose (a search space): named parameters, and the constraints among them.

    Args:
        parameters: {name: a Range, a list of levels, or one fixed value}, 256 at most. A fixed value may stand alone if
            it is of a simple type, such as a number or text. Put any other object in a list of one.
        where: linear limits (constraints) on the numeric parameters, such as "2*u + v <= 4", as for
            `design.linear_limits`. A limit is ignored in a run from which one of the limit's parameters is absent (see
            `when`).
        forbid: combinations that cannot be run, each as {name: a level, or a list of levels}.
        mixture: (names, total) for numeric parameters with a fixed sum, or just their names for a sum of 1. It may
            also be a list of such rules, which all hold.
        when: {name: {other: its levels}}. The parameter `name` applies only in runs where `other` has one of those
            levels, and is otherwise absent.
        resolution: rounds each continuous Range to a step of this fraction of its span, rounded up to 1, 2 or 5 times a
            power of ten. Steps may be finer on a log scale, and for the terms of an equality or a mixture.
        allow: any other constraint, as a function. It takes {name: a NumPy column of runs}, and returns True for each
            run that is possible. An absent number is NaN there, and an absent level None.
        at_most: (names, k) for numeric parameters, such as ingredients, of which at most k are not 0 in any run. It may
            also be a list of such rules, which all hold.

    >>> space = jlr.Space({"depth": jlr.Range(1, 9, step=2), "kind": ["a", "b"]}, forbid=[{"kind": "a", "depth": 9}])
    >>> space.contains([{"depth": 9, "kind": "a"}, {"depth": 9, "kind": "b"}, {"depth": 2, "kind": "b"}]).tolist()
    [False, True, False]
    """

    def __init__(
        self,
        parameters: Mapping[str, object],
        *,
        where: Iterable[str] = (),
        forbid: Iterable[Mapping[str, object]] = (),
        mixture: MixtureRule | Sequence[MixtureRule] | None = None,
        when: Mapping[str, Mapping[str, object]] | None = None,
        resolution: float | None = None,
        allow: Allow | None = None,
        at_most: AtMost | Sequence[AtMost] | None = None,
    ) -> None:
        self._rules = Rules(parameters, where, forbid, mixture, when, resolution, allow, at_most)
        self.parameters = dict(parameters)

    def __repr__(self) -> str:
        return f"Space({self.parameters})"

    def contains(self, runs: Table) -> np.ndarray:
        """Mark the runs, in a list of dicts or a table, that belong to the space, (n,)."""
        return self._rules.contains(self._rules.read(runs, "runs"))

    def grid(self, *, key: Array | None = None) -> list[dict[str, Any]]:
        """Return candidates for a design: every level, 3 to 21 values of each Range, and the linear limits' corners.

        A Range with fewer values gives them all. Only runs that satisfy the constraints are returned. From a grid of
        over 20,000 points, that many are drawn at random with `key`.
        """
        return self._rules.as_dicts(grid_of(self._rules, np.random.default_rng(seed_of(key))))

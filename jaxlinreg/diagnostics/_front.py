"""Find the Pareto front of some runs, for aims (objectives) and requirements, written as for `suggest`."""

import numpy as np

from .._fit.labels import Labels
from .._runtime.types import Table
from .._suggest.goal import Aim, BoundsByOutput, Goal
from ..criteria._front import undominated
from ..tables._cells import columns_of


def pareto_front(y: Table, aim: Aim, *, require: BoundsByOutput | None = None) -> np.ndarray:
    """Return the positions of the runs that meet the requirements, and that no other such run dominates.

    One run dominates another if it is at least as good in every aim, and better in one. The positions are in order of
    the first aim, from the best. With one aim they are those of the best runs.

    Args:
        y: labels, (n,) or (n, t), or a table. A run is left out if it lacks the label of an aim or a requirement.
        aim: "maximize", "minimize", a value to come near, or a dict of these by output. "learn" ignores an output.
        require: the requirements, as a dict of (low, high) bounds by output, as for `suggest`.

    >>> jlr.diagnostics.pareto_front([[1, 5], [2, 2], [3, 3], [0, 9]], "minimize").tolist()
    [3, 0, 1]
    """
    first_column = next(iter(columns_of(y, "y").values()))
    labels = Labels.of(y, n=len(first_column))
    columns = labels.columns.astype(float)
    goal = Goal.of(aim, require, labels)  # Its `aims` leave out the outputs that are only to be learned.
    if not goal.aims:
        raise ValueError('A front needs an aim other than "learn".')
    rows = np.flatnonzero(goal.mark_feasible(columns))
    # Each aim becomes a column in which higher is better.
    utilities = np.column_stack([goal.utility(output, columns[rows, output]) for output in goal.aims])
    front = np.flatnonzero(undominated(utilities))
    return rows[front[np.argsort(-utilities[front, 0], kind="stable")]]

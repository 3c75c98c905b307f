"""Turn a Space's runs into a model's inputs, and let the fitted model read the caller's own tables.

Runs are arrays of numbers, (n, d), with NaN where a parameter is absent, as in `rules.py`. A model sees them in one of
three forms: `as_shares`, where each number is its place in its range from 0 to 1, `as_logs` or `as_values`. Each fills
in the absent parameters. `reading_runs` puts the same conversion inside a basis.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import default_float
from .._runtime.pytree import pytree, static
from ..basis import Basis, Encoded, Filled, Transformed
from ..tables import Schema
from .parameters import Levels, ListedNumbers, Parameter, Pinned, Range, ends_of
from .rules import Rules

#: The code of a category in a run that lacks it.
ABSENT = -2
# The line through these knots maps each number to itself.
_IDENTITY_KNOTS = np.array([[0.0, 1.0], [0.0, 1.0]])


@pytree
class Shares(Transformed):
    """A basis whose inputs are first mapped to shares of their ranges, each along a piecewise linear curve.

    Attributes:
        basis: the basis of the shares.
        knots: for each input, (2, k): k rising numbers, and their shares. The curve goes on straight past the ends.
        logs: for each input, whether its curve is of its logarithm.
    """

    basis: Basis
    knots: tuple[Array, ...]
    logs: tuple[bool, ...] = static()

    def transform(self, x: Array) -> Array:
        columns = []
        for values, knots, is_log in zip(x.T, self.knots, self.logs, strict=True):
            knot_numbers, knot_shares = knots.astype(x.dtype)
            numbers = jnp.log(values) if is_log else values
            columns.append(jnp.interp(numbers, knot_numbers, knot_shares, left="extrapolate", right="extrapolate"))
        return jnp.stack(columns, axis=1)


def as_shares(rules: Rules, runs: np.ndarray) -> np.ndarray:
    """Return the runs with a share for each numeric parameter, and a code for each level."""
    stand_ins = [_stand_in(kind) if isinstance(kind, Levels) else np.nan for kind in rules.kinds]
    codes = np.where(np.isnan(runs), stand_ins, runs)
    return np.where(rules.is_level, codes, rules.shares_of(runs))


def as_values(rules: Rules, runs: np.ndarray) -> np.ndarray:
    """Return the runs' own numbers, with a stand-in for each parameter that is absent."""
    return np.where(np.isnan(runs), list(map(_stand_in, _underlying_kinds(rules))), runs)


def as_logs(rules: Rules, runs: np.ndarray) -> np.ndarray:
    """Return what `as_values` does, with the natural logarithm of each parameter whose range has `log=True`."""
    values = as_values(rules, runs)
    return np.log(values, out=values, where=np.array(list(map(_is_log, _underlying_kinds(rules)))))


def reading_runs(basis: Basis, rules: Rules, takes_shares: bool, takes_logs: bool) -> Basis:
    """Wrap a basis so that it reads the caller's tables of runs.

    The basis takes what `as_shares` gives if `takes_shares`, or else what `as_logs` gives if `takes_logs`, and
    otherwise what `as_values` gives.
    """
    kinds = _underlying_kinds(rules)
    logs = tuple(map(_is_log, kinds))
    if takes_shares or (takes_logs and any(logs)):
        curves = [_knots(kind) if takes_shares else _IDENTITY_KNOTS for kind in kinds]
        basis = Shares(basis, tuple(jax.device_put(knots.astype(default_float())) for knots in curves), logs)
    return Encoded(Filled(basis, list(map(_stand_in, kinds))), _schema_of(rules))


def _schema_of(rules: Rules) -> Schema:
    """Return the schema of tables of runs, in which a level's code is its position in the space's list.

    A category that may be absent lists a blank level too, so that `ABSENT` is not taken for an unknown code.
    """
    levels: list[list[str] | None] = []
    codes: list[list[int] | None] = []
    for column, kind in enumerate(rules.kinds):
        if not isinstance(kind, Levels):
            levels.append(None)
            codes.append(None)
        elif column in rules.conditional:
            levels.append([*kind.names, ""])
            codes.append([*range(kind.count), ABSENT])
        else:
            levels.append(kind.names)
            codes.append([*range(kind.count)])
    return Schema(rules.names, levels, codes, optional=[rules.names[column] for column in rules.conditional])


def _underlying_kinds(rules: Rules) -> list[Parameter]:
    """Return the parameters, with the one that each `Pinned` wraps in its place."""
    return [kind.kind if isinstance(kind, Pinned) else kind for kind in rules.kinds]


def _is_log(kind: Parameter) -> bool:
    return isinstance(kind, Range) and kind.log


def _knots(kind: Parameter) -> np.ndarray:
    """Return the knots of the curve from a parameter's numbers, or their logarithms, to its shares, (2, k)."""
    if isinstance(kind, Levels):  # A code stays as it is.
        return _IDENTITY_KNOTS
    numbers = kind.every() if isinstance(kind, ListedNumbers) else ends_of(kind)
    if numbers[0] == numbers[-1]:  # A line needs two different knots.
        numbers = numbers[0] + np.array([0.0, 1.0])
    return np.array([np.log(numbers) if _is_log(kind) else numbers, kind.share_of(numbers)])


def _stand_in(kind: Parameter) -> float:
    """Return the number that fills a gap: the middle of a range, the code of the level None, or else `ABSENT`."""
    if isinstance(kind, Levels):
        return next((code for code, value in enumerate(kind.values) if value is None), ABSENT)
    knot_numbers, knot_shares = _knots(kind)
    middle = np.interp(0.5, knot_shares, knot_numbers)
    return float(np.exp(middle) if _is_log(kind) else middle)

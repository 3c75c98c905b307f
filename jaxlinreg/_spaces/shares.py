"""A basis of a Space's shares, as one that reads the parameters' own values."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import default_float
from .._runtime.pytree import pytree, static
from ..basis import Basis, Encoded, Filled, Transformed
from ..tables import Schema
from .parameters import Levels, Numbers, Parameter, Pinned
from .rules import Rules

#: The code of a category in a run that lacks it.
ABSENT = -2
# The knots of a line that maps each number to itself.
_UNCHANGED = np.array([[0.0, 1.0], [0.0, 1.0]])


@pytree
class Shares(Transformed):
    """Each input, or its logarithm, is mapped along the line through its `knots`, which goes on past the ends."""

    basis: Basis
    knots: tuple[Array, ...]
    logs: tuple[bool, ...] = static()

    def transform(self, x: Array) -> Array:
        columns = []
        for values, knots, log in zip(x.T, self.knots, self.logs, strict=True):
            given, shares = knots.astype(x.dtype)
            columns.append(jnp.interp(jnp.log(values) if log else values, given, shares, "extrapolate", "extrapolate"))
        return jnp.stack(columns, axis=1)


def _knots(kind: Parameter) -> np.ndarray:
    if isinstance(kind, Levels):  # a code stays as it is
        return _UNCHANGED
    values = np.array(kind.values, float) if isinstance(kind, Numbers) else kind.at(np.array([0.0, 1.0]))
    if values[0] == values[-1]:
        values = values[0] + np.array([0.0, 1.0])
    return np.array([np.log(values) if getattr(kind, "log", False) else values, kind.share_of(values)])


def of_values(basis: Basis, rules: Rules, takes_shares: bool, takes_logs: bool) -> Basis:
    """A basis that reads tables of runs, from one of their shares, of `as_logs`, or else of their values."""
    kinds = _kinds(rules)
    logs = _logs(rules)
    if takes_shares or (takes_logs and any(logs)):
        lines = map(_knots, kinds) if takes_shares else [_UNCHANGED] * len(kinds)
        basis = Shares(basis, tuple(jax.device_put(knots.astype(default_float())) for knots in lines), logs)
    return Encoded(Filled(basis, list(map(_stand_in, kinds))), _schema_of(rules))


def _schema_of(rules: Rules) -> Schema:
    """A category that may be absent lists a blank level too, so that its code is not taken for an unknown one."""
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
    return Schema(rules.names, levels, codes, [rules.names[column] for column in rules.conditional])


def _kinds(rules: Rules) -> list[Parameter]:
    return [kind.kind if isinstance(kind, Pinned) else kind for kind in rules.kinds]


def _logs(rules: Rules) -> tuple[bool, ...]:
    return tuple(getattr(kind, "log", False) for kind in _kinds(rules))


def as_shares(rules: Rules, runs: np.ndarray) -> np.ndarray:
    """A share for each number, and a code for each level."""
    gaps = [_stand_in(kind) if isinstance(kind, Levels) else np.nan for kind in rules.kinds]
    return np.where(rules.is_level, np.where(np.isnan(runs), gaps, runs), rules.shares_of(runs))


def as_values(rules: Rules, runs: np.ndarray) -> np.ndarray:
    """With something in place of each parameter that is absent."""
    return np.where(np.isnan(runs), list(map(_stand_in, _kinds(rules))), runs)


def as_logs(rules: Rules, runs: np.ndarray) -> np.ndarray:
    """Like `as_values`, with the natural logarithm of each parameter whose range has `log=True`."""
    values = as_values(rules, runs)
    return np.log(values, out=values, where=np.array(_logs(rules)))


def _stand_in(kind: Parameter) -> float:
    """What a gap in a table stands for: the level None, or else a parameter that is absent."""
    if isinstance(kind, Levels):
        return next((code for code, value in enumerate(kind.values) if value is None), ABSENT)
    given, shares = _knots(kind)
    middle = np.interp(0.5, shares, given)
    return float(np.exp(middle) if getattr(kind, "log", False) else middle)

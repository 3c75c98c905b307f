"""Turn a Space's runs into a model's inputs, and let the fitted model read the caller's own tables.

The n runs of d parameters are an array, (n, d), of *numbers*: a numeric value, a level's position in its list (its
*code*), or NaN where a conditional parameter is absent. A model's inputs are made by `as_shares`, `as_logs` or
`as_values`. A *share* is a number's normalised position in its range, from 0 to 1. All three functions put a stand-in
for each absent parameter. `reading_runs` puts the same conversion inside a basis (a feature map).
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

#: The code of a categorical parameter in a run from which it is absent. −1 is taken, by levels that are not listed.
ABSENT = -2
# The line through these knots maps each number to itself.
_IDENTITY_KNOTS = np.array([[0.0, 1.0], [0.0, 1.0]])


@pytree
class Shares(Transformed):
    """A basis whose inputs are first mapped to shares of their ranges, each along a piecewise linear curve.

    An identity curve leaves an input as it is, which serves for codes, and for taking only logarithms.

    Attributes:
        basis: the basis that is applied to the shares.
        knots: for each input, (2, k): k rising numbers, and their shares. The curve is extrapolated linearly.
        logs: for each input, whether its logarithm is taken first. The knots are then logarithms too.
    """

    basis: Basis
    knots: tuple[Array, ...]
    logs: tuple[bool, ...] = static()

    def transform(self, x: Array) -> Array:
        """Map each column, or its logarithm, along its curve."""
        columns = []
        for values, knots, is_log in zip(x.T, self.knots, self.logs, strict=True):
            knot_numbers, knot_shares = knots.astype(x.dtype)
            numbers = jnp.log(values) if is_log else values
            columns.append(jnp.interp(numbers, knot_numbers, knot_shares, left="extrapolate", right="extrapolate"))
        return jnp.stack(columns, axis=1)


@pytree
class Exponentiated(Transformed):
    """A basis of a run's values, for inputs in which the columns that `logs` marks are their logarithms."""

    basis: Basis
    logs: tuple[bool, ...] = static()

    def transform(self, x: Array) -> Array:
        """Undo the logarithms. The other columns are kept out of exp, where they could overflow."""
        is_log = np.array(self.logs)
        return jnp.where(is_log, jnp.exp(jnp.where(is_log, x, 0)), x)


def with_logs_undone(basis: Basis, rules: Rules) -> Basis:
    """Return a basis that takes the inputs of `as_logs`, and gives this one those of `as_values`."""
    return Exponentiated(basis, tuple(map(_is_log, _unpinned_parameters(rules))))


def as_shares(rules: Rules, runs: np.ndarray) -> np.ndarray:
    """Return the runs with a share for each numeric parameter, and a code for each categorical one."""
    stand_ins = [_stand_in(parameter) if isinstance(parameter, Levels) else np.nan for parameter in rules.parameters]
    codes = np.where(np.isnan(runs), stand_ins, runs)
    return np.where(rules.is_categorical, codes, rules.shares_of(runs))


def as_values(rules: Rules, runs: np.ndarray) -> np.ndarray:
    """Return the runs' own numbers, with a stand-in for each parameter that is absent."""
    return np.where(np.isnan(runs), list(map(_stand_in, _unpinned_parameters(rules))), runs)


def as_logs(rules: Rules, runs: np.ndarray) -> np.ndarray:
    """Return what `as_values` does, with the natural logarithm of each parameter whose range has `log=True`."""
    values = as_values(rules, runs)
    return np.log(values, out=values, where=np.array(list(map(_is_log, _unpinned_parameters(rules)))))


def reading_runs(basis: Basis, rules: Rules, model_takes_shares: bool, model_takes_logs: bool) -> Basis:
    """Wrap a basis so that it accepts the caller's tables of runs, and converts them to its own inputs.

    The flags say which inputs `basis` expects: those of `as_shares` or of `as_logs`. `model_takes_shares` has priority.
    With neither flag, it expects those of `as_values`.
    """
    parameters = _unpinned_parameters(rules)
    logs = tuple(map(_is_log, parameters))
    if model_takes_shares or (model_takes_logs and any(logs)):
        curves = [_knots(parameter) if model_takes_shares else _IDENTITY_KNOTS for parameter in parameters]
        basis = Shares(basis, tuple(jax.device_put(knots.astype(default_float())) for knots in curves), logs)
    # `Encoded` reads a table as numbers, and `Filled` then puts the stand-ins in place of its NaN.
    return Encoded(Filled(basis, list(map(_stand_in, parameters))), _schema_of(rules))


def _schema_of(rules: Rules) -> Schema:
    """Return the schema of tables of runs, in which a level's code is its position in the space's list.

    A categorical parameter that may be absent lists a blank level too, so that `ABSENT` is not taken for an unknown
    code.
    """
    levels: list[list[str] | None] = []
    codes: list[list[int] | None] = []
    for column, parameter in enumerate(rules.parameters):
        if not isinstance(parameter, Levels):
            levels.append(None)
            codes.append(None)
        elif column in rules.conditional:
            levels.append([*parameter.names, ""])
            codes.append([*range(parameter.count), ABSENT])
        else:
            levels.append(parameter.names)
            codes.append([*range(parameter.count)])
    return Schema(rules.names, levels, codes, optional=[rules.names[column] for column in rules.conditional])


def _unpinned_parameters(rules: Rules) -> list[Parameter]:
    """Return the parameters, with any that an equality fixes (a `Pinned`) replaced by its original."""
    return [parameter.original if isinstance(parameter, Pinned) else parameter for parameter in rules.parameters]


def _is_log(parameter: Parameter) -> bool:
    return isinstance(parameter, Range) and parameter.log


def _knots(parameter: Parameter) -> np.ndarray:
    """Return the knots of the curve from a parameter's numbers, or their logarithms, to its shares, (2, k)."""
    if isinstance(parameter, Levels):  # A code stays as it is.
        return _IDENTITY_KNOTS
    # Listed numbers give a knot at each of their values, in ascending order, and a range gives one at each end.
    numbers = parameter.every() if isinstance(parameter, ListedNumbers) else ends_of(parameter)
    if numbers[0] == numbers[-1]:  # A line needs two different knots.
        numbers = numbers[0] + np.array([0.0, 1.0])
    return np.array([np.log(numbers) if _is_log(parameter) else numbers, parameter.share_of(numbers)])


def _stand_in(parameter: Parameter) -> float:
    """Return the number that replaces an absent parameter.

    For a numeric parameter it is the number whose share is 0.5, such as the geometric mean of a log range's ends. For a
    categorical one it is the code of the level None, if that is listed, and otherwise `ABSENT`.
    """
    if isinstance(parameter, Levels):
        return next((code for code, value in enumerate(parameter.values) if value is None), ABSENT)
    knot_numbers, knot_shares = _knots(parameter)
    middle = np.interp(0.5, knot_shares, knot_numbers)
    return float(np.exp(middle) if _is_log(parameter) else middle)

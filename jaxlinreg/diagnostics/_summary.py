"""`summary` says what a model learnt: each input's importance and width (length scale), and the noise.

An *input* is one column, or all the columns of an *embedding*, which is a vector of many columns in one unit.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.inputs import is_traced
from .._inference.beliefs import Belief, Separate, SingleBelief, model_of, one_output, view_of
from .._inference.model import Model, with_columns_resolved
from .._runtime.display import DisplayColumn, DisplayTable
from .._runtime.types import Table
from ..basis import Basis
from ..kernels._core import KernelOfFeatures, OnColumns
from ..tables import Schema
from ._inputs import NamedInputs, labelled_rows, name_inputs, sampled_rows
from ._sensitivity import Curve, curves_along, inputs_with_curves, most_important_first, permutation_importance
from ._widths import least_column_count, widths_of_inputs

_MOST_INPUTS_PRINTED = 40


class _Examined(NamedTuple):
    """The belief about one output, and the rows that it is examined on. There may be no rows.

    In `inputs`, `x` is the encoded rows, `names` names each input, and `columns` gives each input's positions in `x`.
    """

    belief: SingleBelief
    inputs: NamedInputs


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """What a model learnt, as `summary` returns it. It prints as a table, with the most important input first.

    Each value is a float, or for several outputs an array with an entry for each.

    Attributes:
        widths: each input's length scale, in that input's units, by its name. It is the shortest if several terms have
            one. It is NaN for a categorical input and for one that has no width, and infinite for one that is ignored.
        importance: how far the predicted mean moves with each input, as a standard deviation in the labels' units, by
            its name. `diagnostics.importance` defines it. It is NaN if there were no rows to measure it on.
        noise: the standard deviation of a label's noise. For classes, it and the importance are about their indicators,
            which are 1 for a row's class and 0 for the others.
        outputs: the names of the outputs, with the position as text for one that has no name.
    """

    widths: dict[str, Any]
    importance: dict[str, Any]
    noise: float | np.ndarray
    outputs: tuple[str, ...]
    _examined: tuple[_Examined, ...]  # `curves` predicts from these, which are in the order of `outputs`.

    @property
    def ranking(self) -> list[str]:
        """Return the inputs' names, with the most important first."""
        names = list(self.importance)
        return [names[position] for position in most_important_first(np.array(list(self.importance.values())))]

    def curves(self, names: Iterable[str] | str | None = None, *, limit: int | None = None) -> list[Curve]:
        """Predict along each of these inputs, with the others at their means or commonest levels.

        By default they are all the inputs in the order of `ranking`, except embeddings and empty columns, which have
        no curve. With a `limit`, only that many of the first are given. The summary must be of one output.
        """
        if len(self.outputs) > 1:
            raise ValueError(f"This is a summary of the outputs {self.outputs}. For curves, pass output= to summary.")
        ((belief, inputs),) = self._examined
        if len(inputs.x) == 0:
            raise ValueError("This belief keeps no rows. For curves, pass some inputs as x=.")
        positions = {inputs.names[position]: position for position in inputs_with_curves(inputs)}
        if names is None:
            names = [name for name in self.ranking if name in positions]
        names = [names] if isinstance(names, str) else list(map(str, names))
        if lacking := [name for name in names if name not in positions]:
            raise ValueError(f"There is no curve for {lacking}. These inputs have one: {list(positions)[:20]}.")
        return curves_along(belief, inputs, [positions[name] for name in names[:limit]])

    def __repr__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        """Return the table for a notebook to show."""
        return self._table().as_html()

    def _table(self) -> DisplayTable:
        """Return the most important inputs as a table, with the noise in a note under it."""
        suffixes = [f" ({name})" for name in self.outputs] if len(self.outputs) > 1 else [""]
        names = self.ranking[:_MOST_INPUTS_PRINTED]
        columns = [DisplayColumn("Input", names)]
        for heading, values in (("Importance", self.importance), ("Width", self.widths)):
            for output, suffix in enumerate(suffixes):
                cells = [_as_text(np.ravel(values[name])[output]) for name in names]
                columns.append(DisplayColumn(heading + suffix, cells, has_numbers=True))
        notes = []
        if n_more := len(self.importance) - len(names):
            notes.append(f"… and {n_more:,} more, in .importance and .widths")
        noises = (f"{_as_text(noise)}{suffix}" for noise, suffix in zip(np.ravel(self.noise), suffixes, strict=True))
        notes.append(f"Noise (standard deviation): {', '.join(noises)}")
        if any(len(inputs.x) == 0 for _, inputs in self._examined):
            notes.append("This belief keeps no rows. For the importance, pass some inputs as x=.")
        return DisplayTable(caption="", columns=columns, notes=notes)


def _as_text(value: float) -> str:
    """Write a number to three significant digits, with no exponent from 1,000 to a million. NaN is a dash."""
    if math.isnan(value):
        return "-"
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if 1e3 <= rounded < 1e6 else f"{rounded:.3g}"


def summary(belief: Belief, x: Table | None = None, *, output: int | str | None = None) -> Summary:
    """Say what a model learnt: each input's importance and width (length scale), and the noise, in the data's units.

    Inputs go by their names, or else by their positions as text. An embedding's columns are one input. Where the model
    bends an input, as a logarithm does, the width is the median over the rows. It does not run under jit.

    Args:
        belief: a prior or a posterior, such as that of `fit`, or a Suggestion's.
        x: inputs that show how each column varies, (n, d), or a table. By default they are the belief's own labelled
            rows. A Model or a Posterior keeps none, so without x it gives only the widths and the noise.
        output: the name or position of one output. By default the summary covers them all.

    >>> jlr.summary(jlr.Model(jlr.kernels.Matern([0.3, 2.0]))).widths
    {'0': 0.3, '1': 2.0}
    """
    if is_traced((belief, x)):
        raise TypeError("summary reads the model's numbers on the host, so it cannot be traced. Call it outside jit.")
    outputs = _chosen_outputs(belief, output)
    examined = tuple(_examine(single, x) for single in outputs.values())
    widths, importances = [], []
    for single, inputs in examined:
        importance = np.full(len(inputs.names), np.nan)
        if len(inputs.x):
            importance = permutation_importance(single, inputs.x, inputs.columns)
        importances.append(dict(zip(inputs.names, importance, strict=True)))
        widths.append(dict(zip(inputs.names, widths_of_inputs(model_of(single), inputs), strict=True)))
    noise = _joined([float(model_of(single).beta) ** -0.5 for single, _ in examined])
    return Summary(_by_name(widths), _by_name(importances), noise, tuple(outputs), examined)


def _chosen_outputs(belief: Belief, output: int | str | None) -> dict[str, SingleBelief]:
    """Return the belief about each output that is asked for, by its name. Classes count as one output."""
    if not isinstance(belief, Separate) and model_of(belief)._classes is not None:
        if output not in (None, 0):
            raise ValueError(f"The classes are summarised together, so leave out output=; got {output!r}.")
        return {"0": belief}
    count = len(belief.outputs) if isinstance(belief, Separate) else view_of(belief).n_outputs
    names = getattr(belief, "names", ()) or tuple(map(str, range(count)))
    if output is None:
        return {name: one_output(belief, position, caller="summary") for position, name in enumerate(names)}
    single = one_output(belief, names.index(output) if output in names else output, caller="summary")
    return {output if isinstance(output, str) else names[output]: single}


def _examine(belief: SingleBelief, x: Table | None) -> _Examined:
    """Pair a belief with the rows of x, or else with its own, or else with none."""
    if x is not None:
        belief = with_columns_resolved(belief, x)  # This looks up in x any columns that the kernel names.
        return _Examined(belief, name_inputs(belief, sampled_rows(belief, x), x))
    rows = labelled_rows(belief)  # Only a `Process` keeps any.
    if rows is None:
        belief = _with_own_names(belief)
        rows = np.zeros((0, least_column_count(model_of(belief))))
    return _Examined(belief, name_inputs(belief, rows))


def _with_own_names(belief: SingleBelief) -> SingleBelief:
    """Tie a Model that has seen no table to the columns that its kernel names, and return any other belief as it is."""
    if not isinstance(belief, Model) or belief._component.input_schema is not None:
        return belief
    # `kernel.on(columns)` makes an `OnColumns`. The search does not enter a basis or a kernel of features, since
    # any names inside one are not those of the table's columns.
    parts = jax.tree.leaves(belief, is_leaf=lambda node: isinstance(node, KernelOfFeatures | Basis))
    columns = (column for part in parts if isinstance(part, OnColumns) for column in part.columns)
    names = list(dict.fromkeys(column for column in columns if isinstance(column, str)))
    return with_columns_resolved(belief, Schema(names, levels=[None] * len(names)))


def _joined(values: list[float]) -> float | np.ndarray:
    """Return the value of a lone output, or an array of those of several."""
    return float(values[0]) if len(values) == 1 else np.array(values)


def _by_name(by_output: list[dict[str, float]]) -> dict[str, float | np.ndarray]:
    """Join the outputs' values for each input."""
    names = dict.fromkeys(name for values in by_output for name in values)
    return {name: _joined([values.get(name, np.nan) for values in by_output]) for name in names}

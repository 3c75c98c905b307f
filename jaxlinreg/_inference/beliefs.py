"""This module has the functions that accept any kind of belief, and `Separate`, which holds one for each output.

A belief is a prior (`Model`), a posterior (`Posterior` or `Process`), or a `Separate`. Its *view* is the adapter that
does its mathematics, and `view_of` chooses it: in weight space for a basis, or in function space for a kernel. Given a
Separate, `view_of`, `model_of` and `component_of` use only the output at its position `lead`.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import as_array, is_traced
from .._components.component import Component
from .._runtime.pytree import pytree, replace, short_repr, static
from .._runtime.types import ArrayLike, Table, shape_of
from ..tables._cells import columns_of, has_column_names, numbers_in
from ..tables._tags import tags_in
from .model import Model
from .precision import KeepsPrecision, refuse_erased_labels
from .process.function_space import FunctionSpace
from .process.process import Process
from .view import BeliefView
from .weights.posterior import Posterior
from .weights.weight_space import WeightSpace

#: A belief whose outputs, if it has several, share one covariance.
SingleBelief: TypeAlias = Model | Posterior | Process

# Each output's belief prints as several hundred characters.
_MAX_OUTPUTS_SHOWN = 4


@pytree
class Separate(KeepsPrecision):
    """An independent belief (prior or posterior) for each of several outputs, as `fit` returns it.

    `condition`, `predict` and the like handle every output. Functions about one, such as `predict_joint`, take
    `output=`.

    Attributes:
        outputs: a belief for each column of y, with its own noise.
        names: the columns' names, if they had any.
        lead: the position of the output that the criteria Variance and DOptimal use. `fit` chooses the output whose
            latent variance is the greatest share of its labels' variance.
    """

    outputs: tuple[SingleBelief, ...]
    names: tuple[str, ...] = static()
    lead: int = static()

    def __repr__(self) -> str:
        shown = [repr(output) for output in self.outputs[:_MAX_OUTPUTS_SHOWN]]
        if len(self.outputs) > len(shown):
            shown.append(f"and {len(self.outputs) - len(shown)} more")
        return f"Separate(names={short_repr(self.names)}, lead={self.lead}, outputs=(\n  " + ",\n  ".join(shown) + "))"

    @property
    def model(self) -> "Separate":
        """Return a Separate of the outputs' Models, which are their priors."""
        return replace(self, outputs=self._models)

    @property
    def _models(self) -> tuple[Model, ...]:
        """Return each output's Model. Every kind of belief has this property, and the others give one Model."""
        return tuple(map(model_of, self.outputs))

    def to_weights(self, centers: Table | None = None) -> "Separate":
        """Return a Separate in which each output's belief is converted by its `to_weights(centers)`."""
        return replace(self, outputs=tuple(output.to_weights(centers) for output in self.outputs))

    @property
    def ok(self) -> Array:
        """Say whether every output's belief was made without a fault."""
        return jnp.stack([getattr(output, "ok", True) for output in self.outputs]).all()

    def _in_output_order(self, y: Table) -> Table:
        """Return the labels with their columns in the outputs' order.

        Columns are taken by position if they have no names, or if the outputs have none.
        """
        if not (self.names and has_column_names(y)):
            return y
        columns = columns_of(y, "y")
        # Column names such as "0" and "1" are a DataFrame's defaults, which count as no names.
        is_only_numbered = set(self.names).isdisjoint(columns) and all(map(str.isdecimal, columns))
        if is_only_numbered:
            return y
        if lacking := [name for name in self.names if name not in columns]:
            raise ValueError(f"y lacks the outputs {lacking}, which were fitted. It has {list(columns)[:20]}.")
        return np.column_stack([numbers_in(columns[name], name, "y") for name in self.names])

    def _pair_with_labels(self, x: Table, y: Table) -> Iterator[tuple[SingleBelief, Array]]:
        """Validate the labels of the t outputs, and pair each output's belief with its column of them.

        One row of labels, (t,), gives a scalar for each output. `x` serves only to align a pandas index.
        """
        series: Any = y
        is_named_row = hasattr(series, "iloc") and series.ndim == 1 and set(self.names) == set(map(str, series.index))
        if is_named_row:  # A pandas Series that the outputs' names index is read as a table of one row.
            y = np.asarray(self._in_output_order(dict(series.items())))[0]
        y = self._in_output_order(aligned_by_index(y, "y", x))
        if shape_of(y)[1:] == (len(self.outputs),) and not is_traced(self):
            # This raises if float32 would round the labels' variation away.
            refuse_erased_labels(y, np.array([noise_variance_of(model) for model in self._models]))
        labels = as_array(y, "y")
        if labels.ndim not in (1, 2) or labels.shape[-1] != len(self.outputs):
            raise ValueError(
                f"Expected y of shape (n, {len(self.outputs)}), one column per output; got {labels.shape}."
            )
        return zip(self.outputs, labels.T, strict=True)


#: Any prior or posterior.
Belief = Model | Posterior | Process | Separate


def _lead_output(belief: Belief) -> SingleBelief:
    """Return a Separate's lead output, or any other belief itself."""
    if not isinstance(belief, Belief):
        raise TypeError(f"Expected a Model or a Posterior or Process; got {type(belief).__name__}.")
    return belief.outputs[belief.lead] if isinstance(belief, Separate) else belief


def model_of(belief: Belief) -> Model:
    """Return the belief's Model, which is its prior. For a Separate it is the lead output's Model."""
    return _lead_output(belief)._models[0]  # One output's belief has only one Model.


def component_of(belief: Belief) -> Component:
    """Return the basis or the kernel, which decides how inputs are validated and converted."""
    return model_of(belief)._component


def view_of(belief: Belief) -> BeliefView:
    """Return the function-space view if the belief has a kernel, or the weight-space view if it has a basis."""
    single: Any = _lead_output(belief)
    # A posterior's `ok` is a scalar, unless vmap has stacked several. A Model has none.
    batch_shape = np.shape(getattr(single, "ok", True))
    if batch_shape:
        raise ValueError(
            f"This is a batch of posteriors, of shape {batch_shape}, as vmap returns them. Call this function under "
            "jax.vmap too, or take one with jax.tree.map(lambda leaf: leaf[i], posteriors)."
        )
    return FunctionSpace.of(single) if model_of(single).has_kernel else WeightSpace.of(single)


def weight_space_of(belief: Belief, caller: str) -> WeightSpace:
    """Return the weight-space view, or raise an error that names the `caller` if the belief has a kernel."""
    view = view_of(belief)
    if not isinstance(view, WeightSpace):
        raise TypeError(f"{caller} needs weights, and this belief has a kernel. Call to_weights() on it first.")
    return view


def one_output(belief: Belief, output: int | str | None, caller: str) -> SingleBelief:
    """Return the belief about the output with this name or position.

    `output` may be None if there is only one output. `caller` is the function's name to put in an error message.
    """
    names = getattr(belief, "names", ())
    count = len(belief.outputs) if isinstance(belief, Separate) else view_of(belief).n_outputs
    position: Any = output
    if output in names:
        position = names.index(output)
    elif output is None and count == 1:
        position = 0
    if position not in range(count):
        choices = f"0 to {count - 1}"
        if names:
            choices += f", or one of {names}"
        raise ValueError(
            f"This belief has {count} outputs. Say which {caller} is about with output= ({choices}); got {output!r}."
        )
    if isinstance(belief, Separate):
        return belief.outputs[position]
    return view_of(belief).output(position).belief


def labels_as_modelled(belief: SingleBelief, x: Table, y: Table) -> Table:
    """Return the labels as the belief models them. Classes become indicator columns, unless they already are.

    Labels that are traced are returned as they are. So are the labels of a belief with no classes, but this raises if
    float32 would round their variation away. `x` serves only to align a pandas index.
    """
    model = model_of(belief)
    classes = model._classes
    if classes is None:
        refuse_erased_labels(y, noise_variance_of(model))
        return y
    if is_traced(y):
        return y
    # A list of tags for each row, such as [["a"], ["a", "b"]], may have the shape of indicators too.
    are_indicators = not has_column_names(y) and tags_in(y) is None and shape_of(y)[1:] == (len(classes.values),)
    if are_indicators:
        return y
    return classes.indicators(aligned_by_index(y, "y", x))


def noise_variance_of(model: Model) -> ArrayLike:
    """Return 1/β. Unless the noise precision β is traced, NumPy does the division, so nothing is compiled."""
    return 1 / (model.beta if is_traced(model.beta) else np.asarray(model.beta))

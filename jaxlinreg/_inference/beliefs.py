"""Beliefs of every kind: those about several outputs, and the way from any of them to its `BeliefView`."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import as_array, is_traced
from .._components.component import Component
from .._runtime.pytree import pytree, replace, static
from .._runtime.types import ArrayLike, Table, shape_of
from ..tables._cells import columns_of, has_names, numbers_in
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


@pytree
class Separate(KeepsPrecision):
    """A belief for each of several outputs, as `fit` returns it. It works wherever one of them does.

    Attributes:
        outputs: a belief for each column of y, with its own noise.
        names: the columns' names, if they had any.
        lead: the output that Variance and DOptimal look at: the one with the most left to learn.
    """

    outputs: tuple[SingleBelief, ...]
    names: tuple[str, ...] = static()
    lead: int = static()

    @property
    def model(self) -> "Separate":
        """The outputs' Models, before any label."""
        return replace(self, outputs=tuple(model_of(part) for part in self.outputs))

    @property
    def _models(self) -> tuple[Model, ...]:
        return tuple(map(model_of, self.outputs))

    def to_weights(self, centers: Table | None = None) -> "Separate":
        """With each output's belief over weights."""
        return replace(self, outputs=tuple(part.to_weights(centers) for part in self.outputs))

    @property
    def ok(self) -> Array:
        return jnp.stack([getattr(part, "ok", True) for part in self.outputs]).all()

    def _in_order(self, y: Table) -> Table:
        """Labels with the outputs' names, in the outputs' order. Columns with no names are taken by position."""
        if not (self.names and has_names(y)):
            return y
        columns = columns_of(y, "y")
        if set(self.names).isdisjoint(columns) and all(map(str.isdecimal, columns)):
            return y
        if lacking := [name for name in self.names if name not in columns]:
            raise ValueError(f"y lacks the outputs {lacking}, which were fitted. It has {list(columns)[:20]}.")
        return np.column_stack([numbers_in(columns[name], name, "y") for name in self.names])

    def _with_labels(self, x: Table, y: Table) -> Iterator[tuple[SingleBelief, Array]]:
        """Each output's belief, and its labels. One row of labels, (t,), gives a scalar for each."""
        row: Any = y
        if hasattr(row, "iloc") and row.ndim == 1 and set(self.names) == set(map(str, row.index)):
            y = np.asarray(self._in_order(dict(row.items())))[0]
        y = self._in_order(aligned_by_index(y, "y", x))
        if shape_of(y)[1:] == (len(self.outputs),) and not is_traced(self):
            refuse_erased_labels(y, np.array([noise_variance_of(model) for model in self._models]))
        labels = as_array(y, "y")
        if labels.ndim not in (1, 2) or labels.shape[-1] != len(self.outputs):
            raise ValueError(
                f"Expected y of shape (n, {len(self.outputs)}), one column per output; got {labels.shape}."
            )
        return zip(self.outputs, labels.T, strict=True)


Belief = Model | Posterior | Process | Separate


def _lead(belief: Belief) -> SingleBelief:
    if not isinstance(belief, Belief):
        raise TypeError(f"Expected a Model or a Posterior or Process; got {type(belief).__name__}.")
    return belief.outputs[belief.lead] if isinstance(belief, Separate) else belief


def model_of(belief: Belief) -> Model:
    """For several outputs, the lead's."""
    return _lead(belief)._models[0]


def component_of(belief: Belief) -> Component:
    """The basis or the kernel, which says how inputs are read."""
    return model_of(belief)._component


def view_of(belief: Belief) -> BeliefView:
    """For several outputs, the lead's."""
    single: Any = _lead(belief)
    if batch := np.shape(getattr(single, "ok", True)):
        raise ValueError(
            f"This is a batch of posteriors, of shape {batch}, as vmap returns them. Call this function under "
            "jax.vmap too, or take one with jax.tree.map(lambda leaf: leaf[i], posteriors)."
        )
    return FunctionSpace.of(single) if model_of(single).has_kernel else WeightSpace.of(single)


def weight_space_of(belief: Belief, asker: str) -> WeightSpace:
    state = view_of(belief)
    if not isinstance(state, WeightSpace):
        raise TypeError(f"{asker} needs weights, and this belief has a kernel. Call to_weights() on it first.")
    return state


def one_output(belief: Belief, output: int | str | None, asker: str) -> SingleBelief:
    """The belief about one output, which must be named if there are several."""
    names = getattr(belief, "names", ())
    count = len(belief.outputs) if isinstance(belief, Separate) else view_of(belief).n_outputs
    position: Any = names.index(output) if output in names else 0 if count == 1 and output is None else output
    if position not in range(count):
        choices = f"0 to {count - 1}" + f", or one of {names}" * bool(names)
        raise ValueError(
            f"This belief has {count} outputs. Say which {asker} is about with output= ({choices}); got {output!r}."
        )
    return belief.outputs[position] if isinstance(belief, Separate) else view_of(belief).output(position).belief


def labels_as_modelled(belief: SingleBelief, x: Table, y: Table) -> Table:
    """Labels as the belief models them. Classes become indicator columns, unless they already are."""
    model = model_of(belief)
    classes = model._classes
    if classes is None:
        refuse_erased_labels(y, noise_variance_of(model))
        return y
    if is_traced(y):
        return y
    if not has_names(y) and tags_in(y) is None and shape_of(y)[1:] == (len(classes.values),):
        return y
    return classes.indicators(aligned_by_index(y, "y", x))


def noise_variance_of(model: Model) -> ArrayLike:
    """On the host, which compiles nothing, unless it is traced."""
    return 1 / (model.beta if is_traced(model.beta) else np.asarray(model.beta))

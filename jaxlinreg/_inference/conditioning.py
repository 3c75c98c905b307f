"""`condition`, `log_evidence` and `leave_one_out`, which take a belief (a prior or a posterior) and labelled rows.

Each validates and converts the rows, and hands them to the belief's view (see `view.py`), which does the mathematics. A
Separate is handled one output at a time. There are n rows, d inputs and t outputs, and β is the noise precision.
"""

import functools
from collections.abc import Callable
from typing import TypeVar, overload

import jax.numpy as jnp
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import LabelledRows, as_array, as_count, is_traced
from .._arrays.padding import pad_labelled_rows
from .._components.reading import read_labelled_rows
from .._runtime.devices import Axes, run_program
from .._runtime.pytree import replace
from .._runtime.status import Status
from .._runtime.types import ArrayLike, Table
from .beliefs import Belief, Separate, SingleBelief, component_of, labels_as_modelled, view_of
from .model import with_columns_resolved
from .precision import in_belief_precision
from .prediction import stack_outputs
from .predictor import Prediction
from .process.process import Process
from .seen_rows import refuse_seen_rows
from .view import BeliefView
from .weights.posterior import Posterior

T = TypeVar("T")


def _read_labelled_rows(
    belief: SingleBelief, x: Table, y: Table, sample_weight: ArrayLike | None, noise_scale: ArrayLike | None
) -> LabelledRows:
    """Check what the user passed, and return it as the arrays that the belief models."""
    return read_labelled_rows(component_of(belief), x, labels_as_modelled(belief, x, y), sample_weight, noise_scale)


@overload
def condition(
    belief: SingleBelief,
    x: Table,
    y: Table,
    *,
    sample_weight: ArrayLike | None = None,
    noise_scale: ArrayLike | None = None,
    capacity: int | None = None,
) -> Posterior | Process: ...
@overload
def condition(
    belief: Separate,
    x: Table,
    y: Table,
    *,
    sample_weight: ArrayLike | None = None,
    noise_scale: ArrayLike | None = None,
    capacity: int | None = None,
) -> Separate: ...
@in_belief_precision
def condition(
    belief: Belief,
    x: Table,
    y: Table,
    *,
    sample_weight: ArrayLike | None = None,
    noise_scale: ArrayLike | None = None,
    capacity: int | None = None,
) -> Posterior | Process | Separate:
    """Update a belief with labelled rows. A basis gives a Posterior, and a kernel a Process of 16,384 rows at most.

    One more row costs O(m²), where m counts a basis's features or a Process's rows. While a basis has 512 features or
    more and only k ≤ m/2 rows, it costs O(k²m). A single row may be given as x of shape (d,) with a scalar y.

    Args:
        belief: the prior, which is a Model, or an earlier Posterior or Process. A Separate gives a Separate.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t), or classes if the belief was fitted to classes. For a Separate, NaN marks a label
            that is missing, but every row needs at least one label.
        sample_weight: how many times each row counts, (n,). 0 removes it.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,).
        capacity: the most rows that a Process is to hold. It then keeps its shape through later calls, as `lax.scan`
            needs. More rows are an error, or under jit make `ok` False. A Posterior never grows, and ignores this.

    >>> posterior = jlr.condition(jlr.Model(jlr.basis.Identity()), [1.0], [2.0])
    >>> round(float(posterior.mean[0]), 3), round(float(posterior.covariance[0, 0]), 3)
    (1.0, 0.5)
    """
    if isinstance(belief, Separate):
        outputs = _for_each_output(
            functools.partial(condition, capacity=capacity), belief, x, y, sample_weight, noise_scale
        )
        return replace(belief, outputs=tuple(outputs))
    belief = with_columns_resolved(belief, x)
    data = _read_labelled_rows(belief, x, y, sample_weight, noise_scale)
    posterior, status = view_of(belief).conditioned(
        data, None if capacity is None else as_count(capacity, "capacity", 1)
    )
    status.report()
    return posterior


@in_belief_precision
def log_evidence(
    belief: Belief,
    x: Table,
    y: Table,
    *,
    sample_weight: ArrayLike | None = None,
    noise_scale: ArrayLike | None = None,
) -> Array:
    """Return the log evidence (log marginal likelihood), log p(y | x), summed over outputs.

    For a basis it forms no n × n matrix. It is differentiable to any order in the hyperparameters, the basis and the
    data. A flat prior (α = 0) has no evidence, and is refused.

    Args:
        belief: a Model, or a Posterior or a Process for the evidence of the new rows given the old. For rows that it
            has seen, pass its `model`. Otherwise they count twice, which raises where detected, as in `leave_one_out`.
            A Separate gives the sum over its outputs' beliefs.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t), as for `condition`.
        sample_weight: how many times each row counts, (n,). 0 removes it.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,).
    """
    if isinstance(belief, Separate):
        return jnp.stack(_for_each_output(log_evidence, belief, x, y, sample_weight, noise_scale)).sum()
    belief = with_columns_resolved(belief, x)
    view = view_of(belief)
    data = _read_labelled_rows(belief, x, y, sample_weight, noise_scale)
    refuse_seen_rows(belief, data, "log_evidence")
    data = pad_labelled_rows(data, view)
    value, status = run_program(_log_evidence, (view,), (data,), work=view.work(data.x, passes=2))
    status.report()
    return value


def _log_evidence(view: BeliefView, data: LabelledRows, *, axes: Axes) -> tuple[Array, Status]:
    value, status = view.log_evidence(data, axes)
    return status.poison(value), status


def _for_each_output(
    verb: Callable[..., T],
    belief: Separate,
    x: Table,
    y: Table,
    sample_weight: ArrayLike | None,
    noise_scale: ArrayLike | None,
) -> list[T]:
    """Call `verb`, which is `condition` or `log_evidence`, on each output's belief and labels.

    A NaN marks a missing label, which gets the sample weight 0. A row with no label at all keeps its weight, so that
    `verb` refuses it.
    """
    sample_weight = aligned_by_index(sample_weight, "sample_weight", x)
    pairs = list(belief._pair_with_labels(x, y))
    is_missing = jnp.stack([jnp.isnan(labels) for _, labels in pairs])
    is_missing &= ~is_missing.all(0)
    results = []
    for (output, labels), is_skipped in zip(pairs, is_missing, strict=True):
        output_weight = sample_weight
        if is_traced(is_skipped) or is_skipped.any():
            row_weight = 1 if sample_weight is None else as_array(sample_weight, "sample_weight")
            output_weight = jnp.where(is_skipped, 0, row_weight)
        results.append(verb(output, x, labels, sample_weight=output_weight, noise_scale=noise_scale))
    return results


@in_belief_precision
def leave_one_out(belief: Belief, x: Table, y: Table, *, noise_scale: ArrayLike | None = None) -> Prediction:
    """Predict each row given the belief and all the other rows, at about the cost of conditioning.

    This is leave-one-out cross-validation in closed form (Rasmussen and Williams, 2006, section 5.4.2).

    Args:
        belief: a Model, or a belief that has not seen these rows. For one that has, pass its `model`. Outside jit,
            vmap and grad, it raises for a Process that holds the rows, and for a Posterior of exactly these rows.
            Replicates, which repeat inputs with fresh labels, count as new rows.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t). No label may be NaN, even for a Separate. If some are missing, call this on each of
            the Separate's `outputs`, with the rows that have a label for that output.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,).

    >>> left_out = jlr.leave_one_out(jlr.Model(jlr.basis.Constant(), alpha=0), [0, 0, 0], [1.0, 2.0, 6.0])
    >>> [round(float(mean), 3) for mean in left_out.mean]
    [4.0, 3.5, 1.5]
    """
    if isinstance(belief, Separate):
        pairs = belief._pair_with_labels(x, y)
        return stack_outputs([leave_one_out(output, x, labels, noise_scale=noise_scale) for output, labels in pairs])
    belief = with_columns_resolved(belief, x)
    view = view_of(belief)
    data = _read_labelled_rows(belief, x, y, None, noise_scale)
    refuse_seen_rows(belief, data, "leave_one_out")
    prediction, status = view.leave_one_out(data)
    status.report()
    return replace(prediction, mean=view.model._clip_to_range(prediction.mean))

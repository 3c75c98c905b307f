"""`sample_functions`, which draws whole functions from a belief (a prior or a posterior).

A draw is a weighted sum of features, which the belief's *view* makes (see `view.py`). With a basis they are its
features. With a kernel they come from pathwise conditioning. A *program* is a compiled function.
"""

from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.chunks import map_rows
from .._arrays.inputs import as_count, as_key
from .._runtime.devices import MODERATE_WORK, Axes, run_program
from .._runtime.pytree import pytree, static, summary_repr
from .._runtime.status import Status
from .._runtime.types import Table
from ..kernels._core import has_user_part
from .beliefs import Belief, Separate, SingleBelief, component_of, model_of, view_of
from .model import Model, with_columns_resolved
from .precision import KeepsPrecision, in_belief_precision
from .prediction import flag_non_finite_rows, run_on_rows
from .predictor import Draws
from .process.pathwise import is_drawn_by_paths
from .process.process import Process
from .view import BeliefView

Held = TypeVar("Held", SingleBelief, BeliefView)

_MAX_VALUES = 2**30
# Evaluating the draws at one row takes roughly this many operations, for each draw and one more.
_WORK_PER_DRAW = 4096


@pytree
class _OutputDraws(Generic[Held]):
    """The functions that were drawn for one output.

    Attributes:
        belief: the belief about that output. Inside a program it is that belief's view.
        key: the key that fixes the draws.
        draws: the draws of a Process. Any other belief does not know the shape of its inputs, so this is None, and its
            draws are made from the key at each call.
        n_draws: their number.
        dtype: the type that they compute in.
    """

    belief: Held
    key: Array
    draws: Draws | None
    n_draws: int = static()
    dtype: np.dtype = static()

    def work(self: "_OutputDraws[BeliefView]", x: Array) -> float:
        """Estimate the arithmetic operations in evaluating the draws at x."""
        return self.belief.work(x) + MODERATE_WORK + _WORK_PER_DRAW * len(x) * (1 + self.n_draws)


@pytree
class FunctionDraws(KeepsPrecision):
    """Functions that were drawn from a belief, as `sample_functions` returns them. Call it with inputs."""

    _outputs: tuple[_OutputDraws[SingleBelief], ...]
    _has_output_axis: bool = static()

    def __repr__(self) -> str:
        return summary_repr(self, {"n": self._outputs[0].n_draws, "outputs": len(self._outputs)})

    @property
    def _models(self) -> tuple[Model, ...]:
        """Return each output's Model, which says whether the draws need float64."""
        return tuple(model_of(output.belief) for output in self._outputs)

    @in_belief_precision
    def __call__(self, x: Table) -> Array:
        """Return each function's values at x, (n, rows), or (n, rows, t) for t outputs. Rows are read in chunks."""
        values = [_values_at(output, x).T for output in self._outputs]
        return jnp.stack(values, axis=-1) if self._has_output_axis else values[0]


@in_belief_precision
def sample_functions(key: Array, belief: Belief, n: int, *, centers: Table | None = None) -> FunctionDraws:
    """Draw n functions from the belief. The result f is a pytree, and f(x) gives their latent values, (n, rows).

    They are the same functions at every call, and have gradients in x and in the belief. With a basis they are exact.
    With a kernel each is a draw from the prior by random features, plus an exact update at the labels (Wilson and
    others, 2020). Up to 256 draws share one set of features, so the error of their covariance falls as n grows.

    Args:
        key: a JAX random key.
        belief: a Model (the prior), a Posterior, a Process or a Separate. Several outputs give f(x) a last axis.
        n: the number of functions.
        centers: inputs, (c, d), at which the draws are to be exact. They are then drawn from
            `belief.to_weights(centers)`. A kernel of your own needs this, since its spectrum is unknown.

    >>> f = jlr.sample_functions(jax.random.key(0), jlr.Model(jlr.kernels.Matern(0.3)), 5)
    >>> f([0.0, 0.5, 1.0]).shape
    (5, 3)
    """
    key, n_draws = as_key(key), as_count(n, "n", 1)
    view = view_of(belief)
    if centers is not None:
        return sample_functions(key, belief.to_weights(centers), n_draws)
    if isinstance(belief, Separate):
        beliefs = list(belief.outputs)
    else:
        beliefs = [view.output(position).belief for position in range(view.n_outputs)]
    keys = [key] if len(beliefs) == 1 else list(jax.random.split(key, len(beliefs)))
    outputs = tuple(_draw_for_output(key, output, n_draws) for key, output in zip(keys, beliefs, strict=True))
    return FunctionDraws(outputs, isinstance(belief, Separate) or view.has_output_axis)


def _draw_for_output(key: Array, belief: SingleBelief, n_draws: int) -> _OutputDraws[SingleBelief]:
    """Draw functions from a belief about one output."""
    model = model_of(belief)
    if model.has_kernel and has_user_part(model.kernel):
        raise ValueError(
            "This belief has a kernel of your own, whose spectrum is unknown, so its draws can be exact only at given "
            "rows. Pass some as centers=, such as the rows at which you will evaluate them."
        )
    if model.has_kernel and not is_drawn_by_paths(model):
        belief = belief.to_weights()
    view = view_of(belief)
    dtype = view.dtype(model.alpha) if isinstance(belief, Model) else view.dtype()
    draws = None
    if isinstance(belief, Process):
        arguments = view, key, belief._observed.x
        draws, status = run_program(_draw, arguments, (), n_draws=n_draws, dtype=dtype, work=MODERATE_WORK)
        status.report()
    return _OutputDraws(belief, key, draws, n_draws, dtype)


def _draw(view: BeliefView, key: Array, x: Array, *, n_draws: int, dtype: np.dtype) -> tuple[Draws, Status]:
    """Draw from a Process, once for all later calls. This is a program."""
    return view.draws(key, n_draws, x, dtype)


def _values_at(output: _OutputDraws[SingleBelief], x: Table) -> Array:
    """Return the values of one output's draws, (rows, n)."""
    belief = with_columns_resolved(output.belief, x)
    with_view = _OutputDraws(view_of(belief), output.key, output.draws, output.n_draws, output.dtype)
    return run_on_rows(_evaluate, with_view, component_of(belief), x)


def _evaluate(output: _OutputDraws[BeliefView], x: Array, *, axes: Axes) -> tuple[Array, Status]:
    """Evaluate the draws at x, after making them if they were not kept. This is a program."""
    if len(x) * output.n_draws > _MAX_VALUES:
        raise ValueError(
            f"n × rows is {output.n_draws:,} × {len(x):,}; the limit is {_MAX_VALUES:,}. Pass fewer rows at a time."
        )
    if output.draws is None:
        draws, status = output.belief.draws(output.key, output.n_draws, x, output.dtype)
    else:
        draws, status = output.draws, output.belief.predictor(x).status
    values = draws.constants + map_rows(draws.values_less_constants, x, row_size=draws.row_size)
    status = flag_non_finite_rows(status, values, axes)
    return status.poison(values), status

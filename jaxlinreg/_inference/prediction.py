"""Predictions from a belief (a prior or a posterior): `predict` and its three relatives, and `sample`.

Each of these five validates its arguments and then runs a *program*, a compiled function: `_predict` for `predict`, and
so on. A program takes the belief's *view* (see `view.py`). It cannot raise, so it returns a `Status`, and `poison` sets
its results to NaN after a fault. Small inputs are padded to one of a few row counts, so that calls share a program.

In shapes, n counts the rows of x (but the draws in `sample`), d the inputs, m the weights and t the outputs.
`axes` names the axes of the device mesh that split the rows, and is () where every device has them all.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.chunks import first_flagged_over_devices, map_rows
from .._arrays.inputs import as_array, as_count, as_key, is_sparse, working_dtype
from .._arrays.padding import first_rows, padded, stack_columns, worth_padding
from .._components.component import Component, read_inputs
from .._components.reading import read_source
from .._runtime.devices import PASS_WEIGHT, Axes, run_program
from .._runtime.pytree import build_unchecked, replace
from .._runtime.status import Fault, Status
from .._runtime.types import Table
from ..basis._core import count_features
from ..gaussian import Gaussian
from .beliefs import Belief, Separate, SingleBelief, component_of, model_of, one_output, view_of, weight_space_of
from .model import Model, with_columns_resolved
from .precision import in_belief_precision
from .predictor import Prediction
from .view import BeliefView
from .weights.distribution import with_alpha_per_feature
from .weights.least_squares import LeastSquaresFit, LeastSquaresView
from .weights.weight_space import WeightSpace, draw_weights

T = TypeVar("T")

# In float32, a joint covariance of this many rows takes 1 GiB.
_MAX_JOINT_ROWS = 16_384
# A joint covariance grows with the square of its rows, so inputs with more rows than this are not padded.
_MAX_PADDED_JOINT_ROWS = 256
# In float32, this many entries take 4 GiB.
_MAX_COVARIANCE_ENTRIES = 2**30


def stack_outputs(results: list[T]) -> T:
    """Join the results for several outputs into one, whose arrays have a column for each output."""
    return jax.tree.map(stack_columns, *results)


@in_belief_precision
def predict(belief_or_fit: Belief | LeastSquaresFit, x: Table) -> Prediction:
    """Predict at x: the mean, the latent variance, and the variance of a label, which adds the noise variance 1/β.

    If the belief was made with `label_range=`, the mean is clipped to that range, and the variances are not changed.

    Args:
        belief_or_fit: a belief (a prior or a posterior), or a LeastSquaresFit, whose variances come from the weights'
            sampling covariance and the estimated noise.
        x: inputs, (n, d) or (n,).
    """
    return _run_prediction(_predict, belief_or_fit, x)


@in_belief_precision
def predict_mean(belief: Belief | LeastSquaresFit, x: Table) -> Array:
    """Predict the mean alone, (n,) or (n, t). With many labels or features it is far quicker than `predict`.

    If the belief was made with `label_range=`, the mean is clipped to that range.

    Args:
        belief: a belief (a prior or a posterior), or a LeastSquaresFit.
        x: inputs, (n, d) or (n,).
    """
    return _run_prediction(_predict_mean, belief, x)


def predict_unclipped(belief: SingleBelief, x: Table) -> Prediction:
    """Predict as `predict` does, but give the Gaussian's own mean, even where it is outside the labels' range."""
    model = model_of(belief)
    if model._label_range is not None:
        model = replace(model, _label_range=None)
        belief = model if isinstance(belief, Model) else replace(belief, model=model)
    return predict(belief, x)


def _run_prediction(program: Callable[..., tuple[T, Status]], belief: Belief | LeastSquaresFit, x: Table) -> T:
    """Validate and convert the inputs, and run `_predict` or `_predict_mean` on them for each output."""
    if isinstance(belief, Separate):
        return stack_outputs([_run_prediction(program, output, x) for output in belief.outputs])
    belief = with_columns_resolved(belief, x)  # A prior's kernel may name its columns, which are looked up here.
    view: BeliefView | LeastSquaresView
    component: Component
    if isinstance(belief, LeastSquaresFit):
        view, component = LeastSquaresView.of(belief), belief.basis
    elif isinstance(belief, Belief):
        view, component = view_of(belief), component_of(belief)
    else:
        raise TypeError(f"Expected a Model, a Posterior, a Process or a LeastSquaresFit; got {type(belief).__name__}.")
    return run_on_rows(program, view, component, x)


class _EstimatesWork(Protocol):
    def work(self, x: Array) -> float:
        """Estimate the operations in one pass over x, which sets how hard the compiler optimises."""


def run_on_rows(program: Callable[..., tuple[T, Status]], view: _EstimatesWork, component: Component, x: Table) -> T:
    """Read x as the component's inputs, and return program(view, inputs), whose arrays have an entry for each row."""

    def predict_at(inputs: Array, first_row: int = 0) -> T:
        # `first_row` is the position of these inputs in x, so that an error names the right row.
        rows = padded(inputs) if len(inputs) > 1 and worth_padding(inputs, view) else inputs
        # A single pass compiles quickly, so PASS_WEIGHT has it optimised at less work than other programs.
        result, status = run_program(program, (view,), (rows,), per_row=True, work=PASS_WEIGHT * view.work(rows))
        status.report(first_row=first_row)
        return first_rows(result, len(inputs))

    if not is_sparse(x):
        return predict_at(read_inputs(component, x, "x"))
    # A sparse matrix is made dense one block of rows at a time.
    source = read_source(component, x, "x")
    starts = range(0, max(source.shape[0], 1), source.block_rows)
    blocks = [predict_at(as_array(source.read(start, start + source.block_rows), "x"), start) for start in starts]
    return jax.device_put(jax.tree.map(lambda *pieces: np.concatenate(pieces), *blocks))


def flag_non_finite_rows(status: Status, results: Array, axes: Axes) -> Status:
    """Flag the first row whose result is not finite. It is reported as a bad input, since those give NaN results."""
    is_finite = jnp.isfinite(results).all(range(1, results.ndim))
    return status.flag_row(first_flagged_over_devices(~is_finite, axes), Fault.INPUT_ROW)


def _clipped(mean: Array, view: BeliefView | LeastSquaresView) -> Array:
    """Return the means within the range of the possible labels. A least-squares fit has no such range."""
    return mean if isinstance(view, LeastSquaresView) else view.model._clip_to_range(mean)


def _predict(view: BeliefView, x: Array, *, axes: Axes) -> tuple[Prediction, Status]:
    """Predict a chunk of rows at a time. Flag the first row that is invalid, or at which a kernel is indefinite."""
    predictor = view.predictor(x).for_rows(len(x))
    mean, variance = map_rows(predictor.moments, x, row_size=predictor.row_size, min_rows=predictor.least_chunk_rows)
    status = flag_non_finite_rows(predictor.status, variance, axes)
    status = status.flag_row(first_flagged_over_devices(variance < 0, axes), Fault.INDEFINITE)
    return status.poison(predictor.prediction(_clipped(mean, view), variance)), status


def _predict_mean(view: BeliefView, x: Array, *, axes: Axes) -> tuple[Array, Status]:
    """Predict the means a chunk of rows at a time, and flag the first row that is invalid."""
    predictor = view.predictor(x)
    mean = map_rows(predictor.means, x, row_size=predictor.row_size)
    status = flag_non_finite_rows(predictor.status, mean, axes)
    return status.poison(_clipped(mean, view)), status


@in_belief_precision
def predict_joint(belief: Belief, x: Table, *, output: int | str | None = None) -> Gaussian:
    """Return the joint distribution of the latent values at x: their mean, (n,), and their covariance, (n, n).

    Args:
        belief: a Model (the prior), a Posterior, a Process or a Separate.
        x: inputs, (n, d) or (n,), with n at most 16,384.
        output: the name or position of the output, if the belief has several.
    """
    belief = with_columns_resolved(belief, x)
    view = view_of(one_output(belief, output, "predict_joint"))
    inputs = read_inputs(component_of(belief), x, "x")
    n = len(inputs)
    if n > _MAX_JOINT_ROWS:
        raise ValueError(f"x has {n:,} rows; the limit for a joint covariance is {_MAX_JOINT_ROWS:,}.")
    rows = padded(inputs) if worth_padding(inputs, view) and n <= _MAX_PADDED_JOINT_ROWS else inputs
    # Comparing the rows with each other costs about as much as picking them all, so the work is estimated as that.
    (mean, covariance), status = run_program(_predict_joint, (view, rows), (), work=view.work(rows, picks=len(rows)))
    status.report()
    if len(rows) > n:
        # The padding is cut off in NumPy, so nothing is compiled.
        mean = first_rows(mean, n)
        covariance = jax.device_put(np.asarray(covariance)[:n, :n].copy())
    return build_unchecked(Gaussian, mean=mean, covariance=covariance)


def _predict_joint(view: BeliefView, x: Array) -> tuple[tuple[Array, Array], Status]:
    """Return the mean and a covariance that is exactly symmetric, with the variances of `predict` on its diagonal."""
    predictor = view.predictor(x)
    # Only the entries off the diagonal are used, since `moments` also counts variance that no two rows share.
    matrix, _ = predictor.covariance(x)
    mean, variance = predictor.moments(x)
    status = flag_non_finite_rows(predictor.status, variance, axes=()).flag((variance < 0).any(), Fault.INDEFINITE)
    covariance = jnp.where(jnp.eye(len(x), dtype=bool), variance, (matrix + matrix.T) / 2)
    return status.poison((mean, covariance)), status


@in_belief_precision
def predict_covariance(belief: Belief, a: Table, b: Table, *, output: int | str | None = None) -> Array:
    """Return the covariance between the latent values at the rows a and those at the rows b, (len(a), len(b)).

    The longer of the two is read in chunks. Variance that is independent between rows (white), such as that of
    `kernels.Gaps`, is left out.

    Args:
        belief: a Model (the prior), a Posterior, a Process or a Separate.
        a: inputs, (n, d) or (n,).
        b: other inputs. The result may have 2³⁰ entries at most.
        output: the name or position of the output, if the belief has several.

    >>> jlr.predict_covariance(jlr.Model(jlr.basis.Identity()), [1.0, 2.0], [3.0]).tolist()
    [[3.0], [6.0]]
    """
    belief = one_output(with_columns_resolved(belief, a), output, "predict_covariance")
    view = view_of(belief)
    rows, columns = (read_inputs(component_of(belief), table, name) for table, name in ((a, "a"), (b, "b")))
    if rows.shape[1:] != columns.shape[1:]:
        raise ValueError(f"Expected a and b with the same columns; got shapes {rows.shape} and {columns.shape}.")
    if len(rows) * len(columns) > _MAX_COVARIANCE_ENTRIES:
        raise ValueError(
            f"a × b is {len(rows):,} × {len(columns):,}; the limit is {_MAX_COVARIANCE_ENTRIES:,}. Take a part of "
            "either at a time."
        )
    if min(len(rows), len(columns)) == 0:
        return jnp.zeros((len(rows), len(columns)), view.dtype(rows, columns))
    work = PASS_WEIGHT * view.work(max(rows, columns, key=len), picks=min(len(rows), len(columns)))
    covariance, statuses = run_program(_predict_covariance, (view, rows, columns), (), work=work)
    for name, status in zip("ab", statuses, strict=True):
        status.report(name=name)
    return covariance


def _predict_covariance(view: BeliefView, a: Array, b: Array) -> tuple[Array, tuple[Status, Status]]:
    """Return the covariance, and a status for each of a and b."""
    if len(a) < len(b):
        transposed, (of_b, of_a) = _predict_covariance(view, b, a)
        return transposed.T, (of_a, of_b)
    predictor = view.predictor(a)
    row_size = max(predictor.row_size, len(b))
    covariance = map_rows(predictor.covariance_with(b), a, row_size=row_size)
    of_b = flag_non_finite_rows(predictor.status, predictor.means(b), axes=())
    # An invalid row of b spoils every row of the result, so a is blamed only if b is sound.
    of_a = flag_non_finite_rows(predictor.status, jnp.where(of_b.ok, covariance.sum(1), 0), axes=())
    return of_a.then(of_b).poison(covariance), (of_a, of_b)


@in_belief_precision
def sample(key: Array, belief: Belief, n: int, *, n_inputs: int | None = None) -> Array:
    """Draw n vectors of the m weights, (n, m), or (n, m, t) for t outputs.

    Args:
        key: a JAX random key.
        belief: a Posterior, a Model (the prior) that has a basis, or a Separate of those. For a belief that has a
            kernel, pass its `to_weights()`, or use `sample_functions`.
        n: the number of draws.
        n_inputs: the number of input columns. It is needed for a Model whose number of weights depends on that, such
            as one with a Polynomial basis and a scalar alpha.
    """
    key = as_key(key)
    view = weight_space_of(belief, "sample")
    if isinstance(belief, Separate):
        return _sample_each_output(key, belief, n, n_inputs)
    if view.mean is not None:  # It is a posterior.
        n_weights, dtype = len(view.mean), view.dtype()
    else:
        view, n_weights, dtype = _infer_prior_size(view, n_inputs)
    n_draws = as_count(n, "n")
    draws, status = run_program(_sample, (view, key), (), n_draws=n_draws, n_weights=n_weights, dtype=dtype)
    status.report()
    return draws


def _sample(view: WeightSpace, key: Array, *, n_draws: int, n_weights: int, dtype: np.dtype) -> tuple[Array, Status]:
    """Return the mean plus a square root of the covariance times standard normals, for each draw and each output."""
    weights = view.weights_of_size(n_weights, dtype)
    root, status = weights.covariance_root()
    return status.poison(draw_weights(key, n_draws, weights.mean, root)), status


def _sample_each_output(key: Array, belief: Separate, n: int, n_inputs: int | None) -> Array:
    """Draw each output's weights independently, (n, m, t)."""
    if len({len(getattr(output, "mean", ())) for output in belief.outputs}) > 1:
        raise ValueError("These outputs have different numbers of weights. Sample each of belief.outputs alone.")
    pairs = zip(jax.random.split(key, len(belief.outputs)), belief.outputs, strict=True)
    return jnp.stack([sample(output_key, output, n, n_inputs=n_inputs) for output_key, output in pairs], axis=-1)


def _infer_prior_size(view: WeightSpace, n_inputs: int | None) -> tuple[WeightSpace, int, np.dtype]:
    """Return a Model's view, its number of weights and their dtype, which must be inferred since there is no x."""
    model = view.model
    prior_mean = model._constant_mean if model.prior is None else model.prior.mean
    dtype = working_dtype(model.alpha if prior_mean is None else prior_mean)
    n_inputs = model.basis.n_inputs if n_inputs is None else as_count(n_inputs, "n_inputs", minimum=1)
    if n_inputs is not None:
        row = jax.ShapeDtypeStruct((1, n_inputs), dtype)
        n_weights = count_features(model.basis, row, dtype)
        return WeightSpace.of(with_alpha_per_feature(model, row, dtype)), n_weights, dtype
    if prior_mean is not None:
        return view, len(prior_mean), dtype
    if _alpha_counts_the_weights(model):
        return view, len(model.alpha), dtype
    raise ValueError("This model's number of weights depends on its inputs. Pass n_inputs= to sample.")


def _alpha_counts_the_weights(model: Model) -> bool:
    """Say whether the length of the prior precision α can be taken as the number of weights.

    It cannot if α is a scalar, or if it has as many entries as the basis has parts, and those are several.
    """
    if model.alpha.ndim == 0:
        return False
    n_parts = len(model.basis.prior_groups())
    return len(model.alpha) != n_parts or model.alpha.shape == (1,)

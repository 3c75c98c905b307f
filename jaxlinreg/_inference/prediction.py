"""Predictions, and draws of the weights."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.chunks import first_bad_row, map_rows
from .._arrays.inputs import as_array, as_count, as_key, is_sparse, working_dtype
from .._arrays.padding import as_columns, first_rows, padded, worth_padding
from .._components.component import read_inputs
from .._components.reading import source_of
from .._runtime.devices import PASS_WEIGHT, Axes, run_program
from .._runtime.pytree import build_unchecked
from .._runtime.status import Fault, Status
from .._runtime.types import Table
from ..basis._core import count_features
from ..gaussian import Gaussian
from .beliefs import Belief, Separate, component_of, one_output, view_of, weight_space_of
from .precision import in_its_precision
from .view import BeliefView, Prediction
from .weights.distribution import per_feature
from .weights.least_squares import LeastSquaresFit, SamplingState
from .weights.weight_space import WeightSpace

T = TypeVar("T")

MAX_JOINT_ROWS = 16_384
_PADDED_JOINT_ROWS = 256
MAX_DRAWN = 2**30


def side_by_side(results: list[T]) -> T:
    return jax.tree.map(as_columns, *results)


@in_its_precision
def predict(belief_or_fit: Belief | LeastSquaresFit, x: Table) -> Prediction:
    """Predict at x: the mean, the latent variance, and the variance of a label, which is 1/β more.

    Args:
        belief_or_fit: a belief, or a LeastSquaresFit, whose variances come from the weights' sampling covariance and
            the estimated noise.
        x: inputs, (n, d) or (n,).
    """
    return _predicted(_predict, belief_or_fit, x)


@in_its_precision
def predict_mean(belief: Belief | LeastSquaresFit, x: Table) -> Array:
    """The mean alone, (n,) or (n, t). With many labels or features it is far quicker than `predict`.

    Args:
        belief: a belief, or a LeastSquaresFit.
        x: inputs, (n, d) or (n,).
    """
    return _predicted(_predict_mean, belief, x)


def _predicted(program: Callable[..., tuple[T, Status]], source: Belief | LeastSquaresFit, x: Table) -> T:
    if isinstance(source, Separate):
        return side_by_side([_predicted(program, part, x) for part in source.outputs])
    if not isinstance(source, Belief | LeastSquaresFit):
        raise TypeError(f"Expected a Model, a Posterior, a Process or a LeastSquaresFit; got {type(source).__name__}.")
    state = SamplingState.of(source) if isinstance(source, LeastSquaresFit) else view_of(source)
    component = source.basis if isinstance(source, LeastSquaresFit) else component_of(source)

    def at(inputs: Array, first_row: int = 0) -> T:
        rows = padded(inputs) if len(inputs) > 1 and worth_padding(inputs, state) else inputs
        found, status = run_program(program, (state,), (rows,), per_row=True, work=PASS_WEIGHT * state.work(rows))
        status.report(first_row=first_row)
        return first_rows(found, len(inputs))

    if not is_sparse(x):
        return at(read_inputs(component, x, "x"))
    rows = source_of(component, x, "x")
    starts = range(0, max(rows.shape[0], 1), rows.block_rows)
    parts = [at(as_array(rows.read(start, start + rows.block_rows), "x"), start) for start in starts]
    return jax.device_put(jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts))


def _checked(status: Status, values: Array, axes: Axes) -> Status:
    return status.flag_row(first_bad_row(~jnp.isfinite(values).all(range(1, values.ndim)), axes), Fault.INPUT_ROW)


def _predict(state: BeliefView, x: Array, *, axes: Axes) -> tuple[Prediction, Status]:
    predictor = state.predictor(x).for_rows(len(x))
    mean, variance = map_rows(predictor.moments, x, row_size=predictor.row_size, least=predictor.least_rows)
    status = _checked(predictor.status, variance, axes).flag_row(first_bad_row(variance < 0, axes), Fault.INDEFINITE)
    return status.poison(predictor.prediction(mean, variance)), status


def _predict_mean(state: BeliefView, x: Array, *, axes: Axes) -> tuple[Array, Status]:
    predictor = state.predictor(x)
    mean = map_rows(predictor.means, x, row_size=predictor.row_size)
    status = _checked(predictor.status, mean, axes)
    return status.poison(mean), status


@in_its_precision
def predict_joint(belief: Belief, x: Table, *, output: int | str | None = None) -> Gaussian:
    """The joint distribution of the latent values at x: their mean, (n,), and their covariance, (n, n).

    Args:
        belief: a Model, a Posterior or a Process.
        x: inputs, (n, d) or (n,), with n at most 16,384.
        output: which one is meant, if the belief has several.
    """
    state = view_of(one_output(belief, output, "predict_joint"))
    if len(inputs := read_inputs(component_of(belief), x, "x")) > MAX_JOINT_ROWS:
        raise ValueError(f"x has {len(inputs):,} rows; the limit for a joint covariance is {MAX_JOINT_ROWS:,}.")
    rows = padded(inputs) if worth_padding(inputs, state) and len(inputs) <= _PADDED_JOINT_ROWS else inputs
    (mean, covariance), status = run_program(_joint, (state, rows), (), work=state.work(rows, picks=len(rows)))
    status.report()
    if len(rows) > len(inputs):
        mean = first_rows(mean, len(inputs))
        covariance = jax.device_put(np.asarray(covariance)[: len(inputs), : len(inputs)].copy())
    return build_unchecked(Gaussian, mean=mean, covariance=covariance)


def _joint(state: BeliefView, x: Array) -> tuple[tuple[Array, Array], Status]:
    predictor = state.predictor(x)
    shared, _ = predictor.covariance(x)
    mean, variance = predictor.moments(x)
    status = _checked(predictor.status, variance, ()).flag((variance < 0).any(), Fault.INDEFINITE)
    covariance = jnp.where(jnp.eye(len(x), dtype=bool), variance, (shared + shared.T) / 2)
    return status.poison((mean, covariance)), status


@in_its_precision
def sample(key: Array, belief: Belief, n: int, *, n_inputs: int | None = None) -> Array:
    """Draw weight vectors, (n, m), or (n, m, t) for several outputs.

    Args:
        key: a JAX random key.
        belief: a Posterior, or a Model of a basis. For a Process, pass its `to_weights()`.
        n: the number of draws.
        n_inputs: d, for a Model whose size depends on its inputs, such as a Polynomial's with a scalar alpha.
    """
    key = as_key(key)
    state = weight_space_of(belief, "sample")
    if isinstance(belief, Separate):
        if len({len(getattr(part, "mean", ())) for part in belief.outputs}) > 1:
            raise ValueError("These outputs have different numbers of weights. Sample each of belief.outputs alone.")
        pairs = zip(jax.random.split(key, len(belief.outputs)), belief.outputs, strict=True)
        return jnp.stack([sample(own, part, n, n_inputs=n_inputs) for own, part in pairs], axis=-1)
    if state.mean is not None:
        m = len(state.mean)
        dtype = state.dtype()
    else:
        belief = state.model
        prior_mean = belief.prior_mean if belief.prior is None else belief.prior.mean
        dtype = working_dtype(belief.alpha if prior_mean is None else prior_mean)
        n_inputs = belief.basis.n_inputs if n_inputs is None else as_count(n_inputs, "n_inputs", 1)
        if n_inputs is not None:
            row = jax.ShapeDtypeStruct((1, n_inputs), dtype)
            m = count_features(belief.basis, row, dtype)
            state = WeightSpace.of(per_feature(belief, row, dtype))
        elif prior_mean is not None or (belief.alpha.ndim and len(belief.alpha) != len(belief.basis.prior_groups())):
            m = len(belief.alpha if prior_mean is None else prior_mean)
        elif belief.alpha.shape == (1,):
            m = 1
        else:
            raise ValueError("This model's number of weights depends on its inputs. Pass n_inputs= to sample.")
    if as_count(n, "n") * m > MAX_DRAWN:
        raise ValueError(f"n × weights is {n:,} × {m:,}; the limit is {MAX_DRAWN:,}. Draw them in several batches.")
    draws, status = run_program(_sample, (state, key), (), n=as_count(n, "n"), m=m, dtype=dtype)
    status.report()
    return draws


def _sample(state: WeightSpace, key: Array, *, n: int, m: int, dtype: np.dtype) -> tuple[Array, Status]:
    weights = state.sized(m, dtype)
    root, status = weights.covariance_root()
    noise = jax.random.normal(key, (m, n * weights.mean.size // m), dtype)
    offsets = root.unwhiten(noise.T).T.reshape(m, n, *weights.mean.shape[1:])
    return status.poison(weights.mean + jnp.moveaxis(offsets, 1, 0)), status

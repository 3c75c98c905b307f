"""Predictions and draws of the weights."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._linalg.algebra import dot
from .._linalg.root import Root
from .._runtime.chunks import first_bad_row, map_rows
from .._runtime.devices import PASS_WEIGHT, Axes, run
from .._runtime.inputs import as_array, as_count, as_key, is_sparse, warn_if_cut, working_dtype
from .._runtime.padding import as_columns, first_rows, padded, worth_padding
from .._runtime.pytree import build, pytree
from .._runtime.status import Fault, Status
from .._runtime.types import Table
from ..basis._core import Basis, count_features, features, prepared, read_inputs
from ..basis._reading import source_of
from ..gaussian import Gaussian
from .beliefs import (
    Belief,
    Packed,
    Posterior,
    Separate,
    check_width,
    dtype_of,
    featurizer,
    one_output,
    packed,
    per_feature,
    weights_for,
    weights_of,
    work_of,
)
from .least_squares import LeastSquaresFit, sandwiched, scaled

MAX_JOINT_ROWS = 16_384
MAX_DRAWN = 2**30


@pytree
class Prediction:
    """`variance` includes the noise and `latent_variance` does not. All three are (n,), or (n, t) for t outputs."""

    mean: Array
    variance: Array
    latent_variance: Array


def side_by_side(predictions: list[Prediction]) -> Prediction:
    return jax.tree.map(as_columns, *predictions)


def predict(belief_or_fit: Belief | LeastSquaresFit, x: Table) -> Prediction:
    """Predict at x: mean φ·m, latent variance φᵀSφ, and variance φᵀSφ + 1/β.

    Args:
        belief_or_fit: a Model, a Posterior, or a LeastSquaresFit, for which S is the sampling covariance and 1/β the
            estimated noise variance.
        x: inputs, (n, d) or (n,).
    """
    if isinstance(belief_or_fit, Separate):
        return side_by_side([predict(part, x) for part in belief_or_fit.outputs])
    if isinstance(belief_or_fit, LeastSquaresFit):
        warn_if_cut(belief_or_fit.weights)
        return _predicted(_predict_fit, belief_or_fit, x)
    if not isinstance(belief_or_fit, Belief):
        raise TypeError(f"Expected a Model, a Posterior or a LeastSquaresFit; got {type(belief_or_fit).__name__}.")
    return _predicted(predict_kernel, packed(belief_or_fit), x)


def _predicted(
    kernel: Callable[..., tuple[Prediction, Status]], source: Packed | LeastSquaresFit, x: Table
) -> Prediction:
    if not is_sparse(x):
        return _at_inputs(kernel, source, read_inputs(source.basis, x, "x"))
    rows = source_of(source.basis, x, "x")
    starts = range(0, max(rows.shape[0], 1), rows.block_rows)
    parts = [_at_inputs(kernel, source, as_array(rows.read(i, i + rows.block_rows), "x"), i) for i in starts]
    return jax.device_put(jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts))


def _at_inputs(
    kernel: Callable[..., tuple[Prediction, Status]], source: Packed | LeastSquaresFit, x: Array, first_row: int = 0
) -> Prediction:
    rows = padded(x) if worth_padding(x, source) else x
    prediction, status = run(kernel, (source,), (rows,), per_row=True, work=PASS_WEIGHT * work_of(source.basis, x))
    status.report(first_row=first_row)
    return first_rows(prediction, len(x))


@pytree
class Predictor:
    """A belief with all done that does not depend on the rows. Call it on one chunk of them."""

    basis: Basis
    mean: Array
    root: Root
    noise: Array
    status: Status

    @classmethod
    def of(cls, state: Packed, x: Array) -> "Predictor":
        weights = weights_for(state, x, dtype_of(state, x))
        root, status = weights.covariance_root()
        return cls(prepared(state.basis, weights.mean.dtype), weights.mean, root, 1 / weights.beta, status)

    def __call__(self, x: Array) -> Prediction:
        phi = features(self.basis, x, self.mean.dtype)
        return self.status.poison(_prediction(dot(phi, self.mean), self.root.variances(phi), self.noise))


def _prediction(mean: Array, spread: Array, noise: Array, scale: Array | None = None) -> Prediction:
    spread = spread if mean.ndim == 1 else spread[:, None]
    latent = jnp.broadcast_to(spread if scale is None else scaled(spread, scale), mean.shape)
    return Prediction(mean, latent + noise, latent)


def predict_kernel(state: Packed, x: Array, *, axes: Axes) -> tuple[Prediction, Status]:
    predictor = Predictor.of(state, x)
    prediction = map_rows(predictor, x, width=len(predictor.mean))
    return _checked(prediction, prediction.latent_variance, predictor.status, axes)


def _predict_fit(fit: LeastSquaresFit, x: Array, *, axes: Axes) -> tuple[Prediction, Status]:
    dtype = working_dtype(fit.weights, x)
    check_width(count_features(fit.basis, x, dtype), len(fit.weights), x.shape[1])
    parts = fit.weights, fit._root, fit._middle, fit.noise_variance
    weights, root, middle, noise = jax.tree.map(lambda part: part.astype(dtype), parts)
    featurize = featurizer(fit.basis, dtype)

    def at(rows: Array) -> tuple[Array, Array]:
        phi = featurize(rows)
        return dot(phi, weights), sandwiched(dot(phi, root), middle)

    mean, spread = map_rows(at, x, width=len(weights))
    status = Status.clean(dtype).flag(~fit.ok, Fault.FAILED_BELIEF)
    return _checked(_prediction(mean, spread, noise, noise), spread, status, axes)


def _checked(prediction: Prediction, spread: Array, status: Status, axes: Axes) -> tuple[Prediction, Status]:
    is_bad = ~jnp.isfinite(spread).all(range(1, spread.ndim))
    status = status.flag_row(first_bad_row(is_bad, axes), Fault.INPUT_ROW)
    return status.poison(prediction), status


def predict_joint(belief: Belief, x: Table, *, output: int | str | None = None) -> Gaussian:
    """The joint distribution of the latent values at x: mean Φm, (n,), and covariance ΦSΦᵀ, (n, n).

    Args:
        belief: a Model or a Posterior.
        x: inputs, (n, d) or (n,), with n at most 16,384.
        output: which one is meant, if the belief has several.
    """
    state = packed(one_output(belief, output, "predict_joint"))
    if len(inputs := read_inputs(state.basis, x, "x")) > MAX_JOINT_ROWS:
        raise ValueError(f"x has {len(inputs):,} rows; the limit for a joint covariance is {MAX_JOINT_ROWS:,}.")
    joint, status = run(_joint, (state, inputs), (), work=work_of(state, inputs, picks=len(inputs)))
    status.report()
    return joint


def _joint(state: Packed, x: Array) -> tuple[Gaussian, Status]:
    weights = weights_for(state, x, dtype_of(state, x))
    (root, status), phi = weights.covariance_root(), featurizer(state.basis, weights.mean.dtype)(x)
    status = status.flag_row(first_bad_row(~jnp.isfinite(phi).all(1), ()), Fault.INPUT_ROW)
    covariance = dot(z := root.whiten(phi), z.T)
    return status.poison(
        build(Gaussian, mean=dot(phi, weights.mean), covariance=(covariance + covariance.T) / 2)
    ), status


def sample(key: Array, belief: Belief, n: int, *, n_inputs: int | None = None) -> Array:
    """Draw weight vectors, (n, m), or (n, m, t) for several outputs.

    Args:
        key: a JAX random key.
        belief: a Model or a Posterior.
        n: the number of draws.
        n_inputs: d, for a Model whose size depends on its inputs, such as a Polynomial's with a scalar alpha.
    """
    key = as_key(key)
    if isinstance(belief, Separate):
        if len({len(getattr(part, "mean", ())) for part in belief.outputs}) > 1:
            raise ValueError("These outputs have different numbers of weights. Sample each of belief.outputs alone.")
        pairs = zip(jax.random.split(key, len(belief.outputs)), belief.outputs, strict=True)
        return jnp.stack([sample(own, part, n, n_inputs=n_inputs) for own, part in pairs], axis=-1)
    state = packed(belief)
    if isinstance(belief, Posterior):
        m, dtype = len(belief.mean), dtype_of(belief)
    else:
        prior_mean = belief.prior_mean if belief.prior is None else belief.prior.mean
        dtype = working_dtype(belief.alpha if prior_mean is None else prior_mean)
        n_inputs = belief.basis.n_inputs if n_inputs is None else as_count(n_inputs, "n_inputs", 1)
        if n_inputs is not None:
            row = jax.ShapeDtypeStruct((1, n_inputs), dtype)
            m, state = count_features(belief.basis, row, dtype), packed(per_feature(belief, row, dtype))
        elif prior_mean is not None or (belief.alpha.ndim and len(belief.alpha) != len(belief.basis.prior_groups())):
            m = len(belief.alpha if prior_mean is None else prior_mean)
        elif belief.alpha.shape == (1,):
            m = 1
        else:
            raise ValueError("This model's number of weights depends on its inputs. Pass n_inputs= to sample.")
    if as_count(n, "n") * m > MAX_DRAWN:
        raise ValueError(f"n × weights is {n:,} × {m:,}; the limit is {MAX_DRAWN:,}. Draw them in several batches.")
    draws, status = run(_sample, (state, key), (), n=as_count(n, "n"), m=m, dtype=dtype)
    status.report()
    return draws


def _sample(belief: Packed, key: Array, *, n: int, m: int, dtype: np.dtype) -> tuple[Array, Status]:
    weights = weights_of(belief, m, dtype)
    root, status = weights.covariance_root()
    noise = jax.random.normal(key, (m, n * weights.mean.size // m), dtype)
    offsets = root.unwhiten(noise.T).T.reshape(m, n, *weights.mean.shape[1:])
    return status.poison(weights.mean + jnp.moveaxis(offsets, 1, 0)), status

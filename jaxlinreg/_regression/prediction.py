"""Predictions and draws of the weights."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.chunks import first_bad_row, map_rows
from .._base.devices import Axes, run
from .._base.inputs import as_count, as_inputs, working_dtype
from .._base.linalg import back_substitute, dot, invert
from .._base.pytree import pytree
from .._base.status import Fault, Status
from ..basis._core import count_features, features
from .beliefs import Belief, Posterior, check_belief, check_width, dtype_of, model_of, weights_for, weights_of
from .least_squares import LeastSquaresFit, sandwiched, scaled


@pytree
class Prediction:
    """`variance` includes the noise and `latent_variance` does not. All three are (n,), or (n, t) for t outputs."""

    mean: Array
    variance: Array
    latent_variance: Array


def predict(belief_or_fit: Belief | LeastSquaresFit, x: Any) -> Prediction:
    """Predict at x: mean φ·m, latent variance φᵀSφ, and variance φᵀSφ + 1/β.

    For a LeastSquaresFit, S is the sampling covariance and 1/β the estimated noise variance.
    """
    if not isinstance(belief_or_fit, Belief | LeastSquaresFit):
        raise TypeError(f"Expected a Model, a Posterior or a LeastSquaresFit; got {type(belief_or_fit).__name__}.")
    prediction, status = run(_predict, (belief_or_fit,), (as_inputs(x),), per_row=True)
    status.report()
    return prediction


def _predict(source: Belief | LeastSquaresFit, x: Array, *, axes: Axes) -> tuple[Prediction, Status]:
    if isinstance(source, LeastSquaresFit):
        dtype, basis = working_dtype(source.weights, x), source.basis
        check_width(count_features(basis, x.shape[1], dtype), len(source.weights), x.shape[1])
        parts = source.weights, source._root, source._middle, source.noise_variance
        mean, root, middle, noise = jax.tree.map(lambda part: part.astype(dtype), parts)
        scale, status = noise, Status.clean(dtype).flag(~source.ok, Fault.FAILED_BELIEF)
    else:
        dtype, basis = dtype_of(source, x), model_of(source).basis
        weights = weights_for(source, x.shape[1], dtype)
        factor, status = weights.proper()
        mean, root, middle, noise, scale = weights.mean, invert(factor), None, 1 / weights.beta, jnp.ones((), dtype)

    def moments(chunk: Array) -> tuple[Array, Array]:
        phi = features(basis, chunk, dtype)
        return dot(phi, mean), sandwiched(dot(phi, root), middle)

    centre, spread = map_rows(moments, x, width=len(mean))
    status = status.flag_row(first_bad_row(~jnp.isfinite(spread), axes), Fault.INPUT_ROW)
    latent = jnp.broadcast_to(scaled(spread if mean.ndim == 1 else spread[:, None], scale), centre.shape)
    return status.poison(Prediction(centre, latent + noise, latent)), status


def sample(key: Array, belief: Belief, n: int, *, n_inputs: int | None = None) -> Array:
    """Draw n weight vectors, (n, m), or (n, m, t) for several outputs.

    A Model whose size depends on its inputs, such as a Polynomial's with a scalar alpha, needs `n_inputs`.
    """
    check_belief(belief)
    if isinstance(belief, Posterior):
        m, dtype = len(belief.mean), dtype_of(belief)
    else:
        prior_mean = None if belief.prior is None else belief.prior.mean
        dtype = working_dtype(belief.alpha if prior_mean is None else prior_mean)
        n_inputs = belief.basis._n_inputs() if n_inputs is None else as_count(n_inputs, "n_inputs", 1)
        if n_inputs is not None:
            m = count_features(belief.basis, n_inputs, dtype)
        elif prior_mean is not None or belief.alpha.ndim:
            m = len(belief.alpha if prior_mean is None else prior_mean)
        else:
            raise ValueError("This model's number of weights depends on its inputs. Pass n_inputs= to sample.")
    draws, status = run(_sample, (belief, key), (), n=as_count(n, "n"), m=m, dtype=dtype)
    status.report()
    return draws


def _sample(belief: Belief, key: Array, *, axes: Axes, n: int, m: int, dtype: Any) -> tuple[Array, Status]:
    weights = weights_of(belief, m, dtype)
    factor, status = weights.proper()
    noise = jax.random.normal(key, (m, n * weights.mean.size // m), dtype)
    offsets = back_substitute(factor, noise).reshape(m, n, *weights.mean.shape[1:])
    return status.poison(weights.mean + jnp.moveaxis(offsets, 1, 0)), status

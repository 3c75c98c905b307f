"""Predictions and draws of the weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.chunks import first_bad_row, map_rows
from .._base.devices import Axes, run
from .._base.inputs import as_count, working_dtype
from .._base.linalg import dot
from .._base.pytree import pytree
from .._base.status import Fault, Status
from ..basis._core import Basis, count_features
from .beliefs import Belief, Packed, Posterior, check_width, dtype_of, featurizer, packed, weights_for, weights_of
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
    if isinstance(belief_or_fit, LeastSquaresFit):
        prediction, status = run(_predict_fit, (belief_or_fit,), (belief_or_fit.basis._read(x, "x"),), per_row=True)
    elif isinstance(belief_or_fit, Belief):
        state = packed(belief_or_fit)
        prediction, status = run(_predict, (state,), (state.basis._read(x, "x"),), per_row=True)
    else:
        raise TypeError(f"Expected a Model, a Posterior or a LeastSquaresFit; got {type(belief_or_fit).__name__}.")
    status.report()
    return prediction


def _predict(state: Packed, x: Array, *, axes: Axes) -> tuple[Prediction, Status]:
    weights = weights_for(state, x, dtype_of(state, x))
    root, status = weights.covariance_root()
    return _at_rows(state.basis, x, weights.mean, root.variances, 1 / weights.beta, status, axes)


def _predict_fit(fit: LeastSquaresFit, x: Array, *, axes: Axes) -> tuple[Prediction, Status]:
    dtype = working_dtype(fit.weights, x)
    check_width(count_features(fit.basis, x, dtype), len(fit.weights), x.shape[1])
    parts = fit.weights, fit._root, fit._middle, fit.noise_variance
    mean, root, middle, noise = jax.tree.map(lambda part: part.astype(dtype), parts)
    status = Status.clean(dtype).flag(~fit.ok, Fault.FAILED_BELIEF)
    return _at_rows(fit.basis, x, mean, lambda phi: sandwiched(dot(phi, root), middle), noise, status, axes, noise)


def _at_rows(
    basis: Basis,
    x: Array,
    mean: Array,
    spread_of: Callable[[Array], Array],
    noise: Array,
    status: Status,
    axes: Axes,
    scale: Array | None = None,
) -> tuple[Prediction, Status]:
    featurize = featurizer(basis, mean.dtype)
    centre, spread = map_rows(lambda rows: (dot(phi := featurize(rows), mean), spread_of(phi)), x, width=len(mean))
    status = status.flag_row(first_bad_row(~jnp.isfinite(spread), axes), Fault.INPUT_ROW)
    spread = spread if mean.ndim == 1 else spread[:, None]
    latent = jnp.broadcast_to(spread if scale is None else scaled(spread, scale), centre.shape)
    return status.poison(Prediction(centre, latent + noise, latent)), status


def sample(key: Array, belief: Belief, n: int, *, n_inputs: int | None = None) -> Array:
    """Draw n weight vectors, (n, m), or (n, m, t) for several outputs.

    A Model whose size depends on its inputs, such as a Polynomial's with a scalar alpha, needs `n_inputs`.
    """
    state = packed(belief)
    if isinstance(belief, Posterior):
        m, dtype = len(belief.mean), dtype_of(belief)
    else:
        prior_mean = None if belief.prior is None else belief.prior.mean
        dtype = working_dtype(belief.alpha if prior_mean is None else prior_mean)
        n_inputs = belief.basis._n_inputs() if n_inputs is None else as_count(n_inputs, "n_inputs", 1)
        if n_inputs is not None:
            m = count_features(belief.basis, jax.ShapeDtypeStruct((1, n_inputs), dtype), dtype)
        elif prior_mean is not None or belief.alpha.ndim:
            m = len(belief.alpha if prior_mean is None else prior_mean)
        else:
            raise ValueError("This model's number of weights depends on its inputs. Pass n_inputs= to sample.")
    draws, status = run(_sample, (state, key), (), n=as_count(n, "n"), m=m, dtype=dtype)
    status.report()
    return draws


def _sample(belief: Packed, key: Array, *, axes: Axes, n: int, m: int, dtype: Any) -> tuple[Array, Status]:
    weights = weights_of(belief, m, dtype)
    root, status = weights.covariance_root()
    noise = jax.random.normal(key, (m, n * weights.mean.size // m), dtype)
    offsets = root.unwhiten(noise.T).T.reshape(m, n, *weights.mean.shape[1:])
    return status.poison(weights.mean + jnp.moveaxis(offsets, 1, 0)), status

"""Predictions and draws of the weights."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._linalg.algebra import dot
from .._runtime.chunks import first_bad_row, map_rows
from .._runtime.devices import Axes, run
from .._runtime.inputs import as_count, warn_if_cut, working_dtype
from .._runtime.padding import first_rows, padded, worth_padding
from .._runtime.pytree import build, pytree
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike
from ..basis._core import Basis, count_features, read_inputs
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


@pytree
class Prediction:
    """`variance` includes the noise and `latent_variance` does not. All three are (n,), or (n, t) for t outputs."""

    mean: Array
    variance: Array
    latent_variance: Array


def side_by_side(predictions: list[Prediction]) -> Prediction:
    return jax.tree.map(lambda *columns: jnp.stack(columns, axis=-1), *predictions)


def predict(belief_or_fit: Belief | LeastSquaresFit, x: ArrayLike) -> Prediction:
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
    kernel: Callable[..., tuple[Prediction, Status]], source: Packed | LeastSquaresFit, x: ArrayLike
) -> Prediction:
    inputs = read_inputs(source.basis, x, "x")
    prediction, status = run(
        kernel,
        (source,),
        (padded(inputs) if worth_padding(inputs, source) else inputs,),
        per_row=True,
        work=work_of(source.basis, inputs),
    )
    status.report()
    return first_rows(prediction, len(inputs))


def predict_kernel(state: Packed, x: Array, *, axes: Axes) -> tuple[Prediction, Status]:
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


def predict_joint(belief: Belief, x: ArrayLike, *, output: int | str | None = None) -> Gaussian:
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


def _joint(state: Packed, x: Array, *, axes: Axes) -> tuple[Gaussian, Status]:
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
    draws, status = run(_sample, (state, key), (), n=as_count(n, "n"), m=m, dtype=dtype)
    status.report()
    return draws


def _sample(belief: Packed, key: Array, *, axes: Axes, n: int, m: int, dtype: np.dtype) -> tuple[Array, Status]:
    weights = weights_of(belief, m, dtype)
    root, status = weights.covariance_root()
    noise = jax.random.normal(key, (m, n * weights.mean.size // m), dtype)
    offsets = root.unwhiten(noise.T).T.reshape(m, n, *weights.mean.shape[1:])
    return status.poison(weights.mean + jnp.moveaxis(offsets, 1, 0)), status

"""Leave-one-out predictions, from one posterior."""

import jax.numpy as jnp

from .._linalg.algebra import epsilon
from .._runtime.chunks import first_bad_row
from .._runtime.devices import Axes, largest, run
from .._runtime.inputs import Data
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike
from ..basis._core import prepared
from ..basis._reading import read_data
from .beliefs import Belief, Packed, Separate, as_modelled, packed, work_of
from .conditioning import update
from .labelled import left_out_variance
from .prediction import Prediction, predict_kernel, side_by_side


def leave_one_out(belief: Belief, x: ArrayLike, y: ArrayLike, *, noise_scale: ArrayLike | None = None) -> Prediction:
    """Predict each row given the belief and all the other rows, in O(n·m²).

    Args:
        belief: a Model, or a Posterior that has not seen these rows. For one that has, pass its `model`.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t).
        noise_scale: row i has noise variance noise_scale[i] / β, (n,).

    >>> left_out = jlr.leave_one_out(jlr.Model(jlr.basis.Constant(), alpha=0), [0, 0, 0], [1.0, 2.0, 6.0])
    >>> [round(float(mean), 3) for mean in left_out.mean]
    [4.0, 3.5, 1.5]
    """
    if isinstance(belief, Separate):
        return side_by_side(
            [leave_one_out(part, x, own, noise_scale=noise_scale) for part, own in belief.with_labels(x, y)]
        )
    data = read_data(packed(belief).basis, x, as_modelled(belief, x, y), None, noise_scale)
    posterior, status = update(belief, data)
    status.report(quiet=True)
    prediction, status = run(_left_out, (packed(posterior),), (data,), per_row=True, work=work_of(posterior, data.x))
    status.report()
    return prediction


def _left_out(state: Packed, data: Data, *, axes: Axes) -> tuple[Prediction, Status]:
    fitted, status = predict_kernel(state, data.x, axes=axes)
    noise = jnp.ones_like(fitted.mean) / state.model.beta.astype(fitted.mean.dtype)
    if data.scale is not None:
        noise *= data.scale.astype(noise.dtype).reshape(-1, *[1] * (noise.ndim - 1))
    dtype = noise.dtype
    left_out = left_out_variance(state.model, prepared(state.basis, dtype), data.x, dtype)
    unlearnt = 0 if left_out is None else left_out.reshape(-1, *[1] * (noise.ndim - 1))
    learnt = fitted.latent_variance - unlearnt
    spare = 1 - learnt / (noise + unlearnt)  # one less the row's leverage
    least = spare.reshape(len(spare), data.n_outputs).min(1)
    status = status.flag_row(first_bad_row(least < 16 * epsilon(spare), axes), Fault.LONE_ROW)
    status = status.with_condition(largest(1 / least.min(initial=1), axes))
    y = data.y.astype(noise.dtype)
    latent = learnt / spare + unlearnt
    prediction = Prediction(y - (y - fitted.mean) / spare, latent + noise, latent)
    return status.poison(prediction), status

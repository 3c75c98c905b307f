"""The Fourier series and wavelet bases. Both are additive: they have one constant, and then each input's features."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_count, as_parameter, broadcast_to_length
from .._runtime.pytree import assign, pytree, static
from .._runtime.types import ArrayLike
from ._core import Basis, check_feature_count


def _additive_features(per_input: Array) -> Array:
    """Lay out k features for each of d inputs, (n, d, k), as a constant and then each input's in turn, (n, 1 + dk)."""
    n, d, k = per_input.shape
    return jnp.concatenate([jnp.ones((n, 1), per_input.dtype), per_input.reshape(n, d * k)], axis=1)


@pytree
class Fourier(Basis):
    """A truncated Fourier series in each input.

    The features are 1, and then cos(2πjx / period) and sin(2πjx / period) for j = 1 … order, for each input in turn.
    There are 1 + 2·order·d features and no interactions. Here d is the number of inputs.

    Args:
        order: the highest harmonic.
        period: a scalar or one per input, (d,).
    """

    order: int = static()
    period: Array
    # `tune` keeps the period positive if asked to train it, which by default it does not.
    positive: ClassVar[tuple[str, ...]] = ("period",)

    def __init__(self, order: int, period: ArrayLike) -> None:
        check_feature_count(1 + 2 * as_count(order, "order"), f"A Fourier basis of order {order}")
        assign(self, order=order, period=as_parameter(period, "period", ndim=(0, 1), must_be="positive"))

    def features(self, x: Array) -> Array:
        """Return the constant and each input's harmonics, (n, 1 + 2·order·d)."""
        n, d = x.shape
        check_feature_count(1 + 2 * self.order * d, f"A Fourier basis of order {self.order} in {d} inputs")
        period = broadcast_to_length(self.period, d, "period", unit="input", dtype=x.dtype)
        # The remainder is exact, so inputs many periods from zero keep their phase.
        fundamental = 2 * jnp.pi * jnp.fmod(x, period) / period
        angles = fundamental[..., None] * jnp.arange(1, self.order + 1, dtype=x.dtype)
        harmonics = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        return _additive_features(harmonics.reshape(n, d, 2 * self.order))

    @property
    def n_inputs(self) -> int | None:
        """Return the number of periods, or None if one period serves any number of inputs."""
        return len(self.period) if self.period.ndim else None


@pytree
class Wavelet(Basis):
    """Dyadic wavelets in each input, which are shifted and narrowed copies of a mother wavelet ψ.

    The features are 1, and then 2^(j/2) ψ(2ʲx − k) for levels j < `levels` and shifts k < 2ʲ, for each input in turn.
    For d inputs there are 1 + (2^levels − 1)·d features, with no interactions. The domain is [0, 1]: use `Rescaled` for
    another.

    Args:
        levels: the number of scales.
        family: "haar" has ψ(t) = 1 on [0, ½), −1 on [½, 1) and 0 elsewhere, and is orthonormal on the domain. "ricker",
            the Mexican hat, has ψ(t) = (1 − u²) exp(−u²/2) with u = 2t − 1. It is smooth and not orthogonal, and decays
            to zero outside the domain.
    """

    levels: int = static()
    family: str = static()

    def __init__(self, levels: int, *, family: str = "haar") -> None:
        # The exponent is capped so that an absurd `levels` does not build a huge integer.
        check_feature_count(2 ** min(as_count(levels, "levels"), 64), f"A wavelet basis of {levels} levels")
        if family not in ("haar", "ricker"):
            raise ValueError(f"Expected family 'haar' or 'ricker'; got {family!r}.")
        assign(self, levels=levels, family=family)

    def features(self, x: Array) -> Array:
        """Return the constant and each input's wavelets, (n, 1 + (2^levels − 1)·d)."""
        d = x.shape[1]
        check_feature_count(1 + (2**self.levels - 1) * d, f"A wavelet basis of {self.levels} levels in {d} inputs")
        # The wavelet of level j and shift k has the index 2ʲ + k, and the dilation 2ʲ.
        index = np.arange(1, 2**self.levels)
        dilation = (2.0 ** np.floor(np.log2(index))).astype(x.dtype)
        shift = (index - dilation).astype(x.dtype)
        amplitude = np.sqrt(dilation)
        if self.family == "ricker":
            u_squared = jnp.square(2 * (x[..., None] * dilation - shift) - 1)
            return _additive_features(amplitude * (1 - u_squared) * jnp.exp(-u_squared / 2))
        # Haar's intervals are open on the right, so x = 1 is moved into the last one.
        t = jnp.where(x == 1, 1 - 2.0 ** -(self.levels + 1), x)[..., None] * dilation - shift
        is_in_support = (t >= 0) & (t < 1)
        step = jnp.where(t < 0.5, amplitude, -amplitude)
        return _additive_features(jnp.where(is_in_support, step, 0))

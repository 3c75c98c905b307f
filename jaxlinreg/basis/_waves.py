"""Fourier and wavelet bases. With several inputs both are additive: one constant, then each input's features."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_count, as_parameter, one_or_each
from .._runtime.pytree import assign, pytree, static
from .._runtime.types import ArrayLike
from ._core import Basis, check_feature_count


def _additive(per_input: Array) -> Array:
    n, d, each = per_input.shape
    return jnp.concatenate([jnp.ones((n, 1), per_input.dtype), per_input.reshape(n, d * each)], axis=1)


@pytree
class Fourier(Basis):
    """1, then cos(2πjx / period) and sin(2πjx / period) for j = 1 … order, for each input in turn.

    There are 1 + 2·order·d features and no interactions. They repeat with the period for all x.

    Args:
        order: the highest harmonic.
        period: a scalar or one per input, (d,).
    """

    order: int = static()
    period: Array
    positive: ClassVar[tuple[str, ...]] = ("period",)

    def __init__(self, order: int, period: ArrayLike) -> None:
        check_feature_count(1 + 2 * as_count(order, "order"), f"A Fourier basis of order {order}")
        assign(self, order=order, period=as_parameter(period, "period", ndim=(0, 1), must_be="positive"))

    def features(self, x: Array) -> Array:
        n, d = x.shape
        check_feature_count(1 + 2 * self.order * d, f"A Fourier basis of order {self.order} in {d} inputs")
        period = one_or_each(self.period, d, "period", "input", x.dtype)
        # The remainder is exact, so inputs many periods from zero keep their phase.
        angles = (2 * jnp.pi * jnp.fmod(x, period) / period)[..., None] * jnp.arange(1, self.order + 1, dtype=x.dtype)
        return _additive(jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1).reshape(n, d, 2 * self.order))

    @property
    def n_inputs(self) -> int | None:
        return len(self.period) if self.period.ndim else None


@pytree
class Wavelet(Basis):
    """1, then 2^(j/2) ψ(2ʲx − k) for levels j < `levels` and shifts k < 2ʲ, for each input in turn.

    There are 1 + (2^levels − 1)·d features and no interactions. The domain is [0, 1]: use Rescaled for another.

    Args:
        levels: the number of scales.
        family: "haar" is orthonormal on the domain, and its wavelets are zero outside. "ricker" (the Mexican hat) is
            smooth and not orthogonal, and decays to zero outside.
    """

    levels: int = static()
    family: str = static()

    def __init__(self, levels: int, *, family: str = "haar") -> None:
        check_feature_count(2 ** min(as_count(levels, "levels"), 64), f"A wavelet basis of {levels} levels")
        if family not in ("haar", "ricker"):
            raise ValueError(f"Expected family 'haar' or 'ricker'; got {family!r}.")
        assign(self, levels=levels, family=family)

    def features(self, x: Array) -> Array:
        d = x.shape[1]
        check_feature_count(1 + (2**self.levels - 1) * d, f"A wavelet basis of {self.levels} levels in {d} inputs")
        position = np.arange(1, 2**self.levels)
        stretch = (2.0 ** np.floor(np.log2(position))).astype(x.dtype)
        shift = (position - stretch).astype(x.dtype)
        if self.family == "ricker":
            u = jnp.square(2 * (x[..., None] * stretch - shift) - 1)
            return _additive(np.sqrt(stretch) * (1 - u) * jnp.exp(-u / 2))
        # x = 1 belongs to the last interval.
        t = jnp.where(x == 1, 1 - 2.0 ** -(self.levels + 1), x)[..., None] * stretch - shift
        return _additive(jnp.where((t >= 0) & (t < 1), jnp.where(t < 0.5, np.sqrt(stretch), -np.sqrt(stretch)), 0))

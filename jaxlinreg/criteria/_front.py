"""Several aims at once, by the volume that a row is expected to add beyond the Pareto front.

Seen from a reference point, the volume that some points dominate is proportional to the mean, over directions, of the
front's radius to the power t (Zhang and Golovin, 2020). So the front is kept as one radius for each direction. A row's
gain along a direction is the least of its outputs' expected gains there, each a softplus of its distance past the
front. That is a smooth and cheap stand-in for the expected improvement in hypervolume.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.pytree import pytree, replace, static
from .._runtime.types import as_leaf

SIGNS = {"maximize": 1, "minimize": -1}
# With this slope the logistic curve is close to the normal's.
_SLOPE = 1.7
# The reference point lies this share of the front's extent beyond its worst values.
_MARGIN = 0.25


def _directions(count: int, t: int) -> np.ndarray:
    """Unit vectors with positive entries, (count, t)."""
    if t == 1:
        return np.ones((1, 1))
    if t == 2:
        angles = (np.arange(count) + 0.5) / count * np.pi / 2
        return np.column_stack([np.cos(angles), np.sin(angles)])
    draws = np.abs(np.random.RandomState(0).normal(size=(count, t))) + 0.01
    return draws / np.linalg.norm(draws, axis=1, keepdims=True)


def undominated(worth: np.ndarray) -> np.ndarray:
    """Which rows, (n,), no other row beats or equals in every column and beats in one. Higher is better."""
    is_kept = np.ones(len(worth), bool)
    for row in np.argsort(-worth.sum(1)):
        if is_kept[row]:
            is_kept &= (worth > worth[row]).any(1) | (worth == worth[row]).all(1)
    return is_kept


def _log_softplus(z: Array) -> Array:
    return jnp.where(z < -12, z, jnp.log(jax.nn.softplus(jnp.maximum(z, -12))))


@pytree
class Front:
    """A Pareto front, as its radius along each direction from the reference point, in units of its extent."""

    targets: Array
    reference: Array
    extent: Array
    directions: Array
    radii: Array
    softness: Array
    #: 1 to maximise, −1 to minimise and 0 to hit a target.
    signs: tuple[int, ...] = static()

    @classmethod
    def of(
        cls, aims: Sequence[str | float], reached: np.ndarray, noises: np.ndarray, n_directions: int, wide: bool
    ) -> "Front":
        """For runs with these outputs, (runs, t), and the deviation of each output's noise.

        A `wide` front counts gains as far out as halfway to the worst run in each output. Otherwise a front that has
        shrunk to one of its ends sees little reason to leave it.
        """
        signs = tuple(SIGNS[aim] if isinstance(aim, str) else 0 for aim in aims)
        targets = np.array([0 if isinstance(aim, str) else aim for aim in aims], float)
        worth = np.where(signs, reached * signs, -np.abs(reached - targets))
        front = worth[undominated(worth)]
        extent = np.maximum(np.maximum(np.ptp(front, axis=0), worth.std(0) / (1 if len(aims) == 1 else 4)), noises)
        reference = front.min(0) - _MARGIN * extent
        if wide:
            reference = np.minimum(reference, (front.min(0) + worth.min(0)) / 2)
            extent = np.maximum(extent, (front.max(0) - reference) / (1 + _MARGIN))
        directions = _directions(n_directions, len(aims))
        radii = ((front[:, None] - reference) / extent / directions).min(2).max(0)
        named = {"targets": targets, "reference": reference, "extent": extent, "directions": directions, "radii": radii}
        arrays = {name: as_leaf(array, float) for name, array in named.items()}
        return cls(**arrays, softness=as_leaf(0, float), signs=signs)

    def _worth(self, output: int, mean: Array) -> Array:
        sign = self.signs[output]
        worth = sign * mean if sign else -jnp.abs(mean - self.targets[output])
        return (worth - self.reference[output]) / self.extent[output]

    def radii_of(self, means: Sequence[Array], leads: Sequence[Array] | None = None) -> Array:
        """Of rows with these means, each better by its lead, with a last axis over the directions."""
        radii = []
        for output, mean in enumerate(means):
            worth = self._worth(output, mean) + (0 if leads is None else leads[output] / self.extent[output])
            radii.append(worth[..., None] / self.directions[:, output])
        return functools.reduce(jnp.minimum, radii)

    def joined(self, means: Sequence[Array], deviations: Sequence[Array]) -> "Front":
        """With one more run, a deviation better than its prediction, or that much further from a target."""
        leads = [own if sign else -own for own, sign in zip(deviations, self.signs, strict=True)]
        return replace(self, radii=jnp.maximum(self.radii, self.radii_of(means, leads)))

    def log_gain(self, means: Sequence[Array], deviations: Sequence[Array]) -> Array:
        gains = []
        for output, (mean, deviation) in enumerate(zip(means, deviations, strict=True)):
            spread = jnp.hypot(deviation / self.extent[output], self.softness + 1e-6)[:, None]
            direction = self.directions[:, output]
            front = self.radii * direction
            lead = self._worth(output, mean)[:, None] - front
            gain = jnp.log(spread / _SLOPE) - jnp.log(direction) + _log_softplus(_SLOPE * lead / spread)
            if not self.signs[output]:  # a label cannot do better than hit its target, and may miss on either side
                room = jnp.maximum(-self.reference[output] / self.extent[output] - front, 1e-4)
                gain -= 2 * jnp.log1p(spread / room)
            gains.append(gain)
        # Directions count alike. Weighting each by its radius would let a pick raise other rows' scores.
        return jax.nn.logsumexp(functools.reduce(jnp.minimum, gains), axis=1) - math.log(len(self.radii))

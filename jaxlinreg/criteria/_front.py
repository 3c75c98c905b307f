"""The Pareto front of several aims (objectives), and how far a candidate row is expected to improve on it.

Each of the t outputs becomes a *utility*, of which more is better: the label, its negative, or minus its distance from
an *aimed value*, which is a number to hit. Utilities are measured from a reference point below the front, in units of
the front's *extent*, which is roughly its range in each utility.

Along a direction λ with positive entries, a point with utilities u has the *radius* minⱼ uⱼ/λⱼ, and the front's radius
r(λ) is the greatest radius of its points. The volume that the front dominates is proportional to the mean of r(λ)ᵗ over
directions (Zhang and Golovin, 2020). So the front is kept as one radius for each direction.

A row's gain along a direction is minⱼ E[max(uⱼ/λⱼ − r(λ), 0)], with each expectation approximated by a softplus.
The mean over directions is a smooth and cheap stand-in for the expected hypervolume improvement.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.pytree import pytree, static
from .._runtime.types import as_leaf

#: The factor that turns a label into a value to maximise, for each aim that is not a number to hit.
AIM_SIGNS = {"maximize": 1, "minimize": -1}
# The logistic function of 1.7z is within 0.01 of the standard normal distribution function of z.
_LOGISTIC_SLOPE = 1.7
# The reference point lies this share of the front's extent beyond its worst values. The share is empirical.
_MARGIN = 0.25
# Below this z, log(softplus(z)) is within 4e-6 of z.
_SOFTPLUS_TAIL = -12
# These floors, in units of the extent, keep two divisors above zero.
_MIN_SOFTNESS = 1e-6
_MIN_HEADROOM = 1e-4


def _directions(count: int, n_aims: int) -> np.ndarray:
    """Return unit vectors with positive entries, (count, n_aims). One aim has only one direction."""
    if n_aims == 1:
        return np.ones((1, 1))
    if n_aims == 2:
        angles = (np.arange(count) + 0.5) / count * np.pi / 2
        return np.column_stack([np.cos(angles), np.sin(angles)])
    # Radii divide by the entries, so the entries are kept away from zero.
    draws = np.abs(np.random.RandomState(0).normal(size=(count, n_aims))) + 0.01
    return draws / np.linalg.norm(draws, axis=1, keepdims=True)


def undominated(utilities: np.ndarray) -> np.ndarray:
    """Mark the rows of utilities, (n, t), that are on the Pareto front. More is better.

    A row is dominated if another is at least as good in every column, and better in one.
    """
    is_kept = np.ones(len(utilities), bool)
    # Rows with large sums tend to dominate many others, which can then be skipped.
    for row in np.argsort(-utilities.sum(1)):
        if is_kept[row]:
            is_kept &= (utilities > utilities[row]).any(1) | (utilities == utilities[row]).all(1)
    return is_kept


def _log_softplus(z: Array) -> Array:
    """Return log(log(1 + eᶻ)). Far below zero that is z, and the plain formula would underflow."""
    return jnp.where(z < _SOFTPLUS_TAIL, z, jnp.log(jax.nn.softplus(jnp.maximum(z, _SOFTPLUS_TAIL))))


@pytree
class Front:
    """A Pareto front of t outputs, held as its radius along each direction from the reference point.

    The methods take rows' `means` and standard `deviations` in the labels' units, as one array for each output.

    Attributes:
        aimed_values: the value that each output should hit, or 0 where it has none, (t,).
        reference: the reference point's utilities, in the labels' units, (t,).
        extent: the unit in which each utility is measured, (t,).
        directions: unit vectors, (n_directions, t).
        radii: the front's radius along each direction, (n_directions,).
        softness: a share of the extent that widens every deviation s, to √(s² + (softness · extent)²).
        signs: for each output, 1 to maximise, −1 to minimise and 0 to hit its aimed value.
    """

    aimed_values: Array
    reference: Array
    extent: Array
    directions: Array
    radii: Array
    softness: Array
    signs: tuple[int, ...] = static()

    @classmethod
    def of(
        cls,
        aims: Sequence[str | float],
        reached: np.ndarray,
        noise_deviations: np.ndarray,
        n_directions: int,
        is_wide: bool,
    ) -> "Front":
        """Build the front of the runs (evaluated rows), whose outputs are `reached`, (runs, t). Call it outside jit.

        Each of the t `aims` is "maximize", "minimize" or an aimed value. `noise_deviations`, (t,), are the standard
        deviations of the outputs' noise.

        With `is_wide`, the reference point is at least halfway from the front's worst value to the worst run's, in each
        output. Otherwise, if the front covers only one end of the trade-off, rows towards the other end score little.
        """
        signs = tuple(AIM_SIGNS[aim] if isinstance(aim, str) else 0 for aim in aims)
        aimed_values = np.array([0 if isinstance(aim, str) else aim for aim in aims], float)
        utilities = np.where(signs, reached * signs, -np.abs(reached - aimed_values))  # sign 0: a number to hit
        front = utilities[undominated(utilities)]
        # A front may be a single point, so its extent is at least the noise's standard deviation, and at least the
        # standard deviation of the runs' utilities, or a quarter of that with several aims.
        least_extent = utilities.std(0) if len(aims) == 1 else utilities.std(0) / 4
        extent = np.maximum(np.maximum(np.ptp(front, axis=0), least_extent), noise_deviations)
        reference = front.min(0) - _MARGIN * extent
        if is_wide:
            reference = np.minimum(reference, (front.min(0) + utilities.min(0)) / 2)
            extent = np.maximum(extent, (front.max(0) - reference) / (1 + _MARGIN))
        directions = _directions(n_directions, len(aims))
        radii = ((front[:, None] - reference) / extent / directions).min(2).max(0)
        # `as_leaf` keeps each array in NumPy, so that nothing is compiled here.
        return cls(
            aimed_values=as_leaf(aimed_values, float),
            reference=as_leaf(reference, float),
            extent=as_leaf(extent, float),
            directions=as_leaf(directions, float),
            radii=as_leaf(radii, float),
            softness=as_leaf(0, float),
            signs=signs,
        )

    def _scaled_utility(self, output: int, mean: Array) -> Array:
        """Return the utility of one output's means, from the reference point and in units of the extent."""
        sign = self.signs[output]
        utility = sign * mean if sign else -jnp.abs(mean - self.aimed_values[output])
        return (utility - self.reference[output]) / self.extent[output]

    def radii_of(self, means: Sequence[Array], bonuses: Sequence[Array] | None = None) -> Array:
        """Return the radii of rows with these means, (..., n_directions).

        Any `bonuses`, one array for each output in the labels' units, are added to the rows' utilities.
        """
        radii = []
        for output, mean in enumerate(means):
            utility = self._scaled_utility(output, mean)
            if bonuses is not None:
                utility += bonuses[output] / self.extent[output]
            radii.append(utility[..., None] / self.directions[:, output])
        return functools.reduce(jnp.minimum, radii)

    def radii_after_pick(self, means: Sequence[Array], deviations: Sequence[Array]) -> Array:
        """Return the front's radii once one row has joined it.

        Each of the row's outputs counts as one deviation better than its mean, or that much further from its aimed
        value if it has one.
        """
        bonuses = [deviation if sign else -deviation for deviation, sign in zip(deviations, self.signs, strict=True)]
        return jnp.maximum(self.radii, self.radii_of(means, bonuses))

    def log_gain(self, means: Sequence[Array], deviations: Sequence[Array]) -> Array:
        """Return the logarithm of each row's gain, (n,): the mean over directions of its outputs' least gain."""
        log_gains = [
            self._log_gain_of_output(output, mean, deviation)
            for output, (mean, deviation) in enumerate(zip(means, deviations, strict=True))
        ]
        # Directions count alike. Weighting each by its radius would let a pick raise other rows' scores.
        return jax.nn.logsumexp(functools.reduce(jnp.minimum, log_gains), axis=1) - math.log(len(self.radii))

    def _log_gain_of_output(self, output: int, mean: Array, deviation: Array) -> Array:
        """Return the logarithm of one output's expected gain in radius, (n, n_directions).

        On average, a utility with mean u and deviation s exceeds a threshold c by about (s/k) softplus(k (u − c) / s).
        Here k is the logistic slope. Along a direction λ, c is r(λ) λⱼ, and dividing by λⱼ gives the gain in radius.
        """
        scaled_deviation = jnp.hypot(deviation / self.extent[output], self.softness + _MIN_SOFTNESS)[:, None]
        direction = self.directions[:, output]
        threshold = self.radii * direction
        improvement = self._scaled_utility(output, mean)[:, None] - threshold
        log_gain = (
            jnp.log(scaled_deviation / _LOGISTIC_SLOPE)
            - jnp.log(direction)
            + _log_softplus(_LOGISTIC_SLOPE * improvement / scaled_deviation)
        )
        if not self.signs[output]:
            # A label cannot do better than hit its aimed value, and may miss on either side. So the gain is divided by
            # (1 + deviation / headroom)², where the headroom is the distance from the front to that value.
            scaled_utility_of_hit = -self.reference[output] / self.extent[output]
            headroom = jnp.maximum(scaled_utility_of_hit - threshold, _MIN_HEADROOM)
            log_gain -= 2 * jnp.log1p(scaled_deviation / headroom)
        return log_gain

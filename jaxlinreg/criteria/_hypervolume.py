"""Several aims at once, by the volume that a row is expected to add beyond the Pareto front.

Seen from a reference point, the volume that some points dominate is proportional to the mean, over directions, of the
front's radius to the power t (Zhang and Golovin, 2020). So the front is kept as one radius for each direction. A row's
gain along a direction is the least of its outputs' expected gains there, each a softplus of its distance past the
front. That is a smooth and cheap stand-in for the expected improvement in hypervolume.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._regression.beliefs import Belief, one_output, packed
from .._runtime.inputs import as_count, as_parameter, default_float, host_array
from .._runtime.pytree import assign, pytree, replace, static
from .._runtime.types import ArrayLike, leaf, shape_of
from ._core import Candidates, Criterion
from ._limits import OtherBelief, Requirement, all_prepared, log_chance_of_all, per_cost

SIGNS = {"maximize": 1, "minimize": -1}
# With this slope the logistic curve is close to the normal's.
_SLOPE = 1.7
# The reference point lies this share of the front's extent beyond its worst values.
_MARGIN = 0.25


class _Details(NamedTuple):
    """The described outputs' means and latent deviations, and the log chance of meeting the requirements."""

    means: tuple[Array, ...]
    deviations: tuple[Array, ...]
    log_chance: Array | None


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
        cls, aims: Sequence[str | float], reached: np.ndarray, noises: np.ndarray, n_directions: int, wide: bool = False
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
        arrays = {name: jax.device_put(array.astype(default_float())) for name, array in named.items()}
        return cls(**arrays, softness=leaf(0, default_float()), signs=signs)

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


@pytree
class Hypervolume(Criterion):
    """The expected gain in the volume that the runs dominate, for one aim or several. Rows are ranked by its logarithm.

    Each pick joins the front, one deviation better than its prediction, so a batch spreads along it. Make the
    criterion outside jit, and select with the same belief.

    Args:
        belief: the belief about the outputs.
        aims: for each output's position or name, "maximize", "minimize", or a number to hit.
        reached: the outputs of the runs so far, in the order of `aims`, (runs, t). With noise, use their predictions.
        requiring: Requirements. The gain is weighted by the chance of meeting them all.
        n_directions: how finely the front is resolved.
        softness: a share of the front's extent that is added to every deviation. Above zero, a large batch takes
            the rows nearest the front before those that are merely uncertain.
    """

    others: tuple[OtherBelief | None, ...]
    targets: Array
    reference: Array
    extent: Array
    directions: Array
    radii: Array
    softness: Array
    requiring: tuple[Requirement, ...]
    #: 1 to maximise, −1 to minimise and 0 to hit a target.
    signs: tuple[int, ...] = static()
    output: int | str | None = static()
    scores_can_rise: ClassVar[bool] = False

    def __init__(
        self,
        belief: Belief,
        aims: Mapping[int | str, str | float],
        reached: ArrayLike,
        *,
        requiring: Iterable[Requirement] = (),
        n_directions: int = 256,
        softness: float = 0.0,
    ) -> None:
        if not aims or any(isinstance(aim, str) and aim not in SIGNS for aim in aims.values()):
            raise ValueError(f'Expected aims of "maximize", "minimize" or a number; got {dict(aims)}.')
        values = host_array(reached, "reached").astype(float).reshape(shape_of(reached)[0], -1)
        if values.shape[1] != len(aims) or len(values) == 0 or not np.isfinite(values).all():
            raise ValueError(f"Expected finite values of shape (runs, {len(aims)}) in reached; got {values.shape}.")
        others = [OtherBelief(packed(one_output(belief, each, "an aim"))) for each in aims]
        noises = np.array([float(other.state.model.beta) ** -0.5 for other in others])
        front = Front.of(list(aims.values()), values, noises, as_count(n_directions, "n_directions", 1))
        assign(self, **vars(front))
        assign(self, softness=as_parameter(softness, "softness", ndim=(0,), must_be="zero or positive"))
        # The first output's mean and variance come with the rows, unless it has a target.
        assign(self, others=(None if front.signs[0] else others[0], *others[1:]))
        assign(self, requiring=tuple(requiring), output=next(iter(aims)))

    @property
    def _front(self) -> "Front":
        return Front(self.targets, self.reference, self.extent, self.directions, self.radii, self.softness, self.signs)

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        others = tuple(other and other.prepared_for(belief, x) for other in self.others)
        return self.replace(others=others, requiring=all_prepared(self.requiring, belief, x))

    def describe(self, belief: Belief, x: Array) -> _Details:
        predictions = [other.at(belief, x) for other in self.others if other is not None]
        deviations = tuple(jnp.sqrt(each.latent_variance) for each in predictions)
        return _Details(
            tuple(each.mean for each in predictions), deviations, log_chance_of_all(self.requiring, belief, x)
        )

    def score(self, rows: Candidates) -> Array:
        return jnp.exp(_log_gain(self, rows))

    def rank(self, rows: Candidates) -> Array:
        return per_cost(_log_gain(self, rows), rows)

    def after_pick(self, row: Candidates) -> Self:
        radii = self._front.joined(*_outputs(self, row)).radii
        if row.details.log_chance is None:
            return self.replace(radii=radii)
        return self.replace(radii=jnp.where(row.details.log_chance > -math.log(2), radii, self.radii))


def _outputs(criterion: Hypervolume, rows: Candidates) -> tuple[list[Array], list[Array]]:
    """Each output's means, and its latent deviations."""
    means, deviations = list(rows.details.means), list(rows.details.deviations)
    if criterion.others[0] is None:
        return [rows.mean, *means], [jnp.sqrt(jnp.maximum(rows.variance, 0)), *deviations]
    return means, deviations


def _log_gain(criterion: Hypervolume, rows: Candidates) -> Array:
    log_gain = criterion._front.log_gain(*_outputs(criterion, rows))
    return log_gain if rows.details.log_chance is None else log_gain + rows.details.log_chance

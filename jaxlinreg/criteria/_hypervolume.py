"""Hypervolume: the criterion for several aims, or for a value to hit."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_count, as_parameter, host_array
from .._inference.beliefs import Belief
from .._inference.view import Prediction
from .._runtime.pytree import assign, pytree, replace, static
from .._runtime.types import ArrayLike, shape_of
from ._core import Candidates, Criterion, log_per_cost
from ._front import SIGNS, Front
from ._limits import OtherBelief, Requirement, all_prepared, is_probable, likely_rows, log_chance_of_all


class _Details(NamedTuple):
    """The outputs' predictions before any pick, and the log chance of meeting the requirements."""

    outputs: tuple[Prediction | None, ...]
    log_chance: Array | None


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
        within_reach: for a search in large batches. The front draws back as the best rows are taken, reaches out
            halfway to the worst run, and every output's deviation falls near a pick. On a large pool it costs
            `select` a pass for each pick.
    """

    _others: tuple[OtherBelief | None, ...]
    _front: Front
    requiring: tuple[Requirement, ...]
    output: int | str | None = static()
    within_reach: bool = static()

    def __init__(
        self,
        belief: Belief,
        aims: Mapping[int | str, str | float],
        reached: ArrayLike,
        *,
        requiring: Iterable[Requirement] = (),
        n_directions: int = 256,
        softness: float = 0.0,
        within_reach: bool = False,
    ) -> None:
        if not aims or any(isinstance(aim, str) and aim not in SIGNS for aim in aims.values()):
            raise ValueError(f'Expected aims of "maximize", "minimize" or a number; got {dict(aims)}.')
        values = host_array(reached, "reached").astype(float).reshape(shape_of(reached)[0], -1)
        if values.shape[1] != len(aims) or len(values) == 0 or not np.isfinite(values).all():
            raise ValueError(f"Expected finite values of shape (runs, {len(aims)}) in reached; got {values.shape}.")
        others = [OtherBelief.of(belief, each, "an aim") for each in aims]
        noises = np.array([float(other.state.model.beta) ** -0.5 for other in others])
        front = Front.of(
            list(aims.values()),
            values,
            noises,
            as_count(n_directions, "n_directions", 1),
            within_reach and len(aims) > 1,
        )
        assign(
            self,
            _front=replace(front, softness=as_parameter(softness, "softness", ndim=(0,), must_be="zero or positive")),
        )
        # The first output's mean and variance come with the rows. Near a target, less variance can raise a score.
        is_in_rows = front.signs[0] != 0 if not within_reach else len(aims) == 1
        assign(self, _others=(None if is_in_rows else others[0], *others[1:]))
        assign(self, requiring=tuple(requiring), output=next(iter(aims)), within_reach=bool(within_reach))

    @property
    def scores_can_rise(self) -> bool:
        return self.within_reach

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        others = tuple(other and other.prepared_for(belief, x) for other in self._others)
        return self.replace(_others=others, requiring=all_prepared(self.requiring, belief, x))

    def describe(self, belief: Belief, x: Array) -> _Details:
        outputs = tuple(None if other is None else other.at(belief, x) for other in self._others)
        return _Details(outputs, log_chance_of_all(self.requiring, belief, x))

    def score(self, rows: Candidates) -> Array:
        return jnp.exp(self._log_gain(rows))

    def rank(self, rows: Candidates) -> Array:
        return log_per_cost(self._log_gain(rows), rows.cost)

    def among(self, rows: Candidates, is_open: Array) -> Self:
        if (log_chance := rows.details.log_chance) is not None:
            is_open = likely_rows(log_chance, is_open)
        radii = self._front.radii
        reach = self._front.radii_of(self._moments(rows)[0]).max(0, where=is_open[:, None], initial=-jnp.inf)
        # The whole front draws back alike. Drawing back each direction alone would erase what the picks added to it.
        excess = jnp.maximum((radii - reach).mean(), 0)
        return self._with_radii(jnp.where(self.within_reach & is_open.any(), radii - excess, radii))

    def after_pick(self, row: Candidates) -> Self:
        radii = self._front.joined(*self._moments(row)).radii
        if row.details.log_chance is None:
            return self._with_radii(radii)
        return self._with_radii(jnp.where(is_probable(row.details.log_chance), radii, self._front.radii))

    def _with_radii(self, radii: Array) -> Self:
        return self.replace(_front=replace(self._front, radii=radii))

    def _moments(self, rows: Candidates) -> tuple[list[Array], list[Array]]:
        """Each output's means, and its latent deviations."""
        outputs = rows.details.outputs
        variance = jnp.maximum(rows.variance, jnp.finfo(rows.variance.dtype).tiny)
        means = [rows.mean if own is None else own.mean for own in outputs]
        variances = [variance if own is None else own.latent_variance for own in outputs]
        if self.within_reach and outputs[0] is not None:
            # The picks so far are worth as many labels at this row to the other outputs as they were to the first.
            labels = jnp.maximum(rows.noise_variance / variance - rows.noise_variance / variances[0], 0)
            noises = (jnp.maximum(own.variance - own.latent_variance, 1e-6 * own.variance) for own in outputs)
            variances = [own / (1 + labels * own / noise) for own, noise in zip(variances, noises, strict=True)]
        return means, list(map(jnp.sqrt, variances))

    def _log_gain(self, rows: Candidates) -> Array:
        log_gain = self._front.log_gain(*self._moments(rows))
        return log_gain if rows.details.log_chance is None else log_gain + rows.details.log_chance

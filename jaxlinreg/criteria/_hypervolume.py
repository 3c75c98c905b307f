"""The criterion (acquisition function) for several aims (objectives), or for an aimed value to hit.

This file gathers each output's predictions, and updates the Pareto front after each pick. The front and its formulas
are in `_front`. A row's *chance* is its probability of satisfying the constraints, and an *open* row can still be
picked. A *run* is a row that has been evaluated.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_count, as_parameter, host_array
from .._inference.beliefs import Belief
from .._inference.predictor import Prediction
from .._runtime.pytree import assign, pytree, replace, static
from .._runtime.types import ArrayLike, Table, shape_of
from ._core import Candidates, Criterion, Reader, log_per_cost
from ._front import AIM_SIGNS, Front
from ._limits import (
    Constraint,
    ConsultedBelief,
    all_prepared,
    all_with_inputs_read,
    is_probably_feasible,
    log_chance_of_all,
    preferred_rows,
)


class _HypervolumeDetails(NamedTuple):
    """The values that `Hypervolume.describe` computes for some rows, which picks do not change.

    Attributes:
        predictions: one for each aim. The first is None if that aim uses the mean and the variance in `Candidates`.
        log_chance: the log probability of satisfying the constraints, (n,), or None if there are no constraints.
    """

    predictions: tuple[Prediction | None, ...]
    log_chance: Array | None


@pytree
class Hypervolume(Criterion):
    """A smooth stand-in for the expected hypervolume improvement (EHVI), for one aim or several.

    The hypervolume is the volume that the runs dominate, seen from a reference point. Let r(λ) be the Pareto front's
    radius along a direction λ, and let uⱼ be how far output j is better than the reference. A row scores the mean over
    directions of minⱼ E[max(uⱼ/λⱼ − r(λ), 0)], with a softplus for each expectation. For an aim that is a number to
    hit, the expectation is reduced where the prediction is uncertain. The directions follow Zhang and Golovin (2020).
    Rows are ranked by the score's logarithm.

    Each pick joins the front, so a batch spreads along it. A pick counts as one standard deviation better than its
    prediction in an output to maximise or minimise, and as that much further away in one with a number to hit. Make
    the criterion outside jit, and select with the same belief.

    Args:
        belief: the belief about the outputs.
        aims: for each output's position or name, "maximize", "minimize", or a number to hit.
        reached: the outputs of the runs so far, in the order of `aims`, (runs, aims). With noise, use predictions.
        requiring: constraints, each a `Requirement` or a `OneOf`. The score is multiplied by the probability of
            satisfying them all.
        n_directions: the number of directions λ, which sets how finely the front is resolved.
        softness: a share of the front's extent that is added in quadrature to every standard deviation. Above zero, a
            large batch takes the rows nearest the front before those that are merely uncertain.
        within_reach: whether the front shrinks as the best rows are taken, which suits large batches. With several
            aims, the reference point also moves at least halfway to the worst run, and a pick lowers every output's
            variance nearby, not just the first output's. On a large pool it costs `select` a pass for each pick.
    """

    # A belief for each aim. The first is None if that aim uses the mean and the variance in `Candidates`.
    _beliefs: tuple[ConsultedBelief | None, ...]
    _front: Front
    requiring: tuple[Constraint, ...]
    # The first aim's output, whose mean and variance selection puts in `Candidates`.
    output: int | str | None = static()
    within_reach: bool = static()

    def __init__(
        self,
        belief: Belief,
        aims: Mapping[int | str, str | float],
        reached: ArrayLike,
        *,
        requiring: Iterable[Constraint] = (),
        n_directions: int = 256,
        softness: float = 0.0,
        within_reach: bool = False,
    ) -> None:
        if not aims or any(isinstance(aim, str) and aim not in AIM_SIGNS for aim in aims.values()):
            raise ValueError(f'Expected aims of "maximize", "minimize" or a number; got {dict(aims)}.')
        values = host_array(reached, "reached").astype(float).reshape(shape_of(reached)[0], -1)
        if values.shape[1] != len(aims) or len(values) == 0 or not np.isfinite(values).all():
            raise ValueError(f"Expected finite values of shape (runs, {len(aims)}) in reached; got {values.shape}.")
        beliefs = [ConsultedBelief.of(belief, output, asker="an aim") for output in aims]
        noise_precisions = [float(consulted.view.model.beta) for consulted in beliefs]
        noise_deviations = np.array([precision**-0.5 for precision in noise_precisions])
        n_directions = as_count(n_directions, "n_directions", minimum=1)
        has_several_aims = len(aims) > 1
        front = Front.of(
            list(aims.values()), values, noise_deviations, n_directions, is_wide=within_reach and has_several_aims
        )
        front = replace(front, softness=as_parameter(softness, "softness", ndim=(0,), must_be="zero or positive"))
        # The rows come with the first output's mean, and its variance given the picks so far. Its variance before the
        # picks is needed in two cases. With `within_reach` and several aims, `_moments` compares the two. Without
        # `within_reach` no score may rise, but if the first aim is a number (sign 0), a falling variance can raise one.
        needs_first_belief = has_several_aims if within_reach else front.signs[0] == 0
        first_belief = beliefs[0] if needs_first_belief else None
        assign(self, _front=front, _beliefs=(first_belief, *beliefs[1:]))
        assign(self, requiring=tuple(requiring), output=next(iter(aims)), within_reach=bool(within_reach))

    @property
    def scores_can_rise(self) -> bool:
        """Say whether a score can rise between picks, which it can only if the front may shrink."""
        return self.within_reach

    def with_inputs_read(self, read: Reader) -> Self:
        """Return a copy in which any inputs that the constraints list are arrays."""
        return self.replace(requiring=all_with_inputs_read(self.requiring, read))

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        """Return a copy whose aims' beliefs and constraints are ready to predict at inputs like x."""
        beliefs = tuple(None if held is None else held.prepared_for(belief, x) for held in self._beliefs)
        return self.replace(_beliefs=beliefs, requiring=all_prepared(self.requiring, belief, x))

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        """Refuse a backtest, whose rounds could not update the belief and the front."""
        raise ValueError(
            "A backtest cannot replay Hypervolume, which holds the belief and the front of one round. Replay each "
            "aim by itself, or call suggest in a loop."
        )

    def describe(self, belief: Belief, x: Array) -> _HypervolumeDetails:
        """Compute the aims' predictions and the log chances at the inputs, which become `rows.details`."""
        predictions = tuple(None if held is None else held.at(belief, x) for held in self._beliefs)
        return _HypervolumeDetails(predictions, log_chance_of_all(self.requiring, belief, x))

    def score(self, rows: Candidates) -> Array:
        """Return each row's expected gain on the front, times its chance if there are constraints, (n,)."""
        return jnp.exp(self._log_gain(rows))

    def rank(self, rows: Candidates) -> Array:
        """Return the logarithm of each row's score per unit of cost, by which rows are compared, (n,)."""
        return log_per_cost(self._log_gain(rows), rows.cost)

    def among(self, rows: Candidates, is_open: Array) -> Self:
        """Shrink the front before a pick, if `within_reach`, so that the open rows can still reach it.

        The open rows' means have a front of their own. If the front lies beyond that one, on average over the
        directions, every radius shrinks by the average gap.

        With constraints, only the open rows with at least half the greatest chance count.
        """
        if rows.details.log_chance is not None:
            is_open = preferred_rows(rows.details.log_chance, is_open)
        radii = self._front.radii
        means, _ = self._moments(rows)
        open_radii = self._front.radii_of(means).max(0, where=is_open[:, None], initial=-jnp.inf)
        # Every radius shrinks by the same amount. Shrinking each one separately would erase what the picks added.
        gap = jnp.maximum((radii - open_radii).mean(), 0)
        return self._with_radii(jnp.where(self.within_reach & is_open.any(), radii - gap, radii))

    def after_pick(self, row: Candidates) -> Self:
        """Add the pick to the front, unless there are constraints and its chance is ½ or less."""
        radii = self._front.radii_after_pick(*self._moments(row))
        if row.details.log_chance is None:
            return self._with_radii(radii)
        return self._with_radii(jnp.where(is_probably_feasible(row.details.log_chance), radii, self._front.radii))

    def _with_radii(self, radii: Array) -> Self:
        """Return a copy whose front has these radii."""
        return self.replace(_front=replace(self._front, radii=radii))

    def _moments(self, rows: Candidates) -> tuple[list[Array], list[Array]]:
        """Return the rows' means and their latent standard deviations, each as a list over the aims.

        With `within_reach` every deviation allows for the picks so far. Without it only the first aim's does, and only
        if that aim is not a number to hit.
        """
        predictions = rows.details.predictions
        first_variance = jnp.maximum(rows.variance, jnp.finfo(rows.variance.dtype).tiny)
        means = [rows.mean if prediction is None else prediction.mean for prediction in predictions]
        variances = [first_variance if prediction is None else prediction.latent_variance for prediction in predictions]
        if self.within_reach and predictions[0] is not None:
            # Find how many labels at this row would lower the first output's variance as much as the picks did.
            # The picks are assumed to be worth the same number of labels to the other outputs.
            n_labels = jnp.maximum(rows.noise_variance / first_variance - rows.noise_variance / variances[0], 0)
            variances = [_variance_after_labels(prediction, n_labels) for prediction in predictions]
        return means, [jnp.sqrt(variance) for variance in variances]

    def _log_gain(self, rows: Candidates) -> Array:
        """Return the logarithm of each row's expected gain times its chance, if there are constraints."""
        log_gain = self._front.log_gain(*self._moments(rows))
        return log_gain if rows.details.log_chance is None else log_gain + rows.details.log_chance


def _variance_after_labels(prediction: Prediction, n_labels: Array) -> Array:
    """Return each row's latent variance v after n labels at that row, v / (1 + n v / noise variance)."""
    latent = prediction.latent_variance
    noise = jnp.maximum(prediction.variance - latent, 1e-6 * prediction.variance)  # the difference may round to zero
    return latent / (1 + n_labels * latent / noise)

"""Finds the most probable hyperparameters of the default model, with the warp of its labels.

The recipe has checked its data, so only the marginal likelihood and its gradient are compiled. The priors and the warp
are a few operations on vectors, and are done on the host.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import padded_size
from .._arrays.padding import pad_or_cut
from .._inference.process.posterior_kernel import normal_log_density
from .._linalg.minimise import Iterate, Stopping, minimise_by_scipy
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.errors import NumericalError
from .._runtime.progress import tick
from .constants import AMBIGUOUS_LABELS, BEND_SPREAD, IDLE_STEPS, LABELS_A_WIDTH, LEAST_GAIN, MOST_STEPS
from .default_kernel import COORDINATES, Family
from .warp import warped

# This few rows take less time unoptimised than optimising their program would.
_FEW_ROWS = 32
# The derivative in the bend is a central difference over this step.
_BEND_STEP = 1e-4


def _negative_log_likelihood(
    coordinates: Array, labels: Array, known_variances: Array, family: Family, z: Array, is_real: Array
) -> Array:
    """A row of padding has the label 0 and the variance 1, and so adds nothing."""
    shared, unshared = family.covariance(coordinates, z)
    diagonal = is_real * (unshared + known_variances) + (1 - is_real)
    return -normal_log_density(shared * is_real * is_real[:, None] + jnp.eye(len(z)) * diagonal, labels)[0]


_likelihood_and_gradients = jax.value_and_grad(_negative_log_likelihood, (0, 1, 2))


def slots_for(count: int, most: int) -> int:
    """Returns how many rows a sample of this many is padded to, where no sample has more than `most`."""
    return _FEW_ROWS if count <= _FEW_ROWS else min(padded_size(count), most)


def level_and_unit(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns each column's mean, and the deviation about those."""
    level = values.mean(0)
    variance = float(np.square(values - level).mean())
    return level, variance**0.5 if variance > 1e-30 else 1.0


class _Standardised(NamedTuple):
    """Warped and standardised labels, (n, t), their known variances, and the logarithm of that map's Jacobian."""

    labels: np.ndarray
    known_variances: np.ndarray
    log_jacobian: float


@dataclasses.dataclass(frozen=True)
class Sample:
    """Standardised inputs, labels as shares of their range, (n, t), and their known deviations on that scale.

    It is padded to `n_slots` rows, so that one program serves nearby counts.
    """

    z: np.ndarray
    shares: np.ndarray
    known_noise: np.ndarray
    n_slots: int

    def standardised(self, bend: float) -> _Standardised:
        values, slopes = warped(self.shares, bend)
        level, unit = level_and_unit(values)
        known_variances = np.square(self.known_noise * slopes[:, 0] / unit)
        return _Standardised((values - level) / unit, known_variances, float(np.log(slopes / unit).sum()))


class _Posterior:
    """The negative log posterior of a point, which is a family's coordinates and then the labels' bend."""

    def __init__(self, family: Family, sample: Sample, bends: tuple[float, float]) -> None:
        self.sample = sample
        self.has_bend = bends[0] < bends[1]
        self.bounds = np.vstack([family.bounds(), np.divide(bends, BEND_SPREAD)])
        self.fixed = jax.device_put((family, self._padded(sample.z, "edge"), self._padded(np.ones(len(sample.z)))))

    def _padded(self, rows: np.ndarray, mode: str = "constant") -> np.ndarray:
        return pad_or_cut(rows, self.sample.n_slots, mode)

    def start_at(self, coordinates: np.ndarray) -> Iterate:
        return self.evaluate(np.append(coordinates, 0).clip(*self.bounds.T))[0]

    def evaluate(self, point: np.ndarray) -> tuple[Iterate, None]:
        tick()
        n, bend = len(self.sample.z), BEND_SPREAD * point[-1]
        labels, known_variances, log_jacobian = self.sample.standardised(bend)
        arguments = point[:-1], self._padded(labels), self._padded(known_variances), *self.fixed
        size = len(arguments[1])
        work = MODERATE_WORK if size > _FEW_ROWS else 0
        value, (gradient, by_labels, by_variances) = jax.device_get(
            run_program(_likelihood_and_gradients, arguments, (), work=work)
        )

        def linearised(bend: float) -> float:
            moved = self.sample.standardised(bend)
            return np.vdot(by_labels[:n], moved.labels) + by_variances[:n] @ moved.known_variances - moved.log_jacobian

        slope = (
            (linearised(bend + _BEND_STEP) - linearised(bend - _BEND_STEP)) / (2 * _BEND_STEP) if self.has_bend else 0
        )
        gradient = np.append(gradient, BEND_SPREAD * slope) + point
        return Iterate(point, value - log_jacobian + point @ point / 2, gradient), None

    def descend(self, start: Iterate) -> Iterate:
        # Few labels say little about many widths, and those make every step dearer.
        n, t = self.sample.shares.shape
        tolerance = LEAST_GAIN * t * max(n, LABELS_A_WIDTH * self.sample.z.shape[1])
        stopping = Stopping(MOST_STEPS, 0.0, tolerance, np.inf, 0.0, 0.0, IDLE_STEPS)
        return minimise_by_scipy(self.evaluate, (start, None), stopping, self.bounds)[0].best


def most_probable(family: Family, sample: Sample, bends: tuple[float, float]) -> tuple[np.ndarray, float]:
    """Returns the family's most probable coordinates, and the labels' bend within these limits."""
    if not np.ptp(sample.shares, axis=0).any():
        return family.coordinates(), 0.0
    posterior = _Posterior(family, sample, bends)
    starts = [start for start in map(posterior.start_at, _usual_starts(family)) if start.is_finite]
    if not starts:
        raise NumericalError("The marginal likelihood is not finite for these inputs and labels. Rescale them.")
    starts.sort(key=_value)
    first = starts[0]
    best = min(map(posterior.descend, starts[: 2 if len(sample.z) <= AMBIGUOUS_LABELS else 1]), key=_value)
    for start in map(posterior.start_at, _short_starts(family, sample)):
        # It is worth a descent if it begins over halfway down the other's.
        if 2 * start.value < first.value + best.value:
            best = min(best, posterior.descend(start), key=_value)
    return np.asarray(best.point[:-1]), BEND_SPREAD * float(best.point[-1])


def _value(iterate: Iterate) -> float:
    return float(iterate.value)


def _usual_starts(family: Family) -> list[np.ndarray]:
    starts = [family.coordinates(), family.coordinates(noise=-2.0), family.coordinates(noise=-4.0, linear=3.0)]
    return [*starts, family.coordinates(sharing=1.0)] if family.most_sharing else starts


def _short_starts(family: Family, sample: Sample) -> list[np.ndarray]:
    """From a long width, a quick wave looks like noise. This start is as short as neighbours agree over."""
    n, d = len(sample.z), len(family.variances)
    if n < 4 * d + 8:
        return []
    z, labels = sample.z[:, :d], sample.shares[:, 0]
    line = np.column_stack([np.ones(n), z])
    residuals = labels - line @ np.linalg.lstsq(line, labels)[0]
    ordered = residuals[np.argsort(z, axis=0)]
    roughness = np.square(np.diff(ordered, axis=0)).mean(0) / (2 * residuals.var() + 1e-300)
    roughness[list(family.categorical)] = 1
    column = roughness.argmin()
    spacing = np.median(np.diff(np.unique(z[:, column]))) if np.ptp(z[:, column]) else 0
    if not (0 < roughness[column] < 1 - 3 / n**0.5 and spacing):
        return []
    start = family.coordinates()
    share = residuals.var() / labels.var()
    variances = [COORDINATES.index("signal"), COORDINATES.index("noise")]
    logs = np.log([share, share * roughness[column] / 4])
    start[variances] = (logs - family.log_means[variances]) / family.log_deviations[variances]
    wanted = 2 * spacing / roughness[column] ** 0.5
    position = len(COORDINATES) + (column if family.owner is None else family.owner[column])
    shortening = np.log(wanted / family.hyperparameters(start).width[column])
    start[position] = min(shortening, 0) / family.log_deviations[position]
    return [start]

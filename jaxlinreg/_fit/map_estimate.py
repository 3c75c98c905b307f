"""This module finds the maximum a posteriori (MAP) hyperparameters of the default model, and the warp of its labels.

It minimises, by L-BFGS-B from one start or a few,

    −log N(y | 0, K + D) − log |Jacobian| + ½ ‖point‖².

A *point* holds the coordinates of a `DefaultKernelFamily`, and then the strength of the labels' warp divided by its
prior standard deviation, so a point's prior is a standard normal. The kernel matrix K and the diagonal noise matrix D
follow from the coordinates. y holds the warped and standardised labels, and the Jacobian is that of the map from the
given labels to y. There are n rows, d inputs, and t columns of labels, where t > 1 only for classes. A *width* is
a length scale.

The data have been checked already, so only the marginal likelihood and its gradient are compiled. The priors and the
warp are a few operations on vectors, and are done on the host.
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
from .constants import (
    AMBIGUOUS_LABELS,
    IDLE_STEPS,
    LABELS_PER_WIDTH,
    LEAST_GAIN,
    MOST_STEPS,
    TUNING_STARTS,
    WARP_DEVIATION,
)
from .default_kernel import COORDINATES, DefaultKernelFamily
from .warp import warp_shares

# Up to this many rows, running an unoptimised program takes less time than XLA would take to optimise it.
_FEW_ROWS = 32
# The derivative in the warp's strength is a central difference with this step.
_STRENGTH_STEP = 1e-4


def _negative_log_likelihood(
    coordinates: Array, labels: Array, known_variances: Array, family: DefaultKernelFamily, z: Array, is_real: Array
) -> Array:
    """Return −log N(labels | 0, K + D), up to a constant. A padded row, of label 0 and variance 1, adds nothing."""
    matrix, noise = family.covariance(coordinates, z)
    diagonal = is_real * (noise + known_variances) + (1 - is_real)
    log_density, _ = normal_log_density(matrix * is_real * is_real[:, None] + jnp.eye(len(z)) * diagonal, labels)
    return -log_density


# It is made once, since compiled programs are cached by their function.
_likelihood_and_gradients = jax.value_and_grad(_negative_log_likelihood, argnums=(0, 1, 2))


def padded_sample_size(count: int, most: int) -> int:
    """Return how many rows a sample of `count` is padded to, where no sample has more than `most`."""
    return _FEW_ROWS if count <= _FEW_ROWS else min(padded_size(count), most)


def means_and_deviation(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each column's mean, and one pooled standard deviation about those means, or 1 if nothing varies."""
    means = values.mean(0)
    variance = float(np.square(values - means).mean())
    return means, (variance**0.5 if variance > 1e-30 else 1.0)


class _StandardisedLabels(NamedTuple):
    """Warped and standardised labels, (n, t), their known variances, and the logarithm of that map's Jacobian."""

    labels: np.ndarray
    known_variances: np.ndarray
    log_jacobian: float


@dataclasses.dataclass(frozen=True)
class TuningSample:
    """The rows that the hyperparameters are tuned on.

    Attributes:
        z: the standardised inputs, and after them what any earlier, related tasks predict at those inputs.
        shares: the labels, rescaled so that their range is 0 to 1, (n, t).
        known_noise: their known standard deviations, on the same scale, (n,).
        n_padded: how many rows they are padded to, so that similar counts share one compilation.
    """

    z: np.ndarray
    shares: np.ndarray
    known_noise: np.ndarray
    n_padded: int

    def standardised(self, strength: float) -> _StandardisedLabels:
        """Return the labels after a warp of this strength, with a mean of 0 and a variance of 1."""
        warped, slopes = warp_shares(self.shares, strength)
        means, deviation = means_and_deviation(warped)
        known_variances = np.square(self.known_noise * slopes[:, 0] / deviation)
        log_jacobian = float(np.log(slopes / deviation).sum())
        return _StandardisedLabels((warped - means) / deviation, known_variances, log_jacobian)


class _NegativeLogPosterior:
    """The objective in the module's docstring, for one sample."""

    def __init__(self, family: DefaultKernelFamily, sample: TuningSample, warp_bounds: tuple[float, float]) -> None:
        self.sample = sample
        self.tunes_warp = warp_bounds[0] < warp_bounds[1]
        self.bounds = np.vstack([family.bounds(), np.divide(warp_bounds, WARP_DEVIATION)])
        is_real = self._padded(np.ones(len(sample.z)))
        self.fixed_arguments = jax.device_put((family, self._padded(sample.z, mode="edge"), is_real))

    def _padded(self, rows: np.ndarray, mode: str = "constant") -> np.ndarray:
        """Pad the rows with zeros, or in the mode "edge" with copies of the last row."""
        return pad_or_cut(rows, self.sample.n_padded, mode)

    def start_at(self, coordinates: np.ndarray) -> Iterate:
        """Evaluate the objective at these coordinates, with the weakest warp that the bounds allow."""
        start, _ = self.evaluate(np.append(coordinates, 0).clip(*self.bounds.T))
        return start

    def evaluate(self, point: np.ndarray) -> tuple[Iterate, None]:
        """Return the point with its value and gradient, and None as the auxiliary output for `minimise_by_scipy`."""
        tick()  # This counts a step on the progress line.
        strength = WARP_DEVIATION * point[-1]
        labels, known_variances, log_jacobian = self.sample.standardised(strength)
        arguments = point[:-1], self._padded(labels), self._padded(known_variances), *self.fixed_arguments
        # `work` sets how hard XLA optimises the program, and 0 compiles fastest.
        work = MODERATE_WORK if self.sample.n_padded > _FEW_ROWS else 0
        value, (by_coordinates, by_labels, by_variances) = jax.device_get(
            run_program(_likelihood_and_gradients, arguments, (), work=work)
        )
        by_strength = self._derivative_in_strength(strength, by_labels, by_variances) if self.tunes_warp else 0
        gradient = np.append(by_coordinates, WARP_DEVIATION * by_strength) + point
        return Iterate(point, value - log_jacobian + point @ point / 2, gradient), None

    def _derivative_in_strength(self, strength: float, by_labels: np.ndarray, by_variances: np.ndarray) -> float:
        """Return the derivative in the warp's strength of the likelihood term and the Jacobian term together.

        `by_labels` and `by_variances` are the likelihood term's gradients in the labels and their known variances.
        """
        n = len(self.sample.z)

        def linearised(at: float) -> float:
            moved = self.sample.standardised(at)
            return np.vdot(by_labels[:n], moved.labels) + by_variances[:n] @ moved.known_variances - moved.log_jacobian

        return (linearised(strength + _STRENGTH_STEP) - linearised(strength - _STRENGTH_STEP)) / (2 * _STRENGTH_STEP)

    def descend(self, start: Iterate) -> Iterate:
        """Run L-BFGS-B from a start, and return its best iterate."""
        # Few labels say little about many widths, and many widths make every step slower, so the tolerance grows with
        # the number of inputs.
        n, t = self.sample.shares.shape
        tolerance = LEAST_GAIN * t * max(n, LABELS_PER_WIDTH * self.sample.z.shape[1])
        # Only the change in the value decides. The zeros and the infinity switch the other tests off.
        stopping = Stopping(
            max_steps=MOST_STEPS,
            gradient_tolerance=0.0,
            small_change=tolerance,
            small_gradient=np.inf,
            absolute_error=0.0,
            relative_error=0.0,
            patience=IDLE_STEPS,
        )
        descent, _ = minimise_by_scipy(self.evaluate, first=(start, None), stopping=stopping, bounds=self.bounds)
        return descent.best


def find_map_estimate(
    family: DefaultKernelFamily, sample: TuningSample, warp_bounds: tuple[float, float]
) -> tuple[np.ndarray, float]:
    """Return the family's most probable coordinates, and the most probable strength of the warp within its bounds.

    If the labels are all the same, return the prior's mode and a strength of 0.
    """
    if not np.ptp(sample.shares, axis=0).any():
        return family.coordinates(), 0.0
    objective = _NegativeLogPosterior(family, sample, warp_bounds)
    starts = [start for start in map(objective.start_at, _usual_starts(family)) if start.is_finite]
    if not starts:
        raise NumericalError("The marginal likelihood is not finite for these inputs and labels. Rescale them.")
    starts.sort(key=_value_of)
    # With few labels, the evidence often has one peak for much noise and another for little.
    n_descents = 2 if len(sample.z) <= AMBIGUOUS_LABELS else 1
    best = min(map(objective.descend, starts[:n_descents]), key=_value_of)
    short_coordinates = _start_with_short_width(family, sample)
    if short_coordinates is not None:
        short_start = objective.start_at(short_coordinates)
        # Descend from it only if its value is below the midpoint of the best usual start's and the best result's.
        if 2 * short_start.value < starts[0].value + best.value:
            best = min(best, objective.descend(short_start), key=_value_of)
    return np.asarray(best.point[:-1]), WARP_DEVIATION * float(best.point[-1])


def _value_of(iterate: Iterate) -> float:
    return float(iterate.value)


def _usual_starts(family: DefaultKernelFamily) -> list[np.ndarray]:
    """Return the coordinates of TUNING_STARTS, and if the columns may share a unit, of a start at which they do.

    Columns such as an embedding's share a unit. With `unit_sharing` 1 they keep their relative spreads, and with 0 each
    is standardised. `most_unit_sharing` is the family's upper bound on it.
    """
    starts = [family.coordinates(**start) for start in TUNING_STARTS]
    if family.most_unit_sharing:
        starts.append(family.coordinates(unit_sharing=1.0))
    return starts


def _start_with_short_width(family: DefaultKernelFamily, sample: TuningSample) -> np.ndarray | None:
    """Return coordinates with a short width in one column, if the labels seem to oscillate quickly along it.

    From a long width such an oscillation looks like noise, and a descent would not find it. It shows as residuals of a
    linear fit that change little from row to row, once the rows are sorted by that column. Their *roughness* is von
    Neumann's ratio: the mean squared step between neighbours divided by twice the variance, which is 1 ± 1/√n for
    noise. The result is None if there are too few rows, or if no column's roughness is three standard errors below 1.
    """
    n, d = len(sample.z), len(family.column_variances)
    if n < 4 * d + 8:  # The limit is empirical. A linear fit to few rows leaves little in its residuals.
        return None
    z, labels = sample.z[:, :d], sample.shares[:, 0]
    design = np.column_stack([np.ones(n), z])
    coefficients, *_ = np.linalg.lstsq(design, labels)
    residuals = labels - design @ coefficients
    ordered = residuals[np.argsort(z, axis=0)]
    roughness = np.square(np.diff(ordered, axis=0)).mean(0) / (2 * residuals.var() + 1e-300)
    roughness[list(family.categorical)] = 1  # Levels have no order, so they count as noise.
    column = roughness.argmin()
    spacing = np.median(np.diff(np.unique(z[:, column]))) if np.ptp(z[:, column]) else 0
    is_smoother_than_noise = 0 < roughness[column] < 1 - 3 / n**0.5
    if not is_smoother_than_noise or spacing == 0:
        return None

    start = family.coordinates()
    unexplained_share = residuals.var() / labels.var()
    signal_and_noise = [COORDINATES.index("signal"), COORDINATES.index("noise")]
    # The signal starts with all the residuals' variance, and the noise with a quarter of its rough part.
    logs = np.log([unexplained_share, unexplained_share * roughness[column] / 4])
    start[signal_and_noise] = (logs - family.log_means[signal_and_noise]) / family.log_deviations[signal_and_noise]
    # For a smooth function, roughness is about (spacing / width)². The start is twice the width that this implies.
    short_width = 2 * spacing / roughness[column] ** 0.5
    position = len(COORDINATES) + (column if family.width_positions is None else family.width_positions[column])
    log_shortening = np.log(short_width / family.hyperparameters(start).width[column])
    start[position] = min(log_shortening, 0) / family.log_deviations[position]
    return start

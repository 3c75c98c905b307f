"""The most probable kernel and scale of the labels, by L-BFGS on the evidence (Rasmussen and Williams, 2006, ch. 5).

The optimiser runs on the host, from one compiled value and gradient. It starts on a few of the labels, where steps are
cheap, and ends on more. In its coordinates the prior is a standard normal.
"""

import dataclasses
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.devices import MODERATE_WORK, run
from .._runtime.inputs import default_float
from .._runtime.progress import tick
from .._runtime.pytree import pytree, replace, static
from .._runtime.types import Numbers, leaf
from ..gaussian import log_density
from .passes import padded_rows
from .process import Kernel, in_dtype, in_float64
from .scale import Scale, warped
from .survey import Survey

T = TypeVar("T")
_FIRST_ROWS = 256
# The search stops when a step gains fewer nats than this for each label.
_LEAST_GAIN = 4e-5
_OFFSET = 1e6
_BEND_SPREAD = 2.0
# A kernel this wide does not see the column.
_BLIND = 1e6


class Hyperprior(NamedTuple):
    """Normal priors on logarithms, as (mean, deviation). Variances are in the labels', and widths in the rows' radius.

    `width` is for the part that all the widths share, and each has a part of its own with the deviation `own_spread`.
    `least_width` is then added to each category's.
    """

    width: tuple[float, float] = (0.2, 0.7)
    own_spread: float = 0.8
    signal: tuple[float, float] = (0.0, 1.5)
    linear: tuple[float, float] = (-0.5, 1.5)
    noise: tuple[float, float] = (-3.0, 2.0)
    gaps: tuple[float, float] = (-0.5, 1.5)
    least_width: float = 0.0

    def trusting(self, trust: float) -> "Hyperprior":
        """With less noise and broader categories, as far as a trust from 0 to 1 says."""
        noise = self.noise[0] - 3 * trust, self.noise[1] - trust
        return self._replace(noise=noise, least_width=max(self.least_width, trust))


class Point(NamedTuple):
    """The optimiser's coordinates. With a `sharing` of 0 the columns are standardised, and with 1 they share a unit."""

    width: Array
    signal: Array
    linear: Array
    noise: Array
    input_bend: Array
    label_bend: Array
    sharing: Array
    gaps: Array
    own_widths: Array

    @classmethod
    def of(cls, vector: Numbers) -> "Point":
        return cls._make([*vector[:8], vector[8:]])


@pytree
class _Family:
    """The kernels to choose among, which have the form of `template`. The arrays run over its columns.

    `flags` holds the positions of the flags of gaps, and of the columns that they are about.
    """

    template: Kernel
    prior: Hyperprior
    flags: tuple[tuple[int, ...], ...] = static()
    own_spread: Array
    least_width: Array
    variances: Array
    log_scales: Array
    is_additive: Array
    floor: Array

    def kernel_at(self, point: Point) -> Kernel:
        def drawn(name: str) -> Array:
            mean, deviation = getattr(self.prior, name)
            return jnp.exp(mean + deviation * getattr(point, name))

        stretch = jnp.exp(point.sharing * self.log_scales)
        radius = jnp.sqrt((self.variances * stretch * stretch).sum())
        width = radius / stretch * (drawn("width") * jnp.exp(self.own_spread * point.own_widths) + self.least_width)
        bends = self.template.bends
        flags, flagged = np.array(self.flags, np.int32)
        # A gap hides about as much as the function varies with that column.
        hidden = drawn("gaps") * (drawn("signal") + drawn("linear")) * self.variances / jnp.square(width)
        return replace(
            self.template,
            linear=drawn("linear"),
            line=replace(self.template.line, width=width),
            signal=drawn("signal"),
            width=jnp.where(self.is_additive, _BLIND, width),
            bends=bends and bends._replace(bend=bends.bend * (1 + point.input_bend) / 2),
            noise=drawn("noise"),
            flag_variances=jnp.zeros_like(width).at[flags].set(hidden[flagged]) if len(flags) else None,
        )


@pytree
class _TuningRows:
    """Standardised inputs, labels as shares of their range, (n, t), and their known noise variances on that scale."""

    real: Array
    z: Array
    shares: Array
    known_noise: Array


def _loss(vector: Array, family: _Family, rows: _TuningRows) -> tuple[Array, tuple[Kernel, Array, Array]]:
    """Minus the log density of the labels. Also returns the kernel, and the warped labels' level and unit."""
    point = Point.of(vector)
    kernel = family.kernel_at(point)
    real = rows.real
    values, slopes = warped(rows.shares, _BEND_SPREAD * point.label_bend)
    level = values.mean(0, where=real[:, None])
    variance = jnp.square(values - level).mean(where=real[:, None])
    unit = jnp.sqrt(jnp.where(variance > 1e-30, variance, 1))

    prior_variance = 1 + kernel.signal + kernel.linear * (family.variances / jnp.square(kernel.width)).sum()
    kernel = replace(kernel, noise=kernel.noise + family.floor * prior_variance)
    noise = kernel.noise + kernel.own_variance(rows.z) + rows.known_noise * jnp.square(slopes[:, 0] / unit)
    # Padding is independent of the rest, and its variance gives it a density of one.
    covariance = jnp.where(real & real[:, None], kernel(rows.z, rows.z), 0)
    covariance += jnp.diag(jnp.where(real, noise, 1 / (2 * np.pi)))
    density = log_density(covariance, jnp.where(real[:, None], (values - level) / unit, 0))
    return -density - jnp.log(slopes / unit).sum(where=real[:, None]), (kernel, level, unit)


Evaluation = tuple[tuple[Array, tuple[Kernel, Array, Array]], Array]


def _loss_and_gradient(vector: Array, family: _Family, rows: _TuningRows) -> Evaluation:
    return jax.value_and_grad(_loss, has_aux=True)(vector, family, rows)


def _on_device(tree: T) -> T:
    return jax.device_put(in_dtype(tree, default_float()))


def _evaluated(vector: np.ndarray, family: _Family, rows: _TuningRows) -> Evaluation:
    tick()
    arguments = vector.astype(default_float()), family, rows
    return jax.device_get(run(_loss_and_gradient, arguments, (), work=MODERATE_WORK))


def _descended(family: _Family, rows: _TuningRows, starts: list[np.ndarray], bounds: np.ndarray) -> np.ndarray:
    """The most probable point that L-BFGS finds from the most probable start."""
    from scipy.optimize import minimize  # slow to import

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        (loss, _), gradient = _evaluated(vector, family, rows)
        if not np.isfinite(loss):
            return 1e30, vector
        # SciPy's tolerance is relative, and the offset makes it a number of nats.
        return _OFFSET + float(loss) + vector @ vector / 2, np.asarray(gradient) + vector

    start = starts[0] if len(starts) == 1 else min(starts, key=lambda each: objective(each)[0])
    # Each of many columns has little to gain, and makes every step dearer.
    n_labels = np.count_nonzero(rows.real) * rows.shares.shape[1]
    options = {"maxiter": 60, "ftol": _LEAST_GAIN * n_labels * max(1, rows.z.shape[1] / 32) / _OFFSET}
    return minimize(objective, start, jac=True, bounds=bounds, options=options).x


@dataclasses.dataclass(frozen=True)
class Tuner:
    """For encoded inputs x, labels (n, t), and each label's known standard deviation. It tunes on these `rows`.

    The labels' scale may be bent within `bends`. Only the line sees an `additive` column.
    """

    survey: Survey
    x: np.ndarray
    labels: np.ndarray
    known_noise: np.ndarray
    rows: np.ndarray
    bends: tuple[float, float]
    additive: tuple[int, ...]
    prior: Hyperprior
    start: np.ndarray | None = None

    @property
    def n_fitted_widths(self) -> float:
        """About how many widths the labels have set: their squared distance from the prior, and one each at most."""
        if self.start is None:
            return 0.0
        own_widths = Point.of(self.start).own_widths
        return min(float(own_widths @ own_widths), len(own_widths))

    @property
    def _most_sharing(self) -> float:
        """A few columns are measurements, whose units must not matter. Many may be an embedding, with one geometry."""
        return float(np.clip(np.log2(max(self.survey.is_numeric.sum(), 1) / 32), 0, 1))

    def _family(self, floor: float) -> _Family:
        survey = self.survey
        is_additive = np.isin(survey.kept, self.additive)
        d = len(survey.kept)
        # The more columns there are, the less the labels can say of each.
        own_spread = np.full(d, self.prior.own_spread * min(1, 32 / d) ** 0.5)
        # Where a few labels hold most of the variance, their rows alone would say which categories matter.
        own_spread[~survey.is_numeric] *= 3 / max(kurtosis(self.labels), 3)
        log_scales = np.zeros(d)
        if self._most_sharing:
            logs = np.log(survey.scale[survey.is_numeric])
            log_scales[survey.is_numeric] = (logs - np.median(logs)).clip(-12, 12)
        one = leaf(1.0)
        template = Kernel(one, one, survey.line(is_additive), one, one, survey.bends(), one, tuple(survey.codes))
        variances = np.maximum(survey.variances(), 1e-3 / d)
        least_width = self.prior.least_width * ~survey.is_numeric
        flags = tuple(tuple(positions.tolist()) for positions in survey.flags())
        arrays = map(leaf, (own_spread, least_width, variances, log_scales, is_additive, floor))
        return _Family(template, self.prior, flags, *arrays)

    def most_probable(self, floor: float) -> tuple[Kernel, Scale, "Tuner"]:
        """With a noise of at least `floor` times the prior's variance. Also returns a tuner that starts from there."""
        low = self.labels.min()
        span = np.ptp(self.labels) or abs(low) or 1.0
        bounds, starts = self._bounds_and_starts()
        counts = sorted({min(_FIRST_ROWS, len(self.rows)), len(self.rows)})
        if self.start is not None:
            starts, counts = [self.start], counts[-1:]
        with in_float64():
            family = _on_device(self._family(floor))
            for some in (np.sort(self.rows[:count]) for count in counts):
                z = self.survey.standardised(self.x[some])
                parts = z, (self.labels[some] - low) / span, np.square(self.known_noise[some] / span)
                real = padded_rows(np.ones(len(some), bool), False)
                rows = _on_device(_TuningRows(leaf(real), *(leaf(padded_rows(part)) for part in parts)))
                if np.ptp(self.labels[some], axis=0).any():
                    starts = [_descended(family, rows, starts, bounds)]
            (_, (kernel, level, unit)), _ = _evaluated(starts[0], family, rows)
        scale = Scale(low, span, _BEND_SPREAD * float(Point.of(starts[0]).label_bend), np.asarray(level), float(unit))
        return kernel, scale, dataclasses.replace(self, start=starts[0])

    def _bounds_and_starts(self) -> tuple[np.ndarray, list[np.ndarray]]:
        d = len(self.survey.kept)
        sharing = self._most_sharing
        narrow = [(-1, 1), np.divide(self.bends, _BEND_SPREAD), (0, sharing)]
        bounds = np.array([(-8, 8)] * 4 + narrow + [(-8, 8)] * (1 + d))
        changes = [{}, {"noise": -2.0}, {"noise": -4.0, "linear": 3.0}, *[{"sharing": sharing}] * (sharing > 0)]
        starts = []
        for change in changes:
            # A bend has no slope at exactly zero.
            named = {"label_bend": 1e-3} | change
            vector = np.append([named.get(name, 0.0) for name in Point._fields[:-1]], np.zeros(d))
            starts.append(vector.clip(*bounds.T))
        return bounds, starts


def kurtosis(labels: np.ndarray) -> float:
    """3 for normal labels, and more where a few hold most of the variance."""
    if labels.shape[1] > 1 or len(np.unique(labels)) < 2:
        return 3.0
    centred = (labels - labels.mean()) / np.ptp(labels)
    return float(np.mean(centred**4) / np.mean(centred**2) ** 2)

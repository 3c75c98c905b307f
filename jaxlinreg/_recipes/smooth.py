"""The default model: a constant, a line and a Matérn kernel, with priors on their settings.

`tune` moves coordinates in which those priors are standard normals.
"""

import dataclasses
import math
from typing import NamedTuple, cast

import numpy as np
from jax import Array

from .._regression.model import Model
from .._regression.tuning import tune
from .._runtime.errors import ConvergenceWarning, PrecisionWarning, collecting
from .._runtime.progress import tick
from .._runtime.pytree import pytree, replace, static
from .._runtime.types import Numbers, leaf
from .._survey.passes import padded_rows
from .._survey.survey import Bends, Survey
from ..basis import Basis, Bent, Columns, Identity, Linear, Rescaled
from ..basis._matern import flagged_variance
from ..kernels import Composed, Features, Gaps, Kernel, Matern
from ..kernels._core import Staged
from ..kernels._standard import Unshared
from .scale import BEND_SPREAD, Scale, Warp, bounded, unbounded

_MOST_STEPS = 60
# The tolerance of the tuning, in nats for each label.
_LEAST_GAIN = 2e-3
_LABELS_A_WIDTH = 3
# Up to this many labels, the evidence often has one peak for much noise and another for little.
_AMBIGUOUS_LABELS = 128
# A kernel this wide does not see the column.
_BLIND = 1e6
# While the noise is tuned as a part of the kernel, the model's own is next to none.
_NO_NOISE = 1e-12
# The logarithm of the noise's variance that exact labels are expected to have.
_EXACT = -22.0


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
    gaps: tuple[float, float] = (0.5, 1.5)
    earlier: tuple[float, float] = (0.0, 1.5)
    earlier_curve: tuple[float, float] = (-1.0, 1.5)
    least_width: float = 0.0

    def knowing_noise(self, deviation: float) -> "Hyperprior":
        """For labels whose own noise is known to be this share of their spread, so that no more is expected."""
        if deviation == 0:
            return self._replace(noise=(_EXACT, 2.0))
        return self._replace(noise=(min(self.noise[0], 2 * math.log(deviation) - 1), 2.5))

    def trusting(self, trust: float) -> "Hyperprior":
        """With less noise and broader categories, as far as a trust from 0 to 1 says."""
        noise = self.noise[0] - 3 * trust, self.noise[1] - trust
        return self._replace(noise=noise, least_width=max(self.least_width, trust))


class Point(NamedTuple):
    """The coordinates. With a `sharing` of 0 the columns are standardised, and with 1 they share a unit."""

    width: Array
    signal: Array
    linear: Array
    noise: Array
    input_bend: Array
    sharing: Array
    gaps: Array
    earlier: Array
    earlier_curve: Array
    own_widths: Array

    @classmethod
    def of(cls, vector: Numbers) -> "Point":
        count = len(cls._fields) - 1
        return cls._make([*vector[:count], vector[count:]])


class Settings(NamedTuple):
    """Those of one kernel, for standardised labels. `hidden` is the variance that a gap in each column hides."""

    width: Array
    signal: Array
    linear: Array
    noise: Array
    hidden: Array
    bends: Bends | None
    earlier: tuple[Array, Array] | None
    prior_variance: Array


@pytree
class _OwnVariance(Unshared):
    """What a row shares with no other: the noise, and what its gaps hide."""

    noise: Array
    hidden: Array
    flags: tuple[tuple[int, ...], ...] = static()

    def _embed(self, x: Array, dtype: np.dtype) -> Array:
        flags, flagged = np.array(self.flags, np.int32)
        return flagged_variance(x[:, flags], self.hidden[flagged]) + self.noise


@pytree
class Family(Staged):
    """The kernel of standardised inputs at some `coordinates`, with the noise as each row's own variance.

    The arrays run over the columns. Each has its `owner` among the own widths, which an embedding's columns share.
    `flags` holds the positions of the flags of gaps, and of their columns. With `n_tasks` earlier tasks, the features
    of their `TaskMeans` follow the inputs.
    """

    coordinates: Array
    prior: Hyperprior
    line: Linear
    bends: Bends | None
    owner: Array
    own_spread: Array
    least_width: Array
    variances: Array
    log_scales: Array
    is_additive: Array
    most_sharing: Array
    floor: Array
    categorical: tuple[int, ...] = static()
    flags: tuple[tuple[int, ...], ...] = static()
    n_tasks: int = static()

    @property
    def point(self) -> Point:
        free = Point.of(self.coordinates)
        return free._replace(
            input_bend=bounded(free.input_bend, -1, 1), sharing=bounded(free.sharing, 0, self.most_sharing)
        )

    @property
    def settings(self) -> Settings:
        """In the array library of the coordinates."""
        xp = self.coordinates.__array_namespace__()
        point = self.point

        def drawn(name: str) -> Array:
            mean, deviation = getattr(self.prior, name)
            return xp.exp(mean + deviation * getattr(point, name))

        stretch = xp.exp(point.sharing * self.log_scales)
        radius = xp.sqrt((self.variances * stretch * stretch).sum())
        own_factors = xp.exp(self.own_spread * point.own_widths[self.owner])
        width = radius / stretch * (drawn("width") * own_factors + self.least_width)
        signal, linear = drawn("signal"), drawn("linear")
        reach = self.variances / xp.square(width)
        prior_variance = 1 + signal + linear * reach.sum()
        earlier = (drawn("earlier"), drawn("earlier_curve")) if self.n_tasks else None
        if earlier is not None:
            prior_variance += 2 * earlier[0] + earlier[1]
        noise = drawn("noise") + self.floor * prior_variance
        # A gap hides about as much as the function varies with that column.
        hidden = drawn("gaps") * (signal + linear) * reach
        bends = self.bends and self.bends._replace(bend=self.bends.bend * (1 + point.input_bend) / 2)
        return Settings(width, signal, linear, noise, hidden, bends, earlier, prior_variance)

    def _kernel(self, settings: Settings, narrowing: float = 1.0) -> tuple[Kernel, Basis]:
        """The kernel, and the basis that gives its inputs."""
        width = self.coordinates.__array_namespace__().where(self.is_additive, _BLIND, narrowing * settings.width)
        line = settings.linear * Features(replace(self.line, width=settings.width))
        kernel = 1.0 + line + settings.signal * Matern(width, categorical=self.categorical)
        return kernel, Identity() if settings.bends is None else Bent(Identity(), *settings.bends)

    def _earlier_kernel(self, line: Array, curve: Array) -> Kernel:
        """Of the features of `TaskMeans`: a weight of either sign for each, and a curve in their average."""
        scales = np.append(1, np.full(self.n_tasks, (2 * self.n_tasks) ** 0.5))
        weighted = Features(Rescaled(Identity(), 0.0, scales))
        return line * weighted + curve * Composed(Matern(1.5), Columns(Identity(), [0]))

    def _resolved(self) -> Kernel:
        settings = self.settings
        d = len(self.variances)
        kernel, basis = self._kernel(settings)
        own = _OwnVariance(settings.noise, settings.hidden, self.flags)
        if settings.earlier is None:
            return Composed(kernel, basis) + own
        means = Columns(Identity(), range(d, d + self.n_tasks + 1))
        earlier = Composed(self._earlier_kernel(*settings.earlier), means)
        return Composed(kernel, Columns(basis, range(d))) + earlier + own

    @classmethod
    def of(
        cls,
        survey: Survey,
        labels: np.ndarray,
        prior: Hyperprior,
        additive: tuple[int, ...],
        floor: float,
        n_tasks: int,
    ) -> "Family":
        """Only the line sees an `additive` column. The noise is at least `floor` times the prior's variance."""
        is_additive = np.isin(survey.kept, additive)
        d = len(survey.kept)
        # The more columns there are, the less the labels can say of each.
        n_widths = survey.owners.max() + 1
        own_spread = np.full(d, prior.own_spread * min(1, 32 / n_widths) ** 0.5)
        # Where a few labels hold most of the variance, their rows alone would say which categories matter.
        own_spread[~survey.is_numeric] *= 3 / max(kurtosis(labels), 3)
        # A few columns are measurements, whose units must not matter. Many may be an embedding, with one geometry.
        is_plain = survey.is_numeric & ~survey.is_embedded
        most_sharing = float(np.clip(np.log2(max(is_plain.sum(), 1) / 32), 0, 1))
        log_scales = np.zeros(d)
        if most_sharing:
            logs = np.log(survey.scale[is_plain])
            log_scales[is_plain] = (logs - logs.max()).clip(-12)
        variances = np.maximum(survey.variances(), 1e-3 / d)
        return cls(
            coordinates=leaf(np.zeros(len(Point._fields) - 1 + n_widths)),
            prior=prior,
            line=survey.line(is_additive),
            bends=survey.bends(),
            owner=leaf(survey.owners, np.int32),
            own_spread=leaf(own_spread),
            least_width=leaf(prior.least_width * ~survey.is_numeric),
            variances=leaf(variances),
            log_scales=leaf(log_scales),
            is_additive=leaf(is_additive),
            most_sharing=leaf(most_sharing),
            floor=leaf(floor),
            categorical=tuple(survey.codes),
            flags=tuple(tuple(positions.tolist()) for positions in survey.flags()),
            n_tasks=n_tasks,
        )

    def at(self, **named: float) -> "Family":
        """With these coordinates, and the others at their priors' means."""
        named["sharing"] = unbounded(named.get("sharing", 0), 0, float(self.most_sharing))
        vector = np.append([named.get(name, 0.0) for name in Point._fields[:-1]], np.zeros(self.owner.max() + 1))
        return replace(self, coordinates=vector)

    def usual_starts(self) -> list["Family"]:
        sharing = [self.at(sharing=1.0)] if self.most_sharing else []
        return [self.at(), self.at(noise=-2.0), self.at(noise=-4.0, linear=3.0), *sharing]

    def quick_starts(self, sample: "Sample") -> list["Family"]:
        """From a long width, a quick wave looks like noise. This start is as short as neighbours agree over."""
        n, d = len(sample.z), len(self.variances)
        if n < 4 * d + 8:
            return []
        z, labels = sample.z[:, :d], sample.shares[:, 0]
        line = np.column_stack([np.ones(n), z])
        residuals = labels - line @ np.linalg.lstsq(line, labels)[0]
        ordered = residuals[np.argsort(z, axis=0)]
        roughness = np.square(np.diff(ordered, axis=0)).mean(0) / (2 * residuals.var() + 1e-300)
        roughness[list(self.categorical)] = 1
        column = roughness.argmin()
        spacing = np.median(np.diff(np.unique(z[:, column]))) if np.ptp(z[:, column]) else 0
        if not (0 < roughness[column] < 1 - 3 / n**0.5 and spacing):
            return []
        share = residuals.var() / labels.var()
        logs = {"signal": np.log(share), "noise": np.log(share * roughness[column] / 4)}
        start = self.at(
            **{name: (log - getattr(self.prior, name)[0]) / getattr(self.prior, name)[1] for name, log in logs.items()}
        )
        wanted = 2 * spacing / roughness[column] ** 0.5
        move = min(np.log(wanted / start.settings.width[column]), 0) / self.own_spread[column]
        coordinates = np.array(start.coordinates)
        coordinates[len(Point._fields) - 1 + self.owner[column]] = move
        return [replace(self, coordinates=coordinates)]

    def log_prior(self, warp: Warp | None) -> Numbers:
        bend = 0 if warp is None else warp.bend / BEND_SPREAD
        return -(bend * bend + sum((part * part).sum() for part in self.point)) / 2

    @property
    def n_fitted_widths(self) -> float:
        """About how many widths the labels have set: their squared distance from the prior, and one each at most."""
        own_widths = np.asarray(self.point.own_widths)
        return min(float(own_widths @ own_widths), len(own_widths))

    def of_encoded_inputs(self, survey: Survey, narrowing: float, earlier: Basis | None) -> Kernel:
        """Without the noise."""
        settings = self.settings
        kernel, basis = self._kernel(settings, narrowing)
        kernel = Composed(kernel, survey.of_encoded_inputs(basis))
        if earlier is not None and settings.earlier is not None:
            kernel += Composed(self._earlier_kernel(*settings.earlier), earlier)
        if survey.fill is None:
            return kernel
        hidden = np.zeros(len(survey.fill) + len(survey.flagged))
        hidden[survey.kept] = settings.hidden
        return kernel + Gaps(hidden[: len(survey.fill)])


def _log_prior(model: Model, warp: Warp | None = None) -> Array:
    return cast(Family, model.kernel).log_prior(warp)


class Tuned(NamedTuple):
    """On the host. `value` is the logarithm of the evidence times the prior."""

    family: Family
    warp: Warp | None
    value: float


@dataclasses.dataclass(frozen=True)
class Sample:
    """Standardised inputs, labels as shares of their range, (n, t), and their known deviations on that scale.

    It is padded to `room` rows, so that one program serves a campaign whose labels will grow to that many.
    """

    z: np.ndarray
    shares: np.ndarray
    known_noise: np.ndarray
    room: int = 0

    def _padded(self, rows: np.ndarray, filler: float | None = None) -> np.ndarray:
        return padded_rows(rows, filler, self.room)

    def tuned(self, family: Family, warp: Warp | None, max_steps: int) -> Tuned:
        labels, noise = self.shares, self.known_noise
        weights = self._padded(np.ones(len(labels)), 0)
        if warp is None:
            level, unit = level_and_unit(labels)
            labels = (labels - level) / unit
            noise = noise / unit
        else:
            warp = replace(warp, sample=self._padded(labels[:, 0]), weights=weights / len(labels))
        tick()
        # Few labels say little about many widths, and those make every step dearer.
        tolerance = _LEAST_GAIN * labels.shape[1] * max(len(labels), _LABELS_A_WIDTH * self.z.shape[1])
        with collecting(ConvergenceWarning), collecting(PrecisionWarning):
            result = tune(
                Model(family, beta=1 / _NO_NOISE),
                self._padded(self.z),
                self._padded(labels),
                sample_weight=weights,
                trainable=["kernel.coordinates", *["warp.free"] * (warp is not None)],
                log_prior=_log_prior,
                noise=self._padded(noise),
                warp=warp,
                max_steps=max_steps,
                tolerance=tolerance,
            )
        family = replace(family, coordinates=np.asarray(cast(Family, result.model.kernel).coordinates))
        warp = warp and replace(warp, free=np.asarray(cast(Warp, result.warp).free))
        return Tuned(family, warp, float(result.log_evidence) + float(family.log_prior(warp)))


def level_and_unit(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Each column's mean, and the deviation about those."""
    level = values.mean(0)
    variance = float(np.square(values - level).mean())
    return level, variance**0.5 if variance > 1e-30 else 1.0


def most_probable(family: Family, sample: Sample, scale: Scale, bends: tuple[float, float]) -> tuple[Family, Scale]:
    """The labels' scale may be bent within these limits."""
    if not np.ptp(sample.shares, axis=0).any():
        return family, scale
    start = unbounded(1e-3, *bends) / BEND_SPREAD  # a bend has no slope at exactly zero
    warp = Warp(leaf(start), leaf(bends, float), leaf([]), leaf([])) if any(bends) else None
    usual = sorted((sample.tuned(each, warp, 0) for each in family.usual_starts()), key=lambda found: -found.value)
    leaders = usual[: 2 if len(sample.z) <= _AMBIGUOUS_LABELS else 1]
    best = max((sample.tuned(each.family, warp, _MOST_STEPS) for each in leaders), key=lambda found: found.value)
    for quick in family.quick_starts(sample):
        # It is worth a descent if it begins over halfway up the other's.
        if 2 * sample.tuned(quick, warp, 0).value > usual[0].value + best.value:
            best = max(best, sample.tuned(quick, warp, _MOST_STEPS), key=lambda found: found.value)
    return best.family, scale if best.warp is None else dataclasses.replace(scale, bend=float(best.warp.bend))


def kurtosis(labels: np.ndarray) -> float:
    """3 for normal labels, and more where a few hold most of the variance."""
    if labels.shape[1] > 1 or len(np.unique(labels)) < 2:
        return 3.0
    centred = (labels - labels.mean()) / np.ptp(labels)
    return float(np.mean(centred**4) / np.mean(centred**2) ** 2)

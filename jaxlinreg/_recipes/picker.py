"""Picks among given rows, by the tuned outputs and an acquisition."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from jax import Array

from .._runtime.devices import run
from .._runtime.pytree import replace
from .._runtime.types import leaf
from ..criteria._hypervolume import SIGNS, Front
from .acquisition import Acquisition, FrontGain, Gain, Improvement, Intervals, Moments, Novelty, is_likely
from .batch import Batch, RowLimits, greedy_picks
from .goal import MOST_CONTENDERS, Goal
from .hardness import hardness
from .output import Output, resolvable
from .passes import padded_rows
from .process import Process, in_dtype, least_noise
from .strategy import Strategy

_DIRECTIONS = 64


def stacked(parts: list[tuple[np.ndarray, np.ndarray]]) -> Moments:
    """Each output's means, (n, t), and variances, (n,), side by side."""
    means, variances = zip(*parts, strict=True)
    return Moments(np.concatenate(means, axis=1), np.stack(variances, axis=1))


def _log_chances(limits: Intervals, rows: Moments) -> tuple[Array, Array]:
    """As it is, and as rows are ranked by it."""
    return limits.log_chances(rows).sum(1), limits.log_chance(rows)


@dataclasses.dataclass(frozen=True)
class Picker:
    """`goal` is in the labels' units. `contenders` are the encoded runs to beat, and `failed` those that failed."""

    strategy: Strategy
    goal: Goal
    outputs: list[Output]
    contenders: np.ndarray
    failed: np.ndarray

    @property
    def fitted_outputs(self) -> list[Output]:
        """Those that the caller has labels of."""
        return self.outputs[: len(self.outputs) - self.goal.has_failures]

    @property
    def dtype(self) -> np.dtype:
        return self.outputs[0].settings.dtype

    def moments(self, x: np.ndarray) -> Moments:
        """Given the labels alone."""
        return stacked([output.moments(x) for output in self.outputs])

    def on_scale(self, output: int, value: float) -> float:
        return float(self.outputs[output].scale.forward(np.array([value]))[0]) if np.isfinite(value) else value

    @functools.cached_property
    def aims(self) -> dict[int, str | float]:
        """With targets on their outputs' scales."""
        return {at: aim if isinstance(aim, str) else self.on_scale(at, aim) for at, aim in self.goal.aims.items()}

    @functools.cached_property
    def limits(self) -> Intervals:
        limits = self.goal.limits
        ends = np.array([[self.on_scale(output, end) for end in own] for output, own in limits.items()]).reshape(-1, 2)
        noise = np.array([self.outputs[output].noise for output in limits], float)
        low, high = ends.T.clip(-1e18, 1e18)
        return in_dtype(
            Intervals(leaf(low), leaf(high), leaf(noise), tuple(limits), self.goal.has_failures), self.dtype
        )

    def log_chance(self, rows: Moments) -> np.ndarray:
        """That new labels at these rows keep every limit, and do not fail."""
        if not self.goal.limits:
            return np.zeros(len(rows.mean))
        found = run(_log_chances, (self.limits, Moments(*map(padded_rows, rows))), (), work=0)[0]
        return np.asarray(found, float)[: len(rows.mean)]

    @functools.cached_property
    def contenders_moments(self) -> Moments:
        return stacked([own.process().moments(own.survey.standardised(self.contenders)) for own in self.outputs])

    def acquisition(self, pending: np.ndarray) -> Acquisition:
        """Given these pending rows."""
        gain: Gain
        if self.strategy.criterion in ("improvement", "hypervolume"):
            gain = self._search_gain(pending)
        elif self.strategy.criterion == "feasibility":
            gain = Novelty(tuple(self.goal.limits))
        else:
            gain = Novelty(tuple(range(len(self.fitted_outputs))))
        return in_dtype(Acquisition(gain, self.limits, leaf(0.0)), self.dtype)

    def reached(self, pending: np.ndarray) -> np.ndarray:
        """The sought outputs of the runs to beat, (runs, aims), as predicted, since a lucky label would mislead."""
        means = [self.contenders_moments.mean]
        if len(pending):
            rows = self.moments(pending[-MOST_CONTENDERS:])
            means.append(rows.mean[is_likely(self.log_chance(rows))])
        return np.concatenate(means)[:, list(self.aims)]

    def _search_gain(self, pending: np.ndarray) -> Gain:
        reached = self.reached(pending)
        outputs = tuple(self.aims)
        if self.strategy.criterion == "improvement":
            sign = SIGNS[str(self.aims[outputs[0]])]
            return Improvement(leaf((sign * reached).max() if len(reached) else np.inf), leaf(float(sign)), outputs)
        if len(reached) == 0:  # an average run stands in
            reached = np.zeros((1, len(outputs)))
        noises = np.sqrt([self.outputs[output].noise for output in outputs])
        n_directions = _DIRECTIONS * (len(outputs) - 1) or 1
        front = Front.of(list(self.aims.values()), reached, noises, n_directions, wide=len(outputs) > 1)
        return FrontGain(front, outputs)

    def pessimistic(self) -> "Picker":
        """For an open space: all that is far from every run looks as bad as the worst run.

        Most of a space is near its faces, and a model that expects an average label there spends its runs on the
        corners (De Ath, Fieldsend and Everson, 2020).
        """
        if self.strategy.criterion != "improvement" or self.strategy.model != "local":
            return self
        ((number, aim),) = self.aims.items()
        output = self.outputs[number]
        values = output.scale.forward(output.labels)
        scale = output.scale
        level = scale.level + scale.unit * (values.min() if aim == "maximize" else values.max())
        kernel = replace(output.kernel, constant=1e-3 * output.kernel.constant)
        changed = dataclasses.replace(output, scale=dataclasses.replace(scale, level=level), kernel=kernel)
        return dataclasses.replace(self, outputs=[*self.outputs[:number], changed, *self.outputs[number + 1 :]])

    def processes(self, pending: np.ndarray, near: np.ndarray | None = None) -> list[Process]:
        """A failed run taught nothing of the other outputs, but counts as pending, or it would be tried again."""
        pending = np.concatenate([self.failed, pending])
        outputs = [own if self.aims else resolvable(own, len(pending)) for own in self.fitted_outputs]
        processes = [output.process(pending, near) for output in outputs]
        return processes + [output.process(near=near) for output in self.outputs[len(processes) :]]

    def picks(
        self, x: np.ndarray, limits: RowLimits, is_target: np.ndarray, count: int, pending: np.ndarray
    ) -> Iterator[tuple[int, float]]:
        """Each pick's position among these encoded rows, and its score. Picks to learn are about the targets."""
        acquisition = self.acquisition(pending)
        varying = acquisition.gain.outputs
        parts, covariances, noises, weights = [], [], [], []
        for number, (output, process) in enumerate(zip(self.outputs, self.processes(pending, x), strict=True)):
            z = output.survey.standardised(x)
            if number not in varying:
                parts.append(process.moments(padded_rows(z)))
                continue
            mean, variance, covariance = process.joint(z)
            parts.append((mean, variance))
            covariances.append(covariance)
            # Each pick adds its rounding to the covariance, and the noise must outweigh that.
            noises.append(max(output.noise, least_noise(16 * count, self.dtype) * float(1 + output.kernel.signal)))
            if not self.aims:
                # What a gap hides in one row teaches nothing about any other.
                hidden = process.inflation * np.asarray(process.kernel.own_variance(leaf(process.rows(z))))
                learnable = np.maximum(1 - hidden / variance, 1e-3)[: len(x)]
                own = is_target * hardness(output, x) * learnable**2
                weights.append(padded_rows(own / own.sum() / (variance[: len(x)].mean() + output.noise), 0))
        moments = stacked(parts)
        log_chance = leaf(np.zeros(len(moments.mean)), self.dtype)
        batch = Batch(
            acquisition=acquisition,
            moments=moments,
            covariances=tuple(covariances),
            noise=leaf(noises, self.dtype),
            weights=tuple(leaf(own, self.dtype) for own in weights) or None,
            row_limits=in_dtype(limits, self.dtype),
            is_free=leaf(padded_rows(np.ones(len(x), bool), False)),
            log_chance=run(_log_chances, (self.limits, moments), (), work=0)[1] if self.goal.limits else log_chance,
        )
        return greedy_picks(batch, count)

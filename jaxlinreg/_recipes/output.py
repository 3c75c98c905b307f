"""One output's tuned model, as the exact process that `suggest` picks with."""

import dataclasses
import functools

import numpy as np
from jax import Array

from .._regression.beliefs import Model
from .._runtime.devices import MODERATE_WORK, run
from .._runtime.errors import AssumptionWarning, collecting, warn
from .._runtime.progress import stage
from .._runtime.pytree import replace
from .._runtime.types import leaf
from ..tables._classes import Classes
from .evidence import Hyperprior, Tuner
from .passes import padded_rows
from .polynomial import polynomial_model, terms_for
from .process import Kernel, Process, in_dtype, least_noise
from .scale import Scale
from .survey import Survey, places_in_groups, stable_sample

#: A process is given this many rows at most. Its factor takes time in their cube.
PROCESS_ROWS = 5120
NORMAL_95 = 1.959964
_FEW_LABELS = 5
# With this many labels, their own errors count as much as the model's word on how wide its intervals should be.
_CALIBRATING_ROWS = 200
_REFERENCE_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class Settings:
    """What is fixed about a model before its labels are seen. `additive` holds the positions of columns.

    It is tuned on `n_tuned` random rows, of which some come from each half of the labels' range if they can.
    """

    survey: Survey
    dtype: np.dtype
    seed: int
    model: str
    additive: tuple[int, ...]
    prior: Hyperprior
    n_tuned: int
    n_from_each_half: int = 0


@dataclasses.dataclass(frozen=True)
class Output:
    """Encoded inputs, their labels, (n, 1) or (n, classes), and each label's known standard deviation.

    The kernel is about the labels on `scale`. A `polynomial` is that kernel as a model, and a `tuner` found the others.
    """

    settings: Settings
    x: np.ndarray
    labels: np.ndarray
    known_noise: np.ndarray
    kernel: Kernel
    scale: Scale
    classes: Classes | None = None
    polynomial: Model | None = None
    tuner: Tuner | None = None

    @property
    def survey(self) -> Survey:
        return self.settings.survey if self.polynomial is None else self.settings.survey.unscaled()

    @property
    def noise(self) -> float:
        """The variance of a new label's noise, which includes the typical known one."""
        known = np.median(self.known_variances) if len(self.x) else 0
        return float(self.inflation * (self.kernel.noise + known))

    @functools.cached_property
    def known_variances(self) -> np.ndarray:
        return np.square(self.known_noise * self.scale.slope(self.labels[:, 0]))

    @functools.cached_property
    def sampled(self) -> np.ndarray:
        """The labelled rows that stand for them all."""
        return np.sort(stable_sample(np.ones(len(self.x), bool), PROCESS_ROWS, self.settings.seed))

    @functools.cached_property
    def _sampled_process(self) -> Process:
        return self._given(self.sampled, self.x[:0])

    @functools.cached_property
    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """The sampled rows' leave-one-out errors, and their variances before any inflation."""
        return self._sampled_process.left_out()

    @functools.cached_property
    def inflation(self) -> float:
        """What all variances are multiplied by, so that 95% intervals cover 95% of the labels that are left out.

        The hyperparameters were tuned on those same labels, so it also allows for how much that flatters them.
        """
        n = len(self.sampled)
        if self.tuner is None or self.classes is not None or np.ptp(self.labels) == 0:
            return 1.0
        errors, variances = self.left_out
        ratio = np.quantile(np.square(errors[:, 0]) / variances, 0.95) / NORMAL_95**2
        least = 1 if self.known_noise.any() else 0.1
        optimism = 1 + 2 / n**0.5 + 4 * self.tuner.n_fitted_widths / n
        return float(max(ratio, least) ** (n / (n + _CALIBRATING_ROWS)) * optimism)

    def process(self, pending: np.ndarray | None = None, near: np.ndarray | None = None) -> Process:
        """Given the labelled and the pending rows. Of too many it takes those nearest to some others, or a sample."""
        pending = self.x[:0] if pending is None else pending
        n_pending = min(len(pending), max(PROCESS_ROWS - len(self.x), PROCESS_ROWS // 2))
        rows = self._nearest(self.x, near, PROCESS_ROWS - n_pending)
        if n_pending or not np.array_equal(rows, self.sampled):
            process = self._given(rows, pending[self._nearest(pending, near, n_pending)])
        else:
            process = self._sampled_process
        return replace(process, inflation=np.asarray(self.inflation, self.settings.dtype))

    def moments(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means and the latent variances, on this output's scale."""
        return self.process(near=x).moments(self.survey.standardised(x))

    def _given(self, rows: np.ndarray, pending: np.ndarray) -> Process:
        z = self.survey.standardised(np.concatenate([self.x[rows], pending]))
        values = self.scale.forward(self.labels[rows])
        return Process.of(self.kernel, z, values, self.known_variances[rows], self.settings.dtype)

    def _nearest(self, x: np.ndarray, near: np.ndarray | None, count: int) -> np.ndarray:
        if near is None or len(near) == 0 or len(x) <= count:
            return np.sort(stable_sample(np.ones(len(x), bool), count, self.settings.seed))
        reference = np.resize(near[:: -(-len(near) // _REFERENCE_ROWS)], (_REFERENCE_ROWS, near.shape[1]))
        return np.sort(np.argsort(self._nearest_squares(x, reference), kind="stable")[:count])

    def _nearest_squares(self, x: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The squared distance in widths from each row to the nearest of the others."""
        shared = in_dtype((self.kernel, padded_rows(self.survey.standardised(others))), self.settings.dtype)
        parts = []
        for start in range(0, len(x), _REFERENCE_ROWS):
            z = self.survey.standardised(np.resize(x[start : start + _REFERENCE_ROWS], (_REFERENCE_ROWS, x.shape[1])))
            parts.append(run(_nearest_squares, (*shared, z.astype(self.settings.dtype)), (), work=MODERATE_WORK))
        return np.concatenate(parts)[: len(x)]


def _nearest_squares(kernel: Kernel, others: Array, z: Array) -> Array:
    return kernel.distances(z, others).min(1)


def tuned(
    settings: Settings,
    x: np.ndarray,
    labels: np.ndarray,
    known_noise: np.ndarray,
    bends: tuple[float, float] = (0, 0),
    classes: Classes | None = None,
) -> Output:
    """The most probable model of these labels, (n, 1) or (n, classes), on a scale with a bend in that range."""
    labels = labels.astype(float)
    rows = _distinct(x, labels, known_noise, settings.seed)
    if settings.model != "smooth":
        return _polynomial(settings, x, labels, known_noise, np.sort(rows))
    if len(x) < _FEW_LABELS:
        warn(f"With {len(x)} labels, the noise and the widths rest mostly on their priors.", AssumptionWarning)
    if len(x) > 1 and not np.ptp(labels, axis=0).any():
        warn("Every label is the same, so the size of the signal and of the noise are guesses.", AssumptionWarning)
    places = places_in_groups(labels[rows, 0] > labels.min() / 2 + labels.max() / 2)
    rows = rows[np.argsort(places >= settings.n_from_each_half, kind="stable")[: settings.n_tuned]]
    tuner = Tuner(settings.survey, x, labels, known_noise, rows, bends, settings.additive, settings.prior)
    with stage("Tuning"):
        kernel, scale, tuner = tuner.most_probable(least_noise(min(len(x), 2 * PROCESS_ROWS), settings.dtype))
    return Output(settings, x, labels, known_noise, kernel, scale, classes, tuner=tuner)


def untuned(settings: Settings, no_rows: np.ndarray) -> Output:
    """The model before any label."""
    with collecting(AssumptionWarning):
        output = tuned(settings, settings.survey.unlabelled[:1], np.zeros((1, 1)), np.zeros(1))
    return dataclasses.replace(output, x=no_rows, labels=np.zeros((0, 1)), known_noise=np.zeros(0), tuner=None)


def narrowed(output: Output, n_runs: int) -> Output:
    """With widths of a few times the spacing that this many runs will have, so that picks spread evenly."""
    factor = min(1, 3 * n_runs ** (-1 / len(output.survey.kept)))
    return dataclasses.replace(output, kernel=replace(output.kernel, width=factor * output.kernel.width))


def resolvable(output: Output, n_pending: int) -> Output:
    """With enough noise that the covariance which is left stands above its own rounding, or picks would chase that."""
    kernel = output.kernel
    floor = min(len(output.x) + n_pending, PROCESS_ROWS) / 2 * np.finfo(output.settings.dtype).eps * (1 + kernel.signal)
    if kernel.noise >= floor:
        return output
    return dataclasses.replace(output, kernel=replace(kernel, noise=leaf(floor)), tuner=None)


def _polynomial(
    settings: Settings, x: np.ndarray, labels: np.ndarray, known_noise: np.ndarray, distinct: np.ndarray
) -> Output:
    survey = settings.survey
    if survey.fill is not None or labels.shape[1] > 1:
        raise ValueError(f'The {settings.model} model takes neither gaps nor classes. Use model="smooth".')
    terms = terms_for(survey.schema, np.concatenate([x, survey.unlabelled]), settings.model, settings.additive)
    with stage("Tuning"):
        model = polynomial_model(terms, x, labels[:, 0], known_noise, distinct, has_pool=len(survey.unlabelled) > 0)
    variance = 1 / float(model.alpha)
    zero, one = leaf(0.0), leaf(1.0)
    width = np.where(np.ptp(x, axis=0) > 0, np.ptp(x, axis=0), 1)
    kernel = Kernel(zero, one, terms, zero, leaf(width), None, one / float(model.beta) / variance, ())
    scale = Scale(labels.mean(), variance**0.5, 0.0, np.zeros(1), 1.0)
    return Output(settings, x, labels, known_noise, kernel, scale, polynomial=model)


def _distinct(x: np.ndarray, labels: np.ndarray, known_noise: np.ndarray, seed: int) -> np.ndarray:
    """Rows to tune on, in random order. Copies with the same label would suggest that there is no noise."""
    rows = stable_sample(np.ones(len(x), bool), 4 * PROCESS_ROWS, seed)
    first = {(x[row].tobytes(), labels[row].tobytes(), known_noise[row]): row for row in np.sort(rows)[::-1]}
    if len(first) < len(rows) and labels.shape[1] == 1:
        warn(
            f"{len(rows) - len(first):,} exact copies of rows, labels included, count once in tuning the noise.",
            AssumptionWarning,
        )
    return rows[np.isin(rows, list(first.values()))]

"""One output's model, tuned in float64 and not yet conditioned: the default, a polynomial, or the caller's own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import default_float, erased_column
from .._inference.model import Model
from .._inference.prediction import predict
from .._inference.tuning.tune import tune
from .._preprocessing.inputs import Preprocessing, places_in_groups, stable_sample
from .._preprocessing.passes import padded_rows
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.errors import AssumptionWarning, ConvergenceWarning, NumericalError, PrecisionWarning, collecting, warn
from .._runtime.float64 import in_float64
from .._runtime.progress import stage
from .._runtime.pytree import replace
from ..basis import Basis, Identity
from ..basis._core import features_of
from ..kernels import Composed, Features, Kernel
from ..kernels._tasks import TaskMeans
from ..tables._classes import Classes
from .constants import (
    DEDUPLICATED_ROWS,
    FEW_LABELS,
    FLOAT32_RANGE,
    KNOWN_LEVEL,
    NOISE_OVER_ROUNDING,
    PICKS_NOISE_OVER_ROUNDING,
    Hyperprior,
)
from .default_kernel import Family, n_fitted_widths
from .map_estimate import Sample, level_and_unit, most_probable, slots_for
from .polynomial import polynomial_model, terms_for
from .warp import Scale


def least_noise(n_rows: int, dtype: np.dtype, margin: float = NOISE_OVER_ROUNDING) -> float:
    """The least noise variance, as a share of the prior's, at which rounding leaves a process of these rows sound."""
    return max(margin * (n_rows + 8) * float(np.finfo(dtype).eps), 1e-10)


class Capacity(NamedTuple):
    """How many rows a process factors, how many of those calibrate it, and how many it has room for.

    With `n_covariance`, its mean rests on them all and its covariance on that many at most.
    """

    n_exact: int
    n_left_out: int
    room: int = 0
    n_covariance: int | None = None


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What is fixed about a model before its labels are seen.

    Attributes:
        additive: the positions of columns that interact with nothing.
        n_tuned: how many random rows it is tuned on, with `n_from_each_half` of the labels' range if it can.
        dtype: that of the caller's data.
        n_more: how many rows will be observed after the labelled ones.
        narrowing: what the widths are multiplied by.
        shaping: from the labels, the range that their bend may take and how far to trust the best of them.
        knows_noise: whether every label comes with its noise, so that little more is expected.
        least_noise: the least variance of the noise, as a share of the prior's.
        precision: with "exact", the model computes in float64 if it needs to. One that only picks keeps to one
            precision as its labels grow: "float64", or "float32" with a floor under its noise.
        earlier: what earlier tasks predict.
        hunted: the position of a class that is sought.
    """

    survey: Preprocessing
    seed: int
    model: str | Model
    additive: tuple[int, ...]
    prior: Hyperprior
    n_tuned: int
    dtype: np.dtype
    capacity: Capacity
    n_from_each_half: int = 0
    n_more: int = 0
    narrowing: float = 1.0
    shaping: Callable[[np.ndarray], tuple[tuple[float, float], float]] | None = None
    knows_noise: bool = False
    least_noise: float = 0.0
    precision: Literal["exact", "float32", "float64"] = "exact"
    earlier: TaskMeans | None = None
    hunted: int | None = None


@dataclasses.dataclass(frozen=True)
class TunedModel:
    """Encoded inputs, their labels as they are modelled, (n,) or (n, classes), and those labels' known deviations.

    The model's noise is its own, which comes on top of those. Only a kernel has a `prior_variance`.
    `n_fitted` counts the widths that the labels have set. Each label gets its `noise_shares` of the model's noise.
    The default model can also give its kernel with next to no constant term, so that the prior's mean stays as it is.
    """

    model: Model
    x: np.ndarray
    labels: np.ndarray
    known_noise: np.ndarray
    scale: Scale
    classes: Classes | None
    prior_variance: float = 0.0
    n_fitted: float = 0.0
    noise_shares: np.ndarray | float = 1.0
    kernel_with_known_level: Callable[[], Kernel] | None = None

    @functools.cached_property
    def noise(self) -> float:
        """The variance of a new label's noise, which includes the typical known one."""
        return 1 / float(self.model.beta) + float(np.median(np.square(self.known_noise)) if len(self.x) else 0)

    def with_noise_for_float32(self, recipe: Recipe) -> "TunedModel":
        """Returns it with at least the noise that picks need in float32. They bear more rounding than predictions."""
        n_rows = min(len(self.x), recipe.capacity.n_exact) + recipe.n_more
        floor = least_noise(n_rows, recipe.dtype, PICKS_NOISE_OVER_ROUNDING) * self.prior_variance
        if self.least_variance * np.min(self.noise_shares, initial=1) >= floor:
            return self
        variance = max(1 / float(self.model.beta), floor)
        model = replace(self.model, beta=np.float64(1 / variance))
        return dataclasses.replace(self, model=model, noise_shares=np.maximum(self.noise_shares, floor / variance))

    @property
    def least_variance(self) -> float:
        return 1 / float(self.model.beta) + float(np.square(self.known_noise).min(initial=np.inf) if len(self.x) else 0)

    def outgrows_float32(self, recipe: Recipe) -> bool:
        """Whether rounding in the kernel's matrix or an input could move a prediction by a tenth of a deviation."""
        least = least_noise(len(self.x) + recipe.n_more, np.dtype("float32")) * self.prior_variance
        if recipe.precision == "float64" or (recipe.precision == "exact" and self.least_variance < least):
            return True
        survey = recipe.survey
        spreads = survey.scale[survey.is_numeric & (survey.scale < 1e29)]
        offsets = np.abs(survey.shift[survey.is_numeric & (survey.scale < 1e29)]) / spreads
        sizes = np.append(spreads, np.sqrt([self.noise, self.prior_variance or self.noise]))
        is_blurred = _is_rounded_away(
            offsets.max(initial=0) * np.std(self.labels if len(self.x) else 0), self.noise / 100
        )
        is_erased = erased_column(np.concatenate([self.x, survey.unlabelled], dtype=float)) is not None
        return is_blurred or is_erased or bool((np.abs(np.log(sizes)) > np.log(FLOAT32_RANGE)).any())

    @property
    def results_outgrow_float32(self) -> bool:
        sizes = np.array([self.noise, self.prior_variance or self.noise])
        is_offset = _is_rounded_away(np.abs(self.labels).max(initial=0), self.noise)
        return is_offset or bool((np.abs(np.log10(sizes)) > 30).any())


def _is_rounded_away(size: float, variance: float) -> bool:
    return bool(np.finfo(np.float32).eps * size > 0.1 * variance**0.5)


def fit_hyperparameters(
    recipe: Recipe,
    x: np.ndarray,
    labels: np.ndarray,
    known_noise: np.ndarray,
    classes: Classes | None = None,
) -> TunedModel:
    """The most probable model of these labels, (n, 1) or (n, classes)."""
    labels = labels.astype(float)
    if classes is not None and recipe.hunted is not None:
        # The borders between the other classes are beside the point, and would set the widths.
        is_hit = labels[:, recipe.hunted]
        two_classes = np.column_stack([is_hit, 1 - is_hit])
        draft = fit_hyperparameters(dataclasses.replace(recipe, hunted=None), x, two_classes, known_noise, classes)
        return dataclasses.replace(draft, labels=labels)
    if len(x):
        _check_size(np.ptp(labels) or np.abs(labels).max() or 1.0)
    rows = _distinct(x, labels, known_noise, recipe.seed)
    draft = TunedModel(Model(Identity()), x, labels if classes else labels[:, 0], known_noise, Scale(), classes)
    with in_float64(), stage("Tuning"):
        if isinstance(recipe.model, str) and recipe.model != "smooth":
            return _polynomial(recipe, draft, np.sort(rows))
        if 0 < len(x) < FEW_LABELS:
            warn(f"With {len(x)} labels, the noise and the widths rest mostly on their priors.", AssumptionWarning)
        if len(x) > 1 and not np.ptp(labels, axis=0).any():
            warn("Every label is the same, so the size of the signal and of the noise are guesses.", AssumptionWarning)
        places = places_in_groups(labels[rows, 0] > (labels.min() / 2 + labels.max() / 2 if len(x) else 0))
        sample = rows[np.argsort(places >= recipe.n_from_each_half, kind="stable")[: recipe.n_tuned]]
        if isinstance(recipe.model, Model):
            return _callers(recipe, recipe.model, draft, sample if recipe.model.has_kernel else rows)
        return _smooth(recipe, draft, sample)


def _check_size(span: float) -> None:
    """The variances are squares, and a fall in them goes by their squares."""
    if not 1e-70 < span < 1e70:
        raise NumericalError(f"The labels vary by about {span:.1e}, whose square float64 cannot carry. Rescale them.")


def features_at(basis: Basis, x: np.ndarray) -> np.ndarray:
    """In one small program, which serves nearby numbers of rows."""
    rows = padded_rows(x.astype(default_float()))
    return np.asarray(run_program(_features, (basis, rows), (), work=MODERATE_WORK))[: len(x)]


def _features(basis: Basis, x: Array) -> Array:
    return features_of(basis, x, x.dtype)


def _smooth(recipe: Recipe, draft: TunedModel, rows: np.ndarray) -> TunedModel:
    survey, earlier = recipe.survey, recipe.earlier
    labels = draft.labels.reshape(len(draft.x), -1) if len(draft.x) else np.zeros((1, 1))
    floor = max(least_noise(len(draft.x) + recipe.n_more, default_float()), recipe.least_noise)
    bends, trust = ((0.0, 0.0), 0.0) if recipe.shaping is None else recipe.shaping(labels[:, 0])
    prior = recipe.prior.trusting(trust)
    if recipe.knows_noise and np.ptp(labels):
        prior = prior.knowing_noise(float(np.median(draft.known_noise) / labels.std()))
    family = Family.of(survey, prior, recipe.additive, floor, 0 if earlier is None else earlier.n_tasks)
    coordinates = family.coordinates()
    scale = Scale(labels.min(), float(np.ptp(labels) or abs(labels.min()) or 1.0))
    if len(rows):
        z = survey.standardised(draft.x[rows])
        shares = (labels[rows] - scale.low) / scale.span
        z = z if earlier is None else np.column_stack([z, features_at(earlier, draft.x[rows])])
        n_slots = slots_for(max(len(rows), recipe.capacity.room), recipe.n_tuned)
        sample = Sample(z, shares, draft.known_noise[rows] / scale.span, n_slots)
        coordinates, bend = most_probable(family, sample, bends)
        scale = dataclasses.replace(scale, bend=bend)
    values = scale.forward(labels)
    level, unit = level_and_unit((values[rows] if len(rows) else values) / scale.span - scale.low / scale.span)
    variance = (scale.span * unit) ** 2
    settings = family.hyperparameters(coordinates)
    kernel_at = functools.partial(family.of_encoded_inputs, settings, survey, recipe.narrowing, earlier)
    # Each class has a mean of its own, which the constant learns.
    model = Model(
        kernel_at(level=1.0),
        alpha=1 / variance,
        beta=1 / (variance * settings.noise),
        prior_mean=scale.low + scale.span * level.mean(),
    )
    known_noise = draft.known_noise * scale.slope(labels[: len(draft.x), 0])
    prior_variance = variance * float(settings.prior_variance)
    return TunedModel(
        model,
        draft.x,
        scale.forward(draft.labels),
        known_noise,
        scale,
        draft.classes,
        prior_variance,
        n_fitted_widths(coordinates),
        kernel_with_known_level=functools.partial(kernel_at, level=KNOWN_LEVEL),
    )


def _noise_prior(variance: Array, model: Model) -> Array:
    """It keeps a few labels from driving the noise to zero."""
    mean, deviation = Hyperprior().noise
    return -jnp.square((jnp.log(model.beta * variance) + mean) / deviation) / 2


def _callers(recipe: Recipe, model: Model, draft: TunedModel, rows: np.ndarray) -> TunedModel:
    """A kernel with no `prior_mean` is centred on the labels."""
    if recipe.additive:
        raise ValueError("additive= shapes the default model. In a model of your own, add a term for those columns.")
    x, labels = draft.x[rows], draft.labels[rows]
    trainable = None
    if recipe.earlier is not None:
        trainable = ["alpha", "beta", "kernel.kernels.1.variance"]
        trainable += [f"kernel.kernels.0.kernel.{path}" for path in model.kernel.declared("tuned")]
        own = Composed(model.kernel, Identity())
        model = replace(model, kernel=own + 1.0 * Features(recipe.earlier))
    if model.has_kernel and model.prior_mean is None and len(x):
        model = replace(model, prior_mean=jax.device_put(labels.mean()))
    if len(x) and np.ptp(labels, axis=0).any():
        model = jax.tree.map(_widened, model)
        with collecting(ConvergenceWarning), collecting(AssumptionWarning), collecting(PrecisionWarning):
            model = tune(
                model,
                x.astype(float),
                labels,
                trainable=trainable,
                noise=draft.known_noise[rows] if draft.known_noise.any() else None,
                log_prior=jax.tree_util.Partial(_noise_prior, float(labels.var())),
                tolerance=1e-3,
            ).model
    if not model.has_kernel:
        return dataclasses.replace(draft, model=model)
    sample = np.concatenate([draft.x, recipe.survey.unlabelled], dtype=float)[:256]
    prior_variance = float(np.mean(np.asarray(predict(model, sample).latent_variance)))
    floor = least_noise(len(draft.x) + recipe.n_more, default_float()) * prior_variance
    model = replace(model, beta=jax.device_put(1 / np.maximum(1 / np.asarray(model.beta), floor)))
    return dataclasses.replace(draft, model=model, prior_variance=prior_variance)


def _widened(leaf: Array) -> Array:
    return jax.device_put(np.asarray(leaf, default_float())) if getattr(leaf, "dtype", None) == np.float32 else leaf


def _polynomial(recipe: Recipe, draft: TunedModel, distinct: np.ndarray) -> TunedModel:
    survey = recipe.survey
    if survey.fill is not None or draft.classes:
        raise ValueError(f'The {recipe.model} model takes neither gaps nor classes. Use model="smooth".')
    terms = terms_for(survey.schema, np.concatenate([draft.x, survey.unlabelled]), str(recipe.model), recipe.additive)
    model = polynomial_model(terms, draft.x, draft.labels, draft.known_noise, distinct, len(survey.unlabelled) > 0)
    return dataclasses.replace(draft, model=model)


def _distinct(x: np.ndarray, labels: np.ndarray, known_noise: np.ndarray, seed: int) -> np.ndarray:
    """Rows to tune on, in random order. Copies with the same label would suggest that there is no noise."""
    rows = stable_sample(np.ones(len(x), bool), DEDUPLICATED_ROWS, seed)
    first = {(x[row].tobytes(), labels[row].tobytes(), known_noise[row]): row for row in np.sort(rows)[::-1]}
    if len(first) < len(rows) and labels.shape[1] == 1:
        warn(
            f"{len(rows) - len(first):,} exact copies of rows, labels included, count once in tuning the noise.",
            AssumptionWarning,
        )
    return rows[np.isin(rows, list(first.values()))]

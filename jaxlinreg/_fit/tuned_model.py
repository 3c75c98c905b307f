"""This module tunes the hyperparameters of one output's model, in float64. The model is conditioned later.

There are three kinds of model: the default Gaussian process, a polynomial, and a Model that the caller gave. Inputs are
*encoded* here: a `Schema` has turned the caller's table into an array of numbers and level codes. There are n rows and
d columns. A *width* is a length scale, and α and β are the inverse variances of the prior and of the noise. *Picks* are
the rows that `suggest` will choose, and *pending* rows are those whose labels have not come yet. *Earlier tasks* are
related data sets, from `suggest(earlier=...)`. The *warp* is a monotone map of the labels' range onto itself. Its
*strength* is log(slope at the low end / slope at the high end), so a strength of 0 changes nothing.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import default_float
from .._arrays.padding import padded_rows
from .._inference.model import Model, with_parts_wrapped
from .._inference.precision import ROUNDING_MARGIN, cast_floats, noise_over_rounding
from .._inference.prediction import predict, predict_mean
from .._inference.tuning.parameters import Tunable
from .._inference.tuning.tune import tune
from .._preprocessing.inputs import Preprocessing
from .._preprocessing.sampling import place_within_group, stable_sample
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.errors import AssumptionWarning, ConvergenceWarning, NumericalError, PrecisionWarning, collecting, warn
from .._runtime.float64 import in_float64
from .._runtime.progress import stage as progress_stage
from .._runtime.pytree import replace
from ..basis import Basis, Identity
from ..basis._core import features_of
from ..kernels import Composed, Features, Kernel
from ..kernels._tasks import TaskMeans
from ..tables._classes import Classes
from .constants import (
    AVERAGED_ROWS,
    CALLERS_MODEL_TOLERANCE,
    DEDUPLICATED_ROWS,
    EXACT_NOISE_SHARE,
    FEW_LABELS,
    FIXED_MEAN_VARIANCE,
    Hyperprior,
)
from .default_kernel import DefaultKernelFamily, n_fitted_widths
from .labels import OutputLabels
from .map_estimate import TuningSample, find_map_estimate, means_and_deviation, padded_sample_size
from .polynomial import polynomial_terms, tune_polynomial
from .warp import LabelWarp


class RowLimits(NamedTuple):
    """How many rows a Gaussian process works with.

    Attributes:
        n_factored: the most labelled rows that go into its Cholesky factor.
        max_calibration_rows: the most rows whose leave-one-out errors are computed, to calibrate it.
        min_padded_rows: the least number of rows that its arrays are padded to. Their shapes then stay the same as
            later rounds add labels, so nothing is compiled again. With 0 it has only the usual padding.
        n_covariance: if not None, its covariance rests on this many rows at most, and its mean on all the factored
            rows.
    """

    n_factored: int
    max_calibration_rows: int
    min_padded_rows: int = 0
    n_covariance: int | None = None


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """All that is settled about a model before it is tuned.

    Attributes:
        preprocessing: how encoded inputs are filled and standardised.
        seed: the seed of every random sample of rows.
        model: "smooth" for the default, the name of a polynomial, or the caller's Model.
        additive: the positions of columns that interact with nothing.
        prior: the priors on the default model's hyperparameters.
        n_tuning_rows: how many random rows a Gaussian process is tuned on.
        dtype: that of the caller's data.
        row_limits: how many rows a Gaussian process is conditioned and calibrated on.
        n_from_each_half: the least number of tuning rows from each half of the labels' range, if that half has so many.
        n_future_rows: how many pending rows and picks will be observed after the labelled ones.
        width_factor: what the widths of the default model's Matérn kernel are multiplied by after tuning.
        warp_bounds: the least and the greatest strength of the default model's warp of the labels.
        has_known_noise: whether every label comes with its noise, so that little further noise is expected.
        noise_floor: the default model's least noise variance, as a fraction of the prior variance.
        precision: the type that the tuned model will compute in. "exact" means `dtype`, or float64 if rounding would
            matter. A model that is used only to pick rows fixes its type, so as not to recompile: "float64", or
            "float32" with a floor under its noise. Even "float32" gives way to float64 for extreme offsets or scales.
        earlier_means: what earlier tasks predict, as features.
        sought_class: the position of a class whose rows are sought.
    """

    preprocessing: Preprocessing
    seed: int
    model: str | Model
    additive: tuple[int, ...]
    prior: Hyperprior
    n_tuning_rows: int
    dtype: np.dtype
    row_limits: RowLimits
    n_from_each_half: int = 0
    n_future_rows: int = 0
    width_factor: float = 1.0
    warp_bounds: tuple[float, float] = (0.0, 0.0)
    has_known_noise: bool = False
    noise_floor: float = 0.0
    precision: Literal["exact", "float32", "float64"] = "exact"
    earlier_means: TaskMeans | None = None
    sought_class: int | None = None

    @property
    def is_process(self) -> bool:
        """Say whether the model is a Gaussian process."""
        return is_process_model(self.model)


def is_process_model(model: str | Model) -> bool:
    """Say whether a value of `model=` is a Gaussian process, as opposed to a model over a basis's weights."""
    return model.has_kernel if isinstance(model, Model) else model == "smooth"


@dataclasses.dataclass(frozen=True)
class TunedModel:
    """One output's model with its hyperparameters tuned, and the data that it will be conditioned on.

    Label i has the noise variance noise_shares[i] / model.beta + known_noise[i]².

    Attributes:
        model: the prior, in float64.
        x: the encoded inputs, (n, d).
        labels: the warped labels, (n,), or the classes' indicators, (n, classes).
        known_noise: the warped labels' known standard deviations, or 0, (n,).
        warp: the warp that the labels went through.
        classes: the classes, if the labels are classes.
        prior_variance: a Gaussian process's latent variance at a typical row, and otherwise 0.
        n_fitted_widths: the effective number of widths that were fitted to the labels.
        noise_shares: each label's multiplier of the tuned noise variance. It is 1, or tiny for a label that is taken as
            exact.
        kernel_with_fixed_mean: for the default model, a function that builds its kernel with a negligible constant
            term, so that the labels cannot shift the prior mean.
    """

    model: Model
    x: np.ndarray
    labels: np.ndarray
    known_noise: np.ndarray
    warp: LabelWarp
    classes: Classes | None
    prior_variance: float = 0.0
    n_fitted_widths: float = 0.0
    noise_shares: np.ndarray | float = 1.0
    kernel_with_fixed_mean: Callable[[], Kernel] | None = None

    @functools.cached_property
    def noise_variance(self) -> float:
        """Return the noise variance of a new label: the tuned one, plus the median of the known ones."""
        known_variance = np.median(np.square(self.known_noise)) if len(self.x) else 0
        return 1 / float(self.model.beta) + float(known_variance)

    @property
    def least_noise_variance(self) -> float:
        """Return the tuned noise variance, plus the least of the labels' known noise variances."""
        known_variance = np.square(self.known_noise).min(initial=np.inf) if len(self.x) else 0
        return 1 / float(self.model.beta) + float(known_variance)


def rounding_floor(n_rows: int, dtype: np.dtype, margin: float = ROUNDING_MARGIN) -> float:
    """Return the least ratio of noise variance to prior variance at which rounding is harmless, for n rows.

    It is max(margin · (n + 8) · ε, 1e-10), for the machine epsilon ε of `dtype`. The two constants are empirical.
    """
    return max(noise_over_rounding(n_rows, margin) * float(np.finfo(dtype).eps), 1e-10)


def tune_output(
    settings: ModelSettings,
    x: np.ndarray,
    labels: OutputLabels,
    rows: np.ndarray,
    is_noiseless: np.ndarray | None = None,
) -> TunedModel:
    """Tune a model of one output's labels at the positions `rows`.

    Labels that `is_noiseless`, (n,), marks are tuned on as usual, but are given almost no noise for conditioning.
    """
    settings = dataclasses.replace(settings, has_known_noise=bool(labels.has_known_noise[rows].all()))
    tuned = fit_hyperparameters(settings, x[rows], labels.columns[rows], labels.known_noise[rows], labels.classes)
    if is_noiseless is None:
        return tuned
    return dataclasses.replace(tuned, noise_shares=np.where(is_noiseless[rows], EXACT_NOISE_SHARE, 1))


def fit_hyperparameters(
    settings: ModelSettings,
    x: np.ndarray,
    labels: np.ndarray,
    known_noise: np.ndarray,
    classes: Classes | None = None,
) -> TunedModel:
    """Return a model tuned on these labels, (n, 1) or (n, classes), where n may be 0. Warn if they say little.

    `known_noise`, (n,), holds each label's known standard deviation, or 0.
    """
    labels = labels.astype(float)
    if classes is not None and settings.sought_class is not None:
        # Tune on the sought class against the rest. Boundaries among the rest are irrelevant, and would set the widths.
        is_sought = labels[:, settings.sought_class]
        two_classes = np.column_stack([is_sought, 1 - is_sought])
        settings = dataclasses.replace(settings, sought_class=None)
        return dataclasses.replace(fit_hyperparameters(settings, x, two_classes, known_noise, classes), labels=labels)
    _check_size_of_labels(labels)
    distinct_rows = _distinct_rows(x, labels, known_noise, settings.seed)
    # This holds the data, and a placeholder for the model.
    untuned = TunedModel(Model(Identity()), x, labels if classes else labels[:, 0], known_noise, LabelWarp(), classes)
    with in_float64(), progress_stage("Tuning"):
        if isinstance(settings.model, str) and settings.model != "smooth":
            return _tune_polynomial_model(settings, untuned, np.sort(distinct_rows))
        _warn_of_weak_labels(labels)
        rows = _tuning_rows(settings, labels, distinct_rows)
        if isinstance(settings.model, Model):
            return _tune_callers_model(settings, settings.model, untuned, rows)
        return _tune_default_model(settings, untuned, rows)


def _check_size_of_labels(labels: np.ndarray) -> None:
    """Raise unless float64 can hold the labels' fourth powers, which arise when criteria square covariances."""
    if len(labels) == 0:
        return
    span = np.ptp(labels) or np.abs(labels).max() or 1.0
    if not 1e-70 < span < 1e70:
        raise NumericalError(
            f"The labels vary by about {span:.1e}, whose fourth power float64 cannot carry. Rescale them."
        )


def _warn_of_weak_labels(labels: np.ndarray) -> None:
    """Warn if the labels are too few or too alike to set the hyperparameters."""
    n = len(labels)
    if 0 < n < FEW_LABELS:
        warn(f"With {n} labels, the noise and the widths rest mostly on their priors.", AssumptionWarning)
    if n > 1 and not np.ptp(labels, axis=0).any():
        warn("Every label is the same, so the size of the signal and of the noise are guesses.", AssumptionWarning)


def _distinct_rows(x: np.ndarray, labels: np.ndarray, known_noise: np.ndarray, seed: int) -> np.ndarray:
    """Return the positions of up to DEDUPLICATED_ROWS rows in random order, keeping one of each set of copies.

    Exact copies, labels included, would suggest that there is no noise. A warning counts them, except for classes.
    """
    rows = stable_sample(np.ones(len(x), bool), DEDUPLICATED_ROWS, seed)
    # Later entries overwrite earlier ones, so the reversed order keeps each row's first copy.
    first_copies = {(x[row].tobytes(), labels[row].tobytes(), known_noise[row]): row for row in np.sort(rows)[::-1]}
    n_copies = len(rows) - len(first_copies)
    if n_copies and labels.shape[1] == 1:
        warn(f"{n_copies:,} exact copies of rows, labels included, count once in tuning the noise.", AssumptionWarning)
    return rows[np.isin(rows, list(first_copies.values()))]


def _tuning_rows(settings: ModelSettings, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return those of the shuffled `rows` to tune on: a sample for a Gaussian process, and all for a basis."""
    if not settings.is_process:
        return rows
    middle = labels.min() / 2 + labels.max() / 2 if len(labels) else 0
    n_earlier_in_half = place_within_group(labels[rows, 0] > middle)
    # The first few rows from each half of the labels' range move to the front. The order is otherwise unchanged.
    order = np.argsort(n_earlier_in_half >= settings.n_from_each_half, kind="stable")
    return rows[order[: settings.n_tuning_rows]]


def _tune_default_model(settings: ModelSettings, untuned: TunedModel, rows: np.ndarray) -> TunedModel:
    """Return the default model with its maximum a posteriori kernel and label warp, in the labels' units.

    It is tuned at the positions `rows`. If there are none, the hyperparameters stay at their priors' medians.
    """
    n = len(untuned.x)
    # With no labels, a single 0 stands in, which gives a mean of 0 and a scale of 1.
    labels = untuned.labels.reshape(n, -1) if n else np.zeros((1, 1))
    family = _default_family(settings, untuned, labels)
    # Tuning moves *coordinates*, which set the hyperparameters and have a standard normal prior. These are all 0.
    coordinates = family.coordinates()
    warp = LabelWarp(low=labels.min(), span=float(np.ptp(labels) or abs(labels.min()) or 1.0))
    if len(rows):
        sample = _tuning_sample(settings, untuned.x[rows], labels[rows], untuned.known_noise[rows], warp)
        coordinates, strength = find_map_estimate(family, sample, settings.warp_bounds)
        warp = dataclasses.replace(warp, strength=strength)

    # The hyperparameters are for standardised labels, so α, β and the prior's mean undo that standardisation.
    warped = warp.forward(labels)
    if len(rows):
        warped = warped[rows]
    # Each column has its own mean, and all have one standard deviation. Both are in fractions of the labels' range.
    means, deviation = means_and_deviation(warped / warp.span - warp.low / warp.span)
    variance = (warp.span * deviation) ** 2
    hyperparameters = family.hyperparameters(coordinates)
    build_kernel = functools.partial(
        family.kernel_of_encoded_inputs,
        hyperparameters,
        settings.preprocessing,
        settings.width_factor,
        settings.earlier_means,
    )
    # Classes share one prior mean, and the kernel's constant learns how each differs from it.
    model = Model(
        build_kernel(constant=1.0),
        alpha=1 / variance,
        beta=1 / (variance * hyperparameters.noise),  # `noise` is a variance.
        prior_mean=warp.low + warp.span * means.mean(),
    )
    return TunedModel(
        model=model,
        x=untuned.x,
        labels=warp.forward(untuned.labels),
        known_noise=untuned.known_noise * warp.slope(labels[:n, 0]),
        warp=warp,
        classes=untuned.classes,
        prior_variance=variance * float(hyperparameters.prior_variance),
        n_fitted_widths=n_fitted_widths(coordinates),
        kernel_with_fixed_mean=functools.partial(build_kernel, constant=FIXED_MEAN_VARIANCE),
    )


def _default_family(settings: ModelSettings, untuned: TunedModel, labels: np.ndarray) -> DefaultKernelFamily:
    """Return the default kernels for these data, with a floor under the noise, and a prior to suit any known noise."""
    noise_floor = max(rounding_floor(len(untuned.x) + settings.n_future_rows, default_float()), settings.noise_floor)
    prior = settings.prior
    if settings.has_known_noise and np.ptp(labels):
        prior = prior.for_known_noise(float(np.median(untuned.known_noise) / labels.std()))
    n_tasks = 0 if settings.earlier_means is None else settings.earlier_means.n_tasks
    return DefaultKernelFamily.of(settings.preprocessing, prior, settings.additive, noise_floor, n_tasks)


def _tuning_sample(
    settings: ModelSettings, x: np.ndarray, labels: np.ndarray, known_noise: np.ndarray, warp: LabelWarp
) -> TuningSample:
    """Return these rows with their inputs standardised, and their labels as fractions of the warp's range."""
    z = settings.preprocessing.standardised(x)
    if settings.earlier_means is not None:
        z = np.column_stack([z, features_at(settings.earlier_means, x)])
    n_padded = padded_sample_size(max(len(x), settings.row_limits.min_padded_rows), settings.n_tuning_rows)
    return TuningSample(
        z, shares=(labels - warp.low) / warp.span, known_noise=known_noise / warp.span, n_padded=n_padded
    )


def features_at(basis: Basis, x: np.ndarray) -> np.ndarray:
    """Return a basis's features at a few rows, which are padded so that similar counts share one compilation."""
    rows = padded_rows(x.astype(default_float()))
    return np.asarray(run_program(_features, (basis, rows), (), work=MODERATE_WORK))[: len(x)]


def _features(basis: Basis, x: Array) -> Array:
    """Return the features in the type of x. This is the program that `features_at` compiles."""
    return features_of(basis, x, x.dtype)


def _tune_callers_model(settings: ModelSettings, model: Model, untuned: TunedModel, rows: np.ndarray) -> TunedModel:
    """Tune the caller's model on these rows by `tune`. A kernel with no `prior_mean` is centred on the labels.

    Tuning is skipped unless some labels differ. A Gaussian process's tuned noise is kept above the `rounding_floor`.
    """
    if settings.additive:
        raise ValueError("additive= shapes the default model. In a model of your own, add a term for those columns.")
    # The model of an earlier belief may have a `label_range`. These labels were not checked against it, so it goes.
    model = replace(model, _label_range=None)
    x, labels = untuned.x[rows], untuned.labels[rows]
    # These are paths, such as "kernel.width". Each basis or kernel declares which of its parameters are tuned.
    trainable = {"alpha", "beta", *Tunable(model).declared_paths("tuned")}
    if settings.earlier_means is not None:
        # The kernel gains a linear term in what the earlier tasks predict, of which only the variance is tuned.
        # In the sum that is built here, `kernels.0` wraps the caller's kernel, and `kernels.1` is the new term.
        kernel = Composed(model.kernel, Identity()) + 1.0 * Features(settings.earlier_means)
        trainable = {re.sub(r"^kernel\.", "kernel.kernels.0.kernel.", path) for path in trainable}
        trainable.add("kernel.kernels.1.variance")
        model = with_parts_wrapped(model, kernel=kernel)
    if settings.is_process and model.prior_mean is None and len(x):
        model = replace(model, prior_mean=jax.device_put(labels.mean()))
    if len(x) and np.ptp(labels, axis=0).any() and not trainable <= model._fixed_paths:
        model = cast_floats(model, default_float())
        # The noise is expected to be a share of the variation that a mean function leaves.
        explained = 0 if model._mean_function is None else np.asarray(predict_mean(model, x.astype(float)))
        variance = float((labels.T - explained).var()) or float(labels.var())
        # The warnings of `tune` are collected only to silence them.
        with collecting(ConvergenceWarning), collecting(AssumptionWarning), collecting(PrecisionWarning):
            model = tune(
                model,
                x.astype(float),
                labels,
                trainable=trainable,
                noise=untuned.known_noise[rows] if untuned.known_noise.any() else None,
                log_prior=jax.tree_util.Partial(_log_prior_of_noise, variance),
                tolerance=CALLERS_MODEL_TOLERANCE,
            ).model
    if not settings.is_process:
        return dataclasses.replace(untuned, model=model)
    # `pool_sample` holds some encoded candidates, and is empty if there is no pool.
    typical_rows = np.concatenate([untuned.x, settings.preprocessing.pool_sample], dtype=float)[:AVERAGED_ROWS]
    prior_variance = float(np.mean(np.asarray(predict(model, typical_rows).latent_variance)))
    if "beta" not in model._fixed_paths:
        least_variance = rounding_floor(len(untuned.x) + settings.n_future_rows, default_float()) * prior_variance
        model = replace(model, beta=jax.device_put(1 / np.maximum(1 / np.asarray(model.beta), least_variance)))
    return dataclasses.replace(untuned, model=model, prior_variance=prior_variance)


def _log_prior_of_noise(label_variance: Array, model: Model) -> Array:
    """Return the default log prior of a model's noise, which keeps a few labels from driving it to zero."""
    # The prior is normal in log(noise variance / label variance) = −log(β · label variance), so its mean is added.
    mean, deviation = Hyperprior().noise
    return -jnp.square((jnp.log(model.beta * label_variance) + mean) / deviation) / 2


def _tune_polynomial_model(settings: ModelSettings, untuned: TunedModel, rows: np.ndarray) -> TunedModel:
    """Tune the polynomial that the settings name, on these rows."""
    preprocessing = settings.preprocessing
    takes_missing = preprocessing.fill_values is not None
    if takes_missing or untuned.classes:
        raise ValueError(f'The {settings.model} model takes neither gaps nor classes. Use model="smooth".')
    all_inputs = np.concatenate([untuned.x, preprocessing.pool_sample])
    terms = polynomial_terms(preprocessing.schema, all_inputs, str(settings.model), settings.additive)
    has_pool = len(preprocessing.pool_sample) > 0
    model = tune_polynomial(terms, untuned.x, untuned.labels, untuned.known_noise, rows, has_pool)
    return dataclasses.replace(untuned, model=model)

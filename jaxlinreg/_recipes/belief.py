"""A tuned output as a linear model: a Posterior over the weights of a constant, a line and a sparse kernel."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._regression.beliefs import Model, Posterior, Separate
from .._regression.conditioning import condition
from .._regression.prediction import predict
from .._runtime.devices import MODERATE_WORK, run
from .._runtime.errors import USE_FLOAT64, NumericalError, PrecisionWarning, collecting, warn
from .._runtime.inputs import as_array, round_count
from .._runtime.pytree import replace
from ..basis import Bent, Concat, Constant, SparseMatern
from ..basis._core import MAX_FEATURES, count_features
from ..basis._matern import kernel_factor
from ..basis._nystrom import rounding_of
from ..tables._classes import Classes
from .output import PROCESS_ROWS, Output
from .process import Kernel, in_dtype, in_float64, least_noise
from .survey import stable_sample

#: Up to this many labels, every one is a centre.
EXACT_LABELS = 6144
# Past that, conditioning takes time in labels × centres², which stays within this until the centres are this few.
_WORK = 4.5e11
_FEWEST_CENTERS = 2048
_WAVES = 32
# Float32 may move the mean by this share of a deviation before that is worth a warning.
_TOLERATED = 0.1


def count_centers(n_labels: int) -> int:
    """One for each label and a few more for the pool, while that is affordable."""
    affordable = max(int((_WORK / max(n_labels, 1)) ** 0.5) // 256 * 256, _FEWEST_CENTERS)
    wanted = max(n_labels + min(n_labels // 4, 128), 256)
    return min(wanted + -wanted % 256, EXACT_LABELS, affordable)


def _centers(output: Output, count: int) -> np.ndarray:
    """Distinct standardised rows: labelled ones first, and then those that may be asked about."""
    survey, seed = output.survey, output.settings.seed
    labelled = survey.standardised(output.x[stable_sample(np.ones(len(output.x), bool), 2 * count, seed)])
    rows = np.concatenate([labelled, survey.possible_rows(count, np.random.default_rng(seed))])
    first = {row.tobytes(): number for number, row in reversed(list(enumerate(rows)))}
    distinct = rows[sorted(first.values())[:count]]
    return np.resize(distinct, (min(count, round_count(len(distinct))), rows.shape[1]))


def _try_factor(kernel: Kernel, centers: Array, nugget: Array) -> tuple[Array, Array]:
    """Whether the centres' matrix has a factor, and each of the last few's squared distance from its neighbour."""
    squares = kernel.distances(centers[-64:], centers)
    has_factor = jnp.isfinite(kernel_factor(kernel.smooth(centers, centers), nugget)).all()
    return has_factor, jnp.where(squares > 0, squares, jnp.inf).min(1)


def _sparse_kernel(output: Output, count: int) -> SparseMatern:
    kernel, dtype = output.kernel, output.settings.dtype
    centers = _centers(output, count)
    # The nugget blurs the kernel as noise does, so it is just above the least with which there is a factor.
    nugget = len(centers) ** 0.5 * float(np.finfo(dtype).eps)
    while True:
        has_factor, squares = run(_try_factor, in_dtype((kernel, centers, nugget), dtype), (), work=MODERATE_WORK)
        nugget *= 2.5
        if has_factor or nugget > 64 * rounding_of(len(centers), dtype):
            break
    # What the centres leave out varies over about the distance between them, and so do the waves.
    spacing = np.clip(np.sqrt(np.median(squares)), 1e-3, 2)
    frequencies = np.random.default_rng(output.settings.seed).normal(size=(centers.shape[1], _WAVES)) / (
        np.pi * spacing
    )
    return SparseMatern(
        kernel.bent(centers),
        kernel.width,
        frequencies,
        categorical=kernel.categorical,
        nugget=nugget,
        flag_variances=None if kernel.flag_variances is None else kernel.flag_variances / kernel.signal,
    )


def _with_temperature(classes: Classes, output: Output) -> Classes:
    """The temperature under which the labels are most probable, each given the others."""
    from scipy.special import log_softmax  # slow to import

    labels = output.labels[output.sampled]
    means = labels - output.scale.span * output.scale.unit * output.left_out[0]
    temperatures = np.geomspace(0.01, 3, 120)
    log_likelihoods = [(labels * log_softmax(means / each, axis=1)).sum() for each in temperatures]
    # Without a prior, labels that are all predicted rightly would send it to zero.
    log_priors = -np.square(np.log(temperatures / 0.2))
    return dataclasses.replace(classes, temperature=float(temperatures[np.argmax(log_likelihoods + log_priors)]))


def model_of(output: Output, n_centers: int | None = None) -> Model:
    """Before any label, in the labels' units."""
    if output.polynomial is not None:
        return replace(output.polynomial, beta=output.polynomial.beta * float(output.kernel.noise / output.noise))
    kernel, scale, dtype = output.kernel, output.scale, output.settings.dtype
    unit = scale.span * scale.unit
    # The variances are squares, and the noise's may be ten million times less than the signal's.
    limit = float(np.finfo(dtype).max) ** 0.38
    if not 1 / limit < unit < limit:
        advice = f", or {USE_FLOAT64}" if dtype == np.float32 else ""
        raise NumericalError(
            f"The labels vary by about {unit:.1e}, whose square {dtype} cannot carry. Rescale them{advice}."
        )
    line = in_dtype(kernel.line, dtype)
    n_plain = 1 + count_features(line, output.survey.sample[:1], dtype)
    room = MAX_FEATURES - n_plain - 2 * _WAVES
    sparse = _sparse_kernel(output, max(min(n_centers or count_centers(len(output.x)), room), 1))
    straight = np.zeros(len(output.survey.kept))
    bends = kernel.bends or (straight, straight + 1, straight)
    basis = output.survey.of_tables(Concat(Constant(), Bent(line, *bends), Bent(sparse, *bends)))
    variance = unit**2 * output.inflation
    # Each class has a mean of its own, which the constant's weight learns.
    level = np.mean(scale.as_labels(np.zeros(1)))
    model = Model(
        basis,
        alpha=1 / (variance * np.array([kernel.constant, kernel.linear, kernel.signal])),
        beta=1 / (unit**2 * output.noise),
        prior_mean=np.pad([level], (0, count_features(basis, output.x, dtype) - 1)),
    )
    classes = output.classes and _with_temperature(output.classes, output)
    return replace(jax.device_put(in_dtype(model, dtype)), _classes=classes)


def posterior_of(output: Output, n_centers: int | None = None) -> Model | Posterior:
    """With no labels, it is the model."""
    model = model_of(output, n_centers)
    if len(output.x) == 0:
        return model
    values = output.labels if output.scale.bend == 0 else output.scale.as_labels(output.scale.forward(output.labels))
    noise_scale = None
    if output.known_noise.any():
        noise_scale = output.inflation * (output.kernel.noise + output.known_variances) / output.noise
    y = as_array(values if output.classes else values[:, 0], "y").astype(output.settings.dtype)
    return condition(model, as_array(output.x, "x"), y, noise_scale=noise_scale)


def joined(posteriors: Sequence[Model | Posterior], outputs: list[Output], names: tuple[str, ...]) -> Separate:
    """Its lead is the output whose latent variance is the greatest share of its labels'."""
    shares = [0.0] * len(outputs)
    for number, output in enumerate(outputs if len(outputs) > 1 else ()):
        shares[number] = output.moments(np.concatenate([output.x[:1], output.survey.unlabelled[:255]]))[1].mean()
    return Separate(tuple(posteriors), names, int(np.argmax(shares)))


def warn_if_float64_differs(output: Output, posterior: Model | Posterior, n_centers: int | None) -> None:
    """Float32 keeps the noise above a floor. Where it is near that, see whether float64 would predict otherwise."""
    tuner, kernel = output.tuner, output.kernel
    floor = least_noise(len(output.x), output.settings.dtype)
    if tuner is None or output.settings.dtype == np.float64 or kernel.noise > 16 * floor * (1 + kernel.signal):
        return
    with in_float64():
        wide = jax.dtypes.canonicalize_dtype(float)
        finer, scale, _ = tuner.most_probable(least_noise(len(output.x), wide))
        precise = dataclasses.replace(
            output, settings=dataclasses.replace(output.settings, dtype=wide), kernel=finer, scale=scale, tuner=None
        )
        x = np.concatenate([output.survey.unlabelled, output.x])[:256]
        expected = scale.back(precise.moments(x)[0])
    # Where the posterior approximates, that would hide the rounding, so the float32 process stands in for it.
    mean, variance = output.moments(x)
    found = output.scale.back(mean)
    if len(output.x) <= min(PROCESS_ROWS, n_centers or PROCESS_ROWS):
        with collecting(Warning):
            found = np.asarray(predict(posterior, x).mean).reshape(expected.shape)
    deviation = output.scale.span * output.scale.unit * np.sqrt(variance + output.noise)
    gap = np.sqrt(np.mean(np.square((found - expected) / deviation[:, None])))
    if gap > _TOLERATED:
        warn(
            "The function is too smooth, or its noise too small, for float32 to resolve. "
            f"The mean is {gap:.2g} standard deviations from float64's. For that accuracy, {USE_FLOAT64}.",
            PrecisionWarning,
        )

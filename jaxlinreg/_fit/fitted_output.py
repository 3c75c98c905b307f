"""This module takes each output's tuned model to a belief that predicts.

`unconditioned_outputs` chooses a floating-point type that suffices, and gives a `FittedOutput` for each model. Its
methods then condition it and calibrate it, and each returns a changed copy. A *belief* is a prior or a posterior. Its α
and β are the inverse variances of the prior and of the noise. *Encoded* inputs are numbers, with a code for each level
of a categorical column. To *factor* rows is to put them in a Gaussian process's Cholesky factor, whose size `RowLimits`
bounds. The *warp* is a monotone map of the labels (see warp.py), and *earlier tasks* are related data sets, from
`suggest(earlier=...)`. The *pool* is the candidate rows, and *picks* are those that `suggest` chooses.

A tuned model gives label i the noise variance noise_shares[i] / β + known_noise[i]². Its `noise_variance` is that of a
typical label, and its `least_noise_variance` that of the label whose known noise is least. Both take the share as 1.

`in_float64()` turns float64 on for this thread, and `precision_for(model)` does so if the model needs it. The settings'
`precision` is "float64", "float32" (the noise is raised to suit) or "exact" (float64 wherever rounding would matter).
Their `n_future_rows` counts the pending runs and the picks.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np

from .._arrays.inputs import LabelledRows, default_float, erased_column
from .._inference.beliefs import Separate, SingleBelief
from .._inference.conditioning import condition, leave_one_out
from .._inference.model import Model, computing_in_float64, with_float64_columns_noted, with_parts_wrapped
from .._inference.precision import cast_floats, precision_for
from .._inference.prediction import predict, predict_mean
from .._inference.process.iterative import solve_posterior_means
from .._inference.process.on_host import HostFactor, means_on_host
from .._inference.process.process import Process, with_added_mean
from .._preprocessing.sampling import stable_sample
from .._runtime.float64 import in_float64
from .._runtime.pytree import replace
from ..basis import Basis, Encoded, Identity
from ..kernels import Composed, Kernel
from ..tables import Schema
from .calibration import NORMAL_95, LeftOutRows, least_noise_factor, variance_inflation, with_temperature
from .constants import AVERAGED_ROWS, FLOAT32_RANGE, LABELS_PER_HELD_OUT, PICKS_NOISE_OVER_ROUNDING
from .tuned_model import ModelSettings, RowLimits, TunedModel, is_process_model, rounding_floor
from .warp import LabelWarp

# Predictions stay in float64 if a variance is beyond 10 to the power ± this. Float32 itself ends near 10^±38.
_LARGEST_VARIANCE_EXPONENT = 30


@dataclasses.dataclass(frozen=True)
class FittedOutput:
    """One output's belief, with the data to condition it again.

    Attributes:
        belief: the belief about the warped labels. It is a Model until it is conditioned.
        x: the encoded inputs of all the labelled rows, (n, d). The belief may be conditioned on only some of them.
        labels: their warped labels, (n,), or their classes' indicators, (n, classes).
        noise_scale: row i has the noise variance noise_scale[i] / β.
        tuned: the tuned model that it was made from.
        row_limits: how many rows a Gaussian process is conditioned and calibrated on.
        seed: the seed of the order in which rows are sampled.
        left_out: the errors at some rows, each predicted without its own label, once `conditioned_on_sample` or
            `conditioned_on_all` has stored them. A model over a basis has them only for classes.
        earlier_means: what earlier tasks predict, as features of the same inputs that the belief takes.
    """

    belief: SingleBelief
    x: np.ndarray
    labels: np.ndarray
    noise_scale: np.ndarray
    tuned: TunedModel
    row_limits: RowLimits
    seed: int
    left_out: LeftOutRows | None = None
    earlier_means: Basis | None = None

    @property
    def warp(self) -> LabelWarp:
        """Return the warp from the caller's labels to those that the belief is about."""
        return self.tuned.warp

    @property
    def model(self) -> Model:
        """Return the belief's prior."""
        return self.belief._models[0]  # One output's belief has only one Model.

    @property
    def noise_variance(self) -> float:
        """Return the noise variance of a new warped label, 1/β."""
        return 1 / float(self.model.beta)

    @property
    def is_process(self) -> bool:
        """Say whether the model is a Gaussian process, as opposed to a model over a basis's weights."""
        return is_process_model(self.model)

    @property
    def has_too_many_to_factor(self) -> bool:
        """Say whether there are more labels than can be factored. A basis takes any number."""
        return self.is_process and len(self.x) > self.row_limits.n_factored

    @property
    def factored_rows(self) -> np.ndarray:
        """Return the positions of as many rows as can be factored, in random order."""
        return self._random_rows(self.row_limits.n_factored if self.has_too_many_to_factor else len(self.x))

    def _random_rows(self, count: int) -> np.ndarray:
        """Return the first `count` positions of one random order of the rows, which the seed fixes."""
        return stable_sample(np.ones(len(self.x), bool), count, self.seed)

    # Conditioning and calibration

    def conditioned_on(self, rows: np.ndarray, model: Model | None = None) -> "FittedOutput":
        """Condition `model`, by default its own prior, on the positions `rows`, which must be few enough to factor."""
        fitted, _ = self._conditioned_with_factor(rows, self.model if model is None else model)
        return fitted

    def conditioned_on_sample(self) -> "FittedOutput":
        """Condition on as many rows as can be factored, and store the leave-one-out errors that calibration needs."""
        rows = self.factored_rows
        fitted, factor = self._conditioned_with_factor(rows, self.model)
        count = min(self.row_limits.max_calibration_rows, len(rows))
        if factor is not None:
            return dataclasses.replace(fitted, left_out=LeftOutRows(rows[-count:], *factor.left_out_errors(count)))
        if self.tuned.classes is not None and len(rows):
            return dataclasses.replace(fitted, left_out=self._left_out_classes_of_basis(rows[-count:]))
        return fitted

    def _left_out_classes_of_basis(self, rows: np.ndarray) -> LeftOutRows:
        """Return the leave-one-out errors of the class indicators at these positions, for a model over a basis."""
        # With more features than labels, leverages can be too near 1 for float32.
        model = replace(computing_in_float64(self.model, np.dtype(float)), _classes=None)
        x, labels = self.x.astype(float), self.labels.astype(float)
        prediction = leave_one_out(model, x, labels, noise_scale=self.noise_scale)
        errors = labels[rows] - np.asarray(prediction.mean)[rows]
        return LeftOutRows(rows, errors, np.asarray(prediction.variance)[rows, 0])  # Classes share one variance.

    def conditioned_on_all(self) -> "FittedOutput":
        """Condition on every row, and store the held-out errors that calibration needs.

        Past the rows that can be factored, the variance rests on a sample, and conjugate gradients find the mean given
        every row. The errors then come from a second solve, from which a few rows are held out together.
        """
        if not self.has_too_many_to_factor:
            return self.conditioned_on_sample()
        n = len(self.x)
        order = self._random_rows(n)
        n_held_out = min(self.row_limits.max_calibration_rows, n // LABELS_PER_HELD_OUT + 1)
        held_out = order[-n_held_out:]
        fitted = self.conditioned_on(order[: min(self.row_limits.n_factored, n - n_held_out)])
        with in_float64():
            means = solve_posterior_means(self.model, self._labelled_rows(order, default_float()), n_held_out)
        with precision_for(self.model):
            given_all, given_the_rest = (with_added_mean(cast(Process, fitted.belief), mean) for mean in means)
        prediction = predict(given_the_rest, self.x[held_out])
        # Classes share one variance, so the first column serves for all.
        latent_variances = np.asarray(prediction.latent_variance, float).reshape(n_held_out, -1)[:, 0]
        left_out = LeftOutRows(
            rows=held_out,
            errors=self.labels[held_out] - np.asarray(prediction.mean),
            variances=latent_variances + self.noise_variance * self.noise_scale[held_out],
        )
        return dataclasses.replace(fitted, belief=given_all, left_out=left_out)

    def _conditioned_with_factor(self, rows: np.ndarray, model: Model) -> tuple["FittedOutput", HostFactor | None]:
        """Condition a model on some rows. Return the Cholesky factor too, if that makes a Process."""
        if len(rows) == 0:
            return dataclasses.replace(self, belief=model), None
        with precision_for(model):
            if not self.is_process:
                data = self._labelled_rows(rows, model.beta.dtype)
                return dataclasses.replace(
                    self, belief=condition(model, data.x, data.y, noise_scale=data.noise_scale)
                ), None
            min_padded_rows = self.row_limits.min_padded_rows
            factor = HostFactor.of(model, self.x[rows], self.labels[rows], self.noise_scale[rows], min_padded_rows)
            # `n_covariance`, if it is set, limits how many of the rows the variances rest on.
            process = factor.process(min_padded_rows, self.row_limits.n_covariance)
        return dataclasses.replace(self, belief=process), factor

    def _labelled_rows(self, rows: np.ndarray, dtype: np.dtype) -> LabelledRows:
        """Return the data at these positions, on the device."""
        arrays = self.x, self.labels, self.noise_scale
        x, y, noise_scale = (jax.device_put(array[rows].astype(dtype)) for array in arrays)
        return LabelledRows(x, y, weight=None, noise_scale=noise_scale)

    def calibrated(self) -> "FittedOutput":
        """Scale the variances, or set the classes' temperature, to match the left-out errors. The means stay.

        Nothing changes if no errors are stored, as for a regression on a basis, or if the labels are all the same. Nor
        do the variances if the model holds α or β fixed.
        """
        left_out, model = self.left_out, self.model
        if left_out is None or np.ptp(self.labels) == 0:
            return self
        if self.tuned.classes is not None:
            indicators = self.labels[left_out.rows]
            # A row's error given its own label is its left-out error times noise variance / left-out variance.
            fitted_means = indicators - left_out.errors * (self.noise_variance / left_out.variances)[:, None]
            classes = with_temperature(self.tuned.classes, indicators, indicators - left_out.errors, fitted_means)
            return self.with_model(replace(model, _classes=classes))
        if not model._fixed_paths.isdisjoint({"alpha", "beta"}):
            return self
        inflation = variance_inflation(left_out, self.tuned)
        # Where most replicates agree exactly, the 95% quantile of the errors does not see those that differ. Their
        # scatter says nothing of the signal, so it raises the noise alone.
        noise_inflation = max(inflation, least_noise_factor(self.tuned))
        with precision_for(model):
            alpha, beta = (
                jax.device_put(np.asarray(np.asarray(precision) / factor, precision.dtype))
                for precision, factor in ((model.alpha, inflation), (model.beta, noise_inflation))
            )
        # The labelled rows keep their ratio of noise to signal, which is the one in the Cholesky factor.
        rescaled = dataclasses.replace(self, noise_scale=self.noise_scale * (inflation / noise_inflation))
        return rescaled.with_model(replace(model, alpha=alpha, beta=beta))

    # Changes of model

    def with_model(self, model: Model) -> "FittedOutput":
        """Swap in this model without conditioning again. It must leave the Cholesky factor valid."""
        if isinstance(self.belief, Model):
            return dataclasses.replace(self, belief=model)
        return dataclasses.replace(self, belief=replace(self.belief, model=model))

    def with_float64_model(self) -> "FittedOutput":
        """Make the model compute in float64, for inputs that need it. The result must be conditioned again."""
        return self.with_model(computing_in_float64(self.model, self.model.beta.dtype))

    def with_known_prior_mean(self, far_mean: float) -> "FittedOutput":
        """Condition the default model again, with a mean that reverts to `far_mean` far from every labelled row.

        Only the rows that can be factored are used.
        """
        build_kernel = cast(Callable[[], Kernel], self.tuned.kernel_with_fixed_mean)
        with in_float64():
            kernel, prior_mean = cast_floats((build_kernel(), float(far_mean)), self.model.beta.dtype)
        return self.conditioned_on(self.factored_rows, replace(self.model, kernel=kernel, prior_mean=prior_mean))

    def with_label_range(self, ends: tuple[float, float] | None) -> "FittedOutput":
        """Make the belief clip its predicted means to this (low, high), if any, which is given before the warp."""
        if ends is None:
            return self
        low, high = (float(self.warp.forward(np.array(end))) if np.isfinite(end) else None for end in ends)
        return self.with_model(replace(self.model, _label_range=(low, high)))

    def with_earlier_means(self, earlier_means: Basis | None) -> "FittedOutput":
        """Keep what earlier tasks predict beside the belief, in the belief's floating-point type."""
        with precision_for(self.model):
            return dataclasses.replace(self, earlier_means=cast_floats(earlier_means, self.model.beta.dtype))

    def with_input_transform(self, wrap: Callable[[Basis], Basis]) -> "FittedOutput":
        """Make the belief transform its inputs first. wrap(basis) must give that basis of the transformed inputs."""
        model = self.model
        with precision_for(model):
            earlier_means = None if self.earlier_means is None else wrap(self.earlier_means)
            if self.is_process:
                model = with_parts_wrapped(model, kernel=Composed(model.kernel, wrap(Identity())))
            else:
                model = with_parts_wrapped(model, basis=wrap(model.basis))
            if model._mean_function is not None:
                model = with_parts_wrapped(model, prior_mean=wrap(model._mean_function))
            return dataclasses.replace(self, earlier_means=earlier_means).with_model(model)

    def taking_tables(self, schema: Schema, is_callers_model: bool) -> "FittedOutput":
        """Make the belief take tables as the caller writes them, and encode them by this schema.

        A model that the caller gave stays as it is, unless it must read names or levels. So does any model whose kernel
        or basis (its `_component`) has a schema already.
        """
        needs_no_schema = is_callers_model and not schema.names and not schema.categories
        if needs_no_schema or self.model._component.input_schema is not None:
            return self
        return self.with_input_transform(lambda basis: Encoded(basis, schema))

    # Predictions

    def means(self, x: np.ndarray) -> np.ndarray:
        """Return the means of the warped labels at a few encoded rows."""
        if not isinstance(self.belief, Process):
            return np.asarray(predict_mean(self.belief, x), float)
        with precision_for(self.belief):
            return means_on_host(self.belief, x)

    def medians_and_intervals(self, x: np.ndarray) -> np.ndarray:
        """Return the medians of new labels and the low and high ends of their 95% intervals, (3, rows), unwarped."""
        prediction = jax.tree.map(functools.partial(np.asarray, dtype=float), predict(self.belief, x))
        sides = np.array([[0], [-1], [1]])
        return self.warp.inverse(prediction.mean + NORMAL_95 * sides * np.sqrt(prediction.variance))


def join_outputs(fitted_outputs: Sequence[FittedOutput], names: tuple[str, ...], sample: np.ndarray) -> Separate:
    """Return one belief about all the outputs.

    Its `lead` is the output with the most left to learn: the one whose latent variance, at a `sample` of encoded
    candidates, is the greatest fraction of its labels' variance.
    """
    beliefs = tuple(fitted.belief for fitted in fitted_outputs)
    if len(beliefs) == 1:
        return Separate(beliefs, names, lead=0)
    shares = []
    for fitted in fitted_outputs:
        # One labelled row is included, since the sample may be empty.
        rows = np.concatenate([fitted.x[:1], sample[: AVERAGED_ROWS - 1]])
        latent_variance = np.asarray(predict(fitted.belief, rows).latent_variance, float).mean()
        label_variance = fitted.labels.var() if len(fitted.labels) else 0
        shares.append(latent_variance / (label_variance or np.inf))
    return Separate(beliefs, names, lead=int(np.argmax(shares)))


def unconditioned_outputs(tuned_models: Sequence[TunedModel], settings: ModelSettings) -> list[FittedOutput]:
    """Return each model ready to be conditioned. If any needs float64, they all compute in it.

    With the precision "float32", each model's noise is first raised to a floor that makes rounding harmless for picks.
    """
    if settings.precision == "float32":
        tuned_models = [_with_noise_for_float32(tuned, settings) for tuned in tuned_models]
    with in_float64():
        result_dtype = _result_dtype_after_float64(tuned_models, settings)
        return [_unconditioned_output(tuned, settings, result_dtype) for tuned in tuned_models]


def _unconditioned_output(tuned: TunedModel, settings: ModelSettings, result_dtype: str | None) -> FittedOutput:
    """Cast the model to the data's dtype, or to float64 if there is a `result_dtype`.

    `result_dtype` is the type that a model which computes in float64 gives its predictions in. In either case, 1/β
    becomes the noise variance of a new label, which includes the median known noise.
    """
    beta = np.float64(1 / tuned.noise_variance)
    model = replace(tuned.model, beta=beta, _result_dtype=result_dtype, _classes=tuned.classes)
    if result_dtype is None:
        model = cast_floats(model, settings.dtype)
    else:
        # Later calls can then refuse float32 in the columns whose variation it would round away.
        model = with_float64_columns_noted(cast_floats(model, np.dtype(float)), _all_inputs(tuned, settings))
    noise_scale = (tuned.noise_shares / float(tuned.model.beta) + np.square(tuned.known_noise)) / tuned.noise_variance
    return FittedOutput(model, tuned.x, tuned.labels, noise_scale, tuned, settings.row_limits, settings.seed)


def _with_noise_for_float32(tuned: TunedModel, settings: ModelSettings) -> TunedModel:
    """Raise the noise of every label to at least the floor at which float32 is accurate enough to pick rows."""
    n_rows = min(len(tuned.x), settings.row_limits.n_factored) + settings.n_future_rows
    floor = rounding_floor(n_rows, settings.dtype, PICKS_NOISE_OVER_ROUNDING) * tuned.prior_variance
    if tuned.least_noise_variance * np.min(tuned.noise_shares, initial=1) >= floor:
        return tuned
    variance = max(1 / float(tuned.model.beta), floor)
    model = replace(tuned.model, beta=np.float64(1 / variance))
    return dataclasses.replace(tuned, model=model, noise_shares=np.maximum(tuned.noise_shares, floor / variance))


def _result_dtype_after_float64(tuned_models: Sequence[TunedModel], settings: ModelSettings) -> str | None:
    """Return the dtype of the predictions if the models must compute in float64, and otherwise None."""
    if any(map(_results_need_float64, tuned_models)):
        return "float64"
    if any(_computation_needs_float64(tuned, settings) for tuned in tuned_models):
        return settings.dtype.name
    return None


def _results_need_float64(tuned: TunedModel) -> bool:
    """Say whether float32 cannot even hold the predictions, since the labels have a large offset or an extreme size."""
    variances = np.array([tuned.noise_variance, tuned.prior_variance or tuned.noise_variance])
    has_large_offset = _float32_blurs(np.abs(tuned.labels).max(initial=0), tuned.noise_variance)
    return has_large_offset or bool((np.abs(np.log10(variances)) > _LARGEST_VARIANCE_EXPONENT).any())


def _computation_needs_float64(tuned: TunedModel, settings: ModelSettings) -> bool:
    """Say whether float32's rounding, of the kernel or an input, could move a prediction by a tenth of a deviation.

    The answer is also True if the settings ask for float64, if float32 would erase the variation in a column, or if a
    scale is extreme. The rounding of the kernel counts only with the precision "exact".
    """
    floor = rounding_floor(len(tuned.x) + settings.n_future_rows, np.dtype("float32")) * tuned.prior_variance
    if settings.precision == "float64" or (settings.precision == "exact" and tuned.least_noise_variance < floor):
        return True
    preprocessing = settings.preprocessing
    # Preprocessing gives a scale of 1e30 to a column that the model should ignore.
    is_used_numeric = preprocessing.is_numeric & (preprocessing.scale < 1e29)
    spreads = preprocessing.scale[is_used_numeric]
    offsets = np.abs(preprocessing.shift[is_used_numeric]) / spreads
    # The function changes by about the labels' standard deviation across a column's spread. So that deviation converts
    # the rounding of an input's offset into the labels' units.
    label_deviation = np.std(tuned.labels if len(tuned.x) else 0)
    # That estimate is rough, so it is held to a hundredth of the noise's deviation.
    has_large_offset = _float32_blurs(offsets.max(initial=0) * label_deviation, tuned.noise_variance / 100)
    loses_a_column = erased_column(_all_inputs(tuned, settings)) is not None
    sizes = np.append(spreads, np.sqrt([tuned.noise_variance, tuned.prior_variance or tuned.noise_variance]))
    has_extreme_size = bool((np.abs(np.log(sizes)) > np.log(FLOAT32_RANGE)).any())
    return has_large_offset or loses_a_column or has_extreme_size


def _float32_blurs(size: float, variance: float) -> bool:
    """Say whether float32's rounding of a number of this size exceeds 0.1 · √variance."""
    return bool(np.finfo(np.float32).eps * size > 0.1 * variance**0.5)


def _all_inputs(tuned: TunedModel, settings: ModelSettings) -> np.ndarray:
    """Return the labelled rows and the pool's sample, in float64."""
    return np.concatenate([tuned.x, settings.preprocessing.pool_sample], dtype=float)

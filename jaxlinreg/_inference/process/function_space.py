"""The function-space view: how a kernel's Model and its Process answer the questions of `State`."""

import math
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.chunks import first_flagged, fold_rows
from ..._arrays.inputs import LabelledRows, is_traced, padded_size, warn_if_cut, working_dtype
from ..._arrays.padding import first_rows, padded, padded_data
from ..._components.component import nan_at_bad_rows
from ..._components.rounding import is_rounded_in_float32, refuse_erased_inputs
from ..._linalg.algebra import dot
from ..._linalg.leading import count_used
from ..._linalg.root import write_rows
from ..._linalg.solve import count_observations, load_chunk, unusable
from ..._linalg.tiles import TILE
from ..._runtime.devices import MODERATE_WORK, Axes, all_gather, run_program
from ..._runtime.pytree import pytree, replace, static
from ..._runtime.status import Fault, Status
from ..._runtime.target import is_staging
from ..._runtime.types import as_leaf
from ...kernels._core import Embedded, PreparedKernel
from ...kernels._inducing import filled_centers
from ..model import Model, over_weights
from ..precision import KeepsPrecision
from ..view import Prediction, prediction_of
from ..weights.distribution import settings_status
from ..weights.posterior import Posterior
from ..weights.weight_space import WeightSpace
from .posterior_kernel import PosteriorKernel, expansion_in_tiles, resized
from .process import Expansion, Observations, Process, Slots, check_row_count

# A triangular solve reads the whole factor for each chunk of rows, so chunks are this long if that is large.
_SOLVED_ROWS = 2048
# With this many rows to predict for each labelled one, the factor is worth inverting.
_ROWS_TO_INVERT = 4
_TURN_FLOAT64_ON = "It was fitted in float64, so make this call inside `with jax.enable_x64(True):` too"


def with_stand_ins(x: Array, is_sound: Array) -> Array:
    """With a sound row in place of each other, since a kernel may mix the rows of its second argument."""
    stand_in = jnp.nan_to_num(x[is_sound.argmax()], posinf=0, neginf=0)
    return jnp.where(is_sound.reshape(-1, *[1] * (x.ndim - 1)), x, stand_in)


def expanded(kernel: PreparedKernel, rows: Embedded, centers: Embedded, dual: Array) -> Array:
    """kernel(rows, centers) · dual, a few of the centres at a time."""

    def add(total: Array, chunk: tuple[Embedded, Array], fresh: Array | None, _: Array) -> Array:
        products = kernel.between(rows, chunk[0])
        return total + dot(products if fresh is None else products * fresh, chunk[1])

    n = len(jax.tree.leaves(rows)[0])
    return fold_rows(add, jnp.zeros((n, *dual.shape[1:]), dual.dtype), (centers, dual), max(n, 1))


@pytree
class KernelPredictor:
    """`trend` holds embedded rows. The prior's mean is that plus the `level`.

    If it `is_tiled`, the trend has rows to spare.
    """

    kernel: PosteriorKernel
    dual: Array
    level: Array
    trend: Expansion | None
    noise: Array
    status: Status
    is_tiled: bool = static(default=False)

    @property
    def row_size(self) -> int:
        return max(len(self.kernel), 256)

    @property
    def least_rows(self) -> int:
        return min(len(self.kernel) // 2, _SOLVED_ROWS)

    def for_rows(self, count: int) -> Self:
        return replace(self, kernel=self.kernel.inverted()) if count > _ROWS_TO_INVERT * len(self.kernel) else self

    def embed(self, x: Array) -> tuple[Embedded, Array]:
        """The rows, and NaN for each that cannot be read or else zero."""
        prior = self.kernel.prior
        return prior.embed(x), nan_at_bad_rows(prior.kernel, x, prior.dtype)

    def offsets(self, rows: Embedded) -> Array:
        """The means, less the level."""
        return self._with_trend(rows, self.kernel.times(rows, self.dual))

    def _with_trend(self, rows: Embedded, learnt: Array) -> Array:
        if self.trend is None:
            return learnt
        if self.is_tiled:
            return learnt + expansion_in_tiles(self.kernel.prior, rows, *self.trend, count_used(self.trend.dual))
        return learnt + expanded(self.kernel.prior, rows, *self.trend)

    def means(self, x: Array) -> Array:
        rows, unread = self.embed(x)
        return ((self.level + self.offsets(rows)).T + unread).T

    def moments(self, x: Array) -> tuple[Array, Array]:
        rows, unread = self.embed(x)
        learnt, variances = self.kernel.times_and_variances(rows, self.dual)
        return self.level + self._with_trend(rows, learnt), variances + unread

    def prediction(self, mean: Array, variance: Array) -> Prediction:
        return prediction_of(mean, variance, self.noise)

    def covariance(self, x: Array) -> tuple[Array, Array]:
        return self.kernel.covariance(self.sound_rows(x))

    def sound_rows(self, x: Array) -> Embedded:
        """Embedded, with stand-ins for those that cannot be read."""
        return self.kernel.prior.embed(with_stand_ins(x, self.embed(x)[1] == 0))


@pytree
class FunctionSpace(KeepsPrecision):
    """With no `process`, it is the model alone."""

    model: Model
    process: Process | None = None

    @classmethod
    def of(cls, belief: Model | Process) -> "FunctionSpace":
        if isinstance(belief, Model):
            return cls(belief)
        if not belief.model._result_dtype:
            if is_rounded_in_float32(belief._dual.dtype) and not is_traced(belief):
                labelled = np.asarray(belief._observed.x)[: belief._n_rows]
                refuse_erased_inputs(belief.model.kernel, labelled, "the labelled inputs", _TURN_FLOAT64_ON)
            warn_if_cut(belief._dual)
        return cls(belief.model, replace(belief, model=None))

    @property
    def belief(self) -> Model | Process:
        return self.model if self.process is None else replace(self.process, model=self.model)

    @property
    def n_slots(self) -> int:
        return 0 if self.process is None else self.process._slots.count

    @property
    def n_rows(self) -> int:
        return 0 if self.process is None else self.process._n_rows

    @property
    def trend(self) -> Expansion | None:
        return None if self.process is None else self.process._trend

    @property
    def n_outputs(self) -> int:
        return 1 if self.process is None or self.process._dual.ndim == 1 else self.process._dual.shape[1]

    def output(self, position: int) -> Self:
        if (process := self.process) is None or process._dual.ndim == 1:
            return self
        observed = process._observed._replace(residuals=process._observed.residuals[:, position])
        trend = process._trend and process._trend._replace(dual=process._trend.dual[:, position])
        return replace(
            self, process=replace(process, _observed=observed, _dual=process._dual[:, position], _trend=trend)
        )

    def dtype(self, *arrays: Array | jax.ShapeDtypeStruct) -> np.dtype:
        if self.model._result_dtype:
            return np.dtype(float)
        return working_dtype(None if self.process is None else self.process._dual, *arrays)

    def work(self, x: Array, passes: float = 1, picks: int = 0) -> float:
        trend = 0 if self.trend is None else len(self.trend.x)
        # Unoptimised, a kernel is so slow that each entry counts as hundreds of operations.
        return math.inf if is_staging() else 400 * passes * len(x) * (self.n_slots + trend + picks or len(x))

    def check_label_count(self, count: int) -> None:
        check_row_count(count)

    def n_parts(self, n_rows: int, most_rows: int) -> int:
        return -(-n_rows // most_rows)

    def predictor(self, x: Array | jax.ShapeDtypeStruct, dtype: np.dtype | None = None) -> KernelPredictor:
        dtype = dtype or self.dtype(x)
        model = self.model
        alpha, beta = model.alpha.astype(dtype), model.beta.astype(dtype)
        status = settings_status(alpha, beta).flag(alpha == 0, Fault.SETTINGS)
        level = jnp.asarray(0 if model.prior_mean is None else model.prior_mean, dtype)
        prior = PreparedKernel.of(model.kernel, dtype)
        kernel = PosteriorKernel.of(prior, 1 / alpha)
        if (process := self.process) is None:
            return KernelPredictor(kernel, jnp.zeros(0, dtype), level, None, 1 / beta, status)
        labelled, _, sqrt_precision = process._observed
        if x.shape[1:] != labelled.shape[1:]:
            raise ValueError(
                f"Expected inputs whose rows have shape {labelled.shape[1:]}, like the labelled ones; got "
                f"{x.shape[1:]}. Pass the same columns as before, with shape (n, d), or (1, d) for one row."
            )
        slots = process._slots
        arrays = sqrt_precision.astype(dtype), process._factor.astype(dtype)
        kernel = PosteriorKernel(
            prior,
            1 / alpha,
            prior.embed(labelled),
            *arrays,
            slots.has_room,
            None,
            slots.is_tiled and slots.count > TILE,
        )
        trend = process._trend and Expansion(prior.embed(process._trend.x), process._trend.dual.astype(dtype))
        status = status.flag(~jnp.asarray(process.ok), Fault.FAILED_BELIEF)
        return KernelPredictor(kernel, process._dual.astype(dtype), level, trend, 1 / beta, status, slots.is_tiled)

    def observations(self, data: LabelledRows) -> tuple[Observations, KernelPredictor]:
        """Labelled rows as a process holds them, and a predictor whose status says if they are sound."""
        if self.process is not None:
            data.check_outputs(self.process._dual.shape[1:])
        dtype = self.dtype(data.x, data.y)
        predictor = self.predictor(data.x, dtype)
        _, y, weight = load_chunk(lambda x: x, data, None, dtype)
        is_used = weight != 0
        x = with_stand_ins(self.model.kernel.cast_inputs(data.x, dtype), is_used)
        rows, unread = predictor.embed(x)
        residuals = y - predictor.level
        if predictor.trend is not None:
            residuals -= expanded(predictor.kernel.prior, rows, *predictor.trend).reshape(y.shape)
        is_bad = is_used & unusable(residuals + (unread + predictor.kernel.prior.variances(rows))[:, None], weight)
        status = predictor.status.flag_row(first_flagged(is_bad), Fault.DATA_ROW)
        sqrt_precision = jnp.where(
            is_used, predictor.kernel.sqrt_precision_for(predictor.noise / jnp.where(is_used, weight, 1)), 0
        )
        return Observations(x, data.like_y(residuals), sqrt_precision), replace(predictor, status=status)

    def log_evidence(self, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        data = all_gather(data, axes)
        check_row_count(len(data.x))
        (x, residuals, sqrt_precision), predictor = self.observations(data)
        kernel = predictor.kernel
        rows = predictor.embed(x)[0]
        errors = (residuals.T - dot(kernel.products(rows), predictor.dual).T).T
        value, status = kernel.log_density(rows, sqrt_precision, errors.reshape(len(x), data.n_outputs))
        count, log_scales = count_observations(data, sqrt_precision.dtype, ())
        value -= data.n_outputs * (count * jnp.log(2 * jnp.pi * predictor.noise) + log_scales) / 2
        return value, predictor.status.then(status).flag(~jnp.isfinite(value), Fault.OVERFLOW)

    def conditioned(self, data: LabelledRows) -> tuple[Process, Status]:
        start = self.n_rows
        n = len(data.x)
        check_row_count(start + n)
        if n == 0:
            x, y = (as_leaf(np.zeros((1, *own.shape[1:])), own.dtype) for own in (data.x, data.y))
            data = LabelledRows(x, y, as_leaf([0], np.uint8))
        count = start + len(data.x) if is_staging() else padded_size(start + n)
        data = data if n <= 1 else padded_data(data, self)
        new, status = run_program(_observations, (self,), (data,), work=self.work(data.x))
        return self.extended(new, status, Slots(count))

    def extended(self, new: Observations, status: Status, slots: Slots) -> tuple[Process, Status]:
        work = self.work(new.x, picks=len(new.x))
        arrays, status = run_program(_extended, (self, new, np.int32(self.n_rows), status), (), slots=slots, work=work)
        return Process(self.model, *arrays, self.trend, slots), status

    def restored(self, observed: Observations, trend: Expansion | None, ok: bool) -> Process:
        """The process of this model that held these, factored again."""
        check_row_count(len(observed.x))
        if len(observed.x) == 0:
            observed = jax.tree.map(lambda rows: np.zeros((1, *rows.shape[1:]), rows.dtype), observed)
        new = Observations(padded(observed.x), *padded(observed[1:], 0))
        status = run_program(_sound_if, (ok, new.sqrt_precision), (), work=0)
        process, status = self.extended(new, status, Slots(padded_size(len(observed.x))))
        if ok:
            status.report(quiet=True)
        return replace(process, _trend=trend)

    def with_rows(self, new: Observations, start: Array, slots: Slots) -> tuple[Process, Status]:
        """Inside a program. The new rows go in the slots from `start` on."""
        predictor = self.predictor(new.x, new.sqrt_precision.dtype)
        kernel = replace(predictor.kernel, has_room=slots.has_room, is_tiled=False)
        rows = predictor.embed(new.x)[0]
        if self.process is not None:
            size = max(slots.count, self.n_slots + (len(new.x) > 1) * len(new.x))
            kernel = kernel.resized(size)
            old = _in_slots(self.process._observed, size)
            observed = jax.tree.map(
                lambda held, own: write_rows(held.astype(jnp.result_type(held, own)), own, start), old, new
            )
        else:
            observed = new
        kernel, status = kernel.extended(rows, new.sqrt_precision, start)
        kernel = kernel.resized(slots.count)
        observed = _in_slots(observed, slots.count)
        dual = kernel.dual(observed.residuals)
        return Process(self.model, status.ok, observed, kernel.factor, dual, self.trend, slots), status

    def expecting(self, x: Array, precisions: Array, slots: Slots) -> tuple[Process, Status]:
        """Inside a program: as if these rows had got their predicted labels, with these noise precisions."""
        predictor = self.predictor(x, precisions.dtype)
        kernel = predictor.kernel
        rows = predictor.embed(x)[0]
        residuals = dot(kernel.products(rows), predictor.dual)
        new = Observations(
            self.model.kernel.cast_inputs(x, precisions.dtype), residuals, jnp.sqrt(kernel.scale * precisions)
        )
        return self.with_rows(new, count_used(kernel.sqrt_precision), slots)

    def left_out(self, data: LabelledRows) -> tuple[Prediction, Status]:
        process, status = self.conditioned(data)
        status.report(quiet=True)
        (errors, variances, noise), later = FunctionSpace.of(process).left_out_errors(self.n_rows, len(data.x))
        return run_program(_left_out, (data.y, errors, variances, noise, status.then(later)), (), work=0)

    def left_out_errors(self, start: int, count: int) -> tuple[tuple[Array, Array, Array], Status]:
        """For the last labels, each given all the others: its error, that error's variance, and its noise."""
        size = count if is_staging() else min(padded_size(count), self.n_slots)
        found, status = run_program(
            _left_out_errors, (self, np.int32(start)), (), size=size, work=min(size**3, MODERATE_WORK)
        )
        return first_rows(found, count), status

    def trimmed(self) -> Self:
        """Without the room that it has to spare."""
        if (
            (process := self.process) is None
            or is_traced(process)
            or not (process._slots.has_room or process._slots.is_tiled)
        ):
            return self
        count = padded_size(self.n_rows)
        observed, dual = first_rows((process._observed, process._dual), count)
        factor = jax.device_put(np.ascontiguousarray(np.asarray(process._factor)[:count, :count]))
        return replace(
            self, process=replace(process, _observed=observed, _factor=factor, _dual=dual, _slots=Slots(count))
        )

    def to_weights(self, centers: Array | None) -> Model | Posterior:
        """With features at the labelled rows and at these inputs, which are read already."""
        if self.process is None:
            return run_program(_prior_over_weights, (self, centers), (), work=MODERATE_WORK)
        state = self.trimmed()
        x = cast(Process, state.process)._observed.x
        model, data = run_program(_over_weights, (state, centers), (), work=state.work(x))
        posterior, status = WeightSpace.of(model).conditioned(data)
        status.report(quiet=True)
        return posterior


def _in_slots(observed: Observations, size: int) -> Observations:
    return Observations(resized(observed.x, size), *resized(observed[1:], size, is_zero=True))


def _sound_if(ok: Array, like: Array) -> Status:
    return Status.clean(like.dtype).flag(~ok, Fault.FAILED_BELIEF)


def _observations(state: FunctionSpace, data: LabelledRows, *, axes: Axes) -> tuple[Observations, Status]:
    observed, predictor = state.observations(all_gather(data, axes))
    return observed, predictor.status


def _extended(
    state: FunctionSpace, new: Observations, start: Array, status: Status, *, slots: Slots
) -> tuple[tuple[Array, Observations, Array, Array], Status]:
    process, later = state.with_rows(new, start, slots)
    status = status.then(later).flag(~jnp.isfinite(process._dual).all(), Fault.OVERFLOW)
    return (status.ok, process._observed, process._factor, status.poison(process._dual)), status


def _left_out_errors(state: FunctionSpace, start: Array, *, size: int) -> tuple[tuple[Array, Array, Array], Status]:
    predictor = state.predictor(cast(Process, state.process)._observed.x)
    kernel = predictor.kernel
    first = jnp.minimum(start, len(kernel) - size)
    slots = jnp.minimum(start + jnp.arange(size), len(kernel) - 1)
    shares = kernel.noise_shares(first, size)[slots - first]
    noise = kernel.scale / jnp.square(kernel.sqrt_precision[slots])
    return ((predictor.dual[slots].T * (noise / kernel.scale / shares)).T, noise / shares, noise), predictor.status


def _left_out(y: Array, errors: Array, variances: Array, noise: Array, status: Status) -> tuple[Prediction, Status]:
    per_row = (-1, *[1] * (y.ndim - 1))
    prediction = prediction_of(
        y.astype(errors.dtype) - errors, jnp.maximum(variances - noise, 0), noise.reshape(per_row)
    )
    return status.poison(prediction), status


def _prior_over_weights(state: FunctionSpace, centers: Array) -> Model:
    return over_weights(state.model, filled_centers(centers, jnp.ones(len(centers), bool)), state.dtype(centers))


def _over_weights(state: FunctionSpace, more: Array | None) -> tuple[Model, LabelledRows]:
    x, residuals, sqrt_precision = cast(Process, state.process)._observed
    predictor = state.predictor(x)
    labels = predictor.level + residuals
    if predictor.trend is not None:
        labels += expanded(predictor.kernel.prior, predictor.kernel.rows, *predictor.trend)
    weights = jnp.square(sqrt_precision) * predictor.noise / predictor.kernel.scale
    centers = x
    is_real = sqrt_precision > 0
    if more is not None:
        state.predictor(more)  # which checks the columns
        centers = jnp.concatenate([x, state.model.kernel.cast_inputs(more, sqrt_precision.dtype)])
        is_real = jnp.pad(is_real, (0, len(more)), constant_values=True)
    model = over_weights(state.model, filled_centers(centers, is_real), sqrt_precision.dtype)
    return model, LabelledRows(x, predictor.status.poison(labels), weights)

"""The function-space view: Gaussian process regression behind `BeliefView` (Rasmussen and Williams, 2006, section 2.2).

A process keeps its labelled rows in buffers of a fixed length, whose places are called *slots*. Conditioning takes two
*programs* (compiled functions). `_observations` turns labelled rows into `Observations`. `_extend` writes those into
the next free slots, and adds their columns to the Cholesky factor. A program returns a `Status` in place of raising.

An `Observations` holds *residuals*, which are labels less the prior's mean and any added mean. An *error* is a label
less a prediction of it. `work` is a rough count of operations for `run_program`, and 0 compiles fastest. A *dual*
weight is a labelled row's coefficient in the mean, and a row's `sqrt_precision` is √(1 / (α · its noise variance)).
"""

from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.chunks import first_flagged
from ..._arrays.inputs import LabelledRows, padded_size, working_dtype
from ..._arrays.padding import first_rows, pad_labelled_rows, padded
from ..._linalg.algebra import dot
from ..._linalg.leading import count_used
from ..._linalg.root import write_rows
from ..._linalg.solve import count_observations, load_chunk, mark_unusable_rows
from ..._linalg.tiles import TILE
from ..._runtime.devices import MODERATE_WORK, Axes, all_gather, run_program
from ..._runtime.processor import is_staging
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ..._runtime.types import as_leaf
from ..model import Model, prior_over_weights
from ..precision import KeepsPrecision
from ..predictor import Draws, Prediction, prediction_of
from ..weights.posterior import Posterior
from .kernel_predictor import KernelPredictor, embed_expansion, evaluate_expansion, kernel_work, replace_unsound_rows
from .parts import Expansion, Observations, Slots
from .pathwise import draw_paths
from .posterior_kernel import PosteriorKernel, resized
from .process import Process, check_precision, check_row_count, process_over_weights


@pytree
class FunctionSpace(KeepsPrecision):
    """The `BeliefView` of a Process, or of a Model that has a kernel.

    Attributes:
        model: the model, before any label.
        process: None for a Model. Otherwise it is the Process with None for its model, so that a program does not take
            the model twice.
    """

    model: Model
    process: Process | None = None

    @classmethod
    def of(cls, belief: Model | Process) -> "FunctionSpace":
        """Return the view of a belief, and warn or raise if a float64 process is about to be rounded to float32."""
        if isinstance(belief, Model):
            return cls(belief)
        check_precision(belief)
        return cls(belief.model, replace(belief, model=None))

    @property
    def _models(self) -> tuple[Model, ...]:
        """Return the one Model, from which `KeepsPrecision` learns whether the view needs float64."""
        return (self.model,)

    @property
    def belief(self) -> Model | Process:
        """Return the Model, or the Process with its model put back."""
        return self.model if self.process is None else replace(self.process, model=self.model)

    @property
    def n_slots(self) -> int:
        """Return the number of slots, used or not."""
        return 0 if self.process is None else self.process._slots.count

    @property
    def n_rows(self) -> int:
        """Return the number of slots up to the last that is used. Inside a program every slot counts as used."""
        return 0 if self.process is None else self.process._n_rows

    @property
    def added_mean(self) -> Expansion | None:
        """Return the part of the mean that comes from more labels than the Cholesky factor holds, or None."""
        return None if self.process is None else self.process._added_mean

    @property
    def n_outputs(self) -> int:
        """Return the number of columns of labels, which is 1 for a Model."""
        return 1 if self.process is None or self.process._dual.ndim == 1 else self.process._dual.shape[1]

    @property
    def has_output_axis(self) -> bool:
        """Say whether the labels were (n, t), even with t = 1."""
        return self.process is not None and self.process._dual.ndim > 1

    def output(self, position: int) -> Self:
        """Return the view of one column of the labels. It shares the Cholesky factor."""
        process = self.process
        if process is None or process._dual.ndim == 1:
            return self
        observed = process._observed._replace(residuals=process._observed.residuals[:, position])
        added_mean = self.added_mean
        if added_mean is not None:
            added_mean = added_mean._replace(dual=added_mean.dual[:, position])
        process = replace(process, _observed=observed, _dual=process._dual[:, position], _added_mean=added_mean)
        return replace(self, process=process)

    def dtype(self, *arrays: Array | jax.ShapeDtypeStruct) -> np.dtype:
        """Return the dtype to compute in: float64 if the model needs it, or else that of the labels and the arrays."""
        if self.model._needs_float64:
            return np.dtype(float)
        return working_dtype(None if self.process is None else self.process._dual, *arrays)

    def work(self, x: Array, passes: float = 1, picks: int = 0) -> float:
        """Estimate the operations in comparing x, `passes` times, with the slots, any added mean and `picks` rows."""
        n_columns = self.n_slots + picks + (0 if self.added_mean is None else len(self.added_mean.x))
        if n_columns == 0:  # A model with no rows yet compares these rows with each other.
            n_columns = len(x)
        return kernel_work(passes * len(x) * n_columns)

    def check_label_count(self, count: int) -> None:
        """Raise if this many labelled rows are too many to factor."""
        check_row_count(count)

    def n_parts(self, n_rows: int, most_rows: int) -> int:
        """Return how many parts of at most `most_rows` rows are needed to hold `n_rows`."""
        return -(-n_rows // most_rows)  # This rounds up.

    def predictor(self, x: Array | jax.ShapeDtypeStruct, dtype: np.dtype | None = None) -> KernelPredictor:
        """Return a predictor for inputs like x. By default it computes in the dtype that x and the labels set."""
        if dtype is None:
            dtype = self.dtype(x)
        predictor = KernelPredictor.of_prior(self.model, dtype)
        process = self.process
        if process is None:
            return predictor
        observed, slots = process._observed, process._slots
        observed.check_columns(x)
        prior = predictor.kernel.prior
        rows = prior.embed(observed.x)
        if slots.is_fixed:
            # A process that began with no rows has zeros in its unused slots, where the kernel may be undefined.
            rows = jax.tree.map(lambda embedded: jnp.nan_to_num(embedded, posinf=0, neginf=0), rows)
        kernel = PosteriorKernel(
            prior,
            predictor.kernel.inverse_alpha,
            rows=rows,
            sqrt_precision=observed.sqrt_precision.astype(dtype),
            factor=process._factor.astype(dtype),
            # These two say how work on unused slots is skipped (see `Slots`). The kernel gains nothing from tiles if it
            # has only one, but the added mean below may have many.
            has_room=slots.has_room,
            is_tiled=slots.is_tiled and slots.count > TILE,
        )
        return replace(
            predictor,
            kernel=kernel,
            dual=process._dual.astype(dtype),
            added_mean=None if self.added_mean is None else embed_expansion(prior, self.added_mean),
            status=predictor.status.flag(~jnp.asarray(process.ok), Fault.FAILED_BELIEF),
            is_tiled=slots.is_tiled,
        )

    def draws(self, key: Array, n_draws: int, x: Array, dtype: np.dtype) -> tuple[Draws, Status]:
        """Draw functions of inputs like x, by pathwise conditioning. The values of x play no part."""
        predictor = self.predictor(x, dtype)
        return self.draws_given(key, n_draws, predictor, predictor.kernel, later_rows=x[:0]), predictor.status

    def draws_given(
        self, key: Array, n_draws: int, predictor: KernelPredictor, kernel: PosteriorKernel, later_rows: Array
    ) -> Draws:
        """Draw functions with the predictor's mean, and the covariance of a `kernel` that has also seen `later_rows`.

        Those rows, of which there may be none, are in the kernel's first slots after the labelled rows.
        """
        later_rows = self.model.kernel.cast_inputs(later_rows, kernel.prior.dtype)
        if self.process is None:
            # A prior's draws must not depend on any rows, so their random features' phases are measured from zero.
            origin = jnp.zeros((1, *later_rows.shape[1:]), later_rows.dtype)
            return draw_paths(key, n_draws, predictor, kernel, later_rows, origin)
        labelled = self.process._observed
        x = resized(labelled.x.astype(jnp.result_type(labelled.x, later_rows)), len(kernel))
        if len(later_rows):
            x = write_rows(x, later_rows.astype(x.dtype), count_used(labelled.sqrt_precision))
        return draw_paths(key, n_draws, predictor, kernel, x, origin=labelled.x[:1])

    def observations(self, data: LabelledRows) -> tuple[Observations, KernelPredictor]:
        """Return labelled rows as a process holds them, and a predictor whose status flags any invalid row.

        This runs inside a program. A row of weight 0 may hold anything, so it gets the inputs of a row that is used.
        """
        if self.process is not None:
            data.check_outputs(self.process._dual.shape[1:])
        dtype = self.dtype(data.x, data.y)
        predictor = self.predictor(data.x, dtype)
        prior = predictor.kernel.prior
        # Only the labels and the rows' weights are wanted, so the identity serves as the feature map.
        _, y, weight = load_chunk(lambda x: x, data, fresh=None, dtype=dtype)
        is_used = weight != 0
        x = replace_unsound_rows(self.model.kernel.cast_inputs(data.x, dtype), is_used)
        rows, nan_if_bad = predictor.embed(x)
        residuals = y - predictor.constant_mean
        if predictor.mean_function is not None:
            residuals -= jnp.where(is_used, predictor.mean_function_at(x), 0)[:, None]
        if predictor.added_mean is not None:
            residuals -= evaluate_expansion(prior, rows, predictor.added_mean).reshape(y.shape)
        # This sum is finite only where the label, the inputs and the kernel's variance all are.
        must_be_finite = residuals + (nan_if_bad + prior.variances(rows))[:, None]
        status = predictor.status.flag_row(
            first_flagged(is_used & mark_unusable_rows(must_be_finite, weight)), Fault.DATA_ROW
        )
        row_noise = predictor.noise / jnp.where(is_used, weight, 1)
        sqrt_precision = jnp.where(is_used, predictor.kernel.sqrt_precision_for(row_noise), 0)
        return Observations(x, data.like_y(residuals), sqrt_precision), replace(predictor, status=status)

    def compute_observations(self, data: LabelledRows, work: float) -> tuple[Observations, Status]:
        """Run `observations` as a program, on the rows of all the devices."""
        return run_program(_observations, (self,), (data,), work=work)

    def log_evidence(self, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        """Return the log marginal likelihood of the labels given the belief (Rasmussen and Williams, eq. 2.30)."""
        data = all_gather(data, axes)
        check_row_count(len(data.x))
        (x, residuals, sqrt_precision), predictor = self.observations(data)
        kernel = predictor.kernel
        rows, _ = predictor.embed(x)
        errors = (residuals.T - dot(kernel.prior_with_slots(rows), predictor.dual).T).T
        value, status = kernel.log_density(rows, sqrt_precision, errors.reshape(len(x), data.n_outputs))
        total_weight, log_noise_scales = count_observations(data, sqrt_precision.dtype, axes=())
        value -= data.n_outputs * (total_weight * jnp.log(2 * jnp.pi * predictor.noise) + log_noise_scales) / 2
        return value, predictor.status.then(status).flag(~jnp.isfinite(value), Fault.OVERFLOW)

    def conditioned(self, data: LabelledRows, capacity: int | None = None) -> tuple[Process, Status]:
        """Condition on these rows. The slots grow to fit them, unless a capacity is given now or was given earlier."""
        if capacity is None and self.process is not None and self.process._slots.is_fixed:
            capacity = self.n_slots
        if capacity is None:
            return self._grown(data)
        check_row_count(capacity)
        return self._conditioned_in(Slots(capacity, is_fixed=True), data)

    def _grown(self, data: LabelledRows) -> tuple[Process, Status]:
        """Condition on these rows, in as many slots as they and the old rows need."""
        n_rows = self.n_rows + len(data.x)
        check_row_count(n_rows)
        # Inside a caller's program, padding would save no compiling. Even no rows take a slot.
        n_slots = self.n_rows + max(len(data.x), 1) if is_staging() else padded_size(n_rows)
        return self._conditioned_in(Slots(n_slots), data)

    def _conditioned_in(self, slots: Slots, data: LabelledRows) -> tuple[Process, Status]:
        """Condition on these rows, and return a process with these slots."""
        check_row_count(len(data.x))
        if len(data.x) == 0:
            data = _one_padded_row(data)
        elif len(data.x) > 1:
            data = pad_labelled_rows(data, self)
        new, status = self.compute_observations(data, work=self.work(data.x))
        return self._extended(new, status, slots)

    def _extended(self, new: Observations, status: Status, slots: Slots) -> tuple[Process, Status]:
        """Run the program that adds these observations to the process, and add any fault to their status."""
        # Comparing the new rows with each other costs about as much as picking them all.
        work = self.work(new.x, picks=len(new.x))
        # With a fixed number of slots, the program finds the first free one, which may differ from call to call.
        start = None if slots.is_fixed else np.int32(self.n_rows)
        arrays, status = run_program(_extend, (self, new, start, status), (), slots=slots, work=work)
        process = Process(self.model, arrays.ok, arrays.observed, arrays.factor, arrays.dual, self.added_mean, slots)
        return process, status

    def restore_process(
        self, observed: Observations, added_mean: Expansion | None, ok: bool, capacity: int | None
    ) -> Process:
        """Rebuild a saved process from its fields, by factoring again. The view must be of its Model."""
        check_row_count(len(observed.x))
        if len(observed.x) == 0:  # A process needs a slot, so it gets one row of padding.
            observed = jax.tree.map(lambda rows: np.zeros((1, *rows.shape[1:]), rows.dtype), observed)
        new = Observations(
            padded(observed.x), padded(observed.residuals, filler=0), padded(observed.sqrt_precision, filler=0)
        )
        status = run_program(_status_of_saved, (ok, new.sqrt_precision), (), work=0)
        slots = Slots(padded_size(len(observed.x))) if capacity is None else Slots(capacity, is_fixed=True)
        check_row_count(slots.count)
        process, status = self._extended(new, status, slots)
        if ok:
            status.report(warn_of_rounding=False)
        return replace(process, _added_mean=added_mean)

    def with_rows(self, new: Observations, start: Array, slots: Slots) -> tuple[Process, Status]:
        """Return the process resized to `slots`, with the new rows from slot `start` on. This runs inside a program."""
        predictor = self.predictor(new.x, new.sqrt_precision.dtype)
        kernel = replace(predictor.kernel, has_room=slots.has_room, is_tiled=False)
        rows, _ = predictor.embed(new.x)
        if self.process is None:
            observed = new
        else:
            # Padding, or a row for which there is no room, may reach past the final slots until it is cut off below.
            n_needed = self.n_slots + len(new.x) if len(new.x) > 1 or slots.is_fixed else self.n_slots
            size = max(slots.count, n_needed)
            kernel = kernel.resized(size)

            def write(held: Array, added: Array) -> Array:
                return write_rows(held.astype(jnp.result_type(held, added)), added, start)

            observed = jax.tree.map(write, _resize_observations(self.process._observed, size), new)
        kernel, status = kernel.extended(rows, new.sqrt_precision, start)
        if slots.is_fixed:
            status = status.flag(count_used(kernel.sqrt_precision) > slots.count, Fault.CAPACITY, slots.count)
        kernel = kernel.resized(slots.count)
        observed = _resize_observations(observed, slots.count)
        dual = kernel.dual_weights(observed.residuals)
        return Process(self.model, status.ok, observed, kernel.factor, dual, self.added_mean, slots), status

    def with_predicted_labels(self, x: Array, precisions: Array, slots: Slots) -> tuple[Process, Status]:
        """Condition on these n rows, with their predicted means as labels and with these noise precisions, (n,).

        That lowers the variances and leaves the mean as it is. This runs inside a program.
        """
        predictor = self.predictor(x, precisions.dtype)
        kernel = predictor.kernel
        rows, _ = predictor.embed(x)
        residuals = dot(kernel.prior_with_slots(rows), predictor.dual)
        inputs = self.model.kernel.cast_inputs(x, precisions.dtype)
        new = Observations(inputs, residuals, jnp.sqrt(kernel.inverse_alpha * precisions))
        return self.with_rows(new, count_used(kernel.sqrt_precision), slots)

    def leave_one_out(self, data: LabelledRows) -> tuple[Prediction, Status]:
        """Predict each of these rows from the belief and all the others, by conditioning on them all once."""
        process, status = self._grown(data)
        status.report(warn_of_rounding=False)
        left_out, later_status = FunctionSpace.of(process)._compute_left_out_errors(self.n_rows, len(data.x))
        return run_program(_left_out_prediction, (data.y, left_out, status.then(later_status)), (), work=0)

    def _compute_left_out_errors(self, start: int, count: int) -> tuple["_LeftOutErrors", Status]:
        """Return the leave-one-out errors of the last `count` labels, which are in the slots from `start` on."""
        size = count if is_staging() else min(padded_size(count), self.n_slots)
        work = min(size**3, MODERATE_WORK)
        left_out, status = run_program(_left_out_errors, (self, np.int32(start)), (), size=size, work=work)
        return first_rows(left_out, count), status

    def to_weights(self, centers: Array) -> Model | Posterior:
        """Convert the belief to one with a basis, with features at any labelled rows and at these validated centres."""
        belief = self.belief
        if isinstance(belief, Model):
            return prior_over_weights(belief, centers)
        return process_over_weights(belief, centers)


class _ProcessArrays(NamedTuple):
    """The fields of a Process that conditioning changes."""

    ok: Array
    observed: Observations
    factor: Array
    dual: Array


class _LeftOutErrors(NamedTuple):
    """The leave-one-out error of each label, the variance of that error, and the variance of its noise."""

    errors: Array
    variances: Array
    noise: Array


def _one_padded_row(like: LabelledRows) -> LabelledRows:
    """Return one row of weight 0, with the shapes and types of these rows."""
    x, y = (as_leaf(np.zeros((1, *array.shape[1:])), array.dtype) for array in (like.x, like.y))
    return LabelledRows(x, y, weight=as_leaf([0], np.uint8))


def _resize_observations(observed: Observations, size: int) -> Observations:
    """Cut or pad the observations to this many slots. Padding repeats the last inputs, and is otherwise 0."""
    return Observations(
        resized(observed.x, size),
        resized(observed.residuals, size, pad_with_zeros=True),
        resized(observed.sqrt_precision, size, pad_with_zeros=True),
    )


def _status_of_saved(ok: Array, like: Array) -> Status:
    """Return a status in the type of `like`, which has a fault unless the saved process was `ok`."""
    return Status.clean(like.dtype).flag(~ok, Fault.FAILED_BELIEF)


def _observations(view: FunctionSpace, data: LabelledRows, *, axes: Axes) -> tuple[Observations, Status]:
    """Gather the rows that the mesh `axes` split among devices, and return them as a process holds them."""
    observed, predictor = view.observations(all_gather(data, axes))
    return observed, predictor.status


def _extend(
    view: FunctionSpace, new: Observations, start: Array | None, status: Status, *, slots: Slots
) -> tuple[_ProcessArrays, Status]:
    """Return the arrays of the process with the new rows. After a fault, its dual weights are NaN.

    The rows go in the slots from `start` on, or if that is None, after the last slot that is used.
    """
    if start is None:
        start = jnp.int32(0) if view.process is None else count_used(view.process._observed.sqrt_precision)
    process, later_status = view.with_rows(new, start, slots)
    status = status.then(later_status).flag(~jnp.isfinite(process._dual).all(), Fault.OVERFLOW)
    return _ProcessArrays(status.ok, process._observed, process._factor, status.poison(process._dual)), status


def _left_out_errors(view: FunctionSpace, start: Array, *, size: int) -> tuple[_LeftOutErrors, Status]:
    """Return the leave-one-out errors in `size` slots from `start` on (Rasmussen and Williams, 2006, eq. 5.12).

    That range must include the last used slot. The results for later slots are padding.
    """
    predictor = view.predictor(cast(Process, view.process)._observed.x)
    kernel = predictor.kernel
    # The padded range may run past the end, so the corner of the factor that is inverted may have to start earlier.
    corner_start = jnp.minimum(start, len(kernel) - size)
    positions = jnp.minimum(start + jnp.arange(size), len(kernel) - 1)
    # A noise share is a label's noise variance divided by the variance of its leave-one-out error.
    noise_shares = kernel.noise_shares(corner_start, size)[positions - corner_start]
    noise = kernel.inverse_alpha / jnp.square(kernel.sqrt_precision[positions])
    errors = (predictor.dual[positions].T * (noise / kernel.inverse_alpha / noise_shares)).T
    return _LeftOutErrors(errors, noise / noise_shares, noise), predictor.status


def _left_out_prediction(y: Array, left_out: _LeftOutErrors, status: Status) -> tuple[Prediction, Status]:
    """Return the prediction of each label from all the others, given the labels and their leave-one-out errors."""
    errors, variances, noise = left_out
    per_row = (-1, *[1] * (y.ndim - 1))
    mean = y.astype(errors.dtype) - errors
    return status.poison(prediction_of(mean, jnp.maximum(variances - noise, 0), noise.reshape(per_row))), status

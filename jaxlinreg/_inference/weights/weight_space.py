"""The weight-space view: how a basis's Model and its Posterior answer the questions of `State`."""

from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.chunks import first_bad_row, map_rows
from ..._arrays.inputs import LabelledRows, is_traced, padded_size, warn_if_cut, working_dtype
from ..._arrays.padding import padded_data
from ..._linalg.algebra import dot, epsilon
from ..._linalg.root import MANY_FEATURES, Root
from ..._runtime.devices import Axes, is_sharded, max_over_devices, run_program
from ..._runtime.pytree import build_unchecked, pytree, replace, static
from ..._runtime.status import Fault, Status
from ...basis._core import Basis, count_features, features, prepare_basis
from ..model import Model
from ..precision import KeepsPrecision
from ..view import Prediction, prediction_of
from .distribution import WeightDistribution, check_width, per_feature, prior_weights, settings_status, work_of
from .observations import left_out_variance
from .posterior import LowRankRows, Posterior, low_rank_posterior, low_rank_rows_of
from .updates import evidence_and_count, thinly_updated, updated


@pytree
class WeightPredictor:
    basis: Basis
    mean: Array
    root: Root
    noise: Array
    status: Status

    least_rows = 0

    @property
    def row_size(self) -> int:
        return len(self.mean)

    def for_rows(self, count: int) -> Self:
        return self

    def means(self, x: Array) -> Array:
        return dot(features(self.basis, x, self.mean.dtype), self.mean)

    def moments(self, x: Array) -> tuple[Array, Array]:
        phi = features(self.basis, x, self.mean.dtype)
        return dot(phi, self.mean), self.root.variances(phi)

    def prediction(self, mean: Array, variance: Array) -> Prediction:
        return prediction_of(mean, variance, self.noise)

    def covariance(self, x: Array) -> tuple[Array, Array]:
        whitened = self.root.whiten(features(self.basis, x, self.mean.dtype))
        return dot(whitened, whitened.T), jnp.zeros(len(x), self.mean.dtype)


@pytree
class WeightSpace(KeepsPrecision):
    """A posterior has a `mean`, and either a `factor` or α and `rows`, of which the first `used` are not zero.

    `diagonal` says that the precision is diag(α) + rowsᵀrows, with no flat direction that rows could repair.
    """

    model: Model
    diagonal: bool = static()
    mean: Array | None = None
    ok: Array | None = None
    factor: Array | None = None
    remainder: Array | None = None
    rows: tuple[Array, Array] | None = None
    used: int | None = None

    @classmethod
    def of(cls, belief: Model | Posterior) -> "WeightSpace":
        if isinstance(belief, Model):
            proper = belief.alpha.ndim == 0 if is_traced(belief.alpha) else bool((np.asarray(belief.alpha) > 0).all())
            return cls(belief, proper and belief.prior is None)
        if not belief.model._result_dtype:
            warn_if_cut(belief.mean)
        if (observed := low_rank_rows_of(belief)) is not None:
            return cls(belief.model, True, belief.mean, belief.ok, rows=observed[:2], used=observed.used)
        return cls(belief.model, False, belief.mean, belief.ok, belief.factor, belief._remainder)

    @property
    def basis(self) -> Basis:
        return self.model.basis

    @property
    def belief(self) -> Model | Posterior:
        if self.mean is None or self.ok is None:
            return self.model
        if self.rows is not None:
            used = len(self.rows[1]) if is_traced(self.used) else int(self.used or 0)
            return low_rank_posterior(self.model, self.mean, LowRankRows(*self.rows, used), self.ok)
        parts = {"mean": self.mean, "factor": self.factor, "ok": self.ok, "_remainder": self.remainder}
        return build_unchecked(Posterior, model=self.model, **parts)

    @property
    def n_outputs(self) -> int:
        return 1 if self.mean is None or self.mean.ndim == 1 else self.mean.shape[1]

    def output(self, position: int) -> Self:
        if self.mean is None or self.mean.ndim == 1:
            return self
        mean, remainder = jax.tree.map(lambda columns: columns[:, position], (self.mean, self.remainder))
        return replace(self, mean=mean, remainder=remainder)

    def dtype(self, *arrays: Array | jax.ShapeDtypeStruct) -> np.dtype:
        return np.dtype(float) if self.model._result_dtype else working_dtype(self.factor, *(self.rows or ()), *arrays)

    def work(self, x: Array, passes: float = 1, picks: int = 0) -> float:
        return work_of(self.basis, x, passes, picks)

    def check_label_count(self, count: int) -> None:
        """Accept any number of labelled rows, since they are summed a chunk at a time."""

    def n_parts(self, n_rows: int, most_rows: int) -> int:
        """Return 1, since the matrix that is factored has a row for each feature, and not for each label."""
        return 1

    def weights(self, x: Array | jax.ShapeDtypeStruct, dtype: np.dtype) -> WeightDistribution:
        """Those that inputs like x need."""
        m = count_features(self.basis, x, dtype)
        if self.mean is not None:
            check_width(m, len(self.mean), x.shape[1])
        return replace(self, model=per_feature(self.model, x, dtype)).sized(m, dtype)

    def sized(self, m: int, dtype: np.dtype) -> WeightDistribution:
        """`weights`, where their number is known."""
        if self.mean is None:
            return prior_weights(self.model, m, dtype, self.diagonal)
        mean = self.mean.astype(dtype)
        beta = self.model.beta.astype(dtype)
        status = settings_status(self.model.alpha, beta).flag(~jnp.asarray(self.ok), Fault.FAILED_BELIEF)
        if self.rows is not None:
            return WeightDistribution(mean, self.rows[0].astype(dtype), None, beta, status, self.rows[1].astype(dtype))
        return WeightDistribution(mean, jnp.zeros(m, dtype), jnp.asarray(self.factor, dtype), beta, status)

    def prior_for(self, data: LabelledRows) -> WeightDistribution:
        if self.mean is not None:
            data.check_outputs(self.mean.shape[1:])
        return self.weights(data.x, self.dtype(data.x, data.y))

    def predictor(self, x: Array) -> WeightPredictor:
        weights = self.weights(x, self.dtype(x))
        root, status = weights.covariance_root()
        return WeightPredictor(
            prepare_basis(self.basis, weights.mean.dtype), weights.mean, root, 1 / weights.beta, status
        )

    def log_evidence(self, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        value, _, status = evidence_and_count(self.model, self.prior_for(data), data, axes)
        return value, status

    def conditioned(self, data: LabelledRows) -> tuple[Posterior, Status]:
        total = int(self.used or 0) + len(data.x)
        data = data if len(data.x) == 1 else padded_data(data, self)
        # A weight's square root has no derivative at zero.
        if self.diagonal and not is_traced(data.weight) and not is_sharded(data):
            m = count_features(self.basis, data.x, self.dtype(data.x, data.y))
            if m >= MANY_FEATURES and total <= m // 2:
                (mean, alpha, rows, ok), status = run_program(
                    _thinly_updated, (self,), (data,), capacity=padded_size(total), work=4 * m * total**2
                )
                return low_rank_posterior(self.model, mean, LowRankRows(alpha, rows, total), ok), status
        (mean, remainder, factor, ok), status = run_program(_updated, (self,), (data,), work=self.work(data.x, 2))
        return build_unchecked(
            Posterior, model=self.model, mean=mean, factor=factor, ok=ok, _remainder=remainder
        ), status

    def left_out(self, data: LabelledRows) -> tuple[Prediction, Status]:
        posterior, status = self.conditioned(data)
        status.report(quiet=True)
        return run_program(_left_out, (WeightSpace.of(posterior),), (data,), per_row=True, work=self.work(data.x))


def _updated(state: WeightSpace, data: LabelledRows, *, axes: Axes) -> tuple[tuple[Array, ...], Status]:
    return updated(state.model, state.prior_for(data), state.remainder, data, axes)


def _thinly_updated(state: WeightSpace, data: LabelledRows, *, capacity: int) -> tuple[tuple[Array, ...], Status]:
    return thinly_updated(
        state.model, state.prior_for(data), cast(Array, 0 if state.used is None else state.used), data, capacity
    )


def _left_out(state: WeightSpace, data: LabelledRows, *, axes: Axes) -> tuple[Prediction, Status]:
    predictor = state.predictor(data.x)
    dtype = predictor.mean.dtype
    mean, variance = map_rows(predictor.moments, data.x, row_size=predictor.row_size)
    noise = jnp.full(len(mean), predictor.noise) * (1 if data.scale is None else data.scale.astype(dtype))
    left_out = left_out_variance(state.model, predictor.basis, data.x, dtype)
    unlearnt = 0 if left_out is None else left_out
    learnt = variance - unlearnt
    spare = 1 - learnt / (noise + unlearnt)  # one less the row's leverage
    status = predictor.status.flag_row(first_bad_row(spare < 16 * epsilon(spare), axes), Fault.LONE_ROW)
    status = status.with_condition(max_over_devices(1 / spare.min(initial=1), axes))
    y = data.y.astype(dtype)
    per_row = (-1, *[1] * (y.ndim - 1))
    prediction = prediction_of(
        y - (y - mean) / spare.reshape(per_row), learnt / spare + unlearnt, noise.reshape(per_row)
    )
    return status.poison(prediction), status

"""Conditions a process from the host, for the recipes, whose number of labels changes in every round.

One small program makes the kernel's matrix a tile at a time, and LAPACK factors it. So nothing is compiled for the
linear algebra, and nothing again as the labels grow. The rows must have been checked.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import numpy as np
import scipy.linalg
from jax import Array

from ..._arrays.inputs import padded_size
from ..._arrays.padding import pad_or_cut
from ..._linalg.tiles import TILE
from ..._runtime.devices import MODERATE_WORK, run_program
from ..._runtime.pytree import replace
from ..._runtime.status import Fault, Status
from ..._runtime.types import as_leaf
from ...kernels._core import Kernel, PreparedKernel
from ..model import Model
from .posterior_kernel import rounding_of
from .process import Expansion, Observations, Process, Slots, check_row_count, with_mean


def _tile(kernel: Kernel, a: Array, b: Array) -> tuple[Array, Array]:
    prepared = PreparedKernel.of(kernel, a.dtype)
    rows = prepared.embed(a)
    return prepared.between(rows, prepared.embed(b)), prepared.variances(rows)


def _tiles(
    kernel: Kernel, a: np.ndarray, b: np.ndarray, n_slots: int
) -> Iterator[tuple[slice, slice, np.ndarray, np.ndarray]]:
    """Yields each tile's rows and columns, the kernel there, and those rows' variances. If b is a, half are skipped."""
    size = n_slots if n_slots == padded_size(1) else TILE

    def pieces(x: np.ndarray) -> list[tuple[slice, Array]]:
        parts = [slice(start, min(start + size, len(x))) for start in range(0, len(x), size)]
        return [(part, jax.device_put(pad_or_cut(x[part], size))) for part in parts]

    pairs = itertools.combinations_with_replacement(pieces(a), 2) if b is a else itertools.product(pieces(a), pieces(b))
    work = MODERATE_WORK if size == TILE else 0
    for (rows, left), (columns, right) in pairs:
        tile, variances = map(np.asarray, run_program(_tile, (kernel, left, right), (), work=work))
        n_rows = rows.stop - rows.start
        yield rows, columns, tile[:n_rows, : columns.stop - columns.start], variances[:n_rows]


@dataclasses.dataclass(frozen=True)
class HostFactor:
    """The parts of a model's `Observations`, the upper Cholesky factor of I + sKs, and the mean's dual weights."""

    model: Model
    x: np.ndarray
    residuals: np.ndarray
    sqrt_precision: np.ndarray
    factor: np.ndarray
    dual: np.ndarray

    @classmethod
    def of(cls, model: Model, x: np.ndarray, y: np.ndarray, noise_scale: np.ndarray, room: int = 0) -> "HostFactor":
        """Row i has the noise variance noise_scale[i] / β. One program serves any number of rows up to `room`."""
        dtype = model.beta.dtype
        # These round as those of `condition` do, so that `refuse_seen_rows` knows the labels again.
        residuals = y.astype(dtype) - _level(model).astype(dtype)
        return cls._of(model, x.astype(dtype), residuals, _sqrt_precision(model, noise_scale), room)

    @classmethod
    def _of(
        cls, model: Model, x: np.ndarray, residuals: np.ndarray, sqrt_precision: np.ndarray, room: int
    ) -> "HostFactor":
        check_row_count(len(x))
        dtype = model.beta.dtype
        # Only the upper triangle is filled. Transposed, it is the lower one in LAPACK's order.
        matrix = np.zeros((len(x), len(x)), dtype)
        for rows, columns, tile, variances in _tiles(model.kernel, x, x, max(padded_size(len(x)), room)):
            np.multiply(tile, sqrt_precision[rows, None] * sqrt_precision[columns], out=matrix[rows, columns])
            if rows == columns:
                matrix[rows, rows] = np.triu(matrix[rows, rows])
                np.fill_diagonal(matrix[rows, rows], 1 + variances * np.square(sqrt_precision[rows]))
        diagonal = matrix.diagonal().copy()
        if not (is_finite := np.isfinite(diagonal)).all():
            Status.clean(dtype).flag(True, Fault.DATA_ROW, is_finite.argmin()).report()
        lower, failure = scipy.linalg.get_lapack_funcs("potrf", dtype=dtype)(
            matrix.T, lower=True, clean=False, overwrite_a=True
        )
        # A pivot's square is 1 plus a row's variance over its noise, so a sound kernel leaves none below 1.
        if failure or not (np.square(lower.diagonal()) >= 1 - rounding_of(diagonal)).all():
            Status.clean(dtype).flag(True, Fault.INDEFINITE).report()
        solved = scipy.linalg.cho_solve((lower, True), (residuals.T * sqrt_precision).T, check_finite=False)
        return cls(model, x, residuals, sqrt_precision, lower.T, (solved.T * sqrt_precision).T)

    def left_out_errors(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the last labels' errors given all the others, and those errors' variances.

        These are eq. 5.12 of Rasmussen and Williams (2006). For the last rows, only a corner of the factor counts.
        """
        corner = self.factor[-count:, -count:]
        inverse = scipy.linalg.get_lapack_funcs("trtri", dtype=corner.dtype)(corner.T, lower=True)[0]
        precisions = np.square(inverse).sum(0, dtype=float) * np.square(self.sqrt_precision[-count:], dtype=float)
        return (self.dual[-count:].T / precisions).T, 1 / (float(self.model.alpha) * precisions)

    def process(self, room: int = 0, n_covariance: int | None = None) -> Process:
        """Returns the Process, with room for that many rows. Its covariance may rest on only the first of them."""
        n_slots = max(padded_size(len(self.dual)), room)
        count = min(n_slots, n_covariance or n_slots)
        used = min(count, len(self.dual))
        factor = _aligned_identity(count, self.factor.dtype)
        factor[:used, :used] = self.factor[:used, :used]
        x = pad_or_cut(self.x, count)
        residuals, sqrt_precision, dual = (
            pad_or_cut(rows, count, "constant") for rows in (self.residuals, self.sqrt_precision, self.dual)
        )
        observed = Observations(as_leaf(x), as_leaf(residuals), as_leaf(sqrt_precision))
        slots = Slots(count, is_tiled=n_slots == room and count % TILE == 0)
        process = Process(self.model, as_leaf(True), observed, as_leaf(factor), as_leaf(dual), None, slots)
        process = replace(jax.device_put(replace(process, model=None)), model=self.model)
        if count == n_slots:
            return process
        mean = Expansion(as_leaf(pad_or_cut(self.x, n_slots)), as_leaf(pad_or_cut(self.dual, n_slots, "constant")))
        return with_mean(process, mean)


def _aligned_identity(size: int, dtype: np.dtype) -> np.ndarray:
    """On a CPU, JAX takes an array with no copy if it starts at a multiple of 64 bytes."""
    memory = np.zeros(size * size + 64, dtype)
    start = -memory.ctypes.data % 64 // dtype.itemsize
    matrix = memory[start : start + size * size].reshape(size, size)
    np.fill_diagonal(matrix, 1)
    return matrix


def _level(model: Model) -> np.ndarray:
    return np.asarray(0 if model.prior_mean is None else model.prior_mean, float)


def _sqrt_precision(model: Model, noise_scale: np.ndarray) -> np.ndarray:
    return np.sqrt(float(model.beta) / float(model.alpha) / noise_scale).astype(model.beta.dtype)


def with_pending_rows(process: Process, x: np.ndarray) -> Process:
    """Returns the process as if these rows had got their predicted labels, which changes only its covariance."""
    model, x = process.model, x.astype(process._dual.dtype)
    observed = [np.asarray(part)[: process._n_rows] for part in process._observed]
    residuals = (means_on_host(replace(process, _trend=None), x) - _level(model)).astype(x.dtype)
    x, residuals, sqrt_precision = map(
        np.concatenate, zip(observed, (x, residuals, _sqrt_precision(model, np.ones(len(x)))), strict=True)
    )
    room = process._slots.count if process._slots.is_tiled else 0
    return replace(HostFactor._of(model, x, residuals, sqrt_precision, room).process(room), _trend=process._trend)


def _covariances(process: Process, x: np.ndarray, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel between some rows and centres, and the rows' variances."""
    x = x.astype(centers.dtype)
    matrix, variances = np.empty((len(x), len(centers)), x.dtype), np.empty(len(x), x.dtype)
    for rows, columns, tile, diagonal in _tiles(process.model.kernel, x, centers, process._slots.count):
        matrix[rows, columns], variances[rows] = tile, diagonal
    return matrix, variances


def means_on_host(process: Process, x: np.ndarray) -> np.ndarray:
    """Returns the means at a few rows, as `predict_mean` does, by the program that made the process."""
    means = np.zeros((len(x), *process._dual.shape[1:])) + _level(process.model)
    for expansion in filter(None, (process._trend, (process._observed.x, process._dual))):
        centers, dual = map(np.asarray, expansion)
        is_used = dual.reshape(len(dual), -1).any(1)
        means += np.einsum("rc,c...->r...", _covariances(process, x, centers[is_used])[0], dual[is_used])
    return means


def variances_on_host(process: Process, x: np.ndarray) -> np.ndarray:
    """Returns the latent variances at a few rows, in the same way."""
    n = process._n_rows
    centers, _, sqrt_precision = (np.asarray(part)[:n] for part in process._observed)
    products, prior = _covariances(process, x, centers)
    factor = np.asarray(process._factor)[:n, :n]
    whitened = scipy.linalg.solve_triangular(factor.T, (products * sqrt_precision).T, lower=True, check_finite=False)
    return np.maximum(prior - np.square(whitened).sum(0), 0) / float(process.model.alpha)

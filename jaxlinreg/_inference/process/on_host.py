"""Condition a Gaussian process in NumPy (on the *host*), for `fit` and `suggest`, whose number of labels varies.

One small compiled function evaluates the kernel's matrix a square *tile* at a time, and LAPACK factors the matrix. So
nothing is compiled for the linear algebra, and that function is compiled for only two sizes of tile. The rows must have
been validated already.

As in `posterior_kernel.py`, what is factored is I + W½KW½, where K is the kernel's matrix and W½ holds the rows'
`sqrt_precision`. A *slot* is a place for one labelled row in a Process, which may be padding. α and β are the prior
precision and the noise precision, so the prior covariance is K/α. There are n rows, d inputs and t outputs.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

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
from ...basis._core import Basis, prepare_basis
from ...kernels._core import Kernel, PreparedKernel
from ..model import Model
from .kernel_predictor import evaluate_mean_function
from .parts import Expansion, Observations, Slots
from .posterior_kernel import rounding_allowance
from .process import Process, check_row_count, with_added_mean

# On a CPU, JAX takes an array with no copy if it starts at a multiple of this many bytes.
_ALIGNMENT = 64


class _KernelTile(NamedTuple):
    """A block of a kernel's matrix: where it lies, its values, and the prior variances of its rows."""

    rows: slice
    columns: slice
    values: np.ndarray
    row_variances: np.ndarray


def _evaluate_tile(kernel: Kernel, a: Array, b: Array) -> tuple[Array, Array]:
    """Return kernel(a, b) and the variances at a."""
    prepared = PreparedKernel.of(kernel, a.dtype)
    rows = prepared.embed(a)
    return prepared.between(rows, prepared.embed(b)), prepared.variances(rows)


def _kernel_tiles(kernel: Kernel, a: np.ndarray, b: np.ndarray, n_slots: int) -> Iterator[_KernelTile]:
    """Yield the tiles of kernel(a, b). If b is the same object as a, tiles below the diagonal are skipped.

    `n_slots` is the number of slots of the process that the tiles are for. Tiles have `TILE` rows, unless `n_slots` is
    the smallest padded size. They then have `n_slots` rows, and are compiled with no optimisation, which is quicker.
    """
    smallest_padded_size = padded_size(1)
    size = n_slots if n_slots == smallest_padded_size else TILE
    # `run_program` optimises by this estimate of the operations, and not at all for 0.
    work = MODERATE_WORK if size == TILE else 0

    def padded_pieces(x: np.ndarray) -> list[tuple[slice, Array]]:
        spans = [slice(start, min(start + size, len(x))) for start in range(0, len(x), size)]
        return [(span, jax.device_put(pad_or_cut(x[span], size))) for span in spans]

    pairs: Iterable[tuple[tuple[slice, Array], tuple[slice, Array]]]
    if b is a:
        pairs = itertools.combinations_with_replacement(padded_pieces(a), 2)
    else:
        pairs = itertools.product(padded_pieces(a), padded_pieces(b))
    for (rows, a_piece), (columns, b_piece) in pairs:
        values, variances = map(np.asarray, run_program(_evaluate_tile, (kernel, a_piece, b_piece), (), work=work))
        n_rows, n_columns = rows.stop - rows.start, columns.stop - columns.start
        yield _KernelTile(rows, columns, values[:n_rows, :n_columns], variances[:n_rows])


@dataclasses.dataclass(frozen=True)
class HostFactor:
    """A conditioned Gaussian process in NumPy's arrays, with no padding.

    Attributes:
        model: the model, before any label.
        x: the labelled inputs, (n, d).
        residuals: the labels less the prior's mean, (n,) or (n, t).
        sqrt_precision: √(β / (α noise_scale)) for each row, (n,).
        factor: the upper Cholesky factor of I + W½KW½, (n, n).
        dual: the dual weights, shaped like the residuals. The mean is the prior's plus kernel(·, x) · dual.
    """

    model: Model
    x: np.ndarray
    residuals: np.ndarray
    sqrt_precision: np.ndarray
    factor: np.ndarray
    dual: np.ndarray

    @classmethod
    def of(cls, model: Model, x: np.ndarray, y: np.ndarray, noise_scale: np.ndarray, room: int = 0) -> "HostFactor":
        """Condition the model on these rows, of which row i has the noise variance noise_scale[i] / β.

        `room` is the number of rows that the caller expects to reach. It only chooses the tile size, so that growing
        to that many rows compiles nothing more.
        """
        dtype = model.beta.dtype
        residuals = (y.astype(dtype).T - prior_means_on_host(model, x).astype(dtype)).T
        return cls.of_residuals(model, x.astype(dtype), residuals, _sqrt_precision(model, noise_scale), room)

    @classmethod
    def of_residuals(
        cls, model: Model, x: np.ndarray, residuals: np.ndarray, sqrt_precision: np.ndarray, room: int
    ) -> "HostFactor":
        """Condition the model on rows that are in the form of `Observations` already. `room` is as for `of`."""
        check_row_count(len(x))
        matrix = _upper_triangle(model, x, sqrt_precision, max(padded_size(len(x)), room))
        lower = _factor_in_place(matrix)
        solved = scipy.linalg.cho_solve((lower, True), (residuals.T * sqrt_precision).T, check_finite=False)
        return cls(model, x, residuals, sqrt_precision, lower.T, (solved.T * sqrt_precision).T)

    def left_out_errors(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the leave-one-out errors of the last `count` labels, and those errors' variances. `count` is positive.

        These are eq. 5.12 of Rasmussen and Williams (2006). For the last rows, only a corner of the factor is needed.
        """
        corner = self.factor[-count:, -count:]
        invert_triangle = scipy.linalg.get_lapack_funcs("trtri", dtype=corner.dtype)
        inverse, _ = invert_triangle(corner.T, lower=True)
        precisions = np.square(inverse).sum(0, dtype=float) * np.square(self.sqrt_precision[-count:], dtype=float)
        return (self.dual[-count:].T / precisions).T, 1 / (float(self.model.alpha) * precisions)

    def process(self, room: int = 0, n_covariance: int | None = None) -> Process:
        """Return the Process, padded for at least `room` rows.

        `n_covariance` limits the slots, so the covariance is conditioned on at most that many leading rows. The mean
        is still conditioned on all the rows. Where the limit applies, the mean is held apart from the slots, as the
        process's *added mean*, and the slots' own residuals and dual weights become zero.
        """
        n_padded = max(padded_size(len(self.dual)), room)
        n_slots = min(n_padded, n_covariance) if n_covariance else n_padded
        # Where `room` sets the size, many slots may be unused, and a tiled process skips their tiles.
        slots = Slots(n_slots, is_tiled=n_padded == room and n_slots % TILE == 0)
        process = self._in_slots(slots)
        if n_slots == n_padded:
            return process
        mean = Expansion(
            as_leaf(pad_or_cut(self.x, n_padded)), as_leaf(pad_or_cut(self.dual, n_padded, mode="constant"))
        )
        return with_added_mean(process, mean)

    def _in_slots(self, slots: Slots) -> Process:
        """Return a Process on the device, with each array cut or padded to these slots."""
        n_used = min(slots.count, len(self.dual))
        factor = _aligned_identity(slots.count, self.factor.dtype)
        factor[:n_used, :n_used] = self.factor[:n_used, :n_used]
        x = pad_or_cut(self.x, slots.count)
        residuals, sqrt_precision, dual = (
            pad_or_cut(rows, slots.count, mode="constant") for rows in (self.residuals, self.sqrt_precision, self.dual)
        )
        observed = Observations(as_leaf(x), as_leaf(residuals), as_leaf(sqrt_precision))
        process = Process(
            self.model,
            ok=as_leaf(True),
            _observed=observed,
            _factor=as_leaf(factor),
            _dual=as_leaf(dual),
            _added_mean=None,
            _slots=slots,
        )
        # The model stays the same object, and only the other fields are moved.
        return replace(jax.device_put(replace(process, model=None)), model=self.model)


def _upper_triangle(model: Model, x: np.ndarray, sqrt_precision: np.ndarray, n_slots: int) -> np.ndarray:
    """Return the upper triangle of I + W½KW½, with zeros below it."""
    matrix = np.zeros((len(x), len(x)), model.beta.dtype)
    for rows, columns, values, variances in _kernel_tiles(model.kernel, x, x, n_slots):
        np.multiply(values, sqrt_precision[rows, None] * sqrt_precision[columns], out=matrix[rows, columns])
        if rows == columns:
            matrix[rows, rows] = np.triu(matrix[rows, rows])
            np.fill_diagonal(matrix[rows, rows], 1 + variances * np.square(sqrt_precision[rows]))
    return matrix


def _factor_in_place(upper_triangle: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor, which overwrites the matrix. Raise for a bad row or an indefinite kernel."""
    dtype = upper_triangle.dtype
    diagonal = upper_triangle.diagonal().copy()
    is_finite = np.isfinite(diagonal)
    if not is_finite.all():
        Status.clean(dtype).flag(failed=True, fault=Fault.DATA_ROW, detail=is_finite.argmin()).report()
    # Transposed, the upper triangle is the lower one in LAPACK's order, so nothing is copied.
    potrf = scipy.linalg.get_lapack_funcs("potrf", dtype=dtype)
    lower, failure = potrf(upper_triangle.T, lower=True, clean=False, overwrite_a=True)
    # A pivot's square is 1 + a row's conditional variance / its noise variance, so it is at least 1 for a valid kernel.
    if failure or not (np.square(lower.diagonal()) >= 1 - rounding_allowance(diagonal)).all():
        Status.clean(dtype).flag(failed=True, fault=Fault.INDEFINITE).report()
    return lower


def _aligned_identity(size: int, dtype: np.dtype) -> np.ndarray:
    """Return an identity matrix that JAX on a CPU can take with no copy."""
    memory = np.zeros(size * size + _ALIGNMENT, dtype)
    # This is the number of elements from the start of the memory to the next aligned address.
    start = -memory.ctypes.data % _ALIGNMENT // dtype.itemsize
    matrix = memory[start : start + size * size].reshape(size, size)
    np.fill_diagonal(matrix, 1)
    return matrix


def prior_means_on_host(model: Model, x: np.ndarray) -> np.ndarray:
    """Return the prior's mean at each row, in float64, (n,). Raise if a mean function is not finite at one."""
    if model._mean_function is None:
        return np.full(len(x), 0.0 if model._constant_mean is None else float(model._constant_mean))
    dtype = model.beta.dtype
    rows = pad_or_cut(x.astype(dtype), padded_size(len(x)))
    padded_means = run_program(_evaluate_mean_function, (model._mean_function, rows), (), work=0)
    means = np.asarray(padded_means, float)[: len(x)]
    if not np.isfinite(means).all():
        raise ValueError(f"The function prior_mean is not finite at the inputs {x[np.isfinite(means).argmin()]}.")
    return means


def _evaluate_mean_function(function: Basis, x: Array) -> Array:
    """Return the values at x, (n,), of a prior's mean function, which is held as a basis of one feature."""
    return evaluate_mean_function(prepare_basis(function, x.dtype), x, x.dtype)


def _sqrt_precision(model: Model, noise_scale: np.ndarray) -> np.ndarray:
    """Return the diagonal of W½ for rows whose noise variances are noise_scale / β."""
    return np.sqrt(float(model.beta) / float(model.alpha) / noise_scale).astype(model.beta.dtype)


def with_pending_rows(process: Process, x: np.ndarray) -> Process:
    """Condition the process on these rows with their predicted means as labels, which changes only its covariance."""
    model, x = process.model, x.astype(process._dual.dtype)
    held = [np.asarray(array)[: process._n_rows] for array in process._observed]
    # A residual is the predicted mean less the prior's. Any added mean is in both, so it is left out of each.
    pending_residuals = (
        means_on_host(replace(process, _added_mean=None), x).T - prior_means_on_host(model, x)
    ).T.astype(x.dtype)
    pending = (x, pending_residuals, _sqrt_precision(model, np.ones(len(x))))
    all_x, residuals, sqrt_precision = map(np.concatenate, zip(held, pending, strict=True))
    room = process._slots.count if process._slots.is_tiled else 0
    factored = HostFactor.of_residuals(model, all_x, residuals, sqrt_precision, room)
    return replace(factored.process(room), _added_mean=process._added_mean)


def _kernel_matrix(process: Process, x: np.ndarray, labelled_x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return kernel(x, labelled_x), and the kernel's variances at x."""
    x = x.astype(labelled_x.dtype)
    matrix, variances = np.empty((len(x), len(labelled_x)), x.dtype), np.empty(len(x), x.dtype)
    for tile in _kernel_tiles(process.model.kernel, x, labelled_x, process._slots.count):
        matrix[tile.rows, tile.columns] = tile.values
        variances[tile.rows] = tile.row_variances
    return matrix, variances


def means_on_host(process: Process, x: np.ndarray) -> np.ndarray:
    """Return the means at a few rows, as `predict_mean` does, but reusing the compiled `_evaluate_tile`."""
    means = (np.zeros((*process._dual.shape[1:], len(x))) + prior_means_on_host(process.model, x)).T
    for expansion in (process._added_mean, Expansion(process._observed.x, process._dual)):
        if expansion is None:
            continue
        labelled_x, dual = map(np.asarray, expansion)
        is_used = dual.reshape(len(dual), -1).any(1)
        kernel_values, _ = _kernel_matrix(process, x, labelled_x[is_used])
        means += np.einsum("rc,c...->r...", kernel_values, dual[is_used])
    return means


def variances_on_host(process: Process, x: np.ndarray) -> np.ndarray:
    """Return the latent variances at a few rows, as `predict` does, but reusing the compiled `_evaluate_tile`."""
    # The prior variances come with the tiles, so there must be at least one slot. An unused one changes nothing.
    n = max(process._n_rows, 1)
    labelled_x, _, sqrt_precision = (np.asarray(array)[:n] for array in process._observed)
    kernel_values, prior_variances = _kernel_matrix(process, x, labelled_x)
    factor = np.asarray(process._factor)[:n, :n]
    whitened = scipy.linalg.solve_triangular(
        factor.T, (kernel_values * sqrt_precision).T, lower=True, check_finite=False
    )
    return np.maximum(prior_variances - np.square(whitened).sum(0), 0) / float(process.model.alpha)

"""The search for tuning's starting point, for a model that has a kernel. `starting.py` describes the interfaces.

For each point of a grid of widths (length scales) and variances, the eigenvalues of the kernel's matrix on a sample of
the rows give the best prior precision α and noise precision β. The descent then evaluates the marginal likelihood on
all the rows.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.inputs import LabelledRows
from ..._linalg.algebra import crossprod, epsilon, squared_norms
from ..._linalg.solve import count_observations
from ..._runtime.devices import MODERATE_WORK, Axes, all_gather
from ..._runtime.pytree import pytree, replace, static
from ..._runtime.status import Status
from ..model import Model
from ..precision import noise_over_rounding
from ..process.function_space import FunctionSpace
from .parameters import Tunable
from .spectrum import BestPrecisions, Spectrum
from .start_grid import build_grid, kernel_variance_paths
from .starting import SearchedStart, best_on_grid, flag_unusable_labels, starting_sample

# The floor on the noise allows for at least this many rows, since a model of a few labels will be given more.
_LEAST_ROWS = 64


class GivenStart(NamedTuple):
    """A `StartingPoint` that is the model as it was given, for when there is nothing to search over.

    No search has looked at the labels, so each evaluation checks them.
    """

    model: Model

    def rounding(self, model: Model) -> float:
        """Return 0, since the rounding error of the log marginal likelihood is not estimated."""
        return 0.0

    def log_evidence(self, model: Model, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        """Return the log marginal likelihood, with a fault if the labels are unusable."""
        value, status = FunctionSpace.of(model).log_evidence(data, axes)
        return value, flag_unusable_labels(status, lax.stop_gradient(data), axes)

    def penalty(self, model: Model) -> float:
        """Return 0, since neither precision is trained."""
        return 0.0


@pytree
class KernelStart:
    """A `StartingPoint` that the search has found.

    Attributes:
        model: the model to descend from.
        sample: some of the labelled rows, on which the rounding of the kernel's matrix is estimated.
        n_rows: the number of rows, with padding, or 0 if α and β are both fixed, which turns the penalty off.
    """

    model: Model
    sample: LabelledRows
    n_rows: int = static()

    def rounding(self, model: Model) -> Array | float:
        """Return the rounding error of the log marginal likelihood per label, with a safety factor of 4."""
        return 4 * self._rounding_over_noise(model) if self.n_rows else 0.0

    def log_evidence(self, model: Model, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        """Return the log marginal likelihood of labels that the search has already checked."""
        return FunctionSpace.of(model).log_evidence(data, axes)

    def penalty(self, model: Model) -> Array | float:
        """Return a penalty on a noise below the floor at which rounding is harmless, or 0 if `n_rows` is 0."""
        if self.n_rows == 0:
            return 0.0
        floor_over_noise = noise_over_rounding(max(self.n_rows, _LEAST_ROWS)) * self._rounding_over_noise(model)
        # The power makes it a barrier, which hardly moves an optimum whose noise is above the floor.
        # With an integer power, the compiler would raise each constant factor to it alone, and ε⁴ can underflow.
        return floor_over_noise**4.0 / 4

    def _rounding_over_noise(self, model: Model) -> Array:
        """Return the rounding error of a row's prior variance divided by its noise variance, on average."""
        (x, _, sqrt_precision), predictor = FunctionSpace.of(model).observations(self.sample)
        rows, _ = predictor.embed(x)
        signal_to_noise = predictor.kernel.prior.variances(rows) * jnp.square(sqrt_precision)
        return epsilon(signal_to_noise) * signal_to_noise.mean()


@dataclasses.dataclass(frozen=True)
class KernelStartFinder:
    """The `StartFinder` for a model that has a kernel. `trained` holds the paths of the parameters to tune."""

    model: Model
    trained: tuple[str, ...]

    # `run_program` optimises by the work that it is told of, and an unoptimised kernel is too slow for a descent.
    least_work = MODERATE_WORK
    # Its penalty holds the noise above a floor, which is far lower in float64.
    may_need_float64 = True

    def needs_search(self) -> bool:
        """Say whether α, β or a width is trained."""
        searched = {"alpha", "beta"} | Tunable(self.model).declared_paths("widths")
        return not searched.isdisjoint(self.trained)

    def search_suffices(self, data: LabelledRows) -> bool:
        """Return False, since the search may see only a sample of the rows."""
        return False

    def search(self, data: LabelledRows, keeps_width_ratios: bool, axes: Axes) -> SearchedStart:
        """Return the best point of the grid, judged on a sample of the rows."""
        model, trained = self.model, self.trained
        all_rows = all_gather(data, axes)
        sample = starting_sample(all_rows)
        observed, predictor = FunctionSpace.of(model).observations(all_rows)
        # A row of weight 0 may hold NaN, so `observed.x` has a valid row's inputs in its place.
        finite_sample = starting_sample(replace(all_rows, x=observed.x))
        dtype = observed.sqrt_precision.dtype
        grid = build_grid(model, trained, finite_sample, dtype, keeps_width_ratios, kernel_variance_paths(model))
        best = best_on_grid(model, grid, trained, functools.partial(_best_precisions, data=sample, trained=trained))
        n_rows = len(all_rows.x) if "alpha" in trained or "beta" in trained else 0
        status = flag_unusable_labels(predictor.status, data, axes)
        start = KernelStart(best.model, sample, n_rows)
        return SearchedStart(start, best.log_evidence, best.all_details[best.position], status)


def _best_precisions(model: Model, data: LabelledRows, trained: tuple[str, ...]) -> tuple[BestPrecisions, Array]:
    """Return the best α and β for these rows, and how many eigenvalues of the covariance then exceed the noise."""
    base_alpha = jnp.ones_like(model.alpha) if "alpha" in trained else model.alpha
    with_unit_noise = replace(model, alpha=base_alpha, beta=jnp.ones_like(model.beta))
    (x, residuals, sqrt_precision), predictor = FunctionSpace.of(with_unit_noise).observations(data)
    dtype = sqrt_precision.dtype
    rows, _ = predictor.embed(x)

    # Each row is scaled by √(sample weight / noise scale), so that all have the same noise. `sqrt_precision` also
    # holds 1 / √base_alpha, which belongs in the matrix but not in the labels, so it is taken out of those again.
    matrix = predictor.kernel.prior.matrix(rows) * sqrt_precision * sqrt_precision[:, None]
    labels = residuals.reshape(len(x), -1) * (sqrt_precision * jnp.sqrt(base_alpha).astype(dtype))[:, None]
    eigenvalues, eigenvectors = jnp.linalg.eigh(jnp.nan_to_num(matrix))
    label_squares = squared_norms(crossprod(eigenvectors, labels))
    greatest = jnp.where(eigenvalues[-1] > 0, eigenvalues[-1], 1)
    total_weight, _ = count_observations(data, dtype, axes=())
    label_spectrum = Spectrum(
        eigenvalues=eigenvalues.clip(0) / greatest,
        top_singular_value=jnp.sqrt(greatest),
        label_squares=label_squares,
        # The eigenvectors span all the labels, so only rounding is left over. It keeps the best noise above zero.
        other_squares=epsilon(label_squares) * jnp.where(label_squares.sum() > 0, label_squares.sum(), 1),
        n_rows=total_weight,
        n_outputs=data.n_outputs,
    )

    # A ridge α/β below 16 ε times the greatest eigenvalue would be lost in the eigenvalues' rounding.
    least_log_ridge = jnp.log(16 * jnp.asarray(epsilon(greatest), dtype))
    best = label_spectrum.best_precisions(model.beta.astype(dtype), least_log_ridge, trained)
    n_above_noise = (eigenvalues * best.beta > best.alpha).sum(dtype=dtype)
    if "alpha" not in trained:
        best = best._replace(alpha=base_alpha.astype(dtype))
    return best, n_above_noise

"""The search for the point that tuning starts from: its interface, and the steps that a basis and a kernel share.

The marginal likelihood is flat where the widths (length scales) or the precisions are far off, so a descent from there
would go nowhere. The search therefore tries a grid of widths (`start_grid.py`), each with its best prior precision α
and noise precision β (`spectrum.py`). `basis_start.py` and `kernel_start.py` implement the protocols here, one for each
kind of model. `trained` holds the paths of the parameters to tune, such as "kernel.width".
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.inputs import LabelledRows
from ..._linalg.solve import count_observations
from ..._runtime.devices import Axes, max_over_devices
from ..._runtime.status import Fault, Status
from ..model import Model
from .parameters import Tunable
from .spectrum import BestPrecisions

T = TypeVar("T")

# For a kernel, the search uses at most this many rows. For a basis it uses all the rows, but measures the inputs'
# spread on at most this many from each device.
_STARTING_ROWS = 512


class StartingPoint(Protocol):
    """The model to descend from, and how to evaluate the marginal likelihood of models like it. It is a pytree."""

    @property
    def model(self) -> Model:
        """Return the model to descend from."""

    def rounding(self, model: Model) -> Array | float:
        """Return an estimate of the rounding error in this model's log marginal likelihood, per label."""

    def log_evidence(self, model: Model, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        """Return the log marginal likelihood of a model that differs from the start's only in what is trained."""

    def penalty(self, model: Model) -> Array | float:
        """Return what to subtract from the log marginal likelihood, so that a fit with no residual has a finite β."""


class SearchedStart(NamedTuple):
    """The result of the search for a start.

    Attributes:
        start: the best point that it tried.
        log_evidence: the log marginal likelihood there. It is reliable only where the `StartFinder` `search_suffices`.
            For a kernel it covers only a sample of the rows.
        n_features: the number of features, or for a kernel the number of its eigenvalues that exceed the noise.
        status: any fault in the model or the data.
    """

    start: StartingPoint
    log_evidence: Array
    n_features: Array | int
    status: Status


class StartFinder(Protocol):
    """The steps of `tune` that differ between a basis and a kernel, for one model and the paths that are trained."""

    @property
    def least_work(self) -> float:
        """Return a floor on the estimate of operations by which `run_program` decides how hard to optimise."""

    @property
    def may_need_float64(self) -> bool:
        """Say whether the start's `penalty` holds the noise above a floor, which float64 would lower."""

    def needs_search(self) -> bool:
        """Say whether there is anything to search over. If not, tuning starts from the model as it was given."""

    def search_suffices(self, data: LabelledRows) -> bool:
        """Say whether the search itself finds the best values of all that is trained, so that no descent is needed."""

    def search(self, data: LabelledRows, keeps_width_ratios: bool, axes: Axes) -> SearchedStart:
        """Choose α, β and the widths from the data, where they are trained. This runs inside compiled code.

        A kernel's search also chooses the trained variances of its terms. With `keeps_width_ratios`, each
        vector of widths is only ever scaled as a whole.
        """


def trains_scalar_precisions_only(model: Model, trained: tuple[str, ...]) -> bool:
    """Say whether nothing is trained but β and a scalar α."""
    scalar_precisions = {"alpha", "beta"} if model.alpha.ndim == 0 else {"beta"}
    return set(trained) <= scalar_precisions


def flag_unusable_labels(status: Status, data: LabelledRows, axes: Axes) -> Status:
    """Flag data whose sample weights sum to 0, and labels so small that squared residuals could underflow."""
    dtype = status.condition.dtype  # A status holds its condition number in the type that is computed in.
    y = data.y.astype(dtype).reshape(len(data.y), data.n_outputs)
    if data.weight is not None:
        y = jnp.where(data.weight[:, None] > 0, y, 0)
    largest = max_over_devices(jnp.abs(y).max(), axes)
    limits = jnp.finfo(dtype)
    total_weight, _ = count_observations(data, dtype, axes)
    status = status.flag(total_weight == 0, Fault.NO_EVIDENCE)
    return status.flag((largest > 0) & (largest < (limits.tiny / limits.eps) ** 0.5), Fault.SMALL_LABELS)


def starting_sample(data: LabelledRows) -> LabelledRows:
    """Return at most `_STARTING_ROWS` evenly spaced rows."""
    stride = -(-len(data.x) // _STARTING_ROWS)  # This rounds up.
    return jax.tree.map(lambda rows: rows[::stride], data)


class BestOnGrid(NamedTuple, Generic[T]):
    """The best point of a grid: its model, its log marginal likelihood and its position.

    `all_details` stacks the second result of `fit_precisions` for every point of the grid.
    """

    model: Model
    log_evidence: Array
    position: Array
    all_details: T


def best_on_grid(
    model: Model,
    grid: dict[str, Array],
    trained: tuple[str, ...],
    fit_precisions: Callable[[Model], tuple[BestPrecisions, T]],
) -> BestOnGrid[T]:
    """Try each point of the grid with its best α and β, and return the one of greatest marginal likelihood.

    The grid maps paths to values that are stacked along their first axis. If it is empty, the model is its only point.
    fit_precisions(model) returns the best precisions, and any details that the caller wants.
    """
    tunable = Tunable(model)

    def try_point(point: dict[str, Array]) -> tuple[dict[str, Array], Array, T]:
        best, details = fit_precisions(tunable.with_values(point).model)
        precisions = {path: value for path, value in (("alpha", best.alpha), ("beta", best.beta)) if path in trained}
        return point | precisions, best.log_evidence, details

    if grid:
        changes, log_evidences, all_details = lax.map(try_point, grid)
    else:
        changes, log_evidences, all_details = jax.tree.map(lambda leaf: leaf[None], try_point({}))
    position = log_evidences.argmax()
    best_model = tunable.with_values(jax.tree.map(lambda stacked: stacked[position], changes)).model
    return BestOnGrid(best_model, log_evidences.max(), position, all_details)

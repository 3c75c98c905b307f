"""Where tuning starts, and how it evaluates the evidence from there, for a basis and for a kernel.

For a fixed basis or kernel, the best α and β follow from its spectrum.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.inputs import LabelledRows
from ..._components.component import contains
from ..._linalg.algebra import crossprod, dot, epsilon, squared_norms
from ..._linalg.compress import Compressed, compress, spectrum
from ..._linalg.solve import count_observations
from ..._runtime.devices import Axes, all_gather, max_over_devices
from ..._runtime.pytree import pytree, replace, static
from ..._runtime.status import Fault, Status
from ...basis import Identity
from ..model import Model
from ..process.function_space import FunctionSpace
from ..weights.distribution import featurizer, per_feature
from ..weights.updates import evidence_and_count, evidence_of_few_rows
from ..weights.weight_space import WeightSpace
from .parameters import Tunable
from .start_grid import candidates

T = TypeVar("T")

_GRID = 129
# A kernel's start is chosen on this many of the rows at most, and the inputs' spread on this many of each device's.
_STARTING_ROWS = 512


class Start(Protocol):
    """The model to descend from, and how to evaluate the evidence of models like it. It is a pytree."""

    @property
    def model(self) -> Model: ...

    @property
    def rounding(self) -> Array | float:
        """How far poor conditioning may move the log evidence of one label."""

    def log_evidence(self, model: Model, data: LabelledRows, axes: Axes) -> tuple[Array, Status]: ...

    def penalty(self, model: Model) -> Array | float:
        """What is taken from the evidence, so that an exact fit gets a large β and not an infinite one."""


class Search(NamedTuple):
    """The result of the search for a start.

    Attributes:
        log_evidence: that of the start, where the search `is_exact`.
        n_features: how many features the start has in effect.
    """

    start: Start
    log_evidence: Array
    n_features: Array | int
    status: Status


def needs_search(model: Model, trained: tuple[str, ...]) -> bool:
    """Whether there is anything to do before the first step. If not, use `GivenStart`."""
    return not model.has_kernel or bool(set(trained) & {"alpha", "beta", *Tunable(model).declared("widths")})


def is_exact(model: Model, data: LabelledRows, trained: tuple[str, ...]) -> bool:
    """Whether the search itself finds the best values of all that is trained."""
    return not model.has_kernel and _has_plain_noise(model, data) and trains_scalar_precisions_only(model, trained)


def trains_scalar_precisions_only(model: Model, trained: tuple[str, ...]) -> bool:
    return set(trained) <= ({"beta"} if model.alpha.ndim else {"alpha", "beta"})


def _has_plain_noise(model: Model, data: LabelledRows) -> bool:
    """Whether the proportions between the rows' noises are the same at every α and β."""
    return data.noise is None and not contains(model.basis, lambda part: getattr(part, "_leaves_variance_out", False))


def search_for_start(
    model: Model, data: LabelledRows, trained: tuple[str, ...], keeps_proportions: bool, axes: Axes
) -> Search:
    """Choose α, β and the widths from the data, as far as they are trained."""
    search = _search_with_kernel if model.has_kernel else _search_with_basis
    result = search(model, data, trained, keeps_proportions, axes)
    return result._replace(status=_with_labels_checked(result.status, data, axes))


def _with_labels_checked(status: Status, data: LabelledRows, axes: Axes) -> Status:
    """Flag data with no rows, and labels that are so small that they would be taken for zeros or for exact."""
    dtype = status.condition.dtype
    y = data.y.astype(dtype).reshape(len(data.y), data.n_outputs)
    size = max_over_devices(
        jnp.abs(y if data.weight is None else jnp.where(data.weight[:, None] > 0, y, 0)).max(), axes
    )
    limits = jnp.finfo(dtype)
    status = status.flag(count_observations(data, dtype, axes)[0] == 0, Fault.NO_EVIDENCE)
    return status.flag((size > 0) & (size < (limits.tiny / limits.eps) ** 0.5), Fault.SMALL_LABELS)


class GivenStart(NamedTuple):
    """A kernel's model as it was given. No search has looked at the labels, so each evaluation checks them."""

    model: Model
    rounding: float = 0.0

    def log_evidence(self, model: Model, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        value, status = FunctionSpace.of(model).log_evidence(data, axes)
        return value, _with_labels_checked(status, lax.stop_gradient(data), axes)

    def penalty(self, model: Model) -> float:
        return 0.0


class Spectrum(NamedTuple):
    """The eigenvalues of ΦΦᵀ over the greatest, which is `top`²; the labels' squared parts along them; and the rest.

    The labels are `n_rows` rows of t outputs.
    """

    values: Array
    top: Array
    parts: Array
    rest: Array
    n_rows: Array
    t: int

    def misfit(self, ratios: Array) -> Array:
        """yᵀ(I + ΦΦᵀ β/α)⁻¹y for each ratio β/α."""
        return self.rest + (self.parts / (1 + self.values * ratios[:, None])).sum(1)

    def log_evidence(self, ratios: Array, betas: Array) -> Array:
        per_output = self.n_rows * jnp.log(betas / (2 * jnp.pi)) - jnp.log1p(self.values * ratios[:, None]).sum(1)
        return (self.t * per_output - betas * self.misfit(ratios)) / 2

    def best_precisions(self, beta: Array, lowest: Array, trained: tuple[str, ...]) -> tuple[Array, Array, Array]:
        """A multiple of α, β, and their log evidence. `lowest` bounds log(α/β) less the log of the top eigenvalue.

        Given λ = α/β the evidence costs O(m) and the best β has a closed form, so a grid over λ, narrowed three
        times, finds the global optimum in any units.
        """

        def evaluate(log_ratio: Array) -> tuple[Array, Array, Array]:
            ratios = jnp.exp(-log_ratio)
            ridge = jnp.square(self.top * jnp.exp(log_ratio / 2))
            betas = jnp.full_like(ridge, beta)
            if "beta" in trained:
                # A quotient's slope would square the misfit, which for small labels underflows.
                best = self.t * self.n_rows * jnp.exp(-jnp.log(self.misfit(ratios)))
                betas = best if "alpha" in trained else 1 / ridge
            value = self.log_evidence(ratios, betas)
            return ridge * betas, betas, jnp.where(jnp.isnan(value), -jnp.inf, value)

        def narrow(level: Array, ends: Array) -> Array:
            grid = jnp.linspace(ends[0], ends[1], _GRID, dtype=beta.dtype)
            values, slopes = jax.jvp(lambda grid: evaluate(grid)[2], (grid,), (jnp.ones_like(grid),))
            # Near the top, rounding hides differences in value long before it hides the slope's sign.
            best = jnp.where(level == 0, values.argmax(), (slopes[:-1] > 0).sum())
            return jnp.stack([grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, _GRID - 1)]])

        if {"alpha", "beta"} & set(trained):
            log_ratio = lax.fori_loop(0, 4, narrow, jnp.stack([lowest, jnp.full_like(lowest, 12)])).mean()
        else:
            log_ratio = -jnp.log(beta) - 2 * jnp.log(self.top)
        scale, beta, value = (result[0] for result in evaluate(log_ratio[None]))
        return scale, beta, value


def _sample_of(data: LabelledRows) -> LabelledRows:
    return jax.tree.map(lambda rows: rows[:: -(-len(rows) // _STARTING_ROWS)], data)


def _best_candidate(
    model: Model,
    stacked_values: dict[str, Array],
    trained: tuple[str, ...],
    attempt: Callable[[Model], tuple[Array, Array, Array, T]],
) -> tuple[Model, Array, T, Array]:
    """Return the model at the best of these `candidates`, its value, every attempt's details, and which won.

    attempt(model) gives the best α and β, their value, and any details.
    """
    given = Tunable(model)

    def at(candidate: dict[str, Array]) -> tuple[dict[str, Array], Array, T]:
        alpha, beta, value, details = attempt(given.with_values(candidate).model)
        precisions = {path: best for path, best in (("alpha", alpha), ("beta", beta)) if path in trained}
        return candidate | precisions, value, details

    if stacked_values:
        changes, values, details = lax.map(at, stacked_values)
    else:
        changes, values, details = jax.tree.map(lambda leaf: leaf[None], at({}))
    best = values.argmax()
    return given.with_values(jax.tree.map(lambda stacked: stacked[best], changes)).model, values.max(), details, best


def _noise_floor(small: Compressed) -> Array:
    """A sum of squares that is added to the residuals."""
    energy = jnp.square(small.targets).sum() + small.rest.sum()
    eps = epsilon(energy)
    n, m = small.rows.shape
    # Where the rows leave some weights to the prior, a β near the limit of rounding could not be conditioned on.
    determined = n == m and (jnp.square(jnp.diagonal(small.rows)) > 100 * eps * squared_norms(small.rows.T)).all()
    return jnp.where(determined, (8 * eps) ** 2, eps ** (4 / 3)).astype(energy.dtype) * jnp.where(
        energy > 0, energy, small.count
    )


@pytree
class BasisStart:
    """Where only α and β are trained, `small` holds the compressed data, so the evidence needs no more passes."""

    model: Model
    noise_floor: Array
    small: Compressed | None
    n_features: int = static()

    @property
    def rounding(self) -> float:
        return 0.0

    def log_evidence(self, model: Model, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        small, dtype = self.small, self.noise_floor.dtype
        if len(data.x) < self.n_features and not axes:
            return evidence_of_few_rows(model, WeightSpace.of(model).prior_for(data), data), Status.clean(dtype)
        if small is None:
            return WeightSpace.of(model).log_evidence(data, axes)
        bare = replace(per_feature(model, data.x, dtype), basis=Identity())
        summary = LabelledRows(small.rows, small.targets, None)
        value, count, status = evidence_and_count(bare, WeightSpace.of(bare).prior_for(summary), summary, ())
        beta = model.beta.astype(dtype)
        missing = data.n_outputs * (small.count - count)
        value += (missing * jnp.log(beta / (2 * jnp.pi)) - beta * small.rest.sum()) / 2
        return value - data.n_outputs * count_observations(data, dtype, axes)[1] / 2, status

    def penalty(self, model: Model) -> Array:
        return model.beta.astype(self.noise_floor.dtype) * self.noise_floor / 2


def _search_with_basis(
    model: Model, data: LabelledRows, trained: tuple[str, ...], keeps_proportions: bool, axes: Axes
) -> Search:
    dtype = WeightSpace.of(model).dtype(data.x, data.y)
    given = WeightSpace.of(model).weights(data.x, dtype)
    n_features = len(given.mean)
    count, log_scales = count_observations(data, dtype, axes)
    is_compressed_once = _has_plain_noise(model, data) and set(trained) <= {"alpha", "beta"}

    def attempt(model: Model) -> tuple[Array, Array, Array, tuple[Array, Compressed | None, Status]]:
        small = replace(compress(featurizer(model.basis, dtype), data, n_features, dtype, axes), count=count)
        details = _noise_floor(small), small if is_compressed_once else None, small.status
        return *_best_for_basis(model, data.x, small, trained), details

    to_try = candidates(model, trained, all_gather(_sample_of(data), axes), dtype, keeps_proportions)
    tuned, value, details, _ = _best_candidate(model, to_try, trained, attempt)
    noise_floor, small, data_status = jax.tree.map(lambda stacked: stacked[0], details)
    status = (given.status if "alpha" in trained else given.covariance_root()[1]).then(data_status)
    start = BasisStart(tuned, noise_floor, small, n_features)
    return Search(start, value - data.n_outputs * log_scales / 2 + start.penalty(tuned), n_features, status)


def _best_for_basis(model: Model, x: Array, small: Compressed, trained: tuple[str, ...]) -> tuple[Array, Array, Array]:
    """α keeps its proportions between features."""
    dtype = small.rows.dtype
    shape = model.alpha.astype(dtype)
    if "alpha" in trained:
        shape = jnp.where((shape > 0).all(), shape / shape.max(), 1)
    prior = WeightSpace.of(replace(model, alpha=shape)).weights(x, dtype)
    rows = prior.covariance_root()[0].whiten(small.rows)
    values, projected, _ = spectrum(rows, small.targets - dot(small.rows, prior.mean)[:, None])
    top = jnp.where(values[0] > 0, values[0], 1)
    rest = small.rest.sum() + _noise_floor(small)
    # Below this a ridge is lost in the rounding of even the smallest column.
    norms = jnp.sqrt(squared_norms(rows.T)) / top
    lowest = 2 * jnp.log(1e3 * epsilon(rows) * jnp.where(norms > 1e-6, norms, 1).min())
    # Where the rows alone determine the weights, no ridge is too small.
    lowest -= jnp.where((len(values) == rows.shape[1]) & (2 * jnp.log(values[-1] / top) > lowest), 30, 0)
    relative = Spectrum(
        jnp.square(values / top), top, squared_norms(projected), rest, small.count, small.targets.shape[1]
    )
    scale, beta, value = relative.best_precisions(model.beta.astype(dtype), lowest, trained)
    return shape * scale if "alpha" in trained else shape, beta, value


@pytree
class KernelStart:
    """`sample` holds some of the rows, and `n_rows` is the number of them all, or 0 if α and β are fixed."""

    model: Model
    sample: LabelledRows
    n_rows: int = static()

    def log_evidence(self, model: Model, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        return FunctionSpace.of(model).log_evidence(data, axes)

    def penalty(self, model: Model) -> Array | float:
        """It keeps the noise above the rounding of the kernel's matrix."""
        if self.n_rows == 0:
            return 0.0
        return 8 * self.n_rows**1.5 * self._rounding_of(model)

    @property
    def rounding(self) -> Array | float:
        return 4 * self._rounding_of(self.model) if self.n_rows else 0.0

    def _rounding_of(self, model: Model) -> Array:
        """That of the kernel's matrix, over the noise."""
        (x, _, sqrt_precision), predictor = FunctionSpace.of(model).observations(self.sample)
        ratios = predictor.kernel.prior.variances(predictor.embed(x)[0]) * jnp.square(sqrt_precision)
        return epsilon(ratios) * ratios.mean()


def _search_with_kernel(
    model: Model, data: LabelledRows, trained: tuple[str, ...], keeps_proportions: bool, axes: Axes
) -> Search:
    data = all_gather(data, axes)
    sample = _sample_of(data)
    observed, predictor = FunctionSpace.of(model).observations(data)
    status = predictor.status
    # Here a row of weight 0, which may hold NaN, has a sound row's inputs.
    sound_sample = _sample_of(replace(data, x=observed.x))
    to_try = candidates(model, trained, sound_sample, observed.sqrt_precision.dtype, keeps_proportions)
    attempt = functools.partial(_best_for_kernel, data=sample, trained=trained)
    tuned, value, counts, best = _best_candidate(model, to_try, trained, attempt)
    n_rows = len(data.x) if {"alpha", "beta"} & set(trained) else 0
    return Search(KernelStart(tuned, sample, n_rows), value, counts[best], status)


def _best_for_kernel(model: Model, data: LabelledRows, trained: tuple[str, ...]) -> tuple[Array, Array, Array, Array]:
    """Also returns how many eigenvalues are above the noise."""
    alpha = jnp.ones_like(model.alpha) if "alpha" in trained else model.alpha
    unit_noise = replace(model, alpha=alpha, beta=jnp.ones_like(model.beta))
    (x, residuals, sqrt_precision), predictor = FunctionSpace.of(unit_noise).observations(data)
    dtype = sqrt_precision.dtype
    matrix = predictor.kernel.prior.matrix(predictor.embed(x)[0]) * sqrt_precision * sqrt_precision[:, None]
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(matrix))
    labels = residuals.reshape(len(x), -1) * (sqrt_precision * jnp.sqrt(alpha).astype(dtype))[:, None]
    parts = squared_norms(crossprod(vectors, labels))
    top = jnp.where(values[-1] > 0, values[-1], 1)
    rest = epsilon(parts) * jnp.where(parts.sum() > 0, parts.sum(), 1)
    relative = Spectrum(
        values.clip(0) / top, jnp.sqrt(top), parts, rest, count_observations(data, dtype, ())[0], data.n_outputs
    )
    scale, beta, value = relative.best_precisions(
        model.beta.astype(dtype), jnp.log(16 * jnp.asarray(epsilon(top), dtype)), trained
    )
    return (scale if "alpha" in trained else alpha.astype(dtype)), beta, value, (values * beta > scale).sum(dtype=dtype)

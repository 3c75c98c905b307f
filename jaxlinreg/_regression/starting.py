"""Where tuning starts, and how it evaluates the evidence from there, for a basis and for a kernel.

For a fixed basis or kernel, the best α and β follow from its spectrum.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import cross, dot, epsilon, squared_norms
from .._linalg.compress import Compressed, compress, spectrum
from .._linalg.solve import tally
from .._runtime.devices import Axes, gathered
from .._runtime.inputs import Data
from .._runtime.pytree import replace
from .._runtime.status import Fault, Status
from ..basis import Identity
from ..basis._component import contains
from .function_space import FunctionSpace
from .model import Model
from .parameters import Tunable
from .updates import evidence_and_count, evidence_of_few_rows
from .weight_space import WeightSpace
from .weights import featurizer, per_feature

T = TypeVar("T")

_GRID = 129
# The evidence is flat where widths are far off, so these multiples of them are tried before the first step.
_WIDTH_FACTORS = (1, 1 / 3, 3, 1 / 10, 10, 1 / 30, 30)
# A kernel's start is chosen on this many of the rows at most.
_STARTING_ROWS = 512


class Start(Protocol):
    """The model to descend from. If it `is_exact`, it has the best α and β that there are for its other values."""

    @property
    def model(self) -> Model: ...

    @property
    def value(self) -> Array:
        """Its log evidence less its `penalty`, where it is exact."""

    @property
    def is_exact(self) -> bool: ...

    @property
    def status(self) -> Status: ...

    @property
    def n_features(self) -> Array | int:
        """How many it has in effect."""

    @property
    def rounding(self) -> Array | float:
        """How far poor conditioning may move the log evidence of one label."""

    def log_evidence(self, model: Model, data: Data, axes: Axes) -> tuple[Array, Status]: ...

    def penalty(self, model: Model) -> Array:
        """What is taken from the evidence, so that an exact fit gets a large β and not an infinite one."""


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


def _best_widths(
    model: Model, trained: tuple[str, ...], attempt: Callable[[Model], tuple[Array, Array, Array, T]]
) -> tuple[Model, Array, T, Array]:
    """The model at the best multiple of its widths, and its value. Also returns what each attempt found, and which won.

    attempt(model) gives the best α and β, their value, and anything else.
    """
    given = Tunable(model)
    widths = {path: leaf for path, leaf in given.by_path().items() if path in given.declared("widths") & set(trained)}

    def at(factor: Array) -> tuple[dict[str, Array], Array, T]:
        changes = {path: width * factor.astype(width.dtype) for path, width in widths.items()}
        alpha, beta, value, found = attempt(given.with_values(changes).model)
        return (
            changes | {path: best for path, best in (("alpha", alpha), ("beta", beta)) if path in trained},
            value,
            found,
        )

    changes, values, found = lax.map(at, jnp.array(_WIDTH_FACTORS if widths else (1,), jnp.float32))
    best = values.argmax()
    return given.with_values(jax.tree.map(lambda stacked: stacked[best], changes)).model, values.max(), found, best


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


class BasisStart(NamedTuple):
    """`small` holds the compressed data. If they `suffice`, the evidence needs no more passes over the rows."""

    model: Model
    value: Array
    status: Status
    small: Compressed
    is_exact: bool
    suffices: bool
    rounding: float = 0.0

    @classmethod
    def of(cls, model: Model, data: Data, trained: tuple[str, ...], axes: Axes) -> "BasisStart":
        dtype = WeightSpace.of(model).dtype(data.x, data.y)
        given = WeightSpace.of(model).weights(data.x, dtype)
        count, log_scales = tally(data, dtype, axes)

        def attempt(model: Model) -> tuple[Array, Array, Array, Compressed]:
            small = replace(compress(featurizer(model.basis, dtype), data, len(given.mean), dtype, axes), count=count)
            return *_best_for_basis(model, data.x, small, trained), small

        tuned, value, smalls, _ = _best_widths(model, trained, attempt)
        small = jax.tree.map(lambda stacked: stacked[0], smalls)
        status = (given.status if "alpha" in trained else given.covariance_root()[1]).then(small.status)
        # Otherwise the rows' noise depends on α and β.
        is_plain = data.noise is None and not contains(
            model.basis, lambda part: getattr(part, "_leaves_variance_out", False)
        )
        is_exact = is_plain and set(trained) <= ({"beta"} if model.alpha.ndim else {"alpha", "beta"})
        suffices = is_plain and set(trained) <= {"alpha", "beta"}
        return cls(tuned, value - data.n_outputs * log_scales / 2, status, small, is_exact, suffices)

    @property
    def n_features(self) -> int:
        return self.small.rows.shape[1]

    def log_evidence(self, model: Model, data: Data, axes: Axes) -> tuple[Array, Status]:
        small, dtype = self.small, self.small.rows.dtype
        if len(data.x) < self.n_features and not axes:
            return evidence_of_few_rows(model, WeightSpace.of(model).prior_for(data), data), Status.clean(dtype)
        if not self.suffices:
            return WeightSpace.of(model).log_evidence(data, axes)
        bare = replace(per_feature(model, data.x, dtype), basis=Identity())
        summary = Data(small.rows, small.targets, None)
        value, count, status = evidence_and_count(bare, WeightSpace.of(bare).prior_for(summary), summary, ())
        beta = model.beta.astype(dtype)
        missing = data.n_outputs * (small.count - count)
        value += (missing * jnp.log(beta / (2 * jnp.pi)) - beta * small.rest.sum()) / 2
        return value - data.n_outputs * tally(data, dtype, axes)[1] / 2, status

    def penalty(self, model: Model) -> Array:
        return model.beta.astype(self.small.rows.dtype) * _noise_floor(self.small) / 2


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


class KernelStart(NamedTuple):
    """`sample` holds some of the rows, and `n_rows` is the number of them all, or 0 if α and β are fixed."""

    model: Model
    value: Array
    status: Status
    n_features: Array
    sample: Data
    n_rows: int
    is_exact: bool = False

    @classmethod
    def of(cls, model: Model, data: Data, trained: tuple[str, ...], axes: Axes) -> "KernelStart":
        data = gathered(data, axes)
        sample = jax.tree.map(lambda rows: rows[:: -(-len(rows) // _STARTING_ROWS)], data)
        status = FunctionSpace.of(model).observations(data)[1].status
        zero = jnp.zeros_like(status.condition)
        status = status.flag(tally(data, zero.dtype, ())[0] == 0, Fault.NO_EVIDENCE)
        if not set(trained) & {"alpha", "beta", *Tunable(model).declared("widths")}:
            return cls(model, zero, status, zero, sample, 0)
        tuned, value, counts, best = _best_widths(model, trained, lambda own: _best_for_kernel(own, sample, trained))
        return cls(tuned, value, status, counts[best], sample, len(data.x) * bool({"alpha", "beta"} & set(trained)))

    def log_evidence(self, model: Model, data: Data, axes: Axes) -> tuple[Array, Status]:
        return FunctionSpace.of(model).log_evidence(data, axes)

    def penalty(self, model: Model) -> Array:
        """It keeps the noise above the rounding of the kernel's matrix."""
        if self.n_rows == 0:
            return jnp.zeros_like(self.value)
        return 8 * self.n_rows**1.5 * self._rounding_of(model)

    @property
    def rounding(self) -> Array | float:
        return 4 * self._rounding_of(self.model) if self.n_rows else 0.0

    def _rounding_of(self, model: Model) -> Array:
        """That of the kernel's matrix, over the noise."""
        (x, _, strengths), predictor = FunctionSpace.of(model).observations(self.sample)
        ratios = predictor.kernel.prior.variances(predictor.embed(x)[0]) * jnp.square(strengths)
        return epsilon(ratios) * ratios.mean()


def _best_for_kernel(model: Model, data: Data, trained: tuple[str, ...]) -> tuple[Array, Array, Array, Array]:
    """Also returns how many eigenvalues are above the noise."""
    alpha = jnp.ones_like(model.alpha) if "alpha" in trained else model.alpha
    unit_noise = replace(model, alpha=alpha, beta=jnp.ones_like(model.beta))
    (x, residuals, strengths), predictor = FunctionSpace.of(unit_noise).observations(data)
    dtype = strengths.dtype
    matrix = predictor.kernel.prior.matrix(predictor.embed(x)[0]) * strengths * strengths[:, None]
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(matrix))
    labels = residuals.reshape(len(x), -1) * (strengths * jnp.sqrt(alpha).astype(dtype))[:, None]
    parts = squared_norms(cross(vectors, labels))
    top = jnp.where(values[-1] > 0, values[-1], 1)
    rest = epsilon(parts) * jnp.where(parts.sum() > 0, parts.sum(), 1)
    relative = Spectrum(values.clip(0) / top, jnp.sqrt(top), parts, rest, tally(data, dtype, ())[0], data.n_outputs)
    scale, beta, value = relative.best_precisions(
        model.beta.astype(dtype), jnp.log(16 * jnp.asarray(epsilon(top), dtype)), trained
    )
    return (scale if "alpha" in trained else alpha.astype(dtype)), beta, value, (values * beta > scale).sum(dtype=dtype)


def start_of(model: Model, data: Data, trained: tuple[str, ...], axes: Axes) -> Start:
    return (KernelStart if model.has_kernel else BasisStart).of(model, data, trained, axes)

"""Hyperparameters by gradient on the evidence."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from .._linalg.algebra import epsilon
from .._linalg.compress import Compressed, compress
from .._linalg.implicit import at_optimum
from .._linalg.minimise import minimise
from .._linalg.solve import tally
from .._runtime.devices import Axes, largest, run, total
from .._runtime.errors import AssumptionWarning, ConvergenceWarning, warn
from .._runtime.inputs import (
    Data,
    as_count,
    as_parameter,
    default_float,
    is_traced,
    one_or_each,
    working_dtype,
)
from .._runtime.padding import padded_data
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from .._runtime.target import is_staging
from .._runtime.types import ArrayLike
from .._runtime.underived import underived
from .._runtime.usercode import call, traceable
from ..basis import Identity, SparseMatern
from ..basis._core import contains
from ..basis._reading import read_data
from .beliefs import Model, featurizer, per_feature, weights_for, work_of
from .conditioning import evidence_and_count, evidence_of_few_rows
from .parameters import by_path, declared, to_train, with_values
from .starting import best_precisions, noise_floor

if TYPE_CHECKING:
    import optax

# Noise below this share of the labels' range counts as none.
_COLLAPSED = 1e-3
# The evidence is flat where widths are far off, so these multiples of them are tried before the first step.
_WIDTH_FACTORS = (1, 1 / 3, 3, 1 / 10, 10, 1 / 30, 30)
# A positive parameter stays within e^±this of its start, which keeps a useless feature's α finite.
_LOG_RANGE = 25.0
_UNDERIVED = (
    "tune has no derivative where it runs an optimizer. Differentiate log_evidence at the tuned model, after "
    "jax.lax.stop_gradient: at the optimum that is the derivative of the tuned evidence."
)


@pytree
class TuneResult:
    """The best model found and its log evidence. `ok` is False, and they are NaN, after a fault under jit or vmap."""

    model: Model
    log_evidence: Array
    converged: Array
    num_steps: Array
    ok: Array


@pytree
class _TuneOptions:
    max_steps: int
    width_spread: Array | float
    log_prior: Callable[[Model], Array] | None


def tune(
    model: Model,
    x: ArrayLike,
    y: ArrayLike,
    *,
    trainable: Iterable[str] | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    max_steps: int = 200,
    sample_weight: ArrayLike | None = None,
    width_spread: ArrayLike | None = None,
    log_prior: Callable[[Model], Array] | None = None,
    noise_scale: ArrayLike | None = None,
) -> TuneResult:
    """Maximise the log evidence over a model's hyperparameters.

    Trainable α and β start from the data, and trainable widths from the best of seven multiples of their given values.
    Where it trains one α and β alone, the result has exact derivatives. Otherwise asking for them is an error.

    Args:
        model: the Model to start from.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t).
        trainable: paths such as "basis.width", "basis.bases.0.centers" or "basis.params", each of which selects every
            array under it. By default alpha, beta and what each basis lists as `tuned`, such as its width.
        optimizer: any optax optimizer, by default L-BFGS. It sees the negative log evidence per observation.
        max_steps: the most steps that it may take.
        sample_weight: how many times each row counts, (n,). 0 removes it.
        width_spread: a normal prior, with this standard deviation, on how far each log width moves from the mean move
            of its basis's widths. A scalar, such as 0.5, or one per input, (d,).
        log_prior: log_prior(model), a scalar, is added to the evidence. The result's `log_evidence` leaves it out.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,).
    """
    if not isinstance(model, Model):
        raise TypeError(f"Expected a Model; got {type(model).__name__}. For a Posterior, tune its .model on all rows.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"Expected an optax optimizer, such as optax.adam(0.1); got {optimizer!r}.")
    if log_prior is not None and not callable(log_prior):
        raise TypeError(f"Expected a function of the model for log_prior; got {log_prior!r}.")
    spread: Array | float = jnp.inf
    if width_spread is not None:
        spread = as_parameter(width_spread, "width_spread", ndim=(0, 1), must_be="positive")
    settings = _TuneOptions(as_count(max_steps, "max_steps"), spread, traceable(log_prior))
    data = padded_data(read_data(model.basis, x, y, sample_weight, noise_scale), model, settings)
    (result, collapsed), status = run(
        _tune,
        (model, settings),
        (data,),
        trained=to_train(model, trainable),
        optimizer=optimizer,
        is_traced=is_staging(),
        work=work_of(model, data.x, 50),
    )
    status.report()
    if not is_traced(result.converged) and not result.converged:
        warn(
            f"tune stopped after {int(result.num_steps)} of at most {max_steps} steps without converging; the result "
            "is the best model found. Raise max_steps, train fewer parameters, or use float64.",
            ConvergenceWarning,
        )
    if not is_traced(collapsed) and collapsed:
        warn(
            f"The noise has collapsed to a standard deviation of {float(result.model.beta) ** -0.5:.2g}: with so few "
            "rows the model can pass through every label, and its intervals will be too narrow. Put a prior on beta "
            "with log_prior=, remove copied rows, or use jaxlinreg.fit.",
            AssumptionWarning,
        )
    return result


def _start(model: Model, data: Data, trained: tuple[str, ...], axes: Axes) -> tuple[Model, Compressed, Array]:
    """The best α, β and multiple of the widths; the compressed data at the given widths; and the log evidence."""
    dtype = working_dtype(data.x, data.y)
    m = len(weights_for(model, data.x, dtype).mean)
    count, log_scales = tally(data, dtype, axes)
    widths = {path: leaf for path, leaf in by_path(model).items() if path in declared(model, "widths") & set(trained)}

    def attempt(factor: Array) -> tuple[dict[str, Array], Compressed, Array]:
        changes = {path: width * factor.astype(width.dtype) for path, width in widths.items()}
        small = compress(featurizer(with_values(model, changes).basis, dtype), data, m, dtype, axes)
        small = replace(small, count=count)
        alpha, beta, value = best_precisions(model, data.x, small, "alpha" in trained, "beta" in trained)
        changes |= {path: best for path, best in (("alpha", alpha), ("beta", beta)) if path in trained}
        return changes, small, value - data.n_outputs * log_scales / 2

    changes, small, values = lax.map(attempt, jnp.array(_WIDTH_FACTORS if widths else (1,), dtype))
    best_changes = jax.tree.map(lambda stacked: stacked[values.argmax()], changes)
    return with_values(model, best_changes), jax.tree.map(lambda stacked: stacked[0], small), values.max()


def _is_sparse(model: Model) -> bool:
    """Whether the rows' noise depends on α and β, so that compressed rows cannot stand in for them."""
    return contains(model.basis, lambda part: isinstance(part, SparseMatern))


def _descend(
    first: Model,
    data: Data,
    small: Compressed,
    settings: _TuneOptions,
    trained: tuple[str, ...],
    optimizer: Any,
    axes: Axes,
) -> tuple[Model, Array, Array, Array]:
    """Return the tuned model, its log evidence less the noise floor's part, whether it converged, and the steps."""
    dtype, starts = small.rows.dtype, {path: jnp.asarray(by_path(first)[path]) for path in trained}
    positive, widths = {"alpha", "beta"} | declared(first, "positive"), declared(first, "widths")
    size, floor = small.count * data.n_outputs, noise_floor(small)
    # The optimizer moves an offset from the start, in the default precision because optax's state assumes it.
    origin, unravel = ravel_pytree({path: jnp.zeros(jnp.shape(leaf), default_float()) for path, leaf in starts.items()})

    def model_at(point: Array) -> Model:
        def moved(path: str, offset: Array) -> Array:
            if path in positive:
                return starts[path] * jnp.exp(jnp.clip(offset, -_LOG_RANGE, _LOG_RANGE)).astype(starts[path].dtype)
            return starts[path] + offset.astype(starts[path].dtype)

        return with_values(first, {path: moved(path, offset) for path, offset in unravel(point).items()})

    def disparity(point: Array) -> Array:
        """−log of the user's prior, and of the one that keeps the widths of a basis in their given proportions."""
        cost = jnp.zeros((), dtype)
        if settings.log_prior is not None:
            if jnp.size(value := call(settings.log_prior, model_at(point))) != 1:
                raise ValueError(f"Expected log_prior to return a scalar; got shape {jnp.shape(value)}.")
            cost -= jnp.asarray(value, dtype).reshape(())
        for path, offset in unravel(point).items():
            if path in widths and offset.ndim:
                spread = one_or_each(jnp.asarray(settings.width_spread), len(offset), "width_spread", "input", dtype)
                cost += jnp.square((offset - offset.mean()).astype(dtype) / spread).sum() / 2
        return cost

    def loss(point: Array) -> Array:
        # The mean of equal values changes nothing, but its transpose adds up the devices' gradients.
        point = lax.pmean(point, axes) if axes else point
        candidate = model_at(point)
        beta = candidate.beta.astype(dtype)
        if len(data.x) < small.rows.shape[1] and not axes:
            value, status = evidence_of_few_rows(candidate, data), Status.clean(dtype)
        elif _is_sparse(first) or any(path.startswith("basis.") for path in trained):
            value, _, status = evidence_and_count(candidate, data, axes)
        else:
            summary = Data(small.rows, small.targets, None)
            value, count, status = evidence_and_count(
                replace(per_feature(candidate, data.x, dtype), basis=Identity()), summary, ()
            )
            missing = data.n_outputs * (small.count - count)
            value += (missing * jnp.log(beta / (2 * jnp.pi)) - beta * small.rest.sum()) / 2
            value -= data.n_outputs * tally(data, dtype, axes)[1] / 2
        value = jnp.where(jnp.isfinite(value), status.poison(value - beta * floor / 2 - disparity(point)), jnp.nan)
        return (-value / size).astype(point.dtype)

    def noise(value: Array) -> Array:
        return jnp.maximum((1e-6 / size).astype(value.dtype), 8 * epsilon(size) * (1 + jnp.abs(value)))

    # Stop at a gain of a millionth of a nat, or at what rounding lets the value and its gradient show.
    tolerance = jnp.maximum(1e-5 / size, 100 * epsilon(size)).astype(origin.dtype)
    best, converged, steps = minimise(loss, origin, optimizer, settings.max_steps, tolerance, noise)
    value = jnp.where(best.finite, disparity(best.point) - best.value.astype(dtype) * size, jnp.nan)
    return model_at(best.point), value, converged, steps


def _with_derivatives(
    values: dict[str, Array], evidence: Array, model: Model, data: Data, axes: Axes
) -> tuple[dict[str, Array], Array]:
    """The best α and β come from a grid, which has no derivative of its own. They move by logarithms from there."""
    values = lax.stop_gradient(values)

    def moved(values: dict[str, Array], offsets: Array) -> dict[str, Array]:
        return {path: values[path] * jnp.exp(offset) for path, offset in zip(sorted(values), offsets, strict=True)}

    def objective(offsets: Array, values: dict[str, Array], model: Model, data: Data) -> Array:
        offsets = lax.pmean(offsets, axes) if axes else offsets
        return evidence_and_count(with_values(model, moved(values, offsets)), data, axes)[0]

    offsets, evidence = at_optimum(objective, jnp.zeros(len(values), evidence.dtype), evidence, values, model, data)
    return moved(values, offsets), evidence


def _has_collapsed(model: Model, data: Data, small: Compressed, axes: Axes) -> Array:
    """Whether the noise is next to nothing, with so few rows that this may be the features' doing."""
    y = data.y.astype(small.rows.dtype).reshape(len(data.y), data.n_outputs)
    used = jnp.ones_like(y, bool) if data.weight is None else data.weight[:, None] > 0
    high, low = (largest(jnp.where(used, side, -jnp.inf).max(0), axes) for side in (y, -y))
    few = total(used[:, 0].sum(), axes) <= 2 * small.rows.shape[1]
    return few & (model.beta.astype(y.dtype) ** -0.5 < _COLLAPSED * (high + low).max())


def _are_too_small(data: Data, dtype: np.dtype, axes: Axes) -> Array:
    """Whether labels that are not all zero would be taken for zeros, or for having no noise."""
    y = data.y.astype(dtype).reshape(len(data.y), data.n_outputs)
    size = largest(jnp.abs(y if data.weight is None else jnp.where(data.weight[:, None] > 0, y, 0)).max(), axes)
    limits = jnp.finfo(dtype)
    return (size > 0) & (size < (limits.tiny / limits.eps) ** 0.5)


def _tune(
    model: Model,
    settings: _TuneOptions,
    data: Data,
    *,
    axes: Axes,
    trained: tuple[str, ...],
    optimizer: Any,
    is_traced: bool,
) -> tuple[tuple[TuneResult, Array], Status]:
    dtype = working_dtype(data.x, data.y)
    inputs = model, settings, data
    # Where this holds the start is the global optimum, and no optimizer need be compiled.
    solved = optimizer is None and settings.log_prior is None and not _is_sparse(model)
    solved &= set(trained) <= ({"beta"} if model.alpha.ndim else {"alpha", "beta"})
    model, settings, data = lax.stop_gradient(inputs)
    given = weights_for(model, data.x, dtype)
    tuned, small, value = _start(model, data, trained, axes)
    status = (given.status if "alpha" in trained else given.covariance_root()[1]).then(small.status)
    status = status.flag(_are_too_small(data, dtype, axes), Fault.SMALL_LABELS)
    converged = jnp.bool(True)
    steps = jnp.int32(0)
    if not solved:
        tuned, value, converged, steps = _descend(tuned, data, small, settings, trained, optimizer, axes)
    status = status.flag(~jnp.isfinite(value), Fault.BAD_START)
    evidence = value + tuned.beta.astype(dtype) * noise_floor(small) / 2
    found = {path: by_path(tuned)[path] for path in trained}, evidence
    if is_traced:
        found = (
            _with_derivatives(*found, inputs[0], inputs[2], axes) if solved else underived(found, inputs, _UNDERIVED)
        )
    values, evidence = status.poison(found)
    result = TuneResult(with_values(inputs[0], values), evidence, converged & status.ok, steps, status.ok)
    return (result, _has_collapsed(tuned, data, small, axes) & ("beta" in trained)), status

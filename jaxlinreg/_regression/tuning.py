"""Hyperparameters by gradient on the evidence."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from .._linalg.algebra import epsilon
from .._linalg.implicit import at_optimum
from .._linalg.minimise import Stopping, by_optax, lbfgs
from .._linalg.solve import tally
from .._runtime.devices import MODERATE_WORK, Axes, largest, run, total
from .._runtime.errors import AssumptionWarning, ConvergenceWarning, warn
from .._runtime.inputs import Data, as_count, as_parameter, default_float, is_traced, one_or_each
from .._runtime.padding import padded_data
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from .._runtime.target import is_staging
from .._runtime.types import ArrayLike, Table
from .._runtime.underived import underived
from .._runtime.usercode import call, traceable
from ..basis._core import Basis, applied
from ..basis._function import BasisLike, as_basis
from ..basis._reading import read_data
from .beliefs import as_modelled, state_of
from .model import Model
from .parameters import Tunable
from .precision import in_its_precision
from .process import check_row_count
from .starting import Start, start_of

if TYPE_CHECKING:
    import optax

# Noise below this share of the labels' range counts as none.
_COLLAPSED = 1e-3
# A positive parameter stays within e^±this of its start, which keeps a useless feature's α finite.
_LOG_RANGE = 25.0
_UNDERIVED = (
    "tune has no derivative where it runs an optimizer. Differentiate log_evidence at the tuned model, after "
    "jax.lax.stop_gradient: at the optimum that is the derivative of the tuned evidence."
)


@pytree
class TuneResult:
    """The best model found and its log evidence. `ok` is False, and they are NaN, after a fault under jit or vmap.

    If a `warp` was given, this has the tuned one, and the model is about the labels that it gives.
    """

    model: Model
    log_evidence: Array
    converged: Array
    num_steps: Array
    ok: Array
    warp: Basis | None = None


@pytree
class _Settings:
    max_steps: int
    tolerance: Array | float
    width_spread: Array | float
    log_prior: Callable[..., Array] | None


@in_its_precision
def tune(
    model: Model,
    x: Table,
    y: Table,
    *,
    trainable: Iterable[str] | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    max_steps: int = 200,
    sample_weight: ArrayLike | None = None,
    width_spread: ArrayLike | None = None,
    log_prior: Callable[..., Array] | None = None,
    noise_scale: ArrayLike | None = None,
    noise: ArrayLike | None = None,
    warp: BasisLike | None = None,
    tolerance: ArrayLike = 0.0,
) -> TuneResult:
    """Maximise the log evidence over a model's hyperparameters.

    Trainable α and β start from the data, and trainable widths from the best of seven multiples of their given values.
    Where it trains one α and β alone, the result has exact derivatives. Otherwise asking for them is an error.

    Args:
        model: the Model to start from.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t).
        trainable: paths such as "kernel.width", "basis.bases.0.centers" or "basis.params", each of which selects every
            array under it. By default alpha, beta and what each basis or kernel lists as `tuned`, such as its width.
        optimizer: any optax optimizer, by default L-BFGS. It sees the negative log evidence per observation.
        max_steps: the most steps that it may take.
        sample_weight: how many times each row counts, (n,). 0 removes it.
        width_spread: a normal prior, with this standard deviation, on how far each log width moves from the mean move
            of its vector of widths. A scalar, such as 0.5, or one per input, (d,).
        log_prior: log_prior(model), a scalar, is added to the evidence. The result's `log_evidence` leaves it out.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,).
        noise: each label's known standard deviation, (n,), whose square is added to that variance. To condition the
            result, add β · noise² to `noise_scale`.
        warp: a rising function of the labels, as a basis with one input and one feature. The model is then about
            warp(y), and the warp is tuned with it by the evidence of y. `log_prior` gets it as a second argument.
        tolerance: it also stops when a step gains fewer nats than this.
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a Model; got {type(model).__name__}. For a belief with labels, tune its .model on all rows."
        )
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"Expected an optax optimizer, such as optax.adam(0.1); got {optimizer!r}.")
    if log_prior is not None and not callable(log_prior):
        raise TypeError(f"Expected a function of the model for log_prior; got {log_prior!r}.")
    spread: Array | float = jnp.inf
    if width_spread is not None:
        spread = as_parameter(width_spread, "width_spread", ndim=(0, 1), must_be="positive")
    least_gain = as_parameter(tolerance, "tolerance", ndim=(0,), must_be="zero or positive")
    settings = _Settings(as_count(max_steps, "max_steps"), least_gain, spread, traceable(log_prior))
    given = Tunable(model, None if warp is None else as_basis(warp))
    data = read_data(model._component, x, as_modelled(model, x, y), sample_weight, noise_scale, noise)
    check_row_count(len(data.x) * model.has_kernel)
    data = padded_data(data, given, settings)
    work = state_of(model).work(data.x, 50)
    trained = given.to_train(trainable)
    (values, evidence, converged, steps, collapsed), status = run(
        _tune,
        (given, settings),
        (data,),
        trained=trained,
        optimizer=optimizer,
        is_traced=is_staging(),
        work=max(work, MODERATE_WORK) if model.has_kernel else work,
    )
    tuned = given.with_values(values)
    result = TuneResult(tuned.model, evidence, converged, steps, status.ok, tuned.warp)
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


def _warped(warp: Basis | None, data: Data, dtype: np.dtype, axes: Axes) -> tuple[Data, Array]:
    """The labels that the model is about, with their known noise, and the logarithm of the warp's Jacobian."""
    if warp is None:
        return data, jnp.zeros((), dtype)
    weight = jnp.ones(len(data.y), dtype) if data.weight is None else data.weight.astype(dtype)
    y = data.y.astype(dtype).reshape(len(weight), -1)
    y = jnp.where(weight[:, None] == 0, y[(weight != 0).argmax()], y)
    values, slopes = jax.jvp(
        lambda y: applied(warp, y.reshape(-1, 1), dtype).reshape(y.shape), (y,), (jnp.ones_like(y),)
    )
    noise = None if data.noise is None else data.noise.astype(dtype) * slopes.mean(1)
    return replace(data, y=data.like_y(values), noise=noise), total((weight[:, None] * jnp.log(slopes)).sum(), axes)


def _with_known_noise(data: Data, beta: Array) -> Data:
    if data.noise is None:
        return data
    known = jnp.where(data.noise >= 0, beta * jnp.square(data.noise.astype(beta.dtype)), jnp.nan)
    return replace(data, scale=known + (1 if data.scale is None else data.scale.astype(beta.dtype)), noise=None)


def _descend(
    start: Start,
    warp: Basis | None,
    data: Data,
    settings: _Settings,
    trained: tuple[str, ...],
    optimizer: "optax.GradientTransformation | None",
    axes: Axes,
) -> tuple[Tunable, Array, Array, Array, Status]:
    """Return what is tuned, its log evidence less its penalty, whether it converged, the steps, and a status."""
    first = Tunable(start.model, warp)
    dtype = start.value.dtype
    starts = {path: jnp.asarray(leaf) for path, leaf in first.by_path().items() if path in trained}
    positive = {"alpha", "beta"} | first.declared("positive")
    widths = first.declared("widths")
    size = tally(data, dtype, axes)[0] * data.n_outputs
    # The optimizer moves an offset from the start, in the default precision because optax's state assumes it.
    origin, unravel = ravel_pytree({path: jnp.zeros(jnp.shape(leaf), default_float()) for path, leaf in starts.items()})

    def moved(path: str, offset: Array) -> Array:
        if path in positive:
            return starts[path] * jnp.exp(jnp.clip(offset, -_LOG_RANGE, _LOG_RANGE)).astype(starts[path].dtype)
        return starts[path] + offset.astype(starts[path].dtype)

    def at(point: Array) -> Tunable:
        return first.with_values({path: moved(path, offset) for path, offset in unravel(point).items()})

    def disparity(point: Array) -> Array:
        """−log of the user's prior, and of the one that keeps a vector of widths in their given proportions."""
        cost = jnp.zeros((), dtype)
        if settings.log_prior is not None:
            if jnp.size(value := call(settings.log_prior, *at(point)[: 1 if warp is None else 2])) != 1:
                raise ValueError(f"Expected log_prior to return a scalar; got shape {jnp.shape(value)}.")
            cost -= jnp.asarray(value, dtype).reshape(())
        for path, offset in unravel(point).items():
            if path in widths and offset.ndim:
                spread = one_or_each(jnp.asarray(settings.width_spread), len(offset), "width_spread", "input", dtype)
                cost += jnp.square((offset - offset.mean()).astype(dtype) / spread).sum() / 2
        return cost

    def loss(point: Array) -> tuple[Array, Status]:
        # The mean of equal values changes nothing, but its transpose adds up the devices' gradients.
        point = lax.pmean(point, axes) if axes else point
        model, warp = at(point)
        modelled, log_jacobian = _warped(warp, data, dtype, axes)
        value, status = start.log_evidence(model, _with_known_noise(modelled, model.beta.astype(dtype)), axes)
        value += log_jacobian - start.penalty(model) - disparity(point)
        return (-jnp.where(jnp.isfinite(value), status.poison(value), jnp.nan) / size).astype(point.dtype), status

    least_noise = jnp.maximum(1e-6 / size, start.rounding)

    def noise(value: Array) -> Array:
        return jnp.maximum(least_noise.astype(value.dtype), 8 * epsilon(size) * (1 + jnp.abs(value)))

    # Stop at a gain of a millionth of a nat, or at what rounding lets the value and its gradient show.
    least_gain = jnp.where(settings.tolerance > 0, settings.tolerance / size, -jnp.inf)
    stopping = Stopping(
        jnp.asarray(settings.max_steps), jnp.maximum(1e-5 / size, 100 * epsilon(size)), least_gain, noise
    )
    minimise = lbfgs if optimizer is None else functools.partial(by_optax, optimizer=optimizer)
    descent = minimise(loss, origin, stopping)
    best = descent.best
    value = jnp.where(best.finite, disparity(best.point) - best.value.astype(dtype) * size, jnp.nan)
    status = Status.clean(dtype).flag(~descent.status.ok, descent.status.fault, descent.status.detail)
    return at(best.point), value, descent.has_converged(stopping), descent.steps, status


def _with_derivatives(
    values: dict[str, Array], evidence: Array, model: Model, data: Data, axes: Axes
) -> tuple[dict[str, Array], Array]:
    """The best α and β come from a search, which has no derivative of its own. They move by logarithms from there."""
    values = lax.stop_gradient(values)

    def moved(values: dict[str, Array], offsets: Array) -> dict[str, Array]:
        return {path: values[path] * jnp.exp(offset) for path, offset in zip(sorted(values), offsets, strict=True)}

    def objective(offsets: Array, values: dict[str, Array], model: Model, data: Data) -> Array:
        offsets = lax.pmean(offsets, axes) if axes else offsets
        return state_of(Tunable(model).with_values(moved(values, offsets)).model).log_evidence(data, axes)[0]

    offsets, evidence = at_optimum(objective, jnp.zeros(len(values), evidence.dtype), evidence, values, model, data)
    return moved(values, offsets), evidence


def _has_collapsed(model: Model, data: Data, start: Start, axes: Axes) -> Array:
    """Whether the noise is next to nothing, with so few rows that this may be the features' doing."""
    y = data.y.astype(start.value.dtype).reshape(len(data.y), data.n_outputs)
    used = jnp.ones_like(y, bool) if data.weight is None else data.weight[:, None] > 0
    high, low = (largest(jnp.where(used, side, -jnp.inf).max(0), axes) for side in (y, -y))
    few = total(used[:, 0].sum(), axes) <= 2 * start.n_features
    return few & (model.beta.astype(y.dtype) ** -0.5 < _COLLAPSED * (high + low).max())


def _are_too_small(data: Data, dtype: np.dtype, axes: Axes) -> Array:
    """Whether labels that are not all zero would be taken for zeros, or for having no noise."""
    y = data.y.astype(dtype).reshape(len(data.y), data.n_outputs)
    size = largest(jnp.abs(y if data.weight is None else jnp.where(data.weight[:, None] > 0, y, 0)).max(), axes)
    limits = jnp.finfo(dtype)
    return (size > 0) & (size < (limits.tiny / limits.eps) ** 0.5)


def _tune(
    given: Tunable,
    settings: _Settings,
    data: Data,
    *,
    axes: Axes,
    trained: tuple[str, ...],
    optimizer: "optax.GradientTransformation | None",
    is_traced: bool,
) -> tuple[tuple[dict[str, Array], Array, Array, Array, Array], Status]:
    inputs = given, settings, data
    (model, warp), settings, data = lax.stop_gradient(inputs)
    dtype = state_of(model).dtype(data.x, data.y)
    modelled = _warped(warp, data, dtype, axes)[0]
    start = start_of(model, modelled, trained, axes)
    status = start.status.flag(_are_too_small(modelled, dtype, axes), Fault.SMALL_LABELS)
    is_plain = optimizer is None and settings.log_prior is None and warp is None and data.noise is None
    if is_plain and start.is_exact:  # so no optimizer need be compiled
        tuned = Tunable(start.model)
        value = start.value
        converged = jnp.bool(True)
        steps = jnp.int32(0)
    else:
        tuned, value, converged, steps, later = _descend(start, warp, data, settings, trained, optimizer, axes)
        status = status.then(later)
    status = status.flag(~jnp.isfinite(value), Fault.BAD_START)
    found = (
        {path: leaf for path, leaf in tuned.by_path().items() if path in trained},
        value + start.penalty(tuned.model),
    )
    if is_traced and is_plain and set(trained) <= ({"beta"} if model.alpha.ndim else {"alpha", "beta"}):
        found = _with_derivatives(*found, inputs[0].model, inputs[2], axes)
    elif is_traced:
        found = underived(found, inputs, _UNDERIVED)
    collapsed = _has_collapsed(tuned.model, modelled, start, axes) & ("beta" in trained and data.noise is None)
    return (*status.poison(found), converged & status.ok, steps, collapsed), status

"""Hyperparameters by gradient on the evidence."""

import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from .._base.compress import Compressed, compress
from .._base.devices import Axes, run
from .._base.errors import ConvergenceWarning, warn
from .._base.inputs import Data, as_count, as_data, as_parameter, default_float, is_traced, one_or_each, working_dtype
from .._base.linalg import epsilon
from .._base.minimise import minimise
from .._base.pytree import pytree, replace
from .._base.status import Fault, Status
from ..basis import Identity
from .beliefs import Model, featurizer, weights_for
from .conditioning import evidence_and_count, evidence_of_few_rows
from .starting import best_precisions, noise_floor

# The evidence is flat where widths are far off, so these multiples of them are tried before the first step.
_WIDTH_FACTORS = (1, 1 / 3, 3, 1 / 10, 10, 1 / 30, 30)
# A positive parameter stays within e^±this of its start, which keeps a useless feature's α finite.
_LOG_RANGE = 25.0


@pytree
class TuneResult:
    """The best model found and its log evidence. `ok` is False, and they are NaN, after a fault under jit or vmap."""

    model: Model
    log_evidence: Array
    converged: Array
    num_steps: Array
    ok: Array


@pytree
class _Settings:
    max_steps: int
    width_spread: Array | float


def tune(
    model: Model,
    x: Any,
    y: Any,
    *,
    trainable: Iterable[str] | None = None,
    optimizer: Any = None,
    max_steps: int = 200,
    sample_weight: Any = None,
    width_spread: Any = None,
) -> TuneResult:
    """Maximise the log evidence over the parameters that `trainable` names; by default alpha, beta and every width.

    A path such as "basis.width", "basis.bases.0.centers" or "basis.params" selects every array under it. Trainable α
    and β start from the data, and trainable widths from the best of seven multiples of their given values.
    `optimizer` is any optax optimizer, by default L-BFGS; it sees the negative log evidence per observation.

    One width per input overfits a few labels. `width_spread` puts a normal prior, with this standard deviation, on
    how far each log width moves from the mean move of its basis's widths. It is a scalar, such as 0.5, or one per
    input.
    """
    if not isinstance(model, Model):
        raise TypeError(f"Expected a Model; got {type(model).__name__}. For a Posterior, tune its .model on all rows.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"Expected an optax optimizer, such as optax.adam(0.1); got {optimizer!r}.")
    spread: Array | float = jnp.inf
    if width_spread is not None:
        spread = as_parameter(width_spread, "width_spread", ndim=(0, 1), must_be="positive")
    shared, data = (model, _Settings(as_count(max_steps, "max_steps"), spread)), as_data(model.basis._read, x, y, sample_weight)
    result, status = run(_tune, shared, (data,), trained=_resolve(model, trainable), optimizer=optimizer)
    status.report()
    if not is_traced(result.converged) and not result.converged:
        warn(
            f"tune stopped after {int(result.num_steps)} of at most {max_steps} steps without converging; the result "
            "is the best model found. Raise max_steps, train fewer parameters, or use float64.",
            ConvergenceWarning,
        )
    return result


def _by_path(model: Model) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(model)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _with(model: Model, changes: dict[str, Array]) -> Model:
    return jax.tree.unflatten(jax.tree.structure(model), list({**_by_path(model), **changes}.values()))


def _is(path: str, *names: str) -> bool:
    """Whether the path ends in one of the library's own fields, as against a user's parameter of that name."""
    parts = path.split(".")
    return parts[-1] in names and not {"params", "fn"} & set(parts)


def _resolve(model: Model, trainable: Iterable[str] | None) -> tuple[str, ...]:
    paths = [
        path
        for path, leaf in _by_path(model).items()
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) and not path.startswith("prior.")
    ]
    if trainable is None:
        return tuple(path for path in paths if _is(path, "alpha", "beta", "width"))
    chosen: set[str] = set()
    for name in [trainable] if isinstance(trainable, str) else trainable:
        prefix = re.sub(r"\[(\d+)\]", r".\1", name) + "."
        if not (matches := {path for path in paths if (path + ".").startswith(prefix)}):
            raise ValueError(f"This model has no parameter {name!r} to train. It has: {', '.join(paths)}.")
        chosen |= matches
    if not chosen:
        raise ValueError(f"Expected at least one path in trainable; this model has: {', '.join(paths)}.")
    return tuple(path for path in paths if path in chosen)


def _start(model: Model, data: Data, trained: tuple[str, ...], axes: Axes) -> tuple[Model, Compressed, Array]:
    """The best α, β and multiple of the widths; the compressed data at the given widths; and the log evidence."""
    dtype = working_dtype(data.x, data.y)
    m = len(weights_for(model, data.x, dtype).mean)
    widths = {path: leaf for path, leaf in _by_path(model).items() if path in trained and _is(path, "width")}

    def attempt(factor: Array) -> tuple[dict[str, Array], Compressed, Array]:
        changes = {path: width * factor.astype(width.dtype) for path, width in widths.items()}
        small = compress(featurizer(_with(model, changes).basis, dtype), data, m, dtype, axes)
        alpha, beta, value = best_precisions(model, small, "alpha" in trained, "beta" in trained)
        changes |= {path: best for path, best in (("alpha", alpha), ("beta", beta)) if path in trained}
        return changes, small, value

    changes, small, values = lax.map(attempt, jnp.array(_WIDTH_FACTORS if widths else (1,), dtype))
    best_changes = jax.tree.map(lambda stacked: stacked[values.argmax()], changes)
    return _with(model, best_changes), jax.tree.map(lambda stacked: stacked[0], small), values.max()


def _descend(
    first: Model,
    data: Data,
    small: Compressed,
    settings: _Settings,
    trained: tuple[str, ...],
    optimizer: Any,
    axes: Axes,
) -> tuple[Model, Array, Array, Array]:
    """Return the tuned model, its log evidence less the noise floor's part, whether it converged, and the steps."""
    dtype, starts = small.rows.dtype, {path: _by_path(first)[path] for path in trained}
    size, floor = small.count * data.n_outputs, noise_floor(small)
    # The optimizer moves an offset from the start, in the default precision because optax's state assumes it.
    origin, unravel = ravel_pytree({path: jnp.zeros(jnp.shape(leaf), default_float()) for path, leaf in starts.items()})

    def model_at(point: Array) -> Model:
        def moved(path: str, offset: Array) -> Array:
            if _is(path, "alpha", "beta", "width", "period"):
                return starts[path] * jnp.exp(jnp.clip(offset, -_LOG_RANGE, _LOG_RANGE)).astype(starts[path].dtype)
            return starts[path] + offset.astype(starts[path].dtype)

        return _with(first, {path: moved(path, offset) for path, offset in unravel(point).items()})

    def disparity(point: Array) -> Array:
        """−log of the prior that keeps the widths of one basis in their given proportions."""
        cost = jnp.zeros((), dtype)
        for path, offset in unravel(point).items():
            if _is(path, "width") and offset.ndim:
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
        elif any(path.startswith("basis.") for path in trained):
            value, _, status = evidence_and_count(candidate, data, axes)
        else:
            summary = Data(small.rows, small.targets, None)
            value, count, status = evidence_and_count(replace(candidate, basis=Identity()), summary, ())
            missing = data.n_outputs * (small.count - count)
            value += (missing * jnp.log(beta / (2 * jnp.pi)) - beta * small.rest.sum()) / 2
        value = jnp.where(jnp.isfinite(value), status.poison(value - beta * floor / 2 - disparity(point)), jnp.nan)
        return (-value / size).astype(point.dtype)

    def noise(value: Array) -> Array:
        return jnp.maximum((1e-6 / size).astype(value.dtype), 8 * epsilon(size) * (1 + jnp.abs(value)))

    # Stop at a gain of a millionth of a nat, or at what rounding lets the value and its gradient show.
    tolerance = jnp.maximum(1e-5 / size, 100 * epsilon(size)).astype(origin.dtype)
    best, converged, steps = minimise(loss, origin, optimizer, settings.max_steps, tolerance, noise)
    value = jnp.where(best.finite, disparity(best.point) - best.value.astype(dtype) * size, jnp.nan)
    return model_at(best.point), value, converged, steps


def _tune(
    model: Model, settings: _Settings, data: Data, *, axes: Axes, trained: tuple[str, ...], optimizer: Any
) -> tuple[TuneResult, Status]:
    dtype = working_dtype(data.x, data.y)
    given = weights_for(model, data.x, dtype)
    tuned, small, value = _start(model, data, trained, axes)
    status = (given.status if "alpha" in trained else given.proper()[1]).then(small.status)
    if optimizer is None and set(trained) <= ({"beta"} if model.alpha.ndim else {"alpha", "beta"}):
        # The start is then the global optimum, and no optimizer need be compiled.
        converged, steps = jnp.bool(True), jnp.int32(0)
    else:
        tuned, value, converged, steps = _descend(tuned, data, small, settings, trained, optimizer, axes)
    status = status.flag(~jnp.isfinite(value), Fault.BAD_START)
    evidence = value + tuned.beta.astype(dtype) * noise_floor(small) / 2
    tuned = _with(tuned, status.poison({path: _by_path(tuned)[path] for path in trained}))
    return TuneResult(tuned, status.poison(evidence), converged & status.ok, steps, status.ok), status

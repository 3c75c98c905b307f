"""Hyperparameters by gradient on the evidence."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.inputs import LabelledRows, as_count, as_parameter, is_traced
from ..._arrays.padding import padded_data
from ..._components.reading import read_data
from ..._linalg.implicit import at_optimum
from ..._runtime.devices import MODERATE_WORK, Axes, max_over_devices, run_program, sum_over_devices
from ..._runtime.errors import USE_FLOAT64, AssumptionWarning, ConvergenceWarning, PrecisionWarning, warn
from ..._runtime.no_derivative import without_derivative
from ..._runtime.pytree import pytree
from ..._runtime.status import Fault, Status
from ..._runtime.target import is_staging
from ..._runtime.types import ArrayLike, Table
from ..._runtime.usercode import as_traceable
from ...basis._core import Basis
from ...basis._function import BasisLike, as_basis
from ..beliefs import labels_as_modelled, view_of
from ..model import Model
from ..precision import in_its_precision
from ..process.process import check_row_count
from .descent import Outcome, descend_from_the_host, descend_in_a_program
from .objective import Objective, Optimum, Settings, warped
from .parameters import Tunable
from .starting import GivenStart, Search, Start, is_exact, needs_search, search_for_start, trains_scalar_precisions_only

if TYPE_CHECKING:
    import optax

# Noise below this share of the labels' range counts as none.
_COLLAPSED = 1e-3
# Past this many nats, the penalty that keeps the noise above rounding has moved the optimum.
_FELT_PENALTY = 5.0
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

    Trainable α and β start from the data. Trainable widths start from the best of several multiples of their given
    values, and of the inputs' spread. Where it trains one α and β alone, the result has exact derivatives. Otherwise
    asking for them is an error.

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
        tolerance: it also stops once several steps in a row each gain fewer nats than this, and the gradient is too
            small to promise more.
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a Model; got {type(model).__name__}. For a belief with labels, tune its .model on all rows."
        )
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"Expected an optax optimizer, such as optax.adam(0.1); got {optimizer!r}.")
    if log_prior is not None and not callable(log_prior):
        raise TypeError(f"Expected a function of the model for log_prior; got {log_prior!r}.")
    spread = None
    if width_spread is not None:
        spread = as_parameter(width_spread, "width_spread", ndim=(0, 1), must_be="positive")
    least_gain = as_parameter(tolerance, "tolerance", ndim=(0,), must_be="zero or positive")
    settings = Settings(as_count(max_steps, "max_steps"), least_gain, spread, as_traceable(log_prior))
    given = Tunable(model, None if warp is None else as_basis(warp))
    data = read_data(model._component, x, labels_as_modelled(model, x, y), sample_weight, noise_scale, noise)
    check_row_count(len(data.x) * model.has_kernel)
    data = padded_data(data, given, settings)
    trained = given.to_train(trainable)
    work = view_of(model).work(data.x, 50)
    if model.has_kernel:
        work = max(work, MODERATE_WORK)
    if is_staging() or optimizer is not None or _needs_no_steps(given, settings, data, trained):
        outcome, least_noise = run_program(
            _tune_in_one_program,
            (given, settings),
            (data,),
            trained=trained,
            optimizer=optimizer,
            is_traced=is_staging(),
            work=work,
        )
    else:
        outcome, least_noise = _tune_from_the_host(given, settings, data, trained, work)
    outcome.status.report()
    tuned = given.with_values(outcome.optimum.values)
    ok = jax.device_put(outcome.status.ok)
    result = TuneResult(tuned.model, outcome.optimum.log_evidence, outcome.converged, outcome.steps, ok, tuned.warp)
    if not is_traced((result, outcome, least_noise)):
        _warn_of_doubts(result, outcome.optimum.penalty, float(least_noise), max_steps)
    return result


def _warn_of_doubts(result: TuneResult, penalty: Array, least_noise: float, max_steps: int) -> None:
    noise = float(result.model.beta) ** -0.5
    if not result.converged:
        warn(
            f"tune stopped after {int(result.num_steps)} of at most {max_steps} steps without converging; the result "
            "is the best model found. Raise max_steps, train fewer parameters, or use float64.",
            ConvergenceWarning,
        )
    if noise < least_noise:
        warn(
            f"The noise has collapsed to a standard deviation of {noise:.2g}: with so few "
            "rows the model can pass through every label, and its intervals will be too narrow. Put a prior on beta "
            "with log_prior=, remove copied rows, or use jaxlinreg.fit.",
            AssumptionWarning,
        )
    if result.model.has_kernel and penalty.dtype == np.float32 and float(penalty) > _FELT_PENALTY:
        warn(
            "The labels favour less noise than float32 can carry beside this kernel, so tune has stopped at a standard "
            f"deviation of {noise:.2g}. For the best model, use jaxlinreg.fit, or {USE_FLOAT64}.",
            PrecisionWarning,
        )


def _is_plain(given: Tunable, settings: Settings, data: LabelledRows) -> bool:
    """Whether the objective is the log evidence of the labels as they are, with nothing added."""
    return settings.log_prior is None and given.warp is None and data.noise is None


def _needs_no_steps(given: Tunable, settings: Settings, data: LabelledRows, trained: tuple[str, ...]) -> bool:
    return _is_plain(given, settings, data) and is_exact(given.model, data, trained)


def _search(
    given: Tunable, settings: Settings, data: LabelledRows, *, axes: Axes, trained: tuple[str, ...]
) -> tuple[Search, Array | float]:
    """Search for a start. Also return the noise's standard deviation below which it will count as collapsed."""
    dtype = view_of(given.model).dtype(data.x, data.y)
    modelled = warped(given.warp, data, dtype, axes)[0]
    # The prior of `width_spread` is centred on the given proportions, so the start must keep them.
    search = search_for_start(given.model, modelled, trained, settings.width_spread is not None, axes)
    if "beta" not in trained or data.noise is not None:
        return search, 0.0
    y = modelled.y.astype(dtype).reshape(len(data.y), data.n_outputs)
    is_used = jnp.ones_like(y, bool) if data.weight is None else data.weight[:, None] > 0
    high, low = (max_over_devices(jnp.where(is_used, side, -jnp.inf).max(0), axes) for side in (y, -y))
    # With many more rows than features, a tiny noise is real.
    has_few_rows = sum_over_devices(is_used[:, 0].sum(), axes) <= 2 * search.n_features
    return search, jnp.where(has_few_rows, _COLLAPSED * (high + low).max(), 0)


def _tune_from_the_host(
    given: Tunable, settings: Settings, data: LabelledRows, trained: tuple[str, ...], work: float
) -> tuple[Outcome, Array | float]:
    """Compile the search for a start, if there is one, and the objective with its gradient. SciPy takes the steps."""
    start: Start = GivenStart(given.model)
    least_noise: Array | float = 0.0
    if needs_search(given.model, trained):
        search, least_noise = run_program(_search, (given, settings), (data,), trained=trained, work=work)
        search.status.report()
        start = search.start
    return descend_from_the_host(Objective.of(start, given.warp, settings, trained), data, work), least_noise


def _tune_in_one_program(
    given: Tunable,
    settings: Settings,
    data: LabelledRows,
    *,
    axes: Axes,
    trained: tuple[str, ...],
    optimizer: "optax.GradientTransformation | None",
    is_traced: bool,
) -> tuple[Outcome, Array | float]:
    """This serves a caller's own program, a caller's optimizer, and a search that leaves no steps to take."""
    inputs = given, settings, data
    given, settings, data = lax.stop_gradient(inputs)
    least_noise: Array | float = 0.0
    if needs_search(given.model, trained):
        search, least_noise = _search(given, settings, data, axes=axes, trained=trained)
        if optimizer is None and _needs_no_steps(given, settings, data, trained):
            outcome = _at_start(search, trained)
        else:
            objective = Objective.of(search.start, given.warp, settings, trained)
            outcome = descend_in_a_program(objective, data, optimizer, axes)
        outcome = outcome._replace(status=search.status.then(outcome.status))
    else:
        objective = Objective.of(GivenStart(given.model), given.warp, settings, trained)
        outcome = descend_in_a_program(objective, data, optimizer, axes)
    optimum, status = outcome.optimum, outcome.status
    is_plain = optimizer is None and _is_plain(given, settings, data)
    if is_traced and is_plain and trains_scalar_precisions_only(given.model, trained):
        optimum = _with_derivatives(optimum, inputs[0].model, inputs[2], axes)
    elif is_traced:
        optimum = without_derivative(optimum, inputs, _UNDERIVED)
    return outcome._replace(optimum=status.poison(optimum), converged=outcome.converged & status.ok), least_noise


def _at_start(search: Search, trained: tuple[str, ...]) -> Outcome:
    leaves = Tunable(search.start.model).by_path()
    penalty = jnp.asarray(search.start.penalty(search.start.model))
    optimum = Optimum({path: leaves[path] for path in trained}, search.log_evidence, penalty)
    status = Status.clean(search.log_evidence.dtype).flag(~jnp.isfinite(search.log_evidence), Fault.BAD_START)
    return Outcome(optimum, jnp.bool(True), jnp.int32(0), status)


def _with_derivatives(optimum: Optimum, model: Model, data: LabelledRows, axes: Axes) -> Optimum:
    """The best α and β come from a search, which has no derivative of its own. They move by logarithms from there."""
    values, evidence = lax.stop_gradient(optimum.values), optimum.log_evidence

    def moved(values: dict[str, Array], offsets: Array) -> dict[str, Array]:
        return {path: values[path] * jnp.exp(offset) for path, offset in zip(sorted(values), offsets, strict=True)}

    def objective(offsets: Array, values: dict[str, Array], model: Model, data: LabelledRows) -> Array:
        offsets = lax.pmean(offsets, axes) if axes else offsets
        return view_of(Tunable(model).with_values(moved(values, offsets)).model).log_evidence(data, axes)[0]

    offsets, evidence = at_optimum(objective, jnp.zeros(len(values), evidence.dtype), evidence, values, model, data)
    return Optimum(moved(values, offsets), evidence, optimum.penalty)

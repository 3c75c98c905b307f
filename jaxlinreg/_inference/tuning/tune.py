"""`tune`, which chooses hyperparameters by the marginal likelihood (Rasmussen and Williams, 2006, section 5.4.1).

A search finds a starting point, and a descent by gradient goes on from there. There are two routes. An ordinary call
runs from the *host* (plain Python), where SciPy takes the steps and little is compiled. But everything runs in one
*program* (compiled function) in three cases: under jit, vmap or grad; with a caller's optimizer; or where the search
finds the optimum itself. `trained` holds the paths of the parameters that are tuned, such as "kernel.width".
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.hashes import group_copies
from ..._arrays.inputs import LabelledRows, as_count, as_parameter, is_traced
from ..._arrays.padding import pad_labelled_rows
from ..._components.reading import read_labelled_rows
from ..._linalg.implicit import at_optimum
from ..._runtime.devices import Axes, max_over_devices, on_host, run_program, sum_over_devices
from ..._runtime.errors import AssumptionWarning, ConvergenceWarning, warn
from ..._runtime.no_derivative import without_derivative
from ..._runtime.processor import is_staging
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ..._runtime.types import ArrayLike, Numbers, Table
from ..._runtime.usercode import as_traceable
from ...basis._core import Basis
from ...basis._function import BasisLike, as_basis
from ..beliefs import labels_as_modelled, view_of
from ..model import Model, computing_in_float64, with_columns_resolved
from ..precision import in_belief_precision
from .basis_start import BasisStartFinder
from .descent import TuningOutcome, descend_from_the_host, descend_in_a_program
from .kernel_start import GivenStart, KernelStartFinder
from .objective import Objective, Optimum, TuneSettings, warp_labels
from .parameters import Tunable
from .starting import SearchedStart, StartFinder, StartingPoint, trains_scalar_precisions_only

if TYPE_CHECKING:
    import optax

# A noise standard deviation below this share of the labels' range has *collapsed*: the model interpolates the labels.
_COLLAPSED_NOISE = 1e-3
# Tuning subtracts a penalty from the log evidence, to keep the noise above a floor that rounding sets. Past this many
# nats the floor *holds* the result, which is then some nats or more short of the optimum.
_LARGE_PENALTY = 0.5
# Tuning makes about this many passes over the rows, which sets how much its programs are optimised.
_TYPICAL_PASSES = 50
_NO_DERIVATIVE = (
    "tune has no derivative where it runs an optimizer. Differentiate log_evidence at the tuned model, after "
    "jax.lax.stop_gradient: at the optimum that is the derivative of the tuned evidence."
)


@pytree
class TuneResult:
    """The result of `tune`.

    Attributes:
        model: the best model found.
        log_evidence: its log evidence (log marginal likelihood).
        converged: whether the optimiser converged.
        num_steps: the number of steps that it took.
        ok: False, with NaN in the tuned parameters and the log evidence, after a fault under jit or vmap.
        warp: the tuned warp, if one was given. The model then describes the warped labels.
    """

    model: Model
    log_evidence: Array
    converged: Array
    num_steps: Array
    ok: Array
    warp: Basis | None = None


class _Attempt(NamedTuple):
    """The result of tuning in one floating-point type, with what is needed to judge it.

    Attributes:
        result: what `tune` would return.
        is_held: whether the floor on a kernel's noise has kept it from the optimum.
        is_in_float32: whether it computed in float32.
        collapse_threshold: the standard deviation below which the noise counts as collapsed.
    """

    result: TuneResult
    is_held: Numbers
    is_in_float32: bool
    collapse_threshold: Array | float

    @property
    def noise_deviation(self) -> float:
        """Return the tuned noise's standard deviation."""
        return float(self.result.model.beta) ** -0.5

    @property
    def has_collapsed(self) -> bool:
        """Say whether the noise is so small that the model passes through every label."""
        return self.noise_deviation < float(self.collapse_threshold)


@in_belief_precision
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
    """Maximise the log evidence (log marginal likelihood) over a model's hyperparameters.

    Trainable α and β (the prior and noise precisions) start from the data. Trainable widths (length scales) start from
    the best of several multiples of their given values, and of the inputs' spread. It warns if it does not converge, or
    if the noise collapses towards zero.

    Rows that repeat, as exact copies or by a `sample_weight` above 1, look like replicates with no noise. Where the
    noise vanishes, it therefore tunes again with each counted once, and `log_evidence` counts them once too. Where
    float32 cannot carry the best kernel beside the labels' noise, it tunes again in float64. The model then computes in
    float64, as one from `fit` may. Under jit or vmap it can do neither, and a kernel's `converged` is False. Labels
    with no noise have no best β, so they get about the least noise that the floating-point type can carry.

    The result has exact derivatives if only a scalar α and β are trained, with no `optimizer`, `log_prior`, `noise` or
    `warp`. Otherwise asking for derivatives is an error.

    Args:
        model: the Model to start from.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t).
        trainable: paths such as "kernel.width", "basis.bases.0.centers" or "basis.params", each of which selects every
            array under it. By default alpha, beta and what each basis or kernel lists as `tuned`, such as its width.
            Whatever the model holds `fixed` is left out.
        optimizer: any optax optimizer, by default L-BFGS. It sees the negative log evidence per observation.
        max_steps: the most steps that it may take.
        sample_weight: how many times each row counts, (n,). 0 removes it.
        width_spread: the standard deviation of a normal prior that keeps a vector of widths near its given proportions.
            The prior is on each log width's change, less the mean change. A scalar, such as 0.5, or one per input.
        log_prior: log_prior(model), a scalar, is added to the objective. The result's `log_evidence` leaves it out.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,).
        noise: each label's known standard deviation, (n,), whose square is added to the row's noise variance. To
            condition the result, add β · noise² to `noise_scale`.
        warp: an increasing function of the labels, as a basis with one input and one feature. The model then describes
            warp(y), and the warp is tuned with it by the evidence of y. `log_prior` gets it as a second argument.
        tolerance: it also stops once several consecutive steps each improve the objective by fewer nats than this, and
            end where the gradient's norm is at most √(2 · tolerance).
    """
    _check_types(model, optimizer, log_prior)
    model = with_columns_resolved(model, x)
    settings = _read_settings(max_steps, tolerance, width_spread, log_prior)
    warp = None if warp is None else as_basis(warp)
    trained = Tunable(model, warp).paths_to_train(trainable)

    def read_rows(start: Model, weight: ArrayLike | None) -> LabelledRows:
        return read_labelled_rows(start._component, x, labels_as_modelled(start, x, y), weight, noise_scale, noise)

    @in_belief_precision
    def tune_from(start: Model, weight: ArrayLike | None) -> _Attempt:
        return _attempt(Tunable(start, warp), settings, read_rows(start, weight), trained, optimizer)

    attempt = tune_from(model, sample_weight)
    if is_traced(attempt):
        return replace(attempt.result, converged=attempt.result.converged & ~attempt.is_held)
    if "beta" in trained and (attempt.is_held or attempt.has_collapsed):
        weight = _weights_without_repeats(read_rows(model, sample_weight))
        if weight is not None:
            warn("The noise vanished, so rows that repeat, labels included, count once in tuning.", AssumptionWarning)
            sample_weight = weight
            attempt = tune_from(model, sample_weight)
    if attempt.is_held and attempt.is_in_float32:
        attempt = tune_from(computing_in_float64(model, np.dtype(np.float32)), sample_weight)
    _warn_if_unreliable(attempt, max_steps)
    return attempt.result


def _weights_without_repeats(data: LabelledRows) -> np.ndarray | None:
    """Return sample weights with which no set of exact copies counts more than once, or None if none does now."""
    _, groups = group_copies(on_host(data.x), on_host(data.y))
    weight = np.ones(len(groups)) if data.weight is None else on_host(data.weight)
    totals = np.bincount(groups, weight)
    return None if totals.max() <= 1 else weight / totals.clip(1)[groups]


def _attempt(
    initial: Tunable,
    settings: TuneSettings,
    data: LabelledRows,
    trained: tuple[str, ...],
    optimizer: "optax.GradientTransformation | None",
) -> _Attempt:
    """Tune once, by whichever route suits, in the floating-point type of the model and the data."""
    model = initial.model
    view = view_of(model)
    view.check_label_count(len(data.x))
    data = pad_labelled_rows(data, initial, settings)
    finder = _start_finder_for(model, trained)
    work = max(view.work(data.x, passes=_TYPICAL_PASSES), finder.least_work)

    if is_staging() or optimizer is not None or _needs_no_steps(initial, settings, data, trained):
        outcome, collapse_threshold = run_program(
            _tune_in_one_program,
            (initial, settings),
            (data,),
            trained=trained,
            optimizer=optimizer,
            may_be_differentiated=is_staging(),
            work=work,
        )
    else:
        outcome, collapse_threshold = _tune_from_the_host(initial, settings, data, trained, work)
    outcome.status.report()

    tuned = initial.with_values(outcome.optimum.values)
    ok = jax.device_put(outcome.status.ok)
    result = TuneResult(tuned.model, outcome.optimum.log_evidence, outcome.converged, outcome.steps, ok, tuned.warp)
    # A comparison in NumPy compiles nothing.
    penalty = outcome.optimum.penalty if is_traced(outcome) else np.asarray(outcome.optimum.penalty)
    is_held = (penalty > _LARGE_PENALTY) & finder.may_need_float64
    return _Attempt(result, is_held, penalty.dtype == np.float32, collapse_threshold)


def _check_types(model: object, optimizer: object, log_prior: object) -> None:
    """Raise if one of these arguments of `tune` is the wrong kind of thing."""
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a Model; got {type(model).__name__}. For a belief with labels, tune its .model on all rows."
        )
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"Expected an optax optimizer, such as optax.adam(0.1); got {optimizer!r}.")
    if log_prior is not None and not callable(log_prior):
        raise TypeError(f"Expected a function of the model for log_prior; got {log_prior!r}.")


def _read_settings(
    max_steps: int, tolerance: ArrayLike, width_spread: ArrayLike | None, log_prior: Callable[..., Array] | None
) -> TuneSettings:
    """Check these arguments of `tune`, and return them in the form that a program takes."""
    spread = None
    if width_spread is not None:
        spread = as_parameter(width_spread, "width_spread", ndim=(0, 1), must_be="positive")
    least_gain = as_parameter(tolerance, "tolerance", ndim=(0,), must_be="zero or positive")
    return TuneSettings(as_count(max_steps, "max_steps"), least_gain, spread, as_traceable(log_prior))


def _start_finder_for(model: Model, trained: tuple[str, ...]) -> StartFinder:
    """Return the `StartFinder`, which holds the steps of tuning that differ between a kernel and a basis."""
    return KernelStartFinder(model, trained) if model.has_kernel else BasisStartFinder(model, trained)


def _warn_if_unreliable(attempt: _Attempt, max_steps: int) -> None:
    """Warn if the descent did not converge, or if the noise has collapsed."""
    result = attempt.result
    if not result.converged:
        or_float64 = "" if result.model.beta.dtype == np.float64 else ", or use float64"
        warn(
            f"tune stopped after {int(result.num_steps)} of at most {max_steps} steps without converging; the result "
            f"is the best model found. Raise max_steps, or train fewer parameters{or_float64}.",
            ConvergenceWarning,
        )
    if attempt.has_collapsed:
        warn(
            f"The noise has collapsed to a standard deviation of {attempt.noise_deviation:.2g}: with so few rows the "
            "evidence is greatest where the model passes through every label. Unless the labels are exact, its "
            "intervals will be too narrow. Put a prior on beta with log_prior=, or use jaxlinreg.fit.",
            AssumptionWarning,
        )


def _is_plain_evidence(initial: Tunable, settings: TuneSettings, data: LabelledRows) -> bool:
    """Say whether the objective is the marginal likelihood with no `log_prior`, no warp and no known noise."""
    return settings.log_prior is None and initial.warp is None and data.noise is None


def _needs_no_steps(initial: Tunable, settings: TuneSettings, data: LabelledRows, trained: tuple[str, ...]) -> bool:
    """Say whether the search for a start finds the optimum itself, which leaves nothing for a descent to do."""
    return _is_plain_evidence(initial, settings, data) and _start_finder_for(initial.model, trained).search_suffices(
        data
    )


def _search_for_start(
    initial: Tunable, settings: TuneSettings, data: LabelledRows, *, axes: Axes, trained: tuple[str, ...]
) -> tuple[SearchedStart, Array | float]:
    """Search for a start. Return it with the standard deviation below which the noise counts as collapsed.

    That threshold is 0, so that nothing counts as collapsed, if β is not trained or the labels have a known `noise`.
    """
    dtype = view_of(initial.model).dtype(data.x, data.y)
    modelled, _ = warp_labels(initial.warp, data, dtype, axes)
    # The prior of `width_spread` is centred on the given proportions, so the start must keep them.
    keeps_width_ratios = settings.width_spread is not None
    searched = _start_finder_for(initial.model, trained).search(modelled, keeps_width_ratios, axes)
    if "beta" not in trained or data.noise is not None:
        return searched, 0.0
    return searched, _collapse_threshold(modelled, searched.n_features, dtype, axes)


def _collapse_threshold(data: LabelledRows, n_features: Array | int, dtype: np.dtype, axes: Axes) -> Array:
    """Return the standard deviation below which the noise counts as collapsed.

    It is a small share of the labels' range if there are at most twice as many rows as features, and otherwise 0.
    """
    y = data.y.astype(dtype).reshape(len(data.y), data.n_outputs)
    is_used = jnp.ones_like(y, bool) if data.weight is None else data.weight[:, None] > 0
    highest = max_over_devices(jnp.where(is_used, y, -jnp.inf).max(0), axes)
    lowest = -max_over_devices(jnp.where(is_used, -y, -jnp.inf).max(0), axes)
    # With many more rows than features, a tiny noise is real.
    has_few_rows = sum_over_devices(is_used[:, 0].sum(), axes) <= 2 * n_features
    return jnp.where(has_few_rows, _COLLAPSED_NOISE * (highest - lowest).max(), 0)


def _tune_from_the_host(
    initial: Tunable, settings: TuneSettings, data: LabelledRows, trained: tuple[str, ...], work: float
) -> tuple[TuningOutcome, Array | float]:
    """Tune with SciPy taking the steps. Return the outcome, and the threshold from `_search_for_start`, or 0."""
    start: StartingPoint = GivenStart(initial.model)
    collapse_threshold: Array | float = 0.0
    if _start_finder_for(initial.model, trained).needs_search():
        searched, collapse_threshold = run_program(
            _search_for_start, (initial, settings), (data,), trained=trained, work=work
        )
        searched.status.report()
        start = searched.start
    return descend_from_the_host(Objective.of(start, initial.warp, settings, trained), data, work), collapse_threshold


def _tune_in_one_program(
    initial: Tunable,
    settings: TuneSettings,
    data: LabelledRows,
    *,
    axes: Axes,
    trained: tuple[str, ...],
    optimizer: "optax.GradientTransformation | None",
    may_be_differentiated: bool,
) -> tuple[TuningOutcome, Array | float]:
    """Tune inside one program. Return the outcome, and the threshold from `_search_for_start`, or 0.

    The search and the descent are never differentiated. Under a caller's transformation the result either gets its
    derivatives from the implicit function theorem, or raises an error when they are asked for.
    """
    inputs = (initial, settings, data)
    outcome, collapse_threshold = _search_and_descend(*lax.stop_gradient(inputs), trained, optimizer, axes)
    optimum, status = outcome.optimum, outcome.status
    if may_be_differentiated:
        is_plain = optimizer is None and _is_plain_evidence(initial, settings, data)
        if is_plain and trains_scalar_precisions_only(initial.model, trained):
            optimum = _with_derivatives(optimum, initial.model, data, axes)
        else:
            optimum = without_derivative(optimum, inputs, _NO_DERIVATIVE)
    return outcome._replace(optimum=status.poison(optimum), converged=outcome.converged & status.ok), collapse_threshold


def _search_and_descend(
    initial: Tunable,
    settings: TuneSettings,
    data: LabelledRows,
    trained: tuple[str, ...],
    optimizer: "optax.GradientTransformation | None",
    axes: Axes,
) -> tuple[TuningOutcome, Array | float]:
    """Run both stages of tuning inside a program, skipping either if it has nothing to do."""
    if not _start_finder_for(initial.model, trained).needs_search():
        objective = Objective.of(GivenStart(initial.model), initial.warp, settings, trained)
        return descend_in_a_program(objective, data, optimizer, axes), 0.0
    searched, collapse_threshold = _search_for_start(initial, settings, data, axes=axes, trained=trained)
    if optimizer is None and _needs_no_steps(initial, settings, data, trained):
        outcome = _outcome_at_start(searched, trained)
    else:
        objective = Objective.of(searched.start, initial.warp, settings, trained)
        outcome = descend_in_a_program(objective, data, optimizer, axes)
    return outcome._replace(status=searched.status.then(outcome.status)), collapse_threshold


def _outcome_at_start(searched: SearchedStart, trained: tuple[str, ...]) -> TuningOutcome:
    """Return the outcome of a search that has found the optimum itself: converged, in no steps."""
    start, log_evidence = searched.start, searched.log_evidence
    leaves = Tunable(start.model).by_path()
    optimum = Optimum({path: leaves[path] for path in trained}, log_evidence, jnp.asarray(start.penalty(start.model)))
    status = Status.clean(log_evidence.dtype).flag(~jnp.isfinite(log_evidence), Fault.BAD_START)
    return TuningOutcome(optimum, jnp.bool(True), jnp.int32(0), status)


def _with_derivatives(optimum: Optimum, model: Model, data: LabelledRows, axes: Axes) -> Optimum:
    """Return the same optimum, made differentiable with respect to the model and the data.

    The gradient in log α and log β is zero at the optimum, so the implicit function theorem says how α and β move.
    """
    values, log_evidence = lax.stop_gradient(optimum.values), optimum.log_evidence

    def moved(values: dict[str, Array], offsets: Array) -> dict[str, Array]:
        return {path: values[path] * jnp.exp(offset) for path, offset in zip(sorted(values), offsets, strict=True)}

    def log_evidence_at(offsets: Array, values: dict[str, Array], model: Model, data: LabelledRows) -> Array:
        # Every device has the same offsets, so `pmean` changes no value. Its derivative combines their gradients.
        offsets = lax.pmean(offsets, axes) if axes else offsets
        return view_of(Tunable(model).with_values(moved(values, offsets)).model).log_evidence(data, axes)[0]

    no_offsets = jnp.zeros(len(values), log_evidence.dtype)
    offsets, log_evidence = at_optimum(log_evidence_at, no_offsets, log_evidence, values, model, data)
    return Optimum(moved(values, offsets), log_evidence, optimum.penalty)

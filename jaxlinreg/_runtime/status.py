"""Carry failure out of programs as data, and hold the message for each kind of fault.

A compiled function (a *program*) cannot raise, so it returns a `Status`, which records the first *fault*, or failed
check. The public function that ran the program calls `Status.report`, which raises if the values are concrete. Inside
the caller's own jit or vmap they are traced, so nothing is raised, and `Status.poison` makes the results NaN.
"""

import enum
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from .errors import USE_FLOAT64, NumericalError, PrecisionWarning, warn
from .pytree import pytree, replace

T = TypeVar("T")
#: This row number stands for no row. It is the largest int32, so that the minimum of some rows' numbers ignores it.
NO_ROW = 2**31 - 1
# The condition number times the machine epsilon is about the relative error of a result. Above the first of these
# values a problem is refused as singular, and above the second there is a warning that few digits are correct.
# They leave about one digit and about two.
MAX_RELATIVE_ERROR = 1 / 16
_RELATIVE_ERROR_TO_WARN = 5e-3


class Fault(enum.IntEnum):
    """The kinds of failure that a program can report. `_MESSAGES` says what each means."""

    NONE = 0
    SETTINGS = enum.auto()
    FAILED_BELIEF = enum.auto()
    FLAT_PRIOR = enum.auto()
    COVARIANCE = enum.auto()
    DATA_ROW = enum.auto()
    INPUT_ROW = enum.auto()
    POOL_ROW = enum.auto()
    CRITERION_INPUT_ROW = enum.auto()
    EXISTING_ROW = enum.auto()
    CRITERION_ROW = enum.auto()
    COST_ROW = enum.auto()
    NOISE_ROW = enum.auto()
    TOO_FEW_ROWS = enum.auto()
    QUOTA = enum.auto()
    UNDERFLOW = enum.auto()
    SMALL_LABELS = enum.auto()
    OVERFLOW = enum.auto()
    DEPENDENT = enum.auto()
    SINGULAR_DESIGN = enum.auto()
    NO_EVIDENCE = enum.auto()
    BAD_START = enum.auto()
    LONE_ROW = enum.auto()
    REGION_POINT = enum.auto()
    INDEFINITE = enum.auto()
    ASYMMETRIC = enum.auto()
    CAPACITY = enum.auto()


# These two messages, for the faults of the same names, are also raised by checks on the host.
TOO_FEW_ROWS = (
    "Asked for k={k} picks, but only {detail} rows are eligible. Lower k, widen the mask, or pass replace=True."
)
QUOTA = "Asked for k={k} picks, but the quota on each group allows only {detail}. Lower k, or raise per_group."
_NOT_FINITE = "has a NaN or an infinity, in its values or its {dtype} features"
# Each fault has a type of exception and a message, whose blanks `Status.report` fills in. {float64} becomes a
# sentence that advises float64 if the work was done in float32, and is otherwise empty.
_MESSAGES: dict[int, tuple[type[Exception], str]] = {
    Fault.SETTINGS: (
        ValueError,
        "Expected alpha, ridge and noise_variance >= 0 and beta > 0, all finite in {dtype}; one of them is not.",
    ),
    Fault.FAILED_BELIEF: (
        ValueError,
        "This belief or fit has ok=False. Repeat the call that made it outside jit to see the cause.",
    ),
    Fault.FLAT_PRIOR: (
        ValueError,
        "The prior is flat (alpha=0) in feature {detail}, so its variance is infinite and it has no evidence. "
        "Use alpha > 0, or first condition on inputs that determine the weights.",
    ),
    Fault.COVARIANCE: (
        NumericalError,
        "Expected a finite mean and a symmetric positive definite covariance; this one has no Cholesky factor in "
        "{dtype}. Remove variables that are constant or depend on the others.{float64}",
    ),
    Fault.DATA_ROW: (
        ValueError,
        f"Row {{detail}} of x, y or sample_weight {_NOT_FINITE}, a negative weight, or a noise_scale that is not "
        "positive. Correct it, or give it sample_weight 0.",
    ),
    Fault.INPUT_ROW: (ValueError, f"Row {{detail}} of {{name}} {_NOT_FINITE}. Correct it or remove it."),
    Fault.EXISTING_ROW: (ValueError, f"Row {{detail}} of existing {_NOT_FINITE}. Correct it or remove it."),
    Fault.POOL_ROW: (
        ValueError,
        f"Row {{detail}} of the pool {_NOT_FINITE}. Correct it, or leave it out of select with mask=.",
    ),
    Fault.CRITERION_INPUT_ROW: (
        ValueError,
        f"Row {{detail}} of the criterion's targets or labelled inputs {_NOT_FINITE}. Correct it or remove it.",
    ),
    Fault.CRITERION_ROW: (
        ValueError,
        "The criterion returned NaN for row {detail} of the pool. Correct it, or leave the row out with mask=.",
    ),
    Fault.COST_ROW: (ValueError, "Expected every cost to be finite and positive; that of row {detail} is not."),
    Fault.NOISE_ROW: (ValueError, "Expected every noise_scale to be finite and positive; that of row {detail} is not."),
    Fault.UNDERFLOW: (
        NumericalError,
        "The features are so small that their scores underflow {dtype}. Rescale them, as with basis.Rescaled.{float64}",
    ),
    Fault.SMALL_LABELS: (
        NumericalError,
        "The labels are so small that the squares of their residuals underflow {dtype}. Rescale them.{float64}",
    ),
    Fault.TOO_FEW_ROWS: (ValueError, TOO_FEW_ROWS),
    Fault.QUOTA: (ValueError, QUOTA),
    Fault.OVERFLOW: (
        NumericalError,
        "Sums of squares of the features or targets overflow {dtype}. Rescale them, as with basis.Rescaled.{float64}",
    ),
    Fault.DEPENDENT: (
        NumericalError,
        "The inputs do not determine the weights: feature column {detail} is zero or a linear combination of the "
        "columns before it, to {dtype} precision. Remove it, add inputs, centre the inputs, or {remedy}.{float64}",
    ),
    Fault.SINGULAR_DESIGN: (
        NumericalError,
        "The best design found does not determine all the weights in {dtype}. Ask for more runs, or {remedy}.",
    ),
    Fault.LONE_ROW: (
        NumericalError,
        "Without row {detail}, the other rows say nothing of its label, to {dtype} precision. Add rows, or {remedy}."
        "{float64}",
    ),
    Fault.REGION_POINT: (
        ValueError,
        "The features or the criterion are NaN somewhere inside the bounds. Narrow them to where both are defined.",
    ),
    Fault.INDEFINITE: (
        NumericalError,
        "The kernel is not positive definite: it gives some combination of these rows a negative variance. Check its "
        "formula. If that is right, the noise is too small for {dtype}, so lower beta.{float64}",
    ),
    Fault.ASYMMETRIC: (
        ValueError,
        "Expected a symmetric, positive definite kernel, whose diagonal(a) is no less than that of covariance(a, a). "
        "At row {detail} this one is not.",
    ),
    Fault.CAPACITY: (
        ValueError,
        "This process would hold more rows than its capacity of {detail}. Give condition a larger capacity=.",
    ),
    Fault.NO_EVIDENCE: (ValueError, "Expected at least one row with a positive weight; got none."),
    Fault.BAD_START: (
        NumericalError,
        "The log evidence or its gradient is NaN or infinite at the starting values. A common cause is a square root "
        "at zero distance, as in jnp.linalg.norm of a difference, which has no derivative there. In its place write "
        "jnp.sqrt(jnp.square(difference).sum(-1) + 1e-12). Otherwise check that the kernel or the basis, and any "
        "log_prior or warp, have finite values and derivatives in each parameter that is tuned.",
    ),
}
# A program may be given only a block of consecutive rows of the user's data. The detail of these faults is then a row's
# number within that block.
_FAULTS_IN_A_BLOCK = (Fault.DATA_ROW, Fault.INPUT_ROW, Fault.POOL_ROW, Fault.CRITERION_ROW)


@pytree
class Status:
    """The outcome of a program's checks, as scalar arrays.

    Attributes:
        fault: the first `Fault` that was found, or `Fault.NONE`.
        detail: the row number, column number or count that goes into the fault's message.
        condition: the largest condition number that was met, or 1. Its dtype is the one that the work was done in.
    """

    fault: Array
    detail: Array
    condition: Array

    @classmethod
    def clean(cls, dtype: Any) -> "Status":
        """Return the status of work in this dtype that has met no fault."""
        return cls(jnp.int32(Fault.NONE), jnp.int32(0), jnp.ones((), dtype))

    @property
    def ok(self) -> Array:
        """Return True if no fault was found, as a boolean array."""
        return self.fault == int(Fault.NONE)

    def flag(self, failed: Any, fault: Any, detail: Any = 0) -> "Status":
        """Return the status with this fault recorded if `failed` is true, unless it holds an earlier fault."""
        is_first = self.ok & failed
        return replace(
            self,
            fault=jnp.where(is_first, jnp.int32(fault), self.fault),
            detail=jnp.where(is_first, jnp.int32(detail), self.detail),
        )

    def flag_row(self, row: Array, fault: Fault) -> "Status":
        """Return the status with a fault recorded at this row, unless the row is `NO_ROW`."""
        return self.flag(row != NO_ROW, fault, row)

    def then(self, later: "Status") -> "Status":
        """Combine this with the status of a later stage, and keep the first fault and the larger condition number."""
        merged = self.flag(~later.ok, later.fault, later.detail)
        return replace(merged, condition=jnp.maximum(self.condition, later.condition))

    def with_condition(self, condition: Array) -> "Status":
        """Return the status with the larger of its condition number and this one. A NaN is ignored."""
        return replace(self, condition=jnp.fmax(self.condition, condition))

    def poison(self, tree: T) -> T:
        """Return a result as it is, or as NaN after a fault. It multiplies by NaN, so that the gradient is NaN too."""
        return jax.tree.map(lambda leaf: leaf * jnp.where(self.ok, 1, jnp.nan).astype(leaf.dtype), tree)

    def report(self, *, first_row: int = 0, warn_of_rounding: bool = True, **words: Any) -> None:
        """Raise the fault, or warn of lost digits. Do nothing if the status is traced, as under jit or vmap.

        Args:
            first_row: the position in the user's data of the first row that the program saw, if it saw one block.
            warn_of_rounding: whether to warn of lost digits. A fault is raised either way.
            words: values for the message's other blanks, such as `name`, `remedy` and `k`. A fault whose message has a
                blank other than `name` or `remedy` needs its value here.
        """
        if any(isinstance(leaf, jax.core.Tracer) for leaf in (self.fault, self.detail)):
            return
        dtype = self.condition.dtype  # the type that the work was done in
        float64_advice = f" For more precision, {USE_FLOAT64}." if dtype == jnp.float32 else ""
        if fault := int(self.fault):
            error_type, template = _MESSAGES[fault]
            words = {"name": "x", "remedy": "use a stronger prior (raise alpha)", **words}
            detail = int(self.detail)
            if fault in _FAULTS_IN_A_BLOCK:
                detail += first_row
            raise error_type(template.format(detail=detail, dtype=dtype, float64=float64_advice, **words))
        if not warn_of_rounding or isinstance(self.condition, jax.core.Tracer):
            return
        condition = float(self.condition)
        if condition * float(jnp.finfo(dtype).eps) > _RELATIVE_ERROR_TO_WARN:
            warn(
                f"This problem has condition number {condition:.1e}, so {dtype} leaves about two correct digits. "
                f"Centre and scale the inputs, or regularise more.{float64_advice}",
                PrecisionWarning,
            )

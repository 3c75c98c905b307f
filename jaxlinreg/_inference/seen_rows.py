"""Tell whether a belief was conditioned on some labelled rows already, so that a check on them would count them twice.

A replicate has the inputs of an earlier row and a label of its own, so labels are compared as well as inputs.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from .._arrays.inputs import LabelledRows
from .._arrays.padding import padded_data
from .._runtime.devices import on_host, run_program
from .._runtime.errors import NumericalError, PrecisionWarning, collecting
from .._runtime.target import is_staging
from .beliefs import SingleBelief
from .prediction import predict
from .process.function_space import FunctionSpace, _observations
from .process.process import Process
from .weights.posterior import Posterior
from .weights.weight_space import WeightSpace

# A table with few distinct rows repeats them by chance. More copies than are this likely are no accident.
_CHANCE = 1e-6
# Two posteriors are compared at this many rows. They agree within this share of what new labels would change.
_COMPARED_ROWS = 256
_AGREEMENT = 1e-3


def refuse_seen_rows(belief: SingleBelief, data: LabelledRows, verb: str) -> None:
    """Raise if the belief has seen these rows. Under jit, vmap or grad nothing can be checked."""
    if is_staging() or len(data.x) == 0:
        return
    if isinstance(belief, Process):
        has_seen = _holds_rows(belief, data) or _mean_rests_on(belief, data)
    else:
        has_seen = isinstance(belief, Posterior) and _results_from(belief, data)
    if has_seen:
        raise ValueError(
            f"This belief was conditioned on these rows already, so {verb} would count each label twice and flatter "
            f"the model. Pass its .model, with all the labelled rows: {verb}(belief.model, x, y)."
        )


def _keys(rows: np.ndarray, dtype: np.dtype) -> list[bytes]:
    """Make a key for each row, which is equal for rows that are equal in this precision."""
    return [row.tobytes() for row in np.nan_to_num(rows.astype(dtype) + 0, nan=np.inf)]


def _input_keys(held: jax.Array, given: jax.Array) -> tuple[list[bytes], list[bytes]]:
    dtype = min(held.dtype, given.dtype, key=lambda dtype: (dtype.kind != "f", dtype.itemsize))
    return _keys(on_host(held), dtype), _keys(on_host(given), dtype)


def _mostly_shared(held: Sequence[Hashable], given: Sequence[Hashable]) -> bool:
    """Say whether at least half of the shorter list is in the longer one."""
    return 2 * (Counter(held) & Counter(given)).total() >= max(min(len(held), len(given)), 1)


def _are_copies(held: Sequence[Hashable], given: Sequence[Hashable]) -> bool:
    """Say whether two lists are the same, or share more than two samples of one population would."""
    from scipy.special import bdtrc  # slow to import

    shorter, longer = sorted([Counter(held), Counter(given)], key=Counter.total)
    if shorter == longer:
        return True
    # A new row repeats one of the longer list about as often as those repeat each other (Good and Turing's estimate).
    n_repeated = sum(count for count in longer.values() if count > 1)
    repeat_rate = (n_repeated + 1) / (longer.total() + 2)
    return _mostly_shared(held, given) and bdtrc((shorter & longer).total() - 1, shorter.total(), repeat_rate) < _CHANCE


def _residuals(process: Process, data: LabelledRows) -> np.ndarray:
    """Compute the labels less the prior's mean, (n, t), exactly as the process would hold them."""
    state = FunctionSpace.of(process)
    observed, _ = run_program(_observations, (state,), (padded_data(data, state),), work=state.work(data.x))
    return np.asarray(observed.residuals)[: len(data.x)].reshape(len(data.x), -1)


def _counted_rows(data: LabelledRows) -> np.ndarray:
    return np.arange(len(data.x)) if data.weight is None else np.flatnonzero(on_host(data.weight))


def _holds_rows(process: Process, data: LabelledRows) -> bool:
    """Compare the rows with those that the process keeps."""
    observed = process._observed
    held_x, given_x = _input_keys(observed.x, data.x)
    held_rows, given_rows = np.flatnonzero(np.asarray(observed.sqrt_precision)), _counted_rows(data)
    if not _mostly_shared([held_x[row] for row in held_rows], [given_x[row] for row in given_rows]):
        return False
    held_y = _keys(np.asarray(observed.residuals), observed.residuals.dtype)
    given_y = _keys(_residuals(process, data), observed.residuals.dtype)
    held = [(held_x[row], held_y[row]) for row in held_rows]
    given = [(given_x[row], given_y[row]) for row in given_rows]
    # Replicates of counts or classes often agree, but not all of them do.
    only_held, only_given = Counter(held) - Counter(given), Counter(given) - Counter(held)
    has_new_labels = not {x for x, _ in only_held}.isdisjoint(x for x, _ in only_given)
    return not has_new_labels and _are_copies(held, given)


def _mean_rests_on(process: Process, data: LabelledRows) -> bool:
    """Compare the rows with those of a large fit, which keeps their inputs and dual weights but not their labels.

    A label's residual is its dual weight times α/β, to the solver's tolerance.
    """
    if (trend := process._trend) is None:
        return False
    held_x, given_x = _input_keys(trend.x, data.x)
    given_rows = _counted_rows(data)
    if not _are_copies(held_x, [given_x[row] for row in given_rows]):
        return False
    alpha, beta = float(process.model.alpha), float(process.model.beta)
    held_residuals = defaultdict(list)
    for key, dual in zip(held_x, np.asarray(trend.dual), strict=True):
        held_residuals[key].append(np.atleast_1d(dual) * alpha / beta)
    residuals = _residuals(process, data)
    gaps = [
        np.abs(held_residuals[given_x[row]] - residuals[row]).max(1).min()
        for row in given_rows
        if given_x[row] in held_residuals
    ]
    # Half of all replicates differ by over 0.95 of the noise's deviation.
    return bool(np.median(gaps) < 0.1 * beta**-0.5)


def _results_from(posterior: Posterior, data: LabelledRows) -> bool:
    """Say whether these rows alone give this posterior. It keeps no rows, so a part of them cannot be recognised."""
    with collecting(PrecisionWarning):
        refitted, status = WeightSpace.of(posterior.model).conditioned(data)
        if not (bool(status.ok) and bool(posterior.ok)) or refitted.mean.shape != posterior.mean.shape:
            return False
        rows = _counted_rows(data)[:_COMPARED_ROWS]
        x = jax.device_put(on_host(data.x)[rows])
        try:
            ours, theirs = (jax.tree.map(np.asarray, predict(belief, x)) for belief in (posterior, refitted))
        except NumericalError:
            return False
    if len(rows) == 0 or not np.allclose(ours.latent_variance, theirs.latent_variance, rtol=_AGREEMENT, atol=0):
        return False
    replicate_effect = np.sqrt(np.square(on_host(data.y)[rows] - ours.mean).mean() / len(data.x))
    rounding = 16 * np.finfo(ours.mean.dtype).eps * np.abs(ours.mean).max()
    return bool(np.abs(ours.mean - theirs.mean).max() <= _AGREEMENT * replicate_effect + rounding)

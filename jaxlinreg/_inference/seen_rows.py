"""Detect labelled rows that a posterior has seen already, which `log_evidence` or `leave_one_out` would count twice.

Here the *held* rows are those that the belief has seen, and the *new* rows are those that the caller passes. A
replicate has the inputs of a held row but a fresh label, so labels are compared as well as inputs. The tests are
heuristic, and can miss an overlap. A *residual* is a label less the prior's mean and any added mean, which is how a
process holds its labels. There are t outputs.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from .._arrays.inputs import LabelledRows
from .._arrays.padding import pad_labelled_rows
from .._runtime.devices import on_host
from .._runtime.errors import NumericalError, PrecisionWarning, collecting
from .._runtime.processor import is_staging
from .beliefs import SingleBelief
from .prediction import predict_unclipped
from .process.function_space import FunctionSpace
from .process.process import Process
from .weights.posterior import Posterior
from .weights.weight_space import WeightSpace

# A table with few distinct rows repeats them by chance. An overlap with a p-value below this counts as a copy.
_SIGNIFICANCE = 1e-6
# Two posteriors are compared at up to this many rows.
_COMPARED_ROWS = 256
# Two posteriors agree if their variances differ by at most this share, and their means by at most this share of the
# change that fresh labels would make.
_AGREEMENT = 1e-3
# Labels are the same if their median gap is below this many noise standard deviations. Replicates with Gaussian noise
# have a median gap of 0.95 of them.
_SAME_LABEL_GAP = 0.1


def refuse_seen_rows(belief: SingleBelief, data: LabelledRows, verb: str) -> None:
    """Raise an error that names the function `verb` if the belief has seen these rows.

    Under jit, vmap or grad the rows' values are unknown, so nothing is checked.
    """
    if is_staging() or len(data.x) == 0:
        return
    if isinstance(belief, Process):
        has_seen = _holds_rows(belief, data) or _added_mean_holds_rows(belief, data)
    else:
        has_seen = isinstance(belief, Posterior) and _is_reproduced_by(belief, data)
    if has_seen:
        raise ValueError(
            f"This belief was conditioned on these rows already, so {verb} would count each label twice and flatter "
            f"the model. Pass its .model, with all the labelled rows: {verb}(belief.model, x, y)."
        )


def _row_keys(rows: np.ndarray, dtype: np.dtype) -> list[bytes]:
    """Return a key for each row, which is equal for rows that are equal in this dtype."""
    # Adding 0 turns −0.0 into 0.0, and every NaN becomes one value, since their bytes may differ.
    return [row.tobytes() for row in np.nan_to_num(rows.astype(dtype) + 0, nan=np.inf)]


def _input_keys(held: jax.Array, new: jax.Array) -> tuple[list[bytes], list[bytes]]:
    """Return the keys of two sets of inputs, in the narrower of their floating types."""
    dtype = min(held.dtype, new.dtype, key=lambda dtype: (dtype.kind != "f", dtype.itemsize))
    return _row_keys(on_host(held), dtype), _row_keys(on_host(new), dtype)


def _mostly_shared(held: Sequence[Hashable], new: Sequence[Hashable]) -> bool:
    """Say whether at least half of the shorter list is in the longer one. It is False if either list is empty."""
    n_shared = (Counter(held) & Counter(new)).total()
    return 2 * n_shared >= max(min(len(held), len(new)), 1)


def _are_copies(held: Sequence[Hashable], new: Sequence[Hashable]) -> bool:
    """Say whether two lists have the same items, or overlap more than independent samples of one population would."""
    from scipy.special import bdtrc  # This is slow to import.

    shorter, longer = sorted([Counter(held), Counter(new)], key=Counter.total)
    if shorter == longer:
        return True
    if not _mostly_shared(held, new):
        return False
    # The Good–Turing estimate: a fresh row matches the longer list about as often as that list's rows repeat.
    n_repeated = sum(count for count in longer.values() if count > 1)
    # Laplace's rule of succession keeps that rate away from 0 and 1.
    repeat_rate = (n_repeated + 1) / (longer.total() + 2)
    # This is the binomial probability of sharing at least as many rows.
    p_value = bdtrc((shorter & longer).total() - 1, shorter.total(), repeat_rate)
    return p_value < _SIGNIFICANCE


def _residuals(process: Process, data: LabelledRows) -> np.ndarray:
    """Return the new rows' residuals, (n, t), rounded as the process would hold them."""
    view = FunctionSpace.of(process)
    observed, _ = view.compute_observations(pad_labelled_rows(data, view), work=view.work(data.x))
    return np.asarray(observed.residuals)[: len(data.x)].reshape(len(data.x), -1)


def _counted_rows(data: LabelledRows) -> np.ndarray:
    """Return the positions of the rows whose weight is not zero."""
    return np.arange(len(data.x)) if data.weight is None else np.flatnonzero(on_host(data.weight))


def _snapped_to_held(residual: np.ndarray, held: np.ndarray | None, rounding: np.ndarray) -> tuple[float, ...]:
    """Return the nearest of the held residuals, (k, t), if it is within `rounding`, and otherwise `residual`, (t,)."""
    if held is not None:
        nearest = held[np.abs(held - residual).max(1).argmin()]
        if (np.abs(nearest - residual) <= rounding).all():
            residual = nearest
    return tuple(residual.tolist())


def _holds_rows(process: Process, data: LabelledRows) -> bool:
    """Say whether the new rows are mostly copies of the process's held rows, in both inputs and labels."""
    observed = process._observed
    held_keys, new_keys = _input_keys(observed.x, data.x)
    # A slot of padding has a `sqrt_precision` of zero.
    held_rows = np.flatnonzero(np.asarray(observed.sqrt_precision))
    new_rows = _counted_rows(data)
    if not _mostly_shared([held_keys[row] for row in held_rows], [new_keys[row] for row in new_rows]):
        return False
    held_residuals = np.asarray(observed.residuals).reshape(len(held_keys), -1)
    new_residuals = _residuals(process, data)
    # The two sets of residuals may have been rounded in different floating types.
    labels = on_host(data.y).reshape(new_residuals.shape)
    arrays = (held_residuals, new_residuals, labels)
    epsilon = max(np.finfo(array.dtype).eps for array in arrays if array.dtype.kind == "f")
    rounding = 2 * epsilon * (np.abs(labels) + np.abs(new_residuals))
    rows_by_key: defaultdict[bytes, list[int]] = defaultdict(list)
    for row in held_rows.tolist():
        rows_by_key[held_keys[row]].append(row)
    residuals_by_key = {key: held_residuals[rows] for key, rows in rows_by_key.items()}
    # Each row becomes a pair (key, residuals), so that a copy of a held row is equal to it.
    held = [(held_keys[row], tuple(held_residuals[row].tolist())) for row in held_rows]
    new = [
        (new_keys[row], _snapped_to_held(new_residuals[row], residuals_by_key.get(new_keys[row]), rounding[row]))
        for row in new_rows
    ]
    # Replicates of counts or classes often have equal labels. But one input with a different label shows fresh data.
    only_held, only_new = Counter(held) - Counter(new), Counter(new) - Counter(held)
    has_fresh_labels = not {key for key, _ in only_held}.isdisjoint(key for key, _ in only_new)
    return not has_fresh_labels and _are_copies(held, new)


def _added_mean_holds_rows(process: Process, data: LabelledRows) -> bool:
    """Say whether these are the rows of the process's added mean.

    The *added mean* is kernel(·, rows) · dual weights, which a process has if its labels were too many to factor. It
    keeps the rows' inputs and dual weights, but not their labels. However, (K + ridge · I) dual = labels − prior mean,
    for the rows' kernel matrix K and their ratio of noise to signal, the *ridge*. So each row's residual is
    dual × ridge, to the solver's tolerance.
    """
    added_mean = process._added_mean
    if added_mean is None:
        return False
    held_keys, new_keys = _input_keys(added_mean.x, data.x)
    new_rows = _counted_rows(data)
    if not _are_copies(held_keys, [new_keys[row] for row in new_rows]):
        return False
    # The factored rows show the ridge. It is less than α/β where calibration has raised the noise alone.
    sqrt_precision = np.asarray(process._observed.sqrt_precision, float)
    ridge = np.median(sqrt_precision[sqrt_precision > 0]) ** -2
    held_residuals = defaultdict(list)
    for key, dual in zip(held_keys, np.asarray(added_mean.dual), strict=True):
        held_residuals[key].append(np.atleast_1d(dual) * ridge)
    residuals = _residuals(process, data)
    # Each new label is compared with the nearest held label at the same inputs.
    gaps = [
        np.abs(held_residuals[new_keys[row]] - residuals[row]).max(1).min()
        for row in new_rows
        if new_keys[row] in held_residuals
    ]
    return bool(np.median(gaps) < _SAME_LABEL_GAP * np.sqrt(ridge / float(process.model.alpha)))


def _is_reproduced_by(posterior: Posterior, data: LabelledRows) -> bool:
    """Say whether conditioning the prior on exactly these rows reproduces this posterior.

    A Posterior does not keep its labels, so a subset of its rows cannot be recognised.
    """
    with collecting(PrecisionWarning):  # This silences warnings about a refit that the caller never asked for.
        refitted, status = WeightSpace.of(posterior.model).conditioned(data)
        if not (bool(status.ok) and bool(posterior.ok)) or refitted.mean.shape != posterior.mean.shape:
            return False
        rows = _counted_rows(data)[:_COMPARED_ROWS]
        x = jax.device_put(on_host(data.x)[rows])
        # These are the Gaussians' own means, not clipped to any range of the labels.
        try:
            held, new = (jax.tree.map(np.asarray, predict_unclipped(belief, x)) for belief in (posterior, refitted))
        except NumericalError:
            return False
    if len(rows) == 0 or not np.allclose(held.latent_variance, new.latent_variance, rtol=_AGREEMENT, atol=0):
        return False
    # Fresh labels at the same inputs would move the means by about the standard error of the labels' average.
    replicate_effect = np.sqrt(np.square(on_host(data.y)[rows] - held.mean).mean() / len(data.x))
    rounding = 16 * np.finfo(held.mean.dtype).eps * np.abs(held.mean).max()  # The 16 is an empirical margin.
    return bool(np.abs(held.mean - new.mean).max() <= _AGREEMENT * replicate_effect + rounding)

"""Wild labels: those that the inputs cannot explain. Each earns so much noise of its own that it is left out.

Labels are suspected if they or their leave-one-out errors stand apart, unless the other labels foretell them. The model
is then tuned without the suspects, and those that it misses by far more than any other label are wild (after Ament and
others, 2024).
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._regression.conditioning import leave_one_out
from .._regression.prediction import predict
from .._regression.process import Process
from .._runtime.errors import AssumptionWarning, LabelWarning, NumericalError, PrecisionWarning, collecting, warn
from .._runtime.sources import Source
from .neighbours import nearest
from .output import Output

_FEWEST_LABELS = 8
_MOST_REFITS = 3
# How many times the next largest error makes a label suspect, and how many make it wild.
_SUSPECT_GAP = 2
_WILD_GAP = 5
# A search has most to lose by doubting good news, and a bent scale expects a long tail.
_WIDE_GAP = 20
# A label within the range of this many of its nearest neighbours' may lie at a jump.
_NEIGHBOURS = 8
_NEIGHBOURS_AMONG = 4096
# Beside labels this many times their distance from the middle, the others' differences are lost in rounding.
_LOST = 1e10


class Errors(NamedTuple):
    """For each label, given the others: its error, and that error's size in deviations."""

    errors: np.ndarray
    sizes: np.ndarray


def drowning(labels: np.ndarray) -> np.ndarray:
    """Which labels are so far out, as a penalty of 1e27 is, that no model could hold both them and the rest."""
    sizes = np.abs(labels.astype(float))
    # The greatest float is a common penalty, and may be most of the labels.
    is_far = (sizes > 1e37) & (sizes.min(initial=np.inf) < 1e20) & (len(np.unique(sizes[sizes > 1e37])) <= 2)
    if len(rest := np.unique(labels[~is_far].astype(float))) < 3:
        return is_far
    distances = np.abs(labels / 2 - np.median(rest) / 2)
    typical = np.median(np.abs(rest / 2 - np.median(rest) / 2))
    return is_far | (_beyond_a_gap(distances, _WIDE_GAP, 1 / 2) & (distances / _LOST > typical))


def _beyond_a_gap(sizes: np.ndarray, gap: float, share: float = 1 / 3) -> np.ndarray:
    """Which sizes lie above the lowest such gap in the largest share of them."""
    ordered = np.sort(sizes)[len(sizes) - int(share * len(sizes)) - 1 :]
    is_gap = (ordered[:-1] > 0) & (ordered[1:] / gap > ordered[:-1])
    return sizes > (ordered[is_gap.argmax()] if is_gap.any() else np.inf)


def _left_out(output: Output) -> Errors:
    """Exact for the labels that calibrate a process. The others are taken to have those labels' typical variance."""
    n = len(output.x)
    left_out = output.left_out
    errors, variances = np.zeros(n), np.ones(n)
    if isinstance(output.belief, Process) and left_out is not None:
        variances *= np.median(left_out.variances)
        factored = output.factored_rows
        dual = np.asarray(output.belief._dual, float)[: len(factored)]
        errors[factored] = float(output.model.alpha) * dual * variances[factored]
        if len(others := np.setdiff1d(np.arange(n), factored)):
            errors[others] = output.labels[others] - output.means(output.x[others])
        errors[left_out.rows], variances[left_out.rows] = left_out.errors, left_out.variances
    else:
        with contextlib.suppress(NumericalError), collecting(PrecisionWarning):
            found = leave_one_out(output.model, output.x, output.labels, noise_scale=output.noise_scale)
            errors = output.labels - np.asarray(found.mean)
            variances = np.asarray(found.variance, float)
    return Errors(errors, np.abs(errors) / np.sqrt(variances))


def _judged(output: Output, x: np.ndarray, labels: np.ndarray, is_out: np.ndarray) -> Errors:
    """By a model that lacks the labels that are out."""
    errors, sizes = np.zeros((2, len(x)))
    errors[~is_out], sizes[~is_out] = _left_out(output)
    found = predict(output.belief, x[is_out])
    errors[is_out] = output.scale.forward(labels[is_out]) - np.asarray(found.mean)
    sizes[is_out] = np.abs(errors[is_out]) / np.sqrt(np.asarray(found.variance, float))
    return Errors(errors, sizes)


def _unlike_their_neighbours(output: Output, x: np.ndarray, labels: np.ndarray, is_suspect: np.ndarray) -> np.ndarray:
    others = np.flatnonzero(~is_suspect)
    others = others[:: -(-len(others) // _NEIGHBOURS_AMONG)]
    around = labels[None, others]
    suspects = labels[is_suspect]
    is_inside = (suspects >= around.min()) & (suspects <= around.max())
    if output.model.has_kernel and is_inside.any():
        count = min(_NEIGHBOURS, len(others))
        around = labels[others][nearest(output.model, Source(x[is_suspect], "x"), x[others], count)]
    margin = np.ptp(around, axis=1) / 4
    is_apart = (suspects < around.min(1) - margin) | (suspects > around.max(1) + margin)
    # A row with a gap might be anyone's neighbour.
    may_be_anywhere = np.isnan(x[is_suspect]).any(1)
    is_unlike = is_suspect.copy()
    is_unlike[is_suspect] = is_apart & ~(may_be_anywhere & is_inside)
    return is_unlike


def _are_explained(output: Output, found: Errors, is_suspect: np.ndarray) -> bool:
    """Whether the other labels foretell over half of how far these lie out, as they do beyond a jump."""
    distances = np.abs(output.labels[is_suspect] - np.median(output.labels[~is_suspect]))
    return bool(np.median(np.abs(found.errors[is_suspect]) - distances / 2) < 0)


class _Trial(NamedTuple):
    """The arguments of `tamed`."""

    fitted: Callable[[np.ndarray], Output]
    x: np.ndarray
    labels: np.ndarray
    is_trusted: np.ndarray
    sign: int

    def standing_out(self, output: Output, rows: np.ndarray, found: Errors, gap: float) -> np.ndarray:
        """Among these rows. Small errors never count, however much smaller the others are."""
        labels = self.labels[rows]
        is_far = _beyond_a_gap(found.sizes, gap) & ~self.is_trusted[rows]
        is_far &= (self.sign * found.errors <= 0) | _beyond_a_gap(found.sizes, _WIDE_GAP)
        if not is_far.any() or np.ptp(labels[~is_far]) == 0:
            return np.zeros(len(rows), bool)
        is_far &= np.abs(found.errors) > output.scale.forward(labels[~is_far]).std() / 2
        return _unlike_their_neighbours(output, self.x[rows], labels, is_far) if is_far.any() else is_far

    def suspects(self, output: Output, rows: np.ndarray) -> np.ndarray:
        """A model that makes a spike of a wild label errs at its neighbours too, so the labels themselves count."""
        found = _left_out(output)
        distances = np.abs(self.labels[rows] - np.median(self.labels[rows]))
        by_label = Errors(output.labels - np.median(output.labels), distances)
        groups = (
            self.standing_out(output, rows, by_label, _WIDE_GAP if output.scale.bend else _SUSPECT_GAP),
            self.standing_out(output, rows, found, _SUSPECT_GAP),
        )
        return next(
            (own for own in groups if own.any() and not _are_explained(output, found, own)), np.zeros(len(rows), bool)
        )

    def verdict(self, output: Output, rows: np.ndarray) -> tuple[Output, np.ndarray] | None:
        """For a model of these rows. If some are wild: the model without them, and all the labels that it lacks."""
        is_wild = self.suspects(output, rows)
        for _ in range(_MOST_REFITS):
            if not is_wild.any():
                return None
            is_out = is_wild
            is_kept = np.isin(np.arange(len(self.x)), rows[~is_wild])
            with collecting(AssumptionWarning):
                output = self.fitted(is_kept)
            found = _judged(output, self.x[rows], self.labels[rows], is_out)
            is_wild = is_out & self.standing_out(output, rows, found, _WILD_GAP)
            # Labels that are mostly noise, as a screen's misses are, cannot refute a hit.
            if np.square(found.errors[~is_out]).mean() > output.labels.var() / 2:
                is_wild &= self.sign * found.errors <= 0
            if (is_wild == is_out).all():
                return output, ~is_kept
        return None


def tamed(
    fitted: Callable[[np.ndarray], Output], x: np.ndarray, labels: np.ndarray, is_trusted: np.ndarray, sign: int = 0
) -> tuple[Output, np.ndarray]:
    """fitted(is_kept) models some of the labels. Returns the model without the wild ones, and which those are.

    `sign` is 1 in a search for high labels, and −1 in one for low labels.
    """
    labels = labels.astype(float)
    is_wild = np.zeros(len(x), bool)
    output = fitted(~is_wild)
    # The wildest labels may hide others.
    for _ in range(_MOST_REFITS if len(x) >= _FEWEST_LABELS and not is_trusted.all() else 0):
        rest = np.flatnonzero(~is_wild)
        if (found := _Trial(fitted, x, labels, is_trusted, sign).verdict(output, rest)) is None:
            break
        output, is_wild = found
    return output, is_wild


def warn_of_wild(rows: np.ndarray, labels: np.ndarray, output: str | None) -> None:
    if len(rows):
        shown = ", ".join(f"{label:.6g}" for label in labels[:5])
        warn(
            f"Rows {rows[:20].tolist()}{f' of {output!r}' if output else ''}, {len(rows):,} in all, have labels such "
            f"as {shown} that their inputs cannot explain, so the model leaves them out. Correct them, or if they are "
            "right, give their errors in noise=.",
            LabelWarning,
            rows=rows,
        )

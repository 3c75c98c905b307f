"""What `fit` and `suggest` do with doubtful values. No rule here fits a model, and a known noise overrides them all.

Sizes alone cannot tell many false labels from as many true events, and dropping true data does the greater harm. So
only codes are missing at any share. A search caps very bad labels, and `fit` leaves out a few slips.
"""

import numpy as np

from .._preprocessing.missing_codes import is_code
from .._runtime.errors import AssumptionWarning, LabelWarning, warn
from .constants import FEWEST_FOR_A_SLIP, FEWEST_OTHERS, LABELS_PER_SLIP, PEAK_NEIGHBOURS
from .labels import Labels, Series


def coded_labels(labels: Labels) -> np.ndarray:
    """Marks the labels, (n, t), that are codes for a missing value. A warning names their rows."""
    is_coded = np.zeros(labels.columns.shape, bool)
    for output, series in enumerate(labels.by_output()):
        is_coded[:, output] = is_code(series.columns[:, 0]) & ~series.is_trusted
        rows = np.flatnonzero(is_coded[:, output])
        _warn_of_labels(rows, series.columns[rows, 0], series.name)
    return is_coded


def without_slips(x: np.ndarray, series: Series, rows: np.ndarray, categories: tuple[int, ...]) -> np.ndarray:
    """Returns those of these rows whose labels are no slips. A warning names the others."""
    if series.classes is not None:
        return rows
    labels = series.columns[rows, 0].astype(float)
    is_slip = slips(x[rows], labels, series.is_trusted[rows], categories)
    _warn_of_labels(rows[is_slip], labels[is_slip], series.name)
    return rows[~is_slip]


def slips(x: np.ndarray, labels: np.ndarray, is_trusted: np.ndarray, categories: tuple[int, ...]) -> np.ndarray:
    """Marks the few labels, (n,), that lie far outside all the others, although their inputs give no reason to."""
    is_far = _far_outside(labels, is_trusted)
    if is_far.any():
        is_far = _far_outside(labels, is_trusted | _has_unusual_inputs(x, is_far, categories))
    if is_far.any() and not _is_led_up_to(x, labels, is_far):
        return is_far
    return np.zeros(len(labels), bool)


def _far_outside(labels: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Marks the largest set of a few labels that all lie far outside the range of the rest."""
    n = len(labels)
    is_far = np.zeros(n, bool)
    most = min(max(n // LABELS_PER_SLIP, 1), int(np.count_nonzero(~is_kept)))
    low, high = np.quantile(np.unique(labels), [0.25, 0.75]) if n else (0, 0)
    if n < FEWEST_FOR_A_SLIP or low == high:
        return is_far
    offsets = labels - np.median(labels)
    order = np.argsort(np.where(is_kept, 0, -np.abs(offsets)), kind="stable")
    ordered = offsets[order]
    # Entry i of each array below is about leaving out the first i + 1 labels.
    rest_low = np.minimum.accumulate(ordered[::-1])[::-1][1 : most + 1]
    rest_high = np.maximum.accumulate(ordered[::-1])[::-1][1 : most + 1]
    nearest_above = np.minimum.accumulate(np.where(ordered > 0, ordered, np.inf)[:most])
    nearest_below = np.maximum.accumulate(np.where(ordered <= 0, ordered, -np.inf)[:most])
    gaps = np.minimum(nearest_above - rest_high, rest_low - nearest_below)
    spans = rest_high - rest_low
    # Wide gaps come by chance among few labels, and in a long tail. Labels with no such tail span at most about four
    # quartile ranges, or three times their shorter side.
    tailless_spans = np.minimum(4 * (high - low), 3 * np.minimum(rest_high, -rest_low))
    discounts = np.square(np.minimum(tailless_spans, spans) / np.where(spans > 0, spans, 1))
    is_gap = discounts * gaps / (1 + (LABELS_PER_SLIP / n) ** 2) > spans
    is_far[order[: np.flatnonzero(is_gap).max(initial=-1) + 1]] = True
    return is_far


def _has_unusual_inputs(x: np.ndarray, is_far: np.ndarray, categories: tuple[int, ...]) -> np.ndarray:
    """Marks the far rows that no other row can refute: the only runs of a level, or those far out in some input."""
    is_unusual = np.zeros(len(x), bool)
    for column, values in enumerate(x.T):
        others = np.unique(values[~is_far & ~np.isnan(values)])
        if column in categories or len(others) <= len(x) ** 0.5:
            is_unusual |= ~np.isin(values, others) & ~np.isnan(values)
        else:
            is_unusual |= np.maximum(others[0] - values, values - others[-1]) > others[-1] - others[0]
    return is_far & is_unusual


def _is_led_up_to(x: np.ndarray, labels: np.ndarray, is_far: np.ndarray) -> bool:
    """Says whether the far labels lie beyond a jump, at a peak or at the end of a slope."""
    from scipy.spatial import KDTree  # slow to import
    from scipy.stats import rankdata

    ranks = rankdata(np.nan_to_num(x, nan=np.inf), axis=0) / len(x)
    # Beyond a jump they crowd into a narrower stretch of one input than so many random rows would.
    count = np.count_nonzero(is_far)
    stretches = ((ranks >= ranks[is_far].min(0)) & (ranks <= ranks[is_far].max(0))).mean(0)
    if x.shape[1] * count * stretches.min() ** (count - 1) < 0.02:
        return True
    # At a peak they have a neighbour beyond Tukey's fence, on their own side.
    low, high = np.quantile(labels, [0.25, 0.75])
    sides = 1 * (labels > high + 1.5 * (high - low)) - 1 * (labels < low - 1.5 * (high - low))
    neighbours = KDTree(ranks).query(ranks[is_far], PEAK_NEIGHBOURS + 1)[1]
    is_alike = (sides[neighbours] == sides[is_far, None]) & (neighbours != np.flatnonzero(is_far)[:, None])
    # On a slope they lie further along the trend of the other labels than any of those. It explains only so much.
    trend = ranks @ ((ranks[~is_far] - 0.5).T @ (rankdata(labels[~is_far]) - (len(x) - count + 1) / 2))
    is_at_the_end = np.where(sides > 0, trend > trend[~is_far].max(), trend < trend[~is_far].min())[is_far]
    is_at_the_end &= np.abs(labels[is_far] - np.median(labels)) < 10 * np.ptp(labels[~is_far])
    return bool((is_alike.any(1) | is_at_the_end).mean() > 0.5)


def ceiling(labels: np.ndarray, at_least: float = -np.inf) -> float:
    """Returns the value at which to cap very high labels, so that they stay the highest and set no scale.

    It is infinite if none is very high, and otherwise above `at_least`, which may be a limit or a target.
    """
    values = np.unique(np.append(labels, at_least) if np.isfinite(at_least) else labels)
    spans = values[:-1] - values[:1]
    # The more labels lie beyond a gap, the likelier they are a real regime, and the wider the gap must be.
    shares_beyond = np.arange(len(values) - 1, 0, -1) / len(values)
    is_gap = (np.diff(values) / (1 + (LABELS_PER_SLIP * shares_beyond) ** 2) > spans) & (values[:-1] >= at_least)
    is_gap[: max(FEWEST_OTHERS, len(values) // 4) - 1] = False
    # A gap among the lower half shows labels that run over decades, which the search's own warp is for.
    if not is_gap.any() or (last := is_gap.argmax()) + 1 < len(values) / 2:
        return np.inf
    return float(values[last] + spans[last] / 4)


def outstanding(worth: np.ndarray) -> np.ndarray:
    """Marks the few highest values, (n,), if they pass all the others by more than the others' whole range."""
    ordered = np.sort(worth)
    tops = ordered[max(len(worth) - 1 - max(len(worth) // LABELS_PER_SLIP, 1), FEWEST_OTHERS - 1) :]
    is_gap = np.diff(tops) > tops[:-1] - ordered[:1]
    return worth >= tops[1:][is_gap].min(initial=np.inf)


def _warn_of_labels(rows: np.ndarray, labels: np.ndarray, output: str | None) -> None:
    """Names the rows whose labels are left out, as codes or as slips."""
    if len(rows):
        shown = ", ".join(f"{label:.6g}" for label in labels[:5])
        warn(
            f"Rows {rows[:20].tolist()}{f' of {output!r}' if output else ''}, {len(rows):,} in all, have labels such "
            f"as {shown} that their inputs cannot explain, so the model leaves them out. Correct them, or if they are "
            "right, give their errors in noise=.",
            LabelWarning,
            rows=rows,
        )


def without_coded_inputs(x: np.ndarray, bounds: np.ndarray, takes_missing: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the inputs with NaN for each code, and which rows the model can then use. A warning names the rows."""
    is_coded = (x < bounds[0]) | (x > bounds[1])
    if len(rows := np.flatnonzero(is_coded.any(1))) == 0:
        return x, np.ones(len(x), bool)
    message = (
        f"Rows {rows[:20].tolist()} of x, {len(rows):,} in all, have inputs such as {x[is_coded][0]:.10g} that look "
        "like codes for a missing value. If one is real, make its column categorical or change its unit."
    )
    if takes_missing:
        warn(f"{message} They count as gaps.", AssumptionWarning)
    else:
        warn(f'{message} The model leaves those rows out, unless you pass missing="fill".', LabelWarning, rows=rows)
    return np.where(is_coded, np.nan, x), ~is_coded.any(1) | takes_missing

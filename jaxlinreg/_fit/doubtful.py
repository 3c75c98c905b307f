"""This module is the policy of `fit` and `suggest` on doubtful values. It knows four kinds.

- A *missing code* is a number such as −999 that stands for no value. It is never taken as a value.
- A *slip* is a mistyped label, such as one with a moved decimal point. A few are left out, except in a search.
- A *very bad* label in a search (an optimisation) is capped, so that it stays bad but does not dominate the scale.
- An *outstanding* label in a search is far better than all the rest, and is taken as exact.

Sizes alone cannot tell many false labels from as many true events, and dropping true data does the greater harm, so
these rules are cautious. None fits a model, and a label whose noise is known is exempt from them all.
Their thresholds are empirical. At most one label in `LABELS_PER_SLIP`, or else a single one, is a slip or is
outstanding. There are n rows, d inputs and t outputs.
"""

import numpy as np

from .._preprocessing.missing_codes import is_missing_code
from .._runtime.errors import AssumptionWarning, LabelWarning, warn
from .constants import (
    CAP_MARGIN,
    CROWDING_CHANCE,
    FEWEST_FOR_A_SLIP,
    FEWEST_OTHERS,
    LABELS_PER_SLIP,
    PEAK_NEIGHBOURS,
    SLOPE_REACH,
)
from .labels import Labels, OutputLabels


def mark_missing_codes(labels: Labels) -> np.ndarray:
    """Mark the labels, (n, t), that are missing codes. A warning names their rows."""
    is_coded = np.zeros(labels.columns.shape, bool)
    for output, output_labels in enumerate(labels.by_output()):
        values = output_labels.columns[:, 0]
        is_coded[:, output] = is_missing_code(values) & ~output_labels.has_known_noise
        rows = np.flatnonzero(is_coded[:, output])
        _warn_of_labels(rows, values[rows], output_labels.name)
    return is_coded


def without_missing_codes(x: np.ndarray, bounds: np.ndarray, takes_missing: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs with NaN for each missing code, and a mask of the rows that the model can then use.

    The missing codes are the values beyond `bounds`, (2, d), which holds each column's lower and upper bound. A warning
    names their rows. If the model `takes_missing` inputs, it can use every row, and otherwise only those with no code.
    """
    low, high = bounds
    is_coded = (x < low) | (x > high)
    rows = np.flatnonzero(is_coded.any(1))
    if len(rows) == 0:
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


def without_slips(x: np.ndarray, labels: OutputLabels, rows: np.ndarray, categories: tuple[int, ...]) -> np.ndarray:
    """Return those of the positions `rows` whose labels are not slips. A warning names the slips.

    Classes have no slips. `categories` holds the positions of the categorical columns of x.
    """
    if labels.classes is not None:
        return rows
    values = labels.columns[rows, 0].astype(float)
    is_slip = mark_slips(x[rows], values, labels.has_known_noise[rows], categories)
    _warn_of_labels(rows[is_slip], values[is_slip], labels.name)
    return rows[~is_slip]


def mark_slips(x: np.ndarray, labels: np.ndarray, is_exempt: np.ndarray, categories: tuple[int, ...]) -> np.ndarray:
    """Mark the few labels, (n,), that lie far outside the rest, unless they are exempt or the inputs explain it."""
    is_far = _mark_far_labels(labels, is_exempt)
    if is_far.any():  # Look again, with the far rows whose inputs are unusual exempt too.
        is_far = _mark_far_labels(labels, is_exempt | _has_unusual_inputs(x, is_far, categories))
    if is_far.any() and not _inputs_explain(x, labels, is_far):
        return is_far
    return np.zeros(len(labels), bool)


def _mark_far_labels(labels: np.ndarray, is_exempt: np.ndarray) -> np.ndarray:
    """Mark the largest set of a few labels, none of them exempt, that all lie far outside the range of the rest.

    These labels and their rows are called *far*, and the rest *ordinary*.
    """
    n = len(labels)
    is_far = np.zeros(n, bool)
    max_far = min(max(n // LABELS_PER_SLIP, 1), int(np.count_nonzero(~is_exempt)))
    lower_quartile, upper_quartile = np.quantile(np.unique(labels), [0.25, 0.75]) if n else (0, 0)
    if n < FEWEST_FOR_A_SLIP or lower_quartile == upper_quartile:
        return is_far
    offsets = labels - np.median(labels)
    farthest_first = np.argsort(np.where(is_exempt, 0, -np.abs(offsets)), kind="stable")
    ordered = offsets[farthest_first]
    # Entry i of each array below is about leaving out the farthest i + 1 labels. Its *gap* is the least distance from
    # one of those to the range of the rest, and its *span* is the size of that range.
    rest_low = np.minimum.accumulate(ordered[::-1])[::-1][1 : max_far + 1]
    rest_high = np.maximum.accumulate(ordered[::-1])[::-1][1 : max_far + 1]
    nearest_above = np.minimum.accumulate(np.where(ordered > 0, ordered, np.inf)[:max_far])
    nearest_below = np.maximum.accumulate(np.where(ordered <= 0, ordered, -np.inf)[:max_far])
    gaps = np.minimum(nearest_above - rest_high, rest_low - nearest_below)
    spans = rest_high - rest_low
    # Labels with no long tail span at most about four interquartile ranges, or three times the distance from the median
    # to the nearer end.
    tailless_spans = np.minimum(4 * (upper_quartile - lower_quartile), 3 * np.minimum(rest_high, -rest_low))
    discounts = np.square(np.minimum(tailless_spans, spans) / np.where(spans > 0, spans, 1))
    # Wide gaps arise by chance in a long tail, which `discounts` allows for, and among few labels, as the divisor does.
    is_wide_gap = discounts * gaps / (1 + (LABELS_PER_SLIP / n) ** 2) > spans
    n_far = np.flatnonzero(is_wide_gap).max(initial=-1) + 1
    is_far[farthest_first[:n_far]] = True
    return is_far


def _has_unusual_inputs(x: np.ndarray, is_far: np.ndarray, categories: tuple[int, ...]) -> np.ndarray:
    """Mark the far rows whose inputs are unlike all ordinary rows': with an unseen level, or far out in a column."""
    is_unusual = np.zeros(len(x), bool)
    for column, values in enumerate(x.T):
        usual = np.unique(values[~is_far & ~np.isnan(values)])
        # A numeric column with few distinct values is treated as categorical.
        if column in categories or len(usual) <= len(x) ** 0.5:
            is_unusual |= ~np.isin(values, usual) & ~np.isnan(values)
        else:
            is_unusual |= np.maximum(usual[0] - values, values - usual[-1]) > usual[-1] - usual[0]
    return is_far & is_unusual


def _inputs_explain(x: np.ndarray, labels: np.ndarray, is_far: np.ndarray) -> bool:
    """Say whether the far labels seem to lie beyond a jump in the function, at a peak or at the end of a slope."""
    # These are slow to import.
    from scipy.spatial import KDTree
    from scipy.stats import rankdata

    # Each input becomes its rank in its column, as a fraction from 0 to 1.
    ranks = rankdata(np.nan_to_num(x, nan=np.inf), axis=0) / len(x)
    # Beyond a jump, the far rows crowd into a narrower stretch of one input than so many random rows would. An input's
    # stretch s is the share of all rows within the far rows' range of it. k random rows fall within so short a stretch
    # with a chance of at most about k·sᵏ⁻¹, and any of the d inputs might show it.
    n_far = np.count_nonzero(is_far)
    stretches = ((ranks >= ranks[is_far].min(0)) & (ranks <= ranks[is_far].max(0))).mean(0)
    chance_of_crowding = x.shape[1] * n_far * stretches.min() ** (n_far - 1)
    if chance_of_crowding < CROWDING_CHANCE:
        return True
    # At a peak, a far label has a neighbour beyond Tukey's fence, on the same side.
    low, high = np.quantile(labels, [0.25, 0.75])
    is_high, is_low = labels > high + 1.5 * (high - low), labels < low - 1.5 * (high - low)
    # A side is 1 above the upper fence, −1 below the lower one, and 0 between them.
    sides = is_high.astype(int) - is_low.astype(int)
    _, neighbours = KDTree(ranks).query(ranks[is_far], k=PEAK_NEIGHBOURS + 1)  # Each row finds itself too.
    is_alike = (sides[neighbours] == sides[is_far, None]) & (neighbours != np.flatnonzero(is_far)[:, None])
    # On a slope, a far row lies further along the ordinary labels' linear trend than any ordinary row, and its label
    # is not too far out. The trend's direction is Σᵢ (input ranksᵢ − ½) · centred label rankᵢ, over the ordinary rows.
    centred_label_ranks = rankdata(labels[~is_far]) - (len(x) - n_far + 1) / 2
    trend = ranks @ ((ranks[~is_far] - 0.5).T @ centred_label_ranks)
    is_at_the_end = np.where(sides > 0, trend > trend[~is_far].max(), trend < trend[~is_far].min())[is_far]
    is_at_the_end &= np.abs(labels[is_far] - np.median(labels)) < SLOPE_REACH * np.ptp(labels[~is_far])
    return bool((is_alike.any(1) | is_at_the_end).mean() > 0.5)


def _warn_of_labels(rows: np.ndarray, labels: np.ndarray, output_name: str | None) -> None:
    """Warn of the rows whose labels are left out, as missing codes or as slips, if there are any."""
    if len(rows) == 0:
        return
    of_output = f" of {output_name!r}" if output_name else ""
    shown = ", ".join(f"{label:.6g}" for label in labels[:5])
    warn(
        f"Rows {rows[:20].tolist()}{of_output}, {len(rows):,} in all, have labels such "
        f"as {shown} that their inputs cannot explain, so the model leaves them out. Correct them, or if they are "
        "right, give their errors in noise=.",
        LabelWarning,
        rows=rows,
    )


def upper_cap(labels: np.ndarray, at_least: float = -np.inf) -> float:
    """Return the value at which to cap very high labels, so that they stay the highest but do not set the scale.

    A label is very high if a wide gap parts it from at least half of the distinct values. The cap is infinite if no
    label is very high, and otherwise above `at_least`, which may be a requirement's bound or an aimed value. It exceeds
    the highest value below the gap by `CAP_MARGIN` times the range of the values below the gap.
    """
    values = np.unique(np.append(labels, at_least) if np.isfinite(at_least) else labels)
    # Entry i of each array below is about the gap between values i and i + 1.
    spans_below = values[:-1] - values[:1]
    shares_above = np.arange(len(values) - 1, 0, -1) / len(values)
    # The more labels lie beyond a gap, the likelier they are a real regime, and the wider the gap must be.
    is_wide_gap = np.diff(values) / (1 + (LABELS_PER_SLIP * shares_above) ** 2) > spans_below
    is_wide_gap &= values[:-1] >= at_least
    # The lowest few values span so little that any gap above them would look wide.
    is_wide_gap[: max(FEWEST_OTHERS, len(values) // 4) - 1] = False
    if not is_wide_gap.any():
        return np.inf
    last_kept = is_wide_gap.argmax()
    # A gap among the lower half shows labels that span orders of magnitude. The labels' warp handles those.
    if last_kept + 1 < len(values) / 2:
        return np.inf
    return float(values[last_kept] + CAP_MARGIN * spans_below[last_kept])


def mark_outstanding(values: np.ndarray) -> np.ndarray:
    """Mark the few highest values, (n,), if they exceed all the others by more than the others' whole range."""
    ordered = np.sort(values)
    max_outstanding = max(len(values) // LABELS_PER_SLIP, 1)
    # These are the values that may be outstanding, and the next below them. At least FEWEST_OTHERS stay ordinary.
    highest = ordered[max(len(values) - 1 - max_outstanding, FEWEST_OTHERS - 1) :]
    is_wide_gap = np.diff(highest) > highest[:-1] - ordered[:1]
    return values >= highest[1:][is_wide_gap].min(initial=np.inf)

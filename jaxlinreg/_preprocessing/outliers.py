"""Find the rows that lie far from the bulk of a pool (candidate set), by a robust Mahalanobis distance.

The mean and covariance are first estimated from the central half of the rows, by the concentration steps of the minimum
covariance determinant (Rousseeuw and Van Driessen, Technometrics 41, 1999). Ordinary rows are then let back in. All of
this runs in NumPy, on a slice of the pool at a time. The thresholds are empirical unless a comment derives them.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from .._arrays.inputs import as_parameter
from .._arrays.sources import Source
from .._runtime.errors import OutlierWarning, warn
from .._runtime.types import ArrayLike, Sliceable
from ..design._terms import find_mixture

# The mean and covariance come from at most this many rows.
_SAMPLE_ROWS = 20_000
# A slice holds about this many numbers.
_SLICE_ENTRIES = 2**22
# A wider pool is refused, since its covariance has a number for each pair of columns.
_MAX_COLUMNS = 4096
# With more columns than this, checking the picks (the selected rows) would take longer than selecting them.
_MAX_COLUMNS_TO_CHECK_PICKS = 512
# Each step estimates the mean and covariance again from the half of the rows that is nearest.
_CONCENTRATION_STEPS = 3
# This is about the standard deviation of a standard normal vector's length, in any dimension.
_NORMAL_SPREAD = 0.5**0.5
# A normal distribution's standard deviation is this many times its median absolute deviation (MAD).
_MAD_TO_DEVIATION = 1.4826

_RowFunction: TypeAlias = Callable[[np.ndarray], np.ndarray]


def outliers(pool: Sliceable | ArrayLike, *, threshold: float = 8.0) -> np.ndarray:
    """Mark the rows, (n,), that lie far from the rest, or have a NaN or an infinity.

    A row is far if its Mahalanobis distance is more than `threshold` robust standard deviations above the median
    distance. The mean and covariance start from the central half of the rows, so a cluster of outliers cannot hide
    itself. Constant columns are ignored, and a rare level of a one-hot column is no outlier. A column that spans orders
    of magnitude is judged by its logarithm. The components of a mixture (columns with a fixed total) need only be
    non-negative and have that total, to within 5%. To keep outliers from being picked, give `select` or `suggest` the
    argument `mask=~outliers(pool)`.

    Args:
        pool: the candidate set, (n, d) or (n,), in memory or on disk. If it has over 20,000 rows, each row is judged
            against a fixed sample of that many.
        threshold: how many robust standard deviations count as far.

    >>> jlr.diagnostics.outliers([1.0, 2.0, 3.0, 2.5, 1.5, 90.0]).tolist()
    [False, False, False, False, False, True]
    """
    source = Source(pool, name="pool")
    threshold = float(as_parameter(threshold, "threshold", ndim=(0,), must_be="positive"))
    n, d = source.shape
    if d > _MAX_COLUMNS:
        raise ValueError(f"The pool has {d:,} columns; the limit for outliers is {_MAX_COLUMNS:,}.")
    slice_rows = max(1, _SLICE_ENTRIES // d)
    sample = _finite_sample(source, slice_rows)
    if len(sample) == 0:
        return np.ones(n, bool)
    with np.errstate(invalid="ignore", over="ignore"):
        transform = _rescaling_for(sample)
        transformed = transform(sample)
        # A row whose mixture is invalid now holds NaN. It is an outlier already, and would spoil the other distances.
        distance, cutoff = _fit_robust_distance(transformed[np.isfinite(transformed).all(1)], threshold)
        slices = (source.read(start, start + slice_rows).astype(float) for start in range(0, n, slice_rows))
        # A distance of NaN fails the comparison, and so counts as far.
        return ~np.concatenate([distance(transform(rows)) <= cutoff for rows in slices])


def warn_of_outlying_picks(sample: np.ndarray, picks: np.ndarray, positions: np.ndarray) -> None:
    """Warn if any picks (selected rows) are outliers.

    Columns of 0s and 1s are ignored, and a pick with a missing value is never flagged. If too many columns remain,
    nothing is checked.

    Args:
        sample: the numeric columns of a sample of the pool, (rows, d).
        picks: the same columns of the picks, (k, d).
        positions: the picks' positions in the pool, (k,), by which the warning names them.
    """
    # A rare bit, such as a fingerprint's, is no sign of anything wrong.
    is_binary = np.isin(sample, (0, 1)).all(0) & np.isin(picks, (0, 1)).all(0)
    sample, picks = sample[:, ~is_binary], picks[:, ~is_binary]
    is_complete = ~np.isnan(picks).any(1)
    sample = sample[~np.isnan(sample).any(1)]
    if not 0 < sample.shape[1] <= _MAX_COLUMNS_TO_CHECK_PICKS or len(sample) == 0:
        return
    is_far = is_complete & outliers(np.concatenate([sample, np.nan_to_num(picks)]))[len(sample) :]
    if is_far.any():
        warn(
            f"{is_far.sum()} of the {len(picks):,} picks are outliers, far from the other candidates: rows "
            f"{positions[is_far][:20].tolist()} of the pool. Check them, or pass mask=~diagnostics.outliers(pool).",
            OutlierWarning,
            rows=positions[is_far],
        )


def _finite_sample(source: Source, slice_rows: int) -> np.ndarray:
    """Return the finite rows of a fixed random sample of the pool, in float64."""
    n, d = source.shape
    positions = np.sort(np.random.RandomState(0).permutation(n)[:_SAMPLE_ROWS])
    parts = [np.zeros((0, d))]
    for start in range(0, n, slice_rows):
        stop = start + slice_rows
        parts.append(source.read(start, stop)[positions[(positions >= start) & (positions < stop)] - start])
    sample = np.concatenate(parts, dtype=float)
    return sample[np.isfinite(sample).all(1)]


def _rescaling_for(sample: np.ndarray) -> _RowFunction:
    """Return a function that puts rows, (n, d), on the scales at which distances are measured.

    It takes the logarithm of each column that spans orders of magnitude. A *mixture* is a set of columns that have one
    total in 90% of the sample, and a *blend* is a row's values in those columns. A valid blend, with that total and no
    negative value, becomes zeros. Any other blend becomes NaN, which marks the row as an outlier.
    """
    least_positive = sample.min(0, where=sample > 0, initial=np.inf)
    is_logged = _spans_orders_of_magnitude(sample, least_positive)
    stand_in_for_zero = least_positive[is_logged] / 10
    mixture_columns = find_mixture(sample, share=0.9)
    total = np.median(sample[:, mixture_columns].sum(1))

    def transform(rows: np.ndarray) -> np.ndarray:
        blends = rows[:, mixture_columns]
        is_valid_blend = (np.abs(blends.sum(1) - total) <= 0.05 * total) & (blends >= 0).all(1)
        rows = rows.copy()
        rows[:, is_logged] = np.log(np.where(rows[:, is_logged] == 0, stand_in_for_zero, rows[:, is_logged]))
        rows[:, mixture_columns] = np.where(is_valid_blend, 0, np.nan)[:, None]
        return rows

    return transform


def _spans_orders_of_magnitude(sample: np.ndarray, least_positive: np.ndarray) -> np.ndarray:
    """Mark the columns, (d,), that are never negative, and whose 90% quantile is at least 300 times their 10% one.

    A 10% quantile of zero is replaced by `least_positive`, which is each column's smallest positive value. Among the
    positive values alone, the ratio of the two quantiles must also be at least 100.
    """
    low, high = np.quantile(sample, [0.1, 0.9], axis=0)
    is_wide = (sample.min(0) >= 0) & (high >= 300 * np.maximum(low, least_positive))
    if is_wide.any():
        # A sparse column can pass that test through its zeros, so the positive values alone must lie far apart too.
        low, high = np.nanquantile(np.where(sample > 0, sample, np.nan)[:, is_wide], [0.1, 0.9], axis=0)
        is_wide[is_wide] = high >= 100 * low
    return is_wide


def _fit_robust_distance(sample: np.ndarray, threshold: float) -> tuple[_RowFunction, float]:
    """Return a function that gives rows' robust Mahalanobis distances, and the largest distance of an ordinary row.

    The *core* is the part of the sample from which the mean and covariance are estimated.
    """
    centre = np.quantile(sample, 0.5, axis=0, method="lower")
    deviations = np.abs(sample - centre)
    is_tied = deviations <= 1e-12 * np.abs(centre)
    # A tie is a value equal to its column's median. Leaving the ties out gives a one-hot column the scale of its step,
    # where the plain MAD would be zero.
    median_deviations = np.ma.median(np.ma.masked_array(deviations, is_tied), axis=0)
    scale = _MAD_TO_DEVIATION * np.ma.filled(median_deviations, np.inf)
    standardised = (sample - centre) / scale

    def distance_from(core: np.ndarray) -> _RowFunction:
        mean = core.mean(0)
        # This is added to the variances, which would be too small for a column that is mostly one value, and for a core
        # with few rows for its columns.
        extra_variance = 1e-3 + is_tied.mean(0) + min(1, 4 * core.shape[1] / len(core))
        covariance = (core - mean).T @ (core - mean) / len(core) + np.diag(extra_variance)
        whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        return lambda rows: np.linalg.norm(((rows - centre) / scale - mean) @ whitening, axis=1)

    distances = np.linalg.norm(standardised, axis=1)
    for _ in range(_CONCENTRATION_STEPS):
        is_core = distances <= np.median(distances)
        distance = distance_from(standardised[is_core])
        distances = distance(sample)
    # Let ordinary rows back in until no more come. A long tail gets in step by step, but a separate cluster does not.
    while True:
        cutoff = _cutoff(distances, threshold)
        is_ordinary = distances <= cutoff
        if not (is_ordinary & ~is_core).any():
            return distance, cutoff
        is_core = is_core | is_ordinary
        distance = distance_from(standardised[is_core])
        distances = distance(sample)


def _cutoff(distances: np.ndarray, threshold: float) -> float:
    """Return the distance that lies `threshold` robust standard deviations above the median of the distances.

    The standard deviation is taken to be at least `_NORMAL_SPREAD`.
    """
    median = np.median(distances)
    return median + threshold * max(_MAD_TO_DEVIATION * np.median(np.abs(distances - median)), _NORMAL_SPREAD)

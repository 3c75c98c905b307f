"""Robust distances from the bulk of a pool. This runs in NumPy, a slice at a time."""

from collections.abc import Callable

import numpy as np

from .._arrays.inputs import as_parameter
from .._arrays.sources import Source
from .._runtime.errors import OutlierWarning, warn
from .._runtime.types import ArrayLike, Sliceable
from ..design._terms import find_mixture

SAMPLE_ROWS = 20_000
MAX_COLUMNS = 4096
# With more columns than this, checking the picks would take longer than making them.
_JUDGED_COLUMNS = 512
# The standard deviation of a normal vector's length, in any dimension.
_NORMAL_SPREAD = 0.5**0.5
_MAD_TO_DEVIATION = 1.4826


def outliers(pool: Sliceable | ArrayLike, *, threshold: float = 8.0) -> np.ndarray:
    """One boolean per row: True for a row far from the rest, or with a NaN or an infinity. Pass `mask=~flags`.

    A row is far if its Mahalanobis distance is more than `threshold` robust deviations above the median distance.
    The mean and covariance come from the central half of the rows, so a cluster of outliers cannot hide itself.
    Constant columns are ignored, and a rare level of a one-hot column is no outlier. A column that runs over decades
    is judged by its logarithm, and the components of a mixture only by their sum.

    Args:
        pool: inputs, (n, d) or (n,), in memory or on disk. Past 20,000 rows they are judged against a fixed sample.
        threshold: the robust deviations that count as far.

    >>> jlr.diagnostics.outliers([1.0, 2.0, 3.0, 2.5, 1.5, 90.0]).tolist()
    [False, False, False, False, False, True]
    """
    source = Source(pool, "pool")
    threshold = float(as_parameter(threshold, "threshold", ndim=(0,), must_be="positive"))
    n, d = source.shape
    if d > MAX_COLUMNS:
        raise ValueError(f"The pool has {d:,} columns; the limit for outliers is {MAX_COLUMNS:,}.")
    size = max(1, 2**22 // d)
    starts = range(0, n, size)
    drawn = np.sort(np.random.RandomState(0).permutation(n)[:SAMPLE_ROWS])
    parts = [source.read(i, i + size)[drawn[(drawn >= i) & (drawn < i + size)] - i] for i in starts]
    sample = np.concatenate([np.zeros((0, d)), *parts], dtype=float)
    sample = sample[np.isfinite(sample).all(1)]
    if len(sample) == 0:
        return np.ones(n, bool)
    with np.errstate(invalid="ignore", over="ignore"):
        convert = _natural_scales(sample)
        distance, limit = _fit(convert(sample), threshold)
        return np.concatenate([~(distance(convert(source.read(i, i + size).astype(float))) <= limit) for i in starts])


def warn_of_outlying_picks(sample: np.ndarray, picks: np.ndarray, positions: np.ndarray) -> None:
    """For the numeric columns of a pool's sample, and of the picks that are at these positions in it."""
    # A rare bit, such as a fingerprint's, is no sign of anything wrong.
    columns = ~(np.isin(sample, (0, 1)).all(0) & np.isin(picks, (0, 1)).all(0))
    sample, picks = sample[:, columns], picks[:, columns]
    is_judged = ~np.isnan(picks).any(1)
    sample = sample[~np.isnan(sample).any(1)]
    if not 0 < sample.shape[1] <= _JUDGED_COLUMNS or len(sample) == 0:
        return
    is_far = is_judged & outliers(np.concatenate([sample, np.nan_to_num(picks)]))[len(sample) :]
    if is_far.any():
        warn(
            f"{is_far.sum()} of the {len(picks):,} picks are outliers, far from the other candidates: rows "
            f"{positions[is_far][:20].tolist()} of the pool. Check them, or pass mask=~diagnostics.outliers(pool).",
            OutlierWarning,
            rows=positions[is_far],
        )


def _natural_scales(sample: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Take logarithms of columns that run over decades, and judge a blend only by whether it is one."""
    low, high = np.quantile(sample, [0.1, 0.9], axis=0)
    least = sample.min(0, where=sample > 0, initial=np.inf)
    decades = (sample.min(0) >= 0) & (high >= 300 * np.maximum(low, least))
    parts = find_mixture(sample, share=0.9)
    if decades.any():  # a sparse column is not one of them: its values must be far apart, zeros aside
        positive = np.nanquantile(np.where(sample > 0, sample, np.nan)[:, decades], [0.1, 0.9], axis=0)
        decades[decades] = positive[1] >= 100 * positive[0]
    total = np.median(sample[:, parts].sum(1))

    def convert(rows: np.ndarray) -> np.ndarray:
        blends = rows[:, parts]
        rows = rows.copy()
        rows[:, decades] = np.log(np.where(rows[:, decades] == 0, least[decades] / 10, rows[:, decades]))
        valid = (np.abs(blends.sum(1) - total) <= 0.05 * total) & (blends >= 0).all(1)
        rows[:, parts] = np.where(valid, 0, np.nan)[:, None]
        return rows

    return convert


def _fit(sample: np.ndarray, threshold: float) -> tuple[Callable[[np.ndarray], np.ndarray], float]:
    """Return the distance function and the largest distance of an ordinary row."""
    centre = np.quantile(sample, 0.5, axis=0, method="lower")
    deviations = np.abs(sample - centre)
    tied = deviations <= 1e-12 * np.abs(centre)
    # Leaving out the ties gives a one-hot column the scale of its step, where the plain MAD would be zero.
    typical = np.ma.median(np.ma.masked_array(deviations, tied), axis=0)
    scale = _MAD_TO_DEVIATION * np.ma.filled(typical, np.inf)
    standard = (sample - centre) / scale

    def distance_from(core: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        mean = core.mean(0)
        # A floor under the variances, for columns that are mostly one value and for cores with few rows.
        floor = 1e-3 + tied.mean(0) + min(1, 4 * core.shape[1] / len(core))
        root = np.linalg.inv(np.linalg.cholesky((core - mean).T @ (core - mean) / len(core) + np.diag(floor))).T
        return lambda rows: np.linalg.norm(((rows - centre) / scale - mean) @ root, axis=1)

    def limit_of(distances: np.ndarray) -> float:
        middle = np.median(distances)
        return middle + threshold * max(_MAD_TO_DEVIATION * np.median(np.abs(distances - middle)), _NORMAL_SPREAD)

    distances = np.linalg.norm(standard, axis=1)
    for _ in range(3):  # concentrate on the central half
        core = distances <= np.median(distances)
        distance = distance_from(standard[core])
        distances = distance(sample)
    # Let ordinary rows back in until no more come. A long tail gets in step by step; a cluster beyond a gap does not.
    while ((grown := core | (distances <= limit_of(distances))) != core).any():
        core = grown
        distance = distance_from(standard[grown])
        distances = distance(sample)
    return distance, limit_of(distances)

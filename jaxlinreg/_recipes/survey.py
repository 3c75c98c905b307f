"""What the inputs look like: which columns vary, their scales and their levels."""

import dataclasses

import numpy as np

from .._runtime.errors import AssumptionWarning, warn
from .._runtime.sources import Source
from ..basis import Identity
from ..basis._core import check_feature_count
from .bases import Encoded
from .columns import Columns

_SAMPLE_ROWS, _SAMPLE_ENTRIES = 4096, 2**22
# How far a value may lie beyond the central 90% of its column, in lengths of that stretch, and still set a scale.
_FENCE = 10


@dataclasses.dataclass(frozen=True)
class Survey:
    """The encoding, with Identity as its basis; the coordinates of a sample; and each coordinate's input column."""

    encoding: Encoded
    sample: np.ndarray
    groups: np.ndarray


def some_rows(n: int, size: int, rng: np.random.Generator) -> np.ndarray:
    return np.arange(n) if n <= size else np.sort(rng.choice(n, size, replace=False))


def _scan(
    source: Source, coded: list[int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """One pass for each column's least and greatest finite value, a sample of the finite rows, and the codes."""
    n, d = source.shape
    drawn, size = some_rows(n, min(_SAMPLE_ROWS, max(_SAMPLE_ENTRIES // d, 256)), rng), max(1, 2**23 // d)
    ends, sample, codes = [], [], [np.zeros(0)] * len(coded)
    for start in range(0, n, size):
        block = source.read(start, start + size)
        sample.append(block[drawn[(drawn >= start) & (drawn < start + size)] - start].astype(float))
        if block.dtype.kind not in "biu" and not np.isfinite(block).all():
            block = block[np.isfinite(block).all(1)]
        ends += [block.min(0), block.max(0)] if len(block) else []
        codes = [np.union1d(old, block[:, column].astype(float)) for old, column in zip(codes, coded, strict=True)]
    rows = np.concatenate([np.zeros((0, d)), *sample])
    return np.array(ends, float).reshape(-1, d), rows[np.isfinite(rows).all(1)], codes


def _tamed(values: np.ndarray) -> np.ndarray:
    """Pull in gross outliers, which would otherwise set the scale."""
    low, high = np.quantile(values[:: max(1, len(values) // 512)], [0.05, 0.95], axis=0)
    reach = np.where(high > low, _FENCE * (high - low), np.inf)
    return values.clip(low - reach, high + reach)


def survey(
    x: np.ndarray, pool: Source | None, columns: Columns, coded: list[int], dtype: np.dtype, rng: np.random.Generator
) -> Survey:
    scans = [_scan(source, coded, rng) for source in (Source(x, "x"), pool) if source is not None]
    ends, sample = (np.concatenate([scan[part] for scan in scans]) for part in (0, 1))
    low, high = ends.min(0), ends.max(0)
    rounding = max(1e-13, 2 * np.finfo(x.dtype).eps if x.dtype == np.float32 else 0)
    varies = (high - low > rounding * np.maximum(-low, high)) & ~np.isin(np.arange(len(low)), coded)
    if pool is None and (flat := [columns.label(j) for j in np.flatnonzero(~varies).tolist() if j not in coded]):
        warn(
            f"{len(flat):,} of the columns never vary in x, so the model ignores them: {flat[:10]}. If they will vary "
            "later, pass those inputs as pool=.",
            AssumptionWarning,
        )
    numeric = np.flatnonzero(varies)
    values, low, high = sample[:, numeric], low[numeric], high[numeric]
    # A switch is coded as ±1, so that a rare one, such as a fingerprint's bit, does not count as far away.
    switch = ((values == low) | (values == high)).all(0)
    values[:, ~switch] = _tamed(values[:, ~switch])
    spread = values.std(0)
    scale = np.where(switch | (spread <= 1e-9 * (high - low)), (high - low) / 2, spread)
    # Each category has a spare level, for any that is not seen here.
    levels = [np.append(np.unique(np.concatenate([scan[2][i] for scan in scans])), np.nan) for i in range(len(coded))]
    owners = np.repeat(coded, [len(own) for own in levels]).astype(np.int32)
    check_feature_count(len(numeric) + len(owners) + 1, "A linear model of these columns and levels")
    for column, own in zip(coded, levels, strict=True):
        if len(np.unique(own[:-1].astype(dtype))) < len(own) - 1:
            raise ValueError(
                f"The codes in column {columns.label(column)!r} are too long for {dtype}. Number them 0, 1, 2."
            )
    codes = np.concatenate([np.zeros(0), *levels])
    shares = (sample[:, owners] == codes).mean(0)
    encoding = Encoded(
        Identity(), columns, x.shape[1], numeric.astype(np.int32), values.mean(0), scale, owners, codes, shares
    )
    sample[:, numeric] = values
    groups = np.unique(np.concatenate([numeric, owners + x.shape[1]]), return_inverse=True)[1]
    return Survey(encoding, encoding.coordinates(sample, np.dtype(float), np), groups)

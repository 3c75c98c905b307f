"""What the inputs look like: which columns vary, their scales, and how common each level is."""

import dataclasses

import numpy as np

from .._runtime.errors import AssumptionWarning, warn
from .._runtime.inputs import some_rows
from .._runtime.sources import Source
from ..basis import Basis, Columns, Encoded, Linear, Rescaled
from ..basis._core import check_feature_count
from ..tables import Schema

_SAMPLE_ROWS = 4096
_SAMPLE_ENTRIES = 2**22
# How far a value may lie beyond the central 90% of its column, in lengths of that stretch, and still set a scale.
_FENCE = 10
# More numeric columns than this may be an embedding or a fingerprint, whose columns share one unit.
_MANY_COLUMNS = 32


@dataclasses.dataclass(frozen=True)
class Survey:
    """The columns that are `kept`, as the model sees them: less `shift` and over `scale`, which leave codes alone.

    `sample` holds some raw rows of those columns. `codes` and `shares` are by position among them.
    """

    schema: Schema
    kept: np.ndarray
    shift: np.ndarray
    scale: np.ndarray
    sample: np.ndarray
    codes: dict[int, np.ndarray]
    shares: dict[int, np.ndarray]

    @property
    def is_numeric(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.kept)), list(self.codes))

    def standardised(self, x: np.ndarray) -> np.ndarray:
        return (x[:, self.kept] - self.shift) / self.scale

    def standard_sample(self) -> np.ndarray:
        return (self.sample - self.shift) / self.scale

    def rms_radius(self) -> float:
        """The rows' root-mean-square distance from their mean, with an indicator for each level."""
        numbers = self.standard_sample()[:, self.is_numeric].var(0).sum()
        levels = sum(1 - shares @ shares for shares in self.shares.values())
        return float(np.sqrt(numbers + levels)) or 1.0

    def with_one_scale(self) -> "Survey | None":
        """The survey that keeps the rows' geometry, if there are many columns and that would differ."""
        scales = self.scale[self.is_numeric]
        if len(scales) <= _MANY_COLUMNS or scales.max() < 1.5 * scales.min():
            return None
        return dataclasses.replace(self, scale=np.where(self.is_numeric, np.sqrt(np.mean(scales**2)), 1))

    def line(self, width: np.ndarray | float, most_levels: float = np.inf) -> Linear:
        """A line in the standardised inputs, which leaves out any category with more levels than that."""
        counts = {column: len(own) if len(own) <= most_levels else 0 for column, own in self.codes.items()}
        codes = {column: self.codes[column][:count] for column, count in counts.items()}
        return Linear(width, codes, {column: self.shares[column][:count] for column, count in counts.items()})

    def of_raw_inputs(self, basis: Basis) -> Basis:
        """A basis of the standardised inputs, as one that reads tables."""
        if len(self.kept):
            basis = Rescaled(basis, self.shift, self.scale)
        if 0 < len(self.kept) < len(self.schema.levels):
            basis = Columns(basis, self.kept.tolist())
        return Encoded(basis, self.schema)


def _scan(source: Source, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """One pass for each block's least and greatest finite values, and a sample of the finite rows."""
    n, d = source.shape
    drawn = some_rows(n, min(_SAMPLE_ROWS, max(_SAMPLE_ENTRIES // d, 256)), rng)
    ends = [np.zeros((0, d))]
    sample = [np.zeros((0, d))]
    start = 0
    for block in source.blocks():
        sample.append(block[drawn[(drawn >= start) & (drawn < start + len(block))] - start].astype(float))
        start += len(block)
        if block.dtype.kind not in "biu" and not np.isfinite(block).all():
            block = block[np.isfinite(block).all(1)]
        if len(block):
            ends.append(_column_ends(block))
    rows = np.concatenate(sample)
    return np.concatenate(ends), rows[np.isfinite(rows).all(1)]


def _column_ends(block: np.ndarray) -> np.ndarray:
    # NumPy reduces short rows slowly, so several are laid side by side.
    n, d = block.shape
    abreast = min(max(256 // d, 1), n)
    wide = block[: n - n % abreast].reshape(-1, abreast * d)
    found = np.concatenate([wide.min(0).reshape(-1, d), wide.max(0).reshape(-1, d), block[n - n % abreast :]])
    return np.array([found.min(0), found.max(0)], float)


def _tamed(values: np.ndarray) -> np.ndarray:
    """Pull in gross outliers, which would otherwise set the scale."""
    low, high = np.quantile(values[:: max(1, len(values) // 512)], [0.05, 0.95], axis=0)
    reach = np.where(high > low, _FENCE * (high - low), np.inf)
    return values.clip(low - reach, high + reach)


def _scales(values: np.ndarray, span: np.ndarray, is_switch: np.ndarray) -> np.ndarray:
    # A switch is coded as ±1, so that a rare one, such as a fingerprint's bit, does not count as far away.
    spread = values.std(0)
    scale = np.where(is_switch | (spread <= 1e-9 * span), span / 2, spread)
    # Among many columns, one that is far smaller than the rest is a dead unit, and may yet wake.
    is_dead = scale < 1e-12 * np.median(scale) if len(scale) > _MANY_COLUMNS else scale < 1e-30
    return np.where(is_dead, np.median(scale), scale) if is_dead.any() else scale


def survey(x: np.ndarray, pool: Source | None, schema: Schema, rng: np.random.Generator) -> Survey:
    scans = [_scan(source, rng) for source in (Source(x, "x"), pool) if source is not None]
    ends, sample = map(np.concatenate, zip(*scans, strict=True))
    low = ends.min(0)
    high = ends.max(0)
    rounding = max(1e-13, 2 * np.finfo(x.dtype).eps if x.dtype == np.float32 else 0)
    is_code = np.isin(np.arange(len(low)), schema.categories)
    is_number = (high - low > rounding * np.maximum(-low, high)) & ~is_code
    is_code &= np.array([len(levels or ()) > 1 for levels in schema.levels])
    if pool is None and (flat := [schema.label(j) for j in np.flatnonzero(~is_number & ~is_code).tolist()]):
        warn(
            f"{len(flat):,} of the columns never vary in x, so the model ignores them: {flat[:10]}. If they will vary "
            "later, pass those inputs as pool=.",
            AssumptionWarning,
        )
    is_switch = ((sample == low) | (sample == high)).all(0)
    sample[:, is_number & ~is_switch] = _tamed(sample[:, is_number & ~is_switch])
    scale = np.ones(len(low))
    scale[is_number] = _scales(sample[:, is_number], (high - low)[is_number], is_switch[is_number])
    shift = np.where(is_number, sample.mean(0), 0)

    kept = np.flatnonzero(is_number | is_code)
    codes = {int(kept.searchsorted(j)): np.array(schema.codes[j], np.float32) for j in np.flatnonzero(is_code)}
    check_feature_count(len(kept) + sum(map(len, codes.values())) + 1, "A linear model of these columns and levels")
    sample = sample[:, kept]
    shares = {j: (sample[:, j, None].astype(np.float32) == own).mean(0) for j, own in codes.items()}
    return Survey(schema, kept, shift[kept], scale[kept], sample, codes, shares)

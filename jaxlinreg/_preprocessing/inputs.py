"""Fit the preprocessing of the inputs: fill their gaps, drop the columns that never vary, and standardise the numbers.

It is fitted to a random sample of the labelled rows and the pool (candidate set), and to the exact range of each
column. "Inputs" in docs/methods.md describes the result. The inputs arrive *encoded* by a `Schema`, as numbers, with a
*code* for each level of a categorical column. A *gap* is a missing value (NaN), and its *flag* is an added column that
is 1 there. An *embedding* is a group of columns that hold one vector, such as a text's. The default model is a linear
*trend* plus a kernel, whose length scales are called *widths*.

Everything here runs on the host, in NumPy. The thresholds are empirical unless a comment derives them.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from .._runtime.errors import ColumnWarning, warn
from ..basis import Basis, Columns, Filled, Linear, Rescaled
from ..basis._compose import fill_missing, warp_inputs
from ..basis._core import check_feature_count
from ..tables import Schema
from .sampling import stable_sample

# A sample has `SAMPLE_ROWS` rows. With many columns it has fewer, so that rows × columns ≤ `_SAMPLE_ENTRIES`, but
# at least `_LEAST_SAMPLE_ROWS`.
SAMPLE_ROWS = 4096
_SAMPLE_ENTRIES = 2**22
_LEAST_SAMPLE_ROWS = 256

# Differences under these fractions of a value's magnitude may be mere rounding.
_FLOAT64_ROUNDING = 1e-13
_FLOAT32_ROUNDING = 2e-7
# With a and b a column's 5% and 95% quantiles, its sample is clipped to within this many times b − a of [a, b].
_OUTLIER_MARGIN = 10
# More numeric columns than this may be a neural network's activations, which `_standardise` treats with more care.
_MANY_COLUMNS = 32
# Dividing a column by this makes it so nearly zero that a model ignores it.
_IGNORED_COLUMN_SCALE = 1e30
# An embedding's columns have this total variance, so before tuning it counts as much as this many ordinary columns.
_EMBEDDING_VARIANCE = 4
# A categorical column with more levels than this is left out of the linear trend, unless only the trend models it.
_MAX_TREND_LEVELS = 256

# A column can be warped only if its absolute skewness, in at most `_SKEW_ROWS` rows, exceeds `_LEAST_SKEW`.
_SKEW_ROWS = 1000
_LEAST_SKEW = 0.3
# These values of `InputWarp.bend` are tried. The one that minimises |skewness| + penalty · |bend| is chosen.
_TRIED_BENDS = np.linspace(-5, 5, 21)
_BEND_PENALTY = 0.02


class Extent(NamedTuple):
    """Each column's least and greatest finite value over some rows, and whether it has a gap there, each (d,).

    A column with no finite value has a `low` of infinity and a `high` of minus infinity.
    """

    low: np.ndarray
    high: np.ndarray
    has_gap: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> "Extent":
        """Return the extent of the rows x, (n, d)."""
        is_finite = np.isfinite(x)
        values = x.astype(np.result_type(x, np.float32), copy=False)
        low = values.min(0, where=is_finite, initial=np.inf)
        high = values.max(0, where=is_finite, initial=-np.inf)
        return cls(low, high, np.asarray(np.isnan(x).any(0)))

    @classmethod
    def joined(cls, parts: list["Extent"]) -> "Extent":
        """Return the extent of several sets of rows together, in float64."""
        lows, highs, gaps = (np.array(field, float) for field in zip(*parts, strict=True))
        return cls(lows.min(0), highs.max(0), np.asarray(gaps.any(0)))


@dataclasses.dataclass(frozen=True)
class PoolSummary:
    """What the preprocessing needs to know of a pool.

    Attributes:
        sample: some of its encoded rows, in random order, (rows, d).
        extent: the extent of all the rows from which the sample was drawn.
        count: how many of its rows can be picked.
    """

    sample: np.ndarray
    extent: Extent
    count: int


def sample_size(n_columns: int) -> int:
    """Return how many rows of this many columns a sample should have."""
    return min(SAMPLE_ROWS, max(_SAMPLE_ENTRIES // n_columns, _LEAST_SAMPLE_ROWS))


def skewness(values: np.ndarray) -> np.ndarray:
    """Return the sample skewness along the first axis: the third central moment / the standard deviation cubed."""
    centred = values - values.mean(0)
    # The floor gives a constant column a skewness of 0.
    return (centred * centred * centred).mean(0) / np.maximum(values.std(0) ** 3, 1e-300)


class InputWarp(NamedTuple):
    """A logarithmic warp of each standardised column, as `basis.Bent` takes it.

    With u = (x − low) / span and b = bend, it takes x to low + span · log(1 + (eᵇ − 1)u) / b. So the range from `low`
    to `low + span` is mapped onto itself, and a `bend` of 0 changes nothing. Each field has shape (k,).
    """

    low: np.ndarray
    span: np.ndarray
    bend: np.ndarray


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The map from encoded inputs, (n, d), to the standardised inputs that a kernel sees, (n, k).

    It has three steps. The gaps are filled, and their flags are appended as new columns. Then the k columns that vary
    are kept. Last, each becomes (x − shift) / scale, with a shift of 0 and a scale of 1 for a categorical column. If no
    column varies, the first is kept, with a scale so large that a model ignores it.

    Attributes:
        schema: says how tables were encoded. Its `levels` and `codes` have an entry for each of the d columns, and its
            `categories` are the positions of the categorical ones.
        fill_values: the value that stands in for a gap in each column, (d,), or None if the inputs may have no gaps.
        flagged: the positions of the encoded columns that get a flag.
        kept: the positions of the kept columns, (k,), in increasing order. The flags come after the d encoded columns.
        shift: what is subtracted from each kept column, (k,).
        scale: what each is then divided by, (k,).
        sample: standardised rows, with outliers clipped, (rows, k). Labelled rows come first, and then the pool's.
        pool_sample: the pool's part of that sample as it was encoded, (rows, d). With no pool it has no rows.
        codes: the codes of each categorical column's levels, keyed by its position among the kept columns.
        shares: the fraction of the sample that has each of those codes, with the same keys.
    """

    schema: Schema
    fill_values: np.ndarray | None
    flagged: tuple[int, ...]
    kept: np.ndarray
    shift: np.ndarray
    scale: np.ndarray
    sample: np.ndarray
    pool_sample: np.ndarray
    codes: dict[int, np.ndarray]
    shares: dict[int, np.ndarray]

    @property
    def is_numeric(self) -> np.ndarray:
        """Mark the kept columns, (k,), that are not categorical."""
        return ~np.isin(np.arange(len(self.kept)), list(self.codes))

    @property
    def width_indices(self) -> np.ndarray:
        """Return the index of the width that each kept column uses, (k,). An embedding's columns share one width."""
        first_columns = self.kept.copy()
        for columns in self.schema.embeddings:
            first_columns[np.isin(self.kept, columns)] = columns[0]
        _, indices = np.unique(first_columns, return_inverse=True)
        return indices

    @property
    def is_in_embedding(self) -> np.ndarray:
        """Mark the kept columns, (k,), that share their width with others, as the entries of an embedding do."""
        return np.bincount(self.width_indices)[self.width_indices] > 1

    def standardised(self, x: np.ndarray) -> np.ndarray:
        """Preprocess encoded rows on the host. The result is in float64, so that a large offset costs few digits."""
        if self.fill_values is not None:
            x = fill_missing(x, self.fill_values, self.flagged)
        return (x[:, self.kept] - self.shift) / self.scale

    def variances(self) -> np.ndarray:
        """Return each standardised column's variance, (k,). For a categorical column, sum those of its indicators."""
        variances = self.sample.var(0)
        variances[list(self.shares)] = [1 - shares @ shares for shares in self.shares.values()]
        return variances

    def flag_positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions, among the kept columns, of the flags and of the columns whose gaps they mark."""
        flagged = np.array(self.flagged, int)
        n_encoded_columns = len(self.schema.levels)
        flags = n_encoded_columns + np.arange(len(flagged))
        is_kept = np.isin(flags, self.kept) & np.isin(flagged, self.kept)
        return self.kept.searchsorted(flags[is_kept]), self.kept.searchsorted(flagged[is_kept])

    def trend_basis(self, is_additive: np.ndarray) -> Linear:
        """Return the basis of a linear trend in the standardised inputs, with an indicator for each level.

        `is_additive`, (k,), marks the columns that the kernel ignores. Any other categorical column with more
        than `_MAX_TREND_LEVELS` levels gets no indicators.
        """
        codes, shares = {}, {}
        for column, column_codes in self.codes.items():
            is_in_trend = len(column_codes) <= _MAX_TREND_LEVELS or is_additive[column]
            n_levels = len(column_codes) if is_in_trend else 0
            codes[column] = column_codes[:n_levels]
            shares[column] = self.shares[column][:n_levels]
        return Linear(width=1.0, levels=codes, shares=shares)

    def input_warp(self) -> InputWarp | None:
        """Return the warp that takes the skew out of numeric columns, such as doses, or None if none needs it."""
        low = self.sample.min(0)
        ranges = np.ptp(self.sample, axis=0)
        span = np.where(ranges > 0, ranges, 1)
        # The sample ends with the pool's rows. They are preferred, since a search's own picks skew its labelled rows.
        rows = self.sample[-_SKEW_ROWS:]
        # The skewness of n normal values has a variance of about 6/n, and the largest of k such estimates is about
        # √(2 log k) standard deviations. Skewness under that many, or under two, may be chance, and is not warped.
        chance_skew = (6 / len(rows) * max(4, 2 * np.log(len(low)))) ** 0.5
        is_skewed = np.abs(skewness(rows)) > max(_LEAST_SKEW, chance_skew)
        # A warp leaves the ends of a range in place, so it can do nothing for a column of two values.
        has_inner_values = ((rows > rows.min(0)) & (rows < rows.max(0))).any(0)
        bend = np.zeros(len(low))
        for column in np.flatnonzero(self.is_numeric & ~self.is_in_embedding & is_skewed & has_inner_values):
            skews = skewness(warp_inputs(rows[:, column, None], low[column], span[column], _TRIED_BENDS))
            bend[column] = _TRIED_BENDS[(np.abs(skews) + _BEND_PENALTY * np.abs(_TRIED_BENDS)).argmin()]
        return InputWarp(low, span, bend) if bend.any() else None

    def before_basis(self, basis: Basis) -> Basis:
        """Put the preprocessing in front of a basis of the standardised inputs, so that it takes encoded inputs."""
        basis = Rescaled(basis, self.shift, self.scale)
        n_encoded_columns = len(self.schema.levels)
        if len(self.kept) < n_encoded_columns + len(self.flagged):
            basis = Columns(basis, self.kept.tolist())
        return basis if self.fill_values is None else Filled(basis, self.fill_values, self.flagged)


def fit_preprocessing(
    x: np.ndarray, pool: PoolSummary | None, schema: Schema, takes_missing: bool, seed: int, is_quiet: bool = False
) -> Preprocessing:
    """Fit the preprocessing to the labelled rows and the pool together.

    Args:
        x: the encoded inputs of the labelled rows, (n, d).
        pool: a summary of the candidates, if there are any.
        schema: says which columns are categorical, and which make up embeddings.
        takes_missing: whether gaps are to be filled.
        seed: chooses the sample of x.
        is_quiet: whether to omit the ColumnWarning about constant columns, which is given only if there is no pool.
    """
    labelled = x[stable_sample(np.ones(len(x), bool), sample_size(x.shape[1]), seed)]
    unlabelled = x[:0] if pool is None else pool.sample
    sample = np.concatenate([labelled, unlabelled], dtype=float)
    # `pool.extent` may have been rounded to float32, so it is kept out of the exact extent.
    exact_extent = Extent.joined([Extent.of(x), Extent.of(sample)])
    extent = exact_extent if pool is None else Extent.joined([exact_extent, pool.extent])
    varies = _varying_columns(exact_extent, extent, x.dtype, schema)
    if pool is None and not is_quiet:
        _warn_of_constant_columns(~varies & ~extent.has_gap, schema)

    span = extent.high - extent.low
    fill = _fill_values(sample, schema) if takes_missing else None
    # A column that is nothing but gaps gets no flag.
    flagged = tuple(np.flatnonzero(extent.has_gap & np.isfinite(extent.low)).tolist())
    if fill is not None:
        # Each flag is a new column that runs from 0 to 1.
        sample = fill_missing(sample, fill, flagged)
        span = np.append(span, np.ones(len(flagged)))
        varies = np.append(varies, np.ones(len(flagged), bool))

    kept = np.flatnonzero(varies)
    if len(kept) == 0:
        # A kernel needs some column, so the first is kept, at a scale that makes every value almost zero.
        first_column = np.zeros(1, int)
        sample = np.zeros((len(sample), 1))
        shift, scale = np.zeros(1), np.full(1, _IGNORED_COLUMN_SCALE)
        return Preprocessing(schema, fill, flagged, first_column, shift, scale, sample, unlabelled, codes={}, shares={})
    sample, span = sample[:, kept], span[kept]

    # Codes are compared in float32, as the bases and kernels compare them.
    codes = {int(kept.searchsorted(j)): np.array(schema.codes[j], np.float32) for j in schema.categories if varies[j]}
    # This raises if the trend would have too many features. The text names it in the error.
    check_feature_count(len(kept) + sum(map(len, codes.values())) + 1, "A linear model of these columns and levels")
    shares = {j: (sample[:, j, None].astype(np.float32) == codes[j]).mean(0) for j in codes}

    is_numeric = ~np.isin(np.arange(len(kept)), list(codes))
    shift, scale = np.zeros(len(kept)), np.ones(len(kept))
    sample[:, is_numeric], shift[is_numeric], scale[is_numeric] = _standardise(sample[:, is_numeric], span[is_numeric])
    for columns in schema.embeddings:
        is_entry = np.isin(kept, columns) & is_numeric
        if is_entry.any():
            # An embedding's entries share one scale, which keeps its geometry.
            shared_scale = (np.square(scale[is_entry]).sum() / _EMBEDDING_VARIANCE) ** 0.5
            sample[:, is_entry] *= scale[is_entry] / shared_scale
            scale[is_entry] = shared_scale
    return Preprocessing(schema, fill, flagged, kept, shift, scale, sample, unlabelled, codes, shares)


def _varying_columns(exact_extent: Extent, extent: Extent, dtype: np.dtype, schema: Schema) -> np.ndarray:
    """Mark the columns, (d,), that vary by more than rounding error.

    A categorical column varies if it has several levels, where a gap counts as a level. `exact_extent` covers the
    labelled rows, whose type was `dtype`, and the pool's sample. `extent` also covers the rest of the pool. The pool
    may have been scanned in float32, so `extent` is allowed more rounding error.
    """
    magnitude = np.maximum(np.abs(extent.low), np.abs(extent.high))
    rounding = 2 * np.finfo(np.float32).eps if dtype == np.float32 else _FLOAT64_ROUNDING
    varies = exact_extent.high - exact_extent.low > rounding * magnitude
    varies |= extent.high - extent.low > _FLOAT32_ROUNDING * magnitude
    for column in schema.categories:
        varies[column] = len(schema.codes[column] or ()) + extent.has_gap[column] > 1
    return varies


def _warn_of_constant_columns(is_constant: np.ndarray, schema: Schema) -> None:
    """Warn that the model ignores the marked columns, if there are any."""
    names = [schema.label(column) for column in np.flatnonzero(is_constant).tolist()]
    if names:
        warn(
            f"{len(names):,} of the columns never vary in x, so the model ignores them: {names[:10]}. If they will "
            "vary later, pass those inputs as pool=.",
            ColumnWarning,
        )


def _fill_values(sample: np.ndarray, schema: Schema) -> np.ndarray:
    """Return what fills a gap in each column, (d,): the median, or for a categorical column an unused code."""
    values = np.ma.median(np.ma.masked_invalid(sample), axis=0).filled(0)
    for column in schema.categories:
        # This lies below every listed code, and below the −1 of a level that the schema does not list.
        values[column] = min([0, *(schema.codes[column] or ())]) - 2
    return values


def _standardise(values: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Standardise a sample of numeric columns, and return it with each column's shift and scale.

    The shift is the mean, and the scale is usually the standard deviation. `span` is each column's range over all rows.
    """
    is_binary = ((values == values.min(0)) | (values == values.max(0))).all(0)
    values = np.where(is_binary, values, _clip_outliers(values))
    shift = values.mean(0)
    # Dividing by the span first keeps the squares from overflowing or vanishing.
    deviation = span * ((values - shift) / span).std(0)
    # A column with two values is scaled so that they are 2 apart. By its standard deviation, a rare value, such as a
    # fingerprint's bit, would be far away. A column that varies only outside the sample also gets half its range.
    is_constant = np.ptp(values, axis=0) <= _FLOAT64_ROUNDING * np.abs(shift)
    scale = np.where(is_binary | is_constant, span / 2, deviation)
    if len(scale) > _MANY_COLUMNS:
        # A column on a far smaller scale than the rest may then be a nearly dead neuron. Its own scale would make a
        # later row in which it fires enormous, so it gets the median scale.
        scale = np.where(scale < 1e-12 * np.median(scale), np.median(scale), scale)
    return (values - shift) / scale, shift, scale


def _clip_outliers(values: np.ndarray) -> np.ndarray:
    """Clip each column's gross outliers, which would otherwise set its scale. The quantiles are from a subsample."""
    low, high = np.quantile(values[:: max(1, len(values) // 512)], [0.05, 0.95], axis=0)
    margin = np.where(high > low, _OUTLIER_MARGIN * (high - low), np.inf)
    return values.clip(low - margin, high + margin)

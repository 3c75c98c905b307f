"""What the inputs look like: which columns vary, their scales and gaps, and how common each level is."""

import dataclasses
from typing import NamedTuple

import numpy as np

from .._runtime.errors import ColumnWarning, warn
from ..basis import Basis, Columns, Filled, Linear, Rescaled
from ..basis._compose import fill_missing, warp_inputs
from ..basis._core import check_feature_count
from ..tables import Schema

SAMPLE_ROWS = 4096
_SAMPLE_ENTRIES = 2**22
# How far a value may lie beyond the central 90% of its column, in lengths of that stretch, and still set a scale.
_FENCE = 10
# A category with more levels than this acts through the kernel alone.
_LINEAR_LEVELS = 256
# A column that is divided by this is as good as unseen.
_UNSEEN_SCALE = 1e30
# At first an embedding counts as much as this many ordinary columns.
_EMBEDDING_WORTH = 4
_OWN_STREAM = 0x9E3779B9
_BENDS = np.linspace(-5, 5, 21)


class Extent(NamedTuple):
    """Over some rows: each column's least and greatest finite value, and whether it has a gap."""

    low: np.ndarray
    high: np.ndarray
    has_gap: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray) -> "Extent":
        is_finite = np.isfinite(x)
        values = x.astype(np.result_type(x, np.float32), copy=False)
        low = values.min(0, where=is_finite, initial=np.inf)
        return cls(low, values.max(0, where=is_finite, initial=-np.inf), np.asarray(np.isnan(x).any(0)))

    @classmethod
    def joined(cls, parts: list["Extent"]) -> "Extent":
        low, high, has_gap = (np.array(each, float) for each in zip(*parts, strict=True))
        return cls(low.min(0), high.max(0), np.asarray(has_gap.any(0)))


@dataclasses.dataclass(frozen=True)
class PoolSummary:
    """A random sample of a pool's usable rows, the extent of them all, and how many there are."""

    sample: np.ndarray
    extent: Extent
    count: int


def sample_size(n_columns: int) -> int:
    return min(SAMPLE_ROWS, max(_SAMPLE_ENTRIES // n_columns, 256))


def stable_draws(n_rows: int, seed: int) -> np.ndarray:
    """A uniform number for each row. From a plain seed, they could be the very numbers that made the caller's rows."""
    return np.random.default_rng([seed, _OWN_STREAM]).random(n_rows)


def stable_sample(is_eligible: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The positions of some eligible rows, in random order. One row more or less changes one of them at most."""
    rows = np.flatnonzero(is_eligible)
    draws = stable_draws(len(is_eligible), seed)[rows]
    first = np.argpartition(draws, size - 1)[:size] if size < len(rows) else np.arange(len(rows))
    return rows[first[np.argsort(draws[first])]]


def places_in_groups(groups: np.ndarray) -> np.ndarray:
    """How many rows of its own group come before each."""
    order = np.argsort(groups, kind="stable")
    places = np.empty(len(groups), int)
    places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return places


class InputWarp(NamedTuple):
    """The arguments of `basis.Bent`."""

    low: np.ndarray
    span: np.ndarray
    bend: np.ndarray


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How encoded inputs become the model's: gaps are filled, some columns are `kept`, and numbers are standardised.

    `unlabelled` holds encoded rows of the pool, and `sample` standardised rows of all kinds. `codes` and `shares` are
    each category's, by its position among the kept columns.
    """

    schema: Schema
    fill: np.ndarray | None
    flagged: tuple[int, ...]
    kept: np.ndarray
    shift: np.ndarray
    scale: np.ndarray
    sample: np.ndarray
    unlabelled: np.ndarray
    codes: dict[int, np.ndarray]
    shares: dict[int, np.ndarray]

    @property
    def is_numeric(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.kept)), list(self.codes))

    @property
    def owners(self) -> np.ndarray:
        """A number for each kept column, which those of one embedding share."""
        owners = self.kept.copy()
        for columns in self.schema.embeddings:
            owners[np.isin(self.kept, columns)] = columns[0]
        return np.unique(owners, return_inverse=True)[1]

    @property
    def is_embedded(self) -> np.ndarray:
        return np.bincount(self.owners)[self.owners] > 1

    def standardised(self, x: np.ndarray) -> np.ndarray:
        """In float64, so that no offset or unit costs any digits."""
        x = x if self.fill is None else fill_missing(x, self.fill, self.flagged)
        return (x[:, self.kept] - self.shift) / self.scale

    def variances(self) -> np.ndarray:
        """Each column's share of the rows' squared distance from their mean, with an indicator for each level."""
        variances = self.sample.var(0)
        variances[list(self.shares)] = [1 - shares @ shares for shares in self.shares.values()]
        return variances

    def flags(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions, among the kept columns, of the flags of gaps, and of the columns that they are about."""
        flagged = np.array(self.flagged, int)
        flags = len(self.schema.levels) + np.arange(len(flagged))
        is_kept = np.isin(flags, self.kept) & np.isin(flagged, self.kept)
        return self.kept.searchsorted(flags[is_kept]), self.kept.searchsorted(flagged[is_kept])

    def line(self, additive: np.ndarray) -> Linear:
        """A line in the standardised inputs."""
        counts = {j: len(own) if len(own) <= _LINEAR_LEVELS or additive[j] else 0 for j, own in self.codes.items()}
        codes = {column: self.codes[column][:count] for column, count in counts.items()}
        return Linear(1.0, codes, {column: self.shares[column][:count] for column, count in counts.items()})

    def bends(self) -> InputWarp | None:
        """Those that would take the skew out of each numeric column, such as an age or a concentration."""
        low = self.sample.min(0)
        span = np.where(np.ptp(self.sample, axis=0) > 0, np.ptp(self.sample, axis=0), 1)
        bend = np.zeros(len(low))
        # The pool's rows come last. A search's labelled rows are skewed by its own picks.
        rows = self.sample[-1000:]
        # The skew that chance gives one of this many columns, in a sample of this size, is not worth a bend.
        by_chance = (6 / len(rows) * max(4, 2 * np.log(len(low)))) ** 0.5
        is_skewed = np.abs(skew(rows)) > max(0.3, by_chance)
        has_middle = ((rows > rows.min(0)) & (rows < rows.max(0))).any(0)
        for column in np.flatnonzero(self.is_numeric & ~self.is_embedded & is_skewed & has_middle):
            skews = skew(warp_inputs(rows[:, column, None], low[column], span[column], _BENDS))
            bend[column] = _BENDS[(np.abs(skews) + 0.02 * np.abs(_BENDS)).argmin()]
        return InputWarp(low, span, bend) if bend.any() else None

    def of_encoded_inputs(self, basis: Basis) -> Basis:
        """A basis of the standardised inputs, as one of the encoded inputs."""
        basis = Rescaled(basis, self.shift, self.scale)
        if len(self.kept) < len(self.schema.levels) + len(self.flagged):
            basis = Columns(basis, self.kept.tolist())
        return basis if self.fill is None else Filled(basis, self.fill, self.flagged)


def skew(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(0)
    return (centred * centred * centred).mean(0) / np.maximum(values.std(0) ** 3, 1e-300)


def _tamed(values: np.ndarray) -> np.ndarray:
    """Pull in gross outliers, which would otherwise set the scale."""
    low, high = np.quantile(values[:: max(1, len(values) // 512)], [0.05, 0.95], axis=0)
    reach = np.where(high > low, _FENCE * (high - low), np.inf)
    return values.clip(low - reach, high + reach)


def _stand_ins(sample: np.ndarray, schema: Schema) -> np.ndarray:
    """For a missing number its column's median, and for a missing level a code of its own."""
    values = np.ma.median(np.ma.masked_invalid(sample), axis=0).filled(0)
    values[list(schema.categories)] = [min([0, *(schema.codes[j] or ())]) - 2 for j in schema.categories]
    return values


def fit_preprocessing(
    x: np.ndarray, pool: PoolSummary | None, schema: Schema, takes_missing: bool, seed: int, is_quiet: bool = False
) -> Preprocessing:
    labelled = x[stable_sample(np.ones(len(x), bool), sample_size(x.shape[1]), seed)]
    unlabelled = x[:0] if pool is None else pool.sample
    sample = np.concatenate([labelled, unlabelled], dtype=float)
    exact = Extent.joined([Extent.of(x), Extent.of(sample)])
    low, high, has_gap = exact if pool is None else Extent.joined([exact, pool.extent])
    rounding = max(1e-13, 2 * np.finfo(x.dtype).eps if x.dtype == np.float32 else 0)
    # The pool's pass may have been in float32.
    size_of = np.maximum(np.abs(low), np.abs(high))
    varies = (exact.high - exact.low > rounding * size_of) | (high - low > 2e-7 * size_of)
    codes = {j: np.array(schema.codes[j], np.float32) for j in schema.categories}
    varies[list(codes)] = [len(own) + has_gap[j] > 1 for j, own in codes.items()]
    if (
        pool is None
        and not is_quiet
        and (flat := [schema.label(j) for j in np.flatnonzero(~varies & ~has_gap).tolist()])
    ):
        warn(
            f"{len(flat):,} of the columns never vary in x, so the model ignores them: {flat[:10]}. If they will vary "
            "later, pass those inputs as pool=.",
            ColumnWarning,
        )
    fill = _stand_ins(sample, schema) if takes_missing else None
    flagged = tuple(np.flatnonzero(has_gap & np.isfinite(low)).tolist())
    if fill is not None:
        sample = fill_missing(sample, fill, flagged)
        low, high, varies = (np.append(own, [end] * len(flagged)) for own, end in ((low, 0), (high, 1), (varies, 1)))

    kept = np.flatnonzero(varies)
    if len(kept) == 0:
        blank = np.zeros((len(sample), 1))
        return Preprocessing(
            schema, fill, flagged, np.zeros(1, int), blank[0], blank[0] + _UNSEEN_SCALE, blank, unlabelled, {}, {}
        )
    codes = {int(kept.searchsorted(j)): own for j, own in codes.items() if varies[j]}
    check_feature_count(len(kept) + sum(map(len, codes.values())) + 1, "A linear model of these columns and levels")
    sample = sample[:, kept]
    shares = {j: (sample[:, j, None].astype(np.float32) == own).mean(0) for j, own in codes.items()}
    is_number = ~np.isin(np.arange(len(kept)), list(codes))
    shift, scale = np.zeros(len(kept)), np.ones(len(kept))
    sample[:, is_number], shift[is_number], scale[is_number] = _standardised(
        sample[:, is_number], (high - low)[kept][is_number]
    )
    for columns in schema.embeddings:
        if (is_own := np.isin(kept, columns) & is_number).any():
            # One unit keeps its geometry.
            unit = (np.square(scale[is_own]).sum() / _EMBEDDING_WORTH) ** 0.5
            sample[:, is_own] *= scale[is_own] / unit
            scale[is_own] = unit
    return Preprocessing(schema, fill, flagged, kept, shift, scale, sample, unlabelled, codes, shares)


def _standardised(values: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Numeric columns less their shift and over their scale, and those two."""
    # A switch is coded as ±1, so that a rare one, such as a fingerprint's bit, does not count as far away.
    is_switch = ((values == values.min(0)) | (values == values.max(0))).all(0)
    values = np.where(is_switch, values, _tamed(values))
    shift = values.mean(0)
    spread = span * ((values - shift) / span).std(0)
    scale = np.where(is_switch | (np.ptp(values, axis=0) <= 1e-13 * np.abs(shift)), span / 2, spread)
    # Among many columns, one that is far smaller than the rest is a dead unit, and may yet wake.
    if len(scale) > 32:
        scale = np.where(scale < 1e-12 * np.median(scale), np.median(scale), scale)
    return (values - shift) / scale, shift, scale

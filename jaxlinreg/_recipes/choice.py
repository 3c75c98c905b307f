"""Choose and tune the model of one output: the scales, and a line or the smooth model, all by the evidence."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from .._runtime.devices import MODERATE_WORK
from .._runtime.inputs import round_count, some_rows
from ..basis import Basis, Bent, Concat, Constant
from ..basis._core import count_features
from .bends import Bends
from .centers import least_explained, matern_at
from .line import Line, most_probable_line
from .options import MAX_CENTERS, Options
from .precise import features_of, in_float64
from .process import Process, Tuner
from .survey import Survey

# The smooth model is tuned exactly on this many rows, and then on more if it has many widths.
_FIRST_ROWS = 512
# A spectrum costs the cube of the rows or of the features, whichever are fewer.
_LARGEST_SPECTRUM = 2560
# Past the first of these counts the columns share a width, and past the second the model is a line.
OWN_WIDTHS = 256
_SMOOTH_COLUMNS = 4096
# A category with more levels than this acts on the smooth model through its kernel alone.
_LINEAR_LEVELS = 256
# By how many nats the evidence must prefer a model that is the riskier to search or to extrapolate with.
_MARGIN = 3.0
_ROUGH_STEPS = 6
# The noise stays above this many roundings of the prior variance.
_FLOOR = 8
_LARGE_POOL = 100_000
# A kernel this wide does not see the column.
_BLIND = 1e6


@dataclasses.dataclass(frozen=True)
class Choice:
    """Bases of the survey's standardised inputs, and the variances of their weights and of the noise."""

    survey: Survey
    parts: tuple[Basis, ...]
    variances: np.ndarray
    noise: float


@dataclasses.dataclass(frozen=True)
class Chooser:
    """For raw inputs x and labels y of unit spread, of which these `rows` are tuned on."""

    survey: Survey
    x: np.ndarray
    y: np.ndarray
    rows: np.ndarray
    pool_size: int
    dtype: np.dtype
    options: Options

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)

    def some(self, rows: np.ndarray, size: int) -> np.ndarray:
        return rows[some_rows(len(rows), size, np.random.default_rng(self.options.seed))]

    @functools.cached_property
    def few(self) -> np.ndarray:
        return self.some(self.rows, _FIRST_ROWS if self._is_wide else self.options.n_tuned)

    def choose(self) -> Choice:
        if len(self.survey.kept) == 0 or not self.y.any():
            return self._untuned()
        chooser = self
        if (alike := self.survey.with_one_scale()) is not None:
            other = dataclasses.replace(self, survey=alike)
            if other.merit > self.merit + (0 if self._is_wide else _MARGIN):
                chooser = other
        return chooser._line_or_smooth()

    @functools.cached_property
    def _tuned(self) -> tuple[Line, Process | None]:
        # With one width for all the columns, none can be kept out of the kernel.
        most_columns = OWN_WIDTHS if self.options.additive else _SMOOTH_COLUMNS
        return self._line(self.few), self._process(steps=60) if 0 < len(self.survey.kept) <= most_columns else None

    @property
    def _is_additive(self) -> np.ndarray:
        return np.isin(self.survey.kept, self.options.additive)

    @property
    def merit(self) -> float:
        return max(model.merit for model in self._tuned if model is not None)

    @property
    def _is_wide(self) -> bool:
        return len(self.survey.kept) > OWN_WIDTHS

    def _untuned(self) -> Choice:
        if 0 < len(self.survey.kept) <= OWN_WIDTHS:
            return self._smooth(self._process(steps=0))
        return self._as_choice(self._line(self.few) if self.y.any() else Line(1.0, 0.05, 0))

    def _line_or_smooth(self) -> Choice:
        line, process = self._tuned
        has_more_rows = len(self.rows) > len(self.few)
        # With few columns, a line is too sure of itself far from the labels.
        margin = 0 if self._is_wide else _MARGIN
        if self.options.needs_kernel or self.options.n_centers:
            margin = np.inf
        if process is None or line.merit > process.merit + margin:
            return self._as_choice(self._line(self._many) if has_more_rows else line)
        smooth = self._smooth(process)
        if not has_more_rows or len(self.rows) <= self._n_centers():
            return smooth
        # Many labels see what the features leave out as noise, and the line may then be the better.
        rescaled = self._rescaled(smooth)
        if (line := self._line(self._many)).merit > rescaled.merit + margin:
            return self._as_choice(line)
        return dataclasses.replace(smooth, variances=smooth.variances * rescaled.signal, noise=rescaled.noise)

    @functools.cached_property
    def _many(self) -> np.ndarray:
        n_features = len(self.survey.kept) + sum(map(len, self.survey.codes.values()))
        return self.rows if n_features <= _LARGEST_SPECTRUM else self.some(self.rows, _LARGEST_SPECTRUM)

    def _chunks(
        self, rows: np.ndarray, featurize: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part in np.array_split(rows, -(-len(rows) // 4096)):
            yield featurize(self.survey.standardised(self.x[part])), self.y[part]

    def _line(self, rows: np.ndarray) -> Line:
        radius = self.survey.rms_radius()

        def featurize(z: np.ndarray) -> np.ndarray:
            if self.survey.codes:
                with in_float64():
                    z = features_of(self.survey.line(1.0), z, z.size * 1e6)
            return np.column_stack([np.ones(len(z)), z / radius])

        return most_probable_line(self._chunks(rows, featurize), len(rows), self.eps)

    def _as_choice(self, line: Line) -> Choice:
        parts = [Constant(), self.survey.line(self.survey.rms_radius())][: 2 if len(self.survey.kept) else 1]
        return Choice(self.survey, tuple(parts), np.full(len(parts), line.signal), line.noise)

    def _tuner(self) -> Tuner:
        return Tuner(
            line=self.survey.line(1.0, _LINEAR_LEVELS),
            categorical=tuple(self.survey.codes),
            is_additive=self._is_additive,
            shares_width=self._is_wide,
            radius=self.survey.rms_radius(),
            floor=max(_FLOOR * self.eps, 1e-9),
            prior=self.options.prior,
        )

    def rough_merit(self) -> float:
        """That of the smooth model on straight inputs, after a few steps."""
        if not 0 < len(self.survey.kept) <= _SMOOTH_COLUMNS:
            return self._line(self.few).merit
        z = self.survey.standardised(self.x[self.few])
        straight = Bends.against_skew(z, np.zeros(z.shape[1], bool))
        return self._tuner().most_probable(z, self.y[self.few], straight, _ROUGH_STEPS).merit

    def _process(self, steps: int) -> Process:
        """On bent or straight inputs, whichever is more probable."""
        survey = self.survey
        tuner = self._tuner()
        bends = Bends.against_skew(survey.standard_sample(), survey.is_numeric & (not self._is_wide))
        first = self.some(self.few, _FIRST_ROWS)
        z = survey.standardised(self.x[first])
        choices = [bends, bends.straight()] if bends.bend.any() else [bends]
        best = max((tuner.most_probable(z, self.y[first], own, steps) for own in choices), key=lambda own: own.merit)
        if len(first) == len(self.few):
            return best
        z = survey.standardised(self.x[self.few])
        return tuner.most_probable(z, self.y[self.few], best.bends, steps // 4, best.point)

    def _n_centers(self) -> int:
        """Features cost their number squared for every row of the pool. In many dimensions no label is redundant."""
        n = len(self.x)
        size = 1024 if n > 448 else 256 if n <= 224 and self.pool_size > _LARGE_POOL else 512
        if self._is_wide:
            # A few labels beyond the centres would be overfitted by the waves, so there are none or many.
            size = max(round_count(n), 256) if n <= 1.5 * MAX_CENTERS else MAX_CENTERS
        size = self.options.n_centers or size
        return min(size, round_count(max(n, self.pool_size or size)))

    def _smooth(self, process: Process) -> Choice:
        survey = self.survey
        rng = np.random.default_rng(self.options.seed)
        size = self._n_centers()
        categorical = tuple(survey.codes)
        if self._is_wide:
            labelled = survey.standardised(self.x[some_rows(len(self.x), size, rng)])
            centers = np.resize(np.concatenate([labelled, self._possible_rows(size, rng)]), (size, len(survey.kept)))
            kernel = matern_at(centers, process.width, categorical, 1.0, self.dtype, rng)
            return Choice(survey, (Constant(), kernel), np.array([1, process.signal]), process.noise)
        bends = process.bends
        labelled = bends(survey.standardised(self.x[some_rows(len(self.x), max(3 * size // 2, 1024), rng)]))
        others = bends(self._possible_rows(max(2 * size - len(labelled), 256), rng))
        width = np.where(self._is_additive, _BLIND, process.width)
        centers, spacing = least_explained(labelled, others, width, categorical, size)
        kernel = matern_at(centers, width, categorical, spacing, self.dtype, rng)
        line = survey.line(process.width, _LINEAR_LEVELS)
        parts = [(Constant(), 1), (line, process.linear), (Bent(kernel, *bends), process.signal)]
        if not (survey.is_numeric.any() or len(line.codes)):
            del parts[1]
        bases, variances = zip(*parts, strict=True)
        return Choice(survey, bases, np.array(variances, float), process.noise)

    def _possible_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Rows of the pool. With none, any mix of a few columns' values might be asked about."""
        sample = self.survey.standard_sample()
        if self.pool_size or self._is_wide:
            return sample[some_rows(len(sample), count, rng)]
        mixed = np.take_along_axis(sample, rng.integers(len(sample), size=(count, sample.shape[1])), 0)
        return np.where(self.survey.is_numeric, rng.uniform(sample.min(0), sample.max(0), mixed.shape), mixed)

    def _rescaled(self, smooth: Choice) -> Line:
        row = np.zeros((1, len(self.survey.kept)), self.dtype)
        deviations = (
            np.repeat(smooth.variances, [count_features(part, row, self.dtype) for part in smooth.parts]) ** 0.5
        )

        def featurize(z: np.ndarray) -> np.ndarray:
            return features_of(Concat(*smooth.parts), z.astype(self.dtype), MODERATE_WORK) * deviations

        return most_probable_line(self._chunks(self._many, featurize), len(self._many), self.eps / 10)

"""fit: check the arguments, choose and tune a model for each output, and condition it."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from .._regression.beliefs import Model, Posterior, Separate
from .._regression.conditioning import condition
from .._regression.prediction import predict
from .._runtime.errors import AssumptionWarning, warn
from .._runtime.inputs import check_input_shape, host_array, is_traced, round_count, warn_if_misaligned, working_dtype
from .._runtime.progress import stage
from .._runtime.pytree import replace
from .._runtime.types import ArrayLike, Sliceable
from ..basis import Basis, Concat, Constant, Identity, Rescaled
from ..basis._core import count_features
from .columns import Columns
from .linear import most_probable_line
from .process import Bends, Process, features_for, most_probable
from .survey import Survey, some_rows, survey

# The smooth model is tuned exactly on the first of these counts of rows and then on the second. Last, its signal
# and noise are tuned on the third.
_FIRST_ROWS, _EXACT_ROWS, _RESCALED_ROWS = 400, 1000, 50_000
# With more columns or coordinates than these, the model is linear.
_SMOOTH_COLUMNS, _SMOOTH_COORDINATES = 256, 1024
# A line is sure of itself far from the labels, so it must win by this many nats.
_LINE_MARGIN = 3.0
_FEW_LABELS, _LARGE_POOL = 5, 100_000


def fit(
    x: ArrayLike,
    y: ArrayLike,
    *,
    pool: Sliceable | ArrayLike | None = None,
    categorical: Iterable[int | str] | None = None,
    key: Array | None = None,
) -> Any:
    """Choose, tune and condition a model. Returns a Posterior, or for several outputs a Separate.

    The result takes raw inputs, and predicts in the labels' units. This runs on the host, and not under jit.

    Args:
        x: inputs, (n, d) or (n,), or a data frame. A frame's text columns are categories, and later frames are
            matched to it by column name.
        y: labels, (n,), or (n, t) for outputs that each get their own model.
        pool: inputs that the model will be asked about, (rows, d), in memory or on disk. They set the scales, the
            levels and the centres.
        categorical: positions or names of the columns that hold codes.
        key: a JAX random key, for the rows that are sampled. The same arguments give the same result.

    >>> belief = jlr.fit([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [12.1, 13.9, 16.0, 18.1, 19.9, 22.0])
    >>> round(float(jlr.predict(belief, [3.5]).mean[0]))
    17
    """
    if is_traced((x, y, key)):
        raise TypeError(
            "fit chooses a model from the data's values, so it cannot be traced. Under jit, use tune and condition."
        )
    warn_if_misaligned(x, y=y)
    columns = Columns.of(x, pool)
    inputs, labels = _labelled(columns.encoded(x, "x"), y)
    source = None if pool is None else columns.source(pool, "pool")
    if source is not None and source.shape[1] != inputs.shape[1]:
        raise ValueError(f"Expected a pool with {inputs.shape[1]} columns, like x; got shape {source.given_shape}.")
    dtype, seed = working_dtype(inputs, labels), 0 if key is None else int(jax.random.bits(key, dtype=np.uint32))
    rng, coded = np.random.default_rng(seed), columns.positions(categorical, inputs.shape[1])
    setting = _Setting(
        survey(inputs, source, columns, coded, dtype, rng), 0 if source is None else source.shape[0], dtype, seed
    )
    if len(labels) < _FEW_LABELS:
        warn(f"With {len(labels)} labels, the noise and the widths rest mostly on their priors.", AssumptionWarning)
    outputs = tuple(
        condition(_model_for(setting, inputs, own), inputs, own) for own in labels.reshape(len(labels), -1).T
    )
    if labels.ndim == 1:
        return outputs[0]
    rows = inputs[:256] if source is None else source.read(0, 256)
    rows = np.concatenate([inputs[:1], rows[np.isfinite(rows).all(1)]])
    lead = np.argmax([_left_to_learn(posterior, rows) for posterior in outputs])
    return Separate(outputs, tuple(map(str, getattr(y, "columns", ()))), int(lead))


def _labelled(x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    inputs, labels = host_array(x, "x"), host_array(y, "y")
    check_input_shape(inputs.shape, "x", False)
    if labels.ndim not in (1, 2) or len(labels) != len(inputs) or labels.size == 0:
        n = len(inputs)
        raise ValueError(f"Expected y of shape ({n},) or ({n}, t), with at least one label; got {labels.shape}.")
    for name, values in (("x", inputs), ("y", labels)):
        if (bad := ~np.isfinite(values).reshape(len(values), -1).all(1)).any():
            raise ValueError(
                f"Row {bad.argmax()} of {name} has a missing value or an infinity. Correct it or remove it."
            )
    return inputs.reshape(len(inputs), -1), labels


def _left_to_learn(posterior: Posterior, rows: np.ndarray) -> float:
    """The latent variance, as a share of the labels'."""
    return float(np.mean(np.asarray(predict(posterior, rows).latent_variance)) * np.asarray(posterior.model.alpha)[0])


@dataclasses.dataclass(frozen=True)
class _Setting:
    """What all outputs share."""

    survey: Survey
    pool_size: int
    dtype: np.dtype
    seed: int

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        return self.survey.encoding.coordinates(x, np.dtype(float), np)

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)

    def placed(self, *parts: Basis) -> Basis:
        """These bases of the coordinates, as one basis of the raw inputs with its arrays on the device."""

        def cast(leaf: np.ndarray) -> np.ndarray:
            return np.asarray(leaf, self.dtype if leaf.dtype.kind == "f" else leaf.dtype)

        return jax.device_put(jax.tree.map(cast, replace(self.survey.encoding, basis=Concat(*parts))))


def _distinct(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows to tune on. Copies with the same label would suggest that there is no noise, so they count once."""
    rows = some_rows(len(y), _RESCALED_ROWS, rng)
    _, inverse, counts = np.unique(y[rows], return_inverse=True, return_counts=True)
    first: dict[tuple[bytes, float], int] = {}
    copies = [row for row in rows[counts[inverse] > 1] if first.setdefault((x[row].tobytes(), y[row]), row) != row]
    if copies:
        warn(
            f"{len(copies):,} exact copies of rows, labels included, count once in tuning the noise.", AssumptionWarning
        )
    return np.setdiff1d(rows, copies)


def _model_for(setting: _Setting, x: np.ndarray, labels: np.ndarray) -> Model:
    rng, found = np.random.default_rng(setting.seed), setting.survey
    level, varies = labels.mean(dtype=float), labels.max() > labels.min()
    unit = labels.std(dtype=float) if varies else abs(level) or 1.0
    if not varies and len(labels) > 1:
        warn("Every label is the same, so the size of the signal and of the noise are guesses.", AssumptionWarning)
    y, rows = (labels - level) / unit, _distinct(x, labels, rng)
    few, radius = rows[some_rows(len(rows), _EXACT_ROWS, rng)], float(np.sqrt(found.sample.var(0).sum())) or 1.0

    def chunks(rows: np.ndarray, featurize: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((featurize(x[part]), y[part]) for part in np.split(rows, range(2048, len(rows), 2048)))

    def line_on(rows: np.ndarray) -> Any:
        def featurize(x: np.ndarray) -> np.ndarray:
            return np.column_stack([np.ones(len(x)), setting.coordinates(x) / radius])

        return most_probable_line(chunks(rows, featurize), len(rows), setting.eps)

    parts: list[Any]
    with stage("Tuning"):
        process = _process_for(setting, x[few], y[few], radius, varies)
        if process is None or (varies and line_on(few).merit > process.merit + _LINE_MARGIN):
            line = line_on(rows)
            signal, noise = (line.signal, line.noise) if varies else (1.0, 0.05)
            parts, variances = [Identity()][: len(found.groups)], np.array([signal, signal / radius**2])
        else:
            parts, noise = _smooth_parts(setting, process, x, rng), process.noise
            variances = np.array([1, process.linear, process.signal])
        basis, variances = setting.placed(Constant(), *parts), variances[: 1 + len(parts)]
        sizes = [count_features(group, x[:1], setting.dtype) for group in basis._groups()]
        if len(parts) == 2 and len(rows) > len(few):
            # Many labels see what the features leave out as noise.
            deviations = np.repeat(variances, sizes) ** 0.5
            line = most_probable_line(chunks(rows, lambda x: basis(x) * deviations), len(rows), setting.eps / 30)
            variances, noise = variances * line.signal, line.noise
    # The hyperparameters are estimates, and intervals that took them as known would be too narrow.
    scale, prior_mean = unit**2 * (1 + 3 / len(rows) ** 0.5), np.pad([level], (0, sum(sizes) - 1))
    alpha, beta, prior_mean = (
        np.asarray(v, setting.dtype) for v in (1 / (scale * variances), 1 / (scale * noise), prior_mean)
    )
    return Model(basis, alpha=alpha, beta=beta, prior_mean=prior_mean)


def _process_for(setting: _Setting, x: np.ndarray, y: np.ndarray, radius: float, tuned: bool) -> Process | None:
    """The smooth model, on bent or straight coordinates, whichever is more probable; or None if it is too large."""
    found = setting.survey
    if not 0 < len(found.groups) <= _SMOOTH_COORDINATES or found.groups.max() >= _SMOOTH_COLUMNS:
        return None
    bends, z = Bends.against_skew(found.sample, len(found.encoding.numeric)), setting.coordinates(x)
    choices = [bends, bends.straight()] if bends.bend.any() else [bends]
    floor, steps = max(8 * setting.eps, 1e-9), 60 * tuned
    first = some_rows(len(y), _FIRST_ROWS, np.random.default_rng(setting.seed))
    tried = (most_probable(z[first], y[first], own, found.groups, radius, floor, steps) for own in choices)
    best = max(tried, key=lambda own: own.merit)
    return (
        best
        if len(first) == len(y)
        else most_probable(z, y, best.bends, found.groups, radius, floor, steps // 4, best.point)
    )


def _smooth_parts(setting: _Setting, process: Process, x: np.ndarray, rng: np.random.Generator) -> list[Any]:
    sample, n = setting.survey.sample, len(x)
    others = sample[some_rows(len(sample), 2048, rng)]
    if not setting.pool_size:  # any mix of the columns' values might be asked about
        n_numeric, groups = len(setting.survey.encoding.numeric), setting.survey.groups
        others = sample[rng.integers(len(sample), size=(1024, groups.max() + 1))[:, groups], np.arange(len(groups))]
        others[:, :n_numeric] = rng.uniform(sample.min(0), sample.max(0), others.shape)[:, :n_numeric]
    # Features cost their number squared for every row of the pool.
    size = 1024 if n > 448 else 256 if n <= 224 and setting.pool_size > _LARGE_POOL else 512
    size = min(size, round_count(max(n, setting.pool_size or size)))
    labelled = setting.coordinates(x[some_rows(n, 2048, rng)])
    smooth = features_for(process, labelled, others, size, max(16 * setting.eps, 1e-10), rng)
    return [Rescaled(Identity(), 0.0, process.width), smooth]

"""fit: read the tables, choose and tune a model for each output, and condition it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax import Array

from .._regression.beliefs import Model, Posterior, Separate
from .._regression.conditioning import condition
from .._regression.prediction import predict
from .._runtime.errors import USE_FLOAT64, AssumptionWarning, NumericalError, warn
from .._runtime.inputs import as_array, as_count, is_traced, seed_of, some_rows, warn_if_misaligned, working_dtype
from .._runtime.progress import stage
from .._runtime.sources import Source
from .._runtime.types import Table
from ..basis import Concat
from ..basis._core import count_features
from ..tables import Schema
from .choice import Chooser
from .labels import read_labels, require_finite, warn_of_outliers
from .options import Options
from .polynomial import polynomial_model, terms_for
from .survey import Survey, survey

_FEW_LABELS = 5
# The signal and the noise are tuned on this many rows at most.
_TUNED_ROWS = 16_384


def fit(
    x: Table,
    y: Table,
    *,
    pool: Table | None = None,
    categorical: Iterable[int | str] | None = None,
    key: Array | None = None,
    n_centers: int | None = None,
    model: str = "smooth",
    additive: Iterable[int | str] | None = None,
) -> Posterior | Separate:
    """Choose, tune and condition a model. Returns a Posterior, or for several outputs a Separate.

    The result takes raw inputs, and predicts in the labels' units. This runs on the host, and not under jit.

    Args:
        x: inputs, (n, d) or (n,), or a table: a data frame, a dict of columns or a list of dicts. Its text columns
            are categories, and later tables are matched to it by column name.
        y: numeric labels, (n,), or (n, t) for outputs that each get their own model. Those may have NaN for a label
            that is missing. Class numbers would be fitted as quantities.
        pool: inputs that the model will be asked about, (rows, d), in memory or on disk. They set the scales, the
            levels and the centres.
        categorical: positions or names of the columns that hold codes.
        key: a JAX random key, for the rows that are sampled. The same arguments give the same result.
        n_centers: asks for a kernel with this many centres, up to 4,096, even where a line is more probable. By
            default that depends on the numbers of labels, of columns and of rows in the pool.
        model: "smooth", or a polynomial with the terms of `design.Terms`: "linear", "interactions" or "quadratic".
        additive: positions or names of columns, such as a block's, that add to the label and interact with nothing.

    >>> belief = jlr.fit([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [12.1, 13.9, 16.0, 18.1, 19.9, 22.0])
    >>> round(float(jlr.predict(belief, [3.5]).mean[0]))
    17
    """
    if is_traced((x, y, key)):
        raise TypeError(
            "fit chooses a model from the data's values, so it cannot be traced. Under jit, use tune and condition."
        )
    n_centers = None if n_centers is None else as_count(n_centers, "n_centers", 1)
    warn_if_misaligned(x, y=y)
    schema = Schema.of(x, pool, categorical=categorical)
    options = Options(seed_of(key), model, tuple(sorted(schema.positions(additive, "additive"))), n_centers)
    inputs = read_rows(schema, x, "x")
    labels, names = read_labels(y, len(inputs))
    source = None if pool is None else schema.source(pool, "pool")
    return fit_encoded(schema, inputs, labels, names, source, options)


def read_rows(schema: Schema, x: Table, name: str) -> np.ndarray:
    source = schema.source(x, name)
    rows = source.read(0, source.shape[0])
    if rows.shape[1] != len(schema.levels):
        raise ValueError(f"Expected {name} with {len(schema.levels)} columns, like the pool; got {source.given_shape}.")
    require_finite(~np.isfinite(rows), name)
    return rows


def fit_encoded(
    schema: Schema,
    x: np.ndarray,
    y: np.ndarray,
    names: tuple[str, ...],
    pool: Source | None,
    options: Options,
    row_numbers: np.ndarray | None = None,
) -> Posterior | Separate:
    """`fit`, once the tables are read. Messages name rows by `row_numbers`, if these are some of the caller's."""
    if len(y) == 0:
        raise ValueError(f"Expected y of shape (n,) or (n, t), with at least one label; got {y.shape}.")
    columns = y.reshape(len(y), -1).T
    require_finite(np.isinf(y) if len(columns) > 1 else ~np.isfinite(y), "y")
    for name, labels in zip(names or range(len(columns)), columns, strict=True):
        if np.isnan(labels).all():
            raise ValueError(f"Expected at least one label for each output; {name!r} has none.")
    model_of: Callable[[np.ndarray, np.ndarray, np.ndarray], Model]
    if options.model == "smooth":
        model_of = _Smooth.of(schema, x, y, pool, options).model
    else:
        model_of = functools.partial(polynomial_model, terms_for(schema, x, pool, options), has_pool=pool is not None)
    row_numbers = np.arange(len(x)) if row_numbers is None else row_numbers
    outputs = tuple(_posterior(model_of, x, labels, row_numbers, options.seed) for labels in columns)
    if y.ndim == 1:
        return outputs[0]
    if len(outputs) == 1:
        return Separate(outputs, names, 0)
    rows = x[:256] if pool is None else pool.read(0, 256)
    rows = np.concatenate([x[:1], rows[np.isfinite(rows).all(1)]])
    return Separate(outputs, names, int(np.argmax([_left_to_learn(posterior, rows) for posterior in outputs])))


def _left_to_learn(posterior: Posterior, rows: np.ndarray) -> float:
    """The latent variance, as a share of the labels'."""
    variance = np.mean(np.asarray(predict(posterior, as_array(rows, "pool")).latent_variance))
    return float(variance * np.ravel(posterior.model.alpha)[0])


def _posterior(
    model_of: Callable[[np.ndarray, np.ndarray, np.ndarray], Model],
    x: np.ndarray,
    labels: np.ndarray,
    row_numbers: np.ndarray,
    seed: int,
) -> Posterior:
    known = np.flatnonzero(~np.isnan(labels))
    if len(known) < len(labels):
        x = x[known]
        labels = labels[known]
    warn_of_outliers(labels, row_numbers[known])
    with stage("Tuning"):
        model = model_of(x, labels, _distinct(x, labels, np.random.default_rng(seed)))
    return condition(model, as_array(x, "x"), labels)


@dataclasses.dataclass(frozen=True)
class _Smooth:
    """What the smooth models of all outputs share."""

    survey: Survey
    pool_size: int
    dtype: np.dtype
    options: Options

    @classmethod
    def of(cls, schema: Schema, x: np.ndarray, y: np.ndarray, pool: Source | None, options: Options) -> "_Smooth":
        found = survey(x, pool, schema, np.random.default_rng(options.seed))
        return cls(found, 0 if pool is None else pool.shape[0], working_dtype(x, y), options)

    def model(self, x: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> Model:
        """Tuned on these rows."""
        if len(labels) < _FEW_LABELS:
            warn(f"With {len(labels)} labels, the noise and the widths rest mostly on their priors.", AssumptionWarning)
        level, unit = _level_and_unit(labels, self.dtype)
        y = (labels - level) / unit if labels.max() > labels.min() else np.zeros(len(labels))
        choice = Chooser(x=x, y=y.astype(float), rows=rows, **vars(self)).choose()
        basis = choice.survey.of_raw_inputs(Concat(*choice.parts))
        # The hyperparameters are estimates, and intervals that took them as known would be too narrow.
        scale = unit**2 * (1 + 3 / len(rows) ** 0.5)
        prior_mean = np.pad([level], (0, count_features(basis, x, self.dtype) - 1))
        alpha = 1 / (scale * choice.variances)
        model = Model(basis, alpha=alpha, beta=1 / (scale * choice.noise), prior_mean=prior_mean)
        return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf, self.dtype), model))


def log_evidences(schema: Schema, x: np.ndarray, columns: np.ndarray, options: Options) -> list[float]:
    """For each column of labels, which must vary, that of its tuned smooth model, up to a constant that they share."""
    smooth = _Smooth.of(schema, x, columns, Source(x, "x"), options)
    choosers = [Chooser(x=x, y=(y - y.mean()) / y.std(), rows=np.arange(len(x)), **vars(smooth)) for y in columns.T]
    return [chooser.rough_merit() - len(x) * np.log(y.std()) for chooser, y in zip(choosers, columns.T, strict=True)]


def _level_and_unit(labels: np.ndarray, dtype: np.dtype) -> tuple[float, float]:
    largest = float(np.abs(labels.astype(float)).max()) or 1.0
    relative = labels.astype(float) / largest
    level = relative.mean() * largest
    unit = relative.std() * largest
    if labels.max() == labels.min():
        unit = largest
        if len(labels) > 1:
            warn("Every label is the same, so the size of the signal and of the noise are guesses.", AssumptionWarning)
    # The variances are squares, and the noise's may be ten million times less than the signal's.
    limit = float(np.finfo(dtype).max) ** 0.38
    if not 1 / limit < unit < limit:
        advice = f", or {USE_FLOAT64}" if dtype == np.float32 else ""
        raise NumericalError(
            f"The labels vary by about {unit:.1e}, whose square {dtype} cannot carry. Rescale them{advice}."
        )
    return level, unit


def _distinct(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows to tune on. Copies with the same label would suggest that there is no noise, so they count once."""
    rows = some_rows(len(y), _TUNED_ROWS, rng)
    _, inverse, counts = np.unique(y[rows], return_inverse=True, return_counts=True)
    first: dict[tuple[bytes, float], int] = {}
    copies = [row for row in rows[counts[inverse] > 1] if first.setdefault((x[row].tobytes(), y[row]), row) != row]
    if copies:
        warn(
            f"{len(copies):,} exact copies of rows, labels included, count once in tuning the noise.", AssumptionWarning
        )
    return np.setdiff1d(rows, copies)

"""fit: read the tables, tune a model for each output, and condition it."""

from collections.abc import Iterable
from typing import cast

import numpy as np
from jax import Array

from .._regression.beliefs import Posterior, Separate
from .._runtime.frames import matched
from .._runtime.inputs import as_count, is_traced, seed_of, working_dtype
from .._runtime.types import Table
from ..design._terms import MODELS
from ..tables import Schema
from .belief import joined, posterior_of, warn_if_float64_differs
from .census import census
from .evidence import Hyperprior
from .labels import Labels, refuse_rows, warn_of_outliers
from .output import Settings, tuned
from .survey import survey

MAX_CENTERS = 6144
_TUNED_ROWS = 1024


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
    classes: bool | None = None,
    noise: Table | None = None,
    missing: str = "refuse",
) -> Posterior | Separate:
    """Tune and condition a model. Returns a Posterior, or for several outputs a Separate.

    The result takes raw inputs, and predicts in the labels' units. This runs on the host, and not under jit.

    Args:
        x: inputs, (n, d) or (n,), or a table: a data frame, a dict of columns or a list of dicts. Its text columns
            are categories, and later tables are matched to it by column name.
        y: labels, (n,), or (n, t) for outputs that each get their own model. Those may have NaN for a label that is
            missing.
        pool: inputs that the model will be asked about, (rows, d), in memory or on disk. They set the scales, the
            levels and some of the centres.
        categorical: positions or names of the columns that hold codes.
        key: a JAX random key, for the rows that are sampled. The same arguments give the same result.
        n_centers: how many centres the kernel has, up to 6,144. By default every labelled row is one, up to that many.
        model: "smooth", or a polynomial with the terms of `design.Terms`: "linear", "interactions" or "quadratic".
        additive: positions or names of columns, such as a block's, that add to the label and interact with nothing.
        classes: whether the labels are classes, for `classify`. By default text and a pandas Categorical are.
        noise: each label's known standard deviation, in y's shape and units. The model may add more of its own.
        missing: "refuse", or "fill" to accept NaN in the inputs. The result then does too.

    >>> belief = jlr.fit([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [12.1, 13.9, 16.0, 18.1, 19.9, 22.0])
    >>> round(float(jlr.predict(belief, [3.5]).mean[0]))
    17
    """
    if is_traced((x, y, key)):
        raise TypeError(
            "fit chooses a model from the data's values, so it cannot be traced. Under jit, use tune and condition."
        )
    if n_centers is not None and as_count(n_centers, "n_centers", 1) > MAX_CENTERS:
        raise ValueError(f"Asked for {n_centers:,} centres; the limit is {MAX_CENTERS:,}.")
    takes_missing = checked_options(model, missing)
    seed = seed_of(key)
    schema = Schema.of(x, pool, categorical=categorical)
    inputs = read_rows(schema, x, "x", takes_missing)
    labels = Labels.of(matched(y, "y", x), len(inputs), classes, matched(noise, "noise", x))
    _check_labels(labels)
    summary = None
    if pool is not None:
        source = schema.source(pool, "pool")
        if source.shape[0]:
            summary = census(
                source, np.ones(source.shape[0], bool), inputs, schema.categories, takes_missing, seed
            ).summary
    settings = Settings(
        survey=survey(inputs, summary, schema, takes_missing, seed),
        dtype=working_dtype(inputs, None if labels.classes else labels.columns),
        seed=seed,
        model=model,
        additive=tuple(sorted(schema.positions(additive, "additive"))),
        prior=Hyperprior(),
        n_tuned=_TUNED_ROWS,
    )
    outputs = []
    for columns, known_noise in labels.by_output():
        rows = ~np.isnan(columns[:, 0])
        if labels.classes is None:
            warn_of_outliers(columns[:, 0])
        outputs.append(tuned(settings, inputs[rows], columns[rows], known_noise[rows], classes=labels.classes))
    posteriors = [posterior_of(output, n_centers) for output in outputs]
    for output, posterior in zip(outputs, posteriors, strict=True):
        warn_if_float64_differs(output, posterior, n_centers)
    return joined(posteriors, outputs, labels.names) if labels.shape else cast(Posterior, posteriors[0])


def checked_options(model: str, missing: str) -> bool:
    """Returns whether inputs may be missing."""
    if model not in ("smooth", *MODELS):
        raise ValueError(f"Expected one of {('smooth', *MODELS)} for model; got {model!r}.")
    if missing not in ("refuse", "fill"):
        raise ValueError(f'Expected "refuse" or "fill" for missing; got {missing!r}.')
    return missing == "fill"


def read_rows(schema: Schema, x: Table, name: str, takes_missing: bool) -> np.ndarray:
    source = schema.source(x, name)
    rows = source.read(0, source.shape[0])
    if rows.shape[1] != len(schema.levels):
        raise ValueError(f"Expected {name} with {len(schema.levels)} columns, like the pool; got {source.given_shape}.")
    refuse_rows(np.isinf(rows), name, "has an infinity")
    if not takes_missing:
        refuse_rows(np.isnan(rows), name, "has a missing value", 'Correct it, remove it, or pass missing="fill"')
    return rows


def _check_labels(labels: Labels) -> None:
    columns = labels.columns
    if len(columns) == 0:
        raise ValueError(f"Expected y of shape (n,) or (n, t), with at least one label; got {(0, *labels.shape)}.")
    refuse_rows(np.isinf(columns) if columns.shape[1] > 1 else ~np.isfinite(columns), "y", "is missing or infinite")
    for name, column in zip(labels.names or range(columns.shape[1]), columns.T, strict=True):
        if np.isnan(column).all():
            raise ValueError(f"Expected at least one label for each output; {name!r} has none.")

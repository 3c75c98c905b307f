"""fit: read the tables, tune a model for each output, and condition it."""

from collections.abc import Iterable
from typing import cast

import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import as_count, is_traced, seed_of, working_dtype
from .._components.component import contains
from .._inference.beliefs import Separate
from .._inference.model import Model
from .._inference.process.process import Process
from .._inference.weights.posterior import Posterior
from .._preprocessing.inputs import fit_preprocessing
from .._preprocessing.missing_codes import code_bounds
from .._preprocessing.pool_scan import scan_pool
from .._runtime.types import Table
from ..basis import Encoded
from ..design._terms import MODELS
from ..tables import Schema
from .constants import FIT_LEFT_OUT_ROWS, FIT_TUNING_ROWS, MAX_CENTERS, MAX_LABELS, Hyperprior
from .doubtful import coded_labels, without_coded_inputs, without_slips
from .fitted_output import FittedOutput, joined, unconditioned
from .labels import Labels, refuse_rows
from .modelling import tuned
from .tuned_model import Capacity, Recipe, in_float64


def fit(
    x: Table,
    y: Table,
    *,
    pool: Table | None = None,
    categorical: Iterable[int | str] | None = None,
    key: Array | None = None,
    n_centers: int | None = None,
    model: str | Model = "smooth",
    additive: Iterable[int | str] | None = None,
    classes: bool | None = None,
    noise: Table | None = None,
    missing: str = "refuse",
) -> Process | Posterior | Separate:
    """Tune and condition a model. Returns a Process, or for a basis a Posterior, or for several outputs a Separate.

    The result takes raw inputs, and predicts in the labels' units. This runs on the host, and not under jit.

    Args:
        x: inputs, (n, d) or (n,), or a table: a data frame, a dict of columns or a list of dicts. Its text columns
            are categories, and later tables are matched to it by column name.
        y: labels, (n,), or (n, t) for outputs that each get their own model. Those may have NaN for a label that is
            missing.
        pool: inputs that the model will be asked about, (rows, d), in memory or on disk. They set the scales and
            the levels.
        categorical: positions or names of the columns that hold codes.
        key: a JAX random key, for the rows that are sampled. The same arguments give the same result.
        n_centers: how many labelled rows the variances rest on, up to 6,144. The mean always rests on them all.
        model: "smooth", or a polynomial with the terms of `design.Terms`: "linear", "interactions" or "quadratic".
            Or a Model of your own, which is tuned from that start on the inputs as they are.
        additive: positions or names of columns, such as a block's, that add to the label and interact with nothing.
        classes: whether the labels are classes, for `classify`. By default text and a pandas Categorical are.
            With True, a table of true and false gives each row any number of classes.
        noise: each label's known standard deviation, in y's shape and units. The model may add more of its own.
            Such a label is never left out, and with 0 for every label they are exact.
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
    schema = schema_for(model, x, pool, categorical)
    inputs = read_rows(schema, x, "x", takes_missing)
    labels = Labels.of(aligned_by_index(y, "y", x), len(inputs), classes, aligned_by_index(noise, "noise", x))
    _check_labels(labels)
    check_label_count(len(inputs), model)
    dtype = working_dtype(inputs, None if labels.classes else labels.columns)
    summary = None
    bounds = code_bounds(inputs, schema.categories)
    if pool is not None and (source := schema.source(pool, "pool")).shape[0]:
        with in_float64(source.rows):
            counted = scan_pool(source, np.ones(source.shape[0], bool), inputs, schema.categories, takes_missing, seed)
        summary, bounds = counted.summary, counted.code_bounds
    inputs, is_usable = without_coded_inputs(inputs, bounds, takes_missing)
    found = fit_preprocessing(
        inputs[is_usable], summary, schema, takes_missing, seed, is_quiet=isinstance(model, Model)
    )
    shifts = tuple(sorted(schema.positions(additive, "additive")))
    capacity = Capacity(n_centers or MAX_CENTERS, FIT_LEFT_OUT_ROWS)
    recipe = Recipe(found, seed, model, shifts, Hyperprior(), FIT_TUNING_ROWS, dtype, capacity)
    drafts = []
    for series in labels.replaced(coded_labels(labels), np.nan).by_output():
        rows = np.flatnonzero(is_usable & ~np.isnan(series.columns[:, 0]))
        drafts.append(tuned(recipe, inputs, series, without_slips(inputs, series, rows, schema.categories)))
    outputs = [output.on_every_row().calibrated() for output in unconditioned(drafts, recipe)]
    outputs = [reading_tables(output, schema, isinstance(model, Model)) for output in outputs]
    return joined(outputs, labels.names, found.unlabelled) if labels.shape else cast(Process, outputs[0].belief)


def checked_options(model: str | Model, missing: str) -> bool:
    """Returns whether inputs may be missing."""
    if not isinstance(model, Model) and not (isinstance(model, str) and model in ("smooth", *MODELS)):
        raise ValueError(f"Expected one of {('smooth', *MODELS)} or a jaxlinreg.Model for model; got {model!r}.")
    if missing not in ("refuse", "fill"):
        raise ValueError(f'Expected "refuse" or "fill" for missing; got {missing!r}.')
    if not isinstance(model, Model):
        return missing == "fill"
    takes_missing = contains(model._component, lambda part: part.takes_missing)
    if missing == "fill" and not takes_missing:
        raise ValueError('missing="fill" needs a model that takes gaps. Put basis.Filled in yours.')
    return takes_missing


def check_label_count(count: int, model: str | Model) -> None:
    if count > MAX_LABELS and (model.has_kernel if isinstance(model, Model) else model == "smooth"):
        raise ValueError(
            f"There are {count:,} labels; the limit is {MAX_LABELS:,}, since the time grows with their square. Fit a "
            "sample of them, or condition a basis such as basis.Nystrom, which takes any number."
        )


def schema_for(model: str | Model, x: Table, pool: Table | None, categorical: Iterable[int | str] | None) -> Schema:
    own = model._component.input_schema if isinstance(model, Model) else None
    return own or Schema.of(x, pool, categorical=categorical)


def reading_tables(output: FittedOutput, schema: Schema, is_callers: bool) -> FittedOutput:
    """The caller's own model stays as it is, unless it must read names or levels."""
    is_plain = is_callers and not schema.names and not schema.categories
    if is_plain or output.model._component.input_schema is not None:
        return output
    return output.reading(lambda basis: Encoded(basis, schema))


def read_rows(schema: Schema, x: Table, name: str, takes_missing: bool) -> np.ndarray:
    source = schema.source(x, name)
    rows = np.array(source.read(0, source.shape[0]))  # a copy, since results are worked out when they are read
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

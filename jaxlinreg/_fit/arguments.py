"""This module checks the arguments of `fit`, and reads its tables into arrays. `suggest` shares some of the checks.

A `Schema` *encodes* a table: its numbers stay as they are, and each level of a categorical column becomes an integer. A
*gap* is a missing input. The inputs have n rows and d columns, and there are t outputs.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import as_count, seed_of, working_dtype
from .._components.component import contains
from .._inference.model import Model
from .._preprocessing.inputs import PoolSummary
from .._preprocessing.missing_codes import missing_code_bounds
from .._preprocessing.pool_scan import scan_pool
from .._runtime.float64 import in_float64
from .._runtime.types import Table
from ..design._terms import MODELS as POLYNOMIAL_MODELS
from ..tables import Schema
from .constants import FIT_FACTORED_ROWS, MAX_LABELS
from .doubtful import without_missing_codes
from .labels import Bounds, BoundsByOutput, Labels, read_ranges, refuse_rows
from .tuned_model import is_process_model


class FitData(NamedTuple):
    """What `fit` has read from its arguments.

    Attributes:
        schema: how the tables were encoded.
        x: the encoded inputs, (n, d), with NaN for gaps and for numbers such as −999 that stand for a missing value.
        is_usable: True for the rows whose inputs the model can use, (n,).
        labels: the labels, and their known noise.
        ranges: by output, the (low, high) of the labels that are possible. An open side is infinite.
        pool_summary: a sample of the pool and the range of its columns, if a pool was given.
        takes_missing: whether the model accepts gaps in its inputs.
        dtype: the floating type of the caller's data.
        seed: the seed of every random sample of rows.
    """

    schema: Schema
    x: np.ndarray
    is_usable: np.ndarray
    labels: Labels
    ranges: dict[int, tuple[float, float]]
    pool_summary: PoolSummary | None
    takes_missing: bool
    dtype: np.dtype
    seed: int


def read_fit_arguments(
    x: Table,
    y: Table,
    pool: Table | None,
    categorical: Iterable[int | str] | None,
    key: Array | None,
    n_centers: int | None,
    model: str | Model,
    classes: bool | None,
    noise: Table | None,
    missing: str,
    label_range: BoundsByOutput | Bounds | None,
) -> FitData:
    """Validate and convert the arguments of `fit`. Scan any pool once, and warn of inputs such as −999.

    `label_range` is one (low, high) for every output, a `Bounds`, or a dict of such pairs by output, a
    `BoundsByOutput`.
    """
    if n_centers is not None and as_count(n_centers, "n_centers", minimum=1) > FIT_FACTORED_ROWS:
        raise ValueError(f"Asked for {n_centers:,} centres; the limit is {FIT_FACTORED_ROWS:,}.")
    takes_missing = takes_missing_inputs(model, missing)
    seed = seed_of(key)
    schema = schema_for(model, x, pool, categorical)
    inputs = read_rows(schema, x, "x", takes_missing)
    labels = Labels.of(aligned_by_index(y, "y", x), len(inputs), classes, aligned_by_index(noise, "noise", x))
    _check_labels(labels)
    ranges = read_ranges(label_range, labels)
    check_label_count(len(inputs), model)
    dtype = dtype_of_data(inputs, labels)

    pool_summary = None
    # An input beyond these bounds is taken for a number, such as −999, that stands for a missing value.
    bounds = missing_code_bounds(inputs, schema.categories)
    pool_reader = None if pool is None else schema.source(pool, "pool")
    if pool_reader is not None and pool_reader.shape[0]:
        every_row = np.ones(pool_reader.shape[0], bool)
        # The scan runs in float64, unless the pool's own array is on a TPU, which has no float64.
        with in_float64(pool=pool_reader.rows):
            scan = scan_pool(pool_reader, every_row, inputs, schema.categories, takes_missing, seed)
        pool_summary, bounds = scan.summary, scan.missing_code_bounds
    inputs, is_usable = without_missing_codes(inputs, bounds, takes_missing)
    return FitData(schema, inputs, is_usable, labels, ranges, pool_summary, takes_missing, dtype, seed)


def takes_missing_inputs(model: str | Model, missing: str) -> bool:
    """Say whether inputs may be missing. Raise if `model=` or `missing=` is invalid, or if the two disagree."""
    if not isinstance(model, Model) and not (isinstance(model, str) and model in ("smooth", *POLYNOMIAL_MODELS)):
        raise ValueError(
            f"Expected one of {('smooth', *POLYNOMIAL_MODELS)} or a jaxlinreg.Model for model; got {model!r}."
        )
    if missing not in ("refuse", "fill"):
        raise ValueError(f'Expected "refuse" or "fill" for missing; got {missing!r}.')
    if not isinstance(model, Model):
        return missing == "fill"
    takes_missing = contains(model._component, lambda part: part.takes_missing)
    if missing == "fill" and not takes_missing:
        raise ValueError('missing="fill" needs a model that takes gaps. Put basis.Filled in yours.')
    return takes_missing


def check_label_count(count: int, model: str | Model) -> None:
    """Raise if a Gaussian process would take too long to condition on this many labels."""
    if count > MAX_LABELS and is_process_model(model):
        raise ValueError(
            f"There are {count:,} labels; the limit is {MAX_LABELS:,}, since the time grows with their square. Fit a "
            "sample of them, or condition a basis such as basis.Nystrom, which takes any number."
        )


def schema_for(model: str | Model, x: Table, pool: Table | None, categorical: Iterable[int | str] | None) -> Schema:
    """Return the schema that the caller's model has, if it has one, or else the one that these tables show."""
    if isinstance(model, Model) and model._component.input_schema is not None:
        return model._component.input_schema
    return Schema.of(x, pool, categorical=categorical)


def read_rows(schema: Schema, table: Table, name: str, takes_missing: bool) -> np.ndarray:
    """Return a table's encoded rows, (n, d). Raise at an infinity, or at a gap that the model cannot take."""
    reader = schema.source(table, name)
    # This is a copy, since the caller may change the table before `suggest`'s result computes its lazy fields.
    rows = np.array(reader.read(0, reader.shape[0]))
    n_columns = len(schema.levels)
    if rows.shape[1] != n_columns:
        raise ValueError(f"Expected {name} with {n_columns} columns; got {reader.original_shape}.")
    refuse_rows(np.isinf(rows), name, "has an infinity")
    if not takes_missing:
        refuse_rows(np.isnan(rows), name, "has a missing value", 'Correct it, remove it, or pass missing="fill"')
    return rows


def dtype_of_data(x: np.ndarray, labels: Labels) -> np.dtype:
    """Return the floating type to compute in, given the caller's data. Class indicators do not affect it."""
    return working_dtype(x, None if labels.classes else labels.columns)


def _check_labels(labels: Labels) -> None:
    """Raise unless every output has a label, and none is infinite. NaN is allowed only with several outputs."""
    columns = labels.columns
    if len(columns) == 0:
        raise ValueError(f"Expected y of shape (n,) or (n, t), with at least one label; got {(0, *labels.shape)}.")
    refuse_rows(np.isinf(columns) if columns.shape[1] > 1 else ~np.isfinite(columns), "y", "is missing or infinite")
    for name, column in zip(labels.names or range(columns.shape[1]), columns.T, strict=True):
        if np.isnan(column).all():
            raise ValueError(f"Expected at least one label for each output; {name!r} has none.")

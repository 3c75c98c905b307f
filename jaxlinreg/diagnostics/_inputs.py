"""Gather the rows that a belief is examined on, with the names and the kinds of their columns.

An *input* is one column, or all the columns that encode an *embedding*, which is a table's column of vectors. Rows are
*encoded*: a `Schema` has made them numbers, with a *code* for each level of a categorical column. A *conditional*
parameter of a Space is absent from some runs, and a belief holds a *stand-in* for it there.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._components.component import Component, Composite, contains
from .._components.reading import read_source
from .._inference.beliefs import Belief, SingleBelief, component_of
from .._inference.process.process import Process
from .._preprocessing.sampling import stable_sample
from .._runtime.errors import RowError
from .._runtime.types import Table
from .._spaces.shares import Shares
from ..basis import Columns, Encoded, Filled, Identity, Rescaled
from ..kernels import Coregion
from ..kernels._core import KernelOfFeatures
from ..tables import Schema
from ..tables._cells import has_column_names, input_columns

_MAX_SAMPLED_ROWS = 10_000


class NamedInputs(NamedTuple):
    """Some rows as a belief reads them, with the names to print.

    Attributes:
        x: the encoded rows, (n, d), with the columns in the order in which they were fitted.
        names: each input's name.
        columns: the positions of each input's columns.
        categories: for each categorical column's position, the names of its levels by their codes.
        logs: the positions of the columns that the belief takes on a log scale.
        conditional: the positions of the conditional parameters.
    """

    x: np.ndarray
    names: list[str]
    columns: list[list[int]]
    categories: dict[int, dict[float, str]]
    logs: list[int]
    conditional: list[int]


def sampled_rows(belief: Belief, x: Table) -> np.ndarray:
    """Encode the rows of x, or a random 10,000 of them if there are more."""
    component = component_of(belief)
    source = read_source(component, x, "x")
    n = source.shape[0]
    if n == 0:
        raise ValueError("Expected x with at least one row, to show how the inputs vary; got none.")
    positions = np.sort(stable_sample(np.ones(n, bool), _MAX_SAMPLED_ROWS, seed=0))
    rows = _as_matrix(source.take(positions))
    # A prediction would refuse a bad row too, but would name its place in the sample, and not in x.
    is_bad = np.isinf(rows) if contains(component, lambda part: part.takes_missing) else ~np.isfinite(rows)
    if bad_rows := positions[is_bad.any(1)].tolist():
        problem = "has a NaN or an infinity"
        raise RowError(f"Row {bad_rows[0]} of x {problem}. Correct it or remove it.", bad_rows, problem)
    return rows


def labelled_rows(belief: SingleBelief) -> np.ndarray | None:
    """Return the encoded rows that a Process holds, with NaN for each stand-in. Any other belief holds none."""
    if not isinstance(belief, Process):
        return None
    observed, added_mean = belief._observed, belief._added_mean
    is_used_slot = np.asarray(observed.sqrt_precision) > 0
    rows = np.asarray(observed.x)[is_used_slot]
    if added_mean is not None and np.asarray(added_mean.dual).any():
        # With more labels than its Cholesky factor holds, a process keeps them all in a kernel expansion, its added
        # mean, whose coefficients are `dual`. A row that is in both has a residual of zero, so taking the nonzero rows
        # of each store lists every row once.
        stores = [(added_mean.x, added_mean.dual), (observed.x, observed.residuals)]
        rows = np.concatenate([np.asarray(x)[np.asarray(values).reshape(len(x), -1).any(1)] for x, values in stores])
    if len(rows) == 0:
        return None
    rows, component = _as_matrix(rows), component_of(belief)
    # The stand-ins are the values that a `Filled` basis imputes, and the schema lists their columns as `optional`.
    for part, columns in _parts_with_columns(component, rows.shape[1]):
        if isinstance(part, Filled) and (schema := component.input_schema) is not None and schema.optional:
            numeric = list(schema.positions(schema.optional) - set(schema.categories))
            is_stand_in = rows[:, columns] == np.asarray(part.values, rows.dtype)
            rows[:, columns] = np.where(is_stand_in & np.isin(columns, numeric), np.nan, rows[:, columns])
            break
    return rows


def _as_matrix(rows: np.ndarray) -> np.ndarray:
    """Return the rows as they are, or raise if they are not (n, d)."""
    if rows.ndim != 2:
        raise ValueError(f"Expected a column for each input, (n, d); got rows of shape {rows.shape[1:]}.")
    return rows


def middle_row(component: Component, n_columns: int) -> np.ndarray:
    """Return a typical row without any data, (d,): what the component fills gaps with or centres by, or else 1."""
    row = np.ones(n_columns + 1)  # The last entry takes the values for the flags of `Filled`, and is dropped.
    for part, columns in reversed(list(_parts_with_columns(component, n_columns))):
        if isinstance(part, Filled):
            row[columns] = part.values
        elif isinstance(part, Rescaled):
            row[columns] = part.shift
    return row[:n_columns]


def name_inputs(
    belief: Belief,
    rows: np.ndarray,
    x: Table | None = None,
    names: Sequence[str] | None = None,
    levels: Mapping[int, Sequence[str]] | None = None,
    prefix: str = "",
) -> NamedInputs:
    """Name the columns of some encoded rows, and the levels of those that are categorical.

    `x` is the table that the rows came from, if any. A caller's own `names` and `levels` are in the order of its
    columns. A column that has no name is called by its position, after the `prefix`.
    """
    component, n_columns = component_of(belief), rows.shape[1]
    schema = component.input_schema or Schema(names=(), levels=[None] * n_columns)
    names_in_x = list(input_columns(x, "x")) if x is not None and has_column_names(x) else list(schema.names)
    if not names_in_x:
        names_in_x = [f"{prefix}{column}" for column in range(n_columns)]
    fitted_names = list(schema.names) or names_in_x
    if names is not None and len(names) not in (0, len(names_in_x)):
        raise ValueError(f"Expected {len(names_in_x)} names, one for each column of x; got {len(names)}.")
    new_names = {} if names is None else dict(zip(names_in_x, names, strict=False))

    categories, logs = {}, []
    for part, columns in _parts_with_columns(component, n_columns):
        if isinstance(part, Shares):  # This basis maps a Space's parameters to their ranges, some on a log scale.
            logs += columns[np.array(part.logs)].tolist()
        # A kernel may take plain numbers as codes: `Coregion` for its tasks, and others in their `categorical` columns.
        coded = columns if isinstance(part, Coregion) else columns[list(getattr(part, "categorical", ()))]
        for column in coded[coded < n_columns].tolist():
            codes = np.unique(rows[:, column].astype(np.float32))
            categories[column] = {code: f"{code:g}" for code in codes[~np.isnan(codes)].tolist()}
    for column in schema.categories:
        pairs = zip(schema.codes[column] or (), schema.levels[column] or (), strict=True)
        # Codes are compared in float32, as the bases and kernels compare them. The level with no name stands for a
        # missing value, and is skipped.
        categories[column] = {float(np.float32(code)): level for code, level in pairs if level}
    for position, level_names in (levels or {}).items():
        categories[fitted_names.index(names_in_x[position])] = dict(enumerate(level_names))

    column_names = [new_names.get(name, name) for name in fitted_names]
    input_names, columns_of_inputs = _join_embeddings(column_names, schema.embeddings)
    return NamedInputs(
        rows, input_names, columns_of_inputs, categories, logs, sorted(schema.positions(schema.optional))
    )


def _join_embeddings(column_names: list[str], embeddings: list[list[int]]) -> tuple[list[str], list[list[int]]]:
    """Return the inputs' names and their columns. An embedding's columns "v[0]", "v[1]", … become the input "v"."""
    embedded = {column for columns in embeddings for column in columns}
    groups = sorted(embeddings + [[column] for column in range(len(column_names)) if column not in embedded])
    names = []
    for columns in groups:
        name = column_names[columns[0]]
        if len(columns) > 1:
            stem, _, _ = name.rpartition("[")
            name = stem or name
            if name in column_names:
                name += "[:]"
        names.append(name)
    return names, groups


def _parts_with_columns(component: Component, n_columns: int) -> Iterator[tuple[Component, np.ndarray]]:
    """Yield each part whose inputs are the caller's own columns, with their positions, and the outermost first.

    A *part* is the component, or a basis or kernel inside it. A flag that `Filled` adds to mark a missing value is none
    of the caller's columns, and is given the position `n_columns`.
    """

    def visit(part: Component, columns: np.ndarray) -> Iterator[tuple[Component, np.ndarray]]:
        yield part, columns
        if isinstance(part, Columns):
            yield from visit(part.basis, columns[list(part.positions)])
        elif isinstance(part, Encoded):
            yield from visit(part.basis, columns)
        elif isinstance(part, Filled):
            yield from visit(part.basis, np.append(columns, np.full(len(part.flagged), n_columns)))
        elif isinstance(part, KernelOfFeatures):
            steps = list(visit(part.basis, columns))
            yield from steps
            # The inner kernel sees the caller's own columns only if the basis merely selects, encodes or fills them.
            if all(type(step) in (Columns, Encoded, Filled, Identity) for step, _ in steps):
                _, innermost_columns = steps[-1]
                yield from visit(part.kernel, innermost_columns)
        elif isinstance(part, Composite):
            for inner in part._input_parts:
                yield from visit(inner, columns)

    return visit(component, np.arange(n_columns))

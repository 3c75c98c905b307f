"""Convert the widths (length scales) of a kernel or a basis to the units of the caller's own inputs.

A part that declares the widths w measures distance as ‖Δz / w‖, where z(x) is what the transforms above it make of the
caller's row x. So along input j it has the width 1 / ‖(∂z/∂xⱼ) / w‖. That depends on x unless z is linear, so the
median over some rows is taken. A component is a kernel or a basis, and its *parts* are the components inside it. An
*input* is one of the d columns, or all the columns of one vector-valued input, such as a text's embedding.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import default_float
from .._components.component import Component
from .._components.paths import leaves_by_path
from .._fit.default_kernel import BLIND_WIDTH
from .._inference.model import Model
from .._inference.precision import precision_for
from .._inference.tuning.start_grid import inputs_of_widths
from .._runtime.devices import run_program
from ._inputs import NamedInputs, middle_row

# The Jacobians have rows × d² entries, so few rows are used where there are many columns.
_MOST_ROWS = 256
_FEW_ROWS = 8
_JACOBIAN_ENTRIES = 2**22
# To bound the memory, this many columns are differentiated or moved at a time.
_COLUMNS_AT_ONCE = 256
# `least_column_count` gives up beyond this.
_MOST_COLUMNS_TRIED = 64
# `fit` hides a standardised column from a kernel by the huge `BLIND_WIDTH`. A column with entries this large is not
# standardised, so for it that width is a real one.
_BEYOND_STANDARDISED = 1e3
# To see whether a column is ignored, it is moved by this share of its size. The golden ratio is unlikely to be a whole
# number of periods.
_MOVE = (5**0.5 - 1) / 2


def widths_of_inputs(model: Model, inputs: NamedInputs) -> np.ndarray:
    """Return each input's shortest width over the model's parts: ∞ if the input is ignored, or else NaN if it has none.

    `inputs` has some encoded rows in `x`, the positions of each input's columns in `columns`, and those of the
    categorical columns as the keys of `categories`. The model's `_component` is its kernel or its basis.
    """
    component, n_columns = model._component, inputs.x.shape[1]
    widths = np.full(n_columns, np.nan)
    is_numeric = ~np.isin(np.arange(n_columns), list(inputs.categories))
    with precision_for(model):  # This turns float64 on if the model needs it.
        dtype = default_float()
        if n_columns and not _takes_tokens(component, inputs.x, dtype):
            rows = _typical_rows(component, inputs.x).astype(dtype)
            if component.declared_paths("widths"):
                by_row = np.asarray(run_program(_widths_at_rows, (component, jax.device_put(rows)), ()))
                by_row = by_row[..., : max(len(inputs.x), 1)]  # Any later rows are repeats.
                medians = np.ma.median(np.ma.masked_invalid(by_row), axis=-1).filled(np.nan).astype(dtype)
                # By way of text, the float32 that is nearest to 0.3 becomes 0.3, and not 0.30000001.
                widths = np.fmin.reduce(medians, axis=1, initial=np.nan).astype(str).astype(float)
            without_width = np.flatnonzero(np.isnan(widths) & is_numeric)
            widths[without_width[_mark_ignored(model, rows[:_FEW_ROWS], without_width)]] = np.inf
    widths[~is_numeric] = np.nan
    return np.array([_shortest(widths[columns]) for columns in inputs.columns])


def _shortest(widths: np.ndarray) -> float:
    """Return the width of an input from those of its columns. It is ignored only if all of them are."""
    return widths[np.isfinite(widths)].min() if np.isfinite(widths).any() else widths.max()


def _takes_tokens(component: Component, x: np.ndarray, dtype: np.dtype) -> bool:
    """Say whether the component keeps its inputs as integers (tokens), which have no distances."""
    if x.dtype.kind not in "iu":
        return False
    row = jax.ShapeDtypeStruct((1, x.shape[1]), jax.dtypes.canonicalize_dtype(x.dtype))
    return jax.eval_shape(lambda row: component.cast_inputs(row, dtype), row).dtype != dtype


def _typical_rows(component: Component, x: np.ndarray) -> np.ndarray:
    """Return a fixed number of the rows, with each gap filled by its column's median.

    If x has no rows, each is `middle_row`: the values that the component fills gaps with or centres by, or else 1.
    """
    middle = middle_row(component, x.shape[1])
    count = min(max(_JACOBIAN_ENTRIES // x.shape[1] ** 2, _FEW_ROWS), _MOST_ROWS)
    if len(x) == 0:
        return np.tile(middle, (count, 1))
    rows = x[np.resize(np.random.default_rng(0).permutation(len(x)), count)].astype(float)
    for column in np.flatnonzero(np.isnan(rows).any(0)):
        known = x[~np.isnan(x[:, column]), column]
        rows[np.isnan(rows[:, column]), column] = np.median(known) if len(known) else middle[column]
    return rows


def _declared_widths(component: Component, x: Array) -> list[tuple[Array, Array]]:
    """Return the inputs z, (n, k), and the widths, (k,), of each part with a scalar width or one for each column.

    The width is infinite for a column that holds codes, and for one that `fit` leaves to its linear trend.
    """
    # A path is a parameter's dotted name. "model" is only a root, which the two sets of paths must share.
    leaves = leaves_by_path({"model": component})
    pairs = []
    for path, part, z in inputs_of_widths(component, "model", x, x.dtype):
        if path in leaves and z.ndim == 2 and jnp.shape(leaves[path]) in ((), (1,), z.shape[1:]):
            width = jnp.asarray(leaves[path], x.dtype)
            is_code = np.isin(np.arange(z.shape[1]), getattr(part, "categorical", ()))
            is_blind = (width == BLIND_WIDTH) & (jnp.abs(z).max(0) < _BEYOND_STANDARDISED)
            pairs.append((z.astype(x.dtype), jnp.where(is_code | is_blind, jnp.inf, width)))
    return pairs


def _widths_at_rows(component: Component, x: Array) -> Array:
    """Return the width along each column, in each part, at each row, (d, parts, n). It is NaN where there is none."""
    n, d = x.shape

    def along(column: Array) -> Array:
        direction = jnp.broadcast_to(jnp.arange(d) == column, x.shape).astype(x.dtype)
        pairs, tangents = jax.jvp(lambda x: _declared_widths(component, x), (x,), (direction,))
        widths = []
        for (_, width), (slopes, _) in zip(pairs, tangents, strict=True):
            # Each column of z alone would give the width v = w / |∂z/∂xⱼ|, and 1 / ‖1 / v‖ = min v / ‖min v / v‖. The
            # second form keeps the squares in range, and is exact if only one v is finite.
            by_z_column = width / jnp.abs(slopes)
            least = by_z_column.min(1)
            widths.append(least / jnp.linalg.norm(least[:, None] / by_z_column, axis=1))
        return jnp.stack(widths) if widths else jnp.zeros((0, n), x.dtype)

    return lax.map(along, jnp.arange(d), batch_size=min(d, _COLUMNS_AT_ONCE))


def _mark_ignored(model: Model, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Mark those of the columns that can be moved with no change in the prior, beyond rounding."""
    components = tuple(part for part in (model._component, model._mean_function) if part is not None)
    is_ignored = np.zeros(len(columns), bool)
    moved = np.where(np.isin(np.arange(rows.shape[1]), columns), rows + _MOVE * (1 + np.abs(rows)), rows)
    # A kernel is judged by k(row, anchor). A linear one is 0 at an anchor of zeros, so the moved rows are anchors too.
    anchors = np.concatenate([rows, moved])
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        batch = slice(start, start + _COLUMNS_AT_ONCE)
        # Each copy of the rows has one column moved. The first has none, since no column has the position −1.
        is_moved = np.append(-1, columns[batch])[:, None, None] == np.arange(rows.shape[1])
        copies = np.where(is_moved, moved, rows)
        is_ignored[batch] = run_program(_match_first_copy, (components, *jax.device_put((copies, anchors))), ())
    return is_ignored


def _match_first_copy(components: tuple[Component, ...], copies: Array, anchors: Array) -> Array:
    """Mark the later copies of the rows, (copies, n, d), that the components cannot tell from the first copy.

    `_probe` gives a basis's features, or a kernel's covariances with the rows `anchors`. They must match to rounding.
    """
    rows = copies.reshape(-1, copies.shape[2])
    probes = [component._probe(rows, anchors, copies.dtype).reshape(len(copies), -1) for component in components]
    values = jnp.concatenate(probes, axis=1)
    return (jnp.abs(values[1:] - values[0]) <= 16 * jnp.finfo(values.dtype).eps * jnp.abs(values[0])).all(1)


def least_column_count(model: Model) -> int:
    """Return how many columns a model takes, or if it does not say, the fewest that have all its widths."""
    component = model._component
    n_widths = len(component.declared_paths("widths"))
    if component.n_inputs is not None or n_widths == 0:
        return component.n_inputs or 0
    for count in range(1, _MOST_COLUMNS_TRIED + 1):
        # Tracing the component on a row with the wrong number of columns raises one of these errors.
        with precision_for(model), contextlib.suppress(TypeError, ValueError, IndexError):
            row = jax.ShapeDtypeStruct((1, count), default_float())
            jax.eval_shape(lambda row: component._probe(row, row, row.dtype), row)
            if len(jax.eval_shape(lambda row: _declared_widths(component, row), row)) == n_widths:
                return count
    raise ValueError("This belief keeps no rows, and does not say how many inputs it takes. Pass some rows as x=.")

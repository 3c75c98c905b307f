"""`jaxlinreg predict` adds a saved model's predictions to a table of new rows."""

import argparse

import jax
import numpy as np

import jaxlinreg as jlr

from ..data.encoding import ModelInputs, name_npy_columns
from ..data.saved_model import SavedModel, load_model
from ..files.outputs import Outputs
from ..files.reading import read_table
from ..files.table import Table
from ..files.writing import (
    NORMAL_95,
    ResultColumn,
    classified_columns,
    predicted_columns,
    rows_with_results,
    write_picture,
    write_rows,
)
from ..messages import UserError, say
from ..pictures import draw_predictions

# A table may be on disk, or hold bits as bytes, so only this many of its numbers are made into floats at a time.
_CHUNK_ENTRIES = 2**24


def run(options: argparse.Namespace, outputs: Outputs) -> None:
    """Read the table and the model, predict every row, and write the table with the new columns."""
    table = read_table(options.table, options)
    model = load_model(options.model)
    # A .npy file has no header, so its columns take the names of the fitted table's inputs, in that table's order.
    in_fitted_order = sorted(model.inputs.sources, key=lambda column: column.position)
    table = name_npy_columns(table, [column.name for column in in_fitted_order])
    results = _predict_in_chunks(model, _encode(model, table))
    if options.plot and model.has_classes:
        raise UserError("--plot draws quantities, and cannot draw classes. Leave it out.")
    write_picture(outputs, options.plot, lambda ax: draw_predictions(ax, model.responses[0].name, results))
    # `numeric_keys` names the input columns whose cells are written as numbers, and not as text.
    write_rows(outputs, options.output, rows_with_results(table, range(len(table)), results, model.inputs.numeric_keys))


def _encode(model: SavedModel, table: Table) -> np.ndarray:
    """Return a table's inputs as numbers for the saved model. If it has blocks (groups of runs), they come last."""
    x = model.inputs.encode(table)
    if model.takes_indicators and model.inputs.levels:
        x = _codes_to_indicators(model.inputs, x)
    if model.block is not None:
        block_codes = model.block.encode_blocks(table)
        if (block_codes < 0).any():  # A missing or unknown block has the code −1.
            say("Rows that are in none of the fitted blocks are predicted for the average block.")
        x = np.column_stack([x, block_codes])
    return x


def _codes_to_indicators(inputs: ModelInputs, x: np.ndarray) -> np.ndarray:
    """Replace each categorical input's integer codes with one-hot columns, as old model files expect."""
    columns = list(x.T)
    for position, levels in inputs.levels.items():
        columns[position] = columns[position][:, None] == np.arange(len(levels))
    return np.column_stack(columns)


def _predict_in_chunks(model: SavedModel, x: np.ndarray) -> dict[str, ResultColumn]:
    """Return what `_predict` does, computed a chunk of rows at a time."""
    chunk_rows = max(1, _CHUNK_ENTRIES // x.shape[1])
    starts = range(0, len(x), chunk_rows)
    chunks = [_predict(model, np.asarray(x[start : start + chunk_rows], float)) for start in starts]
    joined = jax.tree.map(lambda *pieces: np.concatenate(pieces), *chunks)
    return {name: joined[name] for name in chunks[0]}  # JAX has sorted the keys.


def _predict(model: SavedModel, x: np.ndarray) -> dict[str, ResultColumn]:
    """Return the columns to add for these inputs: a class and its probability, or each response's predictions.

    A response is a measured column. The first one's columns have plain names, such as "std", and a later one's have its
    name as a suffix, such as "std_purity".
    """
    if model.has_classes:
        return classified_columns(jlr.classify(model.responses[0].belief, x))
    results: dict[str, ResultColumn] = {}
    for number, response in enumerate(model.responses):
        prediction = jlr.predict(response.belief, x)
        # Old model files hold a belief about the labels minus an offset. In newer ones the offset is 0.
        mean = np.asarray(prediction.mean, float) + response.offset
        # The three rows are the prediction and the ends of its 95% interval.
        interval = mean + np.outer([0, -NORMAL_95, NORMAL_95], np.sqrt(np.asarray(prediction.variance, float)))
        suffix = f"_{response.name}" if number else ""
        results |= predicted_columns(interval, response.log, response.label_range, suffix)
    return results

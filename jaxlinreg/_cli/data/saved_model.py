"""Write and read the model file that `fit -o` leaves for `predict`. docs/files.md lists its keys.

The file is a dict, saved by the library. Beside the posterior (belief) of each response (measured column), it says how
to read a table's columns. The files of every earlier release must still open.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

import jaxlinreg as jlr

from ..files.outputs import is_model
from ..messages import UserError
from .encoding import InputColumn, ModelInputs


class SavedResponse(NamedTuple):
    """The model of one measured column.

    Attributes:
        belief: the posterior of the response minus `offset`, on the scale that is modelled.
        name: the column's name.
        log: whether that scale is its logarithm.
        label_range: the results that are possible on that scale, if --label-range was given.
        offset: a number to add to the predictions. It is 0 except in old files.
    """

    belief: "jlr.Posterior | jlr.Process"
    name: str
    log: bool
    label_range: tuple[float, float] | None
    offset: float = 0.0


class SavedModel(NamedTuple):
    """The contents of a model file.

    Attributes:
        responses: one for each measured column.
        inputs: how to read the input columns.
        block: how to read the column of blocks (groups of runs, such as days), or None. It is the beliefs' last input.
        has_classes: whether the one response is a column of classes.
        takes_indicators: whether the beliefs take one-hot columns in place of integer codes, as in old files.
    """

    responses: list[SavedResponse]
    inputs: ModelInputs
    block: InputColumn | None
    has_classes: bool
    takes_indicators: bool = False


def save_model(path: str, model: SavedModel) -> None:
    """Write a model file. The first response's fields are at the top level, and later responses under "others"."""
    first, *others = map(_response_record, model.responses)
    about_columns = {
        "columns": [_column_record(column) for column in model.inputs.columns],
        "block": None if model.block is None else _column_record(model.block),
        "classes": model.has_classes,
    }
    jlr.save(path, {**first, "others": others, **about_columns})


def load_model(path: str) -> SavedModel:
    """Read a model file of this release or of an earlier one."""
    with jlr.diagnostics.collecting(jlr.PrecisionWarning):  # With --float32, the user has asked for the loss.
        saved = jlr.load(path)
    if not is_model(saved):
        raise UserError(f"{path} does not say how to read columns. Expected a file written by jaxlinreg fit -o.")
    responses = [
        SavedResponse(
            belief=record["posterior"],
            name=record["target"],
            log=record.get("log", False),
            label_range=record.get("range"),
            offset=record["offset"],
        )
        for record in (saved, *saved.get("others", ()))
    ]
    if "columns" in saved:
        columns = [InputColumn(**record) for record in saved["columns"]]
        block = InputColumn(**saved["block"]) if saved["block"] else None
        takes_indicators = False
    else:  # It is an old file.
        by_column = itertools.groupby(saved["inputs"], lambda record: record["name"])
        columns = [_column_of_old_records(list(records)) for _, records in by_column]
        block = _column_of_old_records([saved["block"]]) if saved.get("block") else None
        takes_indicators = not saved.get("codes")  # The oldest files lack this key, and have one-hot columns.
    return SavedModel(
        responses,
        ModelInputs(tuple(columns)),
        block,
        has_classes=saved.get("classes", False),
        takes_indicators=takes_indicators,
    )


def _response_record(response: SavedResponse) -> dict[str, Any]:
    record: dict[str, Any] = {
        "posterior": response.belief,
        "target": response.name,
        "offset": response.offset,
        "log": response.log,
    }
    if response.label_range is not None:
        record["range"] = np.array(response.label_range)
    return record


def _column_record(column: InputColumn) -> dict[str, Any]:
    """Return the fields that differ from their defaults."""
    # `vector` names the embedding that the column is a part of, which matters only to fitting.
    fields = [field for field in dataclasses.fields(column) if field.name != "vector"]
    return {field.name: getattr(column, field.name) for field in fields if getattr(column, field.name) != field.default}


def _column_of_old_records(records: list[dict[str, Any]]) -> InputColumn:
    """Convert one column's records from an old file, which has the key "inputs" in place of "columns".

    Such a file has a record for each model input, and so for each bit of a fingerprint or position in a sequence.
    """
    record = records[0]
    column = InputColumn(
        name=record["name"],
        position=record["position"],
        log=record.get("log", False),
        reader=record.get("reader"),
        may_be_empty=record.get("may_be_empty", False),
    )
    # For molecules, `distinct` says which identifier, if any, is hashed into extra bits of the fingerprint.
    if column.reader == "smiles":
        if record.get("fingerprint") is None:  # The earliest molecules were plain atom pairs.
            return dataclasses.replace(column, fingerprint="atom-pair", distinct=False)
        return dataclasses.replace(column, fingerprint=record["fingerprint"], distinct=record.get("distinct", True))
    if record.get("levels") is None:
        return column
    return column.with_levels([part["levels"] for part in records])

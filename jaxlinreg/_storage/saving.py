"""Write an object to a file, as a tree of JSON nodes and the arrays that they name. `file_format.py` defines both."""

import json
import os
from typing import Any

import jax
import numpy as np

from .. import basis, kernels
from .._files import written_atomically
from .._inference.process.process import Process
from .._inference.weights.posterior import LowRankRows, Posterior, low_rank_rows_of
from .file_format import FIELDS, FORMAT, MAX_METADATA_BYTES, NAME_OF_CLASS, OBSERVATION_FIELDS, VERSION
from .functions import BASES_WITH_CODE, count_functions, without_code


def save(path: str | os.PathLike[str], obj: object) -> None:
    """Write a prior, a posterior, a fit, a basis, a kernel or a Gaussian to a file.

    A regular file is replaced atomically, so a failure leaves it as it was. A pipe or a device is written directly.

    Args:
        path: the file to write. No suffix is added to it.
        obj: the object, or nested dicts, lists and tuples of such objects, arrays and JSON values. For a Function or
            Gradient basis, the arrays are saved but the user's function is not.
    """
    arrays: dict[str, Any] = {}
    header = {"format": FORMAT, "version": VERSION, "functions": count_functions(obj)}
    metadata = json.dumps({**header, "object": _encode(obj, arrays)}).encode()
    if len(metadata) > MAX_METADATA_BYTES:
        raise ValueError(f"The object's JSON has {len(metadata):,} bytes; the limit is {MAX_METADATA_BYTES:,}.")
    with written_atomically(path) as file:
        np.savez(file, metadata=np.frombuffer(metadata, np.uint8), **arrays)


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    """Return the node for a value, and add the arrays that it names to `arrays`.

    Containers and classes are matched by their exact types, since a subclass would not come back as it was.
    """
    if isinstance(value, jax.core.Tracer):
        raise TypeError("Cannot save traced values. Call save outside jit, vmap and grad.")
    if isinstance(value, np.integer | np.str_):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        name = f"array_{len(arrays)}"
        arrays[name] = _as_saved_array(value)
        return {"type": "array", "name": name}
    if type(value) in (list, tuple):
        return {"type": type(value).__name__, "items": [_encode(item, arrays) for item in value]}
    type_name, fields = _type_and_fields(value)
    return {"type": type_name, "fields": {name: _encode(field, arrays) for name, field in fields.items()}}


def _as_saved_array(value: Any) -> np.ndarray:
    """Return an array of numbers in a type that both the .npy format and JAX have, or raise if it cannot be saved."""
    if np.ma.is_masked(value):
        raise TypeError("Cannot save an array with masked entries. Save its values and its mask as two arrays.")
    array = np.asarray(value)
    if array.dtype.itemsize > 8 and array.dtype.kind == "f":
        raise TypeError(f"Cannot save an array of {array.dtype}, which JAX lacks. Convert it to float64.")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)  # JAX takes only the native byte order.
    if jax.dtypes.issubdtype(array.dtype, np.floating) and array.dtype.kind != "f":
        array = array.astype(np.float32)  # The .npy format has no bfloat16.
    if array.dtype.kind not in "biuf":  # These are the booleans, the signed and unsigned integers, and the floats.
        raise _cannot_save(value)
    return array


def _type_and_fields(value: Any) -> tuple[str, dict[str, Any]]:
    """Return the node's "type" for a dict or one of our objects, and the fields to save, by their names in the file."""
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return "dict", value
    if type(value) is Posterior:
        labelled_rows = low_rank_rows_of(value)  # They are None unless it has so few that it holds no factor.
        if labelled_rows is not None:
            return "ThinPosterior", _low_rank_posterior_fields(value, labelled_rows)
    if type(value) is Process and np.ndim(value.ok) == 0:  # A batch of processes, from vmap, cannot be saved.
        return "Process", _process_fields(value)
    if type(value) not in FIELDS:
        raise _cannot_save(value)
    # A Model has a basis or a kernel, and lacks the other attribute.
    fields = {name.lstrip("_"): getattr(value, name) for name in FIELDS[type(value)] if hasattr(value, name)}
    if isinstance(value, BASES_WITH_CODE):
        fields |= {"fn": without_code(value.fn), "params": without_code(value.params)}
    return NAME_OF_CLASS[type(value)], fields


def _low_rank_posterior_fields(posterior: Posterior, observed: LowRankRows) -> dict[str, Any]:
    """Return the fields of a posterior that holds its few labelled rows in place of a factor, without their padding."""
    return {
        "model": posterior.model,
        "mean": posterior.mean,
        "ok": posterior.ok,
        "alpha": observed.alpha,
        # These are the labelled rows' features over their noise's deviation, and not their inputs.
        "rows": np.asarray(observed.rows)[: observed.n_used],
    }


def _process_fields(process: Process) -> dict[str, Any]:
    """Return the fields of a process: its observations without their padding. Its Cholesky factor is not saved."""
    fields: dict[str, Any] = {"model": process.model, "ok": process.ok}
    for name, array in zip(OBSERVATION_FIELDS, process._observed, strict=True):
        fields[name] = np.asarray(array)[: process._n_rows]
    # "trend" is the file's name for a function kernel(·, centres) · weights that is added to the process's prior mean.
    fields["trend"] = None if process._added_mean is None else tuple(process._added_mean)
    # The number of slots is a capacity only if the user fixed it.
    fields["capacity"] = process._slots.count if process._slots.is_fixed else None
    return fields


def _cannot_save(value: object) -> TypeError:
    """Return the error for a value that the format has no node for."""
    if isinstance(value, basis.Basis):
        return TypeError(
            f"Cannot save a {type(value).__name__} basis, since saved files hold no code. Use basis.Function, whose "
            "function can be passed back to load."
        )
    if isinstance(value, kernels.Kernel):
        return TypeError(
            f"Cannot save a {type(value).__name__} kernel, since saved files hold no code. Save its parameters and the "
            "labelled rows, or put the code in a basis.Function inside kernels.Composed or kernels.Features."
        )
    return TypeError(f"Cannot save this {type(value).__name__}. Expected a model, a posterior, a fit, or numbers.")

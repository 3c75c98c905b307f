"""Read a saved file of any version so far, and rebuild its objects from their nodes.

A file holds named arrays and a JSON tree of *nodes*. A node is a scalar, or a dict with a "type". An "array" has a
"name", a "list" or a "tuple" has "items", and a "dict" or an object, whose type is its class's name, has "fields".

While JAX's float64 is off, the float64 arrays of the library's objects are *cut* (cast) to float32, with a warning, or
with an error if the model needs those digits. Float64 arrays that the user saved outside those objects are not cut, and
nor are those of a model that computes in float64 even while JAX has it off.
"""

import contextlib
import itertools
import os
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._arrays.inputs import as_count, default_float, padded_size
from .._inference.model import Model
from .._inference.process.function_space import FunctionSpace
from .._inference.process.parts import Expansion, Observations
from .._inference.process.process import Process
from .._inference.weights.posterior import LowRankRows, Posterior, low_rank_posterior
from .._runtime.errors import USE_FLOAT64, PrecisionWarning, warn
from .._runtime.float64 import in_float64
from .._runtime.pytree import build_unchecked
from ..design._terms import Terms
from ..tables._schema import Schema
from . import npz, version_2
from .file_format import CLASS_OF_NAME, FIELDS, OBSERVATION_FIELDS, VERSION
from .functions import BASES_WITH_CODE, MissingCodeError, UserFunction, with_code
from .rounding import check_part, check_process

# These integer fields set the sizes of arrays, so without a maximum a small file could ask for any amount of memory.
# "levels" is a wavelet basis's, whose features double with each.
_MAX_SIZES = {"degree": 2**8, "order": 2**13, "levels": 14, "n_features": 2**14, "n_tasks": 2**8}
# Files of earlier versions lack these fields, which then take these values.
_DEFAULTS_OF_LATER_FIELDS = {
    "prior_mean": None,
    "classes": None,
    "input_schema": None,
    "result_dtype": None,
    "float64_columns": None,
    "warp": None,
    "threshold": None,
    "optional": (),
    "fixed": (),
    "label_range": None,
}


def load(path: str | os.PathLike[str], fn: UserFunction | Sequence[UserFunction] = ()) -> Any:
    """Read what `save` wrote, in this release or an earlier one. Nothing in the file is executed.

    Args:
        path: the file to read.
        fn: the function of the saved Function or Gradient basis or of a `prior_mean`, or a list with one for each, in
            the order that they were saved, which puts a model's `prior_mean` after its kernel.
            If a basis's parameters are a neural network's module, pass Function(fn, like), where
            `like` is a module of the same shapes. The loaded basis gets a copy of `like` that holds the saved arrays.
    """
    functions = itertools.repeat(fn) if callable(fn) else iter(fn)
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                npz.check_members(archive, os.fstat(file.fileno()).st_size)
                metadata = npz.read_metadata(archive)
                n_functions = metadata.get("functions", 1)  # An older file may lack the count.
                if callable(fn) and n_functions > 1:
                    raise MissingCodeError(
                        f"holds {n_functions} different functions. Pass one for each basis, in a list"
                    )
                if metadata["version"] <= VERSION:
                    return _NodeDecoder(npz.read_arrays(archive), functions).decode_root(metadata["object"], path)
        except MissingCodeError as error:
            raise ValueError(f"{path} {error}.") from None
        except (zipfile.BadZipFile, EOFError, OSError) as error:
            raise ValueError(f"{path} is truncated or damaged, or is not a jaxlinreg file: {error}.") from None
        except (ValueError, TypeError, KeyError, AttributeError, RuntimeError, IndexError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a sound jaxlinreg file: {cause}.") from None
    # This is raised out here, so that the handlers above do not call a newer file unsound.
    raise ValueError(
        f"{path} has format version {metadata['version']}, and this release reads up to {VERSION}. Upgrade jaxlinreg."
    )


class _NodeDecoder:
    """A walk over one file's nodes, which turns them into objects from the leaves up.

    Attributes:
        arrays: the file's arrays, by name.
        functions: the functions that the user passed back, in the order that bases will take them.
        has_cut: whether some array has been cut to 32 bits.
    """

    def __init__(self, arrays: dict[str, np.ndarray], functions: Iterator[UserFunction]) -> None:
        self.arrays = arrays
        self.functions = functions
        self.has_cut = False

    def decode_root(self, node: Any, path: str | os.PathLike[str]) -> Any:
        """Return the whole saved object, and warn once if any of its arrays was cut."""
        obj = self._decode(node, is_user_data=True)
        if self.has_cut:
            warn(
                f"{path} holds 64-bit arrays, now cut to 32 bits. To keep them whole, {USE_FLOAT64}.", PrecisionWarning
            )
        return obj

    def _decode(self, node: Any, is_user_data: bool) -> Any:
        """Return the value of a node. `is_user_data` says that the node is not inside an object of the library."""
        if not isinstance(node, dict):
            return node
        if node["type"] == "array":
            return self._place_array(self.arrays[node["name"]], is_user_data)
        if node["type"] in ("list", "tuple"):
            items = [self._decode(item, is_user_data) for item in node["items"]]
            return items if node["type"] == "list" else tuple(items)
        if node["type"] == "dict":
            return {key: self._decode(item, is_user_data) for key, item in node["fields"].items()}
        with in_float64() if _needs_float64(node) else contextlib.nullcontext():
            return self._decode_object(node)

    def _decode_object(self, node: dict[str, Any]) -> Any:
        """Return one of our objects, and raise if cutting its arrays to 32 bits would make it wrong."""
        fields = {name: self._decode(item, is_user_data=False) for name, item in node["fields"].items()}
        uncut_arrays = self._originals_of_cut_arrays(node)
        if node["type"] == "Process":
            # This raises if float32 erases variation in the inputs or labels. It comes first, as building factors them.
            check_process(fields["model"], uncut_arrays)
        obj = _build_object(node["type"], fields, self.functions)
        check_part(obj, uncut_arrays)  # It raises if float32 ruins the object's own centres, rescaling or factor.
        return obj

    def _place_array(self, array: np.ndarray, is_user_data: bool) -> jax.Array | np.ndarray:
        """Put an array on the device, and set `has_cut` if that cuts it to float32.

        A NumPy array comes back instead if JAX would cut floats that are user data, or would wrap integers around.
        """
        device_dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind == "f" and device_dtype != array.dtype:
            if is_user_data:
                return array
            self.has_cut = True
        elif not np.array_equal(array.astype(device_dtype, copy=False), array, equal_nan=True):
            return array
        return jax.device_put(array)

    def _originals_of_cut_arrays(self, node: dict[str, Any]) -> dict[str, np.ndarray]:
        """Return those fields of an object's node that were cut to float32, as the float64 arrays of the file."""
        if default_float() == np.float64:
            return {}
        children = {name: item for name, item in node["fields"].items() if isinstance(item, dict)}
        arrays = {name: self.arrays[item["name"]] for name, item in children.items() if item["type"] == "array"}
        return {name: array for name, array in arrays.items() if array.dtype == np.float64}


def _needs_float64(node: dict[str, Any]) -> bool:
    """Say whether a node is a model that computes in float64 whatever JAX's setting, or a posterior of one.

    Only such a model has a "result_dtype", which is the type that it casts its results to.
    """
    if node["type"] in ("Posterior", "ThinPosterior", "Process"):
        return _needs_float64(node["fields"]["model"])
    return node["type"] == "Model" and node["fields"].get("result_dtype") is not None


def _build_object(type_name: str, fields: dict[str, Any], functions: Iterator[UserFunction]) -> Any:
    """Return the object for a type of node, from its decoded fields. Earlier versions' nodes are migrated here.

    Version 2's "Encoded" is a basis that `fit` made, and its "Columns" holds that basis's column names and levels. The
    latter has no class now, so its fields come back as a dict, which `migrate_encoded` then takes.
    """
    if type_name == "Process":
        return _build_process(fields)
    if type_name == "ThinPosterior":  # This is a Posterior that has few labels.
        return _build_low_rank_posterior(fields)
    # The fields tell version 2's nodes from later classes of the same two names.
    if type_name == "Columns" and "names" in fields:
        return fields
    if type_name == "Encoded" and "columns" in fields:
        return version_2.migrate_encoded(**fields)
    if type_name not in CLASS_OF_NAME:
        raise ValueError(f"it holds an unknown type, {type_name!r}")
    cls = CLASS_OF_NAME[type_name]
    _check_sizes(cls, fields)
    fields = _DEFAULTS_OF_LATER_FIELDS | fields
    if cls is Posterior and "remainder" not in fields:
        # Version 1 lacks this rounding error of the mean, and the constructor sets it to zero.
        return Posterior(fields["model"], fields["mean"], fields["factor"], fields["ok"])
    # A file holds no code, so a Function or Gradient basis takes the next of the user's functions.
    fn_and_params = with_code(fields, functions) if issubclass(cls, BASES_WITH_CODE) else {}
    attributes = list(FIELDS[cls])  # The file names them without their leading underscores.
    if cls is Model:  # It has a basis or a kernel, and lacks the other attribute.
        attributes.remove("basis" if "kernel" in fields else "kernel")
    # The constructor is skipped, since the fields are the attributes as they were saved, and not its arguments.
    return build_unchecked(cls, **{name: fields[name.lstrip("_")] for name in attributes}, **fn_and_params)


def _check_sizes(cls: type, fields: dict[str, Any]) -> None:
    """Raise unless each field that sets the size of an array is an integer within its maximum."""
    if cls in (Schema, Terms):  # Their "levels" belong to categorical columns, and are not a wavelet's count.
        return
    for name in _MAX_SIZES.keys() & fields.keys():
        if type(fields[name]) is not int or not 0 <= fields[name] <= _MAX_SIZES[name]:
            raise ValueError(f"its {cls.__name__} has {name} {fields[name]!r}")


def _build_process(fields: dict[str, Any]) -> Process:
    """Return a process from its model and observations, by factoring them again. "trend" is its added mean."""
    observed = Observations(*(fields[name] for name in OBSERVATION_FIELDS))
    added_mean = Expansion(*fields["trend"]) if fields["trend"] else None
    capacity = None if fields.get("capacity") is None else as_count(fields["capacity"], "the capacity", minimum=1)
    return FunctionSpace.of(fields["model"]).restore_process(observed, added_mean, bool(fields["ok"]), capacity)


def _build_low_rank_posterior(fields: dict[str, Any]) -> Posterior:
    """Return a posterior that holds its few labelled rows in place of a factor, with the rows padded by zeros."""
    rows = np.asarray(fields["rows"])
    n_rows = len(rows)
    padding = ((0, padded_size(n_rows) - n_rows), (0, 0))
    observed = LowRankRows(fields["alpha"], jax.device_put(np.pad(rows, padding)), n_rows)
    return low_rank_posterior(fields["model"], fields["mean"], observed, fields["ok"])

"""Saved files: an .npz of plain arrays, and JSON that says how they fit together. See docs/files.md."""

import contextlib
import itertools
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import jax
import numpy as np

from .. import basis, kernels
from .._arrays.inputs import default_float, padded_size
from .._files import written_atomically
from .._inference.beliefs import Separate
from .._inference.model import Model
from .._inference.process.function_space import FunctionSpace
from .._inference.process.process import Expansion, Observations, Process
from .._inference.tuning.tune import TuneResult
from .._inference.weights.least_squares import LeastSquaresFit
from .._inference.weights.posterior import LowRankRows, Posterior, low_rank_posterior, low_rank_rows_of
from .._inference.weights.ridge_path import RidgePath
from .._runtime.errors import USE_FLOAT64, PrecisionWarning, warn
from .._runtime.float64 import in_float64
from .._runtime.pytree import build_unchecked
from .._runtime.usercode import as_traceable, from_traceable
from .._spaces.shares import Shares
from ..basis._compose import Chained
from ..design._terms import Terms
from ..gaussian import Gaussian
from ..kernels._inducing import Inducing
from ..kernels._tasks import TaskMeans
from ..tables._classes import Classes
from ..tables._schema import Schema
from . import version_2
from .rounding import check_part, check_process

FORMAT = "jaxlinreg"
VERSION = 6
MAX_METADATA_BYTES = 2**26

# This table is the file format. Renaming a field needs a new VERSION and a migration.
_FIELDS: dict[type, tuple[str, ...]] = {
    Model: ("basis", "kernel", "alpha", "beta", "prior", "prior_mean", "_classes", "_result_dtype", "_float64_columns"),
    Classes: ("values", "temperature", "threshold"),
    Posterior: ("model", "mean", "factor", "ok", "_remainder"),
    Separate: ("outputs", "names", "lead"),
    LeastSquaresFit: ("basis", "weights", "noise_variance", "rms_error", "r_squared", "ok", "_root", "_middle"),
    RidgePath: ("ridges", "weights", "rms_error", "loo_error", "ok"),
    TuneResult: ("model", "log_evidence", "converged", "num_steps", "ok", "warp"),
    Gaussian: ("mean", "covariance"),
    basis.Identity: (),
    basis.Constant: (),
    basis.Polynomial: ("degree",),
    basis.Legendre: ("degree",),
    basis.RBF: ("centers", "width"),
    basis.Fourier: ("order", "period"),
    basis.RandomFourier: ("frequencies", "phases", "width"),
    basis.Wavelet: ("levels", "family"),
    basis.Concat: ("bases",),
    basis.Rescaled: ("basis", "shift", "scale"),
    basis.Mixture: ("degree",),
    Terms: ("names", "levels", "mixture", "pairs", "owners", "codes", "shift", "coding", "input_schema"),
    basis.Nystrom: ("centers", "width", "nu"),
    basis.Function: ("positive", "tokens"),
    basis.Gradient: ("key", "n_features", "tokens"),
    basis.Linear: ("width", "codes", "shares", "categories"),
    basis.Matern: ("centers", "width", "frequencies", "categorical", "nugget"),
    basis.SparseMatern: ("centers", "width", "frequencies", "categorical", "nugget", "flag_variances"),
    basis.Filled: ("basis", "values", "flagged"),
    basis.Bent: ("basis", "low", "span", "bend"),
    basis.Columns: ("basis", "positions"),
    basis.Encoded: ("basis", "schema"),
    Chained: ("basis", "first"),
    TaskMeans: ("kernel", "rows", "dual", "n_tasks"),
    Inducing: ("kernel", "centers", "unit", "rates"),
    kernels.Matern: ("width", "nu", "categorical"),
    kernels.Periodic: ("period", "width"),
    kernels.Tanimoto: (),
    kernels.Gaps: ("variances",),
    kernels.Features: ("basis",),
    kernels.Composed: ("kernel", "basis"),
    kernels.Scaled: ("kernel", "variance"),
    kernels.Sum: ("kernels",),
    kernels.Product: ("kernels",),
    Schema: ("names", "levels", "codes", "optional"),
    Shares: ("basis", "knots", "logs"),
    version_2.Coordinates: ("basis", "numeric", "shift", "scale", "owners", "codes", "shares"),
    version_2.Smooth: ("low", "span", "bend", "width", "centers", "root", "frequencies"),
}
# What files call the parts of a process's `Observations`.
_OBSERVATION_FIELDS = ("x", "residuals", "strengths")
_WITH_CODE = (basis.Function, basis.Gradient)
Code = Callable[..., jax.Array]
_NAMES = {
    cls: "kernels." * (cls.__name__ in kernels.__all__ and issubclass(cls, kernels.Kernel)) + cls.__name__
    for cls in _FIELDS
}
_CLASSES = {name: cls for cls, name in _NAMES.items()}
_SIZE_FIELDS = {"degree": 2**8, "order": 2**13, "levels": 14, "n_features": 2**14, "n_tasks": 2**8}


def save(path: str | os.PathLike[str], obj: object) -> None:
    """Write a belief, a fit, a basis, a kernel or a Gaussian to exactly this path, whole or not at all.

    Args:
        path: the file to write.
        obj: one of those, or dicts, lists and tuples of them, of arrays and of JSON values. Of a Function or Gradient
            basis the arrays are saved, and the code is not.
    """
    arrays: dict[str, Any] = {}
    header = {"format": FORMAT, "version": VERSION, "functions": _count_functions(obj)}
    metadata = json.dumps({**header, "object": _encode(obj, arrays)}).encode()
    if len(metadata) > MAX_METADATA_BYTES:
        raise ValueError(f"The object's JSON has {len(metadata):,} bytes; the limit is {MAX_METADATA_BYTES:,}.")
    with written_atomically(path) as file:
        np.savez(file, metadata=np.frombuffer(metadata, np.uint8), **arrays)


def _count_functions(obj: object) -> int:
    """How many different functions `load` must be given."""
    nodes = jax.tree.leaves(obj, is_leaf=lambda node: isinstance(node, (*_WITH_CODE, Posterior)))
    # Flattening a posterior could compute its factor.
    nodes += [part for node in nodes if isinstance(node, Posterior) for part in _bases_with_code(node.model)]
    return len({jax.tree.structure(node.fn) for node in nodes if isinstance(node, _WITH_CODE)})


def _bases_with_code(tree: object) -> list[object]:
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, _WITH_CODE))


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError("Cannot save traced values. Call save outside jit, vmap and grad.")
    if isinstance(value, np.integer | np.str_):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if np.ma.is_masked(value):
            raise TypeError("Cannot save an array with masked entries. Save its values and its mask as two arrays.")
        array = np.asarray(value)
        if array.dtype.itemsize > 8 and array.dtype.kind == "f":
            raise TypeError(f"Cannot save an array of {array.dtype}, which JAX lacks. Convert it to float64.")
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        if jax.dtypes.issubdtype(array.dtype, np.floating) and array.dtype.kind != "f":
            array = array.astype(np.float32)  # .npy has no bfloat16
        if array.dtype.kind in "biuf":
            name = f"array_{len(arrays)}"
            arrays[name] = array
            return {"type": "array", "name": name}
    elif type(value) in (list, tuple):
        return {"type": type(value).__name__, "items": [_encode(item, arrays) for item in value]}
    elif type(value) is dict and all(isinstance(key, str) for key in value):
        return {"type": "dict", "fields": {key: _encode(item, arrays) for key, item in value.items()}}
    elif type(value) is Posterior and (observed := low_rank_rows_of(value)) is not None:
        rows = np.asarray(observed.rows)[: observed.used]
        parts = {"model": value.model, "mean": value.mean, "ok": value.ok, "alpha": observed.alpha, "rows": rows}
        return {"type": "ThinPosterior", "fields": {name: _encode(part, arrays) for name, part in parts.items()}}
    elif type(value) is Process and np.ndim(value.ok) == 0:
        named = zip(_OBSERVATION_FIELDS, value._observed, strict=True)
        used = {name: np.asarray(array)[: value._n_rows] for name, array in named}
        parts = {"model": value.model, "ok": value.ok, **used, "trend": value._trend and tuple(value._trend)}
        return {"type": "Process", "fields": {name: _encode(part, arrays) for name, part in parts.items()}}
    elif type(value) in _FIELDS:
        names = [name for name in _FIELDS[type(value)] if hasattr(value, name)]
        fields = {name.lstrip("_"): _encode(getattr(value, name), arrays) for name in names}
        if isinstance(value, _WITH_CODE):
            fields |= {name: _encode(_arrays_of(getattr(value, name)), arrays) for name in ("fn", "params")}
        return {"type": _NAMES[type(value)], "fields": fields}
    elif isinstance(value, basis.Basis):
        raise TypeError(
            f"Cannot save a {type(value).__name__} basis, since saved files hold no code. Use basis.Function, whose "
            "function can be passed back to load."
        )
    elif isinstance(value, kernels.Kernel):
        raise TypeError(
            f"Cannot save a {type(value).__name__} kernel, since saved files hold no code. Save its parameters and the "
            "labelled rows, or put the code in a basis.Function inside kernels.Composed or kernels.Features."
        )
    raise TypeError(f"Cannot save this {type(value).__name__}. Expected a model, a posterior, a fit, or numbers.")


def _arrays_of(tree: Any) -> dict[str, Any]:
    """Plain containers as they are. Of any other pytree, such as a module, only the leaves can be kept."""

    def is_plain(node: Any) -> bool:
        if type(node) in (dict, list, tuple):
            keyed = type(node) is dict
            return all(map(is_plain, node.values() if keyed else node)) and (
                not keyed or all(type(k) is str for k in node)
            )
        return (
            node is None
            or isinstance(node, bool | int | float | str)
            or (isinstance(node, jax.Array | np.ndarray | np.generic) and not _is_key(node))
        )

    if is_plain(whole := from_traceable(tree)):
        return {"whole": whole}
    return {"leaves": [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(tree)]}


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


class _MissingCode(Exception):
    """The file is sound, but what was passed with it does not fit."""


def _with_code(saved: dict[str, Any], code: Iterator[Code]) -> dict[str, Any]:
    """The `fn` and `params` of a basis, from what was saved of them and the next function that was passed back."""
    if (given := next(code, None)) is None:
        raise _MissingCode(
            "holds a Function or Gradient basis, and no code. Pass each function back, in order, as load(path, fn)"
        )
    like = given if isinstance(given, _WITH_CODE) else basis.Function(given)

    def filled(name: str) -> Any:
        if "whole" in saved[name]:
            return as_traceable(saved[name]["whole"])
        leaves, layout = jax.tree.flatten(getattr(like, name))
        found = [
            jax.random.wrap_key_data(new) if _is_key(old) else new
            for old, new in zip(leaves, saved[name]["leaves"], strict=False)
        ]
        if len(leaves) != len(saved[name]["leaves"]) or any(
            np.shape(a) != np.shape(b) for a, b in zip(leaves, found, strict=True)
        ):
            raise _MissingCode(
                f"holds other arrays in `{name}` than what was passed. "
                "Pass basis.Function(fn, params), with both like the saved ones"
            )
        return jax.tree.unflatten(layout, found)

    params = filled("params")
    return {"fn": basis.Function(from_traceable(filled("fn")), params).fn, "params": params}


def load(path: str | os.PathLike[str], fn: Code | Sequence[Code] = ()) -> Any:
    """Read what `save` wrote, in this release or an earlier one. Nothing in the file is executed.

    Args:
        path: the file to read.
        fn: the function of the saved Function or Gradient basis, or a list if there are several. Where the parameters
            are a module, pass Function(fn, like) with a module of the same shapes, whose arrays are then replaced.
    """
    code = itertools.repeat(fn) if callable(fn) else iter(fn)
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_sizes(archive, os.fstat(file.fileno()).st_size)
                metadata = _read_metadata(archive)
                if callable(fn) and metadata.get("functions", 1) > 1:
                    raise _MissingCode(
                        f"holds {metadata['functions']} different functions. Pass one for each basis, in a list"
                    )
                if metadata["version"] <= VERSION:
                    arrays = {name.removesuffix(".npy"): _read_array(archive, name) for name in archive.namelist()}
                    return _Reader(arrays, code).read(metadata["object"], path)
        except _MissingCode as error:
            raise ValueError(f"{path} {error}.") from None
        except (zipfile.BadZipFile, EOFError, OSError) as error:
            raise ValueError(f"{path} is truncated or damaged, or is not a jaxlinreg file: {error}.") from None
        except (ValueError, TypeError, KeyError, AttributeError, RuntimeError, IndexError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a sound jaxlinreg file: {cause}.") from None
    raise ValueError(
        f"{path} has format version {metadata['version']}, and this release reads up to {VERSION}. Upgrade jaxlinreg."
    )


def _check_sizes(archive: zipfile.ZipFile, file_size: int) -> None:
    """With no compression allowed, loading never takes much more memory than the file has bytes."""
    if "metadata.npy" not in archive.namelist():
        raise ValueError("it has no metadata, so save did not write it")
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise ValueError("its arrays are compressed, which save never does")
    if (claimed := sum(member.file_size for member in archive.infolist())) > file_size:
        raise ValueError(f"it claims {claimed:,} bytes of arrays and has {file_size:,}")


def _read_metadata(archive: zipfile.ZipFile) -> dict[str, Any]:
    if archive.getinfo("metadata.npy").file_size > MAX_METADATA_BYTES + 128:
        raise ValueError(f"its metadata is over the limit of {MAX_METADATA_BYTES:,} bytes")
    metadata = json.loads(_read_array(archive, "metadata.npy").tobytes())
    if metadata["format"] != FORMAT or type(metadata["version"]) is not int or metadata["version"] < 1:
        raise ValueError(f"its format is {metadata['format']!r}, version {metadata['version']!r}")
    return metadata


def _claimed_bytes(member: IO[bytes]) -> int:
    if np.lib.format.read_magic(member) != (1, 0):
        raise ValueError("one of its arrays is not in version 1.0 of the .npy format")
    shape, _, dtype = np.lib.format.read_array_header_1_0(member)
    if dtype.kind not in "biuf":
        raise ValueError(f"it has an array of {dtype}, not of numbers")
    return math.prod(shape) * dtype.itemsize


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        if (claimed := _claimed_bytes(member)) != (held := archive.getinfo(name).file_size - member.tell()):
            raise ValueError(f"{name} claims {claimed:,} bytes and holds {held:,}")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


class _Reader:
    """Turns nodes into objects. A plain array that JAX would round or wrap around stays on the host, whole."""

    def __init__(self, arrays: dict[str, np.ndarray], code: Iterator[Code]) -> None:
        self.arrays = arrays
        self.code = code
        self.has_cut = False

    def read(self, node: Any, path: str | os.PathLike[str]) -> Any:
        found = self._decoded(node, is_plain=True)
        if self.has_cut:
            warn(
                f"{path} holds 64-bit arrays, now cut to 32 bits. To keep them whole, {USE_FLOAT64}.", PrecisionWarning
            )
        return found

    def _array(self, array: np.ndarray, is_plain: bool) -> jax.Array | np.ndarray:
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind == "f" and narrow != array.dtype:
            if is_plain:
                return array
            self.has_cut = True
        elif not np.array_equal(array.astype(narrow, copy=False), array, equal_nan=True):
            return array
        return jax.device_put(array)

    def _decoded(self, node: Any, is_plain: bool) -> Any:
        if not isinstance(node, dict):
            return node
        if node["type"] == "array":
            return self._array(self.arrays[node["name"]], is_plain)
        if node["type"] in ("list", "tuple"):
            items = [self._decoded(item, is_plain) for item in node["items"]]
            return items if node["type"] == "list" else tuple(items)
        is_dict = node["type"] == "dict"
        with in_float64() if _needs_float64(node) else contextlib.nullcontext():
            fields = {key: self._decoded(item, is_plain and is_dict) for key, item in node["fields"].items()}
            if is_dict:
                return fields
            cut = self._cut_arrays(node)
            if node["type"] == "Process":
                check_process(fields["model"], cut)
            built = _built(node, fields, self.code)
            check_part(built, cut)
            return built

    def _cut_arrays(self, node: dict[str, Any]) -> dict[str, np.ndarray]:
        """The node's own arrays that were cut to float32, whole and by field."""
        if default_float() == np.float64:
            return {}
        nodes = {key: item for key, item in node["fields"].items() if isinstance(item, dict)}
        arrays = {key: self.arrays[item["name"]] for key, item in nodes.items() if item["type"] == "array"}
        return {key: array for key, array in arrays.items() if array.dtype == np.float64}


def _needs_float64(node: dict[str, Any]) -> bool:
    """Whether this is a model that computes in float64 whatever the setting, or a belief of one."""
    if node["type"] in ("Posterior", "ThinPosterior", "Process"):
        return _needs_float64(node["fields"]["model"])
    return node["type"] == "Model" and node["fields"].get("result_dtype") is not None


def _process(fields: dict[str, Any]) -> Process:
    observed = Observations(*(fields[name] for name in _OBSERVATION_FIELDS))
    trend = fields["trend"] and Expansion(*fields["trend"])
    return FunctionSpace.of(fields["model"]).restored(observed, trend, bool(fields["ok"]))


def _built(node: dict[str, Any], fields: dict[str, Any], code: Iterator[Code]) -> Any:
    if node["type"] == "Process":
        return _process(fields)
    if node["type"] == "ThinPosterior":
        rows = np.asarray(fields["rows"])
        used = len(rows)
        observed = LowRankRows(
            fields["alpha"], jax.device_put(np.pad(rows, ((0, padded_size(used) - used), (0, 0)))), used
        )
        return low_rank_posterior(fields["model"], fields["mean"], observed, fields["ok"])
    if node["type"] == "Columns" and "names" in fields:  # version 2's, which only its Encoded holds
        return fields
    if node["type"] == "Encoded" and "columns" in fields:
        return version_2.encoded(**fields)
    if node["type"] not in _CLASSES:
        raise ValueError(f"it holds an unknown type, {node['type']!r}")
    cls = _CLASSES[node["type"]]
    for name in _SIZE_FIELDS.keys() & fields.keys() if cls not in (Schema, Terms) else ():
        if type(fields[name]) is not int or not 0 <= fields[name] <= _SIZE_FIELDS[name]:
            raise ValueError(f"its {cls.__name__} has {name} {fields[name]!r}")
    # Earlier versions lack these fields, and version 1 the remainder.
    later = "prior_mean", "classes", "input_schema", "result_dtype", "float64_columns", "warp", "threshold"
    fields = dict.fromkeys(later) | {"optional": ()} | fields
    if cls is Posterior and "remainder" not in fields:
        return Posterior(*(fields[name] for name in ("model", "mean", "factor", "ok")))
    held = _with_code(fields, code) if cls in _WITH_CODE else {}
    lacking = "basis" if "kernel" in fields else "kernel"
    names = [name for name in _FIELDS[cls] if cls is not Model or name != lacking]
    return build_unchecked(cls, **{name: fields[name.lstrip("_")] for name in names}, **held)

"""Read the metadata and the arrays of a saved .npz file, which may be damaged or hostile.

Every size that the file claims is checked against the bytes that it has, before anything is allocated, and nothing is
unpickled. The messages here are clauses, which `load` puts after the file's path.
"""

import json
import math
import zipfile
from typing import IO, Any

import numpy as np

from .file_format import FORMAT, MAX_METADATA_BYTES

_METADATA_MEMBER = "metadata.npy"
# NumPy pads the header of a one-dimensional array, such as the metadata, to this length.
_NPY_HEADER_BYTES = 128


def check_members(archive: zipfile.ZipFile, file_size: int) -> None:
    """Raise unless the archive has metadata, and its members are uncompressed and fit in the file.

    Loading then never takes much more memory than the file has bytes.
    """
    if _METADATA_MEMBER not in archive.namelist():
        raise ValueError("it has no metadata, so save did not write it")
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise ValueError("its arrays are compressed, which save never does")
    claimed_bytes = sum(member.file_size for member in archive.infolist())
    if claimed_bytes > file_size:
        raise ValueError(f"it claims {claimed_bytes:,} bytes of arrays and has {file_size:,}")


def read_metadata(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Return the file's JSON, and raise unless the JSON names our format and some version of it."""
    if archive.getinfo(_METADATA_MEMBER).file_size > MAX_METADATA_BYTES + _NPY_HEADER_BYTES:
        raise ValueError(f"its metadata is over the limit of {MAX_METADATA_BYTES:,} bytes")
    metadata = json.loads(_read_array(archive, _METADATA_MEMBER).tobytes())
    if metadata["format"] != FORMAT or type(metadata["version"]) is not int or metadata["version"] < 1:
        raise ValueError(f"its format is {metadata['format']!r}, version {metadata['version']!r}")
    return metadata


def read_arrays(archive: zipfile.ZipFile) -> dict[str, np.ndarray]:
    """Return all the file's arrays, by the names that its JSON uses for them, such as "array_0"."""
    return {name.removesuffix(".npy"): _read_array(archive, name) for name in archive.namelist()}


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Return one member's array, and raise if its header claims a size that differs from the member's."""
    with archive.open(name) as member:
        claimed_bytes = _claimed_bytes(member)
        held_bytes = archive.getinfo(name).file_size - member.tell()
        if claimed_bytes != held_bytes:
            raise ValueError(f"{name} claims {claimed_bytes:,} bytes and holds {held_bytes:,}")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _claimed_bytes(member: IO[bytes]) -> int:
    """Read past a .npy header, and return the size that it claims for its array, which must be of numbers."""
    if np.lib.format.read_magic(member) != (1, 0):
        raise ValueError("one of its arrays is not in version 1.0 of the .npy format")
    shape, _is_fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
    if dtype.kind not in "biuf":  # These are the booleans, the signed and unsigned integers, and the floats.
        raise ValueError(f"it has an array of {dtype}, not of numbers")
    return math.prod(shape) * dtype.itemsize

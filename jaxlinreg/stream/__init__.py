"""Conditioning and selection on rows that do not fit in memory.

A source is anything with a shape and row slices: a NumPy memmap, an HDF5 dataset or a Zarr array. It is only read.
Inputs have n rows and d columns, and labels may have t outputs.

`chunk_size` is the number of rows read at a time, by default about 32 MB of them. `progress=True` draws a bar if
standard error is a terminal, and a callable receives a Progress after each chunk. These functions cannot be jitted.
"""

from .._runtime.progress import Progress
from ._condition import condition
from ._select import score, select

__all__ = ["Progress", "condition", "score", "select"]

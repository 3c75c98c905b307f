"""Read a stream of labelled rows on the host, and regroup it into chunks of one size.

A *batch* is any number of rows, as a source or a user's iterable gives them. A *chunk* is a batch that has been
regrouped or padded to a fixed size, so that the whole stream needs only one compilation. A *source* is an array,
perhaps on disk, that is read by slices of rows. A *belief* is the prior or posterior that is being conditioned. In
shapes, n counts rows, d inputs and t outputs.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import host_array
from .._arrays.passes import rows_per_chunk
from .._arrays.sources import Source
from .._components.reading import read_source
from .._inference.beliefs import Belief, Separate, component_of, labels_as_modelled
from .._inference.precision import refuse_float32_inputs


class LabelledBatch(NamedTuple):
    """Labelled rows on the host: inputs, (n, d); labels, (n,) or (n, t); and sample weights, (n,)."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray


class LabelledChunk(NamedTuple):
    """A batch whose first `n_real` rows are the stream's. Any later rows are padding, with weight zero."""

    n_real: int
    batch: LabelledBatch


def batches_of_sources(
    belief: Belief, x: Any, y: Any, sample_weight: Any, chunk_size: int | None
) -> tuple[int, Iterator[LabelledBatch]]:
    """Check that the sources agree in length. Return their number of rows, and batches that are read on demand."""
    inputs = read_source(component_of(belief), x, "x")
    sample_weight = aligned_by_index(sample_weight, "sample_weight", x)
    labels = Source(_modelled_labels(belief, x, y), "y")
    n = inputs.shape[0]
    weight = 1.0 if sample_weight is None else sample_weight
    weights = Source(np.broadcast_to(weight, n) if np.ndim(weight) == 0 else weight, "sample_weight")
    # A Source presents a vector as one column, and keeps the caller's shape as `original_shape`.
    if labels.shape[0] != n or weights.shape != (n, 1):
        raise ValueError(
            f"Expected y and sample_weight with one row per row of x ({n}); "
            f"got shapes {labels.original_shape} and {weights.original_shape}."
        )
    size = rows_per_chunk(chunk_size, sample=inputs.read(0, 1))  # With None, a row's bytes set the size.

    def read_batch(start: int) -> LabelledBatch:
        x, y, weight = (source.read(start, start + size) for source in (inputs, labels, weights))
        return LabelledBatch(x, y.reshape(-1, *labels.original_shape[1:]), weight[:, 0])

    return n, map(read_batch, range(0, n, size))


def batches_of_iterable(belief: Belief, items: Iterable[Any]) -> Iterator[LabelledBatch]:
    """Yield each (x, y) or (x, y, sample_weight) of a user's iterable as a batch.

    Raise if a batch has another number of input columns or of outputs than the first batch.
    """
    first_batch_shapes = None
    first_row = 0
    for number, item in enumerate(items):
        where = f"batch {number} (from row {first_row})"
        batch = _read_batch(belief, item, where)
        shapes = (batch.x.shape[1], batch.y.shape[1:])
        if first_batch_shapes is None:
            first_batch_shapes = shapes
        if shapes != first_batch_shapes:
            n_columns, output_shape = first_batch_shapes
            raise ValueError(
                f"Expected x with {n_columns} columns and y of shape {(len(batch.y), *output_shape)} in {where}, like "
                f"the first batch; got shapes {batch.x.shape} and {batch.y.shape}."
            )
        first_row += len(batch.x)
        yield batch


def _read_batch(belief: Belief, item: Any, where: str) -> LabelledBatch:
    """Check one item of a user's iterable, and return it as arrays. `where` names the item in errors."""
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise TypeError(f"Expected (x, y) or (x, y, sample_weight) as {where}; got {type(item).__name__}.")
    table, labels = item[:2]
    refuse_float32_inputs((belief,), table, where)  # This raises only if the belief needs a column in float64.
    source = read_source(component_of(belief), table, where)
    x = source.read(0, source.shape[0])
    y = host_array(_modelled_labels(belief, table, labels), where)
    sample_weight = aligned_by_index(item[2], "sample_weight", table) if len(item) == 3 else None
    weight = host_array(1.0 if sample_weight is None else sample_weight, where)
    if y.ndim not in (1, 2) or len(y) != len(x) or weight.shape not in ((), (len(x),)):
        raise ValueError(
            f"Expected x (n, d), y (n,) or (n, t), and sample_weight (n,) in {where}; "
            f"got shapes {x.shape}, {y.shape} and {weight.shape}."
        )
    return LabelledBatch(x, y, np.broadcast_to(weight, len(x)))


def _modelled_labels(belief: Belief, x: Any, y: Any) -> Any:
    """Return the labels in the order of x's rows, and with the columns that the belief models.

    The order changes only if both have a pandas index. For a classifier, the classes become indicator columns.
    """
    y = aligned_by_index(y, "y", x)
    # A `Separate` has one belief for each output, and needs the columns of y in the order of those outputs.
    return belief._in_output_order(y) if isinstance(belief, Separate) else labels_as_modelled(belief, x, y)


def equal_chunks(batches: Iterator[LabelledBatch], chunk_size: int | None) -> Iterator[LabelledChunk]:
    """Regroup batches into chunks of one size. The last chunk is padded to that size, unless it is the only one."""
    first = next(batches, None)
    if first is None:
        return
    size = rows_per_chunk(chunk_size, first.x)
    pieces: list[LabelledBatch] = []
    n_held = 0
    has_yielded = False
    for batch in itertools.chain([first], batches):
        start = 0
        while start < len(batch.x):
            n_taken = min(size - n_held, len(batch.x) - start)
            # The rows are copied, since an iterable may reuse its buffers.
            pieces.append(LabelledBatch(*(np.array(array[start : start + n_taken]) for array in batch)))
            start += n_taken
            n_held += n_taken
            if n_held == size:
                yield LabelledChunk(n_held, _join(pieces, n_padding=0))
                pieces = []
                n_held = 0
                has_yielded = True
    if n_held:
        yield LabelledChunk(n_held, _join(pieces, n_padding=size - n_held if has_yielded else 0))


def _join(pieces: list[LabelledBatch], n_padding: int) -> LabelledBatch:
    """Concatenate the pieces, and then `n_padding` rows of zeros."""
    padding = LabelledBatch(*(np.zeros((n_padding, *array.shape[1:]), array.dtype) for array in pieces[0]))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *pieces, padding)

"""Conditioning on labelled rows that do not fit in memory, in one pass.

For a basis of m features, each chunk is compressed to at most m rows that pose the same least-squares problem. These
rows are merged by QR in float64 on the host, and the belief, a prior or a posterior, is conditioned once on the result.

Two kinds of belief have no single set of features, so their rows cannot be compressed. One is a Gaussian process, which
has a kernel. The other is a `Separate`, which holds an independent belief for each output. Both are conditioned on each
chunk in turn.

A *source* is an array, perhaps on disk, that is read by slices of rows. A *view* is the library's internal interface to
a belief. The view of a belief with a basis is a `WeightSpace`. In shapes, n counts rows, d inputs and t outputs.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import jax
import numpy as np

from .._arrays.inputs import LabelledRows, as_array
from .._arrays.passes import prefetched
from .._components.reading import read_labelled_rows
from .._inference import conditioning
from .._inference.beliefs import Belief, Separate, noise_variance_of, view_of
from .._inference.model import with_columns_resolved
from .._inference.precision import in_belief_precision, refuse_erased_labels
from .._inference.process.process import Process
from .._inference.weights.distribution import with_alpha_per_feature
from .._inference.weights.observations import prepare_observations
from .._inference.weights.posterior import Posterior
from .._inference.weights.weight_space import WeightSpace
from .._linalg.compress import Compressed, compress
from .._runtime.devices import Axes, run_program
from .._runtime.progress import StreamListener, stream_counter
from .._runtime.pytree import replace
from .._runtime.status import Fault
from .._runtime.types import ArrayLike, Sliceable, Table
from ..basis import Identity
from ._batches import LabelledChunk, batches_of_iterable, batches_of_sources, equal_chunks

_NO_ROWS = "Expected at least one labelled row; the stream has none."


@in_belief_precision
def condition(
    belief: Belief,
    x: Sliceable | ArrayLike | Iterable[tuple[ArrayLike, ...]],
    y: Sliceable | ArrayLike | None = None,
    *,
    sample_weight: Sliceable | ArrayLike | None = None,
    chunk_size: int | None = None,
    progress: StreamListener = False,
) -> Posterior | Process | Separate:
    """Update a belief with labelled rows, as `jaxlinreg.condition` does, in one pass over the sources x and y.

    Args:
        belief: a Model (the prior), an earlier Posterior or Process, or a Separate, which holds a belief for each
            output. A Model with a kernel gives a Process, which keeps its rows in memory.
        x: a source of inputs, (n, d) or (n,). With y left out, an iterable of (x, y) or (x, y, sample_weight)
            batches of any sizes.
        y: a source of labels, (n,) or (n, t).
        sample_weight: how many times each row counts, (n,), or one number for all. An iterable gives the weights in its
            batches instead.
        chunk_size: the number of rows read at a time.
        progress: True for a bar on a terminal, or a callable that receives a Progress.
    """
    # `with_columns_resolved` looks up in x any columns that a kernel names.
    belief = belief if y is None else with_columns_resolved(belief, cast(Table, x))
    view = view_of(belief)
    n_rows: int | None
    if y is not None:
        n_rows, batches = batches_of_sources(belief, x, y, sample_weight, chunk_size)
    elif hasattr(x, "shape") or not isinstance(x, Iterable):
        raise TypeError("Expected y beside x, or an iterable of (x, y) batches in place of both.")
    elif sample_weight is not None:
        raise ValueError("With an iterable, give the weights in its batches, as (x, y, sample_weight).")
    else:
        n_rows, batches = None, batches_of_iterable(belief, x)
    if n_rows is not None:
        view.check_label_count(n_rows)
    chunks = equal_chunks(batches, chunk_size)
    # Rows can be compressed only for one set of features, which rules out a kernel and a Separate.
    if isinstance(belief, Separate) or not isinstance(view, WeightSpace):
        return _condition_chunk_by_chunk(belief, chunks, progress, n_rows)
    return _condition_on_compressed(belief, view, _compress_stream(view, chunks, progress, n_rows))


def _condition_chunk_by_chunk(
    belief: Belief, chunks: Iterator[LabelledChunk], progress: StreamListener, n_rows: int | None
) -> Posterior | Process | Separate:
    """Condition on each chunk in turn. `n_rows` is the stream's length, if that is known."""
    with stream_counter(progress, n_rows) as counter:
        counter.start_pass()
        for n_real, (x, y, weight) in chunks:
            belief = conditioning.condition(
                belief, as_array(x[:n_real], "x"), y[:n_real], sample_weight=weight[:n_real]
            )
            counter.update(rows=counter.progress.rows + n_real)
    if counter.progress.rows == 0:
        raise ValueError(_NO_ROWS)
    return cast(Posterior | Process | Separate, belief)


class _CompressedStream(NamedTuple):
    """A few rows of features and labels that give the same posterior as the whole stream.

    `inputs_like` has the shape and the type of a chunk of the stream's inputs.
    """

    features: np.ndarray
    labels: np.ndarray
    inputs_like: jax.ShapeDtypeStruct


def _compress_stream(
    view: WeightSpace, chunks: Iterator[LabelledChunk], progress: StreamListener, n_rows: int | None
) -> _CompressedStream:
    """Compress each chunk on the device, while the next is read, and merge the results on the host."""

    def launch(chunk: LabelledChunk) -> Compressed:
        """Start to compress a chunk. Raise if float32 would round its labels' variation away."""
        x, y, weight = chunk.batch
        refuse_erased_labels(y[: chunk.n_real], noise_variance_of(view.model))
        return run_program(_compress_chunk, (view,), (read_labelled_rows(view.basis, as_array(x, "x"), y, weight),))

    # This is the triangular factor of [features, labels] for the rows so far.
    merged: np.ndarray | None = None
    n_done = 0
    with stream_counter(progress, n_rows) as counter:
        counter.start_pass()
        for chunk, compressed in prefetched(chunks, launch):
            # `NO_EVIDENCE` means that all the sample weights are zero, which is allowed in a chunk.
            if compressed.status.fault != int(Fault.NO_EVIDENCE):
                # This raises for a bad row. A warning of lost digits depends on all the rows and the prior, so it is
                # left to the final conditioning.
                compressed.status.report(first_row=n_done, warn_of_rounding=False)
            chunk_features, chunk_labels = compressed.rows, compressed.labels
            block = np.column_stack([chunk_features, chunk_labels]).astype(float)
            stacked = block if merged is None else np.concatenate([merged, block])
            merged = np.asarray(np.linalg.qr(stacked, mode="r"))
            n_done += chunk.n_real
            counter.update(rows=n_done)
    if merged is None:
        raise ValueError(_NO_ROWS)
    # Every chunk has the same columns, so the last one gives the shapes and the types.
    features, labels = np.split(merged.astype(chunk_features.dtype), [chunk_features.shape[1]], axis=1)
    x, y, _ = chunk.batch
    return _CompressedStream(features, labels[:, 0] if y.ndim == 1 else labels, jax.ShapeDtypeStruct(x.shape, x.dtype))


def _compress_chunk(view: WeightSpace, data: LabelledRows, *, axes: Axes) -> Compressed:
    """Compress one chunk to at most m rows. `axes` names the device axes over which its rows are sharded."""
    prior_mean = view.prior_for(data).mean
    n_features, dtype = len(prior_mean), prior_mean.dtype
    # This gives the feature map, and adds to each row's noise the variance of any features that labels do not update.
    featurize, data = prepare_observations(view.model, data, dtype)
    return compress(featurize, data, n_features, dtype, axes)


def _condition_on_compressed(belief: Belief, view: WeightSpace, stream: _CompressedStream) -> Posterior | Process:
    """Condition on the compressed rows. They are features already, so the basis is the identity for that one call."""
    model = view.model
    # The prior precision α may have one value for each basis in a `Concat`. The identity basis has no such parts, so α
    # is first expanded to one value for each feature.
    identity_model = replace(with_alpha_per_feature(model, stream.inputs_like, stream.features.dtype), basis=Identity())
    prior = replace(belief, model=identity_model) if isinstance(belief, Posterior) else identity_model
    return replace(conditioning.condition(prior, stream.features, stream.labels), model=model)

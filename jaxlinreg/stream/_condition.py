"""Conditioning on a stream: each chunk shrinks to m rows, and those are merged in float64."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, cast

import jax
import numpy as np

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import LabelledRows, as_array, host_array
from .._arrays.passes import prefetched, rows_per_chunk
from .._arrays.sources import Source
from .._components.reading import read_data, source_of
from .._inference import conditioning
from .._inference.beliefs import Belief, Separate, component_of, labels_as_modelled, noise_variance_of, view_of
from .._inference.precision import in_its_precision, refuse_erased_labels, refuse_float32_inputs
from .._inference.process.process import Process
from .._inference.weights.distribution import per_feature
from .._inference.weights.observations import as_observed
from .._inference.weights.posterior import Posterior
from .._inference.weights.weight_space import WeightSpace
from .._linalg.compress import Compressed, compress
from .._runtime.devices import Axes, run_program
from .._runtime.progress import StreamListener, counting
from .._runtime.pytree import replace
from .._runtime.status import Fault
from .._runtime.types import ArrayLike, Sliceable
from ..basis import Identity

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]

_NO_ROWS = "Expected at least one labelled row; the stream has none."


@in_its_precision
def condition(
    belief: Belief,
    x: Sliceable | ArrayLike | Iterable[tuple[ArrayLike, ...]],
    y: Sliceable | ArrayLike | None = None,
    *,
    sample_weight: Sliceable | ArrayLike | None = None,
    chunk_size: int | None = None,
    progress: StreamListener = False,
) -> Posterior | Process | Separate:
    """`jaxlinreg.condition` in one pass over the sources x and y.

    Args:
        belief: a Model, a Posterior or a Process. A Process holds all of its rows.
        x: a source of inputs, (n, d) or (n,). With y left out, an iterable of (x, y) or (x, y, sample_weight)
            batches of any sizes.
        y: a source of labels, (n,) or (n, t).
        sample_weight: how many times each row counts, (n,).
        chunk_size: the rows read at a time.
        progress: True for a bar on a terminal, or a callable that receives a Progress.
    """
    state = view_of(belief)
    if y is not None:
        inputs = source_of(component_of(belief), cast(Sliceable, x), "x")
        weights = aligned_by_index(sample_weight, "sample_weight", x)
        total, batches = _slices(inputs, _labels(belief, x, y), weights, chunk_size)
    elif hasattr(x, "shape") or not isinstance(x, Iterable):
        raise TypeError("Expected y beside x, or an iterable of (x, y) batches in place of both.")
    elif sample_weight is not None:
        raise ValueError("With an iterable, give the weights in its batches, as (x, y, sample_weight).")
    else:
        total = None
        batches = _checked(x, belief)
    # Only one set of features has a summary. Otherwise each chunk is added in turn.
    if isinstance(belief, Separate) or not isinstance(state, WeightSpace):
        state.check_label_count(total or 0)
        with counting(progress, total) as counter:
            counter.start_pass()
            for count, (rows, labels, weight) in _equal_chunks(batches, chunk_size):
                belief = conditioning.condition(
                    belief, as_array(rows[:count], "x"), labels[:count], sample_weight=weight[:count]
                )
                counter.update(rows=counter.progress.rows + count)
        if counter.progress.rows == 0:
            raise ValueError(_NO_ROWS)
        return cast(Posterior | Process | Separate, belief)

    def launch(chunk: tuple[int, Batch]) -> Compressed:
        refuse_erased_labels(chunk[1][1][: chunk[0]], noise_variance_of(state.model))
        return run_program(_compress, (state,), (read_data(state.basis, as_array(chunk[1][0], "x"), *chunk[1][1:]),))

    merged: list[np.ndarray] = []
    done = 0
    with counting(progress, total) as counter:
        counter.start_pass()
        for (count, batch), small in prefetched(_equal_chunks(batches, chunk_size), launch):
            if small.status.fault != int(Fault.NO_EVIDENCE):
                small.status.report(first_row=done, quiet=True)
            block = np.column_stack([small.rows, small.targets]).astype(float)
            merged = [np.asarray(np.linalg.qr(np.concatenate([*merged, block]), mode="r"))]
            done = done + count
            one_output = batch[1].ndim == 1
            counter.update(rows=done)
    if not merged:
        raise ValueError(_NO_ROWS)
    rows, targets = np.split(merged[0].astype(small.rows.dtype), [small.rows.shape[1]], axis=1)
    bare = replace(
        per_feature(state.model, jax.ShapeDtypeStruct(batch[0].shape, batch[0].dtype), small.rows.dtype),
        basis=Identity(),
    )
    bare_belief = replace(belief, model=bare) if isinstance(belief, Posterior) else bare
    posterior = conditioning.condition(bare_belief, rows, targets[:, 0] if one_output else targets)
    return replace(posterior, model=state.model)


def _compress(belief: WeightSpace, data: LabelledRows, *, axes: Axes) -> Compressed:
    mean = belief.prior_for(data).mean
    return compress(*as_observed(belief.model, data, mean.dtype), len(mean), mean.dtype, axes)


def _slices(inputs: Source, y: Any, sample_weight: Any, chunk_size: int | None) -> tuple[int, Iterator[Batch]]:
    targets = Source(y, "y")
    n = inputs.shape[0]
    weight = 1.0 if sample_weight is None else sample_weight
    weights = Source(np.broadcast_to(weight, n) if np.ndim(weight) == 0 else weight, "sample_weight")
    if targets.shape[0] != n or weights.shape != (n, 1):
        raise ValueError(
            f"Expected y and sample_weight with one row per row of x ({n}); "
            f"got shapes {targets.given_shape} and {weights.given_shape}."
        )
    size = rows_per_chunk(chunk_size, inputs.read(0, 1))

    def batch(start: int) -> Batch:
        x, y, weight = (source.read(start, start + size) for source in (inputs, targets, weights))
        return x, y.reshape(-1, *targets.given_shape[1:]), weight[:, 0]

    return n, map(batch, range(0, n, size))


def _labels(belief: Belief, x: Any, y: Any) -> Any:
    y = aligned_by_index(y, "y", x)
    return belief._in_order(y) if isinstance(belief, Separate) else labels_as_modelled(belief, x, y)


def _checked(batches: Iterable[Any], belief: Belief) -> Iterator[Batch]:
    basis = component_of(belief)
    first, row = None, 0
    for number, batch in enumerate(batches):
        where = f"batch {number} (from row {row})"
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise TypeError(f"Expected (x, y) or (x, y, sample_weight) as {where}; got {type(batch).__name__}.")
        refuse_float32_inputs((belief,), batch[0], where)
        source = source_of(basis, batch[0], where)
        x = source.read(0, source.shape[0])
        y = host_array(_labels(belief, batch[0], batch[1]), where)
        weight = host_array(aligned_by_index(batch[2], "sample_weight", batch[0]) if len(batch) == 3 else 1.0, where)
        if y.ndim not in (1, 2) or len(y) != len(x) or weight.shape not in ((), (len(x),)):
            raise ValueError(
                f"Expected x (n, d), y (n,) or (n, t), and sample_weight (n,) in {where}; "
                f"got shapes {x.shape}, {y.shape} and {weight.shape}."
            )
        first = first or (x.shape[1], y.shape[1:])
        if (x.shape[1], y.shape[1:]) != first:
            raise ValueError(
                f"Expected x with {first[0]} columns and y of shape {(len(y), *first[1])} in {where}, like the "
                f"first batch; got shapes {x.shape} and {y.shape}."
            )
        row += len(x)
        yield x, y, np.broadcast_to(weight, len(x))


def _equal_chunks(batches: Iterator[Batch], chunk_size: int | None) -> Iterator[tuple[int, Batch]]:
    """Regroup batches so that one compilation serves them all. Yields the number of real rows, and the chunk."""
    if (first := next(batches, None)) is None:
        return
    held: list[tuple[np.ndarray, ...]] = []
    size = rows_per_chunk(chunk_size, first[0])
    count = 0
    several = False

    def joined(padding: int) -> Batch:
        filler = tuple(np.zeros((padding, *part.shape[1:]), part.dtype) for part in held[0])
        return jax.tree.map(lambda *parts: np.concatenate(parts), *held, filler)

    for batch in itertools.chain([first], batches):
        start = 0
        while start < len(batch[0]):
            # A copy, since an iterable may reuse its buffers.
            held.append(tuple(np.array(part[start : start + size - count]) for part in batch))
            start, count = start + len(held[-1][0]), count + len(held[-1][0])
            if count == size:
                yield count, joined(0)
                held = []
                count = 0
                several = True
    if count:
        yield count, joined(size - count if several else 0)

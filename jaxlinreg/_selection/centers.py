"""Turn a Gaussian process into a Gaussian over a basis's weights, for the criteria that need weights.

The features are Nyström's (Williams and Seeger, 2001), built on some inputs that are called *centres*. The covariance
of two rows is exact if either row is a centre, and is only approximate far from every centre. So the centres are the
labelled rows, a sample of the candidates, and a sample of any *targets*: the inputs whose variance `IOptimal` lowers.

A row is *eligible* if `mask` is True there, or if there is no mask. `run_program(f, ..., work=0)` runs f under jit,
with the quickest compilation. A belief's *view* is its form inside compiled code, which for a kernel is a
`FunctionSpace`. Its `n_slots` counts the labelled rows and their padding. `as_leaf` gives a NumPy array JAX's type.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_array, padded_size
from .._arrays.padding import padded, worth_padding
from .._arrays.sources import Source
from .._components.component import nan_at_bad_rows
from .._inference.beliefs import SingleBelief, view_of
from .._inference.process.function_space import FunctionSpace
from .._inference.process.kernel_predictor import replace_unsound_rows
from .._runtime.devices import Axes, all_gather, first_row_number, run_program, sum_over_devices
from .._runtime.types import as_leaf
from ..kernels._core import PreparedKernel

# These three sizes are empirical.
# At least this many candidates are sampled as centres, unless the pool is smaller.
_FEWEST_CANDIDATES = 512
# A large batch gets more candidates as centres, until they and the labelled rows are this many.
_MOST_CENTERS = 2048
# At most this many of the criterion's targets become centres.
_MOST_TARGETS = 256


def as_beliefs_over_weights(
    beliefs: tuple[SingleBelief, ...], pool: Array | Source, mask: Array | None, targets: Array | None, n_picks: int
) -> tuple[SingleBelief, ...]:
    """Return each belief as one over weights, with features that suit this many picks among the pool's eligible rows.

    A belief that is over weights already comes back as it is.
    """
    kernel_views = [view for view in map(view_of, beliefs) if isinstance(view, FunctionSpace)]
    if not kernel_views:
        return beliefs
    # With far fewer centres than picks, variance-reducing picks crowd where the features are extreme.
    n_spare_centers = _MOST_CENTERS - max(view.n_slots for view in kernel_views)
    n_candidates = max(min(padded_size(n_picks), n_spare_centers), _FEWEST_CANDIDATES)
    samples = [_sample_rows(pool, mask, n_candidates)]
    if targets is not None:
        samples.append(_sample_rows(targets, mask=None, count=_MOST_TARGETS))

    def convert(belief: SingleBelief) -> SingleBelief:
        view = view_of(belief)
        if not isinstance(view, FunctionSpace):
            return belief
        return view.to_weights(run_program(_usable_centers, (view, samples), (), work=0))

    return tuple(map(convert, beliefs))


def _sample_rows(rows: Array | Source, mask: Array | None, count: int) -> Array:
    """Return a fixed sample of up to `count` eligible rows, which is the same in memory, on disk or across devices.

    The sample has `count` rows, or the padded number of all the rows if that is less. If too few rows are eligible, it
    repeats some.
    """
    n = rows.shape[0]
    count = min(count, padded_size(n))
    if mask is None:
        mask = as_leaf(np.ones(n, bool))
    if isinstance(rows, Source):  # Rows that are read on demand: sample their positions, and read only those.
        positions = _sample_rows(as_leaf(np.arange(n), np.int32), mask, count)
        return as_array(rows.take(np.asarray(positions)), "pool")
    if worth_padding(rows, mask):
        rows, mask = padded(rows), padded(mask, filler=False)
    return run_program(_stratified_sample, (), (rows, mask), work=0, count=count)


def _stratified_sample(rows: Array, mask: Array, *, axes: Axes, count: int) -> Array:
    """Split the eligible rows into `count` near-equal strata in order, and return a row from each, by a fixed seed.

    Taking every nth row would be simpler, but could alias with a pool that is a grid.
    """
    n_by_device = all_gather(mask.sum(dtype=jnp.int32)[None], axes)
    stratum_size, remainder = jnp.divmod(n_by_device.sum(dtype=jnp.int32), count)
    strata = np.arange(count, dtype=np.int32)
    fractions = np.random.RandomState(0).random_sample(count).astype(np.float32)
    # A sampled row is known by its place among the eligible rows: first among them all, and then among this device's.
    places = strata * stratum_size + strata * remainder // count + (fractions * stratum_size).astype(jnp.int32)
    # With one row to a device, `first_row_number` is this device's own number.
    is_earlier_device = jnp.arange(len(n_by_device)) < first_row_number(1, axes)
    places -= n_by_device.sum(where=is_earlier_device, dtype=jnp.int32)
    positions = jnp.searchsorted(jnp.cumsum(mask, dtype=jnp.int32), places, side="right")
    # Each device gives the sampled rows that it holds, and zeros for the rest.
    held = jnp.take(rows, jnp.where(places < 0, len(rows), positions), axis=0, mode="fill", fill_value=0)
    return sum_over_devices(held, axes).astype(rows.dtype)


def _usable_centers(view: FunctionSpace, samples: list[Array]) -> Array:
    """Concatenate the samples, and replace each row whose kernel variance is not finite by a valid row.

    One invalid centre would spoil every feature. The pass over the pool still reports the invalid row, by its index.
    """
    centers = jnp.concatenate(samples)
    kernel = PreparedKernel.of(view.model.kernel, view.dtype(centers))
    embedded = kernel.embed(centers)  # the form that the kernel computes with
    variances = kernel.paired(embedded, embedded) + nan_at_bad_rows(kernel.kernel, centers, kernel.dtype)
    return replace_unsound_rows(centers, jnp.isfinite(variances))

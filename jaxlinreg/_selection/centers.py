"""Turn a kernel's belief into one over weights, for the criteria that need weights.

The features are Nyström's, so a covariance is exact where one of its two rows is a centre, and it is rough far from
every centre. So the centres are the labelled rows, a sample of the candidates, and a sample of any targets.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_array, padded_size
from .._arrays.padding import padded, worth_padding
from .._arrays.sources import Source
from .._components.component import nan_at_bad_rows
from .._inference.beliefs import SingleBelief, view_of
from .._inference.process.function_space import FunctionSpace, with_stand_ins
from .._runtime.devices import Axes, all_gather, first_row_number, run_program, sum_over_devices
from .._runtime.types import as_leaf
from ..kernels._core import PreparedKernel

_FEWEST_CANDIDATES = 512
# A large batch gets more candidates as centres, until they and the labelled rows are this many.
_MOST_CENTERS = 2048
_MOST_TARGETS = 256


def over_weights(
    beliefs: tuple[SingleBelief, ...], pool: Array | Source, mask: Array | None, targets: Array | None, n_picks: int
) -> tuple[SingleBelief, ...]:
    """Each belief over weights, with features that suit this many picks among the pool's eligible rows."""
    kernel_states = [state for state in map(view_of, beliefs) if isinstance(state, FunctionSpace)]
    if not kernel_states:
        return beliefs
    # Picks to learn crowd where the features are extreme, unless there is about a centre for each of them.
    room = _MOST_CENTERS - max(state.n_slots for state in kernel_states)
    samples = [_sample(pool, mask, max(min(padded_size(n_picks), room), _FEWEST_CANDIDATES))]
    if targets is not None:
        samples.append(_sample(targets, None, _MOST_TARGETS))

    def converted(belief: SingleBelief) -> SingleBelief:
        state = view_of(belief)
        if not isinstance(state, FunctionSpace):
            return belief
        return state.to_weights(run_program(_usable_centers, (state, samples), (), work=0))

    return tuple(map(converted, beliefs))


def _sample(rows: Array | Source, mask: Array | None, count: int) -> Array:
    """Some eligible rows, which are the same wherever the rows are kept. If there are too few, they repeat."""
    n = rows.shape[0]
    count = min(count, padded_size(n))
    if mask is None:
        mask = as_leaf(np.ones(n, bool))
    if isinstance(rows, Source):
        positions = _sample(as_leaf(np.arange(n), np.int32), mask, count)
        return as_array(rows.take(np.asarray(positions)), "pool")
    if worth_padding(rows, mask):
        rows, mask = padded(rows), padded(mask, False)
    return run_program(_stratified_sample, (), (rows, mask), work=0, count=count)


def _stratified_sample(rows: Array, mask: Array, *, axes: Axes, count: int) -> Array:
    """A random row from each of `count` equal runs of the eligible ones. Even steps could fall in line with a grid."""
    per_device = all_gather(mask.sum(dtype=jnp.int32)[None], axes)
    step, remainder = jnp.divmod(per_device.sum(dtype=jnp.int32), count)
    strata = np.arange(count, dtype=np.int32)
    shares = np.random.RandomState(0).random_sample(count).astype(np.float32)
    ranks = strata * step + strata * remainder // count + (shares * step).astype(jnp.int32)
    # Each device gives the rows that it holds, and zeros for the others.
    ranks -= per_device.sum(where=jnp.arange(len(per_device)) < first_row_number(1, axes), dtype=jnp.int32)
    positions = jnp.searchsorted(jnp.cumsum(mask, dtype=jnp.int32), ranks, side="right")
    held = jnp.take(rows, jnp.where(ranks < 0, len(rows), positions), axis=0, mode="fill", fill_value=0)
    return sum_over_devices(held, axes).astype(rows.dtype)


def _usable_centers(state: FunctionSpace, samples: list[Array]) -> Array:
    """A row that the kernel cannot take would spoil every feature. It is replaced, and the pass reports it."""
    centers = jnp.concatenate(samples)
    kernel = PreparedKernel.of(state.model.kernel, state.dtype(centers))

    def variance(row: object) -> Array:
        alone = jax.tree.map(lambda part: part[None], row)
        return kernel.between(alone, alone)[0, 0]

    variances = jax.vmap(variance)(kernel.embed(centers)) + nan_at_bad_rows(kernel.kernel, centers, kernel.dtype)
    return with_stand_ins(centers, jnp.isfinite(variances))

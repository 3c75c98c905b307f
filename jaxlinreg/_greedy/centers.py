"""Turn a kernel's belief into one over weights, for the criteria that need weights.

The features are Nyström's, so a covariance is exact where one of its two rows is a centre, and it is rough far from
every centre. So the centres are the labelled rows, a sample of the candidates, and a sample of any targets.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._regression.beliefs import Single, state_of
from .._regression.function_space import FunctionSpace, with_stand_ins
from .._runtime.devices import Axes, first_row, gathered, run, total
from .._runtime.inputs import as_array, round_count
from .._runtime.padding import padded, worth_padding
from .._runtime.sources import Source
from .._runtime.types import leaf
from ..basis._component import nan_at_bad_rows
from ..kernels._core import Prepared

_FEWEST_CANDIDATES = 512
# A large batch gets more candidates as centres, until they and the labelled rows are this many.
_MOST_CENTERS = 2048
_MOST_TARGETS = 256


def over_weights(
    beliefs: tuple[Single, ...], pool: Array | Source, mask: Array | None, targets: Array | None, n_picks: int
) -> tuple[Single, ...]:
    """Each belief over weights, with features that suit this many picks among the pool's eligible rows."""
    kernel_states = [state for state in map(state_of, beliefs) if isinstance(state, FunctionSpace)]
    if not kernel_states:
        return beliefs
    # Picks to learn crowd where the features are extreme, unless there is about a centre for each of them.
    room = _MOST_CENTERS - max(state.n_slots for state in kernel_states)
    samples = [_sample(pool, mask, max(min(round_count(n_picks), room), _FEWEST_CANDIDATES))]
    if targets is not None:
        samples.append(_sample(targets, None, _MOST_TARGETS))

    def converted(belief: Single) -> Single:
        state = state_of(belief)
        if not isinstance(state, FunctionSpace):
            return belief
        return state.to_weights(run(_usable_centers, (state, samples), (), work=0))

    return tuple(map(converted, beliefs))


def _sample(rows: Array | Source, mask: Array | None, count: int) -> Array:
    """Some eligible rows, which are the same wherever the rows are kept. If there are too few, they repeat."""
    n = rows.shape[0]
    count = min(count, round_count(n))
    if mask is None:
        mask = leaf(np.ones(n, bool))
    if isinstance(rows, Source):
        positions = _sample(leaf(np.arange(n), np.int32), mask, count)
        return as_array(rows.take(np.asarray(positions)), "pool")
    if worth_padding(rows, mask):
        rows, mask = padded(rows), padded(mask, False)
    return run(_stratified_sample, (), (rows, mask), work=0, count=count)


def _stratified_sample(rows: Array, mask: Array, *, axes: Axes, count: int) -> Array:
    """A random row from each of `count` equal runs of the eligible ones. Even steps could fall in line with a grid."""
    per_device = gathered(mask.sum(dtype=jnp.int32)[None], axes)
    step, remainder = jnp.divmod(per_device.sum(dtype=jnp.int32), count)
    strata = np.arange(count, dtype=np.int32)
    shares = np.random.RandomState(0).random_sample(count).astype(np.float32)
    ranks = strata * step + strata * remainder // count + (shares * step).astype(jnp.int32)
    # Each device gives the rows that it holds, and zeros for the others.
    ranks -= per_device.sum(where=jnp.arange(len(per_device)) < first_row(1, axes), dtype=jnp.int32)
    positions = jnp.searchsorted(jnp.cumsum(mask, dtype=jnp.int32), ranks, side="right")
    held = jnp.take(rows, jnp.where(ranks < 0, len(rows), positions), axis=0, mode="fill", fill_value=0)
    return total(held, axes).astype(rows.dtype)


def _usable_centers(state: FunctionSpace, samples: list[Array]) -> Array:
    """A row that the kernel cannot take would spoil every feature. It is replaced, and the pass reports it."""
    centers = jnp.concatenate(samples)
    kernel = Prepared.of(state.model.kernel, state.dtype(centers))

    def variance(row: object) -> Array:
        alone = jax.tree.map(lambda part: part[None], row)
        return kernel.between(alone, alone)[0, 0]

    variances = jax.vmap(variance)(kernel.embed(centers)) + nan_at_bad_rows(kernel.kernel, centers, kernel.dtype)
    return with_stand_ins(centers, jnp.isfinite(variances))

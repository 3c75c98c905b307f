"""Checks of the arguments that the design functions share. They are made before any compiled search starts.

A *run* is one experiment, and a *weight* is a coefficient of the linear model. A *block* is a group of runs whose
labels share an unknown shift.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_count, as_key, is_traced
from .._components.reading import read_optional_inputs
from .._inference.beliefs import Belief, weight_space_of
from .._inference.model import Model
from .._inference.weights.weight_space import WeightSpace
from .._runtime.types import ArrayLike
from ..basis._core import count_features
from ..basis._function import BasisLike
from ..criteria import Criterion, DOptimal
from ..criteria._core import GreedyMethod

#: The advice in errors about a design that leaves some weight undetermined.
REMEDY = "pass a Model with alpha > 0 for a Bayesian design"


class DesignArguments(NamedTuple):
    """The checked arguments of a design, ready for a compiled search.

    Attributes:
        view: the prior or posterior of the weights. A bare basis has become a Model with a flat prior.
        criterion: `DOptimal`, `AOptimal` or `IOptimal`, with any targets converted to an array.
        existing: the inputs already run, (runs, d), or None if there are none.
    """

    view: WeightSpace
    criterion: Criterion
    existing: Array | None


def check_arguments(
    basis: BasisLike | Belief,
    criterion: Criterion,
    existing: ArrayLike | None,
    sizes: tuple[int, ...],
    x: Array | jax.ShapeDtypeStruct,
) -> DesignArguments:
    """Check a design's arguments, and raise if its runs are too few.

    `basis` may be a belief instead, and a belief with a kernel is converted to one over weights. `sizes` has the number
    of new runs in each block. It is empty for an approximate design, whose runs are not counted. Only the shape and the
    dtype of the candidates x are used.
    """
    belief = basis if isinstance(basis, Belief) else Model(basis, alpha=0)
    if x.shape[0] == 0:
        raise ValueError("Expected at least one row of candidates; got none.")
    view = weight_space_of(belief.to_weights(), caller="A design")
    if not isinstance(criterion, Criterion) or not _is_design_criterion(criterion):
        raise TypeError(f"Expected criteria.DOptimal(), AOptimal() or IOptimal() for a design; got {criterion!r}.")
    read = functools.partial(read_optional_inputs, view.basis, shape=x.shape)
    criterion = criterion.with_inputs_read(read)
    existing_runs = read(existing, "existing")
    n_features = count_features(view.basis, x, view.dtype(x))
    n_flat_weights = _count_flat_weights(view, n_features) if isinstance(basis, Belief) else n_features
    if sizes:
        n_existing = 0 if existing_runs is None else len(existing_runs)
        _check_enough_runs(sizes, n_existing, n_flat_weights)
    return DesignArguments(view, criterion, existing_runs)


def _is_design_criterion(criterion: Criterion) -> bool:
    """Say whether this is an A, I or D criterion. A subclass of `DOptimal` counts only if it inherits `score`."""
    is_a_or_i = criterion.greedy_method == GreedyMethod.TRACE
    return is_a_or_i or type(criterion).score is DOptimal.score


def _count_flat_weights(view: WeightSpace, n_features: int) -> int:
    """Return about how many weights have a prior precision α of 0. Return 0 for a posterior, or if α is traced."""
    is_posterior = view.mean is not None
    if is_posterior or is_traced(view.model.alpha):
        return 0
    # α may be one value for all the weights, so the share of zeros is scaled to the number of features, and rounded.
    return int((np.asarray(view.model.alpha) == 0).mean() * n_features + 0.5)


def _check_enough_runs(sizes: tuple[int, ...], n_existing: int, n_flat_weights: int) -> None:
    """Raise unless there is a run for each weight that has a flat prior, and for each shift between blocks."""
    n_shifts = count_block_shifts(len(sizes), has_existing=n_existing > 0)
    n_runs = sum(sizes) + n_existing
    n_unknowns = n_flat_weights + n_shifts
    if n_runs >= n_unknowns:
        return
    unknowns = f"{n_flat_weights} weights"
    if n_shifts:
        unknowns += f" and {n_shifts} shifts between blocks"
    raise ValueError(
        f"{n_runs} runs cannot determine {unknowns} under a flat prior. "
        f"Ask for at least {n_unknowns - n_existing} new runs, use a smaller basis, or {REMEDY}."
    )


def count_block_shifts(n_blocks: int, has_existing: bool) -> int:
    """Return how many unknown shifts the blocks add. With several blocks, any existing runs are a further block."""
    if n_blocks == 1:
        return 0
    return n_blocks if has_existing else n_blocks - 1


def block_sizes(blocks: int | Sequence[int] | None, n: int) -> tuple[int, ...]:
    """Return how many of the n runs each block has, given those sizes, a number of blocks, or None for one block."""
    if isinstance(blocks, Sequence | np.ndarray):
        sizes = tuple(as_count(size, "a block's size", 1) for size in blocks)
        if sum(sizes) != n:
            raise ValueError(f"Expected sizes in blocks that add up to n={n}; got {list(sizes)}.")
        return sizes
    count = 1 if blocks is None else as_count(blocks, "blocks", 1)
    if count > n:
        raise ValueError(f"Asked for {count} blocks of {n} runs in all. Ask for fewer blocks, or more runs.")
    size, n_larger = divmod(n, count)
    return (size + 1,) * n_larger + (size,) * (count - n_larger)


def block_numbers(sizes: tuple[int, ...]) -> np.ndarray:
    """Return each run's block, (n,), for runs in the order of their blocks."""
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def as_seed(key: Array | None) -> Array | np.uint32:
    """Return the 32 bits that seed a search's random numbers, which are 0 if there is no key."""
    return np.uint32(0) if key is None else jax.random.bits(as_key(key), dtype=jnp.uint32)

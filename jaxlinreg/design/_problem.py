"""A design problem, in coordinates where spreading the runs evenly gives the identity as information.

Good designs are well conditioned there whatever the units, so the searches can work with an explicit inverse.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.chunks import first_flagged, fold_rows, map_rows
from .._arrays.inputs import as_count, as_key, is_traced
from .._components.reading import read_like
from .._inference.beliefs import Belief, weight_space_of
from .._inference.model import Model
from .._inference.weights.distribution import featurizer
from .._inference.weights.weight_space import WeightSpace
from .._linalg.algebra import cholesky, crossprod, dot, epsilon, factor_status, invert_factor, qr_factor, squared_norms
from .._linalg.root import DenseRoot
from .._linalg.solve import Featurize
from .._runtime.status import NO_ROW, Fault, Status
from .._runtime.types import ArrayLike
from .._selection.methods.trace_weighting import Whitener, weighting_for
from .._selection.pools.feature_spaces import FeatureSpace
from .._selection.pools.pool import HeldPool
from ..basis._core import count_features, prepare_basis
from ..basis._function import BasisLike
from ..criteria import Criterion
from ..criteria._learning import DOptimal
from ._objective import Determinant, Objective, Trace

REMEDY = "pass a Model with alpha > 0 for a Bayesian design"
# Features up to this size, a few chunks' worth, are computed once and kept.
_HELD_ENTRIES = 2**22


@dataclasses.dataclass(frozen=True)
class Rows:
    """The whitened features Z = featurize(x) root of some inputs, or x itself when there is no root."""

    x: Array
    featurize: Featurize = lambda x: x
    root: Array | None = None

    def whitened(self, x: Array) -> Array:
        return x if self.root is None else dot(self.featurize(x), self.root)

    def take(self, positions: Array) -> Array:
        return self.whitened(self.x[positions])

    def map(self, fn: Callable[[Array], Any]) -> Any:
        return (
            fn(self.x)
            if self.root is None
            else map_rows(lambda x: fn(self.whitened(x)), self.x, row_size=len(self.root))
        )

    def times(self, vector: Array) -> Array:
        if self.root is None:
            return dot(self.x, vector)
        weights = dot(self.root, vector)
        return map_rows(lambda x: dot(self.featurize(x), weights), self.x, row_size=len(weights))


@dataclasses.dataclass(frozen=True)
class Problem:
    """Choose n rows Z for the objective of H = fixed + ZᵀZ. `existing_sum` adds up the rows of the existing runs.

    With `blocks`, each run's block, an input ends in its block's `contrasts`, and so does its row.
    """

    featurize: Featurize
    root: Array
    fixed: Array
    objective: Objective
    n: int
    n_existing: int
    existing_sum: Array
    blocks: Array | None
    contrasts: Array

    @property
    def n_blocks(self) -> int:
        return len(self.contrasts)

    def in_blocks(self, sizes: tuple[int, ...]) -> "Problem":
        """The same problem when each block, and the existing runs as one more, has an unknown shift of its own."""
        if len(sizes) == 1:
            return self
        counts = np.array([*sizes, *[self.n_existing] * (self.n_existing > 0)])[:, None]
        # Orthonormal over the runs, and orthogonal to a constant: they then add nothing to det H by themselves.
        columns = np.column_stack([np.ones(len(counts)), np.eye(len(counts))[:, :-1]])
        spanning, _ = np.linalg.qr(np.sqrt(counts) * columns)
        contrasts = jnp.asarray(spanning[:, 1:] / np.sqrt(counts), self.root.dtype)
        extra = len(counts) - 1
        beside = self.existing_sum[:, None] * contrasts[-1]
        return dataclasses.replace(
            self,
            featurize=lambda x: jnp.concatenate([self.featurize(x[:, :-extra]), x[:, -extra:]], axis=1),
            root=jnp.pad(self.root, (0, extra)).at[-extra:, -extra:].set(jnp.eye(extra, dtype=self.root.dtype)),
            fixed=jnp.block(
                [[self.fixed, beside], [beside.T, self.n_existing * jnp.outer(contrasts[-1], contrasts[-1])]]
            ),
            objective=self.objective.padded(extra),
            blocks=jnp.asarray(block_numbers(sizes)),
            contrasts=contrasts[: len(sizes)],
        )

    def in_every_block(self, x: Array) -> Array:
        """Candidates, once for each block in turn."""
        if self.blocks is None:
            return x
        return jnp.concatenate(
            [jnp.tile(x.astype(self.root.dtype), (self.n_blocks, 1)), jnp.repeat(self.contrasts, len(x), 0)], axis=1
        )

    def of_runs(self, x: Array) -> Array:
        """The rows of inputs (n, ..., d), whose first axis is the runs."""
        if self.blocks is not None:
            own = self.contrasts[self.blocks].reshape(len(x), *[1] * (x.ndim - 2), -1)
            x = jnp.concatenate([x, jnp.broadcast_to(own, (*x.shape[:-1], own.shape[-1]))], axis=-1)
        return self.whitened(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)

    def whitened(self, x: Array) -> Array:
        return dot(self.featurize(x), self.root)

    def rows(self, x: Array) -> Rows:
        held = len(x) * len(self.root) <= _HELD_ENTRIES
        return Rows(self.whitened(x)) if held else Rows(x, self.featurize, self.root)

    def information(self, rows: Array, counts: Array | None = None) -> Array:
        return self.fixed + crossprod(rows, rows if counts is None else rows * counts[:, None])

    def loss(self, information: Array) -> Array:
        """−log of the efficiency, up to a constant. Infinite for a singular design."""
        loss = self.objective.loss(information)
        return jnp.where(jnp.isfinite(loss), loss, jnp.inf)

    def value(self, loss: Array) -> Array:
        return self.objective.value(loss, self.root, self.n + self.n_existing)

    def judge(self, information: Array) -> Status:
        """A fault if the design leaves some weight undetermined."""
        factor = cholesky(information)
        singular = ~(
            squared_norms(invert_factor(factor).ravel() * jnp.repeat(jnp.sqrt(jnp.diagonal(information)), len(factor)))
            * epsilon(factor)
            < 0.1
        )
        return Status.clean(factor.dtype).flag(singular, Fault.SINGULAR_DESIGN)


def covariance_of(information: Array) -> Array:
    root = invert_factor(cholesky(information))
    return dot(root, root.T)


def block_sizes(blocks: int | Sequence[int] | None, n: int) -> tuple[int, ...]:
    if isinstance(blocks, Sequence | np.ndarray):
        if sum(sizes := tuple(as_count(size, "a block's size", 1) for size in blocks)) != n:
            raise ValueError(f"Expected sizes in blocks that add up to n={n}; got {list(sizes)}.")
        return sizes
    if (count := 1 if blocks is None else as_count(blocks, "blocks", 1)) > n:
        raise ValueError(f"Asked for {count} blocks of {n} runs in all. Ask for fewer blocks, or more runs.")
    return tuple(n // count + (block < n % count) for block in range(count))


def block_numbers(sizes: tuple[int, ...]) -> np.ndarray:
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def _plans_designs(criterion: Criterion) -> bool:
    return criterion.greedy_method == "trace" or type(criterion).score is DOptimal.score


def _objective(criterion: Criterion, targets: HeldPool, root: DenseRoot) -> tuple[Objective, Status]:
    """The determinant, or the mean variance trace(BS) with B whitened."""
    m, dtype = targets.space.m, targets.space.dtype
    if criterion.greedy_method != "trace":
        return Determinant(m), Status.clean(dtype)
    weighting, status = weighting_for(criterion, targets, Whitener(root, 0, m), Status.clean(dtype))
    matrix = weighting.times(root, jnp.eye(m, dtype=dtype))
    return Trace(matrix if hasattr(criterion, "targets") else matrix / m), status


def check_arguments(
    basis: BasisLike | Belief,
    criterion: Criterion,
    existing: ArrayLike | None,
    sizes: tuple[int, ...],
    x: Array | jax.ShapeDtypeStruct,
) -> tuple[WeightSpace, Criterion, Array | None]:
    """Return the belief, the criterion and the existing runs. `x` has the inputs' width and type."""
    belief = basis if isinstance(basis, Belief) else Model(basis, alpha=0)
    if x.shape[0] == 0:
        raise ValueError("Expected at least one row of candidates; got none.")
    state = weight_space_of(belief.to_weights(), "A design")
    if not isinstance(criterion, Criterion) or not _plans_designs(criterion):
        raise TypeError(f"Expected criteria.DOptimal(), AOptimal() or IOptimal() for a design; got {criterion!r}.")
    read = functools.partial(read_like, state.basis, shape=x.shape)
    criterion = criterion.with_inputs_read(read)
    made = read(existing, "existing")
    flat = count_features(state.basis, x, state.dtype(x))
    if belief is basis:
        known = state.mean is None and not is_traced(state.model.alpha)
        flat = int((np.asarray(state.model.alpha) == 0).mean() * flat + 0.5) if known else 0
    n = sum(sizes)
    n_made = 0 if made is None else len(made)
    shifts = len(sizes) - (n_made == 0) if len(sizes) > 1 else 0
    if sizes and (runs := n + n_made) < flat + shifts:
        raise ValueError(
            f"{runs} runs cannot determine {flat} weights{f' and {shifts} shifts between blocks' * bool(shifts)} under "
            f"a flat prior. Ask for at least {n + flat + shifts - runs} new runs, use a smaller basis, or {REMEDY}."
        )
    return state, criterion, made


def as_seed(key: Array | None) -> Array | np.uint32:
    return np.uint32(0) if key is None else jax.random.bits(as_key(key), dtype=jnp.uint32)


def pose(
    belief: WeightSpace, criterion: Criterion, existing: Array | None, x: Array, n: int, targets: Array
) -> tuple[Problem, Status]:
    """Set up n runs from inputs like x. `targets` serve an I criterion that has none of its own."""
    dtype = belief.dtype(x)
    prior = belief.weights(x, dtype)
    featurize = featurizer(belief.basis, dtype)
    known = prior.proper()[0] / jnp.sqrt(prior.beta)
    status = prior.status
    space = FeatureSpace(prepare_basis(belief.basis, dtype), len(known), dtype)

    def absorbed(factor: Array, rows: Array, weight: float, fault: Fault) -> tuple[Array, Status]:
        def absorb(carry: tuple[Array, Array], chunk: Array, fresh: Array | None, start: Array) -> tuple[Array, Array]:
            phi = featurize(chunk) * weight**0.5
            bad_row = jnp.minimum(carry[1], first_flagged(~jnp.isfinite(phi).all(1), start))
            return qr_factor(phi if fresh is None else jnp.where(fresh[:, None], phi, 0), carry[0]), bad_row

        factor, bad_row = fold_rows(absorb, (factor, jnp.int32(NO_ROW)), rows, len(known))
        return factor, status.flag_row(bad_row, fault)

    existing_sum = jnp.zeros(len(known), dtype)
    if existing is not None:
        known, status = absorbed(known, existing, 1.0, Fault.EXISTING_ROW)
        existing_sum = map_rows(featurize, existing, row_size=len(known)).sum(0)
    even, status = absorbed(known, x, n / len(x), Fault.INPUT_ROW)
    root = DenseRoot.of(even)
    objective, sound = _objective(criterion, HeldPool(targets, space), root)
    whitened = root.whiten(known)
    fixed = crossprod(whitened, whitened)
    n_existing = 0 if existing is None else len(existing)
    problem = Problem(
        featurize,
        root.matrix,
        fixed,
        objective,
        n,
        n_existing,
        root.whiten(existing_sum),
        None,
        jnp.zeros((1, 0), dtype),
    )
    return problem, status.then(factor_status(even)).then(sound)
